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
mod index;
mod index_file;
mod manifest;
#[cfg(test)]
pub mod memory_disk;
pub mod objects;
mod pack;
mod reader;
mod reclaim;
mod recovery;
mod repair;
mod scan;
mod store;
mod survey;
#[cfg(test)]
mod tests;
mod tiering;
mod upkeep;
mod writer;

use std::rc::Rc;
use std::task::{Context, Poll};

use futures_util::StreamExt;
use futures_util::future::LocalBoxFuture;
use futures_util::stream::FuturesUnordered;

pub use chores::RESERVE;
pub use error::LogError;
pub use format::{Record, RecordView};
pub use recovery::Replay;
pub use repair::{DAMAGED_ENDING, repair};
pub use survey::{Survey, Witness, survey};
pub use writer::WriteCounters;

use serde::{Deserialize, Serialize};

use crate::model::{Clock, Entry, Offset, RecordNumber, TrackId};
use crate::runtime::Disk;
use checkpoint::Mark;
use index::{Found, Target};
use store::Store;
use upkeep::Upkeep;
use writer::Writer;

#[derive(Clone, Copy, Debug)]
pub struct LogOptions {
    pub segment_bytes: u64,
    /// A group stops growing at this size, unless one record alone is larger.
    pub commit_bytes: usize,
    /// Groups in flight at once.
    pub commit_depth: usize,
    pub index_cache_bytes: usize,
    /// How long a file is mostly dead before what is left of it is copied.
    pub settle_ms: u64,
}

/// Which entries may go from the front of a track. Either reason will do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    /// Those appended before this time, if they end at or below that offset.
    pub before_ms: u64,
    pub old_below: Offset,
    /// Those that keep it from fitting in this size, if they end at or below that offset.
    pub keep_bytes: u64,
    pub excess_below: Offset,
}

#[derive(Clone, Copy, Debug)]
pub struct Cut {
    /// Where the entries that may go end.
    pub end: Offset,
    /// When the entry there was appended, if there is one.
    pub next_ms: Option<u64>,
    /// The size of the entries from there on.
    pub kept_bytes: u64,
}

/// Something to look up on disk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Query {
    /// The first entry that ends above `offset`, and some of those that follow it and start below `until`.
    Entries { track: TrackId, offset: Offset, until: Offset, ticket: Option<u64> },
    /// The first offset whose time is `time_ms` or later.
    Time { track: TrackId, clock: Clock, time_ms: u64, ticket: u64 },
    /// How far from `from`, where an entry starts, the limits let entries go.
    Cut { track: TrackId, from: Offset, limits: Limits, ticket: u64 },
}

#[derive(Debug)]
pub enum Answer {
    Entries {
        track: TrackId,
        offset: Offset,
        ticket: Option<u64>,
        entries: Result<Vec<Entry>, LogError>,
    },
    Time {
        ticket: u64,
        offset: Result<Option<Offset>, LogError>,
    },
    Cut {
        ticket: u64,
        cut: Result<Cut, LogError>,
    },
}

