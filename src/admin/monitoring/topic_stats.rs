//! Figures for every topic at once, for metrics and the console.
//!
//! The cores are asked a few partitions at a time. A result that was costly is cached for long
//! enough that collecting needs about a hundredth of one CPU, however many topics there are and
//! however many people watch.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use futures_util::future::{join_all, try_join_all};
use serde::Serialize;

use crate::admin::kafka::lag;
use crate::admin::kafka::uncommitted_groups;
use crate::admin::shards::descriptions::BatchSize;
use crate::admin::{Admin, answer};
use crate::auth::Principal;
use crate::catalog::{Placement, Right, Snapshot, Use};
use crate::cluster::PeerRequest;
use crate::engine::{AdminOp, EventKind, Lag, PartitionSummary, Traffic, Usage};
use crate::log::AppendTime;
use crate::quota::Level;
use crate::runtime::{clock, host};
use crate::types::transaction::TransactionId;
use crate::types::{NamespaceName, Offset, PartitionId, Refusal, ShardId, TopicName};

const PARTITIONS_AT_ONCE: usize = 512;
const CHEAP: Duration = Duration::from_millis(2);
const REUSE_FACTOR: u32 = 100;
/// The shortest and longest windows over which rates are computed. The cache's reuse time is added
/// to the longest.
const RATE_SPANS: [Duration; 2] = [Duration::from_millis(900), Duration::from_secs(70)];
/// How many backlog ages are looked up on disk for one response. The other ages are lower bounds
/// until a later response.
const MAX_LOOKUPS: usize = 16;

/// Which shards are counted. On a single broker the two choices are the same.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reach {
    Broker,
    Cluster,
}

/// The statistics of one topic, or the sum over several topics.
#[derive(Clone, Copy, Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Figures {
    pub topics: u64,
    pub partitions: u64,
    /// Since each partition was opened on its shard.
    #[serde(skip)]
    pub traffic: Traffic,
    pub messages_in_per_s: f64,
    pub bytes_in_per_s: f64,
    pub messages_out_per_s: f64,
    pub bytes_out_per_s: f64,
    pub stored_bytes: u64,
    pub producers: u64,
    pub consumers: u64,
    pub subscriptions: u64,
    pub unacked: u64,
    /// The sum of all subscriptions' backlogs, in messages.
    pub backlog: u64,
    /// The sum, over partitions, of the slowest subscription's backlog.
    pub backlog_bytes: u64,
    /// Each transaction counts on every partition that it has joined.
    pub open_transactions: u64,
    /// This field and the following are the maximum over all partitions.
    pub backlog_age_ms: u64,
    pub backlog_quota_used: f64,
    /// The age of the oldest transaction that holds readers back.
    pub transaction_age_ms: u64,
}

impl Figures {
    pub fn add(&mut self, other: &Self) {
        macro_rules! add { ($($field:ident)*) => { $(self.$field += other.$field;)* }; }
        add!(topics partitions messages_in_per_s bytes_in_per_s messages_out_per_s bytes_out_per_s stored_bytes);
        add!(producers consumers subscriptions unacked backlog backlog_bytes open_transactions);
        self.transaction_age_ms = self.transaction_age_ms.max(other.transaction_age_ms);
        self.traffic += &other.traffic;
        self.backlog_age_ms = self.backlog_age_ms.max(other.backlog_age_ms);
        self.backlog_quota_used = self.backlog_quota_used.max(other.backlog_quota_used);
    }
}

/// A subscription, over its topic's partitions.
#[derive(Default)]
pub struct Backlog {
    pub name: String,
    pub messages: u64,
    pub age_ms: u64,
    pub unacked: u64,
    pub consumers: u64,
}

pub struct TopicRow {
    pub name: Arc<TopicName>,
    pub is_router: bool,
    has_grants: bool,
    /// The id of the topic's first partition, which tells it from a later topic of the same name.
    id: PartitionId,
    pub figures: Figures,
    /// The oldest transaction that holds readers back.
    pub blocking_transaction: Option<TransactionId>,
    pub subscriptions: Vec<Backlog>,
}

pub struct NamespaceRow {
    pub name: NamespaceName,
    pub account: u32,
    pub figures: Figures,
    pub topics: Vec<TopicRow>,
}

/// The statistics of all namespaces and topics at one moment.
pub struct TopicStats {
    pub taken_ms: u64,
    pub has_rates: bool,
    pub namespaces: Vec<NamespaceRow>,
}

