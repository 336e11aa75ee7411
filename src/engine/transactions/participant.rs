//! A partition's part in transactions. It takes a transaction's first batch or commit only once the coordinator has
//! recorded that the partition takes part, so the coordinator's `End` is sure to come.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use super::{
    CallOrigin, CallPurpose, Membership, ProducerState, Recipient, TransactionCall, TransactionOp,
    TransactionReply,
};
use crate::engine::EventKind;
use crate::engine::context::Context;
use crate::engine::context::scheduler::Task;
use crate::engine::partition::Partition;
use crate::engine::partition::groups::{self, Commit};
use crate::engine::persistence::encoding::{Decoder, Encoder};
use crate::engine::persistence::journal::Change;
use crate::engine::producers::store;
use crate::engine::scope::PartitionScope;
use crate::format::{EntryHeader, EpochSequence};
use crate::types::transaction::{Outcome, ProducerEpoch, TransactionId};
use crate::types::{ErrorCode, Offset, Refusal, TopicName, extend_runs};

/// The coordinator is asked about a transaction that has been open for one to two of these periods. It can have
/// lost the transaction in a restore, a repair or a recovery.
pub const INQUIRY_MS: u64 = 5000;
/// The most runs of offsets that a partition's open and aborted transactions may have together.
const MAX_RUNS: usize = 1_000_000;

#[derive(Default)]
struct OpenTransaction {
    producer: Option<ProducerEpoch>,
    entries: Vec<Range<Offset>>,
    commits: BTreeMap<String, Commit>,
    /// Whether the transaction was open at the last round of inquiries.
    is_old: bool,
}

/// A `Join` that the coordinator has yet to answer.
struct Joining {
    ticket: u64,
    /// The transactions that have ended meanwhile. An `End` can overtake the answer.
    ended: BTreeSet<TransactionId>,
}

/// Present while a partition has transactions that are open, or that it is joining.
#[derive(Default)]
pub struct Participant {
    open: BTreeMap<TransactionId, OpenTransaction>,
    /// The transactions that the coordinator has confirmed since the partition was loaded.
    by_producer: BTreeMap<ProducerEpoch, TransactionId>,
    by_first_offset: BTreeMap<Offset, TransactionId>,
    runs: usize,
    joining: BTreeMap<Membership, Joining>,
    inquiry_at_ms: Option<u64>,
}

impl Participant {
    fn open(&mut self, id: TransactionId, producer: Option<ProducerEpoch>) -> &mut OpenTransaction {
        let open = self.open.entry(id).or_default();
        open.producer = open.producer.or(producer);
        open
    }

    fn add_entries(
        &mut self,
        id: TransactionId,
        producer: Option<ProducerEpoch>,
        offsets: Range<Offset>,
    ) {
        let entries = &mut self.open(id, producer).entries;
        let (before, start) = (entries.len(), offsets.start);
        extend_runs(entries, offsets);
        let added = entries.len() - before;
        self.runs += added;
        self.by_first_offset.extend((before == 0).then_some((start, id)));
    }

    fn remove(&mut self, id: TransactionId) -> Option<OpenTransaction> {
        self.joining.values_mut().for_each(|one| _ = one.ended.insert(id));
        let open = self.open.remove(&id)?;
        self.runs -= open.entries.len();
        open.entries.first().map(|first| self.by_first_offset.remove(&first.start));
        open.producer
            .filter(|one| self.by_producer.get(one) == Some(&id))
            .map(|one| self.by_producer.remove(&one));
        Some(open)
    }

    /// The transaction that holds the readers back, and its first offset.
    pub fn oldest(&self) -> Option<(Offset, TransactionId)> {
        self.by_first_offset.first_key_value().map(|(offset, id)| (*offset, *id))
    }

    pub fn encode(&self, out: &mut Encoder) {
        out.numbers([self.open.len() as u64]);
        for (id, OpenTransaction { producer, entries, commits, .. }) in &self.open {
            out.numbers([id.number()]).producer_epoch(*producer);
            out.ranges(entries.len(), entries.iter().cloned());
            out.numbers([commits.len() as u64]);
            commits.iter().for_each(|(group, commit)| commit.encode(out.text(group)));
        }
    }
}

pub fn load(partition: &mut Partition, input: &mut Decoder<'_>) -> Option<()> {
    let participant = partition.participant.insert(Box::default());
    for _ in 0..input.number()? {
        let (id, producer) = (input.transaction()?, input.producer_epoch()?);
        for run in input.ranges()? {
            participant.add_entries(id, producer, Some(run).filter(|run| !run.is_empty())?);
        }
        let commits = input.list(|input| Some((input.text()?, Commit::decode(input)?)))?;
        participant.open(id, producer).commits.extend(commits);
    }
    partition.held_from = participant.oldest().map(|(offset, _)| offset);
    Some(())
}

