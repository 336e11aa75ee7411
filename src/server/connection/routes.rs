//! Routes a request of any protocol to its shard, after checking authorization and rate limits.

use std::sync::Arc;

use super::summary::Opened;
use super::throttle::{DelayedSend, LimitedSend};
use super::{Connection, CoreServices};
use crate::catalog::{Snapshot, Use};
use crate::engine::{Event, EventKind, Op, Request, Subscribe, unknown_handle};
use crate::protocol::session::Throttling;
use crate::quota::{Budgets, Level, RateLimiter};
use crate::runtime::Stream;
use crate::server::core::message::Input;
use crate::server::core::router::RequestRouter;
use crate::server::limits::budget::Credit;
use crate::types::{MAX_HANDLES, NamespaceName, Now, PartitionId, Refusal, ShardId};

/// Where an open handle leads.
pub struct Route {
    pub(super) shard: ShardId,
    /// For a producer, its partition. `rate_limiters` has the rate limits that its sends are
    /// charged to.
    produces: Option<PartitionId>,
    rate_limiters: Vec<RateLimiter>,
    /// The id of the namespace's account.
    namespace: u32,
    pub(super) opened: Box<Opened>,
}

/// The right that a request needs on the partition it names. A request on a handle needs the right
/// that opened the handle.
fn use_of(op: &Op) -> Use {
    // A protocol sends an admin operation only to describe what a consumer is about to join.
    match op {
        Op::OpenProducer { .. }
        | Op::OpenNamedProducer(_)
        | Op::Send(_)
        | Op::Reject { .. }
        | Op::Pass { .. }
        | Op::InternalPublish(_)
        | Op::Transaction(..) => Use::Produce,
        Op::Subscribe(_)
        | Op::Flow { .. }
        | Op::Ack { .. }
        | Op::Nack { .. }
        | Op::AckInTransaction(_)
        | Op::AckEntries(_)
        | Op::Queue(_)
        | Op::Redeliver(_)
        | Op::Seek(_)
        | Op::Positions(_)
        | Op::DescribeConsumer
        | Op::Unsubscribe { .. }
        | Op::Close
        | Op::Locate { .. }
        | Op::Fetch(_)
        | Op::Poll(_)
        | Op::Hurry(_)
        | Op::Watch(..)
        | Op::StoreMembers(_)
        | Op::Admin(..) => Use::Consume,
    }
}

impl<S: Stream> Connection<S> {
    /// Like [`Connection::route`], but returns a refusal as the event that a shard would have sent.
    #[inline]
    pub(super) fn route_or_refuse(
        &mut self,
        request: Request,
        credit: Option<&Arc<Credit>>,
        services: &mut CoreServices,
        now: Now,
    ) -> Option<Event> {
        let (id, handle, released) = (request.id, request.handle, request.op.opens_handle());
        let kind = EventKind::Refused(self.route(request, credit, services, now).err()?);
        Some(Event { request: id, handle, released, cost_bytes: 0, kind })
    }

    /// Sends a request to its shard. A request that expects no response is not refused for an
    /// unknown handle.
    fn route(
        &mut self,
        request: Request,
        credit: Option<&Arc<Credit>>,
        services: &mut CoreServices,
        now: Now,
    ) -> Result<(), Refusal> {
        let mut named = None;
        for partition in request.op.partitions() {
            let shard = self
                .admit(&request, partition, services)
                .inspect_err(|refusal| self.audit(refusal, services))?;
            named.get_or_insert(shard);
        }
        let (shard, limited) = match (named, self.handles.get(&request.handle)) {
            (Some(shard), _) => (shard, None),
            (None, Some(route)) => {
                let is_limited =
                    !route.rate_limiters.is_empty() && matches!(request.op, Op::Send(_));
                (route.shard, is_limited.then_some(route))
            }
            // The request raced with the closing of its handle.
            (None, None) if request.id == 0 => return Ok(()),
            (None, None) => return Err(unknown_handle(request.handle)),
        };
        let (router, credit) = (&mut services.router, credit.cloned());
        let Some(route) = limited else {
            router.send(shard, self.session, Input::Request(request, credit), now);
            return Ok(());
        };
        let send = LimitedSend { shard, request, credit };
        match self.protocol.throttling {
            Throttling::BeforeSend => {
                self.delayed = Some(DelayedSend::new(send, now));
                self.forward_delayed(services, now);
            }
            Throttling::AfterSend => {
                if self.mute.charge(&send, &route.rate_limiters, router.core, now) {
                    router.stats.note_throttled(route.namespace);
                }
                self.mute.forward_or_hold(send, self.session, router, now);
            }
        }
        Ok(())
    }

