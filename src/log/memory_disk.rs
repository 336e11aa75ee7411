//! An in-memory disk for tests. Operations finish in any order, and only when the test calls
//! `step`. Each file and the directory have a synced state, and a power cut keeps an arbitrary part
//! of the unsynced changes.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::future::poll_fn;
use std::io;
use std::ops::Deref;
use std::path::PathBuf;
use std::pin::pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};

use bytes::Bytes;
use fastrand::Rng;

use crate::runtime::{Disk, File, IoFuture};
use crate::types::crc32c;

const SECTOR_BYTES: usize = 512;
const BLOCK_BYTES: usize = 4096;

pub type Files = BTreeMap<String, Vec<u8>>;

#[derive(Default)]
struct Contents {
    bytes: Vec<u8>,
    /// The durable contents, if they differ from `bytes`.
    synced: Option<Vec<u8>>,
}

impl Contents {
    fn change(&mut self) -> &mut Vec<u8> {
        self.synced.get_or_insert_with(|| self.bytes.clone());
        &mut self.bytes
    }
}

type Inode = Rc<RefCell<Contents>>;
/// Directory entries that are added or removed in one atomic step.
type Links = Vec<(String, Option<Inode>)>;

/// How an operation ends.
pub enum Fate<'a> {
    Done,
    /// The operation fails with this errno, and may have partly taken effect.
    Failed(i32, &'a mut Rng),
}

type Operation = Box<dyn FnOnce(&State, Fate<'_>)>;

/// A kind of sync, which the disk can be told to leave out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sync {
    Write,
    File,
    Directory,
}

#[derive(Default)]
pub struct State {
    names: RefCell<BTreeMap<String, Inode>>,
    synced_names: RefCell<BTreeMap<String, Inode>>,
    unsynced_links: RefCell<Vec<Links>>,
    in_flight: RefCell<Vec<Operation>>,
    randoms: Cell<u64>,
    /// `None` is no limit.
    pub capacity_bytes: Cell<Option<u64>>,
    pub left_out: Cell<Option<Sync>>,
}

#[derive(Clone, Default)]
pub struct MemoryDisk(Rc<State>);

impl Deref for MemoryDisk {
    type Target = State;

    fn deref(&self) -> &State {
        &self.0
    }
}

fn relink(names: &mut BTreeMap<String, Inode>, links: Links) {
    for (name, inode) in links {
        match inode {
            Some(inode) => names.insert(name, inode),
            None => names.remove(&name),
        };
    }
}

/// Simulates a torn write by copying a random subset of the sectors, which may be all or none.
fn tear(to: &mut [u8], from: &[u8], random: &mut Rng) {
    let kept_percent = [0, 50, 95, 100][random.usize(..4)];
    for (to, from) in to.chunks_mut(SECTOR_BYTES).zip(from.chunks(SECTOR_BYTES)) {
        if random.u8(..100) < kept_percent {
            let size = to.len().min(from.len());
            to[..size].copy_from_slice(&from[..size]);
        }
    }
}

impl State {
    fn link(&self, links: Links) {
        relink(&mut self.names.borrow_mut(), links.clone());
        self.unsynced_links.borrow_mut().push(links);
    }

    fn existing(&self, name: &str) -> io::Result<Inode> {
        self.names.borrow().get(name).cloned().ok_or_else(|| io::ErrorKind::NotFound.into())
    }

    fn existing_or_new(&self, name: &str) -> Inode {
        self.existing(name).unwrap_or_else(|_| {
            let inode = Inode::default();
            self.link(vec![(name.into(), Some(inode.clone()))]);
            inode
        })
    }

    pub fn used_bytes(&self) -> u64 {
        let sizes = |inode: &Inode| inode.borrow().bytes.len().next_multiple_of(BLOCK_BYTES) as u64;
        self.names.borrow().values().map(sizes).sum()
    }

    fn left_bytes(&self) -> u64 {
        self.capacity_bytes
            .get()
            .map_or(u64::MAX, |capacity| capacity.saturating_sub(self.used_bytes()))
    }

    fn check_room(&self, inode: &Inode, size_bytes: usize) -> io::Result<()> {
        let had_bytes = inode.borrow().bytes.len().next_multiple_of(BLOCK_BYTES);
        let more_bytes = size_bytes.next_multiple_of(BLOCK_BYTES).saturating_sub(had_bytes) as u64;
        if more_bytes > 0 && more_bytes > self.left_bytes() {
            Err(io::Error::from_raw_os_error(libc::ENOSPC))
        } else {
            Ok(())
        }
    }

    pub fn files(&self) -> Files {
        self.names
            .borrow()
            .iter()
            .map(|(name, inode)| (name.clone(), inode.borrow().bytes.clone()))
            .collect()
    }

    pub fn names(&self) -> Vec<String> {
        self.names.borrow().keys().cloned().collect()
    }

