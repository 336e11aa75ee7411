//! Brings a replica up to date by copying the leader's files, when the Raft log no longer has the
//! entries that the replica lacks.
//!
//! A copy can take hours, and holding all files for that long could fill the leader's disk. So the
//! leader copies in rounds while it goes on reclaiming, and holds its files only for the last round.

use std::cell::Cell;
use std::hash::BuildHasher;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use bytes::Bytes;
use foldhash::quality::FixedState;
use futures_util::lock::Mutex;
use openraft::LogIdOptionExt;
use openraft::raft::{AppendEntriesRequest, AppendError};

use super::history::History;
use super::messages::{Body, Lane, Offer};
use super::network::Network;
use super::rpc::NoAnswer;
use super::storage::{self, SharedStorage, SnapshotData};
use super::{Raft, SnapshotMeta, Vote, executor};
use crate::log::{Incoming, Log, LogError, LogOptions, Snapshot, SnapshotFile};
use crate::types::ReplicaId;

const PIECE_BYTES: usize = 1 << 20;
/// The round in which no more than this is missing is the last one, as is the round `MAX_ROUNDS`.
const LAST_ROUND_PIECES: u64 = 256;
const MAX_ROUNDS: u32 = 4;
/// How often the last round is tried with the same files. Installing them can outlast a request.
const MAX_TRIES: u32 = 10;
const RETRY_MS: u64 = 200;
const POLL_MS: u64 = 5;

/// Limits the rate at which all the leaders of a broker together send snapshots.
#[derive(Clone, Debug)]
pub struct CopyPacer {
    bytes_per_second: u64,
    /// When the bytes that have been sent so far are paid for, in microseconds.
    paid_us: Arc<AtomicU64>,
}

impl CopyPacer {
    pub fn new(bytes_per_second: u64) -> Self {
        Self { bytes_per_second: bytes_per_second.max(1), paid_us: Arc::default() }
    }

    async fn pay(&self, size_bytes: usize) {
        let (now_us, cost_us) =
            (executor::now_ms() * 1000, size_bytes as u64 * 1_000_000 / self.bytes_per_second);
        // Timers are coarse, so a sender may catch up on a little of the past.
        self.paid_us.fetch_max(now_us.saturating_sub(20_000), Ordering::Relaxed);
        let due_us = self.paid_us.fetch_add(cost_us, Ordering::Relaxed);
        executor::sleep(due_us.saturating_sub(now_us) / 1000).await;
    }
}

/// One round of a copy.
struct Round<'a> {
    network: &'a Network,
    to: ReplicaId,
    snapshot: Snapshot,
    offer: Offer,
}

/// Marks a follower as being rebuilt, until it has installed the snapshot or the copy has failed.
struct Rebuilding<'a>(&'a Network, Vote, ReplicaId);

impl Rebuilding<'_> {
    fn set(&self, is_rebuilding: bool, resumes_from: Option<u64>) {
        self.0.followers.borrow_mut().with(self.1, self.2, |progress| {
            (progress.is_rebuilding, progress.resumes_from) = (is_rebuilding, resumes_from);
        });
    }
}

/// Sends a snapshot. Returns its position, and the replica's vote after installing or refusing it.
pub async fn send(
    network: &Network,
    vote: Vote,
    to: ReplicaId,
) -> Result<(SnapshotMeta, Vote), NoAnswer> {
    // Listing the files costs a read of the checkpoint, which is wasted on a replica that is down.
    let probe =
        Body::Append { vote, previous: None, committed: None, notes: Vec::new(), is_needed: false };
    network.rpc.call(to, Lane::Snapshots, probe, Vec::new()).await?;
    let rebuilding = Rebuilding(network, vote, to);
    let mut rounds = 1..MAX_ROUNDS;
    loop {
        let mut round = Round::begin(network, vote, to).await?;
        rebuilding.set(true, Some(round.snapshot.next_index));
        let had = match round.offer().await? {
            Ok(had) => had,
            Err(their_vote) => return Ok((round.meta(), their_vote)),
        };
        let missing = round
            .offer
            .files
            .iter()
            .zip(&had)
            .map(|(file, had)| file.size_bytes.saturating_sub(*had));
        if missing.sum::<u64>() <= LAST_ROUND_PIECES * network.piece_bytes() as u64
            || rounds.next().is_none()
        {
            return round.finish(had).await.map(|their_vote| (round.meta(), their_vote));
        }
        rebuilding.set(true, None);
        round.snapshot.release();
        round.copy(had, false).await?;
    }
}

impl Network {
    fn piece_bytes(&self) -> usize {
        PIECE_BYTES.min(self.window_bytes.get())
    }

    fn unreadable(&self, error: LogError) -> NoAnswer {
        self.storage.borrow_mut().note_read_failure(&error);
        NoAnswer(error.to_string())
    }
}

