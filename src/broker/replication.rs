//! What a partition has yet to copy to each other cluster. That is a subscription of the broker's own, so it keeps its
//! messages, counts as backlog and shows wherever one does. The copying itself is the driver's.

use std::ops::{Bound, Range};

use super::{Broker, Partition, SubscriptionId};
use crate::model::error::quoted;
use crate::model::replica::{SUBSCRIPTION_PREFIX, cluster_of};
use crate::model::{Offset, PartitionId, Refusal};

/// For what only the broker may do to such a subscription.
pub fn check_not_replication(name: &str) -> Result<(), Refusal> {
    match cluster_of(name) {
        Some(_) => Err(Refusal::not_allowed(format!(
            "the name {} is kept for copying to another cluster, which a namespace's --replication-clusters decides",
            quoted(name)
        ))),
        None => Ok(()),
    }
}

impl Partition {
    pub(super) fn replications(&self) -> impl Iterator<Item = (&str, SubscriptionId)> {
        self.subscriptions
            .range::<str, _>((Bound::Included(SUBSCRIPTION_PREFIX), Bound::Unbounded))
            .map_while(|(name, id)| Some((cluster_of(name)?, *id)))
    }
}

impl Broker {
    /// Whether the partition's rules call for [`Broker::handle_replicas`].
    pub fn wants_replicas(&self, id: PartitionId) -> bool {
        self.partitions.get(&id).is_some_and(|found| !found.knows_replicas && !found.is_away())
    }

    /// A cluster that is new to it gets all that it still has.
    pub fn handle_replicas<'a>(
        &mut self,
        id: PartitionId,
        clusters: impl Iterator<Item = &'a String>,
    ) {
        let mut missing: std::collections::BTreeSet<_> = clusters.cloned().collect();
        let partition = self.partition_or_new(id);
        partition.knows_replicas = true;
        let has_any = !missing.is_empty();
        let stale: Vec<_> = partition
            .replications()
            .filter(|(cluster, _)| !missing.remove(*cluster))
            .map(|(_, id)| id)
            .collect();
        stale.into_iter().for_each(|stale| self.delete_subscription(stale));
        let named: Vec<_> = missing
            .iter()
            .map(|cluster| (format!("{SUBSCRIPTION_PREFIX}{cluster}"), Default::default()))
            .collect();
        if !named.is_empty() {
            self.create_subscriptions(id, &named, 0);
        }
        self.unreplicated.extend(has_any.then_some(id));
    }

    /// Those that have had messages since the last call, or have just been opened.
    pub fn take_unreplicated(&mut self) -> Vec<PartitionId> {
        self.unreplicated.drain().collect()
    }

    /// The first committed offset that the cluster has yet to get.
    pub fn owed(&self, id: PartitionId, cluster: &str) -> Option<Offset> {
        let partition = self.partitions.get(&id).filter(|found| !found.is_away())?;
        let (_, own) = partition.replications().find(|(known, _)| *known == cluster)?;
        Some(self.subscriptions[&own].cursor.unacked_from(0).start)
            .filter(|first| *first < partition.committed)
    }

    /// What has come from one cluster is owed to none.
    pub(super) fn settle_replicas(&mut self, id: PartitionId, offsets: Range<Offset>) {
        let all: Vec<_> = self.partitions[&id]
            .replications()
            .map(|(_, id)| id)
            .filter(|_| !offsets.is_empty())
            .collect();
        all.into_iter().for_each(|one| self.apply_acks(one, 0, vec![offsets.clone()]));
    }
}
