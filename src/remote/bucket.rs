//! A prefix in an S3-compatible store. Each request is tried again for a few seconds, and then counts as lost.

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use object_store::aws::AmazonS3Builder;
use object_store::path::Path;
use object_store::{GetOptions, GetRange, ObjectStore, PutOptions, PutPayload, RetryConfig};
use tokio::sync::Semaphore;

use super::{away, explained};
use crate::model::error::quoted;

/// After this long, no new try is started.
const PATIENCE: Duration = Duration::from_secs(5);
/// One try may take this long, and as long again as its bytes take at the slowest rate.
const TRY: Duration = Duration::from_secs(4);
const SLOWEST_BYTES_PER_MS: u64 = 1000;
const GETS_AT_ONCE: usize = 64;

#[derive(Clone)]
pub struct Bucket {
    pub url: Arc<str>,
    store: Arc<dyn ObjectStore>,
    prefix: Path,
    gets: Arc<Semaphore>,
    is_away: Arc<AtomicBool>,
}

fn split(url: &str) -> Option<(&str, Path)> {
    let rest = url.strip_prefix("s3://")?;
    let (bucket, prefix) = rest.split_once('/').unwrap_or((rest, ""));
    let is_name = !bucket.is_empty()
        && bucket.bytes().all(|b| b.is_ascii_alphanumeric() || b"-._".contains(&b));
    Path::parse(prefix).ok().filter(|_| is_name).map(|prefix| (bucket, prefix))
}

/// Returns it without spaces around it or a slash at its end.
pub fn check_url(text: &str) -> Result<String, String> {
    let url = text.trim().trim_end_matches('/');
    split(url)
        .map(|_| url.into())
        .ok_or_else(|| format!("{} is not of the form s3://BUCKET/PREFIX", quoted(text)))
}

impl Bucket {
    /// The endpoint and the credentials are those of the `AWS_*` variables. It makes no request.
    pub fn open(url: &str) -> Result<Self, String> {
        let url = check_url(url)?;
        let (bucket, prefix) = split(&url).expect("it has been checked");
        let once = RetryConfig { max_retries: 0, ..RetryConfig::default() };
        let store = AmazonS3Builder::from_env().with_bucket_name(bucket).with_retry(once).build();
        let store =
            Arc::new(store.map_err(|error| {
                format!("cannot use {url}: {error}; check the AWS_* variables")
            })?);
        Ok(Self {
            url: url.as_str().into(),
            store,
            prefix,
            gets: Semaphore::new(GETS_AT_ONCE).into(),
            is_away: Arc::default(),
        })
    }

    /// Whether the last request to end was lost.
    pub fn is_away(&self) -> bool {
        self.is_away.load(Relaxed)
    }

    fn path(&self, key: &str) -> Path {
        self.prefix.parts().chain(key.split('/').map(Into::into)).collect()
    }

    async fn request<T, F: Future<Output = object_store::Result<T>>>(
        &self,
        size_bytes: u64,
        attempt: impl Fn() -> F,
    ) -> io::Result<T> {
        let (began, mut pause) = (Instant::now(), Duration::from_millis(20));
        loop {
            let why = match tokio::time::timeout(
                TRY + Duration::from_millis(size_bytes / SLOWEST_BYTES_PER_MS),
                attempt(),
            )
            .await
            {
                Ok(Ok(value)) => {
                    self.is_away.store(false, Relaxed);
                    return Ok(value);
                }
                Ok(Err(object_store::Error::NotFound { path, .. })) => {
                    return Err(io::Error::new(
                        io::ErrorKind::NotFound,
                        format!("the object store has no {path}, or no such bucket"),
                    ));
                }
                Ok(Err(error)) => explained(&error),
                Err(_) => "it does not answer".into(),
            };
            if began.elapsed() + pause > PATIENCE {
                self.is_away.store(true, Relaxed);
                return Err(away(format_args!("cannot use the object store {}: {why}", self.url)));
            }
            tokio::time::sleep(pause).await;
            pause = (pause * 2).min(Duration::from_secs(1));
        }
    }

    pub async fn put(&self, key: &str, pieces: Vec<Bytes>) -> io::Result<()> {
        let (path, payload) = (self.path(key), PutPayload::from_iter(pieces));
        self.request(payload.content_length() as u64, || {
            self.store.put_opts(&path, payload.clone(), PutOptions::default())
        })
        .await
        .map(drop)
    }

    async fn get_part(&self, key: &str, range: GetRange, size_bytes: u64) -> io::Result<Bytes> {
        let (path, _turn) = (self.path(key), self.gets.acquire().await);
        let options = || GetOptions { range: Some(range.clone()), ..GetOptions::default() };
        self.request(size_bytes, || async {
            self.store.get_opts(&path, options()).await?.bytes().await
        })
        .await
    }

    /// The range starts within the object, and may end beyond it.
    pub async fn get(&self, key: &str, range: Range<u64>) -> io::Result<Bytes> {
        self.get_part(key, range.clone().into(), range.end - range.start).await
    }

    pub async fn get_tail(&self, key: &str, size_bytes: u64) -> io::Result<Bytes> {
        self.get_part(key, GetRange::Suffix(size_bytes), size_bytes).await
    }

    /// One that is not there counts as deleted.
    pub async fn delete(&self, keys: &[String]) -> io::Result<()> {
        for some in keys.chunks(200) {
            let paths = Vec::from_iter(some.iter().map(|key| self.path(key)));
            let attempt = || {
                let deleted = self.store.delete_stream(stream::iter(paths.clone()).map(Ok).boxed());
                deleted
                    .filter(|one| {
                        std::future::ready(!matches!(
                            one,
                            Err(object_store::Error::NotFound { .. })
                        ))
                    })
                    .try_collect::<Vec<_>>()
            };
            self.request(0, attempt).await?;
        }
        Ok(())
    }

    /// The names in a directory that are `wanted`.
    pub async fn list(
        &self,
        directory: &str,
        wanted: impl Fn(&str) -> bool,
    ) -> io::Result<Vec<String>> {
        let (mut objects, mut names) = (self.store.list(Some(&self.path(directory))), Vec::new());
        while let Some(object) =
            objects.try_next().await.map_err(|error| away(explained(&error)))?
        {
            names.extend(object.location.filename().filter(|name| wanted(name)).map(String::from));
        }
        Ok(names)
    }
}

#[cfg(test)]
mod tests {
    use super::check_url;

    #[test]
    fn urls_read_as_typed() {
        assert_eq!(check_url(" s3://logs/a/b/ ").as_deref(), Ok("s3://logs/a/b"));
        assert_eq!(check_url("s3://logs").as_deref(), Ok("s3://logs"));
        for bad in [
            "",
            "logs/a",
            "s3://",
            "s3:///a",
            "gs://logs",
            "s3://logs/a//b",
            "s3://logs/../b",
            "s3://key:secret@logs",
        ] {
            assert!(check_url(bad).is_err(), "{bad}");
        }
    }
}
