//! What waits to be written to one socket: frame headers, and between them slices of entries.
//! Message bytes are never copied on the way out.

use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::task::{Context, Poll};

use bytes::{Buf, Bytes, BytesMut};

use crate::model::ShardId;
use crate::runtime::Socket;

/// With this much of headers unwritten, the client's requests are no longer read.
const MAX_HEADER_BYTES: usize = 256 << 10;
const HEADER_BLOCK_BYTES: usize = 4 << 10;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Header,
    Answer,
    Delivery,
}

struct Piece {
    bytes: Bytes,
    kind: Kind,
    /// What to give back to which shard, once this is written.
    refund: Option<(ShardId, usize)>,
}

#[derive(Default)]
pub struct Outbox {
    pieces: VecDeque<Piece>,
    /// Headers that come after every piece.
    tail: BytesMut,
    header_bytes: usize,
    answer_bytes: usize,
    /// Since when the socket has taken nothing.
    pub blocked_since_ms: Option<u64>,
}

impl Outbox {
    pub fn is_empty(&self) -> bool {
        self.pieces.is_empty() && self.tail.is_empty()
    }

    pub fn is_backed_up(&self) -> bool {
        self.answer_bytes + self.header_bytes + self.tail.len() > MAX_HEADER_BYTES
    }

    /// Whether frames that it never asked for, such as other clients' seeks, have piled up past all reason.
    pub fn is_overrun(&self) -> bool {
        self.header_bytes + self.tail.len() > 64 * MAX_HEADER_BYTES
    }

    pub fn holds_deliveries(&self) -> bool {
        self.pieces.iter().any(|piece| piece.kind == Kind::Delivery)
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
        self.pieces.push_back(Piece { bytes, kind: Kind::Delivery, refund });
    }

    /// A whole frame that no shard has charged for.
    pub fn push_answer(&mut self, bytes: Bytes) {
        self.close_tail();
        self.answer_bytes += bytes.len();
        self.pieces.push_back(Piece { bytes, kind: Kind::Answer, refund: None });
    }

    fn close_tail(&mut self) {
        if !self.tail.is_empty() {
            self.header_bytes += self.tail.len();
            self.pieces.push_back(Piece {
                bytes: self.tail.split().freeze(),
                kind: Kind::Header,
                refund: None,
            });
        }
    }

    /// Writes until it is empty or the socket is full, and adds up the refunds for each shard.
    pub fn flush(
        &mut self,
        socket: &mut Socket,
        cx: &mut Context<'_>,
        now_ms: u64,
        refunds: &mut Vec<(ShardId, usize)>,
    ) -> io::Result<()> {
        // Behind a full socket, small replies go on gathering in one piece.
        while !self.is_empty() {
            if self.blocked_since_ms.is_none() || self.pieces.is_empty() {
                self.close_tail();
            }
            let slices: Vec<_> = self
                .pieces
                .iter()
                .take(Socket::MAX_SLICES)
                .map(|piece| IoSlice::new(&piece.bytes))
                .collect();
            let Poll::Ready(written) = socket.poll_write(cx, &slices)? else {
                self.blocked_since_ms.get_or_insert(now_ms);
                return Ok(());
            };
            self.blocked_since_ms = None;
            self.advance(written, refunds);
        }
        match socket.poll_flush(cx)? {
            Poll::Ready(()) => self.blocked_since_ms = None,
            Poll::Pending => _ = self.blocked_since_ms.get_or_insert(now_ms),
        }
        Ok(())
    }

    fn advance(&mut self, mut written: usize, refunds: &mut Vec<(ShardId, usize)>) {
        while let Some(piece) = self.pieces.front_mut().filter(|_| written > 0) {
            let taken = written.min(piece.bytes.len());
            piece.bytes.advance(taken);
            written -= taken;
            match piece.kind {
                Kind::Header => self.header_bytes -= taken,
                Kind::Answer => self.answer_bytes -= taken,
                Kind::Delivery => {}
            }
            if let Some(Piece { refund: Some((shard, cost)), .. }) =
                self.pieces.pop_front_if(|piece| piece.bytes.is_empty())
            {
                match refunds.last_mut() {
                    Some((last, total)) if *last == shard => *total += cost,
                    _ => refunds.push((shard, cost)),
                }
            }
        }
    }
}
