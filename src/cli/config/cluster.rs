//! The settings for a cluster and an object store. A setting that would have no effect is refused.

use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use super::{Sources, values};
use crate::admin::read_file;
use crate::cluster::PeerKeys;
use crate::remote::{EtcdAccess, EtcdLogin};
use crate::types::units::{GIB, MIB};

#[derive(Debug)]
pub struct StoreSettings {
    pub url: String,
    pub cache_bytes: u64,
    pub tier_after: Duration,
}

#[derive(Debug)]
pub struct ClusterSettings {
    pub mode: Mode,
    pub peer_port: u16,
    /// Without this, a stateless cluster uses a secret that it keeps in etcd.
    pub peer_secret: Option<PathBuf>,
    /// The least number of shards.
    pub shards: Option<u32>,
}

#[derive(Debug)]
pub enum Mode {
    Replicated(ReplicatedSettings),
    Stateless(StatelessSettings),
}

#[derive(Debug)]
pub struct ReplicatedSettings {
    pub peers: Vec<String>,
    /// `None` accepts the number that the cluster already has.
    pub replicas: Option<u32>,
    pub rack: Option<String>,
    pub rebuild_bytes_per_second: u64,
}

#[derive(Debug)]
pub struct StatelessSettings {
    pub etcd: EtcdAccess,
    /// False for an etcd that compacts its own history.
    pub compacts_etcd: bool,
}

impl StatelessSettings {
    pub const DEFAULT_SHARDS: u32 = 16;
}

impl ClusterSettings {
    /// Reads the secret's file, if there is one, and checks the files for logging in to etcd.
    pub fn load_keys(&self) -> Result<Option<PeerKeys>, String> {
        if let Mode::Stateless(stateless) = &self.mode {
            stateless.etcd.check()?;
        }
        self.peer_secret.as_ref().map(|path| read_file(path, PeerKeys::from_file)).transpose()
    }
}

pub fn load(
    sources: &Sources<'_>,
) -> Result<(Option<StoreSettings>, Option<ClusterSettings>), String> {
    let (etcd, url) = (load_etcd(sources)?, setting!(sources, object_store, None));
    let (peers, peer_secret) =
        (setting!(sources, peers, None), setting!(sources, peer_secret, None));
    sources.require(
        &["peers"],
        etcd.is_none(),
        "a cluster is either replicated, with peers, or stateless, with etcd; leave one out",
    )?;
    sources.require(
        &["etcd", "tier_after", "object_cache_size"],
        url.is_some(),
        "this needs object_store",
    )?;
    sources.require(&["peers"], peer_secret.is_some(), "this needs peer_secret, a file that every broker has; make one with `openssl rand -hex 32`")?;
    sources.require(
        &["advertise", "peer_port", "peer_secret", "shards"],
        etcd.is_some() || peers.is_some(),
        "this is for a cluster, and needs peers or etcd",
    )?;
    sources.require(&["compact_etcd"], etcd.is_some(), "this is for a cluster, and needs etcd")?;
    sources.require(
        &["replicas", "rack", "rebuild_rate"],
        peers.is_some(),
        "this is for a replicated cluster, and needs peers",
    )?;
    sources.require(
        &["tier_after", "pool_dirs"],
        etcd.is_none(),
        "this is not for a stateless cluster, which keeps every message in the object store",
    )?;
    let cache_bytes = setting!(sources, object_cache_size, None).unwrap_or(GIB) as u64;
    let tier_after = setting!(sources, tier_after, None).unwrap_or(Duration::from_secs(3600));
    let peer_port = setting!(sources, peer_port, None).unwrap_or(if peers.is_some() {
        values::DEFAULT_PEER_PORT
    } else {
        0
    });
    sources.require(
        &["peer_port"],
        peers.is_none() || peer_port != 0,
        "the brokers of a replicated cluster must know each other's ports; choose one",
    )?;
    let mode = match (peers, etcd) {
        (Some(peers), _) => Some(Mode::Replicated(ReplicatedSettings {
            peers,
            replicas: setting!(sources, replicas, None),
            rack: setting!(sources, rack, None),
            rebuild_bytes_per_second: setting!(sources, rebuild_rate, None).unwrap_or(100 * MIB)
                as u64,
        })),
        (None, Some(etcd)) => Some(Mode::Stateless(StatelessSettings {
            etcd,
            compacts_etcd: setting!(sources, compact_etcd, None).unwrap_or(true),
        })),
        (None, None) => None,
    };
    let shards = setting!(sources, shards, None);
    Ok((
        url.map(|url| StoreSettings { url, cache_bytes, tier_after }),
        mode.map(|mode| ClusterSettings { mode, peer_port, peer_secret, shards }),
    ))
}

pub fn load_name(sources: &Sources<'_>) -> Result<String, String> {
    Ok(setting!(sources, cluster_name, None).unwrap_or_else(|| "standalone".into()))
}

/// Where etcd is and how to log in to it, or `None` if `etcd` is not set.
pub fn load_etcd(sources: &Sources<'_>) -> Result<Option<EtcdAccess>, String> {
    const TLS_KEYS: &[&str] = &["etcd_ca", "etcd_cert", "etcd_key"];
    let endpoints = setting!(sources, etcd, None);
    let (user, password_file) =
        (setting!(sources, etcd_user, None), setting!(sources, etcd_password_file, None));
    let (cert, key) = (setting!(sources, etcd_cert, None), setting!(sources, etcd_key, None));
    let is_tls = endpoints.iter().flatten().all(|url| url.starts_with("https://"));
    sources.require(
        &[&["etcd_user", "etcd_password_file"], TLS_KEYS].concat(),
        endpoints.is_some(),
        "this is for a cluster, and needs etcd",
    )?;
    sources.require(&["etcd_user"], password_file.is_some(), "this needs etcd_password_file")?;
    sources.require(&["etcd_password_file"], user.is_some(), "this needs etcd_user")?;
    sources.require(&["etcd_cert"], key.is_some(), "this needs etcd_key")?;
    sources.require(&["etcd_key"], cert.is_some(), "this needs etcd_cert")?;
    sources.require(TLS_KEYS, is_tls, "this needs every URL in etcd to start with https://")?;
    let login =
        user.zip(password_file).map(|(user, password_file)| EtcdLogin { user, password_file });
    let ca = setting!(sources, etcd_ca, None);
    Ok(endpoints.map(|endpoints| EtcdAccess { endpoints, login, ca, cert_and_key: cert.zip(key) }))
}

/// The address to bind so that the broker is reachable at `advertise`. Any host other than loopback
/// may be behind NAT, so the broker then binds all interfaces.
pub fn bind_for(advertise: &str) -> IpAddr {
    match values::bind(advertise) {
        Ok(address) if address.is_loopback() => address,
        Ok(IpAddr::V6(_)) => std::net::Ipv6Addr::UNSPECIFIED.into(),
        _ => std::net::Ipv4Addr::UNSPECIFIED.into(),
    }
}

pub fn load_advertise(sources: &Sources<'_>, bind: IpAddr) -> Result<String, String> {
    let needed = |_| {
        sources.blame(
            &["bind"],
            None,
            "others cannot reach a broker by this address; name its host with --advertise".into(),
        )
    };
    setting!(sources, advertise, None)
        .map_or_else(|| values::advertise(&bind.to_string()).map_err(needed), Ok)
}
