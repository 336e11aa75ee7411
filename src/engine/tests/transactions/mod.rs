//! The rules of transactions.

mod acks;
mod histories;
mod roles;
mod world;

use world::{COORDINATOR, TIMEOUT_MS, World, member, requester};

use super::*;
use crate::engine::poll::{PollPart, PollRequest};
use crate::engine::transactions::coordinator::ID_EXPIRY_MS;
use crate::engine::transactions::participant::INQUIRY_MS;
use crate::engine::transactions::{
    Isolation, JoinRule, Membership, Requester, RoleId, TransactionOp, TransactionReply,
};
use crate::format::WholeBatch;
use crate::types::SubscriptionType::Shared;
use crate::types::transaction::{Outcome, ProducerEpoch, TransactionId};

/// A world whose producer has an open transaction, with one record on each participant.
fn open() -> (World, ProducerEpoch) {
    let mut world = World::new();
    let producer = world.init().unwrap();
    assert_eq!([0, 1].map(|shard| world.send(shard, producer, JoinRule::Always, 0)), [Ok(0); 2]);
    (world, producer)
}

fn poll(rig: &mut Rig, offset: Offset, isolation: Isolation) -> (Vec<WholeBatch>, Offset, Offset) {
    let parts = vec![PollPart { partition: PARTITION, offset, max_bytes: 1 << 20 }];
    rig.call(
        9,
        Op::Poll(PollRequest { parts, max_bytes: 1 << 20, isolation, ..PollRequest::default() }),
    );
    let Some(EventKind::Polled(mut polled)) = rig.take(9).pop() else { panic!("no answer") };
    let found = polled.parts.remove(0).unwrap();
    (found.batches, found.stable_end, found.high_watermark)
}

#[test]
fn an_open_transaction_holds_back_every_later_message_until_it_commits() {
    let (mut world, producer) = open();
    world.rigs[0].join(1, Shared, 100);
    world.rigs[0].send(b"a");
    assert!(world.rigs[0].offsets(1).is_empty());
    let EventKind::Explained(why) = world.rigs[0].admin(AdminOp::Explain { name: "s".into() })
    else {
        panic!()
    };
    assert_eq!(why.cause, Cause::Transaction, "{}", why.clause);
    for op in [AdminOp::Read { offset: 1 }, AdminOp::Peek { name: "s".into(), from: 0, skip: 1 }] {
        assert!(matches!(world.rigs[0].admin(op), EventKind::Found(None)));
    }
    world.decide(producer, Outcome::Commit, true).unwrap();
    assert_eq!((world.rigs[0].offsets(1), world.visible(1)), (vec![0, 1], vec![0]));
}

#[test]
fn aborted_messages_are_hidden_from_subscriptions_backlogs_exports_and_compaction() {
    let (mut world, producer) = open();
    world.rigs[0].send(b"a");
    world.send(0, producer, JoinRule::Always, 1).unwrap();
    world.rigs[0].send(b"b");
    world.decide(producer, Outcome::Abort, true).unwrap();
    for is_from_checkpoint in [false, true] {
        let rig = &mut world.rigs[0];
        if is_from_checkpoint {
            rig.checkpoint();
        }
        rig.restart();
        rig.join_named(1, &is_from_checkpoint.to_string(), Shared, 0);
        assert!(rig.stats().subscriptions.iter().all(|one| one.backlog == 2));
        rig.flow(1, 100);
        assert_eq!((rig.offsets(1), rig.stats().retained_messages()), (vec![1, 3], 2));
        assert!(rig.stats().subscriptions.iter().all(|one| one.dropped == 0));
        let EventKind::Exported { entries, .. } = rig.admin(AdminOp::Entries { offset: 0 }) else {
            panic!()
        };
        assert_eq!(Vec::from_iter(entries.iter().map(|entry| entry.header.first_offset)), [1]);
    }
    world.rigs[0].admin(AdminOp::Compact);
    assert_eq!(world.rigs[0].stats().compacted_messages, 2);
}

