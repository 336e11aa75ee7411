//! Fetch requests. The response is encoded here, because `kafka-protocol` would copy every batch.

use bytes::{BufMut, Bytes, BytesMut};
use kafka_protocol::messages::FetchRequest;
use uuid::Uuid;

use super::{Action, Code, Context, Head, PART_BYTES, TopicRef, code_of, partition_of};
use crate::catalog::{Placement, Use};
use crate::engine::poll::{FetchResult, PollPart, PollRequest, Polled};
use crate::engine::{Event, EventKind, Op, Request};
use crate::types::{NamespaceName, Offset, PartitionId, Refusal, ShardId};

/// The first version with compact lengths and tagged fields, and the first that names topics by
/// their ids.
const FIRST_COMPACT: i16 = 12;
const FIRST_WITH_IDS: i16 = 13;
/// The longest that a connection is not read after a fetch that had no memory to wait in.
const MAX_REST_MS: u32 = 1000;

/// Each partition's index, with either the position of its shard's `Share` and its fetch offset, or
/// an error.
type Parts = Vec<(i32, Result<(usize, Offset), Code>)>;

/// One shard's part of a fetch. When one shard has answered, the others are told to answer at once.
struct Share {
    shard: ShardId,
    first: PartitionId,
    /// Present once the shard has answered.
    fetch_results: Option<Result<std::vec::IntoIter<Result<FetchResult, Refusal>>, Code>>,
    cost_bytes: usize,
    /// Whether the response includes a batch from this shard.
    is_sent: bool,
}

/// A fetch that is waiting for its shards to answer.
struct Waiting {
    head: Head,
    /// Each topic's name, id and partitions. The request gives either the name or the id.
    topics: Vec<(String, Uuid, Parts)>,
    shares: Vec<Share>,
    max_bytes: usize,
    throttle_ms: u32,
    size_bytes: usize,
    /// How long the connection is not read after an empty response, if the fetch was not allowed to
    /// wait.
    rest_ms: u32,
}

impl Waiting {
    fn hurry(&self, cx: &mut Context<'_>) {
        let unanswered = self.shares.iter().filter(|share| share.fetch_results.is_none());
        cx.actions.extend(unanswered.map(|share| {
            Action::Request(Request { id: 0, handle: 0, op: Op::Hurry(share.first) })
        }));
    }
}

#[derive(Default)]
pub struct Fetches {
    waiting: Option<Waiting>,
}

impl Fetches {
    pub fn is_waiting(&self) -> bool {
        self.waiting.is_some()
    }

    pub fn unanswered_bytes(&self) -> usize {
        self.waiting.as_ref().map_or(0, |waiting| waiting.size_bytes)
    }

    /// Tells the shards to answer the pending fetch at once, with the records available.
    pub fn hurry(&self, cx: &mut Context<'_>) {
        self.waiting.iter().for_each(|waiting| waiting.hurry(cx));
    }

    /// Starts a fetch. Without `may_wait`, it is answered at once with the records available.
    pub fn begin(
        &mut self,
        head: Head,
        request: &FetchRequest,
        namespace: &NamespaceName,
        may_wait: bool,
        cx: &mut Context<'_>,
    ) {
        // The broker never creates fetch sessions, so every request must be a full fetch.
        if request.session_epoch > 0 {
            return Answer::new(head, 0, Some(Code::FetchSessionIdNotFound), 0).finish(&[], cx);
        }
        let size = |bytes: i32| bytes.max(0) as u32;
        let items = request
            .topics
            .iter()
            .map(|asked| 1 + asked.topic.len() / PART_BYTES + asked.partitions.len());
        let wait_ms = size(request.max_wait_ms);
        let mut waiting = Waiting {
            head,
            topics: Vec::new(),
            shares: Vec::new(),
            max_bytes: size(request.max_bytes) as usize,
            throttle_ms: 0,
            size_bytes: items.sum::<usize>() * PART_BYTES,
            rest_ms: if may_wait { 0 } else { wait_ms.min(MAX_REST_MS) },
        };
        let mut polls = Vec::new();
        for asked in &request.topics {
            let named = TopicRef::new(&asked.topic, asked.topic_id);
            let topic = named
                .authorize(namespace, Use::Consume, cx)
                .map_err(|refusal| named.code_of(&refusal));
            let parts = asked.partitions.iter().map(|part| {
                let polled = topic.and_then(|topic| {
                    let Placement { id, shard, .. } =
                        partition_of(topic, part.partition).map_err(|refusal| code_of(&refusal))?;
                    let offset =
                        part.fetch_offset.try_into().map_err(|_| Code::OffsetOutOfRange)?;
                    let at = waiting
                        .shares
                        .iter()
                        .position(|share| share.shard == shard)
                        .unwrap_or_else(|| {
                            waiting.shares.push(Share {
                                shard,
                                first: id,
                                fetch_results: None,
                                cost_bytes: 0,
                                is_sent: false,
                            });
                            polls.push(Vec::new());
                            polls.len() - 1
                        });
                    polls[at].push(PollPart {
                        partition: id,
                        offset,
                        max_bytes: size(part.partition_max_bytes),
                    });
                    Ok((at, offset))
                });
                (part.partition, polled)
            });
            waiting.topics.push((asked.topic.to_string(), asked.topic_id, parts.collect()));
        }
        let has_error =
            waiting.topics.iter().flat_map(|(.., parts)| parts).any(|(_, polled)| polled.is_err());
        let min_bytes = if has_error { 0 } else { size(request.min_bytes) };
        let max_bytes = size(request.max_bytes) / polls.len().max(1) as u32;
        for (id, parts) in (1..).zip(polls) {
            let poll = PollRequest {
                parts,
                min_bytes,
                max_bytes,
                wait_ms: if may_wait { wait_ms } else { 0 },
                isolation: super::isolation(request.isolation_level),
                is_own: false,
            };
            cx.act(Action::Request(Request { id, handle: 0, op: Op::Poll(poll) }));
        }
        self.waiting = Some(waiting);
        self.answer(cx);
    }

