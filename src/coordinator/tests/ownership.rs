//! Random histories of a consumer group, with lost responses and with crashes that lose uncommitted records.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use bytes::Bytes;

use super::{SuperUser, Topics, member, profile};
use crate::coordinator::*;
use crate::types::NamespaceName;

#[derive(Default)]
struct Client {
    epoch: i32,
    /// What it reads, and what it was last told to read.
    owned: Assignment,
    told: Assignment,
    is_running: bool,
    is_waiting: bool,
    /// Whether it has had to give up partitions, or to join again.
    is_disturbed: bool,
}

struct World {
    coordinator: GroupCoordinator,
    stored: BTreeMap<String, Bytes>,
    writes: VecDeque<Write>,
    topics: Topics,
    clients: Vec<Client>,
    random: fastrand::Rng,
    now_ms: u64,
}

fn group_id() -> GroupId {
    GroupId::new(&NamespaceName::public_default(), "g")
}

impl World {
    fn new(seed: u64) -> Self {
        let (stored, writes, topics) = (BTreeMap::new(), VecDeque::new(), Topics(vec![3, 5]));
        let coordinator =
            GroupCoordinator::new(Arc::new(MemberMemory::new(0)), 1, stored.iter(), seed, 0);
        let clients = (0..5).map(|_| Client::default()).collect();
        Self {
            coordinator,
            stored,
            writes,
            topics,
            clients,
            random: fastrand::Rng::with_seed(seed),
            now_ms: 0,
        }
    }

    fn crash(&mut self) {
        let memory = Arc::new(MemberMemory::new(0));
        self.coordinator =
            GroupCoordinator::new(memory, 1, self.stored.iter(), self.random.u64(..), self.now_ms);
        self.writes.clear();
        self.clients.iter_mut().for_each(|client| client.is_waiting = false);
    }

    fn send(&mut self, id: usize, kind: RequestKind) {
        self.now_ms += 1;
        self.coordinator.handle_request(
            id,
            &Request { group: group_id(), kind },
            (&SuperUser, &self.topics),
            None,
            self.now_ms,
        );
        self.writes.extend(self.coordinator.poll_write());
    }

    fn commit_one(&mut self) -> Option<()> {
        let Write { ticket, records } = self.writes.pop_front()?;
        for (key, value) in records {
            self.stored.remove(&key);
            self.stored.extend(value.map(|value| (key, value)));
        }
        self.coordinator.handle_stored(ticket);
        Some(())
    }

    fn beat(&mut self, id: usize) {
        let client = &mut self.clients[id];
        if std::mem::replace(&mut client.is_waiting, true) {
            return;
        }
        if !client.is_running {
            *client = Client { is_waiting: true, ..Client::default() };
        }
        let beat = Heartbeat {
            kind: GroupType::Consumer,
            member_id: id.to_string(),
            epoch: if client.is_running { client.epoch } else { -1 },
            profile: MemberProfile { rebalance_timeout_ms: 60_000, ..MemberProfile::default() },
            names: Some(["0".into(), "1".into()].into()),
            owned: Some(client.owned.clone()),
            ..Heartbeat::default()
        };
        self.send(id, RequestKind::ModernHeartbeat(beat.into()));
    }

    fn receive(&mut self, may_lose: bool) {
        while let Some((id, Output::Response(response))) = self.coordinator.poll_output() {
            let client = &mut self.clients[id];
            client.is_waiting = false;
            match response {
                _ if may_lose && self.random.u8(..5) == 0 => {}
                Response::Assigned { epoch: epoch @ 0.., assignment, .. } => {
                    client.is_disturbed |=
                        assignment.as_ref().is_some_and(|new| !client.owned.is_subset(new));
                    (client.epoch, client.told) =
                        (epoch, assignment.unwrap_or(client.told.clone()));
                    client.owned.extend(&client.told);
                }
                _ => {
                    *client = Client {
                        is_running: client.is_running,
                        is_disturbed: true,
                        ..Client::default()
                    }
                }
            }
        }
        let mut all = BTreeSet::new();
        assert!(
            self.clients
                .iter()
                .flat_map(|client| &client.owned)
                .all(|partition| all.insert(*partition))
        );
    }

    fn settle(&mut self) {
        for id in (0..self.clients.len()).cycle().take(40) {
            self.clients[id].owned = self.clients[id].told.clone();
            self.beat(id);
            while self.commit_one().is_some() {}
            self.receive(false);
        }
    }
}

#[test]
fn a_partition_never_has_two_owners_and_a_settled_group_survives_a_crash() {
    for seed in 0..300 {
        let mut world = World::new(seed);
        for _ in 0..400 {
            let id = world.random.usize(..world.clients.len());
            match world.random.u8(..100) {
                0..45 => world.beat(id),
                45..70 => _ = world.commit_one(),
                70..90 => world.clients[id].owned = world.clients[id].told.clone(),
                90..96 => world.clients[id].is_running ^= !world.clients[id].is_waiting,
                96..98 => world.topics.0[id % 2] += 1,
                _ => world.crash(),
            }
            world.receive(true);
        }
        world.clients[0].is_running = true;
        world.settle();
        let sizes = Vec::from_iter(
            world.clients.iter().filter(|one| one.is_running).map(|one| one.owned.len() as u64),
        );
        assert_eq!(sizes.iter().sum::<u64>(), world.topics.revision(), "seed {seed}");
        assert!(sizes.iter().max().unwrap() - sizes.iter().min().unwrap() <= 1, "seed {seed}");

        let epochs = |world: &World| {
            Vec::from_iter(world.clients.iter().map(|one| (one.epoch, one.owned.clone())))
        };
        let before = epochs(&world);
        world.clients.iter_mut().for_each(|one| one.is_disturbed = false);
        world.crash();
        world.settle();
        assert_eq!(epochs(&world), before, "seed {seed}");
        assert!(
            world.clients.iter().all(|one| !one.is_running || !one.is_disturbed),
            "seed {seed}"
        );
    }
}

#[test]
fn a_classic_assignment_is_given_only_once_it_is_stored_and_then_survives_a_crash() {
    let mut world = World::new(0);
    let join = JoinRequest {
        member_id: String::new(),
        supports_member_id_required: false,
        profile: profile(None),
    };
    world.send(0, RequestKind::Join(join.into()));
    let Some((_, Output::Response(Response::Joined(joined)))) = world.coordinator.poll_output()
    else {
        panic!()
    };
    let who = || member(&joined.member_id, joined.generation);
    let sync = SyncRequest {
        member: who(),
        protocol_type: None,
        protocol_name: None,
        assignments: vec![(who().member_id, "mine".into())],
    };
    world.send(0, RequestKind::Sync(sync));
    assert_eq!(world.coordinator.poll_output(), None);
    world.commit_one();
    assert!(matches!(
        world.coordinator.poll_output(),
        Some((0, Output::Response(Response::Synced { .. })))
    ));

    world.crash();
    for kind in [RequestKind::Heartbeat(who()), RequestKind::ValidateCommit(who())] {
        world.send(0, kind);
        assert_eq!(
            world.coordinator.poll_output(),
            Some((0, Output::Response(Response::Accepted)))
        );
    }
    assert_eq!(world.coordinator.group(&group_id()).unwrap().copy_members()[0].assignment, "mine");
    (0..=40).for_each(|tick| world.coordinator.handle_timeout(world.now_ms + 250 * tick + 250));
    world.writes.extend(world.coordinator.poll_write());
    world.commit_one();
    assert!(world.stored.is_empty());
}
