//! One simulated broker: its disk, its clock, and its replica. It polls the replica only when a core would.

use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Wake, Waker};

use fastrand::Rng;
use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;

use super::clients::Clients;
use super::cluster::SHARD;
use crate::catalog::members::Member;
use crate::catalog::topology::Topology;
use crate::cluster::replicated::messages::BrokerStatus;
use crate::engine::BrokerOptions;
use crate::engine::rig::Topics;
use crate::log::memory_disk::MemoryDisk;
use crate::log::{Log, LogError, LogOptions};
use crate::raft::{self, CopyPacer, Plan, Replica, Sabotage};
use crate::server::replicas::shard::{CatalogView, ShardReplica, Turn};
use crate::server::shard::LocalShard;
use crate::types::{Now, ReplicaId};

#[derive(Default)]
struct Alarm(AtomicBool);

impl Wake for Alarm {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Ordering::Relaxed);
    }
}

pub struct Running {
    pub shard: ShardReplica,
    pub serving: Option<LocalShard>,
    deadline_ms: u64,
}

pub struct Machine {
    pub number: u32,
    options: (LogOptions, BrokerOptions),
    sabotage: Option<Sabotage>,
    pub disk: MemoryDisk,
    /// What the member file says.
    pub started: Option<ReplicaId>,
    /// This broker's copy of the plan.
    pub topology: Rc<Topology>,
    has_replica: bool,
    pub is_up: bool,
    pub is_lost: bool,
    /// Whether a bit of the replica has been flipped, so that it may report damage.
    pub is_tainted: bool,
    /// The highest term in which the replica has accepted a request.
    pub promised_term: u64,
    pub paused_until_ms: u64,
    pub disk_stalled_until_ms: u64,
    /// How long the disk takes for the operations that are in flight together.
    pub disk_latency_ms: u64,
    was_disk_busy: bool,
    /// How fast the steady clock runs, and how far the wall clock has been set.
    speed_percent: u64,
    pub stepped_ms: i64,
    opening: Option<LocalBoxFuture<'static, Result<(Replica, Log), LogError>>>,
    pub running: Option<Box<Running>>,
    alarm: Arc<Alarm>,
}

impl Machine {
    pub fn new(
        number: u32,
        options: (LogOptions, BrokerOptions),
        sabotage: Option<Sabotage>,
        random: &mut Rng,
    ) -> Self {
        Self {
            number,
            options,
            sabotage,
            disk: MemoryDisk::default(),
            started: None,
            topology: Rc::default(),
            has_replica: false,
            is_up: true,
            is_lost: false,
            is_tainted: false,
            promised_term: 0,
            paused_until_ms: 0,
            disk_stalled_until_ms: 0,
            disk_latency_ms: 0,
            was_disk_busy: false,
            speed_percent: random.u64(93..=107),
            stepped_ms: 0,
            opening: None,
            running: None,
            alarm: Arc::default(),
        }
    }

    pub fn clock(&self, true_ms: u64) -> Now {
        let steady_ms = true_ms * self.speed_percent / 100;
        let unix_ms = ((1 << 40) + steady_ms).saturating_add_signed(self.stepped_ms);
        Now { unix_ms, steady_ms, steady_us: steady_ms * 1000, stepped_ms: self.stepped_ms }
    }

    /// When the machine next has work, if nothing arrives.
    pub fn deadline_ms(&self, true_ms: u64) -> Option<u64> {
        let of_replica = self
            .running
            .as_ref()
            .map(|one| one.deadline_ms.saturating_mul(100).div_ceil(self.speed_percent));
        let of_disk = self.disk.is_busy().then_some(self.disk_stalled_until_ms);
        let at_once = self.alarm.0.load(Ordering::Relaxed).then_some(true_ms);
        [of_replica, of_disk, at_once]
            .into_iter()
            .flatten()
            .min()
            .map(|at_ms| at_ms.max(self.paused_until_ms))
    }

    fn raft_options(&self, id: ReplicaId) -> raft::Options {
        raft::Options {
            group: SHARD,
            id,
            log: self.options.0,
            pacer: CopyPacer::new(4 << 20),
            announces_commits: false,
        }
    }

    /// Ends the replica as the end of its process would.
    pub fn end_replica(&mut self, cuts_power: bool, random: &mut Rng) {
        (self.opening, self.running) = (None, None);
        if cuts_power { self.disk.cut_power(random) } else { self.disk.kill(random) }
    }

    /// Empties the directory, and makes the replica `new` in it if any.
    pub fn prepare(&mut self, new: Option<ReplicaId>, random: &mut Rng) {
        self.end_replica(false, random);
        // The name of this file only varies the disk's random numbers.
        self.disk =
            MemoryDisk::with_files([("seed".into(), random.u64(..).to_le_bytes().into())].into());
        (self.is_lost, self.is_tainted, self.promised_term) = (false, false, 0);
        self.has_replica = new.is_some();
        if let Some(id) = new {
            let (options, founders) =
                (self.raft_options(id), &self.topology.groups[&SHARD].founders);
            self.disk.run(raft::create(Rc::new(self.disk.clone()), &options, founders)).unwrap();
            self.started = new;
        }
    }

    pub fn open(&mut self) {
        if let (None, None, false, Some(id)) =
            (&self.running, &self.opening, self.is_lost, self.started)
            && self.has_replica
        {
            self.opening = Some(
                Replica::open(Rc::new(self.disk.clone()), self.raft_options(id)).boxed_local(),
            );
            self.wake();
        }
    }

    pub fn wake(&self) {
        self.alarm.clone().wake();
    }

