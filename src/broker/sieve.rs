//! What compaction makes of entries: which message is the latest of its key, and what is left of an
//! entry without the others.
//!
//! An entry on a compacted track starts with the ranges of the offsets that it has kept and a flag, in
//! the journal's encoding. A native batch is cut into runs. The others keep their spans, and so their ids.

use std::ops::Range;

use bytes::Bytes;
use foldhash::HashMap;

use super::journal::{Decoder, Encoder};
use crate::model::batch::MessageView;
use crate::model::compression::Compression;
use crate::model::pulsar::{Body, OpenBatch};
use crate::model::{Entry, EntryHeader, Footprint, Layout, Offset, TrackId, crc32c, kafka};

/// What one key costs while it is remembered, with the table half empty.
pub const KEY_BYTES: usize = 64;
/// Where a key's latest message is when that deletes it.
const DELETED: Offset = Offset::MAX;

/// Keys go by 128 bits of hash, so that a long one costs no more.
type Hash = (u64, u64);

fn hash(key: &[u8]) -> Hash {
    mur3::murmurhash3_x64_128(key, 0)
}

pub type Kept = Vec<Range<Offset>>;

/// What an entry still stands for.
pub struct Remains {
    pub kept: Kept,
    /// It may be a chunk of a message whose last chunk no compaction has seen.
    is_unfinished: bool,
}

impl Remains {
    /// Its messages from `start` on.
    pub fn all_of(header: &EntryHeader, start: Offset) -> Self {
        let offsets = header.offsets();
        Self {
            kept: Vec::from_iter(std::iter::once(offsets.start.max(start)..offsets.end)),
            is_unfinished: true,
        }
    }

    /// Takes it off the front of the body of an entry on a compacted track.
    pub fn take(header: &EntryHeader, body: &mut &[u8]) -> Option<Self> {
        let mut input = Decoder(body);
        let (kept, is_unfinished, offsets) =
            (input.ranges()?, input.number()? != 0, header.offsets());
        let is_possible = kept.first()?.start >= offsets.start
            && kept.last()?.end <= offsets.end
            && kept.windows(2).all(|pair| pair[0].end < pair[1].start)
            && kept.iter().all(|run| !run.is_empty());
        *body = input.0;
        is_possible.then_some(Self { kept, is_unfinished })
    }
}

/// An entry of a compacted track as consumers get it.
pub fn unwrap(mut entry: Entry) -> Option<(Entry, Remains)> {
    let mut body = &entry.body[..];
    let remains = Remains::take(&entry.header, &mut body)?;
    entry.body = entry.body.slice_ref(body);
    entry.header.checksum = crc32c(&entry.body);
    Some((entry, remains))
}

fn wrap(header: EntryHeader, track: TrackId, remains: Remains, body: &[u8]) -> (Entry, Kept) {
    let mut out = Encoder::default();
    out.ranges(remains.kept.len(), remains.kept.iter().cloned());
    out.numbers([remains.is_unfinished.into()]);
    let body = Bytes::from([&out.bytes, body].concat());
    let header = EntryHeader { track, producer: None, checksum: crc32c(&body), ..header };
    (Entry { header, footprint: Footprint::of(&body), body }, remains.kept)
}

