//! Kafka's protocol where its clients cannot look: cores, moves and bad input. `tests/kafka` has the rest.

use std::io::Write;

use crate::harness::kafka::*;
use crate::harness::*;

const CORRUPT: i16 = 2;
const TOO_LARGE: i16 = 10;
const INVALID_PARTITIONS: i16 = 37;
const INVALID: i16 = 87;
const TOPIC: &str = "persistent/public/default/t";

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
    assert_eq!(broker.counter("forwardedRequests"), 0);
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
        Fields::default().frame(ApiKey::WriteTxnMarkers, 1),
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

#[test]
fn a_fetch_from_several_shards_stays_within_its_limit_and_returns_their_memory() {
    let broker = Broker::start(4);
    broker.ok("topics create t --partitions 4");
    let mut kafka = Kafka::connect(&broker);
    (0..4).for_each(|index| assert_eq!(kafka.send("t", index, &plain(1)), Ok(0)));
    for (max_bytes, batches) in [(1, 1), (2 * plain(1).len() as i64, 2)] {
        kafka.write(&fetch_within("t", &[(0, 0), (1, 0), (2, 0), (3, 0)], 0, max_bytes));
        assert_eq!(kafka.batches().concat(), plain(1).repeat(batches));
    }
    wait_until("the memory of the answers to return", || broker.counter("sendQueueBytes") == 0);
}

#[test]
fn requests_of_100_mib_are_stored_by_a_broker_with_less_memory() {
    let broker = Broker::start_with(2, &["--memory", "48M"]);
    broker.ok("topics create t --partitions 104");
    let large = batch(0, 1, None, &large_record(1_000_000));
    let request = produce_all("t", &Vec::from_iter((0..104).map(|index| (index, &large[..]))));
    let before_mib = broker.peak_resident_mib();
    std::thread::scope(|scope| {
        for mut kafka in [Kafka::connect(&broker), Kafka::connect(&broker)] {
            let request = &request;
            scope.spawn(move || {
                kafka.write(request);
                assert_eq!(kafka.codes(), [0; 104]);
            });
        }
    });
    assert!(broker.peak_resident_mib() < before_mib + 64, "{}", broker.peak_resident_mib());
    let mut kafka = Kafka::connect(&broker);
    assert_eq!([0, 103].map(|index| kafka.send("t", index, &plain(1))), [Ok(2); 2]);
}

#[test]
fn each_batch_of_a_large_request_has_its_own_outcome_even_over_a_rate() {
    let broker = Broker::start(2);
    broker.ok("topics create t --partitions 4 --publish-byte-rate 1K");
    let [large, oversized] = [1 << 20, 20 << 20].map(|size| batch(0, 1, None, &large_record(size)));
    let mut kafka = Kafka::connect(&broker);
    kafka.write(&produce_all(
        "t",
        &[(0, &large), (1, &oversized), (9, &large), (2, &[]), (3, &large)],
    ));
    assert_eq!(kafka.codes(), [0, TOO_LARGE, 3, INVALID, 0]);
}

#[test]
fn a_close_for_a_size_or_a_version_is_logged_as_a_warning() {
    let broker = Broker::start(1);
    for (frame, why) in [
        (Fields::default().int(4, 101 << 20).int(2, ApiKey::Produce as i64).0, "over 100 MiB"),
        (Fields::default().frame(ApiKey::Metadata, 99), "of Metadata, and not version 99"),
    ] {
        let mut kafka = Kafka::connect(&broker);
        kafka.write(&frame);
        assert!(kafka.read().is_none());
        wait_until(why, || {
            broker.log().lines().any(|line| line.contains("WARN") && line.contains(why))
        });
    }
}

#[test]
fn a_topic_without_partitions_is_grown_once_it_has_no_subscription_and_keeps_what_it_had() {
    let mut broker = Broker::start(4);
    broker.ok("topics create t --retention-time 3h");
    broker.ok("subscriptions create t s");
    broker.pipe("produce t", b"a\nb\n");
    let mut kafka = Kafka::connect(&broker);
    kafka.call(&commit("g", "t", 1));
    let retention = broker.http("GET", &format!("{TOPIC}/retention"), "");
    assert_eq!(kafka.grow("t", 3), INVALID_PARTITIONS);

    broker.ok("subscriptions delete t s");
    assert_eq!((kafka.grow("t", 3), kafka.send("t", 2, &plain(1))), (0, Ok(0)));
    for _ in 0..2 {
        assert_eq!(broker.ok("topics list").matches("/t").count(), 1);
        assert_eq!(broker.http("GET", &format!("{TOPIC}/retention"), ""), retention);
        assert_eq!(broker.read_all("t-partition-0"), b"a\nb\n");
        assert_eq!(broker.read_all("t-partition-2"), b"0\n");
        assert_eq!(Kafka::connect(&broker).stands("g", "t"), 1);
        let listed = broker.http("GET", "persistent/public/default", "").1;
        assert_eq!(listed[0], "persistent://public/default/t-partition-0");
        broker.crash_and_restart();
    }
}

