//! The properties of namespaces and topics, which are notes that the broker does not act on.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};

use super::policies::stored;
use super::topics::{NAMESPACE, TOPIC};
use crate::admin::http::extract::{Body, Target, parse};
use crate::admin::http::routes::Need::{See, TenantAdmin};
use crate::admin::http::routes::Routes;
use crate::admin::{Admin, Api, DONE};
use crate::catalog::{Change, Labels, Scope};
use crate::types::Refusal;

pub(in crate::admin) fn routes(routes: &mut Routes) {
    routes
        .at(format!("{TOPIC}/properties"))
        .get(See, list)
        .put(TenantAdmin, add)
        .delete(TenantAdmin, remove);
    routes
        .at(format!("{NAMESPACE}/properties"))
        .get(TenantAdmin, list)
        .put(TenantAdmin, add)
        .delete(TenantAdmin, clear);
    routes
        .at(format!("{NAMESPACE}/property/{{key}}"))
        .get(TenantAdmin, read)
        .delete(TenantAdmin, take);
    routes.at(format!("{NAMESPACE}/property/{{key}}/{{value}}")).put(TenantAdmin, set);
}

async fn list(State(admin): State<Admin>, target: Target) -> Api<Json<Labels>> {
    let ((scope, _), catalog) = (stored(&admin, &target)?, admin.catalog.snapshot());
    Ok(Json(match scope {
        Scope::Namespace(name) => catalog.namespace(&name)?.properties.clone(),
        Scope::Topic(name) => catalog.topic(&name.whole())?.properties.clone(),
    }))
}

async fn edit(
    admin: &Admin,
    target: &Target,
    edit: impl Fn(&mut Labels) + Send + Sync + 'static,
) -> Api<StatusCode> {
    admin.change(Change::SetProperties(stored(admin, target)?.0, Arc::new(edit))).await?;
    DONE
}

async fn add(State(admin): State<Admin>, target: Target, Body(body): Body) -> Api<StatusCode> {
    let added: Labels = parse(&body, "the properties")?;
    edit(&admin, &target, move |all| all.extend(added.clone())).await
}

async fn set(State(admin): State<Admin>, target: Target) -> Api<StatusCode> {
    let added = (target.part("key").to_owned(), target.part("value").to_owned());
    edit(&admin, &target, move |all| all.extend([added.clone()])).await
}

async fn remove(State(admin): State<Admin>, target: Target) -> Api<StatusCode> {
    let key = target
        .query("key")
        .ok_or_else(|| Refusal::malformed("name the property with ?key="))?
        .to_owned();
    edit(&admin, &target, move |all| _ = all.remove(&key)).await
}

async fn clear(State(admin): State<Admin>, target: Target) -> Api<StatusCode> {
    edit(&admin, &target, Labels::clear).await
}

fn value_of(admin: &Admin, target: &Target) -> Api<Response> {
    let catalog = admin.catalog.snapshot();
    let value =
        catalog.namespace(&target.namespace()?)?.properties.get(target.part("key")).cloned();
    Ok(value.map_or(StatusCode::NO_CONTENT.into_response(), |value| {
        ([("x-content-type-options", "nosniff")], value).into_response()
    }))
}

async fn read(State(admin): State<Admin>, target: Target) -> Api<Response> {
    value_of(&admin, &target)
}

/// Removes a property, and returns what it was.
async fn take(State(admin): State<Admin>, target: Target) -> Api<Response> {
    let (old, key) = (value_of(&admin, &target)?, target.part("key").to_owned());
    edit(&admin, &target, move |all| _ = all.remove(&key)).await.map(|_| old)
}
