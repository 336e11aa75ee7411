//! Produce requests. A connection opens a producer for each partition as it first sends to it.

use std::collections::VecDeque;

use bytes::Bytes;
use foldhash::HashMap;
use kafka_protocol::messages::produce_response::{PartitionProduceResponse, TopicProduceResponse};
use kafka_protocol::messages::{ProduceRequest, ProduceResponse};

use super::{Action, Code, Context, Head, Next, code_of, partition_of, text};
use crate::broker::terms::Envelope;
use crate::broker::{Batch, Event, EventKind, Op, Request};
use crate::catalog::Use;
use crate::model::kafka::{self, Bounds, Sequence};
use crate::model::{
    ErrorCode, Footprint, Layout, MAX_HANDLES, NamespaceName, Offset, PartitionId, ProducerId,
    Refusal,
};

/// Batches and requests that wait for their answers. With more, the connection is not read.
const MAX_UNANSWERED: usize = 8192;
/// Decompressed before other connections have a turn, give or take a batch.
const STEP_BYTES: usize = 1 << 20;
const OPENING: u64 = u64::MAX;
/// How long the batches that were on their way behind a refused one may take to come.
const BEHIND_MS: u64 = 10_000;

/// A partition, and the id of an idempotent producer.
type Key = (PartitionId, Option<u64>);

#[derive(Default)]
struct Lane {
    handle: Option<u32>,
    /// The first batch that its client will send again, and until when none behind it may be stored first.
    /// The partition cannot tell that of a producer which it has yet to hear of.
    failure: Option<(Sequence, Refusal, u64)>,
}

/// Where a batch's outcome goes: the number of its request, its topic and its partition.
#[derive(Clone, Copy)]
struct Place(u64, usize, usize);

struct Unchecked {
    place: Place,
    partition: PartitionId,
    needs_keys: bool,
    batch: Bytes,
}

struct Sent {
    place: Place,
    handle: u32,
    key: Key,
    sequence: Option<Sequence>,
}

struct Asked {
    head: Head,
    wants_answer: bool,
    response: ProduceResponse,
    weight: usize,
    /// Batches without an outcome.
    open: usize,
}

#[derive(Default)]
pub struct Sends {
    requests: VecDeque<Asked>,
    /// The number of the first of those, and their weights together.
    first: u64,
    weight: usize,
    unchecked: VecDeque<Unchecked>,
    /// By ticket.
    sent: HashMap<u64, Sent>,
    last_ticket: u64,
    lanes: HashMap<Key, Lane>,
    keys: HashMap<u32, Key>,
    last_handle: u32,
}

fn code_for_batch(refusal: &Refusal) -> Code {
    match refusal.code {
        ErrorCode::Malformed => Code::InvalidRecord,
        ErrorCode::Superseded => Code::OutOfOrderSequenceNumber,
        ErrorCode::Fenced => Code::InvalidProducerEpoch,
        _ => code_of(refusal),
    }
}

impl Sends {
    pub fn is_empty(&self) -> bool {
        self.requests.is_empty()
    }

    pub fn is_midway(&self) -> bool {
        !self.unchecked.is_empty()
    }

    pub fn is_full(&self) -> bool {
        self.weight > MAX_UNANSWERED && !self.is_midway()
    }

