//! Queue policies: failed deliveries, expiry, length, and the dead letters that come of them.

use super::*;
use crate::engine::queue::policy::{DeadLetterTopic, Overflow, QueuePolicy, Settings};
use crate::format::batch::{MessageView, put_property};
use crate::format::forwarded::SplitEntry;
use crate::format::{Footprint, Layout};
use crate::routing::Destination;
use crate::types::SubscriptionType::{Exclusive, KeyShared, Shared};
use crate::types::crc32c;

const ADMIN: u32 = 0;

pub(super) fn queue(policy: QueuePolicy) -> Rig {
    let to = Destination { topic: "9".parse().unwrap(), author: Default::default() };
    let dead_letters = Some(DeadLetterTopic { to, partitions: 1 });
    with_settings(Settings { dead_letters, policy, ..Settings::default() })
}

fn with_settings(settings: Settings) -> Rig {
    let mut rig = rig();
    rig.call(
        ADMIN,
        Op::Admin(
            PARTITION,
            AdminOp::CreateSubscription {
                name: "s".into(),
                start: SeekTarget::Offset(0),
                settings: settings.into(),
            },
        ),
    );
    rig
}

pub(super) fn limit(count: u32) -> QueuePolicy {
    QueuePolicy { delivery_limit: Some(count), ..QueuePolicy::default() }
}

impl Rig {
    pub(super) fn wait(&mut self, millis: u64) {
        self.now = Now {
            unix_ms: self.now.unix_ms + millis,
            steady_ms: self.now.steady_ms + millis,
            ..self.now
        };
        self.run();
    }

    pub(super) fn give_back(
        &mut self,
        handle: u32,
        generation: u64,
        offset: Offset,
        is_final: bool,
    ) {
        self.cast(
            handle,
            Op::Nack {
                generation,
                ranges: Vec::from_iter(std::iter::once(offset..offset + 1)),
                is_final,
            },
        );
    }

    fn send_with(&mut self, pairs: &[(&str, &str)]) {
        let (mut properties, mut body) = (Vec::new(), Vec::new());
        pairs.iter().for_each(|(name, value)| put_property(&mut properties, name, value));
        MessageView { properties: &properties, ..Default::default() }.encode(&mut body);
        let (checksum, body) = (crc32c(&body), bytes::Bytes::from(body));
        self.sequence += 1;
        self.cast(
            PRODUCER,
            Op::Send(Batch {
                sequence: self.sequence - 1,
                count: 1,
                checksum,
                deliver_at_ms: None,
                envelope: None,
                transaction: None,
                footprint: Footprint::of(&body),
                body,
            }),
        );
    }

    /// The properties of each letter that has been published since the last call.
    fn published(&mut self) -> Vec<Vec<(String, String)>> {
        let mut letters = Vec::new();
        for forwarded in self.topics.publishes.drain(..).flat_map(|publish| publish.copies) {
            let opened = SplitEntry::new(
                forwarded.layout,
                forwarded.count,
                (&forwarded.body, forwarded.footprint),
                1 << 20,
            );
            let pairs = |letter: &MessageView<'_>| {
                letter.properties().map(|(name, value)| (name.into(), value.into())).collect()
            };
            letters.extend((0..opened.len()).map(|unit| opened.with_labels(unit, pairs)));
        }
        letters
    }

    /// Each as its offset, its reason and its deliveries.
    pub(super) fn letters(&mut self) -> Vec<String> {
        let describe = |pairs: Vec<(String, String)>| {
            let value = |name| {
                &pairs.iter().find(|(known, _)| *known == format!("geminga.dead.{name}")).unwrap().1
            };
            format!("{} {} {}", value("offset"), value("reason"), value("deliveries"))
        };
        self.published().into_iter().map(describe).collect()
    }
}

#[test]
fn a_message_that_is_given_back_waits_longer_each_time_until_its_limit() {
    for kind in [Exclusive, Shared, KeyShared] {
        let mut rig =
            queue(QueuePolicy { backoff_ms: Some(100), max_backoff_ms: Some(300), ..limit(4) });
        rig.send(b"ab");
        let mut generation = rig.join(1, kind, 100);
        assert_eq!(rig.offsets(1), [0, 1]);
        rig.ack(1, generation, 1..2);
        for wait_ms in [100, 200, 300] {
            rig.give_back(1, generation, 0, false);
            rig.leave(1);
            generation = rig.join(1, kind, 100);
            rig.wait(wait_ms - 1);
            assert!(rig.offsets(1).is_empty());
            rig.wait(1);
            assert_eq!(rig.offsets(1), [0]);
        }
        rig.give_back(1, generation, 0, false);
        assert_eq!(
            (rig.letters(), rig.subscription().backlog),
            (vec!["0 delivery-limit 4".into()], 0)
        );
    }
}

