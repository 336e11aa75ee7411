//! The catalog in etcd, stored as a snapshot (the base) and a log of the changes since.
//!
//! A change of any size commits in one small transaction. A change too large for that is first
//! stored in parts, which nothing refers to until the transaction commits.
//!
//! A committed change is copied to the object store before any broker uses it. Its writer does that,
//! and any other broker steps in if the writer does not.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::etcd::{Do, If, Item};
use super::location::{CATALOG_REVISION, ClusterLocation, json};
use super::{random_name, threads};
use crate::catalog::{Items, Store, StoreError, Writes, is_dependent};

const BASE: &str = "catalog/base";
const LOG: &str = "catalog/log/";
/// Holds a random id for each change in the log, so that a writer recognizes its own transaction if
/// it was sent twice.
const WRITERS: &str = "catalog/writers/";
const PARTS: &str = "catalog/parts/";
/// Holds the last revision that is known to be in the object store.
const COPIED: &str = "catalog/copied";
/// How long a broker waits for a change's writer to copy the change, before it does so itself.
const COPY_PATIENCE: Duration = Duration::from_millis(500);
const COPY_POLL: Duration = Duration::from_millis(10);
/// Well within etcd's 1.5 MiB for a request.
const PART_BYTES: usize = 512 << 10;
const INLINE_BYTES: usize = 16 << 10;
/// A new base is due when the log is larger than both this and the last base.
const LEAST_LOG_BYTES: usize = 256 << 10;
/// etcd's overhead for a change, beyond its value.
const KEY_BYTES: usize = 400;

/// Some JSON that is stored in parts.
#[derive(Default, Serialize, Deserialize)]
struct Parts {
    name: String,
    size_bytes: usize,
}

#[derive(Default, Serialize, Deserialize)]
struct Base {
    revision: u64,
    /// The log has every change after this revision, so that a broker that is slightly behind need
    /// not read the base.
    logged_after: u64,
    parts: Parts,
}

pub struct SharedStore {
    location: Arc<ClusterLocation>,
    revision: u64,
    items: Items,
    /// A base's revision, and the bytes logged since that base.
    logged: (u64, usize),
}

/// Zero-pads a revision, so that keys sort by revision.
fn ordinal(revision: u64) -> String {
    format!("{revision:020}")
}

fn unreadable(what: impl std::fmt::Display) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("the catalog in etcd is damaged: {what}"))
}

fn unchanged(error: io::Error) -> StoreError {
    if error.kind() == io::ErrorKind::InvalidData {
        StoreError::Unreadable(error.to_string())
    } else {
        StoreError::Unavailable(error.to_string())
    }
}

pub(super) fn apply(items: &mut Items, writes: &Writes) {
    for (key, value) in writes {
        match value {
            Some(value) => items.insert(key.clone(), value.clone()),
            None => items.remove(key),
        };
    }
}

/// The writes that turn `old` into `new`, in an order in which each can be applied.
fn difference(old: &Items, new: &Items) -> Writes {
    let differs = |key: &String| {
        old.get(key).map(|value| value.get()) != new.get(key).map(|value| value.get())
    };
    // A topic that differs may have been deleted and recreated, so it is removed first.
    let gone = old
        .keys()
        .filter(|key| if is_dependent(key) { differs(key) } else { !new.contains_key(*key) });
    let put = new.iter().filter(|(key, _)| differs(key));
    let mut writes: Writes = gone
        .map(|key| (key.clone(), None))
        .chain(put.map(|(key, value)| (key.clone(), Some(value.clone()))))
        .collect();
    writes.sort_by_key(|(key, value)| (value.is_some(), is_dependent(key) == value.is_some()));
    writes
}

type Keys = Vec<(String, Vec<u8>)>;

/// Splits some JSON into parts, and returns their keys and values.
fn split(revision: u64, bytes: &[u8]) -> (Parts, Keys) {
    let name = format!("{}-{}", ordinal(revision), random_name());
    let key =
        |(place, part): (u64, &[u8])| (format!("{PARTS}{name}/{}", ordinal(place)), part.into());
    let keys = (0..).zip(bytes.chunks(PART_BYTES)).map(key).collect();
    (Parts { name, size_bytes: bytes.len() }, keys)
}

/// The keys that give an empty etcd a catalog that the object store already has: first the parts,
/// and then the keys that refer to them.
pub(super) fn keys_of(revision: u64, items: &Items) -> (Keys, Keys) {
    let (parts, part_keys) = split(revision, &json(items));
    let base = json(&Base { revision, logged_after: revision, parts });
    let keys = [(BASE, base), (CATALOG_REVISION, json(&revision)), (COPIED, json(&revision))];
    (part_keys, keys.map(|(key, value)| (key.into(), value)).into())
}

impl SharedStore {
    pub fn new(location: Arc<ClusterLocation>) -> Self {
        Self { location, revision: 0, items: Items::new(), logged: (0, 0) }
    }