    /// Follow it with [`Sends::go_on`].
    pub fn begin(
        &mut self,
        head: Head,
        request: ProduceRequest,
        namespace: &NamespaceName,
        cx: &mut Context<'_>,
    ) {
        let objection = match request.acks {
            _ if request.transactional_id.is_some() => {
                Some((Code::PolicyViolation, Refusal::no_transactions()))
            }
            -1..=1 => None,
            _ => Some((Code::InvalidRequiredAcks, Refusal::malformed("acks must be 0, 1 or all"))),
        };
        let (number, mut response, mut weight) =
            (self.first + self.requests.len() as u64, ProduceResponse::default(), 1);
        for (topic_at, data) in request.topic_data.into_iter().enumerate() {
            let (topic, mut outcomes) = (cx.topic(namespace, &data.name, Use::Produce), Vec::new());
            for (at, data) in data.partition_data.into_iter().enumerate() {
                let mut outcome =
                    PartitionProduceResponse::default().with_index(data.index).with_base_offset(-1);
                match (
                    &objection,
                    topic.clone().and_then(|topic| {
                        Ok((partition_of(topic, data.index)?.id, topic.policies.compacts()))
                    }),
                ) {
                    (Some((code, refusal)), _) => put_refusal(&mut outcome, *code, refusal),
                    (_, Err(refusal)) => put_refusal(&mut outcome, code_of(&refusal), &refusal),
                    (_, Ok((partition, needs_keys))) => {
                        let batch = data.records.unwrap_or_default();
                        self.unchecked.push_back(Unchecked {
                            place: Place(number, topic_at, at),
                            partition,
                            needs_keys,
                            batch,
                        });
                    }
                }
                outcomes.push(outcome);
            }
            weight += 1 + data.name.len() / 256 + outcomes.len();
            response.responses.push(
                TopicProduceResponse::default()
                    .with_name(text(&data.name).into())
                    .with_partition_responses(outcomes),
            );
        }
        self.weight += weight;
        self.requests.push_back(Asked {
            head,
            wants_answer: request.acks != 0,
            response,
            weight,
            open: self.unchecked.len(),
        });
    }

    /// Checks and sends some more batches of the last request.
    pub fn go_on(&mut self, footprint: Footprint, cx: &mut Context<'_>) -> Result<Next, Refusal> {
        let mut work_bytes = 0;
        while let Some(Unchecked { place, partition, needs_keys, batch }) =
            self.unchecked.pop_front_if(|_| work_bytes < STEP_BYTES)
        {
            let bounds = Bounds {
                max_message_bytes: cx.max_message_bytes,
                max_bytes: cx.max_decompressed_bytes,
                needs_keys,
            };
            let sent = kafka::check(batch, bounds, &mut work_bytes)
                .and_then(|checked| self.send(place, partition, checked, footprint, cx));
            sent.unwrap_or_else(|refusal| self.settle(place, Err(&refusal)));
        }
        cx.work_bytes += work_bytes;
        self.answer(cx);
        Ok(if self.is_midway() { Next::Again } else { Next::Done })
    }

    fn send(
        &mut self,
        place: Place,
        partition: PartitionId,
        checked: kafka::Checked,
        footprint: Footprint,
        cx: &mut Context<'_>,
    ) -> Result<(), Refusal> {
        let kafka::Checked { head, checksum, body } = checked;
        let (producer, sequence) = head.producer.unzip();
        let handle = self.handle_for((partition, producer), sequence, cx)?;
        self.last_ticket += 1;
        self.sent
            .insert(self.last_ticket, Sent { place, handle, key: (partition, producer), sequence });
        // A router's receipt repeats no request id, so the ticket goes where it does repeat one.
        let envelope = Envelope {
            layout: Layout::Kafka,
            publish_time_ms: head.latest_time_ms.try_into().unwrap_or(cx.now.unix_ms),
            highest_sequence: self.last_ticket,
            last_sequence: None,
        };
        let sequence = sequence.map_or(0, |sequence| sequence.0);
        let batch = Batch {
            sequence,
            count: head.count,
            checksum,
            deliver_at_ms: None,
            envelope: Some(envelope),
            body,
            footprint,
        };
        cx.actions.push(Action::Request(Request {
            id: self.last_ticket,
            handle,
            op: Op::Send(batch),
        }));
        Ok(())
    }

