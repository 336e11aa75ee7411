//! Backups of a cluster. The broker that a client calls has each shard's owner hold and list the shard's
//! files, and later fetches the pieces from there.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use bytes::Bytes;
use futures_util::future::{join_all, try_join_all};

use super::backups::{LEASE, Part, Source, failed};
use crate::admin::{Admin, answer};
use crate::catalog::members::Member;
use crate::catalog::sealed::remove_secret;
use crate::catalog::{Change, FileStore, Snapshot};
use crate::cluster::PeerRequest;
use crate::cluster::messages::{BackupFile, BackupStep, decode, encode};
use crate::cluster::replicated::recovery::without_cluster_keys;
use crate::log::backup::Contents;
use crate::server::shard::FilePart;
use crate::server::{BackupPause, Hold, data_dir};
use crate::types::wire::Wire;
use crate::types::{ErrorCode, Refusal, ShardId, lock};

/// This broker's part in one backup.
struct Share {
    pause: Option<BackupPause>,
    holds: Vec<Hold>,
    renewed_at: Instant,
}

#[derive(Default)]
pub struct Shares(Mutex<BTreeMap<u64, Share>>);

fn start_again(why: &str) -> Refusal {
    Refusal::new(
        ErrorCode::Unavailable,
        format!("cannot back up, because {why}; start another backup"),
    )
}

fn edit_share(admin: &Admin, id: u64, edit: impl FnOnce(&mut Share)) {
    let (backups, mut all) = (admin.backups.clone(), lock(&admin.backups.shares.0));
    edit(all.entry(id).or_insert_with(|| {
        tokio::spawn(async move {
            let ends_at = || lock(&backups.shares.0).get(&id).map(|share| share.renewed_at + LEASE);
            while let Some(at) = ends_at().filter(|at| Instant::now() < *at) {
                tokio::time::sleep_until(at.into()).await;
            }
            lock(&backups.shares.0).remove(&id);
        });
        Share { pause: None, holds: Vec::new(), renewed_at: Instant::now() }
    }));
}

async fn read(
    admin: &Admin,
    shard: ShardId,
    name: &str,
    part: Option<(u64, usize)>,
) -> Result<FilePart, Refusal> {
    let read = answer(|reply| admin.cores.read_file(shard, name.into(), part, reply)).await;
    read.map_err(|_| start_again(&format!("shard {shard} has changed brokers")))?
        .map_err(|error| failed(format!("{name} of shard {shard}: {error}")))
}

/// Takes a step on this broker, and returns the encoded answer.
pub(in crate::admin) async fn take_step(
    admin: &Admin,
    id: u64,
    step: BackupStep,
) -> Result<Vec<u8>, Refusal> {
    match step {
        BackupStep::Pause(is_paused) => edit_share(admin, id, |share| {
            share.pause = is_paused.then(|| BackupPause::new(&admin.cores))
        }),
        BackupStep::Renew => edit_share(admin, id, |share| share.renewed_at = Instant::now()),
        BackupStep::End => _ = lock(&admin.backups.shares.0).remove(&id),
        BackupStep::Begin(shard) => {
            let begun = answer(|reply| admin.cores.begin_backup(shard, reply)).await;
            let (files, hold) =
                begun.map_err(|_| start_again(&format!("shard {shard} has changed brokers")))?;
            edit_share(admin, id, |share| share.holds.push(hold));
            let mut listed = Vec::new();
            for (name, contents) in files {
                let (size_bytes, bytes) = match contents {
                    Contents::Bytes(bytes) => (bytes.len() as u64, Some(bytes.into())),
                    Contents::Stored(Some(size_bytes)) => (size_bytes, None),
                    Contents::Stored(None) => match read(admin, shard, &name, None).await? {
                        FilePart::Size(size_bytes) => (size_bytes, None),
                        FilePart::Bytes(_) => unreachable!("the size was asked for"),
                    },
                };
                listed.push(BackupFile { name, size_bytes, bytes });
            }
            return encode(&listed);
        }
        BackupStep::Read { shard, name, position, size_bytes } => {
            if lock(&admin.backups.shares.0).get(&id).is_none_or(|share| share.holds.is_empty()) {
                return Err(start_again(
                    "a broker has restarted, or has not been reached for too long",
                ));
            }
            let FilePart::Bytes(bytes) =
                read(admin, shard, &name, Some((position, size_bytes))).await?
            else {
                unreachable!("bytes were asked for")
            };
            return Ok(bytes.into());
        }
    }
    encode(&())
}

