//! The commands for what is stored: measuring, moving, checking, repairing, copying and restoring it.

mod backup;
mod du;
mod inspect;
mod rebalance;
mod repair;

use std::path::PathBuf;

use clap::{Args, Subcommand};

use super::Failure;
use super::config::values;

#[derive(Subcommand)]
pub enum Command {
    Du(du::Arguments),
    Rebalance(rebalance::Arguments),
    Verify(repair::Verify),
    Repair(repair::Repair),
    Backup(backup::Backup),
    Restore(backup::Restore),
}

#[derive(Args)]
struct Directory {
    /// The data directory, which no broker may be using
    #[arg(long, value_name = "DIR", env = "GEMINGA_DATA_DIR", default_value = super::config::DEFAULT_DATA_DIR, value_parser = values::data_dir)]
    data_dir: PathBuf,
}

pub fn run(command: Command) -> Result<(), Failure> {
    match command {
        Command::Du(arguments) => du::run(&arguments),
        Command::Rebalance(arguments) => rebalance::run(&arguments),
        Command::Verify(arguments) => repair::verify(&arguments),
        Command::Repair(arguments) => repair::repair(&arguments),
        Command::Backup(arguments) => backup::backup(&arguments),
        Command::Restore(arguments) => backup::restore(&arguments),
    }
}
