//! What an operator uses: the command line, metrics, `why`, `top`, `doctor`, `tune` and `apply`.

mod addresses;
mod commands;
mod consent;
mod consuming;
mod contexts;
mod creating;
mod decoding;
mod discarding;
mod metrics;
mod policies;
mod policy_flags;
mod privacy;
mod producing;
mod schemas;
mod seeks;
mod self_signed;
mod spellings;
mod tables;
mod values;
mod why;

use std::process::{Command, Output};

use serde_json::Value;

use crate::harness::Broker;

/// A command whose last arguments may have spaces.
fn command_with(broker: &Broker, words: &str, last: &[&str]) -> Command {
    let mut command = broker.command(words);
    command.args(last);
    command
}

#[track_caller]
fn printed(output: Output) -> String {
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[track_caller]
fn ok_with(broker: &Broker, words: &str, last: &[&str]) -> String {
    printed(command_with(broker, words, last).output().unwrap())
}

#[track_caller]
fn assert_fails(output: Output, code: i32, part: &str) {
    let said = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.code() == Some(code) && said.contains(part), "{}: {said}", output.status);
}

fn json_lines(text: &str) -> Vec<Value> {
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// The cells of a table, for tables whose cells have no two spaces in a row.
fn cells(table: &str) -> Vec<Vec<&str>> {
    let row =
        |line| str::split(line, "  ").map(str::trim).filter(|cell| !cell.is_empty()).collect();
    table.lines().map(row).collect()
}

/// A broker that takes tokens, with the token of its super-user.
fn start_with_tokens() -> Broker {
    let mut broker = Broker::stopped(1, &["--super-users=admin"]);
    let key = broker.scratch.path().join("key");
    broker.ok(&format!("tokens create-secret-key --output {}", key.display()));
    broker.flags.push(format!("--auth-secret-key={}", key.display()));
    broker.token = Some(token_for(&broker, "admin"));
    broker.launch();
    broker
}

fn token_for(broker: &Broker, role: &str) -> String {
    let key = broker.scratch.path().join("key");
    broker
        .ok(&format!("tokens create --secret-key {} --subject {role}", key.display()))
        .trim()
        .into()
}
