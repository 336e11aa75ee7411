//! A broker connected to an in-memory log, with commits and time advanced by hand. For tests and
//! benchmarks.

use std::ops::Range;

use bytes::Bytes;

use super::internal::InternalPublish;
use super::internal::{Directory, PublishOutcome};
use super::*;
use crate::engine::transactions::{CallOrigin, TransactionCall};
use crate::format::batch::MessageView;
use crate::format::{Entry, Footprint};
use crate::log::{Answer, Cut, RecordView, Replay, Sizes};
use crate::log::{Query, Record};
use crate::routing::{Destination, Table};
use crate::types::policy::Rules;
use crate::types::{Now, ProducerId, TrackId};
use crate::types::{SubscriptionType, crc32c};

pub const PARTITION: PartitionId = PartitionId(7);
pub const PRODUCER: u32 = 1_000_000;
pub const OPTIONS: BrokerOptions = BrokerOptions {
    core: 0,
    cache_bytes: 1 << 20,
    send_bytes: 64 << 20,
    max_handles: 1000,
    max_delayed: 1 << 20,
    max_holes: 1 << 20,
    max_message_bytes: 1 << 20,
    max_converted_bytes: 1 << 20,
    compaction_bytes: 1 << 20,
    checkpoint_step_bytes: 1,
    grace_ms: 0,
};

pub struct Rig {
    pub broker: Broker,
    pub options: BrokerOptions,
    pub name: std::sync::Arc<str>,
    pub persistent: bool,
    pub index: Option<u32>,
    pub rules: Rules,
    /// The budgets of the topic, the namespace, the tenant and the broker, in that order.
    pub budgets: [Option<std::sync::Arc<crate::quota::Budget>>; 4],
    pub topics: Topics,
    pub records: Vec<Record>,
    pub now: Now,
    pub events: Vec<Event>,
    pub transaction_calls: Vec<(CallOrigin, TransactionCall)>,
    /// Whether appends commit, and (`writes`) whether sockets accept deliveries.
    pub commits: bool,
    pub writes: bool,
    pub reads: usize,
    pub sequence: u64,
    checkpoint: (Vec<u8>, usize),
    committed: usize,
    /// The number of committed records that are no longer in `records`.
    forgotten: usize,
}

/// Each handle has a session to itself.
pub fn session(handle: u32) -> SessionId {
    SessionId { core: 0, serial: handle.into() }
}

/// One message for each key, whose payload is `payload`.
pub fn batch<'a>(sequence: u64, keys: impl IntoIterator<Item = &'a [u8]>, payload: &[u8]) -> Batch {
    let (mut body, mut count) = (Vec::new(), 0);
    for key in keys {
        MessageView { key: Some(key), payload: Some(payload), ..Default::default() }
            .encode(&mut body);
        count += 1;
    }
    let body = Bytes::from(body);
    Batch {
        sequence,
        count,
        checksum: crc32c(&body),
        deliver_at_ms: None,
        envelope: None,
        transaction: None,
        footprint: Footprint::of(&body),
        body,
    }
}

/// Mock destination topics. Each is named after the id of its only partition.
#[derive(Default)]
pub struct Topics {
    pub table: Option<std::sync::Arc<Table>>,
    pub publishes: Vec<InternalPublish>,
    pub refusal: Option<Refusal>,
}

impl Topics {
    fn take(&mut self, publish: InternalPublish) -> PublishOutcome {
        self.refusal.clone().map_or_else(
            || {
                self.publishes.push(publish);
                PublishOutcome::default()
            },
            PublishOutcome::from,
        )
    }
}

impl Directory for Topics {
    fn table(&self, _: PartitionId) -> Option<std::sync::Arc<Table>> {
        self.table.clone()
    }

    fn partitions(&self, _: PartitionId, to: &Destination) -> Result<Vec<PartitionId>, Refusal> {
        Ok(vec![PartitionId(
            to.topic.local().parse().map_err(|_| Refusal::not_found("no such topic"))?,
        )])
    }

    fn default_dead_letter_topic(
        &self,
        _: PartitionId,
        _: &str,
    ) -> Result<(PartitionId, crate::types::TopicName), Refusal> {
        Ok((PartitionId(0), "0".parse()?))
    }
}

/// Reports no sizes. The simulation tests sizes, because it has the real log.
struct NoSizes;

impl Sizes for NoSizes {
    fn append_time(&self, _: TrackId, _: Offset) -> Option<crate::log::AppendTime> {
        None
    }

    fn stored_bytes(&self, _: TrackId, _: Offset) -> u64 {
        0
    }
}

