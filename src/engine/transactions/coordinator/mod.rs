//! A transaction coordinator. It answers only once what it has logged is durable, and tells no participant of a
//! decision before that.

mod endings;
mod producers;
mod roles;
pub mod state;

use std::collections::BTreeSet;

use endings::{Endings, Waiter};
use state::{Key, Owner, ProducerRecord, State, Step, Transaction};

use super::{Membership, TransactionOp, TransactionReply, TransactionState};
use crate::engine::context::Context;
use crate::engine::context::growth::ITEM_BYTES;
use crate::engine::context::scheduler::Task;
use crate::engine::partition::Partition;
use crate::engine::persistence::journal::Change;
use crate::engine::scope::PartitionScope;
use crate::engine::{Call, EventKind};
use crate::quota::fair::Share;
use crate::types::transaction::{Outcome, SERIALS_PER_MS, TransactionId};
use crate::types::{ErrorCode, Now, PartitionId, Refusal, crc32c};

/// A transactional id that has not been used for this long is forgotten.
pub const ID_EXPIRY_MS: u64 = 7 * 24 * 3600 * 1000;
const SWEEP_MS: u64 = 60_000;
/// The most transactions that time out, and the most ids that expire, in one turn.
const STEPS_PER_RUN: usize = 256;
const MAX_TIMEOUT_MS: u64 = 24 * 3600 * 1000;

fn check_timeout(timeout_ms: u64) -> Result<(), Refusal> {
    if !(1..=MAX_TIMEOUT_MS).contains(&timeout_ms) {
        return Err(Refusal::bad_setting("a transaction's timeout must be from 1 ms to 24 hours"));
    }
    Ok(())
}

fn closed(why: impl Into<String>) -> Refusal {
    Refusal::new(ErrorCode::TransactionClosed, why)
}

fn already_decided(id: TransactionId, outcome: Outcome) -> Refusal {
    closed(match outcome {
        Outcome::Commit => format!("transaction {id} has been committed"),
        Outcome::Abort => format!(
            "transaction {id} has been aborted, by its client, its timeout or an operator; begin another"
        ),
    })
}

fn unknown(id: TransactionId) -> Refusal {
    Refusal::not_found(format!("there is no transaction {id}; it may have ended long ago"))
}

#[derive(Default)]
pub struct Coordinator {
    pub state: State,
    endings: Endings,
    /// When each undecided transaction times out, by the steady clock.
    timeouts: BTreeSet<(u64, TransactionId)>,
    deadlines: foldhash::HashMap<TransactionId, u64>,
    /// The resumed transactions whose timeouts the next run sets. A shard that is being opened has no time yet.
    untimed: Vec<TransactionId>,
    sweep_at_ms: u64,
    timer_ms: Option<u64>,
}

impl Coordinator {
    /// Rebuilds what is not stored.
    pub fn resume(&mut self, cx: &Context) {
        *self = Self { state: std::mem::take(&mut self.state), ..Self::default() };
        for (id, Transaction { outcome, partitions, .. }) in self.state.transactions() {
            match outcome {
                Some(outcome) => {
                    self.endings.add(id, *outcome, partitions.clone(), cx.log.appended())
                }
                None => self.untimed.push(id),
            }
        }
    }

    fn set_resumed_timeouts(&mut self, now: Now) {
        for id in std::mem::take(&mut self.untimed) {
            if let Some(&Transaction { outcome: None, started_ms, timeout_ms, .. }) =
                self.state.transaction(id)
            {
                let left_ms = timeout_ms.saturating_sub(now.unix_ms.saturating_sub(started_ms));
                self.set_timeout(id, now.steady_ms.saturating_add(left_ms));
            }
        }
    }

    fn transaction(&self, id: TransactionId) -> &Transaction {
        self.state.transaction(id).expect("a transaction lasts until it is done")
    }

    fn set_timeout(&mut self, id: TransactionId, at_ms: u64) {
        self.timeouts.insert((at_ms, id));
        self.deadlines.insert(id, at_ms);
    }

    /// Refuses the requests that wait, for a partition that is leaving the shard.
    pub fn stop(&mut self, reason: &Refusal, cx: &mut Context) {
        std::mem::take(&mut self.endings).give_up(reason, cx);
    }
}

