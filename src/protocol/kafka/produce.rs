//! Produce requests. A connection opens a producer for each partition as it first sends to it.

use std::collections::VecDeque;

use bytes::Bytes;
use foldhash::HashMap;
use kafka_protocol::messages::produce_response::{PartitionProduceResponse, TopicProduceResponse};
use kafka_protocol::messages::{ProduceRequest, ProduceResponse};

use super::batch_rules::{BatchRules, Rejection, rejection};
use super::{Action, Code, Context, Head, PART_BYTES, Step, TopicRef, code_of, partition_of, text};
use crate::catalog::{Topic, Use};
use crate::engine::entries::BatchMetadata;
use crate::engine::transactions::{JoinRule, Membership};
use crate::engine::{Batch, Event, EventKind, Op, Request};
use crate::format::batch::too_large;
use crate::format::kafka::{self, EpochSequence};
use crate::format::{Footprint, Layout};
use crate::types::transaction::ProducerEpoch;
use crate::types::{
    ErrorCode, MAX_HANDLES, NamespaceName, Offset, PartitionId, ProducerId, Refusal,
};

/// The limit on unanswered batches and requests. Above it, the connection is not read.
const MAX_UNANSWERED: usize = 8192;
/// How many bytes are decompressed before other connections get a turn, give or take a batch.
const STEP_BYTES: usize = 1 << 20;
/// How much a connection's unanswered batches may grow by recompression to their topics' codecs,
/// since the memory budget counted only their original size. Above this, batches keep their own
/// codec.
const MAX_GROWTH_BYTES: usize = 16 << 20;
const OPENING: u64 = u64::MAX;
/// The first version in which a batch adds its partition to the producer's transaction.
const FIRST_THAT_JOINS: i16 = 12;
/// How long to allow for batches that were in flight behind a refused batch to arrive.
const BEHIND_MS: u64 = 10_000;

/// A partition, and the id of an idempotent producer.
type Key = (PartitionId, Option<u64>);

#[derive(Default)]
struct PartitionProducer {
    handle: Option<u32>,
    /// The first batch that the client will retry, its refusal, and the time until which later
    /// batches are refused too. The partition cannot enforce this order for a producer that it has
    /// not yet seen.
    failure: Option<(EpochSequence, Refusal, u64)>,
}

/// Where a batch's result belongs in a response: its request's number, and the positions of its
/// topic and partition.
#[derive(Clone, Copy)]
struct Place(u64, usize, usize);

/// Where a batch is to be stored.
struct Target {
    place: Place,
    partition: PartitionId,
    rules: BatchRules,
}

/// A batch that has been passed to its shard and has no result yet.
struct Sent {
    place: Place,
    handle: u32,
    key: Key,
    sequence: Option<EpochSequence>,
    /// Present if the batch has been given the broker's time.
    append_time_ms: Option<i64>,
}

/// A Produce request that has not been answered.
struct OpenRequest {
    head: Head,
    wants_answer: bool,
    /// If present, why all of the request's batches are refused.
    objection: Option<Rejection>,
    response: ProduceResponse,
    weight: usize,
    growth_bytes: usize,
    /// The number of batches that have no result yet.
    open: usize,
    /// More of the request is to come.
    is_arriving: bool,
}

/// A connection's unanswered Produce requests, and its producers.
#[derive(Default)]
pub struct Sends {
    requests: VecDeque<OpenRequest>,
    /// The number of the first request in `requests`. `weight` and `growth_bytes` are totals over
    /// all of them.
    first: u64,
    weight: usize,
    growth_bytes: usize,
    /// The target of the batch that is the next piece of a large request.
    awaited: Option<Target>,
    unchecked: VecDeque<(Target, Bytes)>,
    /// By ticket.
    sent: HashMap<u64, Sent>,
    last_ticket: u64,
    partition_producers: HashMap<Key, PartitionProducer>,
    keys: HashMap<u32, Key>,
    last_handle: u32,
}

impl Sends {
    pub fn is_empty(&self) -> bool {
        self.requests.is_empty()
    }

    pub fn unanswered_bytes(&self) -> usize {
        self.weight * PART_BYTES
    }

