//! Answers the requests of other replicas.

use std::rc::Rc;

use bytes::Bytes;
use futures_util::FutureExt;
use openraft::async_runtime::WatchReceiver;
use openraft::raft::{AppendEntriesRequest, AppendError, TransferLeaderRequest, VoteRequest};
use openraft::{LogIdOptionExt, ReadPolicy};

use super::messages::{Body, Message};
use super::rpc::{NoAnswer, Rpc};
use super::snapshot::Receiver;
use super::storage::SharedStorage;
use super::{HEARTBEAT_MS, LogId, Raft, Types, Vote, entry, executor};
use crate::log::{EncodedRecords, LogError, VoteFile};

pub struct Responder {
    pub raft: Raft,
    pub rpc: Rpc,
    pub storage: SharedStorage,
    pub receiver: Rc<Receiver>,
}

fn refused(why: impl ToString) -> NoAnswer {
    NoAnswer(why.to_string())
}

impl Responder {
    /// Answers in a task. Requests reach openraft in the order of these calls.
    pub fn handle(self: &Rc<Self>, mut request: Message) {
        let this = self.clone();
        executor::spawn(async move {
            let body = std::mem::replace(&mut request.head.body, Body::Done);
            let answer = this.answer(body, std::mem::take(&mut request.attachments)).await;
            this.rpc.respond(&request, answer.unwrap_or_else(|NoAnswer(why)| Body::Refused(why)));
        });
    }

    async fn answer(&self, body: Body, attachments: Vec<Bytes>) -> Result<Body, NoAnswer> {
        let Self { raft, receiver, .. } = self;
        match body {
            Body::Append { vote, previous, committed, notes, is_needed } => {
                let parts = (previous.next_index()..).zip(&notes).zip(attachments);
                let entries = parts.map(|((index, note), records)| {
                    entry::from_parts(index, note, EncodedRecords::verify(records)?)
                });
                let entries =
                    entries.collect::<Option<Vec<_>>>().filter(|all| all.len() == notes.len());
                let entries = entries
                    .ok_or_else(|| refused("an entry is damaged, or needs a newer Geminga"))?;
                let request = AppendEntriesRequest {
                    vote,
                    prev_log_id: previous,
                    entries,
                    leader_commit: committed,
                };
                self.append(request, is_needed).await
            }
            Body::Vote { vote, last, handed_over_by, is_trial } => {
                let request = VoteRequest {
                    vote,
                    last_log_id: last,
                    leadership_transfer_from: handed_over_by,
                };
                let response =
                    if is_trial { raft.pre_vote(request).await } else { raft.vote(request).await };
                let response = response.map_err(refused)?;
                Ok(Body::Voted {
                    vote: response.vote,
                    is_granted: response.vote_granted,
                    last: response.last_log_id,
                })
            }
            Body::HandOver { vote, to, last } => {
                let handled =
                    raft.handle_transfer_leader(TransferLeaderRequest::new(vote, to, last)).await;
                handled.map_err(refused)?.map_err(refused).map(|()| Body::Done)
            }
            Body::ReadIndex => self.read_index().await.map(Body::CommittedBelow),
            // These are rare, and boxed so that they do not enlarge the task of every append.
            Body::Offer(offer) => Box::pin(receiver.handle_offer(raft, offer)).await,
            Body::Blocks { file, position } => {
                let blocks =
                    attachments.first().ok_or_else(|| refused("the blocks are missing"))?;
                Box::pin(receiver.handle_blocks(&file, position, blocks)).await
            }
            Body::Install(offer) => Box::pin(receiver.handle_install(raft, offer)).await,
            Body::Amnesia => Box::pin(self.retire()).await,
            other => Err(NoAnswer::unexpected(&other)),
        }
    }

    async fn append(
        &self,
        request: AppendEntriesRequest<Types>,
        is_needed: bool,
    ) -> Result<Body, NoAnswer> {
        if self.receiver.is_installing.get() {
            return Err(refused("the replica is installing a snapshot"));
        }
        // Messages would use up the space that a full disk keeps for freeing space.
        let mut batches = request.entries.iter().filter_map(entry::batch_of);
        if self.storage.borrow().is_full
            && !is_needed
            && batches.any(|batch| batch.records.has_entries())
        {
            return Ok(Body::Full);
        }
        let heartbeat = request.entries.is_empty().then_some((request.vote, request.prev_log_id));
        let append = self.raft.append_entries(request);
        let outcome = match heartbeat {
            Some((vote, previous)) => {
                futures_lite::future::or(
                    append,
                    self.has_renewed_lease(vote, previous).map(|()| Ok(Ok(previous))),
                )
                .await
            }
            None => append.await,
        };
        Ok(match outcome.map_err(refused)? {
            Ok(last) => Body::Appended { last, is_full: self.storage.borrow().is_full },
            Err(AppendError::HigherVote(vote)) => Body::HigherVote(vote),
            Err(AppendError::Conflict { log_id, hint }) => Body::Conflict {
                at: log_id,
                hint: hint.map(|hint| hint.log_ids).unwrap_or_default(),
            },
        })
    }

    /// Returns once openraft has taken a heartbeat that claims nothing beyond what is durable. openraft's own
    /// answer waits for all writes in flight, so a slow disk would cost the leader its lease.
    async fn has_renewed_lease(&self, vote: Vote, previous: Option<LogId>) {
        let since = <executor::Instant as openraft::Instant>::now();
        loop {
            executor::sleep(HEARTBEAT_MS / 10).await;
            let (metrics, storage) = (self.raft.metrics(), self.storage.borrow());
            let metrics = metrics.borrow_watched();
            let has_heard = metrics.last_leader_contact.is_some_and(|at| at.into_inner() >= since);
            if has_heard
                && metrics.vote == vote
                && storage.vote == Some(vote)
                && storage.is_durable(previous)
            {
                return;
            }
        }
    }

    /// Confirms with a majority that this replica leads, and returns the end of what is committed.
    pub async fn read_index(&self) -> Result<u64, NoAnswer> {
        let read = self.raft.ensure_linearizable(ReadPolicy::ReadIndex).await.map_err(refused)?;
        Ok(read.log_id().index + 1)
    }

    /// Makes sure that a replica which has forgotten what it acknowledged never votes again.
    async fn retire(&self) -> Result<Body, NoAnswer> {
        let disk = self.storage.visit(|log| log.disk().clone()).await;
        let what =
            "it lacks entries that it had acknowledged, so an older copy has taken its place";
        let removed = VoteFile::remove(&*disk).await;
        self.storage.fail(removed.err().unwrap_or_else(|| LogError::damaged(&*disk, "", what)));
        Ok(Body::Done)
    }
}
