//! Transactions of the Rust client, and what an operator sees of them.

use std::ops::Range;
use std::time::Duration;

use geminga::client::{
    Client, ConsumerOptions, ErrorCode, Outgoing, Position, Producer, SubscriptionType, Transaction,
};

use crate::harness::*;

async fn begin(client: &Client) -> Transaction {
    client.transaction(DEADLINE).await.unwrap()
}

fn sorted(lines: &[u8]) -> Vec<u64> {
    let mut all = Vec::from_iter(
        str::from_utf8(lines).unwrap().lines().map(|line| line.trim().parse().unwrap()),
    );
    all.sort_unstable();
    all
}

on_1_and_4_shards!(a_pipeline_takes_effect_exactly_once_across_kills);

async fn a_pipeline_takes_effect_exactly_once_across_kills(shards: usize) {
    const COUNT: u64 = 1200;
    let mut broker = Broker::start(shards);
    for command in [
        "topics create in --partitions 3",
        "subscriptions create in s",
        "topics create out --partitions 2",
        "routers create r --type fanout",
        "routers bind r copies",
    ] {
        broker.ok(command);
    }
    broker.pipe("produce in", &lines(0..COUNT, 1));
    let (client, input) =
        (broker.client().await, broker.consumer("in", SubscriptionType::Shared).await);
    let outputs = [broker.producer("out").await, broker.producer("r").await];
    let (mut done, mut round) = (0, 0);
    while done < COUNT {
        let (transaction, count) = (begin(&client).await, 40.min(COUNT - done));
        for message in receive(&input, count as usize).await {
            for output in &outputs {
                transaction
                    .enqueue(output, Outgoing::new(message.payload().unwrap()))
                    .await
                    .unwrap();
            }
            transaction.ack(&input, &message);
        }
        round += 1;
        if round % 7 == 0 && round < 30 {
            tokio::time::sleep(Duration::from_millis(round / 7)).await;
            broker.crash_and_restart();
        }
        match round % 5 {
            0 => transaction.abort().await.unwrap(),
            _ => match transaction.commit().await {
                Ok(()) => done += count,
                Err(error) => assert_eq!(error.code(), ErrorCode::TransactionConflict, "{error}"),
            },
        }
    }
    broker.crash_and_restart();
    assert_eq!(broker.backlog("in"), 0);
    for topic in ["out", "copies"] {
        assert_eq!(sorted(&broker.read_all(topic)), Vec::from_iter(0..COUNT), "{topic}");
    }
}

#[tokio::test]
async fn a_transaction_that_fails_has_no_effect_and_its_producer_and_consumer_go_on() {
    let broker = Broker::start(2);
    let (client, input) =
        (broker.client().await, broker.consumer("in", SubscriptionType::Shared).await);
    let output = broker.producer("out").await;
    broker.pipe("produce in", b"1\n");
    let work = async |transaction: &Transaction| {
        let message = receive(&input, 1).await.remove(0);
        transaction.enqueue(&output, Outgoing::new("1")).await.unwrap();
        transaction.ack(&input, &message);
        message
    };

    let late = client.transaction(Duration::from_millis(1)).await.unwrap();
    eventually("the timeout", || broker.counter("transactionsTimedOut") == 1).await;
    work(&late).await;
    assert_eq!(late.commit().await.unwrap_err().code(), ErrorCode::TransactionClosed);

    let dropped = begin(&client).await;
    work(&dropped).await;
    drop(dropped);

    let twice = begin(&client).await;
    twice.ack(&input, &work(&twice).await);
    assert_eq!(twice.commit().await.unwrap_err().code(), ErrorCode::TransactionConflict);

    let (partial, passing) =
        (begin(&client).await, broker.producer("non-persistent://public/default/t").await);
    work(&partial).await;
    partial.enqueue(&passing, Outgoing::new("1")).await.unwrap();
    let error = partial.commit().await.unwrap_err();
    assert!(error.to_string().contains("stores no messages"), "{error}");
    passing.send(Outgoing::new("1")).await.unwrap();

    let whole = begin(&client).await;
    work(&whole).await;
    whole.commit().await.unwrap();
    output.close().await.unwrap();
    eventually("every outcome", || broker.json("transactions list")["transactions"][0].is_null())
        .await;
    assert_eq!((broker.read_all("out"), broker.backlog("in")), (b"1\n".to_vec(), 0));
    let error = client.transaction(Duration::from_secs(86_401)).await.unwrap_err();
    assert!(error.to_string().contains("24 hours"), "{error}");
}