#[test]
fn a_consumer_that_crashes_on_one_message_takes_only_that_one_to_its_limit() {
    // Its acks go out so many at a time, and those that it has saved up are lost with it.
    for (kind, ack_every, most) in
        [(Exclusive, 1, 1), (Shared, 1, 3), (KeyShared, 1, 3), (Shared, 8, 1), (Exclusive, 50, 3)]
    {
        let (mut rig, poison, mut crashes) = (queue(limit(most)), 37, 0);
        rig.send(&[b'k'; 100]);
        while rig.subscription().backlog > 0 {
            let (generation, mut done) = (rig.join(1, kind, 1000), Vec::new());
            'work: while let offsets @ [_, ..] = &rig.offsets(1)[..] {
                for offset in offsets {
                    if *offset == poison {
                        crashes += 1;
                        break 'work;
                    }
                    done.push(*offset..offset + 1);
                    if done.len() == ack_every || Some(offset) == offsets.last() {
                        rig.cast(
                            1,
                            Op::Ack { generation, below: 0, ranges: std::mem::take(&mut done) },
                        );
                    }
                }
            }
            rig.leave(1);
            assert!(crashes < 10);
        }
        assert_eq!(rig.letters(), [format!("{poison} delivery-limit {most}")]);
        assert!(ack_every > 1 || crashes == most.max(2), "{crashes} crashes");
    }
}

#[test]
fn a_consumer_that_acks_only_in_batches_is_not_starved_by_probation() {
    let mut rig = queue(limit(5));
    rig.send(b"abc");
    rig.join(1, Exclusive, 10);
    rig.leave(1);
    rig.join(2, Exclusive, 10);
    assert_eq!(rig.offsets(2), [0]);
    rig.wait(10_000);
    assert_eq!(rig.offsets(2), [1, 2]);
}

#[test]
fn a_deadline_takes_back_what_is_passed_over_and_not_what_waits_its_turn() {
    let mut rig = queue(QueuePolicy { ack_deadline_ms: Some(1600), ..limit(3) });
    rig.send(b"abcde");
    let generation = rig.join(1, Shared, 100);
    rig.offsets(1);
    let mut again = Vec::new();
    for offset in 1..5 {
        rig.wait(1000);
        rig.ack(1, generation, offset..offset + 1);
        again.extend(rig.offsets(1));
    }
    // Its last attempt waits for the client to be quiet.
    rig.wait(100);
    again.extend(rig.offsets(1));
    assert_eq!(again, [0, 0]);
    rig.wait(1700);
    assert_eq!(rig.letters(), ["0 delivery-limit 3"]);
}

#[test]
fn a_stuck_consumer_does_not_spend_the_last_delivery_of_what_it_has_prefetched() {
    let mut rig = queue(QueuePolicy { ack_deadline_ms: Some(1600), ..limit(1) });
    rig.send(b"abc");
    rig.join(1, Shared, 4);
    (0..10).for_each(|_| rig.wait(1600));
    assert_eq!(
        (rig.offsets(1), rig.letters()),
        (vec![0, 1, 2, 0], vec!["0 delivery-limit 1".into()])
    );
}

#[test]
fn messages_expire_in_any_order_with_no_consumer_but_not_in_ones_hands() {
    let mut rig = queue(QueuePolicy {
        expire_after_ms: Some(5000),
        expiry_property: Some("ttl".into()),
        ..Default::default()
    });
    ["1h", "2s", "1000", "soon"].into_iter().for_each(|ttl| rig.send_with(&[("ttl", ttl)]));
    rig.restart();
    rig.wait(2000);
    assert_eq!(rig.letters(), ["1 expired 0", "2 expired 0"]);
    let generation = rig.join(1, Shared, 1);
    rig.wait(3000);
    assert_eq!((rig.offsets(1), rig.letters()), (vec![0], vec!["3 expired 0".into()]));
    rig.flow(1, 10);
    rig.give_back(1, generation, 0, false);
    assert_eq!((rig.offsets(1), rig.letters()), (vec![], vec!["0 expired 1".into()]));
}

