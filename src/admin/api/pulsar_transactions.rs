//! Pulsar's routes that inspect and abort transactions. They also show the transactions of other protocols.

use std::ops::Range;

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use futures_util::future::try_join_all;
use serde_json::{Map, Value, json};

use super::brokers;
use super::transactions::{self, Listed, MAX_LISTED, Parts, not_open, oldest_on, parts_on};
use crate::admin::http::extract::Target;
use crate::admin::http::routes::Need::{See, SuperUser};
use crate::admin::http::routes::Routes;
use crate::admin::{Admin, Api, ApiError};
use crate::catalog::Placement;
use crate::engine::transactions::{PendingAckStats, TransactionPart, TransactionState};
use crate::engine::{AdminOp, EventKind, no_subscription};
use crate::runtime::clock;
use crate::types::transaction::{COORDINATORS, Outcome, TransactionId};
use crate::types::{ErrorCode, Offset, Refusal};

pub(in crate::admin) fn routes(routes: &mut Routes) {
    routes.prefix = "/admin/v3/transactions";
    let (topic, id) = ("{tenant}/{namespace}/{topic}", "{high}/{low}");
    let subscription = format!("{topic}/{{subscription}}");
    routes.at("/coordinators").get(SuperUser, coordinators);
    routes.at("/coordinatorStats").get(SuperUser, coordinator_stats);
    routes.at(format!("/transactionMetadata/{id}")).get(SuperUser, metadata);
    routes.at("/slowTransactions/{age}").get(SuperUser, slow);
    routes.at(format!("/abortTransaction/{id}")).post(SuperUser, abort);
    routes.at(format!("/transactionBufferStats/{topic}")).get(See, buffer_stats);
    routes.at(format!("/transactionInBufferStats/{topic}/{id}")).get(See, in_buffer);
    routes.at(format!("/pendingAckStats/{subscription}")).get(See, pending_ack_stats);
    routes
        .at(format!("/transactionInPendingAckStats/{subscription}/{id}"))
        .get(See, in_pending_acks);
    routes
        .at(format!("/positionStatsInPendingAck/{subscription}/{{ledger}}/{{entry}}"))
        .get(See, position);

    let no_ledgers = async || ApiError::refused("transactions have no ledgers of their own here");
    routes.at("/coordinatorInternalStats/{coordinator}").get(SuperUser, no_ledgers);
    routes.at(format!("/transactionBufferInternalStats/{topic}")).get(See, no_ledgers);
    routes.at(format!("/pendingAckInternalStats/{subscription}")).get(See, no_ledgers);
    let fixed = async || {
        ApiError::refused(format!("there are always {COORDINATORS} transaction coordinators"))
    };
    routes.at("/transactionCoordinator/replicas").post(SuperUser, fixed);
}

fn id_in(target: &Target) -> Result<TransactionId, Refusal> {
    let (high, low) = (target.number("high")?, target.number("low")?);
    TransactionId::new(high, low)
        .ok_or_else(|| Refusal::not_found(format!("there is no transaction {high}:{low}")))
}

/// The coordinator that the query names, or else all of them.
fn chosen_coordinators(target: &Target) -> Result<Range<u32>, Refusal> {
    match target.count("coordinatorId")? {
        None => Ok(0..COORDINATORS),
        Some(index) if index < COORDINATORS.into() => Ok(index as u32..index as u32 + 1),
        Some(index) => {
            Err(Refusal::not_found(format!("there is no transaction coordinator {index}")))
        }
    }
}

fn partition_in(admin: &Admin, target: &Target) -> Api<Placement> {
    let topic = admin.catalog.snapshot().resolve(&target.topic()?)?;
    if topic.partitioned {
        return Err(Refusal::not_allowed(format!(
            "topic {} has partitions; name one of them",
            topic.name
        ))
        .into());
    }
    Ok(topic.partitions[0])
}

/// A message id, or the one before the first if `offset` is `None`.
fn position_of(partition: Placement, offset: Option<Offset>) -> String {
    format!("{}:{}", partition.id, offset.map_or(-1, u64::cast_signed))
}

