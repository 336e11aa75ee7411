//! A topic's schemas. As in Pulsar, their paths name no domain, and the topic need not exist.

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use serde_json::{Value, json};

use crate::admin::http::extract::{Body, Target, parse};
use crate::admin::http::routes::Need::{See, TenantAdmin};
use crate::admin::http::routes::Routes;
use crate::admin::{Admin, Api, ApiError};
use crate::catalog::schemas;
use crate::catalog::{Change, SchemaUse};
use crate::runtime::clock;
use crate::schema::{MAX_SCHEMA_BYTES, Schema};
use crate::types::{ErrorCode, Refusal, TopicName};

pub(in crate::admin) fn routes(routes: &mut Routes) {
    let path = |end: &str| format!("/schemas/{{tenant}}/{{namespace}}/{{topic}}/{end}");
    // A schema arrives as JSON inside a JSON string, so the body needs room for escapes.
    routes.max_body_bytes = 2 * MAX_SCHEMA_BYTES;
    routes.at(path("schema")).get(See, read).post(TenantAdmin, upload).delete(TenantAdmin, delete);
    routes.at(path("schema/{version}")).get(See, read);
    routes.at(path("schemas")).get(See, list);
    routes.at(path("metadata")).get(See, metadata);
    routes.at(path("compatibility")).post(See, check);
    routes.at(path("version")).post(See, find);
}

fn topic(target: &Target) -> Result<TopicName, Refusal> {
    TopicName::new(true, target.namespace()?, target.part("topic"))
}

fn schema_in(body: &Value) -> Api<Schema> {
    let kind = body["type"].as_str().unwrap_or_default();
    let text = body["schema"].as_str().unwrap_or_default();
    Schema::from_rest(kind, text, parse(&body["properties"], "the schema's properties")?)
        .map_err(ApiError::with_status(ErrorCode::Malformed, StatusCode::UNPROCESSABLE_ENTITY))
}

fn to_json((version, time_ms, schema): (u64, u64, &Schema)) -> Value {
    json!({ "version": version, "type": schema.kind().name(), "timestamp": time_ms, "data": schema.rest_data(), "properties": schema.properties() })
}

/// Pulsar's way of saying "none" is -1.
fn number(version: Option<u64>) -> Value {
    json!({ "version": version.map_or(-1, |version| version as i64) })
}

async fn read(State(admin): State<Admin>, target: Target) -> Api<Json<Value>> {
    let (catalog, topic) = (admin.catalog.snapshot(), topic(&target)?);
    let found = match target.has("version") {
        true => catalog.schemas.get(&topic, target.number("version")?),
        false => catalog.schemas.latest(&topic),
    };
    Ok(Json(to_json(
        found.ok_or_else(|| Refusal::not_found(format!("{topic} has no such schema")))?,
    )))
}

async fn list(State(admin): State<Admin>, target: Target) -> Api<Json<Value>> {
    let all: Vec<_> =
        admin.catalog.snapshot().schemas.history(&topic(&target)?).map(to_json).collect();
    Ok(Json(json!({ "getSchemaResponses": all })))
}

/// Pulsar lists the ledger of each version, and there are none here.
async fn metadata(State(admin): State<Admin>, target: Target) -> Api<Json<Value>> {
    let (catalog, topic) = (admin.catalog.snapshot(), topic(&target)?);
    let place = |(version, ..): (u64, u64, &Schema)| json!({ "ledgerId": -1, "entryId": -1, "version": version });
    let all = Vec::from_iter(catalog.schemas.history(&topic).map(place));
    let latest = all.last().ok_or_else(|| Refusal::not_found(format!("{topic} has no schema")))?;
    Ok(Json(json!({ "info": latest, "index": all })))
}

async fn upload(State(admin): State<Admin>, target: Target, Body(body): Body) -> Api<Json<Value>> {
    let (topic, schema, time_ms) = (topic(&target)?, schema_in(&body)?, clock::now().unix_ms);
    let change = Change::UseSchema {
        topic: topic.clone(),
        schema: schema.clone(),
        by: SchemaUse::Admin,
        time_ms,
    };
    Ok(Json(
        json!({ "version": number(admin.change(change).await?.schemas.version_of(&topic, &schema)) }),
    ))
}

async fn delete(State(admin): State<Admin>, target: Target) -> Api<Json<Value>> {
    let (topic, force, time_ms) = (topic(&target)?, target.flag("force"), clock::now().unix_ms);
    let catalog =
        admin.change(Change::DeleteSchemas { topic: topic.clone(), force, time_ms }).await?;
    Ok(Json(number(catalog.schemas.last_number(&topic))))
}

async fn check(
    State(admin): State<Admin>,
    target: Target,
    Body(body): Body,
) -> Api<(StatusCode, Json<Value>)> {
    let (catalog, topic) = (admin.catalog.snapshot(), topic(&target)?);
    schemas::check_schema(&catalog, &topic, &schema_in(&body)?)?;
    let verdict = json!({ "compatibility": true, "schemaCompatibilityStrategy": schemas::schema_strategy(&catalog, &topic).name() });
    Ok((StatusCode::ACCEPTED, Json(verdict)))
}

async fn find(State(admin): State<Admin>, target: Target, Body(body): Body) -> Api<Json<Value>> {
    Ok(Json(number(
        admin.catalog.snapshot().schemas.version_of(&topic(&target)?, &schema_in(&body)?),
    )))
}
