//! Reads a socket into buffers that hold only whole frames.
//!
//! A large frame is read straight into its own buffer, and small frames share a buffer. Either kind
//! is trimmed to size and then never changed, so entries and deliveries can be slices of it.
//!
//! A large frame gets its whole buffer at once, so a frame that has begun can always be finished.
//! While slow frames hold all the buffers, the next frame accumulates ("gathers") in the kernel's
//! receive buffer, and gets a buffer from another pool once it is complete there.

use std::io;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;

use crate::format::Footprint;
use crate::protocol::session::{Session, Settings, WholeFrames};
use crate::runtime::Stream;
use crate::server::limits::budget::{Budget, Charge, Credit, MemoryPool, Need};
use crate::types::Refusal;
use crate::types::units::{KIB, MIB};

const MIN_READ_BYTES: usize = 4 * KIB;
const MAX_READ_BYTES: usize = 128 * KIB;
const LARGE_FRAME_BYTES: usize = 16 * KIB;
/// A buffer for small frames is part of its connection's own memory up to this size, and is charged
/// to no pool.
pub const OWN_BUFFER_BYTES: usize = 2 * LARGE_FRAME_BYTES;
/// How far to read past a large frame, to learn the next frame's size without another system call.
const LOOKAHEAD_BYTES: usize = 256;
/// What a frame costs in queues on its way to the disk, beyond its bytes.
const FRAME_OVERHEAD_BYTES: usize = 512;
/// The most bytes of a frame that gather in the kernel. A larger frame counts as fast if this many
/// bytes arrive within `FAST_MS`.
const MAX_GATHERED_BYTES: usize = 2 * MIB;
const FAST_MS: u64 = 500;

/// Whole frames, end to end.
pub struct Received {
    pub frames: Bytes,
    pub footprint: Footprint,
    pub credit: Arc<Credit>,
    cost_bytes: usize,
    /// The pool that the frames' buffer came from.
    pool: MemoryPool,
    /// The charge that replaces the credit while the frames are set aside.
    charge: Option<Option<Charge>>,
}

impl Received {
    /// Swaps the credit for a charge while the connection waits, since only the disk may delay the
    /// return of credit.
    pub fn set_aside(&mut self, budget: &mut Budget, connection: usize) {
        if self.charge.is_none() {
            self.charge = Some(charge(budget, connection, self.pool, self.footprint.size_bytes));
            self.credit = budget.take(connection, 0).into();
        }
    }

    /// Reverses `set_aside`: takes the credit again and drops the charge.
    #[inline]
    pub fn take_up(&mut self, budget: &mut Budget, connection: usize) {
        if self.charge.take().is_some() {
            self.credit = budget.take(connection, self.cost_bytes).into();
        }
    }

    /// The memory that the frames hold while they are set aside and have no credit.
    pub fn set_aside_bytes(&self) -> usize {
        self.charge.as_ref().map_or(0, |_| self.footprint.size_bytes)
    }
}

fn charge(
    budget: &mut Budget,
    connection: usize,
    pool: MemoryPool,
    size_bytes: usize,
) -> Option<Charge> {
    let is_own = pool == MemoryPool::SharedBuffers && size_bytes <= OWN_BUFFER_BYTES;
    (!is_own).then(|| budget.charge(connection, pool, size_bytes))
}

/// The outcome of one read from the socket.
pub enum Read {
    Frames(Received),
    /// Some bytes came, and no frame is whole yet.
    Partial,
    /// The socket has no data, and will wake the task when data arrives.
    Pending,
    NoMemory(Need),
    End,
    Invalid(Refusal),
    Failed(io::Error),
}

/// The rest of a large frame, which gathers in the kernel while it has no buffer.
struct Gathering {
    missing_bytes: usize,
    /// When gathering began. `None` once the kernel has buffered as much as it will.
    since_ms: Option<u64>,
}

