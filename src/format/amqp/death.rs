//! What a dead-letter exchange adds to a message: the `x-death` header and its companions, and the path.
//!
//! The path has a hash of each partition in which the message has expired or overflowed since a client last published
//! or rejected it. The broker finds loops by the path and not by `x-death`, which clients copy when they publish again.

use super::table::{Array, MAX_SHORT_BYTES, Table, Value, put_field, table_of};
use super::{CC, Message, Property, routing_keys};
use crate::format::dead_letter::Reason;
use crate::types::PartitionId;

const DEATHS: &str = "x-death";
const FIRST: [&str; 3] = ["x-first-death-queue", "x-first-death-reason", "x-first-death-exchange"];
const LAST: [&str; 3] = ["x-last-death-queue", "x-last-death-reason", "x-last-death-exchange"];
/// The most pairs of queue and reason that `x-death` lists. The oldest are left out, so that it fits in a frame.
const MAX_DEATHS: usize = 128;
const STEP_BYTES: usize = 4;

/// Where and why a message is being dead-lettered, and how it is published again.
pub struct Death<'a> {
    pub partition: PartitionId,
    pub queue: &'a str,
    pub reason: Reason,
    pub time_ms: u64,
    pub exchange: &'a str,
    /// Replaces all of the message's routing keys.
    pub routing_key: Option<&'a str>,
}

/// Partition ids are consecutive, so their low bytes tell them apart.
fn step(partition: PartitionId) -> [u8; STEP_BYTES] {
    (partition.0 as u32).to_le_bytes()
}

/// Whether a dead letter would enter a loop by being stored in the partition.
pub fn has_passed(letter: &Message<'_>, partition: PartitionId) -> bool {
    letter.path.len() + STEP_BYTES > MAX_SHORT_BYTES
        || letter.path.chunks(STEP_BYTES).any(|known| known == step(partition))
}

impl Death<'_> {
    /// Appends the dead letter to an entry.
    pub fn put_letter(&self, out: &mut Vec<u8>, message: &Message<'_>) {
        let properties = message.parsed_properties();
        let old = properties.headers();
        let is_replaced = |name: &[u8]| {
            LAST.iter().chain([&DEATHS]).any(|own| own.as_bytes() == name)
                || (name == CC.as_bytes() && self.routing_key.is_some())
        };
        let mut headers = old.filtered(|name| !is_replaced(name));
        put_field(&mut headers, DEATHS, Value::Array(Array(&self.deaths(message))));
        let texts = [self.queue.as_bytes(), self.reason_name(), message.exchange];
        let first = old.get(FIRST[0]).is_none().then_some(FIRST);
        for (name, text) in
            first.into_iter().chain([LAST]).flat_map(|names| names.into_iter().zip(texts))
        {
            put_field(&mut headers, name, Value::Text(text));
        }
        let path = match self.reason.is_consumer_failure() {
            true => Vec::new(),
            false => [message.path, &step(self.partition)].concat(),
        };
        let properties = properties.with(Property::Headers, Some(&headers));
        Message {
            exchange: self.exchange.as_bytes(),
            routing_key: self.routing_key.map_or(message.routing_key, str::as_bytes),
            path: &path[..path.len().min(MAX_SHORT_BYTES)],
            properties: &properties.with(Property::Expiration, None).encode(),
            body: message.body,
        }
        .encode(out)
    }

    fn reason_name(&self) -> &'static [u8] {
        match self.reason {
            Reason::Rejected => b"rejected",
            Reason::DeliveryLimit => b"delivery_limit",
            Reason::Expired => b"expired",
            Reason::Overflow => b"maxlen",
        }
    }

    /// The items of `x-death`, with this queue and reason first.
    fn deaths(&self, message: &Message<'_>) -> Vec<u8> {
        let earlier = message.parsed_properties().headers().get(DEATHS);
        let tables = earlier.into_iter().flat_map(Value::items).filter_map(|item| match item {
            Value::Table(table) => Some(table),
            _ => None,
        });
        let (same, others): (Vec<_>, Vec<_>) = tables.partition(|table| {
            table.get("queue") == Some(Value::Text(self.queue.as_bytes()))
                && table.get("reason") == Some(Value::Text(self.reason_name()))
        });
        let count = same.first().and_then(|table| table.get("count")?.as_integer()).unwrap_or(0);
        let mut newest = table_of([("count", Value::Integer(count.saturating_add(1)))]);
        newest.extend(match same.first() {
            Some(table) => table.filtered(|name| name != b"count"),
            None => self.first_death(message),
        });
        let mut deaths = Vec::new();
        let all = [Table(&newest)].into_iter().chain(others).take(MAX_DEATHS);
        all.for_each(|table| Value::Table(table).put(&mut deaths));
        deaths
    }

    fn first_death(&self, message: &Message<'_>) -> Vec<u8> {
        let (properties, mut keys) = (message.parsed_properties(), Vec::new());
        let all = [message.routing_key].into_iter().chain(routing_keys(&properties, CC));
        all.for_each(|key| Value::Text(key).put(&mut keys));
        let expiration = properties.get(Property::Expiration).map(Value::Text);
        let fields = [
            ("reason", Value::Text(self.reason_name())),
            ("queue", Value::Text(self.queue.as_bytes())),
            ("time", Value::Timestamp(self.time_ms / 1000)),
            ("exchange", Value::Text(message.exchange)),
            ("routing-keys", Value::Array(Array(&keys))),
        ];
        table_of(fields.into_iter().chain(expiration.map(|text| ("original-expiration", text))))
    }
}
