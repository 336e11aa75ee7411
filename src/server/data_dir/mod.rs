//! The data directory as a whole: its lock, its format version, and where the shards are in it.

pub mod outlived;
pub mod pool_owner;
pub mod privacy;
pub mod replay_journal;

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use crate::catalog::{FileStore, Pool, Snapshot};
use crate::engine::Stamp;
use crate::log::format::FORMAT_VERSION;
use crate::remote;
use crate::runtime::{files, host, replace_file, sync_directory};
use crate::types::error::quoted;
use crate::types::{PartitionId, ShardId};

/// Holds one directory for each shard that is in no pool.
pub const SHARDS: &str = "shards";
/// Holds a directory of shards for each pool, or a link to such a directory.
pub const POOLS: &str = "pools";
/// The format version, as a line of text that every later version can read.
pub const FORMAT: &str = "format";
/// The name under which a broker has last run here, as a line of text.
const CLUSTER_NAME: &str = "cluster-name";
/// An empty file that `backup` writes first. It is removed when a broker starts in the directory.
pub const BACKUP_MARK: &str = "backup";
pub const LOCK: &str = "lock";
/// In a replicated cluster, the file that names the cluster, and the directory of the catalog's replica.
pub const MEMBER: &str = "member";
pub const CATALOG_REPLICA: &str = "catalog-replica";

fn pool_directory(data_dir: &Path, pool: Option<&str>) -> PathBuf {
    pool.map_or_else(|| data_dir.join(SHARDS), |name| data_dir.join(POOLS).join(name))
}

pub fn shard_directory(data_dir: &Path, pool: Option<&str>, shard: ShardId) -> PathBuf {
    pool_directory(data_dir, pool).join(shard.to_string())
}

/// Links a pool to the directory `target`. Refuses a pool that already has files elsewhere.
pub fn link_pool(data_dir: &Path, name: &str, target: &Path) -> Result<(), String> {
    let link = pool_directory(data_dir, Some(name));
    let failed =
        |error: io::Error| format!("cannot put pool {name} in {}: {error}", target.display());
    // The target is not created, because a new directory must not stand in for an unmounted device.
    let target = fs::canonicalize(target).map_err(failed)?;
    match fs::symlink_metadata(&link) {
        Ok(_) if fs::canonicalize(&link).is_ok_and(|found| found == target) => Ok(()),
        Ok(_) => Err(format!(
            "pool {name} is in {}; to move it, move its files to {} and remove that",
            link.display(),
            target.display()
        )),
        Err(_) => create(&data_dir.join(POOLS))
            .and_then(|()| std::os::unix::fs::symlink(&target, &link))
            .and_then(|()| sync_directory(&data_dir.join(POOLS)))
            .map_err(failed),
    }
}

/// Locks a pool. A pool may lie outside the data directory, so it has its own lock.
pub fn take_pool(data_dir: &Path, name: &str) -> Result<File, String> {
    let path = pool_directory(data_dir, Some(name));
    if !path.exists() {
        return Err(format!(
            "{} is missing; mount the device of pool {name}, or restore a backup",
            path.display()
        ));
    }
    let file = lock_pool(&path)?;
    pool_owner::check(data_dir, &path)?;
    privacy::make_private(&path, true);
    // A full device must not keep the broker from starting, and the next start tries again.
    if let Err(problem) = pool_owner::record(data_dir, &path) {
        tracing::warn!("{problem}");
    }
    Ok(file)
}

fn lock_pool(path: &Path) -> Result<File, String> {
    let file = File::options().create(true).write(true).truncate(false).open(path.join(LOCK));
    lock(path, file, "give the pool another directory")
}

/// Makes a copied or moved data directory the owner of the pools that it links to. Returns how many
/// pools had another owner.
pub fn adopt_pools(data_dir: &Path) -> Result<u64, String> {
    let mut count = 0;
    for pool in pools_in(data_dir).filter(|pool| pool_owner::check(data_dir, pool).is_err()) {
        let _lock = lock_pool(&pool)?;
        pool_owner::record(data_dir, &pool)?;
        count += 1;
    }
    Ok(count)
}

