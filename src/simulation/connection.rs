//! A test client joined to its protocol's real session, through the session contract. It has no
//! permissions, limits or timeouts, which the conformance tests and `tests/it` cover.

use std::collections::VecDeque;
use std::io::{IoSlice, Write};
use std::sync::Arc;
use std::task::Poll;

use bytes::{Buf, Bytes};

use crate::auth::Principal;
use crate::catalog::Snapshot;
use crate::engine::Event;
use crate::engine::internal::{Directory, Endpoint};
use crate::engine::unknown_partition;
use crate::format::Footprint;
use crate::protocol::outbox::Outbox;
use crate::protocol::session::{Action, Context, Driver, Protocol, Session, Settings, Step};
use crate::protocol::test_clients::{Client, Reply};
use crate::routing::{Destination, Table};
use crate::server::core::message::Input;
use crate::types::{Now, PartitionId, Refusal, ShardId, TopicName};

/// The driver of a core that has every shard, and no limit on memory.
struct OnlyCore<'a>(&'a Snapshot);

impl Driver for OnlyCore<'_> {
    fn core(&self) -> usize {
        0
    }

    fn local_port(&self) -> Option<u16> {
        None
    }

    fn is_secure(&self) -> bool {
        false
    }

    fn is_local(&self, _: ShardId) -> bool {
        true
    }

    fn can_move(&self) -> bool {
        false
    }

    fn has_room_for_large_request(&self) -> bool {
        true
    }

    fn room_for_waiting_bytes(&self) -> usize {
        u32::MAX as usize
    }

    fn throttle_ms(&self) -> u32 {
        0
    }

    fn directory(&self) -> (&dyn Directory, u64) {
        (self.0, 0)
    }
}

/// Everyone may do everything, and no subscription has the default dead-letter topic.
impl Directory for Snapshot {
    fn table(&self, router: PartitionId) -> Option<Arc<Table>> {
        self.router(&self.partition(router)?.topic).ok()?.table().cloned()
    }

    fn partitions(
        &self,
        source: PartitionId,
        to: &Destination,
    ) -> Result<Vec<PartitionId>, Refusal> {
        match Directory::endpoint(self, source, to)? {
            Endpoint::Topic(partitions) => Ok(partitions),
            Endpoint::Router(router) => Err(unknown_partition(router)),
        }
    }

    fn endpoint(&self, source: PartitionId, to: &Destination) -> Result<Endpoint, Refusal> {
        self.endpoint(&Principal::unchecked(), source, &to.topic)
    }

    fn default_dead_letter_topic(
        &self,
        source: PartitionId,
        _: &str,
    ) -> Result<(PartitionId, TopicName), Refusal> {
        Err(unknown_partition(source))
    }
}

/// A session, with the bytes that go to it and come from it.
pub struct Link {
    session: Box<dyn Session>,
    catalog: Arc<Snapshot>,
    settings: Settings,
    /// What the client has written, and the session has not yet taken.
    unread: VecDeque<(Bytes, Footprint)>,
    outbox: Outbox,
    actions: VecDeque<Action>,
}

impl Link {
    pub fn open(protocol: Protocol, catalog: Arc<Snapshot>, now: Now) -> Self {
        let max_bytes = 1 << 20;
        let mut link = Self {
            session: (protocol.new_session)(None),
            catalog,
            settings: Settings {
                max_message_bytes: max_bytes,
                max_decompressed_bytes: max_bytes,
                ..Settings::default()
            },
            unread: VecDeque::new(),
            outbox: Outbox::default(),
            actions: VecDeque::new(),
        };
        if !protocol.has_greeting {
            link.log_in(now);
        }
        link
    }

    pub fn feed<T>(
        &mut self,
        now: Now,
        input: impl FnOnce(&mut dyn Session, &mut Context<'_>) -> T,
    ) -> T {
        let mut cx = Context {
            driver: &OnlyCore(&self.catalog),
            catalog: &self.catalog,
            principal: &Principal::unchecked(),
            settings: &self.settings,
            now,
            out: &mut self.outbox,
            actions: &mut self.actions,
            work_bytes: 0,
        };
        input(&mut *self.session, &mut cx)
    }

    fn log_in(&mut self, now: Now) {
        self.feed(now, |session, cx| session.handle_login(Ok(()), cx)).unwrap();
    }

    pub fn is_busy(&self) -> bool {
        self.session.status().is_busy
    }

    /// Queues a client's frames, and returns their buffer.
    pub fn write(&mut self, frames: Vec<u8>) -> Bytes {
        let frames = Bytes::from(frames);
        if !frames.is_empty() {
            self.unread.push_back((frames.clone(), Footprint::of(&frames)));
        }
        frames
    }

    /// Gives the session the frames that it will take. Returns its actions, and what it has written.
    pub fn run(&mut self, now: Now) -> (Vec<Action>, Vec<u8>) {
        while !self.is_busy()
            && let Some((frames, footprint)) = self.unread.front().cloned()
        {
            let size = self.session.frame_len(&frames, &self.settings).unwrap().unwrap();
            let frame = frames.slice(..size);
            match self.feed(now, |session, cx| session.handle_frame(&frame, footprint, cx)).unwrap()
            {
                Step::Done => {}
                Step::LogIn { .. } => self.log_in(now),
                Step::Again => continue,
                Step::NeedsRoom | Step::Move(_) | Step::Sasl { .. } => {
                    unreachable!("the driver gives no cause")
                }
            }
            self.unread[0].0.advance(size);
            self.unread.pop_front_if(|(frames, _)| frames.is_empty());
        }
        let (mut output, mut refunds) = (Vec::new(), Vec::new());
        let write = |slices: &[IoSlice<'_>]| Poll::Ready(output.write_vectored(slices));
        self.outbox.flush(usize::MAX, write, &mut refunds).unwrap();
        let refunds =
            refunds.into_iter().map(|(shard, cost_bytes)| Action::Refund { shard, cost_bytes });
        (self.actions.drain(..).chain(refunds).collect(), output)
    }
}

pub struct Connection {
    pub client: Box<dyn Client>,
    link: Link,
}

impl Connection {
    pub fn open(client: Box<dyn Client>, catalog: Arc<Snapshot>, now: Now) -> Self {
        let mut connection = Self { link: Link::open(client.protocol(), catalog, now), client };
        connection.write(|client| client.greet());
        connection
    }

    pub fn is_busy(&self) -> bool {
        self.link.is_busy()
    }

    /// Queues the client's frames, and returns their buffer.
    pub fn write(&mut self, frames: impl FnOnce(&mut dyn Client) -> Vec<u8>) -> Bytes {
        self.link.write(frames(&mut *self.client))
    }

    pub fn handle_event(&mut self, event: Event, now: Now) {
        self.link.feed(now, |session, cx| session.handle_event(Some(ShardId(0)), event, cx));
    }

    /// Returns what the session has for its shard, and what the client has read.
    pub fn run(&mut self, now: Now) -> (Vec<Input>, Vec<Reply>) {
        let (actions, output) = self.link.run(now);
        let inputs = actions.into_iter().filter_map(|action| match action {
            Action::Request(request) => Some(Input::Request(request, None)),
            Action::Refund { cost_bytes, .. } => Some(Input::Written { cost_bytes }),
            Action::CountLargeRequest => None,
            _ => panic!("producing and consuming need no other action"),
        });
        (inputs.collect(), self.client.decode_all(&output))
    }
}
