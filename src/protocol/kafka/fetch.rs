//! Fetch requests. The answer is written here and not by `kafka-protocol`, which would copy every batch.

use bytes::{BufMut, Bytes, BytesMut};
use foldhash::HashMap;
use kafka_protocol::messages::FetchRequest;

use super::{Action, Code, Context, Head, code_of, partition_of};
use crate::broker::poll::{Harvest, PollPart, PollRequest, Polled};
use crate::broker::{Event, EventKind, Op, Request};
use crate::catalog::{Placement, Use};
use crate::model::kafka::Served;
use crate::model::{MAX_HANDLES, NamespaceName, Offset, PartitionId, Refusal, ShardId};

/// Each partition's index, with the poll that has it and what that asks, or why none has.
type Parts = Vec<(i32, Result<(usize, PartitionId, Offset), Code>)>;

/// One shard's share of a request. A client that goes by the metadata names only one shard's partitions.
struct Share {
    shard: ShardId,
    first: PartitionId,
    /// Once it has answered.
    harvests: Option<Result<std::vec::IntoIter<Result<Harvest, Refusal>>, Code>>,
    cost_bytes: usize,
}

struct Waiting {
    head: Head,
    topics: Vec<(String, Parts)>,
    shares: Vec<Share>,
    throttle_ms: u32,
}

#[derive(Default)]
pub struct Fetches {
    waiting: Option<Waiting>,
    /// For each compacted partition that it has begun at the start, the horizon at that time. From there on it reads
    /// every message, since a later compaction may drop the tombstones of keys that it has seen.
    horizons: HashMap<PartitionId, Offset>,
}

impl Fetches {
    pub fn is_waiting(&self) -> bool {
        self.waiting.is_some()
    }

    pub fn begin(
        &mut self,
        head: Head,
        request: &FetchRequest,
        namespace: &NamespaceName,
        cx: &mut Context<'_>,
    ) {
        // No session is ever given out, so each request names all that it wants.
        if request.session_epoch > 0 {
            return Answer::new(head, 0, Some(Code::FetchSessionIdNotFound), 0).finish(&[], cx);
        }
        let size = |bytes: i32| bytes.max(0) as u32;
        let (mut waiting, mut polls) =
            (Waiting { head, topics: Vec::new(), shares: Vec::new(), throttle_ms: 0 }, Vec::new());
        for asked in &request.topics {
            let topic = cx
                .topic(namespace, &asked.topic, Use::Consume)
                .map_err(|refusal| code_of(&refusal));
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
                                harvests: None,
                                cost_bytes: 0,
                            });
                            polls.push(Vec::new());
                            polls.len() - 1
                        });
                    let since = if offset == 0 && topic.policies.compacts() {
                        Offset::MAX
                    } else {
                        self.horizons.get(&id).copied().unwrap_or(0)
                    };
                    polls[at].push(PollPart {
                        partition: id,
                        offset,
                        max_bytes: size(part.partition_max_bytes),
                        since,
                    });
                    Ok((at, id, offset))
                });
                (part.partition, polled)
            });
            waiting.topics.push((asked.topic.to_string(), parts.collect()));
        }
        let has_error =
            waiting.topics.iter().flat_map(|(_, parts)| parts).any(|(_, polled)| polled.is_err());
        let (min_bytes, max_bytes) = (
            if has_error { 0 } else { size(request.min_bytes) },
            size(request.max_bytes) / polls.len().max(1) as u32,
        );
        for (id, parts) in (1..).zip(polls) {
            let poll = PollRequest {
                parts,
                min_bytes,
                max_bytes,
                wait_ms: size(request.max_wait_ms),
                is_own: false,
            };
            cx.actions.push(Action::Request(Request { id, handle: 0, op: Op::Poll(poll) }));
        }
        self.waiting = Some(waiting);
        self.answer(cx);
    }

    pub fn handle_event(&mut self, event: Event, cx: &mut Context<'_>) {
        let Some((waiting, at)) = self.waiting.as_mut().zip(event.request.checked_sub(1)) else {
            return;
        };
        let is_first = waiting.shares.iter().all(|share| share.harvests.is_none());
        let share = &mut waiting.shares[at as usize];
        share.cost_bytes = event.cost_bytes;
        share.harvests = Some(match event.kind {
            EventKind::Polled(Polled { parts, throttle_ms }) => {
                waiting.throttle_ms = waiting.throttle_ms.max(throttle_ms);
                Ok(parts.into_iter())
            }
            EventKind::Refused(refusal) => Err(code_of(&refusal)),
            other => unreachable!("a shard answered a poll with {other:?}"),
        });
        let others = waiting.shares.iter().filter(|share| is_first && share.harvests.is_none());
        cx.actions.extend(others.map(|share| {
            Action::Request(Request { id: 0, handle: 0, op: Op::Hurry(share.first) })
        }));
        self.answer(cx);
    }

    fn answer(&mut self, cx: &mut Context<'_>) {
        let whole = self
            .waiting
            .take_if(|waiting| waiting.shares.iter().all(|share| share.harvests.is_some()));
        let Some(Waiting { head, topics, mut shares, throttle_ms }) = whole else { return };
        if self.horizons.len() > MAX_HANDLES {
            self.horizons.clear();
        }
        let mut answer = Answer::new(head, throttle_ms, None, topics.len());
        for (name, parts) in topics {
            answer.topic(&name, parts.len());
            for (index, asked) in parts {
                let outcome = asked.and_then(|(at, id, offset)| {
                    let harvests = shares[at]
                        .harvests
                        .as_mut()
                        .expect("all have answered")
                        .as_mut()
                        .map_err(|code| *code)?;
                    let harvest = harvests
                        .next()
                        .expect("each part has one")
                        .map_err(|refusal| code_of(&refusal))?;
                    self.horizons.extend((harvest.since > 0).then_some((id, harvest.since)));
                    let is_within = (harvest.bounds.start..=harvest.bounds.end).contains(&offset);
                    if is_within { Ok(harvest) } else { Err(Code::OffsetOutOfRange) }
                });
                answer.partition(index, outcome);
            }
        }
        answer.finish(&shares, cx);
        cx.actions.extend((throttle_ms > 0).then_some(Action::Mute(throttle_ms)));
    }
}

