//! `geminga subscriptions`.

use clap::{Args, Subcommand};
use reqwest::Method;
use serde_json::{Value, json};

use super::consent::Consent;
use super::existing::Existing;
use super::http::{Api, segment, topic_path};
use super::lag::Lag;
use super::queue::{self, QueueFlags};
use super::skip::Skip;
use super::subscription_grants::subscription_name;
use super::{Report, effects, seek, topics};
use crate::cli::Failure;
use crate::cli::output::{counted, table, waiting};
use crate::cli::position::{self, MessageId, Place};
use crate::client::Position;
use crate::engine::no_subscription;
use crate::format::dead_letter;
use crate::types::units::parse_count;
use crate::types::{Refusal, TopicName};

#[derive(Args)]
pub struct Named {
    pub(super) topic: TopicName,
    #[arg(value_parser = subscription_name)]
    pub(super) subscription: String,
}

#[derive(Subcommand)]
pub enum Action {
    /// Create a subscription, whose position the broker stores from then on
    Create {
        #[command(flatten)]
        named: Named,
        #[arg(long, value_name = "POSITION", default_value = "latest", allow_hyphen_values = true, value_parser = position::parse,
            help = format!("Where it starts: {}", position::HELP))]
        from: Place,
        #[command(flatten)]
        queue: Box<QueueFlags>,
        #[command(flatten)]
        existing: Existing,
    },
    /// Change a subscription's filter or queue policy
    Update {
        #[command(flatten)]
        named: Named,
        #[command(flatten)]
        queue: Box<QueueFlags>,
        #[command(flatten)]
        consent: Consent,
    },
    /// Send a subscription's dead letters back to that subscription alone. No dead letter is sent back twice
    Redrive {
        #[command(flatten)]
        named: Named,
        /// Send back only this many dead letters, oldest first
        #[arg(long, short = 'n', value_name = "N", value_parser = parse_count)]
        count: Option<u64>,
        /// Take the dead letters from this topic. A short name is in the topic's namespace [default: the subscription's dead-letter topic]
        #[arg(long, value_name = "TOPIC")]
        from_topic: Option<String>,
    },
    /// List a topic's subscriptions
    List { topic: TopicName },
    /// Rank the subscriptions and Kafka groups of all topics by their backlog
    Lag(Lag),
    /// Show a subscription's backlog, position, policy and consumers
    Describe(Named),
    /// Say in a sentence why a subscription is not moving
    Why(Named),
    /// Move a subscription's position forwards or back
    Seek {
        #[command(flatten)]
        named: Named,
        #[arg(long, value_name = "POSITION", allow_hyphen_values = true, value_parser = position::parse,
            help = format!("Where it goes on: {}", position::HELP))]
        to: Place,
        #[command(flatten)]
        consent: Consent,
    },
    /// Ack some or all of a subscription's backlog unread
    Skip(Skip),
    /// Delete a subscription
    Delete {
        #[command(flatten)]
        named: Named,
        /// Delete the subscription even if it has consumers
        #[arg(long)]
        force: bool,
        #[command(flatten)]
        consent: Consent,
    },
}

impl Named {
    /// The subscription of this name on another topic, such as one of this topic's partitions.
    pub(super) fn on(&self, topic: TopicName) -> Self {
        Self { topic, subscription: self.subscription.clone() }
    }

    fn create(
        &self,
        api: &Api,
        from: Place,
        queue: QueueFlags,
        existing: Existing,
    ) -> Result<Report, Failure> {
        let (partition, from) = seek::locate(api, &self.topic, from)?;
        if partition != self.topic {
            return Err(MessageId::needs_partition(&partition));
        }
        position::check_not_future(from)?;
        let mut body = seek::message_id(from);
        body["policy"] = queue.changes()?.into();
        if !existing.create(api, &self.path(), &body)? {
            return Ok(Report::exists("subscription", &self.subscription));
        }
        queue::note_if_dropping(&body["policy"]);
        if let Position::Time(_) = from {
            seek::move_to(api, &self.path(), from)?;
        }
        Ok(Report::done("created", "subscription", &self.subscription))
    }

    pub(super) fn path(&self) -> String {
        // As in Pulsar, the broker decodes this name twice, so it is encoded twice.
        format!(
            "{}/subscription/{}",
            topic_path(&self.topic),
            segment(&segment(&self.subscription))
        )
    }

    fn redrive(
        &self,
        api: &Api,
        count: Option<u64>,
        from: Option<String>,
    ) -> Result<Report, Failure> {
        let (mut sent, mut rest, spinner) = (0, Value::Null, waiting("sending back"));
        loop {
            let body = json!({ "count": count.map(|count| count.saturating_sub(sent)), "rest": rest, "from": from });
            let mut answer = api.call(Method::POST, &format!("{}/redrive", self.path()), &body)?;
            sent += answer["redriven"].as_u64().unwrap_or(0);
            rest = answer["rest"].take();
            spinner.set_message(format!("sent back {sent}"));
            if rest.is_null() {
                return Ok(Report {
                    text: format!("sent back {}", counted(sent, "dead letter")),
                    json: json!({ "redriven": sent }),
                });
            }
        }
    }

