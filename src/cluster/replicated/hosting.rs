//! Keeps the replicas on this broker in line with the plan: makes, opens, closes and removes them.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_lite::future::block_on;
use tokio::sync::mpsc::UnboundedSender;

use super::files;
use super::goal::Goal;
use super::member_file::MemberFile;
use super::node::{Node, blocking};
use super::observation::Observation;
use super::recovery::heir::{self, CatalogInheritance};
use crate::catalog::topology::{Assignment, Topology};
use crate::log::{LogError, count_damage};
use crate::raft::{self, Marks, Origin, Plan};
use crate::runtime::host;
use crate::server::replicas::{Command, ReplicaStatus, catalog};
use crate::types::{ReplicaId, ShardId, lock};

const RETRY: Duration = Duration::from_secs(2);

/// The end of something that [`Hosting`] has started.
pub enum Done {
    Closed(Result<(), LogError>),
    /// The directory has been emptied, and now holds this new replica if any.
    Prepared(Result<Option<ReplicaId>, String>),
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Phase {
    #[default]
    Closed,
    Running,
    /// The replica is closing, or the directory is being prepared.
    Busy,
    /// The replica has stopped at damage, and waits to be replaced.
    Damaged,
    /// The directory is known to hold nothing.
    Empty,
}

#[derive(Default)]
struct Slot {
    /// See [`MemberFile::started`].
    started: Option<ReplicaId>,
    phase: Phase,
    retry_at: Option<Instant>,
    is_lost: bool,
    status: Option<ReplicaStatus>,
    plan: Plan,
}

pub struct Hosting {
    node: Arc<Node>,
    done: UnboundedSender<(ShardId, Done)>,
    slots: BTreeMap<ShardId, Slot>,
    /// The replica of the catalog that the last enrollment has given this broker, which may have no
    /// catalog to find it in.
    pub enrolled: Option<ReplicaId>,
    /// Present from when a recovery chooses this broker's replica of the catalog until that is converted.
    pub inheritance: Option<CatalogInheritance>,
}

pub fn name(group: ShardId) -> String {
    if group == ShardId::CATALOG { "the catalog".into() } else { format!("shard {group}") }
}

impl Hosting {
    pub fn new(
        node: Arc<Node>,
        done: UnboundedSender<(ShardId, Done)>,
        enrolled: Option<ReplicaId>,
    ) -> Self {
        let MemberFile { started, inheritance, .. } = lock(&node.file).clone();
        let slots = started
            .into_iter()
            .map(|(group, id)| (group, Slot { started: Some(id), ..Slot::default() }));
        Self { node, done, slots: slots.collect(), enrolled, inheritance }
    }

    pub fn statuses(&self) -> BTreeMap<ShardId, ReplicaStatus> {
        self.slots.iter().filter_map(|(group, slot)| Some((*group, slot.status.clone()?))).collect()
    }

    pub fn lost(&self) -> Vec<ReplicaId> {
        self.slots.values().filter(|slot| slot.is_lost).filter_map(|slot| slot.started).collect()
    }

    pub fn opening(&self) -> Vec<ShardId> {
        let is_opening = |slot: &Slot| {
            slot.started.is_some()
                && slot.status.is_none()
                && !slot.is_lost
                && slot.phase != Phase::Empty
        };
        self.slots.iter().filter(|(_, slot)| is_opening(slot)).map(|(group, _)| *group).collect()
    }

    /// `Some` if the broker must ask for a new replica of the catalog, with the one that is to be replaced.
    pub fn catalog_to_replace(&self) -> Option<Option<ReplicaId>> {
        let slot = self.slots.get(&ShardId::CATALOG);
        let started = slot.and_then(|slot| slot.started);
        let is_broken = slot.is_some_and(|slot| {
            slot.is_lost || slot.status.as_ref().is_some_and(|one| one.report.damage.is_some())
        });
        (self.enrolled <= started && (started.is_none() || is_broken)).then_some(started)
    }

    pub fn handle_status(&mut self, group: ShardId, status: ReplicaStatus) {
        if let Some(slot) = self
            .slots
            .get_mut(&group)
            .filter(|slot| slot.phase == Phase::Running && slot.started == Some(status.report.id))
        {
            (slot.status, slot.is_lost) = (Some(status), false);
        }
    }

    pub fn handle_done(&mut self, group: ShardId, done: Done) {
        let (slot, subject) =
            (self.slots.entry(group).or_default(), format!("the replica of {}", name(group)));
        (slot.phase, slot.status, slot.retry_at) = (Phase::Closed, None, None);
        let problem = match done {
            Done::Closed(Ok(())) => return,
            Done::Closed(Err(error)) if error.is_newer() => host::exit_fatally(error),
            Done::Closed(Err(error)) if error.is_damage() => {
                count_damage();
                tracing::error!(
                    "{error}; {subject} will be rebuilt if the other brokers have a majority, and otherwise needs `geminga cluster recover`"
                );
                return (slot.phase, slot.is_lost) = (Phase::Damaged, true);
            }
            Done::Closed(Err(error)) => {
                slot.is_lost = !error.is_shortage();
                error.to_string()
            }
            Done::Prepared(Ok(None)) => return (slot.phase, slot.is_lost) = (Phase::Empty, false),
            Done::Prepared(Ok(new)) => {
                self.inheritance.take_if(|_| group == ShardId::CATALOG);
                return (slot.started, slot.is_lost) = (new, false);
            }
            Done::Prepared(Err(problem)) => problem,
        };
        self.node.warn_once(&subject, format!("{problem}; trying again"));
        slot.retry_at = Some(Instant::now() + RETRY);
    }

