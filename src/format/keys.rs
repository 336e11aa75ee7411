//! An entry as compaction sees it: the key of each message, and how to remove some of the messages.
//!
//! A native batch is cut into runs. Pulsar and Kafka batches keep their offset spans, and so their
//! message ids.

use std::ops::Range;

use super::batch::MessageView;
use super::compression::Compression;
pub use super::pulsar::Fate;
use super::{Entry, Layout, kafka, pulsar};
use crate::types::Offset;

/// Keys are identified by a 128-bit hash, so that a long key costs no more than a short key.
pub type KeyHash = (u64, u64);

fn hash(key: &[u8]) -> KeyHash {
    mur3::murmurhash3_x64_128(key, 0)
}

/// The contents of an entry, decoded far enough to read the keys.
pub enum Contents<'a> {
    Messages(Messages<'a>),
    /// One chunk of a larger message, with the hash of that message's name.
    Chunk {
        message: KeyHash,
        key: Option<KeyHash>,
        is_last: bool,
    },
    /// An entry whose keys cannot be read.
    Unreadable,
}

pub enum Messages<'a> {
    /// Each message, with its bytes.
    Native(Vec<(MessageView<'a>, &'a [u8])>),
    PulsarBatch(Box<pulsar::OpenBatch<'a>>),
    PulsarSingle {
        key: Option<KeyHash>,
        is_tombstone: bool,
    },
    Kafka(kafka::OpenBatch<'a>),
}

impl<'a> Contents<'a> {
    pub fn of(entry: &'a Entry, max_bytes: usize) -> Self {
        let contents = match entry.header.layout {
            Layout::Native | Layout::Amqp => {
                let mut rest = &entry.body[..];
                let messages = std::iter::from_fn(|| {
                    let before = rest;
                    Some((MessageView::take(&mut rest)?, &before[..before.len() - rest.len()]))
                });
                Some(Self::Messages(Messages::Native(messages.collect())))
            }
            Layout::Pulsar(_) => Self::of_pulsar(&entry.body, max_bytes),
            Layout::Kafka => kafka::OpenBatch::new(&entry.body, max_bytes)
                .map(Messages::Kafka)
                .map(Self::Messages),
        };
        contents.unwrap_or(Self::Unreadable)
    }

    fn of_pulsar(bytes: &'a [u8], max_bytes: usize) -> Option<Self> {
        let body = pulsar::Body::parse(bytes)?;
        let key = body.labels.key().map(|key| hash(&key));
        if let Some(chunk) = body.chunk {
            return Some(Self::Chunk {
                message: hash(chunk.message),
                key,
                is_last: chunk.is_last(),
            });
        }
        if body.batch_size.is_some() {
            let batch = pulsar::OpenBatch::new(bytes, max_bytes)?;
            return Some(Self::Messages(Messages::PulsarBatch(batch.into())));
        }
        let is_compressed = body.compression != Compression::None;
        let size_bytes = if is_compressed { body.uncompressed_bytes } else { body.payload.len() };
        let is_tombstone = body.labels.payload_is_null || size_bytes == 0;
        Some(Self::Messages(Messages::PulsarSingle { key, is_tombstone }))
    }

    /// The bytes that opening the entry has decompressed. A failure may have decompressed a lot.
    pub fn decompressed_bytes(&self, entry: &Entry) -> usize {
        match self {
            Self::Messages(Messages::PulsarBatch(batch)) => batch.size_bytes(),
            Self::Messages(Messages::Kafka(batch)) => batch.bytes.len(),
            Self::Messages(Messages::Native(_) | Messages::PulsarSingle { .. })
            | Self::Chunk { .. } => 0,
            Self::Unreadable => entry.body.len() * 64,
        }
    }

    /// Calls `visit` with each message's offset and key, and whether the message is a tombstone. A
    /// chunked message is visited at its last chunk.
    pub fn each_key(&self, first: Offset, mut visit: impl FnMut(Offset, Option<KeyHash>, bool)) {
        match self {
            Self::Messages(Messages::Native(messages)) => {
                for (offset, (message, _)) in (first..).zip(messages) {
                    visit(
                        offset,
                        message.key.map(hash),
                        message.payload.is_none_or(<[u8]>::is_empty),
                    );
                }
            }
            Self::Messages(Messages::PulsarBatch(batch)) => {
                for (offset, (labels, payload, _)) in (first..).zip(batch.places()) {
                    let key = labels.key().map(|key| hash(&key));
                    visit(offset, key, labels.payload_is_null || payload.is_empty());
                }
            }
            // As in Kafka, only a null value is a tombstone. An empty value is not.
            Self::Messages(Messages::Kafka(batch)) => {
                for (offset, (record, _)) in (first..).zip(batch.places()) {
                    record.inspect(|record| {
                        visit(offset, record.key.map(hash), record.value.is_none())
                    });
                }
            }
            Self::Messages(Messages::PulsarSingle { key, is_tombstone }) => {
                visit(first, *key, *is_tombstone)
            }
            Self::Chunk { key, is_last: true, .. } => visit(first, *key, false),
            Self::Chunk { is_last: false, .. } | Self::Unreadable => {}
        }
    }
}

impl Messages<'_> {
    /// The body of an entry that holds only the messages at `indexes`, if the layout can be cut.
    pub fn cut(&self, indexes: Range<usize>) -> Option<Vec<u8>> {
        match self {
            Self::Native(messages) => {
                Some(Vec::from_iter(messages[indexes].iter().map(|(_, bytes)| *bytes)).concat())
            }
            Self::PulsarBatch(_) | Self::PulsarSingle { .. } | Self::Kafka(_) => None,
        }
    }

    /// The body with `fate` applied to each index, for a layout that cannot be cut. `remaining`
    /// messages are not removed, and `has_changed` says whether any fate differs from the last
    /// compaction's. Returns `None` if the body should stay as it is.
    pub fn thinned(
        &self,
        remaining: u64,
        has_changed: bool,
        fate: impl Fn(usize) -> Fate,
    ) -> Option<Vec<u8>> {
        match self {
            Self::Kafka(batch) => (remaining < batch.head.count.into())
                .then(|| batch.thinned(|index| fate(index) != Fate::Remove)),
            Self::PulsarBatch(batch) => has_changed.then(|| batch.thinned(fate))?,
            Self::Native(_) | Self::PulsarSingle { .. } => None,
        }
    }
}
