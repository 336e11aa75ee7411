//! Turning the ids that entries go out under into offsets, and back.
//!
//! An id is a delivery's first offset, and does not say how many messages follow it. A consumer's
//! own deliveries are remembered. For any other id the entry is looked at, on disk if need be.

use std::ops::Range;

use super::deferred::Wait;
use super::holdings::Look;
use super::terms::{EntryAcks, EntryRef, Part, Place, Positions, Shape};
use super::{AdminOp, Broker, Call, Op, Subscription, SubscriptionId};
use crate::model::{Layout, Offset, PartitionId};

impl Broker {
    /// Rewrites a request until it needs nothing but memory, keeping its progress in it. One that
    /// will be refused is left as it is.
    pub(super) fn prepare(&self, call: Call, op: &mut Op, may_probe: bool) -> Result<(), Wait> {
        let own = || {
            let (id, consumer) = self.consumer(call).ok()?;
            Some((self.subscriptions.get(&id)?, consumer))
        };
        match op {
            Op::AckEntries(acks) => {
                own().map_or(Ok(()), |(found, consumer)| self.prepare_acks(found, consumer, acks))
            }
            Op::Seek(place) => {
                own().map_or(Ok(()), |(found, _)| self.settle(found.partition, found.splits, place))
            }
            Op::Positions(positions) => own().map_or(Ok(()), |(found, consumer)| {
                let since = found
                    .dispatcher
                    .as_ref()
                    .and_then(|live| live.consumer(consumer)?.compacted_since);
                self.find_positions(found.partition, Some(found), since, positions)
            }),
            Op::Subscribe(request) => {
                let Some(terms) = &mut request.terms else { return Ok(()) };
                let name = request.subscription.as_deref().unwrap_or_default();
                match (self.subscription_named(request.partition, name), &mut terms.start) {
                    (Some(id), _) => self.probe(call, self.obstacle(id, request.kind), may_probe),
                    (None, Some(place)) => self.settle(request.partition, false, place),
                    (None, None) => Ok(()),
                }
            }
            Op::OpenProducer { partition, .. } => self.await_backlog(*partition),
            Op::OpenNamedProducer(application) => {
                self.await_backlog(application.partition)?;
                self.probe(call, self.rival(application), may_probe)
            }
            Op::Admin(partition, op) => self.prepare_admin(*partition, op),
            _ => Ok(()),
        }
    }

    fn await_backlog(&self, id: PartitionId) -> Result<(), Wait> {
        let stocked = self
            .partitions
            .get(&id)
            .filter(|found| !found.non_persistent && found.committed > found.holdings.start);
        if stocked.and_then(|found| found.watch.as_ref()).is_some_and(|watch| watch.is_in_doubt()) {
            Err(Wait::Backlog)
        } else {
            Ok(())
        }
    }

    /// A client that has lost its connection comes back before the broker has noticed.
    fn probe(&self, call: Call, holder: Option<super::SessionId>, may: bool) -> Result<(), Wait> {
        holder.filter(|holder| may && *holder != call.session).map(Wait::Probe).map_or(Ok(()), Err)
    }

    pub(super) fn subscription_named(
        &self,
        partition: PartitionId,
        name: &str,
    ) -> Option<SubscriptionId> {
        self.partitions.get(&partition)?.subscriptions.get(name).copied()
    }

    fn prepare_admin(&self, partition: PartitionId, op: &mut AdminOp) -> Result<(), Wait> {
        let named = |name: &str| self.subscriptions.get(&self.subscription_named(partition, name)?);
        match op {
            AdminOp::ResetCursor { name, to } | AdminOp::AckBelow { name, end: to }
                if self.has_group(partition, name) =>
            {
                self.settle(partition, true, to)
            }
            AdminOp::CreateSubscription { start, .. } => self.settle_cut(partition, false, start),
            AdminOp::Skip { name, count } => named(name).map_or(Ok(()), |found| {
                self.shape(partition, self.after_backlog(found, *count), 0).map(drop)
            }),
            AdminOp::ResetCursor { name, to } | AdminOp::AckBelow { name, end: to } => {
                named(name).map_or(Ok(()), |found| self.settle_cut(partition, found.splits, to))
            }
            AdminOp::Positions { name, found } => {
                self.find_positions(partition, name.as_deref().and_then(named), None, found)
            }
            AdminOp::Peek { name, from, skip } => {
                let Some(subscription) = named(name) else { return Ok(()) };
                loop {
                    *from = subscription.cursor.unacked_from(*from).start;
                    let kept = self.partitions[&partition].holdings.next_kept(*from);
                    if std::mem::replace(from, kept) < kept {
                        continue;
                    }
                    match self.shape(partition, *from, Offset::MAX)? {
                        Some(shape) if *skip > 0 => {
                            (*from, *skip) = (shape.unit(*from, false).end, *skip - 1)
                        }
                        _ => return self.load(partition, *from),
                    }
                }
            }
            AdminOp::Read { offset } => self.load(partition, *offset),
            _ => Ok(()),
        }
    }

