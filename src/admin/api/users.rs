//! Users. A user's name is a role in every tenant, so only a super-user may manage users. No answer
//! and no line of the audit log holds a password or a verifier.

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use serde_json::{Value, json};

use crate::admin::http::extract::{Body, Target};
use crate::admin::http::routes::Need::SuperUser;
use crate::admin::http::routes::Routes;
use crate::admin::{Admin, Api, ApiError, DONE};
use crate::auth::users::{User, Verifiers, verifiers_of};
use crate::catalog::{Change, UserChange};
use crate::types::{NamespaceName, Refusal};

pub(in crate::admin) fn routes(routes: &mut Routes) {
    routes.at("/users").get(SuperUser, list);
    routes
        .at("/users/{user}")
        .get(SuperUser, describe)
        .put(SuperUser, create)
        .post(SuperUser, update)
        .delete(SuperUser, delete);
}

fn to_json(name: &str, user: &User) -> Value {
    let mechanisms = Vec::from_iter(user.verifiers.keys());
    json!({ "name": name, "namespace": user.namespace, "mechanisms": mechanisms })
}

async fn list(State(admin): State<Admin>) -> Json<Value> {
    let catalog = admin.catalog.snapshot();
    Json(catalog.users.by_name.iter().map(|(name, user)| to_json(name, user)).collect())
}

async fn describe(State(admin): State<Admin>, target: Target) -> Api<Json<Value>> {
    let name = target.part("user");
    Ok(Json(to_json(name, admin.catalog.snapshot().user(name)?)))
}

/// The fields of a request. Each is `None` if it is absent, and empty if it is null.
struct Fields {
    namespace: Option<Option<NamespaceName>>,
    verifiers: Option<Verifiers>,
}

impl Fields {
    async fn read(body: Value, target: &Target) -> Api<Self> {
        let is_known = |(name, value): (&String, &Value)| {
            ["password", "namespace"].contains(&name.as_str())
                && (value.is_string() || value.is_null())
        };
        if !body.as_object().is_some_and(|all| !all.is_empty() && all.iter().all(is_known)) {
            return Err(ApiError::refused(
                "the body must be an object with `password`, `namespace` or both, each a string or null",
            ));
        }
        let namespace =
            body.get("namespace").map(|given| given.as_str().map(str::parse).transpose());
        let namespace = namespace.transpose()?;
        let password = body.get("password").map(|given| given.as_str().map(String::from));
        let mut detail = body;
        if let Some(given) = &password {
            detail["password"] = if given.is_some() { "set" } else { "removed" }.into();
        }
        target.caller.note(detail);
        let derive = move || {
            password.map(|given| given.map_or(Ok(Verifiers::new()), |text| verifiers_of(&text)))
        };
        let derived = tokio::task::spawn_blocking(derive).await;
        let verifiers = derived.map_err(|_| Refusal::shutting_down())?.transpose()?;
        Ok(Self { namespace, verifiers })
    }
}

/// Connections that the change invalidates are closed before this returns.
async fn change(admin: &Admin, target: &Target, change: UserChange) -> Api<StatusCode> {
    admin.change(Change::User(target.part("user").into(), change.into())).await?;
    admin.recheck(None).await?;
    DONE
}

async fn create(State(admin): State<Admin>, target: Target, Body(body): Body) -> Api<StatusCode> {
    let Fields { namespace, verifiers } = Fields::read(body, &target).await?;
    let user = User::new(namespace.flatten(), verifiers.unwrap_or_default());
    change(&admin, &target, UserChange::Create(user)).await
}

async fn update(State(admin): State<Admin>, target: Target, Body(body): Body) -> Api<StatusCode> {
    let Fields { namespace, verifiers } = Fields::read(body, &target).await?;
    change(&admin, &target, UserChange::Update { namespace, verifiers }).await
}

async fn delete(State(admin): State<Admin>, target: Target) -> Api<StatusCode> {
    change(&admin, &target, UserChange::Delete).await
}
