//! The partitions that a cluster is moving between shards.
//!
//! On a single broker, a crash ends a move and both its shards together. In a cluster, one shard can
//! fail over alone, and its new owner would neither keep a frozen partition frozen nor keep an
//! adopted copy. So a move is recorded here first, a shard aborts its moves before it is served
//! again, and only a move that has not been aborted can be committed.

use serde::{Deserialize, Serialize};

use super::store::{Writes, put};
use super::topology::TOPOLOGY_KEY;
use super::{Snapshot, topics};
use crate::engine::unknown_partition;
use crate::types::{ErrorCode, PartitionId, Refusal, ShardId};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MoveRecord {
    pub from: ShardId,
    pub to: ShardId,
    /// The number of the broker that runs the move.
    pub mover: u32,
    /// Random, so that a late step of an earlier move is not taken for one of this move.
    pub token: u64,
    /// The move has been committed or aborted, and its shards have yet to tidy up.
    pub is_over: bool,
}

#[derive(Clone, Copy, Debug)]
pub enum MoveChange {
    Begin(PartitionId, MoveRecord),
    /// Points the partition at its target. The numbers are the move's token, and the least epoch
    /// offset that the target must have.
    Commit(PartitionId, u64, u64),
    Abort(PartitionId, u64),
    /// Aborts every move from or to the shard.
    AbortAll(ShardId),
    Forget(PartitionId, u64),
}

fn key(partition: PartitionId) -> String {
    format!("moves/{partition}")
}

impl Snapshot {
    pub fn moves(&self) -> impl Iterator<Item = (PartitionId, MoveRecord)> {
        self.moves.iter().map(|(partition, record)| (*partition, *record))
    }

    pub fn move_of(&self, partition: PartitionId, token: u64) -> Option<MoveRecord> {
        self.moves.get(&partition).filter(|record| record.token == token).copied()
    }

    fn open_moves(&self, shard: ShardId) -> impl Iterator<Item = (PartitionId, MoveRecord)> {
        self.moves().filter(move |(_, one)| !one.is_over && [one.from, one.to].contains(&shard))
    }

    /// Whether the shard must not be opened before [`MoveChange::AbortAll`].
    pub fn has_open_move(&self, shard: ShardId) -> bool {
        self.open_moves(shard).next().is_some()
    }

    pub(super) fn plan_move_change(&self, change: MoveChange) -> Result<Writes, Refusal> {
        let end = |(partition, record)| put(key(partition), MoveRecord { is_over: true, ..record });
        let again = |why: &str| Refusal::new(ErrorCode::Unavailable, format!("{why}; try again"));
        Ok(match change {
            MoveChange::Begin(partition, record) => {
                let found =
                    self.partition(partition).ok_or_else(|| unknown_partition(partition))?;
                if self.moves.contains_key(&partition) || found.shard != record.from {
                    return Err(again("another rebalance is moving the partition"));
                }
                vec![put(key(partition), record)]
            }
            MoveChange::Commit(partition, token, epoch_offset) => {
                let record = self.move_of(partition, token).filter(|record| !record.is_over);
                let record =
                    record.ok_or_else(|| again("one of its shards has changed brokers"))?;
                let mut writes = topics::plan_move(self, partition, record.to)?;
                writes.push(end((partition, record)));
                if let Some(mut topology) = self.topology.as_deref().cloned()
                    && let Some(target) = topology.groups.get_mut(&record.to)
                    && target.epoch_offset < epoch_offset
                {
                    target.epoch_offset = epoch_offset;
                    writes.push(put(TOPOLOGY_KEY.into(), topology));
                }
                writes
            }
            MoveChange::Abort(partition, token) => {
                let open = self.move_of(partition, token).filter(|record| !record.is_over);
                Vec::from_iter(open.map(|record| end((partition, record))))
            }
            MoveChange::AbortAll(shard) => self.open_moves(shard).map(end).collect(),
            MoveChange::Forget(partition, token) => {
                Vec::from_iter(self.move_of(partition, token).map(|_| (key(partition), None)))
            }
        })
    }
}
