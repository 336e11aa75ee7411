//! SCRAM (RFC 5802 and RFC 7677): the verifier that is stored in place of a password, and the
//! server's side of the exchange. As in Kafka, names and passwords are not normalised.

use std::num::NonZeroU32;
use std::ops::RangeInclusive;

use aws_lc_rs::constant_time::verify_slices_are_equal;
use aws_lc_rs::{digest, hmac, pbkdf2};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Serialize};

use super::sasl::{Gs2Header, unescape};
use super::{fingerprint, random, unauthenticated};
use crate::types::Refusal;

/// Kafka's bounds. The lower one is also its default.
pub const ITERATIONS: RangeInclusive<u32> = 4096..=16_384;
pub const SALT_BYTES: usize = 24;
pub const MAX_SALT_BYTES: usize = 256;
const MAX_MESSAGE_BYTES: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Mechanism {
    #[serde(rename = "SCRAM-SHA-256")]
    Sha256,
    #[serde(rename = "SCRAM-SHA-512")]
    Sha512,
}

impl Mechanism {
    pub const ALL: [Self; 2] = [Self::Sha256, Self::Sha512];

    pub fn name(self) -> &'static str {
        match self {
            Self::Sha256 => "SCRAM-SHA-256",
            Self::Sha512 => "SCRAM-SHA-512",
        }
    }

    pub fn key_bytes(self) -> usize {
        self.algorithms().0.digest_algorithm().output_len()
    }

    fn algorithms(self) -> (hmac::Algorithm, pbkdf2::Algorithm) {
        match self {
            Self::Sha256 => (hmac::HMAC_SHA256, pbkdf2::PBKDF2_HMAC_SHA256),
            Self::Sha512 => (hmac::HMAC_SHA512, pbkdf2::PBKDF2_HMAC_SHA512),
        }
    }

    fn sign(self, key: &[u8], message: &str) -> Vec<u8> {
        hmac::sign(&hmac::Key::new(self.algorithms().0, key), message.as_bytes()).as_ref().into()
    }

    fn hash(self, bytes: &[u8]) -> Vec<u8> {
        digest::digest(self.algorithms().0.digest_algorithm(), bytes).as_ref().into()
    }
}

/// Bytes that are stored as base64.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Base64Bytes(pub Vec<u8>);

impl From<Base64Bytes> for String {
    fn from(bytes: Base64Bytes) -> Self {
        BASE64_STANDARD.encode(bytes.0)
    }
}

impl TryFrom<String> for Base64Bytes {
    type Error = base64::DecodeError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        BASE64_STANDARD.decode(text).map(Self)
    }
}

/// What the broker keeps of a password. It is not enough to log in with.
#[derive(Clone, Serialize, Deserialize)]
pub struct Verifier {
    pub iterations: NonZeroU32,
    pub(super) salt: Base64Bytes,
    stored_key: Base64Bytes,
    server_key: Base64Bytes,
}

impl Verifier {
    pub const DEFAULT_ITERATIONS: NonZeroU32 = NonZeroU32::new(*ITERATIONS.start()).unwrap();

    /// Derives a verifier with a new salt, which takes milliseconds.
    pub fn of_password(mechanism: Mechanism, password: &str) -> Self {
        Self::derive(mechanism, password, &random::<SALT_BYTES>(), Self::DEFAULT_ITERATIONS)
    }

    fn derive(mechanism: Mechanism, password: &str, salt: &[u8], iterations: NonZeroU32) -> Self {
        let mut salted = vec![0; mechanism.key_bytes()];
        pbkdf2::derive(
            mechanism.algorithms().1,
            iterations,
            salt,
            password.as_bytes(),
            &mut salted,
        );
        Self::of_salted_password(mechanism, &salted, salt, iterations)
    }

    /// Kafka's admin clients derive the salted password themselves.
    pub fn of_salted_password(
        mechanism: Mechanism,
        salted: &[u8],
        salt: &[u8],
        iterations: NonZeroU32,
    ) -> Self {
        Self {
            iterations,
            salt: Base64Bytes(salt.into()),
            stored_key: Base64Bytes(mechanism.hash(&mechanism.sign(salted, "Client Key"))),
            server_key: Base64Bytes(mechanism.sign(salted, "Server Key")),
        }
    }

    /// A verifier that no password matches.
    pub(super) fn decoy(mechanism: Mechanism, salt: &[u8], iterations: NonZeroU32) -> Self {
        Self::of_salted_password(mechanism, &random::<32>(), salt, iterations)
    }

    /// Checks a password that was sent in the clear, which takes milliseconds.
    pub(super) fn matches(&self, mechanism: Mechanism, password: &str) -> bool {
        let derived = Self::derive(mechanism, password, &self.salt.0, self.iterations);
        verify_slices_are_equal(&derived.stored_key.0, &self.stored_key.0).is_ok()
    }

    pub(super) fn fingerprint(&self) -> u64 {
        fingerprint(&self.stored_key.0)
    }
}

fn malformed() -> Refusal {
    unauthenticated("the credentials are not in the form of SCRAM")
}

fn text(message: &[u8]) -> Option<&str> {
    str::from_utf8(message).ok().filter(|text| text.len() <= MAX_MESSAGE_BYTES)
}

/// The client's first message.
pub struct ClientFirst<'a> {
    header: &'a str,
    bare: &'a str,
    pub user: String,
    nonce: &'a str,
}

