//! The client's side: requests to frames, and frames to replies. The client is also built without
//! the broker, so nothing here may use the engine or the catalog.

use std::ops::Range;

use bytes::{Bytes, BytesMut};

use super::{Address, CODES, Encoder, TYPES, VERSION, frame, from_wire, open, to_wire, wire};
use crate::auth::Credentials;
use crate::format::batch::MAX_BATCH_MESSAGES;
use crate::types::identity::BrokerIdentity;
use crate::types::transaction::{Outcome, TransactionId};
use crate::types::{
    ErrorCode, Offset, PartitionId, Placement, ProducerId, Refusal, ShardId, SubscriptionType,
};

/// A command that a client sends. `schema/native.fbs` describes each command and its fields.
#[derive(Debug)]
pub enum Outbound {
    Hello {
        shard: Option<ShardId>,
        credentials: Credentials,
    },
    Lookup {
        topic: String,
        create: bool,
    },
    Ping,
    OpenProducer {
        partition: PartitionId,
        producer: ProducerId,
    },
    Send {
        sequence: u64,
        count: u32,
        checksum: u32,
        deliver_at_ms: Option<u64>,
        transaction: Option<TransactionId>,
        body: Bytes,
    },
    Subscribe {
        partition: PartitionId,
        /// `None` for a reader.
        subscription: Option<String>,
        kind: SubscriptionType,
        start: Offset,
        consumer: String,
        reads_compacted: bool,
        filter: Option<String>,
    },
    Flow {
        messages: u32,
        size_bytes: u32,
    },
    Ack {
        generation: u64,
        below: Offset,
        ranges: Vec<Range<Offset>>,
    },
    AckInTransaction {
        transaction: TransactionId,
        generation: u64,
        ranges: Vec<Range<Offset>>,
    },
    BeginTransaction {
        timeout_ms: u64,
    },
    EndTransaction(TransactionId, Outcome),
    Nack {
        generation: u64,
        ranges: Vec<Range<Offset>>,
        is_final: bool,
    },
    Seek(Offset),
    Unsubscribe,
    Close,
    Locate {
        partition: PartitionId,
        time_ms: u64,
    },
    Fetch {
        partition: PartitionId,
        offset: Offset,
        max_messages: u32,
        max_bytes: u32,
        wait_ms: u32,
    },
    #[cfg(feature = "server")]
    Replicate(super::shipment::Shipment),
}

/// Messages at consecutive offsets, as the client receives them.
#[derive(Debug, Default)]
pub struct Delivery {
    pub first_offset: Offset,
    pub count: u32,
    pub append_time_ms: u64,
    pub publish_time_ms: u64,
    pub redelivery_count: u32,
    /// Whether the delivery's single message is a chunk of a Pulsar message.
    pub is_chunk: bool,
    pub body: Bytes,
}

/// A refusal as the broker sent it.
#[derive(Clone, Debug)]
pub struct WireError {
    pub refusal: Refusal,
    pub retryable: bool,
    pub redirect: Option<String>,
}

#[derive(Debug)]
pub enum Reply {
    #[cfg(feature = "server")]
    Replicated(super::shipment::Progress),
    Welcome {
        max_message_bytes: usize,
        idle_timeout_ms: u32,
        brokers: Vec<String>,
        identity: Option<Box<BrokerIdentity>>,
    },
    Topic {
        name: String,
        partitioned: bool,
        partitions: Vec<Placement>,
    },
    Opened {
        generation: u64,
        offset: Offset,
    },
    Receipt {
        sequence: u64,
        first_offset: Option<Offset>,
    },
    Deliver(Delivery),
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
    TransactionBegun(TransactionId),
    Done,
    Throttled,
    Error(WireError),
    Closed(WireError),
}

