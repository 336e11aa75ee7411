//! What a TTL and retention make of delayed messages, dead letters and chunked messages.

use super::*;
use crate::engine::internal::InternalPublish;
use crate::engine::persistence::sections;
use crate::format::Layout;
use crate::format::forwarded::ForwardedEntry;
use crate::types::SubscriptionType::Shared;

const MINUTE_MS: u64 = 60_000;

/// A rig with the subscription `s`, which has no consumer.
fn subscribed() -> Rig {
    let mut rig = rig();
    rig.now.unix_ms = MINUTE_MS;
    rig.join(1, Shared, 0);
    rig.leave(1);
    rig
}

impl Rig {
    fn set_ttl(&mut self, ttl_ms: u64, has_own_ttl: bool) {
        self.set_rules(|rules| {
            (rules.message_ttl_ms, rules.has_own_ttl) = (Some(ttl_ms), has_own_ttl)
        });
    }

    fn waiting(&self) -> Vec<Offset> {
        self.unacked().into_iter().flatten().collect()
    }

    /// The offsets that a reader gets.
    fn retained(&mut self) -> Vec<Offset> {
        let partition = &self.broker.state.partitions[&PARTITION];
        (0..partition.committed)
            .filter(|offset| partition.retained.next_kept(*offset) == *offset)
            .collect()
    }

    /// Stores one message as a dead letter, or with `only_for` as one that is sent back.
    fn post_letter(&mut self, sequence: u64, only_for: Option<&str>) {
        let body = crate::engine::rig::batch(0, [&b"k"[..]], b"letter").body;
        let mut forwarded = ForwardedEntry::new(Layout::Native, 1, body);
        forwarded.sequences.push(sequence..sequence + 1);
        let publish = InternalPublish {
            schemas: Vec::new(),
            partition: PARTITION,
            producer: ProducerId::lasting("letters"),
            copies: vec![forwarded],
            only_for: only_for.map(Into::into),
            awaited: None,
            kept_by: None,
            transaction: None,
        };
        self.call(8, Op::InternalPublish(publish));
    }
}

#[test]
fn the_ttl_of_a_delayed_message_counts_from_when_it_is_due() {
    let mut rig = subscribed();
    rig.set_ttl(10 * MINUTE_MS, false);
    rig.send(b"a");
    rig.send_delayed(b"bc", Some(rig.now.unix_ms + 30 * MINUTE_MS));
    rig.send(b"d");
    rig.send_delayed(b"e", Some(rig.now.unix_ms + 5 * MINUTE_MS));
    for (minutes, backlog) in
        [(11, &[1, 2, 4][..]), (5, &[1, 2]), (15, &[1, 2]), (8, &[1, 2]), (2, &[])]
    {
        rig.pass(minutes * MINUTE_MS);
        assert_eq!(rig.waiting(), backlog, "{minutes} minutes on");
        rig.checkpoint();
        rig.restart();
    }
}

#[test]
fn a_dead_letter_expires_only_by_a_ttl_of_its_own_topic() {
    let mut rig = subscribed();
    rig.set_ttl(MINUTE_MS, false);
    rig.send(b"a");
    rig.post_letter(0, None);
    rig.post_letter(1, Some("s"));
    rig.send(b"b");
    for _ in 0..2 {
        rig.restart();
        rig.pass(2 * MINUTE_MS);
        assert_eq!(rig.waiting(), [1]);
        rig.admin(AdminOp::ResetCursor { name: "s".into(), to: SeekTarget::Offset(0) });
        rig.pass(2000);
        assert_eq!(rig.waiting(), [1]);
        rig.checkpoint();
    }
    rig.set_ttl(MINUTE_MS, true);
    rig.pass(2000);
    assert_eq!(rig.waiting(), [0; 0]);
}

