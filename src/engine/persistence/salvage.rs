//! Recovers what state it can from a damaged log, and reports which offsets have been lost.

use std::collections::BTreeMap;
use std::ops::Range;

use rangemap::RangeSet;

use super::checkpoint;
use super::restore::Restore;
use crate::engine::partition::survivors::Survivors;
use crate::engine::request::entries::EntryShape;
use crate::engine::scope::{PartitionScope, ShardState};
use crate::engine::{BrokerOptions, Stamp};
use crate::format::EntryHeader;
use crate::log::Replay;
use crate::log::{RecordView, SurveyVisitor};
use crate::types::{Offset, PartitionId, TrackId};

impl BrokerOptions {
    /// For a state that is only inspected, and serves no client, so every budget is zero.
    pub const FOR_INSPECTION: Self = BrokerOptions {
        core: 0,
        cache_bytes: 0,
        send_bytes: 0,
        max_handles: 0,
        max_delayed: 0,
        max_holes: 0,
        max_message_bytes: 0,
        max_converted_bytes: 0,
        compaction_bytes: 0,
        checkpoint_step_bytes: 1,
        grace_ms: 0,
    };
}

/// Messages that a partition should have, and that cannot be read.
#[derive(Debug, PartialEq, Eq)]
pub struct Loss {
    pub partition: PartitionId,
    pub offsets: Vec<Range<Offset>>,
    pub compacted: CompactedLoss,
}

/// The number of compacted messages that are lost, and the damaged entries that are known to have
/// held some of them.
type CompactedLoss = (u64, Vec<Range<Offset>>);

/// The state for a checkpoint, and each track that the state needs, with the track's start.
pub type Salvaged = (Vec<u8>, Vec<(TrackId, Offset)>);

/// What has been seen of a track.
#[derive(Default)]
struct Seen {
    whole: RangeSet<Offset>,
    /// Entries whose headers are good and whose bodies are not.
    bad: RangeSet<Offset>,
    last: Option<(Offset, EntryShape)>,
    /// The end of the messages that a compaction has kept only for Kafka clients.
    hidden_end: Offset,
    publish_mark_ms: u64,
    /// The entry that is latest on the timeline.
    latest: Option<EntryHeader>,
}

impl Seen {
    fn end(&self) -> Offset {
        self.whole.last().into_iter().chain(self.bad.last()).map(|run| run.end).max().unwrap_or(0)
    }
}

/// Rebuilds a shard's state from the readable parts of a damaged log.
pub struct Salvage<F> {
    restore: Restore<F>,
    seen: BTreeMap<(PartitionId, TrackId), Seen>,
    /// The number of state changes that could not be read, or that refer to something already lost.
    pub lost_changes: u64,
}

impl<F: Fn(PartitionId) -> bool> Salvage<F> {
    pub fn new(exists: F) -> Self {
        Self {
            restore: Restore::new(BrokerOptions::FOR_INSPECTION, exists),
            seen: BTreeMap::new(),
            lost_changes: 0,
        }
    }

    /// The partitions that the log knows of, deleted ones included.
    pub fn partitions(&self) -> impl Iterator<Item = PartitionId> {
        self.restore.partitions().into_iter().chain(self.seen.keys().map(|(id, _)| *id))
    }

    pub fn stamp(&self) -> Option<Stamp> {
        self.restore.stamp
    }

    /// Call once the log has been surveyed. Makes the state agree with the entries that are left.
    pub fn give_up(&mut self) -> Vec<Loss> {
        let mut ids: Vec<_> = self.partitions().collect();
        ids.sort_unstable();
        ids.dedup();
        let (kept, gone): (Vec<_>, Vec<_>) =
            ids.into_iter().partition(|id| (self.restore.exists)(*id));
        gone.into_iter().for_each(|id| _ = self.restore.state.remove_partition(id));
        self.restore_clock();
        let losses = kept.into_iter().map(|id| {
            let (compacted, uncompacted) = self.give_up_compacted(id);
            Loss {
                partition: id,
                offsets: uncompacted.into_iter().chain(self.give_up_gaps(id)).collect(),
                compacted,
            }
        });
        losses.filter(|loss| !loss.offsets.is_empty() || loss.compacted.0 > 0).collect()
    }

    /// Keeps each timeline from moving backwards or jumping ahead, in case the record of a clock
    /// step has been lost.
    fn restore_clock(&mut self) {
        let (state, mut latest) = (&mut self.restore.state, BTreeMap::<_, EntryHeader>::new());
        for header in self.seen.values().filter_map(|seen| seen.latest) {
            let known = latest.entry(header.partition).or_insert(header);
            *known = std::cmp::max_by_key(*known, header, EntryHeader::timeline_ms);
        }
        latest.retain(|id, _| (self.restore.exists)(*id));
        let has_steps = latest.values().any(|header| header.clock_offset_ms != 0)
            || state.partitions.values().any(|partition| partition.timeline.has_steps());
        if !has_steps || state.cx.clock.wall_ms() == 0 {
            let times = latest.values().map(|header| header.append_time_ms);
            times.for_each(|time_ms| state.cx.clock.advance_to(time_ms));
        }
        let wall_ms = state.cx.clock.wall_ms();
        for (id, header) in latest.into_iter().filter(|_| has_steps) {
            let timeline = &mut state.partition_or_new(id).partition.timeline;
            if !timeline.has_steps() || timeline.at(wall_ms) < header.timeline_ms() {
                timeline.resume(header.timeline_ms(), wall_ms);
            }
        }
    }

