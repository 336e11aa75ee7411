//! Pulsar's policies that the broker does not enforce. Each reads as unset. A value that asks for what the broker does
//! anyway, or that only tunes Pulsar's own storage, is accepted. Any other is refused, so that nobody relies on it.

use axum::extract::State;
use axum::http::StatusCode;
use serde_json::Value;

use super::policies::{not_supported, stored};
use super::topics::{NAMESPACE, TOPIC};
use crate::admin::http::extract::{Body, Target, boolean, integer};
use crate::admin::http::routes::Need::TenantAdmin;
use crate::admin::http::routes::Routes;
use crate::admin::{Admin, Api, DONE};

/// A policy's path suffix, its field in a namespace's JSON, and whether a value of it is accepted.
type Hint = (&'static str, &'static str, fn(&Value) -> bool);

const HINTS: [Hint; 13] = [
    ("persistence", "persistence", |_| true),
    ("deduplicationSnapshotInterval", "deduplicationSnapshotIntervalSeconds", |_| true),
    ("offloadDeletionLagMs", "offload_deletion_lag_ms", |_| true),
    ("delayedDelivery", "delayed_delivery_policies", |value| {
        boolean(&value["active"]) == Some(true) && is_unlimited(&value["maxDeliveryDelayInMillis"])
    }),
    ("offloadThreshold", "offload_threshold", |value| integer(value) < Some(0)),
    ("offloadThresholdInSeconds", "offload_threshold_in_seconds", |value| integer(value) < Some(0)),
    ("subscribeRate", "", |value| is_unlimited(&value["subscribeThrottlingRatePerConsumer"])),
    ("replicatorDispatchRate", "", |value| {
        is_unlimited(&value["dispatchThrottlingRateInMsg"])
            && is_unlimited(&value["dispatchThrottlingRateInByte"])
    }),
    ("subscriptionAuthMode", "subscription_auth_mode", |value| value == "None"),
    ("subscriptionTypesEnabled", "subscription_types_enabled", |value| {
        let has_all = |types: &Vec<Value>| {
            ["Exclusive", "Shared", "Failover", "Key_Shared"]
                .iter()
                .all(|one| types.contains(&(*one).into()))
        };
        value.as_array().is_some_and(|types| types.is_empty() || has_all(types))
    }),
    ("maxMessageSize", "", is_unlimited),
    ("offloadPolicies", "", |_| false),
    ("persistence/bookieAffinity", "", |_| false),
];

fn is_unlimited(value: &Value) -> bool {
    value.is_null() || integer(value).is_some_and(|amount| amount <= 0)
}

/// The policies that change what clients see, and that Pulsar can have on a topic.
pub(super) const TOPIC_PATHS: [&str; 4] =
    ["delayedDelivery", "subscribeRate", "subscriptionTypesEnabled", "maxMessageSize"];

pub(super) fn accepts_path(name: &str, value: &Value) -> bool {
    HINTS.iter().any(|(path, _, accepts)| *path == name && accepts(value))
}

pub(super) fn accepts_field(name: &str, value: &Value) -> bool {
    HINTS.iter().any(|(_, field, accepts)| *field == name && accepts(value))
}

pub(in crate::admin) fn routes(routes: &mut Routes) {
    let read = async |State(admin): State<Admin>, target: Target| {
        stored(&admin, &target).map(|_| StatusCode::OK)
    };
    let unset =
        async |State(admin): State<Admin>, target: Target| stored(&admin, &target).and(DONE);
    for base in [NAMESPACE, TOPIC] {
        for hint in HINTS {
            let set = move |admin, target, body| set(admin, target, body, hint);
            routes
                .at(format!("{base}/{}", hint.0))
                .get(TenantAdmin, read)
                .post(TenantAdmin, set)
                .put(TenantAdmin, set)
                .delete(TenantAdmin, unset);
        }
    }
    // There are no functions and no connectors, so each list is empty.
    routes.prefix = "/admin/v3";
    for kind in ["functions", "sinks", "sources"] {
        let list = async |State(admin): State<Admin>, target: Target| {
            stored(&admin, &target).map(|_| axum::Json(Vec::<String>::new()))
        };
        routes.at(format!("/{kind}/{{tenant}}/{{namespace}}")).get(TenantAdmin, list);
    }
}

async fn set(
    State(admin): State<Admin>,
    target: Target,
    Body(value): Body,
    (name, _, accepts): Hint,
) -> Api<StatusCode> {
    stored(&admin, &target)?;
    let is_own_limit = name == "maxMessageSize"
        && integer(&value) == Some(admin.site.config.max_message_bytes as i64);
    if is_own_limit || accepts(&value) { DONE } else { Err(not_supported(name)) }
}
