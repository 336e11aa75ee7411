//! Rebuilds a shard's state from a checkpoint and the records that follow it.

use super::checkpoint;
use super::encoding::Decoder;
use super::journal::Change;
use super::sections;
use crate::engine::context::log_queue::LogQueue;
use crate::engine::partition::delays::Delay;
use crate::engine::partition::{Partition, groups};
use crate::engine::retention::{deletion, expiry};
use crate::engine::scope::{PartitionScope, ShardState};
use crate::engine::subscriptions::cursor::Cursor;
use crate::engine::subscriptions::lifecycle;
use crate::engine::transactions::{acks, coordinator, participant};
use crate::engine::{Broker, BrokerOptions, LogCommand, Stamp};
use crate::format::EntryHeader;
use crate::log::{RecordView, Replay};
use crate::types::is_skippable;
use crate::types::{Offset, PartitionId, RecordNumber, TrackId};

pub const UNREADABLE_STATE: &str = "its state cannot be read, or is from a newer Geminga";

/// A broker being rebuilt by [`crate::log::Log::open`].
pub struct Restore<F> {
    pub(super) state: ShardState,
    pub(super) stamp: Option<Stamp>,
    /// Whether the catalog has a partition on this shard.
    pub(super) exists: F,
    /// For a follower, what the replayed records ask of the log's index.
    pub(super) commands: Option<Vec<LogCommand>>,
}

impl<F: Fn(PartitionId) -> bool> Restore<F> {
    pub fn new(options: BrokerOptions, exists: F) -> Self {
        Self { state: ShardState::new(options), stamp: None, exists, commands: None }
    }

    /// The partitions that the log knows of, deleted ones included.
    pub fn partitions(&self) -> Vec<PartitionId> {
        self.state.partition_ids()
    }

    /// `next_record` is the number that the log will give the next record.
    pub fn finish(self, next_record: RecordNumber) -> Broker {
        let Self { mut state, stamp, exists, .. } = self;
        for id in state.partition_ids().into_iter().filter(|id| !exists(*id)) {
            state.remove_partition(id);
        }
        state
            .partitions
            .values_mut()
            .for_each(|partition| partition.committed = partition.appended);
        state.cx.log = LogQueue::starting_at(next_record);
        Broker::new(state, stamp)
    }

    /// Whether the entry is the next of its partition, rather than a copy that a move or a
    /// compaction made.
    pub fn is_on_main_track(&self, header: &EntryHeader) -> bool {
        let partition = self.state.partitions.get(&header.partition);
        header.track == partition.map_or(header.partition.into(), |found| found.retained.track)
    }

    pub fn replay_entry(&mut self, header: &EntryHeader, body: &[u8]) -> Result<(), String> {
        self.state
            .cx
            .ids
            .reserve_track(header.track)
            .ok_or("an entry names an impossible track")?;
        if !self.is_on_main_track(header) {
            return Ok(());
        }
        let PartitionScope { partition, cx, .. } = self.state.partition_or_new(header.partition);
        if header.first_offset != partition.appended {
            let EntryHeader { partition: id, first_offset, .. } = header;
            return Err(format!(
                "partition {id} goes from offset {} to {first_offset}",
                partition.appended
            ));
        }
        partition.extend(header, body);
        if let Some(mark) = header.producer {
            let known = partition.producers.entry(mark.id).or_default();
            known.last_active_ms = header.append_time_ms;
            known.history.replay_entry(mark, header);
        }
        cx.clock.advance_to(header.append_time_ms);
        Delay::of(header)
            .into_iter()
            .filter(|delay| delay.due_ms() > 0)
            .for_each(|delay| cx.delays.add(partition, delay));
        Ok(())
    }

