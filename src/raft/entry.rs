//! What a Raft entry holds, and its conversion to a group of the log.

use std::fmt;

use bytes::Bytes;
use openraft::EntryPayload;

use super::{Entry, LeaderId, LogId, Membership};
use crate::log::{EncodedRecords, RaftGroup};
use crate::types::wire::{Wire, to_bytes};
use crate::types::{RecordNumber, ReplicaId};

/// How current a leader's view of the catalog was when it made an entry. A later leader with an
/// older view could undo the entry, so it waits until its own view has caught up.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Marks {
    pub catalog_revision: u64,
    /// See [`Plan::version`](super::Plan::version).
    pub plan_version: u64,
}

impl Marks {
    pub(super) fn raise(&mut self, other: Self) {
        self.catalog_revision = self.catalog_revision.max(other.catalog_revision);
        self.plan_version = self.plan_version.max(other.plan_version);
    }
}

/// The records of one group commit. There may be none, if the entry is only for the other fields.
#[derive(Clone, Debug)]
pub struct Batch {
    pub first_record: RecordNumber,
    pub marks: Marks,
    /// Some replica still needs the entries from this index on. A follower keeps them too, since
    /// it may become the leader.
    pub retained_from: u64,
    pub records: EncodedRecords,
}

impl fmt::Display for Batch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} records from {}", self.records.count(), self.first_record)
    }
}

/// An entry without its index and its records.
pub struct Note {
    pub term: u64,
    pub leader: ReplicaId,
    pub kind: Kind,
}

pub enum Kind {
    Blank,
    Records { first_record: RecordNumber, marks: Marks, retained_from: u64 },
    Membership(Membership),
}

pub fn batch_of(entry: &Entry) -> Option<&Batch> {
    if let EntryPayload::Normal(batch) = &entry.payload { Some(batch) } else { None }
}

/// About how much memory an entry holds.
pub fn size_of_entry(entry: &Entry) -> usize {
    size_of::<Entry>() + batch_of(entry).map_or(0, |batch| batch.records.bytes().len())
}

pub fn to_group(entry: &Entry) -> RaftGroup {
    let kind = match &entry.payload {
        EntryPayload::Blank => Kind::Blank,
        &EntryPayload::Normal(Batch { first_record, marks, retained_from, .. }) => {
            Kind::Records { first_record, marks, retained_from }
        }
        EntryPayload::Membership(membership) => Kind::Membership(membership.clone()),
    };
    let LogId { leader_id: LeaderId { term, node_id: leader }, index } = entry.log_id;
    let records = batch_of(entry).map(|batch| batch.records.clone()).unwrap_or_default();
    RaftGroup { index, note: to_bytes(&Note { term, leader, kind }).into(), records }
}

/// Returns `None` if the note is from a newer release.
pub fn from_parts(index: u64, note: &Bytes, records: EncodedRecords) -> Option<Entry> {
    let Note { term, leader, kind } = Note::take(note)?;
    let payload = match kind {
        Kind::Blank => EntryPayload::Blank,
        Kind::Records { first_record, marks, retained_from } => {
            EntryPayload::Normal(Batch { first_record, marks, retained_from, records })
        }
        Kind::Membership(membership) => EntryPayload::Membership(membership),
    };
    Some(Entry { log_id: LogId::new(LeaderId { term, node_id: leader }, index), payload })
}

pub fn from_group(group: RaftGroup) -> Option<Entry> {
    from_parts(group.index, &group.note, group.records)
}
