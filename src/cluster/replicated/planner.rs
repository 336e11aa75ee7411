//! Decides where the replicas go, and which of them should lead. It runs on the broker that leads the
//! catalog, and only edits the [`Topology`]. Each group's leader carries its plan out, in steps that
//! are safe whatever is planned here.

use std::collections::{BTreeMap, BTreeSet};

use super::observation::Observation;
use crate::catalog::topology::{Assignment, MemberState, Topology};
use crate::types::{ReplicaId, ShardId};

/// How many new replicas a broker is given at a time.
const MAX_COPIES: usize = 8;

pub struct Planner<'a> {
    topology: &'a mut Topology,
    seen: &'a Observation,
    /// The brokers that have been down for so long that their replicas are made anew elsewhere.
    gone: &'a BTreeSet<u32>,
    /// By broker, its planned replicas of shards, and how many of them are still being copied.
    loads: BTreeMap<u32, usize>,
    copies: BTreeMap<u32, usize>,
}

/// Makes every change that is due. `shards` lists those that the catalog has.
pub fn plan(topology: &mut Topology, shards: &[ShardId], seen: &Observation, gone: &BTreeSet<u32>) {
    let (mut loads, mut copies) = (BTreeMap::new(), BTreeMap::new());
    for (shard, assignment) in topology.shards() {
        for id in &assignment.voters {
            *loads.entry(id.broker()).or_default() += 1;
            let is_copying = seen.leader(shard).is_some()
                && !seen.progress(shard, *id).is_some_and(|one| one.is_voter);
            *copies.entry(id.broker()).or_default() += usize::from(is_copying);
        }
    }
    let mut planner = Planner { topology, seen, gone, loads, copies };
    planner.forget_departed();
    planner.plan_catalog();
    planner.found_shards(shards);
    let known = Vec::from_iter(
        planner
            .topology
            .shards()
            .map(|(shard, _)| shard)
            .filter(|shard| seen.leader(*shard).is_some()),
    );
    known.iter().for_each(|shard| planner.repair(*shard));
    // Taking from the fullest broker first saves copies.
    while let Some((_, shard, id, target)) =
        known.iter().filter_map(|shard| planner.best_move(*shard)).max()
    {
        planner.replace(shard, id, target);
    }
    planner.even_out_leaders();
}

fn count(counts: &BTreeMap<u32, usize>, broker: u32) -> usize {
    counts.get(&broker).copied().unwrap_or(0)
}