    /// The end of what can be read back.
    fn stored_end(&self, partition: PartitionId) -> Offset {
        let found = self.partitions.get(&partition).filter(|found| !found.non_persistent);
        found.map_or(0, |found| found.committed)
    }

    /// The offset behind the first `count` messages that the subscription has yet to ack.
    pub(super) fn after_backlog(&self, subscription: &Subscription, count: u64) -> Offset {
        subscription
            .cursor
            .after_unacked(self.partitions[&subscription.partition].holdings.start, count)
    }

    fn load(&self, partition: PartitionId, offset: Offset) -> Result<(), Wait> {
        if offset < self.stored_end(partition)
            && let Look::OnDisk(track) =
                self.partitions[&partition].holdings.look(&self.cache, offset, None)
        {
            return Err(Wait::Read(partition, track, offset..offset + 1));
        }
        Ok(())
    }

    /// The entry that holds `offset`, if that is below the end. A read also brings those up to `until`.
    /// One that has gone counts as a message on its own.
    fn shape(
        &self,
        partition: PartitionId,
        offset: Offset,
        until: Offset,
    ) -> Result<Option<Shape>, Wait> {
        if offset >= self.stored_end(partition) {
            return Ok(None);
        }
        let found = &self.partitions[&partition];
        if let Some(last) = found.last.filter(|last| last.offsets().contains(&offset)) {
            return Ok(Some(last));
        }
        let holder = match found.holdings.look(&self.cache, offset, Some(0)) {
            Look::OnDisk(track) => {
                return Err(Wait::Read(partition, track, offset..until.max(offset + 1)));
            }
            Look::Entry(entry, _) => Some(entry),
            // A compaction may have kept others of its batch.
            Look::Gone(_) => {
                found.holdings.compacted_track().and_then(|track| self.cache.get(track, offset))
            }
        };
        let shape = holder
            .map(|entry| Shape::of(&entry.header))
            .filter(|shape| shape.first_offset <= offset);
        Ok(Some(shape.unwrap_or(Shape { first_offset: offset, count: 1, layout: Layout::Native })))
    }

    /// Makes the place an offset.
    fn settle(&self, partition: PartitionId, splits: bool, place: &mut Place) -> Result<(), Wait> {
        let offset = match place {
            Place::Offset(_) => return Ok(()),
            Place::After(id) => {
                self.shape(partition, *id, 0)?.map(|shape| shape.unit(*id, splits).end)
            }
            Place::At(EntryRef { id, part }) => self.shape(partition, *id, 0)?.map(|shape| {
                if shape.first_offset == *id && shape.layout.is_pulsar() {
                    id.saturating_add(part.first_index()).min(shape.offsets().end)
                } else if shape.goes_whole(splits) {
                    shape.offsets().end
                } else {
                    *id
                }
            }),
        };
        // An id just at the end is that of the next message.
        let end = self.stored_end(partition);
        let at_end = matches!(place, Place::At(at) if at.id == end);
        *place = Place::Offset(offset.unwrap_or(if at_end { end } else { Offset::MAX }));
        Ok(())
    }

    /// The same, and has the entry there at hand for [`Broker::is_inside_batch`].
    fn settle_cut(
        &self,
        partition: PartitionId,
        splits: bool,
        place: &mut Place,
    ) -> Result<(), Wait> {
        self.settle(partition, splits, place)?;
        self.shape(partition, place.offset(), 0).map(drop)
    }