impl<'a> Round<'a> {
    async fn begin(network: &'a Network, vote: Vote, to: ReplicaId) -> Result<Self, NoAnswer> {
        let (storage, unreadable) = (&network.storage, |error| network.unreadable(error));
        let mut pending =
            storage.visit(|log| log.begin_snapshot()).await.load().await.map_err(unreadable)?;
        let (mut snapshot, meta) = loop {
            let own = storage.clone();
            let list = move |log: &mut Log| {
                let snapshot = log.list_snapshot(pending)?;
                let meta = own.borrow().history.below(snapshot.next_index);
                Ok((snapshot, meta))
            };
            match storage.visit(list).await {
                Ok(listed) => break listed,
                Err(again) => pending = again,
            }
            executor::sleep(POLL_MS).await;
        };
        // A deposed leader's log may go on with entries that its vote cannot stand for.
        if storage.borrow().vote != Some(vote) {
            return Err(NoAnswer("this replica no longer leads".into()));
        }
        let mut files = snapshot.files().await.map_err(unreadable)?;
        // A replica goes on writing to a segment that it has been sent, so two leaders can have different files
        // with one salt. A copy must not resume with the other leader's file.
        let leader = (vote.leader_id.term, vote.leader_id.node_id);
        for file in &mut files {
            file.identity = FixedState::default().hash_one((file.identity, leader));
        }

        let offer = Offer { vote, last: meta.last_log_id, membership: meta.last_membership, files };
        Ok(Self { network, to, snapshot, offer })
    }

    fn meta(&self) -> SnapshotMeta {
        self.offer.meta()
    }

    async fn call(&self, body: Body, attachments: Vec<Bytes>) -> Result<Body, NoAnswer> {
        self.network.rpc.call(self.to, Lane::Snapshots, body, attachments).await
    }

    /// Returns how much of each file the replica has, or its vote if it wants none.
    async fn offer(&self) -> Result<Result<Vec<u64>, Vote>, NoAnswer> {
        match self.call(Body::Offer(self.offer.clone()), Vec::new()).await? {
            Body::Has(had) if had.len() == self.offer.files.len() => Ok(Ok(had)),
            Body::Installed(vote) => Ok(Err(vote)),
            other => Err(NoAnswer::unexpected(&other)),
        }
    }

    async fn copy(&self, had: Vec<u64>, is_last: bool) -> Result<(), NoAnswer> {
        let files = self.offer.files.iter().zip(had).enumerate();
        for (index, (file, mut position)) in
            files.filter(|(index, _)| is_last || self.snapshot.is_lasting(*index))
        {
            while position < file.size_bytes {
                let read = self.snapshot.read(index, position, self.network.piece_bytes()).await;
                let Some(blocks) = read.map_err(|error| self.network.unreadable(error))? else {
                    break;
                };
                let size_bytes = blocks.len();
                self.network.pacer.pay(size_bytes).await;
                self.call(Body::Blocks { file: file.clone(), position }, vec![blocks.into()])
                    .await?;
                position += size_bytes as u64;
            }
        }
        Ok(())
    }

    async fn finish(&self, had: Vec<u64>) -> Result<Vote, NoAnswer> {
        let (mut had, mut tries) = (Some(had), 1..MAX_TRIES);
        loop {
            let attempt = async {
                match if let Some(had) = had.take() { Ok(had) } else { self.offer().await? } {
                    Ok(had) => self.copy(had, true).await?,
                    Err(vote) => return Ok(vote),
                }
                match self.call(Body::Install(self.offer.clone()), Vec::new()).await? {
                    Body::Installed(vote) => Ok(vote),
                    other => Err(NoAnswer::unexpected(&other)),
                }
            };
            match attempt.await {
                Err(_) if tries.next().is_some() => executor::sleep(RETRY_MS).await,
                outcome => return outcome,
            }
        }
    }
}

impl Offer {
    fn meta(&self) -> SnapshotMeta {
        SnapshotMeta { last_log_id: self.last, last_membership: self.membership.clone() }
    }
}

/// The receiving end.
pub struct Receiver {
    storage: SharedStorage,
    options: LogOptions,
    incoming: Mutex<Incoming>,
    /// While this is set, the replica takes no entries. Any that reached past the snapshot would be
    /// acknowledged, and then lost with the old files.
    pub is_installing: Cell<bool>,
    /// Counts the snapshots that have been installed.
    pub installed: Cell<u64>,
    /// When a leader last sent a part of a snapshot that has not been installed.
    receiving_ms: Cell<Option<u64>>,
}

impl Receiver {
    /// How long the files of an unfinished copy are kept for it to resume.
    const PATIENCE_MS: u64 = 10 * 60_000;

    pub fn new(storage: SharedStorage, options: LogOptions, incoming: Incoming) -> Self {
        let (is_installing, installed, receiving_ms) = Default::default();
        Self { storage, options, incoming: incoming.into(), is_installing, installed, receiving_ms }
    }

