//! Queries to the log: reads of entries into the cache, and lookups for other purposes. Queries
//! take turns at the disk, and each answer is passed to whatever is waiting for it. A tenant's reads
//! that wait at the same time become one query, so that the blocks which they share are read once.

use std::ops::Range;

use foldhash::{HashMap, HashSet};

use super::cache::Cache;
use super::read_sizes::{MAX_READ_BYTES, MIN_READ_BYTES, ReadSizes};
use super::scheduler::{Scheduler, Task};
use crate::engine::Call;
use crate::engine::fetches::locate::Locate;
use crate::engine::moves::Export;
use crate::engine::partition::Partition;
use crate::engine::retention::backlog_quota::BacklogLookup;
use crate::engine::retention::{PendingCut, Search};
use crate::engine::scope::Partitions;
use crate::engine::subscriptions::SubscriptionId;
use crate::log::{Query, ReadRequest};
use crate::quota::fair::{FairQueue, Share};
use crate::types::{Offset, PartitionId, TrackId};

/// The maximum number of queries in flight at the disk, and the most that one query reads.
const MAX_QUERIES: usize = 4;
const QUERY_BYTES: u32 = 4 << 20;
/// The limits while tenants compete, which are lower because one tenant's commits wait behind
/// another tenant's reads.
const CONTENDED_QUERIES: usize = 2;
const CONTENDED_QUERY_BYTES: u32 = 256 << 10;
/// The most reads that one query serves.
pub const MAX_READS_PER_QUERY: usize = (QUERY_BYTES / MIN_READ_BYTES) as usize;

/// A pending read of entries into the cache.
pub struct Read {
    pub partition: PartitionId,
    share: Share,
    until: Offset,
    /// Zero until the read is first sent to the log.
    size_bytes: u32,
    /// The tasks that sleep until the read ends.
    pub waiting: Vec<Task>,
    /// The subscriptions that will continue with the entries after this read, whether or not they
    /// are waiting for it.
    pub following: Vec<SubscriptionId>,
    /// How much a poll wants from here on, for a request that may not have arrived yet. Reads follow
    /// each other until they have brought that much.
    pub ahead_bytes: u32,
}

/// The purpose of a query that does not fill the cache.
pub enum ReadPurpose {
    Locate(Locate),
    Search(Search),
    Orphans(Box<PendingCut>),
    Backlog(BacklogLookup),
    Compaction,
    Export { call: Call, partition: PartitionId, export: Export, end: Offset },
}

enum Queued {
    Read(TrackId, Offset),
    Query(Query),
}

/// A shard's queries to the log, from when they are queued until they are answered.
#[derive(Default)]
pub struct Reads {
    pending: HashMap<(TrackId, Offset), Read>,
    /// The purpose of each query that has a ticket, keyed by ticket.
    purposes: HashMap<u64, ReadPurpose>,
    /// What waits for its turn at the disk.
    queue: FairQueue<Queued>,
    in_flight: usize,
    sizes: ReadSizes,
}

fn max_queries(scheduler: &Scheduler) -> usize {
    if scheduler.is_contended { CONTENDED_QUERIES } else { MAX_QUERIES }
}

impl Reads {
    /// Whether so many reads are pending that nothing more should be read ahead.
    pub fn is_busy(&self, scheduler: &Scheduler) -> bool {
        let per_query = if scheduler.is_contended { 1 } else { MAX_READS_PER_QUERY };
        self.pending.len() >= max_queries(scheduler) * per_query
    }

    #[cfg(test)]
    pub fn is_idle(&self) -> bool {
        self.pending.is_empty() && self.purposes.is_empty()
    }

    pub fn has_work(&self, scheduler: &Scheduler) -> bool {
        !self.queue.is_empty() && self.in_flight < max_queries(scheduler)
    }

    /// Queues a read into the cache, unless the same read is pending.
    pub fn begin(
        &mut self,
        partition: &Partition,
        track: TrackId,
        offsets: Range<Offset>,
    ) -> &mut Read {
        let (offset, share) = (offsets.start, partition.share());
        self.pending.entry((track, offset)).or_insert_with(|| {
            self.queue.push_back(share, Queued::Read(track, offset));
            Read {
                partition: partition.id,
                share,
                until: offsets.end,
                size_bytes: 0,
                waiting: Vec::new(),
                following: Vec::new(),
                ahead_bytes: 0,
            }
        })
    }

    /// Like `begin`, for a poll that wants `size_bytes` from `offset` on.
    pub fn begin_ahead(
        &mut self,
        partition: &Partition,
        track: TrackId,
        offset: Offset,
        size_bytes: u32,
    ) {
        let read = self.begin(partition, track, offset..Offset::MAX);
        read.ahead_bytes = read.ahead_bytes.max(size_bytes);
    }

    /// Queues a client's query, which carries `ticket`.
    pub fn ask(&mut self, share: Share, ticket: u64, purpose: ReadPurpose, query: Query) {
        self.purposes.insert(ticket, purpose);
        self.queue.push_back(share, Queued::Query(query));
    }

