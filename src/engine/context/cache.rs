//! The entry cache for consumers. It holds newly committed entries, as slices of their receive
//! buffers, and entries read back from disk. When the cache is full, the tenant that uses the most
//! relative to its weight loses its oldest entry.

use std::cell::{Cell, OnceCell};
use std::collections::{BTreeMap, VecDeque, btree_map};
use std::ops::{Deref, Range};

use bytes::Bytes;
use foldhash::HashMap;

use crate::engine::Delivery;
use crate::engine::partition::survivors::{Runs, Survivors};
use crate::engine::request::SourceMetadata;
use crate::format::converted::Converted;
use crate::format::{Entry, Footprint, Layout, WholeBatch};
use crate::quota::fair::Share;
use crate::types::{Offset, TrackId};

/// The memory that one entry takes in the cache's maps.
const ENTRY_OVERHEAD_BYTES: usize = 256;

/// The conversion work allowed between two calls of [`Cache::shrink`], to within one entry, which
/// keeps each call short.
const CONVERSION_BYTES: usize = 1 << 20;
/// Once there are this many shelves, empty shelves are dropped.
const MANY_SHELVES: usize = 64;
/// The most entries that are kept outside the cache's budget. Every lookup searches them.
const MAX_OVERSIZED: usize = 16;

pub struct Cached {
    tenant: u32,
    /// False for an entry that is kept outside the cache's budget.
    is_counted: bool,
    entry: Entry,
    /// The track has no message between this offset and the entry.
    from: Offset,
    /// Present if the entry is on a compacted track.
    left: Option<Box<CompactedRuns>>,
    /// The entry in the native layout, made when a consumer first needs it and then shared.
    converted: OnceCell<Box<Converted>>,
    /// The entry as a Kafka batch, made when a Kafka client first needs it and then shared.
    encoded: OnceCell<Box<WholeBatch>>,
}

/// The offsets of an entry that survived compaction: `kept` for every compacted reader, and
/// `records` for Kafka clients.
struct CompactedRuns {
    kept: Runs,
    records: Runs,
}

impl CompactedRuns {
    fn size_bytes(&self) -> usize {
        size_of::<Self>() + size_of_val(&self.kept[..]) + size_of_val(&self.records[..])
    }
}

impl Cached {
    /// The first run of surviving messages at or after `offset`. If there is none, an empty range
    /// at the entry's end.
    pub fn kept_from(&self, offset: Offset) -> Range<Offset> {
        self.first_run(self.left.as_ref().map(|left| &left.kept), offset)
    }

    /// Like `kept_from`, but for Kafka clients, which also receive tombstones.
    pub fn records_from(&self, offset: Offset) -> Range<Offset> {
        self.first_run(self.left.as_ref().map(|left| &left.records), offset)
    }

    fn first_run(&self, runs: Option<&Runs>, offset: Offset) -> Range<Offset> {
        let offsets = self.header.offsets();
        let run = runs.map_or(offsets.clone(), |runs| {
            let next = runs.get(runs.partition_point(|run| run.end <= offset));
            next.cloned().unwrap_or(offsets.end..offsets.end)
        });
        run.start.max(offset).min(run.end)..run.end
    }

    pub fn is_compacted(&self) -> bool {
        self.left.is_some()
    }

    /// The entry as it is stored, if a reader of `layout` needs no conversion.
    pub fn unconverted(&self, layout: Layout) -> Option<Readable<'_>> {
        (self.header.layout == layout && layout.is_sliceable())
            .then_some(Readable { entry: self, converted: None })
    }

    pub fn needs_converting(&self) -> bool {
        !self.header.layout.is_native() && self.converted.get().is_none()
    }
}

impl Deref for Cached {
    type Target = Entry;

    fn deref(&self) -> &Entry {
        &self.entry
    }
}

/// An entry in a sliceable layout, from which any run of messages can be cut.
#[derive(Clone, Copy)]
pub struct Readable<'a> {
    pub entry: &'a Entry,
    /// Present unless the entry is as it was stored.
    pub converted: Option<&'a Converted>,
}

