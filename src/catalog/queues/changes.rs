//! Declares, binds and deletes queues and exchanges. Each change does nothing if it has been made already, so it is
//! safe to repeat, and two clients may make it at once.

use std::sync::Arc;

use super::arguments::TYPE;
use super::{
    Arguments, ExchangeRecord, Host, PolicyChange, QueueOptions, QueueRecord, QueueType, QueueUser,
    SUBSCRIPTION, binding_rule, described,
};
use crate::auth::Author;
use crate::catalog::store::{Writes, put};
use crate::catalog::{Change, RouterRecord, Snapshot, Topic, topics};
use crate::engine::queue::policy::{DeadLetterExchange, Settings};
use crate::routing::{Binding, Destination, Unroutable, names};
use crate::types::policy::RetentionPolicy;
use crate::types::{ErrorCode, NamespaceName, PartitionId, Refusal, TopicName};

#[derive(Clone, Debug, Default)]
pub struct QueueDeclaration {
    pub name: String,
    pub is_durable: bool,
    pub is_exclusive: bool,
    pub is_auto_delete: bool,
    pub arguments: Arguments,
}

pub type ExchangeDeclaration = ExchangeRecord;

#[derive(Clone)]
pub enum QueueChange {
    DeclareQueue(NamespaceName, QueueDeclaration, QueueUser, Author),
    DeclareExchange(NamespaceName, ExchangeDeclaration, Author),
    /// Adds a binding from an exchange, or without an author removes it.
    Bind {
        namespace: NamespaceName,
        exchange: String,
        to: TopicName,
        key: String,
        arguments: Arguments,
        by: Option<Author>,
    },
    /// Takes effect on exchanges at once. Each queue that exists needs `ApplyPolicies` afterwards.
    ChangePolicies(NamespaceName, PolicyChange, Author),
    /// Records that a queue has the settings that its namespace's policies give it.
    ApplyPolicies(PartitionId, Box<QueueRecord>, Author),
    /// Deletes the topics or routers that have these partitions, with every binding to them.
    Delete(Vec<PartitionId>),
    /// Deletes those of the queues that the connection has exclusively.
    DeleteExclusive(Vec<TopicName>, u64),
}

impl QueueDeclaration {
    pub fn is_lasting(&self) -> bool {
        self.is_durable && !self.is_exclusive && !self.is_auto_delete
    }

    /// The arguments, with the virtual host's default type if that applies.
    pub fn typed_arguments(&self, namespace: &NamespaceName, catalog: &Snapshot) -> Arguments {
        let (mut arguments, default) =
            (self.arguments.clone(), catalog.queue_policies(namespace).default_queue_type);
        if self.is_lasting() && default != QueueType::Classic {
            arguments.entry(TYPE).or_insert(serde_json::json!(default));
        }
        arguments
    }

    /// Checks the declaration, and returns the record of a queue that it would create.
    fn record(
        &self,
        namespace: &NamespaceName,
        user: QueueUser,
        catalog: &Snapshot,
    ) -> Result<(QueueRecord, QueueOptions), Refusal> {
        let Self { name, is_durable, is_exclusive, is_auto_delete, .. } = self.clone();
        let arguments = self.typed_arguments(namespace, catalog);
        let kind = QueueOptions::parse(&arguments)?.kind;
        if kind != QueueType::Classic && !self.is_lasting() {
            return Err(Refusal::bad_setting(
                "invalid property: a quorum queue or a stream must be durable, and cannot be exclusive or auto-delete",
            ));
        }
        // A cluster never restarts as a whole, so its transient queues stay.
        let ends_with_broker = is_exclusive || (!is_durable && !catalog.is_clustered());
        catalog.queue_policies(namespace).apply_to(QueueRecord {
            name,
            is_durable: is_durable && !is_exclusive,
            is_auto_delete,
            arguments,
            owner: user.connection.filter(|_| is_exclusive),
            host: ends_with_broker.then_some(user.host),
            kind,
            ..QueueRecord::default()
        })
    }

