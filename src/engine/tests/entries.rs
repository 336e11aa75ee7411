//! Consumers that take whole entries and name them by id.

use std::ops::Range;

use super::*;
use crate::engine::entries::{ConsumerSettings, EntryAcks, EntryRef, MessageSelection, Positions};
use crate::protocol::pulsar::wire::EntryMetadata;
use crate::types::SubscriptionType::{self, Exclusive, Failover, KeyShared, Shared};
use crate::types::key_hash;

impl Rig {
    /// Sends a Pulsar batch with a message for each byte of `keys`, under the key of the first.
    pub(super) fn send_entry(&mut self, keys: &[u8]) {
        let key = Some(String::from_utf8_lossy(&keys[..1]).into());
        let metadata =
            EntryMetadata { key, batch_size: Some(keys.len() as i32), ..pulsar::metadata() };
        self.cast(PRODUCER, Op::Send(entry(0, &metadata, &pulsar::messages(keys))));
    }

    pub(super) fn send_chunk(&mut self, message: &str, index: i32) {
        let metadata = EntryMetadata {
            key: Some(message[..1].into()),
            chunked_message: Some(message.into()),
            chunk_index: Some(index),
            chunk_count: Some(2),
            chunked_size: Some(10),
            ..pulsar::metadata()
        };
        self.cast(PRODUCER, Op::Send(entry(0, &metadata, b"piece")));
    }

    pub(super) fn subscribe(
        &mut self,
        handle: u32,
        kind: SubscriptionType,
        name: &str,
        entry_settings: ConsumerSettings,
    ) {
        let entry_settings = Some(Box::new(entry_settings));
        self.call(
            handle,
            Op::Subscribe(Subscribe {
                filter: None,
                reads_compacted: false,
                partition: PARTITION,
                subscription: Some("s".into()),
                kind,
                start: 0,
                consumer: name.into(),
                queue_options: None,
                entry_settings,
            }),
        );
    }

    pub(super) fn join_entries(&mut self, handle: u32, kind: SubscriptionType, permits: u32) {
        self.subscribe(handle, kind, "", ConsumerSettings::default());
        self.flow(handle, permits);
    }

    pub(super) fn ack_entry(
        &mut self,
        handle: u32,
        id: Offset,
        part: MessageSelection,
        is_cumulative: bool,
    ) {
        self.cast(
            handle,
            Op::AckEntries(EntryAcks::new(vec![EntryRef { id, part }], is_cumulative)),
        );
    }

    /// Each id that the handle got, with the mask of a batch that is not all meant.
    fn ids(&mut self, handle: u32) -> Vec<(Offset, Option<u64>)> {
        let ids = |kind| match kind {
            EventKind::DeliverWhole(entry) => {
                vec![(entry.first_offset, entry.mask.first().copied())]
            }
            EventKind::Deliver(run) => {
                (run.first_offset..).take(run.count as usize).map(|id| (id, None)).collect()
            }
            _ => Vec::new(),
        };
        self.take(handle).into_iter().flat_map(ids).collect()
    }

    fn plain_ids(&mut self, handle: u32) -> Vec<Offset> {
        self.ids(handle).into_iter().map(|(id, _)| id).collect()
    }

    pub(super) fn unacked(&self) -> Vec<Range<Offset>> {
        let partition = &self.broker.state.partitions[&PARTITION];
        let cursor = &self.broker.state.subscriptions[&partition.subscriptions["s"]].cursor;
        let runs = std::iter::successors(Some(cursor.unacked_from(0)), |run| {
            Some(cursor.unacked_from(run.end))
        });
        runs.take_while(|run| run.start < partition.committed)
            .map(|run| run.start..run.end.min(partition.committed))
            .collect()
    }

    fn consumers(&self) -> usize {
        self.stats().subscriptions[0].consumers.len()
    }

    fn positions(&mut self, handle: u32) -> Positions {
        self.call(handle, Op::Positions(Positions::default()));
        let Some(EventKind::Positions(found)) = self.take(handle).pop() else {
            panic!("no positions")
        };
        found
    }
}

