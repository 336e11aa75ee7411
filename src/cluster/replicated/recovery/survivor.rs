//! Makes a new cluster of one stopped broker, after a majority has been lost for good.
//!
//! The directory is given a single broker's catalog, and is marked as a founder. At its next start it
//! is seeded like any single broker's directory. Every entry of its logs then counts as committed.

use std::path::{Path, PathBuf};

use futures_lite::future::block_on;

use super::{TERM_MARGIN, skip_lost_ids, without_cluster_keys};
use crate::catalog::{FileStore, Items, Snapshot};
use crate::cluster::replicated::member_file::{Founding, MemberFile, random_id};
use crate::cluster::replicated::{DEFAULT_REPLICAS, files};
use crate::engine::{BrokerOptions, Restore};
use crate::log::Peek;
use crate::raft;
use crate::runtime::replace_file;
use crate::server::data_dir;
use crate::types::ShardId;

pub enum ShardState {
    /// The broker has a replica, which reaches this time in Unix milliseconds. Zero means no record.
    Held(u64),
    /// The broker has no replica, so the shard starts empty.
    Missing,
    Damaged(String),
}

pub struct ShardFinding {
    pub id: ShardId,
    pub state: ShardState,
    directory: PathBuf,
}

/// What a survivor holds.
pub struct Survivor {
    data_dir: PathBuf,
    items: Items,
    pub catalog: Snapshot,
    pub shards: Vec<ShardFinding>,
    term: u64,
}

impl Survivor {
    /// Changes nothing. The caller must hold the directory's lock.
    pub fn inspect(data_dir: &Path) -> Result<Self, String> {
        if !files::catalog_directory(data_dir).exists() {
            return Err(format!("{} does not belong to a replicated cluster", data_dir.display()));
        }
        let items = files::read_catalog(data_dir)
            .map_err(|problem| format!("{problem}; recover another broker, or restore a backup"))?;
        let catalog = Snapshot::of(items.clone()).map_err(|error| error.to_string())?;
        let (topology, mut shards, mut term) =
            (catalog.topology.clone().unwrap_or_default(), Vec::new(), 0);
        for (pool, id) in catalog.shards() {
            let (directory, mut state) =
                (data_dir::shard_directory(data_dir, pool, id), ShardState::Missing);
            if files::has_log(&directory) {
                let (disk, mut replay) = (
                    files::open(&directory, None)?,
                    Restore::new(BrokerOptions::FOR_INSPECTION, |_| true),
                );
                let epoch_offset = topology.groups.get(&id).map_or(0, |group| group.epoch_offset);
                term = term.max(block_on(raft::last_term(disk.clone())) + epoch_offset);
                state = match block_on(Peek::open(disk, &mut replay)).map(|_| replay.finish(0)) {
                    Ok(broker) if broker.stamp().is_none() => ShardState::Missing,
                    Ok(broker) => ShardState::Held(broker.last_ran_ms()),
                    Err(error) => ShardState::Damaged(error.to_string()),
                };
            }
            shards.push(ShardFinding { id, state, directory });
        }
        Ok(Self { data_dir: data_dir.into(), items, catalog, shards, term })
    }

    pub fn recover(self) -> Result<(), String> {
        let Self { data_dir, items, catalog, shards, term } = self;
        for ShardFinding { directory, .. } in &shards {
            files::ensure_log(directory, None)?;
        }
        let mut items = without_cluster_keys(items);
        skip_lost_ids(&mut items, &catalog);
        replace_file(&data_dir, FileStore::NAME, &FileStore::encode(items)).map_err(|error| {
            format!("cannot write the catalog in {}: {error}", data_dir.display())
        })?;
        let replicas =
            catalog.topology.as_ref().map_or(DEFAULT_REPLICAS, |topology| topology.replicas);
        MemberFile::of_founder(
            random_id(),
            Founding { founders: 1, replicas, term: term + TERM_MARGIN, is_recovery: true },
        )
        .write(&data_dir)
    }
}
