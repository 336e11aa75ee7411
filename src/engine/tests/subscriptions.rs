use super::*;
use crate::engine::rig::PARTITION;
use crate::types::SubscriptionType::{self, Exclusive, Failover, KeyShared, Shared};

fn try_join(rig: &mut Rig, handle: u32, kind: SubscriptionType) {
    let subscribe = Subscribe {
        reads_compacted: false,
        filter: None,
        queue_options: None,
        entry_settings: None,
        partition: PARTITION,
        subscription: Some("s".into()),
        kind,
        start: 0,
        consumer: String::new(),
    };
    rig.call(handle, Op::Subscribe(subscribe));
}

#[test]
fn the_type_belongs_to_the_consumers_that_are_attached() {
    let mut rig = rig();
    rig.join(1, Exclusive, 0);
    for kind in [Exclusive, Shared] {
        try_join(&mut rig, 2, kind);
        assert_eq!(refusal(&mut rig, 2), ErrorCode::InUse);
    }
    rig.leave(1);
    rig.join(2, Shared, 0);
}

#[test]
fn permits_are_never_exceeded_even_inside_a_batch() {
    let mut rig = rig();
    rig.send(b"abcdef");
    rig.join(1, Exclusive, 2);
    assert_eq!(rig.offsets(1), [0, 1]);
    rig.flow(1, 3);
    assert_eq!(rig.offsets(1), [2, 3, 4]);
}

#[test]
fn a_standby_takes_over_from_the_first_unacked_message() {
    let mut rig = rig();
    let generation = rig.join(1, Failover, 100);
    rig.join(2, Failover, 100);
    rig.send(b"abcd");
    rig.cast(1, Op::Ack { generation, below: 2, ranges: vec![] });
    assert_eq!((rig.offsets(1), rig.offsets(2)), (vec![0, 1, 2, 3], vec![]));
    rig.leave(1);
    assert_eq!(rig.offsets(2), [2, 3]);
}

#[test]
fn shared_consumers_divide_one_batch_and_may_not_ack_cumulatively() {
    let mut rig = rig();
    let generation = [1, 2, 3].map(|handle| rig.join(handle, Shared, 100))[0];
    rig.send(b"abcdef");
    assert_eq!([1, 2, 3].map(|handle| rig.offsets(handle)), [[0, 1], [2, 3], [4, 5]]);
    rig.call(3, Op::Ack { generation, below: 6, ranges: vec![] });
    assert_eq!(refusal(&mut rig, 3), ErrorCode::NotAllowed);
}

#[test]
fn only_the_keys_that_move_are_held_back() {
    let (mut rig, keys) = (rig(), (0..=255).collect::<Vec<u8>>());
    let generation = rig.join(1, KeyShared, 10_000);
    rig.send(&keys);
    assert_eq!(rig.offsets(1).len(), 256);
    rig.join(2, KeyShared, 10_000);
    rig.send(&keys);
    let stayed = rig.offsets(1);
    assert!((64..192).contains(&stayed.len()), "{} keys stayed", stayed.len());
    assert_eq!(rig.offsets(2), [0; 0]);

    let moved: Vec<_> = (256..512).filter(|offset| !stayed.contains(offset)).collect();
    rig.ack(1, generation, moved[3] - 256..moved[3] - 255);
    assert_eq!(rig.offsets(2), [moved[3]]);
}

#[test]
fn a_key_shared_consumer_without_permits_does_not_stall_the_others() {
    let mut rig = rig();
    rig.join(1, KeyShared, 0);
    rig.join(2, KeyShared, 100_000);
    (0..40).for_each(|_| rig.send(&(0..=255).collect::<Vec<u8>>()));
    let served = rig.offsets(2);
    assert!(served.len() > 2000 && served.last() > Some(&(39 * 256)));
}

#[test]
fn acked_holes_and_redelivery_counts_survive_restart() {
    for with_checkpoint in [false, true] {
        let mut rig = rig();
        rig.send(b"abcdefgh");
        let generation = rig.join(1, Shared, 8);
        rig.cast(1, Op::Ack { generation, below: 0, ranges: vec![6..7, 0..1, 2..4] });
        rig.cast(1, Op::Nack { generation, ranges: vec![3..5, 100..200], is_final: false });
        if with_checkpoint {
            rig.checkpoint();
        }
        rig.restart();
        assert_eq!(rig.join(1, Shared, 100), generation);
        let runs: Vec<_> = rig
            .deliveries(1)
            .iter()
            .map(|one| (one.first_offset, one.count, one.redelivery_count))
            .collect();
        assert_eq!(runs, [(1, 1, 0), (4, 1, 1), (5, 1, 0), (7, 1, 0)]);
    }
}

