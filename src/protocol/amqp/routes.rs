//! Finds and authorizes the queues that a published message goes to. What it looks up is kept until the catalog
//! changes, so a message costs a hash lookup or two.

use foldhash::HashMap;

use super::exception::{ACCESS_REFUSED, Exception};
use super::handshake::Terms;
use crate::catalog::Use;
use crate::catalog::queues::{DELAYED_TYPE, QueueOverflow, described};
use crate::engine::RouterCounts;
use crate::engine::routes::{Labels, RouteFinder};
use crate::format::amqp::{Message, Properties, put_match_properties};
use crate::format::batch::MessageView;
use crate::protocol::session::{Action, Context};
use crate::routing::names;
use crate::types::{PartitionId, Refusal};

/// The most names of each kind that are remembered.
const MAX_NAMES: usize = 1024;
/// The most targets that are remembered while the connection is idle.
const MAX_IDLE_TARGETS: usize = 256;
/// The cost of a lookup in the catalog, as an equivalent number of bytes copied.
const LOOKUP_COST: usize = 4 << 10;

#[derive(Clone, Copy)]
struct Source {
    /// `None` for a built-in exchange without bindings.
    router: Option<PartitionId>,
    is_delayed: bool,
}

#[derive(Default)]
struct Lookups {
    revision: u64,
    exchanges: HashMap<Box<[u8]>, Source>,
    /// The queues that the default exchange has been asked for.
    queues: HashMap<Box<[u8]>, Option<PartitionId>>,
    overflows: HashMap<PartitionId, QueueOverflow>,
    finder: RouteFinder,
}

#[derive(Default)]
pub struct Routes {
    known: Lookups,
    /// The counts and the bytes of the messages that each router has not been told of.
    uncounted: HashMap<PartitionId, (RouterCounts, u64)>,
    /// The last message's partitions.
    pub found: Vec<PartitionId>,
}

fn remember<T>(names: &mut HashMap<Box<[u8]>, T>, name: &[u8], value: T) {
    if names.len() >= MAX_NAMES {
        names.clear();
    }
    names.insert(name.into(), value);
}

impl Routes {
    /// Sets [`Routes::found`], and returns whether the exchange delays messages.
    #[inline]
    pub fn find(
        &mut self,
        (message, properties): (&Message<'_>, &Properties<'_>),
        more_keys: &[&[u8]],
        terms: &Terms,
        cx: &mut Context<'_>,
    ) -> Result<bool, Exception> {
        let (directory, revision) = cx.driver.directory();
        if self.known.revision != revision {
            self.known = Lookups { revision, ..Lookups::default() };
        }
        self.found.clear();
        if message.exchange.is_empty() {
            for name in [message.routing_key].iter().chain(more_keys) {
                let queue = self.queue(name, terms, cx)?;
                self.found.extend(queue);
            }
            self.found.sort_unstable();
            self.found.dedup();
            return Ok(false);
        }
        let Source { router: Some(router), is_delayed } =
            self.exchange(message.exchange, terms, cx)?
        else {
            return Ok(false);
        };
        let (finder, mut texts) = (&mut self.known.finder, Vec::new());
        // Headers are converted only once some router has turned out to read them.
        let is_matched = loop {
            let has_properties = finder.has_read_properties;
            if has_properties {
                put_match_properties(&mut texts, properties);
            }
            let key = Some(message.routing_key).filter(|key| !key.is_empty());
            let view = MessageView { key, properties: &texts, ..MessageView::default() };
            let outcome = finder.find(
                directory,
                router,
                &Labels { more_keys, ..Labels::of(&view, spread(terms)) },
            );
            if has_properties == finder.has_read_properties {
                break cx.audited(outcome)?;
            }
        };
        cx.work_bytes += std::mem::take(&mut finder.work_bytes) + 8 * texts.len();
        self.found.extend(finder.found.iter().map(|(partition, _)| partition));
        let (counts, size_bytes) = self.uncounted.entry(router).or_default();
        let is_routed = is_matched || !self.found.is_empty();
        counts.add(RouterCounts {
            routed: is_routed.into(),
            unroutable: (!is_routed).into(),
            copies: self.found.len() as u64,
        });
        *size_bytes += message.size_bytes() as u64;
        Ok(is_delayed)
    }

    #[inline]
    fn queue(
        &mut self,
        name: &[u8],
        terms: &Terms,
        cx: &mut Context<'_>,
    ) -> Result<Option<PartitionId>, Refusal> {
        if let Some(known) = self.known.queues.get(name) {
            return Ok(*known);
        }
        let Ok(text) = str::from_utf8(name) else { return Ok(None) };
        let topic = names::queue_topic(&terms.namespace, text);
        cx.work_bytes += LOOKUP_COST;
        cx.audited(cx.catalog.admit(cx.principal, &topic, Use::Produce))?;
        let found = cx.catalog.topic(&topic).ok().filter(|_| !cx.catalog.is_router(&topic));
        let partition = found
            .and_then(|found| found.partition(spread(terms) % found.partition_count()))
            .map(|one| one.id);
        cx.actions.extend(partition.map(|id| Action::NoteUse(id, Use::Produce)));
        remember(&mut self.known.queues, name, partition);
        Ok(partition)
    }

    #[inline]
    fn exchange(
        &mut self,
        name: &[u8],
        terms: &Terms,
        cx: &mut Context<'_>,
    ) -> Result<Source, Exception> {
        if let Some(known) = self.known.exchanges.get(name) {
            return Ok(*known);
        }
        let (namespace, text) = (&terms.namespace, String::from_utf8_lossy(name));
        cx.work_bytes += LOOKUP_COST;
        cx.audited(cx.catalog.admit(
            cx.principal,
            &cx.catalog.exchange_router(namespace, &text),
            Use::Produce,
        ))?;
        let exchange = cx.catalog.exchange(namespace, &text)?;
        if exchange.record.is_internal {
            let what = described("exchange", namespace, &text);
            return Err(ACCESS_REFUSED.because(format!("cannot publish to internal {what}")));
        }
        let source = Source {
            router: exchange.partition,
            is_delayed: exchange.record.type_name == DELAYED_TYPE,
        };
        cx.actions.extend(source.router.map(|id| Action::NoteUse(id, Use::Produce)));
        remember(&mut self.known.exchanges, name, source);
        Ok(source)
    }

    #[inline]
    pub fn overflow(&mut self, partition: PartitionId, cx: &Context<'_>) -> QueueOverflow {
        let look_up =
            || cx.catalog.queue_record(partition).map(|record| record.overflow).unwrap_or_default();
        *self.known.overflows.entry(partition).or_insert_with(look_up)
    }

    pub fn has_uncounted(&self) -> bool {
        !self.uncounted.is_empty()
    }

    /// Tells the routers what has passed through them.
    pub fn report(&mut self, cx: &mut Context<'_>) {
        for (router, (counts, size_bytes)) in self.uncounted.drain() {
            cx.act(Action::CountRouted { router, counts, size_bytes });
        }
        if self.known.finder.size() > MAX_IDLE_TARGETS {
            self.known = Lookups::default();
        }
    }
}

/// A connection's messages without a key all go to one partition of a topic, and so keep their order.
fn spread(terms: &Terms) -> u32 {
    terms.user.connection.unwrap_or_default() as u32
}
