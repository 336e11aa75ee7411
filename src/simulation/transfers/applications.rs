//! The applications that move amounts between the accounts, and those that read them.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeSet, VecDeque};
use std::rc::Rc;

use fastrand::Rng;

use super::ledger::{Fate, Ledger, Posting};
use super::network::{Connection, Network};
use super::{ACCOUNTS, COORDINATOR, ORDERS};
use crate::engine::entries::BatchMetadata;
use crate::engine::transactions::{
    JoinRule, Membership, Requester, RoleId, TransactionOp, TransactionReply, TransactionalAck,
};
use crate::engine::{AdminOp, Batch, Delivery, EventKind, Op, Subscribe, rig};
use crate::format::batch::MessageView;
use crate::format::kafka::examples::{BOUNDS, batch, record};
use crate::format::kafka::{self, Codec, EpochSequence};
use crate::format::{Footprint, Layout};
use crate::types::transaction::{Outcome, ProducerEpoch};
use crate::types::{ErrorCode, Offset, PartitionId, ProducerId, SubscriptionType};

pub const ORDER_COUNT: u64 = 30;
const SUBSCRIPTION: &str = "s";
const ROLE: &str = "bank";

/// What all the applications share.
#[derive(Clone)]
pub struct Bank {
    pub network: Network,
    pub ledger: Rc<RefCell<Ledger>>,
    pub random: Rc<RefCell<Rng>>,
    /// A router whose copies go to the second account.
    pub router: Option<PartitionId>,
    pub kind: SubscriptionType,
    /// Set once the faults have ended. The applications then finish their work.
    pub is_calm: Rc<Cell<bool>>,
}

fn payloads(delivery: &Delivery) -> Vec<(Offset, Vec<u8>)> {
    let mut rest = &delivery.body[..];
    let messages = std::iter::from_fn(|| MessageView::take(&mut rest));
    (delivery.first_offset..).zip(messages.map(|one| one.payload.unwrap().to_vec())).collect()
}

fn subscribe(partition: PartitionId, subscription: Option<&str>, kind: SubscriptionType) -> Op {
    let (subscription, consumer) = (subscription.map(Into::into), String::new());
    Op::Subscribe(Subscribe {
        partition,
        subscription,
        kind,
        start: 0,
        consumer,
        reads_compacted: false,
        filter: None,
        queue_options: None,
        entry_settings: None,
    })
}

fn native_batch(sequence: u64, payload: &[u8], transaction: Option<Membership>) -> Batch {
    Batch { transaction, ..rig::batch(sequence, [&b"k"[..]], payload) }
}

fn kafka_batch(posting: Posting, producer: ProducerEpoch, rule: JoinRule, sequence: u32) -> Batch {
    let whole = batch(vec![record(Some(b"k"), Some(&posting.encode()))], Codec::None);
    let kafka::Checked { checksum, body, .. } = kafka::check(whole, BOUNDS, &mut 0).unwrap();
    Batch {
        sequence: EpochSequence::new(producer.epoch, sequence).0,
        count: 1,
        checksum,
        deliver_at_ms: None,
        envelope: Some(BatchMetadata {
            layout: Layout::Kafka,
            publish_time_ms: 0,
            highest_sequence: 0,
        }),
        transaction: Some(Membership::Producer(producer, rule)),
        footprint: Footprint::of(&body),
        body,
    }
}

/// A consumer of the orders, with the deliveries that it has yet to work on.
struct Orders {
    connection: Connection,
    generation: u64,
    received: VecDeque<Offset>,
}

impl Orders {
    /// Returns any event other than a delivery.
    fn take(&mut self, event: EventKind) -> Option<EventKind> {
        let EventKind::Deliver(delivery) = event else { return Some(event) };
        self.received.extend(payloads(&delivery).into_iter().map(|(offset, _)| offset));
        None
    }

    async fn call(&mut self, op: Op) -> Result<EventKind, ErrorCode> {
        self.connection.send(op);
        loop {
            let event = self.connection.next().await?;
            if let Some(answer) = self.take(event) {
                return Ok(answer);
            }
        }
    }
}

impl Bank {
    fn below(&self, bound: u64) -> u64 {
        self.random.borrow_mut().u64(..bound)
    }

    /// False once the faults have ended.
    fn happens(&self, one_in: u64, what: &'static str) -> bool {
        let happens = self.below(one_in) == 0 && !self.is_calm.get();
        self.ledger.borrow_mut().events.extend(happens.then_some(what));
        happens
    }

