//! Kafka's producers, polls and commits.

use super::*;
use crate::engine::entries::BatchMetadata;
use crate::engine::poll::{FetchResult, PollPart, PollRequest};
use crate::format::kafka::examples::{BOUNDS, batch, read, record};
use crate::format::kafka::{self, Codec, EpochSequence};
use crate::format::{Footprint, Layout};
use crate::types::SubscriptionType::Exclusive;

const IDEMPOTENT: u32 = 5;

impl Rig {
    fn open_idempotent(&mut self) {
        self.call(
            IDEMPOTENT,
            Op::OpenProducer { partition: PARTITION, producer: ProducerId::gap_free(1) },
        );
    }

    /// A record for each byte of `keys`. A capital deletes the small letter.
    pub(super) fn send_records(
        &mut self,
        handle: u32,
        sequence: EpochSequence,
        keys: &[u8],
    ) -> Result<Offset, ErrorCode> {
        let records = keys.iter().map(|key| {
            record(Some(&[key.to_ascii_lowercase()]), key.is_ascii_lowercase().then_some(&[]))
        });
        self.send_batch(handle, sequence, batch(records.collect(), Codec::Lz4))
    }

    pub(super) fn send_batch(
        &mut self,
        handle: u32,
        sequence: EpochSequence,
        batch: bytes::Bytes,
    ) -> Result<Offset, ErrorCode> {
        let kafka::Checked { head, checksum, body } = kafka::check(batch, BOUNDS, &mut 0).unwrap();
        let envelope =
            Some(BatchMetadata { layout: Layout::Kafka, publish_time_ms: 0, highest_sequence: 0 });
        let footprint = Footprint::of(&body);
        self.call(
            handle,
            Op::Send(Batch {
                sequence: sequence.0,
                count: head.count,
                checksum,
                deliver_at_ms: None,
                envelope,
                transaction: None,
                body,
                footprint,
            }),
        );
        match self.take(handle).pop().unwrap() {
            EventKind::Receipt { first_offset, .. } => Ok(first_offset.unwrap()),
            EventKind::Refused(refusal) | EventKind::Closed(refusal) => Err(refusal.code),
            other => panic!("{other:?}"),
        }
    }

    fn numbered(&mut self, epoch: u16, number: u32) -> Result<Offset, ErrorCode> {
        self.send_records(IDEMPOTENT, EpochSequence::new(epoch, number), b"ab")
    }

    fn ask(&mut self, offset: Offset, min_bytes: u32, max_bytes: u32) {
        let parts = vec![PollPart { partition: PARTITION, offset, max_bytes }];
        self.call(
            9,
            Op::Poll(PollRequest {
                parts,
                min_bytes,
                max_bytes,
                wait_ms: 500,
                ..PollRequest::default()
            }),
        );
    }

    fn fetch_result(&mut self) -> Option<FetchResult> {
        match self.take(9).pop()? {
            EventKind::Polled(mut polled) => Some(polled.parts.remove(0).unwrap()),
            other => panic!("{other:?}"),
        }
    }

    /// As a client does: each record's offset and key, up to the end. A tombstone's key is a
    /// capital.
    pub(super) fn poll_all(&mut self, mut offset: Offset, max_bytes: u32) -> Vec<(i64, char)> {
        let mut found = Vec::new();
        loop {
            self.ask(offset, 0, max_bytes);
            let fetch_result = self.fetch_result().unwrap();
            assert_eq!(fetch_result.batches.is_empty(), offset == fetch_result.bounds.end);
            let Some(last) = fetch_result.batches.last() else { return found };
            let records = fetch_result
                .batches
                .iter()
                .flat_map(read)
                .filter(|one| one.offset >= offset as i64);
            found.extend(records.map(|one| {
                let key = char::from(one.key.unwrap()[0]);
                (one.offset, if one.value.is_some() { key } else { key.to_ascii_uppercase() })
            }));
            assert!(fetch_result.batches.iter().all(|batch| !read(batch).is_empty()));
            offset = last.first_offset + u64::from(kafka::Head::parse(&last.body).unwrap().0.span);
        }
    }

    pub(super) fn admin(&mut self, op: AdminOp) -> EventKind {
        self.call(8, Op::Admin(PARTITION, op));
        self.take(8).pop().unwrap()
    }

    fn commit(&mut self, name: &str, offset: Offset) -> EventKind {
        self.admin(AdminOp::Commit { name: name.into(), place: Some((offset, "note".into())) })
    }

    fn stands(&mut self, name: &str) -> Option<Offset> {
        let EventKind::Committed(commit) =
            self.admin(AdminOp::Committed { name: name.into(), requires_stable: false })
        else {
            panic!("no commit")
        };
        commit.map(|commit| commit.offset)
    }
}

