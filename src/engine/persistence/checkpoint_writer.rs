//! Encodes a checkpoint in small steps, while the shard goes on serving.
//!
//! The checkpoint must hold the state as it was when the checkpoint began. Each partition is
//! therefore encoded either when the writer reaches it, or just before its first change, whichever
//! comes first. A partition can have very many Kafka commits, so the writer only takes a snapshot of
//! those, and encodes them in later steps.

use std::collections::VecDeque;
use std::ops::Bound;

use super::encoding::Encoder;
use super::{checkpoint, sections};
use crate::engine::Stamp;
use crate::engine::context::Context;
use crate::engine::members::MemberRecords;
use crate::engine::partition::Partition;
use crate::engine::partition::groups::Groups;
use crate::engine::scope::Subscriptions;
use crate::types::PartitionId;

/// The next part of a checkpoint's state.
pub struct CheckpointPiece {
    pub bytes: Vec<u8>,
    pub is_last: bool,
}

/// A snapshot of one partition's commits.
struct UnwrittenGroups {
    partition: PartitionId,
    groups: Groups,
    /// The names from this bound on have yet to be encoded.
    from: Bound<String>,
}

pub struct CheckpointWriter {
    /// See [`Partition::checkpoint_number`].
    pub number: u64,
    /// The writer has yet to reach the partitions from this bound on.
    pub from: Bound<PartitionId>,
    wall_ms: u64,
    unwritten: VecDeque<UnwrittenGroups>,
    /// The members' records that have yet to be encoded.
    members: MemberRecords,
    out: Encoder,
}

impl CheckpointWriter {
    pub fn new(number: u64, cx: &Context, members: MemberRecords, stamp: Option<Stamp>) -> Self {
        Self {
            number,
            from: Bound::Unbounded,
            wall_ms: cx.clock.wall_ms(),
            unwritten: VecDeque::new(),
            members,
            out: checkpoint::begin(cx, stamp),
        }
    }

    /// The size of what has been encoded since the last piece.
    pub fn size_bytes(&self) -> usize {
        self.out.bytes.len()
    }

    /// Encodes the partition, unless the checkpoint already has it or began before it existed.
    pub fn add(&mut self, partition: &mut Partition, subscriptions: &Subscriptions) {
        let is_added =
            std::mem::replace(&mut partition.checkpoint_number, self.number) == self.number;
        if is_added || partition.non_persistent {
            return;
        }
        self.out.section(checkpoint::PARTITION, |out| {
            sections::encode(out, partition, subscriptions, &Groups::new(), self.wall_ms)
        });
        if !partition.groups.is_empty() {
            let groups = partition.groups.clone();
            let from = Bound::Unbounded;
            self.unwritten.push_back(UnwrittenGroups { partition: partition.id, groups, from });
        }
    }

    /// Encodes commits and members until [`Self::size_bytes`] reaches `max_bytes`. Returns whether none is left.
    pub fn add_commits(&mut self, max_bytes: usize) -> bool {
        while let Some(UnwrittenGroups { partition, groups, from }) = self.unwritten.front_mut() {
            for (name, commit) in groups.range((from.clone(), Bound::Unbounded)) {
                if self.out.bytes.len() >= max_bytes {
                    *from = Bound::Included(name.clone());
                    return false;
                }
                self.out.section(checkpoint::COMMIT, |out| {
                    commit.encode(out.numbers([partition.0]).text(name))
                });
            }
            self.unwritten.pop_front();
        }
        while let Some((key, value)) =
            self.members.first().filter(|_| self.out.bytes.len() < max_bytes.max(1))
        {
            checkpoint::encode_member(&mut self.out, key, value);
            self.members.remove_mut(&key.clone());
        }
        self.members.is_empty()
    }

    pub fn take_piece(&mut self, is_last: bool) -> CheckpointPiece {
        if is_last {
            self.out.end_sections();
        }
        CheckpointPiece { bytes: std::mem::take(&mut self.out.bytes), is_last }
    }
}