    /// Flips one bit, within the part of a file that has been written.
    pub fn flip_bit(&self, random: &mut Rng) {
        let Some(inode) = random.choice(self.names.borrow().values().cloned()) else { return };
        let Contents { bytes, synced } = &mut *inode.borrow_mut();
        let (place, bit) = (
            random.usize(..=bytes.iter().rposition(|byte| *byte != 0).unwrap_or(0)),
            1 << random.u8(..8),
        );
        [bytes]
            .into_iter()
            .chain(synced)
            .filter_map(|all| all.get_mut(place))
            .for_each(|byte| *byte ^= bit);
    }

    pub fn is_busy(&self) -> bool {
        !self.in_flight.borrow().is_empty()
    }

    fn take_one(&self, random: &mut Rng) -> Option<Operation> {
        let count = self.in_flight.borrow().len();
        (count > 0).then(|| self.in_flight.borrow_mut().remove(random.usize(..count)))
    }

    /// Finishes one operation. Returns false if there is none.
    pub fn step(&self, random: &mut Rng) -> bool {
        self.take_one(random).map(|operation| operation(self, Fate::Done)).is_some()
    }

    /// Fails one operation with this error number.
    pub fn fail_one(&self, number: i32, random: &mut Rng) -> bool {
        self.take_one(random)
            .map(|operation| operation(self, Fate::Failed(number, random)))
            .is_some()
    }

    /// Simulates killing the process. Each operation in flight finishes or is cut short, and the
    /// page cache survives.
    pub fn kill(&self, random: &mut Rng) {
        while if random.bool() { self.step(random) } else { self.fail_one(libc::EINTR, random) } {}
    }

    pub fn cut_power(&self, random: &mut Rng) {
        self.kill(random);
        let mut names = self.synced_names.borrow_mut();
        for links in self.unsynced_links.take().into_iter().filter(|_| random.bool()) {
            relink(&mut names, links);
        }
        for inode in names.values() {
            let Contents { bytes, synced } = &mut *inode.borrow_mut();
            if let Some(mut left) = synced.take() {
                left.resize(if random.bool() { left.len() } else { bytes.len() }, 0);
                tear(&mut left, bytes, random);
                *bytes = left;
            }
        }
        self.names.replace(names.clone());
    }
}

impl MemoryDisk {
    /// Creates a disk that holds `files`, all synced.
    pub fn with_files(files: Files) -> Self {
        let disk = Self::default();
        // Avoid repeating the salts of the disk that the files came from.
        disk.randoms.set(files.values().map(|bytes| u64::from(crc32c(bytes))).sum());
        let inodes = files
            .into_iter()
            .map(|(name, bytes)| (name, Rc::new(Contents { bytes, synced: None }.into())));
        disk.names.replace(inodes.collect());
        disk.synced_names.replace(disk.names.borrow().clone());
        disk
    }

    /// Runs a future until it completes or `proceed` returns false. `proceed` should finish one
    /// disk operation.
    pub fn run_while<T>(
        &self,
        mut proceed: impl FnMut() -> bool,
        future: impl Future<Output = T>,
    ) -> Option<T> {
        let mut future = pin!(future);
        loop {
            match future.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
                Poll::Ready(value) => return Some(value),
                Poll::Pending => assert!(self.is_busy(), "it waits for nothing"),
            }
            proceed().then_some(())?;
        }
    }

    pub fn run<T>(&self, future: impl Future<Output = T>) -> T {
        let mut random = Rng::with_seed(0);
        self.run_while(|| self.step(&mut random), future).expect("it waits for something")
    }

    pub fn start<T: 'static>(
        &self,
        work: impl FnOnce(&State, Fate<'_>) -> io::Result<T> + 'static,
    ) -> IoFuture<T> {
        let slot = Rc::new((Cell::new(None), Cell::new(None::<Waker>)));
        let shared = slot.clone();
        self.in_flight.borrow_mut().push(Box::new(move |state, fate| {
            shared.0.set(Some(work(state, fate)));
            shared.1.take().into_iter().for_each(Waker::wake);
        }));
        Box::pin(poll_fn(move |cx| {
            slot.1.set(Some(cx.waker().clone()));
            slot.0.take().map_or(Poll::Pending, Poll::Ready)
        }))
    }

    /// An operation that does nothing if it fails.
    fn atomic<T: 'static>(
        &self,
        name: &str,
        work: impl FnOnce(&State, String) -> io::Result<T> + 'static,
    ) -> IoFuture<T> {
        let name = name.to_owned();
        self.start(move |state, fate| match fate {
            Fate::Done => work(state, name),
            Fate::Failed(number, _) => Err(io::Error::from_raw_os_error(number)),
        })
    }
}

impl Disk for MemoryDisk {
    fn path(&self, name: &str) -> PathBuf {
        name.into()
    }

    fn random(&self) -> u64 {
        Rng::with_seed(self.randoms.replace(self.randoms.get() + 1)).u64(..)
    }

