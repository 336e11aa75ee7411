//! Shows a group's coordinator what it needs of the catalog.

use crate::catalog::{Right, Snapshot, Topic, Use};
use crate::coordinator::{GroupCatalog, GroupId, GroupType, MemberTimes, TopicShape};
use crate::protocol::kafka::topic_name;
use crate::protocol::pattern;
use crate::types::TopicName;

pub struct GroupView<'a> {
    pub catalog: &'a Snapshot,
    pub revision: u64,
    pub group: &'a GroupId,
}

impl GroupView<'_> {
    fn shape(&self, name: &TopicName, topic: &Topic) -> Option<TopicShape> {
        let first =
            topic.partition(0).filter(|_| name.is_persistent() && !self.catalog.is_router(name))?;
        Some(TopicShape {
            id: first.id,
            name: name.local().into(),
            partition_count: topic.partition_count(),
        })
    }
}

impl GroupCatalog for GroupView<'_> {
    fn revision(&self) -> u64 {
        self.revision
    }

    fn topic(&self, name: &str) -> Option<TopicShape> {
        let name = topic_name(&self.group.namespace, name).ok()?;
        self.shape(&name, self.catalog.topic(&name).ok()?)
    }

    fn matching(&self, pattern: &str) -> Option<(Vec<TopicShape>, usize)> {
        let (regex, mut count) = (pattern::compile(pattern)?, 0);
        let all = self.catalog.topics(&self.group.namespace).inspect(|_| count += 1);
        let matching = all.filter(|(name, _)| regex.is_match(name.local()));
        Some((matching.filter_map(|(name, topic)| self.shape(name, topic)).collect(), count))
    }

    fn is_granted(&self, role: &str, topic: &str) -> bool {
        topic_name(&self.group.namespace, topic)
            .is_ok_and(|name| self.catalog.is_granted(role, Right::Topic(&name, Use::Consume)))
    }

    fn times(&self, kind: GroupType) -> MemberTimes {
        self.catalog.kafka.group(self.group).member_times(kind)
    }

    fn is_share_group(&self) -> bool {
        self.catalog.kafka.group(self.group).is_share
    }
}
