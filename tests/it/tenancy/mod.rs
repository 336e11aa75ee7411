//! Tenants: who may do what, their limits, and their pools.

mod acls;
mod clusters;
mod copies;
mod crowding;
mod http;
mod limits;
mod login;
mod matrix;
mod oidc;
mod pools;
mod quota;
mod tls;
mod transactions;
mod users;

use std::path::PathBuf;

use geminga::client::{Client, ClientOptions};
use serde_json::Value;

use crate::harness::Broker;

/// A broker that takes tokens. The harness's commands and calls are those of the super-user `admin`.
fn secured(cores: usize, flags: &[&str]) -> Broker {
    let mut broker = Broker::stopped(cores, flags);
    let keys = broker.scratch.path().join("keys");
    std::fs::create_dir(&keys).unwrap();
    broker.ok(&format!("tokens create-secret-key --output {}", key(&broker).display()));
    broker.flags.extend(
        ["--auth-secret-key", keys.to_str().unwrap(), "--super-users", "admin"].map(String::from),
    );
    broker.token = Some(token(&broker, "admin"));
    broker
}

fn start_secured(cores: usize) -> Broker {
    let mut broker = secured(cores, &[]);
    broker.launch();
    broker
}

fn key(broker: &Broker) -> PathBuf {
    broker.scratch.path().join("keys/first")
}

/// `subject` may be followed by flags.
fn token(broker: &Broker, subject: &str) -> String {
    broker
        .ok(&format!("tokens create --secret-key {} --subject {subject}", key(broker).display()))
        .trim()
        .into()
}

async fn client_as(broker: &Broker, subject: &str) -> Client {
    Client::connect_with(&broker.url(), ClientOptions::default().token(token(broker, subject)))
        .await
        .unwrap()
}

fn status_with(broker: &Broker, token: &str) -> u16 {
    broker.http_with(&[("authorization", &format!("Bearer {token}"))], "GET", "tenants", "").0
}

/// The tenant `a`, with the namespace `a/n`.
fn add_tenant(broker: &Broker, tenant_flags: &str, namespace_flags: &str) {
    broker.ok(format!("tenants create a {tenant_flags}").trim());
    broker.ok(format!("namespaces create a/n {namespace_flags}").trim());
}

fn audit_lines(broker: &Broker) -> Vec<Value> {
    let text = std::fs::read_to_string(broker.data_dir().join("audit.log")).unwrap();
    text.split_inclusive('\n')
        .filter(|line| line.ends_with('\n'))
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
}

#[track_caller]
fn assert_says(text: &str, parts: &[&str]) {
    assert!(parts.iter().all(|part| text.contains(part)), "{parts:?} are not all in: {text}");
}
