//! Where each track's committed entries are, and how much of each file is still wanted.
//!
//! An open segment has a row in memory for every entry. A sealed segment or a pack has only spans
//! in memory. Each span stands for a block of rows in the index file, which is read through a
//! bounded cache.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Bound;

use foldhash::HashMap;

use super::format::{Placed, RecordView};
use super::manifest::SegmentId;
use crate::format::EntryHeader;
use crate::types::{Clock, Offset, TrackId};

/// A track's end offset and times as of one entry. None of these values decreases along a track.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reach {
    pub end_offset: Offset,
    /// On the partition's timeline, as every append time in the index is.
    pub append_time_ms: u64,
    pub publish_mark_ms: u64,
}

/// The index's record of one entry: its reach, and its position and size in the file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Row {
    pub reach: Reach,
    pub position: u32,
    pub size_bytes: u32,
}

impl Row {
    pub fn new(header: &EntryHeader, position: u32, size_bytes: u32) -> Self {
        let reach = Reach {
            end_offset: header.offsets().end,
            append_time_ms: header.timeline_ms(),
            publish_mark_ms: header.publish_mark_ms,
        };
        Self { reach, position, size_bytes }
    }

    /// The row of a record that has been read back, with its track, if the record is an entry.
    pub(super) fn of(placed: &Placed<'_>) -> Option<(TrackId, Self)> {
        let RecordView::Entry { header, .. } = &placed.record else { return None };
        Some((header.track, Self::new(header, placed.position, placed.size_bytes)))
    }
}

pub fn size_of_rows(rows: &[Row]) -> u64 {
    rows.iter().map(|row| u64::from(row.size_bytes)).sum()
}

/// A summary of one block of an index file. No other file has an entry of the same track between
/// two of the block's rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    pub segment: SegmentId,
    /// The reach of the block's last row.
    pub reach: Reach,
    /// The total size of the block's entries. The copy in memory excludes entries known to be
    /// trimmed.
    pub entry_bytes: u32,
    pub rows: u32,
    pub block_position: u32,
    pub block_checksum: u32,
}

/// What a search is for.
#[derive(Clone, Copy, Debug)]
pub enum Target {
    Offset(Offset),
    TimeMs(Clock, u64),
}

impl Target {
    fn is_after(self, reach: Reach) -> bool {
        match self {
            Self::Offset(offset) => reach.end_offset <= offset,
            Self::TimeMs(Clock::Append, time_ms) => reach.append_time_ms < time_ms,
            Self::TimeMs(Clock::Publish, time_ms) => reach.publish_mark_ms < time_ms,
        }
    }

    /// The rows from the first that meets the target.
    pub fn seek(self, rows: &[Row]) -> &[Row] {
        &rows[rows.partition_point(|row| self.is_after(row.reach))..]
    }
}

pub enum Found<'a> {
    Rows(SegmentId, &'a [Row]),
    /// The rows are in a block that must be read first.
    Uncached(Span),
    Nothing,
}

#[derive(Default)]
struct OpenSegment {
    /// Keeps the rows of forgotten tracks, so that an index file depends on its segment alone and
    /// can be rebuilt to the same bytes.
    rows: BTreeMap<TrackId, Vec<Row>>,
    forgotten: BTreeSet<TrackId>,
}

#[derive(Default)]
struct Track {
    /// Entries that end at or below this offset have been trimmed.
    start: Offset,
    /// The size of all entries from `start` on, including those in open segments.
    size_bytes: u64,
    spans: VecDeque<Span>,
}

/// The size of a sealed file's entries.
#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    pub live_bytes: u64,
    pub written_bytes: u64,
}

type BlockKey = (SegmentId, u32);

#[derive(Default)]
pub struct Index {
    open: BTreeMap<SegmentId, OpenSegment>,
    tracks: HashMap<TrackId, Track>,
    sealed: BTreeMap<SegmentId, Usage>,
    /// Tracks that may start inside their first span. The span's block must be read to learn how
    /// many of its bytes are live.
    unmeasured: BTreeSet<TrackId>,
    blocks: HashMap<BlockKey, Vec<Row>>,
    block_order: VecDeque<BlockKey>,
    block_bytes: usize,
    pub max_block_bytes: usize,
}

fn cost(rows: &[Row]) -> usize {
    size_of_val(rows) + 96
}

fn give_up(sealed: &mut BTreeMap<SegmentId, Usage>, segment: SegmentId, size_bytes: u32) {
    sealed.entry(segment).and_modify(|usage| usage.live_bytes -= u64::from(size_bytes));
}

impl Index {
    pub fn new(max_block_bytes: usize) -> Self {
        Self { max_block_bytes, ..Self::default() }
    }

    pub fn add_rows(&mut self, segment: SegmentId, rows: impl IntoIterator<Item = (TrackId, Row)>) {
        let open = self.open.entry(segment).or_default();
        for (track, row) in rows {
            open.rows.entry(track).or_default().push(row);
            self.tracks.entry(track).or_default().size_bytes += u64::from(row.size_bytes);
        }
    }

