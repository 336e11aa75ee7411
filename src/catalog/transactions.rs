//! The reserved topic whose partitions are the transaction coordinators. It is made at first use, and has the name
//! under which Pulsar's clients look for coordinators.

use std::sync::LazyLock;

use super::{Change, Snapshot, Writes};
use crate::types::transaction::COORDINATORS;
use crate::types::{NamespaceName, Placement, Refusal, TopicName, crc32c};

const COORDINATOR_TOPIC: &str = "persistent://pulsar/system/transaction_coordinator_assign";

static TOPIC: LazyLock<TopicName> =
    LazyLock::new(|| COORDINATOR_TOPIC.parse().expect("the name is valid"));

/// The index of a transactional id's coordinator. Stored state depends on it, so it can never change.
pub fn coordinator_of(namespace: &NamespaceName, name: &str) -> u32 {
    crc32c(format!("{namespace}/{name}").as_bytes()) % COORDINATORS
}

/// Whether the name is that of the coordinators' topic, or of one of its partitions. Every role may look those up.
pub fn is_coordinator_topic(name: &TopicName) -> bool {
    name.namespace() == TOPIC.namespace() && name.whole() == *TOPIC
}

pub(super) fn check_deletable(name: &TopicName) -> Result<(), Refusal> {
    if *name == *TOPIC {
        return Err(Refusal::not_allowed(format!(
            "{name} holds the state of transactions, and cannot be deleted"
        )));
    }
    Ok(())
}

/// Pulsar's clients take each partition for a coordinator.
pub(super) fn check_partitions(name: &TopicName, count: u32) -> Result<(), Refusal> {
    if *name == *TOPIC && count > COORDINATORS {
        return Err(Refusal::not_allowed(format!(
            "{name} has a partition for each of the {COORDINATORS} transaction coordinators, and cannot have more"
        )));
    }
    Ok(())
}

impl Snapshot {
    /// `None` until [`Change::EnsureCoordinators`] has been made.
    pub fn transaction_coordinator(&self, index: u32) -> Option<Placement> {
        self.topics
            .get(&*TOPIC)
            .filter(|topic| topic.partition_count() >= COORDINATORS)?
            .partition(index)
    }

    /// Chooses a coordinator for a transaction without a transactional id, if possible one on this broker.
    pub fn choose_transaction_coordinator(&self, random: u32) -> u32 {
        let mut all = (0..COORDINATORS).map(|step| (random % COORDINATORS + step) % COORDINATORS);
        let is_here = |index: &u32| {
            self.transaction_coordinator(*index).is_some_and(|one| self.serves(one.shard))
        };
        all.find(is_here).unwrap_or(random % COORDINATORS)
    }

    /// Plans whatever is missing of the topic, its namespace and its tenant.
    pub(super) fn plan_coordinators(&self) -> Result<Writes, Refusal> {
        let (mut next, mut writes, namespace) = (self.clone(), Writes::new(), TOPIC.namespace());
        while next.transaction_coordinator(0).is_none() {
            let change = if next.tenant(namespace.tenant()).is_err() {
                Change::CreateTenant(namespace.tenant().into(), Default::default())
            } else if next.namespace(namespace).is_err() {
                Change::CreateNamespace(namespace.clone(), Default::default())
            } else if next.topic(&TOPIC).is_err() {
                Change::CreateTopic(TOPIC.clone(), Some(COORDINATORS), Default::default())
            } else {
                Change::PartitionTopic(TOPIC.clone(), COORDINATORS, Vec::new())
            };
            let planned = change.plan(&next)?;
            next.apply_plan(&planned, &mut Vec::new());
            writes.extend(planned);
        }
        Ok(writes)
    }
}
