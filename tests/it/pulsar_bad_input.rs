//! Bad input on the Pulsar port gets a clear error, costs little, and harms no other connection.

use geminga::client::SubscriptionType;

use crate::harness::pulsar::*;
use crate::harness::{Broker, receive};

fn error(answer: Body) -> wire::Error {
    let Body::Error(error) = answer else { panic!("{answer:?} is no error") };
    error
}

#[test]
fn a_frame_that_makes_no_sense_ends_only_its_connection() {
    let broker = Broker::start(2);
    let mut bystander = Pulsar::connect(&broker);
    bystander.open_producer("t");
    let command = |bytes: &[u8]| sized(&sized(bytes));
    let cases = [
        (command(&[8, 99]), "type 99 is unknown"),
        (command(&[8, 4]), "lacks its body"),
        (command(&[]), "required field type"),
        (command(&[8, 4, 0x22, 200]), "not valid"),
        (sized(&[0, 0, 1, 0, 8]), "past its frame"),
        (vec![0x7f, 0xff, 0xff, 0xff], "a frame claims"),
        (vec![0, 0, 0, 0], "a frame claims"),
        (frame(Body::Success(wire::Success { request: 1 }), &[]), "type 13 is unknown"),
        (frame(Body::Flow(wire::Flow::default()), &[]), "required field messagePermits"),
        (frame(Body::Lookup(wire::Lookup::default()), &[]), "required field request_id"),
        (frame(Body::Connect(wire::Connect::default()), &[]), "only its first"),
        (send_frame(0, b""), "never opened"),
    ];
    for ((bytes, why), sequence) in cases.into_iter().zip(0..) {
        let mut client = Pulsar::connect(&broker);
        client.write(&bytes);
        let message = error(client.next()).message;
        assert!(message.contains(why) && client.read().is_none(), "{message}");
        assert_eq!(bystander.send(&metadata(sequence), b"x"), Ok(sequence as i64));
    }
    for (first, why) in [
        (&b"GET / HTTP/1.1\r\n"[..], "only Pulsar's protocol"),
        (&command(&[8, 18]), "CONNECT must be"),
    ] {
        let mut client = Pulsar::open(&broker);
        client.write(first);
        assert!(error(client.next()).message.contains(why));
    }
}

#[test]
fn a_bad_request_is_refused_and_its_connection_goes_on() {
    let broker = Broker::start(1);
    let (mut client, good) = (Pulsar::connect(&broker), || subscription("t", 3));
    let sticky = wire::KeyPolicy {
        sticky: Some(true),
        ranges: vec![wire::KeyRange { start: Some(9), end: Some(1) }],
        ..Default::default()
    };
    let schema = wire::Schema { kind: Some(4), data: b"{".into(), ..Default::default() };
    for (subscribe, code) in [
        (wire::Subscribe { topic: None, ..good() }, Code::NotAllowed),
        (wire::Subscribe { kind: Some(7), ..good() }, Code::NotAllowed),
        (wire::Subscribe { topic: Some("a/b".into()), ..good() }, Code::NotAllowed),
        (
            wire::Subscribe { topic: Some("no/such/namespace".into()), ..good() },
            Code::TopicNotFound,
        ),
        (wire::Subscribe { may_create_topic: Some(false), ..good() }, Code::TopicNotFound),
        (wire::Subscribe { read_compacted: Some(true), ..good() }, Code::NotAllowed),
        (
            wire::Subscribe { metadata: vec![wire::Pair::default(); 1000], ..good() },
            Code::NotAllowed,
        ),
        (wire::Subscribe { keys: Some(sticky), ..good() }, Code::ConsumerAssign),
        (wire::Subscribe { schema: Some(schema), ..good() }, Code::IncompatibleSchema),
    ] {
        let refused = error(client.call(Body::Subscribe(subscribe)));
        assert!(
            refused.code() == code && refused.request == 1 && !refused.message.is_empty(),
            "{refused:?}"
        );
    }
    for (timeout_ms, coordinator, words) in
        [(0, 0, "timeout"), (u64::MAX, 0, "timeout"), (1000, 16, "none is number 16")]
    {
        let new = wire::NewTransaction {
            request: Some(2),
            timeout_ms: Some(timeout_ms),
            coordinator: Some(coordinator),
        };
        let Body::TransactionBegun(refused) = client.call(Body::NewTransaction(new)) else {
            panic!()
        };
        assert!(
            refused.code() == Code::NotAllowed && refused.message().contains(words),
            "{refused:?}"
        );
    }
    assert_eq!(
        broker.http("GET", "persistent/public/default/t/subscriptions", "").1,
        serde_json::json!([])
    );
    client.subscribe(good(), 0);
}