#[test]
fn a_maximum_length_counts_what_waits() {
    let mut rig = queue(QueuePolicy { max_length: Some(3), ..Default::default() });
    rig.join(1, Shared, 2);
    rig.send(b"abcdefg");
    assert_eq!(rig.letters(), ["2 overflow 0", "3 overflow 0"]);
    rig.flow(1, 10);
    assert_eq!(rig.offsets(1), [0, 1, 4, 5, 6]);

    let mut rig = queue(QueuePolicy {
        max_length: Some(2),
        overflow: Some(Overflow::Refuse),
        ..Default::default()
    });
    (0..3).for_each(|_| rig.send(b"a"));
    assert_eq!(refusal(&mut rig, PRODUCER), ErrorCode::QuotaExceeded);
    rig.join(1, Shared, 1);
    rig.open_producer(PRODUCER);
    rig.send(b"b");
    assert_eq!((rig.subscription().backlog, rig.letters()), (3, vec![]));
}

#[test]
fn a_letter_waits_for_its_record_and_its_topic_and_keeps_its_number() {
    let mut rig = queue(QueuePolicy::default());
    rig.send_entry(b"abc");
    let generation = rig.join(1, Shared, 10);
    rig.commits = false;
    rig.give_back(1, generation, 1, true);
    assert!(rig.topics.publishes.is_empty());
    rig.commits = true;
    rig.topics.refusal = Some(Refusal::not_allowed("no room"));
    rig.give_back(1, generation, 0, true);
    rig.checkpoint();
    rig.restart();
    let stats = rig.subscription().queue.unwrap();
    assert_eq!((stats.letters, stats.error.as_deref()), (2, Some("no room")));
    rig.topics.refusal = None;
    rig.wait(100);
    let copies = rig.topics.publishes.iter().flat_map(|publish| &publish.copies);
    assert!(copies.clone().all(|forwarded| forwarded.layout != Layout::Native));
    assert_eq!(
        copies.flat_map(|forwarded| forwarded.sequences.clone()).flatten().collect::<Vec<_>>(),
        [0, 1]
    );
    assert_eq!(rig.letters(), ["1 rejected 1", "0 rejected 1"]);
}

#[test]
fn a_letter_that_a_client_sends_again_is_never_dropped_as_a_loop() {
    for rejects in [false, true] {
        let mut rig = queue(QueuePolicy { expire_after_ms: Some(10), ..Default::default() });
        let generation = rig.join(1, Shared, if rejects { 200 } else { 0 });
        let mut pairs = Vec::<(String, String)>::new();
        for _ in 0..200 {
            rig.send_with(&Vec::from_iter(pairs.iter().map(|(name, value)| (&**name, &**value))));
            rig.give_back(1, generation, rig.sequence - 1, true);
            rig.wait(10);
            pairs = rig.published().pop().expect("it was dropped");
        }
        assert!(pairs.contains(&("geminga.dead.count".into(), "200".into())));
    }
}

#[test]
fn with_no_topic_named_only_what_the_user_asked_to_lose_is_dropped() {
    // This is how the release stored a limit with no dead-letter topic.
    let stored = r#"{"filter": null, "awaits_filter": false, "dead_letters": null,
        "policy": {"deliveryLimit": 1, "expireAfterMs": 100}}"#;
    for drops_dead_letters in [false, true] {
        let settings: Settings = serde_json::from_str(stored).unwrap();
        let mut rig = with_settings(Settings {
            drops_dead_letters: drops_dead_letters || settings.drops_dead_letters,
            ..settings
        });
        rig.send(b"abc");
        rig.restart();
        let generation = rig.join(1, Shared, 2);
        rig.give_back(1, generation, 0, false);
        rig.give_back(1, generation, 1, true);
        rig.wait(100);
        assert!(rig.topics.publishes.iter().all(|publish| publish.kept_by.as_deref() == Some("s")));
        let kept: &[&str] =
            if drops_dead_letters { &[] } else { &["0 delivery-limit 1", "1 rejected 1"] };
        assert_eq!(rig.letters(), kept);
        assert_eq!(rig.subscription().backlog, 0);
    }
}

#[test]
fn an_ordered_subscription_waits_with_a_message_that_backs_off() {
    for (delivery_limit, again) in [(None, &[0, 1, 2][..]), (Some(4), &[0])] {
        let mut rig =
            queue(QueuePolicy { backoff_ms: Some(100), delivery_limit, ..Default::default() });
        rig.send(b"abc");
        rig.join_entries(1, Exclusive, 100);
        assert_eq!(rig.offsets(1), [0, 1, 2]);
        rig.cast(1, Op::Redeliver(Vec::new()));
        rig.wait(99);
        assert!(rig.offsets(1).is_empty());
        rig.wait(1);
        assert_eq!(rig.offsets(1), again);
    }
}

