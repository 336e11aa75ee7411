//! A connection's consumers: their handles, their prefetch windows, and the deliveries that they have not settled.
//!
//! A consumer outlives its handle. When its queue moves or fails over, it opens another, and the queue redelivers what
//! the client holds. The client's acks of the old deliveries are then dropped.

mod consumer;
mod deliver;
mod events;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

pub use consumer::Consumer;
use consumer::State;
pub use events::News;
use foldhash::HashMap;

use super::exception::{Exception, PRECONDITION_FAILED};
use super::methods::Verdict;
use super::unacked::{Delivered, Unacked};
use crate::catalog::queues::Queue;
use crate::engine::transactions::{Membership, TransactionalAck};
use crate::engine::{Delivery, Op, QueueOp, Request};
use crate::protocol::session::{Action, Context};
use crate::types::{ErrorCode, Offset, PartitionId, Refusal, ShardId, extend_runs};

/// The id of the requests that open a handle. Operations have higher ids.
pub const OPENING: u64 = 1;
/// How long the handle for `basic.get` is kept once it holds nothing.
const IDLE_POLLER_MS: u64 = 2000;

const CHECK_TIMEOUTS_EVERY_MS: u64 = 1000;
const KEPT_RUNS: usize = 16;

/// A channel's state as a consumer.
#[derive(Default)]
struct Inbox {
    /// The prefetch count of later consumers, and that of the whole channel. Zero means no limit.
    prefetch: u16,
    shared_prefetch: u16,
    last_tag: u64,
    unacked: Unacked,
    handles: BTreeSet<u32>,
    by_tag: HashMap<String, u32>,
    pollers: HashMap<PartitionId, u32>,
}

/// A handle and its generation, and what the client has decided about these of its messages.
type Settlement = ((u32, u64), Verdict, Vec<Range<Offset>>);

#[derive(Default)]
pub struct Consumers {
    all: HashMap<u32, Consumer>,
    inboxes: HashMap<u16, Inbox>,
    last_handle: u32,
    /// The client's decisions that have yet to be sent.
    settled: Vec<Settlement>,
    /// Empty between calls, and kept for its capacity.
    taken: Vec<Delivered>,
    /// The consumers that may be due permits, or may be done.
    touched: Vec<u32>,
    /// The consumers that are not open, and those for `basic.get`.
    watched: BTreeSet<u32>,
    /// When to look for deliveries that are overdue, if some consumer has a timeout.
    pub check_at_ms: Option<u64>,
    /// A message for `basic.get`, with its refund, that waits for the queue's length.
    got: Option<(Delivery, Option<(ShardId, usize)>)>,
}

fn ask(id: u64, handle: u32, op: Op, cx: &mut Context<'_>) {
    cx.act(Action::Request(Request { id, handle, op }));
}

impl Consumers {
    /// The prefetch count for a new consumer, and that of the whole channel.
    pub fn prefetch(&self, channel: u16) -> (u16, u16) {
        self.inboxes.get(&channel).map_or((0, 0), |inbox| (inbox.prefetch, inbox.shared_prefetch))
    }

    /// As in RabbitMQ, a count for each consumer also lifts the channel's, and applies only to later consumers.
    pub fn set_prefetch(&mut self, channel: u16, count: u16, is_global: bool) {
        let inbox = self.inboxes.entry(channel).or_default();
        inbox.shared_prefetch = if is_global { count } else { 0 };
        inbox.prefetch = if is_global { inbox.prefetch } else { count };
        self.touched.extend(&inbox.handles);
    }

    pub fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    pub fn has_tag(&self, channel: u16, tag: &str) -> bool {
        self.inboxes.get(&channel).is_some_and(|inbox| inbox.by_tag.contains_key(tag))
    }

