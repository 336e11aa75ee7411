//! `geminga migrate pulsar-positions`. Message ids differ between the clusters, so a subscription's first unacked message is
//! found here by its publish time, and then by its producer and sequence number.

use std::time::{Duration, Instant, UNIX_EPOCH};

use clap::Args;
use reqwest::Method;
use reqwest::header::HeaderMap;
use serde_json::{Value, json};

use super::pulsar_admin::{PulsarAdmin, Source, is_applications, larger_limit};
use crate::cli::admin::http::{Api, segment, topic_path};
use crate::cli::output::{Report, table, waiting};
use crate::cli::position::parse_time;
use crate::cli::{Endpoints, Failure};
use crate::types::{NamespaceName, TopicName};

/// How long a message may take to be copied.
const PATIENCE: Duration = Duration::from_secs(2);

/// Move a namespace's subscriptions here to where they stand in Pulsar
///
/// Run it after the consumers have stopped there, and before they or any producer start here. Messages that were acked
/// behind an unacked one are delivered again.
#[derive(Args)]
pub struct Arguments {
    namespace: NamespaceName,
    /// Only these subscriptions [default: all]
    #[arg(short, long = "subscription", value_name = "NAME")]
    subscriptions: Vec<String>,
    /// Where the first unacked message has not been copied, go by its publish time. Otherwise the subscription is refused
    #[arg(long)]
    by_time: bool,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    source: Source,
    #[command(flatten)]
    endpoints: Endpoints,
}

/// One partition, on both clusters.
struct Partition<'a> {
    pulsar: &'a PulsarAdmin,
    api: &'a Api,
    path: String,
    may_go_by_time: bool,
}

/// What identifies an entry on both clusters.
fn identity(headers: &HeaderMap) -> Option<Value> {
    let text = |name: &str| headers.get(name)?.to_str().ok();
    let time = parse_time(text("x-pulsar-publish-time")?)?.duration_since(UNIX_EPOCH).ok()?;
    let sequence = text("x-pulsar-sequence-id").and_then(|number| number.parse::<u64>().ok());
    Some(
        json!({ "publishTime": time.as_millis() as u64, "producerName": text("x-pulsar-producer-name"), "sequenceId": sequence }),
    )
}

impl Partition<'_> {
    /// Pulsar decodes a subscription's name twice.
    fn subscription(&self, name: &str) -> String {
        format!("{}/subscription/{}", self.path, segment(&segment(name)))
    }

    /// The offset here below which the subscription has acked everything in Pulsar. `end` is the partition's end here, from
    /// before Pulsar was asked.
    fn offset(&self, name: &str, end: u64) -> Result<u64, Failure> {
        let Some(first) = self.pulsar.find(&format!("{}/position/1", self.subscription(name)))?
        else {
            // A peek fails for other reasons too, so the backlog must be seen to be empty.
            let stats = self.pulsar.get(&format!("{}/stats?getPreciseBacklog=true", self.path))?;
            return match stats["subscriptions"][name]["msgBacklog"].as_u64() {
                Some(0) => Ok(end),
                _ => Err(Failure::failed(
                    "Pulsar does not show its first unacked message; try again",
                )),
            };
        };
        let wanted = identity(&first.headers)
            .ok_or_else(|| Failure::failed("Pulsar shows no publish time"))?;
        let began = Instant::now();
        loop {
            let found = self.api.call(Method::POST, &format!("{}/locate", self.path), &wanted)?;
            let offset = found["offset"].as_u64().ok_or_else(|| self.api.not_a_broker())?;
            if found["isExact"] == true || self.may_go_by_time {
                return Ok(offset);
            }
            // The message may be on its way only if nothing later has arrived.
            if offset < end || began.elapsed() > PATIENCE {
                return Err(Failure::failed(
                    "its first unacked message is not here; check Pulsar's replicationBacklog, and that the backlog was copied",
                ));
            }
            std::thread::sleep(PATIENCE / 20);
        }
    }

    /// Returns the backlog here.
    fn carry(&self, name: &str, there: &Value) -> Result<u64, Failure> {
        let here = self.api.get(&format!("{}/stats", self.path))?;
        let has_consumers =
            |stats: &Value| stats["consumers"].as_array().is_some_and(|all| !all.is_empty());
        let is_local = |producer: &Value| {
            !producer["producerName"].as_str().unwrap_or_default().starts_with("pulsar.repl.")
        };
        if has_consumers(&here["subscriptions"][name]) {
            return Err(Failure::failed("it has consumers here already"));
        }
        if here["publishers"].as_array().into_iter().flatten().any(is_local) {
            return Err(Failure::failed(
                "the topic has producers here already, whose messages could be skipped",
            ));
        }
        if has_consumers(there) {
            return Err(Failure::failed("it still has consumers in Pulsar; stop them first"));
        }
        let offset = self.offset(name, here["endOffset"].as_u64().unwrap_or(0))?;
        let (path, place) = (self.subscription(name), json!({ "entryId": offset }));
        match here["subscriptions"][name].is_null() {
            true => self.api.call(Method::PUT, &path, &place)?,
            // This only moves forwards, so running the command again after the move repeats nothing.
            false => self.api.call(
                Method::POST,
                &format!("{path}/expireMessages"),
                &json!({ "entryId": offset, "excluded": true }),
            )?,
        };
        Ok(self.api.get(&format!("{}/stats", self.path))?["subscriptions"][name]["msgBacklog"]
            .as_u64()
            .unwrap_or(0))
    }
}

