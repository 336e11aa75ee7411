//! Compaction: copying each key's latest message to a new track, which then replaces the one before.
//!
//! A round notes the keys of the entries above the horizon, as many as fit in memory, and then sifts
//! the old track and those entries. One record commits it, so a crash leaves the old horizon or the
//! new. A shard compacts one partition at a time, with one read or one write in flight.

use std::collections::{BTreeMap, VecDeque};

use serde::{Deserialize, Serialize};

use super::holdings::Compacted;
use super::journal::Change;
use super::reads::Errand;
use super::sieve::{self, KEY_BYTES, Kept, Remains, Sieve};
use super::terms::Shape;
use super::{AfterCommit, Broker, LogCommand, read_failure};
use crate::log::{LogError, Query, Record};
use crate::model::{Entry, ErrorCode, Offset, PartitionId, RecordNumber, Refusal, TrackId};

/// Sifted in one call, and written at once.
const STEP_BYTES: usize = 1 << 20;
/// How long after a failure a policy may start another.
const RETRY_MS: u64 = 60_000;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum CompactionStatus {
    NotRun,
    Running,
    Done,
    Failed(String),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    Keep,
    /// Retention waits for it, so it runs on a full disk too.
    Free,
}

#[derive(Default)]
pub struct Compactions {
    /// Those that are asked for or are running, each with the offset that its horizon must reach.
    goals: BTreeMap<PartitionId, (Offset, Purpose)>,
    queue: VecDeque<PartitionId>,
    round: Option<Box<Round>>,
    /// Why the last one failed, and when a policy may start another.
    failures: BTreeMap<PartitionId, (String, u64)>,
    /// A round that has ended waits for this record before the next begins.
    ended: Option<(PartitionId, RecordNumber)>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Noting,
    SiftingOld,
    SiftingNew,
}

struct Round {
    partition: PartitionId,
    phase: Phase,
    sieve: Sieve,
    /// Where the entries above the old horizon start.
    from: Offset,
    /// What the phase goes on with.
    next: Offset,
    result: Compacted,
    input: VecDeque<Entry>,
    /// The ticket of the read that it waits for.
    reading: Option<u64>,
    /// It waits for room in the log for these, and then for this record.
    output: Vec<(Entry, Kept)>,
    written: RecordNumber,
    failure: Option<Refusal>,
}

impl Compactions {
    pub fn is_running(&self, id: PartitionId) -> bool {
        self.goals.contains_key(&id)
    }

    pub fn has_work(&self, committed: RecordNumber) -> bool {
        match (&self.round, self.ended) {
            (Some(round), _) => {
                round.reading.is_none() && round.output.is_empty() && round.written <= committed
            }
            (None, Some((_, record))) => record <= committed,
            (None, None) => !self.queue.is_empty(),
        }
    }
}

impl Broker {
    /// Has the partition compacted up to its present end.
    pub(super) fn compact(&mut self, id: PartitionId, purpose: Purpose) -> Result<(), Refusal> {
        if let (Some(reason), Purpose::Keep) = (&self.paused, purpose) {
            return Err(reason.clone());
        }
        let partition = self.stored_partition(id)?;
        if partition.movement.is_some() {
            return Err(super::moves::moving(&partition.name));
        }
        let goal = partition.committed;
        self.compactions.failures.remove(&id);
        if self.compactions.goals.insert(id, (goal, purpose)).is_none() {
            self.compactions.queue.push_back(id);
        }
        Ok(())
    }

    /// For a policy. One that cannot start is tried again at a later review.
    pub(super) fn compact_unasked(&mut self, id: PartitionId, purpose: Purpose, time_ms: u64) {
        if let Some((_, running)) = self.compactions.goals.get_mut(&id) {
            *running = if purpose == Purpose::Free { purpose } else { *running };
            return;
        }
        match self.compactions.failures.get(&id).map(|(_, retry_at_ms)| *retry_at_ms) {
            Some(retry_at_ms) if time_ms < retry_at_ms => self.review_at(id, retry_at_ms),
            _ if self.compact(id, purpose).is_err() => self.touch(id),
            _ => {}
        }
    }

