//! A backup in an object store. Each file is a sequence of objects, and the file list is written
//! last.

use std::cell::RefCell;
use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet, VecDeque};
use std::fs::{self, DirBuilder};
use std::io;
use std::ops::Range;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use futures_lite::future::block_on;
use serde::{Deserialize, Serialize};

use super::backup::{Part, Reader};
use super::incremental;
use super::inspect::{Inspection, inspect};
use crate::cli::Failure;
use crate::cli::output::bytes_bar;
use crate::log::format::FORMAT_VERSION;
use crate::remote::{self, Bucket, OBJECT_BYTES, Stub};

const LIST: &str = "backup.json";
/// Lists the files of the attempt that is under way, so that another attempt can go on from it.
const BEGUN: &str = "begun.json";
const MAX_LIST_BYTES: u64 = 1 << 30;
const UPLOADS_AT_ONCE: usize = 4;

#[derive(Serialize, Deserialize)]
struct List {
    format: u16,
    files: Vec<Part>,
}

/// A backup's place, and the places of the earlier backups that it has needed so far.
pub struct BucketBackup(Bucket, RefCell<HashMap<String, Bucket>>);

/// A directory that is removed when this is dropped.
struct Scratch(PathBuf);

impl Scratch {
    fn new() -> Result<Self, Failure> {
        let path = std::env::temp_dir().join(format!("geminga-backup-{:016x}", fastrand::u64(..)));
        DirBuilder::new().mode(0o700).create(&path).map_err(|error| {
            Failure::failed(format!(
                "cannot create {}, which checking a backup needs: {error}; set TMPDIR",
                path.display()
            ))
        })?;
        Ok(Self(path))
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        _ = fs::remove_dir_all(&self.0);
    }
}

/// Waits for the oldest uploads, until at most `most` are left.
fn finish(
    uploads: &mut VecDeque<impl Future<Output = io::Result<()>>>,
    most: usize,
) -> Result<(), Failure> {
    uploads
        .drain(..uploads.len().saturating_sub(most))
        .try_for_each(block_on)
        .map_err(Failure::failed)
}

impl BucketBackup {
    pub fn open(url: &str) -> Result<Self, Failure> {
        Bucket::open(url).map(|bucket| Self(bucket, RefCell::default())).map_err(Failure::usage)
    }

    fn stub(&self, part: &Part) -> Stub {
        Stub::in_folder(
            part.base.as_deref().unwrap_or(&self.0.url),
            format!("files/{}", part.path.display()),
            part.size,
        )
    }

    /// Uploads an object. The upload starts immediately, on the object store's threads.
    fn put(&self, key: String, bytes: Vec<u8>) -> impl Future<Output = io::Result<()>> + use<> {
        let bucket = self.0.clone();
        remote::run(async move { bucket.put(&key, vec![bytes.into()]).await })
    }

    /// Refuses a missing bucket, or a prefix that has anything but an interrupted backup, whose files it returns. Also
    /// tests, before the upload, that the scratch directory for checking the backup can be created.
    pub fn check_unused(&self) -> Result<Vec<Part>, Failure> {
        Scratch::new()?;
        let bucket = self.0.clone();
        let is_empty = remote::run(async move {
            bucket.check().await?;
            bucket.is_empty().await
        });
        if block_on(is_empty).map_err(Failure::failed)? {
            return Ok(Vec::new());
        }
        let interrupted =
            if self.read_list(LIST)?.is_none() { self.read_list(BEGUN)? } else { None };
        interrupted.ok_or_else(|| {
            Failure::failed(format!("{} is not empty; choose a new prefix", self.0.url))
        })
    }

    fn keys(&self, part: &Part) -> impl Iterator<Item = String> {
        let stub = self.stub(part);
        (0..part.size.div_ceil(OBJECT_BYTES)).map(move |place| stub.key(place))
    }

    fn delete(&self, keys: Vec<String>) -> Result<(), Failure> {
        let bucket = self.0.clone();
        block_on(remote::run(async move { bucket.delete(&keys).await })).map_err(Failure::failed)
    }

    fn write_list(&self, name: &str, parts: &[Part]) -> Result<(), Failure> {
        let list = serde_json::to_vec(&List { format: FORMAT_VERSION, files: parts.to_vec() })
            .map_err(Failure::failed)?;
        block_on(self.put(name.into(), list)).map_err(Failure::failed)
    }

    /// Uploads the files that neither an interrupted attempt nor the base has, and marks the others in what it returns.
    pub fn write_all(
        &self,
        parts: &mut [Part],
        earlier: [Vec<Part>; 2],
        read: Reader<'_>,
    ) -> Result<Vec<bool>, Failure> {
        let mut is_there = vec![false; parts.len()];
        for old in &earlier {
            let by_path = HashMap::<_, _>::from_iter(old.iter().map(|part| (&part.path, part)));
            let read_old = |part: &Part, range| {
                self.read(by_path.get(&part.path).filter(|old| old.size == part.size)?, range).ok()
            };
            for index in incremental::find_same(parts, &mut is_there, read, read_old)? {
                parts[index].base = by_path[&parts[index].path].base.clone();
            }
        }
        let kept = parts
            .iter()
            .zip(&is_there)
            .filter(|(part, is_there)| **is_there && part.base.is_none());
        let kept = HashSet::<_>::from_iter(kept.map(|(part, _)| &part.path));
        let stale = earlier[0].iter().filter(|old| old.base.is_none() && !kept.contains(&old.path));
        self.delete(stale.flat_map(|old| self.keys(old)).collect())?;
        self.write_list(BEGUN, parts)?;
        self.upload(parts, &is_there, read)?;
        self.write_list(LIST, parts)?;
        self.delete(vec![BEGUN.into()])?;
        Ok(is_there)
    }