    pub fn open_rows(&self, segment: SegmentId) -> impl Iterator<Item = (TrackId, &[Row])> {
        let rows = self.open.get(&segment).into_iter().flat_map(|open| &open.rows);
        rows.map(|(track, rows)| (*track, rows.as_slice()))
    }

    /// Adds a sealed file that was found at startup.
    pub fn load(&mut self, segment: SegmentId, spans: Vec<(TrackId, Span)>) {
        spans.iter().for_each(|(track, _)| _ = self.tracks.entry(*track).or_default());
        self.add_spans(segment, spans);
    }

    /// The first track from `from` on that has rows in an unsealed segment, and those rows.
    pub fn next_open_track(
        &self,
        segment: SegmentId,
        from: Bound<TrackId>,
    ) -> Option<(TrackId, &[Row])> {
        let (track, rows) = self.open.get(&segment)?.rows.range((from, Bound::Unbounded)).next()?;
        Some((*track, rows))
    }

    /// Puts all of one track's spans in place of its rows in a segment. Segments are sealed in order.
    pub fn seal_track(&mut self, segment: SegmentId, spans: &[(TrackId, Span)]) {
        let (id, open) = (spans[0].0, self.open.entry(segment).or_default());
        let rows = open.rows.remove(&id).unwrap_or_default();
        if open.forgotten.contains(&id) {
            return;
        }
        if let Some(track) = self.tracks.get_mut(&id) {
            track.size_bytes -= size_of_rows(Target::Offset(track.start).seek(&rows));
        }
        self.add_spans(segment, spans.iter().copied());
    }

    /// Ends the sealing of a segment whose tracks have all been given to [`Index::seal_track`].
    pub fn finish_sealing(&mut self, segment: SegmentId) {
        self.open.remove(&segment);
        self.sealed.entry(segment).or_default();
    }

    /// Whether the segment's [`Usage`] is still incomplete.
    pub fn is_open(&self, segment: SegmentId) -> bool {
        self.open.contains_key(&segment)
    }

    /// Puts a pack in place of the files that it was copied from, which had entries of the tracks
    /// `copied`.
    pub fn repack(
        &mut self,
        from: &[SegmentId],
        copied: &[TrackId],
        pack: SegmentId,
        spans: Vec<(TrackId, Span)>,
    ) {
        for id in copied {
            let Some(Track { spans, size_bytes, .. }) = self.tracks.get_mut(id) else { continue };
            spans.retain(|span| {
                let stays = !from.contains(&span.segment);
                *size_bytes -= if stays { 0 } else { span.entry_bytes.into() };
                stays
            });
        }
        from.iter().for_each(|segment| self.remove_segment(*segment));
        self.add_spans(pack, spans);
    }

    fn add_spans(&mut self, segment: SegmentId, spans: impl IntoIterator<Item = (TrackId, Span)>) {
        let usage = self.sealed.entry(segment).or_default();
        for (id, span) in spans {
            usage.written_bytes += u64::from(span.entry_bytes);
            let Some(track) =
                self.tracks.get_mut(&id).filter(|track| track.start < span.reach.end_offset)
            else {
                continue;
            };
            usage.live_bytes += u64::from(span.entry_bytes);
            track.size_bytes += u64::from(span.entry_bytes);
            let at =
                track.spans.partition_point(|other| other.reach.end_offset < span.reach.end_offset);
            // Most tracks only ever have one span, and the default first growth would allocate
            // four.
            track.spans.reserve_exact(usize::from(track.spans.is_empty()));
            track.spans.insert(at, span);
            if at == 0 && track.start > 0 && span.rows > 1 {
                self.unmeasured.insert(id);
            }
        }
    }

    /// Drops the entries that end at or below `start`.
    pub fn trim(&mut self, id: TrackId, start: Offset) {
        let Some(track) = self.tracks.get_mut(&id).filter(|track| track.start < start) else {
            return;
        };
        while let Some(span) = track.spans.pop_front_if(|span| span.reach.end_offset <= start) {
            track.size_bytes -= u64::from(span.entry_bytes);
            give_up(&mut self.sealed, span.segment, span.entry_bytes);
        }
        for rows in self.open.values().filter_map(|open| open.rows.get(&id)) {
            let had = Target::Offset(track.start).seek(rows);
            track.size_bytes -=
                size_of_rows(&had[..had.len() - Target::Offset(start).seek(had).len()]);
        }
        track.start = start;
        self.measure(id);
    }

    /// Subtracts the trimmed entries from the size of the track's first span. If the span's block
    /// is not cached, marks the track as unmeasured.
    fn measure(&mut self, id: TrackId) {
        self.unmeasured.remove(&id);
        let Some(track) = self.tracks.get_mut(&id) else { return };
        let Some(span) = track.spans.front_mut().filter(|span| span.rows > 1) else { return };
        let Some(rows) = self.blocks.get(&(span.segment, span.block_position)) else {
            self.unmeasured.insert(id);
            return;
        };
        // The last row is live, so the span's size never reaches zero.
        let left_bytes = size_of_rows(Target::Offset(track.start).seek(rows))
            .clamp(1, span.entry_bytes.into()) as u32;
        let gone_bytes = std::mem::replace(&mut span.entry_bytes, left_bytes) - left_bytes;
        track.size_bytes -= u64::from(gone_bytes);
        give_up(&mut self.sealed, span.segment, gone_bytes);
    }