    fn allocate(&self, name: &str, size_bytes: u64) -> IoFuture<()> {
        self.atomic(name, move |state, name| {
            let inode = state.existing_or_new(&name);
            state.check_room(&inode, size_bytes as usize)?;
            inode.borrow_mut().change().resize(size_bytes as usize, 0);
            Ok(())
        })
    }

    fn open_for_writing(&self, name: &str) -> IoFuture<Rc<dyn File>> {
        self.open_for_reading(name)
    }

    fn open_for_reading(&self, name: &str) -> IoFuture<Rc<dyn File>> {
        let disk = self.clone();
        self.atomic(name, |state, name| {
            Ok(Rc::new(MemoryFile { disk, inode: state.existing(&name)? }) as Rc<dyn File>)
        })
    }

    fn size_bytes(&self, name: &str) -> IoFuture<u64> {
        self.atomic(name, |state, name| Ok(state.existing(&name)?.borrow().bytes.len() as u64))
    }

    fn free_bytes(&self) -> IoFuture<u64> {
        self.atomic("", |state, _| Ok(state.left_bytes()))
    }

    fn read(&self, name: &str, max_bytes: u64) -> IoFuture<Vec<u8>> {
        self.atomic(name, move |state, name| {
            Ok(part(&state.existing(&name)?, 0, max_bytes as usize))
        })
    }

    fn write(&self, name: &str, contents: Bytes) -> IoFuture<()> {
        let name = name.to_owned();
        self.start(move |state, fate| {
            let inode = state.existing_or_new(&name);
            let (size_bytes, outcome) = match (fate, state.check_room(&inode, contents.len())) {
                (_, Err(full)) => (0, Err(full)),
                (Fate::Failed(number, random), _) => {
                    (random.usize(..=contents.len()), Err(io::Error::from_raw_os_error(number)))
                }
                (Fate::Done, _) => (contents.len(), Ok(())),
            };
            *inode.borrow_mut().change() = contents[..size_bytes].to_vec();
            outcome
        })
    }

    fn sync(&self, name: &str) -> IoFuture<()> {
        self.atomic(name, |state, name| {
            state
                .existing(&name)?
                .borrow_mut()
                .synced
                .take_if(|_| state.left_out.get() != Some(Sync::File));
            Ok(())
        })
    }

    fn rename(&self, from: &str, to: &str) -> IoFuture<()> {
        let to = to.to_owned();
        self.atomic(from, |state, from| {
            state.existing(&from).map(|inode| state.link(vec![(from, None), (to, Some(inode))]))
        })
    }

    fn remove(&self, name: &str) -> IoFuture<()> {
        self.atomic(name, |state, name| {
            if state.existing(&name).is_ok() {
                state.link(vec![(name, None)]);
            }
            Ok(())
        })
    }

    fn sync_directory(&self) -> IoFuture<()> {
        self.atomic("", |state, _| {
            if state.left_out.get() != Some(Sync::Directory) {
                state
                    .unsynced_links
                    .take()
                    .into_iter()
                    .for_each(|links| relink(&mut state.synced_names.borrow_mut(), links));
            }
            Ok(())
        })
    }
}

fn part(inode: &Inode, position: usize, size_bytes: usize) -> Vec<u8> {
    let contents = inode.borrow();
    let rest = contents.bytes.get(position..).unwrap_or_default();
    rest[..rest.len().min(size_bytes)].to_vec()
}

fn place(bytes: &mut Vec<u8>, position: usize, size_bytes: usize) -> &mut [u8] {
    bytes.resize(bytes.len().max(position + size_bytes), 0);
    &mut bytes[position..][..size_bytes]
}

struct MemoryFile {
    disk: MemoryDisk,
    inode: Inode,
}

impl File for MemoryFile {
    fn write(
        &self,
        position: u64,
        size_bytes: usize,
        fill: &mut dyn FnMut(&mut [u8]),
    ) -> IoFuture<()> {
        let (mut written, inode, position) =
            (vec![0xaa; size_bytes], self.inode.clone(), position as usize);
        fill(&mut written);
        self.disk.start(move |state, fate| {
            state.check_room(&inode, position + size_bytes)?;
            let mut contents = inode.borrow_mut();
            // An interrupted write leaves an arbitrary part of its data in the device's cache,
            // unflushed.
            if let Fate::Failed(number, random) = fate {
                tear(place(contents.change(), position, size_bytes), &written, random);
                return Err(io::Error::from_raw_os_error(number));
            }
            if state.left_out.get() == Some(Sync::Write) {
                contents.change();
            } else if let Some(synced) = &mut contents.synced {
                place(synced, position, size_bytes).copy_from_slice(&written);
            }
            place(&mut contents.bytes, position, size_bytes).copy_from_slice(&written);
            Ok(())
        })
    }

    fn read(&self, position: u64, size_bytes: usize) -> IoFuture<Bytes> {
        let inode = self.inode.clone();
        self.disk.atomic("", move |_, _| Ok(part(&inode, position as usize, size_bytes).into()))
    }
}
