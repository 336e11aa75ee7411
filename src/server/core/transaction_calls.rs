//! Carries the calls between transaction coordinators and participants, and returns the answers.

use std::sync::Arc;

use super::forwarder::{Return, return_to};
use super::message::{ControlRequest, Message};
use crate::catalog::Snapshot;
use crate::engine::transactions::{
    CallOrigin, CallPurpose, Recipient, TransactionCall, TransactionOp,
};
use crate::engine::{EventKind, Op};
use crate::server::Shared;
use crate::types::transaction::Outcome;
use crate::types::{ErrorCode, Refusal};

fn backup_refusal(shared: &Shared) -> Option<EventKind> {
    let refusal = || Refusal::new(ErrorCode::Held, "a backup is being started; try again");
    shared.is_paused_for_backup().then(|| EventKind::Refused(refusal()))
}

/// Refuses a commit while a backup takes each shard's state at a different moment. The backup could otherwise
/// have the decision, and lack some of the transaction's messages.
pub fn hold_commit(shared: &Shared, op: &Op) -> Option<EventKind> {
    let Op::Transaction(_, op) = op else { return None };
    let (TransactionOp::Decide { outcome, .. } | TransactionOp::Finish { outcome, .. }) = **op
    else {
        return None;
    };
    (outcome == Outcome::Commit).then(|| backup_refusal(shared))?
}

pub fn carry(
    (from, incarnation): Return,
    (origin, call): (CallOrigin, TransactionCall),
    shared: &Arc<Shared>,
    catalog: &Snapshot,
) {
    // A backup must not have an outcome without its decision, or a finished transaction without its outcomes.
    let held = move |shared: &Shared| {
        matches!(origin.purpose, CallPurpose::End { .. }).then(|| backup_refusal(shared))?
    };
    let own = shared.clone();
    let reply = Box::new(move |answer| {
        let answer = held(&own).unwrap_or(answer);
        return_to(&own, (from, incarnation), move |broker, now| {
            broker.handle_transaction_answer(origin, answer, now);
        });
    });
    if let Some(refusal) = held(shared) {
        return reply(refusal);
    }
    let found = match call.to {
        Recipient::Coordinator(index) => {
            catalog.transaction_coordinator(index).map(|one| (one.id, one.shard))
        }
        Recipient::Participant(id) => catalog.partition(id).map(|one| (id, one.shard)),
    };
    match found.filter(|(_, shard)| catalog.serves(*shard)) {
        Some((id, shard)) => {
            let op = Op::Transaction(id, call.op.into());
            shared.inboxes[shared.core_of(shard)].push(Message::Call { shard, op, reply });
        }
        None => {
            _ = shared.workers[shared.core_of(from)]
                .control_requests
                .send(ControlRequest::Transaction(call, reply))
        }
    }
}
