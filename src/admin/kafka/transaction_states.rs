//! ListTransactions, DescribeTransactions and DescribeProducers.

use std::collections::{BTreeMap, BTreeSet};

use kafka_protocol::messages::describe_producers_response::{
    PartitionResponse, ProducerState, TopicResponse,
};
use kafka_protocol::messages::describe_transactions_response::{self as described, TopicData};
use kafka_protocol::messages::list_transactions_response as listed;
use kafka_protocol::messages::{
    DescribeProducersRequest, DescribeProducersResponse, DescribeTransactionsRequest,
    DescribeTransactionsResponse, ListTransactionsRequest, ListTransactionsResponse,
};

use super::{Call, each, error_code};
use crate::catalog::{Right, Use, coordinator_of};
use crate::engine::EventKind;
use crate::engine::transactions::{TransactionOp, TransactionReply, TransactionalIdState};
use crate::protocol::kafka::{Code, code_of, shape, text};
use crate::protocol::pattern;
use crate::runtime::clock;
use crate::types::Placement;
use crate::types::transaction::{COORDINATORS, Outcome};

/// The states that Kafka has. No id is ever in the last two here.
const STATES: [&str; 8] = [
    "Empty",
    "Ongoing",
    "PrepareCommit",
    "PrepareAbort",
    "CompleteCommit",
    "CompleteAbort",
    "Dead",
    "PrepareEpochFence",
];

fn state_of(id: &TransactionalIdState) -> &'static str {
    match (id.transaction.as_ref().map(|open| open.outcome), id.last_outcome) {
        (Some(None), _) => "Ongoing",
        (Some(Some(Outcome::Commit)), _) => "PrepareCommit",
        (Some(Some(Outcome::Abort)), _) => "PrepareAbort",
        (None, Some(Outcome::Commit)) => "CompleteCommit",
        (None, Some(Outcome::Abort)) => "CompleteAbort",
        (None, None) => "Empty",
    }
}

async fn describe_on(
    call: &Call<'_>,
    coordinator: Placement,
    name: Option<&str>,
) -> Result<Vec<TransactionalIdState>, Code> {
    let op =
        TransactionOp::Describe { by: call.requester(Use::See, name), name: name.map(Into::into) };
    match call.admin.run_transaction_op(coordinator, op).await {
        Ok(EventKind::Transaction(TransactionReply::Described(mut all))) => {
            // A role that has ACLs for transactional ids sees exactly the ids that they name.
            if call.has_transaction_acl(Use::See, None) {
                all.retain(|id| call.has_transaction_acl(Use::See, Some(&id.name)));
            }
            Ok(all)
        }
        Ok(other) => unreachable!("a coordinator answered with {other:?}, and not its ids"),
        Err(_) => Err(Code::CoordinatorLoadInProgress),
    }
}

/// Lists the ids of this broker's coordinators. Clients ask every broker.
pub(super) async fn list(
    call: &Call<'_>,
    request: ListTransactionsRequest,
) -> ListTransactionsResponse {
    let (known, unknown): (BTreeSet<_>, BTreeSet<_>) =
        request.state_filters.iter().partition(|state| STATES.contains(&&***state));
    let producers =
        BTreeSet::from_iter(request.producer_id_filters.iter().map(|id| id.0.cast_unsigned()));
    let started_before_ms = u64::try_from(request.duration_filter)
        .map(|span_ms| clock::now().unix_ms.saturating_sub(span_ms));
    let pattern = request.transactional_id_pattern.as_deref().filter(|text| !text.is_empty());
    let Ok(pattern) = pattern.map(|text| pattern::compile(text).ok_or(())).transpose() else {
        return ListTransactionsResponse::default()
            .with_error_code(Code::InvalidRegularExpression.code());
    };
    let is_wanted = |id: &TransactionalIdState| {
        let is_old =
            |before_ms| id.transaction.as_ref().is_some_and(|open| open.started_ms < before_ms);
        (request.state_filters.is_empty()
            || known.iter().any(|state| state.as_str() == state_of(id)))
            && (producers.is_empty() || producers.contains(&id.producer.id))
            && started_before_ms.ok().is_none_or(is_old)
            && pattern.as_ref().is_none_or(|pattern| pattern.is_match(&id.name))
    };
    let mut response = ListTransactionsResponse::default()
        .with_unknown_state_filters(unknown.into_iter().cloned().collect());
    let catalog = call.admin.catalog.snapshot();
    let coordinators = (0..COORDINATORS).filter_map(|index| catalog.transaction_coordinator(index));
    let me = catalog.owner_table().map(|table| table.me);
    // A coordinator that is between brokers is asked by each of them, so that the list is not silently short.
    let is_own = |one: &Placement| {
        catalog.owner(one.shard).ok().flatten().is_none_or(|owner| Some(owner.number) == me)
    };
    for coordinator in coordinators.filter(is_own) {
        call.await_turn(response.transaction_states.len() * shape::ITEM_BYTES).await;
        let all = match describe_on(call, coordinator, None).await {
            Ok(all) => all,
            Err(code) => return ListTransactionsResponse::default().with_error_code(code.code()),
        };
        response.transaction_states.extend(all.into_iter().filter(is_wanted).map(|id| {
            listed::TransactionState::default()
                .with_transactional_id(text(&id.name).into())
                .with_producer_id(id.producer.id.cast_signed().into())
                .with_transaction_state(state_of(&id).into())
        }));
    }
    response
}

