use proptest::prelude::*;

use super::client::{Outbound, Reply};
use super::server::Inbound;
use super::*;
use crate::engine::entries::SeekTarget;
use crate::engine::rig::batch;
use crate::engine::{Batch, Delivery, Event, EventKind, FetchRequest, Op, Subscribe};
use crate::format::Footprint;
use crate::types::{Clock, PartitionId, ProducerId, crc32c};

/// The command that the broker must read as `op`.
fn outbound(op: Op) -> Outbound {
    match op {
        Op::OpenProducer { partition, producer } => Outbound::OpenProducer { partition, producer },
        Op::Send(Batch { sequence, count, checksum, deliver_at_ms, body, .. }) => {
            Outbound::Send { transaction: None, sequence, count, checksum, deliver_at_ms, body }
        }
        Op::Subscribe(one) => Outbound::Subscribe {
            partition: one.partition,
            subscription: one.subscription,
            kind: one.kind,
            start: one.start,
            consumer: one.consumer,
            reads_compacted: one.reads_compacted,
            filter: one.filter,
        },
        Op::Flow { messages, size_bytes } => Outbound::Flow { messages, size_bytes },
        Op::Ack { generation, below, ranges } => Outbound::Ack { generation, below, ranges },
        Op::Nack { generation, ranges, is_final } => {
            Outbound::Nack { generation, ranges, is_final }
        }
        Op::Seek(SeekTarget::Offset(offset)) => Outbound::Seek(offset),
        Op::Unsubscribe { .. } => Outbound::Unsubscribe,
        Op::Close => Outbound::Close,
        Op::Locate { partition, time_ms, .. } => Outbound::Locate { partition, time_ms },
        Op::Fetch(FetchRequest { partition, offset, max_messages, max_bytes, wait_ms }) => {
            Outbound::Fetch { partition, offset, max_messages, max_bytes, wait_ms }
        }
        other => unreachable!("no native command stands for {other:?}"),
    }
}

fn encode(request: u64, op: Op) -> Bytes {
    let mut out = BytesMut::new();
    let body = Encoder::default().outbound(&mut out, Address { request, handle: 3 }, outbound(op));
    out.extend_from_slice(&body.unwrap_or_default());
    out.freeze()
}

fn decode(frame: &Bytes) -> Result<Inbound, Refusal> {
    server::decode(frame, Footprint::default(), 1000)
}

/// One operation of each kind, with its request number.
fn ops() -> Vec<(u64, Op)> {
    let partition = PartitionId(u64::MAX - 1);
    let subscribe = Subscribe {
        reads_compacted: false,
        filter: None,
        queue_options: None,
        entry_settings: None,
        partition,
        subscription: Some("ü".into()),
        kind: SubscriptionType::KeyShared,
        start: 4,
        consumer: "c".into(),
    };
    vec![
        (
            0,
            Op::Send(Batch {
                footprint: Footprint::default(),
                deliver_at_ms: Some(8),
                ..batch(5, b"ab".chunks(1), b"xyz")
            }),
        ),
        (0, Op::Flow { messages: 1, size_bytes: 2 }),
        (0, Op::Nack { generation: 1, ranges: vec![2..3, 4..5], is_final: false }),
        (
            9,
            Op::Ack {
                generation: 1,
                below: 2,
                ranges: (0..MAX_RANGES as u64).map(|at| at..at + 1).collect(),
            },
        ),
        (9, Op::OpenProducer { partition, producer: ProducerId(u128::MAX - 5) }),
        (9, Op::Subscribe(subscribe)),
        (9, Op::Seek(SeekTarget::Offset(6))),
        (9, Op::Unsubscribe { force: false }),
        (9, Op::Close),
        (9, Op::Locate { clock: Clock::Append, partition, time_ms: 7 }),
        (
            9,
            Op::Fetch(FetchRequest {
                partition,
                offset: 1,
                max_messages: 2,
                max_bytes: 3,
                wait_ms: 4,
            }),
        ),
    ]
}

#[test]
fn every_request_reads_back_as_it_was_written() {
    for (request, op) in ops() {
        let (expected, frame) = (format!("{op:?}"), encode(request, op));
        assert_eq!(FrameLimits::requests(1000).frame_len(&frame), Ok(Some(frame.len())));
        let Ok(Inbound::Request(read)) = decode(&frame) else { panic!("{expected}") };
        assert_eq!((read.id, read.handle, format!("{:?}", read.op)), (request, 3, expected));
    }
}

#[test]
fn a_fetch_reply_is_cut_back_into_its_runs() {
    let run = |first_offset, body| Delivery {
        publish_time_ms: 77,
        source: None,
        is_chunk: false,
        first_offset,
        count: 1,
        append_time_ms: 2,
        redelivery_count: 0,
        layout: crate::format::Layout::Native,
        is_recovered: false,
        body: Bytes::from_static(body),
    };
    let kind = EventKind::Fetched {
        runs: vec![run(1, b"ab"), run(2, b"cde")],
        next_offset: 3,
        end_offset: 4,
    };
    let event = Event { request: 1, handle: 0, released: false, cost_bytes: 0, kind };
    let mut out = BytesMut::new();
    Encoder::default()
        .event(&mut out, &event)
        .iter()
        .for_each(|run| out.extend_from_slice(&run.body));
    let (_, Some(Reply::Fetched { runs, next_offset: 3, end_offset: 4 })) =
        client::decode(&out.freeze()).unwrap()
    else {
        panic!()
    };
    assert_eq!(runs.iter().map(|run| &run.body[..]).collect::<Vec<_>>(), [&b"ab"[..], b"cde"]);
}

#[test]
fn lengths_are_judged_from_the_first_eight_bytes() {
    let judge = |header: u32, body: u32| {
        FrameLimits::requests(5 * MIB)
            .frame_len(&[header.to_le_bytes(), body.to_le_bytes()].concat())
    };
    assert_eq!(judge(64, 5 << 20), Ok(Some(72 + 5 * MIB)));
    assert_eq!(judge(64, 6 << 20).unwrap_err().code, ErrorCode::TooLarge);
    assert_eq!(
        [0, u32::MAX].map(|header| judge(header, 0).unwrap_err().code),
        [ErrorCode::Malformed; 2]
    );
}

proptest! {
    #[test]
    fn a_damaged_frame_is_read_or_refused_without_a_panic(which in 0usize..11, edits in prop::collection::vec((8usize..140, any::<u8>()), 1..5)) {
        let (request, op) = ops().swap_remove(which);
        let mut frame = encode(request, op).to_vec();
        let size = frame.len();
        edits.iter().for_each(|(at, byte)| frame[8 + at % (size - 8)] = *byte);
        let frame = Bytes::from(frame);
        if let Ok(Inbound::Request(crate::engine::Request { op: Op::Send(batch), .. })) = decode(&frame) {
            prop_assert_eq!(crc32c(&batch.body), batch.checksum);
        }
        if let Err(refusal) = client::decode(&frame) {
            prop_assert!(!refusal.message.contains('\n'));
        }
    }
}