/// Batches at 0, 3 and 6, of which nothing is in memory.
fn three_batches() -> Rig {
    let mut rig = rig();
    [b"abc", b"def", b"ghi"].into_iter().for_each(|keys| rig.send_entry(keys));
    rig.restart();
    rig
}

#[test]
fn one_permit_brings_a_whole_batch_and_the_rest_is_owed() {
    let mut rig = three_batches();
    rig.join_entries(1, Shared, 1);
    assert_eq!(rig.ids(1), [(0, None)]);
    rig.flow(1, 2);
    assert_eq!(rig.ids(1), []);
    rig.flow(1, 1);
    assert_eq!(rig.ids(1), [(3, None)]);
}

#[test]
fn an_ack_for_what_was_never_delivered_covers_exactly_its_entry() {
    let mut rig = three_batches();
    rig.join_entries(1, Shared, 0);
    rig.ack_entry(1, 3, MessageSelection::All, false);
    rig.ack_entry(1, 1, MessageSelection::All, false);
    rig.ack_entry(1, 6, MessageSelection::Except(vec![0b101]), false);
    rig.ack_entry(1, 9, MessageSelection::All, false);
    rig.ack_entry(1, 6, MessageSelection::All, true);
    assert_eq!(rig.unacked(), [0..3, 6..7, 8..9]);
    rig.restart();
    rig.join_entries(2, Shared, 10);
    assert_eq!(rig.ids(2), [(0, None), (6, Some(0b101))]);
}

#[test]
fn a_cumulative_ack_covers_every_entry_that_starts_at_or_below_it() {
    for permits in [0, 100] {
        for (id, part, floor) in [
            (2, MessageSelection::All, 3),
            (3, MessageSelection::All, 6),
            (4, MessageSelection::All, 6),
            (3, MessageSelection::Except(vec![0b100]), 5),
            (3, MessageSelection::Only(0), 4),
        ] {
            let mut rig = three_batches();
            rig.join_entries(1, Exclusive, permits);
            rig.ack_entry(1, id, part, true);
            assert_eq!(
                rig.unacked(),
                Vec::from_iter(Some(floor..9)),
                "{id} with {permits} permits"
            );
        }
    }
}

#[test]
fn repeated_acks_do_not_go_to_the_disk() {
    let mut rig = three_batches();
    rig.join_entries(1, Exclusive, 100);
    let reads = rig.reads;
    [2, 2, 0, 3, 3, 6, 6]
        .into_iter()
        .for_each(|id| rig.ack_entry(1, id, MessageSelection::All, true));
    assert_eq!((rig.reads, rig.unacked()), (reads, vec![]));
}

#[test]
fn a_batch_that_a_native_consumer_shares_goes_out_message_by_message_for_good() {
    let mut rig = three_batches();
    rig.join(1, Shared, 1);
    rig.join_entries(2, Shared, 3);
    assert_eq!((rig.offsets(1), rig.plain_ids(2)), (vec![0], vec![1, 2, 3]));
    rig.checkpoint();
    rig.restart();
    rig.join_entries(3, Shared, 0);
    rig.ack_entry(3, 3, MessageSelection::All, false);
    assert_eq!(rig.unacked(), [0..3, 4..9]);
}

#[test]
fn an_encrypted_batch_is_acked_only_as_far_as_it_was_meant() {
    let mut rig = rig();
    let key = crate::protocol::pulsar::wire::Pair { name: "k".into(), value: "v".into() };
    let metadata =
        EntryMetadata { encryption_keys: vec![key], batch_size: Some(3), ..pulsar::metadata() };
    rig.cast(PRODUCER, Op::Send(entry(0, &metadata, &[0; 32])));
    rig.join(1, Shared, 1);
    rig.join_entries(2, Shared, 1);
    assert_eq!(rig.ids(2), [(0, Some(0b110))]);
    rig.ack_entry(2, 0, MessageSelection::All, false);
    assert_eq!(rig.unacked(), Vec::from_iter(Some(0..1)));
    rig.call(
        2,
        Op::AckEntries(EntryAcks::new(
            vec![EntryRef { id: 0, part: MessageSelection::All }],
            false,
        )),
    );
    assert_eq!(refusal(&mut rig, 2), ErrorCode::Superseded);
}

