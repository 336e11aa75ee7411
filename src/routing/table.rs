//! A router's table. Cores share a table and never change it, so a change makes a new table.
//!
//! To make that cheap, the bindings are in a few layers, each much smaller than the one before.
//! A new table shares the large layers with the old table. It rebuilds a layer only when the next
//! layer has caught up with it, or when half of its bindings have been removed.

use std::sync::Arc;

use rpds::{HashTrieMapSync, HashTrieSetSync};

use super::layer::{Layer, Position};
use super::{Binding, Destination, Kind, MAX_KEY_BYTES, Matches, Target, Unroutable};
use crate::format::batch::MessageView;
use crate::types::{ErrorCode, KeyHash, Refusal, TopicName, key_hash};

/// How many times larger a layer is than the next. A message is matched against every layer.
const LAYER_RATIO: usize = 8;
/// A layer below this size is always rebuilt, so that most routers have only one layer.
const MIN_LAYER_BINDINGS: usize = 128;
/// A target has its layer's number above this many bits, and a position in the layer below them.
const POSITION_BITS: u32 = 28;
const ALTERNATE: Target = Target::MAX;

#[derive(Clone, Debug)]
struct LiveLayer {
    layer: Arc<Layer>,
    removed: HashTrieSetSync<Position>,
}

impl LiveLayer {
    fn count(&self) -> usize {
        self.layer.bindings.len() - self.removed.size()
    }

    fn bindings(&self) -> impl Iterator<Item = Arc<Binding>> {
        let all = (0..).zip(&self.layer.bindings);
        all.filter(|(position, _)| !self.removed.contains(position)).map(|(_, one)| one.clone())
    }

    fn position_of(&self, binding: &Arc<Binding>) -> Option<Position> {
        let position = self.layer.bindings.binary_search(binding).ok()? as Position;
        (!self.removed.contains(&position)).then_some(position)
    }
}

/// The bindings to one topic.
#[derive(Clone, Copy, Debug, Default)]
struct Bound {
    count: usize,
    /// The exclusive or of their fingerprints.
    fingerprint: u64,
}

/// A router's bindings, arranged so that a message costs about the same however many there are.
#[derive(Clone, Debug)]
pub struct Table {
    kind: Kind,
    layers: Vec<LiveLayer>,
    unroutable: Unroutable,
    pub key_hash: KeyHash,
    /// The property that a consistent-hash router hashes in place of the key.
    pub hashed_property: Option<String>,
    topics: HashTrieMapSync<TopicName, Bound>,
    /// One plus the sum of the topics' fingerprints. Every binding decides what the alternate topic
    /// gets.
    alternate_fingerprint: u64,
}

impl Table {
    pub fn new(
        kind: Kind,
        unroutable: &Unroutable,
        key_hash: KeyHash,
        bindings: impl IntoIterator<Item = impl Into<Arc<Binding>>>,
    ) -> Self {
        let (layers, topics, unroutable) = (Vec::new(), Default::default(), unroutable.clone());
        let empty = Self {
            kind,
            layers,
            unroutable,
            key_hash,
            hashed_property: None,
            topics,
            alternate_fingerprint: 1,
        };
        empty.changed(&[], bindings.into_iter().map(Into::into).collect())
    }

    /// A table without the bindings in `removed`, and then with those in `added`.
    pub fn changed(&self, removed: &[Arc<Binding>], mut added: Vec<Arc<Binding>>) -> Self {
        let mut table = self.clone();
        for binding in removed {
            let mut layers = table.layers.iter_mut();
            let found = layers.find_map(|one| Some((one.position_of(binding)?, &mut one.removed)));
            if let Some((position, removed)) = found {
                removed.insert_mut(position);
                table.count(binding, -1);
            }
        }
        added.iter().for_each(|binding| table.count(binding, 1));
        let first_sparse = table.layers.iter().position(|one| one.removed.size() > one.count());
        let sparse = table.layers.drain(first_sparse.unwrap_or(table.layers.len())..);
        sparse.for_each(|one| added.extend(one.bindings()));
        while let Some(small) = table.layers.pop_if(|last| {
            !added.is_empty() && last.count() < (LAYER_RATIO * added.len()).max(MIN_LAYER_BINDINGS)
        }) {
            added.extend(small.bindings());
        }
        if !added.is_empty() {
            let layer = Layer::new(self.kind, added).into();
            table.layers.push(LiveLayer { layer, removed: Default::default() });
        }
        table
    }

