//! The broker's settings: from flags, then the environment, then a file, then the defaults.
//! Every source gives text with its origin, so that any bad value is reported the same way.

/// `setting!(sources, key, core)` is the parsed value, if it is set.
macro_rules! setting {
    ($sources:expr, $name:ident, $core:expr) => {
        $sources
            .find(stringify!($name), $core)
            .map(|typed| {
                values::$name(&typed.text).map_err(|problem| format!("{}: {problem}", typed.origin))
            })
            .transpose()?
    };
}

mod access;
mod cluster;
mod environment;
mod file;
mod location;
mod machine;
pub mod mistakes;
pub mod show;
#[cfg(test)]
mod tests;
pub mod values;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::{Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches, parser::ValueSource};

pub use cluster::{ClusterSettings, Mode, ReplicatedSettings, StatelessSettings, StoreSettings};
use environment::default_data_dir;
pub use location::{Location, LocationFlags};
pub use machine::Machine;

use crate::admin::BrokerSettings;
use crate::runtime::Io;
use crate::server::{Config, CoreConfig, Descriptors};
use crate::types::policy::broker::GivenPolicies;
use crate::types::policy::{Retention, RetentionPolicy};
use crate::types::units::{MIB, format_size};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Scope {
    Broker,
    /// Set for every core under `[defaults]` or by a flag, or for one core under `[core.N]`.
    Core,
    /// Only under `[core.N]`.
    OneCore,
}

struct Key {
    name: &'static str,
    scope: Scope,
    value: &'static str,
    help: &'static str,
    check: fn(&str) -> Result<(), String>,
}

/// Each key has a parser of the same name in [`values`].
macro_rules! keys {
    ($($scope:ident $name:ident $value:literal $help:literal;)*) => {
        &[$(Key { name: stringify!($name), scope: Scope::$scope, value: $value, help: $help, check: |text| values::$name(text).map(drop) }),*]
    };
}

