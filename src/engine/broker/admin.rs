//! Carries out what an administrator can do to a partition and its subscriptions.

use crate::engine::compaction::Compactions;
use crate::engine::moves::Export;
use crate::engine::partition::retained::EntryLookup;
use crate::engine::partition::{Partition, groups};
use crate::engine::producers::{Producers, access};
use crate::engine::retention::deletion;
use crate::engine::scope::{PartitionScope, Subscriptions};
use crate::engine::stats::{self, why};
use crate::engine::subscriptions::cursor::Cursor;
use crate::engine::subscriptions::entry_ids::{EntryIds, NeedsRead};
use crate::engine::subscriptions::queue::settings;
use crate::engine::subscriptions::{
    SubscriptionId, acks, lifecycle, replication, seek, work_queue,
};
use crate::engine::transactions::Isolation;
use crate::engine::{AdminOp, Call, EventKind, Unread, moves, subscription_in_use};
use crate::format::Entry;
use crate::types::{ErrorCode, Offset, Refusal};

/// Resolves the ids in an operation, and loads the entries that it needs.
pub fn prepare(
    ids: EntryIds<'_>,
    subscriptions: &Subscriptions,
    op: &mut AdminOp,
) -> Result<(), NeedsRead> {
    let named = |name: &str| subscriptions.get(ids.partition.subscriptions.get(name)?);
    match op {
        AdminOp::ResetCursor { name, to } | AdminOp::AckBelow { name, end: to } => {
            match named(name) {
                Some(found) => ids.resolve_and_load(found.splits, to),
                None if ids.partition.groups.contains_key(name) => ids.resolve(true, to),
                None => Ok(()),
            }
        }
        AdminOp::CreateSubscription { start, .. } => ids.resolve_and_load(false, start),
        AdminOp::Skip { name, count } if let Some(found) = named(name) => {
            ids.shape(after_unacked(ids.partition, &found.cursor, *count), 0).map(drop)
        }
        AdminOp::Positions { name, found } => {
            ids.find_positions(name.as_deref().and_then(named), None, found)
        }
        AdminOp::Peek { name, from, skip } if let Some(found) = named(name) => {
            ids.find_unacked(&found.cursor, from, skip)
        }
        AdminOp::Read { offset } => ids.load(*offset),
        _ => Ok(()),
    }
}

pub fn run(
    scope: &mut PartitionScope,
    producers: &mut Producers,
    compactions: &mut Compactions,
    call: Call,
    op: AdminOp,
) -> Result<(), Refusal> {
    if let AdminOp::CreateSubscription { name, .. }
    | AdminOp::Configure { name, .. }
    | AdminOp::DeleteSubscription { name, .. }
    | AdminOp::ResetCursor { name, .. }
    | AdminOp::Commit { name, .. } = &op
    {
        replication::check_not_replication(name)?;
    }
    let answer = match groups::translate(scope.partition, op) {
        AdminOp::Bounds(isolation) => bounds(scope.partition, isolation)?,
        AdminOp::Describe => EventKind::Described(
            stats::describe(scope.partition, scope.subscriptions, compactions, scope.cx.now())
                .into(),
        ),
        AdminOp::DescribeOnly(name) => EventKind::Described(
            stats::describe_only(
                scope.partition,
                scope.subscriptions,
                compactions,
                name.as_deref(),
                scope.cx.now(),
            )
            .into(),
        ),
        AdminOp::Explain { name } => {
            EventKind::Explained(why::explain(&scope.subscription(scope.named(&name)?)).into())
        }
        AdminOp::QueueStatus { name, is_use } => {
            let own = &mut scope.subscription(scope.named(&name)?);
            if is_use {
                work_queue::note_use(own);
            }
            EventKind::QueueStatus(work_queue::status(own))
        }
        AdminOp::CountRouted(counts) => {
            let partition = &mut *scope.partition;
            partition.counts.add_unread(Unread::Unroutable, counts.unroutable);
            partition.routing.get_or_insert_default().counts.add(counts);
            EventKind::Done
        }
        AdminOp::Peek { name, from, .. } => {
            scope.named(&name).and_then(|_| entry_at(scope, from))?
        }
        AdminOp::Read { offset } => entry_at(scope, offset)?,
        AdminOp::Positions { found, .. } => {
            scope.partition.check_stored().map(|()| EventKind::Positions(found))?
        }
        AdminOp::Entries { offset } => return moves::export(scope, call, Export::Visible, offset),
        AdminOp::ResetCursor { name, to } => {
            let id = scope.named(&name)?;
            seek::move_cursor(scope, call, id, to.offset())?;
            split_at(scope, id, to.offset());
            return Ok(());
        }
        op => {
            let answer = change(scope, producers, compactions, op)?;
            scope.cx.answer_after_commit(call, answer);
            return Ok(());
        }
    };
    scope.cx.answer(call, answer);
    Ok(())
}