#[test]
fn a_cursor_behind_an_open_transaction_waits_there_with_every_type_of_consumer() {
    use crate::types::SubscriptionType::{Exclusive, Failover, KeyShared};
    for kind in [Exclusive, Failover, Shared, KeyShared] {
        for outcome in [Outcome::Commit, Outcome::Abort] {
            let (mut world, producer) = open();
            let rig = &mut world.rigs[0];
            rig.send(b"abc");
            rig.join(1, kind, 100);
            rig.call(1, Op::Seek(crate::engine::entries::SeekTarget::Offset(3)));
            rig.flow(1, 100);
            rig.send(b"d");
            assert_eq!((rig.offsets(1).len(), rig.stats().subscriptions[0].backlog), (0, 2));
            world.decide(producer, outcome, true).unwrap();
            assert_eq!(world.rigs[0].offsets(1), [3, 4]);
        }
    }
}

#[test]
fn a_move_takes_open_and_aborted_entries_along() {
    let (mut world, producer) = open();
    let producer = world.decide(producer, Outcome::Abort, true).unwrap();
    world.send(0, producer, JoinRule::Always, 0).unwrap();
    let step = |rig: &mut Rig, step| rig.admin(AdminOp::Move(step));
    let EventKind::Frozen(state) = step(&mut world.rigs[0], MoveStep::Freeze) else { panic!() };
    let export = MoveStep::Export { compacted: false, offset: 0 };
    let EventKind::Exported { entries, .. } = step(&mut world.rigs[0], export) else { panic!() };
    assert_eq!(entries.len(), 2);
    // The decision stands, though the participant cannot take it yet.
    world.decide(producer, Outcome::Commit, true).unwrap();

    let target = &mut world.rigs[0];
    (target.broker, target.records) = (Restore::new(OPTIONS, |_| true).finish(0), Vec::new());
    for step in [MoveStep::Import(entries), MoveStep::Adopt { state, is_same_process: false }] {
        let request = Request { id: 1, handle: 8, op: Op::Admin(PARTITION, AdminOp::Move(step)) };
        target.broker.handle_request(session(8), request, target.now);
    }
    assert!(world.visible(0).is_empty());
    world.settle(100);
    assert_eq!(world.visible(0), [1]);
}

#[test]
fn only_a_poll_that_reads_uncommitted_gets_open_and_aborted_batches() {
    let (mut world, producer) = open();
    let counts = |(batches, stable_end, high_watermark): (Vec<_>, _, _)| {
        (batches.len(), stable_end, high_watermark)
    };
    assert_eq!(counts(poll(&mut world.rigs[0], 0, Isolation::ReadCommitted)), (0, 0, 1));
    let stored = poll(&mut world.rigs[0], 0, Isolation::ReadUncommitted).0.remove(0).body;
    world.decide(producer, Outcome::Abort, true).unwrap();
    assert_eq!(poll(&mut world.rigs[0], 0, Isolation::ReadUncommitted).0[0].body, stored);
    let (batches, ..) = poll(&mut world.rigs[0], 0, Isolation::ReadCommitted);
    assert_eq!((batches.len(), &batches[0].body), (1, &WholeBatch::placeholder(0).body));
    assert_eq!(counts(poll(&mut world.rigs[0], 1, Isolation::ReadCommitted)), (0, 1, 1));
}

#[test]
fn a_new_producer_aborts_and_fences_the_old_one() {
    let (mut world, old) = open();
    let new = world.init().unwrap();
    assert_eq!((new.id, new.epoch), (old.id, old.epoch + 1));
    assert_eq!(world.send(0, old, JoinRule::Always, 1), Err(ErrorCode::Fenced));
    assert_eq!(world.decide(old, Outcome::Commit, true), Err(ErrorCode::Fenced));
    assert_eq!(world.init_as(requester("app"), "id", Some(old)), Err(ErrorCode::Fenced));
    world.rigs[0].send(b"a");
    assert_eq!(world.visible(0), [1]);
}

