//! One replica of a shard, as it changes between following and leading. It reaches the outside only
//! through its disk and its messages, so the simulation runs it as it is.
//!
//! A follower keeps a [`Standby`] current. To lead, it turns that and its log into a [`LocalShard`],
//! which its core then serves like any other. The engine changes its state before a record commits,
//! so a leader that steps down drops its state, and replays its log from the checkpoint.

use std::task::Context;

use super::ReplicaStatus;
use crate::engine::{BrokerOptions, LogCommand, Standby};
use crate::log::{Log, LogError};
use crate::raft::{Replayed, Replica};
use crate::server::shard::{Lead, LocalShard};
use crate::types::{Now, ReplicaId, ShardId};

/// How long a leader waits for a majority before it sends its clients away to look for another.
const MAJORITY_PATIENCE_MS: u64 = 1500;
/// How long a handover waits for the last requests to commit, and for the successor to have them.
const HANDOVER_PATIENCE_MS: u64 = 500;
/// About how much a follower replays in one poll. A record counts for more than its size.
const REPLAY_STEP_BYTES: usize = 512 << 10;
const RECORD_COST_BYTES: usize = 256;
/// How many partitions a change of role loads, introduces or drops in one poll. A long step would hold up the
/// heartbeats of the core's other shards, whose elections would then cause more changes of role.
pub const STEP_PARTITIONS: usize = if cfg!(test) { 1 } else { 512 };
const REPLAY_RETRY_MS: u64 = 1000;

/// What a replica needs to know of its broker's catalog.
#[derive(Clone, Copy)]
pub struct CatalogView {
    pub revision: u64,
    pub has_open_move: bool,
}

/// What the replica's core must do after a poll.
pub enum Turn {
    Stay,
    /// Serve this shard.
    Promote(Box<LocalShard>),
    /// Stop serving the shard, and pass it to [`ShardReplica::demote`].
    Demote,
    /// The replica could lead, if the shard's moves were aborted.
    AbortMoves,
}

struct Follower {
    log: Log,
    /// `None` until the checkpoint has been read.
    standby: Option<Standby>,
    /// What is left to drop of the state with which the replica has led.
    remains: Option<Box<dyn Iterator<Item = ()>>>,
    /// Whether the replay has once reached the end of the log.
    has_caught_up: bool,
    has_more: bool,
    retry_at_ms: u64,
}

enum Role {
    Following(Box<Follower>),
    Leading { term: u64, handover: Option<(ReplicaId, u64)> },
}

pub struct ShardReplica {
    pub id: ShardId,
    pub replica: Replica,
    options: BrokerOptions,
    role: Role,
    /// Set once the broker is about to stop, when a replay would be wasted.
    is_retired: bool,
    /// Whether the last poll has started a write.
    pub has_started_write: bool,
}

impl Follower {
    fn role(log: Log, remains: Option<Box<dyn Iterator<Item = ()>>>) -> Role {
        Role::Following(Box::new(Self {
            log,
            standby: None,
            has_caught_up: false,
            remains,
            has_more: true,
            retry_at_ms: 0,
        }))
    }

    fn senseless(&self, what: String) -> LogError {
        LogError::damaged(&**self.log.disk(), "", what)
    }

    /// Replays some committed records, or does a step of a checkpoint.
    fn step(
        &mut self,
        cx: &mut Context<'_>,
        replica: &mut Replica,
        options: BrokerOptions,
    ) -> Result<(), LogError> {
        self.has_more = true;
        if let Some(remains) = &mut self.remains {
            if remains.take(STEP_PARTITIONS).count() == 0 {
                self.remains = None;
            }
            return Ok(());
        }
        if let Some(standby) = self.standby.as_mut().filter(|standby| !standby.is_loaded()) {
            return standby.load(STEP_PARTITIONS).map_err(|what| self.senseless(what));
        }
        if replica.is_installing() {
            self.has_more = false;
            self.standby.take_if(|_| replica.replayed_below().is_none());
            return Ok(());
        }
        let mut standby = self.standby.as_mut().filter(|_| replica.replayed_below().is_some());
        if let Some(piece) = standby.as_mut().and_then(|standby| standby.poll_checkpoint()) {
            self.log.add_to_checkpoint(&piece.bytes, piece.is_last);
            return Ok(());
        }
        let mut size_bytes = 0;
        while size_bytes < REPLAY_STEP_BYTES {
            match (replica.poll_replay(cx, &self.log)?, &mut self.standby) {
                (Some(Replayed::Checkpoint(state)), _) => {
                    self.standby =
                        Some(Standby::new(options, state).map_err(|what| self.senseless(what))?);
                    self.has_caught_up = false;
                    return Ok(());
                }
                (Some(Replayed::Records(records)), Some(standby)) => {
                    size_bytes += records.size_bytes() + RECORD_COST_BYTES * records.count();
                    let applied = standby.apply(records.iter()).map(|commands| {
                        commands.for_each(|command| match command {
                            LogCommand::Forget(track) => self.log.forget(track),
                            LogCommand::Trim(track, start) => self.log.trim(track, start),
                            LogCommand::Append(_) | LogCommand::Ask(_) => {
                                unreachable!("a standby only replays")
                            }
                        })
                    });
                    applied.map_err(|what| self.senseless(what))?;
                }
                _ => {
                    self.has_more = false;
                    break;
                }
            }
        }
        let Some(standby) = self.standby.as_mut().filter(|_| replica.is_replayed(&self.log)) else {
            return Ok(());
        };
        if !std::mem::replace(&mut self.has_caught_up, true) {
            match standby.tracks() {
                Ok(tracks) => self.log.keep_tracks(tracks),
                Err(what) => return Err(self.senseless(what)),
            }
            self.has_more = true;
        } else if self.log.wants_checkpoint() && replica.leadership(&self.log).is_none() {
            self.log.begin_committed_checkpoint();
            standby.begin_checkpoint();
            self.has_more = true;
        }
        Ok(())
    }
}