    /// Queues a background query ahead of the others. Only one of each kind runs at a time, and
    /// they could not keep up if they waited behind every consumer's read.
    pub fn ask_first(&mut self, ticket: u64, purpose: ReadPurpose, query: Query) {
        self.purposes.insert(ticket, purpose);
        self.queue.push_front(Share::default(), Queued::Query(query));
    }

    /// Takes the purpose of a query that has been answered or is no longer wanted.
    pub fn take_purpose(&mut self, ticket: u64) -> Option<ReadPurpose> {
        self.purposes.remove(&ticket)
    }

    /// The next query to send to the log, skipping those that are no longer needed.
    pub fn poll_query(
        &mut self,
        scheduler: &mut Scheduler,
        cache: &Cache,
        partitions: &Partitions,
    ) -> Option<Query> {
        while self.in_flight < max_queries(scheduler) {
            let (share, query) = match self.queue.pop()? {
                (_, Queued::Query(Query::Time { ticket, .. }))
                    if !self.purposes.contains_key(&ticket) =>
                {
                    continue;
                }
                (share, Queued::Query(query)) => (share, query),
                (share, Queued::Read(track, offset)) => {
                    match self.gather(share, (track, offset), scheduler, cache, partitions) {
                        Some(query) => (share, query),
                        None => continue,
                    }
                }
            };
            self.in_flight += 1;
            // A search costs far less than a read, and quotas must keep up.
            self.queue.charge(share, if matches!(query, Query::Cut { .. }) { 1 } else { 64 });
            return Some(query);
        }
        None
    }

    /// Makes one query of a read and the tenant's next reads of other tracks. Returns `None` if none
    /// of them is needed any longer.
    fn gather(
        &mut self,
        share: Share,
        first: (TrackId, Offset),
        scheduler: &mut Scheduler,
        cache: &Cache,
        partitions: &Partitions,
    ) -> Option<Query> {
        let limit_bytes = if scheduler.is_contended { CONTENDED_QUERY_BYTES } else { QUERY_BYTES };
        let max_bytes =
            (cache.max_bytes / 8).clamp(MIN_READ_BYTES as usize, limit_bytes as usize) as u32;
        let (mut tracks, mut places) = (HashSet::from_iter([first.0]), vec![first]);
        self.queue.remove_among_first(share, (max_bytes / MIN_READ_BYTES) as usize - 1, |queued| {
            let &Queued::Read(track, offset) = queued else { return false };
            let is_other_track = tracks.insert(track);
            places.extend(is_other_track.then_some((track, offset)));
            is_other_track
        });
        places.retain(|&(track, offset)| {
            let is_needed = cache.get(track, offset).is_none()
                && self.pending[&(track, offset)].is_wanted(partitions);
            if !is_needed {
                self.finish(scheduler, track, offset);
            }
            is_needed
        });
        let each_bytes = max_bytes.checked_div(places.len() as u32)?;
        let request = |(track, offset)| {
            let read = self.pending.get_mut(&(track, offset)).expect("a queued read is pending");
            if read.until < Offset::MAX {
                read.size_bytes = each_bytes;
            } else if read.size_bytes == 0 {
                // A consumer holds up to two reads in the cache, and new entries need room too.
                read.size_bytes = self.sizes.next(track, offset, cache.max_bytes / 4);
                read.size_bytes = read.size_bytes.max(read.ahead_bytes.min(MAX_READ_BYTES));
            }
            ReadRequest {
                track,
                offset,
                until: read.until,
                max_bytes: read.size_bytes.min(each_bytes),
                // A poll's answer is charged once for each buffer, and a subscription's deliveries
                // would each be charged for a whole buffer.
                shares_buffers: read.ahead_bytes > 0,
            }
        };
        Some(Query::Reads { requests: places.into_iter().map(request).collect(), max_bytes })
    }

    pub fn note_answer(&mut self) {
        self.in_flight -= 1;
    }

    /// Queues a read again, because its query had no room for it.
    pub fn retry(&mut self, ReadRequest { track, offset, .. }: ReadRequest) {
        self.queue.push_front(self.pending[&(track, offset)].share, Queued::Read(track, offset));
    }

    /// Ends a read, and resumes the tasks that waited for it. They run ahead of other tasks, so
    /// that the entries are used before the cache next shrinks.
    pub fn finish(&mut self, scheduler: &mut Scheduler, track: TrackId, offset: Offset) -> Read {
        let read =
            self.pending.remove(&(track, offset)).expect("it lasts until its query has ended");
        read.waiting.iter().rev().for_each(|task| scheduler.resume(read.share, *task));
        read
    }

    /// Records that a read has ended at `end`, so that the read from there on can be larger.
    pub fn note_progress(&mut self, request: ReadRequest, end: Offset, now_ms: u64) {
        if request.until == Offset::MAX {
            self.sizes.note_read(request.track, end, request.max_bytes, now_ms);
        }
    }
}

impl Read {
    fn is_wanted(&self, partitions: &Partitions) -> bool {
        let is_live =
            |task| partitions.get(&self.partition).is_some_and(|found| found.tasks.contains(&task));
        let following = self.following.iter().copied().map(Task::Subscription);
        self.ahead_bytes > 0 || self.waiting.iter().copied().chain(following).any(is_live)
    }
}
