//! Appends batches to a partition, and makes them visible once they are committed.

use super::deduplication::histories::Histories;
use crate::engine::context::Context;
use crate::engine::context::log_queue::AfterCommit;
use crate::engine::fetches::watches;
use crate::engine::partition::Partition;
use crate::engine::partition::delays::{ASSURED_DELAYED, Delay, MAX_DELAYED_BATCH};
use crate::engine::request::entries::EntryShape;
use crate::engine::scope::PartitionScope;
use crate::engine::subscriptions::queue::byte_length;
use crate::engine::transactions::participant;
use crate::engine::{Batch, Traffic};
use crate::format::sequences::BatchNumbers;
use crate::format::{Entry, EntryHeader};
use crate::log::Record;
use crate::quota::Gauge;
use crate::types::{ErrorCode, Now, ProducerId, Refusal};

/// Assigns offsets to a batch, and appends it to the log with its producer's sequence numbers.
pub fn append(
    scope: &mut PartitionScope,
    histories: &mut Histories,
    batch: Batch,
    numbers: Option<(ProducerId, BatchNumbers)>,
) -> Result<(), Refusal> {
    let (now, wall_ms, layout) = (scope.cx.now(), scope.cx.clock.wall_ms(), batch.layout());
    let Batch { count, checksum, deliver_at_ms, envelope, transaction, body, footprint, .. } =
        batch;
    let transaction = transaction
        .map(|membership| participant::admit(scope.partition, membership))
        .transpose()?;
    if !scope.partition.non_persistent {
        scope.cx.log.check_writable()?;
    }
    // Pulsar ignores delays on a non-persistent topic, and Pulsar clients cannot handle the
    // refusal of a single send.
    let may_wait = envelope.is_none() || !scope.partition.non_persistent;
    let deliver_at_ms = deliver_at_ms.filter(|due_ms| *due_ms > now.unix_ms && may_wait);
    if deliver_at_ms.is_some() {
        check_delay(scope.partition, count, scope.cx.delays.count(), scope.cx.options.max_delayed)?;
    }
    let mark = numbers
        .map(|(producer, numbers)| histories.note_stored(scope, producer, numbers, checksum));

    let PartitionScope { partition, cx, .. } = scope;
    let publish_time_ms = envelope.map_or(wall_ms, |envelope| envelope.publish_time_ms);
    let mark_ms = publish_time_ms.saturating_add(partition.timeline.mark_offset_ms());
    let header = EntryHeader {
        partition: partition.id,
        track: partition.retained.track,
        first_offset: partition.appended,
        count,
        append_time_ms: wall_ms,
        clock_offset_ms: partition.timeline.offset_ms(),
        publish_mark_ms: partition.publish_mark_ms.max(mark_ms),
        layout,
        producer: mark,
        deliver_at_ms,
        has_log_append_time: partition.rules.uses_log_append_time
            && !layout.has_log_append_time(&body),
        transaction,
        checksum,
    };
    partition.extend(&header, &body);
    let traffic =
        Traffic { messages_in: count.into(), bytes_in: body.len() as u64, ..Traffic::default() };
    partition.counts.add_traffic(traffic, now);
    cx.counters.messages_in += u64::from(count);
    cx.scheduler.contention.note(partition.share(), now.steady_ms);

    let entry = Entry { header, body, footprint };
    if !partition.limiters.is_empty() {
        byte_length::note_append(scope, &entry);
    }
    let PartitionScope { partition, cx, .. } = scope;
    if partition.non_persistent {
        publish(partition, cx, entry, 0, now);
        return Ok(());
    }
    let record = Record::Entry(entry.clone());
    let size_bytes = record.encoded_len() as u64;
    partition.uncommitted_bytes += size_bytes;
    partition.gauges.add(Gauge::Storage, size_bytes as i64);
    Delay::of(&header).inspect(|delay| cx.delays.add(partition, *delay));
    cx.log.append(record);
    cx.log.after_commit(AfterCommit::Publish(entry, size_bytes, now.steady_us));
    Ok(())
}

/// Moves the partition's committed end past an entry that takes `size_bytes` in the log, and wakes
/// the partition's readers.
#[inline]
pub fn publish(
    partition: &mut Partition,
    cx: &mut Context,
    entry: Entry,
    size_bytes: u64,
    now: Now,
) {
    partition.committed = entry.header.offsets().end;
    partition.last = Some(EntryShape::of(&entry.header));
    cx.backlog_checks.grew(partition, size_bytes, entry.header.timeline_ms(), cx.clock.wall_ms());
    partition.fetchers.expect_watchers(entry.header.first_offset, now.steady_ms);
    if !partition.tasks.is_empty() || partition.fetchers.lowest_needed(now.steady_ms).is_some() {
        cx.cache.insert(partition.share(), entry);
    }
    wake_readers(partition, cx);
}

/// Tells everything that reads the partition that more of it may be visible.
#[inline]
pub fn wake_readers(partition: &mut Partition, cx: &mut Context) {
    cx.reviews.touch(partition);
    if partition.rules.replicas != 0 {
        cx.unreplicated.insert(partition.id);
    }
    watches::wake(partition, cx);
    let share = partition.share();
    partition.tasks.iter().for_each(|task| cx.scheduler.wake(share, *task));
}

/// Checks that a batch of `count` messages may be delayed, given that the shard already has
/// `delayed_entries` delayed entries.
fn check_delay(
    partition: &Partition,
    count: u32,
    delayed_entries: usize,
    max_delayed: usize,
) -> Result<(), Refusal> {
    if partition.non_persistent {
        return Err(Refusal::cannot_delay(&partition.name));
    }
    if count > MAX_DELAYED_BATCH {
        let message = format!("a delayed batch may hold {MAX_DELAYED_BATCH} messages, not {count}");
        return Err(Refusal::new(ErrorCode::TooLarge, message));
    }
    if delayed_entries >= max_delayed && partition.delays.count() >= ASSURED_DELAYED {
        let message = format!(
            "the shard of {} has its limit of {max_delayed} delayed batches; wait for some to fall due, or raise memory",
            partition.name
        );
        return Err(Refusal::new(ErrorCode::Unavailable, message));
    }
    Ok(())
}
