//! RabbitMQ's policies: arguments that queues and exchanges get by their names, as they are declared.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Arguments, Pattern, QueueOptions, QueueType};
use crate::types::Refusal;

pub const MAX_POLICIES: usize = 256;
const ALTERNATE: &str = "alternate-exchange";

/// The keys of a policy that have an effect, each with the types of queue that it is for. With `x-` before it, a key is
/// the queue's argument.
const KEYS: [(&str, &[QueueType]); 10] = {
    use QueueType::{Classic, Quorum, Stream};
    [
        ("message-ttl", &[Classic, Quorum]),
        ("expires", &[Classic, Quorum]),
        ("max-length", &[Classic, Quorum]),
        ("overflow", &[Classic, Quorum]),
        ("dead-letter-exchange", &[Classic, Quorum]),
        ("dead-letter-routing-key", &[Classic, Quorum]),
        ("consumer-timeout", &[Classic, Quorum]),
        ("delivery-limit", &[Quorum]),
        ("max-length-bytes", &[Stream]),
        ("max-age", &[Stream]),
    ]
};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum AppliesTo {
    #[default]
    All,
    Exchanges,
    Queues,
    ClassicQueues,
    QuorumQueues,
    Streams,
}

/// A policy as `definitions.json` has it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Policy {
    pub name: String,
    pub pattern: String,
    #[serde(default, rename = "apply-to")]
    pub applies_to: AppliesTo,
    #[serde(default)]
    pub priority: i64,
    pub definition: Arguments,
}

impl Policy {
    fn is_for(&self, kind: Option<QueueType>) -> bool {
        match self.applies_to {
            AppliesTo::All => true,
            AppliesTo::Exchanges => kind.is_none(),
            AppliesTo::Queues => kind.is_some(),
            AppliesTo::ClassicQueues => kind == Some(QueueType::Classic),
            AppliesTo::QuorumQueues => kind == Some(QueueType::Quorum),
            AppliesTo::Streams => kind == Some(QueueType::Stream),
        }
    }

    /// Checks the pattern and the values, and returns the keys that would have no effect on some of the queues.
    pub fn check(&self) -> Result<Vec<&str>, Refusal> {
        Pattern::new(&self.pattern)?;
        for kind in [QueueType::Classic, QueueType::Quorum, QueueType::Stream] {
            let own = Arguments::from_iter([("x-queue-type".into(), serde_json::json!(kind))]);
            QueueOptions::parse(&self.over(&own, kind))?;
        }
        let is_known = |key: &str| key == ALTERNATE || KEYS.iter().any(|(known, _)| *known == key);
        let limits_bytes =
            self.is_for(Some(QueueType::Classic)) || self.is_for(Some(QueueType::Quorum));
        let keys = self.definition.keys().map(String::as_str);
        Ok(keys
            .filter(|key| !is_known(key) || (*key == "max-length-bytes" && limits_bytes))
            .collect())
    }

    /// A queue's arguments under the policy. Of two limits the lower applies, and otherwise the queue's own argument.
    fn over(&self, own: &Arguments, kind: QueueType) -> Arguments {
        let mut merged = own.clone();
        for (key, _) in KEYS.iter().filter(|(_, kinds)| kinds.contains(&kind)) {
            let Some(value) = self.definition.get(*key) else { continue };
            let merged = merged.entry(format!("x-{key}")).or_insert_with(|| value.clone());
            if value.as_u64().is_some_and(|limit| merged.as_u64().is_none_or(|own| limit < own)) {
                *merged = value.clone();
            }
        }
        if !merged.contains_key("x-dead-letter-exchange")
            && !own.contains_key("x-dead-letter-routing-key")
        {
            merged.remove("x-dead-letter-routing-key");
        }
        merged
    }
}

/// A namespace's policies.
#[derive(Debug)]
pub struct Policies(Vec<(Policy, Pattern)>);

impl Policies {
    pub const NONE: Self = Self(Vec::new());

    pub fn new(policies: Vec<Policy>) -> Result<Self, Refusal> {
        policies
            .into_iter()
            .map(|policy| Pattern::new(&policy.pattern).map(|pattern| (policy, pattern)))
            .collect::<Result<_, _>>()
            .map(Self)
    }

    pub fn all(&self) -> impl Iterator<Item = &Policy> {
        self.0.iter().map(|(policy, _)| policy)
    }

    /// The one policy that applies to a queue of this type, or with `None` to an exchange.
    pub fn find(&self, name: &str, kind: Option<QueueType>) -> Option<&Policy> {
        let matching =
            self.0.iter().filter(|(policy, pattern)| policy.is_for(kind) && pattern.matches(name));
        matching.map(|(policy, _)| policy).max_by_key(|policy| policy.priority)
    }

    pub fn queue_arguments(&self, name: &str, kind: QueueType, own: &Arguments) -> Arguments {
        self.find(name, Some(kind)).map_or_else(|| own.clone(), |policy| policy.over(own, kind))
    }

    pub fn alternate_exchange(&self, name: &str) -> Option<&str> {
        self.find(name, None)?
            .definition
            .get(ALTERNATE)
            .and_then(Value::as_str)
            .filter(|name| !name.is_empty())
    }
}
