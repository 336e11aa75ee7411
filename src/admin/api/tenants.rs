//! Tenants and namespaces.

use std::collections::HashSet;

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use futures_util::future::join_all;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::topics::{NAMESPACE, TOPIC};
use super::{grants, limits, policies, pulsar_limits};
use crate::admin::http::extract::{Body, Target, parse};
use crate::admin::http::routes::Need::{Login, SuperUser, TenantAdmin};
use crate::admin::http::routes::Routes;
use crate::admin::storage::pools;
use crate::admin::{Admin, Api, ApiError, DONE};
use crate::catalog::{Change, Namespace, Right, Tenant, change_limits};
use crate::quota::Level;
use crate::types::{ErrorCode, NamespaceName};

const FORCE_ROUNDS: usize = 3;
const DELETES_AT_ONCE: usize = 64;

pub(in crate::admin) fn routes(routes: &mut Routes) {
    routes.at("/tenants").get(Login, list_tenants);
    routes
        .at("/tenants/{tenant}")
        .get(TenantAdmin, get_tenant)
        .put(SuperUser, create_tenant)
        .post(SuperUser, update_tenant)
        .delete(SuperUser, delete_tenant);
    routes.at("/namespaces/{tenant}").get(TenantAdmin, list_namespaces);
    routes
        .at(NAMESPACE)
        .get(TenantAdmin, get_namespace)
        .put(TenantAdmin, create_namespace)
        .delete(TenantAdmin, delete_namespace);
    routes
        .at(format!("{NAMESPACE}/allowedClusters"))
        .get(TenantAdmin, get_allowed_clusters)
        .post(TenantAdmin, set_allowed_clusters);
    for base in [NAMESPACE, TOPIC] {
        routes
            .at(format!("{base}/replication"))
            .get(TenantAdmin, get_replication)
            .post(TenantAdmin, set_replication);
    }
}

/// A tenant's settings. An update keeps the fields that it omits, so a Pulsar client, which does
/// not know about allowed domains, cannot remove them by accident.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct TenantInfo {
    admin_roles: Option<Vec<String>>,
    allowed_clusters: Option<Vec<String>>,
    allowed_domains: Option<Vec<String>>,
}

impl TenantInfo {
    fn apply(self, tenant: &mut Tenant) {
        for (given, list) in [
            (self.admin_roles, &mut tenant.admin_roles),
            (self.allowed_clusters, &mut tenant.allowed_clusters),
            (self.allowed_domains, &mut tenant.allowed_domains),
        ] {
            given.into_iter().for_each(|given| *list = given);
        }
    }
}

/// Lists the tenants that the caller administers.
async fn list_tenants(State(admin): State<Admin>, target: Target) -> Json<Vec<String>> {
    let catalog = admin.catalog.snapshot();
    let is_own = |name: &&String| {
        catalog.authorize(&target.caller.principal, Right::Administer(name)).is_ok()
    };
    Json(catalog.tenants().filter(is_own).cloned().collect())
}

async fn get_tenant(State(admin): State<Admin>, target: Target) -> Api<Json<Value>> {
    let catalog = admin.catalog.snapshot();
    let tenant = catalog.tenant(target.part("tenant"))?;
    let clusters = if tenant.allowed_clusters.is_empty() {
        json!(catalog.clusters())
    } else {
        json!(tenant.allowed_clusters)
    };
    let mut info = json!({ "adminRoles": tenant.admin_roles, "allowedClusters": clusters });
    if !tenant.allowed_domains.is_empty() {
        info["allowedDomains"] = json!(tenant.allowed_domains);
    }
    Ok(Json(info))
}

async fn create_tenant(
    State(admin): State<Admin>,
    target: Target,
    Body(body): Body,
) -> Api<StatusCode> {
    let (name, info, mut tenant) =
        (target.part("tenant"), parse::<TenantInfo>(&body, "the tenant")?, Tenant::default());
    change_limits(
        &mut tenant.limits,
        &Level::Tenant(name.into()),
        limits::changes_in(&body["limits"])?,
    )?;
    info.apply(&mut tenant);
    target.caller.note(json!(tenant));
    admin.change(Change::CreateTenant(name.into(), tenant)).await?;
    DONE
}

