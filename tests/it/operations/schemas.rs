//! `geminga schemas`.

use super::*;
use crate::harness::*;

const FIRST: &str =
    r#"{"type": "record", "name": "Order", "fields": [{"name": "id", "type": "int"}]}"#;

#[test]
fn schemas_are_uploaded_checked_shown_and_deleted() {
    let broker = Broker::start(1);
    let second = FIRST.replace("}]", r#"}, {"name": "note", "type": "string", "default": ""}]"#);
    let clashing = FIRST.replace("int", "string");
    let upload = |text: &str| printed(broker.run("schemas upload t -", text.as_bytes()));
    assert_fails(broker.run("schemas list t", b""), 1, "does not exist");
    broker.ok("topics create t");
    assert_eq!(broker.ok("schemas list t"), "");
    assert!(upload(&format!("\u{feff}{FIRST}\r\n")).contains("version 0"));
    assert!(
        printed(broker.run("schemas check t -", second.as_bytes())).contains("strategy is full")
    );
    for command in ["check", "upload"] {
        assert_fails(broker.run(&format!("schemas {command} t -"), clashing.as_bytes()), 1, "id");
    }
    assert_eq!(broker.json("schemas list t").as_array().unwrap().len(), 1);
    assert!(upload(&second).contains("version 1") && upload(FIRST).contains("version 0"));

    assert_eq!(cells(&broker.ok("schemas list t"))[2][..2], ["1", "AVRO"]);
    assert!(broker.ok("schemas describe t").contains("\"name\": \"note\",\n"));
    assert_eq!(broker.ok("schemas describe t --version 0 --definition").trim(), FIRST);
    assert_fails(broker.run("schemas describe t --version 2", b""), 1, "it has 0, 1");
    broker.pipe(
        "schemas upload copy - --property owner=shop",
        broker.ok("schemas describe t --json").as_bytes(),
    );
    let copy = broker.json("schemas describe copy");
    assert_eq!(
        (copy["data"].as_str(), copy["properties"]["owner"].as_str()),
        (Some(&*second), Some("shop"))
    );

    assert!(broker.ok("schemas delete t --dry-run").contains("it deletes 2 versions"));
    broker.ok("schemas delete t");
    assert_fails(broker.run("schemas describe t", b""), 1, "has no schema");
}

#[test]
fn a_file_that_is_no_schema_is_refused_with_the_way_out() {
    let broker = Broker::start(1);
    for (flags, file, cause) in [
        ("-", &b"{\"type\": \"record\""[..], "not valid"),
        ("-", b"syntax = \"proto3\";\nmessage A {}\n", "protoc"),
        ("-", b"\x0a\xff\xfe", "--message"),
        ("- --type json", br#"{"type": "STRING", "schema": ""}"#, "--type says JSON"),
        ("--type avro", b"", "needs a file"),
        ("--type xml", b"", "choose a type"),
    ] {
        assert_fails(broker.run(&format!("schemas upload t {flags}"), file), 2, cause);
    }
    assert_fails(broker.run("schemas describe t", b""), 1, "has no schema");
}
