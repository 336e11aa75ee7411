//! A partition's part in transactions. It takes a transaction's first batch, ack or commit only once the coordinator has
//! recorded that the partition takes part, so the coordinator's `End` is sure to come.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use super::recent::Recent;
use super::{
    CallOrigin, CallPurpose, Membership, PendingAckStats, ProducerState, Recipient, RoleId,
    TransactionCall, TransactionOp, TransactionPart, TransactionReply, acks,
};
use crate::engine::context::Context;
use crate::engine::context::scheduler::Task;
use crate::engine::partition::Partition;
use crate::engine::partition::groups::{self, Commit};
use crate::engine::persistence::encoding::{Decoder, Encoder};
use crate::engine::persistence::journal::Change;
use crate::engine::producers::store;
use crate::engine::retention::backlog_quota;
use crate::engine::scope::{PartitionScope, Subscriptions};
use crate::engine::subscriptions::SubscriptionId;
use crate::engine::{Batch, EventKind};
use crate::format::{EntryHeader, EpochSequence};
use crate::log::Record;
use crate::types::transaction::{Outcome, ProducerEpoch, TransactionId};
use crate::types::{ErrorCode, Offset, Refusal, TopicName};

/// The coordinator is asked about a transaction that has been open for one to two of these periods. It can have
/// lost the transaction in a restore, a repair or a recovery.
pub const INQUIRY_MS: u64 = 5000;
/// The most runs of offsets, of messages and of acks, that a partition's open and aborted transactions may have.
const MAX_RUNS: usize = 1_000_000;
/// A resend is recognised among this many of a transaction's last entries.
const KEPT_FINGERPRINTS: usize = 1 << 15;

#[derive(Default)]
struct OpenTransaction {
    producer: Option<ProducerEpoch>,
    /// The role that the coordinator has confirmed since the partition was loaded.
    role: Option<RoleId>,
    /// Runs of entries, each with the bytes that it takes in the log.
    entries: Vec<(Range<Offset>, u64)>,
    /// The first offsets of the entries whose producers need not number them.
    fingerprints: Recent<u64, Offset, KEPT_FINGERPRINTS>,
    /// The subscriptions whose cursors have pending acks of the transaction, and how many runs it has acked.
    subscriptions: BTreeSet<String>,
    ack_runs: usize,
    commits: BTreeMap<String, Commit>,
    /// Whether the transaction was open at the last round of inquiries.
    is_old: bool,
}

impl OpenTransaction {
    fn first_offset(&self) -> Option<Offset> {
        self.entries.first().map(|(run, _)| run.start)
    }

    fn size_bytes(&self) -> u64 {
        self.entries.iter().map(|(_, size_bytes)| size_bytes).sum()
    }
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
    /// The bytes that the entries of the open transactions take in the log.
    size_bytes: u64,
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
        size_bytes: u64,
    ) {
        let entries = &mut self.open(id, producer).entries;
        let (before, start) = (entries.len(), offsets.start);
        match entries.last_mut() {
            Some((last, last_bytes)) if last.end == start => {
                (last.end, *last_bytes) = (offsets.end, *last_bytes + size_bytes)
            }
            _ => entries.push((offsets, size_bytes)),
        }
        let added = entries.len() - before;
        self.runs += added;
        self.size_bytes += size_bytes;
        self.by_first_offset.extend((before == 0).then_some((start, id)));
    }

    fn remove(&mut self, id: TransactionId) -> Option<OpenTransaction> {
        self.joining.values_mut().for_each(|one| _ = one.ended.insert(id));
        let open = self.open.remove(&id)?;
        self.runs -= open.entries.len() + open.ack_runs;
        self.size_bytes -= open.size_bytes();
        open.first_offset().map(|first| self.by_first_offset.remove(&first));
        open.producer
            .filter(|one| self.by_producer.get(one) == Some(&id))
            .map(|one| self.by_producer.remove(&one));
        Some(open)
    }

    fn oldest(&self) -> Option<(Offset, TransactionId)> {
        self.by_first_offset.first_key_value().map(|(offset, id)| (*offset, *id))
    }

    pub fn open_count(&self) -> usize {
        self.open.len()
    }
}

