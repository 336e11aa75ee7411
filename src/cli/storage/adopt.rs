//! `geminga adopt`.

use clap::Args;
use serde_json::json;

use super::Directory;
use crate::cli::Failure;
use crate::cli::output::{Report, counted, note, waiting};
use crate::cluster::replicated;
use crate::remote;
use crate::server::data_dir;

/// Make a copied or moved data directory the owner of its objects and linked pools, and of its place in a cluster
///
/// Until a directory is adopted, its broker reads the objects, but uploads and deletes none.
/// Afterwards that broker deletes objects as they expire, and the original broker no longer does,
/// so never run the original again. For a second directory that shares nothing with the first, use
/// `geminga backup` and `geminga restore`.
///
/// A broker of a replicated cluster does not start on a copy until that is adopted. Adopt it only if the
/// original has not run since the copy was made, or acknowledged messages may be lost.
#[derive(Args)]
#[command(after_help = "Example:\n  geminga adopt --data-dir /var/lib/geminga")]
pub struct Arguments {
    #[command(flatten)]
    directory: Directory,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

pub fn run(arguments: &Arguments) -> Result<(), Failure> {
    let path = &arguments.directory.path()?;
    let pools = data_dir::take_to_read(path)
        .and_then(|_lock| data_dir::adopt_pools(path))
        .map_err(Failure::failed)?;
    let _lock = data_dir::take(path).map_err(Failure::failed)?;
    let is_member = replicated::adopt(path).map_err(Failure::failed)?;
    let spinner = waiting("adopting");
    let adoption = remote::adopt(path).map_err(|error| {
        Failure::failed(format!("cannot adopt the objects of {}: {error}", path.display()))
    })?;
    drop(spinner);
    if adoption.missing_files > 0 {
        note(format_args!(
            "the object store lacks {}, which the original may have deleted; `geminga verify` says what is lost",
            counted(adoption.missing_files, "file")
        ));
    }
    let mut text = format!(
        "{} now owns its {} in the object store",
        path.display(),
        counted(adoption.files, "file")
    );
    if adoption.dead_files > 0 {
        text += &format!(
            ", and {} that its next start deletes",
            counted(adoption.dead_files, "dead file")
        );
    }
    if is_member {
        text += "; it takes the place of the original in its cluster";
    }
    if pools > 0 {
        text += &format!("; it has taken over {}", counted(pools, "pool"));
    }
    Report {
        text,
        json: json!({ "adopted": adoption.files, "missing": adoption.missing_files, "pools": pools }),
    }
    .print(arguments.json)
}
