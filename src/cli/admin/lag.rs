//! `geminga subscriptions lag`: the backlog of every subscription and Kafka group, over all topics.

use clap::Args;
use serde_json::Value;

use super::Report;
use super::http::{Api, topic_path};
use super::pages::{OVERVIEW, cell, short_name, table_of};
use super::tenants::tenant_name;
use crate::cli::output::{note, wants_json};
use crate::cli::{Failure, choice};
use crate::types::units::{format_span, parse_count};
use crate::types::{NamespaceName, TopicName};

const DEFAULT_COUNT: u64 = 100;

#[derive(Args)]
pub struct Lag {
    /// Only the subscriptions of this topic [default: all topics that you may see]
    #[arg(conflicts_with_all = ["namespace", "tenant"])]
    topic: Option<TopicName>,
    /// Only the subscriptions in this namespace
    #[arg(long, value_name = "TENANT/NAMESPACE", conflicts_with = "tenant")]
    namespace: Option<NamespaceName>,
    /// Only the subscriptions in this tenant
    #[arg(long, value_parser = tenant_name)]
    tenant: Option<String>,
    /// Only the subscriptions whose name or topic has this text
    #[arg(long, value_name = "TEXT")]
    search: Option<String>,
    /// The order of the rows
    #[arg(long, default_value = "backlog", value_parser = choice(&["backlog", "age", "name"]))]
    sort: String,
    /// Show at most this many rows [default: 100, or all with --json]
    #[arg(long, short = 'n', value_name = "N", value_parser = parse_count)]
    count: Option<u64>,
}

impl Lag {
    pub(super) fn run(self, api: &Api) -> Result<Report, Failure> {
        let topic = self.topic.as_ref().map(TopicName::whole);
        let query = [
            ("by", Some("subscription".into())),
            ("sort", Some(self.sort)),
            ("topic", topic.as_ref().map(ToString::to_string)),
            ("namespace", self.namespace.as_ref().map(ToString::to_string)),
            ("tenant", self.tenant.clone()),
            ("search", self.search),
        ];
        let most = self.count.unwrap_or(if wants_json() { u64::MAX } else { DEFAULT_COUNT });
        let (rows, total) = OVERVIEW.read(api, &query, most)?;
        if most < total {
            note(format_args!(
                "these are {} of {total} subscriptions; --count shows more",
                rows.len()
            ));
        }
        if total == 0 {
            // A misspelt name must not look like a place where nothing lags.
            let paths = [
                topic.map(|topic| format!("{}/subscriptions", topic_path(&topic))),
                self.namespace.map(|namespace| format!("namespaces/{namespace}/topics")),
                self.tenant.map(|tenant| format!("namespaces/{tenant}")),
            ];
            paths.into_iter().flatten().try_for_each(|path| api.check_exists(&path))?;
        }
        let headings = ["TOPIC", "SUBSCRIPTION", "BACKLOG", "OLDEST", "UNACKED", "CONSUMERS"];
        Ok(Report { text: table_of(headings, rows.iter().map(row)), json: rows.into() })
    }
}

fn row(one: &Value) -> [String; 6] {
    let age_ms = one["backlogAgeMs"].as_f64().filter(|age_ms| *age_ms > 0.0);
    [
        short_name(&one["topic"]),
        cell(&one["subscription"]),
        cell(&one["backlog"]),
        age_ms.map_or("-".into(), |age_ms| format_span(age_ms / 1000.0)),
        cell(&one["unacked"]),
        cell(&one["consumers"]),
    ]
}
