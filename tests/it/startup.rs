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
        broker
            .log()
            .lines()
            .all(|line| line.ends_with("stopped cleanly") || line.contains("tmpfs")),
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
fn a_low_locked_memory_limit_gets_a_sentence() {
    let mut broker = Broker::stopped(1, &[]);
    broker.setup = Some("ulimit -l 64".into());
    assert!(broker.refusal().contains("ulimit -l"));
}

#[test]
fn blocked_io_uring_gets_a_sentence() {
    use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};
    // The filter stays with this thread, and passes to the child.
    let refusal = std::thread::spawn(|| {
        let (rules, refuse) = (
            [(libc::SYS_io_uring_setup, Vec::new())].into(),
            SeccompAction::Errno(libc::EPERM as u32),
        );
        let filter = SeccompFilter::new(
            rules,
            SeccompAction::Allow,
            refuse,
            std::env::consts::ARCH.try_into().unwrap(),
        );
        seccompiler::apply_filter(&BpfProgram::try_from(filter.unwrap()).unwrap()).unwrap();
        Broker::stopped(1, &[]).refusal()
    });
    let refusal = refusal.join().unwrap();
    assert!(refusal.contains("io_uring is blocked") && refusal.contains("seccomp"), "{refusal}");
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
