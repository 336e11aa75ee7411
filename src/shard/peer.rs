//! Which protocol a connection speaks, and the little that the core needs to know of each.

use bytes::BytesMut;

use crate::model::Refusal;
use crate::protocol::{native, pulsar};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    Native,
    Pulsar,
}

/// A protocol's own state for one connection. It moves between cores with the socket.
pub enum Peer {
    Native { is_greeted: bool, last_handle: u32 },
    Pulsar(Box<pulsar::Session>),
}

#[derive(Clone, Copy)]
pub enum Framing {
    Native(native::FrameLimits),
    Pulsar(pulsar::FrameLimit),
}

impl Framing {
    /// The size of the frame that `bytes` starts with, or `None` if its length has not come.
    #[inline]
    pub fn frame_len(self, bytes: &[u8]) -> Result<Option<usize>, Refusal> {
        match self {
            Self::Native(limits) => limits.frame_len(bytes),
            Self::Pulsar(limit) => limit.frame_len(bytes),
        }
    }
}

impl Peer {
    pub fn new(protocol: Protocol, address: impl FnOnce() -> Option<std::net::SocketAddr>) -> Self {
        match protocol {
            Protocol::Native => Self::Native { is_greeted: false, last_handle: 0 },
            Protocol::Pulsar => Self::Pulsar(Box::new(pulsar::Session::new(
                &address().map(|address| format!("/{address}")).unwrap_or_default(),
            ))),
        }
    }

    pub fn name(&self) -> &'static str {
        match self {
            Self::Native { .. } => "native",
            Self::Pulsar(_) => "pulsar",
        }
    }

    /// Whether it can be asked for new credentials. The others connect again.
    pub fn can_refresh(&self) -> bool {
        matches!(self, Self::Pulsar(session) if session.can_refresh())
    }

    pub fn is_greeted(&self) -> bool {
        match self {
            Self::Native { is_greeted, .. } => *is_greeted,
            Self::Pulsar(session) => session.is_connected(),
        }
    }

    pub fn framing(&self, max_message_bytes: usize) -> Framing {
        match (self, self.is_greeted()) {
            (Self::Native { .. }, false) => Framing::Native(native::FrameLimits::GREETING),
            (Self::Native { .. }, true) => {
                Framing::Native(native::FrameLimits::requests(max_message_bytes))
            }
            (Self::Pulsar(_), false) => Framing::Pulsar(pulsar::FrameLimit::GREETING),
            (Self::Pulsar(_), true) => {
                Framing::Pulsar(pulsar::FrameLimit::requests(max_message_bytes))
            }
        }
    }

    /// Whether the broker can ping it.
    pub fn answers_pings(&self) -> bool {
        matches!(self, Self::Pulsar(_)) && self.is_greeted()
    }

    /// Writes the frame that says why the connection ends.
    pub fn put_farewell(
        &self,
        out: &mut BytesMut,
        encoder: &mut native::Encoder,
        refusal: &Refusal,
    ) {
        match self {
            Self::Native { .. } => encoder.error(out, native::Address::default(), refusal),
            Self::Pulsar(_) => pulsar::put_error(out, refusal),
        }
    }
}
