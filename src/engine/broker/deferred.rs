//! Requests that cannot be acted on yet, because they need data from disk, need to know whether
//! another session is alive, or need their partition to join a transaction. Later requests on the same
//! handle wait behind them, to keep the order.

use bytes::Bytes;
use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Range;

use foldhash::HashMap;

use crate::engine::context::Context;
use crate::engine::context::handles::Handle;
use crate::engine::context::scheduler::Task;
use crate::engine::producers::access;
use crate::engine::request::entries::{SeekTarget, size_of_properties};
use crate::engine::retention::backlog_quota;
use crate::engine::scope::{PartitionScope, ShardState};
use crate::engine::subscriptions::entry_ids::{EntryIds, NeedsRead};
use crate::engine::transactions::{Membership, TransactionOp, participant};
use crate::engine::{Call, EventKind, Op, SessionId, Subscribe};
use crate::filter::MAX_FILTER_BYTES;
use crate::format::Footprint;
use crate::quota::fair::Share;
use crate::types::{ErrorCode, Offset, PartitionId, Refusal, TrackId};

/// Limits on deferred requests, in bytes: the limit for one session, the limit for all sessions,
/// and the amount that each session may use even when the total is exceeded.
const MAX_SESSION_BYTES: usize = 8 << 20;
const MAX_TOTAL_BYTES: usize = 32 << 20;
const ASSURED_BYTES: usize = 64 << 10;

pub enum Wait {
    /// Waits for the first of these offsets to be in the cache.
    Read(PartitionId, TrackId, Range<Offset>),
    Probe(SessionId),
    /// Waits for a partition's backlog to be measured.
    Backlog,
    /// Waits for a coordinator to let the partition join a transaction.
    Join(PartitionId, Membership),
}

#[derive(Default)]
struct Queue {
    /// The waiting requests, each with its approximate size in bytes.
    calls: VecDeque<(Call, Op, usize)>,
    /// What the first request is waiting for.
    wait: Option<Wait>,
    /// Whether a probe has been sent for the first request. A session that still blocks the request
    /// after that is not probed again.
    has_probed: bool,
}

#[derive(Default)]
pub struct Deferred {
    queues: HashMap<u64, Queue>,
    by_handle: BTreeMap<(SessionId, u32), u64>,
    probes: HashMap<SessionId, BTreeSet<u64>>,
    weights: HashMap<SessionId, usize>,
    weight: usize,
}

/// The approximate memory that a request holds, in bytes.
fn weight(op: &Op) -> usize {
    512 + match op {
        Op::AckEntries(acks) => {
            acks.entries.iter().map(|one| size_of_val(one) + 8 * one.part.size_words()).sum()
        }
        Op::Ack { ranges, .. } | Op::Nack { ranges, .. } => size_of_val(&ranges[..]),
        Op::AckInTransaction(ack) => size_of_val(&ack.ranges[..]),
        Op::InternalPublish(publish) => publish.stored_bytes(),
        Op::Redeliver(ids) => size_of_val(&ids[..]),
        Op::Seek(SeekTarget::At(at)) => 8 * at.part.size_words(),
        Op::Send(batch) => batch.footprint.size_bytes,
        Op::Subscribe(Subscribe { entry_settings: Some(entry_settings), .. }) => {
            let slots = entry_settings.slots.as_deref().unwrap_or_default();
            1024 + MAX_FILTER_BYTES
                + size_of_val(slots)
                + size_of_properties(&entry_settings.properties)
                + size_of_properties(&entry_settings.peer.metadata)
        }
        Op::OpenNamedProducer(open) => 1024 + size_of_properties(&open.producer.peer.metadata),
        Op::Transaction(_, op) if let TransactionOp::CommitOffset { group, note, .. } = &**op => {
            group.len() + note.len()
        }
        _ => 0,
    }
}

