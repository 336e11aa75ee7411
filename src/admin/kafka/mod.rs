//! Kafka's requests other than sends, fetches and group membership, which the cores handle
//! themselves. A connection has only one of these requests in progress at a time.

mod acls;
mod commit_order;
mod commits;
mod committed;
mod configs;
mod coordinators;
mod groups;
pub mod lag;
mod log_dirs;
mod metadata;
mod modern_groups;
mod offsets;
mod operations;
mod quotas;
mod share_offsets;
mod time_search;
mod topic_pages;
mod topics;
mod transaction_states;
mod transactions;
mod users;

use std::convert::Infallible;
use std::sync::{Arc, Mutex};

use bytes::{Bytes, BytesMut};
pub use commit_order::CommitOrder;
use futures_util::stream::{self, FuturesUnordered, StreamExt};
use kafka_protocol::messages::ApiKey;
use kafka_protocol::protocol::StrBytes;
pub use lag::{TopicGroups, uncommitted_groups};
use serde_json::Value;
pub use time_search::TimeSummaries;
use tokio::sync::mpsc;

use super::turns::WorkPermit;
use super::{Admin, answer};
use crate::catalog::kafka::KafkaChange;
use crate::catalog::kafka::acls::{Operation, Resource};
use crate::catalog::{Change, Placement, Right, Use};
use crate::protocol::kafka::ControlCall;
use crate::protocol::kafka::{
    Code, Frame, TopicRef, code_of, partition_of, shape, text, topic_name,
};
use crate::server::{Caller, KafkaRequest};
use crate::types::listener::NamedListener;
use crate::types::{ErrorCode, Refusal, TopicName, lock};

/// How many topics of a request, and partitions of each topic, are processed concurrently.
const MAX_CONCURRENT: usize = 128;

/// One request, and who has sent it.
struct Call<'a> {
    admin: &'a Admin,
    frame: Frame,
    caller: Arc<Caller>,
    /// The host and the port that the client has dialled.
    reached: (String, u16),
    is_secure: bool,
    sees_cores: bool,
    connection: u64,
    turn: Mutex<WorkPermit>,
}

/// Why one item of a request has failed.
#[derive(Clone)]
struct Failure(Code, String);

impl From<Refusal> for Failure {
    fn from(refusal: Refusal) -> Self {
        Self(code_of(&refusal), refusal.message)
    }
}

impl From<Code> for Failure {
    fn from(code: Code) -> Self {
        Self(code, code.to_string())
    }
}

/// The code and the message for an answer.
fn code_and_message<T>(outcome: &Result<T, Failure>) -> (i16, Option<StrBytes>) {
    outcome.as_ref().map_or_else(|Failure(code, why)| (code.code(), Some(text(why))), |_| (0, None))
}

/// The Kafka error code of an outcome, which is 0 for success.
fn error_code<T>(outcome: &Result<T, Code>) -> i16 {
    outcome.as_ref().map_or_else(Code::code, |_| 0)
}

fn host_and_port(address: &str) -> Option<(StrBytes, i32)> {
    let (host, port) = address.rsplit_once(':')?;
    Some((text(host.trim_matches(['[', ']'])), port.parse().ok()?))
}

/// Runs `work` on the items concurrently, and returns the results in the order of `items`.
async fn each<T, R>(items: impl IntoIterator<Item = T>, work: impl AsyncFn(T) -> R) -> Vec<R> {
    stream::iter(items).map(|item| work(item)).buffered(MAX_CONCURRENT).collect().await
}

pub(super) async fn serve(
    admin: &Admin,
    mut kafka_requests: mpsc::UnboundedReceiver<KafkaRequest>,
) -> Infallible {
    let mut running = FuturesUnordered::new();
    loop {
        tokio::select! {
            Some(request) = kafka_requests.recv() => running.push(run(admin, request)),
            Some(()) = running.next() => {}
            else => std::future::pending().await,
        }
    }
}

