//! What the cores are started with, and the one place where a core's memory is divided.

use std::path::PathBuf;
use std::time::Duration;

use crate::broker::BrokerOptions;
use crate::log::LogOptions;
use crate::model::units::MIB;
use crate::runtime::Io;

/// How long a file is mostly dead before what is left of it is copied.
const SETTLE_MS: u64 = 5000;

#[derive(Clone, Debug)]
pub struct Config {
    pub data_dir: PathBuf,
    pub cluster_name: String,
    pub io: Io,
    pub max_message_bytes: usize,
    pub max_connections: usize,
    pub segment_bytes: u64,
    /// How long a partition with a retention of zero keeps what its subscriptions have passed.
    pub retention_grace: Duration,
    pub cores: Vec<CoreConfig>,
}

impl Config {
    pub fn memory_bytes(&self) -> u64 {
        self.cores
            .iter()
            .map(|core| core.memory_bytes as u64)
            .sum::<u64>()
            .next_multiple_of(1 << 10)
    }

    /// The most that one entry is decompressed to.
    pub fn max_converted_bytes(&self) -> usize {
        (4 * self.max_message_bytes).max(16 * MIB)
    }

    /// For each of the `shards` that the core runs.
    pub fn broker_options(&self, index: usize, shards: usize) -> BrokerOptions {
        let core = &self.cores[index];
        BrokerOptions {
            core: index,
            cache_bytes: core.cache_bytes / shards,
            send_bytes: core.send_bytes() / shards,
            // A handle takes 2 to 4 KiB. The least lets a producer and a consumer use the largest topic.
            max_handles: (core.memory_bytes / shards / 4096).max(20_000),
            max_message_bytes: self.max_message_bytes,
            max_converted_bytes: self.max_converted_bytes(),
            compaction_bytes: core.compaction_bytes() / shards,
            grace_ms: self.retention_grace.as_millis() as u64,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CoreConfig {
    pub cpu: usize,
    /// This core's part of the broker's budget.
    pub memory_bytes: usize,
    pub cache_bytes: usize,
    pub commit_bytes: usize,
    pub commit_depth: usize,
    /// What a shard's log may have uncommitted while tenants compete for the core.
    pub fair_commit_bytes: usize,
    pub spin: Duration,
}

impl CoreConfig {
    pub const MIN_MEMORY_BYTES: usize = 16 * MIB;

    pub fn default_cache_bytes(memory_bytes: usize) -> usize {
        memory_bytes / 4
    }

    /// Larger writes share a sync among more bytes. Past 4 MiB that gains nothing.
    pub fn default_commit_bytes(memory_bytes: usize) -> usize {
        (memory_bytes / 64 / MIB).clamp(1, 4) * MIB
    }

    /// What is left for the cache and the write buffers, after the shares below.
    pub fn flexible_bytes(&self) -> usize {
        self.memory_bytes
            - self.receive_bytes()
            - self.send_bytes()
            - self.index_bytes()
            - self.compaction_bytes()
    }

    /// For frames from when they are read until they are committed. More than the disk takes in a
    /// fraction of a second would only add to latency.
    pub fn receive_bytes(&self) -> usize {
        (self.memory_bytes / 4).min(64 * MIB)
    }

    fn send_bytes(&self) -> usize {
        self.memory_bytes / 8
    }

    fn compaction_bytes(&self) -> usize {
        self.memory_bytes / 16
    }

    fn index_bytes(&self) -> usize {
        self.memory_bytes / 16
    }

    /// For each of the `shards` that the core runs.
    pub fn log_options(&self, shards: usize, segment_bytes: u64) -> LogOptions {
        LogOptions {
            segment_bytes,
            commit_bytes: self.commit_bytes,
            commit_depth: self.commit_depth,
            index_cache_bytes: self.index_bytes() / shards,
            settle_ms: SETTLE_MS,
        }
    }
}