#[test]
fn positions_name_deliveries_and_never_pass_the_last() {
    let mut rig = three_batches();
    rig.join_entries(1, Exclusive, 0);
    assert_eq!(rig.positions(1), Positions { last: Some((6, Some(2))), passed: None });
    rig.ack_entry(1, 3, MessageSelection::All, true);
    assert_eq!(rig.positions(1).passed, Some(3));
    rig.ack_entry(1, 6, MessageSelection::Except(vec![0b100]), true);
    assert_eq!(rig.positions(1).passed, Some(5));
    rig.ack_entry(1, 6, MessageSelection::All, true);
    assert_eq!(rig.positions(1).passed, Some(6));
    rig.send(b"jk");
    assert_eq!(rig.positions(1).last, Some((10, None)));
}

#[test]
fn a_reader_outlasts_its_own_seek_for_a_while_and_is_never_stored() {
    let transient = || ConsumerSettings {
        is_transient: true,
        start: Some(SeekTarget::Offset(0)),
        ..ConsumerSettings::default()
    };
    for (id, part, first) in [
        (3, MessageSelection::All, (3, None)),
        (4, MessageSelection::All, (6, None)),
        (3, MessageSelection::Except(vec![0b110]), (3, Some(0b110))),
    ] {
        let mut rig = three_batches();
        rig.subscribe(1, Exclusive, "", transient());
        rig.call(1, Op::Seek(SeekTarget::At(EntryRef { id, part })));
        assert!(matches!(
            rig.take(1)[..],
            [EventKind::Opened { .. }, EventKind::Closed(_), EventKind::Done]
        ));
        rig.subscribe(2, Exclusive, "", transient());
        rig.flow(2, 1);
        assert_eq!(rig.ids(2), [first]);

        rig.call(2, Op::Seek(SeekTarget::Offset(0)));
        rig.checkpoint();
        rig.now.steady_ms += 60_000;
        rig.run();
        assert!(rig.broker.state.subscriptions.is_empty());
        rig.restart();
        assert!(rig.broker.state.subscriptions.is_empty());
    }
}

#[test]
fn a_displaced_failover_consumer_has_a_second_to_ack() {
    let mut rig = three_batches();
    rig.index = Some(0);
    rig.subscribe(1, Failover, "b", ConsumerSettings::default());
    rig.flow(1, 4);
    assert_eq!(rig.plain_ids(1), [0, 3]);
    rig.subscribe(2, Failover, "a", ConsumerSettings::default());
    rig.flow(2, 100);
    assert!(matches!(rig.take(1)[..], [EventKind::Active(false)]));
    assert!(matches!(rig.take(2)[..], [EventKind::Opened { .. }, EventKind::Active(true)]));
    rig.ack_entry(1, 0, MessageSelection::All, false);
    rig.now.steady_ms += 1000;
    rig.run();
    assert_eq!(rig.plain_ids(2), [3, 6]);
}

#[test]
fn a_chunk_waits_for_the_consumer_of_its_message_and_holds_up_nothing() {
    let mut rig = rig();
    rig.join_entries(1, Shared, 1);
    rig.send_chunk("x", 0);
    rig.join_entries(2, Shared, 10);
    [("y", 0), ("x", 1), ("y", 1)]
        .into_iter()
        .for_each(|(message, index)| rig.send_chunk(message, index));
    assert_eq!((rig.plain_ids(1), rig.plain_ids(2)), (vec![0], vec![1, 3]));
    rig.flow(1, 1);
    assert_eq!(rig.plain_ids(1), [2]);
    rig.leave(1);
    assert_eq!(rig.plain_ids(2), [0, 2]);
}

