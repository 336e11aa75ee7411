//! Turns a blueprint into writes, by making each change on a copy of the catalog under the usual
//! rules.

use std::collections::HashSet;

use super::{Blueprint, Object, Section, Subscriptions, write};
use crate::auth::Author;
use crate::catalog::permissions::check_new_grants;
use crate::catalog::store::{Writes, put};
use crate::catalog::topics::check_properties;
use crate::catalog::{Change, Namespace, RouterRecord, SchemaUse, Snapshot, Tenant};
use crate::routing::{Binding, Destination, Unroutable, names};
use crate::types::{Refusal, TopicName};

struct Trial<'a> {
    next: Snapshot,
    writes: Writes,
    author: &'a Author,
    now_ms: u64,
}

impl Blueprint {
    pub fn plan(&self, now: &Snapshot, author: &Author, now_ms: u64) -> Result<Writes, Refusal> {
        let mut trial = Trial { next: now.clone(), writes: Writes::new(), author, now_ms };
        let differences = self.differences(now, &Subscriptions::new());
        // Settings that refer to objects later in the order wait for the second pass.
        for step in [Trial::begin, Trial::finish] {
            for object in differences.iter().map(|one| &one.object) {
                let section = &self.0[object];
                step(&mut trial, object, section).map_err(|refusal| {
                    Refusal::bad_setting(format!("line {}: {object}: {refusal}", section.line))
                })?;
            }
        }
        Ok(trial.writes)
    }
}