    pub fn replay_change(&mut self, bytes: &[u8]) -> Option<()> {
        if is_skippable(Decoder(bytes).number()?) {
            return Some(());
        }
        let state = &mut self.state;
        let subscriptions = &mut state.subscriptions;
        match Change::decode(bytes)? {
            Change::Subscribe { partition, floor, subscriptions } => {
                for (id, name, settings) in subscriptions {
                    sections::load_subscription(
                        &mut state.partition_or_new(partition),
                        id,
                        name,
                        id.0,
                        Cursor::new(floor),
                    )?
                    .set(settings);
                }
            }
            Change::Settings { id, settings } => subscriptions.get_mut(&id)?.set(*settings),
            Change::QueueDeadLetters { id, producer, first, runs } => {
                let subscription = subscriptions.get_mut(&id)?;
                let letters = &mut subscription.policy_state.as_mut()?.letters;
                runs.iter().for_each(|run| subscription.cursor.ack(run.offsets()));
                letters.replay(producer, first, runs)?;
            }
            Change::DeadLettersStored { id, below } => {
                subscriptions.get_mut(&id)?.policy_state.as_mut()?.letters.remove_below(below)
            }
            Change::Split { id } => subscriptions.get_mut(&id)?.splits = true,
            Change::Properties { id, properties } => {
                subscriptions.get_mut(&id)?.properties = properties
            }
            Change::Epoch { partition, epoch } => {
                state.partition_or_new(partition).partition.producer_access.epoch = Some(epoch)
            }
            Change::Terminate { partition } => {
                state.partition_or_new(partition).partition.producer_access.is_terminated = true
            }
            Change::ForgetProducer { partition, producer } => {
                _ = state.partition_or_new(partition).partition.producers.remove(&producer)
            }
            Change::History { partition, producer, time_ms, change } => {
                let known = state
                    .partition_or_new(partition)
                    .partition
                    .producers
                    .entry(producer)
                    .or_default();
                known.last_active_ms = time_ms;
                known.history.apply(producer, change);
            }
            Change::Unsubscribe { id } => {
                let partition = subscriptions.get(&id)?.partition;
                lifecycle::remove(&mut state.partition_or_new(partition), id);
            }
            Change::Ack { id, ranges } => {
                let cursor = &mut subscriptions.get_mut(&id)?.cursor;
                ranges.into_iter().for_each(|range| cursor.ack(range));
            }
            Change::Nack { id, ranges } => {
                let cursor = &mut subscriptions.get_mut(&id)?.cursor;
                ranges.into_iter().for_each(|range| cursor.count_redelivery(range));
            }
            Change::Seek { id, generation, floor } => {
                let subscription = subscriptions.get_mut(&id)?;
                subscription.generation = generation;
                subscription.cursor = Cursor::new(floor);
                state.cx.ids.reserve(generation)?;
            }
            Change::Trim { partition, start, oldest_ms } => {
                deletion::move_start(&mut state.partition_or_new(partition), start);
                let retained = &mut state.partition_or_new(partition).partition.retained;
                retained.oldest_ms = oldest_ms;
                self.commands
                    .iter_mut()
                    .for_each(|all| all.push(LogCommand::Trim(retained.track, start)));
            }
            Change::Compact { partition, compacted } => {
                state.cx.ids.reserve_track(compacted.track)?;
                state.partition_or_new(partition).partition.retained.compacted =
                    Some(Box::new(compacted));
            }
            Change::DeleteCompacted { partition } => {
                state.partition_or_new(partition).partition.retained.compacted = None
            }
            Change::Discard { partition, ranges } => {
                deletion::add_gaps(state.partition_or_new(partition).partition, ranges)
            }
            Change::Redriven { partition, offsets } => {
                expiry::unmark_letters(state.partition_or_new(partition).partition, offsets)
            }
            Change::Adopt { format, state: encoded, .. } => {
                checkpoint::load_partition(state, &mut Decoder(&encoded), format, false)?
            }
            Change::ClockStep(step) => state.cx.clock.apply_step(step, &mut state.partitions),
            Change::Member { key, value } => {
                crate::engine::members::put(&mut state.members, key, value)
            }
            Change::Stamp(stamp) => self.stamp = Some(stamp),
            Change::ForgetTrack(track) => {
                self.commands.iter_mut().for_each(|all| all.push(LogCommand::Forget(track)))
            }
            Change::DropPartition(partition) => drop(state.remove_partition(partition)),
            Change::Coordinate { partition, steps } => {
                coordinator::replay(state.partition_or_new(partition).partition, steps)?
            }
            Change::PendingCommit { partition, id, group, commit } => {
                participant::put_pending_commit(
                    state.partition_or_new(partition).partition,
                    id,
                    group,
                    commit,
                )
            }
            Change::EndTransaction { partition, id, outcome } => {
                participant::replay_end(&mut state.partition_or_new(partition), id, outcome)
            }
            Change::PendingAck { subscription, id, is_cumulative, ranges } => {
                acks::put(&mut state.subscription(subscription)?, id, &ranges, is_cumulative)?
            }
            Change::Group { partition, name, commit } => {
                groups::replace(&mut state.partition_or_new(partition), name, commit)
            }
        }
        Some(())
    }
}

impl<F: Fn(PartitionId) -> bool> Replay for Restore<F> {
    fn restore(&mut self, checkpoint: &[u8]) -> Result<(), String> {
        if checkpoint.is_empty() {
            return Ok(());
        }
        let loaded = checkpoint::load(&mut self.state, &mut Decoder(checkpoint));
        self.stamp = loaded.ok_or(UNREADABLE_STATE)?;
        Ok(())
    }

    fn apply(&mut self, record: RecordView<'_>) -> Result<(), String> {
        match record {
            RecordView::Entry { header, body } => self.replay_entry(&header, body),
            RecordView::Unknown { .. } => Ok(()),
            RecordView::State(bytes) => self
                .replay_change(bytes)
                .ok_or_else(|| "a state change cannot be read, names no subscription or is from a newer Geminga".into()),
        }
    }

    fn tracks(&mut self) -> Result<Vec<(TrackId, Offset)>, String> {
        let ShardState { partitions, subscriptions, .. } = &self.state;
        let is_possible = |partition: &Partition| {
            let mut own = partition.subscriptions.values().map(|id| &subscriptions[id]);
            partition.retained.fits_below(partition.appended)
                && own.all(|one| one.known_end() <= partition.appended)
        };
        match partitions.iter().find(|(_, partition)| !is_possible(partition)) {
            Some((id, _)) => Err(format!("partition {id} comes to offsets that cannot be")),
            None => {
                let kept = partitions.iter().filter(|(id, _)| (self.exists)(**id));
                Ok(kept
                    .flat_map(|(_, partition)| {
                        partition.retained.tracks().zip([partition.retained.start, 0])
                    })
                    .collect())
            }
        }
    }
}
