//! The native test client.

use bytes::{Bytes, BytesMut};

use super::{Client, Message, Reply};
use crate::format::batch::MessageView;
use crate::protocol::native::client::{self as wire, Outbound};
use crate::protocol::native::{Address, Encoder, FrameLimits, PROTOCOL};
use crate::protocol::session::Protocol;
use crate::types::{Offset, PartitionId, ProducerId, SubscriptionType, crc32c};

const PRODUCER: u32 = 1;
const CONSUMER: u32 = 2;

struct NativeClient {
    partition: PartitionId,
    generation: u64,
}

pub fn client(_: &str, partition: PartitionId) -> Box<dyn Client> {
    Box::new(NativeClient { partition, generation: 0 })
}

fn frame(request: u64, handle: u32, outbound: Outbound) -> Vec<u8> {
    let mut out = BytesMut::new();
    let body = Encoder::default().outbound(&mut out, Address { request, handle }, outbound);
    [&out[..], &body.unwrap_or_default()].concat()
}

pub fn hello() -> Vec<u8> {
    frame(0, 0, Outbound::Hello { shard: None, credentials: Default::default() })
}

impl Client for NativeClient {
    fn protocol(&self) -> Protocol {
        PROTOCOL
    }

    fn greet(&mut self) -> Vec<u8> {
        hello()
    }

    fn open_producer(&mut self) -> Vec<u8> {
        let open = Outbound::OpenProducer { partition: self.partition, producer: ProducerId(1) };
        frame(1, PRODUCER, open)
    }

    fn send(&mut self, sequence: u64, messages: &[Message]) -> Vec<u8> {
        let mut body = Vec::new();
        for Message { key, payload } in messages {
            MessageView { key: key.as_deref(), payload: Some(payload), ..Default::default() }
                .encode(&mut body);
        }
        let batch = Outbound::Send {
            transaction: None,
            sequence,
            count: messages.len() as u32,
            checksum: crc32c(&body),
            deliver_at_ms: None,
            body: body.into(),
        };
        frame(0, PRODUCER, batch)
    }

    fn subscribe(&mut self, name: &str) -> Vec<u8> {
        let subscribe = Outbound::Subscribe {
            partition: self.partition,
            subscription: Some(name.into()),
            kind: SubscriptionType::Exclusive,
            start: 0,
            consumer: String::new(),
            reads_compacted: false,
            filter: None,
        };
        frame(1, CONSUMER, subscribe)
    }

    fn pull(&mut self, _: Offset, messages: u32) -> Vec<u8> {
        frame(0, CONSUMER, Outbound::Flow { messages, size_bytes: u32::MAX })
    }

    fn ack(&mut self, request: u64, offsets: &[Offset]) -> Vec<u8> {
        let ranges = offsets.iter().map(|offset| *offset..offset + 1).collect();
        frame(request, CONSUMER, Outbound::Ack { generation: self.generation, below: 0, ranges })
    }

    fn decode(&mut self, bytes: &mut &[u8]) -> Vec<Reply> {
        let size = FrameLimits::REPLIES.frame_len(bytes).unwrap().unwrap();
        let frame = Bytes::copy_from_slice(bytes.split_off(..size).unwrap());
        let (address, reply) = wire::decode(&frame).unwrap();
        vec![match reply.unwrap() {
            wire::Reply::Opened { generation, .. } => {
                self.generation = generation;
                Reply::Opened
            }
            wire::Reply::Receipt { sequence, first_offset } => {
                Reply::Receipt { sequence, first_offset }
            }
            wire::Reply::Deliver(run) => {
                let mut rest = &run.body[..];
                let messages = std::iter::from_fn(|| MessageView::take(&mut rest)).map(|one| {
                    Message { key: one.key.map(Vec::from), payload: one.payload.unwrap().into() }
                });
                Reply::Delivery((run.first_offset..).zip(messages).collect())
            }
            wire::Reply::Done => Reply::Acked(address.request),
            wire::Reply::Error(error) | wire::Reply::Closed(error) => {
                Reply::Refused { is_retryable: error.retryable, why: error.refusal.message }
            }
            _ => return Vec::new(),
        }]
    }
}
