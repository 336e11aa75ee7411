//! The sessions of other brokers' connections, which reach this core's shards through tunnels. Their own brokers have
//! authorized their requests. A shard treats a guest like any connection, so it also bounds the guest's deliveries.

use foldhash::HashMap;

use super::message::Input;
use super::router::RequestRouter;
use super::tunnels::TunnelInput;
use crate::catalog::members::between_brokers;
use crate::engine::{Event, SessionId};
use crate::runtime::clock;
use crate::types::{Refusal, ShardId};

/// A poll is answered after one to two times this, even without events. A tunnel that is not polled for
/// `MAX_SILENT_BEATS` times this has lost its broker, and its consumers' messages are redelivered.
const BEAT_MS: u64 = 500;
const MAX_SILENT_BEATS: u32 = 8;
/// The low half of a guest's serial, where a connection's has its slot.
const GUEST_MARK: u32 = u32::MAX;

pub enum TunnelStep {
    Open,
    /// Inputs, each with its session's serial on its own broker.
    Send(Vec<(u64, TunnelInput)>),
    /// Waits for events.
    Poll,
}

pub type TunnelReply = Result<Vec<(u64, Event)>, Refusal>;
type Reply = Box<dyn FnOnce(TunnelReply) + Send>;

struct TunnelEnd {
    shard: ShardId,
    /// The sessions here, by their serials on their own broker.
    sessions: HashMap<u64, SessionId>,
    events: Vec<(u64, Event)>,
    poll: Option<Reply>,
    silent_beats: u32,
}

#[derive(Default)]
pub struct Guests {
    tunnels: HashMap<u64, TunnelEnd>,
    /// Each guest's tunnel, and its serial on its own broker.
    origins: HashMap<SessionId, (u64, u64)>,
    count: u32,
    has_events: bool,
    beat_at_ms: u64,
}

pub fn take_step(
    router: &mut RequestRouter,
    (shard, id): (ShardId, u64),
    step: TunnelStep,
    reply: Reply,
) {
    if matches!(step, TunnelStep::Open)
        && router.has_shard(shard)
        && router.catalog.latest().serves(shard)
    {
        let (sessions, events, poll) = Default::default();
        router
            .guests
            .tunnels
            .insert(id, TunnelEnd { shard, sessions, events, poll, silent_beats: 0 });
    }
    let Some(tunnel) = router.guests.tunnels.get_mut(&id) else {
        return reply(Err(between_brokers(shard)));
    };
    match step {
        TunnelStep::Open => {}
        TunnelStep::Poll => {
            (tunnel.poll, tunnel.silent_beats) = (Some(reply), 0);
            router.guests.has_events |= !tunnel.events.is_empty();
            return;
        }
        TunnelStep::Send(inputs) => {
            let now = clock::now();
            for (serial, input) in inputs {
                let (session, input) = router.guests.translate(router.core, (id, serial), input);
                router.send(shard, session, input, now);
            }
        }
    }
    reply(Ok(Vec::new()))
}

impl Guests {
    #[inline]
    pub fn is_guest(session: SessionId) -> bool {
        session.serial as u32 == GUEST_MARK && session.serial > u64::from(GUEST_MARK)
    }

    fn translate(
        &mut self,
        core: usize,
        (id, serial): (u64, u64),
        input: TunnelInput,
    ) -> (SessionId, Input) {
        let sessions = &mut self.tunnels.get_mut(&id).expect("the step has found it").sessions;
        let session = *sessions.entry(serial).or_insert_with(|| {
            self.count = self.count.checked_add(1).unwrap_or(1);
            let session = SessionId {
                core: core as u32,
                serial: u64::from(self.count) << 32 | u64::from(GUEST_MARK),
            };
            self.origins.insert(session, (id, serial));
            session
        });
        let input = match input {
            TunnelInput::Request(request) => Input::Request(request, None),
            TunnelInput::Written(cost_bytes) => Input::Written { cost_bytes },
            TunnelInput::Alive => Input::Alive,
            TunnelInput::Disconnect => {
                sessions.remove(&serial);
                self.origins.remove(&session);
                Input::Disconnect
            }
        };
        (session, input)
    }

    pub fn push(&mut self, session: SessionId, event: Event) {
        if let Some((id, serial)) = self.origins.get(&session)
            && let Some(tunnel) = self.tunnels.get_mut(id)
        {
            tunnel.events.push((*serial, event));
            self.has_events = true;
        }
    }

    #[inline]
    pub fn answer_polls(&mut self) {
        if std::mem::take(&mut self.has_events) {
            self.tunnels
                .values_mut()
                .filter(|tunnel| !tunnel.events.is_empty())
                .for_each(TunnelEnd::answer_poll);
        }
    }

    #[inline]
    pub fn deadline_ms(&self) -> Option<u64> {
        (!self.tunnels.is_empty()).then_some(self.beat_at_ms)
    }

    /// Returns the sessions of the tunnels that have ended. Counting beats, and not time, excuses a pause of this broker.
    pub fn handle_timeout(&mut self, now_ms: u64) -> Vec<(ShardId, SessionId)> {
        self.beat_at_ms = now_ms + BEAT_MS;
        for tunnel in self.tunnels.values_mut() {
            tunnel.silent_beats += 1;
            if tunnel.silent_beats > 1 {
                tunnel.answer_poll();
            }
        }
        self.remove(|tunnel| tunnel.silent_beats > MAX_SILENT_BEATS)
    }

    pub fn remove_shard(&mut self, shard: ShardId) {
        self.answer_polls();
        self.remove(|tunnel| tunnel.shard == shard);
    }

    fn remove(&mut self, has_ended: impl Fn(&TunnelEnd) -> bool) -> Vec<(ShardId, SessionId)> {
        let mut left = Vec::new();
        for (_, TunnelEnd { shard, sessions, poll, .. }) in
            self.tunnels.extract_if(|_, tunnel| has_ended(tunnel))
        {
            poll.into_iter().for_each(|reply| reply(Err(between_brokers(shard))));
            sessions.values().for_each(|session| _ = self.origins.remove(session));
            left.extend(sessions.into_values().map(|session| (shard, session)));
        }
        left
    }
}

impl TunnelEnd {
    fn answer_poll(&mut self) {
        if let Some(reply) = self.poll.take() {
            reply(Ok(std::mem::take(&mut self.events)));
        }
    }
}
