//! Which offsets a partition still retains, and on which track they are stored.

use rangemap::RangeSet;
use std::collections::BTreeMap;
use std::ops::Range;

use crate::engine::context::cache::{Cache, Cached};
use crate::engine::persistence::encoding::{Decoder, Encoder};
use crate::engine::request::entries::EntryShape;
use crate::engine::transactions::Isolation;
use crate::format::Layout;
use crate::types::{Offset, TrackId};

/// No partition gets this far, so sums of offsets cannot overflow.
const MAX_OFFSET: Offset = 1 << 62;

#[derive(Debug, Default)]
pub struct RetainedRanges {
    pub track: TrackId,
    /// Messages below this offset have been deleted. The offset falls inside an entry only if a
    /// client asked to delete up to there.
    pub start: Offset,
    /// The entry at `start` was appended at this time or later.
    pub oldest_ms: u64,
    /// The ranges dropped by a repair or a recovery, and the later chunks of deleted messages, in order. Any
    /// other offset that is missing from the track is an error.
    pub gaps: Vec<Range<Offset>>,
    /// The messages of aborted transactions, from `start` on and outside the gaps. The track has them, but only
    /// a poll that reads uncommitted gets them.
    pub aborted: RangeSet<Offset>,
    /// The bytes that each aborted run takes in the log, by the run's end.
    pub aborted_sizes: BTreeMap<Offset, u64>,
    pub compacted: Option<Box<Compacted>>,
}

/// A compacted track, which holds the latest message of each key below a horizon. Retention stops
/// at the horizon and keeps these messages, unless the topic's cleanup policy includes `delete`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Compacted {
    pub track: TrackId,
    pub horizon: Offset,
    pub messages: u64,
    /// The offset of the last compacted message, and the shape of its entry.
    pub last: Option<(Offset, EntryShape)>,
    /// The offset after the track's last message, which may be a message that only Kafka clients
    /// receive.
    pub end: Offset,
    /// The messages below this offset have been deleted, though the track may still hold them.
    pub floor: Offset,
    /// Kafka's clients read the track below this offset, even where the full log is still there.
    pub cleaned_below: Offset,
    /// When the first and the last of the track's tombstones expire. The track's last message never
    /// expires.
    pub tombstones_ms: Option<(u64, u64)>,
}

/// Where the message at an offset is: in the cache, deleted, or on disk.
pub enum EntryLookup<'a> {
    /// The message is in this cached entry, which holds consecutive messages up to the given
    /// offset.
    Entry(&'a Cached, Offset),
    /// The message has been deleted, and so has every later message below this offset.
    Gone(Offset),
    OnDisk(TrackId),
}

impl RetainedRanges {
    pub fn horizon(&self) -> Offset {
        self.compacted.as_ref().map_or(0, |compacted| compacted.horizon)
    }

    pub fn compacted_track(&self) -> Option<TrackId> {
        self.compacted.as_ref().map(|compacted| compacted.track)
    }

    pub fn tombstones_ms(&self) -> Option<(u64, u64)> {
        self.compacted.as_ref()?.tombstones_ms
    }

    pub fn tracks(&self) -> impl Iterator<Item = TrackId> + use<> {
        [self.track].into_iter().chain(self.compacted_track())
    }

    /// Whether this state is consistent with a partition that ends at `end`.
    pub fn fits_below(&self, end: Offset) -> bool {
        let bounds = self.gaps.iter().flat_map(|gap| [gap.start, gap.end.wrapping_sub(1), gap.end]);
        let is_compacted_well = |kept: &Compacted| {
            kept.track.is_compacted()
                && (self.start..=end).contains(&kept.horizon)
                && kept.last.is_none_or(|(last, _)| last < kept.end)
                && kept.end.max(kept.floor).max(kept.cleaned_below) <= kept.horizon
        };
        self.start <= end
            && end < MAX_OFFSET
            && self.aborted.last().is_none_or(|run| run.end <= end)
            && bounds.chain([end]).is_sorted()
            && !self.track.is_compacted()
            && self.compacted.as_deref().is_none_or(is_compacted_well)
    }

