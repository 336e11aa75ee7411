//! The groups that recently had a member or a commit. As in Kafka, a group left with neither is
//! still listed as empty for a while, and can be deleted.

use std::collections::BTreeMap;

use super::{GroupId, GroupType};
use crate::types::NamespaceName;

/// How often Kafka looks for such groups by default, to remove them.
const KEEP_MS: u64 = 600_000;
/// The limit for all shards together. At its share of this limit, a shard remembers no further
/// group until some expire.
const MAX_GROUPS: u32 = 100_000;

pub struct RecentGroups {
    /// When each group is forgotten, by the steady clock, and its last type.
    until_ms: BTreeMap<GroupId, (u64, GroupType)>,
    sweep_at_ms: u64,
    capacity: usize,
}

impl RecentGroups {
    pub fn new(shard_count: u32) -> Self {
        let capacity = (MAX_GROUPS / shard_count.max(1)) as usize;
        Self { until_ms: BTreeMap::new(), sweep_at_ms: 0, capacity }
    }

    /// Without a `kind`, the group keeps its type.
    pub fn note(&mut self, group: &GroupId, kind: Option<GroupType>, now_ms: u64) {
        if now_ms >= self.sweep_at_ms {
            self.until_ms.retain(|_, (until_ms, _)| *until_ms > now_ms);
            self.sweep_at_ms = now_ms + KEEP_MS;
        }
        if let Some(known) = self.until_ms.get_mut(group) {
            *known = (now_ms + KEEP_MS, kind.unwrap_or(known.1));
        } else if self.until_ms.len() < self.capacity {
            self.until_ms.insert(group.clone(), (now_ms + KEEP_MS, kind.unwrap_or_default()));
        }
    }

    pub fn forget(&mut self, group: &GroupId) {
        self.until_ms.remove(group);
    }

    /// `None` unless the group is recent.
    pub fn kind_of(&self, group: &GroupId, now_ms: u64) -> Option<GroupType> {
        self.until_ms.get(group).filter(|(until_ms, _)| *until_ms > now_ms).map(|(_, kind)| *kind)
    }

    /// The namespace's groups, including those that have expired since the last sweep.
    pub fn of(&self, namespace: &NamespaceName) -> impl Iterator<Item = &GroupId> {
        let from = self.until_ms.range(GroupId::new(namespace, "")..).map(|(group, _)| group);
        from.take_while(move |group| group.namespace == *namespace)
    }
}