/// What one role may see of a namespace.
pub struct Visible<'a> {
    pub namespace: &'a NamespaceRow,
    /// The topics that the role may see, or `None` if it may see the whole namespace.
    pub only: Option<Vec<&'a TopicRow>>,
}

impl<'a> Visible<'a> {
    pub fn topics(&self) -> impl Iterator<Item = &'a TopicRow> {
        let all = if self.only.is_none() { &self.namespace.topics[..] } else { &[] };
        all.iter().chain(self.only.iter().flatten().copied())
    }

    pub fn figures(&self) -> Figures {
        let Some(only) = &self.only else { return self.namespace.figures };
        only.iter().fold(Figures::default(), |mut sum, topic| {
            sum.add(&topic.figures);
            sum
        })
    }
}

impl TopicStats {
    /// Filters by the current catalog, so that a revoked grant no longer shows cached statistics.
    pub fn visible_to<'a>(&'a self, who: &Principal, catalog: &Snapshot) -> Vec<Visible<'a>> {
        let visible = |namespace: &'a NamespaceRow| {
            // A namespace that was deleted and recreated may belong to someone else.
            catalog
                .namespace(&namespace.name)
                .ok()?
                .budget
                .as_ref()
                .filter(|budget| budget.account.id == namespace.account)?;
            if catalog.authorize(who, Right::Namespace(&namespace.name, Use::See)).is_ok() {
                return Some(Visible { namespace, only: None });
            }
            let has_acls = catalog.has_acls(who, &namespace.name);
            let is_granted = |topic: &&TopicRow| {
                (topic.has_grants || has_acls)
                    && catalog.partition(topic.id).is_some()
                    && catalog.authorize(who, Right::Topic(&topic.name, Use::See)).is_ok()
            };
            let only: Vec<_> = namespace.topics.iter().filter(is_granted).collect();
            (!only.is_empty()).then_some(Visible { namespace, only: Some(only) })
        };
        self.namespaces.iter().filter_map(visible).collect()
    }
}

/// The traffic counters at one instant, for the topics that have had traffic.
struct Mark(Instant, HashMap<PartitionId, Traffic>);

/// The latest [`TopicStats`], and the earlier counters that rates are computed from.
#[derive(Default)]
pub struct StatsCache {
    latest: Option<(Arc<TopicStats>, Instant)>,
    reuse: Duration,
    /// Two samples. Rates are measured from the older sample.
    marks: [Option<Mark>; 2],
}

impl StatsCache {
    fn add_rates(&mut self, topic_stats: &mut TopicStats, at: Instant) {
        if self.marks[1].as_ref().is_none_or(|Mark(then, _)| at - *then >= RATE_SPANS[0]) {
            let topics = topic_stats.namespaces.iter().flat_map(|namespace| &namespace.topics);
            let used = topics
                .map(|topic| (topic.id, topic.figures.traffic))
                .filter(|(_, traffic)| *traffic != Traffic::default());
            self.marks = [self.marks[1].take(), Some(Mark(at, used.collect()))];
        }
        let mark =
            self.marks[0].as_ref().filter(|Mark(then, _)| at - *then <= RATE_SPANS[1] + self.reuse);
        topic_stats.has_rates = mark.is_some();
        for namespace in &mut topic_stats.namespaces {
            for TopicRow { id, figures, .. } in &mut namespace.topics {
                if let Some(Mark(then, traffic)) =
                    mark.filter(|_| figures.traffic != Traffic::default())
                {
                    let now = figures.traffic;
                    let before = traffic.get(id).copied().unwrap_or_default();
                    let rate = |field: fn(Traffic) -> u64| {
                        field(now).saturating_sub(field(before)) as f64 / (at - *then).as_secs_f64()
                    };
                    figures.messages_in_per_s = rate(|one| one.messages_in);
                    figures.bytes_in_per_s = rate(|one| one.bytes_in);
                    figures.messages_out_per_s = rate(|one| one.messages_out);
                    figures.bytes_out_per_s = rate(|one| one.bytes_out);
                }
                namespace.figures.add(figures);
            }
        }
    }
}

