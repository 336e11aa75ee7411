//! `geminga consume`: its flags, and the loop that prints messages and then acks them.

mod end;
mod plan;
mod render;
mod schemas;
mod sources;
mod template;

use std::io::{self, IsTerminal};
use std::sync::Arc;
use std::time::Duration;

use clap::{Args, ValueEnum};
use futures_util::future::select;

use super::admin::http::Api;
use super::filter::FilterFlags;
use super::output::{ignore_closed_pipe, note};
use super::position::{self, Place};
use super::printer::Printer;
use super::{Endpoints, Failure, finish, stop_signal};
use crate::client::Position;
use crate::types::TopicName;
use crate::types::units::{parse_count, parse_duration};
use render::{Form, Renderer};
use schemas::Schemas;
use sources::Sources;
use template::Template;

/// Print the messages of one or more topics, one payload a line
///
/// With --subscription, the command acks exactly what it has printed, and waits until the acks are
/// durable before it exits. Without --subscription, the command is a reader and stores nothing on
/// the broker. It ends quietly on Ctrl-C, and when its output is closed.
#[derive(Args)]
#[command(after_help = "\
A null payload prints as an empty line. With --json each line has partition, offset, key,
properties, payload, append_time_ms, publish_time_ms, event_time_ms and redelivery_count, and also
topic if there are several topics. A key or payload that is not UTF-8 comes as key_base64 or
payload_base64 instead.

Examples:
  geminga consume logs --subscription audit --from earliest --idle-timeout 2s
  geminga consume orders --until end --json > orders.jsonl
  geminga consume orders --partition 3 --from 1h --until 30m --decode
  geminga consume orders refunds --format '{topic} {key}: {payload}'")]
pub struct Arguments {
    /// The topics. With --subscription, a topic is created if it is new
    #[arg(value_name = "TOPIC", required = true)]
    topics: Vec<String>,
    /// The subscription to join, which is created if it is new
    #[arg(long, short)]
    subscription: Option<String>,
    /// How the subscription's consumers share its messages [default: exclusive]
    #[arg(long = "type", value_name = "TYPE", requires = "subscription")]
    kind: Option<Kind>,
    /// The consumer's name in statistics and in `subscriptions why` [default: geminga-consume-PID]
    #[arg(long, requires = "subscription")]
    name: Option<String>,
    /// Read only these partitions, such as 0 or 0,2
    #[arg(
        long = "partition",
        short,
        alias = "partitions",
        value_name = "N",
        value_delimiter = ','
    )]
    partitions: Vec<u32>,
    #[arg(long, value_name = "POSITION", allow_hyphen_values = true, value_parser = position::parse,
        help = format!("Where a reader or a new subscription starts: {}. An existing subscription resumes [default: latest, or earliest with --until]", position::HELP))]
    from: Option<Place>,
    /// Exit before the message at this position, or at the present end of the topic if that is earlier. `end` reads all that is stored now
    #[arg(long, alias = "to", value_name = "POSITION", allow_hyphen_values = true, value_parser = position::parse)]
    until: Option<Place>,
    /// Print only the latest message of each key, as far as the topic has been compacted
    #[arg(long)]
    compacted: bool,
    #[command(flatten)]
    filter: FilterFlags,
    /// Exit after this many messages
    #[arg(long, short = 'n', value_name = "N", value_parser = parse_count)]
    count: Option<u64>,
    /// Exit when no message has come for this long
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    idle_timeout: Option<Duration>,
    /// Decode each message by the topic's schema, and print it as JSON. With --json, the result is the field value
    #[arg(long)]
    decode: bool,
    /// Print each message by a template, such as '{partition}:{offset} {key} {payload}'
    #[arg(long, short, alias = "template", value_name = "TEMPLATE", allow_hyphen_values = true, value_parser = Template::parse, conflicts_with = "json", long_help = template::HELP)]
    format: Option<Template>,
    /// Print each message as a JSON object, with its key, properties, offset and times
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    endpoints: Endpoints,
}

#[derive(Clone, Copy, ValueEnum)]
enum Kind {
    Exclusive,
    Failover,
    Shared,
    #[value(aliases = ["key_shared", "keyshared"])]
    KeyShared,
}

impl Arguments {
    fn start(&self) -> Place {
        let default = if self.until.is_some() { Position::Earliest } else { Position::Latest };
        self.from.unwrap_or(Place::Everywhere(default))
    }

