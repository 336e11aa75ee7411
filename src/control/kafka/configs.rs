//! A topic's policies under Kafka's names. A setting that the broker would not act on is refused.

use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::describe_configs_response::{
    DescribeConfigsResourceResult, DescribeConfigsResult, DescribeConfigsSynonym,
};
use kafka_protocol::messages::{
    AlterConfigsRequest, AlterConfigsResponse, DescribeConfigsRequest, DescribeConfigsResponse,
    IncrementalAlterConfigsRequest, IncrementalAlterConfigsResponse, alter_configs_response,
    incremental_alter_configs_response,
};
use serde_json::json;

use super::{Admin, Call, Failure, each, verdict};
use crate::catalog::{Scope, Snapshot, Use};
use crate::model::error::quoted;
use crate::model::policy::{Policies, Retention};
use crate::model::{NamespaceName, Refusal};
use crate::protocol::kafka::{Code, text};

const TIME: &str = "retention.ms";
const SIZE: &str = "retention.bytes";
const CLEANUP: &str = "cleanup.policy";
/// Each compaction writes all that it keeps, so it waits for a good deal that is new.
const THRESHOLD_BYTES: u64 = 64 << 20;

const TOPIC: i8 = 2;
const BROKER: i8 = 4;
const SET: i8 = 0;
const DELETE: i8 = 1;
/// Where a value comes from.
const FROM_TOPIC: i8 = 1;
const FROM_DEFAULT: i8 = 5;