    /// Adds a consumer, and returns the handle that is being opened for it.
    pub fn open(&mut self, mut consumer: Consumer, cx: &mut Context<'_>) -> u32 {
        self.last_handle = self.last_handle.checked_add(1).unwrap_or(1);
        let (handle, inbox) = (self.last_handle, self.inboxes.entry(consumer.channel).or_default());
        inbox.handles.insert(handle);
        match consumer.options.is_polling {
            true => inbox.pollers.insert(consumer.partition, handle),
            false => inbox.by_tag.insert(consumer.tag.clone(), handle),
        };
        (consumer.state, consumer.unacked, consumer.permits) =
            (State::Opening(cx.now.steady_ms), 0, 0);
        self.check_at_ms = self.check_at_ms.or(consumer.timeout_ms.and(Some(0)));
        ask(OPENING, handle, consumer.opening_op(), cx);
        self.watched.insert(handle);
        self.all.insert(handle, consumer);
        handle
    }

    fn remove(&mut self, handle: u32) -> Option<Consumer> {
        let consumer = self.all.remove(&handle)?;
        self.watched.remove(&handle);
        let inbox = self.inboxes.entry(consumer.channel).or_default();
        inbox.handles.remove(&handle);
        match consumer.options.is_polling {
            true => _ = inbox.pollers.remove(&consumer.partition),
            false if consumer.is_cancelled => {}
            false => _ = inbox.by_tag.remove(&consumer.tag),
        }
        self.touched.extend(inbox.handles.first().filter(|_| inbox.shared_prefetch > 0));
        Some(consumer)
    }

    /// Asks for one message, and returns the handle that will answer the request `id`.
    pub fn get(
        &mut self,
        id: u64,
        channel: u16,
        queue: &Queue,
        is_no_ack: bool,
        cx: &mut Context<'_>,
    ) -> u32 {
        let known = self
            .inboxes
            .get(&channel)
            .and_then(|inbox| inbox.pollers.get(&queue.partition.id))
            .copied();
        let handle = known.unwrap_or_else(|| self.open(Consumer::polling(channel, queue), cx));
        let consumer = self.all.get_mut(&handle).expect("an inbox lists only what exists");
        (consumer.is_no_ack, consumer.used_ms) = (is_no_ack, cx.now.steady_ms);
        ask(id, handle, Op::Queue(QueueOp::Get), cx);
        handle
    }

    /// Stops a consumer. Returns the handle that will answer the request `id`, and the queue if it is auto-delete.
    pub fn cancel(
        &mut self,
        id: u64,
        channel: u16,
        tag: &str,
        cx: &mut Context<'_>,
    ) -> (Option<u32>, Option<PartitionId>) {
        let Some(handle) =
            self.inboxes.get_mut(&channel).and_then(|inbox| inbox.by_tag.remove(tag))
        else {
            return (None, None);
        };
        let consumer = self.all.get_mut(&handle).expect("an inbox lists only what exists");
        consumer.is_cancelled = true;
        let auto_delete = consumer.is_auto_delete.then_some(consumer.partition);
        if consumer.state == State::Open {
            ask(id, handle, Op::Queue(QueueOp::Cancel), cx);
            return (Some(handle), auto_delete);
        }
        self.remove(handle);
        ask(0, handle, Op::Close, cx);
        (None, auto_delete)
    }

    /// Closes a channel's consumers, which requeues what they hold. Returns the handles that will answer the request
    /// `id`, and the auto-delete queues that have lost a consumer.
    pub fn close_channel(
        &mut self,
        id: u64,
        channel: u16,
        cx: &mut Context<'_>,
    ) -> (Vec<u32>, Vec<PartitionId>) {
        self.flush(cx);
        let (mut handles, mut auto_deletes) = (Vec::new(), Vec::new());
        for handle in self.inboxes.remove(&channel).map(|inbox| inbox.handles).unwrap_or_default() {
            let consumer = self.all.remove(&handle).expect("an inbox lists only what exists");
            self.watched.remove(&handle);
            auto_deletes.extend(
                (consumer.is_auto_delete && consumer.is_listening()).then_some(consumer.partition),
            );
            handles.extend((consumer.state == State::Open).then_some(handle));
            ask(if consumer.state == State::Open { id } else { 0 }, handle, Op::Close, cx);
        }
        (handles, auto_deletes)
    }

