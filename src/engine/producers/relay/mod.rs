//! A router's producers. Each message is copied to the topics that it matches, and its batch is
//! acknowledged when every copy is durable.
//!
//! A producer has one round of publishes in flight, and gathers the next round meanwhile. Copies
//! therefore keep their order, and no copy is stored after a copy that was refused. Copies carry
//! sequence numbers, so that a resend is stored only once. A native producer's copies use its own
//! numbers, and other producers' copies get numbers from [`resends`].

mod copies;
mod resends;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use foldhash::HashMap;

use super::deduplication::histories::Histories;
use super::deduplication::{BatchSequences, HistoryChange, Verdict};
use super::internal::{Directory, InternalPublish, MemoryCharge, PublishOutcome, Publisher};
use crate::engine::context::Context;
use crate::engine::context::scheduler::Task;
use crate::engine::partition::Partition;
use crate::engine::scope::PartitionScope;
use crate::engine::transactions::{Membership, participant};
use crate::engine::{Batch, Call, EventKind, Unread, unknown_handle};
use crate::format::forwarded::{ForwardedEntry, SplitEntry};
use crate::types::{ErrorCode, PartitionId, ProducerId, RecordNumber, Refusal};
use copies::TURN_BYTES;
use copies::{Coverage, Routes};
use resends::Resends;

/// The maximum size of a round, to within one turn's work.
const ROUND_BYTES: usize = 8 << 20;
const RETRY_MS: u64 = 100;
/// A round that takes longer than this releases the memory of its producer's frames. The tenant's
/// other connections need that memory, and may be carrying the acks that the round is waiting for.
const STALL_MS: u64 = 1000;
/// How long a refusal is kept for a closed producer. A client that has not reconnected by then has
/// abandoned its sends.
const OWED_MS: u64 = 60_000;
/// The maximum number of refusals kept for producers that have yet to reconnect.
const MAX_OWED: usize = 10_000;

/// A router's message counts since startup.
#[derive(Clone, Copy, Debug, Default)]
pub struct RouterCounts {
    pub routed: u64,
    pub unroutable: u64,
    pub copies: u64,
}

/// The in-memory state of a router's partition. None of it is stored.
#[derive(Default)]
pub struct Routing {
    pub counts: RouterCounts,
    /// Refusals to give to producers when they reconnect. A Pulsar client is not told why its
    /// producer was closed, and fails its sends only if reopening the producer fails.
    owed: HashMap<ProducerId, (u64, Refusal)>,
}

impl Routing {
    pub fn take_owed(&mut self, producer: ProducerId, now_ms: u64) -> Option<Refusal> {
        self.owed
            .remove(&producer)
            .filter(|(until_ms, _)| now_ms < *until_ms)
            .map(|(_, refusal)| refusal)
    }
}

/// A batch that is to be routed.
pub struct Incoming {
    batch: Batch,
    /// The series in which the batch's copies are numbered, and the first number. Copies without
    /// numbers are not deduplicated.
    numbers: Option<(u64, u64)>,
    /// The batch is not routed until the records below this number are durable.
    waits_for: RecordNumber,
    /// The change to record in the router's partition once all the batch's copies are durable.
    when_done: Option<HistoryChange>,
}

