//! A partition's offsets: its first, its next, the one at a time, and deleting those below one.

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

use super::{Call, each, number};
use crate::broker::poll::{PollPart, PollRequest};
use crate::broker::{AdminOp, EventKind, Op};
use crate::catalog::{Placement, Use};
use crate::model::kafka::OpenBatch;
use crate::model::{Clock, ErrorCode, Offset, Refusal};
use crate::protocol::kafka::{Code, code_of};

const LATEST: i64 = -1;
const EARLIEST: i64 = -2;
/// An offset or a time that there is none of.
const NONE: i64 = -1;
/// Read at once, and in all, to find a time. The index leads to the right batch unless messages have event times.
const STEP_BYTES: u32 = 256 << 10;
const SEARCH_BYTES: usize = 64 << 20;

impl Call<'_> {
    async fn bounds(&self, partition: Placement, op: AdminOp) -> Result<Range<Offset>, Refusal> {
        match self.admin.on(partition, op).await? {
            EventKind::Bounds(bounds) => Ok(bounds),
            other => unreachable!("a shard answered with {other:?}, and not its bounds"),
        }
    }

    /// The first offset whose record is of that time or later, and its time.
    async fn search(&self, partition: Placement, time_ms: i64) -> Result<(i64, i64), Refusal> {
        let (mut offset, mut work_bytes) =
            (self.admin.locate(&[partition], Clock::Publish, time_ms as u64).await?[0], 0);
        loop {
            let _turn = self.admin.reads.acquire().await.expect("it is never closed");
            let parts =
                vec![PollPart { partition: partition.id, offset, max_bytes: STEP_BYTES, since: 0 }];
            let poll = PollRequest {
                parts,
                max_bytes: STEP_BYTES,
                is_own: true,
                ..PollRequest::default()
            };
            let EventKind::Polled(mut polled) =
                self.admin.call(partition, || Op::Poll(poll.clone())).await?
            else {
                unreachable!("that is how a shard answers");
            };
            let harvest = polled.parts.remove(0)?;
            offset = offset.max(harvest.bounds.start);
            if offset >= harvest.bounds.end {
                return Ok((NONE, NONE));
            }
            for served in harvest.batches {
                // Too early is the safe side.
                let batch =
                    OpenBatch::new(&served.body, self.admin.site.config.max_converted_bytes());
                let Some(batch) = batch.filter(|_| work_bytes < SEARCH_BYTES) else {
                    return Ok((offset as i64, time_ms));
                };
                let times = (served.first_offset..)
                    .zip(batch.places())
                    .filter_map(|(at, (record, _))| Some((at, batch.head.time_of(&record?))));
                if let Some((at, found_ms)) =
                    times.into_iter().find(|(at, found_ms)| *at >= offset && *found_ms >= time_ms)
                {
                    return Ok((at as i64, found_ms));
                }
                (offset, work_bytes) = (
                    served.first_offset + u64::from(batch.head.span),
                    work_bytes + 1024 + batch.bytes.len(),
                );
                tokio::task::yield_now().await;
            }
        }
    }

    pub(super) async fn list_offsets(&self, request: ListOffsetsRequest) -> ListOffsetsResponse {
        let topics = each(&request.topics, async |asked| {
            let searches = asked.partitions.iter().any(|part| part.timestamp >= 0);
            let topic = self.topic(&asked.name, if searches { Use::Consume } else { Use::See });
            let partitions = each(&asked.partitions, async |part| {
                let found = async {
                    let partition = self.partition(&topic, part.partition_index)?;
                    match part.timestamp {
                        EARLIEST => {
                            Ok((self.bounds(partition, AdminOp::Bounds).await?.start as i64, NONE))
                        }
                        LATEST => {
                            Ok((self.bounds(partition, AdminOp::Bounds).await?.end as i64, NONE))
                        }
                        ..0 => Err(Refusal::new(
                            ErrorCode::UnsupportedVersion,
                            "there is no such special time",
                        )),
                        time_ms => Box::pin(self.search(partition, time_ms)).await,
                    }
                };
                let found = found.await.map_err(|refusal| code_of(&refusal));
                let (offset, time_ms) = found.unwrap_or((NONE, NONE));
                let answer = ListOffsetsPartitionResponse::default()
                    .with_partition_index(part.partition_index);
                answer.with_error_code(number(&found)).with_offset(offset).with_timestamp(time_ms)
            });
            ListOffsetsTopicResponse::default()
                .with_name(asked.name.clone())
                .with_partitions(partitions.await)
        });
        ListOffsetsResponse::default().with_topics(topics.await)
    }

    pub(super) async fn delete_records(
        &self,
        request: DeleteRecordsRequest,
    ) -> DeleteRecordsResponse {
        let topics = each(&request.topics, async |asked| {
            let topic = self.administered(&asked.name);
            let partitions = each(&asked.partitions, async |part| {
                let start = async {
                    let below = (part.offset != LATEST)
                        .then(|| part.offset.try_into().unwrap_or(Offset::MAX));
                    let start = self
                        .bounds(
                            self.partition(&topic, part.partition_index)?,
                            AdminOp::DeleteBelow(below),
                        )
                        .await?
                        .start;
                    self.record(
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
                let answer = DeleteRecordsPartitionResult::default()
                    .with_partition_index(part.partition_index);
                answer.with_error_code(number(&start)).with_low_watermark(start.unwrap_or(NONE))
            });
            DeleteRecordsTopicResult::default()
                .with_name(asked.name.clone())
                .with_partitions(partitions.await)
        });
        DeleteRecordsResponse::default().with_topics(topics.await)
    }
}
