//! `geminga produce`.

mod json_input;
mod progress;

use std::ffi::OsString;
use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use clap::Args;
use serde_json::json;
use tokio::sync::mpsc;

use super::input::{read_whole, unescape};
use super::lines::{self, Blocks};
use super::output::{counted, note, print};
use super::position::{check_zone, parse_time};
use super::{Endpoints, Failure};
use crate::client::{ErrorCode, KeyHash, Outgoing, Producer, ProducerOptions};
use crate::protocol::native::MAX_MESSAGE_LIMIT_BYTES;
use crate::types::document::{UTF8_MARK, is_utf16};
use crate::types::error::quoted;
use crate::types::units::{format_size, parse_duration};
use progress::Progress;

/// A line of JSON may be this many times as long as the largest message, and `JSON_SPARE_BYTES`
/// more. An escape takes six bytes, and `consume --decode` adds the payload a second time.
const JSON_GROWTH: usize = 12;
const JSON_SPARE_BYTES: usize = 64 << 10;

pub(super) const KEY_HASH_HELP: &str = "\
How a key chooses its partition. To share keys with another client, choose that client's hash:
  murmur3       the default; Pulsar's clients when they are set to Murmur3_32Hash
  java-string   Pulsar's Java and Go clients
  boost         Pulsar's Python and C++ clients
  murmur2       Kafka's Java client, franz-go, KafkaJS, kafka-python and aiokafka
  crc32         librdkafka, confluent-kafka and kcat
  fnv1a         sarama, and kafka-go with its Hash balancer";

/// Send each line of standard input, each argument or each file as one message
///
/// The command exits with 0 once every message is durable. If the broker restarts meanwhile,
/// messages are sent again and stored once.
#[derive(Args)]
#[command(after_help = "\
Each line's bytes are sent unchanged, less its line ending:
  LF and CRLF            end a line and are not sent; any other CR is kept
  a byte-order mark      UTF-8's is dropped from the start of the input; UTF-16 is not converted
  a missing last newline is fine: the last line is sent all the same
  bytes that are not UTF-8 are sent as they are
  an empty line          is a message with an empty payload

Examples:
  geminga produce orders 'one large pizza' --key table-4
  geminga produce logs --key web-1 --property level=info < access.log
  geminga produce prices --key-separator '\\t' < prices.tsv
  geminga produce images --file cat.png
  geminga consume orders --until end --json | geminga produce copy --json-input")]
pub struct Arguments {
    /// The topic, which is created if it is new
    topic: String,
    /// Messages to send, in place of the lines of standard input
    #[arg(value_name = "MESSAGE", allow_negative_numbers = true)]
    messages: Vec<OsString>,
    /// Send this whole file as one message, or all of standard input for -; may be repeated
    #[arg(long = "file", short, value_name = "FILE", conflicts_with_all = ["messages", "json_input", "key_separator"])]
    files: Vec<PathBuf>,
    /// Read each line as a JSON object with a key, properties and a payload, as `consume --json` writes it
    #[arg(long)]
    json_input: bool,
    /// With --json-input, send each message to the partition that its line names
    #[arg(long, requires = "json_input", conflicts_with = "partition")]
    keep_partition: bool,
    /// A key for every message that has none, which keeps the messages on one partition and in order
    #[arg(long, short)]
    key: Option<String>,
    /// Take each line's key from before the first occurrence of this text, such as : or '\t'
    #[arg(long, short = 'K', value_name = "TEXT", allow_hyphen_values = true, value_parser = parse_separator, conflicts_with_all = ["key", "json_input"])]
    key_separator: Option<String>,
    /// Send an empty payload as a null payload, which deletes its key from a compacted topic
    #[arg(long, short = 'Z', alias = "tombstone")]
    empty_as_null: bool,
    /// Send every message to this partition, whatever its key
    #[arg(long, short, value_name = "N")]
    partition: Option<u32>,
    /// The hash that maps the key to a partition
    #[arg(long, value_name = "HASH", default_value_t, long_help = KEY_HASH_HELP)]
    key_hash: KeyHash,
    /// A property for every message; may be repeated
    #[arg(long = "property", short = 'H', alias = "header", value_name = "NAME=VALUE", value_parser = parse_property)]
    properties: Vec<(String, String)>,
    /// Delay each message's delivery to shared and key-shared subscriptions by this long. Other subscriptions get the message at once
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, conflicts_with = "deliver_at")]
    delay: Option<Duration>,
    /// Delay delivery to shared and key-shared subscriptions until a time such as 2030-01-31T12:00:00Z
    #[arg(long, value_name = "TIME", value_parser = parse_due_time)]
    deliver_at: Option<SystemTime>,
    /// Print the count of messages and bytes as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    endpoints: Endpoints,
}

