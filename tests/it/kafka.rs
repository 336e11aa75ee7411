//! Kafka's protocol where its clients cannot look: cores, moves and bad input. `tests/kafka` has the rest.

use std::io::Write;

use crate::harness::kafka::*;
use crate::harness::*;

const CORRUPT: i16 = 2;
const TOO_LARGE: i16 = 10;
const INVALID: i16 = 87;

fn plain(count: u8) -> Vec<u8> {
    batch(0, count.into(), None, &records(count))
}

#[test]
fn a_connection_moves_to_the_core_of_its_first_partition_and_a_batch_comes_back_as_it_came() {
    let broker = Broker::start(4);
    broker.ok("topics create t --partitions 4");
    for index in 0..4 {
        let (mut producer, mut consumer) = (Kafka::connect(&broker), Kafka::connect(&broker));
        let sent = batch(4, 3, Some(0), &zstd::encode_all(&records(3)[..], 1).unwrap());
        consumer.write(&fetch("t", &[(index, 0)], 60_000));
        assert_eq!(producer.send("t", index, &sent), Ok(0));
        assert_eq!(consumer.batches(), [sent]);
    }
    assert_eq!(["handoffsIn", "forwardedRequests"].map(|name| broker.counter(name)), [6, 0]);
}

#[test]
fn a_client_that_ignores_where_partitions_are_is_served_all_the_same() {
    let broker = Broker::start(4);
    broker.ok("topics create t --partitions 4");
    let (mut producer, mut consumer) = (Kafka::connect(&broker), Kafka::connect(&broker));
    for index in 0..4 {
        let parts = [0, 1, 2, 3].map(|other| (other, i64::from(other < index)));
        consumer.write(&fetch("t", &parts, 600_000));
        assert_eq!(producer.send("t", index, &plain(1)), Ok(0));
        assert!(
            consumer
                .batches()
                .iter()
                .map(|one| !one.is_empty())
                .eq((0..4).map(|other| other == index))
        );
    }
    consumer.write(&fetch("t", &[(0, 0), (1, 0), (2, 0), (3, 0)], 0));
    assert_eq!(consumer.batches(), vec![plain(1); 4]);
    wait_until("the memory of the answers to return", || broker.counter("sendQueueBytes") == 0);
}

#[test]
fn sequences_and_commits_go_with_a_partition_that_moves_and_survive_a_crash() {
    let mut broker = Broker::start(2);
    broker.ok("topics create t");
    let (mut kafka, first) = (Kafka::connect(&broker), batch(0, 2, Some(0), &records(2)));
    assert_eq!(kafka.send("t", 0, &first), Ok(0));
    kafka.call(&commit("g", "t", 1));
    broker.ok(&format!("rebalance t --to {}", 1 - broker.stat("t", "shard")));
    assert_eq!(wait_for("the producer to be opened again", || kafka.send("t", 0, &first).ok()), 0);
    assert_eq!(kafka.send("t", 0, &batch(0, 1, Some(2), &records(1))), Ok(2));
    broker.crash_and_restart();
    let mut kafka = Kafka::connect(&broker);
    assert_eq!((kafka.send("t", 0, &first), kafka.stands("g", "t")), (Ok(0), 1));
    assert_eq!(broker.read_all("t"), b"0\n1\n0\n");
}

#[test]
fn a_batch_behind_one_that_was_held_back_waits_for_that_one() {
    let broker = Broker::start(1);
    broker.ok("topics create t --backlog-quota 1 --backlog-action hold");
    broker.ok("subscriptions create t s");
    broker.pipe("produce t", b"full\n");
    let (mut kafka, numbered) =
        (Kafka::connect(&broker), |sequence| batch(0, 1, Some(sequence), &records(1)));
    assert_eq!(kafka.send("t", 0, &numbered(0)), Err(19));
    broker.ok("topics update t --backlog-quota 1G");
    assert_eq!(
        [1, 0, 1].map(|sequence| kafka.send("t", 0, &numbered(sequence))),
        [Err(19), Ok(1), Ok(2)]
    );
}