    /// The lowest valid offset for a cursor.
    pub fn earliest(&self) -> Offset {
        self.compacted.as_ref().map_or(self.start, |compacted| compacted.floor)
    }

    /// The first offset at or after `offset` that the track has, or will have.
    pub fn next_stored(&self, offset: Offset) -> Offset {
        let offset = offset.max(self.start);
        let gap = self.gaps.get(self.gaps.partition_point(|gap| gap.end <= offset));
        gap.filter(|gap| gap.start <= offset).map_or(offset, |gap| gap.end)
    }

    /// Like `next_stored`, but also passes what has been aborted.
    pub fn next_kept(&self, offset: Offset) -> Offset {
        let mut offset = self.next_stored(offset);
        while let Some(run) = self.aborted.get(&offset) {
            offset = self.next_stored(run.end);
        }
        offset
    }

    /// Hides the entries of an aborted transaction. Each run comes with its size in bytes.
    pub fn abort(&mut self, runs: impl IntoIterator<Item = (Range<Offset>, u64)>) {
        for (run, size_bytes) in runs {
            self.aborted.insert(run.clone());
            let merged = self.aborted.get(&run.start).expect("it has just been inserted");
            let parts = self.aborted_sizes.extract_if(merged.start + 1..=merged.end, |_, _| true);
            let others_bytes: u64 = parts.map(|(_, part_bytes)| part_bytes).sum();
            self.aborted_sizes.insert(merged.end, others_bytes.saturating_add(size_bytes));
        }
        self.forget_missing_aborts();
    }

    /// Call after the start has moved or a gap has been added.
    pub fn forget_missing_aborts(&mut self) {
        if !self.aborted.is_empty() {
            let missing = self.gaps.iter().cloned().chain(std::iter::once(0..self.start));
            missing.filter(|run| !run.is_empty()).for_each(|run| self.aborted.remove(run));
            self.aborted_sizes = self.aborted_sizes.split_off(&(self.start + 1));
        }
    }

    /// The bytes of the aborted runs that end above `offset`.
    pub fn aborted_bytes_from(&self, offset: Offset) -> u64 {
        self.aborted_sizes.range(offset.saturating_add(1)..).map(|(_, size_bytes)| size_bytes).sum()
    }

    /// The aborted runs, each with its size in bytes.
    pub fn sized_aborts(&self) -> impl Iterator<Item = (Range<Offset>, u64)> {
        self.aborted
            .iter()
            .map(|run| (run.clone(), self.aborted_sizes.get(&run.end).copied().unwrap_or(0)))
    }

    /// How many of some offsets below `end` are in gaps or aborted. `count_below` says how many of them are below an
    /// offset.
    pub fn count_in_gaps(&self, end: Offset, count_below: impl Fn(Offset) -> u64) -> u64 {
        let count_in = |run: &Range<Offset>| {
            let end = run.end.min(end);
            count_below(end) - count_below(run.start.max(self.start).min(end))
        };
        self.gaps.iter().chain(self.aborted.iter()).map(count_in).sum()
    }

    /// The number of offsets in `run` that no transaction has aborted.
    pub fn count_unaborted(&self, run: &Range<Offset>) -> u64 {
        self.aborted.gaps(run).map(|kept| kept.end - kept.start).sum()
    }

    /// Like `count_in_gaps`, but also counts the offsets that retention has deleted.
    pub fn count_missing(&self, end: Offset, count_below: impl Fn(Offset) -> u64) -> u64 {
        count_below(self.start.min(end)) + self.count_in_gaps(end, count_below)
    }

    /// The end of the run of messages that starts at `offset`, in which none is missing or aborted.
    pub fn kept_until(&self, offset: Offset) -> Offset {
        let gap = self.gaps.get(self.gaps.partition_point(|gap| gap.end <= offset));
        let aborted = self.aborted.overlapping(offset..Offset::MAX).next();
        gap.into_iter().chain(aborted).map(|run| run.start.max(offset)).min().unwrap_or(Offset::MAX)
    }

