//! Adds partitions to a shard and removes them, as the catalog changes and as partitions move.

use std::ops::Range;
use std::sync::Arc;

use super::Broker;
use crate::engine::PartitionStats;
use crate::engine::context::usage::Usages;
use crate::engine::fetches::watches;
use crate::engine::moves::{self, Export, Movement, being_moved};
use crate::engine::partition::groups;
use crate::engine::persistence::journal::Change;
use crate::engine::producers::access;
use crate::engine::retention::backlog_quota::BacklogWatch;
use crate::engine::retention::retained_start;
use crate::engine::scope::PartitionScope;
use crate::engine::subscriptions::queue::settings;
use crate::engine::subscriptions::{lifecycle, replication};
use crate::engine::transactions::{self, participant};
use crate::engine::{
    Call, EventKind, LogCommand, MoveStep, PartitionSpec, PartitionSummary, Stamp,
};
use crate::log::Sizes;
use crate::quota::{Budgets, Limit};
use crate::types::policy::Rules;
use crate::types::{Now, Offset, PartitionId, Refusal, TrackId};

/// See [`Broker::skip_lost_offsets`]. A Kafka batch can reach over less than 2^31 offsets, and must reach over a
/// gap at the end of its partition.
const SKIPPED_OFFSETS: Offset = 1_000_000_000;

impl Broker {
    /// The ids of the shard's partitions. After startup each partition must be passed to
    /// [`Broker::handle_partition`], or none of its messages is ever deleted.
    pub fn partitions(&self) -> Vec<PartitionId> {
        self.state.partition_ids()
    }

    pub fn has_partition(&self, id: PartitionId) -> bool {
        self.state.partitions.contains_key(&id)
    }

    /// Creates or updates a partition from the catalog. Call this before each request that names
    /// the partition, and when its policies change. Returns whether the partition needs
    /// [`Broker::measure_storage`].
    pub fn handle_partition(&mut self, spec: &PartitionSpec<'_>) -> bool {
        let is_new = !self.has_partition(spec.id);
        let scope = &mut self.state.partition_or_new(spec.id);
        let partition = &mut *scope.partition;
        let before = std::mem::replace(&mut partition.rules, spec.rules);
        let was_applied = std::mem::replace(&mut partition.is_applied, true);
        if !was_applied {
            partition.recovered_below = partition.appended;
        }
        if !Arc::ptr_eq(&partition.name, spec.name) {
            partition.name = spec.name.clone();
        }
        partition.non_persistent = !spec.persistent;
        partition.index = spec.index;
        partition.has_replication_clusters &= before.replicas == spec.rules.replicas;
        partition.movement.take_if(|movement| *movement == Movement::Adopted);
        if before != spec.rules {
            partition.review.reset();
            scope.touch();
        }
        if spec.rules.requires_encryption && !before.requires_encryption {
            let reason = access::needs_encryption(spec.name);
            self.producers
                .evict_all(scope, &reason, |named| !named.is_some_and(|named| named.encrypts));
        }
        if is_new && spec.persistent && !spec.inherited.is_empty() {
            lifecycle::create_durable(scope, spec.inherited, 0);
        }
        let ttl = |rules: &Rules| (rules.message_ttl_ms, rules.has_own_ttl);
        if !was_applied || ttl(&before) != ttl(&spec.rules) {
            settings::apply_all(scope);
        }
        if !was_applied {
            transactions::resume(scope);
        }
        let has_new_budgets = !scope.partition.gauges.budgets().is(spec.budgets);
        if has_new_budgets {
            apply_budgets(scope, &mut self.usages, Budgets::of(spec.budgets));
        }
        has_new_budgets
    }

    /// Measures a partition's stored bytes again.
    pub fn measure_storage(&mut self, id: PartitionId, sizes: &dyn Sizes) {
        self.state
            .partitions
            .get_mut(&id)
            .into_iter()
            .for_each(|found| found.measure_storage(sizes));
    }

    /// A partition's description, and the runs of offsets that a reader of its full track would get if every open
    /// transaction were aborted. Use this only on a rebuilt broker that will not serve clients.
    pub fn readable_runs(
        &mut self,
        id: PartitionId,
        now: Now,
    ) -> (PartitionStats, Vec<Range<Offset>>) {
        let PartitionScope { partition, subscriptions, .. } = self.state.partition_or_new(id);
        let (retained, end) = (&partition.retained, partition.committed);
        let mut missing = Vec::from_iter(
            retained.gaps.iter().cloned().chain(retained.sized_aborts().map(|(run, _)| run)),
        );
        missing.extend(partition.open_runs());
        missing.sort_by_key(|run| run.start);
        let (mut runs, mut from) = (Vec::new(), retained.start);
        for run in missing.into_iter().chain(std::iter::once(end..end)) {
            runs.extend(Some(from..run.start.min(end)).filter(|run| !run.is_empty()));
            from = from.max(run.end);
        }
        (crate::engine::stats::describe(partition, subscriptions, &self.compactions, now), runs)
    }

