//! Converts between Pulsar's layout and the native layout.

use std::borrow::Cow;

use base64::prelude::{BASE64_STANDARD, Engine};

use super::{Body, Labels, batched, fields, take_message};
use crate::format::batch::{
    CHUNK, CHUNK_COMPRESSION, MessageView, UNREADABLE, prefix_len, put_property,
};
use crate::format::compression::Compression;
use crate::format::converted::{Builder, Converted};
use crate::format::{Entry, Layout};
use crate::types::{Offset, key_hash};

/// Longer names and versions are not repeated in each message that is cut from a batch.
const MAX_CARRIED_BYTES: usize = 255;
/// The producer name on messages that did not come from a Pulsar client.
const NO_PRODUCER: &[u8] = b"geminga";

impl Builder {
    fn push(&mut self, labels: &Labels<'_>, payload: Option<&[u8]>, hash: u32) {
        labels.each_property(|name, text| put_property(&mut self.properties, name, text));
        let key = labels.key();
        let payload = payload.filter(|_| !labels.payload_is_null);
        self.put(
            MessageView {
                key: key.as_deref(),
                properties: &[],
                event_time_ms: labels.event_time_ms,
                payload,
            },
            hash,
        );
    }

    /// Creates a builder. If the entry is a chunk, the first message's properties start with
    /// `CHUNK`.
    fn starting(body: &Body<'_>) -> Self {
        let mut this = Self::default();
        if let Some(chunk) = body.chunk {
            let name = String::from_utf8_lossy(chunk.message);
            let place = format!("{}/{} {name}", chunk.index + 1, chunk.count);
            put_property(&mut this.properties, CHUNK, &place);
        }
        this
    }

    fn open(body: &Body<'_>, offset: Offset, max_bytes: usize) -> Result<Self, &'static str> {
        let mut this = Self::starting(body);
        let payload: Cow<'_, [u8]> = match body.compression {
            _ if body.is_encrypted => return Err("encrypted"),
            Compression::None => body.payload.into(),
            // The message was compressed before chunking, so one chunk cannot be decompressed
            // alone.
            codec if body.chunk.is_some() => {
                let how = format!("{} {}", codec.name(), body.uncompressed_bytes);
                put_property(&mut this.properties, CHUNK_COMPRESSION, &how);
                put_property(&mut this.properties, UNREADABLE, "compressed");
                body.payload.into()
            }
            _ if body.uncompressed_bytes > max_bytes => return Err("too large"),
            codec => {
                codec.decompress(body.payload, body.uncompressed_bytes).ok_or("corrupt")?.into()
            }
        };
        this.reserve(payload.len());
        let Some(count) = body.batch_size else {
            this.push(&body.labels, Some(&payload), body.key_hash());
            return Ok(this);
        };
        let mut rest = &payload[..];
        for offset in (offset..).take(count as usize) {
            let (labels, payload) = take_message(&mut rest).ok_or("corrupt")?;
            let hash = labels.key_hash().unwrap_or_else(|| key_hash(&offset.to_le_bytes()));
            this.push(&labels, Some(payload), hash);
            batched::put_sized(&mut this.batched_metadata, labels.properties.0);
            this.batched_ends.push(this.batched_metadata.len() as u32);
        }
        if rest.is_empty() { Ok(this) } else { Err("corrupt") }
    }

    /// Builds a placeholder for every offset of an unreadable entry, so that consumers neither skip
    /// offsets nor block. The first placeholder has the entry's payload unchanged.
    fn stand_ins(body: &Body<'_>, count: u32, why: &str) -> Self {
        let (mut this, hash) = (Self::starting(body), body.key_hash());
        put_property(&mut this.properties, UNREADABLE, why);
        this.push(&body.labels, Some(body.payload), hash);
        for _ in 1..count {
            put_property(&mut this.properties, UNREADABLE, why);
            this.push(&Labels::default(), None, hash);
        }
        this
    }
}