/// What an open transaction has acked on the partition's subscriptions.
fn pending_acks(
    partition: &Partition,
    subscriptions: &Subscriptions,
    id: TransactionId,
    open: &OpenTransaction,
) -> Vec<PendingAckStats> {
    let of_subscription = |name: &String| {
        let pending = subscriptions[partition.subscriptions.get(name)?].cursor.pending()?;
        Some(PendingAckStats {
            subscription: name.clone(),
            ranges: pending.of(id)?.iter().cloned().collect(),
            is_cumulative: pending.cumulative().is_some_and(|(owner, _)| owner == id),
        })
    };
    open.subscriptions.iter().filter_map(of_subscription).collect()
}

pub fn encode(
    out: &mut Encoder,
    partition: &Partition,
    participant: &Participant,
    subscriptions: &Subscriptions,
) {
    out.numbers([participant.open.len() as u64]);
    for (id, open) in &participant.open {
        let OpenTransaction { producer, entries, commits, fingerprints, .. } = open;
        out.numbers([id.number()]).producer_epoch(*producer);
        out.sized_ranges(entries);
        out.numbers([commits.len() as u64]);
        commits.iter().for_each(|(group, commit)| commit.encode(out.text(group)));
        out.numbers([fingerprints.count() as u64]);
        fingerprints
            .iter()
            .for_each(|(fingerprint, offset)| _ = out.numbers([fingerprint, offset]));
        let acks = pending_acks(partition, subscriptions, *id, open);
        out.numbers([acks.len() as u64]);
        for PendingAckStats { subscription, ranges, is_cumulative } in acks {
            out.text(&subscription).numbers([is_cumulative.into()]).ranges(ranges.len(), ranges);
        }
    }
}

/// Call once the partition's subscriptions have been loaded.
pub fn load(scope: &mut PartitionScope, input: &mut Decoder<'_>) -> Option<()> {
    for _ in 0..input.number()? {
        let participant = scope.partition.participant.get_or_insert_default();
        let (id, producer) = (input.transaction()?, input.producer_epoch()?);
        for (run, size_bytes) in input.sized_ranges()? {
            participant.add_entries(id, producer, run, size_bytes);
        }
        scope.partition.held_from = participant.oldest().map(|(offset, _)| offset);
        let open = participant.open(id, producer);
        open.commits.extend(input.list(|input| Some((input.text()?, Commit::decode(input)?)))?);
        for _ in 0..input.number()? {
            open.fingerprints.insert(input.number()?, input.number()?);
        }
        for _ in 0..input.number()? {
            let subscription = scope.named(&input.text()?).ok()?;
            let is_cumulative = input.number()? != 0;
            acks::put(&mut scope.subscription(subscription), id, &input.ranges()?, is_cumulative)?;
        }
    }
    Some(())
}

impl Partition {
    /// The transaction that a batch, an ack or a commit belongs to, if the partition has joined it.
    pub fn joined(&self, membership: Membership) -> Option<TransactionId> {
        let participant = self.participant.as_ref()?;
        match membership {
            Membership::Producer(producer, _) => participant.by_producer.get(&producer).copied(),
            Membership::Role(id, role) => {
                (participant.open.get(&id)?.role == Some(role)).then_some(id)
            }
            Membership::Routed(id) => participant.open.contains_key(&id).then_some(id),
        }
    }

    /// The first offset of the open transaction that holds the readers back, and its id.
    pub fn blocking_transaction(&self) -> Option<(Offset, TransactionId)> {
        self.participant.as_ref()?.oldest().filter(|(offset, _)| *offset < self.committed)
    }

