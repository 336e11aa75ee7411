//! `geminga backup` of a running broker, and `geminga restore`.

use std::fs;
use std::path::Path;
use std::process::Stdio;

use geminga::client::Outgoing;

use crate::damage::flip;
use crate::harness::kafka::{self, Kafka};
use crate::harness::*;

#[tokio::test]
async fn a_backup_under_load_has_the_catalog_the_cursors_and_all_that_was_acknowledged() {
    let broker = Broker::start_with(2, &["--retention-grace", "0"]);
    broker.ok("tenants create a");
    broker.ok("namespaces create a/n --retention-time 1h");
    broker.ok("subscriptions create a/n/t s");
    broker.pipe("produce a/n/t", &lines(0..900, 10_000));
    broker.pipe("consume a/n/t -s s --count 400", b"");
    broker.ok("topics create churn --partitions 2 --retention-time 0");

    let (backup, (steady, churn)) = (
        broker.scratch.path().join("backup"),
        (broker.producer("steady").await, broker.producer("churn").await),
    );
    send_numbers(&steady, 0..100).await;
    let (mut copier, mut sent) = (
        Process(
            broker
                .command(&format!("backup {}", backup.display()))
                .stdout(Stdio::null())
                .spawn()
                .unwrap(),
        ),
        100,
    );
    while copier.0.try_wait().unwrap().is_none() {
        churn.enqueue(Outgoing::new(&[7; 100_000])).await.unwrap();
        send_numbers(&steady, sent..sent + 10).await;
        sent += 10;
    }
    assert!(copier.wait().success());
    assert_eq!(broker.json("du")["backupsRunning"], 0);
    assert!(broker.refused(&format!("backup {}", backup.display())).contains("not empty"));

    let (mut restored, restore) =
        (Broker::stopped(1, &[]), format!("restore {}", backup.display()));
    assert_eq!(restored.offline(&restore, b"").0, Some(0));
    assert!(restored.offline(&restore, b"").1.contains("not empty"));
    restored.launch();
    assert!(restored.ok("namespaces describe a/n").contains("1 hour"));
    assert!(restored.pipe("consume a/n/t -s s --count 500", b"") == lines(400..900, 10_000));
    let kept = restored.stat("steady", "endOffset");
    assert!((100..=sent).contains(&kept));
    restored.pipe("produce steady", &lines(kept..kept + 1, 1));
    assert_eq!(restored.read_all("steady"), lines(0..kept + 1, 1));
}

#[test]
fn a_backup_that_is_damaged_or_unfinished_is_not_taken_for_whole() {
    let broker = Broker::start(1);
    broker.pipe("produce t", &lines(0..10, 100));
    let backup = broker.scratch.path().join("backup");
    broker.ok(&format!("backup {}", backup.display()));
    let inside = format!("backup {}/copy", broker.data_dir().display());
    assert!(broker.refused(&inside).contains("inside the data directory"));
    let restore = |expected: &str| {
        let (code, said) =
            Broker::stopped(1, &[]).offline(&format!("restore {}", backup.display()), b"");
        assert!(code == Some(1) && said.contains(expected), "{said}");
    };
    flip(&backup.join("shards/0/0000000000.seg"), |bytes| {
        crate::damage::find(bytes, "     9").unwrap()
    });
    restore("has damage");
    fs::remove_file(backup.join("catalog")).unwrap();
    restore("not finished");
}

#[test]
fn no_file_is_reclaimed_while_a_backup_reads() {
    let broker = Broker::start(1);
    broker.pipe("produce t", &lines(0..900, 10_000));
    let (_, backup) = broker.http("POST", "backups", "");
    broker.ok("topics delete t");
    broker.pipe("produce other", &lines(0..900, 10_000));
    let first = broker.data_dir().join("shards/0/0000000000.seg");
    assert!(
        crate::damage::find(&fs::read(&first).unwrap(), " 50\x11").is_some()
            && broker.files(".seg").len() >= 9
    );
    for path in
        ["0/0/0".to_owned(), format!("{}/999/0", backup["id"]), format!("{}/0/99", backup["id"])]
    {
        assert_eq!(broker.http("GET", &format!("backups/{path}"), "").0, 404);
    }
    broker.ok("topics delete other");
    assert_eq!(broker.http("DELETE", &format!("backups/{}", backup["id"]), "").0, 204);
    wait_until("reclaim", || broker.files(".seg").len() <= 4);
}

