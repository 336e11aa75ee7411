//! `geminga subscriptions skip`: acking part of a backlog unread.

use std::time::{Duration, SystemTime};

use clap::{ArgGroup, Args};
use reqwest::Method;
use serde_json::{Value, json};

use super::consent::Consent;
use super::http::Api;
use super::subscriptions::Named;
use super::{Report, seek, topics};
use crate::cli::Failure;
use crate::cli::output::counted;
use crate::client::Position;
use crate::types::units::{parse_count, parse_duration};

#[derive(Args)]
#[command(group(ArgGroup::new("amount").required(true).args(["count", "all", "older_than"])))]
pub struct Skip {
    #[command(flatten)]
    named: Named,
    /// Skip this many of the oldest unacked messages. A topic with several partitions needs --partition
    #[arg(long, short = 'n', value_name = "N", value_parser = parse_count)]
    count: Option<u64>,
    /// Skip the whole backlog, but no message that arrives after the command has started
    #[arg(long)]
    all: bool,
    /// Skip the messages that were stored longer ago than this
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    older_than: Option<Duration>,
    /// Skip only in this partition
    #[arg(long, short, value_name = "N")]
    partition: Option<u32>,
    #[command(flatten)]
    consent: Consent,
}

impl Skip {
    pub(super) fn run(&self, api: &Api) -> Result<Report, Failure> {
        let Named { topic, subscription: name } = &self.named;
        let is_partitioned = topic.as_partition().is_none() && topics::is_partitioned(api, topic)?;
        let path_in = |index| {
            if is_partitioned {
                self.named.on(topic.partition(index)).path()
            } else {
                self.named.path()
            }
        };
        let to = self.older_than.map_or(Position::Latest, |age| {
            Position::Time(SystemTime::now().checked_sub(age).unwrap_or(SystemTime::UNIX_EPOCH))
        });
        // The plan is made once, so that the command skips what it has said, however long it asks.
        let mut moves = seek::plan(api, &self.named.path(), to)?;
        moves.retain(|one| self.partition.is_none_or(|index| index == one.partition));
        match (&mut moves[..], self.count) {
            ([], _) => {
                let index = self.partition.unwrap_or(0);
                return Err(Failure::failed(format!(
                    "{topic} has no partition {index} with subscription {name}"
                )));
            }
            ([only], Some(count)) => only.skipped = only.skipped.min(count),
            (_, Some(_)) => {
                return Err(Failure::usage(format!(
                    "{topic} has partitions, each with its own order; add --partition N, or use --all or --older-than"
                )));
            }
            (_, None) => {}
        }
        moves.retain(|one| one.skipped > 0);

        let total: u64 = moves.iter().map(|one| one.skipped).sum();
        // The broker cannot tell how many of the messages before a time are acked already.
        let bound = if self.older_than.is_some() && total > 0 { "up to " } else { "" };
        let amount = format!("{bound}{}", counted(total, "message"));
        let effects = || {
            Ok(Vec::from_iter(
                (total > 0).then(|| format!("it acks {amount} of the backlog unread")),
            ))
        };
        self.consent.guard(api, format!("skip messages of subscription {name}"), effects, || {
            for one in &moves {
                let (call, body) = match self.count {
                    Some(_) => (format!("skip/{}", one.skipped), Value::Null),
                    None => {
                        ("expireMessages".into(), json!({ "entryId": one.to, "excluded": true }))
                    }
                };
                api.call(Method::POST, &format!("{}/{call}", path_in(one.partition)), &body)?;
            }
            Ok(Report {
                text: format!("skipped {amount} of subscription {name}"),
                json: json!({ "skipped": total }),
            })
        })
    }
}
