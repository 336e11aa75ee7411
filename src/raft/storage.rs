//! openraft's log store and state machine.
//!
//! The [`Log`] belongs to the replica's owner, who also reads messages from it. openraft's tasks
//! therefore leave commands here, and [`Storage::exchange`] carries them out. The state machine
//! only notes how far the log is committed, since the leader's engine has applied its records when
//! it made them, and a follower replays them at its own pace.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::fmt::Debug;
use std::io;
use std::ops::{Bound, RangeBounds, RangeInclusive};
use std::rc::Rc;

use futures_util::future::LocalBoxFuture;
use futures_util::{Stream, TryStreamExt};
use openraft::storage::{EntryResponder, IOFlushed, RaftLogStorage, RaftStateMachine};
use openraft::{EntryPayload, LogIdOptionExt, LogState, RaftLogReader, RaftSnapshotBuilder};
use tokio::sync::oneshot;

use super::entry::{self, Marks, batch_of, size_of_entry};
use super::history::History;
use super::{Entry, LogId, SnapshotMeta, StoredMembership, Types, Vote, executor};
use crate::log::{GroupPosition, Log, LogError, Summarize, VoteFile};
use crate::types::ReplicaId;
use crate::types::wire::to_bytes;

/// The usual limit on the entries of one read, and so of one request to a follower.
pub const READ_BYTES: usize = 1 << 20;
/// How long to wait before reading entries again after a failure.
const REREAD_MS: u64 = 1000;

/// The contents of the vote file.
pub struct SavedVote {
    pub replica: ReplicaId,
    pub vote: Option<Vote>,
}

/// A deliberate fault, with which the simulation shows that it would notice one.
#[cfg(test)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sabotage {
    AckBeforeQuorum,
    VoteNotSynced,
}

/// These take effect in order.
enum Command {
    Append(Vec<Entry>, IOFlushed<Types>),
    /// Removes the entries from an index on.
    Cut(u64),
    /// Replies once all earlier commands are durable.
    Flush(oneshot::Sender<()>),
}

type Visit = Box<dyn FnOnce(&mut Log)>;

#[derive(Default)]
pub struct Storage {
    pub history: History,
    /// The latest vote, from the moment at which it begins to be saved.
    pub vote: Option<Vote>,
    /// The newest entries, which include all that are not committed.
    cache: VecDeque<Entry>,
    cache_bytes: usize,
    /// The last entry that is known to be committed, and the membership that was in force there.
    pub committed: SnapshotMeta,
    pub committed_marks: Marks,
    /// See [`entry::Batch::retained_from`].
    pub retained_from: u64,
    /// Every committed state can be sent as a snapshot, so openraft's own is only a position.
    snapshot: Option<SnapshotMeta>,
    /// The position to report for the next snapshot that openraft sends. See `snapshot.rs`.
    pub copied: Option<SnapshotMeta>,
    commands: VecDeque<Command>,
    /// Each callback waits for the entries below its index to be durable.
    flushes: VecDeque<(u64, IOFlushed<Types>)>,
    durable_below: u64,
    visits: Vec<Visit>,
    /// Whether the log's files are being replaced, so that it must not be polled.
    pub is_log_retired: bool,
    pub is_full: bool,
    /// Why the replica should be replaced, although it can go on until then.
    pub damage: Option<String>,
    /// Why the replica cannot go on.
    pub failure: Option<LogError>,
    #[cfg(test)]
    pub sabotage: Option<Sabotage>,
}

#[derive(Clone, Default)]
pub struct SharedStorage(Rc<RefCell<Storage>>);

impl std::ops::Deref for SharedStorage {
    type Target = RefCell<Storage>;

    fn deref(&self) -> &RefCell<Storage> {
        &self.0
    }
}

impl SharedStorage {
    pub fn summarize(&self) -> Summarize {
        let storage = self.clone();
        Box::new(move |index| to_bytes(&storage.borrow().history.summary(index)))
    }

