//! Producers: opening and closing them, and deciding what becomes of each batch that they send.

pub mod access;
pub mod deduplication;
pub mod internal;
pub mod relay;
pub mod routes;
pub mod store;

use std::sync::Arc;

use crate::engine::context::handles::Handle;
use crate::engine::persistence::journal::Change;
use crate::engine::request::entries::NamedProducer;
use crate::engine::retention::backlog_quota;
use crate::engine::scope::PartitionScope;
use crate::engine::subscriptions::queue::byte_length;
use crate::engine::{Batch, BrokerOptions, Call, EventKind};
use crate::format::Sequencing;
use crate::quota::{Gauge, Limit};
use crate::types::{ErrorCode, PartitionId, ProducerId, Refusal};
use deduplication::histories::{self, Histories, Producer};
use deduplication::{BatchSequences, History, Verdict};
use internal::{Directory, PublishOutcome};
use relay::{FinishedRound, Item, Relays};

/// The maximum number of producers attached to one partition.
const MAX_PRODUCERS: usize = 10_000;

/// A shard's state for producers, apart from what each partition remembers of its own.
pub struct Producers {
    pub histories: Histories,
    relays: Relays,
}

/// Sends an answer in order with the producer's receipts.
fn answer_in_order(scope: &mut PartitionScope, call: Call, kind: EventKind) {
    if scope.partition.non_persistent {
        scope.cx.answer(call, kind);
    } else {
        scope.cx.answer_after_commit(call, kind);
    }
}

impl Producers {
    pub fn new(options: &BrokerOptions) -> Self {
        Self { histories: Histories::new(options.cache_bytes), relays: Relays::default() }
    }

    pub fn relays(&self) -> &Relays {
        &self.relays
    }

    /// Opens a producer that is identified by an id of its own choice.
    pub fn open(
        &mut self,
        scope: &mut PartitionScope,
        call: Call,
        producer: ProducerId,
    ) -> Result<(), Refusal> {
        if producer.is_lasting() {
            return Err(Refusal::not_allowed(
                "this producer id is of a kind that the broker keeps for itself; choose another at random",
            ));
        }
        // Evict the old handle, so that batches still in flight on the old connection cannot be
        // stored after batches from the new connection.
        if let Some(old) = scope.partition.producers.get(&producer).and_then(|known| known.attached)
        {
            let message = "this producer has been opened again elsewhere";
            self.evict(scope, old, Refusal::new(ErrorCode::Unavailable, message));
        }
        access::check(scope, None)?;
        self.attach(scope, call, producer, None)?;
        let offset = scope.partition.committed;
        scope.cx.answer(call, EventKind::Opened { generation: 0, offset });
        Ok(())
    }

    fn attach(
        &mut self,
        scope: &mut PartitionScope,
        call: Call,
        producer: ProducerId,
        named: Option<Arc<NamedProducer>>,
    ) -> Result<(), Refusal> {
        let PartitionScope { partition, cx, .. } = scope;
        if let Some(routing) = &mut partition.routing {
            routing.take_owed(producer, cx.now().steady_ms).map_or(Ok(()), Err)?;
        }
        let attached = partition.producer_access.attached;
        if attached >= MAX_PRODUCERS {
            let message = format!(
                "{} has its limit of {MAX_PRODUCERS} producers; close some",
                partition.name
            );
            return Err(Refusal::new(ErrorCode::LimitExceeded, message));
        }
        let budgets = partition.gauges.budgets();
        budgets.check_count(Limit::PartitionProducers, attached, || partition.name.to_string())?;
        partition.gauges.try_add(Gauge::Producers)?;
        let relay =
            partition.rules.routes.then(|| self.relays.open(cx, call, partition.id, producer));
        let known = histories::find_or_add(partition, producer);
        known.attached = Some(Call { request: 0, ..call });
        known.named = named;
        known.relay = relay;
        partition.producer_access.attached += 1;
        cx.handles.insert(call, Handle::Producer(partition.id, producer));
        Ok(())
    }

    /// Frees a producer's handle without telling its client. Returns whether the handle was open.
    pub fn release(&mut self, scope: &mut PartitionScope, call: Call) -> bool {
        match scope.cx.handles.remove(call) {
            Some(Handle::Producer(_, producer)) => self.detach(scope, producer),
            Some(_) => scope.partition.producer_access.stop_waiting(call),
            None => return false,
        }
        true
    }

