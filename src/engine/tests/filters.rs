//! Subscriptions with a filter.

use super::*;
use crate::engine::entries::{ConsumerSettings, MessageSelection};
use crate::format::compression::Compression;
use crate::protocol::pulsar::wire::EntryMetadata;
use crate::types::SubscriptionType::{self, Exclusive, Failover, KeyShared, Shared};

impl Rig {
    fn join_with(
        &mut self,
        handle: u32,
        name: Option<&str>,
        kind: SubscriptionType,
        filter: Option<&str>,
        entry_settings: Option<ConsumerSettings>,
    ) {
        let (subscription, filter, entry_settings) =
            (name.map(Into::into), filter.map(Into::into), entry_settings.map(Box::new));
        let subscribe = Subscribe {
            partition: PARTITION,
            subscription,
            kind,
            start: 0,
            consumer: String::new(),
            reads_compacted: false,
            filter,
            queue_options: None,
            entry_settings,
        };
        self.call(handle, Op::Subscribe(subscribe));
    }

    pub(super) fn subscription(&self) -> SubscriptionStats {
        self.stats().subscriptions.remove(0)
    }
}

#[test]
fn every_type_of_subscription_gets_exactly_what_matches_for_a_permit_each() {
    for seed in 0..60 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut rig = Rig::new(
            BrokerOptions { cache_bytes: [0, 1 << 20][random.usize(..2)], ..OPTIONS },
            true,
        );
        let kind = [Exclusive, Failover, Shared, KeyShared][random.usize(..4)];
        let takes_entries = random.bool();
        let join = |rig: &mut Rig| {
            rig.join_with(
                1,
                Some("s"),
                kind,
                Some("key IN ('a', 'b')"),
                takes_entries.then(ConsumerSettings::default),
            )
        };
        let (mut keys, mut got) = (Vec::new(), Vec::new());
        join(&mut rig);
        for _ in 0..30 {
            let batch: Vec<_> = (0..random.usize(2..9)).map(|_| random.u8(b'a'..=b'f')).collect();
            if random.bool() {
                rig.send(&batch)
            } else {
                rig.send_entry(&batch)
            }
            keys.extend(batch);
            let permits = random.u32(..4);
            rig.flow(1, permits);
            for offset in rig.offsets(1) {
                rig.ack_entry(1, offset, MessageSelection::All, false);
                got.push(offset);
            }
            if random.u8(..8) == 0 {
                random.bool().then(|| rig.begin_checkpoint());
                rig.restart();
                join(&mut rig);
            }
        }
        let expected: Vec<_> =
            (0..keys.len() as u64).filter(|offset| keys[*offset as usize] <= b'b').collect();
        rig.leave(1);
        join(&mut rig);
        rig.flow(1, (expected.len() - got.len()) as u32);
        for offset in rig.offsets(1) {
            rig.ack_entry(1, offset, MessageSelection::All, false);
            got.push(offset);
        }
        assert_eq!((got, rig.subscription().backlog), (expected, 0), "seed {seed}");
    }
}

#[test]
fn a_filter_is_the_subscriptions_and_another_is_refused() {
    let mut rig = rig();
    rig.join_with(1, Some("s"), Shared, Some("key = 'a'"), None);
    rig.restart();
    rig.send(b"abab");
    assert_eq!(rig.subscription().backlog, 2, "it filters with no consumer");
    for other in ["key = 'b'", "*", "key = "] {
        rig.join_with(2, Some("s"), Shared, Some(other), None);
        assert!(matches!(refusal(&mut rig, 2), ErrorCode::NotAllowed | ErrorCode::BadSetting));
    }
    for (handle, same, offset) in [(3, Some("KEY='a'"), 0), (4, None, 2)] {
        rig.join_with(handle, Some("s"), Shared, same, None);
        rig.flow(handle, 1);
        assert_eq!(rig.offsets(handle), [offset]);
    }
    rig.join_named(5, "plain", Shared, 0);
    rig.join_with(6, Some("plain"), Shared, Some("key = 'a'"), None);
    assert_eq!(refusal(&mut rig, 6), ErrorCode::NotAllowed);
}

#[test]
fn it_looks_inside_compressed_batches_and_sends_what_it_cannot_read() {
    let mut rig = rig();
    rig.join_with(1, Some("s"), Exclusive, Some("key = 'a'"), None);
    rig.flow(1, 100);
    let plain = pulsar::messages(b"bab");
    let metadata = EntryMetadata {
        compression: Some(Compression::Zstd as i32),
        uncompressed_size: Some(plain.len() as u32),
        batch_size: Some(3),
        ..pulsar::metadata()
    };
    rig.cast(PRODUCER, Op::Send(entry(0, &metadata, &pulsar::compress(Compression::Zstd, &plain))));
    rig.cast(PRODUCER, Op::Send(entry(0, &metadata, b"not zstd")));
    assert_eq!(rig.offsets(1), [1, 3, 4, 5]);
    let counts = rig.subscription().queue.unwrap().counts;
    assert_eq!((counts.filtered, counts.unjudged), (2, 3));
}

#[test]
fn a_scan_that_finds_nothing_goes_in_short_turns_and_reads_each_entry_once() {
    let mut rig = rig();
    (0..40).for_each(|_| rig.send(&[b'x'; 10_000]));
    let subscribe = Subscribe {
        partition: PARTITION,
        subscription: Some("s".into()),
        kind: Shared,
        start: 0,
        consumer: String::new(),
        reads_compacted: false,
        filter: Some("key = 'a'".into()),
        queue_options: None,
        entry_settings: None,
    };
    rig.broker.handle_request(
        session(1),
        Request { id: 1, handle: 1, op: Op::Subscribe(subscribe) },
        rig.now,
    );
    let mut backlog = 400_000;
    while backlog > 0 {
        rig.run_once();
        let before = std::mem::replace(&mut backlog, rig.subscription().backlog);
        assert!(before - backlog < 5000, "one turn took {}", before - backlog);
        assert!(rig.broker.state.cx.scheduler.runnable_count() <= 2);
    }
    assert_eq!(rig.reads, 20);
}

#[test]
fn a_reader_keeps_no_record_of_what_it_has_passed_over() {
    let mut rig = rig();
    rig.join_with(1, None, Exclusive, Some("key = 'a'"), None);
    rig.flow(1, 1000);
    (0..100).for_each(|_| rig.send(b"abab"));
    assert_eq!(rig.offsets(1), Vec::from_iter((0..400).step_by(2)));
    assert!(rig.broker.state.subscriptions.values().all(|one| one.cursor.acked_range_count() == 0));
}

#[test]
fn a_reader_that_lingers_after_its_seek_reads_nothing() {
    let mut rig = rig();
    rig.send(b"ab");
    rig.join_with(
        1,
        Some("s"),
        Exclusive,
        Some("key = 'a'"),
        Some(ConsumerSettings { is_transient: true, ..ConsumerSettings::default() }),
    );
    rig.broker.handle_request(
        session(1),
        Request { id: 1, handle: 1, op: Op::Seek(SeekTarget::Offset(0)) },
        rig.now,
    );
    (0..5).for_each(|_| rig.run_once());
    assert!(!rig.broker.has_work());
}
