//! An owner's access to a shard's objects and head.
//!
//! A failed write ends the ownership: the owner is notified, and the write never returns. The next
//! owner, which may be the same broker, resolves whatever the write left behind.

use std::collections::HashSet;
use std::io;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use tokio::sync::mpsc::UnboundedSender;

use super::etcd::{Do, If};
use super::location::{Claim, ClusterLocation, LEASE, head_key, json, owner_key};
use super::{deletions, run};
use crate::log::objects::{Backend, Head, ObjectDisk, ObjectId};
use crate::runtime::IoFuture;

#[derive(Clone)]
pub struct ShardStore {
    location: Arc<ClusterLocation>,
    claim: Claim,
    lost: UnboundedSender<String>,
}

impl ShardStore {
    /// `lost` receives the reason if this broker can no longer serve the shard.
    pub fn new(
        location: Arc<ClusterLocation>,
        claim: Claim,
        lost: UnboundedSender<String>,
    ) -> Self {
        Self { location, claim, lost }
    }

    pub async fn open(&self) -> io::Result<ObjectDisk> {
        let writer = self.location.writer.clone();
        run(async move { writer.confirm().await }).await?;
        ObjectDisk::open(Box::new(self.clone()), self.claim.head, self.claim.epoch).await
    }

    pub fn give_up(&self, why: impl ToString) {
        _ = self.lost.send(why.to_string());
    }

    fn key(&self, id: ObjectId) -> String {
        format!("{}/{id}", self.location.directory(self.claim.shard))
    }

    fn write(&self, work: impl Future<Output = io::Result<()>> + Send + 'static) -> IoFuture<()> {
        let this = self.clone();
        Box::pin(run(async move {
            if let Err(error) = work.await {
                this.give_up(error);
                std::future::pending::<()>().await;
            }
            Ok(())
        }))
    }

    async fn delete_unused(self, end: ObjectId, used: Arc<HashSet<ObjectId>>) -> io::Result<()> {
        let bucket = &self.location.bucket;
        let directory = self.location.directory(self.claim.shard);
        let is_dead =
            |name: &str| ObjectId::named(name).is_some_and(|id| id < end && !used.contains(&id));
        let dead = bucket.list(&directory, is_dead).await?;
        bucket.delete(&Vec::from_iter(dead.iter().map(|name| format!("{directory}/{name}")))).await
    }

    async fn move_head(self, from: Option<Head>, to: Head) -> io::Result<()> {
        let (owner, head, began) =
            (owner_key(self.claim.shard), head_key(self.claim.shard), Instant::now());
        let (from, to) = (from.as_ref().map(json), json(&to));
        let conditions =
            [If::Created(&owner, self.claim.created), If::Holds(&head, from.as_deref())];
        loop {
            match self
                .location
                .etcd
                .transact(&conditions, &[Do::Put(&head, &to)], &[Do::Get(&head)])
                .await
            {
                // An earlier attempt may have been applied. No other broker writes a head with this
                // epoch.
                Ok(outcome)
                    if outcome.succeeded
                        || outcome.items.first().is_some_and(|found| found.value == to) =>
                {
                    return Ok(());
                }
                Ok(_) => return Err(io::Error::other("this broker is no longer its owner")),
                Err(error) if began.elapsed() > LEASE => return Err(error),
                Err(_) => tokio::time::sleep(Duration::from_millis(50)).await,
            }
        }
    }
}

impl Backend for ShardStore {
    fn path(&self) -> PathBuf {
        format!("{}/{}", self.location.bucket.url, self.location.directory(self.claim.shard)).into()
    }

    fn random(&self) -> u64 {
        std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), 0)
    }

    fn put(&self, id: ObjectId, pieces: Vec<Bytes>) -> IoFuture<()> {
        let (location, key) = (self.location.clone(), self.key(id));
        self.write(async move { location.writer.put(&key, pieces).await })
    }

    fn get(&self, id: ObjectId, range: Range<u64>) -> IoFuture<Bytes> {
        let (location, key) = (self.location.clone(), self.key(id));
        Box::pin(run(async move { location.cache.get(&location.bucket, &key, range).await }))
    }

    fn get_tail(&self, id: ObjectId, size_bytes: u64) -> IoFuture<Bytes> {
        let (location, key) = (self.location.clone(), self.key(id));
        Box::pin(run(async move { location.bucket.get_tail(&key, size_bytes).await }))
    }

    fn commit(&self, from: Option<Head>, to: Head) -> IoFuture<()> {
        self.write(self.clone().move_head(from, to))
    }

    fn delete(&self, ids: Vec<ObjectId>) {
        let location = self.location.clone();
        let keys = Vec::from_iter(ids.into_iter().map(|id| self.key(id)));
        let keys = Arc::new(keys);
        deletions::submit(move || {
            let (location, keys) = (location.clone(), keys.clone());
            async move { location.bucket.delete(&keys).await }
        });
    }

    fn sweep(&self, end: ObjectId, used: HashSet<ObjectId>) {
        let (this, used) = (self.clone(), Arc::new(used));
        deletions::submit(move || this.clone().delete_unused(end, used.clone()));
    }
}
