//! `geminga backup` and `geminga restore`. A backup on a disk is a data directory, whose catalog is written last.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, Write};
use std::ops::Range;
use std::path::{Component, Path, PathBuf};

use clap::Args;
use reqwest::Method;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::Directory;
use super::bucket_backup::BucketBackup;
use super::incremental;
use super::inspect::{Inspection, inspect};
use super::topic_restore::OneTopic;
use crate::catalog::FileStore;
use crate::cli::admin::http::Api;
use crate::cli::config::values;
use crate::cli::output::{Report, bytes_bar, note};
use crate::cli::{Endpoints, Failure};
use crate::remote;
use crate::runtime::{files, sync_directory};
use crate::server::data_dir::{self, outlived};
use crate::types::units::format_size;

/// Copy a running broker's messages, subscriptions and catalog to a directory or a bucket, and check the copy
///
/// The backup has everything that was acknowledged before the command began. The broker may be on
/// another machine, and reclaims no space until the copy is made. A cluster is backed up through
/// any of its brokers, and its backup is a single broker's directory.
#[derive(Args)]
#[command(
    after_help = "Examples:\n  geminga backup /mnt/backups/monday\n  geminga backup /mnt/backups/tuesday --base /mnt/backups/monday\n  geminga backup s3://bucket/monday"
)]
pub struct Backup {
    /// A directory or an s3://BUCKET/PREFIX that is new or empty, or has a backup that was interrupted. A bucket is reached as the AWS_* variables say
    #[arg(value_parser = Location::parse)]
    to: Location,
    /// An earlier backup, whose unchanged files are not copied again. In a bucket, the new backup then needs that one
    #[arg(long, value_name = "BACKUP", value_parser = Location::parse)]
    base: Option<Location>,
    /// Do not read the whole backup back to check it
    #[arg(long)]
    no_verify: bool,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    endpoints: Endpoints,
}

/// Make a new data directory from a backup and check it, or send one topic of a backup to a running broker
#[derive(Args)]
#[command(
    after_help = "Examples:\n  geminga restore /mnt/backups/monday --data-dir /var/lib/geminga\n  geminga restore /mnt/backups/monday --topic shop/eu/orders --as orders-monday"
)]
pub struct Restore {
    /// A directory or an s3://BUCKET/PREFIX that `geminga backup` wrote. The backup is not changed
    #[arg(value_parser = Location::parse)]
    from: Location,
    #[command(flatten)]
    directory: Directory,
    #[command(flatten)]
    one: OneTopic,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

/// Where a backup is.
#[derive(Clone)]
enum Location {
    Directory(PathBuf),
    Bucket(String),
}

impl Location {
    fn parse(text: &str) -> Result<Self, String> {
        match values::url_scheme(text) {
            None => values::data_dir(text).map(Self::Directory),
            Some("s3") => remote::check_url(text).map(Self::Bucket),
            Some(scheme) => Err(format!(
                "a backup is a directory or s3://BUCKET/PREFIX, and not a {scheme}: URL; for a directory of that name, put ./ in front"
            )),
        }
    }
}

/// One file of a backup.
#[derive(Clone, Serialize, Deserialize)]
pub struct Part {
    pub path: PathBuf,
    pub size: u64,
    /// In a bucket, the URL of the earlier backup that has the file's objects.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub base: Option<String>,
}

impl Part {
    /// Whether its path stays within the data directory.
    pub fn is_inside(&self) -> bool {
        self.path.file_name().is_some()
            && self.path.components().all(|step| matches!(step, Component::Normal(_)))
    }

