//! Creating, growing and deleting topics.

use kafka_protocol::messages::create_partitions_request::CreatePartitionsTopic;
use kafka_protocol::messages::create_partitions_response::CreatePartitionsTopicResult;
use kafka_protocol::messages::create_topics_request::CreatableTopic;
use kafka_protocol::messages::create_topics_response::{
    CreatableTopicConfigs, CreatableTopicResult,
};
use kafka_protocol::messages::delete_topics_response::DeletableTopicResult;
use kafka_protocol::messages::{
    CreatePartitionsRequest, CreatePartitionsResponse, CreateTopicsRequest, CreateTopicsResponse,
    DeleteTopicsRequest, DeleteTopicsResponse,
};
use serde_json::{Value, json};
use uuid::Uuid;

use super::configs;
use super::configs::source_of;
use super::{Call, Failure, code_and_message, each};
use crate::admin::api::topics;
use crate::catalog::kafka::acls::{Operation, Resource};
use crate::catalog::{Change, Right, Snapshot, Topic};
use crate::engine::replication::cluster_of;
use crate::protocol::kafka::{Code, TopicRef, text, topic_id, topic_name};
use crate::types::error::quoted;
use crate::types::{ErrorCode, Refusal, TopicName};

const MAX_NAME_BYTES: usize = 249;
/// The factor that applications ask for by default. A cluster accepts it however few brokers are
/// running.
const USUAL_REPLICATION_FACTOR: usize = 3;

/// Checks that a topic created by a Kafka client has a name that every Kafka client can use.
pub(super) fn check_legal(local: &str) -> Result<(), Refusal> {
    if local.len() <= MAX_NAME_BYTES
        && local.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte))
    {
        return Ok(());
    }
    Err(Refusal::new(
        ErrorCode::InvalidName,
        format!(
            "topic name {} must be up to {MAX_NAME_BYTES} letters, digits and . _ -",
            quoted(local)
        ),
    ))
}

fn no_assignments() -> Failure {
    Failure(
        Code::InvalidReplicaAssignment,
        "the broker places partitions itself; give only their number".into(),
    )
}

/// A factor is accepted if the topic will be at least that durable. A stateless cluster's messages are
/// as durable as its object store.
fn check_replication_factor(factor: i16, catalog: &Snapshot) -> Result<(), Failure> {
    let most = match &catalog.topology {
        Some(topology) => topology.replicas as usize,
        None => {
            catalog.owner_table().map_or(1, |all| all.members.len().max(USUAL_REPLICATION_FACTOR))
        }
    };
    if factor == -1 || (1..=most as i64).contains(&factor.into()) {
        return Ok(());
    }
    let why = match most {
        1 if !catalog.is_clustered() => {
            "a single broker keeps one copy of a partition; ask for a replication factor of 1"
                .into()
        }
        _ => format!("this cluster takes a replication factor of 1 to {most}"),
    };
    Err(Failure(Code::InvalidReplicationFactor, why))
}

/// Returns the topic's id, which is nil if it was only checked, its partitions and its
/// settings.
async fn create_topic(
    call: &Call<'_>,
    asked: &CreatableTopic,
    only_checks: bool,
) -> Result<(Uuid, u32, Topic), Failure> {
    let name = match call.has_acl((Resource::Cluster, Operation::Create), None) {
        true => topic_name(&call.caller.namespace, &asked.name)?,
        false => call.administered(&asked.name, Operation::Create)?,
    };
    let catalog = call.admin.catalog.snapshot();
    check_legal(&asked.name)?;
    if !asked.assignments.is_empty() {
        return Err(no_assignments());
    }
    check_replication_factor(asked.replication_factor, &catalog)?;
    let inherited = catalog.policies(&name);
    let partitions = match asked.num_partitions {
        -1 => inherited.topic_creation.and_then(|creation| creation.partitions).unwrap_or(1),
        count @ 1.. => count as u32,
        _ => {
            return Err(Failure(
                Code::InvalidPartitions,
                "a topic needs at least one partition".into(),
            ));
        }
    };
    let edits = configs::assignments(
        call,
        asked.configs.iter().map(|one| (&*one.name, one.value.as_deref())),
    )?;
    let mut given = Topic::default();
    given.config.edit(&mut given.policies, &edits)?;
    let change = Change::CreateTopicWith(name.clone(), partitions, edits);
    if only_checks {
        return Ok(change.check(&catalog).map(|()| (Uuid::nil(), partitions, given))?);
    }
    let id = topic_id(call.admin.change(change).await?.topic(&name)?);
    let policies = given.policies;
    let kafka = given.config.given();
    call.record(
        &asked.name,
        json!({ "partitions": partitions, "policies": policies, "kafka": kafka }),
    )
    .await;
    Ok((id, partitions, given))
}

pub(super) async fn create_topics(
    call: &Call<'_>,
    request: CreateTopicsRequest,
) -> CreateTopicsResponse {
    let topics = each(&request.topics, async |asked| {
        let created = create_topic(call, asked, request.validate_only).await;
        let (code, message) = code_and_message(&created);
        let result = CreatableTopicResult::default()
            .with_name(asked.name.clone())
            .with_error_code(code)
            .with_error_message(message);
        let Ok((id, partitions, given)) = created else { return result };
        let configs = configs::settings_of(call, &given).into_iter().map(|setting| {
            CreatableTopicConfigs::default()
                .with_name(setting.definition.name.into())
                .with_value(Some(text(setting.value())))
                .with_config_source(source_of(&setting))
        });
        result
            .with_topic_id(id)
            .with_num_partitions(partitions as i32)
            .with_replication_factor(1)
            .with_configs(Some(configs.collect()))
    });
    CreateTopicsResponse::default().with_topics(topics.await)
}

