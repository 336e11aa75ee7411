//! Opens a shard's directory for the core that runs it, and holds it against the catalog.

use std::path::PathBuf;
use std::rc::Rc;

use super::local::LocalShard;
use super::{Shared, data_dir};
use crate::broker::{Restore, Stamp};
use crate::log::{Log, LogError};
use crate::model::ShardId;
use crate::runtime::LocalDisk;

/// `neighbours` is how many shards share the core, this one included.
pub async fn open(
    shared: &Shared,
    id: ShardId,
    directory: PathBuf,
    neighbours: usize,
) -> Result<LocalShard, String> {
    let (config, catalog, core) = (&shared.config, shared.catalog.snapshot(), shared.core_of(id));
    let options = config.cores[core].log_options(neighbours, config.segment_bytes);
    let disk = LocalDisk::on_core(directory.clone())
        .map_err(|error| format!("cannot open {}: {error}", directory.display()))?;
    let failed = |error: LogError| match error {
        _ if error.is_shortage() => format!("{error}; free some space, or lower segment_size"),
        _ if error.is_damage() => format!(
            "{error}; no data was deleted, so restore a backup, or see what `geminga repair` would give up"
        ),
        _ => error.to_string(),
    };
    if !catalog.has_shard(id) {
        Log::create(&disk, options).await.map_err(failed)?;
    }
    let restore = Restore::new(config.broker_options(core, neighbours), |partition| {
        catalog.keeps_on(id, partition)
    });
    let (mut shard, known) =
        LocalShard::open(id, Rc::new(disk), options, restore).await.map_err(failed)?;
    data_dir::check_known(&directory, id, &catalog, shard.broker.stamp(), known)?;
    shard.broker.handle_stamp(Stamp { shard: id, moves: catalog.broker.moves });
    shard
        .broker
        .partitions()
        .into_iter()
        .for_each(|partition| shard.introduce(partition, &catalog));
    Ok(shard)
}
