//! Calls to a partition's shard, whether this broker or another broker owns the shard.

pub mod copies;
pub mod descriptions;
mod transactions;
mod tunnels;

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::{join_all, try_join_all};
use tokio::sync::mpsc::UnboundedReceiver;

use crate::admin::replication::inbound;

use super::{Admin, CALLS_AT_ONCE, answer};
use crate::catalog::{Placement, Snapshot};
use crate::cluster::PeerRequest;
use crate::engine::internal::InternalPublish;
use crate::engine::{AdminOp, EventKind, Op, unknown_partition};
use crate::server::ControlRequest;
use crate::types::{Clock, ErrorCode, Offset, Refusal, ShardId};

/// How long a call waits for a partition that is being moved, and for a shard that is between
/// brokers.
const MOVE_PATIENCE: Duration = Duration::from_secs(20);
const OWNER_PATIENCE: Duration = Duration::from_secs(10);

/// The most lookups that may wait for a shard to get an owner. Further lookups are refused at once.
pub const MAX_AWAITING: usize = 4096;

/// Carries out the work that a core hands to its worker.
pub(super) async fn serve_control_requests(
    admin: &Arc<Admin>,
    mut control_requests: UnboundedReceiver<ControlRequest>,
) -> Infallible {
    while let Some(control_request) = control_requests.recv().await {
        let admin = admin.clone();
        tokio::spawn(async move {
            match control_request {
                ControlRequest::InternalPublish((source, by), publish, reply) => reply(
                    copies::publish_from(&admin, source, publish, by)
                        .await
                        .unwrap_or_else(EventKind::Refused),
                ),
                ControlRequest::Transaction(call, reply) => {
                    reply(admin.carry(call).await.unwrap_or_else(EventKind::Refused))
                }
                ControlRequest::Publish(publish, reply) => {
                    reply(admin.publish(publish).await.unwrap_or_else(EventKind::Refused))
                }
                ControlRequest::Admin(partition, op) => _ = admin.run_on(partition, op).await,
                ControlRequest::Tunnel(order) => tunnels::run(&admin, order).await,
                ControlRequest::Queues(call, from, reply) => {
                    reply(super::amqp::answer(&admin, *call, from).await)
                }
                ControlRequest::Change(change, reply) => reply(admin.change(*change).await),
                ControlRequest::AwaitOwner(shard, reply) => reply(admin.await_owner(shard).await),
                ControlRequest::Replicate(shipment, reply) => {
                    reply(inbound::receive(&admin, *shipment).await)
                }
            }
        });
    }
    std::future::pending().await
}

impl Admin {
    /// Makes the partitions' shards on this broker reread the catalog.
    pub(super) async fn refresh(&self, partitions: &[Placement]) -> Result<(), Refusal> {
        for some in partitions.chunks(CALLS_AT_ONCE) {
            let mut by_shard = BTreeMap::<_, Vec<_>>::new();
            some.iter().for_each(|one| by_shard.entry(one.shard).or_default().push(one.id));
            let asked = by_shard
                .into_iter()
                .map(|(shard, ids)| answer(move |reply| self.cores.refresh(shard, ids, reply)));
            // In a cluster, errors are ignored: a shard that is not open here reads the catalog
            // when it is opened.
            join_all(asked)
                .await
                .into_iter()
                .filter(|_| self.cluster.is_none())
                .collect::<Result<(), _>>()?;
        }
        Ok(())
    }

    /// Runs an admin operation on a partition, wherever its shard is.
    pub(super) async fn run_on(
        &self,
        partition: Placement,
        op: AdminOp,
    ) -> Result<EventKind, Refusal> {
        self.call(partition, || Op::Admin(partition.id, op.clone())).await
    }

    pub(super) async fn publish(&self, publish: InternalPublish) -> Result<EventKind, Refusal> {
        let shard = self
            .catalog
            .snapshot()
            .partition(publish.partition)
            .ok_or_else(|| unknown_partition(publish.partition))?
            .shard;
        self.call(Placement { id: publish.partition, shard, index: 0 }, || {
            Op::InternalPublish(publish.clone())
        })
        .await
    }

    /// For each partition, the first offset whose time is `time_ms` or later.
    pub(super) async fn locate(
        &self,
        partitions: &[Placement],
        clock: Clock,
        time_ms: u64,
    ) -> Result<Vec<Offset>, Refusal> {
        try_join_all(partitions.iter().map(|one| async move {
            match self.call(*one, || Op::Locate { partition: one.id, clock, time_ms }).await? {
                EventKind::Located { offset } => Ok(offset),
                other => unreachable!("a shard answered Locate with {other:?}"),
            }
        }))
        .await
    }

    /// Returns the catalog once it names a broker that serves the shard.
    pub(super) async fn await_owner(&self, shard: ShardId) -> Result<Arc<Snapshot>, Refusal> {
        let (started, turn) = (Instant::now(), self.awaiting.try_acquire());
        loop {
            let catalog = self.catalog.snapshot();
            match catalog.owner(shard) {
                Err(_) if turn.is_ok() && started.elapsed() < OWNER_PATIENCE => {
                    tokio::time::sleep(Duration::from_millis(10)).await
                }
                found => return found.map(|_| catalog),
            }
        }
    }

    /// Calls a shard on this broker, without forwarding or retrying.
    pub(super) async fn call_shard(&self, shard: ShardId, op: Op) -> Result<EventKind, Refusal> {
        let partition = op.partition();
        match (answer(|reply| self.cores.call(shard, op, reply)).await?, partition) {
            (EventKind::Refused(refusal), _) => Err(refusal),
            (EventKind::Described(mut stats), Some(partition)) => {
                self.links.add_problems(partition, &mut stats);
                Ok(EventKind::Described(stats))
            }
            (answer, _) => Ok(answer),
        }
    }

    async fn call_owner(&self, shard: ShardId, op: Op) -> Result<EventKind, Refusal> {
        match self.other_owner(shard)? {
            None => self.call_shard(shard, op).await,
            Some(owner) => self.ask(&owner, &PeerRequest::Call(shard, op)).await,
        }
    }

    /// Calls the partition's shard. If the partition or the shard is moving, waits and retries at
    /// the new location.
    pub(super) async fn call(
        &self,
        partition: Placement,
        op: impl Fn() -> Op,
    ) -> Result<EventKind, Refusal> {
        let (mut shard, started) = (partition.shard, Instant::now());
        loop {
            let op = op();
            // Messages are not forwarded between brokers. The client asks the owner itself.
            if matches!(op, Op::Poll(_)) && matches!(self.other_owner(shard), Ok(Some(_))) {
                return Err(Refusal::new(
                    ErrorCode::Unavailable,
                    "another broker serves this partition",
                ));
            }
            let refusal = match self.call_owner(shard, op).await {
                Err(refusal) if refusal.code == ErrorCode::Unavailable => refusal,
                outcome => return outcome,
            };
            let asked = shard;
            shard =
                self.catalog.snapshot().partition(partition.id).map_or(asked, |found| found.shard);
            if shard == asked {
                let (patience, pause_ms) = match &self.cluster {
                    Some(_) => (OWNER_PATIENCE, 20),
                    None if self.rebalance.is_moving(partition.id) => (MOVE_PATIENCE, 10),
                    None => return Err(refusal),
                };
                if started.elapsed() > patience {
                    return Err(refusal);
                }
                tokio::time::sleep(Duration::from_millis(pause_ms)).await;
            }
        }
    }
}
