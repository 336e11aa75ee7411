//! Sends one test message to a topic or through a router. It is for people, so it has no batches and
//! no deduplication.

use std::collections::BTreeMap;

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::admin::api::topics::TOPIC;
use crate::admin::http::extract::{Body, Target, parse};
use crate::admin::http::routes::Need::Produce;
use crate::admin::http::routes::Routes;
use crate::admin::{Admin, Api, ApiError};
use crate::catalog::{Resolved, Snapshot, Use};
use crate::engine::internal::{InternalPublish, PublishOutcome};
use crate::engine::routes::{Labels, RouteFinder};
use crate::engine::{AdminOp, RouterCounts};
use crate::format::Layout;
use crate::format::batch::{MessageView, put_property};
use crate::format::forwarded::ForwardedEntry;
use crate::runtime::clock;
use crate::types::{ErrorCode, KeyHash, PartitionId, ProducerId, Refusal};

const MAX_BODY_BYTES: usize = 2 << 20;

pub(super) fn routes(routes: &mut Routes) {
    routes.max_body_bytes = MAX_BODY_BYTES;
    // The handler also checks the right to produce.
    routes.at(format!("{TOPIC}/send")).post(Produce, send);
}

/// The fields have the names that a peek gives them.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct SendRequest {
    key: Option<String>,
    properties: BTreeMap<String, String>,
    payload: Option<String>,
    payload_base64: Option<String>,
}

impl SendRequest {
    fn payload(&self) -> Result<Vec<u8>, Refusal> {
        match (&self.payload, &self.payload_base64) {
            (Some(text), None) => Ok(text.as_bytes().into()),
            (None, Some(encoded)) => BASE64_STANDARD
                .decode(encoded)
                .map_err(|error| Refusal::malformed(format!("the payload is not base64: {error}"))),
            _ => Err(Refusal::malformed("a message needs either a payload or a payload_base64")),
        }
    }
}

/// Refusals that only producers get have no HTTP status of their own.
fn as_error(refusal: Refusal) -> ApiError {
    let error = ApiError::from(refusal);
    match error.status {
        StatusCode::INTERNAL_SERVER_ERROR => ApiError::refused(error.reason),
        _ => error,
    }
}

/// Charges the message to a partition's rate limits. A person is told to wait, and is not kept
/// waiting.
fn pay(catalog: &Snapshot, partition: PartitionId, size_bytes: usize) -> Api<()> {
    let Some(found) = catalog.partition(partition) else { return Ok(()) };
    let (rate_limiters, now_ms) = (catalog.publish_meters(found), clock::steady_ms());
    if rate_limiters.iter().any(|one| one.available(now_ms).is_err()) {
        let reason = "a publish rate limit has been reached; try again";
        return Err(ApiError::new(StatusCode::TOO_MANY_REQUESTS, reason));
    }
    rate_limiters.iter().for_each(|one| _ = one.pay(0, 1, size_bytes as u64, now_ms));
    Ok(())
}

/// The partitions that get the message.
async fn destinations(
    admin: &Admin,
    topic: &Resolved,
    message: &MessageView<'_>,
) -> Api<Vec<PartitionId>> {
    let (catalog, spread) = (admin.catalog.snapshot(), fastrand::u32(..));
    if !catalog.is_router(&topic.name) {
        let hash = message.key.map_or(spread, |key| KeyHash::default().of(key));
        return Ok(vec![topic.partitions[hash as usize % topic.partitions.len()].id]);
    }
    let (router, mut finder) = (topic.partitions[0], RouteFinder::default());
    pay(&catalog, router.id, message.size_bytes())?;
    let outcome =
        finder.find(&admin.cores.directory(&catalog), router.id, &Labels::of(message, spread));
    if outcome.as_ref().err().is_none_or(|refusal| refusal.code == ErrorCode::Unroutable) {
        let is_routed = outcome == Ok(true);
        let copies = if outcome.is_ok() { finder.found.len() as u64 } else { 0 };
        let counts =
            RouterCounts { routed: is_routed.into(), unroutable: (!is_routed).into(), copies };
        admin.run_on(router, AdminOp::CountRouted(counts)).await?;
    }
    outcome.map_err(as_error)?;
    Ok(finder.found.iter().map(|(partition, _)| *partition).collect())
}

async fn send(State(admin): State<Admin>, target: Target, Body(body): Body) -> Api<Json<Value>> {
    let (asked, name): (SendRequest, _) = (parse(&body, "the message")?, target.topic()?);
    let (payload, mut properties) = (asked.payload()?, Vec::new());
    let (catalog, who) = (admin.catalog.snapshot(), &target.caller.principal);
    catalog.admit(who, &name, Use::Produce)?;
    asked.properties.iter().for_each(|(name, value)| put_property(&mut properties, name, value));
    let message = MessageView {
        key: asked.key.as_deref().map(str::as_bytes),
        properties: &properties,
        event_time_ms: None,
        payload: Some(&payload),
    };
    message.check_size(admin.site.config.max_message_bytes)?;
    let partitions = destinations(&admin, &catalog.resolve(&name)?, &message).await?;
    partitions.iter().try_for_each(|id| pay(&catalog, *id, message.size_bytes()))?;
    let mut batch = Vec::new();
    message.encode(&mut batch);
    let entry = ForwardedEntry::new(Layout::default(), 1, batch.into_boxed_slice().into());
    let mut stored_in = Vec::new();
    for &id in &partitions {
        let publish = InternalPublish::new(id, ProducerId::of_name("console"), vec![entry.clone()]);
        let outcome = admin.publish(publish).await.map_or_else(PublishOutcome::from, Into::into);
        // A router may lead to topics that the caller may not see.
        let seen = catalog.admit_to(who, id, Use::See).ok();
        match outcome.refusal {
            None => stored_in.extend(seen.map(|partition| partition.name.clone())),
            Some(refusal) if seen.is_some() => return Err(as_error(refusal)),
            Some(_) => {
                return Err(ApiError::refused("a topic behind the router has refused its copy"));
            }
        }
    }
    target.caller.note(json!({ "payloadBytes": payload.len() }));
    Ok(Json(json!({ "copies": partitions.len(), "partitions": stored_in })))
}
