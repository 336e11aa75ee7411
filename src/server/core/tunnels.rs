//! A core's tunnels, through which its connections use shards on other brokers. All of a core's connections share one
//! tunnel to a shard, which the core's worker carries. `guests` is the other end.

use foldhash::{HashMap, HashSet};
use tokio::sync::mpsc;

use super::message::{ControlRequest, Input};
use crate::engine::{Request, SessionId};
use crate::server::WorkerSenders;
use crate::types::ShardId;

/// An [`Input`] that can be sent to another broker.
pub enum TunnelInput {
    Request(Request),
    Written(usize),
    Alive,
    Disconnect,
}

/// Asks a worker to carry a tunnel, until `inputs` ends or the shard cannot be reached.
pub struct TunnelOrder {
    pub core: usize,
    pub shard: ShardId,
    pub id: u64,
    /// Each input with its session's serial.
    pub inputs: mpsc::UnboundedReceiver<(u64, TunnelInput)>,
}

struct Tunnel {
    id: u64,
    inputs: mpsc::UnboundedSender<(u64, TunnelInput)>,
    sessions: HashSet<SessionId>,
}

#[derive(Default)]
pub struct Tunnels(HashMap<ShardId, Tunnel>);

impl Tunnels {
    #[inline]
    pub fn carries(&self, shard: ShardId, session: SessionId) -> bool {
        !self.0.is_empty()
            && self.0.get(&shard).is_some_and(|tunnel| tunnel.sessions.contains(&session))
    }

    pub fn is_open(&self, shard: ShardId, id: u64) -> bool {
        self.0.get(&shard).is_some_and(|tunnel| tunnel.id == id)
    }

    /// Makes the session's inputs for the shard go through its tunnel, which is opened if necessary.
    pub fn join(&mut self, shard: ShardId, session: SessionId, worker: &WorkerSenders) {
        let tunnel = self.0.entry(shard).or_insert_with(|| {
            let (id, (sender, inputs)) = (fastrand::u64(..), mpsc::unbounded_channel());
            let order = TunnelOrder { core: session.core as usize, shard, id, inputs };
            _ = worker.control_requests.send(ControlRequest::Tunnel(order));
            Tunnel { id, inputs: sender, sessions: HashSet::default() }
        });
        tunnel.sessions.insert(session);
    }

    #[cold]
    pub fn send(&mut self, shard: ShardId, session: SessionId, input: Input) {
        let Some(tunnel) = self.0.get_mut(&shard) else { return };
        let input = match input {
            Input::Request(request, _) => TunnelInput::Request(request),
            Input::Written { cost_bytes } => TunnelInput::Written(cost_bytes),
            Input::Alive => TunnelInput::Alive,
            Input::Disconnect => {
                tunnel.sessions.remove(&session);
                TunnelInput::Disconnect
            }
        };
        // If the tunnel has ended, the core is about to be told.
        _ = tunnel.inputs.send((session.serial, input));
        if tunnel.sessions.is_empty() {
            self.0.remove(&shard);
        }
    }

    /// Removes a tunnel that has ended, and returns its sessions.
    pub fn remove(&mut self, shard: ShardId, id: u64) -> HashSet<SessionId> {
        let ended = self.is_open(shard, id).then(|| self.0.remove(&shard));
        ended.flatten().map(|tunnel| tunnel.sessions).unwrap_or_default()
    }
}