    /// Tries again for as long as a client would.
    async fn persist<T>(
        &self,
        mut attempt: impl AsyncFnMut() -> Result<T, ErrorCode>,
    ) -> Result<T, ErrorCode> {
        loop {
            match attempt().await {
                Err(code) if code.is_retryable() || code == ErrorCode::Damaged => {
                    self.network.sleep(3).await
                }
                outcome => return outcome,
            }
        }
    }

    /// `op` is given the number of the connection.
    async fn ask(
        &self,
        op: impl Fn(u64) -> TransactionOp,
    ) -> Result<Option<TransactionReply>, ErrorCode> {
        let mut kept = None;
        let attempt = async || {
            let connection = kept.take().unwrap_or_else(|| self.network.connect(COORDINATOR));
            let answer =
                connection.call(Op::Transaction(COORDINATOR, op(connection.serial).into())).await;
            kept = matches!(answer, Err(ErrorCode::Held)).then_some(connection);
            answer
        };
        let answer = self.persist(attempt).await?;
        Ok(if let EventKind::Transaction(reply) = answer { Some(reply) } else { None })
    }

    async fn produce(
        &self,
        partition: PartitionId,
        producer: ProducerId,
        batch: impl Fn() -> Batch,
    ) -> Result<(), ErrorCode> {
        let attempt = async || {
            let connection = self.network.connect(partition);
            connection.call(Op::OpenProducer { partition, producer }).await?;
            connection.call(Op::Send(batch())).await.map(drop)
        };
        self.persist(attempt).await
    }

    /// Sends a batch that arrives a while later, and whose answer nobody reads.
    async fn produce_late(self, partition: PartitionId, producer: ProducerId, batch: Batch) {
        let connection = self.network.connect_late(partition, self.below(60));
        connection.send(Op::OpenProducer { partition, producer });
        connection.send(Op::Send(batch));
        _ = connection.next().await.and(connection.next().await);
    }

    fn timeout_ms(&self) -> u64 {
        if self.happens(8, "a short timeout") { 1 + self.below(200) } else { 3000 }
    }

    pub async fn place_orders(self) {
        for order in 0..ORDER_COUNT {
            self.produce(ORDERS, ProducerId(1), || native_batch(order, &[0; 200], None))
                .await
                .unwrap();
        }
    }

    async fn open_orders(&self) -> Result<Orders, ErrorCode> {
        let connection = self.network.connect(ORDERS);
        let EventKind::Opened { generation, .. } =
            connection.call(subscribe(ORDERS, Some(SUBSCRIPTION), self.kind)).await?
        else {
            panic!("a consumer was not opened")
        };
        connection.send(Op::Flow { messages: u32::MAX, size_bytes: u32::MAX });
        Ok(Orders { connection, generation, received: VecDeque::new() })
    }

    async fn describe(&self, partition: PartitionId) -> crate::engine::PartitionStats {
        let attempt = async || {
            self.network.connect(partition).call(Op::Admin(partition, AdminOp::Describe)).await
        };
        match self.persist(attempt).await {
            Ok(EventKind::Described(stats)) => *stats,
            other => panic!("{other:?} describes nothing"),
        }
    }

    /// Consumes orders, and carries them out in transactions that have no transactional id, until none is left.
    pub async fn carry_out_orders(self, spawn: impl Fn(super::Task)) {
        let mut orders = None;
        loop {
            if orders.is_none() {
                orders = self.open_orders().await.ok();
            }
            self.network.sleep(2).await;
            let Some(own) = &mut orders else { continue };
            let mut outcome = Ok(());
            while outcome.is_ok()
                && let Some(event) = own.connection.try_next()
            {
                outcome = event.map(|event| drop(own.take(event)));
            }
            if outcome.is_ok() && !own.received.is_empty() {
                outcome = self.carry_out_some(own, &spawn).await;
            } else if self.is_calm.get() {
                let stats = self.describe(ORDERS).await;
                if stats.end_offset == ORDER_COUNT && stats.subscriptions[0].backlog == 0 {
                    return;
                }
            }
            orders.take_if(|_| outcome.is_err());
        }
    }

