//! Acks in transactions.

use std::ops::Range;

use super::super::queues::{limit, queue};
use super::*;
use crate::engine::entries::{ConsumerSettings, EntryAcks, EntryRef, MessageSelection};
use crate::engine::queue::policy::QueuePolicy;
use crate::engine::transactions::TransactionalAck;
use crate::types::SubscriptionType::{self, Exclusive, KeyShared};

const CONFLICT: Result<(), ErrorCode> = Err(ErrorCode::TransactionConflict);

impl World {
    /// Acks on the subscription `s`, cumulatively if the range starts at `None`.
    fn ack(
        &mut self,
        handle: u32,
        id: TransactionId,
        from: Option<Offset>,
        end: Offset,
    ) -> Result<(), ErrorCode> {
        let generation =
            self.rigs[0].broker.state.subscriptions.values().next().unwrap().generation;
        let (below, ranges) =
            from.map_or((end, Vec::new()), |start| (0, Vec::from([Range { start, end }])));
        let ack = TransactionalAck { membership: member(id), generation, below, ranges };
        self.call(handle, Op::AckInTransaction(ack)).map(drop)
    }

    fn backlog(&self) -> u64 {
        self.rigs[0].stats().subscriptions[0].backlog
    }
}

/// A consumer on handle 1 that holds four messages, and a transaction.
fn holding(mut rig: Rig, kind: SubscriptionType) -> (World, TransactionId) {
    let mut world = World::new();
    rig.join(1, kind, 100);
    rig.send(b"abcd");
    assert_eq!(rig.offsets(1), [0, 1, 2, 3]);
    world.rigs[0] = rig;
    let id = world.begin();
    (world, id)
}

#[test]
fn a_pending_ack_keeps_its_message_from_every_consumer_until_the_outcome() {
    for (kind, outcome) in [Shared, KeyShared, Exclusive]
        .into_iter()
        .flat_map(|kind| [(kind, Outcome::Commit), (kind, Outcome::Abort)])
    {
        let (mut world, id) = holding(rig(), kind);
        world.ack(1, id, Some(1), 3).unwrap();
        world.rigs[0].leave(1);
        for handle in 2..5 {
            world.restart(0);
            world.rigs[0].checkpoint();
            world.rigs[0].join(handle, kind, 100);
            assert_eq!((world.rigs[0].offsets(handle), world.backlog()), (vec![0, 3], 4), "{kind}");
        }
        world.finish(id, outcome).unwrap();
        let again = world.rigs[0]
            .deliveries(4)
            .iter()
            .map(|one| (one.count, one.redelivery_count))
            .fold((0, 0), |sum, one| (sum.0 + one.0, one.1));
        world.restart(0);
        let expected = if outcome == Outcome::Commit { ((0, 0), 2) } else { ((2, 1), 4) };
        assert_eq!((again, world.backlog()), expected, "{kind}");
    }
}

#[test]
fn a_message_can_be_acked_only_once() {
    let (mut world, first) = holding(rig(), Shared);
    let (second, generation) = (world.begin(), world.rigs[0].join(2, Shared, 0));
    world.rigs[0].ack(1, generation, 0..1);
    assert_eq!(world.ack(1, first, Some(0), 2), CONFLICT);
    // The second is a resend.
    assert_eq!([(); 2].map(|()| world.ack(1, first, Some(1), 2)), [Ok(()); 2]);
    assert_eq!(world.ack(2, second, Some(1), 3), CONFLICT);
    world.finish(first, Outcome::Commit).unwrap();
    assert_eq!([1, 2].map(|from| world.ack(2, second, Some(from), 3)), [CONFLICT, Ok(())]);
}

#[test]
fn a_plain_cumulative_ack_leaves_out_what_a_transaction_may_give_back() {
    let (mut world, id) = holding(rig(), Exclusive);
    world.ack(1, id, Some(1), 2).unwrap();
    world.rigs[0].leave(1);
    let generation = world.rigs[0].join(2, Exclusive, 100);
    world.call(2, Op::Ack { generation, below: 4, ranges: Vec::new() }).unwrap();
    world.finish(id, Outcome::Abort).unwrap();
    assert_eq!((world.rigs[0].offsets(2), world.backlog()), (vec![1], 1));
}

