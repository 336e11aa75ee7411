//! Pulsar message ids. The ledger id is the partition's id, which a recreated topic does not reuse.
//! The entry id is the first offset of a delivery.

use super::wire::MessageId;
use crate::catalog::Snapshot;
use crate::engine::entries::{EntryRef, MessageSelection, SeekTarget};
use crate::format::pulsar::MAX_BATCH_MESSAGES;
use crate::types::{Offset, PartitionId, Refusal};

/// A partition as it appears in Pulsar message ids.
#[derive(Clone, Copy, Debug)]
pub struct Ledger {
    pub partition: PartitionId,
    pub id: i64,
    /// -1 in a topic without partitions.
    pub index: i32,
}

impl Ledger {
    pub fn new(partition: PartitionId, index: Option<u32>) -> Self {
        Self { partition, id: partition.0 as i64, index: index.map_or(-1, |index| index as i32) }
    }

    /// The message id of an offset. `None` stands for the position before the first entry.
    pub(super) fn id_of(self, offset: Option<Offset>) -> MessageId {
        let entry = offset.map_or(-1, |offset| offset as i64);
        MessageId {
            ledger: Some(self.id),
            entry: Some(entry),
            partition: Some(self.index),
            ..MessageId::default()
        }
    }

    /// The id that means "no message": in a duplicate's receipt, or as the last id of an empty
    /// partition.
    pub(super) fn no_id(self) -> MessageId {
        MessageId { ledger: Some(-1), ..self.id_of(None) }
    }

    /// Refuses an id that another cluster has given. It says nothing of a position here, and starting at the first or the
    /// last message instead would silently repeat or skip messages.
    pub fn check_known(self, ledger: i64, catalog: &Snapshot) -> Result<(), Refusal> {
        if ledger < 0
            || [self.id, i64::MAX].contains(&ledger)
            || catalog.broker.has_issued(PartitionId(ledger as u64))
        {
            return Ok(());
        }
        Err(Refusal::not_allowed(format!(
            "a message id with ledger {ledger} is from another cluster, and names no message here; start at a time instead"
        )))
    }

    /// The position of a message id. Ids compare by ledger first, so an id from an earlier topic of
    /// this name precedes every message.
    pub fn place(self, ledger: i64, entry: i64, part: MessageSelection) -> SeekTarget {
        match Offset::try_from(entry) {
            _ if ledger > self.id => SeekTarget::Offset(Offset::MAX),
            Ok(id) if ledger == self.id => SeekTarget::At(EntryRef { id, part }),
            _ => SeekTarget::Offset(0),
        }
    }

    /// The offset in a message id, if the id belongs to this partition.
    pub(super) fn offset_of(self, id: &MessageId) -> Option<Offset> {
        Offset::try_from(id.entry?).ok().filter(|_| id.ledger == Some(self.id))
    }
}

pub(super) fn part_of(mut unacked: Vec<u64>) -> MessageSelection {
    unacked.truncate(MAX_BATCH_MESSAGES as usize / 64);
    unacked.shrink_to_fit();
    if unacked.is_empty() { MessageSelection::All } else { MessageSelection::Except(unacked) }
}