    pub(super) fn compaction_status(&self, id: PartitionId, has_horizon: bool) -> CompactionStatus {
        match self.compactions.failures.get(&id) {
            _ if self.compactions.is_running(id) => CompactionStatus::Running,
            Some((why, _)) => CompactionStatus::Failed(why.clone()),
            None if has_horizon => CompactionStatus::Done,
            None => CompactionStatus::NotRun,
        }
    }

    /// Returns whether one was asked for or running.
    pub(super) fn cancel_compaction(&mut self, id: PartitionId) -> bool {
        if let Some(round) = self.compactions.round.take_if(|round| round.partition == id) {
            self.after_commit(AfterCommit::Command(LogCommand::Forget(round.result.track)));
        }
        self.compactions.failures.remove(&id);
        self.compactions.goals.remove(&id).is_some()
    }

    pub(super) fn fail_compaction(&mut self, id: PartitionId, reason: &Refusal, retry_at_ms: u64) {
        if self.cancel_compaction(id) {
            tracing::warn!("a compaction of {} has failed: {reason}", self.partitions[&id].name);
            self.compactions.failures.insert(id, (reason.message.clone(), retry_at_ms));
            self.touch(id);
        }
    }

    /// The size of the entries that wait for [`Broker::handle_room`].
    pub fn wanted_room(&self) -> Option<usize> {
        let output =
            &self.compactions.round.as_ref().filter(|round| !round.output.is_empty())?.output;
        Some(output.iter().map(|(entry, _)| entry.body.len() + Record::MAX_OVERHEAD_BYTES).sum())
    }

    /// The log has the room that was wanted.
    pub fn handle_room(&mut self) {
        let Some(mut round) = self.compactions.round.take() else { return };
        for (entry, kept) in std::mem::take(&mut round.output) {
            round.result.messages += kept.iter().map(|run| run.end - run.start).sum::<u64>();
            round.result.last = kept.last().map(|run| (run.end - 1, Shape::of(&entry.header)));
            self.append(Record::Entry(entry));
        }
        round.written = self.appended;
        self.compactions.round = Some(round);
    }

    /// The disk is full, and cannot spare the room that was wanted.
    pub fn handle_no_room(&mut self) {
        if let Some(round) =
            self.compactions.round.as_mut().filter(|round| !round.output.is_empty())
        {
            let message = "the disk has no room for what it keeps; delete a topic or add space";
            round.failure = Some(Refusal::new(ErrorCode::Unavailable, message));
        }
    }

    pub(super) fn finish_compaction_read(
        &mut self,
        ticket: u64,
        entries: Result<Vec<Entry>, LogError>,
    ) {
        let Some(round) =
            self.compactions.round.as_mut().filter(|round| round.reading == Some(ticket))
        else {
            return;
        };
        let name = &self.partitions[&round.partition].name;
        round.reading = None;
        match entries {
            Ok(entries)
                if entries.first().is_some_and(|first| {
                    round.phase == Phase::SiftingOld || first.header.first_offset <= round.next
                }) =>
            {
                round.input = entries.into()
            }
            Ok(_) => round.failure = Some(super::missing_offset(name, round.next)),
            Err(error) => round.failure = Some(read_failure(name, &error)),
        }
    }

    pub(super) fn run_compaction(&mut self, time_ms: u64) {
        if let Some(round) = &self.compactions.round {
            let id = round.partition;
            if let Some(reason) = round.failure.clone() {
                return self.fail_compaction(id, &reason, time_ms + RETRY_MS);
            }
            if let (Some(reason), (_, Purpose::Keep)) =
                (self.paused.clone(), self.compactions.goals[&id])
            {
                return self.fail_compaction(id, &reason, time_ms);
            }
        }
        if !self.compactions.has_work(self.committed) {
            return;
        }
        if let Some(round) = self.compactions.round.take() {
            return self.advance(round);
        }
        if let Some((id, _)) = self.compactions.ended.take()
            && let Some((goal, _)) = self.compactions.goals.get(&id)
        {
            if self.partitions[&id].holdings.horizon() < *goal {
                self.compactions.queue.push_back(id);
            } else {
                self.compactions.goals.remove(&id);
            }
            self.touch(id);
        } else if let Some(id) = self.compactions.queue.pop_front()
            && let Some(&(goal, _)) = self.compactions.goals.get(&id)
        {
            self.begin_round(id, goal);
        }
    }

