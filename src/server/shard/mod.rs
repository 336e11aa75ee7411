//! One shard on the core that runs it: a broker joined to its log. It reaches the outside only
//! through its disk, so the simulation runs it as it is.

pub mod admission_queue;
mod damage;
pub mod mover;
pub mod open;
pub mod syncs;

use std::collections::VecDeque;
use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::{Context, Poll};

use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::future::LocalBoxFuture;
use futures_util::stream::FuturesUnordered;

use super::core::message::{Input, ShardStats};
use super::limits::budget::Credit;
use crate::catalog::Snapshot;
use crate::engine::internal::Directory;
use crate::engine::{Broker, Event, EventKind, LogCommand, Op, PartitionSpec, Restore, SessionId};
use crate::log::{BackupHold, Log, LogError, LogOptions, PendingBackup, backup, count_damage};
use crate::remote::ShardStore;
use crate::runtime::Disk;
use crate::types::{ErrorCode, Now, PartitionId, RecordNumber, Refusal, ShardId};
use admission_queue::AdmissionQueue;
use damage::DamagedAnswers;
use syncs::Syncs;

type BackupReply = Box<dyn FnOnce((backup::Files, BackupHold)) + Send>;

pub enum FilePart {
    Size(u64),
    Bytes(Bytes),
}

/// I/O that waits to be submitted.
#[derive(Clone, Copy, Default)]
pub struct Started {
    pub write: bool,
    pub read: bool,
}

pub struct LocalShard {
    pub id: ShardId,
    /// Identifies this opening of the shard. It is unique across all shards in the process.
    pub incarnation: u64,
    /// Present only in a stateless cluster.
    pub store: Option<ShardStore>,
    pub broker: Broker,
    pub log: Log,
    admission_queue: AdmissionQueue,
    /// Each credit returns to its budget once the records below its number are committed.
    credits: VecDeque<(RecordNumber, Arc<Credit>)>,
    backups: Vec<(PendingBackup, BackupReply)>,
    /// The reads of [`LocalShard::read_file`].
    reads: FuturesUnordered<LocalBoxFuture<'static, ()>>,
    is_full: bool,
    syncs: Syncs,
    /// How many reads have met damage since the shard was opened here.
    pub damaged_reads: u64,
    damaged_answers: DamagedAnswers,
    /// Present if the shard is replicated, in which case this broker leads it.
    pub lead: Option<Lead>,
    /// The partitions that have yet to get their settings. The broker does not run until there are none.
    unintroduced: Vec<PartitionId>,
}

/// What Raft allows the leader of a replicated shard at the moment.
#[derive(Clone, Copy, Default)]
pub struct Lead {
    /// From this time on, another broker may have taken over, so the shard's events are held back.
    pub lease_until_ms: u64,
    /// Whether events are being held back for that reason.
    pub is_waiting_for_lease: bool,
    /// Whether there is no majority without a replica whose disk is full.
    pub lacks_space: bool,
    /// Once set, no request is taken.
    pub is_handing_over: bool,
}

impl LocalShard {
    /// Opens the shard. Also returns the partitions that the log knows of, including deleted ones.
    pub async fn open(
        id: ShardId,
        disk: Rc<dyn Disk>,
        options: LogOptions,
        mut restore: Restore<impl Fn(PartitionId) -> bool>,
    ) -> Result<(Self, Vec<PartitionId>), LogError> {
        let log = Log::open(disk, options, &mut restore).await?;
        let (known, broker) = (restore.partitions(), restore.finish(log.positions().appended));
        Ok((Self::new(id, broker, log), known))
    }

    pub fn new(id: ShardId, broker: Broker, log: Log) -> Self {
        static OPENINGS: AtomicU64 = AtomicU64::new(0);
        Self {
            id,
            incarnation: OPENINGS.fetch_add(1, Ordering::Relaxed),
            store: None,
            broker,
            admission_queue: AdmissionQueue::default(),
            credits: VecDeque::new(),
            backups: Vec::new(),
            reads: FuturesUnordered::new(),
            is_full: false,
            syncs: Syncs::since(log.counters()),
            damaged_reads: 0,
            damaged_answers: DamagedAnswers::default(),
            lead: None,
            unintroduced: Vec::new(),
            log,
        }
    }

