//! The settings for a cluster and an object store. A setting that would have no effect is refused.

use std::net::IpAddr;
use std::time::Duration;

use super::{Sources, values};
use crate::remote::{EtcdAccess, EtcdLogin};
use crate::types::units::GIB;

#[derive(Debug)]
pub struct StoreSettings {
    pub url: String,
    pub cache_bytes: u64,
    pub tier_after: Duration,
}

#[derive(Debug)]
pub struct ClusterSettings {
    pub etcd: EtcdAccess,
    /// False for an etcd that compacts its own history.
    pub compacts_etcd: bool,
    pub peer_port: u16,
    /// The number of shards. `None` accepts the number that the cluster already has.
    pub shards: Option<u32>,
}

impl ClusterSettings {
    pub const DEFAULT_SHARDS: u32 = 16;
}

pub fn load(
    sources: &Sources<'_>,
) -> Result<(Option<StoreSettings>, Option<ClusterSettings>), String> {
    let (etcd, url) = (load_etcd(sources)?, setting!(sources, object_store, None));
    sources.require(
        &["etcd", "tier_after", "object_cache_size"],
        url.is_some(),
        "this needs object_store",
    )?;
    sources.require(
        &["advertise", "peer_port", "shards", "compact_etcd"],
        etcd.is_some(),
        "this is for a cluster, and needs etcd",
    )?;
    sources.require(
        &["tier_after", "pool_dirs"],
        etcd.is_none(),
        "this is for a single broker; a cluster keeps every message in the object store",
    )?;
    let cache_bytes = setting!(sources, object_cache_size, None).unwrap_or(GIB) as u64;
    let tier_after = setting!(sources, tier_after, None).unwrap_or(Duration::from_secs(3600));
    let peer_port = setting!(sources, peer_port, None).unwrap_or(0);
    let shards = setting!(sources, shards, None);
    let compacts_etcd = setting!(sources, compact_etcd, None).unwrap_or(true);
    Ok((
        url.map(|url| StoreSettings { url, cache_bytes, tier_after }),
        etcd.map(|etcd| ClusterSettings { etcd, compacts_etcd, peer_port, shards }),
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