/// A coordinator with the services of its shard.
struct CoordinatorScope<'a> {
    coordinator: &'a mut Coordinator,
    index: u32,
    partition: PartitionId,
    share: Share,
    cx: &'a mut Context,
}

impl<'a> CoordinatorScope<'a> {
    fn of(scope: &'a mut PartitionScope) -> Self {
        let (index, partition, share) =
            (scope.partition.index.unwrap_or(0), scope.partition.id, scope.partition.share());
        Self {
            coordinator: scope.partition.coordinator.get_or_insert_default(),
            index,
            partition,
            share,
            cx: scope.cx,
        }
    }

    /// Applies the steps, and logs them as one record.
    fn record(&mut self, steps: Vec<Step>) {
        for step in &steps {
            self.coordinator.state.apply(step.clone()).expect("a new step follows from the state");
        }
        self.cx.log.append(Change::Coordinate { partition: self.partition, steps });
    }

    fn begin(
        &mut self,
        owner: Owner,
        timeout_ms: u64,
        partitions: Vec<PartitionId>,
    ) -> TransactionId {
        let now = self.cx.now();
        let serial = (self.coordinator.state.last_serial() + 1).max(now.unix_ms * SERIALS_PER_MS);
        let id = TransactionId::new(self.index.into(), serial)
            .expect("the clock is within two thousand years");
        let begin = Step::Begin { id, owner, started_ms: now.unix_ms, timeout_ms };
        self.record(vec![begin, Step::Join(id, partitions)]);
        self.coordinator.set_timeout(id, now.steady_ms + timeout_ms);
        id
    }

    /// Makes the partition a participant of a transaction, if that is still open.
    fn enlist(
        &mut self,
        id: TransactionId,
        partition: PartitionId,
    ) -> Result<TransactionId, Refusal> {
        match self.coordinator.state.transaction(id) {
            None => return Err(unknown(id)),
            Some(Transaction { outcome: Some(outcome), .. }) => {
                return Err(already_decided(id, *outcome));
            }
            Some(open) if open.partitions.contains(&partition) => {}
            Some(_) => self.record(vec![Step::Join(id, vec![partition])]),
        }
        Ok(id)
    }

    /// Decides an open transaction, in one record with the step `with`.
    fn decide(&mut self, id: TransactionId, outcome: Outcome, with: Option<Step>) {
        self.record(with.into_iter().chain([Step::Decide(id, outcome)]).collect());
        let coordinator = &mut *self.coordinator;
        coordinator.deadlines.remove(&id).map(|at_ms| coordinator.timeouts.remove(&(at_ms, id)));
        let partitions = coordinator.transaction(id).partitions.clone();
        coordinator.endings.add(id, outcome, partitions, self.cx.log.appended());
        self.cx.wake_after_commit(self.share, Task::Transactions(self.partition));
        match outcome {
            Outcome::Commit => self.cx.counters.committed_transactions += 1,
            Outcome::Abort => self.cx.counters.aborted_transactions += 1,
        }
    }

    /// Stores an id's record, together with the outcome of its transaction if one is undecided.
    fn update_producer(&mut self, key: &Key, record: ProducerRecord, outcome: Outcome) {
        let own = self.coordinator.state.producer(key).and_then(|producer| producer.transaction);
        let used_ms = self.cx.now().unix_ms;
        let update = Step::Producer(key.clone(), ProducerRecord { used_ms, ..record });
        match own.filter(|id| self.coordinator.transaction(*id).outcome.is_none()) {
            Some(id) => self.decide(id, outcome, Some(update)),
            None => self.record(vec![update]),
        }
    }

    /// Aborts an open transaction against its client's will, and fences its producer if it has one.
    fn abort(&mut self, id: TransactionId) {
        let Owner::Producer(key) = self.coordinator.transaction(id).owner.clone() else {
            return self.decide(id, Outcome::Abort, None);
        };
        let producer = self.coordinator.state.producer(&key);
        let record = &producer.expect("an id outlasts its transaction").record;
        // No request has brought a random number, and an id only has to differ from the others.
        let random = record.current.id ^ u64::from(crc32c(&id.number().to_le_bytes())) << 32;
        let record = ProducerRecord {
            current: record.current.next(random),
            previous: Some(record.current),
            last_outcome: Some(Outcome::Abort),
            ..record.clone()
        };
        self.update_producer(&key, record, Outcome::Abort);
    }

