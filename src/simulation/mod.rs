//! A deterministic simulation of the real `log` and `engine`, as two shards on in-memory disks.
//! Clients, time and faults all follow from a seed, so it must use no real disk or clock. `kill -9`
//! loses nothing that was written, so only this module tests power loss.
//!
//! `GEMINGA_SEEDS=0..100000 cargo test --profile checked --lib random_histories` runs more seeds,
//! and `GEMINGA_SEEDS=7..8` repeats one run.

mod audit;
mod clients;
mod connection;
mod copies;
mod damage;
mod model;
mod queues;
mod replicated;
mod script;
mod sessions;
mod transfers;
mod world;

use std::collections::BTreeSet;
use std::panic::{AssertUnwindSafe, RefUnwindSafe, catch_unwind};

use crate::log::memory_disk::Sync;
use script::FaultRates;
use world::{Crash, World};

/// Runs a history with every kind of fault, and returns a hash of all that happened in it.
fn history(seed: u64, left_out: Option<Sync>) -> u64 {
    let mut world = World::new(seed);
    world.disks.iter().for_each(|disk| disk.left_out.set(left_out));
    let fault_rates = FaultRates::pick(&mut world.random);
    world.play(200, fault_rates);
    world.calm_down();
    world.survive_damage();
    world.trace
}

fn seeds() -> std::ops::Range<u64> {
    let Ok(text) = std::env::var("GEMINGA_SEEDS") else { return 0..200 };
    let bounds =
        text.split_once("..").and_then(|(from, to)| Some(from.parse().ok()?..to.parse().ok()?));
    bounds.filter(|seeds| !seeds.is_empty()).expect("GEMINGA_SEEDS must be a range such as 0..1000")
}

#[test]
fn random_histories_keep_every_promise() {
    let fails = |seed: &u64| catch_unwind(|| history(*seed, None)).is_err();
    let failed: Vec<_> = seeds().filter(fails).take(5).collect();
    assert!(failed.is_empty(), "these seeds fail: {failed:?}");
}

#[test]
fn random_histories_on_an_object_store_keep_every_promise() {
    let history = |seed| {
        let mut world = World::on_objects(seed);
        let fault_rates = FaultRates::pick(&mut world.random);
        world.play(200, fault_rates);
        world.calm_down();
    };
    let failed: Vec<_> = seeds()
        .step_by(2)
        .filter(|seed| catch_unwind(|| history(*seed)).is_err())
        .take(5)
        .collect();
    assert!(failed.is_empty(), "these seeds fail: {failed:?}");
}

/// Runs a history whose clients speak the wire protocols.
fn history_through_sessions(seed: u64) -> World {
    let mut world = World::new(seed);
    world.uses_sessions = true;
    let fault_rates = FaultRates::pick(&mut world.random);
    world.play(200, fault_rates);
    world.calm_down();
    world
}

#[test]
fn random_histories_through_the_sessions_of_every_protocol_keep_every_promise() {
    let fails = |seed: &u64| catch_unwind(|| history_through_sessions(*seed).trace).is_err();
    let failed: Vec<_> = seeds().step_by(2).filter(fails).take(5).collect();
    assert!(failed.is_empty(), "these seeds fail: {failed:?}");
}

#[test]
fn histories_through_sessions_are_reproducible_and_reach_resends_deliveries_and_acks() {
    let mut reached = BTreeSet::new();
    for seed in 0..8 {
        let [first, second] = [seed; 2].map(history_through_sessions);
        assert_eq!((first.trace, &first.reply_counts), (second.trace, &second.reply_counts));
        reached.extend(first.reply_counts.into_keys());
    }
    for protocol in ["native", "pulsar", "kafka"] {
        for kind in ["receipt", "receipt for a resend", "message"] {
            assert!(reached.contains(&(protocol, kind)), "no {protocol} client got a {kind}");
        }
    }
    assert!(reached.contains(&("native", "ack")) && reached.contains(&("pulsar", "ack")));
}

#[test]
fn a_seed_reproduces_its_run() {
    let traces = |_| (0..10).map(|seed| history(seed, None)).collect::<Vec<_>>();
    let [first, second] = [(); 2].map(traces);
    assert_eq!(first, second);
    assert!(first.windows(2).all(|pair| pair[0] != pair[1]));
}

#[test]
fn it_fails_when_any_kind_of_sync_is_left_out() {
    for sync in [Sync::Write, Sync::File, Sync::Directory] {
        let is_caught = (0..50).any(|seed| catch_unwind(|| history(seed, Some(sync))).is_err());
        assert!(is_caught, "nothing noticed that {sync:?} was left out");
    }
}

