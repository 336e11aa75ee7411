//! Recovers a running replicated cluster from the loss of some brokers, and says what may be missing.

use reqwest::Method;
use serde_json::{Value, json};

use super::Arguments;
use super::survivor::{OFFSETS_WARNING, confirm, describe_replica};
use crate::cli::Failure;
use crate::cli::admin::http::Api;
use crate::cli::output::Report;

fn describe(answer: &Value) -> String {
    let of_shard = |one: &Value| {
        let names = one["partitions"].as_array().into_iter().flatten().filter_map(Value::as_str);
        let names = match Vec::from_iter(names).join(", ") {
            none if none.is_empty() => "the catalog places no partition on it".into(),
            names => format!("its partitions are {names}"),
        };
        match one["found"]["lastRecordMs"].as_u64() {
            Some(time_ms) => format!(
                "shard {}, which goes on from broker {}: {}; {names}",
                one["shard"],
                one["broker"],
                describe_replica(time_ms)
            ),
            None => {
                format!("shard {}: everything, since no replica is left; {names}", one["shard"])
            }
        }
    };
    if answer["wereRemovedBefore"] == true {
        return "These brokers have already been removed. If that was a recovery, the brokers' logs say what may be missing.".into();
    }
    let mut lines = Vec::from_iter(answer["shards"].as_array().into_iter().flatten().map(of_shard));
    lines.extend(answer["catalogBroker"].as_u64().map(|broker| format!("the catalog, which goes on from broker {broker}: the changes to topics and settings that this broker had not heard of, and any topic that they created")));
    if lines.is_empty() {
        return "Every shard and the catalog still have a majority, so nothing is missing.".into();
    }
    format!(
        "What only the lost brokers had is missing. That may be:\n  {}\nThe other shards lose nothing. {OFFSETS_WARNING}",
        lines.join("\n  ")
    )
}

pub fn recover(arguments: &Arguments) -> Result<Report, Failure> {
    let api = Api::new(&arguments.endpoints)?;
    let call = |is_dry_run| {
        api.call(
            Method::POST,
            &format!("cluster/recovery?dryRun={is_dry_run}"),
            &json!(arguments.lost),
        )
    };
    if arguments.dry_run {
        return call(true).map(|json| Report { text: describe(&json), json });
    }
    if !arguments.yes {
        confirm(&describe(&call(true)?), "The lost brokers")?;
    }
    let json = call(false)?;
    let done = "The lost brokers have been removed. Add brokers with empty data directories in their place.";
    Ok(Report {
        text: if arguments.yes { format!("{}\n{done}", describe(&json)) } else { done.into() },
        json,
    })
}
