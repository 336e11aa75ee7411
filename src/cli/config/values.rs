//! How each setting is read, and its bounds.

use std::fmt::Display;
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use crate::admin::{KeySource, check_issuer};
use crate::auth::kerberos::Rules;
use crate::catalog::{check_no_wildcard, check_pool_name};
use crate::log::format::BLOCK_BYTES;
use crate::protocol::native::MAX_MESSAGE_LIMIT_BYTES;
use crate::runtime::Io;
use crate::server::CoreConfig;
use crate::types::error::quoted;
use crate::types::listener::NamedListener;
use crate::types::name::{check_identifier, check_label};
pub use crate::types::policy::parse_ttl as message_ttl;
use crate::types::secrets::quoted_url;
use crate::types::units::{
    GIB, KIB, MIB, format_size, parse_duration, parse_limit, parse_millis, parse_or_off, parse_size,
};
pub use crate::types::units::{
    parse_switch as allow_unauthenticated, parse_switch as auth_users, parse_switch as compact_etcd,
};

type Parsed<T> = Result<T, String>;

const MAX_CORES: usize = 1024;
const MAX_LISTENERS: usize = 16;
const MAX_ISSUERS: usize = 16;
const MAX_MEMORY_BYTES: usize = 1 << 46;

fn number<T: FromStr + PartialOrd + Display>(text: &str, range: RangeInclusive<T>) -> Parsed<T> {
    let number = text.trim().parse().ok().filter(|number| range.contains(number));
    number.ok_or_else(|| {
        format!("{} is not a number from {} to {}", quoted(text), range.start(), range.end())
    })
}

fn size(text: &str, range: RangeInclusive<usize>) -> Parsed<usize> {
    let bytes = usize::try_from(parse_size(text)?).ok().filter(|bytes| range.contains(bytes));
    let [least, most] = [range.start(), range.end()].map(|bytes| format_size(*bytes as u64));
    bytes.ok_or_else(|| format!("{} is not a size from {least} to {most}", quoted(text)))
}

fn duration(text: &str, range: RangeInclusive<Duration>) -> Parsed<Duration> {
    let duration = Some(parse_duration(text)?).filter(|duration| range.contains(duration));
    duration.ok_or_else(|| {
        format!("{} is not a duration from {:?} to {:?}", quoted(text), range.start(), range.end())
    })
}

/// The scheme of text that looks like a URL, even a URL that is missing a slash. Such text is never
/// meant as a path.
pub fn url_scheme(text: &str) -> Option<&str> {
    let (scheme, rest) = text.trim_start().split_once(':')?;
    let is_scheme = scheme.starts_with(|first: char| first.is_ascii_alphabetic())
        && scheme.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"+-.".contains(&byte));
    (is_scheme && (rest.starts_with('/') || scheme.eq_ignore_ascii_case("s3"))).then_some(scheme)
}

pub fn data_dir(text: &str) -> Parsed<PathBuf> {
    if let Some(scheme) = url_scheme(text) {
        return Err(format!(
            "this must be a path on this machine, and not a {scheme}: URL; for a path of that name, put ./ in front"
        ));
    }
    if let Some((host, path)) = text.split_once(':')
        && !host.contains('/')
        && (host.contains('@') || path.starts_with(['/', '~']))
    {
        return Err(
            "this must be a path on this machine, and not HOST:PATH; for a path of that name, put ./ in front"
                .into(),
        );
    }
    match (text.strip_prefix("~/"), std::env::home_dir()) {
        _ if text.is_empty() => Err("the path is empty".into()),
        (Some(rest), Some(home)) => Ok(home.join(rest)),
        _ => Ok(text.into()),
    }
}

pub fn cores(text: &str) -> Parsed<Vec<usize>> {
    let bad =
        || format!("{} is not a list of 1 to {MAX_CORES} CPUs, such as 0,1 or 0-3", quoted(text));
    let mut cpus = Vec::new();
    for part in text.split(',') {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        let range = cpu(first).map_err(|_| bad())?..=cpu(last).map_err(|_| bad())?;
        if range.is_empty() {
            return Err(bad());
        }
        cpus.extend(range);
        if cpus.len() > MAX_CORES {
            return Err(bad());
        }
    }
    Ok(cpus)
}

