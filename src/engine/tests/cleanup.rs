//! What Kafka's clients see of a compacted topic, and what its settings change about that.

use std::ops::Range;

use super::*;
use crate::engine::partition::retained::Compacted;
use crate::engine::retention::deletion;
use crate::format::EpochSequence;
use crate::types::policy::{Cleanup, Retention};

const HOUR_MS: u64 = 3_600_000;

fn rig_with(cleanup: Cleanup) -> Rig {
    let mut rig = rig();
    rig.now.unix_ms = HOUR_MS;
    rig.set_rules(|rules| rules.cleanup = Cleanup { compacts: true, ..cleanup });
    rig
}

impl Rig {
    /// A record for each byte of `keys`. A capital deletes the small letter.
    fn put(&mut self, keys: &[u8]) {
        self.send_records(PRODUCER, EpochSequence(0), keys).unwrap();
    }

    /// Checks that a reader gets exactly these records from each offset on, in answers of any size.
    #[track_caller]
    fn assert_log(&mut self, expected: &[(i64, char)]) {
        let EventKind::Bounds(bounds) = self.admin(AdminOp::Bounds(Default::default())) else {
            panic!("no bounds")
        };
        for (offset, max_bytes) in bounds.flat_map(|offset| [(offset, 1), (offset, 10_000)]) {
            let rest = expected.iter().copied().filter(|(at, _)| *at >= offset as i64);
            assert_eq!(self.poll_all(offset, max_bytes), Vec::from_iter(rest), "from {offset}");
        }
    }

    fn bounds(&mut self) -> Range<Offset> {
        let EventKind::Bounds(bounds) = self.admin(AdminOp::Bounds(Default::default())) else {
            panic!("no bounds")
        };
        bounds
    }

    fn compacted(&mut self) -> &mut Compacted {
        self.broker.state.partition_or_new(PARTITION).partition.retained.compacted.as_mut().unwrap()
    }
}

#[test]
fn a_tombstone_stays_for_its_time_after_a_compaction_and_the_last_record_for_good() {
    let mut rig = rig_with(Cleanup { tombstone_ms: HOUR_MS, ..Cleanup::default() });
    rig.put(b"abc");
    rig.put(b"BC");
    rig.pass(10 * HOUR_MS);
    rig.compact();
    for _ in 0..2 {
        rig.restart();
        rig.assert_log(&[(0, 'a'), (3, 'B'), (4, 'C')]);
        rig.checkpoint();
    }
    rig.pass(HOUR_MS - 5000);
    rig.put(b"D");
    rig.compact();
    rig.assert_log(&[(0, 'a'), (3, 'B'), (4, 'C'), (5, 'D')]);
    rig.pass(2 * HOUR_MS);
    rig.assert_log(&[(0, 'a'), (5, 'D')]);
    rig.put(b"e");
    rig.compact();
    rig.assert_log(&[(0, 'a'), (6, 'e')]);
}

#[test]
fn other_compacted_readers_get_no_tombstone_of_any_layout() {
    let mut rig = rig_with(Cleanup::default());
    rig.put(b"abcB");
    let tombstone = crate::engine::rig::batch(rig.sequence, [&b"c"[..]], b"");
    rig.cast(PRODUCER, Op::Send(tombstone));
    rig.compact();
    assert_eq!(rig.poll_all(0, 1000).len(), 3);
    rig.join_compacted(1, None, None);
    assert_eq!(rig.keys(1), [(0, 'a')]);
}

#[test]
fn a_reader_that_resumes_gets_the_latest_values_that_retention_has_left_to_compaction() {
    let mut rig = rig_with(Cleanup::default());
    rig.put(b"abcbA");
    rig.set_rules(|rules| {
        rules.compaction_threshold_bytes = Some(u64::MAX);
        rules.retention = Retention { time_ms: Some(0), size_bytes: Some(0) };
    });
    rig.pass(5000);
    assert_eq!(rig.broker.state.partitions[&PARTITION].retained.start, 5);
    rig.assert_log(&[(2, 'c'), (3, 'b'), (4, 'A')]);
}

