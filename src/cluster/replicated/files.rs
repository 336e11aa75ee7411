//! Making, reading and removing the directories of replicas, while no thread runs them. Everything
//! here blocks.

use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;
use std::{fs, io};

use futures_lite::future::block_on;

use crate::catalog::{Items, Snapshot};
use crate::log::{self, Log, Peek, VoteFile};
use crate::remote::{Tier, TieredDisk};
use crate::runtime::{Disk, LocalDisk};
use crate::server::data_dir;
use crate::server::replicas::catalog::LOG_OPTIONS;
use crate::server::replicas::catalog::state::CatalogState;

pub fn catalog_directory(data_dir: &Path) -> PathBuf {
    data_dir.join(data_dir::CATALOG_REPLICA)
}

pub fn has_log(directory: &Path) -> bool {
    directory.join(log::MANIFEST).exists()
}

pub fn open(directory: &Path, tier: Option<Arc<Tier>>) -> Result<Rc<TieredDisk>, String> {
    let disk = LocalDisk::blocking(directory.into()).and_then(|local| TieredDisk::new(local, tier));
    disk.map(Rc::new).map_err(|error| format!("cannot open {}: {error}", directory.display()))
}

/// Removes a replica, with the objects that its old files have moved to.
pub fn wipe(directory: &Path, tier: Option<Arc<Tier>>) -> Result<(), String> {
    if !directory.exists() {
        return Ok(());
    }
    let disk = open(directory, tier)?;
    // Without its vote, what a crash leaves of the replica cannot be opened.
    block_on(VoteFile::remove(&*disk)).map_err(|error| error.to_string())?;
    let remove_all = async {
        disk.tidy()?;
        for name in disk.names()? {
            disk.remove(&name).await?;
        }
        disk.sync_directory().await
    };
    block_on(remove_all)
        .map_err(|error: io::Error| format!("cannot empty {}: {error}", directory.display()))?;
    // The directory stays while it has notes of objects that are still to be deleted.
    _ = fs::remove_dir(directory);
    Ok(())
}

/// Returns an empty directory in place of whatever was there.
pub fn make_empty(directory: &Path, tier: Option<Arc<Tier>>) -> Result<Rc<TieredDisk>, String> {
    wipe(directory, tier.clone())?;
    create(directory, tier)
}

fn create(directory: &Path, tier: Option<Arc<Tier>>) -> Result<Rc<TieredDisk>, String> {
    data_dir::create(directory)
        .map_err(|error| format!("cannot create {}: {error}", directory.display()))?;
    open(directory, tier)
}

/// Opens a closed replica's directory for its log to be read, and starts an empty log if there is none.
pub fn ensure_log(directory: &Path, tier: Option<Arc<Tier>>) -> Result<Rc<TieredDisk>, String> {
    let disk = create(directory, tier)?;
    let prepare = async {
        Log::finish_incoming(&*disk).await?;
        Log::create(&*disk, LOG_OPTIONS).await
    };
    block_on(prepare).map_err(|error| error.to_string())?;
    Ok(disk)
}

/// Reads the catalog from a stopped broker's replica. The last changes may not have been committed.
pub fn read_catalog(data_dir: &Path) -> Result<Items, String> {
    let (directory, mut state) = (catalog_directory(data_dir), CatalogState::default());
    block_on(Peek::open(open(&directory, None)?, &mut state)).map_err(|error| error.to_string())?;
    if state.revision == 0 {
        return Err(format!("{} has yet to receive the catalog", directory.display()));
    }
    Ok(state.items)
}

/// The random number that tells one cluster's catalog from another's, if the directory has a replica of one.
pub fn read_catalog_id(data_dir: &Path) -> Option<u64> {
    Some(Snapshot::of(read_catalog(data_dir).ok()?).ok()?.broker.first_partition)
}
