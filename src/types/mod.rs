//! Names, ids, policies, units and errors: the types that every other module shares.
//! Nothing here does I/O or reads a clock.

mod checksum;
#[cfg(feature = "server")]
pub mod document;
pub mod error;
#[cfg(feature = "server")]
pub mod histogram;
pub mod identity;
mod ids;
#[cfg(feature = "server")]
pub mod listener;
pub mod name;
pub mod native_url;
mod partitioner;
#[cfg(feature = "server")]
pub mod policy;
pub mod secrets;
mod subscription_type;
mod tag;
mod time;
pub mod transaction;
pub mod units;
#[cfg(feature = "server")]
pub mod wire;

use std::ops::Range;
use std::sync::{Mutex, MutexGuard, PoisonError};

pub use checksum::{
    crc32c, crc32c_append, crc32c_combine, damaged_arrivals, verify_client_checksum,
};
pub use error::{ErrorCode, Refusal};
pub use ids::{
    Offset, PartitionId, Placement, ProducerId, RecordNumber, ReplicaId, ShardId, TrackId,
};
pub use name::{NamespaceName, TopicName};
pub use partitioner::KeyHash;
pub use subscription_type::SubscriptionType;
pub use tag::is_skippable;
pub use time::{Clock, Now};

/// The most producers and consumers that one connection may have, in any protocol.
pub const MAX_HANDLES: usize = 100_000;

/// Locks a mutex and ignores poisoning. No code that can panic halfway runs under our locks, so a
/// poisoned mutex is still sound.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The hash that routes a key to a partition and to a key-shared consumer: 32-bit Murmur3 with
/// seed 0 and the sign bit cleared, as Pulsar's clients compute it.
pub fn key_hash(key: &[u8]) -> u32 {
    mur3::murmurhash3_x86_32(key, 0) & 0x7fff_ffff
}

/// Appends `run` to sorted `runs`, merging it with the last run if they are adjacent.
pub fn extend_runs<T: PartialEq>(runs: &mut Vec<Range<T>>, run: Range<T>) {
    match runs.last_mut() {
        Some(last) if last.end == run.start => last.end = run.end,
        _ => runs.push(run),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn key_hash_is_murmur3_without_the_sign_bit() {
        assert_eq!(super::key_hash(b""), 0);
        assert_eq!(super::key_hash(b"hello"), 0x248b_fa47);
        assert_eq!(super::key_hash(b"test"), 0xba6b_d213 & 0x7fff_ffff);
    }
}
