//! The broker's assignors, which decide which member of a modern group is to have which partitions.

use std::collections::{BTreeMap, BTreeSet};

use foldhash::HashMap;

use super::subscription::{SubscribedTopics, Subscription};
use super::{Assignment, TopicId};

/// The members of a share group all get every partition, unless that makes more pairs than this.
const MAX_SHARED_PAIRS: usize = 2048;
/// With different subscriptions, one move can make another possible. The rounds of moves end after this many.
const MAX_ROUNDS: usize = 8;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Assignor {
    /// Gives the members equal numbers of partitions, and moves as few as it can.
    #[default]
    Uniform,
    /// Gives each member a range of each topic, so that partitions with the same index stay together.
    Range,
    /// For share groups, in which a partition has several members.
    Simple,
}

impl Assignor {
    pub fn name(self) -> &'static str {
        match self {
            Self::Uniform => "uniform",
            Self::Range => "range",
            Self::Simple => "simple",
        }
    }

    /// An assignor that a consumer may ask for.
    pub fn named(name: &str) -> Option<Self> {
        [Self::Uniform, Self::Range].into_iter().find(|one| one.name() == name)
    }

    /// Takes each member's subscription and its previous target, in a stable order. Returns their new targets.
    pub(super) fn assign(
        self,
        members: &[(&Subscription, &Assignment)],
        topics: &SubscribedTopics,
    ) -> Vec<Assignment> {
        let (pools, mut targets) = (pools(members, topics), vec![Assignment::new(); members.len()]);
        if self == Self::Uniform {
            return uniform(members, &pools);
        }
        for Pool { members, partitions } in &pools {
            let mut give = |place: usize, partition| {
                _ = targets[members[place % members.len()]].insert(partition)
            };
            if self == Self::Range {
                for topic in partitions.chunk_by(|one, next| one.0 == next.0) {
                    let (each, extra) = (topic.len() / members.len(), topic.len() % members.len());
                    let places = (0..).flat_map(|place| {
                        std::iter::repeat_n(place, each + usize::from(place < extra))
                    });
                    topic.iter().zip(places).for_each(|(partition, place)| give(place, *partition));
                }
            } else if members.len() * partitions.len() <= MAX_SHARED_PAIRS {
                (0..members.len()).for_each(|place| {
                    partitions.iter().for_each(|partition| give(place, *partition))
                });
            } else {
                let count = members.len().max(partitions.len());
                partitions
                    .iter()
                    .cycle()
                    .take(count)
                    .enumerate()
                    .for_each(|(place, partition)| give(place, *partition));
            }
        }
        targets
    }
}

/// The partitions of all the topics that have exactly these subscribers. Both lists are sorted, and neither is empty.
struct Pool {
    members: Vec<usize>,
    partitions: Vec<(TopicId, u32)>,
}

/// The pools with the fewest members come first, since their partitions have the least choice.
fn pools(members: &[(&Subscription, &Assignment)], topics: &SubscribedTopics) -> Vec<Pool> {
    let mut alike = BTreeMap::<_, Vec<_>>::new();
    members.iter().enumerate().for_each(|(member, (subscription, _))| {
        alike.entry(*subscription).or_default().push(member)
    });
    let mut subscriptions_of = BTreeMap::<_, Vec<_>>::new();
    for (number, subscription) in alike.keys().enumerate() {
        topics.by_subscription[*subscription]
            .iter()
            .for_each(|topic| subscriptions_of.entry(*topic).or_default().push(number));
    }
    let mut partitions_of = BTreeMap::<_, Vec<_>>::new();
    for (topic, subscriptions) in subscriptions_of {
        let partitions = (0..topics.shapes[&topic].partition_count).map(|index| (topic, index));
        partitions_of.entry(subscriptions).or_default().extend(partitions);
    }
    let alike = Vec::from_iter(alike.into_values());
    let mut pools = Vec::from_iter(partitions_of.into_iter().map(|(subscriptions, partitions)| {
        let members = BTreeSet::from_iter(subscriptions.iter().flat_map(|number| &alike[*number]));
        Pool { members: members.into_iter().copied().collect(), partitions }
    }));
    pools.sort_by_key(|pool| pool.members.len());
    pools
}

fn uniform(members: &[(&Subscription, &Assignment)], pools: &[Pool]) -> Vec<Assignment> {
    let owners = members
        .iter()
        .enumerate()
        .flat_map(|(member, (_, old))| old.iter().map(move |one| (*one, member)));
    let (owners, mut loads) = (HashMap::from_iter(owners), vec![0_usize; members.len()]);
    // For each pool, the partitions of each of its members, and those that have no owner.
    let (mut held, mut free) = (Vec::new(), Vec::new());
    for pool in pools {
        let (mut kept, mut unowned) = (vec![Vec::new(); pool.members.len()], Vec::new());
        for partition in &pool.partitions {
            match owners.get(partition).and_then(|owner| pool.members.binary_search(owner).ok()) {
                Some(place) => {
                    kept[place].push(*partition);
                    loads[pool.members[place]] += 1;
                }
                None => unowned.push(*partition),
            }
        }
        held.push(kept);
        free.push(unowned);
    }
    for _ in 0..MAX_ROUNDS {
        let mut has_moved = false;
        for ((pool, held), free) in pools.iter().zip(&mut held).zip(&mut free) {
            has_moved |= even_out(pool, held, free, &mut loads);
        }
        if !has_moved {
            break;
        }
    }
    let mut targets = vec![Assignment::new(); members.len()];
    for (pool, held) in pools.iter().zip(held) {
        pool.members
            .iter()
            .zip(held)
            .for_each(|(member, partitions)| targets[*member].extend(partitions));
    }
    targets
}

/// Gives a pool's least loaded member a free partition, or else one of the most loaded member's, for as long as that helps.
fn even_out(
    pool: &Pool,
    held: &mut [Vec<(TopicId, u32)>],
    free: &mut Vec<(TopicId, u32)>,
    loads: &mut [usize],
) -> bool {
    let mut takers = BTreeSet::from_iter(
        pool.members.iter().enumerate().map(|(place, member)| (loads[*member], place)),
    );
    let mut givers =
        BTreeSet::from_iter(takers.iter().copied().filter(|(_, place)| !held[*place].is_empty()));
    let mut has_moved = false;
    while let Some(&(least, taker)) = takers.first() {
        let giver = givers
            .last()
            .filter(|(most, _)| free.is_empty() && *most > least + 1)
            .map(|(_, giver)| *giver);
        let Some(partition) = giver.map_or_else(|| free.pop(), |giver| held[giver].pop()) else {
            break;
        };
        held[taker].push(partition);
        for (place, change) in giver.map(|giver| (giver, -1)).into_iter().chain([(taker, 1)]) {
            let load = &mut loads[pool.members[place]];
            takers.remove(&(*load, place));
            givers.remove(&(*load, place));
            *load = load.strict_add_signed(change);
            takers.insert((*load, place));
            givers.extend((!held[place].is_empty()).then_some((*load, place)));
        }
        has_moved = true;
    }
    has_moved
}
