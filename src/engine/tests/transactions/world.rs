//! A coordinator and two participants, each on a shard of its own, with the calls between them carried by hand.

use fastrand::Rng;

use super::*;
use crate::engine::entries::BatchMetadata;
use crate::engine::transactions::{CallOrigin, Recipient, TransactionCall};
use crate::format::kafka::examples::{BOUNDS, batch, record};
use crate::format::kafka::{self, Codec, EpochSequence};
use crate::format::{Footprint, Layout};
use crate::types::PartitionId;

/// The coordinator's shard. The participants are on the shards 0 and 1.
pub const COORDINATOR: usize = 2;
pub const TIMEOUT_MS: u64 = 60_000;

/// A shard, and how often it had been restarted.
type Life = (usize, u32);

enum Stage {
    Unsent(TransactionCall),
    Sent(Life, u32),
    Answered(EventKind),
}

pub struct World {
    pub rigs: [Rig; 3],
    restarts: [u32; 3],
    calls: Vec<(Life, CallOrigin, Stage)>,
    last_handle: u32,
    /// Present if calls are to be delayed and lost, and shards restarted.
    pub faults: Option<Rng>,
    /// Whether the calls of each shard stay where they are.
    pub is_cut_off: [bool; 3],
}

pub fn member(id: TransactionId) -> Membership {
    Membership::Role(id, RoleId::of("app"))
}

pub fn requester(role: &str) -> Requester {
    Requester {
        namespace: "a/n".parse().unwrap(),
        role: role.into(),
        has_whole_namespace: false,
        connection: 0,
    }
}

fn unknown() -> EventKind {
    EventKind::Refused(Refusal::new(ErrorCode::OutcomeUnknown, "the answer was lost"))
}

fn code_of(answer: EventKind) -> ErrorCode {
    match answer {
        EventKind::Refused(refusal) | EventKind::Closed(refusal) => refusal.code,
        other => panic!("{other:?} is not the expected answer"),
    }
}

impl World {
    pub fn new() -> Self {
        let mut rigs = [rig(), rig(), rig()];
        for rig in &mut rigs {
            rig.name = "persistent://a/n/t".into();
            // The brokers have been up for longer than any timeout.
            rig.now.steady_ms += 10 * TIMEOUT_MS;
        }
        Self {
            rigs,
            restarts: [0; 3],
            calls: Vec::new(),
            last_handle: 100,
            faults: None,
            is_cut_off: [false; 3],
        }
    }

    pub fn restart(&mut self, shard: usize) {
        self.rigs[shard].restart();
        self.restarts[shard] += 1;
    }

    pub fn pass(&mut self, span_ms: u64) {
        for rig in &mut self.rigs {
            rig.now.unix_ms += span_ms;
            rig.now.steady_ms += span_ms;
            rig.run();
        }
    }

    /// Lets time pass, and carries every call that can be carried.
    pub fn settle(&mut self, span_ms: u64) {
        self.pass(span_ms);
        (0..100).for_each(|_| self.step());
    }

    fn start(&mut self, shard: usize, op: Op) -> (Life, u32) {
        self.last_handle += 1;
        self.rigs[shard].call(self.last_handle, op);
        ((shard, self.restarts[shard]), self.last_handle)
    }

    fn answer_of(&mut self, (shard, restarts): Life, handle: u32) -> Option<EventKind> {
        if self.restarts[shard] == restarts {
            self.rigs[shard].take(handle).into_iter().next()
        } else {
            Some(unknown())
        }
    }