#[test]
fn a_bad_send_is_refused_in_its_turn_and_the_next_is_stored() {
    let broker = Broker::start_with(1, &["--max-message-size", "64K"]);
    let mut client = Pulsar::connect(&broker);
    client.open_producer("t");
    let (good, with) =
        (entry(&metadata(0), b"good"), |metadata, payload| checksummed(&entry(&metadata, payload)));
    let mut flipped = checksummed(&good);
    flipped[12] ^= 1;
    let sends = [
        (checksummed(&good), Ok(0)),
        (flipped, Err(Code::Checksum)),
        (
            with(EntryMetadata { batch_size: Some(i32::MAX), ..metadata(0) }, b"short"),
            Err(Code::NotAllowed),
        ),
        (
            with(
                EntryMetadata {
                    compression: Some(2),
                    uncompressed_size: Some(1 << 30),
                    ..metadata(0)
                },
                b"short",
            ),
            Err(Code::NotAllowed),
        ),
        (with(EntryMetadata { producer: None, ..metadata(0) }, b""), Err(Code::NotAllowed)),
        (
            with(EntryMetadata { transaction_low: Some(0), ..metadata(0) }, b""),
            Err(Code::NotAllowed),
        ),
        (with(metadata(0), &[0; 75_800]), Err(Code::NotAllowed)),
        (Vec::new(), Err(Code::NotAllowed)),
        // It has no checksum, and gets one.
        (good, Ok(1)),
    ];
    client.write(
        &sends
            .iter()
            .zip(0..)
            .flat_map(|((rest, _), sequence)| send_frame(sequence, rest))
            .collect::<Vec<_>>(),
    );
    assert_eq!(sends.each_ref().map(|_| client.receipt()), sends.map(|(_, outcome)| outcome));
    client.subscribe(subscription("t", 0), 2);
    assert_eq!([(); 2].map(|()| client.receive().2), [b"good"; 2]);
}

#[tokio::test]
async fn lies_inside_compressed_entries_block_nobody_and_cost_bounded_memory() {
    let broker = Broker::start_with(1, &["--memory", "32M"]);
    let mut client = Pulsar::connect(&broker);
    client.open_producer("t");
    let bomb =
        zstd::stream::encode_all(std::io::Read::take(std::io::repeat(0), 500 << 20), 1).unwrap();
    let claiming = |size, batch_size| EntryMetadata {
        compression: Some(3),
        uncompressed_size: Some(size),
        batch_size,
        ..metadata(0)
    };
    for _ in 0..10 {
        for claims in [claiming(500 << 20, None), claiming(16 << 20, None), claiming(100, Some(3))]
        {
            client.send(&claims, &bomb).unwrap();
        }
    }
    client.send(&metadata(1), b"last").unwrap();

    let consumer = broker.consumer("t", SubscriptionType::KeyShared).await;
    let mut got = receive(&consumer, 51).await;
    assert_eq!(got.pop().unwrap().payload(), Some(&b"last"[..]));
    assert!(
        got.iter()
            .all(|message| message.properties().any(|(name, _)| name == "geminga.unreadable"))
    );
    assert!(broker.peak_resident_mib() < 100, "{} MiB", broker.peak_resident_mib());
}

#[tokio::test]
async fn a_key_that_no_frame_can_hold_blocks_no_pulsar_consumer() {
    let broker = Broker::start_with(1, &["--max-message-size", "64K"]);
    let mut key = vec![0; (64 << 10) - 7];
    fastrand::Rng::with_seed(1).fill(&mut key);
    let message = geminga::client::Outgoing::new("payload").key(&key);
    broker.producer("t").await.send(message).await.unwrap();
    let mut client = Pulsar::connect(&broker);
    client.subscribe(subscription("t", 0), 1);
    let (_, metadata, payload) = client.receive();
    assert_eq!(
        (metadata.key, &*metadata.properties[0].name, &*payload),
        (None, "geminga.unreadable", &b"payload"[..])
    );
}

#[test]
fn a_message_stays_text_in_the_headers_of_a_peek() {
    let broker = Broker::start(1);
    let mut client = Pulsar::connect(&broker);
    client.open_producer("t");
    let nasty = || "ü\r\nset-cookie: x".to_owned();
    let properties = vec![wire::Pair { name: nasty(), value: nasty() }];
    let sent = EntryMetadata {
        key: Some(nasty()),
        producer: Some(nasty()),
        properties,
        event_time: Some(u64::MAX),
        ..metadata(0)
    };
    client.send(&sent, b"<script>").unwrap();
    broker.ok("subscriptions create t s --from earliest");
    let path = "persistent/public/default/t/subscription/s/position/1";
    let response = broker.http_response(&[], "GET", path, "");
    assert!(response.status().is_success());
    let header = |name| response.headers().get(name).map(|value| value.to_str().unwrap());
    assert_eq!(
        (header("set-cookie"), header("content-type")),
        (None, Some("application/octet-stream"))
    );
    assert_eq!(
        serde_json::from_str::<serde_json::Value>(header("x-pulsar-property").unwrap()).unwrap()
            [nasty()],
        nasty()
    );
}
