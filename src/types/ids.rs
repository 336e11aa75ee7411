//! The numbers that identify messages, records, partitions, tracks, shards and producers.

use std::fmt;

use serde::{Deserialize, Serialize};

/// A message's place in its partition. Given at append and never reused.
pub type Offset = u64;

/// A record's place in a shard's log, counted from zero over the shard's whole life.
pub type RecordNumber = u64;

/// Identifies a partition permanently. A topic that is deleted and recreated gets new ids.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Default, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct PartitionId(pub u64);

/// Identifies a track: a sequence of entries in a shard's log, in offset order. A partition starts
/// on a track with the partition's own id. Each move and each compaction writes a new track.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct TrackId(pub u64);

impl TrackId {
    /// No partition's id has these bits.
    const MOVED: u64 = 1 << 63;
    const COMPACTED: u64 = 1 << 62;

    /// The track for a moved partition. The shard must not have used `number` for anything else.
    pub fn moved(number: u64) -> Self {
        Self(Self::MOVED | number)
    }

    pub fn compacted(number: u64) -> Self {
        Self(Self::COMPACTED | number)
    }

    pub fn is_compacted(self) -> bool {
        self.0 & Self::COMPACTED != 0
    }

    /// The number passed to `moved` or `compacted`, or `None` for a partition's first track.
    pub fn number(self) -> Option<u64> {
        Some(self.0 & !(Self::MOVED | Self::COMPACTED)).filter(|number| *number != self.0)
    }
}

impl From<PartitionId> for TrackId {
    fn from(partition: PartitionId) -> Self {
        Self(partition.0)
    }
}

/// Identifies a shard. Nothing on disk ties it to a CPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ShardId(pub u32);

impl ShardId {
    /// Larger than any broker's core count, so that an id in decimal reads as the pool's number
    /// followed by the shard's index in the pool.
    const POOL_STRIDE: u32 = 10_000;
    pub const MAX_PER_POOL: u32 = 1024;

    /// Stands for the catalog among the Raft groups of a replicated cluster.
    pub const CATALOG: Self = Self(u32::MAX);

    pub fn new(pool: u32, place: u32) -> Self {
        Self(pool * Self::POOL_STRIDE + place)
    }

    pub fn pool(self) -> u32 {
        self.0 / Self::POOL_STRIDE
    }

    pub fn place(self) -> u32 {
        self.0 % Self::POOL_STRIDE
    }
}

impl fmt::Display for PartitionId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl fmt::Display for ShardId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// Identifies one copy of a shard or of the catalog, in a replicated cluster. A copy that has been
/// lost never gets its id back, since it could then vote without remembering what it had promised.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct ReplicaId(pub u64);

impl ReplicaId {
    /// `serial` counts the replicas that the cluster has planned.
    pub fn new(serial: u32, broker: u32) -> Self {
        Self(u64::from(serial) << 32 | u64::from(broker))
    }

    pub fn serial(self) -> u32 {
        (self.0 >> 32) as u32
    }

    /// The number of the broker that holds the replica.
    pub fn broker(self) -> u32 {
        self.0 as u32
    }
}

impl From<u64> for ReplicaId {
    fn from(number: u64) -> Self {
        Self(number)
    }
}

impl fmt::Display for ReplicaId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.broker(), self.serial())
    }
}

/// Names a producer for deduplication. The client picks it at random and keeps it across
/// reconnects.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ProducerId(pub u128);

impl ProducerId {
    /// The top bits of producer ids whose deduplication state never expires with age.
    const LASTING: u128 = 0x4445_4144 << 96;
    const REPLICA: u128 = 0x5245_504c << 96;
    const GAP_FREE: u128 = 0x4b41_464b << 96;

    /// The id of a dead-letter producer. It never expires, because dead letters may be resent after
    /// an outage of any length.
    pub fn lasting(name: &str) -> Self {
        Self(Self::LASTING | Self::of_name(name).0 >> 32)
    }

    pub fn is_lasting(self) -> bool {
        self.0 >> 96 << 96 == Self::LASTING || self.is_replica()
    }

    /// Whether [`ProducerId::lasting`] made this id.
    pub fn is_of_dead_letters(self) -> bool {
        self.0 >> 96 << 96 == Self::LASTING
    }

    /// The id for messages geo-replicated from a partition of another cluster. Such messages are
    /// never replicated further.
    pub fn replica(cluster: &str, source: PartitionId) -> Self {
        Self(Self::REPLICA | Self::of_name(&format!("{cluster} {source}")).0 >> 32)
    }

    pub fn is_replica(self) -> bool {
        self.0 >> 96 << 96 == Self::REPLICA
    }

    /// The id of a producer that numbers its batches without gaps, as an idempotent Kafka producer
    /// does.
    pub fn gap_free(number: u64) -> Self {
        Self(Self::GAP_FREE | u128::from(number))
    }

    pub fn is_gap_free(self) -> bool {
        self.0 >> 64 << 64 == Self::GAP_FREE
    }

    /// The number that was passed to [`ProducerId::gap_free`].
    pub fn gap_free_number(self) -> Option<u64> {
        self.is_gap_free().then_some(self.0 as u64)
    }

    /// The id of a producer that is identified by its name.
    pub fn of_name(name: &str) -> Self {
        let (high, low) = mur3::murmurhash3_x64_128(name.as_bytes(), 0);
        Self(u128::from(high) << 64 | u128::from(low))
    }
}

/// A partition, the shard that holds it, and its index in its topic.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Placement {
    pub id: PartitionId,
    pub shard: ShardId,
    pub index: u32,
}
