//! `geminga broker`.

use clap::Subcommand;

use super::http::Api;
use super::limits::{self, LimitFlags};
use super::{Report, facts};
use crate::cli::Failure;
use crate::model::limits::Level;

#[derive(Subcommand)]
pub enum Action {
    /// Show the limits on the whole broker, and what is in use
    Describe,
    /// Change them. They are stored, and outlast a restart
    Update(LimitFlags),
}

pub(super) fn run(action: Action, api: &Api) -> Result<Report, Failure> {
    match action {
        Action::Update(flags) if flags.is_empty() => {
            return Err(Failure::usage("say what to change, such as --max-storage 500G"));
        }
        Action::Update(flags) => limits::set(api, "brokers", &flags.checked(&Level::Broker)?)?,
        Action::Describe => {}
    }
    let json = api.get("brokers/configuration/runtime")?;
    let text = facts(&[
        ("cluster", &json["clusterName"]),
        ("authentication", &json["authenticationEnabled"]),
    ]);
    limits::describe(api, "brokers", Report { text, json })
}
