//! The arguments of queues, exchanges and bindings: which are known, what they mean here, and when a second
//! declaration is the same as the first. As in RabbitMQ, an unknown argument is stored and has no effect.

use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use super::{DELAYED_TYPE, ExchangeRecord, QueueOverflow, QueueRecord, QueueType};
use crate::engine::queue::policy::{Overflow, QueuePolicy};
use crate::format::amqp::text_to_match;
use crate::routing::{Kind, Rule};
use crate::types::Refusal;
use crate::types::policy::Retention;

pub type Arguments = Map<String, Value>;

const MAX_ARGUMENTS_BYTES: usize = 8 << 10;
/// Ten years, as in RabbitMQ.
pub const MAX_TIME_MS: u64 = 315_360_000_000;
/// How often a quorum queue redelivers a message unless it is told otherwise.
const DEFAULT_DELIVERY_LIMIT: i64 = 20;

pub(super) const TYPE: &str = "x-queue-type";
const QUEUES: &[QueueType] = &[QueueType::Classic, QueueType::Quorum];
/// The arguments that a second declaration must repeat, apart from the type, and the types of queue that may have them.
pub(super) const QUEUE_ARGUMENTS: [(&str, &[QueueType]); 11] = [
    ("x-message-ttl", QUEUES),
    ("x-expires", QUEUES),
    ("x-max-length", QUEUES),
    ("x-max-length-bytes", &QueueType::ALL),
    ("x-overflow", QUEUES),
    ("x-dead-letter-exchange", QUEUES),
    ("x-dead-letter-routing-key", QUEUES),
    ("x-max-priority", QUEUES),
    ("x-single-active-consumer", QUEUES),
    ("x-delivery-limit", &[QueueType::Quorum]),
    ("x-max-age", &[QueueType::Stream]),
];

fn invalid(name: &str, why: impl std::fmt::Display) -> Refusal {
    Refusal::bad_setting(format!("invalid arg '{name}': {why}"))
}

fn get<T: DeserializeOwned>(arguments: &Arguments, name: &str) -> Result<Option<T>, Refusal> {
    arguments.get(name).map(T::deserialize).transpose().map_err(|error| invalid(name, error))
}

fn time_ms(arguments: &Arguments, name: &str, least_ms: u64) -> Result<Option<u64>, Refusal> {
    match get(arguments, name)? {
        Some(time_ms) if !(least_ms..=MAX_TIME_MS).contains(&time_ms) => {
            Err(invalid(name, format_args!("it must be from {least_ms} ms to ten years")))
        }
        time_ms => Ok(time_ms),
    }
}

fn short_text(arguments: &Arguments, name: &str) -> Result<Option<String>, Refusal> {
    match get::<String>(arguments, name)? {
        Some(text) if text.len() > 255 => Err(invalid(name, "it may have 255 bytes")),
        text => Ok(text),
    }
}

pub(super) fn check_size(arguments: &Arguments) -> Result<(), Refusal> {
    if json!(arguments).to_string().len() > MAX_ARGUMENTS_BYTES {
        return Err(Refusal::bad_setting(format!(
            "arguments may take {MAX_ARGUMENTS_BYTES} bytes as JSON"
        )));
    }
    Ok(())
}

/// Parses an age such as `7D` to milliseconds. The units are `Y`, `M`, `D`, `h`, `m` and `s`.
pub fn parse_age(text: &str) -> Option<u64> {
    let units =
        [('Y', 365 * 86_400), ('M', 30 * 86_400), ('D', 86_400), ('h', 3600), ('m', 60), ('s', 1)];
    let (digits, seconds) =
        units.into_iter().find_map(|(unit, seconds)| Some((text.strip_suffix(unit)?, seconds)))?;
    digits.parse::<u64>().ok()?.checked_mul(seconds * 1000)
}

/// What a queue's arguments ask for.
pub struct QueueOptions {
    pub kind: QueueType,
    pub overflow: QueueOverflow,
    pub expires_ms: Option<u64>,
    pub consumer_timeout_ms: Option<u64>,
    pub policy: QueuePolicy,
    /// The dead-letter exchange, and the routing key for it.
    pub dead_letters: Option<(String, Option<String>)>,
    /// For a stream.
    pub retention: Retention,
}

