//! The flags that set a subscription's queue policy, and the display of that policy.

use clap::{Args, ValueEnum};
use serde_json::{Value, json};

use super::facts;
use crate::cli::Failure;
use crate::cli::filter::FilterFlags;
use crate::types::TopicName;
use crate::types::units::{exact_size, format_millis, parse_count, parse_millis, parse_size};

/// Parses a value into JSON, with null for `off`.
fn or_off<T: serde::Serialize>(
    text: &str,
    parse: impl Fn(&str) -> Result<T, String>,
) -> Result<Value, String> {
    if text.trim().eq_ignore_ascii_case("off") {
        return Ok(Value::Null);
    }
    parse(text).map(|value| json!(value)).map_err(|problem| format!("{problem}, or off"))
}

fn duration(text: &str) -> Result<Value, String> {
    or_off(text, parse_millis)
}

fn count(text: &str) -> Result<Value, String> {
    or_off(text, |text| {
        let count = parse_count(text).ok().filter(|count| *count > 0);
        count.ok_or_else(|| "write a whole number from 1".into())
    })
}

fn dead_letter_topic(text: &str) -> Result<Value, String> {
    if text.trim().eq_ignore_ascii_case("none") {
        return Ok("none".into());
    }
    or_off(text, |text| {
        text.parse::<TopicName>().map(|_| text.to_owned()).map_err(|why| why.message)
    })
}

#[derive(Clone, Copy, ValueEnum, serde::Serialize)]
#[serde(rename_all = "kebab-case")]
enum Overflow {
    #[value(alias = "drop_oldest")]
    DropOldest,
    Refuse,
}

#[derive(Args)]
#[command(next_help_heading = "Filter and queue policy (`off` unsets one, and '*' a filter)")]
pub struct QueueFlags {
    #[command(flatten)]
    filter: FilterFlags,
    /// The topic for messages that are rejected, expired, pushed out of a full queue or over the delivery limit, or `none` to drop them.
    /// A short name is in the topic's namespace [default:
    /// under a delivery limit TOPIC-SUBSCRIPTION-DLQ, for messages that are rejected or over the limit]
    #[arg(long, value_name = "TOPIC", value_parser = dead_letter_topic)]
    dead_letter_topic: Option<Value>,
    /// Stop redelivering a message once this many of its deliveries have failed
    #[arg(long, value_name = "N", value_parser = count)]
    delivery_limit: Option<Value>,
    /// Wait this long after a message's first failure, and twice as long after each further failure
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    backoff: Option<Value>,
    /// The longest wait before a redelivery [default: 64 times the first wait]
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    max_backoff: Option<Value>,
    /// Take a message back from a consumer that has not acked it within this time
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    ack_deadline: Option<Value>,
    /// How many messages may wait in each partition
    #[arg(long, value_name = "N", value_parser = count)]
    max_length: Option<Value>,
    /// How large the payloads that wait in each partition may be together, like 100M
    #[arg(long, value_name = "SIZE", value_parser = |text: &str| or_off(text, parse_size))]
    max_length_bytes: Option<Value>,
    /// What happens when a partition's queue is full [default: drop-oldest]
    #[arg(long, value_name = "ACTION")]
    overflow: Option<Overflow>,
    /// Expire each message that has waited this long
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    expire_after: Option<Value>,
    /// The property in which a message may give its own time to live, in milliseconds or like 30s
    #[arg(long, value_name = "NAME", value_parser = |text: &str| or_off(text, |text| Ok(text.to_owned())))]
    expiry_property: Option<Value>,
}

impl QueueFlags {
    /// The flags that were given, in the API's form.
    pub(super) fn changes(self) -> Result<serde_json::Map<String, Value>, Failure> {
        let all = [
            ("filter", self.filter.text()?.map(Value::from)),
            ("deadLetterTopic", self.dead_letter_topic),
            ("deliveryLimit", self.delivery_limit),
            ("backoffMs", self.backoff),
            ("maxBackoffMs", self.max_backoff),
            ("ackDeadlineMs", self.ack_deadline),
            ("maxLength", self.max_length),
            ("maxLengthBytes", self.max_length_bytes),
            ("overflow", self.overflow.map(|action| json!(action))),
            ("expireAfterMs", self.expire_after),
            ("expiryProperty", self.expiry_property),
        ];
        Ok(all.into_iter().filter_map(|(name, value)| Some((name.into(), value?))).collect())
    }
}

pub(super) fn note_if_dropping(policy: &Value) {
    let drops_oldest = ["maxLength", "maxLengthBytes"].iter().any(|name| !policy[name].is_null())
        && policy["overflow"] != "refuse";
    let expires = ["expireAfterMs", "expiryProperty"].iter().any(|name| !policy[name].is_null());
    if (drops_oldest || expires)
        && policy["deadLetterTopic"].is_null()
        && policy["deadLetterExchange"].is_null()
    {
        crate::cli::output::note(
            "note: messages that expire or overflow are dropped; --dead-letter-topic would keep them",
        );
    }
}

/// Describes a subscription's queue policy and its counters, if it has a policy.
pub(super) fn describe(stats: &Value) -> Option<String> {
    let policy = stats.get("policy")?;
    let shown = |(label, field): (&'static str, &str), from: &Value| {
        let text = match from.get(field).filter(|value| **value != 0)? {
            Value::String(text) => crate::cli::output::printable(text),
            millis if field.ends_with("Ms") => format_millis(millis.as_u64()?),
            size if field.ends_with("Bytes") => exact_size(size.as_u64()?),
            number => number.to_string(),
        };
        Some((label, Value::String(text)))
    };
    let settings = [
        ("filter", "filter"),
        ("dead-letter topic", "deadLetterTopic"),
        ("dead-letter exchange", "deadLetterExchange"),
        ("dead-letter routing key", "deadLetterRoutingKey"),
        ("delivery limit", "deliveryLimit"),
        ("back-off", "backoffMs"),
        ("longest back-off", "maxBackoffMs"),
        ("ack deadline", "ackDeadlineMs"),
        ("maximum length", "maxLength"),
        ("maximum length in bytes", "maxLengthBytes"),
        ("on overflow", "overflow"),
        ("expires after", "expireAfterMs"),
        ("expiry property", "expiryProperty"),
        ("highest priority", "maxPriority"),
        ("single active consumer", "singleActiveConsumer"),
    ];
    let counts = [
        ("default dead-letter topic", "defaultDeadLetterTopic"),
        ("filtered out", "msgFiltered"),
        ("sent unjudged", "msgUnjudged"),
        ("rejected", "msgRejected"),
        ("over the limit", "msgOverDeliveryLimit"),
        ("expired", "msgExpired"),
        ("pushed out", "msgPushedOut"),
        ("dead-lettered", "msgDeadLettered"),
        ("stopped in a loop", "msgDeadLetterLoops"),
        ("dead letters on the way", "msgDeadLettersPending"),
        ("they wait because", "deadLetterError"),
    ];
    let rows: Vec<_> = settings
        .map(|row| shown(row, policy))
        .into_iter()
        .chain(counts.map(|row| shown(row, stats)))
        .flatten()
        .collect();
    (!rows.is_empty())
        .then(|| facts(&rows.iter().map(|(label, value)| (*label, value)).collect::<Vec<_>>()))
}