pub fn cpu(text: &str) -> Parsed<usize> {
    number(text, 0..=MAX_CORES - 1)
}

pub fn bind(text: &str) -> Parsed<IpAddr> {
    let address =
        if text.trim() == "localhost" { "127.0.0.1" } else { text.trim().trim_matches(['[', ']']) };
    address.parse().map_err(|_| format!("{} is not an IP address, such as 127.0.0.1", quoted(text)))
}

fn unless_off<T>(text: &str, parse: impl Fn(&str) -> Parsed<T>) -> Parsed<Option<T>> {
    (!text.trim().eq_ignore_ascii_case("off")).then(|| parse(text)).transpose()
}

/// Parses a comma-separated list. Empty items, as after a trailing comma, are skipped.
fn list<T>(text: &str, parse: impl Fn(&str) -> Parsed<T>) -> Parsed<Vec<T>> {
    let items: Vec<_> = text
        .split(',')
        .map(str::trim)
        .filter(|item| !item.is_empty())
        .map(parse)
        .collect::<Parsed<_>>()?;
    if items.is_empty() { Err("the list is empty".into()) } else { Ok(items) }
}

pub fn port(text: &str) -> Parsed<Option<u16>> {
    unless_off(text, |text| number(text, 0..=u16::MAX))
}

pub use {
    auth_secret_key as auth_public_key, commit_size as fair_commit_size,
    pulsar_advertise as kafka_advertise, pulsar_advertise as kafka_tls_advertise,
    pulsar_advertise as pulsar_tls_advertise,
};
pub use {
    data_dir as auth_password_file, data_dir as tls_cert, data_dir as tls_client_ca,
    data_dir as tls_key,
};
pub use {
    port as amqp_port, port as amqp_tls_port, port as http_port, port as https_port,
    port as kafka_port, port as kafka_tls_port, port as pulsar_port, port as pulsar_tls_port,
    port as tls_port,
};

/// Pulsar's settings name a key by a `file:` URL, or hold it in a `data:` URL.
pub fn key_source(text: &str) -> Parsed<KeySource> {
    let path = text.strip_prefix("file://").or(text.strip_prefix("file:")).unwrap_or(text);
    KeySource::from_data_url(text).unwrap_or_else(|| data_dir(path).map(KeySource::Path))
}

pub fn auth_secret_key(text: &str) -> Parsed<Vec<KeySource>> {
    let mut items = text.split(',').map(str::trim).filter(|item| !item.is_empty());
    let mut sources = Vec::new();
    while let Some(item) = items.next() {
        // The comma inside a `data:` URL does not end the item, even if the URL is mistyped.
        let has_comma = item.starts_with("data:") || item.ends_with(";base64");
        let rest = has_comma.then(|| items.next()).flatten();
        sources.push(key_source(&rest.map_or(item.into(), |rest| format!("{item},{rest}")))?);
    }
    if sources.is_empty() { Err("the list is empty".into()) } else { Ok(sources) }
}

pub fn audit_log(text: &str) -> Parsed<Option<PathBuf>> {
    unless_off(text, data_dir)
}

fn label(what: &str, text: &str) -> Parsed<String> {
    check_label(what, text.trim()).map(|()| text.trim().into()).map_err(|refusal| refusal.message)
}

pub fn anonymous_role(text: &str) -> Parsed<String> {
    label("role", text)
}

pub fn super_users(text: &str) -> Parsed<Vec<String>> {
    list(text, |role| {
        check_no_wildcard(role).map_err(|refusal| refusal.message).and(label("role", role))
    })
}

pub fn auth_audience(text: &str) -> Parsed<String> {
    label("audience", text)
}

pub use {
    data_dir as initial_admin_password_file, data_dir as kerberos_keytab, data_dir as oidc_ca,
};

