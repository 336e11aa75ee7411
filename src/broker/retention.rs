//! When a message goes: TTL acks it for its subscriptions, and retention then gives it up.
//!
//! A partition is looked at a second after something has happened to it, and when its oldest message
//! comes of age. So one that is idle costs nothing.

use std::collections::{BTreeSet, VecDeque};

use super::compaction::Purpose;
use super::journal::Change;
use super::reads::Errand;
use super::{AfterCommit, Broker, LogCommand, Partition, Subscription};
use crate::log::{Cut, Limits, LogError, Query, Sizes};
use crate::model::policy::Rules;
use crate::model::{Now, Offset, PartitionId, Refusal, TrackId};

/// The least time between two looks at a partition. The wall clock can be set, so a wait for it is
/// checked this often too.
const REVIEW_MS: u64 = 1000;
const RETRY_MS: u64 = 10_000;
const REVIEWS_PER_CALL: usize = 256;

/// What the reviews of one partition remember. None of it is stored.
#[derive(Default)]
pub struct Review {
    is_touched: bool,
    /// Its place among the timers.
    at_ms: Option<u64>,
    /// Messages below this offset have outlived the TTL, and the next was appended at that time or later.
    expired: (Offset, u64),
    /// Every subscription has been past this offset for the grace period.
    graced_below: Offset,
    /// And they have been past this one since that time, by the steady clock.
    passed: (Offset, u64),
}

#[derive(Default)]
pub struct Reviews {
    touched: Vec<PartitionId>,
    /// When those are due, and when to look at the timers, by the steady clock.
    sweep_at_ms: Option<u64>,
    /// By the wall clock.
    timers: BTreeSet<(u64, PartitionId)>,
    /// When each grace period ends, by the steady clock, so that setting the time cuts none short.
    graces: VecDeque<(u64, PartitionId)>,
    /// The steady clock at the latest call.
    steady_ms: u64,
    due: VecDeque<PartitionId>,
    /// One search of the index runs at a time, so that consumers keep the disk.
    is_searching: bool,
    found: Option<(Search, Result<Cut, LogError>)>,
}

impl Reviews {
    pub fn has_work(&self) -> bool {
        self.found.is_some() || (!self.due.is_empty() && !self.is_searching)
    }

    pub fn deadline_ms(&self) -> Option<u64> {
        self.sweep_at_ms
    }

    /// Something has happened that may let messages go.
    #[inline]
    pub fn touch(&mut self, id: PartitionId, review: &mut Review) {
        if !std::mem::replace(&mut review.is_touched, true) {
            self.touched.push(id);
        }
    }

    pub fn finish_search(&mut self, search: Search, cut: Result<Cut, LogError>) {
        (self.is_searching, self.found) = (false, Some((search, cut)));
    }

    pub fn forget(&mut self, id: PartitionId, review: &mut Review) {
        review.at_ms.take().inspect(|at_ms| _ = self.timers.remove(&(*at_ms, id)));
    }
}

#[derive(Clone, Copy)]
pub struct Search {
    partition: PartitionId,
    is_for_ttl: bool,
    limits: Limits,
    /// A change of policy, or a move, leaves its answer meaning nothing.
    terms: (TrackId, Rules),
}

impl Partition {
    /// The limits have changed, so what was worked out from the old ones no longer holds.
    pub(super) fn reset_review(&mut self) {
        self.review.expired = (0, 0);
    }
}

impl Broker {
    pub(super) fn touch(&mut self, id: PartitionId) {
        if let Some(partition) = self.partitions.get_mut(&id) {
            self.reviews.touch(id, &mut partition.review);
            self.quotas.cursor_moved(id, partition, true);
        }
    }

