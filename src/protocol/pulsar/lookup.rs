//! Finding topics: which core serves one, how many partitions it has, and what a namespace holds.
//!
//! A lookup answers with a logical address for the shard and tells the client to dial the address
//! that it started with. The client then opens one connection for each shard and names it in
//! CONNECT, so one port serves every core, also behind a port mapping.

use std::sync::Arc;

use super::Respond;
use super::ids::Ledger;
use super::session::{Pending, PulsarSession};
use super::wire::command::Body;
use super::wire::location::Outcome;
use super::wire::{self, Code};
use super::{Action, Context, FRAME_SLACK_BYTES, code_of, need};
use crate::catalog::members::{Member, PULSAR};
use crate::catalog::{Change, Right, Snapshot, Use, is_coordinator_topic};
use crate::protocol::session::Call;
use crate::types::error::quoted;
use crate::types::units::MIB;
use crate::types::{ErrorCode, NamespaceName, Refusal, ShardId, TopicName, crc32c};

/// The suffix of a shard's logical address. No client dials it, and the name never resolves in case
/// one tries.
const SHARD_DOMAIN: &str = ".geminga.invalid:6650";
const MAX_LIST_BYTES: usize = 8 * MIB;

pub fn shard_in(address: &str) -> Option<ShardId> {
    let host =
        address.split_once("://").map_or(address, |(_, rest)| rest).strip_suffix(SHARD_DOMAIN)?;
    host.strip_prefix("shard-")?.parse().ok().map(ShardId)
}

/// Where the topic is, or will be once a producer or a consumer has created it.
pub fn shard_of(catalog: &Snapshot, name: &TopicName) -> Result<ShardId, Refusal> {
    catalog.namespace(name.namespace())?;
    Ok(catalog
        .resolve(name)
        .map_or_else(|_| catalog.promised_shard(name), |found| found.partitions[0].shard))
}

/// The one partition that a producer or a consumer names. `None` if it must be created first.
pub fn find(
    name: &TopicName,
    may_create: bool,
    cx: &Context<'_>,
) -> Result<Option<Ledger>, Refusal> {
    let found = match cx.catalog.resolve(name) {
        Ok(found) => found,
        Err(_) if may_create => return cx.catalog.creation(name).map(|_| None),
        Err(missing) => return Err(missing),
    };
    if found.partitioned {
        return Err(Refusal::not_allowed(format!("topic {name} has partitions; name one of them")));
    }
    let ledger = Ledger::new(found.partitions[0].id, name.as_partition().map(|(_, index)| index));
    Ok(Some(if name.is_persistent() {
        ledger
    } else {
        Ledger { id: cx.settings.started_ms as i64, ..ledger }
    }))
}

pub fn creation(name: &TopicName, cx: &Context<'_>) -> Change {
    Change::EnsureTopic(name.clone(), Some(cx.catalog.promised_shard(name)))
}

pub(super) fn look_up(
    session: &mut PulsarSession,
    lookup: wire::Lookup,
    cx: &mut Context<'_>,
) -> Result<(), Refusal> {
    let request = need(lookup.request, "LOOKUP", "request_id")?;
    // A lookup that has already been redirected here is not redirected again.
    let stand_in = cx.catalog.stand_in().filter(|_| lookup.authoritative != Some(true));
    // No listener has a longer name.
    let named =
        lookup.listener.as_deref().map(|name| name.trim().chars().take(256).collect::<String>());
    let listener = named.filter(|name| !name.is_empty()).or_else(|| listener_of_port(cx));
    match wanted_shard(lookup, cx) {
        // Wait for an owner, since the Go client does not retry while it creates a producer or
        // a consumer.
        Ok(shard) if stand_in.is_none() && cx.catalog.owner(shard).is_err() => {
            let ticket = session.ticket(Pending::Lookup(request, shard, listener));
            cx.act(Action::Call { ticket, call: Call::AwaitOwner(shard) });
        }
        found => put_location(request, found, (stand_in, listener), cx),
    }
    Ok(())
}

/// In a cluster, the named listener on whose port the client has connected.
fn listener_of_port(cx: &Context<'_>) -> Option<String> {
    let port = cx.settings.listeners.first().and_then(|_| cx.driver.local_port())?;
    cx.settings.listeners.iter().find(|one| one.port == port).map(|one| one.name.clone())
}

/// The owner's URLs without and with TLS.
fn urls_of(owner: &Member, listener: Option<&str>) -> Result<[Option<String>; 2], Refusal> {
    let urls =
        PULSAR.map(|scheme| Some(format!("{scheme}://{}", owner.listener(scheme, listener)?)));
    match listener {
        // The C++ client gives up only on these words, and would otherwise retry until it times out.
        Some(name) if urls == [None, None] => Err(Refusal::new(
            ErrorCode::Unavailable,
            format!(
                "the broker do not have {} listener; give every broker the same --listeners",
                name.escape_debug()
            ),
        )),
        _ => Ok(urls),
    }
}

