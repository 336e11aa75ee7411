//! openraft's requests to other replicas.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};

use futures_util::{FutureExt, Stream, StreamExt};
use openraft::base::{BoxFuture, BoxStream};
use openraft::errors::{NetworkError, RPCError, ReplicationClosed, StreamingError, Unreachable};
use openraft::network::{
    Backoff, NetBackoff, NetSnapshot, NetStreamAppend, NetTransferLeader, NetVote, RPCOption,
};
use openraft::raft::{
    AppendEntriesRequest, AppendError, AppendResult, ConflictHint, SnapshotResponse,
    TransferLeaderRequest, TransferLeaderResponse, VoteRequest, VoteResponse,
};
use openraft::{LogIdOptionExt, RaftNetworkFactory};

use super::entry::{self, size_of_entry};
use super::followers::Followers;
use super::messages::{Body, Lane};
use super::rpc::{Call, NoAnswer, Rpc};
use super::snapshot::{self, CopyPacer};
use super::storage::{SharedStorage, Snapshot, SnapshotData};
use super::{SnapshotMeta, Types, Vote, executor};
use crate::types::ReplicaId;

/// The limit on the requests that are in flight to one follower.
const MAX_REQUESTS: usize = 64;

/// What the connections to all the other replicas share.
#[derive(Clone)]
pub struct Network {
    pub rpc: Rpc,
    pub storage: SharedStorage,
    pub followers: Rc<RefCell<Followers>>,
    /// The limit on the entries that are in flight to one follower.
    pub window_bytes: Rc<Cell<usize>>,
    pub pacer: CopyPacer,
    /// See [`Options::announces_commits`](super::Options::announces_commits).
    pub announces_commits: bool,
}

pub struct Client {
    network: Network,
    to: ReplicaId,
    lane: Lane,
    /// The snapshot that the replica has installed, with its vote at that time.
    installed: Option<(SnapshotMeta, Vote)>,
}

impl Network {
    fn client(&self, to: ReplicaId, lane: Lane) -> Client {
        Client { network: self.clone(), to, lane, installed: None }
    }
}

impl RaftNetworkFactory<Types> for Network {
    type Network = Client;

    async fn new_client(&mut self, to: ReplicaId, _: &()) -> Client {
        self.client(to, Lane::Entries)
    }

    async fn new_heartbeat_client(&mut self, to: ReplicaId, _: &()) -> Client {
        self.client(to, Lane::Control)
    }
}

impl From<NoAnswer> for RPCError<Types> {
    fn from(error: NoAnswer) -> Self {
        Self::Unreachable(Unreachable::new(&error))
    }
}

impl Client {
    fn call(&self, body: Body) -> Call {
        self.network.rpc.call(self.to, Lane::Control, body, Vec::new())
    }

    async fn ask_for_vote(
        &self,
        request: VoteRequest<Types>,
        is_trial: bool,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        let VoteRequest { vote, last_log_id: last, leadership_transfer_from: handed_over_by } =
            request;
        match self.call(Body::Vote { vote, last, handed_over_by, is_trial }).await? {
            Body::Voted { vote, is_granted, last } => Ok(VoteResponse::new(vote, last, is_granted)),
            other => Err(NoAnswer::unexpected(&other).into()),
        }
    }
}

impl NetBackoff<Types> for Client {
    fn backoff(&self) -> Option<Backoff> {
        None
    }
}

impl NetVote<Types> for Client {
    async fn vote(
        &mut self,
        request: VoteRequest<Types>,
        _: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        self.ask_for_vote(request, false).await
    }

    async fn pre_vote(
        &mut self,
        request: VoteRequest<Types>,
        _: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        self.ask_for_vote(request, true).await
    }
}

impl NetTransferLeader<Types> for Client {
    async fn transfer_leader(
        &mut self,
        request: TransferLeaderRequest<Types>,
        _: RPCOption,
    ) -> Result<TransferLeaderResponse<Types>, RPCError<Types>> {
        let (vote, to, last) =
            (*request.from_leader(), *request.to_node_id(), request.last_log_id().copied());
        self.call(Body::HandOver { vote, to, last }).await?;
        Ok(Ok(()))
    }
}

impl NetSnapshot<Types> for Client {
    type SnapshotData = SnapshotData;

    /// openraft records the position of the snapshot that it has passed in, but the files that are
    /// sent are those of a later moment. So once they are installed, this fails until openraft
    /// passes in the position that the replica really has.
    async fn full_snapshot(
        &mut self,
        vote: Vote,
        asked: Snapshot,
        cancel: impl Future<Output = ReplicationClosed> + 'static,
        _: RPCOption,
    ) -> Result<SnapshotResponse<Types>, StreamingError<Types>> {
        let (meta, their_vote) = match self.installed.take() {
            Some(installed) => installed,
            None => {
                let copy = snapshot::send(&self.network, vote, self.to);
                let sent = futures_lite::future::or(cancel.map(Err), copy.map(Ok)).await?;
                sent.map_err(|error| Unreachable::new(&error))?
            }
        };
        if meta == asked.meta || their_vote > vote {
            return Ok(SnapshotResponse::new(their_vote));
        }
        self.network.storage.borrow_mut().copied = Some(meta.clone());
        self.installed = Some((meta, their_vote));
        Err(NetworkError::new(&NoAnswer("the replica has a later snapshot".into())).into())
    }
}

type Appended = Result<AppendResult<Types>, RPCError<Types>>;

