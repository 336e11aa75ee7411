//! The Raft entries that a replica has yet to write, and where its written entries are.

use std::collections::VecDeque;

use crate::log::manifest::SegmentId;
use crate::log::raft_group::{EncodedRecords, RaftGroup};

/// The position of a Raft entry's group.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GroupPosition {
    pub index: u64,
    pub segment: SegmentId,
    pub position: u64,
}

#[derive(Default)]
pub struct RaftQueue {
    groups: VecDeque<RaftGroup>,
    /// The padded size of `groups`, and their number of records.
    size_bytes: usize,
    records: u64,
    /// The leader's records that Raft has not yet given an index.
    pub proposal: Option<EncodedRecords>,
    /// The index that follows the last entry, written or not.
    appended_below: u64,
    /// The first entry of each segment that the Raft log still has, oldest first.
    pub starts: Vec<GroupPosition>,
    /// The written entries from this index on are to be cut off before anything more is written.
    pub cut_from: Option<u64>,
}

impl RaftQueue {
    pub fn new(appended_below: u64, starts: Vec<GroupPosition>) -> Self {
        Self { appended_below, starts, ..Self::default() }
    }

    pub fn appended_below(&self) -> u64 {
        self.appended_below
    }

    pub fn first(&self) -> Option<&RaftGroup> {
        self.groups.front()
    }

    /// The space that the entries and the proposal will take.
    pub fn size_bytes(&self) -> usize {
        self.size_bytes + self.proposal.as_ref().map_or(0, |records| records.bytes().len())
    }

    /// The number of records in the entries and the proposal.
    pub fn records(&self) -> u64 {
        self.records + self.proposal.as_ref().map_or(0, EncodedRecords::count)
    }

    pub fn push(&mut self, group: RaftGroup) {
        self.size_bytes += group.padded_bytes();
        self.records += group.records.count();
        self.appended_below = group.index + 1;
        self.groups.push_back(group);
    }

    /// Takes the entries for one write. A follower that has fallen behind writes many entries with
    /// one sync, or it could never catch up.
    pub fn take(&mut self, room_bytes: usize, usual_bytes: usize) -> Vec<RaftGroup> {
        let (mut taken, mut size_bytes) = (Vec::new(), 0);
        while let Some(group) = self.groups.pop_front_if(|group| {
            let longer = size_bytes + group.padded_bytes();
            longer <= room_bytes && (size_bytes == 0 || longer <= usual_bytes)
        }) {
            size_bytes += group.padded_bytes();
            self.records -= group.records.count();
            taken.push(group);
        }
        self.size_bytes -= size_bytes;
        taken
    }

    /// Drops the unwritten entries from `index` on.
    pub fn drop_from(&mut self, index: u64) {
        while let Some(group) = self.groups.pop_back_if(|group| group.index >= index) {
            self.size_bytes -= group.padded_bytes();
            self.records -= group.records.count();
        }
        self.appended_below = self.appended_below.min(index);
        self.starts.retain(|start| start.index < index);
    }
}

/// Notes where an entry is written, if it is the first of its segment.
pub fn note_start(starts: &mut Vec<GroupPosition>, entry: GroupPosition) {
    if starts.last().is_none_or(|last| last.segment != entry.segment) {
        starts.push(entry);
    }
}
