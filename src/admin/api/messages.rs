//! Single messages and their ids: finding the last id or the id at a given time, and reading a
//! message without consuming it.

use std::collections::BTreeMap;

use axum::Json;
use axum::extract::State;
use axum::http::{HeaderMap, HeaderValue, StatusCode};
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use serde_json::{Value, json};
use tokio::sync::OwnedSemaphorePermit;

use super::topics::TOPIC;
use crate::admin::http::extract::{self, Target, integer};
use crate::admin::http::routes::Need::{Consume, TenantAdmin};
use crate::admin::http::routes::Routes;
use crate::admin::{Admin, Api, ApiError};
use crate::catalog::Placement;
use crate::engine::entries::{EntryRef, MessageSelection, Positions, SeekTarget};
use crate::engine::{AdminOp, EventKind, PartitionStats};
use crate::format::compression::Compression;
use crate::format::pulsar::{self, Body};
use crate::protocol::pulsar::ids::Ledger;
use crate::types::units::format_time;
use crate::types::{Clock, Offset, Refusal};

/// The furthest position for a peek, which has to walk the backlog from its start.
const MAX_POSITION: u32 = 10_000;
/// How many reads a search for one entry takes at most.
const MAX_LOCATE_READS: usize = 32;
/// A larger header is omitted, because HTTP clients refuse responses with much larger headers.
const MAX_HEADER_BYTES: usize = 32 << 10;
/// The maximum number of entries that are being read or written to clients at once.
pub(in crate::admin) const MAX_READS: usize = 4;

/// A response body that holds its semaphore permit until the body has been written.
pub(in crate::admin) struct Held(
    pub Vec<u8>,
    #[allow(dead_code, reason = "it is only dropped")] pub OwnedSemaphorePermit,
);

