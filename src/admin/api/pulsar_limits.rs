//! Translates Pulsar's policies on counts, rates and backlogs to and from Geminga's limits.

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde_json::{Map, Value, json};

use super::limits::level_of;
use super::topics::{NAMESPACE, TOPIC};
use crate::admin::api::limits;
use crate::admin::http::extract::{Body, Target, boolean, integer, is_unset};
use crate::admin::http::routes::Need::TenantAdmin;
use crate::admin::http::routes::Routes;
use crate::admin::{Admin, Api, ApiError, DONE};
use crate::catalog::LimitChanges;
use crate::quota::Limit::{self, *};
use crate::quota::{Bound, Budgets, Limits, QuotaAction};

#[derive(Clone, Copy)]
enum Shape {
    /// A number, with 0 for no limit.
    Count(Limit),
    /// An object with a message rate and a byte rate. A rate that is not positive means no limit.
    Publish,
    /// The limits on messages and on bytes, in that order, with a period.
    Dispatch([Limit; 2]),
    /// An object for either the size quota or the age quota, as the query selects.
    Backlog,
}

/// Each policy's path suffix on a namespace and on a topic, its field in a namespace's JSON, and
/// its shape.
const POLICIES: [(&str, Option<&str>, &str, Shape); 11] = [
    (
        "maxProducersPerTopic",
        Some("maxProducers"),
        "max_producers_per_topic",
        Shape::Count(PartitionProducers),
    ),
    (
        "maxConsumersPerTopic",
        Some("maxConsumers"),
        "max_consumers_per_topic",
        Shape::Count(PartitionConsumers),
    ),
    (
        "maxConsumersPerSubscription",
        Some("maxConsumersPerSubscription"),
        "max_consumers_per_subscription",
        Shape::Count(SubscriptionConsumers),
    ),
    (
        "maxSubscriptionsPerTopic",
        Some("maxSubscriptionsPerTopic"),
        "max_subscriptions_per_topic",
        Shape::Count(PartitionSubscriptions),
    ),
    (
        "maxUnackedMessagesPerConsumer",
        Some("maxUnackedMessagesOnConsumer"),
        "max_unacked_messages_per_consumer",
        Shape::Count(ConsumerUnacked),
    ),
    (
        "maxUnackedMessagesPerSubscription",
        Some("maxUnackedMessagesOnSubscription"),
        "max_unacked_messages_per_subscription",
        Shape::Count(SubscriptionUnacked),
    ),
    ("maxTopicsPerNamespace", None, "max_topics_per_namespace", Shape::Count(Topics)),
    ("publishRate", Some("publishRate"), "publishMaxMessageRate", Shape::Publish),
    (
        "dispatchRate",
        Some("dispatchRate"),
        "topicDispatchRate",
        Shape::Dispatch([PartitionDispatchRate, PartitionDispatchByteRate]),
    ),
    (
        "subscriptionDispatchRate",
        Some("subscriptionDispatchRate"),
        "subscriptionDispatchRate",
        Shape::Dispatch([SubscriptionDispatchRate, SubscriptionDispatchByteRate]),
    ),
    ("backlogQuota", Some("backlogQuota"), "backlog_quota_map", Shape::Backlog),
];

const PUBLISH: [(Limit, &str); 2] = [
    (PartitionPublishRate, "publishThrottlingRateInMsg"),
    (PartitionPublishByteRate, "publishThrottlingRateInByte"),
];
const DISPATCH: [&str; 2] = ["dispatchThrottlingRateInMsg", "dispatchThrottlingRateInByte"];
const QUOTAS: [(&str, Limit); 2] =
    [("destination_storage", BacklogQuota), ("message_age", BacklogAge)];
/// In the order of [`QuotaAction::ALL`].
const ACTIONS: [&str; 3] =
    ["producer_exception", "producer_request_hold", "consumer_backlog_eviction"];

pub(in crate::admin) fn routes(routes: &mut Routes) {
    for (on_namespace, on_topic, _, shape) in POLICIES {
        for (base, name) in [(NAMESPACE, Some(on_namespace)), (TOPIC, on_topic)] {
            let Some(name) = name else { continue };
            let set = move |admin, target, Body(value)| write(admin, target, shape, value);
            routes
                .at(format!("{base}/{name}"))
                .post(TenantAdmin, set)
                .delete(TenantAdmin, move |admin, target| write(admin, target, shape, Value::Null));
            routes
                .at(format!("{base}/{}", read_path(name, shape)))
                .get(TenantAdmin, move |admin, target| read(admin, target, shape));
        }
    }
}

