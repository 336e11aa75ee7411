//! Grants on namespaces and topics, through Pulsar's calls.

use std::collections::BTreeSet;

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use serde_json::{Value, json};

use super::policies;
use super::topics::{NAMESPACE, TOPIC};
use crate::admin::http::extract::{Body, Target, is_unset, parse};
use crate::admin::http::routes::Need::TenantAdmin;
use crate::admin::http::routes::Routes;
use crate::admin::{Admin, Api, ApiError, DONE};
use crate::catalog::kafka::KafkaChange;
use crate::catalog::kafka::acls::Acl;
use crate::catalog::kafka::setup::{AclLine, KafkaSetup};
use crate::catalog::{Change, Grant, Grants, Right, Scope, Use, set_grant};
use crate::quota::Level;

pub(in crate::admin) fn routes(routes: &mut Routes) {
    for base in [NAMESPACE, TOPIC] {
        routes.at(format!("{base}/permissions")).get(TenantAdmin, list);
        routes
            .at(format!("{base}/permissions/{{role}}"))
            .get(TenantAdmin, list_on_subscriptions)
            .post(TenantAdmin, grant)
            .delete(TenantAdmin, revoke);
    }
    routes.at(format!("{NAMESPACE}/acls")).get(TenantAdmin, list_acls);
    // Pulsar's paths for these two calls differ only in that the first has the word `subscription` for a name.
    routes
        .at(format!("{NAMESPACE}/permissions/{{role}}/{{subscription}}"))
        .post(TenantAdmin, grant_subscription)
        .delete(TenantAdmin, revoke_subscription);
}

pub(in crate::admin) fn to_json(grants: &Grants) -> Value {
    grants.iter().map(|(role, grant)| (role.clone(), json!(grant.actions()))).collect()
}

fn grant_in(actions: &Value) -> Api<Grant> {
    // Pulsar's other actions are on things that do not exist here, so they allow nothing.
    let actions = parse::<Vec<String>>(actions, "the actions")?;
    let is_void = |action: &&str| ["functions", "sources", "sinks", "packages"].contains(action);
    Grant::of(actions.iter().map(String::as_str).filter(|action| !is_void(action)))
        .map_err(ApiError::refused)
}

/// Reads the grants from the `auth_policies` that a namespace is created with.
pub(super) fn from_json(policies: &Value) -> Api<Grants> {
    let mut grants = Grants::new();
    let mut parts = parse::<serde_json::Map<_, _>>(policies, "auth_policies")?;
    for (role, actions) in parse::<serde_json::Map<_, _>>(
        &parts.remove("namespace_auth").unwrap_or_default(),
        "namespace_auth",
    )? {
        set_grant(&mut grants, role, grant_in(&actions)?)?;
    }
    parts
        .iter()
        .find(|(_, value)| !is_unset(value))
        .map_or(Ok(grants), |(name, _)| Err(policies::not_supported(name)))
}

/// Lists grants. As in Pulsar, a topic's list includes its namespace's grants. It also has what Kafka's ACLs allow.
async fn list(State(admin): State<Admin>, target: Target) -> Api<Json<Value>> {
    let ((scope, _), catalog) = (policies::stored(&admin, &target)?, admin.catalog.snapshot());
    let mut grants = catalog.namespace(&target.namespace()?)?.grants.clone();
    if let Scope::Topic(name) = scope {
        let name = name.whole();
        let own = catalog.topic(&name)?.grants.iter().map(|(role, grant)| (role, *grant));
        let roles = catalog.kafka.roles(name.namespace());
        let by_acls = roles.map(|(role, record)| (role, record.grant_on(&name)));
        for (role, grant) in own.chain(by_acls).filter(|(_, grant)| *grant != Grant::default()) {
            let all = grants.entry(role.clone()).or_default();
            *all = all.with(grant);
        }
    }
    Ok(Json(to_json(&grants)))
}

