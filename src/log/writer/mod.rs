//! Group commit. Records queue while the disk is busy and leave together, with no linger timer.
//! Several groups are in flight at once, and they commit in order.
//!
//! In a replica's log, a group of records is first proposed to Raft. It is written when Raft hands
//! it back as an entry, as are the entries that come from another leader.

mod flights;
mod raft_queue;
mod zeroing;

use std::collections::VecDeque;
use std::rc::Rc;
use std::task::Context;

pub use flights::{End, Flight, Flights};
pub use raft_queue::{GroupPosition, RaftQueue, note_start};

use super::LogOptions;
use super::checkpoint::Mark;
use super::error::LogError;
use super::format::{BLOCK_BYTES, GROUP_HEADER_BYTES, GroupHeader, Record};
use super::index::Row;
use super::manifest::{Segment, SegmentId};
use super::raft_group::{self, EncodedRecords, RaftGroup};
use super::store::Store;
use crate::runtime::{File, Medium};
use crate::types::RecordNumber;
use zeroing::Zeroing;

/// How long a state record that nobody awaits may wait to share a group commit.
const LAZY_MS: u64 = 10;
/// How long after the last group an empty group is written, whose header confirms that the last
/// group is durable.
const CONFIRM_AFTER_MS: u64 = 100;
const LARGE_GROUP_BYTES: usize = 1 << 20;
/// Bounds the open segment's index in memory when entries are tiny.
const MAX_SEGMENT_ROWS: usize = 256 << 10;

pub struct OpenSegment {
    pub id: SegmentId,
    pub segment: Segment,
    pub file: Rc<dyn File>,
    /// Where the next group goes.
    pub position: u64,
    /// Blocks up to here have been written at some time.
    pub zeroed: u64,
    pub rows: usize,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct WriteCounters {
    /// The synced writes. A follower's write may hold several groups.
    pub groups: u64,
    /// How many of the writes have ended.
    pub synced_groups: u64,
    pub written_bytes: u64,
    pub zeroed_bytes: u64,
    /// Entry bodies copied into write buffers.
    pub copied_bytes: u64,
}

pub struct Writer {
    options: LogOptions,
    epoch: u64,
    open: OpenSegment,
    next: Option<OpenSegment>,
    /// Segments that take no more groups and are not yet sealed, with where they end.
    finished: VecDeque<(SegmentId, u64)>,

    /// Space that was requested for an entry and is not yet available.
    asked_bytes: u64,
    queue: VecDeque<Record>,
    queued_bytes: usize,
    /// When the queue should be written. Zero is at once.
    due_ms: u64,

    /// The last group that was started.
    last: Option<GroupHeader>,
    pub flights: Flights,
    /// Present in a replica's log.
    pub raft: Option<RaftQueue>,
    /// When to write an empty group to confirm the last group, if the last group has records.
    confirm_at_ms: Option<u64>,

    /// Whether the blocks at the open segment's position hold a group that has been cut off.
    is_after_cut: bool,
    zeroing: Zeroing,
    closing: bool,
    /// False on object storage, where no group needs a later group to confirm it and zeroing ahead
    /// gains nothing.
    is_on_device: bool,
    counters: WriteCounters,
}

impl Writer {
    pub fn new(
        options: LogOptions,
        epoch: u64,
        open: OpenSegment,
        flights: Flights,
        raft: Option<RaftQueue>,
        finished: Vec<(SegmentId, u64)>,
        medium: Medium,
    ) -> Self {
        let last = flights.durable.last;
        Self {
            options,
            epoch,
            flights,
            raft,
            confirm_at_ms: last
                .filter(|last| {
                    (last.records > 0 || raft_group::has_entry(last)) && medium != Medium::Objects
                })
                .map(|_| 0),
            open,
            next: None,
            finished: finished.into(),
            asked_bytes: 0,
            queue: VecDeque::new(),
            queued_bytes: 0,
            due_ms: u64::MAX,
            last,
            is_after_cut: false,
            zeroing: Zeroing::default(),
            closing: false,
            is_on_device: medium != Medium::Objects,
            counters: WriteCounters::default(),
        }
    }

    pub fn append(&mut self, record: Record, now_ms: u64) {
        let lazy = matches!(record, Record::State(_));
        self.due_ms = self.due_ms.min(if lazy { now_ms + LAZY_MS } else { 0 });
        self.queued_bytes += record.encoded_len();
        self.queue.push_back(record);
    }

    pub fn hurry(&mut self, below: RecordNumber) {
        if below > self.appended() - self.queue.len() as u64 {
            self.due_ms = 0;
        }
    }