    fn detach(&mut self, scope: &mut PartitionScope, producer: ProducerId) {
        let PartitionScope { partition, cx, .. } = scope;
        if let Some(relay) = partition.producers.get_mut(&producer).and_then(|one| one.relay.take())
        {
            self.relays.remove(cx, relay);
        }
        self.histories.detach(partition, producer, cx.now());
        partition.counts.last_use.note(cx.now());
        partition.producer_access.attached -= 1;
        partition.producer_access.exclusive = None;
        partition.gauges.add(Gauge::Producers, -1);
        self.promote(scope);
    }

    /// Closes a producer from the broker's side. The client is told after all its pending receipts.
    pub fn evict(&mut self, scope: &mut PartitionScope, call: Call, reason: Refusal) {
        if self.release(scope, call) {
            scope.cx.announce_release(Call { request: 0, ..call }, EventKind::Closed(reason));
        }
    }

    /// Closes a producer at its client's request. `producer` is `None` if it is still waiting for
    /// exclusive access.
    pub fn close(&mut self, scope: &mut PartitionScope, call: Call, producer: Option<ProducerId>) {
        if let Some(known) = producer.and_then(|id| scope.partition.producers.get_mut(&id)) {
            if let Some(relay) = known.relay {
                return self.relays.enqueue(scope, relay, Item::Close(call));
            }
            // A producer that closes has had all its receipts, so it will resend nothing.
            if known.named.is_none() {
                known.history = History::default();
            }
        }
        self.release(scope, call);
        scope.cx.announce_release(call, EventKind::Done);
    }

    /// Forgets a producer's sequence numbers if deduplication is off. A named producer may then
    /// restart its numbering, and the old numbers would make new messages look like resends once
    /// deduplication was turned on again.
    fn drop_unused_history(&mut self, scope: &mut PartitionScope, producer: ProducerId) {
        if !scope.partition.deduplicates()
            && let Some(known) = scope.partition.producers.get_mut(&producer)
            && !std::mem::take(&mut known.history).is_empty()
        {
            known.relay.inspect(|relay| self.relays.forget_resends(*relay));
            scope.cx.log.append(Change::ForgetProducer { partition: scope.partition.id, producer });
        }
    }

    /// Answers a send that stores nothing, in order with the producer's receipts.
    pub fn answer(
        &mut self,
        scope: &mut PartitionScope,
        call: Call,
        producer: ProducerId,
        kind: EventKind,
    ) {
        match scope.partition.producers[&producer].relay {
            Some(relay) => self.relays.enqueue(scope, relay, Item::Answer(kind)),
            None => answer_in_order(scope, call, kind),
        }
    }

    /// Refuses one batch of a named producer.
    pub fn reject(
        &mut self,
        scope: &mut PartitionScope,
        call: Call,
        producer: ProducerId,
        sequence: u64,
        refusal: Refusal,
    ) -> Result<(), Refusal> {
        self.answer(
            scope,
            call,
            producer,
            EventKind::Rejected { sequence, refusal: refusal.clone() },
        );
        // The client will resend a batch that was corrupted in transit. Fail the producer, so that
        // later batches cannot make the resend look like a duplicate.
        let is_stored_here = scope.partition.producers[&producer].relay.is_none();
        let fails = refusal.code == ErrorCode::Damaged && scope.partition.deduplicates();
        if fails && is_stored_here { Err(refusal) } else { Ok(()) }
    }

    /// Stores or routes a batch, unless it is a duplicate.
    pub fn send(
        &mut self,
        scope: &mut PartitionScope,
        call: Call,
        sender: ProducerId,
        batch: Batch,
    ) -> Result<(), Refusal> {
        let (sequence, layout) = (batch.sequence, batch.layout());
        let max_message_bytes = scope.cx.options.max_message_bytes;
        let claim = BatchSequences::of(&batch, sender, scope.partition, max_message_bytes)?;
        let Producer { relay, ref history, .. } = scope.partition.producers[&sender];
        if claim.is_none() && layout.sequencing() == Sequencing::Embedded && !history.is_empty() {
            self.drop_unused_history(scope, sender);
        }
        let outcome = match relay {
            Some(relay) => relay::for_copies(scope.partition, batch).and_then(|batch| {
                let claim = claim.filter(|claim| claim.producer == sender);
                self.relays.accept(scope, &mut self.histories, relay, batch, claim)
            }),
            None => self.store_once(scope, call, sender, batch, claim),
        };
        match outcome {
            Err(refusal) if layout.allows_rejecting_one_batch() => {
                self.reject(scope, call, sender, sequence, refusal)
            }
            outcome => outcome,
        }
    }

