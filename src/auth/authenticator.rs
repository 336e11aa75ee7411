//! Checks each kind of credentials against the broker's settings and its users.

use std::sync::Arc;

use super::attempts::FailedAttempts;
use super::kerberos::{Acceptor, Progress};
use super::oidc::Providers;
use super::sasl::{Attempt, Exchange, Mechanism, Outcome};
use super::users::{Users, split_namespace};
use super::{
    Certificate, Credentials, Passwords, Principal, scram, token, unauthenticated, wrong_password,
};
use crate::types::Refusal;
use crate::types::name::check_label;

/// What it takes to check an attempt. Only the first two kinds may be checked on a core.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cost {
    Quick,
    /// The same user and password have failed before, so this is no new guess.
    RepeatedFailure,
    /// A public-key signature, a SCRAM message or a Kerberos message.
    Signature,
    Password,
}

/// The broker's authentication settings, against which credentials are checked.
#[derive(Default)]
pub struct Authenticator {
    pub keys: Vec<token::Key>,
    /// If set, a token's `aud` claim must include this audience.
    pub audience: Option<String>,
    pub passwords: Passwords,
    pub providers: Arc<Providers>,
    pub kerberos: Option<Acceptor>,
    pub anonymous_role: Option<String>,
    pub super_users: Vec<String>,
    /// The passwords that have failed against the catalog's users.
    pub user_failures: FailedAttempts,
}

impl Authenticator {
    /// Takes over what must outlive a reload of the files: fetched keys, and the replay cache.
    pub fn succeed(&mut self, old: &Self) {
        self.providers = old.providers.clone();
        if let Some((new, old)) = self.kerberos.as_mut().zip(old.kerberos.as_ref()) {
            new.succeed(old);
        }
    }

    pub fn mechanisms(&self) -> Vec<Mechanism> {
        let gssapi = self.kerberos.as_ref().map(|_| Mechanism::Gssapi);
        scram::Mechanism::ALL.map(Mechanism::Scram).into_iter().chain(gssapi).collect()
    }

    pub fn cost(&self, attempt: &Attempt, users: &Users) -> Cost {
        match attempt {
            Attempt::Sasl(..) => Cost::Signature,
            Attempt::Credentials(Credentials::Token(token)) if token::is_signed_publicly(token) => {
                Cost::Signature
            }
            Attempt::Credentials(Credentials::Password { user, password }) => {
                let in_catalog = users.recall(user, password, &self.user_failures);
                match (self.passwords.recall(user, password), in_catalog) {
                    (Some(true), _) | (_, Some(Some(_))) => Cost::Quick,
                    (Some(false), Some(None)) => Cost::RepeatedFailure,
                    _ => Cost::Password,
                }
            }
            Attempt::Credentials(_) => Cost::Quick,
        }
    }

    /// `certificate` is one that the connection's handshake has verified.
    pub fn check(
        &self,
        attempt: Attempt,
        certificate: Option<&Certificate>,
        users: &Users,
        now_ms: u64,
    ) -> Result<Outcome, Refusal> {
        let (exchange, message) = match attempt {
            Attempt::Sasl(exchange, message) => (exchange, message),
            Attempt::Credentials(credentials) => {
                let principal = self.identify(&credentials, certificate, users, now_ms)?;
                return Ok(Outcome::Accepted(self.admit(principal, now_ms)?, Vec::new()));
            }
        };
        let progress = match exchange {
            Exchange::Start(Mechanism::Scram(mechanism)) => {
                let first = scram::ClientFirst::parse(&message)?;
                let verifier = users.verifier(split_namespace(&first.user).1, mechanism);
                let (state, answer) = first.answer(mechanism, verifier);
                let exchange = Exchange::Scram((first.user, state).into());
                return Ok(Outcome::Challenge(exchange, answer.into()));
            }
            Exchange::Scram(named) => {
                let (name, state) = *named;
                let answer = state.verify(&message)?.ok_or_else(wrong_password)?;
                let (namespace, user) = split_namespace(&name);
                let principal = Principal::of_credential(user, state.verifier.fingerprint());
                let principal = self.admit(Principal { namespace, ..principal }, now_ms)?;
                return Ok(Outcome::Accepted(principal, answer.into()));
            }
            Exchange::Start(Mechanism::Gssapi) => self.acceptor()?.accept(&message, now_ms)?,
            Exchange::Gssapi(negotiation) => negotiation.advance(&message, now_ms)?,
        };
        Ok(match progress {
            Progress::Challenge(negotiation, message) => {
                Outcome::Challenge(Exchange::Gssapi(negotiation), message)
            }
            Progress::Done(principal) => {
                Outcome::Accepted(self.admit(principal, now_ms)?, Vec::new())
            }
        })
    }

