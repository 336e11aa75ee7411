//! Rebuilds a cluster's keys in a new etcd from the store alone. It deletes no object.
//!
//! 1. Survey the store, so that a recovery that cannot succeed changes nothing.
//! 2. Reserve the cluster's prefix in etcd, which also proves that etcd accepts writes.
//! 3. Replace the marker, and wait until no broker of the old etcd can acknowledge a write.
//! 4. Survey the store again, and write the catalog and the heads.
//! 5. Write the identity. No broker starts before that, so an interrupted recovery can be repeated.

use std::collections::BTreeSet;
use std::io;
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};

use super::etcd::{Do, Etcd, EtcdAccess, If};
use super::identity::{self, Description, FENCE, IDENTITY, Identity};
use super::location::{head_key, json, key_prefix, shard_directory};
use super::marker::{Marker, VALIDITY};
use super::{Bucket, catalog, catalog_copy, random_name};
use crate::catalog::{Items, Snapshot};
use crate::log::objects::{Discovery, ObjectId, discover};
use crate::runtime::IoFuture;
use crate::types::ShardId;

/// Holds the name of the recovery in progress, which each of its writes checks.
const RESERVATION: &str = "recovery";
/// Allows for clocks that run at different rates.
const FENCE_MARGIN: Duration = Duration::from_secs(1);
const SHARDS_AT_ONCE: usize = 8;
/// Within etcd's 128 operations for a transaction.
const HEADS_AT_ONCE: usize = 100;

/// What the store holds of a cluster.
pub struct Survey {
    pub catalog_revision: u64,
    pub catalog: Snapshot,
    pub shards: Vec<ShardSurvey>,
    items: Items,
}

pub struct ShardSurvey {
    pub shard: ShardId,
    pub object_count: u64,
    pub found: Discovery,
}

pub struct Recovery {
    etcd: Etcd,
    bucket: Bucket,
    cluster_name: String,
    marker: Marker,
}

impl Recovery {
    /// Checks that the store has the cluster, and that etcd does not. It writes nothing.
    pub async fn prepare(access: EtcdAccess, bucket: Bucket, name: &str) -> io::Result<Self> {
        let (etcd, url) = (Etcd::new(access, key_prefix(name))?, &bucket.url);
        refuse_existing(&etcd, name).await?;
        let marker = Marker::read(&bucket).await?.ok_or_else(|| {
            io::Error::other(format!(
                "{url} holds no cluster; give the --object-store and the AWS_* variables that the brokers had"
            ))
        })?;
        let description = Description::read(&bucket, &marker).await?;
        let Description { format, name: stored } = description.ok_or_else(|| no_catalog(url))?;
        identity::check_format(format)?;
        if stored != name {
            return Err(io::Error::other(format!(
                "the cluster in {url} is named {stored}, and not {name}; give --cluster-name {stored}"
            )));
        }
        Ok(Self { etcd, bucket, cluster_name: stored, marker })
    }

    /// Reads the catalog, and finds each shard's head. It writes nothing.
    pub async fn survey(&self) -> io::Result<Survey> {
        let url = &self.bucket.url;
        let (catalog_revision, items) =
            catalog_copy::read(&self.bucket, &self.marker).await?.ok_or_else(|| no_catalog(url))?;
        let catalog = Snapshot::of(items.clone()).map_err(|error| {
            io::Error::other(format!("the catalog in {url} cannot be read: {error}"))
        })?;
        let ids = BTreeSet::from_iter(catalog.shards().map(|(_, shard)| shard));
        let surveys = stream::iter(ids).map(|shard| self.survey_shard(shard));
        let shards = surveys.buffered(SHARDS_AT_ONCE).try_collect().await?;
        Ok(Survey { catalog_revision, catalog, shards, items })
    }

    async fn survey_shard(&self, shard: ShardId) -> io::Result<ShardSurvey> {
        let directory = shard_directory(&self.marker.id, shard);
        let names = self.bucket.list(&directory, |_| true).await?;
        let objects = BTreeSet::from_iter(names.iter().filter_map(|name| ObjectId::named(name)));
        let get_tail = |id: ObjectId, size_bytes: u64| -> IoFuture<_> {
            let (bucket, key) = (self.bucket.clone(), format!("{directory}/{id}"));
            Box::pin(async move { bucket.get_tail(&key, size_bytes).await })
        };
        let found = discover(&get_tail, &objects).await.map_err(|error| {
            let way_out = match error.kind() {
                io::ErrorKind::InvalidData => format!(
                    "; restore the objects under {}/{directory}/, or move them all elsewhere to give up the shard's messages",
                    self.bucket.url
                ),
                _ => String::new(),
            };
            io::Error::new(error.kind(), format!("cannot recover shard {shard}: {error}{way_out}"))
        })?;
        Ok(ShardSurvey { shard, object_count: objects.len() as u64, found })
    }

