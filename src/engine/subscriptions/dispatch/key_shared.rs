//! Key-shared subscriptions: all messages of a key are delivered to one consumer. Messages are
//! assigned one by one, unless their entry is delivered whole.
//!
//! When a key changes owner, its messages are parked until the old owner holds no unacked message
//! of that key. Other keys do not wait. A consumer without permits does not block the other
//! consumers either, until the limit on waiting messages is reached.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use foldhash::HashMap;

use super::key_owners::KeyOwners;
use super::source::Keyed;
use super::{Backlog, Consumer, Consumers, Progress, STEPS_PER_RUN, Source};
use crate::engine::context::cache::Cached;
use crate::format::batch::MAX_BATCH_MESSAGES;
use crate::types::{ErrorCode, Offset};

/// The limit on messages that are assigned but not yet sent. Each costs about 50 bytes.
pub const MAX_WAITING: usize = 100_000;
/// The limit on one consumer's unacked messages, which also bounds memory.
pub const MAX_UNACKED: usize = 50_000;

/// A key with messages that are delivered and not acked.
struct Hold {
    consumer: u64,
    unacked: u32,
    /// Later messages of the key, if it has a new owner.
    parked: Vec<(Offset, Keyed)>,
}

#[derive(Default)]
struct Owner {
    queue: BTreeMap<Offset, Keyed>,
    unacked: usize,
}

/// Why the messages of some keys are blocked, regardless of other keys.
pub enum StuckKeys {
    /// The key has a new owner, but the old owner still holds the key's message at `offset`.
    Held {
        holder: u64,
        offset: Offset,
        waiting: u64,
    },
    Queued {
        owner: u64,
        waiting: u64,
    },
    Unowned(Offset),
}

#[derive(Default)]
pub struct KeyShared {
    keys: KeyOwners,
    /// Whether a key that changes owner is delivered to the new owner at once.
    allows_disorder: bool,
    /// The first message that was skipped because no consumer had chosen its key.
    unowned_from: Option<Offset>,
    owners: BTreeMap<u64, Owner>,
    /// The consumers that may have permits, and those that may have both permits and queued
    /// messages. A run visits no others, so its cost does not grow with their number.
    granted: BTreeSet<u64>,
    servable: BTreeSet<u64>,
    holds: HashMap<u32, Hold>,
    /// The delivered, unacked messages, each with its consumer.
    delivered: BTreeMap<Offset, (Keyed, u64)>,
    /// The number of queued and parked messages.
    waiting: usize,
    last_served: u64,
    /// Set when the ring has changed, and holds the queued messages of the consumers that left.
    /// Messages are reassigned at the next run, so that many joins and leaves together cost one
    /// pass.
    unsettled: Option<Vec<(Offset, Keyed)>>,
}

impl KeyShared {
    pub fn lowest_waiting(&self) -> Option<Offset> {
        self.owners.values().filter_map(|owner| owner.queue.keys().next()).min().copied()
    }

    pub fn stuck(&self, takes_none: impl Fn(u64) -> bool) -> Option<StuckKeys> {
        let parked = self.holds.iter().filter(|(_, hold)| !hold.parked.is_empty());
        let held = parked.max_by_key(|(_, hold)| hold.parked.len()).and_then(|(hash, hold)| {
            let (offset, _) =
                self.delivered.iter().find(|(_, (message, _))| message.hash == *hash)?;
            Some(StuckKeys::Held {
                holder: hold.consumer,
                offset: *offset,
                waiting: hold.parked.len() as u64,
            })
        });
        let queued = || {
            let stuck =
                self.owners.iter().filter(|(id, one)| !one.queue.is_empty() && takes_none(**id));
            let (owner, one) = stuck.max_by_key(|(_, one)| one.queue.len())?;
            Some(StuckKeys::Queued { owner: *owner, waiting: one.queue.len() as u64 })
        };
        held.or_else(queued).or(self.unowned_from.map(StuckKeys::Unowned))
    }

