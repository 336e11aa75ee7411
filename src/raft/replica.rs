//! [`Replica`], which joins openraft to a log, and is all that the rest of the broker sees of Raft.

use std::cell::Cell;
use std::future::poll_fn;
use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::task::Context;

use bytes::Bytes;
use futures_util::FutureExt;
use openraft::async_runtime::WatchReceiver;
use openraft::{Config, LogIdOptionExt, RaftMetrics, SnapshotPolicy, StepDownPolicy};

use super::campaigns::Campaigns;
use super::entry::Marks;
use super::executor::{self, Executor};
use super::history::{History, LogEnd};
use super::leader::{Leader, LeaderReport, Leadership, SEGMENTS_FOR_LAGGING};
use super::messages::{Body, Lane, Message};
use super::network::Network;
use super::reconfiguration::Plan;
use super::replay::{Replay, Replayed};
use super::responses::Responder;
use super::rpc::{NoAnswer, Rpc};
use super::snapshot::{CopyPacer, Receiver};
use super::storage::{LogStore, SavedVote, SharedStorage, StateMachine};
use super::{HEARTBEAT_MS, LEASE_MS, MIN_ELECTION_MS, Raft, Types, Vote, channels};
use crate::log::{Incoming, Log, LogError, LogOptions, Record, VoteFile};
use crate::runtime::Disk;
use crate::types::wire::Wire;
use crate::types::{Now, ReplicaId, ShardId};

#[derive(Clone, Debug)]
pub struct Options {
    pub group: ShardId,
    pub id: ReplicaId,
    pub log: LogOptions,
    pub pacer: CopyPacer,
    /// Whether followers are told of a commit at once, and not with the next entry or heartbeat.
    pub announces_commits: bool,
}

/// A replica's view of itself and its group.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Report {
    pub id: ReplicaId,
    pub term: u64,
    /// The leader of `term`, if the replica knows it.
    pub leader: Option<ReplicaId>,
    pub is_full: bool,
    /// Why the replica should be replaced.
    pub damage: Option<String>,
    pub leading: Option<LeaderReport>,
    /// Present only if [`Plan::wants_log_end`], because it changes with every write.
    pub log_end: Option<LogEnd>,
}

fn config() -> Config {
    Config {
        heartbeat_interval: HEARTBEAT_MS,
        election_timeout_min: MIN_ELECTION_MS,
        election_timeout_max: LEASE_MS,
        // The replica drives heartbeats and purges itself.
        enable_tick: false,
        snapshot_policy: SnapshotPolicy::Never,
        max_in_snapshot_log_to_keep: u64::MAX,
        // See `campaigns`.
        enable_elect: false,
        enable_leader_restore: Some(false),
        // openraft would hand over behind the owner's back, while the owner still relied on its lease.
        removed_leader_step_down: StepDownPolicy::Never,
        enable_pre_vote: Some(true),
        // A leader that hears no answers falls silent, so that followers which still hear it elect.
        quorum_loss_probe_interval: Some(3 * LEASE_MS),
        backoff: Some("10ms 20ms 40ms ...320ms".into()),
        max_payload_entries: 256,
        ..Config::default()
    }
}

/// One replica. Its owner keeps the [`Log`], and passes it in.
///
/// Call [`Replica::handle_message`] at any time. Call [`Replica::poll`] when the replica has woken
/// its waker, [`Replica::has_work`] or has reached its deadline, and then drain
/// [`Replica::poll_message`]. Records may be appended to the log only while
/// [`Replica::leadership`] stays in the same term, which must be checked after each poll.
pub struct Replica {
    options: Options,
    executor: Executor,
    responder: Rc<Responder>,
    network: Network,
    metrics: channels::WatchReceiver<RaftMetrics<Types>>,
    inbox: Vec<Message>,
    leader: Option<Leader>,
    plan: Plan,
    catalog_revision: u64,
    /// The replay, and the number of snapshots that had been installed when it began.
    replay: Option<(Replay, u64)>,
    /// A replica that restarts has forgotten the lease that it may have granted, so it neither
    /// votes nor campaigns before this time. `None` until the first poll.
    votes_from_ms: Option<u64>,
    campaigns: Campaigns,
    tick_at_ms: u64,
    is_stopped: bool,
}

