//! Sifting: reading ahead of the dispatcher to ack the messages that the filter rejects, and to
//! record when the other messages expire.
//!
//! Sifting stays just ahead of the dispatcher, so that a backlog is read only once. It reads
//! further ahead when the queue's length or a message's expiry must be known.

use std::ops::Range;

use super::policy::{Overflow, Settings};
use super::{QueuePolicyState, letters};
use crate::engine::context::cache::Cache;
use crate::engine::context::cache::Cached;
use crate::engine::partition::Partition;
use crate::engine::partition::retained::EntryLookup;
use crate::engine::request::entries::EntryShape;
use crate::engine::scope::SubscriptionScope;
use crate::engine::subscriptions::acks;
use crate::engine::subscriptions::dispatch::{Bookmark, Consumer, Progress};
use crate::format::ChunkMark;
use crate::format::batch::MessageView;
use crate::types::units::parse_millis;
use crate::types::{Offset, extend_runs};

/// The work limit of one run, as an equivalent number of bytes copied, to within one message.
const TURN_BYTES: usize = 256 << 10;
/// The fixed costs of evaluating a message and an entry.
const MESSAGE_COST: usize = 64;
const ENTRY_COST: usize = 512;
/// Sifting stops reading ahead at this many acked ranges or expiry runs, because each takes memory.
const MAX_AHEAD_RUNS: usize = 50_000;
/// The memory assumed for one such run. A shard's subscriptions share a budget the size of the
/// cache, but each may always have `ASSURED_RUNS` runs.
const RUN_BYTES: usize = 64;
const ASSURED_RUNS: usize = 256;
const REST_MS: u64 = 10_000;
const MAX_LIFETIME_BYTES: usize = 32;

/// The results of one run of sifting.
#[derive(Default)]
struct Verdicts {
    misses: Vec<Range<Offset>>,
    expiries: Vec<(Range<Offset>, u64)>,
    /// The earlier times that some messages have themselves.
    own_expiries: Vec<(Range<Offset>, u64)>,
    immediate: Vec<Range<Offset>>,
    priorities: Vec<(Offset, u8)>,
    unjudged: u64,
    work_bytes: usize,
}

impl Verdicts {
    fn keep(&mut self, run: Range<Offset>, expiry_ms: Option<u64>) {
        match (self.expiries.last_mut(), expiry_ms) {
            (_, None) => {}
            (Some((last, last_ms)), Some(at_ms)) if (last.end, *last_ms) == (run.start, at_ms) => {
                last.end = run.end
            }
            (_, Some(at_ms)) => self.expiries.push((run, at_ms)),
        }
    }
}

/// The topic's TTL, if this subscription dead-letters expired messages. Otherwise the retention
/// review applies the TTL without reading messages.
fn own_ttl_ms(settings: &Settings, partition: &Partition) -> Option<u64> {
    settings.dead_letters.as_ref().and(partition.rules.message_ttl_ms)
}

fn expires(settings: &Settings, partition: &Partition) -> bool {
    let policy = &settings.policy;
    policy.expire_after_ms.or(own_ttl_ms(settings, partition)).is_some()
        || policy.expiry_property.is_some()
        || policy.message_expiry
}

fn lifetime_ms(message: &MessageView<'_>, property: &str) -> Option<u64> {
    let text = message.property(property).filter(|text| text.len() <= MAX_LIFETIME_BYTES)?;
    text.parse().ok().or_else(|| parse_millis(text).ok())
}

