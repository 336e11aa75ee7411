//! Hosts the group coordinators of a core's shards. A core without groups has no deadline for
//! them, and does no work here.

use std::sync::Arc;

use foldhash::HashMap;
use slab::Slab;

use super::group_view::GroupView;
use super::message::Message;
use crate::catalog::Snapshot;
use crate::coordinator::{
    GroupCoordinator, GroupError, Output, Request, RequestId, Response, Write,
};
use crate::engine::{EventKind, Op};
use crate::server::shard::LocalShard;
use crate::server::{Caller, Shared};
use crate::types::ShardId;

/// A request on its way to its group's coordinator, or waiting there for its response.
pub struct GroupCall {
    shard: ShardId,
    request: Request,
    caller: Arc<Caller>,
    /// The session timeout of the last eviction that was made for the request.
    eviction_timeout_ms: Option<u64>,
    reply: Box<dyn FnOnce(Response) + Send + Sync>,
}

/// Work that another thread sends to run on a coordinator's core. Its arguments are the
/// coordinator, or `None` if this broker does not serve the shard, and the time.
pub type CoordinatorWork = Box<dyn FnOnce(Option<&mut GroupCoordinator>, u64) + Send>;

/// A call that waits while every core evicts silent members of its tenant. The last core to drop
/// the eviction sends the call back to its coordinator.
pub struct Eviction {
    shared: Arc<Shared>,
    tenant: String,
    session_timeout_ms: u64,
    call: Option<Box<GroupCall>>,
}

impl Drop for Eviction {
    fn drop(&mut self) {
        if let Some(mut call) = self.call.take() {
            call.eviction_timeout_ms = Some(self.session_timeout_ms);
            call.send(&self.shared);
        }
    }
}

impl GroupCall {
    /// `reply` runs on the coordinator's core, and must not wait.
    pub fn new(
        request: Request,
        caller: Arc<Caller>,
        catalog: &Snapshot,
        reply: impl FnOnce(Response) + Send + Sync + 'static,
    ) -> Box<Self> {
        let shard = catalog.group_shard(&request.group);
        Box::new(Self { shard, request, caller, eviction_timeout_ms: None, reply: Box::new(reply) })
    }

    pub fn send(self: Box<Self>, shared: &Shared) {
        shared.inboxes[shared.core_of(self.shard)].push(Message::ToCoordinator(self));
    }
}

pub struct Coordinators {
    shared: Arc<Shared>,
    by_shard: HashMap<ShardId, GroupCoordinator>,
    /// The calls that have no response yet, by [`RequestId`].
    calls: Slab<Box<GroupCall>>,
    /// No coordinator's deadline is earlier than this.
    deadline_ms: Option<u64>,
}

impl Coordinators {
    pub fn new(shared: Arc<Shared>) -> Self {
        Self { shared, by_shard: HashMap::default(), calls: Slab::new(), deadline_ms: None }
    }

    /// Starts the shard's coordinator with the members that it has stored. The shards of storage pools host no groups.
    pub fn start(&mut self, shard: &LocalShard, catalog: &Snapshot, now_ms: u64) {
        if shard.id.pool() == 0 {
            let memory = self.shared.member_memory.clone();
            let new = GroupCoordinator::new(
                memory,
                catalog.broker.shards,
                shard.broker.member_records(),
                fastrand::u64(..),
                now_ms,
            );
            self.by_shard.insert(shard.id, new);
            self.poll(shard.id);
        }
    }

    /// Forgets the groups of a shard that has left. If the shard returns, its records say what has become of them.
    pub fn stop(&mut self, shard: ShardId) {
        self.by_shard.remove(&shard);
        let waiting = self.calls.iter().filter(|(_, call)| call.shard == shard);
        for id in Vec::from_iter(waiting.map(|(id, _)| id)) {
            self.carry_out(id, Output::Response(Response::Failed(GroupError::NotCoordinator)));
        }
    }