impl Planner<'_> {
    fn group(&mut self, group: ShardId) -> &mut Assignment {
        self.topology.groups.entry(group).or_default()
    }

    fn state(&self, broker: u32) -> MemberState {
        self.topology.members.get(&broker).map_or(MemberState::Leaving, |one| one.state)
    }

    /// Whether the broker should hold replicas.
    fn is_usable(&self, broker: u32) -> bool {
        self.state(broker) == MemberState::Active && !self.gone.contains(&broker)
    }

    fn is_up(&self, broker: u32) -> bool {
        self.seen.0.get(&broker).is_some_and(|status| !status.is_stopping)
    }

    fn usable(&self) -> impl Iterator<Item = u32> {
        self.topology.members.keys().copied().filter(|broker| self.is_usable(*broker))
    }

    /// How many of `others` are in the broker's rack.
    fn crowding(&self, broker: u32, others: &[ReplicaId]) -> usize {
        let rack = |broker| self.topology.members.get(&broker).and_then(|one| one.rack.as_ref());
        others
            .iter()
            .filter(|other| rack(broker).is_some() && rack(other.broker()) == rack(broker))
            .count()
    }

    fn voters_but(&self, group: ShardId, left_out: ReplicaId) -> Vec<ReplicaId> {
        self.topology.groups[&group].voters.iter().copied().filter(|id| *id != left_out).collect()
    }

    /// The best broker for a new replica of the shard, beside `staying`. A broker that is busy with other
    /// copies is waited for, since a worse choice would have to be undone. If the shard `is_urgent`,
    /// because it lacks a replica, a draining broker is better than none.
    fn pick(&self, shard: ShardId, staying: &[ReplicaId], is_urgent: bool) -> Option<u32> {
        let is_free = |broker: &u32| {
            self.is_up(*broker)
                && self.topology.groups[&shard].all().all(|id| id.broker() != *broker)
        };
        let is_allowed = |broker: &u32| {
            self.is_usable(*broker) || is_urgent && self.state(*broker) == MemberState::Draining
        };
        let candidates = self.topology.members.keys().copied().filter(is_allowed).filter(is_free);
        let best = candidates.min_by_key(|broker| {
            (!self.is_usable(*broker), self.crowding(*broker, staying), count(&self.loads, *broker))
        });
        best.filter(|broker| count(&self.copies, *broker) < MAX_COPIES)
    }

    fn new_copy(&mut self, broker: u32) -> ReplicaId {
        *self.loads.entry(broker).or_default() += 1;
        *self.copies.entry(broker).or_default() += 1;
        self.topology.new_replica(broker)
    }

    fn replace(&mut self, shard: ShardId, old: ReplicaId, broker: u32) {
        let new = self.new_copy(broker);
        self.loads.entry(old.broker()).and_modify(|load| *load -= 1);
        self.group(shard).replace(old, Some(new));
    }

    /// Whether no change is under way, and the group could do without `id`.
    fn can_spare(&self, group: ShardId, id: ReplicaId) -> bool {
        self.topology.groups[&group].leaving.is_empty()
            && self
                .voters_but(group, id)
                .iter()
                .all(|other| self.seen.is_voter_in_sync(group, *other))
    }

    /// Forgets the replicas that have left their groups, and the leaving brokers that hold nothing.
    fn forget_departed(&mut self) {
        for (group, assignment) in &mut self.topology.groups {
            if self
                .seen
                .leader(*group)
                .is_some_and(|(_, report)| report.settled_version == assignment.version)
            {
                assignment.leaving.retain(|id| self.seen.progress(*group, *id).is_some());
            }
        }
        let holders = BTreeSet::from_iter(
            self.topology.groups.values().flat_map(Assignment::all).map(ReplicaId::broker),
        );
        self.topology
            .members
            .retain(|number, one| one.state != MemberState::Leaving || holders.contains(number));
    }

    /// Every broker has a replica of the catalog, and a few of those vote.
    fn plan_catalog(&mut self) {
        let (before, wanted) =
            (self.topology.catalog().clone(), (self.topology.replicas as usize | 1).max(3));
        let (mut voters, mut rest): (Vec<_>, Vec<_>) = before
            .planned()
            .partition(|id| before.voters.contains(id) && self.is_usable(id.broker()));
        while voters.len() < wanted {
            // A voter on a broker that is draining or gone stays, unless there is a better one.
            let is_good = |id: &ReplicaId| self.is_usable(id.broker()) && self.is_up(id.broker());
            let may_stay = |id: &ReplicaId| {
                before.voters.contains(id)
                    && (self.state(id.broker()) != MemberState::Leaving || voters.is_empty())
            };
            let candidates = rest.iter().copied().filter(|id| is_good(id) || may_stay(id));
            let Some(best) =
                candidates.min_by_key(|id| (!is_good(id), self.crowding(id.broker(), &voters)))
            else {
                break;
            };
            rest.retain(|id| *id != best);
            voters.push(best);
        }
        if BTreeSet::from_iter(&voters) != BTreeSet::from_iter(&before.voters) {
            *self.topology.catalog() = Assignment {
                version: before.version + 1,
                voters,
                learners: rest.clone(),
                ..before
            };
        }
        for id in rest {
            let holds_shards = self
                .topology
                .shards()
                .any(|(_, assignment)| assignment.all().any(|held| held.broker() == id.broker()));
            if self.state(id.broker()) == MemberState::Leaving && !holds_shards {
                self.topology.catalog().replace(id, None);
            }
        }
    }

    /// Makes the groups of new shards. The first wait until the catalog is safe on all the founders.
    fn found_shards(&mut self, shards: &[ShardId]) {
        // A founder that has been drained or removed is not waited for.
        let awaited = self.usable().filter(|broker| !self.is_up(*broker)).count() as u32;
        let has_founders = self.topology.last_member >= self.topology.founders + awaited;
        let is_catalog_safe = self.topology.groups[&ShardId::CATALOG]
            .voters
            .iter()
            .all(|id| self.seen.is_voter_in_sync(ShardId::CATALOG, *id));
        if has_founders && is_catalog_safe {
            self.topology.founders = 0;
        }
        for shard in shards {
            if self.topology.founders > 0 || self.topology.groups.contains_key(shard) {
                continue;
            }
            let mut voters = Vec::<ReplicaId>::new();
            while voters.len() < self.topology.replicas as usize {
                let free = self.topology.members.keys().copied().filter(|broker| {
                    self.state(*broker) != MemberState::Leaving
                        && voters.iter().all(|id| id.broker() != *broker)
                });
                let rank = |broker: &u32| {
                    (
                        !self.is_usable(*broker),
                        !self.is_up(*broker),
                        self.crowding(*broker, &voters),
                        count(&self.loads, *broker),
                    )
                };
                let Some(broker) = free.min_by_key(rank) else { break };
                *self.loads.entry(broker).or_default() += 1;
                voters.push(self.topology.new_replica(broker));
            }
            if !voters.is_empty() {
                *self.group(*shard) = Assignment {
                    version: 1,
                    founders: voters.clone(),
                    voters,
                    ..Assignment::default()
                };
            }
        }
    }

    /// Replaces the replicas that are damaged or on the wrong broker, and adds those that are missing.
    fn repair(&mut self, shard: ShardId) {
        for id in self.group(shard).voters.clone() {
            let (broker, can_spare) = (id.broker(), self.can_spare(shard, id));
            let is_broken = self.seen.is_lost(id) || can_spare && self.seen.is_damaged(shard, id);
            let in_place =
                Some(broker).filter(|_| is_broken && count(&self.copies, broker) < MAX_COPIES);
            let is_lacking = is_broken
                || !self.is_up(broker)
                    && (self.state(broker) == MemberState::Leaving || self.gone.contains(&broker));
            let target = match self.is_usable(broker) {
                true => in_place,
                false if can_spare || is_lacking => {
                    self.pick(shard, &self.voters_but(shard, id), is_lacking).or(in_place)
                }
                false => None,
            };
            if let Some(target) = target {
                self.replace(shard, id, target);
            }
        }
        while self.group(shard).voters.len() < self.topology.replicas as usize
            && let Some(broker) = self.pick(shard, &self.topology.groups[&shard].voters, true)
        {
            let id = self.new_copy(broker);
            self.group(shard).voters.push(id);
            self.group(shard).version += 1;
        }
    }

    /// A move that spreads the shard over more racks or evens the brokers out: how badly the replica is placed,
    /// the shard, the replica, and the broker to move it to.
    fn best_move(&self, shard: ShardId) -> Option<((usize, usize), ShardId, ReplicaId, u32)> {
        let voters = &self.topology.groups[&shard].voters;
        let is_calm = voters
            .iter()
            .all(|id| self.seen.is_voter_in_sync(shard, *id) && self.can_spare(shard, *id));
        if !is_calm || !self.usable().all(|broker| self.is_up(broker)) {
            return None;
        }
        let gain = |id: &ReplicaId| {
            let others = self.voters_but(shard, *id);
            let target = self.pick(shard, &others, false)?;
            let cost = |broker, load| (self.crowding(broker, &others), load);
            let now = cost(id.broker(), count(&self.loads, id.broker()));
            (cost(target, count(&self.loads, target) + 1) < now)
                .then_some((now, shard, *id, target))
        };
        voters.iter().filter_map(gain).max()
    }

    /// Chooses the preferred leaders, so that the cores lead equally many shards, and then the brokers.
    fn even_out_leaders(&mut self) {
        if !self.usable().all(|broker| self.seen.0.contains_key(&broker)) {
            return;
        }
        let (seen, usable) = (self.seen, BTreeSet::from_iter(self.usable()));
        let core_of = |shard: ShardId, id: ReplicaId| {
            (
                id.broker(),
                shard.place()
                    % seen.0.get(&id.broker()).map_or(1, |status| status.member.cores.max(1)),
            )
        };
        let (mut by_core, mut by_broker) =
            (BTreeMap::<_, usize>::new(), BTreeMap::<_, usize>::new());
        for (shard, leader) in
            self.topology.shards().filter_map(|(shard, one)| Some((shard, *one.voters.first()?)))
        {
            *by_core.entry(core_of(shard, leader)).or_default() += 1;
            *by_broker.entry(leader.broker()).or_default() += 1;
        }
        // Each change lowers the sums of the squares of the counts, so this ends.
        let mut has_changed = true;
        while std::mem::take(&mut has_changed) {
            for (shard, Assignment { voters, .. }) in
                self.topology.groups.range_mut(..ShardId::CATALOG)
            {
                let Some(&old) = voters.first() else { continue };
                by_core.entry(core_of(*shard, old)).and_modify(|count| *count -= 1);
                by_broker.entry(old.broker()).and_modify(|count| *count -= 1);
                let rank = |id: ReplicaId| {
                    (
                        !usable.contains(&id.broker()),
                        by_core.get(&core_of(*shard, id)).copied().unwrap_or(0),
                        count(&by_broker, id.broker()),
                    )
                };
                let best = (0..voters.len()).min_by_key(|place| rank(voters[*place])).unwrap_or(0);
                voters.swap(0, best);
                has_changed |= best != 0;
                *by_core.entry(core_of(*shard, voters[0])).or_default() += 1;
                *by_broker.entry(voters[0].broker()).or_default() += 1;
            }
        }
    }
}
