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

use super::configs::Edits;
use super::{Call, Failure, each, verdict};
use crate::catalog::Change;
use crate::model::error::quoted;
use crate::model::policy::Policies;
use crate::model::{ErrorCode, Refusal};
use crate::protocol::kafka::Code;

const MAX_NAME_BYTES: usize = 249;

/// A topic that a Kafka client makes has a name that every Kafka client can use.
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

impl Call<'_> {
    async fn create_topic(
        &self,
        asked: &CreatableTopic,
        only_checks: bool,
    ) -> Result<(u32, Policies), Failure> {
        let (name, catalog) = (self.administered(&asked.name)?, self.admin.catalog.snapshot());
        check_legal(&asked.name)?;
        if !asked.assignments.is_empty() {
            return Err(no_assignments());
        }
        if ![-1, 1].contains(&asked.replication_factor) {
            return Err(Failure(
                Code::InvalidReplicationFactor,
                "this broker keeps one copy of a partition; ask for a replication factor of 1"
                    .into(),
            ));
        }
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
        let mut policies = Policies::default();
        Edits::parse(
            asked.configs.iter().map(|one| (&*one.name, one.value.as_deref())),
            self.admin,
        )?
        .apply(&mut policies, inherited);
        let change = Change::CreateTopicWith(name, partitions, policies.into());
        if only_checks {
            return Ok(change.check(&catalog).map(|()| (partitions, policies))?);
        }
        self.admin.change(change).await?;
        self.record(&asked.name, json!({ "partitions": partitions, "policies": policies })).await;
        Ok((partitions, policies))
    }

    pub(super) async fn create_topics(&self, request: CreateTopicsRequest) -> CreateTopicsResponse {
        let topics = each(&request.topics, async |asked| {
            let created = self.create_topic(asked, request.validate_only).await;
            let (code, message) = verdict(&created);
            let result = CreatableTopicResult::default()
                .with_name(asked.name.clone())
                .with_error_code(code)
                .with_error_message(message);
            let Ok((partitions, policies)) = created else { return result };
            let configs =
                self.settings_of(policies).into_iter().map(|(name, value, source, is_fixed)| {
                    CreatableTopicConfigs::default()
                        .with_name(name.into())
                        .with_value(Some(value.into()))
                        .with_config_source(source)
                        .with_read_only(is_fixed)
                });
            result
                .with_num_partitions(partitions as i32)
                .with_replication_factor(1)
                .with_configs(Some(configs.collect()))
        });
        CreateTopicsResponse::default().with_topics(topics.await)
    }

    async fn grow_topic(
        &self,
        asked: &CreatePartitionsTopic,
        only_checks: bool,
    ) -> Result<(), Failure> {
        let (name, catalog) = (self.administered(&asked.name)?, self.admin.catalog.snapshot());
        let (has, partitions) =
            (catalog.topic(&name)?.partition_count(), asked.count.max(0) as u32);
        if partitions <= has {
            return Err(Failure(
                Code::InvalidPartitions,
                format!("topic {name} has {has} partitions, and can only get more"),
            ));
        }
        if asked.assignments.as_ref().is_some_and(|all| !all.is_empty()) {
            return Err(no_assignments());
        }
        let checked =
            Change::GrowTopic { name: name.clone(), partitions, subscriptions: Vec::new() }
                .check(&catalog);
        checked.map_err(|refusal| Failure(Code::InvalidPartitions, refusal.message))?;
        if !only_checks {
            self.admin.grow(&name, partitions).await?;
            self.record(&asked.name, json!({ "partitions": partitions })).await;
        }
        Ok(())
    }

    pub(super) async fn grow_topics(
        &self,
        request: CreatePartitionsRequest,
    ) -> CreatePartitionsResponse {
        let mut results = Vec::new();
        for asked in &request.topics {
            let (code, message) = verdict(&self.grow_topic(asked, request.validate_only).await);
            results.push(
                CreatePartitionsTopicResult::default()
                    .with_name(asked.name.clone())
                    .with_error_code(code)
                    .with_error_message(message),
            );
        }
        CreatePartitionsResponse::default().with_results(results)
    }

    async fn delete_topic(&self, local: &str) -> Result<(), Failure> {
        let name = self.administered(local)?;
        self.admin.catalog.snapshot().check_not_router(&name)?;
        self.admin.change(Change::DeleteTopic(name)).await?;
        self.record(local, Value::Null).await;
        Ok(())
    }

    pub(super) async fn delete_topics(&self, request: DeleteTopicsRequest) -> DeleteTopicsResponse {
        let topics = each(&request.topic_names, async |name| {
            DeletableTopicResult::default()
                .with_name(Some(name.clone()))
                .with_error_code(verdict(&self.delete_topic(name).await).0)
        });
        DeleteTopicsResponse::default().with_responses(topics.await)
    }
}