impl Readable<'_> {
    pub fn delivery(self, run: Range<Offset>, body: Bytes, redelivery_count: u32) -> Delivery {
        let append_time_ms = self.entry.header.append_time_ms;
        Delivery {
            first_offset: run.start,
            count: (run.end - run.start) as u32,
            append_time_ms,
            publish_time_ms: self.converted.map_or(append_time_ms, |from| from.publish_time_ms),
            redelivery_count,
            body,
            source: self.converted.filter(|from| !from.carried.is_empty()).map(|from| {
                let (carried, batched) = (from.carried.clone(), from.batched_metadata(run));
                Box::new(SourceMetadata { carried, batched })
            }),
            is_chunk: self.converted.is_some_and(|from| from.chunk.is_some()),
            layout: self.entry.header.layout,
            is_recovered: false,
        }
    }
}

/// A track and an entry's end offset, so that one forward search finds the entry of any offset.
type Key = (TrackId, Offset);

/// One tenant's part of the cache.
#[derive(Default)]
struct LruIndex {
    weight: u32,
    /// The tenant's entries, oldest first. Discarded entries may still be listed, but never at the
    /// front.
    order: VecDeque<Key>,
    size_bytes: Cell<usize>,
}

pub struct Cache {
    entries: BTreeMap<Key, Cached>,
    shelves: HashMap<u32, LruIndex>,
    /// How many of a tenant's entries are slices of each buffer. A tenant is charged once for each
    /// buffer, at the buffer's full size.
    buffers: HashMap<(usize, u32), usize>,
    size_bytes: Cell<usize>,
    pub max_bytes: usize,
    /// The conversion work done since the last shrink.
    converted_lately_bytes: Cell<usize>,
    max_converted_bytes: usize,
    /// The last evicted entries whose conversions each took over half of the cache. Their consumers
    /// take them a few messages at a time, and they would otherwise be read and decompressed again
    /// each time. Together they are no larger than one conversion may be.
    oversized: VecDeque<(Key, Cached)>,
}

impl Cache {
    pub fn new(max_bytes: usize, max_converted_bytes: usize) -> Self {
        Self {
            entries: BTreeMap::new(),
            shelves: HashMap::default(),
            buffers: HashMap::default(),
            size_bytes: Cell::new(0),
            max_bytes,
            converted_lately_bytes: Cell::new(0),
            max_converted_bytes,
            oversized: VecDeque::new(),
        }
    }

    pub fn size_bytes(&self) -> usize {
        self.size_bytes.get()
    }

    fn count(&self, tenant: u32, change: isize) {
        for size_bytes in [&self.size_bytes, &self.shelves[&tenant].size_bytes] {
            size_bytes.update(|size_bytes| size_bytes.wrapping_add_signed(change));
        }
    }

    fn count_conversion(&self, cached: &Cached, size_bytes: usize) {
        if cached.is_counted {
            self.count(cached.tenant, size_bytes as isize);
        }
    }

    /// Whether the cache is under half full, or the tenant uses under half of its share.
    pub fn is_half_empty(&self, share: Share) -> bool {
        let others = self
            .shelves
            .iter()
            .filter(|(tenant, shelf)| **tenant != share.tenant && shelf.size_bytes.get() > 0);
        let weights = || {
            others.map(|(_, shelf)| shelf.weight as usize).sum::<usize>() + share.weight as usize
        };
        let own_bytes = self.shelves.get(&share.tenant).map_or(0, |shelf| shelf.size_bytes.get());
        self.size_bytes() < self.max_bytes / 2
            || own_bytes < self.max_bytes / 2 / weights() * share.weight as usize
    }

    /// Adds an entry, which stays at least until the next [`Cache::shrink`].
    pub fn insert(&mut self, share: Share, entry: Entry) {
        self.add(share, entry.header.first_offset, entry, None);
    }

