//! `geminga export` and `geminga apply`.

use std::path::PathBuf;

use clap::Args;
use serde_json::Value;
use ureq::http::Method;

use super::Report;
use super::http::Api;
use crate::catalog::blueprint::{self, Blueprint};
use crate::cli::input::read_whole;
use crate::cli::output::{counted, print, waiting};
use crate::cli::{Endpoints, Failure};

/// Print the clusters, tenants, namespaces, topics, routers, policies and grants as one TOML file
#[derive(Args)]
pub struct Export {
    /// Print it as JSON, which `apply` does not read
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    endpoints: Endpoints,
}

/// Make the broker agree with a file from `geminga export`
///
/// Each section is the whole truth about its object, so a setting, grant or binding that it leaves
/// out is removed. Objects that have no section stay as they are. A fault anywhere changes nothing.
#[derive(Args)]
pub struct Apply {
    /// The file, or - for standard input
    file: PathBuf,
    /// Check it and print what would change, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    endpoints: Endpoints,
}

impl Export {
    pub(super) fn run(&self) -> Result<(), Failure> {
        let api = Api::new(&self.endpoints)?;
        let text = String::from_utf8(api.call_for_bytes(Method::GET, "setup", &Value::Null)?)
            .map_err(|_| api.not_a_broker())?;
        if !self.json {
            return print(text.trim_end());
        }
        print(format_args!("{:#}", toml::from_str::<Value>(&text).map_err(|_| api.not_a_broker())?))
    }
}

impl Apply {
    pub(super) fn run(&self) -> Result<(), Failure> {
        let bytes = read_whole(&self.file, blueprint::MAX_BYTES).map_err(Failure::usage)?;
        let in_file = |problem: String| {
            if problem.starts_with("line ") {
                format!("{}, {problem}", self.file.display())
            } else {
                problem
            }
        };
        Blueprint::read(&bytes).map_err(|problem| Failure::usage(in_file(problem)))?;
        let (api, spinner) = (Api::new(&self.endpoints)?, waiting("applying"));
        let answer = api.send(
            Method::POST,
            &format!("setup?dryRun={}", self.dry_run),
            Some(("application/toml", &bytes)),
        );
        drop(spinner);
        let answer =
            answer.map_err(|failure| Failure { message: in_file(failure.message), ..failure })?;
        let json: Value = serde_json::from_slice(&answer).map_err(|_| api.not_a_broker())?;
        let (changes, mut text) =
            (json["changes"].as_array().ok_or_else(|| api.not_a_broker())?, String::new());
        for change in changes {
            text += &format!(
                "{} {}\n",
                if change["isNew"] == true { '+' } else { ' ' },
                change["section"].as_str().unwrap_or_default()
            );
            for (sign, field) in [('-', "removed"), ('+', "added")] {
                text.extend(
                    change[field]
                        .as_array()
                        .into_iter()
                        .flatten()
                        .filter_map(Value::as_str)
                        .map(|line| format!("{sign} {line}\n")),
                );
            }
            text.push('\n');
        }
        text += &match (counted(changes.len() as u64, "object"), self.dry_run) {
            _ if changes.is_empty() => "nothing needs to change".into(),
            (count, true) => format!("{count} would change"),
            (count, false) => format!("changed {count}"),
        };
        Report { text, json }.print(self.json)
    }
}
