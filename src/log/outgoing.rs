//! A replica's files, as a leader sends them to a replica that its Raft log can no longer bring up
//! to date. `incoming.rs` is the other end.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use bytes::Bytes;

use super::backup::{self, Contents};
use super::error::{LogError, OnFile};
use super::format::BLOCK_BYTES;
use super::manifest::{Segment, SegmentId, data_name, index_name};
use super::scan::Scanner;
use super::store::Store;
use super::{Log, checkpoint};
use crate::types::crc32c;

/// A file of a snapshot.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SnapshotFile {
    pub name: String,
    /// Two files of one log with the same name and identity are the same, as far as the shorter one goes.
    pub identity: u64,
    /// A whole number of blocks.
    pub size_bytes: u64,
}

enum Source {
    Bytes(Bytes),
    Data(SegmentId, Segment),
    Index(SegmentId, Segment),
}

/// The start of a snapshot. No file is reclaimed from now on.
pub struct PendingSnapshot {
    store: Rc<Store>,
    hold: Arc<()>,
    checkpoint_file: Vec<u8>,
}

impl PendingSnapshot {
    /// Reads the newest checkpoint. Call [`Log::list_snapshot`] afterwards.
    pub async fn load(mut self) -> Result<Self, LogError> {
        self.checkpoint_file = checkpoint::load_newest(&*self.store.disk).await?.newest.to_file();
        Ok(self)
    }
}

/// A log's committed entries, as the files of a log that stopped cleanly after the last of them.
pub struct Snapshot {
    /// The Raft index that follows the snapshot.
    pub next_index: u64,
    store: Rc<Store>,
    hold: Option<Arc<()>>,
    files: Vec<(SnapshotFile, Source)>,
}

impl Log {
    pub fn begin_snapshot(&self) -> PendingSnapshot {
        let (store, hold) = (self.store.clone(), self.upkeep.hold.clone());
        PendingSnapshot { store, hold, checkpoint_file: Vec::new() }
    }

    /// Gives `pending` back while a file is being retired.
    pub fn list_snapshot(&self, pending: PendingSnapshot) -> Result<Snapshot, PendingSnapshot> {
        if self.upkeep.is_giving_up_files() {
            return Err(pending);
        }
        let manifest = self.store.manifest.borrow();
        let mut sources = BTreeMap::new();
        for (id, segment) in manifest.packs.iter().chain(&manifest.segments) {
            sources.insert(data_name(segment.file), Source::Data(*id, *segment));
            sources.insert(index_name(segment.file), Source::Index(*id, *segment));
        }
        let (groups, ends) = self.writer.committed_groups();
        let listed = backup::files(manifest.clone(), groups, &ends, &pending.checkpoint_file);
        let files = listed.into_iter().map(|(name, contents)| {
            let (identity, size_bytes, source) = match (contents, sources.remove(&name)) {
                (Contents::Bytes(bytes), _) => {
                    let identity = (bytes.len() as u64) << 32 | u64::from(crc32c(&bytes));
                    (identity, bytes.len() as u64, Source::Bytes(bytes.into()))
                }
                (
                    Contents::Stored(size_bytes),
                    Some(source @ (Source::Data(_, segment) | Source::Index(_, segment))),
                ) => (segment.salt, size_bytes.unwrap_or(0), source),
                (Contents::Stored(_), _) => {
                    unreachable!("a backup lists only the manifest's files")
                }
            };
            (SnapshotFile { name, identity, size_bytes: padded(size_bytes) }, source)
        });
        Ok(Snapshot {
            next_index: self.raft_positions().committed,
            files: files.collect(),
            store: pending.store,
            hold: Some(pending.hold),
        })
    }
}

fn padded(size_bytes: u64) -> u64 {
    size_bytes.next_multiple_of(BLOCK_BYTES as u64)
}

impl Snapshot {
    /// Finds the sizes of the index files, and returns the list of files.
    pub async fn files(&mut self) -> Result<Vec<SnapshotFile>, LogError> {
        let disk = &*self.store.disk;
        for (file, source) in &mut self.files {
            if let Source::Index(..) = source {
                file.size_bytes =
                    match disk.size_bytes(&file.name).await.on("open", disk, &file.name) {
                        // The receiver makes a missing index again from its segment.
                        Err(error) if error.is_missing() => BLOCK_BYTES as u64,
                        size_bytes => padded(size_bytes?.max(1)),
                    };
            }
        }
        Ok(self.files.iter().map(|(file, _)| file.clone()).collect())
    }

    /// Lets the log reclaim files again. Those that it does reclaim can no longer be read.
    pub fn release(&mut self) {
        self.hold = None;
    }

    /// Whether the file's contents are in every later snapshot too, unless it is reclaimed.
    pub fn is_lasting(&self, file: usize) -> bool {
        !matches!(self.files[file].1, Source::Bytes(_))
    }

    /// Reads whole blocks of a file, about `max_bytes` of them, or `None` if the file has been
    /// reclaimed. Segments and packs are verified, so that damage never spreads to another replica.
    pub async fn read(
        &self,
        file: usize,
        position: u64,
        max_bytes: usize,
    ) -> Result<Option<Vec<u8>>, LogError> {
        let (disk, (SnapshotFile { name, size_bytes, .. }, source)) =
            (&*self.store.disk, &self.files[file]);
        let wanted_bytes = (size_bytes - position).min(padded(max_bytes as u64)) as usize;
        let fill = |bytes: &[u8]| {
            let mut blocks = bytes[..bytes.len().min(wanted_bytes)].to_vec();
            blocks.resize(wanted_bytes, 0);
            blocks
        };
        let (id, read) = match source {
            Source::Bytes(bytes) => return Ok(Some(fill(&bytes[position as usize..]))),
            Source::Data(id, segment) => {
                (id, self.read_groups(segment, position, wanted_bytes).await)
            }
            Source::Index(id, _) => {
                let read =
                    async { disk.open_for_reading(name).await?.read(position, wanted_bytes).await };
                match read.await.on("read", disk, name) {
                    Err(error) if error.is_missing() => (id, Ok(fill(&[]))),
                    read => (id, read.map(|bytes| fill(&bytes))),
                }
            }
        };
        self.store.segment(*id).is_ok().then_some(read).transpose()
    }

    async fn read_groups(
        &self,
        segment: &Segment,
        position: u64,
        least_bytes: usize,
    ) -> Result<Vec<u8>, LogError> {
        let disk = &*self.store.disk;
        let (mut scanner, mut blocks) = (Scanner::open(disk, segment).await?, Vec::new());
        scanner.seek(position);
        while blocks.len() < least_bytes {
            let Some((header, _)) = scanner.next_group(None).await? else {
                let what = format!("the group at byte {} is bad", scanner.position());
                return Err(LogError::damaged(disk, &data_name(segment.file), what));
            };
            blocks.extend_from_slice(&scanner.bytes_of(&header));
            blocks.resize((header.end() - position) as usize, 0);
        }
        Ok(blocks)
    }
}
