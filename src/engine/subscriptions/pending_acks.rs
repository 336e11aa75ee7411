//! The acks that open transactions have made on one subscription. Their messages still count as unacked, but are
//! not delivered again, expired or dead-lettered.

use std::collections::BTreeMap;
use std::ops::Range;

use rangemap::RangeSet;

use crate::types::Offset;
use crate::types::transaction::TransactionId;

/// No offset is acked by two transactions.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PendingAcks {
    all: RangeSet<Offset>,
    /// The number of offsets in `all`.
    count: u64,
    by_transaction: BTreeMap<TransactionId, RangeSet<Offset>>,
    cumulative: Option<TransactionId>,
}

impl PendingAcks {
    pub fn all(&self) -> &RangeSet<Offset> {
        &self.all
    }

    pub fn count(&self) -> u64 {
        self.count
    }

    pub fn of(&self, id: TransactionId) -> Option<&RangeSet<Offset>> {
        self.by_transaction.get(&id)
    }

    pub fn oldest(&self) -> Option<TransactionId> {
        self.by_transaction.keys().next().copied()
    }

    /// The transaction that has acked cumulatively, and the end of what it has acked.
    pub fn cumulative(&self) -> Option<(TransactionId, Offset)> {
        let id = self.cumulative?;
        Some((id, self.of(id)?.last()?.end))
    }

    /// The run must not be empty, and none of it may be pending.
    pub fn insert(&mut self, id: TransactionId, run: Range<Offset>, is_cumulative: bool) {
        self.count += run.end - run.start;
        self.all.insert(run.clone());
        self.by_transaction.entry(id).or_default().insert(run);
        if is_cumulative {
            self.cumulative = Some(id);
        }
    }

    pub fn remove(&mut self, id: TransactionId) -> RangeSet<Offset> {
        let own = self.by_transaction.remove(&id).unwrap_or_default();
        for run in own.iter() {
            self.count -= run.end - run.start;
            self.all.remove(run.clone());
        }
        self.cumulative.take_if(|owner| *owner == id);
        own
    }
}