    /// Whether the lease is valid, so that the shard's events may be sent. The time must have been read
    /// after the requests that they answer.
    #[inline]
    pub fn may_answer(&mut self, now_ms: impl FnOnce() -> u64) -> bool {
        self.lead.as_mut().is_none_or(|lead| {
            lead.is_waiting_for_lease = lead.lease_until_ms <= now_ms();
            !lead.is_waiting_for_lease
        })
    }

    pub fn is_handing_over(&self) -> bool {
        self.lead.is_some_and(|lead| lead.is_handing_over)
    }

    fn lacks_space(&self) -> bool {
        self.log.is_full() || self.lead.is_some_and(|lead| lead.lacks_space)
    }

    /// Gives the broker the catalog's settings for a partition, if the catalog places it on this
    /// shard.
    pub fn introduce(&mut self, id: PartitionId, catalog: &Snapshot) {
        let Some(found) = catalog.partition(id).filter(|found| found.shard == self.id) else {
            return;
        };
        let is_unmeasured = self.broker.handle_partition(&PartitionSpec {
            budgets: catalog.chain(&found.topic),
            id,
            name: &found.name,
            persistent: found.topic.is_persistent(),
            index: found.index,
            rules: catalog.rules(&found.topic),
            inherited: &found.inherited,
        });
        if is_unmeasured {
            self.broker.measure_storage(id, &self.log);
        }
        if self.broker.needs_replication_clusters(id)
            && !catalog.is_misnamed_for(found.topic.namespace())
        {
            self.broker.set_replication_clusters(id, catalog.replicas(&found.topic));
        }
    }

    /// Updates every partition of a newly opened shard, since the catalog may have changed during
    /// the opening.
    pub fn introduce_all(&mut self, catalog: &Snapshot) {
        self.begin_introductions();
        self.introduce_some(usize::MAX, catalog);
    }

    /// Prepares for [`LocalShard::introduce_some`], which does the same in steps.
    pub fn begin_introductions(&mut self) {
        self.unintroduced = Vec::from_iter(self.broker.partitions().into_iter().rev());
    }

    pub fn is_introduced(&self) -> bool {
        self.unintroduced.is_empty()
    }

    pub fn introduce_some(&mut self, count: usize, catalog: &Snapshot) {
        for _ in 0..count {
            let Some(id) = self.unintroduced.pop() else {
                return self.unintroduced.shrink_to_fit();
            };
            if catalog.keeps_on(self.id, id) {
                self.introduce(id, catalog)
            } else {
                self.broker.handle_deleted(id)
            }
        }
    }

    /// `window_bytes` is present while tenants compete for the core.
    pub fn set_contention(&mut self, window_bytes: Option<usize>) {
        self.admission_queue.set_window(window_bytes);
        self.broker.handle_contention(window_bytes.is_some());
    }

    #[inline]
    pub fn handle(&mut self, session: SessionId, input: Input, now: Now) {
        let can_pass = match &input {
            _ if self.admission_queue.is_open() => self.has_room_for(&input, now),
            Input::Written { .. } | Input::Alive => true,
            _ => {
                input.stored_bytes().is_none()
                    && !self.admission_queue.has_waiting(session)
                    && self.has_room_for(&input, now)
            }
        };
        if can_pass {
            return self.give(session, input, now);
        }
        let share = if let Input::Request(request, _) = &input {
            self.broker.share_of_request(session, request)
        } else {
            Default::default()
        };
        self.admission_queue.push(share, session, input);
    }

    /// Whether the log has room for the input. On a full disk the broker refuses the input, which
    /// needs no room.
    fn has_room_for(&mut self, input: &Input, now: Now) -> bool {
        if matches!(input, Input::Request(request, _) if request.op.may_add_state()) {
            self.log.note_state_change(self.broker.take_state_change());
            return self.is_full || self.log.has_room_for_state();
        }
        input.stored_bytes().is_none_or(|size_bytes| {
            self.pass_commands(now);
            self.is_full || self.log.has_room(size_bytes)
        })
    }

    fn give(&mut self, session: SessionId, input: Input, now: Now) {
        match input {
            Input::Request(request, credit) => {
                let handle = request.handle;
                let appended = self.broker.log().appended();
                let waits = !matches!(request.op, Op::Flow { .. })
                    && self.log.positions().committed < appended;
                self.broker.handle_request(session, request, now);
                credit.iter().for_each(|credit| {
                    self.broker.hold_for_router(session, handle, || credit.clone())
                });
                if let Some(credit) =
                    credit.filter(|_| waits || self.broker.log().appended() > appended)
                {
                    self.hold(credit);
                }
            }
            Input::Written { cost_bytes } => self.broker.handle_written(session, cost_bytes),
            Input::Alive => self.broker.handle_alive(session),
            Input::Disconnect => self.broker.handle_disconnect(session, now),
        }
    }

