//! The layout of an entry that a Pulsar client wrote: a length, its metadata and its payload, on
//! the wire and on disk alike. `schema/pulsar.proto` names the fields that are numbers here.

pub mod batched;
mod convert;
#[cfg(any(test, feature = "fuzzing"))]
pub mod examples;
mod fields;
mod numbering;
pub mod repack;
#[cfg(test)]
mod tests;
mod thin;

use std::borrow::Cow;

use base64::prelude::{BASE64_STANDARD, Engine};

pub(super) use convert::convert;
pub use convert::{entry_at, put_message};
pub use numbering::Numbering;
pub use thin::{Fate, OpenBatch};

use super::compression::Compression;
use super::{Layout, PulsarLayout};
use crate::types::{ErrorCode, Refusal, key_hash};

/// Limits a batch's claimed message count. The broker cannot verify the count of a compressed
/// batch, and keeps state for each message.
pub const MAX_BATCH_MESSAGES: u32 = 1 << 18;
/// Limits an entry's claimed decompressed size, since consumers allocate that much.
const MAX_CLAIMED_BYTES: usize = 1 << 30;
const MAX_CHUNKS: u32 = 100_000;
/// A length, and metadata that holds only the size of an empty payload.
const MIN_MESSAGE_BYTES: usize = 6;

/// What the metadata of an entry and that of a message in a batch have in common.
#[derive(Clone, Copy, Debug, Default)]
pub struct Labels<'a> {
    key: Option<&'a [u8]>,
    key_is_base64: bool,
    key_is_null: bool,
    pub ordering_key: Option<&'a [u8]>,
    pub event_time_ms: Option<u64>,
    pub payload_is_null: bool,
    /// The metadata itself, and the field in it that holds properties.
    properties: (&'a [u8], u32),
}

impl<'a> Labels<'a> {
    pub fn key(&self) -> Option<Cow<'a, [u8]>> {
        let key = self.key.filter(|_| !self.key_is_null)?;
        let decoded = self.key_is_base64.then(|| BASE64_STANDARD.decode(key).ok()).flatten();
        Some(decoded.map_or(key.into(), Cow::Owned))
    }

    /// The hash of the ordering key, or else of the key. `None` if the message has neither.
    fn key_hash(&self) -> Option<u32> {
        self.ordering_key.map(key_hash).or_else(|| self.key().map(|key| key_hash(&key)))
    }

    /// Calls `visit` with each property. Invalid UTF-8, which C++ clients can send, is replaced.
    pub fn each_property(&self, mut visit: impl FnMut(&str, &str)) {
        fields::each(self.properties.0, |field, value| {
            if field == self.properties.1 {
                let (name, text) = fields::pair(value.bytes()?)?;
                visit(&String::from_utf8_lossy(name), &String::from_utf8_lossy(text));
            }
            Some(())
        });
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Chunk<'a> {
    /// The same in every chunk of a message.
    pub message: &'a [u8],
    pub index: u32,
    pub count: u32,
    /// The size of the whole message.
    size_bytes: u32,
}

impl Chunk<'_> {
    pub fn is_last(&self) -> bool {
        self.index + 1 == self.count
    }

    pub fn mark(&self) -> ChunkMark {
        let message = mur3::murmurhash3_x64_128(self.message, 0).0;
        ChunkMark { message, is_first: self.index == 0, is_last: self.is_last() }
    }
}

/// Identifies a chunk's message, so that the message's other chunks can be found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ChunkMark {
    /// A hash of the message's name. A producer that restarts may use a name again.
    pub message: u64,
    pub is_first: bool,
    pub is_last: bool,
}

impl ChunkMark {
    /// `None` unless the entry is a chunk.
    #[inline]
    pub fn of(entry: &super::Entry) -> Option<Self> {
        entry.header.layout.chunk(&entry.body)
    }
}

