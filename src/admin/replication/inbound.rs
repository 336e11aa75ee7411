//! Stores messages replicated from another cluster. They pass the same checks and rate limits as a
//! producer's batches.

use std::collections::BTreeMap;
use std::time::Duration;

use super::positions;
use crate::admin::Admin;
use crate::admin::api::topics;
use crate::admin::shards::copies;
use crate::catalog::{Change, Labels, SchemaUse};
use crate::engine::internal::{InternalPublish, PublishOutcome};
use crate::format::kafka::Bounds;
use crate::protocol::native::shipment::{Progress, Shipment};
use crate::runtime::clock;
use crate::types::error::quoted;
use crate::types::{ErrorCode, PartitionId, ProducerId, Refusal, TopicName};

/// A shipment is refused if its rate limits are overdrawn by more than this, so that it does not
/// wait while holding its frame's memory.
const MAX_DEBT_MS: u64 = 1000;

/// Finds the local partition with the same index, creating or growing the topic if needed. A
/// non-partitioned topic receives every index. A non-partitioned source maps to partition 0.
async fn counterpart(
    admin: &Admin,
    name: &TopicName,
    partitions: u32,
    index: u32,
) -> Result<PartitionId, Refusal> {
    if admin.catalog.snapshot().topic(name).is_err() {
        match admin
            .change(Change::CreateTopic(
                name.clone(),
                Some(partitions).filter(|count| *count > 0),
                Labels::default(),
            ))
            .await
        {
            Err(refusal) if refusal.code != ErrorCode::AlreadyExists => return Err(refusal),
            _ => {}
        }
    }
    let find = || {
        let catalog = admin.catalog.snapshot();
        catalog.check_not_router(name)?;
        catalog.topic(name).map(|topic| topic.partition(if topic.partitioned { index } else { 0 }))
    };
    let grown =
        if find()?.is_none() { topics::grow_topic(admin, name, partitions).await } else { Ok(()) };
    // Another shipment may have grown the topic first.
    find()?.map(|found| found.id).ok_or_else(|| {
        grown.err().unwrap_or_else(|| Refusal::malformed("the index is beyond the partitions"))
    })
}

fn check_origin(admin: &Admin, shipment: &Shipment, name: &TopicName) -> Result<(), Refusal> {
    if shipment.is_restore {
        return admin.catalog.snapshot().check_served(name.namespace());
    }
    if shipment.destination != admin.cluster_name() {
        return Err(Refusal::not_allowed(format!(
            "the url of cluster {} leads to cluster {}; correct it with `geminga clusters update`",
            quoted(&shipment.destination),
            admin.cluster_name()
        )));
    }
    if !admin.catalog.snapshot().replicas(name).any(|cluster| *cluster == shipment.origin) {
        return Err(Refusal::not_allowed(format!(
            "cluster {} takes no copies of {name} from {}; its namespace there must list both in --replication-clusters",
            admin.cluster_name(),
            quoted(&shipment.origin)
        )));
    }
    Ok(())
}

/// Nothing may be awaited before the shipment has its place in the queue, since the order of arrival is the order of storing.
pub(in crate::admin) async fn receive(
    admin: &Admin,
    shipment: Shipment,
) -> Result<Progress, Refusal> {
    let name: TopicName = shipment.topic.parse()?;
    check_origin(admin, &shipment, &name)?;
    if shipment.entries.is_empty() {
        let id = counterpart(admin, &name, shipment.partitions, shipment.index).await?;
        return positions::receive(admin, id, shipment).await;
    }
    let (source, end) = (ProducerId::replica(&shipment.origin, shipment.source), shipment.end());
    let turn =
        admin.links.arrivals.await_turn((shipment.topic.clone(), source), shipment.follows).await?;
    store(admin, &name, source, shipment).await?;
    turn.finish(end);
    Ok(Progress::default())
}

async fn store(
    admin: &Admin,
    name: &TopicName,
    source: ProducerId,
    shipment: Shipment,
) -> Result<(), Refusal> {
    let Shipment { partitions, index, entries, schemas, .. } = shipment;
    let partition = counterpart(admin, name, partitions, index).await?;

    let config = &admin.site.config;
    let bounds = Bounds {
        max_message_bytes: config.max_message_bytes,
        max_bytes: config.max_converted_bytes(),
        needs_keys: false,
    };
    let check = move || {
        let schemas = schemas.iter().map(|one| Ok((one.version.to_be_bytes(), one.check()?)));
        let schemas: BTreeMap<_, _> = schemas.collect::<Result<_, Refusal>>()?;
        let copies = entries.into_iter().map(|entry| entry.check(bounds));
        Ok::<_, Refusal>((copies.collect::<Result<_, _>>()?, schemas))
    };
    let turn = admin.reads.acquire().await;
    let (copies, schemas) =
        tokio::task::spawn_blocking(check).await.map_err(|_| Refusal::shutting_down())??;
    drop(turn);
    let mut publish = InternalPublish::new(partition, source, copies);
    publish.schemas = copies::renumbering(
        admin,
        &publish,
        |version| schemas.get(version).cloned(),
        SchemaUse::Copy,
    )
    .await?;

    let (catalog, now_ms, (count, size_bytes)) =
        (admin.catalog.snapshot(), clock::steady_ms(), publish.size());
    let rate_limiters =
        catalog.partition(partition).map(|found| catalog.publish_meters(found)).unwrap_or_default();
    if rate_limiters.iter().any(|rate_limiter| {
        rate_limiter.available(now_ms).is_err_and(|due_ms| due_ms > now_ms + MAX_DEBT_MS)
    }) {
        return Err(Refusal::new(
            ErrorCode::Held,
            format!("{name} is over a publish rate on cluster {}", admin.cluster_name()),
        ));
    }
    let due_ms = rate_limiters
        .iter()
        .map(|rate_limiter| rate_limiter.pay(0, count, size_bytes as u64, now_ms))
        .max()
        .unwrap_or(0);
    drop(catalog);
    if due_ms > now_ms {
        tokio::time::sleep(Duration::from_millis((due_ms - now_ms).min(MAX_DEBT_MS))).await;
    }
    PublishOutcome::from(admin.publish(publish).await?).refusal.map_or(Ok(()), Err)
}
