//! The brokers of a cluster, the shards that each broker owns, and the shards that it should own.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::types::listener::address_key;
use crate::types::{ErrorCode, Refusal, ShardId};

/// Bounds member numbers, so that a member number and a core number fit in one Kafka broker id.
pub const MAX_MEMBER_NUMBER: u32 = 1 << 20;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Member {
    /// Unique among the current members. A broker that rejoins gets a new number.
    pub number: u32,
    pub version: String,
    /// The storage format that the broker writes. A broker of format 1 does not report it.
    pub format: u16,
    pub cores: u32,
    /// Whether the broker accepts shards: it is not stopping, and it can reach the object store or
    /// has caught up with its replicas' leaders.
    pub is_ready: bool,
    /// `HOST:PORT`, by the scheme of the listener's URLs.
    pub addresses: BTreeMap<String, String>,
}

impl Member {
    /// The address of one of the member's listeners. `schemes` holds the plaintext scheme and then
    /// the TLS scheme.
    pub fn address(&self, schemes: [&str; 2], is_secure: bool) -> Result<&str, Refusal> {
        let scheme = schemes[usize::from(is_secure)];
        let missing = || {
            Refusal::not_allowed(format!(
                "the broker that has the topic does not listen for {scheme}; give every broker the same listeners"
            ))
        };
        self.addresses.get(scheme).map(String::as_str).ok_or_else(missing)
    }

    /// The address of a named listener, or with `None` of the listener without a name.
    pub fn listener(&self, scheme: &str, name: Option<&str>) -> Option<&str> {
        self.addresses.get(&address_key(scheme, name)).map(String::as_str)
    }
}

pub const NATIVE: [&str; 2] = ["geminga", "geminga+tls"];
pub const PULSAR: [&str; 2] = ["pulsar", "pulsar+ssl"];
pub const KAFKA: [&str; 2] = ["kafka", "kafka+ssl"];
pub const HTTP: [&str; 2] = ["http", "https"];
pub const PEER: &str = "peer";

/// The cluster's members and the owner of each shard, as this broker last saw them. While this
/// broker is not a member, the table has only the other brokers.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct OwnerTable {
    /// This broker's member number, or zero while it is not a member.
    pub me: u32,
    pub members: BTreeMap<u32, Arc<Member>>,
    pub owners: BTreeMap<ShardId, u32>,
    /// The shards whose owners have not yet declared them open.
    pub opening: BTreeSet<ShardId>,
    /// This broker's open shards.
    pub served: BTreeSet<ShardId>,
    /// The name of an alarm under which etcd refuses writes, such as NOSPACE.
    pub etcd_alarm: Option<String>,
    /// This broker, while it is cut off from a replicated cluster.
    pub outside: Option<Arc<Member>>,
    /// In a replicated cluster, the state of each Raft group.
    pub groups: Arc<BTreeMap<ShardId, GroupState>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum ReplicaState {
    InSync,
    Lagging,
    Rebuilding,
    Down,
    Damaged,
    Full,
    Leaving,
}

impl ReplicaState {
    pub const ALL: [Self; 7] = [
        Self::InSync,
        Self::Lagging,
        Self::Rebuilding,
        Self::Down,
        Self::Damaged,
        Self::Full,
        Self::Leaving,
    ];