#[test]
fn the_next_consumer_waits_for_the_outcome_of_a_cumulative_ack() {
    for (outcome, expected) in [(Outcome::Commit, vec![2, 3]), (Outcome::Abort, vec![0, 1, 2, 3])] {
        let (mut world, id) = holding(rig(), Exclusive);
        assert_eq!([1, 2].map(|end| world.ack(1, id, None, end)), [Ok(()); 2]);
        let other = world.begin();
        assert_eq!(world.ack(1, other, None, 4), CONFLICT);
        world.restart(0);
        world.rigs[0].join(2, Exclusive, 100);
        assert!(world.rigs[0].offsets(2).is_empty());
        let EventKind::Explained(why) = world.rigs[0].admin(AdminOp::Explain { name: "s".into() })
        else {
            panic!()
        };
        assert!(
            why.cause == Cause::Transaction && why.clause.contains(&id.to_string()),
            "{}",
            why.clause
        );
        world.finish(id, outcome).unwrap();
        assert_eq!(world.rigs[0].offsets(2), expected);
    }
}

#[test]
fn messages_that_were_acked_cumulatively_stay_with_their_consumer_after_an_abort() {
    let (mut world, id) = holding(rig(), Exclusive);
    world.ack(1, id, None, 3).unwrap();
    world.finish(id, Outcome::Abort).unwrap();
    assert!(world.rigs[0].offsets(1).is_empty());
    world.rigs[0].cast(1, Op::Redeliver(Vec::new()));
    assert_eq!(world.rigs[0].offsets(1), [0, 1, 2, 3]);
}

#[test]
fn a_pending_message_neither_expires_nor_misses_its_deadline() {
    let mut by_ttl = rig();
    by_ttl.set_rules(|rules| rules.message_ttl_ms = Some(1000));
    let by_policy = queue(QueuePolicy {
        expire_after_ms: Some(1000),
        ack_deadline_ms: Some(500),
        ..QueuePolicy::default()
    });
    for rig in [by_ttl, by_policy] {
        let (mut world, id) = holding(rig, Shared);
        world.ack(1, id, Some(0), 1).unwrap();
        world.rigs[0].leave(1);
        world.rigs[0].pass(2000);
        assert_eq!(world.backlog(), 1);
        world.finish(id, Outcome::Abort).unwrap();
        world.rigs[0].pass(2000);
        assert_eq!(world.backlog(), 0);
    }
}

#[test]
fn aborts_count_towards_the_delivery_limit() {
    let (mut world, first) = holding(queue(limit(2)), Shared);
    for (id, expected) in [(first, vec![0]), (world.begin(), vec![])] {
        world.ack(1, id, Some(0), 1).unwrap();
        world.finish(id, Outcome::Abort).unwrap();
        assert_eq!(world.rigs[0].offsets(1), expected);
    }
    assert_eq!(
        (
            world.backlog(),
            world.rigs[0].stats().subscriptions[0].queue.as_ref().unwrap().counts.dead_lettered
        ),
        (3, 1)
    );
}

#[test]
fn a_seek_drops_pending_acks() {
    let (mut world, id) = holding(rig(), Shared);
    world.ack(1, id, Some(0), 4).unwrap();
    world.rigs[0].admin(AdminOp::ResetCursor { name: "s".into(), to: SeekTarget::Offset(0) });
    world.finish(id, Outcome::Commit).unwrap();
    world.restart(0);
    assert_eq!(world.backlog(), 4);
}

#[test]
fn a_part_of_a_batch_is_acked_by_its_entry_id_and_only_once() {
    let mut world = World::new();
    let id = world.begin();
    world.rigs[0].subscribe(1, Shared, "a", ConsumerSettings::default());
    world.rigs[0].flow(1, 100);
    world.rigs[0].send_entry(b"abc");
    let mut ack = |unacked| {
        let entry = EntryRef { id: 0, part: MessageSelection::Except(vec![unacked]) };
        let acks =
            EntryAcks { transaction: Some(member(id)), ..EntryAcks::new(vec![entry], false) };
        world.call(1, Op::AckEntries(acks)).map(drop)
    };
    assert_eq!([0b101, 0b101, 0b100].map(&mut ack), [Ok(()), CONFLICT, CONFLICT]);
    world.rigs[0].cast(1, Op::Redeliver(Vec::new()));
    let mask = |world: &mut World| match world.rigs[0].take(1).pop() {
        Some(EventKind::DeliverWhole(entry)) => entry.mask,
        other => panic!("{other:?} is no entry"),
    };
    assert_eq!(mask(&mut world), [0b101]);
    world.finish(id, Outcome::Abort).unwrap();
    assert_eq!(mask(&mut world), [0b010]);
}
