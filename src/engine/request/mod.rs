//! The requests that a protocol handler sends to the engine, and the events that it gets back.

pub mod admin;
pub mod entries;
pub mod queues;

use std::hash::Hash;
use std::ops::Range;

use bytes::Bytes;

use crate::engine::fetches::poll::{PollPart, PollRequest, Polled};
use crate::engine::producers::internal::{InternalPublish, PublishOutcome};
use crate::engine::transactions::{
    Isolation, Membership, TransactionOp, TransactionReply, TransactionalAck,
};
use crate::engine::{Commit, PartitionStats, SubscriptionStats, Why};
use crate::format::{Entry, Footprint, Layout};
use crate::log::Record;
use crate::types::{Clock, Offset, PartitionId, ProducerId, Refusal, SubscriptionType};
use admin::AdminOp;
use entries::{
    BatchMetadata, ConsumerSettings, EntryAcks, OpenProducerRequest, Positions, SeekTarget,
    WholeEntry,
};
use queues::{QueueConsumer, QueueOp, QueueStatus};

/// Identifies one client connection, on any core. An id is never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SessionId {
    pub core: u32,
    pub serial: u64,
}

#[derive(Debug)]
pub struct Request {
    /// The request id, which the answer repeats. Zero means that no answer is wanted.
    pub id: u64,
    /// Names a producer or a consumer within the session.
    pub handle: u32,
    pub op: Op,
}

/// A producer's batch of messages, whose layout and checksum have been verified.
#[derive(Debug)]
pub struct Batch {
    pub sequence: u64,
    pub count: u32,
    pub checksum: u32,
    pub deliver_at_ms: Option<u64>,
    /// `None` for a native batch.
    pub envelope: Option<BatchMetadata>,
    pub transaction: Option<Membership>,
    pub body: Bytes,
    pub footprint: Footprint,
}

impl Batch {
    /// The number that the batch's receipt repeats.
    pub fn highest_sequence(&self) -> u64 {
        self.envelope.map_or(0, |envelope| envelope.highest_sequence)
    }

    pub fn layout(&self) -> Layout {
        self.envelope.map_or(Layout::default(), |envelope| envelope.layout)
    }
}

/// A request to open a consumer or a reader.
#[derive(Debug)]
pub struct Subscribe {
    pub partition: PartitionId,
    /// `None` for a reader.
    pub subscription: Option<String>,
    pub kind: SubscriptionType,
    /// Where a reader or a new subscription starts. An offset beyond the end means the end.
    pub start: Offset,
    pub consumer: String,
    /// Whether the consumer reads only the latest message of each key, up to the compaction
    /// horizon.
    pub reads_compacted: bool,
    /// The filter for a reader or a new subscription. An existing subscription must already have
    /// the same filter.
    pub filter: Option<String>,
    /// Present for a consumer that receives whole entries, as a Pulsar consumer does.
    pub entry_settings: Option<Box<ConsumerSettings>>,
    /// Present for a consumer of a work queue, whose permits count only messages.
    pub queue_options: Option<QueueConsumer>,
}

/// A long-polling read from an offset, which needs no subscription.
#[derive(Clone, Copy, Debug)]
pub struct FetchRequest {
    pub partition: PartitionId,
    pub offset: Offset,
    pub max_messages: u32,
    pub max_bytes: u32,
    pub wait_ms: u32,
}

