//! How a shard's state is written to its log and its checkpoints, and rebuilt from them.

pub mod checkpoint;
pub mod checkpoint_writer;
pub mod encoding;
pub mod journal;
pub mod restore;
pub mod salvage;
pub mod sections;
pub mod standby;