/// Something that a relay handles in the order of the producer's sends.
pub enum Item {
    Batch(Incoming),
    Remember(HistoryChange),
    Answer(EventKind),
    Close(Call),
    /// A value that must stay alive until the items before it are answered.
    Hold(#[allow(dead_code, reason = "it is only dropped")] Box<dyn Send>),
    Fail(Refusal),
}

#[derive(Default)]
pub struct Round {
    copies: BTreeMap<PartitionId, Vec<ForwardedEntry>>,
    size_bytes: usize,
    /// The transaction that all the copies are part of.
    transaction: Option<Membership>,
    /// The items to act on once all the copies are durable.
    then: Vec<Item>,
}

/// Copies the batches of one producer on a router to the matching topics.
pub struct Relay {
    call: Call,
    router: PartitionId,
    /// The producer's own id, and the id under which its copies are stored.
    producers: (ProducerId, ProducerId),
    queue: VecDeque<Item>,
    /// The opened first batch of the queue, and the index of its first unrouted unit.
    opened: Option<(SplitEntry, usize)>,
    coverage: Coverage,
    /// Present once the producer has sent a batch that the router itself deduplicates.
    resends: Option<Box<Resends>>,
    /// Whether the router has deduplicated a batch of this producer, after which answers also wait
    /// for the router's own log.
    is_logged: bool,
    next: Round,
    sent: Round,
    /// The partitions whose publish must be retried, and the time of the retry.
    retries: (Vec<PartitionId>, u64),
    is_failing: bool,
    /// The memory charge of the round in flight, and the time at which that round counts as
    /// stalled.
    memory_charge: Option<(Arc<MemoryCharge>, u64)>,
    is_stalled: bool,
    /// When the relay will next be woken to check for a stall.
    timer_ms: u64,
}

fn behind() -> Refusal {
    Refusal::new(ErrorCode::Unavailable, "a topic that it copies to is not keeping up; send again")
}

/// Names the batch's transaction, if it has one, as the partitions that get its copies are to join it.
pub fn for_copies(router: &Partition, batch: Batch) -> Result<Batch, Refusal> {
    let id = batch.transaction.map(|membership| participant::admit(router, membership));
    Ok(Batch { transaction: id.transpose()?.map(Membership::Routed), ..batch })
}

fn receipt_for(batch: &Batch) -> EventKind {
    let highest_sequence = batch.highest_sequence();
    EventKind::Receipt { sequence: batch.sequence, highest_sequence, first_offset: None }
}

impl RouterCounts {
    pub fn add(&mut self, more: Self) {
        *self = Self {
            routed: self.routed + more.routed,
            unroutable: self.unroutable + more.unroutable,
            copies: self.copies + more.copies,
        };
    }
}

impl Relay {
    /// Moves items from the queue to the next round, for a bounded time.
    fn gather(
        &mut self,
        routes: &mut Routes<'_>,
        committed: RecordNumber,
        max_message_bytes: usize,
    ) {
        while routes.work_bytes < TURN_BYTES
            && self.has_more(committed)
            && let Some(item) = self.queue.pop_front()
        {
            let Item::Batch(incoming) = item else {
                self.is_failing = matches!(item, Item::Fail(_));
                self.next.then.push(item);
                continue;
            };
            let batch = &incoming.batch;
            self.next.transaction = batch.transaction;
            let (opened, from) = self.opened.take().unwrap_or_else(|| {
                self.coverage.begin(incoming.numbers, batch.count);
                let layout = batch.layout();
                let opened = SplitEntry::new(
                    layout,
                    batch.count,
                    (&batch.body, batch.footprint),
                    max_message_bytes,
                );
                routes.work_bytes += opened.work_bytes();
                (opened, 0)
            });
            let (salt, out) = (self.producers.1.0 as u32, (&mut self.next, &mut self.coverage));
            match routes.copy(&incoming, &opened, from, salt, out) {
                Ok(next) if next < opened.len() => {
                    self.opened = Some((opened, next));
                    self.queue.push_front(Item::Batch(incoming));
                }
                Ok(_) => {
                    let receipt = receipt_for(batch);
                    self.next.then.extend(incoming.when_done.map(Item::Remember));
                    self.next.then.push(Item::Answer(receipt));
                }
                Err(refusal) => {
                    self.next.then.push(Item::Fail(refusal));
                    self.is_failing = true;
                }
            }
        }
    }

