//! The identity of a connection's client, and what happens when its credentials or rights change.

use std::sync::Arc;

use foldhash::HashSet;
use serde_json::Value;

use crate::runtime::Stream;

use super::{Connection, CoreServices};
use crate::auth::sasl::{Attempt, Exchange, Outcome};
use crate::auth::{Certificate, Principal, unauthenticated};
use crate::catalog::{Snapshot, Use};
use crate::protocol::session::SaslReply;
use crate::quota::{Budgets, CountedAccounts};

use crate::server::authentication::gatekeeper::{Origin, Verdict};
use crate::server::core::message::Message;
use crate::server::limits::places::Owner;
use crate::types::{Now, PartitionId, Refusal, TopicName};

/// A connection's authentication state, which moves between cores with the socket.
#[derive(Default)]
pub struct Login {
    certificate: Option<Certificate>,
    /// Has no rights until the client has logged in.
    pub principal: Arc<Principal>,
    is_logged_in: bool,
    /// When the connection first reached a core, by the wall clock.
    pub connected_ms: Option<u64>,
    /// A frame is waiting for its credentials to be checked.
    pub is_checking: bool,
    verdict: Option<Verdict>,
    /// A SASL login that waits for the client's next message.
    exchange: Option<Exchange>,
    /// The existing user that a login has named, until the login succeeds.
    claimed_user: Option<String>,
    /// When the client was asked for new credentials, if it has not yet sent them.
    pub challenged_at_ms: Option<u64>,
    /// The topics that the connection has been authorized to use, each identified by its first
    /// partition.
    uses: HashSet<(PartitionId, Use)>,
    /// A partition of the topic that was last added to `uses`.
    last_use: Option<(PartitionId, Use)>,
    /// The quota accounts that count this connection because it uses those topics.
    pub accounts: CountedAccounts,
}

impl Login {
    pub fn new(certificate: Option<Certificate>) -> Box<Self> {
        Box::new(Self { certificate, ..Self::default() })
    }

    /// Forgets the login, so that the next credentials may be for any role.
    pub fn forget(&mut self) {
        self.is_logged_in = false;
    }

    /// A partition of each topic that the connection has used, and how it has used the topic.
    pub fn uses(&self) -> impl ExactSizeIterator<Item = (PartitionId, Use)> {
        self.uses.iter().copied()
    }

    pub fn note_use(&mut self, topic: &Arc<TopicName>, wanted: Use, catalog: &Snapshot) {
        let last = self.last_use.filter(|(_, used)| *used == wanted);
        let last = last.and_then(|(id, _)| catalog.partition(id));
        if last.is_some_and(|last| Arc::ptr_eq(&last.topic, topic)) {
            return;
        }
        let first = catalog.topic(topic).ok().and_then(|found| found.partition(0));
        let first = first.expect("a partition is in the catalog only with its topic");
        self.last_use = Some((first.id, wanted));
        if self.uses.insert((first.id, wanted)) && self.uses.len() == self.uses.capacity() {
            self.uses.retain(|(id, _)| catalog.partition(*id).is_some());
            self.uses.reserve(self.uses.len());
        }
    }
}

