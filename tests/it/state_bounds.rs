//! What clients leave behind them, and answers about all of that, stay within the memory budget.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

use bytes::Buf;
use serde_json::json;

use crate::harness::kafka::{self, ApiKey, Fields, Kafka};
use crate::harness::*;

#[test]
fn statistics_of_many_groups_on_many_partitions_take_little_memory_and_hold_up_nobody() {
    let broker = Broker::start_with(2, &["--memory", "32M"]);
    broker.ok("topics create t --partitions 200");
    broker.pipe("produce t", &lines(0..1000, 8));
    let mut kafka = Kafka::connect(&broker);
    for group in 0..100 {
        // The last groups have a commit on one partition, and so stand at the start of the others.
        let partitions = if group < 90 { 200 } else { 1 };
        assert!(
            kafka
                .commit_all(&format!("g{group}"), "t", partitions, "")
                .iter()
                .all(|code| *code == 0)
        );
    }
    let (before_mib, is_done, answered) =
        (broker.peak_resident_mib(), AtomicBool::new(false), AtomicU32::new(0));
    let (status, stats) = std::thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(Ordering::Relaxed) {
                assert_eq!(kafka.stands("g0", "t"), 0);
                answered.fetch_add(1, Ordering::Relaxed);
            }
        });
        let answer = broker.http("GET", "persistent/public/default/t/partitioned-stats", "");
        is_done.store(true, Ordering::Relaxed);
        answer
    });
    assert_eq!((status, &stats["metadata"]["partitions"]), (200, &json!(200)));
    let partitions = stats["partitions"].as_object().unwrap();
    for group in ["g0", "g99"] {
        let backlogs = partitions
            .values()
            .map(|one| one["subscriptions"][group]["msgBacklog"].as_u64().unwrap());
        assert_eq!(
            (backlogs.sum::<u64>(), &stats["subscriptions"][group]["msgBacklog"]),
            (1000, &json!(1000))
        );
    }
    assert!(answered.into_inner() > 50, "the coordinator stood still");
    for path in ["subscriptions", "partitioned-internalStats", "subscription/g0/why"] {
        assert_eq!(broker.http("GET", &format!("persistent/public/default/t/{path}"), "").0, 200);
    }
    let grown_mib = broker.peak_resident_mib() - before_mib;
    assert!(grown_mib < 12, "{grown_mib} MiB");
}

#[test]
fn many_large_admin_calls_at_once_take_no_more_memory_than_a_few() {
    let broker = Broker::start_with(2, &["--memory", "32M"]);
    broker.ok("topics create t --partitions 4000");
    broker.ok("subscriptions create t s");
    let call_all = |path: &str, count: usize| {
        let path = format!("persistent/public/default/t/{path}");
        std::thread::scope(|scope| {
            for _ in 0..count {
                scope.spawn(|| assert_eq!(broker.http("GET", &path, "").0, 200));
            }
        });
    };
    let peak_after = |count| {
        for path in ["subscription/s/why", "subscriptions", "subscription/s/policy"] {
            call_all(path, count);
        }
        broker.peak_resident_mib()
    };
    // Three calls of this size run at once, and each takes up to 10 MiB. Without the bound, 24 would take 200 MiB more.
    let (few_mib, many_mib) = (peak_after(3), peak_after(24));
    assert!(many_mib < few_mib + 64, "{few_mib} and {many_mib} MiB");
}

#[test]
fn producers_that_have_gone_are_forgotten_oldest_first() {
    let broker = Broker::start_with(1, &["--memory", "32M"]);
    broker.ok("topics create t --partitions 100");
    // Returns the first partition's offset.
    let send_once = |producer: i64| {
        let batch = kafka::batch_of(producer, 0, 1, Some(0), &kafka::records(1));
        let parts = Vec::from_iter((0..100).map(|index| (index, &batch[..])));
        let answer =
            kafka::after_topic(Kafka::connect(&broker).call(&kafka::produce_all("t", &parts)), 0);
        assert!(
            answer.chunks_exact(22).all(|outcome| outcome[4..6] == [0, 0]),
            "a new producer was refused"
        );
        answer.slice(6..).get_i64()
    };
    (0..600).for_each(|producer| assert_eq!(send_once(producer), producer));
    assert_eq!(send_once(400), 400, "a recent producer's resend was stored");
    assert_eq!(send_once(0), 600, "the oldest producer is still remembered");
}

/// Returns the error code.
fn join_with_metadata(kafka: &mut Kafka, group: &str, size_bytes: usize) -> i16 {
    let member = Fields::default().text(group).int(4, 600_000).text("").text("any");
    let request = member.int(4, 1).text("p").blob(&vec![0; size_bytes]);
    kafka.call(&request.frame(ApiKey::JoinGroup, 0)).get_i16()
}

#[test]
fn group_members_that_have_gone_give_way_to_a_new_one() {
    const LOAD_IN_PROGRESS: i16 = 14;
    let broker = Broker::start_with(1, &["--memory", "32M"]);
    let mut kafka = Kafka::connect(&broker);
    // A few hundred such members fill the memory, well before the first has been silent for long.
    let mut join = |group: &str| join_with_metadata(&mut kafka, group, 30 << 10);
    let refusal = (0..1000).map(|group| join(&format!("g{group}"))).find(|code| *code != 0);
    assert_eq!(refusal, Some(LOAD_IN_PROGRESS));
    wait_until("room for a new member", || join("new") == 0);
}

#[test]
fn the_memory_for_group_members_is_shared_by_all_cores_and_freed_on_any_of_them() {
    let broker = Broker::start_with(4, &["--memory", "64M"]);
    let mut kafka = Kafka::connect(&broker);
    let mut join = |group: &str, size_bytes| join_with_metadata(&mut kafka, group, size_bytes);
    // The tenant has 8 MiB, and each member counts 2 KiB more than its metadata.
    let joined = (0..100).take_while(|group| join(&format!("g{group}"), 510 << 10) == 0).count();
    assert_eq!(joined, 15);
    // This member needs more memory than the members on any one core have.
    wait_until("room for a large member", || join("new", 6 << 20) == 0);
}

#[test]
fn one_tenants_schemas_leave_room_for_anothers() {
    let broker = Broker::start_with(1, &["--memory", "32M"]);
    broker.ok("tenants create other");
    broker.ok("namespaces create other/default");
    let schema =
        json!({ "type": "STRING", "schema": "", "properties": { "note": "x".repeat(400_000) } });
    let upload = |tenant: &str, topic: usize| {
        broker.http(
            "POST",
            &format!("schemas/{tenant}/default/t{topic}/schema"),
            &schema.to_string(),
        )
    };
    let (status, refusal) =
        (0..30).map(|topic| upload("public", topic)).find(|(status, _)| *status >= 300).unwrap();
    assert!(
        status == 406 && refusal["reason"].as_str().unwrap().contains("limit of 8"),
        "{refusal}"
    );
    (0..5).for_each(|topic| assert!(upload("other", topic).0 < 300));
    assert!((5..30).any(|topic| upload("other", topic).0 == 406), "the second tenant has no limit");
}
