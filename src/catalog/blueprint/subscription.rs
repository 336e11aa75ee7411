//! A subscription's section: its filter and its queue policy. Its position is not part of the setup.

use super::short;
use crate::engine::queue::policy::{Overflow, QueuePolicy, Settings};
use crate::engine::replication::check_not_replication;
use crate::filter::Filter;
use crate::types::document::{literal, string};
use crate::types::error::quoted;
use crate::types::name::check_label;
use crate::types::units::{exact_millis, exact_size, parse_millis, parse_size, parse_switch};
use crate::types::{Refusal, TopicName};

/// The dead-letter topic that means "drop the messages".
const NO_TOPIC: &str = "none";

#[derive(Clone, Debug, Default, PartialEq)]
pub struct SubscriptionSetup {
    pub filter: Option<Filter>,
    pub policy: QueuePolicy,
    pub dead_letters: Option<TopicName>,
    pub drops_dead_letters: bool,
}

fn number<T: std::str::FromStr>(text: &str) -> Result<Option<T>, String> {
    text.trim()
        .parse()
        .map(Some)
        .map_err(|_| format!("{} is not a whole number within the limit", quoted(text)))
}

impl SubscriptionSetup {
    pub(super) const KEYS: &str = "filter dead-letter-topic delivery-limit backoff max-backoff ack-deadline max-length \
        max-length-bytes overflow expire-after expiry-property message-expiry max-priority single-active-consumer";

    pub fn of(settings: Settings) -> Self {
        let Settings { filter, policy, dead_letters, drops_dead_letters, .. } = settings;
        Self {
            filter,
            policy,
            dead_letters: dead_letters.map(|topic| topic.to.topic),
            drops_dead_letters,
        }
    }

    pub(super) fn check_name(topic: &TopicName, name: &str) -> Result<(), Refusal> {
        if !topic.is_persistent() {
            return Err(Refusal::not_allowed(format!(
                "subscriptions of {topic} last only while they have consumers"
            )));
        }
        check_label("subscription", name).and_then(|()| check_not_replication(name))
    }

    pub(super) fn check(&self) -> Result<(), String> {
        self.policy.check().map_err(|refusal| refusal.message)
    }

    pub(super) fn dead_letter_topic(&self, own: &TopicName) -> Result<Option<TopicName>, Refusal> {
        match &self.dead_letters {
            Some(name) if name.whole() == *own || !name.is_persistent() => {
                Err(Refusal::bad_setting(
                    "the dead-letter topic must be another topic, and a persistent one",
                ))
            }
            other => Ok(other.clone()),
        }
    }

    pub(super) fn set(&mut self, topic: &TopicName, key: &str, text: &str) -> Result<(), String> {
        let (policy, span) = (&mut self.policy, || parse_millis(text).map(Some));
        match key {
            "filter" => {
                self.filter = Filter::parse(text).map_err(|refusal| refusal.message)?.effective()
            }
            "dead-letter-topic" if text.trim() == NO_TOPIC => self.drops_dead_letters = true,
            "dead-letter-topic" => {
                self.dead_letters =
                    Some(topic.neighbour(text.trim()).map_err(|refusal| refusal.message)?)
            }
            "delivery-limit" => policy.delivery_limit = number(text)?,
            "backoff" => policy.backoff_ms = span()?,
            "max-backoff" => policy.max_backoff_ms = span()?,
            "ack-deadline" => policy.ack_deadline_ms = span()?,
            "max-length" => policy.max_length = number(text)?,
            "max-length-bytes" => policy.max_length_bytes = Some(parse_size(text)?),
            "overflow" => {
                let word = text.trim().to_lowercase().replace('_', "-");
                policy.overflow = serde_json::from_value(word.into())
                    .map_err(|_| "this must be drop-oldest or refuse")?
            }
            "expire-after" => policy.expire_after_ms = span()?,
            "expiry-property" => policy.expiry_property = Some(text.into()),
            "message-expiry" => policy.message_expiry = parse_switch(text)?,
            "max-priority" => policy.max_priority = number(text)?,
            "single-active-consumer" => policy.single_active_consumer = parse_switch(text)?,
            _ => unreachable!("{key} is not one of a subscription's keys"),
        }
        Ok(())
    }

    /// How replacing `old` would drop messages that are now kept.
    pub fn losses_after(&self, old: &Self) -> Vec<&'static str> {
        let (new, was) = (&self.policy, &old.policy);
        let is_lower = |new: Option<u64>, was: Option<u64>| {
            new.is_some_and(|new| was.is_none_or(|was| new < was))
        };
        let evicts = |policy: &QueuePolicy| policy.overflow != Some(Overflow::Refuse);
        let is_shorter =
            [(new.max_length, was.max_length), (new.max_length_bytes, was.max_length_bytes)]
                .into_iter()
                .any(|(limit, before)| is_lower(limit, before.filter(|_| evicts(was))));
        let expires_sooner = is_lower(new.expire_after_ms, was.expire_after_ms)
            || (new.expiry_property.is_some() && new.expiry_property != was.expiry_property)
            || (new.message_expiry && !was.message_expiry);
        let fails_sooner =
            is_lower(new.delivery_limit.map(u64::from), was.delivery_limit.map(u64::from));
        let drops = self.dead_letters.is_none();
        let losses = [
            (
                self.filter.is_some() && self.filter != old.filter,
                "the messages that the filter does not match are acked unread",
            ),
            (
                (drops && old.dead_letters.is_some())
                    || (self.drops_dead_letters && (fails_sooner || !old.drops_dead_letters)),
                "messages that would have become dead letters may be dropped",
            ),
            (
                drops && evicts(new) && is_shorter,
                "the oldest messages over the maximum length are dropped",
            ),
            (drops && expires_sooner, "messages that have waited too long are dropped"),
        ];
        losses.into_iter().filter(|(applies, _)| *applies).map(|(_, loss)| loss).collect()
    }

    pub(super) fn lines(&self) -> Vec<String> {
        let QueuePolicy {
            delivery_limit,
            backoff_ms,
            max_backoff_ms,
            ack_deadline_ms,
            max_length,
            max_length_bytes,
            overflow,
            expire_after_ms,
            expiry_property,
            message_expiry,
            max_priority,
            single_active_consumer,
        } = &self.policy;
        let span = |span_ms: &Option<u64>| span_ms.map(|span_ms| literal(&exact_millis(span_ms)));
        let switch = |is_on: &bool| is_on.then(|| "true".into());
        let dead_letters = self
            .dead_letters
            .as_ref()
            .map(short)
            .or(self.drops_dead_letters.then(|| NO_TOPIC.into()));
        let values = [
            self.filter.as_ref().map(|filter| string(filter.text())),
            dead_letters.as_deref().map(string),
            delivery_limit.map(|count| count.to_string()),
            span(backoff_ms),
            span(max_backoff_ms),
            span(ack_deadline_ms),
            max_length.map(|count| count.to_string()),
            max_length_bytes.map(|size_bytes| literal(&exact_size(size_bytes))),
            overflow.map(|overflow| serde_json::json!(overflow).to_string()),
            span(expire_after_ms),
            expiry_property.as_deref().map(string),
            switch(message_expiry),
            max_priority.map(|priority| priority.to_string()),
            switch(single_active_consumer),
        ];
        Self::KEYS
            .split_whitespace()
            .zip(values)
            .filter_map(|(key, value)| Some(format!("{key} = {}", value?)))
            .collect()
    }
}
