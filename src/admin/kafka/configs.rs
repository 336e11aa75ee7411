//! Kafka's calls that describe and change the settings of a topic or a group. The catalog has the rules.

use std::collections::HashSet;

use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::describe_configs_response::{
    DescribeConfigsResourceResult, DescribeConfigsResult, DescribeConfigsSynonym,
};
use kafka_protocol::messages::incremental_alter_configs_request::AlterableConfig;
use kafka_protocol::messages::list_config_resources_response::ConfigResource;
use kafka_protocol::messages::{
    AlterConfigsRequest, AlterConfigsResponse, DescribeConfigsRequest, DescribeConfigsResponse,
    IncrementalAlterConfigsRequest, IncrementalAlterConfigsResponse, ListConfigResourcesRequest,
    ListConfigResourcesResponse, alter_configs_response, incremental_alter_configs_response,
};
use serde_json::json;

use super::{Call, Failure, code_and_message, each, metadata};
use crate::catalog::kafka::acls::{self, Resource};
use crate::catalog::kafka::{GROUP_SETTINGS, KafkaChange};
use crate::catalog::topic_config::{Definition, Described, Edit, Kind, Operation};
use crate::catalog::{Change, Right, Topic, Use};
use crate::protocol::kafka::topic_name;
use crate::protocol::kafka::{Code, text};
use crate::types::Refusal;
use crate::types::error::quoted;

/// The types of resource.
const TOPIC: i8 = 2;
const BROKER: i8 = 4;
const GROUP: i8 = 32;
/// The operations of an incremental change.
const SET: i8 = 0;
const DELETE: i8 = 1;
const APPEND: i8 = 2;
const SUBTRACT: i8 = 3;
/// Where a value comes from.
const FROM_TOPIC: i8 = 1;
const FROM_DEFAULT: i8 = 5;
const FROM_GROUP: i8 = 8;

static BROKER_MESSAGE_LIMIT: Definition =
    Definition { name: "message.max.bytes", kind: Kind::Int(0, i32::MAX), default: "" };

pub(super) fn source_of(setting: &Described) -> i8 {
    if setting.own.is_some() { FROM_TOPIC } else { FROM_DEFAULT }
}

/// The protocol's number for the type of a setting.
fn type_of(kind: Kind) -> i8 {
    match kind {
        Kind::Boolean => 1,
        Kind::OneOf(_) => 2,
        Kind::Int(..) | Kind::GzipLevel => 3,
        Kind::Long(_) => 5,
        Kind::Ratio => 6,
        Kind::ListOf(_) | Kind::Replicas => 7,
    }
}

fn entry(
    setting: &Described,
    own_source: i8,
    with_synonyms: bool,
) -> DescribeConfigsResourceResult {
    let name = setting.definition.name;
    let own = setting.own.iter().map(|value| (value, own_source));
    let levels = own.chain([(&setting.default, FROM_DEFAULT)]).filter(|_| with_synonyms);
    let synonyms = levels.map(|(value, source)| {
        DescribeConfigsSynonym::default()
            .with_name(name.into())
            .with_value(Some(text(value)))
            .with_source(source)
    });
    DescribeConfigsResourceResult::default()
        .with_name(name.into())
        .with_value(Some(text(setting.value())))
        .with_config_source(if setting.own.is_some() { own_source } else { FROM_DEFAULT })
        .with_config_type(type_of(setting.definition.kind))
        .with_synonyms(synonyms.collect())
}

fn only_topics() -> Failure {
    Failure(
        Code::InvalidRequest,
        "only a topic's settings can be changed here, or with IncrementalAlterConfigs a group's; the broker's are read when it starts".into(),
    )
}

fn required(name: &str, value: Option<&str>) -> Result<String, Refusal> {
    let missing = || Refusal::bad_setting(format!("the setting {} has no value", quoted(name)));
    value.map(str::to_owned).ok_or_else(missing)
}

fn check_distinct<'a>(mut names: impl Iterator<Item = &'a str>) -> Result<(), Failure> {
    let mut seen = HashSet::new();
    match names.find(|name| !seen.insert(*name)) {
        Some(name) => Err(Failure(
            Code::InvalidRequest,
            format!("the setting {} is given twice", quoted(name)),
        )),
        None => Ok(()),
    }
}

fn checked_edit(call: &Call<'_>, name: &str, operation: Operation) -> Result<Edit, Refusal> {
    let edit = Edit::new(name, operation)?;
    edit.check_size(call.admin.site.config.max_message_bytes).map(|()| edit)
}