async fn update_tenant(
    State(admin): State<Admin>,
    target: Target,
    Body(body): Body,
) -> Api<StatusCode> {
    let (name, info) = (target.part("tenant"), parse::<TenantInfo>(&body, "the tenant")?);
    if !body["limits"].is_null() {
        return Err(ApiError::refused("a tenant's limits are changed at its path with /limits"));
    }
    target.caller.note(json!(info));
    let change = Change::UpdateTenant(
        name.into(),
        std::sync::Arc::new(move |tenant| info.clone().apply(tenant)),
    );
    admin
        .change(change)
        .await
        .map_err(ApiError::with_status(ErrorCode::InUse, StatusCode::CONFLICT))?;
    admin.recheck(Some(name)).await?;
    DONE
}

async fn delete(admin: &Admin, change: Change) -> Api<StatusCode> {
    admin
        .change(change)
        .await
        .map_err(ApiError::with_status(ErrorCode::InUse, StatusCode::CONFLICT))?;
    DONE
}

/// With `force`, deletes the namespace's topics and routers first. Their clients may create them again meanwhile, so this
/// is tried a few times.
async fn delete_one_namespace(admin: &Admin, name: &NamespaceName, force: bool) -> Api<StatusCode> {
    for _ in 0..if force { FORCE_ROUNDS } else { 0 } {
        let topics =
            Vec::from_iter(admin.catalog.snapshot().topics(name).map(|(name, _)| name.clone()));
        for some in topics.chunks(DELETES_AT_ONCE) {
            let deleted =
                join_all(some.iter().map(|topic| admin.change(Change::DeleteTopic(topic.clone()))))
                    .await;
            // Deleting a queue may have deleted its exchange.
            if let Some(refusal) = deleted
                .into_iter()
                .filter_map(Result::err)
                .find(|one| one.code != ErrorCode::NotFound)
            {
                return Err(refusal.into());
            }
        }
    }
    delete(admin, Change::DeleteNamespace(name.clone())).await
}

async fn delete_tenant(State(admin): State<Admin>, target: Target) -> Api<StatusCode> {
    let tenant = target.part("tenant");
    if target.flag("force") {
        for name in Vec::from_iter(admin.catalog.snapshot().namespaces(tenant).cloned()) {
            delete_one_namespace(&admin, &name, true).await?;
        }
    }
    delete(&admin, Change::DeleteTenant(tenant.into())).await
}

async fn list_namespaces(State(admin): State<Admin>, target: Target) -> Api<Json<Vec<String>>> {
    let (catalog, tenant) = (admin.catalog.snapshot(), target.part("tenant"));
    catalog.tenant(tenant)?;
    Ok(Json(catalog.namespaces(tenant).map(ToString::to_string).collect()))
}

async fn get_namespace(State(admin): State<Admin>, target: Target) -> Api<Json<Value>> {
    let catalog = admin.catalog.snapshot();
    let namespace = catalog.namespace(&target.namespace()?)?;
    let mut all = policies::to_json(&namespace.policies);
    all["replication_clusters"] = json!(catalog.clusters_of(namespace));
    all["auth_policies"] = json!({ "namespace_auth": grants::to_json(&namespace.grants) });
    all["auth_policies"]["subscription_auth_roles"] =
        json!(catalog.subscription_grants(&target.namespace()?));
    all["properties"] = json!(namespace.properties);
    pulsar_limits::add_to(&mut all, &namespace.limits, admin.cluster_name());
    if let Some(pool) = &namespace.pool {
        all["pool"] = json!(pool);
    }
    Ok(Json(all))
}

async fn get_replication(State(admin): State<Admin>, target: Target) -> Api<Json<Value>> {
    policies::stored(&admin, &target)?;
    let catalog = admin.catalog.snapshot();
    Ok(Json(json!(catalog.clusters_of(catalog.namespace(&target.namespace()?)?))))
}

