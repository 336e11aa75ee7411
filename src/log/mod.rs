//! A shard's storage: one append log for all its partitions, with group commit, an index,
//! checkpoints and recovery. It reaches the disk only through [`Disk`], reads no clock, and does
//! not know what the broker's state records mean. `docs/storage-format.md` gives the bytes.

pub mod backup;
mod checkpoint;
mod chores;

mod durable;
mod envelope;
mod error;
pub mod format;
mod incoming;
mod index;
mod index_file;
mod manifest;
#[cfg(any(test, feature = "fuzzing"))]
#[cfg_attr(not(test), allow(dead_code, reason = "the fuzzer injects no faults"))]
pub mod memory_disk;
pub mod objects;
mod outgoing;
mod pack;
mod peek;
mod raft_group;
mod raft_recovery;
mod read_plan;
mod reader;
mod reclaim;
mod recovery;
mod repair;
mod replica;
mod scan;
mod sealing;
mod store;
mod survey;
#[cfg(test)]
mod tests;
mod tiering;
mod upkeep;
mod vote;
mod writer;

use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll};

use futures_util::StreamExt;
use futures_util::future::LocalBoxFuture;
use futures_util::stream::FuturesUnordered;

pub use chores::RESERVE;
pub use error::{LogError, count_damage, damage_found};
pub use format::{Record, RecordView};
pub use incoming::Incoming;
pub use manifest::NAME as MANIFEST;
pub use outgoing::{Snapshot, SnapshotFile};
pub use peek::Peek;
pub use raft_group::{EncodedRecords, RaftGroup};
pub use raft_recovery::Recovered;
pub use recovery::Replay;
pub use repair::{DAMAGED_ENDING, repair};
pub use replica::{ReadEntries, ReplayStart, Summarize};
pub use survey::{Survey, SurveyVisitor, survey};
pub use vote::VoteFile;
pub use writer::{GroupPosition, WriteCounters};

use crate::format::Entry;
use crate::runtime::Disk;
use crate::types::{Clock, Offset, RecordNumber, TrackId};
use checkpoint::Mark;
use index::{Found, Target};
use store::Store;
use upkeep::Upkeep;
use writer::Writer;

#[derive(Clone, Copy, Debug)]
pub struct LogOptions {
    pub segment_bytes: u64,
    /// A group commit stops growing at this size, unless one record alone is larger.
    pub commit_bytes: usize,
    /// The maximum number of group commits in flight.
    pub commit_depth: usize,
    pub index_cache_bytes: usize,
    /// How long a file must stay mostly dead before its live entries are copied to a pack.
    pub settle_ms: u64,
}

/// Which entries may be deleted from the front of a track. Either the age limit or the size limit
/// is enough.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CutLimits {
    /// Entries appended before this time may be deleted, if they end at or below `old_below`.
    pub before_ms: u64,
    pub old_below: Offset,
    /// Entries that keep the track above this size may be deleted, if they end at or below
    /// `excess_below`.
    pub keep_bytes: u64,
    pub excess_below: Offset,
}

/// The result of applying retention limits to a track.
#[derive(Clone, Copy, Debug)]
pub struct Cut {
    /// The end offset of the entries that may be deleted.
    pub end: Offset,
    /// The append time of the first entry that is kept, if any.
    pub next_ms: Option<u64>,
    /// The size of the entries that are kept.
    pub kept_bytes: u64,
}

/// A consumer's read: the first entry that ends above `offset`, and about `max_bytes` of the
/// following entries that start below `until`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ReadRequest {
    pub track: TrackId,
    pub offset: Offset,
    pub until: Offset,
    pub max_bytes: u32,
    /// Whether the entries may be slices of a buffer that also holds other requests' entries.
    pub shares_buffers: bool,
}

/// The entries for a [`ReadRequest`], or `None` if the query had no room for the request.
pub type ReadOutcome = Option<Result<Vec<Entry>, LogError>>;