/// A backup takes each shard at its own moment, and a repair can lose the end of one.
#[tokio::test]
async fn dead_letters_at_offsets_that_were_given_out_again_are_redriven() {
    let mut broker = Broker::start(2);
    broker.ok("subscriptions create t s --dead-letter-topic dead");
    broker.ok("rebalance t --to 0");
    broker.ok("rebalance dead --to 1");
    let earlier = broker.scratch.path().join("backup");
    broker.ok(&format!("backup {}", earlier.display()));
    for round in 0..2 {
        broker.pipe("produce t", b"fails\n");
        let consumer = broker.consumer("t", geminga::client::SubscriptionType::Shared).await;
        consumer.reject(&receive(&consumer, 1).await[0]);
        consumer.close().await.unwrap();
        eventually("the letter", || broker.stat("dead", "endOffset") == 1).await;
        assert_eq!(broker.json("subscriptions redrive t s")["redriven"], 1, "round {round}");
        assert_eq!(broker.ok("consume t -s s --count 1"), "fails\n");
        if round == 0 {
            broker.stop(rustix::process::Signal::TERM);
            let shard = broker.data_dir().join("shards/1");
            fs::remove_dir_all(&shard).unwrap();
            fs::rename(earlier.join("shards/1"), shard).unwrap();
            broker.launch();
        }
    }
}

#[test]
fn a_url_is_never_taken_for_a_directory() {
    let broker = Broker::start(1);
    let lines = [
        "backup gs://bucket/monday",
        "backup S3://bucket/monday",
        "backup s3:/bucket/monday",
        "backup s3:bucket",
        "backup file:///monday",
        "backup host:/monday",
        "restore https://host/monday --data-dir new",
        "restore monday --data-dir s3://bucket/data",
        "verify --data-dir s3://bucket/monday",
        "serve --data-dir s3://bucket/data",
        "serve --pool-dirs fast=s3://bucket/pool",
    ];
    let empty = tempfile::tempdir().unwrap();
    for line in lines {
        let output = broker.command(line).current_dir(&empty).output().unwrap();
        let said = String::from_utf8_lossy(&output.stderr);
        assert_eq!(output.status.code(), Some(2), "{line}: {said}");
        assert_eq!(fs::read_dir(&empty).unwrap().count(), 0, "{line}");
    }
    let output = broker.command("backup ./s3:/monday").current_dir(&empty).output().unwrap();
    assert!(output.status.success() && empty.path().join("s3:/monday/catalog").exists());
}

fn restored_from(backup: &Path) -> Broker {
    let mut restored = Broker::stopped(1, &[]);
    let (code, said) = restored.offline(&format!("restore {}", backup.display()), b"");
    assert_eq!(code, Some(0), "{said}");
    restored.launch();
    restored
}

#[test]
fn an_incremental_backup_copies_what_is_new_and_outlives_its_base() {
    let broker = Broker::start(1);
    let [monday, tuesday] = ["monday", "tuesday"].map(|name| broker.scratch.path().join(name));
    broker.pipe("produce t", &lines(0..900, 10_000));
    broker.ok(&format!("backup {}", monday.display()));
    broker.pipe("produce t", &lines(900..1000, 10_000));
    let report = broker.json(&format!("backup {} --base {}", tuesday.display(), monday.display()));
    assert!(
        report["copiedBytes"].as_u64().unwrap() * 3 < report["bytes"].as_u64().unwrap(),
        "{report}"
    );

    // A broker would write to the files that the two backups share.
    let mut inside = Broker::stopped(1, &[]);
    fs::remove_dir(inside.data_dir()).ok();
    fs::rename(&monday, inside.data_dir()).unwrap();
    assert!(inside.refusal().contains("shares files"));
    assert!(restored_from(&tuesday).read_all("t") == lines(0..1000, 10_000));
    fs::remove_dir_all(&tuesday).unwrap();
    inside.launch();
    assert!(inside.read_all("t") == lines(0..900, 10_000));
}

#[test]
fn a_base_from_another_broker_gives_none_of_its_files() {
    let brokers = [Broker::start(1), Broker::start(1)];
    let [base, own] = brokers.each_ref().map(|broker| broker.scratch.path().join("backup"));
    brokers[0].pipe("produce t", &lines(0..300, 10_000));
    brokers[1].pipe("produce t", &lines(300..600, 10_000));
    brokers[0].ok(&format!("backup {}", base.display()));
    let report = brokers[1].json(&format!("backup {} --base {}", own.display(), base.display()));
    assert_eq!(report["copiedBytes"], report["bytes"]);
    assert!(restored_from(&own).read_all("t") == lines(300..600, 10_000));
    let live = format!("backup {}2 --base {}", own.display(), brokers[0].data_dir().display());
    assert!(brokers[1].refused(&live).contains("cannot be a base"));
}