/// The edits that give a topic these settings.
pub(super) fn assignments<'a>(
    call: &Call<'_>,
    settings: impl Iterator<Item = (&'a str, Option<&'a str>)>,
) -> Result<Vec<Edit>, Refusal> {
    settings
        .map(|(name, value)| checked_edit(call, name, Operation::Set(required(name, value)?)))
        .collect()
}

fn incremental_edits(call: &Call<'_>, settings: &[AlterableConfig]) -> Result<Vec<Edit>, Failure> {
    check_distinct(settings.iter().map(|one| &*one.name))?;
    let mut edits = Vec::new();
    for one in settings {
        let value = || required(&one.name, one.value.as_deref());
        let operation = match one.config_operation {
            SET => Operation::Set(value()?),
            // As in Kafka, deleting a setting that does not exist does nothing.
            DELETE if Definition::named(&one.name).is_none() => continue,
            DELETE => Operation::Delete,
            APPEND => Operation::Append(value()?),
            SUBTRACT => Operation::Subtract(value()?),
            other => {
                return Err(Failure(
                    Code::InvalidRequest,
                    format!("there is no operation {other}"),
                ));
            }
        };
        edits.push(checked_edit(call, &one.name, operation)?);
    }
    Ok(edits)
}

pub(super) fn settings_of(call: &Call<'_>, topic: &Topic) -> Vec<Described> {
    let catalog = call.admin.catalog.snapshot();
    let namespace = catalog.namespace(&call.caller.namespace).map(|found| found.policies);
    let inherited = namespace.unwrap_or_default().over(catalog.defaults());
    topic.config.describe(&topic.policies, &inherited, call.admin.site.config.max_message_bytes)
}

fn settings(call: &Call<'_>, asked: &DescribeConfigsResource) -> Result<Vec<Described>, Failure> {
    match asked.resource_type {
        TOPIC => {
            let local = &*asked.resource_name;
            let name = match call
                .has_acl((Resource::Topic, acls::Operation::DescribeConfigs), Some(local))
            {
                true => topic_name(&call.caller.namespace, local)?,
                false => call.topic(local, Use::See)?,
            };
            Ok(settings_of(call, call.admin.catalog.snapshot().topic(&name)?))
        }
        GROUP => {
            call.with_permissions(|caller| {
                caller.authorize(None).and_then(|()| caller.authorize_group(&asked.resource_name))
            })
            .map_err(Code::from)?;
            let catalog = call.admin.catalog.snapshot();
            let own = &catalog.kafka.group(&call.group_id(&asked.resource_name)).settings;
            Ok(GROUP_SETTINGS
                .iter()
                .map(|definition| Described {
                    definition,
                    own: own.get(definition.name).cloned(),
                    default: definition.default.into(),
                })
                .collect())
        }
        BROKER => Ok(vec![Described {
            definition: &BROKER_MESSAGE_LIMIT,
            own: None,
            default: call.admin.site.config.max_message_bytes.to_string(),
        }]),
        _ => Err(only_topics()),
    }
}

pub(super) async fn describe_configs(
    call: &Call<'_>,
    request: DescribeConfigsRequest,
) -> DescribeConfigsResponse {
    // An answer is many times the size of its request, so a resource that is repeated is
    // described once.
    let mut seen = HashSet::new();
    let distinct = (request.resources.iter())
        .filter(|asked| seen.insert((asked.resource_type, &*asked.resource_name)));
    let results = distinct.map(|asked| {
        let found = settings(call, asked);
        let keys = asked.configuration_keys.as_deref().unwrap_or_default();
        let (code, message) = code_and_message(&found);
        let chosen = found.into_iter().flatten().filter(|setting| {
            keys.is_empty() || keys.iter().any(|key| &**key == setting.definition.name)
        });
        let configs = chosen.map(|setting| {
            let own_source = if asked.resource_type == GROUP { FROM_GROUP } else { FROM_TOPIC };
            entry(&setting, own_source, request.include_synonyms)
                .with_read_only(asked.resource_type == BROKER)
        });
        let result = DescribeConfigsResult::default()
            .with_resource_type(asked.resource_type)
            .with_resource_name(asked.resource_name.clone());
        result.with_error_code(code).with_error_message(message).with_configs(configs.collect())
    });
    DescribeConfigsResponse::default().with_results(results.collect())
}