    /// Like `insert`, for an entry that is the first on its compacted track at or after `from`.
    pub fn insert_compacted(
        &mut self,
        share: Share,
        from: Offset,
        entry: Entry,
        survivors: Survivors,
    ) {
        let left = CompactedRuns { records: survivors.records(), kept: survivors.kept };
        self.add(share, from, entry, Some(left.into()));
    }

    fn add(&mut self, share: Share, from: Offset, entry: Entry, left: Option<Box<CompactedRuns>>) {
        let (key, tenant) = ((entry.header.track, entry.header.offsets().end), share.tenant);
        match self.entries.entry(key) {
            btree_map::Entry::Occupied(known) => {
                let known = known.into_mut();
                known.from = known.from.min(from);
            }
            btree_map::Entry::Vacant(slot) => {
                let slices = self.buffers.entry((entry.footprint.buffer, tenant)).or_default();
                let size_bytes = ENTRY_OVERHEAD_BYTES
                    + size_of::<Key>()
                    + left.as_deref().map_or(0, CompactedRuns::size_bytes)
                    + if *slices == 0 { entry.footprint.size_bytes } else { 0 };
                *slices += 1;
                slot.insert(Cached {
                    tenant,
                    is_counted: true,
                    entry,
                    from,
                    left,
                    converted: OnceCell::new(),
                    encoded: OnceCell::new(),
                });
                if self.shelves.len() >= MANY_SHELVES && !self.shelves.contains_key(&tenant) {
                    self.shelves.retain(|_, shelf| !shelf.order.is_empty());
                }
                let shelf = self.shelves.entry(tenant).or_default();
                shelf.weight = share.weight;
                shelf.order.push_back(key);
                self.count(tenant, size_bytes as isize);
            }
        }
    }

    /// The entry that holds `offset`, or else the track's next one.
    pub fn at_or_after(&self, track: TrackId, offset: Offset) -> Option<&Cached> {
        let first = (track, offset.checked_add(1)?);
        let oversized = self.oversized.iter().map(|(key, entry)| (key, entry));
        let found =
            oversized.filter(|(key, _)| **key >= first).chain(self.entries.range(first..).next());
        let (key, entry) = found.min_by_key(|(key, entry)| (**key, entry.from))?;
        (key.0 == track).then_some(entry)
    }

    /// Like `at_or_after`, but returns a later entry only if the track is known to have no message
    /// between `offset` and that entry.
    pub fn get(&self, track: TrackId, offset: Offset) -> Option<&Cached> {
        self.at_or_after(track, offset).filter(|entry| entry.from <= offset)
    }

