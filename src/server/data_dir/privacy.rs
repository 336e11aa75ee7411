//! Who owns a data directory's files, and who may read them. New files are private by the process's
//! umask.
//!
//! A data directory may be a home or a mount point that holds other things, so only Geminga's own
//! files change.

use std::fs::{self, Metadata, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt, lchown};
use std::path::{Path, PathBuf};

use super::{CATALOG_REPLICA, FORMAT, LOCK, MEMBER, POOLS, SHARDS, pools_in};
use crate::catalog::FileStore;

const GROUP_AND_OTHERS: u32 = 0o077;
const STICKY: u32 = 0o1000;

/// Whether a name at the top of a data directory, or of a pool's directory, is one of Geminga's.
fn is_ours(name: &str, is_pool: bool) -> bool {
    let name = name.strip_suffix(".tmp").unwrap_or(name);
    if is_pool {
        return name == LOCK || name.parse::<u32>().is_ok();
    }
    [
        FORMAT,
        LOCK,
        MEMBER,
        CATALOG_REPLICA,
        SHARDS,
        POOLS,
        FileStore::NAME,
        super::BACKUP_MARK,
        super::CLUSTER_NAME,
        super::replay_journal::DIRECTORY,
        "object-cache",
        "audit.log",
        "tier-owner",
    ]
    .contains(&name)
}

/// Geminga's files and directories at the top, and whether there is nothing else.
fn own_entries(directory: &Path, is_pool: bool) -> io::Result<(Vec<PathBuf>, bool)> {
    let (mut own, mut is_all) = (Vec::new(), true);
    for entry in fs::read_dir(directory)? {
        let entry = entry?;
        match entry.file_name().to_str() {
            Some(name) if is_ours(name, is_pool) => own.push(entry.path()),
            name => is_all &= name == Some("lost+found"),
        }
    }
    Ok((own, is_all))
}

/// Visits everything from `path` down, without following links. Continues after an error, and
/// returns the first error.
fn walk(path: &Path, visit: &impl Fn(&Path, &Metadata) -> io::Result<()>) -> io::Result<()> {
    let metadata = fs::symlink_metadata(path)?;
    let mut outcome = visit(path, &metadata);
    if metadata.is_dir() && !path.ends_with("lost+found") {
        for entry in fs::read_dir(path)? {
            outcome = outcome.and(walk(&entry?.path(), visit));
        }
    }
    outcome
}

fn restrict(path: &Path, metadata: &Metadata) -> io::Result<()> {
    if metadata.is_symlink() || metadata.mode() & GROUP_AND_OTHERS == 0 {
        return Ok(());
    }
    match fs::set_permissions(path, Permissions::from_mode(metadata.mode() & !GROUP_AND_OTHERS)) {
        // Leave another user's file, such as the root of a Kubernetes volume, for that user to
        // change.
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => Ok(()),
        other => other,
    }
}

/// Takes away the access of other users, which an earlier release or `mkdir` has given them.
pub fn make_private(directory: &Path, is_pool: bool) {
    let outcome = own_entries(directory, is_pool).and_then(|(own, is_all)| {
        let metadata = fs::metadata(directory)?;
        if is_all && metadata.mode() & STICKY == 0 {
            restrict(directory, &metadata)?;
        }
        own.iter().map(|path| walk(path, &restrict)).fold(Ok(()), Result::and)
    });
    if let Err(error) = outcome {
        tracing::warn!("cannot make {} private: {error}", directory.display());
    }
}

/// The user and group that the data belongs to, unless that is root.
pub fn owner_of(data_dir: &Path) -> Option<(u32, u32)> {
    let found =
        [data_dir.join(FileStore::NAME), data_dir.join(MEMBER), data_dir.into()].map(fs::metadata);
    found.into_iter().flatten().map(|one| (one.uid(), one.gid())).find(|(user, _)| *user != 0)
}

/// Gives the files that root has made to the data's owner, whose broker could not open them
/// otherwise.
pub fn hand_back(data_dir: &Path, (user, group): (u32, u32)) -> io::Result<()> {
    let give = |path: &Path, metadata: &Metadata| {
        // A file with a second hard link may be the owner's link to a file that is not Geminga's.
        let is_new = metadata.uid() == 0 && (metadata.is_dir() || metadata.nlink() == 1);
        if is_new { lchown(path, Some(user), Some(group)) } else { Ok(()) }
    };
    let mut own = own_entries(data_dir, false)?.0;
    for pool in pools_in(data_dir) {
        let lock = fs::symlink_metadata(pool.join(LOCK));
        if pool.is_symlink() && lock.is_ok_and(|lock| lock.is_file() && lock.uid() == user) {
            own.extend(own_entries(&pool, true)?.0);
        }
    }
    own.iter().map(|path| walk(path, &give)).fold(Ok(()), Result::and)
}
