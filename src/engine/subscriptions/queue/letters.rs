//! Moving messages to the dead-letter topic, exactly once.
//!
//! One log record acks the messages and adds them to the dead-letter queue, where each gets the
//! next sequence number. Once that record is durable, the messages are published to the topic,
//! which stores no sequence number twice. A second record then removes them from the queue. Until
//! then retention keeps the messages, and a restart publishes them again.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use super::QueuePolicyState;
use super::routed_letters::LetterRouter;
use crate::engine::Unread;
use crate::engine::context::Context;
use crate::engine::context::log_queue::AfterCommit;
use crate::engine::context::scheduler::Task;
use crate::engine::partition::Partition;
use crate::engine::partition::retained::EntryLookup;
use crate::engine::persistence::encoding::{Decoder, Encoder};
use crate::engine::persistence::journal::Change;
use crate::engine::producers::internal::{
    Directory, InternalPublish, MemoryCharge, PublishOutcome, Publisher,
};
use crate::engine::scope::SubscriptionScope;
use crate::engine::subscriptions::{Subscription, acks};
use crate::format::EntryHeader;
use crate::format::dead_letter;
use crate::format::dead_letter::{DeadLetterOrigin, Reason};
use crate::format::forwarded::{ForwardedEntry, Packer, SplitEntry, Stream};
use crate::types::{Offset, PartitionId, ProducerId, Refusal, TrackId};

/// The maximum number of queued runs. Each takes 24 bytes in memory, and at most 24 bytes in a
/// checkpoint.
const MAX_RUNS: usize = 100_000;
const PUBLISH_BYTES: usize = 512 << 10;
/// Reading this many messages that nobody needs costs less than another trip to the disk.
const NEARBY_MESSAGES: u64 = 1024;
const FIRST_RETRY_MS: u64 = 50;
const LONGEST_RETRY_MS: u64 = 2000;
/// No count gets this far, so sums cannot overflow.
const MAX_NUMBER: u64 = 1 << 62;

/// Consecutive messages that have been acked, and are still to be stored in the dead-letter topic.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PendingDeadLetter {
    offsets: Range<Offset>,
    reason: Reason,
    deliveries: u32,
}

impl PendingDeadLetter {
    pub fn offsets(&self) -> Range<Offset> {
        self.offsets.clone()
    }

    pub fn encode<'a>(runs: impl ExactSizeIterator<Item = &'a Self> + Clone, out: &mut Encoder) {
        out.ranges(runs.len(), runs.clone().map(Self::offsets));
        runs.for_each(|run| _ = out.numbers([run.reason as u64, run.deliveries.into()]));
    }

    pub fn decode(input: &mut Decoder<'_>) -> Option<Vec<Self>> {
        let ranges = input.ranges()?;
        let run = |offsets: Range<Offset>| {
            let reason = *Reason::ALL.get(input.number()? as usize)?;
            let deliveries = input.number()?.try_into().ok()?;
            (!offsets.is_empty() && offsets.end < MAX_NUMBER).then_some(Self {
                offsets,
                reason,
                deliveries,
            })
        };
        ranges.into_iter().map(run).collect()
    }
}

/// A subscription's pending dead letters, in the order of their sequence numbers.
#[derive(Default)]
pub struct DeadLetterQueue {
    /// The producer id for the dead letters, chosen when the first is queued.
    producer: Option<ProducerId>,
    queue: VecDeque<PendingDeadLetter>,
    /// The sequence numbers of the queued messages.
    sequences: Range<u64>,
    /// Only dead letters below this sequence number may be published, because the later ones are
    /// not yet durable in the log. This field is not stored.
    pub durable_below: u64,
    flight: Option<Flight>,
    retry_ms: (u64, u64),
    /// Why the last publish failed.
    pub error: Option<String>,
}

/// The internal publishes of one round of dead letters.
struct Flight {
    /// The sequence number after the round's last message.
    end: u64,
    /// The messages that were left out as loops, and for any other reason.
    looped: u64,
    gone: u64,
    unanswered: usize,
    refusal: Option<Refusal>,
    _memory_charge: Arc<MemoryCharge>,
}

impl DeadLetterQueue {
    pub fn is_full(&self) -> bool {
        self.queue.len() >= MAX_RUNS
    }

