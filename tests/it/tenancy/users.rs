//! The users that an administrator creates at run time.

use std::fs;
use std::time::{Duration, Instant};

use serde_json::json;

use super::*;
use crate::harness::kafka::{self, Kafka};
use crate::harness::pulsar::{Body, Code, Pulsar};
use crate::harness::wait_until;

const MECHANISMS: [&str; 3] = ["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"];

fn send(kafka: &mut Kafka) -> Result<i64, i16> {
    kafka.send("t", 0, &kafka::batch(0, 1, None, &kafka::records(1)))
}

/// Has the user `app` in the namespace `a/n`, with the password `hunter2`.
fn start() -> Broker {
    let broker = start_secured(2);
    add_tenant(&broker, "--admin-roles app", "");
    broker.ok("topics create a/n/t");
    broker.pipe("users create app --namespace a/n --password-file -", b"hunter2\r\n");
    broker
}

#[test]
fn a_users_password_works_in_every_protocol_and_is_kept_nowhere() {
    let mut broker = start();
    broker.crash_and_restart();
    for (offset, mechanism) in (0..).zip(MECHANISMS) {
        let mut kafka = Kafka::with_password(&broker, mechanism, "app", "hunter2").unwrap();
        assert_eq!(send(&mut kafka), Ok(offset));
    }
    let mut named = Kafka::with_password(&broker, "PLAIN", "a/n", "app:hunter2").unwrap();
    assert_eq!(send(&mut named), Ok(3));
    for mechanism in MECHANISMS {
        let mut elsewhere =
            Kafka::with_password(&broker, mechanism, "public/default/app", "hunter2").unwrap();
        assert_eq!(send(&mut elsewhere), Err(29));
    }
    assert!(matches!(Pulsar::open(&broker).log_in("basic", "app:hunter2"), Body::Connected(_)));
    assert_eq!(
        broker.json("users list"),
        json!([{ "name": "app", "namespace": "a/n", "mechanisms": &MECHANISMS[1..] }])
    );
    let mut written = broker.ok("export") + &broker.log() + &format!("{:?}", audit_lines(&broker));
    written += &String::from_utf8_lossy(&fs::read(broker.data_dir().join("catalog")).unwrap());
    assert!(written.contains("stored_key") && !written.contains("hunter2"));
    broker.token = None;
    broker.pipe("produce a/n/t --user app --password hunter2", b"x\n");
    assert_eq!(broker.ok("tenants list --user app --password hunter2"), "a\n");
}

#[test]
fn a_change_to_a_user_closes_only_the_connections_that_depend_on_what_changed() {
    let broker = start();
    broker.ok("namespaces create a/other");
    broker.ok("topics create a/other/t");
    let log_in = |password| {
        MECHANISMS.map(|one| Kafka::with_password(&broker, one, "app", password).unwrap())
    };
    let mut by_token = Kafka::logged_in(&broker, "a/n", &token(&broker, "app"));
    let (first, mut stock) = (log_in("hunter2"), Pulsar::open(&broker));
    stock.log_in("basic", "app:hunter2");

    broker.ok("users update app --namespace a/other");
    assert!(first.into_iter().all(|mut kafka| kafka.read().is_none()));
    stock.open_producer("a/n/t");
    let mut second = log_in("hunter2");
    assert_eq!((send(&mut second[0]), broker.stat("a/other/t", "msgRetained")), (Ok(0), 1));

    broker.pipe("users update app --password-file -", b"changed");
    assert!(second.into_iter().all(|mut kafka| kafka.read().is_none()));
    assert!(matches!(stock.next(), Body::Error(error) if error.code() == Code::Authentication));
    assert!(Kafka::with_password(&broker, "PLAIN", "app", "hunter2").is_err());
    let third = log_in("changed");

    broker.ok("users delete app");
    assert!(third.into_iter().all(|mut kafka| kafka.read().is_none()));
    assert!(Kafka::with_password(&broker, "PLAIN", "app", "changed").is_err());
    assert_eq!(send(&mut by_token), Ok(0));
}

