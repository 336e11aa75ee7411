//! Tokens from OpenID Connect providers. A token's `iss` claim only selects among the configured
//! providers, and nothing in a token ever names a URL to fetch. `admin` fetches the key sets.

use std::sync::{Arc, Mutex};

use jsonwebtoken::jwk::{AlgorithmParameters, Jwk, PublicKeyUse};
use jsonwebtoken::{AlgorithmFamily, DecodingKey, Header};
use serde::Deserialize;
use serde_json::Value;
use tokio::sync::Notify;

use super::token::{self, Key};
use super::{Principal, fingerprint, unauthenticated};
use crate::types::error::quoted;
use crate::types::{ErrorCode, Refusal, lock};

const MAX_KEYS: usize = 100;

struct PublishedKey {
    key: Key,
    id: Option<String>,
    /// The only algorithm that the key may be used with, if the provider has named one.
    algorithm: Option<Value>,
}

/// A provider's signing keys.
#[derive(Default)]
pub struct KeySet(Vec<PublishedKey>);

impl KeySet {
    /// Parses a JSON web key set. Shared secrets, encryption keys and unknown kinds are left out.
    pub fn parse(json: &[u8]) -> Result<Self, String> {
        #[derive(Deserialize)]
        struct Document {
            keys: Vec<Value>,
        }
        let Document { keys } =
            serde_json::from_slice(json).map_err(|_| "it is not a JSON web key set".to_owned())?;
        if keys.len() > MAX_KEYS {
            return Err(format!("it has over {MAX_KEYS} keys"));
        }
        let usable = keys.iter().filter_map(|fields| {
            let Jwk { common, algorithm } = &Jwk::deserialize(fields).ok()?;
            if !matches!(common.public_key_use, None | Some(PublicKeyUse::Signature)) {
                return None;
            }
            let key = match algorithm {
                AlgorithmParameters::RSA(key) => DecodingKey::from_rsa_components(&key.n, &key.e),
                AlgorithmParameters::EllipticCurve(key) => {
                    DecodingKey::from_ec_components(&key.x, &key.y)
                }
                AlgorithmParameters::OctetKeyPair(key) => DecodingKey::from_ed_components(&key.x),
                _ => return None,
            };
            let fingerprint = fingerprint(&serde_json::to_vec(algorithm).ok()?);
            Some(PublishedKey {
                key: Key::new(key.ok()?, fingerprint),
                id: common.key_id.clone(),
                algorithm: fields.get("alg").cloned(),
            })
        });
        Ok(Self(usable.collect()))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    fn has(&self, fingerprint: u64) -> bool {
        self.0.iter().any(|one| one.key.fingerprint == fingerprint)
    }

    fn named_by<'a>(&'a self, header: &'a Header) -> impl Iterator<Item = &'a PublishedKey> {
        self.0.iter().filter(|one| header.kid.is_none() || one.id == header.kid)
    }
}

#[derive(Clone, Default)]
struct Fetched {
    keys: Arc<KeySet>,
    /// When the last finished fetch began, on the steady clock.
    began_ms: Option<u64>,
    has_succeeded: bool,
}

pub struct Provider {
    pub issuer: String,
    fetched: Mutex<Fetched>,
    /// Notified when a token names an unknown key.
    pub wants_fetch: Notify,
}

impl Provider {
    pub fn new(issuer: String) -> Self {
        Self { issuer, fetched: Mutex::default(), wants_fetch: Notify::new() }
    }

    /// Records a fetch, which has failed if it has no keys. The old keys then stay in use. Returns
    /// whether a key has been withdrawn.
    pub fn finish_fetch(&self, began_ms: u64, keys: Option<KeySet>) -> bool {
        let mut fetched = lock(&self.fetched);
        (fetched.began_ms, fetched.has_succeeded) = (Some(began_ms), keys.is_some());
        let Some(keys) = keys else { return false };
        let old = std::mem::replace(&mut fetched.keys, keys.into());
        old.0.iter().any(|one| !fetched.keys.has(one.key.fingerprint))
    }

    fn fetched(&self) -> Fetched {
        lock(&self.fetched).clone()
    }

