//! The catalog in one local file: a journal of transactions, rewritten when it has doubled.
//!
//! Each record states how much of the file was synced before it, and an empty record follows every
//! transaction. A bad record is therefore damage if a later record confirms that it was synced, and
//! a torn write otherwise.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use bytes::{Buf, BufMut};

use super::headroom::Headroom;
use super::store::{Effect, Items, Store, StoreError, Writes, apply_writes};
use crate::log::format::FORMAT_VERSION;
use crate::runtime::{files, replace_file, sync_directory};
use crate::types::crc32c;

const MAGIC: &[u8; 4] = b"GMCT";
const HEADER_BYTES: usize = 36;
/// Records are padded to this size, so that no sector is written twice or holds both a record and
/// the record that confirms it.
const SECTOR_BYTES: usize = 512;
const MIN_REWRITE_BYTES: u64 = 1 << 20;
/// On a full disk the file is rewritten only if it has grown by this since the last time.
const MIN_GAIN_BYTES: u64 = 64 << 10;

pub struct FileStore {
    directory: PathBuf,
    file: File,
    size_bytes: u64,
    synced_bytes: u64,
    rewrite_at_bytes: u64,
    revision: u64,
    /// Whether the file ends in a torn write. The tail is kept until the first change, in case
    /// startup is refused.
    has_torn_tail: bool,
    headroom: Headroom,
    /// The file's size after the last rewrite, or zero if there has been none since it was opened.
    rewritten_bytes: u64,
    /// The items that `open` read, kept for the first call to `get`.
    opened: Option<Items>,
}

/// What a file holds.
struct Contents {
    revision: u64,
    items: Items,
    /// The good records.
    bytes: Vec<u8>,
    is_vouched_for: bool,
}

struct Record<'a> {
    version: u16,
    revision: u64,
    synced_bytes: u64,
    writes: &'a [u8],
}

impl<'a> Record<'a> {
    fn encode(revision: u64, synced_bytes: u64, writes: &Writes) -> Vec<u8> {
        let json = serde_json::to_vec(writes).expect("strings and JSON values serialise");
        let mut out = MAGIC.to_vec();
        out.put_u16_le(FORMAT_VERSION);
        out.put_u16_le(0);
        out.put_u64_le(revision);
        out.put_u64_le(synced_bytes);
        out.put_u32_le(json.len() as u32);
        out.put_u32_le(crc32c(&json));
        out.put_u32_le(crc32c(&out));
        out.put_slice(&json);
        out.resize(out.len().next_multiple_of(SECTOR_BYTES), 0);
        out
    }

    fn decode(bytes: &'a [u8]) -> Option<Self> {
        let (header, rest) = bytes.split_at_checked(HEADER_BYTES)?;
        let mut fields = header.strip_prefix(MAGIC)?;
        let (version, _reserved) = (fields.get_u16_le(), fields.get_u16_le());
        let (revision, synced_bytes) = (fields.get_u64_le(), fields.get_u64_le());
        let (size_bytes, checksum) = (fields.get_u32_le(), fields.get_u32_le());
        let writes = rest.get(..size_bytes as usize)?;
        (fields.get_u32_le() == crc32c(&header[..HEADER_BYTES - 4]) && checksum == crc32c(writes))
            .then_some(Self { version, revision, synced_bytes, writes })
    }
}

impl FileStore {
    pub const NAME: &str = "catalog";

