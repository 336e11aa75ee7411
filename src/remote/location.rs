//! Where a cluster lives: its keys in etcd, and its prefix in the store. `docs/storage-format.md`
//! lists both.
//!
//! A shard's owner is the broker that created the shard's owner key. The key's creation revision is
//! the owner's epoch, unless etcd's revisions have restarted, as they do when the keys are copied
//! to another etcd or recovered from the store.

use std::collections::BTreeMap;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Bucket;
use super::cache::Cache;
use super::catalog_copy::CatalogCopy;
use super::etcd::{Do, Etcd, EtcdAccess, If, Item};
use super::identity::{self, FENCE, IDENTITY, Identity};
use super::marker::FencedWriter;
use crate::catalog::members::{MAX_MEMBER_NUMBER, Member, PEER};
use crate::log::format::FORMAT_VERSION;
use crate::log::objects::Head;
use crate::types::ShardId;

/// How long a broker keeps its shards after it last renewed its lease.
pub const LEASE: Duration = Duration::from_secs(5);
/// Every broker watches the keys under this prefix.
const LIVE: &str = "live/";
pub(super) const MEMBERS: &str = "live/members/";
const OWNERS: &str = "live/owners/";
pub(super) const CATALOG_REVISION: &str = "live/revision";
pub(super) const HEADS: &str = "heads/";
/// Holds, for each shard, the epoch of its last owner.
const EPOCHS: &str = "epochs/";
pub(super) const PROBE: &str = "probe";

pub struct ClusterLocation {
    pub(super) etcd: Etcd,
    pub(super) bucket: Bucket,
    pub(super) cache: Cache,
    pub(super) writer: Arc<FencedWriter>,
    pub(super) catalog_copy: CatalogCopy,
    identity: Identity,
    compacts_etcd: bool,
}