/// Refuses to add partitions to a non-partitioned topic that has Pulsar or native consumers,
/// since they would never look for the new partitions.
async fn check_no_subscriptions(call: &Call<'_>, name: &TopicName) -> Result<(), Failure> {
    let partitions = call.admin.catalog.snapshot().resolve(name)?.partitions;
    let Some((_, stats)) = call.admin.descriptions(&partitions).next().await? else {
        return Ok(());
    };
    let mut all = stats.subscriptions.iter();
    let user = match all.find(|one| !one.is_group && cluster_of(&one.name).is_none()) {
        Some(one) => format!("the subscription {}", quoted(&one.name)),
        None if stats.readers > 0 => "a reader".into(),
        None => return Ok(()),
    };
    Err(Failure(
        Code::InvalidPartitions,
        format!(
            "topic {name} was made without partitions and has {user}, which would never look for new ones; remove that first"
        ),
    ))
}

async fn grow_topic(
    call: &Call<'_>,
    asked: &CreatePartitionsTopic,
    only_checks: bool,
) -> Result<(), Failure> {
    let name = call.administered(&asked.name, Operation::Alter)?;
    let catalog = call.admin.catalog.snapshot();
    let has = catalog.topic(&name)?.partition_count();
    let partitions = asked.count.max(0) as u32;
    if partitions <= has {
        return Err(Failure(
            Code::InvalidPartitions,
            format!("topic {name} has {has} partitions, and can only get more"),
        ));
    }
    if asked.assignments.as_ref().is_some_and(|all| !all.is_empty()) {
        return Err(no_assignments());
    }
    if !catalog.topic(&name)?.partitioned {
        check_no_subscriptions(call, &name).await?;
    }
    let checked = Change::PartitionTopic(name.clone(), partitions, Vec::new()).check(&catalog);
    checked.map_err(|refusal| Failure(Code::InvalidPartitions, refusal.message))?;
    if !only_checks {
        topics::add_partitions(call.admin, &name, partitions, true).await?;
        call.record(&asked.name, json!({ "partitions": partitions })).await;
    }
    Ok(())
}

pub(super) async fn grow_topics(
    call: &Call<'_>,
    request: CreatePartitionsRequest,
) -> CreatePartitionsResponse {
    let mut results = Vec::new();
    for asked in &request.topics {
        let (code, message) =
            code_and_message(&grow_topic(call, asked, request.validate_only).await);
        results.push(
            CreatePartitionsTopicResult::default()
                .with_name(asked.name.clone())
                .with_error_code(code)
                .with_error_message(message),
        );
    }
    CreatePartitionsResponse::default().with_results(results)
}

/// Returns the topic's name and its id.
async fn delete_topic(call: &Call<'_>, asked: TopicRef<'_>) -> Result<(TopicName, Uuid), Refusal> {
    let catalog = call.admin.catalog.snapshot();
    let name = asked.name(&call.caller.namespace, &catalog);
    let has_acl =
        |name: &TopicName| call.has_acl((Resource::Topic, Operation::Delete), Some(name.local()));
    if !name.as_ref().is_ok_and(has_acl) {
        call.authorize(Right::Administer(call.caller.namespace.tenant()))?;
    }
    let name = name?;
    catalog.check_not_router(&name)?;
    // Kafka's own code for a topic that is in use would have clients try again.
    catalog.check_unbound(&name).map_err(|refusal| Refusal::not_allowed(refusal.message))?;
    let id = catalog.topic(&name).map(topic_id).unwrap_or_default();
    call.admin.change(Change::DeleteTopic(name.clone())).await?;
    call.record(name.local(), Value::Null).await;
    Ok((name, id))
}

pub(super) async fn delete_topics(
    call: &Call<'_>,
    request: DeleteTopicsRequest,
) -> DeleteTopicsResponse {
    // Versions before 6 use `topic_names`, and later versions use `topics`.
    let named = request.topic_names.iter().map(|name| (Some(name), Uuid::nil()));
    let all = named.chain(request.topics.iter().map(|one| (one.name.as_ref(), one.topic_id)));
    let topics = each(all, async |(name, id)| {
        let asked = TopicRef::new(name.map_or("", |name| name), id);
        let deleted = match name {
            Some(name) if !name.is_empty() && !id.is_nil() => {
                Err(Refusal::malformed("give a topic's name or its id, and not both"))
            }
            _ => delete_topic(call, asked).await,
        };
        let result = DeletableTopicResult::default();
        match deleted {
            Ok((name, id)) => result.with_name(Some(text(name.local()).into())).with_topic_id(id),
            Err(refusal) => result
                .with_name(name.cloned())
                .with_topic_id(id)
                .with_error_code(asked.code_of(&refusal).code())
                .with_error_message(Some(refusal.message.into())),
        }
    });
    DeleteTopicsResponse::default().with_responses(topics.await)
}
