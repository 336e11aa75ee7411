//! The per-core driver: it joins sockets, brokers and logs, and moves work between cores.
//! It holds no broker rule. Nothing here is shared between cores but inboxes and the catalog.

mod authentication;
mod config;
mod connection;
pub mod core;
pub mod data_dir;
mod limits;
pub mod replicas;
mod running;
pub mod shard;

use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::time::Duration;

pub use authentication::caller::Caller;
pub use authentication::gatekeeper::{Gatekeeper, Origin, Verdict};
pub use config::{Config, CoreConfig};
pub use connection::driver::KafkaRequest;
#[cfg(any(test, feature = "fuzzing"))]
pub use connection::memory_core;
pub use core::forwarder::BackupPause;
pub use core::message::{ControlRequest, CoreStats, ShardStats};
pub use limits::descriptors::{Descriptors, MAX_HTTP_CONNECTIONS};
pub use limits::places::{ConnectionSlot, PLACE_RETRY_MS};
pub use running::Running;
pub use shard::open::Source;

use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

pub use self::core::guests::{TunnelReply, TunnelStep};
pub use self::core::tunnels::{TunnelInput, TunnelOrder};
use crate::auth::Certificate;
use crate::catalog::{Catalog, Placement, Snapshot};
use crate::coordinator::{self, GroupCoordinator, MemberMemory};
use crate::engine::Event;
use crate::engine::internal::Directory;
use crate::engine::{EventKind, Op, PartitionSummary, PrefetchQueues, Usage};
use crate::log::{BackupHold, backup};
use crate::protocol::session::{Protocol, Settings};
use crate::quota::Account;
use crate::remote::Tier;
use crate::runtime::{Detached, Inbox, clock, host};
use crate::types::Refusal;
use crate::types::identity::BrokerIdentity;
use crate::types::{Now, Offset, PartitionId, ShardId};
use core::coordinators::GroupCall;
use core::message::{Handoff, Message};
use limits::kafka_memory::KafkaMemory;
use limits::places::ConnectionLimiter;
use replicas::Replication;
use shard::{FilePart, LocalShard};

/// Where the shards' data goes, beside the local disk.
#[derive(Default)]
pub struct Storage {
    pub tier: Option<Arc<Tier>>,
    pub replication: Option<Replication>,
}

/// The queues from a core to its worker thread.
pub struct WorkerSenders {
    kafka_requests: UnboundedSender<KafkaRequest>,
    control_requests: UnboundedSender<ControlRequest>,
}

pub struct WorkerReceivers {
    pub kafka_requests: UnboundedReceiver<KafkaRequest>,
    pub control_requests: UnboundedReceiver<ControlRequest>,
}

pub fn worker_queues() -> (WorkerSenders, WorkerReceivers) {
    let (kafka, control) = (unbounded_channel(), unbounded_channel());
    (
        WorkerSenders { kafka_requests: kafka.0, control_requests: control.0 },
        WorkerReceivers { kafka_requests: kafka.1, control_requests: control.1 },
    )
}

/// One thread's handle to what every core can reach. Each thread keeps its handle in an `Arc` of its
/// own, so that cloning it for a request does not write to a count that all cores share.
pub struct Shared(Arc<SharedState>);

impl Deref for Shared {
    type Target = SharedState;

    fn deref(&self) -> &SharedState {
        &self.0
    }
}

pub struct SharedState {
    config: Config,
    settings: Settings,
    catalog: Catalog,
    gatekeeper: Arc<Gatekeeper>,
    inboxes: Vec<Inbox<Message>>,
    /// One for each core.
    workers: Vec<WorkerSenders>,
    tier: Option<Arc<Tier>>,
    replication: Option<Replication>,
    places: Arc<ConnectionLimiter>,
    member_memory: Arc<MemberMemory>,
    kafka_memory: KafkaMemory,
    prefetch_queues: Arc<PrefetchQueues>,
    backup_pauses: AtomicUsize,
}