impl AsRef<[u8]> for Held {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

pub(in crate::admin) fn routes(routes: &mut Routes) {
    routes.at(format!("{TOPIC}/lastMessageId")).get(Consume, last_id);
    routes.at(format!("{TOPIC}/messageid/{{time}}")).get(Consume, id_at_time);
    routes.at(format!("{TOPIC}/locate")).post(Consume, locate);
    routes.at(format!("{TOPIC}/examinemessage")).get(Consume, examine);
    routes.at(format!("{TOPIC}/backlogSize")).put(Consume, backlog_size);
    routes.at(format!("{TOPIC}/terminate")).post(TenantAdmin, terminate);
    routes.at(format!("{TOPIC}/terminate/partitions")).post(TenantAdmin, terminate_partitions);
    routes
        .at(format!("{TOPIC}/subscription/{{subscription}}/position/{{position}}"))
        .get(Consume, peek);
    routes.at(format!("{TOPIC}/ledger/{{ledger}}/entry/{{entry}}")).get(Consume, read);
}

/// The single partition that the path names. A partitioned topic is refused with `status`,
/// which is the status that Pulsar uses for the call.
pub(super) fn one_partition(
    admin: &Admin,
    target: &Target,
    status: StatusCode,
) -> Api<(Placement, Ledger)> {
    let topic = admin.catalog.snapshot().resolve(&target.topic()?)?;
    if topic.partitioned {
        return Err(ApiError::new(
            status,
            format!(
                "topic {} has partitions; name one, such as {}",
                topic.name,
                topic.name.partition(0)
            ),
        ));
    }
    Ok((
        topic.partitions[0],
        Ledger::new(topic.partitions[0].id, topic.name.as_partition().map(|(_, index)| index)),
    ))
}

/// Returns the partition's positions, including the subscription's if `name` is given.
pub(super) async fn positions(
    admin: &Admin,
    partition: Placement,
    name: Option<String>,
) -> Result<Positions, Refusal> {
    match admin.run_on(partition, AdminOp::Positions { name, found: Positions::default() }).await? {
        EventKind::Positions(found) => Ok(found),
        other => unreachable!("a shard answered Positions with {other:?}"),
    }
}

async fn read_last_id(admin: &Admin, partition: Placement, ledger: Ledger) -> Api<Value> {
    let last = positions(admin, partition, None).await?.last;
    Ok(id_json(ledger, last.map(|(offset, _)| offset), last.and_then(|(_, index)| index)))
}

async fn terminate_partition(admin: &Admin, partition: Placement, ledger: Ledger) -> Api<Value> {
    admin.run_on(partition, AdminOp::Terminate).await?;
    read_last_id(admin, partition, ledger).await
}

fn id_json(ledger: Ledger, offset: Option<Offset>, batch_index: Option<u32>) -> Value {
    json!({
        "ledgerId": ledger.id,
        "entryId": offset.map_or(-1, |offset| offset as i64),
        "partitionIndex": ledger.index,
        "batchIndex": batch_index.map_or(-1, i64::from),
    })
}

async fn last_id(State(admin): State<Admin>, target: Target) -> Api<Json<Value>> {
    let (partition, ledger) = one_partition(&admin, &target, StatusCode::NOT_FOUND)?;
    Ok(Json(read_last_id(&admin, partition, ledger).await?))
}

async fn id_at_time(State(admin): State<Admin>, target: Target) -> Api<Json<Value>> {
    let (partition, ledger) = one_partition(&admin, &target, StatusCode::METHOD_NOT_ALLOWED)?;
    let time_ms = target.number::<i64>("time")?.max(0) as u64;
    Ok(Json(id_json(
        ledger,
        admin.locate(&[partition], Clock::Publish, time_ms).await?.pop(),
        None,
    )))
}

async fn terminate(State(admin): State<Admin>, target: Target) -> Api<Json<Value>> {
    if !target.is_persistent()? {
        return Err(ApiError::new(
            StatusCode::NOT_ACCEPTABLE,
            "only a persistent topic can be terminated",
        ));
    }
    let (partition, ledger) = one_partition(&admin, &target, StatusCode::METHOD_NOT_ALLOWED)?;
    Ok(Json(terminate_partition(&admin, partition, ledger).await?))
}

async fn terminate_partitions(
    State(admin): State<Admin>,
    target: Target,
) -> Api<Json<BTreeMap<u32, Value>>> {
    let _not_growing = admin.growth.read().await;
    let topic = admin.catalog.snapshot().resolve(&target.topic()?)?;
    if !topic.partitioned {
        return Err(Refusal::not_allowed(format!(
            "topic {} has no partitions; leave /partitions off",
            topic.name
        ))
        .into());
    }
    let each = topic
        .partitions
        .iter()
        .map(|one| terminate_partition(&admin, *one, Ledger::new(one.id, Some(one.index))));
    Ok(Json((0..).zip(futures_util::future::try_join_all(each).await?).collect()))
}

async fn peek(State(admin): State<Admin>, target: Target) -> Api<(HeaderMap, Bytes)> {
    let (partition, ledger) = one_partition(&admin, &target, StatusCode::METHOD_NOT_ALLOWED)?;
    let position: u32 = target.number("position")?;
    if !(1..=MAX_POSITION).contains(&position) {
        return Err(ApiError::refused(format!("a position must be 1 to {MAX_POSITION}")));
    }
    let peek =
        AdminOp::Peek { name: target.part("subscription").into(), from: 0, skip: position - 1 };
    show(&admin, partition, ledger, peek, None).await
}

async fn describe(admin: &Admin, partition: Placement) -> Result<PartitionStats, Refusal> {
    Ok(admin.describe_only(&[partition], None).await?.pop().expect("one partition was asked"))
}

/// Reads the nth message from the start or from the end. As in Pulsar, a position past the other end stops there.
async fn examine(State(admin): State<Admin>, target: Target) -> Api<(HeaderMap, Bytes)> {
    let (partition, ledger) = one_partition(&admin, &target, StatusCode::METHOD_NOT_ALLOWED)?;
    let PartitionStats { start_offset: start, end_offset: end, .. } =
        describe(&admin, partition).await?;
    if start == end {
        return Err(ApiError::refused("the topic has no messages to examine"));
    }
    let position = target.count("messagePosition")?.unwrap_or(1).clamp(1, end - start);
    let offset = match target.query("initialPosition").map(str::to_lowercase).as_deref() {
        None | Some("latest") => end - position,
        Some("earliest") => start + position - 1,
        Some(_) => {
            return Err(Refusal::malformed("initialPosition must be earliest or latest").into());
        }
    };
    show(&admin, partition, ledger, AdminOp::Read { offset }, None).await
}

/// Finds a Pulsar entry by its publish time, its producer and its sequence number. If the entry is not among the next ones from
/// that time on, the answer is the first offset of that time, which is never past the entry.
async fn locate(
    State(admin): State<Admin>,
    target: Target,
    extract::Body(wanted): extract::Body,
) -> Api<Json<Value>> {
    let (partition, _) = one_partition(&admin, &target, StatusCode::METHOD_NOT_ALLOWED)?;
    let time_ms = wanted["publishTime"]
        .as_u64()
        .ok_or_else(|| Refusal::malformed("the body needs a publishTime"))?;
    let is_wanted = |body: Body<'_>| {
        body.publish_time_ms == time_ms
            && wanted["sequenceId"] == body.sequence
            && wanted["producerName"].as_str().map(str::as_bytes) == Some(body.producer)
    };
    let first = admin.locate(&[partition], Clock::Publish, time_ms).await?[0];
    let (_turn, mut offset) = (admin.reads.acquire().await, first);
    for _ in 0..MAX_LOCATE_READS {
        let EventKind::Exported { entries, .. } =
            admin.run_on(partition, AdminOp::Entries { offset }).await?
        else {
            unreachable!("Entries is answered with some")
        };
        if let Some(found) =
            entries.iter().find(|entry| Body::parse(&entry.body).is_some_and(is_wanted))
        {
            return Ok(Json(json!({ "offset": found.header.first_offset, "isExact": true })));
        }
        let Some(last) = entries.last() else { break };
        offset = last.header.offsets().end;
    }
    Ok(Json(json!({ "offset": first, "isExact": false })))
}

