//! `geminga import`.

use std::path::PathBuf;

use clap::Args;
use reqwest::Method;
use serde_json::Value;

use super::Report;
use super::http::Api;
use crate::admin::MAX_DEFINITIONS_BYTES;
use crate::cli::input::read_whole;
use crate::cli::output::{table, waiting};
use crate::cli::{Endpoints, Failure};

/// Create the virtual hosts, exchanges, queues, bindings and policies of RabbitMQ's definitions.json
///
/// Whatever cannot be carried over is listed with the reason, and the rest is imported. Nothing is deleted, so the
/// command can be repeated.
#[derive(Args)]
pub struct Import {
    /// The file, or - for standard input
    file: PathBuf,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    endpoints: Endpoints,
}

impl Import {
    pub(super) fn run(&self) -> Result<(), Failure> {
        let bytes = read_whole(&self.file, MAX_DEFINITIONS_BYTES).map_err(Failure::usage)?;
        let (api, spinner) = (Api::new(&self.endpoints)?, waiting("importing"));
        api.check_one_broker()?;
        let answer =
            api.send(Method::POST, "/api/definitions", Some(("application/json", &bytes)))?;
        drop(spinner);
        let json: Value = serde_json::from_slice(&answer).map_err(|_| api.not_a_broker())?;
        let counts = json["imported"].as_object().ok_or_else(|| api.not_a_broker())?;
        let counts =
            Vec::from_iter(counts.iter().map(|(section, count)| format!("{section} {count}")));
        let mut text = format!(
            "imported: {}",
            if counts.is_empty() { "nothing".into() } else { counts.join(", ") }
        );
        let skipped =
            Vec::from_iter(json["skipped"].as_array().into_iter().flatten().map(|item| {
                ["section", "vhost", "name", "reason"]
                    .map(|field| item[field].as_str().unwrap_or_default().to_owned())
                    .to_vec()
            }));
        if !skipped.is_empty() {
            text += &format!("\n\nnot carried over:\n{}", table(&skipped));
        }
        Report { text, json }.print(self.json)
    }
}
