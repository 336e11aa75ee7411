//! The loop that runs a broker's part in a replicated cluster. Whenever something has changed, it
//! publishes the broker's status and the owner table, and takes the next steps.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};
use tokio::task::JoinHandle;

use super::hosting::Hosting;
use super::messages::BrokerStatus;
use super::node::Node;
use super::observation::Observation;
use super::recovery::heir::CatalogInheritance;
use super::recovery::survey::{self, Finding};
use super::{connections, files, gossip, handover, joining, planner};
use crate::catalog::members::{Member, OwnerTable};
use crate::catalog::topology::{MemberState, Topology};
use crate::catalog::{Change, MoveChange, Snapshot};
use crate::runtime::host;
use crate::server::data_dir;
use crate::server::replicas::{Command, News};
use crate::types::{ReplicaId, ShardId, lock};

const TICK: Duration = Duration::from_millis(250);
const CALM_TICK: Duration = Duration::from_secs(2);
/// The limit on the handovers in one tick, unless the broker is stopping. Each makes some clients reconnect.
const HANDOVERS_PER_TICK: usize = 4;
/// How long a handover gets before it is tried again.
const HANDOVER_TIME: Duration = Duration::from_secs(1);
/// A broker is given its leaders back once it has been up for this long.
const STEADY_TIME: Duration = Duration::from_secs(2);
/// After this long, the replicas of a broker that is down are made anew on other brokers. It allows for a
/// reboot.
const GONE_TIME: Duration = Duration::from_secs(15 * 60);
const PLAN_GAP: Duration = Duration::from_millis(50);

struct Controller {
    node: Arc<Node>,
    hosting: Hosting,
    listeners: gossip::Listeners,
    /// The one change to the catalog, and the one enrollment, that may be under way.
    changing: Option<JoinHandle<()>>,
    enrolling: Option<JoinHandle<Option<ReplicaId>>>,
    /// The shards that cannot be served until their moves have been aborted.
    with_open_moves: BTreeSet<ShardId>,
    handed_over: BTreeMap<ShardId, Instant>,
    last_seen: BTreeMap<u32, Instant>,
    planned_at: Instant,
    /// Whether the planner has been skipped, because it had only just run.
    is_plan_due: bool,
    /// Whether the broker has once had all its replicas in sync.
    has_caught_up: bool,
}

pub async fn run(
    node: Arc<Node>,
    mut news: UnboundedReceiver<News>,
    enrolled: Option<ReplicaId>,
) -> Infallible {
    let (done, mut finished) = unbounded_channel();
    let (listeners, with_open_moves, handed_over, last_seen) = Default::default();
    let mut controller = Controller {
        hosting: Hosting::new(node.clone(), done, enrolled),
        node: node.clone(),
        listeners,
        changing: None,
        enrolling: None,
        with_open_moves,
        handed_over,
        last_seen,
        planned_at: Instant::now(),
        is_plan_due: false,
        has_caught_up: false,
    };
    loop {
        tokio::select! {
            Some(first) = news.recv() => {
                controller.handle_news(first);
                while let Ok(next) = news.try_recv() {
                    controller.handle_news(next);
                }
            }
            Some((group, done)) = finished.recv() => controller.hosting.handle_done(group, done),
            () = node.wake.notified() => {}
            () = tokio::time::sleep(if controller.is_calm() { CALM_TICK } else { TICK }) => {}
        }
        controller.step().await;
    }
}

impl Controller {
    /// Whether nothing is left to do until there is news.
    fn is_calm(&self) -> bool {
        let table = self.node.catalog.get().and_then(|catalog| catalog.snapshot().owner_table());
        self.has_caught_up
            && !self.is_plan_due
            && table.is_some_and(|table| table.groups.values().all(|group| group.is_settled))
    }

    fn handle_news(&mut self, news: News) {
        match news {
            News::Dial(core, route) => {
                _ = tokio::spawn(connections::dial_for_core(self.node.clone(), core, route))
            }
            News::Status(group, status) => self.hosting.handle_status(group, status),
            News::HasOpenMove(shard) => _ = self.with_open_moves.insert(shard),
            News::CatalogChanged => {}
        }
    }

