//! Copies the messages of one topic to another in upper case, exactly once.
//!
//! ```sh
//! cargo run --example exactly_once -- geminga://127.0.0.1:6640 words shouts
//! ```
//!
//! Kill the program or the broker at any moment, or run several copies. Each input is still written once, because its
//! ack and its output are in one transaction. The program ends once no message has arrived for a while.

use std::time::Duration;

use geminga::client::{
    Client, Consumer, ConsumerOptions, Error, Message, Outgoing, Position, Producer,
    SubscriptionType,
};

/// If the program is killed, its open transaction holds the output's readers back for this long.
const TRANSACTION_TIMEOUT: Duration = Duration::from_secs(5);
/// This is longer than the timeout, so that the program gets the messages of a killed copy.
const IDLE_TIMEOUT: Duration = Duration::from_secs(8);
const MESSAGES_PER_TRANSACTION: usize = 100;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments = Vec::from_iter(std::env::args().skip(1));
    let [url, from, to] = &arguments[..] else {
        return Err("usage: exactly_once URL INPUT_TOPIC OUTPUT_TOPIC".into());
    };
    let client = Client::connect(url).await?;
    let options = ConsumerOptions::default()
        .start(Position::Earliest)
        .subscription_type(SubscriptionType::Shared);
    let input = client.consumer(from, "exactly-once", options).await?;
    let output = client.producer(to, Default::default()).await?;

    while let Some(first) = input.receive(IDLE_TIMEOUT).await? {
        let mut messages = vec![first];
        while messages.len() < MESSAGES_PER_TRANSACTION
            && let Some(next) = input.try_receive()?
        {
            messages.push(next);
        }
        if let Err(error) = transform(&client, &input, &output, &messages).await {
            // Whatever has not been committed is delivered again.
            eprintln!("{error}");
            messages.iter().for_each(|message| input.nack(message));
        }
    }
    Ok(input.close().await?)
}

async fn transform(
    client: &Client,
    input: &Consumer,
    output: &Producer,
    messages: &[Message],
) -> Result<(), Error> {
    let transaction = client.transaction(TRANSACTION_TIMEOUT).await?;
    for message in messages {
        let shout = message.payload().unwrap_or_default().to_ascii_uppercase();
        transaction.enqueue(output, Outgoing::new(&shout)).await?;
        transaction.ack(input, message);
    }
    transaction.commit().await
}