    pub fn count(&self) -> u64 {
        self.sequences.end - self.sequences.start
    }

    /// The offset of the next message to read and publish.
    pub fn next(&self) -> Option<Offset> {
        self.queue.front().map(|run| run.offsets.start)
    }

    pub fn span(&self) -> Option<Range<Offset>> {
        self.queue
            .iter()
            .map(PendingDeadLetter::offsets)
            .reduce(|a, b| a.start.min(b.start)..a.end.max(b.end))
    }

    /// Queues runs of dead letters. `first` is the sequence number of the first message.
    pub fn add(
        &mut self,
        producer: ProducerId,
        first: u64,
        runs: Vec<PendingDeadLetter>,
    ) -> Option<()> {
        if self.queue.is_empty() {
            self.producer = Some(producer);
            self.sequences = first..first;
        }
        for run in runs {
            self.sequences.end = self
                .sequences
                .end
                .checked_add(run.offsets.end - run.offsets.start)
                .filter(|end| *end < MAX_NUMBER)?;
            match self.queue.back_mut() {
                Some(last)
                    if (last.offsets.end, last.reason, last.deliveries)
                        == (run.offsets.start, run.reason, run.deliveries) =>
                {
                    last.offsets.end = run.offsets.end
                }
                _ => self.queue.push_back(run),
            }
        }
        Some(())
    }

    /// Like `add`, for dead letters that are already durable in the log.
    pub fn replay(
        &mut self,
        producer: ProducerId,
        first: u64,
        runs: Vec<PendingDeadLetter>,
    ) -> Option<()> {
        self.add(producer, first, runs).map(|()| self.durable_below = self.sequences.end)
    }

    pub fn remove_below(&mut self, sequence: u64) {
        while self.sequences.start < sequence
            && let Some(run) = self.queue.front_mut()
        {
            let count = (sequence - self.sequences.start).min(run.offsets.end - run.offsets.start);
            run.offsets.start += count;
            self.sequences.start += count;
            self.queue.pop_front_if(|run| run.offsets.is_empty());
        }
    }

    /// Switches to a new producer id after log records have been lost, because sequence numbers
    /// that the dead-letter topic has seen could otherwise be reused.
    pub fn start_afresh(&mut self, time_ms: u64) {
        self.producer =
            self.producer.map(|old| ProducerId::lasting(&format!("{} {time_ms}", old.0)));
    }

    pub fn encode(&self, out: &mut Encoder) {
        out.producer(self.producer.unwrap_or(ProducerId(0))).numbers([self.sequences.start]);
        PendingDeadLetter::encode(self.queue.iter(), out);
    }

    pub fn decode(input: &mut Decoder<'_>) -> Option<Self> {
        let (mut letters, producer) = (Self::default(), input.producer()?);
        letters.replay(
            producer,
            input.number().filter(|first| *first < MAX_NUMBER)?,
            PendingDeadLetter::decode(input)?,
        )?;
        letters.producer.take_if(|producer| producer.0 == 0);
        Some(letters)
    }
}

/// The next round, as far as it has been gathered.
#[derive(Default)]
struct Gathered {
    /// The letters for a dead-letter topic.
    copies: Vec<ForwardedEntry>,
    next_sequence: u64,
    looped: u64,
    gone: u64,
    work_bytes: usize,
    /// The entries that must be read from disk before gathering can continue.
    needs: Option<(TrackId, Range<Offset>)>,
}

