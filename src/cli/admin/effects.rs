//! What each command would delete or remove, in sentences for [`super::consent`]. Nothing here changes anything.

use serde_json::{Map, Value, json};

use super::consent::Effects;
use super::http::{Api, segment, topic_path};
use super::topics;
use crate::cli::Failure;
use crate::cli::output::counted;
use crate::types::TopicName;
use crate::types::units::{format_millis, format_size};

fn number(value: &Value) -> u64 {
    value.as_u64().unwrap_or(0)
}

pub fn names(list: &Value) -> Vec<&str> {
    list.as_array().into_iter().flatten().filter_map(Value::as_str).collect()
}

/// The names in `old` that `new` lacks, separated by commas.
pub fn left_out(old: &Value, new: &Value) -> Option<String> {
    let (mut old, new) = (names(old), names(new));
    old.retain(|name| !new.contains(name));
    (!old.is_empty()).then(|| old.join(", "))
}

/// The effects of new policies and limits at `path`, given in the API's form. The broker computes
/// the effects.
pub fn of_rules(
    api: &Api,
    path: &str,
    policies: &[(&str, Value)],
    limits: &Value,
) -> Result<Effects, Failure> {
    let changes = json!({ "policies": policies, "limits": limits }).to_string();
    let answer = api.get(&format!("{path}/preview?changes={}", segment(&changes)))?;
    Ok(names(&answer["effects"]).into_iter().map(String::from).collect())
}

/// The effects of deleting all messages of a topic with these statistics.
fn of_deleting_messages(stats: &Value) -> Effects {
    let mut effects = vec![format!(
        "it deletes {} in {}",
        counted(number(&stats["msgRetained"]), "message"),
        format_size(number(&stats["storageSize"]))
    )];
    if let compacted @ 1.. = number(&stats["msgCompacted"]) {
        effects
            .push(format!("it deletes {} that compaction has kept", counted(compacted, "message")));
    }
    effects
}

pub fn of_truncating_topic(api: &Api, topic: &TopicName) -> Result<Effects, Failure> {
    let stats = topics::stats(api, topic)?;
    let mut effects = of_deleting_messages(&stats);
    let subscriptions = stats["subscriptions"].as_object().into_iter().flatten();
    if let backlog @ 1.. = subscriptions.map(|(_, one)| number(&one["msgBacklog"])).sum() {
        effects.push(format!("it acks a backlog of {} unread", counted(backlog, "message")));
    }
    Ok(effects)
}

pub fn of_deleting_topic(api: &Api, topic: &TopicName) -> Result<Effects, Failure> {
    let stats = topics::stats(api, topic)?;
    let mut effects = of_deleting_messages(&stats);
    let subscriptions = Vec::from_iter(stats["subscriptions"].as_object().into_iter().flatten());
    if !subscriptions.is_empty() {
        let backlog = subscriptions.iter().map(|(_, one)| number(&one["msgBacklog"])).sum();
        effects.push(format!(
            "it deletes {}, with a backlog of {}",
            counted(subscriptions.len() as u64, "subscription"),
            counted(backlog, "message")
        ));
    }
    Ok(effects)
}

/// The effects of leaving a role with only `actions` at `path`.
pub fn of_grant(api: &Api, path: &str, role: &str, actions: &Value) -> Result<Effects, Failure> {
    let lost = left_out(&api.get(&format!("{path}/permissions"))?[role], actions);
    Ok(Vec::from_iter(lost.map(|lost| {
        format!("role {role} loses its grant to {lost}, and the clients that use it are cut off")
    })))
}

/// The effects of changing a subscription's filter and queue policy.
pub fn of_queue_policy(
    api: &Api,
    topic: &TopicName,
    name: &str,
    changes: &Map<String, Value>,
) -> Result<Effects, Failure> {
    let path = format!("{}/subscription/{}/policy", topic_path(topic), segment(&segment(name)));
    let (old, stats) = (api.get(&path)?, topics::stats(api, topic)?);
    let mut new = old.clone();
    changes.iter().for_each(|(field, value)| new[field] = value.clone());
    let backlog_of = |stats: &Value| number(&stats["subscriptions"][name]["msgBacklog"]);
    let backlog = counted(backlog_of(&stats), "message");
    let is_new = |field: &str| !new[field].is_null() && new[field] != old[field];
    let is_lower = |field: &str| {
        is_new(field) && old[field].as_u64().is_none_or(|was| number(&new[field]) < was)
    };
    let keeps = |policy: &Value| policy["deadLetterTopic"].as_str().is_some_and(|to| to != "none");

    let mut effects = Vec::new();
    if is_new("filter") && !matches!(new["filter"].as_str().map(str::trim), Some("" | "*")) {
        effects.push(format!(
            "the messages that the filter does not match are acked unread, out of a backlog of {backlog}"
        ));
    }
    if keeps(&new) {
        return Ok(effects);
    }
    if keeps(&old) || is_new("deadLetterTopic") {
        effects.push("messages that would have become dead letters may be dropped".into());
    } else if is_lower("deliveryLimit") && new["deadLetterTopic"] == "none" {
        effects.push(format!(
            "a message is dropped once {} deliveries have failed",
            new["deliveryLimit"]
        ));
    }
    let drops_more = |limit: &str| {
        !new[limit].is_null()
            && new["overflow"] != "refuse"
            && (is_lower(limit) || old["overflow"] == "refuse")
    };
    if drops_more("maxLengthBytes") {
        effects.push(format!("the oldest messages over the maximum length in bytes are dropped, out of a backlog of {backlog}"));
    }
    if drops_more("maxLength") {
        let excess = |stats| backlog_of(stats).saturating_sub(number(&new["maxLength"]));
        effects.push(format!(
            "the oldest messages over the maximum length are dropped, {} of them now",
            topics::partitions(topic, &stats).into_iter().map(excess).sum::<u64>()
        ));
    }
    if is_lower("expireAfterMs") {
        effects.push(format!(
            "messages that have waited {} are dropped, out of a backlog of {backlog}",
            format_millis(number(&new["expireAfterMs"]))
        ));
    }
    if is_new("expiryProperty") {
        effects.push(format!(
            "messages past their own time to live are dropped, out of a backlog of {backlog}"
        ));
    }
    Ok(effects)
}

/// The effect of one of the `changes` that `apply` lists: the settings that the change removes, or
/// may weaken by replacing them.
pub fn of_section(change: &Value) -> Option<String> {
    const GUARDS: [&str; 7] = [
        "grants.",
        "admin-roles",
        "allowed-domains",
        "replication-clusters",
        "encryption-required",
        "deduplication",
        "schema-",
    ];
    let key = |line: &str| line.rsplit_once(" = ").map_or(line, |(key, _)| key).to_owned();
    let added: std::collections::HashMap<_, _> =
        names(&change["added"]).into_iter().map(|line| (key(line), line)).collect();
    let is_lost = |line: &&str| match added.get(&key(line)) {
        _ if line.starts_with("properties.") => false,
        _ if line.starts_with('{') => true,
        None => true,
        // A list that only grows takes nothing away.
        Some(new)
            if line.ends_with(']')
                && line
                    .split('"')
                    .skip(1)
                    .step_by(2)
                    .all(|item| new.contains(&format!("\"{item}\""))) =>
        {
            false
        }
        Some(_) => GUARDS.iter().any(|guard| line.starts_with(guard)) && !line.ends_with("= false"),
    };
    let lost = Vec::from_iter(names(&change["removed"]).into_iter().filter(is_lost));
    let section = change["section"].as_str()?;
    (!lost.is_empty()).then(|| format!("{section} loses {}", lost.join("; ")))
}
