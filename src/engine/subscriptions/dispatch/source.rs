//! What every dispatch rule works with: access to a partition's entries, and a way to send their
//! messages to consumers.

use std::ops::Range;

use bytes::Bytes;

use super::{Consumer, Priorities, Progress};
use crate::engine::context::cache::{Cache, Cached, Readable};
use crate::engine::context::event_queue::EventQueue;
use crate::engine::context::scheduler::Task;
use crate::engine::partition::delays::Delays;
use crate::engine::partition::retained::{EntryLookup, RetainedRanges};
use crate::engine::request::entries::{EntryShape, WholeEntry};
use crate::engine::subscriptions::allowance::Allowance;
use crate::engine::subscriptions::cursor::Cursor;
use crate::engine::subscriptions::queue::schedule::Schedule;
use crate::engine::transactions::Isolation;
use crate::engine::{Acquired, Event, EventKind};
use crate::format::ChunkMark;
use crate::format::Entry;
use crate::format::batch::{self, MessageView};
use crate::quota::fair::Share;
use crate::types::{Offset, TrackId, key_hash};

/// The frame overhead of a message that is sent on its own, apart from its consumer's name.
const MESSAGE_FRAME_BYTES: usize = 96;

/// The view of a partition that a dispatcher gets for one run.
pub struct Source<'a> {
    pub task: Task,
    pub share: Share,
    pub allowance: Allowance,
    pub retained: &'a RetainedRanges,
    /// Set by a rule whose consumer reads compacted.
    pub compacted_since: Option<Offset>,
    /// Set by a rule whose consumer sees a compacted topic as a poll does.
    pub reads_as_poll: bool,
    /// A message that has been redelivered this often is on its last attempt.
    pub last_attempt: Option<u32>,
    /// The end of the deliverable messages, which are committed and, if necessary, sifted.
    pub end: Offset,
    /// Whether an entry that is not in memory can be read from disk.
    pub stored: bool,
    /// Whether Pulsar batches are delivered message by message.
    pub splits: bool,
    pub now_ms: u64,
    pub cursor: &'a Cursor,
    /// The delayed messages to skip, if the subscription honours delays.
    pub delays: Option<&'a Delays>,
    /// Whether the whole subscription waits for a message that is backing off. A cumulative ack
    /// would otherwise cover the skipped message.
    pub is_paused: bool,
    /// The messages in a back-off, which are also skipped.
    pub backoffs: Option<&'a Schedule>,
    pub priorities: Option<&'a Priorities>,
    /// See [`crate::engine::Delivery::is_recovered`].
    pub recovered_below: Offset,
    /// Set when a consumer is skipped because its client's prefetch queue is being kept empty for
    /// another consumer's trial.
    pub has_paused_client: bool,
    pub cache: &'a Cache,
    pub event_queue: &'a mut EventQueue,
}

impl<'a> Source<'a> {
    /// The entry that holds `offset`, or `None` if the message is permanently lost, and an offset
    /// up to which the same answer holds. `until` says how far to read if the entry is on disk.
    pub(super) fn look(
        &self,
        offset: Offset,
        until: impl FnOnce() -> Offset,
    ) -> Result<(Option<&'a Cached>, Offset), Progress> {
        let found = match self.reads_as_poll {
            true => self.retained.look_for_poll(self.cache, offset, Isolation::ReadCommitted),
            false => self.retained.look(self.cache, offset, self.compacted_since),
        };
        match found {
            EntryLookup::Entry(entry, end) => Ok((Some(entry), end)),
            EntryLookup::Gone(end) => Ok((None, end)),
            EntryLookup::OnDisk(track) if self.stored => {
                Err(Progress::Needs(track, offset..until()))
            }
            EntryLookup::OnDisk(track) => Ok((
                None,
                self.cache
                    .at_or_after(track, offset)
                    .map_or(self.end, |next| next.header.first_offset),
            )),
        }
    }

