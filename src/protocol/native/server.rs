//! The broker's side: frames to requests, and events to frames.

use std::ops::Range;

use bytes::{Bytes, BytesMut};
use flatbuffers::Vector;

use super::{Address, CODES, Encoder, TYPES, VERSION, frame, from_wire, open, to_wire, wire};
use crate::auth::Credentials;
use crate::catalog::Resolved;
use crate::engine::entries::SeekTarget;
use crate::engine::transactions::{Membership, TransactionalAck};
use crate::engine::{Batch, Delivery, Event, EventKind, FetchRequest, Op, Request, Subscribe};
use crate::filter::MAX_FILTER_BYTES;
use crate::format::replica::Replica;
use crate::format::{Footprint, batch};
use crate::protocol::native::shipment::Shipment;
use crate::protocol::native::shipment::{MAX_POSITIONS, Position, ShippedSchema};
use crate::types::identity::BrokerIdentity;
use crate::types::transaction::{Outcome, TransactionId};
use crate::types::{
    Clock, ErrorCode, Offset, PartitionId, ProducerId, Refusal, ShardId, crc32c,
    verify_client_checksum,
};

#[derive(Debug)]
pub enum Inbound {
    Hello {
        shard: Option<ShardId>,
        credentials: Credentials,
    },
    Lookup {
        request: u64,
        topic: String,
        create: bool,
    },
    Ping {
        request: u64,
    },
    Request(Request),
    /// A send or an ack, for [`in_transaction`].
    InTransaction(TransactionId, Request),
    BeginTransaction {
        request: u64,
        timeout_ms: u64,
    },
    EndTransaction {
        request: u64,
        id: TransactionId,
        outcome: Outcome,
    },
    Replicate {
        request: u64,
        shipment: Box<Shipment>,
    },
    /// A well-formed frame that this version cannot act on. The connection stays open.
    Unsupported {
        request: u64,
        refusal: Refusal,
    },
}

/// Reads one whole frame, a slice of the buffer that `footprint` describes. A batch is checked
/// here, once: its checksum and the layout of every message. An error ends the connection.
pub fn decode(
    frame: &Bytes,
    footprint: Footprint,
    max_message_bytes: usize,
) -> Result<Inbound, Refusal> {
    let (header, body) = open(frame)?;
    let (request, handle) = (header.request(), header.handle());
    let op = if let Some(send) = header.command_as_send() {
        if !verify_client_checksum(crc32c(&body), send.checksum()) {
            return Err(Refusal::malformed("a batch does not match its checksum"));
        }
        if body.len() > super::max_batch_bytes(max_message_bytes) {
            return Err(batch::too_large(body.len(), max_message_bytes));
        }
        batch::check(&body, send.count(), max_message_bytes)?;
        Op::Send(Batch {
            transaction: None,
            sequence: send.sequence(),
            count: send.count(),
            checksum: send.checksum(),
            deliver_at_ms: Some(send.deliver_at_ms()).filter(|due_ms| *due_ms > 0),
            envelope: None,
            body,
            footprint,
        })
    } else if let Some(replicate) = header.command_as_replicate() {
        check_request_number(&header, true)?;
        return Ok(Inbound::Replicate {
            request,
            shipment: decode_shipment(replicate, body)?.into(),
        });
    } else if !body.is_empty() {
        return Err(Refusal::malformed("only Send and Replicate may have a body"));
    } else if let Some(hello) = header.command_as_hello() {
        return decode_hello(hello);
    } else if let Some(lookup) = header.command_as_lookup() {
        check_request_number(&header, true)?;
        return Ok(Inbound::Lookup {
            request,
            topic: lookup.topic().into(),
            create: lookup.auto_create(),
        });
    } else if let Some(begin) = header.command_as_begin_transaction() {
        check_request_number(&header, true)?;
        return Ok(Inbound::BeginTransaction { request, timeout_ms: begin.timeout_ms() });
    } else if let Some(end) = header.command_as_end_transaction() {
        check_request_number(&header, true)?;
        let id = TransactionId::from_number(end.transaction())
            .ok_or_else(|| Refusal::malformed("EndTransaction names no transaction"))?;
        let outcome = if end.commit() { Outcome::Commit } else { Outcome::Abort };
        return Ok(Inbound::EndTransaction { request, id, outcome });
    } else if header.command_type() == wire::Command::Ping {
        check_request_number(&header, true)?;
        return Ok(Inbound::Ping { request });
    } else {
        match decode_op(&header) {
            Some(op) => op,
            None => {
                let message = format!(
                    "this broker does not take the command {:?} as sent",
                    header.command_type()
                );
                let refusal = Refusal::new(ErrorCode::UnsupportedVersion, message);
                return if request == 0 {
                    Err(refusal)
                } else {
                    Ok(Inbound::Unsupported { request, refusal })
                };
            }
        }
    };
    let named = header
        .command_as_send()
        .map(|send| send.transaction())
        .or_else(|| Some(header.command_as_ack()?.transaction()));
    let transaction = named.and_then(TransactionId::from_number);
    match op {
        Op::Ack { .. } if transaction.is_none() => {}
        Op::Send(_) | Op::Flow { .. } | Op::Nack { .. } => check_request_number(&header, false)?,
        _ => check_request_number(&header, true)?,
    }
    let request = Request { id: request, handle, op };
    Ok(match transaction {
        Some(id) => Inbound::InTransaction(id, request),
        None => Inbound::Request(request),
    })
}

