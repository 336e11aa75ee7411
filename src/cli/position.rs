//! Positions as people type them.

use std::fmt::Display;
use std::time::{Duration, SystemTime};

use super::Failure;
use crate::client::Position;
use crate::types::TopicName;
use crate::types::error::quoted;
use crate::types::units::{check_unambiguous, parse_duration};

pub const HELP: &str = "earliest, latest, an offset, a Pulsar message id, a time such as \
    2030-01-31T12:00:00Z, or an age such as 15m";
/// A Unix time from here on is in milliseconds. As seconds, it would be after the year 5000.
const LEAST_UNIX_MS: u64 = 100_000_000_000;

/// A position in every partition, or a message of one partition.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    Everywhere(Position),
    Message(MessageId),
}

/// A Pulsar message id. Its ledger is the id of a partition, and its entry is the offset at which
/// the message's batch starts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MessageId {
    pub ledger: u64,
    /// The partition's index, if the id has one.
    pub partition: Option<u32>,
    pub offset: u64,
}

impl MessageId {
    /// Reads `ledger:entry[:partition[:batch]]` as Java and Go print it, or
    /// `(ledger,entry,partition,batch)` as Python and C++ do.
    fn parse(text: &str) -> Option<Self> {
        let parts = match text.strip_prefix('(') {
            Some(rest) => rest.strip_suffix(')')?.split(','),
            None => text.split(':'),
        };
        let number = |part: &str| {
            // A leading zero means a time of day.
            part.trim().parse::<i64>().ok().filter(|number| number.to_string() == part.trim())
        };
        let (ledger, entry, partition, batch) =
            match parts.map(number).collect::<Option<Vec<_>>>()?[..] {
                [ledger, entry] => (ledger, entry, -1, -1),
                [ledger, entry, partition] => (ledger, entry, partition, -1),
                [ledger, entry, partition, batch] => (ledger, entry, partition, batch),
                _ => return None,
            };
        Some(Self {
            ledger: ledger.try_into().ok()?,
            partition: partition.try_into().ok(),
            offset: u64::try_from(entry).ok()? + batch.max(0) as u64,
        })
    }

    /// The refusal of an id that none of the topic's partitions has given out.
    pub(super) fn is_not_from(self, topic: impl Display) -> Failure {
        Failure::failed(format!(
            "the message id with ledger {} is not from {topic}; an id from another topic, partition or cluster has no position here, so give a time such as 2030-01-31T12:00:00Z",
            self.ledger
        ))
    }

    /// The refusal of an id for a subscription that would also cover other partitions.
    pub(super) fn needs_partition(partition: &TopicName) -> Failure {
        Failure::failed(format!(
            "the message id is a position in only one partition, and the subscription would cover the others too; name the topic {partition}, or give a time"
        ))
    }
}

impl Place {
    /// The position in the partitions that the place applies to.
    pub fn position(self) -> Position {
        match self {
            Self::Everywhere(position) => position,
            Self::Message(id) => Position::Offset(id.offset),
        }
    }

    pub fn message_id(self) -> Option<MessageId> {
        if let Self::Message(id) = self { Some(id) } else { None }
    }
}

pub fn parse(text: &str) -> Result<Place, String> {
    match MessageId::parse(text.trim()) {
        Some(id) => Ok(Place::Message(id)),
        None => parse_position(text).map(Place::Everywhere),
    }
}

fn parse_position(text: &str) -> Result<Position, String> {
    let text = text.trim();
    let age = text.strip_suffix("ago").unwrap_or(text).trim_start_matches('-');
    let is_any = |words: &[&str]| words.iter().any(|word| text.eq_ignore_ascii_case(word));
    if is_any(&["earliest", "start", "beginning", "oldest"]) {
        Ok(Position::Earliest)
    } else if is_any(&["latest", "end", "newest"]) {
        Ok(Position::Latest)
    } else if let Ok(offset) = text.parse() {
        Ok(Position::Offset(offset))
    } else if let Some(time) = parse_time(text) {
        Ok(Position::Time(time))
    } else if let Ok(age) = parse_duration(age) {
        Ok(Position::Time(SystemTime::now().checked_sub(age).unwrap_or(SystemTime::UNIX_EPOCH)))
    } else {
        check_unambiguous(age)?;
        check_zone(text)?;
        Err(format!("{} is not a position; write {HELP}", quoted(text)))
    }
}

/// Refuses a time whose only fault is a zone with a name, since names such as CST have several meanings.
pub(super) fn check_zone(text: &str) -> Result<(), String> {
    match text.trim().rsplit_once(' ') {
        Some((time, zone))
            if zone.starts_with(char::is_alphabetic) && parse_time(time).is_some() =>
        {
            Err(format!(
                "the zone {} is not known; write a 24-hour time with UTC, or with an offset such as +01:00",
                quoted(zone)
            ))
        }
        _ => Ok(()),
    }
}

