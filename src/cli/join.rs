//! What `geminga serve` does to open its catalog and its object store, alone or in a cluster.

use std::collections::BTreeMap;
use std::io;
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Failure;
use super::config::{
    ClusterSettings, Mode, ReplicatedSettings, Settings, StatelessSettings, StoreSettings,
};
use super::stored_policies;
use crate::admin::BrokerSettings;
use crate::catalog::Store;
use crate::catalog::members::{HTTP, KAFKA, Member, NATIVE, PEER, PULSAR};
use crate::catalog::sealed::SealedStore;
use crate::catalog::{Catalog, Change, FileStore, SchemaBudget};
use crate::cluster::replicated::{self, ReplicatedMember};
use crate::cluster::{ClusterAccess, PeerKeys, StatelessMember};
use crate::log::format::FORMAT_VERSION;
use crate::remote::{self, Bucket, Cause, ClusterLocation, SharedStore, Tier};
use crate::server::replicas::Replication;
use crate::server::{Cores, data_dir};
use crate::types::listener::address_key;

/// How long to wait for etcd and the object store, which are often started together with the
/// brokers.
const PATIENCE: Duration = Duration::from_secs(30);

fn cache(settings: &Settings, store: &StoreSettings) -> (PathBuf, u64) {
    (settings.site.config.data_dir.join("object-cache"), store.cache_bytes)
}

