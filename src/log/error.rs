//! What can go wrong with stored data. Each error names its file.

use std::io;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::runtime::Disk;

#[derive(Debug, thiserror::Error)]
pub enum LogError {
    #[error("cannot {action} {}: {source}", path.display())]
    Io { action: &'static str, path: PathBuf, source: io::Error },
    /// A failed fsync. It is never retried, because the kernel may have dropped the data and would
    /// then report success.
    #[error("cannot sync {}: {source}", path.display())]
    Sync { path: PathBuf, source: io::Error },
    #[error("{} is damaged: {what}", path.display())]
    Damaged { path: PathBuf, what: String },
    #[error("{} has format version {version}, which only a newer Geminga can open", path.display())]
    Newer { path: PathBuf, version: u16 },
    #[error("{} has a record that only a newer Geminga can read", path.display())]
    NewerRecord { path: PathBuf },
}

impl LogError {
    pub fn damaged(disk: &dyn Disk, name: &str, what: impl Into<String>) -> Self {
        Self::Damaged { path: disk.path(name), what: what.into() }
    }

    /// Whether space or file descriptors ran out, or a remote store is unreachable. Such errors are
    /// temporary and do not mean that data is damaged.
    pub fn is_shortage(&self) -> bool {
        let Self::Io { source, .. } = self else { return false };
        source.kind() == io::ErrorKind::NetworkDown
            || matches!(
                source.raw_os_error(),
                Some(libc::ENOSPC | libc::EDQUOT | libc::EMFILE | libc::ENFILE)
            )
    }

    pub fn is_out_of_descriptors(&self) -> bool {
        matches!(self, Self::Io { source, .. } if matches!(source.raw_os_error(), Some(libc::EMFILE | libc::ENFILE)))
    }

    pub fn is_out_of_space(&self) -> bool {
        matches!(self, Self::Io { source, .. } if matches!(source.raw_os_error(), Some(libc::ENOSPC | libc::EDQUOT)))
    }

    /// Whether a file is bad or missing, rather than out of reach.
    pub fn is_damage(&self) -> bool {
        self.is_missing() || matches!(self, Self::Damaged { .. })
    }

    /// Whether only a newer release can read the file.
    pub fn is_newer(&self) -> bool {
        matches!(self, Self::Newer { .. } | Self::NewerRecord { .. })
    }

    pub(super) fn is_missing(&self) -> bool {
        matches!(self, Self::Io { source, .. } if source.kind() == io::ErrorKind::NotFound)
    }
}

static DAMAGE_FOUND: AtomicU64 = AtomicU64::new(0);

/// Counts one finding of damaged data. The count belongs to the process, because a replica that finds damage is
/// closed and replaced.
pub fn count_damage() {
    DAMAGE_FOUND.fetch_add(1, Ordering::Relaxed);
}

pub fn damage_found() -> u64 {
    DAMAGE_FOUND.load(Ordering::Relaxed)
}

/// Adds the action and the file to an I/O error.
pub(super) trait OnFile<T> {
    fn on(self, action: &'static str, disk: &dyn Disk, name: &str) -> Result<T, LogError>;
}

impl<T> OnFile<T> for io::Result<T> {
    fn on(self, action: &'static str, disk: &dyn Disk, name: &str) -> Result<T, LogError> {
        self.map_err(|source| LogError::Io { action, path: disk.path(name), source })
    }
}
