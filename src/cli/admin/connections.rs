//! `geminga connections`.

use std::collections::BTreeSet;
use std::time::{Duration, SystemTime};

use clap::{Args, Subcommand};
use serde_json::Value;

use super::Report;
use super::http::Api;
use super::pages::{CONNECTIONS, cell, short_name, table_of};
use crate::cli::output::note;
use crate::cli::{Failure, choice};
use crate::types::TopicName;
use crate::types::units::{format_span, parse_count};

/// How many topics a cell names before it only counts the others.
const SHOWN_TOPICS: usize = 2;

#[derive(Subcommand)]
pub enum Action {
    /// List the open connections of every protocol, with the topics that each one uses
    List(List),
}

#[derive(Args)]
pub struct List {
    /// Only the connections of this protocol
    #[arg(long, value_parser = choice(&["native", "pulsar", "kafka", "amqp"]))]
    protocol: Option<String>,
    /// Only the connections that produce to or consume from this topic
    #[arg(long)]
    topic: Option<TopicName>,
    /// Only the connections whose name, role, address or software has this text
    #[arg(long, value_name = "TEXT")]
    search: Option<String>,
    /// List at most this many connections [default: all]
    #[arg(long, short = 'n', value_name = "N", value_parser = parse_count)]
    count: Option<u64>,
}

pub(super) fn run(Action::List(list): Action, api: &Api) -> Result<Report, Failure> {
    let topic = list.topic.map(|topic| topic.to_string());
    let query = [("protocol", list.protocol), ("topic", topic), ("search", list.search)];
    let (all, total) = CONNECTIONS.read(api, &query, list.count.unwrap_or(u64::MAX))?;
    if list.count.is_some_and(|count| count < total) {
        note(format_args!("these are {} of {total} connections", all.len()));
    }
    let headings = [
        "PROTOCOL",
        "ADDRESS",
        "BROKER",
        "NAME",
        "ROLE",
        "AGE",
        "SOFTWARE",
        "PRODUCES TO",
        "CONSUMES FROM",
    ];
    Ok(Report { text: table_of(headings, all.iter().map(row)), json: all.into() })
}

fn row(one: &Value) -> [String; 9] {
    let since = one["connectedSinceMs"].as_u64().map(Duration::from_millis);
    let age = since.map(|since| (SystemTime::UNIX_EPOCH + since).elapsed().unwrap_or_default());
    let consumed = |from: &Value| match from["subscription"].as_str() {
        Some("") | None => short_name(&from["topic"]),
        Some(_) => format!("{} ({})", short_name(&from["topic"]), cell(&from["subscription"])),
    };
    [
        cell(&one["protocol"]) + if one["isSecure"] == true { "+tls" } else { "" },
        cell(&one["address"]),
        cell(&one["broker"]),
        cell(&one["name"]),
        cell(&one["role"]),
        age.map_or("-".into(), |age| format_span(age.as_secs_f64())),
        cell(&one["software"]),
        summary(&one["producing"], short_name),
        summary(&one["consuming"], consumed),
    ]
}

fn summary(list: &Value, show: impl Fn(&Value) -> String) -> String {
    let all = BTreeSet::from_iter(list.as_array().into_iter().flatten().map(show));
    let shown = Vec::from_iter(all.iter().take(SHOWN_TOPICS).map(String::as_str)).join(", ");
    match all.len() {
        0 => "-".into(),
        1..=SHOWN_TOPICS => shown,
        count => format!("{shown} and {} more", count - SHOWN_TOPICS),
    }
}
