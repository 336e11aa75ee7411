//! Reads a message from a line of JSON, as `consume --json` and `topics peek --json` write it.

use std::collections::BTreeMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::value::RawValue;

use crate::types::error::quoted;

/// The fields that describe where and when a message was read, or repeat its payload decoded.
const IGNORED: [&str; 7] = [
    "topic",
    "offset",
    "append_time_ms",
    "publish_time_ms",
    "redelivery_count",
    "value",
    "decode_error",
];

#[derive(Default)]
pub struct JsonMessage {
    pub key: Option<Vec<u8>>,
    pub payload: Option<Vec<u8>>,
    pub properties: Vec<(String, String)>,
    pub event_time_ms: Option<u64>,
    pub partition: Option<u32>,
}

/// A string stands for its text, and any other value but null for its own JSON.
fn text_of(value: &RawValue) -> Result<Option<String>, serde_json::Error> {
    match value.get() {
        "null" => Ok(None),
        json if json.starts_with('"') => serde_json::from_str(json),
        json => Ok(Some(json.into())),
    }
}

fn bytes_of(name: &str, value: &RawValue) -> Result<Option<Vec<u8>>, String> {
    let text = text_of(value).map_err(|_| format!("{name} is not valid Unicode"))?;
    if !name.ends_with("_base64") {
        return Ok(text.map(String::into_bytes));
    }
    let bytes = text.map(|text| BASE64_STANDARD.decode(text)).transpose();
    bytes.map_err(|error| format!("{name} is not base64: {error}"))
}

fn properties_of(value: &RawValue) -> Result<Vec<(String, String)>, serde_json::Error> {
    let all: Option<BTreeMap<String, &RawValue>> = serde_json::from_str(value.get())?;
    let pair = |(name, value)| Ok((name, text_of(value)?.unwrap_or_default()));
    all.into_iter().flatten().map(pair).collect()
}

/// Sets a key or a payload, which only one of its two fields may give.
fn set_bytes(slot: &mut Option<Vec<u8>>, name: &str, value: &RawValue) -> Result<(), String> {
    match (bytes_of(name, value)?, &slot) {
        (None, _) => {}
        (Some(_), Some(_)) => {
            return Err(format!("it has both {} and {name}", name.trim_end_matches("_base64")));
        }
        (bytes, None) => *slot = bytes,
    }
    Ok(())
}

pub fn parse(line: &[u8]) -> Result<JsonMessage, String> {
    let fields: BTreeMap<String, &RawValue> = serde_json::from_slice(line).map_err(|error| {
        format!(
            "it is not a whole JSON object (see column {}); write each message on one line, as `jq -c` does",
            error.column()
        )
    })?;
    if !fields.contains_key("payload") && !fields.contains_key("payload_base64") {
        return Err("it has no field payload or payload_base64; to send each line of JSON as it is, leave out --json-input".into());
    }
    let mut message = JsonMessage::default();
    for (name, value) in fields {
        let not_a_number = |_| format!("{name} must be a whole number from 0, or null");
        match name.as_str() {
            "key" | "key_base64" => set_bytes(&mut message.key, &name, value)?,
            "payload" | "payload_base64" => set_bytes(&mut message.payload, &name, value)?,
            "properties" => {
                message.properties = properties_of(value)
                    .map_err(|_| "properties must be an object, such as {\"level\": \"info\"}")?
            }
            "event_time_ms" => {
                message.event_time_ms = serde_json::from_str(value.get()).map_err(not_a_number)?
            }
            "partition" => {
                message.partition = serde_json::from_str(value.get()).map_err(not_a_number)?
            }
            name if IGNORED.contains(&name) => {}
            name => {
                return Err(format!(
                    "it has the unknown field {}; a message has key or key_base64, payload or payload_base64, properties, event_time_ms and partition",
                    quoted(name)
                ));
            }
        }
    }
    Ok(message)
}
