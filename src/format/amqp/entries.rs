//! Joins the messages for one partition into entries. AMQP has no batches, and an entry for each message would cost a
//! record, an index entry and a delivery each.

use std::ops::Range;

use super::{LAYOUT, Message};
use crate::format::batch::MAX_BATCH_MESSAGES;
use crate::format::forwarded::{ForwardedEntry, Stream};
use crate::types::extend_runs;

const ENTRY_BYTES: usize = 128 << 10;
/// A message whose copies would take more than this is an entry of its own, whose bytes all its copies share.
const MAX_COPIED_BYTES: usize = 64 << 10;
/// The memory of an entry, beyond its bytes.
const ENTRY_OVERHEAD_BYTES: usize = 256;

/// A message on its way to some partitions.
pub struct Outgoing<'a> {
    message: Message<'a>,
    /// The shared entry, if there is one, and the part of its size that each copy is charged.
    shared: Option<(ForwardedEntry, usize)>,
    pub deliver_at_ms: Option<u64>,
    /// The message's sequence number and its series, if it is to be deduplicated.
    pub number: Option<(u64, Stream)>,
}

impl<'a> Outgoing<'a> {
    #[inline]
    pub fn new(message: Message<'a>, copies: usize) -> Self {
        let shared = (message.size_bytes() * copies > MAX_COPIED_BYTES).then(|| {
            let mut body = Vec::with_capacity(message.size_bytes());
            message.encode(&mut body);
            (
                ForwardedEntry::new(LAYOUT, 1, body.into_boxed_slice().into()),
                message.size_bytes() / copies,
            )
        });
        Self { message, shared, deliver_at_ms: None, number: None }
    }
}

#[derive(Default)]
pub struct EntryBuilder {
    entries: Vec<ForwardedEntry>,
    /// The entry that is still growing.
    body: Vec<u8>,
    count: u32,
    sequences: Vec<Range<u64>>,
    /// What all messages of that entry have in common.
    common: (Option<u64>, Stream),
}

impl EntryBuilder {
    /// Adds a message, and returns the memory that it takes.
    #[inline]
    pub fn push(&mut self, outgoing: &Outgoing<'_>) -> usize {
        let Outgoing { message, shared, deliver_at_ms, number } = outgoing;
        let common = (*deliver_at_ms, number.map(|(_, stream)| stream).unwrap_or_default());
        let is_full = self.body.len() + message.size_bytes() > ENTRY_BYTES
            || self.count == MAX_BATCH_MESSAGES;
        if is_full || shared.is_some() || common != self.common || deliver_at_ms.is_some() {
            self.end_entry();
            self.common = common;
        }
        if let Some((number, _)) = number {
            extend_runs(&mut self.sequences, *number..number + 1);
        }
        if let Some((entry, share_bytes)) = shared {
            self.add(entry.clone());
            return share_bytes + ENTRY_OVERHEAD_BYTES;
        }
        message.encode(&mut self.body);
        self.count += 1;
        message.size_bytes() + if self.count == 1 { ENTRY_OVERHEAD_BYTES } else { 0 }
    }

    /// Adds entries that are complete.
    pub fn extend(&mut self, entries: Vec<ForwardedEntry>) {
        self.end_entry();
        self.entries.extend(entries);
    }

    /// Makes the next message start an entry.
    pub fn end_entry(&mut self) {
        if self.count > 0 {
            let (body, count) = (std::mem::take(&mut self.body), std::mem::take(&mut self.count));
            self.add(ForwardedEntry::new(LAYOUT, count, body.into_boxed_slice().into()));
        }
    }

    fn add(&mut self, entry: ForwardedEntry) {
        let ((deliver_at_ms, stream), sequences) =
            (self.common, std::mem::take(&mut self.sequences));
        self.entries.push(ForwardedEntry { deliver_at_ms, stream, sequences, ..entry });
    }

    pub fn finish(mut self) -> Vec<ForwardedEntry> {
        self.end_entry();
        self.entries
    }
}
