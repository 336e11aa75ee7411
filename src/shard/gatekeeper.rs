//! Authentication and the audit log, for every protocol and for admin HTTP.
//! Checks that are slow run on threads of their own, so that a client which has proved nothing costs no core.

use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, PoisonError, RwLock, mpsc};

use serde_json::{Value, json};

use crate::model::auth::{Authenticator, Author, Certificate, Credentials, Principal, SlowCheck};
use crate::model::{ErrorCode, Refusal};
use crate::runtime::{Audit, clock, host};

/// For each kind of slow check: its thread's name, and how many may wait, which is a few seconds' work.
const CHECKERS: [(&str, usize); 2] = [("signatures", 2048), ("passwords", 64)];

pub type Verdict = Result<Arc<Principal>, Refusal>;
type Job = Box<dyn FnOnce() + Send>;

struct Checks {
    authenticator: RwLock<Arc<Authenticator>>,
    checkers: Vec<mpsc::SyncSender<Job>>,
    /// They are not read again, so a core needs no lock for them.
    super_users: Vec<String>,
}

pub struct Gatekeeper {
    /// Absent on a broker without authentication.
    checks: Option<Checks>,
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
}

fn start_checker((name, depth): (&str, usize)) -> io::Result<mpsc::SyncSender<Job>> {
    let (jobs, queue) = mpsc::sync_channel::<Job>(depth);
    std::thread::Builder::new().name(name.into()).spawn(move || {
        host::lower_own_priority();
        queue.iter().for_each(|job| job());
    })?;
    Ok(jobs)
}

impl Gatekeeper {
    pub fn new(authenticator: Option<Authenticator>, audit: Option<Audit>) -> io::Result<Self> {
        let checks = authenticator.map(|authenticator| {
            let checkers = CHECKERS.into_iter().map(start_checker).collect::<io::Result<_>>()?;
            let super_users = authenticator.super_users.clone();
            io::Result::Ok(Checks {
                super_users,
                authenticator: RwLock::new(authenticator.into()),
                checkers,
            })
        });
        Ok(Self { checks: checks.transpose()?, audit })
    }

    pub fn authenticator(&self) -> Option<Arc<Authenticator>> {
        Some(
            self.checks
                .as_ref()?
                .authenticator
                .read()
                .unwrap_or_else(PoisonError::into_inner)
                .clone(),
        )
    }

    /// The rights that an author has now.
    pub fn principal_of(&self, author: &Author) -> Principal {
        match &self.checks {
            Some(checks) => author.principal(&checks.super_users),
            None => Author::default().principal(&[]),
        }
    }

    /// Follow it with [`super::Cores::recheck`].
    pub fn replace(&self, authenticator: Authenticator) {
        if let Some(checks) = &self.checks {
            *checks.authenticator.write().unwrap_or_else(PoisonError::into_inner) =
                authenticator.into();
        }
    }

    /// With `None`, the verdict goes to `later`, on another thread.
    pub fn log_in(
        &self,
        credentials: Credentials,
        certificate: Option<&Certificate>,
        later: impl FnOnce(Verdict) + Send + 'static,
    ) -> Option<Verdict> {
        let (Some(checks), Some(authenticator)) = (&self.checks, self.authenticator()) else {
            return Some(Ok(Principal::unchecked()));
        };
        let Some(kind) = authenticator.slow_check(&credentials) else {
            return Some(authenticator.authenticate(
                &credentials,
                certificate,
                clock::now().unix_ms,
            ));
        };
        let job =
            move || later(authenticator.authenticate(&credentials, None, clock::now().unix_ms));
        let checker = &checks.checkers[usize::from(kind == SlowCheck::Password)];
        let busy = |_| {
            Err(Refusal::new(
                ErrorCode::Unavailable,
                "too many logins are being checked; try again",
            ))
        };
        checker.try_send(Box::new(job)).err().map(busy)
    }

    /// Refuses a principal whose key or password has been taken away since it logged in.
    pub fn check_vouched(&self, principal: &Principal) -> Result<(), Refusal> {
        match self.authenticator() {
            Some(authenticator) if !authenticator.vouches_for(principal) => Err(Refusal::new(
                ErrorCode::Unauthenticated,
                "the key or the password that this connection logged in with has been withdrawn",
            )),
            _ => Ok(()),
        }
    }

    /// Records it if it is one of authentication or of permission.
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