/// Returns `None` if sifting need not continue, and otherwise whether a consumer is waiting for
/// it.
pub fn is_wanted(scope: &SubscriptionScope) -> Option<bool> {
    let SubscriptionScope { subscription, partition, cx, .. } = scope;
    let live = subscription.dispatcher.as_deref();
    let QueuePolicyState { settings, sifting, .. } = subscription.policy_state.as_deref()?;
    let has_none_left =
        subscription.cursor.unacked_from(live.map_or(0, |live| live.first_undelivered())).start
            >= sifting.end;
    let is_awaited = has_none_left && live.is_some();
    let (filters, policy) = (settings.filter.is_some(), &settings.policy);
    // If messages expire in offset order, only the first message's expiry needs to be known.
    let is_unordered = policy.expiry_property.is_some()
        || policy.max_priority.is_some()
        || (expires(settings, partition) && !partition.expires_in_order());
    let runs = subscription
        .cursor
        .acked_range_count()
        .max(sifting.expiries.runs())
        .max(sifting.priorities.len());
    let affordable =
        (cx.options.cache_bytes / RUN_BYTES / std::rc::Rc::strong_count(&cx.policy_tokens))
            .max(ASSURED_RUNS);
    let has_room = runs < affordable.min(MAX_AHEAD_RUNS);
    let goes_ahead = has_none_left
        || (filters && policy.max_length.is_some() && runs < affordable)
        || (sifting.chunks.index().len() < affordable && subscription.may_overflow(partition))
        || (has_room && sifting.chunks.has_unfinished())
        || (has_room && (is_unordered || (filters && live.is_none())));
    let wants = is_awaited || (goes_ahead && sifting.rests_until_ms <= cx.now().steady_ms);
    (sifting.end < partition.visible_end() && wants).then_some(is_awaited)
}

/// Evaluates the next messages. Returns [`Progress::Needs`] if an entry must be read from disk.
pub fn run(scope: &mut SubscriptionScope) -> Option<Progress> {
    let wanted = is_wanted(scope);
    let SubscriptionScope { subscription, partition, cx, .. } = scope;
    let policy_state = subscription.policy_state.as_deref_mut()?;
    let gives_up = expires(&policy_state.settings, partition)
        || policy_state.settings.policy.limits_for(Overflow::DropOldest) != (None, None);
    let Settings { filter, policy, .. } = &policy_state.settings;
    if filter.is_none() && policy.max_priority.is_none() && !gives_up {
        policy_state.sifting.end = partition.visible_end();
        return Some(Progress::Idle);
    }
    let Some(is_awaited) = wanted else { return Some(Progress::Idle) };
    let takes_entries = subscription
        .dispatcher
        .as_ref()
        .is_none_or(|live| live.consumers().any(Consumer::takes_entries));
    let (mut verdicts, mut progress) = (Verdicts::default(), Progress::Idle);
    // Chunks of messages that the policy has already removed.
    let mut late_chunks = Vec::new();
    // Without a consumer, nothing else would move the cursor past these.
    let mut aborted = Vec::new();
    while verdicts.work_bytes < TURN_BYTES && !cx.cache.has_converted_enough() {
        let run = subscription.cursor.unacked_from(policy_state.sifting.end);
        let run = run.start.min(partition.visible_end())..run.end.min(partition.visible_end());
        verdicts.work_bytes += ENTRY_COST;
        policy_state.sifting.end = match partition.retained.look(&cx.cache, run.start, Some(0)) {
            _ if run.is_empty() => run.start,
            EntryLookup::Entry(entry, _)
                if gives_up
                    && let Some(mark) = ChunkMark::of(entry)
                    && let Some(reason) = policy_state.sifting.chunks.add(run.start, mark) =>
            {
                late_chunks.push((run.start..run.start + 1, reason));
                run.start + 1
            }
            EntryLookup::Entry(entry, end) => {
                let judge = EntryEvaluator {
                    cache: &cx.cache,
                    partition,
                    entry,
                    is_whole: takes_entries && EntryShape::of(&entry.header).goes_whole(true),
                };
                judge.run(policy_state, run.start..run.end.min(end), &mut verdicts)
            }
            EntryLookup::Gone(end) => {
                let gone = run.start..end.min(partition.visible_end());
                aborted.extend(
                    partition
                        .retained
                        .aborted
                        .overlapping(&gone)
                        .map(|one| one.start.max(gone.start)..one.end.min(gone.end)),
                );
                gone.end
            }
            EntryLookup::OnDisk(track) if partition.non_persistent => cx
                .cache
                .at_or_after(track, run.start)
                .map_or(partition.visible_end(), |next| next.header.first_offset),
            EntryLookup::OnDisk(track) => {
                policy_state.sifting.end = run.start;
                progress = Progress::Needs(track, run.start..Offset::MAX);
                break;
            }
        };
        if policy_state.sifting.end >= partition.visible_end() {
            break;
        }
    }
    policy_state.sifting.is_ahead = !is_awaited;
    verdicts
        .expiries
        .into_iter()
        .chain(verdicts.own_expiries)
        .for_each(|(run, at_ms)| policy_state.sifting.expiries.insert(run, at_ms));
    policy_state.sifting.immediate.extend(verdicts.immediate);
    for (offset, priority) in verdicts.priorities {
        policy_state.sifting.priorities.insert(offset..offset + 1, priority);
    }
    let filtered: u64 = verdicts.misses.iter().map(|run| run.end - run.start).sum();
    policy_state.counts.filtered += filtered;
    partition.counts.note(|usage| usage.filtered += filtered);
    policy_state.counts.unjudged += verdicts.unjudged;
    cx.scheduler.work_bytes += verdicts.work_bytes + ENTRY_COST * verdicts.misses.len();
    verdicts.misses.extend(aborted);
    acks::apply(scope, 0, verdicts.misses);
    for (chunk, reason) in late_chunks {
        letters::dead_letter(scope, &[chunk], reason);
    }
    Some(progress)
}

