//! What the brokers of a replicated cluster tell each other, outside Raft.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::catalog::members::Member;
use crate::catalog::topology::MemberRecord;
use crate::server::replicas::ReplicaStatus;
use crate::types::{ReplicaId, ShardId};

/// What a broker says of itself to one that is looking for its cluster.
#[derive(Clone, Debug, Default)]
pub struct Probe {
    pub directory: String,
    /// Empty until the broker has joined a cluster.
    pub cluster: String,
    pub number: u32,
    /// Whether its directory holds a single broker's data.
    pub has_data: bool,
    /// Whether its directory holds replicas, which shows that there has been a cluster.
    pub has_replicas: bool,
    /// The directories of the brokers in its `--peers`, once all have answered.
    pub peers: BTreeSet<String>,
    /// The settings with which it would found a cluster.
    pub replicas: u32,
    pub cluster_name: String,
}

/// Asks to join the cluster, or for a new replica of the catalog in place of `lost`.
#[derive(Clone)]
pub struct Enrollment {
    pub record: MemberRecord,
    pub cluster_name: String,
    pub replicas: Option<u32>,
    pub lost: Option<ReplicaId>,
    /// Identifies the catalog of which the directory holds an old replica.
    pub catalog_id: Option<u64>,
}

pub struct Enrolled {
    pub cluster: String,
    /// This also gives the broker its number.
    pub catalog_replica: ReplicaId,
    pub addresses: BTreeMap<u32, String>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct BrokerStatus {
    pub member: Arc<Member>,
    pub is_stopping: bool,
    pub replicas: BTreeMap<ShardId, ReplicaStatus>,
    /// The replicas that cannot be opened, or have stopped at damage.
    pub lost: Vec<ReplicaId>,
    /// The brokers that this one hears. Clients may reach one that the receiver cannot.
    pub heard: Vec<Arc<Member>>,
    /// The groups whose replicas have yet to be opened, and so are in neither `replicas` nor `lost`.
    pub opening: Vec<ShardId>,
    /// The brokers that an operator is declaring lost through this one.
    pub declared_lost: BTreeSet<u32>,
}
