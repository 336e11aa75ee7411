//! Reads ShareFetch and ShareAcknowledge, the second of which is a part of the first, and writes their responses.

use std::collections::BTreeMap;
use std::ops::Range;

use bytes::BufMut;
use kafka_protocol::messages::{ApiKey, ShareAcknowledgeRequest, ShareFetchRequest};
use uuid::Uuid;

use crate::engine::{Acquired, Settlement};
use crate::protocol::kafka::writer::ResponseWriter;
use crate::protocol::kafka::{Code, Frame, Head};
use crate::types::{Offset, Refusal};

/// A topic's id and a partition's index.
pub type Key = (Uuid, i32);
pub type Failure = (Code, String);
pub type Settlements = Vec<(Range<Offset>, Settlement)>;

/// The limit on the messages of one fetch.
const MAX_MESSAGES: i32 = 100_000;

#[derive(Default)]
pub struct ShareRequest {
    pub group: String,
    pub member: String,
    pub epoch: i32,
    /// The partitions that the request names, each with its acknowledgements.
    pub partitions: Vec<(Key, Result<Settlements, Failure>)>,
    pub forgotten: Vec<Key>,
    /// Zero if the request only acknowledges.
    pub max_messages: u32,
    pub max_bytes: u32,
    pub wait_ms: u32,
}

fn settlements<'a>(
    batches: impl Iterator<Item = (i64, i64, &'a [i8])>,
) -> Result<Settlements, Failure> {
    let invalid = || {
        (
            Code::InvalidRequest,
            "the acknowledgements overlap, or have a wrong type or count".to_owned(),
        )
    };
    let mut all = Settlements::new();
    for (first, last, kinds) in batches {
        let (first, end) = (
            u64::try_from(first).map_err(|_| invalid())?,
            u64::try_from(last).map_err(|_| invalid())? + 1,
        );
        if first >= end
            || all.last().is_some_and(|(run, _)| first < run.end)
            || (kinds.len() != 1 && kinds.len() as u64 != end - first)
        {
            return Err(invalid());
        }
        for (start, kind) in (first..).zip(kinds) {
            // Type 0 is for an offset without a record.
            let known = [
                Settlement::Accept,
                Settlement::Accept,
                Settlement::Release,
                Settlement::Reject,
                Settlement::Renew,
            ];
            let kind = *known.get(*kind as usize).ok_or_else(invalid)?;
            let end = if kinds.len() == 1 { end } else { start + 1 };
            match all.last_mut() {
                Some((run, last_kind)) if (run.end, *last_kind) == (start, kind) => run.end = end,
                _ => all.push((start..end, kind)),
            }
        }
    }
    Ok(all)
}

impl ShareRequest {
    pub fn decode(frame: &Frame) -> Result<Self, Refusal> {
        macro_rules! common {
            ($request:ident) => {{
                let partitions = $request.topics.iter().flat_map(|topic| {
                    topic.partitions.iter().map(|part| {
                        let batches = part.acknowledgement_batches.iter().map(|one| {
                            (one.first_offset, one.last_offset, &one.acknowledge_types[..])
                        });
                        ((topic.topic_id, part.partition_index), settlements(batches))
                    })
                });
                Self {
                    group: $request
                        .group_id
                        .as_deref()
                        .map(|name| name.to_string())
                        .unwrap_or_default(),
                    member: $request.member_id.as_deref().unwrap_or_default().into(),
                    epoch: $request.share_session_epoch,
                    partitions: partitions.collect(),
                    ..Self::default()
                }
            }};
        }
        if frame.head.api == ApiKey::ShareAcknowledge {
            let request: ShareAcknowledgeRequest = frame.request()?;
            return Ok(common!(request));
        }
        let request: ShareFetchRequest = frame.request()?;
        let forgotten = request
            .forgotten_topics_data
            .iter()
            .flat_map(|topic| topic.partitions.iter().map(|index| (topic.topic_id, *index)));
        Ok(Self {
            forgotten: forgotten.collect(),
            max_messages: if request.max_bytes > 0 {
                request.max_records.clamp(0, MAX_MESSAGES) as u32
            } else {
                0
            },
            max_bytes: request.max_bytes.max(0) as u32,
            wait_ms: request.max_wait_ms.max(0) as u32,
            ..common!(request)
        })
    }
}

/// What a response says of one partition.
#[derive(Default)]
pub struct Outcome {
    pub fetch_error: Option<Failure>,
    pub settle_error: Option<Failure>,
    pub acquired: Vec<Acquired>,
}

pub fn encode(
    head: Head,
    (throttle_ms, lock_ms): (u32, u32),
    outcomes: Result<BTreeMap<Key, Outcome>, Failure>,
) -> ResponseWriter {
    let (mut out, is_fetch) =
        (ResponseWriter::new(head, throttle_ms), head.api == ApiKey::ShareFetch);
    out.outcome(outcomes.as_ref().err());
    if is_fetch || head.version >= 2 {
        out.fields.put_u32(lock_ms);
    }
    let mut outcomes = Vec::from_iter(outcomes.unwrap_or_default());
    let is_same_topic = |one: &(Key, _), next: &(Key, _)| one.0.0 == next.0.0;
    out.length(outcomes.chunk_by(is_same_topic).count(), 4);
    for partitions in outcomes.chunk_by_mut(is_same_topic) {
        out.fields.put_slice(partitions[0].0.0.as_bytes());
        out.length(partitions.len(), 4);
        for ((_, index), Outcome { fetch_error, settle_error, acquired }) in partitions {
            out.fields.put_i32(*index);
            if is_fetch {
                out.outcome(fetch_error.as_ref());
            }
            out.outcome(settle_error.as_ref());
            // No leader is named, so the client asks for the metadata.
            out.fields.put_i64(-1);
            out.end_structure();
            if is_fetch {
                put_records(&mut out, acquired);
            }
            out.end_structure();
        }
        out.end_structure();
    }
    out.length(0, 4);
    out
}

fn put_records(out: &mut ResponseWriter, acquired: &mut [Acquired]) {
    acquired.sort_unstable_by_key(|one| one.offsets.start);
    let mut batches = Vec::from_iter(acquired.iter().map(|one| one.batch.clone()));
    batches.dedup_by_key(|batch| batch.first_offset);
    out.batches(batches);
    out.length(acquired.len(), 4);
    for Acquired { offsets, redelivery_count, .. } in acquired {
        out.fields.put_u64(offsets.start);
        out.fields.put_u64(offsets.end - 1);
        out.fields.put_i16(redelivery_count.saturating_add(1).try_into().unwrap_or(i16::MAX));
        out.end_structure();
    }
}