impl TopicRow {
    fn add(&mut self, reading: PartitionSummary, now_ms: u64) {
        let PartitionSummary { traffic, stored_bytes, producers, subscriptions, quotas, .. } =
            reading;
        let PartitionSummary { open_transactions, blocking_transaction, .. } = reading;
        let transaction_age_ms =
            blocking_transaction.map_or(0, |id| now_ms.saturating_sub(id.started_ms()));
        self.blocking_transaction =
            self.blocking_transaction.into_iter().chain(blocking_transaction).min();
        let mut own = Figures {
            traffic,
            stored_bytes,
            producers,
            open_transactions,
            transaction_age_ms,
            ..Figures::default()
        };
        for Lag { name, is_durable, backlog, backlog_bytes, unacked, consumers, oldest } in
            subscriptions
        {
            let age_ms = oldest.map_or(0, |(_, time)| now_ms.saturating_sub(time.unix_ms()));
            let used = quotas
                .into_iter()
                .zip([backlog_bytes, age_ms])
                .filter_map(|(most, used)| Some(used as f64 / most?.max(1) as f64));
            let backlog_quota_used = used.filter(|_| is_durable).fold(0.0, f64::max);
            own.add(&Figures {
                backlog,
                unacked,
                consumers,
                backlog_age_ms: age_ms,
                backlog_quota_used,
                ..Figures::default()
            });
            own.backlog_bytes = own.backlog_bytes.max(backlog_bytes);
            let at = self
                .subscriptions
                .binary_search_by(|known| known.name.cmp(&name))
                .unwrap_or_else(|at| {
                    self.subscriptions.reserve_exact(usize::from(self.subscriptions.is_empty()));
                    self.subscriptions.insert(at, Backlog { name, ..Backlog::default() });
                    own.subscriptions += 1;
                    at
                });
            let sum = &mut self.subscriptions[at];
            sum.messages += backlog;
            sum.unacked += unacked;
            sum.consumers += consumers;
            sum.age_ms = sum.age_ms.max(age_ms);
        }
        self.figures.add(&own);
    }
}

/// Adds the groups that have no commit on this partition. `groups` and `partitions` are the groups
/// and the partition count of the whole topic.
fn add_uncommitted_groups(
    reading: &mut PartitionSummary,
    groups: &BTreeSet<String>,
    partitions: u64,
) {
    let Some(lag) = reading.uncommitted_group.take() else { return };
    let present = reading.subscriptions.iter().map(|one| &one.name);
    let missing = uncommitted_groups(groups.iter(), partitions, present);
    reading.subscriptions.extend(missing.into_iter().map(|name| Lag { name, ..lag.clone() }));
}

/// A partition, with the indexes of its namespace's row and its topic's row.
type Place = (Placement, usize, usize);

/// Builds empty rows and lists each shard's partitions, yielding to other requests as it works.
async fn outline(
    catalog: &Snapshot,
    reach: Reach,
) -> (Vec<NamespaceRow>, BTreeMap<ShardId, Vec<Place>>) {
    let (mut rows, mut places) = (Vec::new(), BTreeMap::<_, Vec<_>>::new());
    for (name, namespace) in catalog.all_namespaces() {
        let mut topics = Vec::new();
        for (topic_name, topic) in catalog.topics(name) {
            let Some((id, first)) =
                topic.partition(0).and_then(|first| Some((first.id, catalog.partition(first.id)?)))
            else {
                continue;
            };
            let mut partitions = 0;
            for one in topic
                .partitions()
                .filter(|one| reach == Reach::Cluster || catalog.serves(one.shard))
            {
                places.entry(one.shard).or_default().push((one, rows.len(), topics.len()));
                partitions += 1;
            }
            if partitions == 0 {
                continue;
            }
            topics.push(TopicRow {
                name: first.topic.clone(),
                is_router: catalog.is_router(topic_name),
                has_grants: !topic.grants.is_empty(),
                id,
                figures: Figures { topics: 1, partitions, ..Figures::default() },
                blocking_transaction: None,
                subscriptions: Vec::new(),
            });
            tokio::task::coop::consume_budget().await;
        }
        let account = namespace.budget.as_ref().map_or(0, |budget| budget.account.id);
        rows.push(NamespaceRow {
            name: name.clone(),
            account,
            figures: Figures::default(),
            topics,
        });
    }
    (rows, places)
}

async fn readings(
    admin: &Admin,
    shard: ShardId,
    ids: Vec<PartitionId>,
) -> Result<(Vec<Option<PartitionSummary>>, Duration), Refusal> {
    match admin.other_owner(shard)? {
        None => answer(|reply| admin.cores.readings(shard, ids, reply)).await,
        Some(owner) => admin.ask(&owner, &PeerRequest::Readings(shard, ids)).await,
    }
}

