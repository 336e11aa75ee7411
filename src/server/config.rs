//! What the cores are started with, and the one place where a core's memory is divided.

use std::path::PathBuf;
use std::time::Duration;

use super::Descriptors;
use crate::engine::BrokerOptions;
use crate::log::LogOptions;
use crate::runtime::Io;
use crate::types::listener::NamedListener;
use crate::types::units::MIB;

/// How long a file must be mostly deleted before its remaining entries are copied to a pack.
const SETTLE_MS: u64 = 5000;

#[derive(Clone, Debug)]
pub struct Config {
    pub data_dir: PathBuf,
    pub cluster_name: String,
    pub listeners: Vec<NamedListener>,
    pub io: Io,
    pub max_message_bytes: usize,
    pub descriptors: Descriptors,
    pub segment_bytes: u64,
    /// How long a partition with zero retention keeps messages that all its subscriptions have
    /// passed.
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

    /// The memory limit that applies separately to each of: large HTTP bodies and responses, a
    /// role's large Kafka admin calls, a tenant's group members, topic watchers, and fetch sessions.
    pub fn control_bytes(&self) -> usize {
        self.memory_bytes() as usize / 8
    }

    /// The maximum decompressed size of one entry.
    pub fn max_converted_bytes(&self) -> usize {
        (4 * self.max_message_bytes).max(16 * MIB)
    }

    /// The broker options for each shard of core `index`, when that core runs `shards` shards.
    pub fn broker_options(&self, index: usize, shards: usize) -> BrokerOptions {
        let core = &self.cores[index];
        BrokerOptions {
            core: index,
            cache_bytes: core.cache_bytes / shards,
            send_bytes: core.send_bytes() / shards,
            // A handle takes 2 to 4 KiB. The minimum lets a producer and a consumer use the largest
            // topic.
            max_handles: (core.memory_bytes / shards / 4096).max(20_000),
            // A delayed message takes 17 bytes, and up to twice that while others fall due or a
            // checkpoint is made.
            max_delayed: (core.memory_bytes / shards / 48).min(10_000_000),
            // An ack hole takes about 40 bytes in its cursor, and as many in the consumer that
            // holds the message.
            max_holes: core.memory_bytes / shards / 512,
            max_message_bytes: self.max_message_bytes,
            max_converted_bytes: self.max_converted_bytes(),
            compaction_bytes: core.compaction_bytes() / shards,
            checkpoint_step_bytes: 64 << 10,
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
    /// The limit on a shard's uncommitted bytes while tenants compete for the core.
    pub fair_commit_bytes: usize,
    pub spin: Duration,
}

impl CoreConfig {
    pub const MIN_MEMORY_BYTES: usize = 16 * MIB;

    pub fn default_cache_bytes(memory_bytes: usize) -> usize {
        memory_bytes / 4
    }

    /// Larger writes spread one fsync over more bytes. There is no gain beyond 4 MiB.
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

    /// Memory for frames from when they are read until they are committed. Buffering more than the
    /// disk writes in a fraction of a second would only add latency.
    pub fn receive_bytes(&self) -> usize {
        (self.memory_bytes / 4).min(64 * MIB)
    }

    /// Memory for partly received frames. This and `request_bytes` are in addition to the shares
    /// above, since only slow clients use much of either.
    pub fn arriving_bytes(&self) -> usize {
        self.memory_bytes / 4
    }

    /// Memory for unanswered requests, and for responses that clients have not read.
    pub fn request_bytes(&self) -> usize {
        self.memory_bytes / 8
    }

    fn send_bytes(&self) -> usize {
        self.memory_bytes / 8
    }

    fn compaction_bytes(&self) -> usize {
        // Beyond this size, spilling to disk costs less than the pauses of a growing table.
        (self.memory_bytes / 16).min(64 * MIB)
    }

    fn index_bytes(&self) -> usize {
        self.memory_bytes / 16
    }

    /// The log options for each shard, when the core runs `shards` shards.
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
