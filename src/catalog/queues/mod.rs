//! AMQP's queues and exchanges. A queue is a topic with one shared subscription, and an exchange is a router. The
//! records here hold only what those lack: how they were declared, and what ends their life.

mod arguments;
mod changes;
mod pattern;
mod policies;
#[cfg(test)]
mod tests;

use std::sync::Arc;

pub use arguments::{Arguments, MAX_TIME_MS, QueueOptions, binding_rule, parse_age};
pub use changes::{ExchangeDeclaration, QueueChange, QueueDeclaration};
pub use pattern::Pattern;
pub use policies::{Policies, Policy, PolicyChange};
use serde::{Deserialize, Serialize};

use super::Snapshot;
use crate::engine::queue::policy::DeadLetterExchange;
use crate::routing::names;
use crate::types::{ErrorCode, NamespaceName, PartitionId, Placement, Refusal, TopicName};

/// The subscription that a queue's consumers share.
pub const SUBSCRIPTION: &str = "amqp";
/// Clients may not declare a new name that starts with this.
pub const RESERVED_PREFIX: &str = "amq.";
pub const DELAYED_TYPE: &str = "x-delayed-message";
/// The exchanges that every virtual host has, with their types. Each is stored from its first binding on.
pub const BUILT_IN_EXCHANGES: [(&str, &str); 5] = [
    ("amq.direct", "direct"),
    ("amq.fanout", "fanout"),
    ("amq.headers", "headers"),
    ("amq.match", "headers"),
    ("amq.topic", "topic"),
];

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum QueueType {
    #[default]
    Classic,
    Quorum,
    /// A stream has no subscription, and its consumers are readers.
    Stream,
}

impl QueueType {
    const ALL: [Self; 3] = [Self::Classic, Self::Quorum, Self::Stream];
}

/// What a queue at its maximum length does with a new message.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum QueueOverflow {
    #[default]
    DropHead,
    RejectPublish,
    RejectPublishDlx,
}

/// One run of one broker.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Host {
    /// Zero for a single broker.
    pub member: u32,
    pub started_ms: u64,
}

/// The connection on whose behalf a queue is used.
#[derive(Clone, Copy, Debug)]
pub struct QueueUser {
    pub host: Host,
    /// `None` for a management call, which may use exclusive queues.
    pub connection: Option<u64>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct QueueRecord {
    pub name: String,
    pub is_durable: bool,
    pub is_auto_delete: bool,
    pub arguments: Arguments,
    /// The name of the policy that has added to the arguments.
    pub policy: Option<String>,
    /// The arguments that the policy has added or lowered.
    #[serde(skip_serializing_if = "Arguments::is_empty")]
    pub policy_arguments: Arguments,
    /// The connection that has the queue exclusively.
    pub owner: Option<u64>,
    /// The queue is deleted when this run of its broker has ended.
    pub host: Option<Host>,
    pub kind: QueueType,
    pub overflow: QueueOverflow,
    /// The queue is deleted once it has been unused for this long.
    pub expires_ms: Option<u64>,
    /// How long a consumer may hold a message, unless it has a timeout of its own.
    pub consumer_timeout_ms: Option<u64>,
}

impl QueueRecord {
    pub(super) fn is_temporary(&self) -> bool {
        self.host.is_some() || self.expires_ms.is_some()
    }

