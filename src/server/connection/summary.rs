//! Describes a connection for the list of clients. The description is put together on request, from
//! what the connection keeps anyway and from what it noted when it opened each handle.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::Connection;
use crate::catalog::{Snapshot, Use};
use crate::engine::Op;
use crate::protocol::session::Spread;
use crate::runtime::Stream;
use crate::types::{PartitionId, ShardId, TopicName};

/// One socket of a client.
#[derive(Default)]
pub struct ConnectionSummary {
    /// Unique on its broker.
    pub id: String,
    pub protocol: String,
    /// The name and the software are empty if the client has not given them.
    pub name: String,
    pub software: String,
    pub role: String,
    pub address: String,
    pub is_secure: bool,
    pub since_ms: u64,
    /// Whether the protocol's clients open several connections.
    pub may_have_siblings: bool,
    /// The shard that the connection is for, if its client opens a connection for each.
    pub shard: Option<ShardId>,
    pub has_shared_producer_names: bool,
    pub uses: Vec<TopicUse>,
}

/// A producer, a consumer or a reader, on any number of its topic's partitions.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct TopicUse {
    pub topic: Arc<TopicName>,
    pub is_producer: bool,
    /// `None` for a producer or a reader.
    pub subscription: Option<String>,
    /// The name of the producer or the consumer, which may be empty.
    pub name: String,
}

/// Some of a core's connections, and the slot at which the rest start.
pub type ConnectionPage = (Vec<ConnectionSummary>, Option<usize>);

/// What a handle was opened for.
pub(super) struct Opened {
    partition: PartitionId,
    is_producer: bool,
    subscription: Option<Box<str>>,
    name: Box<str>,
}

impl Opened {
    pub(super) fn new(partition: PartitionId, op: &Op) -> Box<Self> {
        let (is_producer, subscription, name) = match op {
            Op::Subscribe(asked) => {
                let is_reader = asked.entry_settings.as_ref().is_some_and(|own| own.is_transient);
                let subscription = asked.subscription.as_deref().filter(|_| !is_reader);
                (false, subscription.map(Box::from), asked.consumer.clone())
            }
            Op::OpenNamedProducer(asked) => (true, None, asked.producer.name.clone()),
            Op::OpenProducer { producer, .. } => {
                (true, None, format!("producer-{:08x}", producer.0 as u32))
            }
            other => unreachable!("{other:?} opens no handle"),
        };
        Box::new(Self { partition, is_producer, subscription, name: name.into() })
    }
}

/// Whether a connection has used topics without opening handles. Its login knows which topics.
#[derive(Default)]
pub(super) struct UsesWithoutHandles {
    pub has_published: bool,
    pub has_fetched: bool,
}

impl<S: Stream> Connection<S> {
    /// The number of items that [`Connection::summary`] looks at.
    pub fn summary_cost(&self) -> usize {
        1 + self.handles.len() + self.login.uses().len()
    }

    /// With a `topic`, describes only the uses of that topic, and only a connection that has some.
    pub fn summary(
        &self,
        topic: Option<&TopicName>,
        catalog: &Snapshot,
    ) -> Option<ConnectionSummary> {
        let uses = self.topic_uses(topic, catalog);
        if self.is_closing() || (topic.is_some() && uses.is_empty()) {
            return None;
        }
        let labels = self.protocol_session.client_labels();
        Some(ConnectionSummary {
            id: format!("{}-{}", self.session.core, self.session.serial >> 32),
            protocol: self.protocol.name.into(),
            name: labels.name,
            software: labels.software,
            role: self.login.principal.role.clone(),
            address: self.socket.peer()?.to_string(),
            is_secure: self.socket.is_secure(),
            since_ms: self.login.connected_ms.unwrap_or_default(),
            may_have_siblings: labels.spread != Spread::Single,
            shard: self.shards.first().copied().filter(|_| labels.spread == Spread::PerShard),
            has_shared_producer_names: labels.has_shared_producer_names,
            uses,
        })
    }

    fn topic_uses(&self, wanted: Option<&TopicName>, catalog: &Snapshot) -> Vec<TopicUse> {
        let topic_of = |id| {
            let topic = &catalog.partition(id)?.topic;
            wanted.is_none_or(|wanted| *wanted == **topic).then_some(topic)
        };
        let mut uses = BTreeSet::from_iter(self.handles.values().filter_map(|route| {
            let Opened { partition, is_producer, subscription, name } = &*route.opened;
            Some((topic_of(*partition)?, *is_producer, subscription.as_deref(), &**name))
        }));
        let with_handles = BTreeSet::from_iter(uses.iter().map(|one| (one.0, one.1)));
        let UsesWithoutHandles { has_published, has_fetched } = self.without_handles;
        for (id, used) in self.login.uses() {
            let is_producer = used == Use::Produce;
            if ((is_producer && has_published) || (used == Use::Consume && has_fetched))
                && let Some(topic) = topic_of(id)
                && !with_handles.contains(&(topic, is_producer))
            {
                uses.insert((topic, is_producer, None, ""));
            }
        }
        let owned = uses.into_iter().map(|(topic, is_producer, subscription, name)| TopicUse {
            topic: topic.clone(),
            is_producer,
            subscription: subscription.map(Into::into),
            name: name.into(),
        });
        owned.collect()
    }
}
