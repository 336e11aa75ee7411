//! What the members of a modern group subscribe to, and the topics that this comes to.

use std::collections::{BTreeMap, BTreeSet};

use super::consumer_protocol::NamedPartitions;
use super::{GroupError, GroupType, Permissions};
use crate::types::name::MAX_NAME_BYTES;
use crate::types::{NamespaceName, PartitionId, TopicName};

/// The limit on the different patterns in a group, each of which is matched against every topic.
const MAX_PATTERNS: usize = 16;

/// A topic is known by its first partition, so a topic that is created again has another id.
pub type TopicId = PartitionId;
/// Partitions, each as its topic and its index.
pub type Assignment = BTreeSet<(TopicId, u32)>;

/// Each topic of an assignment, with the indexes of its partitions.
pub fn by_topic(assignment: &Assignment) -> impl Iterator<Item = (TopicId, Vec<u32>)> {
    let mut topics = BTreeMap::<_, Vec<_>>::new();
    assignment.iter().for_each(|(topic, index)| topics.entry(*topic).or_default().push(*index));
    topics.into_iter()
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TopicShape {
    pub id: TopicId,
    pub name: String,
    pub partition_count: u32,
}

#[derive(Clone, Copy)]
pub struct MemberTimes {
    pub session_timeout_ms: u64,
    pub heartbeat_interval_ms: u64,
}

/// What the catalog says of a request's group and of the topics in its namespace.
pub trait GroupCatalog {
    /// Changes whenever the catalog does.
    fn revision(&self) -> u64;

    fn topic(&self, name: &str) -> Option<TopicShape>;

    /// The topics whose names match, and how many were looked at. Returns `None` if the pattern is invalid.
    fn matching(&self, pattern: &str) -> Option<(Vec<TopicShape>, usize)>;

    /// Whether a grant or an ACL lets the role consume the topic.
    fn is_granted(&self, role: &str, topic: &str) -> bool;

    fn times(&self, kind: GroupType) -> MemberTimes;

    /// Whether the name belongs to a share group that has read a topic.
    fn is_share_group(&self) -> bool;
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Subscription {
    pub names: BTreeSet<String>,
    /// Empty for none.
    pub pattern: String,
    /// The member's role, if that may consume only some of the namespace's topics.
    pub limited_role: Option<String>,
}

/// Who has sent a request to a modern group, and when.
#[derive(Clone, Copy)]
pub(super) struct Sender<'a> {
    pub namespace: &'a NamespaceName,
    pub permissions: &'a dyn Permissions,
    pub catalog: &'a dyn GroupCatalog,
    pub now_ms: u64,
}

impl Sender<'_> {
    pub fn may_consume(&self, local: &str) -> bool {
        let topic = || TopicName::new(true, self.namespace.clone(), local);
        self.permissions.may_consume(None)
            || topic().is_ok_and(|topic| self.permissions.may_consume(Some(&topic)))
    }

    /// Leaves out the topics that do not exist.
    pub fn by_ids(&self, named: Vec<NamedPartitions<'_>>) -> Assignment {
        let known = named
            .into_iter()
            .filter_map(|(name, indexes)| Some((self.catalog.topic(name)?.id, indexes)));
        known.flat_map(|(id, indexes)| indexes.into_iter().map(move |index| (id, index))).collect()
    }
}

/// The memory that a subscription's topic names take.
pub(super) fn names_bytes(names: &BTreeSet<String>) -> usize {
    names.iter().map(|name| 64 + name.len()).sum()
}

impl Subscription {
    pub(super) fn size_bytes(&self) -> usize {
        self.pattern.len() + names_bytes(&self.names)
    }

    /// Checks a subscription that is to join those of `others`.
    pub(super) fn check<'a>(
        &self,
        others: impl Iterator<Item = &'a Self>,
        sender: Sender<'_>,
    ) -> Result<(), GroupError> {
        if self.names.iter().any(|name| name.len() > MAX_NAME_BYTES) {
            return Err(GroupError::InvalidRequest);
        }
        if !self.names.iter().all(|name| sender.may_consume(name)) {
            return Err(GroupError::TopicAuthorizationFailed);
        }
        let patterns = BTreeSet::from_iter(
            others.map(|other| &other.pattern).filter(|pattern| !pattern.is_empty()),
        );
        let is_new = !self.pattern.is_empty() && !patterns.contains(&self.pattern);
        if is_new
            && (patterns.len() >= MAX_PATTERNS || sender.catalog.matching(&self.pattern).is_none())
        {
            return Err(GroupError::InvalidRegularExpression);
        }
        Ok(())
    }
}

/// The topics of a group's subscriptions.
#[derive(Default)]
pub(super) struct SubscribedTopics {
    pub shapes: BTreeMap<TopicId, TopicShape>,
    /// The topics of each different subscription.
    pub by_subscription: BTreeMap<Subscription, BTreeSet<TopicId>>,
    /// How many names were looked at.
    pub work: usize,
}

impl SubscribedTopics {
    /// A subscription comes to only those topics that its member's role may consume.
    pub fn resolve<'a>(
        subscriptions: impl Iterator<Item = &'a Subscription>,
        catalog: &dyn GroupCatalog,
    ) -> Self {
        let (mut found, mut matches) = (Self::default(), BTreeMap::new());
        for subscription in subscriptions {
            found.work += 1 + subscription.names.len();
            if found.by_subscription.contains_key(subscription) {
                continue;
            }
            let matched = matches.entry(&subscription.pattern).or_insert_with_key(|pattern| {
                let matching = (!pattern.is_empty()).then(|| catalog.matching(pattern));
                let (shapes, work) = matching.flatten().unwrap_or_default();
                found.work += work;
                shapes
            });
            let named = subscription.names.iter().filter_map(|name| catalog.topic(name));
            let shapes = Vec::from_iter(named.chain(matched.iter().cloned()).filter(|shape| {
                subscription
                    .limited_role
                    .as_ref()
                    .is_none_or(|role| catalog.is_granted(role, &shape.name))
            }));
            found.work += shapes.len();
            found
                .by_subscription
                .insert(subscription.clone(), shapes.iter().map(|shape| shape.id).collect());
            found.shapes.extend(shapes.into_iter().map(|shape| (shape.id, shape)));
        }
        found
    }
}
