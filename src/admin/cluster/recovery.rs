//! Recovers a running replicated cluster from the loss of some brokers.

use std::collections::BTreeSet;

use axum::Json;
use axum::extract::State;
use serde_json::{Value, json};

use crate::admin::http::extract::{Body, Target};
use crate::admin::{Admin, Api};
use crate::cluster::replicated::recovery::survey::Finding;
use crate::types::{Refusal, ShardId};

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
    }
    Ok(Json(
        json!({ "shards": shards, "catalogBroker": of_catalog.map(|one| one.heir), "isRecovered": !is_dry_run }),
    ))
}
