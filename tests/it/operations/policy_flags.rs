//! The flags for policies and for grants on one subscription.

use serde_json::json;

use super::*;
use crate::harness::*;

#[test]
fn each_policy_has_a_flag_that_sets_and_unsets_it() {
    let broker = Broker::start(1);
    broker.ok("topics create t");
    let expiry = json!({
        "deleteWhileInactive": true,
        "inactiveTopicDeleteMode": "delete_when_subscriptions_caught_up",
        "maxInactiveDurationSeconds": 604_800,
    });
    let creation = json!({ "allowAutoTopicCreation": true, "topicType": "partitioned", "defaultNumPartitions": 4 });
    // Each has its flag, a value as typed and as shown, its path, its body, and whether a topic has it.
    let policies = [
        ("deduplication", "ON", "true", "deduplication", json!(true), true),
        ("topic-creation", "4 partitions", "4 partitions", "autoTopicCreation", creation, false),
        (
            "subscription-creation",
            "no",
            "false",
            "autoSubscriptionCreation",
            json!({ "allowAutoSubscriptionCreation": false }),
            true,
        ),
        ("encryption-required", "true", "true", "encryptionRequired", json!(true), false),
        (
            "schema-strategy",
            "FULL_TRANSITIVE",
            "full-transitive",
            "schemaCompatibilityStrategy",
            json!("FULL_TRANSITIVE"),
            true,
        ),
        ("schema-required", "true", "true", "schemaValidationEnforced", json!(true), true),
        ("schema-updates", "false", "false", "isAllowAutoUpdateSchema", json!(false), false),
        ("replicate-positions", "true", "true", "replicatePositions", json!(true), true),
        ("subscription-expiry", "2h", "2 hours", "subscriptionExpirationTime", json!(120), true),
        (
            "topic-expiry",
            "7d despite subscriptions",
            "7 days despite subscriptions",
            "inactiveTopicPolicies",
            expiry,
            true,
        ),
    ];
    let untouched = broker.ok("export");
    for (flag, typed, shown, path, body, is_on_topics) in policies {
        let update =
            |object: &str, value| ok_with(&broker, &format!("{object} --{flag}"), &[value]);
        update("namespaces update public/default", typed);
        assert_eq!(broker.http("GET", &format!("namespaces/public/default/{path}"), "").1, body);
        assert_eq!(broker.json("namespaces policies public/default")[flag], shown);
        assert!(broker.ok("export").contains(&format!("\n{flag} = ")), "{flag}");
        update("namespaces update public/default", "inherit");
        if is_on_topics {
            update("topics update t", typed);
            assert_eq!(broker.json("topics policies t")[flag], shown);
            update("topics update t", "inherit");
        } else {
            assert_fails(broker.run(&format!("topics update t --{flag} true"), b""), 2, flag);
        }
        assert_eq!(broker.ok("export"), untouched, "{flag}");
    }
}

#[test]
fn policy_flags_take_effect_at_creation_and_say_what_they_risk() {
    let broker = Broker::start(1);
    broker.ok("namespaces create public/strict --topic-creation false --deduplication");
    assert_fails(broker.run("produce public/strict/t x", b""), 1, "does not exist");
    broker.ok("topics create public/strict/t --subscription-creation false");
    broker.refused("consume public/strict/t -s s --count 0");

    for (flags, risk) in [
        ("--deduplication false", "stored twice"),
        ("--subscription-expiry 1d", "unused for 1 day is deleted"),
        ("--topic-expiry 1d", "with its messages"),
        ("--deduplication inherit --subscription-expiry off", "removes no protection"),
    ] {
        let said = broker.ok(&format!("topics update public/strict/t {flags} --dry-run"));
        assert!(said.contains(risk), "{said}");
    }
    for (flags, cause) in [
        ("--deduplication maybe", "true or false"),
        ("--topic-creation 0partitions", "4 partitions"),
        ("--schema-strategy strict", "backward-transitive"),
        ("--topic-expiry 6M", "minutes or months"),
    ] {
        assert_fails(broker.run(&format!("namespaces create public/never {flags}"), b""), 2, cause);
    }
    assert!(!broker.ok("namespaces list").contains("never"));
}

#[test]
fn a_subscription_is_granted_to_some_roles() {
    let broker = start_with_tokens();
    let on = "public/default --role";
    broker.ok("topics create t");
    for role in ["billing", "audit", "other"] {
        broker.ok(&format!("namespaces grant {on} {role} --actions CONSUME"));
    }
    let consume = |role| {
        broker.run(&format!("consume t -s invoices -n 0 --token {}", token_for(&broker, role)), b"")
    };
    assert!(
        broker
            .ok(&format!("namespaces grant {on} billing --subscription invoices --dry-run"))
            .contains("other roles")
    );
    for role in ["billing", "audit"] {
        broker.ok(&format!("namespaces grant {on} {role} --subscription invoices"));
    }
    assert_eq!(
        broker.json("namespaces permissions public/default --subscriptions"),
        json!({ "invoices": ["audit", "billing"] })
    );
    assert!(
        broker.ok("namespaces permissions public/default").contains("invoices      audit, billing")
    );
    printed(consume("billing"));
    assert_fails(consume("other"), 1, "other");

    let revoke = format!("namespaces revoke {on} billing --subscription invoices");
    assert_eq!(
        [broker.json(&revoke), broker.json(&revoke)],
        [true, false].map(|had| json!({ "revoked": had }))
    );
    assert_fails(consume("billing"), 1, "billing");
    printed(consume("audit"));
    assert_fails(broker.run(&format!("namespaces grant {on} billing"), b""), 2, "--actions");
}