impl<'a> ClientFirst<'a> {
    pub fn parse(message: &'a [u8]) -> Result<Self, Refusal> {
        let (header, bare) = text(message).and_then(Gs2Header::parse).ok_or_else(malformed)?;
        // Extensions may follow the nonce, and are ignored.
        let mut fields = bare.split(',');
        let mut field = |name| fields.next()?.strip_prefix(name).filter(|value| !value.is_empty());
        let (user, nonce) =
            field("n=").and_then(unescape).zip(field("r=")).ok_or_else(malformed)?;
        header.check_acts_as(&user)?;
        Ok(Self { header: header.text, bare, user, nonce })
    }

    /// Returns the exchange's state, and the server's first message.
    pub fn answer(&self, mechanism: Mechanism, verifier: Verifier) -> (AwaitingProof, String) {
        let nonce = format!("{}{}", self.nonce, BASE64_STANDARD.encode(random::<24>()));
        let salt = String::from(verifier.salt.clone());
        let answer = format!("r={nonce},s={salt},i={}", verifier.iterations);
        let state = AwaitingProof {
            mechanism,
            verifier,
            binding: BASE64_STANDARD.encode(self.header),
            client_nonce_bytes: self.nonce.len(),
            nonce,
            transcript: format!("{},{answer}", self.bare),
        };
        (state, answer)
    }
}

/// An exchange that waits for the client's final message.
pub struct AwaitingProof {
    mechanism: Mechanism,
    pub(super) verifier: Verifier,
    binding: String,
    nonce: String,
    client_nonce_bytes: usize,
    /// The two messages so far, which both sides sign.
    transcript: String,
}

impl AwaitingProof {
    /// Returns the server's final message, or `None` if the proof is wrong.
    pub fn verify(&self, message: &[u8]) -> Result<Option<String>, Refusal> {
        let (signed, proof) =
            text(message).and_then(|text| text.rsplit_once(",p=")).ok_or_else(malformed)?;
        let proof = BASE64_STANDARD.decode(proof).map_err(|_| malformed())?;
        let mut fields = signed.split(',');
        let mut field = |name| fields.next()?.strip_prefix(name);
        let (binding, nonce) = field("c=").zip(field("r=")).ok_or_else(malformed)?;
        // librdkafka before 2.6.1 puts its own nonce in front once more. The proof still covers ours.
        let repeated = nonce.strip_prefix(&self.nonce[..self.client_nonce_bytes]);
        if binding != self.binding || (nonce != self.nonce && repeated != Some(&self.nonce)) {
            return Err(unauthenticated("the last SCRAM message belongs to another exchange"));
        }
        let (mechanism, transcript) = (self.mechanism, format!("{},{signed}", self.transcript));
        let Verifier { stored_key, server_key, .. } = &self.verifier;
        let signature = mechanism.sign(&stored_key.0, &transcript);
        let client_key =
            Vec::from_iter(proof.iter().zip(&signature).map(|(one, other)| one ^ other));
        let is_right = proof.len() == signature.len()
            && verify_slices_are_equal(&mechanism.hash(&client_key), &stored_key.0).is_ok();
        Ok(is_right.then(|| {
            format!("v={}", BASE64_STANDARD.encode(mechanism.sign(&server_key.0, &transcript)))
        }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NONCE: &str = "rOprNGfwEbeRWgbNEkqO%hvYDpWUa2RaTCAfuxFIlj)hNlF$k0";
    const PROOF: &str = "dHzbZapWIk4jUhN+Ute9ytag9zjfMHgsqmmiz7AndVQ=";

    /// The exchange of section 3 of RFC 7677, after the server's first message.
    fn example(password: &str) -> AwaitingProof {
        let salt = BASE64_STANDARD.decode("W22ZaJ0SNY7soEsUEjb6gQ==").unwrap();
        let verifier =
            Verifier::derive(Mechanism::Sha256, password, &salt, Verifier::DEFAULT_ITERATIONS);
        let first = ClientFirst::parse(b"n,,n=user,r=rOprNGfwEbeRWgbNEkqO").unwrap();
        let (state, _) = first.answer(Mechanism::Sha256, verifier);
        let transcript = state.transcript.replace(&state.nonce, NONCE);
        AwaitingProof { transcript, nonce: NONCE.into(), ..state }
    }

    #[test]
    fn only_the_proof_of_the_password_in_this_exchange_is_accepted() {
        let last = format!("c=biws,r={NONCE},p={PROOF}");
        let signature = "v=6rriTRBi23WpRR/wtup+mMhUZUn/dB5nLTJRsjl95G4=";
        assert_eq!(example("pencil").verify(last.as_bytes()), Ok(Some(signature.into())));
        assert_eq!(example("pen").verify(last.as_bytes()), Ok(None));
        assert_eq!(example("pencil").verify(last.replace(PROOF, "").as_bytes()), Ok(None));
        for altered in [last.replace("biws", "eSws"), last.replace("$k0", ""), "p=".into()] {
            assert!(example("pencil").verify(altered.as_bytes()).is_err(), "{altered}");
        }
    }

    #[test]
    fn a_first_message_may_not_bind_a_channel_or_act_as_another_user() {
        assert_eq!(ClientFirst::parse(b"y,a=a=2Cb,n=a=2Cb,r=x,more=1").unwrap().user, "a,b");
        for bad in
            ["p=tls-unique,,n=a,r=x", "n,a=b,n=a,r=x", "n,,m=1,n=a,r=x", "n,,n=a=,r=x", "n,,n=a"]
        {
            assert!(ClientFirst::parse(bad.as_bytes()).is_err(), "{bad}");
        }
    }
}