/// Has `owner` take a step, or this broker if that is `None`.
pub(super) async fn ask<T: Wire>(
    admin: &Admin,
    owner: Option<&Member>,
    id: u64,
    step: BackupStep,
) -> Result<T, Refusal> {
    match owner {
        Some(owner) => admin.ask(owner, &PeerRequest::Backup(id, step)).await,
        None => decode(&take_step(admin, id, step).await?),
    }
}

/// Has every broker take a step. One that does not answer gives up its share in time.
pub(super) async fn tell_all(admin: &Admin, id: u64, step: impl Fn() -> BackupStep) {
    let table = admin.catalog.snapshot().owner_table().unwrap_or_default();
    let brokers = table.others().map(|other| Some(&**other)).chain([None]);
    join_all(Vec::from_iter(brokers.map(|owner| ask::<()>(admin, owner, id, step())))).await;
}

async fn list_shard(
    admin: &Admin,
    id: u64,
    pool: Option<&str>,
    (shard, owner): (ShardId, Option<Arc<Member>>),
) -> Result<Vec<Part>, Refusal> {
    let files: Vec<BackupFile> = ask(admin, owner.as_deref(), id, BackupStep::Begin(shard)).await?;
    let part = |BackupFile { name, size_bytes, bytes }| Part {
        path: data_dir::shard_directory("".as_ref(), pool, shard).join(&name),
        size_bytes,
        source: bytes
            .map_or_else(|| Source::Shard { owner: owner.clone(), shard, name }, Source::Bytes),
    };
    Ok(files.into_iter().map(part).collect())
}

/// Lists the files of all shards, and last the catalog. After an error, end the backup.
pub(super) async fn list(admin: &Admin, id: u64) -> Result<Vec<Part>, Refusal> {
    let before = admin.change(Change::Nothing).await?;
    let mut owners = Vec::new();
    for (pool, shard) in Vec::from_iter(before.shards()) {
        admin.await_owner(shard).await?;
        owners.push((pool, (shard, admin.other_owner(shard)?)));
    }
    tell_all(admin, id, || BackupStep::Pause(true)).await;
    let listed = try_join_all(Vec::from_iter(
        owners.into_iter().map(|(pool, owned)| list_shard(admin, id, pool, owned)),
    ))
    .await;
    tell_all(admin, id, || BackupStep::Pause(false)).await;
    let mut parts = Vec::from_iter(listed?.into_iter().flatten());

    // The catalog is read after the shards, so that it lists every partition that they have.
    let cluster = admin.cluster.clone().expect("this is a cluster");
    let export = move || {
        let items = (cluster.export_catalog)().map_err(|error| start_again(&error.to_string()))?;
        let mut items = without_cluster_keys(items);
        // A restored broker would lack the key for a sealed token.
        items.iter_mut().for_each(|(key, value)| _ = remove_secret(key, value));
        let after = Snapshot::of(items.clone()).map_err(failed)?;
        if after.broker.moves != before.broker.moves || !after.shards().eq(before.shards()) {
            return Err(start_again("a partition has moved or a shard has been added meanwhile"));
        }
        Ok(Bytes::from(FileStore::encode(items)))
    };
    parts.push(Part::whole(
        FileStore::NAME.into(),
        tokio::task::spawn_blocking(export).await.map_err(failed)??,
    ));
    Ok(parts)
}