const KEYS: &[Key] = keys! {
    Broker data_dir "DIR" "Where messages are stored, or in a stateless cluster only cached [default: ./geminga-data]";
    Broker cores "CPUS" "The CPUs to run on, such as 0,1 or 0-3; a CPU that is named twice runs two cores [default: all, or as many as the cgroup has time for]";
    Broker io "KIND" "uring, portable (epoll), or auto, which is uring where that is allowed [default: auto]";
    Broker bind "ADDRESS" "The address to listen on [default: 127.0.0.1]";
    Broker port "PORT" "The native protocol's port, 0 for any free one, or off [default: 6640]";
    Broker pulsar_port "PORT" "The Pulsar protocol's port, 0 for any free one, or off [default: 6650]";
    Broker pulsar_advertise "HOST:PORT" "Where HTTP lookups send Pulsar clients [default: the host that they asked, and pulsar_port]";
    Broker kafka_port "PORT" "The Kafka protocol's port, 0 for any free one, or off [default: 9092]";
    Broker kafka_advertise "HOST:PORT" "Where Kafka clients are sent [default: the address that they reached]";
    Broker listeners "NAME=URL,..." "More ports for Kafka's and Pulsar's clients on other networks, each with its own address, such as external=kafka+ssl://HOST:31094?port=9094";
    Broker amqp_port "PORT" "AMQP's port, or off [default: 5672, if it is free, TLS is not configured and no other plain port is off]";
    Broker http_port "PORT" "The admin API's port, 0 for any free one, or off [default: 8080]";
    Broker http_hosts "NAME,..." "Host names, beside localhost, by which a broker on loopback may be called without credentials";
    Broker allow_unauthenticated "BOOL" "Listen beyond loopback although anybody may do anything";
    Broker auth_secret_key "FILE,..." "Accept tokens signed with these secrets: files, directories of them, or data: URLs. Any auth flag turns permissions on";
    Broker auth_public_key "FILE,..." "Accept tokens that these RSA, ECDSA or Ed25519 public keys verify: files, directories of them, or data: URLs";
    Broker auth_audience "NAME" "Accept only tokens that name this audience";
    Broker auth_password_file "FILE" "Accept the users of this htpasswd file";
    Broker auth_users "BOOL" "Turn authentication on, for the users that `geminga users` creates. They can also log in when any other flag turns it on";
    Broker initial_admin_password_file "FILE" "If there are no users, create the first of super_users with the password in this file";
    Broker oidc_issuer "URL,..." "Accept tokens from these OpenID Connect providers. It needs oidc_audience";
    Broker oidc_audience "NAME,..." "A provider's token must name one of these audiences";
    Broker oidc_role_claim "CLAIM" "The claim of a provider's token that is the role [default: sub]";
    Broker oidc_ca "FILE" "The authorities that sign the providers' certificates, as PEM [default: the system's]";
    Broker oidc_refresh "DURATION" "How often the providers' keys are fetched again [default: 5m]";
    Broker kerberos_keytab "FILE" "Accept Kerberos tickets for the principals in this keytab";
    Broker kerberos_rules "RULE,..." "Map principals to roles, as Kafka's sasl.kerberos.principal.to.local.rules do [default: DEFAULT]";
    Broker super_users "ROLE,..." "The roles that may do anything";
    Broker anonymous_role "ROLE" "The role of a client without credentials [default: the client is refused]";
    Broker audit_log "FILE" "Where admin changes and refusals are recorded, or off [default: audit.log in the data directory, with authentication]";
    Broker tls_cert "FILE" "The broker's certificate chain, as PEM. It turns the TLS ports on";
    Broker tls_key "FILE" "The private key for tls_cert, as PEM";
    Broker tls_client_ca "FILE" "Accept client certificates that these authorities have signed";
    Broker tls_port "PORT" "The native protocol's port with TLS [default: 6641]";
    Broker pulsar_tls_port "PORT" "The Pulsar protocol's port with TLS [default: 6651]";
    Broker pulsar_tls_advertise "HOST:PORT" "As pulsar_advertise, for pulsar_tls_port";
    Broker kafka_tls_port "PORT" "The Kafka protocol's port with TLS [default: 9093]";
    Broker kafka_tls_advertise "HOST:PORT" "As kafka_advertise, for kafka_tls_port";
    Broker amqp_tls_port "PORT" "AMQP's port with TLS [default: 5671, if it is free]";
    Broker https_port "PORT" "The admin API's port with TLS [default: 8443]";
    Broker pool_dirs "NAME=DIR,..." "Where pools keep their files [default: pools/NAME in the data directory]";
    Broker cluster_name "NAME" "This cluster's name, in the admin API and in geo-replication with other clusters [default: standalone]";
    Broker peers "HOST:PORT,..." "Be one broker of a replicated cluster. Give every founder the same list, which includes itself, and a later broker any running members";
    Broker peer_secret "FILE" "A file of at least 32 random bytes that all the brokers of a cluster share. It is needed with peers";
    Broker replicas "N" "How many copies of each shard a new replicated cluster keeps [default: 3]";
    Broker rack "NAME" "This broker's rack or zone. The replicas of a shard are spread over as many as there are";
    Broker rebuild_rate "SIZE" "The most that this broker sends each second to rebuild or move replicas [default: 100M]";
    Broker etcd "URL,..." "Be one broker of a stateless cluster that keeps its catalog in this etcd, such as http://HOST:2379";
    Broker etcd_user "NAME" "The user to log in to etcd as. It needs etcd_password_file";
    Broker etcd_password_file "FILE" "The file that holds the password of etcd_user. It is read again at each login";
    Broker etcd_ca "FILE" "The authorities that sign etcd's certificates, as PEM [default: the system's]";
    Broker etcd_cert "FILE" "The client certificate chain to present to etcd, as PEM. It needs etcd_key";
    Broker etcd_key "FILE" "The private key for etcd_cert, as PEM";
    Broker compact_etcd "BOOL" "Compact the history of all keys in etcd, which bounds its size. Set it to false for an etcd that compacts itself [default: true]";
    Broker object_store "URL" "s3://BUCKET/PREFIX, reached as the AWS_* variables say. With etcd the store holds every message, and without etcd it holds old messages";
    Broker advertise "HOST" "Where a cluster's clients and other brokers reach this broker. This setting is also the default of bind [default: bind]";
    Broker peer_port "PORT" "The port for a cluster's other brokers [default: 6660 with peers, and any free one with etcd]";
    Broker shards "N" "The least number of shards that a cluster has, which is how many cores it can use [default: with peers, the number of founders times the cores of one of them, and 16 with etcd]";
    Broker tier_after "DURATION" "How long a finished file stays on the disk before it moves to the object store [default: 1h]";
    Broker object_cache_size "SIZE" "Disk space for caching what has been read from the object store [default: 1G]";
    Broker memory "SIZE" "The budget for buffers and caches, over all cores [default: 1G, or 64M a core if that is more, up to half of what the machine or the cgroup has]";
    Broker max_message_size "SIZE" "The largest message, with its key and properties [default: 5M]";
    Broker segment_size "SIZE" "The size of each log file [default: 128M, or less on a small file system, and 16M in a stateless cluster]";
    Broker retention_time "DURATION" "How long acked messages are kept, or unlimited, unless a policy applies. The value is stored [default: 7d, or the stored time if that is longer]";
    Broker retention_size "SIZE" "How many bytes of acked messages a partition keeps, unless a policy applies [default: unlimited]";
    Broker retention_grace "DURATION" "How long acked messages are still kept under a retention of 0 [default: 15s, or the stored time if that is longer]";
    Broker message_ttl "DURATION" "The age at which an unacked message expires from its subscriptions, unless a policy applies [default: off]";
    Broker compaction_threshold "SIZE" "How much new data triggers a partition's compaction, unless a policy applies [default: as stored, or off]";
    Broker log_level "LEVEL" "error, warn, info or debug [default: info]";
    Broker log_format "FORMAT" "text or json [default: text]";
    OneCore cpu "" "";
    OneCore memory_share "" "";
    Core cache_size "SIZE" "Memory for messages that consumers have yet to take [default: a quarter of the core's memory]";
    Core commit_size "SIZE" "The most that one write to the log carries [default: 4M, or less on a core with under 256M]";
    Core commit_depth "N" "Writes to the log in flight at once [default: 4]";
    Core fair_commit_size "SIZE" "How many bytes a log may have uncommitted while tenants compete for the core [default: 512K]";
    Core spin "DURATION" "How long an idle core polls before it sleeps [default: 0]";
};

