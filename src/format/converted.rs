//! Converts an entry of any layout to the native layout, which every protocol can be served from.

use std::ops::Range;

use bytes::Bytes;

use super::batch::MessageView;
use super::{Entry, EntryHeader, Footprint, Layout, amqp, kafka, pulsar};
use crate::types::Offset;

/// An entry converted to the native layout, with an index of its messages.
pub struct Converted {
    pub entry: Entry,
    /// Whether `entry` holds the real messages, rather than placeholders.
    pub is_faithful: bool,
    pub publish_time_ms: u64,
    /// The fields of a Pulsar entry's metadata that each of its messages keeps, for
    /// [`pulsar::put_message`].
    pub carried: Bytes,
    /// For each message, its key hash and where it ends.
    messages: Vec<(u32, u32)>,
    /// Present if the entry is a chunk of a Pulsar message.
    pub chunk: Option<pulsar::ChunkMark>,
    /// For a Pulsar batch, each message's length-prefixed metadata, with its end in `batched_ends`.
    /// This keeps what the native layout lacks, such as the ordering key, for Pulsar consumers that
    /// get the messages one by one.
    batched_metadata: Bytes,
    batched_ends: Vec<u32>,
}

impl Converted {
    /// Converts an entry, decompressing at most `max_bytes`. Returns `None` if it is native
    /// already.
    pub fn of(entry: &Entry, max_bytes: usize) -> Option<Self> {
        match entry.header.layout {
            Layout::Native => None,
            Layout::Pulsar(_) => Some(pulsar::convert(entry, max_bytes)),
            Layout::Kafka => Some(kafka::convert(entry, max_bytes)),
            Layout::Amqp => Some(amqp::convert(entry)),
        }
    }

    pub fn size_bytes(&self) -> usize {
        size_of::<Self>()
            + self.entry.body.len()
            + size_of_val(&self.messages[..])
            + self.batched_metadata.len()
            + size_of_val(&self.batched_ends[..])
    }

    fn index(&self, offset: Offset) -> usize {
        (offset - self.entry.header.first_offset) as usize
    }

    pub fn key_hash(&self, offset: Offset) -> u32 {
        self.messages[self.index(offset)].0
    }

    /// The metadata of the messages in `run`, which must not be empty. The result is empty unless
    /// the messages are from a Pulsar batch.
    pub fn batched_metadata(&self, run: Range<Offset>) -> Bytes {
        let end_of = |index: usize| self.batched_ends.get(index).map_or(0, |end| *end as usize);
        let start = self.index(run.start).checked_sub(1).map_or(0, end_of);
        self.batched_metadata.slice(start..end_of(self.index(run.end - 1)))
    }

    /// The byte range of the messages in `run`, which must not be empty.
    pub fn locate(&self, run: Range<Offset>) -> Range<usize> {
        let end_of = |index: usize| self.messages[index].1 as usize;
        self.index(run.start).checked_sub(1).map_or(0, end_of)..end_of(self.index(run.end - 1))
    }
}

#[derive(Default)]
pub(super) struct Builder {
    body: Vec<u8>,
    messages: Vec<(u32, u32)>,
    /// The properties of the next message.
    pub properties: Vec<u8>,
    pub batched_metadata: Vec<u8>,
    pub batched_ends: Vec<u32>,
}

impl Builder {
    pub fn reserve(&mut self, size_bytes: usize) {
        self.body.reserve(size_bytes);
    }

    pub fn put(&mut self, message: MessageView<'_>, hash: u32) {
        MessageView { properties: &self.properties, ..message }.encode(&mut self.body);
        self.properties.clear();
        self.messages.push((hash, self.body.len() as u32));
    }

    pub fn finish(
        self,
        header: EntryHeader,
        is_faithful: bool,
        publish_time_ms: u64,
        carried: Bytes,
    ) -> Converted {
        let body = Bytes::from(self.body.into_boxed_slice());
        let entry = Entry {
            header: EntryHeader { layout: Layout::Native, ..header },
            footprint: Footprint::of(&body),
            body,
        };
        Converted {
            entry,
            is_faithful,
            publish_time_ms,
            carried,
            messages: self.messages,
            chunk: None,
            batched_metadata: self.batched_metadata.into_boxed_slice().into(),
            batched_ends: self.batched_ends,
        }
    }
}