#[test]
fn a_transaction_is_aborted_at_its_timeout_also_after_a_restart() {
    let (mut world, producer) = open();
    world.rigs[0].send(b"a");
    world.settle(TIMEOUT_MS / 2);
    world.restart(COORDINATOR);
    world.settle(TIMEOUT_MS / 2 - 1);
    assert!(world.visible(0).is_empty());
    world.settle(1);
    assert_eq!(world.visible(0), [1]);
    assert_eq!(world.decide(producer, Outcome::Commit, false), Err(ErrorCode::Fenced));
    assert_eq!(world.decide(producer, Outcome::Commit, true), Err(ErrorCode::Fenced));
    assert_eq!(world.decide(producer, Outcome::Abort, true).unwrap().epoch, producer.epoch + 1);
}

#[test]
fn a_late_send_opens_no_transaction() {
    let mut world = World::new();
    let producer = world.init().unwrap();
    world.add(producer, &[0], 0).unwrap();
    assert_eq!(world.send(1, producer, JoinRule::IfAdded, 0), Err(ErrorCode::TransactionClosed));
    world.decide(producer, Outcome::Abort, false).unwrap();
    assert_eq!(world.send(0, producer, JoinRule::IfAdded, 0), Err(ErrorCode::TransactionClosed));
    assert_eq!(world.rigs.each_ref().map(|rig| rig.stats().end_offset), [0; 3]);
}

#[test]
fn a_join_is_void_if_the_end_overtakes_its_answer() {
    let mut world = World::new();
    let producer = world.init().unwrap();
    let sent = world.start_sending(0, Membership::Producer(producer, JoinRule::Always), 0);
    // The coordinator gets the call, and its answer is then held up.
    world.step();
    world.is_cut_off[0] = true;
    world.decide(producer, Outcome::Abort, true).unwrap();
    world.is_cut_off[0] = false;
    assert_eq!(world.await_receipt(sent), Err(ErrorCode::TransactionClosed));
}

#[test]
fn a_delayed_request_does_not_end_the_next_transaction() {
    let (mut world, first) = open();
    let second = world.decide(first, Outcome::Commit, true).unwrap();
    world.send(0, second, JoinRule::Always, 0).unwrap();
    // Both are taken for repeats. The second is what Flink sends after a restart.
    assert_eq!(
        [true, false].map(|raises| world.decide(first, Outcome::Commit, raises)),
        [Ok(second); 2]
    );
    assert_eq!(world.visible(0), [0]);

    // Without new epochs, only the connection tells.
    world.add(second, &[0], 1).unwrap();
    assert_eq!(world.decide(second, Outcome::Commit, false), Err(ErrorCode::Superseded));
    assert_eq!(world.visible(0), [0]);
}

#[test]
fn a_coordinator_that_has_forgotten_the_connections_ends_a_transaction_only_when_asked_twice() {
    let mut world = World::new();
    let producer = world.init().unwrap();
    world.add(producer, &[0], 3).unwrap();
    world.send(0, producer, JoinRule::IfAdded, 0).unwrap();
    world.restart(COORDINATOR);
    let mut decide = |connection, outcome| {
        let (by, name) = (Requester { connection, ..requester("app") }, "id".into());
        let op =
            TransactionOp::Decide { by, name, producer, outcome, raises_epoch: false, random: 0 };
        world.ask(COORDINATOR, op).map(drop)
    };
    // The first two requests were meant for earlier transactions, and nobody waits for their answers.
    assert_eq!([1, 2].map(|late| decide(late, Outcome::Commit)), [Err(ErrorCode::Held); 2]);
    assert_eq!([3, 3].map(|own| decide(own, Outcome::Abort)), [Err(ErrorCode::Held), Ok(())]);
    assert!(world.visible(0).is_empty());
}

