//! Runs real connections, a real shard and a real catalog with no socket, disk or clock, for the
//! conformance tests and the fuzzer. It stands in only for a core's scheduling and the control
//! thread.

use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::{Arc, LazyLock, Mutex};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use bytes::Bytes;
use fastrand::Rng;
use tokio::sync::mpsc::UnboundedReceiver;

use super::{Connection, CoreServices, Next, sweep};
use crate::auth::Author;
use crate::catalog::queues::QueueChange;
use crate::catalog::{Catalog, Change, Items, Snapshot, Store, StoreError, Writes};
use crate::engine::{EventKind, Restore, SessionId};
use crate::format::kafka::examples::BOUNDS;
use crate::log::Log;
use crate::log::memory_disk::MemoryDisk;
use crate::protocol::amqp::{BindTarget, QueueCall, QueueRequest, counts_reply};
use crate::protocol::session::{CallReply, Protocol, TURN_BYTES};
use crate::routing::names;
use crate::runtime::{Io, ReadyList, Stream};
use crate::server::core::message::{Handoff, Message};
use crate::server::core::router::RequestRouter;
use crate::server::limits::budget::Budget;
use crate::server::shard::LocalShard;
use crate::server::{
    Config, ControlRequest, CoreConfig, Descriptors, Gatekeeper, KafkaRequest, Shared,
    WorkerReceivers, worker_queues,
};
use crate::types::policy::{Policies, TopicCreation};
use crate::types::units::KIB;
use crate::types::{NamespaceName, Now, Refusal, ShardId};

/// The partition of the topic `t`. After it come `non-persistent://public/default/n`, and the two
/// partitions of `p`.
pub const FIRST_PARTITION: u64 = 100;

struct MemoryStore(Arc<Mutex<Items>>);

impl Store for MemoryStore {
    fn get(&mut self) -> Result<(u64, Items), StoreError> {
        Ok((0, self.0.lock().unwrap().clone()))
    }

    fn compare_and_swap(&mut self, revision: u64, writes: Writes) -> Result<u64, StoreError> {
        let mut items = self.0.lock().unwrap();
        for (key, value) in writes {
            match value {
                Some(value) => items.insert(key, value),
                None => items.remove(&key),
            };
        }
        Ok(revision + 1)
    }
}

/// The catalog that every core starts with. Its ids are fixed, so that a frame can name them.
static START: LazyLock<Items> = LazyLock::new(|| example_catalog(FIRST_PARTITION, []).0);

/// A catalog with a few topics, in which `t` has the partition `first`, after `more` changes.
pub fn example_catalog(
    first: u64,
    more: impl IntoIterator<Item = Change>,
) -> (Items, Arc<Snapshot>) {
    let broker = serde_json::value::to_raw_value(
        &serde_json::json!({ "shards": 1, "first_partition": first, "next_partition": first, "moves": 0 }),
    )
    .unwrap();
    let items = Arc::new(Mutex::new(Items::from([("broker".into(), broker)])));
    let catalog = Catalog::open(Box::new(MemoryStore(items.clone())), "standalone").unwrap();
    let topic = |name: &str, partitions| {
        Change::CreateTopic(name.parse().unwrap(), partitions, Default::default())
    };
    let policies = Policies { deduplication: Some(true), ..Policies::default() };
    let topic_creation = Some(TopicCreation { allowed: true, partitions: Some(2) });
    let strict = Policies {
        topic_creation,
        schema_required: Some(true),
        subscription_creation: Some(false),
        ..Policies::default()
    };
    let namespace =
        |policies| Box::new(crate::catalog::Namespace { policies, ..Default::default() });
    for change in [
        Change::CreateTenant("public".into(), Default::default()),
        Change::CreateNamespace(NamespaceName::public_default(), namespace(policies)),
        Change::CreateNamespace("public/strict".parse().unwrap(), namespace(strict)),
        topic("t", None),
        topic("non-persistent://public/default/n", None),
        topic("p", Some(2)),
    ]
    .into_iter()
    .chain(more)
    {
        catalog.submit_and_wait(change).unwrap();
    }
    (items.lock().unwrap().clone(), catalog.snapshot())
}

