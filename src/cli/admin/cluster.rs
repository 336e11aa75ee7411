//! `geminga cluster`: the brokers of this cluster. Other clusters are in [`super::clusters`].

use std::time::Duration;

use clap::{Args, Subcommand};
use reqwest::Method;
use serde_json::{Value, json};

use super::Report;
use super::http::Api;
use crate::cli::config::values;
use crate::cli::output::{counted, table, waiting};
use crate::cli::{Endpoints, Failure, recover};

#[derive(Subcommand)]
pub enum Action {
    /// Show the brokers, the shards that each leads, and the replicas that are not in sync
    Status(Online),
    /// Have other brokers take over a broker's shards, and its replicas where there are enough brokers
    Drain {
        /// The broker's number, as `cluster status` shows it
        broker: u32,
        /// End the drain, so that the broker gets its share again
        #[arg(long)]
        cancel: bool,
        #[command(flatten)]
        wait: Wait,
    },
    /// Move a broker's replicas to the others, and then take it out of a replicated cluster for good
    ///
    /// The broker may be down. If it is running, it exits when it has been removed.
    Remove {
        /// The broker's number, as `cluster status` shows it
        broker: u32,
        #[command(flatten)]
        wait: Wait,
    },
    /// Add shards, so that the cluster can use more cores
    ///
    /// New partitions are spread over all shards. `geminga rebalance` moves existing ones.
    Grow {
        /// How many shards the cluster is to have, apart from those of pools
        #[arg(long, value_name = "N", value_parser = values::shards)]
        shards: u32,
        #[command(flatten)]
        online: Online,
    },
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

#[derive(Args)]
pub struct Wait {
    /// Return only when the work is done. The cluster goes on with it if this command is interrupted
    #[arg(long)]
    wait: bool,
    #[command(flatten)]
    online: Online,
}

pub(super) fn run(action: Action) -> Result<(), Failure> {
    match action {
        Action::Status(online) => status(&Api::new(&online.endpoints)?)?.print(online.json),
        Action::Drain { broker, cancel: false, wait } => {
            let is_done = |status: &Value| {
                find(status, broker).is_none_or(|one| items(&one["shards"]).is_empty())
                    && is_settled(status)
            };
            wait.after(
                Method::POST,
                &format!("{broker}/drain"),
                is_done,
                [format!("draining broker {broker}"), format!("drained broker {broker}")],
            )
        }
        Action::Drain { broker, cancel: true, wait } => {
            let said = format!("ended the drain of broker {broker}");
            wait.after(Method::DELETE, &format!("{broker}/drain"), is_settled, [said.clone(), said])
        }
        Action::Remove { broker, wait } => {
            // The broker that is being removed exits without seeing itself gone.
            let is_done = |status: &Value| {
                find(status, broker).is_none_or(|one| {
                    status["askedBroker"] == broker && items(&one["replicas"]).is_empty()
                })
            };
            wait.after(
                Method::DELETE,
                &broker.to_string(),
                is_done,
                [format!("removing broker {broker}"), format!("removed broker {broker}")],
            )
        }
        Action::Grow { shards, online } => {
            Api::new(&online.endpoints)?.call(Method::PUT, "cluster/shards", &shards.into())?;
            let text = format!(
                "the cluster has {}; `geminga rebalance` spreads existing partitions over them",
                counted(shards.into(), "shard")
            );
            Report { text, json: json!({ "shards": shards }) }.print(online.json)
        }
        Action::Recover(arguments) => recover::run(&arguments),
    }
}

impl Wait {
    /// Makes a call about a broker. `begun` is printed, or `done` after a wait.
    fn after(
        &self,
        method: Method,
        path: &str,
        is_done: impl Fn(&Value) -> bool,
        [begun, done]: [String; 2],
    ) -> Result<(), Failure> {
        let api = Api::new(&self.online.endpoints)?;
        api.call(method, &format!("cluster/brokers/{path}"), &Value::Null)?;
        if self.wait {
            let _spinner = waiting("waiting for the shards to move");
            // The planner needs a moment, before which the cluster still looks settled.
            while !is_done(&{
                std::thread::sleep(Duration::from_secs(1));
                api.get("cluster")?
            }) {}
        }
        let text = if self.wait {
            done
        } else {
            format!("{begun}; `geminga cluster status` shows the progress")
        };
        Report { text, json: json!({ "isDone": self.wait }) }.print(self.online.json)
    }
}

fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

fn find(status: &Value, broker: u32) -> Option<&Value> {
    items(&status["brokers"]).iter().find(|one| one["number"] == broker)
}

fn is_settled(status: &Value) -> bool {
    status["isSettled"] != false && items(&status["unserved"]).is_empty()
}

fn text(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Null => "-".into(),
        Value::Array(all) if all.is_empty() => "none".into(),
        Value::Array(all) => Vec::from_iter(all.iter().map(text)).join(","),
        other => other.to_string(),
    }
}