impl NetStreamAppend<Types> for Client {
    fn stream_append<'s, S>(
        &'s mut self,
        input: S,
        _: RPCOption,
    ) -> BoxFuture<'s, Result<BoxStream<'s, Appended>, RPCError<Types>>>
    where
        S: Stream<Item = AppendEntriesRequest<Types>> + Unpin + 'static,
    {
        let appends = Appends {
            client: self,
            input: Some(input),
            sent: VecDeque::new(),
            size_bytes: 0,
            has_begun: false,
        };
        Box::pin(std::future::ready(Ok(appends.boxed_local())))
    }
}

struct Sent {
    call: Call,
    vote: Vote,
    size_bytes: usize,
    is_first: bool,
    /// What the follower had acknowledged when the request was sent.
    matched_below: u64,
}

/// A pipeline of requests to append.
struct Appends<'a, S> {
    client: &'a Client,
    /// `None` once the input has ended, or a request has failed.
    input: Option<S>,
    sent: VecDeque<Sent>,
    size_bytes: usize,
    has_begun: bool,
}

impl<S> Appends<'_, S> {
    fn send(&mut self, request: AppendEntriesRequest<Types>) -> Result<(), NoAnswer> {
        let Client { network, to, lane, .. } = self.client;
        let AppendEntriesRequest { vote, prev_log_id: previous, entries, leader_commit: committed } =
            request;
        let is_first = !std::mem::replace(&mut self.has_begun, true);
        // The next entries or the next heartbeat will tell the follower what is committed. A
        // request for that alone would double the messages of a lone send.
        if entries.is_empty() && !is_first && !network.announces_commits {
            return Ok(());
        }
        let progress = network.followers.borrow_mut().with(vote, *to, |progress| *progress);
        let mut batches = entries.iter().filter_map(entry::batch_of);
        if progress.is_full
            && !progress.is_needed
            && batches.any(|batch| batch.records.has_entries())
        {
            return Err(NoAnswer("the replica's disk is full".into()));
        }
        let groups = entries.iter().map(entry::to_group);
        let (notes, attachments) =
            groups.map(|group| (group.note, group.records.bytes().clone())).unzip();
        let body = Body::Append { vote, previous, committed, notes, is_needed: progress.is_needed };
        let call = network.rpc.call(*to, *lane, body, attachments);
        let size_bytes = entries.iter().map(size_of_entry).sum();
        self.size_bytes += size_bytes;
        self.sent.push_back(Sent {
            call,
            vote,
            size_bytes,
            is_first,
            matched_below: progress.matched_below,
        });
        Ok(())
    }

    fn interpret(&self, sent: &Sent, response: Body) -> Result<AppendResult<Types>, NoAnswer> {
        let Client { network, to, .. } = self.client;
        network.followers.borrow_mut().with(sent.vote, *to, |progress| {
            progress.heard_ms = Some(executor::now_ms());
            match response {
                Body::Appended { last, is_full } => {
                    progress.matched_below = progress.matched_below.max(last.next_index());
                    progress.is_full = is_full;
                    if progress.resumes_from.take_if(|from| *from <= last.next_index()).is_some() {
                        progress.is_rebuilding = false;
                    }
                    Ok(Ok(last))
                }
                Body::Full => {
                    progress.is_full = true;
                    Err(NoAnswer("the replica's disk is full".into()))
                }
                Body::HigherVote(vote) => Ok(Err(AppendError::HigherVote(vote))),
                // The replica's directory has been put back to an earlier state.
                Body::Conflict { at, .. } if at.index < sent.matched_below => {
                    drop(self.client.call(Body::Amnesia));
                    progress.heard_ms = None;
                    Err(NoAnswer("the replica has lost entries that it had acknowledged".into()))
                }
                Body::Conflict { at, hint } if sent.is_first => {
                    let hint = (!hint.is_empty()).then(|| ConflictHint::new(hint));
                    Ok(Err(AppendError::Conflict { log_id: at, hint }))
                }
                Body::Conflict { .. } => Err(NoAnswer("a request has overtaken another".into())),
                other => Err(NoAnswer::unexpected(&other)),
            }
        })
    }
}

impl<S: Stream<Item = AppendEntriesRequest<Types>> + Unpin> Stream for Appends<'_, S> {
    type Item = Appended;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Appended>> {
        let mut failure = None;
        while self.sent.len() < MAX_REQUESTS
            && self.size_bytes < self.client.network.window_bytes.get()
            && let Some(Poll::Ready(next)) =
                self.input.as_mut().map(|input| input.poll_next_unpin(cx))
        {
            failure = next.map(|request| self.send(request).err()).unwrap_or_else(|| {
                self.input = None;
                None
            });
            if failure.is_some() {
                break;
            }
        }
        let outcome = match (failure, self.sent.front_mut()) {
            (Some(failure), _) => Err(failure),
            (None, None) => {
                return if self.input.is_some() { Poll::Pending } else { Poll::Ready(None) };
            }
            (None, Some(oldest)) => {
                let response = ready!(oldest.call.poll_unpin(cx));
                let sent = self.sent.pop_front().expect("it was just polled");
                self.size_bytes -= sent.size_bytes;
                response.and_then(|response| self.interpret(&sent, response))
            }
        };
        if !matches!(outcome, Ok(Ok(_))) {
            self.input = None;
            self.sent.clear();
        }
        Poll::Ready(Some(outcome.map_err(RPCError::from)))
    }
}
