//! How a request says which topic it means: by its name in the connection's namespace, or by its
//! id.

use uuid::Uuid;

use super::Context;
use super::{Code, code_of};
use crate::catalog::{Placement, Use};
use crate::catalog::{Snapshot, Topic};
use crate::types::error::quoted;
use crate::types::{ErrorCode, NamespaceName, PartitionId, Refusal, TopicName};

/// The upper half of every topic id. The lower half is the id of the topic's first partition, which
/// is never reused.
const ID_PREFIX: u64 = u64::from_be_bytes(*b"geminga\0");

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum TopicRef<'a> {
    Name(&'a str),
    Id(Uuid),
}

impl<'a> TopicRef<'a> {
    /// Builds the reference from a request's name and id. The unused field is empty or nil.
    pub fn new(name: &'a str, id: Uuid) -> Self {
        if id.is_nil() { Self::Name(name) } else { Self::Id(id) }
    }

    /// The name and id fields for a response.
    pub fn fields(self) -> (&'a str, Uuid) {
        match self {
            Self::Name(name) => (name, Uuid::nil()),
            Self::Id(id) => ("", id),
        }
    }

    /// Resolves the topic's name. The caller must still check the role's permission. The id of
    /// another namespace's topic counts as unknown.
    pub fn name(self, namespace: &NamespaceName, catalog: &Snapshot) -> Result<TopicName, Refusal> {
        let id = match self {
            Self::Name(local) => return topic_name(namespace, local),
            Self::Id(id) => id,
        };
        let found =
            first_partition(id).and_then(|first| catalog.partition(first)).filter(|found| {
                found.index.unwrap_or(0) == 0
                    && found.topic.namespace() == namespace
                    && found.topic.is_persistent()
            });
        found
            .map(|found| TopicName::clone(&found.topic))
            .ok_or_else(|| Refusal::not_found(format!("no topic has the id {id}")))
    }

    /// Resolves the topic of a send or a fetch. Authorization comes first, so that nothing is
    /// looked up for an unauthorized role. Use no other path.
    pub(super) fn authorize<'c>(
        self,
        namespace: &NamespaceName,
        wanted: Use,
        cx: &mut Context<'c>,
    ) -> Result<&'c Topic, Refusal> {
        let name = self.name(namespace, cx.catalog)?;
        cx.audited(cx.catalog.admit(cx.principal, &name, wanted))
            .map_err(|refusal| self.disguise(refusal))?;
        cx.catalog.topic(&name)
    }

    /// The code for a refusal to look the topic up.
    pub fn code_of(self, refusal: &Refusal) -> Code {
        match (self, refusal.code) {
            (Self::Id(_), ErrorCode::NotFound) => Code::UnknownTopicId,
            _ => code_of(refusal),
        }
    }

    /// Words a refusal so that a role which has only guessed an id does not learn the topic's name.
    pub fn disguise(self, refusal: Refusal) -> Refusal {
        match (self, refusal.code) {
            (Self::Id(id), ErrorCode::Forbidden) => Refusal {
                message: format!("the role may not do that with the topic whose id is {id}"),
                ..refusal
            },
            _ => refusal,
        }
    }
}

/// The topic's Kafka id. A topic that is recreated under the same name gets a new id.
pub fn topic_id(topic: &Topic) -> Uuid {
    topic.partition(0).map_or(Uuid::nil(), |first| topic_id_of(first.id))
}

/// The id of the topic that has this first partition.
pub fn topic_id_of(first: PartitionId) -> Uuid {
    Uuid::from_u64_pair(ID_PREFIX, first.0)
}

pub(super) fn first_partition(topic: Uuid) -> Option<PartitionId> {
    let (prefix, first) = topic.as_u64_pair();
    (prefix == ID_PREFIX).then_some(PartitionId(first))
}

/// The full name of a topic in the client's namespace. The name of a single partition is refused.
pub fn topic_name(namespace: &NamespaceName, local: &str) -> Result<TopicName, Refusal> {
    let name = TopicName::new(true, namespace.clone(), local)?;
    if name.as_partition().is_some() {
        let message =
            format!("{} has the form of a partition's name; choose another", quoted(local));
        return Err(Refusal::new(ErrorCode::InvalidName, message));
    }
    Ok(name)
}

pub fn partition_of(topic: &Topic, index: i32) -> Result<Placement, Refusal> {
    let found = index.try_into().ok().and_then(|index| topic.partition(index));
    found.ok_or_else(|| Refusal::not_found(format!("the topic has no partition {index}")))
}
