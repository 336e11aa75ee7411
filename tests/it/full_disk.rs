//! A small file system that really fills up. Mounting one needs privileges, so these run only when
//! asked for, with `cargo test -- --ignored`, as CI does.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};

use geminga::client::SubscriptionType;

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
    let mut other = File::create(broker.data_dir().join("other")).unwrap();
    while other.write_all(&[1; 4096]).and_then(|()| other.sync_data()).is_ok() {}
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