pub fn oidc_issuer(text: &str) -> Parsed<Vec<String>> {
    let mut issuers = list(text, check_issuer)?;
    issuers.sort();
    issuers.dedup();
    if issuers.len() > MAX_ISSUERS {
        return Err(format!("there may be {MAX_ISSUERS} issuers"));
    }
    Ok(issuers)
}

pub fn oidc_audience(text: &str) -> Parsed<Vec<String>> {
    list(text, auth_audience)
}

pub fn oidc_role_claim(text: &str) -> Parsed<String> {
    label("claim", text)
}

pub fn oidc_refresh(text: &str) -> Parsed<Duration> {
    duration(text, Duration::from_secs(2)..=Duration::from_secs(86_400))
}

pub fn kerberos_rules(text: &str) -> Parsed<Rules> {
    text.parse()
}

pub fn http_hosts(text: &str) -> Parsed<Vec<String>> {
    list(text, |host| {
        let whole =
            host.parse::<axum::http::uri::Authority>().ok().filter(|one| one.host() == host);
        whole
            .map(|_| host.to_ascii_lowercase())
            .ok_or_else(|| format!("{} is not a host's name alone", quoted(host)))
    })
}

pub fn listeners(text: &str) -> Parsed<Vec<NamedListener>> {
    let all: Vec<NamedListener> = list(text, str::parse)?;
    if all.len() > MAX_LISTENERS {
        return Err(format!("there may be {MAX_LISTENERS} named listeners"));
    }
    let mut seen = std::collections::HashSet::new();
    match all.iter().find(|one| !seen.insert((&one.name, one.scheme))) {
        Some(twice) => Err(format!("{} is given twice for {}", twice.name, twice.scheme)),
        None => Ok(all),
    }
}

pub fn pool_dirs(text: &str) -> Parsed<Vec<(String, PathBuf)>> {
    list(text, |pair| {
        let (name, path) = pair
            .split_once('=')
            .ok_or_else(|| format!("{} is not of the form NAME=DIR", quoted(pair)))?;
        check_pool_name(name.trim()).map_err(|refusal| refusal.message)?;
        Ok((name.trim().into(), data_dir(path.trim())?))
    })
}

pub fn pulsar_advertise(text: &str) -> Parsed<String> {
    let authority = text.trim().parse::<axum::http::uri::Authority>().ok();
    let whole = authority.filter(|one| {
        !one.host().is_empty() && one.port_u16() > Some(0) && !one.as_str().contains('@')
    });
    whole.map(|one| one.to_string()).ok_or_else(|| {
        format!("{} is not a host and a port, like broker.example.com:6650", quoted(text))
    })
}

pub use crate::remote::check_url as object_store;
pub use {cache_size as object_cache_size, retention_grace as tier_after};

pub fn etcd(text: &str) -> Parsed<Vec<String>> {
    list(text, |given| {
        let url = if given.contains("://") {
            given.trim_end_matches('/').into()
        } else {
            format!("http://{given}")
        };
        let address = url.strip_prefix("http://").or(url.strip_prefix("https://"));
        address.and_then(|address| pulsar_advertise(address).ok()).map(|_| url.clone()).ok_or_else(
            || {
                format!(
                    "{} is not of the form http://HOST:PORT or https://HOST:PORT",
                    quoted_url(given)
                )
            },
        )
    })
}

pub use {
    data_dir as etcd_ca, data_dir as etcd_cert, data_dir as etcd_key,
    data_dir as etcd_password_file,
};

pub fn etcd_user(text: &str) -> Parsed<String> {
    // etcdctl takes NAME:PASSWORD, so the text is not repeated.
    if text.contains(':') {
        return Err(
            "a user's name has no colon; put the password in etcd_password_file instead".into()
        );
    }
    label("user", text)
}

/// Parses a host into the form that precedes a port, with brackets around an IPv6 address.
pub fn advertise(text: &str) -> Parsed<String> {
    match bind(text) {
        Ok(address) if address.is_unspecified() => Err(format!("{address} is no host's address")),
        Ok(IpAddr::V6(address)) => Ok(format!("[{address}]")),
        _ if text.contains(',') => Err(format!("{} is not one host", quoted(text))),
        _ => http_hosts(text).map(|mut hosts| hosts.remove(0)),
    }
}