/// Something to look up on disk.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Query {
    /// Serves several reads, so that blocks which they share are read once. If their first entries
    /// alone exceed `max_bytes`, the later requests are left out.
    Reads { requests: Vec<ReadRequest>, max_bytes: u32 },
    /// Reads the first entry that ends above `offset`, and some of the following entries that start
    /// below `until`.
    Entries { track: TrackId, offset: Offset, until: Offset, ticket: u64 },
    /// The first offset whose time is `time_ms` or later.
    Time { track: TrackId, clock: Clock, time_ms: u64, ticket: u64 },
    /// Finds how far `limits` allow deleting entries, starting at `from`, which is an entry's first
    /// offset.
    Cut { track: TrackId, from: Offset, limits: CutLimits, ticket: u64 },
}

#[derive(Debug)]
pub enum Answer {
    Reads(Vec<(ReadRequest, ReadOutcome)>),
    Entries { offset: Offset, ticket: u64, entries: Result<Vec<Entry>, LogError> },
    Time { ticket: u64, offset: Result<Option<Offset>, LogError> },
    Cut { ticket: u64, cut: Result<Cut, LogError> },
}

impl Answer {
    pub fn has_met_damage(&self) -> bool {
        let error = match self {
            Self::Reads(all) => {
                let mut errors = all.iter().filter_map(|(_, one)| one.as_ref()?.as_ref().err());
                errors.find(|error| error.is_damage())
            }
            Self::Entries { entries, .. } => entries.as_ref().err(),
            Self::Time { offset, .. } => offset.as_ref().err(),
            Self::Cut { cut, .. } => cut.as_ref().err(),
        };
        error.is_some_and(LogError::is_damage)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct AppendTime {
    pub timeline_ms: u64,
    /// How far the partition's timeline is ahead of the wall clock. The log leaves it at zero, for
    /// the broker to fill in.
    pub clock_offset_ms: i64,
    /// False if the entry's index block is not cached, in which case the entry may be older than
    /// `timeline_ms`. Reading the entry loads the block.
    pub is_exact: bool,
}

impl AppendTime {
    /// When the entry was appended, by the wall clock as it is set now.
    pub fn unix_ms(self) -> u64 {
        self.timeline_ms.saturating_add_signed(self.clock_offset_ms.saturating_neg())
    }
}

/// Index lookups for callers that do no I/O.
pub trait Sizes {
    /// The append time of the first entry that ends above `offset`.
    fn append_time(&self, track: TrackId, offset: Offset) -> Option<AppendTime>;
    /// The size of the entries from offset `from` on.
    fn stored_bytes(&self, track: TrackId, from: Offset) -> u64;
}

/// What has happened to the state that checkpoints hold.
#[derive(Clone, Copy, Debug)]
pub struct StateChange {
    /// An upper bound on the state's growth since the last checkpoint began.
    pub grown_bytes: u64,
    /// About how much has been removed from the state since the last report.
    pub shrunk_bytes: u64,
}

/// A backup that waits for its records to commit.
pub struct PendingBackup {
    mark: Mark,
    state: Vec<u8>,
    hold: Arc<()>,
}

/// Keeps a log from reclaiming any file until dropped. Poll the log afterwards.
pub struct BackupHold {
    _hold: Arc<()>,
}

/// How far a log has got. Each position is the number of the first record that has not reached it,
/// and `committed <= durable <= appended`. Only committed records are acknowledged, delivered, or
/// reflected in a stored checkpoint or a backup.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LogPositions {
    pub appended: RecordNumber,
    /// The end of the records that this log's own [`Disk`] has synced. On an object store, a write
    /// ends only once etcd has recorded its object.
    pub durable: RecordNumber,
    /// For a replica, the end of the durable records that a majority has. Otherwise `durable`.
    pub committed: RecordNumber,
}

/// Call [`Log::append`] and [`Log::ask`] at any time. Then call [`Log::poll`] to move I/O along,
/// and act on [`Log::positions`] and [`Log::poll_answer`]. An error from `poll` is final.
pub struct Log {
    store: Rc<Store>,
    writer: Writer,
    upkeep: Upkeep,
    /// Present in a replica's log.
    summarize: Option<Summarize>,
    reads: FuturesUnordered<LocalBoxFuture<'static, Answer>>,
}

impl Log {
    /// Makes an empty log, unless the directory has one.
    pub async fn create(disk: &dyn Disk, options: LogOptions) -> Result<(), LogError> {
        recovery::create(disk, options, None).await
    }

