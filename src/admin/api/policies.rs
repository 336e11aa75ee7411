//! Policies of namespaces and topics. `hints` has Pulsar's policies that the broker does not enforce.

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde_json::{Map, Value, json};

use super::hints;
use super::lifetime::{self, retention_json};
use super::topics::{NAMESPACE, TOPIC};
use crate::admin::http::extract::{Body, Target, boolean, integer, is_unset};
use crate::admin::http::routes::Need::TenantAdmin;
use crate::admin::http::routes::Routes;
use crate::admin::{Admin, Api, ApiError, DONE};
use crate::catalog::{Change, MAX_PARTITIONS, Scope};
use crate::schema::Strategy;
use crate::types::error::quoted;
use crate::types::policy::{Policies, TopicCreation, TopicExpiry};

struct Policy {
    /// The policy's path suffix on a namespace and on a topic, and its field in a namespace's JSON.
    names: (&'static str, Option<&'static str>, &'static str),
    /// Whether an unset policy reads as its default, rather than as an empty response.
    shows_default: bool,
    /// Reads the policy, or returns null if it is unset.
    get: fn(&Policies) -> Value,
    /// Sets the policy, or unsets it if given null. Returns `None` if the value does not have the
    /// form that `takes` describes.
    set: fn(&mut Policies, &Value) -> Option<()>,
    takes: &'static str,
}

fn assign<T>(
    slot: &mut Option<T>,
    value: &Value,
    read: impl Fn(&Value) -> Option<T>,
) -> Option<()> {
    *slot = if value.is_null() { None } else { Some(read(value)?) };
    Some(())
}

macro_rules! switch {
    ($field:ident, $names:expr, $shows_default:literal) => {
        Policy {
            names: $names,
            shows_default: $shows_default,
            get: |policies| json!(policies.$field),
            set: |policies, value| assign(&mut policies.$field, value, boolean),
            takes: "true or false",
        }
    };
}

const TTL: &str = "messageTTL";
const STRATEGY: &str = "schemaCompatibilityStrategy";

const MINUTE_MS: u64 = 60_000;
const DELETE_MODES: [&str; 2] =
    ["delete_when_no_subscriptions", "delete_when_subscriptions_caught_up"];

static ENFORCED: [Policy; 14] = [
    Policy {
        names: (
            "subscriptionExpirationTime",
            Some("subscriptionExpirationTime"),
            "subscription_expiration_time_minutes",
        ),
        shows_default: false,
        get: |policies| {
            let minutes = |span_ms: u64| match span_ms % MINUTE_MS {
                0 => json!(span_ms / MINUTE_MS),
                _ => json!(span_ms as f64 / MINUTE_MS as f64),
            };
            policies.subscription_expiry_ms.map(minutes).into()
        },
        set: |policies, value| {
            assign(&mut policies.subscription_expiry_ms, value, |value| {
                let minutes = value.as_f64().or_else(|| value.as_str()?.parse().ok())?;
                (0.0..=i32::MAX.into())
                    .contains(&minutes)
                    .then(|| (minutes * MINUTE_MS as f64).round() as u64)
            })
        },
        takes: "a number of minutes, with 0 for never",
    },
    Policy {
        names: ("inactiveTopicPolicies", Some("inactiveTopicPolicies"), "inactive_topic_policies"),
        shows_default: false,
        get: |policies| policies.topic_expiry.map(topic_expiry_json).into(),
        set: |policies, value| assign(&mut policies.topic_expiry, value, topic_expiry),
        takes: "deleteWhileInactive, with a positive maxInactiveDurationSeconds and an inactiveTopicDeleteMode of delete_when_no_subscriptions or delete_when_subscriptions_caught_up",
    },
    switch!(
        replicates_positions,
        ("replicatePositions", Some("replicatePositions"), "replicate_positions"),
        false
    ),
    Policy {
        // This is the older name of the schema compatibility strategy.
        names: ("schemaAutoUpdateCompatibilityStrategy", None, ""),
        shows_default: true,
        get: |policies| policies.schema_strategy.map(older_name).into(),
        set: |policies, value| {
            assign(&mut policies.schema_strategy, value, |value| {
                Strategy::ALL.into_iter().find(|one| *value == older_name(*one))
            })
        },
        takes: "a strategy such as \"Full\", \"Backward\" or \"AutoUpdateDisabled\"",
    },
    Policy {
        names: ("retention", Some("retention"), "retention_policies"),
        shows_default: false,
        get: |policies| {
            let set = Some(policies.retention).filter(|retention| !retention.is_unset());
            set.map(|retention| retention_json(retention.limits())).into()
        },
        set: |policies, value| lifetime::set_retention(&mut policies.retention, value),
        takes: "retentionTimeInMinutes and retentionSizeInMB: both 0 to keep nothing, or each positive or -1 for no limit",
    },
    Policy {
        names: (TTL, Some(TTL), "message_ttl_in_seconds"),
        shows_default: false,
        get: |policies| policies.message_ttl_ms.map(lifetime::seconds_json).into(),
        set: |policies, value| assign(&mut policies.message_ttl_ms, value, lifetime::seconds),
        takes: "a number of seconds, with 0 for none",
    },
    Policy {
        names: ("compactionThreshold", Some("compactionThreshold"), "compaction_threshold"),
        shows_default: false,
        get: |policies| json!(policies.compaction_threshold_bytes),
        set: |policies, value| {
            assign(&mut policies.compaction_threshold_bytes, value, |value| {
                integer(value)?.try_into().ok()
            })
        },
        takes: "a number of bytes, with 0 for none",
    },
    switch!(
        deduplication,
        ("deduplication", Some("deduplicationEnabled"), "deduplicationEnabled"),
        false
    ),
    switch!(encryption_required, ("encryptionRequired", None, "encryption_required"), true),
    switch!(
        schema_required,
        (
            "schemaValidationEnforced",
            Some("schemaValidationEnforced"),
            "schema_validation_enforced"
        ),
        true
    ),
    switch!(schema_updates, ("isAllowAutoUpdateSchema", None, "is_allow_auto_update_schema"), true),
    Policy {
        names: (STRATEGY, Some(STRATEGY), "schema_compatibility_strategy"),
        shows_default: false,
        get: |policies| json!(policies.schema_strategy),
        set: |policies, value| {
            let value = if is_unset(value) { &Value::Null } else { value };
            assign(&mut policies.schema_strategy, value, |value| {
                Strategy::from_name(value.as_str()?)
            })
        },
        takes: "a strategy such as \"FULL\", \"BACKWARD\" or \"ALWAYS_COMPATIBLE\"",
    },
    Policy {
        names: ("autoTopicCreation", None, "autoTopicCreationOverride"),
        shows_default: false,
        get: |policies| policies.topic_creation.map(topic_creation_json).into(),
        set: |policies, value| assign(&mut policies.topic_creation, value, topic_creation),
        takes: "allowAutoTopicCreation, with a topicType of non-partitioned, or of partitioned and defaultNumPartitions",
    },
    Policy {
        names: (
            "autoSubscriptionCreation",
            Some("autoSubscriptionCreation"),
            "autoSubscriptionCreationOverride",
        ),
        shows_default: false,
        get: |policies| {
            policies
                .subscription_creation
                .map(|allowed| json!({ "allowAutoSubscriptionCreation": allowed }))
                .into()
        },
        set: |policies, value| {
            assign(&mut policies.subscription_creation, value, |value| {
                boolean(&value["allowAutoSubscriptionCreation"])
            })
        },
        takes: "allowAutoSubscriptionCreation",
    },
];

fn older_name(strategy: Strategy) -> String {
    let capitalized = |word: &str| word[..1].to_owned() + &word[1..].to_lowercase();
    match strategy.name() {
        "ALWAYS_INCOMPATIBLE" => "AutoUpdateDisabled".into(),
        name => name.split('_').map(capitalized).collect(),
    }
}

fn topic_expiry(value: &Value) -> Option<TopicExpiry> {
    if !boolean(&value["deleteWhileInactive"])? {
        return Some(TopicExpiry::default());
    }
    Some(TopicExpiry {
        unused_ms: lifetime::seconds(&value["maxInactiveDurationSeconds"])
            .filter(|span_ms| *span_ms > 0)?,
        despite_subscriptions: DELETE_MODES
            .iter()
            .position(|mode| value["inactiveTopicDeleteMode"] == *mode)?
            == 1,
    })
}

fn topic_expiry_json(expiry: TopicExpiry) -> Value {
    json!({
        "deleteWhileInactive": expiry.unused_ms > 0,
        "maxInactiveDurationSeconds": lifetime::seconds_json(expiry.unused_ms),
        "inactiveTopicDeleteMode": DELETE_MODES[usize::from(expiry.despite_subscriptions)],
    })
}

fn topic_creation(value: &Value) -> Option<TopicCreation> {
    let allowed = boolean(&value["allowAutoTopicCreation"])?;
    let count = integer(&value["defaultNumPartitions"]).and_then(|count| u32::try_from(count).ok());
    let partitions = match value["topicType"].as_str().map(str::to_lowercase).as_deref() {
        _ if !allowed => None,
        Some("partitioned") => Some(count.filter(|count| (1..=MAX_PARTITIONS).contains(count))?),
        Some("non-partitioned") => None,
        _ => return None,
    };
    Some(TopicCreation { allowed, partitions })
}

fn topic_creation_json(creation: TopicCreation) -> Value {
    let mut value = json!({ "allowAutoTopicCreation": creation.allowed });
    match creation.partitions {
        Some(count) => {
            (value["topicType"], value["defaultNumPartitions"]) =
                ("partitioned".into(), count.into())
        }
        None if creation.allowed => value["topicType"] = "non-partitioned".into(),
        None => {}
    }
    value
}

pub(in crate::admin) fn routes(routes: &mut Routes) {
    for policy in &ENFORCED {
        let paths = [
            Some(format!("{NAMESPACE}/{}", policy.names.0)),
            policy.names.1.map(|name| format!("{TOPIC}/{name}")),
        ];
        paths.into_iter().flatten().for_each(|path| policy.add_route(routes, path));
    }
    routes.at(format!("{TOPIC}/policies")).delete(TenantAdmin, delete_all);
}

/// Unsets a topic's policies and limits, so that it inherits them all.
async fn delete_all(State(admin): State<Admin>, target: Target) -> Api<StatusCode> {
    let (scope, _) = stored(&admin, &target)?;
    let limits = admin
        .catalog
        .snapshot()
        .topic(&target.topic()?.whole())?
        .limits
        .keys()
        .map(|limit| (*limit, None))
        .collect();
    admin.change(Change::SetLimits(scope.clone().into(), limits)).await?;
    admin.set_policies(scope, |policies| *policies = Policies::default()).await?;
    DONE
}

/// Returns the namespace or topic that the path names, and the policies set directly on it.
pub(in crate::admin) fn stored(admin: &Admin, target: &Target) -> Api<(Scope, Policies)> {
    let catalog = admin.catalog.snapshot();
    if !target.has("topic") {
        let name = target.namespace()?;
        let policies = catalog.namespace(&name)?.policies;
        return Ok((Scope::Namespace(name), policies));
    }
    let name = catalog.resolve(&target.topic()?)?.name;
    let policies = catalog.topic(&name.whole())?.policies;
    Ok((Scope::Topic(name), policies))
}

pub(super) fn not_supported(name: &str) -> ApiError {
    ApiError::refused(format!(
        "this broker would not act on {}, so it does not store it; leave it unset",
        quoted(name)
    ))
}

pub(super) async fn refuse(
    State(admin): State<Admin>,
    target: Target,
    name: &str,
) -> Api<StatusCode> {
    stored(&admin, &target)?;
    Err(not_supported(name))
}

impl Policy {
    fn add_route(&'static self, routes: &mut Routes, path: String) {
        let set = move |admin, target: Target, Body(value)| {
            // Pulsar takes some of a topic's policies in the query.
            let value = target
                .query(self.names.0)
                .filter(|_| [TTL, "subscriptionExpirationTime"].contains(&self.names.0))
                .map_or(value, Value::from);
            self.write(admin, target, value)
        };
        routes
            .at(path)
            .get(TenantAdmin, move |admin, target| self.read(admin, target))
            .post(TenantAdmin, set)
            .put(TenantAdmin, set)
            .delete(TenantAdmin, move |admin, target| self.write(admin, target, Value::Null));
    }

