//! Splits a connection's bytes into frames. A request is one frame, unless it is a large Produce
//! request.
//!
//! A large Produce request is cut into pieces as it arrives, and each batch is stored without
//! waiting for the rest. So a 100 MiB request takes no more memory than the same batches would in
//! separate requests.

use bytes::Buf;
use kafka_protocol::messages::ApiKey;
use uuid::Uuid;

use super::shape::{self, Api, ID_BYTES, MAX_ITEMS, Walk};
use super::topics::TopicRef;
use super::{Head, unsupported_version};
use crate::format::kafka::max_batch_bytes;
use crate::types::units::{KIB, MIB, format_size};
use crate::types::{ErrorCode, Refusal};

/// Kafka's default for `socket.request.max.bytes`, which clients count on.
const MAX_PRODUCE_BYTES: usize = 100 * MIB;
/// A larger Produce request is cut into pieces.
const WHOLE_PRODUCE_BYTES: usize = 4 * MIB;
/// The limit for a piece that is not a batch.
const MAX_PIECE_BYTES: usize = 128 * KIB;
/// The first version of Produce that names topics by their ids.
const FIRST_WITH_IDS: i16 = 13;

/// How to find the end of a connection's next frame.
#[derive(Clone, Copy, Debug)]
pub struct Framing {
    /// Absent until the client has logged in.
    max_message_bytes: Option<usize>,
    inside: Option<Position>,
}

/// How far a large Produce request has been read.
#[derive(Clone, Copy, Debug)]
pub struct Position {
    version: i16,
    next: Expected,
    left_bytes: usize,
    /// The number of topics not yet begun. `partitions` counts the same for the current topic.
    topics: usize,
    partitions: usize,
    items: usize,
}

#[derive(Clone, Copy, Debug)]
enum Expected {
    Head,
    Topic,
    Partition,
    /// A batch of this many bytes.
    Batch(usize),
    /// The remaining bytes of a batch that is too large to keep.
    Oversized(usize),
    PartitionTags,
    TopicTags,
    RequestTags,
    /// Bytes after a request's last field, which Kafka ignores.
    Padding,
}

/// A part of a large Produce request.
#[derive(Debug)]
pub enum Piece<'a> {
    Head {
        head: Head,
        acks: i16,
    },
    Topic(TopicRef<'a>),
    /// A [`Piece::Batch`] follows, unless the batch is empty or too large.
    Partition {
        index: i32,
        batch_bytes: usize,
    },
    Batch,
    Ignored,
}

/// A piece, its size, and the position after it, which is `None` at the end of the request.
pub struct Cut<'a> {
    pub piece: Piece<'a>,
    pub size_bytes: usize,
    pub after: Option<Position>,
}

impl Framing {
    pub const GREETING: Self = Self { max_message_bytes: None, inside: None };

    pub fn requests(max_message_bytes: usize, inside: Option<Position>) -> Self {
        Self { max_message_bytes: Some(max_message_bytes), inside }
    }

    /// The size of the frame that `bytes` starts with, or `None` if its length has not arrived. For
    /// an incomplete piece, the size may be only a lower bound.
    pub fn frame_len(self, bytes: &[u8]) -> Result<Option<usize>, Refusal> {
        if let Some(position) = self.position(bytes) {
            return Ok(Some(match (self.cut_at(position, bytes)?, position.next) {
                (Some(cut), _) => cut.size_bytes,
                (None, Expected::Batch(size_bytes)) => size_bytes,
                (None, _) => bytes.len() + 1,
            }));
        }
        let Some(length) = bytes.first_chunk() else { return Ok(None) };
        let size_bytes = u32::from_be_bytes(*length) as usize;
        if size_bytes <= WHOLE_PRODUCE_BYTES.min(self.max_request_bytes()) {
            return Ok(Some(4 + size_bytes));
        }
        // The limit depends on the kind of request, which comes next.
        let is_produce = bytes.get(4..6).map(is_produce);
        let max_bytes = match is_produce {
            Some(false) => self.max_request_bytes(),
            Some(true) | None => self.max_produce_bytes(),
        };
        if size_bytes > max_bytes {
            let message = format!(
                "a request claims {size_bytes} bytes, which is over {}; this port speaks only Kafka's protocol, and TLS has another",
                format_size(max_bytes as u64)
            );
            return Err(Refusal::new(ErrorCode::TooLarge, message));
        }
        Ok(is_produce.map(|_| 4 + size_bytes))
    }