    async fn put_parts(&self, revision: u64, bytes: &[u8]) -> io::Result<Parts> {
        let (parts, keys) = split(revision, bytes);
        for (key, part) in &keys {
            self.location.etcd.apply(&[Do::Put(key, part)]).await?;
        }
        Ok(parts)
    }

    async fn get_parts<T: DeserializeOwned>(&self, parts: &Parts, at: u64) -> io::Result<T> {
        let found = self.location.etcd.list(&format!("{PARTS}{}/", parts.name), "", at, 4).await?;
        serde_json::from_slice(&Vec::from_iter(found.into_iter().flat_map(|item| item.value)))
            .map_err(unreadable)
    }

    /// Reads the changes after catalog revision `after` up to `last`, as of etcd revision `at`.
    /// Also returns their total size.
    async fn read_log(&self, after: u64, last: u64, at: u64) -> io::Result<(Writes, usize)> {
        let (found, mut writes, mut size_bytes) =
            (self.location.etcd.list(LOG, &ordinal(after + 1), at, 128).await?, Writes::new(), 0);
        if after + found.len() as u64 != last {
            return Err(unreadable(format_args!("it lacks changes between {after} and {last}")));
        }
        for item in found {
            let (more, own_bytes): (Writes, _) = match item.parse::<Parts>() {
                Ok(parts) if item.value.starts_with(b"{") => {
                    (self.get_parts(&parts, at).await?, parts.size_bytes)
                }
                _ => (item.parse()?, item.value.len()),
            };
            writes.extend(more);
            size_bytes += own_bytes + KEY_BYTES;
        }
        Ok((writes, size_bytes))
    }

    async fn catch_up(&mut self) -> io::Result<Writes> {
        let gets = [Do::Get(CATALOG_REVISION), Do::Get(BASE), Do::Get(COPIED)];
        let found = self.location.etcd.apply(&gets).await?;
        let named = |key| found.items.iter().find(|item| item.key == key);
        let last: u64 = named(CATALOG_REVISION).map_or(Ok(0), Item::parse)?;
        let base: Base = named(BASE).map_or(Ok(Base::default()), Item::parse)?;
        if last < self.revision {
            return Err(unreadable("it is older than what this broker has seen"));
        }

        let (writes, size_bytes) = if last == self.revision {
            (Writes::new(), 0)
        } else if self.revision >= base.logged_after {
            self.read_log(self.revision, last, found.revision).await?
        } else {
            let mut items = self.get_parts(&base.parts, found.revision).await?;
            let (writes, size_bytes) = self.read_log(base.revision, last, found.revision).await?;
            apply(&mut items, &writes);
            (difference(&self.items, &items), size_bytes)
        };
        let copied: u64 = named(COPIED).map_or(Ok(0), Item::parse)?;
        if copied < last && self.revision < last {
            tokio::select! {
                outcome = self.wait_for_copy(last) => outcome?,
                outcome = self.copy_for_writer(copied, last, found.revision, &writes) => outcome?,
            }
        }
        apply(&mut self.items, &writes);
        let before_bytes = if self.logged.0 == base.revision { self.logged.1 } else { 0 };
        self.revision = last;
        self.logged = (base.revision, before_bytes + size_bytes);
        Ok(writes)
    }

    async fn wait_for_copy(&self, revision: u64) -> io::Result<()> {
        let mut pause = COPY_POLL;
        loop {
            tokio::time::sleep(pause).await;
            let found = self.location.etcd.apply(&[Do::Get(COPIED)]).await?.items;
            if found.first().map_or(Ok(0), Item::parse)? >= revision {
                return Ok(());
            }
            pause = (pause + COPY_POLL).min(COPY_PATIENCE);
        }
    }

    /// Copies revision `last`, which `writes` lead to, as of etcd revision `at`.
    async fn copy_for_writer(
        &self,
        copied: u64,
        last: u64,
        at: u64,
        writes: &Writes,
    ) -> io::Result<()> {
        let copy = &self.location.catalog_copy;
        if copied + 1 == last {
            tokio::time::sleep(COPY_PATIENCE).await;
            copy.put_change(last, &self.read_log(copied, last, at).await?.0).await?;
        } else {
            // Brokers of format 1 have copied nothing.
            let mut items = self.items.clone();
            apply(&mut items, writes);
            copy.put_base(last, &items).await?;
        }
        self.declare_copied(last).await;
        Ok(())
    }

    /// Tells the other brokers that they may use `revision`. If that fails, they copy it again.
    async fn declare_copied(&self, revision: u64) {
        let value = json(&revision);
        let (is_last, put) = (If::Holds(CATALOG_REVISION, Some(&value)), Do::Put(COPIED, &value));
        if let Err(error) = self.location.etcd.transact(&[is_last], &[put], &[]).await {
            tracing::debug!("cannot record that catalog revision {revision} is copied: {error}");
        }
    }

