//! `geminga config`: what a broker would start with here, without starting one.

use std::path::{Path, PathBuf};

use clap::{Args, Subcommand};
use serde_json::json;

use super::{Flags, KEYS, Machine, Scope, Settings, load, mistakes};
use crate::admin::shown_path;
use crate::catalog::{FileStore, Snapshot};
use crate::cli::Failure;
use crate::cli::output::{Report, counted, note};
use crate::runtime::Io;
use crate::server::CoreConfig;
use crate::types::document::literal;
use crate::types::policy::broker::BrokerPolicies;
use crate::types::units::{exact_duration, exact_size, format_size};

#[derive(Subcommand)]
pub enum Action {
    /// Check the settings, and the keys and certificates that they name. The check contacts neither etcd nor an object store
    Check(Arguments),
    /// Print every setting that would be in force, and where it comes from
    Show(Arguments),
}

#[derive(Args)]
#[group(skip)]
pub struct Arguments {
    /// The same as --config
    #[arg(value_name = "FILE")]
    path: Option<PathBuf>,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    flags: Flags,
}

pub(in crate::cli) fn run(action: Action) -> Result<(), Failure> {
    let (Action::Check(given) | Action::Show(given)) = &action;
    let machine = Machine::find().map_err(Failure::failed)?;
    let flags =
        Flags { file: given.path.clone().or(given.flags.file.clone()), ..given.flags.clone() };
    let settings = load(&flags, &machine).map_err(Failure::usage)?;
    let (config, security) = (&settings.site.config, &settings.site.security);
    if let Action::Show(_) = action {
        return show(&settings).print(given.json);
    }
    security.load_tls().and_then(|_| security.load_authenticator()).map_err(Failure::usage)?;
    security.load_initial_admin().map_err(Failure::usage)?;
    if let Some(cluster) = &settings.cluster {
        cluster.load_keys().map_err(Failure::usage)?;
    }
    let (cores, memory_bytes) = (config.cores.len(), config.memory_bytes());
    let (serious, minor): (Vec<_>, Vec<_>) =
        mistakes::all(&settings).into_iter().partition(|one| one.is_serious);
    let [serious, minor] =
        [serious, minor].map(|all| Vec::from_iter(all.iter().map(ToString::to_string)));
    let warnings = [machine.warnings(config), settings.overrides.clone(), minor].concat();
    warnings.iter().for_each(|text| note(format_args!("warning: {text}")));
    if !serious.is_empty() {
        return Err(Failure::usage(serious.join("\n")));
    }
    let text = format!(
        "the settings are valid: {} within {}",
        counted(cores as u64, "core"),
        format_size(memory_bytes)
    );
    Report { text, json: json!({ "valid": true, "warnings": warnings }) }.print(given.json)
}

fn path(path: impl AsRef<Path>) -> String {
    path.as_ref().display().to_string()
}

fn list<T>(items: &[T], text: impl Fn(&T) -> String) -> Option<String> {
    (!items.is_empty()).then(|| Vec::from_iter(items.iter().map(text)).join(","))
}