    /// The framing of what follows this whole frame.
    pub fn after(self, frame: &[u8]) -> Self {
        Self { inside: self.cut(frame).ok().flatten().and_then(|cut| cut.after), ..self }
    }

    /// Parses a frame as a piece of a large Produce request. Returns `None` if the frame is a whole
    /// request.
    pub fn cut(self, frame: &[u8]) -> Result<Option<Cut<'_>>, Refusal> {
        let Some(position) = self.position(frame) else { return Ok(None) };
        self.cut_at(position, frame)?.ok_or_else(|| shape::cut_short(ApiKey::Produce)).map(Some)
    }

    fn max_request_bytes(self) -> usize {
        self.max_message_bytes.map_or(64 * KIB, |max_bytes| max_bytes.max(4 * MIB) + 4 * MIB)
    }

    fn max_produce_bytes(self) -> usize {
        let usual_bytes = self.max_request_bytes();
        self.max_message_bytes.map_or(usual_bytes, |_| usual_bytes.max(MAX_PRODUCE_BYTES))
    }

    /// Present if `bytes` are inside a large Produce request, or begin one.
    #[inline]
    fn position(self, bytes: &[u8]) -> Option<Position> {
        self.inside.or_else(|| {
            let size_bytes = u32::from_be_bytes(*bytes.first_chunk()?) as usize;
            let is_large =
                size_bytes > WHOLE_PRODUCE_BYTES && size_bytes <= self.max_produce_bytes();
            (is_large && is_produce(bytes.get(4..6)?)).then_some(Position {
                version: 0,
                next: Expected::Head,
                left_bytes: 4 + size_bytes,
                topics: 0,
                partitions: 0,
                items: 0,
            })
        })
    }

    /// `None` if the piece is not whole yet.
    fn cut_at(self, mut position: Position, bytes: &[u8]) -> Result<Option<Cut<'_>>, Refusal> {
        if let (Expected::Head, Some(mut version)) = (position.next, bytes.get(6..8)) {
            position.version = version.get_i16();
            let key = ApiKey::Produce as i16;
            if !Api::of(key).is_some_and(|known| known.versions.contains(&position.version)) {
                return Err(unsupported_version(key, position.version));
            }
        }
        let max_bytes = match position.next {
            Expected::Batch(size_bytes) => size_bytes,
            _ => MAX_PIECE_BYTES,
        };
        let max_bytes = max_bytes.min(position.left_bytes);
        let available = &bytes[..bytes.len().min(max_bytes)];
        let mut walk = Walk::new(ApiKey::Produce, position.version, available);
        walk.items = position.items;
        let batch_limit_bytes = max_batch_bytes(self.max_message_bytes.unwrap_or(0));
        let Some(piece) = position.advance(&mut walk, batch_limit_bytes) else {
            return match walk.items > MAX_ITEMS {
                true => Err(shape::too_many_items(ApiKey::Produce)),
                false if available.len() == max_bytes => Err(shape::cut_short(ApiKey::Produce)),
                false => Ok(None),
            };
        };
        let size_bytes = available.len() - walk.rest.len();
        position.left_bytes -= size_bytes;
        position.items = walk.items;
        position.skip_empty_pieces();
        let after = match position.next {
            Expected::Padding if position.left_bytes == 0 => None,
            _ if position.left_bytes == 0 => return Err(shape::cut_short(ApiKey::Produce)),
            Expected::Batch(size_bytes) | Expected::Oversized(size_bytes)
                if size_bytes > position.left_bytes =>
            {
                return Err(shape::cut_short(ApiKey::Produce));
            }
            _ => Some(position),
        };
        Ok(Some(Cut { piece, size_bytes, after }))
    }
}