fn signed(amount: Option<u64>) -> Value {
    amount.map_or(json!(-1), Value::from)
}

impl Shape {
    fn rates(self) -> Vec<(Limit, &'static str)> {
        match self {
            Self::Publish => PUBLISH.into(),
            Self::Dispatch(limits) => limits.into_iter().zip(DISPATCH).collect(),
            _ => Vec::new(),
        }
    }

    /// Returns the policy in Pulsar's form. An unset policy is null, except for a backlog quota.
    fn to_json(self, get: impl Fn(Limit) -> Option<Bound>) -> Value {
        match self {
            Self::Count(limit) => get(limit).map(|bound| bound.amount.unwrap_or(0)).into(),
            Self::Backlog => QUOTAS
                .into_iter()
                .filter_map(|(kind, limit)| Some((kind, quota_json(limit, get(limit)?))))
                .collect(),
            _ => {
                let rates = self.rates();
                let Some(any) = rates.iter().find_map(|(limit, _)| get(*limit)) else {
                    return Value::Null;
                };
                let mut value: Value = rates
                    .iter()
                    .map(|(limit, field)| {
                        (*field, signed(get(*limit).and_then(|bound| bound.amount)))
                    })
                    .collect();
                if matches!(self, Self::Dispatch(_)) {
                    value["ratePeriodInSecond"] = any.period_s.unwrap_or(1).into();
                    value["relativeToPublishRate"] = false.into();
                }
                value
            }
        }
    }

    /// Converts a Pulsar policy into changes of limits. Null unsets the policy. `kind` is the
    /// backlog quota's type.
    fn changes(self, value: &Value, kind: Option<&str>) -> Result<LimitChanges, &'static str> {
        let unless_null = |read: &dyn Fn() -> Result<Bound, &'static str>| {
            (!value.is_null()).then(read).transpose()
        };
        match self {
            Self::Count(limit) => {
                let count = || {
                    integer(value)
                        .and_then(|count| u64::try_from(count).ok())
                        .ok_or("a whole number, with 0 for no limit")
                };
                let read = || {
                    Ok(Bound {
                        amount: Some(count()?).filter(|count| *count > 0),
                        ..Bound::default()
                    })
                };
                Ok(vec![(limit, unless_null(&read)?)])
            }
            Self::Backlog => {
                let quota =
                    QUOTAS.into_iter().find(|(name, _)| kind.is_none_or(|kind| kind == *name));
                let (_, limit) =
                    quota.ok_or("a backlogQuotaType of destination_storage or message_age")?;
                Ok(vec![(limit, unless_null(&|| quota_in(limit, value))?)])
            }
            _ => self
                .rates()
                .into_iter()
                .map(|(limit, field)| Ok((limit, unless_null(&|| rate_in(value, field))?)))
                .collect(),
        }
    }
}

fn rate_in(value: &Value, field: &str) -> Result<Bound, &'static str> {
    const TAKES: &str = "an object with its rates as whole numbers, and relativeToPublishRate off";
    let number = |field: &str| {
        if value[field].is_null() { Ok(0) } else { integer(&value[field]).ok_or(TAKES) }
    };
    if !value.is_object() || boolean(&value["relativeToPublishRate"]) == Some(true) {
        return Err(TAKES);
    }
    Ok(Bound {
        amount: u64::try_from(number(field)?).ok().filter(|amount| *amount > 0),
        period_s: u32::try_from(number("ratePeriodInSecond")?)
            .ok()
            .filter(|period_s| *period_s > 1),
        action: None,
    })
}

fn quota_in(limit: Limit, value: &Value) -> Result<Bound, &'static str> {
    const TAKES: &str = "limitSize or limitTime, and a policy of producer_exception, producer_request_hold or consumer_backlog_eviction";
    let action = ACTIONS.iter().position(|name| value["policy"] == *name).ok_or(TAKES)?;
    let amount = match limit {
        BacklogAge => integer(&value["limitTime"])
            .map(|seconds| if seconds > 0 { seconds.saturating_mul(1000) } else { -1 }),
        // `limit` is the older name of `limitSize`.
        _ => integer(&value["limitSize"]).or_else(|| integer(&value["limit"])),
    };
    Ok(Bound {
        amount: amount.ok_or(TAKES)?.try_into().ok(),
        period_s: None,
        action: Some(QuotaAction::ALL[action]),
    })
}

