//! The mistakes that `config check` and `doctor` catch.

use crate::harness::*;

/// Returns whether the command has passed, and all that it has printed.
fn check(command: &str, flags: &str, variables: &[(&str, &str)]) -> (bool, String) {
    let words = command.split(' ').chain(flags.split_whitespace());
    let output = geminga().args(words).envs(variables.iter().copied()).output().unwrap();
    (output.status.success(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

#[test]
fn each_mistake_is_named_by_both_commands() {
    let mut broker = Broker::start_with(1, &["--cluster-name", "west"]);
    broker.ok("namespaces create public/n --replication-clusters west");
    broker.kill();
    let (old, new) = (broker.data_dir(), broker.scratch.path().join("new"));
    let misspelt = [("GEMINGA_RETENTON_TIME", "30d")];
    for (directory, flags, variables, is_serious, words) in [
        (&new, "", &misspelt[..], true, "did you mean GEMINGA_RETENTION_TIME"),
        (&new, "--kafka-port 8080", &[], true, "kafka_port and http_port both have port 8080"),
        (&new, "--listeners a=kafka://h:6650", &[], true, "pulsar_port and listeners both"),
        (&new, "--auth-users", &[], false, "there is no super-user"),
        (&old, "", &[], true, "was last used by cluster"),
        (&old, "--cluster-name east", &[], true, "public/n is served by west"),
    ] {
        let flags = format!("--data-dir {} {flags}", directory.display());
        let (has_passed, text) = check("config check", &flags, variables);
        assert!(has_passed != is_serious && text.contains(words), "{flags}: {text}");
        let (has_passed, text) = check("doctor", &flags, variables);
        assert!(!(has_passed && is_serious) && text.contains(words), "{flags}: {text}");
    }
    let (_, text) = check("doctor", "--tls-cert c --tls-key k --port off --pulsar-port off", &[]);
    assert!(text.contains("without it on kafka_port, http_port"), "{text}");
}

#[test]
fn the_variables_of_clients_and_of_kubernetes_are_no_mistakes() {
    let variables = [
        ("GEMINGA_TIMEOUT", "1s"),
        ("GEMINGA_TOKEN", "t"),
        ("GEMINGA_SERVICE_HOST", "10.0.0.1"),
        ("GEMINGA_HEADLESS_SERVICE_PORT_KAFKA", "9092"),
        ("GEMINGA_PORT_6640_TCP_PROTO", "tcp"),
        ("GEMINGA_EXTERNAL_PORT", "tcp://10.0.0.1:9094"),
    ];
    let (has_passed, text) = check("config check", "", &variables);
    assert!(has_passed && !text.contains("GEMINGA_"), "{text}");
}
