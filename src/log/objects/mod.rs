//! A shard's directory as objects in a store, so that the same log, and the same recovery, run on
//! any broker.
//!
//! Every change is an edit in one ordered journal. An edit is durable once its object is stored and
//! the shard's head points to that object. Only the shard's owner can move the head, and committed
//! objects are never overwritten.

mod discovery;
mod journal;
#[cfg(test)]
pub mod memory;
#[cfg(test)]
mod tests;
mod trailer;
mod tree;

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::future::{poll_fn, ready};
use std::ops::Range;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Wake, Waker};
use std::{fmt, io};

use bytes::Bytes;
use futures_util::future::try_join_all;
use serde::{Deserialize, Serialize};

use crate::runtime::{Disk, File, IoFuture, Medium};
use crate::types::lock;
pub use discovery::{Discovery, discover};
use journal::Journal;

use tree::Edit;

/// Consecutive writes below this size are rewritten as one, so that objects do not pile up under
/// light load.
const SMALL_BYTES: usize = 64 << 10;
const RUN_BYTES: usize = 1 << 20;
const RUN_WRITES: usize = 64;

/// An object's name. It includes the owner's epoch, so no two owners write the same object.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ObjectId {
    pub epoch: u64,
    pub number: u64,
}

impl fmt::Display for ObjectId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:012}-{:012}", self.epoch, self.number)
    }
}

impl ObjectId {
    pub fn named(name: &str) -> Option<Self> {
        let (epoch, number) = name.split_once('-')?;
        Some(Self { epoch: epoch.parse().ok()?, number: number.parse().ok()? })
    }
}

/// The commit pointer. The committed state is the base in object `base`, plus the edits in objects
/// `from` to `last` inclusive.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Head {
    pub epoch: u64,
    pub base: u64,
    pub from: u64,
    pub last: u64,
}

impl Head {
    pub fn last_object(self) -> ObjectId {
        ObjectId { epoch: self.epoch, number: self.last }
    }
}

/// Storage for one shard's objects and head. The backend does its own retries, so a write error is
/// fatal.
pub trait Backend {
    fn path(&self) -> PathBuf;
    fn random(&self) -> u64;
    fn put(&self, id: ObjectId, pieces: Vec<Bytes>) -> IoFuture<()>;
    fn get(&self, id: ObjectId, range: Range<u64>) -> IoFuture<Bytes>;
    /// Reads the object's last `size_bytes`, or the whole object if it is smaller.
    fn get_tail(&self, id: ObjectId, size_bytes: u64) -> IoFuture<Bytes>;
    /// Moves the head, if it is still at `from` and the shard has no later owner.
    fn commit(&self, from: Option<Head>, to: Head) -> IoFuture<()>;
    /// Deletes objects. Like `sweep`, this runs in the background and may never happen.
    fn delete(&self, ids: Vec<ObjectId>);
    /// Deletes the objects below `end` that are not in `used`. None of them can be committed any
    /// more.
    fn sweep(&self, end: ObjectId, used: HashSet<ObjectId>);
}

/// The tasks waiting for a commit. Any waiter drives the journal for all, so all are woken when it
/// can progress.
#[derive(Default)]
struct Waiters(Mutex<Vec<Waker>>);

impl Wake for Waiters {
    fn wake(self: Arc<Self>) {
        let all = std::mem::take(&mut *lock(&self.0));
        all.into_iter().for_each(Waker::wake);
    }
}

/// Small writes that follow each other in one file.
struct Run {
    name: String,
    position: u64,
    bytes: Vec<u8>,
    writes: usize,
}

struct State {
    journal: Journal,
    /// File sizes, including uncommitted edits.
    sizes: HashMap<String, u64>,
    run: Option<Run>,
    failure: Option<String>,
}

struct Volume {
    backend: Box<dyn Backend>,
    state: RefCell<State>,
    waiters: Arc<Waiters>,
}

#[derive(Clone)]
pub struct ObjectDisk(Rc<Volume>);

