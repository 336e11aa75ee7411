//! Dead letters for a dead-letter exchange, which are routed like any other message and so may reach several
//! partitions, or none.

use std::collections::BTreeMap;
use std::ops::Range;

use super::policy::DeadLetterExchange;
use crate::engine::context::cache::Readable;
use crate::engine::producers::internal::{Directory, Endpoint};
use crate::engine::producers::routes::{Labels, RouteFinder};
use crate::engine::subscriptions::dispatch::Bookmark;
use crate::format::batch::MessageView;
use crate::format::dead_letter::Reason;
use crate::format::forwarded::{ForwardedEntry, Stream};
use crate::format::republished::{Death, EntryBuilder, Letter};
use crate::routing::{Destination, names};
use crate::types::{ErrorCode, Offset, PartitionId, Refusal};

/// The cost of making one letter, as an equivalent number of bytes copied.
const LETTER_COST: usize = 512;

/// Gathers one round of a subscription's dead letters.
pub struct LetterRouter<'a> {
    exchange: &'a DeadLetterExchange,
    directory: &'a dyn Directory,
    source: PartitionId,
    time_ms: u64,
    /// `None` for the default exchange, and for an exchange that does not exist.
    router: Option<PartitionId>,
    finder: RouteFinder,
    bookmark: Bookmark,
    copies: BTreeMap<PartitionId, EntryBuilder>,
    /// The letters that no binding has taken.
    pub unroutable: u64,
    /// The letters whose every copy would have entered a loop.
    pub looped: u64,
}

fn unless_missing(outcome: Result<Endpoint, Refusal>) -> Result<Option<Endpoint>, Refusal> {
    match outcome {
        Err(refusal) if refusal.code == ErrorCode::NotFound => Ok(None),
        outcome => outcome.map(Some),
    }
}

impl<'a> LetterRouter<'a> {
    pub fn new(
        exchange: &'a DeadLetterExchange,
        directory: &'a dyn Directory,
        source: PartitionId,
        time_ms: u64,
    ) -> Result<Self, Refusal> {
        let to = exchange
            .router
            .clone()
            .map(|topic| Destination { topic, author: exchange.author.clone() });
        let router =
            match to.map(|to| unless_missing(directory.endpoint(source, &to))).transpose()? {
                Some(Some(Endpoint::Router(router))) => Some(router),
                _ => None,
            };
        let (finder, bookmark, copies) = Default::default();
        Ok(Self {
            exchange,
            directory,
            source,
            time_ms,
            router,
            finder,
            bookmark,
            copies,
            unroutable: 0,
            looped: 0,
        })
    }

    /// Adds letters for a prefix of the messages `run`, which are numbered from `sequence`, until `work_bytes` has
    /// reached `most_bytes`. Returns the offset reached.
    pub(super) fn add(
        &mut self,
        readable: Readable<'_>,
        (run, sequence): (Range<Offset>, u64),
        reason: Reason,
        (work_bytes, most_bytes): (&mut usize, usize),
    ) -> Result<Offset, Refusal> {
        let death = self.death(reason);
        let (mut bookmark, mut outcome, start) = (self.bookmark, Ok(()), run.start);
        let end = bookmark.walk(readable, run, |offset, message| {
            let letter = Letter::new(&death, readable.entry.header.layout, message);
            outcome = self
                .copy(&letter, Some(sequence + (offset - start)))
                .map(|bytes| *work_bytes += bytes);
            outcome.is_ok() && *work_bytes < most_bytes
        });
        self.bookmark = bookmark;
        outcome.map(|()| end)
    }

    /// Adds letters for an entry of a sliceable layout that a full queue has refused.
    pub fn add_refused(&mut self, entry: &ForwardedEntry) -> Result<(), Refusal> {
        let (death, mut rest) = (self.death(Reason::Overflow), &entry.body[..]);
        while let Some(message) = MessageView::take(&mut rest) {
            self.copy(&Letter::new(&death, entry.layout, &message), None)?;
        }
        Ok(())
    }

    fn death(&self, reason: Reason) -> Death<'a> {
        let DeadLetterExchange { name, routing_key, queue, .. } = self.exchange;
        let (partition, time_ms) = (self.source, self.time_ms);
        Death {
            partition,
            queue,
            reason,
            time_ms,
            exchange: name,
            routing_key: routing_key.as_deref(),
        }
    }

    /// Returns the work done.
    fn copy(&mut self, letter: &Letter, sequence: Option<u64>) -> Result<usize, Refusal> {
        letter.with_labels(|message, more_keys| self.route(message, more_keys))?;
        let (found, mut work_bytes) =
            (&mut self.finder.found, std::mem::take(&mut self.finder.work_bytes));
        let is_routed = !found.is_empty();
        found.retain(|(partition, _)| !letter.has_passed(*partition));
        self.unroutable += u64::from(!is_routed);
        self.looped += u64::from(is_routed && found.is_empty());
        let mut outgoing = letter.outgoing(found.len());
        for (partition, rules) in found {
            // After a change of the bindings, a letter that is sent again may reach a partition for the first time.
            outgoing.number = sequence.zip(Some(Stream { id: *rules, since: 0 }));
            work_bytes += self.copies.entry(*partition).or_default().push(&outgoing);
        }
        Ok(work_bytes + LETTER_COST)
    }

    fn route(&mut self, message: &MessageView<'_>, more_keys: &[&[u8]]) -> Result<(), Refusal> {
        if let Some(router) = self.router {
            let labels = Labels { more_keys, ..Labels::of(message, 0) };
            return self.finder.find(self.directory, router, &labels).map(drop);
        }
        let (DeadLetterExchange { router, namespace, author, .. }, found) =
            (self.exchange, &mut self.finder.found);
        found.clear();
        let keys = message.key.iter().chain(more_keys).filter(|_| router.is_none());
        for name in keys.filter_map(|key| str::from_utf8(key).ok()) {
            let to =
                Destination { topic: names::queue_topic(namespace, name), author: author.clone() };
            if let Some(Endpoint::Topic(all)) =
                unless_missing(self.directory.endpoint(self.source, &to))?
            {
                found.push((all[0], 0));
            }
            self.finder.work_bytes += LETTER_COST;
        }
        found.sort_unstable();
        found.dedup();
        Ok(())
    }

    pub fn finish(self) -> BTreeMap<PartitionId, Vec<ForwardedEntry>> {
        self.copies.into_iter().map(|(partition, entries)| (partition, entries.finish())).collect()
    }
}