    pub fn readable<'a>(&self, cached: &'a Cached) -> Readable<'a> {
        if cached.header.layout.is_native() {
            return Readable { entry: cached, converted: None };
        }
        let converted = cached.converted.get_or_init(|| {
            let converted =
                Converted::of(cached, self.max_converted_bytes).expect("it is not native");
            self.count_conversion(cached, converted.size_bytes());
            // A failed conversion may have decompressed much more than the size of its result.
            let most = cached.header.layout.max_decompressed_bytes(cached.body.len());
            let wasted = if converted.is_faithful { 0 } else { most.min(self.max_converted_bytes) };
            self.converted_lately_bytes.update(|done| done + converted.size_bytes().max(wasted));
            Box::new(converted)
        });
        Readable { entry: &converted.entry, converted: Some(converted) }
    }

    /// The entry as a record batch without the records below `start`, and the buffer that holds the
    /// batch.
    pub fn whole_batch(&self, cached: &Cached, start: Offset) -> (WholeBatch, Footprint) {
        let whole = self.uncut_batch(cached);
        if start > cached.header.first_offset
            && !cached.is_compacted()
            && let Some((rest, work_bytes)) = whole.0.starting_at(start, self.max_converted_bytes)
        {
            self.converted_lately_bytes.update(|done| done + work_bytes);
            let footprint = Footprint::of(&rest.body);
            return (rest, footprint);
        }
        whole
    }

    fn uncut_batch(&self, cached: &Cached) -> (WholeBatch, Footprint) {
        if let Some(batch) = WholeBatch::as_stored(cached) {
            return (batch, cached.footprint);
        }
        let batch = cached.encoded.get_or_init(|| {
            let native = || {
                let Readable { entry, converted } = self.readable(cached);
                (entry, converted.map_or(entry.header.append_time_ms, |from| from.publish_time_ms))
            };
            let keeps = |offset| cached.records_from(offset).start == offset;
            let batch = WholeBatch::convert(cached, self.max_converted_bytes, native, keeps);
            self.count_conversion(cached, batch.size_bytes());
            self.converted_lately_bytes.update(|done| done + batch.size_bytes());
            Box::new(batch)
        });
        (WholeBatch::clone(batch), Footprint::of(&batch.body))
    }

    pub fn converted_lately_bytes(&self) -> usize {
        self.converted_lately_bytes.get()
    }

    pub fn has_converted_enough(&self) -> bool {
        self.converted_lately_bytes.get() >= CONVERSION_BYTES
    }

    /// Drops the track's entries that lie wholly below `offset`.
    pub fn discard_below(&mut self, track: TrackId, offset: Offset) {
        self.oversized.retain(|(key, _)| key.0 != track || key.1 > offset);
        while let Some((&key, _)) = self.entries.range((track, 0)..=(track, offset)).next() {
            self.remove(key);
        }
    }

    pub fn shrink(&mut self) {
        self.converted_lately_bytes.set(0);
        while self.size_bytes() > self.max_bytes {
            let used =
                self.shelves.values().filter_map(|shelf| Some((shelf, *shelf.order.front()?)));
            let fullest = used.max_by_key(|(shelf, oldest)| {
                (shelf.size_bytes.get() / shelf.weight as usize, *oldest)
            });
            let Some((_, oldest)) = fullest else { return };
            let evicted = self.remove(oldest);
            if evicted.converted.get().is_some_and(|one| one.size_bytes() > self.max_bytes / 2) {
                self.keep_oversized(oldest, evicted);
            }
        }
    }

    fn keep_oversized(&mut self, key: Key, evicted: Cached) {
        let size_bytes = |cached: &Cached| {
            cached.footprint.size_bytes + cached.converted.get().map_or(0, |one| one.size_bytes())
        };
        let mut total_bytes = size_bytes(&evicted);
        let fitting = self.oversized.iter().take(MAX_OVERSIZED - 1).take_while(|(_, cached)| {
            total_bytes += size_bytes(cached);
            total_bytes <= self.max_converted_bytes
        });
        self.oversized.truncate(fitting.count());
        self.oversized.push_front((key, Cached { is_counted: false, ..evicted }));
    }

    fn remove(&mut self, key: Key) -> Cached {
        let removed = self.entries.remove(&key).expect("only what is there is removed");
        let Cached { left, converted, encoded, .. } = &removed;
        let (tenant, footprint) = (removed.tenant, removed.footprint);
        let mut size_bytes = ENTRY_OVERHEAD_BYTES
            + left.as_deref().map_or(0, CompactedRuns::size_bytes)
            + converted.get().map_or(0, |one| one.size_bytes())
            + encoded.get().map_or(0, |one| one.size_bytes());
        let slices = self
            .buffers
            .get_mut(&(footprint.buffer, tenant))
            .expect("every entry's buffer is counted");
        *slices -= 1;
        if *slices == 0 {
            self.buffers.remove(&(footprint.buffer, tenant));
            size_bytes += footprint.size_bytes;
        }
        let order = &mut self.shelves.get_mut(&tenant).expect("every entry has a shelf").order;
        let is_gone =
            |key: &mut Key| self.entries.get(key).is_none_or(|entry| entry.tenant != tenant);
        while order.pop_front_if(is_gone).is_some() {
            size_bytes += size_of::<Key>();
        }
        self.count(tenant, -(size_bytes as isize));
        removed
    }
}