    /// Moves one call a stage on.
    pub fn step(&mut self) {
        self.strike();
        for (shard, rig) in self.rigs.iter_mut().enumerate() {
            let life = (shard, self.restarts[shard]);
            self.calls.extend(
                rig.transaction_calls
                    .drain(..)
                    .map(|(origin, call)| (life, origin, Stage::Unsent(call))),
            );
        }
        if self.calls.is_empty() {
            return;
        }
        let index = self.faults.as_mut().map_or(0, |random| random.usize(..self.calls.len()));
        let (from @ (shard, restarts), origin, stage) = self.calls.remove(index);
        let is_lost = self.faults.as_mut().is_some_and(|random| random.u8(..20) == 0);
        let stage = match stage {
            stage if self.is_cut_off[shard] => stage,
            Stage::Unsent(_) | Stage::Sent(..) if is_lost => Stage::Answered(unknown()),
            Stage::Unsent(TransactionCall { to, mut op }) => {
                // Every rig's partition has the same id, so the coordinator knows a participant by its shard.
                if let TransactionOp::Join { partition, .. } = &mut op {
                    *partition = PartitionId(shard as u64);
                }
                let to =
                    if let Recipient::Participant(id) = to { id.0 as usize } else { COORDINATOR };
                let (life, handle) = self.start(to, Op::Transaction(PARTITION, op.into()));
                Stage::Sent(life, handle)
            }
            Stage::Sent(life, handle) => {
                self.answer_of(life, handle).map_or(Stage::Sent(life, handle), Stage::Answered)
            }
            Stage::Answered(answer) => {
                let rig = &mut self.rigs[shard];
                if self.restarts[shard] == restarts {
                    rig.broker.handle_transaction_answer(origin, answer, rig.now);
                }
                return rig.run();
            }
        };
        self.calls.push((from, origin, stage));
    }

    fn strike(&mut self) {
        let Some(random) = &mut self.faults else { return };
        let (shard, fault) = (random.usize(..3), random.u16(..400));
        match fault {
            0..4 => self.restart(shard),
            4..8 if self.rigs[shard].commits => self.rigs[shard].begin_checkpoint(),
            8..40 => self.rigs[shard].commits = false,
            40..140 => self.rigs[shard].commits = true,
            140 => self.pass(TIMEOUT_MS),
            _ => {}
        }
        self.pass(10);
    }

    pub fn await_answer(&mut self, (life, handle): (Life, u32)) -> EventKind {
        let answers = (0..100_000).find_map(|_| {
            self.answer_of(life, handle).or_else(|| {
                self.step();
                None
            })
        });
        // A client that is told to try again gives the others time.
        self.step();
        answers.expect("every request is answered")
    }

    pub fn start_asking(&mut self, shard: usize, op: TransactionOp) -> (Life, u32) {
        self.start(shard, Op::Transaction(PARTITION, op.into()))
    }

    pub fn ask(
        &mut self,
        shard: usize,
        op: TransactionOp,
    ) -> Result<Option<ProducerEpoch>, ErrorCode> {
        let asked = self.start_asking(shard, op);
        match self.await_answer(asked) {
            EventKind::Transaction(TransactionReply::Producer(producer)) => Ok(Some(producer)),
            EventKind::Transaction(_) | EventKind::Done => Ok(None),
            other => Err(code_of(other)),
        }
    }

    pub fn init_as(
        &mut self,
        by: Requester,
        name: &str,
        had: Option<ProducerEpoch>,
    ) -> Result<ProducerEpoch, ErrorCode> {
        let random = u64::from(self.last_handle) << 8;
        let op = TransactionOp::InitProducer {
            by,
            name: name.into(),
            timeout_ms: TIMEOUT_MS,
            had,
            random,
        };
        self.ask(COORDINATOR, op).map(Option::unwrap)
    }

    pub fn init(&mut self) -> Result<ProducerEpoch, ErrorCode> {
        self.init_as(requester("app"), "id", None)
    }

    pub fn add(
        &mut self,
        producer: ProducerEpoch,
        shards: &[u64],
        connection: u64,
    ) -> Result<(), ErrorCode> {
        let (by, partitions) = (
            Requester { connection, ..requester("app") },
            shards.iter().copied().map(PartitionId).collect(),
        );
        self.ask(
            COORDINATOR,
            TransactionOp::AddPartitions { by, name: "id".into(), producer, partitions },
        )
        .map(drop)
    }

    pub fn decide(
        &mut self,
        producer: ProducerEpoch,
        outcome: Outcome,
        raises_epoch: bool,
    ) -> Result<ProducerEpoch, ErrorCode> {
        let op = TransactionOp::Decide {
            by: requester("app"),
            name: "id".into(),
            producer,
            outcome,
            raises_epoch,
            random: 0,
        };
        self.ask(COORDINATOR, op).map(Option::unwrap)
    }

