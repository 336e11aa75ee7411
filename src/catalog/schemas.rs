//! Each topic's schema versions, and the rules for adding a version. A topic's partitions share its
//! schemas. So do the persistent and non-persistent topics of the same name, because Pulsar's
//! schema paths include no domain.

use std::collections::BTreeSet;

use rpds::RedBlackTreeMapSync;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::snapshot::Snapshot;
use super::store::{Writes, put};
use crate::schema::{Schema, SchemaKind, Strategy, check_reader, check_writer};
use crate::types::units::{MIB, format_size};
use crate::types::{ErrorCode, NamespaceName, Refusal, TopicName};

const MAX_VERSIONS: usize = 1000;
const VERSION_OVERHEAD_BYTES: usize = 512;
/// A version that no topic has, for a copy whose schema was deleted. A consumer then fails to
/// decode the message, as it would in the original topic, rather than misreading it.
const LOST_VERSION: u64 = i64::MAX as u64;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SchemaVersion {
    pub time_ms: u64,
    /// `None` marks the deletion of the earlier versions, so that their numbers are not reused.
    pub schema: Option<Schema>,
}

/// Who supplies a schema, which decides how it is checked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SchemaUse {
    Admin,
    Producer,
    /// A dead letter or a geo-replicated message. The source topic has accepted the schema, and no
    /// client could be told of a refusal, so the schema need not be compatible with this topic's.
    Copy,
    /// A version in a file for `apply`. The broker that it is from has accepted it, so it need not be compatible either.
    Setup,
    /// A consumer's schema is stored as the first version only if the topic is empty and unused.
    Consumer {
        is_topic_unused: bool,
    },
}

/// The memory budget for schemas, which are all kept in memory.
#[derive(Clone, Copy)]
pub struct SchemaBudget {
    total_bytes: usize,
}

impl SchemaBudget {
    /// Derives the budget from the broker's memory. The share is small, because rewriting the
    /// catalog takes several times the schemas' size.
    pub fn within(memory_bytes: u64) -> Self {
        Self { total_bytes: (memory_bytes as usize / 16 / MIB).clamp(8, 64) * MIB }
    }

    /// How much one tenant may use even when all tenants together exceed the total: half of what is
    /// left of twice the total, and at least 1 MiB.
    fn assured_bytes(self, used_bytes: usize) -> usize {
        ((2 * self.total_bytes).saturating_sub(used_bytes) / 2).max(MIB)
    }
}

impl Default for SchemaBudget {
    fn default() -> Self {
        Self::within(u64::MAX)
    }
}

#[derive(Clone, Default)]
pub struct Schemas {
    /// By `tenant/namespace/topic` and version.
    versions: RedBlackTreeMapSync<(String, u64), SchemaVersion>,
    size_bytes: usize,
    tenant_bytes: RedBlackTreeMapSync<String, usize>,
    pub(super) budget: SchemaBudget,
}

fn subject(topic: &TopicName) -> String {
    format!("{}/{}", topic.namespace(), topic.whole().local())
}

fn key(subject: &str, version: u64) -> String {
    format!("schemas/{subject}/{version}")
}

fn cost(version: &SchemaVersion) -> usize {
    VERSION_OVERHEAD_BYTES + version.schema.as_ref().map_or(0, Schema::size_bytes)
}

impl Schemas {
    fn stored(&self, topic: &TopicName) -> impl DoubleEndedIterator<Item = (u64, &SchemaVersion)> {
        let subject = subject(topic);
        let all = self.versions.range((subject.clone(), 0)..=(subject, u64::MAX));
        all.map(|((_, number), version)| (*number, version))
    }

    /// The topics that have or have had a schema. A schema can be uploaded before its topic exists.
    pub(super) fn topics(&self) -> impl Iterator<Item = TopicName> {
        let subjects = BTreeSet::from_iter(self.versions.keys().map(|(subject, _)| subject));
        subjects.into_iter().filter_map(|subject| format!("persistent://{subject}").parse().ok())
    }

