//! What a replica knows of its Raft log without reading it: each entry's id, and the memberships.

use openraft::{EntryPayload, LogIdOptionExt};

use super::entry::{self, Marks};
use super::{Entry, LogId, SnapshotMeta, StoredMembership};
use crate::log::{EncodedRecords, Log, Recovered};
use crate::types::ReplicaId;
use crate::types::wire::Wire;

/// The history of the committed entries, as a checkpoint stores it.
#[derive(Default)]
pub struct Summary {
    pub purged: Option<LogId>,
    pub terms: Vec<LogId>,
    pub last: Option<LogId>,
    pub membership: StoredMembership,
    pub marks: Marks,
}

/// The last entry of a replica's log, which may not be committed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LogEnd {
    pub term: u64,
    pub index: u64,
    /// The sets of voters that each need a majority. There are two during a change, and none until the
    /// replica has been sent the group's state.
    pub voters: Vec<Vec<ReplicaId>>,
}

#[derive(Default)]
pub struct History {
    pub purged: Option<LogId>,
    /// The first entry of each leader after `purged`.
    terms: Vec<LogId>,
    pub last: Option<LogId>,
    /// Oldest first, from the last one that is committed on this replica's disk.
    memberships: Vec<StoredMembership>,
    /// The highest marks of any entry. Those of an entry that was cut off do no harm, since they
    /// too were read from a committed catalog.
    pub marks: Marks,
}

impl History {
    /// The history of a log that has just been opened, and the entries that may not be committed.
    /// Returns `None` if they are from a newer release.
    pub fn recover(log: &Log, recovered: Recovered) -> Option<(Self, Vec<Entry>)> {
        let summary = if recovered.summary.is_empty() {
            Summary::default()
        } else {
            Summary::take(&recovered.summary)?
        };
        let Summary { purged, terms, last, membership, marks } = summary;
        let mut history = Self { purged, terms, last, memberships: vec![membership], marks };
        for (index, note) in recovered.committed {
            history.append(&entry::from_parts(index, &note, EncodedRecords::default())?);
        }
        // Segments may have been reclaimed since the checkpoint.
        let first =
            log.segment_starts().first().map_or(history.last.next_index(), |start| start.index);
        if let Some(gone) = first.checked_sub(1).and_then(|index| history.log_id(index)) {
            history.purge(gone);
        }
        let tail = recovered.tail.into_iter().map(entry::from_group).collect::<Option<Vec<_>>>()?;
        tail.iter().for_each(|entry| history.append(entry));
        Some((history, tail))
    }

    /// Returns `None` for an index that is beyond the log, or before the last purged entry.
    pub fn log_id(&self, index: u64) -> Option<LogId> {
        let later = self.terms.partition_point(|first| first.index <= index);
        let own = self.terms[..later].last().filter(|_| index < self.last.next_index());
        own.map(|first| LogId { index, ..*first }).or(self.purged.filter(|id| id.index == index))
    }

    /// The first entry of each leader, among the entries that have not been purged.
    pub fn terms(&self) -> &[LogId] {
        &self.terms
    }

    /// The last entry below `index`, and the membership that was in force there.
    pub fn below(&self, index: u64) -> SnapshotMeta {
        let is_earlier = |one: &&StoredMembership| one.log_id().next_index() <= index;
        SnapshotMeta {
            last_log_id: index.checked_sub(1).and_then(|last| self.log_id(last)),
            last_membership: self.memberships.iter().rfind(is_earlier).cloned().unwrap_or_default(),
        }
    }

    pub fn end(&self) -> LogEnd {
        let (term, index) = self.last.map_or((0, 0), |last| (last.leader_id.term, last.index));
        let sets =
            self.memberships.last().into_iter().flat_map(|one| one.membership().get_joint_config());
        LogEnd { term, index, voters: sets.map(|set| set.iter().copied().collect()).collect() }
    }

    pub fn summary(&self, index: u64) -> Summary {
        let SnapshotMeta { last_log_id: last, last_membership: membership } = self.below(index);
        let terms = self.terms.iter().filter(|first| first.index < index).copied().collect();
        Summary { purged: self.purged, terms, last, membership, marks: self.marks }
    }

    pub fn append(&mut self, entry: &Entry) {
        if self.terms.last().is_none_or(|first| first.leader_id != entry.log_id.leader_id) {
            self.terms.push(entry.log_id);
        }
        self.last = Some(entry.log_id);
        match &entry.payload {
            EntryPayload::Blank => {}
            EntryPayload::Normal(batch) => self.marks.raise(batch.marks),
            EntryPayload::Membership(new) => {
                self.memberships.push(StoredMembership::new(self.last, new.clone()))
            }
        }
    }

    pub fn cut_after(&mut self, last: Option<LogId>) {
        if last.next_index() < self.last.next_index() {
            self.last = last.max(self.purged);
            self.terms.retain(|first| first.index < last.next_index());
            self.memberships.retain(|one| one.log_id().next_index() <= last.next_index());
        }
    }

    pub fn purge(&mut self, last_purged: LogId) {
        let first = self.log_id(last_purged.index + 1);
        self.terms.retain(|later| later.index > last_purged.index + 1);
        self.terms.splice(..0, first);
        self.purged = Some(last_purged);
        if first.is_none() {
            self.last = self.purged;
        }
    }

    /// Forgets the memberships that no checkpoint of the entries below `index` can need.
    pub fn note_committed(&mut self, index: u64) {
        let committed = self.memberships.partition_point(|one| one.log_id().next_index() <= index);
        self.memberships.drain(..committed.saturating_sub(1));
    }
}
