//! Kerberos: accepts the tickets that a KDC has issued for a principal in the broker's keytab. The
//! broker itself never contacts the KDC.

mod der;
#[cfg(any(test, feature = "fuzzing"))]
pub mod examples;
mod key;
mod keytab;
mod messages;
mod name;
mod negotiation;
mod replay;
mod rules;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use aws_lc_rs::hmac;

pub use negotiation::{Negotiation, Progress};
pub use replay::{Fingerprint, ReplayJournal};
pub use rules::Rules;

use super::{Principal, token, unauthenticated};
use crate::types::error::quoted;
use crate::types::units::format_time;
use crate::types::{ErrorCode, Refusal, lock};
use key::{Key, SUPPORTED_TYPES, Usage};
use messages::{Authenticator, Request, Ticket, flag};
use name::Name;
use replay::ReplayCache;

/// How far a client's clock may be from the broker's. This is the default of every Kerberos.
pub const MAX_SKEW_MS: u64 = 300_000;

struct ServiceKey {
    service: Name,
    key: Key,
    /// Signs the role tokens of clients whose tickets this key has opened.
    token_secret: hmac::Tag,
    /// Verifies those tokens. Its fingerprint also stands for the service key.
    token_key: token::Key,
}

pub struct Acceptor {
    /// There is at least one key, and the first key's realm is the broker's own.
    keys: Vec<ServiceKey>,
    rules: Rules,
    replays: Arc<Mutex<ReplayCache>>,
}

fn malformed() -> Refusal {
    unauthenticated("the credentials are not a Kerberos ticket in the form of GSSAPI")
}

fn supported(key: der::Value<'_>) -> Result<Key, Refusal> {
    Key::parse(key).ok_or_else(|| {
        unauthenticated(format!("the Kerberos session key must be of type {SUPPORTED_TYPES}"))
    })
}

impl Acceptor {
    pub fn new(keytab: &[u8], rules: Rules, now_ms: u64) -> Result<Self, String> {
        let keys = keytab::parse(keytab)?.into_iter().map(|(service, key)| {
            let token_secret =
                hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &key.bytes), b"geminga role token");
            let token_key = token::Key::secret(token_secret.as_ref())?;
            Ok(ServiceKey { service, key, token_secret, token_key })
        });
        let replays = Mutex::new(ReplayCache::new(now_ms)).into();
        Ok(Self { keys: keys.collect::<Result<_, String>>()?, rules, replays })
    }

    /// `earlier` is what the journal holds from before the broker's start.
    pub fn set_journal(&self, journal: Box<dyn ReplayJournal>, earlier: BTreeSet<Fingerprint>) {
        lock(&self.replays).set_journal(journal, earlier);
    }

    pub(super) fn succeed(&mut self, old: &Self) {
        self.replays = old.replays.clone();
    }

    pub(super) fn has_key(&self, fingerprint: u64) -> bool {
        self.keys.iter().any(|one| one.token_key.fingerprint == fingerprint)
    }

    /// Checks the first message of a login.
    pub fn accept(&self, message: &[u8], now_ms: u64) -> Result<Progress, Refusal> {
        let request = Request::parse(message).ok_or_else(malformed)?;
        let (service_key, clear) = self.open_ticket(&request)?;
        let ticket = Ticket::parse(&clear).ok_or_else(malformed)?;
        let session_key = supported(ticket.session_key)?;
        let proof = session_key.decrypt(Usage::Authenticator, request.sealed_authenticator);
        let proof = proof
            .ok_or_else(|| unauthenticated("the client lacks its Kerberos ticket's session key"))?;
        let authenticator = Authenticator::parse(&proof).ok_or_else(malformed)?;
        check_ticket(&ticket, &authenticator, now_ms)?;
        let role =
            self.rules.role_of(&ticket.client, &self.keys[0].service.realm).ok_or_else(|| {
                let client = quoted(&ticket.client.to_string());
                unauthenticated(format!(
                    "no rule of --kerberos-rules gives the principal {client} a role"
                ))
            })?;
        let key = authenticator.subkey.map(supported).transpose()?.unwrap_or(session_key.clone());
        lock(&self.replays).admit(&ticket.client, &proof, authenticator.time_ms, now_ms)?;

        let principal = Principal {
            expires_ms: Some(ticket.ends_ms),
            ..Principal::of_credential(&role, service_key.token_key.fingerprint)
        };
        let sequence = authenticator.sequence;
        let negotiation = Box::new(Negotiation { principal, key, sequence, has_offered: false });
        Ok(match request.wants_reply {
            true => Progress::Challenge(negotiation, authenticator.reply(&session_key)),
            false => negotiation.offer(),
        })
    }

    /// Tries each version of the service's key.
    fn open_ticket(&self, request: &Request<'_>) -> Result<(&ServiceKey, Vec<u8>), Refusal> {
        let service = request.service.to_string();
        // Active Directory repeats a service's name in whatever case the client has used.
        let mut own =
            self.keys.iter().filter(|one| one.service.to_string().eq_ignore_ascii_case(&service));
        let opened =
            own.find_map(|one| Some((one, one.key.decrypt(Usage::Ticket, request.sealed_ticket)?)));
        opened.ok_or_else(|| {
            if !Key::is_supported(request.encryption_type) {
                return unauthenticated(format!(
                    "the ticket for {} has encryption type {}, which is not supported; rekey that principal at the KDC with only {SUPPORTED_TYPES}",
                    quoted(&service),
                    request.encryption_type
                ));
            }
            unauthenticated(format!(
                "no key in the broker's keytab opens this ticket for {}, of encryption type {}; the keytab needs that principal's current key, of type {SUPPORTED_TYPES}",
                quoted(&service),
                request.encryption_type
            ))
        })
    }

    /// Makes the token that Pulsar's admin client sends with each call in place of its ticket. The
    /// token expires with the ticket, and is withdrawn with the service key.
    pub fn role_token(&self, negotiation: &Negotiation) -> Result<String, Refusal> {
        let Principal { role, expires_ms, credential_fingerprint, .. } = &negotiation.principal;
        let is_own = |one: &&ServiceKey| Some(one.token_key.fingerprint) == *credential_fingerprint;
        let exp = expires_ms.map(|at_ms| at_ms / 1000);
        let claims = token::NewClaims { sub: role, exp, aud: None, domain: None };
        let signed = self
            .keys
            .iter()
            .find(is_own)
            .map(|one| token::sign(one.token_secret.as_ref(), &claims));
        signed
            .and_then(Result::ok)
            .ok_or_else(|| unauthenticated("the ticket's key has been withdrawn"))
    }

    pub(super) fn verify_role_token(&self, token: &str, now_ms: u64) -> Result<Principal, Refusal> {
        let keys = self.keys.iter().map(|one| &one.token_key);
        token::verify(token, keys, &[], now_ms).map(|(principal, _)| principal)
    }
}

