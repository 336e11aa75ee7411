//! The requests between brokers, and the types that `schema/peer.schema` gives an encoding.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::{Range, RangeInclusive};
use std::sync::Arc;

use bytes::Bytes;

use super::budgets::UsageReport;
use super::greeting::{Hello, Purpose, Welcome};
use super::replicated::messages::{BrokerStatus, Enrolled, Enrollment, Probe};
use crate::catalog::members::Member;
use crate::catalog::topology::MemberRecord;
use crate::engine::entries::{
    AccessMode, ClientInfo, EntryRef, MessageSelection, NamedProducer, Positions, SeekTarget,
};
use crate::engine::internal::{InternalPublish, PublishOutcome};
use crate::engine::queue::policy::Settings;
use crate::engine::transactions::{
    Isolation, JoinRule, Membership, PendingAckStats, ProducerState, Requester, RoleId,
    TransactionOp, TransactionPart, TransactionReply, TransactionState, TransactionalAck,
    TransactionalIdState,
};
use crate::engine::{ActivityStats, MoveStep, Rate};
use crate::engine::{
    AdminOp, Cause, ClientId, Commit, CompactionStatus, ConsumerStats, Delivery, Event, EventKind,
    Lag, Op, PartitionStats, PartitionSummary, QueueConsumer, QueueCounts, QueueInquiry, QueueOp,
    QueueReport, QueueStats, QueueStatus, Request, RouterCounts, Subscribe, SubscriptionStats,
    Traffic, Usage, Why,
};
use crate::format::forwarded::{ForwardedEntry, Stream};
use crate::format::{Entry, EntryHeader, Layout, ProducerMark};
use crate::log::AppendTime;
use crate::quota::{Level, Limit};
use crate::raft::{FollowerReport, FollowerState, Lane, LeaderReport, LogEnd, Report};
use crate::server::replicas::ReplicaStatus;
use crate::server::{TunnelInput, TunnelStep};
use crate::types::ReplicaId;
use crate::types::histogram::Histogram;
use crate::types::transaction::{Outcome, ProducerEpoch, TransactionId};
use crate::types::wire::{Wire, choices, messages, put_field, sent_as, take_fields};
use crate::types::{
    Clock, ErrorCode, NamespaceName, PartitionId, ProducerId, Refusal, ShardId, SubscriptionType,
    TopicName, TrackId,
};

/// A request to another broker. The receiver answers only after it has applied every catalog change
/// that the sender has seen.
pub enum PeerRequest {
    Nothing,
    Call(ShardId, Op),
    Readings(ShardId, Vec<PartitionId>),
    LiveBytes(ShardId),
    Groups(ShardId, String, Option<String>),
    Readers(TopicName, BTreeSet<String>),
    Usages,
    Spent(UsageReport),
    /// Inquiries about prefetch queues, with the number of the broker that asks.
    PrefetchQueues(u32, Vec<QueueInquiry>),
    /// A step of a partition's move, with the move's token.
    MoveStep(ShardId, PartitionId, u64, MoveStep),
    /// The receiver's part in the backup with this id.
    Backup(u64, BackupStep),
    SetDraining(bool),
    /// A step of the tunnel with this id.
    Tunnel(ShardId, u64, TunnelStep),
}

pub enum BackupStep {
    /// Pauses or resumes dead letters and the commits of transactions.
    Pause(bool),
    /// Holds the shard's files, and lists them.
    Begin(ShardId),
    Read {
        shard: ShardId,
        name: String,
        position: u64,
        size_bytes: usize,
    },
    /// Keeps the backup from expiring.
    Renew,
    End,
}

pub struct BackupFile {
    pub name: String,
    pub size_bytes: u64,
    /// The contents, unless they are to be read from the shard.
    pub bytes: Option<Bytes>,
}

/// The members of one group that read one topic.
#[derive(Default)]
pub struct Readers {
    /// Whether a member subscribes to the topic or is assigned one of its partitions. During a
    /// rebalance no member has partitions.
    pub is_reading: bool,
    pub members: Vec<ConsumerStats>,
    /// Pairs of an assigned partition's index and its member's index in `members`, sorted.
    pub assigned: Vec<(u32, u32)>,
}

include!("../../schema/peer.schema");

