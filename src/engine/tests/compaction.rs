//! What is left of each kind of entry once it is compacted.

use super::*;
use crate::engine::entries::ConsumerSettings;
use crate::format::batch::MessageView;
use crate::types::SubscriptionType::Exclusive;

impl Rig {
    pub(super) fn compact(&mut self) {
        self.call(9, Op::Admin(PARTITION, AdminOp::Compact));
    }

    pub(super) fn join_compacted(
        &mut self,
        handle: u32,
        name: Option<&str>,
        entry_settings: Option<ConsumerSettings>,
    ) {
        let subscribe = Subscribe {
            filter: None,
            partition: PARTITION,
            subscription: name.map(Into::into),
            kind: Exclusive,
            start: 0,
            consumer: String::new(),
            reads_compacted: true,
            queue_options: None,
            entry_settings: entry_settings.map(Box::new),
        };
        self.call(handle, Op::Subscribe(subscribe));
        self.flow(handle, 100);
    }

    /// The offset and the key of each message that the handle has got.
    pub(super) fn keys(&mut self, handle: u32) -> Vec<(Offset, char)> {
        let mut keys = Vec::new();
        for delivery in self.deliveries(handle) {
            let mut rest = &delivery.body[..];
            let messages = std::iter::from_fn(|| MessageView::take(&mut rest));
            keys.extend(
                (delivery.first_offset..)
                    .zip(messages.map(|message| message.key.unwrap()[0].into())),
            );
        }
        keys
    }

    /// The offsets of the entries that a compacted reader of entries gets.
    fn compacted_entries(&mut self, handle: u32) -> Vec<Offset> {
        self.join_compacted(handle, None, Some(ConsumerSettings::default()));
        let first = |kind| {
            if let EventKind::DeliverWhole(whole) = kind { Some(whole.first_offset) } else { None }
        };
        self.take(handle).into_iter().filter_map(first).collect()
    }
}

#[test]
fn a_subscription_that_stopped_inside_a_batch_goes_on_inside_what_is_left_of_it() {
    let mut rig = rig();
    rig.send(b"aaabcdef");
    let generation = rig.join(1, Exclusive, 4);
    rig.ack(1, generation, 0..4);
    rig.leave(1);
    rig.compact();
    rig.join_compacted(2, Some("s"), None);
    assert_eq!(rig.keys(2), [(4, 'c'), (5, 'd'), (6, 'e'), (7, 'f')]);
}

#[test]
fn a_pulsar_batch_is_thinned_in_place_round_after_round() {
    let mut rig = rig();
    rig.send_entry(b"abac");
    rig.send_entry(b"dd");
    rig.compact();
    rig.join_compacted(1, None, None);
    assert_eq!(rig.keys(1), [(1, 'b'), (2, 'a'), (3, 'c'), (5, 'd')]);

    rig.send(b"ad");
    rig.compact();
    rig.restart();
    rig.join_compacted(2, None, None);
    assert_eq!(rig.keys(2), [(1, 'b'), (3, 'c'), (6, 'a'), (7, 'd')]);
    assert_eq!(rig.compacted_entries(3), [0]);
}

#[test]
fn the_chunks_of_a_message_stay_or_go_together_though_a_compaction_falls_between_them() {
    let mut rig = rig();
    [("a1", 0), ("a1", 1), ("b1", 0), ("b1", 1), ("a2", 0)]
        .into_iter()
        .for_each(|(message, index)| rig.send_chunk(message, index));
    rig.compact();
    assert_eq!(rig.compacted_entries(1), [0, 1, 2, 3, 4]);

    rig.send_chunk("a2", 1);
    rig.compact();
    assert_eq!(rig.compacted_entries(2), [2, 3, 4, 5]);

    rig.send_entry(b"b");
    rig.compact();
    assert_eq!(rig.compacted_entries(3), [4, 5, 6]);
}