    /// Like `blocking_transaction`, if a reader at `position` has no message left before it.
    pub fn transaction_reached_at(&self, position: Offset) -> Option<(Offset, TransactionId)> {
        self.blocking_transaction()
            .filter(|(offset, _)| self.retained.next_kept(position) >= *offset)
    }

    /// The first offset of the batch, if its transaction has stored it already.
    pub fn resent_in_transaction(&self, batch: &Batch) -> Option<Offset> {
        let id = self.joined(batch.transaction?)?;
        let fingerprint = batch.layout().fingerprint(&batch.body, batch.checksum)?;
        self.participant.as_ref()?.open.get(&id)?.fingerprints.get(fingerprint)
    }

    /// Notes that a transaction has acked `runs` more runs of offsets on a subscription.
    pub(super) fn add_acks_to_transaction(
        &mut self,
        id: TransactionId,
        subscription: &str,
        runs: usize,
    ) {
        let participant = self.participant.get_or_insert_default();
        participant.runs += runs;
        let open = participant.open(id, None);
        open.ack_runs += runs;
        if !open.subscriptions.contains(subscription) {
            open.subscriptions.insert(subscription.into());
        }
    }

    /// The oldest open transaction that has a commit of the group.
    pub fn pending_commit_of(&self, group: &str) -> Option<TransactionId> {
        let mut open = self.participant.iter().flat_map(|one| &one.open);
        open.find(|(_, one)| one.commits.contains_key(group)).map(|(id, _)| *id)
    }

    /// Drops the group's commits that open transactions made before a time. As in Kafka, the commit that was sent
    /// last counts, and not the one whose transaction ends last.
    pub fn drop_pending_commits(&mut self, group: &str, before_ms: u64) {
        for open in self.participant.iter_mut().flat_map(|one| one.open.values_mut()) {
            if open.commits.get(group).is_some_and(|commit| commit.time_ms < before_ms) {
                open.commits.remove(group);
            }
        }
    }

    /// The oldest open transaction that holds messages back, by sending, acking or committing for a group.
    pub fn oldest_holding_transaction(&self) -> Option<TransactionId> {
        let mut open = self.participant.iter().flat_map(|one| &one.open);
        open.find(|(_, one)| {
            !(one.entries.is_empty() && one.subscriptions.is_empty() && one.commits.is_empty())
        })
        .map(|(id, _)| *id)
    }

    /// The runs of offsets that open transactions have written.
    pub fn open_runs(&self) -> impl Iterator<Item = Range<Offset>> {
        let open = self.participant.iter().flat_map(|one| one.open.values());
        open.flat_map(|one| &one.entries).map(|(run, _)| run.clone())
    }

    /// The bytes that the entries of open transactions take in the log.
    pub fn open_bytes(&self) -> u64 {
        self.participant.as_ref().map_or(0, |one| one.size_bytes)
    }

    /// Notes that an entry, which has just been appended, is part of a transaction.
    pub fn add_to_transaction(&mut self, id: TransactionId, header: &EntryHeader, body: &[u8]) {
        let producer = header.producer.and_then(|mark| {
            let epoch = EpochSequence(mark.last_sequence).epoch() as u16;
            Some(ProducerEpoch { id: mark.id.gap_free_number()?, epoch })
        });
        let participant = self.participant.get_or_insert_default();
        participant.add_entries(
            id,
            producer,
            header.offsets(),
            Record::entry_len(header, body) as u64,
        );
        if let Some(fingerprint) = header.layout.fingerprint(body, header.checksum) {
            participant.open(id, None).fingerprints.insert(fingerprint, header.first_offset);
        }
        self.held_from.get_or_insert(header.first_offset);
    }

    /// Refuses a transaction on a partition that cannot hold its messages back.
    pub fn check_transactional(&self) -> Result<(), Refusal> {
        if self.non_persistent {
            return Err(Refusal::not_allowed(format!(
                "{} stores no messages, so it cannot be part of a transaction",
                self.name
            )));
        }
        Ok(())
    }
}

