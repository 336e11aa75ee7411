//! A topic's settings under Kafka's names: how they are stored, changed and described, and what
//! they ask of the broker. `retention.ms` and `retention.bytes` are the topic's retention policy.
//! All the others are kept here.

mod definitions;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock};

use serde::{Deserialize, Serialize};

pub use definitions::{Definition, Kind};

use super::topology::Topology;
use crate::format::kafka::Codec;
use crate::types::Refusal;
use crate::types::error::quoted;
use crate::types::policy::{Cleanup, Policies};
use crate::types::units::format_size;
use definitions::{
    CLEANUP_POLICY, COMPRESSION_TYPE, DEFINITIONS, DELETE_RETENTION_MS, INTERNAL_SEGMENT_BYTES,
    MAX_COMPACTION_LAG_MS, MAX_MESSAGE_BYTES, MIN_COMPACTION_LAG_MS, REMOTE_STORAGE_ENABLE,
    RETENTION_BYTES, RETENTION_MS, TIMESTAMP_AFTER_MAX_MS, TIMESTAMP_BEFORE_MAX_MS, TIMESTAMP_TYPE,
    items,
};
use definitions::{MIN_INSYNC_REPLICAS, UNCLEAN_ELECTIONS};

/// The compaction threshold of a topic that has `cleanup.policy=compact` and no threshold. Each
/// compaction rewrites everything that it keeps, so it waits for a large amount of new data.
pub const DEFAULT_THRESHOLD_BYTES: u64 = 64 << 20;

/// What a topic asks of the batches that Kafka's producers send to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BatchSettings {
    /// The size limit for a whole batch, both as sent and as stored. The broker's limit applies
    /// too.
    pub max_bytes: Option<usize>,
    /// The codec to store batches in. Batches with another codec are recompressed.
    pub codec: Option<Codec>,
    /// The broker's time replaces the records' timestamps, which are then not checked.
    pub uses_log_append_time: bool,
    /// How far a record's timestamp may be behind the broker's clock, and ahead of it.
    pub before_max_ms: u64,
    pub after_max_ms: u64,
}

/// The settings that a topic has been given. Cloning is cheap, and a topic without any takes no
/// memory.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(from = "Stored", into = "Stored")]
pub struct TopicConfig(Option<Arc<Parsed>>);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
struct Stored {
    given: BTreeMap<String, String>,
    /// A Kafka client has removed `cleanup.policy=compact`, so retention deletes what compaction
    /// had kept.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    was_compacted: bool,
}

/// The values that the broker acts on are parsed once, since every send and fetch looks at them.
#[derive(Debug)]
struct Parsed {
    stored: Stored,
    /// Whether the given cleanup policy has `compact`, and whether it has `delete`.
    policy: Option<(bool, bool)>,
    batches: BatchSettings,
    cleanup: Cleanup,
}

static DEFAULTS: LazyLock<Parsed> = LazyLock::new(|| Parsed::of(Stored::default()));

impl Parsed {
    fn of(stored: Stored) -> Self {
        let text = |name: &str| {
            let default = || Definition::named(name).map_or("", |definition| definition.default);
            stored.given.get(name).map_or_else(|| default(), String::as_str)
        };
        let number = |name: &str| text(name).parse::<u64>().ok();
        let batches = BatchSettings {
            max_bytes: number(MAX_MESSAGE_BYTES).map(|bytes| bytes as usize),
            codec: match text(COMPRESSION_TYPE) {
                "uncompressed" => Some(Codec::None),
                "gzip" => Some(Codec::Gzip),
                "snappy" => Some(Codec::Snappy),
                "lz4" => Some(Codec::Lz4),
                "zstd" => Some(Codec::Zstd),
                _ => None,
            },
            uses_log_append_time: text(TIMESTAMP_TYPE) == "LogAppendTime",
            before_max_ms: number(TIMESTAMP_BEFORE_MAX_MS).unwrap_or(u64::MAX),
            after_max_ms: number(TIMESTAMP_AFTER_MAX_MS).unwrap_or(u64::MAX),
        };
        let cleanup = Cleanup {
            tombstone_ms: number(DELETE_RETENTION_MS).unwrap_or(u64::MAX),
            min_lag_ms: number(MIN_COMPACTION_LAG_MS).unwrap_or(0),
            max_lag_ms: number(MAX_COMPACTION_LAG_MS).filter(|lag_ms| *lag_ms < i64::MAX as u64),
            ..Cleanup::default()
        };
        let policy = stored.given.get(CLEANUP_POLICY).map(|list| {
            let has = |word| items(list).any(|item| item == word);
            (has("compact"), has("delete"))
        });
        Self { stored, policy, batches, cleanup }
    }
}

impl From<Stored> for TopicConfig {
    fn from(stored: Stored) -> Self {
        Self((stored != Stored::default()).then(|| Arc::new(Parsed::of(stored))))
    }
}