fn at_once<T: 'static>(outcome: io::Result<T>) -> IoFuture<T> {
    Box::pin(ready(outcome))
}

impl State {
    fn end_run(&mut self) {
        if let Some(Run { name, position, bytes, writes: 2.. }) = self.run.take() {
            self.journal.place(&name, position, bytes.into());
        }
    }

    fn edit(&mut self, name: &str, edit: Edit) {
        self.run.take_if(|run| run.name == name);
        self.journal.edit(edit);
    }

    fn write(&mut self, name: &str, position: u64, bytes: Vec<u8>) {
        let (end, is_small) = (position + bytes.len() as u64, bytes.len() < SMALL_BYTES);
        self.sizes.entry(name.into()).and_modify(|size_bytes| *size_bytes = end.max(*size_bytes));
        let follows = |run: &Run| {
            is_small && run.name == name && run.position + run.bytes.len() as u64 == position
        };
        if self.run.as_ref().is_some_and(|run| !follows(run) && (is_small || run.name == name)) {
            self.end_run();
        }
        if is_small {
            let run = self.run.get_or_insert_with(|| Run {
                name: name.into(),
                position,
                bytes: Vec::new(),
                writes: 0,
            });
            run.bytes.extend_from_slice(&bytes);
            run.writes += 1;
            if run.writes >= RUN_WRITES || run.bytes.len() >= RUN_BYTES {
                return self.end_run();
            }
        }
        self.journal.place(name, position, bytes.into());
    }
}

impl ObjectDisk {
    /// `epoch` must exceed that of every earlier owner, and `head` must have been read after those
    /// owners were fenced.
    pub async fn open(
        backend: Box<dyn Backend>,
        head: Option<Head>,
        epoch: u64,
    ) -> io::Result<Self> {
        let journal = Journal::open(&*backend, head, epoch).await?;
        let state = State { sizes: journal.tree.sizes(), journal, run: None, failure: None }.into();
        Ok(Self(Rc::new(Volume { backend, state, waiters: Arc::default() })))
    }

    /// Ends once every edit so far is committed.
    fn flush(&self) -> IoFuture<()> {
        let (volume, wanted) = (self.0.clone(), self.0.state.borrow().journal.appended());
        Box::pin(poll_fn(move |cx| {
            let State { journal, failure, .. } = &mut *volume.state.borrow_mut();
            let mut waiting = lock(&volume.waiters.0);
            if !waiting.iter().any(|waker| waker.will_wake(cx.waker())) {
                waiting.push(cx.waker().clone());
            }
            drop(waiting);
            if failure.is_none() {
                let outcome = journal.poll(
                    &*volume.backend,
                    &mut Context::from_waker(&volume.waiters.clone().into()),
                );
                *failure = outcome.as_ref().err().map(ToString::to_string);
                if outcome.unwrap_or(true) {
                    volume.waiters.clone().wake();
                }
            }
            match failure {
                _ if journal.committed >= wanted => Poll::Ready(Ok(())),
                Some(why) => Poll::Ready(Err(io::Error::other(why.clone()))),
                None => Poll::Pending,
            }
        }))
    }

    fn size_of(&self, name: &str) -> io::Result<u64> {
        self.0.state.borrow().sizes.get(name).copied().ok_or_else(|| io::ErrorKind::NotFound.into())
    }

    /// Reads a range of a file's committed contents.
    async fn read_range(self, name: String, range: Range<u64>) -> io::Result<Vec<u8>> {
        let find = || self.0.state.borrow().journal.tree.find(&name, range.clone());
        loop {
            let found = find().ok_or(io::ErrorKind::NotFound)?;
            let gets = found.1.iter().map(|(_, extent)| {
                self.0.backend.get(
                    extent.object,
                    extent.offset.into()..u64::from(extent.offset + extent.size_bytes),
                )
            });
            let pieces = match try_join_all(gets).await {
                // The range has been rewritten and the old object deleted, so look it up again.
                Err(_) if find().as_ref() != Some(&found) => continue,
                Err(error) if error.kind() == io::ErrorKind::NotFound => {
                    return Err(io::Error::new(io::ErrorKind::InvalidData, error));
                }
                pieces => pieces?,
            };
            let mut bytes = vec![0; found.0];
            for ((position, extent), piece) in found.1.iter().zip(pieces) {
                let piece = piece.get(..extent.size_bytes as usize).ok_or_else(|| {
                    io::Error::new(
                        io::ErrorKind::InvalidData,
                        format!("object {} is cut short", extent.object),
                    )
                })?;
                bytes[(position - range.start) as usize..][..piece.len()].copy_from_slice(piece);
            }
            return Ok(bytes);
        }
    }
}

