//! Tokens from an OpenID Connect provider, and OAUTHBEARER.

use serde_json::json;

use super::*;
use crate::harness::kafka::{self, ApiKey, Fields, Kafka};
use crate::harness::provider::{Provider, SigningKey};
use crate::harness::pulsar::{Body, Pulsar};
use crate::harness::wait_until;
use crate::harness::wire::{Wire, schema};

fn start(provider: &Provider, flags: &[&str]) -> Broker {
    let mut broker = secured(1, &[&provider.flags(), flags].concat());
    broker.launch();
    broker
}

#[test]
fn a_providers_token_needs_its_issuer_audience_expiry_key_and_role_claim() {
    let key = SigningKey::new("one");
    let (provider, stranger) = (Provider::start(&key), Provider::start(&key));
    let broker = start(&provider, &["--oidc-role-claim", "app"]);
    let with = |name: &str, value| {
        let mut claims = provider.claims("someone", 600);
        claims["app"] = "admin".into();
        claims[name] = value;
        claims
    };
    let good = key.sign(&with("app", json!(["admin"])));
    assert_eq!(
        broker.http_with(&[("authorization", &format!("Bearer {good}"))], "GET", "users", "").0,
        200
    );
    assert_eq!(Wire::logged_in(&broker, Some(&good)).lookup("t").len(), 1);
    assert!(matches!(Pulsar::open(&broker).log_in("token", &good), Body::Connected(_)));
    for (token, cause) in [
        (key.sign(&with("iss", json!(stranger.issuer))), "not signed with any"),
        (key.sign(&with("iss", json!(null))), "not signed with any"),
        (key.sign(&with("aud", json!("other"))), "audience"),
        (key.sign(&with("aud", json!(null))), "audience"),
        (key.sign(&with("exp", json!(1))), "expired"),
        (key.sign(&with("exp", json!(null))), "exp claim"),
        (key.sign(&with("app", json!(null))), "exactly one role"),
        (key.sign(&with("app", json!(["admin", "other"]))), "exactly one role"),
        (SigningKey::new("one").sign(&with("app", json!("admin"))), "not signed with any"),
    ] {
        assert_eq!(status_with(&broker, &token), 401, "{cause}");
        let mut kafka = Kafka::handshake(&broker, "OAUTHBEARER");
        assert_says(&kafka.bear(&token, "").unwrap_err(), &[cause]);
        assert!(kafka.read().is_none());
    }
    assert_eq!(stranger.state().requests, 0);
    wait_until("a line for each refusal", || audit_lines(&broker).len() == 18);
}

#[test]
fn a_new_key_works_at_once_and_a_withdrawn_key_closes_its_connections() {
    let [old, new, unknown] = ["old", "new", "unknown"].map(SigningKey::new);
    let provider = Provider::start(&old);
    let broker = start(&provider, &[]);
    let [old_token, new_token, unknown_token] =
        [&old, &new, &unknown].map(|key| key.sign(&provider.claims("admin", 600)));
    let mut goes = Wire::logged_in(&broker, Some(&old_token));
    provider.state().keys.push(new.public());
    let mut stays = Wire::logged_in(&broker, Some(&new_token));
    assert_eq!(goes.lookup("t").len(), 1);

    provider.state().keys.remove(0);
    let (before, began) = (provider.state().requests, std::time::Instant::now());
    std::thread::scope(|scope| {
        for _ in 0..20 {
            scope.spawn(|| assert_ne!(status_with(&broker, &unknown_token), 200));
        }
    });
    // A fetch takes two requests, and there is at most one fetch in 2 s.
    assert!((provider.state().requests - before) as u64 <= 2 + began.elapsed().as_secs());
    assert_eq!(goes.last_words().0, schema::Code::Unauthenticated);
    assert_eq!((status_with(&broker, &old_token), stays.lookup("t").len()), (401, 1));
}

