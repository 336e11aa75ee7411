//! Where a cluster lives: its keys in etcd, and its prefix in the store. `docs/storage-format.md` lists both.
//!
//! A shard's owner is whoever has made its key. The revision of that is the owner's epoch.

use std::collections::BTreeMap;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::cache::Cache;
use super::etcd::{Do, Etcd, If};
use super::{Bucket, random_name};
use crate::log::format::FORMAT_VERSION;
use crate::log::objects::Head;
use crate::model::ShardId;
use crate::model::roster::{MAX_MEMBER_NUMBER, Member, PEER};

/// How long after it was last heard from a broker loses its shards.
pub const LEASE: Duration = Duration::from_secs(5);
const IDENTITY: &str = "identity";
/// Every broker watches what is under it.
const LIVE: &str = "live/";
const MEMBERS: &str = "live/members/";
const OWNERS: &str = "live/owners/";
pub(super) const CATALOG_REVISION: &str = "live/revision";
const HEADS: &str = "heads/";
/// The object that says whose the prefix is.
const MARKER: &str = "cluster";
const PROBE: &str = "probe";

#[derive(Serialize, Deserialize)]
struct Identity {
    format: u16,
    id: String,
    /// Where the first broker has put the marker.
    store: String,
    /// By which brokers know each other.
    secret: String,
}

pub struct Home {
    pub(super) etcd: Etcd,
    pub(super) bucket: Bucket,
    pub(super) cache: Cache,
    identity: Identity,
}

/// One broker's membership, for as long as its lease lives.
#[derive(Clone, Copy, Debug)]
pub struct Seat {
    pub lease: u64,
    pub number: u32,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Owner {
    pub member: u32,
    pub is_open: bool,
    #[serde(skip)]
    pub epoch: u64,
}

#[derive(Default)]
pub struct Scene {
    pub members: BTreeMap<u32, Arc<Member>>,
    pub owners: BTreeMap<ShardId, Owner>,
    pub catalog_revision: u64,
    pub etcd_revision: u64,
}

#[derive(Clone, Copy, Debug)]
pub struct Claim {
    pub shard: ShardId,
    pub epoch: u64,
    pub head: Option<Head>,
}

pub(super) fn owner_key(shard: ShardId) -> String {
    format!("{OWNERS}{shard}")
}

pub(super) fn head_key(shard: ShardId) -> String {
    format!("{HEADS}{shard}")
}

pub(super) fn json(value: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(value).expect("it is plain data")
}

/// Pairs the two on first use, and refuses either without the other: the cluster would look empty.
async fn identify(etcd: &Etcd, bucket: &Bucket) -> io::Result<Identity> {
    let marker = async || match bucket.get(MARKER, 0..1024).await {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        found => found.map(Some),
    };
    let (before, fresh) = (
        marker().await?,
        json(&Identity {
            format: FORMAT_VERSION,
            id: random_name(),
            store: bucket.url.to_string(),
            secret: random_name(),
        }),
    );
    // A store that takes no write must not be paired.
    if before.is_none() {
        bucket.put(PROBE, Vec::new()).await?;
    }
    let steps = [Do::Put(IDENTITY, &fresh), Do::Get(IDENTITY), Do::GetUnder(HEADS)];
    let first = if before.is_none() { &steps[..] } else { &steps[1..] };
    let found = etcd.transact(&[If::Holds(IDENTITY, None)], first, &steps[1..]).await?.items;

    let (url, own) = (&bucket.url, found.first().filter(|item| item.key == IDENTITY));
    let problem = match (own.map(|item| item.parse::<Identity>()).transpose()?, marker().await?) {
        (Some(identity), _) if identity.format > FORMAT_VERSION => {
            format!(
                "the cluster has format version {}, and this Geminga opens up to {FORMAT_VERSION}; use a newer one",
                identity.format
            )
        }
        (Some(identity), Some(marker)) if marker == identity.id => return Ok(identity),
        (Some(identity), None) if found.len() == 1 && *identity.store == **url => {
            return bucket.put(MARKER, vec![identity.id.clone().into()]).await.map(|()| identity);
        }
        (Some(Identity { store, .. }), None) => format!(
            "{url} does not have the objects of this cluster, which was started on {store}; give every broker the same --object-store and AWS_* variables"
        ),
        (_, _) => format!(
            "{url} belongs to a cluster that this etcd does not know under this name; check --etcd and --cluster-name, or choose another prefix for a new cluster"
        ),
    };
    Err(io::Error::other(problem))
}

impl Home {
    pub async fn open(
        endpoints: Vec<String>,
        cluster: &str,
        bucket: Bucket,
        cache: (PathBuf, u64),
    ) -> io::Result<Self> {
        let etcd = Etcd::new(endpoints, format!("/geminga/{cluster}/"))?;
        Ok(Self {
            identity: identify(&etcd, &bucket).await?,
            etcd,
            bucket,
            cache: Cache::new(cache.0, cache.1)?,
        })
    }

    pub fn secret(&self) -> &[u8] {
        self.identity.secret.as_bytes()
    }

