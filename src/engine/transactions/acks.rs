//! Acks in a transaction. They are pending until it ends, and a message can be acked only once, so that of two
//! transactions that have processed the same message at most one commits.
//!
//! A message that is acked on its own leaves its consumer at once, and an abort is like a negative ack. Messages
//! that are acked cumulatively stay with their consumer, which asks for them again after an abort. If that consumer
//! leaves, the next one waits for the outcome, since it must get the messages in order.

use std::ops::Range;

use rangemap::RangeSet;

use super::{Membership, TransactionalAck, participant};
use crate::engine::persistence::journal::Change;
use crate::engine::request::entries::EntryAcks;
use crate::engine::retention::expiry;
use crate::engine::scope::SubscriptionScope;
use crate::engine::subscriptions::acks;
use crate::engine::subscriptions::cursor::Cursor;
use crate::engine::subscriptions::queue::failures;
use crate::engine::{Call, EventKind};
use crate::types::transaction::{Outcome, TransactionId};
use crate::types::{ErrorCode, Offset, Refusal};

fn conflict(scope: &SubscriptionScope, why: &str) -> Refusal {
    let message = format!("a message of {} {why}; abort the transaction", scope.describe());
    Refusal::new(ErrorCode::TransactionConflict, message)
}

/// Takes an ack by offsets. Its client sends it again after a lost connection, so a repeat is accepted.
pub fn ack(
    scope: &mut SubscriptionScope,
    call: Call,
    by: u64,
    ack: TransactionalAck,
) -> Result<(), Refusal> {
    let TransactionalAck { membership, generation, below, ranges } = ack;
    acks::check_generation(scope, generation)?;
    let wanted = Wanted {
        ranges: acks::check_ranges(scope, below, ranges)?,
        is_cumulative: below > 0,
        may_repeat: true,
    };
    accept(scope, call, by, membership, wanted)
}

/// Takes an ack by entry ids, which have been resolved to offsets as far as they can be.
pub fn ack_entries(
    scope: &mut SubscriptionScope,
    call: Call,
    by: u64,
    membership: Membership,
    acks: EntryAcks,
) -> Result<(), Refusal> {
    let EntryAcks { is_cumulative, below, ranges, has_missed, .. } = acks;
    if has_missed {
        return Err(conflict(scope, "is acked already, or is with another consumer"));
    }
    let wanted = Wanted {
        ranges: acks::check_ranges(scope, below, ranges)?,
        is_cumulative,
        may_repeat: false,
    };
    accept(scope, call, by, membership, wanted)
}

struct Wanted {
    ranges: Vec<Range<Offset>>,
    is_cumulative: bool,
    /// Whether the transaction may have acked the same messages before.
    may_repeat: bool,
}

fn accept(
    scope: &mut SubscriptionScope,
    call: Call,
    by: u64,
    membership: Membership,
    wanted: Wanted,
) -> Result<(), Refusal> {
    let id = participant::admit(scope.partition, membership)?;
    if !scope.subscription.durable {
        let message = format!(
            "{} is not durable, so a transaction cannot ack its messages",
            scope.describe()
        );
        return Err(Refusal::not_allowed(message));
    }
    let is_cumulative = wanted.is_cumulative;
    let ranges = find_new(scope, by, id, wanted)?;
    failures::note_acks(scope, by, &ranges);
    put(scope, id, &ranges, is_cumulative).expect("the new acks have been checked");
    for run in ranges.iter().filter(|_| !is_cumulative) {
        scope.dispatcher().ack(by, run.clone());
        scope.policy_state().into_iter().for_each(|state| state.backoffs.remove(run));
    }
    scope.cx.log.append(Change::PendingAck { subscription: scope.id, id, is_cumulative, ranges });
    scope.wake();
    if call.request != 0 {
        scope.cx.answer_after_commit(call, EventKind::Done);
    }
    Ok(())
}

/// The offsets that the transaction has not acked before, unless the ack is in conflict with another.
fn find_new(
    scope: &SubscriptionScope,
    by: u64,
    id: TransactionId,
    wanted: Wanted,
) -> Result<Vec<Range<Offset>>, Refusal> {
    let Wanted { ranges, is_cumulative, may_repeat } = wanted;
    let (cursor, named) = (&scope.subscription.cursor, RangeSet::from_iter(ranges));
    let unacked = Vec::from_iter(named.iter().flat_map(|run| cursor.unacked_in(run.clone())));
    if unacked.is_empty() || !(is_cumulative || unacked.iter().eq(named.iter())) {
        return Err(conflict(scope, "is acked already"));
    }
    let own = cursor.pending().and_then(|pending| pending.of(id));
    let new = match own {
        Some(own) => unacked.iter().flat_map(|run| own.gaps(run)).collect(),
        None => unacked.clone(),
    };
    let is_repeat = if is_cumulative { new.is_empty() } else { new != unacked };
    if is_repeat && !may_repeat {
        return Err(conflict(scope, "is acked already in this transaction"));
    }
    let is_taken = cursor.pending().is_some_and(|pending| {
        let has_rival = is_cumulative && pending.cumulative().is_some_and(|(owner, _)| owner != id);
        has_rival || new.iter().any(|run| pending.all().overlaps(run))
    });
    if is_taken {
        return Err(conflict(scope, "is acked in another transaction, which is still open"));
    }
    // The consumer that has taken over would otherwise cover these messages with its own cumulative ack.
    let is_displaced = |run: &Range<Offset>| {
        let held_by_any = scope.subscription.dispatcher.iter().flat_map(|live| live.held_in(run));
        let own =
            scope.subscription.consumer(by).into_iter().flat_map(|one| one.held_in(run.clone()));
        !held_by_any.eq(own)
    };
    if is_cumulative && new.iter().any(is_displaced) {
        return Err(conflict(scope, "has been delivered to another consumer"));
    }
    Ok(new)
}

/// Stores pending acks in memory. Returns `None` if they cannot follow from the state.
pub fn put(
    scope: &mut SubscriptionScope,
    id: TransactionId,
    ranges: &[Range<Offset>],
    is_cumulative: bool,
) -> Option<()> {
    scope.partition.add_acks_to_transaction(id, scope.subscription.name.as_ref()?, ranges.len());
    let cursor = &mut scope.subscription.cursor;
    for run in ranges {
        if run.is_empty() || cursor.pending().is_some_and(|pending| pending.all().overlaps(run)) {
            return None;
        }
        cursor.add_pending(id, run.clone(), is_cumulative);
    }
    Some(())
}

/// Applies a transaction's outcome to its acks. The record of that outcome stands for the acks too.
pub fn end(scope: &mut SubscriptionScope, id: TransactionId, outcome: Outcome) {
    let ranges = scope.subscription.cursor.take_pending(id);
    match outcome {
        Outcome::Commit => {
            acks::apply_in_memory(scope, 0, &ranges);
            acks::announce_end(scope);
        }
        Outcome::Abort => {
            failures::take_back(scope, &ranges);
            expiry::look_again(scope.partition);
        }
    }
}

pub fn replay_end(cursor: &mut Cursor, id: TransactionId, outcome: Outcome) {
    let ranges = cursor.take_pending(id);
    ranges.into_iter().filter(|_| outcome == Outcome::Commit).for_each(|run| cursor.ack(run));
}