#[test]
fn the_broker_starts_without_its_provider_and_keeps_the_keys_through_an_outage() {
    let key = SigningKey::new("one");
    let provider = Provider::start(&key);
    provider.state().is_down = true;
    let broker = start(&provider, &["--oidc-refresh", "2s"]);
    let token = key.sign(&provider.claims("admin", 600));
    assert_eq!((status_with(&broker, &token), broker.ok("tenants list")), (503, "public\n".into()));
    provider.state().is_down = false;
    let mut open = Wire::logged_in(&broker, Some(&token));

    let sound = provider.state().discovery.clone();
    for (field, value, complaint) in [
        ("issuer", format!("{}/", provider.issuer), "must match exactly"),
        ("jwks_uri", "file:///keys".into(), "is not an https:// URL"),
    ] {
        let mut changed = sound.clone();
        changed[field] = value.into();
        provider.state().discovery = changed;
        wait_until(complaint, || broker.log().contains(complaint));
        assert_eq!((status_with(&broker, &token), open.lookup("t").len()), (200, 1));
    }
    provider.state().keys.clear();
    provider.state().discovery = sound;
    assert_eq!(open.last_words().0, schema::Code::Unauthenticated);
}

#[test]
fn a_kafka_connection_outlives_its_token_only_by_logging_in_again_as_the_same_role() {
    let broker = start_secured(1);
    add_tenant(&broker, "--admin-roles app,other", "");
    broker.ok("topics create a/n/t");
    let (long, other) = (token(&broker, "app"), token(&broker, "other"));
    let short = token(&broker, "app --expiry 3s");
    let [mut renewed, mut changed, mut moved, mut silent] = [(); 4].map(|()| {
        let mut kafka = Kafka::handshake(&broker, "OAUTHBEARER");
        kafka.bear(&short, "namespace=a/n\x01").unwrap();
        kafka
    });
    [&mut renewed, &mut changed, &mut moved]
        .into_iter()
        .for_each(|kafka| kafka.choose("OAUTHBEARER"));
    renewed.bear(&long, "namespace=a/n\x01").unwrap();
    assert_says(&changed.bear(&other, "namespace=a/n\x01").unwrap_err(), &["same role"]);
    assert_says(&moved.bear(&long, "").unwrap_err(), &["same namespace"]);
    assert!(silent.read().is_none());
    assert_eq!(renewed.send("t", 0, &kafka::batch(0, 1, None, &kafka::records(1))), Ok(0));

    // A client that has been refused can only confirm the refusal.
    let mut refused = Kafka::handshake(&broker, "OAUTHBEARER");
    refused.authenticate(&format!("n,a=admin,\x01auth=Bearer {long}\x01\x01")).unwrap();
    refused.write(&Fields::default().int(4, 0).frame(ApiKey::Metadata, 0));
    assert!(refused.read().is_none());
}

#[test]
fn login_settings_that_are_unsafe_or_would_do_nothing_are_refused() {
    for (flags, cause) in [
        ("--oidc-issuer https://127.0.0.1:1", "needs both oidc_issuer and oidc_audience"),
        ("--oidc-role-claim app", "needs both oidc_issuer and oidc_audience"),
        ("--oidc-issuer http://login.invalid --oidc-audience a", "only for loopback"),
        ("--kerberos-rules DEFAULT", "needs kerberos_keytab"),
        ("--kerberos-keytab Cargo.toml", "not a whole keytab"),
        ("--kerberos-keytab Cargo.toml --kerberos-rules RULE:[1:$2]", "names a component"),
        ("--auth-users --initial-admin-password-file Cargo.toml", "needs super_users"),
        ("--auth-users --super-users a --initial-admin-password-file Cargo.toml", "one line"),
        ("--auth-users=false --auth-password-file Cargo.toml", "cannot be false"),
    ] {
        // The check contacts nobody.
        let mut check = crate::harness::geminga();
        let output = check.args(["config", "check"]).args(flags.split(' ')).output().unwrap();
        assert_eq!(output.status.code(), Some(2), "{flags}");
        assert_says(&String::from_utf8_lossy(&output.stderr), &[cause]);
    }
}

#[test]
fn a_nested_claim_can_be_the_role_and_any_role_can_have_a_record() {
    let key = SigningKey::new("one");
    let provider = Provider::start(&key);
    let mut broker = start(&provider, &["--oidc-role-claim", "realm_access.roles"]);
    let mut claims = provider.claims("someone", 600);
    claims["realm_access"] = json!({ "roles": ["admin"] });
    broker.token = Some(key.sign(&claims));
    broker.ok("users create repo:org/x:ref --no-password --namespace public/default");
    assert_says(&broker.ok("users list"), &["repo:org/x:ref"]);

    claims["iss"] = format!("{}/", claims["iss"].as_str().unwrap()).into();
    broker.token = Some(key.sign(&claims));
    assert_says(&broker.refused("users list"), &["is not exactly one of --oidc-issuer"]);
}
