//! The end of a GSSAPI login (RFC 4752). After the ticket, the broker offers its security layers and
//! the client chooses one, each in a wrap token (RFC 4121). As in Kafka and Pulsar, the only offer
//! is no layer, since TLS protects the connection.

use aws_lc_rs::constant_time::verify_slices_are_equal;

use super::check_expiry;
use super::key::{CHECKSUM_BYTES, Key, Usage};
use crate::auth::{Principal, unauthenticated};
use crate::types::Refusal;

const NO_SECURITY_LAYER: u8 = 1;
const HEADER_BYTES: usize = 16;

pub enum Progress {
    Challenge(Box<Negotiation>, Vec<u8>),
    Done(Principal),
}

/// A login whose ticket has been accepted.
pub struct Negotiation {
    pub(super) principal: Principal,
    pub(super) key: Key,
    pub(super) sequence: u32,
    pub(super) has_offered: bool,
}

/// Makes a wrap token that is signed and not encrypted.
pub fn wrap(key: &Key, usage: Usage, sequence: u32, payload: &[u8]) -> Vec<u8> {
    let is_from_acceptor = matches!(usage, Usage::AcceptorWrap);
    let mut header = [5, 4, is_from_acceptor.into(), 0xff, 0, 0, 0, 0].to_vec();
    header.extend(u64::from(sequence).to_be_bytes());
    // The checksum covers a header whose checksum length and rotation are zero.
    let checksum = key.checksum(usage, &[payload, &header].concat());
    header[5] = CHECKSUM_BYTES as u8;
    [&header, payload, &checksum].concat()
}

impl Negotiation {
    pub(super) fn offer(mut self: Box<Self>) -> Progress {
        self.has_offered = true;
        let offer =
            wrap(&self.key, Usage::AcceptorWrap, self.sequence, &[NO_SECURITY_LAYER, 0, 0, 0]);
        Progress::Challenge(self, offer)
    }

    pub fn advance(self: Box<Self>, message: &[u8], now_ms: u64) -> Result<Progress, Refusal> {
        check_expiry(self.principal.expires_ms.unwrap_or(0), now_ms)?;
        if !self.has_offered && message.is_empty() {
            return Ok(self.offer());
        }
        // An authorization id may follow the choice. As in Kafka, only the ticket decides the role.
        match self.unwrap(message).filter(|_| self.has_offered).as_deref() {
            Some([NO_SECURITY_LAYER, _, _, _, ..]) => Ok(Progress::Done(self.principal)),
            Some(_) => Err(unauthenticated("GSSAPI's security layers are not supported; use TLS")),
            None => Err(unauthenticated("the last GSSAPI message does not belong to this login")),
        }
    }

    fn unwrap(&self, token: &[u8]) -> Option<Vec<u8>> {
        let (header, body) = token.split_first_chunk::<HEADER_BYTES>()?;
        let [5, 4, 0, 0xff, _, _, high, low, sequence @ ..] = *header else { return None };
        let mut body = body.to_vec();
        let rotation = usize::from(u16::from_be_bytes([high, low])).checked_rem(body.len())?;
        body.rotate_left(rotation);
        let (payload, checksum) = body.split_last_chunk::<CHECKSUM_BYTES>()?;
        let signed = [payload, &header[..4], &[0; 4], &sequence].concat();
        let expected = self.key.checksum(Usage::InitiatorWrap, &signed);
        verify_slices_are_equal(checksum, &expected).ok().map(|()| payload.into())
    }
}