fn quota_json(limit: Limit, bound: Bound) -> Value {
    let (size, age_ms) =
        if limit == BacklogAge { (None, bound.amount) } else { (bound.amount, None) };
    json!({
        "limit": signed(size),
        "limitSize": signed(size),
        "limitTime": signed(age_ms.map(|age_ms| age_ms.div_ceil(1000))),
        "policy": ACTIONS[bound.action() as usize],
    })
}

async fn read(State(admin): State<Admin>, target: Target, shape: Shape) -> Api<Response> {
    let level = level_of(&admin, &target)?;
    let budgets = Budgets::of(admin.catalog.snapshot().chain_at(&level));
    let value = shape.to_json(|limit| {
        let (bound, budget) = budgets.policy(limit)?;
        (budget.level == level || target.flag("applied")).then_some(bound)
    });
    Ok(if value.is_null() { StatusCode::OK.into_response() } else { Json(value).into_response() })
}

fn bad(takes: &str) -> ApiError {
    ApiError::refused(format!("this policy takes {takes}"))
}

async fn write(
    State(admin): State<Admin>,
    target: Target,
    shape: Shape,
    value: Value,
) -> Api<StatusCode> {
    let level = level_of(&admin, &target)?;
    let changes = shape.changes(&value, target.query("backlogQuotaType")).map_err(bad)?;
    limits::set_limits(&admin, &target, level, changes).await?;
    DONE
}

/// Adds the limits to a namespace's JSON, where a rate is listed under its cluster's name.
pub(super) fn add_to(all: &mut Value, limits: &Limits, cluster: &str) {
    for (_, _, field, shape) in POLICIES {
        match shape.to_json(|limit| limits.get(&limit).copied()) {
            Value::Null => {}
            value if shape.rates().is_empty() => all[field] = value,
            value => all[field] = json!({ cluster: value }),
        }
    }
}

/// Removes these policies from the JSON that a namespace is created with, and returns them as
/// changes of limits.
pub(super) fn take_from(settings: &mut Map<String, Value>, cluster: &str) -> Api<LimitChanges> {
    let mut changes = LimitChanges::new();
    for (_, _, field, shape) in POLICIES {
        let Some(value) = settings.remove(field).filter(|value| !is_unset(value)) else { continue };
        match (shape, value.as_object()) {
            (Shape::Count(_), _) | (_, None) => {
                changes.extend(shape.changes(&value, None).map_err(bad)?)
            }
            (_, Some(map)) => {
                for (key, value) in map {
                    if !matches!(shape, Shape::Backlog) && key != cluster {
                        return Err(ApiError::refused(format!(
                            "{field} may have a rate only for cluster {cluster}"
                        )));
                    }
                    changes.extend(shape.changes(value, Some(key)).map_err(bad)?);
                }
            }
        }
    }
    Ok(changes)
}

/// Whether the field of a namespace's JSON has a value for each cluster.
pub(super) fn is_by_cluster(name: &str) -> bool {
    POLICIES.iter().any(|(_, _, field, shape)| *field == name && !shape.rates().is_empty())
}

fn read_path(name: &str, shape: Shape) -> String {
    format!("{name}{}", if matches!(shape, Shape::Backlog) { "Map" } else { "" })
}

/// The path suffixes at which a topic's limits are read.
pub(super) fn topic_paths() -> impl Iterator<Item = String> {
    POLICIES.into_iter().filter_map(|(_, on_topic, _, shape)| Some(read_path(on_topic?, shape)))
}

/// The limits that stand for what a GET has returned. Returns `None` if the path is not a limit's.
pub(super) fn changes_at(path: &str, value: &Value) -> Option<Api<LimitChanges>> {
    let (.., shape) = POLICIES
        .into_iter()
        .find(|(_, name, _, shape)| name.is_some_and(|name| read_path(name, *shape) == path))?;
    let changes = match (shape, value.as_object()) {
        (Shape::Backlog, Some(quotas)) => quotas
            .iter()
            .map(|(kind, quota)| shape.changes(quota, Some(kind)))
            .collect::<Result<Vec<_>, _>>()
            .map(|all| all.concat()),
        _ => shape.changes(value, None),
    };
    Some(changes.map_err(bad))
}
