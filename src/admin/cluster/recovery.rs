//! Recovers a running replicated cluster from the loss of some brokers.

use std::collections::BTreeSet;

use axum::Json;
use axum::extract::State;
use serde_json::{Value, json};

use crate::admin::api::subscriptions;
use crate::admin::http::extract::{Body, Target};
use crate::admin::{Admin, Api};
use crate::cluster::replicated::recovery::survey::Finding;
use crate::types::{ErrorCode, Placement, Refusal, ShardId};

/// A recovered shard may lack some subscriptions, and their consumers would miss its new messages.
async fn complete_subscriptions(admin: Admin, recovered: BTreeSet<ShardId>) -> Result<(), Refusal> {
    let (catalog, is_recovered) =
        (admin.catalog.snapshot(), |one: &Placement| recovered.contains(&one.shard));
    let topics = catalog
        .all_topics()
        .filter(|(name, topic)| name.is_persistent() && topic.partitions().nth(1).is_some());
    let affected = topics.filter(|(_, topic)| topic.partitions().any(|one| is_recovered(&one)));
    for name in Vec::from_iter(affected.map(|(name, _)| name)) {
        subscriptions::complete(&admin, catalog.resolve(name)?, is_recovered).await?;
    }
    Ok(())
}

pub async fn recover(
    State(admin): State<Admin>,
    target: Target,
    Body(body): Body,
) -> Api<Json<Value>> {
    let recovery = admin.cluster.as_ref().and_then(|cluster| cluster.recovery.as_ref());
    let recovery =
        recovery.ok_or_else(|| Refusal::not_found("this broker is not in a replicated cluster"))?;
    let lost = serde_json::from_value::<BTreeSet<u32>>(body).ok().filter(|lost| !lost.is_empty());
    let lost = lost
        .ok_or_else(|| Refusal::malformed("the body must list the numbers of the lost brokers"))?;
    let (mut findings, catalog) = (recovery.survey(&lost)?, admin.catalog.snapshot());
    let is_repeated = findings.is_empty()
        && catalog
            .topology
            .as_ref()
            .is_some_and(|topology| lost.iter().all(|number| topology.has_removed(*number)));
    let recovered = BTreeSet::from_iter(findings.iter().map(|one| one.group));
    let of_catalog = findings.pop_if(|one| one.group == ShardId::CATALOG);
    let mut names = catalog.partition_names_by_shard();
    let shards = Vec::from_iter(findings.into_iter().map(|Finding { group, heir, last_record_ms, .. }| {
        let found = match last_record_ms {
            Some(time_ms) => json!({ "state": "held", "lastRecordMs": time_ms }),
            None => json!({ "state": "missing" }),
        };
        json!({ "shard": group, "broker": heir, "found": found, "partitions": names.remove(&group).unwrap_or_default() })
    }));
    let is_dry_run = target.flag("dryRun");
    if !is_dry_run {
        recovery.carry_out(&lost).await?;
        // The task goes on even if the caller leaves, since a second call would find nothing to recover.
        let completed = tokio::spawn(complete_subscriptions(admin.clone(), recovered)).await;
        completed.expect("a panic aborts the process").map_err(|refusal| {
    let problem = format!("the cluster has been recovered, but some partitions may lack subscriptions, so check those: {refusal}");
    Refusal::new(ErrorCode::OutcomeUnknown, problem)
})?;
    }
    Ok(Json(
        json!({ "shards": shards, "catalogBroker": of_catalog.map(|one| one.heir), "isRecovered": !is_dry_run, "wereRemovedBefore": is_repeated }),
    ))
}
