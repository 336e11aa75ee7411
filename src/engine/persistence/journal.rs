//! The state changes that the log records, and their encoding.

use std::ops::Range;

use super::checkpoint::StateFormat;
use super::encoding::{Decoder, Encoder};
use crate::engine::partition::retained::Compacted;
use crate::engine::partition::timeline::ClockStep;
use crate::engine::producers::deduplication::HistoryChange;
use crate::engine::request::entries::Properties;
use crate::engine::subscriptions::SubscriptionId;
use crate::engine::subscriptions::queue::letters::PendingDeadLetter;
use crate::engine::subscriptions::queue::policy::Settings;
use crate::engine::transactions::coordinator::state::Step;
use crate::engine::{Commit, Stamp};
use crate::log::Record;
use crate::types::transaction::{Outcome, TransactionId};
use crate::types::{Offset, PartitionId, ProducerId, TrackId};

const SUBSCRIBE: u64 = 1;
const UNSUBSCRIBE: u64 = 2;
const ACK: u64 = 3;
const NACK: u64 = 4;
const SEEK: u64 = 5;
const SPLIT: u64 = 6;
const PROPERTIES: u64 = 7;
const EPOCH: u64 = 8;
const TERMINATE: u64 = 9;
const FORGET_PRODUCER: u64 = 10;
const TRIM: u64 = 11;
const COMPACT: u64 = 12;
const ADOPT_FORMAT_1: u64 = 13;
const STAMP: u64 = 14;
const SETTINGS: u64 = 15;
const QUEUE_DEAD_LETTERS: u64 = 16;
const DEAD_LETTERS_STORED: u64 = 17;
const GROUP: u64 = 18;
const ADOPT: u64 = 19;
/// Replaces `COMPACT`, which only format 1 wrote.
const COMPACT_AND_CLEAN: u64 = 20;
const DELETE_COMPACTED: u64 = 21;
const DISCARD: u64 = 22;
const REDRIVEN: u64 = 23;
const COORDINATE: u64 = 24;
const PENDING_COMMIT: u64 = 25;
const END_TRANSACTION: u64 = 26;
const PENDING_ACK: u64 = 27;

const HISTORY: u64 = 35;
const CLOCK_STEP: u64 = 36;
const FORGET_TRACK: u64 = 37;
const DROP_PARTITION: u64 = 38;
const MEMBER: u64 = 39;