/// Resolves a request until it can be handled from memory alone, saving partial progress in `op`. A
/// request that will be refused is left unchanged.
#[inline]
pub fn prepare(state: &ShardState, call: Call, op: &mut Op, may_probe: bool) -> Result<(), Wait> {
    if let Some(membership) = op.membership() {
        check_joined(state, call, op, membership)?;
    }
    let own = || {
        let (id, consumer) = state.cx.handles.consumer(call).ok()?;
        Some((state.subscriptions.get(&id)?, consumer))
    };
    let (id, own) = match op {
        Op::AckEntries(_) | Op::Seek(_) | Op::Positions(_) => {
            own().map(|own| (own.0.partition, own)).unzip()
        }
        Op::Subscribe(_) | Op::OpenProducer { .. } | Op::OpenNamedProducer(_) | Op::Admin(..) => {
            (op.partition(), None)
        }
        _ => return Ok(()),
    };
    let Some(partition) = id.and_then(|id| state.partitions.get(&id)) else { return Ok(()) };
    let ids = EntryIds { partition, cache: &state.cx.cache };
    // A client that has lost its connection may reconnect before the broker has noticed the loss,
    // so the session that is in the way is probed first.
    let probe = |holder: Option<SessionId>| {
        holder
            .filter(|holder| may_probe && *holder != call.session)
            .map(Wait::Probe)
            .map_or(Ok(()), Err)
    };
    let resolved = match (op, own) {
        (Op::AckEntries(acks), Some((own, consumer))) => ids.resolve_acks(own, consumer, acks),
        (Op::Seek(place), Some((own, _))) => ids.resolve(own.splits, place),
        (Op::Positions(positions), Some((own, consumer))) => {
            let since = own.consumer(consumer).and_then(|one| one.compacted_since);
            ids.find_positions(Some(own), since, positions)
        }
        (
            Op::Subscribe(Subscribe {
                subscription,
                kind,
                entry_settings: Some(entry_settings),
                ..
            }),
            _,
        ) => {
            let existing = partition.subscriptions.get(subscription.as_deref().unwrap_or_default());
            match (existing, &mut entry_settings.start) {
                (Some(id), _) => return probe(state.subscriptions[id].obstacle(*kind)),
                (None, Some(place)) => ids.resolve(false, place),
                (None, None) => Ok(()),
            }
        }
        (Op::OpenProducer { .. } | Op::OpenNamedProducer(_), _)
            if backlog_quota::is_in_doubt(partition) =>
        {
            return Err(Wait::Backlog);
        }
        (Op::OpenNamedProducer(open), _) => return probe(access::rival(partition, &open.producer)),
        (Op::Admin(_, op), _) => super::admin::prepare(ids, &state.subscriptions, op),
        _ => Ok(()),
    };
    resolved.map_err(|NeedsRead(track, offsets)| Wait::Read(partition.id, track, offsets))
}

fn check_joined(
    state: &ShardState,
    call: Call,
    op: &Op,
    membership: Membership,
) -> Result<(), Wait> {
    let id = op.partition().or_else(|| match state.cx.handles.get(call)? {
        Handle::Producer(id, _) | Handle::Consumer(id, ..) => Some(id),
        Handle::Waiting(_) => None,
    });
    let joiner = id.and_then(|id| state.partitions.get(&id)).filter(|found| {
        found.joined(membership).is_none()
            && !found.is_unavailable()
            && found.check_transactional().is_ok()
    });
    joiner.map_or(Ok(()), |found| Err(Wait::Join(found.id, membership)))
}

impl Deferred {
    pub fn awaits_join(&self, id: u64, membership: Membership) -> bool {
        self.queues.get(&id).is_some_and(
            |queue| matches!(queue.wait, Some(Wait::Join(_, own)) if own == membership),
        )
    }

    /// The offset that a queue needs the cache to keep.
    pub fn needed(&self, id: u64) -> Option<Offset> {
        match &self.queues.get(&id)?.wait {
            Some(Wait::Read(.., offsets)) => Some(offsets.start),
            _ => None,
        }
    }

    /// Whether earlier requests on the same handle are waiting.
    #[inline]
    pub fn has_queue(&self, call: Call) -> bool {
        self.by_handle.contains_key(&(call.session, call.handle))
    }

    /// Queues a request that must wait for `wait`, or else for the earlier requests on its handle.
    pub fn push(
        &mut self,
        state: &mut ShardState,
        call: Call,
        mut op: Op,
        wait: Option<Wait>,
    ) -> Result<(), Refusal> {
        // A request to many partitions would otherwise count its whole buffer for each of them.
        if let Op::Send(batch) = &mut op
            && batch.body.len() < batch.footprint.size_bytes / 2
        {
            batch.body = Bytes::copy_from_slice(&batch.body);
            batch.footprint = Footprint::of(&batch.body);
        }
        let (weight, held) = (weight(&op), self.weights.get(&call.session).copied().unwrap_or(0));
        let total_bytes = state.cx.options.send_bytes.clamp(MAX_SESSION_BYTES, MAX_TOTAL_BYTES);
        let allowed = if self.weight > total_bytes { ASSURED_BYTES } else { MAX_SESSION_BYTES };
        // Never refuse a close. The client sends it only once, and then treats the handle as
        // closed.
        if held > allowed && !matches!(op, Op::Close) {
            let message = "too many requests are waiting for the disk or for a transaction coordinator; try again";
            return Err(Refusal::new(ErrorCode::Unavailable, message));
        }
        let queued = self.by_handle.get(&(call.session, call.handle)).copied();
        let id = queued.unwrap_or_else(|| state.cx.ids.allocate());
        self.queues.entry(id).or_default().calls.push_back((call, op, weight));
        self.weights.insert(call.session, held + weight);
        self.weight += weight;
        if call.handle != 0 {
            self.by_handle.insert((call.session, call.handle), id);
        }
        wait.into_iter().for_each(|wait| self.begin_wait(state, id, wait));
        Ok(())
    }

