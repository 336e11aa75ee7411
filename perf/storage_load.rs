//! The loads of `perf/storage.py` that `geminga bench` does not have, through the public client.
//! Each prints the seconds that it took, and fails if the broker has lost or repeated anything.

use std::time::{Duration, Instant};

use futures_util::future::try_join_all;
use futures_util::{StreamExt, TryStreamExt, stream};
use geminga::client::{Client, Consumer, ConsumerOptions, Message, Outgoing, Position, Producer};

type Outcome<T = ()> = Result<T, Box<dyn std::error::Error>>;

const AT_ONCE: usize = 512;
const PATIENCE: Duration = Duration::from_secs(30);

async fn consumer(client: &Client, topic: &str) -> Outcome<Consumer> {
    let options = ConsumerOptions::default().start(Position::Earliest).prefetch_messages(50_000);
    Ok(client.consumer(topic, "s", options).await?)
}

async fn next(consumer: &Consumer) -> Outcome<Message> {
    Ok(consumer.receive(PATIENCE).await?.ok_or("a message is missing")?)
}

async fn send_many(client: &Client, topic: &str, count: u64, size_bytes: usize) -> Outcome {
    let (producer, mut payload) =
        (client.producer(topic, Default::default()).await?, vec![0; size_bytes]);
    fastrand::fill(&mut payload);
    for _ in 0..count {
        producer.enqueue(Outgoing::new(&payload)).await?;
    }
    Ok(producer.close().await?)
}

/// Gives each of so many topics a subscription and a message.
async fn topics(client: &Client, count: u64) -> Outcome {
    let one = async |number| {
        let topic = format!("topic-{number}");
        consumer(client, &topic).await?.close().await?;
        send_many(client, &topic, 1, 100).await
    };
    stream::iter(0..count).map(one).buffer_unordered(AT_ONCE).try_collect().await
}

/// Reads and acks so many messages, which must come once each and in order.
async fn drain(client: &Client, topic: &str, count: u64) -> Outcome {
    let (consumer, mut expected) = (consumer(client, topic).await?, Vec::new());
    for _ in 0..count {
        let message = next(&consumer).await?;
        let partition = message.partition() as usize;
        expected.resize(expected.len().max(partition + 1), 0);
        if std::mem::replace(&mut expected[partition], message.offset() + 1) != message.offset() {
            return Err("a message came out of order".into());
        }
        consumer.ack(&message);
    }
    Ok(consumer.close().await?)
}

/// Acks every other message, and has that confirmed.
async fn make_holes(client: &Client, holes: u64) -> Outcome {
    send_many(client, "holes", 2 * holes, 10).await?;
    let consumer = consumer(client, "holes").await?;
    for _ in 0..2 * holes {
        let message = next(&consumer).await?;
        if message.offset() % 2 == 1 {
            consumer.ack(&message);
        }
    }
    Ok(consumer.confirm_acks().await?)
}

async fn check_holes(client: &Client, holes: u64) -> Outcome {
    let consumer = consumer(client, "holes").await?;
    for hole in 0..holes {
        if next(&consumer).await?.offset() != 2 * hole {
            return Err("a message came again after its ack was confirmed".into());
        }
    }
    consumer
        .receive(Duration::from_millis(200))
        .await?
        .map_or(Ok(()), |_| Err("one more came".into()))
}

/// A client has two, and a producer that has sent a message.
async fn connections(url: &str, count: u64) -> Outcome<Vec<Producer>> {
    let one = async |number: u64| {
        let producer = Client::connect(url)
            .await?
            .producer(&format!("shared-{}", number % 10), Default::default())
            .await?;
        producer.send(Outgoing::new("hello")).await?;
        Ok(producer)
    };
    stream::iter(0..count / 2).map(one).buffer_unordered(64).try_collect().await
}

/// A thin topic gets a message for each MiB of the busy one, which is consumed as it comes.
async fn churn(client: &Client, mebibytes: u64) -> Outcome {
    let [thin, busy] =
        try_join_all(["thin", "busy"].map(|topic| client.producer(topic, Default::default())))
            .await?
            .try_into()
            .expect("two");
    let mut payload = [0; 1024];
    fastrand::fill(&mut payload);
    let send = async {
        for _ in 0..mebibytes {
            thin.enqueue(Outgoing::new(&payload)).await?;
            for _ in 0..1024 {
                busy.enqueue(Outgoing::new(&payload)).await?;
            }
        }
        thin.flush().await.and(busy.flush().await).map_err(Into::into)
    };
    tokio::try_join!(send, drain(client, "busy", mebibytes * 1024)).map(drop)
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Outcome {
    let [_, url, load, count] = Vec::from_iter(std::env::args())
        .try_into()
        .map_err(|_| "give a URL, a load and a count")?;
    let (client, count, started) = (Client::connect(&url).await?, count.parse()?, Instant::now());
    let mut held = Vec::new();
    match load.as_str() {
        "topics" => topics(&client, count).await?,
        "fill" => send_many(&client, "backlog", count * 1024, 1024).await?,
        "drain" => drain(&client, "backlog", count * 1024).await?,
        "make-holes" => make_holes(&client, count).await?,
        "check-holes" => check_holes(&client, count).await?,
        "connections" => held = connections(&url, count).await?,
        "churn" => churn(&client, count).await?,
        "drain-thin" => drain(&client, "thin", count).await?,
        _ => return Err("there is no such load".into()),
    }
    println!("{}", started.elapsed().as_secs_f64());
    drop(held);
    Ok(())
}
