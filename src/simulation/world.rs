//! The simulated process and machine: shards, disks, the catalog and the clock, and how they crash
//! and restart.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use bytes::Bytes;
use fastrand::Rng;
use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;
use tokio::sync::oneshot;

use super::clients::Client;
use super::model::Topic;
use super::sessions::ReplyCounts;
use super::transfers::network::Mailbox;
use crate::catalog::Snapshot;
use crate::engine::internal::{Directory, PublishOrigin, PublishOutcome};
use crate::engine::rig::Topics;
use crate::engine::{
    AdminOp, BrokerOptions, EventKind, MoveStep, Op, PartitionSpec, Request, Restore, SessionId,
};
use crate::log::memory_disk::MemoryDisk;
use crate::log::objects::memory::MemoryStore;
use crate::log::{Log, LogError, LogOptions};
use crate::runtime::Disk;
use crate::server::core::message::Input;
use crate::server::shard::LocalShard;
use crate::server::shard::mover::{Shards, Side, move_partition};
use crate::types::policy::Rules;
use crate::types::{Now, PartitionId, Refusal, ShardId};

/// A planned power cut at one I/O step.
#[derive(Clone, Copy, Debug)]
pub struct Crash {
    pub step: u64,
    /// The power is cut again at this step of the recovery.
    pub recovery_step: Option<u64>,
}

pub type Reply = oneshot::Sender<Result<EventKind, Refusal>>;

/// A step of a move, or with `None` the catalog's swap.
type Ask = (Option<(Side, MoveStep)>, Reply);

/// The queue of the mover's requests.
#[derive(Clone, Default)]
struct Asks(Rc<RefCell<VecDeque<Ask>>>);

impl Asks {
    async fn ask(&self, step: Option<(Side, MoveStep)>) -> Result<EventKind, Refusal> {
        let (reply, answer) = oneshot::channel();
        self.0.borrow_mut().push_back((step, reply));
        answer.await.expect("a move ends with its process")
    }
}

impl Shards for Asks {
    async fn step(&self, side: Side, step: MoveStep) -> Result<EventKind, Refusal> {
        self.ask(Some((side, step))).await
    }

    async fn swap(&self) -> Result<u64, Refusal> {
        self.ask(None).await.map(|_| 1)
    }

    fn report(&self, _: u64) {}
}

struct Move {
    partition: PartitionId,
    from: usize,
    asks: Asks,
    work: LocalBoxFuture<'static, Result<(), Refusal>>,
}

pub type Answer = oneshot::Receiver<Result<EventKind, Refusal>>;

pub struct World {
    pub random: Rng,
    pub now: Now,
    pub log_options: LogOptions,
    pub options: BrokerOptions,
    pub disks: [MemoryDisk; 2],
    /// If present, the shards are on these object stores, and the disks only schedule the stores'
    /// requests.
    pub stores: Option<[Rc<MemoryStore>; 2]>,
    pub shards: Vec<LocalShard>,
    /// The catalog, which is durable at once, along with what the clients know of each topic.
    pub topics: BTreeMap<PartitionId, Topic>,
    /// The shard and the rules of each router, and of each partition that only the broker writes
    /// to.
    pub plain: BTreeMap<PartitionId, (usize, Rules)>,
    pub directory: Topics,
    /// If present, it replaces `directory`, and has the subscriptions of the partitions in `plain`.
    pub catalog: Option<Arc<Snapshot>>,
    /// The publishes in flight, each with its source shard.
    publishes: Vec<(usize, PublishOrigin, Answer)>,
    /// The clients by session serial, which is also the number of each client's only handle.
    pub clients: BTreeMap<u32, Client>,
    moving: Option<Move>,
    pub serial: u32,
    /// The number of operations that the disks have finished.
    pub steps: u64,
    pub planned_crash: Option<Crash>,
    pub has_crashed_in_recovery: bool,
    /// Whether an I/O error has been injected since the last start. If so, reads may be refused and
    /// the process may exit.
    pub has_fault: bool,
    pub trace: u64,
    /// Delivered buffers are kept alive, since a broker tells buffers apart by address and the
    /// allocator's reuse of addresses is not deterministic.
    pub delivered: Vec<Bytes>,
    /// Whether the clients of new topics speak wire protocols. Such topics are not compacted, since
    /// the protocols have different tombstones.
    pub uses_sessions: bool,
    /// For each topic, a real catalog in which its sessions find it under the name `t`.
    pub catalogs: BTreeMap<PartitionId, Arc<Snapshot>>,
    pub reply_counts: ReplyCounts,
    pub mailbox: Mailbox,
}

