//! The message TTL: acking old messages for the durable subscriptions.
//!
//! The index shows which messages are old enough, so no message is read. There are two exemptions:
//! a delayed message's TTL counts from its due time, and a dead letter expires only by a TTL that
//! is set on its own topic.

use std::ops::Range;

use rangemap::{RangeMap, RangeSet};

use super::schedule::ReviewSchedule;
use crate::engine::Unread;
use crate::engine::partition::Partition;
use crate::engine::partition::survivors::Runs;
use crate::engine::persistence::encoding::{Decoder, Encoder};
use crate::engine::scope::{PartitionScope, SubscriptionScope};
use crate::engine::subscriptions::{Subscription, acks};
use crate::log::{Cut, CutLimits};
use crate::types::{Offset, extend_runs};

/// The maximum number of exempt runs of each kind that a partition remembers. Beyond this,
/// neighbouring runs are merged, which only makes some messages expire later.
const MAX_RUNS: usize = 4096;
/// Due times are rounded up to a multiple of this, so that messages due together share a run.
const GRAIN_MS: u64 = 100;

/// The messages of a partition whose TTL does not count from when they were appended.
#[derive(Debug, Default)]
pub struct Exemptions {
    /// When delayed messages fell due. Messages that are not yet due are in the partition's
    /// `delays`.
    due_times: RangeMap<Offset, u64>,
    letters: RangeSet<Offset>,
}

impl Exemptions {
    pub fn is_empty(&self) -> bool {
        self.due_times.is_empty() && self.letters.is_empty()
    }

    fn add_due(&mut self, offsets: Range<Offset>, due_ms: u64) {
        self.due_times.insert(offsets, due_ms.next_multiple_of(GRAIN_MS));
        if self.due_times.len() > MAX_RUNS {
            let runs = Vec::from_iter(std::mem::take(&mut self.due_times));
            for pair in runs.chunks(2) {
                let ((first, first_ms), (last, last_ms)) = (&pair[0], &pair[pair.len() - 1]);
                self.due_times.insert(first.start..last.end, *first_ms.max(last_ms));
            }
        }
    }

    pub fn add_letters(&mut self, offsets: Range<Offset>) {
        self.letters.insert(offsets);
        if self.letters.len() > MAX_RUNS {
            let runs = Vec::from_iter(std::mem::take(&mut self.letters));
            self.letters.extend(runs.chunks(2).map(|pair| pair[0].start..pair[pair.len() - 1].end));
        }
    }

    /// Drops the due times below `backlog_start`, which no subscription needs, and the dead letters
    /// below `start`, which have been deleted.
    fn forget_below(&mut self, backlog_start: Offset, start: Offset) {
        if backlog_start > 0 {
            self.due_times.remove(0..backlog_start);
        }
        if start > 0 {
            self.letters.remove(0..start);
        }
    }

    pub fn encode(&self, out: &mut Encoder) {
        out.ranges(self.letters.len(), self.letters.iter().cloned());
        out.ranges(self.due_times.len(), self.due_times.iter().map(|(run, _)| run.clone()));
        self.due_times.iter().for_each(|(_, due_ms)| _ = out.numbers([*due_ms]));
    }

    pub fn decode(input: &mut Decoder<'_>) -> Option<Self> {
        let runs = |input: &mut Decoder<'_>| {
            input.ranges().filter(|runs| !runs.iter().any(Range::is_empty))
        };
        let mut this = Self { letters: runs(input)?.into_iter().collect(), ..Self::default() };
        for run in runs(input)? {
            this.due_times.insert(run, input.number()?);
        }
        Some(this)
    }
}

/// How far the TTL has been applied to a partition. None of it is stored.
#[derive(Default)]
pub struct ExpiryProgress {
    /// The messages below this offset were appended more than a TTL ago. The next message was
    /// appended at `next_ms` or later.
    old_below: Offset,
    next_ms: u64,
    /// Every non-exempt message below this offset has been acked for the subscriptions whose
    /// generations hash to `cursors`.
    acked_below: Offset,
    cursors: u64,
}

impl Partition {
    /// The TTL that applies to the message at `offset`.
    pub fn ttl_ms_at(&self, offset: Offset) -> Option<u64> {
        let is_spared = self.spared_letters().is_some_and(|letters| letters.contains(&offset));
        self.rules.message_ttl_ms.filter(|_| !is_spared)
    }

