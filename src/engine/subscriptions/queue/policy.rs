//! A subscription's settings: its filter, dead-letter topic and queue policy.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::auth::Author;
use crate::filter::Filter;
use crate::format::dead_letter::Reason;
use crate::routing::Destination;
use crate::types::name::check_label;
use crate::types::{NamespaceName, Offset, Refusal, TopicName};

/// A hundred years, so that no sum of times overflows.
const MAX_MS: u64 = 100 * 366 * 24 * 3600 * 1000;
const BAD_TIME: &str =
    "a back-off, an ack deadline and an expiry must be from 1 ms to 100 years, or off";
const BAD_COUNT: &str = "a delivery limit and a maximum length must be at least 1, or off";
const MAX_EARLIER_EXPIRIES: usize = 64;
/// How many times a back-off doubles if no maximum back-off is set.
const DOUBLINGS: u32 = 6;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DeadLetterTopic {
    pub to: Destination,
    /// The topic's partition count when it was configured. The count is fixed because a resent dead
    /// letter must reach the same partition as before.
    pub partitions: u32,
}

/// An exchange to which dead letters are published again. If it does not exist, they are dropped.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DeadLetterExchange {
    pub name: String,
    /// `None` for the default exchange, which routes to the topics of `namespace` by their names as queues.
    pub router: Option<TopicName>,
    pub namespace: NamespaceName,
    pub routing_key: Option<String>,
    /// The name that the letters give for the queue that they come from.
    pub queue: String,
    pub author: Author,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Overflow {
    #[default]
    DropOldest,
    Refuse,
}

/// A subscription's redelivery, length and expiry rules. The admin API uses the same field names.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct QueuePolicy {
    pub delivery_limit: Option<u32>,
    pub backoff_ms: Option<u64>,
    pub max_backoff_ms: Option<u64>,
    pub ack_deadline_ms: Option<u64>,
    pub max_length: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_length_bytes: Option<u64>,
    pub overflow: Option<Overflow>,
    pub expire_after_ms: Option<u64>,
    pub expiry_property: Option<String>,
    /// Whether a message expires by the time to live that its own protocol has given it.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub message_expiry: bool,
    /// A shared subscription delivers the highest priority first. A priority above this one counts as this one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_priority: Option<u8>,
    /// Whether a shared subscription serves only the consumer that has been attached for longest.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub single_active_consumer: bool,
}

/// Stored, and sent to other brokers, as JSON. A field that is renamed must keep its key.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Settings {
    pub filter: Option<Filter>,
    /// Whether the subscription will adopt its first consumer's filter, because no consumer has
    /// joined and no filter has been configured.
    pub awaits_filter: bool,
    /// The dead-letter topic that the user has named.
    pub dead_letters: Option<DeadLetterTopic>,
    /// Applies unless `dead_letters` names a topic.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub dead_letter_exchange: Option<Box<DeadLetterExchange>>,
    /// The user has asked for no dead-letter topic, not even the default one.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub drops_dead_letters: bool,
    pub policy: QueuePolicy,
    /// The earlier values of the policy's `expire_after_ms`, in order, each with the offset below which it still applies.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub earlier_expiries: Vec<(Offset, Option<u64>)>,
}

impl Settings {
    /// Where messages have expiry times of their own, each also keeps the time to live under which it was stored.
    pub fn keep_expiries(&mut self, old: &Self, backlog: Range<Offset>) {
        let mut earlier = old.earlier_expiries.clone();
        if old.policy.expire_after_ms != self.policy.expire_after_ms
            && earlier.last().is_none_or(|(end, _)| *end < backlog.end)
        {
            earlier.push((backlog.end, old.policy.expire_after_ms));
        }
        earlier.retain(|(end, _)| *end > backlog.start && self.policy.message_expiry);
        self.earlier_expiries =
            earlier.split_off(earlier.len().saturating_sub(MAX_EARLIER_EXPIRIES));
    }

    pub fn expire_after_ms(&self, offset: Offset) -> Option<u64> {
        let earlier = self.earlier_expiries.iter().find(|(end, _)| offset < *end);
        earlier.map_or(self.policy.expire_after_ms, |(_, span_ms)| {
            span_ms.map(|span_ms| span_ms.min(MAX_MS))
        })
    }

