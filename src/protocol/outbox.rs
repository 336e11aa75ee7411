//! What waits to be written to one socket: frame headers, and between them slices of entries.
//! Message bytes are never copied on the way out.

use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::task::Poll;

use bytes::{Buf, Bytes, BytesMut};

use crate::types::ShardId;

/// Above this many unwritten bytes of headers and responses, the client's requests are no longer
/// read.
const MAX_HEADER_BYTES: usize = 256 << 10;
const HEADER_BLOCK_BYTES: usize = 4 << 10;
/// Headers larger than this take the whole `tail` buffer, so that it is freed once they are
/// written.
const LARGE_TAIL_BYTES: usize = 16 << 10;
/// An empty outbox keeps capacity for this many pieces.
const KEPT_PIECES: usize = 64;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Header,
    Answer,
    Delivery,
}

struct Piece {
    bytes: Bytes,
    kind: Kind,
    /// The memory that no shard has charged for, and that is freed once the whole piece is written.
    held_bytes: u32,
    /// The shard to refund, and the number of bytes, once this piece is written.
    refund: Option<(ShardId, usize)>,
}

#[derive(Default)]
pub struct Outbox {
    pieces: VecDeque<Piece>,
    /// Headers that come after every piece.
    tail: BytesMut,
    header_bytes: usize,
    answer_bytes: usize,
    /// Whether the socket refused the last write.
    is_blocked: bool,
}

impl Outbox {
    pub fn is_empty(&self) -> bool {
        self.pieces.is_empty() && self.tail.is_empty()
    }

    /// The memory that no shard has charged for.
    pub fn held_bytes(&self) -> usize {
        self.answer_bytes + self.header_bytes + self.tail.len()
    }

    pub fn shrink(&mut self) {
        if self.pieces.is_empty() {
            self.pieces.shrink_to(KEPT_PIECES);
        }
    }

    pub fn is_backed_up(&self) -> bool {
        self.held_bytes() > MAX_HEADER_BYTES
    }

    /// Whether unsolicited frames, such as notices of other clients' seeks, have piled up far
    /// beyond the limit.
    pub fn is_overrun(&self) -> bool {
        self.header_bytes + self.tail.len() > 64 * MAX_HEADER_BYTES
    }

    pub fn holds_deliveries(&self) -> bool {
        self.pieces.iter().any(|piece| piece.kind == Kind::Delivery)
    }

    /// Call when a shard has forgotten the connection, and so what it has charged.
    pub fn forget_refunds(&mut self, shard: ShardId) {
        self.pieces.iter_mut().for_each(|piece| _ = piece.refund.take_if(|(to, _)| *to == shard));
    }

    /// Where to write the next frame's header.
    pub fn headers(&mut self) -> &mut BytesMut {
        if self.tail.is_empty() && self.tail.capacity() < 256 {
            self.tail.reserve(HEADER_BLOCK_BYTES);
        }
        &mut self.tail
    }

    pub fn push_body(&mut self, bytes: Bytes, refund: Option<(ShardId, usize)>) {
        self.close_tail();
        self.pieces.push_back(Piece { bytes, kind: Kind::Delivery, held_bytes: 0, refund });
    }

    /// Records that the most recently pushed bodies hold `size_bytes` more than their shards have
    /// charged for.
    pub fn add_to_last_body(&mut self, size_bytes: usize) {
        if let Some(last) = self.pieces.back_mut() {
            last.held_bytes += size_bytes as u32;
            self.answer_bytes += size_bytes;
        }
    }

    /// Queues a whole response frame that no shard has charged for.
    pub fn push_answer(&mut self, bytes: Bytes) {
        self.close_tail();
        self.answer_bytes += bytes.len();
        let held_bytes = bytes.len() as u32;
        self.pieces.push_back(Piece { bytes, kind: Kind::Answer, held_bytes, refund: None });
    }

    fn close_tail(&mut self) {
        if !self.tail.is_empty() {
            self.header_bytes += self.tail.len();
            let is_large = self.tail.len() > LARGE_TAIL_BYTES;
            let headers = if is_large { std::mem::take(&mut self.tail) } else { self.tail.split() };
            self.pieces.push_back(Piece {
                held_bytes: headers.len() as u32,
                bytes: headers.freeze(),
                kind: Kind::Header,
                refund: None,
            });
        }
    }

    /// Passes at most `max_slices` slices at a time to `write`, until the outbox is empty or the
    /// socket is full. Adds up the refunds for each shard, and returns whether anything was
    /// written.
    pub fn flush(
        &mut self,
        max_slices: usize,
        mut write: impl FnMut(&[IoSlice<'_>]) -> Poll<io::Result<usize>>,
        refunds: &mut Vec<(ShardId, usize)>,
    ) -> io::Result<bool> {
        let mut has_written = false;
        while !self.is_empty() {
            // While the socket is full, small replies keep accumulating in one piece.
            if !self.is_blocked || self.pieces.is_empty() {
                self.close_tail();
            }
            let pieces = self.pieces.iter().take(max_slices);
            let outcome = write(&Vec::from_iter(pieces.map(|piece| IoSlice::new(&piece.bytes))))?;
            self.is_blocked = outcome.is_pending();
            let Poll::Ready(written) = outcome else { break };
            has_written = true;
            self.advance(written, refunds);
        }
        Ok(has_written)
    }

    fn advance(&mut self, mut written: usize, refunds: &mut Vec<(ShardId, usize)>) {
        while let Some(piece) = self.pieces.front_mut().filter(|_| written > 0) {
            let taken = written.min(piece.bytes.len());
            piece.bytes.advance(taken);
            written -= taken;
            let Some(piece) = self.pieces.pop_front_if(|piece| piece.bytes.is_empty()) else {
                break;
            };
            match piece.kind {
                Kind::Header => self.header_bytes -= piece.held_bytes as usize,
                Kind::Answer | Kind::Delivery => self.answer_bytes -= piece.held_bytes as usize,
            }
            if let Some((shard, cost)) = piece.refund {
                match refunds.last_mut() {
                    Some((last, total)) if *last == shard => *total += cost,
                    _ => refunds.push((shard, cost)),
                }
            }
        }
    }
}
