//! `consume --decode`, for each kind of schema.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::Stdio;

use prost::Message as _;
use prost_reflect::prost_types::field_descriptor_proto::Type;
use prost_reflect::prost_types::{
    DescriptorProto, FieldDescriptorProto, FileDescriptorProto, FileDescriptorSet,
};
use serde_json::json;

use super::*;
use crate::harness::pulsar::{EntryMetadata, Pulsar, metadata, sized};
use crate::harness::*;

fn record(fields: &[(&str, Value)]) -> Value {
    let fields =
        Vec::from_iter(fields.iter().map(|(name, kind)| json!({ "name": name, "type": kind })));
    json!({ "type": "record", "name": "Order", "fields": fields })
}

fn upload(broker: &Broker, words: &str, file: &Value) {
    broker.pipe(&format!("schemas upload {words} -"), file.to_string().as_bytes());
}

/// Sends a payload, and returns how the last message of the topic is printed.
fn decoded(broker: &Broker, topic: &str, payload: &[u8]) -> String {
    broker.pipe(&format!("produce {topic} --file -"), payload);
    let text = broker.pipe(&format!("consume {topic} --until end --decode"), b"");
    String::from_utf8_lossy(&text).lines().last().unwrap().into()
}

#[test]
fn avro_is_printed_as_json_in_the_order_of_its_fields() {
    let broker = Broker::start(1);
    let schema = record(&[
        ("note", json!(["null", "string"])),
        ("id", json!("long")),
        ("raw", json!("bytes")),
        ("size", json!({ "type": "enum", "name": "Size", "symbols": ["S", "L"] })),
        ("price", json!({ "type": "bytes", "logicalType": "decimal", "precision": 6, "scale": 2 })),
        ("counts", json!({ "type": "map", "values": { "type": "array", "items": "int" } })),
    ]);
    upload(&broker, "t", &schema);
    let payload = b"\x02\x04hi\x03\x02\xff\x02\x04\x04\xd2\x02\x02a\x04\x02\x04\x00\x00";
    let value =
        r#"{"note":"hi","id":-2,"raw":"/w==","size":"L","price":"12.34","counts":{"a":[1,2]}}"#;
    assert_eq!(decoded(&broker, "t", payload), value);
    assert_eq!(
        broker.ok("consume t --until end --format {value.size}/{value.counts.a.1}"),
        "L/2\n"
    );

    // The JSON keeps the payload, so an export with decoded values can still be imported.
    let exported = broker.ok("consume t --until end --decode --json");
    assert_eq!(json_lines(&exported)[0]["value"]["price"], "12.34");
    broker.pipe("produce copy --json-input", exported.as_bytes());
    assert_eq!(broker.read_all("copy"), [&payload[..], b"\n"].concat());
}

#[test]
fn each_message_is_decoded_by_the_version_that_it_was_written_with() {
    let broker = Broker::start(1);
    broker.ok("topics create t --partitions 2 --schema-strategy always-compatible");
    upload(&broker, "t", &record(&[("width", json!("int")), ("height", json!("int"))]));
    upload(&broker, "t", &record(&[("height", json!("int")), ("width", json!("int"))]));
    let mut pulsar = Pulsar::connect(&broker);
    pulsar.open_producer("t-partition-1");
    let labels = |sequence, version: u64, batch_size| EntryMetadata {
        schema_version: Some(version.to_be_bytes().into()),
        batch_size,
        ..metadata(sequence)
    };
    // A batched message's metadata is its field 3, the size of its payload.
    let batch = [&sized(&[0x18, 2])[..], &[2, 4]].concat().repeat(3);
    pulsar.send(&labels(0, 0, Some(3)), &batch).unwrap();
    pulsar.send(&labels(3, 1, None), &[2, 4]).unwrap();
    pulsar.send(&labels(4, 0, None), &[2, 4]).unwrap();
    broker.pipe("produce t --partition 1", &[2, 4]);

    let widths =
        |from| broker.ok(&format!("consume t --from {from} --until end --format {{value.width}}"));
    assert_eq!(widths(0), "1\n1\n1\n2\n1\n2\n");
    assert_eq!(widths(2), "1\n2\n1\n2\n");
}

