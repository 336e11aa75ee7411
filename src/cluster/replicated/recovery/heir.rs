//! Converts a closed replica into the only member of a new group, in place. After a crash the conversion is
//! simply done again. Everything here blocks.

use std::collections::BTreeSet;
use std::path::Path;

use futures_lite::future::block_on;
use serde::{Deserialize, Serialize};

use super::survey::{self, Finding};
use super::{ID_MARGIN, skip_lost_ids};
use crate::catalog::topology::TOPOLOGY_KEY;
use crate::catalog::{Snapshot, apply_writes, put};
use crate::cluster::replicated::node::Node;
use crate::cluster::replicated::{files, seed};
use crate::log::{Log, LogError};
use crate::raft::{self, Marks, Origin};
use crate::server::replicas::catalog::LOG_OPTIONS;
use crate::server::replicas::catalog::state::CatalogState;
use crate::types::{ReplicaId, ShardId};

/// The decision that this broker inherits the catalog. No catalog can hold it, so the member file does.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CatalogInheritance {
    pub lost: BTreeSet<u32>,
    pub findings: Vec<Finding>,
    /// The highest number of any broker that is up. The catalog may not have heard of it.
    pub last_member: u32,
}

pub fn inherit_shard(
    node: &Node,
    shard: ShardId,
    directory: &Path,
    origin: Origin,
) -> Result<(), String> {
    let catalog = node.catalog.get().expect("shards are hosted once there is a catalog").snapshot();
    files::ensure_log(directory, node.options.tier.clone())?;
    let incomplete = seed::stored_partitions(&catalog).remove(&shard).unwrap_or_default();
    block_on(seed::convert(node, &catalog, shard, directory, origin, &incomplete))?;
    node.edit_file(|file| _ = file.started.insert(shard, origin.id))?;
    tracing::warn!("shard {shard} goes on from this broker's replica");
    Ok(())
}

/// Returns the new replica.
pub fn inherit_catalog(node: &Node, inheritance: CatalogInheritance) -> Result<ReplicaId, String> {
    node.edit_file(|file| file.inheritance = Some(inheritance.clone()))?;
    let (directory, failed) =
        (files::catalog_directory(&node.options.config.data_dir), |error: LogError| {
            error.to_string()
        });
    let (disk, mut state) = (files::ensure_log(&directory, None)?, CatalogState::default());
    let log = block_on(Log::open(disk, LOG_OPTIONS, &mut state)).map_err(failed)?;
    let catalog = Snapshot::of(state.items.clone()).map_err(|error| error.to_string())?;
    let mut topology = catalog.topology.as_deref().cloned().unwrap_or_default();
    let term = inheritance.findings.last().map(|catalog| catalog.term);
    if topology.catalog().inherited_term != term {
        topology.last_member = topology.last_member.max(inheritance.last_member);
        survey::remove_lost(&mut topology, &inheritance.lost, &inheritance.findings);
        skip_lost_ids(&mut state.items, &catalog);
        apply_writes(&mut state.items, vec![put(TOPOLOGY_KEY.into(), &topology)]);
    }
    let planned = topology.catalog();
    let marks = Marks { plan_version: planned.version, ..Marks::default() };
    let origin = Origin { id: planned.voters[0], term: term.unwrap_or(0), marks };
    let checkpoint = CatalogState::encode(state.revision + ID_MARGIN, &state.items);
    block_on(raft::found(log, checkpoint, origin)).map_err(failed)?;
    node.edit_file(|file| {
        file.started.insert(ShardId::CATALOG, origin.id);
        file.inheritance = None;
    })?;
    tracing::warn!("the catalog goes on from this broker's replica");
    Ok(origin.id)
}
