use super::*;
use crate::engine::rig::{PARTITION, PRODUCER, batch, session};
use crate::types::SubscriptionType::Exclusive;

fn fetch(rig: &mut Rig, offset: Offset, max_messages: u32, max_bytes: u32, wait_ms: u32) {
    rig.call(
        9,
        Op::Fetch(FetchRequest { partition: PARTITION, offset, max_messages, max_bytes, wait_ms }),
    );
}

fn fetched(rig: &mut Rig) -> Option<(Vec<Delivery>, Offset)> {
    match rig.take(9).pop()? {
        EventKind::Fetched { runs, next_offset, .. } => Some((runs, next_offset)),
        other => panic!("{other:?}"),
    }
}

fn send_large(rig: &mut Rig, count: u64) {
    (0..count).for_each(|sequence| {
        rig.cast(PRODUCER, Op::Send(batch(sequence, [&b"k"[..]], &[0; 100_000])))
    });
}

#[test]
fn tailing_consumers_get_slices_of_the_buffer_that_arrived() {
    let mut rig = rig();
    (1..=8).for_each(|handle| _ = rig.join_named(handle, &handle.to_string(), Exclusive, 2));
    let batch = batch(0, b"abc".chunks(1), b"payload");
    let address = batch.body.as_ptr();
    rig.cast(PRODUCER, Op::Send(batch));
    assert!((1..=8).all(|handle| rig.deliveries(handle)[0].body.as_ptr() == address));
    assert_eq!(rig.reads, 0);
}

#[test]
fn a_session_that_is_not_written_holds_bounded_memory_and_then_reads_from_disk() {
    let mut rig = rig();
    rig.join(1, Exclusive, 1000);
    rig.writes = false;
    send_large(&mut rig, 200);
    let counters = rig.broker.counters();
    assert!(
        counters.send_queue_bytes < 3 << 20 && counters.cache_bytes <= OPTIONS.cache_bytes as u64,
        "{counters:?}"
    );

    rig.writes = true;
    rig.broker.handle_written(session(1), counters.send_queue_bytes as usize);
    rig.run();
    assert_eq!(rig.offsets(1), (0..200).collect::<Vec<_>>());
    assert!(rig.reads > 0);
    assert_eq!((rig.broker.counters().send_queue_bytes, rig.broker.counters().cache_bytes), (0, 0));
}

#[test]
fn a_starved_session_goes_on_when_a_stalled_one_leaves() {
    let mut rig = Rig::new(BrokerOptions { send_bytes: 50_000, ..OPTIONS }, true);
    send_large(&mut rig, 3);
    rig.writes = false;
    rig.join_named(1, "stalled", Exclusive, 10);
    rig.writes = true;
    rig.join_named(2, "healthy", Exclusive, 10);
    assert_eq!((rig.broker.state.cx.events.hoarders(), rig.offsets(2)), (vec![session(1)], vec![]));
    rig.leave(1);
    assert_eq!(rig.offsets(2), [0, 1, 2]);
}

#[test]
fn no_limit_makes_a_fetch_skip_or_stall() {
    let mut rig = rig();
    [&b"abc"[..], b"d", b"efghi"].into_iter().for_each(|keys| rig.send(keys));
    for (max_messages, max_bytes) in
        (1..5).flat_map(|messages| (0..90).map(move |bytes| (messages, bytes)))
    {
        let mut offset = 0;
        while offset < 9 {
            fetch(&mut rig, offset, max_messages, max_bytes, 0);
            let (runs, next_offset) = fetched(&mut rig).unwrap();
            let (count, size_bytes) =
                runs.iter().fold((0, 0), |sum, run| (sum.0 + run.count, sum.1 + run.body.len()));
            assert!(
                count == 1
                    || (count > 1 && count <= max_messages && size_bytes <= max_bytes as usize)
            );
            for run in runs {
                assert_eq!((run.first_offset, run.body[9]), (offset, b'a' + offset as u8));
                crate::format::batch::check(&run.body, run.count, 100).unwrap();
                offset += u64::from(run.count);
            }
            assert_eq!(offset, next_offset);
        }
    }
}

#[test]
fn the_reads_of_a_session_that_has_gone_are_not_made() {
    let mut rig = rig();
    (0..50).for_each(|_| rig.send(b"a"));
    for offset in 0..50 {
        let fetch = Op::Fetch(FetchRequest {
            partition: PARTITION,
            offset,
            max_messages: 1,
            max_bytes: 1,
            wait_ms: 0,
        });
        for op in [fetch, Op::Locate { clock: Clock::Append, partition: PARTITION, time_ms: 0 }] {
            rig.broker.handle_request(session(9), Request { id: 1, handle: 9, op }, rig.now);
        }
    }
    rig.broker.dispatch(&rig.topics, rig.now);
    rig.leave(9);
    assert_eq!(rig.reads, 4);
    assert!(rig.broker.state.cx.scheduler.is_idle() && rig.broker.state.cx.reads.is_idle());
}

#[test]
fn a_long_poll_ends_at_a_message_or_at_its_deadline() {
    let mut rig = rig();
    fetch(&mut rig, 0, 10, 1000, 500);
    assert!(fetched(&mut rig).is_none());
    rig.send(b"a");
    assert_eq!((fetched(&mut rig).unwrap().1, rig.reads), (1, 0));

    fetch(&mut rig, 1, 10, 1000, 500);
    for (steady_ms, has_ended) in [(499, false), (500, true)] {
        rig.now.steady_ms = steady_ms;
        rig.run();
        assert_eq!(fetched(&mut rig).is_some(), has_ended);
    }
}

#[test]
fn a_non_persistent_topic_stores_nothing_and_drops_what_memory_cannot_hold() {
    let mut rig = Rig::new(OPTIONS, false);
    rig.join(1, Exclusive, 1);
    send_large(&mut rig, 50);
    rig.flow(1, 100);
    let offsets = rig.offsets(1);
    assert!(offsets[0] == 0 && offsets[1] > 30 && offsets.ends_with(&[48, 49]), "{offsets:?}");
    rig.call(2, Op::Admin(PARTITION, AdminOp::Describe));
    let Some(EventKind::Described(stats)) = rig.take(2).pop() else { panic!("no statistics") };
    assert_eq!(stats.subscriptions[0].dropped, 50 - offsets.len() as u64);

    rig.leave(1);
    assert!(rig.records.is_empty() && rig.broker.state.subscriptions.is_empty());
}

#[test]
fn readers_pass_the_offsets_that_a_recovery_has_skipped() {
    const NEXT: Offset = 1_000_000_002;
    let mut rig = rig();
    rig.join(1, Exclusive, 0);
    rig.send(b"ab");
    rig.restart();
    rig.broker.skip_lost_offsets(PARTITION, rig.now);
    rig.checkpoint();
    rig.restart();
    let stats = rig.stats();
    assert_eq!((stats.retained_messages(), stats.subscriptions[0].backlog), (2, 2));
    // This consumer had read messages that only the lost replicas had.
    assert_eq!(rig.poll_all(30, 1 << 20), []);
    rig.send(b"c");
    rig.restart();
    rig.join(1, Exclusive, 100);
    assert_eq!(rig.offsets(1), [0, 1, NEXT]);
    assert_eq!(rig.poll_all(30, 1 << 20), [(NEXT as i64, 'c')]);
}
