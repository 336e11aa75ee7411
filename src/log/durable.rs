//! Changes to a directory that outlast a power cut. The order of the syncs here is what a crash depends on.

use std::io;
use std::rc::Rc;

use super::error::{LogError, OnFile};
use crate::runtime::{Disk, File};

pub fn temporary_name(name: &str) -> String {
    format!("{name}.tmp")
}

pub async fn sync_directory(disk: &dyn Disk) -> Result<(), LogError> {
    disk.sync_directory().await.map_err(|source| LogError::Sync { path: disk.path(""), source })
}

/// Replaces a file whole: a crash leaves the old contents or the new. After a shortage it has the old.
pub async fn replace(disk: &dyn Disk, name: &str, contents: Vec<u8>) -> Result<(), LogError> {
    let temporary = temporary_name(name);
    let put_in_place = async {
        disk.write(&temporary, contents).await?;
        disk.sync(&temporary).await?;
        disk.rename(&temporary, name).await
    };
    if let Err(error) = put_in_place.await {
        disk.remove(&temporary).await.on("remove", disk, &temporary)?;
        return Err(error).on("write", disk, name);
    }
    sync_directory(disk).await
}

/// Makes a file of this size, or gives one that size, and opens it.
pub async fn create(
    disk: &dyn Disk,
    name: &str,
    size_bytes: u64,
) -> Result<Rc<dyn File>, LogError> {
    disk.allocate(name, size_bytes).await.on("create", disk, name)?;
    disk.sync(name).await.on("create", disk, name)?;
    sync_directory(disk).await?;
    disk.open_for_writing(name).await.on("open", disk, name)
}

pub async fn remove(
    disk: &dyn Disk,
    names: impl IntoIterator<Item = String>,
) -> Result<(), LogError> {
    for name in names {
        disk.remove(&name).await.on("remove", disk, &name)?;
    }
    sync_directory(disk).await
}

/// Fails as a full disk would, unless so much is free. `name` is the file that needs it.
pub async fn check_free(disk: &dyn Disk, name: &str, size_bytes: u64) -> Result<(), LogError> {
    if size_bytes == 0 || disk.free_bytes().await.on("create", disk, name)? >= size_bytes {
        return Ok(());
    }
    Err(io::Error::from_raw_os_error(libc::ENOSPC)).on("create", disk, name)
}