    pub fn cut_short(&self) -> Failure {
        Failure::failed(format!("{} is cut short", self.path.display()))
    }
}

#[derive(Deserialize)]
struct Listing {
    id: u64,
    files: Vec<Part>,
}

/// Locks a directory, which must be new or empty and outside any data directory.
fn take_empty(path: &Path) -> Result<data_dir::Lock, Failure> {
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

/// Writes the files durably and in order, except those that `is_there` marks.
fn write_all(
    to: &Path,
    parts: &[Part],
    is_there: &[bool],
    read: Reader<'_>,
) -> Result<(), Failure> {
    let missing =
        || parts.iter().enumerate().filter(|(index, _)| is_there.get(*index) != Some(&true));
    let bar = bytes_bar(missing().map(|(_, part)| part.size).sum());
    for (index, part) in missing() {
        let path = to.join(&part.path);
        let failed =
            |error: io::Error| Failure::failed(format!("cannot write {}: {error}", path.display()));
        let directory = path.parent().unwrap_or(to);
        // Write under a temporary name, so that an interrupted copy cannot be opened as a data
        // directory.
        let unfinished = directory.join("copying.tmp");
        let mut file =
            data_dir::create(directory).and_then(|()| File::create(&unfinished)).map_err(failed)?;
        let mut position = 0;
        while position < part.size {
            let bytes = read(index, position..part.size)?;
            if bytes.is_empty() {
                return Err(part.cut_short());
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

fn unfinished(to: impl std::fmt::Display, way_out: &str) -> impl Fn(Failure) -> Failure {
    move |failure| Failure {
        message: format!("{}; {to} is not whole, so {way_out}", failure.message),
        ..failure
    }
}

/// Reports a finished copy. `found` is the result of reading the copy back, and `is_reused` marks the files that were there.
fn report(
    verb: &str,
    to: &str,
    found: Option<Inspection>,
    parts: &[Part],
    is_reused: &[bool],
) -> Result<Report, Failure> {
    if let Some(problem) = found.iter().flat_map(Inspection::problems).next() {
        let advice = if is_reused.contains(&true) {
            ", and a backup without --base copies every file again"
        } else {
            ""
        };
        return Err(Failure::failed(format!(
            "the copy was made, and has damage: {problem}; `geminga verify` says what that costs{advice}"
        )));
    }
    let size_bytes = parts.iter().map(|part| part.size).sum::<u64>();
    let reused_bytes = parts
        .iter()
        .zip(is_reused)
        .filter(|(_, is_reused)| **is_reused)
        .map(|(part, _)| part.size)
        .sum();
    let summary = found.map_or("not verified".into(), |found| found.summary());
    let mut text = format!("{verb} to {to}: {}, {summary}", format_size(size_bytes));
    if reused_bytes > 0 {
        text += &format!("\n{} of that was not copied again", format_size(reused_bytes));
    }
    let needed = BTreeSet::from_iter(parts.iter().filter_map(|part| part.base.as_deref()));
    text.extend(needed.iter().map(|url| format!("\nit needs the objects of {url}")));
    let json = json!({ "directory": to, "bytes": size_bytes, "copiedBytes": size_bytes - reused_bytes, "needs": needed });
    Ok(Report { text, json })
}

/// Takes a file's index in the list and a range of its bytes, and returns some bytes from the range's start.
pub type Reader<'a> = &'a dyn Fn(usize, Range<u64>) -> Result<Vec<u8>, Failure>;

/// Makes the broker keep its files while `write` copies them.
fn fetch<T>(
    api: &Api,
    write: impl FnOnce(Vec<Part>, Reader<'_>) -> Result<T, Failure>,
) -> Result<T, Failure> {
    let listing = Listing::deserialize(api.call(Method::POST, "backups", &Value::Null)?).ok();
    let Listing { id, files } = listing
        .filter(|listing| listing.files.iter().all(Part::is_inside))
        .ok_or_else(|| api.not_a_broker())?;
    let written = write(files, &|index, Range { start, end }| {
        api.call_for_bytes(
            Method::GET,
            &format!("backups/{id}/{index}/{start}?size={}", end - start),
            &Value::Null,
        )
    });
    if let Err(failure) = api.call(Method::DELETE, &format!("backups/{id}"), &Value::Null) {
        note(format_args!(
            "the broker will end the backup by itself in a minute: {}",
            failure.message
        ));
    }
    written
}

const GO_ON: &str = "run the same command again to go on";

/// Locks a directory that is empty or has a backup that was interrupted, and marks it as a backup.
fn take_for_backup(path: &Path) -> Result<data_dir::Lock, Failure> {
    let mark = path.join(data_dir::BACKUP_MARK);
    if mark.exists() && !path.join(FileStore::NAME).exists() {
        return data_dir::take(path).map_err(Failure::failed);
    }
    let lock = take_empty(path)?;
    File::create(&mark)
        .map_err(|error| Failure::failed(format!("cannot write {}: {error}", mark.display())))?;
    Ok(lock)
}

fn to_directory(
    api: &Api,
    to: &Path,
    base: Option<&Path>,
    verifies: bool,
) -> Result<Report, Failure> {
    let _base = base.map(incremental::take_base).transpose()?;
    let _lock = take_for_backup(to)?;
    let (files, is_reused) = fetch(api, |files, read| {
        let is_reused = incremental::fill_directory(to, base, &files, read);
        let written = is_reused
            .and_then(|is_reused| write_all(to, &files, &is_reused, read).map(|()| is_reused));
        Ok((files, written.map_err(unfinished(to.display(), GO_ON))?))
    })?;
    report(
        "backed up",
        &to.to_string_lossy(),
        verifies.then(|| inspect(to)).transpose()?,
        &files,
        &is_reused,
    )
}

fn to_bucket(api: &Api, url: &str, base: Option<&str>, verifies: bool) -> Result<Report, Failure> {
    let to = BucketBackup::open(url)?;
    let interrupted = to.check_unused()?;
    let base =
        base.map(|url| BucketBackup::open(url).and_then(|base| base.list_as_base())).transpose()?;
    let (files, is_reused) = fetch(api, |mut files, read| {
        let written = to.write_all(&mut files, [interrupted, base.unwrap_or_default()], read);
        Ok((files, written.map_err(unfinished(url, GO_ON))?))
    })?;
    report("backed up", url, verifies.then(|| to.inspect()).transpose()?, &files, &is_reused)
}

pub fn backup(arguments: &Backup) -> Result<(), Failure> {
    use Location::{Bucket, Directory};
    let (api, verifies) = (Api::new(&arguments.endpoints)?, !arguments.no_verify);
    api.get("brokers/leaderBroker")?;
    let report = match (&arguments.to, &arguments.base) {
        (Directory(to), None) => to_directory(&api, to, None, verifies),
        (Directory(to), Some(Directory(base))) => to_directory(&api, to, Some(base), verifies),
        (Bucket(url), None) => to_bucket(&api, url, None, verifies),
        (Bucket(url), Some(Bucket(base))) => to_bucket(&api, url, Some(base), verifies),
        _ => Err(Failure::usage(
            "a backup and its base must both be directories, or both be in buckets",
        )),
    };
    report?.print(arguments.json)
}

pub fn restore(arguments: &Restore) -> Result<(), Failure> {
    if arguments.one.is_chosen() {
        let report = match &arguments.from {
            Location::Directory(from) => {
                let _source = data_dir::take_to_read(from).map_err(Failure::failed)?;
                arguments.one.restore(from)
            }
            Location::Bucket(url) => {
                BucketBackup::open(url)?.as_directory(|from| arguments.one.restore(from))
            }
        };
        return report?.print(arguments.json);
    }
    let to = &arguments.directory.path()?;
    let write = |parts: &[Part], read: Reader<'_>| {
        let _lock = take_empty(to)?;
        write_all(to, parts, &[], read).map_err(unfinished(to.display(), "remove it"))?;
        // A directory that `backup` did not make may refer to objects that belong to its original.
        remote::disown(to)
            .map_err(Failure::failed)
            .map_err(unfinished(to.display(), "remove it"))?;
        if let Location::Directory(from) = &arguments.from
            && let Err(error) =
                outlived::carry_dates(from, to, parts.iter().map(|part| &*part.path))
        {
            note(format_args!("the files cannot be given the date of the backup: {error}"));
        }
        let own = Vec::from_iter(parts.iter().map(|part| Part { base: None, ..part.clone() }));
        report("restored", &to.to_string_lossy(), Some(inspect(to)?), &own, &[])?
            .print(arguments.json)
    };
    match &arguments.from {
        Location::Directory(from) => read_directory(from, write),
        Location::Bucket(url) => {
            let from = BucketBackup::open(url)?;
            let parts = from.list()?;
            write(&parts, &|index, range| from.read(&parts[index], range))
        }
    }
}

/// Locks an on-disk backup against brokers while `write` copies its files.
fn read_directory(
    from: &Path,
    write: impl FnOnce(&[Part], Reader<'_>) -> Result<(), Failure>,
) -> Result<(), Failure> {
    const PIECE_BYTES: usize = 4 << 20;
    let _source = data_dir::take_to_read(from).map_err(Failure::failed)?;
    if super::inspect::holds_replicas(from) {
        return Err(Failure::failed(format!(
            "{} is one broker of a replicated cluster, and not a backup; use `geminga backup`, or `geminga cluster recover`",
            from.display()
        )));
    }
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
            base: None,
            path: path.strip_prefix(from).unwrap_or(path).into(),
        })
    };
    let parts = paths.iter().map(part).collect::<io::Result<Vec<_>>>().map_err(unreadable)?;

    let read = |index: usize, range: Range<u64>| {
        File::open(&paths[index])
            .and_then(|file| files::read_uncached(&file, range.start, PIECE_BYTES))
            .map_err(unreadable)
    };
    write(&parts, &read)
}
