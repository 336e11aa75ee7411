//! The parts of a queue policy that classic work queues use: a length in bytes, priorities and a single active consumer.

use super::queues::queue;
use super::*;
use crate::engine::queue::policy::{Overflow, QueuePolicy};
use crate::engine::request::entries::BatchMetadata;
use crate::format::amqp::{self, Properties, Property};
use crate::format::{Footprint, Layout};
use crate::types::SubscriptionType::Shared;
use crate::types::crc32c;

impl Rig {
    /// Sends one entry of messages, each given as the size of its payload and its priority.
    fn publish(&mut self, messages: &[(usize, u8)]) {
        let mut body = Vec::new();
        for (size_bytes, priority) in messages {
            let properties =
                Properties::default().with(Property::Priority, Some(&[*priority])).encode();
            amqp::Message {
                properties: &properties,
                body: &vec![0; *size_bytes],
                ..Default::default()
            }
            .encode(&mut body);
        }
        let (checksum, body) = (crc32c(&body), bytes::Bytes::from(body));
        let batch = Batch {
            sequence: self.sequence,
            count: messages.len() as u32,
            checksum,
            deliver_at_ms: None,
            envelope: Some(BatchMetadata {
                layout: Layout::Amqp,
                publish_time_ms: 0,
                highest_sequence: 0,
            }),
            transaction: None,
            footprint: Footprint::of(&body),
            body,
        };
        self.sequence += messages.len() as u64;
        self.cast(PRODUCER, Op::Send(batch));
    }
}

fn at_most_bytes(size_bytes: u64, overflow: Overflow) -> Rig {
    queue(QueuePolicy {
        max_length_bytes: Some(size_bytes),
        overflow: Some(overflow),
        ..Default::default()
    })
}

#[test]
fn a_length_in_bytes_drops_as_many_old_messages_as_it_must() {
    let mut rig = at_most_bytes(100, Overflow::DropOldest);
    rig.join(1, Shared, 1);
    rig.publish(&[(90, 0), (10, 0), (20, 0), (30, 0), (40, 0)]);
    assert_eq!((rig.offsets(1), rig.letters()), (vec![0], vec![]));
    rig.publish(&[(11, 0)]);
    assert_eq!(rig.letters(), ["1 overflow 0", "2 overflow 0"]);
    rig.restart();
    assert_eq!(rig.letters(), ["0 overflow 0"]);
    rig.join(1, Shared, 9);
    assert_eq!(rig.offsets(1), [3, 4, 5]);
}

#[test]
fn a_length_in_bytes_refuses_only_what_does_not_fit_also_after_a_restart() {
    let mut rig = at_most_bytes(100, Overflow::Refuse);
    rig.publish(&[(60, 0), (30, 0)]);
    rig.restart();
    rig.open_producer(PRODUCER);
    rig.publish(&[(11, 0)]);
    assert_eq!(refusal(&mut rig, PRODUCER), ErrorCode::QuotaExceeded);
    rig.open_producer(PRODUCER);
    rig.publish(&[(10, 0)]);
    rig.join(1, Shared, 1);
    rig.publish(&[(60, 0)]);
    assert_eq!((rig.subscription().backlog, rig.letters()), (4, vec![]));
}

#[test]
fn uncommitted_messages_count_towards_a_length_in_bytes() {
    let mut rig = at_most_bytes(100, Overflow::Refuse);
    rig.commits = false;
    (0..3).for_each(|_| rig.publish(&[(40, 0)]));
    rig.commits = true;
    rig.run();
    assert_eq!(rig.subscription().backlog, 2);
}

#[test]
fn the_highest_priority_is_delivered_first_also_after_a_requeue_and_a_restart() {
    let mut rig = queue(QueuePolicy { max_priority: Some(2), ..Default::default() });
    rig.publish(&[(1, 0), (1, 1), (1, 9), (1, 2), (1, 1)]);
    let generation = rig.join(1, Shared, 3);
    assert_eq!(rig.offsets(1), [2, 3, 1]);
    rig.give_back(1, generation, 1, false);
    rig.publish(&[(1, 2)]);
    rig.flow(1, 9);
    assert_eq!(rig.offsets(1), [5, 1, 4, 0]);
    rig.restart();
    rig.join(1, Shared, 9);
    assert_eq!(rig.offsets(1), [2, 3, 5, 1, 4, 0]);
}

#[test]
fn the_next_consumer_becomes_active_when_the_active_one_leaves() {
    let mut rig = queue(QueuePolicy { single_active_consumer: true, ..Default::default() });
    for (handle, permits) in [(1, 1), (2, 9), (3, 9)] {
        rig.join(handle, Shared, permits);
    }
    rig.send(b"abc");
    assert_eq!([1, 2, 3].map(|handle| rig.offsets(handle)), [vec![0], vec![], vec![]]);
    rig.leave(1);
    assert_eq!([2, 3].map(|handle| rig.offsets(handle)), [vec![0, 1, 2], vec![]]);
}

#[test]
fn a_queue_without_consumers_caches_no_messages() {
    let mut rig = queue(QueuePolicy { message_expiry: true, ..Default::default() });
    (0..10).for_each(|_| rig.publish(&[(1000, 0)]));
    assert_eq!(rig.broker.counters().cache_bytes, 0);
    rig.join(1, Shared, 10);
    assert_eq!(rig.offsets(1), Vec::from_iter(0..10));
}