    /// Runs `work` on the log at the replica's next poll.
    pub async fn visit<T: 'static>(&self, work: impl FnOnce(&mut Log) -> T + 'static) -> T {
        let (reply, outcome) = oneshot::channel();
        self.borrow_mut().visits.push(Box::new(|log| _ = reply.send(work(log))));
        outcome.await.expect("the storage outlives the tasks that use it")
    }

    /// Waits until all that openraft has written so far is durable.
    pub async fn flush(&self) {
        let (reply, flushed) = oneshot::channel();
        self.borrow_mut().commands.push_back(Command::Flush(reply));
        flushed.await.expect("the storage outlives the tasks that use it");
    }

    /// Ends the replica. The result is for openraft.
    pub fn fail(&self, error: LogError) -> io::Error {
        let told = io::Error::other(error.to_string());
        self.borrow_mut().failure.get_or_insert(error);
        told
    }

    /// Carries out openraft's commands and reports the log's progress. `before_append` is called for
    /// each entry. Returns whether anything has happened.
    pub fn exchange(&self, log: &mut Log, mut before_append: impl FnMut(&Entry, &mut Log)) -> bool {
        let visits = std::mem::take(&mut self.borrow_mut().visits);
        let mut has_acted = !visits.is_empty();
        visits.into_iter().for_each(|visit| visit(log));
        let storage = &mut *self.borrow_mut();
        if storage.is_log_retired {
            return has_acted;
        }
        let positions = log.raft_positions();
        while let Some((_, callback)) =
            storage.flushes.pop_front_if(|(end, _)| *end <= positions.durable)
        {
            callback.io_completed(Ok(()));
            has_acted = true;
        }
        // A cut waits for earlier appends, whose callbacks it would otherwise never reach.
        while !log.is_cutting()
            && let Some(command) = storage.commands.pop_front_if(|next| {
                matches!(next, Command::Append(..)) || storage.flushes.is_empty()
            })
        {
            match command {
                Command::Append(entries, callback) => {
                    for entry in &entries {
                        before_append(entry, log);
                        if batch_of(entry)
                            .is_some_and(|batch| batch.first_record != log.next_entry_record())
                        {
                            storage.failure.get_or_insert(diverged(log));
                            return true;
                        }
                        log.append_entry(entry::to_group(entry));
                    }
                    storage.flushes.push_back((log.raft_positions().appended, callback));
                }
                Command::Cut(index) if index < positions.committed => {
                    storage.failure.get_or_insert(diverged(log));
                    return true;
                }
                Command::Cut(index) => log.cut_entries(index),
                Command::Flush(reply) => _ = reply.send(()),
            }
            has_acted = true;
        }
        (storage.is_full, storage.durable_below) = (log.is_full(), log.raft_positions().durable);
        has_acted
    }
}

/// This is not damage, since the replica would then be rebuilt, and may have the only copy of some messages.
fn diverged(log: &Log) -> LogError {
    let why = "the leader lacks entries that are committed here, so other brokers have been put back to an earlier state; \
               to keep those entries, stop all brokers and run `geminga cluster recover` on this one";
    LogError::Io { action: "replicate", path: log.disk().path(""), source: io::Error::other(why) }
}

impl Storage {
    /// Starts from a log that has just been opened.
    pub fn load(&mut self, history: History, tail: Vec<Entry>, committed_below: u64) {
        self.committed = history.below(committed_below);
        self.cache_bytes = tail.iter().map(size_of_entry).sum();
        (self.history, self.cache) = (history, tail.into());
    }

    /// Whether the log has been given every command. Until then, its last entries may be ones that
    /// openraft has already replaced.
    pub fn has_no_commands(&self) -> bool {
        self.commands.is_empty()
    }

    /// Whether the log has this entry on its disk.
    pub fn is_durable(&self, id: Option<LogId>) -> bool {
        id.is_none_or(|id| {
            self.has_no_commands()
                && id.index < self.durable_below
                && self.history.log_id(id.index) == Some(id)
        })
    }

    /// Whether the log has made entries durable since the last exchange.
    pub fn has_flushed(&self, log: &Log) -> bool {
        self.flushes.front().is_some_and(|(end, _)| *end <= log.raft_positions().durable)
    }

    pub fn first_cached(&self) -> u64 {
        self.cache.front().map_or(self.history.last.next_index(), |first| first.log_id.index)
    }

    pub fn cached(&self, index: u64) -> Option<&Entry> {
        self.cache.get(index.checked_sub(self.first_cached())? as usize)
    }

    /// Evicts the entries below `wanted_from`, and more while the cache is above `max_bytes`. Those
    /// from `needed_from` on always stay.
    pub fn evict(&mut self, needed_from: u64, wanted_from: u64, max_bytes: usize) {
        while let Some(entry) = self.cache.pop_front_if(|first| {
            first.log_id.index < needed_from
                && (first.log_id.index < wanted_from || self.cache_bytes > max_bytes)
        }) {
            self.cache_bytes -= size_of_entry(&entry);
        }
    }

    pub fn note_read_failure(&mut self, error: &LogError) {
        if !error.is_damage() {
            tracing::warn!("{error}; trying again");
        } else if self.damage.replace(error.to_string()).is_none() {
            tracing::error!("{error}");
        }
    }
}

