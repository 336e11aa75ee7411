//! A real directory. On a core, data goes through io_uring and the rest through the helper thread.
//! Anywhere else every operation blocks, and its future is ready at once.

use std::cell::Cell;
use std::fs;
use std::io;
use std::ops::Deref;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;

use glommio::GlommioError;
use glommio::io::{DmaFile, OpenOptions};
use glommio::sync::Semaphore;

use super::disk::{Disk, File, IoFuture, ReadBytes};
use super::{files, host};

const BLOCK_BYTES: usize = 4096;

pub struct LocalDisk {
    directory: PathBuf,
    /// Kept open, so that a sync cannot fail for want of a descriptor.
    handle: Arc<fs::File>,
    /// Present on a core.
    opener: Option<Rc<Opener>>,
}

/// The system's own error. glommio's conversion would lose its number.
fn plain(error: GlommioError<()>) -> io::Error {
    match error {
        GlommioError::EnhancedIoError { source, .. } => source,
        other => other.into(),
    }
}

struct Opener {
    /// glommio panics if a file is removed while it is being opened, so the two take turns.
    turn: Semaphore,
    polling_is_off: Cell<bool>,
}

impl Opener {
    /// It runs as a task of its own. A caller that stopped polling for a while would otherwise keep
    /// the turn, and might be waiting for a file itself.
    async fn in_turn<T: 'static>(
        self: Rc<Self>,
        work: impl Future<Output = io::Result<T>> + 'static,
    ) -> io::Result<T> {
        let task = glommio::spawn_local(async move {
            let _turn = self.turn.acquire_permit(1).await?;
            work.await
        });
        task.detach().await.unwrap_or_else(|| Err(io::ErrorKind::Interrupted.into()))
    }

    async fn open(self: Rc<Self>, path: PathBuf, options: OpenOptions) -> io::Result<UringFile> {
        self.clone().in_turn(async move { self.open_alone(&path, &options).await }).await
    }

    async fn open_alone(&self, path: &Path, options: &OpenOptions) -> io::Result<UringFile> {
        if !self.polling_is_off.get() {
            // glommio decides once per device whether to busy-poll for completions, by trying a
            // polled read of the first file that it opens. An unwritten block passes that test on
            // any device, and the core then spins through every write. A file opened write-only
            // always fails it.
            OpenOptions::new()
                .write(true)
                .dma_open(path)
                .await
                .map_err(plain)?
                .close()
                .await
                .map_err(plain)?;
            self.polling_is_off.set(true);
        }
        Ok(UringFile(Rc::new(options.dma_open(path).await.map_err(plain)?)))
    }
}

impl LocalDisk {
    pub fn on_core(directory: PathBuf) -> io::Result<Self> {
        let opener = Opener { turn: Semaphore::new(1), polling_is_off: Cell::new(false) };
        Ok(Self { opener: Some(Rc::new(opener)), ..Self::blocking(directory)? })
    }

    pub fn blocking(directory: PathBuf) -> io::Result<Self> {
        Ok(Self { handle: fs::File::open(&directory)?.into(), directory, opener: None })
    }

    fn run<T: Send + 'static>(
        &self,
        name: &str,
        work: impl FnOnce(&Path) -> io::Result<T> + Send + 'static,
    ) -> IoFuture<T> {
        let (path, is_on_core) = (self.path(name), self.opener.is_some());
        Box::pin(async move {
            if is_on_core {
                glommio::executor().spawn_blocking(move || work(&path)).await
            } else {
                work(&path)
            }
        })
    }

    /// For what takes a name away from a file.
    fn unlink(
        &self,
        name: &str,
        work: impl FnOnce(&Path) -> io::Result<()> + Send + 'static,
    ) -> IoFuture<()> {
        let done = self.run(name, work);
        match self.opener.clone() {
            Some(opener) => Box::pin(opener.in_turn(done)),
            None => done,
        }
    }
}

/// A writer holds this lock, and so does every write that it left in flight when it was killed.
fn open_locked(path: &Path) -> io::Result<fs::File> {
    let file = fs::File::options().read(true).write(true).open(path)?;
    host::retry_for_a_moment(|| file.try_lock().map_err(io::Error::from)).map(|()| file)
}

impl Disk for LocalDisk {
    fn path(&self, name: &str) -> PathBuf {
        self.directory.join(name)
    }