impl Replica {
    pub async fn open(disk: Rc<dyn Disk>, options: Options) -> Result<(Self, Log), LogError> {
        let newer = || LogError::NewerRecord { path: disk.path("") };
        let (vote_file, saved) = VoteFile::open(disk.clone()).await?;
        let SavedVote { replica, vote } = SavedVote::take(&saved).ok_or_else(newer)?;
        if replica != options.id {
            let what =
                format!("it holds replica {replica}, and should hold replica {}", options.id);
            return Err(LogError::damaged(&*disk, "", what));
        }
        let storage = SharedStorage::default();
        let (mut log, recovered) =
            Log::open_replica(disk.clone(), options.log, storage.summarize()).await?;
        let (history, tail) = History::recover(&log, recovered).ok_or_else(newer)?;
        // An entry shows that its leader has won, which is not saved with the vote.
        let has_won = |vote: Vote| {
            history.last.is_some_and(|last| last.leader_id == vote.leader_id && last.index > 0)
        };
        let vote = vote.map(|vote| Vote { committed: vote.committed || has_won(vote), ..vote });
        storage.borrow_mut().load(history, tail, log.raft_positions().committed);
        storage.borrow_mut().vote = vote;

        let network = Network {
            rpc: Rpc::new(options.group, replica, disk.random()),
            storage: storage.clone(),
            followers: Rc::default(),
            window_bytes: Rc::new(Cell::new(options.log.commit_bytes * options.log.commit_depth)),
            pacer: options.pacer.clone(),
            announces_commits: options.announces_commits,
        };
        let (executor, seed) = (Executor::new(disk.random()), disk.random());
        let config = Arc::new(config().validate().expect("the timers fit together"));
        let store = LogStore { storage: storage.clone(), replica, vote_file };
        let mut building = pin!(Raft::build(
            replica,
            config,
            network.clone(),
            store,
            StateMachine(storage.clone())
        ));
        let built = poll_fn(|cx| {
            let _entered = executor.enter(cx.waker(), 0);
            loop {
                let outcome = building.poll_unpin(cx);
                if outcome.is_ready() || !storage.exchange(&mut log, |_, _| {}) {
                    return outcome;
                }
            }
        });
        let raft = built.await.map_err(|error| {
            let failure = storage.borrow_mut().failure.take();
            failure.unwrap_or_else(|| LogError::damaged(&*disk, "", error.to_string()))
        })?;

        let receiver = Rc::new(Receiver::new(storage.clone(), options.log, Incoming::new(disk)));
        let replica = Self {
            metrics: raft.metrics(),
            responder: Rc::new(Responder { raft, rpc: network.rpc.clone(), storage, receiver }),
            options,
            executor,
            network,
            inbox: Vec::new(),
            leader: None,
            plan: Plan::default(),
            catalog_revision: 0,
            replay: Some((Replay::default(), 0)),
            votes_from_ms: None,
            campaigns: Campaigns::new(seed),
            tick_at_ms: 0,
            is_stopped: false,
        };
        Ok((replica, log))
    }

    pub fn id(&self) -> ReplicaId {
        self.options.id
    }

    pub fn set_plan(&mut self, plan: Plan) {
        self.plan = plan;
    }

    /// Sets the revision of the catalog on which the records that are appended from now on rely.
    pub fn set_catalog_revision(&mut self, revision: u64) {
        self.catalog_revision = revision;
    }

    /// The highest marks in the log.
    pub fn marks(&self) -> Marks {
        self.network.storage.borrow().history.marks
    }