/// An entry's body, with its metadata read.
#[derive(Clone, Copy, Debug, Default)]
pub struct Body<'a> {
    pub producer: &'a [u8],
    pub sequence: u64,
    pub publish_time_ms: u64,
    pub labels: Labels<'a>,
    pub compression: Compression,
    pub uncompressed_bytes: usize,
    /// Present for a batch, even of one.
    pub batch_size: Option<u32>,
    pub is_encrypted: bool,
    pub schema_version: Option<&'a [u8]>,
    pub deliver_at_ms: Option<u64>,
    /// Whether it is one of Pulsar's internal markers.
    pub is_marker: bool,
    /// Whether its metadata names a transaction. Some clients name one only in their command.
    pub names_transaction: bool,
    /// Whether it is one of the markers by which Pulsar's brokers replicate a subscription's
    /// position.
    pub is_subscription_marker: bool,
    /// The cluster that first stored the entry, if the entry was geo-replicated.
    pub replicated_from: Option<&'a [u8]>,
    pub chunk: Option<Chunk<'a>>,
    pub payload: &'a [u8],
}

fn take_sized<'a>(bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
    let size = u32::from_be_bytes(bytes.split_off(..4)?.try_into().ok()?);
    bytes.split_off(..size as usize)
}

fn count(value: fields::Value<'_>) -> Option<u32> {
    Some(i32::try_from(value.number()?).ok()? as u32)
}

impl<'a> Body<'a> {
    /// Parses an entry's body. `None` for any body that some Pulsar client could not parse, since
    /// such an entry would block that client's subscription.
    pub fn parse(mut body: &'a [u8]) -> Option<Self> {
        let metadata = take_sized(&mut body)?;
        let mut this = Self { payload: body, ..Self::default() };
        let (mut seen, mut chunk) = (0, Chunk::default());
        this.labels.properties = (metadata, 4);
        fields::each(metadata, |field, value| {
            seen |= 1u32.checked_shl(field).unwrap_or(0);
            match field {
                1 => this.producer = value.bytes()?,
                2 => this.sequence = value.number()?,
                3 => this.publish_time_ms = value.number()?,
                4 => _ = fields::pair(value.bytes()?)?,
                6 => this.labels.key = Some(value.bytes()?),
                8 => this.compression = Compression::from_number(value.number()?)?,
                9 => this.uncompressed_bytes = count(value)? as usize,
                11 => this.batch_size = Some(count(value)?),
                12 => this.labels.event_time_ms = Some(value.number()?).filter(|time| *time > 0),
                13 => this.is_encrypted = check_encryption_key(value.bytes()?).map(|()| true)?,
                16 => this.schema_version = Some(value.bytes()?),
                17 => this.labels.key_is_base64 = value.number()? != 0,
                18 => this.labels.ordering_key = Some(value.bytes()?),
                19 => this.deliver_at_ms = Some(value.number()?).filter(|at| *at as i64 > 0),
                20 => {
                    this.is_marker = true;
                    this.is_subscription_marker = matches!(value.number(), Some(10..=13));
                }
                22 | 23 => this.names_transaction = true,
                25 => this.labels.payload_is_null = value.number()? != 0,
                26 => chunk.message = value.bytes()?,
                27 => chunk.count = count(value)?,
                28 => chunk.size_bytes = count(value)?,
                29 => chunk.index = count(value)?,
                30 => this.labels.key_is_null = value.number()? != 0,
                5 => this.replicated_from = Some(value.bytes()?),
                7 | 14 | 15 => _ = value.bytes()?,
                24 => _ = value.number()?,
                _ => {}
            }
            Some(())
        })?;
        this.chunk = (chunk.count > 1).then_some(chunk);
        let has = |fields: &[u32]| fields.iter().all(|field| seen >> field & 1 == 1);
        let is_chunk_possible =
            has(&[26, 28, 29]) && chunk.index < chunk.count && this.batch_size.is_none();
        (has(&[1, 2, 3]) && (this.chunk.is_none() || is_chunk_possible)).then_some(this)
    }

    pub fn count(&self) -> u32 {
        self.batch_size.unwrap_or(1)
    }

    /// The metadata has the producer's name, its sequence number and the time.
    pub fn metadata_hash(&self) -> u64 {
        mur3::murmurhash3_x64_128(self.labels.properties.0, 0).0
    }