/// A client finds the transaction coordinators as the partitions of a topic, for which it needs no permission.
fn coordinator_topic(text: &str) -> Option<TopicName> {
    text.parse().ok().filter(is_coordinator_topic)
}

fn wanted_shard(lookup: wire::Lookup, cx: &mut Context<'_>) -> Result<ShardId, Refusal> {
    let topic = need(lookup.topic, "LOOKUP", "topic")?;
    if let Some(name) = coordinator_topic(&topic) {
        return shard_of(cx.catalog, &name);
    }
    super::authorized_topic(Some(&topic), "LOOKUP", Use::See, cx)
        .and_then(|name| shard_of(cx.catalog, &name))
}

pub fn put_location(
    request: u64,
    found: Result<ShardId, Refusal>,
    (stand_in, listener): (Option<Arc<Member>>, Option<String>),
    cx: &mut Context<'_>,
) {
    let outcome = if stand_in.is_some() { Outcome::Redirect } else { Outcome::Connect };
    let found = found.and_then(|shard| {
        let owner = stand_in.map_or_else(|| cx.catalog.owner(shard), |other| Ok(Some(other)))?;
        Ok((shard, owner.map(|owner| urls_of(&owner, listener.as_deref())).transpose()?))
    });
    let location = wire::Location { request, ..wire::Location::default() };
    cx.send(Body::Location(match found {
        // The address that the client started with may be any broker's.
        Ok((_, Some([url, tls_url]))) => wire::Location {
            url: url.or(tls_url.clone()),
            tls_url,
            outcome: outcome.into(),
            authoritative: Some(true),
            through_service_url: Some(false),
            ..location
        },
        // A single broker's client keeps the address that it has, whichever listener it names.
        Ok((shard, None)) => wire::Location {
            url: Some(format!("pulsar://shard-{shard}{SHARD_DOMAIN}")),
            tls_url: Some(format!("pulsar+ssl://shard-{shard}{SHARD_DOMAIN}")),
            outcome: Outcome::Connect.into(),
            authoritative: Some(true),
            through_service_url: Some(true),
            ..location
        },
        Err(refusal) => wire::Location {
            outcome: Outcome::Failed.into(),
            code: Some(code_of(&refusal).into()),
            message: Some(refusal.message),
            ..location
        },
    }));
}

pub(super) fn count_partitions(
    session: &mut PulsarSession,
    count: wire::CountPartitions,
    cx: &mut Context<'_>,
) -> Result<(), Refusal> {
    let request = need(count.request, "PARTITIONED_METADATA", "request_id")?;
    let may_create = count.may_create();
    if let Some(name) = coordinator_topic(count.topic()) {
        match cx.catalog.transaction_coordinator(0) {
            Some(_) => put_count(
                request,
                cx.catalog.resolve(&name).map(|found| found.partition_count()),
                cx,
            ),
            None => session.submit(
                Change::EnsureCoordinators,
                Pending::CountPartitions(request, name),
                cx,
            ),
        }
        return Ok(());
    }
    let name =
        super::authorized_topic(count.topic.as_deref(), "PARTITIONED_METADATA", Use::See, cx);
    let counted = match name.as_ref().map(|name| (name, cx.catalog.resolve(name))) {
        Ok((_, Ok(found))) => Ok(found.partition_count()),
        // Clients ask about names that they never use, so only partitioned topics are created
        // this early.
        Ok((name, Err(_))) if may_create => match cx.catalog.creation(name) {
            Ok(Some(_)) => {
                session.submit(
                    creation(name, cx),
                    Pending::CountPartitions(request, name.clone()),
                    cx,
                );
                return Ok(());
            }
            other => other.map(|_| 0),
        },
        Ok((_, Err(refusal))) => Err(refusal),
        Err(refusal) => Err(refusal.clone()),
    };
    put_count(request, counted, cx);
    Ok(())
}

pub fn put_count(request: u64, count: Result<u32, Refusal>, cx: &mut Context<'_>) {
    let (partitions, refusal) = (count.as_ref().ok().copied(), count.err());
    // `NotReady` here would make clients close the connection.
    let code = |refusal| {
        Some(code_of(refusal))
            .filter(|code| *code != Code::NotReady)
            .unwrap_or(Code::Persistence)
            .into()
    };
    cx.send(Body::PartitionCount(wire::PartitionCount {
        partitions,
        request,
        failed: refusal.is_some(),
        code: refusal.as_ref().map(code),
        message: refusal.map(|refusal| refusal.message),
    }));
}