/// Both directions of a client's socket.
#[derive(Default)]
pub struct MemoryStream {
    pub input: VecDeque<u8>,
    pub output: Vec<u8>,
    pub has_client_closed: bool,
    pub has_broker_closed: bool,
}

impl Stream for MemoryStream {
    fn peer(&self) -> Option<SocketAddr> {
        None
    }

    fn reached(&self) -> Option<(String, u16)> {
        None
    }

    fn poll_read(&mut self, _: &mut Context<'_>, buffer: &mut Vec<u8>) -> Poll<io::Result<usize>> {
        let size_bytes = self.input.len().min(buffer.capacity() - buffer.len());
        buffer.extend(self.input.drain(..size_bytes));
        if size_bytes > 0 || self.has_client_closed {
            Poll::Ready(Ok(size_bytes))
        } else {
            Poll::Pending
        }
    }

    fn waiting_bytes(&self) -> usize {
        self.input.len()
    }

    fn poll_write(
        &mut self,
        _: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        assert!(slices.iter().all(|slice| !slice.is_empty()));
        Poll::Ready(io::Write::write_vectored(&mut self.output, slices))
    }

    fn finish_writing(&mut self, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.has_broker_closed = true;
        Poll::Ready(Ok(()))
    }
}

fn config() -> Config {
    let core = CoreConfig {
        cpu: 0,
        memory_bytes: CoreConfig::MIN_MEMORY_BYTES,
        cache_bytes: 64 * KIB,
        commit_bytes: 16 * KIB,
        commit_depth: 2,
        fair_commit_bytes: 16 * KIB,
        spin: Duration::ZERO,
    };
    Config {
        data_dir: Default::default(),
        cluster_name: "standalone".into(),
        listeners: Vec::new(),
        io: Io::Portable,
        max_message_bytes: 4 * KIB,
        descriptors: Descriptors::divide(1024, 1, false),
        segment_bytes: 32 << 10,
        retention_grace: Duration::from_secs(3600),
        cores: vec![core],
    }
}

fn open_shard(disk: &MemoryDisk, config: &Config) -> LocalShard {
    let options = config.cores[0].log_options(1, config.segment_bytes);
    let restore = Restore::new(config.broker_options(0, 1), |_| true);
    disk.run(LocalShard::open(ShardId(0), Rc::new(disk.clone()), options, restore)).unwrap().0
}

/// Makes the declarations and bindings that an AMQP client asks for. Any other request succeeds and does nothing.
fn declare(catalog: &Catalog, QueueCall { namespace, user, request }: QueueCall) -> CallReply {
    let by = Author::default();
    let change = match request {
        QueueRequest::DeclareQueue { declaration, .. } => {
            QueueChange::DeclareQueue(namespace, declaration, user, by)
        }
        QueueRequest::DeclareExchange(declaration) => {
            QueueChange::DeclareExchange(namespace, declaration, by)
        }
        QueueRequest::Bind { exchange, to, key, arguments, is_removal } => {
            let to = match to {
                BindTarget::Queue(name) => names::queue_topic(&namespace, &name),
                BindTarget::Exchange(name) => names::exchange_router(&namespace, &name),
            };
            QueueChange::Bind {
                namespace,
                exchange,
                to,
                key,
                arguments,
                by: (!is_removal).then_some(by),
            }
        }
        _ => return Ok(counts_reply(Default::default())),
    };
    catalog.submit_and_wait(Change::Queues(change.into())).map(|_| counts_reply(Default::default()))
}

pub struct MemoryCore {
    pub(super) services: CoreServices,
    /// By slot. A connection that has been dropped stays here, with its output.
    pub(super) connections: Vec<Connection<MemoryStream>>,
    open_slots: Vec<usize>,
    /// The references to `Shared` while no call is waiting for its reply. Each such call holds
    /// another.
    idle_references: usize,
    disk: MemoryDisk,
    random: Rng,
    now: Now,
    kafka_requests: UnboundedReceiver<KafkaRequest>,
    control_requests: UnboundedReceiver<ControlRequest>,
}

