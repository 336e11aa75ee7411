//! openraft's own suites, run on this log and this runtime. Whole groups are tested in
//! `simulation::replicated`.

use std::collections::BTreeSet;
use std::rc::Rc;
use std::task::{Context, Waker};

use openraft::testing::log::{StoreBuilder, Suite};
use openraft::{AsyncRuntime, StorageError};

use super::history::History;
use super::reconfiguration::{Plan, Step, next_step};
use super::storage::{LogStore, SharedStorage, StateMachine};
use super::{CopyPacer, Membership, Options, Types, create, executor};
use crate::log::memory_disk::MemoryDisk;
use crate::log::{Log, LogOptions, VoteFile};
use crate::types::{ReplicaId, ShardId};

const LOG: LogOptions = LogOptions {
    segment_bytes: 32 << 10,
    commit_bytes: 4096,
    commit_depth: 2,
    index_cache_bytes: 0,
    settle_ms: 0,
};

struct OnMemoryDisk;

impl StoreBuilder<Types, LogStore, StateMachine> for OnMemoryDisk {
    async fn build(&self) -> Result<((), LogStore, StateMachine), StorageError<Types>> {
        let (disk, storage, replica) =
            (MemoryDisk::default(), SharedStorage::default(), ReplicaId(0));
        let options = Options {
            group: ShardId(0),
            id: replica,
            log: LOG,
            pacer: CopyPacer::new(1),
            announces_commits: false,
        };
        disk.run(create(Rc::new(disk.clone()), &options, &[])).unwrap();
        let (vote_file, _) = disk.run(VoteFile::open(Rc::new(disk.clone()))).unwrap();
        let (mut log, recovered) =
            disk.run(Log::open_replica(Rc::new(disk.clone()), LOG, storage.summarize())).unwrap();
        let (history, tail) = History::recover(&log, recovered).unwrap();
        storage.borrow_mut().load(history, tail, 0);

        // This task stands for the replica's owner.
        let (own, mut random) = (storage.clone(), fastrand::Rng::with_seed(0));
        executor::spawn(async move {
            loop {
                own.exchange(&mut log, |_, _| {});
                log.poll(&mut Context::from_waker(Waker::noop()), executor::now_ms()).unwrap();
                if !disk.step(&mut random) {
                    executor::sleep(10).await;
                }
            }
        });
        Ok(((), LogStore { storage: storage.clone(), replica, vote_file }, StateMachine(storage)))
    }
}

#[test]
fn the_log_passes_the_storage_suite_of_openraft() {
    executor::Runtime::new(1).block_on(Suite::test_all(OnMemoryDisk)).unwrap();
}

/// Takes every step from `voters` to `planned`, with replicas that are in sync once added, and returns the
/// voters after each change to them. An id is a broker's number, plus ten for its second replica.
fn voters_on_the_way(voters: &[u32], planned: &[u32], down: &[u32]) -> Vec<Vec<u32>> {
    let id = |short: &u32| ReplicaId::new(short / 10, short % 10);
    let plan = Plan { version: 1, voters: planned.iter().map(id).collect(), ..Plan::default() };
    let mut voters = BTreeSet::from_iter(voters.iter().map(id));
    let (mut all, mut way) = (voters.clone(), Vec::new());
    loop {
        let in_sync = &all - &down.iter().map(id).collect();
        match next_step(
            id(&1),
            &Membership::new_with_defaults(vec![voters.clone()], all.clone()),
            &plan,
            &in_sync,
        ) {
            None => return way,
            Some(Step::AddNodes(added)) => all.extend(added.keys()),
            Some(Step::RemoveNodes(removed)) => all = &all - &removed,
            Some(Step::ReplaceAllVoters(new)) => {
                way.push(new.iter().map(|id| id.serial() * 10 + id.broker()).collect());
                voters = new;
            }
            Some(other) => panic!("{other:?} is never needed"),
        }
    }
}

#[test]
fn a_voter_is_replaced_only_by_one_that_is_in_sync() {
    assert_eq!(voters_on_the_way(&[1, 2, 3], &[1, 2, 4], &[3]), [[1, 2, 4]]);
    assert_eq!(voters_on_the_way(&[1, 2, 3], &[1, 2, 4], &[4]), [[0; 3]; 0]);
}

#[test]
fn a_broken_replica_leaves_before_its_successor_on_the_same_broker_joins() {
    assert_eq!(voters_on_the_way(&[1, 2, 3], &[1, 2, 13], &[3]), [vec![1, 2], vec![1, 2, 13]]);
    assert_eq!(voters_on_the_way(&[1, 2, 3], &[1, 2, 13], &[2]), [[0; 3]; 0]);
}

#[test]
fn a_leader_does_not_remove_itself() {
    assert_eq!(voters_on_the_way(&[1, 2, 3], &[2, 3, 4], &[]), [[1, 2, 3, 4]]);
}
