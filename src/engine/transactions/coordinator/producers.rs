//! The requests of producers that have a transactional id. The id's epoch decides which producer may act, and the
//! producer has at most one transaction at a time.

use super::endings::{Waiter, still_ending};
use super::state::{Key, Owner, Producer, ProducerRecord, State, Step};
use super::{CoordinatorScope, check_timeout, closed};
use crate::engine::context::growth::ITEM_BYTES;
use crate::engine::transactions::{JoinRule, Requester, TransactionReply, TransactionalIdState};
use crate::engine::{Call, EventKind};
use crate::types::error::quoted;
use crate::types::transaction::{Outcome, ProducerEpoch, TransactionId};
use crate::types::{ErrorCode, NamespaceName, PartitionId, Refusal};

const MAX_NAME_BYTES: usize = 512;
/// The most ids that one tenant has on one coordinator.
const MAX_IDS: usize = if cfg!(test) { 8 } else { 1 << 16 };
/// At that limit, an id that has not been used for this long makes room for a new one.
const EVICTION_MS: u64 = 3600 * 1000;

/// Who asks, about which transactional id, and as which producer.
pub type Claim<'a> = (&'a Requester, &'a str, ProducerEpoch);

fn fenced() -> Refusal {
    let message =
        "the producer's transaction has timed out, or a newer producer has its transactional id";
    Refusal::new(ErrorCode::Fenced, message)
}

fn may_use(by: &Requester, producer: &Producer) -> bool {
    by.has_whole_namespace || by.role == producer.record.role
}

/// Finds the id. Another role's id is refused as an unknown one is, since the sender need not have any right.
fn find<'a>(
    state: &'a State,
    (by, name, claimed): Claim<'_>,
) -> Result<(Key, &'a Producer), Refusal> {
    let key = Key::new(&by.namespace, name);
    let is_claimed = |ProducerRecord { current, previous, .. }: &ProducerRecord| {
        current.id == claimed.id || previous.is_some_and(|previous| previous.id == claimed.id)
    };
    match state.producer(&key).filter(|found| may_use(by, found) && is_claimed(&found.record)) {
        Some(found) => Ok((key, found)),
        None => Err(Refusal::not_found(format!(
            "transactional id {} does not have producer id {}; initialize it again",
            quoted(name),
            claimed.id
        ))),
    }
}

fn answer_with_epoch(own: &mut CoordinatorScope, call: Call, key: &Key, needs_all: bool) {
    let producer = own.coordinator.state.producer(key).expect("it has just been found or stored");
    let answer = EventKind::Transaction(TransactionReply::Producer(producer.record.current));
    own.coordinator.endings.answer(
        producer.transaction,
        Waiter { call, answer, needs_all },
        own.cx,
    );
}

pub fn init(
    own: &mut CoordinatorScope,
    call: Call,
    by: &Requester,
    name: &str,
    timeout_ms: u64,
    had: Option<ProducerEpoch>,
    random: u64,
) -> Result<(), Refusal> {
    if !(1..=MAX_NAME_BYTES).contains(&name.len()) {
        return Err(Refusal::malformed(format!(
            "a transactional id must have 1 to {MAX_NAME_BYTES} bytes"
        )));
    }
    check_timeout(timeout_ms)?;
    let key = Key::new(&by.namespace, name);
    let current = match own.coordinator.state.producer(&key) {
        None => make_room(own, &key).map(|()| Some(ProducerEpoch::first(own.index, random)))?,
        Some(found) if !may_use(by, found) => {
            let message = format!(
                "transactional id {} belongs to another role; choose another",
                quoted(name)
            );
            return Err(Refusal::new(ErrorCode::Forbidden, message));
        }
        Some(found) if had.is_none_or(|had| had == found.record.current) => {
            Some(found.record.current.next(random))
        }
        // The epoch has been raised already, by an earlier try or by a timeout.
        Some(found) if had == found.record.previous => None,
        Some(_) => return Err(fenced()),
    };
    if let Some(current) = current {
        let role = by.role.clone();
        let record = ProducerRecord {
            current,
            previous: had,
            timeout_ms,
            role,
            used_ms: 0,
            last_outcome: None,
        };
        own.update_producer(&key, record, Outcome::Abort);
    }
    own.coordinator.state.reset_connection(&key, by.connection);
    answer_with_epoch(own, call, &key, true);
    Ok(())
}

fn make_room(own: &mut CoordinatorScope, key: &Key) -> Result<(), Refusal> {
    own.cx.growth.check(&own.cx.log)?;
    let (state, tenant) = (&own.coordinator.state, key.tenant());
    if state.count_of(tenant) >= MAX_IDS {
        let since_ms = own.cx.now().unix_ms.saturating_sub(EVICTION_MS);
        let Some(oldest) = state.idle(tenant, since_ms).next() else {
            let message = format!(
                "tenant {tenant} has used its limit of transactional ids within the last hour; reuse some"
            );
            return Err(Refusal::new(ErrorCode::LimitExceeded, message));
        };
        own.record(vec![Step::Forget(oldest.clone())]);
    }
    // A transaction repeats its id.
    own.cx.growth.add(2 * (key.as_str().len() + 2 * ITEM_BYTES));
    Ok(())
}

pub fn add_partitions(
    own: &mut CoordinatorScope,
    claim @ (by, _, producer): Claim<'_>,
    partitions: Vec<PartitionId>,
) -> Result<TransactionId, Refusal> {
    let (key, found) = find(&own.coordinator.state, claim)?;
    let earlier = found.transaction;
    let id = enlist(own, &key, producer, JoinRule::Always, partitions)?;
    own.coordinator.state.note_connection(&key, by.connection, earlier != Some(id));
    Ok(id)
}

