//! What the clients know, as plainly as it can be said, and what they may therefore demand.
//!
//! A topic has one producer, which resends what it is unsure of, so a message's offset is its sequence.

use std::collections::{BTreeMap, BTreeSet};

use crate::broker::Delivery;
use crate::model::Offset;
use crate::model::batch::MessageView;
use crate::model::policy::Rules;

#[derive(Clone, Debug)]
pub struct Message {
    pub key: Option<[u8; 1]>,
    /// Random bytes, which no other message has. Empty for a tombstone.
    pub payload: Vec<u8>,
    pub sent_ms: u64,
}

#[derive(Clone, Default)]
pub struct Subscription {
    /// Where it starts, once the broker has said so.
    pub from: Option<Offset>,
    /// The acks that have been sent, and those of them that have been confirmed.
    pub acked: BTreeSet<Offset>,
    pub confirmed: BTreeSet<Offset>,
}

#[derive(Clone, Default)]
pub struct Topic {
    pub shard: usize,
    pub rules: Rules,
    /// Every message that may be stored, and where each batch of them ends.
    pub messages: Vec<Message>,
    pub batch_ends: Vec<Offset>,
    /// Every message below this has been acknowledged or seen.
    pub durable: Offset,
    pub subscriptions: BTreeMap<String, Subscription>,
    /// At some time the policies have let the messages below these expire, and go.
    may_expire: Offset,
    may_go: Offset,
}

impl Topic {
    pub fn new(shard: usize, rules: Rules) -> Self {
        Self { shard, rules, ..Self::default() }
    }

    pub fn end(&self) -> Offset {
        self.messages.len() as u64
    }

    pub fn end_of_batch(&self, offset: Offset) -> Offset {
        self.batch_ends[self.batch_ends.partition_point(|end| *end <= offset)]
    }

    /// The first message that the subscription is still owed.
    pub fn first_owed(&self, subscription: &Subscription) -> Offset {
        let from = subscription.from.unwrap_or(Offset::MAX).max(self.may_expire);
        (from..self.end()).find(|offset| !subscription.acked.contains(offset)).unwrap_or(self.end())
    }

    /// Call before anything makes the policies or the subscriptions stricter, and before a check.
    pub fn note_what_may_go(&mut self, now_ms: u64) {
        let older_than = |age_ms: Option<u64>| {
            age_ms.map_or(0, |age_ms| {
                self.messages.partition_point(|one| one.sent_ms + age_ms <= now_ms) as u64
            })
        };
        let (expired, old) =
            (older_than(self.rules.message_ttl_ms), older_than(self.rules.retention.time_ms));
        // Each is counted as a batch of its own with every extension.
        let mut size_bytes = 0;
        let excess = self.messages.iter().rposition(|one| {
            size_bytes += one.payload.len() as u64 + 128;
            self.rules.retention.size_bytes.is_some_and(|most| size_bytes > most)
        });
        self.may_expire = self.may_expire.max(expired);
        let unwanted = old.max(excess.map_or(0, |last| self.end_of_batch(last as u64)));
        self.may_go = self
            .subscriptions
            .values()
            .map(|one| self.first_owed(one))
            .fold(unwanted, Offset::min)
            .max(self.may_go);
    }

    /// Where a subscription that the broker has put at `offset` is owed messages from. On a compacted
    /// topic it can be put below those that are left.
    pub fn owed_from(&self, offset: Offset) -> Offset {
        if self.rules.compaction_threshold_bytes.is_some() {
            offset.max(self.may_go)
        } else {
            offset
        }
    }

    pub fn check_start(&mut self, start: Offset, now_ms: u64) {
        self.note_what_may_go(now_ms);
        assert!(
            start <= self.may_go,
            "messages have gone up to {start}, and only {} may",
            self.may_go
        );
    }

    /// The broker has restarted, and has so many messages. The others will never be sent again.
    pub fn check_end(&mut self, end: Offset) {
        assert!(
            end >= self.durable,
            "acknowledged messages are lost: {end} are left of {}",
            self.durable
        );
        assert!(
            end == 0 || self.batch_ends.contains(&end),
            "it ends at {end}, where no batch that was sent does"
        );
        self.messages.truncate(end as usize);
        self.batch_ends.retain(|batch_end| *batch_end <= end);
        (self.durable, self.may_expire, self.may_go) =
            (end, self.may_expire.min(end), self.may_go.min(end));
    }

    /// Returns its offsets.
    pub fn check_delivery(&mut self, delivery: &Delivery) -> std::ops::Range<Offset> {
        let (offsets, mut rest) = (
            delivery.first_offset..delivery.first_offset + u64::from(delivery.count),
            &delivery.body[..],
        );
        for offset in offsets.clone() {
            let got =
                MessageView::take(&mut rest).expect("a delivery has as many messages as it says");
            let sent = self
                .messages
                .get(offset as usize)
                .unwrap_or_else(|| panic!("offset {offset} was never sent"));
            let is_same = got.key == sent.key.as_ref().map(|key| &key[..])
                && got.payload == Some(&sent.payload[..]);
            assert!(is_same, "offset {offset} is not what was sent");
        }
        self.durable = self.durable.max(offsets.end);
        offsets
    }

    /// What a table of the keys holds after these messages.
    pub fn table(&self, offsets: impl IntoIterator<Item = Offset>) -> BTreeMap<[u8; 1], Offset> {
        let mut table = BTreeMap::new();
        for offset in offsets {
            match &self.messages[offset as usize] {
                Message { key: Some(key), payload, .. } if payload.is_empty() => table.remove(key),
                Message { key, .. } => key.and_then(|key| table.insert(key, offset)),
            };
        }
        table
    }
}
