//! Converts between the message ids under which entries are delivered and offsets.
//!
//! An id is a delivery's first offset, and does not say how many messages the delivery has. A
//! consumer's own deliveries are remembered. For any other id the entry is examined, and read from
//! disk if necessary.

use std::ops::Range;

use super::Subscription;
use super::cursor::Cursor;
use crate::engine::context::cache::Cache;
use crate::engine::partition::Partition;
use crate::engine::partition::retained::EntryLookup;
use crate::engine::request::entries::{
    EntryAcks, EntryRef, EntryShape, MessageSelection, Positions, SeekTarget,
};
use crate::format::Layout;
use crate::types::{Offset, TrackId};

/// The entry that must be read from disk before an id can be resolved, and the offsets that are
/// worth reading with it.
pub struct NeedsRead(pub TrackId, pub Range<Offset>);

/// Resolves the ids of one partition, from the cache alone.
#[derive(Clone, Copy)]
pub struct EntryIds<'a> {
    pub partition: &'a Partition,
    pub cache: &'a Cache,
}

impl EntryIds<'_> {
    /// The end of what can be read back.
    fn stored_end(&self) -> Offset {
        if self.partition.non_persistent { 0 } else { self.partition.committed }
    }

    /// The end of what can have been delivered.
    fn visible_end(&self) -> Offset {
        self.stored_end().min(self.partition.visible_end())
    }

    /// Makes sure that the entry at `offset` is in the cache, if there is one.
    pub fn load(&self, offset: Offset) -> Result<(), NeedsRead> {
        match self.partition.retained.look(self.cache, offset, None) {
            EntryLookup::OnDisk(track) if offset < self.visible_end() => {
                Err(NeedsRead(track, offset..offset + 1))
            }
            _ => Ok(()),
        }
    }

    /// Advances `from` to the subscription's next unacked entry after skipping `skip` of them, and
    /// loads that entry.
    pub fn find_unacked(
        &self,
        cursor: &Cursor,
        from: &mut Offset,
        skip: &mut u32,
    ) -> Result<(), NeedsRead> {
        loop {
            *from = cursor.unacked_from(*from).start;
            let kept = self.partition.retained.next_kept(*from);
            if std::mem::replace(from, kept) < kept {
                continue;
            }
            let Some(shape) = self.shape(*from, Offset::MAX)?.filter(|_| *skip > 0) else {
                return self.load(*from);
            };
            *from = shape.unit(*from, false).end;
            *skip -= 1;
        }
    }

    /// The shape of the entry that holds `offset`, if `offset` is below the end. A disk read also
    /// fetches the entries up to `until`. A deleted message counts as an entry of its own.
    pub fn shape(&self, offset: Offset, until: Offset) -> Result<Option<EntryShape>, NeedsRead> {
        if offset >= self.stored_end() {
            return Ok(None);
        }
        let found = self.partition;
        if let Some(last) = found.last.filter(|last| last.offsets().contains(&offset)) {
            return Ok(Some(last));
        }
        let holder = match found.retained.look(self.cache, offset, Some(0)) {
            EntryLookup::OnDisk(track) => {
                return Err(NeedsRead(track, offset..until.max(offset + 1)));
            }
            EntryLookup::Entry(entry, _) => Some(entry),
            // A compaction may have kept other messages of the same batch.
            EntryLookup::Gone(_) => {
                found.retained.compacted_track().and_then(|track| self.cache.get(track, offset))
            }
        };
        let shape = holder
            .map(|entry| EntryShape::of(&entry.header))
            .filter(|shape| shape.first_offset <= offset);
        Ok(Some(shape.unwrap_or(EntryShape {
            first_offset: offset,
            count: 1,
            layout: Layout::default(),
        })))
    }

    /// Resolves the place to an offset.
    pub fn resolve(&self, splits: bool, place: &mut SeekTarget) -> Result<(), NeedsRead> {
        let offset = match place {
            SeekTarget::Offset(_) => return Ok(()),
            SeekTarget::After(id) => self.shape(*id, 0)?.map(|shape| shape.unit(*id, splits).end),
            SeekTarget::At(EntryRef { id, part }) => self.shape(*id, 0)?.map(|shape| {
                if shape.first_offset == *id && shape.layout.has_entry_ids() {
                    id.saturating_add(part.first_index()).min(shape.offsets().end)
                } else if shape.goes_whole(splits) {
                    shape.offsets().end
                } else {
                    *id
                }
            }),
        };
        // An id just at the end is that of the next message.
        let end = self.stored_end();
        let at_end = matches!(place, SeekTarget::At(at) if at.id == end);
        *place = SeekTarget::Offset(offset.unwrap_or(if at_end { end } else { Offset::MAX }));
        Ok(())
    }

    /// Like `resolve`, but also loads the entry at that offset for [`EntryIds::is_inside_batch`].
    pub fn resolve_and_load(&self, splits: bool, place: &mut SeekTarget) -> Result<(), NeedsRead> {
        self.resolve(splits, place)?;
        self.shape(place.offset(), 0).map(drop)
    }

    /// Whether a cursor at the offset would have a part of a Pulsar batch left.
    pub fn is_inside_batch(&self, offset: Offset) -> bool {
        matches!(self.shape( offset, 0), Ok(Some(shape)) if shape.unit(offset, false).start < offset)
    }

    /// Fills in `found`. `since` is present for a consumer that reads compacted, whose last id must
    /// be an id that the consumer will receive.
    pub fn find_positions(
        &self,

        subscription: Option<&Subscription>,
        since: Option<Offset>,
        found: &mut Positions,
    ) -> Result<(), NeedsRead> {
        let splits = subscription.is_some_and(|subscription| subscription.splits);
        let retained = &self.partition.retained;
        if found.last.is_none() {
            let last = match (retained.last_kept(self.visible_end()), retained.compacted_for(since))
            {
                (last, Some((compacted, below))) if last < Some(below) => compacted.last,
                (Some(last), _) => self.shape(last, 0)?.map(|shape| (last, shape)),
                (None, _) => None,
            };
            found.last = last.map(|(last, shape)| {
                let is_batch = shape.layout.has_batch_indexes();
                let index = (is_batch && shape.goes_whole(splits))
                    .then(|| (last - shape.first_offset) as u32);
                (shape.unit(last, splits).start, index)
            });
        }
        if let Some(acked) = subscription.and_then(|one| one.cursor.floor().checked_sub(1))
            && let Some(shape) = self.shape(acked, 0)?
        {
            let unit = shape.unit(acked, splits);
            // Clients only compare this id with others, so any id below a partly acked batch will
            // do.
            let passed =
                if unit.end == acked + 1 { Some(unit.start) } else { unit.start.checked_sub(1) };
            found.passed = passed.min(found.last.map(|(id, _)| id));
        }
        Ok(())
    }

    /// Resolves the entries that `acks` names to offsets, as far as the cache allows.
    pub fn resolve_acks(
        &self,
        subscription: &Subscription,
        consumer: u64,
        acks: &mut EntryAcks,
    ) -> Result<(), NeedsRead> {
        let Some(dispatcher) = subscription.dispatcher.as_deref() else { return Ok(()) };
        let Some(consumer) = dispatcher.consumer(consumer) else { return Ok(()) };
        // Pulsar ignores a cumulative ack that it cannot honour, and clients rely on that.
        if !subscription.takes_acks
            || (acks.is_cumulative && !dispatcher.kind().allows_cumulative_acks())
        {
            acks.entries.clear();
        }
        let end = self.visible_end();
        let until = acks.entries.first().map_or(0, |highest| highest.id.saturating_add(1));
        while let Some(EntryRef { id, part }) = acks.entries.last().filter(|next| next.id < end) {
            let unacked = subscription.cursor.unacked_from(*id).start;
            let unit = if let Some(unit) = consumer.delivery_of(*id) {
                unit
            } else if unacked >= end
                || consumer.delivery_of(unacked).is_some_and(|next| next.start > *id)
            {
                // The delivery that this id names has already been acked.
                *id..*id
            } else {
                let shape = self.shape(*id, until)?;
                shape.map_or(*id..*id, |shape| shape.unit(*id, subscription.splits))
            };
            let EntryAcks { below, ranges, has_missed, transaction, .. } = acks;
            // A transaction must learn of every message that it cannot ack.
            let is_strict = transaction.is_some() && !acks.is_cumulative;
            *has_missed |= is_strict && (unit.is_empty() || unit.start < *id);
            let mut add = |run: Range<Offset>| match ranges.last_mut() {
                _ if !is_strict && subscription.cursor.unacked_from(run.start).start >= run.end => {
                }
                Some(last) if last.end == run.start => last.end = run.end,
                _ => ranges.push(run),
            };
            match part {
                MessageSelection::Only(index) if acks.is_cumulative && unit.start == *id => {
                    *below = unit.end.min(id + u64::from(*index) + 1).max(*below);
                }
                _ if acks.is_cumulative && unit.start < *id => *below = unit.end.max(*below),
                _ if acks.is_cumulative => {
                    *below = unit.start.max(*below);
                    part.runs(unit, add);
                }
                _ if unit.start < *id => {}
                // The rest of the entry may have been delivered to other consumers.
                _ if subscription.splits && unit.end > id + 1 => {
                    *has_missed |=
                        unacked < unit.end && consumer.held_in(unit.clone()).next().is_none();
                    part.runs(unit, |run| consumer.held_in(run).for_each(&mut add));
                }
                _ => part.runs(unit, add),
            }
            acks.entries.pop();
        }
        Ok(())
    }
}