#[test]
fn an_interrupted_backup_goes_on_and_drops_what_is_stale() {
    let broker = Broker::start(1);
    let backup = broker.scratch.path().join("backup");
    let command = format!("backup {}", backup.display());
    broker.pipe("produce t", &lines(0..900, 10_000));
    broker.ok(&command);
    // The catalog is written last.
    fs::remove_file(backup.join("catalog")).unwrap();
    let cut = fs::File::options().write(true).open(backup.join("shards/0/0000000003.seg"));
    cut.unwrap().set_len(8192).unwrap();
    fs::write(backup.join("shards/0/0000009999.seg"), "stale").unwrap();
    broker.pipe("produce t", &lines(900..910, 10_000));
    let report = broker.json(&command);
    assert!(
        report["copiedBytes"].as_u64().unwrap() * 2 < report["bytes"].as_u64().unwrap(),
        "{report}"
    );
    assert!(restored_from(&backup).read_all("t") == lines(0..910, 10_000));
}

#[tokio::test]
async fn one_topic_is_restored_into_a_running_broker_with_its_positions() {
    let broker = Broker::start(2);
    broker.ok("topics create t --retention-time 3h");
    broker.ok("subscriptions create t s --delivery-limit 7");
    broker.ok("topics create wide --partitions 3");
    broker.pipe("produce wide", &lines(0..30, 1));
    broker.pipe("produce t", &lines(0..300, 10_000));
    broker.pipe("consume t -s s --count 100", b"");
    let client = broker.client().await;
    let aborted = client.transaction(DEADLINE).await.unwrap();
    let producer = broker.producer("t").await;
    aborted.enqueue(&producer, Outgoing::new(b"aborted")).await.unwrap();
    producer.flush().await.unwrap();
    aborted.abort().await.unwrap();
    let open = client.transaction(DEADLINE).await.unwrap();
    open.enqueue(&producer, Outgoing::new(b"open")).await.unwrap();
    producer.flush().await.unwrap();
    broker.pipe("produce t", &lines(300..310, 10_000));
    let mut kafka = Kafka::connect(&broker);
    kafka.call(&kafka::commit("g", "t", 306));
    let backup = broker.scratch.path().join("backup");
    broker.ok(&format!("backup {}", backup.display()));
    let restore = |flags: &str| format!("restore {} {flags}", backup.display());

    assert!(broker.refused(&restore("--topic t")).contains("--as"));
    assert!(broker.refused(&restore("--topic absent")).contains("no topic"));
    assert_eq!(broker.json(&restore("--topic t --as again"))["messages"], 310);
    assert_eq!(broker.json(&restore("--topic t --as again --append"))["messages"], 0);
    assert!(!broker.refused(&restore("--topic t --as x/y/z")).contains("line"));
    assert!(broker.read_all("again") == lines(0..310, 10_000));
    assert!(broker.pipe("consume again -s s --count 210", b"") == lines(100..310, 10_000));
    // The messages of the two transactions had offsets.
    assert_eq!(kafka.stands("g", "again"), 304);
    let setup = broker.ok("export");
    assert!(
        setup.contains("[subscriptions.\"public/default/again\".s]\ndelivery-limit = 7"),
        "{setup}"
    );
    assert!(broker.ok("topics describe again").contains("3 hours"));

    broker.ok("topics delete wide");
    assert_eq!(broker.json(&restore("--topic wide"))["messages"], 30);
    assert_eq!(
        broker.http("GET", "persistent/public/default/wide/partitions", "").1["partitions"],
        3
    );
}

#[test]
fn backups_that_have_other_messages_at_the_same_offsets_are_both_appended() {
    let first = Broker::start(1);
    let back_up = |broker: &Broker, name: &str| {
        let backup = first.scratch.path().join(name);
        broker.ok(&format!("backup {}", backup.display()));
        backup
    };
    first.pipe("produce t --key k", b"common\n");
    let second = restored_from(&back_up(&first, "common"));
    second.pipe("produce t --key k", b"second\n");
    first.pipe("produce t --key k", b"first\n");
    first.ok("topics compact t");
    for (broker, name) in [(&first, "first"), (&second, "second")] {
        first.ok(&format!(
            "restore {} --topic t --as both --append",
            back_up(broker, name).display()
        ));
        let status = || first.http("GET", "persistent/public/default/both/compaction", "").1;
        wait_until("the compaction", || status()["status"] == "SUCCESS");
    }
    assert_eq!(first.read_all("both"), b"common\nfirst\ncommon\nsecond\n");
}