    fn begin_round(&mut self, id: PartitionId, goal: Offset) {
        let holdings = &self.partitions[&id].holdings;
        let from = holdings.horizon().max(holdings.start);
        if holdings.compacted.is_some() && from >= goal {
            self.compactions.ended = Some((id, 0));
            return;
        }
        let result = Compacted {
            track: TrackId::compacted(self.new_id()),
            horizon: goal.max(from),
            ..Compacted::default()
        };
        self.compactions.round = Some(Box::new(Round {
            partition: id,
            phase: Phase::Noting,
            sieve: Sieve::new(self.options.max_converted_bytes),
            from,
            next: from,
            result,
            input: VecDeque::new(),
            reading: None,
            output: Vec::new(),
            written: 0,
            failure: None,
        }));
    }

    /// Works through some of the input, or else asks for more or goes on to the next phase.
    fn advance(&mut self, mut round: Box<Round>) {
        let max_keys = (self.options.compaction_bytes / KEY_BYTES).max(1);
        let holdings = &self.partitions[&round.partition].holdings;
        let (track, end) = match (round.phase, &holdings.compacted) {
            (Phase::SiftingOld, Some(old)) => (old.track, old.last.map_or(0, |(last, _)| last + 1)),
            (Phase::SiftingOld, None) => (holdings.track, 0),
            _ => {
                round.next = holdings.next_kept(round.next);
                (holdings.track, round.result.horizon)
            }
        };
        if round.next >= end {
            round.input.clear();
            (round.phase, round.next) = match round.phase {
                Phase::Noting => (Phase::SiftingOld, 0),
                Phase::SiftingOld => (Phase::SiftingNew, round.from),
                Phase::SiftingNew => return self.end_round(round.partition, round.result),
            };
        } else if round.input.is_empty() {
            let offset = round.next;
            round.reading = Some(self.run_errand(Errand::Compaction, |ticket| Query::Entries {
                track,
                offset,
                until: end,
                ticket: Some(ticket),
            }));
        }
        round.sieve.work_bytes = 0;
        while round.sieve.work_bytes < STEP_BYTES
            && let Some(entry) = round.input.pop_front_if(|entry| entry.header.first_offset < end)
        {
            round.next = entry.header.offsets().end;
            let Round { phase, sieve, result, output, from, .. } = &mut *round;
            match phase {
                Phase::Noting => sieve.note(&entry),
                Phase::SiftingNew => {
                    sieve.sift(&entry, &Remains::all_of(&entry.header, *from), result.track, output)
                }
                Phase::SiftingOld => match sieve::unwrap(entry) {
                    Some((entry, had)) => sieve.sift(&entry, &had, result.track, output),
                    None => {
                        round.failure = Some(Refusal::new(
                            ErrorCode::Damaged,
                            "an entry that an earlier one kept makes no sense",
                        ))
                    }
                },
            }
            if round.phase == Phase::Noting && round.sieve.keys() >= max_keys {
                round.result.horizon = round.next;
                break;
            }
        }
        self.compactions.round = Some(round);
    }

    fn end_round(&mut self, id: PartitionId, compacted: Compacted) {
        self.append(Change::Compact { partition: id, compacted }.into());
        let holdings = &mut self
            .partitions
            .get_mut(&id)
            .expect("a round is cancelled with its partition")
            .holdings;
        if let Some(old) = holdings.compacted.replace(Box::new(compacted)) {
            self.cache.discard_below(old.track, Offset::MAX);
            self.after_commit(AfterCommit::Command(LogCommand::Forget(old.track)));
        }
        self.compactions.ended = Some((id, self.appended));
    }
}
