//! The settings that say where a stateless cluster lives, for commands that run without a broker.
//! They are read from the same flags, variables and file as the broker's.

use clap::{ArgMatches, Args, Command, FromArgMatches};

use super::{Flags, Key, Sources, cluster, file, flag_keys, values};
use crate::remote::EtcdAccess;

#[derive(Clone)]
pub struct LocationFlags(Flags);

pub struct Location {
    pub etcd: EtcdAccess,
    pub object_store: String,
    pub cluster_name: String,
}

fn keys() -> impl Iterator<Item = &'static Key> {
    flag_keys().filter(|key| {
        key.name.starts_with("etcd") || ["object_store", "cluster_name"].contains(&key.name)
    })
}

impl LocationFlags {
    pub fn file(&self) -> Option<&std::path::Path> {
        self.0.file.as_deref()
    }

    /// Whether the settings are meant for a stateless cluster. A replicated one may have an object store too.
    pub fn is_stateless(&self, has_data_dir: bool) -> Result<bool, String> {
        let file = self.file().map(file::read).transpose()?.unwrap_or_default();
        let has = |key| Sources { flags: &self.0.given, file: &file }.find(key, None).is_some();
        Ok(has("etcd") || has("object_store") && !has("peers") && !has_data_dir)
    }

    pub fn load(&self) -> Result<Location, String> {
        let file = self.0.file.as_deref().map(file::read).transpose()?.unwrap_or_default();
        let sources = Sources { flags: &self.0.given, file: &file };
        let missing = |flag| format!("{flag} is missing; give it, or the brokers' --config file");
        Ok(Location {
            etcd: cluster::load_etcd(&sources)?.ok_or_else(|| missing("--etcd"))?,
            object_store: setting!(sources, object_store, None)
                .ok_or_else(|| missing("--object-store"))?,
            cluster_name: cluster::load_name(&sources)?,
        })
    }
}

impl Args for LocationFlags {
    fn augment_args(command: Command) -> Command {
        Flags::add_to(command, keys())
            .mut_arg("etcd", |flag| flag.help("The members of etcd, such as http://HOST:2379"))
            .mut_arg("object_store", |flag| {
                flag.help("The cluster's s3://BUCKET/PREFIX, reached as the AWS_* variables say")
            })
            .mut_arg("cluster_name", |flag| flag.help("The cluster's name [default: standalone]"))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for LocationFlags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        Ok(Self(Flags::read(matches, keys())))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|flags| *self = flags)
    }
}
