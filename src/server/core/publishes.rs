//! Carries the entries of sessions that route messages themselves, and so have no producers.

use std::sync::Arc;

use super::forwarder::Sender;
use super::message::{ControlRequest, Message};
use super::router::RequestRouter;
use crate::catalog::Snapshot;
use crate::engine::internal::InternalPublish;
use crate::engine::{AdminOp, EventKind, Op, RouterCounts, SessionId, unknown_partition};
use crate::server::Shared;
use crate::types::{Now, PartitionId, Placement};

fn reply_to(
    session: SessionId,
    to: PartitionId,
    shared: &Arc<Shared>,
) -> Box<dyn FnOnce(EventKind) + Send> {
    let shared = shared.clone();
    Box::new(move |answer| {
        shared.inboxes[session.core as usize].push(Message::Published {
            session,
            to,
            outcome: answer.into(),
        })
    })
}

/// Sends a publish that has paid its rate limits.
pub(super) fn send(
    session: SessionId,
    publish: InternalPublish,
    shared: &Arc<Shared>,
    catalog: &Snapshot,
) {
    let reply = reply_to(session, publish.partition, shared);
    match catalog.partition(publish.partition).map(|found| found.shard) {
        None => reply(EventKind::Refused(unknown_partition(publish.partition))),
        Some(shard) if catalog.serves(shard) => shared.inboxes[shared.core_of(shard)]
            .push(Message::Call { shard, op: Op::InternalPublish(publish), reply }),
        Some(_) => {
            _ = shared.workers[session.core as usize]
                .control_requests
                .send(ControlRequest::Publish(publish, reply))
        }
    }
}

impl RequestRouter {
    pub fn publish(&mut self, session: SessionId, publish: InternalPublish, now: Now) {
        let catalog = self.catalog.latest();
        let unlimited = catalog
            .partition(publish.partition)
            .filter(|found| catalog.publish_meters(found).is_empty());
        match unlimited.map(|found| found.shard) {
            // Without a trip through the inbox, the entries are in this round's group commit.
            Some(shard) if catalog.serves(shard) && self.shared.core_of(shard) == self.core => {
                let reply = reply_to(session, publish.partition, &self.shared);
                self.call(shard, Op::InternalPublish(publish), reply, now)
            }
            Some(_) => send(session, publish, &self.shared, catalog),
            None => self.forwarder.take(Sender::Session(session), publish, catalog, now),
        }
    }

    /// Returns the time at which the router's rate limits have been paid, or zero if they have.
    pub fn count_routed(
        &mut self,
        id: PartitionId,
        counts: RouterCounts,
        size_bytes: u64,
        now: Now,
    ) -> u64 {
        let catalog = self.catalog.latest();
        let Some(found) = catalog.partition(id) else { return 0 };
        let (shard, op) = (found.shard, AdminOp::CountRouted(counts));
        if catalog.serves(shard) {
            let call = Message::Call { shard, op: Op::Admin(id, op), reply: Box::new(drop) };
            self.shared.inboxes[self.shared.core_of(shard)].push(call);
        } else {
            let request = ControlRequest::Admin(Placement { id, shard, index: 0 }, op);
            _ = self.shared.workers[self.core].control_requests.send(request);
        }
        let count = counts.routed + counts.unroutable;
        let dues = catalog
            .publish_meters(found)
            .into_iter()
            .map(|one| one.pay(self.core, count, size_bytes, now.steady_ms));
        dues.max().filter(|due_ms| *due_ms > now.steady_ms).unwrap_or(0)
    }
}
