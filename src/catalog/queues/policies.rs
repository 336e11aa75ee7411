//! RabbitMQ's policies, which give arguments to queues and exchanges by their names, and a virtual host's default type of
//! queue.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::arguments::{QUEUE_ARGUMENTS, TYPE, check_size};
use super::{Arguments, Pattern, QueueOptions, QueueRecord, QueueType};
use crate::types::error::quoted;
use crate::types::{ErrorCode, Refusal};

const MAX_POLICIES: usize = 256;
const ALTERNATE: &str = "alternate-exchange";

/// The keys of a policy that have an effect on queues. With `x-` before it, a key is the queue's argument.
const KEYS: [&str; 10] = [
    "message-ttl",
    "expires",
    "max-length",
    "max-length-bytes",
    "overflow",
    "dead-letter-exchange",
    "dead-letter-routing-key",
    "consumer-timeout",
    "delivery-limit",
    "max-age",
];
/// The beginnings of the keys that only tune RabbitMQ.
const HINTS: [&str; 9] = [
    "ha-",
    "queue-mode",
    "queue-version",
    "queue-master-locator",
    "queue-leader-locator",
    "max-in-memory-",
    "dead-letter-strategy",
    "target-group-size",
    "stream-",
];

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

fn has_key(kind: QueueType, key: &str) -> bool {
    let argument = QUEUE_ARGUMENTS.iter().find(|(name, _)| name.strip_prefix("x-") == Some(key));
    argument.is_none_or(|(_, kinds)| kinds.contains(&kind))
}

impl Policy {
    /// As in RabbitMQ, a policy is not for a queue whose type lacks one of its keys.
    fn is_for(&self, kind: Option<QueueType>) -> bool {
        let fits = |kind| self.definition.keys().all(|key| has_key(kind, key));
        kind.is_none_or(fits)
            && match self.applies_to {
                AppliesTo::All => true,
                AppliesTo::Exchanges => kind.is_none(),
                AppliesTo::Queues => kind.is_some(),
                AppliesTo::ClassicQueues => kind == Some(QueueType::Classic),
                AppliesTo::QuorumQueues => kind == Some(QueueType::Quorum),
                AppliesTo::Streams => kind == Some(QueueType::Stream),
            }
    }

    /// Checks the pattern and the values, and returns the keys that are not supported.
    pub fn check(&self) -> Result<Vec<&str>, Refusal> {
        Pattern::new(&self.pattern)?;
        if self.name.len() > 255 || self.definition.is_empty() {
            return Err(Refusal::bad_setting(
                "a policy needs a definition, and a name of at most 255 bytes",
            ));
        }
        for kind in QueueType::ALL {
            let mut arguments = self.over(&Arguments::new(), kind);
            arguments.insert(TYPE.into(), serde_json::json!(kind));
            QueueOptions::parse(&arguments)?;
        }
        check_size(&self.definition)?;
        let is_known = |key: &&str| {
            *key == ALTERNATE
                || KEYS.contains(key)
                || HINTS.iter().any(|hint| key.starts_with(hint))
        };
        Ok(self.definition.keys().map(String::as_str).filter(|key| !is_known(key)).collect())
    }

    /// A queue's arguments under the policy. Of two limits the lower applies, and otherwise the queue's own argument.
    fn over(&self, own: &Arguments, kind: QueueType) -> Arguments {
        let mut merged = own.clone();
        for (key, value) in self
            .definition
            .iter()
            .filter(|(key, _)| KEYS.contains(&key.as_str()) && has_key(kind, key))
        {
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

#[derive(Clone)]
pub enum PolicyChange {
    /// Adds a policy, or replaces the one of its name.
    Put(Policy),
    Delete(String),
    SetDefaultType(QueueType),
}

/// A namespace's policies, as they are stored.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Policies {
    policies: Vec<Policy>,
    /// The type of a durable queue that is declared without one.
    pub default_queue_type: QueueType,
    /// The pattern of each policy.
    #[serde(skip)]
    patterns: Vec<Pattern>,
}

impl Policies {
    pub const NONE: Self =
        Self { policies: Vec::new(), default_queue_type: QueueType::Classic, patterns: Vec::new() };

    /// Makes policies that have been read ready for use.
    pub fn compiled(self) -> Result<Self, Refusal> {
        let patterns = self
            .policies
            .iter()
            .map(|policy| Pattern::new(&policy.pattern))
            .collect::<Result<_, _>>()?;
        Ok(Self { patterns, ..self })
    }

    /// The policies to store after a change.
    pub(super) fn after(&self, change: PolicyChange) -> Result<Self, Refusal> {
        let mut next = Self { patterns: Vec::new(), ..self.clone() };
        let place = |name: &str| self.policies.iter().position(|policy| policy.name == name);
        match change {
            PolicyChange::Put(policy) => {
                policy.check()?;
                match place(&policy.name) {
                    Some(place) => next.policies[place] = policy,
                    None if next.policies.len() < MAX_POLICIES => next.policies.push(policy),
                    None => {
                        let message = format!("a namespace may have {MAX_POLICIES} policies");
                        return Err(Refusal::new(ErrorCode::LimitExceeded, message));
                    }
                }
            }
            PolicyChange::Delete(name) => {
                let missing =
                    || Refusal::not_found(format!("there is no policy {}", quoted(&name)));
                next.policies.remove(place(&name).ok_or_else(missing)?);
            }
            PolicyChange::SetDefaultType(kind) => next.default_queue_type = kind,
        }
        Ok(next)
    }

    pub fn all(&self) -> impl Iterator<Item = &Policy> {
        self.policies.iter()
    }

    /// The one policy that applies to a queue of this type, or with `None` to an exchange.
    pub fn find(&self, name: &str, kind: Option<QueueType>) -> Option<&Policy> {
        let matching = self
            .all()
            .zip(&self.patterns)
            .filter(|(policy, pattern)| policy.is_for(kind) && pattern.matches(name));
        matching.map(|(policy, _)| policy).max_by_key(|policy| policy.priority)
    }

    /// A queue's record under these policies, and the options that it then has.
    pub fn apply_to(&self, record: QueueRecord) -> Result<(QueueRecord, QueueOptions), Refusal> {
        let (own, policy) = (&record.arguments, self.find(&record.name, Some(record.kind)));
        let mut merged = policy.map_or_else(|| own.clone(), |policy| policy.over(own, record.kind));
        let options = QueueOptions::parse(&merged)?;
        merged.retain(|name, value| own.get(name) != Some(value));
        let QueueOptions { overflow, expires_ms, consumer_timeout_ms, .. } = options;
        let policy = policy.map(|policy| policy.name.clone());
        Ok((
            QueueRecord {
                policy,
                policy_arguments: merged,
                overflow,
                expires_ms,
                consumer_timeout_ms,
                ..record
            },
            options,
        ))
    }

    pub fn alternate_exchange(&self, name: &str) -> Option<&str> {
        self.find(name, None)?
            .definition
            .get(ALTERNATE)
            .and_then(Value::as_str)
            .filter(|name| !name.is_empty())
    }
}