    /// After an error the application starts afresh, and leaves its transaction to the timeout.
    async fn carry_out_some(
        &self,
        orders: &mut Orders,
        spawn: &impl Fn(super::Task),
    ) -> Result<(), ErrorCode> {
        let count = orders.received.len().min(1 + self.below(3) as usize);
        let (taken, timeout_ms) =
            (Vec::from_iter(orders.received.drain(..count)), self.timeout_ms());
        let Some(TransactionReply::Open(id)) =
            self.ask(|_| TransactionOp::Begin { role: ROLE.into(), timeout_ms }).await?
        else {
            panic!("no transaction has begun")
        };
        let (role, attempt) = (RoleId::of(ROLE), self.ledger.borrow_mut().begin());
        let (membership, producer) =
            (Membership::Role(id, role), ProducerId(1000 + u128::from(attempt)));
        let accounts =
            [ACCOUNTS[0], self.router.filter(|_| self.below(2) == 0).unwrap_or(ACCOUNTS[1])];
        for (sequence, order) in (0..).zip(&taken) {
            let postings = self.ledger.borrow_mut().add(attempt, *order);
            for (account, posting) in accounts.into_iter().zip(postings) {
                self.produce(account, producer, || {
                    native_batch(sequence, &posting.encode(), Some(membership))
                })
                .await?;
            }
        }
        let is_cumulative = self.kind.allows_cumulative_acks();
        let (below, ranges) = match is_cumulative {
            true => (taken[count - 1] + 1, Vec::new()),
            false => (0, taken.iter().map(|order| *order..order + 1).collect()),
        };
        let ack = TransactionalAck { membership, generation: orders.generation, below, ranges };
        let acked = orders.call(Op::AckInTransaction(ack)).await;
        if acked.as_ref().is_err_and(|code| *code == ErrorCode::TransactionConflict) {
            self.ledger.borrow_mut().events.insert("a conflict");
        }
        if self.happens(12, "an abandoned transaction") {
            return Err(ErrorCode::Other);
        }
        let outcome = if acked.is_err() || self.happens(6, "an abort") {
            Outcome::Abort
        } else {
            Outcome::Commit
        };
        if outcome == Outcome::Commit {
            self.ledger.borrow_mut().set_fate(attempt, Fate::CommitSent);
        }
        let ended = self.ask(|_| TransactionOp::Finish { id, role, outcome }).await;
        let is_committed = outcome == Outcome::Commit && ended.is_ok();
        self.ledger
            .borrow_mut()
            .set_fate(attempt, if is_committed { Fate::Committed } else { Fate::Uncommitted });
        // An abort is final at once. A commit is final on a partition once the partition has its outcome, and a
        // correct client sends nothing new after it.
        if self.happens(3, "a late send") {
            let stray = Posting { attempt, transfer: u64::from(u32::MAX), amount: 1 };
            let first = self.ledger.borrow_mut().add(attempt, taken[0])[0];
            let (sequence, posting) = if is_committed { (0, first) } else { (99, stray) };
            let batch = native_batch(sequence, &posting.encode(), Some(membership));
            spawn(Box::pin(self.clone().produce_late(accounts[0], producer, batch)));
        }
        // A consumer that acks cumulatively must get the messages again in order.
        if is_committed || !is_cumulative && acked.is_ok() { Ok(()) } else { Err(ErrorCode::Other) }
    }

    /// Makes transfers as a producer with a transactional id. With `raises_epoch`, each has an epoch of its own.
    pub async fn transfer_as_producer(self, raises_epoch: bool, spawn: impl Fn(super::Task)) {
        let mut has_committed = false;
        while !(self.is_calm.get() && has_committed) {
            let (timeout_ms, random) = (self.timeout_ms(), self.below(u64::MAX));
            let init = |connection| TransactionOp::InitProducer {
                by: requester(connection),
                name: name(raises_epoch),
                timeout_ms,
                had: None,
                random,
            };
            let Ok(Some(TransactionReply::Producer(producer))) = self.ask(init).await else {
                panic!("a transactional id was not initialized")
            };
            let mut own = Transferrer { producer, sequence: 0, raises_epoch };
            while let Ok(outcome) = self.transfer(&mut own, &spawn).await {
                has_committed |= outcome == Outcome::Commit;
                if self.is_calm.get() {
                    break;
                }
            }
        }
    }

