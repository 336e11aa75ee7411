//! Disk usage of the data directory as the file system counts it, and what keeps the space in use.

use std::collections::BTreeMap;
use std::path::Path;

use axum::Json;
use axum::extract::State;
use futures_util::future::join_all;
use serde_json::{Value, json};

use crate::admin::http::extract::Target;
use crate::admin::http::routes::Need::SuperUser;
use crate::admin::http::routes::Routes;
use crate::admin::shards::descriptions::BatchSize;
use crate::admin::{Admin, Api, answer};
use crate::cluster::PeerRequest;
use crate::engine::{AdminOp, EventKind, PartitionStats};
use crate::log::RESERVE;
use crate::runtime::{files, host};
use crate::server::data_dir::{POOLS, SHARDS};
use crate::types::{ErrorCode, Refusal, ShardId, TopicName};

const DEFAULT_TOP: usize = 20;

pub(in crate::admin) fn routes(routes: &mut Routes) {
    routes.at("/broker-stats/disk").get(SuperUser, usage);
}

#[derive(Default)]
struct Files {
    total_bytes: u64,
    /// The size of segments and packs. The next two fields cover their indexes and the reserves.
    log_bytes: u64,
    index_bytes: u64,
    reserve_bytes: u64,
    by_shard: BTreeMap<u32, u64>,
    free_bytes: u64,
    has_stubs: bool,
}

fn measure(data_dir: &Path) -> std::io::Result<Files> {
    let free_bytes = host::space_of(&std::fs::File::open(data_dir)?)?.free_bytes;
    let (mut found, shards, pools) =
        (Files { free_bytes, ..Files::default() }, data_dir.join(SHARDS), data_dir.join(POOLS));
    files::each_size(data_dir, &mut |path, size_bytes| {
        found.total_bytes += size_bytes;
        let in_pool = || path.strip_prefix(&pools).ok()?.iter().nth(1);
        let directory =
            path.strip_prefix(&shards).ok().and_then(|rest| rest.iter().next()).or_else(in_pool);
        let Some(shard) = directory.and_then(|name| name.to_str()?.parse().ok()) else { return };
        *found.by_shard.entry(shard).or_default() += size_bytes;
        match path.extension().and_then(|ending| ending.to_str()) {
            Some("seg" | "pack") => found.log_bytes += size_bytes,
            Some("idx" | "pdx") => found.index_bytes += size_bytes,
            Some("remote") => found.has_stubs = true,
            _ if path.ends_with(RESERVE) => found.reserve_bytes += size_bytes,
            _ => {}
        }
    })?;
    Ok(found)
}

/// What one topic holds, and why.
#[derive(Default)]
struct TopicUsage {
    stored_bytes: u64,
    compacted_bytes: u64,
    /// The backlog of each partition's slowest subscription, summed by subscription name.
    backlog_bytes: BTreeMap<String, u64>,
}

impl TopicUsage {
    fn add(&mut self, stats: PartitionStats) {
        self.stored_bytes += stats.stored_bytes;
        self.compacted_bytes += stats.compacted_bytes;
        let behind =
            stats.subscriptions.into_iter().filter(|one| one.is_durable && one.backlog_bytes > 0);
        if let Some(slowest) = behind.min_by_key(|one| one.floor) {
            *self.backlog_bytes.entry(slowest.name).or_default() += slowest.backlog_bytes;
        }
    }

    fn to_json(&self, name: &TopicName) -> Value {
        let backlog_bytes: u64 = self.backlog_bytes.values().sum();
        json!({
            "topic": name.to_string(),
            "storedBytes": self.stored_bytes,
            "backlogBytes": backlog_bytes,
            "pinnedBy": self.backlog_bytes,
            "compactedBytes": self.compacted_bytes,
            "retainedBytes": self.stored_bytes.saturating_sub(backlog_bytes + self.compacted_bytes),
        })
    }
}

