//! JSON web tokens, compatible with Pulsar's: the subject is the role, and a secret key is the raw
//! bytes of its file.

use jsonwebtoken::{AlgorithmFamily, DecodingKey, EncodingKey, Header, Validation};
use rustls::pki_types::SubjectPublicKeyInfoDer;
use rustls::pki_types::pem::PemObject;
use serde::{Deserialize, Serialize};
use x509_parser::oid_registry::{
    OID_KEY_TYPE_EC_PUBLIC_KEY, OID_PKCS1_RSAENCRYPTION, OID_SIG_ED25519,
};
use x509_parser::prelude::{FromDer, SubjectPublicKeyInfo};

use super::{Principal, fingerprint, unauthenticated};
use crate::types::Refusal;
use crate::types::error::quoted;
use crate::types::units::format_time;

/// RFC 7518 asks for a key as long as the hash.
pub const SECRET_BYTES: usize = 32;
/// The clock skew allowed between the issuer and the broker, when checking `nbf`.
const SKEW_MS: u64 = 60_000;

pub struct Key {
    key: DecodingKey,
    pub(super) fingerprint: u64,
}

fn check_secret(bytes: &[u8]) -> Result<(), String> {
    let way_out = "make one with `geminga tokens create-secret-key`";
    // If a public key were used as the secret, anyone who knew that key could sign tokens.
    if memchr::memmem::find(bytes, b"-----BEGIN ").is_some() || Key::public(bytes).is_ok() {
        return Err(format!(
            "it holds a key of a pair or a certificate, and no shared secret; {way_out}"
        ));
    }
    if bytes.len() < SECRET_BYTES {
        return Err(format!(
            "a secret key needs {SECRET_BYTES} bytes, and it has {}; {way_out}",
            bytes.len()
        ));
    }
    Ok(())
}

impl Key {
    pub(super) fn new(key: DecodingKey, fingerprint: u64) -> Self {
        Self { key, fingerprint }
    }

    pub fn secret(bytes: &[u8]) -> Result<Self, String> {
        check_secret(bytes)?;
        let key = DecodingKey::from_secret(bytes).map_err(|error| error.to_string())?;
        Ok(Self { key, fingerprint: fingerprint(bytes) })
    }

    /// Reads every public key in a PEM file, or the single key in a DER file.
    pub fn public(bytes: &[u8]) -> Result<Vec<Self>, String> {
        let bad = || {
            "it holds no RSA, P-256, P-384 or Ed25519 public key, as DER or as PEM with BEGIN PUBLIC KEY".to_owned()
        };
        let blocks: Result<Vec<_>, _> = SubjectPublicKeyInfoDer::pem_slice_iter(bytes).collect();
        let mut blocks = blocks.map_err(|_| bad())?;
        if blocks.is_empty() {
            blocks.push(bytes.to_vec().into());
        }
        blocks.iter().map(|der| Self::from_der(der).ok_or_else(bad)).collect()
    }

    fn from_der(der: &[u8]) -> Option<Self> {
        let (_, info) = SubjectPublicKeyInfo::from_der(der).ok()?;
        let (kind, bits) = (&info.algorithm.algorithm, &*info.subject_public_key.data);
        let key = match bits.len() {
            _ if *kind == OID_PKCS1_RSAENCRYPTION => DecodingKey::from_rsa_der(bits),
            65 | 97 if *kind == OID_KEY_TYPE_EC_PUBLIC_KEY => DecodingKey::from_ec_der(bits),
            32 if *kind == OID_SIG_ED25519 => DecodingKey::from_ed_der(bits),
            _ => return None,
        };
        Some(Self { key, fingerprint: fingerprint(der) })
    }
}

#[derive(Serialize, Deserialize)]
#[serde(untagged)]
enum Texts {
    One(String),
    Many(Vec<String>),
}

impl Texts {
    fn all(texts: Option<Self>) -> Vec<String> {
        match texts {
            None => Vec::new(),
            Some(Self::One(text)) => vec![text],
            Some(Self::Many(texts)) => texts,
        }
    }
}

/// Times are in seconds, and may have a fraction.
#[derive(Deserialize)]
struct Claims {
    sub: Option<String>,
    exp: Option<f64>,
    nbf: Option<f64>,
    aud: Option<Texts>,
    domain: Option<Texts>,
}

#[derive(Serialize)]
pub struct NewClaims<'a> {
    pub sub: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub exp: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub aud: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub domain: Option<&'a str>,
}

pub fn sign(secret: &[u8], claims: &NewClaims<'_>) -> Result<String, String> {
    check_secret(secret)?;
    EncodingKey::from_secret(secret)
        .and_then(|key| jsonwebtoken::encode(&Header::default(), claims, &key))
        .map_err(|error| error.to_string())
}

/// Whether the token uses a public-key algorithm rather than HMAC.
pub(super) fn is_signed_publicly(token: &str) -> bool {
    jsonwebtoken::decode_header(token.trim())
        .is_ok_and(|header| header.alg.family() != AlgorithmFamily::Hmac)
}

/// Returns the token's principal and all its claims. The token must name one of `audiences`, unless
/// there are none.
pub(super) fn verify<'a>(
    token: &str,
    keys: impl IntoIterator<Item = &'a Key>,
    audiences: &[String],
    now_ms: u64,
) -> Result<(Principal, serde_json::Value), Refusal> {
    let token = token.trim();
    let header = jsonwebtoken::decode_header(token)
        .map_err(|_| unauthenticated("the token is not a signed JWT; check that it is whole, and that its algorithm is not ES512, which is not supported"))?;
    // Times are checked here, by the caller's clock and with no leeway on the expiry.
    let mut validation = Validation::new(header.alg);
    validation.validate_exp = false;
    validation.validate_aud = false;
    validation.required_spec_claims.clear();
    let mut suitable = keys.into_iter().filter(|key| key.key.family() == header.alg.family());
    let (key, all_claims) = suitable
        .find_map(|key| {
            let decoded = jsonwebtoken::decode::<serde_json::Value>(token, &key.key, &validation);
            Some((key, decoded.ok()?.claims))
        })
        .ok_or_else(|| {
            unauthenticated("the token is not signed with any of this broker's keys; get another")
        })?;
    let claims = Claims::deserialize(&all_claims).map_err(|_| {
        unauthenticated("the token's sub, exp, nbf, aud or domain is of the wrong type")
    })?;
    let millis = |seconds: f64| (seconds * 1000.0) as u64;
    if let Some(from_ms) = claims.nbf.map(millis).filter(|from_ms| *from_ms > now_ms + SKEW_MS) {
        return Err(unauthenticated(format!(
            "the token is not valid until {}",
            format_time(from_ms)
        )));
    }
    if !audiences.is_empty() && !Texts::all(claims.aud).iter().any(|one| audiences.contains(one)) {
        let ours = Vec::from_iter(audiences.iter().map(|one| quoted(one))).join(" or ");
        return Err(unauthenticated(format!("the token's audience must include {ours}")));
    }
    let principal = Principal {
        expires_ms: claims.exp.map(millis),
        domains: Texts::all(claims.domain),
        ..Principal::of_credential(&claims.sub.unwrap_or_default(), key.fingerprint)
    };
    Ok((principal, all_claims))
}
