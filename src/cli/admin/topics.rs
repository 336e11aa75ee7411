//! `geminga topics`.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, IsTerminal};

use clap::Subcommand;
use reqwest::Method;
use serde_json::{Value, json};

use super::consent::Consent;
use super::existing::Existing;
use super::http::{Api, topic_path};
use super::lifetime::Lifetime;
use super::limits::{self, LimitFlags};
use super::pages::{OVERVIEW, cell, table_of};
use super::policies::{self, TopicPolicies};
use super::{Report, effects, grants};
use crate::cli::Failure;
use crate::cli::output::{counted, note, table, waiting, wants_json};
use crate::quota::Level;
use crate::types::units::format_size;
use crate::types::{NamespaceName, TopicName};

#[derive(Subcommand)]
pub enum Action {
    /// Create a topic
    Create {
        topic: TopicName,
        /// Spread the topic over this many partitions [default: a topic without partitions]
        #[arg(long, value_name = "N")]
        partitions: Option<u32>,
        #[command(flatten)]
        lifetime: Lifetime,
        #[command(flatten)]
        policies: TopicPolicies,
        #[command(flatten)]
        limits: LimitFlags,
        #[command(flatten)]
        existing: Existing,
    },
    /// List a namespace's topics. On a terminal, the list also has their sizes
    List {
        #[arg(default_value = "public/default")]
        namespace: NamespaceName,
        /// Show each topic's partitions, size, backlog and clients, also in a pipe and with --json
        #[arg(long, short, alias = "sizes")]
        long: bool,
    },
    /// Show a topic's size, partitions, subscriptions and limits, and when its messages are deleted
    Describe { topic: TopicName },
    /// Show the policies that are in force on a topic
    Policies { topic: TopicName },
    /// Print the messages that a topic has, partition by partition, without consuming them
    Peek(super::peek::Peek),
    /// Add partitions to a topic, or change its limits, its policies or how long its messages live
    Update {
        topic: TopicName,
        /// The new total number of partitions. Keys may then map to other partitions than before
        #[arg(long, value_name = "N")]
        partitions: Option<u32>,
        #[command(flatten)]
        lifetime: Lifetime,
        #[command(flatten)]
        policies: TopicPolicies,
        #[command(flatten)]
        limits: LimitFlags,
        #[command(flatten)]
        consent: Consent,
    },
    /// Let a role produce to or consume from a topic
    #[command(alias = "grant-permission")]
    Grant {
        topic: TopicName,
        #[command(flatten)]
        grant: grants::Grant,
    },
    /// Revoke a role's grant on a topic, and disconnect the role's producers and consumers
    #[command(alias = "revoke-permission")]
    Revoke {
        topic: TopicName,
        #[command(flatten)]
        role: grants::Role,
    },
    /// List the grants on a topic and on its namespace
    Permissions { topic: TopicName },
    /// Compact a topic, and wait until that is done. The latest message of each key is kept permanently for compacted reads
    Compact { topic: TopicName },
    /// Delete all of a topic's messages, acked or not. The topic keeps its subscriptions, schemas and policies
    #[command(alias = "purge")]
    Truncate {
        topic: TopicName,
        #[command(flatten)]
        consent: Consent,
    },
    /// Delete a topic with its messages and subscriptions
    Delete {
        topic: TopicName,
        /// Delete the topic even if it has producers or consumers
        #[arg(long)]
        force: bool,
        #[command(flatten)]
        consent: Consent,
    },
}

pub(super) fn run(action: Action, api: &Api) -> Result<Report, Failure> {
    Ok(match action {
        Action::Create { topic, partitions, lifetime, policies, limits, existing } => {
            let limits = check(&topic, &lifetime, &policies, &limits)?;
            if !create_if_new(api, &topic, partitions, existing)? {
                return Ok(Report::exists("topic", &topic));
            }
            policies.apply(api, &topic_path(&topic))?;
            limits::set(api, &topic_path(&topic), &limits)?;
            lifetime.apply(api, &topic_path(&topic), Report::done("created", "topic", &topic))?
        }
        Action::Peek(_) => unreachable!("it prints for itself"),
        Action::List { namespace, long } if long || io::stdout().is_terminal() && !wants_json() => {
            list_with_sizes(api, &namespace)?
        }
        Action::List { namespace, .. } => Report::list(list(api, &namespace)?),
        Action::Policies { topic } => policies::list(api, &topic_path(&topic))?,
        Action::Describe { topic } => {
            let json = stats(api, &topic)?;
            limits::describe(
                api,
                &topic_path(&topic),
                Report { text: describe(&topic, &json), json },
            )?
        }
        Action::Grant { topic, grant } => grant.give(api, &topic_path(&topic), topic.whole())?,
        Action::Revoke { topic, role } => role.revoke(api, &topic_path(&topic), topic.whole())?,
        Action::Permissions { topic } => grants::list(api, &topic_path(&topic))?,
        Action::Update { partitions: None, lifetime, policies, limits, .. }
            if lifetime.is_empty() && policies.is_empty() && limits.is_empty() =>
        {
            return Err(Failure::usage(
                "say what to change, such as --partitions 8 or --retention-time 24h",
            ));
        }
        Action::Update { topic, partitions, lifetime, policies, limits, consent } => {
            let (limits, path) =
                (check(&topic, &lifetime, &policies, &limits)?, topic_path(&topic));
            let effects = || {
                let of_rules =
                    effects::of_rules(api, &path, &lifetime.changes(api, &path)?, &limits)?;
                Ok([of_rules, policies.effects(api, &path)?].concat())
            };
            consent.guard(api, format!("update topic {topic}"), effects, || {
                if let Some(partitions) = partitions {
                    api.call(Method::POST, &format!("{path}/partitions"), &json!(partitions))?;
                }
                policies.apply(api, &path)?;
                limits::set(api, &path, &limits)?;
                lifetime.apply(api, &path, Report::done("updated", "topic", &topic))
            })?
        }
        Action::Compact { topic } => {
            compact(api, &topic)?;
            Report::done("compacted", "topic", topic)
        }
        Action::Truncate { topic, consent } => truncate(api, &topic, consent)?,
        Action::Delete { topic, force, consent } => consent.guard(
            api,
            format!("delete topic {topic}"),
            || effects::of_deleting_topic(api, &topic),
            || delete(api, &topic, force).map(|()| Report::done("deleted", "topic", &topic)),
        )?,
    })
}

