//! Requests that cannot be acted on yet: they need something from disk, or word of whether another
//! session is alive. Later requests on the same handle wait behind them, so order is kept.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Range;

use foldhash::HashMap;

use super::terms::{Place, size_of_properties};
use super::{Broker, Call, EventKind, Op, SessionId, Subscribe, Task};
use crate::model::filter::MAX_FILTER_BYTES;
use crate::model::{ErrorCode, Now, Offset, PartitionId, Refusal, TrackId};

/// In bytes: what one session may have waiting, what all may, and what each may whatever the others have.
const MAX_SESSION_BYTES: usize = 8 << 20;
const MAX_TOTAL_BYTES: usize = 32 << 20;
const ASSURED_BYTES: usize = 64 << 10;
const REQUESTS_PER_RUN: usize = 256;

pub(super) enum Wait {
    /// For the first of these offsets to be in the cache.
    Read(PartitionId, TrackId, Range<Offset>),
    Probe(SessionId),
    /// For a partition's backlog to have been measured.
    Backlog,
}

struct Queue {
    /// Each with its weight.
    calls: VecDeque<(Call, Op, usize)>,
    /// What the first is waiting for.
    wait: Option<Wait>,
    /// The first has had its probe, so whoever is in its way now stays there.
    has_probed: bool,
}

#[derive(Default)]
pub(super) struct Deferred {
    queues: HashMap<u64, Queue>,
    by_handle: BTreeMap<(SessionId, u32), u64>,
    probes: HashMap<SessionId, BTreeSet<u64>>,
    weights: HashMap<SessionId, usize>,
    weight: usize,
}

impl Deferred {
    /// The offset that a queue needs the cache to keep.
    pub fn needed(&self, id: u64) -> Option<Offset> {
        match &self.queues.get(&id)?.wait {
            Some(Wait::Read(.., offsets)) => Some(offsets.start),
            _ => None,
        }
    }
}

/// About how many bytes it holds.
fn weight(op: &Op) -> usize {
    512 + match op {
        Op::AckEntries(acks) => {
            acks.entries.iter().map(|one| size_of_val(one) + 8 * one.part.size_words()).sum()
        }
        Op::Ack { ranges, .. } | Op::Nack { ranges, .. } => size_of_val(&ranges[..]),
        Op::Redeliver(ids) => size_of_val(&ids[..]),
        Op::Seek(Place::At(at)) => 8 * at.part.size_words(),
        Op::Send(batch) => batch.footprint.size_bytes,
        Op::Subscribe(Subscribe { terms: Some(terms), .. }) => {
            let slots = terms.slots.as_deref().unwrap_or_default();
            1024 + MAX_FILTER_BYTES
                + size_of_val(slots)
                + size_of_properties(&terms.properties)
                + size_of_properties(&terms.peer.metadata)
        }
        Op::OpenNamedProducer(open) => 1024 + size_of_properties(&open.producer.peer.metadata),
        _ => 0,
    }
}

impl Broker {
    /// Acts on the request now if it can, and otherwise when it can.
    pub(super) fn act_or_defer(&mut self, call: Call, mut op: Op, now: Now) {
        let queued = self.deferred.by_handle.get(&(call.session, call.handle)).copied();
        let wait = match queued {
            Some(_) => None,
            None => match self.prepare(call, &mut op, true) {
                Ok(()) => return self.act(call, op, now),
                Err(wait) => Some(wait),
            },
        };
        let (weight, held) =
            (weight(&op), self.deferred.weights.get(&call.session).copied().unwrap_or(0));
        let allowed =
            if self.deferred.weight > MAX_TOTAL_BYTES { ASSURED_BYTES } else { MAX_SESSION_BYTES };
        // A close comes once, and its client will take the handle for gone.
        if held > allowed && !matches!(op, Op::Close) {
            let message = "too many requests are waiting for the disk; try again";
            return self.refuse(
                call,
                op.opens_handle(),
                Refusal::new(ErrorCode::Unavailable, message),
            );
        }
        let id = queued.unwrap_or_else(|| self.new_id());
        let empty = Queue { calls: VecDeque::new(), wait: None, has_probed: false };
        let queue = self.deferred.queues.entry(id).or_insert(empty);
        queue.calls.push_back((call, op, weight));
        self.deferred.weights.insert(call.session, held + weight);
        self.deferred.weight += weight;
        if call.handle != 0 {
            self.deferred.by_handle.insert((call.session, call.handle), id);
        }
        wait.into_iter().for_each(|wait| self.begin_wait(id, wait));
    }