    /// Sends one record on a new connection, and returns without waiting for the receipt.
    pub fn start_sending(
        &mut self,
        shard: usize,
        membership: Membership,
        sequence: u32,
    ) -> (Life, u32) {
        let Membership::Producer(epoch, _) = membership else { panic!("it has no producer") };
        let producer = ProducerId::gap_free(epoch.id);
        let (life, handle) = self.start(shard, Op::OpenProducer { partition: PARTITION, producer });
        let kafka::Checked { checksum, body, .. } =
            kafka::check(batch(vec![record(Some(b"k"), Some(b"v"))], Codec::None), BOUNDS, &mut 0)
                .unwrap();
        let batch = Batch {
            sequence: EpochSequence::new(epoch.epoch, sequence).0,
            count: 1,
            checksum,
            deliver_at_ms: None,
            envelope: Some(BatchMetadata {
                layout: Layout::Kafka,
                publish_time_ms: 0,
                highest_sequence: 0,
            }),
            transaction: Some(membership),
            footprint: Footprint::of(&body),
            body,
        };
        self.rigs[shard].take(handle);
        self.rigs[shard].call(handle, Op::Send(batch));
        (life, handle)
    }

    pub fn await_receipt(&mut self, sent: (Life, u32)) -> Result<Offset, ErrorCode> {
        match self.await_answer(sent) {
            EventKind::Receipt { first_offset, .. } => Ok(first_offset.unwrap()),
            other => Err(code_of(other)),
        }
    }

    pub fn send(
        &mut self,
        shard: usize,
        producer: ProducerEpoch,
        rule: JoinRule,
        sequence: u32,
    ) -> Result<Offset, ErrorCode> {
        let sent = self.start_sending(shard, Membership::Producer(producer, rule), sequence);
        self.await_receipt(sent)
    }

    /// Begins a transaction without a transactional id.
    pub fn begin_as(&mut self, role: &str) -> Result<TransactionId, ErrorCode> {
        let asked = self.start_asking(
            COORDINATOR,
            TransactionOp::Begin { role: role.into(), timeout_ms: TIMEOUT_MS },
        );
        match self.await_answer(asked) {
            EventKind::Transaction(TransactionReply::Open(id)) => Ok(id),
            other => Err(code_of(other)),
        }
    }

    pub fn begin(&mut self) -> TransactionId {
        self.begin_as("app").unwrap()
    }

    pub fn finish(&mut self, id: TransactionId, outcome: Outcome) -> Result<(), ErrorCode> {
        self.ask(COORDINATOR, TransactionOp::Finish { id, role: RoleId::of("app"), outcome })
            .map(drop)
    }

    /// Makes a request on a handle that is open on the first shard, and returns the answer.
    pub fn call(&mut self, handle: u32, op: Op) -> Result<EventKind, ErrorCode> {
        self.rigs[0].take(handle);
        self.rigs[0].call(handle, op);
        match self.await_answer(((0, self.restarts[0]), handle)) {
            EventKind::Rejected { refusal, .. } => Err(refusal.code),
            refused @ (EventKind::Refused(_) | EventKind::Closed(_)) => Err(code_of(refused)),
            answer => Ok(answer),
        }
    }

    /// The offsets that a new reader of the shard gets.
    pub fn visible(&mut self, shard: usize) -> Vec<Offset> {
        let request = FetchRequest {
            partition: PARTITION,
            offset: 0,
            max_messages: 1000,
            max_bytes: 1 << 20,
            wait_ms: 0,
        };
        let (mut offsets, mut offset) = (Vec::new(), 0);
        loop {
            self.rigs[shard].call(9, Op::Fetch(FetchRequest { offset, ..request }));
            let Some(EventKind::Fetched { runs, next_offset, end_offset }) =
                self.rigs[shard].take(9).pop()
            else {
                panic!("a fetch that does not wait is answered")
            };
            offsets.extend(
                runs.iter()
                    .flat_map(|run| run.first_offset..run.first_offset + u64::from(run.count)),
            );
            if next_offset == end_offset {
                return offsets;
            }
            offset = next_offset;
        }
    }
}