impl Disk for ObjectDisk {
    fn path(&self, name: &str) -> PathBuf {
        self.0.backend.path().join(name)
    }
    fn random(&self) -> u64 {
        self.0.backend.random()
    }
    fn medium(&self) -> Medium {
        Medium::Objects
    }

    fn allocate(&self, name: &str, size_bytes: u64) -> IoFuture<()> {
        let mut state = self.0.state.borrow_mut();
        state.sizes.insert(name.into(), size_bytes);
        state.edit(name, Edit::Resize(name.into(), size_bytes));
        at_once(Ok(()))
    }

    fn open_for_writing(&self, name: &str) -> IoFuture<Rc<dyn File>> {
        self.open_for_reading(name)
    }

    fn open_for_reading(&self, name: &str) -> IoFuture<Rc<dyn File>> {
        at_once(
            self.size_of(name)
                .map(|_| Rc::new(ObjectFile(self.clone(), name.into())) as Rc<dyn File>),
        )
    }

    fn size_bytes(&self, name: &str) -> IoFuture<u64> {
        at_once(self.size_of(name))
    }
    fn free_bytes(&self) -> IoFuture<u64> {
        at_once(Ok(u64::MAX))
    }
    fn read(&self, name: &str, max_bytes: u64) -> IoFuture<Vec<u8>> {
        Box::pin(self.clone().read_range(name.into(), 0..max_bytes))
    }

    fn write(&self, name: &str, contents: Bytes) -> IoFuture<()> {
        let mut state = self.0.state.borrow_mut();
        state.sizes.insert(name.into(), contents.len() as u64);
        state.edit(name, Edit::Resize(name.into(), 0));
        state.journal.place(name, 0, contents);
        at_once(Ok(()))
    }

    /// Edits commit in order, so whatever comes to depend on the file's contents cannot be durable
    /// before them.
    fn sync(&self, name: &str) -> IoFuture<()> {
        at_once(self.size_of(name).map(drop))
    }

    fn rename(&self, from: &str, to: &str) -> IoFuture<()> {
        at_once(self.size_of(from).map(|size_bytes| {
            let mut state = self.0.state.borrow_mut();
            state.sizes.remove(from);
            state.sizes.insert(to.into(), size_bytes);
            state.run.take_if(|run| run.name == to);
            state.edit(from, Edit::Rename(from.into(), to.into()));
        }))
    }

    fn remove(&self, name: &str) -> IoFuture<()> {
        let mut state = self.0.state.borrow_mut();
        if state.sizes.remove(name).is_some() {
            state.edit(name, Edit::Remove(name.into()));
        }
        at_once(Ok(()))
    }

    fn sync_directory(&self) -> IoFuture<()> {
        self.flush()
    }
}

struct ObjectFile(ObjectDisk, String);

impl File for ObjectFile {
    fn write(
        &self,
        position: u64,
        size_bytes: usize,
        fill: &mut dyn FnMut(&mut [u8]),
    ) -> IoFuture<()> {
        let mut bytes = vec![0; size_bytes];
        fill(&mut bytes);
        self.0.0.state.borrow_mut().write(&self.1, position, bytes);
        self.0.flush()
    }

    fn read(&self, position: u64, size_bytes: usize) -> IoFuture<Bytes> {
        let read =
            self.0.clone().read_range(self.1.clone(), position..position + size_bytes as u64);
        Box::pin(async { Ok(read.await?.into()) })
    }
}
