//! What `geminga serve` does before it can use an object store, alone or in a cluster.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Failure;
use super::config::{ClusterSettings, Settings, StoreSettings};
use crate::admin::BrokerSettings;
use crate::catalog::members::{HTTP, KAFKA, Member, NATIVE, PEER, PULSAR};
use crate::catalog::{Catalog, Change, FileStore, SchemaBudget};
use crate::log::format::FORMAT_VERSION;
use crate::remote::{self, Bucket, Cause, ClusterLocation, SharedStore, Tier};

/// How long to wait for etcd and the object store, which are often started together with the
/// brokers.
const PATIENCE: Duration = Duration::from_secs(30);

fn cache(settings: &Settings, store: &StoreSettings) -> (PathBuf, u64) {
    (settings.site.config.data_dir.join("object-cache"), store.cache_bytes)
}

/// Opens tiered storage. A single broker opens it even without `--object-store`, to read files that
/// were offloaded earlier.
pub fn open_tier(settings: &Settings) -> Result<Option<Arc<Tier>>, Failure> {
    if settings.cluster.is_some() {
        return Ok(None);
    }
    let target = settings.store.as_ref().map(|store| {
        Bucket::open(&store.url).map(|bucket| (bucket, store.tier_after, cache(settings, store)))
    });
    let data_dir = &settings.site.config.data_dir;
    let tier = Tier::open(data_dir, target.transpose().map_err(Failure::usage)?);
    let failed = |error| Failure::failed(format!("cannot open {}: {error}", data_dir.display()));
    Ok(Some(tier.map_err(failed)?.into()))
}

async fn find_location(
    settings: &Settings,
    cluster: &ClusterSettings,
) -> Result<ClusterLocation, Failure> {
    let store = settings.store.as_ref().expect("etcd needs it");
    cluster.etcd.check().map_err(Failure::usage)?;
    let (bucket, began, mut has_warned) =
        (Bucket::open(&store.url).map_err(Failure::usage)?, Instant::now(), false);
    loop {
        let etcd = cluster.etcd.clone();
        let name = settings.site.config.cluster_name.clone();
        let bucket = bucket.clone();
        let cache = cache(settings, store);
        let compacts = cluster.compacts_etcd;
        let open = async move { ClusterLocation::open(etcd, &name, compacts, bucket, cache).await };
        match remote::run(open).await {
            Err(error) if Cause::of(&error) == Cause::NoBucket => {
                return Err(Failure::failed(error));
            }
            Err(error)
                if error.kind() == io::ErrorKind::NetworkDown && began.elapsed() < PATIENCE =>
            {
                if !std::mem::replace(&mut has_warned, true) {
                    tracing::warn!("{error}; trying for {} s", PATIENCE.as_secs());
                }
                tokio::time::sleep(Duration::from_millis(250)).await;
            }
            outcome => return outcome.map_err(Failure::failed),
        }
    }
}

/// Refuses a directory that holds a single broker's data. The error is the problem and its fix.
pub fn check_cluster_directory(data_dir: &Path) -> Result<(), [String; 2]> {
    if data_dir.join(FileStore::NAME).exists() {
        return Err([
            format!(
                "{} holds a single broker's data, which a cluster would not serve",
                data_dir.display()
            ),
            "choose another --data-dir".into(),
        ]);
    }
    Ok(())
}

/// Opens the cluster's catalog, and creates the cluster if it does not exist.
pub async fn open_cluster(
    settings: &Settings,
    cluster: &ClusterSettings,
) -> Result<(Arc<ClusterLocation>, Catalog), Failure> {
    let config = &settings.site.config;
    check_cluster_directory(&config.data_dir).map_err(|both| Failure::usage(both.join("; ")))?;
    let location = Arc::new(find_location(settings, cluster).await?);

    let (store, name, wanted) =
        (SharedStore::new(location.clone()), config.cluster_name.clone(), cluster.shards);
    let schema_budget = SchemaBudget::within(config.memory_bytes());
    let open = move || {
        let catalog = Catalog::open(Box::new(store), &name).map_err(Failure::failed)?;
        let catalog = catalog.with_schema_budget(schema_budget);
        let has = catalog
            .submit_and_wait(Change::Initialize(wanted.unwrap_or(ClusterSettings::DEFAULT_SHARDS)))?
            .broker
            .shards;
        match wanted {
            Some(wanted) if wanted != has => Err(Failure::usage(format!(
                "the cluster has {has} shards, and that cannot be changed; leave --shards out"
            ))),
            _ => Ok(catalog),
        }
    };
    Ok((location, tokio::task::spawn_blocking(open).await.map_err(Failure::failed)??))
}

/// The member record that other brokers see, with the ports that this broker actually bound.
pub fn member(site: &BrokerSettings, peer_port: u16) -> Member {
    let (host, ports) = (site.advertise.as_deref().unwrap_or_default(), site.ports);
    let listeners = [
        (NATIVE[0], ports.native, &None),
        (NATIVE[1], ports.native_tls, &None),
        (PULSAR[0], ports.pulsar, &site.pulsar_advertise),
        (PULSAR[1], ports.pulsar_tls, &site.pulsar_tls_advertise),
        (KAFKA[0], ports.kafka, &site.kafka_advertise),
        (KAFKA[1], ports.kafka_tls, &site.kafka_tls_advertise),
        (HTTP[0], ports.http, &None),
        (HTTP[1], ports.https, &None),
        (PEER, Some(peer_port), &None),
    ];
    let addresses = listeners.into_iter().filter_map(|(scheme, port, given)| {
        port.map(|port| (scheme.into(), given.clone().unwrap_or_else(|| format!("{host}:{port}"))))
    });
    Member {
        version: env!("CARGO_PKG_VERSION").into(),
        format: FORMAT_VERSION,
        cores: site.config.cores.len() as u32,
        addresses: BTreeMap::from_iter(addresses),
        ..Member::default()
    }
}