impl Shared {
    fn new(
        config: Config,
        identity: BrokerIdentity,
        catalog: Catalog,
        gatekeeper: Arc<Gatekeeper>,
        workers: Vec<WorkerSenders>,
        Storage { tier, replication }: Storage,
    ) -> Arc<Self> {
        let shared = Arc::new(SharedState {
            inboxes: config.cores.iter().map(|_| Inbox::default()).collect(),
            settings: Settings {
                identity,
                cluster: config.cluster_name.as_str().into(),
                listeners: config.listeners.clone(),
                max_message_bytes: config.max_message_bytes,
                max_decompressed_bytes: config.max_converted_bytes(),
                started_ms: clock::now().unix_ms,
                watchers: Arc::default(),
                watcher_bytes: config.control_bytes(),
                fetch_session_bytes: Arc::new(config.control_bytes().into()),
                sasl_mechanisms: gatekeeper
                    .authenticator()
                    .map(|one| one.mechanisms())
                    .unwrap_or_default(),
            },
            places: ConnectionLimiter::new(config.descriptors, config.cores.len()).into(),
            prefetch_queues: PrefetchQueues::new(catalog.snapshot().is_clustered()).into(),
            kafka_memory: KafkaMemory::new(config.control_bytes()),
            member_memory: MemberMemory::new(config.control_bytes()).into(),
            config,
            catalog,
            gatekeeper,
            workers,
            tier,
            replication,
            backup_pauses: 0.into(),
        });
        let watcher = Arc::downgrade(&shared);
        shared.catalog.watch(move |changes| {
            watcher
                .upgrade()
                .inspect(|shared| shared.tell_all(|| Message::TopicsChanged(changes.clone())));
        });
        Self(shared).into()
    }

    fn for_another_thread(&self) -> Arc<Self> {
        Self(self.0.clone()).into()
    }
}

impl SharedState {
    /// The core that runs a shard. Shards are spread over the available cores, so a restart with
    /// fewer cores rewrites nothing.
    fn core_of(&self, shard: ShardId) -> usize {
        shard.place() as usize % self.inboxes.len()
    }

    fn tell_all(&self, message: impl Fn() -> Message) {
        self.inboxes.iter().for_each(|inbox| inbox.push(message()));
    }
}

/// The running cores, as other threads see them. Replies run on a core, and must not wait.
#[derive(Clone)]
pub struct Cores(Arc<Shared>);

impl Cores {
    /// Like `clone`, but the two share no reference count that a request changes.
    pub fn for_another_thread(&self) -> Self {
        Self(self.0.for_another_thread())
    }

    pub fn identity(&self) -> &BrokerIdentity {
        &self.0.settings.identity
    }

    pub fn count(&self) -> usize {
        self.0.inboxes.len()
    }

    pub fn prefetch_queues(&self) -> &PrefetchQueues {
        &self.0.prefetch_queues
    }

    pub fn gatekeeper(&self) -> &Gatekeeper {
        &self.0.gatekeeper
    }

    /// Where routers lead, according to `catalog`.
    pub fn directory<'a>(&'a self, catalog: &'a crate::catalog::Snapshot) -> impl Directory + 'a {
        core::forwarder::Addresses { catalog, shared: &self.0 }
    }

    pub fn started_ms(&self) -> u64 {
        self.0.settings.started_ms
    }

    /// Hands a core what one of its tunnels has brought. `None` means that the tunnel has ended.
    pub fn tunnelled(
        &self,
        core: usize,
        shard: ShardId,
        id: u64,
        events: Option<Vec<(u64, Event)>>,
    ) {
        self.0.inboxes[core].push(Message::Tunnelled { shard, id, events });
    }

    /// Takes a step of another broker's tunnel to a shard of this broker.
    pub fn serve_tunnel(
        &self,
        shard: ShardId,
        id: u64,
        step: TunnelStep,
        reply: impl FnOnce(TunnelReply) + Send + 'static,
    ) {
        let work = move |router: &mut _| {
            core::guests::take_step(router, (shard, id), step, Box::new(reply))
        };
        self.0.inboxes[self.0.core_of(shard)].push(Message::OnCore(Box::new(work)));
    }

    pub fn kafka_memory(&self) -> &KafkaMemory {
        &self.0.kafka_memory
    }