type Setting = (&'static str, String, i8, bool);

/// Those that cannot be changed. Setting one to what it is does no harm.
fn fixed(admin: &Admin) -> [(&'static str, String); 4] {
    [
        ("compression.type", "producer".into()),
        ("max.message.bytes", admin.site.config.max_message_bytes.to_string()),
        ("message.timestamp.type", "CreateTime".into()),
        ("min.insync.replicas", "1".into()),
    ]
}

fn inherited(catalog: &Snapshot, namespace: &NamespaceName) -> Policies {
    catalog
        .namespace(namespace)
        .map(|found| found.policies)
        .unwrap_or_default()
        .over(catalog.defaults())
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Edit<T> {
    #[default]
    Keep,
    Inherit,
    Set(T),
}

impl<T> Edit<T> {
    fn of(self, now: T, inherited: T) -> T {
        match self {
            Self::Keep => now,
            Self::Inherit => inherited,
            Self::Set(value) => value,
        }
    }
}

#[derive(Clone, Copy, Default)]
pub(super) struct Edits {
    time_ms: Edit<Option<u64>>,
    size_bytes: Edit<Option<u64>>,
    compacts: Edit<bool>,
}

impl Edits {
    /// A setting without a value goes back to what it inherits.
    pub fn parse<'a>(
        settings: impl Iterator<Item = (&'a str, Option<&'a str>)>,
        admin: &Admin,
    ) -> Result<Self, Refusal> {
        let mut edits = Self::default();
        for (name, value) in settings {
            let value = value.map(str::trim);
            let limit = || match value.map(str::parse::<i64>) {
                None => Ok(Edit::Inherit),
                Some(Ok(number @ -1..)) => Ok(Edit::Set(number.try_into().ok())),
                Some(_) => Err(Refusal::bad_setting(format!(
                    "{name} must be a whole number, or -1 for no limit"
                ))),
            };
            match (name, value, fixed(admin).into_iter().find(|(known, _)| *known == name)) {
                (TIME, ..) => edits.time_ms = limit()?,
                (SIZE, ..) => edits.size_bytes = limit()?,
                (CLEANUP, None, _) => edits.compacts = Edit::Inherit,
                (CLEANUP, Some(policy @ ("compact" | "delete")), _) => {
                    edits.compacts = Edit::Set(policy == "compact")
                }
                (CLEANUP, ..) => {
                    return Err(Refusal::bad_setting(
                        "cleanup.policy must be compact or delete; what compaction keeps is never deleted for its age",
                    ));
                }
                (_, _, Some((_, only))) if value.is_none_or(|value| value == only) => {}
                (_, _, Some((_, only))) => {
                    return Err(Refusal::bad_setting(format!(
                        "{name} is {only} for every topic of this broker; leave it out"
                    )));
                }
                _ => {
                    return Err(Refusal::bad_setting(format!(
                        "this broker has no setting {}; there are {TIME}, {SIZE} and {CLEANUP}",
                        quoted(name)
                    )));
                }
            }
        }
        Ok(edits)
    }

    /// For a request that gives all of a topic's settings.
    fn whole(self) -> Self {
        fn or_inherit<T>(edit: Edit<T>) -> Edit<T> {
            if matches!(edit, Edit::Keep) { Edit::Inherit } else { edit }
        }
        Self {
            time_ms: or_inherit(self.time_ms),
            size_bytes: or_inherit(self.size_bytes),
            compacts: or_inherit(self.compacts),
        }
    }

    /// The two limits of retention are one policy, which stays set while either differs from what it would inherit.
    pub fn apply(self, own: &mut Policies, inherited: Policies) {
        let wider = inherited.retention.unwrap_or_default();
        let mut now = own.retention.unwrap_or(wider);
        // Both limits of one that keeps nothing read as zero, and raising either must end that.
        if now.keeps_nothing() {
            now = match (self.time_ms, self.size_bytes) {
                (Edit::Keep, Edit::Keep) => now,
                _ if wider.keeps_nothing() => Retention::default(),
                _ => wider,
            };
        }
        let retention = Retention {
            time_ms: self.time_ms.of(now.time_ms, wider.time_ms),
            size_bytes: self.size_bytes.of(now.size_bytes, wider.size_bytes),
        }
        .normal();
        match (self.time_ms, self.size_bytes) {
            (Edit::Keep, Edit::Keep) => {}
            (Edit::Set(_), _) | (_, Edit::Set(_)) => own.retention = Some(retention),
            _ => own.retention = Some(retention).filter(|retention| *retention != wider),
        }
        own.compaction_threshold_bytes = match self.compacts {
            Edit::Keep => own.compaction_threshold_bytes,
            Edit::Set(true) => {
                own.compaction_threshold_bytes.filter(|bytes| *bytes > 0).or(Some(THRESHOLD_BYTES))
            }
            Edit::Set(false) => Some(0),
            Edit::Inherit => None,
        };
    }
}

fn only_topics() -> Failure {
    Failure(
        Code::InvalidRequest,
        "only a topic's settings can be had here; the broker's are read when it starts".into(),
    )
}

impl Call<'_> {
    /// Each setting's name and value, where it comes from, and whether it is fixed.
    pub(super) fn settings_of(&self, own: Policies) -> Vec<Setting> {
        let wider = inherited(&self.admin.catalog.snapshot(), &self.namespace)
            .retention
            .unwrap_or_default();
        let (retention, source) =
            (
                own.retention.unwrap_or(wider),
                |is_own| if is_own { FROM_TOPIC } else { FROM_DEFAULT },
            );
        let limit = |name, own: Option<u64>, wider| {
            (name, own.map_or("-1".into(), |limit| limit.to_string()), source(own != wider), false)
        };
        let cleanup = if own.compacts() { "compact" } else { "delete" };
        let mut all = vec![
            (CLEANUP, cleanup.into(), source(own.compaction_threshold_bytes.is_some()), false),
            limit(SIZE, retention.size_bytes, wider.size_bytes),
            limit(TIME, retention.time_ms, wider.time_ms),
        ];
        all.extend(fixed(self.admin).map(|(name, value)| (name, value, FROM_DEFAULT, true)));
        all
    }

    fn settings(&self, asked: &DescribeConfigsResource) -> Result<Vec<Setting>, Failure> {
        match asked.resource_type {
            TOPIC => Ok(self.settings_of(
                self.admin
                    .catalog
                    .snapshot()
                    .topic(&self.topic(&asked.resource_name, Use::See)?)?
                    .policies,
            )),
            BROKER => Ok(vec![(
                "message.max.bytes",
                self.admin.site.config.max_message_bytes.to_string(),
                FROM_DEFAULT,
                true,
            )]),
            _ => Err(only_topics()),
        }
    }

    pub(super) async fn describe_configs(
        &self,
        request: DescribeConfigsRequest,
    ) -> DescribeConfigsResponse {
        let results = request.resources.iter().map(|asked| {
            let (found, keys) =
                (self.settings(asked), asked.configuration_keys.as_deref().unwrap_or_default());
            let (code, message) = verdict(&found);
            let chosen = found
                .into_iter()
                .flatten()
                .filter(|(name, ..)| keys.is_empty() || keys.iter().any(|key| &**key == *name));
            let configs = chosen.map(|(name, value, source, is_fixed)| {
                let value = Some(text(&value));
                let synonym = || {
                    DescribeConfigsSynonym::default()
                        .with_name(name.into())
                        .with_value(value.clone())
                        .with_source(source)
                };
                let synonyms = Vec::from_iter(request.include_synonyms.then(synonym));
                let config = DescribeConfigsResourceResult::default()
                    .with_name(name.into())
                    .with_value(value)
                    .with_read_only(is_fixed);
                config.with_config_source(source).with_synonyms(synonyms)
            });
            let result = DescribeConfigsResult::default()
                .with_resource_type(asked.resource_type)
                .with_resource_name(asked.resource_name.clone());
            result.with_error_code(code).with_error_message(message).with_configs(configs.collect())
        });
        DescribeConfigsResponse::default().with_results(results.collect())
    }

    async fn edit(
        &self,
        kind: i8,
        local: &str,
        edits: Result<Edits, Refusal>,
        only_checks: bool,
    ) -> Result<(), Failure> {
        if kind != TOPIC {
            return Err(only_topics());
        }
        let (name, catalog) = (self.administered(local)?, self.admin.catalog.snapshot());
        let (edits, wider) =
            (catalog.topic(&name).and(edits)?, inherited(&catalog, &self.namespace));
        if !only_checks {
            self.admin
                .set_policies(Scope::Topic(name.clone()), move |own| edits.apply(own, wider))
                .await?;
            let policies =
                self.admin.catalog.snapshot().topic(&name).map(|topic| topic.policies).ok();
            self.record(local, json!({ "policies": policies })).await;
        }
        Ok(())
    }

    pub(super) async fn replace_configs(
        &self,
        request: AlterConfigsRequest,
    ) -> AlterConfigsResponse {
        let results = each(&request.resources, async |asked| {
            let edits = Edits::parse(
                asked.configs.iter().map(|one| (&*one.name, one.value.as_deref())),
                self.admin,
            )
            .map(Edits::whole);
            let (code, message) = verdict(
                &self
                    .edit(asked.resource_type, &asked.resource_name, edits, request.validate_only)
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
        &self,
        request: IncrementalAlterConfigsRequest,
    ) -> IncrementalAlterConfigsResponse {
        let results = each(&request.resources, async |asked| {
            let settings = asked.configs.iter().map(|one| {
                (
                    &*one.name,
                    (one.config_operation == SET).then(|| one.value.as_deref().unwrap_or_default()),
                )
            });
            let edits =
                match asked.configs.iter().all(|one| [SET, DELETE].contains(&one.config_operation))
                {
                    true => Edits::parse(settings, self.admin),
                    false => Err(Refusal::bad_setting(
                        "no setting here is a list, so each can only be set or deleted",
                    )),
                };
            let (code, message) = verdict(
                &self
                    .edit(asked.resource_type, &asked.resource_name, edits, request.validate_only)
                    .await,
            );
            let result =
                incremental_alter_configs_response::AlterConfigsResourceResponse::default()
                    .with_error_code(code)
                    .with_error_message(message);
            result
                .with_resource_type(asked.resource_type)
                .with_resource_name(asked.resource_name.clone())
        });
        IncrementalAlterConfigsResponse::default().with_responses(results.await)
    }
}
