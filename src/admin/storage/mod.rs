//! The admin calls that act on what is stored: backups, disk usage, pools and rebalancing.

pub mod backups;
pub mod disk;
pub mod moves;
pub mod pools;
pub mod rebalance;
pub mod shard_backups;