pub fn convert(entry: &Entry, max_bytes: usize) -> Converted {
    let header = entry.header;
    let parsed = Body::parse(&entry.body).filter(|body| body.count() == header.count);
    let body = parsed.unwrap_or(Body { payload: &entry.body, ..Body::default() });
    let opened = parsed
        .ok_or("corrupt")
        .and_then(|body| Builder::open(&body, header.first_offset, max_bytes));
    let is_faithful = opened.is_ok();
    let built = opened.unwrap_or_else(|why| Builder::stand_ins(&body, header.count, why));

    let mut carried = Vec::new();
    let is_short = |bytes: &&[u8]| bytes.len() <= MAX_CARRIED_BYTES;
    let producer = Some(body.producer).filter(is_short).unwrap_or(NO_PRODUCER);
    fields::put_bytes(&mut carried, 1, producer);
    if let Some(version) = body.schema_version.filter(is_short) {
        fields::put_bytes(&mut carried, 16, version);
    }
    let mut replicated_from = None;
    fields::each(body.labels.properties.0, |field, value| {
        replicated_from = value.bytes().filter(|_| field == 5).or(replicated_from);
        Some(())
    });
    if let Some(cluster) = replicated_from.filter(is_short) {
        fields::put_bytes(&mut carried, 5, cluster);
    }
    if let Some(due_ms) = body.deliver_at_ms {
        fields::put_number(&mut carried, 19, due_ms);
    }
    let mut converted = built.finish(header, is_faithful, body.publish_time_ms, carried.into());
    converted.chunk = body.chunk.map(|chunk| chunk.mark());
    converted
}

/// Appends one message as the body of a Pulsar entry. `carried` is empty unless the message came
/// from a Pulsar entry.
pub fn put_message(
    out: &mut Vec<u8>,
    message: &MessageView<'_>,
    offset: Offset,
    publish_time_ms: u64,
    carried: &[u8],
) {
    let (start, payload) = (out.len(), message.payload.unwrap_or_default());
    out.extend_from_slice(&[0; 4]);
    match carried {
        [] => fields::put_bytes(out, 1, NO_PRODUCER),
        _ => out.extend_from_slice(carried),
    }
    fields::put_number(out, 2, offset);
    fields::put_number(out, 3, publish_time_ms);
    message.properties().for_each(|(name, text)| fields::put_pair(out, 4, name, text));
    match message.key {
        Some(key) if str::from_utf8(key).is_ok() => fields::put_bytes(out, 6, key),
        Some(key) => {
            fields::put_bytes(out, 6, BASE64_STANDARD.encode(key).as_bytes());
            fields::put_number(out, 17, 1);
        }
        None => {}
    }
    fields::put_number(out, 9, payload.len() as u64);
    if let Some(time_ms) = message.event_time_ms {
        fields::put_number(out, 12, time_ms);
    }
    if message.payload.is_none() {
        fields::put_number(out, 25, 1);
    }
    let metadata_bytes = (out.len() - start - 4) as u32;
    out[start..start + 4].copy_from_slice(&metadata_bytes.to_be_bytes());
    out.extend_from_slice(payload);
}

/// The body of the Pulsar entry that holds the message at `offset`, with that entry's first offset.
/// A message that is stored in another layout becomes an entry of its own.
pub fn entry_at(
    entry: &Entry,
    offset: Offset,
    max_bytes: usize,
) -> Option<(Offset, Cow<'_, [u8]>)> {
    let header = &entry.header;
    let converted = match header.layout {
        Layout::Pulsar(_) => return Some((header.first_offset, Cow::Borrowed(&entry.body))),
        Layout::Native | Layout::Kafka | Layout::Amqp => Converted::of(entry, max_bytes),
    };
    let body = &converted.as_ref().map_or(entry, |made| &made.entry).body;
    let message = MessageView::take(&mut &body[prefix_len(body, offset - header.first_offset)..])?;
    let mut alone = Vec::new();
    put_message(&mut alone, &message, offset, header.append_time_ms, &[]);
    Some((offset, Cow::Owned(alone)))
}
