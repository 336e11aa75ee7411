//! The steps of background maintenance. Each step takes effect in one atomic write, so it can be
//! retried after running out of space or file descriptors.

use super::error::{LogError, OnFile};
use super::format::BLOCK_BYTES;
use super::manifest::{SegmentId, all_names, data_name, index_name};
use super::pack::Copied;
use super::store::Store;
use super::writer::{End, OpenSegment};
use super::{LogOptions, durable};
use crate::runtime::Disk;

/// A file that only holds space, to be removed when the disk is full.
pub const RESERVE: &str = "reserve";

impl LogOptions {
    /// Enough for a few small segments, an index, a checkpoint and a pack.
    pub(super) fn reserve_bytes(self, state_bytes: usize) -> u64 {
        let fixed = (self.segment_bytes / 2).max((2 * self.segment_bytes).min(8 << 20));
        self.ballast_bytes()
            + fixed
            + (2 * state_bytes as u64).next_power_of_two() / (1 << 20) * (1 << 20)
    }

    /// The part of the reserve that is released last, in case other writers use up the space
    /// released first.
    pub(super) fn ballast_bytes(self) -> u64 {
        2 * self.small_segment_bytes()
    }

    /// The segment size on a full disk. Such segments hold acks and are soon freed again.
    pub(super) fn small_segment_bytes(self) -> u64 {
        (self.segment_bytes / 32).next_multiple_of(BLOCK_BYTES as u64).max(4 * BLOCK_BYTES as u64)
    }
}

async fn size_or_zero(disk: &dyn Disk, name: &str) -> Result<u64, LogError> {
    match disk.size_bytes(name).await.on("open", disk, name) {
        Err(error) if error.is_missing() => Ok(0),
        other => other,
    }
}

/// Grows the reserve to `size_bytes`, if that leaves `beside_bytes` free.
pub async fn take_reserve(
    disk: &dyn Disk,
    size_bytes: u64,
    beside_bytes: u64,
) -> Result<(), LogError> {
    let missing_bytes = size_bytes.saturating_sub(size_or_zero(disk, RESERVE).await?);
    if missing_bytes == 0 {
        return Ok(());
    }
    durable::check_free(disk, RESERVE, missing_bytes + beside_bytes).await?;
    disk.allocate(RESERVE, size_bytes).await.on("create", disk, RESERVE)
}

/// Releases all of the reserve except `kept_bytes`.
pub async fn shrink_reserve(disk: &dyn Disk, kept_bytes: u64) -> Result<(), LogError> {
    if size_or_zero(disk, RESERVE).await? <= kept_bytes {
        return Ok(());
    }
    match disk.allocate(RESERVE, kept_bytes).await.on("shorten", disk, RESERVE) {
        Err(error) if error.is_shortage() => give_up_reserve(disk).await,
        other => other,
    }
}

pub async fn give_up_reserve(disk: &dyn Disk) -> Result<(), LogError> {
    durable::remove(disk, [RESERVE.into()]).await
}

/// Creates the segment that follows `open`, replacing any that was prepared earlier. Fails unless
/// `beside_bytes` stay free.
pub async fn prepare(
    store: &Store,
    open: SegmentId,
    size_bytes: u64,
    beside_bytes: u64,
) -> Result<OpenSegment, LogError> {
    let (disk, mut manifest) = (&*store.disk, store.manifest.borrow().clone());
    if manifest.segments.range(open + 1..).next().is_some() {
        manifest.retire_after(open);
        store.publish(manifest.clone()).await?;
    }
    let (id, segment) = manifest.add_segment(size_bytes, disk.random());
    let name = data_name(segment.file);
    if !disk.is_local(&name) {
        // This spare file is not local. Reusing it would keep its old contents, which the next
        // startup would read.
        disk.remove(&name).await.on("remove", disk, &name)?;
    }
    let had_bytes = size_or_zero(disk, &name).await?;
    if had_bytes < size_bytes {
        durable::check_free(disk, &name, size_bytes - had_bytes + beside_bytes).await?;
    }
    // A file that was retired with groups in it has an index file. A file without an index may
    // never have been written.
    let was_written = had_bytes > 0 && size_or_zero(disk, &index_name(segment.file)).await? > 0;
    // Create the file first, so that the manifest never names a missing file.
    let file = durable::create(disk, &name, size_bytes).await?;
    store.publish(manifest).await?;
    let zeroed = if was_written { had_bytes } else { 0 };
    Ok(OpenSegment { id, segment, file, position: 0, zeroed, rows: 0 })
}

/// Begins a new epoch in which the log ends at `end`, and returns the epoch. If `end` is not in the
/// segment `open`, also returns its segment.
pub async fn cut(
    store: &Store,
    open: SegmentId,
    end: End,
) -> Result<(u64, Option<OpenSegment>), LogError> {
    let (disk, segment, mut reopened) = (&*store.disk, store.segment(end.segment)?, None);
    if end.segment != open {
        let name = data_name(segment.file);
        let file = disk.open_for_writing(&name).await.on("open", disk, &name)?;
        let rows = store.index.borrow().open_rows(end.segment).map(|(_, rows)| rows.len()).sum();
        let position = end.position();
        reopened =
            Some(OpenSegment { id: end.segment, segment, file, position, zeroed: position, rows });
    }
    let mut manifest = store.manifest.borrow().clone();
    manifest.retire_after(end.segment);
    manifest.epoch += 1;
    manifest.durable_groups = end.groups();
    let epoch = manifest.epoch;
    store.publish(manifest).await.map(|()| (epoch, reopened))
}

pub async fn retire(store: &Store, files: &[SegmentId]) -> Result<(), LogError> {
    let mut manifest = store.manifest.borrow().clone();
    files.iter().for_each(|id| manifest.retire(*id));
    store.publish(manifest).await?;
    files.iter().for_each(|id| store.index.borrow_mut().remove_segment(*id));
    Ok(())
}

/// Lists a pack in place of the files that it was copied from.
pub async fn swap_in(store: &Store, from: &[SegmentId], copied: &Copied) -> Result<(), LogError> {
    let (mut manifest, pack) = (store.manifest.borrow().clone(), &copied.pack);
    from.iter().for_each(|id| manifest.retire(*id));
    manifest.add_pack(pack.segment);
    store.publish(manifest).await?;
    store.index.borrow_mut().repack(from, &copied.tracks, pack.segment.file, pack.spans.clone());
    Ok(())
}

pub async fn remove_spares(store: &Store, files: &[u64]) -> Result<(), LogError> {
    // Delete the files first, so that a crash leaves no file that the manifest does not list.
    durable::remove(&*store.disk, files.iter().flat_map(|file| all_names(*file))).await?;
    let mut manifest = store.manifest.borrow().clone();
    manifest.spare_files.retain(|file| !files.contains(file));
    store.publish(manifest).await
}