pub const DEFAULT_PEER_PORT: u16 = 6660;

pub fn peers(text: &str) -> Parsed<Vec<String>> {
    list(text, |given| {
        let with_usual_port =
            |_| advertise(given).map(|host| format!("{host}:{DEFAULT_PEER_PORT}"));
        pulsar_advertise(given).or_else(with_usual_port).map_err(|_| {
            format!(
                "{} is not a host and a port, like broker.example.com:{DEFAULT_PEER_PORT}",
                quoted_url(given)
            )
        })
    })
}

pub use data_dir as peer_secret;

pub fn replicas(text: &str) -> Parsed<u32> {
    number(text, 1..=9)
}

pub fn rack(text: &str) -> Parsed<String> {
    label("rack", text)
}

pub fn rebuild_rate(text: &str) -> Parsed<usize> {
    size(text, MIB..=100 * GIB)
}

pub fn peer_port(text: &str) -> Parsed<u16> {
    number(text, 0..=u16::MAX)
}

pub fn shards(text: &str) -> Parsed<u32> {
    number(text, 1..=crate::types::ShardId::MAX_PER_POOL)
}

pub fn cluster_name(text: &str) -> Parsed<String> {
    check_identifier("cluster", text).map(|()| text.into()).map_err(|refusal| refusal.message)
}

pub fn memory(text: &str) -> Parsed<usize> {
    size(text, CoreConfig::MIN_MEMORY_BYTES..=MAX_MEMORY_BYTES)
}

pub fn max_message_size(text: &str) -> Parsed<usize> {
    size(text, KIB..=MAX_MESSAGE_LIMIT_BYTES)
}

pub fn segment_size(text: &str) -> Parsed<usize> {
    // Positions within a segment are 32 bits.
    size(text, MIB..=2 * GIB).map(|bytes| bytes.next_multiple_of(BLOCK_BYTES))
}

pub fn retention_time(text: &str) -> Parsed<Option<u64>> {
    parse_limit(text, parse_millis)
}

pub fn retention_size(text: &str) -> Parsed<Option<u64>> {
    parse_limit(text, parse_size)
}

pub fn retention_grace(text: &str) -> Parsed<Duration> {
    parse_duration(text)
}

pub fn compaction_threshold(text: &str) -> Parsed<u64> {
    parse_or_off(text, parse_size)
}

pub fn log_level(text: &str) -> Parsed<tracing::Level> {
    let level = text.trim().parse().ok().filter(|level| *level != tracing::Level::TRACE);
    level.ok_or_else(|| format!("{} is not one of error, warn, info and debug", quoted(text)))
}

/// Returns whether the log format is JSON.
pub fn log_format(text: &str) -> Parsed<bool> {
    one_of(text, &[("text", false), ("json", true)])
}

/// `None` leaves the choice to the broker.
pub fn io(text: &str) -> Parsed<Option<Io>> {
    one_of(text, &[("auto", None), ("uring", Some(Io::Uring)), ("portable", Some(Io::Portable))])
}

fn one_of<T: Copy>(text: &str, choices: &[(&str, T)]) -> Parsed<T> {
    let found = choices.iter().find(|(name, _)| text.trim().eq_ignore_ascii_case(name));
    found.map(|(_, value)| *value).ok_or_else(|| {
        format!(
            "{} is not one of {}",
            quoted(text),
            Vec::from_iter(choices.iter().map(|(name, _)| *name)).join(", ")
        )
    })
}

pub fn memory_share(text: &str) -> Parsed<f64> {
    number(text, 0.01..=1000.0)
}

pub fn cache_size(text: &str) -> Parsed<usize> {
    size(text, 0..=MAX_MEMORY_BYTES)
}

pub fn commit_size(text: &str) -> Parsed<usize> {
    size(text, BLOCK_BYTES..=64 * MIB)
}

pub fn commit_depth(text: &str) -> Parsed<usize> {
    number(text, 1..=64)
}

pub fn spin(text: &str) -> Parsed<Duration> {
    duration(text, Duration::ZERO..=Duration::from_secs(1))
}