/// Acks messages that no consumer will get again, and queues them for the dead-letter topic if
/// there is one.
pub fn dead_letter(scope: &mut SubscriptionScope, ranges: &[Range<Offset>], reason: Reason) {
    if ranges.is_empty() {
        return;
    }
    let count = ranges.iter().map(|run| run.end - run.start).sum();
    let (id, Subscription { policy_state, cursor, .. }) = (scope.id, &mut *scope.subscription);
    policy_state.iter_mut().for_each(|state| state.counts.dead[reason as usize] += count);
    let Some(state) = policy_state.as_mut().filter(|state| state.settings.keeps(reason)) else {
        scope.partition.counts.add_unread(Unread::QueuePolicy, count);
        return acks::apply(scope, 0, ranges.to_vec());
    };
    let mut runs = Vec::new();
    for &Range { mut start, end } in ranges {
        while start < end {
            let (failures, same_until) = cursor.redeliveries_at(start);
            let deliveries = failures.saturating_add(reason.is_consumer_failure().into());
            runs.push(PendingDeadLetter {
                offsets: start..end.min(same_until),
                reason,
                deliveries,
            });
            start = same_until;
        }
    }
    let first = state.letters.sequences.end;
    let producer = state.letters.producer.unwrap_or_else(|| {
        let (appended, time_ms) = (scope.cx.log.appended(), scope.cx.now().unix_ms);
        ProducerId::lasting(&format!("{} {} {appended} {time_ms}", scope.partition.id, id.0))
    });
    state.letters.add(producer, first, runs.clone());
    let end = state.letters.sequences.end;
    acks::apply_in_memory(scope, 0, ranges);
    scope.partition.tasks.insert(Task::DeadLetters(id));
    scope.cx.log.append(Change::QueueDeadLetters { id, producer, first, runs });
    scope.cx.log.after_commit(AfterCommit::DeadLetters(id, end));
    acks::announce_end(scope);
}

/// The dead letters below this sequence number are committed, and may be published.
pub fn handle_committed(scope: &mut SubscriptionScope, below: u64) {
    scope.policy_state().into_iter().for_each(|state| state.letters.durable_below = below);
    scope.cx.scheduler.wake(scope.partition.share(), Task::DeadLetters(scope.id));
}

/// Publishes the next dead letters if they are ready. Returns `None` if no entry was looked for.
pub fn run(scope: &mut SubscriptionScope, directory: &dyn Directory) -> Option<()> {
    let (task, now_ms) = (Task::DeadLetters(scope.id), scope.cx.now().steady_ms);
    let SubscriptionScope { id, subscription, partition, cx } = scope;
    let QueuePolicyState { letters, settings, .. } = subscription.policy_state.as_deref()?;
    let is_ready =
        letters.flight.is_none() && letters.retry_ms.0 <= now_ms && !partition.is_unavailable();
    if !is_ready || letters.sequences.start >= letters.durable_below {
        return None;
    }
    let (named, producer) = (settings.dead_letters.as_ref(), letters.producer?);
    let memory_charge = cx.publishes.open_charge(partition.share());
    if !memory_charge.has_room() {
        cx.scheduler.set_timer((now_ms + 1).next_multiple_of(FIRST_RETRY_MS), task);
        return None;
    }
    let exchange = settings.dead_letter_exchange.as_deref().filter(|_| named.is_none());
    let sink = match (exchange, named) {
        (Some(exchange), _) => {
            LetterRouter::new(exchange, directory, partition.id, cx.now().unix_ms)
                .map(|router| Sink::Exchange(router.into()))
        }
        (None, Some(topic)) => directory.partitions(partition.id, &topic.to).map(|all| {
            let index = partition.index.unwrap_or(0) % topic.partitions.max(1);
            Sink::Topic(all[index as usize % all.len()], topic.to.topic.to_string())
        }),
        (None, None) => directory
            .default_dead_letter_topic(partition.id, subscription.name.as_deref()?)
            .map(|(target, topic)| Sink::Topic(target, topic.to_string())),
    };
    let gathered = sink
        .and_then(|mut sink| Ok((gather(subscription, letters, partition, cx, &mut sink)?, sink)));
    let (Gathered { copies, next_sequence, mut looped, mut gone, work_bytes, needs }, sink) =
        match gathered {
            Ok(gathered) => gathered,
            Err(refusal) => return retry(scope, &refusal).and(None),
        };
    cx.scheduler.work_bytes += work_bytes;
    if let Some((track, offsets)) = needs.filter(|_| next_sequence == letters.sequences.start) {
        cx.read(task, partition, track, offsets);
        return Some(());
    }
    let kept_by = subscription.name.clone().filter(|_| named.is_none() && exchange.is_none());
    let copies = match sink {
        Sink::Topic(target, _) => [(target, copies)].into(),
        Sink::Exchange(router) => {
            (looped, gone) = (looped + router.looped, gone + router.unroutable);
            router.finish()
        }
    };
    let unanswered = copies.len();
    for (target, copies) in copies {
        let (kept_by, awaited) = (kept_by.clone(), Some(Arc::downgrade(&memory_charge)));
        let publish =
            InternalPublish { kept_by, awaited, ..InternalPublish::new(target, producer, copies) };
        memory_charge.raise(publish.size().1);
        cx.publishes.push(partition, Publisher::DeadLetters(*id), publish);
    }
    let flight = Flight {
        end: next_sequence,
        looped,
        gone,
        unanswered,
        refusal: None,
        _memory_charge: memory_charge,
    };
    scope.policy_state()?.letters.flight = Some(flight);
    if unanswered == 0 {
        finish_round(scope);
    }
    Some(())
}

