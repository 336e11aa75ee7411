//! An immutable index of some of a router's bindings.

use std::collections::BTreeMap;
use std::sync::Arc;

use foldhash::HashMap;

use super::words::Patterns;
use super::{Binding, ByText, Destination, Kind, Matches};
use crate::format::batch::MessageView;
use crate::types::Refusal;

/// A binding's position in its layer.
pub type Position = u32;

#[derive(Debug)]
enum Index {
    Fanout,
    Direct(ByText<Vec<Position>>),
    Topic(Patterns),
    /// The bindings that require each header, and those that require none.
    Headers(ByText<HeaderBindings>, Vec<Position>),
    /// Each binding's fingerprint and weight.
    ConsistentHash(Vec<(u64, f64)>),
}

/// The bindings that require a header of one name.
#[derive(Debug, Default)]
struct HeaderBindings {
    by_value: ByText<Vec<Position>>,
    any_value: Vec<Position>,
}

#[derive(Debug)]
pub struct Layer {
    /// The bindings in order, so that one can be found by a binary search.
    pub bindings: Vec<Arc<Binding>>,
    /// For each binding, the position of the first binding that has the same destination.
    pub first_with_destination: Vec<Position>,
    index: Index,
}

impl Layer {
    pub fn new(kind: Kind, mut bindings: Vec<Arc<Binding>>) -> Self {
        bindings.sort();
        let mut index = match kind {
            Kind::Fanout => Index::Fanout,
            Kind::Direct => Index::Direct(ByText::default()),
            Kind::Topic => Index::Topic(Patterns::default()),
            Kind::Headers => Index::Headers(ByText::default(), Vec::new()),
            Kind::ConsistentHash => Index::ConsistentHash(Vec::new()),
        };
        let mut firsts = BTreeMap::<&Destination, Position>::new();
        let mut first_with_destination = Vec::with_capacity(bindings.len());
        for (position, binding) in (0..).zip(&bindings) {
            first_with_destination.push(*firsts.entry(&binding.to).or_insert(position));
            let key = binding.rule.key.as_deref().unwrap_or_default().as_bytes();
            match &mut index {
                Index::Fanout => {}
                Index::Direct(by_key) => by_key.entry(key.into()).or_default().push(position),
                Index::Topic(patterns) => patterns.add(key, position),
                Index::Headers(by_name, unconditional) => {
                    let rule = &binding.rule;
                    for (name, value) in &rule.headers {
                        let by_value =
                            &mut by_name.entry(name.as_bytes().into()).or_default().by_value;
                        by_value.entry(value.as_bytes().into()).or_default().push(position);
                    }
                    for name in &rule.present {
                        by_name.entry(name.as_bytes().into()).or_default().any_value.push(position);
                    }
                    unconditional
                        .extend((rule.header_count() == 0 && !rule.match_any).then_some(position));
                }
                Index::ConsistentHash(weights) => {
                    weights.push((binding.fingerprint(), binding.rule.weight().unwrap_or(1).into()))
                }
            }
        }
        Self { bindings, first_with_destination, index }
    }

    /// Sets `found.positions` to the bindings that match the message.
    pub fn find(&self, message: &MessageView<'_>, found: &mut Matches) -> Result<(), Refusal> {
        let key = message.key.unwrap_or_default();
        found.positions.clear();
        match &self.index {
            Index::Fanout => found.positions.extend(0..self.bindings.len() as Position),
            Index::Direct(by_key) => found.positions.extend(by_key.get(key).into_iter().flatten()),
            Index::Topic(patterns) => patterns.find(key, found)?,
            Index::ConsistentHash(_) => {}
            Index::Headers(by_name, unconditional) => {
                // If two properties have the same name, the last value counts.
                let asked = message
                    .raw_properties()
                    .filter_map(|(name, value)| Some((name, (by_name.get(name)?, value))));
                let mut hits = Vec::new();
                for (named, value) in asked.collect::<HashMap<_, _>>().into_values() {
                    for bindings in named.by_value.get(value).into_iter().chain([&named.any_value])
                    {
                        found.spend(bindings.len())?;
                        hits.extend_from_slice(bindings);
                    }
                }
                hits.sort_unstable();
                let matching = hits.chunk_by(u32::eq).filter(|same| {
                    let rule = &self.bindings[same[0] as usize].rule;
                    rule.match_any || same.len() >= rule.header_count()
                });
                found
                    .positions
                    .extend(matching.map(|same| same[0]).chain(unconditional.iter().copied()));
            }
        }
        Ok(())
    }

    /// Each binding's score for a hash, on a consistent-hash router. The lowest wins. This is rendezvous hashing, so
    /// a change of one binding moves only the keys that the binding gains or loses.
    pub fn scores(&self, hash: u32) -> impl Iterator<Item = (Position, f64)> {
        let weights =
            if let Index::ConsistentHash(weights) = &self.index { &weights[..] } else { &[] };
        (0..).zip(weights).map(move |(position, (fingerprint, weight))| {
            let draw = mur3::murmurhash3_x86_32(&fingerprint.to_le_bytes(), hash);
            (position, -((f64::from(draw) + 0.5) / 2f64.powi(32)).ln() / weight)
        })
    }
}
