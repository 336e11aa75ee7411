//! The engine's side of the log: the commands that the driver has yet to carry out, and the actions
//! that wait for a commit.

use std::collections::VecDeque;

use super::scheduler::Task;
use crate::engine::persistence::journal::Change;
use crate::engine::subscriptions::SubscriptionId;
use crate::engine::{Event, SessionId};
use crate::format::Entry;
use crate::log::{Query, Record};
use crate::types::{Offset, PartitionId, RecordNumber, Refusal, TrackId};

/// Something for the driver to do with the shard's log.
#[derive(Debug)]
pub enum LogCommand {
    Append(Record),
    Ask(Query),
    Forget(TrackId),
    Trim(TrackId, Offset),
}
/// An action that waits until the records appended before it are durable.
pub enum AfterCommit {
    /// Makes an entry visible to consumers. The numbers are the entry's size in the log, and the
    /// time in microseconds at which the shard accepted it.
    Publish(Entry, u64, u64),
    Review(PartitionId),
    Send(SessionId, Event),
    Wake(Task),
    /// The subscription's dead letters below this sequence number may now be posted.
    DeadLetters(SubscriptionId, u64),
    Command(LogCommand),
}

/// Numbers the appended records, and holds back their effects until they are committed.
#[derive(Default)]
pub struct LogQueue {
    appended: RecordNumber,
    committed: RecordNumber,
    waiting: VecDeque<(RecordNumber, AfterCommit)>,
    commands: VecDeque<LogCommand>,
    /// The reason that sends are refused, while the shard is paused.
    paused: Option<Refusal>,
    /// Whether followers replay the log. They keep every track and partition until a record says
    /// otherwise, since only the leader knows which are still being written.
    pub has_followers: bool,
}

impl LogQueue {
    /// For a log whose next record gets the number `next_record`.
    pub fn starting_at(next_record: RecordNumber) -> Self {
        Self { appended: next_record, committed: next_record, ..Self::default() }
    }

    /// The number that the next record will get.
    pub fn appended(&self) -> RecordNumber {
        self.appended
    }

    /// Every record below this number is committed.
    pub fn committed(&self) -> RecordNumber {
        self.committed
    }

    pub fn is_all_committed(&self) -> bool {
        self.committed == self.appended
    }

    /// Some pending action waits for the records below this number.
    pub fn awaited(&self) -> RecordNumber {
        self.waiting.back().map_or(0, |(record, _)| *record)
    }

    #[cfg(test)]
    pub fn waiting_count(&self) -> usize {
        self.waiting.len()
    }

    pub fn append(&mut self, record: impl Into<Record>) {
        self.appended += 1;
        self.command(LogCommand::Append(record.into()));
    }

    pub fn command(&mut self, command: LogCommand) {
        if let LogCommand::Forget(track) = command {
            self.tell_followers(Change::ForgetTrack(track));
        }
        self.commands.push_back(command);
    }

    /// Appends a change that only followers need.
    pub fn tell_followers(&mut self, change: Change) {
        if self.has_followers {
            self.append(change);
        }
    }

    /// Frees a track once everything appended so far is committed.
    pub fn forget_after_commit(&mut self, track: TrackId) {
        if self.is_all_committed() {
            self.command(LogCommand::Forget(track));
        } else {
            self.after_commit(AfterCommit::Command(LogCommand::Forget(track)));
        }
    }

    /// Holds an action until everything appended so far is committed. Some record must be
    /// uncommitted, or no commit would come to release the action.
    pub fn after_commit(&mut self, action: AfterCommit) {
        debug_assert!(!self.is_all_committed());
        self.waiting.push_back((self.appended, action));
    }

    pub fn set_committed(&mut self, committed: RecordNumber) {
        self.committed = committed;
    }

    /// The next action whose records are committed.
    pub fn poll_committed(&mut self) -> Option<AfterCommit> {
        let ready = self.waiting.pop_front_if(|(record, _)| *record <= self.committed);
        ready.map(|(_, action)| action)
    }

    pub fn has_commands(&self) -> bool {
        !self.commands.is_empty()
    }

    pub fn poll_command(&mut self) -> Option<LogCommand> {
        self.commands.pop_front()
    }

    pub fn set_paused(&mut self, reason: Option<Refusal>) {
        self.paused = reason;
    }

    /// Refuses new entries while the shard is paused.
    #[inline]
    pub fn check_writable(&self) -> Result<(), Refusal> {
        self.paused.clone().map_or(Ok(()), Err)
    }
}
