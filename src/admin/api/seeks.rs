//! Previews and checks where a seek would move a subscription, and skips as far as a preview has shown.
//! A position past the end is refused, since it is usually a timestamp or another topic's offset, and
//! would ack the whole backlog.

use std::collections::BTreeMap;

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use serde::Deserialize;
use serde_json::{Value, json};

use super::subscriptions;
use super::topics::TOPIC;
use crate::admin::http::extract::{Body, Target, parse};
use crate::admin::http::routes::Need::Consume;
use crate::admin::http::routes::Routes;
use crate::admin::kafka::lag;
use crate::admin::{Admin, Api, DONE};
use crate::catalog::Resolved;
use crate::engine::entries::SeekTarget;
use crate::engine::{AdminOp, PartitionStats, no_subscription};
use crate::runtime::clock;
use crate::types::units::format_time;
use crate::types::{Clock, ErrorCode, Offset, Refusal};

/// A client's clock may be this far ahead when it asks for the present.
const SKEW_MS: u64 = 10_000;
/// A later timestamp must be in microseconds or nanoseconds, except for the maximum value, which
/// means the end of the topic.
const YEAR_10000_MS: u64 = 253_402_300_800_000;
/// Room for the preview of a topic with the most partitions.
const MAX_BODY_BYTES: usize = 2 << 20;

pub(in crate::admin) fn routes(routes: &mut Routes) {
    routes.at(format!("{TOPIC}/subscription/{{subscription}}/preview")).get(Consume, preview);
    routes.max_body_bytes = MAX_BODY_BYTES;
    routes.at(format!("{TOPIC}/subscription/{{subscription}}/skip_to")).post(Consume, skip_to);
}

pub(super) fn check_time(clock: Clock, time_ms: u64) -> Result<(), Refusal> {
    let now_ms = clock::now().unix_ms;
    if (YEAR_10000_MS..i64::MAX as u64).contains(&time_ms) {
        return Err(Refusal::bad_setting(format!(
            "the time {time_ms} is past the end; give it in milliseconds, in which it is now {now_ms}"
        )));
    }
    // Publish times are by the producers' clocks, which may be far ahead of the broker's.
    if clock == Clock::Publish || time_ms <= now_ms + SKEW_MS {
        return Ok(());
    }
    Err(Refusal::bad_setting(format!(
        "{} is past the end, since it is now {}; check the time's zone, or say latest",
        format_time(time_ms),
        format_time(now_ms)
    )))
}

/// Refuses an offset past the end of any partition. `Offset::MAX` is allowed, and means the end.
fn check_offset(topic: &Resolved, all: &[PartitionStats], offset: Offset) -> Result<(), Refusal> {
    let mut ends =
        topic.partitions.iter().zip(all).map(|(one, stats)| (one.index, stats.end_offset));
    let Some((index, end)) = ends.find(|(_, end)| offset > *end && offset != Offset::MAX) else {
        return Ok(());
    };
    let name = if topic.partitioned { topic.name.partition(index) } else { topic.name.clone() };
    Err(Refusal::bad_setting(format!(
        "offset {offset} is past the end of {name}, which is at offset {end}; say latest for the end, and write a time like {}",
        format_time(clock::now().unix_ms)
    )))
}

pub(super) async fn check_offset_in_topic(
    admin: &Admin,
    topic: &Resolved,
    offset: Offset,
) -> Result<(), Refusal> {
    if offset == 0 || offset == Offset::MAX {
        return Ok(());
    }
    check_offset(topic, &admin.describe_only(&topic.partitions, None).await?, offset)
}

/// Previews a seek to an `offset`, to an append `time`, or to the end if the query has neither.
async fn preview(State(admin): State<Admin>, target: Target) -> Api<Json<Vec<Value>>> {
    let topic = admin.catalog.snapshot().resolve(&target.topic()?)?;
    let name = target.part("subscription");
    let all = admin.describe_only(&topic.partitions, None).await?;
    let mut parts = lag::describe_subscription(&admin, &topic, name).await?.into_iter().peekable();
    let offsets = if let Some(time_ms) = target.count("time")? {
        check_time(Clock::Append, time_ms)?;
        admin.locate(&topic.partitions, Clock::Append, time_ms).await?
    } else {
        let offset = target.count("offset")?.unwrap_or(Offset::MAX);
        check_offset(&topic, &all, offset)?;
        vec![offset; all.len()]
    };
    let mut moves = Vec::new();
    for ((partition, stats), offset) in topic.partitions.iter().zip(&all).zip(offsets) {
        let Some((_, found)) = parts.next_if(|(own, _)| own.id == partition.id) else { continue };
        let earliest = if stats.compacted_messages > 0 { 0 } else { stats.start_offset };
        let (from, to) = (found.floor, offset.max(earliest).min(stats.end_offset));
        let skipped = to.saturating_sub(from.max(earliest)).min(found.backlog);
        moves.push(json!({ "partition": partition.index, "from": from, "to": to, "end": stats.end_offset, "skipped": skipped }));
    }
    if moves.is_empty() {
        return Err(no_subscription(&topic.name.to_string(), name).into());
    }
    Ok(Json(moves))
}

/// The fields of a preview's row that a skip reads.
#[derive(Deserialize)]
struct SkipEnd {
    partition: u32,
    to: Offset,
}

/// Acks the messages below an offset in each partition that the body lists. Messages that have arrived
/// since a preview therefore stay in the backlog.
async fn skip_to(State(admin): State<Admin>, target: Target, Body(body): Body) -> Api<StatusCode> {
    let asked: Vec<SkipEnd> = parse(&body, "the list of partitions and offsets")?;
    let ends = BTreeMap::from_iter(asked.iter().map(|one| (one.partition, one.to)));
    let mut topic = admin.catalog.snapshot().resolve(&target.topic()?)?;
    let name = target.part("subscription");
    topic.partitions.retain(|one| ends.contains_key(&one.index));
    if asked.is_empty() || topic.partitions.len() < asked.len() {
        let message = format!("the body must list partitions of {}, each once", topic.name);
        return Err(Refusal::malformed(message).into());
    }
    let all = admin.describe_only(&topic.partitions, None).await?;
    for (partition, stats) in topic.partitions.iter().zip(&all) {
        let (index, to, end) = (partition.index, ends[&partition.index], stats.end_offset);
        if to > end {
            let message = format!(
                "offset {to} is past the end of partition {index}, which is at offset {end}"
            );
            return Err(Refusal::bad_setting(message).into());
        }
    }
    lag::prepare_group_move(&admin, &topic, name).await?;
    let ack = |place: usize| AdminOp::AckBelow {
        name: name.into(),
        end: SeekTarget::Offset(ends[&topic.partitions[place].index]),
    };
    if !subscriptions::on_partitions(&admin, &topic, ErrorCode::NotFound, ack).await? {
        return Err(no_subscription(&topic.name.to_string(), name).into());
    }
    target.caller.note(json!({ "to": BTreeMap::from_iter(ends.iter().take(100)) }));
    DONE
}
