//! The deliverable messages of a subscription, in delivery order.

use std::ops::Range;

use rangemap::RangeSet;

use super::priorities::PriorityIndex;
use super::{Bookmark, Consumer, Progress, STEPS_PER_RUN, Source};
use crate::engine::context::cache::Cached;
use crate::engine::subscriptions::pending_acks::PendingAcks;
use crate::format::batch::MAX_BATCH_MESSAGES;
use crate::types::Offset;

/// Reading this many messages that nobody needs costs less than another trip to the disk.
const NEARBY_MESSAGES: u64 = 64;

/// The messages that wait to be delivered or redelivered. Unlike the backlog in statistics, this
/// leaves out what consumers hold.
#[derive(Default)]
pub struct Backlog {
    /// No message from this offset on has been examined yet.
    pub next: Offset,
    /// Messages that were nacked, left by a consumer, or delayed and are now due. They are
    /// delivered first.
    pub replay: RangeSet<Offset>,
    pub bookmark: Bookmark,
    /// How many messages were skipped because they no longer exist.
    pub dropped: u64,
    /// Offsets that were skipped because the messages no longer exist, and that are to be acked.
    pub skipped: Vec<Range<Offset>>,
    /// Present if messages are delivered by priority, in which case `replay` also has the new messages.
    pub priorities: Option<Box<PriorityIndex>>,
}

impl Backlog {
    pub fn is_prioritized(&self) -> bool {
        self.priorities.is_some()
    }

    pub fn prioritize(&mut self, is_on: bool) {
        self.priorities = is_on.then(Box::default);
        for index in self.priorities.iter_mut() {
            self.replay.iter().for_each(|run| index.add(run.clone()));
        }
    }

    /// Makes messages below `next` wait for delivery.
    pub fn put_back(&mut self, run: Range<Offset>) {
        self.priorities.iter_mut().for_each(|index| index.add(run.clone()));
        self.replay.insert(run);
    }

    fn first_by_priority(&mut self, source: &Source<'_>) -> Result<Range<Offset>, Progress> {
        for _ in 0..STEPS_PER_RUN {
            let run = match self.first_new_run(source) {
                Ok(run) => run,
                Err(Progress::Idle) => {
                    let both = self.priorities.as_mut().zip(source.priorities);
                    let highest = both.and_then(|(index, known)| index.first(&self.replay, known));
                    return highest.or_else(|| self.replay.first().cloned()).ok_or(Progress::Idle);
                }
                Err(progress) => return Err(progress),
            };
            self.next = run.end;
            self.put_back(run);
        }
        Err(Progress::More)
    }

    fn first_run(&mut self, source: &Source<'_>) -> Result<Range<Offset>, Progress> {
        // Whether these messages come again is not known yet, and later ones must not overtake them.
        if let Some((_, end)) = source.cursor.pending().and_then(PendingAcks::cumulative)
            && self.replay.first().map_or(self.next, |run| run.start) < end
        {
            return Err(Progress::Idle);
        }
        match self.replay.first() {
            _ if self.is_prioritized() => self.first_by_priority(source),
            Some(run) => Ok(run.clone()),
            None => self.first_new_run(source),
        }
    }

    #[inline]
    fn first_new_run(&mut self, source: &Source<'_>) -> Result<Range<Offset>, Progress> {
        for _ in 0..STEPS_PER_RUN {
            let run = source.cursor.deliverable_from(self.next);
            let run = run.start..run.end.min(source.end);
            self.next = run.start;
            if run.is_empty() {
                return Err(Progress::Idle);
            }
            match source.is_waiting(run.start) {
                (true, until) => self.next = until.min(source.end),
                (false, until) => return Ok(run.start..run.end.min(until)),
            }
        }
        Err(Progress::More)
    }

