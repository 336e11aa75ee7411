//! Finds the schema that a message was written with, and decodes the message by that schema.
//!
//! A native delivery does not name its schema's version. Each version is therefore tried, and only
//! if they read the message differently is the admin API asked for the version in the stored entry.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use base64::prelude::{BASE64_STANDARD, Engine};
use reqwest::{Method, StatusCode};
use serde_json::Value;

use crate::cli::Failure;
use crate::cli::admin::http::{Api, topic_path};
use crate::cli::admin::{schemas, topics};
use crate::client::Message;
use crate::format::batch::UNREADABLE;
use crate::schema::{Decoder, Schema, SchemaKind};
use crate::types::TopicName;

/// How far back to look for the start of a message's batch. This is the default limit on a batch
/// in Pulsar's clients.
const MAX_BATCH_MESSAGES: u64 = 1000;

/// A message as JSON, or why it cannot be decoded.
pub type Decoded = Result<String, String>;

pub struct Schemas {
    api: Api,
    topics: BTreeMap<TopicName, TopicSchemas>,
}

#[derive(Default)]
struct TopicSchemas {
    /// The versions as the broker has last listed them.
    listed: Vec<Value>,
    decoders: BTreeMap<u64, Result<Decoder, String>>,
    is_partitioned: Option<bool>,
    /// The entry that was last looked up in each partition.
    entries: BTreeMap<u32, Entry>,
}

struct Entry {
    offsets: Range<u64>,
    schema_version: Option<u64>,
}

fn decoder_for(listed: &Value) -> Result<Decoder, String> {
    let text = |field: &str| listed[field].as_str().unwrap_or_default();
    let properties = serde_json::from_value(listed["properties"].clone()).unwrap_or_default();
    match Schema::from_rest(text("type"), text("data"), properties) {
        Ok(schema) if schema.kind() == SchemaKind::None => {
            Err("its schema is for raw bytes".into())
        }
        Ok(schema) => Decoder::new(&schema),
        Err(refusal) => Err(refusal.message),
    }
}

impl Schemas {
    pub fn load(api: Api, topics: &[TopicName]) -> Result<Self, Failure> {
        let mut this = Self { api, topics: BTreeMap::new() };
        BTreeSet::from_iter(topics).into_iter().try_for_each(|topic| this.refresh(topic))?;
        Ok(this)
    }

    pub fn refresh(&mut self, topic: &TopicName) -> Result<(), Failure> {
        let listed = schemas::versions(&self.api, topic)?;
        let known = self.topics.entry(topic.clone()).or_default();
        if listed != known.listed {
            let decoder = |one: &Value| Some((one["version"].as_u64()?, decoder_for(one)));
            known.decoders = listed.iter().filter_map(decoder).collect();
            known.listed = listed;
        }
        Ok(())
    }

    /// Decodes a message by its own version. A message that names no version, such as one from a
    /// native or Kafka producer, is decoded by the latest version that fits.
    pub fn decode(&mut self, topic: &TopicName, message: &Message) -> Result<Decoded, Failure> {
        if let Some(why) = message.view().property(UNREADABLE) {
            return Ok(Err(format!("it is {why}")));
        }
        let Some(known) = self.topics.get_mut(topic).filter(|known| !known.decoders.is_empty())
        else {
            return Ok(Err("the topic has no schema".into()));
        };
        let read = |decoder: &Result<Decoder, String>| {
            decoder.as_ref().map_err(String::clone)?.decode(message.key(), message.payload())
        };
        let mut readings =
            BTreeMap::from_iter(known.decoders.iter().map(|(version, one)| (*version, read(one))));
        let fitting = Vec::from_iter(readings.iter().filter(|(_, reading)| reading.is_ok()));
        let latest = fitting.last().copied().or(readings.last_key_value());
        let latest = latest.map_or(0, |(version, _)| *version);
        let is_ambiguous = fitting.windows(2).any(|pair| pair[0].1 != pair[1].1);
        let own = if is_ambiguous { known.version_of(&self.api, topic, message)? } else { None };
        let version = own.unwrap_or(latest);
        Ok(readings
            .remove(&version)
            .unwrap_or_else(|| Err(format!("version {version} of its schema is deleted"))))
    }
}

impl TopicSchemas {
    fn version_of(
        &mut self,
        api: &Api,
        topic: &TopicName,
        message: &Message,
    ) -> Result<Option<u64>, Failure> {
        let (index, offset) = (message.partition(), message.first_offset());
        let last = self.entries.get(&index);
        if let Some(entry) = last.filter(|entry| entry.offsets.contains(&offset)) {
            return Ok(entry.schema_version);
        }
        if !topic.is_persistent() {
            return Ok(None);
        }
        let after_last = last.map(|entry| entry.offsets.end).filter(|end| *end <= offset);
        let lowest = offset.saturating_sub(MAX_BATCH_MESSAGES).max(after_last.unwrap_or(0));
        let is_partitioned = match self.is_partitioned {
            Some(is_partitioned) => is_partitioned,
            None => *self.is_partitioned.insert(topics::is_partitioned(api, topic)?),
        };
        let partition = if is_partitioned { topic.partition(index) } else { topic.clone() };
        let ledger = format!("{}/ledger/{}", topic_path(&partition), message.partition_id().0);
        let entry = find_entry(api, &ledger, lowest..offset + 1)?
            .filter(|entry| entry.offsets.contains(&offset));
        let entry = entry.unwrap_or(Entry { offsets: offset..offset + 1, schema_version: None });
        let version = entry.schema_version;
        self.entries.insert(index, entry);
        Ok(version)
    }
}

/// Finds the last entry that starts within `offsets`. An entry's id is its first offset.
fn find_entry(api: &Api, ledger: &str, offsets: Range<u64>) -> Result<Option<Entry>, Failure> {
    for id in offsets.rev() {
        let answer =
            api.call_for_answer(Method::GET, &format!("{ledger}/entry/{id}"), &Value::Null)?;
        if answer.status == StatusCode::NOT_FOUND {
            continue;
        }
        let header = |name: &str| answer.headers.get(name)?.to_str().ok();
        let count = header("x-pulsar-num-batch-message").and_then(|count| count.parse().ok());
        let schema_version = header("x-pulsar-base64-schema-version")
            .and_then(|text| BASE64_STANDARD.decode(text).ok()?.try_into().ok())
            .map(u64::from_be_bytes);
        answer.into_body()?;
        return Ok(Some(Entry {
            offsets: id..id.saturating_add(count.unwrap_or(1)),
            schema_version,
        }));
    }
    Ok(None)
}
