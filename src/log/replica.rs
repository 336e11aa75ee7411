//! A log as the storage of one Raft replica. Raft decides what is appended, cut off, committed and
//! purged, and the log stores each entry once, as a group in a segment.

use std::ops::Range;
use std::rc::Rc;

use futures_util::future::LocalBoxFuture;

use super::checkpoint::{self, Checkpoint, Draft, Mark};
use super::error::LogError;
use super::manifest::data_name;
use super::raft_group::{EncodedRecords, RaftGroup, Trailer};
use super::raft_recovery::{RaftRecovery, Recovered, ReplicaSection};
use super::recovery::{self, Reader};
use super::scan::Scanner;
use super::store::Store;
use super::writer::{GroupPosition, RaftQueue};
use super::{Log, LogOptions, incoming};
use crate::runtime::Disk;
use crate::types::{Offset, RecordNumber, TrackId};

/// Returns what Raft needs to know of the entries below an index, for a checkpoint.
pub type Summarize = Box<dyn Fn(u64) -> Vec<u8>>;

/// How far a replica's log has got. Each field is the first Raft index that has not reached that
/// point, and `committed <= durable <= appended`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RaftPositions {
    pub appended: u64,
    pub durable: u64,
    pub committed: u64,
}

impl Log {
    /// Makes an empty log for a replica, whose first entry will have the index `next_index`.
    pub async fn create_replica(
        disk: &dyn Disk,
        options: LogOptions,
        next_index: u64,
        summary: Vec<u8>,
    ) -> Result<(), LogError> {
        let section = ReplicaSection { index: next_index, summary, ..ReplicaSection::default() };
        recovery::create(disk, options, Some(section.encode())).await
    }

    /// Turns a log that [`Log::open`] has just opened into a replica's log, in which all that it
    /// holds is committed. `state` must reflect every record.
    pub async fn become_replica(
        self,
        state: Vec<u8>,
        next_index: u64,
        summary: Vec<u8>,
    ) -> Result<(), LogError> {
        let section = ReplicaSection { index: next_index, ..self.section(summary) };
        let mark = self.writer.next_mark();
        let file = Checkpoint { mark, replica: Some(section.encode()), state }.to_file();
        checkpoint::save(&*self.store.disk, 0, file.clone()).await?;
        checkpoint::save(&*self.store.disk, 1, file).await
    }

    /// Puts a snapshot that has been received whole in place, or removes one that has not.
    pub async fn finish_incoming(disk: &dyn Disk) -> Result<(), LogError> {
        incoming::finish_or_discard(disk).await
    }

    /// Recovers a replica's log. It replays no record: see [`Log::replay_start`] for that.
    pub async fn open_replica(
        disk: Rc<dyn Disk>,
        options: LogOptions,
        summarize: Summarize,
    ) -> Result<(Self, Recovered), LogError> {
        incoming::finish_or_discard(&*disk).await?;
        let mut raft = RaftRecovery::default();
        let log = recovery::recover(disk, options, Reader::Replica(&mut raft)).await?;
        Ok((Self { summarize: Some(summarize), ..log }, raft.found))
    }

    fn raft(&self) -> &RaftQueue {
        self.writer.raft.as_ref().expect("the log was opened as a replica's")
    }

    fn raft_mut(&mut self) -> &mut RaftQueue {
        self.writer.raft.as_mut().expect("the log was opened as a replica's")
    }

    pub fn raft_positions(&self) -> RaftPositions {
        let (flights, raft) = (&self.writer.flights, self.raft());
        let durable = flights.durable.index.min(raft.cut_from.unwrap_or(u64::MAX));
        RaftPositions {
            appended: raft.appended_below(),
            durable,
            committed: flights.committed.index,
        }
    }

    /// Whether [`Log::proposal`] may have something new.
    pub fn is_proposal_due(&self, now_ms: u64) -> bool {
        self.writer.due_proposal(now_ms).is_some()
    }

