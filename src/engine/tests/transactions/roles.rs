//! Transactions that have no transactional id.

use super::*;

fn send(
    world: &mut World,
    membership: Membership,
    sequence: u64,
) -> Result<Option<Offset>, ErrorCode> {
    let metadata = wire::EntryMetadata { sequence: Some(sequence), ..pulsar::metadata() };
    let batch = Batch { transaction: Some(membership), ..entry(sequence, &metadata, b"v") };
    match world.call(PRODUCER, Op::Send(batch))? {
        EventKind::Receipt { first_offset, .. } => Ok(first_offset),
        other => panic!("{other:?} is no receipt"),
    }
}

#[test]
fn a_decision_can_be_repeated_but_not_changed_also_after_a_checkpoint() {
    let mut world = World::new();
    let [committed, aborted] = [(); 2].map(|()| world.begin());
    assert_eq!(
        [send(&mut world, member(aborted), 0), send(&mut world, member(committed), 1)],
        [Ok(Some(0)), Ok(Some(1))]
    );
    for _ in 0..3 {
        for (id, outcome, other) in [
            (committed, Outcome::Commit, Outcome::Abort),
            (aborted, Outcome::Abort, Outcome::Commit),
        ] {
            assert_eq!(
                [outcome, other].map(|one| world.finish(id, one)),
                [Ok(()), Err(ErrorCode::TransactionClosed)]
            );
        }
        assert_eq!(world.visible(0), [1]);
        world.restart(COORDINATOR);
        world.rigs[COORDINATOR].checkpoint();
    }
}

#[test]
fn another_role_can_neither_use_nor_end_a_transaction() {
    let mut world = World::new();
    let (id, role) = (world.begin(), RoleId::of("other"));
    send(&mut world, member(id), 0).unwrap();
    assert_eq!(send(&mut world, Membership::Role(id, role), 1), Err(ErrorCode::TransactionClosed));
    assert_eq!(
        world.ask(COORDINATOR, TransactionOp::Finish { id, role, outcome: Outcome::Abort }),
        Err(ErrorCode::NotFound)
    );
    world.finish(id, Outcome::Commit).unwrap();
    assert_eq!(world.visible(0), [0]);
}

#[test]
fn a_send_after_the_timeout_is_refused_and_its_producer_goes_on() {
    let mut world = World::new();
    let late = world.begin();
    send(&mut world, member(late), 0).unwrap();
    world.settle(TIMEOUT_MS);
    assert_eq!(send(&mut world, member(late), 1), Err(ErrorCode::TransactionClosed));
    let next = world.begin();
    send(&mut world, member(next), 2).unwrap();
    assert_eq!(
        [late, next].map(|id| world.finish(id, Outcome::Commit)),
        [Err(ErrorCode::TransactionClosed), Ok(())]
    );
    assert_eq!(world.visible(0), [1]);
}

#[test]
fn a_resend_in_a_transaction_is_stored_once_without_deduplication() {
    let mut world = World::new();
    let [first, second] = [(); 2].map(|()| world.begin());
    for _ in 0..3 {
        assert_eq!(
            [0, 1].map(|sequence| send(&mut world, member(first), sequence)),
            [Ok(Some(0)), Ok(Some(1))]
        );
        world.restart(0);
        world.rigs[0].checkpoint();
    }
    assert_eq!(send(&mut world, member(second), 0), Ok(Some(2)));
}

#[test]
fn each_role_has_its_own_limit_of_open_transactions() {
    let mut world = World::new();
    let open = [(); 8].map(|()| world.begin());
    world.restart(COORDINATOR);
    assert_eq!(world.begin_as("app"), Err(ErrorCode::LimitExceeded));
    world.begin_as("other").unwrap();
    world.finish(open[0], Outcome::Commit).unwrap();
    world.begin();
}

#[test]
fn an_operators_abort_fences_a_producer() {
    let (mut world, producer) = open();
    let id = world.rigs[0].broker.state.partitions[&PARTITION].blocking_transaction().unwrap().1;
    world.ask(COORDINATOR, TransactionOp::Abort(id)).unwrap();
    assert_eq!(world.decide(producer, Outcome::Commit, false), Err(ErrorCode::Fenced));
    world.rigs[0].send(b"a");
    assert_eq!(world.visible(0), [1]);
}

#[test]
fn an_id_is_read_as_it_is_printed_here_and_by_pulsar() {
    let id = TransactionId::new(3, 17);
    assert_eq!(["3:17", "(3,17)", " 3, 17\n"].map(|text| text.parse().ok()), [id; 3]);
    assert!(
        ["16:17", "3", "0:0", "3:-1"].iter().all(|text| text.parse::<TransactionId>().is_err())
    );
}