    /// Recovers the cluster, and returns what it now has.
    pub async fn run(mut self) -> io::Result<Survey> {
        self.survey().await?;
        self.marker.generation += 1;
        self.marker.recovery = random_name();
        self.reserve().await?;
        self.finish().await.map_err(|error| {
            let what = "the recovery is unfinished and has lost nothing, so run it again";
            io::Error::new(error.kind(), format!("{error}; {what}"))
        })
    }

    /// Takes the prefix over from any unfinished recovery, and deletes what that left.
    async fn reserve(&self) -> io::Result<()> {
        let earlier = self.etcd.apply(&[Do::Get(RESERVATION)]).await?.items;
        // The first condition keeps a repeated call from deleting this recovery's own keys.
        let conditions = [
            If::Changed(RESERVATION, earlier.first().map_or(0, |item| item.changed)),
            If::Holds(IDENTITY, None),
        ];
        let name = json(&self.marker.recovery);
        let steps = [
            Do::DeleteBetween("catalog/", "catalog0"),
            Do::DeleteBetween("epochs/", "epochs0"),
            Do::DeleteBetween("heads/", "heads0"),
            Do::DeleteBetween("live/", "live0"),
            Do::Put(RESERVATION, &name),
        ];
        self.etcd.transact(&conditions, &steps, &[]).await?;
        refuse_existing(&self.etcd, &self.cluster_name).await?;
        self.write(&[]).await
    }

    async fn finish(&self) -> io::Result<Survey> {
        self.marker.write(&self.bucket).await?;
        tokio::time::sleep(VALIDITY + FENCE_MARGIN).await;
        let survey = self.survey().await?;
        if Marker::read(&self.bucket).await?.as_ref() != Some(&self.marker) {
            return Err(superseded());
        }
        catalog_copy::start(&self.bucket, &self.marker, survey.catalog_revision, &survey.items)
            .await?;

        let (parts, mut last) = catalog::keys_of(survey.catalog_revision, &survey.items);
        let head = |one: &ShardSurvey| Some((head_key(one.shard), json(&one.found.head?)));
        let heads = Vec::from_iter(survey.shards.iter().filter_map(head));
        for keys in parts.chunks(1).chain(heads.chunks(HEADS_AT_ONCE)) {
            self.write(&puts(keys)).await?;
        }
        let identity = json(&Identity::new(&self.marker, &self.bucket));
        last.extend([(IDENTITY.into(), identity.clone()), (FENCE.into(), identity::fence())]);
        let mut steps = puts(&last);
        steps.push(Do::Delete(RESERVATION));
        if let Err(error) = self.write(&steps).await {
            // An earlier attempt of the same call may have been applied.
            let found = self.etcd.apply(&[Do::Get(IDENTITY)]).await?.items;
            if found.first().is_none_or(|item| item.value != identity) {
                return Err(error);
            }
        }
        Ok(survey)
    }

    /// Applies the steps, if this recovery still has the reservation.
    async fn write(&self, steps: &[Do<'_>]) -> io::Result<()> {
        let name = json(&self.marker.recovery);
        let conditions = [If::Holds(RESERVATION, Some(&name)), If::Holds(IDENTITY, None)];
        let outcome = self.etcd.transact(&conditions, steps, &[]).await?;
        if outcome.succeeded { Ok(()) } else { Err(superseded()) }
    }
}

fn puts(keys: &[(String, Vec<u8>)]) -> Vec<Do<'_>> {
    keys.iter().map(|(key, value)| Do::Put(key, value)).collect()
}

async fn refuse_existing(etcd: &Etcd, name: &str) -> io::Result<()> {
    if etcd.apply(&[Do::Get(IDENTITY)]).await?.items.is_empty() {
        return Ok(());
    }
    Err(io::Error::other(format!(
        "this etcd already has cluster {name}, so nothing was changed; if its keys are out of date, as after restoring a snapshot, stop the brokers, run `etcdctl del --prefix {}`, and recover again",
        key_prefix(name)
    )))
}

fn no_catalog(url: &str) -> io::Error {
    io::Error::other(format!(
        "{url} has no copy of the cluster's catalog, which brokers of format 1 keep only in etcd; a cluster becomes recoverable once newer brokers have run on its etcd"
    ))
}

fn superseded() -> io::Error {
    io::Error::other("another recovery of this cluster has started; let only one run at a time")
}
