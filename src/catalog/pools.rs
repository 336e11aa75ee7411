//! Pools: sets of shards with a directory of their own. A namespace that names none is on the main shards.

use serde::{Deserialize, Serialize};

use super::snapshot::Snapshot;
use super::store::{Writes, put};
use crate::model::error::quoted;
use crate::model::{ErrorCode, NamespaceName, Refusal, ShardId};

/// Each takes files and memory on every core.
pub const MAX_POOLS: u32 = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pool {
    /// Zero for the main shards.
    pub number: u32,
    pub shards: u32,
}

impl Pool {
    pub fn shard(self, place: u32) -> ShardId {
        ShardId::new(self.number, place)
    }

    pub fn all(self) -> impl Iterator<Item = ShardId> {
        (0..self.shards).map(move |place| self.shard(place))
    }

    pub fn has(self, shard: ShardId) -> bool {
        shard.pool() == self.number && shard.place() < self.shards
    }
}

/// A pool's name is also its directory's.
pub fn check_pool_name(name: &str) -> Result<(), Refusal> {
    let is_plain =
        name.bytes().all(|b| b.is_ascii_lowercase() || b.is_ascii_digit() || b"-_".contains(&b));
    if is_plain && (1..=64).contains(&name.len()) {
        return Ok(());
    }
    let message =
        format!("pool name {} must be 1 to 64 lower-case letters, digits, - and _", quoted(name));
    Err(Refusal::new(ErrorCode::InvalidName, message))
}

impl Snapshot {
    fn main_pool(&self) -> Pool {
        Pool { number: 0, shards: self.broker.shards }
    }

    /// The main shards come first, and have no name.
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
