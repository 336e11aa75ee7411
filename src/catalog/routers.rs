//! Routers and their bindings. A router is a topic too, so it has a name, grants and limits like
//! any other. Each binding is an item of its own in the store, so that adding one writes only that.

use std::collections::BTreeSet;
use std::sync::Arc;

use rpds::{RedBlackTreeMapSync, RedBlackTreeSetSync};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::permissions::Use;
use super::queues::ExchangeRecord;
use super::snapshot::Snapshot;
use super::store::{Writes, put};
use crate::auth::Principal;
use crate::engine::internal::Endpoint;
use crate::routing::{Binding, Kind, Rule, Table, Unroutable};
use crate::types::{
    ErrorCode, KeyHash, NamespaceName, PartitionId, ProducerId, Refusal, TopicName,
};

/// The maximum number of bindings on one router.
const MAX_BINDINGS: usize = 50_000;
/// The maximum number of bindings across all of a tenant's routers.
const MAX_TENANT_BINDINGS: usize = 200_000;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RouterRecord {
    pub kind: Kind,
    pub unroutable: Unroutable,
    #[serde(default, skip_serializing_if = "KeyHash::is_default")]
    pub key_hash: KeyHash,
    /// Present if the router was declared as an AMQP exchange.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub exchange: Option<Arc<ExchangeRecord>>,
}

#[derive(Clone)]
pub struct Router {
    pub record: RouterRecord,
    /// The bindings by id, which is the last part of each binding's key in the store.
    pub bindings: RedBlackTreeMapSync<String, Arc<Binding>>,
    /// The hash of each binding's topic, with the binding's id.
    by_topic: RedBlackTreeSetSync<(u64, String)>,
    /// The routing table. It is `None` only between a change of the record and the publication of
    /// the snapshot.
    table: Option<Arc<Table>>,
    /// The changes that the table has yet to be given. Both are empty in a published snapshot.
    removed: Vec<Arc<Binding>>,
    added: BTreeSet<Arc<Binding>>,
}

impl Router {
    /// The routing table, unless it is out of date. A published router always has one.
    pub fn table(&self) -> Option<&Arc<Table>> {
        self.table.as_ref().filter(|_| self.removed.is_empty() && self.added.is_empty())
    }
}

/// A binding's id. Two bindings that differ only in their author have the same id.
fn binding_id(topic: &TopicName, rule: &Rule) -> String {
    format!("{:032x}", ProducerId::of_name(&serde_json::json!([topic, rule]).to_string()).0)
}

fn hash_of(topic: &TopicName) -> u64 {
    ProducerId::of_name(&topic.to_string()).0 as u64
}

impl Snapshot {
    pub fn is_router(&self, name: &TopicName) -> bool {
        self.routers.contains_key(name)
    }

    /// Refuses a router, for topic operations that mean something else or nothing on a router.
    pub fn check_not_router(&self, name: &TopicName) -> Result<(), Refusal> {
        if self.is_router(name) {
            Err(Refusal::not_allowed(format!("{name} is a router; use `geminga routers`")))
        } else {
            Ok(())
        }
    }

    pub fn router(&self, name: &TopicName) -> Result<&Router, Refusal> {
        self.namespace(name.namespace())?;
        let missing = || {
            Refusal::not_found(format!(
                "router {name} does not exist; create it with `geminga routers create`"
            ))
        };
        self.routers.get(name).ok_or_else(missing)
    }

