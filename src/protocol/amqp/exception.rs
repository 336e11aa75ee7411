//! AMQP's errors. Some close only their channel, and the others close the connection.

use bytes::{BufMut, BytesMut};

use super::frames::put_method;
use super::methods::{self as id, MethodId};
use crate::format::amqp::table::{MAX_SHORT_BYTES, put_short_string};
use crate::types::{ErrorCode, Refusal};

/// A reply code and its name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Code(pub u16, pub &'static str);

pub const NO_ROUTE: Code = Code(312, "NO_ROUTE");
pub const CONNECTION_FORCED: Code = Code(320, "CONNECTION_FORCED");
pub const ACCESS_REFUSED: Code = Code(403, "ACCESS_REFUSED");
pub const NOT_FOUND: Code = Code(404, "NOT_FOUND");
pub const RESOURCE_LOCKED: Code = Code(405, "RESOURCE_LOCKED");
pub const PRECONDITION_FAILED: Code = Code(406, "PRECONDITION_FAILED");
pub const FRAME_ERROR: Code = Code(501, "FRAME_ERROR");
pub const SYNTAX_ERROR: Code = Code(502, "SYNTAX_ERROR");
pub const COMMAND_INVALID: Code = Code(503, "COMMAND_INVALID");
pub const CHANNEL_ERROR: Code = Code(504, "CHANNEL_ERROR");
pub const UNEXPECTED_FRAME: Code = Code(505, "UNEXPECTED_FRAME");
pub const RESOURCE_ERROR: Code = Code(506, "RESOURCE_ERROR");
pub const NOT_ALLOWED: Code = Code(530, "NOT_ALLOWED");
pub const NOT_IMPLEMENTED: Code = Code(540, "NOT_IMPLEMENTED");

#[derive(Debug)]
pub struct Exception {
    pub code: Code,
    pub detail: String,
}

impl Code {
    pub fn because(self, detail: impl Into<String>) -> Exception {
        Exception { code: self, detail: detail.into() }
    }
}

impl From<Refusal> for Exception {
    fn from(refusal: Refusal) -> Self {
        let code = match refusal.code {
            code if code.is_retryable() => CONNECTION_FORCED,
            ErrorCode::NotFound => NOT_FOUND,
            ErrorCode::Forbidden | ErrorCode::Unauthenticated | ErrorCode::NotAllowed => {
                ACCESS_REFUSED
            }
            ErrorCode::InUse => RESOURCE_LOCKED,
            _ => PRECONDITION_FAILED,
        };
        code.because(refusal.message)
    }
}

impl Exception {
    /// The reason for which the driver closes a connection.
    pub fn of_connection(refusal: &Refusal) -> Self {
        let code = match refusal.code {
            ErrorCode::Malformed | ErrorCode::TooLarge => FRAME_ERROR,
            ErrorCode::Unauthenticated | ErrorCode::Forbidden => ACCESS_REFUSED,
            ErrorCode::TooManyClients => NOT_ALLOWED,
            _ => CONNECTION_FORCED,
        };
        code.because(&refusal.message)
    }

    pub fn closes_connection(&self) -> bool {
        !(400..500).contains(&self.code.0)
    }

    /// Writes the method that closes the channel, or for channel 0 the connection.
    pub fn put_close(&self, out: &mut BytesMut, channel: u16, cause: MethodId) {
        let text = format!("{} - {}", self.code.1, self.detail);
        let close = if channel == 0 { id::CONNECTION_CLOSE } else { id::CHANNEL_CLOSE };
        put_method(out, channel, close, |out| {
            out.put_u16(self.code.0);
            put_short_string(out, &text.as_bytes()[..text.floor_char_boundary(MAX_SHORT_BYTES)]);
            out.put_u32(cause);
        });
    }
}
