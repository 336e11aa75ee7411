//! Carries the positions of subscriptions and groups to the other clusters.
//!
//! Each cluster has its own offsets and its own order, so a position is translated through a snapshot. A snapshot pairs an
//! offset here with an offset on each other cluster, such that every message below the offset there is below the offset
//! here. A subscription that has passed the snapshot here can therefore be moved to it there, and skips nothing unread.

use std::collections::{BTreeMap, HashMap};
use std::convert::Infallible;
use std::time::{Duration, Instant};

use futures_util::future::try_join_all;
use futures_util::stream::{self, StreamExt};

use super::Route;
use crate::admin::Admin;
use crate::catalog::{Placement, Snapshot as Catalog};
use crate::cluster::next_beat;
use crate::engine::entries::SeekTarget;
use crate::engine::queue::policy::Settings;
use crate::engine::replication::{SUBSCRIPTION_PREFIX, cluster_of};
use crate::engine::{AdminOp, PartitionStats};
use crate::protocol::native::shipment::{MAX_POSITIONS, Position, Progress, Shipment};
use crate::runtime::clock;
use crate::types::{Clock, ErrorCode, Offset, PartitionId, Refusal};

const ROUND_MS: u64 = 1000;
/// A partition on which nothing changes is looked at less and less often, down to this.
const LONGEST_PAUSE: Duration = Duration::from_secs(8);
const ROUND_TIMEOUT: Duration = Duration::from_secs(10);
const PARTITIONS_AT_ONCE: usize = 64;
const MAX_SNAPSHOTS: usize = 256;

struct Snapshot {
    here: Offset,
    /// For each cluster, its answer. The paired offset is `replicated_below`.
    there: Vec<Progress>,
}

/// The snapshots of one partition. They are kept only in memory.
#[derive(Default)]
struct Snapshots {
    taken: Vec<Snapshot>,
    /// With three clusters or more, a cluster may have a third's messages that have yet to arrive here. A snapshot then
    /// waits until each cluster has replicated up to where it ended in the round after.
    waiting: Option<(Vec<Progress>, Option<Vec<Offset>>)>,
}

impl Snapshots {
    /// Takes each cluster's answer, and the partition's end here from after those answers.
    fn add(&mut self, answers: Vec<Progress>, here: Offset) {
        let is_continued = |last: &[Progress]| {
            last.iter().zip(&answers).all(|(old, new)| {
                old.partition == new.partition && old.replicated_below <= new.replicated_below
            })
        };
        // A topic has been created again, or a cluster restored.
        if !self.taken.last().is_none_or(|last| is_continued(&last.there) && last.here <= here) {
            *self = Self::default();
        }
        let (there, ends) = match self.waiting.take() {
            _ if answers.len() == 1 => (answers.clone(), Vec::new()),
            Some((there, ends)) => {
                (there, ends.unwrap_or_else(|| answers.iter().map(|one| one.end_offset).collect()))
            }
            None => return self.waiting = Some((answers, None)),
        };
        if answers.iter().zip(&ends).any(|(answer, end)| answer.replicated_below < *end) {
            return self.waiting = Some((there, Some(ends)));
        }
        self.taken.pop_if(|last| last.here == here);
        self.taken.push(Snapshot { here, there });
        if self.taken.len() > MAX_SNAPSHOTS {
            // The inner snapshot whose loss leaves the smallest gap is dropped, so that they stay evenly spread.
            let gap = |place: &usize| self.taken[place + 1].here - self.taken[place - 1].here;
            self.taken.remove((1..MAX_SNAPSHOTS).min_by_key(gap).expect("there are many"));
        }
    }

    fn at(&self, floor: Offset) -> Option<&Snapshot> {
        self.taken[..self.taken.partition_point(|one| one.here <= floor)].last()
    }

    fn forget_below(&mut self, floor: Offset) {
        self.taken.drain(..self.taken.partition_point(|one| one.here <= floor).saturating_sub(1));
    }

    /// Whether the last snapshot covers everything on every cluster.
    fn is_complete(&self, here: Offset, answers: &[Progress]) -> bool {
        self.taken.last().is_some_and(|last| {
            last.here == here
                && last
                    .there
                    .iter()
                    .zip(answers)
                    .all(|(old, new)| old.replicated_below == new.end_offset)
        })
    }
}

/// What this broker knows of one of its partitions.
#[derive(Default)]
struct Tracker {
    clusters: Vec<String>,
    snapshots: Snapshots,
    /// Each cluster's last answer.
    answers: Vec<Progress>,
    /// The offsets that the clusters have been given for each name.
    sent: BTreeMap<String, Vec<Offset>>,
    pause: Duration,
    looked_at: Option<Instant>,
}

async fn describe(admin: &Admin, partition: Placement) -> Result<PartitionStats, Refusal> {
    Ok(admin.descriptions(&[partition]).next().await?.expect("one partition was asked").1)
}