    /// Takes a place for a client before its TLS handshake. On `None`, retry after
    /// [`PLACE_RETRY_MS`].
    pub fn take_place(&self) -> Option<ConnectionSlot> {
        self.0.places.take(clock::steady_ms())
    }

    /// Takes a connection whose handshake has ended.
    pub fn adopt(
        &self,
        core: usize,
        protocol: Protocol,
        socket: Detached,
        from: std::net::SocketAddr,
        certificate: Option<Certificate>,
        place: ConnectionSlot,
    ) {
        let handoff = Handoff::new(protocol, Some(from), certificate, place);
        self.0.inboxes[core].push(Message::Adopt(socket, Box::new(handoff)));
    }

    /// Has a core recheck its connections against the catalog and the keys: all connections, or
    /// only those that use `tenant`.
    pub fn recheck(
        &self,
        core: usize,
        tenant: Option<Arc<Account>>,
        reply: impl FnOnce(()) + Send + 'static,
    ) {
        self.0.inboxes[core].push(Message::Recheck(tenant, Box::new(reply)));
    }

    pub fn tell_replicas(&self, core: usize, command: replicas::Command) {
        self.0.inboxes[core].push(Message::Replicas(command.into()));
    }

    /// Starts a shard, unless it runs already.
    pub fn open_shard(
        &self,
        shard: ShardId,
        source: Source,
        reply: impl FnOnce(Result<(), String>) + Send + 'static,
    ) {
        self.0.inboxes[self.0.core_of(shard)].push(Message::Open(shard, source, Box::new(reply)));
    }

    /// Has a shard commit and answer the requests it has accepted, and then disconnects its
    /// clients.
    pub fn close_shard(&self, shard: ShardId, reply: impl FnOnce(()) + Send + 'static) {
        self.0.inboxes[self.0.core_of(shard)].push(Message::Close(shard, Some(Box::new(reply))));
    }

    /// Closes a shard without waiting for anything, even if it is still being opened.
    pub fn drop_shard(&self, shard: ShardId) {
        self.0.inboxes[self.0.core_of(shard)].push(Message::Close(shard, None));
    }

    /// `reply` gets the partitions that may have new messages to geo-replicate.
    pub fn take_unreplicated(
        &self,
        core: usize,
        reply: impl FnOnce(Vec<PartitionId>) + Send + 'static,
    ) {
        self.0.inboxes[core].push(Message::OnCore(Box::new(|router| {
            reply(
                router
                    .shards
                    .iter_mut()
                    .flat_map(|shard| shard.broker.take_unreplicated())
                    .collect(),
            )
        })));
    }

    pub fn owed(
        &self,
        partition: Placement,
        cluster: String,
        reply: impl FnOnce(Option<Offset>) + Send + 'static,
    ) {
        self.on_shard(partition.shard, move |local, _, _| {
            reply(local.broker.next_to_replicate(partition.id, &cluster))
        });
    }

    /// Sends an operation that needs no handle to the shard that holds its partition.
    pub fn call(&self, shard: ShardId, op: Op, reply: impl FnOnce(EventKind) + Send + 'static) {
        self.0.inboxes[self.0.core_of(shard)].push(Message::Call {
            shard,
            op,
            reply: Box::new(reply),
        });
    }

    fn on_shard(
        &self,
        shard: ShardId,
        work: impl FnOnce(&mut LocalShard, &Snapshot, Now) + Send + 'static,
    ) {
        self.0.inboxes[self.0.core_of(shard)].push(Message::OnShard(shard, Box::new(work)));
    }

    /// Has a shard apply the current catalog to each of `partitions` that it has already used.
    pub fn refresh(
        &self,
        shard: ShardId,
        partitions: Vec<PartitionId>,
        reply: impl FnOnce(()) + Send + 'static,
    ) {
        self.on_shard(shard, move |local, catalog, _| {
            for id in partitions {
                if local.broker.has_partition(id) {
                    local.introduce(id, catalog);
                }
            }
            reply(());
        });
    }