    pub fn appended(&self) -> RecordNumber {
        let grouped = self.raft.as_ref().map_or(0, RaftQueue::records);
        self.last.map_or(0, |last| last.next_record()) + grouped + self.queue.len() as u64
    }

    /// The end of the records that are in a group.
    pub fn ordered(&self) -> RecordNumber {
        let proposed = self.raft.as_ref().and_then(|raft| raft.proposal.as_ref());
        self.appended() - self.queue.len() as u64 - proposed.map_or(0, EncodedRecords::count)
    }

    /// The mark of a checkpoint of everything that has been appended.
    pub fn next_mark(&self) -> Mark {
        Mark { segment: self.flights.committed.segment, next_record: self.appended() }
    }

    /// How many groups are committed, and where they end in each segment that has some and is not
    /// sealed.
    pub fn committed_groups(&self) -> (u64, Vec<(SegmentId, u64)>) {
        let end = self.flights.committed;
        let earlier = self.finished.iter().copied().filter(|(id, _)| *id < end.segment);
        (end.groups(), earlier.chain([(end.segment, end.position())]).collect())
    }

    pub fn open_id(&self) -> SegmentId {
        self.open.id
    }

    pub fn is_closing(&self) -> bool {
        self.closing
    }

    pub fn counters(&self) -> WriteCounters {
        self.counters
    }

    pub fn close(&mut self) {
        self.closing = true;
    }

    /// The final number of groups, once the writer is closed, everything is written and no entry is
    /// waiting for space.
    pub fn final_groups(&self) -> Option<u64> {
        (self.closing && self.is_settled() && self.asked_bytes == 0)
            .then_some(self.flights.durable.groups())
    }

    pub fn is_settled(&self) -> bool {
        self.queue.is_empty()
            && self.next_raft_group().is_none()
            && self.raft.as_ref().is_none_or(|raft| raft.cut_from.is_none())
            && self.flights.writes() == 0
            && self.confirm_at_ms.is_none()
            && !self.zeroing.is_running()
    }

    fn next_raft_group(&self) -> Option<&RaftGroup> {
        self.raft.as_ref()?.first()
    }

    pub fn deadline_ms(&self) -> Option<u64> {
        // An overdue write is waiting for the disk or for a segment, and either wakes the task
        // without a timer.
        let due_ms = if self.queue.is_empty() { self.confirm_at_ms? } else { self.due_ms };
        (due_ms > 0 && self.flights.writes() == 0).then_some(due_ms)
    }

    /// What the open segment will have left once the queue is written, less its padding.
    fn left_bytes(&self) -> i64 {
        let open = &self.open;
        let room = if open.rows < MAX_SEGMENT_ROWS {
            open.segment.allocated_bytes as i64 - open.position as i64
        } else {
            0
        };
        room - (self.queued_bytes + self.raft.as_ref().map_or(0, RaftQueue::size_bytes)) as i64
    }

    /// Whether space is allocated for an entry of this size after the queued records. Records
    /// commit in order, so an entry without space could block the acks that would free space.
    pub fn has_room(&mut self, size_bytes: usize) -> bool {
        let needed = (size_bytes + 2 * BLOCK_BYTES) as u64;
        let has_room = self.fits(needed);
        self.asked_bytes = if has_room { 0 } else { needed };
        has_room
    }

    fn fits(&self, size_bytes: u64) -> bool {
        let (needed, left) = (size_bytes as i64, self.left_bytes());
        left >= needed
            || self
                .next
                .as_ref()
                .is_some_and(|next| next.segment.allocated_bytes as i64 + left.min(0) >= needed)
    }

    pub fn has_new_room(&self) -> bool {
        self.asked_bytes > 0 && self.fits(self.asked_bytes)
    }

    pub fn stop_asking(&mut self) {
        self.asked_bytes = 0;
    }

    /// The padded size of the smallest group that can be written next.
    fn least_group_bytes(&self) -> u64 {
        if let Some(group) = self.next_raft_group() {
            return group.padded_bytes() as u64;
        }
        let record_bytes = self.queue.front().map_or(0, Record::encoded_len);
        (self.group_overhead_bytes() + record_bytes).next_multiple_of(BLOCK_BYTES) as u64
    }

    fn group_overhead_bytes(&self) -> usize {
        GROUP_HEADER_BYTES + if self.raft.is_some() { RaftGroup::USUAL_TRAILER_BYTES } else { 0 }
    }

