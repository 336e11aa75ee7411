//! A broker's self-signed certificate serves as its own authority, for its own name and dates only.

use std::fs;
use std::path::Path;

use rcgen::{BasicConstraints, CertificateParams, DnType, IsCa, KeyPair, date_time_ymd};

use super::*;
use crate::harness::*;

/// Makes `NAME.pem` and `NAME.key` with the command that every tutorial gives.
fn openssl(directory: &Path, name: &str, common_name: &str, alternative: Option<&str>) {
    let mut command = Command::new("openssl");
    command.args("req -x509 -newkey rsa:2048 -nodes -days 1".split(' ')).current_dir(directory);
    command.args(["-out", &format!("{name}.pem"), "-keyout", &format!("{name}.key")]);
    command.args(["-subj", &format!("/O=Example/CN={common_name}")]);
    command.args(
        alternative.iter().flat_map(|name| ["-addext".into(), format!("subjectAltName={name}")]),
    );
    printed(command.output().unwrap());
}

/// Makes a self-signed `broker.pem` that is valid from the first of `years` to the second.
fn valid_in(directory: &Path, host: &str, years: [i32; 2]) {
    let (mut params, key) =
        (CertificateParams::new([host.into()]).unwrap(), KeyPair::generate().unwrap());
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params.distinguished_name.push(DnType::CommonName, host);
    [params.not_before, params.not_after] = years.map(|year| date_time_ymd(year, 1, 1));
    fs::write(directory.join("broker.pem"), params.self_signed(&key).unwrap().pem()).unwrap();
    fs::write(directory.join("broker.key"), key.serialize_pem()).unwrap();
}

/// Starts a broker with the `broker.pem` that `make` writes, given a directory and the host. Returns
/// what a native command and an admin command do when they trust the file `trusted`.
fn connect(trusted: &str, make: impl FnOnce(&Path, &str)) -> [Output; 2] {
    let mut broker = Broker::stopped(1, &[]);
    let directory = broker.scratch.path().to_owned();
    make(&directory, &broker.host);
    let ports = ["tls", "pulsar-tls", "kafka-tls", "amqp-tls", "https"];
    broker.flags.extend(ports.map(|name| format!("--{name}-port=0")));
    for (flag, file) in [("cert", "broker.pem"), ("key", "broker.key")] {
        broker.flags.push(format!("--tls-{flag}={}", directory.join(file).display()));
    }
    broker.launch();
    let url =
        |scheme| broker.banner.split_whitespace().find(|word| word.starts_with(scheme)).unwrap();
    let flags = format!(
        "--url {} --admin-url {} --tls-ca {}",
        url("geminga+tls://"),
        url("https://"),
        directory.join(trusted).display()
    );
    ["produce t x", "topics peek t"].map(|words| broker.run(&format!("{words} {flags}"), b""))
}

#[test]
fn an_ordinary_self_signed_certificate_is_trusted() {
    for has_alternative_name in [true, false] {
        let outputs = connect("broker.pem", |directory, host| match has_alternative_name {
            true => openssl(directory, "broker", "broker", Some(&format!("IP:{host}"))),
            false => openssl(directory, "broker", host, None),
        });
        assert_eq!(outputs.map(printed), ["", "x\n"]);
    }
}

#[test]
fn its_name_and_its_dates_are_still_checked() {
    let refused = |cause: &str, make: &dyn Fn(&Path, &str)| {
        connect("broker.pem", make).into_iter().for_each(|output| assert_fails(output, 1, cause));
    };
    refused("not valid for name", &|directory, _| {
        openssl(directory, "broker", "other.example", None)
    });
    // A common name does not count beside alternative names.
    refused("not valid for name", &|directory, host| {
        openssl(directory, "broker", host, Some("DNS:other.example"))
    });
    refused("expired", &|directory, host| valid_in(directory, host, [2001, 2002]));
    refused("not valid yet", &|directory, host| valid_in(directory, host, [2201, 2202]));
}

#[test]
fn another_certificate_with_the_same_name_is_not_trusted() {
    let outputs = connect("other.pem", |directory, host| {
        for name in ["broker", "other"] {
            openssl(directory, name, host, Some(&format!("IP:{host}")));
        }
    });
    outputs.into_iter().for_each(|output| assert_fails(output, 1, "not itself among the trusted"));
}