    /// Removes deliveries from a channel's unacked ones, and passes them to `take`.
    #[inline]
    pub fn take(
        &mut self,
        channel: u16,
        tag: u64,
        is_multiple: bool,
        take: impl FnMut(Delivered),
    ) -> Result<(), Exception> {
        match self.inboxes.entry(channel).or_default().unacked.remove(tag, is_multiple, take) {
            true => Ok(()),
            false => Err(PRECONDITION_FAILED.because(format!("unknown delivery tag {tag}"))),
        }
    }

    /// Takes deliveries and settles them.
    #[inline]
    pub fn settle_tags(
        &mut self,
        channel: u16,
        tag: u64,
        is_multiple: bool,
        verdict: Verdict,
    ) -> Result<(), Exception> {
        let mut runs = std::mem::take(&mut self.taken);
        let outcome = self.take(channel, tag, is_multiple, |run| runs.push(run));
        runs.drain(..).for_each(|run| self.settle(run, Some(verdict)));
        runs.shrink_to(KEPT_RUNS);
        self.taken = runs;
        outcome
    }

    /// Makes deliveries unacked again, after a rollback.
    pub fn put_back(&mut self, channel: u16, run: Delivered) {
        self.inboxes.entry(channel).or_default().unacked.insert(run);
    }

    /// Frees the deliveries' places in the prefetch window, and queues the verdict if there is one.
    #[inline]
    pub fn settle(&mut self, run: Delivered, verdict: Option<Verdict>) {
        let Some(consumer) = self.all.get_mut(&run.handle).filter(|one| one.state == State::Open)
        else {
            return;
        };
        consumer.unacked -= run.count();
        self.touched.extend((self.touched.last() != Some(&run.handle)).then_some(run.handle));
        let (Some(verdict), to) =
            (verdict.filter(|_| !consumer.is_stream()), (run.handle, run.generation))
        else {
            return;
        };
        match self.settled.last_mut() {
            Some((last, last_verdict, ranges)) if (*last, *last_verdict) == (to, verdict) => {
                extend_runs(ranges, run.offsets)
            }
            _ => self.settled.push((to, verdict, vec![run.offsets])),
        }
    }

