//! Which shards each pool has, and which broker serves each shard. Unlike the rest of a snapshot,
//! the owner table is always current and is not stored in the catalog.

use std::sync::Arc;

use super::Snapshot;
use super::members::{Member, OwnerTable};
use super::pools::Pool;
use super::store::{Writes, put};
use crate::coordinator::GroupId;
use crate::types::NamespaceName;
use crate::types::{ErrorCode, Refusal, ShardId};

impl Snapshot {
    pub fn is_clustered(&self) -> bool {
        self.owner_table.is_some()
    }

    /// Whether the shards are in an object store, and not on this broker's disk.
    pub fn is_stateless(&self) -> bool {
        self.is_clustered() && self.topology.is_none()
    }

    /// The current owner table, or `None` on a single broker.
    pub fn owner_table(&self) -> Option<Arc<OwnerTable>> {
        Some(self.owner_table.as_ref()?.get())
    }

    pub fn edit_owner_table(&self, edit: impl FnOnce(&mut OwnerTable)) {
        if let Some(owners) = &self.owner_table {
            owners.edit(edit);
        }
    }

    #[inline]
    pub fn serves(&self, shard: ShardId) -> bool {
        self.owner_table().is_none_or(|owner_table| owner_table.served.contains(&shard))
    }

    /// See [`OwnerTable::stand_in`].
    pub fn stand_in(&self) -> Option<Arc<Member>> {
        self.owner_table()?.stand_in(fastrand::usize(..)).cloned()
    }

    /// Refuses a Kafka request on a broker that has dropped out of its cluster. Such a broker knows
    /// no leaders, and a client would keep asking it for as long as it answered.
    pub fn check_not_outside(&self) -> Result<(), Refusal> {
        if self.is_outside() {
            let message = "this broker is cut off from its cluster; ask another";
            return Err(Refusal::new(ErrorCode::Unavailable, message));
        }
        Ok(())
    }

    /// Whether this broker belongs to a cluster but is not currently a member.
    pub fn is_outside(&self) -> bool {
        self.owner_table().is_some_and(|owner_table| !owner_table.is_member())
    }

    /// The member that serves the shard, or `None` on a single broker.
    pub fn owner(&self, shard: ShardId) -> Result<Option<Arc<Member>>, Refusal> {
        self.owner_table().map(|owner_table| owner_table.owner(shard).cloned()).transpose()
    }

    fn main_pool(&self) -> Pool {
        Pool { number: 0, shards: self.broker.shards }
    }

    /// Every pool with its name. The main shards come first, and have no name.
    pub fn pools(&self) -> impl Iterator<Item = (Option<&str>, Pool)> {
        let named = self.pools.iter().map(|(name, pool)| (Some(name.as_str()), *pool));
        [(None, self.main_pool())].into_iter().chain(named)
    }

    pub fn pool(&self, name: &str) -> Option<Pool> {
        self.pools.get(name).copied()
    }

    pub fn pool_of(&self, namespace: &NamespaceName) -> Pool {
        let named =
            self.namespaces.get(namespace).and_then(|found| self.pool(found.pool.as_ref()?));
        named.unwrap_or(self.main_pool())
    }

    /// The shard that hosts a Kafka group. It is a main shard whatever the namespace's pool, so
    /// that the group stays in place when the namespace is assigned to another pool.
    pub fn group_shard(&self, group: &GroupId) -> ShardId {
        group.shard(self.broker.shards)
    }

    pub fn has_shard(&self, shard: ShardId) -> bool {
        self.pools().any(|(_, pool)| pool.has(shard))
    }

    /// Every shard, with its pool's name.
    pub fn shards(&self) -> impl Iterator<Item = (Option<&str>, ShardId)> {
        self.pools().flat_map(|(name, pool)| pool.all().map(move |shard| (name, shard)))
    }

    pub(super) fn plan_pool(&self, name: &str, pool: Pool) -> Result<Writes, Refusal> {
        if self.pools().any(|(other, known)| (other == Some(name)) != (known.number == pool.number))
        {
            return Err(Refusal::new(
                ErrorCode::Unavailable,
                "another broker has just made a pool; try again",
            ));
        }
        Ok(vec![put(format!("pools/{name}"), pool)])
    }
}
