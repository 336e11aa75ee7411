//! Tells the participants of decided transactions their outcome, again and again until each has it durably.
//! None of this is stored: after a restart, every participant is told again.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use crate::engine::context::Context;
use crate::engine::transactions::{
    CallOrigin, CallPurpose, Recipient, TransactionCall, TransactionOp,
};
use crate::engine::{Call, EventKind};
use crate::types::transaction::{Outcome, TransactionId};
use crate::types::{ErrorCode, PartitionId, RecordNumber, Refusal};

const RETRY_MS: u64 = 50;

/// A request whose answer waits for the participants.
pub struct Waiter {
    pub call: Call,
    pub answer: EventKind,
    /// Whether the client is told to try again if a participant is away. Otherwise the decision is enough.
    pub needs_all: bool,
}

struct Ending {
    outcome: Outcome,
    /// The participants that have not confirmed.
    unconfirmed: BTreeSet<PartitionId>,
    /// The ticket of the latest round of calls, and how many of those have no answer.
    ticket: u64,
    in_flight: usize,
    has_failed: bool,
    waiter: Option<Waiter>,
}

#[derive(Default)]
pub struct Endings {
    all: BTreeMap<TransactionId, Ending>,
    /// Decisions that nobody may learn of before the log is committed up to the number.
    undurable: VecDeque<(RecordNumber, TransactionId)>,
    /// By the steady clock.
    retries: VecDeque<(u64, TransactionId)>,
}

pub fn still_ending() -> Refusal {
    Refusal::new(ErrorCode::Held, "the producer's last transaction is still ending; try again")
}

impl Ending {
    fn answer_waiter(&mut self, cx: &mut Context) {
        if let Some(Waiter { call, answer, needs_all }) = self.waiter.take() {
            let is_early = needs_all && !self.unconfirmed.is_empty();
            cx.answer_after_commit(
                call,
                if is_early { EventKind::Refused(still_ending()) } else { answer },
            );
        }
    }
}

impl Endings {
    /// Adds a transaction whose decision is durable once the log is committed up to `durable_at`.
    pub fn add(
        &mut self,
        id: TransactionId,
        outcome: Outcome,
        unconfirmed: BTreeSet<PartitionId>,
        durable_at: RecordNumber,
    ) {
        let waiter = None;
        self.all.insert(
            id,
            Ending { outcome, unconfirmed, ticket: 0, in_flight: 0, has_failed: false, waiter },
        );
        self.undurable.push_back((durable_at, id));
    }

    /// Answers once the transaction, if it is ending, has ended or has met a participant that is away.
    pub fn answer(&mut self, id: Option<TransactionId>, waiter: Waiter, cx: &mut Context) {
        let Some(ending) = id.and_then(|id| self.all.get_mut(&id)) else {
            return cx.answer_after_commit(waiter.call, waiter.answer);
        };
        // A client sends its request again only after it has given up on the last answer.
        ending.answer_waiter(cx);
        ending.waiter = Some(waiter);
        if ending.has_failed {
            ending.answer_waiter(cx);
        }
    }

    pub fn deadline_ms(&self) -> Option<u64> {
        self.retries.front().map(|(at_ms, _)| *at_ms)
    }

    /// Makes the calls that are due. Returns a transaction that has ended because it has no participants, after
    /// which this must be called again.
    pub fn send_due(
        &mut self,
        coordinator: PartitionId,
        cx: &mut Context,
    ) -> Option<TransactionId> {
        loop {
            let durable = self.undurable.pop_front_if(|(record, _)| *record <= cx.log.committed());
            let (_, id) = durable
                .or_else(|| self.retries.pop_front_if(|(at_ms, _)| *at_ms <= cx.now().steady_ms))?;
            let ending = self.all.get_mut(&id).expect("an ending lasts while it is queued");
            (ending.ticket, ending.in_flight) = (cx.ids.allocate(), ending.unconfirmed.len());
            for &participant in &ending.unconfirmed {
                let purpose = CallPurpose::End { id, participant, ticket: ending.ticket };
                let op = TransactionOp::End { id, outcome: ending.outcome };
                let call = TransactionCall { to: Recipient::Participant(participant), op };
                cx.transaction_calls
                    .push_back((CallOrigin { partition: coordinator, purpose }, call));
            }
            if self.remove_if_ended(id, cx) {
                return Some(id);
            }
        }
    }

    /// Takes a participant's answer, and returns whether the transaction has ended with it.
    pub fn handle_answer(
        &mut self,
        (id, participant, ticket): (TransactionId, PartitionId, u64),
        answer: &EventKind,
        cx: &mut Context,
    ) -> bool {
        let Some(ending) = self.all.get_mut(&id).filter(|one| one.ticket == ticket) else {
            return false;
        };
        ending.in_flight -= 1;
        match answer {
            // A partition that has been deleted has nothing to end.
            EventKind::Refused(refusal) if refusal.code != ErrorCode::NotFound => {
                ending.has_failed = true;
                ending.answer_waiter(cx);
            }
            _ => _ = ending.unconfirmed.remove(&participant),
        }
        if ending.in_flight == 0 && !ending.unconfirmed.is_empty() {
            self.retries.push_back((cx.now().steady_ms + RETRY_MS, id));
        }
        self.remove_if_ended(id, cx)
    }

    fn remove_if_ended(&mut self, id: TransactionId, cx: &mut Context) -> bool {
        let has_ended = self.all[&id].unconfirmed.is_empty();
        if has_ended {
            self.all.remove(&id).into_iter().for_each(|mut ending| ending.answer_waiter(cx));
        }
        has_ended
    }

    /// Refuses the requests that wait, and ignores the answers to the calls in flight.
    pub fn give_up(self, reason: &Refusal, cx: &mut Context) {
        for Waiter { call, .. } in self.all.into_values().filter_map(|ending| ending.waiter) {
            cx.answer_after_commit(call, EventKind::Refused(reason.clone()));
        }
    }
}
