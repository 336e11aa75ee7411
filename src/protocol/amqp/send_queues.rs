//! The messages that a connection has published and that are not yet committed, by partition.
//!
//! Each partition has one round of entries in flight, and gathers the next meanwhile. Messages therefore keep their
//! order when a round must be sent again, as after a move or a failover, and a busy publisher's entries grow large.

use std::collections::HashMap;
use std::sync::Arc;

use foldhash::fast::FixedState;

use crate::engine::internal::{InternalPublish, MemoryCharge, PublishOutcome};
use crate::engine::transactions::Membership;
use crate::format::amqp::{EntryBuilder, Outgoing};
use crate::format::forwarded::ForwardedEntry;
use crate::protocol::session::{Action, Context};
use crate::types::{ErrorCode, PartitionId, ProducerId, Refusal};

/// This many unconfirmed messages show that the publisher does not wait for each confirm.
const MIN_PIPELINED: usize = 8;
/// A round that takes longer holds up too much for the socket's buffer.
const MAX_QUICK_MS: u64 = 5;

/// Who has published a copy. A tag of zero means that the channel has no confirms, and channel zero that no channel has.
#[derive(Clone, Copy, Default)]
pub struct Origin {
    pub channel: u16,
    pub tag: u64,
}

/// Copies for one partition.
#[derive(Default)]
pub struct Gathered {
    entries: EntryBuilder,
    origins: Vec<Origin>,
    size_bytes: usize,
}

impl Gathered {
    /// Returns the memory that the copy takes. A copy that `stands_alone` can be refused without any other.
    #[inline]
    pub fn push(&mut self, outgoing: &Outgoing<'_>, origin: Origin, stands_alone: bool) -> usize {
        let size_bytes = self.entries.push(outgoing) + size_of::<Origin>();
        if stands_alone {
            self.entries.end_entry();
        }
        self.origins.push(origin);
        self.size_bytes += size_bytes;
        size_bytes
    }

    pub fn count(&self) -> usize {
        self.origins.len()
    }

    /// Copies that no client waits for.
    pub fn of_entries(entries: Vec<ForwardedEntry>) -> Self {
        let origins =
            vec![Origin::default(); entries.iter().map(|entry| entry.count as usize).sum()];
        let mut gathered = Self {
            origins,
            size_bytes: entries.iter().map(|entry| entry.body.len()).sum(),
            ..Self::default()
        };
        gathered.entries.extend(entries);
        gathered
    }
}

struct Round {
    entries: Vec<ForwardedEntry>,
    origins: Vec<Origin>,
    size_bytes: usize,
    since_ms: u64,
    /// Why the round waits to be sent again, if it does.
    obstacle: Option<Refusal>,
}

#[derive(Default)]
struct SendQueue {
    sent: Option<Round>,
    next: Gathered,
}

/// What has become of some copies.
#[derive(Default)]
pub struct Settled {
    pub stored: Vec<Origin>,
    /// The copies that will never be stored, with their entries and the reason.
    pub refused: Option<(Vec<Origin>, Vec<ForwardedEntry>, Refusal)>,
}

pub struct SendQueues {
    /// The hash is fixed, so that a simulation can be repeated.
    queues: HashMap<PartitionId, SendQueue, FixedState>,
    /// The partitions that have copies and no round in flight.
    due: Vec<PartitionId>,
    size_bytes: usize,
    producer: ProducerId,
    next_sequence: u64,
    /// Whether the last round was committed quickly, and none has been slow since.
    is_quick: bool,
    /// The transaction that new rounds are part of.
    pub transaction: Option<Membership>,
    /// Once this is dropped, the rounds that still wait for a rate limit are abandoned.
    alive: Arc<MemoryCharge>,
}

impl Default for SendQueues {
    fn default() -> Self {
        let (queues, due, alive) = Default::default();
        Self {
            queues,
            due,
            size_bytes: 0,
            producer: ProducerId(fastrand::u128(..) >> 8),
            next_sequence: 0,
            is_quick: false,
            transaction: None,
            alive,
        }
    }
}

impl SendQueues {
    pub fn is_empty(&self) -> bool {
        self.queues.is_empty()
    }

    pub fn size_bytes(&self) -> usize {
        self.size_bytes
    }

    /// Whether the publisher streams to one queue, so that its next messages could only wait for the round in flight.
    #[inline]
    pub fn is_streaming(&self) -> bool {
        let is_pipelined = |queue: &SendQueue| {
            queue
                .sent
                .as_ref()
                .is_some_and(|round| round.origins.len() + queue.next.count() >= MIN_PIPELINED)
        };
        self.is_quick && self.queues.len() == 1 && self.queues.values().all(is_pipelined)
    }

    #[inline]
    fn next_of(&mut self, to: PartitionId) -> &mut Gathered {
        let queue = self.queues.entry(to).or_insert_with(|| {
            self.due.push(to);
            SendQueue::default()
        });
        &mut queue.next
    }