    /// The appended records that a leader should give to Raft next. They stay the same until
    /// [`Log::end_proposal`].
    pub fn proposal(&mut self, now_ms: u64) -> Option<EncodedRecords> {
        self.writer.propose(now_ms);
        self.raft().proposal.clone()
    }

    /// Call when Raft has made an entry of the proposal, before appending that entry.
    pub fn end_proposal(&mut self) {
        self.raft_mut().proposal = None;
    }

    /// The number that the first record of the next entry will have.
    pub fn next_entry_record(&self) -> RecordNumber {
        self.writer.ordered()
    }

    /// Drops what a leader has appended and Raft has not, and any checkpoint that may reflect it.
    pub fn stop_leading(&mut self) {
        self.writer.drop_unordered();
        self.upkeep.stop_asking();
        self.upkeep.abandon_checkpoint();
    }

    /// Drops the queries of a state machine that has ended, whose successor would take the answers for its own.
    pub fn drop_queries(&mut self) {
        self.reads.clear();
    }

    pub fn append_entry(&mut self, group: RaftGroup) {
        self.raft_mut().push(group);
    }

    /// Removes the entries from `index` on, none of which may be committed. Append no entry while
    /// [`Log::is_cutting`].
    pub fn cut_entries(&mut self, index: u64) {
        assert!(index >= self.raft_positions().committed, "a committed entry cannot be cut off");
        let is_written = self.writer.flights.end_before(index).is_some();
        let raft = self.raft_mut();
        raft.drop_from(index);
        if is_written {
            raft.cut_from = Some(index);
        }
    }

    pub fn is_cutting(&self) -> bool {
        self.raft().cut_from.is_some()
    }

    /// Reports that a majority has the entries below `index`.
    pub fn commit_entries(&mut self, index: u64) {
        self.writer.flights.commit(index, &self.store);
    }

    /// The first entry of each segment that the Raft log still has, oldest first.
    pub fn segment_starts(&self) -> &[GroupPosition] {
        &self.raft().starts
    }

    /// Purging the entries below the result would let the log reclaim space.
    pub fn wanted_purge(&self) -> Option<u64> {
        let segment = self.upkeep.waits_for_purge()?;
        self.segment_starts().iter().find(|start| start.segment > segment).map(|start| start.index)
    }

    /// Lets the log reclaim the segments that it wants to, if they have only entries below `index`.
    pub fn purge_entries(&mut self, index: u64) {
        let index = index.min(self.wanted_purge().unwrap_or(0));
        let starts = &mut self.raft_mut().starts;
        let count = starts.partition_point(|start| start.index <= index).saturating_sub(1);
        if count > 0 {
            starts.drain(..count);
            self.upkeep.look_again();
        }
    }

    fn section(&self, summary: Vec<u8>) -> ReplicaSection {
        let end = self.writer.flights.committed;
        let starts = self.writer.raft.iter().flat_map(|raft| &raft.starts);
        let starts = starts.filter(|start| start.index < end.index).copied().collect();
        let tracks = self.temporary_tracks();
        ReplicaSection { groups: end.groups(), index: end.index, starts, tracks, summary }
    }

    /// The tracks that moves and compactions have written, in order.
    pub fn temporary_tracks(&self) -> Vec<TrackId> {
        let mut tracks = self.store.index.borrow().tracks();
        tracks.retain(|track| track.number().is_some());
        tracks.sort_unstable();
        tracks
    }

    pub(super) fn begin_checkpoint_at(&mut self, mark: Mark) {
        let index = self.writer.flights.committed.index;
        let summary = self.summarize.as_ref().map(|summarize| summarize(index));
        let section = summary.map(|summary| self.section(summary).encode());
        self.upkeep.begin_checkpoint(Draft::new(mark, section.as_deref()), &self.writer);
    }

    /// Like [`Log::begin_checkpoint`], for a state that reflects exactly the committed records.
    pub fn begin_committed_checkpoint(&mut self) {
        self.begin_checkpoint_at(self.writer.flights.committed.mark());
    }