/// Opens tiered storage. A broker opens it even without `--object-store`, to read files that
/// were offloaded earlier.
pub fn open_tier(settings: &Settings) -> Result<Option<Arc<Tier>>, Failure> {
    if settings.stateless().is_some() {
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
    cluster: &StatelessSettings,
) -> Result<ClusterLocation, Failure> {
    let store = settings.store.as_ref().expect("etcd needs it");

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

/// Refuses, for a stateless cluster, a directory that holds data. The error is the problem and its fix.
pub fn check_cluster_directory(data_dir: &Path) -> Result<(), [String; 2]> {
    if replicated::is_member_directory(data_dir) {
        return Err([
            format!("{} belongs to a replicated cluster", data_dir.display()),
            "choose another --data-dir".into(),
        ]);
    }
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

pub fn open_own_catalog(settings: &Settings) -> Result<Catalog, Failure> {
    let config = &settings.site.config;
    data_dir::check_catalog_exists(&config.data_dir).map_err(Failure::failed)?;
    FileStore::open(&config.data_dir)
        .and_then(|store| Catalog::open(Box::new(store), &config.cluster_name))
        .map(|catalog| catalog.with_schema_budget(SchemaBudget::within(config.memory_bytes())))
        .map_err(Failure::failed)
}

/// A broker that has its cluster's catalog, and has yet to start its cores.
pub enum Joined {
    Replicated(ReplicatedMember),
    Stateless {
        location: Arc<ClusterLocation>,
        member: Member,
        listener: TcpListener,
        keys: Arc<PeerKeys>,
    },
}

/// A broker that takes part in its cluster.
pub enum Membership {
    Replicated(ReplicatedMember),
    Stateless(StatelessMember),
}

/// Opens the cluster's catalog, and creates the cluster if it does not exist.
pub async fn join(
    settings: &Settings,
    cluster: &ClusterSettings,
    (listener, peer_port): (TcpListener, u16),
    tier: Option<Arc<Tier>>,
) -> Result<(Joined, Catalog), Failure> {
    let (keys, member) = (
        cluster.load_keys().map_err(Failure::usage)?.map(Arc::new),
        member(&settings.site, peer_port),
    );
    let config = &settings.site.config;
    match &cluster.mode {
        Mode::Replicated(ReplicatedSettings {
            peers,
            replicas,
            rack,
            rebuild_bytes_per_second,
        }) => {
            if config.data_dir.join(FileStore::NAME).exists()
                && !replicated::is_member_directory(&config.data_dir)
            {
                stored_policies::check(settings, &open_own_catalog(settings)?, None).await?;
            }
            let options = replicated::Options {
                config: config.clone(),
                policies: settings.policies,
                tier,
                keys: keys.expect("peers needs a secret"),
                member,
                peers: peers.clone(),
                rack: rack.clone(),
                replicas: *replicas,
                shards: cluster.shards,
                rebuild_bytes_per_second: *rebuild_bytes_per_second,
            };
            let (member, catalog) = remote::run(ReplicatedMember::join(options, listener))
                .await
                .map_err(Failure::failed)?;
            Ok((Joined::Replicated(member), catalog))
        }
        Mode::Stateless(stateless) => {
            check_cluster_directory(&config.data_dir)
                .map_err(|both| Failure::usage(both.join("; ")))?;
            let location = Arc::new(find_location(settings, stateless).await?);
            // A key that etcd holds would not protect the secrets beside it.
            let store: Box<dyn Store> = match &keys {
                Some(keys) => {
                    Box::new(SealedStore(SharedStore::new(location.clone()), keys.seal()))
                }
                None => Box::new(SharedStore::new(location.clone())),
            };
            let (name, schema_budget) =
                (config.cluster_name.clone(), SchemaBudget::within(config.memory_bytes()));
            let shards = cluster
                .shards
                .map_or(Change::Initialize(StatelessSettings::DEFAULT_SHARDS), Change::AddShards);
            let open = move || {
                let catalog = Catalog::open(store, &name)
                    .map_err(Failure::failed)?
                    .with_schema_budget(schema_budget);
                catalog.submit_and_wait(shards)?;
                Ok::<_, Failure>(catalog)
            };
            let catalog = tokio::task::spawn_blocking(open).await.map_err(Failure::failed)??;
            let keys = keys.unwrap_or_else(|| PeerKeys::new(location.secret()).into());
            Ok((Joined::Stateless { location, member, listener, keys }, catalog))
        }
    }
}

impl Joined {
    pub fn location(&self) -> Option<Arc<ClusterLocation>> {
        if let Self::Stateless { location, .. } = self { Some(location.clone()) } else { None }
    }

    pub fn replication(&self) -> Option<Replication> {
        if let Self::Replicated(member) = self { Some(member.replication()) } else { None }
    }

    pub fn start(self, catalog: Catalog, cores: Cores) -> (Membership, ClusterAccess) {
        match self {
            Self::Replicated(mut member) => {
                let access = member.attach(cores, catalog);
                (Membership::Replicated(member), access)
            }
            Self::Stateless { location, member, listener, keys } => {
                let member = StatelessMember::start(location, catalog, cores, member);
                let access = member.listen(listener, keys);
                (Membership::Stateless(member), access)
            }
        }
    }
}

impl Membership {
    pub async fn settled(&self) {
        match self {
            Self::Replicated(member) => member.settled().await,
            Self::Stateless(member) => member.settled().await,
        }
    }

    /// Returns if the broker is removed from its cluster.
    pub async fn removed(&self) {
        let Self::Replicated(member) = self else { return std::future::pending().await };
        member.removed().await;
        tracing::info!("{}", member.removal_notice());
        // `cluster remove --wait` may be asking this very broker.
        tokio::time::sleep(Duration::from_secs(2)).await;
    }

    pub async fn stop(self) {
        match self {
            Self::Replicated(member) => member.stop().await,
            Self::Stateless(member) => member.stop().await,
        }
    }
}

/// The member record that other brokers see, with the ports that this broker actually bound.
fn member(site: &BrokerSettings, peer_port: u16) -> Member {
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
    let named = site
        .config
        .listeners
        .iter()
        .map(|one| (address_key(one.scheme, Some(&one.name)), one.advertised.clone()));
    Member {
        version: env!("CARGO_PKG_VERSION").into(),
        format: FORMAT_VERSION,
        cores: site.config.cores.len() as u32,
        addresses: BTreeMap::from_iter(addresses.chain(named)),
        ..Member::default()
    }
}