#[test]
fn any_number_of_messages_for_unowned_keys_hold_up_nothing_and_are_found_again() {
    let owning = |key: &[u8]| {
        let slot = (key_hash(key) % 65_536) as i32;
        ConsumerSettings { slots: Some(vec![slot..=slot]), ..ConsumerSettings::default() }
    };
    let mut rig = rig();
    rig.subscribe(1, KeyShared, "", owning(b"a"));
    rig.flow(1, 10);
    rig.send_entry(b"a");
    (0..12).for_each(|_| rig.send_entry(&[b'b'; 10_000]));
    rig.send_entry(b"a");
    assert_eq!(rig.plain_ids(1), [0, 120_001]);
    rig.subscribe(2, KeyShared, "", owning(b"a"));
    assert_eq!(refusal(&mut rig, 2), ErrorCode::KeysTaken);
    rig.subscribe(3, KeyShared, "", owning(b"b"));
    rig.flow(3, 10_001);
    assert_eq!((rig.plain_ids(1), rig.plain_ids(3)), (vec![], vec![1, 10_001]));
}

#[test]
fn a_shared_consumer_stops_at_its_unacked_limit_and_resumes_at_half() {
    let mut rig = rig();
    (0..7).for_each(|_| rig.send_entry(&[b'a'; 10_000]));
    rig.join_entries(1, Shared, 1_000_000);
    assert_eq!(rig.ids(1).len(), 5);
    [0, 10_000].into_iter().for_each(|id| rig.ack_entry(1, id, MessageSelection::All, false));
    assert_eq!(rig.ids(1), []);
    rig.ack_entry(1, 20_000, MessageSelection::All, false);
    assert_eq!(rig.ids(1).len(), 2);
}

#[test]
fn a_batch_that_its_consumer_cannot_open_gives_back_its_permits() {
    let mut rig = three_batches();
    rig.join_entries(1, Exclusive, 2);
    assert_eq!(rig.plain_ids(1), [0]);
    let mut acks = EntryAcks::new(vec![EntryRef { id: 0, part: MessageSelection::All }], false);
    acks.is_discard = true;
    rig.cast(1, Op::AckEntries(acks));
    assert_eq!(rig.plain_ids(1), [3]);
}

#[test]
fn repeats_in_an_ack_are_merged_and_write_nothing() {
    let mut rig = three_batches();
    rig.join_entries(1, Shared, 9);
    let masks = || {
        [0b110, 0b011, 0b110]
            .map(|mask| EntryRef { id: 3, part: MessageSelection::Except(vec![mask]) })
            .into()
    };
    assert_eq!(
        EntryAcks::new(masks(), false).entries,
        [EntryRef { id: 3, part: MessageSelection::Except(vec![0b010]) }]
    );
    rig.cast(1, Op::AckEntries(EntryAcks::new(masks(), false)));
    let records = rig.records.len();
    rig.cast(1, Op::AckEntries(EntryAcks::new(masks(), false)));
    assert_eq!((rig.unacked(), rig.records.len()), (vec![0..3, 4..5, 6..9], records));
}

#[test]
fn a_session_that_has_too_much_waiting_can_still_close_and_holds_up_no_other() {
    let mut rig = three_batches();
    (1..3).for_each(|handle| rig.join_entries(handle, Shared, 0));
    rig.events.clear();
    let acks = |id| {
        Op::AckEntries(EntryAcks::new(vec![EntryRef { id, part: MessageSelection::All }], false))
    };
    // The disk is not run meanwhile.
    let flood = std::iter::repeat_with(|| (1, acks(0))).take(20_000);
    for (handle, op) in flood.chain([(1, Op::Close), (2, acks(3))]) {
        rig.broker.handle_request(session(handle), Request { id: 1, handle, op }, rig.now);
    }
    rig.run();
    let flooded = rig.take(1);
    assert!(
        matches!(flooded[0], EventKind::Refused(_)) && matches!(rig.take(2)[..], [EventKind::Done])
    );
    assert_eq!((rig.consumers(), rig.unacked()), (1, Vec::from_iter(Some(6..9))));
}

#[test]
fn delayed_messages_that_were_skipped_are_no_part_of_the_backlog() {
    let mut rig = rig();
    rig.join_entries(1, Shared, 0);
    (0..2).for_each(|_| rig.send_delayed(b"abc", Some(1000)));
    rig.call(0, Op::Admin(PARTITION, AdminOp::Skip { name: "s".into(), count: 4 }));
    rig.send(b"vwxyz");
    rig.leave(1);
    let stats = rig.stats().subscriptions.remove(0);
    assert_eq!((stats.backlog, stats.delayed), (7, 2));
}