    pub(super) fn directory(&self, shard: ShardId) -> String {
        format!("{}/shards/{shard}", self.identity.id)
    }

    pub fn is_store_away(&self) -> bool {
        self.bucket.is_away()
    }

    /// Whether the store takes this broker's writes.
    pub async fn probe_store(&self) -> io::Result<()> {
        self.bucket.put(PROBE, Vec::new()).await
    }

    /// Ends the membership of any broker that clients would reach by this one's addresses. That is its own last
    /// process, whose shards would otherwise wait for the lease.
    pub async fn succeed(&self, member: &Member) -> io::Result<()> {
        for item in self.etcd.apply(&[Do::GetUnder(MEMBERS)]).await?.items {
            let known: Member = item.parse()?;
            if member.addresses.iter().all(|(scheme, address)| {
                scheme == PEER || known.addresses.get(scheme) == Some(address)
            }) {
                self.etcd.revoke(item.lease).await?;
            }
        }
        Ok(())
    }

    /// A lease that an error leaves behind runs out by itself.
    pub async fn join(&self, member: &Member) -> io::Result<Seat> {
        let lease = self.etcd.grant(LEASE).await?;
        loop {
            let number = (self.etcd.apply(&[Do::Get(IDENTITY)]).await?.revision
                % u64::from(MAX_MEMBER_NUMBER - 1)) as u32
                + 1;
            let (key, value) =
                (format!("{MEMBERS}{number}"), json(&Member { number, ..member.clone() }));
            // A number that is taken has the revision raised, which gives another.
            let steps = [Do::PutLeased(&key, &value, lease), Do::Put("turn", &[])];
            if self
                .etcd
                .transact(&[If::Holds(&key, None)], &steps[..1], &steps[1..])
                .await?
                .succeeded
            {
                return Ok(Seat { lease, number });
            }
        }
    }

    pub async fn announce(&self, seat: Seat, member: &Member) -> io::Result<()> {
        let (key, value) = (format!("{MEMBERS}{}", seat.number), json(member));
        self.etcd.apply(&[Do::PutLeased(&key, &value, seat.lease)]).await.map(drop)
    }

    /// Returns whether the seat is still its own.
    pub async fn renew(&self, seat: Seat) -> io::Result<bool> {
        self.etcd.renew(seat.lease).await
    }

    /// Its shards are free at once.
    pub async fn leave(&self, seat: Seat) -> io::Result<()> {
        self.etcd.revoke(seat.lease).await
    }

    pub async fn look(&self) -> io::Result<Scene> {
        let found = self.etcd.apply(&[Do::GetUnder(LIVE)]).await?;
        let mut scene = Scene { etcd_revision: found.revision, ..Scene::default() };
        for item in found.items {
            if item.key.starts_with(MEMBERS) {
                let member: Member = item.parse()?;
                scene.members.insert(member.number, member.into());
            } else if let Some(Ok(shard)) = item.key.strip_prefix(OWNERS).map(str::parse) {
                scene.owners.insert(ShardId(shard), Owner { epoch: item.created, ..item.parse()? });
            } else if item.key == CATALOG_REVISION {
                scene.catalog_revision = item.parse()?;
            }
        }
        Ok(scene)
    }

    /// `changed` is a hint to [`Home::look`] again.
    pub async fn watch(&self, changed: impl Fn()) -> std::convert::Infallible {
        self.etcd.watch(LIVE, changed).await
    }

    /// Takes a shard that has no owner. From that step on no earlier owner can commit, so the head is read in it.
    pub async fn claim(&self, seat: Seat, shard: ShardId) -> io::Result<Option<Claim>> {
        let (owner, head, value) = (
            owner_key(shard),
            head_key(shard),
            json(&Owner { member: seat.number, is_open: false, epoch: 0 }),
        );
        let steps = [Do::PutLeased(&owner, &value, seat.lease), Do::Get(&head)];
        let taken = self.etcd.transact(&[If::Holds(&owner, None)], &steps, &[]).await?;
        let head = taken.items.first().map(|head| head.parse()).transpose()?;
        Ok(taken.succeeded.then_some(Claim { shard, epoch: taken.revision, head }))
    }

    /// Has the other brokers send the shard's clients here.
    pub async fn declare_open(&self, seat: Seat, shard: ShardId, epoch: u64) -> io::Result<()> {
        let (key, value) =
            (owner_key(shard), json(&Owner { member: seat.number, is_open: true, epoch }));
        self.etcd
            .transact(&[If::Created(&key, epoch)], &[Do::PutLeased(&key, &value, seat.lease)], &[])
            .await
            .map(drop)
    }

    pub async fn release(&self, shard: ShardId, epoch: u64) -> io::Result<()> {
        let owner = owner_key(shard);
        self.etcd
            .transact(&[If::Created(&owner, epoch)], &[Do::Delete(&owner)], &[])
            .await
            .map(drop)
    }

    /// Every commit is a revision, and etcd keeps them all until it is told otherwise.
    pub async fn forget_history(&self, before: u64) -> io::Result<()> {
        self.etcd.compact(before).await
    }
}
