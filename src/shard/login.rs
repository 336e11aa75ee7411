//! Who is at the other end of a connection, and what becomes of it when that or its rights change.

use std::sync::Arc;

use foldhash::HashSet;

use super::connection::{Connection, Wiring};
use super::gatekeeper::{Origin, Verdict};
use super::message::Message;
use crate::catalog::{Snapshot, Use};
use crate::model::auth::{Certificate, Credentials, Principal, unauthenticated};
use crate::model::limits::{Budgets, Seats};
use crate::model::{Now, PartitionId, Refusal};

/// It moves between cores with the socket.
#[derive(Default)]
pub struct Login {
    certificate: Option<Certificate>,
    /// Until it has logged in, one with no rights.
    pub principal: Arc<Principal>,
    is_logged_in: bool,
    /// A frame is waiting for its credentials to be checked.
    pub is_checking: bool,
    verdict: Option<Verdict>,
    /// When it was asked for new credentials, if it has yet to give them.
    pub challenged_at_ms: Option<u64>,
    /// All that it has been admitted to, and the budgets that it counts in for that.
    uses: HashSet<(PartitionId, Use)>,
    pub seats: Seats,
}

impl Login {
    pub fn new(certificate: Option<Certificate>) -> Box<Self> {
        Box::new(Self { certificate, ..Self::default() })
    }

    /// The next credentials may be of any role.
    pub fn forget(&mut self) {
        self.is_logged_in = false;
    }

    pub fn note_use(&mut self, partition: PartitionId, wanted: Use, catalog: &Snapshot) {
        if self.uses.insert((partition, wanted)) && self.uses.len() == self.uses.capacity() {
            self.uses.retain(|(id, _)| catalog.partition(*id).is_some());
            self.uses.reserve(self.uses.len());
        }
    }
}

impl Connection {
    /// For its greeting, and for new credentials after that. With `false`, the frame must be taken again later.
    pub(super) fn log_in(
        &mut self,
        credentials: Credentials,
        wiring: &Wiring,
    ) -> Result<bool, Refusal> {
        let (shared, session) = (&wiring.router.shared, self.session);
        let verdict = self.login.verdict.take().or_else(|| {
            let way_back = shared.clone();
            shared.gatekeeper.log_in(credentials, self.login.certificate.as_ref(), move |verdict| {
                way_back.inboxes[session.core as usize].push(Message::Checked { session, verdict });
            })
        });
        self.login.is_checking = verdict.is_none();
        let Some(principal) = verdict.transpose()? else { return Ok(false) };
        // It may have been withdrawn while it was being checked.
        shared.gatekeeper.check_vouched(&principal)?;
        if std::mem::replace(&mut self.login.is_logged_in, true)
            && principal.role != self.login.principal.role
        {
            return Err(unauthenticated(
                "new credentials must be for the same role; open another connection",
            ));
        }
        (self.login.principal, self.login.challenged_at_ms) = (principal, None);
        // They may be of other domains.
        self.check_uses(&shared.catalog.snapshot()).map(|()| true)
    }

    pub(super) fn take_verdict(&mut self, verdict: Verdict) {
        (self.login.verdict, self.login.is_checking) = (Some(verdict), false);
    }

    fn check_uses(&mut self, catalog: &Snapshot) -> Result<(), Refusal> {
        let Login { principal, uses, seats, .. } = &mut *self.login;
        for (found, wanted) in
            uses.iter().filter_map(|(id, wanted)| Some((catalog.partition(*id)?, *wanted)))
        {
            catalog.admit(principal, &found.topic, wanted)?;
            seats.keep(catalog.chain(&found.topic));
        }
        Ok(())
    }

    /// Grants, limits or keys have changed. A connection that has lost any right that it has used is closed
    /// whole, which also ends its waiting requests. Its client opens again what it still may.
    pub(super) fn recheck(&mut self, wiring: &mut Wiring, now: Now) {
        let vouched = wiring.router.shared.gatekeeper.check_vouched(&self.login.principal);
        match vouched.and_then(|()| self.check_uses(wiring.router.catalog.latest())) {
            Ok(()) => {
                self.find_meters_again(wiring.router.catalog.latest());
                self.find_weight_again(wiring);
            }
            Err(refusal) => self.reject(wiring, &refusal, now),
        }
    }

    fn find_weight_again(&self, wiring: &mut Wiring) {
        let (catalog, tenant) =
            (wiring.router.catalog.latest(), wiring.budget.share(self.slot).tenant);
        let used = self.login.uses.iter().filter_map(|(id, _)| catalog.partition(*id));
        let mut shares = used.map(|found| Budgets::share_of(catalog.chain(&found.topic)));
        if let Some(share) = shares.find(|share| share.tenant == tenant) {
            wiring.budget.assign(self.slot, share, self.inlet.held_bytes());
        }
    }

    pub(super) fn audit(&self, refusal: &Refusal, wiring: &Wiring) {
        wiring.router.shared.gatekeeper.note_refusal(refusal, || {
            let principal = Some(&*self.login.principal);
            Origin { protocol: self.peer.name(), address: self.socket.peer(), principal }.to_json()
        });
    }
}