    pub fn acceptor(&self) -> Result<&Acceptor, Refusal> {
        self.kerberos.as_ref().ok_or_else(|| {
            unauthenticated("this broker takes no Kerberos tickets; it needs --kerberos-keytab")
        })
    }

    /// Checks the token that Pulsar's admin client was given for its Kerberos ticket.
    pub fn check_role_token(&self, token: &str, now_ms: u64) -> Result<Arc<Principal>, Refusal> {
        self.admit(self.acceptor()?.verify_role_token(token, now_ms)?, now_ms)
    }

    fn identify(
        &self,
        credentials: &Credentials,
        certificate: Option<&Certificate>,
        users: &Users,
        now_ms: u64,
    ) -> Result<Principal, Refusal> {
        match (credentials, certificate, &self.anonymous_role) {
            (Credentials::Token(token), ..) => {
                self.providers.verify(token, now_ms).unwrap_or_else(|| {
                    let verified =
                        token::verify(token, &self.keys, self.audience.as_slice(), now_ms);
                    verified
                        .map(|(principal, _)| principal)
                        .map_err(|refusal| self.providers.explain(token, refusal))
                })
            }
            (Credentials::Password { user, password }, ..) => users
                .recall(user, password, &self.user_failures)
                .flatten()
                .or_else(|| self.passwords.verify(user, password))
                .or_else(|| users.verify(user, password, &self.user_failures))
                .ok_or_else(wrong_password),
            (_, Some(certificate), _) => Ok(certificate.principal()),
            (Credentials::Certificate, None, _) => Err(unauthenticated(
                "the connection has no client certificate; use a TLS port, and one that the broker's authority has signed",
            )),
            (Credentials::None, None, Some(role)) => {
                Ok(Principal { role: role.clone(), is_anonymous: true, ..Principal::default() })
            }
            (Credentials::None, None, None) => Err(unauthenticated(
                "this broker needs credentials; give a token (--token), a password or a client certificate",
            )),
        }
    }

    /// The checks that follow every kind of login.
    fn admit(&self, principal: Principal, now_ms: u64) -> Result<Arc<Principal>, Refusal> {
        check_label("role", &principal.role).map_err(|refusal| {
            unauthenticated(format!("the credentials name no role that can be used: {refusal}"))
        })?;
        principal.check_expiry(now_ms)?;
        let is_super = self.super_users.contains(&principal.role);
        Ok(Arc::new(Principal { is_super, ..principal }))
    }

    /// Whether the key or password that authenticated the principal is still in force.
    pub fn vouches_for(&self, principal: &Principal, users: &Users) -> bool {
        principal.credential_fingerprint.is_none_or(|fingerprint| {
            self.keys.iter().any(|key| key.fingerprint == fingerprint)
                || self.passwords.fingerprint_of(&principal.role) == Some(fingerprint)
                || users.has_verifier(&principal.role, fingerprint)
                || self.providers.has_key(fingerprint)
                || self.kerberos.as_ref().is_some_and(|acceptor| acceptor.has_key(fingerprint))
        })
    }
}
