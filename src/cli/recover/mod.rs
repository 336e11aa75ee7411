//! `geminga cluster recover`, in its three forms.

mod bucket;
mod form;
mod running;
mod survivor;

use std::path::PathBuf;

use clap::Args;

use super::config::{LocationFlags, data_dir_in, values};
use super::{Endpoints, Failure};
use form::{Form, TypedFlags};

/// Go on after a majority is lost for good, or reopen a stateless cluster from its bucket
///
/// For a replicated cluster, keep the surviving brokers running and give --lost. Each shard that has
/// lost its majority goes on from its best surviving replica. The command first says what may be
/// missing, and asks.
///
/// If a survivor's files must be repaired, stop every broker and give that survivor's --data-dir
/// instead. It becomes the only member of a new cluster.
///
/// For a stateless cluster whose etcd data is lost, stop every broker and give --etcd and
/// --object-store. The command reads the catalog and the end of each shard's log from the bucket, and
/// writes them to an etcd that does not have the cluster. Then start the brokers on that etcd.
#[derive(Args)]
pub struct Arguments {
    // This comes first, because clap removes each flag from the matches as it reads it.
    #[command(flatten)]
    typed: TypedFlags,
    /// The numbers of the brokers that are lost for good, as `cluster status` shows them
    #[arg(long, value_name = "N,...", value_delimiter = ',')]
    lost: Vec<u32>,
    /// A stopped survivor's data directory [default: the one that `serve` would use]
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
    #[command(flatten)]
    endpoints: Endpoints,
}

pub fn run(arguments: &Arguments) -> Result<(), Failure> {
    let Arguments { lost, data_dir, location, dry_run, yes, .. } = arguments;
    let form = if !lost.is_empty() {
        Form::Running
    } else if location.is_stateless(data_dir.is_some()).map_err(Failure::usage)? {
        Form::Bucket
    } else {
        Form::Survivor
    };
    form.check(&arguments.typed).map_err(Failure::usage)?;
    let report = match form {
        Form::Running => running::recover(arguments)?,
        Form::Survivor => {
            let path = data_dir.clone().map_or_else(|| data_dir_in(location.file()), Ok);
            survivor::recover(&path.map_err(Failure::usage)?, *dry_run, *yes)?
        }
        Form::Bucket => bucket::recover(location.load().map_err(Failure::usage)?, *dry_run)?,
    };
    report.print(arguments.json)
}