/// Lists each role's Kafka ACLs that are not grants, as `export` writes them.
async fn list_acls(State(admin): State<Admin>, target: Target) -> Api<Json<Value>> {
    let (catalog, namespace) = (admin.catalog.snapshot(), target.namespace()?);
    catalog.namespace(&namespace)?;
    let roles = KafkaSetup::of(&namespace, &catalog).acls.into_iter();
    let lines = |(role, acls): (_, BTreeSet<AclLine>)| {
        (role, Value::from_iter(acls.iter().map(AclLine::to_string)))
    };
    Ok(Json(roles.map(lines).collect()))
}

async fn list_on_subscriptions(State(admin): State<Admin>, target: Target) -> Api<Json<Value>> {
    policies::stored(&admin, &target)?;
    if target.has("topic") || target.part("role") != "subscription" {
        return Ok(Json(json!({})));
    }
    Ok(Json(json!(admin.catalog.snapshot().subscription_grants(&target.namespace()?))))
}

/// Adds roles to those that may use a subscription or a group of this name. Other roles then may not.
async fn grant_subscription(
    State(admin): State<Admin>,
    target: Target,
    Body(roles): Body,
) -> Api<StatusCode> {
    if target.part("role") != "subscription" {
        return Err(ApiError::no_such_path());
    }
    let (namespace, name) = (target.namespace()?, target.part("subscription"));
    if name == "*" {
        return Err(ApiError::refused(
            "name one subscription; a grant on the namespace is for all of them",
        ));
    }
    target.caller.note(roles.clone());
    for role in parse::<Vec<String>>(&roles, "the roles")? {
        let create = KafkaChange::CreateAcl(namespace.clone(), Acl::on_subscription(name, &role));
        admin.change(Change::Kafka(create.into())).await?;
    }
    admin.recheck(Some(namespace.tenant())).await?;
    DONE
}

/// In this call, the path has the subscription first and the role second.
async fn revoke_subscription(State(admin): State<Admin>, target: Target) -> Api<StatusCode> {
    policies::stored(&admin, &target)?;
    let (namespace, acl) = (
        target.namespace()?,
        Acl::on_subscription(target.part("role"), target.part("subscription")),
    );
    admin.change(Change::Kafka(KafkaChange::DeleteAcl(namespace.clone(), acl).into())).await?;
    admin.recheck(Some(namespace.tenant())).await?;
    DONE
}

async fn set(admin: &Admin, target: &Target, grant: Grant) -> Api<StatusCode> {
    let (scope, _) = policies::stored(admin, target)?;
    target.caller.note(json!(grant.actions()));
    admin.change(Change::SetGrant(scope.clone(), target.part("role").into(), grant)).await?;
    admin.recheck(Level::from(scope).tenant()).await?;
    DONE
}

async fn grant(State(admin): State<Admin>, target: Target, Body(actions): Body) -> Api<StatusCode> {
    set(&admin, &target, grant_in(&actions)?).await
}

/// On a namespace, this also deletes the role's Kafka ACLs there.
async fn revoke(State(admin): State<Admin>, target: Target) -> Api<StatusCode> {
    // If the namespace still grants the role access, the call reports an error, so that the caller
    // does not think that the role is locked out of the topic.
    let (namespace, role) = (target.namespace()?, target.part("role"));
    if !target.has("topic") && admin.catalog.snapshot().kafka.role(&namespace, role).is_some() {
        let delete = KafkaChange::DeleteAcls(namespace.clone(), role.into());
        admin.change(Change::Kafka(delete.into())).await?;
    }
    set(&admin, &target, Grant::default()).await?;
    if target.has("topic")
        && admin.catalog.snapshot().is_granted(role, Right::Topic(&target.topic()?, Use::See))
    {
        return Err(ApiError::refused(format!(
            "role {} has no grant on the topic now, and still has one on {namespace}, or an ACL there; `geminga namespaces permissions` lists both, and `geminga namespaces revoke` removes both",
            crate::types::error::quoted(role)
        )));
    }
    DONE
}