    /// The hash that assigns the whole entry to a key-shared consumer. Entries without a key spread
    /// evenly, and the chunks of one message stay together.
    pub fn key_hash(&self) -> u32 {
        self.labels.key_hash().unwrap_or_else(|| {
            key_hash(&[self.producer, b"-", self.sequence.to_string().as_bytes()].concat())
        })
    }

    /// Validates the sizes and counts that the metadata claims, as far as is possible without
    /// decompressing.
    pub fn check(&self, max_message_bytes: usize) -> Result<Layout, Refusal> {
        let is_compressed = self.compression != Compression::None;
        let size_bytes = if is_compressed { self.uncompressed_bytes } else { self.payload.len() };
        let most_bytes = self.compression.most_from(self.payload.len()).min(MAX_CLAIMED_BYTES);
        // A chunk gives the size of its whole message.
        if size_bytes > most_bytes && self.chunk.is_none() {
            return Err(Refusal::malformed(format!(
                "{} compressed bytes claim to stand for {size_bytes}, and cannot pass {most_bytes}",
                self.payload.len()
            )));
        }
        if let Some(chunk) = self.chunk
            && (chunk.count > MAX_CHUNKS
                || size_bytes.max(chunk.size_bytes as usize) > MAX_CLAIMED_BYTES)
        {
            let message = format!(
                "a chunked message may have {MAX_CLAIMED_BYTES} bytes in {MAX_CHUNKS} chunks; split it"
            );
            return Err(Refusal::new(ErrorCode::TooLarge, message));
        }
        if let Some(count) = self.batch_size {
            self.check_batch(count, size_bytes)?;
        }
        Ok(Layout::Pulsar(PulsarLayout {
            compression: self.compression,
            is_batch: self.batch_size.is_some(),
            is_sealed: self.is_encrypted || (is_compressed && size_bytes > max_message_bytes),
            is_chunk: self.chunk.is_some(),
        }))
    }

    fn check_batch(&self, count: u32, size_bytes: usize) -> Result<(), Refusal> {
        if count == 0 || count as usize > size_bytes / MIN_MESSAGE_BYTES {
            let message = format!("a batch of {size_bytes} bytes cannot hold {count} messages");
            return Err(Refusal::malformed(message));
        }
        if count > MAX_BATCH_MESSAGES {
            let message = format!(
                "a batch has {count} messages; have the producer batch up to {MAX_BATCH_MESSAGES}"
            );
            return Err(Refusal::new(ErrorCode::TooLarge, message));
        }
        if self.compression == Compression::None && !self.is_encrypted {
            let mut rest = self.payload;
            if (0..count).any(|_| take_message(&mut rest).is_none()) || !rest.is_empty() {
                let message = format!("a batch does not hold the {count} messages that it claims");
                return Err(Refusal::malformed(message));
            }
        }
        Ok(())
    }
}

fn check_encryption_key(bytes: &[u8]) -> Option<()> {
    fields::pair(bytes)?;
    fields::each(bytes, |field, value| match field {
        3 => fields::pair(value.bytes()?).map(drop),
        _ => Some(()),
    })
}

/// Takes the next message off the front of an uncompressed batch.
#[inline]
pub(super) fn take_message<'a>(batch: &mut &'a [u8]) -> Option<(Labels<'a>, &'a [u8])> {
    let metadata = take_sized(batch)?;
    let (mut labels, mut size) = (Labels { properties: (metadata, 1), ..Labels::default() }, None);
    fields::each(metadata, |field, value| {
        match field {
            1 => _ = fields::pair(value.bytes()?)?,
            2 => labels.key = Some(value.bytes()?),
            3 => size = Some(count(value)?),
            4 | 8 => _ = value.number()?,
            5 => labels.event_time_ms = Some(value.number()?).filter(|time| *time > 0),
            6 => labels.key_is_base64 = value.number()? != 0,
            7 => labels.ordering_key = Some(value.bytes()?),
            9 => labels.payload_is_null = value.number()? != 0,
            10 => labels.key_is_null = value.number()? != 0,
            _ => {}
        }
        Some(())
    })?;
    Some((labels, batch.split_off(..size? as usize)?))
}