    fn handle_for(
        &mut self,
        key: Key,
        sequence: Option<Sequence>,
        cx: &mut Context<'_>,
    ) -> Result<u32, Refusal> {
        if self.lanes.len() >= 2 * MAX_HANDLES {
            self.lanes.retain(|_, lane| lane.handle.is_some());
        }
        let lane = self.lanes.entry(key).or_default();
        match (&lane.failure, sequence) {
            (Some((first, refusal, until_ms)), Some(own))
                if own.follows(*first) && cx.now.steady_ms < *until_ms =>
            {
                return Err(refusal.clone());
            }
            _ => lane.failure = None,
        }
        if let Some(handle) = lane.handle {
            return Ok(handle);
        }
        self.last_handle = self.last_handle.checked_add(1).ok_or_else(Refusal::too_many_handles)?;
        let handle = *lane.handle.insert(self.last_handle);
        self.keys.insert(handle, key);
        let producer =
            key.1.map_or_else(|| ProducerId(fastrand::u128(..1 << 120)), ProducerId::of_kafka);
        cx.actions.push(Action::Request(Request {
            id: OPENING,
            handle,
            op: Op::OpenProducer { partition: key.0, producer },
        }));
        Ok(handle)
    }

    pub fn handle_event(&mut self, event: Event, cx: &mut Context<'_>) {
        match event.kind {
            EventKind::Receipt { highest_sequence: ticket, first_offset, .. } => {
                self.sent
                    .remove(&ticket)
                    .into_iter()
                    .for_each(|sent| self.settle(sent.place, Ok(first_offset)));
            }
            EventKind::Refused(refusal) | EventKind::Closed(refusal) if event.released => {
                let lane = self.keys.remove(&event.handle).and_then(|key| self.lanes.get_mut(&key));
                lane.into_iter().for_each(|lane| lane.handle = None);
                let lost: Vec<_> =
                    self.sent.extract_if(|_, sent| sent.handle == event.handle).collect();
                lost.into_iter().for_each(|(_, sent)| self.fail(&sent, &refusal, cx));
            }
            EventKind::Refused(refusal) => self
                .sent
                .remove(&event.request)
                .into_iter()
                .for_each(|sent| self.fail(&sent, &refusal, cx)),
            _ => {}
        }
        self.answer(cx);
    }

    fn fail(&mut self, sent: &Sent, refusal: &Refusal, cx: &Context<'_>) {
        if let Some(sequence) = sent.sequence.filter(|_| refusal.code.is_retryable())
            && let Some(lane) = self.lanes.get_mut(&sent.key)
            && lane.failure.as_ref().is_none_or(|(first, ..)| !sequence.follows(*first))
        {
            lane.failure = Some((sequence, refusal.clone(), cx.now.steady_ms + BEHIND_MS));
        }
        self.settle(sent.place, Err(refusal));
    }

    fn settle(
        &mut self,
        Place(number, topic, partition): Place,
        stored: Result<Option<Offset>, &Refusal>,
    ) {
        let asked = &mut self.requests[(number - self.first) as usize];
        let outcome = &mut asked.response.responses[topic].partition_responses[partition];
        match stored {
            Ok(offset) => outcome.base_offset = offset.map_or(-1, |offset| offset as i64),
            Err(refusal) => put_refusal(outcome, code_for_batch(refusal), refusal),
        }
        asked.open -= 1;
    }

    /// A client that wants no answer hears of a failure as from Kafka, by losing its connection.
    fn answer(&mut self, cx: &mut Context<'_>) {
        while let Some(Asked { head, wants_answer, response, weight, .. }) =
            self.requests.pop_front_if(|asked| asked.open == 0)
        {
            (self.first, self.weight) = (self.first + 1, self.weight - weight);
            let failure = if wants_answer {
                head.put(cx.out, &response.with_throttle_time_ms(cx.throttle_ms as i32)).err()
            } else {
                let mut outcomes =
                    response.responses.iter().flat_map(|topic| &topic.partition_responses);
                outcomes
                    .find_map(|outcome| outcome.error_message.as_deref())
                    .map(Refusal::not_allowed)
            };
            cx.actions.extend(failure.map(Action::HangUp));
        }
    }
}

fn put_refusal(outcome: &mut PartitionProduceResponse, code: Code, refusal: &Refusal) {
    (outcome.error_code, outcome.error_message) = (code.code(), Some(text(&refusal.message)));
}