    fn give_up_gaps(&mut self, id: PartitionId) -> Vec<Range<Offset>> {
        let PartitionScope { partition, subscriptions, .. } =
            self.restore.state.partition_or_new(id);
        if partition.retained.track.is_compacted() {
            partition.retained.track = id.into();
        }
        // If the record of a move is lost, the partition continues on the track that reaches
        // furthest.
        let tracks = self.seen.range((id, TrackId(0))..=(id, TrackId(u64::MAX)));
        for ((_, track), seen) in tracks.filter(|((_, track), _)| !track.is_compacted()) {
            if seen.end() > partition.appended {
                partition.retained.track = *track;
                partition.appended = seen.end();
            }
            partition.publish_mark_ms = partition.publish_mark_ms.max(seen.publish_mark_ms);
        }
        // An ack proves that its message existed, so that offset must not be assigned again.
        let (retained, cursors) = (&mut partition.retained, partition.subscriptions.values());
        let acked = cursors.map(|id| subscriptions[id].known_end());
        partition.appended =
            acked.chain([retained.start, retained.horizon()]).fold(partition.appended, Offset::max);

        let (all, nothing) = (retained.start..partition.appended, RangeSet::new());
        let whole = self.seen.get(&(id, retained.track)).map_or(&nothing, |seen| &seen.whole);
        let known: RangeSet<_> =
            retained.gaps.iter().filter(|gap| !gap.is_empty()).cloned().collect();
        retained.gaps = whole.gaps(&all).collect();
        retained.forget_missing_aborts();
        retained.gaps.iter().flat_map(|gap| known.gaps(gap)).collect()
    }

    /// Makes the compaction state agree with the surviving entries, and returns the loss. Also
    /// returns the offsets that retention deleted in reliance on a compaction whose record is lost.
    fn give_up_compacted(&mut self, id: PartitionId) -> (CompactedLoss, Option<Range<Offset>>) {
        let retained = &mut self.restore.state.partition_or_new(id).partition.retained;
        retained.compacted.take_if(|compacted| !compacted.track.is_compacted());
        let Some(compacted) = &mut retained.compacted else { return Default::default() };
        let seen = self.seen.remove(&(id, compacted.track)).unwrap_or_default();
        let left: u64 = seen.whole.iter().map(|run| run.end - run.start).sum();
        let lost = compacted.messages.saturating_sub(left);
        let uncompacted = compacted.horizon..retained.start;
        compacted.messages = left;
        compacted.last = seen.last;
        compacted.end = seen.last.map_or(0, |(last, _)| last + 1).max(seen.hidden_end);
        compacted.horizon =
            compacted.horizon.max(retained.start).max(seen.end()).max(compacted.end);
        (
            (lost, seen.bad.into_iter().collect()),
            Some(uncompacted).filter(|offsets| !offsets.is_empty()),
        )
    }

    /// Call after [`Salvage::give_up`].
    pub fn state(&mut self) -> Result<Salvaged, String> {
        let ShardState { subscriptions, cx, .. } = &mut self.restore.state;
        for policy_state in subscriptions.values_mut().filter_map(|one| one.policy_state.as_mut()) {
            policy_state.letters.start_afresh(cx.clock.wall_ms());
        }
        Ok((checkpoint::encode(&self.restore.state, self.restore.stamp), self.restore.tracks()?))
    }
}

impl<F: Fn(PartitionId) -> bool> SurveyVisitor for Salvage<F> {
    fn restore(&mut self, checkpoint: &[u8]) -> Result<(), String> {
        self.restore
            .restore(checkpoint)
            .inspect_err(|_| self.restore.state = ShardState::new(BrokerOptions::FOR_INSPECTION))
    }

    fn see(&mut self, header: &EntryHeader, body: Option<&[u8]>) {
        self.restore.state.cx.ids.reserve_track(header.track);
        let seen = self.seen.entry((header.partition, header.track)).or_default();
        seen.publish_mark_ms = seen.publish_mark_ms.max(header.publish_mark_ms);
        seen.latest = seen.latest.into_iter().chain([*header]).max_by_key(EntryHeader::timeline_ms);
        let survivors = body.and_then(|mut body| {
            if header.track.is_compacted() {
                Survivors::take(header, &mut body)
            } else {
                Some(Survivors::all_of(header))
            }
        });
        let Some(Survivors { kept, hidden, .. }) = survivors else {
            return seen.bad.insert(header.offsets());
        };
        seen.hidden_end = hidden.last().map_or(0, |run| run.end).max(seen.hidden_end);
        let last = kept.last().map(|run| (run.end - 1, EntryShape::of(header)));
        seen.last = seen.last.into_iter().chain(last).max_by_key(|(offset, _)| *offset);
        seen.whole.extend(kept);
    }

    fn replay(&mut self, record: RecordView<'_>, is_whole: bool) {
        let restore = &mut self.restore;
        let is_applied = match record {
            RecordView::Entry { header, body } => {
                if restore.is_on_main_track(&header) {
                    let partition = restore.state.partition_or_new(header.partition).partition;
                    partition.appended = partition.appended.max(header.first_offset);
                }
                restore.replay_entry(&header, body).is_ok()
            }
            RecordView::Unknown { is_skippable } => is_skippable,
            RecordView::State(bytes) => is_whole && restore.replay_change(bytes).is_some(),
        };
        self.lost_changes += u64::from(!is_applied);
    }
}