    fn shown(&self, policies: &Policies, on_namespace: bool) -> Value {
        match (self.get)(policies) {
            Value::Null if self.shows_default => (self.get)(&Policies::defaults()),
            Value::Null if self.names.0 == STRATEGY && on_namespace => "UNDEFINED".into(),
            value => value,
        }
    }

    async fn read(&self, State(admin): State<Admin>, target: Target) -> Api<Response> {
        let catalog = admin.catalog.snapshot();
        let applied = |scope: &Scope, own: Policies| match scope {
            Scope::Topic(name) => catalog.policies(name),
            Scope::Namespace(_) => own.over(catalog.defaults()),
        };
        let has_default_retention = |scope: &Scope, own: Policies| {
            let namespace = match scope {
                Scope::Topic(name) => catalog.namespace(name.namespace()).ok(),
                Scope::Namespace(_) => None,
            };
            own.retention.is_unset()
                && namespace.is_none_or(|found| found.policies.retention.is_unset())
                && !catalog.broker_policies.is_some_and(|broker| broker.is_retention_set)
        };
        let omits_default =
            self.names.0 == "retention" && target.query("defaults") == Some("false");
        let value = match stored(&admin, &target)? {
            (scope, policies) if omits_default && has_default_retention(&scope, policies) => {
                Value::Null
            }
            (scope, policies) if target.flag("applied") => (self.get)(&applied(&scope, policies)),
            (scope, mut policies) => {
                // Pulsar's clients need both limits, so one that is inherited is filled in.
                if !policies.retention.is_unset() {
                    policies.retention = applied(&scope, policies).retention;
                }
                self.shown(&policies, matches!(scope, Scope::Namespace(_)))
            }
        };
        Ok(if value.is_null() {
            StatusCode::OK.into_response()
        } else {
            Json(value).into_response()
        })
    }