pub struct FrameReader {
    /// The start of a frame.
    buffer: Vec<u8>,
    /// The charge for the buffer's capacity.
    charge: Option<Charge>,
    gathering: Option<Gathering>,
    /// How much to ask for when frames are small. It doubles while reads fill it.
    read_bytes: usize,
    /// The largest frame that this client has sent in full. A frame that claims more than twice
    /// this size gets its buffer only after the start of the frame has arrived.
    proven_bytes: usize,
    pub copied_bytes: u64,
    /// Whether the last read got all that had arrived.
    pub has_read_all: bool,
}

impl FrameReader {
    pub fn new(unread: Vec<u8>, budget: &mut Budget, connection: usize) -> Self {
        Self {
            charge: charge(budget, connection, MemoryPool::SharedBuffers, unread.capacity()),
            buffer: unread,
            gathering: None,
            read_bytes: MIN_READ_BYTES,
            proven_bytes: LARGE_FRAME_BYTES,
            copied_bytes: 0,
            has_read_all: false,
        }
    }

    pub fn unfinished(&self) -> &[u8] {
        &self.buffer
    }

    pub fn held_bytes(&self) -> usize {
        self.buffer.capacity()
    }

    /// The pool that the current buffer came from.
    pub fn pool(&self) -> MemoryPool {
        self.charge.as_ref().map_or(MemoryPool::SharedBuffers, Charge::pool)
    }

    pub fn is_inside_large_frame(&self) -> bool {
        self.pool() != MemoryPool::SharedBuffers
    }

    pub fn clear(&mut self, socket: &impl Stream) {
        self.buffer = Vec::new();
        self.charge = None;
        self.end_gathering(socket);
    }

    pub fn read(
        &mut self,
        socket: &mut impl Stream,
        cx: &mut Context<'_>,
        (session, settings): (&dyn Session, &Settings),
        budget: &mut Budget,
        connection: usize,
        now_ms: u64,
    ) -> Read {
        let frame_bytes = match session.frame_len(&self.buffer, settings) {
            Ok(Some(size)) if size <= self.buffer.len() => {
                return self.cut(session.whole_frames(&self.buffer, settings), budget, connection);
            }
            Ok(size) => size.unwrap_or(0),
            Err(refusal) => return Read::Invalid(refusal),
        };
        if self.buffer.len() == self.buffer.capacity() {
            match self.plan_buffer(frame_bytes, budget, connection) {
                Ok((pool, size_bytes)) => {
                    self.end_gathering(socket);
                    self.grow(size_bytes);
                    self.charge = charge(budget, connection, pool, self.buffer.capacity());
                }
                Err(Need::Buffer(MemoryPool::SlowFrames)) => {
                    return Read::NoMemory(self.gather(frame_bytes, socket, now_ms));
                }
                Err(need) => return Read::NoMemory(need),
            }
        }
        let read = socket.poll_read(cx, &mut self.buffer);
        // TLS may return one record while more have arrived.
        self.has_read_all = self.buffer.len() < self.buffer.capacity() && !socket.is_secure();
        match read {
            Poll::Ready(Ok(0)) if self.buffer.is_empty() => Read::End,
            Poll::Ready(Ok(0)) => Read::Invalid(Refusal::malformed(format!(
                "the connection ended inside a frame, after {} bytes of it",
                self.buffer.len()
            ))),
            Poll::Ready(Ok(_)) => {
                self.cut(session.whole_frames(&self.buffer, settings), budget, connection)
            }
            Poll::Ready(Err(error)) => Read::Failed(error),
            Poll::Pending => {
                if self.buffer.is_empty() {
                    self.clear(socket);
                }
                Read::Pending
            }
        }
    }

