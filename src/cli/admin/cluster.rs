//! `geminga cluster`: the brokers of this cluster. Other clusters are in [`super::clusters`].

use clap::{Args, Subcommand};
use serde_json::Value;

use super::Report;
use super::http::Api;
use crate::cli::output::{counted, table};
use crate::cli::{Endpoints, Failure, recover};

#[derive(Subcommand)]
pub enum Action {
    /// Show the brokers, and the shards that each broker owns
    Status(Online),
    Recover(recover::Arguments),
}

/// The flags of an action that calls a running broker.
#[derive(Args)]
pub struct Online {
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    endpoints: Endpoints,
}

pub(super) fn run(action: Action) -> Result<(), Failure> {
    match action {
        Action::Status(online) => status(&Api::new(&online.endpoints)?)?.print(online.json),
        Action::Recover(arguments) => recover::run(&arguments),
    }
}

fn status(api: &Api) -> Result<Report, Failure> {
    let json = api.get("cluster")?;
    let items = |list: &Value| list.as_array().cloned().unwrap_or_default();
    let numbers = |list: &Value| {
        items(list)
            .iter()
            .map(Value::to_string)
            .reduce(|all, next| format!("{all},{next}"))
            .unwrap_or_else(|| "none".into())
    };
    let text = |value: &Value| value.as_str().unwrap_or("-").to_owned();
    let mut rows = vec![
        ["BROKER", "ADDRESS", "STATE", "CORES", "VERSION", "SHARDS"].map(String::from).to_vec(),
    ];
    for one in items(&json["brokers"]) {
        let address = one["addresses"].get("http").unwrap_or(&one["addresses"]["https"]);
        let state = if one["ready"] == true { "ready" } else { "stopping, or without the store" };
        rows.push(vec![
            one["number"].to_string(),
            text(address),
            state.into(),
            one["cores"].to_string(),
            text(&one["version"]),
            numbers(&one["shards"]),
        ]);
    }
    let health = if let Some(alarm) = json["etcdAlarm"].as_str() {
        format!("which take no messages while etcd has the alarm {alarm}")
    } else if items(&json["unserved"]).is_empty() {
        "all served".into()
    } else {
        format!("of which these are not served now: {}", numbers(&json["unserved"]))
    };
    let shards = counted(json["shards"].as_u64().unwrap_or(0), "shard");
    Ok(Report {
        text: format!("cluster {} has {shards}, {health}\n{}", text(&json["name"]), table(&rows)),
        json,
    })
}