    /// Sends a request to the coordinator of its group.
    pub fn ask_coordinator(
        &self,
        request: coordinator::Request,
        caller: Arc<Caller>,
        catalog: &Snapshot,
        reply: impl FnOnce(coordinator::Response) + Send + Sync + 'static,
    ) {
        GroupCall::new(request, caller, catalog, reply).send(&self.0);
    }

    /// `work` gets the shard's group coordinator if this broker serves the shard, and the time.
    pub fn on_coordinator(
        &self,
        shard: ShardId,
        work: impl FnOnce(Option<&mut GroupCoordinator>, u64) + Send + 'static,
    ) {
        self.0.inboxes[self.0.core_of(shard)].push(Message::OnCoordinator(shard, Box::new(work)));
    }

    /// `reply` gets the Kafka groups with commits on the shard's partitions whose names start with
    /// `prefix`. `only` restricts the result to one group.
    pub fn groups(
        &self,
        shard: ShardId,
        prefix: String,
        only: Option<String>,
        reply: impl FnOnce(Vec<(String, PartitionId)>) + Send + 'static,
    ) {
        self.on_shard(shard, move |local, _, _| {
            reply(local.broker.groups(&prefix, only.as_deref()))
        });
    }

    /// `reply` gets a reading for each partition that the shard has used, and the CPU time that
    /// this took.
    pub fn readings(
        &self,
        shard: ShardId,
        partitions: Vec<PartitionId>,
        reply: impl FnOnce((Vec<Option<PartitionSummary>>, Duration)) + Send + 'static,
    ) {
        self.on_shard(shard, move |local, _, _| {
            let before = host::thread_time();
            let readings = partitions
                .into_iter()
                .map(|id| local.broker.partition_summary(id, &local.log))
                .collect();
            reply((readings, host::thread_time() - before));
        });
    }

    /// `reply` gets the usage by namespace account id. An id may appear several times.
    pub fn usages(&self, core: usize, reply: impl FnOnce(Vec<(u32, Usage)>) + Send + 'static) {
        self.0.inboxes[core].push(Message::OnCore(Box::new(|router| reply(router.usages()))));
    }

    /// `reply` gets the size of the shard's entries that have not been deleted.
    pub fn live_bytes(&self, shard: ShardId, reply: impl FnOnce(u64) + Send + 'static) {
        self.on_shard(shard, |local, _, _| reply(local.log.live_bytes()));
    }

    /// `reply` gets the shard's files, which stay as they are for as long as the hold lives.
    pub fn begin_backup(
        &self,
        shard: ShardId,
        reply: impl FnOnce((backup::Files, Hold)) + Send + 'static,
    ) {
        let cores = self.clone();
        let with_hold =
            move |(files, hold)| reply((files, Hold { cores, shard, hold: Some(hold) }));
        self.on_shard(shard, |local, _, now| local.begin_backup(Box::new(with_hold), now));
    }

    /// See [`LocalShard::read_file`].
    pub fn read_file(
        &self,
        shard: ShardId,
        name: String,
        part: Option<(u64, usize)>,
        reply: impl FnOnce(std::io::Result<FilePart>) + Send + 'static,
    ) {
        self.on_shard(shard, move |local, _, _| local.read_file(name, part, reply));
    }

    pub fn stats(&self, core: usize, reply: impl FnOnce(CoreStats) + Send + 'static) {
        self.0.inboxes[core].push(Message::Stats(Box::new(reply)));
    }
}

/// Keeps a shard from deleting files during a backup, until dropped.
pub struct Hold {
    cores: Cores,
    shard: ShardId,
    hold: Option<BackupHold>,
}

impl Drop for Hold {
    fn drop(&mut self) {
        // The core drops the hold, and so is awake to reclaim the files.
        let hold = self.hold.take();
        self.cores.on_shard(self.shard, |_, _, _| drop(hold));
    }
}

/// Turns a call that takes a reply function into a future.
pub async fn answer<T: Send + 'static>(
    call: impl FnOnce(Box<dyn FnOnce(T) + Send>),
) -> Result<T, Refusal> {
    let (reply, answer) = tokio::sync::oneshot::channel();
    call(Box::new(move |value| _ = reply.send(value)));
    answer.await.map_err(|_| Refusal::shutting_down())
}