    /// Opens the catalog in `directory`, or makes an empty one.
    pub fn open(directory: &Path) -> Result<Self, StoreError> {
        let path = directory.join(Self::NAME);
        let unavailable =
            |error| StoreError::Unavailable(format!("cannot open {}: {error}", path.display()));
        if !path.try_exists().map_err(unavailable)? {
            replace_file(directory, Self::NAME, &encode_whole(0, BTreeMap::new()))
                .map_err(unavailable)?;
        }
        let Contents { revision, items, bytes, is_vouched_for } = read(&path)?;
        let size_bytes = bytes.len() as u64;
        let file = File::options().write(true).open(&path).map_err(unavailable)?;
        // What a killed broker wrote or renamed may be only in the page cache. Fsync it before
        // acting on it.
        file.sync_all().and_then(|()| sync_directory(directory)).map_err(unavailable)?;
        let torn_bytes = file.metadata().map_err(unavailable)?.len().saturating_sub(size_bytes);
        let live_bytes =
            items.iter().map(|(key, value)| key.len() + value.get().len() + 10).sum::<usize>()
                as u64;
        let mut store = Self {
            directory: directory.into(),
            headroom: Headroom::of(&file, live_bytes),
            file,
            size_bytes,
            synced_bytes: size_bytes,
            rewrite_at_bytes: MIN_REWRITE_BYTES.max(2 * live_bytes),
            rewritten_bytes: 0,
            opened: Some(items),
            revision,
            has_torn_tail: torn_bytes > 0,
        };
        if torn_bytes > 0 {
            tracing::warn!(
                "{} ends in a torn write at byte {size_bytes}: dropping {torn_bytes} bytes",
                path.display()
            );
        } else if !is_vouched_for {
            store.vouch()?;
        }
        store.keep_headroom();
        Ok(store)
    }

    /// Reads the catalog in `directory` without changing it. Also returns the bytes of a file with
    /// the same contents.
    pub fn inspect(directory: &Path) -> Result<(Items, Vec<u8>), StoreError> {
        read(&directory.join(Self::NAME)).map(|contents| (contents.items, contents.bytes))
    }

    /// The bytes of a catalog file that holds `items`.
    pub fn encode(items: Items) -> Vec<u8> {
        encode_whole(0, items)
    }

    /// Tops up the preallocated space. On a full disk, the space preallocated earlier remains.
    fn keep_headroom(&mut self) {
        self.headroom.allows(&self.file, Effect::Adds, self.size_bytes);
    }

    /// Truncates the file to its good records, which also releases the space preallocated after
    /// them.
    fn shorten(&mut self) -> Result<(), StoreError> {
        let shortened = self.file.set_len(self.size_bytes).and_then(|()| self.file.sync_all());
        shortened.map_err(|error| self.unknown(&error))?;
        self.headroom = Headroom::of(&self.file, self.headroom.live_bytes());
        self.has_torn_tail = false;
        Ok(())
    }

    /// Appends an empty record, which confirms that the records before it were synced.
    fn vouch(&mut self) -> Result<(), StoreError> {
        optional(self.append(&Record::encode(self.revision, self.synced_bytes, &Writes::new())))
    }

    fn path(&self) -> PathBuf {
        self.directory.join(Self::NAME)
    }

    fn unknown(&self, error: &io::Error) -> StoreError {
        StoreError::OutcomeUnknown(format!("cannot write {}: {error}", self.path().display()))
    }

    fn append(&mut self, record: &[u8]) -> Result<(), StoreError> {
        if self.has_torn_tail {
            self.shorten()?;
        }
        if let Err(error) = self.file.write_all_at(record, self.size_bytes) {
            self.shorten()?;
            return Err(StoreError::Unavailable(format!(
                "cannot write {}: {error}",
                self.path().display()
            )));
        }
        self.size_bytes += record.len() as u64;
        Ok(())
    }

    fn rewrite(&mut self) -> Result<(), StoreError> {
        let (revision, items) = self.get()?;
        let (bytes, path) = (encode_whole(revision, items), self.path());
        let unavailable =
            |error| StoreError::Unavailable(format!("cannot rewrite {}: {error}", path.display()));
        // Opened first, so that nothing after the swap can fail for want of a descriptor.
        let directory = File::open(&self.directory).map_err(unavailable)?;
        self.file = files::swap_file(&self.directory, Self::NAME, &bytes).map_err(unavailable)?;
        directory.sync_all().map_err(|error| self.unknown(&error))?;
        self.size_bytes = bytes.len() as u64;
        self.synced_bytes = self.size_bytes;
        self.headroom = Headroom::of(&self.file, self.size_bytes);
        self.has_torn_tail = false;
        Ok(())
    }
}

