//! The policies set on a namespace or a topic, how they are inherited, and the rules that result.

pub mod broker;
pub mod schema_strategy;

use serde::{Deserialize, Deserializer, Serialize};

use super::error::quoted;
use super::units::{parse_millis, parse_or_off};
use schema_strategy::Strategy;

/// The policies set at one level. `None` means inherit: a topic from its namespace, and a namespace
/// from the default.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Policies {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub deduplication: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub encryption_required: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub topic_creation: Option<TopicCreation>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub subscription_creation: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub schema_strategy: Option<Strategy>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub schema_required: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub schema_updates: Option<bool>,
    #[serde(default, skip_serializing_if = "RetentionPolicy::is_unset")]
    pub retention: RetentionPolicy,
    /// Zero disables the TTL.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub message_ttl_ms: Option<u64>,
    /// Zero disables automatic compaction.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub compaction_threshold_bytes: Option<u64>,
    /// How long a subscription may be unused before it is deleted. Zero disables that.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub subscription_expiry_ms: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub topic_expiry: Option<TopicExpiry>,
    /// Whether geo-replication carries the positions of all subscriptions and groups.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub replicates_positions: Option<bool>,
}

/// When a topic that has no clients and no messages is deleted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TopicExpiry {
    /// Zero disables the deletion.
    pub unused_ms: u64,
    /// Whether the topic is deleted even if it has subscriptions or groups.
    pub despite_subscriptions: bool,
}

/// Limits on the messages that a partition keeps after no durable subscription needs them. `None`
/// means no limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Retention {
    pub time_ms: Option<u64>,
    pub size_bytes: Option<u64>,
}

impl Retention {
    pub const DEFAULT_TIME_MS: u64 = 7 * 24 * 3600 * 1000;

    /// Sets both limits to zero if either is zero, which is Pulsar's form of "keep nothing".
    pub fn normal(self) -> Self {
        if self.keeps_nothing() { Self { time_ms: Some(0), size_bytes: Some(0) } } else { self }
    }

    /// Whether exactly one limit is zero. As in Pulsar, this is refused when both limits are given,
    /// because the user more likely means "no limit" than "delete everything".
    pub fn has_one_zero(self) -> bool {
        (self.time_ms == Some(0)) != (self.size_bytes == Some(0))
    }

    /// Validates a retention for which both limits were given.
    pub fn check(self) -> Result<(), String> {
        if !self.has_one_zero() {
            return Ok(());
        }
        Err("a retention of 0 keeps nothing, whatever the other limit; for no limit say unlimited"
            .into())
    }

    /// Builds a retention from two optional limits. An omitted limit means no limit.
    pub fn of(
        time_ms: Option<Option<u64>>,
        size_bytes: Option<Option<u64>>,
    ) -> Result<Self, String> {
        let given = Self { time_ms: time_ms.flatten(), size_bytes: size_bytes.flatten() };
        time_ms.and(size_bytes).map_or(Ok(()), |_| given.check()).map(|()| given.normal())
    }

    pub fn keeps_nothing(self) -> bool {
        self.time_ms == Some(0) || self.size_bytes == Some(0)
    }
}

/// The limits of retention that are set at one level. Each is set and inherited on its own: `None`
/// is not set here, and `Some(None)` is no limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "StoredRetention", into = "StoredRetention")]
pub struct RetentionPolicy {
    pub time_ms: Option<Option<u64>>,
    pub size_bytes: Option<Option<u64>>,
}

impl RetentionPolicy {
    /// Sets both limits, as Pulsar's API does. Pulsar's two zeros become a zero time with no size
    /// limit, so that raising the time is enough to keep messages again.
    pub fn whole(retention: Retention) -> Self {
        if retention.keeps_nothing() {
            return Self { time_ms: Some(Some(0)), size_bytes: Some(None) };
        }
        Self { time_ms: Some(retention.time_ms), size_bytes: Some(retention.size_bytes) }
    }

    pub fn is_unset(&self) -> bool {
        *self == Self::default()
    }

    /// A limit that is not set counts as no limit.
    pub fn limits(self) -> Retention {
        Retention { time_ms: self.time_ms.flatten(), size_bytes: self.size_bytes.flatten() }
    }

    /// The limits that this level may inherit from `wider`. A level that sets one limit to keep
    /// messages does not inherit a zero for the other limit, which would delete every message.
    pub fn inheritable(self, wider: Self) -> Self {
        let beside = |other: Option<Option<u64>>, limit: Option<Option<u64>>| {
            let keeps = other.is_some_and(|other| other != Some(0));
            limit.map(|limit| limit.filter(|amount| *amount > 0 || !keeps))
        };
        Self {
            time_ms: beside(self.size_bytes, wider.time_ms),
            size_bytes: beside(self.time_ms, wider.size_bytes),
        }
    }

    fn over(self, wider: Self) -> Self {
        let wider = self.inheritable(wider);
        Self {
            time_ms: self.time_ms.or(wider.time_ms),
            size_bytes: self.size_bytes.or(wider.size_bytes),
        }
    }
}