async fn coordinators(State(admin): State<Admin>, target: Target) -> Api<Json<Vec<Value>>> {
    let mut all = Vec::new();
    for index in 0..COORDINATORS {
        let shard = admin.transaction_coordinator(index).await?.shard;
        let [plain, tls, ..] = brokers::urls_of_owner(&admin, &target, shard).await?;
        all.push(json!({ "id": index, "brokerServiceUrl": plain.or(tls) }));
    }
    Ok(Json(all))
}

async fn coordinator_stats(State(admin): State<Admin>, target: Target) -> Api<Json<Value>> {
    let chosen = chosen_coordinators(&target)?;
    let lists =
        try_join_all(chosen.clone().map(|index| oldest_on(&admin, index, u64::MAX, 1))).await?;
    let mut stats = lists.into_iter().map(|Listed { transactions, count, last_serial }| {
        let ended = transactions.first().map_or(last_serial, |oldest| oldest.id.serial() - 1);
        json!({ "state": "Ready", "leastSigBits": last_serial, "lowWaterMark": ended, "ongoingTxnSize": count })
    });
    Ok(Json(match target.query("coordinatorId") {
        Some(_) => stats.next().unwrap_or_default(),
        None => Map::from_iter(chosen.map(|index| index.to_string()).zip(stats)).into(),
    }))
}

fn buffer_json(partition: Placement, part: Option<&TransactionPart>) -> Value {
    let start =
        part.and_then(|part| part.first_offset).map(|offset| position_of(partition, Some(offset)));
    json!({ "startPosition": start, "aborted": false })
}

fn pending_json(partition: Placement, acks: Option<&PendingAckStats>) -> Value {
    let last = acks.filter(|acks| acks.is_cumulative).and_then(|acks| acks.ranges.last());
    json!({ "cumulativeAckPosition": last.map(|run| position_of(partition, Some(run.end - 1))) })
}

/// The transaction's id as Pulsar prints it, and its description.
async fn describe(admin: &Admin, state: TransactionState) -> Result<(String, Value), Refusal> {
    let (catalog, mut produced, mut acked) = (admin.catalog.snapshot(), Map::new(), Map::new());
    for (id, found) in state.partitions.iter().filter_map(|id| Some((*id, catalog.partition(*id)?)))
    {
        let partition = Placement { id, shard: found.shard, index: found.index.unwrap_or(0) };
        let part = match parts_on(admin, partition, Some(state.id), 1).await {
            Err(deleted) if deleted.code == ErrorCode::NotFound => continue,
            found => found?.parts.pop(),
        };
        let Some(part) = part else { continue };
        if part.messages > 0 {
            produced.insert(found.name.to_string(), buffer_json(partition, Some(&part)));
        }
        if !part.acks.is_empty() {
            let each = part
                .acks
                .iter()
                .map(|one| (one.subscription.clone(), pending_json(partition, Some(one))));
            acked.insert(found.name.to_string(), Map::from_iter(each).into());
        }
    }
    let id = format!("({},{})", state.id.coordinator(), state.id.serial());
    let json = json!({
        "txnId": id,
        "status": match state.outcome {
            None => "OPEN",
            Some(Outcome::Commit) => "COMMITTING",
            Some(Outcome::Abort) => "ABORTING",
        },
        "openTimestamp": state.started_ms,
        // Pulsar has the timeout here, and not a time.
        "timeoutAt": state.timeout_ms,
        "producedPartitions": produced,
        "ackedPartitions": acked,
        "owner": Some(state.role).filter(|role| !role.is_empty()),
    });
    Ok((id, json))
}

async fn metadata(State(admin): State<Admin>, target: Target) -> Api<Json<Value>> {
    let id = id_in(&target)?;
    let state = transactions::find(&admin, id).await?.ok_or_else(|| not_open(id))?;
    Ok(Json(describe(&admin, state).await?.1))
}

