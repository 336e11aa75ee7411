//! Shared subscriptions: consumers with permits take turns, highest priority first. A batch is
//! divided among the consumers where possible, so that a producer's batching does not decide how
//! work is spread. All the chunks of a message are delivered to the same consumer.

use std::collections::{BTreeSet, VecDeque};
use std::ops::Range;

use foldhash::HashMap;

use super::{Backlog, Consumer, Consumers, Progress, STEPS_PER_RUN, Source};
use crate::format::{ChunkMark, Entry};
use crate::types::Offset;

/// The limit on chunked messages in progress. If it is reached, the likely cause is messages whose
/// last chunk never arrived.
const MAX_CHUNKED: usize = 10_000;

#[derive(Default)]
pub struct Shared {
    last_served: u64,
    /// The priority and id of each consumer that may have permits, so that a run does not visit the
    /// others.
    granted: BTreeSet<(i32, u64)>,
    /// The consumers that may have chunks reserved.
    reserving: BTreeSet<u64>,
    /// The consumer of each message that has chunks still to come, by a hash of the message's name.
    chunked: HashMap<u64, u64>,
}

impl Shared {
    pub fn grant(&mut self, id: u64, consumer: &Consumer) {
        self.granted.insert((consumer.priority, id));
    }

    pub(super) fn lowest_reserved(&self, consumers: &Consumers) -> Option<Offset> {
        self.reserving.iter().filter_map(|id| Some(consumers[id].reserved.first()?.start)).min()
    }

    /// The ready consumers of the best priority that has any, in turn, and whether there may be more
    /// ready consumers than those.
    fn find_ready(
        &mut self,
        consumers: &Consumers,
        source: &mut Source<'_>,
    ) -> (VecDeque<u64>, bool) {
        let (mut ready, mut spent) = (VecDeque::new(), Vec::new());
        let mut next_priority = self.granted.first().map(|(priority, _)| *priority);
        while let Some(priority) = next_priority.filter(|_| ready.is_empty()) {
            let later = self.granted.range((priority, self.last_served + 1)..=(priority, u64::MAX));
            let earlier = self.granted.range((priority, 0)..=(priority, self.last_served));
            for &(_, id) in later.chain(earlier) {
                if !consumers[&id].has_permits() {
                    spent.push((priority, id));
                } else if consumers[&id].is_served() && source.is_ready(&consumers[&id]) {
                    ready.push_back(id);
                }
                if ready.len() >= STEPS_PER_RUN {
                    break;
                }
            }
            next_priority = self.granted.range((priority, u64::MAX)..).next().map(|next| next.0);
        }
        spent.iter().for_each(|one| _ = self.granted.remove(one));
        let has_others = next_priority.is_some() || ready.len() >= STEPS_PER_RUN;
        (ready, has_others)
    }

    pub(super) fn run(
        &mut self,
        consumers: &mut Consumers,
        backlog: &mut Backlog,
        source: &mut Source<'_>,
    ) -> Result<(), Progress> {
        for id in &self.reserving {
            let consumer = consumers.get_mut(id).expect("a consumer that leaves is removed");
            while !consumer.reserved.is_empty() && source.is_ready(consumer) {
                deliver_reserved(consumer, source)?;
            }
        }
        self.reserving.retain(|id| !consumers[id].reserved.is_empty());
        let (mut ready, has_others) = self.find_ready(consumers, source);
        // The run being divided, and the number of messages that each consumer gets from it.
        let mut dividing = (0..0, 0);
        for _ in 0..STEPS_PER_RUN {
            let Some(id) = ready.pop_front() else {
                return if has_others && dividing.1 > 0 { Ok(()) } else { Err(Progress::Idle) };
            };
            let consumer = &consumers[&id];
            if !source.is_ready(consumer) {
                continue;
            }
            source.reads_as_poll = consumer.takes_locks();
            let (entry, run) = backlog.peek(source)?;
            if !dividing.0.contains(&run.start) {
                dividing = (run.clone(), (run.end - run.start).div_ceil(ready.len() as u64 + 1));
            }
            let max = source.most(consumer, entry).min(dividing.1);
            // Convert the entry first, because the chunk's assignment to a consumer cannot be
            // repeated.
            if consumer.takes_locks() && source.cache.has_converted_enough() {
                return Err(Progress::More);
            } else if !consumer.takes_entries() && !consumer.takes_locks() {
                source.readable_by(consumer, entry)?;
            }
            if let Some(owner_id) = self.chunk_owner(entry, id)
                && let Some(owner) = consumers.get_mut(&owner_id)
            {
                owner.reserved.insert(run.clone());
                self.reserving.insert(owner_id);
                backlog.remove(run);
                return Ok(());
            }
            backlog.deliver(
                entry,
                run,
                max,
                consumers.get_mut(&id).expect("listed above"),
                source,
            )?;
            self.last_served = id;
            ready.push_back(id);
        }
        Ok(())
    }

    /// The consumer that must receive the entry, if the entry is a chunk that belongs to a consumer
    /// other than `next`.
    fn chunk_owner(&mut self, entry: &Entry, next: u64) -> Option<u64> {
        let chunk = ChunkMark::of(entry)?;
        if self.chunked.len() >= MAX_CHUNKED {
            self.chunked.clear();
        }

        let owner = self.chunked.remove(&chunk.message).filter(|_| !chunk.is_first).unwrap_or(next);
        self.chunked.extend((!chunk.is_last).then_some((chunk.message, owner)));
        (owner != next).then_some(owner)
    }

    pub fn leave(&mut self, id: u64, consumer: &Consumer) {
        self.chunked.retain(|_, owner| *owner != id);
        self.granted.remove(&(consumer.priority, id));
        self.reserving.remove(&id);
    }
}

fn deliver_reserved(to: &mut Consumer, source: &mut Source<'_>) -> Result<(), Progress> {
    let Some(&Range { start, end }) = to.reserved.first() else { return Ok(()) };
    let chunk = start..start + 1;
    if source.cursor.deliverable_from(start).start == start
        && let Some(entry) = source.entry(start, || end)?
    {
        if to.takes_entries() {
            source.deliver_whole(to, entry, std::slice::from_ref(&chunk));
        } else if to.takes_locks() {
            source.deliver_locked(to, entry, chunk.clone())?;
        } else {
            let readable = source.readable(entry)?;
            source.deliver(to, readable, chunk.clone(), readable.entry.body.clone());
        }
    }
    to.reserved.remove(chunk);

    Ok(())
}