fn encode_whole(revision: u64, items: Items) -> Vec<u8> {
    let mut bytes = Record::encode(
        revision,
        0,
        &items.into_iter().map(|(key, value)| (key, Some(value))).collect(),
    );
    bytes.extend(Record::encode(revision, bytes.len() as u64, &Writes::new()));
    bytes
}

/// Logs and ignores an `Unavailable` error from a step that no transaction needs for durability.
fn optional(outcome: Result<(), StoreError>) -> Result<(), StoreError> {
    if let Err(StoreError::Unavailable(why)) = &outcome {
        tracing::warn!("{why}");
        return Ok(());
    }
    outcome
}

fn read(path: &Path) -> Result<Contents, StoreError> {
    let mut bytes = fs::read(path).map_err(|error| {
        StoreError::Unavailable(format!("cannot read {}: {error}", path.display()))
    })?;
    let damaged = |at| {
        StoreError::Unreadable(format!(
            "{} is damaged: the record at byte {at} is bad",
            path.display()
        ))
    };
    let (mut revision, mut items, mut at, mut is_vouched_for) = (0, BTreeMap::new(), 0, false);
    while let Some(record) = bytes.get(at..).and_then(Record::decode) {
        if record.version > FORMAT_VERSION {
            return Err(StoreError::Unreadable(format!(
                "{} has format version {}, which only a newer Geminga can open",
                path.display(),
                record.version
            )));
        }
        apply_writes(&mut items, serde_json::from_slice(record.writes).map_err(|_| damaged(at))?);
        revision = record.revision;
        is_vouched_for = record.writes == b"[]";
        at += (HEADER_BYTES + record.writes.len()).next_multiple_of(SECTOR_BYTES);
    }
    let mut later =
        (at..bytes.len()).step_by(SECTOR_BYTES).filter_map(|start| Record::decode(&bytes[start..]));
    if at == 0 || later.any(|record| record.synced_bytes > at as u64) {
        return Err(damaged(at));
    }
    bytes.resize(at, 0);
    Ok(Contents { revision, items, bytes, is_vouched_for })
}

impl Store for FileStore {
    fn make_room(
        &mut self,
        effect: Effect,
        earlier_bytes: u64,
        size_bytes: u64,
    ) -> Result<(), StoreError> {
        // Allow for the record's padding, and for the empty record that confirms it.
        let more_bytes = earlier_bytes + size_bytes + 3 * SECTOR_BYTES as u64;
        let mut is_allowed = self.headroom.allows(&self.file, effect, self.size_bytes + more_bytes);
        if !is_allowed
            && effect != Effect::Adds
            && self.size_bytes >= self.rewritten_bytes + MIN_GAIN_BYTES
        {
            self.shorten()?;
            optional(self.rewrite())?;
            self.rewritten_bytes = self.size_bytes;
            is_allowed = self.headroom.allows(&self.file, effect, self.size_bytes + more_bytes);
        }
        if !is_allowed && effect != Effect::Deletes {
            return Err(StoreError::Unavailable(format!(
                "the disk of {} is full; consume a backlog, lower retention, delete a topic or add space",
                self.directory.display()
            )));
        }
        if effect == Effect::Adds {
            self.headroom.note_added(size_bytes);
        }
        Ok(())
    }

    fn get(&mut self) -> Result<(u64, Items), StoreError> {
        match self.opened.take() {
            Some(items) => Ok((self.revision, items)),
            None => read(&self.path()).map(|contents| (contents.revision, contents.items)),
        }
    }