/// A setting's text as it was typed, and where it came from.
#[derive(Clone, Debug)]
struct Typed {
    text: String,
    origin: String,
}

/// The settings from one source, by key and, for a per-core setting, by core.
type Layer = BTreeMap<(&'static str, Option<usize>), Typed>;

/// The flags of `geminga serve`: one for each key, with a variable in the environment to match.
#[derive(Clone, Default)]
pub struct Flags {
    pub file: Option<PathBuf>,
    given: Layer,
}

impl Key {
    fn flag(&self) -> String {
        self.name.replace('_', "-")
    }

    fn is_list(&self) -> bool {
        self.value.ends_with(",...")
    }

    fn variable(&self) -> String {
        format!("GEMINGA_{}", self.name.to_uppercase())
    }
}

fn flag_keys() -> impl Iterator<Item = &'static Key> {
    KEYS.iter().filter(|key| key.scope != Scope::OneCore)
}

impl Flags {
    /// Adds `--config`, and a flag for each of `keys`.
    fn add_to(command: Command, keys: impl Iterator<Item = &'static Key>) -> Command {
        let file = Arg::new("config").long("config").value_name("FILE").env("GEMINGA_CONFIG");
        let file = file
            .value_parser(clap::value_parser!(PathBuf))
            .help("A TOML file of settings, which flags and the environment override");
        command.arg(file).args(keys.map(|key| {
            let heading = (key.scope == Scope::Core).then_some("For every core");
            Arg::new(key.name)
                .long(key.flag())
                .env(key.variable())
                .hide_env_values(true)
                .value_name(key.value)
                .help(key.help)
                .help_heading(heading)
                .action(if key.is_list() { ArgAction::Append } else { ArgAction::Set })
                .num_args(if key.value == "BOOL" { 0..=1 } else { 1..=1 })
                .default_missing_value("true")
        }))
    }