/// The value of a broker-wide setting as text, or `None` if it has no value.
fn of_broker(key: &str, settings: &Settings) -> Option<String> {
    let site = &settings.site;
    let (config, security, ports) = (&site.config, &site.security, site.ports);
    let or = |value: Option<String>, word: &str| value.unwrap_or_else(|| word.into());
    let port = |port: Option<u16>| or(port.map(|port| port.to_string()), "off");
    let with_tls = |own| security.tls.as_ref().map(|_| port(own));
    let (etcd, replicated) =
        (settings.stateless().map(|cluster| &cluster.etcd), settings.replicated());
    Some(match key {
        "data_dir" => path(&config.data_dir),
        "cores" => list(&config.cores, |core| core.cpu.to_string())?,
        "io" => settings.io.map_or("auto", Io::name).into(),
        "bind" => site.bind.to_string(),
        "port" => port(ports.native),
        "pulsar_port" => port(ports.pulsar),
        "kafka_port" => port(ports.kafka),
        "amqp_port" => port(ports.amqp),
        "amqp_tls_port" => with_tls(ports.amqp_tls)?,
        "http_port" => port(ports.http),
        "tls_port" => with_tls(ports.native_tls)?,
        "pulsar_tls_port" => with_tls(ports.pulsar_tls)?,
        "kafka_tls_port" => with_tls(ports.kafka_tls)?,
        "https_port" => with_tls(ports.https)?,
        "pulsar_advertise" => site.pulsar_advertise.clone()?,
        "pulsar_tls_advertise" => site.pulsar_tls_advertise.clone()?,
        "kafka_advertise" => site.kafka_advertise.clone()?,
        "kafka_tls_advertise" => site.kafka_tls_advertise.clone()?,
        "listeners" => list(&site.config.listeners, ToString::to_string)?,
        "http_hosts" => list(&site.http_hosts, String::clone)?,
        "allow_unauthenticated" => settings.allows_unauthenticated.to_string(),
        "auth_secret_key" => list(&security.secret_keys, ToString::to_string)?,
        "auth_public_key" => list(&security.public_keys, ToString::to_string)?,
        "auth_audience" => security.audience.clone()?,
        "auth_password_file" => shown_path(security.password_file.as_ref()?),
        "auth_users" => security.requires_users.then_some("true")?.into(),
        "initial_admin_password_file" => shown_path(security.initial_admin_password_file.as_ref()?),
        "oidc_issuer" => security.oidc.as_ref()?.issuers.join(","),
        "oidc_audience" => security.oidc.as_ref()?.audiences.join(","),
        "oidc_role_claim" => security.oidc.as_ref()?.role_claim.clone(),
        "oidc_ca" => path(security.oidc.as_ref()?.ca.as_ref()?),
        "oidc_refresh" => exact_duration(security.oidc.as_ref()?.refresh),
        "kerberos_keytab" => shown_path(&security.kerberos.as_ref()?.0),
        "kerberos_rules" => security.kerberos.as_ref()?.1.to_string(),
        "super_users" => list(&security.super_users, String::clone)?,
        "anonymous_role" => security.anonymous_role.clone()?,
        "audit_log" => or(settings.audit_log.as_ref().map(path), "off"),
        "tls_cert" => shown_path(&security.tls.as_ref()?.0),
        "tls_key" => shown_path(&security.tls.as_ref()?.1),
        "tls_client_ca" => path(security.client_ca.as_ref()?),
        "pool_dirs" => {
            list(&settings.pool_dirs, |(name, directory)| format!("{name}={}", path(directory)))?
        }
        "cluster_name" => config.cluster_name.clone(),
        "etcd" => etcd?.endpoints.join(","),
        "etcd_user" => etcd?.login.as_ref()?.user.clone(),
        "etcd_password_file" => shown_path(&etcd?.login.as_ref()?.password_file),
        "etcd_ca" => path(etcd?.ca.as_ref()?),
        "etcd_cert" => shown_path(&etcd?.cert_and_key.as_ref()?.0),
        "etcd_key" => shown_path(&etcd?.cert_and_key.as_ref()?.1),
        "peers" => replicated?.peers.join(","),
        "peer_secret" => shown_path(settings.cluster.as_ref()?.peer_secret.as_ref()?),
        "replicas" => replicated?.replicas?.to_string(),
        "rack" => replicated?.rack.clone()?,
        "rebuild_rate" => exact_size(replicated?.rebuild_bytes_per_second),
        "compact_etcd" => settings.stateless()?.compacts_etcd.to_string(),
        "advertise" => site.advertise.clone()?,
        "peer_port" => settings.cluster.as_ref()?.peer_port.to_string(),
        "shards" => settings.cluster.as_ref()?.shards?.to_string(),
        "object_store" => settings.store.as_ref()?.url.clone(),
        "tier_after" => {
            exact_duration(settings.store.as_ref().filter(|_| etcd.is_none())?.tier_after)
        }
        "object_cache_size" => exact_size(settings.store.as_ref()?.cache_bytes),
        "memory" => exact_size(config.memory_bytes()),
        "max_message_size" => exact_size(config.max_message_bytes as u64),
        "segment_size" => exact_size(config.segment_bytes),
        "log_level" => settings.log_level.as_str().to_lowercase(),
        "log_format" => if settings.logs_json { "json" } else { "text" }.into(),
        _ => unreachable!("{key} is no key of the broker's"),
    })
}