/// The operation of a request. `schema/peer.schema` lists those that can be forwarded to another
/// broker.
#[derive(Debug)]
pub enum Op {
    OpenProducer {
        partition: PartitionId,
        producer: ProducerId,
    },
    OpenNamedProducer(OpenProducerRequest),
    Send(Batch),
    /// A named producer's batch that failed validation. The refusal is sent in order with the
    /// producer's receipts.
    Reject {
        sequence: u64,
        refusal: Refusal,
    },
    /// A named producer's send that holds no message. Nothing is stored, and the receipt is sent in
    /// order with the producer's other receipts.
    Pass {
        sequence: u64,
        highest_sequence: u64,
    },
    Subscribe(Subscribe),
    Flow {
        messages: u32,
        size_bytes: u32,
    },
    Ack {
        generation: u64,
        below: Offset,
        ranges: Vec<Range<Offset>>,
    },
    Nack {
        generation: u64,
        ranges: Vec<Range<Offset>>,
        /// Whether the messages must not be redelivered.
        is_final: bool,
    },
    AckInTransaction(TransactionalAck),
    AckEntries(EntryAcks),
    Queue(QueueOp),
    /// Asks for redelivery of these deliveries or, if the list is empty, of all that the consumer
    /// holds unacked.
    Redeliver(Vec<Offset>),
    Seek(SeekTarget),
    /// Asks for the position of the consumer's subscription.
    Positions(Positions),
    DescribeConsumer,
    Unsubscribe {
        force: bool,
    },
    Close,
    /// Finds an offset by time.
    Locate {
        partition: PartitionId,
        clock: Clock,
        time_ms: u64,
    },
    Fetch(FetchRequest),
    Poll(PollRequest),
    /// Tells the session's polls on this partition's shard to stop waiting for more data.
    Hurry(PartitionId),
    /// Asks for one [`EventKind::Woken`] for each of these partitions of one shard, as soon as a poll from its offset may
    /// find something new.
    Watch(Vec<PollPart>, Isolation),
    /// Puts or deletes records of group members, by their keys. Only the shard's group coordinator sends this.
    StoreMembers(Vec<(String, Option<Bytes>)>),
    Admin(PartitionId, AdminOp),
    InternalPublish(InternalPublish),
    Transaction(PartitionId, Box<TransactionOp>),
}

impl Op {
    /// Whether the operation can create or enlarge a subscription, a Kafka group or a transaction.
    pub fn may_add_state(&self) -> bool {
        if let Self::Transaction(_, op) = self {
            return matches!(
                **op,
                TransactionOp::InitProducer { .. }
                    | TransactionOp::Begin { .. }
                    | TransactionOp::CommitOffset { .. }
            );
        }
        use AdminOp::{Commit, Configure, CreateSubscription};
        matches!(
            self,
            Self::Subscribe(_)
                | Self::StoreMembers(_)
                | Self::Admin(_, Commit { .. } | Configure { .. } | CreateSubscription { .. })
        )
    }

    /// The partition that the operation names. An operation on an open handle names no partition,
    /// and is routed to the shard on which the handle was opened.
    pub fn partition(&self) -> Option<PartitionId> {
        match self {
            Self::OpenProducer { partition, .. }
            | Self::OpenNamedProducer(OpenProducerRequest { partition, .. })
            | Self::Subscribe(Subscribe { partition, .. })
            | Self::Locate { partition, .. }
            | Self::Fetch(FetchRequest { partition, .. })
            | Self::InternalPublish(InternalPublish { partition, .. })
            | Self::Hurry(partition)
            | Self::Transaction(partition, _)
            | Self::Admin(partition, _) => Some(*partition),
            _ => None,
        }
    }

    /// Every partition that the operation names, including all the partitions of a poll.
    pub fn partitions(&self) -> impl Iterator<Item = PartitionId> {
        let polled = match self {
            Self::Poll(PollRequest { parts, .. }) | Self::Watch(parts, _) => &parts[..],
            _ => &[],
        };
        self.partition().into_iter().chain(polled.iter().map(|part| part.partition))
    }

    /// An upper bound on the bytes of entries that the operation appends, for which the log needs
    /// room.
    pub fn stored_bytes(&self) -> Option<usize> {
        match self {
            Self::Send(batch) => Some(batch.body.len() + Record::MAX_OVERHEAD_BYTES),
            Self::Admin(_, AdminOp::Move(step)) => step.stored_bytes(),
            Self::InternalPublish(publish) => Some(publish.stored_bytes()),
            _ => None,
        }
    }

    /// The transaction that the operation is part of.
    #[inline]
    pub fn membership(&self) -> Option<Membership> {
        match self {
            Self::Send(Batch { transaction, .. })
            | Self::AckEntries(EntryAcks { transaction, .. })
            | Self::InternalPublish(InternalPublish { transaction, .. }) => *transaction,
            Self::AckInTransaction(ack) => Some(ack.membership),
            Self::Transaction(_, op)
                if let TransactionOp::CommitOffset { membership, .. } = **op =>
            {
                Some(membership)
            }
            _ => None,
        }
    }

    pub fn opens_handle(&self) -> bool {
        matches!(self, Self::OpenProducer { .. } | Self::OpenNamedProducer(_) | Self::Subscribe(_))
    }
}