#[test]
fn a_new_deadline_frees_what_a_stuck_consumer_holds() {
    let mut rig = queue(QueuePolicy::default());
    rig.send(b"a");
    rig.join(1, Shared, 1);
    rig.join(2, Shared, 1);
    let policy = QueuePolicy { ack_deadline_ms: Some(16), ..Default::default() };
    let settings = Settings { policy, ..Settings::default() }.into();
    rig.call(
        ADMIN,
        Op::Admin(PARTITION, AdminOp::Configure { name: "s".into(), settings, sets_filter: false }),
    );
    rig.wait(16);
    assert_eq!(rig.offsets(2), [0]);
}

#[test]
fn a_batch_that_is_larger_than_a_message_gives_up_only_its_own_letter() {
    let mut rig = queue(QueuePolicy::default());
    rig.broker.state.cx.options.max_message_bytes = 20;
    let plain = pulsar::messages(b"abcdef");
    let body =
        pulsar::compressed(crate::format::compression::Compression::Zstd, Some(6), &plain).into();
    let footprint = Footprint::of(&body);
    rig.cast(
        PRODUCER,
        Op::Send(check_send(&wire::Send::default(), 0, body, footprint, 20).unwrap()),
    );
    let generation = rig.join(1, Shared, 10);
    rig.give_back(1, generation, 4, true);
    assert_eq!((rig.topics.publishes[0].size().0, rig.letters()), (1, vec!["4 rejected 1".into()]));
}

#[test]
fn the_chunks_of_a_message_are_given_up_together() {
    let mut rig = queue(limit(1));
    rig.join_entries(1, Shared, 10);
    [("a1", 0), ("b1", 0), ("a1", 1)]
        .into_iter()
        .for_each(|(message, index)| rig.send_chunk(message, index));
    rig.cast(1, Op::Redeliver(vec![2]));
    assert_eq!(rig.letters(), ["0 delivery-limit 1", "2 delivery-limit 1"]);
}

#[test]
fn a_negative_ack_of_the_last_chunk_brings_back_the_whole_message_without_a_policy() {
    let mut rig = rig();
    rig.join_entries(1, Shared, 10);
    // The producer has used the name a1 for two messages.
    for (message, index) in [("a1", 0), ("b1", 0), ("a1", 1), ("a1", 0), ("a1", 1)] {
        rig.send_chunk(message, index);
    }
    rig.take(1);
    rig.cast(1, Op::Redeliver(vec![2]));
    let offset = |event| match event {
        EventKind::DeliverWhole(entry) => entry.first_offset,
        other => panic!("{other:?}"),
    };
    assert_eq!(Vec::from_iter(rig.take(1).into_iter().map(offset)), [0, 2]);
}

#[test]
fn a_chunked_message_expires_whole_and_not_while_a_consumer_has_a_part() {
    let mut rig = queue(QueuePolicy { expire_after_ms: Some(100), ..Default::default() });
    rig.join(1, Shared, 1);
    ["a1", "b1", "c1"].into_iter().for_each(|message| rig.send_chunk(message, 0));
    rig.wait(60);
    ["a1", "b1"].into_iter().for_each(|message| rig.send_chunk(message, 1));
    rig.wait(40);
    let mut letters = rig.letters();
    letters.sort();
    assert_eq!(letters, ["1 expired 0", "2 expired 0", "4 expired 0"]);
    rig.send_chunk("c1", 1);
    assert_eq!(rig.letters(), ["5 expired 0"]);
    rig.wait(100);
    rig.flow(1, 10);
    assert_eq!((rig.offsets(1), rig.letters()), (vec![0, 3], vec![]));
}

#[test]
fn a_chunked_message_counts_once_in_a_length_and_overflows_whole() {
    let mut rig = queue(QueuePolicy { max_length: Some(2), ..Default::default() });
    for (message, index) in [("a1", 0), ("b1", 0), ("b1", 1), ("a1", 1)] {
        rig.send_chunk(message, index);
    }
    rig.restart();
    assert_eq!(rig.letters(), [""; 0]);
    rig.send_chunk("c1", 0);
    assert_eq!(rig.letters(), ["0 overflow 0", "3 overflow 0"]);
}