/// Makes a send or an ack part of a transaction.
pub fn in_transaction(request: Request, membership: Membership) -> Request {
    let op = match request.op {
        Op::Send(batch) => Op::Send(Batch { transaction: Some(membership), ..batch }),
        Op::Ack { generation, below, ranges } => {
            Op::AckInTransaction(TransactionalAck { membership, generation, below, ranges })
        }
        other => unreachable!("{other:?} names no transaction"),
    };
    Request { op, ..request }
}

fn decode_hello(hello: wire::Hello<'_>) -> Result<Inbound, Refusal> {
    if !(hello.min_version()..=hello.max_version()).contains(&VERSION) {
        let (min, max) = (hello.min_version(), hello.max_version());
        let message = format!(
            "the client speaks protocol versions {min} to {max}, and this broker only {VERSION}"
        );
        return Err(Refusal::new(ErrorCode::UnsupportedVersion, message));
    }
    let credentials = match (hello.token(), hello.user()) {
        (Some(token), _) => Credentials::Token(token.into()),
        (None, Some(user)) => Credentials::Password {
            user: user.into(),
            password: hello.password().unwrap_or_default().into(),
        },
        (None, None) => Credentials::None,
    };
    Ok(Inbound::Hello { shard: hello.shard().map(ShardId), credentials })
}

fn decode_shipment(header: wire::Replicate<'_>, mut body: Bytes) -> Result<Shipment, Refusal> {
    let schemas = || header.schemas().into_iter().flatten();
    let sizes = header.entries().iter().map(|one| one.size_bytes());
    if sizes.chain(schemas().map(|one| one.size_bytes())).map(u64::from).sum::<u64>()
        != body.len() as u64
    {
        return Err(Refusal::malformed("a Replicate frame's entries are not as long as its body"));
    }
    let mut times = header.append_times_ms().into_iter().flatten();
    let entries = header.entries().iter().map(|one| Replica {
        first_offset: one.first_offset(),
        append_time_ms: times.next().unwrap_or(0),
        deliver_at_ms: Some(one.deliver_at_ms()).filter(|due_ms| *due_ms > 0),
        count: one.count(),
        checksum: one.checksum(),
        layout: one.layout(),
        body: body.split_to(one.size_bytes() as usize),
    });
    let entries = entries.collect();
    let schemas = schemas().map(|one| ShippedSchema {
        version: one.version(),
        body: body.split_to(one.size_bytes() as usize),
    });
    let positions = header.positions().into_iter().flatten().map(|one| Position {
        name: one.name().into(),
        is_group: one.is_group(),
        offset: one.offset(),
        time_ms: one.time_ms(),
    });
    if header.positions().is_some_and(|all| all.len() > MAX_POSITIONS) {
        return Err(Refusal::malformed(format!(
            "a Replicate frame may have {MAX_POSITIONS} positions"
        )));
    }
    Ok(Shipment {
        positions: positions.collect(),
        wants_progress: header.wants_progress(),
        follows: header.follows(),
        target: PartitionId(header.target()),
        is_restore: header.is_restore(),
        topic: header.topic().into(),
        partitions: header.partitions(),
        index: header.index(),
        origin: header.origin().into(),
        destination: header.destination().into(),
        source: PartitionId(header.source()),
        entries,
        schemas: schemas.collect(),
    })
}

