//! Topics: listing, creating, growing, unloading and deleting them.

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use futures_util::future::try_join_all;
use serde_json::{Value, json};

use super::subscriptions::Id;
use super::{lifetime, stats};
use crate::admin::api::subscriptions;
use crate::admin::http::extract::{Body, Target, integer, parse};
use crate::admin::http::routes::Need::{List, See, TenantAdmin};
use crate::admin::http::routes::Routes;
use crate::admin::{Admin, Api, ApiError, CALLS_AT_ONCE, DONE, answer};
use crate::catalog::{Change, Placement, Resolved, is_coordinator_topic};
use crate::engine::AdminOp;
use crate::types::{ErrorCode, Refusal, TopicName};

pub const NAMESPACE: &str = "/namespaces/{tenant}/{namespace}";
pub const TOPIC: &str = "/{domain}/{tenant}/{namespace}/{topic}";

pub(in crate::admin) fn routes(routes: &mut Routes) {
    let topic = |end: &str| format!("{TOPIC}/{end}");
    routes.at(format!("{NAMESPACE}/topics")).get(List, list_by_mode);
    routes.at("/{domain}/{tenant}/{namespace}").get(List, list_domain);
    routes
        .at(TOPIC)
        .get(List, list_partitioned)
        .put(TenantAdmin, create)
        .delete(TenantAdmin, delete);
    routes
        .at(topic("partitions"))
        .get(See, partitions)
        .put(TenantAdmin, create_partitioned)
        .post(TenantAdmin, grow)
        .delete(TenantAdmin, delete_partitioned);
    routes.at(format!("{NAMESPACE}/unload")).put(TenantAdmin, unload);
    routes.at(topic("unload")).put(TenantAdmin, unload);
    routes.at(topic("createMissedPartitions")).post(TenantAdmin, has_nothing_to_do);
    routes.at(topic("trim")).post(TenantAdmin, has_nothing_to_do);
    routes.at(topic("offload")).get(See, offload_status);
    routes.at(topic("truncate")).delete(TenantAdmin, truncate);
    routes
        .at(topic("compaction"))
        .get(See, lifetime::compaction)
        .put(TenantAdmin, lifetime::compact);
    routes.at(topic("stats")).get(See, stats::of_topic);
    routes.at(topic("partitioned-stats")).get(See, stats::of_partitioned_topic);
    routes.at(topic("internalStats")).get(See, stats::internal);
    routes.at(topic("partitioned-internalStats")).get(See, stats::partitioned_internal);
}

/// As in Pulsar, each partition is listed under its own name.
fn list(admin: &Admin, target: &Target, persistent: Option<bool>) -> Api<Json<Vec<String>>> {
    let (catalog, namespace) = (admin.catalog.snapshot(), target.namespace()?);
    catalog.namespace(&namespace)?;
    let partitions = catalog.partitions_in(&namespace, persistent, "");
    Ok(Json(partitions.map(|partition| partition.name.to_string()).collect()))
}

async fn list_by_mode(State(admin): State<Admin>, target: Target) -> Api<Json<Vec<String>>> {
    let persistent = match target.query("mode") {
        None | Some("PERSISTENT") => Some(true),
        Some("NON_PERSISTENT") => Some(false),
        Some("ALL") => None,
        Some(_) => {
            return Err(Refusal::malformed("mode must be PERSISTENT, NON_PERSISTENT or ALL").into());
        }
    };
    list(&admin, &target, persistent)
}

async fn list_domain(State(admin): State<Admin>, target: Target) -> Api<Json<Vec<String>>> {
    list(&admin, &target, Some(target.is_persistent()?))
}

/// Lists partitioned topics. The route is shared with single topics, so that a topic can be named
/// `partitioned`.
async fn list_partitioned(State(admin): State<Admin>, target: Target) -> Api<Json<Vec<String>>> {
    target.is_persistent()?;
    if target.part("topic") != "partitioned" {
        return Err(Refusal::not_allowed(
            "a topic cannot be read at this path; add /stats or /partitions",
        )
        .into());
    }
    let (catalog, namespace, persistent) =
        (admin.catalog.snapshot(), target.namespace()?, target.is_persistent()?);
    catalog.namespace(&namespace)?;
    let topics = catalog
        .topics(&namespace)
        .filter(|(name, topic)| topic.partitioned && name.is_persistent() == persistent);
    Ok(Json(topics.map(|(name, _)| name.to_string()).collect()))
}

async fn create(
    State(admin): State<Admin>,
    target: Target,
    Body(properties): Body,
) -> Api<StatusCode> {
    admin
        .change(Change::CreateTopic(target.topic()?, None, parse(&properties, "the properties")?))
        .await?;
    DONE
}

