//! The requests of a transactional producer to its coordinator: InitProducerId, AddPartitionsToTxn,
//! AddOffsetsToTxn and EndTxn.

use kafka_protocol::messages::add_partitions_to_txn_response::{
    AddPartitionsToTxnPartitionResult, AddPartitionsToTxnTopicResult,
};
use kafka_protocol::messages::{
    AddOffsetsToTxnRequest, AddOffsetsToTxnResponse, AddPartitionsToTxnRequest,
    AddPartitionsToTxnResponse, ApiKey, EndTxnRequest, EndTxnResponse, InitProducerIdRequest,
    InitProducerIdResponse, ProducerId,
};

use super::{Call, error_code};
use crate::catalog::kafka::acls::{Operation, Resource};
use crate::catalog::{Right, Use, coordinator_of};
use crate::engine::transactions::{Requester, TransactionOp, TransactionReply};
use crate::engine::{EventKind, Op};
use crate::protocol::kafka::{Code, code_of};
use crate::types::transaction::{Outcome, ProducerEpoch};
use crate::types::{ErrorCode, PartitionId, Refusal};

/// The first version of EndTxn that raises the producer's epoch.
const FIRST_WITH_NEW_EPOCH: i16 = 5;

/// Numbers that no producer has, such as -1, become some that match no transactional id's.
pub(super) fn producer_epoch(id: ProducerId, epoch: i16) -> ProducerEpoch {
    ProducerEpoch { id: id.0.cast_unsigned(), epoch: epoch.cast_unsigned() }
}

impl Call<'_> {
    /// Whether an ACL lets the role use the id, or with `Use::See` describe it. `None` asks about any id.
    pub(super) fn has_transaction_acl(&self, wanted: Use, name: Option<&str>) -> bool {
        let operation = if wanted == Use::See { Operation::Describe } else { Operation::Write };
        self.has_acl((Resource::TransactionalId, operation), name)
    }

    /// `wanted` is the right that lets a role use the namespace's transactional ids, whichever role has made them. An ACL
    /// for the id does the same.
    pub(super) fn requester(&self, wanted: Use, name: Option<&str>) -> Requester {
        let namespace = &self.caller.namespace;
        Requester {
            namespace: namespace.clone(),
            role: self.caller.principal.role.to_string(),
            has_whole_namespace: self.may(Right::Namespace(namespace, wanted))
                || self.has_transaction_acl(wanted, name),
            connection: self.connection,
        }
    }

    /// Checks that the role has the right on the namespace or on one of its topics, or an ACL for the id.
    pub(super) fn authorize_transactions(
        &self,
        wanted: Use,
        name: Option<&str>,
    ) -> Result<(), Refusal> {
        if self.has_transaction_acl(wanted, name) {
            return Ok(());
        }
        let (catalog, namespace) = (self.admin.catalog.snapshot(), &self.caller.namespace);
        let whole = Right::Namespace(namespace, wanted);
        let topics = catalog.topics(namespace).map(|(name, _)| Right::Topic(name, wanted));
        let granted = [whole]
            .into_iter()
            .chain(topics)
            .find(|right| catalog.authorize(&self.caller.principal, *right).is_ok());
        self.authorize(granted.unwrap_or(whole))?;
        catalog
            .namespace(namespace)
            .map(drop)
            .map_err(|missing| Refusal::not_allowed(missing.message))
    }

    /// Asks the id's coordinator, which must be on this broker, since it compares this broker's connections.
    async fn ask_transaction_coordinator(
        &self,
        name: &str,
        op: TransactionOp,
    ) -> Result<TransactionReply, Refusal> {
        let index = coordinator_of(&self.caller.namespace, name);
        let catalog = self.admin.catalog.snapshot();
        self.audited(catalog.authorize_transactional_id(
            &self.caller.principal,
            &self.caller.namespace,
            name,
        ))?;
        let own =
            catalog.transaction_coordinator(index).filter(|found| catalog.serves(found.shard));
        let own = own.ok_or_else(|| {
            Refusal::new(ErrorCode::Redirect, "this broker is not the coordinator")
        })?;
        match self.admin.call_shard(own.shard, Op::Transaction(own.id, op.into())).await? {
            EventKind::Transaction(reply) => Ok(reply),
            other => unreachable!("a coordinator answered with {other:?}"),
        }
    }

    fn code_for_transaction(&self, refusal: &Refusal) -> Code {
        // These responses have no field for the reason.
        tracing::debug!("{:?} is refused: {}", self.frame.head.api, refusal.message);
        let knows_fencing = self.frame.head.version
            >= if self.frame.head.api == ApiKey::InitProducerId { 4 } else { 2 };
        match refusal.code {
            ErrorCode::Fenced if knows_fencing => Code::ProducerFenced,
            ErrorCode::Fenced => Code::InvalidProducerEpoch,
            ErrorCode::TransactionClosed => Code::InvalidTxnState,
            ErrorCode::NotFound => Code::InvalidProducerIdMapping,
            ErrorCode::BadSetting => Code::InvalidTransactionTimeout,
            ErrorCode::Forbidden => Code::TransactionalIdAuthorizationFailed,
            ErrorCode::Held => Code::ConcurrentTransactions,
            ErrorCode::Redirect => Code::NotCoordinator,
            ErrorCode::Unavailable | ErrorCode::OutcomeUnknown => Code::CoordinatorNotAvailable,
            _ => code_of(refusal),
        }
    }

    /// The error code, and the producer's id and epoch or -1 for each.
    fn code_and_producer(
        &self,
        reply: Result<TransactionReply, Refusal>,
    ) -> (i16, ProducerId, i16) {
        match reply {
            Ok(TransactionReply::Producer(ProducerEpoch { id, epoch })) => {
                (0, id.cast_signed().into(), epoch.cast_signed())
            }
            Ok(other) => unreachable!("a coordinator answered with {other:?}, and not an epoch"),
            Err(refusal) => (self.code_for_transaction(&refusal).code(), ProducerId(-1), -1),
        }
    }

    async fn add_to_transaction(
        &self,
        name: &str,
        producer: ProducerEpoch,
        partitions: Vec<PartitionId>,
    ) -> Result<(), Code> {
        let op = TransactionOp::AddPartitions {
            by: self.requester(Use::Produce, Some(name)),
            name: name.into(),
            producer,
            partitions,
        };
        let added = self.ask_transaction_coordinator(name, op).await;
        added.map(drop).map_err(|refusal| self.code_for_transaction(&refusal))
    }
}

