//! Reading a `Send` frame: verifying its header, its checksum and every message. The limit is the
//! checksum alone.

use std::hint::black_box;

use bytes::BytesMut;
use criterion::{BenchmarkId, Criterion, Throughput};
use geminga::internals::rig::batch;
use geminga::internals::{Address, Batch, Encoder, Footprint, Outbound, crc32c, server};

pub fn run(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("framing");
    for (count, size_bytes) in [(1, 1024), (128, 1024), (1024, 100)] {
        let batch = batch(0, std::iter::repeat_n(&b"key"[..], count), &vec![7; size_bytes]);
        let mut frame = BytesMut::new();
        let Batch { sequence, count, checksum, deliver_at_ms, body, .. } = batch;
        let send =
            Outbound::Send { transaction: None, sequence, count, checksum, deliver_at_ms, body };
        let body = Encoder::default().outbound(&mut frame, Address::default(), send);
        let body = body.expect("a send has a body");
        frame.extend_from_slice(&body);
        let (frame, shape) = (frame.freeze(), format!("{count}x{size_bytes}"));

        group.throughput(Throughput::Bytes(body.len() as u64));
        group.bench_function(BenchmarkId::new("limit", &shape), |b| {
            b.iter(|| crc32c(black_box(&body)))
        });
        group.bench_function(BenchmarkId::new("decode", &shape), |b| {
            b.iter(|| {
                server::decode(black_box(&frame), Footprint::default(), 1 << 20)
                    .expect("it is valid")
            });
        });
    }
}