#[tokio::test]
async fn an_operator_finds_and_aborts_the_transaction_that_holds_readers_back() {
    let broker = Broker::start(2);
    let (client, producer) = (broker.client().await, broker.producer("t").await);
    let consumer = client
        .consumer("t", "s", ConsumerOptions::default().start(Position::Earliest))
        .await
        .unwrap();
    assert_eq!(broker.ok("transactions list"), "no transaction is open\n");
    let stuck = begin(&client).await;
    stuck.enqueue(&producer, Outgoing::new("1")).await.unwrap();
    producer.send(Outgoing::new("2")).await.unwrap();
    let id = stuck.id();

    let why = broker.json("subscriptions why t s");
    assert!(
        why["cause"] == "transaction" && why["sentence"].as_str().unwrap().contains(&id),
        "{why}"
    );
    assert!(broker.ok("transactions list").contains("persistent://public/default/t"));
    let listed = broker.json("transactions list t")["transactions"][0].take();
    assert_eq!(
        (&listed["id"], &listed["messages"], &listed["blockedPartitions"][0]),
        (&id.as_str().into(), &1.into(), &0.into())
    );
    let series = format!("topic=\"persistent://public/default/t\",transaction=\"{id}\"");
    eventually("the metric", || {
        broker.http("GET", "/metrics", "").1.as_str().unwrap().contains(&series)
    })
    .await;

    broker.ok("topics create other");
    assert!(
        broker.refused(&format!("transactions abort {id} --topic other")).contains("not open on")
    );
    broker.ok(&format!("transactions abort {id} --topic t"));
    assert_eq!(numbers(&receive(&consumer, 1).await), [2]);
    assert_eq!(stuck.commit().await.unwrap_err().code(), ErrorCode::TransactionClosed);
    assert!(broker.refused(&format!("transactions abort {id}")).contains("no transaction"));
}

/// Sends a message of 4 KB for each number in a transaction that is left open.
async fn send_large(client: &Client, producer: &Producer, numbers: Range<u64>) -> Transaction {
    let transaction = begin(client).await;
    for number in numbers {
        let payload = format!("{number:4000}");
        transaction
            .enqueue(producer, Outgoing::new(&payload))
            .await
            .unwrap()
            .receipt()
            .await
            .unwrap();
    }
    transaction
}

#[tokio::test]
async fn a_cursor_can_be_put_behind_an_open_transaction() {
    let mut broker = Broker::start(1);
    for name in ["sought", "cleared"] {
        broker.ok(&format!("subscriptions create t {name}"));
    }
    let (client, producer) = (broker.client().await, broker.producer("t").await);
    send_numbers(&producer, 0..1).await;
    let open = send_large(&client, &producer, 1..2).await;
    send_numbers(&producer, 2..5).await;
    broker.ok("subscriptions create t created --from 3");
    broker.ok("subscriptions create t latest --from latest");
    broker.ok("subscriptions seek t sought --to 3 --yes");
    broker.ok("subscriptions seek t cleared --to latest --yes");
    let waiting = client.consumer("t", "sought", ConsumerOptions::default()).await.unwrap();
    broker.crash_and_restart();
    open.commit().await.unwrap();
    send_numbers(&producer, 5..6).await;
    assert_eq!(numbers(&receive(&waiting, 3).await), [3, 4, 5]);
    for (name, first) in [("created", 3), ("latest", 1), ("cleared", 5)] {
        let got = broker.ok(&format!("consume t --subscription {name} --count 1"));
        assert_eq!(got.trim(), first.to_string(), "{name}");
    }
}

#[tokio::test]
async fn aborted_messages_count_for_no_quota_skip_or_expiry() {
    let mut broker = Broker::start(1);
    broker.ok("topics create evict --backlog-quota 10K --backlog-action evict");
    broker.ok("topics create reject --backlog-quota 14K --backlog-action reject");
    let client = broker.client().await;
    for topic in ["evict", "reject"] {
        broker.ok(&format!("subscriptions create {topic} s"));
        let producer = broker.producer(topic).await;
        send_numbers(&producer, 0..1).await;
        for round in 0..3 {
            send_large(&client, &producer, 10..13).await.abort().await.unwrap();
            send_numbers(&producer, 1 + round..2 + round).await;
            broker.stop(rustix::process::Signal::TERM);
            broker.launch();
        }
        assert!(broker.backlog(topic) == 4 && broker.stat(topic, "backlogSize") < 4000, "{topic}");
    }
    let skip = "/admin/v2/persistent/public/default/reject/subscription/s/skip/2";
    assert_eq!(broker.http("POST", skip, "").0, 204);
    assert_eq!(broker.ok("consume reject --subscription s --count 1"), "2\n");
    // What commits does count.
    let producer = broker.producer("evict").await;
    send_large(&client, &producer, 20..23).await.commit().await.unwrap();
    eventually("the eviction", || broker.backlog("evict") == 2).await;

    broker.ok("subscriptions create expiring s --expire-after 200ms");
    let producer = broker.producer("expiring").await;
    send_large(&client, &producer, 0..1).await.abort().await.unwrap();
    send_numbers(&producer, 1..2).await;
    eventually("the expiry", || broker.backlog("expiring") == 0).await;
}

#[tokio::test]
async fn the_coordinators_topic_can_be_neither_grown_nor_deleted() {
    let broker = Broker::start(1);
    begin(&broker.client().await).await.abort().await.unwrap();
    let topic = "pulsar/system/transaction_coordinator_assign";
    assert!(
        broker
            .refused(&format!("topics update {topic} --partitions 32"))
            .contains("cannot have more")
    );
    assert!(broker.refused(&format!("topics delete {topic} --yes")).contains("cannot be deleted"));
}