struct Answer {
    version: i16,
    /// All but the batches' bodies.
    fields: BytesMut,
    /// Each with its place among those.
    bodies: Vec<(usize, Bytes)>,
}

impl Answer {
    fn new(head: Head, throttle_ms: u32, error: Option<Code>, topics: usize) -> Self {
        let mut fields = BytesMut::with_capacity(1024);
        fields.put_u32(0);
        fields.put_i32(head.correlation);
        fields.put_u32(throttle_ms);
        if head.version >= 7 {
            fields.put_i16(error.map_or(0, |code| code.code()));
            fields.put_u32(0);
        }
        fields.put_u32(topics as u32);
        Self { version: head.version, fields, bodies: Vec::new() }
    }

    fn topic(&mut self, name: &str, partitions: usize) {
        self.fields.put_u16(name.len() as u16);
        self.fields.put_slice(name.as_bytes());
        self.fields.put_u32(partitions as u32);
    }

    fn partition(&mut self, index: i32, outcome: Result<Harvest, Code>) {
        let fields = &mut self.fields;
        let (code, start, end, batches) = match outcome {
            Ok(Harvest { bounds, batches, .. }) => {
                (0, bounds.start as i64, bounds.end as i64, batches)
            }
            Err(code) => (code.code(), -1, -1, Vec::new()),
        };
        fields.put_i32(index);
        fields.put_i16(code);
        // The high watermark, and the last stable offset.
        fields.put_i64(end);
        fields.put_i64(end);
        if self.version >= 5 {
            fields.put_i64(start);
        }
        // No aborted transactions, and no replica to prefer.
        fields.put_u32(0);
        if self.version >= 11 {
            fields.put_i32(-1);
        }
        fields.put_u32(batches.iter().map(Served::size_bytes).sum::<usize>() as u32);
        for batch in batches {
            batch.put_prefix(fields);
            self.bodies.push((fields.len(), batch.body));
        }
    }

    fn finish(self, shares: &[Share], cx: &mut Context<'_>) {
        let Self { mut fields, bodies, .. } = self;
        let size_bytes =
            fields.len() - 4 + bodies.iter().map(|(_, body)| body.len()).sum::<usize>();
        fields[..4].copy_from_slice(&(size_bytes as u32).to_be_bytes());
        if bodies.is_empty() {
            return cx.out.put_slice(&fields);
        }
        let (fields, mut pieces, mut start) =
            (fields.freeze(), Vec::with_capacity(2 * bodies.len() + 1), 0);
        for (end, body) in bodies {
            pieces.extend([fields.slice(std::mem::replace(&mut start, end)..end), body]);
        }
        pieces.extend((start < fields.len()).then(|| fields.slice(start..)));
        let costs = shares
            .iter()
            .filter(|share| share.cost_bytes > 0)
            .map(|share| (share.shard, share.cost_bytes));
        cx.actions.push(Action::Write(pieces, costs.collect()));
    }
}
