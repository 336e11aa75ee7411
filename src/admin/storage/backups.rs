//! Backups of a running broker: the list of files that make up a data directory, and their bytes.
//!
//! A client fetches the files piece by piece. Shards delete no files meanwhile, so a backup that is
//! idle for a minute is ended.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use bytes::Bytes;
use futures_util::future::try_join_all;
use serde_json::{Value, json};

use super::shard_backups::{self, Shares};
use crate::admin::api::messages::Held;
use crate::admin::http::extract::Target;
use crate::admin::http::routes::Need::SuperUser;
use crate::admin::http::routes::Routes;
use crate::admin::{Admin, Api, ApiError, DONE, answer};
use crate::catalog::FileStore;
use crate::catalog::members::Member;
use crate::cluster::messages::BackupStep;
use crate::log::backup::{Contents, Files};
use crate::remote::TieredDisk;
use crate::runtime::files::read_uncached;
use crate::runtime::{Disk, LocalDisk};
use crate::server::{BackupPause, Hold, data_dir};
use crate::types::{ErrorCode, Refusal, ShardId, lock};

const PIECE_BYTES: u64 = 4 << 20;
pub(super) const LEASE: Duration = Duration::from_secs(60);
const MAX_BACKUPS: usize = 4;

pub(in crate::admin) fn routes(routes: &mut Routes) {
    routes.at("/backups").post(SuperUser, begin);
    routes.at("/backups/{id}").delete(SuperUser, end);
    routes.at("/backups/{id}/{file}/{from}").get(SuperUser, piece);
}

pub(super) enum Source {
    Bytes(Bytes),
    /// The file of the same path in this broker's data directory.
    File,
    /// A file of a cluster's shard. `owner` is `None` for this broker.
    Shard {
        owner: Option<Arc<Member>>,
        shard: ShardId,
        name: String,
    },
}

pub(super) struct Part {
    /// Within the data directory.
    pub path: PathBuf,
    pub size_bytes: u64,
    pub source: Source,
}

impl Part {
    pub fn whole(path: PathBuf, bytes: Bytes) -> Self {
        Self { path, size_bytes: bytes.len() as u64, source: Source::Bytes(bytes) }
    }
}

struct Backup {
    parts: Vec<Part>,
    used_at: Mutex<Instant>,
    _holds: Vec<Hold>,
}

#[derive(Default)]
pub struct Backups {
    /// The backups that clients have begun on this broker.
    own: Mutex<BTreeMap<u64, Arc<Backup>>>,
    pub(super) shares: Shares,
}

impl Backups {
    pub fn count(&self) -> usize {
        lock(&self.own).len()
    }
}

pub(super) fn failed(error: impl std::fmt::Display) -> Refusal {
    Refusal::new(ErrorCode::Damaged, format!("cannot back up: {error}"))
}

/// Lists the backup's files. The catalog is last, since a directory does not open without it.
fn list_parts(
    data_dir: &std::path::Path,
    shards: Vec<(PathBuf, Files)>,
) -> Result<Vec<Part>, Refusal> {
    let mut parts = Vec::new();
    for (directory, files) in shards {
        for (name, contents) in files {
            let path = directory.join(name);
            let measure = || {
                fs::metadata(data_dir.join(&path))
                    .map(|found| found.len())
                    .map_err(|error| failed(format!("{}: {error}", path.display())))
            };
            parts.push(match contents {
                Contents::Bytes(bytes) => Part::whole(path, bytes.into()),
                Contents::Stored(size_bytes) => Part {
                    size_bytes: size_bytes.map_or_else(measure, Ok)?,
                    path,
                    source: Source::File,
                },
            });
        }
    }
    // The catalog is read after the shards, so that it lists every partition that they have.
    parts.push(Part::whole(
        FileStore::NAME.into(),
        FileStore::inspect(data_dir).map_err(failed)?.1.into(),
    ));
    Ok(parts)
}

async fn hold_own_shards(admin: &Admin) -> Result<(Vec<Part>, Vec<Hold>), Refusal> {
    let (cores, data_dir) = (&admin.cores, admin.site.config.data_dir.clone());
    let (directories, ids): (Vec<_>, Vec<_>) = admin
        .catalog
        .snapshot()
        .shards()
        .map(|(pool, id)| (data_dir::shard_directory("".as_ref(), pool, id), id))
        .unzip();
    let still = BackupPause::new(cores);
    let shards = ids.into_iter().map(|id| answer(move |reply| cores.begin_backup(id, reply)));
    let (files, holds): (Vec<_>, _) = try_join_all(shards).await?.into_iter().unzip();
    drop(still);
    let files = directories.into_iter().zip(files).collect();
    Ok((
        tokio::task::spawn_blocking(move || list_parts(&data_dir, files))
            .await
            .map_err(failed)??,
        holds,
    ))
}

