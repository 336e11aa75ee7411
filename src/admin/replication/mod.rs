//! Geo-replication. Each partition has a subscription for each remote cluster. The partition's
//! owner sends that subscription's backlog in shipments, several at a time, and acks each shipment
//! once the remote cluster has stored it.

mod arrivals;
pub mod inbound;
pub mod positions;

use std::collections::{HashMap, VecDeque};
use std::convert::Infallible;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};

use super::{Admin, answer};
use crate::catalog::{Cluster, Placement};
use crate::client::Replicator;
use crate::engine::entries::SeekTarget;
use crate::engine::replication::SUBSCRIPTION_PREFIX;
use crate::engine::replication::cluster_of;
use crate::engine::{AdminOp, EventKind, Op, PartitionStats};
use crate::format::replica::Replica;
use crate::protocol::native::shipment::{Progress, Shipment};
use crate::types::{ErrorCode, Offset, PartitionId, Refusal, TopicName, lock};

/// How often the cores are polled for new messages. `DOZE` is the interval while the catalog has no
/// cluster to replicate to.
const LOOK_EVERY: Duration = Duration::from_millis(20);
const DOZE: Duration = Duration::from_millis(250);
/// The limit on concurrent shipments to one cluster, which bounds geo-replication's memory.
const SHIPMENTS_AT_ONCE: usize = 32;
/// The limit on one partition's shipments in flight.
const MAX_WINDOW: usize = 24;
const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

struct Link {
    url: String,
    token: Option<String>,
    client: Replicator,
    turns: Arc<Semaphore>,
    /// Whether the last answer came from a broker that keeps a partition's shipments in order.
    keeps_order: AtomicBool,
}

impl Link {
    async fn ship(&self, tenant: &str, shipment: &Shipment) -> Result<Option<Progress>, Refusal> {
        let outcome = self.client.ship(tenant, shipment).await;
        self.keeps_order.store(matches!(outcome, Ok(Some(_))), Ordering::Relaxed);
        outcome.map_err(|error| Refusal::new(error.code(), error.to_string()))
    }
}

/// A partition that is being copied to a cluster.
#[derive(Default)]
struct Job {
    has_news: bool,
    problem: Option<String>,
}

type Key = (PartitionId, String);

#[derive(Default)]
pub struct Links {
    by_cluster: Mutex<HashMap<String, Arc<Link>>>,
    jobs: Mutex<HashMap<Key, Job>>,
    arrivals: arrivals::Arrivals,
}

impl Links {
    fn to(&self, name: &str, cluster: &Cluster) -> Result<Arc<Link>, Refusal> {
        let (mut all, url) = (lock(&self.by_cluster), cluster.url.clone().unwrap_or_default());
        if let Some(link) =
            all.get(name).filter(|link| link.url == url && link.token == cluster.token)
        {
            return Ok(link.clone());
        }
        let client = Replicator::new(&url, cluster.token.as_deref())
            .map_err(|error| Refusal::new(error.code(), error.to_string()))?;
        let link = Arc::new(Link {
            url,
            token: cluster.token.clone(),
            client,
            turns: Semaphore::new(SHIPMENTS_AT_ONCE).into(),
            keeps_order: false.into(),
        });
        all.insert(name.into(), link.clone());
        Ok(link)
    }

    pub fn add_problems(&self, partition: PartitionId, stats: &mut PartitionStats) {
        for one in &mut stats.subscriptions {
            one.copy_problem = cluster_of(&one.name).and_then(|cluster| {
                lock(&self.jobs).get(&(partition, cluster.into()))?.problem.clone()
            });
        }
    }
}

/// Starts a job for each of the core's partitions that has something to send.
pub(super) async fn copy_out(admin: &Arc<Admin>, core: usize) -> Infallible {
    loop {
        if !admin.catalog.snapshot().replicates() {
            sleep(DOZE).await;
            continue;
        }
        sleep(LOOK_EVERY).await;
        let news = answer(|reply| admin.cores.take_unreplicated(core, reply)).await;
        let catalog = admin.catalog.snapshot();
        for id in news.unwrap_or_default() {
            let Some(found) = catalog.partition(id) else { continue };
            for cluster in catalog.replicas(&found.topic) {
                let start = |key: &Key| {
                    tokio::spawn(run_job(admin.clone(), key.clone()));
                    Job::default()
                };
                let mut jobs = lock(&admin.links.jobs);
                jobs.entry((id, cluster.clone())).or_insert_with_key(start).has_news = true;
            }
        }
    }
}

async fn run_job(admin: Arc<Admin>, key: Key) {
    let mut pause = FIRST_PAUSE;
    loop {
        let mut window = Window::default();
        let outcome = window.ship_backlog(&admin, &key, pause).await;
        // What is still in flight follows a shipment that has failed, and is sent again.
        for (_, sending) in window.in_flight {
            _ = sending.await;
        }
        {
            let mut jobs = lock(&admin.links.jobs);
            let job = jobs.get_mut(&key).expect("only this task removes it");
            if outcome.is_ok() && !std::mem::take(&mut job.has_news) {
                jobs.remove(&key);
                return;
            }
            job.problem = outcome.as_ref().err().map(ToString::to_string);
        }
        if outcome.is_ok() || window.has_stored_any {
            pause = FIRST_PAUSE;
        }
        if outcome.is_err() {
            sleep(pause).await;
            pause = (pause * 2).min(LONGEST_PAUSE);
        }
    }
}

/// A partition's way to one cluster.
struct Route {
    link: Arc<Link>,
    partition: Placement,
    topic: TopicName,
    /// A shipment with nothing in it.
    empty: Shipment,
}

