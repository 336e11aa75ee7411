use super::Topics;
use crate::coordinator::subscription::{SubscribedTopics, Subscription};
use crate::coordinator::{Assignment, Assignor};
use crate::types::PartitionId;

/// Each member subscribes to the topics whose ids are the digits of its text.
fn assign(
    assignor: Assignor,
    counts: &[u32],
    members: &[&str],
    old: &[Assignment],
) -> Vec<Assignment> {
    let subscription = |ids: &&str| Subscription {
        names: ids.chars().map(String::from).collect(),
        ..Subscription::default()
    };
    let (subscriptions, none) =
        (Vec::from_iter(members.iter().map(subscription)), Assignment::new());
    let members =
        Vec::from_iter(subscriptions.iter().zip(old.iter().chain(std::iter::repeat(&none))));
    assignor
        .assign(&members, &SubscribedTopics::resolve(subscriptions.iter(), &Topics(counts.into())))
}

fn sizes(targets: &[Assignment]) -> Vec<usize> {
    targets.iter().map(Assignment::len).collect()
}

#[test]
fn the_uniform_assignor_is_even_and_moves_only_a_new_members_share() {
    for seed in 0..200 {
        let mut random = fastrand::Rng::with_seed(seed);
        let (counts, members) =
            ([(); 3].map(|()| random.u32(1..20)), vec!["012"; random.usize(2..12)]);
        let before = assign(Assignor::Uniform, &counts, &members[1..], &[]);
        let after = assign(Assignor::Uniform, &counts, &members, &before);
        let total = counts.iter().sum::<u32>() as usize;
        assert_eq!(
            Assignment::from_iter(after.iter().flatten().copied()).len(),
            total,
            "seed {seed}"
        );
        assert_eq!(sizes(&after).iter().sum::<usize>(), total, "seed {seed}");
        assert!(sizes(&after).iter().all(|size| size - total / members.len() <= 1), "seed {seed}");
        assert!(after.iter().zip(&before).all(|(new, old)| new.is_subset(old)), "seed {seed}");
    }
}

#[test]
fn the_uniform_assignor_evens_out_different_subscriptions() {
    let targets = assign(Assignor::Uniform, &[6, 3, 3], &["0", "01", "012", ""], &[]);
    assert_eq!(sizes(&targets), [4, 4, 4, 0]);
    assert!(
        targets[0].iter().all(|(topic, _)| topic.0 == 0)
            && targets[1].iter().all(|(topic, _)| topic.0 < 2)
    );
}

#[test]
fn the_range_assignor_keeps_equal_indexes_together() {
    let targets = assign(Assignor::Range, &[3, 3], &["01", "01"], &[]);
    assert_eq!(Vec::from_iter(targets[1].clone()), [(PartitionId(0), 2), (PartitionId(1), 2)]);
}

#[test]
fn a_share_group_has_every_partition_everywhere_until_it_is_large() {
    assert_eq!(sizes(&assign(Assignor::Simple, &[2], &["0"; 3], &[])), [2; 3]);
    assert_eq!(sizes(&assign(Assignor::Simple, &[1000], &["0"; 4], &[])), [250; 4]);
    assert_eq!(sizes(&assign(Assignor::Simple, &[4], &["0"; 1000], &[])), [1; 1000]);
}
