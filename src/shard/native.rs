//! Drives a connection that speaks the native protocol.

use std::sync::Arc;

use bytes::Bytes;

use super::budget::Credit;
use super::connection::{Connection, Step, Wiring};
use super::inlet::Received;
use super::message::Referral;
use super::peer::Peer;
use crate::broker::{Event, Request};
use crate::catalog::{Change, Resolved, Right, Use};
use crate::model::replica::Shipment;
use crate::model::roster::NATIVE;
use crate::model::{Now, Refusal, ShardId, TopicName};
use crate::protocol::native::server::{self, Inbound};
use crate::protocol::native::{Address, Encoder};

impl Connection {
    pub(super) fn take_native(
        &mut self,
        frame: &Bytes,
        from: &Received,
        wiring: &mut Wiring,
        now: Now,
    ) -> Result<Step, Refusal> {
        let shared = &wiring.router.shared;
        let (max_message_bytes, out) = (shared.config.max_message_bytes, self.outbox.headers());
        let answer = |request| Address { request, handle: 0 };
        match (self.peer.is_greeted(), server::decode(frame, from.footprint, max_message_bytes)?) {
            (false, Inbound::Hello { shard: Some(shard), .. })
                if !wiring.router.is_local(shard) =>
            {
                return Ok(Step::Move(shard));
            }
            (false, Inbound::Hello { shard, credentials }) => {
                if !self.log_in(credentials, wiring)? {
                    return Ok(Step::Wait);
                }
                self.welcome(shard, wiring)?;
            }
            (false, _) | (_, Inbound::Hello { .. }) => {
                return Err(Refusal::malformed(
                    "Hello must be a connection's first frame, and only its first",
                ));
            }
            (_, Inbound::Ping { request }) => wiring.encoder.done(out, answer(request)),
            (_, Inbound::Unsupported { request, refusal }) => {
                wiring.encoder.error(out, answer(request), &refusal)
            }
            (_, Inbound::Lookup { request, topic, create }) => {
                self.look_up(request, &topic, create, &from.credit, wiring)
            }
            (_, Inbound::Replicate { request, shipment }) => {
                self.take_shipment(request, shipment, &from.credit, wiring)
            }
            (_, Inbound::Request(request)) => {
                self.route_native(request, &from.credit, wiring, now)?
            }
        }
        Ok(Step::Taken)
    }

    fn welcome(&mut self, shard: Option<ShardId>, wiring: &mut Wiring) -> Result<(), Refusal> {
        let catalog = wiring.router.catalog.latest();
        match shard {
            Some(shard) if !catalog.serves(shard) => return Err(self.elsewhere(shard, catalog)),
            Some(shard) if !catalog.has_shard(shard) => {
                return Err(Refusal::not_found(format!(
                    "there is no shard {shard}; look the topic up again"
                )));
            }
            _ => {}
        }
        let roster = catalog.roster().unwrap_or_default();
        let brokers = Vec::from_iter(
            roster
                .members
                .values()
                .filter_map(|one| one.address(NATIVE, self.socket.is_secure()).ok()),
        );
        let max_message_bytes = wiring.router.shared.config.max_message_bytes as u32;
        wiring.encoder.welcome(
            self.outbox.headers(),
            max_message_bytes,
            self.peer.idle_timeout_ms() as u32,
            &brokers,
        );
        self.peer = Peer::Native { is_greeted: true, last_handle: 0 };
        Ok(())
    }

    /// It can create a topic and speak for any of its producers, so it takes an administrator.
    fn take_shipment(
        &mut self,
        request: u64,
        shipment: Box<Shipment>,
        credit: &Arc<Credit>,
        wiring: &mut Wiring,
    ) {
        let (to, catalog) = (Address { request, handle: 0 }, wiring.router.catalog.latest());
        let authorize = |name: TopicName| {
            catalog.authorize(&self.login.principal, Right::Administer(name.namespace().tenant()))
        };
        if let Err(refusal) = shipment.topic.parse().and_then(authorize) {
            self.audit(&refusal, wiring);
            return wiring.encoder.error(self.outbox.headers(), to, &refusal);
        }
        let credit = credit.clone();
        let reply =
            wiring.router.resumption(self.session, move |connection, outcome, wiring, _| {
                drop(credit);
                match outcome {
                    Ok(_) => wiring.encoder.done(connection.outbox.headers(), to),
                    Err(refusal) => wiring.encoder.error(connection.outbox.headers(), to, &refusal),
                }
            });
        _ = wiring.router.shared.referrals.send(Referral::Replicate(shipment, Box::new(reply)));
    }

    fn look_up(
        &mut self,
        request: u64,
        topic: &str,
        create: bool,
        credit: &Arc<Credit>,
        wiring: &mut Wiring,
    ) {
        let catalog = wiring.router.catalog.latest();
        let admitted =
            |name: TopicName| catalog.admit(&self.login.principal, &name, Use::See).map(|()| name);
        let name = match topic.parse().and_then(admitted) {
            Ok(name) => name,
            Err(refusal) => {
                self.audit(&refusal, wiring);
                return self.answer_lookup(request, Err(refusal), wiring);
            }
        };
        let found = wiring.router.catalog.latest().resolve(&name);
        if found.is_ok() || !create {
            return self.answer_lookup(request, found, wiring);
        }
        let change = Change::EnsureTopic(name.clone(), None);
        let credit = credit.clone();
        wiring.router.submit(change, self.session, move |connection, outcome, wiring, _| {
            drop(credit);
            connection.answer_lookup(
                request,
                outcome.and_then(|catalog| catalog.resolve(&name)),
                wiring,
            );
        });
    }

    fn answer_lookup(
        &mut self,
        request: u64,
        topic: Result<Resolved, Refusal>,
        wiring: &mut Wiring,
    ) {
        match topic {
            Ok(topic) => wiring.encoder.topic(self.outbox.headers(), request, &topic),
            Err(refusal) => wiring.encoder.error(
                self.outbox.headers(),
                Address { request, handle: 0 },
                &refusal,
            ),
        }
    }

    fn route_native(
        &mut self,
        request: Request,
        credit: &Arc<Credit>,
        wiring: &mut Wiring,
        now: Now,
    ) -> Result<(), Refusal> {
        let to = Address { request: request.id, handle: request.handle };
        // Were a handle reused, a frame for its old holder could be taken for one for the new.
        if let Peer::Native { last_handle, .. } = &mut self.peer
            && request.op.opens_handle()
            && std::mem::replace(last_handle, to.handle) >= to.handle
        {
            return Err(Refusal::malformed(format!(
                "handle {} is not above every earlier one",
                to.handle
            )));
        }
        if let Err(refusal) = self.route(request, Some(credit), wiring, now) {
            wiring.encoder.error(self.outbox.headers(), to, &refusal);
        }
        Ok(())
    }

    pub(super) fn push_native(&mut self, shard: ShardId, event: &Event, encoder: &mut Encoder) {
        if let Some((last, others)) = encoder.event(self.outbox.headers(), event).split_last() {
            others.iter().for_each(|run| self.outbox.push_body(run.body.clone(), None));
            self.outbox.push_body(last.body.clone(), Some((shard, event.cost_bytes)));
        }
    }
}
