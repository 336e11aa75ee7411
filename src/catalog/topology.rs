//! The brokers of a replicated cluster, and the replicas that each Raft group should have. The
//! planner in `cluster` writes this record. Raft alone decides which replica leads.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::types::{ErrorCode, Refusal, ReplicaId, ShardId};

pub const TOPOLOGY_KEY: &str = "topology";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum MemberState {
    #[default]
    Active,
    /// Leads nothing, and gives up the replicas that another broker can take.
    Draining,
    /// Like `Draining`, and is forgotten once it holds no replica.
    Leaving,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct MemberRecord {
    /// The random id of the broker's data directory.
    pub directory: String,
    /// `HOST:PORT`, for other brokers.
    pub address: String,
    pub rack: Option<String>,
    pub state: MemberState,
}

/// The planned replicas of one group.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Assignment {
    /// Rises whenever `voters` or `learners` get other members.
    pub version: u64,
    /// The preferred leader comes first.
    pub voters: Vec<ReplicaId>,
    /// Only the catalog has these, so that every broker has a copy.
    pub learners: Vec<ReplicaId>,
    /// No longer planned, but possibly still members. Their brokers keep them until they are not.
    pub leaving: Vec<ReplicaId>,
    /// The replicas that start with an empty shard, and not from a snapshot.
    pub founders: Vec<ReplicaId>,
    /// Present after a recovery. The one founder then starts from its broker's old replica, in this term.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub inherited_term: Option<u64>,
    /// Added to the term to give Kafka's leader epoch, which must not fall when a partition moves
    /// here from a shard with a higher term.
    pub epoch_offset: u64,
}

impl Assignment {
    pub fn planned(&self) -> impl Iterator<Item = ReplicaId> {
        self.voters.iter().chain(&self.learners).copied()
    }

    pub fn all(&self) -> impl Iterator<Item = ReplicaId> {
        self.planned().chain(self.leaving.iter().copied())
    }

    pub fn planned_on(&self, broker: u32) -> Option<ReplicaId> {
        self.planned().find(|id| id.broker() == broker)
    }

    /// Takes a replica out of the plan. Its successor, if any, takes its place.
    pub fn replace(&mut self, old: ReplicaId, successor: Option<ReplicaId>) {
        for list in [&mut self.voters, &mut self.learners] {
            *list = list
                .iter()
                .filter_map(|id| if *id == old { successor } else { Some(*id) })
                .collect();
        }
        self.leaving.push(old);
        self.version += 1;
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Topology {
    /// How many replicas each shard should have.
    pub replicas: u32,
    /// No shard is made until this many brokers have joined. It is zero from then on.
    pub founders: u32,
    /// Neither a broker's number nor a replica's serial number is ever given out again.
    pub last_member: u32,
    pub last_replica: u32,
    pub members: BTreeMap<u32, MemberRecord>,
    /// By shard, and the catalog's under [`ShardId::CATALOG`].
    pub groups: BTreeMap<ShardId, Assignment>,
}

impl Topology {
    pub fn new_replica(&mut self, broker: u32) -> ReplicaId {
        self.last_replica += 1;
        ReplicaId::new(self.last_replica, broker)
    }

    pub fn catalog(&mut self) -> &mut Assignment {
        self.groups.entry(ShardId::CATALOG).or_default()
    }

    pub fn shards(&self) -> impl Iterator<Item = (ShardId, &Assignment)> {
        self.groups.range(..ShardId::CATALOG).map(|(shard, one)| (*shard, one))
    }

    pub fn has_removed(&self, broker: u32) -> bool {
        (1..=self.last_member).contains(&broker) && !self.members.contains_key(&broker)
    }

    pub fn number_of(&self, directory: &str) -> Option<u32> {
        self.members.iter().find(|(_, one)| one.directory == directory).map(|(number, _)| *number)
    }

    /// Adds a broker, or updates its record, and plans a new replica of the catalog in place of
    /// `lost`. A new directory at the address of a member takes over from that member.
    pub fn enroll(&mut self, record: &MemberRecord, lost: Option<ReplicaId>) {
        let number = self.number_of(&record.directory).unwrap_or_else(|| {
            let replaced = self.members.values_mut().filter(|old| old.address == record.address);
            replaced.for_each(|old| old.state = MemberState::Leaving);
            self.last_member += 1;
            let id = self.new_replica(self.last_member);
            self.catalog().learners.push(id);
            self.catalog().version += 1;
            self.last_member
        });
        let known = self.members.entry(number).or_default();
        *known = MemberRecord { state: known.state, ..record.clone() };
        if let Some(lost) = lost.filter(|id| self.catalog().planned_on(number) == Some(*id)) {
            let successor = self.new_replica(number);
            self.catalog().replace(lost, Some(successor));
        }
    }

    pub fn set_state(&mut self, broker: u32, state: MemberState) -> Result<(), Refusal> {
        let others = self.members.iter().filter(|(number, _)| **number != broker);
        let active = others.filter(|(_, one)| one.state == MemberState::Active).count() as u32;
        let needed = self.replicas;
        let member = self.members.get_mut(&broker).ok_or_else(|| no_such_broker(broker))?;
        let problem = match state {
            _ if member.state == state => return Ok(()),
            _ if member.state == MemberState::Leaving => {
                format!("broker {broker} is being removed")
            }
            MemberState::Leaving if active < needed => format!(
                "each shard has {needed} replicas, and only {active} other brokers can hold them; add a broker first"
            ),
            MemberState::Draining if active == 0 => {
                format!(
                    "no other broker can take over from broker {broker}; add one, or cancel a drain"
                )
            }
            _ => {
                member.state = state;
                return Ok(());
            }
        };
        Err(Refusal::new(ErrorCode::InUse, problem))
    }
}

pub fn no_such_broker(broker: u32) -> Refusal {
    Refusal::not_found(format!(
        "there is no broker {broker}; `geminga cluster status` shows their numbers"
    ))
}
