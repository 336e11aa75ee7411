//! A fetch session (KIP-227), in which a request names only the partitions that have changed, and so does its response.
//!
//! A session lasts as long as its connection. A partition that has been idle for a while is parked: fetches leave it out
//! until its shard says that something has happened to it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use foldhash::HashMap;
use kafka_protocol::messages::FetchRequest;
use uuid::Uuid;

use super::Wanted;
use crate::types::PartitionId;

/// The memory of one partition, here and at its shard.
const PARTITION_BYTES: usize = 224;
/// Polling this many partitions costs less than parking and waking them.
const MIN_POLLED: usize = 16;
/// A partition is parked once it has had no records for this long.
const IDLE_MS: u64 = 1000;

/// A topic's name and its id, of which a request gives one.
pub type TopicKey = Arc<(String, Uuid)>;
type Key = (TopicKey, i32);

struct Partition {
    offset: i64,
    max_bytes: i32,
    /// The first offset, the high watermark and the last stable offset, as the client last got them.
    told: Option<[i64; 3]>,
    /// When it last had records.
    busy_at_ms: Option<u64>,
    place: Place,
}

#[derive(Clone, Copy)]
enum Place {
    Polled(u64),
    Parked(PartitionId),
}

pub struct FetchSession {
    pub id: i32,
    pub next_epoch: i32,
    pub has_topic_ids: bool,
    partitions: BTreeMap<Key, Partition>,
    /// In the order of their turns, so that a response's size limit starves none.
    polled: BTreeMap<u64, Key>,
    parked: HashMap<PartitionId, Key>,
    next_turn: u64,
    /// The broker's memory for sessions, and how much of it this one has.
    budget_bytes: Arc<AtomicUsize>,
    size_bytes: usize,
}

impl Drop for FetchSession {
    fn drop(&mut self) {
        self.budget_bytes.fetch_add(self.size_bytes, Relaxed);
    }
}

impl FetchSession {
    pub fn new(has_topic_ids: bool, budget_bytes: Arc<AtomicUsize>) -> Self {
        let (partitions, polled, parked) = Default::default();
        Self {
            id: fastrand::i32(1..),
            next_epoch: 0,
            has_topic_ids,
            partitions,
            polled,
            parked,
            next_turn: 0,
            budget_bytes,
            size_bytes: 0,
        }
    }

    /// Applies a request. Returns `false` if there is no memory for its partitions, and the session must then be dropped.
    pub fn update(&mut self, request: &FetchRequest) -> bool {
        self.next_epoch = self.next_epoch.checked_add(1).unwrap_or(1);
        let mut size_bytes = self.size_bytes;
        let size = |topic: &TopicKey| PARTITION_BYTES + topic.0.len();
        for asked in &request.topics {
            let topic = Arc::new((asked.topic.to_string(), asked.topic_id));
            for part in &asked.partitions {
                let key = (topic.clone(), part.partition);
                let (offset, max_bytes) = (part.fetch_offset, part.partition_max_bytes);
                let old = self.take(&key);
                size_bytes += if old.is_none() { size(&topic) } else { 0 };
                let (told, busy_at_ms) = old.map_or((None, None), |old| (old.told, old.busy_at_ms));
                let place = self.next_place(&key);
                self.partitions
                    .insert(key, Partition { offset, max_bytes, told, busy_at_ms, place });
            }
        }
        for forgotten in &request.forgotten_topics_data {
            let topic = Arc::new((forgotten.topic.to_string(), forgotten.topic_id));
            size_bytes -= size(&topic)
                * forgotten
                    .partitions
                    .iter()
                    .filter_map(|index| self.take(&(topic.clone(), *index)))
                    .count();
        }
        let exchange = |left_bytes: usize| (left_bytes + self.size_bytes).checked_sub(size_bytes);
        let has_room = size_bytes == self.size_bytes
            || self.budget_bytes.try_update(Relaxed, Relaxed, exchange).is_ok();
        self.size_bytes = if has_room { size_bytes } else { self.size_bytes };
        has_room
    }

    pub fn is_empty(&self) -> bool {
        self.partitions.is_empty()
    }

    fn take(&mut self, key: &Key) -> Option<Partition> {
        let partition = self.partitions.remove(key)?;
        self.vacate(partition.place);
        Some(partition)
    }

    fn vacate(&mut self, place: Place) {
        match place {
            Place::Polled(turn) => self.polled.remove(&turn),
            Place::Parked(id) => self.parked.remove(&id),
        };
    }

    fn next_place(&mut self, key: &Key) -> Place {
        self.next_turn += 1;
        self.polled.insert(self.next_turn, key.clone());
        Place::Polled(self.next_turn)
    }

    fn move_to(&mut self, key: &Key, place: Place) {
        if let Some(old) =
            self.partitions.get_mut(key).map(|found| std::mem::replace(&mut found.place, place))
        {
            self.vacate(old);
        }
    }

    /// The partitions that a fetch must poll.
    pub fn wanted(&self) -> Vec<Wanted> {
        let wanted = |key: &Key| {
            let Partition { offset, max_bytes, .. } = self.partitions[key];
            Wanted { topic: key.0.clone(), index: key.1, offset, max_bytes }
        };
        self.polled.values().map(wanted).collect()
    }

    /// Records what a poll has found, with `None` for an error. Returns whether the response must list the partition.
    pub fn note_result(
        &mut self,
        wanted: &Wanted,
        ends: Option<[i64; 3]>,
        has_records: bool,
        now_ms: u64,
    ) -> bool {
        let key = (wanted.topic.clone(), wanted.index);
        let Some(partition) = self.partitions.get_mut(&key) else { return true };
        let has_news = std::mem::replace(&mut partition.told, ends) != ends || ends.is_none();
        if has_records {
            partition.busy_at_ms = Some(now_ms);
            let place = self.next_place(&key);
            self.move_to(&key, place);
        }
        has_news || has_records
    }

    /// Parks a partition that has been read to its end, if that is worth it, and returns whether it did.
    pub fn park(&mut self, wanted: &Wanted, id: PartitionId, now_ms: u64) -> bool {
        let key = (wanted.topic.clone(), wanted.index);
        let is_idle =
            |found: &Partition| found.busy_at_ms.is_none_or(|at_ms| at_ms + IDLE_MS <= now_ms);
        let is_parked = self.polled.len() > MIN_POLLED
            && self.partitions.get(&key).is_some_and(is_idle)
            && !self.parked.contains_key(&id);
        if is_parked {
            self.move_to(&key, Place::Parked(id));
            self.parked.insert(id, key);
        }
        is_parked
    }

    /// Returns whether the partition was parked.
    pub fn wake(&mut self, id: PartitionId) -> bool {
        let Some(key) = self.parked.get(&id).cloned() else { return false };
        let place = self.next_place(&key);
        self.move_to(&key, place);
        true
    }

    pub fn wake_all(&mut self) {
        Vec::from_iter(self.parked.keys().copied()).into_iter().for_each(|id| _ = self.wake(id));
    }
}
