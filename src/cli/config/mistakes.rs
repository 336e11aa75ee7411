//! Settings that are valid, and are probably not what was meant.

use clap::error::ContextKind;
use clap::{Args, Command, CommandFactory};

use super::{Flags, Settings, environment};
use crate::catalog::{FileStore, Snapshot};
use crate::server::data_dir;
use crate::types::error::quoted;

const PREFIX: &str = "GEMINGA_";
/// The variables that are read without a flag of their own in clap.
const OTHER_VARIABLES: [&str; 8] = [
    "DEFAULT_DATA_DIR",
    "URL",
    "ADMIN_URL",
    "TOKEN",
    "USER",
    "PASSWORD",
    "CONTEXT",
    "CONTEXTS_FILE",
];

pub struct Mistake {
    pub check: &'static str,
    /// Whether `config check` and `doctor` fail. The broker itself only warns.
    pub is_serious: bool,
    pub found: String,
    pub fix: String,
}

impl std::fmt::Display for Mistake {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}; {}", self.found, self.fix)
    }
}

pub fn all(settings: &Settings) -> Vec<Mistake> {
    let others = [
        data_dir_is_file(settings),
        no_super_user(settings),
        plain_ports(settings),
        changed_name(settings),
        misnamed_namespace(settings),
    ];
    unknown_variables().into_iter().chain(others.into_iter().flatten()).collect()
}

fn reads(command: &Command, variable: &str) -> bool {
    command.get_arguments().any(|flag| flag.get_env().is_some_and(|own| own == variable))
        || command.get_subcommands().any(|inner| reads(inner, variable))
}

/// The variable of the setting whose name is most like this one, if any is alike.
fn most_alike(name: &str) -> Option<String> {
    let flag = format!("--{}=", name.to_lowercase().replace('_', "-"));
    let error =
        Flags::augment_args(Command::new("serve")).try_get_matches_from(["serve", &flag]).err()?;
    let suggested = error.get(ContextKind::SuggestedArg)?.to_string();
    Some(format!("{PREFIX}{}", suggested.trim_start_matches('-').to_uppercase().replace('-', "_")))
}

pub fn unknown_variables() -> Vec<Mistake> {
    let commands = std::cell::LazyCell::new(crate::cli::Arguments::command);
    let mistake = |(variable, value): (std::ffi::OsString, std::ffi::OsString)| {
        let variable = variable.into_string().ok()?;
        let name = variable.strip_prefix(PREFIX)?;
        if OTHER_VARIABLES.contains(&name)
            || environment::is_set_by_kubernetes(name, &value.to_string_lossy())
            || reads(&commands, &variable)
        {
            return None;
        }
        let alike = most_alike(name);
        Some(Mistake {
            check: "environment",
            is_serious: alike.is_some(),
            found: format!("the variable {} is no setting, and has no effect", quoted(&variable)),
            fix: alike.map_or("unset it".into(), |alike| {
                format!("did you mean {alike}? If not, unset it")
            }),
        })
    };
    std::env::vars_os().filter_map(mistake).collect()
}

fn data_dir_is_file(settings: &Settings) -> Option<Mistake> {
    let path = &settings.site.config.data_dir;
    path.is_file().then(|| Mistake {
        check: "data directory",
        is_serious: true,
        found: format!("{} is a file", path.display()),
        fix: "set `data_dir` to a directory".into(),
    })
}

fn no_super_user(settings: &Settings) -> Option<Mistake> {
    let security = &settings.site.security;
    (security.authenticates() && security.super_users.is_empty()).then(|| Mistake {
        check: "super-users",
        is_serious: false,
        found: "authentication is on and there is no super-user, so nobody can create a tenant or a user".into(),
        fix: "name a role in `super_users`".into(),
    })
}

fn plain_ports(settings: &Settings) -> Option<Mistake> {
    let (site, ports) = (&settings.site, settings.site.ports);
    let plain = [
        ("port", ports.native.is_some()),
        ("pulsar_port", ports.pulsar.is_some()),
        ("kafka_port", ports.kafka.is_some()),
        ("amqp_port", ports.amqp.is_some()),
        ("http_port", ports.http.is_some()),
        ("listeners", site.config.listeners.iter().any(|one| !one.is_secure())),
    ];
    let open =
        Vec::from_iter(plain.into_iter().filter(|(_, is_open)| *is_open).map(|(key, _)| key));
    (site.security.tls.is_some() && !open.is_empty()).then(|| Mistake {
        check: "plain ports",
        is_serious: false,
        found: format!(
            "TLS is configured, and clients can still connect without it on {}",
            open.join(", ")
        ),
        fix: "set those to off".into(),
    })
}

pub fn changed_name(settings: &Settings) -> Option<Mistake> {
    let config = &settings.site.config;
    let last = data_dir::last_cluster_name(&config.data_dir)
        .filter(|last| *last != config.cluster_name)?;
    Some(Mistake {
        check: "cluster name",
        is_serious: settings.cluster.is_some(),
        found: format!(
            "this data directory was last used by cluster {}, and the name is now {}",
            quoted(&last),
            config.cluster_name
        ),
        fix: "if that is not meant, set `cluster_name` to the former name".into(),
    })
}

/// Only a single broker's catalog can be read without starting the broker.
fn misnamed_namespace(settings: &Settings) -> Option<Mistake> {
    let config = &settings.site.config;
    let (items, ..) =
        FileStore::inspect(&config.data_dir).ok().filter(|_| settings.cluster.is_none())?;
    let catalog = Snapshot::of(items).ok()?.named(&config.cluster_name);
    let (name, found) = catalog.all_namespaces().find(|(name, _)| catalog.is_misnamed_for(name))?;
    Some(Mistake {
        check: "cluster name",
        is_serious: true,
        found: format!(
            "{name} is served by {}, and this cluster would be called {}, so its clients would be refused",
            found.clusters.join(", "),
            config.cluster_name
        ),
        fix: "set `cluster_name` to the former name".into(),
    })
}