    /// Returns the replica's vote if it refuses the snapshot or has its last entry already.
    async fn decline(&self, raft: &Raft, offer: &Offer) -> Result<Option<Vote>, NoAnswer> {
        let probe = AppendEntriesRequest {
            vote: offer.vote,
            prev_log_id: offer.last,
            entries: Vec::new(),
            leader_commit: None,
        };
        Ok(match raft.append_entries(probe).await.map_err(|error| NoAnswer(error.to_string()))? {
            Ok(_) => Some(offer.vote),
            Err(AppendError::HigherVote(vote)) => Some(vote),
            Err(AppendError::Conflict { .. }) => None,
        })
    }

    pub async fn handle_offer(&self, raft: &Raft, offer: Offer) -> Result<Body, NoAnswer> {
        let mut incoming = self.incoming.lock().await;
        if let Some(vote) = self.decline(raft, &offer).await? {
            return Ok(Body::Installed(vote));
        }
        self.receiving_ms.set(Some(executor::now_ms()));
        let outcome = incoming.expect(&offer.files).await;
        if outcome.as_ref().is_err_and(LogError::is_out_of_space)
            && self.storage.visit(|log| log.live_bytes() > 0).await
        {
            let why = "it has fallen behind the log, and its disk has no room for a second copy";
            self.storage.borrow_mut().damage.get_or_insert_with(|| why.into());
        }
        outcome.map(Body::Has).map_err(|error| NoAnswer(error.to_string()))
    }

    pub async fn handle_blocks(
        &self,
        file: &SnapshotFile,
        position: u64,
        blocks: &[u8],
    ) -> Result<Body, NoAnswer> {
        let mut incoming = self.incoming.lock().await;
        self.receiving_ms.set(Some(executor::now_ms()));
        match incoming.write(file, position, blocks).await {
            Ok(true) => Ok(Body::Done),
            Ok(false) => Err(NoAnswer("the replica expects other blocks".into())),
            Err(error) => Err(NoAnswer(error.to_string())),
        }
    }

    pub async fn handle_install(
        self: &Rc<Self>,
        raft: &Raft,
        offer: Offer,
    ) -> Result<Body, NoAnswer> {
        let mut incoming = self.incoming.lock().await;
        self.is_installing.set(true);
        let install = async {
            if let Some(vote) = self.decline(raft, &offer).await? {
                return Ok(vote);
            }
            if !incoming.has_all(&offer.files) {
                return Err(NoAnswer("the replica lacks a part of the snapshot".into()));
            }
            let whole = incoming.take();
            let exchange = Box::pin(self.clone().exchange(whole, offer.last.next_index()));
            let snapshot =
                storage::Snapshot { meta: offer.meta(), snapshot: SnapshotData(Some(exchange)) };
            let installed = raft.install_full_snapshot(offer.vote, snapshot).await;
            installed.map(|response| response.vote).map_err(|error| NoAnswer(error.to_string()))
        };
        let outcome = install.await;
        self.is_installing.set(false);
        outcome.map(Body::Installed)
    }

    /// Closes the log, and opens the received files in its place.
    async fn exchange(self: Rc<Self>, incoming: Incoming, next_index: u64) -> Result<(), LogError> {
        let storage = &self.storage;
        storage.flush().await;
        storage.visit(Log::close).await;
        while !storage.visit(|log| log.has_closed()).await {
            executor::sleep(POLL_MS).await;
        }
        storage.borrow_mut().is_log_retired = true;
        self.installed.set(self.installed.get() + 1);
        let disk = incoming.commit().await?;
        let (mut new, recovered) =
            Log::open_replica(disk.clone(), self.options, storage.summarize()).await?;
        let (history, tail) = History::recover(&new, recovered)
            .ok_or_else(|| LogError::NewerRecord { path: disk.path("") })?;
        if history.last.next_index() != next_index {
            return Err(LogError::damaged(
                &*disk,
                "",
                "the snapshot that it has received is cut short",
            ));
        }
        new.commit_entries(next_index);
        let own = storage.clone();
        storage
            .visit(move |log| {
                *log = new;
                let storage = &mut *own.borrow_mut();
                storage.load(history, tail, next_index);
                (storage.is_log_retired, storage.damage) = (false, None);
            })
            .await;
        self.receiving_ms.set(None);
        Ok(())
    }

    /// Frees the space of a copy that has been given up.
    pub fn tidy(self: &Rc<Self>, now_ms: u64) {
        if self.receiving_ms.get().is_some_and(|last_ms| last_ms + Self::PATIENCE_MS < now_ms) {
            self.receiving_ms.set(None);
            let this = self.clone();
            executor::spawn(async move {
                if let Err(error) = this.incoming.lock().await.discard().await {
                    tracing::warn!("{error}");
                }
            });
        }
    }
}
