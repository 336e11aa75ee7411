//! `geminga backup` and `geminga restore`. A backup is a data directory, whose catalog is written last.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Component, Path, PathBuf};

use clap::Args;
use serde::Deserialize;
use serde_json::{Value, json};
use ureq::http::Method;

use super::Directory;
use super::inspect::inspect;
use crate::catalog::FileStore;
use crate::cli::admin::http::Api;
use crate::cli::output::{Report, bytes_bar, note};
use crate::cli::{Endpoints, Failure};
use crate::model::units::format_size;
use crate::runtime::{files, sync_directory};
use crate::shard::data_dir;

/// Copy a running broker's messages, subscriptions and catalog to a directory, and check the copy
///
/// It has everything that was acknowledged before the command began. The broker may be on another
/// machine, and reclaims no space until the copy is made. A cluster cannot be backed up this way.
#[derive(Args)]
#[command(after_help = "Example:\n  geminga backup /mnt/backups/monday")]
pub struct Backup {
    /// A directory that is new or empty
    to: PathBuf,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    endpoints: Endpoints,
}

/// Make a new data directory from a backup, and check it
#[derive(Args)]
#[command(
    after_help = "Example:\n  geminga restore /mnt/backups/monday --data-dir /var/lib/geminga"
)]
pub struct Restore {
    /// A directory that `geminga backup` wrote. It is not changed
    from: PathBuf,
    #[command(flatten)]
    directory: Directory,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

#[derive(Deserialize)]
struct Part {
    path: PathBuf,
    size: u64,
}

#[derive(Deserialize)]
struct Listing {
    id: u64,
    files: Vec<Part>,
}

/// Takes a directory that has nothing of anybody's in it.
fn take_empty(path: &Path) -> Result<File, Failure> {
    let mut names =
        fs::read_dir(path).into_iter().flatten().flatten().map(|entry| entry.file_name());
    if names.any(|name| name != "lost+found" && name != data_dir::LOCK) {
        return Err(Failure::failed(format!(
            "{} is not empty; choose a new directory, or move this one away",
            path.display()
        )));
    }
    let absolute = std::path::absolute(path).map_err(Failure::failed)?;
    let is_data = |above: &&Path| {
        above.join(FileStore::NAME).is_file() && above.join(data_dir::SHARDS).is_dir()
    };
    if let Some(above) = absolute.ancestors().find(is_data) {
        return Err(Failure::failed(format!(
            "{} is inside the data directory {}; choose a place outside it",
            path.display(),
            above.display()
        )));
    }
    data_dir::take(path).map_err(Failure::failed)
}

/// Writes the files durably and in order. `read` gives some bytes of the one at a place, from a position on.
fn write_all(
    to: &Path,
    parts: &[Part],
    read: impl Fn(usize, u64) -> Result<Vec<u8>, Failure>,
) -> Result<(), Failure> {
    let bar = bytes_bar(parts.iter().map(|part| part.size).sum());
    for (index, part) in parts.iter().enumerate() {
        let path = to.join(&part.path);
        let (failed, directory) = (
            |error: io::Error| Failure::failed(format!("cannot write {}: {error}", path.display())),
            path.parent().unwrap_or(to),
        );
        // Until it has its name, a copy that is cut short does not open.
        let unfinished = directory.join("copying.tmp");
        let (mut file, mut position) = (
            data_dir::create(directory).and_then(|()| File::create(&unfinished)).map_err(failed)?,
            0,
        );
        while position < part.size {
            let bytes = read(index, position)?;
            if bytes.is_empty() {
                return Err(Failure::failed(format!("{} is cut short", part.path.display())));
            }
            file.write_all(&bytes).map_err(failed)?;
            position += bytes.len() as u64;
            bar.inc(bytes.len() as u64);
        }
        file.sync_all()
            .and_then(|()| fs::rename(&unfinished, &path))
            .and_then(|()| sync_directory(directory))
            .map_err(failed)?;
    }
    bar.finish_and_clear();
    Ok(())
}

fn unfinished(to: &Path) -> impl Fn(Failure) -> Failure {
    move |failure| Failure {
        message: format!("{}; {} is not whole, so remove it", failure.message, to.display()),
        ..failure
    }
}

/// Reads the copy back.
fn check(verb: &str, to: &Path, parts: &[Part], as_json: bool) -> Result<(), Failure> {
    let (found, size_bytes) = (inspect(to)?, parts.iter().map(|part| part.size).sum());
    if let Some(problem) = found.problems().first() {
        return Err(Failure::failed(format!(
            "the copy was made, and has damage: {problem}; `geminga verify` says what that costs"
        )));
    }
    let text =
        format!("{verb} to {}: {}, {}", to.display(), format_size(size_bytes), found.summary());
    Report { text, json: json!({ "directory": to.to_string_lossy(), "bytes": size_bytes }) }
        .print(as_json)
}

pub fn backup(arguments: &Backup) -> Result<(), Failure> {
    let (api, to) = (Api::new(&arguments.endpoints)?, &arguments.to);
    api.get("brokers/leaderBroker")?;
    let _lock = take_empty(to)?;
    let listing = Listing::deserialize(api.call(Method::POST, "backups", &Value::Null)?).ok();
    let is_inside = |part: &Part| {
        part.path.file_name().is_some()
            && part.path.components().all(|step| matches!(step, Component::Normal(_)))
    };
    let Listing { id, files } = listing
        .filter(|listing| listing.files.iter().all(is_inside))
        .ok_or_else(|| api.not_a_broker())?;
    let written = write_all(to, &files, |index, position| {
        api.call_for_bytes(Method::GET, &format!("backups/{id}/{index}/{position}"), &Value::Null)
    });
    if let Err(failure) = api.call(Method::DELETE, &format!("backups/{id}"), &Value::Null) {
        note(format_args!(
            "the broker will end the backup by itself in a minute: {}",
            failure.message
        ));
    }
    written.map_err(unfinished(to))?;
    check("backed up", to, &files, arguments.json)
}

pub fn restore(arguments: &Restore) -> Result<(), Failure> {
    const PIECE_BYTES: usize = 4 << 20;
    let (from, to) = (&arguments.from, &arguments.directory.data_dir);
    let _source = data_dir::take_to_read(from).map_err(Failure::failed)?;
    data_dir::check_catalog_exists(from).map_err(|_| {
        Failure::failed(format!(
            "{} has no catalog, so that backup was not finished",
            from.display()
        ))
    })?;
    let unreadable =
        |error: io::Error| Failure::failed(format!("cannot read {}: {error}", from.display()));
    let mut paths = Vec::from_iter(
        [data_dir::FORMAT].map(|name| from.join(name)).into_iter().filter(|path| path.exists()),
    );
    for shards in [data_dir::SHARDS, data_dir::POOLS] {
        files::each_size(&from.join(shards), &mut |path, _| {
            paths.extend(path.is_file().then(|| path.to_owned()))
        })
        .map_err(unreadable)?;
    }
    paths.push(from.join(FileStore::NAME));
    let part = |path: &PathBuf| {
        Ok(Part {
            size: fs::metadata(path)?.len(),
            path: path.strip_prefix(from).unwrap_or(path).into(),
        })
    };
    let parts = paths.iter().map(part).collect::<io::Result<Vec<_>>>().map_err(unreadable)?;

    let _lock = take_empty(to)?;
    let read = |index: usize, position| {
        File::open(&paths[index])
            .and_then(|file| files::read_uncached(&file, position, PIECE_BYTES))
            .map_err(unreadable)
    };
    write_all(to, &parts, read).map_err(unfinished(to))?;
    check("restored", to, &parts, arguments.json)
}