    /// Recovers the log, and gives `replay` the last checkpoint and every record after it.
    pub async fn open(
        disk: Rc<dyn Disk>,
        options: LogOptions,
        replay: &mut dyn Replay,
    ) -> Result<Self, LogError> {
        recovery::recover(disk, options, recovery::Reader::Plain(replay)).await
    }

    fn new(store: Rc<Store>, writer: Writer, upkeep: Upkeep) -> Self {
        Self { store, writer, upkeep, summarize: None, reads: FuturesUnordered::new() }
    }

    pub fn disk(&self) -> &Rc<dyn Disk> {
        &self.store.disk
    }

    /// Whether space that [`Log::has_room`] was asked for has since become available or been
    /// denied.
    pub fn has_new_room(&self) -> bool {
        self.writer.has_new_room() || self.upkeep.has_answer()
    }

    /// Whether background work has paused between two steps, and needs another [`Log::poll`].
    pub fn has_paused_work(&self) -> bool {
        self.store.is_paused.get()
    }

    /// Whether an entry of this size may be appended now. If not, the log allocates more space or
    /// finds that the disk is full.
    pub fn has_room(&mut self, size_bytes: usize) -> bool {
        self.writer.has_room(size_bytes)
    }

    pub fn note_state_change(&mut self, change: StateChange) {
        self.upkeep.note_state_change(change);
    }

    /// Whether the state may grow further now. If not, more space is set aside, or the disk turns
    /// out to be full.
    pub fn has_room_for_state(&mut self) -> bool {
        self.upkeep.has_room_for_state()
    }

    /// Whether a request for space has been denied on a full disk since the last call.
    pub fn take_denial(&mut self) -> bool {
        std::mem::take(&mut self.upkeep.has_denied)
    }

    pub fn append(&mut self, record: Record, now_ms: u64) {
        self.writer.append(record, now_ms);
    }

    /// Writes the records below this number without delay, because a caller is waiting for them.
    pub fn hurry(&mut self, below: RecordNumber) {
        self.writer.hurry(below);
    }

    pub fn positions(&self) -> LogPositions {
        let flights = &self.writer.flights;
        LogPositions {
            appended: self.writer.appended(),
            durable: flights.durable.next_record(),
            committed: flights.committed.next_record(),
        }
    }

    /// Collects finished writes and starts new ones. Returns whether it started any.
    pub fn poll(&mut self, cx: &mut Context<'_>, now_ms: u64) -> Result<bool, LogError> {
        let mut started = self.writer.poll(cx, &self.store, now_ms)?;

        if self.upkeep.poll(cx, &mut self.writer, now_ms)? {
            started |= self.writer.poll(cx, &self.store, now_ms)?;
        }
        Ok(started)
    }

    /// When [`Log::poll`] next has something to do, if nothing else happens.
    pub fn deadline_ms(&self) -> Option<u64> {
        self.writer.deadline_ms().into_iter().chain(self.upkeep.deadline_ms()).min()
    }

    /// Each query in progress holds a few MiB, so the caller must bound their number.
    pub fn ask(&mut self, query: Query) {
        self.reads.push(Box::pin(reader::answer(self.store.clone(), query)));
    }

    pub fn poll_answer(&mut self, cx: &mut Context<'_>) -> Option<Answer> {
        match self.reads.poll_next_unpin(cx) {
            Poll::Ready(answer) => answer,
            Poll::Pending => None,
        }
    }

