//! Turns edits into objects, and commits them in order.
//!
//! An object holds file data, followed by the edits that place the data in files. Some objects also
//! hold a base: a snapshot of the whole tree as of an earlier object. An owner's first object
//! always has a base, so a head names objects of only one epoch.

use std::collections::{BTreeSet, VecDeque};
use std::io;
use std::task::{Context, Poll};

use bytes::Bytes;
use futures_util::FutureExt;

use super::trailer::{self, CommitInfo};
use super::tree::{Edit, Extent, Tree};
use super::{Backend, Head, ObjectId};
use crate::runtime::IoFuture;

/// The maximum number of uncommitted objects.
pub const MAX_UPLOADS: usize = 8;
/// The number of objects between bases, which a new owner must read. The interval is longer if the
/// tree is so large that a base would cost more.
const BASE_EVERY: u64 = 64;

struct Upload {
    edits: Vec<Edit>,
    /// The head that commits this object and no later object.
    head: Head,
    /// The upload in progress, or `None` once the object is stored.
    put: Option<IoFuture<()>>,
}

pub struct Journal {
    /// The committed state of the files.
    pub tree: Tree,
    head: Option<Head>,
    epoch: u64,
    /// How many of this epoch's objects are committed.
    pub committed: u64,
    uploads: VecDeque<Upload>,
    committing: Option<(Head, IoFuture<()>)>,
    /// The edits for the next object.
    edits: Vec<Edit>,
    pieces: Vec<Bytes>,
    piece_bytes: u32,
    /// The head that commits the last object with a base.
    last_base: Option<Head>,
    bases: u64,
    has_removed: bool,
    /// Objects that no file uses, but whose edits a new owner may still need.
    unused: BTreeSet<ObjectId>,
}

impl Journal {
    /// `epoch` must exceed that of every earlier owner, and `head` must have been read after those
    /// owners were fenced.
    pub async fn open(backend: &dyn Backend, head: Option<Head>, epoch: u64) -> io::Result<Self> {
        if let Some(head) = head.filter(|head| head.epoch >= epoch) {
            return Err(io::Error::other(format!(
                "epoch {epoch} would overwrite the objects of epoch {}",
                head.epoch
            )));
        }
        let tree = match head {
            Some(head) => trailer::read_tree(&|id, size| backend.get_tail(id, size), head).await?,
            None => Tree::default(),
        };
        Ok(Self {
            tree,
            head,
            epoch,
            committed: 0,
            uploads: VecDeque::new(),
            committing: None,
            edits: Vec::new(),
            pieces: Vec::new(),
            piece_bytes: 0,
            last_base: None,
            bases: 0,
            has_removed: false,
            unused: BTreeSet::new(),
        })
    }

    fn next_object(&self) -> ObjectId {
        ObjectId { epoch: self.epoch, number: self.committed + self.uploads.len() as u64 }
    }

    /// The value that `committed` will have once all edits so far are committed.
    pub fn appended(&self) -> u64 {
        self.next_object().number + u64::from(!self.edits.is_empty())
    }

    pub fn edit(&mut self, edit: Edit) {
        self.has_removed |= matches!(edit, Edit::Remove(_));
        self.edits.push(edit);
    }

    pub fn place(&mut self, name: &str, position: u64, bytes: Bytes) {
        let extent = Extent {
            object: self.next_object(),
            offset: self.piece_bytes,
            size_bytes: bytes.len() as u32,
        };
        self.piece_bytes = self
            .piece_bytes
            .checked_add(extent.size_bytes)
            .expect("the log has far less in flight");
        self.edits.extend((!bytes.is_empty()).then(|| Edit::Place(name.into(), position, extent)));
        self.pieces.push(bytes);
    }

    /// Advances uploads and commits, and returns whether more objects were committed. An error is
    /// fatal.
    pub fn poll(&mut self, backend: &dyn Backend, cx: &mut Context<'_>) -> io::Result<bool> {
        let before = self.committed;
        loop {
            if !self.edits.is_empty() && self.uploads.len() < MAX_UPLOADS {
                self.upload(backend);
            }
            for Upload { put, .. } in &mut self.uploads {
                if let Some(Poll::Ready(outcome)) = put.as_mut().map(|put| put.poll_unpin(cx)) {
                    *put = outcome.map(|()| None)?;
                }
            }
            if self.committing.is_none() {
                self.committing =
                    self.next_head().map(|head| (head, backend.commit(self.head, head)));
            }
            let Some((head, Poll::Ready(outcome))) =
                self.committing.as_mut().map(|(head, commit)| (*head, commit.poll_unpin(cx)))
            else {
                return Ok(self.committed > before);
            };
            outcome?;
            self.advance(backend, head);
        }
    }

    fn upload(&mut self, backend: &dyn Backend) {
        let (id, worth) = (self.next_object(), self.tree.extent_count / BASE_EVERY);
        // A base is due sooner after a removal, because the freed objects may be waiting only for a
        // new base to be deleted.
        let interval = worth.max(if self.has_removed { 0 } else { BASE_EVERY });
        let last = id.number;
        let (head, base) = match self.last_base {
            Some(earlier) if last - earlier.base <= interval => {
                (Head { last, ..earlier }, Vec::new())
            }
            _ => {
                let head = Head { epoch: self.epoch, base: last, from: self.committed, last };
                self.last_base = Some(head);
                self.has_removed = false;
                (head, self.tree.describe())
            }
        };
        let commit = CommitInfo { head, committed: self.committed };
        self.pieces.push(trailer::encode(&base, &self.edits, commit));
        self.piece_bytes = 0;
        let put = Some(backend.put(id, std::mem::take(&mut self.pieces)));
        self.uploads.push_back(Upload { edits: std::mem::take(&mut self.edits), head, put });
    }

    /// The head that covers the uploads up to the first that is not yet stored.
    fn next_head(&self) -> Option<Head> {
        let stored = self.uploads.iter().take_while(|upload| upload.put.is_none());
        stored.last().map(|upload| upload.head)
    }

    fn advance(&mut self, backend: &dyn Backend, head: Head) {
        for number in self.committed..=head.last {
            let upload = self.uploads.pop_front().expect("it has been uploaded");
            let id = ObjectId { epoch: self.epoch, number };
            // One edit may free an object's first extent before a later one places its second.
            let mut freed = vec![id];
            upload.edits.into_iter().for_each(|edit| self.tree.apply(edit, &mut freed));
            self.unused.extend(freed.into_iter().filter(|id| !self.tree.uses(*id)));
        }
        let has_new_base =
            self.head.is_none_or(|old| (old.epoch, old.base) != (head.epoch, head.base));
        self.head = Some(head);
        self.committed = head.last + 1;
        self.committing = None;
        let needed_from = ObjectId { epoch: self.epoch, number: head.from };
        let kept = self.unused.split_off(&needed_from);
        if !self.unused.is_empty() {
            backend.delete(self.unused.iter().copied().collect());
        }
        self.unused = kept;
        self.bases += u64::from(has_new_base);
        // Sweep less and less often: an earlier owner leaves orphaned uploads either right away or
        // when it wakes from a pause.
        if has_new_base && (self.bases.is_power_of_two() || self.bases.is_multiple_of(4096)) {
            backend.sweep(needed_from, self.tree.objects());
        }
    }
}
