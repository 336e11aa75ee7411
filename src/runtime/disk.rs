//! What a log needs of a directory, as traits, so that tests can put a faulty disk in its place.
//! Each operation is one step of the kernel's, so the syncs that a crash depends on are the log's to order.

use std::future::Future;
use std::io;
use std::ops::Deref;
use std::path::PathBuf;
use std::pin::Pin;
use std::rc::Rc;

/// An operation in progress. Dropping it may or may not cancel it.
pub type IoFuture<T> = Pin<Box<dyn Future<Output = io::Result<T>>>>;

/// What keeps a directory's files.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Medium {
    Device,
    /// A device, with a larger store behind it for files that no longer change.
    Tiered,
    /// No write tears, and none is quicker for having been made before.
    Objects,
}

/// One directory. A file's contents and size are durable only after [`Disk::sync`], and its name only
/// after [`Disk::sync_directory`].
pub trait Disk {
    /// Where `name` is, for messages.
    fn path(&self, name: &str) -> PathBuf;

    /// A number that nobody can guess. It is here so that a seed can reproduce every byte of a test.
    fn random(&self) -> u64;

    /// Makes a file this long, creating it if need be, with all its space set aside.
    fn allocate(&self, name: &str, size_bytes: u64) -> IoFuture<()>;

    /// Waits until no write from an earlier process can still land in the file.
    fn open_for_writing(&self, name: &str) -> IoFuture<Rc<dyn File>>;

    fn open_for_reading(&self, name: &str) -> IoFuture<Rc<dyn File>>;

    fn size_bytes(&self, name: &str) -> IoFuture<u64>;

    /// What the file system has left.
    fn free_bytes(&self) -> IoFuture<u64>;

    /// Reads up to `max_bytes` from the start of a file.
    fn read(&self, name: &str, max_bytes: u64) -> IoFuture<Vec<u8>>;

    /// Creates a file, or empties it, and writes it whole.
    fn write(&self, name: &str, contents: Vec<u8>) -> IoFuture<()>;

    fn sync(&self, name: &str) -> IoFuture<()>;

    fn rename(&self, from: &str, to: &str) -> IoFuture<()>;

    /// Removes a file if it is there.
    fn remove(&self, name: &str) -> IoFuture<()>;

    fn sync_directory(&self) -> IoFuture<()>;

    fn medium(&self) -> Medium {
        Medium::Device
    }

    /// Whether the file is on the device, where it is quicker to write again than a new one.
    fn is_local(&self, _name: &str) -> bool {
        self.medium() != Medium::Objects
    }

    /// Moves so many bytes of a file to the larger store, from which they are then read. False means that it is too
    /// new. It must not be changed or removed meanwhile.
    fn put_away(&self, _name: &str, _size_bytes: u64) -> IoFuture<bool> {
        Box::pin(std::future::ready(Ok(false)))
    }
}

pub type ReadBytes = Box<dyn Deref<Target = [u8]>>;

pub trait File {
    /// Writes `size_bytes`, which `fill` supplies before this returns, and syncs them.
    /// Position and size are multiples of 4096.
    fn write(
        &self,
        position: u64,
        size_bytes: usize,
        fill: &mut dyn FnMut(&mut [u8]),
    ) -> IoFuture<()>;

    /// Reads `size_bytes` from any position, or fewer at the end of the file.
    fn read(&self, position: u64, size_bytes: usize) -> IoFuture<ReadBytes>;
}