    fn read(matches: &ArgMatches, keys: impl Iterator<Item = &'static Key>) -> Self {
        let given = keys.filter_map(|key| {
            let from_environment = matches.value_source(key.name)? == ValueSource::EnvVariable;
            let text = Vec::from_iter(matches.get_many::<String>(key.name)?.cloned()).join(",");
            if from_environment && key.value == "PORT" && environment::is_service_link(&text) {
                return None;
            }
            let origin =
                if from_environment { key.variable() } else { format!("--{}", key.flag()) };
            Some(((key.name, None), Typed { text, origin }))
        });
        Self { file: matches.get_one("config").cloned(), given: given.collect() }
    }
}

impl Args for Flags {
    fn augment_args(command: Command) -> Command {
        Self::add_to(command, flag_keys())
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for Flags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        Ok(Self::read(matches, flag_keys()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|flags| *self = flags)
    }
}

#[derive(Debug)]
pub struct Settings {
    pub site: BrokerSettings,
    /// Whether `segment_size` is only the default, which a small file system lowers.
    pub may_shrink_segments: bool,
    pub policies: GivenPolicies,
    pub audit_log: Option<PathBuf>,
    pub pool_dirs: Vec<(String, PathBuf)>,
    pub store: Option<StoreSettings>,
    pub cluster: Option<ClusterSettings>,
    pub log_level: tracing::Level,
    pub logs_json: bool,
    /// A sentence for each value of the file that the environment overrides.
    pub overrides: Vec<String>,
    allows_unauthenticated: bool,
    memory_shares: Vec<f64>,
    /// The I/O runtime. `None` leaves the choice to [`Settings::choose_io`].
    pub io: Option<Io>,
    /// Where each value that has been set comes from.
    origins: BTreeMap<(&'static str, Option<usize>), String>,
}

impl Settings {
    pub fn stateless(&self) -> Option<&StatelessSettings> {
        if let Mode::Stateless(stateless) = &self.cluster.as_ref()?.mode {
            Some(stateless)
        } else {
            None
        }
    }

    pub fn replicated(&self) -> Option<&ReplicatedSettings> {
        if let Mode::Replicated(replicated) = &self.cluster.as_ref()?.mode {
            Some(replicated)
        } else {
            None
        }
    }

    /// Whether a flag, the environment or the file sets this key of the broker's.
    pub fn is_given(&self, key: &'static str) -> bool {
        self.origins.contains_key(&(key, None))
    }
}

/// The sources of settings. `flags` includes the environment, and overrides `file`.
struct Sources<'a> {
    flags: &'a Layer,
    file: &'a Layer,
}

impl Sources<'_> {
    fn find(&self, key: &'static str, core: Option<usize>) -> Option<&Typed> {
        self.flags
            .get(&(key, None))
            .or_else(|| self.file.get(&(key, core)))
            .or_else(|| self.file.get(&(key, None)))
    }

