//! `geminga rebalance`.

use std::time::Duration;

use clap::Args;
use indicatif::ProgressBar;
use reqwest::Method;
use serde_json::{Value, json};

use crate::cli::admin::http::Api;
use crate::cli::output::{Report, counted, table};
use crate::cli::{Endpoints, Failure};
use crate::types::TopicName;
use crate::types::units::format_size;

/// Move partitions between shards while clients run, so that all shards have equally many
///
/// A partition is copied first. The partition's clients are then disconnected for a moment, and
/// reconnect by themselves. The broker continues the moves if this command is interrupted. In a
/// cluster, the broker that is called runs the moves.
#[derive(Args)]
#[command(after_help = "Example:\n  geminga rebalance orders-partition-3 --to 1")]
pub struct Arguments {
    /// Move only this topic or partition [default: all]
    topic: Option<TopicName>,
    /// Move the whole topic or partition to this shard
    #[arg(long, value_name = "SHARD", requires = "topic")]
    to: Option<u32>,
    /// List the moves, and make none
    #[arg(long)]
    dry_run: bool,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    endpoints: Endpoints,
}

pub fn run(arguments: &Arguments) -> Result<(), Failure> {
    let api = Api::new(&arguments.endpoints)?;
    let asked = json!({ "topic": arguments.topic.as_ref().map(ToString::to_string), "shard": arguments.to });
    let mut json =
        api.call(Method::POST, &format!("rebalance?dryRun={}", arguments.dry_run), &asked)?;
    let moves = json["moves"].as_array().ok_or_else(|| api.not_a_broker())?;
    let text = if moves.is_empty() {
        "nothing needs to move".into()
    } else if arguments.dry_run {
        let row = |one: &Value| {
            vec![
                one["topic"].as_str().unwrap_or_default().into(),
                one["from"].to_string(),
                one["to"].to_string(),
            ]
        };
        let heading = ["PARTITION", "FROM SHARD", "TO SHARD"].map(String::from).to_vec();
        table(&[heading].into_iter().chain(moves.iter().map(row)).collect::<Vec<_>>())
    } else {
        let done = follow(&api, &json["id"], moves.len())?;
        let [moved, copied_bytes] =
            ["moved", "copiedBytes"].map(|field| done[field].as_u64().unwrap_or(0));
        json["moved"] = moved.into();
        json["copiedBytes"] = copied_bytes.into();
        format!("moved {} with {}", counted(moved, "partition"), format_size(copied_bytes))
    };
    Report { text, json }.print(arguments.json)
}

/// Waits for the job, and returns its last status.
fn follow(api: &Api, id: &Value, moves: usize) -> Result<Value, Failure> {
    let bar = ProgressBar::new(moves as u64);
    let status = loop {
        let status = api.get("rebalance")?;
        if status["id"] != *id || status["isRunning"] != true {
            break status;
        }
        bar.set_position(status["moved"].as_u64().unwrap_or(0));
        std::thread::sleep(Duration::from_millis(50));
    };
    bar.finish_and_clear();
    match status["errors"][0].as_str() {
        _ if status["id"] != *id => Err(Failure::failed(
            "the broker has restarted or begun another rebalance; each partition is whole, so run this again",
        )),
        Some(first) => Err(Failure::failed(format!(
            "{} of {} moves failed; {first}",
            status["failed"], status["planned"]
        ))),
        None => Ok(status),
    }
}
