//! Finds a transaction's coordinator or participant, on whichever broker it is.

use std::time::{Duration, Instant};

use super::OWNER_PATIENCE;
use crate::admin::Admin;
use crate::catalog::Change;
use crate::engine::transactions::{Recipient, TransactionCall, TransactionOp};
use crate::engine::{EventKind, Op, unknown_partition};
use crate::types::{PartitionId, Placement, Refusal};

impl Admin {
    /// The coordinator's partition. The coordinators are made if there are none yet.
    pub(in crate::admin) async fn transaction_coordinator(
        &self,
        index: u32,
    ) -> Result<Placement, Refusal> {
        if let Some(found) = self.catalog.snapshot().transaction_coordinator(index) {
            return Ok(found);
        }
        let catalog = self.change(Change::EnsureCoordinators).await?;
        Ok(catalog.transaction_coordinator(index).expect("it has just been made"))
    }

    /// A participant counts as deleted only if the very latest catalog lacks it.
    async fn participant(&self, id: PartitionId) -> Result<Placement, Refusal> {
        let mut catalog = self.catalog.snapshot();
        if catalog.partition(id).is_none() {
            catalog = self.change(Change::Nothing).await?;
        }
        let found = catalog.partition(id).ok_or_else(|| unknown_partition(id))?;
        Ok(Placement { id, shard: found.shard, index: found.index.unwrap_or(0) })
    }

    pub(in crate::admin) async fn run_transaction_op(
        &self,
        to: Placement,
        op: TransactionOp,
    ) -> Result<EventKind, Refusal> {
        self.call(to, || Op::Transaction(to.id, op.clone().into())).await
    }

    pub(super) async fn carry(
        &self,
        TransactionCall { to, op }: TransactionCall,
    ) -> Result<EventKind, Refusal> {
        let to = match to {
            Recipient::Coordinator(index) => self.transaction_coordinator(index).await?,
            Recipient::Participant(id) => self.participant(id).await?,
        };
        // Not every client tries again by itself, and these requests are safe to repeat.
        let is_of_client = matches!(
            op,
            TransactionOp::Begin { .. }
                | TransactionOp::CheckOpen { .. }
                | TransactionOp::Finish { .. }
        );
        let started = Instant::now();
        loop {
            match self.run_transaction_op(to, op.clone()).await {
                Err(refusal)
                    if is_of_client
                        && refusal.code.is_retryable()
                        && started.elapsed() < OWNER_PATIENCE =>
                {
                    tokio::time::sleep(Duration::from_millis(20)).await
                }
                outcome => return outcome,
            }
        }
    }
}
