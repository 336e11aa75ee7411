//! A broker's etcd lease, and the shards that it takes and gives up under that lease. There is no
//! leader: every member computes the same plan from etcd, and carries out its own part.
//!
//! Data safety does not depend on this module, but on the epoch check in each commit. The lease
//! only decides when another broker takes over.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::sync::{Notify, mpsc, oneshot, watch};
use tokio::task::{AbortHandle, JoinHandle, JoinSet};
use tokio::time::{Instant, MissedTickBehavior, interval, sleep, sleep_until, timeout};

use super::greeting::{self, Hello, Purpose, Welcome};
use super::{ClusterAccess, PeerKeys, Peers};
use crate::catalog::members::{Member, OwnerTable};
use crate::catalog::{Catalog, Change, MoveChange, Store};
use crate::remote::{
    self, Claim, ClusterLocation, ClusterState, LEASE, Owner, Registration, ShardStore, SharedStore,
};
use crate::server::answer;
use crate::server::{Cores, Source};
use crate::types::{ShardId, lock};

/// The base interval for renewing the lease, polling etcd without a watch event, and retrying.
const BEAT: Duration = Duration::from_secs(1);
/// How long a shutdown waits for the handover. Remaining shards move when the lease expires.
const STOP_PATIENCE: Duration = Duration::from_secs(15);
/// How often etcd's history is compacted. etcd keeps between one and two intervals of history.
const COMPACT_EVERY: Duration = Duration::from_secs(30);

/// A handle to the task that keeps this broker in its cluster.
pub struct StatelessMember {
    broker: Arc<LocalMember>,
    task: JoinHandle<()>,
}

struct LocalMember {
    location: Arc<ClusterLocation>,
    catalog: Catalog,
    cores: Cores,
    member: Member,
    owner_table: Mutex<OwnerTable>,
    wake: Notify,
    is_stopping: watch::Sender<bool>,
    is_draining: AtomicBool,
    /// Whether the object store has failed for this broker and has accepted no write since.
    is_object_store_failing: watch::Sender<bool>,
    /// Whether the broker has ever served all the shards that the plan gave it.
    has_settled: watch::Sender<bool>,
}

/// A task that takes one shard, serves it and gives it up.
struct ShardOwnership {
    task: AbortHandle,
    hand_over: Option<oneshot::Sender<()>>,
}

/// Closes the shard on this broker when dropped, however the tenure ends.
struct OpenShardGuard<'a>(&'a LocalMember, ShardId);

impl Drop for OpenShardGuard<'_> {
    fn drop(&mut self) {
        self.0.publish(|owner_table| _ = owner_table.served.remove(&self.1));
        self.0.cores.drop_shard(self.1);
    }
}

impl StatelessMember {
    pub fn start(
        location: Arc<ClusterLocation>,
        catalog: Catalog,
        cores: Cores,
        member: Member,
    ) -> Self {
        let flag = || watch::Sender::new(false);
        let broker = Arc::new(LocalMember {
            location,
            catalog,
            cores,
            member,
            owner_table: Mutex::default(),
            wake: Notify::new(),
            is_stopping: flag(),
            is_draining: false.into(),
            is_object_store_failing: flag(),
            has_settled: flag(),
        });
        Self { task: remote::threads().spawn(broker.clone().run()), broker }
    }

    /// Waits until the broker serves its share of the shards, but for no longer than one lease.
    pub async fn settled(&self) {
        _ = timeout(LEASE, self.broker.has_settled.subscribe().wait_for(|has| *has)).await;
    }

    /// Starts to accept other brokers.
    pub fn listen(&self, listener: std::net::TcpListener, keys: Arc<PeerKeys>) -> ClusterAccess {
        let (broker, catalog, location) =
            (self.broker.clone(), self.broker.catalog.clone(), self.broker.location.clone());
        let cluster = catalog.snapshot().broker.first_partition.to_string();
        let (requests, accepted) = mpsc::unbounded_channel();
        let peers = Arc::new(Peers::new(keys.clone(), cluster.clone(), catalog.clone(), accepted));
        let serve = move |hello: Hello, mut connection| {
            let checked = match hello.purpose {
                Purpose::Requests => hello.check_meant_for(
                    &cluster,
                    catalog.snapshot().owner_table().unwrap_or_default().me,
                ),
                _ => Err("it belongs to a cluster that was started with --etcd".into()),
            };
            let requests = requests.clone();
            async move {
                if let Err(why) = checked {
                    return greeting::send(&mut connection, &Welcome::Refused(why)).await;
                }
                greeting::send(&mut connection, &Welcome::Accepted(0))
                    .await
                    .map(|()| _ = requests.send(connection))
            }
        };
        remote::threads().spawn(greeting::listen(listener, keys, serve));
        ClusterAccess {
            peers,
            export_catalog: Box::new(move || Ok(SharedStore::new(location.clone()).get()?.1)),
            recovery: None,
            set_draining: Some(Box::new(move |is_draining| {
                broker.is_draining.store(is_draining, Ordering::Relaxed);
                broker.wake.notify_one();
            })),
        }
    }