/// Estimates the bytes from a message id to the end, by the topic's average message size.
async fn backlog_size(
    State(admin): State<Admin>,
    target: Target,
    extract::Body(id): extract::Body,
) -> Api<Json<u64>> {
    let (partition, ledger) = one_partition(&admin, &target, StatusCode::METHOD_NOT_ALLOWED)?;
    let given = integer(&id["ledgerId"]).zip(integer(&id["entryId"]));
    let (named, entry) =
        given.ok_or_else(|| Refusal::malformed("the body must be a message id"))?;
    ledger.check_known(named, &admin.catalog.snapshot())?;
    let from = match ledger.place(named, entry, MessageSelection::All) {
        SeekTarget::Offset(offset)
        | SeekTarget::After(offset)
        | SeekTarget::At(EntryRef { id: offset, .. }) => offset,
    };
    let stats = describe(&admin, partition).await?;
    let all = stats.end_offset - stats.start_offset;
    let share = stats.end_offset.saturating_sub(from).min(all) as f64 / all.max(1) as f64;
    Ok(Json((stats.stored_bytes as f64 * share) as u64))
}

async fn read(State(admin): State<Admin>, target: Target) -> Api<(HeaderMap, Bytes)> {
    let (partition, ledger) = one_partition(&admin, &target, StatusCode::METHOD_NOT_ALLOWED)?;
    let offset = Offset::try_from(target.number::<i64>("entry")?)
        .ok()
        .filter(|_| target.number("ledger") == Ok(ledger.id));
    show(&admin, partition, ledger, AdminOp::Read { offset: offset.unwrap_or(Offset::MAX) }, offset)
        .await
}

