//! Turns messages into the lines that `consume` prints.

use std::collections::BTreeSet;
use std::time::SystemTime;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Map, Value, json};

use super::schemas::{Decoded, Schemas};
use super::sources::Received;
use super::template::Template;
use crate::cli::Failure;
use crate::cli::output::note;
use crate::client::Message;
use crate::format::batch::UNREADABLE;
use crate::types::TopicName;
use crate::types::error::quoted;

pub enum Form {
    Payload,
    Json { has_topic: bool },
    Template(Template),
}

pub struct Renderer {
    form: Form,
    /// The topic of each source.
    topics: Vec<TopicName>,
    schemas: Option<Schemas>,
    has_met_unreadable: bool,
    /// The topics that have had a message which could not be decoded.
    undecoded: BTreeSet<TopicName>,
}

impl Renderer {
    pub fn new(form: Form, topics: Vec<TopicName>, schemas: Option<Schemas>) -> Self {
        Self { form, topics, schemas, has_met_unreadable: false, undecoded: BTreeSet::new() }
    }

    /// Returns the text of the messages, and where in the text each message ends.
    pub fn render(&mut self, block: &[Received]) -> Result<(Vec<u8>, Vec<usize>), Failure> {
        if let Some(schemas) = &mut self.schemas {
            // A schema is stored before the first message that uses it, so none can be missed.
            let topics = BTreeSet::from_iter(block.iter().map(|one| &self.topics[one.source]));
            topics.into_iter().try_for_each(|topic| schemas.refresh(topic))?;
        }
        let (mut text, mut ends) = (Vec::new(), Vec::new());
        for Received { source, message } in block {
            self.warn_if_unreadable(message);
            let decoded = self.decode(*source, message)?;
            let (topic, value) =
                (&self.topics[*source], decoded.as_ref().and_then(|one| one.as_deref().ok()));
            match (&self.form, value) {
                (Form::Payload, Some(json)) => put_unquoted(json, &mut text),
                (Form::Payload, None) => {
                    text.extend_from_slice(message.payload().unwrap_or_default())
                }
                (Form::Json { has_topic }, _) => {
                    put_json(has_topic.then_some(topic), message, decoded.as_ref(), &mut text)
                }
                (Form::Template(template), _) => template.put(topic, message, value, &mut text),
            }
            text.push(b'\n');
            ends.push(text.len());
        }
        Ok((text, ends))
    }

    fn warn_if_unreadable(&mut self, message: &Message) {
        if !self.has_met_unreadable
            && let Some(why) = message.view().property(UNREADABLE)
        {
            self.has_met_unreadable = true;
            note(format_args!(
                "the message at offset {} is {}, and cannot be decoded here; --json marks each such one",
                message.offset(),
                quoted(why)
            ));
        }
    }

    /// Returns `None` unless the user has asked for decoding.
    fn decode(&mut self, source: usize, message: &Message) -> Result<Option<Decoded>, Failure> {
        let (Some(schemas), topic) = (&mut self.schemas, &self.topics[source]) else {
            return Ok(None);
        };
        let decoded = schemas.decode(topic, message)?;
        if let Err(why) = &decoded
            && self.undecoded.insert(topic.clone())
        {
            note(format_args!(
                "warning: the message at offset {} of {topic} is printed undecoded, because {why}; --json marks each such one",
                message.offset()
            ));
        }
        Ok(Some(decoded))
    }
}

/// Appends a JSON value, but a string as its bare text.
pub fn put_unquoted(json: &str, out: &mut Vec<u8>) {
    let text = json.starts_with('"').then(|| serde_json::from_str::<String>(json).ok()).flatten();
    out.extend_from_slice(text.as_deref().unwrap_or(json).as_bytes());
}

pub fn unix_ms(time: SystemTime) -> u64 {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_millis() as u64
}

pub fn properties_json(message: &Message) -> Value {
    Map::from_iter(message.properties().map(|(name, value)| (name.to_owned(), value.into()))).into()
}

fn put_json(
    topic: Option<&TopicName>,
    message: &Message,
    decoded: Option<&Decoded>,
    out: &mut Vec<u8>,
) {
    let mut object = json!({
        "partition": message.partition(),
        "offset": message.offset(),
        "append_time_ms": unix_ms(message.append_time()),
        "publish_time_ms": unix_ms(message.publish_time()),
        "event_time_ms": message.event_time().map(unix_ms),
        "redelivery_count": message.redelivery_count(),
    });
    object["properties"] = properties_json(message);
    for (name, bytes) in [("key", message.key()), ("payload", message.payload())] {
        match bytes.map(|bytes| str::from_utf8(bytes).map_err(|_| bytes)).transpose() {
            Ok(text) => object[name] = text.into(),
            Err(bytes) => object[format!("{name}_base64")] = BASE64_STANDARD.encode(bytes).into(),
        }
    }
    if let Some(topic) = topic {
        object["topic"] = json!(topic);
    }
    if let Some(Err(why)) = decoded {
        object["decode_error"] = json!(why);
    }
    out.extend_from_slice(object.to_string().as_bytes());
    // The value is added as text, which keeps the order of its fields and all digits of its numbers.
    if let Some(Ok(value)) = decoded {
        out.pop();
        out.extend_from_slice(format!(",\"value\":{value}}}").as_bytes());
    }
}