fn check_request_number(header: &wire::Frame<'_>, needed: bool) -> Result<(), Refusal> {
    if (header.request() != 0) == needed {
        return Ok(());
    }
    let rule = if needed { "needs a" } else { "takes no" };
    Err(Refusal::malformed(format!("{:?} {rule} request number", header.command_type())))
}

fn decode_op(header: &wire::Frame<'_>) -> Option<Op> {
    let ranges = |ranges: Option<Vector<'_, wire::OffsetRange>>| -> Vec<Range<Offset>> {
        ranges.iter().flatten().map(|range| range.start()..range.end()).collect()
    };
    Some(match header.command_type() {
        wire::Command::OpenProducer => {
            let open = header.command_as_open_producer()?;
            let producer = ProducerId(u128::from(open.id_high()) << 64 | u128::from(open.id_low()));
            Op::OpenProducer { partition: PartitionId(open.partition()), producer }
        }
        wire::Command::Subscribe => {
            let subscribe = header.command_as_subscribe()?;
            Op::Subscribe(Subscribe {
                partition: PartitionId(subscribe.partition()),
                subscription: subscribe.subscription().map(str::to_owned),
                kind: from_wire(&TYPES, subscribe.type_())?,
                start: subscribe.start(),
                consumer: subscribe.consumer().unwrap_or_default().into(),
                reads_compacted: subscribe.compacted(),
                // Truncate an oversized filter just past the limit. It is still refused, and uses
                // less memory while it waits.
                filter: subscribe
                    .filter()
                    .map(|text| text[..text.ceil_char_boundary(MAX_FILTER_BYTES + 1)].into()),
                queue_options: None,
                entry_settings: None,
            })
        }
        wire::Command::Flow => {
            let flow = header.command_as_flow()?;
            Op::Flow { messages: flow.messages(), size_bytes: flow.size_bytes() }
        }
        wire::Command::Ack => {
            let ack = header.command_as_ack()?;
            Op::Ack {
                generation: ack.generation(),
                below: ack.below(),
                ranges: ranges(ack.ranges()),
            }
        }
        wire::Command::Nack => {
            let nack = header.command_as_nack()?;
            Op::Nack {
                generation: nack.generation(),
                ranges: ranges(nack.ranges()),
                is_final: nack.reject(),
            }
        }
        wire::Command::Seek => Op::Seek(SeekTarget::Offset(header.command_as_seek()?.offset())),
        wire::Command::Unsubscribe => Op::Unsubscribe { force: false },
        wire::Command::Close => Op::Close,
        wire::Command::Locate => {
            let locate = header.command_as_locate()?;
            Op::Locate {
                partition: PartitionId(locate.partition()),
                clock: Clock::Append,
                time_ms: locate.time_ms(),
            }
        }
        wire::Command::Fetch => {
            let fetch = header.command_as_fetch()?;
            Op::Fetch(FetchRequest {
                partition: PartitionId(fetch.partition()),
                offset: fetch.offset(),
                max_messages: fetch.max_messages(),
                max_bytes: fetch.max_bytes(),
                wait_ms: fetch.wait_ms(),
            })
        }
        _ => return None,
    })
}

impl Encoder {
    pub fn welcome(
        &mut self,
        out: &mut BytesMut,
        max_message_bytes: u32,
        idle_timeout_ms: u32,
        brokers: &[&str],
        identity: &BrokerIdentity,
    ) {
        let id = Some(self.builder.create_string(&identity.id));
        let brokers: Vec<_> =
            brokers.iter().map(|address| self.builder.create_string(address)).collect();
        let brokers = (!brokers.is_empty()).then(|| self.builder.create_vector(&brokers));
        frame!(
            self,
            out,
            Address::default(),
            0,
            Welcome,
            wire::WelcomeArgs {
                version: VERSION,
                max_message_bytes,
                idle_timeout_ms,
                brokers,
                id,
                http_port: identity.http_port.unwrap_or(0),
                https_port: identity.https_port.unwrap_or(0)
            }
        );
    }

