//! Moving a cursor, and telling its consumers.

use super::journal::Change;
use super::terms::{Place, Positions};
use super::{Broker, Call, Cursor, EventKind, SubscriptionId, Task};
use crate::model::{ErrorCode, Now, Offset, Refusal};

/// How long a subscription that is not stored waits for the consumers that its seek closed.
const LINGER_MS: u64 = 60_000;

impl Place {
    /// A request is acted on only once its place is an offset.
    pub(super) fn offset(&self) -> Offset {
        if let Self::Offset(offset) = self {
            *offset
        } else {
            unreachable!("{self:?} was not settled")
        }
    }
}

impl Broker {
    pub(super) fn seek(&mut self, call: Call, place: &Place, now: Now) -> Result<(), Refusal> {
        let (id, _) = self.consumer(call)?;
        self.move_cursor(call, id, place.offset(), now)
    }

    /// Makes everything below `offset` acked, and everything from it on not.
    pub(super) fn move_cursor(
        &mut self,
        call: Call,
        id: SubscriptionId,
        offset: Offset,
        now: Now,
    ) -> Result<(), Refusal> {
        let described = self.describe_subscription(id);
        // Each seek tells every consumer, so a row of them must not pile up behind one commit.
        if self.subscriptions[&id].ready_at > self.committed {
            let message = format!("{described} is being moved or made; try again");
            return Err(Refusal::new(ErrorCode::Unavailable, message));
        }
        let partition = self.subscriptions[&id].partition;
        let (floor, horizon) = self
            .stored_partition(partition)
            .map(|found| (found.clamp(offset), found.holdings.horizon()))?;
        self.touch(partition);
        let generation = self.new_id();
        let subscription = self.subscriptions.get_mut(&id).expect("indexed above");
        (subscription.generation, subscription.cursor) = (generation, Cursor::new(floor));
        subscription.steward.iter_mut().for_each(|steward| steward.restart());
        let mut consumers = Vec::new();
        if let Some(dispatcher) = &mut subscription.dispatcher {
            dispatcher.restart(floor, horizon);
            dispatcher.custodies().for_each(|(.., custody)| custody.end_probation());
            consumers.extend(
                dispatcher.consumers().map(|one| (one.session, one.handle, one.takes_entries())),
            );
        }
        if subscription.durable {
            self.append(Change::Seek { id, generation, floor }.into());
        } else if subscription.takes_acks {
            subscription.lingers_until_ms = now.steady_ms + LINGER_MS;
            self.timers.insert((subscription.lingers_until_ms, Task::Subscription(id)));
        }
        for (session, handle, takes_entries) in consumers {
            if takes_entries {
                // Its acks name no generation, so only a new handle tells them from earlier ones.
                let moved =
                    Refusal::new(ErrorCode::Superseded, format!("{described} has been moved"));
                self.evict(session, handle, moved);
            } else {
                let rewound = EventKind::Rewound { generation, offset: floor };
                self.answer_after_commit(Call { session, request: 0, handle }, rewound);
            }
        }
        self.answer_after_commit(call, EventKind::Done);
        self.hold_until_committed(id);
        Ok(())
    }

    /// Removes a subscription whose consumers did not come back after its seek.
    pub(super) fn end_lingering(&mut self, id: SubscriptionId, now: Now) {
        let found = self.subscriptions.get(&id);
        if found.is_some_and(|one| {
            !one.durable && one.dispatcher.is_none() && one.lingers_until_ms <= now.steady_ms
        }) {
            self.remove_subscription(id);
        }
    }

    pub(super) fn report_positions(&mut self, call: Call, found: Positions) -> Result<(), Refusal> {
        let (id, _) = self.consumer(call)?;
        self.stored_partition(self.subscriptions[&id].partition)?;
        self.outlet.send(call.session, call.event(EventKind::Positions(found)));
        Ok(())
    }
}