/// The prefix that all topics matching the pattern share, within their namespace. Clients do the
/// matching themselves, each in its own regex dialect, so the list only has to include every match.
fn literal_prefix<'a>(pattern: &'a str, namespace: &str) -> &'a str {
    let path = pattern.split_once("://").map_or(pattern, |(_, path)| path);
    let local = path.strip_prefix(namespace).and_then(|rest| rest.strip_prefix('/'));
    let local = local.filter(|_| !pattern.contains(['|', '('])).unwrap_or_default();
    // A hyphen may begin `-partition-`, which is no part of a topic's own name.
    let end = local
        .find(|c: char| !c.is_ascii_alphanumeric() && !"-_".contains(c))
        .unwrap_or(local.len());
    let is_repeated = local[end..].starts_with(['?', '*', '{']);
    let prefix = &local[..end.saturating_sub(is_repeated.into())];
    let could_be_suffix =
        |at: &usize| "-partition-".starts_with(&prefix[*at..prefix.len().min(at + 11)]);
    &prefix[..(0..prefix.len()).find(could_be_suffix).unwrap_or(prefix.len())]
}

pub fn check_listable(namespace: &NamespaceName, cx: &mut Context<'_>) -> Result<(), Refusal> {
    super::authorize(Right::Namespace(namespace, Use::See), cx)?;
    cx.catalog.check_served(namespace)
}

/// The hash of a topic list. `names` must be sorted.
pub fn hash_of(names: &[String]) -> String {
    format!("{:08x}", crc32c(names.join(",").as_bytes()).swap_bytes())
}

fn listed(list: &wire::ListTopics, cx: &mut Context<'_>) -> Result<Vec<String>, Refusal> {
    let namespace =
        need(list.namespace.as_deref(), "GET_TOPICS_OF_NAMESPACE", "namespace")?.parse()?;
    check_listable(&namespace, cx)?;
    let persistent = match list.mode() {
        mode @ (0 | 1) => Some(mode == 0),
        2 => None,
        mode => return Err(Refusal::malformed(format!("{mode} is not a mode of listing topics"))),
    };
    names(&namespace, persistent, list.pattern(), cx, |_| true)
}

/// The sorted partition names of the topics that have the pattern's literal prefix and that `wants`
/// accepts.
pub fn names(
    namespace: &NamespaceName,
    persistent: Option<bool>,
    pattern: &str,
    cx: &Context<'_>,
    wants: impl Fn(&TopicName) -> bool,
) -> Result<Vec<String>, Refusal> {
    let text = &namespace.to_string();
    let mut names = Vec::new();
    let mut room = MAX_LIST_BYTES.min(cx.settings.max_message_bytes + FRAME_SLACK_BYTES / 2);
    for partition in cx.catalog.partitions_in(namespace, persistent, literal_prefix(pattern, text))
    {
        // Unwanted partitions count too, which bounds the work of matching.
        room = room.checked_sub(partition.name.len() + 3).ok_or_else(|| {
            let message = format!("the topics of {} do not fit one frame; start the pattern with more plain characters", quoted(text));
            Refusal::new(ErrorCode::TooLarge, message)
        })?;
        names.extend(wants(&partition.topic).then(|| partition.name.to_string()));
    }
    names.sort_unstable();
    Ok(names)
}

pub fn list_topics(list: wire::ListTopics, cx: &mut Context<'_>) -> Result<(), Refusal> {
    let request = need(list.request, "GET_TOPICS_OF_NAMESPACE", "request_id")?;
    match listed(&list, cx) {
        Ok(topics) => {
            let hash = hash_of(&topics);
            let changed = list.known_hash() != hash;
            let topics = if changed { topics } else { Vec::new() };
            cx.send(Body::TopicList(wire::TopicList {
                request,
                topics,
                filtered: false,
                hash,
                changed,
            }));
        }
        Err(refusal) => cx.refuse(request, refusal),
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_prefix_leaves_out_no_topic_that_matches() {
        for (pattern, prefix) in [
            ("persistent://a/b/orders-eu.*", "orders-eu"),
            ("a/b/orders-.*", "orders"),
            ("a/b/orders?", "order"),
            ("a/b/orders-partition-1", "orders"),
            ("a/b/orders-part.*", "orders"),
            ("a/b/x|a/b/y", ""),
            ("(?i)a/b/x", ""),
            ("a/b/*", ""),
            ("a/./x", ""),
        ] {
            assert_eq!(literal_prefix(pattern, "a/b"), prefix, "{pattern}");
        }
    }
}