/// The transaction to which a new entry or ack is added.
pub fn admit(partition: &Partition, membership: Membership) -> Result<TransactionId, Refusal> {
    let open_runs = partition.participant.as_ref().map_or(0, |one| one.runs);
    if open_runs + partition.retained.aborted.len() >= MAX_RUNS {
        let message = format!(
            "{} has its limit of {MAX_RUNS} runs of messages that are aborted or in open transactions; commit more often, or shorten its retention",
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
    call(scope, CallPurpose::Join { membership, ticket }, membership.coordinator(), op);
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
        EventKind::Transaction(TransactionReply::Open(id)) if ended.contains(&id) => {
            Err(has_ended())
        }
        EventKind::Transaction(TransactionReply::Open(id)) => {
            match membership {
                Membership::Producer(producer, _) => {
                    participant.open(id, Some(producer));
                    participant.by_producer.insert(producer, id);
                }
                Membership::Role(_, role) => participant.open(id, None).role = Some(role),
                Membership::Routed(_) => _ = participant.open(id, None),
            }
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
    let open_bytes = scope.partition.open_bytes();
    let Some(subscriptions) = close(scope, id, outcome) else { return };
    backlog_quota::transaction_ended(scope, open_bytes - scope.partition.open_bytes(), outcome);
    scope.cx.log.append(Change::EndTransaction { partition: scope.partition.id, id, outcome });
    subscriptions.into_iter().for_each(|one| acks::end(&mut scope.subscription(one), id, outcome));
    store::wake_readers(scope.partition, scope.cx);
    scope.touch();
}

pub fn replay_end(scope: &mut PartitionScope, id: TransactionId, outcome: Outcome) {
    for one in close(scope, id, outcome).unwrap_or_default() {
        acks::replay_end(&mut scope.subscription(one).subscription.cursor, id, outcome);
    }
}

/// Settles the messages and the commits of a transaction that is open here, and returns the subscriptions on which
/// it has acked.
fn close(
    scope: &mut PartitionScope,
    id: TransactionId,
    outcome: Outcome,
) -> Option<Vec<SubscriptionId>> {
    let participant = scope.partition.participant.as_mut()?;
    let OpenTransaction { entries, commits, subscriptions, .. } = participant.remove(id)?;
    scope.partition.held_from = participant.oldest().map(|(offset, _)| offset);
    drop_if_idle(scope.partition, scope.cx);
    match outcome {
        Outcome::Commit => {
            for (group, commit) in commits {
                scope.partition.drop_pending_commits(&group, commit.time_ms);
                groups::put(scope, group, Some(commit));
            }
        }
        Outcome::Abort => scope.partition.retained.abort(entries),
    }
    Some(
        subscriptions
            .iter()
            .filter_map(|name| scope.partition.subscriptions.get(name).copied())
            .collect(),
    )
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
    let open_from =
        BTreeMap::from_iter(open.filter_map(|one| Some((one.producer?.id, one.first_offset()?))));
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

pub fn describe(
    scope: &PartitionScope,
    only: Option<TransactionId>,
    most: usize,
) -> TransactionReply {
    let PartitionScope { partition, subscriptions, .. } = scope;
    let all = partition.participant.iter().flat_map(|one| &one.open);
    let chosen = all.filter(|(id, _)| only.is_none_or(|only| only == **id)).take(most);
    let parts = chosen.map(|(&id, open)| TransactionPart {
        id,
        first_offset: open.first_offset(),
        messages: open.entries.iter().map(|(run, _)| run.end - run.start).sum(),
        acks: pending_acks(partition, subscriptions, id, open),
        groups: open.commits.keys().cloned().collect(),
    });
    TransactionReply::Parts { parts: parts.collect(), visible_end: partition.visible_end() }
}
