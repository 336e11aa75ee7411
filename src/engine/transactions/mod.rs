//! Transactions. Their messages are written in place, one record of a coordinator decides the outcome, and each
//! partition then hides what was aborted.
//!
//! | Part | Its job |
//! |---|---|
//! | `coordinator` | Fences producers, records which partitions take part, decides, and tells those partitions |
//! | `participant` | A partition's open transactions, which hold its readers back |
//! | `acks` | Acks that take effect when their transaction commits |
//! | `messages` | What clients, coordinators and participants say to each other |
//!
//! A coordinator is a part of the state of a reserved partition, so it is stored, replicated and moved as any
//! partition is. Coordinators and participants may be on any shards, and the driver carries their calls.

pub(super) mod acks;
pub(super) mod coordinator;
mod messages;
pub(super) mod participant;
mod recent;

pub use messages::{
    CallOrigin, CallPurpose, Isolation, JoinRule, Membership, PendingAckStats, ProducerState,
    Recipient, Requester, RoleId, TransactionCall, TransactionOp, TransactionPart,
    TransactionReply, TransactionState, TransactionalAck, TransactionalIdState,
};

use crate::engine::context::scheduler::Task;
use crate::engine::scope::PartitionScope;
use crate::engine::{Call, EventKind};
use crate::types::Refusal;

/// Carries out a request to a coordinator or to a participant.
pub(super) fn handle_request(
    scope: &mut PartitionScope,
    call: Call,
    op: TransactionOp,
) -> Result<(), Refusal> {
    let answer = match op {
        TransactionOp::End { id, outcome } => {
            participant::end(scope, id, outcome);
            EventKind::Done
        }
        TransactionOp::CommitOffset { membership, group, offset, note } => {
            participant::commit_offset(scope, membership, group, offset, note)?;
            EventKind::Done
        }
        TransactionOp::DescribeProducers => EventKind::Transaction(TransactionReply::Producers(
            participant::producers(scope.partition),
        )),
        TransactionOp::DescribeParts { only, most } => {
            EventKind::Transaction(participant::describe(scope, only, most))
        }
        op => {
            coordinator::handle_request(scope, call, op);
            return Ok(());
        }
    };
    scope.cx.answer_after_commit(call, answer);
    Ok(())
}

/// Does what is due. A partition that is moving must keep the state that was handed over.
pub(super) fn run(scope: &mut PartitionScope) {
    if !scope.partition.is_unavailable() {
        coordinator::run(scope);
        participant::run(scope);
    }
}

/// Restarts the timers and the calls of a partition that has been loaded, or whose move has been cancelled.
pub(super) fn resume(scope: &mut PartitionScope) {
    let PartitionScope { partition, cx, .. } = scope;
    if let Some(coordinator) = &mut partition.coordinator {
        coordinator.resume(cx);
    }
    if partition.coordinator.is_some() || partition.participant.is_some() {
        cx.wake_after_commit(partition.share(), Task::Transactions(partition.id));
    }
}
