//! A keytab and logins that need no KDC, for the unit tests and the fuzzer.

use x509_parser::asn1_rs::{Class, Tag};

use super::der::{self, application, number, sequence};
use super::key::{Key, Usage};
use super::messages::{self as id, flag};
use super::negotiation::wrap;

/// The start of 2030.
pub const NOW_MS: u64 = 1_893_456_000_000;
const SERVICE_KEY: [u8; 32] = [1; 32];
const SESSION_KEY: [u8; 16] = [2; 16];

fn session_key() -> Key {
    Key::new(17, &SESSION_KEY).unwrap()
}

/// Has a removed entry, and then the key of `kafka@R`.
pub fn keytab() -> Vec<u8> {
    let entry = [&b"\0\x01\0\x01R\0\x05kafka"[..], &[0; 9], &[0, 18, 0, 32], &SERVICE_KEY].concat();
    [&[5, 2, 0xff, 0xff, 0xff, 0xfe, 0, 0][..], &(entry.len() as u32).to_be_bytes(), &entry]
        .concat()
}

fn text(text: &str) -> Vec<u8> {
    der::encode(Class::Universal, Tag::GeneralString, text.as_bytes())
}

fn name(only: &str) -> Vec<u8> {
    sequence(&[(0, &number(1)), (1, &der::encode(Class::Universal, Tag::Sequence, &text(only)))])
}

fn flags(bits: u32) -> Vec<u8> {
    der::encode(Class::Universal, Tag::BitString, &[&[0], &bits.to_be_bytes()[..]].concat())
}

/// A time on the first day of 2030, given as `HHMMSS`.
fn time(time: &str) -> Vec<u8> {
    der::encode(Class::Universal, Tag::GeneralizedTime, format!("20300101{time}Z").as_bytes())
}

#[derive(Clone, Copy)]
pub struct Login {
    pub client: &'static str,
    pub realm: &'static str,
    /// The client that the authenticator names.
    pub claimed: &'static str,
    pub flags: u32,
    pub transited: &'static str,
    pub starts: &'static str,
    pub ends: &'static str,
    pub sent: &'static str,
}

impl Login {
    pub const VALID: Self = Self {
        client: "alice",
        realm: "R",
        claimed: "alice",
        flags: 0,
        transited: "",
        starts: "000000",
        ends: "010000",
        sent: "000000",
    };

    /// The ticket's encrypted part and the authenticator, in the clear.
    pub fn parts(self) -> [Vec<u8>; 2] {
        let ticket = sequence(&[
            (0, &flags(self.flags)),
            (1, &sequence(&[(0, &number(17)), (1, &der::bytes(&SESSION_KEY))])),
            (2, &text(self.realm)),
            (3, &name(self.client)),
            (4, &sequence(&[(0, &number(1)), (1, &der::bytes(self.transited.as_bytes()))])),
            (5, &time(self.starts)),
            (7, &time(self.ends)),
        ]);
        let authenticator = sequence(&[
            (0, &number(id::VERSION)),
            (1, &text(self.realm)),
            (2, &name(self.claimed)),
            (3, &sequence(&[(0, &number(id::GSS_CHECKSUM)), (1, &der::bytes(&[0; 24]))])),
            (4, &number(0)),
            (5, &time(self.sent)),
            (7, &number(7)),
        ]);
        [application(id::TICKET_PART, &ticket), application(id::AUTHENTICATOR, &authenticator)]
    }
}

/// A client's first message, which asks for mutual authentication.
pub fn request(ticket: &[u8], authenticator: &[u8]) -> Vec<u8> {
    let sealed = Key::new(18, &SERVICE_KEY).unwrap().encrypt(Usage::Ticket, ticket);
    let ticket =
        sequence(&[(0, &number(id::VERSION)), (1, &text("R")), (2, &name("kafka")), (3, &sealed)]);
    let request = sequence(&[
        (0, &number(id::VERSION)),
        (1, &number(id::REQUEST)),
        (2, &flags(flag(2))),
        (3, &application(id::TICKET, &ticket)),
        (4, &session_key().encrypt(Usage::Authenticator, authenticator)),
    ]);
    application(0, &[id::MECHANISM, id::REQUEST_ID, &application(id::REQUEST, &request)].concat())
}

/// A client's last message.
pub fn choice(security_layer: u8) -> Vec<u8> {
    wrap(&session_key(), Usage::InitiatorWrap, 7, &[security_layer, 0, 0, 0])
}