    fn abort_for_operator(&mut self, call: Call, id: TransactionId) -> Result<(), Refusal> {
        match self.coordinator.state.transaction(id).ok_or_else(|| unknown(id))?.outcome {
            None => self.abort(id),
            Some(Outcome::Abort) => {}
            Some(outcome) => return Err(already_decided(id, outcome)),
        }
        self.answer_when_ended(call, id);
        Ok(())
    }

    fn answer_when_ended(&mut self, call: Call, id: TransactionId) {
        let waiter = Waiter { call, answer: EventKind::Done, needs_all: false };
        self.coordinator.endings.answer(Some(id), waiter, self.cx);
    }

    fn time_out(&mut self) {
        for _ in 0..STEPS_PER_RUN {
            let first = self.coordinator.timeouts.first().copied();
            let Some((_, id)) = first.filter(|(at_ms, _)| *at_ms <= self.cx.now().steady_ms) else {
                return;
            };
            self.cx.counters.timed_out_transactions += 1;
            self.abort(id);
        }
    }

    fn forget_idle(&mut self) {
        let (now, state) = (self.cx.now(), &self.coordinator.state);
        if now.steady_ms < self.coordinator.sweep_at_ms {
            return;
        }
        let idle = state
            .tenants()
            .flat_map(|tenant| state.idle(tenant, now.unix_ms.saturating_sub(ID_EXPIRY_MS)));
        let steps = Vec::from_iter(idle.take(STEPS_PER_RUN).cloned().map(Step::Forget));
        self.coordinator.sweep_at_ms =
            now.steady_ms + if steps.len() < STEPS_PER_RUN { SWEEP_MS } else { 0 };
        if !steps.is_empty() {
            self.cx.growth.note_shrunk(steps.len() * ITEM_BYTES);
            self.record(steps);
        }
    }

    /// Sets the timer, unless it is set to fire soon enough.
    fn set_timer(&mut self) {
        let coordinator = &mut *self.coordinator;
        let timeout_ms = coordinator.timeouts.first().map(|(at_ms, _)| *at_ms);
        let sweep_ms = coordinator.state.tenants().next().map(|_| coordinator.sweep_at_ms);
        let next_ms =
            [timeout_ms, sweep_ms, coordinator.endings.deadline_ms()].into_iter().flatten().min();
        if let Some(at_ms) =
            next_ms.filter(|at_ms| coordinator.timer_ms.is_none_or(|set_ms| *at_ms < set_ms))
        {
            let task = Task::Transactions(self.partition);
            coordinator
                .timer_ms
                .replace(at_ms)
                .inspect(|set_ms| self.cx.scheduler.cancel_timer(*set_ms, task));
            self.cx.scheduler.set_timer(at_ms, task);
        }
    }
}

pub(super) fn handle_request(scope: &mut PartitionScope, call: Call, op: TransactionOp) {
    let mut own = CoordinatorScope::of(scope);
    let outcome = match op {
        TransactionOp::InitProducer { by, name, timeout_ms, had, random } => {
            producers::init(&mut own, call, &by, &name, timeout_ms, had, random)
        }
        TransactionOp::Decide { by, name, producer, outcome, raises_epoch, random } => {
            producers::decide(
                &mut own,
                call,
                (&by, &name, producer),
                outcome,
                raises_epoch.then_some(random),
            )
        }
        TransactionOp::Finish { id, role, outcome } => {
            roles::finish(&mut own, call, id, role, outcome)
        }
        TransactionOp::Abort(id) => own.abort_for_operator(call, id),
        op => answer(&mut own, op)
            .map(|reply| own.cx.answer_after_commit(call, EventKind::Transaction(reply))),
    };
    // A refusal too can tell of a change that is not durable yet.
    outcome.unwrap_or_else(|refusal| own.cx.answer_after_commit(call, EventKind::Refused(refusal)));
    own.set_timer();
}