/// The directories of the pools, or the links to them.
pub fn pools_in(data_dir: &Path) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(data_dir.join(POOLS)).into_iter().flatten().flatten().map(|entry| entry.path())
}

pub fn format_line() -> Vec<u8> {
    format!("{FORMAT_VERSION}\n").into_bytes()
}

fn unusable(path: &Path, error: &io::Error) -> String {
    format!("cannot use the data directory {}: {error}; choose another", path.display())
}

/// Creates a directory and those above it, durably.
pub fn create(path: &Path) -> io::Result<()> {
    let path = std::path::absolute(path)?;
    let missing = path.ancestors().take_while(|directory| !directory.exists()).count();
    fs::create_dir_all(&path)?;
    path.ancestors().skip(1).take(missing).try_for_each(sync_directory)
}

/// Returns the directory's recorded format version, and refuses a newer format.
fn check_format(path: &Path) -> Result<Option<u64>, String> {
    let file = path.join(FORMAT);
    let text = match fs::read(&file) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        other => {
            String::from_utf8_lossy(&other.map_err(|error| unusable(path, &error))?).into_owned()
        }
    };
    match text.trim().parse::<u64>() {
        Ok(version) if version > FORMAT_VERSION.into() => Err(format!(
            "the data directory {} has format version {version}, and this Geminga opens up to {FORMAT_VERSION}; use a newer one",
            path.display()
        )),
        Ok(version @ 1..) => Ok(Some(version)),
        _ => Err(format!(
            "{} holds {}, which is no format version; remove it, since every other file carries its own",
            file.display(),
            quoted(&text)
        )),
    }
}

/// Locks `file`. `way_out` is the advice to give if another broker holds the lock.
fn lock(path: &Path, file: io::Result<File>, way_out: &str) -> Result<File, String> {
    let file = file.map_err(|error| unusable(path, &error))?;
    host::retry_for_a_moment(|| file.try_lock().map_err(io::Error::from)).map_err(|error| {
        match error.kind() {
            io::ErrorKind::WouldBlock => format!(
                "the data directory {} is locked by another broker; stop that one, or {way_out}",
                path.display()
            ),
            _ => unusable(path, &error),
        }
    })?;
    Ok(file)
}

/// Keeps other processes out of a data directory until it is dropped.
pub struct Lock {
    _file: File,
    path: PathBuf,
    /// Present if root is working on another user's data.
    owner: Option<(u32, u32)>,
}

impl Drop for Lock {
    fn drop(&mut self) {
        if let Some(owner @ (user, _)) = self.owner
            && let Err(error) = privacy::hand_back(&self.path, owner)
        {
            let path = self.path.display();
            eprintln!("cannot give the new files in {path} to user {user}: {error}; use chown");
        }
    }
}

/// Locks the data directory, creating it if necessary, and makes it private.
pub fn take(path: &Path) -> Result<Lock, String> {
    create(path).map_err(|error| unusable(path, &error))?;
    check_format(path)?;
    let file = File::options().create(true).write(true).truncate(false).open(path.join(LOCK));
    let _file = lock(path, file, "choose another with --data-dir")?;
    pools_in(path).try_for_each(|pool| pool_owner::check(path, &pool))?;
    // This check relies on the files' change times, so it must run before their permissions are
    // changed.
    remote::recognize_format_1(path).map_err(|error| unusable(path, &error))?;
    privacy::make_private(path, false);
    Ok(Lock {
        _file,
        path: path.into(),
        owner: privacy::owner_of(path).filter(|_| files::is_root()),
    })
}

/// Locks an existing directory without changing anything. Returns `None` if no broker has created a
/// lock file there.
pub fn take_to_read(path: &Path) -> Result<Option<File>, String> {
    if check_format(path)?.is_none()
        && !path.join(FileStore::NAME).exists()
        && !path.join(SHARDS).exists()
    {
        return Err(format!("{} is not a data directory", path.display()));
    }
    let file = path.join(LOCK);
    file.exists()
        .then(|| lock(path, File::open(file), "use `geminga backup`, which checks a running one"))
        .transpose()
}

