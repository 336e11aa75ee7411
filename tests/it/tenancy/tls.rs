//! TLS on each listener, and client certificates.

use std::fs;
use std::path::Path;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};

use super::*;
use crate::harness::wait_until;

struct Authority(CertifiedIssuer<'static, KeyPair>);

impl Authority {
    fn new(directory: &Path, name: &str) -> Self {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.distinguished_name.push(DnType::CommonName, name);
        let issuer = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
        fs::write(directory.join(format!("{name}.pem")), issuer.pem()).unwrap();
        Self(issuer)
    }

    fn issue(&self, directory: &Path, name: &str, host: &str) {
        let (mut params, key) =
            (CertificateParams::new([host.into()]).unwrap(), KeyPair::generate().unwrap());
        params.distinguished_name.push(DnType::CommonName, name);
        fs::write(
            directory.join(format!("{name}.pem")),
            params.signed_by(&key, &self.0).unwrap().pem(),
        )
        .unwrap();
        fs::write(directory.join(format!("{name}.key")), key.serialize_pem()).unwrap();
    }
}

fn start(cores: usize) -> (Broker, Authority) {
    let mut broker = secured(
        cores,
        &[
            "--tls-port",
            "0",
            "--pulsar-tls-port",
            "0",
            "--kafka-tls-port",
            "0",
            "--amqp-tls-port",
            "0",
            "--https-port",
            "0",
        ],
    );
    let directory = broker.scratch.path().to_owned();
    let authority = Authority::new(&directory, "ca");
    authority.issue(&directory, "broker", &broker.host);
    for (flag, file) in
        [("--tls-cert", "broker.pem"), ("--tls-key", "broker.key"), ("--tls-client-ca", "ca.pem")]
    {
        broker.flags.extend([flag.into(), directory.join(file).display().to_string()]);
    }
    broker.launch();
    (broker, authority)
}

/// The flags that reach the broker over TLS, trusting one authority and perhaps showing a certificate.
fn over_tls(broker: &Broker, ca: &str, name: Option<&str>) -> String {
    let url = |scheme: &str| {
        broker.banner.split_whitespace().find(|word| word.starts_with(scheme)).unwrap()
    };
    let directory = broker.scratch.path().display();
    let identity = name.map(|name| {
        format!(" --client-cert {directory}/{name}.pem --client-key {directory}/{name}.key")
    });
    format!(
        "--url {} --admin-url {} --tls-ca {directory}/{ca}.pem{}",
        url("geminga+tls://"),
        url("https://"),
        identity.unwrap_or_default()
    )
}

#[test]
fn messages_of_any_size_cross_tls_whole_on_every_core() {
    let (broker, _) = start(3);
    let tls = over_tls(&broker, "ca", None);
    for (topic, count, width) in [("small", 20_000, 10), ("large", 12, 2 << 20)] {
        broker.ok(&format!("topics create {topic} --partitions 3 {tls}"));
        let input: String =
            (0..count).map(|number| format!("{}{number:10}\n", " ".repeat(width - 10))).collect();
        broker.pipe(&format!("produce {topic} {tls}"), &input.into_bytes());
        let got = broker
            .ok(&format!("consume {topic} --subscription s --from earliest --count {count} {tls}"));
        let mut numbers: Vec<u64> = got
            .lines()
            .inspect(|line| assert_eq!(line.len(), width))
            .map(|line| line.trim().parse().unwrap())
            .collect();
        numbers.sort_unstable();
        assert!(numbers.into_iter().eq(0..count));
    }
}

#[test]
fn a_certificate_is_a_role_of_its_hosts_domain() {
    let (mut broker, authority) = start(1);
    let directory = broker.scratch.path().to_owned();
    add_tenant(&broker, "--admin-roles inside,outside,forged --allowed-domains a.example", "");
    authority.issue(&directory, "inside", "app.a.example");
    authority.issue(&directory, "outside", "app.b.example");
    Authority::new(&directory, "other").issue(&directory, "forged", "app.a.example");
    broker.token = None;
    for command in ["produce a/n/t", "topics list a/n"] {
        let with = |ca, name| format!("{command} {}", over_tls(&broker, ca, name));
        broker.pipe(&with("ca", Some("inside")), b"x\n");
        assert_says(&broker.refused(&with("ca", Some("outside"))), &["not of a domain"]);
        assert_says(&broker.refused(&with("ca", None)), &["needs credentials"]);
        assert_says(&broker.refused(&with("other", Some("inside"))), &["TLS with"]);
        let mismatched =
            broker.run(&with("ca", Some("inside")).replace("inside.key", "outside.key"), b"");
        assert_eq!(mismatched.status.code(), Some(2));
        assert_says(&String::from_utf8_lossy(&mismatched.stderr), &["is for another key"]);
        assert!(
            !broker
                .run(&format!("{} --timeout 2s", with("ca", Some("forged"))), b"x\n")
                .status
                .success()
        );
    }
    wait_until("the audit line", || {
        audit_lines(&broker).iter().any(|line| line["protocol"] == "tls")
    });
    assert_eq!(
        broker.json(&format!("topics describe a/n/t {}", over_tls(&broker, "ca", Some("inside"))))
            ["msgRetained"],
        1
    );
}

#[tokio::test]
async fn a_new_certificate_is_served_without_a_restart() {
    let (broker, _) = start(1);
    let directory = broker.scratch.path();
    let url =
        broker.banner.split_whitespace().find(|word| word.starts_with("geminga+tls://")).unwrap();
    let options = ClientOptions::default()
        .token(token(&broker, "admin"))
        .tls_ca(fs::read(directory.join("ca.pem")).unwrap());
    let producer = Client::connect_with(url, options)
        .await
        .unwrap()
        .producer("t", Default::default())
        .await
        .unwrap();
    producer.send(geminga::client::Outgoing::new(b"before")).await.unwrap();

    fs::write(directory.join("broker.key"), KeyPair::generate().unwrap().serialize_pem()).unwrap();
    wait_until("the complaint", || broker.log().contains("cannot be used with the key"));
    broker.ok(&format!("tenants list {}", over_tls(&broker, "ca", None)));
    Authority::new(directory, "next").issue(directory, "broker", &broker.host);
    wait_until("the new certificate", || {
        broker
            .run(&format!("tenants list {}", over_tls(&broker, "next", None)), b"")
            .status
            .success()
    });
    broker.pipe(&format!("produce t {}", over_tls(&broker, "next", None)), b"x\n");
    assert_eq!(
        producer.send(geminga::client::Outgoing::new(b"after")).await.unwrap().offset,
        Some(2)
    );
}
