//! Policies: what a namespace or a topic has been told, and what follows from that.

use serde::{Deserialize, Serialize};

use super::error::quoted;
use super::schema::Strategy;
use super::units::{parse_millis, parse_or_off};

/// `None` is not set here, so a topic follows its namespace and a namespace the default.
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
    #[serde(skip_serializing_if = "Option::is_none")]
    pub retention: Option<Retention>,
    /// Zero turns it off.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub message_ttl_ms: Option<u64>,
    /// Zero turns it off.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub compaction_threshold_bytes: Option<u64>,
}

/// How much a partition keeps of what no durable subscription needs. `None` is no limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Retention {
    pub time_ms: Option<u64>,
    pub size_bytes: Option<u64>,
}

impl Retention {
    pub const DEFAULT_TIME_MS: u64 = 7 * 24 * 3600 * 1000;

    /// With both limits zero if either is, which is how Pulsar says it.
    pub fn normal(self) -> Self {
        if self.keeps_nothing() { Self { time_ms: Some(0), size_bytes: Some(0) } } else { self }
    }

    /// Refused when both limits are given, as in Pulsar: it is likelier to mean "no limit" than "delete everything".
    pub fn has_one_zero(self) -> bool {
        (self.time_ms == Some(0)) != (self.size_bytes == Some(0))
    }

    /// For when both limits are given.
    pub fn check(self) -> Result<(), String> {
        if !self.has_one_zero() {
            return Ok(());
        }
        Err("a retention of 0 keeps nothing, whatever the other limit; for no limit say unlimited"
            .into())
    }

    /// Of two limits, each of which may be left out. One that is, is no limit.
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
    /// Of a topic's own policies, this is what Kafka calls `cleanup.policy=compact`.
    pub fn compacts(&self) -> bool {
        self.compaction_threshold_bytes > Some(0)
    }

    /// These, with the gaps filled from `wider`.
    pub fn over(self, wider: Self) -> Self {
        Self {
            deduplication: self.deduplication.or(wider.deduplication),
            encryption_required: self.encryption_required.or(wider.encryption_required),
            topic_creation: self.topic_creation.or(wider.topic_creation),
            subscription_creation: self.subscription_creation.or(wider.subscription_creation),
            schema_strategy: self.schema_strategy.or(wider.schema_strategy),
            schema_required: self.schema_required.or(wider.schema_required),
            schema_updates: self.schema_updates.or(wider.schema_updates),
            retention: self.retention.or(wider.retention),
            message_ttl_ms: self.message_ttl_ms.or(wider.message_ttl_ms),
            compaction_threshold_bytes: self
                .compaction_threshold_bytes
                .or(wider.compaction_threshold_bytes),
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
            retention: Some(Retention {
                time_ms: Some(Retention::DEFAULT_TIME_MS),
                size_bytes: None,
            }),
            message_ttl_ms: Some(0),
            compaction_threshold_bytes: Some(0),
        }
    }
}

/// What a shard enforces on one partition. By default it deletes nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Rules {
    /// For producers that go by a name. The others are always deduplicated.
    pub deduplicates: bool,
    pub requires_encryption: bool,
    pub requires_schema: bool,
    /// It is a router's, and stores nothing itself.
    pub routes: bool,
    /// Stands for the clusters that it is copied to, and is zero for none.
    pub replicas: u32,
    /// Subscribing does not create a subscription.
    pub requires_subscription: bool,
    pub retention: Retention,
    pub message_ttl_ms: Option<u64>,
    pub compaction_threshold_bytes: Option<u64>,
}