#[test]
fn an_unknown_user_is_refused_like_a_wrong_password_and_only_a_known_one_is_audited_by_name() {
    let mut broker = start();
    let challenge = |broker: &Broker, user| {
        let answer =
            Kafka::handshake(broker, "SCRAM-SHA-512").authenticate(&format!("n,,n={user},r=x"));
        answer.unwrap().split_once(',').unwrap().1.to_owned()
    };
    let (known, unknown) = (challenge(&broker, "app"), challenge(&broker, "nobody"));
    assert!(known != unknown && known.len() == unknown.len());
    broker.crash_and_restart();
    assert_eq!(challenge(&broker, "nobody"), unknown);

    let before = audit_lines(&broker).len();
    for mechanism in MECHANISMS {
        for user in ["app", "nobody"] {
            let began = Instant::now();
            let refusal = Kafka::with_password(&broker, mechanism, user, "wrong").err();
            assert_eq!(refusal.as_deref(), Some("the user name or the password is wrong"));
            assert!(began.elapsed() >= Duration::from_millis(90));
        }
    }
    wait_until("a line for each refusal", || audit_lines(&broker).len() == before + 6);
    let users =
        Vec::from_iter(audit_lines(&broker)[before..].iter().map(|line| line["user"].clone()));
    assert_eq!(json!(users), json!(["app", null, "app", null, "app", null]));
}

#[test]
fn guessing_gets_slower_and_locks_nobody_out() {
    let broker = start();
    let guess = |number: u32| {
        let began = Instant::now();
        assert!(
            Kafka::with_password(&broker, "SCRAM-SHA-256", "app", &number.to_string()).is_err()
        );
        began.elapsed()
    };
    (0..10).for_each(|number| _ = guess(number));
    assert!(guess(10) >= Duration::from_millis(990));
    assert_eq!(send(&mut Kafka::with_password(&broker, "PLAIN", "app", "hunter2").unwrap()), Ok(0));
}

#[test]
fn the_first_admin_comes_from_a_file_that_counts_only_while_there_are_no_users() {
    let mut broker = Broker::stopped(1, &["--auth-users", "--super-users", "root,second"]);
    let file = broker.scratch.path().join("password");
    fs::write(&file, "initial\n").unwrap();
    broker.flags.extend(["--initial-admin-password-file".into(), file.display().to_string()]);
    broker.launch();
    assert_says(&broker.refused("users list"), &["needs credentials"]);
    broker.pipe("users create second --password-file - --user root --password initial", b"own");
    broker.ok("users delete root --user second --password own");
    broker.crash_and_restart();
    assert_says(
        &broker.refused("users list --user root --password initial"),
        &["password is wrong"],
    );
    assert_says(
        &broker.ok("users list --user second --password own"),
        &["second", "SCRAM-SHA-512"],
    );
}

#[test]
fn a_record_without_a_password_gives_a_namespace_and_no_login() {
    let broker = start();
    broker.ok("users update app --no-password");
    for password in ["hunter2", ""] {
        assert!(
            MECHANISMS
                .iter()
                .all(|one| Kafka::with_password(&broker, one, "app", password).is_err())
        );
    }
    let mut kafka = Kafka::handshake(&broker, "OAUTHBEARER");
    kafka.bear(&token(&broker, "app"), "").unwrap();
    assert_eq!(send(&mut kafka), Ok(0));
}

#[test]
fn a_bad_request_about_a_user_changes_nothing_and_repeats_no_password() {
    let broker = start();
    let before = broker.json("users list");
    for (method, user, body, status) in [
        ("PUT", "app", r#"{"password": "s3cret"}"#, 409),
        ("POST", "new", r#"{"password": "s3cret"}"#, 404),
        ("DELETE", "new", "", 404),
        ("PUT", "new", r#"{"password": "s3cret", "namespace": "a/missing"}"#, 404),
        ("PUT", "new", r#"{"password": ""}"#, 412),
        ("PUT", "new", r#"{"password": ["s3cret"]}"#, 412),
        ("PUT", "new", r#"{"pasword": "s3cret"}"#, 412),
        ("PUT", "new", "", 412),
        ("PUT", "a:b", r#"{"password": "s3cret"}"#, 412),
        ("PUT", "token", r#"{"password": "s3cret"}"#, 412),
    ] {
        let (found, answer) = broker.http(method, &format!("users/{user}"), body);
        assert!(
            found == status && !answer.to_string().contains("s3cret"),
            "{body}: {found} {answer}"
        );
    }
    assert_eq!(broker.json("users list"), before);
}
