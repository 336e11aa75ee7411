//! Blocking file operations. A core runs them on its helper thread.

use std::fs::{self, File, Metadata};
use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::time::{Duration, UNIX_EPOCH};

use serde::{Deserialize, Serialize};

/// Sets the umask so that only the owner can access the files and directories created from now on.
pub fn keep_new_files_private() {
    // SAFETY: the call cannot fail, and touches no memory.
    unsafe { libc::umask(0o077) };
}

pub fn is_root() -> bool {
    // SAFETY: the call cannot fail, and touches no memory.
    unsafe { libc::geteuid() == 0 }
}

/// Makes the directory's list of files durable.
pub fn sync_directory(directory: &Path) -> io::Result<()> {
    File::open(directory)?.sync_all()
}

/// Creates or empties a file, and writes it. Each piece is synced before the next is written, since
/// the log's writes would otherwise queue at the disk behind the whole file. The caller syncs the
/// last piece.
pub(super) fn write_in_pieces(path: &Path, contents: &[u8]) -> io::Result<()> {
    const PIECE_BYTES: usize = 2 << 20;
    let mut file = File::create(path)?;
    for (index, piece) in contents.chunks(PIECE_BYTES).enumerate() {
        if index > 0 {
            file.sync_data()?;
        }
        file.write_all(piece)?;
    }
    Ok(())
}

/// Replaces a file atomically, and returns the new file. After an error the old file is still in
/// place. The change is durable once the directory is fsynced.
pub fn swap_file(directory: &Path, name: &str, contents: &[u8]) -> io::Result<File> {
    let temporary = directory.join(format!("{name}.tmp"));
    let mut file = File::create(&temporary)?;
    let written = file.write_all(contents).and_then(|()| file.sync_all());
    match written.and_then(|()| fs::rename(&temporary, directory.join(name))) {
        Ok(()) => Ok(file),
        Err(error) => fs::remove_file(&temporary).and(Err(error)),
    }
}

/// Replaces a file atomically and durably.
pub fn replace_file(directory: &Path, name: &str, contents: &[u8]) -> io::Result<()> {
    swap_file(directory, name, contents).and_then(|_| sync_directory(directory))
}

/// Preallocates space. Does nothing on a file system that does not support preallocation.
fn fallocate(file: &File, mode: libc::c_int, size_bytes: u64) -> io::Result<()> {
    if size_bytes == 0 {
        return Ok(());
    }
    // SAFETY: the descriptor is open, and the call touches no memory of ours.
    if unsafe { libc::fallocate(file.as_raw_fd(), mode, 0, size_bytes as libc::off_t) } == 0 {
        return Ok(());
    }
    let error = io::Error::last_os_error();
    if error.raw_os_error() == Some(libc::EOPNOTSUPP) { Ok(()) } else { Err(error) }
}

/// Sets space aside for the file to grow to this size, without making it longer.
pub fn reserve_growth(file: &File, size_bytes: u64) -> io::Result<()> {
    fallocate(file, libc::FALLOC_FL_KEEP_SIZE, size_bytes)
}

pub(super) fn allocate(path: &Path, size_bytes: u64) -> io::Result<()> {
    let file = File::options().write(true).create(true).truncate(false).open(path)?;
    let had_bytes = file.metadata()?.len();
    match fallocate(&file, 0, size_bytes) {
        Ok(()) => file.set_len(size_bytes),
        // A failed `fallocate` keeps the blocks that it did allocate, so truncate them away.
        Err(error) => file.set_len(had_bytes).and(Err(error)),
    }
}

pub(super) fn read_start(path: &Path, max_bytes: u64) -> io::Result<Vec<u8>> {
    let mut contents = Vec::new();
    File::open(path)?.take(max_bytes).read_to_end(&mut contents)?;
    Ok(contents)
}

/// Reads `size_bytes`, or fewer at the end of the file, and leaves none of them in the page cache.
/// Cached pages are dropped first, because a direct write may have made them stale.
pub fn read_uncached(file: &File, position: u64, size_bytes: usize) -> io::Result<Vec<u8>> {
    let advise = |advice| {
        // SAFETY: the descriptor is open, and the call touches no memory of ours.
        match unsafe {
            libc::posix_fadvise(
                file.as_raw_fd(),
                position as libc::off_t,
                size_bytes as libc::off_t,
                advice,
            )
        } {
            0 => Ok(()),
            number => Err(io::Error::from_raw_os_error(number)),
        }
    };
    advise(libc::POSIX_FADV_RANDOM).and(advise(libc::POSIX_FADV_DONTNEED))?;
    let mut bytes =
        vec![0; size_bytes.min(file.metadata()?.len().saturating_sub(position) as usize)];
    file.read_exact_at(&mut bytes, position)?;
    advise(libc::POSIX_FADV_DONTNEED).map(|()| bytes)
}

/// Calls `visit` with each file and directory from `path` down, and the space that it uses. Files
/// deleted during the walk are skipped.
pub fn each_size(path: &Path, visit: &mut impl FnMut(&Path, u64)) -> io::Result<()> {
    let metadata = match fs::metadata(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
        other => other?,
    };
    visit(path, metadata.blocks() * 512);
    if metadata.is_dir() {
        for entry in fs::read_dir(path)? {
            match each_size(&entry?.path(), visit) {
                // A mount point has `lost+found`, which is not ours.
                Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {}
                other => other?,
            }
        }
    }
    Ok(())
}

/// Identifies a file or directory across renames, reboots and new containers. A copy has a
/// different identity.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FileIdentity {
    inode: u64,
    /// The creation time, which some file systems do not record.
    created: Option<Duration>,
}

impl FileIdentity {
    pub fn of(file: &Metadata) -> Self {
        let created = file.created().ok().and_then(|time| time.duration_since(UNIX_EPOCH).ok());
        Self { inode: file.ino(), created }
    }

    pub fn matches(&self, file: &Metadata) -> bool {
        let now = Self::of(file);
        self.inode == now.inode
            && self.created.zip(now.created).is_none_or(|(one, other)| one == other)
    }
}
