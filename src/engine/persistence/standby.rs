//! A follower's copy of a shard's state, which it keeps current so that it can take the lead at once.
//!
//! It is a recovery that never ends. The leader drops some state without a record, such as delays
//! that have ended, so a standby does the same whenever it makes a checkpoint.

use super::checkpoint::Loader;
use super::checkpoint_writer::CheckpointPiece;
use super::encoding::Decoder;
use super::restore::{Restore, UNREADABLE_STATE};
use crate::engine::partition::delays;
use crate::engine::producers::deduplication::histories::Histories;
use crate::engine::retention::deletion;
use crate::engine::{Broker, BrokerOptions, LogCommand};
use crate::log::{RecordView, Replay};
use crate::types::{Now, Offset, PartitionId, RecordNumber, TrackId};

pub struct Standby {
    /// Keeps every partition until a record drops it, whatever this broker's catalog says.
    restore: Restore<fn(PartitionId) -> bool>,
    histories: Histories,
    loading: Option<Loading>,
}

struct Loading {
    checkpoint: Vec<u8>,
    position: usize,
    loader: Loader,
}

impl Standby {
    /// Call [`Standby::load`] until [`Standby::is_loaded`], and nothing else before that.
    pub fn new(options: BrokerOptions, checkpoint: Vec<u8>) -> Result<Self, String> {
        let mut restore = Restore::new(options, (|_| true) as fn(PartitionId) -> bool);
        restore.commands = Some(Vec::new());
        let mut loading = None;
        if !checkpoint.is_empty() {
            let mut input = Decoder(&checkpoint);
            let loader = Loader::begin(&mut restore.state, &mut input).ok_or(UNREADABLE_STATE)?;
            loading =
                Some(Loading { position: checkpoint.len() - input.0.len(), checkpoint, loader });
        }
        Ok(Self { restore, histories: Histories::new(options.cache_bytes), loading })
    }

    pub fn is_loaded(&self) -> bool {
        self.loading.is_none()
    }

    /// Loads about `count` more partitions of the checkpoint.
    pub fn load(&mut self, count: usize) -> Result<(), String> {
        let Some(Loading { checkpoint, position, loader }) = &mut self.loading else {
            return Ok(());
        };
        let mut input = Decoder(&checkpoint[*position..]);
        let has_ended =
            loader.load(&mut self.restore.state, &mut input, count).ok_or(UNREADABLE_STATE)?;
        (*position, self.restore.stamp) = (checkpoint.len() - input.0.len(), loader.stamp);
        self.loading.take_if(|_| has_ended);
        Ok(())
    }

    /// Applies committed records, and returns what they ask of the log's index. No checkpoint may
    /// be in progress.
    pub fn apply<'a>(
        &mut self,
        mut records: impl Iterator<Item = RecordView<'a>>,
    ) -> Result<impl Iterator<Item = LogCommand>, String> {
        records.try_for_each(|record| self.restore.apply(record))?;
        // Replaying a change may queue what it queued on the leader.
        self.restore.state.cx.log = Default::default();
        Ok(self.restore.commands.iter_mut().flat_map(|all| all.drain(..)))
    }

    /// Each track that the state names, with its start offset.
    pub fn tracks(&mut self) -> Result<Vec<(TrackId, Offset)>, String> {
        self.restore.tracks()
    }

    /// The last reading of the leader's wall clock that the records show.
    pub fn last_ran_ms(&self) -> u64 {
        self.restore.state.cx.clock.wall_ms()
    }

    pub fn begin_checkpoint(&mut self) {
        let state = &mut self.restore.state;
        self.histories.note_loaded();
        self.histories.enforce_limit(&mut state.partitions, state.cx.options.max_handles);
        self.histories.begin_recount();
        state.begin_checkpoint(self.restore.stamp);
    }

    pub fn is_checkpointing(&self) -> bool {
        self.restore.state.is_checkpointing()
    }

    pub fn poll_checkpoint(&mut self) -> Option<CheckpointPiece> {
        // Only the leader's clock counts, and the records show it.
        let now = Now { unix_ms: self.last_ran_ms(), ..Now::default() };
        let piece = self.restore.state.continue_checkpoint(|scope| {
            self.histories.expire(scope.partition, now);
            delays::drop_due(scope);
            deletion::forget_deleted_chunks(scope);
        })?;
        if piece.is_last {
            self.histories.end_recount();
        }
        Some(piece)
    }

    /// Takes the lead. `temporary` lists the log's tracks of moves and compactions. Those that the
    /// state does not name were being written by an earlier leader, and are freed.
    pub fn into_broker(self, next_record: RecordNumber, mut temporary: Vec<TrackId>) -> Broker {
        let partitions = self.restore.state.partitions.values();
        let named =
            partitions.flat_map(|one| one.retained.tracks()).filter(|id| id.number().is_some());
        let named = foldhash::HashSet::from_iter(named);
        temporary.retain(|track| !named.contains(track));
        let mut broker = self.restore.finish(next_record);
        let log = &mut broker.state.cx.log;
        log.has_followers = true;
        temporary.into_iter().for_each(|track| log.command(LogCommand::Forget(track)));
        broker
    }
}