/// Clients send a number, a quoted number, or an object with a `partitions` field.
fn partition_count(body: &Value) -> Api<u32> {
    let count = integer(body.get("partitions").unwrap_or(body));
    let count =
        count.ok_or_else(|| Refusal::malformed("the body must be the number of partitions"))?;
    Ok(count.clamp(0, u32::MAX.into()) as u32)
}

async fn create_partitioned(
    State(admin): State<Admin>,
    target: Target,
    Body(body): Body,
) -> Api<StatusCode> {
    let properties = parse(&body["properties"], "the properties")?;
    admin
        .change(Change::CreateTopic(target.topic()?, Some(partition_count(&body)?), properties))
        .await?;
    DONE
}

async fn partitions(State(admin): State<Admin>, target: Target) -> Api<Json<Value>> {
    let (mut catalog, name) = (admin.catalog.snapshot(), target.topic()?);
    if is_coordinator_topic(&name) {
        admin.transaction_coordinator(0).await?;
        catalog = admin.catalog.snapshot();
    } else if catalog.resolve(&name).is_err() && target.flag("checkAllowAutoCreation") {
        catalog.check_served(name.namespace())?;
        // Clients ask about names that they never use, so only a partitioned topic is auto-created
        // this early.
        if catalog.creation(&name)?.is_none() {
            return Ok(Json(json!({ "partitions": 0 })));
        }
        catalog = admin.change(Change::EnsureTopic(name.clone(), None)).await?;
    }
    let mut metadata = json!({ "partitions": catalog.resolve(&name)?.partition_count() });
    if let Some(topic) =
        catalog.topic(&name).ok().filter(|topic| topic.partitioned && !topic.properties.is_empty())
    {
        metadata["properties"] = json!(topic.properties);
    }
    Ok(Json(metadata))
}

/// No partition is ever missing, and retention deletes messages as soon as it may.
async fn has_nothing_to_do(State(admin): State<Admin>, target: Target) -> Api<StatusCode> {
    admin.catalog.snapshot().resolve(&target.topic()?)?;
    DONE
}

/// Tiered storage moves files by their age, and never a topic on request.
async fn offload_status(State(admin): State<Admin>, target: Target) -> Api<Json<Value>> {
    admin.catalog.snapshot().resolve(&target.topic()?)?;
    Ok(Json(json!({ "status": "NOT_RUN", "lastError": "" })))
}

/// Deletes every message, acked or not. The topic keeps its subscriptions, and its offsets go on.
async fn truncate(State(admin): State<Admin>, target: Target) -> Api<StatusCode> {
    let (catalog, name) = (admin.catalog.snapshot(), target.topic()?);
    catalog.check_not_router(&name)?;
    for some in catalog.resolve(&name)?.partitions.chunks(CALLS_AT_ONCE) {
        try_join_all(some.iter().map(|one| admin.run_on(*one, AdminOp::DeleteBelow(None)))).await?;
    }
    DONE
}

/// Unloads one topic, or every topic in a namespace.
async fn unload(State(admin): State<Admin>, target: Target) -> Api<StatusCode> {
    let (catalog, namespace) = (admin.catalog.snapshot(), target.namespace()?);
    catalog.namespace(&namespace)?;
    let partitions = match target.has("topic") {
        true => catalog.resolve(&target.topic()?)?.partitions,
        false => catalog.topics(&namespace).flat_map(|(_, topic)| topic.partitions()).collect(),
    };
    for some in partitions.chunks(CALLS_AT_ONCE) {
        try_join_all(some.iter().map(|one| admin.run_on(*one, AdminOp::Unload))).await?;
    }
    DONE
}

async fn grow(State(admin): State<Admin>, target: Target, Body(body): Body) -> Api<StatusCode> {
    let (name, partitions) = (target.topic()?, partition_count(&body)?);
    check_growable(&admin, &name)
        .await
        .map_err(ApiError::with_status(ErrorCode::NotFound, StatusCode::CONFLICT))?;
    grow_topic(&admin, &name, partitions)
        .await
        .map_err(ApiError::with_status(ErrorCode::NotAllowed, StatusCode::UNPROCESSABLE_ENTITY))?;
    DONE
}

async fn check_growable(admin: &Admin, name: &TopicName) -> Result<Vec<Placement>, Refusal> {
    let had = admin.catalog.snapshot().resolve(name)?.partitions;
    if admin.describe_only(&had, None).await?.iter().all(|stats| stats.is_terminated) {
        return Err(Refusal::not_allowed(format!(
            "topic {name} is terminated, and cannot get partitions"
        )));
    }
    Ok(had)
}