/// Returns the message that `find` locates: a whole stored Pulsar entry, or a single message of any
/// other entry. If `id` is given, the result must have that entry id.
async fn show(
    admin: &Admin,
    partition: Placement,
    ledger: Ledger,
    find: AdminOp,
    id: Option<Offset>,
) -> Api<(HeaderMap, Bytes)> {
    let turn = admin.reads.clone().acquire_owned().await.expect("it is never closed");
    let found = admin.run_on(partition, find).await?;
    let missing = || Refusal::not_found("there is no such message");
    let EventKind::Found(Some((offset, entry))) = found else { return Err(missing().into()) };
    let (offset, bytes) = pulsar::entry_at(&entry, offset, admin.site.config.max_converted_bytes())
        .ok_or_else(missing)?;
    let body =
        Body::parse(&bytes).filter(|_| id.is_none_or(|id| id == offset)).ok_or_else(missing)?;
    let can_open = body.compression != Compression::None
        && !body.is_encrypted
        && body.chunk.is_none()
        && body.uncompressed_bytes <= admin.site.config.max_converted_bytes();
    let opened = can_open
        .then(|| body.compression.decompress(body.payload, body.uncompressed_bytes))
        .flatten();
    let payload = Held(opened.unwrap_or_else(|| body.payload.into()), turn);
    Ok((headers(format!("{}:{offset}", ledger.id), &body), Bytes::from_owner(payload)))
}

/// Serializes JSON with only the characters that an HTTP header may contain.
fn ascii_json(value: &Value) -> String {
    let escape = |c: char| match c {
        ' '..='~' => c.to_string(),
        _ => c.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")).collect(),
    };
    value.to_string().chars().map(escape).collect()
}

fn headers(id: String, body: &Body<'_>) -> HeaderMap {
    let plain = |bytes: &[u8]| {
        bytes.iter().all(u8::is_ascii_graphic).then(|| String::from_utf8_lossy(bytes).into_owned())
    };
    let (key, mut properties) = (body.labels.key(), serde_json::Map::new());
    body.labels.each_property(|name, value| _ = properties.insert(name.into(), value.into()));
    let is_key_encoded = key.as_deref().is_some_and(|key| plain(key).is_none());
    let all = [
        ("content-type", Some("application/octet-stream".into())),
        ("x-content-type-options", Some("nosniff".into())),
        ("x-pulsar-message-id", Some(id)),
        ("x-pulsar-property", Some(ascii_json(&properties.into()))),
        ("x-pulsar-publish-time", Some(format_time(body.publish_time_ms))),
        ("x-pulsar-event-time", body.labels.event_time_ms.map(format_time)),
        ("x-pulsar-deliver-at-time", body.deliver_at_ms.map(format_time)),
        ("x-pulsar-num-batch-message", body.batch_size.map(|count| count.to_string())),
        ("x-pulsar-null-value", body.labels.payload_is_null.then(|| "true".into())),
        ("x-pulsar-is-encrypted", Some(body.is_encrypted.to_string())),
        ("x-pulsar-producer-name", plain(body.producer)),
        ("x-pulsar-replicated-from", body.replicated_from.and_then(plain)),
        ("x-pulsar-sequence-id", Some((body.sequence as i64).to_string())),
        (
            "x-pulsar-partition-key",
            key.map(|key| plain(&key).unwrap_or_else(|| BASE64_STANDARD.encode(&key))),
        ),
        ("x-pulsar-partition-key-b64-encoded", is_key_encoded.then(|| "true".into())),
        (
            "x-pulsar-base64-ordering-key",
            body.labels.ordering_key.map(|key| BASE64_STANDARD.encode(key)),
        ),
        (
            "x-pulsar-base64-schema-version",
            body.schema_version.map(|version| BASE64_STANDARD.encode(version)),
        ),
        (
            "x-pulsar-compression",
            (body.compression != Compression::None).then(|| body.compression.name().into()),
        ),
    ];
    let mut headers = HeaderMap::new();
    for (name, value) in all {
        value
            .filter(|value| value.len() <= MAX_HEADER_BYTES)
            .and_then(|value| HeaderValue::try_from(value).ok())
            .and_then(|value| headers.insert(name, value));
    }
    headers
}