    pub fn topic(&mut self, out: &mut BytesMut, request: u64, topic: &Resolved) {
        let name = Some(self.builder.create_string(&topic.name.to_string()));
        let partitions = topic
            .partitions
            .iter()
            .map(|one| wire::Partition::new(one.id.0, one.shard.0, one.index));
        let partitions = Some(self.builder.create_vector_from_iter(partitions));
        let to = Address { request, handle: 0 };
        frame!(
            self,
            out,
            to,
            0,
            Topic,
            wire::TopicArgs { name, partitions, partitioned: topic.partitioned }
        );
    }

    pub fn throttled(&mut self, out: &mut BytesMut) {
        frame!(self, out, Address::default(), 0, Throttled, wire::ThrottledArgs {});
    }

    pub fn transaction_begun(&mut self, out: &mut BytesMut, request: u64, id: TransactionId) {
        let arguments = wire::TransactionBegunArgs { transaction: id.number() };
        frame!(self, out, Address { request, handle: 0 }, 0, TransactionBegun, arguments);
    }

    pub fn done(&mut self, out: &mut BytesMut, to: Address) {
        frame!(self, out, to, 0, Done, wire::DoneArgs {});
    }

    /// Writes an error. An error with no request number is the connection's last frame.
    pub fn error(&mut self, out: &mut BytesMut, to: Address, refusal: &Refusal) {
        frame!(self, out, to, 0, Error, self.error_arguments(refusal));
    }

    fn error_arguments(&mut self, refusal: &Refusal) -> wire::ErrorArgs<'static> {
        wire::ErrorArgs {
            code: to_wire(&CODES, refusal.code),
            retryable: refusal.code.is_retryable(),
            message: Some(self.builder.create_string(&refusal.message)),
            address: refusal.redirect_address().map(|address| self.builder.create_string(address)),
        }
    }

    /// Writes the event's header. Its body is the bodies of the deliveries returned, in order.
    pub fn event<'a>(&mut self, out: &mut BytesMut, event: &'a Event) -> &'a [Delivery] {
        let to = Address { request: event.request, handle: event.handle };
        match event.kind {
            EventKind::Deliver(ref delivery) => {
                let &Delivery {
                    first_offset,
                    count,
                    append_time_ms,
                    publish_time_ms,
                    redelivery_count,
                    is_chunk,
                    ref body,
                    ..
                } = delivery;
                frame!(
                    self,
                    out,
                    to,
                    body.len(),
                    Deliver,
                    wire::DeliverArgs {
                        first_offset,
                        publish_time_ms,
                        count,
                        append_time_ms,
                        redelivery_count,
                        is_chunk
                    }
                );
                return std::slice::from_ref(delivery);
            }
            EventKind::Fetched { ref runs, next_offset, end_offset } => {
                let table = runs.iter().map(|run| {
                    wire::Run::new(
                        run.first_offset,
                        run.append_time_ms,
                        run.publish_time_ms,
                        run.count,
                        run.body.len() as u32,
                    )
                });
                let table = Some(self.builder.create_vector_from_iter(table));
                let body_bytes = runs.iter().map(|run| run.body.len()).sum();
                frame!(
                    self,
                    out,
                    to,
                    body_bytes,
                    Fetched,
                    wire::FetchedArgs { runs: table, next_offset, end_offset }
                );
                return runs;
            }
            EventKind::Receipt { sequence, first_offset, .. } => {
                frame!(self, out, to, 0, Receipt, wire::ReceiptArgs { sequence, first_offset });
            }
            EventKind::Opened { generation, offset } => {
                frame!(self, out, to, 0, Opened, wire::OpenedArgs { generation, offset });
            }
            EventKind::Rewound { generation, offset } => {
                frame!(self, out, to, 0, Rewound, wire::RewoundArgs { generation, offset })
            }
            EventKind::Located { offset } => {
                frame!(self, out, to, 0, Located, wire::LocatedArgs { offset })
            }
            EventKind::Done => self.done(out, to),
            EventKind::Refused(ref refusal) => self.error(out, to, refusal),
            EventKind::Closed(ref refusal) => {
                let error = self.error_arguments(refusal);
                let error = Some(wire::Error::create(&mut self.builder, &error));
                frame!(self, out, to, 0, Closed, wire::ClosedArgs { error });
            }
            ref other => unreachable!("no native command leads to {other:?}"),
        }
        &[]
    }
}
