//! Works out what to read of a topic: which partitions, and up to where. Nothing is created here.

use super::Arguments;
use super::end::{End, end_offset};
use crate::cli::Failure;
use crate::cli::position::{self, MessageId, Place};
use crate::client::{Client, ErrorCode, Position};
use crate::types::{Placement, TopicName};

/// A topic or one partition to read.
pub struct Plan {
    pub name: TopicName,
    pub end: Option<End>,
}

pub async fn of_topic(
    client: &Client,
    arguments: &Arguments,
    topic: &TopicName,
) -> Result<Vec<Plan>, Failure> {
    let (start, until) = (arguments.start(), arguments.until);
    let ids =
        Vec::from_iter([Some(start), until].into_iter().flatten().filter_map(Place::message_id));
    let is_whole = arguments.partitions.is_empty() && ids.is_empty();
    let has_offset = matches!(start.position(), Position::Offset(1..));
    if arguments.subscription.is_some() && is_whole && until.is_none() && !has_offset {
        return Ok(vec![Plan { name: topic.clone(), end: None }]);
    }

    let found = client.lookup(&topic.to_string()).await.map_err(|error| match error.code() {
        ErrorCode::NotFound if topic.as_partition().is_none() => Failure::failed(format!(
            "{error}; `geminga topics list {}` lists the topics, and `geminga topics create` makes one",
            topic.namespace()
        )),
        _ => error.into(),
    })?;
    let name_of = |one: &Placement| {
        if found.partitioned { topic.partition(one.index) } else { topic.clone() }
    };
    let mut chosen = choose(topic, &found.partitions, &arguments.partitions)?;
    for id in ids {
        let own = chosen.iter().find(|one| one.id.0 == id.ledger);
        let own = *own.ok_or_else(|| match &chosen[..] {
            [only] => id.is_not_from(name_of(only)),
            _ => id.is_not_from(topic),
        })?;
        if chosen.len() > 1 && arguments.subscription.is_some() {
            return Err(MessageId::needs_partition(&name_of(&own)));
        }
        chosen = vec![own];
    }
    if let Position::Offset(offset @ 1..) = start.position() {
        check_offset(client, topic, &chosen, offset).await?;
    }

    let parts = match is_whole {
        true => vec![(topic.clone(), &chosen[..])],
        false => chosen.chunks(1).map(|one| (name_of(&one[0]), one)).collect(),
    };
    let mut plans = Vec::new();
    for (name, partitions) in parts {
        let end = match until {
            Some(until) => Some(End::find(client, partitions, until.position()).await?),
            None => None,
        };
        plans.push(Plan { name, end });
    }
    Ok(plans)
}

/// The partitions with the `wanted` indexes, or all partitions if none is named.
fn choose(topic: &TopicName, all: &[Placement], wanted: &[u32]) -> Result<Vec<Placement>, Failure> {
    if let Some(index) = wanted.iter().find(|index| all.iter().all(|one| one.index != **index)) {
        let known = match all {
            [only] => format!("only partition {}", only.index),
            _ => format!("partitions 0 to {}", all.len() - 1),
        };
        return Err(Failure::failed(format!("{topic} has no partition {index}; it has {known}")));
    }
    Ok(all.iter().filter(|one| wanted.is_empty() || wanted.contains(&one.index)).copied().collect())
}

/// Refuses an offset that no partition has reached. The broker would start at the end instead.
async fn check_offset(
    client: &Client,
    topic: &TopicName,
    partitions: &[Placement],
    offset: u64,
) -> Result<(), Failure> {
    let mut end = 0;
    for partition in partitions {
        end = end.max(end_offset(&client.fetcher_on(*partition)).await?);
        if offset <= end {
            break;
        }
    }
    position::check_within(offset, end, topic)
}