    pub fn status(&mut self, true_ms: u64) -> BrokerStatus {
        let now_ms = self.clock(true_ms).steady_ms;
        let replica = self
            .running
            .as_deref_mut()
            .map(|one| (SHARD, one.shard.status(one.serving.as_ref(), now_ms)));
        let damage = replica.as_ref().and_then(|(_, status)| status.report.damage.as_ref());
        assert!(
            damage.is_none_or(|why| self.is_tainted || why.contains("no room")),
            "broker {} reports that {damage:?}",
            self.number
        );
        BrokerStatus {
            member: Member { number: self.number, cores: 1, is_ready: true, ..Member::default() }
                .into(),
            replicas: replica.into_iter().collect(),
            lost: Vec::from_iter(self.started.filter(|_| self.is_lost)),
            ..BrokerStatus::default()
        }
    }

    pub fn hand_over(&mut self, to: ReplicaId, true_ms: u64) {
        let (now, waker) = (self.clock(true_ms), Waker::from(self.alarm.clone()));
        if let Some(one) = self.running.as_deref_mut().filter(|one| one.serving.is_some()) {
            one.shard.hand_over(&Context::from_waker(&waker), one.serving.as_mut(), to, now);
            self.wake();
        }
    }

    /// Does all that can be done now without the disk.
    pub fn poll(&mut self, true_ms: u64, clients: &mut Clients, random: &mut Rng) {
        if let Err(error) = self.try_poll(true_ms, clients) {
            let is_expected = if error.is_damage() { self.is_tainted } else { error.is_shortage() };
            assert!(is_expected, "broker {}: {error}", self.number);
            self.is_lost = error.is_damage();
            self.end_replica(false, random);
        }
        if self.running.as_ref().is_none_or(|one| one.serving.is_none()) {
            clients.handle_departure(self.number);
        }
    }

    /// Finishes some of the disk's operations, if they are due.
    pub fn run_disk(&mut self, true_ms: u64, clients: &mut Clients, random: &mut Rng) {
        if !std::mem::replace(&mut self.was_disk_busy, self.disk.is_busy()) {
            self.disk_stalled_until_ms =
                self.disk_stalled_until_ms.max(true_ms + self.disk_latency_ms);
        }
        if self.disk_stalled_until_ms > true_ms {
            return;
        }
        if self.disk_latency_ms > 0 {
            while self.disk.step(random) {}
            self.was_disk_busy = false;
            self.wake();
        }
        let mut steps = 0..random.u8(..8);
        while steps.next().is_some() && self.disk.step(random) {
            self.poll(true_ms, clients, random);
        }
    }

    fn try_poll(&mut self, true_ms: u64, clients: &mut Clients) -> Result<(), LogError> {
        let (now, waker) = (self.clock(true_ms), Waker::from(self.alarm.clone()));
        let cx = &mut Context::from_waker(&waker);
        let mut is_due = self.alarm.0.swap(false, Ordering::Relaxed);
        if let Some(Poll::Ready(opened)) =
            self.opening.as_mut().map(|opening| opening.poll_unpin(cx))
        {
            self.opening = None;
            let mut shard = ShardReplica::new(SHARD, opened?, self.options.1);
            let term = shard.replica.report(0).term;
            assert!(
                term >= self.promised_term,
                "broker {} has forgotten term {}, and is in term {term}",
                self.number,
                self.promised_term
            );
            shard.replica.sabotage(self.sabotage);
            self.running = Some(Running { shard, serving: None, deadline_ms: 0 }.into());
        }
        let Some(Running { shard, serving, deadline_ms }) = self.running.as_deref_mut() else {
            return Ok(());
        };
        let has_work = |shard: &ShardReplica, serving: &Option<LocalShard>| {
            shard.has_work(serving.as_ref(), now.steady_ms)
                || serving.as_ref().is_some_and(LocalShard::has_work)
        };
        for _ in 0..10_000 {
            if !(is_due || *deadline_ms <= now.steady_ms || has_work(shard, serving)) {
                return Ok(());
            }
            let planned = &self.topology.groups[&SHARD];
            shard.replica.set_plan(Plan {
                version: planned.version,
                voters: planned.voters.clone(),
                ..Plan::default()
            });
            match shard.poll(
                cx,
                serving.as_mut(),
                CatalogView { revision: 1, has_open_move: false },
                now,
            )? {
                Turn::Promote(promoted) => {
                    clients.handle_promotion(self.number, serving.insert(*promoted), now)
                }
                Turn::Demote => {
                    shard.demote(cx, serving.take().expect("only a leader is demoted"));
                    clients.handle_departure(self.number);
                }
                Turn::Stay | Turn::AbortMoves => {}
            }
            is_due = false;
            if let Some(serving) = serving {
                serving.poll(cx, &Topics::default(), now)?;
                clients.mailbox.iter_mut().for_each(|mailbox| mailbox.take_calls(serving));
                while serving.may_answer(|| now.steady_ms)
                    && let Some((session, event)) = serving.poll_event()
                {
                    clients.receive(serving, session, event, now);
                    is_due = true;
                }
            }
            let own_ms = [
                shard.deadline_ms(serving.as_ref()),
                serving.as_ref().and_then(LocalShard::deadline_ms),
            ];
            *deadline_ms =
                own_ms.into_iter().flatten().min().unwrap_or(u64::MAX).max(now.steady_ms + 1);
            is_due |= self.alarm.0.swap(false, Ordering::Relaxed);
        }
        panic!("broker {} spins", self.number);
    }
}