    /// Like [`Gathered::push`].
    #[inline]
    pub fn push(
        &mut self,
        to: PartitionId,
        outgoing: &Outgoing<'_>,
        origin: Origin,
        stands_alone: bool,
    ) -> usize {
        let size_bytes = self.next_of(to).push(outgoing, origin, stands_alone);
        self.size_bytes += size_bytes;
        size_bytes
    }

    pub fn append(&mut self, to: PartitionId, Gathered { entries, origins, size_bytes }: Gathered) {
        self.size_bytes += size_bytes;
        let next = self.next_of(to);
        next.entries.extend(entries.finish());
        next.origins.extend(origins);
        next.size_bytes += size_bytes;
    }

    /// Starts a round for each partition that has none in flight.
    #[inline]
    pub fn send_due(&mut self, cx: &mut Context<'_>) {
        while let Some(to) = self.due.pop() {
            self.start_round(to, cx);
        }
    }

    /// Sends all that is gathered, for a connection that has ended.
    pub fn send_rest(&mut self, cx: &mut Context<'_>) {
        let unsent = self.queues.iter().filter(|(_, queue)| queue.next.count() > 0);
        self.due = unsent.map(|(to, _)| *to).collect();
        self.send_due(cx);
    }

    fn start_round(&mut self, to: PartitionId, cx: &mut Context<'_>) {
        let queue = self.queues.get_mut(&to).expect("a partition is due only while it has a queue");
        let Gathered { entries, origins, size_bytes } = std::mem::take(&mut queue.next);
        let mut entries = entries.finish();
        // Only in a cluster can a round's outcome be unknown while its connection lasts.
        for entry in entries.iter_mut().filter(|_| cx.catalog.is_clustered()) {
            let numbers = self.next_sequence..self.next_sequence + u64::from(entry.count);
            self.next_sequence = numbers.end;
            entry.sequences = vec![numbers];
        }
        queue.sent = Some(Round {
            entries: entries.clone(),
            origins,
            size_bytes,
            since_ms: cx.now.steady_ms,
            obstacle: None,
        });
        self.publish(to, entries, cx);
    }

    fn publish(&self, to: PartitionId, entries: Vec<ForwardedEntry>, cx: &mut Context<'_>) {
        let (transaction, awaited) = (self.transaction, Some(Arc::downgrade(&self.alive)));
        cx.act(Action::Publish(InternalPublish {
            transaction,
            awaited,
            ..InternalPublish::new(to, self.producer, entries)
        }));
    }

    /// Handles a round's outcome. A quota makes the round wait, unless the queue `refuses_overflow`.
    pub fn handle_outcome(
        &mut self,
        to: PartitionId,
        outcome: PublishOutcome,
        refuses_overflow: bool,
        now_ms: u64,
    ) -> Settled {
        let Some(queue) = self.queues.get_mut(&to) else { return Settled::default() };
        let Some(mut round) = queue.sent.take() else { return Settled::default() };
        self.is_quick = outcome.refusal.is_none() && now_ms <= round.since_ms + MAX_QUICK_MS;
        // If the queue has been deleted, its copies have gone with it.
        let refusal = outcome.refusal.filter(|refusal| refusal.code != ErrorCode::NotFound);
        let taken = if refusal.is_some() { outcome.taken } else { round.entries.len() };
        let rest = round
            .origins
            .split_off(round.entries.drain(..taken).map(|entry| entry.count as usize).sum());
        let stored = std::mem::replace(&mut round.origins, rest);
        let is_passing = |refusal: &Refusal| {
            refusal.code.is_retryable()
                || (refusal.code == ErrorCode::QuotaExceeded && !refuses_overflow)
        };
        if refusal.as_ref().is_some_and(is_passing) {
            queue.sent = Some(Round { obstacle: refusal, ..round });
            return Settled { stored, refused: None };
        }
        self.size_bytes -= round.size_bytes;
        if queue.next.count() == 0 {
            self.queues.remove(&to);
        } else {
            self.due.push(to);
        }
        Settled { stored, refused: refusal.map(|refusal| (round.origins, round.entries, refusal)) }
    }

    /// Sends again the rounds that have met an obstacle. Returns why the connection is blocked, if some round has been
    /// waiting since `blocked_before_ms`.
    pub fn retry(&mut self, blocked_before_ms: u64, cx: &mut Context<'_>) -> Option<String> {
        let (mut reason, mut again) = (None, Vec::new());
        for (to, round) in
            self.queues.iter_mut().filter_map(|(to, queue)| Some((*to, queue.sent.as_mut()?)))
        {
            self.is_quick &= cx.now.steady_ms <= round.since_ms + MAX_QUICK_MS;
            let obstacle = round.obstacle.take();
            again.extend(obstacle.as_ref().map(|_| (to, round.entries.clone())));
            if round.since_ms <= blocked_before_ms {
                let why = obstacle.map(|refusal| refusal.message);
                reason = why.or(reason).or_else(|| Some("a queue is slow to take messages".into()));
            }
        }
        again.into_iter().for_each(|(to, entries)| self.publish(to, entries, cx));
        reason
    }
}