impl MemoryCore {
    pub fn start() -> Self {
        let (config, disk) = (config(), MemoryDisk::default());
        let core = config.cores[0].clone();
        disk.run(Log::create(&disk, core.log_options(1, config.segment_bytes))).unwrap();
        let shard = open_shard(&disk, &config);
        let store = MemoryStore(Arc::new(START.clone().into()));
        let catalog = Catalog::open(Box::new(store), "standalone").unwrap();
        let gatekeeper = Gatekeeper::new(None, None).unwrap().into();
        let (senders, WorkerReceivers { kafka_requests, control_requests }) = worker_queues();
        let senders = vec![senders];
        let shared = Shared::new(
            config,
            Default::default(),
            catalog,
            gatekeeper,
            senders,
            Default::default(),
        );
        let mut router = RequestRouter::new(0, shared, vec![shard]);
        router.coordinators.start(&router.shards[0], router.catalog.latest(), 0);
        Self {
            idle_references: Arc::strong_count(&router.shared),
            services: CoreServices {
                router,
                budget: Budget::new(
                    core.receive_bytes(),
                    core.arriving_bytes(),
                    core.request_bytes(),
                ),
                actions: VecDeque::new(),
            },
            connections: Vec::new(),
            open_slots: Vec::new(),
            disk,
            random: Rng::with_seed(0),
            now: Now { unix_ms: 1000, ..Now::default() },
            kafka_requests,
            control_requests,
        }
    }

    /// Accepts a client, and returns its slot.
    pub fn connect(&mut self, protocol: Protocol) -> usize {
        let slot = self.connections.len();
        let place = self.services.router.shared.places.take(self.now.steady_ms).unwrap();
        self.connections.push(Connection::new(
            MemoryStream::default(),
            ReadyList::default().token(slot),
            SessionId { core: 0, serial: 1 << 32 | slot as u64 },
            slot,
            Handoff::new(protocol, None, None, place),
            &mut self.services,
            self.now,
        ));
        self.open_slots.push(slot);
        slot
    }

    pub fn stream(&mut self, slot: usize) -> &mut MemoryStream {
        &mut self.connections[slot].socket
    }

    /// Advances the clock, and then applies the timeouts.
    pub fn pass_time(&mut self, span_ms: u64) {
        self.now.unix_ms += span_ms;
        self.now.steady_ms += span_ms;
        self.services.router.coordinators.handle_timeout(self.now.steady_ms);
        self.each_connection(|connection, services, now| {
            let verdict = sweep::judge(connection, &services.budget, now);
            sweep::apply(verdict, connection, services, now)
        });
    }

    /// Runs until nothing more happens. Without `commits`, neither the disk nor another thread
    /// answers.
    pub fn run(&mut self, commits: bool) {
        for _ in 0..100_000 {
            let is_busy = self.run_round();
            // Wait for the catalog's thread even without `commits`, so that an input always has the
            // same effect.
            let shared = &self.services.router.shared;
            if Arc::strong_count(shared) > self.idle_references {
                shared.catalog.submit_and_wait(Change::AddShards(1)).unwrap();
            }
            if !(is_busy || commits && (self.take_message() || self.disk.step(&mut self.random))) {
                return;
            }
        }
        panic!("the core spins");
    }

    /// Gives the connections and the shard a turn each, and returns whether they have more to do.
    fn run_round(&mut self) -> bool {
        self.services.budget.begin_round();
        if let Some((slot, _)) = self.services.budget.next_to_admit() {
            self.services.budget.admit(slot);
        }
        let mut is_busy = self.each_connection(|connection, services, now| {
            let next = connection.run(services, (&mut 0, TURN_BYTES), now);
            let need = if let Next::Memory(need) = next { Some(need) } else { None };
            services.budget.end_turn(connection.slot, need);
            next
        });
        let cx = &mut Context::from_waker(Waker::noop());
        self.services.router.poll_shard(0, cx, self.now).unwrap();
        while let Some((shard, session, event)) = self.services.router.poll_event(0) {
            let connection = &mut self.connections[session.serial as u32 as usize];
            connection.handle_event(shard, event, &mut self.services, self.now);
            is_busy = true;
        }
        is_busy |= self.each_connection(Connection::flush);
        is_busy
            || self.services.router.shards[0].has_work()
            || self.services.budget.next_to_admit().is_some()
    }

