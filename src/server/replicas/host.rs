//! The replicas of the shards of one core.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::task::{Context, Poll};

use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;

use super::links::{LinkEvent, Links};
use super::shard::{CatalogView, STEP_PARTITIONS, ShardReplica, Turn};
use super::{Command, Ended, News, Replication, StatusReporter};
use crate::engine::Stamp;
use crate::log::{Log, LogError};
use crate::raft::{self, Plan, Replica};
use crate::runtime::{ReadyList, Token, clock};
use crate::server::Shared;
use crate::server::core::router::RequestRouter;
use crate::server::shard::{LocalShard, open};
use crate::types::{Now, ShardId};

struct Opening {
    work: LocalBoxFuture<'static, Result<(Replica, Log), LogError>>,
    ended: Ended,
    is_cancelled: bool,
}

struct Hosted {
    shard: ShardReplica,
    token: Token<ShardId>,
    /// Whether the replica has been woken or given an input since its last poll.
    is_due: bool,
    deadline_ms: u64,
    reporter: StatusReporter,
    /// The replica leads, and its partitions are being given their settings.
    is_introducing: bool,
    /// The replica is to close. It goes on until a snapshot that it is installing is in place.
    is_unwanted: bool,
    /// Present once the replica is closing, with the reason if that is damage.
    outcome: Option<Result<(), LogError>>,
    ended: Ended,
}

pub struct Replicas {
    core: usize,
    shared: Arc<Shared>,
    replication: Replication,
    links: Links,
    opening: BTreeMap<ShardId, Opening>,
    all: BTreeMap<ShardId, Hosted>,
    plans: BTreeMap<ShardId, Plan>,
    woken: ReadyList<ShardId>,
    is_retired: bool,
}

impl Replicas {
    pub fn new(core: usize, shared: Arc<Shared>, replication: Replication) -> Self {
        let (opening, all, plans, woken) = Default::default();
        let links = Links::new(core as u32, replication.clone());
        Self { core, shared, replication, links, opening, all, plans, woken, is_retired: false }
    }

    pub fn is_empty(&self) -> bool {
        self.all.is_empty() && self.opening.is_empty()
    }

    pub fn handle(&mut self, command: Command, router: &mut RequestRouter, now: Now) {
        match command {
            Command::Open { group, id, directory, ended } => {
                let (config, count) =
                    (&self.shared.config, self.all.len() + self.opening.len() + 1);
                let log = config.cores[self.core].log_options(count, config.segment_bytes);
                let pacer = self.replication.pacer.clone();
                let options = raft::Options { group, id, log, pacer, announces_commits: false };
                let disk = open::local_disk(&directory, &self.shared);
                let work = Box::pin(async { Replica::open(disk?, options).await });
                self.opening.insert(group, Opening { work, ended, is_cancelled: false });
            }
            Command::Close(group) => {
                self.opening.entry(group).and_modify(|opening| opening.is_cancelled = true);
                self.all
                    .entry(group)
                    .and_modify(|one| (one.is_unwanted, one.is_due) = (true, true));
            }
            Command::SetPlan(group, plan) => {
                self.all.entry(group).and_modify(|one| one.shard.replica.set_plan(plan.clone()));
                self.plans.insert(group, plan);
            }
            Command::HandOver(group, to) => {
                if let Some(one) = self.all.get_mut(&group) {
                    set_served(&self.shared, group, false);
                    one.shard.hand_over(&one.token.context(), router.shard_mut(group), to, now);
                    one.reporter.hurry();
                    one.is_due = true;
                }
            }
            Command::Retire => {
                self.is_retired = true;
                self.all.values_mut().for_each(|one| one.shard.retire());
            }
            Command::Accepted(route, socket) => self.links.handle_accepted(route, socket),
            Command::Dialed(route, dialed) => {
                self.links.handle_dialed(route, dialed, now.steady_ms)
            }
        }
    }

    pub fn close_all(&mut self) {
        self.opening.values_mut().for_each(|opening| opening.is_cancelled = true);
        self.all.values_mut().for_each(|one| (one.is_unwanted, one.is_due) = (true, true));
    }