impl Tracker {
    /// Returns whether there was anything to do.
    async fn run_round(&mut self, admin: &Admin, id: PartitionId) -> Result<bool, Refusal> {
        let catalog = admin.catalog.snapshot();
        let Some(found) = catalog.partition(id) else { return Ok(false) };
        let clusters = Vec::from_iter(catalog.replicas(&found.topic).cloned());
        if clusters != self.clusters {
            *self = Self { clusters, ..Self::default() };
        }
        let routes = self
            .clusters
            .iter()
            .map(|cluster| Route::find(admin, id, cluster))
            .collect::<Result<Option<Vec<_>>, _>>()?;
        let Some(routes) = routes.filter(|routes| !routes.is_empty()) else { return Ok(false) };
        let mut stats = describe(admin, routes[0].partition).await?;
        let (is_for_all, names) = (
            catalog.policies(&found.topic).replicates_positions == Some(true),
            &catalog.topic(&found.topic)?.replicated_positions,
        );
        stats.subscriptions.retain(|one| {
            (one.is_durable || one.is_group)
                && cluster_of(&one.name).is_none()
                && (is_for_all || names.contains(&one.name))
        });
        drop(catalog);

        let has_news = !self.snapshots.is_complete(stats.end_offset, &self.answers);
        if has_news {
            self.answers = try_join_all(Vec::from_iter(
                routes.iter().map(|route| ask(route, route.empty.clone())),
            ))
            .await?;
            let end = admin.describe_only(&[routes[0].partition], None).await?[0].end_offset;
            self.snapshots.add(self.answers.clone(), end);
        }
        let (mut current, mut changed) = (BTreeMap::new(), Vec::new());
        for one in &stats.subscriptions {
            // A subscription that has reached no snapshot is still created there, so that it keeps its messages.
            let snapshot = self.snapshots.at(one.floor);
            let there = |cluster: usize| {
                snapshot.map_or_else(Progress::default, |found| found.there[cluster])
            };
            let offsets =
                Vec::from_iter((0..routes.len()).map(|cluster| there(cluster).replicated_below));
            if self.sent.get(&one.name) != Some(&offsets) {
                changed.push(Vec::from_iter((0..routes.len()).map(there).map(|there| Position {
                    name: one.name.clone(),
                    is_group: one.is_group,
                    offset: there.replicated_below,
                    time_ms: there.time_ms,
                })));
            }
            current.insert(one.name.clone(), offsets);
        }
        for some in changed.chunks(MAX_POSITIONS) {
            let send =
                routes.iter().zip(&self.answers).enumerate().map(|(cluster, (route, answer))| {
                    let positions = some.iter().map(|each| each[cluster].clone()).collect();
                    ask(
                        route,
                        Shipment { positions, target: answer.partition, ..route.empty.clone() },
                    )
                });
            try_join_all(Vec::from_iter(send)).await?;
        }
        self.sent = current;
        self.snapshots.forget_below(
            stats.subscriptions.iter().map(|one| one.floor).min().unwrap_or(stats.start_offset),
        );
        Ok(has_news || !changed.is_empty())
    }
}

async fn ask(route: &Route, shipment: Shipment) -> Result<Progress, Refusal> {
    let answer = route.link.ship(route.topic.namespace().tenant(), &shipment).await?;
    answer.ok_or_else(|| {
        Refusal::not_allowed(format!(
            "cluster {} must be upgraded to take positions",
            shipment.destination
        ))
    })
}

/// The partitions whose positions are replicated.
async fn watched(catalog: &Catalog) -> Vec<Placement> {
    let mut all = Vec::new();
    for (namespace, own) in catalog.all_namespaces().filter(|(_, own)| own.clusters.len() > 1) {
        for (name, topic) in catalog.topics(namespace) {
            let is_wanted = topic.policies.over(own.policies).replicates_positions == Some(true)
                || !topic.replicated_positions.is_empty();
            if is_wanted && catalog.replicas(name).next().is_some() {
                all.extend(topic.partitions());
            }
            tokio::task::coop::consume_budget().await;
        }
    }
    all
}

pub(in crate::admin) async fn carry(admin: &Admin) -> Infallible {
    let (mut revision, mut partitions, mut trackers) =
        (None, Vec::new(), HashMap::<PartitionId, Tracker>::new());
    loop {
        next_beat(ROUND_MS).await;
        let (latest, catalog) = (admin.catalog.revision(), admin.catalog.snapshot());
        if revision.replace(latest) != Some(latest) {
            partitions = watched(&catalog).await;
        }
        let own = partitions.iter().filter(|one| catalog.serves(one.shard));
        trackers = own.map(|one| (one.id, trackers.remove(&one.id).unwrap_or_default())).collect();
        drop(catalog);
        let due = trackers
            .iter_mut()
            .filter(|(_, one)| one.looked_at.is_none_or(|at| at.elapsed() >= one.pause));
        let run = async |(id, tracker): (&PartitionId, &mut Tracker)| {
            let outcome = tokio::time::timeout(ROUND_TIMEOUT, tracker.run_round(admin, *id)).await;
            if let Ok(Err(refusal)) = &outcome {
                tracing::debug!(
                    "the positions on partition {id} are not replicated for now: {refusal}"
                );
            }
            tracker.looked_at = Some(Instant::now());
            tracker.pause = match outcome {
                Ok(Ok(true)) => Duration::ZERO,
                _ => (tracker.pause * 2).clamp(Duration::from_millis(ROUND_MS / 2), LONGEST_PAUSE),
            };
        };
        stream::iter(due).for_each_concurrent(PARTITIONS_AT_ONCE, &run).await;
    }
}