    fn apply(&self, policies: &mut Policies, value: &Value) -> Api<()> {
        (self.set)(policies, value)
            .ok_or_else(|| ApiError::refused(format!("{} takes {}", self.names.0, self.takes)))
    }

    async fn write(
        &'static self,
        State(admin): State<Admin>,
        target: Target,
        value: Value,
    ) -> Api<StatusCode> {
        let (scope, mut trial) = stored(&admin, &target)?;
        self.apply(&mut trial, &value)?;
        target.caller.note((self.get)(&trial));
        admin.set_policies(scope, move |policies| _ = (self.set)(policies, &value)).await?;
        DONE
    }
}

/// Does to `policies` what a POST of `value` to the policy's path would do.
pub(super) fn set_named(policies: &mut Policies, name: &str, value: &Value) -> Api<()> {
    let policy = ENFORCED.iter().find(|policy| policy.names.0 == name);
    policy.ok_or_else(|| not_supported(name))?.apply(policies, value)
}

/// The path suffixes of the policies that a topic has in Pulsar too.
pub(super) fn pulsar_topic_paths() -> impl Iterator<Item = &'static str> {
    ENFORCED.iter().filter_map(|policy| policy.names.1).filter(|path| *path != "replicatePositions")
}

/// Like `set_named`, for a topic's path. A switch that shows its default says nothing while it is at that default.
pub(super) fn set_named_on_topic(policies: &mut Policies, path: &str, value: &Value) -> Api<()> {
    match ENFORCED
        .iter()
        .find(|policy| policy.names.1 == Some(path))
        .ok_or_else(|| not_supported(path))?
    {
        policy if policy.shows_default && (policy.get)(&Policies::defaults()) == *value => Ok(()),
        policy => policy.apply(policies, value),
    }
}

/// A namespace's policies, as Pulsar shows them together.
pub(in crate::admin) fn to_json(policies: &Policies) -> Value {
    let shown =
        ENFORCED.iter().map(|policy| (policy.names.2.to_owned(), policy.shown(policies, true)));
    Value::Object(shown.filter(|(name, value)| !name.is_empty() && !value.is_null()).collect())
}

pub(super) fn from_json(settings: &Map<String, Value>) -> Api<Policies> {
    let mut policies = Policies::default();
    for (name, value) in settings {
        match (ENFORCED.iter().find(|policy| policy.names.2 == name), name.as_str()) {
            (Some(policy), _) => policy.apply(&mut policies, value)?,
            // Bundles divide a namespace among Pulsar's brokers. Shards do that job here.
            (None, "bundles") => {}
            // An older name for the default strategy, which clients send unasked.
            (None, "schema_auto_update_compatibility_strategy") if value == "Full" => {}

            (None, _) if is_unset(value) || hints::accepts_field(name, value) => {}
            (None, _) => return Err(not_supported(name)),
        }
    }
    Ok(policies)
}