impl From<TopicConfig> for Stored {
    fn from(config: TopicConfig) -> Self {
        config.parsed().stored.clone()
    }
}

#[derive(Clone, Debug)]
pub enum Operation {
    Set(String),
    Delete,
    /// Adds items to a list setting, starting from the topic's own value or else the default.
    Append(String),
    Subtract(String),
}

#[derive(Clone, Debug)]
pub struct Edit {
    definition: &'static Definition,
    operation: Operation,
}

impl Edit {
    /// Refuses an unknown name, and a value that the setting does not take.
    pub fn new(name: &str, operation: Operation) -> Result<Self, Refusal> {
        let definition = Definition::named(name).ok_or_else(|| {
            Refusal::bad_setting(format!("a topic has no setting {}", quoted(name)))
        })?;
        let normal = |value: String| definition.normalize(&value).map_err(Refusal::bad_setting);
        let operation = match operation {
            Operation::Append(_) | Operation::Subtract(_) if !definition.is_list() => {
                let message = format!("{name} is not a list, so it can only be set or deleted");
                return Err(Refusal::bad_setting(message));
            }
            Operation::Set(value) => Operation::Set(normal(value)?),
            Operation::Append(list) => Operation::Append(normal(list)?),
            Operation::Subtract(_) | Operation::Delete => operation,
        };
        Ok(Self { definition, operation })
    }

    /// The given edits, and a deletion of every setting that they leave out.
    pub fn replacing_all(mut given: Vec<Self>) -> Vec<Self> {
        for definition in &DEFINITIONS {
            if given.iter().all(|edit| edit.definition.name != definition.name) {
                given.push(Self { definition, operation: Operation::Delete });
            }
        }
        given
    }

    /// Refuses a size limit that is larger than the broker's, since the broker could not keep to
    /// it.
    pub fn check_size(&self, max_message_bytes: usize) -> Result<(), Refusal> {
        // Kafka's default is a round number plus room for a batch's offset and length.
        const FRAMING_BYTES: usize = 12;
        match &self.operation {
            Operation::Set(value)
                if self.definition.name == MAX_MESSAGE_BYTES
                    && value
                        .parse()
                        .is_ok_and(|bytes: usize| bytes > max_message_bytes + FRAMING_BYTES) =>
            {
                Err(Refusal::bad_setting(format!(
                    "{MAX_MESSAGE_BYTES} cannot be over the broker's limit of {}; lower it, or raise max_message_size",
                    format_size(max_message_bytes as u64)
                )))
            }
            _ => Ok(()),
        }
    }
}

/// One setting of a topic, as reported to Kafka clients.
#[derive(Debug)]
pub struct Described {
    pub definition: &'static Definition,
    /// The value set on the topic, even if it equals the default.
    pub own: Option<String>,
    /// The value that applies if the topic sets none.
    pub default: String,
}

impl Described {
    pub fn value(&self) -> &str {
        self.own.as_ref().unwrap_or(&self.default)
    }
}

fn limit_text(limit: Option<u64>) -> String {
    limit.map_or("-1".into(), |limit| limit.min(i64::MAX as u64).to_string())
}