// Names are sent as users write them. Layouts and settings are sent as they are stored.
sent_as! {
    PartitionId as u64: |id| id.0, |id| Some(Self(id));
    TrackId as u64: |id| id.0, |id| Some(Self(id));
    RoleId as u64: |id| id.0, |id| Some(Self(id));
    TransactionId as u64: |id| id.number(), Self::from_number;
    Isolation as bool: |level| *level == Self::ReadUncommitted,
        |is_uncommitted| Some(if is_uncommitted { Self::ReadUncommitted } else { Self::ReadCommitted });

    ProducerId as u128: |id| id.0, |id| Some(Self(id));
    TopicName as String: Self::to_string, |name| name.parse().ok();
    NamespaceName as String: Self::to_string, |name| name.parse().ok();
    Limit as String: |limit| limit.name().into(), |name| Self::named(&name);
    Layout as u32: |layout| u32::from_le_bytes(layout.to_bytes()), |number| Self::from_bytes(&number.to_le_bytes());
    Settings as String: |settings| serde_json::to_string(settings).expect("settings serialise"), |json| serde_json::from_str(&json).ok();
}

pub fn encode(value: &impl Wire) -> Result<Vec<u8>, Refusal> {
    let mut out = Vec::new();
    value.put(&mut out).ok_or_else(|| Refusal::malformed("it cannot be sent to another broker"))?;
    Ok(out)
}

pub fn decode<T: Wire>(bytes: &[u8]) -> Result<T, Refusal> {
    T::take(bytes).ok_or_else(|| {
        let message = "a broker has sent what only a newer Geminga can read; finish the upgrade";
        Refusal::new(ErrorCode::UnsupportedVersion, message)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn skip(count: u64) -> PeerRequest {
        let op = AdminOp::Skip { name: "s".into(), count };
        PeerRequest::Call(ShardId(0), Op::Admin(PartitionId(300), op))
    }

    /// These bytes are version 1, which brokers of the next release must still speak.
    #[test]
    fn a_request_has_only_numbers_and_values() {
        let admin_op = [9, 1, 1, 0, 0, 0, b's', 2, 1, 0, 0, 0, 7];
        let op = [&[1, 1, 2, 0, 0, 0, 44, 1, 2, 13, 0, 0, 0][..], &admin_op].concat();
        let bytes = [&[2, 2, 26, 0, 0, 0][..], &op].concat();
        assert_eq!(encode(&skip(7)).unwrap(), bytes);
        assert_eq!(encode(&decode::<PeerRequest>(&bytes).unwrap()).unwrap(), bytes);
    }

    #[test]
    fn an_unknown_field_is_skipped_only_if_its_tag_allows_it() {
        let commit = Commit { offset: u64::MAX, note: "é".into(), time_ms: 0 };
        let with = |tag| [encode(&commit).unwrap(), vec![tag, 1, 0, 0, 0, 5]].concat();
        assert_eq!(decode(&with(128)), Ok(commit.clone()));
        assert_eq!(decode::<Commit>(&with(127)).unwrap_err().code, ErrorCode::UnsupportedVersion);
        assert!(decode::<AdminOp>(&[200]).is_err());
    }

    #[test]
    fn zero_and_empty_values_differ_from_absent_ones() {
        let value = (vec![Some(0u64), None], Some(String::new()), (-1i64, Some(None::<u32>)));
        assert_eq!(decode(&encode(&value).unwrap()), Ok(value));
    }

    #[test]
    fn a_request_that_the_schema_does_not_list_cannot_be_sent() {
        assert!(encode(&PeerRequest::Call(ShardId(0), Op::DescribeConsumer)).is_err());
    }

    #[test]
    fn no_two_fields_or_variants_share_a_number() {
        // Each open brace starts a new set of numbers.
        let mut open = vec![BTreeSet::new()];
        let code =
            include_str!("../../schema/peer.schema").lines().filter(|line| !line.contains("//"));
        for line in code {
            let mut words = line.split([' ', ',']);
            while let Some(word) = words.next() {
                match word {
                    "{" => open.push(BTreeSet::new()),
                    "}" => _ = open.pop(),
                    "=" => assert!(open.last_mut().unwrap().insert(words.next()), "{line}"),
                    _ => {}
                }
            }
        }
        assert_eq!(open.len(), 1);
    }
}
