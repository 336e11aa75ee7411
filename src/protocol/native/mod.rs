//! The native protocol. A frame is two lengths, a FlatBuffers header (`schema/native.fbs`) and a
//! body. This file has what both ends share; [`server`] and [`client`] have a side each.

pub mod client;
#[rustfmt::skip]
#[allow(unsafe_code, unsafe_op_in_unsafe_fn, missing_docs, clippy::all, clippy::undocumented_unsafe_blocks)]
mod generated;
#[cfg(feature = "server")]
pub mod server;
#[cfg(feature = "server")]
mod session;
#[cfg(feature = "server")]
pub mod shipment;
#[cfg(test)]
mod tests;

use bytes::{BufMut, Bytes, BytesMut};
use flatbuffers::{FlatBufferBuilder, VerifierOptions, WIPOffset};
use generated::geminga::wire;
#[cfg(feature = "server")]
pub use session::PROTOCOL;

use crate::format::batch::BATCH_SLACK_BYTES;
use crate::types::units::{KIB, MIB, format_size};
use crate::types::{ErrorCode, Refusal, SubscriptionType};

pub const VERSION: u16 = 1;
pub const PREFIX_BYTES: usize = 8;
/// A batch may be this large whatever the limit on a message is.
pub const MIN_BODY_LIMIT_BYTES: usize = MIB;
/// The highest that a broker's message size limit can be set.
pub const MAX_MESSAGE_LIMIT_BYTES: usize = 256 * MIB;
/// The number of offset ranges that fit in a header.
pub const MAX_RANGES: usize = 2048;

fn max_batch_bytes(max_message_bytes: usize) -> usize {
    MIN_BODY_LIMIT_BYTES.max(max_message_bytes + BATCH_SLACK_BYTES)
}

/// The largest frame that one end accepts.
#[derive(Clone, Copy, Debug)]
pub struct FrameLimits {
    header_bytes: usize,
    body_bytes: usize,
    /// The extra body size allowed for `Replicate`. It applies to every frame, since the prefix
    /// does not show the frame's type.
    slack_bytes: usize,
}

impl FrameLimits {
    /// What a client accepts. Messages stored under a higher limit than today's must still get
    /// through.
    pub const REPLIES: Self =
        Self { header_bytes: MIB, body_bytes: 2 * MAX_MESSAGE_LIMIT_BYTES, slack_bytes: 0 };
    /// What a broker accepts as a connection's first frame.
    pub const GREETING: Self = Self { header_bytes: 16 * KIB, body_bytes: 0, slack_bytes: 0 };

    #[cfg(feature = "server")]
    pub fn requests(max_message_bytes: usize) -> Self {
        Self {
            header_bytes: 64 * KIB,
            body_bytes: max_batch_bytes(max_message_bytes),
            slack_bytes: crate::format::replica::SLACK_BYTES + shipment::SCHEMA_BYTES,
        }
    }

    /// The size of the frame that `bytes` starts with, or `None` if its lengths have not all come.
    pub fn frame_len(self, bytes: &[u8]) -> Result<Option<usize>, Refusal> {
        let Some((header_bytes, body_bytes)) = lengths(bytes) else { return Ok(None) };
        if !(8..=self.header_bytes).contains(&header_bytes) {
            if self.body_bytes == 0 && (self.header_bytes..64 * KIB).contains(&header_bytes) {
                return Err(Refusal::malformed("a token or a password may have at most 15 KiB"));
            }
            return Err(Refusal::malformed(format!(
                "a frame claims a header of {header_bytes} bytes, which must be 8 to {}; \
                 this port speaks only Geminga's native protocol",
                self.header_bytes
            )));
        }
        if body_bytes > self.body_bytes + self.slack_bytes {
            let limit = format_size(self.body_bytes as u64);
            let message = format!(
                "a frame claims a body of {body_bytes} bytes, and the limit here is {limit}"
            );
            return Err(Refusal::new(ErrorCode::TooLarge, message));
        }
        Ok(Some(PREFIX_BYTES + header_bytes + body_bytes))
    }
}

fn lengths(bytes: &[u8]) -> Option<(usize, usize)> {
    let prefix = u64::from_le_bytes(*bytes.first_chunk()?);
    Some((prefix as u32 as usize, (prefix >> 32) as usize))
}

/// Verifies the header of a whole frame, and returns it with the body.
fn open(frame: &Bytes) -> Result<(wire::Frame<'_>, Bytes), Refusal> {
    const OPTIONS: VerifierOptions = VerifierOptions {
        max_depth: 8,
        max_tables: 16,
        max_apparent_size: 4 * MIB,
        ignore_missing_null_terminator: false,
    };
    let body_start = PREFIX_BYTES + lengths(frame).map_or(0, |(header_bytes, _)| header_bytes);
    let header = frame
        .get(PREFIX_BYTES..body_start)
        .filter(|header| header.get(4..8) == Some(wire::FRAME_IDENTIFIER.as_bytes()));
    let header =
        header.ok_or_else(|| Refusal::malformed("a frame's header lacks the identifier GMNG"))?;
    let header = wire::root_as_frame_with_opts(&OPTIONS, header).map_err(|error| {
        let error = error.to_string();
        Refusal::malformed(format!(
            "a frame's header is not valid: {}",
            error.lines().next().unwrap_or_default()
        ))
    })?;
    Ok((header, frame.slice(body_start..)))
}