pub(in crate::admin) async fn grow_topic(
    admin: &Admin,
    name: &TopicName,
    partitions: u32,
) -> Result<(), Refusal> {
    add_partitions(admin, name, partitions, false).await
}

/// With `even_unpartitioned`, a topic without partitions becomes the first partition of a
/// partitioned topic.
pub(in crate::admin) async fn add_partitions(
    admin: &Admin,
    name: &TopicName,
    partitions: u32,
    even_unpartitioned: bool,
) -> Result<(), Refusal> {
    let _alone = admin.growth.write().await;
    let had = check_growable(admin, name).await?;
    // The new partitions inherit the subscriptions in the same catalog change. Otherwise a
    // subscription could miss their first messages.
    let subscriptions = subscriptions::inheritance(admin, &had).await?;
    let inherited = subscriptions.clone().into_iter().collect();
    let grow = match even_unpartitioned {
        true => Change::PartitionTopic(name.clone(), partitions, inherited),
        false => Change::GrowTopic { name: name.clone(), partitions, subscriptions: inherited },
    };
    let mut added = admin.change(grow).await?.resolve(name)?;
    added.partitions = added.partitions.into_iter().skip(had.len()).collect();
    // A consumer or another broker may have changed the subscriptions meanwhile.
    let mut stale = subscriptions;
    for (late, settings) in
        subscriptions::inheritance(admin, &had).await?.into_iter().filter(|_| name.is_persistent())
    {
        match stale.remove(&late) {
            None => {
                _ = subscriptions::create_subscription(
                    admin,
                    &added,
                    &late,
                    &Id::Offset(0),
                    &settings,
                )
                .await?
            }
            Some(before) if before == settings => {}
            Some(_) => {
                let configure = |_| AdminOp::Configure {
                    name: late.clone(),
                    settings: settings.clone().into(),
                    sets_filter: true,
                };
                subscriptions::on_partitions(admin, &added, ErrorCode::NotFound, configure).await?;
            }
        }
    }
    for gone in stale.into_keys() {
        subscriptions::on_partitions(admin, &added, ErrorCode::NotFound, |_| {
            AdminOp::DeleteSubscription { name: gone.clone(), force: true }
        })
        .await?;
    }
    Ok(())
}

/// Returns `topic` with only the partitions that another broker has added since it was
/// resolved. After a change to a subscription, either this call finds the new partitions, or
/// the other broker finds the change when it rereads the subscriptions.
pub(super) async fn added_to(admin: &Admin, topic: &Resolved) -> Result<Resolved, Refusal> {
    let catalog = answer(|reply| admin.catalog.submit(Change::Nothing, reply)).await??;
    let now = catalog.resolve(&topic.name)?;
    Ok(Resolved {
        partitions: now.partitions.into_iter().skip(topic.partitions.len()).collect(),
        ..now
    })
}

async fn delete(State(admin): State<Admin>, target: Target) -> Api<StatusCode> {
    admin.catalog.snapshot().check_not_router(&target.topic()?)?;
    delete_topic(&admin, &target, false).await
}

async fn delete_partitioned(State(admin): State<Admin>, target: Target) -> Api<StatusCode> {
    delete_topic(&admin, &target, true).await
}

pub(in crate::admin) async fn delete_topic(
    admin: &Admin,
    target: &Target,
    partitioned: bool,
) -> Api<StatusCode> {
    let name = target.topic()?;
    let topic = admin.catalog.snapshot().resolve(&name)?;
    if let Some((whole, _)) = name.as_partition() {
        return Err(Refusal::not_allowed(format!(
            "one partition cannot be deleted; delete all of {whole}"
        ))
        .into());
    }
    if topic.partitioned != partitioned {
        let (has, path) = if topic.partitioned { ("has", "with") } else { ("has no", "without") };
        return Err(ApiError::new(
            StatusCode::CONFLICT,
            format!("topic {name} {has} partitions; use the path {path} /partitions"),
        ));
    }
    if !target.flag("force") {
        admin.catalog.snapshot().check_unbound(&name)?;
        let mut partitions = admin.descriptions(&topic.partitions);
        while let Some((_, stats)) = partitions.next().await? {
            let message = match stats.cluster_with_backlog() {
                Some(cluster) => format!(
                    "topic {name} has messages that cluster {cluster} has yet to get; wait for that, or force the delete"
                ),
                None if stats.is_in_use() => format!(
                    "topic {name} has producers or consumers; close them, or force the delete"
                ),
                None => continue,
            };
            return Err(Refusal::new(ErrorCode::InUse, message).into());
        }
    }
    admin.change(Change::DeleteTopic(name)).await?;
    DONE
}