    /// Limits the entries that are in flight to each follower. As much again is cached for them.
    pub fn set_window(&mut self, size_bytes: usize) {
        let LogOptions { commit_bytes, commit_depth, .. } = self.options.log;
        self.network.window_bytes.set(size_bytes.clamp(commit_bytes, commit_bytes * commit_depth));
    }

    /// Keeps the replica from seeking the lead, as when its broker is about to stop.
    pub fn stop_campaigning(&mut self) {
        self.campaigns.stop();
        self.tick_at_ms = 0;
    }

    pub fn note_damage(&mut self, why: &str) {
        self.network.storage.borrow_mut().damage.get_or_insert_with(|| why.into());
    }

    #[cfg(test)]
    pub fn sabotage(&mut self, sabotage: Option<super::Sabotage>) {
        self.network.storage.borrow_mut().sabotage = sabotage;
    }

    pub fn handle_message(&mut self, message: Message) {
        self.inbox.push(message);
    }

    /// Fails the requests to a broker, because a connection to it has closed.
    pub fn handle_disconnect(&mut self, broker: u32) {
        self.network.rpc.handle_disconnect(broker);
    }

    pub fn poll_message(&mut self) -> Option<Message> {
        self.network.rpc.poll_message()
    }

    pub fn deadline_ms(&self, log: &Log) -> Option<u64> {
        if self.is_stopped {
            return log.deadline_ms();
        }
        let tick_at_ms =
            (self.leader.is_some() || self.votes_from_ms.is_none()).then_some(self.tick_at_ms);
        // A follower that hears heartbeats is polled often enough.
        let tick_at_ms = tick_at_ms.unwrap_or(self.tick_at_ms + 2 * HEARTBEAT_MS);
        let of_log = log.deadline_ms().filter(|_| !self.network.storage.borrow().is_log_retired);
        // No election is due before this time, and a leader can leave its timeouts to its next heartbeat.
        let election_ms = self
            .metrics
            .borrow_watched()
            .last_leader_contact
            .map(|at| at.into_inner().steady_ms() + LEASE_MS + MIN_ELECTION_MS);
        let slack_until_ms =
            if self.leader.is_some() { self.tick_at_ms } else { election_ms.unwrap_or(0) };
        [Some(tick_at_ms), self.executor.deadline_ms(slack_until_ms), of_log]
            .into_iter()
            .flatten()
            .min()
    }

    pub fn has_work(&self, log: &Log, now_ms: u64) -> bool {
        let storage = self.network.storage.borrow();
        let can_propose =
            || self.leader.as_ref().is_some_and(Leader::may_propose) && log.is_proposal_due(now_ms);
        let has_log_work = || can_propose() || storage.has_flushed(log) || log.has_paused_work();
        !self.inbox.is_empty() || (!self.is_stopped && !storage.is_log_retired && has_log_work())
    }

    /// Runs openraft and the log. Returns whether a write has been started. After an error, call
    /// [`Replica::stop`] or drop the replica.
    pub fn poll(
        &mut self,
        cx: &mut Context<'_>,
        log: &mut Log,
        now: Now,
    ) -> Result<bool, LogError> {
        if self.is_stopped {
            for request in self.inbox.drain(..).filter(Message::is_request) {
                self.network.rpc.respond(&request, Body::Refused("the replica is stopping".into()));
            }
            let is_log_retired = self.network.storage.borrow().is_log_retired;
            return if is_log_retired { Ok(false) } else { log.poll(cx, now.steady_ms) };
        }
        let entered = self.executor.enter(cx.waker(), now.steady_us);
        let (storage, now_ms, mut has_started) =
            (self.network.storage.clone(), now.steady_ms, false);
        if self.votes_from_ms.is_none() {
            self.votes_from_ms = Some(now_ms + LEASE_MS);
            self.responder.raft.run();
        }
        for message in std::mem::take(&mut self.inbox) {
            self.dispatch(message, log, now_ms);
        }
        self.leader.iter_mut().for_each(Leader::retry_if_refused);
        if self.tick_at_ms <= now_ms {
            self.tick(log, now_ms);
        }
        loop {
            entered.run();
            self.observe(log, now_ms)?;
            let note = |entry: &_, log: &mut Log| {
                self.leader.iter_mut().for_each(|leader| leader.note_append(entry, log))
            };
            let mut has_acted = storage.exchange(log, note);
            if storage.borrow().is_log_retired {
                if has_acted { continue } else { return Ok(has_started) }
            }
            if let Some(index) = self.committed_below(log) {
                log.commit_entries(index);
            }
            let marks =
                Marks { catalog_revision: self.catalog_revision, plan_version: self.plan.version };
            if let Some(leader) = &mut self.leader {
                has_acted |= leader.propose(&self.responder.raft, log, marks, now_ms);
            }
            if !has_acted {
                let was_cutting = log.is_cutting();
                has_started |= log.poll(cx, now_ms)?;
                if !storage.borrow().has_flushed(log) && was_cutting == log.is_cutting() {
                    break;
                }
            }
        }
        self.evict(log, now_ms);
        Ok(has_started)
    }

