//! Decodes a peeked message by its topic's schema, away from the control thread.

use serde_json::{Value, json};

use crate::admin::Admin;
use crate::format::Entry;
use crate::format::batch::{CHUNK, MessageView, UNREADABLE};
use crate::schema::{Decoder, Schema, SchemaKind};
use crate::types::units::{KIB, format_size};
use crate::types::{Refusal, TopicName};

/// The JSON of a message may be hundreds of times as large as the message.
const MAX_DECODED_BYTES: usize = 128 * KIB;

async fn decode(schema: Schema, message: &MessageView<'_>) -> Result<String, String> {
    if let Some(why) = message.property(UNREADABLE) {
        return Err(format!("it is {why}"));
    }
    if message.property(CHUNK).is_some() {
        return Err("it is only one chunk of a larger message".into());
    }
    if message.size_bytes() > MAX_DECODED_BYTES {
        let limit = format_size(MAX_DECODED_BYTES as u64);
        return Err(format!("it is over {limit}; decode it with `geminga consume`"));
    }
    let (key, payload) = (message.key.map(Vec::from), message.payload.map(Vec::from));
    let work = move || Decoder::new(&schema)?.decode(key.as_deref(), payload.as_deref());
    tokio::task::spawn_blocking(work).await.map_err(|_| Refusal::shutting_down().message)?
}

/// Adds the schema and the decoded message to `object`, if the topic has a schema. A message that
/// names no version, such as one from a native or Kafka producer, is decoded by the latest.
pub async fn add_decoded(
    admin: &Admin,
    topic: &TopicName,
    (entry, message): (&Entry, &MessageView<'_>),
    object: &mut Value,
) {
    let (catalog, topic) = (admin.catalog.snapshot(), topic.whole());
    let named = entry.header.layout.schema_version(&entry.body);
    let found = match named.and_then(|version| version.try_into().ok()) {
        Some(version) => catalog.schemas.get(&topic, u64::from_be_bytes(version)),
        None => catalog.schemas.latest(&topic),
    };
    let Some((version, _, schema)) = found.filter(|(.., one)| one.kind() != SchemaKind::None)
    else {
        return;
    };
    object["schema"] = json!({ "type": schema.kind().name(), "version": version });
    match decode(schema.clone(), message).await {
        Ok(json) => object["decoded"] = json.into(),
        Err(why) => object["decode_error"] = why.into(),
    }
}