    /// The size for a new next segment, at least `size_bytes`. `None` if the next segment is
    /// already large enough.
    fn replacement(&self, size_bytes: u64) -> Option<u64> {
        let size_bytes =
            size_bytes.max(self.least_group_bytes()).next_multiple_of(BLOCK_BYTES as u64);
        self.next
            .as_ref()
            .is_none_or(|next| next.segment.allocated_bytes < size_bytes)
            .then_some(size_bytes)
    }

    /// The size of the next segment, if one should be made ready now.
    pub fn wanted_next(&self, segment_bytes: u64) -> Option<u64> {
        let open = &self.open;
        let well_begun =
            open.position >= open.segment.allocated_bytes / 4 || open.rows >= MAX_SEGMENT_ROWS / 4;
        let is_small = open.segment.allocated_bytes < segment_bytes / 2;
        let is_short = is_small || self.asked_bytes > 0 || self.is_nearly_out();
        self.replacement(segment_bytes.max(self.asked_bytes)).filter(|_| well_begun || is_short)
    }

    /// Like `wanted_next`, but only once the open segment is nearly full.
    pub fn needed_next(&self, segment_bytes: u64) -> Option<u64> {
        self.replacement(segment_bytes).filter(|_| self.is_nearly_out())
    }

    /// Like `wanted_next`, but only if an entry has requested space and does not fit.
    pub fn asked_next(&self, segment_bytes: u64) -> Option<u64> {
        self.replacement(segment_bytes.max(self.asked_bytes))
            .filter(|_| self.asked_bytes > 0 && !self.fits(self.asked_bytes))
    }

    fn is_nearly_out(&self) -> bool {
        self.left_bytes() < 2 * BLOCK_BYTES as i64
    }

    /// Whether an entry or the queue is waiting for a segment that it does not have.
    pub fn is_starved(&self) -> bool {
        (self.asked_bytes > 0 || self.is_nearly_out())
            && self.replacement(self.asked_bytes).is_some()
    }

    pub fn drop_next(&mut self) {
        self.next = None;
    }

    pub fn set_next(&mut self, next: OpenSegment) {
        self.next = Some(next);
    }

    /// The oldest unsealed segment and its end, once a later segment has a committed group.
    pub fn sealable(&self) -> Option<(SegmentId, u64)> {
        self.finished.front().copied().filter(|(id, _)| *id < self.flights.committed.segment)
    }

    pub fn mark_sealed(&mut self) {
        self.finished.pop_front();
    }

    pub(super) fn poll(
        &mut self,
        cx: &mut Context<'_>,
        store: &Store,
        now_ms: u64,
    ) -> Result<bool, LogError> {
        let mut started = false;
        loop {
            self.counters.synced_groups += self.flights.collect(cx, store)?;
            self.zeroing.collect(cx, &*store.disk)?;
            let has_started = match self.raft {
                None => self.start_group(now_ms),
                Some(_) => self.start_raft_groups(now_ms),
            };
            if !(has_started || self.start_zeroing(now_ms)) {
                return Ok(started);
            }
            started = true;
        }
    }

    /// Whether `size_bytes` may leave as a group while `in_flight` other groups are under way.
    fn may_leave(&self, size_bytes: usize, is_due: bool, in_flight: usize) -> bool {
        // Each group costs an fsync. Two groups in flight keep the disk busy, so the rest of the
        // depth is only for large groups.
        let large =
            size_bytes + GROUP_HEADER_BYTES >= self.options.commit_bytes.min(LARGE_GROUP_BYTES);
        let depth =
            if large { self.options.commit_depth } else { self.options.commit_depth.min(2) };
        in_flight < depth && (large || is_due)
    }

    fn is_confirmation_due(&self, now_ms: u64) -> bool {
        self.flights.writes() == 0
            && self.confirm_at_ms.is_some_and(|at| at <= now_ms || self.closing)
    }

    /// How many queued records fit in a group of `room_bytes`, and that group's size. The group stops
    /// growing at `usual_bytes`.
    fn measure_group(&self, room_bytes: usize, usual_bytes: usize) -> (usize, usize) {
        let mut size_bytes = self.group_overhead_bytes();
        for (count, record) in self.queue.iter().enumerate() {
            let longer = size_bytes + record.encoded_len();
            if longer > room_bytes || (count > 0 && longer > usual_bytes) {
                return (count, size_bytes);
            }
            size_bytes = longer;
        }
        (self.queue.len(), size_bytes)
    }

    fn room_bytes(&self) -> usize {
        self.open.segment.allocated_bytes.saturating_sub(self.open.position) as usize
    }