/// A state change, as recorded in the log.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Change {
    /// Creates subscriptions. Every offset below `floor` starts as acked.
    Subscribe {
        partition: PartitionId,
        floor: Offset,
        subscriptions: Vec<(SubscriptionId, String, Settings)>,
    },
    Unsubscribe {
        id: SubscriptionId,
    },
    Ack {
        id: SubscriptionId,
        ranges: Vec<Range<Offset>>,
    },
    /// Counts one more failed delivery of these messages.
    Nack {
        id: SubscriptionId,
        ranges: Vec<Range<Offset>>,
    },
    /// Moves a cursor, so that exactly the offsets below `floor` are acked.
    Seek {
        id: SubscriptionId,
        generation: u64,
        floor: Offset,
    },
    /// From now on, the subscription delivers a batch's messages one by one.
    Split {
        id: SubscriptionId,
    },
    Properties {
        id: SubscriptionId,
        properties: Properties,
    },
    /// A new producer has been given exclusive access.
    Epoch {
        partition: PartitionId,
        epoch: u64,
    },
    Terminate {
        partition: PartitionId,
    },
    ForgetProducer {
        partition: PartitionId,
        producer: ProducerId,
    },
    /// Updates a producer's deduplication state.
    History {
        partition: PartitionId,
        producer: ProducerId,
        time_ms: u64,
        change: HistoryChange,
    },
    /// Deletes the messages below `start`. The next one was appended at `oldest_ms` or later.
    Trim {
        partition: PartitionId,
        start: Offset,
        oldest_ms: u64,
    },
    /// Replaces the partition's compacted track.
    Compact {
        partition: PartitionId,
        compacted: Compacted,
    },
    DeleteCompacted {
        partition: PartitionId,
    },
    /// Deletes the later chunks of messages whose first chunks retention deletes.
    Discard {
        partition: PartitionId,
        ranges: Vec<Range<Offset>>,
    },
    /// These entries are marked as dead letters, but have been redriven.
    Redriven {
        partition: PartitionId,
        offsets: Range<Offset>,
    },
    /// The partition's whole state, which replaces any state that the shard had for the partition.
    Adopt {
        partition: PartitionId,
        format: StateFormat,
        state: Vec<u8>,
    },
    /// The shard that owns this log, and the catalog's count of moves.
    Stamp(Stamp),
    ClockStep(ClockStep),
    /// Frees a track. Only a replicated shard records this and the next change, for its followers.
    ForgetTrack(TrackId),
    /// The partition has been deleted, or has moved to another shard.
    DropPartition(PartitionId),
    Settings {
        id: SubscriptionId,
        settings: Box<Settings>,
    },
    /// Acks the messages, and queues them as dead letters from the sequence number `first` on.
    QueueDeadLetters {
        id: SubscriptionId,
        producer: ProducerId,
        first: u64,
        runs: Vec<PendingDeadLetter>,
    },
    /// The dead letters below this sequence number are durable in their topic.
    DeadLettersStored {
        id: SubscriptionId,
        below: u64,
    },
    /// A Kafka group's commit, or with `None` the deletion of the commit.
    Group {
        partition: PartitionId,
        name: String,
        commit: Option<Commit>,
    },
    /// A group member's record, or with `None` its deletion.
    Member {
        key: String,
        value: Option<bytes::Bytes>,
    },
    /// Changes the partition's transaction coordinator.
    Coordinate {
        partition: PartitionId,
        steps: Vec<Step>,
    },
    /// A group's commit that takes effect if the transaction commits.
    PendingCommit {
        partition: PartitionId,
        id: TransactionId,
        group: String,
        commit: Commit,
    },
    /// Acks that take effect if the transaction commits.
    PendingAck {
        subscription: SubscriptionId,
        id: TransactionId,
        is_cumulative: bool,
        ranges: Vec<Range<Offset>>,
    },
    /// The partition has learned of a transaction's outcome.
    EndTransaction {
        partition: PartitionId,
        id: TransactionId,
        outcome: Outcome,
    },
}

