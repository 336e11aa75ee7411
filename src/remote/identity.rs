//! Which cluster an etcd prefix and a store prefix belong to, and which format that cluster has.

use std::io;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::etcd::{Do, Etcd, If};
use super::location::{HEADS, LEASE, MEMBERS, PROBE, json};
use super::marker::Marker;
use super::{Bucket, random_name};
use crate::log::format::FORMAT_VERSION;

pub(super) const IDENTITY: &str = "identity";
/// A key among the members' keys that does not parse as a member. A format 1 broker that was paused
/// or cut off during the upgrade does not reread the identity, and this key stops it from claiming
/// shards.
pub(super) const FENCE: &str = "live/members/format";
/// Long enough for the lease of a broker that was killed to run out.
const UPGRADE_PATIENCE: Duration = LEASE.saturating_add(Duration::from_secs(3));

#[derive(Serialize, Deserialize)]
pub(super) struct Identity {
    format: u16,
    pub id: String,
    /// The URL of the store in which the first broker put the marker.
    store: String,
    /// The shared secret with which brokers authenticate each other.
    pub secret: String,
    /// With `id`, these two fields give the marker that the store must have.
    #[serde(default)]
    generation: u64,
    #[serde(default)]
    recovery: String,
}

impl Identity {
    /// An identity with a new secret. The secret is never written to the store.
    pub fn new(marker: &Marker, bucket: &Bucket) -> Self {
        let Marker { id, generation, recovery } = marker.clone();
        let (store, secret) = (bucket.url.to_string(), random_name());
        Self { format: FORMAT_VERSION, id, store, secret, generation, recovery }
    }

    pub fn marker(&self) -> Marker {
        Marker { id: self.id.clone(), generation: self.generation, recovery: self.recovery.clone() }
    }
}

/// What a recovery needs of the identity beyond the marker. It is kept in the store.
#[derive(PartialEq, Serialize, Deserialize)]
pub(super) struct Description {
    pub format: u16,
    pub name: String,
}

impl Description {
    fn key(marker: &Marker) -> String {
        format!("{}/identity", marker.id)
    }

    pub async fn read(bucket: &Bucket, marker: &Marker) -> io::Result<Option<Self>> {
        let key = Self::key(marker);
        let found = bucket.get_if_present(&key, 0..4096).await?;
        found.map(|bytes| serde_json::from_slice(&bytes)).transpose().map_err(|error| {
            let message = format!("{}/{key} is damaged: {error}; restore it", bucket.url);
            io::Error::new(io::ErrorKind::InvalidData, message)
        })
    }

    /// Writes the description, unless the store already has it.
    async fn ensure(&self, bucket: &Bucket, marker: &Marker) -> io::Result<()> {
        match Self::read(bucket, marker).await {
            Ok(Some(stored)) if stored == *self => Ok(()),
            Err(error) if error.kind() != io::ErrorKind::InvalidData => Err(error),
            _ => bucket.put(&Self::key(marker), vec![json(self).into()]).await,
        }
    }
}

/// The value of [`FENCE`].
pub(super) fn fence() -> Vec<u8> {
    json(&format!("the cluster has format version {FORMAT_VERSION}; use a newer Geminga"))
}

pub(super) fn check_format(format: u16) -> io::Result<()> {
    if format > FORMAT_VERSION {
        return Err(io::Error::other(format!(
            "the cluster has format version {format}, and this Geminga opens up to {FORMAT_VERSION}; use a newer one"
        )));
    }
    Ok(())
}

/// Finds or creates the cluster's identity, and upgrades the cluster to this broker's format.
pub(super) async fn establish(etcd: &Etcd, bucket: &Bucket, name: &str) -> io::Result<Identity> {
    let identity = upgrade(etcd, bucket, identify(etcd, bucket).await?).await?;
    let description = Description { format: identity.format, name: name.into() };
    description.ensure(bucket, &identity.marker()).await?;
    Ok(identity)
}

async fn upgrade(etcd: &Etcd, bucket: &Bucket, mut identity: Identity) -> io::Result<Identity> {
    let began = Instant::now();
    while identity.format < FORMAT_VERSION {
        let found = etcd.apply(&[Do::Get(IDENTITY), Do::GetUnder(MEMBERS)]).await?.items;
        let (stored, members) = found
            .split_first()
            .ok_or_else(|| io::Error::other("the cluster's keys have been deleted from etcd"))?;
        identity = stored.parse()?;
        if identity.format >= FORMAT_VERSION {
            return identify(etcd, bucket).await;
        } else if members.is_empty() {
            let upgraded = json(&Identity { format: FORMAT_VERSION, ..stored.parse()? });
            let fence = fence();
            let steps = [Do::Put(IDENTITY, &upgraded), Do::Put(FENCE, &fence)];
            etcd.transact(&[If::Changed(IDENTITY, stored.changed)], &steps, &[]).await?;
        } else if began.elapsed() < UPGRADE_PATIENCE {
            tokio::time::sleep(Duration::from_millis(250)).await;
        } else {
            return Err(io::Error::other(format!(
                "the cluster has format version {}, and {} of its brokers still run; brokers of that format and of format {FORMAT_VERSION} cannot work together, so stop them all, and then start the new ones",
                identity.format,
                members.len()
            )));
        }
    }
    Ok(identity)
}

/// Pairs the etcd prefix with the store prefix on first use. Afterwards refuses either without the
/// other, because the cluster would look empty.
async fn identify(etcd: &Etcd, bucket: &Bucket) -> io::Result<Identity> {
    let before = Marker::read(bucket).await?;
    let marker = Marker { id: random_name(), generation: 0, recovery: String::new() };
    let fresh = json(&Identity::new(&marker, bucket));
    // A store that does not accept writes must not be paired.
    if before.is_none() {
        bucket.put(PROBE, Vec::new()).await?;
    }
    let steps = [Do::Put(IDENTITY, &fresh), Do::Get(IDENTITY), Do::GetUnder(HEADS)];
    let first = if before.is_none() { &steps[..] } else { &steps[1..] };
    let found = etcd.transact(&[If::Holds(IDENTITY, None)], first, &steps[1..]).await?.items;

    let (url, own) = (&bucket.url, found.first().filter(|item| item.key == IDENTITY));
    let identity = own.map(|item| item.parse::<Identity>()).transpose()?;
    identity.iter().try_for_each(|identity| check_format(identity.format))?;
    let problem = match (identity, Marker::read(bucket).await?) {
        (Some(identity), Some(marker)) if marker == identity.marker() => return Ok(identity),
        (Some(identity), Some(marker)) if marker.id == identity.id => format!(
            "the cluster in {url} has been recovered since this etcd had it, so this etcd's keys are out of date; give --etcd the etcd that it was recovered to"
        ),
        (Some(identity), None) if found.len() == 1 && *identity.store == **url => {
            return identity.marker().write(bucket).await.map(|()| identity);
        }
        (Some(Identity { store, .. }), None) => format!(
            "{url} does not have the objects of this cluster, which was started on {store}; give every broker the same --object-store and AWS_* variables"
        ),
        (_, _) => format!(
            "{url} belongs to a cluster that this etcd does not know under this name; check --etcd and --cluster-name, run `geminga cluster recover` if etcd's data is lost, or choose another prefix for a new cluster"
        ),
    };
    Err(io::Error::other(problem))
}