impl Partition {
    /// The transaction that a batch or a commit belongs to, if the partition has joined it.
    pub fn joined(&self, membership: Membership) -> Option<TransactionId> {
        self.participant.as_ref()?.by_producer.get(&membership.producer).copied()
    }

    /// Whether an open transaction has a commit of the group.
    pub fn has_pending_commit(&self, group: &str) -> bool {
        let mut open = self.participant.iter().flat_map(|one| one.open.values());
        open.any(|one| one.commits.contains_key(group))
    }

    /// Notes that an entry, which has just been appended, is part of a transaction.
    pub fn add_to_transaction(&mut self, id: TransactionId, header: &EntryHeader) {
        let producer = header.producer.and_then(|mark| {
            let epoch = EpochSequence(mark.last_sequence).epoch() as u16;
            Some(ProducerEpoch { id: mark.id.gap_free_number()?, epoch })
        });
        self.participant.get_or_insert_default().add_entries(id, producer, header.offsets());
        self.held_from.get_or_insert(header.first_offset);
    }

    /// Refuses a transaction on a partition that cannot hold its messages back.
    pub fn check_transactional(&self) -> Result<(), Refusal> {
        let what = match self {
            _ if self.rules.routes => "is a router",
            _ if self.non_persistent => "stores no messages",
            _ => return Ok(()),
        };
        Err(Refusal::not_allowed(format!(
            "{} {what}, so it cannot be part of a transaction",
            self.name
        )))
    }
}

/// The transaction to which a new entry is added.
pub fn admit_entry(
    partition: &Partition,
    membership: Membership,
) -> Result<TransactionId, Refusal> {
    let open_runs = partition.participant.as_ref().map_or(0, |one| one.runs);
    if open_runs + partition.retained.aborted.len() >= MAX_RUNS {
        let message = format!(
            "{} has its limit of {MAX_RUNS} runs of uncommitted and aborted messages; shorten its retention",
            partition.name
        );
        return Err(Refusal::new(ErrorCode::LimitExceeded, message));
    }
    find(partition, membership)
}

fn find(partition: &Partition, membership: Membership) -> Result<TransactionId, Refusal> {
    partition.check_transactional()?;
    partition.joined(membership).ok_or_else(has_ended)
}

fn has_ended() -> Refusal {
    Refusal::new(ErrorCode::TransactionClosed, "the transaction has ended; begin another")
}

fn call(scope: &mut PartitionScope, purpose: CallPurpose, coordinator: u32, op: TransactionOp) {
    let origin = CallOrigin { partition: scope.partition.id, purpose };
    scope
        .cx
        .transaction_calls
        .push_back((origin, TransactionCall { to: Recipient::Coordinator(coordinator), op }));
}

/// Asks the coordinator to let the partition join, unless that has been asked already.
pub fn ask_to_join(scope: &mut PartitionScope, membership: Membership) {
    let joining = &mut scope.partition.participant.get_or_insert_default().joining;
    if joining.contains_key(&membership) {
        return;
    }
    let ticket = scope.cx.ids.allocate();
    joining.insert(membership, Joining { ticket, ended: BTreeSet::new() });
    let topic: TopicName =
        scope.partition.name.parse().expect("the catalog has named the partition");
    let op = TransactionOp::Join {
        membership,
        namespace: topic.namespace().clone(),
        partition: scope.partition.id,
    };
    call(scope, CallPurpose::Join { membership, ticket }, membership.producer.coordinator(), op);
}

/// Takes the coordinator's answer to a `Join`. Returns `None` if nothing waits for this answer.
pub fn finish_joining(
    scope: &mut PartitionScope,
    membership: Membership,
    ticket: u64,
    answer: EventKind,
) -> Option<Result<(), Refusal>> {
    let participant = scope.partition.participant.as_mut()?;
    participant.joining.get(&membership).filter(|one| one.ticket == ticket)?;
    let Joining { ended, .. } = participant.joining.remove(&membership)?;
    let outcome = match answer {
        EventKind::Transaction(TransactionReply::Joined(id)) if ended.contains(&id) => {
            Err(has_ended())
        }
        EventKind::Transaction(TransactionReply::Joined(id)) => {
            participant.open(id, Some(membership.producer));
            participant.by_producer.insert(membership.producer, id);
            Ok(())
        }
        EventKind::Refused(refusal) => Err(refusal),
        other => unreachable!("a coordinator answered a join with {other:?}"),
    };
    plan_inquiry(scope.partition, scope.cx);
    Some(outcome)
}