    /// How far the log may take its entries as committed, if that is known.
    fn committed_below(&self, _log: &Log) -> Option<u64> {
        let storage = self.network.storage.borrow();
        #[cfg(test)]
        if storage.sabotage == Some(super::Sabotage::AckBeforeQuorum)
            && self.leadership(_log).is_some()
        {
            return Some(_log.raft_positions().durable);
        }
        storage.has_no_commands().then(|| storage.committed.last_log_id.next_index())
    }

    fn dispatch(&mut self, message: Message, log: &mut Log, now_ms: u64) {
        let rpc = &self.network.rpc;
        match &message.head.body {
            _ if !message.is_request() => rpc.handle_response(message),
            Body::Vote { handed_over_by: None, .. } if Some(now_ms) < self.votes_from_ms => {
                rpc.respond(&message, Body::Refused("the replica has just started".into()));
            }
            Body::Forward => {
                match message.attachments.first().filter(|_| self.leadership(log).is_some()) {
                    Some(change) => {
                        append_now(log, change);
                        rpc.respond(&message, Body::Done);
                    }
                    None => {
                        rpc.respond(&message, Body::Refused("the replica does not lead".into()))
                    }
                }
            }
            _ => self.responder.handle(message),
        }
    }

    /// Follows openraft's changes of role.
    fn observe(&mut self, log: &mut Log, now_ms: u64) -> Result<(), LogError> {
        let (metrics, mut storage) =
            (self.metrics.borrow_watched(), self.network.storage.borrow_mut());
        if let Some(error) = storage.failure.take() {
            return Err(error);
        }
        if let Err(fatal) = &metrics.running_state {
            let source = std::io::Error::other(fatal.to_string());
            return Err(LogError::Io { action: "replicate", path: log.disk().path(""), source });
        }
        // The metrics lag behind a vote that is being saved.
        let vote = storage.vote.filter(|vote| metrics.state.is_leader() && *vote == metrics.vote);
        if self.leader.as_ref().map(|leader| leader.vote) != vote {
            if self.leader.is_some() {
                log.stop_leading();
            }
            self.leader = vote.map(Leader::new);
        }
        if let Some(leader) = &mut self.leader {
            leader.observe(&metrics, &mut self.network.followers.borrow_mut(), now_ms);
        }
        let has_leader = metrics.last_leader_contact.is_some() || self.leader.is_some();
        self.campaigns.observe(storage.vote, has_leader, now_ms);
        let is_preferred = self.plan.voters.first() == Some(&self.options.id);
        let is_allowed = self
            .votes_from_ms
            .is_some_and(|from_ms| self.campaigns.is_allowed(from_ms, is_preferred, now_ms));
        drop((metrics, storage));
        if self.responder.raft.runtime_config().is_elect_enabled() != is_allowed {
            self.responder.raft.runtime_config().elect(is_allowed);
        }
        Ok(())
    }