    /// Trims each of `wanted` to its start, and forgets the other tracks. Those of moves and
    /// compactions are spared, since a leader may still be writing them.
    pub fn keep_tracks(&mut self, wanted: Vec<(TrackId, Offset)>) {
        self.store.index.borrow_mut().keep_only(wanted, |track| track.number().is_some());
        self.upkeep.look_again();
    }

    /// Like [`Log::close`], but drops the entries that are not yet being written. Their leader has
    /// not been told that they are durable, and on a full disk they might never be.
    pub fn close_replica(&mut self) {
        self.stop_leading();
        if let Some(index) = self.raft().first().map(|group| group.index) {
            self.raft_mut().drop_from(index);
        }
        self.close();
    }

    /// Whether the log is closed and no longer touches its files.
    pub fn has_closed(&self) -> bool {
        self.writer.is_closing() && self.is_settled() && !self.upkeep.is_offloading()
    }

    pub fn replay_start(&self) -> LocalBoxFuture<'static, Result<ReplayStart, LogError>> {
        let disk = self.store.disk.clone();
        Box::pin(async move {
            let loaded = checkpoint::load_newest(&*disk).await?;
            let section = ReplicaSection::of(&loaded.newest)
                .map_err(|what| LogError::damaged(&*disk, loaded.name, what))?;
            let Checkpoint { mark, state, .. } = loaded.newest;
            Ok(ReplayStart { state, index: section.index, next_record: mark.next_record })
        })
    }

    /// Reads the first of `indexes`, and about `max_bytes` of the following entries. They must all be
    /// committed. Only the first entry of each segment has a known position, so the read scans from
    /// there unless it can go on from `previous`, where an earlier read has ended.
    pub fn read_entries(
        &self,
        indexes: Range<u64>,
        max_bytes: usize,
        previous: Option<GroupPosition>,
    ) -> LocalBoxFuture<'static, Result<ReadEntries, LogError>> {
        let (store, starts) = (self.store.clone(), self.segment_starts());
        let (earlier, later) =
            starts.split_at(starts.partition_point(|start| start.index <= indexes.start));
        let end = later.first().map_or(indexes.end, |next| next.index.min(indexes.end));
        let from = earlier.last().map(|start| {
            previous
                .filter(|at| at.segment == start.segment && at.index <= indexes.start)
                .unwrap_or(*start)
        });
        Box::pin(async move {
            let purged = || {
                LogError::damaged(
                    &*store.disk,
                    "",
                    format!("entry {} has been purged", indexes.start),
                )
            };
            scan(&store, from.ok_or_else(purged)?, indexes.start..end, max_bytes).await
        })
    }
}

/// Where a state machine starts its replay.
pub struct ReplayStart {
    pub state: Vec<u8>,
    /// The replay reads the entries from this index on, and skips the records below `next_record`.
    pub index: u64,
    pub next_record: RecordNumber,
}

/// Some entries, and where they end.
pub type ReadEntries = (Vec<RaftGroup>, GroupPosition);

async fn scan(
    store: &Store,
    from: GroupPosition,
    indexes: Range<u64>,
    max_bytes: usize,
) -> Result<ReadEntries, LogError> {
    let (disk, segment) = (&*store.disk, store.segment(from.segment)?);
    let mut scanner = Scanner::open(disk, &segment).await?;
    scanner.seek(from.position);
    let (mut groups, mut size_bytes, mut index, mut last) = (Vec::new(), 0, indexes.start, None);
    while index < indexes.end && size_bytes < max_bytes {
        let Some((header, _)) = scanner.next_group(last.as_ref()).await? else {
            let what = format!("the group at byte {} is bad", scanner.position());
            return Err(LogError::damaged(disk, &data_name(segment.file), what));
        };
        last = Some(header);
        let found = Trailer::of(&header, &scanner.bytes_of(&header)).group;
        if let Some(group) = found.filter(|group| group.index == index) {
            size_bytes += group.padded_bytes();
            index += 1;
            groups.push(group);
        }
    }
    Ok((groups, GroupPosition { index, position: scanner.position(), ..from }))
}
