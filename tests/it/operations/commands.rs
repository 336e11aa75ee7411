use std::fs;

use serde_json::Value;

use crate::harness::*;

const SETUP: &str = include_str!("../../fixtures/setup.toml");

#[test]
fn a_file_is_tried_applied_and_exported_and_takes_effect_at_once() {
    let broker = Broker::start(2);
    let apply = |flags: &str, text: &str| {
        String::from_utf8(broker.pipe(&format!("apply -{flags}"), text.as_bytes())).unwrap()
    };
    let (empty, tried) = (broker.ok("export"), apply(" --dry-run", SETUP));
    assert!(
        tried.contains("+ [tenants.shop]\n+ admin-roles")
            && tried.ends_with("8 objects would change\n"),
        "{tried}"
    );
    assert_eq!(broker.ok("export"), empty);
    assert!(apply("", SETUP).ends_with("changed 8 objects\n"));
    assert_eq!(
        (broker.ok("export").as_str(), apply("", SETUP).as_str()),
        (SETUP, "nothing needs to change\n")
    );
    assert_eq!(broker.json("export")["tenants"]["shop"]["weight"], 3);

    broker.ok("subscriptions create shop/eu/orders s");
    broker.pipe("produce shop/eu/events --key orders.paid", &lines(0..3, 1));
    let changed = SETUP
        .replace("partitions = 2", "partitions = 3")
        .replace("backlog-quota = \"unlimited\"", "backlog-quota = 1")
        + "\n[namespaces.\"shop/own\"]\npool = \"fast\"\n";
    assert!(apply("", &changed).contains("  [topics.\"shop/eu/orders\"]\n- partitions = 2\n"));
    // The key may now go to a partition that has no backlog yet.
    broker.run("produce shop/eu/events --key orders.paid", b"x\n");
    assert!(broker.refused("produce shop/eu/events --key orders.paid").contains("quota"));
    assert_eq!(broker.ok("subscriptions list shop/eu/orders-partition-2"), "s\n");
    broker.pipe("produce shop/own/t", b"x\n");
    assert!(broker.data_dir().join("pools/fast").is_dir());

    let fault = |text: &str| {
        let output = broker.run("apply -", text.as_bytes());
        (output.status.code(), String::from_utf8(output.stderr).unwrap().contains("-, line 2"))
    };
    assert_eq!(
        [fault("\n[tenant.x]"), fault("\n[namespaces.\"x/y\"]")],
        [(Some(2), true), (Some(1), true)]
    );
}

#[test]
fn top_prints_once_where_there_is_no_terminal() {
    let broker = Broker::start(2);
    broker.ok("subscriptions create behind s");
    broker.pipe("produce behind", &lines(0..42, 1));
    broker.pipe("produce ahead", b"x\n");
    let json = broker.json("top --sort backlog -n 1");
    assert_eq!(
        (
            json["cores"].as_array().unwrap().len(),
            &json["topics"][0]["backlog"],
            &json["topics"][1]
        ),
        (2, &42.into(), &Value::Null)
    );
    let text = broker.ok("top");
    assert!(
        text.contains("SYNC p99")
            && text.contains("public/default/ahead")
            && !text.contains('\x1b'),
        "{text}"
    );
}

/// The exit code, and each check's status and fix.
fn doctor(
    broker: &Broker,
    flags: &str,
) -> (Option<i32>, impl Fn(&str) -> (String, String) + use<>) {
    let output = broker
        .run(&format!("doctor --json --data-dir {}{flags}", broker.data_dir().display()), b"");
    let json: Value = serde_json::from_slice(&output.stdout).unwrap();
    (output.status.code(), move |name| {
        let found =
            json["checks"].as_array().unwrap().iter().find(|one| one["check"] == name).unwrap();
        (found["status"].as_str().unwrap().into(), found["fix"].as_str().unwrap_or_default().into())
    })
}

#[test]
fn the_doctor_changes_nothing_and_gives_each_fix() {
    let broker = Broker::stopped(1, &[]);
    let (_, check) = doctor(&broker, "");
    assert_eq!(["io_uring", "directory", "certificates"].map(|name| check(name).0), ["ok"; 3]);
    assert!(
        ["open files", "cpu", "memory", "file system", "free space", "sync latency"]
            .iter()
            .all(|name| (check(name).0 == "ok") == check(name).1.is_empty())
    );
    assert_eq!(fs::read_dir(broker.scratch.path()).unwrap().count(), 0);

    let (code, check) = without_io_uring(|| doctor(&broker, " --io uring --memory 60T"));
    assert!(
        code == Some(1)
            && check("io_uring").1.contains("seccomp")
            && check("memory").1.contains("lower `memory`")
    );

    let (key, mut parameters) = (
        rcgen::KeyPair::generate().unwrap(),
        rcgen::CertificateParams::new(["localhost".into()]).unwrap(),
    );
    parameters.not_after = rcgen::date_time_ymd(2020, 1, 1);
    let [chain, key_path] = ["chain", "key"].map(|name| broker.scratch.path().join(name));
    fs::write(&chain, parameters.self_signed(&key).unwrap().pem()).unwrap();
    fs::write(&key_path, key.serialize_pem()).unwrap();
    let (code, check) = doctor(
        &broker,
        &format!(" --tls-cert {} --tls-key {}", chain.display(), key_path.display()),
    );
    assert!(code == Some(1) && check("certificates").1.contains("renew"));
    assert_eq!(doctor(&broker, " --port x").1("settings").0, "fail");
}