    async fn append(&mut self, writes: Writes) -> Result<u64, StoreError> {
        // A change that cannot be copied would hold up every broker, so it is better refused.
        if self.location.is_store_away() {
            self.location.probe_store().await.map_err(unchanged)?;
        }
        let (next, mut entry) = (self.revision + 1, json(&writes));
        let size_bytes = entry.len();
        if size_bytes > INLINE_BYTES {
            entry = json(&self.put_parts(next, &entry).await.map_err(unchanged)?);
        }

        let (key, old, new) =
            (format!("{LOG}{}", ordinal(next)), json(&self.revision), json(&next));
        let is_current = If::Holds(CATALOG_REVISION, Some(&old[..]).filter(|_| self.revision > 0));
        let (writer_key, writer) = (format!("{WRITERS}{}", ordinal(next)), json(&random_name()));
        let steps = [
            Do::Put(CATALOG_REVISION, &new),
            Do::Put(COPIED, &old),
            Do::Put(&key, &entry),
            Do::Put(&writer_key, &writer),
            Do::Get(BASE),
        ];
        let otherwise = [Do::Get(BASE), Do::Get(&writer_key)];
        let outcome = self.location.etcd.transact(&[is_current], &steps, &otherwise).await;
        let unconfirmed = |error: io::Error| {
            StoreError::Unconfirmed(format!("{error}; the change may or may not have been made"))
        };
        let outcome = outcome.map_err(unconfirmed)?;
        if !outcome.succeeded && !outcome.items.iter().any(|item| item.value == writer) {
            return Err(StoreError::Conflict);
        }
        self.location.catalog_copy.put_change(next, &writes).await.map_err(unconfirmed)?;
        self.declare_copied(next).await;
        apply(&mut self.items, &writes);
        self.revision = next;
        self.logged.1 = self.logged.1 + size_bytes + KEY_BYTES;

        let base = outcome.items.iter().find(|item| item.key == BASE);
        if let Err(error) = self.renew_base(base).await {
            tracing::debug!("the catalog's log stays as long as it is for now: {error}");
        }
        Ok(next)
    }

    /// Writes a new base if one is due. Parts named for revisions up to the old base's can never be
    /// used again, so they are deleted.
    async fn renew_base(&mut self, item: Option<&Item>) -> io::Result<()> {
        let old: Base = item.map_or(Ok(Base::default()), Item::parse)?;
        if self.logged.0 != old.revision
            || self.logged.1 < LEAST_LOG_BYTES.max(old.parts.size_bytes)
        {
            return Ok(());
        }
        self.location.catalog_copy.put_base(self.revision, &self.items).await?;
        self.location.catalog_copy.trim(self.revision);
        let parts = self.put_parts(self.revision, &json(&self.items)).await?;
        let base = json(&Base { revision: self.revision, logged_after: old.revision, parts });
        let [log_end, writers_end, parts_end] = [LOG, WRITERS, PARTS]
            .map(|directory| format!("{directory}{}", ordinal(old.revision + 1)));
        let steps = [
            Do::Put(BASE, &base),
            Do::DeleteBetween(LOG, &log_end),
            Do::DeleteBetween(WRITERS, &writers_end),
            Do::DeleteBetween(PARTS, &parts_end),
        ];
        self.location
            .etcd
            .transact(&[If::Changed(BASE, item.map_or(0, |item| item.changed))], &steps, &[])
            .await
            .map(drop)
    }
}

impl Store for SharedStore {
    fn get(&mut self) -> Result<(u64, Items), StoreError> {
        threads().block_on(self.catch_up()).map_err(unchanged)?;
        Ok((self.revision, self.items.clone()))
    }

    fn compare_and_swap(&mut self, revision: u64, writes: Writes) -> Result<u64, StoreError> {
        if revision == self.revision {
            threads().block_on(self.append(writes))
        } else {
            Err(StoreError::Conflict)
        }
    }

    fn is_shared(&self) -> bool {
        true
    }

    fn changes_since(&mut self, revision: u64) -> Result<(u64, Writes), StoreError> {
        assert_eq!(revision, self.revision, "the catalog has applied all that it was given");
        threads().block_on(self.catch_up()).map(|writes| (self.revision, writes)).map_err(unchanged)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_difference_removes_topics_first_and_adds_them_last() {
        let items = |text: &str| serde_json::from_str::<Items>(text).unwrap();
        let mut old = items(
            r#"{"tenants/a": 1, "tenants/b": 1, "topics/gone": 1, "topics/again": 1, "topics/same": 1}"#,
        );
        let new = items(
            r#"{"tenants/b": 2, "tenants/c": 1, "topics/again": 2, "topics/same": 1, "bindings/r/1": 1}"#,
        );
        let writes = difference(&old, &new);
        let listed = Vec::from_iter(
            writes
                .iter()
                .map(|(key, value)| format!("{}{key}", if value.is_some() { "+" } else { "-" })),
        );
        assert_eq!(
            listed.join(" "),
            "-topics/again -topics/gone -tenants/a +tenants/b +tenants/c +bindings/r/1 +topics/again"
        );
        apply(&mut old, &writes);
        assert_eq!(json(&old), json(&new));
    }
}
