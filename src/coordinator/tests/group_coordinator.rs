use std::sync::Arc;

use super::{SuperUser, Topics, member, profile};
use crate::coordinator::GroupError::*;
use crate::coordinator::*;
use crate::types::NamespaceName;
use crate::types::units::{KIB, MIB};

const SHARDS: u32 = 4;

/// The coordinators of a broker that gives one tenant's members 8 MiB, and all members 16 MiB.
struct Broker {
    coordinators: Vec<GroupCoordinator>,
    now_ms: u64,
}

fn group(tenant: &str, name: impl ToString) -> GroupId {
    GroupId::new(&NamespaceName::new(tenant, "n").unwrap(), &name.to_string())
}

impl Broker {
    fn new() -> Self {
        let memory = Arc::new(MemberMemory::new(0));
        let new = |seed: u32| {
            GroupCoordinator::new(memory.clone(), SHARDS, std::iter::empty(), seed.into(), 0)
        };
        Self { coordinators: (0..SHARDS).map(new).collect(), now_ms: 0 }
    }

    fn advance(&mut self, span_ms: u64) {
        for _ in 0..span_ms / 250 {
            self.now_ms += 250;
            self.coordinators.iter_mut().for_each(|one| one.handle_timeout(self.now_ms));
        }
    }

    fn call(&mut self, group: GroupId, kind: RequestKind) -> Response {
        let shard = group.shard(SHARDS).0 as usize;
        let request = Request { group, kind };
        let mut eviction_timeout_ms = None;
        loop {
            self.coordinators[shard].handle_request(
                0,
                &request,
                (&SuperUser, &Topics::default()),
                eviction_timeout_ms,
                self.now_ms,
            );
            if let Some(write) = self.coordinators[shard].poll_write() {
                self.coordinators[shard].handle_stored(write.ticket);
            }
            let timeout_ms = match self.coordinators[shard].poll_output().unwrap().1 {
                Output::Response(response) => return response,
                Output::Evict(timeout_ms) => timeout_ms,
            };
            for one in &mut self.coordinators {
                one.handle_eviction(request.group.namespace.tenant(), timeout_ms, self.now_ms);
            }
            eviction_timeout_ms = Some(timeout_ms);
        }
    }

    /// Joins with a session of ten minutes, and returns the member's id.
    fn join(&mut self, group: GroupId, metadata_bytes: usize) -> Result<String, GroupError> {
        let profile = MemberProfile {
            protocols: vec![("range".into(), vec![0; metadata_bytes].into())],
            session_timeout_ms: 600_000,
            rebalance_timeout_ms: 600_000,
            ..profile(None)
        };
        let join =
            JoinRequest { member_id: String::new(), supports_member_id_required: false, profile };
        match self.call(group, RequestKind::Join(join.into())) {
            Response::Joined(joined) => Ok(joined.member_id),
            Response::Failed(error) => Err(error),
            other => panic!("the join has the response {other:?}"),
        }
    }

    fn is_member(&mut self, group: GroupId, id: &str) -> bool {
        self.call(group, RequestKind::Heartbeat(member(id, 1))) == Response::Accepted
    }

    /// Adds members of 32 KiB to groups `0`, `1` and so on until a join fails. Returns their ids.
    fn fill(&mut self, tenant: &str) -> Vec<String> {
        (0..).map_while(|name| self.join(group(tenant, name), 32 * KIB - 2117).ok()).collect()
    }
}

#[test]
fn a_group_is_placed_by_its_tenant_and_name_alike_in_every_release() {
    let key_hash = crate::types::key_hash(b"shop/billing");
    assert_eq!(group("shop", "billing").shard(1000).0, key_hash % 1000);
}

#[test]
fn the_memory_limits_cover_the_groups_of_all_shards_together() {
    let mut broker = Broker::new();
    let used_bytes = ["a", "b", "c"].map(|tenant| broker.fill(tenant).len() * 32 * KIB);
    assert_eq!(used_bytes, [8 * MIB, 8 * MIB, MIB]);
    assert!(broker.coordinators.iter().all(|one| one.deadline_ms().is_some()));

    broker.advance(600_000);
    assert!(broker.coordinators.iter().all(|one| one.deadline_ms().is_none()));
    assert_eq!(broker.fill("c").len() * 32 * KIB, 8 * MIB);
}

#[test]
fn the_longest_silent_member_is_evicted_from_any_shard() {
    let mut broker = Broker::new();
    let oldest = broker.join(group("a", "old"), 4 * MIB).unwrap();
    broker.advance(35_000);
    let younger = broker.join(group("a", "young"), 3 * MIB).unwrap();
    broker.advance(11_000);
    let mut groups = (0..).map(|name| group("a", name));
    let elsewhere = groups.find(|one| one.shard(SHARDS) != group("a", "old").shard(SHARDS));
    assert!(broker.join(elsewhere.unwrap(), 2 * MIB).is_ok());
    assert!(!broker.is_member(group("a", "old"), &oldest));
    assert!(broker.is_member(group("a", "young"), &younger));
}

#[test]
fn one_tenants_shortage_does_not_shorten_the_time_in_which_anothers_members_retry() {
    let mut broker = Broker::new();
    let ids = broker.fill("a");
    for expected in [CoordinatorLoadInProgress, CoordinatorLoadInProgress, GroupMaxSizeReached] {
        broker.advance(5000);
        assert!(ids.iter().zip(0..).all(|(id, name)| broker.is_member(group("a", name), id)));
        assert_eq!(broker.join(group("a", "new"), 0), Err(expected));
    }
    broker.fill("b");
    assert_eq!(broker.join(group("b", "new"), 0), Err(CoordinatorLoadInProgress));
}

#[test]
fn a_pause_of_the_host_does_not_count_towards_a_session() {
    let mut broker = Broker::new();
    let id = broker.join(group("a", "g"), 0).unwrap();
    broker.now_ms += 3_600_000;
    broker.advance(1000);
    assert!(broker.is_member(group("a", "g"), &id));
}

#[test]
fn a_leave_names_at_most_as_many_members_as_a_group_can_have() {
    let mut broker = Broker::new();
    let mut leave = |count| {
        let members = (0..count).map(|_| member("gone", 1)).collect();
        broker.call(group("t", "g"), RequestKind::Leave(members))
    };
    assert_eq!(leave(2000), Response::Left(vec![Err(UnknownMemberId); 2000]));
    assert_eq!(leave(2001), Response::Failed(InvalidRequest));
}