fn of_core(key: &str, core: &CoreConfig, share: f64) -> String {
    match key {
        "cpu" => core.cpu.to_string(),
        "memory_share" => share.to_string(),
        "cache_size" => exact_size(core.cache_bytes as u64),
        "commit_size" => exact_size(core.commit_bytes as u64),
        "commit_depth" => core.commit_depth.to_string(),
        "fair_commit_size" => exact_size(core.fair_commit_bytes as u64),
        "spin" => exact_duration(core.spin),
        _ => unreachable!("{key} is no key of a core's"),
    }
}

/// The broker-wide policies in the data directory, or the defaults if that is new. `None` if they are in a
/// cluster's catalog, cannot be read, or have never been stored.
fn stored_policies(settings: &Settings) -> Option<BrokerPolicies> {
    let data_dir = &settings.site.config.data_dir;
    if settings.cluster.is_some() {
        return None;
    }
    if !data_dir.join(FileStore::NAME).try_exists().ok()? {
        return Some(BrokerPolicies::default());
    }
    Snapshot::of(FileStore::inspect(data_dir).ok()?.0).ok()?.broker_policies
}

/// Reports every setting. The report's text is a valid settings file that gives the same settings.
pub(super) fn show(settings: &Settings) -> Report {
    let (mut lines, mut sections) = (Vec::new(), Vec::new());
    let stored = stored_policies(settings);
    let [policies, unstored] =
        [stored, None].map(|stored| settings.policies.resolve(stored).settings());
    let cores = settings.site.config.cores.iter().enumerate().map(Some);
    for core in [None].into_iter().chain(cores) {
        let mut fields = json!({});
        lines.extend(core.map(|(index, _)| format!("\n[core.{index}]")));
        for key in KEYS
            .iter()
            .filter(|key| (key.scope == Scope::Broker) == core.is_none())
            .map(|key| key.name)
        {
            let policy = policies.iter().find(|(name, _)| *name == key);
            let value = core.map_or_else(
                || policy.map(|(_, value)| value.clone()).or_else(|| of_broker(key, settings)),
                |(index, core)| Some(of_core(key, core, settings.memory_shares[index])),
            );
            let origin = settings.origins.get(&(key, core.map(|(index, _)| index)));
            let is_stored = policy.is_some_and(|policy| !unstored.contains(policy));
            let source = origin
                .map_or(if is_stored { "stored with the data" } else { "default" }, |origin| {
                    origin.strip_suffix(&format!(": {key}")).unwrap_or(origin)
                });
            lines.push(match &value {
                // Comment the line out: if saved as a setting, the default would replace a stored
                // value that retains more.
                Some(value) if policy.is_some() && origin.is_none() && stored.is_none() => {
                    format!("# {key} = {}, unless what is stored keeps more", literal(value))
                }
                Some(value) => format!(
                    "{:40} # {}",
                    format!("{key} = {}", literal(value)),
                    source.replace(char::is_control, "?")
                ),
                None => format!("# {key} is not set"),
            });
            fields[key] = json!({ "value": value, "source": source });
        }
        sections.push(fields);
    }
    let mut json = sections.remove(0);
    json["core"] = sections.into();
    Report { text: lines.join("\n"), json }
}