/// Messages at consecutive offsets, as a slice of their entry.
#[derive(Clone, Debug, Default)]
pub struct Delivery {
    pub first_offset: Offset,
    pub count: u32,
    pub append_time_ms: u64,
    pub publish_time_ms: u64,
    pub redelivery_count: u32,
    pub body: Bytes,
    /// Present if the messages were converted from a Pulsar entry. Boxed to keep every other event
    /// small.
    pub source: Option<Box<SourceMetadata>>,
    /// Whether the delivery's single message is a chunk of a Pulsar message.
    pub is_chunk: bool,
    /// The layout of `body`, which is the native one unless the consumer has asked for another.
    pub layout: Layout,
    /// Whether the messages were stored before the shard opened the partition, and so may have been delivered before.
    pub is_recovered: bool,
}

/// The metadata of a Pulsar entry that the native layout lacks, for a Pulsar consumer that receives
/// the entry's messages one by one.
#[derive(Clone, Debug, Default)]
pub struct SourceMetadata {
    /// The entry's fields that each message keeps.
    pub carried: Bytes,
    /// Each message's own metadata, if the entry is a batch.
    pub batched: Bytes,
}

impl Delivery {
    /// The two fields of the delivery's [`SourceMetadata`], or empty slices if there is no
    /// metadata.
    pub fn source_metadata(&self) -> (&[u8], &[u8]) {
        self.source.as_ref().map_or((&[], &[]), |source| (&source.carried, &source.batched))
    }
}

/// An answer, a delivery or a notification for a session.
#[derive(Debug)]
pub struct Event {
    pub request: u64,
    pub handle: u32,
    /// The handle is no longer open.
    pub released: bool,
    /// The memory charged to the session until the driver reports that the event has been written.
    pub cost_bytes: usize,
    pub kind: EventKind,
}

#[derive(Debug)]
pub enum EventKind {
    Opened {
        generation: u64,
        offset: Offset,
    },
    /// Answers the opening of a named producer. A producer that has to wait for exclusive access is
    /// answered twice: when it is queued, and when it is ready.
    Admitted {
        is_ready: bool,
        last_sequence: Option<u64>,
        epoch: Option<u64>,
    },
    /// Acknowledges a batch. `first_offset` is `None` for a batch that was already stored, or that
    /// a router has forwarded.
    Receipt {
        sequence: u64,
        highest_sequence: u64,
        first_offset: Option<Offset>,
    },
    /// One batch of a named producer was not stored.
    Rejected {
        sequence: u64,
        refusal: Refusal,
    },
    Deliver(Delivery),
    DeliverWhole(WholeEntry),
    Acquired(Box<queues::Acquired>),
    /// Something has happened to a partition of an [`Op::Watch`].
    Woken(PartitionId),
    /// Whether a failover consumer of entries is the active consumer.
    Active(bool),
    /// The topic is terminated, and the subscription has acked every message.
    Ended,
    /// Another client wants a producer or consumer slot that this session holds. The driver calls
    /// [`crate::engine::Broker::handle_alive`] if the session is alive, and otherwise disconnects
    /// it.
    Probe,
    /// The session's unwritten deliveries hold memory that other sessions are waiting for.
    Hoarding,
    Positions(Positions),
    /// The entry that holds an offset, if there is one.
    Found(Option<(Offset, Box<Entry>)>),
    /// The subscription's statistics, listing only the consumer that asked.
    ConsumerDescribed(Box<SubscriptionStats>),
    Rewound {
        generation: u64,
        offset: Offset,
    },
    Located {
        offset: Offset,
    },
    Fetched {
        runs: Vec<Delivery>,
        next_offset: Offset,
        end_offset: Offset,
    },
    Polled(Polled),
    /// The offsets that can be read.
    Bounds(Range<Offset>),
    Committed(Option<Commit>),
    Described(Box<PartitionStats>),
    Explained(Box<Why>),
    /// Some entries from an offset on, and where their track now ends.
    Exported {
        entries: Vec<Entry>,
        end: Offset,
    },
    /// The partition's encoded state, for the shard that the partition is moving to.
    Frozen(Bytes),
    PublishOutcome(PublishOutcome),
    Transaction(TransactionReply),
    QueueStatus(QueueStatus),
    Done,
    Refused(Refusal),
    Closed(Refusal),
}

/// The session that sent a request, and the request id and handle that the answer must repeat.
#[derive(Clone, Copy, Debug)]
pub struct Call {
    pub session: SessionId,
    pub request: u64,
    pub handle: u32,
}

impl Call {
    /// For a notification, which answers no request.
    pub fn unasked(session: SessionId, handle: u32) -> Self {
        Self { session, request: 0, handle }
    }

    pub fn event(self, kind: EventKind) -> Event {
        Event { request: self.request, handle: self.handle, released: false, cost_bytes: 0, kind }
    }
}