    /// Applies TTL and retention, and moves compaction along, for a bounded time.
    pub fn maintain(&mut self, now: Now, sizes: &dyn Sizes) {
        let time_ms = self.last_append_ms.max(now.unix_ms);
        self.quotas.set_time(time_ms);
        let reviews = &mut self.reviews;
        reviews.steady_ms = now.steady_ms;
        if reviews.sweep_at_ms.take_if(|at_ms| *at_ms <= now.steady_ms).is_some() {
            let timers = reviews.timers.extract_if(..(time_ms + 1, PartitionId(0)), |_| true);
            reviews.due.extend(timers.map(|(_, id)| id));
            while let Some((_, id)) =
                reviews.graces.pop_front_if(|(at_ms, _)| *at_ms <= now.steady_ms)
            {
                reviews.due.push_back(id);
            }
            reviews.due.append(&mut std::mem::take(&mut reviews.touched).into());
        }
        if let Some((search, cut)) = reviews.found.take() {
            self.act_on_search(search, cut, time_ms, sizes);
        }
        for _ in 0..REVIEWS_PER_CALL {
            let Some(id) = self.reviews.due.pop_front_if(|_| !self.reviews.is_searching) else {
                break;
            };
            self.review(id, time_ms, sizes);
        }
        let reviews = &mut self.reviews;
        if reviews.sweep_at_ms.is_none()
            && !(reviews.touched.is_empty()
                && reviews.timers.is_empty()
                && reviews.graces.is_empty())
        {
            reviews.sweep_at_ms = Some(now.steady_ms + REVIEW_MS);
        }
        self.returning.expire(now.steady_ms);
        self.run_compaction(time_ms);
        self.look_at_backlogs(time_ms);
    }

    pub(super) fn review_at(&mut self, id: PartitionId, at_ms: u64) {
        let Some(partition) = self.partitions.get_mut(&id) else { return };
        if partition.review.at_ms.is_none_or(|planned_ms| at_ms < planned_ms) {
            self.reviews.forget(id, &mut partition.review);
            partition.review.at_ms = Some(at_ms);
            self.reviews.timers.insert((at_ms, id));
        }
    }

    /// The first offset that some durable subscription has not acked, or the end.
    pub(super) fn backlog_start(&self, partition: &Partition) -> Offset {
        let subscriptions = partition.subscriptions.values().map(|id| &self.subscriptions[id]);
        subscriptions
            .filter(|one| one.durable)
            .map(|one| one.cursor.floor())
            .fold(partition.committed, Offset::min)
    }

    /// The same, or the first that a dead letter on its way still needs.
    fn needed_start(&self, partition: &Partition) -> Offset {
        let letters =
            partition.subscriptions.values().filter_map(|id| self.subscriptions[id].letters_span());
        letters.map(|span| span.start).fold(self.backlog_start(partition), Offset::min)
    }

    fn review(&mut self, id: PartitionId, time_ms: u64, sizes: &dyn Sizes) {
        let Some(partition) = self.partitions.get_mut(&id) else { return };
        partition.review.is_touched = false;
        self.reviews.forget(id, &mut partition.review);
        if partition.non_persistent || partition.movement.is_some() {
            return;
        }
        self.measure_storage(id, sizes);
        self.review_quota(id);
        let partition = &self.partitions[&id];
        let holdings = &partition.holdings;
        if partition
            .rules
            .compaction_threshold_bytes
            .is_some_and(|bytes| sizes.stored_bytes(holdings.track, holdings.horizon()) >= bytes)
        {
            self.compact_unasked(id, Purpose::Keep, time_ms);
        }
        if !self.review_ttl(id, time_ms) {
            self.review_retention(id, time_ms, sizes);
        }
    }

    /// Returns whether it has begun a search.
    fn review_ttl(&mut self, id: PartitionId, time_ms: u64) -> bool {
        let Some(ttl_ms) = self.partitions[&id].rules.message_ttl_ms else { return false };
        self.expire(id);
        let partition = &self.partitions[&id];
        let (holdings, (below, next_ms)) = (&partition.holdings, partition.review.expired);
        let (from, due_ms) =
            (below.max(holdings.start), next_ms.max(holdings.oldest_ms).saturating_add(ttl_ms));
        if from.max(self.backlog_start(partition)) >= partition.committed {
            return false;
        }
        if time_ms < due_ms {
            self.review_at(id, due_ms);
            return false;
        }
        let limits = Limits {
            before_ms: time_ms - ttl_ms + 1,
            old_below: Offset::MAX,
            keep_bytes: u64::MAX,
            excess_below: 0,
        };
        self.search(id, from, limits, true);
        true
    }

    /// Acks what is known to have outlived the TTL.
    fn expire(&mut self, id: PartitionId) {
        // One with a dead-letter topic finds them itself.
        let is_plain = |one: &Subscription| {
            one.steward.as_ref().is_none_or(|steward| steward.settings.dead_letters.is_none())
        };
        let count = self.ack_for_all(id, self.partitions[&id].review.expired.0, is_plain);
        self.counters.expired_messages += count;
        self.partitions[&id].counts.add_unread(super::Unread::Ttl, count);
    }

