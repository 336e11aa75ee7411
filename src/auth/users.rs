//! The users that administrators create at run time. The catalog stores them.
//!
//! A name that no user has is checked against a decoy, so that neither the answers nor their
//! timing tell a stranger which users exist.

use std::collections::BTreeMap;
use std::ops::Bound;
use std::sync::OnceLock;

use aws_lc_rs::{hkdf, hmac};
use rpds::RedBlackTreeMapSync;
use serde::{Deserialize, Serialize};

use super::attempts::{AttemptTag, FailedAttempts};
use super::password::MAX_PASSWORD_BYTES;
use super::sasl::TOKEN_USER;
use super::scram::{Base64Bytes, MAX_SALT_BYTES, Mechanism, SALT_BYTES, Verifier};
use super::{Principal, random};
use crate::types::name::check_label;
use crate::types::{ErrorCode, NamespaceName, Refusal};

pub type Verifiers = BTreeMap<Mechanism, Verifier>;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct User {
    /// Where the user's Kafka connections find their topics, unless a login names a namespace.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub namespace: Option<NamespaceName>,
    /// Empty for a role that logs in by other means.
    pub verifiers: Verifiers,
    /// A password that has been verified, and the fingerprint of the verifier that it matched. HTTP
    /// clients send the password with every request.
    #[serde(skip)]
    seen: OnceLock<(AttemptTag, u64)>,
}

impl User {
    pub fn new(namespace: Option<NamespaceName>, verifiers: Verifiers) -> Self {
        Self { namespace, verifiers, seen: OnceLock::new() }
    }
}

/// Checks the name of a user that has a password. A record without one may have any role's name.
pub fn check_name(name: &str) -> Result<(), Refusal> {
    // The name is not repeated, since it may be NAME:PASSWORD.
    if name.contains([':', '/', '*']) || name == TOKEN_USER {
        return Err(Refusal::new(
            ErrorCode::InvalidName,
            format!(
                "the name of a user with a password may hold no colon, slash or asterisk, and may not be `{TOKEN_USER}`"
            ),
        ));
    }
    check_label("user", name)
}

/// Derives a verifier for each mechanism, which takes milliseconds.
pub fn verifiers_of(password: &str) -> Result<Verifiers, Refusal> {
    if !(1..=MAX_PASSWORD_BYTES).contains(&password.len()) || password.contains(char::is_control) {
        return Err(Refusal::bad_setting(format!(
            "a password must be one line of 1 to {MAX_PASSWORD_BYTES} bytes, without control characters"
        )));
    }
    Ok(Mechanism::ALL.map(|one| (one, Verifier::of_password(one, password))).into())
}

/// Reads the password in a file's text, which may end in a line break.
pub fn password_in(text: &str) -> &str {
    let line = text.strip_suffix('\n').unwrap_or(text);
    line.strip_suffix('\r').unwrap_or(line)
}

/// Splits a login name of the form `tenant/namespace/user`. Any other name is only a user's.
pub fn split_namespace(name: &str) -> (Option<NamespaceName>, &str) {
    let split = name.rsplit_once('/').and_then(|(start, user)| Some((start.parse().ok()?, user)));
    split.map_or((None, name), |(namespace, user)| (Some(namespace), user))
}

/// Cloning this is cheap.
#[derive(Clone, Default)]
pub struct Users {
    pub by_name: RedBlackTreeMapSync<String, User>,
    /// The secret from which decoys get their salts. It is stored, since a salt that differed
    /// between brokers or restarts would reveal a decoy.
    pub decoy_key: Option<[u8; 32]>,
}

impl Users {
    pub fn new_decoy_key() -> Base64Bytes {
        Base64Bytes(random::<32>().into())
    }

    pub fn namespace_of(&self, role: &str) -> Option<&NamespaceName> {
        self.by_name.get(role)?.namespace.as_ref()
    }

    /// The user's verifier, or a decoy with the iterations and the kind of salt that a real
    /// verifier has.
    pub(super) fn verifier(&self, name: &str, mechanism: Mechanism) -> Verifier {
        let later = self.by_name.range::<str, _>((Bound::Included(name), Bound::Unbounded));
        let mut near = later.take(16).chain(self.by_name.iter().take(16));
        let model = near.find_map(|(_, user)| user.verifiers.get(&mechanism));
        let mut salt = self.decoy_salt(name, mechanism);
        salt.truncate(model.map_or(SALT_BYTES, |model| model.salt.0.len()));
        // The salts of Java's admin client are numbers in base 36.
        const DIGITS: &[u8; 36] = b"0123456789abcdefghijklmnopqrstuvwxyz";
        if model.is_some_and(|model| model.salt.0.iter().all(|byte| DIGITS.contains(byte))) {
            salt.iter_mut().for_each(|byte| *byte = DIGITS[usize::from(*byte) % DIGITS.len()]);
        }
        let iterations = model.map_or(Verifier::DEFAULT_ITERATIONS, |model| model.iterations);
        let decoy = Verifier::decoy(mechanism, &salt, iterations);
        let own = self.by_name.get(name).and_then(|user| user.verifiers.get(&mechanism));
        own.cloned().unwrap_or(decoy)
    }