#[test]
fn the_last_five_batches_are_known_again_from_the_log_and_from_a_checkpoint() {
    let mut rig = rig();
    rig.open_idempotent();
    (0..6).for_each(|batch| assert_eq!(rig.numbered(0, 2 * batch), Ok(2 * u64::from(batch))));
    for _ in 0..2 {
        rig.restart();
        rig.open_idempotent();
        assert_eq!(
            [2, 10, 0, 14].map(|number| rig.numbered(0, number)),
            [Ok(2), Ok(10), Err(ErrorCode::Superseded), Err(ErrorCode::Superseded)]
        );
        rig.checkpoint();
    }
    assert_eq!(
        [(1, 12), (1, 0), (0, 12)].map(|(epoch, number)| rig.numbered(epoch, number)),
        [Err(ErrorCode::Superseded), Ok(12), Err(ErrorCode::Fenced)]
    );
}

#[test]
fn sequence_numbers_go_round() {
    let mut rig = rig();
    rig.open_idempotent();
    assert_eq!(
        [i32::MAX as u32, 1, i32::MAX as u32].map(|number| rig.numbered(0, number)),
        [Ok(0), Ok(2), Ok(0)]
    );
}

#[test]
fn no_batch_is_stored_behind_one_that_must_be_sent_again() {
    let mut rig = rig();
    rig.open_idempotent();
    rig.broker.handle_pause(Some(Refusal::shutting_down()));
    assert_eq!(rig.numbered(0, 0), Err(ErrorCode::Unavailable));
    rig.broker.handle_pause(None);
    assert_eq!(rig.numbered(0, 2), Err(ErrorCode::Unavailable));
}

#[test]
fn no_limit_and_no_layout_makes_a_poll_skip_or_stall() {
    let mut rig = rig();
    rig.send(b"abc");
    rig.send_records(PRODUCER, EpochSequence(0), b"de").unwrap();
    rig.send_entry(b"fg");
    let all = Vec::from_iter((0..).zip('a'..='g'));
    for (offset, max_bytes) in
        (0..=7).flat_map(|offset| [0, 150, 10_000].map(|max_bytes| (offset, max_bytes)))
    {
        rig.restart();
        assert_eq!(rig.poll_all(offset, max_bytes), all[offset as usize..]);
    }
    assert_eq!(rig.broker.counters().send_queue_bytes, 0);
}

#[test]
fn a_poll_waits_for_its_least_size_until_its_deadline_or_until_it_is_hurried() {
    let mut rig = rig();
    rig.ask(0, 30, 1000);
    for expected in [None, Some(2)] {
        rig.send(b"a");
        assert_eq!(rig.fetch_result().map(|fetch_result| fetch_result.batches.len()), expected);
    }
    rig.ask(2, 1, 1000);
    for (steady_ms, has_ended) in [(499, false), (500, true)] {
        rig.now.steady_ms = steady_ms;
        rig.run();
        assert_eq!(rig.fetch_result().is_some(), has_ended);
    }
    rig.ask(2, 1, 1000);
    rig.cast(9, Op::Hurry(PARTITION));
    assert!(rig.fetch_result().is_some());
    rig.ask(2, 1, 1000);
    rig.leave(9);
    assert!(
        rig.broker.polls.is_empty()
            && rig.broker.state.cx.scheduler.deadline_ms().is_none()
            && rig.broker.state.partitions[&PARTITION].tasks.is_empty()
    );
}

#[test]
fn a_compacted_poll_gets_what_is_left_of_every_layout() {
    let mut rig = rig();
    rig.set_rules(|rules| rules.cleanup.compacts = true);
    rig.send_records(PRODUCER, EpochSequence(0), b"abac").unwrap();
    rig.send_entry(b"dd");
    rig.send_records(PRODUCER, EpochSequence(0), b"C").unwrap();
    rig.admin(AdminOp::Compact);
    assert_eq!(rig.poll_all(0, 1), [(1, 'b'), (2, 'a'), (5, 'd'), (6, 'C')]);
    assert_eq!(rig.poll_all(3, 1000), [(5, 'd'), (6, 'C')]);
    rig.send(b"b");
    rig.admin(AdminOp::Compact);
    rig.restart();
    assert_eq!(rig.poll_all(0, 1000), [(2, 'a'), (5, 'd'), (6, 'C'), (7, 'b')]);
}