    fn update(&self, api: &Api, queue: QueueFlags, consent: Consent) -> Result<Report, Failure> {
        let (changes, name) = (queue.changes()?, &self.subscription);
        if changes.is_empty() {
            return Err(Failure::usage(
                "say what to change, such as --delivery-limit 5 or --filter \"region = 'eu'\"",
            ));
        }
        let effects = || effects::of_queue_policy(api, &self.topic, name, &changes);
        consent.guard(api, format!("update subscription {name}"), effects, || {
            let path = format!("{}/policy", self.path());
            queue::note_if_dropping(&api.call(Method::POST, &path, &json!(changes))?);
            Ok(Report::done("updated", "subscription", name))
        })
    }

    fn delete(&self, api: &Api, force: bool, consent: Consent) -> Result<Report, Failure> {
        let Self { topic, subscription: name } = self;
        let effects = || {
            let backlog = describe(self, &topics::stats(api, topic)?)?.json["msgBacklog"].as_u64();
            let backlog = counted(backlog.unwrap_or(0), "message");
            Ok(vec![format!(
                "it loses its position, and its backlog of {backlog} is left to retention"
            )])
        };
        consent.guard(api, format!("delete subscription {name} of {topic}"), effects, || {
            api.call(Method::DELETE, &format!("{}?force={force}", self.path()), &Value::Null)?;
            Ok(Report::done("deleted", "subscription", name))
        })
    }
}

pub(super) fn run(action: Action, api: &Api) -> Result<Report, Failure> {
    Ok(match action {
        Action::Update { named, queue, consent } => named.update(api, *queue, consent)?,
        Action::Redrive { named, count, from_topic } => named.redrive(api, count, from_topic)?,
        Action::Create { named, from, queue, existing } => {
            named.create(api, from, *queue, existing)?
        }
        Action::List { topic } => {
            Report::list(api.names(&format!("{}/subscriptions", topic_path(&topic)))?)
        }
        Action::Describe(named) => describe(&named, &topics::stats(api, &named.topic)?)?,
        Action::Why(named) => {
            let json = api.get(&format!("{}/why", named.path()))?;
            Report {
                text: json["sentence"].as_str().ok_or_else(|| api.not_a_broker())?.into(),
                json,
            }
        }
        Action::Seek { named, to, consent } => {
            let (topic, to) = seek::locate(api, &named.topic, to)?;
            seek::run(api, (&named.on(topic).path(), &named.subscription), to, consent)?
        }
        Action::Skip(skip) => skip.run(api)?,
        Action::Lag(lag) => lag.run(api)?,
        Action::Delete { named, force, consent } => named.delete(api, force, consent)?,
    })
}

/// The subscription's type, or `-`. A subscription has a type only while it has consumers.
pub(super) fn kind(subscription: &Value) -> String {
    subscription["type"]
        .as_str()
        .filter(|kind| *kind != "None")
        .map_or("-".into(), |kind| kind.to_lowercase().replace('_', "-"))
}

fn describe(Named { topic, subscription: name }: &Named, stats: &Value) -> Result<Report, Refusal> {
    let mut json = stats["subscriptions"]
        .get(name)
        .ok_or_else(|| no_subscription(&topic.to_string(), name))?
        .clone();
    let partitions: Vec<_> = topics::partitions(topic, stats)
        .into_iter()
        .map(|partition| &partition["subscriptions"][name])
        .collect();
    let mut rows = vec![
        ["PARTITION", "TYPE", "FIRST UNACKED", "BACKLOG", "UNACKED", "CONSUMERS"]
            .map(String::from)
            .to_vec(),
    ];
    for (index, one) in partitions.iter().enumerate().filter(|(_, one)| !one.is_null()) {
        let consumers = one["consumers"].as_array().into_iter().flatten();
        let consumers = consumers.map(|consumer| {
            consumer["consumerName"].as_str().filter(|name| !name.is_empty()).unwrap_or("(unnamed)")
        });
        let numbers = ["firstUnackedOffset", "msgBacklog", "unackedMessages"]
            .map(|field| one[field].to_string());
        let index = if stats["metadata"].is_null() { "-".into() } else { index.to_string() };
        rows.push(
            [index, kind(one)]
                .into_iter()
                .chain(numbers)
                .chain([consumers.collect::<Vec<_>>().join(", ")])
                .collect(),
        );
    }
    let backlog = counted(json["msgBacklog"].as_u64().unwrap_or(0), "message");
    if json["policy"]["deadLetterTopic"].is_null() && !json["policy"]["deliveryLimit"].is_null() {
        json["defaultDeadLetterTopic"] = json!(dead_letter::default_topic(topic, name));
    }
    let policy = queue::describe(&json).map(|lines| format!("{lines}\n\n")).unwrap_or_default();
    let text =
        format!("subscription {name} of {topic}\nbacklog of {backlog}\n\n{policy}{}", table(&rows));
    json["name"] = name.as_str().into();
    json["topic"] = topic.to_string().into();
    json["partitions"] = partitions.into_iter().cloned().collect();
    Ok(Report { text, json })
}