/// Where a subscription's dead letters are sent.
enum Sink<'a> {
    /// A partition, and the name of its topic.
    Topic(PartitionId, String),
    Exchange(Box<LetterRouter<'a>>),
}

fn gather(
    subscription: &Subscription,
    letters: &DeadLetterQueue,
    partition: &Partition,
    cx: &Context,
    sink: &mut Sink<'_>,
) -> Result<Gathered, Refusal> {
    let mut got = Gathered { next_sequence: letters.sequences.start, ..Gathered::default() };
    let mut opened: Option<((TrackId, Offset), SplitEntry)> = None;
    for (place, pending_letter) in letters.queue.iter().enumerate() {
        let Range { mut start, end } = pending_letter.offsets();
        let PendingDeadLetter { reason, deliveries, .. } = *pending_letter;
        while start < end {
            let end = end.min(start + (letters.durable_below - got.next_sequence));
            if start == end || got.work_bytes >= PUBLISH_BYTES {
                return Ok(got);
            }
            let until = match (partition.retained.look(&cx.cache, start, Some(0)), &mut *sink) {
                (EntryLookup::Gone(until), _) => {
                    got.gone += until.min(end) - start;
                    until.min(end)
                }
                (EntryLookup::OnDisk(track), _) => {
                    let later = letters
                        .queue
                        .iter()
                        .skip(place + 1)
                        .take(1024)
                        .map(PendingDeadLetter::offsets);
                    let reach = later.fold(end, |reach, run| {
                        if (start..reach + NEARBY_MESSAGES).contains(&run.start) {
                            reach.max(run.end)
                        } else {
                            reach
                        }
                    });
                    return Ok(Gathered { needs: Some((track, start..reach)), ..got });
                }
                (EntryLookup::Entry(entry, until), Sink::Exchange(router)) => {
                    let stored = entry.unconverted(entry.header.layout);
                    let readable = stored.unwrap_or_else(|| cx.cache.readable(entry));
                    let run = (start..until.min(end), got.next_sequence);
                    router.add(readable, run, reason, (&mut got.work_bytes, PUBLISH_BYTES))?
                }
                (EntryLookup::Entry(entry, until), Sink::Topic(_, to)) => {
                    let (header, name) =
                        (&entry.header, subscription.name.as_deref().unwrap_or_default());
                    let origin = DeadLetterOrigin {
                        topic: &partition.name,
                        subscription: name,
                        to,
                        reason,
                        deliveries,
                    };
                    let key = (entry.header.track, entry.header.first_offset);
                    opened.take_if(|(known, _)| *known != key);
                    let (_, opened) = opened.get_or_insert_with(|| {
                        let opened = SplitEntry::within(
                            cx.options.max_converted_bytes,
                            header.layout,
                            header.count,
                            (&entry.body, entry.footprint),
                            cx.options.max_message_bytes,
                        );
                        got.work_bytes += opened.work_bytes() / 4;
                        (key, opened)
                    });
                    got.pack(
                        opened,
                        header,
                        start..until.min(end),
                        (&origin, subscription.generation),
                    )
                }
            };
            got.next_sequence += until - start;
            start = until;
        }
    }
    Ok(got)
}

/// Handles the answer of one partition that dead letters were sent to.
pub fn handle_published(scope: &mut SubscriptionScope, published: PublishOutcome) -> Option<()> {
    let flight = scope.policy_state()?.letters.flight.as_mut()?;
    flight.unanswered -= 1;
    flight.refusal = flight.refusal.take().or(published.refusal);
    if flight.unanswered == 0 { finish_round(scope) } else { None }
}