    fn tick(&mut self, log: &mut Log, now_ms: u64) {
        self.tick_at_ms = (now_ms + 1).next_multiple_of(HEARTBEAT_MS);
        let (raft, storage) = (&self.responder.raft, &mut *self.network.storage.borrow_mut());
        self.responder.receiver.tidy(now_ms);
        if self.responder.receiver.is_installing.get() {
            return;
        }
        storage.history.note_committed(log.raft_positions().committed);
        let starts = log.segment_starts();
        let retained_from = match &mut self.leader {
            Some(leader) => leader.tick(
                raft,
                storage,
                &mut self.network.followers.borrow_mut(),
                log,
                &self.plan,
            ),
            None => {
                let oldest = starts.len().checked_sub(SEGMENTS_FOR_LAGGING);
                storage.retained_from.max(oldest.map_or(0, |first| starts[first].index))
            }
        };

        let purged_below = storage.history.purged.next_index();
        if let Some(wanted) = log.wanted_purge() {
            let allowed = if log.is_full() { wanted } else { wanted.min(retained_from) };
            let whole_segments =
                starts.iter().map(|start| start.index).rfind(|index| *index <= allowed);
            if let Some(index) = whole_segments.filter(|index| *index > purged_below) {
                // openraft purges only as far as its snapshot, so this takes two ticks.
                _ = raft.trigger().purge_log(index - 1).now_or_never();
                _ = raft.trigger().snapshot().now_or_never();
            }
            log.purge_entries(purged_below);
        }
    }

    fn evict(&mut self, log: &Log, now_ms: u64) {
        let for_followers =
            self.leader.as_ref().map(|_| self.network.followers.borrow().first_unsent(now_ms));
        let for_replay = self.replay.as_ref().and_then(|(replay, _)| replay.index());
        let wanted_from = for_followers.into_iter().chain(for_replay).min().unwrap_or(u64::MAX);
        let storage = &mut *self.network.storage.borrow_mut();
        let needed_from =
            log.raft_positions().committed.min(storage.committed.last_log_id.next_index());
        storage.evict(needed_from, wanted_from, 2 * self.network.window_bytes.get());
    }

    pub fn leadership(&self, log: &Log) -> Option<Leadership> {
        self.leader.as_ref()?.leadership(&self.network.storage.borrow(), log)
    }

    /// Whether a follower has every entry, so that it could take the lead at once.
    pub fn is_up_to_date(&self, follower: ReplicaId) -> bool {
        let end = self.network.storage.borrow().history.last.next_index();
        let matched_below = |leader: &Leader| {
            self.network.followers.borrow_mut().with(leader.vote, follower, |one| one.matched_below)
        };
        self.leader.as_ref().is_some_and(|leader| matched_below(leader) >= end)
    }

    /// Has another voter take the lead. The owner must have stopped answering its clients.
    pub fn hand_over(&mut self, cx: &Context<'_>, to: ReplicaId) {
        if let Some(leader) = &mut self.leader {
            leader.has_handed_over = true;
            self.campaigns.note_handover();
            let _entered = self.executor.enter(cx.waker(), 0);
            _ = self.responder.raft.trigger().transfer_leader(to).now_or_never();
        }
    }

    pub fn report(&self, now_ms: u64) -> Report {
        let (storage, followers) = (self.network.storage.borrow(), self.network.followers.borrow());
        let leader = self.leader.as_ref().filter(|leader| !leader.has_handed_over);
        Report {
            id: self.options.id,
            term: storage.vote.map_or(0, |vote| vote.leader_id.term),
            leader: storage.vote.filter(|vote| vote.committed).map(|vote| vote.leader_id.node_id),
            is_full: storage.is_full,
            damage: storage.damage.clone(),
            leading: leader.map(|leader| leader.report(&storage, &followers, &self.plan, now_ms)),
            log_end: self.plan.wants_log_end.then(|| storage.history.end()),
        }
    }

