//! The templates of `consume --format`.

use std::collections::BTreeMap;
use std::time::SystemTime;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::value::RawValue;

use super::render::{properties_json, put_unquoted, unix_ms};
use crate::cli::input::unescape;
use crate::client::Message;
use crate::types::TopicName;
use crate::types::units::format_time;

pub const HELP: &str = "\
Print each message by a template, and then a newline. A field that a message lacks is empty:
  {topic} {partition} {offset} {size} {redelivery_count}
  {key} {payload}               also with _hex or _base64, as in {payload_hex}
  {properties} {property.NAME}  all properties as JSON, or one property
  {append_time}                 also publish_time and event_time, and each with _ms
  {value} {value.a.b}           the message decoded by its schema, or one of its fields
  {payload.a.b}                 a field of a payload that is JSON, which needs no schema
\\t, \\n, \\r, \\0 and \\\\ are escapes. A brace that does not enclose a field's name is printed.";

#[derive(Clone, Copy)]
enum Encoding {
    Raw,
    Hex,
    Base64,
}

#[derive(Clone)]
enum Part {
    Text(String),
    Topic,
    Number(fn(&Message) -> u64),
    Bytes(fn(&Message) -> Option<&[u8]>, Encoding),
    Properties,
    Property(String),
    Time {
        of: fn(&Message) -> Option<SystemTime>,
        is_in_ms: bool,
    },
    /// A path into the decoded message, which is empty for all of it.
    Value(Vec<String>),
    PayloadField(Vec<String>),
}

#[derive(Clone)]
pub struct Template(Vec<Part>);

impl Part {
    fn named(name: &str) -> Option<Self> {
        let steps = |path: &str| path.split('.').map(String::from).collect();
        let encoding = match name.rsplit_once('_') {
            Some((_, "hex")) => Encoding::Hex,
            Some((_, "base64")) => Encoding::Base64,
            _ => Encoding::Raw,
        };
        let is_in_ms = name.ends_with("_ms");
        Some(match name {
            "topic" => Self::Topic,
            "partition" => Self::Number(|message| message.partition().into()),
            "offset" => Self::Number(Message::offset),
            "size" => Self::Number(|message| message.payload().map_or(0, <[u8]>::len) as u64),
            "redelivery_count" => Self::Number(|message| message.redelivery_count().into()),
            "key" | "key_hex" | "key_base64" => Self::Bytes(Message::key, encoding),
            "payload" | "payload_hex" | "payload_base64" => Self::Bytes(Message::payload, encoding),
            "properties" => Self::Properties,
            "append_time" | "append_time_ms" => {
                Self::Time { of: |message| Some(message.append_time()), is_in_ms }
            }
            "publish_time" | "publish_time_ms" => {
                Self::Time { of: |message| Some(message.publish_time()), is_in_ms }
            }
            "event_time" | "event_time_ms" => Self::Time { of: Message::event_time, is_in_ms },
            "value" => Self::Value(Vec::new()),
            _ => match name.split_once('.')? {
                ("property" | "properties", name) => Self::Property(name.into()),
                ("value", path) => Self::Value(steps(path)),
                ("payload", path) => Self::PayloadField(steps(path)),
                _ => return None,
            },
        })
    }
}

impl Template {
    pub fn parse(text: &str) -> Result<Self, String> {
        let text = unescape(text);
        // Users of rpk and kcat end a template with the newline that is added here anyway.
        let mut pieces = text.strip_suffix('\n').unwrap_or(&text).split('{');
        let mut parts = vec![Part::Text(pieces.next().unwrap_or_default().into())];
        for piece in pieces {
            match piece.split_once('}').filter(|(name, _)| name.starts_with(char::is_alphabetic)) {
                Some((name, rest)) => {
                    let unknown = || {
                        format!(
                            "there is no field {{{name}}}; --help lists the fields, such as {{key}} and {{payload}}"
                        )
                    };
                    parts.extend([Part::named(name).ok_or_else(unknown)?, Part::Text(rest.into())]);
                }
                None => parts.push(Part::Text(format!("{{{piece}"))),
            }
        }
        if parts.iter().all(|part| matches!(part, Part::Text(_))) {
            return Err(
                "it has no field; write fields in braces, as in '{key} {payload}', or use --json"
                    .into(),
            );
        }
        Ok(Self(parts))
    }

    pub fn needs_schema(&self) -> bool {
        self.0.iter().any(|part| matches!(part, Part::Value(_)))
    }

    /// `value` is the message decoded by its schema, as JSON.
    pub fn put(
        &self,
        topic: &TopicName,
        message: &Message,
        value: Option<&str>,
        out: &mut Vec<u8>,
    ) {
        let payload = message.payload().unwrap_or_default();
        for part in &self.0 {
            match part {
                Part::Text(text) => out.extend(text.bytes()),
                Part::Topic => out.extend(topic.to_string().bytes()),
                Part::Number(of) => out.extend(of(message).to_string().bytes()),
                Part::Bytes(of, encoding) => {
                    put_bytes(of(message).unwrap_or_default(), *encoding, out)
                }
                Part::Properties => out.extend(properties_json(message).to_string().bytes()),
                Part::Property(name) => {
                    out.extend(message.view().property(name).unwrap_or_default().bytes())
                }
                Part::Time { of, is_in_ms } => {
                    let show = |time_ms: u64| {
                        if *is_in_ms { time_ms.to_string() } else { format_time(time_ms) }
                    };
                    out.extend(of(message).map(unix_ms).map(show).unwrap_or_default().bytes())
                }
                Part::Value(path) if path.is_empty() && value.is_none() => out.extend(payload),
                Part::Value(path) => put_field(value, path, out),
                Part::PayloadField(path) => put_field(str::from_utf8(payload).ok(), path, out),
            }
        }
    }
}

fn put_bytes(bytes: &[u8], encoding: Encoding, out: &mut Vec<u8>) {
    const DIGITS: &[u8; 16] = b"0123456789abcdef";
    match encoding {
        Encoding::Raw => out.extend(bytes),
        Encoding::Hex => out.extend(
            bytes.iter().flat_map(|byte| [byte >> 4, byte & 15].map(|half| DIGITS[half as usize])),
        ),
        Encoding::Base64 => out.extend(BASE64_STANDARD.encode(bytes).bytes()),
    }
}

/// Appends the part of `json` at `path`, where each step is a field's name or an index in an array.
fn put_field(json: Option<&str>, path: &[String], out: &mut Vec<u8>) {
    fn step<'a>(json: &'a str, name: &String) -> Option<&'a str> {
        let inner = match serde_json::from_str::<BTreeMap<String, &RawValue>>(json) {
            Ok(fields) => *fields.get(name)?,
            Err(_) => *serde_json::from_str::<Vec<&RawValue>>(json)
                .ok()?
                .get(name.parse::<usize>().ok()?)?,
        };
        Some(inner.get())
    }
    if let Some(found) = json.and_then(|json| path.iter().try_fold(json, step)) {
        put_unquoted(found, out);
    }
}
