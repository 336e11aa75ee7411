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
use crate::engine::internal::Directory;
use crate::engine::unknown_partition;
use crate::format::Footprint;
use crate::protocol::outbox::Outbox;
use crate::protocol::session::{Action, Context, Driver, Session, Settings, Step};
use crate::protocol::test_clients::{Client, Reply};
use crate::routing::{Destination, Table};
use crate::server::core::message::Input;
use crate::types::{Now, PartitionId, Refusal, ShardId, TopicName};

/// The driver of a core that has every shard, and no limit on memory.
struct OnlyCore;

impl Driver for OnlyCore {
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
        (self, 0)
    }
}

/// The sessions' topics have no routers and no dead letters.
impl Directory for OnlyCore {
    fn table(&self, _: PartitionId) -> Option<Arc<Table>> {
        None
    }

    fn partitions(
        &self,
        source: PartitionId,
        _: &Destination,
    ) -> Result<Vec<PartitionId>, Refusal> {
        Err(unknown_partition(source))
    }

    fn default_dead_letter_topic(
        &self,
        source: PartitionId,
        _: &str,
    ) -> Result<(PartitionId, TopicName), Refusal> {
        Err(unknown_partition(source))
    }
}

pub struct Connection {
    pub client: Box<dyn Client>,
    session: Box<dyn Session>,
    catalog: Arc<Snapshot>,
    settings: Settings,
    /// What the client has written, and the session has not yet taken.
    unread: VecDeque<(Bytes, Footprint)>,
    outbox: Outbox,
    actions: VecDeque<Action>,
}

impl Connection {
    pub fn open(client: Box<dyn Client>, catalog: Arc<Snapshot>, now: Now) -> Self {
        let protocol = client.protocol();
        let max_bytes = 1 << 20;
        let mut connection = Self {
            client,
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
            connection.log_in(now);
        }
        connection.write(|client| client.greet());
        connection
    }

    fn feed<T>(
        &mut self,
        now: Now,
        input: impl FnOnce(&mut dyn Session, &mut Context<'_>) -> T,
    ) -> T {
        let mut cx = Context {
            driver: &OnlyCore,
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

    /// Queues the client's frames, and returns their buffer.
    pub fn write(&mut self, frames: impl FnOnce(&mut dyn Client) -> Vec<u8>) -> Bytes {
        let frames = Bytes::from(frames(&mut *self.client));
        if !frames.is_empty() {
            self.unread.push_back((frames.clone(), Footprint::of(&frames)));
        }
        frames
    }

    pub fn handle_event(&mut self, event: Event, now: Now) {
        self.feed(now, |session, cx| session.handle_event(Some(ShardId(0)), event, cx));
    }

    /// Gives the session the frames that it will take. Returns what it has for its shard, and what
    /// the client has read.
    pub fn run(&mut self, now: Now) -> (Vec<Input>, Vec<Reply>) {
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
                Step::NeedsRoom | Step::Move(_) => unreachable!("the driver gives no cause"),
            }
            self.unread[0].0.advance(size);
            self.unread.pop_front_if(|(frames, _)| frames.is_empty());
        }
        let mut inputs = Vec::from_iter(self.actions.drain(..).filter_map(|action| match action {
            Action::Request(request) => Some(Input::Request(request, None)),
            Action::Refund { cost_bytes, .. } => Some(Input::Written { cost_bytes }),
            Action::CountLargeRequest => None,
            _ => panic!("producing and consuming need no other action"),
        }));
        let (mut output, mut refunds) = (Vec::new(), Vec::new());
        let write = |slices: &[IoSlice<'_>]| Poll::Ready(output.write_vectored(slices));
        self.outbox.flush(usize::MAX, write, &mut refunds).unwrap();
        inputs.extend(refunds.into_iter().map(|(_, cost_bytes)| Input::Written { cost_bytes }));
        (inputs, self.client.decode_all(&output))
    }
}
