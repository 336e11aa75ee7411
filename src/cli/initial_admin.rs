//! Creates the first user of a broker that has none, so that somebody can log in to create others.

use std::time::Duration;

use super::Failure;
use crate::auth::users::User;
use crate::catalog::{Catalog, Change, UserChange};
use crate::server::answer;

const RETRY_AFTER: Duration = Duration::from_millis(200);

/// In a cluster, this waits until the catalog can be changed.
pub async fn create(catalog: &Catalog, name: String, user: User) -> Result<(), Failure> {
    let change = Change::User(name.clone(), UserChange::CreateFirst(user).into());
    for tries in 0_u64.. {
        if !catalog.snapshot().users.by_name.is_empty() {
            break;
        }
        match answer(|reply| catalog.submit(change.clone(), reply)).await? {
            Ok(_) => tracing::info!("there were no users, so the user {name} has been created"),
            Err(refusal) if catalog.snapshot().is_clustered() && refusal.code.is_retryable() => {
                if tries == 1 {
                    tracing::warn!("waiting to create the user {name}: {refusal}");
                }
                tokio::time::sleep(RETRY_AFTER).await;
            }
            Err(refusal) => return Err(refusal.into()),
        }
    }
    Ok(())
}