    pub fn handle_event(&mut self, event: Event, cx: &mut Context<'_>) {
        let Some((waiting, at)) = self.waiting.as_mut().zip(event.request.checked_sub(1)) else {
            return;
        };
        let is_first = waiting.shares.iter().all(|share| share.fetch_results.is_none());
        let share = &mut waiting.shares[at as usize];
        share.cost_bytes = event.cost_bytes;
        share.fetch_results = Some(match event.kind {
            EventKind::Polled(Polled { parts, throttle_ms }) => {
                waiting.throttle_ms = waiting.throttle_ms.max(throttle_ms);
                Ok(parts.into_iter())
            }
            EventKind::Refused(refusal) => Err(code_of(&refusal)),
            other => unreachable!("a shard answered a poll with {other:?}"),
        });
        if is_first {
            waiting.hurry(cx);
        }
        self.answer(cx);
    }

    fn answer(&mut self, cx: &mut Context<'_>) {
        let whole = self
            .waiting
            .take_if(|waiting| waiting.shares.iter().all(|share| share.fetch_results.is_some()));
        let Some(Waiting { head, topics, mut shares, max_bytes, throttle_ms, rest_ms, .. }) = whole
        else {
            return;
        };
        let mut answer = Answer::new(head, throttle_ms, None, topics.len());
        for (name, topic_id, parts) in topics {
            answer.topic(&name, topic_id, parts.len());
            for (index, asked) in parts {
                let outcome = asked.and_then(|(at, offset)| {
                    let fetch_results = shares[at]
                        .fetch_results
                        .as_mut()
                        .expect("all have answered")
                        .as_mut()
                        .map_err(|code| *code)?;
                    let fetch_result = fetch_results
                        .next()
                        .expect("each part has one")
                        .map_err(|refusal| code_of(&refusal))?;
                    let is_within =
                        (fetch_result.bounds.start..=fetch_result.high_watermark).contains(&offset);
                    if is_within { Ok(fetch_result) } else { Err(Code::OffsetOutOfRange) }
                });
                if let (true, Ok((at, ..))) = (answer.partition(index, outcome, max_bytes), asked) {
                    shares[at].is_sent = true;
                }
            }
            answer.end_structure();
        }
        let mute_ms = throttle_ms.max(if answer.batches_bytes == 0 { rest_ms } else { 0 });
        answer.finish(&shares, cx);
        cx.actions.extend((mute_ms > 0).then_some(Action::Mute { span_ms: mute_ms }));
    }
}

/// A Fetch response that is being encoded.
struct Answer {
    version: i16,
    /// The whole response except the batches' bodies.
    fields: BytesMut,
    /// Each batch body, with its position in `fields`.
    bodies: Vec<(usize, Bytes)>,
    /// The size of the batches so far.
    batches_bytes: usize,
}

