//! How a consumer is watched under a queue policy: the deadlines of what it holds, and whether it is on probation.
//!
//! A consumer that crashes does not say at which message. On probation it is given one alone, and more as it
//! acks. If it fails before it has acked that one, that one is to blame.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use super::desk::{Seat, Wish};
use crate::broker::schedule::Schedule;
use crate::model::Offset;

/// How long a consumer on probation may ack nothing before it gets more. It may be one that acks in batches.
const PATIENCE_MS: u64 = 10_000;
/// A deadline is rounded up to a step of this part of itself, so that messages share theirs.
const DEADLINE_STEPS: u64 = 16;

/// Of the message that goes next.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Chance {
    Early,
    Last,
}

#[derive(Default)]
pub struct Custody {
    deadline_ms: Option<u64>,
    due: Schedule,
    /// Offsets that it has acked, rising, each with the time until which later ones are not overdue. A message
    /// that waits in its queue behind those that it is working through has not had its turn.
    progress: VecDeque<(Offset, u64)>,
    /// On probation, how many messages it may hold, and until when.
    window: Option<(u64, u64)>,
    /// What it has from before its probation earns it no more.
    is_earning: bool,
    /// What it was given alone, for as long as it has acked nothing.
    trial: Option<Range<Offset>>,
    /// Present on a topic with partitions.
    pub(super) seat: Option<Seat>,
    /// The chunks that it holds, each with a hash of its message's name.
    pub(super) chunks: BTreeMap<Offset, u32>,
}

impl Custody {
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
        if self.seat.as_ref().is_some_and(|seat| !seat.is_clear) {
            0
        } else {
            self.window.map_or(u64::MAX, |(count, _)| count)
        }
    }

    /// What it has been given with nothing else in its client's queue, if it has acked nothing since.
    pub fn trial(&self) -> Option<Range<Offset>> {
        self.trial.clone().filter(|_| self.seat.as_ref().is_none_or(Seat::is_alone))
    }

    /// Before its partition delivers. `next` is absent if that has nothing to deliver.
    pub(super) fn confer(&mut self, unacked: u64, next: Option<Chance>, now_ms: u64) {
        self.adjourn(unacked);
        let Some(seat) = &mut self.seat else { return };
        let wish = match (self.window, next) {
            (Some((1, _)), _) if self.trial.is_some() => Wish::KeepTrial,
            (Some((1, _)), Some(Chance::Last)) if unacked == 0 => Wish::BeginTrial,
            (_, Some(_)) => Wish::Deliver,
            (_, None) => Wish::Nothing,
        };
        if seat.confer(wish, now_ms).is_some_and(|since_ms| since_ms + PATIENCE_MS <= now_ms) {
            self.window = None;
        }
    }

    /// After its partition has delivered.
    pub fn adjourn(&mut self, unacked: u64) {
        if let Some(seat) = &mut self.seat {
            seat.report(unacked);
            if self.trial.is_none() {
                seat.end_trial();
            }
        }
    }

    /// The other chunks of the messages that have one in `range`.
    pub fn fellow_chunks(&self, range: &Range<Offset>) -> impl Iterator<Item = Range<Offset>> {
        let names: foldhash::HashSet<_> =
            self.chunks.range(range.clone()).map(|(_, name)| *name).collect();
        let is_any = !names.is_empty();
        self.chunks
            .iter()
            .take_while(move |_| is_any)
            .filter(move |(_, name)| names.contains(name))
            .map(|(offset, _)| *offset..offset + 1)
    }

    /// Its subscription has other settings, and perhaps none that would have it confer again.
    pub fn start_afresh(&mut self) {
        (self.window, self.seat) = (None, None);
    }

    pub fn begin_probation(&mut self, now_ms: u64) {
        (self.window, self.is_earning) = (Some((1, now_ms + PATIENCE_MS)), false);
    }

    pub fn end_probation(&mut self) {
        self.window = None;
    }

    fn deadline_from(&self, now_ms: u64) -> Option<u64> {
        self.deadline_ms.map(|span_ms| {
            (now_ms + span_ms).next_multiple_of(span_ms.div_ceil(DEADLINE_STEPS).max(1))
        })
    }

    /// It had `unacked` messages before these.
    pub fn take(&mut self, run: Range<Offset>, unacked: u64, now_ms: u64) {
        if let Some((count, until_ms)) = &mut self.window {
            (*until_ms, self.is_earning) = (now_ms + PATIENCE_MS, true);
            if (*count, unacked) == (1, 0) {
                self.trial = Some(run.clone());
            }
        }
        self.deadline_from(now_ms)
            .into_iter()
            .for_each(|at_ms| self.due.insert(run.clone(), at_ms));
    }

    pub fn release(&mut self, run: &Range<Offset>) {
        self.due.remove(run);
        self.chunks.extract_if(run.clone(), |_, _| true).for_each(drop);
        self.trial.take_if(|trial| trial.start < run.end && run.start < trial.end);
    }

    /// It acks so many messages from `first` on.
    pub fn note_acks(&mut self, first: Offset, acked: u64, now_ms: u64) {
        self.trial = None;
        self.seat.iter_mut().for_each(|seat| seat.note_acks(first, acked, now_ms));
        if let Some((count, until_ms)) = &mut self.window {
            (*count, *until_ms) =
                (*count + if self.is_earning { acked } else { 0 }, now_ms + PATIENCE_MS);
        }
        if let Some(until_ms) = self.deadline_from(now_ms) {
            while self.progress.pop_front_if(|(_, at_ms)| *at_ms <= now_ms).is_some() {}
            while self.progress.pop_back_if(|(offset, _)| *offset >= first).is_some() {}
            if self.progress.back().is_none_or(|(_, at_ms)| *at_ms < until_ms) {
                self.progress.push_back((first, until_ms));
            }
        }
    }

    /// Also ends a probation that has lasted long enough.
    pub fn take_overdue(&mut self, unacked: u64, now_ms: u64) -> Vec<Range<Offset>> {
        self.window.take_if(|(count, until_ms)| unacked >= *count && *until_ms <= now_ms);
        let mut overdue = self.due.take_due(now_ms);
        overdue.retain(|run| {
            let behind = self.progress.iter().rev().find(|(offset, _)| *offset < run.start);
            let moved_ms = self
                .seat
                .as_ref()
                .and_then(|seat| self.deadline_from(seat.waits_behind(run.start)?));
            let later_ms = behind
                .map(|(_, until_ms)| *until_ms)
                .max(moved_ms)
                .filter(|until_ms| *until_ms > now_ms);
            later_ms.inspect(|at_ms| self.due.insert(run.clone(), *at_ms)).is_none()
        });

        overdue
    }

    pub fn next_ms(&self, unacked: u64) -> Option<u64> {
        let patience_ms =
            self.window.filter(|(count, _)| unacked >= *count).map(|(_, until_ms)| until_ms);
        patience_ms
            .into_iter()
            .chain(self.due.next_ms())
            .chain(self.seat.as_ref().and_then(|seat| seat.retry_ms))
            .min()
    }
}