/// A row for each replica that is not in sync.
fn troubles(status: &Value) -> Vec<Vec<String>> {
    let of_group = |group: &Value| {
        let behind = items(&group["replicas"]).iter().filter(|one| one["state"] != "in-sync");
        Vec::from_iter(behind.map(|one| {
            // Only a leader knows how far behind a replica is.
            let lag = if group["leader"].is_null() { &Value::Null } else { &one["lagEntries"] };
            [&group["shard"], &group["leader"], &one["broker"], &one["state"], lag]
                .map(text)
                .to_vec()
        }))
    };
    items(&status["groups"]).iter().flat_map(of_group).collect()
}

fn status(api: &Api) -> Result<Report, Failure> {
    let json = api.get("cluster")?;
    let (is_replicated, heading) = (json["mode"] == "replicated", |names: &[&str]| {
        Vec::from_iter(names.iter().copied().map(String::from))
    });
    let last: &[_] = if is_replicated { &["RACK", "REPLICAS", "LEADS"] } else { &["SHARDS"] };
    let mut rows =
        vec![heading(&[&["BROKER", "ADDRESS", "STATE", "CORES", "VERSION"], last].concat())];
    for one in items(&json["brokers"]) {
        let address = ["http", "https", "peer"]
            .iter()
            .find_map(|scheme| one["addresses"].get(scheme))
            .unwrap_or(&Value::Null);
        let mut row = [&one["number"], address, &one["state"], &one["cores"], &one["version"]]
            .map(text)
            .to_vec();
        if is_replicated {
            row.extend([text(&one["rack"]), items(&one["replicas"]).len().to_string()]);
        }
        row.push(text(&one["shards"]));
        rows.push(row);
    }
    let mut health = if let Some(alarm) = json["etcdAlarm"].as_str() {
        format!("which take no messages while etcd has the alarm {alarm}")
    } else if items(&json["unserved"]).is_empty() {
        "all served".into()
    } else {
        format!("of which these are not served now: {}", text(&json["unserved"]))
    };
    if is_replicated {
        health += &match items(&json["underReplicated"]).len() {
            0 => format!(
                ", with {} in sync",
                counted(json["replicas"].as_u64().unwrap_or(0), "replica")
            ),
            count => format!("; {count} with fewer than {} replicas in sync", json["replicas"]),
        };
    }
    let shards = counted(json["shards"].as_u64().unwrap_or(0), "shard");
    let (mut said, troubles) = (
        format!("cluster {} has {shards}, {health}\n{}", text(&json["name"]), table(&rows)),
        troubles(&json),
    );
    if !troubles.is_empty() {
        let heading = heading(&["SHARD", "LEADER", "REPLICA ON", "STATE", "ENTRIES BEHIND"]);
        said = format!("{said}\n\n{}", table(&[vec![heading], troubles].concat()));
    }
    Ok(Report { text: said, json })
}
