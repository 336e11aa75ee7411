//! A password file as `htpasswd` writes it, with bcrypt or with the MD5 scheme that Pulsar's files
//! have.

use std::collections::BTreeMap;
use std::sync::OnceLock;

use aws_lc_rs::constant_time::verify_slices_are_equal;
use md5::{Digest, Md5};

use super::attempts::{AttemptTag, FailedAttempts};
use super::{Principal, fingerprint};
use crate::types::error::quoted;
use crate::types::name::check_label;

const APR1: &str = "$apr1$";
/// The longest password that `htpasswd` accepts.
pub(super) const MAX_PASSWORD_BYTES: usize = 255;

struct User {
    hash: String,
    /// The attempt that has been verified, since HTTP clients send the password with every request.
    seen: OnceLock<AttemptTag>,
}

#[derive(Default)]
pub struct Passwords {
    users: BTreeMap<String, User>,
    failures: FailedAttempts,
}

impl Passwords {
    pub fn parse(text: &str) -> Result<Self, String> {
        let mut passwords = Self::default();
        for (number, line) in (1..).zip(text.lines().map(str::trim)) {
            if line.is_empty() || line.starts_with('#') {
                continue;
            }
            let bad = |problem: &str| format!("line {number} {problem}");
            let (user, hash) = line.split_once(':').ok_or_else(|| bad("is not USER:HASH"))?;
            let (user, hash) = (user.trim(), hash.trim());
            check_label("user", user).map_err(|_| bad("has no user name that can be a role"))?;
            if apr1_salt(hash).is_none() && hash.parse::<bcrypt::HashParts>().is_err() {
                return Err(bad("has no bcrypt or apr1 hash; make it with `htpasswd -B`"));
            }
            let known = User { hash: hash.into(), seen: OnceLock::new() };
            if passwords.users.insert(user.into(), known).is_some() {
                return Err(bad(&format!("names {} a second time", quoted(user))));
            }
        }
        Ok(passwords)
    }

    pub fn has(&self, user: &str) -> bool {
        self.users.contains_key(user)
    }

    pub(super) fn fingerprint_of(&self, user: &str) -> Option<u64> {
        self.users.get(user).map(|known| fingerprint(known.hash.as_bytes()))
    }

    /// The cached result, if this exact user and password were checked before. A new guess always
    /// needs the slow check.
    pub(super) fn recall(&self, user: &str, password: &str) -> Option<bool> {
        let tag = AttemptTag::of(&[user.as_bytes(), password.as_bytes()]);
        if self.users.get(user).and_then(|known| known.seen.get()) == Some(&tag) {
            return Some(true);
        }
        (self.users.is_empty() || self.failures.contains(tag)).then_some(false)
    }

    pub(super) fn verify(&self, user: &str, password: &str) -> Option<Principal> {
        let known = self.users.get(user);
        // An unknown user takes as long to check as a known user.
        let is_right = self.recall(user, password).unwrap_or_else(|| {
            let checked = known.or(self.users.values().next());
            checked.is_some_and(|one| matches(&one.hash, password))
        });
        let tag = AttemptTag::of(&[user.as_bytes(), password.as_bytes()]);
        let Some(known) = known.filter(|_| is_right) else {
            self.failures.insert(tag);
            return None;
        };
        known.seen.get_or_init(|| tag);
        Some(Principal::of_credential(user, fingerprint(known.hash.as_bytes())))
    }
}

fn matches(hash: &str, password: &str) -> bool {
    match apr1_salt(hash) {
        _ if password.len() > MAX_PASSWORD_BYTES => false,
        None => bcrypt::verify(password, hash).unwrap_or(false),
        Some(salt) => {
            verify_slices_are_equal(apr1(password.as_bytes(), salt).as_bytes(), hash.as_bytes())
                .is_ok()
        }
    }
}

fn apr1_salt(hash: &str) -> Option<&str> {
    let (salt, digest) = hash.strip_prefix(APR1)?.split_once('$')?;
    (salt.len() <= 8 && digest.len() == 22).then_some(salt)
}

fn apr1(password: &[u8], salt: &str) -> String {
    let md5 = |parts: &[&[u8]]| -> [u8; 16] { Md5::digest(parts.concat()).into() };
    let salt_bytes = salt.as_bytes();
    let mut first = [password, APR1.as_bytes(), salt_bytes].concat();
    first.extend(md5(&[password, salt_bytes, password]).iter().cycle().take(password.len()));
    let bits = std::iter::successors(Some(password.len()), |rest| Some(rest >> 1));
    first.extend(
        bits.take_while(|rest| *rest > 0).map(|rest| if rest & 1 == 1 { 0 } else { password[0] }),
    );
    let digest = (0..1000).fold(md5(&[&first]), |last, round| {
        let ends: [&[u8]; 2] = if round % 2 == 1 { [password, &last] } else { [&last, password] };
        let unless = |divisor, part| if round % divisor == 0 { &[][..] } else { part };
        md5(&[ends[0], unless(3, salt_bytes), unless(7, password), ends[1]])
    });
    const DIGITS: &[u8; 64] = b"./0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz";
    let mut text = format!("{APR1}{salt}$");
    for group in [0, 6, 12, 1, 7, 13, 2, 8, 14, 3, 9, 15, 4, 10, 5, 11].chunks(3) {
        let number =
            group.iter().fold(0, |number, at: &usize| number << 8 | usize::from(digest[*at]));
        text.extend((0..=group.len()).map(|place| char::from(DIGITS[number >> (6 * place) & 63])));
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_of_htpasswds_hashes_let_in_only_their_password() {
        let bcrypt = bcrypt::hash_with_salt("second", 4, [7; 16]).unwrap();
        // From `openssl passwd -apr1 -salt geminga 'a password over sixteen bytes'`.
        let passwords = Passwords::parse(&format!(
            "# users\r\na:$apr1$geminga$QFHmylu8NwASazhemlDRE/\r\n\r\n b : {bcrypt}"
        ))
        .unwrap();
        for _ in 0..2 {
            assert_eq!(passwords.verify("a", "a password over sixteen bytes").unwrap().role, "a");
            assert_eq!(passwords.verify("b", "second").unwrap().role, "b");
            for (user, password) in
                [("a", ""), ("a", "second"), ("c", "a password over sixteen bytes")]
            {
                assert!(passwords.verify(user, password).is_none());
            }
        }
    }

    #[test]
    fn only_an_attempt_that_has_been_checked_is_answered_quickly() {
        let hash = bcrypt::hash_with_salt("right", 4, [7; 16]).unwrap();
        let passwords = Passwords::parse(&format!("a:{hash}")).unwrap();
        for (user, password, is_right) in [
            ("a", "stale", false),
            ("b", "right", false),
            ("a", "right", true),
            ("a", "new", false),
        ] {
            assert_eq!(passwords.recall(user, password), None);
            assert_eq!(passwords.verify(user, password).is_some(), is_right);
            assert_eq!(passwords.recall(user, password), Some(is_right));
        }
    }

    #[test]
    fn a_password_in_the_clear_is_refused_and_not_repeated() {
        let problem = Passwords::parse("\na:hunter2").err().unwrap();
        assert!(problem.starts_with("line 2") && !problem.contains("hunter2"), "{problem}");
    }
}
