//! The requests about transactions, and their answers.

use std::ops::Range;
use std::sync::Arc;

use crate::types::transaction::{Outcome, ProducerEpoch, TransactionId};
use crate::types::{NamespaceName, Offset, PartitionId, ProducerId};

/// Whether a reader gets the messages of open and aborted transactions.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Isolation {
    #[default]
    ReadCommitted,
    ReadUncommitted,
}

/// Names the transaction that a batch, an ack or a commit is part of.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Membership {
    /// The transaction that the producer of a transactional id has open.
    Producer(ProducerEpoch, JoinRule),
    /// A transaction that this role has begun.
    Role(TransactionId, RoleId),
    /// For a router's copies. The router has joined the transaction, and so has checked the sender.
    Routed(TransactionId),
}

impl Membership {
    pub fn coordinator(self) -> u32 {
        match self {
            Self::Producer(producer, _) => producer.coordinator(),
            Self::Role(id, _) | Self::Routed(id) => id.coordinator(),
        }
    }
}

/// A hash of a role's name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RoleId(pub u64);

impl RoleId {
    pub fn of(role: &str) -> Self {
        Self(ProducerId::of_name(role).0 as u64)
    }
}

/// When a partition may join a producer's transaction.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum JoinRule {
    /// Only if the client has added the partition. A late send would otherwise open a transaction.
    IfAdded,
    IfOpen,
    /// Also if that begins a transaction. Such a client gets a new epoch for each transaction.
    Always,
}

/// The client that asks about a transactional id.
#[derive(Clone, Debug)]
pub struct Requester {
    pub namespace: NamespaceName,
    /// Empty without authentication.
    pub role: String,
    /// Whether the role's right covers the whole namespace. Any other role reaches only its own ids.
    pub has_whole_namespace: bool,
    /// The place of the client's connection in the order in which the broker has accepted them.
    pub connection: u64,
}

#[derive(Clone, Debug)]
pub enum TransactionOp {
    /// Gives a transactional id a new epoch, which fences its earlier producers and aborts what they left open.
    /// A producer that only wants to raise its own epoch names the one that it has.
    InitProducer {
        by: Requester,
        name: String,
        timeout_ms: u64,
        had: Option<ProducerEpoch>,
        random: u64,
    },
    /// Adds partitions to the producer's transaction, which this begins if none is open.
    AddPartitions {
        by: Requester,
        name: String,
        producer: ProducerEpoch,
        partitions: Vec<PartitionId>,
    },
    /// Decides the producer's transaction. `random` is for the case that the epochs run out.
    Decide {
        by: Requester,
        name: String,
        producer: ProducerEpoch,
        outcome: Outcome,
        raises_epoch: bool,
        random: u64,
    },
    /// Describes one of the namespace's transactional ids, or all of them without their partitions.
    Describe { by: Requester, name: Option<String> },
    /// Begins a transaction that has no transactional id. Only this role can use it.
    Begin { role: String, timeout_ms: u64 },
    /// Refused unless the role's transaction is open.
    CheckOpen { id: TransactionId, role: RoleId },
    /// Decides the role's transaction.
    Finish { id: TransactionId, role: RoleId, outcome: Outcome },
    /// An operator's abort of any transaction.
    Abort(TransactionId),
    /// Describes one unfinished transaction, or the oldest ones that began before a time.
    List { only: Option<TransactionId>, before_ms: u64, most: usize },
    /// From a participant, which has met a transaction that it does not know.
    Join { membership: Membership, namespace: NamespaceName, partition: PartitionId },
    /// From a participant, whose transaction has been open for long. Refused if the coordinator has lost it.
    Inquire(TransactionId),

    /// From a coordinator to a participant.
    End { id: TransactionId, outcome: Outcome },
    /// A group's commit on a participant, which takes effect if the transaction commits.
    CommitOffset { membership: Membership, group: String, offset: Offset, note: String },
    /// Describes the producers that have numbered their batches to a participant.
    DescribeProducers,
    /// Describes a participant's part in one open transaction, or in the oldest ones.
    DescribeParts { only: Option<TransactionId>, most: usize },
}

/// An ack that takes effect if its transaction commits.
#[derive(Debug)]
pub struct TransactionalAck {
    pub membership: Membership,
    pub generation: u64,
    pub below: Offset,
    pub ranges: Vec<Range<Offset>>,
}

#[derive(Debug)]
pub enum TransactionReply {
    /// The id and the epoch that the producer is to use from now on.
    Producer(ProducerEpoch),
    Open(TransactionId),
    Described(Vec<TransactionalIdState>),
    Producers(Vec<ProducerState>),
    /// `count` is the number of all the coordinator's unfinished transactions.
    Listed {
        transactions: Vec<TransactionState>,
        count: usize,
        last_serial: u64,
    },
    Parts {
        parts: Vec<TransactionPart>,
        visible_end: Offset,
    },
}

#[derive(Debug)]
pub struct TransactionalIdState {
    pub name: Arc<str>,
    pub producer: ProducerEpoch,
    pub timeout_ms: u64,
    /// The outcome of the last transaction that was decided since the id was initialized.
    pub last_outcome: Option<Outcome>,
    pub transaction: Option<TransactionState>,
}

/// A transaction that is open, or whose participants have yet to learn its outcome.
#[derive(Debug)]
pub struct TransactionState {
    pub id: TransactionId,
    pub role: String,
    /// With its tenant and its namespace.
    pub transactional_id: Option<String>,
    pub started_ms: u64,
    pub timeout_ms: u64,
    pub outcome: Option<Outcome>,
    pub partitions: Vec<PartitionId>,
}

/// What an open transaction has done on one partition.
#[derive(Debug)]
pub struct TransactionPart {
    pub id: TransactionId,
    pub first_offset: Option<Offset>,
    pub messages: u64,
    pub acks: Vec<PendingAckStats>,
    /// The Kafka groups whose offsets it commits.
    pub groups: Vec<String>,
}

#[derive(Debug)]
pub struct PendingAckStats {
    pub subscription: String,
    pub ranges: Vec<Range<Offset>>,
    pub is_cumulative: bool,
}

#[derive(Debug)]
pub struct ProducerState {
    pub producer: ProducerEpoch,
    pub last_sequence: u64,
    pub last_active_ms: u64,
    /// The first offset of the producer's open transaction.
    pub open_from: Option<Offset>,
}

/// A request that the driver carries to another partition, on this shard or another.
#[derive(Clone, Debug)]
pub struct TransactionCall {
    pub to: Recipient,
    pub op: TransactionOp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Recipient {
    Coordinator(u32),
    Participant(PartitionId),
}

/// Where the answer to a [`TransactionCall`] goes.
#[derive(Clone, Copy, Debug)]
pub struct CallOrigin {
    pub partition: PartitionId,
    pub purpose: CallPurpose,
}

/// A `ticket` tells the answer to the latest call from answers to calls that were given up.
#[derive(Clone, Copy, Debug)]
pub enum CallPurpose {
    Join { membership: Membership, ticket: u64 },
    Inquire(TransactionId),
    End { id: TransactionId, participant: PartitionId, ticket: u64 },
}