    /// Whether a TTL expires the partition's messages in the order of their offsets.
    pub fn expires_in_order(&self) -> bool {
        self.delays.count() == 0 && self.exemptions.is_none()
    }

    fn spared_letters(&self) -> Option<&RangeSet<Offset>> {
        self.exemptions.as_ref().filter(|_| !self.rules.has_own_ttl).map(|found| &found.letters)
    }

    /// Adds to `out` the parts of `run` that expire by their append time.
    fn without_exempt(&self, run: Range<Offset>, out: &mut Runs) {
        let letters = self.spared_letters();
        let mut offset = run.start;
        while offset < run.end {
            let ahead = offset..run.end;
            let (mut is_exempt, mut until) = self.delays.look(offset);
            let due =
                self.exemptions.as_ref().and_then(|all| all.due_times.overlapping(&ahead).next());
            let letter = letters.and_then(|all| all.overlapping(&ahead).next());
            for exempt in due.map(|(run, _)| run).into_iter().chain(letter) {
                is_exempt |= exempt.start <= offset;
                until = until.min(if exempt.start <= offset { exempt.end } else { exempt.start });
            }
            until = until.min(run.end);
            if !is_exempt {
                extend_runs(out, offset..until);
            }
            offset = until;
        }
    }
}

/// Whether the subscription has no dead-letter topic. A subscription with a dead-letter topic finds
/// its expired messages itself, in order to dead-letter them.
fn is_plain(subscription: &Subscription) -> bool {
    subscription
        .policy_state
        .as_ref()
        .is_none_or(|policy_state| policy_state.settings.dead_letters.is_none())
}

/// Records that delayed messages have fallen due, which starts their TTL.
pub fn note_due(
    partition: &mut Partition,
    reviews: &mut ReviewSchedule,
    offsets: Range<Offset>,
    due_ms: u64,
) {
    let due_ms = partition.timeline.since_last_step(due_ms);
    partition.exemptions.get_or_insert_default().add_due(offsets, due_ms);
    if partition.rules.message_ttl_ms.is_some() {
        reviews.touch(partition);
    }
}

/// Records that these dead letters have been redriven, and so are ordinary messages again.
pub fn unmark_letters(partition: &mut Partition, offsets: Range<Offset>) {
    if let Some(exemptions) = partition.exemptions.as_mut().filter(|_| !offsets.is_empty()) {
        exemptions.letters.remove(offsets);
    }
}

/// Applies the TTL to a partition. If more messages may have expired, returns the offset from which
/// to search the index for them, and the limits of that search.
pub fn review(scope: &mut PartitionScope) -> Option<(Offset, CutLimits)> {
    if scope.partition.exemptions.is_some() {
        let (backlog_start, start) = (scope.backlog_start(), scope.partition.retained.start);
        scope.partition.exemptions.take_if(|found| {
            found.forget_below(backlog_start, start);
            found.is_empty()
        });
    }
    let (ttl_ms, time_ms) = (scope.partition.rules.message_ttl_ms?, scope.time_ms());
    expire(scope, ttl_ms);
    let (retained, progress) = (&scope.partition.retained, &scope.partition.review.expiry);
    let from = progress.old_below.max(retained.start);
    let due_ms = progress.next_ms.max(retained.oldest_ms).saturating_add(ttl_ms);
    if from.max(scope.backlog_start()) >= scope.partition.visible_end() {
        return None;
    }
    if time_ms < due_ms {
        scope.review_at(due_ms);
        return None;
    }
    let before_ms = time_ms - ttl_ms + 1;
    Some((
        from,
        CutLimits { before_ms, old_below: Offset::MAX, keep_bytes: u64::MAX, excess_below: 0 },
    ))
}

/// Expires messages once the index has reported which ones were appended before `before_ms`.
pub fn finish_search(scope: &mut PartitionScope, cut: Cut, before_ms: u64) {
    let Some(ttl_ms) = scope.partition.rules.message_ttl_ms else { return };
    let progress = &mut scope.partition.review.expiry;
    progress.old_below = cut.end;
    progress.next_ms = cut.next_ms.unwrap_or(before_ms);
    cut.next_ms.inspect(|next_ms| scope.review_at(next_ms.saturating_add(ttl_ms)));
    expire(scope, ttl_ms);
}

/// Has the next review expire the messages that earlier reviews have spared for an open transaction.
pub fn look_again(partition: &mut Partition) {
    partition.review.expiry.acked_below = 0;
}