/// The topics that hold anything, the largest first.
async fn retained(admin: &Admin) -> Result<Vec<(TopicName, TopicUsage)>, Refusal> {
    let catalog = admin.catalog.snapshot();
    let stored = catalog.all_topics().filter(|(name, _)| name.is_persistent());
    let partitions: Vec<_> =
        stored.flat_map(|(name, topic)| topic.partitions().map(move |one| (name, one))).collect();
    let mut topics = BTreeMap::<_, TopicUsage>::new();
    let (mut left, mut batch) = (&partitions[..], BatchSize::up_to(128));
    while !left.is_empty() {
        let some = batch.take(&mut left);
        let answers =
            join_all(some.iter().map(|(_, one)| admin.run_on(*one, AdminOp::Describe))).await;
        batch.adjust(answers.iter().map(|answer| match answer {
            Ok(EventKind::Described(stats)) => stats.item_count,
            _ => 0,
        }));
        for ((name, _), answer) in some.iter().zip(answers) {
            match answer {
                Ok(EventKind::Described(stats)) if stats.stored_bytes > 0 => {
                    topics.entry(*name).or_default().add(*stats)
                }
                Err(refusal) if refusal.code != ErrorCode::NotFound => return Err(refusal),
                _ => {}
            }
        }
    }
    let mut topics: Vec<_> =
        topics.into_iter().map(|(name, holding)| (name.clone(), holding)).collect();
    topics.sort_by_key(|(_, holding)| std::cmp::Reverse(holding.stored_bytes));
    Ok(topics)
}

async fn usage(State(admin): State<Admin>, target: Target) -> Api<Json<Value>> {
    let top = target
        .query("top")
        .map_or(Ok(DEFAULT_TOP), str::parse)
        .map_err(|_| Refusal::malformed("top must be a whole number"))?;
    let (topics, data_dir) = (retained(&admin).await?, admin.site.config.data_dir.clone());
    let measured = tokio::task::spawn_blocking(move || measure(&data_dir))
        .await
        .map_err(|_| Refusal::shutting_down())?;
    let files = measured.map_err(|error| {
        Refusal::new(ErrorCode::Unavailable, format!("cannot measure the data directory: {error}"))
    })?;
    let (mut shards, mut live_bytes) = (Vec::new(), 0);
    let catalog = admin.catalog.snapshot();
    for (pool, ShardId(shard)) in catalog.shards().collect::<Vec<_>>() {
        let own_bytes: u64 = match admin.other_owner(ShardId(shard))? {
            None => answer(|reply| admin.cores.live_bytes(ShardId(shard), reply)).await?,
            Some(owner) => admin.ask(&owner, &PeerRequest::LiveBytes(ShardId(shard))).await?,
        };
        live_bytes += own_bytes;
        shards.push(json!({ "shard": shard, "pool": pool, "totalBytes": files.by_shard.get(&shard), "liveBytes": own_bytes }));
    }
    // Entries may be in an object store, or have been added since the files were measured.
    let away_bytes = live_bytes.saturating_sub(files.log_bytes)
        * u64::from(admin.catalog.snapshot().is_stateless() || files.has_stubs);
    let live_bytes = live_bytes.min(files.log_bytes);
    Ok(Json(json!({
        "dataDir": admin.site.config.data_dir.to_string_lossy(),
        "totalBytes": files.total_bytes,
        "freeBytes": files.free_bytes,
        "liveBytes": live_bytes,
        "elsewhereBytes": away_bytes,
        "slackBytes": files.log_bytes - live_bytes,
        "indexBytes": files.index_bytes,
        "reserveBytes": files.reserve_bytes,
        "otherBytes": files.total_bytes - files.log_bytes - files.index_bytes - files.reserve_bytes,
        "backupsRunning": admin.backups.count(),
        "shards": shards,
        "topicCount": topics.len(),
        "topics": topics.iter().take(top).map(|(name, holding)| holding.to_json(name)).collect::<Vec<_>>(),
    })))
}
