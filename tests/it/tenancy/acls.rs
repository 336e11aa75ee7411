//! What Kafka's ACLs mean outside Kafka's protocol.

use std::fs;

use super::*;

const SETUP: &str = r#"[namespaces."a/n"]
grants.blue = ["consume"]
grants.other = ["consume"]
kafka-acls.blue = ["create topic *", "read group-prefix pay"]
kafka-acls.green = ["describe topic *", "write topic later", "write topic-prefix orders."]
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
    assert_says(&broker.refused(&consume("another")), &["no ACL", "another"]);
    broker.token = Some(token(&broker, "other"));
    assert_eq!(broker.ok(&consume("pa")), "one\n");
    for command in [consume("payments"), "subscriptions delete a/n/t payments --yes".into()] {
        assert_says(&broker.refused(&command), &["no ACL", "payments"]);
    }
    assert_eq!(broker.http("POST", "namespaces/a/n/clearBacklog", "").0, 403);
}

#[test]
fn acls_are_exported_as_they_were_applied() {
    let broker = start();
    let exported = broker.ok("export");
    assert!(SETUP.lines().all(|line| exported.contains(line)), "{exported}");
}

#[test]
fn an_acl_for_a_prefix_or_a_future_topic_holds_in_every_protocol_and_shows_in_its_grants() {
    let mut broker = start();
    let admin = broker.token.replace(token(&broker, "green"));
    broker.pipe("produce a/n/orders.eu", b"one\n");
    broker.pipe("produce a/n/later", b"one\n");
    assert_says(&broker.refused("consume a/n/orders.eu --count 1"), &["may not consume"]);
    assert_says(&broker.refused("topics describe a/n/later2"), &["may not see"]);

    let green = std::mem::replace(&mut broker.token, admin);
    let permissions = |topic| format!("persistent/a/n/{topic}/permissions");
    assert_eq!(
        broker.http("GET", &permissions("later"), "").1["green"],
        serde_json::json!(["produce"])
    );
    assert_says(&broker.refused("topics revoke a/n/orders.eu --role green"), &["or an ACL"]);
    assert_says(&broker.ok("namespaces permissions a/n"), &["write topic-prefix orders."]);
    broker.ok("topics revoke a/n/later --role green");
    let admin = std::mem::replace(&mut broker.token, green);
    assert_says(&broker.refused("topics describe a/n/later"), &["may not see"]);

    let green = std::mem::replace(&mut broker.token, admin);
    assert_says(&broker.ok("namespaces revoke a/n --role green"), &["revoked"]);
    broker.token = green;
    assert_says(&broker.refused("topics describe a/n/orders.eu"), &["may not see"]);
}

#[test]
fn a_grant_on_a_subscription_keeps_other_roles_from_it_and_confines_nobody() {
    let mut broker = start();
    broker.pipe("produce a/n/t", b"one\n");
    broker.ok("namespaces grant a/n --role third --actions consume");
    assert_eq!(
        broker.http("POST", "namespaces/a/n/permissions/subscription/audit", r#"["other"]"#).0,
        204
    );
    assert_says(&broker.ok("export"), &[r#"kafka-acls.other = ["read subscription audit"]"#]);
    let consume = |name| format!("consume a/n/t -s {name} --from earliest --count 1");
    broker.token = Some(token(&broker, "other"));
    assert_eq!([broker.ok(&consume("audit")), broker.ok(&consume("any"))], ["one\n"; 2]);
    broker.token = Some(token(&broker, "third"));
    assert_says(&broker.refused(&consume("audit")), &["no ACL or grant", "audit"]);
}