    /// The offset after the first `count` messages that are neither missing nor aborted. Only the runs that
    /// `run_from` gives are counted, each the first at or after an offset.
    pub fn after(&self, mut count: u64, run_from: impl Fn(Offset) -> Range<Offset>) -> Offset {
        let mut from = self.start;
        while from < Offset::MAX {
            let run = run_from(from);
            from = self.next_kept(run.start);
            if from == run.start {
                from = run.end.min(self.kept_until(run.start));
                if count <= from - run.start {
                    return run.start + count;
                }
                count -= from - run.start;
            }
        }
        from
    }

    /// The last offset below `end` that the track has.
    fn last_stored(&self, end: Offset) -> Option<Offset> {
        let gap = self.gaps.get(self.gaps.partition_point(|gap| gap.end < end));
        let end = gap.map_or(end, |gap| gap.start.min(end));
        end.checked_sub(1).filter(|last| *last >= self.start)
    }

    /// Like `last_stored`, but passes what has been aborted.
    pub fn last_kept(&self, end: Offset) -> Option<Offset> {
        let mut last = self.last_stored(end)?;
        while let Some(run) = self.aborted.get(&last) {
            last = self.last_stored(run.start)?;
        }
        Some(last)
    }

    /// The compacted track that a consumer reads, and the offset below which the consumer reads it.
    /// `since` is the compaction horizon when the consumer began.
    ///
    /// The consumer switches to the full track at `since`, if the full track still has that offset.
    /// The compacted track delivers no tombstones, so a consumer that had already seen the keys
    /// would otherwise never learn that they were deleted.
    pub fn compacted_for(&self, since: Option<Offset>) -> Option<(&Compacted, Offset)> {
        let compacted = self.compacted.as_deref()?;
        Some((compacted, since?.max(self.start).min(compacted.horizon)))
    }

    /// Finds the message at a committed offset. `since` is present for consumers that read
    /// compacted.
    pub fn look<'a>(
        &self,
        cache: &'a Cache,
        offset: Offset,
        since: Option<Offset>,
    ) -> EntryLookup<'a> {
        match self.compacted_for(since).filter(|(_, below)| offset < *below) {
            Some((compacted, below)) => {
                let end = compacted.last.map_or(0, |(last, _)| last + 1);
                compacted.look(cache, offset..below, end, Cached::kept_from)
            }
            None => self.look_in_full(cache, offset, Isolation::ReadCommitted),
        }
    }

    /// Like `look`, but for Kafka clients, which all see the same log: the compacted track with its
    /// tombstones, followed by the full track.
    pub fn look_for_poll<'a>(
        &self,
        cache: &'a Cache,
        offset: Offset,
        isolation: Isolation,
    ) -> EntryLookup<'a> {
        match self.compacted_for_poll().filter(|(_, below)| offset < *below) {
            Some((compacted, below)) => {
                compacted.look(cache, offset..below, compacted.end, Cached::records_from)
            }
            None => self.look_in_full(cache, offset, isolation),
        }
    }

    fn compacted_for_poll(&self) -> Option<(&Compacted, Offset)> {
        self.compacted_for(self.compacted.as_ref().map(|compacted| compacted.cleaned_below))
    }

    /// The last offset below `end` at which Kafka's clients find a record, if they read uncommitted.
    pub fn last_record(&self, end: Offset) -> Option<Offset> {
        match (self.last_stored(end), self.compacted_for_poll()) {
            (last, Some((compacted, below))) if last < Some(below) => {
                compacted.end.checked_sub(1).filter(|last| (compacted.floor..below).contains(last))
            }
            (last, _) => last,
        }
    }

    /// Where a compaction for Kafka clients starts in the full log. The start is below the horizon
    /// if earlier compactions were not made for Kafka clients, because those compactions may have
    /// dropped tombstones that the full log still has.
    pub fn uncleaned_start(&self) -> Offset {
        let Some((compacted, below)) = self.compacted_for_poll() else { return self.start };
        // The compacted track may have the only copy of the messages in a gap.
        let gaps = self.gaps.iter().filter(|gap| gap.start < compacted.horizon);
        gaps.map(|gap| gap.end.min(compacted.horizon)).fold(below, Offset::max)
    }

    #[inline]
    fn look_in_full<'a>(
        &self,
        cache: &'a Cache,
        offset: Offset,
        isolation: Isolation,
    ) -> EntryLookup<'a> {
        if !self.aborted.is_empty()
            && isolation == Isolation::ReadCommitted
            && let Some(run) = self.aborted.get(&offset)
        {
            return EntryLookup::Gone(run.end);
        }
        let next = self.next_stored(offset);
        match cache.get(self.track, offset) {
            _ if next > offset => EntryLookup::Gone(next),
            Some(entry) => EntryLookup::Entry(entry, entry.header.offsets().end),
            None => EntryLookup::OnDisk(self.track),
        }
    }

    pub fn encode(&self, out: &mut Encoder) {
        out.numbers([self.track.0, self.start, self.oldest_ms])
            .ranges(self.gaps.len(), self.gaps.iter().cloned());
        out.numbers([self.compacted.is_some().into()]);
        self.compacted.iter().for_each(|compacted| compacted.encode(out));
    }

    pub fn decode(input: &mut Decoder<'_>) -> Option<Self> {
        Some(Self {
            track: TrackId(input.number()?),
            start: input.number()?,
            oldest_ms: input.number()?,
            gaps: input.ranges()?,
            aborted: RangeSet::new(),
            aborted_sizes: BTreeMap::new(),
            compacted: if input.number()? != 0 {
                Some(Box::new(Compacted::decode(input)?))
            } else {
                None
            },
        })
    }
}

