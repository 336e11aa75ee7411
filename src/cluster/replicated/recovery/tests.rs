use std::collections::BTreeSet;
use std::sync::Arc;

use super::survey::{Finding, remove_lost, survey};
use crate::catalog::members::Member;
use crate::catalog::topology::{Assignment, MemberRecord, Topology};
use crate::cluster::replicated::messages::BrokerStatus;
use crate::cluster::replicated::observation::Observation;
use crate::raft::{LogEnd, Report};
use crate::server::replicas::ReplicaStatus;
use crate::types::{ErrorCode, Refusal, ReplicaId, ShardId};

const SHARD: ShardId = ShardId(0);

fn id(broker: u32) -> ReplicaId {
    ReplicaId::new(broker, broker)
}

/// Six brokers, and one shard that has no leader.
struct Rig {
    topology: Topology,
    seen: Observation,
    lost: BTreeSet<u32>,
}

impl Rig {
    fn new(voters: &[u32], lost: &[u32]) -> Self {
        let members = (1..=6).map(|number| (number, MemberRecord::default())).collect();
        let groups = [(
            SHARD,
            Assignment {
                version: 1,
                voters: voters.iter().copied().map(id).collect(),
                ..Assignment::default()
            },
        )]
        .into();
        let status = |number| BrokerStatus {
            member: Member { number, ..Member::default() }.into(),
            ..BrokerStatus::default()
        };
        let up = (1..=6).filter(|number| !lost.contains(number));
        Self {
            topology: Topology {
                last_member: 6,
                last_replica: 6,
                members,
                groups,
                ..Topology::default()
            },
            seen: Observation(up.map(|number| (number, status(number).into())).collect()),
            lost: lost.iter().copied().collect(),
        }
    }

    fn status(&mut self, broker: u32) -> &mut BrokerStatus {
        Arc::make_mut(self.seen.0.get_mut(&broker).unwrap())
    }

    /// Runs a replica whose log ends at a term and an index, with those sets of voters.
    fn run(&mut self, broker: u32, (term, index): (u64, u64), voters: &[&[u32]]) {
        let voters = voters.iter().map(|set| set.iter().copied().map(id).collect()).collect();
        let log_end = Some(LogEnd { term, index, voters });
        let report = Report {
            id: id(broker),
            term,
            leader: None,
            is_full: false,
            damage: None,
            leading: None,
            log_end,
        };
        self.status(broker).replicas.insert(
            SHARD,
            ReplicaStatus { report, is_serving: false, is_warm: true, last_record_ms: 7 },
        );
    }

    fn survey(&self) -> Result<Vec<Finding>, Refusal> {
        survey(&self.topology, &self.seen, &self.lost)
    }
}

#[test]
fn the_most_complete_log_is_the_heir_and_the_others_stay_until_it_leads() {
    let all = &[1, 2, 3, 4, 5];
    let mut rig = Rig::new(all, &[3, 4, 5]);
    rig.run(1, (3, 10), &[all]);
    rig.run(2, (2, 50), &[all]);
    let findings = rig.survey().unwrap();
    assert_eq!(findings, [Finding { group: SHARD, heir: 1, last_record_ms: Some(7), term: 103 }]);

    remove_lost(&mut rig.topology, &rig.lost, &findings);
    let Assignment { voters, leaving, .. } = &rig.topology.groups[&SHARD];
    assert_eq!((&voters[..], &leaving[..]), (&[ReplicaId::new(7, 1)][..], &[id(2)][..]));
    assert_eq!(rig.survey(), Ok(Vec::new()));
}

#[test]
fn only_the_heir_must_have_replayed_its_log() {
    let all = &[1, 2, 3, 4, 5];
    let mut rig = Rig::new(all, &[3, 4, 5]);
    rig.run(1, (3, 10), &[all]);
    rig.run(2, (2, 50), &[all]);
    rig.status(2).replicas.entry(SHARD).and_modify(|one| one.is_warm = false);
    assert_eq!(rig.survey().unwrap()[0].heir, 1);
    rig.status(1).replicas.entry(SHARD).and_modify(|one| one.is_warm = false);
    assert_eq!(rig.survey().unwrap_err().code, ErrorCode::Unavailable);
}

#[test]
fn a_group_that_can_still_elect_is_left_alone_whatever_the_plan_says() {
    let mut rig = Rig::new(&[1, 4, 5], &[4, 5]);
    for broker in [1, 2] {
        rig.run(broker, (1, 9), &[&[1, 2, 4]]);
    }
    assert_eq!(rig.survey(), Ok(Vec::new()));

    // During a change, both sets of voters need a majority.
    rig.run(2, (1, 10), &[&[1, 2, 4], &[1, 4, 5]]);
    assert_eq!(rig.survey().unwrap()[0].heir, 2);
}

#[test]
fn a_shard_starts_empty_only_if_no_broker_may_have_its_data() {
    let mut rig = Rig::new(&[1, 4, 5], &[4, 5]);
    rig.status(1).opening = vec![SHARD];
    assert_eq!(rig.survey().unwrap_err().code, ErrorCode::Unavailable);
    (rig.status(1).opening, rig.status(1).lost) = (Vec::new(), vec![id(1)]);
    assert!(rig.survey().unwrap_err().message.contains("is damaged"));

    rig.status(1).lost.clear();
    rig.run(1, (0, 0), &[]);
    assert_eq!(rig.survey().unwrap()[0].last_record_ms, None);
}

#[test]
fn the_lost_brokers_must_be_exactly_those_that_are_down() {
    let mut rig = Rig::new(&[1, 4, 5], &[4, 5]);
    for (lost, says) in [
        (&[4][..], "broker 5 is down too"),
        (&[3, 4, 5], "broker 3 is running"),
        (&[4, 5, 9], "no broker 9"),
    ] {
        rig.lost = lost.iter().copied().collect();
        assert!(rig.survey().unwrap_err().message.contains(says), "{says}");
    }
}