    /// A partition's track, and the offsets on it that only retention keeps under `rules`. Use this
    /// only on a rebuilt broker that will not serve clients.
    pub fn range_kept_only_by_retention(
        &mut self,
        id: PartitionId,
        rules: Rules,
    ) -> (TrackId, Range<Offset>) {
        let scope = self.state.partition_or_new(id);
        scope.partition.rules = rules;
        let (track, start) = (scope.partition.retained.track, scope.partition.retained.start);
        (track, start..retained_start(&scope, &self.compactions))
    }

    /// Leaves out the offsets that lost replicas may have assigned. Clients and other clusters remember those,
    /// and would skip or ack new messages that had them. Nothing is logged, so take a checkpoint next.
    pub fn skip_lost_offsets(&mut self, id: PartitionId, now: Now) {
        let PartitionScope { partition, subscriptions, .. } = self.state.partition_or_new(id);
        let skipped = partition.appended..partition.appended + SKIPPED_OFFSETS;
        (partition.appended, partition.committed) = (skipped.end, skipped.end);
        let gaps = &mut partition.retained.gaps;
        let before = gaps.pop_if(|last| last.end == skipped.start);
        gaps.push(before.map_or(skipped.start, |last| last.start)..skipped.end);
        for id in partition.subscriptions.values() {
            let subscription =
                subscriptions.get_mut(id).expect("a partition lists its subscriptions");
            subscription.cursor.ack(skipped.clone());
            if let Some(policy_state) = &mut subscription.policy_state {
                policy_state.letters.start_afresh(now.unix_ms);
            }
        }
    }

    /// Removes a partition that has been deleted from the catalog.
    pub fn handle_deleted(&mut self, id: PartitionId) {
        self.moves.drop_incoming(&mut self.state.cx.log, id);
        self.state.departed.remove(&id);
        let Some(partition) = self.state.partitions.get(&id) else { return };
        self.close_clients(
            id,
            &Refusal::not_found(format!("topic {} has been deleted", partition.name)),
        );
        self.compactions.cancel(&mut self.state.partition_or_new(id));
        let Some(partition) = self.state.remove_partition(id) else { return };
        self.state.cx.log.tell_followers(Change::DropPartition(id));
        for track in partition.retained.tracks() {
            self.state.cx.cache.discard_below(track, Offset::MAX);
            // Wait for a commit only if this partition has uncommitted entries. On a full disk,
            // other records may be waiting for the space that the deletion frees.
            if partition.committed < partition.appended {
                self.state.cx.log.forget_after_commit(track);
            } else {
                self.state.cx.log.command(LogCommand::Forget(track));
            }
        }
    }

    /// Closes every producer, consumer and other reader of the partition.
    fn close_clients(&mut self, id: PartitionId, reason: &Refusal) {
        for task in self.state.partitions[&id].tasks.clone() {
            self.fail_task(task, reason);
        }
        let scope = &mut self.state.partition_or_new(id);
        watches::wake(scope.partition, scope.cx);
        self.producers.evict_all(scope, reason, |_| true);
        participant::stop_joining(scope.partition);
        scope.partition.coordinator.iter_mut().for_each(|one| one.stop(reason, scope.cx));
    }