pub(super) fn parse_property(text: &str) -> Result<(String, String), String> {
    let (name, value) = text
        .split_once('=')
        .filter(|(name, _)| !name.is_empty())
        .ok_or("write it as NAME=VALUE")?;
    Ok((name.into(), value.into()))
}

fn parse_separator(text: &str) -> Result<String, String> {
    Some(unescape(text))
        .filter(|separator| !separator.is_empty() && !separator.contains('\n'))
        .ok_or("it must be some text within a line, such as : or '\\t'".into())
}

fn parse_due_time(text: &str) -> Result<SystemTime, String> {
    match parse_time(text.trim()) {
        Some(time) => Ok(time),
        None => check_zone(text).and(Err("write it like 2030-01-31T12:00:00Z".into())),
    }
}

/// Refuses a file that cannot be sent, before any topic is created or any message is sent.
fn check_file(path: &Path) -> Result<(), Failure> {
    let problem = match path.metadata() {
        _ if path == "-" => return Ok(()),
        Ok(file) if !file.is_dir() => return Ok(()),
        Ok(_) => io::ErrorKind::IsADirectory.into(),
        Err(error) => error,
    };
    Err(Failure::usage(format!("cannot read {}: {problem}", path.display())))
}

pub async fn run(arguments: Arguments) -> Result<(), Failure> {
    arguments.files.iter().try_for_each(|path| check_file(path))?;
    let client = arguments.endpoints.connect().await?;
    let options = ProducerOptions::default().key_hash(arguments.key_hash);
    let producer = client.producer(&arguments.topic, options).await?;

    let sender = |noun| Sender {
        producer: &producer,
        arguments: &arguments,
        progress: Progress::new(noun),
        number: 0,
    };
    let mut progress = if !arguments.files.is_empty() {
        sender("file").send_files().await?
    } else if !arguments.messages.is_empty() {
        sender("message").send_arguments().await?
    } else {
        sender("line").send_standard_input().await?
    };
    progress.settle().await?;
    producer.close().await?;

    if arguments.json {
        print(json!({ "messages": progress.stored, "bytes": progress.size_bytes }))?;
    } else if io::stderr().is_terminal() {
        note(format_args!(
            "sent {} ({})",
            counted(progress.stored, "message"),
            format_size(progress.size_bytes)
        ));
    }
    Ok(())
}

/// Turns the input into messages, and queues them.
struct Sender<'a> {
    producer: &'a Producer,
    arguments: &'a Arguments,
    progress: Progress,
    /// The number of the line, file or argument at hand, from 1.
    number: u64,
}