async fn begin(State(admin): State<Admin>) -> Api<Json<Value>> {
    // Block moves, since a partition that moved meanwhile could be missing from both its shards'
    // backups.
    let no_move = admin.placement.write().await;
    if admin.backups.count() >= MAX_BACKUPS {
        return Err(Refusal::new(
            ErrorCode::LimitExceeded,
            format!("{MAX_BACKUPS} backups are running, which is the limit; wait for one"),
        )
        .into());
    }
    let (id, mut parts) = (
        fastrand::u64(..1 << 53),
        vec![Part::whole(data_dir::FORMAT.into(), data_dir::format_line().into())],
    );
    let held = match admin.cluster {
        Some(_) => shard_backups::list(&admin, id).await.map(|parts| (parts, Vec::new())),
        None => hold_own_shards(&admin).await,
    };
    if held.is_err() {
        release(&admin, id).await;
    }
    let (of_shards, holds) = held?;
    parts.extend(of_shards);
    let listed = parts
        .iter()
        .map(|part| json!({ "path": part.path, "size": part.size_bytes }))
        .collect::<Vec<_>>();
    lock(&admin.backups.own)
        .insert(id, Arc::new(Backup { parts, used_at: Instant::now().into(), _holds: holds }));
    drop(no_move);
    tokio::spawn(expire(admin.clone(), id));
    Ok(Json(json!({ "id": id, "files": listed })))
}

async fn expire(admin: Admin, id: u64) {
    let ends_at = || lock(&admin.backups.own).get(&id).map(|backup| *lock(&backup.used_at) + LEASE);
    while let Some(at) = ends_at() {
        if at <= Instant::now() {
            tracing::warn!("a backup has been abandoned; reclaiming space again");
            return release(&admin, id).await;
        }
        if admin.cluster.is_some() {
            shard_backups::tell_all(&admin, id, || BackupStep::Renew).await;
        }
        tokio::time::sleep_until(at.min(Instant::now() + LEASE / 4).into()).await;
    }
}

async fn release(admin: &Admin, id: u64) {
    lock(&admin.backups.own).remove(&id);
    if admin.cluster.is_some() {
        shard_backups::tell_all(admin, id, || BackupStep::End).await;
    }
}

async fn end(State(admin): State<Admin>, target: Target) -> Api<StatusCode> {
    release(&admin, target.number("id")?).await;
    DONE
}

fn read_tiered(path: &std::path::Path, from: u64, size_bytes: usize) -> std::io::Result<Vec<u8>> {
    let (directory, name) = path.parent().zip(path.file_name()).expect("it is a shard's file");
    let disk = TieredDisk::new(LocalDisk::blocking(directory.into())?, None)?;
    futures_lite::future::block_on(async {
        Ok(disk
            .open_for_reading(&name.to_string_lossy())
            .await?
            .read(from, size_bytes)
            .await?
            .to_vec())
    })
}

/// Returns a piece of the file with index `file` in the list, starting at byte `from`.
async fn piece(State(admin): State<Admin>, target: Target) -> Api<Bytes> {
    let (id, file, from): (u64, usize, u64) =
        (target.number("id")?, target.number("file")?, target.number("from")?);
    let backup = lock(&admin.backups.own).get(&id).cloned();
    let backup = backup.ok_or_else(|| {
        Refusal::not_found("that backup has ended, or the broker has restarted; start another")
    })?;
    if backup.parts.get(file).is_none_or(|part| from >= part.size_bytes) {
        return Err(Refusal::not_found("the backup has no such file, or it is shorter").into());
    }
    *lock(&backup.used_at) = Instant::now();
    let turn = admin.reads.clone().acquire_owned().await.expect("it is never closed");
    let part = &backup.parts[file];
    let (path, size_bytes) = (
        admin.site.config.data_dir.join(&part.path),
        target
            .count("size")?
            .unwrap_or(PIECE_BYTES)
            .clamp(1, PIECE_BYTES)
            .min(part.size_bytes - from) as usize,
    );
    match &part.source {
        Source::Bytes(bytes) => return Ok(bytes.slice(from as usize..from as usize + size_bytes)),
        Source::Shard { owner, shard, name } => {
            let step =
                BackupStep::Read { shard: *shard, name: name.clone(), position: from, size_bytes };
            // The files are held only by that owner, so asking again would not help.
            let read = shard_backups::ask::<Bytes>(&admin, owner.as_deref(), id, step).await;
            let bytes = read.map_err(|refusal| {
                ApiError::new(
                    StatusCode::GONE,
                    format!("the backup has lost shard {shard}: {refusal}"),
                )
            })?;
            return Ok(Bytes::from_owner(Held(bytes.into(), turn)));
        }
        Source::File => {}
    }
    let read = move || {
        let read = match File::open(&path) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => {
                read_tiered(&path, from, size_bytes)
            }
            file => file.and_then(|file| read_uncached(&file, from, size_bytes)),
        };
        match read {
            Ok(bytes) if bytes.len() == size_bytes => Ok(bytes),
            Ok(_) => Err(failed(format!("{} is cut short", path.display()))),
            Err(error) if error.kind() == std::io::ErrorKind::NetworkDown => {
                Err(Refusal::new(ErrorCode::Unavailable, format!("cannot back up: {error}")))
            }
            Err(error) => Err(failed(format!("{}: {error}", path.display()))),
        }
    };
    Ok(Bytes::from_owner(Held(tokio::task::spawn_blocking(read).await.map_err(failed)??, turn)))
}