impl ShardReplica {
    pub fn new(id: ShardId, (replica, log): (Replica, Log), options: BrokerOptions) -> Self {
        Self {
            id,
            replica,
            options,
            role: Follower::role(log, None),
            is_retired: false,
            has_started_write: false,
        }
    }

    /// The log, unless the replica leads, in which case its [`LocalShard`] has the log.
    pub fn log(&self) -> Option<&Log> {
        if let Role::Following(follower) = &self.role { Some(&follower.log) } else { None }
    }

    fn any_log<'a>(&'a self, serving: Option<&'a LocalShard>) -> &'a Log {
        self.log().or(serving.map(|shard| &shard.log)).expect("a leader's shard is passed in")
    }

    pub fn has_work(&self, serving: Option<&LocalShard>, now_ms: u64) -> bool {
        let has_own = match &self.role {
            Role::Following(follower) => follower.has_more,
            Role::Leading { handover, .. } => {
                handover.zip(serving).is_some_and(|((to, _), shard)| self.may_hand_over(shard, to))
            }
        };
        has_own || self.replica.has_work(self.any_log(serving), now_ms)
    }

    pub fn deadline_ms(&self, serving: Option<&LocalShard>) -> Option<u64> {
        self.replica.deadline_ms(self.any_log(serving))
    }

    /// `serving` is the shard of the last [`Turn::Promote`], until it has been demoted.
    pub fn poll(
        &mut self,
        cx: &mut Context<'_>,
        serving: Option<&mut LocalShard>,
        catalog: CatalogView,
        now: Now,
    ) -> Result<Turn, LogError> {
        self.replica.set_catalog_revision(catalog.revision);
        match serving {
            Some(shard) => self.lead(cx, shard, now),
            None => self.follow(cx, catalog, now),
        }
    }

    fn follow(
        &mut self,
        cx: &mut Context<'_>,
        catalog: CatalogView,
        now: Now,
    ) -> Result<Turn, LogError> {
        let Role::Following(follower) = &mut self.role else {
            unreachable!("a leader's shard is passed in")
        };
        follower.has_more = false;
        self.has_started_write = self.replica.poll(cx, &mut follower.log, now)?;
        if self.is_retired || now.steady_ms < follower.retry_at_ms {
            return Ok(Turn::Stay);
        }
        match follower.step(cx, &mut self.replica, self.options) {
            Err(error) if error.is_shortage() => {
                tracing::warn!("{error}; trying again in a second");
                (follower.has_more, follower.retry_at_ms) =
                    (false, now.steady_ms + REPLAY_RETRY_MS);
            }
            outcome => outcome?,
        }

        let is_current = follower.has_caught_up
            && self.replica.is_replayed(&follower.log)
            && follower.standby.as_ref().is_some_and(|standby| !standby.is_checkpointing());
        // With an older catalog, the partitions that earlier leaders have made would look deleted.
        let leadership = self.replica.leadership(&follower.log).filter(|lead| {
            lead.is_settled
                && now.steady_ms < lead.lease_until_ms
                && catalog.revision >= self.replica.marks().catalog_revision
        });
        let Some(leadership) = leadership.filter(|_| is_current) else { return Ok(Turn::Stay) };
        if catalog.has_open_move {
            return Ok(Turn::AbortMoves);
        }
        let leading = Role::Leading { term: leadership.term, handover: None };
        let Role::Following(follower) = std::mem::replace(&mut self.role, leading) else {
            unreachable!("it follows")
        };
        let (log, standby) = (follower.log, follower.standby.expect("it is current"));
        self.replica.end_replay();
        let broker = standby.into_broker(log.positions().appended, log.temporary_tracks());
        let mut shard = LocalShard::new(self.id, broker, log);
        shard.lead = Some(Lead { lease_until_ms: leadership.lease_until_ms, ..Lead::default() });
        Ok(Turn::Promote(shard.into()))
    }

