//! Lists and aborts open transactions: all of them, or those of one topic.

use std::collections::{BTreeMap, BTreeSet};

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use futures_util::future::try_join_all;
use serde_json::{Value, json};

use super::topics::TOPIC;
use crate::admin::http::extract::Target;
use crate::admin::http::routes::Need::{See, SuperUser, TenantAdmin};
use crate::admin::http::routes::Routes;
use crate::admin::{Admin, Api, CALLS_AT_ONCE, DONE};
use crate::catalog::{Placement, Right};
use crate::engine::EventKind;
use crate::engine::transactions::{
    TransactionOp, TransactionPart, TransactionReply, TransactionState,
};
use crate::runtime::clock;
use crate::types::transaction::{COORDINATORS, Outcome, TransactionId};
use crate::types::{Offset, Refusal};

/// A list has the oldest transactions, up to this many.
pub const MAX_LISTED: usize = 100;

pub(in crate::admin) fn routes(routes: &mut Routes) {
    routes.at("/transactions").get(SuperUser, list_all);
    routes.at("/transactions/{transaction}/abort").post(SuperUser, abort_any);
    routes.at(format!("{TOPIC}/transactions")).get(See, list_of_topic);
    routes
        .at(format!("{TOPIC}/transactions/{{transaction}}/abort"))
        .post(TenantAdmin, abort_on_topic);
}

/// Some of a coordinator's unfinished transactions.
#[derive(Default)]
pub struct Listed {
    pub transactions: Vec<TransactionState>,
    pub count: usize,
    pub last_serial: u64,
}

/// Some of a participant's open transactions.
pub struct Parts {
    pub parts: Vec<TransactionPart>,
    pub visible_end: Offset,
}

async fn list_on(admin: &Admin, index: u32, op: TransactionOp) -> Result<Listed, Refusal> {
    let Some(coordinator) = admin.catalog.snapshot().transaction_coordinator(index) else {
        return Ok(Listed::default());
    };
    match admin.run_transaction_op(coordinator, op).await? {
        EventKind::Transaction(TransactionReply::Listed { transactions, count, last_serial }) => {
            Ok(Listed { transactions, count, last_serial })
        }
        other => unreachable!("a coordinator answered with {other:?}, and not a list"),
    }
}

/// The coordinator's oldest transactions that began before a time.
pub async fn oldest_on(
    admin: &Admin,
    index: u32,
    before_ms: u64,
    most: usize,
) -> Result<Listed, Refusal> {
    list_on(admin, index, TransactionOp::List { only: None, before_ms, most }).await
}

pub async fn find(admin: &Admin, id: TransactionId) -> Result<Option<TransactionState>, Refusal> {
    let op = TransactionOp::List { only: Some(id), before_ms: 0, most: 0 };
    Ok(list_on(admin, id.coordinator(), op).await?.transactions.pop())
}

pub async fn parts_on(
    admin: &Admin,
    partition: Placement,
    only: Option<TransactionId>,
    most: usize,
) -> Result<Parts, Refusal> {
    match admin.run_transaction_op(partition, TransactionOp::DescribeParts { only, most }).await? {
        EventKind::Transaction(TransactionReply::Parts { parts, visible_end }) => {
            Ok(Parts { parts, visible_end })
        }
        other => unreachable!("a participant answered with {other:?}, and not its transactions"),
    }
}

pub fn not_open(id: TransactionId) -> Refusal {
    Refusal::not_found(format!("transaction {id} is not open; it may have ended already"))
}

pub async fn abort(admin: &Admin, id: TransactionId) -> Api<StatusCode> {
    let coordinator = admin.catalog.snapshot().transaction_coordinator(id.coordinator());
    admin
        .run_transaction_op(coordinator.ok_or_else(|| not_open(id))?, TransactionOp::Abort(id))
        .await?;
    DONE
}

fn to_json(one: &TransactionState, shows_owner: bool) -> Value {
    json!({
        "id": one.id.to_string(),
        "state": match one.outcome {
            None => "open",
            Some(Outcome::Commit) => "committing",
            Some(Outcome::Abort) => "aborting",
        },
        "role": shows_owner.then_some(&one.role),
        "transactionalId": one.transactional_id.as_ref().filter(|_| shows_owner),
        "startedMs": one.started_ms,
        "ageMs": clock::now().unix_ms.saturating_sub(one.started_ms),
        "timeoutMs": one.timeout_ms,
    })
}