    /// Drops everything except the round in flight. If anything was dropped, the producer is closed
    /// after that round, so that the client resends it.
    fn stall(&mut self) {
        if let Some((memory_charge, _)) = self.memory_charge.as_ref().filter(|_| !self.is_stalled) {
            let buffers: HashMap<_, _> = self
                .sent
                .copies
                .values()
                .flatten()
                .map(|one| (one.footprint.buffer, one.footprint.size_bytes))
                .collect();
            memory_charge.raise(buffers.values().sum());
            self.sent.then.retain(|item| !matches!(item, Item::Hold(_)));
        }
        self.is_stalled = true;
        let (next, queue) = (std::mem::take(&mut self.next), std::mem::take(&mut self.queue));
        let mut has_shed = !next.copies.is_empty();
        for item in next.then.into_iter().chain(queue) {
            match item {
                Item::Hold(_) => {}
                Item::Close(_) => self.queue.push_back(item),
                _ => has_shed = true,
            }
        }
        if has_shed && !matches!(self.sent.then.last(), Some(Item::Fail(_))) {
            self.sent.then.push(Item::Fail(behind()));
            self.opened = None;
            self.is_failing = true;
        }
    }

    fn has_more(&self, committed: RecordNumber) -> bool {
        let is_ready = |item: &Item| match item {
            Item::Batch(Incoming { batch, waits_for, .. }) => {
                *waits_for <= committed
                    && (self.next.copies.is_empty() || self.next.transaction == batch.transaction)
            }
            _ => true,
        };
        self.queue.front().is_some_and(is_ready)
            && !self.is_failing
            && self.next.size_bytes < ROUND_BYTES
    }
}

/// What waited for a round of copies, and the producer that it is for.
pub struct FinishedRound {
    pub call: Call,
    pub producer: ProducerId,
    /// See [`Relay::is_logged`].
    pub is_logged: bool,
    pub then: Vec<Item>,
}

/// The relays of a shard's routers, by id.
#[derive(Default)]
pub struct Relays(HashMap<u64, Relay>);

impl Relays {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn router_of(&self, id: u64) -> Option<PartitionId> {
        self.0.get(&id).map(|relay| relay.router)
    }

    fn get(&mut self, id: u64) -> &mut Relay {
        self.0.get_mut(&id).expect("it lasts as long as its handle")
    }

    pub fn open(
        &mut self,
        cx: &mut Context,
        call: Call,
        router: PartitionId,
        producer: ProducerId,
    ) -> u64 {
        let id = cx.ids.allocate();
        let own = ProducerId::of_name(&format!("{router} {}", producer.0));
        let relay = Relay {
            call: Call { request: 0, ..call },
            router,
            producers: (producer, own),
            queue: VecDeque::new(),
            opened: None,
            coverage: Coverage::default(),
            resends: None,
            is_logged: false,
            next: Round::default(),
            sent: Round::default(),
            retries: Default::default(),
            is_failing: false,
            memory_charge: None,
            is_stalled: false,
            timer_ms: 0,
        };
        self.0.insert(id, relay);
        id
    }

    pub fn enqueue(&mut self, scope: &mut PartitionScope, id: u64, item: Item) {
        self.get(id).queue.push_back(item);
        scope.cx.scheduler.wake(scope.partition.share(), Task::Relay(id));
    }

    /// Queues a batch to be routed. An error concerns only this batch.
    pub fn accept(
        &mut self,
        scope: &mut PartitionScope,
        histories: &mut Histories,
        id: u64,
        batch: Batch,
        claim: Option<BatchSequences>,
    ) -> Result<(), Refusal> {
        let item = match claim.filter(|_| batch.envelope.is_some()) {
            Some(claim) => match self.deduplicate(scope, histories, id, batch, claim) {
                Err(refusal) if refusal.code.is_retryable() => Item::Fail(refusal),
                outcome => outcome?,
            },
            None => {
                let numbers = batch.envelope.is_none().then_some((0, batch.sequence));
                Item::Batch(Incoming { batch, numbers, waits_for: 0, when_done: None })
            }
        };
        self.enqueue(scope, id, item);
        Ok(())
    }

