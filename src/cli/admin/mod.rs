//! The commands for clusters, tenants, namespaces, topics, routers and subscriptions. They go through the admin API.

mod broker;
mod cluster;
mod clusters;
mod connections;
mod consent;
mod definitions;
mod effects;
pub mod existing;
mod grants;
pub mod http;
mod lag;
mod lifetime;
mod limits;
mod namespaces;
mod pages;
mod peek;
mod policies;
mod queue;
mod routers;
pub mod schemas;
mod seek;
mod setup;
mod skip;
mod subscription_grants;
mod subscriptions;
mod tenants;
pub mod topics;
mod transactions;
mod users;

use clap::{Args, Subcommand};
use serde_json::Value;

use super::output::Report;
use super::{Endpoints, Failure};
use http::Api;

#[derive(Subcommand)]
pub enum Command {
    /// Show and change the limits on the whole broker, or in a cluster on all brokers together
    Broker(Group<broker::Action>),
    /// Show the cluster that the broker belongs to, or recover a cluster
    #[command(subcommand)]
    Cluster(cluster::Action),
    /// Register, list, describe, update and delete the clusters that namespaces can be on
    Clusters(Group<clusters::Action>),
    /// Create, list, describe, update and delete tenants
    Tenants(Group<tenants::Action>),
    /// Create, list, describe, update and delete namespaces, and grant access to them
    Namespaces(Group<namespaces::Action>),
    /// Create, list, describe, update, peek at, compact, truncate and delete topics, and grant access to them
    Topics(Group<topics::Action>),
    /// Create, bind, test and delete routers, which copy each message to the topics that it matches
    Routers(Group<routers::Action>),
    /// Create, list, describe, update, move and delete subscriptions, see their lag and why one is stuck, and skip or redrive messages
    Subscriptions(Group<subscriptions::Action>),
    /// List, show, upload, check and delete the schemas of topics
    Schemas(Group<schemas::Action>),
    /// List the clients that are connected, over every protocol
    Connections(Group<connections::Action>),
    /// List the open transactions, and abort one that holds readers back
    Transactions(Group<transactions::Action>),
    /// Create, list, update and delete the users that log in with a password
    Users(Group<users::Action>),
    Export(setup::Export),
    Apply(setup::Apply),
    Import(definitions::Import),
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

/// Lines of `label  a, b, c`.
fn facts(rows: &[(&str, &Value)]) -> String {
    let row = |(label, value): &(&str, &Value)| {
        let items = value.as_array().map_or(std::slice::from_ref(*value), Vec::as_slice);
        let items: Vec<_> = items.iter().filter_map(Value::as_str).collect();
        vec![label.to_string(), if items.is_empty() { "none".into() } else { items.join(", ") }]
    };
    super::output::table(&rows.iter().map(row).collect::<Vec<_>>())
}

impl<A: Subcommand> Group<A> {
    fn run(self, act: fn(A, &Api) -> Result<Report, Failure>) -> Result<(), Failure> {
        act(self.action, &Api::new(&self.endpoints)?)?.print(self.json)
    }
}

pub fn run(command: Command) -> Result<(), Failure> {
    match command {
        Command::Broker(group) => group.run(broker::run),
        Command::Cluster(action) => cluster::run(action),
        Command::Clusters(group) => clusters::run(group),
        Command::Tenants(group) => group.run(tenants::run),
        Command::Namespaces(group) => group.run(namespaces::run),
        Command::Export(export) => export.run(),
        Command::Apply(apply) => apply.run(),
        Command::Import(import) => import.run(),
        Command::Routers(group) => group.run(routers::run),
        Command::Topics(Group { action: topics::Action::Peek(peek), json, endpoints }) => {
            peek.run(&Api::new(&endpoints)?, json)
        }
        Command::Topics(group) => group.run(topics::run),
        Command::Transactions(group) => group.run(transactions::run),
        Command::Users(group) => group.run(users::run),
        Command::Schemas(group) => group.run(schemas::run),
        Command::Connections(group) => group.run(connections::run),
        Command::Subscriptions(group) => group.run(subscriptions::run),
    }
}