impl QueueOptions {
    pub fn parse(arguments: &Arguments) -> Result<Self, Refusal> {
        check_size(arguments)?;
        let kind = get(arguments, TYPE)?.unwrap_or_default();
        let is_unsupported = |(name, kinds): &(&str, &[QueueType])| {
            arguments.contains_key(*name) && !kinds.contains(&kind)
        };
        if let Some((name, _)) = QUEUE_ARGUMENTS.into_iter().find(is_unsupported) {
            return Err(invalid(
                name,
                format_args!("a queue of the type {} cannot have it", json!(kind)),
            ));
        }
        let max_length_bytes = get(arguments, "x-max-length-bytes")?;
        let (overflow, max_length) =
            (get(arguments, "x-overflow")?.unwrap_or_default(), get(arguments, "x-max-length")?);
        let redeliveries = get::<i64>(arguments, "x-delivery-limit")?;
        let redeliveries =
            redeliveries.or((kind == QueueType::Quorum).then_some(DEFAULT_DELIVERY_LIMIT));
        let policy = QueuePolicy {
            delivery_limit: redeliveries
                .and_then(|count| u32::try_from(count).ok()?.checked_add(1)),
            max_length,
            max_length_bytes,
            overflow: max_length
                .or(max_length_bytes)
                .filter(|_| overflow != QueueOverflow::DropHead)
                .and(Some(Overflow::Refuse)),
            expire_after_ms: time_ms(arguments, "x-message-ttl", 0)?,
            message_expiry: true,
            max_priority: get(arguments, "x-max-priority")?.filter(|most| *most > 0),
            single_active_consumer: get(arguments, "x-single-active-consumer")?.unwrap_or(false),
            ..QueuePolicy::default()
        };
        policy.check_storable()?;
        let dead_letters = match (
            short_text(arguments, "x-dead-letter-exchange")?,
            short_text(arguments, "x-dead-letter-routing-key")?,
        ) {
            (None, Some(_)) => {
                return Err(invalid(
                    "x-dead-letter-routing-key",
                    "it needs x-dead-letter-exchange",
                ));
            }
            (exchange, key) => exchange.map(|exchange| (exchange, key)),
        };
        let age = get::<String>(arguments, "x-max-age")?.map(|text| {
            parse_age(&text)
                .ok_or_else(|| invalid("x-max-age", "it must be a number and Y, M, D, h, m or s"))
        });
        let retention = Retention { time_ms: age.transpose()?, size_bytes: max_length_bytes };
        Ok(Self {
            kind,
            overflow,
            expires_ms: time_ms(arguments, "x-expires", 1)?,
            consumer_timeout_ms: time_ms(arguments, "x-consumer-timeout", 1)?,
            policy,
            dead_letters,
            retention,
        })
    }
}

/// Refuses the first of the named pairs of a new and a stored value that differ.
fn check_same<'a>(
    what: &str,
    pairs: impl IntoIterator<Item = (&'a str, Value, Value)>,
) -> Result<(), Refusal> {
    let shown = |value: Value| match value {
        Value::Null => "none".into(),
        Value::String(text) => format!("'{}'", text.escape_debug()),
        other => format!("'{other}'"),
    };
    match pairs.into_iter().find(|(_, asked, stored)| asked != stored) {
        Some((name, asked, stored)) => Err(Refusal::bad_setting(format!(
            "inequivalent arg '{name}' for {what}: received {} but current is {}",
            shown(asked),
            shown(stored)
        ))),
        None => Ok(()),
    }
}

fn both<'a>(name: &'a str, asked: &Arguments, stored: &Arguments) -> (&'a str, Value, Value) {
    (name, json!(asked.get(name)), json!(stored.get(name)))
}

