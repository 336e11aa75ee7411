//! Fetch requests. A fetch becomes one poll for each shard of its partitions.

mod session;

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::BufMut;
use kafka_protocol::messages::FetchRequest;
use session::{FetchSession, TopicKey};

use super::writer::ResponseWriter;
use super::{Action, Code, Context, Head, PART_BYTES, TopicRef, code_of, partition_of, quotas};
use crate::catalog::kafka::Quota;
use crate::catalog::{Placement, Use};
use crate::engine::poll::{FetchResult, PollPart, PollRequest, Polled};
use crate::engine::transactions::Isolation;
use crate::engine::{Event, EventKind, Op, Request};
use crate::format::WholeBatch;
use crate::types::{NamespaceName, PartitionId, Refusal, ShardId};

const FIRST_WITH_SESSIONS: i16 = 7;
/// The first version that names topics by their ids.
const FIRST_WITH_IDS: i16 = 13;
/// The longest that a connection is not read after a fetch that had no memory to wait in.
const MAX_REST_MS: u32 = 1000;

/// A partition that a fetch reads.
struct Wanted {
    topic: TopicKey,
    index: i32,
    offset: i64,
    max_bytes: i32,
}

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

/// What holds for all partitions of a fetch.
#[derive(Clone, Copy)]
struct Terms {
    head: Head,
    min_bytes: u32,
    max_bytes: u32,
    isolation: Isolation,
    until_ms: u64,
    /// How long the connection is not read after an empty response, if the fetch was not allowed to wait.
    rest_ms: u32,
    is_in_session: bool,
}

/// The position of a partition's `Share` and the partition's id, or why it is not polled.
type Polling = Result<(usize, PartitionId), Code>;

/// A fetch that is waiting for its shards to answer.
struct Waiting {
    terms: Terms,
    parts: Vec<(Wanted, Polling)>,
    shares: Vec<Share>,
    throttle_ms: u32,
    size_bytes: usize,
    /// Whether a parked partition has woken since the polls began.
    has_woken: bool,
}

/// A partition in a response, with its first offset, its high watermark and its last stable offset.
struct Listed {
    wanted: Wanted,
    ends: Result<[i64; 3], Code>,
    batches: Vec<WholeBatch>,
}

#[derive(Default)]
pub struct Fetches {
    waiting: Option<Waiting>,
    session: Option<FetchSession>,
}

fn ask(id: u64, op: Op, cx: &mut Context<'_>) {
    cx.act(Action::Request(Request { id, handle: 0, op }));
}

impl Fetches {
    pub fn is_waiting(&self) -> bool {
        self.waiting.is_some()
    }

    pub fn unanswered_bytes(&self) -> usize {
        self.waiting.as_ref().map_or(0, |waiting| waiting.size_bytes)
    }

    /// Tells the shards to answer the pending fetch at once, with the records available.
    pub fn hurry(&mut self, cx: &mut Context<'_>) {
        self.waiting.iter_mut().for_each(|waiting| waiting.terms.until_ms = 0);
        self.hurry_polls(cx);
    }

    fn hurry_polls(&self, cx: &mut Context<'_>) {
        let shares = self.waiting.iter().flat_map(|waiting| &waiting.shares);
        shares
            .filter(|share| share.fetch_results.is_none())
            .for_each(|share| ask(0, Op::Hurry(share.first), cx));
    }

    /// Opens, continues or closes the request's session. Returns whether the request is in one.
    fn enter_session(
        &mut self,
        head: Head,
        request: &FetchRequest,
        cx: &Context<'_>,
    ) -> Result<bool, Code> {
        let (has_topic_ids, epoch) = (head.version >= FIRST_WITH_IDS, request.session_epoch);
        if epoch <= 0 {
            self.session.take_if(|session| epoch == 0 || session.id == request.session_id);
            if epoch < 0 || head.version < FIRST_WITH_SESSIONS {
                return Ok(false);
            }
            let mut new = FetchSession::new(has_topic_ids, cx.settings.fetch_session_bytes.clone());
            self.session = new.update(request).then_some(new);
            return Ok(self.session.is_some());
        }
        match self.session.as_mut().filter(|session| session.id == request.session_id) {
            None => Err(Code::FetchSessionIdNotFound),
            Some(session) if session.next_epoch != epoch => Err(Code::InvalidFetchSessionEpoch),
            Some(session) if session.has_topic_ids != has_topic_ids => {
                Err(Code::FetchSessionTopicIdError)
            }
            Some(_) => self
                .session
                .take_if(|session| !session.update(request))
                .map_or(Ok(true), |_| Err(Code::FetchSessionIdNotFound)),
        }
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
        let is_in_session = match self.enter_session(head, request, cx) {
            Ok(is_in_session) => is_in_session,
            Err(code) => return encode(head, 0, Err(code), Vec::new()).send(Vec::new(), cx),
        };
        let is_in_session =
            is_in_session && self.session.take_if(|session| session.is_empty()).is_none();
        let size = |number: i32| number.max(0) as u32;
        let wait_ms = size(request.max_wait_ms);
        let terms = Terms {
            head,
            min_bytes: size(request.min_bytes),
            max_bytes: size(request.max_bytes),
            isolation: super::isolation(request.isolation_level),
            until_ms: cx.now.steady_ms + if may_wait { wait_ms.into() } else { 0 },
            // The request that opens a session is the only large one, and the next can wait.
            rest_ms: if may_wait || is_in_session { 0 } else { wait_ms.min(MAX_REST_MS) },
            is_in_session,
        };
        let wanted = match self.session.as_ref().filter(|_| is_in_session) {
            Some(session) => session.wanted(),
            None => Vec::from_iter(request.topics.iter().flat_map(|asked| {
                let topic = Arc::new((asked.topic.to_string(), asked.topic_id));
                asked.partitions.iter().map(move |part| Wanted {
                    topic: topic.clone(),
                    index: part.partition,
                    offset: part.fetch_offset,
                    max_bytes: part.partition_max_bytes,
                })
            })),
        };
        self.poll(terms, wanted, namespace, cx);
    }