    async fn step(&mut self) {
        let node = self.node.clone();
        let catalog = node.catalog.get().map(|catalog| catalog.snapshot());
        let topology =
            catalog.as_ref().and_then(|catalog| catalog.topology.clone()).unwrap_or_default();
        self.listeners.update(&node);
        let seen = self.publish_status();
        self.inherit_catalog_if_chosen(&topology, &seen);
        let root = &node.options.config.data_dir;
        self.hosting.update(ShardId::CATALOG, || files::catalog_directory(root), &topology, &seen);
        self.replace_catalog_replica().await;
        let Some(catalog) = catalog else { return };
        if *node.is_removed.borrow() {
            // With other lost brokers it could still have a majority, and acknowledge what the cluster never sees.
            self.hosting.close_shards();
        } else if node.cores.get().is_some() && !node.is_stopping.load(Ordering::Relaxed) {
            for (pool, shard) in catalog.shards() {
                self.hosting.update(
                    shard,
                    || data_dir::shard_directory(root, pool, shard),
                    &topology,
                    &seen,
                );
            }
            if !self.has_caught_up && is_caught_up(node.number(), &catalog, &topology, &seen) {
                self.has_caught_up = true;
                node.wake.notify_one();
            }
        }
        publish_owners(node.number(), &catalog, &topology, &seen);
        self.hand_over(&topology, &seen);
        if self.changing.as_ref().is_none_or(JoinHandle::is_finished) {
            self.changing = self.next_change(&catalog, &topology, seen).map(|change| {
                tokio::spawn(async move {
                    if let Err(refusal) = node.change(change).await {
                        tracing::debug!("{refusal}");
                        tokio::time::sleep(TICK).await;
                    }
                    node.wake.notify_one();
                })
            });
        }
    }

    /// Tells the other brokers of any change, and returns all the statuses.
    fn publish_status(&mut self) -> Observation {
        let node = &self.node;
        let heard = Vec::from_iter(lock(&node.heard).values().map(|one| one.status.member.clone()));
        let is_stopping = node.is_stopping.load(Ordering::Relaxed);
        let own = Arc::new(BrokerStatus {
            member: Member {
                number: node.number(),
                is_ready: self.has_caught_up && !is_stopping,
                ..node.options.member.clone()
            }
            .into(),
            is_stopping,
            replicas: self.hosting.statuses(),
            lost: self.hosting.lost(),
            heard,
            opening: self.hosting.opening(),
            declared_lost: lock(&node.declared_lost).clone(),
        });
        node.status.send_if_modified(|last| std::mem::replace(last, own.clone()) != own);
        let seen = node.observe();
        self.last_seen.extend(seen.0.keys().map(|number| (*number, Instant::now())));
        seen
    }

    fn inherit_catalog_if_chosen(&mut self, topology: &Topology, seen: &Observation) {
        let Some((lost, findings)) = requested_recovery(topology, seen) else { return };
        if findings
            .last()
            .is_some_and(|one| one.group == ShardId::CATALOG && one.heir == self.node.number())
        {
            let last_member = seen.0.keys().copied().max().unwrap_or(0);
            self.hosting.inheritance.get_or_insert(CatalogInheritance {
                lost,
                findings,
                last_member,
            });
        }
    }

    async fn replace_catalog_replica(&mut self) {
        if let Some(task) = self.enrolling.take_if(|task| task.is_finished()) {
            self.hosting.enrolled = self.hosting.enrolled.max(task.await.ok().flatten());
        }
        if let (None, Some(lost)) = (&self.enrolling, self.hosting.catalog_to_replace()) {
            let node = self.node.clone();
            self.enrolling = Some(tokio::spawn(async move {
                let addresses = Vec::from_iter(node.address_book().into_values());
                match joining::enroll(&node, &addresses, lost)
                    .await
                    .unwrap_or_else(|problem| host::exit_fatally(problem))
                {
                    Ok(enrolled) => return Some(enrolled.catalog_replica),
                    Err(problem) if !addresses.is_empty() => {
                        node.warn_once("waiting for a new replica of the catalog", problem)
                    }
                    Err(_) => {}
                }
                tokio::time::sleep(TICK).await;
                None
            }));
        }
    }

    fn hand_over(&mut self, topology: &Topology, seen: &Observation) {
        let node = &self.node;
        self.handed_over.retain(|_, at| at.elapsed() < HANDOVER_TIME);
        let recent = self.handed_over.values().filter(|at| at.elapsed() < TICK).count();
        let most = if node.is_stopping.load(Ordering::Relaxed) {
            usize::MAX
        } else {
            HANDOVERS_PER_TICK.saturating_sub(recent)
        };
        let is_steady = |number| {
            lock(&node.heard).get(&number).is_some_and(|one| one.since.elapsed() >= STEADY_TIME)
        };
        let groups =
            topology.groups.keys().copied().filter(|group| !self.handed_over.contains_key(group));
        let due = groups.filter_map(|group| {
            Some((group, handover::successor(node.number(), group, topology, seen, is_steady)?))
        });
        for (group, to) in Vec::from_iter(due.take(most)) {
            node.tell(group, Command::HandOver(group, to));
            self.handed_over.insert(group, Instant::now());
        }
    }