#[test]
fn records_deleted_up_to_the_middle_of_a_batch_stay_deleted_for_everybody() {
    let mut rig = rig();
    rig.join(1, Exclusive, 0);
    rig.send_records(PRODUCER, EpochSequence(0), b"abcd").unwrap();
    assert!(matches!(rig.admin(AdminOp::DeleteBelow(Some(5))), EventKind::Refused(_)));
    assert!(
        matches!(rig.admin(AdminOp::DeleteBelow(Some(2))), EventKind::Bounds(bounds) if bounds == (2..4))
    );
    rig.restart();
    rig.join(2, Exclusive, 10);
    assert_eq!(rig.offsets(2), [2, 3]);
    rig.admin(AdminOp::Compact);
    assert!(
        matches!(rig.admin(AdminOp::Bounds(Default::default())), EventKind::Bounds(bounds) if bounds == (2..4))
    );
    assert_eq!(rig.poll_all(2, 1000), [(2, 'c'), (3, 'd')]);
}

#[test]
fn a_commit_is_answered_once_it_is_durable_and_shows_as_a_subscription() {
    let mut rig = rig();
    rig.send(b"abcde");
    rig.commit("g", 2);
    rig.commits = false;
    rig.call(
        8,
        Op::Admin(PARTITION, AdminOp::Commit { name: "g".into(), place: Some((4, String::new())) }),
    );
    assert!(rig.take(8).is_empty());
    for _ in 0..2 {
        rig.restart();
        assert_eq!((rig.stands("g"), rig.subscription().backlog), (Some(2), 3));
        rig.checkpoint();
    }
    rig.admin(AdminOp::ResetCursor { name: "g".into(), to: SeekTarget::Offset(Offset::MAX) });
    assert_eq!(rig.stands("g"), Some(5));
    rig.admin(AdminOp::DeleteSubscription { name: "g".into(), force: false });
    rig.restart();
    assert_eq!((rig.stands("g"), rig.broker.state.cx.group_count), (None, 0));
}

#[test]
fn a_name_is_a_groups_or_a_subscriptions() {
    let mut rig = rig();
    rig.join(1, Exclusive, 0);
    rig.commit("g", 0);
    let create = AdminOp::CreateSubscription {
        name: "g".into(),
        start: SeekTarget::Offset(0),
        settings: Default::default(),
    };
    for answer in [rig.commit("s", 0), rig.admin(create)] {
        assert!(
            matches!(&answer, EventKind::Refused(refusal) if refusal.code == ErrorCode::InUse),
            "{answer:?}"
        );
    }
}

#[test]
fn another_batch_that_ends_at_a_stored_sequence_number_is_no_resend() {
    let mut rig = rig();
    rig.open_idempotent();
    assert_eq!(rig.send_records(IDEMPOTENT, EpochSequence::new(0, 0), b"abc"), Ok(0));
    for step in 0..3 {
        assert_eq!(
            rig.send_records(IDEMPOTENT, EpochSequence::new(0, 2), b"x"),
            Err(ErrorCode::Superseded)
        );
        assert_eq!(rig.send_records(IDEMPOTENT, EpochSequence::new(0, 0), b"abc"), Ok(0));
        if step == 1 {
            rig.checkpoint();
        }
        rig.restart();
        rig.open_idempotent();
    }
}

#[test]
fn a_hurried_poll_that_gets_no_memory_is_answered_without_batches_at_its_deadline() {
    let mut rig = Rig::new(BrokerOptions { send_bytes: 1, ..OPTIONS }, true);
    rig.open_idempotent();
    rig.numbered(0, 0).unwrap();
    rig.writes = false;
    rig.ask(0, 1, 1000);
    assert_eq!(rig.fetch_result().unwrap().batches.len(), 1);

    rig.ask(0, 1, 1000);
    rig.cast(9, Op::Hurry(PARTITION));
    assert!(rig.fetch_result().is_none());
    rig.pass(500);
    let fetch_result = rig.fetch_result().unwrap();
    assert_eq!((fetch_result.bounds, fetch_result.batches.len()), (0..2, 0));
}

#[test]
fn a_stored_batch_that_java_cannot_read_is_compressed_anew() {
    let mut rig = rig();
    let whole = batch(vec![record(Some(b"a"), Some(b""))], Codec::Lz4);
    let without_end_mark = &whole[kafka::PREFIX_BYTES..whole.len() - 4];
    assert!(kafka::stops_java(without_end_mark));
    rig.open_idempotent();
    let stored = kafka::examples::framed(without_end_mark.to_vec());
    rig.send_batch(IDEMPOTENT, EpochSequence::new(0, 0), stored).unwrap();

    rig.ask(0, 1, 1000);
    assert!(!kafka::stops_java(&rig.fetch_result().unwrap().batches[0].body));
    assert_eq!(rig.poll_all(0, 1000), [(0, 'a')]);
}
