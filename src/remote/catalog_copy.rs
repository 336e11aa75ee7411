//! The catalog's copy in the store, from which a cluster is recovered: a base, and an object for
//! each change since.
//!
//! Only what etcd has committed is copied, so all brokers that write an object write the same
//! change. No broker uses a revision before that revision is copied.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::{fmt, io};

use bytes::{Buf, BufMut, Bytes};
use futures_util::{StreamExt, TryStreamExt, stream};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::catalog::apply;
use super::location::json;
use super::marker::{FencedWriter, Marker};
use super::{Bucket, deletions};
use crate::catalog::{Items, Writes};
use crate::log::format::FORMAT_VERSION;
use crate::types::crc32c;

const MAGIC: &[u8; 4] = b"GMCC";
/// The checksum, the version and the magic.
const FOOTER_BYTES: usize = 10;
const MAX_OBJECT_BYTES: u64 = 1 << 32;
const READS_AT_ONCE: usize = 32;

/// An object's name. A base sorts after the change that it includes.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Name {
    generation: u64,
    revision: u64,
    is_base: bool,
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = if self.is_base { "base" } else { "change" };
        write!(f, "{:06}-{:020}.{kind}", self.generation, self.revision)
    }
}

impl Name {
    fn parse(text: &str) -> Option<Self> {
        let (generation, rest) = text.split_once('-')?;
        let (revision, kind @ ("base" | "change")) = rest.split_once('.')? else { return None };
        let (generation, revision) = (generation.parse().ok()?, revision.parse().ok()?);
        Some(Self { generation, revision, is_base: kind == "base" })
    }
}

fn directory(marker: &Marker) -> String {
    format!("{}/catalog", marker.id)
}

fn encode(name: Name, value: &impl Serialize) -> Bytes {
    let mut bytes = json(value);
    bytes.put_slice(name.to_string().as_bytes());
    bytes.put_u32_le(crc32c(&bytes));
    bytes.put_u16_le(FORMAT_VERSION);
    bytes.put_slice(MAGIC);
    bytes.into()
}

fn decode<T: DeserializeOwned>(name: Name, bytes: &[u8]) -> Result<T, &'static str> {
    const DAMAGED: &str = "is damaged";
    let split = bytes.split_last_chunk::<FOOTER_BYTES>().filter(|_| bytes.ends_with(MAGIC));
    let (body, mut footer) = split.map(|(body, footer)| (body, &footer[..])).ok_or(DAMAGED)?;
    let (checksum, version) = (footer.get_u32_le(), footer.get_u16_le());
    if version > FORMAT_VERSION {
        return Err("has a format that only a newer Geminga can open");
    }
    let text = body.strip_suffix(name.to_string().as_bytes()).filter(|_| crc32c(body) == checksum);
    text.and_then(|text| serde_json::from_slice(text).ok()).ok_or(DAMAGED)
}

pub(super) struct CatalogCopy {
    bucket: Bucket,
    writer: Arc<FencedWriter>,
    directory: String,
    generation: u64,
}

impl CatalogCopy {
    pub fn new(bucket: Bucket, writer: Arc<FencedWriter>, marker: &Marker) -> Self {
        Self { bucket, writer, directory: directory(marker), generation: marker.generation }
    }

    async fn put(&self, name: Name, bytes: Bytes) -> io::Result<()> {
        self.writer.put(&format!("{}/{name}", self.directory), vec![bytes]).await
    }

    pub async fn put_change(&self, revision: u64, writes: &Writes) -> io::Result<()> {
        let name = Name { generation: self.generation, revision, is_base: false };
        self.put(name, encode(name, writes)).await
    }

    pub async fn put_base(&self, revision: u64, items: &Items) -> io::Result<()> {
        let name = Name { generation: self.generation, revision, is_base: true };
        self.put(name, encode(name, items)).await
    }

    /// Deletes, in the background, the objects that the base at `revision` has replaced.
    pub fn trim(&self, revision: u64) {
        let base = Name { generation: self.generation, revision, is_base: true };
        let (bucket, directory) = (self.bucket.clone(), self.directory.clone());
        deletions::submit(move || {
            let (bucket, directory) = (bucket.clone(), directory.clone());
            async move {
                let is_dead = |text: &str| Name::parse(text).is_some_and(|name| name < base);
                let dead = bucket.list(&directory, is_dead).await?;
                let keys = dead.iter().map(|name| format!("{directory}/{name}"));
                bucket.delete(&Vec::from_iter(keys)).await
            }
        });
    }
}

/// Starts a generation's copy with a base. This is for a recovery, which checks the marker itself.
pub(super) async fn start(
    bucket: &Bucket,
    marker: &Marker,
    revision: u64,
    items: &Items,
) -> io::Result<()> {
    let name = Name { generation: marker.generation, revision, is_base: true };
    bucket.put(&format!("{}/{name}", directory(marker)), vec![encode(name, items)]).await
}

/// Reads the newest revision and its catalog, or `None` if the store has no copy.
pub(super) async fn read(bucket: &Bucket, marker: &Marker) -> io::Result<Option<(u64, Items)>> {
    let directory = directory(marker);
    let listed = bucket.list(&directory, |_| true).await?;
    let names = BTreeSet::from_iter(listed.iter().filter_map(|text| Name::parse(text)));
    let Some(&Name { generation, revision: last, .. }) = names.last() else { return Ok(None) };
    let base = names.iter().rfind(|name| name.is_base && name.generation == generation);
    let (mut items, first) = match base {
        Some(&name) => (get(bucket, &directory, name).await?, name.revision + 1),
        None => (Items::new(), 1),
    };
    let mut changes = stream::iter(first..=last)
        .map(|revision| get(bucket, &directory, Name { generation, revision, is_base: false }))
        .buffered(READS_AT_ONCE);
    while let Some(writes) = changes.try_next().await? {
        apply(&mut items, &writes);
    }
    Ok(Some((last, items)))
}

async fn get<T: DeserializeOwned>(bucket: &Bucket, directory: &str, name: Name) -> io::Result<T> {
    let found = bucket.get_small(&format!("{directory}/{name}"), MAX_OBJECT_BYTES).await?;
    found.ok_or("is missing").and_then(|bytes| decode(name, &bytes)).map_err(|problem| {
        io::Error::new(
            io::ErrorKind::InvalidData,
            format!(
                "the catalog's object {}/{directory}/{name} {problem}; restore it from a version or a replica of the bucket",
                bucket.url
            ),
        )
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_damaged_or_renamed_object_is_refused() {
        let name = Name { generation: 1, revision: 7, is_base: false };
        let whole = encode(name, &[1, 2]);
        assert!(Name::parse(&name.to_string()) == Some(name));
        assert_eq!(decode(name, &whole), Ok([1, 2]));
        assert!(decode::<[u8; 2]>(Name { revision: 8, ..name }, &whole).is_err());
        for at in 0..whole.len() {
            let mut bytes = whole.to_vec();
            bytes[at] ^= 0x40;
            assert!(decode::<[u8; 2]>(name, &bytes).is_err(), "byte {at}");
            assert!(decode::<[u8; 2]>(name, &whole[..at]).is_err(), "{at} bytes");
        }
    }
}