impl Sender<'_> {
    fn max_message_bytes(&self) -> usize {
        self.producer.max_message_bytes().min(MAX_MESSAGE_LIMIT_BYTES)
    }

    fn max_line_bytes(&self) -> usize {
        if self.arguments.json_input {
            JSON_GROWTH * self.max_message_bytes() + JSON_SPARE_BYTES
        } else {
            self.max_message_bytes() + self.arguments.key_separator.as_ref().map_or(0, String::len)
        }
    }

    fn too_large(&self) -> Failure {
        Failure::failed(format!(
            "it is over the broker's limit of {} a message, which max_message_size raises",
            format_size(self.max_message_bytes() as u64)
        ))
    }

    async fn stop(&mut self, failure: Failure) -> Result<(), Failure> {
        Err(self.progress.stop_at(self.number, failure).await)
    }

    async fn send_files(mut self) -> Result<Progress, Failure> {
        for path in &self.arguments.files {
            self.number += 1;
            let (path, max_bytes) = (path.clone(), self.max_message_bytes());
            let reading = tokio::task::spawn_blocking(move || read_whole(&path, max_bytes));
            match reading.await.map_err(Failure::failed)? {
                Ok(bytes) => {
                    self.send(self.arguments.outgoing(None, Some(&bytes)), bytes.len()).await?
                }
                Err(problem) => self.stop(Failure::failed(problem)).await?,
            }
        }
        Ok(self.progress)
    }

    async fn send_arguments(mut self) -> Result<Progress, Failure> {
        let max_line_bytes = self.max_line_bytes();
        for message in &self.arguments.messages {
            if Path::new(message).is_file() {
                note(format_args!(
                    "note: {} is sent as text; to send the file of that name, use --file",
                    quoted(&message.to_string_lossy())
                ));
            }
            self.send_line(message.as_encoded_bytes(), max_line_bytes).await?;
        }
        Ok(self.progress)
    }

    async fn send_standard_input(mut self) -> Result<Progress, Failure> {
        if io::stdin().is_terminal() {
            note("type one message a line, and end with Ctrl-D");
        }
        let (sender, mut blocks) = mpsc::channel(2);
        let max_line_bytes = self.max_line_bytes();
        tokio::task::spawn_blocking(move || {
            Blocks::new(io::stdin().lock(), max_line_bytes)
                .try_for_each(|block| sender.blocking_send(block))
        });
        loop {
            let block = tokio::select! {
                block = blocks.recv() => block,
                failure = self.progress.watch() => return Err(failure),
            };
            let Some(block) = block else { return Ok(self.progress) };
            let block = block
                .map_err(|error| Failure::failed(format!("cannot read standard input: {error}")))?;
            let mut block = &block[..];
            if self.number == 0 {
                if is_utf16(block) {
                    note(
                        "warning: the input starts like UTF-16, and is read as bytes; `iconv -f UTF-16` converts it",
                    );
                }
                block = block.strip_prefix(UTF8_MARK).unwrap_or(block);
            }
            for line in lines::split(block) {
                self.send_line(line, max_line_bytes).await?;
            }
        }
    }

    async fn send_line(&mut self, line: &[u8], max_line_bytes: usize) -> Result<(), Failure> {
        self.number += 1;
        // Only the start of such a line has been read.
        if line.len() > max_line_bytes {
            return self.stop(self.too_large()).await;
        }
        if self.arguments.json_input {
            return self.send_json(line).await;
        }
        let Some(separator) = &self.arguments.key_separator else {
            return self.send(self.arguments.outgoing(None, Some(line)), line.len()).await;
        };
        let Some(at) = memchr::memmem::find(line, separator.as_bytes()) else {
            let why = format!("it has no key, since it lacks the separator {}", quoted(separator));
            return self.stop(Failure::failed(why)).await;
        };
        let (key, payload) = (&line[..at], &line[at + separator.len()..]);
        let key = Some(key).filter(|key| !key.is_empty());
        self.send(self.arguments.outgoing(key, Some(payload)), payload.len()).await
    }

    async fn send_json(&mut self, line: &[u8]) -> Result<(), Failure> {
        if line.trim_ascii().is_empty() {
            return Ok(());
        }
        let given = match json_input::parse(line) {
            Ok(given) => given,
            Err(problem) => return self.stop(Failure::failed(problem)).await,
        };
        let mut message = self.arguments.outgoing(given.key.as_deref(), given.payload.as_deref());
        for (name, value) in &given.properties {
            if self.arguments.properties.iter().all(|(flag, _)| flag != name) {
                message = message.property(name, value);
            }
        }
        if let Some(time_ms) = given.event_time_ms {
            message = message.event_time(SystemTime::UNIX_EPOCH + Duration::from_millis(time_ms));
        }
        if let Some(partition) = given.partition.filter(|_| self.arguments.keep_partition) {
            message = message.partition(partition);
        }
        self.send(message, given.payload.as_ref().map_or(0, Vec::len)).await
    }

    async fn send(&mut self, message: Outgoing<'_>, payload_bytes: usize) -> Result<(), Failure> {
        match self.producer.enqueue(message).await {
            Ok(pending) => self.progress.add(self.number, pending, payload_bytes),
            Err(error) if error.code() == ErrorCode::TooLarge => self.stop(self.too_large()).await,
            Err(error) => self.stop(error.into()).await,
        }
    }
}

impl Arguments {
    /// A message with all that the flags add to it.
    fn outgoing<'a>(&'a self, key: Option<&'a [u8]>, payload: Option<&'a [u8]>) -> Outgoing<'a> {
        let payload = payload.filter(|payload| !(self.empty_as_null && payload.is_empty()));
        let message = payload.map_or_else(Outgoing::null, Outgoing::new);
        let message = self
            .properties
            .iter()
            .fold(message, |message, (name, value)| message.property(name, value));
        let key = key.or(self.key.as_deref().map(str::as_bytes));
        let message = key.into_iter().fold(message, Outgoing::key);
        let message = self.partition.into_iter().fold(message, Outgoing::partition);
        let message = self.delay.into_iter().fold(message, Outgoing::deliver_after);
        self.deliver_at.into_iter().fold(message, Outgoing::deliver_at)
    }
}