pub fn commit_offset(
    scope: &mut PartitionScope,
    membership: Membership,
    group: String,
    offset: Offset,
    note: String,
) -> Result<(), Refusal> {
    let id = find(scope.partition, membership)?;
    groups::admit_pending(scope, &group, &note)?;
    let commit = Commit { offset, note, time_ms: scope.cx.now().unix_ms };
    let partition = scope.partition.id;
    scope.cx.log.append(Change::PendingCommit {
        partition,
        id,
        group: group.clone(),
        commit: commit.clone(),
    });
    put_pending_commit(scope.partition, id, group, commit);
    Ok(())
}

pub fn put_pending_commit(
    partition: &mut Partition,
    id: TransactionId,
    group: String,
    commit: Commit,
) {
    partition.participant.get_or_insert_default().open(id, None).commits.insert(group, commit);
}

/// Applies a transaction's outcome. Readers may see it at once, since the coordinator's decision is durable.
pub fn end(scope: &mut PartitionScope, id: TransactionId, outcome: Outcome) {
    if apply_end(scope, id, outcome) {
        scope.cx.log.append(Change::EndTransaction { partition: scope.partition.id, id, outcome });
        store::wake_readers(scope.partition, scope.cx);
        scope.touch();
    }
}

/// Returns whether the transaction was open here.
pub fn apply_end(scope: &mut PartitionScope, id: TransactionId, outcome: Outcome) -> bool {
    let Some(participant) = &mut scope.partition.participant else { return false };
    let Some(OpenTransaction { entries, commits, .. }) = participant.remove(id) else {
        return false;
    };
    scope.partition.held_from = participant.oldest().map(|(offset, _)| offset);
    drop_if_idle(scope.partition, scope.cx);
    match outcome {
        Outcome::Commit => {
            commits.into_iter().for_each(|(group, commit)| groups::put(scope, group, Some(commit)))
        }
        Outcome::Abort => scope.partition.retained.abort(entries),
    }
    true
}

/// Aborts a transaction that its coordinator no longer knows.
pub fn finish_inquiry(scope: &mut PartitionScope, id: TransactionId, answer: EventKind) {
    if matches!(answer, EventKind::Refused(refusal) if refusal.code == ErrorCode::TransactionClosed)
    {
        end(scope, id, Outcome::Abort);
    }
}

/// Asks about the transactions that have been open for long.
pub fn run(scope: &mut PartitionScope) {
    let now_ms = scope.cx.now().steady_ms;
    let Some(participant) = &mut scope.partition.participant else { return };
    if participant.inquiry_at_ms.take_if(|at_ms| *at_ms <= now_ms).is_some() {
        let open = participant.open.iter_mut();
        let old =
            open.filter_map(|(id, one)| std::mem::replace(&mut one.is_old, true).then_some(*id));
        for id in Vec::from_iter(old) {
            call(scope, CallPurpose::Inquire(id), id.coordinator(), TransactionOp::Inquire(id));
        }
    }
    plan_inquiry(scope.partition, scope.cx);
}

fn plan_inquiry(partition: &mut Partition, cx: &mut Context) {
    drop_if_idle(partition, cx);
    if let Some(participant) =
        partition.participant.as_mut().filter(|one| one.inquiry_at_ms.is_none())
    {
        let at_ms = *participant.inquiry_at_ms.insert(cx.now().steady_ms + INQUIRY_MS);
        cx.scheduler.set_timer(at_ms, Task::Transactions(partition.id));
    }
}

fn drop_if_idle(partition: &mut Partition, cx: &mut Context) {
    let idle = partition.participant.take_if(|one| one.open.is_empty() && one.joining.is_empty());
    if let Some(at_ms) = idle.and_then(|one| one.inquiry_at_ms) {
        cx.scheduler.cancel_timer(at_ms, Task::Transactions(partition.id));
    }
}

/// Gives up the joins in progress, for a partition that is leaving the shard.
pub fn stop_joining(partition: &mut Partition) {
    partition.participant.iter_mut().for_each(|one| one.joining.clear());
}

pub fn producers(partition: &Partition) -> Vec<ProducerState> {
    let open = partition.participant.iter().flat_map(|one| one.open.values());
    let open_from = BTreeMap::from_iter(
        open.filter_map(|one| Some((one.producer?.id, one.entries.first()?.start))),
    );
    let described = partition.producers.iter().filter_map(|(id, known)| {
        let last = known.history.batches().last()?;
        let producer = ProducerEpoch { id: id.gap_free_number()?, epoch: last.epoch() as u16 };
        Some(ProducerState {
            producer,
            last_sequence: last.number(),
            last_active_ms: known.last_active_ms,
            open_from: open_from.get(&producer.id).copied(),
        })
    });
    described.collect()
}
