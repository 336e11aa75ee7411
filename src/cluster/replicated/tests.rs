//! The planner, with groups that carry every plan out at once.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::handover::successor;
use super::messages::BrokerStatus;
use super::observation::Observation;
use super::planner::plan;
use crate::catalog::members::Member;
use crate::catalog::topology::{MemberRecord, MemberState, Topology};
use crate::raft::{FollowerReport, FollowerState, LeaderReport, Report};
use crate::server::replicas::ReplicaStatus;
use crate::types::{ReplicaId, ShardId};

struct Rig {
    topology: Topology,
    shards: Vec<ShardId>,
    cores: u32,
    down: BTreeSet<u32>,
    gone: BTreeSet<u32>,
}

impl Rig {
    fn new(racks: &[&str], shards: u32, cores: u32) -> Self {
        let topology =
            Topology { replicas: 3, founders: racks.len() as u32, ..Topology::default() };
        let mut rig = Self {
            topology,
            shards: (0..shards).map(ShardId).collect(),
            cores,
            down: BTreeSet::new(),
            gone: BTreeSet::new(),
        };
        racks.iter().for_each(|rack| rig.add(rack));
        rig.settle();
        rig
    }

    fn add(&mut self, rack: &str) {
        let (name, rack) =
            (self.topology.last_member.to_string(), (!rack.is_empty()).then(|| rack.into()));
        self.topology.enroll(
            &MemberRecord {
                directory: name.clone(),
                address: name,
                rack,
                ..MemberRecord::default()
            },
            None,
        );
    }

    fn observe(&self) -> Observation {
        let up = self.topology.members.keys().filter(|number| !self.down.contains(number));
        let status = |number| BrokerStatus {
            member: Member { number, cores: self.cores, ..Member::default() }.into(),
            ..BrokerStatus::default()
        };
        let mut all = BTreeMap::from_iter(up.map(|number| (*number, status(*number))));
        for (group, planned) in &self.topology.groups {
            let Some(id) = planned.voters.iter().copied().find(|id| all.contains_key(&id.broker()))
            else {
                continue;
            };
            let follower = |other: ReplicaId| FollowerReport {
                id: other,
                is_voter: planned.voters.contains(&other),
                state: if all.contains_key(&other.broker()) {
                    FollowerState::InSync
                } else {
                    FollowerState::Down
                },
                lag_entries: 0,
            };
            let followers = planned.planned().filter(|other| *other != id).map(follower).collect();
            let leading = Some(LeaderReport {
                settled_version: planned.version,
                is_stalled: false,
                followers,
            });
            let report = Report {
                id,
                term: 1,
                leader: Some(id),
                is_full: false,
                damage: None,
                leading,
                log_end: None,
            };
            all.get_mut(&id.broker()).unwrap().replicas.insert(
                *group,
                ReplicaStatus { report, is_serving: true, is_warm: true, last_record_ms: 0 },
            );
        }
        Observation(all.into_iter().map(|(number, status)| (number, status.into())).collect())
    }

    /// Plans until nothing changes, and returns how many replicas that has made.
    fn settle(&mut self) -> u32 {
        let first = self.topology.last_replica;
        for _ in 0..1000 {
            let (before, seen) = (self.topology.clone(), self.observe());
            plan(&mut self.topology, &self.shards, &seen, &self.gone);
            if self.topology == before {
                return self.topology.last_replica - first;
            }
        }
        panic!("the plan never settles");
    }

    /// How many of each shard's first `most` voters every broker has.
    fn counts(&self, most: usize) -> Vec<usize> {
        let all = || self.topology.shards().flat_map(|(_, one)| one.voters.iter().take(most));
        self.topology
            .members
            .keys()
            .map(|number| all().filter(|id| id.broker() == *number).count())
            .collect()
    }
}

fn spread(counts: &[usize]) -> usize {
    counts.iter().max().unwrap() - counts.iter().min().unwrap()
}