    fn compare_and_swap(&mut self, revision: u64, writes: Writes) -> Result<u64, StoreError> {
        if revision != self.revision {
            return Err(StoreError::Conflict);
        }

        self.opened = None;
        if self.size_bytes >= self.rewrite_at_bytes {
            optional(self.rewrite())?;
            self.rewritten_bytes = self.size_bytes;
            self.rewrite_at_bytes = MIN_REWRITE_BYTES.max(2 * self.size_bytes);
        }
        self.append(&Record::encode(revision + 1, self.synced_bytes, &writes))?;
        self.file.sync_data().map_err(|error| self.unknown(&error))?;
        self.revision = revision + 1;
        self.synced_bytes = self.size_bytes;
        self.vouch()?;
        self.keep_headroom();
        Ok(self.revision)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn put(store: &mut FileStore, key: &str, value: Value) {
        store
            .compare_and_swap(store.revision, vec![super::super::store::put(key.into(), value)])
            .unwrap();
    }

    fn with_two_keys() -> (tempfile::TempDir, Vec<u8>, usize) {
        let directory = tempfile::tempdir().unwrap();
        let mut store = FileStore::open(directory.path()).unwrap();
        put(&mut store, "a", json!(1));
        let second = store.size_bytes as usize;
        put(&mut store, "b", json!(2));
        let bytes = fs::read(store.path()).unwrap();
        (directory, bytes, second)
    }

    fn reopen(directory: &Path, bytes: &[u8]) -> Result<usize, StoreError> {
        fs::write(directory.join(FileStore::NAME), bytes).unwrap();
        Ok(FileStore::open(directory)?.get()?.1.len())
    }

    #[test]
    fn a_flipped_byte_never_loses_a_key_in_silence() {
        let (directory, bytes, _) = with_two_keys();
        for at in (0..bytes.len()).filter(|at| at % SECTOR_BYTES < 64) {
            let mut flipped = bytes.clone();
            flipped[at] ^= 0x10;
            assert!(
                matches!(
                    reopen(directory.path(), &flipped),
                    Ok(2) | Err(StoreError::Unreadable(_))
                ),
                "{at}"
            );
        }
    }

    #[test]
    fn a_torn_transaction_is_dropped_whole() {
        let (directory, bytes, second) = with_two_keys();
        for end in second..second + HEADER_BYTES + 9 {
            assert_eq!(reopen(directory.path(), &bytes[..end]).unwrap(), 1);
            assert_eq!(
                fs::read(directory.path().join(FileStore::NAME)).unwrap().len(),
                end,
                "opening cut the file"
            );
            put(&mut FileStore::open(directory.path()).unwrap(), "c", json!(3));
            assert!(
                FileStore::open(directory.path()).unwrap().get().unwrap().1.keys().eq(["a", "c"])
            );
        }
    }

    #[test]
    fn a_rewrite_that_cannot_begin_costs_no_transaction() {
        let directory = tempfile::tempdir().unwrap();
        let mut store = FileStore::open(directory.path()).unwrap();
        fs::create_dir(directory.path().join("catalog.tmp")).unwrap();
        (0..20).for_each(|round| put(&mut store, "a", json!([round, "x".repeat(100_000)])));
        assert_eq!(FileStore::open(directory.path()).unwrap().get().unwrap().0, 20);
    }

    #[test]
    fn the_file_stays_small_and_a_stale_revision_conflicts() {
        let directory = tempfile::tempdir().unwrap();
        let mut store = FileStore::open(directory.path()).unwrap();
        (0..40).for_each(|round| put(&mut store, "a", json!([round, "x".repeat(100_000)])));
        assert!(store.size_bytes < 2 * MIN_REWRITE_BYTES);
        assert!(matches!(store.compare_and_swap(3, Writes::new()), Err(StoreError::Conflict)));
        let (revision, items) = FileStore::open(directory.path()).unwrap().get().unwrap();
        assert_eq!((revision, &items["a"].get()[..4]), (40, "[39,"));
    }
}
