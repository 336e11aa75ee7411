//! Authentication and the audit log, for every protocol and for admin HTTP. Slow checks run on
//! dedicated threads, so that an unauthenticated client cannot occupy a core.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use serde_json::{Value, json};

use super::checks::Checks;
pub use super::checks::Verdict;
use crate::auth::sasl::{Attempt, Outcome};
use crate::auth::users::Users;
use crate::auth::{Authenticator, Author, Certificate, Credentials, Principal, unauthenticated};
use crate::runtime::{Audit, clock};
use crate::types::{ErrorCode, Refusal};

pub struct Gatekeeper {
    /// Absent on a broker without authentication.
    checks: Option<Arc<Checks>>,
    /// This list is never reloaded, so a core can read it without a lock.
    super_users: Vec<String>,
    pub audit: Option<Audit>,
}

/// Who has done something, for the audit log.
pub struct Origin<'a> {
    pub protocol: &'static str,
    pub address: Option<SocketAddr>,
    pub principal: Option<&'a Principal>,
}

impl Origin<'_> {
    pub fn to_json(&self) -> Value {
        let role = self.principal.map(|who| &who.role).filter(|role| !role.is_empty());
        json!({ "protocol": self.protocol, "address": self.address, "role": role })
    }

    /// Also names the user of a failed login.
    pub fn to_json_with(&self, claimed_user: Option<&str>) -> Value {
        let mut fields = self.to_json();
        if let Some(user) = claimed_user {
            fields["user"] = user.into();
        }
        fields
    }
}

impl Gatekeeper {
    pub fn new(authenticator: Option<Authenticator>, audit: Option<Audit>) -> io::Result<Self> {
        let super_users = authenticator.iter().flat_map(|one| one.super_users.clone()).collect();
        Ok(Self { checks: authenticator.map(Checks::start).transpose()?, super_users, audit })
    }

    pub fn authenticator(&self) -> Option<Arc<Authenticator>> {
        self.checks.as_ref().map(|checks| checks.authenticator())
    }

    /// The rights that an author has now.
    pub fn principal_of(&self, author: &Author) -> Principal {
        match &self.checks {
            Some(_) => author.principal(&self.super_users),
            None => Author::default().principal(&[]),
        }
    }

    /// Installs a new authenticator. Call [`crate::server::Cores::recheck`] afterwards.
    pub fn replace(&self, authenticator: Authenticator) {
        if let Some(checks) = &self.checks {
            checks.replace(authenticator);
        }
    }

    /// Checks an attempt. A slow check and a delayed refusal return `None`, and pass their verdict to
    /// `later`, usually on another thread. An attempt without credentials is always answered at once.
    pub fn log_in(
        &self,
        attempt: Attempt,
        certificate: Option<&Certificate>,
        users: &Users,
        from: Option<SocketAddr>,
        later: impl FnOnce(Verdict) + Send + 'static,
    ) -> Option<Verdict> {
        match (&self.checks, &attempt) {
            (None, _) => {
                let namespace = attempt.user().and_then(|user| users.namespace_of(user)).cloned();
                Some(Ok(Outcome::Accepted(Principal::unchecked_in(namespace), Vec::new())))
            }
            (Some(checks), Attempt::Credentials(Credentials::None | Credentials::Certificate)) => {
                Some(checks.authenticator().check(
                    attempt,
                    certificate,
                    users,
                    clock::now().unix_ms,
                ))
            }
            (Some(checks), _) => checks.check(attempt, users, from, later),
        }
    }

    /// The user that an attempt names, for the audit log. An unknown name is left out, since it may
    /// be a password that was typed in the wrong place.
    pub fn known_user(&self, attempt: &Attempt, users: &Users) -> Option<String> {
        let user = attempt.user()?;
        let is_in_file = self.authenticator()?.passwords.has(user);
        (is_in_file || users.by_name.contains_key(user)).then(|| user.into())
    }

    /// Refuses a principal whose key or password has been taken away since it logged in.
    pub fn check_vouched(&self, principal: &Principal, users: &Users) -> Result<(), Refusal> {
        match self.authenticator() {
            Some(authenticator) if !authenticator.vouches_for(principal, users) => {
                Err(Refusal::new(
                    ErrorCode::Unauthenticated,
                    "the key or the password that this connection logged in with has been withdrawn",
                ))
            }
            _ => Ok(()),
        }
    }

    /// Audits a failed login that the client is told to repeat, which `note_refusal` leaves out.
    pub fn note_deferred_login(&self, refusal: &Refusal, fields: impl FnOnce() -> Value) {
        if refusal.code.is_retryable() {
            self.note_refusal(&unauthenticated(&refusal.message), fields);
        }
    }

    /// Writes a refusal to the audit log if it is an authentication or authorization failure.
    pub fn note_refusal(&self, refusal: &Refusal, fields: impl FnOnce() -> Value) {
        if let (Some(audit), ErrorCode::Unauthenticated | ErrorCode::Forbidden) =
            (&self.audit, refusal.code)
        {
            audit.refusal(|| {
                let mut fields = fields();
                fields["reason"] = refusal.message.as_str().into();
                fields
            });
        }
    }
}