async fn run(admin: &Admin, kafka_request: KafkaRequest) {
    let KafkaRequest {
        call: ControlCall { mut frame, namespace, sees_cores, connection },
        credit,
        principal,
        from,
        reached,
        is_secure,
        reply,
    } = kafka_request;
    let memory = admin.cores.kafka_memory();
    let admitted = admin.catalog.snapshot().check_not_outside();
    let permits = match admitted.and_then(|()| memory.reserve(&principal.role, frame.body.len())) {
        Ok(permits) => permits,
        Err(refusal) => return reply(Err(refusal)),
    };
    // Copy the request, since it may wait for minutes and must not hold the core's memory.
    frame.client = Bytes::copy_from_slice(&frame.client[..frame.client.len().min(255)]);
    frame.body = Bytes::copy_from_slice(&frame.body);
    drop(credit);
    let turn = Mutex::default();
    let caller = Arc::new(Caller { namespace, principal, address: from, api: frame.head.api });
    let call = Call {
        admin,
        frame,
        caller: caller.clone(),
        reached,
        is_secure,
        sees_cores,
        connection,
        turn,
    };
    let answer = call.answer().await;
    drop((call, permits));
    reply(answer.and_then(|frame| memory.reserve_response(&caller.principal.role, frame)));
}

impl Call<'_> {
    /// The named listener on which the client has connected.
    fn listener(&self) -> Option<&NamedListener> {
        self.admin.site.config.listeners.iter().find(|one| one.port == self.reached.1)
    }

    /// This broker's host and port, as advertised to this client.
    fn address(&self) -> (StrBytes, i32) {
        let (site, (host, port)) = (&self.admin.site, &self.reached);
        let advertised =
            if self.is_secure { &site.kafka_tls_advertise } else { &site.kafka_advertise };
        let advertised = self.listener().map(|one| &*one.advertised).or(advertised.as_deref());
        advertised.and_then(host_and_port).unwrap_or_else(|| {
            let names = self.admin.short_names.borrow();
            let name = host.parse().ok().filter(|_| self.is_secure).and_then(|ip| names.get(&ip));
            (text(name.unwrap_or(host)), (*port).into())
        })
    }

    /// Releases the call's previous turn, then waits until the tenant has room for work of this
    /// size.
    async fn await_turn(&self, size_bytes: usize) {
        *lock(&self.turn) = WorkPermit::default();
        let turn =
            self.admin.work.kafka_requests.take(self.caller.namespace.tenant(), size_bytes).await;
        *lock(&self.turn) = turn;
    }

    async fn answer(&self) -> Result<BytesMut, Refusal> {
        let frame = &self.frame;
        let mut out = BytesMut::new();
        self.await_turn(frame.items * shape::ITEM_BYTES).await;
        macro_rules! answers {
            ($($api:ident => $handler:path,)*) => {
                match frame.head.api {
                    $(ApiKey::$api => frame.head.put(&mut out, &Box::pin($handler(self, frame.request()?)).await),)*
                    ApiKey::EndTxn => frame.head.put(&mut out, &Box::pin(transactions::end(self, frame.request()?)).await?),
                    ApiKey::DescribeShareGroupOffsets => return Ok(Box::pin(share_offsets::describe(self, frame.request()?)).await),
                    other => unreachable!("{other:?} is answered on the cores"),
                }
            };
        }
        answers! {
            Metadata => metadata::metadata,
            DescribeTopicPartitions => topic_pages::describe,
            DescribeCluster => metadata::describe_cluster,
            FindCoordinator => metadata::find_coordinator,
            ListOffsets => offsets::list_offsets,
            DeleteRecords => offsets::delete_records,
            OffsetCommit => commits::commit,
            OffsetFetch => committed::committed,
            OffsetDelete => commits::delete_commits,
            ListGroups => groups::list_groups,
            DescribeGroups => groups::describe_groups,
            DeleteGroups => groups::delete_groups,
            ConsumerGroupDescribe => modern_groups::describe_consumer_groups,
            ShareGroupDescribe => modern_groups::describe_share_groups,
            AlterShareGroupOffsets => share_offsets::alter,
            DeleteShareGroupOffsets => share_offsets::delete,
            DescribeAcls => acls::describe,
            CreateAcls => acls::create,
            DeleteAcls => acls::delete,
            DescribeClientQuotas => quotas::describe,
            AlterClientQuotas => quotas::alter,
            DescribeLogDirs => log_dirs::describe,
            ListPartitionReassignments => metadata::list_reassignments,
            ListConfigResources => configs::list_resources,
            CreateTopics => topics::create_topics,
            CreatePartitions => topics::grow_topics,
            DeleteTopics => topics::delete_topics,
            DescribeConfigs => configs::describe_configs,
            AlterConfigs => configs::replace_configs,
            IncrementalAlterConfigs => configs::change_configs,
            DescribeUserScramCredentials => users::describe,
            AlterUserScramCredentials => users::alter,
            InitProducerId => transactions::init_producer,
            AddPartitionsToTxn => transactions::add_partitions,
            AddOffsetsToTxn => transactions::add_offsets,
            TxnOffsetCommit => commits::commit_in_transaction,
            ListTransactions => transaction_states::list,
            DescribeTransactions => transaction_states::describe,
            DescribeProducers => transaction_states::describe_producers,
        }
        .map(|()| out)
    }

    /// Checks a right without auditing a refusal. This is for filtering lists.
    fn may(&self, right: Right<'_>) -> bool {
        self.admin.catalog.snapshot().authorize(&self.caller.principal, right).is_ok()
    }

    /// Whether an ACL that is not a grant allows this. A `name` of `None` asks about any resource of the kind.
    fn has_acl(&self, action: (Resource, Operation), name: Option<&str>) -> bool {
        let (catalog, Caller { principal, namespace, .. }) =
            (self.admin.catalog.snapshot(), &*self.caller);
        catalog.has_acl(principal, namespace, action, name)
            && catalog.check_served(namespace).is_ok()
    }

    fn authorize(&self, right: Right<'_>) -> Result<(), Refusal> {
        let catalog = self.admin.catalog.snapshot();
        self.caller.permissions(&catalog, self.admin.cores.gatekeeper()).check(right)
    }

    /// Puts a refusal in the audit log.
    fn audited(&self, allowed: Result<(), Refusal>) -> Result<(), Refusal> {
        let gatekeeper = self.admin.cores.gatekeeper();
        allowed.inspect_err(|refusal| gatekeeper.note_refusal(refusal, || self.caller.origin()))
    }

    /// Resolves and authorizes a topic name. This method, `find_topic` and `administered` are the
    /// only ways to turn a request's text into a topic.
    fn topic(&self, local: &str, wanted: Use) -> Result<TopicName, Refusal> {
        self.find_topic(TopicRef::Name(local), wanted)
    }

    fn find_topic(&self, topic: TopicRef<'_>, wanted: Use) -> Result<TopicName, Refusal> {
        let name = topic.name(&self.caller.namespace, &self.admin.catalog.snapshot())?;
        self.authorize(Right::Topic(&name, wanted)).map_err(|refusal| topic.disguise(refusal))?;
        Ok(name)
    }

    /// Checks that the caller is an admin of its namespace's tenant, which is as near as it comes to Kafka's cluster, or
    /// has an ACL for the operation on the cluster.
    fn check_cluster(&self, operation: Operation) -> Result<(), Failure> {
        if self.has_acl((Resource::Cluster, operation), None) {
            return Ok(());
        }
        self.authorize(Right::Administer(self.caller.namespace.tenant()))
            .map_err(|refusal| Failure(Code::ClusterAuthorizationFailed, refusal.message))
    }

    async fn change(&self, change: KafkaChange) -> Result<(), Refusal> {
        self.admin.change(Change::Kafka(change.into())).await.map(drop)
    }

    /// Resolves a topic's name for an operation that needs an admin of the tenant, or an ACL.
    fn administered(&self, local: &str, operation: Operation) -> Result<TopicName, Refusal> {
        if !self.has_acl((Resource::Topic, operation), Some(local)) {
            self.authorize(Right::Administer(self.caller.namespace.tenant())).map_err(
                |mut refusal| {
                    if refusal.code == ErrorCode::Forbidden {
                        refusal.message += ", or give it an ACL for this operation on the topic";
                    }
                    refusal
                },
            )?;
        }
        topic_name(&self.caller.namespace, local)
    }

    fn partition(
        &self,
        topic: &Result<TopicName, Refusal>,
        index: i32,
    ) -> Result<Placement, Refusal> {
        partition_of(
            self.admin.catalog.snapshot().topic(topic.as_ref().map_err(Refusal::clone)?)?,
            index,
        )
    }

    /// Puts a change in the audit log, before it is answered.
    async fn record(&self, name: &str, detail: Value) {
        self.record_path(format!("{}/{name}", self.caller.namespace), detail).await
    }

    async fn record_path(&self, path: String, detail: Value) {
        if let Some(audit) = &self.admin.cores.gatekeeper().audit {
            let mut fields = self.caller.origin();
            fields["path"] = path.into();
            fields["detail"] = detail;
            _ = answer(|written| audit.change(fields, written)).await;
        }
    }
}
