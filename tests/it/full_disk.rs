//! A small file system that really fills up. Mounting one needs privileges, so these run only when
//! asked for, with `cargo test -- --ignored`, as CI does.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};

use geminga::client::SubscriptionType;

use crate::harness::kafka::Kafka;
use crate::harness::*;

/// A broker whose data is on a file system that lasts as long as the process does, and that only it sees.
fn on_small_disk(unshare: &str, mount: &str) -> (Broker, Process) {
    let mut broker = Broker::stopped(2, &["--retention-time", "0", "--retention-grace", "0"]);
    let mut holder = Command::new("unshare");
    holder.args([
        unshare,
        "sh",
        "-c",
        &format!("mkdir disk && {mount} disk && echo mounted && exec cat"),
    ]);
    let mut holder = Process(
        holder
            .current_dir(&broker.scratch)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap(),
    );
    let said = BufReader::new(holder.0.stdout.take().unwrap()).lines().next();
    assert_eq!(said.transpose().unwrap().as_deref(), Some("mounted"));
    std::os::unix::fs::symlink(format!("/proc/{}/cwd/disk", holder.0.id()), broker.data_dir())
        .unwrap();
    broker.launch();
    (broker, holder)
}

fn is_full(broker: &Broker) -> bool {
    let (_, cores) = broker.http("GET", "broker-stats/cores", "");
    cores.as_array().unwrap().iter().any(|core| core["shards"][0]["isDiskFull"] == true)
}

/// Sends until it is told to come back later, and returns how many messages the topic has then.
fn fill(broker: &Broker, topic: &str) -> u64 {
    broker.ok(&format!("subscriptions create {topic} s"));
    let output = broker.run(&format!("produce {topic} --timeout 2s"), &lines(0..8000, 10_000));
    let error = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.code() == Some(3) && error.contains("disk is full"), "{error}");
    broker.backlog(topic)
}

/// Fills the disk as another program would.
fn take_the_rest(broker: &Broker) {
    let mut other = File::create(broker.data_dir().join("other")).unwrap();
    while other.write_all(&[1; 4096]).and_then(|()| other.sync_data()).is_ok() {}
}

async fn fills_and_recovers(mut broker: Broker) {
    let stored = fill(&broker, "t");
    assert!(stored > 2000, "only {stored} messages fitted");
    broker.crash_and_restart();

    // A sync for each ack writes more than the reserve holds.
    let consumer = broker.consumer("t", SubscriptionType::Exclusive).await;
    for expected in 0..stored {
        let message = receive(&consumer, 1).await.remove(0);
        assert_eq!(number(&message), expected);
        consumer.ack(&message);
        consumer.confirm_acks().await.unwrap();
    }
    wait_until("room", || !is_full(&broker));
    broker.pipe("produce t", b"1\n");

    // Somebody else takes all that is left, the reserve's room too as far as that is free.
    fill(&broker, "doomed");
    take_the_rest(&broker);
    broker.ok("topics delete doomed");
    broker.pipe("produce t", &lines(0..1000, 10_000));
    fs::remove_file(broker.data_dir().join("other")).unwrap();
    broker.crash_and_restart();
    assert_eq!(broker.backlog("t"), 1001);
}

#[tokio::test]
#[ignore = "it mounts a tmpfs, which needs user namespaces"]
async fn on_tmpfs_producers_are_refused_and_consumers_and_deletes_go_on() {
    let (broker, _disk) = on_small_disk("-rm", "mount -t tmpfs -o size=48m none");
    fills_and_recovers(broker).await;
}

#[tokio::test]
#[ignore = "it mounts an ext4 image, which needs root"]
async fn on_ext4_producers_are_refused_and_consumers_and_deletes_go_on() {
    let (broker, _disk) = on_small_disk(
        "-m",
        "truncate -s 64M image && mkfs.ext4 -q -b 4096 image && mount -o loop image",
    );
    fills_and_recovers(broker).await;
}