    /// Each version's number, time and schema, oldest first.
    pub fn history(
        &self,
        topic: &TopicName,
    ) -> impl DoubleEndedIterator<Item = (u64, u64, &Schema)> {
        self.stored(topic)
            .filter_map(|(number, one)| Some((number, one.time_ms, one.schema.as_ref()?)))
    }

    pub fn latest(&self, topic: &TopicName) -> Option<(u64, u64, &Schema)> {
        self.history(topic).next_back()
    }

    pub fn get(&self, topic: &TopicName, number: u64) -> Option<(u64, u64, &Schema)> {
        let found = self.versions.get(&(subject(topic), number))?;
        Some((number, found.time_ms, found.schema.as_ref()?))
    }

    pub fn version_of(&self, topic: &TopicName, schema: &Schema) -> Option<u64> {
        self.history(topic).find(|(_, _, stored)| stored.same_as(schema)).map(|(number, ..)| number)
    }

    /// Looks up a schema by its version in the encoding that a message carries.
    pub fn of_message(&self, topic: &TopicName, version: &[u8]) -> Option<&Schema> {
        Some(self.get(topic, u64::from_be_bytes(version.try_into().ok()?))?.2)
    }

    /// The schema version that a copy of a message should carry in `topic`, or as an error the
    /// schema that the topic lacks. `schema` is `None` if the message's own schema has been
    /// deleted.
    pub fn version_for_copy<'a>(
        &self,
        topic: &TopicName,
        schema: Option<&'a Schema>,
    ) -> Result<Option<Vec<u8>>, &'a Schema> {
        let number = match schema.map(|schema| (schema, self.version_of(topic, schema))) {
            None => Some(LOST_VERSION),
            // Raw bytes mean the same without a version.
            Some((schema, None)) if schema.kind() != SchemaKind::None => return Err(schema),
            Some((_, number)) => number,
        };
        Ok(number.map(|number| number.to_be_bytes().into()))
    }

    /// The highest number that has been used.
    pub fn last_number(&self, topic: &TopicName) -> Option<u64> {
        self.stored(topic).next_back().map(|(number, _)| number)
    }

    pub(super) fn apply(&mut self, name: &str, value: Option<&RawValue>) -> Result<(), String> {
        let (subject, number) = name.rsplit_once('/').ok_or("it names no version")?;
        let key = (subject.to_owned(), number.parse().map_err(|_| "its version is not a number")?);
        let version = value.map(|value| serde_json::from_str::<SchemaVersion>(value.get()));
        let version = version.transpose().map_err(|error| error.to_string())?;
        let old_bytes = self.versions.get(&key).map_or(0, cost);
        let new_bytes = version.as_ref().map_or(0, cost);
        let tenant = subject.split('/').next().unwrap_or_default();
        self.size_bytes = self.size_bytes + new_bytes - old_bytes;
        match self.bytes_of(tenant) + new_bytes - old_bytes {
            0 => _ = self.tenant_bytes.remove_mut(tenant),
            own_bytes => self.tenant_bytes.insert_mut(tenant.into(), own_bytes),
        }
        match version {
            Some(version) => self.versions.insert_mut(key, version),
            None => _ = self.versions.remove_mut(&key),
        }
        Ok(())
    }

    fn bytes_of(&self, tenant: &str) -> usize {
        self.tenant_bytes.get(tenant).copied().unwrap_or(0)
    }

    fn check_room(&self, tenant: &str, more_bytes: usize) -> Result<(), Refusal> {
        let (budget, own_bytes) = (self.budget, self.bytes_of(tenant));
        let assured_bytes = budget.assured_bytes(self.size_bytes);
        if self.size_bytes + more_bytes <= budget.total_bytes
            || own_bytes + more_bytes <= assured_bytes
        {
            return Ok(());
        }
        let size = |bytes: usize| format_size(bytes as u64);
        let message = format!(
            "the broker has its limit of {} of schemas, and tenant {tenant} has {} of them; delete some",
            size(budget.total_bytes),
            size(own_bytes)
        );
        Err(Refusal::new(ErrorCode::LimitExceeded, message))
    }

    /// Deletes a topic's schemas. With `mark_time_ms`, leaves a marker so that the version numbers
    /// are not reused.
    pub(super) fn plan_delete(&self, topic: &TopicName, mark_time_ms: Option<u64>) -> Writes {
        let subject = subject(topic);
        if mark_time_ms.is_some() && self.latest(topic).is_none() {
            return Writes::new();
        }
        let mark = mark_time_ms.zip(self.last_number(topic));
        let mark = mark.map(|(time_ms, last)| {
            put(key(&subject, last + 1), SchemaVersion { time_ms, schema: None })
        });
        self.stored(topic).map(|(number, _)| (key(&subject, number), None)).chain(mark).collect()
    }

    /// Deletes all schemas in a namespace, including those stored for topics that were never
    /// created.
    pub(super) fn plan_delete_namespace(&self, namespace: &NamespaceName) -> Writes {
        let prefix = format!("{namespace}/");
        let all = self.versions.range((prefix.clone(), 0)..).map(|(key, _)| key);
        all.take_while(|(subject, _)| subject.starts_with(&prefix))
            .map(|(subject, number)| (key(subject, *number), None))
            .collect()
    }
}