pub(super) async fn init_producer(
    call: &Call<'_>,
    request: InitProducerIdRequest,
) -> InitProducerIdResponse {
    let name = request.transactional_id.as_deref().map_or("", |name| name);
    let reply = async {
        call.authorize_transactions(Use::Produce, Some(name))?;
        call.admin.transaction_coordinator(0).await?;
        let op = TransactionOp::InitProducer {
            by: call.requester(Use::Produce, Some(name)),
            name: name.into(),
            timeout_ms: request.transaction_timeout_ms.try_into().unwrap_or(0),
            had: (request.producer_id.0 >= 0)
                .then(|| producer_epoch(request.producer_id, request.producer_epoch)),
            random: fastrand::u64(..),
        };
        call.ask_transaction_coordinator(name, op).await
    };
    let (code, id, epoch) = call.code_and_producer(reply.await);
    InitProducerIdResponse::default()
        .with_error_code(code)
        .with_producer_id(id)
        .with_producer_epoch(epoch)
}

/// Adds all of the partitions, or none.
pub(super) async fn add_partitions(
    call: &Call<'_>,
    request: AddPartitionsToTxnRequest,
) -> AddPartitionsToTxnResponse {
    let found = Vec::from_iter(request.v3_and_below_topics.iter().map(|asked| {
        let topic = call.topic(&asked.name, Use::Produce);
        let find = |index: &i32| {
            call.partition(&topic, *index).map(|one| one.id).map_err(|refusal| code_of(&refusal))
        };
        Vec::from_iter(asked.partitions.iter().map(find))
    }));
    let producer =
        producer_epoch(request.v3_and_below_producer_id, request.v3_and_below_producer_epoch);
    let added = match found.iter().flatten().copied().collect() {
        Ok(partitions) => {
            call.add_to_transaction(&request.v3_and_below_transactional_id, producer, partitions)
                .await
        }
        Err(_) => Err(Code::OperationNotAttempted),
    };
    let topics = request.v3_and_below_topics.into_iter().zip(found).map(|(asked, found)| {
        let partitions = asked.partitions.into_iter().zip(found).map(|(index, found)| {
            AddPartitionsToTxnPartitionResult::default()
                .with_partition_index(index)
                .with_partition_error_code(error_code(&found.and(added)))
        });
        AddPartitionsToTxnTopicResult::default()
            .with_name(asked.name)
            .with_results_by_partition(partitions.collect())
    });
    AddPartitionsToTxnResponse::default().with_results_by_topic_v3_and_below(topics.collect())
}

/// Only begins the transaction. A group's commits are kept by the partitions that it reads, which join by
/// themselves.
pub(super) async fn add_offsets(
    call: &Call<'_>,
    request: AddOffsetsToTxnRequest,
) -> AddOffsetsToTxnResponse {
    let producer = producer_epoch(request.producer_id, request.producer_epoch);
    let added = call.add_to_transaction(&request.transactional_id, producer, Vec::new()).await;
    AddOffsetsToTxnResponse::default().with_error_code(error_code(&added))
}

/// An error closes the connection. A client that still uses it then asks again on a new one.
pub(super) async fn end(
    call: &Call<'_>,
    request: EndTxnRequest,
) -> Result<EndTxnResponse, Refusal> {
    let op = TransactionOp::Decide {
        by: call.requester(Use::Produce, Some(&request.transactional_id)),
        name: request.transactional_id.to_string(),
        producer: producer_epoch(request.producer_id, request.producer_epoch),
        outcome: if request.committed { Outcome::Commit } else { Outcome::Abort },
        raises_epoch: call.frame.head.version >= FIRST_WITH_NEW_EPOCH,
        random: fastrand::u64(..),
    };
    let (code, id, epoch) =
        match call.ask_transaction_coordinator(&request.transactional_id, op).await {
            Err(late) if late.code == ErrorCode::Superseded => return Err(late),
            reply => call.code_and_producer(reply),
        };
    Ok(EndTxnResponse::default()
        .with_error_code(code)
        .with_producer_id(id)
        .with_producer_epoch(epoch))
}