fn clusters_in(list: &Value) -> Api<Vec<String>> {
    let (mut clusters, mut seen) = (parse::<Vec<String>>(list, "the clusters")?, HashSet::new());
    clusters.retain(|name| seen.insert(name.clone()));
    Ok(clusters)
}

async fn set_replication(
    State(admin): State<Admin>,
    target: Target,
    Body(list): Body,
) -> Api<StatusCode> {
    policies::stored(&admin, &target)?;
    let (name, clusters, catalog) =
        (target.namespace()?, clusters_in(&list)?, admin.catalog.snapshot());
    if !target.has("topic") {
        target.caller.note(json!(clusters));
        let changed = admin.change(Change::SetClusters(name.clone(), clusters)).await?;
        admin.refresh(&changed.partitions_under(&Level::Namespace(name.clone()))).await?;
        admin.recheck(Some(name.tenant())).await?;
    } else if !clusters.is_empty() && clusters != catalog.clusters_of(catalog.namespace(&name)?) {
        return Err(ApiError::refused("a topic is on its namespace's clusters; set them there"));
    }
    Ok(StatusCode::OK)
}

/// A namespace may be on any cluster that its tenant allows.
async fn get_allowed_clusters(state: State<Admin>, target: Target) -> Api<Json<Value>> {
    policies::stored(&state, &target)?;
    Ok(Json(get_tenant(state, target).await?.0["allowedClusters"].take()))
}

/// Accepts only the clusters that are allowed already.
async fn set_allowed_clusters(
    state: State<Admin>,
    target: Target,
    Body(list): Body,
) -> Api<StatusCode> {
    let as_set = |list: &Value| clusters_in(list).map(HashSet::<_>::from_iter);
    if as_set(&list)? != as_set(&get_allowed_clusters(state, target).await?.0)? {
        return Err(ApiError::refused(
            "a namespace is allowed the clusters of its tenant; set them there",
        ));
    }
    DONE
}

async fn create_namespace(
    State(admin): State<Admin>,
    target: Target,
    Body(body): Body,
) -> Api<StatusCode> {
    let name = target.namespace()?;
    let mut settings = parse::<serde_json::Map<_, _>>(&body, "the policies")?;
    let mut changes = pulsar_limits::take_from(&mut settings, admin.cluster_name())?;
    let mut take = |field: &str| settings.remove(field).unwrap_or_default();
    changes.extend(limits::changes_in(&take("limits"))?);
    let mut clusters = clusters_in(&take("replication_clusters"))?;
    let allowed = clusters_in(&take("allowed_clusters"))?;
    if clusters.is_empty() && allowed.len() == 1 {
        clusters.clone_from(&allowed);
    }
    if !allowed.is_empty() && HashSet::<_>::from_iter(&allowed) != HashSet::from_iter(&clusters) {
        return Err(ApiError::refused(
            "a namespace's allowed_clusters must be its replication_clusters; allow others on its tenant",
        ));
    }
    let pool = parse(&take("pool"), "the pool")?;
    let grants = grants::from_json(&take("auth_policies"))?;
    let properties = parse(&take("properties"), "the properties")?;
    let mut namespace = Namespace {
        properties,
        policies: policies::from_json(&settings)?,
        clusters,
        pool,
        grants,
        ..Namespace::default()
    };
    change_limits(&mut namespace.limits, &Level::Namespace(name.clone()), changes)?;
    let catalog = admin.catalog.snapshot();
    // Check first, so that no pool is created for a namespace that would be refused.
    if let Some(pool) = &namespace.pool {
        catalog.authorize(&target.caller.principal, Right::Operate)?;
        catalog.check_namespace(&name, &namespace)?;
        if catalog.namespace(&name).is_err() {
            pools::ensure_pool(&admin, pool).await?;
        }
    }
    target.caller.note(json!(namespace));
    admin.change(Change::CreateNamespace(name, Box::new(namespace))).await?;
    DONE
}

async fn delete_namespace(State(admin): State<Admin>, target: Target) -> Api<StatusCode> {
    delete_one_namespace(&admin, &target.namespace()?, target.flag("force")).await
}
