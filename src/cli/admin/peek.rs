//! `geminga topics peek`.

use std::io::{self, Write};
use std::time::SystemTime;

use base64::prelude::{BASE64_STANDARD, Engine};
use clap::Args;
use serde_json::Value;

use super::http::{Api, segment, topic_path};
use super::{seek, topics};
use crate::cli::Failure;
use crate::cli::filter::FilterFlags;
use crate::cli::output::{ignore_closed_pipe, note};
use crate::cli::position::{self, Place};
use crate::client::Position;
use crate::types::TopicName;
use crate::types::units::parse_count;

const DEFAULT_COUNT: u64 = 100;

#[derive(Args)]
pub struct Peek {
    topic: TopicName,
    #[command(flatten)]
    filter: FilterFlags,
    #[arg(long, value_name = "POSITION", default_value = "earliest", allow_hyphen_values = true, value_parser = position::parse, help = format!("Where it starts in each partition: {}", position::HELP))]
    from: Place,
    /// Print at most this many messages [default: 100]
    #[arg(long, short = 'n', value_name = "N", value_parser = parse_count)]
    count: Option<u64>,
}

fn payload(message: &Value) -> Vec<u8> {
    let decoded =
        message["payload_base64"].as_str().and_then(|text| BASE64_STANDARD.decode(text).ok());
    decoded.unwrap_or_else(|| message["payload"].as_str().unwrap_or_default().into())
}

impl Peek {
    /// Prints messages as they arrive, in the same format as `geminga consume`.
    pub(super) fn run(&self, api: &Api, as_json: bool) -> Result<(), Failure> {
        let (topic, start) = seek::locate(api, &self.topic, self.from)?;
        if let Position::Offset(offset @ 1..) = start {
            let stats = topics::stats(api, &topic)?;
            let partitions = topics::partitions(&topic, &stats);
            let end = partitions.iter().filter_map(|one| one["endOffset"].as_u64()).max();
            position::check_within(offset, end.unwrap_or(0), &topic)?;
        }
        let from = match start {
            Position::Earliest => "from=0".into(),
            Position::Latest => format!("from={}", u64::MAX),
            Position::Offset(offset) => format!("from={offset}"),
            Position::Time(time) => format!(
                "fromTime={}",
                time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_millis()
            ),
        };
        let filter = self
            .filter
            .text()?
            .map(|text| format!("&filter={}", segment(&text)))
            .unwrap_or_default();
        let (mut left, mut rest) = (self.count.unwrap_or(DEFAULT_COUNT), String::new());
        while left > 0 {
            let answer =
                api.get(&format!("{}/peek?{from}&count={left}{filter}{rest}", topic_path(&topic)))?;
            let mut text = Vec::new();
            for message in answer["messages"].as_array().ok_or_else(|| api.not_a_broker())? {
                text.extend(if as_json {
                    message.to_string().into_bytes()
                } else {
                    payload(message)
                });
                text.push(b'\n');
                left = left.saturating_sub(1);
            }
            match (io::stdout().write_all(&text), answer["rest"].as_str()) {
                (Ok(()), Some(more)) => rest = format!("&rest={}", segment(more)),
                (written, _) => return ignore_closed_pipe(written),
            }
        }
        if self.count.is_none() {
            note(format_args!("stopped after {DEFAULT_COUNT} messages; --count takes more"));
        }
        Ok(())
    }
}