    pub fn name(self) -> String {
        serde_json::json!(self).as_str().unwrap_or_default().into()
    }
}

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ReplicaView {
    pub broker: u32,
    pub state: ReplicaState,
    /// Whether it votes and keeps up, as a replica that is leaving may.
    #[serde(skip)]
    pub is_in_sync: bool,
    pub lag_entries: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct GroupState {
    pub leader: Option<u32>,
    pub term: u64,
    /// The leader epoch that Kafka's clients see.
    #[serde(skip)]
    pub epoch: u64,
    /// The preferred leader comes first.
    pub replicas: Vec<ReplicaView>,
    /// Whether fewer replicas are in sync than the group should have.
    #[serde(skip)]
    pub is_under_replicated: bool,
    /// Whether the group has just its planned replicas, all in sync, and its preferred leader.
    #[serde(skip)]
    pub is_settled: bool,
}

pub fn between_brokers(shard: ShardId) -> Refusal {
    Refusal::new(
        ErrorCode::Unavailable,
        format!(
            "shard {shard} is between brokers, or what it needs to commit is out of reach; try again"
        ),
    )
}

impl OwnerTable {
    pub fn owner(&self, shard: ShardId) -> Result<&Arc<Member>, Refusal> {
        let number = self.owners.get(&shard).filter(|number| {
            if **number == self.me {
                self.served.contains(&shard)
            } else {
                !self.opening.contains(&shard)
            }
        });
        number.and_then(|number| self.members.get(number)).ok_or_else(|| between_brokers(shard))
    }

    pub fn is_member(&self) -> bool {
        self.me != 0
    }

    pub fn others(&self) -> impl Iterator<Item = &Arc<Member>> {
        self.members.values().filter(|one| self.is_member() && one.number != self.me)
    }

    /// While this broker is not a member, picks a member to send its clients to, since they may
    /// know no other broker. `turn` selects the member.
    pub fn stand_in(&self, turn: usize) -> Option<&Arc<Member>> {
        self.members
            .values()
            .nth(turn.checked_rem(self.members.len())?)
            .filter(|_| !self.is_member())
    }

    pub fn leave(&mut self) {
        self.members.remove(&self.me);
        let Self { members, etcd_alarm, .. } = std::mem::take(self);
        *self = Self { members, etcd_alarm, ..Self::default() };
    }

    /// Assigns each shard to a member, moving as few shards as possible. Every member computes the
    /// same plan.
    pub fn plan(&self, shards: &[ShardId]) -> BTreeMap<ShardId, u32> {
        let mut plan = BTreeMap::new();
        for pool in shards.chunk_by(|a, b| a.pool() == b.pool()) {
            let own = |number| {
                pool.iter().copied().filter(move |shard| self.owners.get(shard) == Some(&number))
            };
            let mut ready: Vec<_> =
                self.members.values().filter(|one| one.is_ready).map(|one| one.number).collect();
            ready.sort_by_key(|number| std::cmp::Reverse(own(*number).count()));
            let mut vacancies = Vec::new();
            for (place, number) in ready.iter().enumerate() {
                let share =
                    pool.len() / ready.len() + usize::from(place < pool.len() % ready.len());
                plan.extend(own(*number).take(share).map(|shard| (shard, *number)));
                vacancies.extend(std::iter::repeat_n(
                    *number,
                    share.saturating_sub(own(*number).count()),
                ));
            }
            vacancies.sort_unstable();
            let left: Vec<_> =
                pool.iter().copied().filter(|shard| !plan.contains_key(shard)).collect();
            plan.extend(left.into_iter().zip(vacancies));
        }
        plan
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn following_the_plan_in_any_order_ends_even_and_moves_no_shard_twice(
            ready in prop::collection::vec(any::<bool>(), 1..6),
            owners in prop::collection::vec(prop::option::of(0u32..6), 1..20),
            seed: u64,
        ) {
            let members = ready.iter().zip(0..).map(|(is_ready, number)| (number, Arc::new(Member { number, is_ready: *is_ready || number == 0, ..Member::default() })));
            let shards: Vec<_> = (0..owners.len() as u32).map(ShardId).collect();
            let owners = shards.iter().zip(owners).filter_map(|(shard, owner)| Some((*shard, owner? % ready.len() as u32))).collect();
            let (mut owner_table, mut random, mut moves) = (OwnerTable { members: members.collect(), owners, ..OwnerTable::default() }, fastrand::Rng::with_seed(seed), 0);
            while let Some((shard, to)) = random.choice(Vec::from_iter(owner_table.plan(&shards).into_iter().filter(|(shard, to)| owner_table.owners.get(shard) != Some(to)))) {
                owner_table.owners.insert(shard, to);
                moves += 1;
                prop_assert!(moves <= shards.len());
            }
            let counts = Vec::from_iter(owner_table.members.values().filter(|one| one.is_ready).map(|one| owner_table.owners.values().filter(|owner| **owner == one.number).count()));
            prop_assert_eq!(counts.iter().sum::<usize>(), shards.len());
            prop_assert!(counts.iter().max().unwrap() - counts.iter().min().unwrap() <= 1);
        }
    }
}