    /// Extends the failure deadlines by a pause of the broker, since batches behind a refused batch
    /// may have waited in the socket throughout.
    pub fn handle_broker_pause(&mut self, pause_ms: u64) {
        let failures = self
            .partition_producers
            .values_mut()
            .filter_map(|partition_producer| partition_producer.failure.as_mut());
        failures.for_each(|(.., until_ms)| *until_ms += pause_ms);
    }

    pub fn is_inside_frame(&self) -> bool {
        !self.unchecked.is_empty()
    }

    pub fn is_full(&self) -> bool {
        self.weight > MAX_UNANSWERED
            && !self.is_inside_frame()
            && self.requests.back().is_some_and(|last| !last.is_arriving)
    }

    /// Adds a whole request. Call [`Sends::continue_frame`] afterwards.
    pub fn add_request(
        &mut self,
        head: Head,
        request: ProduceRequest,
        namespace: &NamespaceName,
        cx: &mut Context<'_>,
    ) {
        self.open_request(head, request.acks);
        for data in request.topic_data {
            self.add_topic(TopicRef::new(&data.name, data.topic_id));
            let topic = self.find_topic(namespace, cx);
            for part in data.partition_data {
                let target = self.add_target(part.index, &topic);
                self.unchecked.extend(target.zip(Some(part.records.unwrap_or_default())));
            }
        }
        self.close_request();
    }

    /// Begins a request whose topics, partitions and batches are then added in their order.
    pub fn open_request(&mut self, head: Head, acks: i16) {
        let objection = match acks {
            -1..=1 => None,
            _ => Some((Code::InvalidRequiredAcks, Refusal::malformed("acks must be 0, 1 or all"))),
        };
        self.requests.push_back(OpenRequest {
            head,
            wants_answer: acks != 0,
            objection,
            response: ProduceResponse::default(),
            weight: 0,
            growth_bytes: 0,
            open: 0,
            is_arriving: true,
        });
        self.grow_request(1);
    }

    pub fn close_request(&mut self) {
        self.grow_request(0).is_arriving = false;
    }

    /// Adds to the weight of the open request, and returns that request.
    fn grow_request(&mut self, weight: usize) -> &mut OpenRequest {
        let asked = self.requests.back_mut().expect("a request is open");
        self.weight += weight;
        asked.weight += weight;
        asked
    }

    pub fn add_topic(&mut self, topic: TopicRef<'_>) {
        let (name, id) = topic.fields();
        let response =
            TopicProduceResponse::default().with_name(text(name).into()).with_topic_id(id);
        self.grow_request(1 + name.len() / 256).response.responses.push(response);
    }

