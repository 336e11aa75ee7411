//! Starting and stopping, and hosts that stand in the way.

use std::process::Command;

use rustix::process::Signal;

use crate::harness::*;

#[test]
fn the_line_to_try_works() {
    let broker = Broker::start(2);
    assert!(broker.banner.contains(broker.data_dir().to_str().unwrap()), "{}", broker.banner);
    let line = broker.banner.lines().find_map(|line| line.strip_prefix("Try: ")).unwrap();
    let output = Command::new("sh")
        .args(["-c", &line.replace("geminga ", &format!("'{BINARY}' "))])
        .output()
        .unwrap();
    assert_eq!(String::from_utf8(output.stdout).unwrap(), "hello\n");
}

#[test]
fn both_signals_stop_it_cleanly() {
    let mut broker = Broker::stopped(4, &[]);
    for (round, signal) in (0..).zip([Signal::TERM, Signal::INT]) {
        broker.launch();
        broker.pipe("produce t", &lines(round..round + 1, 1));
        let _connected = wire::Wire::greeted(&broker);
        broker.stop(signal);
    }
    broker.launch();
    assert_eq!(broker.ok("consume t --from earliest --count 2"), "0\n1\n");
    assert!(
        broker.log().lines().all(|line| line.ends_with("stopped cleanly")
            || line.contains("tmpfs")
            || line.contains("portable")),
        "{}",
        broker.log()
    );
}

#[test]
fn a_port_in_use_and_a_locked_directory_each_get_a_sentence() {
    let (running, mut second) = (Broker::start(1), Broker::stopped(1, &[]));
    (second.host, second.port) = (running.host.clone(), running.port);
    let refusal = second.refusal();
    assert!(
        refusal.contains(&format!("port {} is in use", running.port)) && refusal.contains("--port"),
        "{refusal}"
    );

    let mut command = geminga();
    command
        .args([
            "serve",
            "--port",
            "0",
            "--pulsar-port",
            "0",
            "--kafka-port",
            "0",
            "--http-port",
            "0",
            "--data-dir",
        ])
        .arg(running.data_dir());
    assert!(refusal_of(command).contains("is locked by another broker"));
}

#[test]
fn without_io_uring_it_says_why_and_serves_the_same_files_unless_told_to_insist() {
    let mut broker = Broker::stopped(2, &[]);
    broker.refuses_io_uring = false;
    broker.launch();
    broker.pipe("produce t", &lines(0..1, 1));
    for (count, is_filtered, fix) in [(2, true, "seccomp"), (3, false, "ulimit -l")] {
        broker.kill();
        (broker.refuses_io_uring, broker.setup) =
            (is_filtered, (!is_filtered).then(|| LITTLE_LOCKED_MEMORY.into()));
        let mut insisting = broker.serve_command();
        insisting.args(["--io", "uring"]);
        let refusal = if is_filtered {
            without_io_uring(|| refusal_of(insisting))
        } else {
            refusal_of(insisting)
        };
        assert!(refusal.contains(fix) && refusal.contains("--io portable"), "{refusal}");
        broker.launch();
        assert!(broker.log().lines().any(|line| line.contains("portable") && line.contains(fix)));
        broker.pipe("produce t", &lines(count - 1..count, 1));
    }
    broker.setup = None;
    broker.crash_and_restart();
    assert_eq!(broker.read_all("t"), lines(0..3, 1));
}

#[test]
fn with_json_logs_every_line_is_json_and_systemd_is_told() {
    let mut broker = Broker::stopped(1, &["--log-format", "json"]);
    let path = std::env::temp_dir().join(format!("geminga-notify-{}", std::process::id()));
    let systemd = std::os::unix::net::UnixDatagram::bind(&path).unwrap();
    systemd.set_read_timeout(Some(DEADLINE)).unwrap();
    broker.setup = Some(format!("export NOTIFY_SOCKET={}", path.display()));
    broker.launch();
    let hear = || {
        let mut told = [0; 64];
        let size = systemd.recv(&mut told).unwrap();
        told[..size].to_vec()
    };
    assert_eq!(hear(), b"READY=1\n");
    let locked_out = broker.refusal();
    broker.stop(Signal::TERM);
    assert_eq!(hear(), b"STOPPING=1\n");
    std::fs::remove_file(path).unwrap();
    let lines: Vec<serde_json::Value> = (broker.log() + &locked_out)
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect();
    let [.., stopped, refused] = &lines[..] else { panic!("{lines:?}") };
    assert_eq!(
        (&stopped["message"], &refused["level"]),
        (&"stopped cleanly".into(), &"ERROR".into())
    );
}

#[test]
fn the_environment_overrides_the_file_and_a_flag_both() {
    let broker = Broker::stopped(1, &[]);
    let file = broker.scratch.path().join("geminga.toml");
    std::fs::write(&file, "\ncores = [1023]\n").unwrap();
    let refusal = |variable: Option<&str>, flags: &[&str]| {
        let mut command = geminga();
        command
            .arg("serve")
            .args(flags)
            .env("GEMINGA_CONFIG", &file)
            .envs(variable.map(|value| ("GEMINGA_CORES", value)));
        refusal_of(command)
    };
    assert!(refusal(None, &[]).contains("line 2: cores: this process may not run on CPU 1023"));
    assert!(
        refusal(Some("1022"), &[]).contains("GEMINGA_CORES: this process may not run on CPU 1022")
    );
    assert!(
        refusal(Some("1022"), &["--cores", "1021"])
            .contains("--cores: this process may not run on CPU 1021")
    );
}
