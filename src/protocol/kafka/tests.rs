use std::sync::mpsc::{Receiver, channel};

use super::group::{Claim, Group, Id, Joined, Profile};
use super::shape::{APIS, examples};
use super::*;

#[test]
fn the_walk_and_the_decoder_agree_on_where_every_request_ends() {
    for api in APIS {
        for version in api.versions.clone() {
            let whole = Bytes::from(examples::frame(api, version));
            let frame = Frame::decode(&whole).unwrap();
            assert_eq!(examples::decode(&frame), Some(0), "{:?} {version}", api.api);

            assert!((0..whole.len()).all(|end| Frame::decode(&whole.slice(..end)).is_err()));
        }
    }
}

fn profile(instance: Option<&str>) -> Profile {
    let protocols = vec![("range".into(), Bytes::new())];
    Profile {
        instance: instance.map(Into::into),
        kind: "consumer".into(),
        protocols,
        session_ms: 10_000,
        rebalance_ms: 30_000,
        ..Profile::default()
    }
}

fn join(
    group: &mut Group,
    id: &str,
    how: Id,
    instance: Option<&str>,
    now_ms: u64,
) -> Receiver<Result<Joined, Code>> {
    let (reply, answer) = channel();
    group.join(
        id,
        how,
        profile(instance),
        now_ms,
        Box::new(move |outcome| _ = reply.send(outcome)),
    );
    answer
}

fn claim(member: &str, generation: i32) -> Claim<'_> {
    Claim { member, instance: None, generation }
}

/// As the leader, it gives each of `a` and `b` its own name.
fn sync(group: &mut Group, id: &str, generation: i32) -> Receiver<Result<Bytes, Code>> {
    let (reply, answer) = channel();
    let parts = ["a", "b"].map(|id| (id, id.into())).into();
    group.sync(claim(id, generation), parts, 0, Box::new(move |outcome| _ = reply.send(outcome)));
    answer
}

/// In generation 2, with `a` as its leader.
fn pair(instances: [Option<&str>; 2]) -> Group {
    let mut group = Group::default();
    join(&mut group, "a", Id::New, instances[0], 0);
    let second = join(&mut group, "b", Id::New, instances[1], 0);
    assert_eq!(
        (second.try_recv().ok(), group.heartbeat(claim("a", 1), 0)),
        (None, Err(Code::RebalanceInProgress))
    );
    assert_eq!(
        join(&mut group, "a", Id::Known, instances[0], 0)
            .try_recv()
            .unwrap()
            .unwrap()
            .members
            .len(),
        2
    );
    let follower = sync(&mut group, "b", second.try_recv().unwrap().unwrap().generation);
    assert_eq!(group.check_commit(claim("b", 2), 0), Err(Code::RebalanceInProgress));
    sync(&mut group, "a", 2);
    assert_eq!((follower.try_recv(), group.state()), (Ok(Ok("b".into())), "Stable"));
    group
}

#[test]
fn only_a_member_of_this_generation_commits_for_a_group_that_has_members() {
    let mut group = pair([None; 2]);
    let outcomes = [("a", 2), ("a", 1), ("c", 2), ("", -1)]
        .map(|(id, generation)| group.check_commit(claim(id, generation), 0));
    assert_eq!(
        outcomes,
        [
            Ok(()),
            Err(Code::IllegalGeneration),
            Err(Code::UnknownMemberId),
            Err(Code::UnknownMemberId)
        ]
    );
    ["a", "b"].iter().for_each(|id| group.leave(id, None, 0).unwrap());
    assert!(group.is_dead() && group.check_commit(claim("", -1), 0).is_ok());
}

#[test]
fn an_offered_id_is_no_member_until_it_is_used_and_lapses() {
    let mut group = Group::default();
    for id in ["a", "b"] {
        assert_eq!(
            join(&mut group, id, Id::Offered, None, 0).try_recv(),
            Ok(Err(Code::MemberIdRequired))
        );
    }
    assert_eq!(
        join(&mut group, "a", Id::Known, None, 5000).try_recv().unwrap().unwrap().generation,
        1
    );
    group.expire(10_000);
    assert_eq!(
        join(&mut group, "b", Id::Known, None, 10_000).try_recv(),
        Ok(Err(Code::UnknownMemberId))
    );
}

#[test]
fn a_member_goes_when_it_is_silent_and_when_it_only_sends_heartbeats_through_a_rebalance() {
    let mut group = pair([None; 2]);
    group.heartbeat(claim("b", 2), 9000).unwrap();
    group.expire(10_000);
    let newcomer = join(&mut group, "c", Id::New, None, 10_000);
    for now_ms in (11_000..=40_000).step_by(1000) {
        assert_eq!(
            (newcomer.try_recv().ok(), group.heartbeat(claim("b", 2), now_ms)),
            (None, Err(Code::RebalanceInProgress))
        );
        group.expire(now_ms);
    }
    assert_eq!(newcomer.try_recv().unwrap().unwrap().leader, "c");
    assert_eq!(Vec::from_iter(group.members.keys()), ["c"]);
}

#[test]
fn a_leader_that_never_sends_the_assignments_does_not_hold_the_others_for_good() {
    let mut group = pair([None; 2]);
    ["a", "b"].iter().for_each(|id| _ = join(&mut group, id, Id::Known, None, 0));
    let follower = sync(&mut group, "b", 3);
    group.heartbeat(claim("a", 3), 29_000).unwrap();
    group.expire(30_000);
    assert_eq!(follower.try_recv(), Ok(Err(Code::RebalanceInProgress)));
    assert_eq!(
        join(&mut group, "b", Id::Known, None, 30_000).try_recv().unwrap().unwrap().leader,
        "b"
    );
}

#[test]
fn a_static_member_takes_its_own_place_with_no_rebalance_and_fences_the_old_one() {
    let mut group = pair([Some("one"), Some("two")]);
    let joined = join(&mut group, "a2", Id::Offered, Some("one"), 0).try_recv().unwrap().unwrap();
    assert_eq!((joined.generation, &*joined.leader, joined.members.len()), (2, "a", 0));
    assert_eq!(sync(&mut group, "a2", 2).try_recv(), Ok(Ok("a".into())));
    assert_eq!(group.heartbeat(claim("b", 2), 0), Ok(()));
    assert_eq!(
        group.heartbeat(Claim { instance: Some("one"), ..claim("a", 2) }, 0),
        Err(Code::FencedInstanceId)
    );
}

#[test]
fn librdkafka_is_known_through_its_wrappers() {
    let told = [
        ("librdkafka", "2.0.2"),
        ("confluent-kafka-python", "3.1.0-rdkafka-2.16.2"),
        ("rust-rdkafka", "5.1"),
        ("apache-kafka-java", "4.2.1"),
    ];
    assert_eq!(
        told.map(|(name, version)| session::librdkafka_version(name, version)),
        [Some((2, 0)), Some((2, 16)), Some((0, 0)), None]
    );
}
