//! `geminga subscriptions seek`: moving a subscription, and saying from where to where.

use std::time::SystemTime;

use reqwest::Method;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::consent::Consent;
use super::http::{Api, topic_path};
use super::{Report, topics};
use crate::cli::Failure;
use crate::cli::output::{counted, table};
use crate::cli::position::Place;
use crate::client::Position;
use crate::types::TopicName;

/// One partition's part of a seek.
#[derive(Deserialize, Serialize)]
pub(super) struct Move {
    pub partition: u32,
    from: u64,
    pub to: u64,
    end: u64,
    /// The number of unacked messages that the seek skips.
    pub skipped: u64,
}

fn unix_ms(time: SystemTime) -> u128 {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_millis()
}

/// Returns the topic and the position that a place means. A message id narrows a partitioned topic
/// to the partition that the id is from.
pub(super) fn locate(
    api: &Api,
    topic: &TopicName,
    place: Place,
) -> Result<(TopicName, Position), Failure> {
    let Some(id) = place.message_id() else { return Ok((topic.clone(), place.position())) };
    let candidates = match topics::partition_count(api, topic)? as u32 {
        0 => vec![topic.clone()],
        count => {
            let indexes = (0..count).filter(|index| id.partition.is_none_or(|own| own == *index));
            indexes.map(|index| topic.partition(index)).collect()
        }
    };
    for candidate in candidates {
        if api.get(&format!("{}/lastMessageId", topic_path(&candidate)))?["ledgerId"] == id.ledger {
            return Ok((candidate, place.position()));
        }
    }
    Err(id.is_not_from(topic))
}

/// The message id for a position. A time has no id, so it maps to the earliest position, where the
/// subscription misses nothing until it is moved to that time.
pub(super) fn message_id(position: Position) -> Value {
    let entry = match position {
        Position::Earliest | Position::Time(_) => -1,
        Position::Latest => i64::MAX,
        // `i64::MAX` means the latest message, so a mistyped offset is kept below it.
        Position::Offset(offset) => offset.min(i64::MAX as u64 - 1) as i64,
    };
    json!({ "entryId": entry })
}

/// Moves the subscription whose API path is `path`.
pub(super) fn move_to(api: &Api, path: &str, to: Position) -> Result<(), Failure> {
    let (end, body) = match to {
        Position::Time(time) => (format!("/{}?byAppendTime=true", unix_ms(time)), Value::Null),
        _ => (String::new(), message_id(to)),
    };
    api.call(Method::POST, &format!("{path}/resetcursor{end}"), &body).map(drop)
}

pub(super) fn plan(api: &Api, path: &str, to: Position) -> Result<Vec<Move>, Failure> {
    let query = match to {
        Position::Earliest => "?offset=0".into(),
        Position::Latest => String::new(),
        Position::Offset(offset) => format!("?offset={}", offset.min(u64::MAX - 1)),
        Position::Time(time) => format!("?time={}", unix_ms(time)),
    };
    serde_json::from_value(api.get(&format!("{path}/preview{query}"))?)
        .map_err(|_| api.not_a_broker())
}

fn describe(moves: &[Move]) -> String {
    if let [Move { from, to, end, .. }] = moves {
        return format!(" from offset {from} to offset {to}, of {end}");
    }
    let heading = ["PARTITION", "FROM OFFSET", "TO OFFSET", "END"].map(String::from).to_vec();
    let rows = moves.iter().map(|one| {
        [one.partition.into(), one.from, one.to, one.end].map(|number| number.to_string()).to_vec()
    });
    format!("\n{}", table(&Vec::from_iter([heading].into_iter().chain(rows))))
}

pub(super) fn run(
    api: &Api,
    (path, name): (&str, &str),
    to: Position,
    consent: Consent,
) -> Result<Report, Failure> {
    let planned = plan(api, path, to)?;
    let what = match &planned[..] {
        [Move { from, to, .. }] => {
            format!("move subscription {name} from offset {from} to offset {to}")
        }
        all => format!("move subscription {name} in {}", counted(all.len() as u64, "partition")),
    };
    let effects = || {
        let skipped: u64 = planned.iter().map(|one| one.skipped).sum();
        let effect = format!("it acks {} of the backlog unread", counted(skipped, "message"));
        Ok(Vec::from_iter((skipped > 0).then_some(effect)))
    };
    consent.guard(api, what, effects, || {
        // Plan again, since the subscription may have advanced while the user was being asked.
        let moves = plan(api, path, to)?;
        move_to(api, path, to)?;
        let mut report = Report::done("moved", "subscription", name);
        report.text += &describe(&moves);
        report.json["partitions"] = json!(moves);
        Ok(report)
    })
}
