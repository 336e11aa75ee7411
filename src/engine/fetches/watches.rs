//! Tells a session once that an idle partition has changed. A client of many idle partitions then need not poll them.

use foldhash::{HashMap, HashSet};

use super::poll::PollPart;
use crate::engine::context::Context;
use crate::engine::partition::Partition;
use crate::engine::scope::ShardState;
use crate::engine::transactions::Isolation;
use crate::engine::{Call, EventKind, SessionId};
use crate::types::PartitionId;

/// The partitions that each session watches.
#[derive(Default)]
pub struct Watches(HashMap<SessionId, HashSet<PartitionId>>);

pub fn start(
    state: &mut ShardState,
    session: SessionId,
    parts: Vec<PollPart>,
    isolation: Isolation,
) {
    for PollPart { partition: id, offset, .. } in parts {
        let is_present = state.check_present(id).is_ok();
        match state
            .partitions
            .get_mut(&id)
            .filter(|found| is_present && found.readable_end(isolation) == offset)
        {
            Some(partition) if state.cx.watches.0.entry(session).or_default().insert(id) => {
                partition.fetchers.watchers.push(session)
            }
            Some(_) => {}
            None => state.cx.answer(Call::unasked(session, 0), EventKind::Woken(id)),
        }
    }
}

/// Ends the partition's watches.
#[inline]
pub fn wake(partition: &mut Partition, cx: &mut Context) {
    for session in std::mem::take(&mut partition.fetchers.watchers) {
        cx.watches.0.get_mut(&session).map(|watched| watched.remove(&partition.id));
        cx.answer(Call::unasked(session, 0), EventKind::Woken(partition.id));
    }
}

pub fn remove_session(state: &mut ShardState, session: SessionId) {
    for id in state.cx.watches.0.remove(&session).into_iter().flatten() {
        state
            .partitions
            .get_mut(&id)
            .into_iter()
            .for_each(|found| found.fetchers.watchers.retain(|other| *other != session));
    }
}
