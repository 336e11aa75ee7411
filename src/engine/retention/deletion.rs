//! Deleting a partition's oldest messages, for retention or at a client's request.

use std::ops::Range;

use rangemap::RangeSet;

use super::expiry;
use crate::engine::compaction::{Compactions, Purpose};
use crate::engine::context::log_queue::AfterCommit;
use crate::engine::moves::being_moved;
use crate::engine::partition::Partition;
use crate::engine::partition::chunks::WholeCut;
use crate::engine::partition::retained::Compacted;
use crate::engine::persistence::journal::Change;
use crate::engine::scope::PartitionScope;
use crate::engine::{LogCommand, Unread};
use crate::types::{Offset, Refusal};

/// Deletes the messages below an offset, or with `None` all of them, whether or not they are
/// acked.
pub fn delete_below(
    scope: &mut PartitionScope,
    compactions: &mut Compactions,
    offset: Option<Offset>,
) -> Result<(), Refusal> {
    let partition = &*scope.partition;
    partition.check_stored()?;
    let (topic, end, start) =
        (&partition.name, partition.visible_end(), offset.unwrap_or(partition.visible_end()));
    if partition.movement.is_some() {
        return Err(being_moved(topic));
    }
    if partition.rules.cleanup.compacts && !partition.rules.cleanup.deletes_compacted {
        return Err(Refusal::not_allowed(format!(
            "{topic} is compacted; delete a key by sending it with a null value"
        )));
    }
    if let Some((_, id)) = partition.blocking_transaction().filter(|_| start > end) {
        return Err(Refusal::bad_setting(format!(
            "{topic} has transaction {id} open from offset {end} on, which cannot be deleted"
        )));
    }
    if start > end {
        return Err(Refusal::bad_setting(format!("{topic} ends at offset {end}, before {start}")));
    }
    if start <= partition.retained.earliest() {
        return Ok(());
    }
    let subscriptions: Vec<_> = partition.subscriptions.values().copied().collect();
    // The cut may be inside a Pulsar batch, which clients could then no longer ack whole.
    for subscription in subscriptions.into_iter().filter(|_| start < end) {
        if scope.subscriptions[&subscription].cursor.floor() < start {
            scope.subscription(subscription).begin_splitting();
        }
    }
    compactions.restart(scope);
    expiry::ack_for_all(scope, start);
    trim(scope, start, None);
    if raise_floor(scope, compactions, start) {
        compactions.rewrite(scope, Purpose::Free);
    }
    Ok(())
}

/// Deletes the full log's entries below `wanted` for retention, removing each chunked message
/// as a whole. Nothing from `needed` on is deleted. `oldest_ms` is the append time of the entry
/// at `wanted`, if known.
pub fn delete_whole(
    scope: &mut PartitionScope,
    wanted: Offset,
    needed: Offset,
    oldest_ms: Option<u64>,
) {
    let partition = &*scope.partition;
    let (had, end) = (partition.retained.start, wanted.min(needed));
    let WholeCut { start, rest } = match &partition.chunked {
        Some(chunked) => chunked.cut(had, end, needed),
        None => WholeCut { start: end.max(had), rest: Vec::new() },
    };
    discard(scope, rest);
    // Advance the start over a gap, unless the start would then pass the compaction horizon.
    let retained = &scope.partition.retained;
    let most = if start <= retained.horizon() { retained.horizon() } else { needed };
    let after_gaps = retained.next_stored(start).min(most.max(start));
    trim(scope, after_gaps, oldest_ms.filter(|_| start == wanted));
    forget_deleted_chunks(scope);
}

/// Deletes the later chunks of messages whose first chunks are being deleted.
pub fn discard(scope: &mut PartitionScope, ranges: Vec<Range<Offset>>) {
    if !ranges.is_empty() {
        add_gaps(scope.partition, ranges.clone());
        scope.cx.log.append(Change::Discard { partition: scope.partition.id, ranges });
    }
}

/// Marks these offsets as missing from the full log. Their disk space is freed only when the
/// partition's start passes them.
pub fn add_gaps(partition: &mut Partition, ranges: Vec<Range<Offset>>) {
    let gaps = &mut partition.retained.gaps;
    let all = std::mem::take(gaps).into_iter().chain(ranges).filter(|gap| !gap.is_empty());
    gaps.extend(RangeSet::from_iter(all));
    partition.retained.forget_missing_aborts();
}

pub fn forget_deleted_chunks(scope: &mut PartitionScope) {
    let time_ms = scope.time_ms();
    let partition = &mut *scope.partition;
    let retained = &partition.retained;
    partition.chunked.take_if(|chunked| {
        chunked.forget(retained.start, |run| retained.next_kept(run.start) >= run.end, time_ms);
        chunked.is_empty()
    });
}

/// Deletes the entries below `start`. If `start` is above the compaction horizon, the compacted
/// track is deleted too.
fn trim(scope: &mut PartitionScope, start: Offset, oldest_ms: Option<u64>) {
    if start > scope.partition.retained.horizon() {
        delete_compacted(scope);
    }
    let partition = &mut *scope.partition;
    let retained = &mut partition.retained;
    retained.oldest_ms = oldest_ms.unwrap_or(retained.oldest_ms);
    if start > retained.start {
        let (track, oldest_ms) = (retained.track, retained.oldest_ms);
        // A Kafka group does not protect messages from deletion, so count what each group has
        // missed. Below the horizon, a group can still read the latest message of each key.
        let from = retained.start.max(retained.horizon());
        let missed =
            partition.groups.values().map(|commit| start.saturating_sub(commit.offset.max(from)));
        partition.counts.add_unread(Unread::Gone, missed.sum());
        move_start(scope, start);
        scope.cx.log.append(Change::Trim { partition: scope.partition.id, start, oldest_ms });
        scope.cx.log.after_commit(AfterCommit::Command(LogCommand::Trim(track, start)));
        scope.cx.log.after_commit(AfterCommit::Review(scope.partition.id));
    }
}

/// Moves the start of the full log in memory.
pub fn move_start(scope: &mut PartitionScope, start: Offset) {
    let retained = &mut scope.partition.retained;
    retained.start = start;
    retained.gaps.retain(|gap| gap.end > start);
    retained.forget_missing_aborts();
    let track = retained.track;
    scope.cx.cache.discard_below(track, start);
    scope.cx.delays.drop_below(scope.partition, start);
}

/// Deletes the compacted messages below `floor`, but no further than the full log has been
/// deleted. Returns whether the compacted track now holds more deleted messages, which only a
/// compaction can remove.
pub fn raise_floor(scope: &mut PartitionScope, compactions: &Compactions, floor: Offset) -> bool {
    let is_compacting = compactions.is_running(scope.partition.id);
    let retained = &mut scope.partition.retained;
    let floor = floor.min(retained.start);
    let Some(compacted) = retained.compacted.as_mut() else { return false };
    if floor >= compacted.horizon && !is_compacting {
        delete_compacted(scope);
        return false;
    }
    if floor <= compacted.floor {
        return false;
    }
    compacted.floor = floor;
    let compacted: Compacted = **compacted;
    scope.cx.log.append(Change::Compact { partition: scope.partition.id, compacted });
    true
}

fn delete_compacted(scope: &mut PartitionScope) {
    if let Some(compacted) = scope.partition.retained.compacted.take() {
        scope.cx.log.append(Change::DeleteCompacted { partition: scope.partition.id });
        scope.cx.cache.discard_below(compacted.track, Offset::MAX);
        scope.cx.log.forget_after_commit(compacted.track);
        scope.cx.log.after_commit(AfterCommit::Review(scope.partition.id));
    }
}
