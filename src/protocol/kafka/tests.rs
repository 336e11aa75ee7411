use super::framing::Piece;
use super::shape::{APIS, Api, examples};
use super::software::Software;
use super::*;

#[test]
fn the_walk_and_the_decoder_agree_on_where_every_request_ends() {
    for api in APIS {
        for version in api.versions.clone() {
            let whole = Bytes::from(examples::frame(api, version));
            let frame = Frame::decode(&whole).unwrap();
            assert_eq!(examples::decode(&frame), Some(0), "{:?} {version}", api.api);

            assert!((0..whole.len()).all(|end| Frame::decode(&whole.slice(..end)).is_err()));
        }
    }
}

#[test]
fn only_javas_own_producers_and_consumers_are_shown_a_node_for_each_core() {
    let java = "apache-kafka-java";
    for (greeting_version, client_id, name, expected) in [
        (4, "producer-1", java, Software::JavaProducerOrConsumer),
        (4, "app-StreamThread-1-consumer", java, Software::JavaProducerOrConsumer),
        (4, "adminclient-1", java, Software::Unknown),
        (4, "consumer-lag-admin", java, Software::Unknown),
        (3, "consumer-1", java, Software::Unknown),
        (3, "consumer-1", "ClickHouse", Software::Unknown),
        (2, "kafkajs", "", Software::Unknown),
        (0, "rdkafka", "", Software::Unknown),
        (4, "producer-1", "confluent-kafka-python", Software::Unknown),
    ] {
        let found = Software::identify(greeting_version, client_id, name);
        assert_eq!(found, expected, "{client_id} of {name}");
    }
}

#[test]
fn a_tagged_field_that_the_decoder_reads_must_be_as_long_as_it_says() {
    let mut frame = examples::frame(Api::of(ApiKey::Fetch as i16).unwrap(), 18);
    frame.pop();
    let with_replica_state = |stated_bytes: u8| {
        let tags = [&[1, 1, stated_bytes][..], &[0; 14]].concat();
        Frame::decode(&[&frame[..], &tags].concat().into()).map(|frame| examples::decode(&frame))
    };
    assert_eq!(with_replica_state(13), Ok(Some(0)));
    assert!(with_replica_state(12).is_err() && with_replica_state(14).is_err());
}

#[test]
fn the_topic_ids_of_the_newest_commits_are_read_beside_the_decoder() {
    for (api, count) in [(ApiKey::OffsetCommit, 2), (ApiKey::OffsetFetch, 4)] {
        let frame = examples::frame(Api::of(api as i16).unwrap(), 10);
        let ids = Frame::decode(&frame.into()).unwrap().topic_ids;
        assert_eq!(ids, vec![Uuid::from_bytes([7; 16]); count]);
    }
}

/// The pieces of a large request that arrives `step_bytes` at a time, or how it is refused.
fn pieces(request: &[u8], step_bytes: usize) -> Result<Vec<String>, Refusal> {
    let (mut framing, mut pieces) = (Framing::requests(1 << 20, None), Vec::new());
    let (mut start, mut end) = (0, 0);
    while start < request.len() {
        let arrived = &request[start..end];
        let Some(frame) = framing.frame_len(arrived)?.and_then(|size| arrived.get(..size)) else {
            assert!(end < request.len(), "it waits for bytes that will not come");
            end = request.len().min(end + step_bytes);
            continue;
        };
        pieces.extend(match framing.cut(frame)?.expect("the request is large").piece {
            Piece::Head { acks, .. } => Some(format!("acks {acks}")),
            Piece::Topic(topic) => Some(format!("{topic:?}")),
            Piece::Partition { index, batch_bytes } => Some(format!("{index} has {batch_bytes}")),
            Piece::Batch => Some(format!("batch {}", frame.len())),
            Piece::Ignored => None,
        });
        framing = framing.after(frame);
        start += frame.len();
    }
    assert_eq!(framing.frame_len(&[0, 0, 0, 10]), Ok(Some(14)));
    Ok(pieces)
}

#[test]
fn a_large_produce_request_is_cut_at_its_batches_however_it_arrives() {
    for version in Api::of(ApiKey::Produce as i16).unwrap().versions.clone() {
        let mut request = examples::large_produce(version);
        let topic = if version < 13 { TopicRef::Name("t") } else { TopicRef::Id(Uuid::max()) };
        let topic = &format!("{topic:?}");
        let expected =
            ["acks -1", topic, "0 has 3", "batch 3", "1 has 0", "2 has 4194304", topic, topic];
        for step_bytes in [1000, 1 << 30] {
            assert_eq!(pieces(&request, step_bytes).unwrap(), expected, "version {version}");
        }

        request.pop();
        let size_bytes = request.len() as u32 - 4;
        request[..4].copy_from_slice(&size_bytes.to_be_bytes());
        assert_eq!(pieces(&request, 1000).unwrap_err().code, ErrorCode::Malformed);
    }
}
