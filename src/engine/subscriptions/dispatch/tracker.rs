//! Tracks a consumer under a queue policy: the ack deadlines of its messages, and whether it is on
//! probation.
//!
//! A consumer that crashes does not say which message caused the crash. A consumer on probation
//! therefore gets a single message, called a trial, and more as it acks. If the consumer fails
//! before its first ack, the failure counts against that message.

use std::collections::VecDeque;
use std::ops::Range;

use super::prefetch::{QueueMember, QueueWatch, RETRY_MS};
use crate::engine::subscriptions::queue::schedule::Schedule;
use crate::types::Offset;

/// How long a consumer on probation may go without acking before it is sent more. The consumer may
/// be batching its acks.
const PATIENCE_MS: u64 = 10_000;
/// A deadline is rounded up to a multiple of the ack timeout divided by this number, so that
/// messages share deadlines.
const DEADLINE_STEPS: u64 = 16;

/// Whether the next delivery is the message's last attempt before it is dead-lettered.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Attempt {
    Early,
    Last,
}

/// The ack deadlines and the probation of one consumer.
#[derive(Default)]
pub struct DeliveryTracker {
    deadline_ms: Option<u64>,
    due: Schedule,
    /// Acked offsets in ascending order, each with the time until which later offsets are not
    /// overdue. A message that waits in the client's queue behind messages being processed has not
    /// had its turn.
    progress: VecDeque<(Offset, u64)>,
    /// During probation: how many messages the consumer may hold, and until when.
    window: Option<(u64, u64)>,
    /// Whether acks widen the window. Acks do not count until a message is delivered during
    /// probation.
    is_earning: bool,
    /// The delivery that the consumer was given alone, until the consumer acks something.
    trial: Option<Range<Offset>>,
    /// The client's prefetch queue, which may also hold messages of other partitions and topics.
    queue: Option<QueueWatch>,
    /// The delivery that entered the prefetch queue when the queue was empty, and the time, for as
    /// long as the consumer holds that delivery.
    first_in_queue: Option<(Range<Offset>, u64)>,
}

impl DeliveryTracker {
    pub fn set_deadline(
        &mut self,
        deadline_ms: Option<u64>,
        held: Vec<Range<Offset>>,
        now_ms: u64,
    ) {
        if std::mem::replace(&mut self.deadline_ms, deadline_ms) != deadline_ms {
            (self.due, self.progress) = Default::default();
            if let Some(at_ms) = self.deadline_from(now_ms) {
                held.into_iter().for_each(|run| self.due.insert(run, at_ms));
            }
        }
    }

    pub fn window(&self) -> u64 {
        self.window.map_or(u64::MAX, |(count, _)| count)
    }

    /// The delivery that the consumer was given with nothing else in its client's queue, if the
    /// client has acked nothing since.
    pub fn trial(&self) -> Option<Range<Offset>> {
        let is_alone = |queue: &QueueWatch| {
            let first = self.first_in_queue.as_ref();
            first.is_some_and(|(_, since_ms)| !queue.has_moved_since(*since_ms))
        };
        self.trial.clone().filter(|_| self.queue.as_ref().is_none_or(is_alone))
    }

    /// The delivery that was first in the client's queue, if that queue is moving. If this delivery
    /// is overdue nonetheless, the client has skipped it. This ends a trial whose deadline is
    /// longer than the other partitions may be paused.
    pub fn passed_over(&self, now_ms: u64) -> Option<Range<Offset>> {
        let ((first, _), queue) = self.first_in_queue.as_ref().zip(self.queue.as_ref())?;
        let since_ms = now_ms.saturating_sub(self.deadline_ms?) + 1;
        queue.has_moved_since(since_ms).then(|| first.clone())
    }

    pub(super) fn is_trial_granted(&self) -> bool {
        self.queue.as_ref().is_some_and(QueueWatch::is_granted)
    }

    /// Claims the client's prefetch queue before the partition delivers, if the next delivery is a
    /// message's last attempt.
    pub(super) fn prepare_trial(
        &mut self,
        member: &QueueMember,
        unacked: u64,
        next: Option<Attempt>,
        now_ms: u64,
    ) {
        self.end_finished_trial();
        let queue = self.queue.get_or_insert_with(|| member.watch());
        match (self.window, next) {
            (Some((1, _)), _) if self.trial.is_some() => {}
            (Some((1, _)), Some(Attempt::Last)) if unacked == 0 => {
                // A queue that neither empties nor moves must not block the subscription forever.
                if queue.claim(now_ms).is_some_and(|since_ms| since_ms + PATIENCE_MS <= now_ms) {
                    queue.withdraw();
                    self.window = None;
                }
            }
            _ => queue.withdraw(),
        }
    }

    /// Lets the client's other consumers go on, if the queue was granted and no message is on
    /// trial.
    pub fn end_finished_trial(&mut self) {
        if let Some(queue) = self.queue.as_mut().filter(|queue| queue.is_granted())
            && self.trial.is_none()
        {
            queue.withdraw();
        }
    }

