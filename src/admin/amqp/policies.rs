//! Sets and deletes RabbitMQ's policies, and brings the queues that exist into line with them.

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use futures_util::stream::{self, StreamExt};
use serde_json::{Value, json};

use super::change;
use crate::admin::http::extract::{Body, Target, parse};
use crate::admin::{Admin, Api, DONE};
use crate::auth::{Author, Principal};
use crate::catalog::queues::{Policy, PolicyChange, QueueChange, QueueRecord, virtual_host};
use crate::catalog::{Placement, Snapshot};
use crate::engine::AdminOp;
use crate::types::error::quoted;
use crate::types::{ErrorCode, NamespaceName, Refusal, TopicName};

const MAX_CONCURRENT: usize = 64;

pub(super) async fn list(State(admin): State<Admin>, target: Target) -> Api<Json<Value>> {
    let catalog = admin.catalog.snapshot();
    let namespaces = super::management::namespaces(&catalog, &target)?;
    Ok(Json(
        namespaces
            .iter()
            .flat_map(|namespace| {
                catalog.queue_policies(namespace).all().map(|policy| shown(namespace, policy))
            })
            .collect(),
    ))
}

pub(super) async fn get(State(admin): State<Admin>, target: Target) -> Api<Json<Value>> {
    let (catalog, namespace, name) =
        (admin.catalog.snapshot(), target.namespace()?, target.part("policy"));
    let found = catalog.queue_policies(&namespace).all().find(|policy| policy.name == name);
    Ok(Json(shown(
        &namespace,
        found.ok_or_else(|| Refusal::not_found(format!("there is no policy {}", quoted(name))))?,
    )))
}

fn shown(namespace: &NamespaceName, policy: &Policy) -> Value {
    let mut fields = json!(policy);
    fields["vhost"] = virtual_host(namespace).into();
    fields
}

pub(super) async fn put(
    State(admin): State<Admin>,
    target: Target,
    Body(body): Body,
) -> Api<StatusCode> {
    let mut fields: serde_json::Map<String, Value> = parse(&body, "the policy")?;
    fields.insert("name".into(), target.part("policy").into());
    let policy: Policy = serde_json::from_value(fields.into())
        .map_err(|error| Refusal::malformed(format!("the policy cannot be read: {error}")))?;
    if let Some(key) =
        policy.check().map_err(|refusal| Refusal::malformed(refusal.message))?.first()
    {
        return Err(
            Refusal::malformed(format!("a policy's key {} is not supported", quoted(key))).into()
        );
    }
    target.caller.note(json!(policy));
    let namespace = target.namespace()?;
    let is_new = admin
        .catalog
        .snapshot()
        .queue_policies(&namespace)
        .all()
        .all(|known| known.name != policy.name);
    change_and_apply(&admin, &target.caller.principal, &namespace, PolicyChange::Put(policy))
        .await?;
    if is_new { Ok(StatusCode::CREATED) } else { DONE }
}

pub(super) async fn delete(State(admin): State<Admin>, target: Target) -> Api<StatusCode> {
    let deletion = PolicyChange::Delete(target.part("policy").into());
    change_and_apply(&admin, &target.caller.principal, &target.namespace()?, deletion).await?;
    DONE
}

/// A queue's record changes last, so a call that is repeated after a failure finds the queues that are left.
async fn change_and_apply(
    admin: &Admin,
    by: &Principal,
    namespace: &NamespaceName,
    edit: PolicyChange,
) -> Result<(), Refusal> {
    let stored = store(admin, by, namespace, edit).await;
    apply(admin, by, namespace).await.and(stored)
}

pub(super) async fn store(
    admin: &Admin,
    by: &Principal,
    namespace: &NamespaceName,
    edit: PolicyChange,
) -> Result<(), Refusal> {
    change(admin, QueueChange::ChangePolicies(namespace.clone(), edit, Author::of(by)))
        .await
        .map(drop)
}

/// Changes every queue that differs from the namespace's policies. Returns the first failure.
pub(super) async fn apply(
    admin: &Admin,
    by: &Principal,
    namespace: &NamespaceName,
) -> Result<(), Refusal> {
    // Otherwise an older policy could reach a queue after a newer one.
    let _alone = admin.growth.write().await;
    let catalog = admin.catalog.snapshot();
    let queues = Vec::from_iter(catalog.topics(namespace).filter_map(|(name, topic)| {
        Some((name.clone(), topic.partition(0)?, topic.queue.clone()?))
    }));
    let catalog = &*catalog;
    let each = stream::iter(queues).map(|(topic, partition, old)| async move {
        tokio::task::coop::consume_budget().await;
        match apply_to_queue(admin, catalog, by, (&topic, partition), &old).await {
            Err(refusal) if refusal.code != ErrorCode::NotFound => {
                let message = format!(
                    "the policies are stored, but queue {} does not have them yet: {refusal}",
                    quoted(&old.name)
                );
                Err(Refusal::new(refusal.code, message))
            }
            _ => Ok(()),
        }
    });
    each.buffer_unordered(MAX_CONCURRENT)
        .fold(Ok(()), |first, next| std::future::ready(first.and(next)))
        .await
}

async fn apply_to_queue(
    admin: &Admin,
    catalog: &Snapshot,
    by: &Principal,
    (topic, partition): (&TopicName, Placement),
    old: &QueueRecord,
) -> Result<(), Refusal> {
    let (new, _) = catalog.queue_policies(topic.namespace()).apply_to(old.clone())?;
    if new == *old {
        return Ok(());
    }
    let is_changed = new.policy_arguments != old.policy_arguments;
    for (name, settings) in
        catalog.queue_subscriptions(topic, &new, Author::of(by))?.into_iter().filter(|_| is_changed)
    {
        admin
            .run_on(
                partition,
                AdminOp::Configure { name, settings: settings.into(), sets_filter: false },
            )
            .await?;
    }
    change(admin, QueueChange::ApplyPolicies(partition.id, new.into(), Author::of(by))).await?;
    admin.refresh(&[partition]).await
}