    /// How far to read from disk. New messages are read ahead without limit, and a redelivery
    /// brings only other redeliveries that are close by.
    fn worth_reading(&self, run: &Range<Offset>) -> Offset {
        if run.start >= self.next {
            return Offset::MAX;
        }
        let mut until = run.end;
        for later in self.replay.overlapping(run.end..Offset::MAX).take(STEPS_PER_RUN) {
            if later.start.saturating_sub(until) > NEARBY_MESSAGES {
                break;
            }
            until = later.end;
        }
        until
    }

    /// The next messages to hand out, which lie in one entry.
    pub fn peek<'a>(
        &mut self,
        source: &Source<'a>,
    ) -> Result<(&'a Cached, Range<Offset>), Progress> {
        for _ in 0..STEPS_PER_RUN {
            let run = self.first_run(source)?;
            let (entry, end) = source.look(run.start, || self.worth_reading(&run))?;
            let run = run.start..run.end.min(end);
            if let Some(entry) = entry {
                return Ok((entry, run));
            }
            let is_compacted = source.compacted_since.is_some()
                || (source.reads_as_poll && run.start < source.retained.horizon());
            let is_lost = !is_compacted && !source.retained.aborted.contains(&run.start);
            self.dropped += if is_lost { run.end - run.start } else { 0 };
            self.skipped.push(run.clone());
            self.remove(run);
        }
        Err(Progress::More)
    }

    /// Removes `run`, which must be a prefix of what [`Backlog::peek`] returned.
    pub fn remove(&mut self, run: Range<Offset>) {
        if run.start < self.next {
            self.replay.remove(run);
        } else {
            self.next = run.end;
        }
    }

    /// Removes and returns every deliverable message of the entry that [`Backlog::peek`] returned.
    pub fn remove_entry(&mut self, entry: &Cached, source: &Source<'_>) -> Vec<Range<Offset>> {
        let (offsets, mut runs) = (entry.header.offsets(), Vec::new());
        if offsets.start < self.next {
            let back = self.replay.overlapping(&offsets);
            runs.extend(back.map(|run| run.start.max(offsets.start)..run.end.min(offsets.end)));
            self.replay.remove(offsets.clone());
        }
        while self.next < offsets.end {
            let run = source.cursor.deliverable_from(self.next);
            self.next = run.end.min(offsets.end);
            runs.extend((run.start < self.next).then_some(run.start..self.next));
        }
        if entry.is_compacted() { self.kept_of(runs, entry) } else { runs }
    }

    /// Skips the messages that a compaction has removed from their batch, and returns the rest.
    fn kept_of(&mut self, runs: Vec<Range<Offset>>, entry: &Cached) -> Vec<Range<Offset>> {
        let mut kept = Vec::new();
        for Range { mut start, end } in runs {
            while start < end {
                let next = entry.kept_from(start);
                let (list, until) = if next.start > start {
                    (&mut self.skipped, next.start)
                } else {
                    (&mut kept, next.end)
                };
                list.push(start..until.min(end));
                start = until;
            }
        }
        kept
    }

    /// Sends the consumer up to `max` messages from the front of `run`, or else the whole entry.
    pub fn deliver<'a>(
        &mut self,
        entry: &'a Cached,
        run: Range<Offset>,
        max: u64,
        to: &mut Consumer,
        source: &mut Source<'a>,
    ) -> Result<(), Progress> {
        if to.takes_entries() && source.goes_whole(entry) {
            let runs = self.remove_entry(entry, source);
            source.deliver_whole(to, entry, &runs);
            return Ok(());
        }
        let same_until = source.cursor.redeliveries_at(run.start).1;
        let mut run =
            run.start..run.end.min(same_until).min(run.start + max.min(MAX_BATCH_MESSAGES.into()));
        if to.takes_locks() {
            run = source.deliver_locked(to, entry, run.clone())?;
        } else {
            let readable = source.readable_by(to, entry)?;
            source.deliver(to, readable, run.clone(), self.bookmark.slice(readable, run.clone()));
        }
        self.remove(run);
        Ok(())
    }
}