    fn decoy_salt(&self, name: &str, mechanism: Mechanism) -> Vec<u8> {
        struct Length;
        impl hkdf::KeyType for Length {
            fn len(&self) -> usize {
                MAX_SALT_BYTES
            }
        }
        let key = hmac::Key::new(hmac::HMAC_SHA256, &self.decoy_key.unwrap_or_default());
        let seed = hmac::sign(&key, name.as_bytes());
        let mut salt = vec![0; MAX_SALT_BYTES];
        hkdf::Prk::new_less_safe(hkdf::HKDF_SHA256, seed.as_ref())
            .expand(&[mechanism.name().as_bytes()], Length)
            .and_then(|output| output.fill(&mut salt))
            .expect("HKDF gives this many bytes");
        salt
    }

    pub(super) fn has_verifier(&self, name: &str, fingerprint: u64) -> bool {
        self.fingerprints(name).any(|own| own == fingerprint)
    }

    fn fingerprints(&self, name: &str) -> impl Iterator<Item = u64> {
        let verifiers = self.by_name.get(name).into_iter().flat_map(|user| user.verifiers.values());
        verifiers.map(Verifier::fingerprint)
    }

    /// The tag covers the user's verifiers, so a failure is forgotten when they change.
    fn tag(&self, name: &str, password: &str) -> AttemptTag {
        let version = self.fingerprints(name).fold(0, u64::wrapping_add).to_le_bytes();
        AttemptTag::of(&[name.as_bytes(), password.as_bytes(), &version])
    }

    /// The cached result, if this exact user and password were checked before.
    pub(super) fn recall(
        &self,
        name: &str,
        password: &str,
        failures: &FailedAttempts,
    ) -> Option<Option<Principal>> {
        let tag = self.tag(name, password);
        match self.by_name.get(name).and_then(|user| user.seen.get()) {
            Some((seen, fingerprint)) if *seen == tag => {
                Some(Some(Principal::of_credential(name, *fingerprint)))
            }
            _ => (self.by_name.is_empty() || failures.contains(tag)).then_some(None),
        }
    }

    /// Checks a password against both of the user's verifiers, since Kafka's admin clients set each
    /// one separately.
    pub(super) fn verify(
        &self,
        name: &str,
        password: &str,
        failures: &FailedAttempts,
    ) -> Option<Principal> {
        if let Some(known) = self.recall(name, password, failures) {
            return known;
        }
        let matched = Mechanism::ALL.into_iter().find_map(|mechanism| {
            let verifier = self.verifier(name, mechanism);
            verifier.matches(mechanism, password).then(|| verifier.fingerprint())
        });
        let tag = self.tag(name, password);
        let Some((user, fingerprint)) = self.by_name.get(name).zip(matched) else {
            failures.insert(tag);
            return None;
        };
        user.seen.get_or_init(|| (tag, fingerprint));
        Some(Principal::of_credential(name, fingerprint))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with_password(password: &str) -> Users {
        let mut users = Users { decoy_key: Some([7; 32]), ..Users::default() };
        users.by_name.insert_mut("a".into(), User::new(None, verifiers_of(password).unwrap()));
        users
    }

    #[test]
    fn a_password_that_failed_works_once_it_is_set() {
        let (old, new) = (with_password("old"), with_password("new"));
        let failures = FailedAttempts::default();
        assert_eq!(old.recall("a", "new", &failures), None);
        assert_eq!(old.verify("a", "new", &failures), None);
        assert_eq!(old.recall("a", "new", &failures), Some(None));
        let principal = new.verify("a", "new", &failures).unwrap();
        assert_eq!(new.recall("a", "new", &failures), Some(Some(principal)));
        assert_eq!(new.verify("b", "new", &failures), None);
    }

    #[test]
    fn an_unknown_name_always_gets_the_same_salt_which_looks_like_a_real_one() {
        let mut users = with_password("x");
        let iterations = 8192.try_into().unwrap();
        let of_java = Verifier::decoy(Mechanism::Sha256, b"1x7k2m9q4w8e5r3t6y0u1i2o3p", iterations);
        users
            .by_name
            .insert_mut("j".into(), User::new(None, [(Mechanism::Sha256, of_java)].into()));
        let salt = |name, mechanism| users.verifier(name, mechanism).salt.0;
        assert_eq!(salt("b", Mechanism::Sha256), salt("b", Mechanism::Sha256));
        assert_ne!(salt("b", Mechanism::Sha256), salt("c", Mechanism::Sha256));
        assert_eq!(salt("b", Mechanism::Sha512).len(), SALT_BYTES);
        let decoy = users.verifier("b", Mechanism::Sha256);
        assert_eq!((decoy.iterations, decoy.salt.0.len()), (iterations, 26));
        assert!(decoy.salt.0.iter().all(u8::is_ascii_alphanumeric));
    }
}