    pub fn unreachable(&self) -> Refusal {
        let issuer = &self.issuer;
        Refusal::new(
            ErrorCode::Unavailable,
            format!(
                "the token's key is unknown, and the keys of {issuer} cannot be fetched now; try again"
            ),
        )
    }
}

#[derive(Default)]
pub struct Providers {
    pub all: Vec<Provider>,
    /// A token's `aud` claim must include one of these.
    pub audiences: Vec<String>,
    pub role_claim: String,
}

fn issuer_of(token: &str) -> Option<String> {
    #[derive(Deserialize)]
    struct Issued {
        iss: String,
    }
    jsonwebtoken::dangerous::insecure_decode_claims::<Issued>(token).ok().map(|claims| claims.iss)
}

impl Providers {
    /// Adds the likely cause to the refusal of a token that names an issuer, and is from none of the providers.
    pub(super) fn explain(&self, token: &str, mut refusal: Refusal) -> Refusal {
        let is_unknown = |issuer: &String| self.all.iter().all(|one| one.issuer != *issuer);
        if let Some(issuer) =
            issuer_of(token.trim()).filter(is_unknown).filter(|_| !self.all.is_empty())
        {
            refusal.message +=
                &format!(". Its issuer {} is not exactly one of --oidc-issuer", quoted(&issuer));
        }
        refusal
    }

    /// The provider that a token claims to be from.
    fn of(&self, token: &str) -> Option<(&Provider, Header)> {
        self.all.first()?;
        let (header, issuer) = (jsonwebtoken::decode_header(token).ok()?, issuer_of(token)?);
        let provider = self.all.iter().find(|provider| provider.issuer == issuer)?;
        (header.alg.family() != AlgorithmFamily::Hmac).then_some((provider, header))
    }

    /// Asks for a fetch if the token names an unknown key, and no fetch has begun since `since_ms`
    /// and finished. Returns the provider that the login must then wait for.
    pub fn awaited_by(&self, token: &str, since_ms: u64) -> Option<&Provider> {
        let (provider, header) = self.of(token.trim())?;
        let Fetched { keys, began_ms, .. } = provider.fetched();
        let must_wait = keys.named_by(&header).next().is_none() && began_ms <= Some(since_ms);
        must_wait.then_some(provider).inspect(|provider| provider.wants_fetch.notify_one())
    }

    /// Returns `None` for a token that is from none of the providers.
    pub(super) fn verify(&self, token: &str, now_ms: u64) -> Option<Result<Principal, Refusal>> {
        let (provider, header) = self.of(token.trim())?;
        let Fetched { keys, has_succeeded, .. } = provider.fetched();
        if !has_succeeded && keys.named_by(&header).next().is_none() {
            return Some(Err(provider.unreachable()));
        }
        let algorithm = serde_json::to_value(header.alg).ok();
        let suitable = keys
            .named_by(&header)
            .filter(|one| one.algorithm.is_none() || one.algorithm == algorithm);
        let verified = token::verify(token, suitable.map(|one| &one.key), &self.audiences, now_ms);
        Some(verified.and_then(|(principal, claims)| self.with_role(principal, &claims)))
    }

    fn with_role(&self, principal: Principal, claims: &Value) -> Result<Principal, Refusal> {
        if principal.expires_ms.is_none() {
            return Err(unauthenticated("a provider's token must have an exp claim"));
        }
        // A claim's own name may have dots, as Auth0's have.
        let nested = || self.role_claim.split('.').fold(claims, |outer, name| &outer[name]);
        let claim = claims.get(&self.role_claim).unwrap_or_else(nested);
        let role = match claim.as_array().map(Vec::as_slice) {
            Some([only]) => only.as_str(),
            _ => claim.as_str(),
        };
        let role = role.ok_or_else(|| {
            let name = quoted(&self.role_claim);
            unauthenticated(format!("the token's claim {name} must name exactly one role"))
        })?;
        Ok(Principal { role: role.into(), ..principal })
    }

    pub(super) fn has_key(&self, fingerprint: u64) -> bool {
        self.all.iter().any(|provider| lock(&provider.fetched).keys.has(fingerprint))
    }
}
