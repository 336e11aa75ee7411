//! The messages between replicas, and the types that `schema/raft.schema` gives an encoding.

use std::collections::BTreeSet;

use bytes::{Buf, BufMut, Bytes, BytesMut};

use super::entry::{Kind, Marks, Note};
use super::history::Summary;
use super::storage::SavedVote;
use super::{LeaderId, LogId, Membership, StoredMembership, Vote};
use crate::log::SnapshotFile;
use crate::types::wire::{Wire, choices, messages, put_field, sent_as, take_fields, to_bytes};
use crate::types::{ReplicaId, ShardId};

/// Messages of different lanes use different connections, so that none waits behind another kind.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Lane {
    /// Heartbeats and votes.
    #[default]
    Control,
    Entries,
    Snapshots,
}

/// A snapshot, with the vote of the leader that sends it.
#[derive(Clone, Debug)]
pub struct Offer {
    pub vote: Vote,
    pub last: Option<LogId>,
    pub membership: StoredMembership,
    pub files: Vec<SnapshotFile>,
}

#[derive(Clone, Debug)]
pub enum Body {
    Append {
        vote: Vote,
        previous: Option<LogId>,
        committed: Option<LogId>,
        notes: Vec<Bytes>,
        /// The leader has no majority without this replica, and is refusing producers. The replica
        /// should take the entries even on a full disk, since the acks behind them free space.
        is_needed: bool,
    },
    Vote {
        vote: Vote,
        last: Option<LogId>,
        handed_over_by: Option<Vote>,
        is_trial: bool,
    },
    HandOver {
        vote: Vote,
        to: ReplicaId,
        last: Option<LogId>,
    },
    Offer(Offer),
    Blocks {
        file: SnapshotFile,
        position: u64,
    },
    Install(Offer),
    Amnesia,
    Forward,
    ReadIndex,
    Refused(String),
    Appended {
        last: Option<LogId>,
        is_full: bool,
    },
    Conflict {
        at: LogId,
        hint: Vec<LogId>,
    },
    HigherVote(Vote),
    Full,
    Voted {
        vote: Vote,
        is_granted: bool,
        last: Option<LogId>,
    },
    Done,
    Has(Vec<u64>),
    Installed(Vote),
    CommittedBelow(u64),
}

#[derive(Clone, Debug)]
pub(super) struct Head {
    pub group: ShardId,
    pub from: ReplicaId,
    pub to: ReplicaId,
    pub number: u64,
    pub body: Body,
    pub attachment_sizes: Vec<u32>,
}

include!("../../schema/raft.schema");

sent_as! {
    LogId as (u64, ReplicaId, u64):
        |id| (id.leader_id.term, id.leader_id.node_id, id.index),
        |(term, node_id, index)| Some(Self::new(LeaderId { term, node_id }, index));
    Vote as (u64, ReplicaId, bool):
        |vote| (vote.leader_id.term, vote.leader_id.node_id, vote.committed),
        |(term, node_id, committed)| Some(Self { leader_id: LeaderId { term, node_id }, committed });
    Membership as (Vec<Vec<ReplicaId>>, Vec<ReplicaId>):
        |all| {
            let voters = all.get_joint_config().iter().map(|set| set.iter().copied().collect());
            (voters.collect(), all.nodes().map(|(id, ())| *id).collect())
        },
        |(voters, all)| {
            Some(Self::new_with_defaults(voters.into_iter().map(BTreeSet::from_iter).collect(), all))
        };
    StoredMembership as (Option<LogId>, Membership):
        |stored| (*stored.log_id(), stored.membership().clone()),
        |(log_id, membership)| Some(Self::new(log_id, membership));
}

/// A request or a response. Any of them may be lost, delayed or delivered twice.
#[derive(Clone, Debug)]
pub struct Message {
    pub(super) head: Head,
    pub(super) attachments: Vec<Bytes>,
    /// The lane of an outgoing request.
    pub lane: Lane,
    /// The receiver of a request notes its connection here, and finds the note on the response.
    pub connection: u64,
}

impl Message {
    pub fn group(&self) -> ShardId {
        self.head.group
    }

    pub fn to(&self) -> ReplicaId {
        self.head.to
    }

    pub fn is_request(&self) -> bool {
        use Body::*;
        matches!(
            self.head.body,
            Append { .. }
                | Vote { .. }
                | HandOver { .. }
                | Offer(_)
                | Blocks { .. }
                | Install(_)
                | Amnesia
                | Forward
                | ReadIndex
        )
    }

    pub(super) fn response(&self, body: Body) -> Self {
        let Head { group, from: to, to: from, number, .. } = self.head;
        let head = Head { group, from, to, number, body, attachment_sizes: Vec::new() };
        Self { head, attachments: Vec::new(), ..*self }
    }

    /// The term that the receiver of this request promises to remember, if it accepts the request.
    #[cfg(test)]
    pub fn binding_term(&self) -> Option<u64> {
        match &self.head.body {
            Body::Append { vote, .. } | Body::Vote { vote, is_trial: false, .. } => {
                Some(vote.leader_id.term)
            }
            _ => None,
        }
    }

    #[cfg(test)]
    pub fn is_acceptance(&self) -> bool {
        matches!(self.head.body, Body::Appended { .. } | Body::Voted { is_granted: true, .. })
    }

    /// The part of a snapshot's file that this request carries, with the file and the position.
    #[cfg(test)]
    pub fn blocks(&self) -> Option<(&SnapshotFile, u64, &[u8])> {
        let Body::Blocks { file, position } = &self.head.body else { return None };
        Some((file, *position, self.attachments.first()?))
    }

    /// The response to a request that cannot be delivered.
    pub fn refusal(&self, why: &str) -> Self {
        self.response(Body::Refused(why.into()))
    }

    /// Appends the start of the message's frame to `out`, and returns the rest of the frame.
    pub fn encode(mut self, out: &mut BytesMut) -> Vec<Bytes> {
        self.head.attachment_sizes = self.attachments.iter().map(|one| one.len() as u32).collect();
        let head = to_bytes(&self.head);
        out.put_u32_le(4 + head.len() as u32 + self.head.attachment_sizes.iter().sum::<u32>());
        out.put_u32_le(head.len() as u32);
        out.put_slice(&head);
        self.attachments.retain(|one| !one.is_empty());
        self.attachments
    }

    /// Decodes a frame, without its size. The attachments are slices of `frame`.
    pub fn decode(mut frame: Bytes, connection: u64) -> Option<Self> {
        let head_bytes = frame.try_get_u32_le().ok()?;
        let mut take =
            |size: u32| (size as usize <= frame.len()).then(|| frame.split_to(size as usize));
        let head = Head::take(&take(head_bytes)?)?;
        let attachments = head.attachment_sizes.iter().copied().map(take).collect::<Option<_>>()?;
        Some(Self { head, attachments, lane: Lane::default(), connection })
    }
}
