//! The steps of a partition's move in a cluster, where either shard can be on another broker and can
//! change brokers at any time. `catalog::moves` explains why that is safe.

use std::convert::Infallible;
use std::time::Duration;

use crate::admin::Admin;
use crate::catalog::{Change, MoveChange, MoveRecord};
use crate::cluster::PeerRequest;
use crate::engine::{AdminOp, EventKind, MoveStep, Op};
use crate::types::{ErrorCode, PartitionId, Refusal, ShardId};

const RETRY: Duration = Duration::from_secs(1);

/// Takes a step on this broker's shard, unless the move has ended.
pub(in crate::admin) async fn take_step_here(
    admin: &Admin,
    shard: ShardId,
    partition: PartitionId,
    token: u64,
    step: MoveStep,
) -> Result<EventKind, Refusal> {
    let is_tidying = matches!(step, MoveStep::Thaw | MoveStep::Commit(_) | MoveStep::Drop);
    if admin
        .catalog
        .snapshot()
        .move_of(partition, token)
        .is_none_or(|record| record.is_over && !is_tidying)
    {
        return Err(Refusal::new(
            ErrorCode::Unavailable,
            "one of its shards has changed brokers; try again",
        ));
    }
    admin.call_shard(shard, Op::Admin(partition, AdminOp::Move(step))).await
}

/// A move that the catalog has a record of.
#[derive(Clone, Copy)]
pub(super) struct RecordedMove<'a> {
    admin: &'a Admin,
    partition: PartitionId,
    record: MoveRecord,
}

impl<'a> RecordedMove<'a> {
    pub async fn begin(
        admin: &'a Admin,
        partition: PartitionId,
        from: ShardId,
        to: ShardId,
    ) -> Result<Self, Refusal> {
        admin.await_owner(from).await?;
        let mover = admin.await_owner(to).await?.owner_table().unwrap_or_default().me;
        let record = MoveRecord { from, to, mover, token: fastrand::u64(..), is_over: false };
        admin.change(Change::Move(MoveChange::Begin(partition, record))).await.map(|_| Self {
            admin,
            partition,
            record,
        })
    }

    pub async fn step(&self, shard: ShardId, mut step: MoveStep) -> Result<EventKind, Refusal> {
        let Self { admin, partition, record: MoveRecord { token, .. } } = *self;
        if let MoveStep::Adopt { is_same_process, .. } = &mut step {
            *is_same_process = false;
        }
        match admin.other_owner(shard)? {
            None => take_step_here(admin, shard, partition, token, step).await,
            Some(owner) => {
                admin.ask(&owner, &PeerRequest::MoveStep(shard, partition, token, step)).await
            }
        }
    }

    fn is_committed(&self) -> bool {
        self.admin
            .catalog
            .snapshot()
            .partition(self.partition)
            .is_some_and(|found| found.shard == self.record.to)
    }

    /// Aborts the move unless it has been committed. Once this returns, the outcome cannot change.
    async fn end(&self) {
        while self
            .admin
            .change(Change::Move(MoveChange::Abort(self.partition, self.record.token)))
            .await
            .is_err()
        {
            tokio::time::sleep(RETRY).await;
        }
    }

    /// After an error, the catalog names the source for good.
    pub async fn commit(&self) -> Result<(), Refusal> {
        let MoveRecord { from, to, token, .. } = self.record;
        let groups = self.admin.catalog.snapshot().owner_table().unwrap_or_default().groups.clone();
        let epoch_offset = groups
            .get(&from)
            .zip(groups.get(&to))
            .map_or(0, |(from, to)| (from.epoch + 1).saturating_sub(to.term));
        let Err(refusal) = self
            .admin
            .change(Change::Move(MoveChange::Commit(self.partition, token, epoch_offset)))
            .await
        else {
            return Ok(());
        };
        self.end().await;
        if self.is_committed() { Ok(()) } else { Err(refusal) }
    }

    /// Forgets a move whose every step has been taken.
    pub async fn forget(&self) -> Result<(), Refusal> {
        self.admin
            .change(Change::Move(MoveChange::Forget(self.partition, self.record.token)))
            .await
            .map(drop)
    }

    /// Ends a move that has been cut short, and leaves the partition on just the shard that the catalog
    /// names. Returns whether that is the target.
    pub async fn tidy(&self) -> Result<bool, Refusal> {
        self.end().await;
        let (MoveRecord { from, to, .. }, catalog, is_committed) =
            (self.record, self.admin.catalog.snapshot(), self.is_committed());
        let steps = match catalog.partition(self.partition) {
            None => Vec::new(),
            Some(_) if is_committed => vec![
                (to, MoveStep::Commit(catalog.broker.moves)),
                (from, MoveStep::Commit(catalog.broker.moves)),
                (from, MoveStep::Drop),
            ],
            Some(_) => vec![(from, MoveStep::Thaw), (to, MoveStep::Drop)],
        };
        let mut outcome = Ok(());
        for (shard, step) in steps {
            // The source is thawed even while the target is out of reach.
            if outcome.is_ok() || !is_committed {
                outcome = outcome.and(self.step(shard, step).await.map(drop));
            }
        }
        outcome?;
        self.forget().await.map(|()| is_committed)
    }
}

/// Tidies up after the moves that nobody runs any more: this broker's own, and if it has the lowest
/// number, those of brokers that are down.
pub(in crate::admin) async fn tidy_abandoned(admin: &Admin) -> Infallible {
    loop {
        tokio::time::sleep(RETRY).await;
        let catalog = admin.catalog.snapshot();
        let table = catalog.owner_table().unwrap_or_default();
        let is_abandoned =
            |(partition, record): &(PartitionId, MoveRecord)| match record.mover == table.me {
                true => !admin.rebalance.is_moving(*partition),
                false => {
                    !table.members.contains_key(&record.mover)
                        && table.members.keys().next() == Some(&table.me)
                }
            };
        for (partition, record) in Vec::from_iter(catalog.moves().filter(is_abandoned)) {
            if let Err(refusal) = (RecordedMove { admin, partition, record }).tidy().await {
                tracing::debug!(
                    "cannot tidy up after the move of partition {partition} yet: {refusal}"
                );
            }
        }
    }
}