/// Runs the script once for each of its I/O steps, cutting the power at that step. For two of those
/// crashes, it also cuts the power at each step of the recovery.
fn crash_everywhere(script: fn(&mut World), must_happen: impl Fn(&World) -> bool) {
    let mut whole = World::new(0);
    script(&mut whole);
    assert!(must_happen(&whole), "the script does not reach what it is for");
    let run = |crash: Crash| {
        let mut world = World::new(0);
        world.planned_crash = Some(crash);
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            script(&mut world);
            world.calm_down();
        }));
        assert!(outcome.is_ok(), "it fails after {crash:?}");
        world.has_crashed_in_recovery
    };
    for step in 0..whole.steps {
        run(Crash { step, recovery_step: None });
    }
    for step in [whole.steps / 2, whole.steps - 10] {
        assert!((0..).take_while(|at| run(Crash { step, recovery_step: Some(*at) })).count() > 20);
    }
}

fn has_file(world: &World, ending: &str) -> bool {
    world.disks.iter().any(|disk| disk.names().iter().any(|name| name.ends_with(ending)))
}

#[test]
fn a_power_cut_at_any_step_of_checkpoints_and_reclaim_loses_nothing() {
    crash_everywhere(script::reclaim, |world| has_file(world, ".pack"));
}

#[test]
fn a_power_cut_at_any_step_of_a_compaction_and_a_move_loses_nothing() {
    crash_everywhere(script::compact_and_move, |world| {
        world.topics.values().all(|topic| topic.shard == 1)
    });
}

#[test]
fn a_full_disk_refuses_producers_lets_consumers_go_on_and_recovers_unaided() {
    (0..12).for_each(|seed| script::fill_and_drain(&mut World::new(seed)));
}

#[test]
fn a_full_disk_recovers_when_retention_waits_for_a_compaction() {
    (0..12).for_each(|seed| script::fill_compacted(&mut World::new(seed)));
}

#[test]
fn dead_letters_and_routed_copies_are_stored_once_whatever_crashes() {
    let fails = |seed: &u64| catch_unwind(|| copies::history(*seed)).is_err();
    let failed: Vec<_> = seeds().step_by(2).filter(fails).take(5).collect();
    assert!(failed.is_empty(), "these seeds fail: {failed:?}");
}

#[test]
fn a_power_cut_at_any_step_of_a_dead_letter_move_loses_and_repeats_nothing() {
    crash_everywhere(copies::reject_and_push_out, |world| world.plain.len() == 1);
}

#[test]
fn no_message_that_an_amqp_publisher_had_confirmed_is_lost() {
    let history = |seed: u64| {
        queues::history(if seed.is_multiple_of(4) {
            World::on_objects(seed)
        } else {
            World::new(seed)
        })
    };
    let fails = |seed: &u64| catch_unwind(|| history(*seed)).is_err();
    let failed: Vec<_> = seeds().step_by(2).filter(fails).take(5).collect();
    assert!(failed.is_empty(), "these seeds fail: {failed:?}");
}

#[test]
fn an_amqp_history_fails_when_writes_are_not_synced() {
    let history = |seed| {
        let world = World::new(seed);
        world.disks.iter().for_each(|disk| disk.left_out.set(Some(Sync::Write)));
        queues::history(world)
    };
    assert!((0..50).any(|seed| catch_unwind(|| history(seed)).is_err()));
}

/// Runs the histories of every tenth seed, and checks that together they reach every kind of event.
fn check_transfers(history: impl Fn(u64) -> BTreeSet<&'static str> + RefUnwindSafe) {
    let mut reached = BTreeSet::new();
    let fails =
        |seed: &u64| catch_unwind(|| history(*seed)).map(|events| reached.extend(events)).is_err();
    let failed = Vec::from_iter(seeds().step_by(10).filter(fails).take(5));
    assert!(failed.is_empty(), "these seeds fail: {failed:?}");
    let kinds = [
        "a delayed EndTxn",
        "a late send",
        "a short timeout",
        "an abandoned transaction",
        "an abort",
    ];
    let missed = Vec::from_iter(kinds.iter().filter(|kind| !reached.contains(*kind)));
    assert!(missed.is_empty() || seeds().count() < 100, "no history has had {missed:?}");
}

#[test]
fn no_reader_sees_a_torn_lost_or_aborted_transfer() {
    check_transfers(|seed| transfers::on_two_shards::history(World::new(seed)));
}

#[test]
fn no_reader_sees_a_torn_lost_or_aborted_transfer_on_an_object_store() {
    check_transfers(|seed| transfers::on_two_shards::history(World::on_objects(seed)));
}
