//! Exporting what has been set up as one file, and applying such a file.

use std::sync::Arc;

use axum::Json;
use axum::body::Bytes;
use axum::extract::State;
use axum::extract::rejection::BytesRejection;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use serde_json::{Value, json};

use super::extract::Target;
use super::routes::{Need::SuperUser, Routes};
use super::{Admin, Api, ApiError};
use crate::catalog::Change;
use crate::catalog::blueprint::{self, Blueprint};
use crate::model::Refusal;
use crate::model::auth::Author;

/// Of the sections that change, how many the audit log has in full.
const MAX_AUDITED: usize = 1000;

pub(super) fn routes(routes: &mut Routes) {
    routes.max_body_bytes = blueprint::MAX_BYTES;
    routes.at("/setup").get(SuperUser, export).post(SuperUser, apply);
}

/// A large file takes long enough to hold up heartbeats and logins.
async fn aside<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Result<T, Refusal> {
    tokio::task::spawn_blocking(work).await.map_err(|_| Refusal::shutting_down())
}

async fn export(State(admin): State<Admin>) -> Api<impl IntoResponse> {
    let catalog = admin.catalog.snapshot();
    Ok((
        [(CONTENT_TYPE, "application/toml")],
        aside(move || Blueprint::of(&catalog).to_string()).await?,
    ))
}

async fn apply(
    State(admin): State<Admin>,
    target: Target,
    body: Result<Bytes, BytesRejection>,
) -> Api<Json<Value>> {
    let body = body.map_err(|error| ApiError::new(error.status(), error.body_text()))?;
    let is_dry_run = match target.query("dryRun") {
        None | Some("false") => false,
        Some("true") => true,
        Some(_) => return Err(Refusal::malformed("dryRun must be true or false").into()),
    };
    let (before, author) = (admin.catalog.snapshot(), Author::of(&target.caller.principal));
    let trial_author = author.clone();
    let (blueprint, differences) = aside(move || {
        let blueprint = Arc::new(Blueprint::read(&body).map_err(Refusal::malformed)?);
        Change::Apply(blueprint.clone(), trial_author).check(&before)?;
        let differences = blueprint.differences(&before);
        Ok::<_, Refusal>((blueprint, differences))
    })
    .await??;
    target.caller.note(json!({ "dryRun": is_dry_run, "sections": differences.len(), "changes": differences[..differences.len().min(MAX_AUDITED)] }));
    if !is_dry_run {
        for pool in blueprint.pools() {
            admin.ensure_pool(pool).await?;
        }
        let after = admin.change(Change::Apply(blueprint.clone(), author)).await?;
        let levels =
            differences.iter().filter(|one| !one.is_new).filter_map(|one| one.object.level());
        let mut affected: Vec<_> =
            levels.flat_map(|level| after.partitions_under(&level)).collect();
        affected.sort_unstable_by_key(|one| one.id);
        affected.dedup();
        admin.refresh(&affected).await?;
        admin.recheck(None).await?;
        for (topic, partitions) in blueprint.growth(&after) {
            admin.grow(topic, partitions).await.map_err(|refusal| {
                ApiError::refused(format!(
                    "all but the growth of topics has been applied: {refusal}"
                ))
            })?;
        }
    }
    Ok(Json(json!({ "dryRun": is_dry_run, "changes": differences })))
}