    pub fn objection(&self, consumer: &Consumer) -> Option<(ErrorCode, String)> {
        if self.allows_disorder != consumer.allows_disorder {
            let why = "cannot mix consumers that keep each key's order with those that do not";
            return Some((ErrorCode::InUse, why.into()));
        }
        self.keys.objection(consumer)
    }

    pub fn join(&mut self, id: u64, consumer: &Consumer, backlog: &mut Backlog) {
        self.allows_disorder = consumer.allows_disorder;
        // Messages without an owner were not queued, so that any number of them blocks nothing.
        // Rewind to find them again.
        if let Some(from) = self.unowned_from.take().filter(|_| consumer.takes_acks) {
            let lowest = self
                .lowest_waiting()
                .into_iter()
                .chain(backlog.replay.first().map(|run| run.start));
            backlog.next = lowest.fold(from.min(backlog.next), Offset::min);
            backlog.replay.clear();
            self.owners.values_mut().for_each(|owner| owner.queue.clear());
            self.waiting = 0;
            self.unsettled = None;
        }
        self.keys.join(id, consumer);
        self.owners.insert(id, Owner::default());
        self.unsettled.get_or_insert_default();
    }

    /// Removes a consumer, which must already have returned all its unacked messages.
    pub fn leave(&mut self, id: u64, consumer: &Consumer) {
        self.keys.leave(id, consumer);
        self.granted.remove(&id);
        self.servable.remove(&id);
        let queue = self.owners.remove(&id).unwrap_or_default().queue;
        if consumer.slots.is_empty() {
            self.unsettled.get_or_insert_default().extend(queue);
        } else {
            queue.into_iter().for_each(|(offset, message)| self.assign(offset, message));
        }
    }

    pub fn grant(&mut self, id: u64) {
        self.granted.insert(id);
        self.servable.insert(id);
    }

    pub fn restart(&mut self) {
        self.owners.values_mut().for_each(|owner| *owner = Owner::default());
        (self.holds, self.delivered, self.waiting, self.unsettled, self.unowned_from) =
            Default::default();
    }

    /// Applies an ack. Returns whether a waiting message may now be deliverable.
    pub fn ack(&mut self, range: Range<Offset>) -> bool {
        let acked: Vec<_> = self.delivered.extract_if(range, |_, _| true).collect();
        acked
            .into_iter()
            .fold(false, |freed, (_, (message, holder))| self.release(message.hash, holder) | freed)
    }

    pub fn give_back(&mut self, range: &Range<Offset>) {
        let messages: Vec<_> = self.delivered.extract_if(range.clone(), |_, _| true).collect();
        for (offset, (message, holder)) in messages {
            self.release(message.hash, holder);
            self.waiting += 1;
            self.assign(offset, message);
        }
    }

    /// Records that one delivered message of the key is no longer held. Returns whether a waiting
    /// message may now be deliverable.
    fn release(&mut self, hash: u32, holder: u64) -> bool {
        let hold = self.holds.get_mut(&hash).expect("every delivered message is counted");
        let owner = self
            .owners
            .get_mut(&holder)
            .expect("a consumer gives everything back before it leaves");
        let was_at_limit = owner.unacked >= MAX_UNACKED;
        owner.unacked -= 1;
        hold.unacked -= 1;
        if hold.unacked > 0 {
            return was_at_limit;
        }
        let parked = self.holds.remove(&hash).map(|hold| hold.parked).unwrap_or_default();
        let frees_some = was_at_limit || !parked.is_empty();
        parked.into_iter().for_each(|(offset, message)| self.assign(offset, message));
        frees_some
    }