    pub fn deadline_ms(&self) -> Option<u64> {
        self.deadline_ms
    }

    pub fn handle_call(
        &mut self,
        call: Box<GroupCall>,
        (catalog, revision): (&Snapshot, u64),
        now_ms: u64,
    ) {
        let shard = call.shard;
        let Some(coordinator) = self.by_shard.get_mut(&shard).filter(|_| catalog.serves(shard))
        else {
            return (call.reply)(Response::Failed(GroupError::NotCoordinator));
        };
        let id = self.calls.insert(call);
        let GroupCall { request, caller, eviction_timeout_ms, .. } = &*self.calls[id];
        let permissions = caller.permissions(catalog, &self.shared.gatekeeper);
        let view = GroupView { catalog, revision, group: &request.group };
        coordinator.handle_request(
            id,
            request,
            (&permissions, &view),
            *eviction_timeout_ms,
            now_ms,
        );
        self.poll(shard);
    }

    pub fn work_on(
        &mut self,
        shard: ShardId,
        work: CoordinatorWork,
        catalog: &Snapshot,
        now_ms: u64,
    ) {
        work(self.by_shard.get_mut(&shard).filter(|_| catalog.serves(shard)), now_ms);
        self.poll(shard);
    }

    pub fn handle_eviction(&mut self, eviction: &Eviction, now_ms: u64) {
        let Eviction { tenant, session_timeout_ms, .. } = eviction;
        self.on_each(|one| one.handle_eviction(tenant, *session_timeout_ms, now_ms));
    }

    #[inline]
    pub fn handle_timeout(&mut self, now_ms: u64) {
        if self.deadline_ms.take_if(|at_ms| *at_ms <= now_ms).is_some() {
            self.on_each(|coordinator| coordinator.handle_timeout(now_ms));
        }
    }

    fn on_each(&mut self, input: impl FnMut(&mut GroupCoordinator)) {
        self.by_shard.values_mut().for_each(input);
        for shard in Vec::from_iter(self.by_shard.keys().copied()) {
            self.poll(shard);
        }
    }

    /// Carries out the outputs of the shard's coordinator, and notes its deadline.
    fn poll(&mut self, shard: ShardId) {
        if let Some(write) = self.by_shard.get_mut(&shard).and_then(GroupCoordinator::poll_write) {
            self.store(shard, write);
        }
        while let Some(coordinator) = self.by_shard.get_mut(&shard) {
            let Some((id, output)) = coordinator.poll_output() else {
                self.deadline_ms =
                    self.deadline_ms.into_iter().chain(coordinator.deadline_ms()).min();
                return;
            };
            self.carry_out(id, output);
        }
    }

    fn store(&self, shard: ShardId, Write { ticket, records }: Write) {
        let (shared, core) = (self.shared.clone(), self.shared.core_of(shard));
        let reply = move |answer| {
            shared.inboxes[core].push(match answer {
                EventKind::Done => Message::OnCoordinator(
                    shard,
                    Box::new(move |found, _| {
                        found.into_iter().for_each(|one| one.handle_stored(ticket))
                    }),
                ),
                // The coordinator is now ahead of its shard, which is usually about to leave.
                _ => Message::OnCore(Box::new(move |router| router.restart_coordinator(shard))),
            })
        };
        self.shared.inboxes[core].push(Message::Call {
            shard,
            op: Op::StoreMembers(records),
            reply: Box::new(reply),
        });
    }

    fn carry_out(&mut self, id: RequestId, output: Output) {
        let call = self.calls.remove(id);
        match output {
            Output::Response(response) => (call.reply)(response),
            Output::Evict(session_timeout_ms) => {
                let eviction = Arc::new(Eviction {
                    shared: self.shared.clone(),
                    tenant: call.request.group.namespace.tenant().into(),
                    session_timeout_ms,
                    call: Some(call),
                });
                self.shared.tell_all(|| Message::EvictMembers(eviction.clone()));
            }
        }
    }
}
