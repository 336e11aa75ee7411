//! Finds the groups that cannot go on without some brokers, and plans a new group for each. These are pure
//! functions, so every broker that has heard the same statuses chooses the same heirs.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::TERM_MARGIN;
use crate::catalog::topology::{Assignment, Topology, no_such_broker};
use crate::cluster::replicated::hosting::name;
use crate::cluster::replicated::observation::Observation;
use crate::types::{ErrorCode, Refusal, ReplicaId, ShardId};

/// Stands in for the term of a group of which no replica is left.
const UNKNOWN_TERM_MARGIN: u64 = 10_000;
/// The lost brokers may have made plans and replicas that the surviving catalog lacks.
const PLAN_MARGIN: u32 = 1 << 16;

/// A group that has lost its majority.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Finding {
    pub group: ShardId,
    /// The broker from whose files the group goes on.
    pub heir: u32,
    /// The time that the heir's replica reaches, in Unix milliseconds, or `None` if it has no replica.
    pub last_record_ms: Option<u64>,
    /// The term in which the new group starts.
    pub term: u64,
}

fn refused(problem: String) -> Refusal {
    Refusal::new(ErrorCode::InUse, problem)
}

/// Refuses unless the brokers that are down are exactly the `lost` ones.
fn check_brokers(
    topology: &Topology,
    seen: &Observation,
    lost: &BTreeSet<u32>,
) -> Result<(), Refusal> {
    let up = seen.members(topology);
    if let Some(number) = lost.iter().find(|number| !(1..=topology.last_member).contains(number)) {
        return Err(no_such_broker(*number));
    }
    if let Some(number) = lost.iter().find(|number| up.contains_key(number)) {
        return Err(refused(format!("broker {number} is running, so it is not lost")));
    }
    match topology
        .members
        .keys()
        .find(|number| !lost.contains(number) && !seen.0.contains_key(number))
    {
        Some(number) => Err(refused(format!(
            "broker {number} is down too, and may have the best replicas; start it, or list it as lost"
        ))),
        None => Ok(()),
    }
}

fn examine(
    group: ShardId,
    assignment: &Assignment,
    seen: &Observation,
) -> Result<Option<Finding>, Refusal> {
    let not_yet = || {
        let problem = format!(
            "the replicas of {} have yet to say how far they reach; try again",
            name(group)
        );
        Refusal::new(ErrorCode::Unavailable, problem)
    };
    let is_opening = seen.0.values().any(|status| status.opening.contains(&group));
    if is_opening || seen.replicas(group).any(|one| one.report.log_end.is_none()) {
        return Err(not_yet());
    }
    let with_data = seen
        .replicas(group)
        .filter_map(|one| Some((one, one.report.log_end.as_ref()?)))
        .filter(|(_, end)| !end.voters.is_empty());
    // A leader without a majority may still be appending, and has whatever its followers have.
    let best = with_data.max_by_key(|(one, end)| {
        (end.term, one.report.leading.is_some(), end.index, one.report.id)
    });
    let Some((best, end)) = best else {
        if let Some(broker) = assignment.all().find(|id| seen.is_lost(*id)).map(ReplicaId::broker) {
            return Err(refused(format!(
                "the only replica of {} is damaged; to repair it, stop all brokers and give this command the --data-dir of broker {broker}, \
                 or else stop that broker and list it as lost",
                name(group)
            )));
        }
        let terms =
            seen.0.values().flat_map(|status| status.replicas.values()).map(|one| one.report.term);
        let heir =
            *seen.0.keys().nth(group.0 as usize % seen.0.len()).expect("a broker sees itself");
        return Ok(Some(Finding {
            group,
            heir,
            last_record_ms: None,
            term: terms.max().unwrap_or(0) + UNKNOWN_TERM_MARGIN,
        }));
    };
    let has_majority = |voters: &Vec<ReplicaId>| {
        2 * voters.iter().filter(|id| seen.replica(group, **id).is_some()).count() > voters.len()
    };
    if end.voters.iter().all(has_majority) {
        return Ok(None);
    }
    // The time of its last record is known only once it has replayed its log.
    if !best.is_warm {
        return Err(not_yet());
    }
    Ok(Some(Finding {
        group,
        heir: best.report.id.broker(),
        last_record_ms: Some(best.last_record_ms),
        term: seen.replicas(group).map(|one| one.report.term).max().unwrap_or(0) + TERM_MARGIN,
    }))
}

fn is_affected(assignment: &Assignment, lost: &BTreeSet<u32>) -> bool {
    assignment.all().any(|id| lost.contains(&id.broker()))
}

/// A leader that has just lost its majority still says for a moment that it serves.
fn has_lasting_leader(group: ShardId, seen: &Observation, lost: &BTreeSet<u32>) -> bool {
    seen.leader(group).is_some_and(|(_, report)| {
        let voters = || report.followers.iter().filter(|one| one.is_voter);
        2 * voters().filter(|one| lost.contains(&one.id.broker())).count() <= voters().count()
    })
}

/// The groups that can have no majority without the `lost` brokers. The catalog comes last.
pub fn survey(
    topology: &Topology,
    seen: &Observation,
    lost: &BTreeSet<u32>,
) -> Result<Vec<Finding>, Refusal> {
    check_brokers(topology, seen, lost)?;
    let suspects = topology.groups.iter().filter(|(group, assignment)| {
        is_affected(assignment, lost) && !has_lasting_leader(**group, seen, lost)
    });
    suspects
        .filter_map(|(group, assignment)| examine(*group, assignment, seen).transpose())
        .collect()
}

/// The findings to give to [`remove_lost`], or `None` if it has nothing left to do.
pub fn remaining(
    topology: &Topology,
    seen: &Observation,
    lost: &BTreeSet<u32>,
) -> Result<Option<Vec<Finding>>, Refusal> {
    let findings = survey(topology, seen, lost)?;
    let is_done = findings.is_empty() && lost.iter().all(|number| topology.has_removed(*number));
    Ok((!is_done).then_some(findings))
}

/// Removes the `lost` brokers at once, so that the others turn them away, and gives each group in `findings` to
/// its heir. The planner then replaces the lost replicas.
pub fn remove_lost(topology: &mut Topology, lost: &BTreeSet<u32>, findings: &[Finding]) {
    topology.members.retain(|number, _| !lost.contains(number));
    if findings.iter().any(|one| one.group == ShardId::CATALOG) {
        topology.last_replica += PLAN_MARGIN;
        topology.groups.values_mut().for_each(|one| one.version += u64::from(PLAN_MARGIN));
    }
    for &Finding { group, heir, term, .. } in findings {
        let (old, id) = (topology.groups[&group].clone(), topology.new_replica(heir));
        let mut new = Assignment {
            version: old.version + 1,
            voters: vec![id],
            founders: vec![id],
            inherited_term: Some(term),
            epoch_offset: old.epoch_offset,
            ..Assignment::default()
        };
        let is_other_survivor =
            |broker: &u32| *broker != heir && topology.members.contains_key(broker);
        if group == ShardId::CATALOG {
            let others = Vec::from_iter(topology.members.keys().copied().filter(is_other_survivor));
            new.learners = others.into_iter().map(|broker| topology.new_replica(broker)).collect();
        } else {
            // These stay until the heir leads, in case the heir is lost too.
            new.leaving = old.all().filter(|id| is_other_survivor(&id.broker())).collect();
        }
        topology.groups.insert(group, new);
    }
}