pub fn join(
    own: &mut CoordinatorScope,
    producer: ProducerEpoch,
    rule: JoinRule,
    namespace: &NamespaceName,
    partition: PartitionId,
) -> Result<TransactionId, Refusal> {
    let key = own.coordinator.state.key_of(producer).filter(|key| key.name_in(namespace).is_some());
    let key = key.ok_or_else(|| {
        closed("the producer's id is not that of a transactional id in the namespace")
    })?;
    enlist(own, &key.clone(), producer, rule, vec![partition])
}

/// Makes the partitions participants of the producer's transaction.
fn enlist(
    own: &mut CoordinatorScope,
    key: &Key,
    producer: ProducerEpoch,
    rule: JoinRule,
    mut partitions: Vec<PartitionId>,
) -> Result<TransactionId, Refusal> {
    let found =
        own.coordinator.state.producer(key).filter(|found| found.record.current == producer);
    let Producer { record, transaction, .. } = found.ok_or_else(fenced)?;
    let may_begin = rule == JoinRule::Always;
    match transaction.map(|id| (id, own.coordinator.transaction(id))) {
        Some((id, open)) if open.outcome.is_none() => {
            partitions.retain(|partition| !open.partitions.contains(partition));
            if partitions.is_empty() {
                return Ok(id);
            }
            if rule == JoinRule::IfAdded {
                return Err(closed(
                    "the partition has not been added to the producer's transaction",
                ));
            }
            own.record(vec![Step::Join(id, partitions)]);
            Ok(id)
        }
        Some(_) if may_begin => Err(still_ending()),
        None if may_begin => {
            Ok(own.begin(Owner::Producer(key.clone()), record.timeout_ms, partitions))
        }
        _ => Err(closed("the producer has no open transaction")),
    }
}

/// Commits or aborts the producer's transaction. With `random`, the producer also gets a new epoch.
pub fn decide(
    own: &mut CoordinatorScope,
    call: Call,
    claim @ (by, _, producer): Claim<'_>,
    outcome: Outcome,
    random: Option<u64>,
) -> Result<(), Refusal> {
    let (key, found) = find(&own.coordinator.state, claim)?;
    let (record, connection) = (&found.record, found.connection);
    let ending = found.transaction.map(|id| own.coordinator.transaction(id).outcome);
    let is_repeat = record.last_outcome == Some(outcome);
    let is_new = match (ending, random) {
        _ if producer != record.current => {
            check_repeat(record, producer, outcome, random.is_some()).map(|()| false)?
        }
        // Without a new epoch for each transaction, a request that the client has given up on and sent again on
        // another connection could end the client's next transaction.
        (Some(None), None) if by.connection < connection.number => {
            return Err(Refusal::new(
                ErrorCode::Superseded,
                "the producer has gone on with a newer connection",
            ));
        }
        // Only a client that still waits on this connection sends the request on it again.
        (Some(None), None) if by.connection > connection.number && !connection.is_certain => {
            own.coordinator.state.note_connection(&key, by.connection, false);
            return Err(Refusal::new(
                ErrorCode::Held,
                "the coordinator has just been opened; try again",
            ));
        }
        (Some(None), _) => true,
        (_, None) if is_repeat => false,
        (Some(Some(_)), Some(_)) => return Err(still_ending()),
        // The client cannot know whether its sends have begun a transaction, and the new epoch keeps them out.
        (None, Some(_)) if outcome == Outcome::Abort => true,
        _ => return Err(closed("the producer has no open transaction")),
    };
    if is_new {
        let (current, previous) = match random {
            Some(random) => (producer.next(random), Some(producer)),
            None => (producer, None),
        };
        own.update_producer(
            &key,
            ProducerRecord { current, previous, last_outcome: Some(outcome), ..record.clone() },
            outcome,
        );
    }
    own.coordinator.state.note_connection(&key, by.connection, false);
    answer_with_epoch(own, call, &key, false);
    Ok(())
}

/// Checks a request from before the epoch was raised. It may only repeat the decision that raised the epoch.
fn check_repeat(
    record: &ProducerRecord,
    producer: ProducerEpoch,
    outcome: Outcome,
    takes_epoch: bool,
) -> Result<(), Refusal> {
    match record.last_outcome.filter(|_| record.previous == Some(producer)) {
        // Flink repeats a commit after its restart, in a version that does not raise the epoch.
        Some(decided) if decided == outcome && (takes_epoch || outcome == Outcome::Commit) => {
            Ok(())
        }
        Some(Outcome::Commit) if takes_epoch => Err(closed("the transaction has been committed")),
        // This includes a commit that its timeout has overtaken. Kafka Streams recovers from being fenced, while any
        // other refusal ends its thread.
        _ => Err(fenced()),
    }
}

pub fn describe(state: &State, by: &Requester, only: Option<&str>) -> Vec<TransactionalIdState> {
    let named = only.and_then(|name| Some((name, state.producer(&Key::new(&by.namespace, name))?)));
    let all = state.producers_in(&by.namespace).take_while(|_| only.is_none());
    let described = named.into_iter().chain(all).filter(|(_, found)| may_use(by, found)).map(
        |(name, found)| {
            let transaction = found.transaction.and_then(|id| {
                Some(super::describe(state, id, state.transaction(id)?, only.is_some()))
            });
            let ProducerRecord { current, timeout_ms, last_outcome, .. } = found.record;
            TransactionalIdState {
                name: name.into(),
                producer: current,
                timeout_ms,
                last_outcome,
                transaction,
            }
        },
    );
    described.collect()
}