    async fn transfer(
        &self,
        own: &mut Transferrer,
        spawn: &impl Fn(super::Task),
    ) -> Result<Outcome, ErrorCode> {
        let Transferrer { producer, sequence, raises_epoch } = *own;
        let rule = if raises_epoch { JoinRule::Always } else { JoinRule::IfAdded };
        if !raises_epoch {
            let add = |connection| TransactionOp::AddPartitions {
                by: requester(connection),
                name: name(raises_epoch),
                producer,
                partitions: ACCOUNTS.into(),
            };
            self.ask(add).await?;
        }
        let attempt = self.ledger.borrow_mut().begin();
        let (postings, id) = (
            self.ledger.borrow_mut().add(attempt, 1000 + attempt),
            ProducerId::gap_free(producer.id),
        );
        for (account, posting) in ACCOUNTS.into_iter().zip(postings) {
            self.produce(account, id, || kafka_batch(posting, producer, rule, sequence)).await?;
            self.network.sleep(self.below(4)).await;
        }
        if self.happens(12, "an abandoned transaction") {
            return Err(ErrorCode::Other);
        }
        let outcome = if self.happens(4, "an abort") { Outcome::Abort } else { Outcome::Commit };
        let decide = |connection| TransactionOp::Decide {
            by: requester(connection),
            name: name(raises_epoch),
            producer,
            outcome,
            raises_epoch,
            random: 0,
        };
        if outcome == Outcome::Commit {
            self.ledger.borrow_mut().set_fate(attempt, Fate::CommitSent);
        }
        // The client gives up on this request, and sends it again on a new connection.
        if self.happens(3, "a delayed EndTxn") {
            self.send_late(decide).await;
        }
        let Some(TransactionReply::Producer(next)) = self.ask(decide).await? else {
            panic!("an EndTxn has no epoch")
        };
        if outcome == Outcome::Commit {
            self.ledger.borrow_mut().set_fate(attempt, Fate::Committed);
        }
        if self.happens(3, "a late send") {
            spawn(Box::pin(self.clone().produce_late(
                ACCOUNTS[0],
                id,
                kafka_batch(postings[0], producer, rule, sequence),
            )));
        }
        *own = Transferrer {
            producer: next,
            sequence: if raises_epoch { 0 } else { sequence + 1 },
            raises_epoch,
        };
        Ok(outcome)
    }

    /// Sends a request to the coordinator that arrives a while later, unless its shard has been opened anew by then.
    async fn send_late(&self, op: impl Fn(u64) -> TransactionOp) {
        let connection = self.network.connect(COORDINATOR);
        self.network.sleep(1).await;
        connection.delay(5 + self.below(25));
        connection.send(Op::Transaction(COORDINATOR, op(connection.serial).into()));
    }

    /// Reads an account from its start, and checks each posting, until `is_done` holds for their number.
    async fn read(
        &self,
        account: PartitionId,
        mut is_done: impl FnMut(u64) -> bool,
    ) -> Result<Vec<Posting>, ErrorCode> {
        let connection = self.network.connect(account);
        connection.call(subscribe(account, None, SubscriptionType::Exclusive)).await?;
        connection.send(Op::Flow { messages: u32::MAX, size_bytes: u32::MAX });
        let (mut postings, mut next) = (BTreeSet::new(), 0);
        while !is_done(postings.len() as u64) {
            self.network.sleep(1).await;
            while let Some(event) = connection.try_next() {
                let EventKind::Deliver(delivery) = event? else { continue };
                for (offset, payload) in payloads(&delivery) {
                    let posting = Posting::decode(&payload);
                    self.ledger.borrow_mut().check_read(posting);
                    assert!(
                        offset >= next && postings.insert(posting),
                        "{posting:?} is repeated or out of order"
                    );
                    next = offset + 1;
                }
            }
        }
        Ok(postings.into_iter().collect())
    }

    /// Keeps reading an account while the faults last.
    pub async fn watch(self, account: PartitionId) {
        while !self.is_calm.get() {
            _ = self.read(account, |_| self.is_calm.get()).await;
            self.network.sleep(5).await;
        }
    }

    /// Waits until the account has no open transaction, and reads all of it.
    pub async fn audit(&self, account: PartitionId) -> Vec<Posting> {
        let open = TransactionOp::DescribeParts { only: None, most: 1 };
        let is_settled = async || {
            let answer = self
                .network
                .connect(account)
                .call(Op::Transaction(account, open.clone().into()))
                .await?;
            let is_idle = matches!(answer, EventKind::Transaction(TransactionReply::Parts { parts, .. }) if parts.is_empty());
            if is_idle { Ok(()) } else { Err(ErrorCode::Held) }
        };
        self.persist(is_settled).await.unwrap();
        let stored = self.describe(account).await.retained_messages();
        self.persist(async || self.read(account, |count| count >= stored).await).await.unwrap()
    }
}

#[derive(Clone, Copy)]
struct Transferrer {
    producer: ProducerEpoch,
    sequence: u32,
    raises_epoch: bool,
}

fn name(raises_epoch: bool) -> String {
    format!("producer-{raises_epoch}")
}

fn requester(connection: u64) -> Requester {
    Requester {
        namespace: "public/default".parse().unwrap(),
        role: ROLE.into(),
        has_whole_namespace: false,
        connection,
    }
}