impl From<Change> for Record {
    fn from(change: Change) -> Self {
        let mut out = Encoder::default();
        match change {
            Change::Subscribe { partition, floor, subscriptions } => {
                out.numbers([SUBSCRIBE, partition.0, floor, subscriptions.len() as u64]);
                for (id, name, settings) in subscriptions {
                    out.numbers([id.0]).text(&name).settings(&settings);
                }
            }
            Change::Settings { id, settings } => out.numbers([SETTINGS, id.0]).settings(&settings),
            Change::QueueDeadLetters { id, producer, first, runs } => PendingDeadLetter::encode(
                runs.iter(),
                out.numbers([QUEUE_DEAD_LETTERS, id.0]).producer(producer).numbers([first]),
            ),
            Change::DeadLettersStored { id, below } => {
                _ = out.numbers([DEAD_LETTERS_STORED, id.0, below])
            }
            Change::Group { partition, name, commit } => {
                out.numbers([GROUP, partition.0]).text(&name).numbers([commit.is_some().into()]);
                commit.inspect(|commit| commit.encode(&mut out));
            }
            Change::Member { key, value } => out
                .numbers([MEMBER, value.is_some().into()])
                .text(&key)
                .bytes
                .extend(value.unwrap_or_default()),
            Change::Coordinate { partition, steps } => {
                out.numbers([COORDINATE, partition.0]);
                steps.iter().for_each(|step| step.encode(&mut out));
            }
            Change::PendingCommit { partition, id, group, commit } => {
                commit.encode(out.numbers([PENDING_COMMIT, partition.0, id.number()]).text(&group))
            }
            Change::EndTransaction { partition, id, outcome } => {
                out.numbers([END_TRANSACTION, partition.0, id.number()]).outcome(Some(outcome))
            }
            Change::PendingAck { subscription, id, is_cumulative, ranges } => out
                .numbers([PENDING_ACK, subscription.0, id.number(), is_cumulative.into()])
                .ranges(ranges.len(), ranges),
            Change::Unsubscribe { id } => _ = out.numbers([UNSUBSCRIBE, id.0]),
            Change::Ack { id, ranges } => out.numbers([ACK, id.0]).ranges(ranges.len(), ranges),
            Change::Nack { id, ranges } => out.numbers([NACK, id.0]).ranges(ranges.len(), ranges),
            Change::Seek { id, generation, floor } => {
                _ = out.numbers([SEEK, id.0, generation, floor])
            }
            Change::Split { id } => _ = out.numbers([SPLIT, id.0]),
            Change::Properties { id, properties } => {
                out.numbers([PROPERTIES, id.0]).properties(&properties)
            }
            Change::Epoch { partition, epoch } => _ = out.numbers([EPOCH, partition.0, epoch]),
            Change::Terminate { partition } => _ = out.numbers([TERMINATE, partition.0]),
            Change::ForgetProducer { partition, producer } => {
                out.numbers([FORGET_PRODUCER, partition.0]).producer(producer);
            }
            Change::History { partition, producer, time_ms, change } => change
                .encode(out.numbers([HISTORY, partition.0]).producer(producer).numbers([time_ms])),
            Change::Trim { partition, start, oldest_ms } => {
                _ = out.numbers([TRIM, partition.0, start, oldest_ms])
            }
            Change::Compact { partition, compacted } => {
                compacted.encode(out.numbers([COMPACT_AND_CLEAN, partition.0]));
                compacted.encode_cleaning(&mut out);
            }
            Change::DeleteCompacted { partition } => {
                _ = out.numbers([DELETE_COMPACTED, partition.0])
            }
            Change::Discard { partition, ranges } => {
                out.numbers([DISCARD, partition.0]).ranges(ranges.len(), ranges)
            }
            Change::Redriven { partition, offsets } => {
                _ = out.numbers([REDRIVEN, partition.0, offsets.start, offsets.end])
            }
            Change::Adopt { partition, format, state } => {
                let kind = if format == StateFormat::One { ADOPT_FORMAT_1 } else { ADOPT };
                out.numbers([kind, partition.0]).bytes.extend(state)
            }
            Change::ClockStep(step) => _ = out.numbers([CLOCK_STEP, step.from_ms, step.to_ms]),
            Change::ForgetTrack(track) => _ = out.numbers([FORGET_TRACK, track.0]),
            Change::DropPartition(partition) => _ = out.numbers([DROP_PARTITION, partition.0]),
            Change::Stamp(stamp) => _ = out.numbers([STAMP, stamp.shard.0.into(), stamp.moves]),
        }
        Self::State(out.bytes)
    }
}

