//! Decides the broker-wide policies at startup, from the given settings and the stored policies.

use std::sync::Arc;
use std::time::Duration;

use super::Failure;
use super::config::Settings;
use crate::catalog::{Catalog, Change};
use crate::remote::ClusterLocation;
use crate::server::answer;
use crate::server::data_dir::outlived::{self, Outlived};
use crate::types::policy::broker::BrokerPolicies;
use crate::types::units::{exact_millis, format_time};

/// Refuses a start that would apply the default retention to data that was kept under a longer one.
pub async fn check(
    settings: &Settings,
    catalog: &Catalog,
    location: Option<Arc<ClusterLocation>>,
) -> Result<(), Failure> {
    let (given, known) = (settings.policies, catalog.snapshot());
    if known.broker_policies.is_some() || given.retention.time_ms.is_some() {
        return Ok(());
    }
    let (config, catalog, policies) =
        (settings.site.config.clone(), catalog.clone(), given.resolve(None));
    let search = move || {
        let trial = known.after(Change::SetBrokerPolicies(given))?;
        let found = outlived::find(&config, &trial, location.as_ref());
        // Another broker of the cluster may have stored its policies, and changed the shards, meanwhile.
        if catalog.submit_and_wait(Change::Nothing)?.broker_policies.is_some() {
            return Ok(None);
        }
        found.map_err(Failure::failed)
    };
    match tokio::task::spawn_blocking(search).await.map_err(Failure::failed)?? {
        None => Ok(()),
        Some(Outlived { partition, append_time_ms }) => Err(Failure::usage(format!(
            "{partition} has acked messages from {}, so the broker last ran with a longer retention than the default of {default}, which would delete them; start once with --retention-time unlimited or the time that it had, which is then stored, or with --retention-time {default} to delete them",
            format_time(append_time_ms),
            default = exact_millis(policies.retention.time_ms.unwrap_or(0)),
        ))),
    }
}

/// Stores the policies that hold from now on. Call it before any shard is opened.
pub async fn store(settings: &mut Settings, catalog: &Catalog) -> Result<(), Failure> {
    let (before, given) = (catalog.snapshot(), settings.policies);
    // A replicated cluster's broker starts without a majority, unless it brings other policies.
    let mut after = before.clone();
    for tries in 0.. {
        if before.topology.is_some()
            && before.broker_policies == Some(given.resolve(before.broker_policies))
        {
            break;
        }
        match answer(|reply| catalog.submit(Change::SetBrokerPolicies(given), reply)).await? {
            Err(refusal) if before.topology.is_some() && refusal.code.is_retryable() => {
                if tries == 1 {
                    tracing::warn!("waiting to store the broker-wide policies: {refusal}");
                }
            }
            outcome => {
                after = outcome?;
                break;
            }
        }
    }
    let now = after.broker_policies.unwrap_or_default();
    settings.site.config.retention_grace = Duration::from_millis(now.retention_grace_ms);

    if before.broker_policies.is_none() && before.partition_count() > 0 {
        let all = now.settings().map(|(key, value)| format!("{key} {value}")).join(", ");
        tracing::info!("the data had no broker-wide policies stored, and now has {all}");
    }
    let defaults = BrokerPolicies::default().settings();
    let stored = before.broker_policies.unwrap_or(now).settings();
    for (((key, value), (_, was)), (_, default)) in
        now.settings().into_iter().zip(stored).zip(defaults)
    {
        let flag = format!("--{}", key.replace('_', "-"));
        match (value != was, settings.is_given(key)) {
            (true, true) => tracing::warn!("{flag} changes from {was} to {value}"),
            (true, false) => {
                tracing::warn!("{flag} is left out, so it changes from {was} to {value}")
            }
            (false, false) if value != default && before.broker_policies.is_some() => {
                tracing::info!("{flag} is left out, and stays {value}, as stored with the data")
            }
            (false, _) => {}
        }
    }
    Ok(())
}
