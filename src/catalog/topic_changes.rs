//! The partitions that a write to the catalog added and deleted, as reported to watchers.

use std::sync::Arc;

use super::Snapshot;
use crate::types::{PartitionId, TopicName};

/// Some partitions of one topic, by their full names.
#[derive(Debug)]
pub struct TopicChange {
    pub topic: Arc<TopicName>,
    pub partitions: Vec<Arc<str>>,
}

#[derive(Debug)]
pub struct TopicChanges {
    pub deleted_ids: Vec<PartitionId>,
    /// `deleted` and `added` omit routers, as topic listings do.
    pub deleted: Vec<TopicChange>,
    pub added: Vec<TopicChange>,
}

impl TopicChanges {
    /// `None` if no partition was added or deleted.
    pub(super) fn between(
        before: &Snapshot,
        after: &Snapshot,
        deleted: &[PartitionId],
    ) -> Option<Self> {
        // Ids are given out in order, and a new catalog starts them at a random place.
        let first = before.broker.next_partition.max(after.broker.first_partition);
        let added = first..after.broker.next_partition;
        (!added.is_empty() || !deleted.is_empty()).then(|| Self {
            deleted_ids: deleted.into(),
            deleted: by_topic(before, deleted.iter().copied()),
            added: by_topic(after, after.partitions_among(added).into_iter()),
        })
    }
}

fn by_topic(catalog: &Snapshot, ids: impl Iterator<Item = PartitionId>) -> Vec<TopicChange> {
    let mut changes = Vec::<TopicChange>::new();
    for found in ids.filter_map(|id| catalog.partition(id)) {
        let name = found.name.clone();
        match changes.last_mut() {
            Some(last) if last.topic == found.topic => last.partitions.push(name),
            _ if catalog.is_router(&found.topic) => {}
            _ => changes.push(TopicChange { topic: found.topic.clone(), partitions: vec![name] }),
        }
    }
    changes
}
