//! What a subscription has acknowledged: a floor, the acked ranges above it, redelivery counts, and the acks
//! of open transactions.

use std::ops::Range;

use rangemap::{RangeMap, RangeSet};

use super::pending_acks::PendingAcks;
use crate::types::Offset;
use crate::types::transaction::TransactionId;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Cursor {
    /// The first unacked offset. Pulsar's mark-delete position is the offset before this one.
    floor: Offset,
    /// The acked ranges above the floor. No range is adjacent to the floor.
    acked: RangeSet<Offset>,
    /// The number of offsets in `acked`.
    acked_count: u64,
    /// The redelivery counts of unacked messages.
    redeliveries: RangeMap<Offset, u32>,
    pending: Option<Box<PendingAcks>>,
}

impl Cursor {
    pub fn new(floor: Offset) -> Self {
        Self { floor, ..Self::default() }
    }

    pub fn floor(&self) -> Offset {
        self.floor
    }

    pub fn acked_ranges(&self) -> impl Iterator<Item = &Range<Offset>> {
        self.acked.iter()
    }

    pub fn acked_range_count(&self) -> usize {
        self.acked.len()
    }

    pub fn redelivery_ranges(&self) -> impl Iterator<Item = (&Range<Offset>, &u32)> {
        self.redeliveries.iter()
    }

    pub fn ack(&mut self, range: Range<Offset>) {
        let range = range.start.max(self.floor)..range.end;
        if range.is_empty() {
            return;
        }
        if !self.redeliveries.is_empty() {
            self.redeliveries.remove(range.clone());
        }
        if range.start == self.floor && self.acked.is_empty() {
            self.floor = range.end;
            return;
        }
        let again = self
            .acked
            .overlapping(&range)
            .map(|old| old.end.min(range.end) - old.start.max(range.start));
        self.acked_count += range.end - range.start - again.sum::<u64>();
        self.acked.insert(range);
        if let Some(first) = self.acked.first().filter(|first| first.start == self.floor).cloned() {
            self.floor = first.end;
            self.acked_count -= first.end - first.start;
            self.acked.remove(first);
        }
    }

    /// The first run of unacked offsets at or after `from`. The last run never ends.
    pub fn unacked_from(&self, from: Offset) -> Range<Offset> {
        let all = from.max(self.floor)..Offset::MAX;
        self.acked.gaps(&all).next().unwrap_or(Offset::MAX..Offset::MAX)
    }

    /// The unacked parts of `range`.
    pub fn unacked_in(&self, range: Range<Offset>) -> Vec<Range<Offset>> {
        let range = range.start.max(self.floor)..range.end;
        if range.is_empty() { Vec::new() } else { self.acked.gaps(&range).collect() }
    }

    /// Like `unacked_from`, but also passes the offsets that an open transaction has acked.
    #[inline]
    pub fn deliverable_from(&self, from: Offset) -> Range<Offset> {
        let mut run = self.unacked_from(from);
        while let Some(pending) =
            self.pending().and_then(|one| one.all().overlapping(run.clone()).next())
        {
            if pending.start > run.start {
                return run.start..pending.start;
            }
            run = self.unacked_from(pending.end);
        }
        run
    }

    /// Present while an open transaction has acked something.
    #[inline]
    pub fn pending(&self) -> Option<&PendingAcks> {
        self.pending.as_deref()
    }

    /// The parts of `ranges` that no open transaction has acked.
    #[inline]
    pub fn without_pending(&self, ranges: Vec<Range<Offset>>) -> Vec<Range<Offset>> {
        match self.pending() {
            None => ranges,
            Some(pending) => ranges.iter().flat_map(|range| pending.all().gaps(range)).collect(),
        }
    }

    /// See [`PendingAcks::insert`].
    pub fn add_pending(&mut self, id: TransactionId, run: Range<Offset>, is_cumulative: bool) {
        self.pending.get_or_insert_default().insert(id, run, is_cumulative);
    }

    /// Forgets a transaction's acks, and returns those of their offsets that are not acked otherwise.
    pub fn take_pending(&mut self, id: TransactionId) -> Vec<Range<Offset>> {
        let own = self.pending.as_mut().map(|pending| pending.remove(id)).unwrap_or_default();
        self.pending.take_if(|pending| pending.count() == 0);
        own.into_iter().flat_map(|run| self.unacked_in(run)).collect()
    }

    /// How many messages below `end` are not acked.
    pub fn unacked_below(&self, end: Offset) -> u64 {
        if end >= self.acked_end() {
            return end - self.floor - self.acked_count;
        }
        let acked = self.acked.iter().take_while(|range| range.start < end);
        end.saturating_sub(self.floor)
            - acked.map(|range| range.end.min(end) - range.start).sum::<u64>()
    }

    /// Every acked offset is below this offset.
    pub fn acked_end(&self) -> Offset {
        self.acked.last().map_or(self.floor, |range| range.end)
    }

    /// The redelivery count at `offset`, and the end of the run of offsets that share that count.
    pub fn redeliveries_at(&self, offset: Offset) -> (u32, Offset) {
        match self.redeliveries.overlapping(offset..Offset::MAX).next() {
            Some((range, count)) if range.start <= offset => (*count, range.end),
            Some((range, _)) => (0, range.start),
            None => (0, Offset::MAX),
        }
    }

    /// Counts one more redelivery of messages that are not acked.
    pub fn count_redelivery(&mut self, range: Range<Offset>) {
        let mut offset = range.start;
        while offset < range.end {
            let (count, end) = self.redeliveries_at(offset);
            self.set_redeliveries(offset..end.min(range.end), count.saturating_add(1));
            offset = end;
        }
    }

    pub fn set_redeliveries(&mut self, range: Range<Offset>, count: u32) {
        if !range.is_empty() {
            self.redeliveries.insert(range, count);
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn agrees_with_a_flag_for_each_message(acks in prop::collection::vec((0u64..60, 0u64..5), 0..40)) {
            let (mut cursor, mut acked) = (Cursor::new(0), [false; 70]);
            for (start, length) in acks {
                cursor.ack(start..start + length);
                acked[start as usize..(start + length) as usize].fill(true);

                let unacked: Vec<u64> = (0..70).filter(|offset| !acked[*offset as usize]).collect();
                prop_assert_eq!(cursor.floor(), unacked[0]);
                prop_assert_eq!(cursor.unacked_below(70), unacked.len() as u64);
                for from in 0..64 {
                    let start = *unacked.iter().find(|offset| **offset >= from).unwrap();
                    let end = (start..70).find(|offset| acked[*offset as usize]).unwrap_or(Offset::MAX);
                    prop_assert_eq!(cursor.unacked_from(from), start..end);
                    let below = unacked.iter().filter(|offset| **offset < from).count();
                    prop_assert_eq!(cursor.unacked_below(from), below as u64);
                    prop_assert_eq!(cursor.unacked_from(from).start, unacked[below]);
                }
            }
        }
    }

    #[test]
    fn redeliveries_add_up_and_go_with_the_ack() {
        let mut cursor = Cursor::new(0);
        cursor.count_redelivery(2..6);
        cursor.count_redelivery(4..8);
        assert_eq!(
            [0, 2, 4, 6].map(|at| cursor.redeliveries_at(at)),
            [(0, 2), (1, 4), (2, 6), (1, 8)]
        );
        cursor.ack(0..8);
        assert_eq!(cursor, Cursor::new(8));
    }
}