/// Applies another cluster's positions, and says how far this partition has been replicated to that cluster.
pub(super) async fn receive(
    admin: &Admin,
    id: PartitionId,
    shipment: Shipment,
) -> Result<Progress, Refusal> {
    let catalog = admin.catalog.snapshot();
    let found = catalog.partition(id).ok_or_else(|| crate::engine::unknown_partition(id))?;
    if found.index.is_none() && shipment.partitions > 1 {
        return Err(Refusal::not_allowed(format!(
            "{} has no partitions here, so it cannot take their positions",
            found.topic
        )));
    }
    let partition = Placement { id, shard: found.shard, index: found.index.unwrap_or(0) };
    drop(catalog);
    for position in shipment
        .positions
        .into_iter()
        .filter(|one| shipment.target == id && cluster_of(&one.name).is_none())
    {
        match advance(admin, partition, position).await {
            // The name is in use here for the other of subscription and group.
            Err(refusal) if refusal.code == ErrorCode::InUse => {
                tracing::debug!("a position is not applied: {refusal}")
            }
            outcome => outcome?,
        }
    }
    let cursor = format!("{SUBSCRIPTION_PREFIX}{}", shipment.origin);
    let stats = admin.describe_only(&[partition], Some(&cursor)).await?.remove(0);
    let replicated_below =
        stats.subscriptions.first().map_or(0, |one| one.floor.min(stats.end_offset));
    Ok(Progress {
        partition: id,
        end_offset: stats.end_offset,
        replicated_below,
        time_ms: clock::now().unix_ms,
    })
}

/// Moves a subscription or a group forwards, and never back. It is created if it is new.
async fn advance(admin: &Admin, partition: Placement, position: Position) -> Result<(), Refusal> {
    let Position { name, is_group, offset, time_ms } = position;
    // If this cluster has been restored since the snapshot, other messages now have those offsets.
    let stored_later =
        admin.locate(&[partition], Clock::Append, time_ms.saturating_add(1)).await?[0];
    let offset = offset.min(stored_later);
    let create = match is_group {
        true => AdminOp::Commit { name: name.clone(), place: Some((offset, String::new())) },
        false => AdminOp::CreateSubscription {
            name: name.clone(),
            start: SeekTarget::Offset(offset),
            settings: Settings { awaits_filter: true, ..Settings::default() }.into(),
        },
    };
    let own = admin.describe_only(&[partition], Some(&name)).await?.remove(0).subscriptions.pop();
    match own {
        None => admin.run_on(partition, create).await.map(drop),
        Some(own) if own.is_group != is_group || !(own.is_durable || own.is_group) => Ok(()),
        Some(_) => admin
            .run_on(partition, AdminOp::AckBelow { name, end: SeekTarget::Offset(offset) })
            .await
            .map(drop),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn answer(replicated_below: Offset, end_offset: Offset) -> Progress {
        Progress { replicated_below, end_offset, ..Progress::default() }
    }

    fn translated(snapshots: &Snapshots, floor: Offset) -> Option<Offset> {
        snapshots.at(floor).map(|found| found.there[0].replicated_below)
    }

    #[test]
    fn with_a_third_cluster_a_snapshot_waits_for_that_clusters_messages() {
        let mut snapshots = Snapshots::default();
        // The first cluster has 5 messages of the second's, which has yet to send them here.
        snapshots.add(vec![answer(5, 5), answer(0, 5)], 0);
        snapshots.add(vec![answer(5, 5), answer(0, 5)], 0);
        assert_eq!(translated(&snapshots, Offset::MAX), None);
        snapshots.add(vec![answer(5, 5), answer(5, 5)], 5);
        assert_eq!([translated(&snapshots, 4), translated(&snapshots, 5)], [None, Some(5)]);
    }

    #[test]
    fn a_long_backlog_keeps_evenly_spread_snapshots_until_the_other_cluster_goes_back() {
        let mut snapshots = Snapshots::default();
        (0..10_000).for_each(|end| snapshots.add(vec![answer(end, end)], end));
        assert_eq!(snapshots.taken.len(), MAX_SNAPSHOTS);
        assert!((0..10_000).all(|floor| floor - translated(&snapshots, floor).unwrap() < 100));
        snapshots.add(vec![answer(7, 7)], 10_000);
        assert_eq!([translated(&snapshots, 9999), translated(&snapshots, 10_000)], [None, Some(7)]);
    }
}