#[test]
fn what_tune_prints_has_a_reason_for_each_value_and_starts_a_broker() {
    let mut broker = Broker::stopped(1, &[]);
    let text = broker.ok(&format!(
        "tune --duration 100ms --cores {} --data-dir {}",
        cores(1),
        broker.data_dir().display()
    ));
    assert_eq!(fs::read_dir(broker.scratch.path()).unwrap().count(), 0);
    let lines: Vec<_> = text.lines().collect();
    assert!(
        text.contains("[core.0]")
            && lines.windows(2).all(|pair| !pair[1].contains(" = ") || pair[0].starts_with("# ")),
        "{text}"
    );
    let path = broker.scratch.path().join("tuned.toml");
    fs::write(&path, text).unwrap();
    assert!(broker.ok(&format!("config check {}", path.display())).contains("valid"));
    broker.flags = vec![format!("--config={}", path.display())];
    broker.launch();
    broker.pipe("produce t", b"x\n");
}

#[test]
fn tune_measures_the_data_directory_of_the_configuration_file_unless_a_flag_names_another() {
    let broker = Broker::stopped(1, &[]);
    let [file, named, flagged] =
        ["geminga.toml", "named", "flagged"].map(|name| broker.scratch.path().join(name));
    fs::write(&file, format!("data_dir = {named:?}\n")).unwrap();
    let tune = format!("tune --duration 100ms --cores {} --config {}", cores(1), file.display());
    let text = broker.ok(&tune);
    assert!(text.contains(&format!("data_dir = {named:?}")), "{text}");
    let text = broker.ok(&format!("{tune} --data-dir {}", flagged.display()));
    assert!(text.contains(&format!("data_dir = {flagged:?}")), "{text}");
}

#[test]
fn a_name_made_of_dots_does_not_lead_a_command_to_another_route() {
    let broker = Broker::start(1);
    broker.ok("topics create t");
    for command in ["subscriptions delete t ..", "topics revoke t --role ..", "topics delete .."] {
        let output = broker.run(command, b"");
        assert_eq!(output.status.code(), Some(2), "{command}");
        assert!(String::from_utf8_lossy(&output.stderr).contains("cannot be part of a URL"));
    }
    broker.ok("topics describe t");
}

#[test]
fn exit_codes_tell_usage_from_refusal_from_absence() {
    let mut broker = Broker::start(1);
    let code = |broker: &Broker, words| broker.run(words, b"").status.code().unwrap();
    assert_eq!(
        [
            "completions fish",
            "topics describe absent",
            "topics describe",
            "config check --port x",
            "config check --auth-secret-key absent"
        ]
        .map(|words| code(&broker, words)),
        [0, 1, 2, 2, 2]
    );
    assert!(broker.ok("completions bash").contains("--backlog-quota"));
    broker.kill();
    assert_eq!(
        ["top --timeout 0", "export --timeout 0", "subscriptions why t s --timeout 0"]
            .map(|words| code(&broker, words)),
        [3; 3]
    );
}

#[test]
fn cluster_recover_refuses_a_flag_of_another_form_and_allows_such_a_variable() {
    let recover = |flags: &str| {
        let mut command = geminga();
        command.args(["cluster", "recover"]).args(flags.split(' '));
        let output = command
            .env("GEMINGA_ADMIN_URL", "http://127.0.0.1:1")
            .env("GEMINGA_TIMEOUT", "1s")
            .output()
            .unwrap();
        String::from_utf8(output.stderr).unwrap()
    };
    for (flags, says) in [
        ("--lost 2 --data-dir none", "--data-dir does not apply"),
        ("--lost 2 --etcd-user me", "--etcd-user does not apply"),
        ("--admin-url http://127.0.0.1:1", "give --lost"),
        ("--data-dir none --cluster-name east", "--cluster-name is for a stateless cluster"),
        ("--etcd http://127.0.0.1:1 --data-dir none", "--data-dir does not apply"),
        ("--etcd http://127.0.0.1:1 --json", "--object-store is missing"),
    ] {
        let said = recover(flags);
        assert!(said.contains(says), "{flags}: {said}");
    }
}
