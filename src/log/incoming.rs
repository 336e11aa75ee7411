//! Receives a snapshot beside a replica's own files, and then puts it in their place.
//!
//! The replica stays whole until the snapshot is. The file `incoming` records how far the exchange
//! has got, so that after a crash it is either undone or completed.

use std::collections::BTreeMap;
use std::rc::Rc;

use super::error::{LogError, OnFile};
use super::format::BLOCK_BYTES;
use super::manifest::{self, Manifest, all_names, file_named};
use super::outgoing::SnapshotFile;
use super::{checkpoint, durable, envelope};
use crate::runtime::{Disk, File};

const NAME: &str = "incoming";
const MAGIC: &[u8; 4] = b"GMIN";

/// The steps of an exchange, as the first line of the file names them. The other lines name the
/// snapshot's files.
const RECEIVING: &str = "receiving";
const REMOVING: &str = "removing";
const RENAMING: &str = "renaming";

fn staged_name(name: &str) -> String {
    format!("{NAME}-{name}")
}

/// Whether a log has files of this name. A snapshot may write no other file.
fn is_log_file(name: &str) -> bool {
    let data = name.replace(".idx", ".seg").replace(".pdx", ".pack");
    name == manifest::NAME || checkpoint::NAMES.contains(&name) || file_named(&data).is_some()
}

async fn record<'a>(
    disk: &dyn Disk,
    step: &'a str,
    names: impl Iterator<Item = &'a str>,
) -> Result<(), LogError> {
    let lines = Vec::from_iter([step].into_iter().chain(names)).join("\n");
    durable::replace(disk, NAME, envelope::wrap(MAGIC, &[lines.as_bytes()])).await
}

/// Completes the exchange if it has passed the point of no return, and otherwise undoes it.
pub(super) async fn finish_or_discard(disk: &dyn Disk) -> Result<(), LogError> {
    let contents = match envelope::read(disk, NAME, MAGIC).await {
        Err(error) if error.is_missing() => return Ok(()),
        contents => contents?,
    };
    // A killed broker may have left the record only in the page cache.
    durable::sync_directory(disk).await?;
    let text = String::from_utf8_lossy(&contents);
    let mut names = text.lines();
    let step = names.next().unwrap_or_default();
    if step == RECEIVING {
        durable::remove(disk, names.map(staged_name)).await?;
        return durable::remove(disk, [NAME.into()]).await;
    }
    if step == REMOVING {
        let old = Manifest::load(disk).await?;
        let listed = old.segments.values().chain(old.packs.values()).map(|segment| segment.file);
        let files =
            listed.chain(old.spare_files.iter().copied()).chain([old.next_pack(), old.next_file]);
        durable::remove(disk, files.flat_map(all_names)).await?;
        record(disk, RENAMING, names.clone()).await?;
    }
    for name in names {
        match disk.rename(&staged_name(name), name).await.on("rename", disk, name) {
            Err(error) if !error.is_missing() => return Err(error),
            _ => {}
        }
    }
    durable::sync_directory(disk).await?;
    durable::remove(disk, [NAME.into()]).await
}

struct Staged {
    file: SnapshotFile,
    received_bytes: u64,
}

/// The files that have been received so far. They are kept from one offer to the next, so an
/// interrupted transfer resumes.
pub struct Incoming {
    disk: Rc<dyn Disk>,
    files: BTreeMap<String, Staged>,
    /// The file that was last written to.
    open: Option<(String, Rc<dyn File>)>,
}

impl Incoming {
    pub fn new(disk: Rc<dyn Disk>) -> Self {
        Self { disk, files: BTreeMap::new(), open: None }
    }

    /// The bytes that have been received, and the size of the whole snapshot.
    fn progress(&self) -> (u64, u64) {
        let all = self.files.values();
        all.fold((0, 0), |(had, size), one| (had + one.received_bytes, size + one.file.size_bytes))
    }

    /// Prepares for the files of a snapshot, and returns how much of each is already here.
    pub async fn expect(&mut self, offered: &[SnapshotFile]) -> Result<Vec<u64>, LogError> {
        let disk = &*self.disk;
        if let Some(file) = offered.iter().find(|file| !is_log_file(&file.name)) {
            return Err(LogError::damaged(
                disk,
                NAME,
                format!("a log has no file {:?}", file.name),
            ));
        }
        self.open = None;
        if self.files.is_empty() {
            finish_or_discard(disk).await?;
        }
        let wanted = BTreeMap::from_iter(offered.iter().map(|file| (&*file.name, file)));
        let is_useful = |had: &SnapshotFile| {
            wanted
                .get(&*had.name)
                .is_some_and(|new| new.identity == had.identity && new.size_bytes >= had.size_bytes)
        };
        let stale = self.files.values().filter(|one| !is_useful(&one.file));
        durable::remove(disk, Vec::from_iter(stale.map(|one| staged_name(&one.file.name)))).await?;
        self.files.retain(|_, one| is_useful(&one.file));
        record(disk, RECEIVING, wanted.keys().copied()).await?;
        let received = offered.iter().map(|file| {
            let new = Staged { file: file.clone(), received_bytes: 0 };
            let staged = self.files.entry(file.name.clone()).or_insert(new);
            staged.file.size_bytes = file.size_bytes;
            staged.received_bytes
        });
        let received = received.collect();
        let (received_bytes, size_bytes) = self.progress();
        durable::check_free(&*self.disk, NAME, size_bytes - received_bytes).await.map(|()| received)
    }

    /// Stores the next blocks of a file. Returns false if they are not the ones that it lacks.
    pub async fn write(
        &mut self,
        file: &SnapshotFile,
        position: u64,
        blocks: &[u8],
    ) -> Result<bool, LogError> {
        let (disk, name, end) =
            (&*self.disk, staged_name(&file.name), position + blocks.len() as u64);
        let is_next =
            |staged: &&mut Staged| staged.file == *file && staged.received_bytes == position;
        let fits = end <= file.size_bytes && blocks.len().is_multiple_of(BLOCK_BYTES);
        let Some(staged) = self.files.get_mut(&file.name).filter(is_next).filter(|_| fits) else {
            return Ok(false);
        };
        let open = match self.open.take().filter(|(open, _)| *open == name) {
            Some((_, open)) => open,
            None => durable::create(disk, &name, file.size_bytes).await?,
        };
        let write =
            open.write(position, blocks.len(), &mut |buffer| buffer.copy_from_slice(blocks));
        write.await.on("write", disk, &name)?;
        staged.received_bytes = end;
        self.open = (end < file.size_bytes).then_some((name, open));
        Ok(true)
    }

    /// Whether exactly these files have been received whole.
    pub fn has_all(&self, files: &[SnapshotFile]) -> bool {
        let is_whole = |file: &SnapshotFile| {
            self.files
                .get(&file.name)
                .is_some_and(|one| one.file == *file && one.received_bytes == file.size_bytes)
        };
        files.len() == self.files.len() && files.iter().all(is_whole)
    }

    /// Moves what has been received to the result.
    pub fn take(&mut self) -> Self {
        std::mem::replace(self, Self::new(self.disk.clone()))
    }

    /// Decides for the snapshot. The old log must have closed. Opening the log on the disk that this
    /// returns completes the exchange.
    pub async fn commit(self) -> Result<Rc<dyn Disk>, LogError> {
        record(&*self.disk, REMOVING, self.files.keys().map(String::as_str))
            .await
            .map(|()| self.disk)
    }

    /// Removes what has been received.
    pub async fn discard(&mut self) -> Result<(), LogError> {
        self.open = None;
        self.files.clear();
        finish_or_discard(&*self.disk).await
    }
}