    fn add_opened(&mut self, cx: &mut Context<'_>, router: &mut RequestRouter) {
        for (group, mut opening) in std::mem::take(&mut self.opening) {
            let opened = match opening.work.poll_unpin(cx) {
                Poll::Pending => {
                    self.opening.insert(group, opening);
                    continue;
                }
                Poll::Ready(Err(error)) => {
                    (opening.ended)(Err(error));
                    continue;
                }
                Poll::Ready(Ok(opened)) => opened,
            };
            // The limits are those of a core that leads only this shard, so that a follower never
            // forgets more than its leader. A leader's are set when it is promoted.
            let mut shard =
                ShardReplica::new(group, opened, self.shared.config.broker_options(self.core, 1));
            shard.replica.set_plan(self.plans.get(&group).cloned().unwrap_or_default());
            if self.is_retired {
                shard.retire();
            }
            let hosted = Hosted {
                shard,
                token: self.woken.token(group),
                is_due: true,
                deadline_ms: 0,
                reporter: StatusReporter::default(),
                is_introducing: false,
                is_unwanted: opening.is_cancelled,
                outcome: None,
                ended: opening.ended,
            };
            self.all.insert(group, hosted);
            self.divide_resources(router);
        }
    }

    fn divide_resources(&mut self, router: &mut RequestRouter) {
        let window_bytes =
            self.shared.config.cores[self.core].receive_bytes() / self.all.len().max(1);
        self.all.values_mut().for_each(|one| one.shard.replica.set_window(window_bytes));
        router.set_replica_count(self.all.len());
    }

    /// Reads from other brokers. Call [`Replicas::poll`] afterwards.
    pub fn receive(&mut self, cx: &mut Context<'_>, router: &mut RequestRouter) {
        if !self.opening.is_empty() {
            self.add_opened(cx, router);
        }
        self.links.read(cx);
    }

    fn deliver(&mut self, now_ms: u64) {
        while let Some(event) = self.links.poll_event() {
            match event {
                LinkEvent::Message(message) => match self.all.get_mut(&message.group()) {
                    Some(one) if one.shard.replica.id() == message.to() => {
                        one.shard.replica.handle_message(message)
                    }
                    _ if message.is_request() => {
                        self.links.send(message.refusal("its broker does not run it"), now_ms)
                    }
                    _ => {}
                },
                LinkEvent::Disconnected(broker) => {
                    self.all
                        .values_mut()
                        .for_each(|one| one.shard.replica.handle_disconnect(broker));
                }
            }
        }
    }

    /// Polls the replicas that have work, and sends their messages. Returns whether a write has been
    /// started. An error means that the disk has failed.
    pub fn poll(&mut self, cx: &Context<'_>, router: &mut RequestRouter) -> Result<bool, LogError> {
        // A follower's lease starts when it hears from its leader, so the time is read after the sockets.
        let (now, mut has_started, mut closed) = (clock::now(), false, Vec::new());
        self.deliver(now.steady_ms);
        self.woken.register(cx.waker());
        while let Some(group) = self.woken.pop() {
            self.all.entry(group).and_modify(|one| {
                one.token.rearm();
                one.is_due = true;
            });
        }
        for (group, one) in &mut self.all {
            if !one.has_work(router, now.steady_ms) {
                continue;
            }
            one.poll(router, &self.replication, now)?;
            has_started |= one.shard.has_started_write;
            while let Some(message) = one.shard.replica.poll_message() {
                self.links.send(message, now.steady_ms);
            }
            closed.extend(one.shard.has_stopped().then_some(*group));
        }
        for group in closed {
            let Hosted { shard, outcome, ended, .. } =
                self.all.remove(&group).expect("it was just polled");
            drop(shard);
            ended(outcome.unwrap_or(Ok(())));
            self.divide_resources(router);
        }
        self.links.flush();
        Ok(has_started)
    }