impl Encoder {
    /// Writes a frame's header, and returns the body that must follow it.
    pub fn outbound(
        &mut self,
        out: &mut BytesMut,
        to: Address,
        outbound: Outbound,
    ) -> Option<Bytes> {
        let mut ranges = |ranges: Vec<Range<Offset>>| {
            let ranges =
                ranges.into_iter().map(|range| wire::OffsetRange::new(range.start, range.end));
            Some(self.builder.create_vector_from_iter(ranges))
        };
        match outbound {
            Outbound::Hello { shard, credentials } => {
                let texts = match &credentials {
                    Credentials::Token(token) => [Some(token), None, None],
                    Credentials::Password { user, password } => [None, Some(user), Some(password)],
                    Credentials::None | Credentials::Certificate => [None; 3],
                };
                let [token, user, password] =
                    texts.map(|text| text.map(|text| self.builder.create_string(text)));
                let shard = shard.map(|shard| shard.0);
                frame!(
                    self,
                    out,
                    to,
                    0,
                    Hello,
                    wire::HelloArgs {
                        min_version: VERSION,
                        max_version: VERSION,
                        shard,
                        token,
                        user,
                        password
                    }
                );
            }
            Outbound::Lookup { topic, create } => {
                let topic = Some(self.builder.create_string(&topic));
                frame!(self, out, to, 0, Lookup, wire::LookupArgs { topic, auto_create: create });
            }
            Outbound::Ping => frame!(self, out, to, 0, Ping, wire::PingArgs {}),
            #[cfg(feature = "server")]
            Outbound::Replicate(shipment) => return Some(self.replicate(out, to, shipment)),
            Outbound::Send { sequence, count, checksum, deliver_at_ms, transaction, body } => {
                let arguments = wire::SendArgs {
                    sequence,
                    count,
                    checksum,
                    deliver_at_ms: deliver_at_ms.unwrap_or(0),
                    transaction: transaction.map_or(0, TransactionId::number),
                };
                frame!(self, out, to, body.len(), Send, arguments);
                return Some(body);
            }
            Outbound::Ack { generation, below, ranges: acked } => {
                let arguments =
                    wire::AckArgs { generation, below, ranges: ranges(acked), transaction: 0 };
                frame!(self, out, to, 0, Ack, arguments);
            }
            Outbound::AckInTransaction { transaction, generation, ranges: acked } => {
                let (ranges, transaction) = (ranges(acked), transaction.number());
                frame!(
                    self,
                    out,
                    to,
                    0,
                    Ack,
                    wire::AckArgs { generation, below: 0, ranges, transaction }
                );
            }
            Outbound::BeginTransaction { timeout_ms } => {
                frame!(
                    self,
                    out,
                    to,
                    0,
                    BeginTransaction,
                    wire::BeginTransactionArgs { timeout_ms }
                )
            }
            Outbound::EndTransaction(id, outcome) => {
                let arguments = wire::EndTransactionArgs {
                    transaction: id.number(),
                    commit: outcome == Outcome::Commit,
                };
                frame!(self, out, to, 0, EndTransaction, arguments);
            }
            Outbound::Nack { generation, ranges: nacked, is_final: reject } => {
                let arguments = wire::NackArgs { generation, ranges: ranges(nacked), reject };
                frame!(self, out, to, 0, Nack, arguments);
            }
            Outbound::OpenProducer { partition, producer } => {
                let (id_high, id_low) = ((producer.0 >> 64) as u64, producer.0 as u64);
                let arguments = wire::OpenProducerArgs { partition: partition.0, id_high, id_low };
                frame!(self, out, to, 0, OpenProducer, arguments);
            }
            Outbound::Subscribe {
                partition,
                subscription,
                kind,
                start,
                consumer,
                reads_compacted,
                filter,
            } => {
                let arguments = wire::SubscribeArgs {
                    partition: partition.0,
                    subscription: subscription.map(|name| self.builder.create_string(&name)),
                    type_: to_wire(&TYPES, kind),
                    start,
                    compacted: reads_compacted,
                    filter: filter.map(|text| self.builder.create_string(&text)),
                    consumer: Some(self.builder.create_string(&consumer)),
                };
                frame!(self, out, to, 0, Subscribe, arguments);
            }
            Outbound::Flow { messages, size_bytes } => {
                frame!(self, out, to, 0, Flow, wire::FlowArgs { messages, size_bytes })
            }
            Outbound::Seek(offset) => {
                frame!(self, out, to, 0, Seek, wire::SeekArgs { offset })
            }
            Outbound::Unsubscribe => {
                frame!(self, out, to, 0, Unsubscribe, wire::UnsubscribeArgs {})
            }
            Outbound::Close => frame!(self, out, to, 0, Close, wire::CloseArgs {}),
            Outbound::Locate { partition, time_ms } => {
                let arguments = wire::LocateArgs { partition: partition.0, time_ms };
                frame!(self, out, to, 0, Locate, arguments);
            }
            Outbound::Fetch { partition, offset, max_messages, max_bytes, wait_ms } => {
                let arguments = wire::FetchArgs {
                    partition: partition.0,
                    offset,
                    max_messages,
                    max_bytes,
                    wait_ms,
                };
                frame!(self, out, to, 0, Fetch, arguments);
            }
        }
        None
    }
}

