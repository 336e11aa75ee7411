//! The messages of RFC 4120 that an acceptor reads and writes, in the framing of RFC 4121.

use super::der::{self, Value};
use super::key::{Key, Usage};
use super::name::Name;

/// The object identifier of Kerberos 5 as a GSS-API mechanism.
pub const MECHANISM: &[u8] = &[6, 9, 0x2a, 0x86, 0x48, 0x86, 0xf7, 0x12, 1, 2, 2];
pub const REQUEST_ID: &[u8] = &[1, 0];
const REPLY_ID: &[u8] = &[2, 0];
pub const VERSION: u32 = 5;
/// The checksum type that marks an authenticator as made for GSS-API.
pub const GSS_CHECKSUM: u32 = 0x8003;

// The numbers of the application tags.
pub const TICKET: u32 = 1;
pub const AUTHENTICATOR: u32 = 2;
pub const TICKET_PART: u32 = 3;
pub const REQUEST: u32 = 14;
const REPLY: u32 = 15;
const REPLY_PART: u32 = 27;

pub const fn flag(number: u32) -> u32 {
    1 << (31 - number)
}

/// An AP-REQ, of which nothing has been verified.
pub struct Request<'a> {
    pub wants_reply: bool,
    pub service: Name,
    pub encryption_type: u32,
    pub sealed_ticket: Value<'a>,
    pub sealed_authenticator: Value<'a>,
}

impl<'a> Request<'a> {
    pub fn parse(token: &'a [u8]) -> Option<Self> {
        const MUTUAL_REQUIRED: u32 = flag(2);
        let framed = Value(token).application(0)?.0;
        let request = Value(framed.strip_prefix(MECHANISM)?.strip_prefix(REQUEST_ID)?);
        let request = request.application(REQUEST)?;
        let ticket = request.field(3)?.application(TICKET)?;
        (request.field(0)?.number()? == VERSION).then_some(Self {
            wants_reply: request.field(2)?.flags()? & MUTUAL_REQUIRED != 0,
            service: Name::parse(ticket, 1)?,
            encryption_type: ticket.field(3)?.field(0)?.number()?,
            sealed_ticket: ticket.field(3)?,
            sealed_authenticator: request.field(4)?,
        })
    }
}

/// The encrypted part of a ticket.
pub struct Ticket<'a> {
    pub flags: u32,
    pub session_key: Value<'a>,
    pub client: Name,
    /// Whether the client's realm was reached through other realms.
    pub has_transited: bool,
    pub starts_ms: u64,
    pub ends_ms: u64,
}

impl<'a> Ticket<'a> {
    pub fn parse(clear: &'a [u8]) -> Option<Self> {
        let ticket = Value(clear).application(TICKET_PART)?;
        Some(Self {
            flags: ticket.field(0)?.flags()?,
            session_key: ticket.field(1)?,
            client: Name::parse(ticket, 2)?,
            has_transited: !ticket.field(4)?.field(1)?.bytes()?.is_empty(),
            starts_ms: ticket.field(6).or(ticket.field(5))?.unix_ms()?,
            ends_ms: ticket.field(7)?.unix_ms()?,
        })
    }
}

/// The client's proof that it has the ticket's session key now.
pub struct Authenticator<'a> {
    pub client: Name,
    pub time_ms: u64,
    pub subkey: Option<Value<'a>>,
    pub sequence: u32,
    /// The time as it was written, which a reply must repeat.
    seconds: Value<'a>,
    microseconds: Value<'a>,
}

impl<'a> Authenticator<'a> {
    pub fn parse(clear: &'a [u8]) -> Option<Self> {
        let fields = Value(clear).application(AUTHENTICATOR)?;
        let (microseconds, seconds) = (fields.field(4)?, fields.field(5)?);
        (fields.field(3)?.field(0)?.number()? == GSS_CHECKSUM).then_some(Self {
            client: Name::parse(fields, 1)?,
            time_ms: seconds.unix_ms()? + u64::from(microseconds.number()?) / 1000,
            subkey: fields.field(6),
            sequence: fields.field(7).map_or(Some(0), Value::number)?,
            seconds,
            microseconds,
        })
    }

    /// The AP-REP, which proves the broker's identity. The broker's sequence numbers start where the
    /// client's do, as they must when there is no reply.
    pub fn reply(&self, session_key: &Key) -> Vec<u8> {
        let sequence = der::number(self.sequence);
        let part = der::sequence(&[(0, self.seconds.0), (1, self.microseconds.0), (3, &sequence)]);
        let sealed = session_key.encrypt(Usage::Reply, &der::application(REPLY_PART, &part));
        let reply =
            der::sequence(&[(0, &der::number(VERSION)), (1, &der::number(REPLY)), (2, &sealed)]);
        der::application(0, &[MECHANISM, REPLY_ID, &der::application(REPLY, &reply)].concat())
    }
}