    /// The pool and the size of the next buffer.
    fn plan_buffer(
        &self,
        frame_bytes: usize,
        budget: &mut Budget,
        connection: usize,
    ) -> Result<(MemoryPool, usize), Need> {
        let whole_bytes = frame_bytes + LOOKAHEAD_BYTES;
        // The size of a frame that is a piece of a large request may be known only bit by bit.
        if self.is_inside_large_frame() {
            return Ok((self.pool(), whole_bytes));
        }
        let is_believed =
            whole_bytes <= 2 * self.proven_bytes || self.buffer.len() >= LARGE_FRAME_BYTES;
        if frame_bytes >= LARGE_FRAME_BYTES && is_believed {
            return budget.pool_for_frame(connection).map(|pool| (pool, whole_bytes));
        }
        if !budget.allows(connection, Need::Credit) {
            return Err(Need::Credit);
        }
        let size_bytes = match frame_bytes + self.read_bytes {
            _ if frame_bytes >= LARGE_FRAME_BYTES => LARGE_FRAME_BYTES,
            wanted if wanted <= OWN_BUFFER_BYTES => wanted,
            wanted if budget.has_room_in(connection, MemoryPool::SharedBuffers) => wanted,
            _ => OWN_BUFFER_BYTES,
        };
        Ok((MemoryPool::SharedBuffers, size_bytes))
    }

    fn grow(&mut self, size_bytes: usize) {
        let address = self.buffer.as_ptr();
        self.buffer.reserve_exact(size_bytes - self.buffer.len());
        if self.buffer.as_ptr() != address {
            self.copied_bytes += self.buffer.len() as u64;
        }
    }

    /// Lets the rest of the frame gather in the kernel, and returns what the frame must wait for.
    fn gather(&mut self, frame_bytes: usize, socket: &mut impl Stream, now_ms: u64) -> Need {
        let missing_bytes = socket.missing_on_wire(frame_bytes - self.buffer.len());
        if socket.waiting_bytes() >= missing_bytes {
            return Need::Buffer(MemoryPool::WholeFrames);
        }
        if self.gathering.is_none() {
            socket.gather(missing_bytes.min(MAX_GATHERED_BYTES));
            self.gathering = Some(Gathering { missing_bytes, since_ms: Some(now_ms) });
        }
        Need::Buffer(MemoryPool::SlowFrames)
    }

    fn end_gathering(&mut self, socket: &impl Stream) {
        if self.gathering.take().is_some() {
            socket.end_gathering();
        }
    }

    pub fn is_gathering(&self) -> bool {
        self.gathering.as_ref().is_some_and(|gathering| gathering.since_ms.is_some())
    }

    /// Call when the kernel has buffered as much of the frame as it will. Returns the pool that the
    /// frame now qualifies for.
    pub fn handle_gathered(
        &mut self,
        socket: &impl Stream,
        has_hung_up: bool,
        now_ms: u64,
    ) -> MemoryPool {
        let Some(Gathering { missing_bytes, since_ms }) = &mut self.gathering else {
            return MemoryPool::SlowFrames;
        };
        match since_ms.take() {
            _ if has_hung_up || socket.waiting_bytes() >= *missing_bytes => MemoryPool::WholeFrames,
            Some(since_ms) if now_ms <= since_ms + FAST_MS => MemoryPool::FastFrames,
            _ => MemoryPool::SlowFrames,
        }
    }

    /// Splits off the whole frames. An invalid length after them is reported by the next read.
    fn cut(&mut self, whole: WholeFrames, budget: &mut Budget, connection: usize) -> Read {
        let WholeFrames { count, total_bytes: end, largest_bytes: largest } = whole;
        if count == 0 {
            return Read::Partial;
        }
        self.proven_bytes = self.proven_bytes.max(largest);
        self.read_bytes = if largest >= LARGE_FRAME_BYTES {
            MIN_READ_BYTES
        } else {
            (2 * self.buffer.len()).clamp(MIN_READ_BYTES, MAX_READ_BYTES)
        };

        let (rest, pool) = (self.buffer[end..].to_vec(), self.pool());
        self.copied_bytes += rest.len() as u64;
        self.charge = charge(budget, connection, MemoryPool::SharedBuffers, rest.capacity());
        let mut whole = std::mem::replace(&mut self.buffer, rest);
        whole.truncate(end);
        // The allocator shrinks the buffer in place.
        let frames = Bytes::from(whole.into_boxed_slice());
        let cost_bytes = end + count * FRAME_OVERHEAD_BYTES;
        Read::Frames(Received {
            footprint: Footprint::of(&frames),
            frames,
            credit: Arc::new(budget.take(connection, cost_bytes)),
            cost_bytes,
            pool,
            charge: None,
        })
    }
}
