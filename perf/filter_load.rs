//! The loads of `perf/filters.py`, through the public client. Each prints the seconds that it took.

use std::time::{Duration, Instant};

use geminga::client::{Client, ConsumerOptions, Outgoing, Position};

type Outcome = Result<(), Box<dyn std::error::Error>>;

const REGIONS: [&str; 4] = ["eu", "us", "asia", "africa"];

fn payload() -> [u8; 100] {
    std::array::from_fn(|_| fastrand::u8(..))
}

/// The last of each hundred messages is paid, and has a total of 99.
async fn fill(client: &Client, count: usize) -> Outcome {
    let (producer, payload) = (client.producer("orders", Default::default()).await?, payload());
    let labelled = |total: usize| {
        let message =
            Outgoing::new(&payload).property("tag", if total == 99 { "paid" } else { "created" });
        message.property("region", REGIONS[total % 4]).property("total", &total.to_string())
    };
    let hundred: Vec<_> = (0..100).map(labelled).collect();
    for message in hundred.iter().cycle().take(count) {
        producer.enqueue(message.clone()).await?;
    }
    Ok(producer.close().await?)
}

/// The filter must match just those.
async fn scan(client: &Client, count: usize, filter: &str) -> Outcome {
    let options = ConsumerOptions::default().start(Position::Earliest).filter(filter);
    let consumer = client.consumer("orders", "scan", options).await?;
    for expected in (99..count as u64).step_by(100) {
        let message = consumer.receive(Duration::from_secs(30)).await?;
        consumer.ack(
            &message.filter(|message| message.offset() == expected).ok_or("a match is missing")?,
        );
    }
    Ok(consumer.unsubscribe().await?)
}

/// Each key is drawn at random, and fits one of so many bindings.
async fn route(client: &Client, count: usize, bindings: usize) -> Outcome {
    let (producer, payload) =
        (client.producer(&format!("router-{bindings}"), Default::default()).await?, payload());
    let keys: Vec<_> = (0..bindings)
        .map(|number| format!("shop{:02}.item{:02}.eu.paid", number % 100, number / 100))
        .collect();
    for _ in 0..count {
        producer.enqueue(Outgoing::new(&payload).key(&keys[fastrand::usize(..bindings)])).await?;
    }
    Ok(producer.close().await?)
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Outcome {
    let [_, url, load, count, detail] = Vec::from_iter(std::env::args())
        .try_into()
        .map_err(|_| "give a URL, a load, a count and its filter or its bindings")?;
    let (client, count, started) = (Client::connect(&url).await?, count.parse()?, Instant::now());
    match load.as_str() {
        "fill" => fill(&client, count).await?,
        "scan" => scan(&client, count, &detail).await?,
        "route" => route(&client, count, detail.parse()?).await?,
        _ => return Err("there is no such load".into()),
    }
    println!("{}", started.elapsed().as_secs_f64());
    Ok(())
}