#[test]
fn a_role_that_may_only_consume_decodes_by_a_version_added_meanwhile() {
    let broker = start_with_tokens();
    broker.ok("topics create t --schema-strategy always-compatible");
    broker.ok("topics grant t --role reader --actions consume");
    upload(&broker, "t", &record(&[("old", json!("int"))]));
    broker.pipe("produce t", &[2]);
    let words =
        format!("consume t --from earliest -n 2 --decode --token {}", token_for(&broker, "reader"));
    let mut consume = Process(broker.command(&words).stdout(Stdio::piped()).spawn().unwrap());
    let mut lines = BufReader::new(consume.0.stdout.take().unwrap()).lines().map(Result::unwrap);
    assert_eq!(lines.next().unwrap(), r#"{"old":1}"#);
    upload(&broker, "t", &record(&[("new", json!("int"))]));
    broker.pipe("produce t", &[4]);
    assert_eq!(lines.next().unwrap(), r#"{"new":2}"#);
}

#[test]
fn primitives_json_and_key_values_are_decoded() {
    let broker = Broker::start(1);
    let long = i64::to_be_bytes;
    let cases: [(&str, &[u8], &str); 12] = [
        ("string", "größe".as_bytes(), "größe"),
        ("boolean", &[1], "true"),
        ("int8", &[0xff], "-1"),
        ("INT16", &[1, 0], "256"),
        ("int32", &[0, 0, 1, 2], "258"),
        ("int64", &long(i64::MIN), "-9223372036854775808"),
        ("float", &0.1f32.to_be_bytes(), "0.1"),
        ("double", &2.5f64.to_be_bytes(), "2.5"),
        ("timestamp", &long(1_798_599_600_250), "2026-12-30T03:00:00.25Z"),
        ("local-date", &long(-165), "1969-07-20"),
        ("local_time", &long(600_000_000_000), "00:10:00"),
        (
            "instant",
            &[&long(-1)[..], &5i32.to_be_bytes()].concat(),
            "1969-12-31T23:59:59.000000005Z",
        ),
    ];
    for (kind, payload, shown) in cases {
        broker.ok(&format!("schemas upload {kind} --type {kind}"));
        assert_eq!(decoded(&broker, kind, payload), shown);
    }
    upload(&broker, "json --type json", &record(&[("id", json!("long"))]));
    assert_eq!(
        decoded(&broker, "json", b"{\"id\":\n12345678901234567890123}"),
        "{\"id\":12345678901234567890123}"
    );

    for encoding in ["INLINE", "SEPARATED"] {
        let properties = json!({ "key.schema.type": "STRING", "value.schema.type": "AVRO", "kv.encoding.type": encoding });
        let halves = json!({ "key": "", "value": record(&[("id", json!("int"))]) });
        upload(
            &broker,
            encoding,
            &json!({ "type": "KEY_VALUE", "schema": halves, "properties": properties }),
        );
    }
    let pair = r#"{"key":"k","value":{"id":3}}"#;
    assert_eq!(decoded(&broker, "INLINE", &[sized(b"k"), sized(&[6])].concat()), pair);
    assert_eq!(
        decoded(&broker, "INLINE", &[sized(b"k"), vec![0xff; 4]].concat()),
        r#"{"key":"k","value":null}"#
    );
    broker.pipe("produce SEPARATED --key k", &[6]);
    assert_eq!(broker.ok("consume SEPARATED --until end --decode").trim(), pair);
}

#[test]
fn protobuf_is_decoded_by_its_descriptors_or_its_list_of_fields() {
    let broker = Broker::start(1);
    let field = |name: &str, number, kind: Type| FieldDescriptorProto {
        name: Some(name.into()),
        number: Some(number),
        r#type: Some(kind.into()),
        ..Default::default()
    };
    let field = vec![field("order_id", 1, Type::Int32), field("note", 5, Type::String)];
    let file = FileDescriptorProto {
        name: Some("shop.proto".into()),
        package: Some("shop".into()),
        syntax: Some("proto3".into()),
        message_type: vec![DescriptorProto {
            name: Some("Order".into()),
            field,
            ..Default::default()
        }],
        ..Default::default()
    };
    let path = broker.scratch.path().join("shop.descriptors");
    fs::write(&path, FileDescriptorSet { file: vec![file] }.encode_to_vec()).unwrap();
    let words = format!("schemas upload native {} --message", path.display());
    assert_fails(broker.run(&format!("{words} Order"), b""), 2, "among shop.Order");
    broker.ok(&format!("{words} shop.Order"));

    let listed = json!([
        { "number": 1, "name": "order_id", "type": "INT32", "label": "LABEL_OPTIONAL", "definition": null },
        { "number": 5, "name": "note", "type": "STRING", "label": "LABEL_OPTIONAL", "definition": null },
    ]);
    let schema = record(&[("order_id", json!("int")), ("note", json!("string"))]);
    let properties = json!({ "__PARSING_INFO__": listed.to_string() });
    upload(
        &broker,
        "listed",
        &json!({ "type": "PROTOBUF", "schema": schema, "properties": properties }),
    );
    for topic in ["native", "listed"] {
        assert_eq!(decoded(&broker, topic, b"\x08\x07\x2a\x02hi"), r#"{"order_id":7,"note":"hi"}"#);
    }
}

#[test]
fn a_message_that_does_not_fit_is_printed_as_it_is_with_the_reason() {
    let broker = Broker::start(1);
    upload(&broker, "avro", &record(&[("id", json!("int"))]));
    upload(&broker, "nulls", &record(&[("all", json!({ "type": "array", "items": "null" }))]));
    upload(&broker, "protobuf --type protobuf", &record(&[("id", json!("int"))]));
    broker.ok("schemas upload int32 --type int32");
    let cases: [(&str, &[u8], &str); 5] = [
        ("none", b"x", "has no schema"),
        ("avro", b"xyz", "2 bytes are left over"),
        ("nulls", b"\x80\x80\x80\x80\x01\x00", "decodes to over"),
        ("protobuf", b"x", "field numbers"),
        ("int32", b"xy", "its 2 bytes are not"),
    ];
    for (topic, payload, cause) in cases {
        broker.pipe(&format!("produce {topic} --file -"), payload);
        let output = broker.run(&format!("consume {topic} --until end --decode"), b"");
        assert_eq!(output.stdout, [payload, b"\n"].concat());
        assert_fails(output, 0, cause);
        let message = broker.json(&format!("consume {topic} --until end --decode"));
        assert!(
            message["decode_error"].as_str().unwrap().contains(cause)
                && message.get("value").is_none()
        );
    }
}