    fn assign(&mut self, offset: Offset, message: Keyed) {
        let Some(owner) = self.keys.owner(message.hash) else {
            self.unowned_from = Some(self.unowned_from.map_or(offset, |from| from.min(offset)));
            self.waiting -= 1;
            return;
        };
        match self.holds.get_mut(&message.hash) {
            Some(hold) if hold.consumer != owner && !self.allows_disorder => {
                hold.parked.push((offset, message))
            }
            _ => {
                // A message that was returned for redelivery can be seen again after a rewind to
                // unowned messages.
                let queue = &mut self.owners.entry(owner).or_default().queue;
                self.servable.extend(queue.is_empty().then_some(owner));
                self.waiting -= usize::from(queue.insert(offset, message).is_some());
            }
        }
    }

    /// Assigns every waiting message to an owner again, after the ring has changed.
    fn reassign(&mut self, mut messages: Vec<(Offset, Keyed)>) {
        self.owners
            .values_mut()
            .for_each(|owner| messages.extend(std::mem::take(&mut owner.queue)));
        self.holds.values_mut().for_each(|hold| messages.append(&mut hold.parked));
        messages.into_iter().for_each(|(offset, message)| self.assign(offset, message));
    }

    pub(super) fn run(
        &mut self,
        consumers: &mut Consumers,
        backlog: &mut Backlog,
        source: &mut Source<'_>,
    ) -> Result<(), Progress> {
        if let Some(orphans) = self.unsettled.take().filter(|_| self.waiting > 0) {
            self.reassign(orphans);
        }
        let mut steps = 0;
        loop {
            let (mut stop, after) = (Progress::Idle, self.last_served + 1);
            let in_turn = self.servable.range(after..).chain(self.servable.range(..after));
            for id in in_turn.copied().collect::<Vec<_>>() {
                let consumer = consumers.get_mut(&id).expect("a consumer that leaves is removed");
                match self.serve(id, consumer, backlog, source, &mut steps) {
                    Ok(()) if consumer.has_permits() && !self.owners[&id].queue.is_empty() => {}
                    Ok(()) => _ = self.servable.remove(&id),
                    Err(Progress::More) => {
                        self.last_served = id;
                        return Ok(());
                    }
                    Err(needs) => stop = needs,
                }
            }
            if stop != Progress::Idle
                || self.waiting >= MAX_WAITING
                || !self.has_hungry(consumers, source)
            {
                return Err(stop);
            }
            if steps >= STEPS_PER_RUN {
                return Ok(());
            }
            let (entry, run) = backlog.peek(source)?;
            steps += 1 + (run.end - run.start) as usize / 64;
            if let Some(hash) = source.entry_hash(entry) {
                let offsets = backlog.remove_entry(entry, source).into_iter().flatten();
                offsets
                    .for_each(|offset| self.sort_out(offset, Keyed { hash, ..Keyed::default() }));
            } else {
                let messages = backlog.bookmark.keyed(source.readable(entry)?, run.clone());
                run.clone()
                    .zip(messages)
                    .for_each(|(offset, message)| self.sort_out(offset, message));
                backlog.remove(run);
            }
        }
    }

    /// Whether some consumer is ready for a message, and has none queued.
    fn has_hungry(&mut self, consumers: &Consumers, source: &mut Source<'_>) -> bool {
        let mut spent = Vec::new();
        let has_hungry = self.granted.iter().any(|id| {
            let (consumer, owner) = (&consumers[id], &self.owners[id]);
            spent.extend((!consumer.has_permits()).then_some(*id));
            owner.queue.is_empty() && owner.unacked < MAX_UNACKED && source.is_ready(consumer)
        });
        spent.iter().for_each(|id| _ = self.granted.remove(id));
        has_hungry
    }

    fn sort_out(&mut self, offset: Offset, message: Keyed) {
        // A message may be seen a second time after a rewind to unowned messages.
        if !self.delivered.contains_key(&offset) {
            self.waiting += 1;
            self.assign(offset, message);
        }
    }