    /// Updates a topic's totals for a binding that is added (1) or removed (-1).
    fn count(&mut self, binding: &Binding, change: isize) {
        let topic = binding.to.topic.whole();
        let old = self.topics.get(&topic).copied().unwrap_or_default();
        let count = old.count.wrapping_add_signed(change);
        let fingerprint = old.fingerprint ^ binding.fingerprint();
        self.alternate_fingerprint =
            self.alternate_fingerprint.wrapping_sub(old.fingerprint).wrapping_add(fingerprint);
        match count {
            0 => _ = self.topics.remove_mut(&topic),
            _ => self.topics.insert_mut(topic, Bound { count, fingerprint }),
        }
    }

    pub fn alternate(&self) -> Option<Target> {
        matches!(self.unroutable, Unroutable::Alternate(_)).then_some(ALTERNATE)
    }

    pub fn refuses_unroutable(&self) -> bool {
        self.unroutable == Unroutable::Refuse
    }

    pub fn destination(&self, target: Target) -> &Destination {
        match &self.unroutable {
            Unroutable::Alternate(to) if target == ALTERNATE => to,
            _ => {
                let layer = &self.layers[(target >> POSITION_BITS) as usize].layer;
                &layer.bindings[(target % (1 << POSITION_BITS)) as usize].to
            }
        }
    }

    fn is_alternate(&self, topic: &TopicName) -> bool {
        matches!(&self.unroutable, Unroutable::Alternate(to) if to.topic.whole() == *topic)
    }

    /// Whether any message could be copied to the topic.
    pub fn copies_to(&self, topic: &TopicName) -> bool {
        self.topics.contains_key(topic) || self.is_alternate(topic)
    }

    /// A hash that changes whenever a message that was routed elsewhere could now be routed to a
    /// partition of the target.
    pub fn fingerprint(&self, target: Target, partitions: usize) -> u64 {
        let topic = self.destination(target).topic.whole();
        let rules = match self.topics.get(&topic) {
            Some(bound) if !self.is_alternate(&topic) && self.kind != Kind::ConsistentHash => {
                bound.fingerprint
            }
            _ => self.alternate_fingerprint,
        };
        rules.wrapping_add((partitions as u64) << 8 | self.key_hash as u64)
    }

    /// Whether matching needs a message's key or properties.
    pub fn reads_labels(&self) -> bool {
        self.kind != Kind::Fanout
    }

    pub fn reads_properties(&self) -> bool {
        self.kind == Kind::Headers || self.hashed_property.is_some()
    }

    /// Finds a message's targets. A message without a key is matched as if its key were empty.
    pub fn find(&self, message: &MessageView<'_>, found: &mut Matches) -> Result<(), Refusal> {
        found.targets.clear();
        if self.kind == Kind::ConsistentHash {
            return self.find_by_hash(message, found);
        }
        let key_bytes = message.key.unwrap_or_default().len();
        if self.kind == Kind::Topic && key_bytes > MAX_KEY_BYTES {
            let message = format!(
                "a topic router takes keys of up to {MAX_KEY_BYTES} bytes, and one has {key_bytes}"
            );
            return Err(Refusal::new(ErrorCode::Unroutable, message));
        }
        for (number, LiveLayer { layer, removed }) in (0..).zip(&self.layers) {
            layer.find(message, found)?;
            let live =
                found.positions.iter().filter(|at| removed.is_empty() || !removed.contains(at));
            let target = |at: &Position| layer.first_with_destination[*at as usize];
            found.targets.extend(live.map(|at| number << POSITION_BITS | target(at)));
            found.steps += found.positions.len();
        }
        found.targets.sort_unstable();
        found.targets.dedup();
        Ok(())
    }

    fn find_by_hash(&self, message: &MessageView<'_>, found: &mut Matches) -> Result<(), Refusal> {
        let hashed = match &self.hashed_property {
            Some(name) => message.property(name).map(str::as_bytes),
            None => message.key,
        };
        let hash = key_hash(hashed.unwrap_or_default());
        found.spend(self.layers.iter().map(|one| one.layer.bindings.len()).sum())?;
        let scores = (0..).zip(&self.layers).flat_map(|(number, LiveLayer { layer, removed })| {
            let live =
                layer.scores(hash).filter(|(at, _)| removed.is_empty() || !removed.contains(at));
            live.map(move |(at, score)| (number << POSITION_BITS | at, score))
        });
        found.targets.extend(
            scores.min_by(|one, other| one.1.total_cmp(&other.1)).map(|(target, _)| target),
        );
        Ok(())
    }
}