    pub(super) fn entry(
        &self,
        offset: Offset,
        until: impl FnOnce() -> Offset,
    ) -> Result<Option<&'a Cached>, Progress> {
        Ok(self.look(offset, until)?.0)
    }

    /// Whether the message at `offset` is delayed or backing off, and an offset up to which the
    /// same answer holds.
    pub(super) fn is_waiting(&self, offset: Offset) -> (bool, Offset) {
        let delayed = self.delays.map_or((false, Offset::MAX), |delays| delays.look(offset));
        match self.backoffs.map(|backoffs| backoffs.look(offset)) {
            Some((is_resting, until)) if !delayed.0 => (is_resting, until.min(delayed.1)),
            _ => delayed,
        }
    }

    /// Whether the consumer has permits and room on its socket, and the subscription may send more.
    pub(super) fn is_ready(&mut self, consumer: &Consumer) -> bool {
        consumer.permits() > 0
            && !self.is_paused
            && !self.allowance.is_spent()
            && !self.is_client_paused(consumer)
            && self.event_queue.has_room(consumer.session, self.share, self.task)
    }

    fn is_client_paused(&mut self, consumer: &Consumer) -> bool {
        let is_paused = consumer.is_paused();
        self.has_paused_client |= is_paused;
        is_paused
    }

    /// How many of the entry's messages a consumer that is ready may be sent.
    pub(super) fn most(&self, consumer: &Consumer, entry: &Entry) -> u64 {
        consumer.permits().min(self.allowance.most_of(entry.header.count, entry.body.len()))
    }

    /// The entry in the native layout. If this turn has used up its conversion budget, the
    /// conversion waits for the next turn.
    pub(super) fn readable(&self, entry: &'a Cached) -> Result<Readable<'a>, Progress> {
        if entry.needs_converting() && self.cache.has_converted_enough() {
            return Err(Progress::More);
        }
        Ok(self.cache.readable(entry))
    }

    /// Like `readable`, but leaves the entry in its own layout if the consumer reads that.
    #[inline]
    pub(super) fn readable_by(
        &self,
        to: &Consumer,
        entry: &'a Cached,
    ) -> Result<Readable<'a>, Progress> {
        let stored = to.queue_options.and_then(|options| entry.unconverted(options.layout));
        stored.map_or_else(|| self.readable(entry), Ok)
    }

    pub(super) fn goes_whole(&self, entry: &Entry) -> bool {
        EntryShape::of(&entry.header).goes_whole(self.splits)
    }

    /// The key hash for all the entry's messages, if the entry is delivered whole.
    pub(super) fn entry_hash(&self, entry: &Entry) -> Option<u32> {
        self.goes_whole(entry).then(|| entry.header.layout.key_hash(&entry.body).unwrap_or(0))
    }

    pub(super) fn tell(&mut self, to: &Consumer, kind: EventKind, cost_bytes: usize) {
        self.event_queue.send(
            to.session,
            Event { request: 0, handle: to.handle, released: false, cost_bytes, kind },
        );
    }

    /// Sends the messages `run`, which have one redelivery count and whose bytes are `body`.
    pub(super) fn deliver(
        &mut self,
        to: &mut Consumer,
        from: Readable<'_>,
        run: Range<Offset>,
        body: Bytes,
    ) {
        let count = run.end - run.start;
        to.take(run.clone(), body.len(), self.now_ms);
        to.remember_chunk(run.start, from.converted.and_then(|converted| converted.chunk));
        self.allowance.spend(count, body.len());
        let mut cost_bytes =
            self.event_queue.charge(to.session, count, body.len(), from.entry.footprint);
        let mut delivery =
            from.delivery(run.clone(), body, self.cursor.redeliveries_at(run.start).0);
        delivery.is_recovered = run.start < self.recovered_below;
        if to.takes_entries() || to.queue_options.is_some() {
            let (carried, batched) = delivery.source_metadata();
            let frames_bytes = count as usize
                * (MESSAGE_FRAME_BYTES + to.name.len() + carried.len())
                + batched.len();
            cost_bytes +=
                self.event_queue.charge_copy(to.session, delivery.body.len() + frames_bytes);
        }
        self.tell(to, EventKind::Deliver(delivery), cost_bytes);
    }

    /// Sends the messages `run`, which have one redelivery count, as their entry's record batch. Returns those that it
    /// has sent. A message's last attempt is sent alone, so that no other message's failure can use it up.
    pub(super) fn deliver_locked(
        &mut self,
        to: &mut Consumer,
        entry: &Cached,
        run: Range<Offset>,
    ) -> Result<Range<Offset>, Progress> {
        if self.cache.has_converted_enough() {
            return Err(Progress::More);
        }
        let redelivery_count = self.cursor.redeliveries_at(run.start).0;
        let is_last_attempt = self.last_attempt.is_some_and(|last| redelivery_count >= last.max(1));
        let run = if is_last_attempt { run.start..run.start + 1 } else { run };
        let ((batch, footprint), count) = (self.cache.whole_batch(entry, 0), run.end - run.start);
        to.take(run.clone(), batch.size_bytes(), self.now_ms);
        let own_bytes = batch.size_bytes() * count as usize / entry.header.count as usize;
        self.allowance.spend(count, own_bytes);
        let cost_bytes = self.event_queue.charge(to.session, count, own_bytes, footprint);
        if is_last_attempt {
            to.revoke_permits();
        }
        let acquired = Acquired { offsets: run.clone(), redelivery_count, is_last_attempt, batch };
        self.tell(to, EventKind::Acquired(acquired.into()), cost_bytes);
        Ok(run)
    }

    /// Sends an entry as stored, with a mask that selects the messages `runs`. `runs` must not be
    /// empty.
    pub(super) fn deliver_whole(
        &mut self,
        to: &mut Consumer,
        entry: &Entry,
        runs: &[Range<Offset>],
    ) {
        let (offsets, mut mask, mut count) = (entry.header.offsets(), Vec::new(), 0);
        if runs[0] != offsets {
            mask.resize(entry.header.count.div_ceil(64) as usize, 0);
            let indexes =
                runs.iter().flat_map(Range::clone).map(|offset| (offset - offsets.start) as usize);
            indexes.for_each(|index| mask[index / 64] |= 1 << (index % 64));
        }
        for run in runs {
            to.take(run.clone(), if count == 0 { entry.body.len() } else { 0 }, self.now_ms);
            count += run.end - run.start;
        }
        to.remember_batch(offsets.clone());
        to.remember_chunk(offsets.start, ChunkMark::of(entry));
        self.allowance.spend(count, entry.body.len());
        let cost_bytes =
            self.event_queue.charge(to.session, count, entry.body.len(), entry.footprint)
                + self.event_queue.charge_copy(to.session, 20 * mask.len());
        let whole = WholeEntry {
            first_offset: offsets.start,
            checksum: entry.header.checksum,
            redelivery_count: self.cursor.redeliveries_at(runs[0].start).0,
            mask,
            body: entry.body.clone(),
        };
        self.tell(to, EventKind::DeliverWhole(whole), cost_bytes);
    }
}