    fn upload(&self, parts: &[Part], is_there: &[bool], read: Reader<'_>) -> Result<(), Failure> {
        let missing = || parts.iter().enumerate().filter(|(index, _)| !is_there[*index]);
        let (bar, mut uploads) =
            (bytes_bar(missing().map(|(_, part)| part.size).sum()), VecDeque::new());
        for (index, part) in missing() {
            let mut bytes = Vec::new();
            for (key, start) in self.keys(part).zip((0..).step_by(OBJECT_BYTES as usize)) {
                let size_bytes = OBJECT_BYTES.min(part.size - start) as usize;
                while bytes.len() < size_bytes {
                    match read(index, start + bytes.len() as u64..part.size)? {
                        more if more.is_empty() => return Err(part.cut_short()),
                        more => bytes.extend(more),
                    }
                }
                // A file's last object is written after its others, so that it shows that the file is whole.
                let most = if start > 0 && start + OBJECT_BYTES >= part.size {
                    0
                } else {
                    UPLOADS_AT_ONCE - 1
                };
                finish(&mut uploads, most)?;
                let rest = bytes.split_off(size_bytes);
                uploads.push_back(self.put(key, std::mem::replace(&mut bytes, rest)));
                bar.inc(size_bytes as u64);
            }
        }
        bar.finish_and_clear();
        finish(&mut uploads, 0)
    }

    fn read_list(&self, name: &'static str) -> Result<Option<Vec<Part>>, Failure> {
        let (bucket, url) = (self.0.clone(), &self.0.url);
        let found = remote::run(async move { bucket.get_small(name, MAX_LIST_BYTES).await });
        let Some(bytes) = block_on(found).map_err(Failure::failed)? else { return Ok(None) };
        match serde_json::from_slice::<List>(&bytes) {
            Ok(List { format, .. }) if format > FORMAT_VERSION => Err(Failure::failed(format!(
                "{url} has format version {format}, and this Geminga opens up to {FORMAT_VERSION}; use a newer one"
            ))),
            Ok(List { files, .. }) if files.iter().all(Part::is_inside) => Ok(Some(files)),
            _ => Err(Failure::failed(format!("{url}/{name} is damaged"))),
        }
    }

    /// The files of a backup that was finished.
    pub fn list(&self) -> Result<Vec<Part>, Failure> {
        self.read_list(LIST)?.ok_or_else(|| {
            Failure::failed(format!(
                "{} has no {LIST}, so it is no backup, or one that was not finished",
                self.0.url
            ))
        })
    }

    /// Like `list`, and each file names the backup that has its objects.
    pub fn list_as_base(&self) -> Result<Vec<Part>, Failure> {
        let own =
            |part: Part| Part { base: part.base.or_else(|| Some(self.0.url.to_string())), ..part };
        Ok(self.list()?.into_iter().map(own).collect())
    }

    /// The bytes of a file from the range's start, up to the end of the range or of the object that has its start.
    pub fn read(&self, part: &Part, range: Range<u64>) -> Result<Vec<u8>, Failure> {
        let bucket = match &part.base {
            None => self.0.clone(),
            Some(url) => match self.1.borrow_mut().entry(url.clone()) {
                Entry::Occupied(known) => known.get().clone(),
                Entry::Vacant(place) => {
                    place.insert(Bucket::open(url).map_err(Failure::failed)?).clone()
                }
            },
        };
        let place = range.start / OBJECT_BYTES;
        let (key, start) = (self.stub(part).key(place), place * OBJECT_BYTES);
        let range = range.start - start..OBJECT_BYTES.min(range.end - start);
        let bytes = block_on(remote::run(async move { bucket.get(&key, range).await }));
        let of_base = part
            .base
            .as_ref()
            .map(|url| format!("; this backup needs its base, {url}"))
            .unwrap_or_default();
        bytes.map(Vec::from).map_err(|error| Failure::failed(format!("{error}{of_base}")))
    }

    pub fn inspect(&self) -> Result<Inspection, Failure> {
        self.as_directory(inspect)
    }

    /// Shows the backup as a tiered data directory whose shards have only stubs, so that it takes no room on this machine.
    pub fn as_directory<T>(
        &self,
        read: impl FnOnce(&Path) -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        let scratch = Scratch::new()?;
        let failed = |error: io::Error| {
            Failure::failed(format!("cannot check the backup in {}: {error}", scratch.0.display()))
        };
        for part in self.list()? {
            let path = scratch.0.join(&part.path);
            match part.path.parent().filter(|directory| *directory != Path::new("")) {
                Some(directory) => fs::create_dir_all(scratch.0.join(directory))
                    .and_then(|()| self.stub(&part).write_in_place_of(&path)),
                None => {
                    let starts = (0..part.size).step_by(OBJECT_BYTES as usize);
                    let pieces = starts.map(|start| self.read(&part, start..part.size));
                    fs::write(path, pieces.collect::<Result<Vec<_>, _>>()?.concat())
                }
            }
            .map_err(failed)?;
        }
        read(&scratch.0)
    }
}