/// Carries out a request that waits for no participant.
fn answer(own: &mut CoordinatorScope, op: TransactionOp) -> Result<TransactionReply, Refusal> {
    match op {
        TransactionOp::AddPartitions { by, name, producer, partitions } => {
            producers::add_partitions(own, (&by, &name, producer), partitions)
                .map(TransactionReply::Open)
        }
        TransactionOp::Begin { role, timeout_ms } => {
            roles::begin(own, role, timeout_ms).map(TransactionReply::Open)
        }
        TransactionOp::CheckOpen { id, role } => {
            roles::check_open(&own.coordinator.state, id, role).map(TransactionReply::Open)
        }
        TransactionOp::Join { membership, namespace, partition } => {
            let joined = match membership {
                Membership::Producer(producer, rule) => {
                    producers::join(own, producer, rule, &namespace, partition)
                }
                Membership::Role(id, role) => roles::check_open(&own.coordinator.state, id, role)
                    .and_then(|id| own.enlist(id, partition)),
                Membership::Routed(id) => own.enlist(id, partition),
            };
            joined.map(TransactionReply::Open).map_err(|refusal| match refusal.code {
                // To a sender, this code would mean that its topic has been deleted.
                ErrorCode::NotFound => closed(refusal.message),
                _ => refusal,
            })
        }
        TransactionOp::List { only, before_ms, most } => {
            let state = &own.coordinator.state;
            let named = only.and_then(|id| Some((id, state.transaction(id)?)));
            let old = state
                .transactions()
                .take_while(|(_, one)| only.is_none() && one.started_ms < before_ms);
            let chosen = named.into_iter().chain(old.take(most));
            Ok(TransactionReply::Listed {
                transactions: chosen.map(|(id, one)| describe(state, id, one, true)).collect(),
                count: state.transactions().len(),
                last_serial: state.last_serial(),
            })
        }
        TransactionOp::Describe { by, name } => Ok(TransactionReply::Described(
            producers::describe(&own.coordinator.state, &by, name.as_deref()),
        )),
        TransactionOp::Inquire(id) => match own.coordinator.state.transaction(id) {
            Some(_) => Ok(TransactionReply::Open(id)),
            None => Err(closed(unknown(id).message)),
        },
        other => unreachable!("{other:?} is not for a coordinator, or waits for participants"),
    }
}

fn describe(
    state: &State,
    id: TransactionId,
    one: &Transaction,
    has_partitions: bool,
) -> TransactionState {
    let (role, transactional_id) = match &one.owner {
        Owner::Producer(key) => {
            let role = state.producer(key).map(|found| found.record.role.clone());
            (role.unwrap_or_default(), Some(key.as_str().into()))
        }
        Owner::Role(role) => (role.clone(), None),
    };
    TransactionState {
        id,
        role,
        transactional_id,
        started_ms: one.started_ms,
        timeout_ms: one.timeout_ms,
        outcome: one.outcome,
        partitions: one.partitions.iter().copied().take_while(|_| has_partitions).collect(),
    }
}

pub(super) fn run(scope: &mut PartitionScope) {
    if scope.partition.coordinator.is_none() {
        return;
    }
    let mut own = CoordinatorScope::of(scope);
    let now_ms = own.cx.now().steady_ms;
    own.coordinator.timer_ms.take_if(|at_ms| *at_ms <= now_ms);
    own.coordinator.set_resumed_timeouts(own.cx.now());
    own.time_out();
    own.forget_idle();
    while let Some(id) = own.coordinator.endings.send_due(own.partition, own.cx) {
        own.record(vec![Step::Done(id)]);
    }
    own.set_timer();
}

/// Takes a participant's answer to an `End`.
pub fn handle_ended(
    scope: &mut PartitionScope,
    call: (TransactionId, PartitionId, u64),
    answer: &EventKind,
) {
    let mut own = CoordinatorScope::of(scope);
    // The waiters are answered first, so that they do not wait for the record.
    if own.coordinator.endings.handle_answer(call, answer, own.cx) {
        own.record(vec![Step::Done(call.0)]);
    }
    own.set_timer();
}

/// Applies stored steps. Returns `None` if they do not follow from the state.
pub fn replay(partition: &mut Partition, steps: Vec<Step>) -> Option<()> {
    let state = &mut partition.coordinator.get_or_insert_default().state;
    steps.into_iter().try_for_each(|step| state.apply(step))
}
