//! Makes a data directory the first member of a new cluster. If it holds a single broker's data, each
//! shard becomes a group of one in place, and the planner then adds the other replicas.
//!
//! The single broker's catalog is removed last, so after a crash all of this is simply done again.

use std::collections::BTreeMap;
use std::path::Path;

use futures_lite::future::block_on;

use super::files;
use super::member_file::Founding;
use super::node::Node;
use crate::catalog::topology::{Assignment, TOPOLOGY_KEY, Topology};
use crate::catalog::{Change, FileStore, Items, Snapshot, apply_writes, put};
use crate::engine::Restore;
use crate::log::{Log, LogError};
use crate::raft::{self, Marks, Origin};
use crate::runtime::{clock, sync_directory};
use crate::server::data_dir;
use crate::server::replicas::catalog::LOG_OPTIONS;
use crate::server::replicas::catalog::state::CatalogState;
use crate::server::shard::{LocalShard, open};
use crate::types::{PartitionId, ShardId};

pub fn has_single_data(data_dir: &Path) -> bool {
    data_dir.join(FileStore::NAME).exists()
}

/// This blocks.
pub fn seed(node: &Node, founding: Founding) -> Result<(), String> {
    let (options, root) = (&node.options, &node.options.config.data_dir);
    let mut items = match has_single_data(root) {
        true => FileStore::inspect(root).map_err(|error| error.to_string())?.0,
        false => Items::new(),
    };
    let before = Snapshot::of(items.clone()).map_err(|error| error.to_string())?;
    let mut topology = Topology {
        replicas: founding.replicas,
        founders: founding.founders,
        last_member: 1,
        ..Topology::default()
    };
    topology.members.insert(1, node.record());
    let mut started = BTreeMap::new();
    for group in before.shards().map(|(_, shard)| shard).chain([ShardId::CATALOG]) {
        let id = topology.new_replica(1);
        topology
            .groups
            .insert(group, Assignment { version: 1, voters: vec![id], ..Assignment::default() });
        started.insert(group, id);
    }
    let mut incomplete =
        if founding.is_recovery { stored_partitions(&before) } else { BTreeMap::new() };
    for (pool, shard) in before.shards() {
        let directory = data_dir::shard_directory(root, pool, shard);
        let origin = Origin { id: started[&shard], term: founding.term, marks: Marks::default() };
        let incomplete = incomplete.remove(&shard).unwrap_or_default();
        block_on(convert(node, &before, shard, &directory, origin, &incomplete))?;
    }

    let usual_shards = founding.founders * options.config.cores.len() as u32;
    Snapshot::change_items(&mut items, Change::AddShards(options.shards.unwrap_or(usual_shards)))?;
    if before.broker_policies.is_none() {
        Snapshot::change_items(&mut items, Change::SetBrokerPolicies(options.policies))?;
    }
    apply_writes(&mut items, vec![put(TOPOLOGY_KEY.into(), topology)]);
    let seal = options.keys.seal();
    items.iter_mut().for_each(|(key, value)| seal.close(key, value));
    let disk = files::make_empty(&files::catalog_directory(root), None)?;
    let found_catalog = async {
        Log::create(&*disk, LOG_OPTIONS).await?;
        let log = Log::open(disk, LOG_OPTIONS, &mut CatalogState::default()).await?;
        let origin = Origin {
            id: started[&ShardId::CATALOG],
            term: raft::FIRST_TERM,
            marks: Marks::default(),
        };
        raft::found(log, CatalogState::encode(1, &items), origin).await
    };
    block_on(found_catalog).map_err(|error| error.to_string())?;
    node.edit_file(|file| (file.founding, file.started) = (None, started))?;
    tracing::info!("founded the cluster {}", options.config.cluster_name);
    Ok(())
}

/// The partitions that keep messages on disk, by shard.
pub fn stored_partitions(catalog: &Snapshot) -> BTreeMap<ShardId, Vec<PartitionId>> {
    let mut by_shard = BTreeMap::<_, Vec<_>>::new();
    let topics = catalog.all_topics().filter(|(name, _)| name.is_persistent());
    for placed in topics.flat_map(|(_, topic)| topic.partitions()) {
        by_shard.entry(placed.shard).or_default().push(placed.id);
    }
    by_shard
}

/// Makes the log in a directory the only replica of a new group. Lost replicas may have had more messages
/// of the `incomplete` partitions, even of those that this log has never heard of.
pub async fn convert(
    node: &Node,
    catalog: &Snapshot,
    id: ShardId,
    directory: &Path,
    origin: Origin,
    incomplete: &[PartitionId],
) -> Result<(), String> {
    let (config, failed) = (&node.options.config, |error: LogError| open::explain(&error, false));
    let disk = files::open(directory, node.options.tier.clone())?;
    let options = config.cores[0].log_options(1, config.segment_bytes);
    let restore =
        Restore::new(config.broker_options(0, 1), |partition| catalog.keeps_on(id, partition));
    let (mut shard, known) = LocalShard::open(id, disk, options, restore).await.map_err(failed)?;
    data_dir::check_known(directory, id, catalog, shard.broker.stamp(), known)?;
    for &partition in incomplete {
        if !shard.broker.has_partition(partition) {
            shard.introduce(partition, catalog);
        }
        shard.broker.skip_lost_offsets(partition, clock::now());
    }
    let LocalShard { mut broker, log, .. } = shard;
    broker.begin_checkpoint();
    let pieces = std::iter::from_fn(|| broker.poll_checkpoint(clock::now()));
    raft::found(log, pieces.flat_map(|piece| piece.bytes).collect(), origin).await.map_err(failed)
}

/// Removes the catalog that a seeded directory had as a single broker's, if it is still there.
pub fn remove_single_catalog(data_dir: &Path) -> Result<(), String> {
    if !has_single_data(data_dir) {
        return Ok(());
    }
    let path = data_dir.join(FileStore::NAME);
    let removed = std::fs::remove_file(&path).and_then(|()| sync_directory(data_dir));
    removed.map_err(|error| format!("cannot remove {}: {error}", path.display()))
}