/// Writes the lengths and headers of frames. The caller sends each body after its header.
#[derive(Default)]
pub struct Encoder {
    builder: FlatBufferBuilder<'static>,
}

/// The request and the handle that a frame belongs to.
#[derive(Clone, Copy, Debug, Default)]
pub struct Address {
    pub request: u64,
    pub handle: u32,
}

impl Encoder {
    fn finish<T>(
        &mut self,
        out: &mut BytesMut,
        to: Address,
        command: (wire::Command, WIPOffset<T>),
        body_bytes: usize,
    ) {
        let arguments = wire::FrameArgs {
            request: to.request,
            handle: to.handle,
            command_type: command.0,
            command: Some(command.1.as_union_value()),
        };
        let frame = wire::Frame::create(&mut self.builder, &arguments);
        wire::finish_frame_buffer(&mut self.builder, frame);
        let header = self.builder.finished_data();
        out.reserve(PREFIX_BYTES + header.len());
        out.put_u32_le(header.len() as u32);
        out.put_u32_le(body_bytes as u32);
        out.put_slice(header);
        self.builder.reset();
    }
}

/// Builds a table and writes it as a frame:
/// `frame!(encoder, out, to, body_bytes, Table, TableArgs { .. })`.
macro_rules! frame {
    ($encoder:expr, $out:expr, $to:expr, $body_bytes:expr, $table:ident, $arguments:expr) => {{
        let arguments = $arguments;
        let table = wire::$table::create(&mut $encoder.builder, &arguments);
        $encoder.finish($out, $to, (wire::Command::$table, table), $body_bytes)
    }};
}
use frame;

const CODES: [(ErrorCode, wire::Code); 29] = [
    (ErrorCode::Malformed, wire::Code::Malformed),
    (ErrorCode::UnsupportedVersion, wire::Code::UnsupportedVersion),
    (ErrorCode::TooLarge, wire::Code::TooLarge),
    (ErrorCode::InvalidName, wire::Code::InvalidName),
    (ErrorCode::NotFound, wire::Code::NotFound),
    (ErrorCode::AlreadyExists, wire::Code::AlreadyExists),
    (ErrorCode::InUse, wire::Code::InUse),
    (ErrorCode::NotAllowed, wire::Code::NotAllowed),
    (ErrorCode::LimitExceeded, wire::Code::LimitExceeded),
    (ErrorCode::Superseded, wire::Code::Superseded),
    (ErrorCode::Damaged, wire::Code::Damaged),
    (ErrorCode::Unavailable, wire::Code::Unavailable),
    (ErrorCode::Redirect, wire::Code::Redirect),
    (ErrorCode::OutcomeUnknown, wire::Code::OutcomeUnknown),
    (ErrorCode::Terminated, wire::Code::Terminated),
    (ErrorCode::Unauthenticated, wire::Code::Unauthenticated),
    (ErrorCode::Forbidden, wire::Code::Forbidden),
    (ErrorCode::QuotaExceeded, wire::Code::QuotaExceeded),
    (ErrorCode::Unroutable, wire::Code::Unroutable),
    (ErrorCode::TransactionClosed, wire::Code::TransactionClosed),
    (ErrorCode::TransactionConflict, wire::Code::TransactionConflict),
    // On the wire, these errors differ from the ones above only in their messages.
    (ErrorCode::Fenced, wire::Code::InUse),
    (ErrorCode::KeysTaken, wire::Code::InUse),
    (ErrorCode::NoSubscription, wire::Code::NotFound),
    (ErrorCode::IncompatibleSchema, wire::Code::NotAllowed),
    (ErrorCode::NeedsEncryption, wire::Code::NotAllowed),
    (ErrorCode::BadSetting, wire::Code::NotAllowed),
    (ErrorCode::Held, wire::Code::Unavailable),
    (ErrorCode::TooManyClients, wire::Code::LimitExceeded),
];

const TYPES: [(SubscriptionType, wire::SubscriptionType); 4] = [
    (SubscriptionType::Exclusive, wire::SubscriptionType::Exclusive),
    (SubscriptionType::Failover, wire::SubscriptionType::Failover),
    (SubscriptionType::Shared, wire::SubscriptionType::Shared),
    (SubscriptionType::KeyShared, wire::SubscriptionType::KeyShared),
];

fn to_wire<A: PartialEq + Copy, B: Copy + Default>(table: &[(A, B)], ours: A) -> B {
    table.iter().find(|pair| pair.0 == ours).map_or_else(B::default, |pair| pair.1)
}

fn from_wire<A: Copy, B: PartialEq + Copy>(table: &[(A, B)], theirs: B) -> Option<A> {
    table.iter().find(|pair| pair.1 == theirs).map(|pair| pair.0)
}