    /// Whether the queue is left over from an earlier run of the broker `now`.
    pub fn is_left_over(&self, now: Host) -> bool {
        self.host.is_some_and(|host| host.member == now.member && host != now)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ExchangeRecord {
    pub name: String,
    #[serde(rename = "type")]
    pub type_name: String,
    pub is_durable: bool,
    pub is_auto_delete: bool,
    pub is_internal: bool,
    pub arguments: Arguments,
}

impl ExchangeRecord {
    fn plain(name: &str, type_name: &str) -> Self {
        Self { name: name.into(), type_name: type_name.into(), is_durable: true, ..Self::default() }
    }
}

pub struct Queue {
    pub topic: TopicName,
    pub partition: Placement,
    /// A topic that was not declared as a queue counts as a durable queue without arguments.
    pub record: Arc<QueueRecord>,
    pub is_declared: bool,
}

pub struct Exchange {
    pub router: TopicName,
    /// `None` for a built-in exchange that has never had a binding.
    pub partition: Option<PartitionId>,
    /// A router that was not declared as an exchange counts as a durable exchange without arguments.
    pub record: Arc<ExchangeRecord>,
}

/// The namespace of a virtual host. A name without a tenant, such as `prod` or `/prod`, is one of the tenant `public`.
pub fn namespace_of(virtual_host: &str) -> Result<NamespaceName, Refusal> {
    match virtual_host.strip_prefix('/').unwrap_or(virtual_host) {
        "" => Ok(NamespaceName::public_default()),
        name if name.contains('/') => name.parse(),
        name => NamespaceName::new(NamespaceName::public_default().tenant(), name),
    }
}

pub fn virtual_host(namespace: &NamespaceName) -> String {
    let (default, full) = (NamespaceName::public_default(), namespace.to_string());
    match full.split_once('/') {
        _ if *namespace == default => "/".into(),
        Some((tenant, name)) if tenant == default.tenant() => name.into(),
        _ => full,
    }
}

/// Names a queue or an exchange as RabbitMQ's errors do, which some clients parse.
pub fn described(what: &str, namespace: &NamespaceName, name: &str) -> String {
    format!("{what} '{}' in vhost '{}'", name.escape_debug(), virtual_host(namespace))
}

impl Snapshot {
    pub fn host(&self, started_ms: u64) -> Host {
        Host { member: self.owner_table().map_or(0, |table| table.me), started_ms }
    }

    /// Finds a queue, whoever has it exclusively.
    pub fn queue(
        &self,
        namespace: &NamespaceName,
        name: &str,
        host: Host,
    ) -> Result<Queue, Refusal> {
        let (topic, what) =
            (names::queue_topic(namespace, name), || described("queue", namespace, name));
        let found = self.topics.get(&topic).filter(|found| {
            !self.is_router(&topic)
                && !found.queue.as_ref().is_some_and(|record| record.is_left_over(host))
        });
        let found = found.ok_or_else(|| Refusal::not_found(format!("no {}", what())))?;
        let partition =
            found.partition(0).filter(|_| found.partition_count() == 1).ok_or_else(|| {
                Refusal::bad_setting(format!(
                    "{} is a topic of several partitions, and a queue has one",
                    what()
                ))
            })?;
        let plain =
            || QueueRecord { name: name.into(), is_durable: true, ..QueueRecord::default() }.into();
        let (record, is_declared) =
            (found.queue.clone().unwrap_or_else(plain), found.queue.is_some());
        Ok(Queue { topic, partition, record, is_declared })
    }

    /// Like `queue`, but refuses another connection's exclusive queue.
    pub fn queue_for(
        &self,
        namespace: &NamespaceName,
        name: &str,
        user: QueueUser,
    ) -> Result<Queue, Refusal> {
        let queue = self.queue(namespace, name, user.host)?;
        if queue
            .record
            .owner
            .zip(user.connection)
            .is_some_and(|(owner, connection)| owner != connection)
        {
            let message = format!(
                "cannot obtain exclusive access to locked {}, which another connection has declared",
                described("queue", namespace, name)
            );
            return Err(Refusal::new(ErrorCode::InUse, message));
        }
        Ok(queue)
    }

    /// Whether the topic was declared as a queue or an exchange.
    pub fn is_declared(&self, name: &TopicName) -> bool {
        self.topics.get(name).is_some_and(|topic| topic.queue.is_some())
            || self.routers.get(name).is_some_and(|router| router.record.exchange.is_some())
    }

    pub fn queue_policies(&self, namespace: &NamespaceName) -> &Policies {
        static NONE: Policies = Policies::NONE;
        self.queue_policies.get(namespace).unwrap_or(&NONE)
    }

    pub fn queue_record(&self, partition: PartitionId) -> Option<&Arc<QueueRecord>> {
        self.topics.get(&*self.partition(partition)?.topic)?.queue.as_ref()
    }

    /// The dead-letter exchange that a queue was declared with.
    pub fn dead_letter_exchange(&self, partition: PartitionId) -> Option<&DeadLetterExchange> {
        self.partition(partition)?.inherited.first()?.1.dead_letter_exchange.as_deref()
    }

    /// The queues that end with their broker or expire.
    pub fn temporary_queues(&self) -> impl Iterator<Item = (Placement, &QueueRecord)> {
        self.temporary_queues.iter().filter_map(|name| {
            let topic = self.topics.get(name)?;
            Some((topic.partition(0)?, topic.queue.as_deref()?))
        })
    }

    /// The router of an exchange, which need not exist. A router with the plain name serves if there is no other.
    pub fn exchange_router(&self, namespace: &NamespaceName, name: &str) -> TopicName {
        let (own, plain) =
            (names::exchange_router(namespace, name), names::queue_topic(namespace, name));
        if !self.is_router(&own) && self.is_router(&plain) { plain } else { own }
    }

    pub fn exchange(&self, namespace: &NamespaceName, name: &str) -> Result<Exchange, Refusal> {
        let router = self.exchange_router(namespace, name);
        let record = match self.routers.get(&router).map(|found| &found.record) {
            Some(found) => found.exchange.clone().or_else(|| {
                Some(ExchangeRecord::plain(name, &arguments::type_name(found.kind)).into())
            }),
            None => BUILT_IN_EXCHANGES
                .iter()
                .find(|(own, _)| *own == name)
                .map(|(_, type_name)| ExchangeRecord::plain(name, type_name).into()),
        };
        let record = record.ok_or_else(|| {
            Refusal::not_found(format!("no {}", described("exchange", namespace, name)))
        })?;
        let partition =
            self.topics.get(&router).and_then(|topic| topic.partition(0)).map(|one| one.id);
        Ok(Exchange { router, partition, record })
    }
}