/// Validates the flags for this topic, and returns the limits in the API's form.
fn check(
    topic: &TopicName,
    lifetime: &Lifetime,
    policies: &TopicPolicies,
    limits: &LimitFlags,
) -> Result<Value, Failure> {
    if !topic.is_persistent() && (!lifetime.is_empty() || limits.limits_storage()) {
        return Err(Failure::usage(format!(
            "{topic} stores no messages to keep, expire or compact"
        )));
    }
    if let Some((whole, _)) = topic
        .as_partition()
        .filter(|_| !lifetime.is_empty() || !policies.is_empty() || !limits.is_empty())
    {
        return Err(Failure::usage(format!("a partition follows its topic; set this on {whole}")));
    }
    lifetime.check()?;
    limits.checked(&Level::Topic(topic.clone()))
}

fn compact(api: &Api, topic: &TopicName) -> Result<(), Failure> {
    let path = format!("{}/compaction", topic_path(topic));
    api.call(Method::PUT, &path, &Value::Null)?;
    let _spinner = waiting("compacting");
    loop {
        let answer = api.get(&path)?;
        match (answer["status"].as_str(), answer["lastError"].as_str()) {
            (Some("RUNNING"), _) => std::thread::sleep(std::time::Duration::from_millis(50)),
            (Some("SUCCESS"), _) => return Ok(()),
            (Some("ERROR"), Some(why)) => {
                return Err(Failure::failed(format!("cannot compact {topic}: {why}")));
            }
            _ => {
                return Err(Failure::failed(format!(
                    "nothing of {topic} was compacted: its messages are younger than its min.compaction.lag.ms, or a restart has cut the compaction short; run it again later"
                )));
            }
        }
    }
}

pub(in crate::cli) fn create(
    api: &Api,
    topic: &TopicName,
    partitions: Option<u32>,
) -> Result<(), Failure> {
    create_if_new(api, topic, partitions, Existing::default()).map(drop)
}

/// Creates a topic, and returns whether it is new.
fn create_if_new(
    api: &Api,
    topic: &TopicName,
    partitions: Option<u32>,
    existing: Existing,
) -> Result<bool, Failure> {
    let suffix = if partitions.is_some() { "/partitions" } else { "" };
    let path = format!("{}{suffix}", topic_path(topic));
    let is_topic = || api.get(&super::routers::path(topic)).is_err() || !topic.is_persistent();
    let is_new = existing.create_unless(api, &path, &json!(partitions), is_topic)?;
    if let Some(wanted) = partitions.filter(|_| !is_new) {
        let count = partition_count(api, topic)?;
        if count != u64::from(wanted) {
            note(format_args!(
                "note: {topic} has {}, and not {wanted}",
                counted(count, "partition")
            ));
        }
    }
    Ok(is_new)
}

fn truncate(api: &Api, topic: &TopicName, consent: Consent) -> Result<Report, Failure> {
    let effects = || effects::of_truncating_topic(api, topic);
    consent.guard(api, format!("truncate topic {topic}"), effects, || {
        api.call(Method::DELETE, &format!("{}/truncate", topic_path(topic)), &Value::Null)?;
        Ok(Report::done("truncated", "topic", topic))
    })
}

pub(in crate::cli) fn delete(api: &Api, topic: &TopicName, force: bool) -> Result<(), Failure> {
    let suffix = if is_partitioned(api, topic)? { "/partitions" } else { "" };
    api.call(Method::DELETE, &format!("{}{suffix}?force={force}", topic_path(topic)), &Value::Null)
        .map(drop)
}