    /// Rolls to the next segment if the open segment has no room for a group. Returns false if the
    /// group must wait. No write extends a segment, so no write can find the disk full.
    fn make_room(&mut self) -> bool {
        let (open, needed) = (&self.open, self.least_group_bytes());
        let overflows = open.position + needed > open.segment.allocated_bytes;
        // A segment cannot follow a segment with no groups, so a new log's first segment may get an
        // empty group.
        if open.position > 0 && (overflows || open.rows >= MAX_SEGMENT_ROWS) {
            let Some(next) = self.next.take_if(|next| needed <= next.segment.allocated_bytes)
            else {
                return false;
            };
            let finished = std::mem::replace(&mut self.open, next);
            self.finished.push_back((finished.id, finished.position));
        }
        true
    }

    /// The header of an empty group at the open segment's position.
    fn next_header(&self) -> GroupHeader {
        GroupHeader {
            salt: self.open.segment.salt,
            epoch: self.epoch,
            position: self.open.position,
            durable: self.flights.durable.groups(),
            ..GroupHeader::after(self.last.as_ref())
        }
    }

    fn note_group(&mut self, flight: &Flight, now_ms: u64) {
        let needs_confirming = flight.header.records > 0 || flight.index.is_some();
        self.confirm_at_ms =
            (needs_confirming && self.is_on_device).then_some(now_ms + CONFIRM_AFTER_MS);
        self.open.position = flight.header.end();
        self.open.rows += flight.rows.len();
        self.last = Some(flight.header);
        self.counters.written_bytes += flight.header.padded_bytes() as u64;
    }

    fn note_dequeued(&mut self, size_bytes: usize) {
        self.queued_bytes -= size_bytes;
        if self.queue.is_empty() {
            self.due_ms = u64::MAX;
        }
    }

    fn start_group(&mut self, now_ms: u64) -> bool {
        let is_due = match self.queue.is_empty() {
            true => self.is_confirmation_due(now_ms),
            false => self.may_leave(
                self.queued_bytes,
                self.due_ms <= now_ms || self.closing,
                self.flights.writes(),
            ),
        };
        if !(is_due && self.make_room()) {
            return false;
        }
        let (count, size_bytes) = self.measure_group(self.room_bytes(), self.options.commit_bytes);
        let mut header = GroupHeader {
            size_bytes: size_bytes as u32,
            records: count as u32,
            ..self.next_header()
        };
        if self.zeroing.start_in(self.open.id) < header.end() {
            return false;
        }
        let write = self.open.file.write(header.position, header.padded_bytes(), &mut |buffer| {
            header.encode_group(self.queue.range(..count), buffer);
        });

        let mut rows = Vec::with_capacity(count);
        let mut position = header.position as u32 + GROUP_HEADER_BYTES as u32;
        for record in self.queue.drain(..count) {
            let record_bytes = record.encoded_len() as u32;
            if let Record::Entry(entry) = record {
                rows.push((entry.header.track, Row::new(&entry.header, position, record_bytes)));
                self.counters.copied_bytes += entry.body.len() as u64;
            }
            position += record_bytes;
        }
        self.note_dequeued(size_bytes - GROUP_HEADER_BYTES);
        let flight = Flight { segment: self.open.id, header, index: None, rows };
        self.note_group(&flight, now_ms);
        self.zeroing.note_write(size_bytes, self.flights.writes(), now_ms);
        self.counters.groups += 1;
        self.flights.start(self.open.segment.file, [flight].into_iter(), write);
        true
    }

    /// How many of its queued records a leader should propose now.
    pub fn due_proposal(&self, now_ms: u64) -> Option<usize> {
        let raft =
            self.raft.as_ref().filter(|raft| raft.proposal.is_none() && !self.queue.is_empty())?;
        let in_flight = raft.appended_below() - self.flights.committed.index;
        if !self.may_leave(self.queued_bytes, self.due_ms <= now_ms, in_flight as usize) {
            return None;
        }
        // The followers' segments end elsewhere, and a group that does not fit wastes the rest of one.
        let usual_bytes = self.options.commit_bytes.min(self.options.segment_bytes as usize / 8);
        let rooms = [
            Some(self.room_bytes().saturating_sub(raft.size_bytes())),
            self.next.as_ref().map(|next| next.segment.allocated_bytes as usize),
        ];
        rooms
            .into_iter()
            .flatten()
            .map(|room| self.measure_group(room, usual_bytes).0)
            .find(|count| *count > 0)
    }