    /// The topic that was added last.
    pub fn topic(&self) -> TopicRef<'_> {
        let last = self.requests.back().and_then(|asked| asked.response.responses.last());
        let last = last.expect("a partition follows its topic");
        TopicRef::new(&last.name, last.topic_id)
    }

    fn find_topic<'a>(
        &self,
        namespace: &NamespaceName,
        cx: &mut Context<'a>,
    ) -> Result<&'a Topic, Rejection> {
        let topic = self.topic();
        let found = topic
            .authorize(namespace, Use::Produce, cx)
            .map_err(|refusal| (topic.code_of(&refusal), refusal));
        self.requests.back().and_then(|asked| asked.objection.clone()).map_or(found, Err)
    }

    /// Adds a partition to the response. Returns `None` if the partition has been refused.
    fn add_target(&mut self, index: i32, topic: &Result<&Topic, Rejection>) -> Option<Target> {
        let number = self.first + self.requests.len() as u64 - 1;
        let asked = self.grow_request(1);
        let topic_at = asked.response.responses.len() - 1;
        let outcomes = &mut asked.response.responses[topic_at].partition_responses;
        let place = Place(number, topic_at, outcomes.len());
        outcomes.push(PartitionProduceResponse::default().with_index(index).with_base_offset(-1));
        asked.open += 1;
        let target = topic.clone().and_then(|topic| {
            let found = partition_of(topic, index).map_err(|why| (code_of(&why), why))?;
            Ok(Target { place, partition: found.id, rules: BatchRules::of(topic) })
        });
        target.map_err(|rejection| self.settle(place, Err(rejection))).ok()
    }

    /// Adds a partition of a large request. Call [`Sends::add_batch`] next, unless the batch is
    /// empty or too large to be read.
    pub fn add_partition(
        &mut self,
        index: i32,
        batch_bytes: usize,
        namespace: &NamespaceName,
        cx: &mut Context<'_>,
    ) {
        let mut topic = self.find_topic(namespace, cx);
        if batch_bytes > kafka::max_batch_bytes(cx.settings.max_message_bytes) {
            topic =
                topic.and(Err(rejection(too_large(batch_bytes, cx.settings.max_message_bytes))));
        }
        self.awaited = self.add_target(index, &topic);
        if batch_bytes == 0 {
            self.add_batch(Bytes::new());
        }
    }

    pub fn add_batch(&mut self, batch: Bytes) {
        self.unchecked.extend(self.awaited.take().zip(Some(batch)));
    }

    /// Checks and sends some more batches of the last request.
    pub fn continue_frame(
        &mut self,
        footprint: Footprint,
        cx: &mut Context<'_>,
    ) -> Result<Step, Refusal> {
        let mut work_bytes = 0;
        while let Some((Target { place, partition, rules }, batch)) =
            self.unchecked.pop_front_if(|_| work_bytes < STEP_BYTES)
        {
            let rules =
                if self.growth_bytes < MAX_GROWTH_BYTES { rules } else { rules.without_codec() };
            let (arrived, arrived_bytes) = (batch.as_ptr_range(), batch.len());
            let sent = rules.check(batch, cx, &mut work_bytes).and_then(|checked| {
                let growth_bytes = checked.size_bytes().saturating_sub(arrived_bytes);
                self.growth_bytes += growth_bytes;
                self.requests[(place.0 - self.first) as usize].growth_bytes += growth_bytes;
                let is_copy = !arrived.contains(&checked.body.as_ptr());
                let footprint = if is_copy { Footprint::of(&checked.body) } else { footprint };
                self.send(place, partition, checked, footprint, cx).map_err(rejection)
            });
            sent.unwrap_or_else(|rejection| self.settle(place, Err(rejection)));
        }
        cx.work_bytes += work_bytes;
        self.answer(cx);
        Ok(if self.is_inside_frame() { Step::Again } else { Step::Done })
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
        let append_time_ms = head.has_log_append_time.then_some(head.latest_time_ms);
        self.last_ticket += 1;
        self.sent.insert(
            self.last_ticket,
            Sent { place, handle, key: (partition, producer), sequence, append_time_ms },
        );
        // A router's receipt does not repeat the request id, so the ticket travels in
        // `highest_sequence`, which it does repeat.
        let envelope = BatchMetadata {
            layout: Layout::Kafka,
            publish_time_ms: head.latest_time_ms.try_into().unwrap_or(cx.now.unix_ms),
            highest_sequence: self.last_ticket,
        };
        let version = self.requests[(place.0 - self.first) as usize].head.version;
        let rule = if version >= FIRST_THAT_JOINS { JoinRule::Always } else { JoinRule::IfAdded };
        let transaction = head.producer.filter(|_| head.is_transactional).map(|(id, sequence)| {
            Membership::Producer(ProducerEpoch { id, epoch: sequence.epoch() as u16 }, rule)
        });
        let sequence = sequence.map_or(0, |sequence| sequence.0);
        let batch = Batch {
            sequence,
            count: head.count,
            checksum,
            deliver_at_ms: None,
            envelope: Some(envelope),
            transaction,
            body,
            footprint,
        };
        cx.act(Action::Request(Request { id: self.last_ticket, handle, op: Op::Send(batch) }));
        Ok(())
    }

    fn handle_for(
        &mut self,
        key: Key,
        sequence: Option<EpochSequence>,
        cx: &mut Context<'_>,
    ) -> Result<u32, Refusal> {
        if self.partition_producers.len() >= 2 * MAX_HANDLES {
            self.partition_producers
                .retain(|_, partition_producer| partition_producer.handle.is_some());
        }
        let partition_producer = self.partition_producers.entry(key).or_default();
        match (&partition_producer.failure, sequence) {
            (Some((first, refusal, until_ms)), Some(own))
                if own.follows(*first) && cx.now.steady_ms < *until_ms =>
            {
                return Err(refusal.clone());
            }
            _ => partition_producer.failure = None,
        }
        if let Some(handle) = partition_producer.handle {
            return Ok(handle);
        }
        self.last_handle = Some(self.last_handle + 1)
            .filter(|next| *next < super::share::FIRST_HANDLE)
            .ok_or_else(Refusal::too_many_handles)?;
        let handle = *partition_producer.handle.insert(self.last_handle);
        self.keys.insert(handle, key);
        let producer =
            key.1.map_or_else(|| ProducerId(fastrand::u128(..1 << 120)), ProducerId::gap_free);
        cx.act(Action::Request(Request {
            id: OPENING,
            handle,
            op: Op::OpenProducer { partition: key.0, producer },
        }));
        Ok(handle)
    }

    pub fn handle_event(&mut self, event: Event, cx: &mut Context<'_>) {
        match event.kind {
            EventKind::Receipt { highest_sequence: ticket, first_offset, .. } => {
                if let Some(sent) = self.sent.remove(&ticket) {
                    self.settle(sent.place, Ok((first_offset, sent.append_time_ms)));
                }
            }
            EventKind::Refused(refusal) | EventKind::Closed(refusal) if event.released => {
                let partition_producer = self
                    .keys
                    .remove(&event.handle)
                    .and_then(|key| self.partition_producers.get_mut(&key));
                partition_producer
                    .into_iter()
                    .for_each(|partition_producer| partition_producer.handle = None);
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
            && let Some(partition_producer) = self.partition_producers.get_mut(&sent.key)
            && partition_producer
                .failure
                .as_ref()
                .is_none_or(|(first, ..)| !sequence.follows(*first))
        {
            partition_producer.failure =
                Some((sequence, refusal.clone(), cx.now.steady_ms + BEHIND_MS));
        }
        self.settle(sent.place, Err(rejection(refusal.clone())));
    }

    fn settle(
        &mut self,
        Place(number, topic, partition): Place,
        stored: Result<(Option<Offset>, Option<i64>), Rejection>,
    ) {
        let asked = &mut self.requests[(number - self.first) as usize];
        let outcome = &mut asked.response.responses[topic].partition_responses[partition];
        match stored {
            Ok((offset, append_time_ms)) => {
                outcome.base_offset = offset.map_or(-1, |offset| offset as i64);
                outcome.log_append_time_ms = append_time_ms.unwrap_or(-1);
            }
            Err((code, refusal)) => {
                outcome.error_code = code.code();
                outcome.error_message = Some(refusal.message.into());
            }
        }
        asked.open -= 1;
    }

    /// Answers the completed requests in order. As in Kafka, a client with `acks=0` learns of a
    /// failure by losing its connection.
    fn answer(&mut self, cx: &mut Context<'_>) {
        while let Some(OpenRequest { head, wants_answer, response, weight, growth_bytes, .. }) =
            self.requests.pop_front_if(|asked| asked.open == 0 && !asked.is_arriving)
        {
            self.first += 1;
            self.weight -= weight;
            self.growth_bytes -= growth_bytes;
            let failure = if wants_answer {
                head.put(
                    cx.out.headers(),
                    &response.with_throttle_time_ms(cx.driver.throttle_ms() as i32),
                )
                .err()
            } else {
                let mut outcomes =
                    response.responses.iter().flat_map(|topic| &topic.partition_responses);
                outcomes.find(|outcome| outcome.error_code != 0).map(|outcome| {
                    let is_size = outcome.error_code == Code::MessageTooLarge.code();
                    let code = if is_size { ErrorCode::TooLarge } else { ErrorCode::NotAllowed };
                    Refusal::new(code, outcome.error_message.as_deref().unwrap_or_default())
                })
            };
            cx.actions.extend(failure.map(Action::Reject));
        }
    }
}