    /// Returns whether the queue exists. Refuses the declaration if that queue differs from it.
    pub fn is_met(
        &self,
        namespace: &NamespaceName,
        user: QueueUser,
        catalog: &Snapshot,
    ) -> Result<bool, Refusal> {
        let (asked, _) = self.record(namespace, user, catalog)?;
        let what = described("queue", namespace, &self.name);
        match catalog.queue_for(namespace, &self.name, user) {
            Err(refusal) if refusal.code == ErrorCode::NotFound => Ok(false),
            Err(refusal) => Err(refusal),
            Ok(queue) if queue.record.owner.is_some() != self.is_exclusive => {
                let message = format!(
                    "cannot obtain exclusive access to locked {what}: it was declared otherwise"
                );
                Err(Refusal::new(ErrorCode::InUse, message))
            }
            Ok(queue) => asked.check_same_as(&queue.record, &what).map(|()| true),
        }
    }
}

impl ExchangeDeclaration {
    /// Like [`QueueDeclaration::is_met`].
    pub fn is_met(&self, namespace: &NamespaceName, catalog: &Snapshot) -> Result<bool, Refusal> {
        self.kind()?;
        let Ok(found) = catalog.exchange(namespace, &self.name) else { return Ok(false) };
        self.check_same_as(&found.record, &described("exchange", namespace, &self.name))
            .map(|()| true)
    }
}

impl QueueRecord {
    fn options(&self) -> Result<QueueOptions, Refusal> {
        QueueOptions::parse(
            &self.arguments.clone().into_iter().chain(self.policy_arguments.clone()).collect(),
        )
    }
}

impl Snapshot {
    /// The subscription of a queue with this record. A stream has none.
    pub fn queue_subscriptions(
        &self,
        topic: &TopicName,
        record: &QueueRecord,
        author: Author,
    ) -> Result<Vec<(String, Settings)>, Refusal> {
        let (namespace, QueueOptions { kind, policy, dead_letters, .. }) =
            (topic.namespace(), record.options()?);
        let known = self
            .topics
            .get(topic)
            .and_then(|found| self.dead_letter_exchange(found.partition(0)?.id));
        let dead_letter_exchange = dead_letters.map(|(exchange, routing_key)| {
            // A policy that leaves the exchange alone must not lend its author's permissions to the queue.
            let same = known
                .filter(|known| (&known.name, &known.routing_key) == (&exchange, &routing_key));
            Box::new(same.cloned().unwrap_or_else(|| DeadLetterExchange {
                router: (!exchange.is_empty()).then(|| self.exchange_router(namespace, &exchange)),
                name: exchange,
                namespace: namespace.clone(),
                routing_key,
                queue: record.name.clone(),
                author,
            }))
        });
        let settings = Settings {
            policy,
            dead_letter_exchange,
            drops_dead_letters: true,
            ..Settings::default()
        };
        Ok(Vec::from_iter((kind != QueueType::Stream).then(|| (SUBSCRIPTION.to_owned(), settings))))
    }

    fn unroutable(
        &self,
        namespace: &NamespaceName,
        record: &ExchangeRecord,
        author: &Author,
    ) -> Result<Unroutable, Refusal> {
        let of_policy =
            self.queue_policies(namespace).alternate_exchange(&record.name).map(String::from);
        Ok(record.alternate()?.or(of_policy).map_or(Unroutable::Drop, |name| {
            Unroutable::Alternate(Destination {
                topic: self.exchange_router(namespace, &name),
                author: author.clone(),
            })
        }))
    }
}

/// Several plans in a row, each made on the result of those before it.
struct Steps {
    next: Snapshot,
    writes: Writes,
}