    fn begin_wait(&mut self, state: &mut ShardState, id: u64, wait: Wait) {
        match &wait {
            Wait::Read(partition, track, offsets) => {
                let PartitionScope { partition, cx, .. } = state.partition_or_new(*partition);
                partition.tasks.insert(Task::Deferred(id));
                cx.read(Task::Deferred(id), partition, *track, offsets.clone());
            }
            Wait::Backlog => state.cx.backlog_checks.wait(Task::Deferred(id)),
            Wait::Join(partition, membership) => {
                let scope = &mut state.partition_or_new(*partition);
                scope.partition.tasks.insert(Task::Deferred(id));
                participant::ask_to_join(scope, *membership);
            }
            Wait::Probe(session) => {
                let waiting = self.probes.entry(*session).or_default();
                if waiting.is_empty() {
                    state.cx.answer(Call::unasked(*session, 0), EventKind::Probe);
                }
                waiting.insert(id);
            }
        }
        let queue = self.queues.get_mut(&id).expect("a queue lasts while it waits");
        queue.has_probed |= matches!(wait, Wait::Probe(_));
        queue.wait = Some(wait);
    }

    /// Ends a queue's wait, and returns the partition that the queue was reading, if any.
    pub fn end_wait(&mut self, state: &mut ShardState, id: u64) -> Option<PartitionId> {
        match self.queues.get_mut(&id)?.wait.take()? {
            Wait::Read(partition, ..) | Wait::Join(partition, _) => {
                state.partitions.get_mut(&partition)?.tasks.remove(&Task::Deferred(id));
                Some(partition)
            }
            Wait::Backlog => None,
            Wait::Probe(session) => {
                self.probes.get_mut(&session)?.remove(&id);
                None
            }
        }
    }

    /// Resumes the requests that waited to learn whether the session is alive.
    pub fn end_probe(&mut self, cx: &mut Context, session: SessionId) {
        for id in self.probes.remove(&session).unwrap_or_default() {
            cx.scheduler.wake(Share::default(), Task::Deferred(id));
        }
    }

    /// Takes a queue's first request if it is ready, and otherwise starts its next wait.
    pub fn poll_ready(&mut self, state: &mut ShardState, id: u64) -> Option<(Call, Op)> {
        let Queue { calls, has_probed, .. } = self.queues.get_mut(&id)?;
        let (call, op, _) = calls.front_mut()?;
        if let Err(wait) = prepare(state, *call, op, !*has_probed) {
            self.begin_wait(state, id, wait);
            return None;
        }
        self.pop(id)
    }

    /// Takes a queue's first request, ready or not.
    pub fn pop(&mut self, id: u64) -> Option<(Call, Op)> {
        let queue = self.queues.get_mut(&id)?;
        let (call, op, weight) = queue.calls.pop_front()?;
        queue.has_probed = false;
        if queue.calls.is_empty() {
            self.queues.remove(&id);
            self.by_handle.remove(&(call.session, call.handle));
        }
        self.release(call.session, weight);
        Some((call, op))
    }

    fn release(&mut self, session: SessionId, weight: usize) {
        self.weight -= weight;
        if let Entry::Occupied(mut held) = self.weights.entry(session) {
            *held.get_mut() -= weight;
            if *held.get() == 0 {
                held.remove();
            }
        }
    }

    /// Drops the deferred requests on the handles of a disconnected session, and resumes the
    /// requests that the session was blocking. A request that needs no handle is still carried out.
    pub fn remove_session(&mut self, state: &mut ShardState, session: SessionId) {
        let own = self.by_handle.extract_if((session, 0)..=(session, u32::MAX), |_, _| true);
        for (_, id) in own.collect::<Vec<_>>() {
            self.end_wait(state, id);
            let calls = self.queues.remove(&id).unwrap_or_default().calls;
            self.release(session, calls.iter().map(|(.., weight)| weight).sum());
        }
        self.end_probe(&mut state.cx, session);
    }
}