    /// Sends a consumer its queued messages.
    fn serve(
        &mut self,
        id: u64,
        consumer: &mut Consumer,
        backlog: &mut Backlog,
        source: &mut Source<'_>,
        steps: &mut usize,
    ) -> Result<(), Progress> {
        while let Some(owner) = self.owners.get_mut(&id)
            && owner.unacked < MAX_UNACKED
            && let Some((&first, _)) = owner.queue.first_key_value()
            && source.is_ready(consumer)
        {
            if *steps >= 4 * STEPS_PER_RUN {
                return Err(Progress::More);
            }
            *steps += 1;
            // The message may have been acked while queued, by a consumer that received it before a
            // reconnect.
            let unacked = source.cursor.deliverable_from(first);
            let entry = if unacked.start == first {
                source.entry(first, || {
                    owner.queue.keys().next_back().map_or(first, |last| last + 1)
                })?
            } else {
                None
            };
            let Some(entry) = entry else {
                backlog.dropped += u64::from(unacked.start == first);
                owner.queue.pop_first();
                self.waiting -= 1;
                continue;
            };

            if consumer.takes_entries() && source.goes_whole(entry) {
                self.send_whole(id, consumer, entry, source);
            } else {
                let allowed = source
                    .most(consumer, entry)
                    .min((MAX_UNACKED - owner.unacked) as u64)
                    .min(MAX_BATCH_MESSAGES.into());
                let same_until = source.cursor.redeliveries_at(first).1;
                let limit = entry
                    .header
                    .offsets()
                    .end
                    .min(unacked.end)
                    .min(same_until)
                    .min(first + allowed);
                self.send_run(id, consumer, entry, first..limit, source)?;
            }
        }
        Ok(())
    }

    /// Removes a message from the consumer's queue and, if `is_held`, records it as unacked.
    fn take(&mut self, id: u64, offset: Offset, is_held: bool) -> Option<Keyed> {
        let owner = self.owners.get_mut(&id)?;
        let message = owner.queue.remove(&offset)?;
        self.waiting -= 1;
        if is_held {
            let hold = Hold { consumer: id, unacked: 0, parked: Vec::new() };
            self.holds.entry(message.hash).or_insert(hold).unacked += 1;
            self.delivered.insert(offset, (message, id));
            owner.unacked += 1;
        }
        Some(message)
    }

    /// Sends the messages from the start of `run` that are queued for the consumer without a gap.
    fn send_run<'a>(
        &mut self,
        id: u64,
        to: &mut Consumer,
        entry: &'a Cached,
        run: Range<Offset>,
        source: &mut Source<'a>,
    ) -> Result<(), Progress> {
        let readable = source.readable(entry)?;
        let (mut next, mut bytes) = (run.start, 0..0);
        while next < run.end
            && let Some(message) = self.take(id, next, to.takes_acks)
        {
            let start = if next == run.start { message.start as usize } else { bytes.start };
            bytes = start..message.end as usize;
            next += 1;
        }
        let bytes = readable.converted.map_or(bytes, |converted| converted.locate(run.start..next));
        source.deliver(to, readable, run.start..next, readable.entry.body.slice(bytes));
        Ok(())
    }

    fn send_whole(&mut self, id: u64, to: &mut Consumer, entry: &Cached, source: &mut Source<'_>) {
        let queued: Vec<_> = self.owners[&id]
            .queue
            .range(entry.header.offsets())
            .map(|(offset, _)| *offset)
            .collect();
        let (mut runs, mut unacked) = (Vec::<Range<Offset>>::new(), 0..0);
        for offset in queued {
            if offset >= unacked.end {
                unacked = source.cursor.deliverable_from(offset);
            }
            self.take(id, offset, to.takes_acks && unacked.contains(&offset));
            match runs.last_mut() {
                _ if !unacked.contains(&offset) => {}
                Some(last) if last.end == offset => last.end += 1,
                _ => runs.push(offset..offset + 1),
            }
        }
        source.deliver_whole(to, entry, &runs);
    }
}