impl<S: Stream> Connection<S> {
    /// Checks the credentials of a greeting or a later refresh. `None` means that the check is still
    /// running, and the frame must be processed again later.
    pub(super) fn log_in(
        &mut self,
        mut attempt: Attempt,
        services: &mut CoreServices,
        now: Now,
    ) -> Result<Option<SaslReply>, Refusal> {
        let (shared, session) = (&services.router.shared, self.session);
        let users = &services.router.catalog.latest().users;
        let verdict = self.login.verdict.take().or_else(|| {
            if let (Some(earlier), Attempt::Sasl(exchange, _)) =
                (self.login.exchange.take(), &mut attempt)
            {
                *exchange = earlier;
            }
            self.login.claimed_user = shared.gatekeeper.known_user(&attempt, users);
            let way_back = shared.clone();
            let (certificate, from) = (self.login.certificate.as_ref(), self.socket.peer());
            shared.gatekeeper.log_in(attempt, certificate, users, from, move |verdict| {
                way_back.inboxes[session.core as usize].push(Message::Checked { session, verdict });
            })
        });
        self.login.is_checking = verdict.is_none();
        if let Some(Err(refusal)) = &verdict {
            shared.gatekeeper.note_deferred_login(refusal, || self.origin());
        }
        let (principal, message) = match verdict.transpose()? {
            None => return Ok(None),
            Some(Outcome::Challenge(exchange, message)) => {
                self.login.exchange = Some(exchange);
                return Ok(Some(SaslReply::Challenge(message)));
            }
            Some(Outcome::Accepted(principal, message)) => (principal, message),
        };
        // The key or password may have been revoked during the check.
        shared.gatekeeper.check_vouched(&principal, users)?;
        self.login.claimed_user = None;
        if std::mem::replace(&mut self.login.is_logged_in, true)
            && principal.role != self.login.principal.role
        {
            return Err(unauthenticated(
                "new credentials must be for the same role; open another connection",
            ));
        }
        self.login.principal = principal;
        self.login.challenged_at_ms = None;
        if self.protocol.has_greeting {
            self.claim_place(now.steady_ms)?;
        }
        // The new credentials may be for other domains.
        self.check_uses(services.router.catalog.latest())?;
        Ok(Some(SaslReply::Accepted(message)))
    }

    /// Counts this connection as logged in, if the broker's connection limit allows it.
    pub(super) fn claim_place(&mut self, now_ms: u64) -> Result<(), Refusal> {
        let owner = || match &*self.login.principal {
            who if who.is_anonymous => Owner::Address(self.socket.peer().map(|from| from.ip())),
            who => Owner::Role(who.role.clone()),
        };
        self.place.log_in(owner, now_ms)
    }

    pub(in crate::server) fn take_verdict(&mut self, verdict: Verdict) {
        self.login.verdict = Some(verdict);
        self.login.is_checking = false;
    }

    fn check_uses(&mut self, catalog: &Snapshot) -> Result<(), Refusal> {
        let Login { principal, uses, accounts, .. } = &mut *self.login;
        for (found, wanted) in
            uses.iter().filter_map(|(id, wanted)| Some((catalog.partition(*id)?, *wanted)))
        {
            catalog.admit(principal, &found.topic, wanted)?;
            accounts.keep(catalog.chain(&found.topic));
        }
        Ok(())
    }

    /// Call when grants, limits, keys or users have changed. A connection that has lost any right that it
    /// has used is closed, which also ends its pending requests. The client then reopens whatever
    /// it is still allowed to use.
    pub(in crate::server) fn recheck(&mut self, services: &mut CoreServices, now: Now) {
        let (catalog, principal) = (services.router.catalog.latest(), &self.login.principal);
        let vouched = services.router.shared.gatekeeper.check_vouched(principal, &catalog.users);
        let valid = vouched.and_then(|()| self.protocol_session.recheck_login(principal, catalog));
        match valid.and_then(|()| self.check_uses(catalog)) {
            Ok(()) => {
                self.refresh_rate_limiters(services.router.catalog.latest());
                self.refresh_weight(services);
            }
            Err(refusal) => self.reject(services, &refusal, now),
        }
    }

    fn refresh_weight(&self, services: &mut CoreServices) {
        let catalog = services.router.catalog.latest();
        let tenant = services.budget.share(self.slot).tenant;
        let used = self.login.uses.iter().filter_map(|(id, _)| catalog.partition(*id));
        let mut shares = used.map(|found| Budgets::share_of(catalog.chain(&found.topic)));
        if let Some(share) = shares.find(|share| share.tenant == tenant) {
            services.budget.assign(self.slot, share);
        }
    }

    pub(in crate::server) fn audit(&self, refusal: &Refusal, services: &CoreServices) {
        services.router.shared.gatekeeper.note_refusal(refusal, || self.origin());
    }

    fn origin(&self) -> Value {
        let principal = Some(&*self.login.principal);
        Origin { protocol: self.protocol.name, address: self.socket.peer(), principal }
            .to_json_with(self.login.claimed_user.as_deref())
    }
}