pub struct LogStore {
    pub storage: SharedStorage,
    pub replica: ReplicaId,
    pub vote_file: VoteFile,
}

impl RaftLogStorage<Types> for LogStore {
    type LogReader = LogReader;

    async fn get_log_state(&mut self) -> io::Result<LogState<Types>> {
        let history = &self.storage.borrow().history;
        Ok(LogState { last_purged_log_id: history.purged, last_log_id: history.last })
    }

    async fn get_log_reader(&mut self) -> LogReader {
        LogReader { storage: self.storage.clone(), previous: None }
    }

    async fn save_vote(&mut self, vote: &Vote) -> io::Result<()> {
        let before = self.storage.borrow_mut().vote.replace(*vote);
        self.storage.flush().await;
        // That a candidate has won is no promise, and saving it would hold up the new leader's first heartbeats.
        if before.is_some_and(|before| before.leader_id == vote.leader_id) {
            return Ok(());
        }
        #[cfg(test)]
        if self.storage.borrow().sabotage == Some(Sabotage::VoteNotSynced) {
            return Ok(());
        }
        let saved = SavedVote { replica: self.replica, vote: Some(*vote) };
        self.vote_file.save(&to_bytes(&saved)).await.map_err(|error| self.storage.fail(error))
    }

    async fn append<I: IntoIterator<Item = Entry>>(
        &mut self,
        entries: I,
        callback: IOFlushed<Types>,
    ) -> io::Result<()> {
        let (storage, entries) = (&mut *self.storage.borrow_mut(), Vec::from_iter(entries));
        for entry in &entries {
            storage.history.append(entry);
            storage.cache_bytes += size_of_entry(entry);
            storage.cache.push_back(entry.clone());
        }
        storage.commands.push_back(Command::Append(entries, callback));
        Ok(())
    }

    async fn truncate_after(&mut self, last: Option<LogId>) -> io::Result<()> {
        {
            let (storage, index) = (&mut *self.storage.borrow_mut(), last.next_index());
            storage.history.cut_after(last);
            while let Some(entry) = storage.cache.pop_back_if(|entry| entry.log_id.index >= index) {
                storage.cache_bytes -= size_of_entry(&entry);
            }
            storage.commands.push_back(Command::Cut(index));
        }
        self.storage.flush().await;
        Ok(())
    }

    /// The log reclaims the segments later, and remembers the purge in its next checkpoint.
    async fn purge(&mut self, last: LogId) -> io::Result<()> {
        let storage = &mut *self.storage.borrow_mut();
        if storage.history.purged.next_index() <= last.index {
            storage.history.purge(last);
            storage.evict(last.index + 1, u64::MAX, 0);
        }
        Ok(())
    }
}

pub struct LogReader {
    storage: SharedStorage,
    /// Where the last read from disk has ended.
    previous: Option<GroupPosition>,
}

impl LogReader {
    /// Reads the entry at `start`, and about [`READ_BYTES`] of the entries up to `end`.
    async fn read(&mut self, start: u64, end: u64) -> Result<Vec<Entry>, LogError> {
        let first_cached = self.storage.borrow().first_cached();
        if start >= first_cached {
            let (storage, mut size_bytes) = (self.storage.borrow(), 0);
            let entries =
                (start..end).map_while(|index| storage.cached(index)).take_while(|entry| {
                    let is_first = size_bytes == 0;
                    size_bytes += size_of_entry(entry);
                    is_first || size_bytes <= READ_BYTES
                });
            return Ok(entries.cloned().collect());
        }
        let (indexes, previous) = (start..end.min(first_cached), self.previous);
        let begin = move |log: &mut Log| {
            (log.disk().path(""), log.read_entries(indexes, READ_BYTES, previous))
        };
        let (path, read) = self.storage.visit(begin).await;
        let (groups, position) = read.await?;
        self.previous = Some(position);
        groups
            .into_iter()
            .map(entry::from_group)
            .collect::<Option<_>>()
            .ok_or(LogError::NewerRecord { path })
    }
}

