//! `geminga migrate`: what Pulsar's own geo-replication does not bring along.

mod positions;
mod pulsar_admin;
mod setup;

use clap::Subcommand;

use super::Failure;

#[derive(Subcommand)]
pub enum Action {
    PulsarSetup(setup::Arguments),
    PulsarPositions(Box<positions::Arguments>),
}

pub fn run(action: &Action) -> Result<(), Failure> {
    match action {
        Action::PulsarSetup(arguments) => setup::run(arguments),
        Action::PulsarPositions(arguments) => positions::run(arguments),
    }
}