fn is_produce(mut key: &[u8]) -> bool {
    key.get_i16() == ApiKey::Produce as i16
}

impl Position {
    /// Takes the next piece off `walk`.
    fn advance<'a>(&mut self, walk: &mut Walk<'a>, batch_limit_bytes: usize) -> Option<Piece<'a>> {
        let mut piece = Piece::Ignored;
        self.next = match self.next {
            Expected::Head => {
                piece = self.take_head(walk)?;
                self.next_topic()
            }
            Expected::Topic => {
                piece = Piece::Topic(self.take_topic(walk)?);
                self.partitions = walk.list_length()?;
                self.topics -= 1;
                self.next_partition()
            }
            Expected::Partition => {
                let (index, batch_bytes) = (walk.take(4)?.get_i32(), walk.length(4)?);
                piece = Piece::Partition { index, batch_bytes };
                self.partitions -= 1;
                match batch_bytes {
                    0 => Expected::PartitionTags,
                    _ if batch_bytes > batch_limit_bytes => Expected::Oversized(batch_bytes),
                    _ => Expected::Batch(batch_bytes),
                }
            }
            Expected::Batch(size_bytes) => {
                piece = walk.take(size_bytes).map(|_| Piece::Batch)?;
                Expected::PartitionTags
            }
            Expected::Oversized(size_bytes) => {
                match size_bytes - walk.take(size_bytes.min(walk.rest.len()).max(1))?.len() {
                    0 => Expected::PartitionTags,
                    left_bytes => Expected::Oversized(left_bytes),
                }
            }
            Expected::PartitionTags => walk.tags(&[]).map(|()| self.next_partition())?,
            Expected::TopicTags => walk.tags(&[]).map(|()| self.next_topic())?,
            Expected::RequestTags => walk.tags(&[]).map(|()| Expected::Padding)?,
            Expected::Padding => walk.take(walk.rest.len().max(1)).map(|_| Expected::Padding)?,
        };
        Some(piece)
    }

    fn take_head<'a>(&mut self, walk: &mut Walk<'a>) -> Option<Piece<'a>> {
        // These fields follow the length, the API key and the version.
        let mut fields = &walk.take(14)?[8..];
        let (correlation, client_bytes) = (fields.get_i32(), fields.get_i16());
        walk.take(client_bytes.max(0) as usize)?;
        walk.tags(&[])?;
        // A batch shows by itself which transaction it is part of.
        let transactional_id_bytes = walk.length(2)?;
        walk.take(transactional_id_bytes)?;
        let acks = walk.take(2 + 4)?.get_i16();
        self.topics = walk.list_length()?;
        let head = Head { api: ApiKey::Produce, version: self.version, correlation };
        Some(Piece::Head { head, acks })
    }

    fn take_topic<'a>(&self, walk: &mut Walk<'a>) -> Option<TopicRef<'a>> {
        if self.version >= FIRST_WITH_IDS {
            return Uuid::from_slice(walk.take(ID_BYTES)?).ok().map(TopicRef::Id);
        }
        let size_bytes = walk.length(2)?;
        // The response repeats each name, so a long name counts as several items.
        walk.count(size_bytes / shape::ITEM_BYTES)?;
        str::from_utf8(walk.take(size_bytes)?).ok().map(TopicRef::Name)
    }

    fn next_partition(&self) -> Expected {
        if self.partitions > 0 { Expected::Partition } else { Expected::TopicTags }
    }

    fn next_topic(&self) -> Expected {
        if self.topics > 0 { Expected::Topic } else { Expected::RequestTags }
    }

    /// Skips the tagged fields in versions that have none, since no piece may be empty.
    fn skip_empty_pieces(&mut self) {
        while ApiKey::Produce.request_header_version(self.version) < 2 {
            self.next = match self.next {
                Expected::PartitionTags => self.next_partition(),
                Expected::TopicTags => self.next_topic(),
                Expected::RequestTags => Expected::Padding,
                _ => return,
            };
        }
    }
}
