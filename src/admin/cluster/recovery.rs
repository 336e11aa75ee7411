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

fn incomplete(cause: Refusal) -> Refusal {
    let problem = format!(
        "the cluster has been recovered, but some partitions may lack subscriptions, so check those: {cause}"
    );
    Refusal::new(ErrorCode::OutcomeUnknown, problem)
}

fn describe(finding: &Finding, partitions: &[&str]) -> Value {
    let found = match finding.last_record_ms {
        Some(time_ms) => json!({ "state": "held", "lastRecordMs": time_ms }),
        None => json!({ "state": "missing" }),
    };
    json!({ "shard": finding.group, "broker": finding.heir, "found": found, "partitions": partitions })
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
    let (remaining, catalog) = (recovery.survey(&lost)?, admin.catalog.snapshot());
    let findings = remaining.as_deref().unwrap_or_default();
    let is_dry_run = target.flag("dryRun");
    if !is_dry_run {
        recovery.carry_out(&lost, findings).await?;
        let recovered = findings.iter().map(|one| one.group).collect();
        // The task goes on even if the caller leaves, since a second call would find nothing to recover.
        let completed = tokio::spawn(complete_subscriptions(admin.clone(), recovered)).await;
        completed.expect("a panic aborts the process").map_err(incomplete)?;
    }
    let (of_catalog, of_shards): (Vec<&Finding>, _) =
        findings.iter().partition(|one| one.group == ShardId::CATALOG);
    let mut names = catalog.partition_names_by_shard();
    let shards =
        of_shards.iter().map(|one| describe(one, &names.remove(&one.group).unwrap_or_default()));
    Ok(Json(json!({
        "shards": Vec::from_iter(shards),
        "catalogBroker": of_catalog.first().map(|one| one.heir),
        "isRecovered": !is_dry_run,
        "wereRemovedBefore": remaining.is_none(),
    })))
}
