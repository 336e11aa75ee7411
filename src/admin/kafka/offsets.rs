//! ListOffsets and DeleteRecords: a partition's first offset, its next offset, the offset at a
//! given time, and deleting the records below an offset.

use std::ops::Range;

use kafka_protocol::messages::delete_records_response::{
    DeleteRecordsPartitionResult, DeleteRecordsTopicResult,
};
use kafka_protocol::messages::list_offsets_response::{
    ListOffsetsPartitionResponse, ListOffsetsTopicResponse,
};
use kafka_protocol::messages::{
    DeleteRecordsRequest, DeleteRecordsResponse, ListOffsetsRequest, ListOffsetsResponse,
};
use serde_json::json;

use super::time_search::TimeSearch;
use super::{Call, each, error_code};
use crate::catalog::kafka::acls::Operation;
use crate::catalog::{Placement, Use};
use crate::engine::transactions::Isolation;
use crate::engine::{AdminOp, EventKind};
use crate::protocol::kafka::{Code, code_of, isolation};
use crate::types::{ErrorCode, Offset, Refusal};

/// The special timestamps of ListOffsets.
const LATEST: i64 = -1;
const EARLIEST: i64 = -2;
const MAX_TIMESTAMP: i64 = -3;
/// These three ask about Kafka's tiered storage, which no topic has here.
const EARLIEST_LOCAL: i64 = -4;
const LATEST_TIERED: i64 = -5;
const EARLIEST_PENDING_UPLOAD: i64 = -6;
/// The value for "no such offset" or "no timestamp".
const NONE: i64 = -1;

async fn bounds(
    call: &Call<'_>,
    partition: Placement,
    op: AdminOp,
) -> Result<Range<Offset>, Refusal> {
    match call.admin.run_on(partition, op).await? {
        EventKind::Bounds(bounds) => Ok(bounds),
        other => unreachable!("a shard answered with {other:?}, and not its bounds"),
    }
}

/// The offset that a time stands for, and the timestamp of its record if that was searched for.
async fn offset_at(
    call: &Call<'_>,
    partition: Placement,
    time_ms: i64,
    isolation: Isolation,
) -> Result<(i64, i64), Refusal> {
    let search = TimeSearch { admin: call.admin, partition };
    let bounds = || bounds(call, partition, AdminOp::Bounds(isolation));
    let found = match time_ms {
        EARLIEST | EARLIEST_LOCAL => Some((bounds().await?.start, NONE)),
        LATEST => Some((bounds().await?.end, NONE)),
        LATEST_TIERED | EARLIEST_PENDING_UPLOAD => None,
        MAX_TIMESTAMP => Box::pin(search.latest()).await?,
        ..0 => {
            return Err(Refusal::new(
                ErrorCode::UnsupportedVersion,
                "there is no such special time",
            ));
        }
        _ => Box::pin(search.first_from(time_ms)).await?,
    };
    Ok(found.map_or((NONE, NONE), |(offset, time_ms)| (offset as i64, time_ms)))
}

pub(super) async fn list_offsets(
    call: &Call<'_>,
    request: ListOffsetsRequest,
) -> ListOffsetsResponse {
    let topics = each(&request.topics, async |asked| {
        let searches =
            asked.partitions.iter().any(|part| matches!(part.timestamp, MAX_TIMESTAMP | 0..));
        let topic = call.topic(&asked.name, if searches { Use::Consume } else { Use::Describe });
        let partitions = each(&asked.partitions, async |part| {
            let found = async {
                let partition = call.partition(&topic, part.partition_index)?;
                offset_at(call, partition, part.timestamp, isolation(request.isolation_level)).await
            };
            let found = found.await.map_err(|refusal| code_of(&refusal));
            let (offset, time_ms) = found.unwrap_or((NONE, NONE));
            let answer =
                ListOffsetsPartitionResponse::default().with_partition_index(part.partition_index);
            answer.with_error_code(error_code(&found)).with_offset(offset).with_timestamp(time_ms)
        });
        ListOffsetsTopicResponse::default()
            .with_name(asked.name.clone())
            .with_partitions(partitions.await)
    });
    ListOffsetsResponse::default().with_topics(topics.await)
}

pub(super) async fn delete_records(
    call: &Call<'_>,
    request: DeleteRecordsRequest,
) -> DeleteRecordsResponse {
    let topics = each(&request.topics, async |asked| {
        let topic = call.administered(&asked.name, Operation::Delete);
        let partitions = each(&asked.partitions, async |part| {
            let start = async {
                let below =
                    (part.offset != LATEST).then(|| part.offset.try_into().unwrap_or(Offset::MAX));
                let start = bounds(
                    call,
                    call.partition(&topic, part.partition_index)?,
                    AdminOp::DeleteBelow(below),
                )
                .await?
                .start;
                call.record(
                    &asked.name,
                    json!({ "partition": part.partition_index, "startOffset": start }),
                )
                .await;
                Ok::<_, Refusal>(start as i64)
            };
            let start = start.await.map_err(|refusal| {
                if refusal.code == ErrorCode::BadSetting {
                    Code::OffsetOutOfRange
                } else {
                    code_of(&refusal)
                }
            });
            let answer =
                DeleteRecordsPartitionResult::default().with_partition_index(part.partition_index);
            answer.with_error_code(error_code(&start)).with_low_watermark(start.unwrap_or(NONE))
        });
        DeleteRecordsTopicResult::default()
            .with_name(asked.name.clone())
            .with_partitions(partitions.await)
    });
    DeleteRecordsResponse::default().with_topics(topics.await)
}
