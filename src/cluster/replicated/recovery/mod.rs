//! What an operator can do after a group has lost its majority for good. Either way, one replica becomes the
//! only member of a new group, and everything in its log counts as committed.
//!
//! | File | Its job |
//! |---|---|
//! | `survey`, `heir` | In a running cluster: choosing those replicas, and converting them |
//! | `survivor` | Making a new cluster of one stopped broker |

pub(super) mod heir;
pub mod survey;
pub mod survivor;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::time::sleep;

use super::node::Node;
use crate::catalog::topology::TOPOLOGY_KEY;
use crate::catalog::{BROKER_KEY, Items, Snapshot, apply_writes, put};
use crate::types::units::format_time;
use crate::types::{ErrorCode, Refusal, ShardId, lock};
use survey::Finding;

/// The lost brokers may have held a few more elections, and Kafka's clients ignore a leader whose epoch is
/// below one that they have seen.
const TERM_MARGIN: u64 = 100;
/// The lost brokers may also have made revisions, partitions and moves that the surviving catalog lacks.
const ID_MARGIN: u64 = 1 << 24;
/// How long a request waits for the lost brokers to be removed.
const PATIENCE: Duration = Duration::from_secs(20);

/// Leaves out the keys that mean something only to the cluster that wrote them.
pub fn without_cluster_keys(mut items: Items) -> Items {
    items.retain(|key, _| key != TOPOLOGY_KEY && !key.starts_with("moves/"));
    items
}

fn skip_lost_ids(items: &mut Items, catalog: &Snapshot) {
    let mut broker = catalog.broker;
    broker.next_partition += ID_MARGIN;
    broker.moves += ID_MARGIN;
    apply_writes(items, vec![put(BROKER_KEY.into(), broker)]);
}

/// The admin API's handle for recovering a running cluster.
pub struct Recovery(pub(super) Arc<Node>);

/// While this lives, the broker tells the others that an operator has declared some brokers lost.
struct Declaration<'a>(&'a Node);

impl<'a> Declaration<'a> {
    fn new(node: &'a Node, lost: &BTreeSet<u32>) -> Result<Self, Refusal> {
        let mut declared = lock(&node.declared_lost);
        if !declared.is_empty() {
            return Err(Refusal::new(ErrorCode::InUse, "another recovery is running"));
        }
        declared.clone_from(lost);
        node.wake.notify_one();
        Ok(Self(node))
    }
}

impl Drop for Declaration<'_> {
    fn drop(&mut self) {
        lock(&self.0.declared_lost).clear();
        self.0.wake.notify_one();
    }
}

impl Recovery {
    /// The groups that cannot go on without the `lost` brokers, or `None` if the cluster has already removed
    /// those brokers and recovered. Changes nothing.
    pub fn survey(&self, lost: &BTreeSet<u32>) -> Result<Option<Vec<Finding>>, Refusal> {
        survey::remaining(&self.0.topology().unwrap_or_default(), &self.0.observe(), lost)
    }

    /// Returns once the cluster has removed the `lost` brokers. It then restores the groups by itself.
    pub async fn carry_out(
        &self,
        lost: &BTreeSet<u32>,
        findings: &[Finding],
    ) -> Result<(), Refusal> {
        let (_declaration, began) = (Declaration::new(&self.0, lost)?, Instant::now());
        for &Finding { group, last_record_ms, .. } in findings {
            let missing = last_record_ms
                .filter(|time_ms| *time_ms > 0)
                .map_or("everything".into(), |time_ms| {
                    format!("what came after {}", format_time(time_ms))
                });
            match group {
                ShardId::CATALOG => {
                    tracing::warn!("recovering the catalog, which may lack its last changes")
                }
                _ => tracing::warn!("recovering shard {group}, which may lack {missing}"),
            }
        }
        while self.survey(lost) != Ok(None) {
            if began.elapsed() > PATIENCE {
                let problem = "the recovery has not finished; see the brokers' logs, and run the command again";
                return Err(Refusal::new(ErrorCode::OutcomeUnknown, problem));
            }
            sleep(super::POLL).await;
        }
        Ok(())
    }
}
