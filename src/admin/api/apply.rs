//! Exporting what has been set up as one file, and applying such a file.

use std::collections::BTreeSet;
use std::sync::Arc;

use axum::Json;
use axum::body::Bytes;
use axum::extract::State;
use axum::extract::rejection::BytesRejection;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use serde_json::{Value, json};

use super::subscription_setups;
use crate::admin::api::preview;
use crate::admin::api::topics;
use crate::admin::http::extract::Target;
use crate::admin::http::routes::Need::SuperUser;
use crate::admin::http::routes::Routes;
use crate::admin::storage::pools;
use crate::admin::{Admin, Api, ApiError};
use crate::auth::Author;
use crate::catalog::Change;
use crate::catalog::blueprint::{self, Blueprint};
use crate::quota::Level;
use crate::runtime::clock;
use crate::types::Refusal;

/// The maximum number of changed sections that the audit log records in full.
const MAX_AUDITED: usize = 1000;

pub(in crate::admin) fn routes(routes: &mut Routes) {
    routes.max_body_bytes = blueprint::MAX_BYTES;
    routes.at("/setup").get(SuperUser, export).post(SuperUser, apply);
}

/// Runs `work` on a blocking thread, since a large file would hold up heartbeats and logins.
async fn aside<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Result<T, Refusal> {
    tokio::task::spawn_blocking(work).await.map_err(|_| Refusal::shutting_down())
}

async fn export(State(admin): State<Admin>) -> Api<impl IntoResponse> {
    let catalog = admin.catalog.snapshot();
    // AMQP's queues are left out, and so are their subscriptions.
    let topics = catalog
        .all_topics()
        .map(|(name, _)| name)
        .filter(|name| name.is_persistent() && !catalog.is_declared(name));
    let subscriptions = subscription_setups::read(&admin, &catalog, Vec::from_iter(topics)).await?;
    Ok((
        [(CONTENT_TYPE, "application/toml")],
        aside(move || Blueprint::of(&catalog).with_subscriptions(subscriptions).to_string())
            .await?,
    ))
}

async fn apply(
    State(admin): State<Admin>,
    target: Target,
    body: Result<Bytes, BytesRejection>,
) -> Api<Json<Value>> {
    let body = body.map_err(|error| ApiError::new(error.status(), error.body_text()))?;
    let is_dry_run = target.flag("dryRun");
    let (before, author) = (admin.catalog.snapshot(), Author::of(&target.caller.principal));
    let (trial_author, known) = (author.clone(), before.clone());
    let now_ms = clock::now().unix_ms;
    let (blueprint, trial) = aside(move || {
        let blueprint = Arc::new(Blueprint::read(&body).map_err(Refusal::malformed)?);
        let trial = known.after(Change::Apply(blueprint.clone(), trial_author, now_ms))?;
        Ok::<_, Refusal>((blueprint, trial))
    })
    .await??;
    subscription_setups::check(&blueprint, &trial, &target.caller.principal)?;
    let topics = BTreeSet::from_iter(blueprint.subscriptions().map(|(topic, ..)| topic));
    let had = Arc::new(subscription_setups::read(&admin, &before, Vec::from_iter(topics)).await?);
    let (wanted, known, existing) = (blueprint.clone(), before.clone(), had.clone());
    let differences = aside(move || wanted.differences(&known, &existing)).await?;
    target.caller.note(json!({ "dryRun": is_dry_run, "sections": differences.len(), "changes": differences[..differences.len().min(MAX_AUDITED)] }));
    let mut answer = json!({ "dryRun": is_dry_run, "changes": differences });
    if is_dry_run {
        let mut effects = preview::effects(&admin, before, trial, Level::Broker).await?;
        effects.extend(subscription_setups::effects(&blueprint, &had));
        answer["effects"] = effects.into();
    } else {
        for pool in blueprint.pools() {
            pools::ensure_pool(&admin, pool).await?;
        }
        let after = admin.change(Change::Apply(blueprint.clone(), author.clone(), now_ms)).await?;
        let levels =
            differences.iter().filter(|one| !one.is_new).filter_map(|one| one.object.level());
        let mut affected: Vec<_> =
            levels.flat_map(|level| after.partitions_under(&level)).collect();
        affected.sort_unstable_by_key(|one| one.id);
        affected.dedup();
        admin.refresh(&affected).await?;
        admin.recheck(None).await?;
        for (topic, partitions) in blueprint.growth(&after) {
            topics::grow_topic(&admin, topic, partitions).await.map_err(|refusal| {
                ApiError::refused(format!(
                    "all but the growth of topics has been applied: {refusal}"
                ))
            })?;
        }
        subscription_setups::apply(&admin, &blueprint, &had, &author).await?;
    }
    Ok(Json(answer))
}
