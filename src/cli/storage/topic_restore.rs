//! `geminga restore --topic`: reads one topic out of a backup, and sends it to a running broker as geo-replication would.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;

use clap::Args;
use futures_lite::future::block_on;
use reqwest::Method;
use serde_json::{Value, json};

use crate::catalog::blueprint::{Blueprint, SubscriptionSetup, Subscriptions};
use crate::catalog::{FileStore, Placement, Snapshot};
use crate::cli::admin::http::{Api, topic_path};
use crate::cli::output::{Report, counted, note, waiting};
use crate::cli::{Endpoints, Exit, Failure};
use crate::client::Replicator;
use crate::engine::replication::cluster_of;
use crate::engine::{BrokerOptions, PartitionStats, Restore};
use crate::format::replica::Replica;
use crate::log::Peek;
use crate::protocol::native::shipment::{MAX_POSITIONS, Position, Progress, Shipment};
use crate::remote::{Tier, TieredDisk};
use crate::runtime::{LocalDisk, clock};
use crate::server::data_dir;
use crate::types::{Offset, PartitionId, ProducerId, TopicName};

#[derive(Args)]
pub struct OneTopic {
    /// Restore only this topic, with its settings, schemas, subscriptions and groups, into a running broker
    #[arg(long)]
    topic: Option<TopicName>,
    /// Give the restored topic this name
    #[arg(long = "as", value_name = "TOPIC", requires = "topic")]
    new_name: Option<String>,
    /// Add the messages to a topic that exists, and leave its settings alone. This also goes on with an interrupted restore
    #[arg(long, requires = "topic")]
    append: bool,
    #[command(flatten)]
    endpoints: Endpoints,
}

/// One partition, as the backup has it.
struct Stored {
    log: Rc<Peek>,
    placement: Placement,
    stats: PartitionStats,
    runs: Vec<Range<Offset>>,
}

impl Stored {
    /// The id by which the broker recognizes what it has been sent before. It differs between backups, because two brokers
    /// that descend from one backup have other messages at the same offsets.
    fn source(&self) -> PartitionId {
        let PartitionStats { end_offset, published_ms, .. } = self.stats;
        PartitionId(
            ProducerId::of_name(&format!("{} {end_offset} {published_ms}", self.placement.id)).0
                as u64,
        )
    }
}

fn read_partitions(
    backup: &Path,
    catalog: &Snapshot,
    name: &TopicName,
) -> Result<Vec<Stored>, Failure> {
    let topic =
        catalog.topic(name).ok().filter(|_| name.is_persistent() && !catalog.is_router(name));
    let topic = topic
        .ok_or_else(|| Failure::failed(format!("the backup has no topic {name} with messages")))?;
    let (tier, mut all) = (Arc::new(Tier::for_survey(backup)), Vec::new());
    for (pool, shard) in
        catalog.shards().filter(|(_, shard)| topic.partitions().any(|one| one.shard == *shard))
    {
        let directory = data_dir::shard_directory(backup, pool, shard);
        let unreadable = |error: String| {
            Failure::failed(format!("cannot read {}: {error}", directory.display()))
        };
        let disk = LocalDisk::blocking(directory.clone())
            .and_then(|local| TieredDisk::new(local, Some(tier.clone())));
        let disk = Rc::new(disk.map_err(|error| unreadable(error.to_string()))?);
        let mut restore = Restore::new(BrokerOptions::FOR_INSPECTION, |partition| {
            catalog.keeps_on(shard, partition)
        });
        let log = Rc::new(
            block_on(Peek::open(disk, &mut restore))
                .map_err(|error| unreadable(error.to_string()))?,
        );
        let mut broker = restore.finish(0);
        for placement in topic.partitions().filter(|one| one.shard == shard) {
            let (stats, runs) = broker.readable_runs(placement.id, clock::now());
            if stats.compacted_messages > 0 && stats.start_offset > 0 {
                return Err(Failure::failed(format!(
                    "{name} has messages that only compaction has kept, which cannot be restored alone; restore the whole backup"
                )));
            }
            all.push(Stored { log: log.clone(), placement, stats, runs });
        }
    }
    Ok(all)
}

/// Creates the topic with its settings, its schemas and its subscriptions.
fn create(
    api: &Api,
    catalog: &Snapshot,
    (from, to): (&TopicName, &TopicName),
    partitions: &[Stored],
) -> Result<(), Failure> {
    let durable = partitions
        .iter()
        .flat_map(|one| &one.stats.subscriptions)
        .filter(|one| one.is_durable && cluster_of(&one.name).is_none());
    let subscriptions = Subscriptions::from_iter(durable.map(|one| {
        let settings = one.queue.as_ref().map(|queue| queue.settings.clone()).unwrap_or_default();
        ((to.clone(), one.name.clone()), SubscriptionSetup::of(settings))
    }));
    let file = Blueprint::of_topic(catalog, from, to).with_subscriptions(subscriptions).to_string();
    api.send(Method::POST, "setup", Some(("application/toml", file.as_bytes()))).map(drop)
}

/// Sends one partition's messages and positions.
struct Sender<'a> {
    replicator: &'a Replicator,
    catalog: &'a Snapshot,
    from: &'a TopicName,
    to: &'a TopicName,
    empty: Shipment,
}