/// Sizes so small that a short history rolls segments, makes checkpoints and evicts from caches.
pub fn pick_options(random: &mut Rng) -> (LogOptions, BrokerOptions) {
    let log_options = LogOptions {
        segment_bytes: 4096 * random.u64(8..=16),
        commit_bytes: 4096 * random.usize(1..=4),
        commit_depth: random.usize(1..=4),
        index_cache_bytes: [0, 4096][random.usize(..2)],
        settle_ms: 1000,
    };
    let options = BrokerOptions {
        core: 0,
        cache_bytes: [0, 16 << 10][random.usize(..2)],
        send_bytes: 1 << 20,
        max_handles: 1000,
        max_delayed: 1 << 20,
        max_holes: 1 << 20,
        max_message_bytes: 1 << 20,
        max_converted_bytes: 1 << 20,
        compaction_bytes: [200, 1 << 20][random.usize(..2)],
        checkpoint_step_bytes: [1, 1 << 20][random.usize(..2)],
        grace_ms: 500,
    };
    (log_options, options)
}

impl World {
    pub fn new(seed: u64) -> Self {
        let mut random = Rng::with_seed(seed);
        let (log_options, options) = pick_options(&mut random);
        let disks = [(); 2].map(|()| MemoryDisk::default());
        disks.iter().for_each(|disk| disk.run(Log::create(disk, log_options)).unwrap());
        let now = Now { unix_ms: 1 << 40, steady_ms: 0, ..Now::default() };
        let mut world = Self::stopped(random, now, (log_options, options), disks, BTreeMap::new());
        world.start(None).unwrap();
        world
    }

    /// A world whose shards are on object stores. Each start then acts as a new owner of the
    /// shards.
    pub fn on_objects(seed: u64) -> Self {
        let mut world = Self::new(seed);
        world.end_process(false);
        world.stores = Some(Default::default());
        world.start(None).unwrap();
        world
    }

    pub fn stopped(
        random: Rng,
        now: Now,
        options: (LogOptions, BrokerOptions),
        disks: [MemoryDisk; 2],
        topics: BTreeMap<PartitionId, Topic>,
    ) -> Self {
        Self {
            random,
            now,
            log_options: options.0,
            options: options.1,
            disks,
            stores: None,
            shards: Vec::new(),
            topics,
            plain: BTreeMap::new(),
            directory: Topics::default(),
            catalog: None,
            publishes: Vec::new(),
            clients: BTreeMap::new(),
            moving: None,
            serial: 0,
            steps: 0,
            planned_crash: None,
            has_crashed_in_recovery: false,
            has_fault: false,
            trace: 0,
            delivered: Vec::new(),
            uses_sessions: false,
            catalogs: BTreeMap::new(),
            reply_counts: ReplyCounts::new(),
            mailbox: Mailbox::default(),
        }
    }

    pub fn next_serial(&mut self) -> u32 {
        self.serial += 1;
        self.serial
    }

    pub fn note(&mut self, number: u64) {
        self.trace = Rng::with_seed(self.trace ^ number).u64(..);
    }

    pub fn pass_time(&mut self, millis: u64) {
        self.now = Now {
            unix_ms: self.now.unix_ms + millis,
            steady_ms: self.now.steady_ms + millis,
            ..self.now
        };
        self.poll();
    }

    /// Opens the shards. Returns `Ok(false)` if they are not open after `most_steps` I/O steps.
    pub fn start(&mut self, most_steps: Option<u64>) -> Result<bool, LogError> {
        let left = Cell::new(most_steps.unwrap_or(u64::MAX));
        for (index, disk) in self.disks.iter().enumerate() {
            let own: Vec<_> = self
                .topics
                .keys()
                .chain(self.plain.keys())
                .copied()
                .filter(|id| self.shard_of(*id) == Some(index))
                .collect();
            let restore = Restore::new(self.options, |id| own.contains(&id));
            let options = self.log_options;
            let taking = self.stores.as_ref().map(|stores| stores[index].take(disk));
            let opening = async {
                let disk: Rc<dyn Disk> = match taking {
                    Some(taking) => {
                        let objects = taking.await.expect("no request fails in a recovery");
                        Log::create(&objects, options).await?;
                        Rc::new(objects)
                    }
                    None => Rc::new(disk.clone()),
                };
                LocalShard::open(ShardId(index as u32), disk, options, restore).await
            };
            let proceed =
                || left.replace(left.get().saturating_sub(1)) > 0 && disk.step(&mut self.random);
            match disk.run_while(proceed, opening).transpose() {
                Ok(Some((shard, _))) => self.shards.push(shard),
                stopped => {
                    self.shards.clear();
                    return stopped.map(|_| false);
                }
            }
        }
        let all = Vec::from_iter(self.topics.keys().chain(self.plain.keys()).copied());
        all.into_iter().for_each(|id| self.introduce(id));
        Ok(true)
    }