    pub(super) fn move_step(
        &mut self,
        call: Call,
        id: PartitionId,
        step: MoveStep,
    ) -> Result<(), Refusal> {
        let (mut answer, now) = (EventKind::Done, self.state.cx.now());
        match step {
            MoveStep::Pin => {
                let scope = &mut self.state.stored_partition(id)?;
                scope.partition.movement = Some(Movement::Pinned);
                self.compactions.fail(scope, &being_moved(&scope.partition.name), 0);
            }
            MoveStep::Export { compacted, offset } => {
                let export = if compacted { Export::Compacted } else { Export::Stored };
                return moves::export(&mut self.state.partition(id)?, call, export, offset);
            }
            MoveStep::Freeze => {
                let scope = &mut self.state.stored_partition(id)?;
                let (floors, reason) = (moves::freeze(scope), being_moved(&scope.partition.name));
                self.close_clients(id, &reason);
                // With a record, a later leader's catalog must be recent enough to show the move.
                self.stamp.inspect(|stamp| self.state.cx.log.tell_followers(Change::Stamp(*stamp)));
                answer =
                    EventKind::Frozen(moves::encode_frozen(&self.state.partition(id)?, &floors));
                self.consumers.reconnecting.expect(id, floors, now);
            }
            MoveStep::Thaw => {
                let scope = &mut self.state.partition(id)?;
                if scope.partition.movement.take() == Some(Movement::Frozen) {
                    transactions::resume(scope);
                }
                settings::apply_all(scope);
                scope.touch();
            }
            MoveStep::Import(entries) => self.moves.import(&mut self.state, id, entries)?,
            MoveStep::Adopt { state, is_same_process } => {
                let floors = self.moves.adopt(&mut self.state, id, &state, is_same_process)?;
                self.consumers.reconnecting.expect(id, floors, now);
                self.producers.histories.note_loaded();
            }
            MoveStep::Commit(moves) => {
                if let Some(stamp) = self.stamp.filter(|stamp| stamp.moves < moves) {
                    self.handle_stamp(Stamp { moves, ..stamp });
                }
            }
            MoveStep::Drop => {
                self.moves.drop_incoming(&mut self.state.cx.log, id);
                if self.state.partitions.get(&id).is_some_and(|found| found.is_unavailable()) {
                    self.handle_deleted(id);
                    self.state.departed.insert(id);
                }
            }
        }
        self.state.cx.answer_after_commit(call, answer);
        Ok(())
    }

    /// Whether the partition's rules call for [`Broker::set_replication_clusters`].
    pub fn needs_replication_clusters(&self, id: PartitionId) -> bool {
        self.state
            .partitions
            .get(&id)
            .is_some_and(|found| !found.has_replication_clusters && !found.is_unavailable())
    }

    /// Sets the clusters that the partition is geo-replicated to.
    pub fn set_replication_clusters<'a>(
        &mut self,
        id: PartitionId,
        clusters: impl Iterator<Item = &'a String>,
    ) {
        replication::set_clusters(
            &mut self.state.partition_or_new(id),
            clusters.cloned().collect(),
        );
    }

    /// Takes the geo-replicated partitions that have new messages since the last call, or have just
    /// been opened.
    pub fn take_unreplicated(&mut self) -> Vec<PartitionId> {
        self.state.cx.unreplicated.drain().collect()
    }

    /// The first committed offset that the cluster has yet to get.
    pub fn next_to_replicate(&self, id: PartitionId, cluster: &str) -> Option<Offset> {
        replication::next_to_replicate(&self.state, id, cluster)
    }

    /// See [`groups::list`].
    pub fn groups(&self, prefix: &str, only: Option<&str>) -> Vec<(String, PartitionId)> {
        groups::list(&self.state, prefix, only)
    }

    /// Returns `None` if the partition has not been used on this shard.
    pub fn partition_summary(
        &self,
        id: PartitionId,
        sizes: &dyn Sizes,
    ) -> Option<PartitionSummary> {
        Some(PartitionSummary::of(
            self.state.partitions.get(&id)?,
            &self.state.subscriptions,
            sizes,
        ))
    }
}

/// Puts the partition under new limits. Open producers and consumers stay open.
fn apply_budgets(scope: &mut PartitionScope, usages: &mut Usages, budgets: Budgets) {
    let PartitionScope { partition, cx, .. } = scope;
    let own = [Limit::PartitionDispatchRate, Limit::PartitionDispatchByteRate];
    let totals = budgets.total_meters([Limit::DispatchRate, Limit::DispatchByteRate]);
    partition.dispatch_meters =
        budgets.own_meters(own, &partition.dispatch_meters).into_iter().chain(totals).collect();
    partition.watch = BacklogWatch::after(partition.watch.take(), &budgets);
    partition.count_subscriptions();
    partition.counts.namespace = budgets.namespace().map(|account| usages.of(account));
    partition.gauges.rebind(budgets, cx.options.core);
    cx.backlog_checks.cursor_moved(partition, true, cx.clock.wall_ms());
    for id in scope.active() {
        let mut one = scope.subscription(id);
        if let Some(dispatcher) = &mut one.subscription.dispatcher {
            dispatcher.apply_limits(one.partition.gauges.budgets());
            one.wake();
        }
    }
}
