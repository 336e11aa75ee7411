//! The commands for what is stored: measuring, moving, checking, repairing, copying and restoring it.

mod adopt;
mod backup;
mod bucket_backup;
mod du;
mod incremental;
mod inspect;
mod rebalance;
mod repair;
mod topic_restore;

use std::path::PathBuf;

use clap::{Args, Subcommand};

use super::Failure;
use super::config::{self, values};

#[derive(Subcommand)]
pub enum Command {
    Du(du::Arguments),
    Rebalance(rebalance::Arguments),
    Verify(repair::Verify),
    Repair(repair::Repair),
    Backup(backup::Backup),
    Restore(Box<backup::Restore>),
    Adopt(adopt::Arguments),
}

#[derive(Args)]
struct Directory {
    /// The data directory, which no broker may be using [default: the one that `serve` would use]
    #[arg(long, value_name = "DIR", env = "GEMINGA_DATA_DIR", value_parser = values::data_dir)]
    data_dir: Option<PathBuf>,
    /// The broker's configuration file, of which only data_dir is used
    #[arg(long, value_name = "FILE", env = "GEMINGA_CONFIG")]
    config: Option<PathBuf>,
}

impl Directory {
    fn path(&self) -> Result<PathBuf, Failure> {
        match &self.data_dir {
            Some(path) => Ok(path.clone()),
            None => config::data_dir_in(self.config.as_deref()).map_err(Failure::usage),
        }
    }
}

pub fn run(command: Command) -> Result<(), Failure> {
    match command {
        Command::Du(arguments) => du::run(&arguments),
        Command::Rebalance(arguments) => rebalance::run(&arguments),
        Command::Verify(arguments) => repair::verify(&arguments),
        Command::Repair(arguments) => repair::repair(&arguments),
        Command::Backup(arguments) => backup::backup(&arguments),
        Command::Restore(arguments) => backup::restore(&arguments),
        Command::Adopt(arguments) => adopt::run(&arguments),
    }
}