    pub fn close_shards(&mut self) {
        for (shard, slot) in self
            .slots
            .range_mut(..ShardId::CATALOG)
            .filter(|(_, slot)| slot.phase == Phase::Running)
        {
            self.node.tell(*shard, Command::Close(*shard));
            slot.phase = Phase::Busy;
        }
    }

    /// Takes the next step for one group.
    pub fn update(
        &mut self,
        group: ShardId,
        directory: impl FnOnce() -> PathBuf,
        topology: &Topology,
        seen: &Observation,
    ) {
        let (unknown, number) = (Assignment::default(), self.node.number());
        let assignment = topology.groups.get(&group).unwrap_or(&unknown);
        let (mut planned, mut inheritance) = (assignment.planned_on(number), None);
        if group == ShardId::CATALOG {
            // After a recovery, only the leader can say which replica this broker should have.
            planned = planned.max(self.enrolled).max(seen.expected_on(group, number));
            inheritance = self.inheritance.clone();
        }
        let (node, done, slot) =
            (self.node.clone(), self.done.clone(), self.slots.entry(group).or_default());
        let Assignment { version, voters, learners, .. } = assignment;
        let wants_log_end = seen.leader(group).is_none();
        if (slot.plan.version, &slot.plan.voters, slot.plan.wants_log_end)
            != (*version, voters, wants_log_end)
        {
            slot.plan = Plan {
                version: *version,
                voters: voters.clone(),
                learners: learners.clone(),
                wants_log_end,
            };
            node.tell(group, Command::SetPlan(group, slot.plan.clone()));
        }
        if slot.retry_at.is_some_and(|at| Instant::now() < at) {
            return;
        }
        let goal = inheritance
            .map_or_else(|| Goal::of(group, planned, slot.started, topology, seen), Goal::Inherit);
        slot.phase = match (goal, slot.phase, slot.started) {
            (Goal::Keep, Phase::Closed, Some(id)) => {
                let ended = Box::new(move |outcome| _ = done.send((group, Done::Closed(outcome))));
                node.tell(group, Command::Open { group, id, directory: directory(), ended });
                Phase::Running
            }
            (Goal::Keep, phase, _)
            | (Goal::Remove, phase @ Phase::Empty, _)
            | (_, phase @ Phase::Busy, _) => phase,
            (_, Phase::Running, _) => {
                node.tell(group, Command::Close(group));
                Phase::Busy
            }
            (goal, ..) => {
                let new = if let Goal::Create(id) = goal { Some(id) } else { None };
                let (directory, assignment) = (directory(), assignment.clone());
                let neighbours = topology.groups.len().div_ceil(node.options.config.cores.len());
                let work = move || match goal {
                    Goal::Inherit(inheritance) => {
                        heir::inherit_catalog(&node, inheritance).map(Some)
                    }
                    _ => prepare(&node, group, &directory, new, &assignment, neighbours)
                        .map(|()| new),
                };
                tokio::spawn(
                    async move { done.send((group, Done::Prepared(blocking(work).await))) },
                );
                Phase::Busy
            }
        };
    }
}

/// Makes the replica `new` in a group's directory, which is emptied first unless `new` is an heir. This blocks.
fn prepare(
    node: &Node,
    group: ShardId,
    directory: &std::path::Path,
    new: Option<ReplicaId>,
    Assignment { version, founders, inherited_term, .. }: &Assignment,
    neighbours: usize,
) -> Result<(), String> {
    if let Some((id, term)) = new.filter(|id| founders.contains(id)).zip(*inherited_term) {
        let marks =
            Marks { catalog_revision: node.catalog_replica.revision(), plan_version: *version };
        return heir::inherit_shard(node, group, directory, Origin { id, term, marks });
    }
    let (config, tier) = (&node.options.config, node.options.tier.clone());
    if files::has_log(directory) {
        tracing::info!("removing the old replica of {}", name(group));
    }
    let Some(id) = new else { return files::wipe(directory, tier) };
    let log = match group {
        ShardId::CATALOG => catalog::LOG_OPTIONS,
        _ => config.cores[group.place() as usize % config.cores.len()]
            .log_options(neighbours.max(1), config.segment_bytes),
    };
    let options = raft::Options {
        group,
        id,
        log,
        pacer: node.replication.pacer.clone(),
        announces_commits: false,
    };
    block_on(raft::create(files::make_empty(directory, tier)?, &options, founders))
        .map_err(|error| error.to_string())?;
    node.edit_file(|file| _ = file.started.insert(group, id))
}