    /// Acks deliveries in a transaction, and returns the handles that will answer the request `id`.
    pub fn ack_in_transaction<'a>(
        &self,
        id: u64,
        membership: Membership,
        runs: impl Iterator<Item = &'a Delivered>,
        cx: &mut Context<'_>,
    ) -> Result<Vec<u32>, Refusal> {
        let mut by_handle = BTreeMap::<u32, Vec<Range<Offset>>>::new();
        for run in runs {
            match self
                .all
                .get(&run.handle)
                .filter(|one| one.state == State::Open && one.generation == run.generation)
            {
                Some(consumer) if consumer.is_stream() => {}
                Some(_) => {
                    extend_runs(by_handle.entry(run.handle).or_default(), run.offsets.clone())
                }
                None => return Err(redelivered()),
            }
        }
        let handles = by_handle.keys().copied().collect();
        for (handle, ranges) in by_handle {
            let ack = TransactionalAck {
                membership,
                generation: self.all[&handle].generation,
                below: 0,
                ranges,
            };
            ask(id, handle, Op::AckInTransaction(ack), cx);
        }
        Ok(handles)
    }

    /// Sends the verdicts that have been queued, and the permits that are due.
    #[inline]
    pub fn flush(&mut self, cx: &mut Context<'_>) {
        for ((handle, generation), verdict, ranges) in self.settled.drain(..) {
            let op = match verdict {
                Verdict::Ack => Op::Ack { generation, below: 0, ranges },
                Verdict::Requeue | Verdict::Reject => {
                    Op::Nack { generation, ranges, is_final: verdict == Verdict::Reject }
                }
            };
            ask(0, handle, op, cx);
        }
        while let Some(handle) = self.touched.pop() {
            let Some(consumer) = self.all.get(&handle) else { continue };
            let (channel, is_done) = (
                consumer.channel,
                consumer.is_cancelled && consumer.unacked + consumer.permits == 0,
            );
            let room = self.channel_room(channel);
            // With a shared window, the others come first, so that one busy queue does not take every free place.
            let others = room.map(|_| &self.inboxes[&channel].handles).into_iter();
            let others = others.flat_map(|all| all.range(handle + 1..).chain(all.range(..handle)));
            for &handle in others.chain([&handle]) {
                let due = self
                    .all
                    .get_mut(&handle)
                    .map_or(0, |one| one.take_due_permits(room.unwrap_or(u64::MAX)));
                if due > 0 {
                    ask(0, handle, Op::Flow { messages: due as u32, size_bytes: 0 }, cx);
                }
            }
            if is_done {
                self.remove(handle);
                ask(0, handle, Op::Close, cx);
            }
        }
    }

    /// How many more messages the channel may be sent, if it has a limit of its own.
    #[inline]
    fn channel_room(&self, channel: u16) -> Option<u64> {
        let inbox = self.inboxes.get(&channel).filter(|inbox| inbox.shared_prefetch > 0)?;
        let sharing =
            inbox.handles.iter().map(|handle| &self.all[handle]).filter(|one| one.shares_window());
        Some(u64::from(inbox.shared_prefetch).saturating_sub(sharing.map(|one| one.unacked).sum()))
    }

    /// The channels that have held a message for longer than its consumer's timeout, each with its error.
    pub fn find_overdue(&mut self, now_ms: u64) -> Vec<(u16, Exception)> {
        if self.check_at_ms.take_if(|at_ms| *at_ms <= now_ms).is_none() {
            return Vec::new();
        }
        let overdue = self.inboxes.iter().filter_map(|(channel, inbox)| {
            let timeout_of = |handle: &u32| self.all.get(handle)?.timeout_ms;
            let least_ms = inbox.handles.iter().filter_map(timeout_of).min()?;
            self.check_at_ms = Some(now_ms + CHECK_TIMEOUTS_EVERY_MS);
            let mut old = inbox.unacked.runs().take_while(|run| run.sent_ms + least_ms < now_ms);
            let span_ms = old.find_map(|run| timeout_of(&run.handle).filter(|span_ms| run.sent_ms + span_ms < now_ms))?;
            let detail = format!("delivery acknowledgement on channel {channel} timed out after {span_ms} ms; raise x-consumer-timeout");
            Some((*channel, PRECONDITION_FAILED.because(detail)))
        });
        overdue.collect()
    }

    pub fn has_timed_work(&self) -> bool {
        !self.watched.is_empty()
    }

    /// Opens lost handles again, also those that have been opening since `stuck_before_ms`, and closes idle ones.
    pub fn handle_timeout(&mut self, stuck_before_ms: u64, cx: &mut Context<'_>) {
        for handle in self.watched.clone() {
            let consumer = &self.all[&handle];
            let is_due = match consumer.state {
                State::Lost => true,
                State::Opening(since_ms) => {
                    since_ms < stuck_before_ms && !consumer.options.is_polling
                }
                State::Open => {
                    consumer.unacked == 0 && consumer.used_ms + IDLE_POLLER_MS < cx.now.steady_ms
                }
            };
            if is_due && let Some(consumer) = self.remove(handle) {
                ask(0, handle, Op::Close, cx);
                if consumer.is_listening() {
                    self.open(Consumer { used_ms: cx.now.steady_ms, ..consumer }, cx);
                }
            }
        }
    }
}

pub fn redelivered() -> Refusal {
    let message = "a message that the transaction acks is being redelivered, since its queue has moved or is gone";
    Refusal::new(ErrorCode::TransactionConflict, message)
}
