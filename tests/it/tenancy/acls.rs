//! What Kafka's ACLs mean outside Kafka's protocol.

use std::fs;

use super::*;

const SETUP: &str = r#"[namespaces."a/n"]
grants.blue = ["consume"]
grants.other = ["consume"]
kafka-acls.blue = ["create topic *", "read group-prefix pay"]
kafka-quotas.blue.consumer_byte_rate = "1M"
kafka-groups.payments."share.auto.offset.reset" = "earliest"
"#;

fn start() -> Broker {
    let broker = start_secured(1);
    add_tenant(&broker, "", "");
    let file = broker.scratch.path().join("setup.toml");
    fs::write(&file, SETUP).unwrap();
    broker.ok(&format!("apply {} --yes", file.display()));
    broker
}

#[test]
fn a_group_that_an_acl_names_is_kept_from_other_roles_in_every_protocol() {
    let mut broker = start();
    broker.pipe("produce a/n/t", b"one\ntwo\n");
    broker.crash_and_restart();
    let consume = |name| format!("consume a/n/t -s {name} --from earliest --count 1");
    broker.token = Some(token(&broker, "blue"));
    assert_eq!(broker.ok(&consume("payments")), "one\n");
    broker.token = Some(token(&broker, "other"));
    assert_eq!(broker.ok(&consume("pa")), "one\n");
    for command in [consume("payments"), "subscriptions delete a/n/t payments --yes".into()] {
        assert_says(&broker.refused(&command), &["no ACL", "payments"]);
    }
    assert_eq!(broker.http("POST", "namespaces/a/n/clearBacklog", "").0, 403);
}

#[test]
fn acls_are_exported_and_one_that_needs_a_grant_does_not_return_with_a_later_grant() {
    let broker = start();
    let exported = broker.ok("export");
    assert!(SETUP.lines().all(|line| exported.contains(line)), "{exported}");
    broker.ok("namespaces revoke a/n --role blue");
    broker.ok("namespaces grant a/n --role blue --actions produce");
    assert_says(&broker.ok("export"), &[r#"kafka-acls.blue = ["read group-prefix pay"]"#]);
}