impl RaftLogReader<Types> for LogReader {
    async fn try_get_log_entries<R: RangeBounds<u64> + Clone + Debug>(
        &mut self,
        range: R,
    ) -> io::Result<Vec<Entry>> {
        let (mut start, end) = {
            let history = &self.storage.borrow().history;
            let start = match range.start_bound() {
                Bound::Included(first) => *first,
                Bound::Excluded(before) => before + 1,
                Bound::Unbounded => 0,
            };
            let end = match range.end_bound() {
                Bound::Included(last) => last + 1,
                Bound::Excluded(end) => *end,
                Bound::Unbounded => u64::MAX,
            };
            let first = history.terms().first().map_or(u64::MAX, |first| first.index);
            (start.max(first), end.min(history.last.next_index()))
        };
        let mut entries = Vec::new();
        while start < end {
            let more = self.read(start, end).await.map_err(|error| self.storage.fail(error))?;
            start = more.last().map_or(end, |last| last.log_id.index + 1);
            entries.extend(more);
        }
        Ok(entries)
    }

    /// This reads for a follower. An error would end the whole replica, so after a failure the
    /// follower is sent no entries, which openraft takes for a heartbeat.
    async fn limited_get_log_entries(&mut self, start: u64, end: u64) -> io::Result<Vec<Entry>> {
        let outcome = self.read(start, end).await;
        if let Err(error) = &outcome {
            if start >= self.storage.borrow().history.purged.next_index() {
                self.storage.borrow_mut().note_read_failure(error);
            }
            executor::sleep(REREAD_MS).await;
        }
        Ok(outcome.unwrap_or_default())
    }

    async fn read_vote(&mut self) -> io::Result<Option<Vote>> {
        Ok(self.storage.borrow().vote)
    }

    async fn get_key_log_ids(&mut self, range: RangeInclusive<LogId>) -> io::Result<Vec<LogId>> {
        let history = &self.storage.borrow().history;
        let later = history
            .terms()
            .iter()
            .filter(|first| (range.start().index + 1..=range.end().index).contains(&first.index));
        Ok(later
            .filter_map(|first| history.log_id(first.index - 1))
            .chain([*range.end()])
            .collect())
    }
}

/// For a snapshot that has been received, the work that puts its files in place.
#[derive(Default)]
pub struct SnapshotData(pub Option<LocalBoxFuture<'static, Result<(), LogError>>>);

pub type Snapshot = openraft::type_config::alias::SnapshotOf<Types, SnapshotData>;

pub struct StateMachine(pub SharedStorage);

impl RaftStateMachine<Types> for StateMachine {
    type SnapshotData = SnapshotData;
    type SnapshotBuilder = Self;

    async fn applied_state(&mut self) -> io::Result<(Option<LogId>, StoredMembership)> {
        let SnapshotMeta { last_log_id, last_membership } = self.0.borrow().committed.clone();
        Ok((last_log_id, last_membership))
    }

    async fn apply<S>(&mut self, mut entries: S) -> io::Result<()>
    where
        S: Stream<Item = io::Result<EntryResponder<Types>>> + Unpin,
    {
        while let Some((entry, responder)) = entries.try_next().await? {
            let storage = &mut *self.0.borrow_mut();
            storage.committed.last_log_id = Some(entry.log_id);
            match entry.payload {
                EntryPayload::Blank => {}
                EntryPayload::Normal(batch) => {
                    storage.committed_marks.raise(batch.marks);
                    storage.retained_from = batch.retained_from;
                }
                EntryPayload::Membership(new) => {
                    storage.committed.last_membership =
                        StoredMembership::new(Some(entry.log_id), new);
                }
            }
            responder.into_iter().for_each(|responder| responder.send(()));
        }
        Ok(())
    }

    async fn get_snapshot_builder(&mut self) -> Self {
        Self(self.0.clone())
    }

    async fn install_snapshot(
        &mut self,
        meta: &SnapshotMeta,
        snapshot: SnapshotData,
    ) -> io::Result<()> {
        if let Some(exchange) = snapshot.0 {
            exchange.await.map_err(|error| self.0.fail(error))?;
        }
        let storage = &mut *self.0.borrow_mut();
        storage.committed = meta.clone();
        storage.snapshot = Some(meta.clone());
        Ok(())
    }

    async fn get_current_snapshot(&mut self) -> io::Result<Option<Snapshot>> {
        let storage = &mut *self.0.borrow_mut();
        let meta = storage.copied.take().or_else(|| storage.snapshot.clone());
        Ok(meta.map(|meta| Snapshot { meta, snapshot: SnapshotData::default() }))
    }
}

impl RaftSnapshotBuilder<Types> for StateMachine {
    type SnapshotData = SnapshotData;

    async fn build_snapshot(&mut self) -> io::Result<Snapshot> {
        let storage = &mut *self.0.borrow_mut();
        let meta = storage.snapshot.insert(storage.committed.clone()).clone();
        Ok(Snapshot { meta, snapshot: SnapshotData::default() })
    }
}