    /// Whether the settings have no filter, dead-letter setting or queue policy.
    pub fn are_plain(&self) -> bool {
        self.filter.is_none()
            && self.dead_letters.is_none()
            && self.dead_letter_exchange.is_none()
            && !self.drops_dead_letters
            && self.policy == QueuePolicy::default()
    }

    /// Whether a message that is removed for `reason` is dead-lettered rather than dropped.
    ///
    /// A user who sets an expiry or a maximum length accepts losing messages. A user who sets a
    /// delivery limit does not, so under a delivery limit the messages that consumers fail on are
    /// sent to the default dead-letter topic.
    pub fn keeps(&self, reason: Reason) -> bool {
        let has_default = self.policy.delivery_limit.is_some() && !self.drops_dead_letters;
        self.dead_letters.is_some()
            || self.dead_letter_exchange.is_some()
            || (has_default && reason.is_consumer_failure())
    }
}

impl QueuePolicy {
    /// Checks a policy that an operator has given. A zero is more likely to mean "off" than "drop every message".
    pub fn check(&self) -> Result<(), Refusal> {
        match (self.expire_after_ms, self.max_length, self.max_length_bytes) {
            (Some(0), ..) => Err(Refusal::bad_setting(BAD_TIME)),
            (_, Some(0), _) | (.., Some(0)) => Err(Refusal::bad_setting(BAD_COUNT)),
            _ => self.check_storable(),
        }
    }

    /// Checks that the engine can act on the policy. A shard refuses to open with any other, so whatever makes a policy
    /// must call this.
    pub fn check_storable(&self) -> Result<(), Refusal> {
        let expire_after_ms = self.expire_after_ms.filter(|time_ms| *time_ms > 0);
        let times = [self.backoff_ms, self.max_backoff_ms, self.ack_deadline_ms, expire_after_ms];
        let problem = if times.into_iter().flatten().any(|time_ms| !(1..=MAX_MS).contains(&time_ms))
        {
            BAD_TIME
        } else if self.delivery_limit == Some(0) {
            BAD_COUNT
        } else if self
            .max_backoff_ms
            .is_some_and(|most_ms| self.backoff_ms.is_none_or(|least_ms| least_ms > most_ms))
        {
            "a longest back-off needs a back-off that is no longer"
        } else if self.overflow.is_some() && self.max_length.or(self.max_length_bytes).is_none() {
            "what to do on overflow needs a maximum length"
        } else {
            return self
                .expiry_property
                .as_deref()
                .map_or(Ok(()), |name| check_label("property", name));
        };
        Err(Refusal::bad_setting(problem))
    }

    /// How long a message waits for redelivery after `failures` failed deliveries.
    pub fn backoff_after(&self, failures: u32) -> Option<u64> {
        let first_ms = self.backoff_ms?;
        let most_ms = self.max_backoff_ms.unwrap_or(first_ms.saturating_mul(1 << DOUBLINGS));
        Some(first_ms.saturating_mul(1 << failures.saturating_sub(1).min(48)).min(most_ms))
    }

    /// The maximum lengths in messages and in bytes, if the policy's overflow action is `overflow`.
    pub fn limits_for(&self, overflow: Overflow) -> (Option<u64>, Option<u64>) {
        if self.overflow.unwrap_or_default() == overflow {
            (self.max_length, self.max_length_bytes)
        } else {
            (None, None)
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn stored_settings_keep_their_keys() {
        let author =
            json!({ "role": "etl", "domains": ["example.org"], "hosts": ["etl.example.org"] });
        let stored = json!({
            "filter": "paid",
            "awaits_filter": true,
            "dead_letters": { "to": { "topic": "persistent://a/b/c", "author": author }, "partitions": 2 },
            "drops_dead_letters": true,
            "earlier_expiries": [[8, null], [9, 1]],
            "policy": {
                "deliveryLimit": 1, "backoffMs": 2, "maxBackoffMs": 3, "ackDeadlineMs": 4,
                "maxLength": 5, "maxLengthBytes": 7, "overflow": "drop-oldest", "expireAfterMs": 6, "expiryProperty": "ttl",
            },
        });
        let settings: Settings = serde_json::from_value(stored.clone()).unwrap();
        assert_eq!(serde_json::to_value(settings).unwrap(), stored);
    }
}