#[test]
#[ignore = "it mounts a tmpfs, which needs user namespaces"]
fn commits_with_much_metadata_are_refused_before_a_checkpoint_outgrows_the_disk() {
    let (mut broker, _disk) = on_small_disk("-rm", "mount -t tmpfs -o size=48m none");
    broker.ok("topics create t --partitions 100");
    let (mut kafka, note) = (Kafka::connect(&broker), "x".repeat(4096));
    let codes = Vec::from_iter(
        (0..100).flat_map(|group| kafka.commit_all(&format!("g{group}"), "t", 100, &note)),
    );
    // The second is INVALID_COMMIT_OFFSET_SIZE.
    assert_eq!(BTreeSet::from_iter(codes), [0, 28].into());
    assert_eq!(kafka.commit_all("g0", "t", 100, ""), [0; 100]);
    assert_eq!(kafka.commit_all("small", "t", 100, ""), [0; 100]);

    broker.ok("topics delete t");
    wait_until("room", || !is_full(&broker));
    broker.ok("subscriptions create other s");
    broker.pipe("produce other", &lines(0..1000, 10_000));
    broker.crash_and_restart();
    assert_eq!(broker.backlog("other"), 1000);
}

#[test]
#[ignore = "it mounts a tmpfs, which needs user namespaces"]
fn filters_are_refused_before_they_take_the_room_that_frees_a_full_disk() {
    let (mut broker, _disk) = on_small_disk("-rm", "mount -t tmpfs -o size=48m none");
    broker.ok("topics create t --partitions 500");
    (0..20).for_each(|name| _ = broker.ok(&format!("subscriptions create t s{name}")));
    let policy = format!(r#"{{"filter": "a = '{}'"}}"#, "x".repeat(4000));
    let mut changes = (0..20).map(|name| {
        let path = format!("persistent/public/default/t/subscription/s{name}/policy");
        broker.http("POST", &path, &policy)
    });
    let (status, refusal) = changes.find(|(status, _)| *status != 200).unwrap();
    assert!(status == 503 && refusal["reason"].as_str().unwrap().contains("is full"), "{refusal}");

    broker.ok("topics delete t");
    wait_until("room", || !is_full(&broker));
    broker.ok("subscriptions create other s");
    broker.pipe("produce other", &lines(0..1000, 10_000));
    broker.crash_and_restart();
    assert_eq!(broker.backlog("other"), 1000);
}

#[test]
fn the_room_of_deleted_subscriptions_comes_back_though_the_shard_is_not_full() {
    let broker = Broker::start(1);
    let size_bytes = || {
        let size_of = |name| {
            std::fs::metadata(broker.data_dir().join("shards/0").join(name))
                .map_or(0, |file| file.len())
        };
        ["reserve", "checkpoint-a", "checkpoint-b"].map(size_of).iter().sum::<u64>()
    };
    broker.ok("topics create t --partitions 500");
    broker.pipe("produce t", b"the shard has its reserve now\n");
    let (before_bytes, policy) =
        (size_bytes(), format!(r#"{{"filter": "a = '{}'"}}"#, "x".repeat(4000)));
    for name in 0..8 {
        broker.ok(&format!("subscriptions create t s{name}"));
        let path = format!("persistent/public/default/t/subscription/s{name}/policy");
        assert_eq!(broker.http("POST", &path, &policy).0, 200);
    }
    wait_until("a large reserve", || size_bytes() > 2 * before_bytes + (24 << 20));
    broker.ok("topics delete t");
    wait_until("the room", || size_bytes() < 2 * before_bytes + (1 << 20));
}

#[test]
#[ignore = "it mounts a tmpfs, which needs user namespaces"]
fn no_number_of_changes_to_the_catalog_keeps_a_full_disk_from_being_freed() {
    let (broker, _disk) = on_small_disk("-rm", "mount -t tmpfs -o size=48m none");
    fill(&broker, "large");
    let call =
        |method, path: &str| broker.http(method, &format!("persistent/public/default/{path}"), "");
    (0..1500).for_each(|topic| assert_eq!(call("PUT", &format!("old{topic}")).0, 204));
    take_the_rest(&broker);

    let mut creations = (0..2000).map(|topic| call("PUT", &format!("new{topic}")));
    let (status, refusal) = creations.find(|(status, _)| *status != 204).unwrap();
    assert!(status == 503 && refusal["reason"].as_str().unwrap().contains("is full"), "{refusal}");
    for topic in 0..1500 {
        assert_eq!(call("POST", &format!("old{topic}/messageTTL?messageTTL=60")).0, 204);
        assert_eq!(call("DELETE", &format!("old{topic}?force=true")).0, 204);
    }
    broker.ok("topics delete large");
    wait_until("room", || call("PUT", "last").0 == 204);
}
