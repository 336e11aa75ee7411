//! Topic watchers: telling a pattern consumer at once when a matching topic is created, grows or is
//! deleted.
//!
//! A client subscribes to whatever its watcher reports, so here the broker must match the pattern
//! itself. A watcher that is refused costs its client only time, since the client then polls.

use std::collections::BTreeMap;
use std::sync::Arc;

use regex::Regex;

use super::Respond;
use super::wire::command::Body;
use super::{Action, Context, lookup, need, wire};
use crate::catalog::{TopicChange, TopicChanges};
use crate::protocol::pattern;
use crate::types::error::quoted;
use crate::types::units::KIB;
use crate::types::{NamespaceName, Refusal, TopicName};

const MAX_ON_CONNECTION: usize = 256;
const MAX_ON_BROKER: usize = 10_000;
/// More than any partition's full name takes in a frame.
const NAME_BYTES: usize = KIB;

struct Watcher {
    namespace: NamespaceName,
    pattern: Regex,
    /// The reference count of this `Arc` counts the broker's watchers.
    _counted: Arc<()>,
}

impl Watcher {
    /// As in Pulsar, the pattern must match the whole name, without its scheme and its partition's
    /// suffix.
    fn matches(&self, topic: &TopicName) -> bool {
        topic.is_persistent()
            && *topic.namespace() == self.namespace
            && self.pattern.is_match(&format!("{}/{}", self.namespace, topic.local()))
    }

    fn names_in(&self, changes: &[TopicChange]) -> Vec<String> {
        let matching = changes.iter().filter(|change| self.matches(&change.topic));
        matching.flat_map(|change| &change.partitions).map(|name| name.to_string()).collect()
    }
}

/// One connection's watchers, by the ids that its client has given them.
#[derive(Default)]
pub struct Watchers(BTreeMap<u64, Watcher>);

impl Watchers {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn open(&mut self, asked: wire::WatchTopics, cx: &mut Context<'_>) -> Result<(), Refusal> {
        let request = need(asked.request, "WATCH_TOPIC_LIST", "request_id")?;
        let id = need(asked.watcher, "WATCH_TOPIC_LIST", "watcher_id")?;
        self.0.remove(&id);
        match self.admit(&asked, cx) {
            Ok((watcher, topics)) => {
                self.0.insert(id, watcher);
                cx.act(Action::WatchTopics);
                let hash = lookup::hash_of(&topics);
                cx.send(Body::TopicsWatched(wire::TopicsWatched {
                    request,
                    watcher: id,
                    topics,
                    hash,
                }));
            }
            Err(refusal) => cx.refuse(request, refusal),
        }
        Ok(())
    }

    /// Returns the watcher, and the partitions that it matches now.
    fn admit(
        &self,
        asked: &wire::WatchTopics,
        cx: &mut Context<'_>,
    ) -> Result<(Watcher, Vec<String>), Refusal> {
        let namespace =
            need(asked.namespace.as_deref(), "WATCH_TOPIC_LIST", "namespace")?.parse()?;
        lookup::check_listable(&namespace, cx)?;
        let counted = cx.settings.watchers.clone();
        let most = (cx.settings.watcher_bytes / pattern::MAX_COMPILED_BYTES)
            .clamp(MAX_ON_CONNECTION, MAX_ON_BROKER);
        // The settings hold one reference, and this watcher another.
        let is_broker_full = Arc::strong_count(&counted) > most + 1;
        // A connection's first watcher is covered by the connection's own memory, so that other
        // clients cannot crowd it out.
        if self.0.len() >= MAX_ON_CONNECTION || (is_broker_full && !self.0.is_empty()) {
            return Err(Refusal::not_allowed(format!(
                "a connection may have {MAX_ON_CONNECTION} topic watchers, and this broker {most}; poll for topics instead"
            )));
        }
        let text = need(asked.pattern.as_deref(), "WATCH_TOPIC_LIST", "topics_pattern")?;
        let watcher = Watcher { namespace, pattern: compile(text)?, _counted: counted };
        let topics = lookup::names(&watcher.namespace, Some(true), text, cx, |topic| {
            watcher.matches(topic)
        })?;
        Ok((watcher, topics))
    }

    pub fn close(
        &mut self,
        asked: wire::UnwatchTopics,
        cx: &mut Context<'_>,
    ) -> Result<(), Refusal> {
        let request = need(asked.request, "WATCH_TOPIC_LIST_CLOSE", "request_id")?;
        self.0.remove(&need(asked.watcher, "WATCH_TOPIC_LIST_CLOSE", "watcher_id")?);
        cx.succeed(request);
        Ok(())
    }

    pub fn announce(&self, changes: &TopicChanges, cx: &mut Context<'_>) {
        let names_in_frame = (cx.settings.max_message_bytes / NAME_BYTES).max(1);
        for (&id, watcher) in &self.0 {
            let deleted = watcher.names_in(&changes.deleted);
            let added = watcher.names_in(&changes.added);
            if deleted.is_empty() && added.is_empty() {
                continue;
            }
            // Close the connection, as for any lost right. The client then reopens whatever it is
            // still allowed to use.
            if lookup::check_listable(&watcher.namespace, cx).is_err() {
                return cx.act(Action::Close);
            }
            let update = || wire::TopicsChanged { watcher: id, ..Default::default() };
            // Deletions go first, since a topic may have been deleted and created again.
            for names in deleted.chunks(names_in_frame) {
                cx.send(Body::TopicsChanged(wire::TopicsChanged {
                    deleted: names.into(),
                    ..update()
                }));
            }
            for names in added.chunks(names_in_frame) {
                cx.send(Body::TopicsChanged(wire::TopicsChanged {
                    added: names.into(),
                    ..update()
                }));
            }
        }
    }
}

fn compile(pattern: &str) -> Result<Regex, Refusal> {
    let schemeless = pattern.replacen("non-persistent://", "", 1).replacen("persistent://", "", 1);
    pattern::compile(&schemeless).ok_or_else(|| {
        let shown = quoted(pattern);
        Refusal::not_allowed(format!(
            "the broker cannot watch the pattern {shown}; poll for topics"
        ))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pattern_means_what_it_does_in_java_or_is_refused() {
        for (pattern, matching, other) in [
            (r"persistent://a/b/log-\d", "a/b/log-1", "a/b/log-12"),
            (r"a/b/[\w-]+\.x", "a/b/a_-1.x", "a/b/é.x"),
            (r"a/b/\Qa.b\E.", "a/b/a.bé", "a/b/axbé"),
            (r"a/b/x|a/b/y\\d", r"a/b/y\d", "a/b/xy"),
        ] {
            let compiled = compile(pattern).unwrap();
            assert!(compiled.is_match(matching) && !compiled.is_match(other), "{pattern}");
        }
        for pattern in ["a/b/(?!x).*", r"a/b/(x)\1", "a/b/(x{999}){999}", "a/b/\\"] {
            assert!(compile(pattern).is_err(), "{pattern}");
        }
    }
}