#[test]
fn a_groups_commit_counts_once_its_transaction_commits() {
    let (mut world, mut producer) = open();
    let committed = |world: &mut World, requires_stable| match world.rigs[0]
        .admin(AdminOp::Committed { name: "g".into(), requires_stable })
    {
        EventKind::Committed(commit) => Ok(commit.map(|commit| commit.offset)),
        EventKind::Refused(refusal) => Err(refusal.code),
        other => panic!("{other:?}"),
    };
    for (outcome, expected) in [(Outcome::Abort, None), (Outcome::Commit, Some(5))] {
        let membership = Membership::Producer(producer, JoinRule::Always);
        let op = TransactionOp::CommitOffset {
            membership,
            group: "g".into(),
            offset: 5,
            note: String::new(),
        };
        world.ask(0, op).unwrap();
        world.restart(0);
        world.rigs[0].checkpoint();
        world.restart(0);
        assert_eq!(
            [false, true].map(|stable| committed(&mut world, stable)),
            [Ok(None), Err(ErrorCode::Held)]
        );
        producer = world.decide(producer, outcome, true).unwrap();
        world.restart(0);
        assert_eq!(committed(&mut world, true), Ok(expected));
    }
}

#[test]
fn a_groups_later_commit_or_deletion_outlasts_a_transactions_commit() {
    for later in [Some(4), None] {
        let (mut world, producer) = open();
        let (membership, group) = (Membership::Producer(producer, JoinRule::Always), "g".into());
        let op = TransactionOp::CommitOffset { membership, group, offset: 1, note: String::new() };
        world.ask(0, op).unwrap();
        let place = later.map(|offset| (offset, String::new()));
        world.rigs[0].admin(AdminOp::Commit { name: "g".into(), place });
        world.restart(0);
        world.decide(producer, Outcome::Commit, true).unwrap();
        let found =
            world.rigs[0].admin(AdminOp::Committed { name: "g".into(), requires_stable: true });
        assert!(
            matches!(found, EventKind::Committed(commit) if commit.as_ref().map(|one| one.offset) == later)
        );
    }
}

#[test]
fn a_transaction_that_its_coordinator_has_lost_is_aborted() {
    let (mut world, _) = open();
    world.rigs[0].send(b"a");
    (0..3).for_each(|_| world.settle(INQUIRY_MS));
    assert!(world.visible(0).is_empty());
    world.rigs[COORDINATOR] = World::new().rigs.into_iter().next().unwrap();
    world.settle(INQUIRY_MS);
    assert_eq!(world.visible(0), [1]);
}

#[test]
fn an_id_belongs_to_its_namespace_and_to_its_role() {
    let (mut world, producer) = open();
    assert_eq!(world.init_as(requester("other"), "id", None), Err(ErrorCode::Forbidden));
    let stranger = Requester {
        namespace: "z/n".parse().unwrap(),
        has_whole_namespace: true,
        ..requester("app")
    };
    let foreign = world.init_as(stranger, "id", None).unwrap();
    assert_ne!(foreign.id, producer.id);
    assert_eq!(world.send(0, foreign, JoinRule::Always, 0), Err(ErrorCode::TransactionClosed));
    world.decide(producer, Outcome::Commit, false).unwrap();
    let colleague = Requester { has_whole_namespace: true, ..requester("other") };
    assert_eq!(world.init_as(colleague, "id", None).unwrap().epoch, producer.epoch + 1);
}

#[test]
fn idle_ids_make_room_at_the_limit_and_expire_after_a_week() {
    let mut world = World::new();
    let init = |world: &mut World, number: u32| {
        world.init_as(requester("app"), &number.to_string(), None).map(|one| one.epoch)
    };
    assert!((0..8).all(|number| init(&mut world, number) == Ok(0)));
    assert_eq!(init(&mut world, 8), Err(ErrorCode::LimitExceeded));
    world.settle(3_600_001);
    assert_eq!([8, 1].map(|number| init(&mut world, number)), [Ok(0), Ok(1)]);
    world.settle(ID_EXPIRY_MS + 1);
    world.restart(COORDINATOR);
    assert_eq!(init(&mut world, 1), Ok(0));
}

#[test]
fn a_producer_whose_epochs_run_out_gets_a_new_id_of_the_same_coordinator() {
    let last = ProducerEpoch { epoch: i16::MAX as u16 - 1, ..ProducerEpoch::first(5, u64::MAX) };
    let next = last.next(12_345);
    assert_eq!((next.epoch, next.coordinator(), last.coordinator()), (0, 5, 5));
    assert!(next.id != last.id && i64::try_from(last.id).is_ok());
}