/// One broker's membership, for as long as its lease lives.
#[derive(Clone, Copy, Debug)]
pub struct Registration {
    pub lease: u64,
    pub number: u32,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Owner {
    pub member: u32,
    pub is_open: bool,
    /// The revision that made the owner's key.
    #[serde(skip)]
    pub created: u64,
}

/// The cluster's members, shard owners and catalog revision, as of one etcd revision.
#[derive(Default)]
pub struct ClusterState {
    pub members: BTreeMap<u32, Arc<Member>>,
    pub owners: BTreeMap<ShardId, Owner>,
    pub catalog_revision: u64,
    pub etcd_revision: u64,
}

/// This broker's ownership of one shard.
#[derive(Clone, Copy, Debug)]
pub struct Claim {
    pub shard: ShardId,
    /// The revision that made the owner's key, which each commit checks.
    pub created: u64,
    /// Higher than the epoch of every earlier owner. It is part of the names of the owner's
    /// objects.
    pub epoch: u64,
    pub head: Option<Head>,
}

pub(super) fn key_prefix(cluster: &str) -> String {
    format!("/geminga/{cluster}/")
}

pub(super) fn shard_directory(id: &str, shard: ShardId) -> String {
    format!("{id}/shards/{shard}")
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

impl ClusterLocation {
    pub async fn open(
        access: EtcdAccess,
        cluster: &str,
        compacts_etcd: bool,
        bucket: Bucket,
        cache: (PathBuf, u64),
    ) -> io::Result<Self> {
        let etcd = Etcd::new(access, key_prefix(cluster))?;
        let identity = identity::establish(&etcd, &bucket, cluster).await?;
        let writer = FencedWriter::new(bucket.clone(), identity.marker());
        Ok(Self {
            catalog_copy: CatalogCopy::new(bucket.clone(), writer.clone(), &identity.marker()),
            writer,
            identity,
            compacts_etcd,
            etcd,
            bucket,
            cache: Cache::new(cache.0, cache.1)?,
        })
    }

    pub fn secret(&self) -> &[u8] {
        self.identity.secret.as_bytes()
    }

    pub(super) fn directory(&self, shard: ShardId) -> String {
        shard_directory(&self.identity.id, shard)
    }

    pub fn is_store_away(&self) -> bool {
        self.bucket.is_unavailable()
    }

    /// Whether the store takes this broker's writes.
    pub async fn probe_store(&self) -> io::Result<()> {
        self.bucket.put(PROBE, Vec::new()).await
    }

    /// Revokes the lease of any member that has this broker's client addresses. Such a member is
    /// this broker's previous process, whose shards would otherwise be unavailable until its lease
    /// expires.
    pub async fn succeed(&self, member: &Member) -> io::Result<()> {
        let found = self.etcd.apply(&[Do::GetUnder(MEMBERS)]).await?.items;
        for item in found.into_iter().filter(|item| item.key != FENCE) {
            let known: Member = item.parse()?;
            if member.addresses.iter().all(|(scheme, address)| {
                scheme == PEER || known.addresses.get(scheme) == Some(address)
            }) {
                self.etcd.revoke(item.lease).await?;
            }
        }
        Ok(())
    }

    /// Registers this broker as a member. A lease that an error leaves behind expires by itself.
    pub async fn join(&self, member: &Member) -> io::Result<Registration> {
        let found = self.etcd.apply(&[Do::Get(IDENTITY)]).await?.items;
        let stored = found.first().ok_or_else(|| {
            io::Error::other(
                "etcd no longer has the cluster's keys; if they are lost, run `geminga cluster recover`",
            )
        })?;
        self.writer.exit_unless_current(&stored.parse::<Identity>()?.marker());
        let lease = self.etcd.grant(LEASE).await?;
        loop {
            let number = (self.etcd.apply(&[Do::Get(IDENTITY)]).await?.revision
                % u64::from(MAX_MEMBER_NUMBER - 1)) as u32
                + 1;
            let key = format!("{MEMBERS}{number}");
            let value = json(&Member { number, ..member.clone() });
            // If the number is taken, the write to `turn` raises the revision, so the next attempt
            // gets another number.
            let then = [Do::PutLeased(&key, &value, lease)];
            let otherwise = [Do::Put("turn", &[]), Do::Get(&key)];
            let joined = self.etcd.transact(&[If::Holds(&key, None)], &then, &otherwise).await?;
            if joined.succeeded || joined.items.iter().any(|item| item.lease == lease) {
                return Ok(Registration { lease, number });
            }
        }
    }

    pub async fn announce(&self, registration: Registration, member: &Member) -> io::Result<()> {
        let (key, value) = (format!("{MEMBERS}{}", registration.number), json(member));
        self.etcd.apply(&[Do::PutLeased(&key, &value, registration.lease)]).await.map(drop)
    }

    /// Returns whether the registration is still valid.
    pub async fn renew(&self, registration: Registration) -> io::Result<bool> {
        self.etcd.renew(registration.lease).await
    }

    /// Ends the membership, which frees the broker's shards at once.
    pub async fn leave(&self, registration: Registration) -> io::Result<()> {
        self.etcd.revoke(registration.lease).await
    }

    pub async fn look(&self) -> io::Result<ClusterState> {
        let found = self.etcd.apply(&[Do::GetUnder(LIVE)]).await?;
        let mut cluster_state =
            ClusterState { etcd_revision: found.revision, ..ClusterState::default() };
        for item in found.items.into_iter().filter(|item| item.key != FENCE) {
            if item.key.starts_with(MEMBERS) {
                let member: Member = item.parse()?;
                // A broker of an older format can join after an upgrade, but is given nothing.
                if member.format == FORMAT_VERSION && self.is_leased(&item).await? {
                    cluster_state.members.insert(member.number, member.into());
                }
            } else if let Some(Ok(shard)) = item.key.strip_prefix(OWNERS).map(str::parse) {
                if self.is_leased(&item).await? {
                    let owner = Owner { created: item.created, ..item.parse()? };
                    cluster_state.owners.insert(ShardId(shard), owner);
                }
            } else if item.key == CATALOG_REVISION {
                cluster_state.catalog_revision = item.parse()?;
            }
        }
        Ok(cluster_state)
    }

    /// Whether a member's or owner's key has a lease. A key without a lease is deleted: such keys
    /// come from copying etcd's keys, and would hold their shards forever.
    async fn is_leased(&self, item: &Item) -> io::Result<bool> {
        if item.lease == 0 {
            tracing::warn!(
                "deleting {} from etcd, since it was copied without its lease",
                item.key
            );
            let is_unchanged = If::Changed(&item.key, item.changed);
            self.etcd.transact(&[is_unchanged], &[Do::Delete(&item.key)], &[]).await?;
        }
        Ok(item.lease != 0)
    }

    /// The name of an alarm under which etcd refuses writes.
    pub async fn alarm(&self) -> io::Result<Option<String>> {
        self.etcd.alarm().await
    }

    /// `changed` is a hint to [`ClusterLocation::look`] again.
    pub async fn watch(&self, changed: impl Fn()) -> std::convert::Infallible {
        self.etcd.watch(LIVE, changed).await
    }

    /// Claims a shard that has no owner. The transaction fences every earlier owner, so the head is
    /// read in the same transaction.
    pub async fn claim(
        &self,
        registration: Registration,
        shard: ShardId,
    ) -> io::Result<Option<Claim>> {
        let (owner, head, last_epoch) =
            (owner_key(shard), head_key(shard), format!("{EPOCHS}{shard}"));
        let value = json(&Owner { member: registration.number, is_open: false, created: 0 });
        let steps = [
            Do::PutLeased(&owner, &value, registration.lease),
            Do::Get(&head),
            Do::Get(&last_epoch),
        ];
        let taken = self.etcd.transact(&[If::Holds(&owner, None)], &steps, &[]).await?;
        if !taken.succeeded {
            return Ok(None);
        }
        let found = |key: &str| taken.items.iter().find(|item| item.key == key);
        let head: Option<Head> = found(&head).map(Item::parse).transpose()?;
        let recorded: u64 = found(&last_epoch).map_or(Ok(0), Item::parse)?;
        let created = taken.revision;
        let floor = self.identity.marker().epoch_floor();
        let epoch = created.max(recorded.max(head.map_or(floor, |head| head.epoch.max(floor))) + 1);
        // An owner that commits nothing leaves the head as it is. Its successor must still get a
        // higher epoch, even in another etcd, because a recovery trusts the highest epoch.
        let value = json(&epoch);
        let record = [Do::Put(&last_epoch, &value)];
        if !self.etcd.transact(&[If::Created(&owner, created)], &record, &[]).await?.succeeded {
            return Ok(None);
        }
        Ok(Some(Claim { shard, created, epoch, head }))
    }

    /// Marks the shard as open, so that the other brokers send its clients here.
    pub async fn declare_open(&self, registration: Registration, claim: Claim) -> io::Result<()> {
        let Claim { shard, created, .. } = claim;
        let key = owner_key(shard);
        let value = json(&Owner { member: registration.number, is_open: true, created });
        let open = Do::PutLeased(&key, &value, registration.lease);
        self.etcd.transact(&[If::Created(&key, created)], &[open], &[]).await.map(drop)
    }

    /// Releases a shard. `created` is the revision that created the owner's key.
    pub async fn release(&self, shard: ShardId, created: u64) -> io::Result<()> {
        let owner = owner_key(shard);
        self.etcd
            .transact(&[If::Created(&owner, created)], &[Do::Delete(&owner)], &[])
            .await
            .map(drop)
    }

    /// Compacts etcd's history before revision `before`. Every commit is a revision, and etcd keeps
    /// them all until it is compacted. The history is shared by all of etcd's users, so this does
    /// nothing where etcd compacts itself.
    pub async fn forget_history(&self, before: u64) -> io::Result<()> {
        if !self.compacts_etcd {
            return Ok(());
        }
        self.etcd.compact(before).await.inspect_err(|error| {
            if error.kind() == io::ErrorKind::PermissionDenied {
                tracing::warn!(
                    "etcd does not let this broker compact its history; let etcd compact itself, and give every broker --compact-etcd=false"
                );
            }
        })
    }
}
