//! Authentication: identifies a client by a token, a password, a certificate or a Kerberos ticket.
//! Authorization belongs to the catalog. No error message here repeats a secret.

mod attempts;
mod authenticator;
mod authorities;
mod certificate;
mod credentials;
pub mod kerberos;
pub mod oidc;
mod password;
pub mod pem;
pub mod sasl;
pub mod scram;
pub mod token;
pub mod users;

use std::sync::Arc;

use serde::{Deserialize, Serialize};

pub use authenticator::{Authenticator, Cost};
pub use authorities::Authorities;
pub use certificate::Certificate;
pub use credentials::Credentials;
pub use password::Passwords;

use crate::types::units::format_time;
use crate::types::{ErrorCode, NamespaceName, Refusal};

/// An authenticated client.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Principal {
    pub role: String,
    pub is_super: bool,
    pub expires_ms: Option<u64>,
    /// The namespace that the login's user name has chosen, where the role cannot tell.
    pub namespace: Option<NamespaceName>,
    /// The `domain` claim of the client's token.
    domains: Vec<String>,
    /// The DNS names in the client's certificate.
    hosts: Vec<String>,
    /// A fingerprint of the key, password hash or verifier that authenticated the client.
    credential_fingerprint: Option<u64>,
    /// Whether the client gave no credentials.
    pub is_anonymous: bool,
}

/// The stored identity of whoever set up something that keeps writing, such as a router's binding.
/// Those writes are limited to what the author is still permitted to write.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(default)]
pub struct Author {
    /// Empty if the broker had no authentication.
    pub role: String,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    domains: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    hosts: Vec<String>,
}

impl Author {
    pub fn of(who: &Principal) -> Self {
        Self { role: who.role.clone(), domains: who.domains.clone(), hosts: who.hosts.clone() }
    }

    pub fn principal(&self, super_users: &[String]) -> Principal {
        let Self { role, domains, hosts } = self.clone();
        let is_super = role.is_empty() || super_users.contains(&role);
        Principal { role, is_super, domains, hosts, ..Principal::default() }
    }
}

impl Principal {
    fn of_credential(role: &str, fingerprint: u64) -> Self {
        Self { role: role.into(), credential_fingerprint: Some(fingerprint), ..Self::default() }
    }

    /// The principal of every client when the broker has no authentication.
    pub fn unchecked() -> Arc<Self> {
        Self::unchecked_in(None)
    }

    /// Like `unchecked`, for a client whose user name has a namespace in its record.
    pub fn unchecked_in(namespace: Option<NamespaceName>) -> Arc<Self> {
        Self { is_super: true, is_anonymous: true, namespace, ..Self::default() }.into()
    }

    /// Whether the principal belongs to `domain`, by its token's claim, by the part of its role
    /// after `@`, or by a certificate DNS name in or under the domain.
    pub fn is_of(&self, domain: &str) -> bool {
        let of_subject = self.role.rsplit_once('@').map(|(_, domain)| domain);
        let above_hosts = self.hosts.iter().flat_map(|host| {
            std::iter::successors(Some(host.as_str()), |name| Some(name.split_once('.')?.1))
        });
        let mut own = self.domains.iter().map(String::as_str).chain(of_subject).chain(above_hosts);
        own.any(|own| own.eq_ignore_ascii_case(domain))
    }

    pub fn check_expiry(&self, now_ms: u64) -> Result<(), Refusal> {
        match self.expires_ms {
            Some(at_ms) if at_ms <= now_ms => Err(unauthenticated(format!(
                "the credentials expired at {}; get new ones",
                format_time(at_ms)
            ))),
            _ => Ok(()),
        }
    }
}

pub fn unauthenticated(message: impl Into<String>) -> Refusal {
    Refusal::new(ErrorCode::Unauthenticated, message)
}

fn fingerprint(bytes: &[u8]) -> u64 {
    mur3::murmurhash3_x64_128(bytes, 0).0
}

/// The one answer for an unknown user and for a wrong password.
pub fn wrong_password() -> Refusal {
    unauthenticated("the user name or the password is wrong")
}

fn random<const SIZE: usize>() -> [u8; SIZE] {
    let mut bytes = [0; SIZE];
    aws_lc_rs::rand::fill(&mut bytes).expect("the kernel gives random bytes");
    bytes
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_domain_is_matched_whole_and_only_a_host_may_be_below_it() {
        let role = |role: &str| Principal { role: role.into(), ..Principal::default() };
        let host = |host: &str| Principal { hosts: vec![host.into()], ..role("r") };
        let claim = |domain: &str| Principal { domains: vec![domain.into()], ..role("r") };
        for inside in
            [role("a@M.example"), host("m.example"), host("a.b.m.example"), claim("m.example")]
        {
            assert!(inside.is_of("m.example"), "{inside:?}");
        }
        for outside in [
            role("m.example"),
            role("a@m.example@evil"),
            role("a@x.m.example"),
            host("xm.example"),
            host("m.example.evil"),
            claim("example"),
        ] {
            assert!(!outside.is_of("m.example"), "{outside:?}");
        }
    }
}