    /// Makes a proposal of some queued records, if that is due and there is space for them.
    pub fn propose(&mut self, now_ms: u64) {
        let Some(count) = self.due_proposal(now_ms) else { return };
        let records = EncodedRecords::of(self.queue.range(..count));
        self.queue.drain(..count);
        self.note_dequeued(records.bytes().len());
        self.counters.copied_bytes += records.bytes().len() as u64;
        self.raft.as_mut().expect("only a replica proposes").proposal = Some(records);
    }

    /// Drops the records that Raft has not given an index.
    pub fn drop_unordered(&mut self) {
        self.queue.clear();
        self.note_dequeued(self.queued_bytes);
        self.raft.iter_mut().for_each(|raft| raft.proposal = None);
        self.stop_asking();
    }

    /// Writes the next Raft entries with one sync, or an empty group.
    fn start_raft_groups(&mut self, now_ms: u64) -> bool {
        let Some(raft) = self.raft.as_ref().filter(|raft| raft.cut_from.is_none()) else {
            return false;
        };
        let is_due = match raft.first() {
            // A group that has been cut off must be overwritten, or recovery would read it again.
            _ if self.is_after_cut => true,
            Some(_) => {
                self.may_leave(raft.size_bytes(), true, self.flights.writes()) && self.make_room()
            }
            None => self.queue.is_empty() && self.is_confirmation_due(now_ms) && self.make_room(),
        };
        let zeros_at = self.zeroing.start_in(self.open.id);
        let wanted_bytes = if self.is_after_cut { 0 } else { self.least_group_bytes() };
        if !is_due || zeros_at < self.open.position + wanted_bytes {
            return false;
        }
        let room_bytes = self.room_bytes().min((zeros_at - self.open.position) as usize);
        let room_bytes = if std::mem::take(&mut self.is_after_cut) { 0 } else { room_bytes };
        let raft = self.raft.as_mut().expect("it was checked above");
        let groups = raft.take(room_bytes, self.options.commit_bytes);
        let (segment, position) = (self.open.id, self.open.position);
        if let Some(first) = groups.first() {
            note_start(&mut raft.starts, GroupPosition { index: first.index, segment, position });
        }

        let size_bytes = groups.iter().map(RaftGroup::padded_bytes).sum::<usize>().max(BLOCK_BYTES);
        let (file, mut flights) = (self.open.file.clone(), Vec::with_capacity(groups.len()));
        let write = file.write(position, size_bytes, &mut |mut buffer| {
            for group in groups.iter().map(Some).chain(groups.is_empty().then_some(None)) {
                let padded_bytes = group.map_or(BLOCK_BYTES, RaftGroup::padded_bytes);
                let out =
                    buffer.split_off_mut(..padded_bytes).expect("the buffer holds every group");
                let mut header = self.next_header();
                raft_group::encode(&mut header, group, self.flights.quorum_below(), out);
                let rows =
                    group.map(|group| group.records.rows(header.position)).unwrap_or_default();
                let flight =
                    Flight { segment, header, index: group.map(|group| group.index), rows };
                self.note_group(&flight, now_ms);
                flights.push(flight);
            }
        });
        self.zeroing.note_write(size_bytes, self.flights.writes(), now_ms);
        self.counters.groups += 1;
        self.flights.start(self.open.segment.file, flights.into_iter(), write);
        true
    }

    /// Where the log is to end, once a cut has been asked for and no write is in progress.
    pub fn due_cut(&self) -> Option<End> {
        let index = self.raft.as_ref()?.cut_from?;
        let is_quiet = self.flights.writes() == 0 && !self.zeroing.is_running();
        self.flights.end_before(index).filter(|_| is_quiet)
    }

    /// Goes on from `end` in a new epoch. `reopened` has the segment of `end`, unless that is open.
    pub fn finish_cut(&mut self, end: End, epoch: u64, reopened: Option<OpenSegment>) {
        if let Some(open) = reopened {
            self.open = open;
        }
        self.open.position = end.position();
        self.finished.retain(|(id, _)| *id < end.segment);
        self.flights.cut(end);
        (self.last, self.epoch, self.is_after_cut) = (end.last, epoch, true);
        self.raft.iter_mut().for_each(|raft| raft.cut_from = None);
    }

    fn start_zeroing(&mut self, now_ms: u64) -> bool {
        let is_waiting = !self.queue.is_empty()
            || self
                .raft
                .as_ref()
                .is_some_and(|raft| raft.first().is_some() || raft.cut_from.is_some());
        if !self.is_on_device || self.closing || is_waiting || self.counters.groups <= 1 {
            return false;
        }
        let started = self.zeroing.start(&mut self.open, now_ms);
        started.map(|size_bytes| self.counters.zeroed_bytes += size_bytes).is_some()
    }
}