impl TopicConfig {
    fn parsed(&self) -> &Parsed {
        self.0.as_deref().unwrap_or_else(|| &DEFAULTS)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    /// The settings given to the topic, by name, except for retention.
    pub fn given(&self) -> &BTreeMap<String, String> {
        &self.parsed().stored.given
    }

    /// Refuses the settings that ask a replicated cluster for anything but its majority rule.
    pub fn check_quorum(&self, topology: Option<&Topology>) -> Result<(), Refusal> {
        let (Some(Topology { replicas, .. }), given) = (topology, self.given()) else {
            return Ok(());
        };
        let majority = replicas / 2 + 1;
        if given.get(MIN_INSYNC_REPLICAS).and_then(|text| text.parse().ok()) > Some(majority) {
            return Err(Refusal::bad_setting(format!(
                "a receipt needs {majority} of the {replicas} replicas, so {MIN_INSYNC_REPLICAS} cannot be more"
            )));
        }
        if given.get(UNCLEAN_ELECTIONS).is_some_and(|text| text == "true") {
            return Err(Refusal::bad_setting(format!(
                "only a replica with every acknowledged message can lead, so {UNCLEAN_ELECTIONS} cannot be true"
            )));
        }
        Ok(())
    }

    pub fn batch_settings(&self) -> BatchSettings {
        self.parsed().batches
    }

    /// Whether Kafka's clients see the topic compacted. A topic that has no cleanup policy is
    /// compacted if its `own` policies have a compaction threshold.
    pub fn compacts(&self, own: &Policies) -> bool {
        self.parsed().policy.map_or(own.has_compaction_threshold(), |(compacts, _)| compacts)
    }

    /// Whether the cleanup policy is the empty list, under which retention deletes nothing.
    pub fn keeps_everything(&self) -> bool {
        self.parsed().policy == Some((false, false))
    }

    /// The topic's cleanup rules. `applied` holds the effective policies, including inherited ones.
    pub fn cleanup(&self, own: &Policies, applied: &Policies) -> Cleanup {
        let Parsed { stored, policy, cleanup, .. } = self.parsed();
        let has_stopped = stored.was_compacted && !applied.has_compaction_threshold();
        Cleanup {
            compacts: self.compacts(own),
            deletes_compacted: policy.map_or(has_stopped, |(_, deletes)| deletes),
            ..*cleanup
        }
    }

    /// Makes all the edits, or none if the outcome is refused. `own` are the topic's own policies.
    pub fn edit(&mut self, own: &mut Policies, edits: &[Edit]) -> Result<(), Refusal> {
        let (mut stored, mut policies) = (self.parsed().stored.clone(), *own);
        for Edit { definition, operation } in edits {
            let now = || self.own_value(definition, own).unwrap_or(definition.default.into());
            let value = match operation {
                Operation::Delete => None,
                Operation::Set(value) => Some(value.clone()),
                Operation::Append(more) => {
                    let longer = definition.normalize(&format!("{},{more}", now()));
                    Some(longer.map_err(Refusal::bad_setting)?)
                }
                Operation::Subtract(fewer) => {
                    let now = now();
                    let fewer = std::collections::HashSet::<_>::from_iter(items(fewer));
                    Some(Vec::from_iter(items(&now).filter(|item| !fewer.contains(item))).join(","))
                }
            };
            // A negative number is no limit.
            let limit = || value.as_ref().map(|value| value.parse().ok());
            match (definition.name, &value) {
                (RETENTION_MS, _) => policies.retention.time_ms = limit(),
                (RETENTION_BYTES, _) => policies.retention.size_bytes = limit(),
                (CLEANUP_POLICY, None) if stored.given.remove(CLEANUP_POLICY).is_some() => {
                    stored.was_compacted = true;
                }
                // Here `compact` was implied by the topic's own threshold, so remove the threshold.
                // Messages that compaction has kept are not deleted.
                (CLEANUP_POLICY, None) => {
                    policies.compaction_threshold_bytes.take_if(|bytes| *bytes > 0);
                }
                (name, None) => _ = stored.given.remove(name),
                (name, Some(value)) => _ = stored.given.insert(name.into(), value.clone()),
            }
        }
        let edited = Self::from(stored);
        edited.check()?;
        *self = edited;
        *own = policies;
        Ok(())
    }

    fn check(&self) -> Result<(), Refusal> {
        let Cleanup { min_lag_ms, max_lag_ms, .. } = self.parsed().cleanup;
        if let Some(max_lag_ms) = max_lag_ms.filter(|max_lag_ms| *max_lag_ms < min_lag_ms) {
            return Err(Refusal::bad_setting(format!(
                "{MIN_COMPACTION_LAG_MS} ({min_lag_ms}) cannot be over {MAX_COMPACTION_LAG_MS} ({max_lag_ms})"
            )));
        }
        if self.given().get(REMOTE_STORAGE_ENABLE).is_some_and(|value| value == "true") {
            return Err(Refusal::bad_setting(format!(
                "{REMOTE_STORAGE_ENABLE} cannot be true; tiering is set up for the whole broker"
            )));
        }
        Ok(())
    }

    fn own_value(&self, definition: &Definition, own: &Policies) -> Option<String> {
        match definition.name {
            RETENTION_MS => own.retention.time_ms.map(limit_text),
            RETENTION_BYTES => own.retention.size_bytes.map(limit_text),
            CLEANUP_POLICY if self.parsed().policy.is_none() => {
                let policy = if own.has_compaction_threshold() { "compact" } else { "delete" };
                own.compaction_threshold_bytes.map(|_| policy.into())
            }
            name => self.given().get(name).cloned(),
        }
    }

    /// Every setting, by name. `inherited` are the policies of the topic's namespace and of the
    /// broker.
    pub fn describe(
        &self,
        own: &Policies,
        inherited: &Policies,
        max_message_bytes: usize,
    ) -> Vec<Described> {
        let retention = own.retention.inheritable(inherited.retention).limits();
        let described = DEFINITIONS.iter().map(|definition| Described {
            definition,
            own: self.own_value(definition, own),
            default: match definition.name {
                RETENTION_MS => limit_text(retention.time_ms),
                RETENTION_BYTES => limit_text(retention.size_bytes),
                MAX_MESSAGE_BYTES => max_message_bytes.to_string(),
                _ => definition.default.into(),
            },
        });
        described
            .filter(|one| one.own.is_some() || one.definition.name != INTERNAL_SEGMENT_BYTES)
            .collect()
    }
}