/// Collects statistics, or returns cached ones. A shard that is moving between brokers counts
/// as empty.
pub(in crate::admin) async fn topic_stats(
    admin: &Admin,
    reach: Reach,
) -> Result<Arc<TopicStats>, Refusal> {
    let mut stats_cache =
        admin.stats_caches[if admin.cluster.is_some() { reach as usize } else { 0 }].lock().await;
    if let Some((topic_stats, _)) =
        stats_cache.latest.as_ref().filter(|(_, at)| at.elapsed() < stats_cache.reuse)
    {
        return Ok(topic_stats.clone());
    }
    let (own_before, mut cost, mut lookups) = (host::thread_time(), Duration::ZERO, 0);
    stats_cache.latest = None;
    let (mut namespaces, places) = outline(&admin.catalog.snapshot(), reach).await;
    let shards = Vec::from_iter(admin.catalog.snapshot().shards().map(|(_, shard)| shard));
    let groups = lag::groups_by_topic(admin, shards, "").await;
    let (at, taken_ms) = (Instant::now(), clock::now().unix_ms);
    let mut parts = Vec::from_iter(places.iter().map(|(shard, all)| (*shard, &all[..])));
    let mut batch = BatchSize::up_to(PARTITIONS_AT_ONCE);
    while let Some((shard, mut left)) = parts.pop() {
        let some = batch.take(&mut left);
        parts.extend((!left.is_empty()).then_some((shard, left)));
        let ids = some.iter().map(|(partition, ..)| partition.id).collect();
        let (readings, spent) = match readings(admin, shard, ids).await {
            Err(_) if admin.cluster.is_some() => {
                parts.retain(|(other, _)| *other != shard);
                continue;
            }
            found => found?,
        };
        batch.adjust(readings.iter().flatten().map(|reading| reading.subscriptions.len()));
        cost += spent;
        for (&(partition, namespace, topic), reading) in some.iter().zip(readings) {
            let Some(mut reading) = reading else { continue };
            let row = &namespaces[namespace].topics[topic];
            if let Some(names) = groups.get(&*row.name) {
                add_uncommitted_groups(&mut reading, names, row.figures.partitions);
                tokio::task::coop::consume_budget().await;
            }
            for lag in &mut reading.subscriptions {
                if let Some((offset, time)) = &mut lag.oldest {
                    look_up_exact_append_time(admin, partition, *offset, time, &mut lookups).await;
                }
            }
            namespaces[namespace].topics[topic].add(reading, taken_ms);
        }
    }
    let mut topic_stats = TopicStats { taken_ms, has_rates: false, namespaces };
    stats_cache.add_rates(&mut topic_stats, at);
    cost += host::thread_time() - own_before;
    stats_cache.reuse = cost.saturating_sub(CHEAP) * REUSE_FACTOR;
    Ok(stats_cache.latest.insert((topic_stats.into(), Instant::now())).0.clone())
}

/// Makes the time of the message at `offset` exact, unless `lookups` have reached their limit.
pub(in crate::admin) async fn look_up_exact_append_time(
    admin: &Admin,
    partition: Placement,
    offset: Offset,
    time: &mut AppendTime,
    lookups: &mut usize,
) {
    if !time.is_exact && *lookups < MAX_LOOKUPS {
        *lookups += 1;
        if let Ok(EventKind::Found(Some((_, entry)))) =
            admin.run_on(partition, AdminOp::Read { offset }).await
        {
            time.timeline_ms = entry.header.timeline_ms();
            time.is_exact = true;
        }
    }
}

/// Returns each namespace's usage, by account id. Usage is cheap to collect, so it is not
/// cached.
pub(in crate::admin) async fn usages(
    admin: &Admin,
    reach: Reach,
) -> Result<HashMap<u32, Usage>, Refusal> {
    let (catalog, mut all) = (admin.catalog.snapshot(), HashMap::<_, Usage>::default());
    let asked =
        (0..admin.cores.count()).map(|core| answer(move |reply| admin.cores.usages(core, reply)));
    for (account, usage) in try_join_all(asked).await?.iter().flatten() {
        *all.entry(*account).or_default() += usage;
    }

    let owner_table = catalog.owner_table().filter(|_| reach == Reach::Cluster).unwrap_or_default();
    let asked = owner_table
        .others()
        .map(|other| admin.ask::<Vec<(NamespaceName, Usage)>>(other, &PeerRequest::Usages));
    for (name, usage) in join_all(Vec::from_iter(asked)).await.into_iter().flatten().flatten() {
        if let Some(budget) = catalog.budget_at(&Level::Namespace(name)) {
            *all.entry(budget.account.id).or_default() += &usage;
        }
    }
    Ok(all)
}