impl Answer {
    pub fn has_met_damage(&self) -> bool {
        let error = match self {
            Self::Entries { entries, .. } => entries.as_ref().err(),
            Self::Time { offset, .. } => offset.as_ref().err(),
            Self::Cut { cut, .. } => cut.as_ref().err(),
        };
        error.is_some_and(LogError::is_damage)
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct AppendTime {
    pub unix_ms: u64,
    /// If not, its part of the index is on disk, and it may be older. A read of the entry brings that part in.
    pub is_exact: bool,
}

/// What the index knows of a track, for those who do no I/O.
pub trait Sizes {
    /// Of the first entry that ends above `offset`.
    fn append_time(&self, track: TrackId, offset: Offset) -> Option<AppendTime>;
    /// Of the entries from an offset on.
    fn stored_bytes(&self, track: TrackId, from: Offset) -> u64;
}

/// A backup that waits for its records to commit.
pub struct PendingBackup {
    mark: Mark,
    state: Vec<u8>,
}

/// Call [`Log::append`] and [`Log::ask`] at any time. Then call [`Log::poll`] to move I/O along,
/// and act on [`Log::committed`] and [`Log::poll_answer`]. An error from `poll` is final.
pub struct Log {
    store: Rc<Store>,
    writer: Writer,
    upkeep: Upkeep,

    reads: FuturesUnordered<LocalBoxFuture<'static, Answer>>,
}

impl Log {
    /// Makes an empty log, unless the directory has one.
    pub async fn create(disk: &dyn Disk, options: LogOptions) -> Result<(), LogError> {
        recovery::create(disk, options).await
    }

    /// Recovers the log, and gives `replay` the last checkpoint and every record after it.
    pub async fn open(
        disk: Rc<dyn Disk>,
        options: LogOptions,
        replay: &mut dyn Replay,
    ) -> Result<Self, LogError> {
        let (store, writer, upkeep) = recovery::recover(disk, options, replay).await?;
        Ok(Self { store, writer, upkeep, reads: FuturesUnordered::new() })
    }

    /// Whether room that [`Log::has_room`] was asked for has come since, or has been denied.
    pub fn has_new_room(&self) -> bool {
        self.writer.has_new_room() || self.upkeep.has_denied
    }

    /// Whether an entry of this size may be appended now. If not, room is made, or the disk turns out to be full.
    pub fn has_room(&mut self, size_bytes: usize) -> bool {
        self.writer.has_room(size_bytes)
    }

    /// Whether a full disk has turned out not to have the room that was asked for, since the last call.
    pub fn take_denial(&mut self) -> bool {
        std::mem::take(&mut self.upkeep.has_denied)
    }

    pub fn append(&mut self, record: Record, now_ms: u64) {
        self.writer.append(record, now_ms);
    }

    /// Says that somebody awaits the records below this number, so that none of them waits.
    pub fn hurry(&mut self, below: RecordNumber) {
        self.writer.hurry(below);
    }

    /// The number that the next record will get.
    pub fn appended(&self) -> RecordNumber {
        self.writer.appended()
    }

    /// Every record below this number is durable.
    pub fn committed(&self) -> RecordNumber {
        self.writer.committed().next_record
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

    /// Takes the state that all records appended so far add up to. It is stored once they are durable.
    pub fn checkpoint(&mut self, state: Vec<u8>) {
        self.upkeep.begin_checkpoint(&self.writer, state);
    }

    /// Gives up a track's entries, all of which must be committed.
    pub fn forget(&mut self, track: TrackId) {
        self.store.index.borrow_mut().forget(track);
        self.upkeep.look_again();
    }

    /// Gives up those that end at `start` or below. A record that says so must be committed.
    pub fn trim(&mut self, track: TrackId, start: Offset) {
        self.store.index.borrow_mut().trim(track, start);
        self.upkeep.look_again();
    }

    pub fn resize_index_cache(&mut self, max_bytes: usize) {
        self.store.index.borrow_mut().max_block_bytes = max_bytes;
    }

    /// Says that nothing waits for room any more.
    pub fn stop_asking(&mut self) {
        self.writer.stop_asking();
    }

    /// Of all the entries that have not been given up.
    pub fn live_bytes(&self) -> u64 {
        self.store.index.borrow().live_bytes()
    }

    /// Takes the state that all records appended so far add up to. No file is given up from now until
    /// [`Log::end_backup`].
    pub fn begin_backup(&mut self, state: Vec<u8>) -> PendingBackup {
        self.upkeep.holds += 1;
        self.hurry(self.appended());
        PendingBackup { mark: self.writer.next_mark(), state }
    }

    /// What to copy, once that is known.
    pub fn backup_files(&self, pending: &PendingBackup) -> Option<backup::Files> {
        (self.committed() >= pending.mark.next_record && !self.upkeep.is_giving_up_files()).then(
            || {
                let (manifest, (groups, ends)) =
                    (self.store.manifest.borrow().clone(), self.writer.durable());
                backup::files(manifest, groups, &ends, pending.mark, &pending.state)
            },
        )
    }

    pub fn end_backup(&mut self) {
        self.upkeep.holds -= 1;
    }

    /// Whether new messages must be refused. State changes are still written.
    pub fn is_full(&self) -> bool {
        self.upkeep.is_full()
    }

    pub fn counters(&self) -> WriteCounters {
        self.writer.counters()
    }

    /// Stops waiting for more records: what is left is written and sealed at the next polls.
    pub fn close(&mut self) {
        self.writer.close();
    }

    /// Whether everything is durable and vouched for, and no write is in progress.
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
        Some(AppendTime { unix_ms: reach.append_time_ms, is_exact })
    }

    fn stored_bytes(&self, track: TrackId, from: Offset) -> u64 {
        self.store.index.borrow().stored_bytes(track, from)
    }
}