#[test]
fn an_ack_is_confirmed_only_once_it_is_committed() {
    let mut rig = rig();
    rig.send(b"a");
    let generation = rig.join(1, Exclusive, 1);
    rig.take(1);
    rig.commits = false;
    rig.ack(1, generation, 0..1);
    rig.call(1, Op::Ack { generation, below: 0, ranges: vec![] });
    assert!(rig.take(1).is_empty());
    rig.commits = true;
    rig.run();
    assert!(matches!(rig.take(1)[..], [EventKind::Done]));
}

#[test]
fn an_ack_past_the_end_is_refused_whole() {
    let mut rig = rig();
    rig.send(b"ab");
    let generation = rig.join(1, Exclusive, 0);
    rig.call(1, Op::Ack { generation, below: 0, ranges: vec![0..1, 1..3] });
    assert_eq!(refusal(&mut rig, 1), ErrorCode::Malformed);
    rig.flow(1, 5);
    assert_eq!(rig.offsets(1), [0, 1]);
}

#[test]
fn an_ack_that_crosses_a_seek_skips_nothing() {
    let mut rig = rig();
    rig.send(b"abc");
    let generation = rig.join(1, Exclusive, 3);
    rig.take(1);
    rig.call(1, Op::Seek(SeekTarget::Offset(1)));
    assert!(matches!(rig.take(1)[..], [EventKind::Rewound { offset: 1, .. }, EventKind::Done]));
    rig.ack(1, generation, 0..3);
    rig.call(1, Op::Ack { generation, below: 3, ranges: vec![] });
    assert_eq!(refusal(&mut rig, 1), ErrorCode::Superseded);
    rig.restart();
    assert_ne!(rig.join(1, Exclusive, 10), generation);
    assert_eq!(rig.offsets(1), [1, 2]);
}

#[test]
fn seeks_do_not_pile_up_behind_one_commit() {
    let mut rig = rig();
    rig.join(1, Shared, 0);
    rig.commits = false;
    (0..100).for_each(|_| rig.call(1, Op::Seek(SeekTarget::Offset(0))));
    assert_eq!(refusal(&mut rig, 1), ErrorCode::Unavailable);
    assert_eq!(rig.broker.log().waiting_count(), 3);
}

#[test]
fn a_shard_takes_only_so_many_handles() {
    let mut rig = Rig::new(BrokerOptions { max_handles: 2, ..OPTIONS }, true);
    rig.join(1, Shared, 0);
    try_join(&mut rig, 2, Shared);
    assert_eq!(refusal(&mut rig, 2), ErrorCode::LimitExceeded);
}

#[test]
fn a_deleted_partition_is_freed_while_other_records_cannot_commit() {
    let mut rig = rig();
    rig.send(b"a");
    let generation = rig.join(1, Shared, 1);
    rig.commits = false;
    rig.ack(1, generation, 0..1);
    rig.broker.handle_deleted(PARTITION);
    assert!(
        matches!(rig.broker.poll_command(), Some(LogCommand::Forget(track)) if track == PARTITION.into())
    );
}

#[test]
fn deleting_a_partition_closes_whoever_uses_it() {
    let mut rig = rig();
    rig.join(1, Shared, 1);
    rig.call(
        2,
        Op::Fetch(FetchRequest {
            partition: PARTITION,
            offset: 0,
            max_messages: 1,
            max_bytes: 1,
            wait_ms: 9,
        }),
    );
    rig.broker.handle_deleted(PARTITION);
    // Past the review that its last change has asked for.
    rig.now.steady_ms += 1000;
    rig.run();
    assert_eq!(
        [1, 2, rig::PRODUCER].map(|handle| refusal(&mut rig, handle)),
        [ErrorCode::NotFound; 3]
    );
    assert!(
        rig.broker.state.subscriptions.is_empty()
            && rig.broker.state.cx.handles.is_empty()
            && rig.broker.deadline_ms().is_none()
    );
}

#[test]
fn a_subscription_with_too_many_holes_gets_newer_messages_only_once_it_closes_some() {
    for kind in [Exclusive, Shared, KeyShared] {
        let mut rig = Rig::new(BrokerOptions { max_holes: 2000, ..OPTIONS }, true);
        let generation = rig.join(1, kind, 10_000);
        rig.send(&[b'a'; 4004]);
        assert_eq!(rig.offsets(1).len(), 4004);
        let ranges = (0..2002).map(|hole| 2 * hole + 1..2 * hole + 2).collect();
        rig.call(1, Op::Ack { generation, below: 0, ranges });
        rig.send(b"a");
        assert_eq!(rig.offsets(1), [0; 0], "{kind}");

        // What it has left out is still delivered again.
        rig.leave(1);
        let generation = rig.join(1, kind, 10_000);
        assert!(rig.offsets(1).into_iter().eq((0..4004).step_by(2)), "{kind}");
        rig.ack(1, generation, 0..4);
        assert_eq!(rig.offsets(1), [4004], "{kind}");
    }
}
