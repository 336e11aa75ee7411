//! Reads and writes frames: a type, a channel, a sized payload and an end marker.

use bytes::{BufMut, Bytes, BytesMut};

use super::methods::{BASIC_CLASS, MethodId};
use crate::format::amqp::table::Reader;
use crate::protocol::outbox::Outbox;
use crate::types::{ErrorCode, Refusal, ShardId};

pub const PROTOCOL_HEADER: &[u8] = b"AMQP\0\0\x09\x01";
pub const MAX_FRAME_BYTES: usize = 128 << 10;
pub const MIN_FRAME_BYTES: usize = 4 << 10;

pub const METHOD: u8 = 1;
pub const HEADER: u8 = 2;
pub const BODY: u8 = 3;
pub const HEARTBEAT: u8 = 8;

const PREFIX_BYTES: usize = 7;
const OVERHEAD_BYTES: usize = PREFIX_BYTES + 1;
const END: u8 = 0xce;
/// Copying a smaller part of a body costs less than giving the socket two more slices.
const MIN_SLICE_BYTES: usize = 4 << 10;

#[derive(Clone, Copy)]
pub struct Frame<'a> {
    pub kind: u8,
    pub channel: u16,
    pub payload: &'a [u8],
}

/// The size of the frame that `bytes` starts with, or `None` if its length has not arrived.
#[inline]
pub fn frame_len(bytes: &[u8], max_bytes: usize) -> Result<Option<usize>, Refusal> {
    let Some(&[_, _, _, size @ ..]) = bytes.first_chunk::<PREFIX_BYTES>() else { return Ok(None) };
    match u32::from_be_bytes(size) as usize {
        size_bytes if size_bytes <= max_bytes => Ok(Some(size_bytes + OVERHEAD_BYTES)),
        size_bytes => Err(too_large(size_bytes, max_bytes)),
    }
}

#[cold]
fn too_large(size_bytes: usize, max_bytes: usize) -> Refusal {
    Refusal::new(
        ErrorCode::TooLarge,
        format!("a frame of {size_bytes} bytes is over the limit of {max_bytes}"),
    )
}

/// Whether `bytes` starts with a method of the connection itself.
#[inline]
pub fn is_connection_method(bytes: &[u8]) -> bool {
    bytes.starts_with(&[METHOD, 0, 0])
}

impl<'a> Frame<'a> {
    /// Takes a frame off `bytes`. Returns `None` if there is no whole frame with its end marker.
    #[inline]
    pub fn take(bytes: &mut &'a [u8]) -> Option<Self> {
        let mut reader = Reader(bytes);
        let frame =
            Self { kind: reader.u8()?, channel: reader.u16()?, payload: reader.long_string()? };
        reader.u8().filter(|end| *end == END)?;
        *bytes = reader.0;
        Some(frame)
    }
}

#[inline]
pub fn put_frame(out: &mut BytesMut, kind: u8, channel: u16, payload: impl FnOnce(&mut BytesMut)) {
    put_prefix(out, kind, channel, 0);
    let start = out.len();
    payload(out);
    let size_bytes = (out.len() - start) as u32;
    out[start - 4..start].copy_from_slice(&size_bytes.to_be_bytes());
    out.put_u8(END);
}

#[inline]
fn put_prefix(out: &mut BytesMut, kind: u8, channel: u16, size_bytes: usize) {
    let ([a, b], [c, d, e, f]) = (channel.to_be_bytes(), (size_bytes as u32).to_be_bytes());
    out.put_slice(&[kind, a, b, c, d, e, f]);
}

#[inline]
pub fn put_method(
    out: &mut BytesMut,
    channel: u16,
    id: MethodId,
    arguments: impl FnOnce(&mut BytesMut),
) {
    put_frame(out, METHOD, channel, |out| {
        out.put_u32(id);
        arguments(out);
    })
}

/// Writes a method that has no arguments.
pub fn put_plain(out: &mut Outbox, channel: u16, id: MethodId) {
    put_method(out.headers(), channel, id, |_| {})
}

/// Writes messages for one channel.
pub struct ContentWriter {
    pub channel: u16,
    max_payload_bytes: usize,
    pieces: Vec<Bytes>,
    /// The frames after the last piece.
    pub tail: BytesMut,
}

impl ContentWriter {
    pub fn new(channel: u16, max_frame_bytes: usize, capacity_bytes: usize) -> Self {
        let (max_payload_bytes, tail) =
            (max_frame_bytes - OVERHEAD_BYTES, BytesMut::with_capacity(capacity_bytes));
        Self { channel, max_payload_bytes, pieces: Vec::new(), tail }
    }

    /// The capacity that the frames of `count` messages need, if they take `size_bytes` in an entry.
    pub fn capacity_for(count: usize, size_bytes: usize) -> usize {
        let copied_bytes =
            if size_bytes > count * 2 * MIN_SLICE_BYTES { count * 256 } else { size_bytes };
        copied_bytes + count * 96
    }

    /// Writes a content header and a body, which is not copied if it is large and lies in `source`.
    #[inline]
    pub fn put_content(&mut self, properties: &[u8], body: &[u8], source: Option<&Bytes>) {
        put_frame(&mut self.tail, HEADER, self.channel, |out| {
            out.put_u32(u32::from(BASIC_CLASS) << 16);
            out.put_u64(body.len() as u64);
            out.put_slice(properties);
        });
        for part in body.chunks(self.max_payload_bytes) {
            put_prefix(&mut self.tail, BODY, self.channel, part.len());
            match source.filter(|_| part.len() >= MIN_SLICE_BYTES) {
                Some(source) => {
                    self.pieces.extend([self.tail.split().freeze(), source.slice_ref(part)])
                }
                None => self.tail.put_slice(part),
            }
            self.tail.put_u8(END);
        }
    }

    /// Queues the frames as deliveries, whose cost is refunded once they are written. There must be some.
    pub fn finish(self, out: &mut Outbox, refund: Option<(ShardId, usize)>) {
        self.pieces.into_iter().for_each(|piece| out.push_body(piece, None));
        out.push_body(self.tail.freeze(), refund);
    }
}