    fn admit(
        &mut self,
        request: &Request,
        partition: PartitionId,
        services: &mut CoreServices,
    ) -> Result<ShardId, Refusal> {
        let RequestRouter { catalog, tunnels, shared, core, .. } = &mut services.router;
        let (wanted, opens, catalog) =
            (use_of(&request.op), request.op.opens_handle(), catalog.latest());
        if opens && self.handles.len() >= MAX_HANDLES {
            return Err(Refusal::too_many_handles());
        }
        let found = catalog.admit_to(&self.login.principal, partition, wanted)?;
        if let Op::Subscribe(Subscribe { subscription: Some(name), entry_settings, .. }) =
            &request.op
        {
            let (who, namespace) = (&self.login.principal, found.topic.namespace());
            match entry_settings.as_ref().is_some_and(|settings| settings.is_transient) {
                false => catalog.authorize_subscription(who, namespace, Some(name))?,
                true => catalog.authorize_reader(who, namespace, name)?,
            }
        }
        let is_remote = !catalog.serves(found.shard);
        // A connection that has used the shard on this broker is about to be told that it has left.
        let may_forward =
            || !self.shards.contains(&found.shard) || tunnels.carries(found.shard, self.session);
        if is_remote && !(self.protocol.is_forwarded && may_forward()) {
            return Err(self.protocol_session.redirect(
                found.shard,
                catalog,
                self.socket.is_secure(),
            ));
        }
        let chain = catalog.chain(&found.topic);
        let admitted = self.login.accounts.take(chain);
        self.place.note_use(admitted.is_ok());
        admitted?;
        self.login.note_use(&found.topic, wanted, catalog);
        self.without_handles.has_fetched |= matches!(request.op, Op::Poll(_) | Op::Fetch(_));
        services.budget.assign(self.slot, Budgets::share_of(chain));
        self.shards.insert(found.shard);
        if is_remote {
            tunnels.join(found.shard, self.session, &shared.workers[*core]);
        }
        if opens {
            let produces = (wanted == Use::Produce).then_some(partition);
            let rate_limiters = produces.map(|_| catalog.publish_meters(found)).unwrap_or_default();
            let namespace = chain[1].map_or(0, |budget| budget.account.id);
            let opened = Opened::new(partition, &request.op);
            self.handles.insert(
                request.handle,
                Route { shard: found.shard, produces, rate_limiters, namespace, opened },
            );
        }
        Ok(found.shard)
    }

    pub(super) fn enter_namespace(
        &mut self,
        namespace: NamespaceName,
        services: &mut CoreServices,
    ) -> Result<(), Refusal> {
        let chain = services.router.catalog.latest().chain_at(&Level::Namespace(namespace));
        let admitted = self.login.accounts.take(chain);
        self.place.note_use(admitted.is_ok());
        admitted.map(|()| services.budget.assign(self.slot, Budgets::share_of(chain)))
    }

    /// Forwards the delayed send to its shard, if its rate limits now allow it.
    pub(super) fn forward_delayed(&mut self, services: &mut CoreServices, now: Now) {
        let Some(delayed) = &self.delayed else { return };
        let route = self.handles.get(&delayed.send.request.handle);
        let rate_limiters = route.map_or(&[][..], |route| &route.rate_limiters);
        let core = services.router.core;
        let Some(due) = self.delayed.take_if(|one| one.pay_due(rate_limiters, core, now)) else {
            self.is_throttled = true;
            return;
        };
        if due.has_waited(now) {
            services.router.stats.note_throttled(route.map_or(0, |route| route.namespace));
            self.restart_timeouts(now);
        }
        due.send.forward(self.session, &mut services.router, now);
    }

    pub(super) fn refresh_rate_limiters(&mut self, catalog: &Snapshot) {
        for (handle, route) in &mut self.handles {
            let Some(found) = route.produces.and_then(|id| catalog.partition(id)) else { continue };
            let before = std::mem::replace(&mut route.rate_limiters, catalog.publish_meters(found));
            if before != route.rate_limiters {
                self.mute.cut_short();
            }
            if let Some(delayed) =
                self.delayed.as_mut().filter(|one| one.send.request.handle == *handle)
            {
                delayed.handle_new_limits(&before, &route.rate_limiters);
            }
        }
    }
}
