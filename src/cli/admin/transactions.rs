//! `geminga transactions`.

use clap::Subcommand;
use reqwest::Method;
use serde_json::Value;

use super::Report;
use super::http::{Api, topic_path};
use crate::cli::Failure;
use crate::cli::output::{note, table};
use crate::types::TopicName;
use crate::types::error::quoted;
use crate::types::transaction::TransactionId;
use crate::types::units::{exact_millis, format_span};

#[derive(Subcommand)]
pub enum Action {
    /// List the oldest open transactions of a topic, or for a super-user those of all topics
    List { topic: Option<TopicName> },
    /// Abort a transaction. Its messages are never delivered, and what it has acked is delivered again
    Abort {
        /// As `list` and `subscriptions why` print it
        id: TransactionId,
        /// A topic on which the transaction is open. An admin of that topic's tenant may then abort it
        #[arg(long)]
        topic: Option<TopicName>,
    },
}

fn path(topic: Option<&TopicName>) -> String {
    topic.map_or_else(
        || "transactions".into(),
        |topic| format!("{}/transactions", topic_path(topic)),
    )
}

pub(super) fn run(action: Action, api: &Api) -> Result<Report, Failure> {
    match action {
        Action::List { topic } => list(api, topic.as_ref()),
        Action::Abort { id, topic } => {
            api.call(Method::POST, &format!("{}/{id}/abort", path(topic.as_ref())), &Value::Null)?;
            Ok(Report::done("aborted", "transaction", id))
        }
    }
}

/// The first few items of a list.
fn some_of(list: &Value) -> String {
    const SHOWN: usize = 5;
    let all = list.as_array().map_or(&[][..], Vec::as_slice);
    let shown =
        all.iter().take(SHOWN).map(|one| one.as_str().map_or_else(|| one.to_string(), Into::into));
    let rest = (all.len() > SHOWN).then(|| format!("{} more", all.len() - SHOWN));
    Vec::from_iter(shown.chain(rest)).join(", ")
}

fn list(api: &Api, topic: Option<&TopicName>) -> Result<Report, Failure> {
    let json = api.get(&path(topic))?;
    let all = json["transactions"].as_array().ok_or_else(|| api.not_a_broker())?;
    let last_columns: &[_] =
        if topic.is_some() { &["MESSAGES", "ACKS", "BLOCKED PARTITIONS"] } else { &["TOPICS"] };
    let heading = ["ID", "STATE", "AGE", "TIMEOUT", "OWNER"]
        .iter()
        .chain(last_columns)
        .map(ToString::to_string);
    let row = |one: &Value| {
        let text = |key: &str| one[key].as_str().unwrap_or_default().to_owned();
        let number = |key: &str| one[key].as_u64().unwrap_or(0);
        let owner = match (one["transactionalId"].as_str(), one["role"].as_str()) {
            (Some(id), _) => format!("transactional id {}", quoted(id)),
            (None, Some(role)) if !role.is_empty() => format!("role {}", quoted(role)),
            _ => "-".into(),
        };
        let age = format_span(number("ageMs") as f64 / 1000.0);
        let mut row =
            vec![text("id"), text("state"), age, exact_millis(number("timeoutMs")), owner];
        match topic {
            Some(_) => row.extend([
                number("messages").to_string(),
                number("acks").to_string(),
                some_of(&one["blockedPartitions"]),
            ]),
            None => row.push(some_of(&one["topics"])),
        }
        row
    };
    if json["hasMore"] == true {
        note(format_args!("these are the oldest {}, and more are open", all.len()));
    }
    let rows = Vec::from_iter([heading.collect()].into_iter().chain(all.iter().map(row)));
    let text = if all.is_empty() { "no transaction is open".into() } else { table(&rows) };
    Ok(Report { text, json })
}
