//! Values work as people and other tools write them, and errors are JSON when JSON is asked for.

use std::fs;

use serde_json::json;

use super::*;
use crate::harness::pulsar::{EntryMetadata, Pulsar, metadata, sized};
use crate::harness::*;

#[test]
fn counts_have_units_and_choices_any_letter_case() {
    let broker = Broker::start(1);
    for (typed, rate) in
        [("1M", 1_000_000), ("1.5m/s", 1_500_000), ("2.25K", 2250), ("1G", 1_000_000_000)]
    {
        broker.ok(&format!("tenants update public --publish-rate {typed}"));
        assert!(broker.ok("export").contains(&rate.to_string()), "{typed}");
    }
    for typed in ["1.000", "1,000", "1.2345k", "M", "99999999999G"] {
        assert_fails(
            broker.run(&format!("tenants update public --publish-rate {typed}"), b""),
            2,
            "whole number",
        );
    }
    for words in [
        "topics create t --backlog-quota 1G --backlog-action EVICT",
        "topics grant t --role web --actions Produce,CONSUME",
        "subscriptions create t s --from EARLIEST --max-length 1k --overflow DROP_OLDEST",
        "consume t -s s --type Key_Shared --count 0",
        "routers create r --type FANOUT --unroutable Refuse",
        "top --once --sort BACKLOG",
    ] {
        broker.ok(words);
    }
    assert_eq!(broker.json("topics permissions t"), json!({ "web": ["produce", "consume"] }));
    assert_eq!(broker.json("subscriptions describe t s")["policy"]["maxLength"], 1000);
    assert!(broker.ok("export").contains("1G, then evict"));
}

#[test]
fn one_moment_is_read_the_same_in_every_spelling() {
    let broker = Broker::start(1);
    broker.ok("subscriptions create t s");
    // The broker's refusal of a time in the future repeats the time.
    let seek =
        |time| command_with(&broker, "subscriptions seek t s --to", &[time]).output().unwrap();
    for time in [
        "2226-12-30 03:00:00 UTC",
        "2226-12-30 03:00 gmt",
        "2226-12-30 03:00:00,000",
        "2226-12-30 05:00:00 UTC+2",
        "2226-12-30T08:30+5:30",
        "2226-12-30 04:00:00 +0100 CET",
        "2226-12-29 19:00:00-08",
        "@8109946800",
        "@8109946800000",
    ] {
        assert_fails(seek(time), 1, "2226-12-30T03:00:00.000Z");
    }
    assert_fails(seek("2026-12-30 03:00:00 CST"), 2, "the zone \"CST\" is not known");
    assert_fails(seek("03:00:00"), 2, "is not a position");
}

#[test]
fn a_pulsar_message_id_is_a_position_in_its_own_partition() {
    let broker = Broker::start(2);
    broker.ok("topics create t --partitions 2");
    broker.ok("subscriptions create t s");
    broker.ok("produce t --partition 0 x y z");
    broker.ok("produce t --partition 1 a");
    let mut pulsar = Pulsar::connect(&broker);
    pulsar.open_producer("t-partition-1");
    let batch =
        [b"b", b"c", b"d"].map(|payload| [&sized(&[0x18, 1])[..], payload].concat()).concat();
    let entry = pulsar.send(&EntryMetadata { batch_size: Some(3), ..metadata(0) }, &batch).unwrap();
    let last = broker.http("GET", "persistent/public/default/t-partition-1/lastMessageId", "").1;
    let ledger = &last["ledgerId"];

    for (id, rest) in [
        (format!("{ledger}:{entry}"), "b\nc\nd\n"),
        (format!("{ledger}:{entry}:1"), "b\nc\nd\n"),
        (format!("{ledger}:{entry}:1:2"), "d\n"),
        (format!("({ledger},{entry},1,1)"), "c\nd\n"),
    ] {
        assert_eq!(broker.ok(&format!("consume t --from {id} --until end")), rest);
        assert_eq!(broker.ok(&format!("topics peek t --from {id}")), rest);
    }
    let id = format!("{ledger}:{entry}:1:1");
    assert_eq!(broker.ok(&format!("consume t --until {id}")), "a\nb\n");
    broker.ok(&format!("subscriptions seek t s --to {id}"));
    assert_eq!((broker.backlog("t-partition-0"), broker.backlog("t-partition-1")), (3, 2));
    for words in ["subscriptions create t new", "consume t -s new"] {
        assert_fails(broker.run(&format!("{words} --from {id}"), b""), 1, "t-partition-1");
    }
    for words in ["consume t --from", "topics peek t --from", "subscriptions seek t s --to"] {
        assert_fails(
            broker.run(&format!("{words} 987654:0:-1"), b""),
            1,
            "ledger 987654 is not from",
        );
    }
    assert_eq!(broker.ok("subscriptions list t"), "s\n");
}

#[test]
fn a_token_may_have_the_prefix_of_pulsar_or_of_http() {
    let broker = start_with_tokens();
    let (token, file) = (broker.token.as_ref().unwrap(), broker.scratch.path().join("token"));
    fs::write(&file, format!("token:{token}\n")).unwrap();
    for typed in
        [format!("token:{token}"), format!("Bearer {token}"), format!("file://{}", file.display())]
    {
        ok_with(&broker, "produce t x --token", &[&typed]);
        assert_eq!(ok_with(&broker, "tenants list --token", &[&typed]), "public\n");
    }
}

#[test]
fn a_key_in_the_config_file_may_have_dashes() {
    let scratch = tempfile::tempdir().unwrap();
    let show = |text: &str| {
        fs::write(scratch.path().join("geminga.toml"), text).unwrap();
        geminga()
            .args(["config", "show", "--json", "--config", "geminga.toml"])
            .current_dir(&scratch)
            .output()
            .unwrap()
    };
    let text =
        "data-dir = \"elsewhere\"\nhttp-hosts = [\"a\", \"b\"]\n[defaults]\ncommit-depth = 3\n";
    let dashed = printed(show(text));
    assert!(dashed.contains("elsewhere"));
    assert_eq!(dashed.replace('-', "_"), printed(show(&text.replace('-', "_"))).replace('-', "_"));
    assert_fails(show("data_dir = \"a\"\ndata-dir = \"b\""), 2, "line 2: data-dir repeats");
}

#[test]
fn errors_and_notes_are_json_under_the_json_flag() {
    let mut broker = Broker::start(1);
    let check = |output: Output, code: i32, kind: &str, cause: &str| {
        let said = json_lines(&String::from_utf8(output.stderr).unwrap());
        let (error, notes) = said.split_last().unwrap();
        assert_eq!((output.status.code(), &output.stdout[..]), (Some(code), &b""[..]));
        assert_eq!((&error["exitCode"], &error["kind"]), (&json!(code), &json!(kind)));
        let message = error["error"].as_str().unwrap();
        assert!(message.contains(cause) && !message.contains("Usage"), "{message}");
        assert!(notes.iter().all(|note| note["note"].is_string()));
        notes.len()
    };
    check(broker.run("topics describe typo --json", b""), 1, "failed", "does not exist");
    check(broker.run("consume typo --json", b""), 1, "failed", "does not exist");
    check(broker.run("topics --json create", b""), 2, "usage", "<TOPIC>");
    check(broker.run("topics list a/b eyJa.b.c --json", b""), 2, "usage", "<hidden>");
    broker.kill();
    let away = broker.run("produce t x --json --timeout 1500ms", b"");
    assert_eq!(check(away, 3, "unreachable", "cannot reach"), 1);
}
