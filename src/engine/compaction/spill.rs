//! Finds the superseded messages of a compaction whose keys do not fit in memory.
//!
//! Each message's key hash and place are written to one of several scratch tracks, called buckets,
//! chosen by the hash. One bucket's keys do fit in memory, so the buckets are then read back one at
//! a time. The result is one bit for each message. Nothing refers to a scratch track, so a restart
//! drops it.

use std::hash::BuildHasher;

use bytes::{Buf, BufMut};
use foldhash::HashMap;
use foldhash::quality::FixedState;

use super::round::Output;
use crate::engine::partition::survivors::Survivors;
use crate::format::batch::MessageView;
use crate::format::keys::KeyHash;
use crate::format::{Entry, EntryHeader, Layout};
use crate::types::{Offset, TrackId};

/// The size of a key hash and a place.
const RECORD_BYTES: usize = 24;
const MAX_ENTRY_BYTES: usize = 256 << 10;
/// The bit that marks a [`Place::Old`] in a record.
const IS_OLD: u64 = 1 << 63;

/// Which message a key belongs to.
#[derive(Clone, Copy)]
pub enum Place {
    /// The message's distance from the first offset that the round reads from the full log.
    New(u64),
    /// The message's number among those of the old compacted track. Their offsets can be too far
    /// apart for a bitmap.
    Old(u64),
}

#[derive(Default)]
struct Bitmap(Vec<u64>);

impl Bitmap {
    fn insert(&mut self, number: u64) {
        let word = (number / 64) as usize;
        self.0.resize(self.0.len().max(word + 1), 0);
        self.0[word] |= 1 << (number % 64);
    }

    fn contains(&self, number: u64) -> bool {
        self.0.get((number / 64) as usize).is_some_and(|word| word >> (number % 64) & 1 == 1)
    }
}

struct Bucket {
    track: TrackId,
    /// The number of entries on the track, each of which has one offset.
    end: Offset,
    /// The records that follow those on the track.
    unwritten: Vec<u8>,
}

/// Add the keys of the new messages in order, and then those of the old messages. Then resolve each
/// bucket, and ask which messages are superseded.
pub struct Spill {
    /// The buckets that have yet to be resolved. The last one is next.
    buckets: Vec<Bucket>,
    /// Salted, so that no choice of keys fills one bucket.
    hasher: FixedState,
    /// The header that the scratch entries are derived from.
    header: EntryHeader,
    entry_bytes: usize,
    /// The latest new message of each key in the bucket that is being resolved.
    latest: HashMap<KeyHash, u64>,
    superseded_new: Bitmap,
    superseded_old: Bitmap,
}

impl Spill {
    /// `header` is that of any entry of the partition. The buckets share `buffer_bytes` of memory.
    pub fn new(tracks: Vec<TrackId>, header: EntryHeader, buffer_bytes: usize, salt: u64) -> Self {
        let bucket = |track| Bucket { track, end: 0, unwritten: Vec::new() };
        Self {
            entry_bytes: (buffer_bytes / tracks.len()).min(MAX_ENTRY_BYTES),
            buckets: tracks.into_iter().map(bucket).collect(),
            hasher: FixedState::with_seed(salt),
            header: EntryHeader {
                count: 1,
                layout: Layout::default(),
                deliver_at_ms: None,
                has_log_append_time: false,
                transaction: None,
                ..header
            },
            latest: HashMap::default(),
            superseded_new: Bitmap::default(),
            superseded_old: Bitmap::default(),
        }
    }

    /// The scratch tracks that are still in use.
    pub fn tracks(&self) -> impl Iterator<Item = TrackId> {
        self.buckets.iter().map(|bucket| bucket.track)
    }

    /// Adds a message's key. If that fills its bucket's buffer, adds a scratch entry to `out`.
    pub fn add(&mut self, key: KeyHash, place: Place, out: &mut Output) {
        let chosen = self.hasher.hash_one(key) % self.buckets.len() as u64;
        let Bucket { track, end, unwritten } = &mut self.buckets[chosen as usize];
        unwritten.put_u64_le(key.0);
        unwritten.put_u64_le(key.1);
        unwritten.put_u64_le(match place {
            Place::New(number) => number,
            Place::Old(number) => number | IS_OLD,
        });
        if unwritten.len() + RECORD_BYTES > self.entry_bytes {
            // It is a valid entry of a compacted track, for the tools that check every entry.
            let (header, mut body) =
                (EntryHeader { first_offset: *end, ..self.header }, Vec::new());
            MessageView { payload: Some(unwritten), ..MessageView::default() }.encode(&mut body);
            out.push((
                Survivors::all_of(&header).wrap(header, *track, &body),
                Survivors::default(),
            ));
            unwritten.clear();
            *end += 1;
        }
    }

    /// The track of the bucket to resolve next, and the track's end.
    pub fn next_bucket(&self) -> Option<(TrackId, Offset)> {
        self.buckets.last().map(|bucket| (bucket.track, bucket.end))
    }

    /// Resolves the next entry of the next bucket. Returns `None` if the entry is damaged.
    pub fn resolve_entry(&mut self, entry: &Entry) -> Option<()> {
        let mut body = &entry.body[..];
        Survivors::take(&entry.header, &mut body)?;
        self.resolve(MessageView::take(&mut body)?.payload?);
        Some(())
    }

    /// Finishes the bucket whose entries have all been resolved, and returns its track.
    pub fn finish_bucket(&mut self) -> Option<TrackId> {
        let bucket = self.buckets.pop()?;
        self.resolve(&bucket.unwritten);
        self.latest.clear();
        Some(bucket.track)
    }

    fn resolve(&mut self, records: &[u8]) {
        for mut record in records.chunks_exact(RECORD_BYTES) {
            let (key, place) = ((record.get_u64_le(), record.get_u64_le()), record.get_u64_le());
            if place & IS_OLD == 0 {
                if let Some(earlier) = self.latest.insert(key, place) {
                    self.superseded_new.insert(earlier);
                }
            } else if self.latest.contains_key(&key) {
                self.superseded_old.insert(place & !IS_OLD);
            }
        }
    }

    pub fn is_superseded(&self, place: Place) -> bool {
        match place {
            Place::New(number) => self.superseded_new.contains(number),
            Place::Old(number) => self.superseded_old.contains(number),
        }
    }
}

/// Gives each message its [`Place`], in one pass over the old track or over the full log.
#[derive(Default)]
pub struct Places {
    /// Messages from this offset on are new.
    from: Offset,
    /// The first offset and the first number of each run of the current old entry's messages.
    runs: Vec<(Offset, u64)>,
    old_count: u64,
}

impl Places {
    pub fn new(from: Offset) -> Self {
        Self { from, ..Self::default() }
    }

    /// Moves on to the next entry of the old track, which has the messages `had`.
    pub fn enter_old(&mut self, had: &Survivors) {
        self.runs.clear();
        for run in had.records() {
            self.runs.push((run.start, self.old_count));
            self.old_count += run.end - run.start;
        }
    }

    /// Ends a pass over the old track, and returns the number of messages that it met.
    pub fn end_pass(&mut self) -> u64 {
        std::mem::take(&mut self.old_count)
    }

    /// The place of a new message, or of a message that the current old entry has.
    pub fn of(&self, offset: Offset) -> Place {
        if let Some(distance) = offset.checked_sub(self.from) {
            return Place::New(distance);
        }
        let (start, number) = self.runs[self.runs.partition_point(|run| run.0 <= offset) - 1];
        Place::Old(number + offset - start)
    }
}