impl Trial<'_> {
    fn write(&mut self, writes: Writes) {
        self.next.apply_plan(&writes, &mut Vec::new());
        self.writes.extend(writes);
    }

    fn change(&mut self, change: Change) -> Result<(), Refusal> {
        change.plan(&self.next).map(|writes| self.write(writes))
    }

    fn begin(&mut self, object: &Object, section: &Section) -> Result<(), Refusal> {
        let Section {
            urls,
            admin_roles,
            allowed_domains,
            clusters,
            pool,
            policies,
            limits,
            grants,
            ..
        } = section.clone();
        let writes = match object {
            Object::Broker => vec![put(crate::catalog::budgets::LIMITS_KEY.into(), limits)],
            Object::Cluster(name) => self.next.plan_cluster(name, &urls)?,
            Object::Tenant(name) => self.next.plan_tenant(
                name,
                &Tenant { admin_roles, allowed_domains, limits, ..Tenant::default() },
            )?,
            Object::Namespace(name) => {
                if self.next.namespace(name).is_ok_and(|had| had.pool != pool) {
                    return Err(Refusal::not_allowed(
                        "a namespace stays in the pool that it was made in",
                    ));
                }
                let namespace = Namespace {
                    policies,
                    clusters,
                    pool,
                    grants,
                    limits,
                    properties: section.properties.clone(),
                    budget: None,
                };
                self.next.check_namespace(name, &namespace)?;
                vec![put(format!("namespaces/{name}"), namespace)]
            }
            Object::Schemas(topic) => {
                for schema in &section.schemas {
                    let (topic, schema) = (topic.clone(), schema.clone());
                    self.change(Change::UseSchema {
                        topic,
                        schema,
                        by: SchemaUse::Setup,
                        time_ms: self.now_ms,
                    })?;
                }
                return Ok(());
            }
            Object::Subscription(topic, _) => {
                for name in [topic]
                    .into_iter()
                    .chain(section.subscription.dead_letter_topic(topic)?.as_ref())
                {
                    self.change(Change::EnsureTopic(name.clone(), None))?;
                }
                return self.next.check_not_router(topic);
            }
            Object::Topic(name) | Object::Router(name) => {
                self.ensure(name, section)?;
                check_properties(name, &section.properties)?;
                let mut topic = self.next.topic(name)?.clone();
                check_new_grants(&grants, Some(&topic.grants))?;
                topic.policies = policies;
                topic.limits = limits;
                topic.grants = grants;
                topic.properties = section.properties.clone();
                if topic.config.given() != section.config.given() {
                    section.config.check_quorum(self.next.topology.as_deref())?;
                    topic.config = section.config.clone();
                }
                vec![put(format!("topics/{name}"), topic)]
            }
        };
        self.write(writes);
        Ok(())
    }

    fn ensure(&mut self, name: &TopicName, section: &Section) -> Result<(), Refusal> {
        let has =
            self.next.topic(name).map(|topic| topic.partitioned.then(|| topic.partition_count()));
        match (section.kind, self.next.router(name).map(|router| router.record.kind), has) {
            (Some(kind), Ok(had), _) if kind == had => Ok(()),
            (Some(_), Ok(had), _) => Err(Refusal::not_allowed(format!(
                "it is a {had} router, and a router's type cannot be changed"
            ))),
            (Some(_), ..) if !name.is_persistent() => {
                Err(Refusal::not_allowed("a router's name has no domain"))
            }
            (Some(kind), ..) => self.change(Change::CreateRouter(
                name.clone(),
                RouterRecord {
                    kind,
                    unroutable: Unroutable::Drop,
                    key_hash: section.key_hash,
                    exchange: None,
                },
            )),
            (None, Err(_), Ok(has)) if has == section.partitions => Ok(()),
            (None, Err(_), Ok(has)) => match section.partitions {
                Some(partitions) => {
                    Change::GrowTopic { name: name.clone(), partitions, subscriptions: Vec::new() }
                        .check(&self.next)
                }
                None => Err(Refusal::not_allowed(format!(
                    "it has partitions; add partitions = {}",
                    has.unwrap_or(0)
                ))),
            },
            (None, ..) => self.change(Change::CreateTopic(
                name.clone(),
                section.partitions,
                Default::default(),
            )),
        }
    }

    fn finish(&mut self, object: &Object, section: &Section) -> Result<(), Refusal> {
        match object {
            Object::Tenant(name) => {
                let clusters = section.clusters.clone();
                self.change(Change::UpdateTenant(
                    name.clone(),
                    std::sync::Arc::new(move |tenant| {
                        tenant.allowed_clusters.clone_from(&clusters)
                    }),
                ))
            }
            Object::Namespace(name) => {
                self.writes.extend(section.kafka.plan(name, &mut self.next)?);
                Ok(())
            }
            Object::Router(name) => self.route(name, section),
            _ => Ok(()),
        }
    }

    fn destination(&mut self, topic: &TopicName) -> Result<Destination, Refusal> {
        // An alternate exchange need not exist.
        if !names::is_exchange(topic) {
            self.change(Change::EnsureTopic(topic.clone(), None))?;
        }
        Ok(Destination { topic: topic.clone(), author: self.author.clone() })
    }

    /// Applies a router's settings and bindings. An existing binding keeps its author, and one that an AMQP client has
    /// made stays.
    fn route(&mut self, name: &TopicName, section: &Section) -> Result<(), Refusal> {
        let router = self.next.router(name)?.clone();
        let unroutable = match (&section.alternate, router.record.unroutable) {
            (Some(topic), Unroutable::Alternate(had)) if *topic == had.topic => {
                Unroutable::Alternate(had)
            }
            (Some(topic), _) => Unroutable::Alternate(self.destination(topic)?),
            (None, _) if section.refuses_unroutable => Unroutable::Refuse,
            (None, _) => Unroutable::Drop,
        };
        self.change(Change::UpdateRouter(name.clone(), Some(unroutable), Some(section.key_hash)))?;
        let mut missing: HashSet<_> =
            section.bindings.iter().map(|(topic, rule)| write::binding(topic, rule)).collect();
        let unwanted = router
            .bindings
            .values()
            .filter(|one| one.rule.arguments.is_none())
            .filter(|one| !missing.remove(&write::binding(&one.to.topic, &one.rule)));
        self.change(Change::Unbind(
            name.clone(),
            unwanted.map(|one| (one.to.topic.clone(), one.rule.clone())).collect(),
        ))?;
        let added = section
            .bindings
            .iter()
            .filter(|(topic, rule)| missing.remove(&write::binding(topic, rule)));
        let added = added
            .map(|(topic, rule)| Ok(Binding { rule: rule.clone(), to: self.destination(topic)? }))
            .collect::<Result<_, Refusal>>()?;
        self.change(Change::Bind(name.clone(), added))
    }
}