#[test]
fn bad_batches_and_bombs_are_refused_cost_little_memory_and_leave_the_connection_working() {
    let broker = Broker::start(1);
    broker.ok("topics create t");
    let (mut kafka, mut flipped, zeros) = (Kafka::connect(&broker), plain(3), vec![0; 32 << 20]);
    flipped[70] ^= 1;
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    gzip.write_all(&zeros).unwrap();
    let bombs = [
        (1, gzip.finish().unwrap().repeat(20)),
        (4, zstd::encode_all(&zeros[..], 1).unwrap().repeat(1000)),
    ];
    let before_mib = broker.peak_resident_mib();
    for (bad, code) in [
        (flipped, CORRUPT),
        (batch(0, 4, None, &records(3)), INVALID),
        (batch(0, 2, None, &records(3)), INVALID),
        (batch(0, i32::MAX.into(), None, &records(3)), INVALID),
        (batch(2, 1, None, &[0xff, 0xff, 0xff, 0xff, 7, 0]), INVALID),
        (batch(7, 3, None, &records(3)), INVALID),
        (batch(0, 1, None, &vec![0; 6 << 20]), TOO_LARGE),
        (Vec::new(), INVALID),
    ]
    .into_iter()
    .chain(bombs.map(|(codec, bomb)| (batch(codec, 1, None, &bomb), TOO_LARGE)))
    {
        assert_eq!(kafka.send("t", 0, &bad), Err(code), "{:?}", &bad[..bad.len().min(70)]);
    }
    assert!(broker.peak_resident_mib() < before_mib + 64);
    assert_eq!(kafka.send("t", 0, &plain(1)), Ok(0));
}

#[test]
fn a_length_that_is_a_lie_ends_only_its_own_connection() {
    let broker = Broker::start(1);
    broker.ok("topics create t");
    let (mut bystander, huge) =
        (Kafka::connect(&broker), |fields: Fields| fields.int(4, i32::MAX.into()));
    for frame in [
        huge(Fields::default()).0,
        Fields::default().blob(b"").0,
        huge(Fields::default()).frame(ApiKey::Metadata, 1),
        huge(Fields::default().int(2, -1).int(2, 1).int(4, 0).topic("t")).frame(ApiKey::Produce, 3),
        huge(Fields::default().text("g").int(4, 0).text("")).frame(ApiKey::SyncGroup, 0),
        Fields::default().raw(&[0, 0xff, 0xff, 0xff, 0xff, 7]).frame(ApiKey::ListGroups, 4),
        Fields::default().int(4, 1 << 20).raw(&vec![0; 2 << 20]).frame(ApiKey::DeleteTopics, 1),
        Fields::default().frame(ApiKey::Metadata, 99),
        Fields::default().frame(ApiKey::EndTxn, 0),
    ] {
        let mut liar = Kafka::connect(&broker);
        liar.write(&frame);
        assert!(liar.read().is_none(), "{:?}", &frame[..frame.len().min(40)]);
    }
    assert_eq!(bystander.send("t", 0, &plain(1)), Ok(0));
    assert!(broker.peak_resident_mib() < 100);
}

#[test]
fn requests_behind_a_long_poll_keep_their_order_however_long_they_wait() {
    let broker = Broker::start(1);
    broker.ok("topics create t");
    let mut kafka = Kafka::connect(&broker);
    let send = produce("t", 0, &plain(2));
    kafka.write(
        &[&fetch("t", &[(0, 0)], 700)[..], &send, &send, &fetch("t", &[(0, 3)], 0)].concat(),
    );
    assert_eq!((kafka.batches()[0].len(), kafka.receipt(), kafka.receipt()), (0, Ok(0), Ok(2)));
    assert_eq!(kafka.batches()[0][7], 2);
}