/// Call once the catalog has opened, which shows that this version can read the directory, and
/// before any shard is written. An older release then refuses the directory, rather than misreading
/// its log.
pub fn mark_format(path: &Path) -> Result<(), String> {
    if check_format(path)? != Some(FORMAT_VERSION.into()) {
        replace_file(path, FORMAT, &format_line()).map_err(|error| unusable(path, &error))?;
    }
    Ok(())
}

/// Call before anything changes the log's files. An incremental backup shares files with its base through hard links, and a
/// broker that reused such a file would destroy the other backup.
pub fn end_life_as_backup(path: &Path) -> Result<(), String> {
    if !path.join(BACKUP_MARK).exists() {
        return Ok(());
    }
    let mut is_shared = false;
    for shards in [SHARDS, POOLS] {
        let mut note = |file: &Path, _| {
            is_shared |= file.metadata().is_ok_and(|found| found.is_file() && found.nlink() > 1)
        };
        files::each_size(&path.join(shards), &mut note).map_err(|error| unusable(path, &error))?;
    }
    if is_shared {
        return Err(format!(
            "{} is a backup that shares files with another backup; use `geminga restore` first",
            path.display()
        ));
    }
    fs::remove_file(path.join(BACKUP_MARK))
        .and_then(|()| sync_directory(path))
        .map_err(|error| unusable(path, &error))
}

pub fn last_cluster_name(path: &Path) -> Option<String> {
    Some(fs::read_to_string(path.join(CLUSTER_NAME)).ok()?.trim().into())
}

/// The name serves only for a warning, so a broker on a full disk starts without it.
pub fn note_cluster_name(path: &Path, name: &str) {
    if last_cluster_name(path).as_deref() != Some(name)
        && let Err(error) = replace_file(path, CLUSTER_NAME, format!("{name}\n").as_bytes())
    {
        tracing::debug!("cannot record the cluster's name in {}: {error}", path.display());
    }
}

/// A new catalog beside old shards would make all their topics look deleted.
pub fn check_catalog_exists(path: &Path) -> Result<(), String> {
    let catalog = path.join(FileStore::NAME);
    if !catalog.exists() && path.join(BACKUP_MARK).exists() {
        return Err(format!(
            "{} is a backup that was not finished; run `geminga backup` again to go on",
            path.display()
        ));
    }
    if !catalog.exists() && path.join(SHARDS).exists() {
        return Err(format!(
            "{} is missing, and shards exist beside it; restore it from a copy",
            catalog.display()
        ));
    }
    Ok(())
}

/// Lists the pools, including shards on disk that the catalog does not know. The catalog records a
/// shard only after it is created, and the catalog may be an old copy.
pub fn find_pools<'a>(
    path: &'a Path,
    catalog: &'a Snapshot,
) -> impl Iterator<Item = (Option<&'a str>, Pool)> {
    catalog.pools().map(|(name, pool)| {
        let more = (pool.shards..)
            .take_while(|place| shard_directory(path, name, pool.shard(*place)).exists());
        (name, Pool { shards: pool.shards + more.count() as u32, ..pool })
    })
}

/// Checks that a shard matches the catalog, by its stamp and by the partitions in its log.
pub fn check_known(
    directory: &Path,
    id: ShardId,
    catalog: &Snapshot,
    stamp: Option<Stamp>,
    known: impl IntoIterator<Item = PartitionId>,
) -> Result<(), String> {
    let restore = "restore the catalog that belongs with it";
    let problem = match stamp {
        _ if !known.into_iter().all(|partition| catalog.broker.has_issued(partition)) => {
            format!("holds topics that the catalog has never heard of; {restore}")
        }
        Some(Stamp { shard, .. }) if shard != id => {
            format!("holds the files of shard {shard}; give each directory its own number back")
        }
        Some(Stamp { moves, .. }) if moves > catalog.broker.moves => {
            format!("is from after a rebalance, and the catalog from before it; {restore}")
        }
        _ => return Ok(()),
    };
    Err(format!("{} {problem}", directory.display()))
}