    /// Whether a cursor at the offset would have a part of a Pulsar batch left.
    pub(super) fn is_inside_batch(&self, partition: PartitionId, offset: Offset) -> bool {
        matches!(self.shape(partition, offset, 0), Ok(Some(shape)) if shape.unit(offset, false).start < offset)
    }

    /// `since` is present for a consumer that reads compacted. The last id must be one that it will get.
    fn find_positions(
        &self,
        partition: PartitionId,
        subscription: Option<&Subscription>,
        since: Option<Offset>,
        found: &mut Positions,
    ) -> Result<(), Wait> {
        let splits = subscription.is_some_and(|subscription| subscription.splits);
        let Some(holdings) = self.partitions.get(&partition).map(|found| &found.holdings) else {
            return Ok(());
        };
        if found.last.is_none() {
            let last = match (
                holdings.last_kept(self.stored_end(partition)),
                holdings.compacted_for(since),
            ) {
                (last, Some((compacted, below))) if last < Some(below) => compacted.last,
                (Some(last), _) => self.shape(partition, last, 0)?.map(|shape| (last, shape)),
                (None, _) => None,
            };
            found.last = last.map(|(last, shape)| {
                let is_batch = matches!(shape.layout, Layout::Pulsar(pulsar) if pulsar.is_batch);
                let index = (is_batch && shape.goes_whole(splits))
                    .then(|| (last - shape.first_offset) as u32);
                (shape.unit(last, splits).start, index)
            });
        }
        if let Some(acked) = subscription.and_then(|one| one.cursor.floor().checked_sub(1))
            && let Some(shape) = self.shape(partition, acked, 0)?
        {
            let unit = shape.unit(acked, splits);
            // Clients only compare it, so below a batch that is partly acked any id will do.
            let passed =
                if unit.end == acked + 1 { Some(unit.start) } else { unit.start.checked_sub(1) };
            found.passed = passed.min(found.last.map(|(id, _)| id));
        }
        Ok(())
    }

    fn prepare_acks(
        &self,
        subscription: &Subscription,
        consumer: u64,
        acks: &mut EntryAcks,
    ) -> Result<(), Wait> {
        let Some(dispatcher) = subscription.dispatcher.as_deref() else { return Ok(()) };
        let Some(consumer) = dispatcher.consumer(consumer) else { return Ok(()) };
        // Pulsar passes over a cumulative ack that it cannot honour, and clients count on that.
        if !subscription.takes_acks
            || (acks.is_cumulative && !dispatcher.kind().allows_cumulative_acks())
        {
            acks.entries.clear();
        }
        let (partition, end) = (subscription.partition, self.stored_end(subscription.partition));
        let until = acks.entries.first().map_or(0, |highest| highest.id.saturating_add(1));
        while let Some(EntryRef { id, part }) = acks.entries.last().filter(|next| next.id < end) {
            let unacked = subscription.cursor.unacked_from(*id).start;
            let unit = if let Some(unit) = consumer.delivery_of(*id) {
                unit
            } else if unacked >= end
                || consumer.delivery_of(unacked).is_some_and(|next| next.start > *id)
            {
                // Whatever delivery it names has been acked.
                *id..*id
            } else {
                let shape = self.shape(partition, *id, until)?;
                shape.map_or(*id..*id, |shape| shape.unit(*id, subscription.splits))
            };
            let EntryAcks { below, ranges, has_missed, .. } = acks;
            let mut add = |run: Range<Offset>| match ranges.last_mut() {
                _ if subscription.cursor.unacked_from(run.start).start >= run.end => {}
                Some(last) if last.end == run.start => last.end = run.end,
                _ => ranges.push(run),
            };
            match part {
                Part::Only(index) if acks.is_cumulative && unit.start == *id => {
                    *below = unit.end.min(id + u64::from(*index) + 1).max(*below);
                }
                _ if acks.is_cumulative && unit.start < *id => *below = unit.end.max(*below),
                _ if acks.is_cumulative => {
                    *below = unit.start.max(*below);
                    part.runs(unit, add);
                }
                _ if unit.start < *id => {}
                // The rest of its entry may have gone to others.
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
