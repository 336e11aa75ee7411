//! `geminga cluster recover`, which runs while the cluster's brokers are stopped.

mod bucket;
mod survivor;

use std::path::PathBuf;

use clap::Args;

use super::Failure;
use super::config::{LocationFlags, data_dir_in, values};

/// Make a cluster of one survivor after a majority is lost, or reopen a stateless cluster from its bucket
///
/// For a replicated cluster, stop the surviving broker and give its --data-dir. The command says what
/// may be missing, and asks before it makes the broker the only member of a new cluster.
///
/// For a stateless cluster whose etcd data is lost, stop every broker and give --etcd and
/// --object-store. The command reads the catalog and the end of each shard's log from the bucket, and
/// writes them to an etcd that does not have the cluster. Then start the brokers on that etcd.
#[derive(Args)]
pub struct Arguments {
    /// The surviving broker's data directory [default: the one that `serve` would use]
    #[arg(long, value_name = "DIR", env = "GEMINGA_DATA_DIR", value_parser = values::data_dir)]
    data_dir: Option<PathBuf>,
    /// Do not ask for confirmation
    #[arg(long, short)]
    yes: bool,
    #[command(flatten)]
    location: LocationFlags,
    /// Report what would be recovered, and write nothing
    #[arg(long)]
    dry_run: bool,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

pub fn run(arguments: &Arguments) -> Result<(), Failure> {
    if !arguments.location.is_stateless(arguments.data_dir.is_some()).map_err(Failure::usage)? {
        let path = arguments
            .data_dir
            .clone()
            .map_or_else(|| data_dir_in(arguments.location.file()), Ok)
            .map_err(Failure::usage)?;
        return survivor::recover(&path, arguments.dry_run, arguments.yes)?.print(arguments.json);
    }
    let location = arguments.location.load().map_err(Failure::usage)?;
    bucket::recover(location, arguments.dry_run)?.print(arguments.json)
}
