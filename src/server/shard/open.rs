//! Opens a shard's files for the core that runs it, and checks them against the catalog.

use std::path::{Path, PathBuf};
use std::rc::Rc;

use super::LocalShard;
use crate::engine::{Restore, Stamp};
use crate::log::{Log, LogError};
use crate::remote::{ShardStore, TieredDisk};
use crate::runtime::{Disk, LocalDisk};
use crate::server::{Shared, data_dir};
use crate::types::ShardId;

/// Where a shard's files are.
pub enum Source {
    Directory(PathBuf),
    Objects(ShardStore),
}

async fn disk_of(source: &Source, shared: &Shared) -> Result<Rc<dyn Disk>, String> {
    match source {
        Source::Objects(store) => {
            Ok(Rc::new(store.open().await.map_err(|error| error.to_string())?))
        }
        Source::Directory(directory) => {
            local_disk(directory, shared).map_err(|error| error.to_string())
        }
    }
}

pub fn local_disk(directory: &Path, shared: &Shared) -> Result<Rc<dyn Disk>, LogError> {
    let disk = LocalDisk::on_core(directory.into())
        .and_then(|local| TieredDisk::new(local, shared.tier.clone()));
    match disk.and_then(|disk| disk.tidy().map(|()| disk)) {
        Ok(disk) => Ok(Rc::new(disk)),
        Err(source) => Err(LogError::Io { action: "open", path: directory.into(), source }),
    }
}

/// Why a shard cannot be opened, with the way out.
pub fn explain(error: &LogError, is_clustered: bool) -> String {
    match error {
        _ if is_clustered => error.to_string(),
        _ if error.is_out_of_descriptors() => format!("{error}; raise `ulimit -n`"),
        _ if error.is_shortage() => format!("{error}; free some space, or lower segment_size"),
        _ if error.is_damage() => format!(
            "{error}; no data was deleted, so restore a backup, or see what `geminga repair` would give up"
        ),
        _ => error.to_string(),
    }
}

/// `neighbours` is how many shards share the core, this one included.
pub async fn open(
    shared: &Shared,
    id: ShardId,
    source: Source,
    neighbours: usize,
) -> Result<LocalShard, String> {
    let (config, catalog, core) = (&shared.config, shared.catalog.snapshot(), shared.core_of(id));
    let options = config.cores[core].log_options(neighbours, config.segment_bytes);
    let disk = disk_of(&source, shared).await?;
    let directory = disk.path("");
    let store = if let Source::Objects(store) = source { Some(store) } else { None };
    let failed = |error: LogError| explain(&error, store.is_some());
    // A cluster's catalog lists a shard before anybody has made it.
    if store.is_some() || !catalog.has_shard(id) {
        Log::create(&*disk, options).await.map_err(failed)?;
    }

    let restore = Restore::new(config.broker_options(core, neighbours), |partition| {
        catalog.keeps_on(id, partition)
    });
    let (mut shard, known) = LocalShard::open(id, disk, options, restore).await.map_err(failed)?;
    data_dir::check_known(&directory, id, &catalog, shard.broker.stamp(), known)?;
    shard.broker.handle_stamp(Stamp { shard: id, moves: catalog.broker.moves });
    shard.broker.share_prefetch_queues(shared.prefetch_queues.clone());
    shard.store = store;
    Ok(shard)
}