    pub fn has_unmeasured(&self) -> bool {
        !self.unmeasured.is_empty()
    }

    /// A span whose block should be given to [`Index::cache_block`], so that its size is exact.
    pub fn take_unmeasured(&mut self) -> Option<(TrackId, Span)> {
        std::iter::from_fn(|| self.unmeasured.pop_first())
            .find_map(|id| Some((id, *self.tracks.get(&id)?.spans.front()?)))
    }

    pub fn forget(&mut self, id: TrackId) {
        for span in self.tracks.remove(&id).unwrap_or_default().spans {
            give_up(&mut self.sealed, span.segment, span.entry_bytes);
        }
        for open in self.open.values_mut().filter(|open| open.rows.contains_key(&id)) {
            open.forgotten.insert(id);
        }
    }

    /// Trims each of `wanted` to its start. Every other track is forgotten, unless it `is_spared`.
    pub fn keep_only(
        &mut self,
        wanted: Vec<(TrackId, Offset)>,
        is_spared: impl Fn(TrackId) -> bool,
    ) {
        let wanted: HashMap<_, _> = wanted.into_iter().collect();
        for track in self.tracks() {
            match wanted.get(&track) {
                Some(start) => self.trim(track, *start),
                None if is_spared(track) => {}
                None => self.forget(track),
            }
        }
    }

    pub fn tracks(&self) -> Vec<TrackId> {
        self.tracks.keys().copied().collect()
    }

    /// The sealed segments, oldest first, and then the packs.
    pub fn usage(&self) -> &BTreeMap<SegmentId, Usage> {
        &self.sealed
    }

    pub fn remove_segment(&mut self, segment: SegmentId) {
        self.sealed.remove(&segment);
    }

    pub fn live_bytes(&self) -> u64 {
        self.tracks.values().map(|track| track.size_bytes).sum()
    }

    pub fn start(&self, id: TrackId) -> Offset {
        self.tracks.get(&id).map_or(Offset::MAX, |track| track.start)
    }

    pub fn spans(&self, id: TrackId) -> impl Iterator<Item = &Span> {
        self.tracks.get(&id).into_iter().flat_map(|track| &track.spans)
    }

    /// The size of the entries that end above `from`. This is an estimate if `from` is inside a
    /// span.
    pub fn stored_bytes(&self, id: TrackId, from: Offset) -> u64 {
        let Some(track) = self.tracks.get(&id) else { return 0 };
        let (mut start, mut below_bytes) = (track.start, 0);
        for span in &track.spans {
            if from <= start {
                return track.size_bytes - below_bytes;
            }
            let end = span.reach.end_offset;
            let share = (from.min(end) - start) as f64 / (end - start).max(1) as f64;
            start = end;
            below_bytes += (f64::from(span.entry_bytes) * share) as u64;
        }
        for rows in self.open.values().filter_map(|open| open.rows.get(&id)) {
            let rows = Target::Offset(track.start).seek(rows);
            below_bytes +=
                size_of_rows(&rows[..rows.len() - Target::Offset(from).seek(rows).len()]);
        }
        track.size_bytes - below_bytes
    }

    /// Finds the first row that meets the target, and the rows after it in the same block or open
    /// segment.
    pub fn find(&self, id: TrackId, target: Target) -> Found<'_> {
        let Some(track) = self.tracks.get(&id) else { return Found::Nothing };
        let seek = |rows| target.seek(Target::Offset(track.start).seek(rows));
        if let Some(span) =
            track.spans.get(track.spans.partition_point(|span| target.is_after(span.reach)))
        {
            return match self.blocks.get(&(span.segment, span.block_position)) {
                Some(rows) => Found::Rows(span.segment, seek(rows)),
                None => Found::Uncached(*span),
            };
        }
        self.open
            .iter()
            .filter_map(|(segment, open)| Some((*segment, seek(open.rows.get(&id)?))))
            .find(|(_, rows)| !rows.is_empty())
            .map_or(Found::Nothing, |(segment, rows)| Found::Rows(segment, rows))
    }

    /// Caches a block of the track. The block stays at least until the next block is cached.
    pub fn cache_block(&mut self, id: TrackId, span: &Span, rows: Vec<Row>) {
        let key = (span.segment, span.block_position);
        if !self.blocks.contains_key(&key) {
            self.block_bytes += cost(&rows);
            while self.block_bytes > self.max_block_bytes
                && let Some(oldest) = self.block_order.pop_front()
            {
                self.block_bytes -= self.blocks.remove(&oldest).map_or(0, |rows| cost(&rows));
            }
            self.blocks.insert(key, rows);
            self.block_order.push_back(key);
        }
        if self.spans(id).next().is_some_and(|first| (first.segment, first.block_position) == key) {
            self.measure(id);
        }
    }
}
