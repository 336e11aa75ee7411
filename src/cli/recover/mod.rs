//! `geminga cluster recover`, which runs while the cluster's brokers are stopped.

mod bucket;

use clap::Args;

use super::Failure;
use super::config::LocationFlags;

/// Reopen a stateless cluster from its bucket, after etcd's data is lost
///
/// Stop every broker first. The command reads the catalog and the end of each shard's log from the
/// bucket, and writes them to an etcd that does not have the cluster. Then start the brokers on that
/// etcd.
#[derive(Args)]
pub struct Arguments {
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
    let location = arguments.location.load().map_err(Failure::usage)?;
    bucket::recover(location, arguments.dry_run)?.print(arguments.json)
}