impl Route {
    /// Returns `None` if the partition is no longer replicated to the cluster.
    fn find(admin: &Admin, id: PartitionId, cluster: &str) -> Result<Option<Self>, Refusal> {
        let catalog = admin.catalog.snapshot();
        let found = catalog
            .partition(id)
            .filter(|found| catalog.replicas(&found.topic).any(|one| one == cluster));
        let Some(found) = found else { return Ok(None) };
        let (topic, index) = (catalog.topic(&found.topic)?, found.index.unwrap_or(0));
        Ok(Some(Self {
            link: admin.links.to(cluster, catalog.cluster(cluster)?)?,
            partition: Placement { id, shard: found.shard, index },
            topic: TopicName::clone(&found.topic),
            empty: Shipment {
                topic: found.topic.to_string(),
                partitions: found.index.map_or(0, |_| topic.partition_count()),
                index,
                origin: admin.cluster_name().into(),
                destination: cluster.into(),
                source: id,
                wants_progress: true,
                ..Shipment::default()
            },
        }))
    }
}

/// One partition's shipments that are in flight to one cluster.
#[derive(Default)]
struct Window {
    /// Each shipment, with the offset below which it lets the subscription be acked.
    in_flight: VecDeque<(Offset, JoinHandle<Result<(), Refusal>>)>,
    /// The end of the last entry that has been sent.
    sent_below: Offset,
    has_stored_any: bool,
}

impl Window {
    /// Ships until nothing is left. If the shard has left this broker, its next owner continues.
    async fn ship_backlog(
        &mut self,
        admin: &Admin,
        key @ (id, cluster): &Key,
        pause: Duration,
    ) -> Result<(), Refusal> {
        while let Some(route) = Route::find(admin, *id, cluster)? {
            let Route { link, partition, .. } = &route;
            let has_room =
                self.in_flight.len() < MAX_WINDOW && link.keeps_order.load(Ordering::Relaxed);
            // A partition's further shipments take only the permits that no other partition waits for.
            let turn = match self.in_flight.is_empty() {
                true => link.turns.clone().acquire_owned().await.ok(),
                false => link.turns.clone().try_acquire_owned().ok().filter(|_| has_room),
            };
            let has_sent = match turn {
                Some(turn) => self.send_next(admin, &route, turn, pause).await?,
                None => false,
            };
            if self.in_flight.is_empty() {
                break;
            }
            if let Some(end) =
                self.take_stored(if has_sent { Duration::ZERO } else { LOOK_EVERY }).await?
            {
                let name = format!("{SUBSCRIPTION_PREFIX}{cluster}");
                let ack = AdminOp::AckBelow { name, end: SeekTarget::Offset(end) };
                admin.call_shard(partition.shard, Op::Admin(*id, ack)).await?;
                lock(&admin.links.jobs).get_mut(key).into_iter().for_each(|job| job.problem = None);
                self.has_stored_any = true;
            }
        }
        Ok(())
    }

    /// Returns whether there was anything to send.
    async fn send_next(
        &mut self,
        admin: &Admin,
        route: &Route,
        turn: OwnedSemaphorePermit,
        pause: Duration,
    ) -> Result<bool, Refusal> {
        let (partition, mut shipment) = (route.partition, route.empty.clone());
        let cluster = shipment.destination.clone();
        let Ok(Some(owed)) = answer(|reply| admin.cores.owed(partition, cluster, reply)).await
        else {
            return Ok(false);
        };
        let offset = self.in_flight.back().map_or(owed, |(end, _)| owed.max(*end));
        let read =
            admin.call_shard(partition.shard, Op::Admin(partition.id, AdminOp::Entries { offset }));
        let EventKind::Exported { entries, end } = read.await? else {
            unreachable!("Entries is answered with some")
        };
        if entries.is_empty() && !self.in_flight.is_empty() {
            return Ok(false);
        }
        let copy = |entry: &_| Replica::of(entry, &route.empty.origin, &route.empty.destination);
        let packed_end =
            shipment.pack(&entries, (&admin.catalog.snapshot().schemas, &route.topic), copy);
        if self.in_flight.is_empty() {
            self.sent_below = 0;
        }
        (shipment.follows, self.sent_below) =
            (self.sent_below, self.sent_below.max(shipment.end()));
        let (link, tenant) = (route.link.clone(), route.topic.namespace().tenant().to_owned());
        let send = async move {
            let outcome = if shipment.entries.is_empty() {
                Ok(None)
            } else {
                link.ship(&tenant, &shipment).await
            };
            // Sleep while holding the permit, to limit all partitions' retries while the link is down.
            if outcome.as_ref().is_err_and(|refusal| refusal.code == ErrorCode::Unavailable) {
                sleep(pause.min(LONGEST_PAUSE / 4)).await;
            }
            drop(turn);
            outcome.map(drop)
        };
        self.in_flight.push_back((packed_end.unwrap_or(end), tokio::spawn(send)));
        Ok(true)
    }

    /// Takes the oldest shipments that have been stored, and returns where they end. It waits this long for the first.
    async fn take_stored(&mut self, patience: Duration) -> Result<Option<Offset>, Refusal> {
        let mut stored_below = None;
        while let Some((end, sending)) = self.in_flight.front_mut()
            && (sending.is_finished() || (stored_below.is_none() && !patience.is_zero()))
            && let Ok(outcome) = timeout(patience, sending).await
        {
            let end = *end;
            self.in_flight.pop_front();
            outcome.map_err(|_| Refusal::shutting_down())??;
            stored_below = Some(end);
        }
        Ok(stored_below)
    }
}
