//! Tokens and passwords, and what ends a connection that has logged in.

use std::fs;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use aws_lc_rs::signature::{ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use geminga::client::{Client, ClientOptions, ConsumerOptions, ErrorCode, Outgoing};
use jsonwebtoken::{Algorithm, EncodingKey, Header};
use serde_json::json;

use super::*;
use crate::harness::pulsar::{self, Body, Code, Pulsar, wire};
use crate::harness::wire::{Wire, hello_with, schema};
use crate::harness::{DEADLINE, eventually, wait_until};

#[test]
fn only_a_whole_token_of_a_live_key_gets_in() {
    let broker = start_secured(1);
    let secret = EncodingKey::from_secret(&fs::read(key(&broker)).unwrap()).unwrap();
    let sign =
        |claims| jsonwebtoken::encode(&Header::new(Algorithm::HS512), &claims, &secret).unwrap();
    let good = sign(json!({ "sub": "admin", "aud": "anybody" }));
    let (signed, signature) =
        token(&broker, "user").rsplit_once('.').map(|(a, b)| (a.to_owned(), b.to_owned())).unwrap();
    let [none, admin] =
        [r#"{"alg":"none"}"#, r#"{"sub":"admin"}"#].map(|part| BASE64_URL_SAFE_NO_PAD.encode(part));
    assert_eq!(status_with(&broker, &good), 200);
    for bad in [
        format!("{none}.{admin}."),
        format!("{}.{admin}.{signature}", signed.split_once('.').unwrap().0),
        format!("{signed}."),
        "garbage".into(),
        sign(json!({})),
        sign(json!({ "sub": "line\nbreak" })),
        sign(json!({ "sub": "admin", "exp": 1 })),
        sign(json!({ "sub": "admin", "exp": "never" })),
        sign(json!({ "sub": "admin", "nbf": 4e9 })),
    ] {
        assert_eq!(status_with(&broker, &bad), 401, "{bad}");
        let mut wire = Wire::connect(&broker);
        wire.write(&hello_with(Some(&bad)));
        let (code, message) = wire.last_words();
        assert!(code == schema::Code::Unauthenticated && !message.contains(&bad), "{message}");
        assert!(
            matches!(Pulsar::open(&broker).log_in("token", &bad), Body::Error(error) if error.code() == Code::Authentication)
        );
    }
}

#[tokio::test]
async fn keys_come_and_go_without_a_restart() {
    let private =
        EcdsaKeyPair::generate(&ECDSA_P256_SHA256_FIXED_SIGNING).unwrap().to_pkcs8v1().unwrap();
    let pair = rcgen::KeyPair::try_from(private.as_ref()).unwrap();
    let mut broker = secured(1, &["--auth-audience", "here"]);
    let public = broker.scratch.path().join("public.pem");
    fs::write(&public, pair.public_key_pem()).unwrap();
    broker.flags.extend(["--auth-public-key".into(), public.display().to_string()]);
    broker.launch();
    let claims = json!({ "sub": "admin", "aud": ["there", "here"] });
    let signed = jsonwebtoken::encode(
        &Header::new(Algorithm::ES256),
        &claims,
        &EncodingKey::from_ec_der(private.as_ref()),
    )
    .unwrap();
    let as_secret = EncodingKey::from_secret(pair.public_key_pem().as_bytes()).unwrap();
    let confused = jsonwebtoken::encode(&Header::default(), &claims, &as_secret).unwrap();
    let (first, elsewhere) =
        (token(&broker, "admin --audience here"), token(&broker, "admin --audience there"));
    assert_eq!(
        [&signed, &first, &confused, &elsewhere].map(|token| status_with(&broker, token)),
        [200, 200, 401, 401]
    );
    let mut stays = Wire::logged_in(&broker, Some(&signed));
    let mut goes = Wire::logged_in(&broker, Some(&first));

    let second = key(&broker).with_file_name("second");
    broker.ok(&format!("tokens create-secret-key --output {}", second.display()));
    let next = broker.ok(&format!(
        "tokens create --secret-key {} --subject admin --audience here",
        second.display()
    ));
    wait_until("the new key", || status_with(&broker, next.trim()) == 200);
    assert_eq!(status_with(&broker, &first), 200);
    fs::remove_file(key(&broker)).unwrap();
    assert_eq!(goes.last_words().0, schema::Code::Unauthenticated);
    assert_eq!((status_with(&broker, &first), stays.lookup("t").len()), (401, 1));

    fs::write(&public, "half written").unwrap();
    wait_until("the complaint", || broker.log().contains("from before stay in use"));
    assert_eq!(status_with(&broker, &signed), 200);
}

#[test]
fn a_password_or_the_anonymous_role_does_in_every_protocol() {
    let mut broker = secured(1, &["--anonymous-role", "guest"]);
    let file = broker.scratch.path().join("passwords");
    fs::write(&file, format!("\u{feff}ops:{}\r\n", bcrypt::hash("hunter2", 4).unwrap())).unwrap();
    broker.flags.extend(["--auth-password-file".into(), file.display().to_string()]);
    broker.launch();
    add_tenant(&broker, "--admin-roles ops", "");
    broker.ok("namespaces grant a/n --role guest --actions consume");
    broker.token = None;
    broker.pipe("produce a/n/t --user ops --password hunter2", b"x\n");
    assert_eq!(broker.ok("tenants list --user ops --password hunter2"), "a\n");
    assert!(matches!(Pulsar::open(&broker).log_in("basic", "ops:hunter2"), Body::Connected(_)));
    assert_eq!(broker.ok("consume a/n/t --from earliest --count 1"), "x\n");
    assert_says(&broker.refused("produce a/n/t"), &["guest", "may not produce"]);
    // A wrong password does not fall back on the anonymous role.
    for command in ["consume a/n/t", "topics list a/n"] {
        assert_says(
            &broker.refused(&format!("{command} --user ops --password hunter3")),
            &["password is wrong"],
        );
    }
}

#[tokio::test]
async fn a_native_client_outlives_its_token_only_with_another() {
    let broker = Arc::new(start_secured(1));
    let fixed = client_as(&broker, "admin --expiry 2s")
        .await
        .consumer("t", "old", ConsumerOptions::default())
        .await
        .unwrap();
    let (asked, issuer) = (Arc::new(AtomicU32::new(0)), Arc::downgrade(&broker));
    let count = asked.clone();
    let supply = move || {
        count.fetch_add(1, Ordering::Relaxed);
        Ok(token(&*issuer.upgrade().ok_or(std::io::ErrorKind::NotFound)?, "admin --expiry 2s"))
    };
    let client = Client::connect_with(&broker.url(), ClientOptions::default().token_from(supply))
        .await
        .unwrap();
    let producer = client.producer("u", Default::default()).await.unwrap();
    producer.send(Outgoing::new(b"before")).await.unwrap();
    let before = asked.load(Ordering::Relaxed);
    let error = fixed.receive(DEADLINE).await.unwrap_err();
    assert!(
        error.code() == ErrorCode::Unauthenticated && error.to_string().contains("expired"),
        "{error}"
    );
    eventually("another token", || asked.load(Ordering::Relaxed) > before).await;
    assert_eq!(producer.send(Outgoing::new(b"after")).await.unwrap().offset, Some(1));
}

#[test]
fn a_pulsar_connection_is_asked_for_a_new_token_of_the_same_role() {
    let broker = start_secured(1);
    let short = token(&broker, "admin --expiry 2s");
    let [mut renewed, mut changed, mut same, mut silent] =
        [(); 4].map(|()| Pulsar::logged_in(&broker, &short));
    for (client, token) in [
        (&mut renewed, token(&broker, "admin")),
        (&mut changed, token(&broker, "other")),
        (&mut same, short),
    ] {
        assert!(
            matches!(client.next(), Body::Challenge(asked) if asked.challenge.data() == b"PulsarAuthRefresh")
        );
        let response =
            Some(wire::AuthData { method: Some("token".into()), data: Some(token.into()) });
        client.write(&pulsar::frame(Body::Response(wire::Response { response }), &[]));
    }
    assert!(matches!(silent.next(), Body::Challenge(_)));
    for client in [&mut changed, &mut same, &mut silent] {
        assert!(
            matches!(client.next(), Body::Error(error) if error.code() == Code::Authentication)
        );
        assert!(client.read().is_none());
    }
    renewed.open_producer("t");
}

#[tokio::test]
async fn whatever_takes_a_right_away_cuts_off_those_who_use_it() {
    let broker = start_secured(2);
    add_tenant(&broker, "", "");
    broker.ok("namespaces create a/stays");
    broker.ok("topics create a/n/t --partitions 2");
    broker.ok("namespaces grant a/stays --role app@a.example --actions produce");
    let changes = [
        (
            "namespaces grant a/n --role app@a.example --actions produce,consume",
            "namespaces revoke a/n --role app@a.example",
        ),
        (
            "topics grant a/n/t --role app@a.example --actions produce,consume",
            "topics revoke a/n/t --role app@a.example",
        ),
        ("tenants update a --admin-roles app@a.example", "tenants update a --admin-roles="),
        (
            "tenants update a --admin-roles app@a.example",
            "tenants update a --allowed-domains b.example",
        ),
    ];
    for (round, (give, take)) in changes.into_iter().enumerate() {
        broker.ok(give);
        let client = client_as(&broker, "app@a.example").await;
        let (producer, other) = (
            client.producer("a/n/t", Default::default()).await.unwrap(),
            client.producer("a/stays/t", Default::default()).await.unwrap(),
        );
        // The last round's consumer may still be reconnecting to its subscription.
        let name = format!("s{round}");
        let consumer = client.consumer("a/n/t", &name, ConsumerOptions::default()).await.unwrap();
        let mut stock = Pulsar::logged_in(&broker, &token(&broker, "app@a.example"));
        stock.open_producer("a/n/t-partition-1");
        broker.ok(take);
        assert!(producer.send(Outgoing::new(b"late")).await.is_err(), "{take}");
        assert_eq!(
            consumer.receive(DEADLINE).await.unwrap_err().code(),
            ErrorCode::Forbidden,
            "{take}"
        );
        assert!(
            matches!(stock.next(), Body::Error(error) if error.code() == Code::Authorization),
            "{take}"
        );
        assert_eq!(
            other.send(Outgoing::new(b"x")).await.is_ok(),
            !take.contains("domains"),
            "{take}"
        );
        assert_eq!(broker.stat("a/n/t", "msgRetained"), 0);
    }
}

#[test]
fn the_audit_log_has_changes_and_refusals_and_no_secret() {
    let mut broker = start_secured(1);
    add_tenant(&broker, "--admin-roles ops", "--max-topics 3");
    broker.ok("namespaces grant a/n --role app --actions consume");
    broker.http(
        "PUT",
        "clusters/far?key=hunter2",
        r#"{"serviceUrl": "http://u:hunter2@far", "authenticationParameters": "hunter2"}"#,
    );
    let (admin, app) = (broker.token.take().unwrap(), token(&broker, "app"));
    broker.refused(&format!("produce a/n/t --token {app}"));
    broker.refused(&format!("tenants delete a --token {app}"));
    broker.refused(&format!("produce a/n/t --token {app}x"));
    broker.refused("tenants list --user hunter2 --password hunter2");
    Pulsar::logged_in(&broker, &app).call(Body::Subscribe(pulsar::subscription("b/n/t", 0)));
    wait_until("every line", || audit_lines(&broker).len() == 9);
    let lines = audit_lines(&broker);
    let summary: Vec<_> = lines
        .iter()
        .map(|line| {
            ["event", "protocol", "role"].map(|field| line[field].as_str().unwrap_or("-")).join(" ")
        })
        .collect();
    assert_eq!(summary[..4], ["change http admin"; 4]);
    assert_eq!(
        summary[4..],
        [
            "refusal native app",
            "refusal http app",
            "refusal native -",
            "refusal http -",
            "refusal pulsar app"
        ]
    );
    assert_eq!(
        (&lines[2]["path"], &lines[2]["detail"]),
        (&json!("/admin/v2/namespaces/a/n/permissions/app"), &json!(["consume"]))
    );
    let everything = format!("{lines:?}{}", broker.log());
    for secret in [&admin, &app, "hunter2"] {
        assert!(!everything.contains(secret.rsplit('.').next().unwrap()));
    }
}

#[test]
fn settings_that_would_do_nothing_or_open_the_broker_up_are_refused() {
    for (flags, cause) in [
        (&["--super-users", "admin"][..], "needs authentication"),
        (&["--anonymous-role", "guest"], "needs authentication"),
        (&["--https-port", "0"], "needs both tls_cert and tls_key"),
        (&["--auth-secret-key", "Cargo.missing"], "cannot read Cargo.missing"),
        (&["--auth-secret-key", "/dev/null"], "needs 32 bytes"),
        (&["--auth-public-key", "Cargo.toml"], "holds no RSA"),
        (&["--auth-password-file", "Cargo.toml"], "line 1"),
    ] {
        assert_says(&Broker::stopped(1, flags).refusal(), &[cause]);
    }
    // It is refused before anything is bound.
    let mut open = Broker::stopped(1, &[]);
    open.host = "0.0.0.0".into();
    assert_says(&open.refusal(), &["--allow-unauthenticated"]);
}