/// Refuses a ticket that was still valid by the client's clock. Clients reuse a ticket until its last
/// moment, and give up after a failed login, so this refusal only has them try again.
fn check_expiry(ends_ms: u64, now_ms: u64) -> Result<(), Refusal> {
    if ends_ms <= now_ms {
        let message = format!("the Kerberos ticket expired at {}; try again", format_time(ends_ms));
        return Err(Refusal::new(ErrorCode::Unavailable, message));
    }
    Ok(())
}

/// The checks of section 3.2.3 of RFC 4120, other than for a replay.
fn check_ticket(
    ticket: &Ticket<'_>,
    authenticator: &Authenticator<'_>,
    now_ms: u64,
) -> Result<(), Refusal> {
    const INVALID: u32 = flag(7);
    const TRANSIT_CHECKED: u32 = flag(12);
    let problem = if authenticator.client != ticket.client {
        "belongs to another principal than its authenticator".into()
    } else if ticket.client.components[0] == "WELLKNOWN" {
        "is anonymous".into()
    } else if ticket.has_transited && ticket.flags & TRANSIT_CHECKED == 0 {
        "has come through realms that the KDC has not checked".into()
    } else if ticket.flags & INVALID != 0 || ticket.starts_ms > now_ms + MAX_SKEW_MS {
        "is not valid yet".into()
    } else if ticket.ends_ms <= now_ms.min(authenticator.time_ms) {
        format!("expired at {}; get a new one", format_time(ticket.ends_ms))
    } else if authenticator.time_ms.abs_diff(now_ms) > MAX_SKEW_MS {
        format!("comes from a clock that is over {} s from the broker's", MAX_SKEW_MS / 1000)
    } else {
        return check_expiry(ticket.ends_ms, now_ms);
    };
    Err(unauthenticated(format!("the Kerberos ticket {problem}")))
}