    pub fn wants_checkpoint(&self) -> bool {
        self.upkeep.wants_checkpoint(&self.writer)
    }

    /// Begins a checkpoint, whose state must reflect exactly the records appended so far.
    pub fn begin_checkpoint(&mut self) {
        self.begin_checkpoint_at(self.writer.next_mark());
    }

    /// Adds the next piece of the checkpoint's state. After the last piece, the checkpoint is stored
    /// once its records are committed.
    pub fn add_to_checkpoint(&mut self, piece: &[u8], is_last: bool) {
        self.upkeep.add_to_checkpoint(piece, is_last);
    }

    /// Drops all of a track's entries, which must all be committed.
    pub fn forget(&mut self, track: TrackId) {
        self.store.index.borrow_mut().forget(track);
        self.upkeep.look_again();
    }

    /// Drops the track's entries that end at or below `start`. The record of this deletion must
    /// already be committed.
    pub fn trim(&mut self, track: TrackId, start: Offset) {
        self.store.index.borrow_mut().trim(track, start);
        self.upkeep.look_again();
    }

    pub fn resize_index_cache(&mut self, max_bytes: usize) {
        self.store.index.borrow_mut().max_block_bytes = max_bytes;
    }

    /// Cancels all pending requests for space.
    pub fn stop_asking(&mut self) {
        self.writer.stop_asking();
        self.upkeep.stop_asking();
    }

    /// The size of all entries that have not been trimmed or forgotten.
    pub fn live_bytes(&self) -> u64 {
        self.store.index.borrow().live_bytes()
    }

    /// Starts a backup. `state` must reflect all records appended so far.
    pub fn begin_backup(&mut self, state: Vec<u8>) -> PendingBackup {
        self.hurry(self.writer.appended());
        PendingBackup { mark: self.writer.next_mark(), state, hold: self.upkeep.hold.clone() }
    }

    /// The files to copy, or `None` until the backup's records are committed and no file is being
    /// retired.
    pub fn backup_files(&self, pending: &PendingBackup) -> Option<(backup::Files, BackupHold)> {
        let is_committed = self.positions().committed >= pending.mark.next_record;
        (is_committed && !self.upkeep.is_giving_up_files()).then(|| {
            let manifest = self.store.manifest.borrow().clone();
            let (groups, ends) = self.writer.committed_groups();
            let checkpoint_file = checkpoint::to_file(pending.mark, &pending.state);
            (
                backup::files(manifest, groups, &ends, &checkpoint_file),
                BackupHold { _hold: pending.hold.clone() },
            )
        })
    }

    /// Whether reclaiming space has met a damaged file.
    pub fn has_damage(&self) -> bool {
        self.upkeep.has_damage()
    }

    /// Whether new messages must be refused. State changes are still written.
    pub fn is_full(&self) -> bool {
        self.upkeep.is_full()
    }

    pub fn counters(&self) -> WriteCounters {
        self.writer.counters()
    }

    /// Stops waiting for more records: the next polls write and confirm what is left.
    pub fn close(&mut self) {
        self.writer.close();
    }

    /// Whether every record is durable, a later group confirms that where needed, and no write is
    /// in progress.
    pub fn is_settled(&self) -> bool {
        self.writer.is_settled() && self.upkeep.is_idle()
    }
}

impl Sizes for Log {
    fn append_time(&self, track: TrackId, offset: Offset) -> Option<AppendTime> {
        let (reach, is_exact) = match self.store.index.borrow().find(track, Target::Offset(offset))
        {
            Found::Rows(_, rows) => (rows.first()?.reach, true),
            Found::Uncached(span) => (span.reach, span.rows == 1),
            Found::Nothing => return None,
        };
        Some(AppendTime { timeline_ms: reach.append_time_ms, clock_offset_ms: 0, is_exact })
    }

    fn stored_bytes(&self, track: TrackId, from: Offset) -> u64 {
        self.store.index.borrow().stored_bytes(track, from)
    }
}