async fn slow(State(admin): State<Admin>, target: Target) -> Api<Json<Map<String, Value>>> {
    let before_ms = clock::now().unix_ms.saturating_sub(target.number("age")?);
    let mut all = Map::new();
    for index in chosen_coordinators(&target)? {
        let old = oldest_on(&admin, index, before_ms, MAX_LISTED).await?.transactions;
        all.extend(try_join_all(old.into_iter().map(|state| describe(&admin, state))).await?);
    }
    Ok(Json(all))
}

async fn abort(State(admin): State<Admin>, target: Target) -> Api<StatusCode> {
    transactions::abort(&admin, id_in(&target)?).await
}

async fn buffer_stats(State(admin): State<Admin>, target: Target) -> Api<Json<Value>> {
    let partition = partition_in(&admin, &target)?;
    let Parts { parts, visible_end } = parts_on(&admin, partition, None, usize::MAX).await?;
    Ok(Json(json!({
        "state": "Ready",
        "maxReadPosition": position_of(partition, visible_end.checked_sub(1)),
        "ongoingTxnSize": parts.iter().filter(|part| part.messages > 0).count(),
    })))
}

async fn in_buffer(State(admin): State<Admin>, target: Target) -> Api<Json<Value>> {
    let partition = partition_in(&admin, &target)?;
    let found = parts_on(&admin, partition, Some(id_in(&target)?), 1).await?;
    Ok(Json(buffer_json(partition, found.parts.first())))
}

/// The acks of open transactions on one subscription.
struct PendingAcks {
    partition: Placement,
    /// The subscription's first unacked offset.
    floor: Offset,
    by_transaction: Vec<PendingAckStats>,
}

async fn pending_acks(
    admin: &Admin,
    target: &Target,
    only: Option<TransactionId>,
) -> Api<PendingAcks> {
    let (partition, name) = (partition_in(admin, target)?, target.part("subscription"));
    let floor = match admin.run_on(partition, AdminOp::DescribeOnly(Some(name.into()))).await? {
        EventKind::Described(stats) => stats.subscriptions.first().map(|one| one.floor),
        other => unreachable!("a shard answered Describe with {other:?}"),
    };
    let topic = target.topic()?.to_string();
    let floor = floor.ok_or_else(|| no_subscription(&topic, name))?;
    let parts = parts_on(admin, partition, only, usize::MAX).await?.parts;
    let acks = parts.into_iter().flat_map(|part| part.acks).filter(|one| one.subscription == name);
    Ok(PendingAcks { partition, floor, by_transaction: acks.collect() })
}

async fn pending_ack_stats(State(admin): State<Admin>, target: Target) -> Api<Json<Value>> {
    let found = pending_acks(&admin, &target, None).await?;
    // Pulsar does not count a cumulative ack here.
    let count = found.by_transaction.iter().filter(|one| !one.is_cumulative).count();
    Ok(Json(json!({ "state": "Ready", "ongoingTxnSize": count })))
}

async fn in_pending_acks(State(admin): State<Admin>, target: Target) -> Api<Json<Value>> {
    let found = pending_acks(&admin, &target, Some(id_in(&target)?)).await?;
    Ok(Json(pending_json(found.partition, found.by_transaction.first())))
}

async fn position(State(admin): State<Admin>, target: Target) -> Api<Json<Value>> {
    let PendingAcks { partition, floor, by_transaction } =
        pending_acks(&admin, &target, None).await?;
    let index = target.count("batchIndex")?.unwrap_or(0);
    let offset = target.number::<Offset>("entry")?.saturating_add(index);
    let state = match target.number::<u64>("ledger")? {
        ledger if ledger != partition.id.0 => "InvalidPosition",
        _ if offset < floor => "MarkDelete",
        _ if by_transaction.iter().flat_map(|one| &one.ranges).any(|run| run.contains(&offset)) => {
            "PendingAck"
        }
        _ => "NotInPendingAck",
    };
    Ok(Json(json!({ "state": state })))
}