    fn random(&self) -> u64 {
        std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), 0)
    }

    fn allocate(&self, name: &str, size_bytes: u64) -> IoFuture<()> {
        self.run(name, move |path| files::allocate(path, size_bytes))
    }

    fn open_for_writing(&self, name: &str) -> IoFuture<Rc<dyn File>> {
        let (locked, opener, path) =
            (self.run(name, open_locked), self.opener.clone(), self.path(name));
        Box::pin(async move {
            let locked = locked.await?;
            let Some(opener) = opener else {
                return Ok(Rc::new(PlainFile(locked)) as Rc<dyn File>);
            };
            drop(locked);
            let mut options = OpenOptions::new();
            options.read(true).write(true).custom_flags(libc::O_DSYNC);
            let file = opener.open(path, options).await?;
            // SAFETY: the descriptor is open, and the call touches no memory of ours.
            if unsafe { libc::flock(file.0.as_raw_fd(), libc::LOCK_EX | libc::LOCK_NB) } != 0 {
                return Err(io::Error::last_os_error());
            }
            Ok(Rc::new(file) as Rc<dyn File>)
        })
    }

    fn open_for_reading(&self, name: &str) -> IoFuture<Rc<dyn File>> {
        let (opener, path) = (self.opener.clone(), self.path(name));
        Box::pin(async move {
            Ok(match opener {
                Some(opener) => {
                    let mut options = OpenOptions::new();
                    options.read(true);
                    Rc::new(opener.open(path, options).await?) as Rc<dyn File>
                }
                None => Rc::new(PlainFile(fs::File::open(path)?)),
            })
        })
    }

    fn size_bytes(&self, name: &str) -> IoFuture<u64> {
        self.run(name, |path| Ok(fs::metadata(path)?.len()))
    }

    fn free_bytes(&self) -> IoFuture<u64> {
        let handle = self.handle.clone();
        self.run("", move |_| Ok(host::space_of(&handle)?.free_bytes))
    }

    fn read(&self, name: &str, max_bytes: u64) -> IoFuture<Vec<u8>> {
        self.run(name, move |path| files::read_start(path, max_bytes))
    }

    fn write(&self, name: &str, contents: Vec<u8>) -> IoFuture<()> {
        self.run(name, move |path| fs::write(path, contents))
    }

    fn sync(&self, name: &str) -> IoFuture<()> {
        self.run(name, |path| fs::File::open(path)?.sync_all())
    }

    fn rename(&self, from: &str, to: &str) -> IoFuture<()> {
        let to = self.path(to);
        self.unlink(from, move |from| fs::rename(from, to))
    }

    fn remove(&self, name: &str) -> IoFuture<()> {
        self.unlink(name, |path| match fs::remove_file(path) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
            _ => Ok(()),
        })
    }

    fn sync_directory(&self) -> IoFuture<()> {
        let handle = self.handle.clone();
        self.run("", move |_| handle.sync_all())
    }
}

struct PlainFile(fs::File);

impl File for PlainFile {
    fn write(
        &self,
        position: u64,
        size_bytes: usize,
        fill: &mut dyn FnMut(&mut [u8]),
    ) -> IoFuture<()> {
        let mut bytes = vec![0; size_bytes];
        fill(&mut bytes);
        Box::pin(std::future::ready(
            self.0.write_all_at(&bytes, position).and_then(|()| self.0.sync_data()),
        ))
    }

    fn read(&self, position: u64, size_bytes: usize) -> IoFuture<ReadBytes> {
        let read = files::read_uncached(&self.0, position, size_bytes);
        Box::pin(std::future::ready(read.map(|bytes| Box::new(bytes) as ReadBytes)))
    }
}

struct UringFile(Rc<DmaFile>);

impl File for UringFile {
    fn write(
        &self,
        mut position: u64,
        size_bytes: usize,
        fill: &mut dyn FnMut(&mut [u8]),
    ) -> IoFuture<()> {
        let file = self.0.clone();
        let mut buffer = file.alloc_dma_buffer(size_bytes);
        fill(buffer.as_bytes_mut());
        let mut buffer = Rc::new(buffer);
        Box::pin(async move {
            loop {
                let written = file.write_rc_at(buffer.clone(), position).await.map_err(plain)?;
                if written == buffer.len() {
                    return Ok(());
                }
                let written = written - written % BLOCK_BYTES;
                if written == 0 {
                    return Err(io::ErrorKind::WriteZero.into());
                }
                let mut rest = file.alloc_dma_buffer(buffer.len() - written);
                rest.as_bytes_mut().copy_from_slice(&buffer.as_bytes()[written..]);
                (buffer, position) = (Rc::new(rest), position + written as u64);
            }
        })
    }

    fn read(&self, position: u64, size_bytes: usize) -> IoFuture<ReadBytes> {
        let file = self.0.clone();
        Box::pin(async move {
            // glommio's unaligned read miscounts at the end of a file, and takes a partition's
            // alignment from the wrong device, so whole blocks are read and trimmed here.
            let skip = position as usize % BLOCK_BYTES;
            let whole = (skip + size_bytes).next_multiple_of(BLOCK_BYTES);
            let blocks =
                file.read_at_aligned(position - skip as u64, whole).await.map_err(plain)?;
            let range = skip.min(blocks.len())..(skip + size_bytes).min(blocks.len());
            Ok(Box::new(Trimmed { blocks, range }) as ReadBytes)
        })
    }
}

struct Trimmed {
    blocks: glommio::io::ReadResult,
    range: std::ops::Range<usize>,
}

impl Deref for Trimmed {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.blocks[self.range.clone()]
    }
}