    /// Acks what is below an offset for the durable subscriptions that are `chosen`, and returns how many acks that is.
    pub(super) fn ack_for_all(
        &mut self,
        id: PartitionId,
        below: Offset,
        chosen: fn(&Subscription) -> bool,
    ) -> u64 {
        let partition = &self.partitions[&id];
        let (below, mut count) = (below.min(partition.committed), 0);
        let is_behind = |id: &&_| {
            self.subscriptions
                .get(*id)
                .is_some_and(|one| one.durable && one.cursor.floor() < below && chosen(one))
        };
        for id in partition.subscriptions.values().filter(is_behind).copied().collect::<Vec<_>>() {
            let cursor = &self.subscriptions[&id].cursor;
            count += cursor.unacked_below(below);
            self.apply_acks(id, 0, Vec::from_iter(std::iter::once(cursor.floor()..below)));
        }
        count
    }

    /// Below what the subscriptions have been for the whole grace period. They are now at `passed`.
    fn graced_below(&mut self, id: PartitionId, passed: Offset) -> Offset {
        let (now_ms, grace_ms) = (self.reviews.steady_ms, self.options.grace_ms);
        let Review { graced_below, passed: mark, .. } =
            &mut self.partitions.get_mut(&id).expect("it is under review").review;
        (*graced_below, mark.0) = (passed.min(*graced_below), passed.min(mark.0));
        if mark.1 + grace_ms <= now_ms {
            *graced_below = mark.0.max(*graced_below);
        }
        if mark.0 <= *graced_below && passed > *graced_below {
            *mark = (passed, now_ms);
            self.reviews.graces.push_back((now_ms + grace_ms, id));
        }
        *graced_below
    }

    fn review_retention(&mut self, id: PartitionId, time_ms: u64, sizes: &dyn Sizes) {
        let partition = &self.partitions[&id];
        let (retention, passed) = (partition.rules.retention, self.needed_start(partition));
        let (track, start, oldest_ms) =
            (partition.holdings.track, partition.holdings.start, partition.holdings.oldest_ms);
        let limits = if retention.keeps_nothing() {
            let old_below = self.graced_below(id, passed);
            Limits { before_ms: u64::MAX, old_below, keep_bytes: u64::MAX, excess_below: 0 }
        } else {
            Limits {
                before_ms: retention
                    .time_ms
                    .map_or(0, |keep_ms| (time_ms + 1).saturating_sub(keep_ms)),
                old_below: passed,
                keep_bytes: retention.size_bytes.unwrap_or(u64::MAX),
                excess_below: passed,
            }
        };
        let is_old = start < limits.old_below && oldest_ms < limits.before_ms;
        if is_old
            || (start < limits.excess_below && sizes.stored_bytes(track, 0) > limits.keep_bytes)
        {
            self.search(id, start, limits, false);
        } else if start < passed {
            self.await_age(id, oldest_ms, limits);
        }
    }

    /// Looks again when a message that is not yet too old becomes so.
    fn await_age(&mut self, id: PartitionId, append_time_ms: u64, limits: Limits) {
        if let Some(keep_ms) = self.partitions[&id]
            .rules
            .retention
            .time_ms
            .filter(|_| append_time_ms >= limits.before_ms)
        {
            self.review_at(id, append_time_ms.saturating_add(keep_ms));
        }
    }

    fn search(&mut self, id: PartitionId, from: Offset, limits: Limits, is_for_ttl: bool) {
        let partition = &self.partitions[&id];
        let (track, terms) =
            (partition.holdings.track, (partition.holdings.track, partition.rules));
        self.reviews.is_searching = true;
        let search = Search { partition: id, is_for_ttl, limits, terms };
        self.run_errand(Errand::Search(search), |ticket| Query::Cut {
            track,
            from,
            limits,
            ticket,
        });
    }