    /// Prefixes `problem` with the origin of the first of `keys` that is set.
    fn blame(&self, keys: &[&'static str], core: Option<usize>, problem: String) -> String {
        match keys.iter().find_map(|key| self.find(key, core)) {
            Some(typed) => format!("{}: {problem}", typed.origin),
            None => problem,
        }
    }

    /// Refuses any of `keys` that is set although `is_met` is false.
    fn require(&self, keys: &[&'static str], is_met: bool, problem: &str) -> Result<(), String> {
        if !is_met && keys.iter().any(|key| self.find(key, None).is_some()) {
            return Err(self.blame(keys, None, problem.into()));
        }
        Ok(())
    }
}

pub fn load(flags: &Flags, machine: &Machine) -> Result<Settings, String> {
    let file = flags.file.as_deref().map(file::read).transpose()?.unwrap_or_default();
    load_from(Sources { flags: &flags.given, file: &file }, machine)
}

/// The data directory that a broker would use with only this settings file, or with no file.
pub fn data_dir_in(file: Option<&Path>) -> Result<PathBuf, String> {
    let file = file.map(file::read).transpose()?.unwrap_or_default();
    let named = file.get(&("data_dir", None));
    named.map_or_else(|| Ok(default_data_dir().into()), |typed| values::data_dir(&typed.text))
}

/// Whether a broker would start here with this text as its file.
pub fn check_text(text: &str, machine: &Machine) -> Result<(), String> {
    load_from(
        Sources {
            flags: &Layer::new(),
            file: &file::parse("the result".as_ref(), text.as_bytes())?,
        },
        machine,
    )
    .map(drop)
}

fn load_from(sources: Sources<'_>, machine: &Machine) -> Result<Settings, String> {
    let (cores, max_files, io) =
        (load_cores(&sources, machine)?, machine.max_files, setting!(sources, io, None).flatten());
    let memory_shares = load_shares(&sources, cores.len())?;
    let places = KEYS.iter().flat_map(|key| {
        let count = if key.scope == Scope::Broker { 0 } else { cores.len() };
        (0..count).map(Some).chain([None]).map(|core| (key.name, core))
    });
    let origins = places
        .filter_map(|(key, core)| Some(((key, core), sources.find(key, core)?.origin.clone())))
        .collect();
    let data_dir = setting!(sources, data_dir, None).unwrap_or_else(|| default_data_dir().into());
    let security = access::load_security(&sources)?;
    let audit_log = security.authenticates().then(|| data_dir.join("audit.log"));
    let (store, cluster) = cluster::load(&sources)?;
    let policies = load_policies(&sources)?;
    let is_stateless =
        cluster.as_ref().is_some_and(|cluster| matches!(cluster.mode, Mode::Stateless(_)));
    let config = Config {
        data_dir: std::path::absolute(&data_dir).unwrap_or(data_dir),
        cluster_name: cluster::load_name(&sources)?,
        listeners: access::load_listeners(&sources, &security)?,
        io: io.unwrap_or(Io::Uring),
        max_message_bytes: setting!(sources, max_message_size, None).unwrap_or(5 * MIB),
        descriptors: Descriptors::divide(
            max_files,
            cores.len(),
            store.is_some() || cluster.is_some(),
        ),
        segment_bytes: setting!(sources, segment_size, None).unwrap_or(if is_stateless {
            16 * MIB
        } else {
            128 * MIB
        }) as u64,
        retention_grace: Duration::from_millis(policies.resolve(None).retention_grace_ms),
        cores,
    };
    let bind = access::load_bind(&sources, &security)?;
    let site = BrokerSettings {
        config,
        bind,
        advertise: cluster.as_ref().map(|_| cluster::load_advertise(&sources, bind)).transpose()?,
        ports: access::load_ports(&sources, &security)?,
        pulsar_advertise: setting!(sources, pulsar_advertise, None),
        pulsar_tls_advertise: setting!(sources, pulsar_tls_advertise, None),
        kafka_advertise: setting!(sources, kafka_advertise, None),
        has_default_amqp_ports: [
            setting!(sources, amqp_port, None),
            setting!(sources, amqp_tls_port, None),
        ]
        .map(|port| port.is_none()),
        kafka_tls_advertise: setting!(sources, kafka_tls_advertise, None),
        http_hosts: setting!(sources, http_hosts, None).unwrap_or_default(),
        security,
    };
    access::check_ports_differ(&sources, &site, cluster.as_ref().map(|cluster| cluster.peer_port))?;
    Ok(Settings {
        site,
        may_shrink_segments: sources.find("segment_size", None).is_none() && !is_stateless,
        store,
        cluster,
        policies,
        audit_log: setting!(sources, audit_log, None).unwrap_or(audit_log),
        pool_dirs: setting!(sources, pool_dirs, None).unwrap_or_default(),
        log_level: setting!(sources, log_level, None).unwrap_or(tracing::Level::INFO),
        logs_json: setting!(sources, log_format, None).unwrap_or(false),
        io,
        origins,
        overrides: environment::overrides(&sources),
        allows_unauthenticated: setting!(sources, allow_unauthenticated, None).unwrap_or(false),
        memory_shares,
    })
}

fn load_policies(sources: &Sources<'_>) -> Result<GivenPolicies, String> {
    let time_ms = setting!(sources, retention_time, None);
    let size_bytes = setting!(sources, retention_size, None);
    Retention::of(time_ms, size_bytes)?;
    let grace = setting!(sources, retention_grace, None);
    Ok(GivenPolicies {
        retention: RetentionPolicy { time_ms, size_bytes },
        retention_grace_ms: grace.map(|grace| grace.as_millis() as u64),
        message_ttl_ms: setting!(sources, message_ttl, None),
        compaction_threshold_bytes: setting!(sources, compaction_threshold, None),
    })
}

fn load_shares(sources: &Sources<'_>, cores: usize) -> Result<Vec<f64>, String> {
    (0..cores).map(|core| Ok(setting!(sources, memory_share, Some(core)).unwrap_or(1.0))).collect()
}

fn load_cores(sources: &Sources<'_>, machine: &Machine) -> Result<Vec<CoreConfig>, String> {
    let (allowed_cpus, memory_bytes) = (&machine.cpus, setting!(sources, memory, None));
    let cpus = setting!(sources, cores, None).unwrap_or_else(|| machine.default_cpus());
    let cores_overridden = sources.flags.contains_key(&("cores", None));
    // The file may have sections for extra cores if a flag has overridden `cores`.
    if let Some(((_, Some(core)), typed)) =
        sources.file.iter().find(|((_, core), _)| *core >= Some(cpus.len()))
        && !cores_overridden
    {
        return Err(format!(
            "{}: there is no core {core}; `cores` gives {}, counted from 0",
            typed.origin,
            cpus.len()
        ));
    }
    let memory_bytes = memory_bytes.unwrap_or(machine.default_memory_bytes(cpus.len()));
    let shares = load_shares(sources, cpus.len())?;

    let load_core = |index: usize| {
        let core = Some(index);
        let own_cpu = setting!(sources, cpu, core).filter(|_| !cores_overridden);
        let cpu = own_cpu.unwrap_or(cpus[index]);
        if !allowed_cpus.contains(&cpu) {
            let problem = format!("this process may not run on CPU {cpu}; it has {allowed_cpus:?}");
            return Err(sources.blame(
                if own_cpu.is_some() { &["cpu"] } else { &["cores"] },
                core,
                problem,
            ));
        }
        let memory_bytes =
            (memory_bytes as f64 * shares[index] / shares.iter().sum::<f64>()) as usize;
        let config = CoreConfig {
            cpu,
            memory_bytes,
            cache_bytes: setting!(sources, cache_size, core)
                .unwrap_or(CoreConfig::default_cache_bytes(memory_bytes)),
            commit_bytes: setting!(sources, commit_size, core)
                .unwrap_or(CoreConfig::default_commit_bytes(memory_bytes)),
            commit_depth: setting!(sources, commit_depth, core).unwrap_or(4),
            fair_commit_bytes: setting!(sources, fair_commit_size, core).unwrap_or(MIB / 2),
            spin: setting!(sources, spin, core).unwrap_or(Duration::ZERO),
        };
        check_memory(sources, index, &config).map(|()| config)
    };
    (0..cpus.len()).map(load_core).collect()
}

fn check_memory(sources: &Sources<'_>, index: usize, core: &CoreConfig) -> Result<(), String> {
    let size = |bytes: usize| format_size(bytes as u64);
    if core.memory_bytes < CoreConfig::MIN_MEMORY_BYTES {
        let (has, needs) = (size(core.memory_bytes), size(CoreConfig::MIN_MEMORY_BYTES));
        let problem = format!(
            "core {index} would have {has} of memory and needs {needs}; raise memory, or use fewer cores"
        );
        return Err(sources.blame(&["memory_share", "memory"], Some(index), problem));
    }
    let wanted = core.cache_bytes + core.commit_bytes * core.commit_depth;
    if wanted > core.flexible_bytes() {
        let problem = format!(
            "core {index} needs {} for its cache and its commits, and its {} of memory leaves {}; lower them, or raise memory",
            size(wanted),
            size(core.memory_bytes),
            size(core.flexible_bytes()),
        );
        return Err(sources.blame(
            &["cache_size", "commit_size", "commit_depth"],
            Some(index),
            problem,
        ));
    }
    Ok(())
}
