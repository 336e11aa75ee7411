//! One connection between a replica's thread and a thread of another broker.

use std::io;
use std::task::Poll;

use bytes::{Buf, Bytes};

use super::Route;
use crate::protocol::outbox::Outbox;
use crate::raft::Message;
use crate::runtime::{Socket, Stream, Token};

/// Small frames are read together, into a buffer of this size. A larger frame gets its own.
const BUFFER_BYTES: usize = 16 << 10;
/// About how much a link reads or writes in one turn.
const TURN_BYTES: usize = 1 << 20;
const MAX_FRAME_BYTES: usize = 1 << 30;
const SIZE_BYTES: usize = 4;

pub struct Link {
    /// Leads to the other end.
    pub route: Route,
    pub is_outbound: bool,
    /// Identifies the link in [`Message::connection`].
    pub id: u64,
    pub token: Token<usize>,
    /// Since when a request has been waiting while nothing arrived.
    pub silent_since_ms: Option<u64>,
    socket: Socket,
    outbox: Outbox,
    buffer: Vec<u8>,
    /// A frame that is too large for `buffer`, with its size.
    large: Option<(Vec<u8>, usize)>,
}

impl Link {
    pub fn new(
        socket: Socket,
        route: Route,
        is_outbound: bool,
        id: u64,
        token: Token<usize>,
    ) -> Self {
        let (outbox, buffer) = (Outbox::default(), Vec::with_capacity(BUFFER_BYTES));
        Self {
            route,
            is_outbound,
            id,
            token,
            silent_since_ms: None,
            socket,
            outbox,
            buffer,
            large: None,
        }
    }

    pub fn push(&mut self, message: Message) {
        for attachment in message.encode(self.outbox.headers()) {
            self.outbox.push_body(attachment, None);
        }
    }

    /// Writes for one turn. Returns whether more can be written at once.
    pub fn flush(&mut self) -> io::Result<bool> {
        let (cx, socket, mut written) = (&mut self.token.context(), &mut self.socket, 0);
        let write = |slices: &[io::IoSlice<'_>]| {
            if written >= TURN_BYTES {
                return Poll::Pending;
            }
            socket.poll_write(cx, slices).map_ok(|size| {
                written += size;
                size
            })
        };
        self.outbox.flush(Socket::MAX_SLICES, write, &mut Vec::new())?;
        let is_flushed = self.socket.poll_flush(cx)?.is_ready();
        Ok(is_flushed && !self.outbox.is_empty())
    }

    /// Reads for one turn. Returns whether more may have arrived.
    pub fn read(&mut self, mut deliver: impl FnMut(Message)) -> io::Result<bool> {
        let (id, mut read_bytes) = (self.id, 0);
        let mut deliver = |frame| {
            let unreadable = || io::Error::other("it has sent what only a newer Geminga can read");
            Message::decode(frame, id).map(&mut deliver).ok_or_else(unreadable)
        };
        while read_bytes < TURN_BYTES {
            let into = self.large.as_mut().map_or(&mut self.buffer, |(frame, _)| frame);
            match self.socket.poll_read(&mut self.token.context(), into)? {
                Poll::Pending => return Ok(false),
                Poll::Ready(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
                Poll::Ready(size) => read_bytes += size,
            }
            self.silent_since_ms = None;
            if let Some((frame, _)) = self.large.take_if(|(frame, size)| frame.len() == *size) {
                deliver(frame.into())?;
            }
            let mut rest = &self.buffer[..];
            while let Some(size) = rest.get(..SIZE_BYTES).map(|mut size| size.get_u32_le() as usize)
            {
                if let Some(frame) = rest.get(SIZE_BYTES..SIZE_BYTES + size) {
                    deliver(Bytes::copy_from_slice(frame))?;
                    rest = &rest[SIZE_BYTES + size..];
                } else if size > MAX_FRAME_BYTES {
                    return Err(io::ErrorKind::InvalidData.into());
                } else if SIZE_BYTES + size > BUFFER_BYTES {
                    // A read fills the capacity, which must therefore be exact.
                    let mut frame = Vec::with_capacity(size);
                    frame.extend_from_slice(&std::mem::take(&mut rest)[SIZE_BYTES..]);
                    self.large = Some((frame, size));
                } else {
                    break;
                }
            }
            self.buffer.drain(..self.buffer.len() - rest.len());
        }
        Ok(true)
    }
}
