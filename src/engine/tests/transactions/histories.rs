//! Seeded histories of transactions over two shards, while calls are delayed and lost and shards lose power.

use std::collections::BTreeSet;

use fastrand::Rng;

use super::*;

/// Tries again for as long as a client would.
fn persist<T>(mut attempt: impl FnMut() -> Result<T, ErrorCode>) -> Result<T, ErrorCode> {
    std::iter::repeat_with(&mut attempt)
        .find(|outcome| !outcome.as_ref().is_err_and(|code| code.is_retryable()))
        .unwrap()
}

/// Returns the number of transactions that have committed.
fn history(seed: u64) -> usize {
    let (mut world, mut random) = (World::new(), Rng::with_seed(seed));
    world.faults = Some(random.fork());
    let raises_epoch = random.bool();
    let rule = if raises_epoch { JoinRule::Always } else { JoinRule::IfAdded };
    let (mut committed, mut commits) = ([BTreeSet::new(), BTreeSet::new()], 0);
    let (mut producer, mut sequences) = (persist(|| world.init()).unwrap(), [0; 2]);
    for _ in 0..20 {
        let outcome = if random.u8(..4) == 0 { Outcome::Abort } else { Outcome::Commit };
        let mut transfer = || {
            if !raises_epoch {
                persist(|| world.add(producer, &[0, 1], 0))?;
            }
            let mut sent = Vec::new();
            for shard in [0, 1, random.usize(..2)] {
                sent.push((
                    shard,
                    persist(|| world.send(shard, producer, rule, sequences[shard]))?,
                ));
                sequences[shard] += 1;
            }
            if random.u8(..8) == 0 {
                // The application has crashed.
                return Err(ErrorCode::Other);
            }
            Ok((persist(|| world.decide(producer, outcome, raises_epoch))?, sent))
        };
        let next = match transfer() {
            Ok((next, sent)) if outcome == Outcome::Commit => {
                sent.into_iter().for_each(|(shard, offset)| _ = committed[shard].insert(offset));
                commits += 1;
                next
            }
            Ok((next, _)) => next,
            Err(ErrorCode::Other | ErrorCode::Fenced | ErrorCode::TransactionClosed) => {
                persist(|| world.init()).unwrap()
            }
            Err(code) => panic!("seed {seed} has met {code:?}"),
        };
        if std::mem::replace(&mut producer, next) != next {
            sequences = [0; 2];
        }
        for (shard, committed) in committed.iter().enumerate() {
            assert!(
                world.visible(shard).iter().all(|offset| committed.contains(offset)),
                "seed {seed}"
            );
        }
    }
    world.faults = None;
    world.rigs.iter_mut().for_each(|rig| rig.commits = true);
    (0..10).for_each(|_| world.settle(100));
    for (shard, committed) in committed.into_iter().enumerate() {
        assert_eq!(world.visible(shard), Vec::from_iter(committed), "seed {seed}");
    }
    commits
}

#[test]
fn a_reader_sees_exactly_the_committed_transactions_whatever_is_lost() {
    let commits: usize = (0..200).map(history).sum();
    assert!(commits > 1000, "only {commits} transactions have committed");
}