pub fn run(arguments: &Arguments) -> Result<(), Failure> {
    let (pulsar, api) = (arguments.source.connect()?, Api::new(&arguments.endpoints)?);
    api.check_one_broker()?;
    let (needed_bytes, settings) =
        (pulsar.needed_message_bytes()?, api.get("brokers/configuration/runtime")?);
    if settings["maxMessageSize"].as_str().and_then(|size| size.parse().ok()) < Some(needed_bytes) {
        return Err(Failure::failed(format!(
            "the copy may lack messages; start Geminga with {}, and copy the messages again",
            larger_limit(needed_bytes)
        )));
    }
    let (spinner, mut outcomes) =
        (waiting("moving subscriptions"), Vec::<(TopicName, String, Result<u64, String>)>::new());
    for topic in pulsar.partitions(&arguments.namespace)? {
        let partition = Partition {
            pulsar: &pulsar,
            api: &api,
            path: topic_path(&topic),
            may_go_by_time: arguments.by_time,
        };
        let stats = pulsar.get(&format!("{}/stats", partition.path))?;
        for (name, there) in stats["subscriptions"].as_object().into_iter().flatten() {
            if is_applications(name, there)
                && (arguments.subscriptions.is_empty() || arguments.subscriptions.contains(name))
            {
                outcomes.push((
                    topic.clone(),
                    name.clone(),
                    partition.carry(name, there).map_err(|failure| failure.message),
                ));
            }
        }
    }
    drop(spinner);
    let rows = outcomes.iter().map(|(topic, name, outcome)| {
        let outcome =
            outcome.as_ref().map_or_else(|why| format!("not moved: {why}"), u64::to_string);
        vec![topic.local().into(), name.clone(), outcome]
    });
    let header = ["TOPIC", "SUBSCRIPTION", "BACKLOG HERE"].map(String::from).to_vec();
    let json = outcomes.iter().map(|(topic, name, outcome)| {
        json!({ "topic": topic, "subscription": name, "backlog": outcome.as_ref().ok(), "problem": outcome.as_ref().err() })
    });
    Report { text: table(&Vec::from_iter([header].into_iter().chain(rows))), json: json.collect() }
        .print(arguments.json)?;
    match outcomes.iter().filter(|(.., outcome)| outcome.is_err()).count() {
        _ if outcomes.is_empty() => Err(Failure::failed(format!(
            "Pulsar has no such subscription in {}",
            arguments.namespace
        ))),
        0 => Ok(()),
        count => Err(Failure::failed(format!("{count} of {} were not moved", outcomes.len()))),
    }
}