/// Refuses a start offset past `end`, the highest end offset of the topic's partitions.
pub(super) fn check_within(offset: u64, end: u64, topic: impl Display) -> Result<(), Failure> {
    if offset <= end {
        return Ok(());
    }
    Err(Failure::failed(format!(
        "offset {offset} is past the end of {topic}, which is at offset {end}; write {HELP}"
    )))
}

/// Refuses a time in the future. The broker would start at the end instead, and deliver messages
/// from before that time.
pub(super) fn check_not_future(position: Position) -> Result<(), Failure> {
    if matches!(position, Position::Time(time) if time > SystemTime::now()) {
        return Err(Failure::usage(
            "that time is past the end, since it is still to come; check its zone, or say latest",
        ));
    }
    Ok(())
}

/// Reads RFC 3339, its shorter forms, or `@` and a Unix time. Without a zone, a time is in UTC.
pub fn parse_time(text: &str) -> Option<SystemTime> {
    if let Some(digits) = text.strip_prefix('@') {
        let number: u64 = digits.parse().ok().filter(|number| *number < 1000 * LEAST_UNIX_MS)?;
        let unix_ms = if number < LEAST_UNIX_MS { 1000 * number } else { number };
        return Some(SystemTime::UNIX_EPOCH + Duration::from_millis(unix_ms));
    }
    let text = text.to_ascii_uppercase().replace(',', ".");
    let (date, rest) = text.split_at_checked("2030-01-31".len())?;
    let rest = rest.trim_start_matches(['T', ' ']);
    let is_clock = |letter: char| letter.is_ascii_digit() || ":.".contains(letter);
    let (clock, zone) = rest.split_at(rest.find(|letter| !is_clock(letter)).unwrap_or(rest.len()));
    let missing = "00:00:00".get(clock.len()..).unwrap_or_default();
    let local = humantime::parse_rfc3339_weak(&format!("{date}T{clock}{missing}")).ok()?;
    match seconds_east(zone.trim())? {
        east @ 0.. => local.checked_sub(Duration::from_secs(east.unsigned_abs())),
        west => local.checked_add(Duration::from_secs(west.unsigned_abs())),
    }
}

/// Reads a zone such as `Z`, `UTC`, `UTC+2`, `-08:00`, or Go's `+0100 CET`.
fn seconds_east(zone: &str) -> Option<i64> {
    let offset = ["Z", "UTC", "GMT"].iter().find_map(|name| zone.strip_prefix(name));
    let (sign, digits) = match offset.unwrap_or(zone).trim_start().as_bytes() {
        [] => return Some(0),
        [b'+', digits @ ..] => (1, digits),
        [b'-', digits @ ..] => (-1, digits),
        _ => return None,
    };
    let digits = str::from_utf8(digits).ok()?.trim_end_matches(char::is_alphabetic).trim_end();
    let (hours, minutes) = match digits.split_once(':') {
        Some(both) => both,
        None if digits.len() > 2 => digits.split_at_checked(digits.len() - 2)?,
        None => (digits, "0"),
    };
    let (hours, minutes): (u8, u8) = (hours.parse().ok()?, minutes.parse().ok()?);
    (hours < 24 && minutes < 60).then(|| sign * 60 * (60 * i64::from(hours) + i64::from(minutes)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_moment_reads_the_same_however_it_is_written() {
        let midnight = Position::Time(SystemTime::UNIX_EPOCH + Duration::from_secs(86_400));
        for text in [
            "1970-01-02",
            "1970-01-02T00:00:00Z",
            "1970-01-02 00:00",
            "1970-01-02t00:00:00.000z",
            "1970-01-02T05:30:00+05:30",
            "1970-01-01 16:00:00 -0800",
        ] {
            assert_eq!(parse_position(text), Ok(midnight), "{text}");
        }
    }

    #[test]
    fn numbers_are_offsets_and_durations_are_ages() {
        assert_eq!(parse_position("15"), Ok(Position::Offset(15)));
        for text in ["15m", "-15m", "15 min ago"] {
            let Ok(Position::Time(time)) = parse_position(text) else { panic!("{text}") };
            assert_eq!(time.elapsed().unwrap().as_secs() / 60, 15);
        }
        for text in ["", "-1", "01/02/2030", "2030-13-01", "yesterday", "2030-01-01T00:00+99"] {
            assert!(parse_position(text).is_err(), "{text}");
        }
    }
}