    /// Hands the shards over, and leaves the cluster.
    pub async fn stop(mut self) {
        self.broker.is_stopping.send_replace(true);
        self.broker.wake.notify_one();
        if timeout(STOP_PATIENCE, &mut self.task).await.is_err() {
            tracing::warn!(
                "the handover has not ended, so other brokers take the shards when the lease runs out"
            );
            self.task.abort();
        }
    }
}

impl LocalMember {
    fn publish(&self, change: impl FnOnce(&mut OwnerTable)) {
        let mut owner_table = lock(&self.owner_table);
        change(&mut owner_table);
        self.catalog.snapshot().edit_owner_table(|shared| *shared = owner_table.clone());
    }

    fn as_member(&self, number: u32) -> Member {
        Member {
            number,
            is_ready: !*self.is_stopping.borrow()
                && !self.is_draining.load(Ordering::Relaxed)
                && !*self.is_object_store_failing.borrow(),
            ..self.member.clone()
        }
    }

    async fn run(self: Arc<Self>) {
        let serve_terms = async {
            let (mut last, mut has_warned) = (None, false);
            while !*self.is_stopping.borrow() {
                match self.join(&mut last).await {
                    Ok(registration) => {
                        tracing::info!("joined the cluster as broker {}", registration.number);
                        has_warned = false;
                        self.term(registration).await;
                    }
                    Err(error) => {
                        if !std::mem::replace(&mut has_warned, true) {
                            tracing::warn!("{error}; serving nothing until that has passed");
                        }
                        sleep(BEAT / 4).await;
                    }
                }
            }
            if let Some(registration) = last
                && let Err(error) = self.location.leave(registration).await
            {
                tracing::warn!("{error}; leaving when the lease runs out");
            }
        };
        tokio::select! {
            () = serve_terms => {}
            never = self.location.watch(|| self.wake.notify_one()) => match never {},
            never = self.probe_store() => match never {},
            never = self.follow_alarms() => match never {},
        }
    }

    /// Joins the cluster. The previous registration is removed first, since it may have outlived an
    /// etcd outage and would keep every broker from taking its shards.
    async fn join(&self, last: &mut Option<Registration>) -> std::io::Result<Registration> {
        match last {
            Some(registration) => self.location.leave(*registration).await?,
            None => self.location.succeed(&self.member).await?,
        }
        Ok(*last.insert(self.location.join(&self.as_member(0)).await?))
    }

    async fn probe_store(&self) -> std::convert::Infallible {
        loop {
            _ = self.is_object_store_failing.subscribe().wait_for(|doubts| *doubts).await;
            match self.location.probe_store().await {
                Ok(()) => _ = self.is_object_store_failing.send_replace(false),
                Err(_) => sleep(BEAT / 4).await,
            }
            self.wake.notify_one();
        }
    }

    /// Polls etcd's alarms. Leases survive an alarm, so nothing else would show that no write can
    /// be committed.
    async fn follow_alarms(&self) -> std::convert::Infallible {
        loop {
            if let Ok(alarm) = self.location.alarm().await
                && alarm != lock(&self.owner_table).etcd_alarm
            {
                match &alarm {
                    Some(name) => tracing::error!(
                        "etcd has the alarm {name} and refuses writes, so nothing can be stored; remove its cause, and run `etcdctl alarm disarm`"
                    ),
                    None => tracing::info!("etcd has no alarm any more"),
                }
                self.publish(|owner_table| owner_table.etcd_alarm = alarm);
            }
            sleep(2 * BEAT).await;
        }
    }