    /// Keeps `credit` until everything that the broker has appended so far is committed.
    fn hold(&mut self, credit: Arc<Credit>) {
        let until = self.broker.log().appended();
        match self.credits.back_mut() {
            Some((last_until, last)) if Arc::ptr_eq(last, &credit) => *last_until = until,
            _ => self.credits.push_back((until, credit)),
        }
    }

    /// Moves the log and the broker along.
    pub fn poll(
        &mut self,
        cx: &mut Context<'_>,
        directory: &dyn Directory,
        now: Now,
    ) -> Result<Started, LogError> {
        if !self.is_introduced() {
            return Ok(Started::default());
        }
        let mut started = self.poll_log(cx, now)?;
        if self.lacks_space() != self.is_full {
            self.is_full = !self.is_full;
            let message = "the broker's disk is full; consume a backlog, lower retention, delete a topic or add space";
            self.broker
                .handle_pause(self.is_full.then(|| Refusal::new(ErrorCode::Unavailable, message)));
        }

        if self.log.take_denial() {
            self.broker.handle_room(false);
        }
        let committed = self.log.positions().committed;
        self.broker.handle_committed(committed, now);
        while self.credits.pop_front_if(|(until, _)| *until <= committed).is_some() {}
        self.admission_queue.handle_committed(committed);
        // Apply deletions first, so that deleted data no longer counts as stored.
        self.pass_commands(now);
        self.take_answers(cx, now);
        self.broker.maintain(now, &self.log);
        if self.use_room(now) {
            started |= self.poll_log(cx, now)?;
        }
        let read = self.broker.dispatch(directory, now);
        if read {
            self.pass_commands(now);
            self.take_answers(cx, now);
        }
        for (pending, reply) in std::mem::take(&mut self.backups) {
            match self.log.backup_files(&pending) {
                Some(files) => reply(files),
                None => self.backups.push((pending, reply)),
            }
        }
        while !self.reads.is_empty() && self.reads.poll_next_unpin(cx) == Poll::Ready(Some(())) {}
        Ok(Started { write: started, read })
    }

    /// Passes the log's query results to the broker. This also starts new queries.
    fn take_answers(&mut self, cx: &mut Context<'_>, now: Now) {
        while let Some(answer) = self.log.poll_answer(cx) {
            if answer.has_met_damage() {
                self.damaged_reads += 1;
                count_damage();
                if self.lead.is_some() {
                    self.damaged_answers.hold(answer, now.steady_ms);
                    continue;
                }
            }
            self.broker.handle_answer(answer);
        }
        while let Some(answer) = self.damaged_answers.pop_due(now.steady_ms) {
            self.broker.handle_answer(answer);
        }
    }

    fn poll_log(&mut self, cx: &mut Context<'_>, now: Now) -> Result<bool, LogError> {
        self.pass_commands(now);
        self.log.hurry(self.broker.log().awaited());
        self.log.note_state_change(self.broker.take_state_change());
        let mut started = self.log.poll(cx, now.steady_ms)?;
        if self.log.wants_checkpoint() {
            self.log.begin_checkpoint();
            self.broker.begin_checkpoint();
        }
        if let Some(piece) = self.broker.poll_checkpoint(now) {
            self.log.add_to_checkpoint(&piece.bytes, piece.is_last);
            started |= self.log.poll(cx, now.steady_ms)?;
        }
        self.syncs.look(self.log.counters(), now);
        Ok(started)
    }

    /// Resumes work that was waiting for room in the log or for its turn. Returns whether any work
    /// was waiting.
    fn use_room(&mut self, now: Now) -> bool {
        let wanted = self.broker.wanted_room();
        let has_waited = wanted.is_some() || !self.admission_queue.is_empty();
        while let Some((share, session, input)) = self.admission_queue.pop() {
            if !self.has_room_for(&input, now) {
                self.admission_queue.put_back(share, session, input);
                return true;
            }
            let (size_bytes, before) = (input.stored_bytes(), self.broker.log().appended());
            self.give(session, input, now);
            let after = Some(self.broker.log().appended()).filter(|after| *after > before);
            self.admission_queue.given(share, session, size_bytes.zip(after));
        }
        self.log.stop_asking();
        if let Some(size_bytes) = wanted {
            self.pass_commands(now);
            if self.log.has_room(size_bytes) {
                self.broker.handle_room(true);
            }
        }
        has_waited
    }

