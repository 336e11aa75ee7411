//! Finds the files of a backup that an earlier backup, or an interrupted attempt, has already.
//!
//! A log file never changes once it is written, and its first block has a salt that is random for each file. A file with the
//! same name, size, first block and last block is therefore the same file, and so is its index.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use super::backup::{Part, Reader};
use crate::cli::Failure;
use crate::log::format::BLOCK_BYTES;
use crate::runtime::{files, sync_directory};
use crate::server::data_dir;

fn has_ending(part: &Part, endings: [&str; 2]) -> bool {
    part.path.extension().is_some_and(|own| endings.iter().any(|ending| own == *ending))
}

/// Marks in `is_there` the files of which `read_old` has the same bytes, and returns their indexes. `read_old` returns `None`
/// if it has no file of that name and size.
pub fn find_same(
    parts: &[Part],
    is_there: &mut [bool],
    read: Reader<'_>,
    read_old: impl Fn(&Part, Range<u64>) -> Option<Vec<u8>>,
) -> Result<Vec<usize>, Failure> {
    let mut found = Vec::new();
    for (index, part) in parts.iter().enumerate() {
        // An index follows its log file in the list.
        let is_index =
            has_ending(part, ["idx", "pdx"]) && index > 0 && found.last() == Some(&(index - 1));
        if is_there[index] || part.size == 0 || !(is_index || has_ending(part, ["seg", "pack"])) {
            continue;
        }
        let block_bytes = part.size.min(BLOCK_BYTES as u64);
        let is_same = |range: Range<u64>| match read_old(part, range.clone()) {
            Some(old) => read(index, range).map(|new| new.starts_with(&old)),
            None => Ok(false),
        };
        if is_same(part.size - block_bytes..part.size)? && is_same(0..block_bytes)? {
            is_there[index] = true;
            found.push(index);
        }
    }
    Ok(found)
}

/// Keeps brokers out of a base, which must be a finished backup.
pub fn take_base(base: &Path) -> Result<Option<File>, Failure> {
    if !base.join(data_dir::BACKUP_MARK).exists() {
        return Err(Failure::failed(format!(
            "{} cannot be a base: it is not a backup, a broker has run in it, or an older Geminga has made it",
            base.display()
        )));
    }
    data_dir::check_catalog_exists(base)
        .and_then(|()| data_dir::take_to_read(base))
        .map_err(Failure::failed)
}

fn read_in(directory: &Path) -> impl Fn(&Part, Range<u64>) -> Option<Vec<u8>> {
    move |part, range| {
        let file = File::open(directory.join(&part.path)).ok()?;
        let mut bytes = vec![0; (range.end - range.start) as usize];
        (file.metadata().ok()?.len() == part.size
            && file.read_exact_at(&mut bytes, range.start).is_ok())
        .then_some(bytes)
    }
}

/// A file system that has no hard links, or is not the base's, gets a copy.
fn link(from: &Path, to: &Path) -> io::Result<()> {
    let directory = to.parent().expect("a log file is in its shard's directory");
    data_dir::create(directory)?;
    fs::hard_link(from, to).or_else(|_| {
        let unfinished = directory.join("copying.tmp");
        fs::copy(from, &unfinished)?;
        File::open(&unfinished)?.sync_all().and_then(|()| fs::rename(&unfinished, to))
    })?;
    sync_directory(directory)
}

/// Leaves in `to` only the files that are still right, and adds those of the base. Returns which files it then has.
pub fn fill_directory(
    to: &Path,
    base: Option<&Path>,
    parts: &[Part],
    read: Reader<'_>,
) -> Result<Vec<bool>, Failure> {
    let failed =
        |error: io::Error| Failure::failed(format!("cannot write in {}: {error}", to.display()));
    let (mut is_there, mut stale) = (vec![false; parts.len()], Vec::new());
    let kept = find_same(parts, &mut is_there, read, read_in(to))?;
    let kept = HashSet::<_>::from_iter(kept.into_iter().map(|index| to.join(&parts[index].path)));
    for shards in [data_dir::SHARDS, data_dir::POOLS] {
        let mut note = |path: &Path, _| {
            stale.extend((path.is_file() && !kept.contains(path)).then(|| path.to_owned()))
        };
        files::each_size(&to.join(shards), &mut note).map_err(failed)?;
    }
    stale.iter().try_for_each(fs::remove_file).map_err(failed)?;
    if let Some(base) = base {
        for index in find_same(parts, &mut is_there, read, read_in(base))? {
            link(&base.join(&parts[index].path), &to.join(&parts[index].path)).map_err(failed)?;
        }
    }
    Ok(is_there)
}