fn finish_round(scope: &mut SubscriptionScope) -> Option<()> {
    let SubscriptionScope { id, subscription, partition, cx } = scope;
    let QueuePolicyState { letters, counts, .. } = subscription.policy_state.as_deref_mut()?;
    let Flight { end: below, looped, gone, refusal, .. } = letters.flight.take()?;
    if let Some(refusal) = refusal {
        return retry(scope, &refusal);
    }
    // If the partition is moving, its new shard will publish these dead letters again.
    if partition.is_unavailable() {
        return None;
    }
    let stored = below - letters.sequences.start - looped - gone;
    counts.dead_lettered += stored;
    counts.looped += looped;
    partition.counts.note(|usage| usage.dead_lettered += stored);
    partition.counts.add_unread(Unread::QueuePolicy, looped + gone);
    letters.remove_below(below);
    letters.error = None;
    letters.retry_ms = (0, 0);
    if letters.queue.is_empty() {
        partition.tasks.remove(&Task::DeadLetters(*id));
    }
    cx.log.append(Change::DeadLettersStored { id: *id, below });
    cx.touch(partition);
    cx.scheduler.wake(partition.share(), Task::DeadLetters(*id));
    scope.wake();
    Some(())
}

/// Records why the dead letters could not be published, and sets the time of the next attempt.
pub fn retry(scope: &mut SubscriptionScope, refusal: &Refusal) -> Option<()> {
    let (now_ms, described) = (scope.cx.now().steady_ms, scope.describe());
    let letters = &mut scope.policy_state()?.letters;
    let wait_ms = (2 * letters.retry_ms.1).clamp(FIRST_RETRY_MS, LONGEST_RETRY_MS);
    if wait_ms == LONGEST_RETRY_MS && letters.retry_ms.1 < wait_ms {
        tracing::warn!("the dead letters of {described} are waiting: {refusal}");
    }
    letters.retry_ms = (now_ms + wait_ms, wait_ms);
    letters.error = Some(refusal.message.clone());
    scope.cx.scheduler.set_timer(now_ms + wait_ms, Task::DeadLetters(scope.id));
    Some(())
}

impl Gathered {
    /// Adds dead letters for a prefix of the messages `run` of an entry. Returns the offset
    /// reached.
    fn pack(
        &mut self,
        opened: &SplitEntry,
        header: &EntryHeader,
        run: Range<Offset>,
        (origin, generation): (&DeadLetterOrigin<'_>, u64),
    ) -> Offset {
        let schema =
            opened.schema().filter(|version| version.len() <= 32).map(dead_letter::schema_label);
        let (first_offset, writer) = (header.first_offset, header.producer.map(|mark| mark.id));
        let mut packer = Packer::new(opened, opened.schema().map(Vec::from));
        let mut offset = run.start;
        while offset < run.end && (offset == run.start || self.work_bytes < PUBLISH_BYTES) {
            let unit = ((offset - first_offset) / opened.unit_messages()) as usize;
            let sequence = self.next_sequence + (offset - run.start);
            let count = opened.unit_messages().min(run.end - offset);
            match opened.with_labels(unit, |message| origin.labels(message, offset, writer)) {
                Some(mut labels) => {
                    labels.extend(schema.clone());
                    self.work_bytes += packer.push(
                        unit,
                        sequence..sequence + count,
                        (dead_letter::PREFIX, &labels),
                    );
                }
                None => self.looped += count,
            }
            offset += count;
            self.work_bytes += 256;
        }
        // A batch that cannot be opened is dead-lettered whole, whichever part of it failed. The
        // batch is numbered by its offset, so that the topic stores it only once until the
        // subscription's next seek.
        let numbered = |forwarded| match opened.is_closed() {
            true => ForwardedEntry {
                sequences: std::iter::once(first_offset..first_offset + 1).collect(),
                stream: Stream { id: generation + 1, since: first_offset },
                ..forwarded
            },
            false => forwarded,
        };
        self.copies.extend(packer.finish().into_iter().map(numbered));
        offset
    }
}