    /// The next input for the state machine, unless [`Replica::end_replay`] has been called.
    pub fn poll_replay(
        &mut self,
        cx: &mut Context<'_>,
        log: &Log,
    ) -> Result<Option<Replayed>, LogError> {
        let (storage, installed) =
            (self.network.storage.borrow(), self.responder.receiver.installed.get());
        let Some((replay, snapshots)) = self.replay.as_mut().filter(|_| !storage.is_log_retired)
        else {
            return Ok(None);
        };
        if std::mem::replace(snapshots, installed) != installed {
            *replay = Replay::default();
        }
        replay.poll(cx, &storage, log)
    }

    /// The index below which the state machine has been given every entry.
    pub fn replayed_below(&self) -> Option<u64> {
        let (replay, snapshots) = self.replay.as_ref()?;
        replay.index().filter(|_| *snapshots == self.responder.receiver.installed.get())
    }

    /// Whether the state machine has been given exactly the log's committed records.
    pub fn is_replayed(&self, log: &Log) -> bool {
        self.replayed_below() == Some(log.raft_positions().committed)
    }

    /// For a state machine that takes the lead, and from now on makes the records itself.
    pub fn end_replay(&mut self) {
        self.replay = None;
    }

    /// For a state machine that has stopped leading. It reflects records that may never be
    /// committed, so it starts again from the checkpoint.
    pub fn restart_replay(&mut self, log: &mut Log) {
        log.stop_leading();
        log.drop_queries();
        self.replay = Some((Replay::default(), self.responder.receiver.installed.get()));
    }

    fn known_leader(&self) -> Option<ReplicaId> {
        let vote = self.network.storage.borrow().vote?;
        Some(vote.leader_id.node_id).filter(|id| vote.committed && *id != self.options.id)
    }

    /// Has the leader, wherever it is, append a state change. The change may be lost, or appended
    /// twice. `sent` is told whether a leader has taken it.
    pub fn forward(
        &mut self,
        cx: &Context<'_>,
        log: &mut Log,
        change: Bytes,
        sent: impl FnOnce(bool) + 'static,
    ) {
        if self.leadership(log).is_some() {
            append_now(log, &change);
            return sent(true);
        }
        let Some(leader) = self.known_leader() else { return sent(false) };
        let _entered = self.executor.enter(cx.waker(), 0);
        let call = self.network.rpc.call(leader, Lane::Entries, Body::Forward, vec![change]);
        executor::spawn(call.map(|outcome| sent(outcome.is_ok())));
    }

    /// `reply` gets an index that follows all that was committed before this call, or `None` if no
    /// leader with a majority has answered.
    pub fn read_index(&mut self, cx: &Context<'_>, reply: impl FnOnce(Option<u64>) + 'static) {
        let (responder, leader) = (self.responder.clone(), self.known_leader());
        let _entered = self.executor.enter(cx.waker(), 0);
        let ask = async move {
            let Some(leader) = leader else { return responder.read_index().await };
            match responder.rpc.call(leader, Lane::Control, Body::ReadIndex, Vec::new()).await? {
                Body::CommittedBelow(index) => Ok(index),
                other => Err(NoAnswer::unexpected(&other)),
            }
        };
        executor::spawn(ask.map(|outcome| reply(outcome.ok())));
    }

    /// Whether a snapshot is taking the place of the log, which must not be interrupted.
    pub fn is_installing(&self) -> bool {
        self.responder.receiver.is_installing.get()
    }

    /// Ends all part in the group, and closes the log. Poll until [`Replica::has_stopped`].
    pub fn stop(&mut self, log: &mut Log) {
        (self.is_stopped, self.leader, self.replay) = (true, None, None);
        self.executor.clear();
        log.close_replica();
    }

    pub fn has_stopped(&self, log: &Log) -> bool {
        self.is_stopped && (self.network.storage.borrow().is_log_retired || log.has_closed())
    }
}

fn append_now(log: &mut Log, change: &[u8]) {
    log.append(Record::State(change.to_vec()), 0);
    log.hurry(log.positions().appended);
}
