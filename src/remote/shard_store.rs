//! One owner's way to a shard's objects and its head.
//!
//! A write that fails ends the ownership: the owner is told, and the write never returns. What it leaves behind is
//! settled by the next owner, which may be the same broker.

use std::collections::HashSet;
use std::io;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use tokio::sync::mpsc::UnboundedSender;

use super::etcd::{Do, If};
use super::home::{Claim, Home, LEASE, head_key, json, owner_key};
use super::{run, threads};
use crate::log::objects::{Backend, Head, ObjectDisk, ObjectId};
use crate::runtime::IoFuture;

#[derive(Clone)]
pub struct ShardStore {
    home: Arc<Home>,
    claim: Claim,
    lost: UnboundedSender<String>,
}

impl ShardStore {
    /// `lost` hears why the shard cannot go on here.
    pub fn new(home: Arc<Home>, claim: Claim, lost: UnboundedSender<String>) -> Self {
        Self { home, claim, lost }
    }

    pub async fn open(&self) -> io::Result<ObjectDisk> {
        ObjectDisk::open(Box::new(self.clone()), self.claim.head, self.claim.epoch).await
    }

    pub fn give_up(&self, why: impl ToString) {
        _ = self.lost.send(why.to_string());
    }

    fn key(&self, id: ObjectId) -> String {
        format!("{}/{id}", self.home.directory(self.claim.shard))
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

    async fn move_head(self, from: Option<Head>, to: Head) -> io::Result<()> {
        let (owner, head, began) =
            (owner_key(self.claim.shard), head_key(self.claim.shard), Instant::now());
        let (from, to) = (from.as_ref().map(json), json(&to));
        let conditions = [If::Created(&owner, self.claim.epoch), If::Holds(&head, from.as_deref())];
        loop {
            match self
                .home
                .etcd
                .transact(&conditions, &[Do::Put(&head, &to)], &[Do::Get(&head)])
                .await
            {
                // An earlier try may have landed. Nobody else writes a head of this epoch.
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

    fn tidy(&self, work: impl Future<Output = io::Result<()>> + Send + 'static) {
        let shard = self.claim.shard;
        threads().spawn(async move {
            if let Err(error) = work.await {
                tracing::debug!("dead objects of shard {shard} stay until its next sweep: {error}");
            }
        });
    }
}

impl Backend for ShardStore {
    fn path(&self) -> PathBuf {
        format!("{}/{}", self.home.bucket.url, self.home.directory(self.claim.shard)).into()
    }

    fn random(&self) -> u64 {
        std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), 0)
    }

    fn put(&self, id: ObjectId, pieces: Vec<Bytes>) -> IoFuture<()> {
        let (home, key) = (self.home.clone(), self.key(id));
        self.write(async move { home.bucket.put(&key, pieces).await })
    }

    fn get(&self, id: ObjectId, range: Range<u64>) -> IoFuture<Bytes> {
        let (home, key) = (self.home.clone(), self.key(id));
        Box::pin(run(async move { home.cache.get(&home.bucket, &key, range).await }))
    }

    fn get_tail(&self, id: ObjectId, size_bytes: u64) -> IoFuture<Bytes> {
        let (home, key) = (self.home.clone(), self.key(id));
        Box::pin(run(async move { home.bucket.get_tail(&key, size_bytes).await }))
    }

    fn commit(&self, from: Option<Head>, to: Head) -> IoFuture<()> {
        self.write(self.clone().move_head(from, to))
    }

    fn delete(&self, ids: Vec<ObjectId>) {
        let (home, keys) =
            (self.home.clone(), Vec::from_iter(ids.into_iter().map(|id| self.key(id))));
        self.tidy(async move { home.bucket.delete(&keys).await });
    }

    fn sweep(&self, end: ObjectId, used: HashSet<ObjectId>) {
        let (home, directory) = (self.home.clone(), self.home.directory(self.claim.shard));
        self.tidy(async move {
            let is_dead = |name: &str| {
                ObjectId::named(name).is_some_and(|id| id < end && !used.contains(&id))
            };
            let dead = home.bucket.list(&directory, is_dead).await?;
            home.bucket
                .delete(&Vec::from_iter(dead.iter().map(|name| format!("{directory}/{name}"))))
                .await
        });
    }
}