impl Answer {
    fn new(head: Head, throttle_ms: u32, error: Option<Code>, topics: usize) -> Self {
        let fields = BytesMut::with_capacity(1024);
        let mut answer =
            Self { version: head.version, fields, bodies: Vec::new(), batches_bytes: 0 };
        answer.fields.put_u32(0);
        answer.fields.put_i32(head.correlation);
        answer.end_structure();
        answer.fields.put_u32(throttle_ms);
        if head.version >= 7 {
            answer.fields.put_i16(error.map_or(0, |code| code.code()));
            answer.fields.put_u32(0);
        }
        answer.length(topics, 4);
        answer
    }

    /// Writes a length: a varint in compact versions, and otherwise `size_bytes` bytes.
    fn length(&mut self, length: usize, size_bytes: usize) {
        if self.version >= FIRST_COMPACT {
            prost::encoding::encode_varint(length as u64 + 1, &mut self.fields);
        } else {
            self.fields.put_uint(length as u64, size_bytes);
        }
    }

    /// Ends a structure with an empty list of tagged fields, in the versions that have them.
    fn end_structure(&mut self) {
        self.fields.put_bytes(0, usize::from(self.version >= FIRST_COMPACT));
    }

    fn topic(&mut self, name: &str, id: Uuid, partitions: usize) {
        if self.version >= FIRST_WITH_IDS {
            self.fields.put_slice(id.as_bytes());
        } else {
            self.length(name.len(), 2);
            self.fields.put_slice(name.as_bytes());
        }
        self.length(partitions, 4);
    }

    /// Returns whether any of the partition's batches is in the answer.
    fn partition(
        &mut self,
        index: i32,
        outcome: Result<FetchResult, Code>,
        max_bytes: usize,
    ) -> bool {
        let (code, [start, high_watermark, stable_end], mut batches) = match outcome {
            Ok(FetchResult { bounds, high_watermark, stable_end, batches, .. }) => {
                (0, [bounds.start, high_watermark, stable_end].map(u64::cast_signed), batches)
            }
            Err(code) => (code.code(), [-1; 3], Vec::new()),
        };
        // Each shard returns at least one batch whatever its size, but only the response's first
        // batch may exceed the limit.
        let before_bytes = self.batches_bytes;
        let fitting = batches.iter().take_while(|batch| {
            let total_bytes = self.batches_bytes + batch.size_bytes();
            let fits = self.batches_bytes == 0 || total_bytes <= max_bytes;
            self.batches_bytes = if fits { total_bytes } else { self.batches_bytes };
            fits
        });
        let count = fitting.count();
        batches.truncate(count);

        let fields = &mut self.fields;
        fields.put_i32(index);
        fields.put_i16(code);
        fields.put_i64(high_watermark);
        fields.put_i64(stable_end);
        if self.version >= 5 {
            fields.put_i64(start);
        }
        // The broker has left out what was aborted, so it lists no transaction. Nor is there a replica to prefer.
        self.length(0, 4);
        if self.version >= 11 {
            self.fields.put_i32(-1);
        }
        self.length(self.batches_bytes - before_bytes, 4);
        for batch in batches {
            batch.put_prefix(&mut self.fields);
            self.bodies.push((self.fields.len(), batch.body));
        }
        self.end_structure();
        count > 0
    }

    fn finish(mut self, shares: &[Share], cx: &mut Context<'_>) {
        self.end_structure();
        let Self { mut fields, bodies, .. } = self;
        let costs = |is_sent| {
            let charged =
                shares.iter().filter(move |one| one.cost_bytes > 0 && one.is_sent == is_sent);
            charged.map(|share| (share.shard, share.cost_bytes))
        };
        cx.actions
            .extend(costs(false).map(|(shard, cost_bytes)| Action::Refund { shard, cost_bytes }));
        let size_bytes =
            fields.len() - 4 + bodies.iter().map(|(_, body)| body.len()).sum::<usize>();
        fields[..4].copy_from_slice(&(size_bytes as u32).to_be_bytes());
        if bodies.is_empty() {
            return cx.out.headers().put_slice(&fields);
        }
        let fields = fields.freeze();
        let mut pieces = Vec::with_capacity(2 * bodies.len() + 1);
        let mut start = 0;
        for (end, body) in bodies {
            pieces.extend([fields.slice(std::mem::replace(&mut start, end)..end), body]);
        }
        pieces.extend((start < fields.len()).then(|| fields.slice(start..)));
        // The last pieces carry the refunds, which cover the batches but not the fields between
        // them.
        let unrefunded = std::iter::repeat_n(None, pieces.len() - costs(true).count());
        for (piece, refund) in pieces.into_iter().zip(unrefunded.chain(costs(true).map(Some))) {
            cx.out.push_body(piece, refund);
        }
        cx.out.add_to_last_body(fields.len());
    }
}