pub fn schema_strategy(catalog: &Snapshot, topic: &TopicName) -> Strategy {
    catalog.policies(topic).schema_strategy.unwrap_or_default()
}

/// Whether the schema could be the topic's next version.
pub fn check_schema(catalog: &Snapshot, topic: &TopicName, schema: &Schema) -> Result<(), Refusal> {
    let history: Vec<_> = catalog.schemas.history(topic).map(|(.., schema)| schema).collect();
    check_writer(&history, schema, schema_strategy(catalog, topic))
}

pub(super) fn plan_schema(
    catalog: &Snapshot,
    topic: &TopicName,
    schema: Schema,
    by: SchemaUse,
    time_ms: u64,
) -> Result<Writes, Refusal> {
    catalog.namespace(topic.namespace())?;
    let history: Vec<_> = catalog.schemas.history(topic).map(|(.., schema)| schema).collect();
    let strategy = schema_strategy(catalog, topic);
    match by {
        SchemaUse::Consumer { .. } if !history.is_empty() => {
            return check_reader(&history, &schema, strategy).map(|()| Writes::new());
        }
        SchemaUse::Consumer { is_topic_unused: false }
            if strategy == Strategy::AlwaysCompatible =>
        {
            return Ok(Writes::new());
        }
        SchemaUse::Consumer { is_topic_unused: false } => {
            return Err(Refusal::incompatible(format!(
                "{topic} is in use without a schema, so this consumer's cannot be checked; consume bytes, or upload the schema first"
            )));
        }
        _ if history.iter().any(|stored| stored.same_as(&schema)) => return Ok(Writes::new()),
        SchemaUse::Admin | SchemaUse::Setup => {}
        _ if catalog.policies(topic).schema_updates == Some(false) => {
            return Err(Refusal::incompatible(format!(
                "{topic} does not have this schema, and its namespace lets no client add one; upload it first"
            )));
        }
        _ => {}
    }
    let limit = |message| Err(Refusal::new(ErrorCode::LimitExceeded, message));
    if history.len() >= MAX_VERSIONS {
        return limit(format!("{topic} has its limit of {MAX_VERSIONS} schema versions"));
    }
    if !matches!(by, SchemaUse::Copy | SchemaUse::Setup) {
        check_writer(&history, &schema, strategy)?;
    }
    let version = SchemaVersion { time_ms, schema: Some(schema) };
    catalog.schemas.check_room(topic.namespace().tenant(), cost(&version))?;
    let number = catalog.schemas.last_number(topic).map_or(0, |last| last + 1);
    Ok(vec![put(key(&subject(topic), number), version)])
}