    pub fn routers<'a>(
        &'a self,
        namespace: &'a NamespaceName,
    ) -> impl Iterator<Item = &'a TopicName> {
        self.topics(namespace).map(|(name, _)| name).filter(|name| self.is_router(name))
    }

    /// Refuses to delete a topic that a router copies to, since those messages would then vanish.
    pub fn check_unbound(&self, topic: &TopicName) -> Result<(), Refusal> {
        let copies_there = |router: &Router| router.table().is_some_and(|one| one.copies_to(topic));
        let Some((name, _)) = self.routers.iter().find(|(_, router)| copies_there(router)) else {
            return Ok(());
        };
        let router = if name.namespace().tenant() == topic.namespace().tenant() {
            format!("router {name}")
        } else {
            "a router of another tenant".into()
        };
        let message = format!(
            "{router} copies messages to {topic}; unbind the topic, or force the delete with `geminga topics delete --force`"
        );
        Err(Refusal::new(ErrorCode::InUse, message))
    }

    /// Checks that `to`, which is a topic or a router and need not exist, may receive the copies that `source` makes
    /// on behalf of `who`.
    pub fn check_endpoint(
        &self,
        who: &Principal,
        source: &TopicName,
        to: &TopicName,
    ) -> Result<(), Refusal> {
        self.admit(who, source, Use::Consume)?;
        self.admit(who, to, Use::Produce)
    }

    /// Like `check_endpoint`, where only a topic will do.
    pub fn check_destination(
        &self,
        who: &Principal,
        source: &TopicName,
        topic: &TopicName,
    ) -> Result<(), Refusal> {
        self.check_endpoint(who, source, topic)?;
        if self.is_router(topic) {
            return Err(Refusal::not_found(format!("{topic} is a router, and this needs a topic")));
        }
        Ok(())
    }

    /// Checks `to` like `check_endpoint`, and returns what receives the copies.
    pub fn endpoint(
        &self,
        who: &Principal,
        source: PartitionId,
        to: &TopicName,
    ) -> Result<Endpoint, Refusal> {
        let source = self
            .partition(source)
            .ok_or_else(|| Refusal::new(ErrorCode::Unavailable, "the topic has been deleted"))?;
        self.check_endpoint(who, &source.topic, to)?;
        let partitions = Vec::from_iter(self.resolve(to)?.partitions.iter().map(|one| one.id));
        Ok(if self.is_router(to) {
            Endpoint::Router(partitions[0])
        } else {
            Endpoint::Topic(partitions)
        })
    }

    pub(super) fn has_binding(&self, router: &TopicName, to: &TopicName, rule: &Rule) -> bool {
        self.routers
            .get(router)
            .is_some_and(|router| router.bindings.contains_key(&binding_id(to, rule)))
    }

    /// For each router of the topic's namespace that has bindings to the topic, the writes that remove those.
    pub(super) fn plan_unbind_all(&self, topic: &TopicName) -> Vec<(TopicName, Writes)> {
        let (namespace, hash) = (topic.namespace(), hash_of(topic));
        let routers = self.routers.range(TopicName::bound(namespace, false, "")..);
        let each = routers.take_while(|(name, _)| name.namespace() == namespace).filter_map(
            |(name, router)| {
                let ids = router
                    .by_topic
                    .range((hash, String::new())..)
                    .take_while(|(own, _)| *own == hash);
                let ids = ids.filter(|(_, id)| router.bindings[id].to.topic == *topic);
                let writes =
                    Writes::from_iter(ids.map(|(_, id)| (format!("bindings/{name}/{id}"), None)));
                (!writes.is_empty()).then(|| (name.clone(), writes))
            },
        );
        each.collect()
    }

    pub(super) fn plan_bind(
        &self,
        name: &TopicName,
        bindings: Vec<Binding>,
    ) -> Result<Writes, Refusal> {
        let (router, mut writes, mut added) = (self.router(name)?, Writes::new(), 0);
        for binding in bindings {
            binding.rule.check(router.record.kind)?;
            let id = binding_id(&binding.to.topic, &binding.rule);
            added += usize::from(!router.bindings.contains_key(&id));
            writes.push(put(format!("bindings/{name}/{id}"), binding));
        }
        let tenant = name.namespace().tenant();
        let own = self.routers.iter().filter(|(other, _)| other.namespace().tenant() == tenant);
        if router.bindings.size() + added > MAX_BINDINGS
            || own.map(|(_, one)| one.bindings.size()).sum::<usize>() + added > MAX_TENANT_BINDINGS
        {
            let message = format!(
                "a router may have {MAX_BINDINGS} bindings, and a tenant {MAX_TENANT_BINDINGS}; unbind some"
            );
            return Err(Refusal::new(ErrorCode::LimitExceeded, message));
        }
        Ok(writes)
    }

    pub(super) fn plan_unbind(
        &self,
        name: &TopicName,
        bindings: &[(TopicName, Rule)],
    ) -> Result<Writes, Refusal> {
        let router = self.router(name)?;
        let write = |(topic, rule): &(TopicName, Rule)| match binding_id(topic, rule) {
            id if router.bindings.contains_key(&id) => Ok((format!("bindings/{name}/{id}"), None)),
            _ => Err(Refusal::not_found(format!(
                "router {name} has no such binding to {topic}; `geminga routers describe` lists them"
            ))),
        };
        bindings.iter().map(write).collect()
    }

    /// The writes that delete a router's record and bindings. Empty if the topic is not a router.
    pub(super) fn plan_delete_router(&self, name: &TopicName) -> Writes {
        let Some(router) = self.routers.get(name) else { return Writes::new() };
        let bindings = router.bindings.keys().map(|id| format!("bindings/{name}/{id}"));
        bindings.chain([format!("routers/{name}")]).map(|key| (key, None)).collect()
    }

    pub(super) fn apply_router(
        &mut self,
        name: &str,
        value: Option<&RawValue>,
    ) -> Result<(), Box<dyn std::error::Error>> {
        let name: TopicName = name.parse()?;
        let Some(value) = value else { return Ok(_ = self.routers.remove_mut(&name)) };
        let old = self.routers.get(&name).map(|old| (old.bindings.clone(), old.by_topic.clone()));
        let (bindings, by_topic) = old.unwrap_or_default();
        let (record, (removed, added)) = (serde_json::from_str(value.get())?, Default::default());
        let router = Router { record, bindings, by_topic, table: None, removed, added };
        self.routers.insert_mut(name.clone(), router);
        self.changed_routers.push(name);
        Ok(())
    }

    pub(super) fn apply_binding(
        &mut self,
        key: &str,
        value: Option<&RawValue>,
    ) -> Result<(), Box<dyn std::error::Error>> {
        let (name, id) = key.rsplit_once('/').ok_or("it names no router")?;
        let name: TopicName = name.parse()?;
        let router = self.routers.get_mut(&name).ok_or("its router is missing")?;
        self.changed_routers.extend(router.table().map(|_| name));
        if let Some(old) = router.bindings.get(id).cloned() {
            router.bindings.remove_mut(id);
            router.by_topic.remove_mut(&(hash_of(&old.to.topic), id.to_owned()));
            if !router.added.remove(&old) {
                router.removed.push(old);
            }
        }
        if let Some(value) = value {
            let binding = Arc::new(serde_json::from_str::<Binding>(value.get())?);
            router.bindings.insert_mut(id.into(), binding.clone());
            router.by_topic.insert_mut((hash_of(&binding.to.topic), id.into()));
            router.added.insert(binding);
        }
        Ok(())
    }

    /// Updates the routing tables of changed routers. Must be called before a snapshot is published,
    /// so that no core does this work.
    pub(super) fn arrange_routers(&mut self) {
        for name in std::mem::take(&mut self.changed_routers) {
            let Some(router) = self.routers.get_mut(&name) else { continue };
            let RouterRecord { kind, unroutable, key_hash, exchange } = &router.record;
            let removed = std::mem::take(&mut router.removed);
            let added = Vec::from_iter(std::mem::take(&mut router.added));
            router.table = Some(Arc::new(match &router.table {
                Some(table) => table.changed(&removed, added),
                None => {
                    let mut table =
                        Table::new(*kind, unroutable, *key_hash, router.bindings.values().cloned());
                    table.hashed_property =
                        exchange.as_ref().and_then(|record| record.hashed_property().ok()?);
                    table
                }
            }));
        }
    }
}