impl QueueRecord {
    pub fn check_same_as(&self, stored: &Self, what: &str) -> Result<(), Refusal> {
        let flags = [
            ("durable", json!(self.is_durable), json!(stored.is_durable)),
            ("auto_delete", json!(self.is_auto_delete), json!(stored.is_auto_delete)),
            (TYPE, json!(self.kind), json!(stored.kind)),
        ];
        let arguments =
            QUEUE_ARGUMENTS.map(|(name, _)| both(name, &self.arguments, &stored.arguments));
        check_same(what, flags.into_iter().chain(arguments))
    }
}

pub(super) fn type_name(kind: Kind) -> String {
    format!("{}{kind}", if kind == Kind::ConsistentHash { "x-" } else { "" })
}

impl ExchangeRecord {
    /// Checks the type and the arguments, and returns how the exchange routes.
    pub fn kind(&self) -> Result<Kind, Refusal> {
        check_size(&self.arguments)?;
        let name = match self.type_name.as_str() {
            DELAYED_TYPE => get(&self.arguments, "x-delayed-type")?
                .ok_or_else(|| invalid("x-delayed-type", "a delayed exchange needs it"))?,
            name => name.to_owned(),
        };
        let kinds = [Kind::Direct, Kind::Fanout, Kind::Topic, Kind::Headers, Kind::ConsistentHash];
        let kind = kinds.into_iter().find(|kind| type_name(*kind) == name);
        self.hashed_property()?;
        kind.ok_or_else(|| {
            Refusal::bad_setting(format!("unknown exchange type '{}'", name.escape_debug()))
        })
    }

    pub fn alternate(&self) -> Result<Option<String>, Refusal> {
        match short_text(&self.arguments, "alternate-exchange")? {
            Some(name) if name.is_empty() => {
                Err(invalid("alternate-exchange", "it cannot be the default exchange"))
            }
            name => Ok(name),
        }
    }

    /// The property that a consistent-hash exchange hashes in place of the routing key.
    pub fn hashed_property(&self) -> Result<Option<String>, Refusal> {
        let property = get::<String>(&self.arguments, "hash-property")?;
        match (short_text(&self.arguments, "hash-header")?, property.as_deref()) {
            (header, None) => Ok(header),
            (None, Some("message_id")) => Ok(Some("amqp.message-id".into())),
            (None, Some("correlation_id")) => Ok(Some("amqp.correlation-id".into())),
            _ => Err(invalid(
                "hash-property",
                "it must be message_id or correlation_id, without hash-header",
            )),
        }
    }

    pub fn check_same_as(&self, stored: &Self, what: &str) -> Result<(), Refusal> {
        let pairs = [
            ("type", json!(self.type_name), json!(stored.type_name)),
            ("durable", json!(self.is_durable), json!(stored.is_durable)),
            ("auto_delete", json!(self.is_auto_delete), json!(stored.is_auto_delete)),
            ("internal", json!(self.is_internal), json!(stored.is_internal)),
            both("alternate-exchange", &self.arguments, &stored.arguments),
        ];
        check_same(what, pairs)
    }
}

/// The rule of a binding with this key and these arguments.
pub fn binding_rule(kind: Kind, key: &str, arguments: &Arguments) -> Result<Rule, Refusal> {
    let mut sorted = json!(arguments);
    sorted.sort_all_objects();
    let mut rule =
        Rule { key: Some(key.into()), arguments: Some(sorted.to_string()), ..Rule::default() };
    if kind == Kind::Headers {
        let has_x;
        (rule.match_any, has_x) = match get::<String>(arguments, "x-match")?.as_deref() {
            None | Some("all") => (false, false),
            Some("any") => (true, false),
            Some("all-with-x") => (false, true),
            Some("any-with-x") => (true, true),
            Some(_) => {
                return Err(invalid("x-match", "it must be all, any, all-with-x or any-with-x"));
            }
        };
        let is_matched = |name: &str| name != "x-match" && (has_x || !name.starts_with("x-"));
        for (name, value) in arguments.iter().filter(|(name, _)| is_matched(name)) {
            match value {
                Value::Null => _ = rule.present.insert(name.clone()),
                value => _ = rule.headers.insert(name.clone(), text_to_match(value)),
            }
        }
    }
    rule.check(kind).map(|()| rule)
}