    /// Runs `step` on each open connection, and returns whether any must run again.
    fn each_connection(
        &mut self,
        mut step: impl FnMut(&mut Connection<MemoryStream>, &mut CoreServices, Now) -> Next,
    ) -> bool {
        let mut is_busy = false;
        self.open_slots.retain(|slot| {
            let connection = &mut self.connections[*slot];
            let next = step(connection, &mut self.services, self.now);
            assert!(!matches!(next, Next::Move(_)), "there is no other core");
            if next == Next::Drop {
                connection.begin_closing(&mut self.services, self.now);
                connection.socket.has_broker_closed = true;
            }
            is_busy |= matches!(next, Next::Again | Next::Drop);
            next != Next::Drop
        });
        is_busy
    }

    /// Handles one message for the core or for its worker, if there is any.
    fn take_message(&mut self) -> bool {
        let (services, now) = (&mut self.services, self.now);
        let shared = services.router.shared.clone();
        if let Ok(request) = self.kafka_requests.try_recv() {
            // A response with a correlation id and no body.
            (request.reply)(Ok(Bytes::from_static(&[0, 0, 0, 4, 0, 0, 0, 0])));
        }
        match self.control_requests.try_recv() {
            Ok(ControlRequest::Change(change, reply)) => {
                reply(shared.catalog.submit_and_wait(*change))
            }
            Ok(ControlRequest::Replicate(shipment, reply)) => {
                let checked =
                    shipment.entries.into_iter().try_for_each(|one| one.check(BOUNDS).map(drop));
                reply(checked.map(|()| Default::default()));
            }
            Ok(ControlRequest::AwaitOwner(..)) => unreachable!("a single broker has every shard"),
            Ok(ControlRequest::Transaction(_, reply)) => {
                reply(EventKind::Refused(Refusal::not_allowed("there is no coordinator")))
            }
            Ok(ControlRequest::Queues(call, _, reply)) => reply(declare(&shared.catalog, *call)),
            Ok(ControlRequest::Publish(..) | ControlRequest::Tunnel(_)) => {
                unreachable!("there is no other broker")
            }
            Ok(ControlRequest::InternalPublish(..) | ControlRequest::Admin(..)) | Err(_) => {}
        }
        match shared.inboxes[0].pop() {
            Some(Message::Replied { session, ticket, reply, credit }) => {
                let connection = &mut self.connections[session.serial as u32 as usize];
                connection.handle_reply(ticket, reply, credit, services, now);
            }
            Some(Message::Published { session, to, outcome }) => self.connections
                [session.serial as u32 as usize]
                .handle_published(to, outcome, services, now),
            Some(Message::TopicsChanged(changes)) => {
                for slot in std::mem::take(&mut services.router.topic_watchers).into_keys() {
                    self.connections[slot].handle_topic_changes(&changes, services, now);
                }
            }
            Some(Message::OnShard(shard, work)) => services.router.work_on(shard, work, now),
            Some(Message::Call { shard, op, reply }) => services.router.call(shard, op, reply, now),
            Some(Message::ToCoordinator(call)) => {
                let router = &mut services.router;
                router.coordinators.handle_call(
                    call,
                    router.catalog.latest_with_revision(),
                    now.steady_ms,
                )
            }
            Some(Message::OnCoordinator(shard, work)) => {
                let router = &mut services.router;
                router.coordinators.work_on(shard, work, router.catalog.latest(), now.steady_ms)
            }
            Some(Message::OnCore(work)) => work(&mut services.router),
            Some(Message::EvictMembers(eviction)) => {
                services.router.coordinators.handle_eviction(&eviction, now.steady_ms)
            }
            Some(_) => unreachable!("only another core or an operator sends any other message"),
            None => return !(self.kafka_requests.is_empty() && self.control_requests.is_empty()),
        }
        true
    }

    /// Closes every client in turn, and checks that the shard can start from what they have left.
    pub fn close_all_and_recover(&mut self) {
        for slot in 0..self.connections.len() {
            self.run(true);
            self.stream(slot).has_client_closed = true;
        }
        self.run(true);
        self.each_connection(Connection::handle_hang_up);
        self.run(true);
        self.services.router.shards.clear();
        self.disk.kill(&mut self.random);
        open_shard(&self.disk, &self.services.router.shared.config);
    }
}