#[derive(Serialize, Deserialize)]
struct StoredRetention {
    #[serde(default, deserialize_with = "present", skip_serializing_if = "Option::is_none")]
    time_ms: Option<Option<u64>>,
    #[serde(default, deserialize_with = "present", skip_serializing_if = "Option::is_none")]
    size_bytes: Option<Option<u64>>,
    /// Format 1 lacks this field, since it set both limits at once.
    #[serde(default)]
    separate: bool,
}

/// Tells a field that is null from one that is absent.
fn present<'de, D: Deserializer<'de>>(input: D) -> Result<Option<Option<u64>>, D::Error> {
    Option::deserialize(input).map(Some)
}

impl From<StoredRetention> for RetentionPolicy {
    fn from(StoredRetention { time_ms, size_bytes, separate }: StoredRetention) -> Self {
        let stored = Self { time_ms, size_bytes };
        if separate { stored } else { Self::whole(stored.limits()) }
    }
}

impl From<RetentionPolicy> for StoredRetention {
    fn from(RetentionPolicy { time_ms, size_bytes }: RetentionPolicy) -> Self {
        Self { time_ms, size_bytes, separate: true }
    }
}

/// What a topic's Kafka settings ask of compaction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cleanup {
    /// Whether Kafka clients read the compacted track in place of the full log.
    pub compacts: bool,
    /// Whether retention also deletes the latest message of a key.
    pub deletes_compacted: bool,
    /// How long a tombstone stays for Kafka's clients, from the first compaction that meets it.
    pub tombstone_ms: u64,
    /// A message is not compacted before it has this age.
    pub min_lag_ms: u64,
    /// A message of this age that has not been compacted starts a compaction.
    pub max_lag_ms: Option<u64>,
}

impl Default for Cleanup {
    fn default() -> Self {
        Self {
            compacts: false,
            deletes_compacted: false,
            tombstone_ms: 24 * 3600 * 1000,
            min_lag_ms: 0,
            max_lag_ms: None,
        }
    }
}

pub fn parse_ttl(text: &str) -> Result<u64, String> {
    // Pulsar's API has it in seconds, as a 32-bit number.
    match parse_or_off(text, parse_millis)? {
        ttl_ms if ttl_ms <= i32::MAX as u64 * 1000 => Ok(ttl_ms),
        _ => Err(format!("{} is over 68 years; for no limit say off", quoted(text))),
    }
}

/// What the first use of a topic's name creates.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TopicCreation {
    pub allowed: bool,
    /// `None` for a topic without partitions.
    pub partitions: Option<u32>,
}

impl Policies {
    pub fn has_compaction_threshold(&self) -> bool {
        self.compaction_threshold_bytes > Some(0)
    }

    /// Returns these policies, with each unset policy inherited from `wider`.
    pub fn over(self, wider: Self) -> Self {
        Self {
            deduplication: self.deduplication.or(wider.deduplication),
            encryption_required: self.encryption_required.or(wider.encryption_required),
            topic_creation: self.topic_creation.or(wider.topic_creation),
            subscription_creation: self.subscription_creation.or(wider.subscription_creation),
            schema_strategy: self.schema_strategy.or(wider.schema_strategy),
            schema_required: self.schema_required.or(wider.schema_required),
            schema_updates: self.schema_updates.or(wider.schema_updates),
            retention: self.retention.over(wider.retention),
            message_ttl_ms: self.message_ttl_ms.or(wider.message_ttl_ms),
            compaction_threshold_bytes: self
                .compaction_threshold_bytes
                .or(wider.compaction_threshold_bytes),
            subscription_expiry_ms: self.subscription_expiry_ms.or(wider.subscription_expiry_ms),
            topic_expiry: self.topic_expiry.or(wider.topic_expiry),
            replicates_positions: self.replicates_positions.or(wider.replicates_positions),
        }
    }

    /// Every policy at its default.
    pub fn defaults() -> Self {
        Self {
            deduplication: Some(false),
            encryption_required: Some(false),
            topic_creation: Some(TopicCreation { allowed: true, partitions: None }),
            subscription_creation: Some(true),
            schema_strategy: Some(Strategy::default()),
            schema_required: Some(false),
            schema_updates: Some(true),
            retention: RetentionPolicy::whole(Retention {
                time_ms: Some(Retention::DEFAULT_TIME_MS),
                size_bytes: None,
            }),
            message_ttl_ms: Some(0),
            compaction_threshold_bytes: Some(0),
            subscription_expiry_ms: Some(0),
            topic_expiry: Some(TopicExpiry::default()),
            replicates_positions: Some(false),
        }
    }
}

/// What a shard enforces on one partition. By default it deletes nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Rules {
    /// Whether to deduplicate named producers. Other producers are always deduplicated.
    pub deduplicates: bool,
    pub requires_encryption: bool,
    pub requires_schema: bool,
    /// Whether the partition belongs to a router, and so stores no messages.
    pub routes: bool,
    /// Identifies the set of clusters that the partition is geo-replicated to. Zero means none.
    pub replicas: u32,
    /// Subscribing does not create a subscription.
    pub requires_subscription: bool,
    pub retention: Retention,
    pub message_ttl_ms: Option<u64>,
    /// Whether the TTL is set on the topic itself, in which case the TTL also applies to dead
    /// letters.
    pub has_own_ttl: bool,
    pub compaction_threshold_bytes: Option<u64>,
    pub cleanup: Cleanup,
    /// Kafka's clients are shown the time at which a message was appended.
    pub uses_log_append_time: bool,
}