    fn poll(
        &mut self,
        terms: Terms,
        wanted: Vec<Wanted>,
        namespace: &NamespaceName,
        cx: &mut Context<'_>,
    ) {
        let (mut parts, mut shares, mut polls) =
            (Vec::with_capacity(wanted.len()), Vec::<Share>::new(), Vec::new());
        let (mut last_topic, mut size_bytes) = (None::<(TopicKey, _)>, wanted.len() * PART_BYTES);
        for wanted in wanted {
            last_topic.take_if(|(known, _)| *known != wanted.topic);
            let (_, topic) = last_topic.get_or_insert_with(|| {
                size_bytes += PART_BYTES + wanted.topic.0.len();
                let named = TopicRef::new(&wanted.topic.0, wanted.topic.1);
                (
                    wanted.topic.clone(),
                    named
                        .authorize(namespace, Use::Consume, cx)
                        .map_err(|refusal| named.code_of(&refusal)),
                )
            });
            let polled = topic.and_then(|topic| {
                let Placement { id, shard, .. } =
                    partition_of(topic, wanted.index).map_err(|refusal| code_of(&refusal))?;
                let offset = wanted.offset.try_into().map_err(|_| Code::OffsetOutOfRange)?;
                let at =
                    shares.iter().position(|share| share.shard == shard).unwrap_or_else(|| {
                        shares.push(Share {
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
                    max_bytes: wanted.max_bytes.max(0) as u32,
                });
                Ok((at, id))
            });
            parts.push((wanted, polled));
        }
        let has_error = parts.iter().any(|(_, polled)| polled.is_err());
        let (min_bytes, max_bytes) = (
            if has_error { 0 } else { terms.min_bytes },
            terms.max_bytes / polls.len().max(1) as u32,
        );
        let wait_ms = terms.until_ms.saturating_sub(cx.now.steady_ms) as u32;
        for (id, parts) in (1..).zip(polls) {
            ask(
                id,
                Op::Poll(PollRequest {
                    parts,
                    min_bytes,
                    max_bytes,
                    wait_ms,
                    isolation: terms.isolation,
                    is_own: false,
                }),
                cx,
            );
        }
        self.waiting =
            Some(Waiting { terms, parts, shares, throttle_ms: 0, size_bytes, has_woken: false });
        self.answer(namespace, cx);
    }

    pub fn handle_event(&mut self, event: Event, namespace: &NamespaceName, cx: &mut Context<'_>) {
        let Some(at) = event.request.checked_sub(1) else {
            return self.handle_notice(event.kind, cx);
        };
        let Some(waiting) = &mut self.waiting else { return };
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
            self.hurry_polls(cx);
        }
        self.answer(namespace, cx);
    }

    fn handle_notice(&mut self, notice: EventKind, cx: &mut Context<'_>) {
        let Some(session) = &mut self.session else { return };
        match notice {
            EventKind::Woken(id) if session.wake(id) => {}
            // A watch has been refused, and the next poll finds out why.
            EventKind::Refused(_) => return session.wake_all(),
            _ => return,
        }
        let waiting = self.waiting.as_mut().filter(|waiting| waiting.terms.is_in_session);
        if waiting.is_some_and(|waiting| !std::mem::replace(&mut waiting.has_woken, true)) {
            self.hurry_polls(cx);
        }
    }

    fn answer(&mut self, namespace: &NamespaceName, cx: &mut Context<'_>) {
        let whole = self
            .waiting
            .take_if(|waiting| waiting.shares.iter().all(|share| share.fetch_results.is_some()));
        let Some(Waiting { terms, parts, mut shares, throttle_ms, has_woken, .. }) = whole else {
            return;
        };
        let (mut session, now_ms) =
            (self.session.as_mut().filter(|_| terms.is_in_session), cx.now.steady_ms);
        let (mut listed, mut batches_bytes, mut watches) =
            (Vec::new(), 0, BTreeMap::<_, Vec<_>>::new());
        for (wanted, polled) in parts {
            let mut found = polled.and_then(|(at, _)| shares[at].next_result(wanted.offset));
            let mut batches =
                found.as_mut().map(|found| std::mem::take(&mut found.batches)).unwrap_or_default();
            keep_fitting(&mut batches, &mut batches_bytes, terms.max_bytes as usize);
            let is_at_end =
                found.as_ref().is_ok_and(|found| found.bounds.end.cast_signed() == wanted.offset);
            let ends = found.map(|found| {
                [found.bounds.start, found.high_watermark, found.stable_end].map(u64::cast_signed)
            });
            let is_listed = session.as_mut().is_none_or(|session| {
                session.note_result(&wanted, ends.ok(), !batches.is_empty(), now_ms)
            });
            if let Ok((at, id)) = polled {
                shares[at].is_sent |= !batches.is_empty();
                if is_at_end
                    && session.as_mut().is_some_and(|session| session.park(&wanted, id, now_ms))
                {
                    watches.entry(at).or_default().push(PollPart {
                        partition: id,
                        offset: wanted.offset.cast_unsigned(),
                        max_bytes: 0,
                    });
                }
            }
            listed.extend(is_listed.then_some(Listed { wanted, ends, batches }));
        }
        watches.into_values().for_each(|parts| ask(0, Op::Watch(parts, terms.isolation), cx));
        let costs = |is_sent| {
            shares
                .iter()
                .filter(move |one| one.cost_bytes > 0 && one.is_sent == is_sent)
                .map(|one| (one.shard, one.cost_bytes))
        };
        cx.actions
            .extend(costs(false).map(|(shard, cost_bytes)| Action::Refund { shard, cost_bytes }));
        if let Some(session) = session.as_ref().filter(|_| {
            has_woken && listed.is_empty() && throttle_ms == 0 && now_ms < terms.until_ms
        }) {
            let wanted = session.wanted();
            return self.poll(terms, wanted, namespace, cx);
        }
        let mute_ms = throttle_ms.max(if batches_bytes == 0 { terms.rest_ms } else { 0 });
        cx.actions.extend((mute_ms > 0).then_some(Action::Mute { span_ms: mute_ms }));
        let throttle_ms =
            throttle_ms.max(quotas::charge(Quota::Fetch, batches_bytes, namespace, cx));
        encode(terms.head, throttle_ms, Ok(session.map_or(0, |session| session.id)), listed)
            .send(costs(true).collect(), cx);
    }
}

impl Share {
    fn next_result(&mut self, offset: i64) -> Result<FetchResult, Code> {
        let all = self
            .fetch_results
            .as_mut()
            .expect("all have answered")
            .as_mut()
            .map_err(|code| *code)?;
        let found = all.next().expect("each part has one").map_err(|refusal| code_of(&refusal))?;
        let is_within =
            (found.bounds.start..=found.high_watermark).contains(&offset.cast_unsigned());
        if is_within { Ok(found) } else { Err(Code::OffsetOutOfRange) }
    }
}

/// Each shard returns at least one batch whatever its size, but only the response's first batch may exceed the limit.
fn keep_fitting(batches: &mut Vec<WholeBatch>, total_bytes: &mut usize, max_bytes: usize) {
    let fitting = batches.iter().take_while(|batch| {
        let fits = *total_bytes == 0 || *total_bytes + batch.size_bytes() <= max_bytes;
        *total_bytes += if fits { batch.size_bytes() } else { 0 };
        fits
    });
    let count = fitting.count();
    batches.truncate(count);
}

fn encode(
    head: Head,
    throttle_ms: u32,
    session_id: Result<i32, Code>,
    mut listed: Vec<Listed>,
) -> ResponseWriter {
    let mut out = ResponseWriter::new(head, throttle_ms);
    if head.version >= FIRST_WITH_SESSIONS {
        out.fields.put_i16(session_id.err().map_or(0, |code| code.code()));
        out.fields.put_i32(session_id.unwrap_or(0));
    }
    let is_same_topic = |one: &Listed, next: &Listed| one.wanted.topic == next.wanted.topic;
    out.length(listed.chunk_by(is_same_topic).count(), 4);
    for partitions in listed.chunk_by_mut(is_same_topic) {
        let (name, id) = &*partitions[0].wanted.topic;
        if head.version >= FIRST_WITH_IDS {
            out.fields.put_slice(id.as_bytes())
        } else {
            out.text(name)
        }
        out.length(partitions.len(), 4);
        for Listed { wanted, ends, batches } in partitions {
            let [start, high_watermark, stable_end] = ends.unwrap_or([-1; 3]);
            out.fields.put_i32(wanted.index);
            out.fields.put_i16(ends.err().map_or(0, |code| code.code()));
            out.fields.put_i64(high_watermark);
            out.fields.put_i64(stable_end);
            if head.version >= 5 {
                out.fields.put_i64(start);
            }
            // The broker has left out what was aborted, so it lists no transaction. Nor is there a replica to prefer.
            out.length(0, 4);
            if head.version >= 11 {
                out.fields.put_i32(-1);
            }
            out.batches(std::mem::take(batches));
            out.end_structure();
        }
        out.end_structure();
    }
    out
}
