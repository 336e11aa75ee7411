//! The marker: the object that says which cluster, in which etcd, may write to the store prefix.
//!
//! A recovery fences the brokers of the old etcd by replacing the marker. A broker relies on an
//! upload only if it has seen its own marker within [`VALIDITY`] of the upload's end. A recovery
//! waits for longer than that before it lists the objects, so it finds every acknowledged write.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{fmt, io};

use bytes::Bytes;
use tokio::sync::Semaphore;

use super::{Bucket, threads};
use crate::runtime::host;
use crate::types::lock;

const KEY: &str = "cluster";
pub(super) const VALIDITY: Duration = Duration::from_secs(5);
/// Each generation has this many epochs, which is more than etcd's revisions can reach.
const EPOCHS_PER_GENERATION: u64 = 1_000_000_000_000_000;

#[derive(Clone, PartialEq, Eq)]
pub(super) struct Marker {
    pub id: String,
    /// How many recoveries have started.
    pub generation: u64,
    /// A random name for the last recovery, which is empty in generation 0.
    pub recovery: String,
}

impl fmt::Display for Marker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.generation {
            0 => f.write_str(&self.id),
            generation => write!(f, "{} {generation} {}", self.id, self.recovery),
        }
    }
}

impl Marker {
    fn parse(bytes: &[u8]) -> Option<Self> {
        let (id, generation, recovery) =
            match Vec::from_iter(str::from_utf8(bytes).ok()?.split(' '))[..] {
                [id] => (id, 0, ""),
                [id, generation, recovery] => (id, generation.parse().ok()?, recovery),
                _ => return None,
            };
        let is_valid = id.bytes().all(|byte| byte.is_ascii_hexdigit())
            && generation < u64::MAX / EPOCHS_PER_GENERATION;
        is_valid.then(|| Self { id: id.into(), generation, recovery: recovery.into() })
    }

    pub async fn read(bucket: &Bucket) -> io::Result<Option<Self>> {
        let Some(bytes) = bucket.get_if_present(KEY, 0..1024).await? else { return Ok(None) };
        Self::parse(&bytes).map(Some).ok_or_else(|| {
            io::Error::other(format!(
                "{}/{KEY} is damaged, or was not written by Geminga; restore it, or choose another prefix",
                bucket.url
            ))
        })
    }

    pub async fn write(&self, bucket: &Bucket) -> io::Result<()> {
        bucket.put(KEY, vec![self.to_string().into()]).await
    }

    /// A number above every epoch of earlier generations, so that a fenced broker's late upload
    /// neither overwrites nor outranks an object of this generation.
    pub fn epoch_floor(&self) -> u64 {
        self.generation * EPOCHS_PER_GENERATION
    }
}

/// Uploads objects for as long as the store has this broker's marker.
pub(super) struct FencedWriter {
    bucket: Bucket,
    marker: Marker,
    /// When the last read that found the marker began.
    seen_at: Mutex<Option<Instant>>,
    refresh: Arc<Semaphore>,
}

impl FencedWriter {
    pub fn new(bucket: Bucket, marker: Marker) -> Arc<Self> {
        Arc::new(Self { bucket, marker, seen_at: None.into(), refresh: Semaphore::new(1).into() })
    }

    fn was_seen_within(&self, age: Duration) -> bool {
        lock(&self.seen_at).is_some_and(|at| at.elapsed() < age)
    }

    /// Ends the process if `found` is another marker, because this broker can never write again.
    pub fn exit_unless_current(&self, found: &Marker) {
        if *found != self.marker {
            host::exit_fatally(format_args!(
                "the cluster in {} was recovered or replaced after this broker started, so the broker must be restarted with the etcd that has the cluster now",
                self.bucket.url
            ));
        }
    }

    async fn read_marker(&self) -> io::Result<()> {
        let began = Instant::now();
        let found = Marker::read(&self.bucket).await?.ok_or_else(|| {
            io::Error::other(format!(
                "{}/{KEY} has been deleted; restore it, with the text \"{}\"",
                self.bucket.url, self.marker
            ))
        })?;
        self.exit_unless_current(&found);
        let mut seen_at = lock(&self.seen_at);
        *seen_at = seen_at.max(Some(began));
        Ok(())
    }

    /// Returns once it is certain that any recovery will find the uploads that have ended.
    pub async fn confirm(&self) -> io::Result<()> {
        if self.was_seen_within(VALIDITY) { Ok(()) } else { self.read_marker().await }
    }

    pub async fn put(self: &Arc<Self>, key: &str, pieces: Vec<Bytes>) -> io::Result<()> {
        // The marker is read during the upload, so that `confirm` rarely adds latency. If this read
        // fails, `confirm` repeats it and reports the error.
        if !self.was_seen_within(VALIDITY / 2)
            && let Ok(turn) = self.refresh.clone().try_acquire_owned()
        {
            let this = self.clone();
            threads().spawn(async move {
                _ = this.read_marker().await;
                drop(turn);
            });
        }
        self.bucket.put(key, pieces).await?;
        self.confirm().await
    }
}
