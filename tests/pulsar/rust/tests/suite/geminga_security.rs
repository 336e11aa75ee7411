//! TLS, tokens and permissions, against the second broker that secured.py describes.

use std::path::Path;

use futures_util::TryStreamExt;
use pulsar::{Authentication, Consumer, Pulsar, TokioExecutor};

async fn connect(role: &str) -> Pulsar<TokioExecutor> {
    let read = |name: &str| {
        std::fs::read(Path::new(&std::env::var("SECURE_DIR").unwrap()).join(name)).unwrap()
    };
    let login = Authentication { name: "token".into(), data: read(&format!("{role}.token")) };
    let builder = Pulsar::builder(std::env::var("SECURE_URL").unwrap(), TokioExecutor);
    builder.with_auth(login).with_certificate_chain(read("ca.pem")).build().await.unwrap()
}

#[tokio::test]
async fn a_role_may_do_only_what_it_has_been_granted() {
    let (writer, reader, topic) =
        (connect("writer").await, connect("reader").await, "persistent://secure/ns/rust");
    let mut consumer: Consumer<String, _> =
        reader.consumer().with_topic(topic).with_subscription("sub").build().await.unwrap();
    let mut producer = writer.producer().with_topic(topic).build().await.unwrap();
    producer.send_non_blocking("hello").await.unwrap().await.unwrap();
    assert_eq!(consumer.try_next().await.unwrap().unwrap().payload.data, b"hello");
    let refusal = reader.producer().with_topic(topic).build().await.err().unwrap().to_string();
    assert!(refusal.contains("may not produce"), "{refusal}");
}
