//! Tells the command's three forms apart, and refuses a flag that the chosen form would ignore.

use clap::parser::ValueSource;
use clap::{ArgMatches, Args, Command, FromArgMatches};

#[derive(Clone, Copy, PartialEq)]
pub enum Form {
    Running,
    Survivor,
    Bucket,
}

impl Form {
    fn uses(self, flag: &str) -> bool {
        match flag {
            "yes" | "dry-run" | "json" => true,
            "config" => self != Self::Running,
            "data-dir" => self == Self::Survivor,
            "object-store" | "cluster-name" => self == Self::Bucket,
            _ if flag.starts_with("etcd") => self == Self::Bucket,
            _ => self == Self::Running,
        }
    }

    /// Variables are not checked, since a broker's own environment sets those of several forms.
    pub fn check(self, typed: &TypedFlags) -> Result<(), String> {
        let Some(flag) = typed.0.iter().find(|flag| !self.uses(flag)) else { return Ok(()) };
        Err(match self {
            Self::Running => {
                format!(
                    "--lost recovers a running cluster through its admin port, so --{flag} does not apply"
                )
            }
            _ if Self::Running.uses(flag) => {
                format!(
                    "--{flag} is for a running cluster; give --lost with the numbers of its lost brokers"
                )
            }
            Self::Survivor => format!(
                "--{flag} is for a stateless cluster; give --etcd and --object-store, and no --data-dir"
            ),
            Self::Bucket => format!(
                "a stateless cluster is recovered from its bucket, so --{flag} does not apply"
            ),
        })
    }
}

/// The names of the flags on the command line.
pub struct TypedFlags(Vec<String>);

impl Args for TypedFlags {
    fn augment_args(command: Command) -> Command {
        command
    }

    fn augment_args_for_update(command: Command) -> Command {
        command
    }
}

impl FromArgMatches for TypedFlags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        // clap also lists a group for each struct of flags, under the struct's name.
        let flags =
            matches.ids().map(clap::Id::as_str).filter(|id| id.starts_with(char::is_lowercase));
        let typed = flags.filter(|id| matches.value_source(id) == Some(ValueSource::CommandLine));
        Ok(Self(typed.map(|id| id.replace('_', "-")).collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|flags| *self = flags)
    }
}