impl Sender<'_> {
    async fn ship(&self, shipment: &Shipment) -> Result<Progress, Failure> {
        let shipped =
            self.replicator.ship(self.to.namespace().tenant(), shipment).await.map_err(|error| {
                let failure = Failure::from(error);
                Failure {
                    message: format!(
                        "{}; to go on, run the command again with --append",
                        failure.message
                    ),
                    ..failure
                }
            });
        shipped?.ok_or_else(|| Failure::failed("the broker is too old to restore one topic"))
    }

    /// Returns how many messages there were. Each value of `floors` becomes the count of the messages below its key.
    async fn send_messages(
        &self,
        stored: &Stored,
        floors: &mut BTreeMap<Offset, u64>,
    ) -> Result<u64, Failure> {
        let (mut count, mut offset) = (0, 0);
        for run in &stored.runs {
            offset = run.start.max(offset);
            while offset < run.end {
                let entries = stored
                    .log
                    .entries(stored.stats.tracks.0, offset..run.end)
                    .await
                    .map_err(Failure::failed)?;
                let mut shipment = self.empty.clone();
                let end = shipment.pack(&entries, (&self.catalog.schemas, self.from), |entry| {
                    Some(Replica::unchanged(entry))
                });
                offset = end.ok_or_else(|| {
                    Failure::failed(format!("the backup lacks offset {offset} of {}", self.from))
                })?;
                for entry in &shipment.entries {
                    for (floor, below) in floors.range_mut(entry.first_offset..) {
                        *below += (floor - entry.first_offset).min(entry.count.into());
                    }
                    count += u64::from(entry.count);
                }
                self.ship(&shipment).await?;
            }
        }
        Ok(count)
    }

    /// Returns how many messages were new to the partition, and whether the positions could be restored.
    async fn send(&self, stored: &Stored) -> Result<(u64, bool), Failure> {
        let own = Vec::from_iter(
            stored.stats.subscriptions.iter().filter(|one| cluster_of(&one.name).is_none()),
        );
        let mut floors = BTreeMap::from_iter(own.iter().map(|one| (one.floor, 0)));
        let before = self.ship(&self.empty).await?.end_offset;
        let count = self.send_messages(stored, &mut floors).await?;
        let Progress { partition, end_offset, time_ms, .. } = self.ship(&self.empty).await?;
        // Counts are offsets only if the partition has no other messages.
        let is_alone = end_offset == count;
        for some in own.chunks(MAX_POSITIONS) {
            let positions = some.iter().map(|one| Position {
                name: one.name.clone(),
                is_group: one.is_group,
                offset: if is_alone { floors[&one.floor] } else { 0 },
                time_ms,
            });
            self.ship(&Shipment {
                positions: positions.collect(),
                target: partition,
                ..self.empty.clone()
            })
            .await?;
        }
        Ok((count.min(end_offset - before), is_alone || own.is_empty()))
    }
}

impl OneTopic {
    pub fn is_chosen(&self) -> bool {
        self.topic.is_some()
    }

    pub fn restore(&self, backup: &Path) -> Result<Report, Failure> {
        let from = self.topic.as_ref().expect("a topic is chosen");
        let to = &self
            .new_name
            .as_deref()
            .map_or(Ok(from.clone()), |name| from.neighbour(name))
            .map_err(Failure::usage)?;
        data_dir::check_catalog_exists(backup).map_err(Failure::failed)?;
        let catalog = FileStore::inspect(backup)
            .and_then(|(items, _)| Snapshot::of(items))
            .map_err(Failure::failed)?;
        let (api, spinner) = (Api::new(&self.endpoints)?, waiting("restoring"));
        let partitions = read_partitions(backup, &catalog, from)?;
        api.check_one_broker()?;
        api.get(&format!("namespaces/{}", to.namespace()))?;
        match api.get(&format!("{}/partitions", topic_path(to))) {
            Ok(_) if self.append => {}
            Ok(_) => {
                return Err(Failure::failed(format!(
                    "{to} exists; choose another name with --as, or add to it with --append"
                )));
            }
            Err(failure)
                if failure.exit == Exit::Failed && failure.message.contains("does not exist") =>
            {
                create(&api, &catalog, (from, to), &partitions)?
            }
            Err(failure) => return Err(failure),
        }
        let count = catalog.resolve(from).map_err(Failure::failed)?.partition_count();
        let messages = crate::cli::block_on(async {
            let (replicator, mut messages) = (Replicator::of(&self.endpoints.connect().await?), 0);
            for stored in &partitions {
                let (index, source) = (stored.placement.index, stored.source());
                let empty = Shipment {
                    topic: to.to_string(),
                    partitions: count,
                    index,
                    source,
                    wants_progress: true,
                    is_restore: true,
                    ..Shipment::default()
                };
                let (sent, has_positions) =
                    Sender { replicator: &replicator, catalog: &catalog, from, to, empty }
                        .send(stored)
                        .await?;
                if !has_positions {
                    note(format_args!(
                        "partition {index} has other messages too, so its subscriptions are not moved"
                    ));
                }
                messages += sent;
            }
            Ok(messages)
        })?;
        if partitions.iter().any(|one| one.stats.horizon > 0) {
            api.call(Method::PUT, &format!("{}/compaction", topic_path(to)), &Value::Null)?;
        }
        drop(spinner);
        let text = format!("restored {} to {to}", counted(messages, "message"));
        Ok(Report { text, json: json!({ "topic": to, "messages": messages }) })
    }
}
