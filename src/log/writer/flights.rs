//! The groups that have been given to the disk, from then until they are committed.
//!
//! A single broker's group is committed once it is durable. A replica's group must also be durable
//! on a majority. Until then it may still be cut off, so nothing else in the log refers to it.

use std::collections::VecDeque;
use std::task::{Context, Poll};

use futures_util::StreamExt;
use futures_util::stream::FuturesOrdered;

use crate::log::checkpoint::Mark;
use crate::log::error::{LogError, OnFile};
use crate::log::format::GroupHeader;
use crate::log::index::Row;
use crate::log::manifest::{SegmentId, data_name};
use crate::log::store::Store;
use crate::runtime::IoFuture;
use crate::types::{RecordNumber, TrackId};

/// A group that is not committed yet.
pub struct Flight {
    pub segment: SegmentId,
    pub header: GroupHeader,
    /// The group's index in the Raft log, if it has one.
    pub index: Option<u64>,
    pub rows: Vec<(TrackId, Row)>,
}

/// Where a run of groups ends.
#[derive(Clone, Copy)]
pub struct End {
    pub segment: SegmentId,
    /// `None` in a log that has no group.
    pub last: Option<GroupHeader>,
    /// The Raft index that follows the run.
    pub index: u64,
}

impl End {
    pub fn groups(&self) -> u64 {
        self.last.map_or(0, |last| last.sequence + 1)
    }

    pub fn position(&self) -> u64 {
        self.last.map_or(0, |last| last.end())
    }

    pub fn next_record(&self) -> RecordNumber {
        self.last.map_or(0, |last| last.next_record())
    }

    pub fn mark(&self) -> Mark {
        Mark { segment: self.segment, next_record: self.next_record() }
    }

    pub fn after(self, flight: &Flight) -> Self {
        let index = flight.index.map_or(self.index, |index| index + 1);
        Self { segment: flight.segment, last: Some(flight.header), index }
    }
}

pub struct Flights {
    /// The groups after `committed`. The first `durable_count` of them are durable.
    groups: VecDeque<Flight>,
    durable_count: usize,
    /// For each write in progress, its file and its number of groups.
    sizes: VecDeque<(u64, usize)>,
    writes: FuturesOrdered<IoFuture<()>>,
    pub durable: End,
    pub committed: End,
    /// A majority has the entries below this Raft index.
    quorum_below: u64,
}

impl Flights {
    /// `uncommitted` are the durable groups that follow `committed`.
    pub fn new(committed: End, uncommitted: VecDeque<Flight>) -> Self {
        Self {
            durable: uncommitted.iter().fold(committed, End::after),
            committed,
            quorum_below: committed.index,
            durable_count: uncommitted.len(),
            groups: uncommitted,
            sizes: VecDeque::new(),
            writes: FuturesOrdered::new(),
        }
    }

    /// The number of writes in progress.
    pub fn writes(&self) -> usize {
        self.sizes.len()
    }

    pub fn quorum_below(&self) -> u64 {
        self.quorum_below
    }

    pub fn start(
        &mut self,
        file: u64,
        groups: impl ExactSizeIterator<Item = Flight>,
        write: IoFuture<()>,
    ) {
        self.sizes.push_back((file, groups.len()));
        self.groups.extend(groups);
        self.writes.push_back(write);
    }

    /// Collects the writes that have ended, and returns their number.
    pub fn collect(&mut self, cx: &mut Context<'_>, store: &Store) -> Result<u64, LogError> {
        let mut ended = 0;
        while let Poll::Ready(Some(outcome)) = self.writes.poll_next_unpin(cx) {
            let (file, count) = self.sizes.pop_front().expect("every write has a size");
            if outcome.is_err() {
                outcome.on("write", &*store.disk, &data_name(file))?;
            }
            let written = self.groups.range(self.durable_count..self.durable_count + count);
            self.durable = written.fold(self.durable, End::after);
            self.durable_count += count;
            ended += 1;
        }
        self.commit(self.quorum_below, store);
        Ok(ended)
    }

    /// Commits the durable groups below a Raft index, and those that have no index.
    pub fn commit(&mut self, quorum_below: u64, store: &Store) {
        self.quorum_below = self.quorum_below.max(quorum_below);
        let is_committed = |flight: &mut Flight| flight.index.is_none_or(|i| i < self.quorum_below);
        while self.durable_count > 0
            && let Some(flight) = self.groups.pop_front_if(is_committed)
        {
            self.durable_count -= 1;
            self.committed = self.committed.after(&flight);
            store.index.borrow_mut().add_rows(flight.segment, flight.rows);
        }
    }

    /// Where the log would end without the entries from a Raft index on. `None` if no such entry
    /// has been given to the disk.
    pub fn end_before(&self, index: u64) -> Option<End> {
        let kept = self.groups.iter().position(|flight| flight.index >= Some(index))?;
        Some(self.groups.range(..kept).fold(self.committed, End::after))
    }

    /// Drops the groups after `end`. No write may be in progress.
    pub fn cut(&mut self, end: End) {
        self.groups.retain(|flight| flight.header.sequence < end.groups());
        self.durable_count = self.groups.len();
        self.durable = end;
    }
}
