//! Routers: their bindings, and the matching that chooses a message's destination topics. Nothing
//! here does I/O or sends the copies.

mod layer;
pub mod names;
mod table;
#[cfg(test)]
mod tests;
mod words;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::hash::Hasher;

use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use crate::auth::Author;
use crate::types::{ErrorCode, Refusal, TopicName};
use layer::Position;
pub use table::Table;

/// The longest routing key, as in AMQP.
const MAX_KEY_BYTES: usize = 255;
const MAX_HEADERS: usize = 16;
const MAX_ARGUMENTS_BYTES: usize = 8 << 10;
/// The work limit for matching one message. Only tens of thousands of bindings that all partly
/// match the message come near the limit.
const MAX_STEPS: usize = 250_000;

/// A topic or a router that the broker copies messages to, and the author whose permissions the copies use.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Destination {
    pub topic: TopicName,
    pub author: Author,
}

/// How a router matches bindings, as with AMQP's exchange types.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Direct,
    Fanout,
    Topic,
    Headers,
    /// Each message takes one binding, by a hash of its key. A binding's key is its weight.
    #[serde(rename = "consistent-hash")]
    ConsistentHash,
}

/// What becomes of a message that no binding matches.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Unroutable {
    #[default]
    Drop,
    Refuse,
    Alternate(Destination),
}

/// Which messages a binding takes. The admin API uses these names too.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct Rule {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub key: Option<String>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub headers: BTreeMap<String, String>,
    /// Whether one matching header is enough, rather than all.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub match_any: bool,
    /// Headers that match whatever their value is.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub present: BTreeSet<String>,
    /// The arguments of a binding that an AMQP client has made, as a JSON object. Such a binding may have a key and
    /// arguments that its router does not read, and that only tell it from other bindings.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub arguments: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Binding {
    pub rule: Rule,
    pub to: Destination,
}

impl Binding {
    /// A hash of its rule and its topic.
    fn fingerprint(&self) -> u64 {
        let mut hasher = mur3::Hasher128::with_seed(0);
        let Rule { key, headers, match_any, present, arguments } = &self.rule;
        let texts = headers
            .iter()
            .flat_map(|(name, value)| [name, value])
            .chain(key)
            .chain(present)
            .chain(arguments);
        for text in texts.map(String::as_str).chain([self.to.topic.local()]) {
            hasher.write(text.as_bytes());
            hasher.write(&[0xff, u8::from(*match_any)]);
        }
        hasher.finish()
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(["direct", "fanout", "topic", "headers", "consistent-hash"][*self as usize])
    }
}

impl Rule {
    fn header_count(&self) -> usize {
        self.headers.len() + self.present.len()
    }

    /// A binding's weight on a consistent-hash router.
    fn weight(&self) -> Option<u32> {
        self.key.as_ref()?.parse().ok().filter(|weight| *weight > 0)
    }

    pub fn check(&self, kind: Kind) -> Result<(), Refusal> {
        let has_headers = self.header_count() > 0;
        let pairs = self.headers.iter().flat_map(|(name, value)| [name, value]);
        let mut texts = self.key.iter().chain(&self.present).chain(pairs);
        let is_mixed = |word: &str| word.len() > 1 && word.contains(['*', '#']);
        let problem = match (kind, &self.key) {
            _ if self.header_count() > MAX_HEADERS => &format!("may have {MAX_HEADERS} headers"),
            _ if texts.any(|text| text.len() > MAX_KEY_BYTES) => {
                &format!("takes texts of up to {MAX_KEY_BYTES} bytes")
            }
            (Kind::ConsistentHash, _) if self.weight().is_none() => {
                "needs a whole number above 0 as its key, which is its weight"
            }
            _ if self.arguments.as_ref().is_some_and(|json| json.len() > MAX_ARGUMENTS_BYTES) => {
                &format!("takes arguments of up to {MAX_ARGUMENTS_BYTES} bytes")
            }
            _ if self.arguments.is_some() => return Ok(()),
            (Kind::Direct | Kind::Topic, None) => "needs a key",
            (Kind::Fanout | Kind::Headers, Some(_)) => "takes no key",
            (Kind::Headers, _) if !has_headers => "needs a header",
            _ if kind != Kind::Headers && (has_headers || self.match_any) => "takes no headers",
            (Kind::Topic, Some(key)) if key.split('.').any(is_mixed) => {
                "takes * and # only as whole words, as in orders.*.paid"
            }
            _ => return Ok(()),
        };
        Err(Refusal::bad_setting(format!("a binding of a {kind} router {problem}")))
    }
}

/// A destination in one table. Several targets can have the same destination.
pub type Target = u32;
type ByText<T> = HashMap<Box<[u8]>, T>;

/// The result of matching a message, with buffers that the next match reuses.
#[derive(Default)]
pub struct Matches {
    /// The matching targets, sorted and without duplicates.
    pub targets: Vec<Target>,
    /// The work of the matches so far. Set it to zero for each message.
    pub steps: usize,
    /// The matching bindings of one layer.
    positions: Vec<Position>,
    lists: [Vec<u32>; 2],
}

impl Matches {
    fn spend(&mut self, steps: usize) -> Result<(), Refusal> {
        self.steps += steps;
        if self.steps <= MAX_STEPS {
            return Ok(());
        }
        let message = format!(
            "routing a message would take over {MAX_STEPS} steps; give the router fewer bindings that overlap"
        );
        Err(Refusal::new(ErrorCode::Unroutable, message))
    }
}