/// A message's key hash, and its byte range if its entry is stored in the native layout.
#[derive(Clone, Copy, Default)]
pub struct Keyed {
    pub hash: u32,
    pub start: u32,
    pub end: u32,
}

/// Where the last slice of an entry ended, so that taking a large batch a few messages at a time
/// does not scan the batch from the start each time.
#[derive(Clone, Copy, Default)]
pub struct Bookmark {
    /// The entry's track and end offset. On another track, the same offset has a different
    /// position.
    entry: (TrackId, Offset),
    offset: Offset,
    position: usize,
}

impl Bookmark {
    /// The bytes of the messages `run` within the entry's body.
    fn locate(&mut self, readable: Readable<'_>, run: Range<Offset>) -> Range<usize> {
        let Readable { entry, converted } = readable;
        if run.is_empty() {
            return 0..0;
        }
        if let Some(converted) = converted {
            return converted.locate(run);
        }
        let offsets = entry.header.offsets();
        let marked = (entry.header.track, offsets.end);
        if self.entry != marked || self.offset <= offsets.start || self.offset > run.start {
            *self = Self { entry: marked, offset: offsets.start, position: 0 };
        }
        let start = self.position
            + batch::prefix_len(&entry.body[self.position..], run.start - self.offset);
        let end = if run.end == offsets.end {
            entry.body.len()
        } else {
            start + batch::prefix_len(&entry.body[start..], run.end - run.start)
        };
        *self = Self { entry: marked, offset: run.end, position: end };
        start..end
    }

    /// Calls `visit` with each message of `run` until it returns false. Returns the offset after
    /// the last message visited.
    #[inline]
    pub fn walk(
        &mut self,
        readable: Readable<'_>,
        run: Range<Offset>,
        mut visit: impl FnMut(Offset, &MessageView<'_>) -> bool,
    ) -> Offset {
        let (body, mut next) = (&readable.entry.body, run.start);
        let mut rest = &body[self.locate(readable, run.start..run.start + 1).start..];
        while next < run.end {
            next += 1;
            if !visit(next - 1, &MessageView::take(&mut rest).unwrap_or_default()) {
                break;
            }
        }
        self.offset = next;
        self.position = body.len() - rest.len();
        // A converted entry has its own table of positions, so the bookmark is cleared.
        self.entry = if readable.converted.is_some() { Default::default() } else { self.entry };
        next
    }

    pub fn slice(&mut self, readable: Readable<'_>, run: Range<Offset>) -> Bytes {
        readable.entry.body.slice(self.locate(readable, run))
    }

    /// The key hash and byte range of each message of `run`.
    pub fn keyed<'a>(
        &mut self,
        readable: Readable<'a>,
        run: Range<Offset>,
    ) -> impl Iterator<Item = Keyed> + use<'a> {
        let bytes = self.locate(readable, run.clone());
        let mut rest = &readable.entry.body[bytes.clone()];
        run.map(move |offset| {
            if let Some(converted) = readable.converted {
                return Keyed { hash: converted.key_hash(offset), ..Keyed::default() };
            }
            let start = (bytes.end - rest.len()) as u32;
            // A message without a key has no order to keep, so such messages are spread evenly.
            let key = MessageView::take(&mut rest).and_then(|message| message.key);
            Keyed {
                hash: key_hash(key.unwrap_or(&offset.to_le_bytes())),
                start,
                end: (bytes.end - rest.len()) as u32,
            }
        })
    }
}