#[test]
fn a_negative_commit_survives_a_crash_and_has_the_whole_partition_as_its_lag() {
    let mut broker = Broker::start(1);
    broker.pipe("produce t", b"a\nb\n");
    Kafka::connect(&broker).call(&commit("g", "t", -2));
    broker.crash_and_restart();
    assert_eq!(Kafka::connect(&broker).stands("g", "t"), -2);
    assert_eq!(broker.json("subscriptions describe t g")["msgBacklog"], 2);
}

/// Four partitions with three records each, and a group that has committed one record of the first.
fn with_partial_group() -> (Broker, Kafka) {
    let broker = Broker::start(4);
    broker.ok("topics create t --partitions 4");
    let mut kafka = Kafka::connect(&broker);
    (0..4).for_each(|index| assert_eq!(kafka.send("t", index, &plain(3)), Ok(0)));
    kafka.call(&commit("g", "t", 1));
    (broker, kafka)
}

fn lag(broker: &Broker, topic: &str) -> u64 {
    broker.json(&format!("subscriptions describe {topic} g"))["msgBacklog"].as_u64().unwrap()
}

#[test]
fn the_lag_of_a_group_covers_the_partitions_where_it_has_no_commit() {
    let (broker, _) = with_partial_group();
    assert_eq!([lag(&broker, "t"), lag(&broker, "t-partition-2")], [11, 3]);
    assert_eq!(broker.json("subscriptions why t g")["backlog"], 11);
    assert_eq!(broker.http("GET", "overview?by=topic", "").1["rows"][0]["backlog"], 11);
    let metrics = broker.http("GET", "/metrics", "").1;
    let mut lines = metrics.as_str().unwrap().lines();
    assert!(
        lines.any(|line| line.contains("namespace_backlog_messages{") && line.ends_with(" 11"))
    );
}

#[test]
fn a_skip_or_a_seek_moves_a_group_on_the_partitions_where_it_has_no_commit() {
    for (path, body, expected) in [
        ("/subscription/g/skip_all", "", 0),
        ("/subscription/g/resetcursor", r#"{"entryId": 2}"#, 4),
        ("/subscription/g/expireMessages/0", "", 0),
        ("-partition-2/subscription/g/skip/2", "", 9),
    ] {
        let (broker, _) = with_partial_group();
        assert_eq!(broker.http("POST", &format!("{TOPIC}{path}"), body).0, 204, "{path}");
        assert_eq!(lag(&broker, "t"), expected, "{path}");
    }
}

#[test]
fn a_group_that_has_members_is_not_moved_even_while_none_has_a_partition() {
    let (broker, mut kafka) = with_partial_group();
    assert_eq!(kafka.call(&join("g", "t"))[..2], [0, 0]);
    for path in [
        "-partition-0/subscription/g/skip/1",
        "-partition-2/subscription/g/skip/1",
        "/subscription/g/skip_all",
        "/subscription/g/resetcursor/0",
        "/subscription/g/expireMessages/0",
    ] {
        let (status, answer) = broker.http("POST", &format!("{TOPIC}{path}"), "");
        assert_eq!(status, 412, "{path}");
        assert!(answer["reason"].as_str().unwrap().contains("stop its members"), "{answer}");
    }
    assert_eq!(lag(&broker, "t"), 11);
}

#[test]
fn a_backlog_on_disk_comes_in_large_responses_and_is_read_once_even_with_little_memory() {
    const BATCHES: i64 = 60;
    let mut broker = Broker::start_with(1, &["--memory", "64M"]);
    broker.ok("topics create t --partitions 64");
    let (mut kafka, one) = (Kafka::connect(&broker), batch(0, 1, None, &large_record(8000)));
    let request = produce_all("t", &Vec::from_iter((0..64).map(|index| (index, &one[..]))));
    for _ in 0..BATCHES {
        kafka.write(&request);
        assert_eq!(kafka.codes(), [0; 64]);
    }
    broker.crash_and_restart();

    let (mut kafka, mut fetches) = (Kafka::connect(&broker), 0);
    let mut parts = Vec::from_iter((0..64).map(|index| (index, 0)));
    while parts.iter().any(|(_, offset)| *offset < BATCHES) {
        kafka.write(&fetch("t", &parts, 100));
        for ((_, offset), batches) in parts.iter_mut().zip(kafka.batches()) {
            *offset += (batches.len() / one.len()) as i64;
        }
        fetches += 1;
    }
    let [read, delivered] =
        ["copiedFromDiskBytes", "deliveredBytes"].map(|name| broker.counter(name));
    assert!(delivered / fetches >= 256 << 10, "{delivered} bytes took {fetches} fetches");
    assert!(read <= delivered / 10 * 11, "{read} bytes were read for {delivered}");
}