impl Rig {
    pub fn new(options: BrokerOptions, persistent: bool) -> Self {
        let mut rig = Self {
            broker: Restore::new(options, |_| true).finish(0),
            options,
            name: "t".into(),
            persistent,
            index: None,
            rules: Rules::default(),
            budgets: Default::default(),
            topics: Topics::default(),
            records: Vec::new(),
            now: Now::default(),
            events: Vec::new(),
            transaction_calls: Vec::new(),
            commits: true,
            writes: true,
            reads: 0,
            sequence: 0,
            checkpoint: Default::default(),
            committed: 0,
            forgotten: 0,
        };
        rig.open_producer(PRODUCER);
        rig
    }

    pub fn open_producer(&mut self, handle: u32) {
        self.call(handle, Op::OpenProducer { partition: PARTITION, producer: ProducerId(1) });
        self.events.retain(|event| event.handle != handle);
    }

    pub fn cast(&mut self, handle: u32, op: Op) {
        self.request(Request { id: 0, handle, op });
    }

    pub fn call(&mut self, handle: u32, op: Op) {
        self.request(Request { id: 1, handle, op });
    }

    fn request(&mut self, request: Request) {
        if request.op.partition().is_some() {
            let spec = PartitionSpec {
                id: PARTITION,
                name: &self.name,
                persistent: self.persistent,
                index: self.index,
                rules: self.rules,
                budgets: self.budgets.each_ref().map(Option::as_ref),
                inherited: &[],
            };
            self.broker.handle_partition(&spec);
        }
        self.broker.handle_request(session(request.handle), request, self.now);
        self.run();
    }

    pub fn run(&mut self) {
        self.run_once();
        while self.broker.has_work() {
            self.run_once();
        }
    }

    pub fn run_once(&mut self) {
        while let Some(command) = self.broker.poll_command() {
            match command {
                LogCommand::Append(record) => self.records.push(record),
                LogCommand::Ask(query) => self.answer(query),
                LogCommand::Forget(_) | LogCommand::Trim(..) => {}
            }
        }
        if self.commits {
            self.committed = self.records.len();
            self.broker.handle_committed((self.forgotten + self.committed) as u64, self.now);
        }
        self.broker.maintain(self.now, &NoSizes);
        self.broker.handle_room(true);
        self.broker.dispatch(&self.topics, self.now);
        while let Some((sender, publish)) = self.broker.poll_publish() {
            let published = self.topics.take(publish);
            self.broker.handle_published(sender, published, self.now);
        }
        self.transaction_calls.extend(std::iter::from_fn(|| self.broker.poll_transaction_call()));
        while let Some((session, event)) = self.broker.poll_event() {
            if self.writes && event.cost_bytes > 0 {
                self.broker.handle_written(session, event.cost_bytes);
            }
            self.events.push(event);
        }
    }

    fn answer(&mut self, query: Query) {
        self.reads += 1;
        let mut entries = self.records[..self.committed].iter().filter_map(|record| match record {
            Record::Entry(entry) => Some(entry),
            Record::State(_) => None,
        });
        let read = |track, offset| {
            let is_wanted =
                |entry: &&Entry| entry.header.track == track && entry.header.offsets().end > offset;
            Ok(entries.clone().filter(is_wanted).take(2).cloned().collect())
        };
        self.broker.handle_answer(match query {
            Query::Reads { requests, .. } => Answer::Reads(Vec::from_iter(
                requests.into_iter().map(|one| (one, Some(read(one.track, one.offset)))),
            )),
            Query::Entries { track, offset, ticket, .. } => {
                Answer::Entries { offset, ticket, entries: read(track, offset) }
            }
            // Size limits are ignored here, and tested by the simulation.
            Query::Cut { track, from, limits, ticket } => {
                let mut cut = Cut { end: from, next_ms: None, kept_bytes: 0 };
                for header in entries.map(|entry| entry.header).filter(|one| one.track == track) {
                    let (end, time_ms) = (header.offsets().end, header.timeline_ms());
                    if end > from && (time_ms >= limits.before_ms || end > limits.old_below) {
                        cut.next_ms = Some(time_ms);
                        break;
                    }
                    cut.end = cut.end.max(end);
                }
                Answer::Cut { ticket, cut: Ok(cut) }
            }
            Query::Time { clock, time_ms, ticket, .. } => {
                let found = entries.find(|entry| match clock {
                    crate::types::Clock::Append => entry.header.timeline_ms() >= time_ms,
                    crate::types::Clock::Publish => entry.header.publish_mark_ms >= time_ms,
                });
                Answer::Time { ticket, offset: Ok(found.map(|entry| entry.header.first_offset)) }
            }
        });
    }