#[test]
fn a_dead_letter_from_another_cluster_outlasts_the_namespaces_ttl_too() {
    let mut rig = subscribed();
    rig.set_ttl(MINUTE_MS, false);
    let forwarded = |(offset, property): (u64, &str)| {
        let (mut properties, mut body) = (Vec::new(), Vec::new());
        crate::format::batch::put_property(&mut properties, property, "rejected");
        crate::format::batch::MessageView { properties: &properties, ..Default::default() }
            .encode(&mut body);
        let sequences = std::iter::once(offset..offset + 1).collect();
        ForwardedEntry { sequences, ..ForwardedEntry::new(Layout::Native, 1, body.into()) }
    };
    let copies = (0..).zip(["colour", "geminga.dead.reason"]).map(forwarded).collect();
    rig.call(
        8,
        Op::InternalPublish(InternalPublish::new(
            PARTITION,
            ProducerId::replica("far", PARTITION),
            copies,
        )),
    );
    rig.restart();
    rig.pass(2 * MINUTE_MS);
    assert_eq!(rig.waiting(), [1]);
}

/// The first chunks of the messages `a` and `b` are old. Their last ones, and what lies between,
/// are not.
fn send_interleaved(rig: &mut Rig) {
    rig.send_chunk("a", 0);
    rig.send_chunk("b", 0);
    rig.pass(5 * MINUTE_MS);
    rig.send_chunk("c", 0);
    rig.send_chunk("a", 1);
    rig.send(b"x");
    rig.send_chunk("b", 1);
    rig.send_chunk("c", 1);
}

#[test]
fn a_ttl_acks_a_chunked_message_whole() {
    let mut rig = subscribed();
    send_interleaved(&mut rig);
    rig.checkpoint();
    rig.restart();
    rig.set_ttl(4 * MINUTE_MS, false);
    rig.pass(2000);
    assert_eq!(rig.waiting(), [2, 4, 6]);
}

#[test]
fn retention_deletes_a_chunked_message_whole_and_nothing_between_its_chunks() {
    let mut rig = rig();
    send_interleaved(&mut rig);
    rig.restart();
    rig.set_rules(|rules| rules.retention.time_ms = Some(4 * MINUTE_MS));
    rig.pass(2000);
    for _ in 0..2 {
        rig.restart();
        assert_eq!(rig.retained(), [2, 4, 6]);
        rig.checkpoint();
    }
    let fetch = |offset| FetchRequest {
        partition: PARTITION,
        offset,
        max_messages: 9,
        max_bytes: 9999,
        wait_ms: 0,
    };
    for offset in 0..7 {
        rig.call(9, Op::Fetch(fetch(offset)));
        let Some(EventKind::Fetched { runs, .. }) = rig.take(9).pop() else { panic!("no answer") };
        assert!(runs.iter().all(|run| [2, 4, 6].contains(&run.first_offset)), "{runs:?}");
    }
    rig.pass(5 * MINUTE_MS);
    assert!(rig.retained().is_empty() && rig.broker.state.partitions[&PARTITION].chunked.is_none());
}

#[test]
fn retention_deletes_a_chunked_message_of_format_1_whole() {
    let mut rig = rig();
    send_interleaved(&mut rig);
    rig.broker.state.partition_or_new(PARTITION).partition.chunked = None;
    sections::fill_format_1_defaults(rig.broker.state.partition_or_new(PARTITION).partition);
    rig.checkpoint();
    rig.restart();
    rig.set_rules(|rules| rules.retention.time_ms = Some(4 * MINUTE_MS));
    rig.pass(2000);
    assert_eq!(rig.retained(), [2, 4, 6]);
}

#[test]
fn a_chunked_message_stays_whole_while_a_chunk_of_it_is_waiting() {
    let mut rig = subscribed();
    send_interleaved(&mut rig);
    rig.admin(AdminOp::AckBelow { name: "s".into(), end: SeekTarget::Offset(5) });
    rig.set_rules(|rules| rules.retention.time_ms = Some(4 * MINUTE_MS));
    rig.pass(2000);
    assert_eq!(rig.retained(), [1, 2, 4, 5, 6]);
}

#[test]
fn the_rest_of_a_message_is_deleted_if_it_comes_after_its_first_chunk_was() {
    let mut rig = rig();
    rig.set_rules(|rules| rules.retention.time_ms = Some(4 * MINUTE_MS));
    rig.send_chunk("a", 0);
    rig.pass(5 * MINUTE_MS);
    rig.send(b"x");
    rig.send_chunk("a", 1);
    rig.pass(2000);
    assert_eq!(rig.retained(), [1]);
}