#[test]
fn every_core_of_three_founders_leads_one_shard() {
    for cores in 1..=16 {
        let rig = Rig::new(&[""; 3], 3 * cores, cores);
        let led = BTreeSet::from_iter(
            rig.topology.shards().map(|(shard, one)| (one.voters[0].broker(), shard.0 % cores)),
        );
        assert_eq!((led.len() as u32, rig.counts(3)), (3 * cores, vec![3 * cores as usize; 3]));
    }
}

#[test]
fn new_brokers_get_their_share_with_no_needless_copy() {
    for shards in [6, 16, 48, 100] {
        let mut rig = Rig::new(&[""; 3], shards, 1);
        for brokers in 4..=7 {
            rig.add("");
            assert!(
                rig.settle() <= (3 * shards).div_ceil(brokers),
                "{shards} shards on {brokers} brokers"
            );
            assert!(
                spread(&rig.counts(3)) <= 1 && spread(&rig.counts(1)) <= 1,
                "{:?} {:?}",
                rig.counts(3),
                rig.counts(1)
            );
        }
    }
}

#[test]
fn replicas_move_to_a_new_rack_and_never_share_one_without_need() {
    let mut rig = Rig::new(&["a", "a", "b", "b"], 12, 2);
    rig.add("c");
    rig.settle();
    assert_eq!(rig.counts(3), [6, 6, 6, 6, 12]);
}

#[test]
fn a_broker_that_is_down_keeps_its_replicas_until_it_counts_as_gone() {
    let mut rig = Rig::new(&[""; 4], 8, 2);
    rig.down.insert(2);
    assert_eq!(rig.settle(), 0);
    rig.gone.insert(2);
    rig.settle();
    assert_eq!(rig.counts(3), [8, 0, 8, 8]);
    assert!(rig.topology.catalog().voters.iter().all(|id| id.broker() != 2));
}

#[test]
fn a_broker_is_forgotten_once_its_replicas_have_moved_and_only_if_they_can() {
    let mut rig = Rig::new(&[""; 3], 6, 2);
    assert!(rig.topology.set_state(1, MemberState::Leaving).is_err());
    rig.topology.set_state(1, MemberState::Draining).unwrap();
    assert_eq!((rig.settle(), rig.counts(1)), (0, vec![0, 3, 3]));
    rig.add("");
    rig.topology.set_state(1, MemberState::Leaving).unwrap();
    rig.settle();
    assert!(rig.topology.has_removed(1));
    assert_eq!(
        (rig.counts(3), rig.counts(1), rig.topology.catalog().voters.len()),
        (vec![6; 3], vec![2; 3], 3)
    );
}

#[test]
fn the_first_shards_wait_for_every_founder_that_is_not_drained() {
    let mut rig = Rig::new(&[""; 3], 0, 1);
    (rig.topology.founders, rig.shards) = (4, vec![ShardId(0)]);
    assert_eq!(rig.settle(), 0);
    rig.add("");
    rig.down.insert(4);
    assert_eq!(rig.settle(), 0);
    rig.topology.set_state(4, MemberState::Draining).unwrap();
    assert_eq!(rig.settle(), 3);
}

#[test]
fn a_leader_gives_way_to_a_draining_broker_only_if_it_cannot_go_on() {
    let (mut rig, shard) = (Rig::new(&[""; 3], 1, 1), ShardId(0));
    let (mut seen, voters) = (rig.observe(), rig.topology.groups[&shard].voters.clone());
    let leader = voters[0].broker();
    for id in &voters[1..] {
        let mut replica = seen.replica(shard, voters[0]).unwrap().clone();
        (replica.report.id, replica.report.leading, replica.is_serving) = (*id, None, false);
        Arc::make_mut(seen.0.get_mut(&id.broker()).unwrap()).replicas.insert(shard, replica);
    }
    rig.topology.members.values_mut().for_each(|one| one.state = MemberState::Draining);
    assert_eq!(successor(leader, shard, &rig.topology, &seen, |_| true), None);

    let replicas = &mut Arc::make_mut(seen.0.get_mut(&leader).unwrap()).replicas;
    replicas.entry(shard).and_modify(|one| one.report.damage = Some("a bad checksum".into()));
    assert_eq!(successor(leader, shard, &rig.topology, &seen, |_| true), Some(voters[1]));
}