#[test]
fn a_log_that_ends_without_records_takes_its_readers_to_the_end_with_its_last_batch() {
    let mut rig = rig_with(Cleanup::default());
    rig.put(b"abc");
    rig.put(b"C");
    rig.compact();
    // As format 1 left it, once retention had deleted the full log.
    deletion::move_start(&mut rig.broker.state.partition_or_new(PARTITION), 4);
    rig.compacted().end = 2;
    rig.assert_log(&[(0, 'a'), (1, 'b')]);
    rig.compacted().end = 0;
    rig.compacted().last = None;
    assert_eq!(rig.bounds(), 4..4);
}

#[test]
fn a_compaction_that_was_not_for_kafka_is_made_again_with_the_tombstones_of_the_full_log() {
    let mut rig = rig();
    rig.set_rules(|rules| rules.cleanup.tombstone_ms = 0);
    rig.put(b"abAc");
    (0..2).for_each(|_| rig.compact());
    rig.assert_log(&[(0, 'a'), (1, 'b'), (2, 'A'), (3, 'c')]);
    rig.set_rules(|rules| rules.cleanup = Cleanup { compacts: true, ..Cleanup::default() });
    rig.pass(1000);
    rig.assert_log(&[(1, 'b'), (2, 'A'), (3, 'c')]);
    // What has been compacted away does not come back.
    rig.set_rules(|rules| rules.cleanup.compacts = false);
    rig.assert_log(&[(1, 'b'), (2, 'A'), (3, 'c')]);
}

#[test]
fn the_lags_say_when_a_record_is_compacted() {
    let lags = Cleanup { min_lag_ms: HOUR_MS, max_lag_ms: Some(3 * HOUR_MS), ..Cleanup::default() };
    let mut rig = rig_with(lags);
    rig.put(b"aa");
    rig.compact();
    rig.pass(3 * HOUR_MS - 60_000);
    rig.put(b"abb");
    rig.assert_log(&[(0, 'a'), (1, 'a'), (2, 'a'), (3, 'b'), (4, 'b')]);
    rig.pass(60_000);
    rig.assert_log(&[(1, 'a'), (2, 'a'), (3, 'b'), (4, 'b')]);
    rig.pass(3 * HOUR_MS);
    rig.assert_log(&[(2, 'a'), (4, 'b')]);
}

#[test]
fn records_of_a_topic_that_compacts_and_deletes_can_be_deleted() {
    let mut rig = rig_with(Cleanup::default());
    rig.put(b"abcbd");
    rig.compact();
    assert!(matches!(rig.admin(AdminOp::DeleteBelow(Some(1))), EventKind::Refused(_)));
    rig.set_rules(|rules| rules.cleanup.deletes_compacted = true);
    rig.admin(AdminOp::DeleteBelow(Some(1)));
    for _ in 0..2 {
        rig.restart();
        assert_eq!((rig.bounds(), rig.compacted().messages), (1..5, 3));
        rig.assert_log(&[(2, 'c'), (3, 'b'), (4, 'd')]);
        rig.checkpoint();
    }
    rig.put(b"ef");
    rig.admin(AdminOp::DeleteBelow(Some(6)));
    rig.restart();
    assert_eq!(rig.bounds(), 6..7);
    rig.assert_log(&[(6, 'f')]);
}

#[test]
fn retention_deletes_the_latest_of_a_key_only_if_the_cleanup_policy_has_delete() {
    let mut rig = rig_with(Cleanup::default());
    rig.set_rules(|rules| rules.retention.time_ms = Some(2 * HOUR_MS));
    rig.put(b"aab");
    rig.pass(HOUR_MS);
    rig.put(b"cc");
    rig.compact();
    rig.pass(HOUR_MS);
    rig.assert_log(&[(1, 'a'), (2, 'b'), (4, 'c')]);
    rig.set_rules(|rules| rules.cleanup.deletes_compacted = true);
    rig.pass(1000);
    assert_eq!(rig.bounds(), 3..5);
    rig.assert_log(&[(4, 'c')]);
    rig.pass(HOUR_MS);
    assert_eq!(rig.bounds(), 5..5);
    assert!(rig.broker.state.partitions[&PARTITION].retained.compacted.is_none());
}
