//! All of one thread's connections to other brokers. Each goes straight to the thread that runs the
//! other replica. A response returns on the connection of its request.

use std::collections::VecDeque;
use std::io;
use std::task::Context;

use foldhash::HashMap;
use slab::Slab;

use super::link::Link;
use super::{Dialed, News, Replication};
use crate::raft::{Lane, Message};
use crate::runtime::{Detached, ReadyList, Socket};
use crate::types::ShardId;

/// Stands for the thread of the catalog's replica, in place of a core.
pub const CATALOG_CORE: u32 = u32::MAX;
/// After a failure to connect, requests are refused for this long.
const REDIAL_MS: u64 = 50;
/// A connection that gets no answer for this long is closed. TCP would take minutes to notice that
/// the other machine is gone, and longer to notice that it is back.
const SILENCE_MS: u64 = 3000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Route {
    pub broker: u32,
    pub core: u32,
    pub lane: Lane,
}

enum Outbound {
    Dialing(Vec<Message>),
    Open(usize),
    Failed { until_ms: u64 },
}

#[expect(clippy::large_enum_variant, reason = "nearly every event is a message")]
pub enum LinkEvent {
    Message(Message),
    /// Requests to this broker may have been lost.
    Disconnected(u32),
}

pub struct Links {
    core: u32,
    replication: Replication,
    all: Slab<Link>,
    outbound: HashMap<Route, Outbound>,
    /// How many cores each broker has, as its last connection has said.
    cores: HashMap<u32, u32>,
    /// Counts the links that there have been, so that no two have the same id.
    made: u64,
    woken: ReadyList<usize>,
    to_read: Vec<usize>,
    to_flush: Vec<usize>,
    events: VecDeque<LinkEvent>,
}

impl Links {
    pub fn new(core: u32, replication: Replication) -> Self {
        let (all, outbound, cores, woken, to_read, to_flush, events) = Default::default();
        Self { core, replication, all, outbound, cores, made: 0, woken, to_read, to_flush, events }
    }

    pub fn poll_event(&mut self) -> Option<LinkEvent> {
        self.events.pop_front()
    }

    pub fn has_work(&self) -> bool {
        !(self.events.is_empty() && self.to_read.is_empty() && self.to_flush.is_empty())
    }

    fn route_of(&self, message: &Message) -> Route {
        let broker = message.to().broker();
        let core = match message.group() {
            ShardId::CATALOG => CATALOG_CORE,
            shard => shard.place() % self.cores.get(&broker).copied().unwrap_or(1),
        };
        Route { broker, core, lane: message.lane }
    }

    /// Queues a message. Call [`Links::flush`] afterwards.
    pub fn send(&mut self, message: Message, now_ms: u64) {
        if !message.is_request() {
            let slot = message.connection as u32 as usize;
            if self.all.get(slot).is_some_and(|link| link.id == message.connection) {
                self.push(slot, message);
            }
            return;
        }
        let route = self.route_of(&message);
        match self.outbound.get_mut(&route) {
            Some(&mut Outbound::Open(slot)) => {
                if *self.all[slot].silent_since_ms.get_or_insert(now_ms) + SILENCE_MS < now_ms {
                    self.close(slot, &io::ErrorKind::TimedOut.into());
                    return self.send(message, now_ms);
                }
                self.push(slot, message);
            }
            Some(Outbound::Dialing(waiting)) => waiting.push(message),
            Some(Outbound::Failed { until_ms }) if now_ms < *until_ms => {
                self.refuse(&message, "its broker cannot be reached");
            }
            _ => {
                self.outbound.insert(route, Outbound::Dialing(vec![message]));
                self.replication.tell(News::Dial(self.core, route));
            }
        }
    }

    fn refuse(&mut self, request: &Message, why: &str) {
        self.events.push_back(LinkEvent::Message(request.refusal(why)));
    }

    fn push(&mut self, slot: usize, message: Message) {
        self.all[slot].push(message);
        add_once(&mut self.to_flush, slot);
    }

    fn add(&mut self, socket: Detached, route: Route, is_outbound: bool) -> io::Result<usize> {
        let (socket, slot) = (Socket::adopt(socket)?, self.all.vacant_key());
        self.made += 1;
        let id = self.made << 32 | slot as u64;
        self.all.insert(Link::new(socket, route, is_outbound, id, self.woken.token(slot)));
        add_once(&mut self.to_read, slot);
        Ok(slot)
    }

    pub fn handle_accepted(&mut self, route: Route, socket: Detached) {
        // The other end has given up any earlier connection, perhaps without a word.
        let earlier = self.all.iter().find(|(_, link)| link.route == route && !link.is_outbound);
        if let Some((slot, _)) = earlier {
            self.close(slot, &io::ErrorKind::ConnectionReset.into());
        }
        if let Err(error) = self.add(socket, route, false) {
            tracing::warn!("cannot take a connection from broker {} over: {error}", route.broker);
        }
    }

    pub fn handle_dialed(&mut self, route: Route, dialed: Dialed, now_ms: u64) {
        let added = dialed.and_then(|(socket, cores)| {
            self.cores.insert(route.broker, cores.max(1));
            self.add(socket, route, true).map_err(|error| error.to_string())
        });
        let failed = Outbound::Failed { until_ms: now_ms + REDIAL_MS };
        let before = self
            .outbound
            .insert(route, added.as_ref().map_or(failed, |slot| Outbound::Open(*slot)));
        let Some(Outbound::Dialing(waiting)) = before else { return };
        for request in waiting {
            match &added {
                // The route may be another, now that the broker's number of cores is known.
                Ok(_) => self.send(request, now_ms),
                Err(why) => self.refuse(&request, why),
            }
        }
    }

    fn close(&mut self, slot: usize, why: &io::Error) {
        let Link { route, is_outbound, .. } = self.all.remove(slot);
        tracing::debug!("a connection with broker {} has ended: {why}", route.broker);
        if is_outbound {
            self.outbound.remove(&route);
            self.events.push_back(LinkEvent::Disconnected(route.broker));
        }
    }

    /// Reads from the sockets that are ready.
    pub fn read(&mut self, cx: &Context<'_>) {
        self.woken.register(cx.waker());
        while let Some(slot) = self.woken.pop() {
            if let Some(link) = self.all.get(slot) {
                link.token.rearm();
                add_once(&mut self.to_read, slot);
                add_once(&mut self.to_flush, slot);
            }
        }
        for slot in std::mem::take(&mut self.to_read) {
            let deliver = |message| self.events.push_back(LinkEvent::Message(message));
            match self.all.get_mut(slot).map(|link| link.read(deliver)) {
                Some(Ok(true)) => self.to_read.push(slot),
                Some(Err(error)) => self.close(slot, &error),
                _ => {}
            }
        }
    }

    pub fn flush(&mut self) {
        for slot in std::mem::take(&mut self.to_flush) {
            match self.all.get_mut(slot).map(Link::flush) {
                Some(Ok(true)) => self.to_flush.push(slot),
                Some(Err(error)) => self.close(slot, &error),
                _ => {}
            }
        }
    }
}

fn add_once(slots: &mut Vec<usize>, slot: usize) {
    if !slots.contains(&slot) {
        slots.push(slot);
    }
}