    pub fn has_work(&self, router: &RequestRouter, now_ms: u64) -> bool {
        self.links.has_work() || self.all.values().any(|one| one.has_work(router, now_ms))
    }

    pub fn deadline_ms(&self) -> Option<u64> {
        self.all.values().map(|one| one.deadline_ms).min()
    }
}

/// Changes what this broker's clients are told at once. `cluster` tells the other brokers later.
fn set_served(shared: &Shared, shard: ShardId, is_served: bool) {
    shared.catalog.snapshot().edit_owner_table(|table| {
        if is_served {
            table.served.insert(shard);
            table.owners.insert(shard, table.me);
        } else {
            table.served.remove(&shard);
        }
    });
}

impl Hosted {
    fn serving<'a>(&self, router: &'a RequestRouter) -> Option<&'a LocalShard> {
        self.shard.log().is_none().then(|| router.shard(self.shard.id)).flatten()
    }

    fn has_work(&self, router: &RequestRouter, now_ms: u64) -> bool {
        self.is_due
            || self.deadline_ms <= now_ms
            || self.shard.has_work(self.serving(router), now_ms)
    }

    fn poll(
        &mut self,
        router: &mut RequestRouter,
        replication: &Replication,
        now: Now,
    ) -> Result<(), LogError> {
        let id = self.shard.id;
        self.is_due = false;
        let has_open_move = router.catalog.latest().has_open_move(id);
        let catalog = CatalogView { revision: router.catalog.revision(), has_open_move };
        match self.shard.poll(&mut self.token.context(), router.shard_mut(id), catalog, now) {
            Ok(Turn::Stay) => {}
            Ok(Turn::Promote(shard)) => self.promote(*shard, router),
            Ok(Turn::Demote) => self.demote(router),
            Ok(Turn::AbortMoves) => replication.tell(News::HasOpenMove(id)),
            Err(error) if error.is_damage() || error.is_newer() => self.stop(router, Err(error)),
            Err(error) => return Err(error),
        }
        if self.is_unwanted && !self.shard.replica.is_installing() {
            self.stop(router, Ok(()));
        }
        if self.is_introducing {
            self.introduce(router);
        }
        let serving = router.shard(id);
        self.reporter
            .check(replication, id, now.steady_ms, || self.shard.status(serving, now.steady_ms));
        // A deadline that has passed is waiting for the disk, and must not keep the core busy.
        self.deadline_ms =
            self.shard.deadline_ms(serving).map_or(u64::MAX, |at_ms| at_ms.max(now.steady_ms + 1));
        Ok(())
    }

    fn promote(&mut self, mut shard: LocalShard, router: &mut RequestRouter) {
        shard
            .broker
            .handle_stamp(Stamp { shard: shard.id, moves: router.catalog.latest().broker.moves });
        shard.broker.share_prefetch_queues(router.shared.prefetch_queues.clone());
        router.add_unintroduced(shard);
        self.is_introducing = true;
    }

    /// Serves the shard once that is done.
    fn introduce(&mut self, router: &mut RequestRouter) {
        let id = self.shard.id;
        self.is_introducing = !router.introduce_some(id, STEP_PARTITIONS);
        self.is_due |= self.is_introducing;
        if !self.is_introducing && router.shard(id).is_some_and(|shard| !shard.is_handing_over()) {
            set_served(&router.shared, id, true);
            self.reporter.hurry();
            tracing::info!("leading shard {id}");
        }
    }

    fn demote(&mut self, router: &mut RequestRouter) {
        let id = self.shard.id;
        if self.shard.log().is_none() {
            set_served(&router.shared, id, false);
            let shard = router.remove_shard(id).expect("a leader's shard is served");
            self.shard.demote(&self.token.context(), shard);
            self.is_introducing = false;
            self.reporter.hurry();
            tracing::info!("no longer leading shard {id}");
        }
    }

    fn stop(&mut self, router: &mut RequestRouter, outcome: Result<(), LogError>) {
        if self.outcome.is_none() {
            self.demote(router);
            self.shard.stop();
            self.outcome = Some(outcome);
        }
    }
}
