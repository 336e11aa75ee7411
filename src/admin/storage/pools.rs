//! Making a pool on a running broker: its directory, then its shards, and last the catalog's record
//! of it.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::Path;

use futures_util::future::join_all;

use crate::admin::{Admin, answer};
use crate::catalog::{Change, MAX_POOLS, Pool, check_pool_name};
use crate::server::{Source, data_dir};
use crate::types::{ErrorCode, Refusal};

/// The pools whose creation has begun since startup, with their lock files. A pool that failed
/// keeps its number, since some of its shards may be running.
pub type StartedPools = BTreeMap<String, (Pool, File)>;

fn make_directories(root: &Path, name: &str, pool: Pool) -> Result<(), String> {
    pool.all().map(|id| data_dir::shard_directory(root, Some(name), id)).try_for_each(|directory| {
        data_dir::create(&directory)
            .map_err(|error| format!("cannot create {}: {error}", directory.display()))
    })
}

pub(in crate::admin) async fn ensure_pool(admin: &Admin, name: &str) -> Result<(), Refusal> {
    check_pool_name(name)?;
    let (mut begun, root) = (admin.pools.lock().await, &admin.site.config.data_dir);
    let catalog = admin.catalog.snapshot();
    if catalog.pool(name).is_some() {
        return Ok(());
    }
    let failed = |problem| {
        Refusal::new(ErrorCode::BadSetting, format!("cannot make pool {name}: {problem}"))
    };
    if !begun.contains_key(name) {
        let taken: Vec<_> = catalog
            .pools()
            .map(|(_, pool)| pool)
            .chain(begun.values().map(|(pool, _)| *pool))
            .collect();
        let number = (1..=MAX_POOLS)
            .find(|number| taken.iter().all(|pool| pool.number != *number))
            .ok_or_else(|| {
                Refusal::new(
                    ErrorCode::LimitExceeded,
                    format!("the broker has its limit of {MAX_POOLS} pools; name one of those"),
                )
            })?;
        if catalog.is_clustered() {
            // The cluster places the pool's shards as it does any new shard.
            return admin
                .change(Change::PutPool(
                    name.into(),
                    Pool { number, shards: catalog.broker.shards },
                ))
                .await
                .map(drop);
        }
        let (pool, root, own_name) =
            (Pool { number, shards: admin.cores.count() as u32 }, root.clone(), name.to_owned());
        let make = move || {
            make_directories(&root, &own_name, pool)
                .and_then(|()| data_dir::take_pool(&root, &own_name))
        };
        let lock = tokio::task::spawn_blocking(make)
            .await
            .map_err(|_| Refusal::shutting_down())?
            .map_err(failed)?;
        begun.insert(name.into(), (pool, lock));
    }
    let pool = begun[name].0;
    // A backup must have every shard that its catalog lists.
    let _no_backup = admin.placement.read().await;
    let open = |id| {
        answer(move |reply| {
            admin.cores.open_shard(
                id,
                Source::Directory(data_dir::shard_directory(root, Some(name), id)),
                reply,
            )
        })
    };
    for opened in join_all(pool.all().map(open)).await {
        opened?.map_err(failed)?;
    }
    admin.change(Change::PutPool(name.into(), pool)).await.map(drop)
}