    /// See [`resends`].
    fn deduplicate(
        &mut self,
        scope: &mut PartitionScope,
        histories: &mut Histories,
        id: u64,
        batch: Batch,
        claim: BatchSequences,
    ) -> Result<Item, Refusal> {
        scope.cx.log.check_writable()?;
        let (relay, producer, receipt) = (self.get(id), claim.producer, receipt_for(&batch));
        let resends = relay.resends.get_or_insert_with(|| {
            let (appended, now) = (scope.cx.log.appended(), scope.cx.now());
            let seed = format!("{id} {appended} {} {}", now.unix_ms, now.steady_us);
            let history = &scope.partition.producers[&producer].history;
            Resends::new(history, ProducerId::of_name(&seed).0 as u64).into()
        });
        let verdict = claim.judge(batch, &resends.taken, scope.cx.options.max_message_bytes)?;
        relay.is_logged = true;
        let Verdict::New { batch, numbers, .. } = verdict else {
            scope.cx.counters.duplicate_batches += 1;
            return Ok(Item::Answer(receipt));
        };
        numbers.iter().for_each(|numbers| resends.taken.add(producer, numbers, 0));
        let (attempt, is_new) = resends.attempt(&batch);
        if is_new {
            histories.change(scope, producer, HistoryChange::RoutingAttempt(attempt));
        }
        scope.cx.wake_after_commit(scope.partition.share(), Task::Relay(id));
        let runs = numbers.iter().flat_map(|numbers| numbers.runs()).collect();
        Ok(Item::Batch(Incoming {
            batch,
            numbers: Some((attempt.stream, attempt.first_number)),
            waits_for: scope.cx.log.appended(),
            when_done: Some(HistoryChange::Routed { batch: attempt.batch, runs }),
        }))
    }

    /// Drops the relay's deduplication state, because the router's partition has forgotten the
    /// producer's sequence numbers.
    pub fn forget_resends(&mut self, id: u64) {
        self.get(id).resends = None;
    }

    /// Routes some of the queued batches, and publishes the copies that are due. An error fails the
    /// producer.
    pub fn run(
        &mut self,
        scope: &mut PartitionScope,
        id: u64,
        directory: &dyn Directory,
    ) -> Result<(), Refusal> {
        let PartitionScope { partition, cx, .. } = scope;
        let (relay, task, now_ms) = (self.get(id), Task::Relay(id), cx.now().steady_ms);
        let Some(table) = directory.table(relay.router) else { return Ok(()) };
        let mut routes = Routes::new(relay.router, directory);
        if !relay.is_stalled {
            relay.gather(&mut routes, cx.log.committed(), cx.options.max_message_bytes);
        }
        if table.alternate().is_none() && !table.refuses_unroutable() {
            partition.counts.add_unread(Unread::Unroutable, routes.counts.unroutable);
        }
        partition.routing.get_or_insert_default().counts.add(routes.counts);
        cx.scheduler.work_bytes += routes.work_bytes;

        let mut due = Vec::new();
        if relay.sent.copies.is_empty() {
            relay.sent = std::mem::take(&mut relay.next);
            due.extend(relay.sent.copies.keys());
            relay.memory_charge = (!due.is_empty())
                .then(|| (cx.publishes.open_charge(partition.share()), now_ms + STALL_MS));
        } else if relay.retries.1 <= now_ms {
            due = std::mem::take(&mut relay.retries.0);
        }
        for to in due {
            let awaited = relay
                .memory_charge
                .as_ref()
                .map(|(memory_charge, _)| Arc::downgrade(memory_charge));
            let copies = relay.sent.copies[&to].clone();
            let publish = InternalPublish {
                awaited,
                transaction: relay.sent.transaction,
                ..InternalPublish::new(to, relay.producers.1, copies)
            };
            cx.publishes.push(partition, Publisher::Relay(id, to), publish);
        }
        match &relay.memory_charge {
            Some((memory_charge, at_ms))
                if *at_ms <= now_ms && !relay.is_stalled && !memory_charge.has_room() =>
            {
                return Err(behind());
            }
            Some((_, at_ms)) if *at_ms <= now_ms => relay.stall(),
            Some((_, at_ms)) if relay.timer_ms <= now_ms => {
                relay.timer_ms = *at_ms;
                cx.scheduler.set_timer(*at_ms, task);
            }
            _ => {}
        }
        if relay.has_more(cx.log.committed()) {
            cx.scheduler.wake(partition.share(), task);
        }
        Ok(())
    }