    fn next_change(
        &mut self,
        catalog: &Snapshot,
        topology: &Topology,
        seen: Observation,
    ) -> Option<Change> {
        let (node, record) = (&self.node, self.node.record());
        if let Some(shard) = self.with_open_moves.pop_first() {
            return Some(Change::Move(MoveChange::AbortAll(shard)));
        }
        if node.catalog_replica.revision() > node.catalog.get()?.revision() {
            return Some(Change::Nothing);
        }
        let leader = seen.leader(ShardId::CATALOG)?.0.broker();
        if topology
            .members
            .get(&node.number())
            .is_some_and(|known| (&known.address, &known.rack) != (&record.address, &record.rack))
        {
            return Some(Change::EditTopology(Arc::new(move |topology| {
                if topology.number_of(&record.directory).is_some() {
                    topology.enroll(&record, None);
                }
                Ok(())
            })));
        }
        if let Some(shards) = node.options.shards.filter(|shards| *shards > catalog.broker.shards) {
            return Some(Change::AddShards(shards));
        }
        self.is_plan_due = leader == node.number() && self.planned_at.elapsed() < PLAN_GAP;
        if leader != node.number() || self.is_plan_due {
            return None;
        }
        self.planned_at = Instant::now();
        let is_gone = |number: &u32| {
            self.last_seen.entry(*number).or_insert_with(Instant::now).elapsed() > GONE_TIME
        };
        let gone = BTreeSet::from_iter(topology.members.keys().copied().filter(is_gone));
        let (shards, before, mut after) = (
            Vec::from_iter(catalog.shards().map(|(_, shard)| shard)),
            topology.clone(),
            topology.clone(),
        );
        match requested_recovery(topology, &seen) {
            Some((lost, findings)) => survey::remove_lost(&mut after, &lost, &findings),
            None => planner::plan(&mut after, &shards, &seen, &gone),
        }
        (after != before).then(|| {
            Change::EditTopology(Arc::new(move |topology| {
                if *topology == before {
                    topology.clone_from(&after);
                }
                Ok(())
            }))
        })
    }
}

/// The brokers that an operator is declaring lost, and the groups that need an heir, if that can be done now.
fn requested_recovery(
    topology: &Topology,
    seen: &Observation,
) -> Option<(BTreeSet<u32>, Vec<Finding>)> {
    let lost = Some(seen.declared_lost()).filter(|lost| !lost.is_empty())?;
    let findings = survey::remaining(topology, seen, &lost).ok()??;
    Some((lost, findings))
}

/// Whether the cluster would survive the loss of another broker as well as before this one stopped.
fn is_caught_up(me: u32, catalog: &Snapshot, topology: &Topology, seen: &Observation) -> bool {
    let Some(own) = topology.members.get(&me) else { return false };
    let is_predecessor = |other: &&crate::catalog::topology::MemberRecord| {
        other.state == MemberState::Leaving && other.address == own.address && *other != own
    };
    let is_in_sync = |group: ShardId| {
        let Some(assignment) = topology.groups.get(&group).filter(|_| seen.leader(group).is_some())
        else {
            return false;
        };
        let id = assignment.voters.iter().find(|id| id.broker() == me);
        id.is_none_or(|id| {
            let is_keeping_up = seen.is_voter_in_sync(group, *id)
                || seen.replica(group, *id).is_some_and(|one| one.report.is_full);
            is_keeping_up && seen.replica(group, *id).is_some_and(|one| one.is_warm)
        })
    };
    topology.members.values().find(is_predecessor).is_none()
        && catalog.shards().map(|(_, shard)| shard).chain([ShardId::CATALOG]).all(is_in_sync)
}

fn publish_owners(me: u32, catalog: &Snapshot, topology: &Topology, seen: &Observation) {
    let (mut members, groups) = (seen.members(topology), seen.groups(topology));
    let leaders =
        groups.range(..ShardId::CATALOG).filter_map(|(shard, group)| Some((*shard, group.leader?)));
    let owners = BTreeMap::from_iter(leaders);
    let is_cut_off = owners.is_empty() && 2 * members.len() <= topology.members.len();
    let outside = is_cut_off.then(|| members.remove(&me)).flatten();
    let before = catalog.owner_table().unwrap_or_default();
    let me = if is_cut_off { 0 } else { me };
    let table = OwnerTable {
        me,
        members,
        owners,
        outside,
        groups: groups.into(),
        served: before.served.clone(),
        ..OwnerTable::default()
    };
    if table != *before {
        // The cores keep `served` current.
        catalog.edit_owner_table(|shared| {
            *shared = OwnerTable { served: std::mem::take(&mut shared.served), ..table }
        });
    }
}