    fn begin_wait(&mut self, id: u64, wait: Wait) {
        match &wait {
            Wait::Read(partition, track, offsets) => {
                if let Some(found) = self.partitions.get_mut(partition) {
                    found.tasks.insert(Task::Deferred(id));
                }
                self.read(Task::Deferred(id), *partition, *track, offsets.clone());
            }
            Wait::Backlog => self.quotas.waiting.push(id),
            Wait::Probe(session) => {
                let waiting = self.deferred.probes.entry(*session).or_default();
                if waiting.is_empty() {
                    let to = Call { session: *session, request: 0, handle: 0 };
                    self.outlet.send(*session, to.event(EventKind::Probe));
                }
                waiting.insert(id);
            }
        }
        let queue = self.deferred.queues.get_mut(&id).expect("a queue lasts while it waits");
        queue.has_probed |= matches!(wait, Wait::Probe(_));
        queue.wait = Some(wait);
    }

    /// Returns the partition that it was reading.
    fn end_wait(&mut self, id: u64) -> Option<PartitionId> {
        match self.deferred.queues.get_mut(&id)?.wait.take()? {
            Wait::Read(partition, ..) => {
                self.partitions.get_mut(&partition)?.tasks.remove(&Task::Deferred(id));
                Some(partition)
            }
            Wait::Backlog => None,
            Wait::Probe(session) => {
                self.deferred.probes.get_mut(&session)?.remove(&id);
                None
            }
        }
    }

    /// The session has answered a probe.
    pub fn handle_alive(&mut self, session: SessionId) {
        for id in self.deferred.probes.remove(&session).unwrap_or_default() {
            self.wake(Task::Deferred(id));
        }
    }

    /// Returns the partition that it read.
    pub(super) fn run_deferred(&mut self, id: u64, now: Now) -> Option<PartitionId> {
        let read = self.end_wait(id);
        for _ in 0..REQUESTS_PER_RUN {
            let Some(queue) = self.deferred.queues.get_mut(&id) else { return read };
            let (may_probe, (call, mut op, weight)) = (!queue.has_probed, queue.calls.pop_front()?);
            let outcome = self.prepare(call, &mut op, may_probe);
            if let Err(wait) = outcome {
                self.deferred.queues.get_mut(&id)?.calls.push_front((call, op, weight));
                self.begin_wait(id, wait);
                return read;
            }
            self.dequeued(id, call, weight);
            self.act(call, op, now);
        }
        self.wake(Task::Deferred(id));
        read
    }

    fn dequeued(&mut self, id: u64, call: Call, weight: usize) {
        let queue = self.deferred.queues.get_mut(&id).expect("it was taken from there");
        queue.has_probed = false;
        self.deferred.weights.entry(call.session).and_modify(|held| *held -= weight);
        self.deferred.weight -= weight;
        if queue.calls.is_empty() {
            self.deferred.queues.remove(&id);
            self.deferred.by_handle.remove(&(call.session, call.handle));
        }
    }

    /// What the first request waits for will not come.
    pub(super) fn fail_deferred(&mut self, id: u64, reason: &Refusal) {
        self.end_wait(id);
        let first = self.deferred.queues.get_mut(&id).and_then(|queue| queue.calls.pop_front());
        if let Some((call, op, weight)) = first {
            self.dequeued(id, call, weight);
            self.refuse(call, op.opens_handle(), reason.clone());
            self.wake(Task::Deferred(id));
        }
    }

    /// The session has gone: its requests are dropped, and those that it stood in the way of go on.
    pub(super) fn drop_deferred(&mut self, session: SessionId) {
        let own =
            self.deferred.by_handle.extract_if((session, 0)..=(session, u32::MAX), |_, _| true);
        for (_, id) in own.collect::<Vec<_>>() {
            self.end_wait(id);
            self.deferred.queues.remove(&id);
        }
        self.deferred.weight -= self.deferred.weights.remove(&session).unwrap_or(0);
        self.handle_alive(session);
    }
}
