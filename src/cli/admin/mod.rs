//! The commands for tenants, namespaces, topics and subscriptions. They go through the admin API.

pub mod http;
mod lifetime;
mod subscriptions;
mod tenants;
pub mod topics;

use clap::{Args, Subcommand};
use serde_json::Value;

use super::output::print;
use super::{Endpoints, Failure};
use http::Api;

#[derive(Subcommand)]
pub enum Command {
    /// Create, list, describe and delete tenants
    Tenants(Group<tenants::TenantAction>),
    /// Create, list, describe, update and delete namespaces
    Namespaces(Group<tenants::NamespaceAction>),
    /// Create, list, describe, update, compact and delete topics
    Topics(Group<topics::Action>),
    /// Create, list, describe, move and delete subscriptions
    Subscriptions(Group<subscriptions::Action>),
}

#[derive(Args)]
pub struct Group<A: Subcommand> {
    #[command(subcommand)]
    action: A,
    /// Print the result as JSON
    #[arg(long, global = true)]
    json: bool,
    #[command(flatten)]
    endpoints: Endpoints,
}

/// A result, for people and for programs.
pub struct Report {
    pub text: String,
    pub json: Value,
}

impl Report {
    fn done(verb: &str, what: &str, name: impl std::fmt::Display) -> Self {
        Self {
            text: format!("{verb} {what} {name}"),
            json: serde_json::json!({ verb: name.to_string() }),
        }
    }

    pub(in crate::cli) fn print(&self, as_json: bool) -> Result<(), Failure> {
        match self.text.as_str() {
            _ if as_json => print(format_args!("{:#}", self.json)),
            "" => Ok(()),
            text => print(text),
        }
    }

    fn list(names: Vec<String>) -> Self {
        Self { text: names.join("\n"), json: names.into() }
    }
}

impl<A: Subcommand> Group<A> {
    fn run(self, act: fn(A, &Api) -> Result<Report, Failure>) -> Result<(), Failure> {
        act(self.action, &Api::new(&self.endpoints)?)?.print(self.json)
    }
}

pub fn run(command: Command) -> Result<(), Failure> {
    match command {
        Command::Tenants(group) => group.run(tenants::tenants),
        Command::Namespaces(group) => group.run(tenants::namespaces),
        Command::Topics(group) => group.run(topics::run),
        Command::Subscriptions(group) => group.run(subscriptions::run),
    }
}