    /// Refuses times in the future, and an end that is before the start.
    fn check_positions(&self) -> Result<(), Failure> {
        let (from, until) = (self.start().position(), self.until.map(Place::position));
        [from].into_iter().chain(until).try_for_each(position::check_not_future)?;
        match (from, until) {
            (Position::Offset(from), Some(Position::Offset(until))) if until < from => {}
            (Position::Time(from), Some(Position::Time(until))) if until < from => {}
            _ => return Ok(()),
        }
        Err(Failure::usage("--until is before --from, so there is nothing to read; swap them"))
    }

    /// The topics, each once.
    fn topics(&self) -> Result<Vec<TopicName>, Failure> {
        let mut topics = Vec::<TopicName>::new();
        for text in &self.topics {
            let topic = text.parse()?;
            if !topics.contains(&topic) {
                topics.push(topic);
            }
        }
        let all = topics.clone();
        topics.retain(|topic| topic.as_partition().is_none_or(|(whole, _)| !all.contains(&whole)));
        Ok(topics)
    }

    /// `topics` has the topic of each source.
    fn renderer(&self, topics: Vec<TopicName>, endpoints: &Endpoints) -> Result<Renderer, Failure> {
        let decodes = self.decode || self.format.as_ref().is_some_and(Template::needs_schema);
        let schemas = decodes.then(|| Schemas::load(Api::new(endpoints)?, &topics)).transpose()?;
        let form = match &self.format {
            Some(template) => Form::Template(template.clone()),
            None if self.json => Form::Json { has_topic: self.topics.len() > 1 },
            None => Form::Payload,
        };
        Ok(Renderer::new(form, topics, schemas))
    }
}

pub async fn run(arguments: Arguments) -> Result<(), Failure> {
    let (filter, topics) = (arguments.filter.text()?, arguments.topics()?);
    arguments.check_positions()?;
    let endpoints = arguments.endpoints.with_context()?;
    let client = endpoints.connect().await?;
    // Every topic is checked before any subscription is created.
    let mut plans = Vec::new();
    for topic in &topics {
        plans.extend(plan::of_topic(&client, &arguments, topic).await?);
    }
    let renderer =
        arguments.renderer(plans.iter().map(|plan| plan.name.whole()).collect(), &endpoints)?;
    let mut sources = Sources::open(&client, &arguments, plans, filter).await?;

    let is_waiting = arguments.start().position() == Position::Latest && arguments.until.is_none();
    if io::stdout().is_terminal() && arguments.subscription.is_none() && is_waiting {
        note("waiting for new messages; `--from earliest` shows the stored ones too");
    }
    let outcome = print_all(&mut sources, renderer, arguments.count.unwrap_or(u64::MAX)).await;
    // A broker that is out of reach would only make the command wait for a second time.
    let is_reachable = outcome.is_ok() || sources.connected_for().is_some();
    if arguments.subscription.is_some() && is_reachable {
        return outcome
            .and(finish(sources.close(), "the last messages printed may come again").await);
    }
    outcome
}

/// Prints up to `left` messages, and acks each one that has been written whole.
async fn print_all(
    sources: &mut Sources,
    mut renderer: Renderer,
    mut left: u64,
) -> Result<(), Failure> {
    let printer = Arc::new(Printer::new().map_err(Failure::failed)?);
    let watched = printer.clone();
    let hangup = tokio::task::spawn_blocking(move || watched.wait_for_hangup());
    let mut stop = select(stop_signal()?, hangup);

    while left > 0 {
        let block = tokio::select! {
            biased;
            _ = &mut stop => break,
            block = sources.next_block(left) => block?,
        };
        if block.is_empty() {
            break;
        }
        left -= block.len() as u64;

        // Rendering may call the admin API, which blocks as writing does.
        let writer = printer.clone();
        let mut writing = tokio::task::spawn_blocking(move || {
            let written =
                renderer.render(&block).map(|(text, ends)| writer.write_lines(&text, &ends));
            (renderer, block, written)
        });
        let finished = tokio::select! {
            finished = &mut writing => finished,
            _ = &mut stop => {
                printer.cancel();
                left = 0;
                writing.await
            }
        };
        let (used, block, written) = finished.map_err(Failure::failed)?;
        let (lines, written) = written?;
        sources.ack(&block[..lines]);
        if written.is_err() {
            return ignore_closed_pipe(written);
        }
        renderer = used;
    }
    Ok(())
}