fn with_details(call: &Call<'_>, id: TransactionalIdState) -> described::TransactionState {
    let (catalog, mut topics) = (call.admin.catalog.snapshot(), BTreeMap::<_, Vec<_>>::new());
    let partitions = id
        .transaction
        .iter()
        .flat_map(|open| &open.partitions)
        .filter_map(|id| catalog.partition(*id));
    for found in partitions.filter(|found| call.may(Right::Topic(&found.topic, Use::Describe))) {
        topics.entry(found.topic.local()).or_default().push(found.index.unwrap_or(0) as i32);
    }
    let topics = topics
        .into_iter()
        .map(|(name, all)| TopicData::default().with_topic(text(name).into()).with_partitions(all));
    described::TransactionState::default()
        .with_transaction_state(state_of(&id).into())
        .with_transaction_timeout_ms(id.timeout_ms as i32)
        .with_transaction_start_time_ms(
            id.transaction.as_ref().map_or(-1, |open| open.started_ms as i64),
        )
        .with_producer_id(id.producer.id.cast_signed().into())
        .with_producer_epoch(id.producer.epoch.cast_signed())
        .with_topics(topics.collect())
}

pub(super) async fn describe(
    call: &Call<'_>,
    request: DescribeTransactionsRequest,
) -> DescribeTransactionsResponse {
    let allowed = call
        .authorize_transactions(Use::See, None)
        .map_err(|_| Code::TransactionalIdAuthorizationFailed);
    // Each id is answered once, or a short request could ask for an answer of any size.
    let states = each(BTreeSet::from_iter(request.transactional_ids), async |name| {
        let found = async {
            allowed?;
            let coordinator = call
                .admin
                .catalog
                .snapshot()
                .transaction_coordinator(coordinator_of(&call.caller.namespace, &name));
            let coordinator = coordinator.ok_or(Code::TransactionalIdNotFound)?;
            describe_on(call, coordinator, Some(&name))
                .await?
                .pop()
                .ok_or(Code::TransactionalIdNotFound)
        };
        let found = found.await;
        let code = error_code(&found);
        found
            .map(|id| with_details(call, id))
            .unwrap_or_default()
            .with_error_code(code)
            .with_transactional_id(name)
    });
    DescribeTransactionsResponse::default().with_transaction_states(states.await)
}

pub(super) async fn describe_producers(
    call: &Call<'_>,
    request: DescribeProducersRequest,
) -> DescribeProducersResponse {
    let mut asked = BTreeMap::<_, BTreeSet<_>>::new();
    request
        .topics
        .into_iter()
        .for_each(|one| asked.entry(one.name).or_default().extend(one.partition_indexes));
    let topics = each(asked, async |(name, indexes)| {
        let topic = call.topic(&name, Use::Consume);
        let partitions = each(indexes, async |index| {
            let found = async {
                call.admin
                    .run_transaction_op(
                        call.partition(&topic, index)?,
                        TransactionOp::DescribeProducers,
                    )
                    .await
            };
            let answer = PartitionResponse::default().with_partition_index(index);
            let producers = match found.await {
                Ok(EventKind::Transaction(TransactionReply::Producers(all))) => all,
                Ok(other) => unreachable!("a shard answered with {other:?}, and not its producers"),
                Err(refusal) => {
                    return answer
                        .with_error_code(code_of(&refusal).code())
                        .with_error_message(Some(refusal.message.into()));
                }
            };
            let producers = producers.into_iter().map(|one| {
                ProducerState::default()
                    .with_producer_id(one.producer.id.cast_signed().into())
                    .with_producer_epoch(one.producer.epoch.into())
                    .with_last_sequence(one.last_sequence as i32)
                    .with_last_timestamp(one.last_active_ms as i64)
                    .with_coordinator_epoch(-1)
                    .with_current_txn_start_offset(one.open_from.map_or(-1, u64::cast_signed))
            });
            answer.with_error_message(None).with_active_producers(producers.collect())
        });
        TopicResponse::default().with_partitions(partitions.await).with_name(name)
    });
    DescribeProducersResponse::default().with_topics(topics.await)
}