    fn pass_commands(&mut self, now: Now) {
        while let Some(command) = self.broker.poll_command() {
            match command {
                LogCommand::Append(record) => self.log.append(record, now.steady_ms),
                LogCommand::Ask(query) => self.log.ask(query),
                LogCommand::Forget(track) => self.log.forget(track),
                LogCommand::Trim(track, start) => self.log.trim(track, start),
            }
        }
    }

    pub fn poll_event(&mut self) -> Option<(SessionId, Event)> {
        let (session, mut event) = self.broker.poll_event()?;
        if let EventKind::Described(stats) = &mut event.kind {
            stats.measure(&self.log);
        }
        Some((session, event))
    }

    /// Whether [`LocalShard::poll`] has more to do at once.
    pub fn has_work(&self) -> bool {
        if self.lead.is_some_and(|lead| lead.is_waiting_for_lease) {
            return false;
        }
        // The log is polled a second time after room was asked for, and may have news since.
        self.broker.has_work()
            || self.broker.is_checkpointing()
            || self.lacks_space() != self.is_full
            || self.log.positions().committed > self.broker.log().committed()
            || self.log.has_new_room()
            || self.log.has_paused_work()
            || (self.is_full && self.log.wants_checkpoint())
    }

    /// Whether everything given to the shard is durable, and no write is in progress.
    pub fn is_settled(&self) -> bool {
        self.admission_queue.is_empty() && self.log.is_settled()
    }

    /// `reply` gets the files to copy. They stay as they are until the hold is dropped.
    pub fn begin_backup(&mut self, reply: BackupReply, now: Now) {
        self.pass_commands(now);
        self.backups.push((self.log.begin_backup(self.broker.encode_state()), reply));
    }

    /// Reads from a file of a backup, or with `None` finds the file's size.
    pub fn read_file(
        &mut self,
        name: String,
        part: Option<(u64, usize)>,
        reply: impl FnOnce(io::Result<FilePart>) + 'static,
    ) {
        let disk = self.log.disk().clone();
        let read = async move {
            let Some((position, size_bytes)) = part else {
                return disk.size_bytes(&name).await.map(FilePart::Size);
            };
            disk.open_for_reading(&name)
                .await?
                .read(position, size_bytes)
                .await
                .map(FilePart::Bytes)
        };
        self.reads.push(Box::pin(async { reply(read.await) }));
    }

    /// Whether every request that the shard has taken is committed.
    pub fn has_committed_all(&self) -> bool {
        self.admission_queue.is_empty() && self.broker.log().is_all_committed()
    }

    pub fn deadline_ms(&self) -> Option<u64> {
        [self.log.deadline_ms(), self.broker.deadline_ms(), self.damaged_answers.deadline_ms()]
            .into_iter()
            .flatten()
            .min()
    }

    pub fn stats(&self, now: Now) -> ShardStats {
        let (broker, log) = (self.broker.counters(), self.log.counters());
        ShardStats {
            shard: self.id.0,
            is_disk_full: self.is_full,
            messages_in: broker.messages_in,
            messages_out: broker.messages_out,
            messages_expired: broker.expired_messages,
            transactions_committed: broker.committed_transactions,
            transactions_aborted: broker.aborted_transactions,
            transactions_timed_out: broker.timed_out_transactions,
            messages_evicted: broker.evicted_messages,
            duplicate_batches: broker.duplicate_batches,
            groups: log.groups,
            written_bytes: log.written_bytes,
            zeroed_bytes: log.zeroed_bytes,
            delivered_bytes: broker.delivered_bytes,
            copied_to_log_bytes: log.copied_bytes,
            copied_from_disk_bytes: broker.cold_read_bytes,
            cache_bytes: broker.cache_bytes,
            send_queue_bytes: broker.send_queue_bytes,
            damaged_reads: self.damaged_reads,
            sync_latency: self.syncs.latency,
            sync_waiting_us: self.syncs.waiting_us(now),
            publish_latency: broker.publish_latency,
        }
    }
}