/// Carries out an operation whose answer must wait for the commit of everything appended so far.
fn change(
    scope: &mut PartitionScope,
    producers: &mut Producers,
    compactions: &mut Compactions,
    op: AdminOp,
) -> Result<EventKind, Refusal> {
    match op {
        AdminOp::Committed { name, requires_stable } => {
            if requires_stable && scope.partition.pending_commit_of(&name).is_some() {
                return Err(Refusal::new(
                    ErrorCode::Held,
                    "an open transaction has a commit of the group; try again",
                ));
            }
            return Ok(EventKind::Committed(scope.partition.groups.get(&name).cloned()));
        }
        AdminOp::DeleteBelow(offset) => {
            deletion::delete_below(scope, compactions, offset)?;
            return bounds(scope.partition, Isolation::ReadCommitted);
        }
        AdminOp::Configure { name, settings, sets_filter } => {
            settings::configure(scope, scope.named(&name)?, *settings, sets_filter)?
        }
        AdminOp::CreateSubscription { name, start, settings } => {
            if let Ok(id) = scope.named(&name) {
                let message = format!("{} exists already", scope.subscription(id).describe());
                return Err(Refusal::new(ErrorCode::AlreadyExists, message));
            }
            if scope.partition.non_persistent {
                let topic = &scope.partition.name;
                let message =
                    format!("subscriptions of {topic} last only while they have consumers");
                return Err(Refusal::not_allowed(message));
            }
            let id = lifecycle::create(scope, &name, start.offset(), true, *settings)?;
            split_at(scope, id, start.offset());
        }
        AdminOp::DeleteSubscription { name, force } => {
            let id = scope.named(&name)?;
            if !force && scope.subscriptions[&id].dispatcher.is_some() {
                return Err(subscription_in_use(&scope.subscription(id).describe()));
            }
            lifecycle::delete(scope, id);
        }
        AdminOp::AckBelow { name, end } => {
            // The place of an unknown subscription has not been resolved.
            let id = scope.named(&name)?;
            ack_below(scope, id, end.offset())?;
        }
        AdminOp::Skip { name, count } => {
            let id = scope.named(&name)?;
            let end = after_unacked(scope.partition, &scope.subscriptions[&id].cursor, count);
            ack_below(scope, id, end)?;
        }
        AdminOp::Purge { name } => {
            return Ok(EventKind::QueueStatus(work_queue::purge(
                &mut scope.subscription(scope.named(&name)?),
            )));
        }
        AdminOp::Commit { name, place } => groups::commit(scope, name, place)?,
        AdminOp::Retire { end } => access::retire(scope, end)?,
        AdminOp::Terminate => producers.terminate(scope)?,
        AdminOp::Compact => compactions.compact(scope)?,
        AdminOp::Unload => {
            let message = format!("{} was unloaded; open it again", scope.partition.name);
            let reason = Refusal::new(ErrorCode::Unavailable, message);
            for id in scope.active() {
                lifecycle::evict_consumers(scope, id, &reason);
            }
            producers.evict_all(scope, &reason, |_| true);
        }
        other => unreachable!("{other:?} is answered with what it finds"),
    }
    Ok(EventKind::Done)
}

fn bounds(partition: &Partition, isolation: Isolation) -> Result<EventKind, Refusal> {
    partition.check_stored().map(|()| EventKind::Bounds(partition.poll_bounds(isolation)))
}

/// Makes the subscription split batches, if a cursor at `offset` would leave part of a batch.
fn split_at(scope: &mut PartitionScope, id: SubscriptionId, offset: Offset) {
    let ids = EntryIds { partition: scope.partition, cache: &scope.cx.cache };
    if ids.is_inside_batch(offset) && scope.subscriptions.contains_key(&id) {
        scope.subscription(id).begin_splitting();
    }
}

/// The offset after the cursor's next `count` unacked messages.
fn after_unacked(partition: &Partition, cursor: &Cursor, count: u64) -> Offset {
    partition.retained.after(count, |from| cursor.unacked_from(from))
}

fn ack_below(scope: &mut PartitionScope, id: SubscriptionId, end: Offset) -> Result<(), Refusal> {
    scope.partition.check_stored()?;
    scope.subscriptions[&id].activity.last_use.note(scope.cx.now());
    let end = end.min(scope.partition.committed);
    split_at(scope, id, end);
    let all = Vec::from_iter((end > 0).then_some(0..end));
    let ranges = scope.subscriptions[&id].cursor.without_pending(all);
    acks::apply(&mut scope.subscription(id), 0, ranges);
    Ok(())
}

fn entry_at(scope: &PartitionScope, offset: Offset) -> Result<EventKind, Refusal> {
    scope.partition.check_stored()?;
    Ok(EventKind::Found(match scope.partition.retained.look(&scope.cx.cache, offset, None) {
        EntryLookup::Entry(entry, _) if offset < scope.partition.visible_end() => {
            Some((offset, Box::new(Entry::clone(entry))))
        }
        _ => None,
    }))
}