/// Acks the messages that are known to have outlived the TTL.
fn expire(scope: &mut PartitionScope, ttl_ms: u64) {
    let mut runs = take_overdue(scope, ttl_ms);
    let chosen = || scope.durable().filter(|(_, one)| is_plain(one));
    // A seek gives its subscription a new generation, and a new subscription has a new id.
    let cursors = chosen().fold(0u64, |sum, (_, one)| {
        sum.wrapping_mul(0x9e37_79b9_7f4a_7c15).wrapping_add(one.generation)
    });
    let floor = chosen().map(|(_, one)| one.cursor.floor()).min();
    let ids = Vec::from_iter(chosen().map(|(id, _)| id));
    let below = scope.partition.review.expiry.old_below.min(scope.partition.visible_end());
    let progress = &mut scope.partition.review.expiry;
    runs.push(if progress.cursors == cursors { progress.acked_below } else { 0 }..below);
    progress.acked_below = below;
    progress.cursors = cursors;
    let mut expired = Runs::new();
    for run in runs {
        scope
            .partition
            .without_exempt(run.start.max(floor.unwrap_or(below))..run.end, &mut expired);
    }
    let expire_for = |id| {
        let mut own = scope.subscription(id);
        let runs = own.subscription.cursor.without_pending(expired.to_vec());
        ack_whole(&mut own, &runs, below)
    };
    let count = ids.into_iter().map(expire_for).sum();
    scope.cx.counters.expired_messages += count;
    scope.partition.counts.add_unread(Unread::Ttl, count);
}

/// Ends the exemption of the delayed messages that fell due more than a TTL ago, and returns
/// those whose append time is also known to be old enough. Schedules a review for when the next
/// delayed message expires.
fn take_overdue(scope: &mut PartitionScope, ttl_ms: u64) -> Runs {
    let (time_ms, partition) = (scope.time_ms(), &mut *scope.partition);
    let Some(exemptions) = &mut partition.exemptions else { return Runs::new() };
    let (mut overdue, mut next_ms) = (Runs::new(), u64::MAX);
    for (run, due_ms) in exemptions.due_times.iter() {
        match due_ms.saturating_add(ttl_ms) {
            at_ms if at_ms <= time_ms => overdue.push(run.clone()),
            at_ms => next_ms = next_ms.min(at_ms),
        }
    }
    overdue.iter().for_each(|run| exemptions.due_times.remove(run.clone()));
    let old_below = partition.review.expiry.old_below;
    if next_ms < u64::MAX {
        scope.review_at(next_ms);
    }
    overdue.into_iter().map(|run| run.start..run.end.min(old_below)).collect()
}

/// Acks every message below `below` for every durable subscription, and returns the number of acks.
pub fn ack_for_all(scope: &mut PartitionScope, below: Offset) -> u64 {
    let below = below.min(scope.partition.visible_end());
    let (all, ids) = (0..below, Vec::from_iter(scope.durable().map(|(id, _)| id)));
    ids.into_iter()
        .map(|id| ack_whole(&mut scope.subscription(id), std::slice::from_ref(&all), below))
        .sum()
}

/// Acks `runs`, which end at or before `cut`, and the later chunks of the messages that start
/// in those runs. Returns the number of messages that were newly acked.
fn ack_whole(scope: &mut SubscriptionScope, runs: &[Range<Offset>], cut: Offset) -> u64 {
    let (partition, cursor) = (&*scope.partition, &scope.subscription.cursor);
    let mut unacked = Runs::new();
    let mut add = |Range { mut start, end }| {
        while let next = cursor.unacked_from(start)
            && next.start < end
        {
            start = next.end.min(end);
            unacked.push(next.start..start);
        }
    };
    for run in runs {
        add(run.clone());
        if let Some(chunked) = &partition.chunked {
            let firsts = run.start.max(cursor.floor())..run.end;
            let is_unacked = |first| cursor.unacked_from(first).start == first;
            for rest in chunked.rest_of(firsts, cut, is_unacked) {
                add(rest.start..rest.end.min(partition.visible_end()));
            }
        }
    }
    unacked.sort_unstable_by_key(|run| run.start);
    let count = unacked.iter().map(|run| partition.retained.count_unaborted(run)).sum();
    if !unacked.is_empty() {
        acks::apply(scope, 0, unacked);
    }
    count
}