impl QueueChange {
    pub(in crate::catalog) fn plan(self, now: &Snapshot) -> Result<Writes, Refusal> {
        let mut steps = Steps { next: now.clone(), writes: Writes::new() };
        match self {
            Self::DeclareQueue(namespace, declaration, user, _)
                if declaration.is_met(&namespace, user, now)? => {}
            Self::DeclareQueue(namespace, declaration, user, author) => {
                steps.create_queue(&namespace, &declaration, user, author)?
            }
            Self::DeclareExchange(namespace, declaration, _)
                if declaration.is_met(&namespace, now)? => {}
            Self::DeclareExchange(namespace, declaration, author) => {
                steps.create_exchange(&namespace, declaration.into(), author)?
            }
            Self::Bind { namespace, exchange, to, key, arguments, by: Some(author) } => {
                let source = steps.stored_exchange(&namespace, &exchange, &author)?;
                if now.topic(&to).is_err() {
                    let name = super::BUILT_IN_EXCHANGES
                        .iter()
                        .find(|(name, _)| names::exchange_router(&namespace, name) == to);
                    let (name, _) = name
                        .ok_or_else(|| Refusal::not_found(format!("{to} has just been deleted")))?;
                    steps.stored_exchange(&namespace, name, &author)?;
                }
                let rule = binding_rule(steps.next.router(&source)?.record.kind, &key, &arguments)?;
                let binding = Binding { rule, to: Destination { topic: to, author } };
                if !steps.next.has_binding(&source, &binding.to.topic, &binding.rule) {
                    steps.take(Change::Bind(source, vec![binding]))?;
                }
            }
            Self::Bind { namespace, exchange, to, key, arguments, by: None } => {
                let source = now.exchange_router(&namespace, &exchange);
                if let Ok(router) = now.router(&source)
                    && let Ok(rule) = binding_rule(router.record.kind, &key, &arguments)
                    && now.has_binding(&source, &to, &rule)
                {
                    steps.take(Change::Unbind(source.clone(), vec![(to, rule)]))?;
                    steps.delete(Vec::from_iter(steps.is_spent(&source).then_some(source)))?;
                }
            }
            Self::ChangePolicies(namespace, change, author) => {
                steps.change_policies(&namespace, change, &author)?
            }
            Self::ApplyPolicies(id, record, author) => {
                let Some(name) = now.partition(id).map(|found| &*found.topic) else {
                    return Ok(Writes::new());
                };
                let (mut topic, options) = (now.topic(name)?.clone(), record.options()?);
                let old = topic.queue.as_ref().map(|old| old.options()).transpose()?;
                if record.kind == QueueType::Stream
                    && old.is_none_or(|old| old.retention != options.retention)
                {
                    topic.policies.retention = RetentionPolicy::whole(options.retention);
                }
                topic.extents[0].subscriptions =
                    now.queue_subscriptions(name, &record, author)?.into();
                steps.writes.push(put(
                    format!("topics/{name}"),
                    Topic { queue: Some(record.into()), ..topic },
                ));
            }
            Self::Delete(ids) => steps.delete(
                ids.iter()
                    .filter_map(|id| Some(TopicName::clone(&now.partition(*id)?.topic)))
                    .collect(),
            )?,
            Self::DeleteExclusive(mut names, connection) => {
                let owner_of = |name: &TopicName| now.topics.get(name)?.queue.as_ref()?.owner;
                names.retain(|name| owner_of(name) == Some(connection));
                steps.delete(names)?
            }
        }
        Ok(steps.writes)
    }
}

impl Steps {
    fn write(&mut self, writes: Writes) {
        self.next.apply_plan(&writes, &mut Vec::new());
        self.writes.extend(writes);
    }

    fn take(&mut self, change: Change) -> Result<(), Refusal> {
        change.plan(&self.next).map(|writes| self.write(writes))
    }