impl Change {
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let mut input = Decoder(bytes);
        let change = match (input.number()?, input.number()?) {
            (SUBSCRIBE, partition) => Self::Subscribe {
                partition: PartitionId(partition),
                floor: input.number()?,
                subscriptions: input.list(|input| {
                    Some((SubscriptionId(input.number()?), input.text()?, input.settings()?))
                })?,
            },
            (SETTINGS, id) => {
                Self::Settings { id: SubscriptionId(id), settings: input.settings()?.into() }
            }
            (QUEUE_DEAD_LETTERS, id) => Self::QueueDeadLetters {
                id: SubscriptionId(id),
                producer: input.producer()?,
                first: input.number()?,
                runs: PendingDeadLetter::decode(&mut input)?,
            },
            (DEAD_LETTERS_STORED, id) => {
                Self::DeadLettersStored { id: SubscriptionId(id), below: input.number()? }
            }
            (GROUP, id) => Self::Group {
                partition: PartitionId(id),
                name: input.text()?,
                commit: if input.number()? != 0 { Some(Commit::decode(&mut input)?) } else { None },
            },
            (MEMBER, has_value) => Self::Member {
                key: input.text()?,
                value: (has_value != 0).then(|| std::mem::take(&mut input.0).to_vec().into()),
            },
            (COORDINATE, id) => Self::Coordinate {
                partition: PartitionId(id),
                steps: Step::decode_all(&mut input)?,
            },
            (PENDING_COMMIT, id) => Self::PendingCommit {
                partition: PartitionId(id),
                id: input.transaction()?,
                group: input.text()?,
                commit: Commit::decode(&mut input)?,
            },
            (END_TRANSACTION, id) => Self::EndTransaction {
                partition: PartitionId(id),
                id: input.transaction()?,
                outcome: input.outcome()??,
            },
            (PENDING_ACK, id) => Self::PendingAck {
                subscription: SubscriptionId(id),
                id: input.transaction()?,
                is_cumulative: input.number()? != 0,
                ranges: input.ranges()?,
            },
            (UNSUBSCRIBE, id) => Self::Unsubscribe { id: SubscriptionId(id) },
            (ACK, id) => Self::Ack { id: SubscriptionId(id), ranges: input.ranges()? },
            (NACK, id) => Self::Nack { id: SubscriptionId(id), ranges: input.ranges()? },
            (SEEK, id) => Self::Seek {
                id: SubscriptionId(id),
                generation: input.number()?,
                floor: input.number()?,
            },
            (SPLIT, id) => Self::Split { id: SubscriptionId(id) },
            (PROPERTIES, id) => {
                Self::Properties { id: SubscriptionId(id), properties: input.properties()? }
            }
            (EPOCH, id) => Self::Epoch { partition: PartitionId(id), epoch: input.number()? },
            (TERMINATE, id) => Self::Terminate { partition: PartitionId(id) },
            (FORGET_PRODUCER, id) => {
                Self::ForgetProducer { partition: PartitionId(id), producer: input.producer()? }
            }
            (HISTORY, id) => Self::History {
                partition: PartitionId(id),
                producer: input.producer()?,
                time_ms: input.number()?,
                change: HistoryChange::decode(&mut input)?,
            },
            (TRIM, id) => Self::Trim {
                partition: PartitionId(id),
                start: input.number()?,
                oldest_ms: input.number()?,
            },
            (kind @ (COMPACT | COMPACT_AND_CLEAN), id) => {
                let mut compacted = Compacted::decode(&mut input)?;
                if kind == COMPACT_AND_CLEAN {
                    compacted.decode_cleaning(&mut input)?;
                }
                Self::Compact { partition: PartitionId(id), compacted }
            }
            (DELETE_COMPACTED, id) => Self::DeleteCompacted { partition: PartitionId(id) },
            (DISCARD, id) => Self::Discard { partition: PartitionId(id), ranges: input.ranges()? },
            (REDRIVEN, id) => Self::Redriven {
                partition: PartitionId(id),
                offsets: input.number()?..input.number()?,
            },
            (kind @ (ADOPT | ADOPT_FORMAT_1), id) => Self::Adopt {
                partition: PartitionId(id),
                format: if kind == ADOPT { StateFormat::Two } else { StateFormat::One },
                state: std::mem::take(&mut input.0).to_vec(),
            },
            (CLOCK_STEP, from_ms) => Self::ClockStep(ClockStep { from_ms, to_ms: input.number()? }),
            (FORGET_TRACK, track) => Self::ForgetTrack(TrackId(track)),
            (DROP_PARTITION, id) => Self::DropPartition(PartitionId(id)),
            (STAMP, shard) => Self::Stamp(Stamp::decode(shard, &mut input)?),
            _ => return None,
        };
        input.0.is_empty().then_some(change)
    }
}