async fn edit(
    call: &Call<'_>,
    kind: i8,
    local: &str,
    edits: Result<Vec<Edit>, Failure>,
    only_checks: bool,
) -> Result<(), Failure> {
    if kind != TOPIC {
        return Err(only_topics());
    }
    let name = call.administered(local, acls::Operation::AlterConfigs)?;
    let catalog = call.admin.catalog.snapshot();
    catalog.topic(&name)?;
    let change = Change::ConfigureTopic(name.clone(), edits?);
    if only_checks {
        return Ok(change.check(&catalog)?);
    }
    let catalog = call.admin.change(change).await?;
    let topic = catalog.topic(&name)?;
    call.admin.refresh(&Vec::from_iter(topic.partitions())).await?;
    call.record(local, json!({ "policies": topic.policies, "kafka": topic.config.given() })).await;
    Ok(())
}

async fn edit_group(
    call: &Call<'_>,
    name: &str,
    settings: &[AlterableConfig],
    only_checks: bool,
) -> Result<(), Failure> {
    call.check_cluster(acls::Operation::AlterConfigs)
        .map_err(|Failure(_, why)| Failure(Code::GroupAuthorizationFailed, why))?;
    check_distinct(settings.iter().map(|one| &*one.name))?;
    let edits = settings.iter().map(|one| match one.config_operation {
        SET => Ok((one.name.to_string(), Some(required(&one.name, one.value.as_deref())?))),
        DELETE => Ok((one.name.to_string(), None)),
        _ => Err(Refusal::bad_setting("a group's settings can only be set or deleted")),
    });
    let change = Change::Kafka(
        KafkaChange::ConfigureGroup(call.group_id(name), edits.collect::<Result<_, _>>()?).into(),
    );
    if only_checks {
        return Ok(change.check(&call.admin.catalog.snapshot())?);
    }
    let catalog = call.admin.change(change).await?;
    call.record(name, json!(catalog.kafka.group(&call.group_id(name)).settings)).await;
    Ok(())
}

/// Version 0 asks only for subscriptions to client metrics, of which there are none.
pub(super) async fn list_resources(
    call: &Call<'_>,
    request: ListConfigResourcesRequest,
) -> ListConfigResourcesResponse {
    let (catalog, kinds) = (call.admin.catalog.snapshot(), &request.resource_types);
    let is_wanted =
        |kind: i8| call.frame.head.version > 0 && (kinds.is_empty() || kinds.contains(&kind));
    let topics = metadata::visible_topics(call, &catalog).map(|(name, _)| (TOPIC, name.local()));
    let sees_groups = call.may(Right::Namespace(&call.caller.namespace, Use::Consume));
    let groups = catalog.kafka.groups(&call.caller.namespace).filter(|(name, record)| {
        sees_groups
            && !record.settings.is_empty()
            && catalog.authorize_group(&call.caller.principal, &call.caller.namespace, name).is_ok()
    });
    let all =
        topics.chain(groups.map(|(name, _)| (GROUP, &**name))).filter(|(kind, _)| is_wanted(*kind));
    let resources = all.map(|(kind, name)| {
        ConfigResource::default().with_resource_type(kind).with_resource_name(text(name))
    });
    ListConfigResourcesResponse::default().with_config_resources(resources.collect())
}

pub(super) async fn replace_configs(
    call: &Call<'_>,
    request: AlterConfigsRequest,
) -> AlterConfigsResponse {
    let results = each(&request.resources, async |asked| {
        let settings = || asked.configs.iter().map(|one| (&*one.name, one.value.as_deref()));
        let edits = check_distinct(settings().map(|(name, _)| name))
            .and_then(|()| Ok(Edit::replacing_all(assignments(call, settings())?)));
        let (code, message) = code_and_message(
            &edit(call, asked.resource_type, &asked.resource_name, edits, request.validate_only)
                .await,
        );
        let result = alter_configs_response::AlterConfigsResourceResponse::default()
            .with_error_code(code)
            .with_error_message(message);
        result
            .with_resource_type(asked.resource_type)
            .with_resource_name(asked.resource_name.clone())
    });
    AlterConfigsResponse::default().with_responses(results.await)
}

pub(super) async fn change_configs(
    call: &Call<'_>,
    request: IncrementalAlterConfigsRequest,
) -> IncrementalAlterConfigsResponse {
    let results = each(&request.resources, async |asked| {
        let (name, only_checks) = (&asked.resource_name, request.validate_only);
        let (code, message) = code_and_message(&match asked.resource_type {
            GROUP => edit_group(call, name, &asked.configs, only_checks).await,
            kind => {
                edit(call, kind, name, incremental_edits(call, &asked.configs), only_checks).await
            }
        });
        let result = incremental_alter_configs_response::AlterConfigsResourceResponse::default()
            .with_error_code(code)
            .with_error_message(message);
        result
            .with_resource_type(asked.resource_type)
            .with_resource_name(asked.resource_name.clone())
    });
    IncrementalAlterConfigsResponse::default().with_responses(results.await)
}