    /// Serves shards for as long as the lease is certain to be valid, or until the broker stops.
    async fn term(self: &Arc<Self>, registration: Registration) {
        let mut tasks = JoinSet::new();
        tokio::select! {
            () = self.keep_lease(registration) => tracing::warn!("the lease in etcd has run out; giving up every shard"),
            () = self.follow_plan(registration, &mut tasks) => {}
        }
        tasks.shutdown().await;
        self.publish(OwnerTable::leave);
    }

    /// Renews the lease, and returns when it has expired. A renewal does not wait for the previous
    /// renewal, which may be stuck on an etcd leader that has been replaced.
    async fn keep_lease(&self, registration: Registration) {
        let (mut ends_at, mut renewals) = (Instant::now() + LEASE, FuturesUnordered::new());
        let mut beats = interval(BEAT / 2);
        beats.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                biased;
                Some((asked_at, renewed)) = renewals.next() => match renewed {
                    Ok(true) => ends_at = ends_at.max(asked_at + LEASE),
                    Ok(false) => return,
                    Err(_) => {}
                },
                () = sleep_until(ends_at) => return,
                _ = beats.tick() => {
                    renewals.push(async { (Instant::now(), self.location.renew(registration).await) });
                }
            }
        }
    }

    /// Any change also brings the catalog up to date.
    async fn change(&self, change: Change) -> Result<(), String> {
        answer(|reply| self.catalog.submit(change, reply))
            .await
            .flatten()
            .map(drop)
            .map_err(|refusal| refusal.message)
    }

    async fn follow_plan(self: &Arc<Self>, registration: Registration, tasks: &mut JoinSet<()>) {
        let mut tenures = BTreeMap::<ShardId, ShardOwnership>::new();
        let mut history = (Instant::now(), 0);
        loop {
            while tasks.try_join_next().is_some() {}
            tenures.retain(|_, tenure| !tenure.task.is_finished());
            if *self.is_stopping.borrow() && tenures.is_empty() {
                return;
            }
            match self.look(registration).await {
                Ok(cluster_state) => {
                    self.act(registration, &cluster_state, &mut tenures, tasks);
                    if history.0.elapsed() > COMPACT_EVERY
                        && cluster_state.members.keys().next() == Some(&registration.number)
                    {
                        let (_, before) = std::mem::replace(
                            &mut history,
                            (Instant::now(), cluster_state.etcd_revision),
                        );
                        let location = self.location.clone();
                        // This fails harmlessly if etcd's history was already compacted further.
                        tasks
                            .spawn(async move { _ = location.forget_history(before.max(1)).await });
                    }
                }
                Err(problem) => tracing::debug!("{problem}"),
            }
            tokio::select! {
                () = self.wake.notified() => {}
                Some(_) = tasks.join_next() => {}
                () = sleep(BEAT) => {}
            }
        }
    }

    /// Reads the cluster's state from etcd, and updates this broker's member record, catalog and
    /// owner table.
    async fn look(&self, registration: Registration) -> Result<ClusterState, String> {
        let mut cluster_state = self.location.look().await.map_err(|error| error.to_string())?;
        let me = self.as_member(registration.number);
        if cluster_state.members.get(&registration.number).is_none_or(|known| **known != me) {
            self.location.announce(registration, &me).await.map_err(|error| error.to_string())?;
            cluster_state.members.insert(registration.number, me.into());
        }
        self.publish(|owner_table| {
            owner_table.me = registration.number;
            owner_table.members = cluster_state.members.clone();
            owner_table.owners =
                cluster_state.owners.iter().map(|(shard, owner)| (*shard, owner.member)).collect();
            owner_table.opening = cluster_state
                .owners
                .iter()
                .filter(|(_, owner)| !owner.is_open)
                .map(|(shard, _)| *shard)
                .collect();
        });
        if cluster_state.catalog_revision > self.catalog.revision() {
            self.change(Change::Nothing).await?;
        }
        Ok(cluster_state)
    }

    fn act(
        self: &Arc<Self>,
        registration: Registration,
        cluster_state: &ClusterState,
        tenures: &mut BTreeMap<ShardId, ShardOwnership>,
        tasks: &mut JoinSet<()>,
    ) {
        let mut shards = Vec::from_iter(self.catalog.snapshot().shards().map(|(_, shard)| shard));
        shards.sort_unstable();
        let owner_table = lock(&self.owner_table).clone();
        let is_stopping = *self.is_stopping.borrow();
        let plan = owner_table.plan(&shards);
        let mut is_handing_over = tenures.values().any(|tenure| tenure.hand_over.is_none());
        if plan.iter().all(|(shard, number)| {
            *number != registration.number || owner_table.served.contains(shard)
        }) {
            self.has_settled.send_replace(true);
        }

        for shard in shards {
            let owner = cluster_state.owners.get(&shard).copied();
            let planned = plan.get(&shard).copied();
            match (tenures.get_mut(&shard), owner) {
                (Some(tenure), Some(owner))
                    if owner.member != registration.number
                        && owner_table.served.contains(&shard) =>
                {
                    tenure.task.abort()
                }
                // Hand over one shard at a time, so that few clients are redirected at once.
                (Some(tenure), _)
                    if is_stopping
                        || !is_handing_over
                            && planned.is_some_and(|number| number != registration.number) =>
                {
                    _ = tenure.hand_over.take().map(|hand_over| hand_over.send(()));
                    is_handing_over = true;
                }
                (None, None) if planned == Some(registration.number) => {
                    let (hand_over, asked) = oneshot::channel();
                    tenures.insert(
                        shard,
                        ShardOwnership {
                            task: tasks.spawn(self.clone().tenure(registration, shard, asked)),
                            hand_over: Some(hand_over),
                        },
                    );
                }
                // etcd still names this broker as owner: the response to a claim or a release was
                // lost.
                (None, Some(Owner { member, created, .. })) if member == registration.number => {
                    let location = self.location.clone();
                    let release = async move {
                        if location.release(shard, created).await.is_err() {
                            sleep(BEAT).await;
                        }
                    };
                    tenures.insert(
                        shard,
                        ShardOwnership { task: tasks.spawn(release), hand_over: None },
                    );
                }
                _ => {}
            }
        }
    }

    async fn tenure(
        self: Arc<Self>,
        registration: Registration,
        shard: ShardId,
        hand_over: oneshot::Receiver<()>,
    ) {
        let claim = match self.location.claim(registration, shard).await {
            Ok(Some(claim)) => claim,
            Ok(None) => return,
            Err(_) => return sleep(BEAT).await,
        };
        let (lost, mut losses) = mpsc::unbounded_channel();
        let outcome = tokio::select! {
            biased;
            Some(why) = losses.recv() => Err(why),
            outcome = self.serve(registration, claim, ShardStore::new(self.location.clone(), claim, lost), hand_over) => outcome,
        };
        if let Err(why) = &outcome {
            tracing::warn!("giving up shard {shard}: {why}");
            // A damaged shard is no evidence that the object store has failed for other shards.
            if self.location.is_store_away() {
                self.is_object_store_failing.send_replace(true);
                self.wake.notify_one();
            }
        }
        // If the release fails, the next poll of etcd finds the key and retries.
        _ = self.location.release(shard, claim.created).await;
        if outcome.is_err() {
            sleep(BEAT).await;
        }
    }

    async fn serve(
        &self,
        registration: Registration,
        claim @ Claim { shard, epoch, .. }: Claim,
        store: ShardStore,
        hand_over: oneshot::Receiver<()>,
    ) -> Result<(), String> {
        let (_occupancy, began) = (OpenShardGuard(self, shard), Instant::now());
        // The last owner may have known partitions that this broker has not heard of.
        self.change(Change::Move(MoveChange::AbortAll(shard))).await?;
        answer(|reply| self.cores.open_shard(shard, Source::Objects(store), reply))
            .await
            .map_err(|refusal| refusal.message)??;
        self.publish(|owner_table| {
            owner_table.owners.insert(shard, owner_table.me);
            owner_table.served.insert(shard);
        });
        while self.location.declare_open(registration, claim).await.is_err() {
            sleep(BEAT / 4).await;
        }
        self.wake.notify_one();
        tracing::info!(
            "serving shard {shard} in epoch {epoch}, opened in {} ms",
            began.elapsed().as_millis()
        );

        _ = hand_over.await;
        self.publish(|owner_table| _ = owner_table.served.remove(&shard));
        answer(|reply| self.cores.close_shard(shard, reply))
            .await
            .map_err(|refusal| refusal.message)?;
        tracing::info!("handing shard {shard} over");
        Ok(())
    }
}