/// Reads one whole frame. The reply is `None` for a kind of frame from a later version, which
/// should be ignored.
pub fn decode(frame: &Bytes) -> Result<(Address, Option<Reply>), Refusal> {
    let (header, body) = open(frame)?;
    let address = Address { request: header.request(), handle: header.handle() };
    if let Some(deliver) = header.command_as_deliver() {
        check_offsets(deliver.first_offset(), deliver.count())?;
    } else if let Some(first) = header.command_as_receipt().and_then(|one| one.first_offset()) {
        check_offsets(first, MAX_BATCH_MESSAGES)?;
    }
    let Some(fetched) = header.command_as_fetched() else {
        return Ok((address, decode_reply(&header, body)));
    };

    let (mut runs, mut rest) = (Vec::new(), body);
    for run in fetched.runs() {
        if run.size_bytes() as usize > rest.len() {
            return Err(Refusal::malformed("a Fetched frame is shorter than its runs"));
        }
        check_offsets(run.first_offset(), run.count())?;
        runs.push(Delivery {
            first_offset: run.first_offset(),
            count: run.count(),
            append_time_ms: run.append_time_ms(),
            publish_time_ms: run.publish_time_ms(),
            body: rest.split_to(run.size_bytes() as usize),
            ..Delivery::default()
        });
    }
    Ok((
        address,
        Some(Reply::Fetched {
            runs,
            next_offset: fetched.next_offset(),
            end_offset: fetched.end_offset(),
        }),
    ))
}

/// Checks that the offsets cannot overflow, since the client numbers messages by adding to the
/// first offset.
fn check_offsets(first: Offset, count: u32) -> Result<(), Refusal> {
    let message =
        || format!("a frame claims offset {first}, which leaves no room for its messages");
    first.checked_add(count.into()).map(drop).ok_or_else(|| Refusal::malformed(message()))
}

fn decode_reply(header: &wire::Frame<'_>, body: Bytes) -> Option<Reply> {
    let error = |error: wire::Error<'_>| WireError {
        refusal: Refusal::new(
            from_wire(&CODES, error.code()).unwrap_or(ErrorCode::Other),
            error.message(),
        ),
        retryable: error.retryable(),
        redirect: error.address().map(str::to_owned),
    };
    Some(match header.command_type() {
        wire::Command::Deliver => {
            let deliver = header.command_as_deliver()?;
            Reply::Deliver(Delivery {
                first_offset: deliver.first_offset(),
                count: deliver.count(),
                append_time_ms: deliver.append_time_ms(),
                publish_time_ms: deliver.publish_time_ms(),
                redelivery_count: deliver.redelivery_count(),
                is_chunk: deliver.is_chunk(),
                body,
            })
        }
        wire::Command::Receipt => {
            let receipt = header.command_as_receipt()?;
            Reply::Receipt { sequence: receipt.sequence(), first_offset: receipt.first_offset() }
        }
        #[cfg(feature = "server")]
        wire::Command::Replicated => {
            let progress = header.command_as_replicated()?;
            Reply::Replicated(super::shipment::Progress {
                partition: PartitionId(progress.partition()),
                end_offset: progress.end_offset(),
                replicated_below: progress.replicated_below(),
                time_ms: progress.time_ms(),
            })
        }
        wire::Command::Welcome => {
            let welcome = header.command_as_welcome()?;
            Reply::Welcome {
                max_message_bytes: welcome.max_message_bytes() as usize,
                idle_timeout_ms: welcome.idle_timeout_ms(),
                brokers: welcome.brokers().iter().flatten().map(str::to_owned).collect(),
                identity: welcome.id().map(|id| {
                    Box::new(BrokerIdentity {
                        id: id.into(),
                        http_port: Some(welcome.http_port()).filter(|port| *port > 0),
                        https_port: Some(welcome.https_port()).filter(|port| *port > 0),
                        ..BrokerIdentity::default()
                    })
                }),
            }
        }
        wire::Command::Topic => {
            let topic = header.command_as_topic()?;
            let placement = |one: &wire::Partition| Placement {
                id: PartitionId(one.id()),
                shard: ShardId(one.shard()),
                index: one.index(),
            };
            let partitions = topic.partitions().iter().map(placement).collect();
            Reply::Topic { name: topic.name().into(), partitioned: topic.partitioned(), partitions }
        }
        wire::Command::Opened => {
            let opened = header.command_as_opened()?;
            Reply::Opened { generation: opened.generation(), offset: opened.offset() }
        }
        wire::Command::Rewound => {
            let rewound = header.command_as_rewound()?;
            Reply::Rewound { generation: rewound.generation(), offset: rewound.offset() }
        }
        wire::Command::Located => Reply::Located { offset: header.command_as_located()?.offset() },
        wire::Command::TransactionBegun => Reply::TransactionBegun(TransactionId::from_number(
            header.command_as_transaction_begun()?.transaction(),
        )?),
        wire::Command::Done => Reply::Done,
        wire::Command::Throttled => Reply::Throttled,
        wire::Command::Error => Reply::Error(error(header.command_as_error()?)),
        wire::Command::Closed => Reply::Closed(error(header.command_as_closed()?.error())),
        _ => return None,
    })
}