impl Compacted {
    /// Finds the first of `offsets`, for a reader that receives only the `runs` of each entry and
    /// nothing from `end` on.
    fn look<'a>(
        &self,
        cache: &'a Cache,
        offsets: Range<Offset>,
        end: Offset,
        runs: fn(&Cached, Offset) -> Range<Offset>,
    ) -> EntryLookup<'a> {
        let Range { start: offset, end: below } = offsets;
        if offset >= end {
            return EntryLookup::Gone(below);
        }
        if offset < self.floor {
            return EntryLookup::Gone(self.floor.min(below));
        }
        let Some(entry) = cache.get(self.track, offset) else {
            return EntryLookup::OnDisk(self.track);
        };
        match runs(entry, offset) {
            run if run.start > offset => EntryLookup::Gone(run.start.min(below)),
            run => EntryLookup::Entry(entry, run.end),
        }
    }

    /// Encodes the fields that format 1 did not have.
    pub fn encode_cleaning(&self, out: &mut Encoder) {
        out.numbers([
            self.end,
            self.floor,
            self.cleaned_below,
            self.tombstones_ms.is_some().into(),
        ]);
        self.tombstones_ms.inspect(|(first_ms, last_ms)| _ = out.numbers([*first_ms, *last_ms]));
    }

    pub fn decode_cleaning(&mut self, input: &mut Decoder<'_>) -> Option<()> {
        self.end = input.number()?;
        self.floor = input.number()?;
        self.cleaned_below = input.number()?;
        if input.number()? != 0 {
            self.tombstones_ms = Some((input.number()?, input.number()?));
        }
        Some(())
    }

    pub fn encode(&self, out: &mut Encoder) {
        out.numbers([self.track.0, self.horizon, self.messages, self.last.is_some().into()]);
        if let Some((offset, shape)) = self.last {
            let layout = shape.layout.to_id_bits();
            out.numbers([offset, shape.first_offset, shape.count.into(), layout]);
        }
    }

    pub fn decode(input: &mut Decoder<'_>) -> Option<Self> {
        let (track, horizon, messages) =
            (TrackId(input.number()?), input.number()?, input.number()?);
        let mut last = None;
        if input.number()? != 0 {
            let (offset, first_offset, count) =
                (input.number()?, input.number()?, input.number()?.try_into().ok()?);
            let layout = Layout::from_id_bits(input.number()?);
            first_offset
                .checked_add(u64::from(count))
                .filter(|end| (first_offset..*end).contains(&offset))?;
            last = Some((offset, EntryShape { first_offset, count, layout }));
        }
        let end = last.map_or(0, |(last, _)| last + 1);
        Some(Self { track, horizon, messages, last, end, ..Self::default() })
    }
}
