//! `geminga verify` and `geminga repair`.

use clap::Args;

use super::Directory;
use super::inspect::{Inspection, REBUILD, holds_replicas, inspect};
use crate::cli::Failure;
use crate::cli::input::is_agreed;
use crate::cli::output::{Report, counted, print};
use crate::log::DAMAGED_ENDING;
use crate::server::data_dir;

/// Check every file of a data directory or a backup, and change nothing
///
/// The command exits with 1 if anything is damaged, and says what a repair would discard. To check
/// a broker that is running, back it up.
#[derive(Args)]
pub struct Verify {
    #[command(flatten)]
    directory: Directory,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

/// Make a damaged data directory open again, by discarding what cannot be read
///
/// The command lists the offsets that it would discard, and asks first. Consumers then skip those
/// offsets, and all other offsets stay as they are. Damaged files are renamed, and not removed.
#[derive(Args)]
pub struct Repair {
    #[command(flatten)]
    directory: Directory,
    /// Do not ask for confirmation
    #[arg(long, short)]
    yes: bool,
    /// Say what the repair would discard, and change nothing
    #[arg(long)]
    dry_run: bool,
}

fn describe(found: &Inspection) -> String {
    let (problems, costs) = (found.problems(), found.costs());
    match (problems.join("\n"), costs.join("\n  ")) {
        _ if problems.is_empty() => format!("all is sound: {}", found.summary()),
        (problems, _) if costs.is_empty() => format!("{problems}\n\nA repair gives up nothing."),
        (problems, costs) => format!("{problems}\n\nA repair gives up:\n  {costs}"),
    }
}

pub fn verify(arguments: &Verify) -> Result<(), Failure> {
    let path = &arguments.directory.path()?;
    let _lock = data_dir::take_to_read(path).map_err(Failure::failed)?;
    let found = inspect(path)?;
    Report { text: describe(&found), json: found.to_json() }.print(arguments.json)?;
    match found.problems().len() {
        0 => Ok(()),
        count => Err(Failure::failed(format!(
            "{} has {}; {}",
            path.display(),
            counted(count as u64, "problem"),
            if holds_replicas(path) {
                REBUILD
            } else {
                "restore a backup, or run `geminga repair`"
            }
        ))),
    }
}

pub fn repair(arguments: &Repair) -> Result<(), Failure> {
    let path = &arguments.directory.path()?;
    if holds_replicas(path) {
        return Err(Failure::failed(format!(
            "{} holds replicas, which must stay the same as those of the other brokers; {REBUILD}, or run `geminga cluster recover` first if it is the last copy",
            path.display()
        )));
    }
    if arguments.dry_run {
        let _lock = data_dir::take_to_read(path).map_err(Failure::failed)?;
        return print(describe(&inspect(path)?));
    }
    let _lock = data_dir::take_to_read(path)
        .map(drop)
        .and_then(|()| data_dir::take(path))
        .map_err(Failure::failed)?;
    let found = inspect(path)?;
    print(describe(&found))?;
    if found.problems().is_empty() {
        return Ok(());
    }
    if !(arguments.yes || is_agreed("Repair it? Type yes to go on.")?) {
        return Err(Failure::failed("nothing was changed; answer yes, or add --yes"));
    }
    data_dir::end_life_as_backup(path)
        .and_then(|()| data_dir::mark_format(path))
        .map_err(Failure::failed)?;
    found.shards.iter().filter(|shard| !shard.is_sound()).try_for_each(|shard| shard.repair())?;
    print(format_args!(
        "repaired {}; any damaged log file is kept, with the ending {DAMAGED_ENDING}",
        path.display()
    ))
}
