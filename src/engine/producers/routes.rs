//! Finds the partitions that get a copy of a message, through a router and any routers that are bound to it.

use std::collections::hash_map;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};

use super::internal::{Directory, Endpoint};
use crate::format::batch::MessageView;
use crate::routing::{Matches, Table, Target, names};
use crate::types::error::quoted;
use crate::types::{ErrorCode, PartitionId, Refusal};

/// The most routers that one message may pass through.
const MAX_ROUTERS: usize = 1000;
/// The costs of a step of matching and of a lookup in the catalog, as equivalent numbers of bytes copied.
const STEP_COST: usize = 64;
const LOOKUP_COST: usize = 2048;

/// What a message is routed by.
pub struct Labels<'a> {
    /// Only the key and the properties are read.
    pub message: &'a MessageView<'a>,
    /// A binding that matches one of these keys also matches the message.
    pub more_keys: &'a [&'a [u8]],
    /// False if the key and the properties are inside a batch that cannot be opened.
    pub are_readable: bool,
    /// Chooses the partition for a message without a key.
    pub spread: u32,
}

impl<'a> Labels<'a> {
    pub fn of(message: &'a MessageView<'a>, spread: u32) -> Self {
        Self { message, more_keys: &[], are_readable: true, spread }
    }
}

/// Remembers what it has looked up, so use a new one once the catalog has changed.
#[derive(Default)]
pub struct RouteFinder {
    tables: HashMap<PartitionId, Option<Arc<Table>>>,
    /// Each endpoint with the fingerprint of the rules that lead to it, or `None` if it has been deleted.
    endpoints: HashMap<(PartitionId, Target), Option<(Endpoint, u64)>>,
    matches: Matches,
    /// The routers that the message has yet to pass, each with the fingerprint of the way there.
    pending: Vec<(PartitionId, u64)>,
    reached: HashSet<PartitionId>,
    /// The last message's partitions, sorted and without duplicates. Each has a fingerprint that changes whenever a
    /// message that was routed elsewhere could now be routed there the same way.
    pub found: Vec<(PartitionId, u64)>,
    /// Whether a router has read the properties of any message so far.
    pub has_read_properties: bool,
    pub work_bytes: usize,
}

fn unroutable(message: impl Into<String>) -> Refusal {
    Refusal::new(ErrorCode::Unroutable, message)
}

impl RouteFinder {
    /// The number of lookups that are remembered.
    pub fn size(&self) -> usize {
        self.endpoints.len()
    }

    /// Sets [`RouteFinder::found`]. Returns whether a binding of `router` has matched.
    pub fn find(
        &mut self,
        directory: &dyn Directory,
        router: PartitionId,
        labels: &Labels<'_>,
    ) -> Result<bool, Refusal> {
        self.found.clear();
        self.pending.clear();
        self.reached.clear();
        self.matches.steps = 0;
        let outcome = self.pass(directory, (router, 0), labels).and_then(|is_matched| {
            while let Some(next) = self.pending.pop() {
                if next.0 == router || !self.reached.insert(next.0) {
                    continue;
                }
                if self.reached.len() >= MAX_ROUTERS {
                    return Err(unroutable(format!(
                        "a message may pass through {MAX_ROUTERS} routers"
                    )));
                }
                self.pass(directory, next, labels)?;
            }
            Ok(is_matched)
        });
        self.work_bytes += STEP_COST * (1 + self.matches.steps);
        self.found.sort_unstable();
        self.found.dedup_by_key(|(partition, _)| *partition);
        outcome
    }

    /// Passes the message through one router, and returns whether one of its bindings has matched.
    fn pass(
        &mut self,
        directory: &dyn Directory,
        (router, way): (PartitionId, u64),
        labels: &Labels<'_>,
    ) -> Result<bool, Refusal> {
        let Self {
            tables,
            endpoints,
            matches,
            pending,
            found,
            has_read_properties,
            work_bytes,
            ..
        } = self;
        let Some(table) = tables.entry(router).or_insert_with(|| directory.table(router)) else {
            return Ok(false);
        };
        if !labels.are_readable && table.reads_labels() {
            return Err(unroutable(
                "the router cannot read the keys and properties in a batch that is encrypted, damaged or larger than a message may be; turn batching off",
            ));
        }
        *has_read_properties |= table.reads_properties();
        let (key, mut hash) = (labels.message.key, None);
        // Returns whether the target exists.
        let mut follow = |target: Target| {
            if let hash_map::Entry::Vacant(unknown) = endpoints.entry((router, target)) {
                let endpoint = match directory.endpoint(router, table.destination(target)) {
                    Err(refusal) if refusal.code == ErrorCode::NotFound => None,
                    outcome => Some(outcome?),
                };
                let count = if let Some(Endpoint::Topic(all)) = &endpoint { all.len() } else { 0 };
                *work_bytes += LOOKUP_COST + 8 * count;
                unknown.insert(endpoint.map(|one| (one, table.fingerprint(target, count))));
            }
            let Some((endpoint, rules)) = &endpoints[&(router, target)] else { return Ok(false) };
            let way = way.rotate_left(7).wrapping_add(*rules);
            match endpoint {
                Endpoint::Router(next) => pending.push((*next, way)),
                Endpoint::Topic(all) if all.len() == 1 => found.push((all[0], way)),
                Endpoint::Topic(all) => {
                    let hash = hash.get_or_insert_with(|| {
                        key.map_or(labels.spread, |key| table.key_hash.of(key))
                    });
                    found.push((all[*hash as usize % all.len()], way));
                }
            }
            Ok::<_, Refusal>(true)
        };
        let mut is_matched = false;
        for key in [key].into_iter().chain(labels.more_keys.iter().copied().map(Some)) {
            table.find(&MessageView { key, ..*labels.message }, matches)?;
            for target in &matches.targets {
                is_matched |= follow(*target)?;
            }
        }
        let lost = match table.alternate() {
            _ if is_matched => return Ok(true),
            Some(target) if follow(target)? => return Ok(false),
            // As in RabbitMQ, an alternate exchange need not exist.
            Some(target) if names::is_exchange(&table.destination(target).topic) => {
                return Ok(false);
            }
            Some(_) => ", and its alternate topic has been deleted",
            None if table.refuses_unroutable() => "",
            None => return Ok(false),
        };
        let key = key.map_or("no key".into(), |key| {
            format!("the key {}", quoted(&String::from_utf8_lossy(&key[..key.len().min(400)])))
        });
        Err(unroutable(format!(
            "the router has no binding for a message with {key}{lost}; add one with `geminga routers bind`"
        )))
    }
}