/// Pauses reading ahead after a read has failed. Returns whether the read was only a read-ahead, so
/// that no consumer needs to be closed.
pub fn pause_after_failed_read(scope: &mut SubscriptionScope) -> bool {
    let until_ms = scope.cx.now().steady_ms + REST_MS;
    scope.policy_state().is_some_and(|state| {
        state.sifting.rests_until_ms = until_ms;
        state.sifting.is_ahead
    })
}

/// Evaluates the filter and the expiry for the messages of one entry.
struct EntryEvaluator<'a> {
    cache: &'a Cache,
    partition: &'a Partition,
    entry: &'a Cached,
    /// Whether a consumer may have to receive the entry whole or not at all.
    is_whole: bool,
}

impl EntryEvaluator<'_> {
    /// Evaluates a prefix of the messages `run`, and returns the offset reached.
    fn run(
        &self,
        policy_state: &mut QueuePolicyState,
        run: Range<Offset>,
        verdicts: &mut Verdicts,
    ) -> Offset {
        let first = verdicts.expiries.len().saturating_sub(1);
        let run = run.start..self.apply_settings(policy_state, run, verdicts);
        let policy = &policy_state.settings.policy;
        if policy_state.settings.expire_after_ms(run.start) == Some(0) {
            extend_runs(&mut verdicts.immediate, run.clone());
        }
        let layout = self.entry.header.layout;
        let is_read = layout.has_queue_properties()
            && (policy.message_expiry || policy.max_priority.is_some());
        let Some(stored) = self.entry.unconverted(layout).filter(|_| is_read) else {
            return run.end;
        };
        let (due_ms, mut own) = (self.due_ms(), Vec::new());
        Bookmark::default().walk(stored, run.clone(), |offset, message| {
            let (ttl_ms, priority) = layout.ttl_and_priority(message);
            match ttl_ms.filter(|_| policy.message_expiry) {
                Some(0) => extend_runs(&mut verdicts.immediate, offset..offset + 1),
                Some(ttl_ms) => own.push((offset, due_ms.saturating_add(ttl_ms))),
                None => {}
            }
            let priority = priority.min(policy.max_priority.unwrap_or(0));
            verdicts.priorities.extend((priority > 0).then_some((offset, priority)));
            true
        });
        verdicts.work_bytes += MESSAGE_COST * (run.end - run.start) as usize;
        // A message's own time replaces the one from the settings only if it is earlier.
        let set = &verdicts.expiries[first..];
        own.retain(|(offset, at_ms)| {
            let covering = set.get(set.partition_point(|(run, _)| run.end <= *offset));
            covering.is_none_or(|(run, set_ms)| !run.contains(offset) || at_ms < set_ms)
        });
        for (offset, at_ms) in own {
            match verdicts.own_expiries.last_mut() {
                Some((last, last_ms)) if (last.end, *last_ms) == (offset, at_ms) => last.end += 1,
                _ => verdicts.own_expiries.push((offset..offset + 1, at_ms)),
            }
        }
        run.end
    }

    /// The time from which the entry's messages age.
    fn due_ms(&self) -> u64 {
        let header = &self.entry.header;
        // If the clock has been set since a delayed message was sent, the later of the two due
        // times counts.
        let offset_ms = header.clock_offset_ms.max(self.partition.timeline.offset_ms());
        let due_ms = header.deliver_at_ms.map_or(0, |at_ms| at_ms.saturating_add_signed(offset_ms));
        due_ms.max(header.timeline_ms())
    }

    /// Like `run`, for the filter and the expiry that the subscription's settings give.
    fn apply_settings(
        &self,
        policy_state: &mut QueuePolicyState,
        run: Range<Offset>,
        verdicts: &mut Verdicts,
    ) -> Offset {
        let QueuePolicyState { settings, sifting, .. } = policy_state;
        let (header, due_ms) = (&self.entry.header, self.due_ms());
        let after = |span_ms: u64| due_ms.saturating_add(span_ms);
        let by_ttl = own_ttl_ms(settings, self.partition)
            .and(self.partition.ttl_ms_at(header.first_offset))
            .map(after);
        let expire_after_ms = settings.expire_after_ms(run.start).filter(|span_ms| *span_ms > 0);
        let common_ms = expire_after_ms.map(after).into_iter().chain(by_ttl).min();
        let filter = settings.filter.as_ref();
        let property = settings.policy.expiry_property.as_deref();
        let readable =
            (filter.is_some() || property.is_some()).then(|| self.cache.readable(self.entry));
        // An unbatched message's key and properties are readable even if its payload is not.
        let is_batch = header.layout.may_hide_labels();
        let Some(readable) =
            readable.filter(|one| !is_batch || one.converted.is_some_and(|made| made.is_faithful))
        else {
            verdicts.unjudged += if readable.is_some() { run.end - run.start } else { 0 };
            verdicts.keep(run.clone(), common_ms);
            return run.end;
        };
        let judge = |message: &MessageView<'_>, work_bytes: &mut usize| {
            *work_bytes += MESSAGE_COST
                + filter.map_or(message.properties.len(), |filter| filter.cost(message));
            let own_ms = || property.and_then(|name| lifetime_ms(message, name)).map(after);
            filter
                .is_none_or(|filter| filter.matches(message))
                .then(|| own_ms().into_iter().chain(common_ms).min())
        };
        if self.is_whole && header.count > 1 {
            // Keep the batch if any of its messages matches, or if checking takes too long.
            let mut is_wanted = false;
            sifting.bookmark.walk(readable, run.clone(), |_, message| {
                is_wanted = judge(message, &mut verdicts.work_bytes).is_some()
                    || verdicts.work_bytes > 16 * TURN_BYTES;
                !is_wanted
            });
            if is_wanted {
                verdicts.unjudged += run.end - run.start;
                verdicts.keep(run.clone(), common_ms);
            } else {
                extend_runs(&mut verdicts.misses, run.clone());
            }
            return run.end;
        }
        sifting.bookmark.walk(readable, run, |offset, message| {
            match judge(message, &mut verdicts.work_bytes) {
                Some(expiry_ms) => verdicts.keep(offset..offset + 1, expiry_ms),
                None => extend_runs(&mut verdicts.misses, offset..offset + 1),
            }
            verdicts.work_bytes < TURN_BYTES
        })
    }
}