    /// Ends the process, and with `cuts_power` loses what is not synced.
    pub fn end_process(&mut self, cuts_power: bool) {
        self.moving = None;
        self.has_fault = false;
        self.shards.clear();
        self.clients.clear();
        self.publishes.clear();
        for disk in &self.disks {
            if cuts_power { disk.cut_power(&mut self.random) } else { disk.kill(&mut self.random) }
        }
    }

    /// Crashes, interrupts one recovery after each count of steps in `recovery_steps`, and then
    /// recovers fully.
    pub fn crash(&mut self, cuts_power: bool, recovery_steps: &[u64]) {
        self.end_process(cuts_power);
        for most_steps in recovery_steps {
            let outcome = self.start(Some(*most_steps));
            self.has_crashed_in_recovery |= matches!(outcome, Ok(false));
            assert!(outcome.as_ref().err().is_none_or(LogError::is_shortage), "{outcome:?}");
            self.end_process(true);
        }
        if self.random.u8(..8) == 0 && self.stores.is_none() {
            self.check_sound();
        }
        if let Err(error) = self.start(None) {
            // Other users of the disk have taken the reserve's space too.
            assert!(
                error.is_shortage()
                    && self.disks.iter().any(|disk| disk.capacity_bytes.take().is_some()),
                "{error}"
            );
            return self.crash(false, &[]);
        }
        self.check_recovery();
    }

    pub fn shard_of(&self, id: PartitionId) -> Option<usize> {
        self.topics
            .get(&id)
            .map(|topic| topic.shard)
            .or(self.plain.get(&id).map(|(shard, _)| *shard))
    }

    pub fn introduce(&mut self, id: PartitionId) {
        if let Some((shard, rules)) = self
            .topics
            .get(&id)
            .map(|topic| (topic.shard, topic.rules))
            .or(self.plain.get(&id).copied())
        {
            let record = self.catalog.as_ref().and_then(|catalog| catalog.partition(id));
            let spec = PartitionSpec {
                budgets: Default::default(),
                id,
                name: &"t".into(),
                persistent: true,
                index: None,
                rules,
                inherited: record.map_or(&[], |record| &record.inherited),
            };
            self.shards[shard].broker.handle_partition(&spec);
        }
    }

    pub fn give(&mut self, shard: usize, client: u32, input: Input) {
        self.shards[shard].handle(SessionId { core: 0, serial: client.into() }, input, self.now);
    }

    pub fn request(&mut self, shard: usize, client: u32, id: u64, op: Op) {
        if let Some(partition) = op.partition().filter(|id| self.shard_of(*id) == Some(shard)) {
            self.introduce(partition);
        }
        let handle = if matches!(op, Op::Admin(..) | Op::InternalPublish(_)) { 0 } else { client };
        self.give(shard, client, Input::Request(Request { id, handle, op }, None));
    }

    /// Does all that can be done without the disks.
    pub fn poll(&mut self) {
        let cx = &mut Context::from_waker(Waker::noop());
        for _ in 0..10_000 {
            let mut is_busy = self.poll_move(cx) | self.carry_posts();
            for index in 0..self.shards.len() {
                let catalog = self.catalog.as_deref().map(|catalog| catalog as &dyn Directory);
                if let Err(error) =
                    self.shards[index].poll(cx, catalog.unwrap_or(&self.directory), self.now)
                {
                    assert!(self.has_fault, "{error}");
                    let cuts_power = self.random.bool();
                    return self.crash(cuts_power, &[]);
                }
                self.mailbox.take_calls(&mut self.shards[index]);
                while let Some((session, event)) = self.shards[index].poll_event() {
                    if let Some(event) =
                        self.mailbox.take_event(&self.shards[index], session, event)
                    {
                        self.receive(index, session.serial as u32, event);
                    }
                    is_busy = true;
                }
            }
            if !(is_busy || self.shards.iter().any(LocalShard::has_work)) {
                return;
            }
        }
        panic!("a shard spins");
    }

