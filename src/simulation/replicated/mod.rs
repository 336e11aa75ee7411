//! A deterministic simulation of one replicated shard on three or five brokers. It runs the real `raft`,
//! `log` and `engine`, and the real planner. The network, the disks, the clocks and the clients follow
//! from the seed. The catalog is not simulated: brokers see the plan late, but never a wrong one.
//!
//! `GEMINGA_SEEDS=0..100000 cargo test --profile checked --lib replicated_histories` runs more seeds.

mod clients;
mod cluster;
mod faults;
mod machine;
mod network;
mod transfers;

use std::panic::catch_unwind;

use super::seeds;
use crate::raft::Sabotage;
use cluster::Cluster;

fn history(seed: u64, sabotage: Option<Sabotage>) -> Cluster {
    let mut cluster = Cluster::new(seed, if seed.is_multiple_of(3) { 5 } else { 3 }, sabotage);
    cluster.play(60);
    cluster.calm_down();
    cluster
}

#[test]
fn replicated_histories_keep_every_promise() {
    let fails = |seed: &u64| catch_unwind(|| history(*seed, None).clients.trace).is_err();
    let failed = Vec::from_iter(seeds().filter(fails).take(5));
    assert!(failed.is_empty(), "these seeds fail: {failed:?}");
}

/// Each of these has found a fault that the first few hundred seeds do not reach.
#[test]
fn rare_histories_keep_every_promise() {
    for seed in [251, 2757, 10_190, 16_584] {
        history(seed, None);
    }
}

#[test]
fn a_seed_reproduces_its_run_and_the_seeds_reach_every_kind_of_event() {
    let mut reached = std::collections::BTreeSet::new();
    for seed in 0..12 {
        let [first, second] = [seed; 2].map(|seed| history(seed, None));
        assert_eq!(
            (first.clients.trace, first.now_ms),
            (second.clients.trace, second.now_ms),
            "seed {seed}"
        );
        reached.extend(first.events);
    }
    let kinds = [
        "a lost disk",
        "a flipped bit",
        "a power cut",
        "a clock jump",
        "a handover",
        "a new replica",
        "a removed replica",
        "a snapshot",
    ];
    assert_eq!(Vec::from_iter(kinds.iter().filter(|kind| !reached.contains(*kind))), [&""; 0]);
}

#[test]
fn slow_disks_cost_no_leader_its_lease_and_do_not_prevent_an_election() {
    let leader = |cluster: &Cluster| cluster.seen.leader(cluster::SHARD).map(|(id, _)| id.broker());
    for seed in 0..8 {
        let mut cluster = Cluster::new(seed, 3, None);
        cluster.run_for(3000);
        cluster.run_until("a leader", Cluster::is_healthy);
        (cluster.keeps_leader, cluster.network.faults_per_mille) = (true, 0);
        cluster.run_for(1000);
        cluster.machines.values_mut().for_each(|one| one.disk_latency_ms = 400);
        let first = leader(&cluster).expect("it is healthy");
        for step in 0..50 {
            if step % 10 == 0 {
                cluster.clients.add_batch(&mut cluster.random);
            }
            cluster.run_clients(100, false);
            cluster.run_for(200);
            assert_eq!(leader(&cluster), Some(first), "seed {seed}");
        }
        cluster.stop(first, true);
        cluster.run_until("every receipt from a new leader", |cluster| {
            cluster.run_clients(100, false);
            cluster.clients.is_done()
        });
    }
}

#[test]
fn a_leader_whose_disk_hangs_hands_over() {
    let mut cluster = Cluster::new(1, 3, None);
    cluster.run_for(3000);
    let (leader, _) = cluster.seen.leader(cluster::SHARD).expect("nothing has gone wrong");
    cluster.machines.entry(leader.broker()).and_modify(|one| one.disk_stalled_until_ms = u64::MAX);
    cluster.clients.add_batch(&mut cluster.random);
    cluster.run_until("a receipt", |cluster| {
        cluster.run_clients(100, false);
        cluster.clients.is_done()
    });
    assert!(cluster.now_ms < 8000);
}

fn assert_is_caught(sabotage: Sabotage, signs: &[&str]) {
    let is_caught = |seed| {
        let panic = catch_unwind(|| history(seed, Some(sabotage)).now_ms).err();
        panic.is_some_and(|panic| {
            panic
                .downcast_ref::<String>()
                .is_some_and(|said| signs.iter().any(|sign| said.contains(sign)))
        })
    };
    assert!((0..60).any(is_caught), "nothing noticed {sabotage:?}");
}

#[test]
fn it_catches_an_ack_that_is_sent_before_the_quorum_has_the_message() {
    assert_is_caught(
        Sabotage::AckBeforeQuorum,
        &["had been acknowledged", "was stored at", "was undone"],
    );
}

#[test]
fn it_catches_a_vote_that_is_not_synced() {
    assert_is_caught(Sabotage::VoteNotSynced, &["has forgotten"]);
}