    /// Handles the answer of the partition `to`. An error fails the producer.
    pub fn handle_published(
        &mut self,
        scope: &mut PartitionScope,
        id: u64,
        to: PartitionId,
        published: PublishOutcome,
    ) -> Result<(), Refusal> {
        let Some(relay) = self.0.get_mut(&id) else { return Ok(()) };
        match published.refusal {
            Some(refusal) if refusal.code.is_retryable() => {
                let Some(copies) = relay.sent.copies.get_mut(&to) else { return Ok(()) };
                copies.drain(..published.taken);
                if relay.retries.0.is_empty() {
                    relay.retries.1 = scope.cx.now().steady_ms + RETRY_MS;
                    scope.cx.scheduler.set_timer(relay.retries.1, Task::Relay(id));
                }
                relay.retries.0.push(to);
            }
            // `NotFound` is not a failure: the topic has been deleted meanwhile, and its copies
            // with it.
            Some(refusal) if refusal.code != ErrorCode::NotFound => return Err(refusal),
            _ => drop(relay.sent.copies.remove(&to)),
        }
        if relay.sent.copies.is_empty() {
            scope.cx.scheduler.wake(scope.partition.share(), Task::Relay(id));
        }
        Ok(())
    }

    /// Ends the round in flight if it has failed, or if all its copies are committed.
    pub fn finish_round(&mut self, id: u64, outcome: Result<(), Refusal>) -> Option<FinishedRound> {
        let relay = self.0.get_mut(&id)?;
        let then = match outcome {
            Err(refusal) => vec![Item::Fail(refusal)],
            Ok(()) if relay.sent.copies.is_empty() => std::mem::take(&mut relay.sent.then),
            Ok(()) => return None,
        };
        relay.memory_charge = None;
        relay.is_stalled = false;
        Some(FinishedRound {
            call: relay.call,
            producer: relay.producers.0,
            is_logged: relay.is_logged,
            then,
        })
    }

    /// Drops a relay whose handle has been released. A pending close is still answered.
    pub fn remove(&mut self, cx: &mut Context, id: u64) {
        let Some(Relay { queue, next, sent, .. }) = self.0.remove(&id) else { return };
        for item in sent.then.into_iter().chain(next.then).chain(queue) {
            if let Item::Close(call) = item {
                cx.answer_after_commit(call, EventKind::Refused(unknown_handle(call.handle)));
            }
        }
    }
}

/// The reason for closing a producer whose relay has failed. Its code makes clients either resend
/// their queued messages, or fail those messages and continue.
pub fn closing_reason(
    scope: &mut PartitionScope,
    producer: ProducerId,
    refusal: Refusal,
) -> Refusal {
    let PartitionScope { partition, cx, .. } = scope;
    let is_kept = refusal.code == ErrorCode::QuotaExceeded || refusal.code.is_retryable();
    let code = if is_kept { refusal.code } else { ErrorCode::Unroutable };
    let refusal = Refusal::new(code, format!("cannot route through {}: {refusal}", partition.name));
    if !code.is_retryable()
        && partition.producers.get(&producer).is_some_and(|known| known.named.is_some())
    {
        let owed = &mut partition.routing.get_or_insert_default().owed;
        if owed.len() >= MAX_OWED {
            owed.clear();
        }
        owed.insert(producer, (cx.now().steady_ms + OWED_MS, refusal.clone()));
    }
    refusal
}