    /// Carries publishes between shards, and returns whether it did anything. Some answers are
    /// dropped at random, and the sender is told to retry.
    fn carry_posts(&mut self) -> bool {
        let mut is_busy = false;
        for from in 0..self.shards.len() {
            while let Some((sender, publish)) = self.shards[from].broker.poll_publish() {
                let ((reply, answer), client, shard) =
                    (oneshot::channel(), self.next_serial(), self.plain[&publish.partition].0);
                self.clients.insert(client, Client::caller(publish.partition, shard, reply));
                self.publishes.push((from, sender, answer));
                self.request(shard, client, 1, Op::InternalPublish(publish));
                is_busy = true;
            }
        }
        for (from, sender, mut answer) in std::mem::take(&mut self.publishes) {
            let published = match answer.try_recv() {
                Err(oneshot::error::TryRecvError::Empty) => {
                    self.publishes.push((from, sender, answer));
                    continue;
                }
                Ok(outcome) if self.random.u8(..10) > 0 => {
                    outcome.map_or_else(PublishOutcome::from, PublishOutcome::from)
                }
                _ => Refusal::shutting_down().into(),
            };
            self.shards[from].broker.handle_published(sender, published, self.now);
            is_busy = true;
        }
        is_busy
    }

    /// Lets a disk finish one operation, or fails the operation with the errno in `fault`. Returns
    /// false if both disks are idle.
    pub fn step(&mut self, fault: Option<i32>) -> bool {
        let first = self.random.usize(..2);
        let Some(disk) = [first, 1 - first].into_iter().find(|index| self.disks[*index].is_busy())
        else {
            return false;
        };
        if let Some(crash) = self.planned_crash.take_if(|crash| crash.step == self.steps) {
            self.crash(true, crash.recovery_step.as_slice());
        } else if let Some(number) = fault {
            self.has_fault = self.disks[disk].fail_one(number, &mut self.random);
        } else {
            self.disks[disk].step(&mut self.random);
        }
        self.steps += 1;
        self.poll();
        true
    }

    /// Runs until `is_done`. As on a core, time advances only to the next deadline that a shard has
    /// set.
    pub fn run_until(&mut self, what: &str, mut is_done: impl FnMut(&mut Self) -> bool) {
        let (by_ms, by_step) = (self.now.steady_ms + 120_000, self.steps + 100_000);
        self.poll();
        while !is_done(self) {
            assert!(
                self.now.steady_ms < by_ms && self.steps < by_step,
                "no progress towards {what}"
            );
            if !self.step(None) {
                let deadline_ms = self.shards.iter().filter_map(LocalShard::deadline_ms).min();
                self.pass_time(
                    deadline_ms
                        .map_or(1000, |at_ms| at_ms.saturating_sub(self.now.steady_ms).max(1)),
                );
            }
        }
    }

    /// Advances time by at least `millis`, and runs until the disks are idle.
    pub fn run_for(&mut self, millis: u64) {
        let until_ms = self.now.steady_ms + millis;
        self.run_until("rest", |world| {
            world.now.steady_ms >= until_ms && !world.disks.iter().any(|disk| disk.is_busy())
        });
    }

    pub fn is_moving(&self) -> bool {
        self.moving.is_some()
    }

    pub fn begin_move(&mut self, partition: PartitionId) {
        let (asks, from) = (Asks::default(), self.shard_of(partition).expect("it exists"));
        let shards = asks.clone();
        let work = async move { move_partition(&shards).await }.boxed_local();
        self.moving.get_or_insert(Move { partition, from, asks, work });
    }

    /// Polls the move in progress, and returns whether it made any request.
    fn poll_move(&mut self, cx: &mut Context<'_>) -> bool {
        let Some(Move { partition, from, asks, work }) = &mut self.moving else { return false };
        let (partition, from, asks) = (*partition, *from, asks.clone());
        if let Poll::Ready(outcome) = work.poll_unpin(cx) {
            self.moving = None;
            outcome.into_iter().for_each(|()| self.introduce(partition));
        }
        let asked = asks.0.take();
        let has_asked = !asked.is_empty();
        for (step, reply) in asked {
            if let Some((side, step)) = step {
                let shard = if side == Side::Source { from } else { 1 - from };
                let client = self.next_serial();
                self.clients.insert(client, Client::caller(partition, shard, reply));
                self.request(shard, client, 1, Op::Admin(partition, AdminOp::Move(step)));
            } else {
                let of_topic = self.topics.get_mut(&partition).map(|topic| &mut topic.shard);
                let shard = of_topic.or(self.plain.get_mut(&partition).map(|(shard, _)| shard));
                let swapped = shard.map(|shard| *shard = 1 - from).map(|()| EventKind::Done);
                _ = reply.send(swapped.ok_or_else(|| Refusal::not_found("it was deleted")));
            }
        }
        has_asked
    }
}
