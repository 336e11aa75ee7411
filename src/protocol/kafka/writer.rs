//! Encodes the responses that `kafka-protocol` cannot: those with batches, which it would copy, and the versions that it
//! lacks.

use bytes::{BufMut, Bytes, BytesMut};

use super::{Context, Head};
use crate::format::WholeBatch;
use crate::types::ShardId;

pub struct ResponseWriter {
    /// The whole response except the batches' bodies.
    pub fields: BytesMut,
    /// Each batch body, with its position in `fields`.
    bodies: Vec<(usize, Bytes)>,
    is_compact: bool,
}

impl ResponseWriter {
    /// Writes the header and the throttle time.
    pub fn new(head: Head, throttle_ms: u32) -> Self {
        let is_compact = head.api.response_header_version(head.version) > 0;
        let mut writer =
            Self { fields: BytesMut::with_capacity(1024), bodies: Vec::new(), is_compact };
        writer.fields.put_u32(0);
        writer.fields.put_i32(head.correlation);
        writer.end_structure();
        writer.fields.put_u32(throttle_ms);
        writer
    }

    /// Writes a length: a varint in compact versions, and otherwise `size_bytes` bytes.
    pub fn length(&mut self, length: usize, size_bytes: usize) {
        if self.is_compact {
            prost::encoding::encode_varint(length as u64 + 1, &mut self.fields);
        } else {
            self.fields.put_uint(length as u64, size_bytes);
        }
    }

    pub fn text(&mut self, text: &str) {
        self.length(text.len(), 2);
        self.fields.put_slice(text.as_bytes());
    }

    /// Writes an error code and a message, which is null without an error. Only compact versions have these.
    pub fn outcome(&mut self, error: Option<&(super::Code, String)>) {
        self.fields.put_i16(error.map_or(0, |(code, _)| code.code()));
        match error {
            Some((_, message)) => self.text(message),
            None => self.fields.put_u8(0),
        }
    }

    /// Ends a structure with an empty list of tagged fields, in the versions that have them.
    pub fn end_structure(&mut self) {
        self.fields.put_bytes(0, self.is_compact.into());
    }

    pub fn batches(&mut self, batches: Vec<WholeBatch>) {
        self.length(batches.iter().map(WholeBatch::size_bytes).sum(), 4);
        for batch in batches {
            batch.put_prefix(&mut self.fields);
            self.bodies.push((self.fields.len(), batch.body));
        }
    }

    fn finish(&mut self) {
        self.end_structure();
        let size_bytes =
            self.fields.len() - 4 + self.bodies.iter().map(|(_, body)| body.len()).sum::<usize>();
        self.fields[..4].copy_from_slice(&(size_bytes as u32).to_be_bytes());
    }

    /// The frame of a response without batches.
    pub fn into_frame(mut self) -> BytesMut {
        self.finish();
        self.fields
    }

    /// Queues the response. Each of `refunds` is for at least one of its batches, and is made once they are written.
    pub(super) fn send(mut self, refunds: Vec<(ShardId, usize)>, cx: &mut Context<'_>) {
        self.finish();
        let Self { fields, bodies, .. } = self;
        if bodies.is_empty() {
            return cx.out.headers().put_slice(&fields);
        }
        let fields = fields.freeze();
        let mut pieces = Vec::with_capacity(2 * bodies.len() + 1);
        let mut start = 0;
        for (end, body) in bodies {
            pieces.extend([fields.slice(std::mem::replace(&mut start, end)..end), body]);
        }
        pieces.extend((start < fields.len()).then(|| fields.slice(start..)));
        // The last pieces carry the refunds, which cover the batches but not the fields between them.
        let unrefunded = std::iter::repeat_n(None, pieces.len() - refunds.len());
        for (piece, refund) in
            pieces.into_iter().zip(unrefunded.chain(refunds.into_iter().map(Some)))
        {
            cx.out.push_body(piece, refund);
        }
        cx.out.add_to_last_body(fields.len());
    }
}
