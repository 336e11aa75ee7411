//! An in-memory object store and head, for tests. A [`MemoryDisk`] decides when and how each
//! request ends. A failed request may still have taken effect.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, HashSet};
use std::io;
use std::ops::Range;
use std::path::PathBuf;
use std::rc::Rc;

use bytes::Bytes;
use futures_lite::future::block_on;

use super::{Backend, Discovery, Head, ObjectDisk, ObjectId, at_once, discover};
use crate::log::memory_disk::{Fate, MemoryDisk};
use crate::runtime::{Disk, IoFuture};

#[derive(Default)]
pub struct MemoryStore {
    pub objects: RefCell<BTreeMap<ObjectId, Bytes>>,
    head: Cell<Option<Head>>,
    owner: Cell<u64>,
}

struct Owner {
    store: Rc<MemoryStore>,
    clock: MemoryDisk,
    epoch: u64,
}

impl MemoryStore {
    /// Takes ownership of the shard, fencing the current owner.
    pub fn take(self: &Rc<Self>, clock: &MemoryDisk) -> IoFuture<ObjectDisk> {
        self.owner.update(|epoch| epoch + 1);
        let epoch = self.owner.get();
        Box::pin(ObjectDisk::open(
            Box::new(Owner { store: self.clone(), clock: clock.clone(), epoch }),
            self.head.get(),
            epoch,
        ))
    }

    /// Fences the current owner, and replaces the head with the one that the objects give.
    pub fn recover(&self) -> io::Result<Discovery> {
        let objects = self.objects.borrow();
        let get_tail = |id, size_bytes| {
            let bytes: &Bytes = &objects[&id];
            at_once(Ok(bytes.slice(bytes.len().saturating_sub(size_bytes as usize)..)))
        };
        let found = block_on(discover(&get_tail, &objects.keys().copied().collect()))?;
        self.owner.update(|epoch| epoch + 1);
        self.head.set(found.head);
        Ok(found)
    }
}

impl Owner {
    fn request<T: 'static>(
        &self,
        work: impl FnOnce(&MemoryStore) -> io::Result<T> + 'static,
    ) -> IoFuture<T> {
        let store = self.store.clone();
        self.clock.start(move |_, fate| match fate {
            Fate::Done => work(&store),
            Fate::Failed(_, random) => {
                random.bool().then(|| work(&store));
                Err(io::ErrorKind::NetworkDown.into())
            }
        })
    }

    fn part(
        &self,
        id: ObjectId,
        range: impl FnOnce(usize) -> Range<usize> + 'static,
    ) -> IoFuture<Bytes> {
        self.request(move |store| {
            store
                .objects
                .borrow()
                .get(&id)
                .map(|bytes| bytes.slice(range(bytes.len())))
                .ok_or(io::ErrorKind::NotFound.into())
        })
    }
}

impl Backend for Owner {
    fn path(&self) -> PathBuf {
        PathBuf::new()
    }
    fn random(&self) -> u64 {
        self.clock.random()
    }

    fn put(&self, id: ObjectId, pieces: Vec<Bytes>) -> IoFuture<()> {
        self.request(move |store| {
            assert!(
                store.objects.borrow_mut().insert(id, pieces.concat().into()).is_none(),
                "{id} is written twice"
            );
            Ok(())
        })
    }

    fn get(&self, id: ObjectId, range: Range<u64>) -> IoFuture<Bytes> {
        self.part(id, move |size| size.min(range.start as usize)..size.min(range.end as usize))
    }
    fn get_tail(&self, id: ObjectId, size_bytes: u64) -> IoFuture<Bytes> {
        self.part(id, move |size| size.saturating_sub(size_bytes as usize)..size)
    }

    fn commit(&self, from: Option<Head>, to: Head) -> IoFuture<()> {
        let epoch = self.epoch;
        self.request(move |store| {
            ((store.owner.get(), store.head.get()) == (epoch, from))
                .then(|| store.head.set(Some(to)))
                .ok_or(io::Error::other("it has another owner"))
        })
    }

    fn delete(&self, ids: Vec<ObjectId>) {
        drop(self.request(move |store| {
            store.objects.borrow_mut().retain(|id, _| !ids.contains(id));
            Ok(())
        }));
    }

    fn sweep(&self, end: ObjectId, used: HashSet<ObjectId>) {
        drop(self.request(move |store| {
            store.objects.borrow_mut().retain(|id, _| *id >= end || used.contains(id));
            Ok(())
        }));
    }
}