    /// Withdraws the claim on the prefetch queue. The subscription is not delivering for now, so
    /// the client's other consumers must not wait for it.
    pub fn withdraw_claim(&mut self) {
        self.queue.iter_mut().for_each(QueueWatch::withdraw);
    }

    /// Ends probation and any claim after a change of settings, because the new settings may never
    /// lead to another trial.
    pub fn start_afresh(&mut self) {
        self.window = None;
        self.queue = None;
    }

    pub fn begin_probation(&mut self, now_ms: u64) {
        self.window = Some((1, now_ms + PATIENCE_MS));
        self.is_earning = false;
    }

    pub fn end_probation(&mut self) {
        self.window = None;
    }

    fn deadline_from(&self, now_ms: u64) -> Option<u64> {
        self.deadline_ms.map(|span_ms| {
            (now_ms + span_ms).next_multiple_of(span_ms.div_ceil(DEADLINE_STEPS).max(1))
        })
    }

    fn start_deadline(&mut self, run: Range<Offset>, now_ms: u64) {
        if let Some(at_ms) = self.deadline_from(now_ms) {
            self.due.insert(run, at_ms);
        }
    }

    /// Records a delivery. `unacked` is the number of messages that the consumer held before it.
    pub fn take(&mut self, run: Range<Offset>, unacked: u64, now_ms: u64) {
        if let Some((count, until_ms)) = &mut self.window {
            *until_ms = now_ms + PATIENCE_MS;
            self.is_earning = true;
            if (*count, unacked) == (1, 0) {
                self.trial = Some(run.clone());
                let granted_ms = self.queue.as_ref().and_then(QueueWatch::granted_ms);
                self.first_in_queue = granted_ms.map(|at_ms| (run.clone(), at_ms));
            }
        }
        if unacked == 0 {
            self.queue.iter_mut().for_each(|queue| queue.note_turn(None));
        }
        self.start_deadline(run, now_ms);
    }

    /// Starts the ack deadline of messages that the consumer holds again.
    pub fn renew(&mut self, run: Range<Offset>, now_ms: u64) {
        self.due.remove(&run);
        self.start_deadline(run, now_ms);
    }

    pub fn release(&mut self, run: &Range<Offset>) {
        self.due.remove(run);
        let overlaps = |own: &Range<Offset>| own.start < run.end && run.start < own.end;
        self.trial.take_if(|trial| overlaps(trial));
        self.first_in_queue.take_if(|(first, _)| overlaps(first));
    }

    /// Records that the consumer has acked `acked` messages, the lowest at offset `first`.
    pub fn note_acks(&mut self, first: Offset, acked: u64, now_ms: u64) {
        self.trial = None;
        self.queue.iter_mut().for_each(|queue| queue.note_turn(Some(first)));
        if let Some((count, until_ms)) = &mut self.window {
            *count += if self.is_earning { acked } else { 0 };
            *until_ms = now_ms + PATIENCE_MS;
        }
        if let Some(until_ms) = self.deadline_from(now_ms) {
            while self.progress.pop_front_if(|(_, at_ms)| *at_ms <= now_ms).is_some() {}
            while self.progress.pop_back_if(|(offset, _)| *offset >= first).is_some() {}
            if self.progress.back().is_none_or(|(_, at_ms)| *at_ms < until_ms) {
                self.progress.push_back((first, until_ms));
            }
        }
    }

    /// Returns the messages whose ack deadline has passed, and ends a probation that has timed out.
    pub fn take_overdue(&mut self, unacked: u64, now_ms: u64) -> Vec<Range<Offset>> {
        self.window.take_if(|(count, until_ms)| unacked >= *count && *until_ms <= now_ms);
        let mut overdue = self.due.take_due(now_ms);
        overdue.retain(|run| {
            let moved_ms = self.queue.as_mut().and_then(|one| one.waits_behind(run.start, now_ms));
            let moved_ms = moved_ms.and_then(|moved_ms| self.deadline_from(moved_ms));
            let behind = self.progress.iter().rev().find(|(offset, _)| *offset < run.start);
            let later_ms = behind
                .map(|(_, until_ms)| *until_ms)
                .max(moved_ms)
                .filter(|until_ms| *until_ms > now_ms);
            later_ms.inspect(|at_ms| self.due.insert(run.clone(), *at_ms)).is_none()
        });

        overdue
    }

    pub fn next_ms(&self, unacked: u64, now_ms: u64) -> Option<u64> {
        let patience_ms =
            self.window.filter(|(count, _)| unacked >= *count).map(|(_, until_ms)| until_ms);
        let is_waiting = self.queue.as_ref().is_some_and(QueueWatch::is_waiting);
        let retry_ms = is_waiting.then_some(now_ms + RETRY_MS);
        [patience_ms, self.due.next_ms(), retry_ms].into_iter().flatten().min()
    }
}
