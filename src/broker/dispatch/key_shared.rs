//! Key-shared subscriptions: each key goes to one consumer, message by message, unless its entry
//! goes whole.
//!
//! When a key changes owner, its messages are parked until the old owner holds none of them. No
//! other key waits. Nor does a consumer without permits hold up the others, until a bounded number
//! of messages is waiting for it.

use std::collections::BTreeMap;
use std::ops::Range;

use foldhash::HashMap;

use super::key_owners::KeyOwners;
use super::source::Keyed;
use super::{Backlog, Consumer, Consumers, Progress, STEPS_PER_RUN, Source};
use crate::broker::cache::Cached;
use crate::model::batch::MAX_BATCH_MESSAGES;
use crate::model::{ErrorCode, Offset};

/// Messages that have been given an owner and not yet sent. Each costs about 50 bytes.
pub const MAX_WAITING: usize = 100_000;
/// Messages that one consumer may hold unacked, for the same reason.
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

/// Why some keys' messages wait, whatever becomes of the others.
pub enum StuckKeys {
    /// The key has a new owner, and the old one holds its message at `offset`.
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
    /// Whether a key that changes owner goes to the new one at once.
    allows_disorder: bool,
    /// The first message that was passed over because nobody had chosen its key.
    unowned_from: Option<Offset>,
    owners: BTreeMap<u64, Owner>,
    holds: HashMap<u32, Hold>,
    /// With the consumer of each.
    delivered: BTreeMap<Offset, (Keyed, u64)>,
    /// Queued and parked.
    waiting: usize,
    last_served: u64,
    /// Set when the ring has changed, with the queues of those who left. Owners are found again at
    /// the next run, so that many joins and leaves together cost one pass.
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
        // What nobody owned was not kept, so that any amount of it holds up nothing. It is found again.
        if let Some(from) = self.unowned_from.take().filter(|_| consumer.takes_acks) {
            let lowest = self
                .lowest_waiting()
                .into_iter()
                .chain(backlog.replay.first().map(|run| run.start));
            backlog.next = lowest.fold(from.min(backlog.next), Offset::min);
            backlog.replay.clear();
            self.owners.values_mut().for_each(|owner| owner.queue.clear());
            (self.waiting, self.unsettled) = (0, None);
        }
        self.keys.join(id, consumer);
        self.owners.insert(id, Owner::default());
        self.unsettled.get_or_insert_default();
    }

    /// It has given back all that it held.
    pub fn leave(&mut self, id: u64, consumer: &Consumer) {
        self.keys.leave(id, consumer);
        let queue = self.owners.remove(&id).unwrap_or_default().queue;
        if consumer.slots.is_empty() {
            self.unsettled.get_or_insert_default().extend(queue);
        } else {
            queue.into_iter().for_each(|(offset, message)| self.assign(offset, message));
        }
    }

    pub fn restart(&mut self) {
        self.owners.values_mut().for_each(|owner| *owner = Owner::default());
        (self.holds, self.delivered, self.waiting, self.unsettled, self.unowned_from) =
            Default::default();
    }

    /// Returns whether a message that was waiting may now go.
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

    /// One delivered message of the key is no longer held.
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
                // One that was given back can be seen again, on the way to what nobody owned.
                let known = self.owners.entry(owner).or_default().queue.insert(offset, message);
                self.waiting -= usize::from(known.is_some());
            }
        }
    }

    /// Finds every waiting message its owner again, after the ring has changed.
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
        if let Some(orphans) = self.unsettled.take() {
            self.reassign(orphans);
        }
        let mut steps = 0;
        loop {
            let (mut hungry, mut stop) = (false, Progress::Idle);
            let in_turn =
                consumers.range(self.last_served + 1..).chain(consumers.range(..=self.last_served));
            for id in in_turn.map(|(id, _)| *id).collect::<Vec<_>>() {
                let consumer = consumers.get_mut(&id).expect("listed above");
                match self.serve(id, consumer, backlog, source, &mut steps) {
                    Ok(has_room) => hungry |= has_room,
                    Err(Progress::More) => {
                        self.last_served = id;
                        return Ok(());
                    }
                    Err(needs) => stop = needs,
                }
            }
            if !hungry || self.waiting >= MAX_WAITING || stop != Progress::Idle {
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

    fn sort_out(&mut self, offset: Offset, message: Keyed) {
        // It may be seen a second time, on the way to what nobody owned.
        if !self.delivered.contains_key(&offset) {
            self.waiting += 1;
            self.assign(offset, message);
        }
    }

    /// Sends a consumer what is queued for it. Returns whether it could take more than there was.
    fn serve(
        &mut self,
        id: u64,
        consumer: &mut Consumer,
        backlog: &mut Backlog,
        source: &mut Source<'_>,
        steps: &mut usize,
    ) -> Result<bool, Progress> {
        while let Some(owner) = self.owners.get_mut(&id)
            && owner.unacked < MAX_UNACKED
            && source.is_ready(consumer)
        {
            let Some((&first, _)) = owner.queue.first_key_value() else {
                return Ok(true);
            };
            if *steps >= 4 * STEPS_PER_RUN {
                return Err(Progress::More);
            }
            *steps += 1;
            // It may have been acked while it waited, by a consumer that had it before a reconnect.
            let unacked = source.cursor.unacked_from(first);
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
        Ok(false)
    }

    /// Moves a message from the consumer's queue to its holds.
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
                unacked = source.cursor.unacked_from(offset);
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