async fn list_all(State(admin): State<Admin>) -> Api<Json<Value>> {
    let asked = (0..COORDINATORS).map(|index| oldest_on(&admin, index, u64::MAX, MAX_LISTED));
    let (lists, catalog) = (try_join_all(asked).await?, admin.catalog.snapshot());
    let count: usize = lists.iter().map(|list| list.count).sum();
    let mut all = Vec::from_iter(lists.into_iter().flat_map(|list| list.transactions));
    all.sort_by_key(|one| one.id);
    let listed = all.iter().take(MAX_LISTED).map(|one| {
        let topics = one.partitions.iter().filter_map(|id| Some(&catalog.partition(*id)?.topic));
        let mut json = to_json(one, true);
        json["topics"] = BTreeSet::from_iter(topics).iter().map(ToString::to_string).collect();
        json
    });
    Ok(Json(json!({ "transactions": Vec::from_iter(listed), "hasMore": count > MAX_LISTED })))
}

/// What a transaction has done on one topic.
#[derive(Default)]
struct Work {
    messages: u64,
    acks: u64,
    /// The partitions on which readers wait for this transaction.
    blocks: Vec<u32>,
    readers: BTreeSet<String>,
}

/// The topic's oldest open transactions, or only one. There is one more than `MAX_LISTED` if some are left out.
async fn work_on_topic(
    admin: &Admin,
    target: &Target,
    only: Option<TransactionId>,
) -> Api<BTreeMap<TransactionId, Work>> {
    let topic = admin.catalog.snapshot().resolve(&target.topic()?)?;
    let mut all = BTreeMap::<_, Work>::new();
    for some in topic.partitions.chunks(CALLS_AT_ONCE) {
        let asked = some.iter().map(|one| parts_on(admin, *one, only, MAX_LISTED + 1));
        for (partition, Parts { parts, visible_end }) in some.iter().zip(try_join_all(asked).await?)
        {
            for TransactionPart { id, first_offset, messages, acks, groups } in parts {
                let work = all.entry(id).or_default();
                work.messages += messages;
                work.acks += acks
                    .iter()
                    .flat_map(|one| &one.ranges)
                    .map(|run| run.end - run.start)
                    .sum::<u64>();
                work.blocks.extend((first_offset == Some(visible_end)).then_some(partition.index));
                work.readers.extend(acks.into_iter().map(|one| one.subscription).chain(groups));
            }
        }
        while all.len() > MAX_LISTED + 1 {
            all.pop_last();
        }
    }
    Ok(all)
}

async fn list_of_topic(State(admin): State<Admin>, target: Target) -> Api<Json<Value>> {
    let all = work_on_topic(&admin, &target, None).await?;
    let states = try_join_all(all.keys().take(MAX_LISTED).map(|id| find(&admin, *id))).await?;
    let (catalog, who) = (admin.catalog.snapshot(), &target.caller.principal);
    let listed = all.values().zip(states).filter_map(|(work, state)| {
        let state = state?;
        // A router can bring the transaction of another tenant's producer.
        let tenant = state.transactional_id.as_deref().and_then(|id| id.split('/').next());
        let is_admin = catalog
            .authorize(who, Right::Administer(tenant.unwrap_or(target.part("tenant"))))
            .is_ok();
        let mut json = to_json(&state, is_admin || *state.role == *who.role);
        json["messages"] = work.messages.into();
        json["acks"] = work.acks.into();
        json["subscriptions"] = json!(work.readers);
        json["blockedPartitions"] = json!(work.blocks);
        Some(json)
    });
    Ok(Json(json!({ "transactions": Vec::from_iter(listed), "hasMore": all.len() > MAX_LISTED })))
}

async fn abort_any(State(admin): State<Admin>, target: Target) -> Api<StatusCode> {
    abort(&admin, target.part("transaction").parse()?).await
}

async fn abort_on_topic(State(admin): State<Admin>, target: Target) -> Api<StatusCode> {
    let id = target.part("transaction").parse()?;
    if work_on_topic(&admin, &target, Some(id)).await?.is_empty() {
        return Err(Refusal::not_found(format!(
            "transaction {id} is not open on {}",
            target.topic()?
        ))
        .into());
    }
    abort(&admin, id).await
}