    /// Sends one batch, with a message for each byte of `keys`.
    pub fn send(&mut self, keys: &[u8]) {
        self.send_delayed(keys, None);
    }

    pub fn send_delayed(&mut self, keys: &[u8], deliver_at_ms: Option<u64>) {
        let batch = Batch { deliver_at_ms, ..batch(self.sequence, keys.chunks(1), b"payload") };
        self.sequence += u64::from(batch.count);
        self.cast(PRODUCER, Op::Send(batch));
    }

    /// Joins the subscription `s`, and returns its generation.
    pub fn join(&mut self, handle: u32, kind: SubscriptionType, permits: u32) -> u64 {
        self.join_named(handle, "s", kind, permits)
    }

    pub fn join_named(
        &mut self,
        handle: u32,
        name: &str,
        kind: SubscriptionType,
        permits: u32,
    ) -> u64 {
        let subscribe = Subscribe {
            partition: PARTITION,
            subscription: Some(name.into()),
            kind,
            start: 0,
            consumer: format!("client {handle}"),
            reads_compacted: false,
            filter: None,
            queue_options: None,
            entry_settings: None,
        };
        self.call(handle, Op::Subscribe(subscribe));
        let opened =
            self.events.iter().rev().find(|event| event.handle == handle && event.request != 0);
        let Some(&EventKind::Opened { generation, .. }) = opened.map(|event| &event.kind) else {
            panic!("{opened:?}")
        };
        self.flow(handle, permits);
        generation
    }

    pub fn flow(&mut self, handle: u32, messages: u32) {
        self.cast(handle, Op::Flow { messages, size_bytes: u32::MAX });
    }

    pub fn ack(&mut self, handle: u32, generation: u64, range: Range<Offset>) {
        self.cast(handle, Op::Ack { generation, below: 0, ranges: vec![range] });
    }

    pub fn leave(&mut self, handle: u32) {
        self.broker.handle_disconnect(session(handle), self.now);
        self.run();
    }

    /// Takes the handle's events.
    pub fn take(&mut self, handle: u32) -> Vec<EventKind> {
        self.events.extract_if(.., |event| event.handle == handle).map(|event| event.kind).collect()
    }

    pub fn deliveries(&mut self, handle: u32) -> Vec<Delivery> {
        let delivery =
            |kind| if let EventKind::Deliver(delivery) = kind { Some(delivery) } else { None };
        self.take(handle).into_iter().filter_map(delivery).collect()
    }

    pub fn offsets(&mut self, handle: u32) -> Vec<Offset> {
        self.deliveries(handle)
            .iter()
            .flat_map(|one| one.first_offset..one.first_offset + u64::from(one.count))
            .collect()
    }

    /// Frees the records and the events so far. Nothing can be read from disk or restarted
    /// afterwards.
    #[allow(dead_code, reason = "only benchmarks run long enough to need it")]
    pub fn forget_history(&mut self) {
        self.forgotten += std::mem::take(&mut self.committed);
        self.records.clear();
        self.events.clear();
    }

    /// Begins a checkpoint, and encodes none of it until the next checkpoint or restart. Whatever
    /// happens in between must not show in it.
    pub fn begin_checkpoint(&mut self) {
        self.finish_checkpoint();
        self.broker.begin_checkpoint();
        self.checkpoint = (Vec::new(), self.records.len());
    }

    fn finish_checkpoint(&mut self) {
        while let Some(piece) = self.broker.poll_checkpoint(self.now) {
            self.checkpoint.0.extend(piece.bytes);
        }
    }

    pub fn checkpoint(&mut self) {
        self.begin_checkpoint();
        self.finish_checkpoint();
    }

    /// Restarts as if the power had failed just before the last record was written.
    #[cfg(test)]
    pub fn lose_last_record(&mut self) {
        self.committed -= 1;
        self.restart();
    }

    /// Restarts the broker, losing every uncommitted record and every session.
    pub fn restart(&mut self) {
        self.finish_checkpoint();
        self.records.truncate(self.committed);
        let mut restore = Restore::new(self.options, |_| true);
        restore.restore(&self.checkpoint.0).unwrap();
        for record in &self.records[self.checkpoint.1..] {
            let view = match record {
                Record::Entry(entry) => {
                    RecordView::Entry { header: entry.header, body: &entry.body }
                }
                Record::State(bytes) => RecordView::State(bytes),
            };
            restore.apply(view).unwrap();
        }
        self.broker = restore.finish(self.committed as u64);
        self.commits = true;
        self.events.clear();
        self.transaction_calls.clear();
        self.open_producer(PRODUCER);
    }
}