    fn lead(
        &mut self,
        cx: &mut Context<'_>,
        shard: &mut LocalShard,
        now: Now,
    ) -> Result<Turn, LogError> {
        let Role::Leading { term, handover } = self.role else {
            unreachable!("a follower has no shard")
        };
        if handover.is_some() {
            shard.log.hurry(shard.log.positions().appended);
        }
        self.has_started_write = self.replica.poll(cx, &mut shard.log, now)?;
        let leadership = self.replica.leadership(&shard.log).filter(|lead| lead.term == term);
        let Some(leadership) =
            leadership.filter(|lead| now.steady_ms < lead.lease_until_ms + MAJORITY_PATIENCE_MS)
        else {
            return Ok(Turn::Demote);
        };
        let lead = shard.lead.get_or_insert_default();
        lead.is_waiting_for_lease &= leadership.lease_until_ms <= now.steady_ms;
        (lead.lease_until_ms, lead.lacks_space) =
            (leadership.lease_until_ms, leadership.lacks_space);
        let is_done = handover
            .is_some_and(|(to, by_ms)| by_ms <= now.steady_ms || self.may_hand_over(shard, to));
        Ok(if is_done { Turn::Demote } else { Turn::Stay })
    }

    fn may_hand_over(&self, shard: &LocalShard, to: ReplicaId) -> bool {
        shard.has_committed_all() && self.replica.is_up_to_date(to)
    }

    /// Has `to` take the lead, once the requests that the shard has taken are answered.
    pub fn hand_over(
        &mut self,
        cx: &Context<'_>,
        serving: Option<&mut LocalShard>,
        to: ReplicaId,
        now: Now,
    ) {
        match (&mut self.role, serving.and_then(|shard| shard.lead.as_mut())) {
            (Role::Leading { handover, .. }, Some(lead)) => {
                lead.is_handing_over = true;
                handover.get_or_insert((to, now.steady_ms + HANDOVER_PATIENCE_MS));
            }
            _ => self.replica.hand_over(cx, to),
        }
    }

    /// Takes the log back from a shard that is no longer served.
    pub fn demote(&mut self, cx: &Context<'_>, LocalShard { broker, mut log, .. }: LocalShard) {
        if let Role::Leading { term, handover: Some((to, _)) } = self.role
            && self.replica.leadership(&log).is_some_and(|lead| lead.term == term)
        {
            self.replica.hand_over(cx, to);
        }
        self.replica.restart_replay(&mut log);
        self.role = Follower::role(log, Some(Box::new(broker.into_remains())));
    }

    pub fn retire(&mut self) {
        self.replica.stop_campaigning();
        self.is_retired = true;
    }

    /// Closes a replica that follows. Poll it until [`ShardReplica::has_stopped`].
    pub fn stop(&mut self) {
        let Role::Following(follower) = &mut self.role else {
            unreachable!("a leader is demoted first")
        };
        self.replica.stop(&mut follower.log);
        (follower.standby, follower.has_more, self.is_retired) = (None, true, true);
    }

    pub fn has_stopped(&self) -> bool {
        self.log().is_some_and(|log| self.replica.has_stopped(log))
    }

    pub fn status(&mut self, serving: Option<&LocalShard>, now_ms: u64) -> ReplicaStatus {
        if self.any_log(serving).has_damage()
            || serving.is_some_and(|shard| shard.damaged_reads > 0)
        {
            self.replica.note_damage("a read has met a damaged file");
        }
        let is_warm = match &self.role {
            Role::Following(follower) => follower.has_caught_up && follower.standby.is_some(),
            Role::Leading { .. } => true,
        };
        let is_serving =
            serving.is_some_and(|shard| shard.is_introduced() && !shard.is_handing_over());
        let report = self.replica.report(now_ms);
        let last_record_ms = match &self.role {
            Role::Following(follower) if report.log_end.is_some() => {
                follower.standby.as_ref().map_or(0, Standby::last_ran_ms)
            }
            _ => 0,
        };
        ReplicaStatus { report, is_serving, is_warm, last_record_ms }
    }
}