    /// Stores what is new in a batch, and acknowledges the batch. An error concerns only this
    /// batch.
    fn store_once(
        &mut self,
        scope: &mut PartitionScope,
        call: Call,
        sender: ProducerId,
        batch: Batch,
        claim: Option<BatchSequences>,
    ) -> Result<(), Refusal> {
        let (sequence, highest_sequence) = (batch.sequence, batch.highest_sequence());
        let producer = claim.as_ref().map_or(sender, |claim| claim.producer);
        if producer != sender {
            histories::forget_if_idle(scope, producer);
        }
        let verdict = match claim {
            Some(claim) => {
                let known = scope.partition.producers.get(&producer);
                let nothing = History::default();
                let history = known.map_or(&nothing, |known| &known.history);
                claim.judge(batch, history, scope.cx.options.max_message_bytes)?
            }
            None => match scope.partition.resent_in_transaction(&batch) {
                Some(first_offset) => Verdict::Duplicate(Some(first_offset)),
                None => Verdict::New { batch, numbers: None, is_whole: true },
            },
        };
        let first_offset = match verdict {
            // The first copy may not be committed yet, so this receipt also waits for the commit.
            Verdict::Duplicate(first_offset) => {
                scope.cx.counters.duplicate_batches += 1;
                first_offset
            }
            Verdict::New { batch, numbers, is_whole } => {
                let first_offset = scope.partition.appended;
                let may_reject = batch.layout().allows_rejecting_one_batch();
                let numbers = numbers.map(|numbers| (producer, numbers));
                let checked = backlog_quota::check(scope)
                    .and_then(|()| byte_length::check(scope, &batch, false));
                match checked.map(|()| store::append(scope, &mut self.histories, batch, numbers)) {
                    // Report no offset if only part of the batch was stored. The client would
                    // mistake positions in the stored part for positions in its original batch.
                    Ok(Ok(())) => is_whole.then_some(first_offset),
                    Ok(Err(refusal)) if may_reject && !refusal.code.is_retryable() => {
                        return Err(refusal);
                    }
                    // Close the producer, or later batches would be stored ahead of this batch's
                    // retry. The client learns of an exceeded quota when it reopens the producer.
                    Ok(Err(refusal)) | Err(refusal) => {
                        self.evict(scope, call, refusal);
                        return Ok(());
                    }
                }
            }
        };
        answer_in_order(
            scope,
            call,
            EventKind::Receipt { sequence, highest_sequence, first_offset },
        );
        Ok(())
    }

    /// If the producer is on a router, keeps the result of `hold` alive until everything that the
    /// producer has sent so far has been answered.
    pub fn hold<T: Send + 'static>(
        &mut self,
        scope: &mut PartitionScope,
        producer: ProducerId,
        hold: impl FnOnce() -> T,
    ) {
        if let Some(relay) = scope.partition.producers[&producer].relay {
            self.relays.enqueue(scope, relay, Item::Hold(Box::new(hold())));
        }
    }

    /// Gives a router's producer its turn.
    pub fn run_relay(&mut self, scope: &mut PartitionScope, id: u64, directory: &dyn Directory) {
        let outcome = self.relays.run(scope, id, directory);
        self.finish_round(scope, id, outcome);
    }

    /// Handles the answer of the partition `to`, which a router's producer has sent copies to.
    pub fn handle_copies_published(
        &mut self,
        scope: &mut PartitionScope,
        id: u64,
        to: PartitionId,
        published: PublishOutcome,
    ) {
        let outcome = self.relays.handle_published(scope, id, to, published);
        self.finish_round(scope, id, outcome);
    }

    /// Carries out what waited for a relay's round of copies, once all of them are committed.
    fn finish_round(&mut self, scope: &mut PartitionScope, id: u64, outcome: Result<(), Refusal>) {
        let Some(FinishedRound { call, producer, is_logged, then }) =
            self.relays.finish_round(id, outcome)
        else {
            return;
        };
        for item in then {
            match item {
                Item::Remember(change) => self.histories.change(scope, producer, change),
                Item::Answer(answer) if is_logged => scope.cx.answer_after_commit(call, answer),
                Item::Answer(answer) => scope.cx.answer(call, answer),
                Item::Close(close) => {
                    self.release(scope, close);
                    scope.cx.announce_release(close, EventKind::Done);
                }
                Item::Fail(refusal) => {
                    let reason = relay::closing_reason(scope, producer, refusal);
                    return self.evict(scope, call, reason);
                }
                Item::Batch(_) | Item::Hold(_) => {}
            }
        }
    }
}