/// Lists a namespace's topics, naming a partitioned topic only once.
pub(super) fn list(api: &Api, namespace: &NamespaceName) -> Result<Vec<String>, Failure> {
    let whole = |name: String| {
        name.parse::<TopicName>()
            .ok()
            .and_then(|name| name.as_partition())
            .map_or(name, |(whole, _)| whole.to_string())
    };
    let names: BTreeSet<_> = api
        .names(&format!("namespaces/{namespace}/topics?mode=ALL"))?
        .into_iter()
        .map(whole)
        .collect();
    Ok(names.into_iter().collect())
}

fn list_with_sizes(api: &Api, namespace: &NamespaceName) -> Result<Report, Failure> {
    let names = list(api, namespace)?;
    let (rows, _) = OVERVIEW.read(api, &[("namespace", Some(namespace.to_string()))], u64::MAX)?;
    let mut figures = BTreeMap::from_iter(rows.into_iter().map(|row| (cell(&row["name"]), row)));
    // The overview also has routers, and may still lack a topic that is very new.
    let figures_of =
        |name: String| figures.remove(&name).unwrap_or_else(|| json!({ "name": name }));
    let all = Vec::from_iter(names.into_iter().map(figures_of));
    let row = |one: &Value| {
        let [name, partitions, subscriptions, backlog, producers, consumers] =
            ["name", "partitions", "subscriptions", "backlog", "producers", "consumers"]
                .map(|field| cell(&one[field]));
        let size = one["storedBytes"].as_u64().map_or("-".into(), format_size);
        [name, partitions, size, subscriptions, backlog, producers, consumers]
    };
    let headings =
        ["TOPIC", "PARTITIONS", "SIZE", "SUBSCRIPTIONS", "BACKLOG", "PRODUCERS", "CONSUMERS"];
    Ok(Report { text: table_of(headings, all.iter().map(row)), json: all.into() })
}

/// The number of partitions, which is 0 for a topic without partitions and for a partition.
pub(super) fn partition_count(api: &Api, topic: &TopicName) -> Result<u64, Failure> {
    let answer = api.get(&format!("{}/partitions", topic_path(topic)))?;
    answer["partitions"].as_u64().ok_or_else(|| api.not_a_broker())
}

pub(in crate::cli) fn is_partitioned(api: &Api, topic: &TopicName) -> Result<bool, Failure> {
    Ok(partition_count(api, topic)? != 0)
}

pub(super) fn stats(api: &Api, topic: &TopicName) -> Result<Value, Failure> {
    let path = if is_partitioned(api, topic)? { "partitioned-stats" } else { "stats" };
    let mut stats = api.get(&format!("{}/{path}", topic_path(topic)))?;
    stats["name"] = topic.to_string().into();
    Ok(stats)
}

/// The statistics of each partition, in order. A non-partitioned topic counts as one partition.
pub(super) fn partitions<'a>(topic: &TopicName, stats: &'a Value) -> Vec<&'a Value> {
    match stats["metadata"]["partitions"].as_u64() {
        Some(count) => (0..count as u32)
            .map(|index| &stats["partitions"][topic.partition(index).to_string()])
            .collect(),
        None => vec![stats],
    }
}

fn describe(topic: &TopicName, stats: &Value) -> String {
    let size = |stats: &Value| format_size(stats["storageSize"].as_u64().unwrap_or(0));
    let count = |field: &str, noun| counted(stats[field].as_u64().unwrap_or(0), noun);
    let mut text = format!(
        "{topic}\n{} in {} on disk; {}, {}",
        count("msgRetained", "message"),
        size(stats),
        count("producerCount", "producer"),
        count("readerCount", "reader"),
    );
    if stats["msgDelayed"] != 0 {
        text += &format!("; {} not due yet", stats["msgDelayed"]);
    }
    if stats["msgCompacted"] != 0 {
        text += &format!("; compaction has kept {}", count("msgCompacted", "message"));
    }
    text += &format!("\n{}", stats["whenMessagesGo"].as_str().unwrap_or_default());
    let mut rows = vec![
        ["PARTITION", "SHARD", "FIRST OFFSET", "NEXT OFFSET", "SIZE"].map(String::from).to_vec(),
    ];
    for (index, partition) in partitions(topic, stats).into_iter().enumerate() {
        let index = if stats["metadata"].is_null() { "-".into() } else { index.to_string() };
        rows.push(vec![
            index,
            partition["shard"].to_string(),
            partition["startOffset"].to_string(),
            partition["endOffset"].to_string(),
            size(partition),
        ]);
    }
    text += &format!("\n\n{}", table(&rows));

    let mut rows = vec![["SUBSCRIPTION", "TYPE", "BACKLOG", "UNACKED"].map(String::from).to_vec()];
    for (name, one) in stats["subscriptions"].as_object().into_iter().flatten() {
        rows.push(vec![
            name.clone(),
            super::subscriptions::kind(one),
            one["msgBacklog"].to_string(),
            one["unackedMessages"].to_string(),
        ]);
    }
    if rows.len() > 1 {
        text += &format!("\n\n{}", table(&rows));
    }
    text
}