/// What an entry holds, as far as keys go.
enum Contents<'a> {
    /// Each message's key, whether it deletes that, and its bytes.
    Native(Vec<Message<'a>>),
    Batch(Box<OpenBatch<'a>>),
    Records(kafka::OpenBatch<'a>),
    Single(Option<Hash>, bool),
    /// A chunk before its message's last, with the message's name.
    Piece(Hash),
    /// The last one, with the message's key too.
    LastPiece(Hash, Option<Hash>),
    /// Its keys cannot be read, so it is kept.
    Closed,
}

type Message<'a> = (Option<Hash>, bool, &'a [u8]);

impl<'a> Contents<'a> {
    fn of(entry: &'a Entry, max_bytes: usize) -> Self {
        if entry.header.layout == Layout::Native {
            let mut rest = &entry.body[..];
            let messages = std::iter::from_fn(|| {
                let before = rest;
                let message = MessageView::take(&mut rest)?;
                Some((
                    message.key.map(hash),
                    message.payload.is_none_or(<[u8]>::is_empty),
                    &before[..before.len() - rest.len()],
                ))
            });
            return Self::Native(messages.collect());
        }
        if entry.header.layout == Layout::Kafka {
            return kafka::OpenBatch::new(&entry.body, max_bytes)
                .map_or(Self::Closed, Self::Records);
        }
        let Some(body) = Body::parse(&entry.body) else { return Self::Closed };
        let key = body.labels.key().map(|key| hash(&key));
        let size_bytes = if body.compression == Compression::None {
            body.payload.len()
        } else {
            body.uncompressed_bytes
        };
        match body.chunk {
            Some(chunk) if chunk.is_last() => Self::LastPiece(hash(chunk.message), key),
            Some(chunk) => Self::Piece(hash(chunk.message)),
            None if body.batch_size.is_some() => OpenBatch::new(&entry.body, max_bytes)
                .map_or(Self::Closed, |batch| Self::Batch(batch.into())),
            None => Self::Single(key, body.labels.payload_is_null || size_bytes == 0),
        }
    }

    /// Calls `visit` with each message's offset and key, and whether it deletes that.
    fn each_key(&self, first: Offset, mut visit: impl FnMut(Offset, Option<Hash>, bool)) {
        match self {
            Self::Native(messages) => (first..)
                .zip(messages)
                .for_each(|(offset, (key, deletes, _))| visit(offset, *key, *deletes)),
            Self::Batch(batch) => {
                (first..).zip(batch.places()).for_each(|(offset, (labels, payload, _))| {
                    visit(
                        offset,
                        labels.key().map(|key| hash(&key)),
                        labels.payload_is_null || payload.is_empty(),
                    );
                })
            }
            // As in Kafka, an empty value is a value.
            Self::Records(batch) => {
                (first..).zip(batch.places()).for_each(|(offset, (record, _))| {
                    record.inspect(|record| {
                        visit(offset, record.key.map(hash), record.value.is_none())
                    });
                })
            }
            Self::Single(key, deletes) => visit(first, *key, *deletes),
            Self::LastPiece(_, key) => visit(first, *key, false),
            Self::Piece(_) | Self::Closed => {}
        }
    }
}

/// Show it the entries that are new with [`Sieve::note`], and then sift those and the older ones.
pub struct Sieve {
    latest: HashMap<Hash, Offset>,
    /// The key and the last chunk of each chunked message.
    chunked: HashMap<Hash, (Option<Hash>, Offset)>,
    max_entry_bytes: usize,
    /// Read and decompressed, since this was last taken.
    pub work_bytes: usize,
}

impl Sieve {
    pub fn new(max_entry_bytes: usize) -> Self {
        Self {
            latest: HashMap::default(),
            chunked: HashMap::default(),
            max_entry_bytes,
            work_bytes: 0,
        }
    }

    pub fn keys(&self) -> usize {
        self.latest.len() + self.chunked.len()
    }

    fn open<'a>(&mut self, entry: &'a Entry) -> Contents<'a> {
        let contents = Contents::of(entry, self.max_entry_bytes);
        self.work_bytes += 256
            + entry.body.len()
            + 64 * entry.header.count as usize
            + match &contents {
                Contents::Batch(batch) => batch.size_bytes(),
                Contents::Records(batch) => batch.bytes.len(),
                // A failure may have decompressed a lot.
                Contents::Closed => entry.body.len() * 64,
                _ => 0,
            };
        contents
    }

    pub fn note(&mut self, entry: &Entry) {
        let (contents, first) = (self.open(entry), entry.header.first_offset);
        if let Contents::LastPiece(message, key) = contents {
            self.chunked.insert(message, (key, first));
        }
        contents.each_key(first, |offset, key, deletes| {
            self.latest.extend(key.map(|key| (key, if deletes { DELETED } else { offset })));
        });
    }

    /// A message without a key is never the latest of one.
    fn is_latest(&self, key: Option<Hash>, offset: Offset) -> bool {
        key.is_some_and(|key| self.latest.get(&key).is_none_or(|latest| *latest == offset))
    }

    /// Whether a chunk before the last stays, and whether its message is still unfinished.
    fn judge_piece(&self, entry: &Entry, message: Hash, had: &Remains) -> (bool, bool) {
        match self.chunked.get(&message) {
            Some((key, last)) => (self.is_latest(*key, *last), false),
            None if had.is_unfinished => (true, true),
            // Its message was its key's latest, and is until the key has had another.
            None => {
                let key = Body::parse(&entry.body)
                    .and_then(|body| body.labels.key())
                    .map(|key| hash(&key));
                (self.is_latest(key, entry.header.first_offset), false)
            }
        }
    }

    /// Adds to `out` what is left of the entry, for the track, with the offsets that each part keeps.
    pub fn sift(
        &mut self,
        entry: &Entry,
        had: &Remains,
        track: TrackId,
        out: &mut Vec<(Entry, Kept)>,
    ) {
        let (contents, header, mut kept, mut is_unfinished) =
            (self.open(entry), entry.header, Kept::new(), false);
        let is_in = |runs: &[Range<Offset>], offset| {
            runs.get(runs.partition_point(|run| run.end <= offset))
                .is_some_and(|run| run.start <= offset)
        };
        match contents {
            Contents::Closed => kept = had.kept.clone(),
            Contents::Piece(message) => {
                let stays;
                (stays, is_unfinished) = self.judge_piece(entry, message, had);
                kept.extend(stays.then(|| header.offsets()));
            }
            _ => contents.each_key(header.first_offset, |offset, key, _| match kept.last_mut() {
                _ if !(is_in(&had.kept, offset) && self.is_latest(key, offset)) => {}
                Some(run) if run.end == offset => run.end += 1,
                _ => kept.push(offset..offset + 1),
            }),
        }
        let index = |offset: Offset| (offset - header.first_offset) as usize;
        match contents {
            _ if kept.is_empty() => {}
            Contents::Native(messages) => out.extend(kept.into_iter().map(|run| {
                let body = messages[index(run.start)..index(run.end)]
                    .iter()
                    .map(|(.., bytes)| *bytes)
                    .collect::<Vec<_>>()
                    .concat();
                let header = EntryHeader {
                    first_offset: run.start,
                    count: (run.end - run.start) as u32,
                    ..header
                };
                wrap(header, track, Remains { kept: vec![run], is_unfinished }, &body)
            })),
            Contents::Records(batch)
                if kept.iter().map(|run| run.end - run.start).sum::<u64>()
                    < batch.head.count.into() =>
            {
                let thinned =
                    batch.thinned(|index| is_in(&kept, header.first_offset + index as u64));
                out.push(wrap(header, track, Remains { kept, is_unfinished }, &thinned));
            }
            Contents::Batch(batch) if kept != had.kept => {
                let thinned =
                    batch.thinned(|index| is_in(&kept, header.first_offset + index as u64));
                out.push(wrap(
                    header,
                    track,
                    Remains { kept, is_unfinished },
                    thinned.as_deref().unwrap_or(&entry.body),
                ));
            }
            _ => out.push(wrap(header, track, Remains { kept, is_unfinished }, &entry.body)),
        }
    }
}