    fn act_on_search(
        &mut self,
        search: Search,
        cut: Result<Cut, LogError>,
        time_ms: u64,
        sizes: &dyn Sizes,
    ) {
        let Search { partition: id, limits, .. } = search;
        let Some(partition) = self.partitions.get_mut(&id).filter(|found| found.movement.is_none())
        else {
            return;
        };
        let cut = match cut {
            _ if search.terms != (partition.holdings.track, partition.rules) => {
                return self.touch(id);
            }
            Ok(cut) => cut,
            Err(error) => {
                tracing::warn!("cannot tell which messages of {} are old: {error}", partition.name);
                return self.review_at(id, time_ms + RETRY_MS);
            }
        };
        if search.is_for_ttl {
            partition.review.expired = (cut.end, cut.next_ms.unwrap_or(limits.before_ms));
            let due_ms = cut
                .next_ms
                .zip(partition.rules.message_ttl_ms)
                .map(|(next_ms, ttl_ms)| next_ms.saturating_add(ttl_ms));
            due_ms.into_iter().for_each(|due_ms| self.review_at(id, due_ms));
            self.expire(id);
            return self.review_retention(id, time_ms, sizes);
        }
        cut.next_ms.into_iter().for_each(|next_ms| self.await_age(id, next_ms, limits));

        // A subscription may have been made, or moved back, during the search.
        let partition = &self.partitions[&id];
        if self.needed_start(partition) < cut.end {
            return self.touch(id);
        }
        let (holdings, horizon) = (&partition.holdings, partition.holdings.horizon());
        let is_compacted =
            holdings.compacted.is_some() || partition.rules.compaction_threshold_bytes.is_some();
        if !is_compacted || cut.end <= horizon {
            return self.trim(id, cut.end, cut.next_ms);
        }
        // Each compaction writes all that it keeps, so it waits until it can free a good part of that.
        let freed_bytes = sizes
            .stored_bytes(holdings.track, horizon)
            .saturating_sub(sizes.stored_bytes(holdings.track, cut.end));
        if 2 * freed_bytes
            >= holdings.compacted_track().map_or(0, |track| sizes.stored_bytes(track, 0))
        {
            self.compact_unasked(id, Purpose::Free, time_ms);
        }
        self.trim(id, horizon, None);
    }

    pub(super) fn delete_below(
        &mut self,
        id: PartitionId,
        offset: Option<Offset>,
    ) -> Result<(), Refusal> {
        let is_compacting = self.compactions.is_running(id);
        let partition = self.stored_partition(id)?;
        let (topic, end, start) =
            (&partition.name, partition.committed, offset.unwrap_or(partition.committed));
        if partition.movement.is_some() {
            return Err(super::moves::moving(topic));
        }
        if is_compacting
            || partition.holdings.compacted.is_some()
            || partition.rules.compaction_threshold_bytes.is_some()
        {
            return Err(Refusal::not_allowed(format!(
                "{topic} is compacted; delete a key by sending it with a null value"
            )));
        }
        if start > end {
            return Err(Refusal::bad_setting(format!(
                "{topic} ends at offset {end}, before {start}"
            )));
        }
        let subscriptions: Vec<_> = partition.subscriptions.values().copied().collect();
        // The cut may be inside a Pulsar batch, which clients could then no longer ack whole.
        for subscription in subscriptions.into_iter().filter(|_| start < end) {
            if self.subscriptions[&subscription].cursor.floor() < start {
                self.begin_splitting(subscription);
            }
        }
        self.ack_for_all(id, start, |_| true);
        self.trim(id, start, None);
        Ok(())
    }

    /// Gives up the entries below `start`. The one there was appended at `oldest_ms`, if that is known.
    fn trim(&mut self, id: PartitionId, start: Offset, oldest_ms: Option<u64>) {
        let is_compacting = self.compactions.is_running(id);
        let partition = self.partitions.get_mut(&id).expect("it is under review");
        let holdings = &mut partition.holdings;
        // A compaction reads from the horizon, which a partition has none of before its first.
        if is_compacting && start > holdings.horizon() {
            return;
        }
        holdings.oldest_ms = oldest_ms.unwrap_or(holdings.oldest_ms);
        if start > holdings.start {
            let (track, oldest_ms) = (holdings.track, holdings.oldest_ms);
            // A Kafka group keeps nothing from going. Of what is compacted, it can still read what counts.
            let from = holdings.start.max(holdings.horizon());
            let missed = partition
                .groups
                .values()
                .map(|commit| start.saturating_sub(commit.offset.max(from)));
            partition.counts.add_unread(super::Unread::Gone, missed.sum());
            self.move_start(id, start);
            self.append(Change::Trim { partition: id, start, oldest_ms }.into());
            self.after_commit(AfterCommit::Command(LogCommand::Trim(track, start)));
            self.after_commit(AfterCommit::Review(id));
        }
    }

    pub(super) fn move_start(&mut self, id: PartitionId, start: Offset) {
        let holdings = &mut self.partition_or_new(id).holdings;
        holdings.start = start;
        holdings.gaps.retain(|gap| gap.end > start);
        let track = holdings.track;
        self.cache.discard_below(track, start);
        self.drop_delays_below(id, start);
    }
}