    fn create_queue(
        &mut self,
        namespace: &NamespaceName,
        declaration: &QueueDeclaration,
        user: QueueUser,
        author: Author,
    ) -> Result<(), Refusal> {
        let name = names::queue_topic(namespace, &declaration.name);
        self.delete_if_left_over(&name, user.host)?;
        let (record, options) = declaration.record(namespace, user, &self.next)?;
        let subscriptions = self.next.queue_subscriptions(&name, &record, author)?;
        let mut topic = Topic { queue: Some(record.into()), ..Topic::default() };
        if options.kind == QueueType::Stream {
            topic.policies.retention = RetentionPolicy::whole(options.retention);
        }
        topics::plan_create_queue(&self.next, &name, topic, subscriptions)
            .map(|writes| self.write(writes))
    }

    fn change_policies(
        &mut self,
        namespace: &NamespaceName,
        change: PolicyChange,
        author: &Author,
    ) -> Result<(), Refusal> {
        let before = self.next.clone();
        before.namespace(namespace)?;
        self.write(vec![put(
            format!("queue-policies/{namespace}"),
            before.queue_policies(namespace).after(change)?,
        )]);
        for (name, _) in super::BUILT_IN_EXCHANGES {
            if self.next.queue_policies(namespace).alternate_exchange(name).is_some() {
                self.stored_exchange(namespace, name, author)?;
            }
        }
        for name in before.routers(namespace) {
            let record = &before.router(name)?.record;
            let Some(exchange) = &record.exchange else { continue };
            let unroutable = self.next.unroutable(namespace, exchange, author)?;
            if unroutable != before.unroutable(namespace, exchange, author)? {
                self.write(vec![put(
                    format!("routers/{name}"),
                    RouterRecord { unroutable, ..RouterRecord::clone(record) },
                )]);
            }
        }
        Ok(())
    }

    fn delete_if_left_over(&mut self, name: &TopicName, host: Host) -> Result<(), Refusal> {
        let record = self.next.topics.get(name).and_then(|topic| topic.queue.as_ref());
        self.delete(Vec::from_iter(
            record.filter(|record| record.is_left_over(host)).map(|_| name.clone()),
        ))
    }

    fn create_exchange(
        &mut self,
        namespace: &NamespaceName,
        record: Arc<ExchangeRecord>,
        author: Author,
    ) -> Result<(), Refusal> {
        let unroutable = self.next.unroutable(namespace, &record, &author)?;
        let (name, kind) = (names::exchange_router(namespace, &record.name), record.kind()?);
        let record =
            RouterRecord { kind, unroutable, key_hash: Default::default(), exchange: Some(record) };
        self.take(Change::CreateRouter(name, record))
    }

    /// The router of an exchange, which is created if the exchange is a built-in one.
    fn stored_exchange(
        &mut self,
        namespace: &NamespaceName,
        name: &str,
        author: &Author,
    ) -> Result<TopicName, Refusal> {
        let found = self.next.exchange(namespace, name)?;
        if found.partition.is_none() {
            self.create_exchange(namespace, found.record, author.clone())?;
        }
        Ok(found.router)
    }

    /// Whether the router is an auto-delete exchange without bindings.
    fn is_spent(&self, name: &TopicName) -> bool {
        self.next.routers.get(name).is_some_and(|router| {
            router.bindings.is_empty()
                && router.record.exchange.as_ref().is_some_and(|record| record.is_auto_delete)
        })
    }

    /// Also deletes the bindings from the same namespace, and then each auto-delete exchange that has lost its last.
    fn delete(&mut self, mut names: Vec<TopicName>) -> Result<(), Refusal> {
        while let Some(name) = names.pop() {
            if self.next.topic(&name).is_err() {
                continue;
            }
            for (router, writes) in self.next.plan_unbind_all(&name) {
                self.write(writes);
                names.extend(self.is_spent(&router).then_some(router));
            }
            topics::plan_delete_topic(&self.next, &name).map(|writes| self.write(writes))?;
        }
        Ok(())
    }
}
