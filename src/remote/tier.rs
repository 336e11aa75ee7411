//! A directory whose old files are in an object store. In the place of each it has `NAME.remote`, which says where.
//!
//! That stub starts and ends as `ID.gone`, which has the objects deleted. So a crash at any step leaves none behind,
//! and a file goes only once its stub is durable.

use std::cell::RefCell;
use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;
use std::{fs, io};

use futures_util::future::try_join_all;
use serde::{Deserialize, Serialize};
use tokio::task::spawn_blocking;

use super::cache::Cache;
use super::home::json;
use super::{Bucket, away, random_name, run, threads};
use crate::runtime::files::read_uncached;
use crate::runtime::{
    Disk, File, IoFuture, LocalDisk, Medium, ReadBytes, replace_file, sync_directory,
};

const STUB: &str = ".remote";
const GONE: &str = ".gone";
const OBJECT_BYTES: u64 = 8 << 20;
const DELETE_AGAIN: Duration = Duration::from_secs(30);

pub struct Tier {
    bucket: Bucket,
    /// How long a file stays on the disk once it no longer changes.
    after: Duration,
    cache: Cache,
}

impl Tier {
    pub fn new(bucket: Bucket, after: Duration, cache: (PathBuf, u64)) -> io::Result<Self> {
        Ok(Self { bucket, after, cache: Cache::new(cache.0, cache.1)? })
    }
}

#[derive(Clone, Serialize, Deserialize)]
struct Stub {
    store: String,
    id: String,
    /// The file's, and how much of that is stored. The rest was never written.
    size_bytes: u64,
    stored_bytes: u64,
}

impl Stub {
    fn read(path: &Path) -> io::Result<Self> {
        let damaged = |error| {
            io::Error::new(
                io::ErrorKind::InvalidData,
                format!("{} is damaged: {error}", path.display()),
            )
        };
        serde_json::from_slice(&fs::read(path)?).map_err(damaged)
    }

    fn key(&self, place: u64) -> String {
        format!("tier/{}/{place}", self.id)
    }

    fn places(&self) -> std::ops::Range<u64> {
        0..self.stored_bytes.div_ceil(OBJECT_BYTES)
    }
}

struct Parts {
    local: LocalDisk,
    tier: Option<Arc<Tier>>,
    /// The names of the files that are away.
    away: RefCell<BTreeSet<String>>,
    buckets: RefCell<HashMap<String, Bucket>>,
}

#[derive(Clone)]
pub struct TieredDisk(Rc<Parts>);

async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    run(async { spawn_blocking(work).await? }).await
}

impl TieredDisk {
    /// Without a tier it puts nothing away, and reads what is away from where the stubs say. It changes nothing.
    pub fn new(local: LocalDisk, tier: Option<Arc<Tier>>) -> io::Result<Self> {
        let names = Self::entries(&local.path(""))?;
        let away = names
            .iter()
            .filter_map(|name| name.strip_suffix(STUB))
            .filter(|name| !names.contains(*name));
        let away = RefCell::new(away.map(String::from).collect());
        Ok(Self(Rc::new(Parts { local, tier, away, buckets: RefCell::default() })))
    }

    fn entries(directory: &Path) -> io::Result<BTreeSet<String>> {
        fs::read_dir(directory)?
            .map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()))
            .collect()
    }

    /// Of every file, wherever it is.
    pub fn names(&self) -> io::Result<Vec<String>> {
        let here = Self::entries(&self.path(""))?
            .into_iter()
            .filter(|name| !name.ends_with(STUB) && !name.ends_with(GONE));
        Ok(here.chain(self.0.away.borrow().iter().cloned()).collect())
    }

    /// Finishes what a crash has cut short. A file that is still here beside its stub stays, and the stub goes.
    pub fn tidy(&self) -> io::Result<()> {
        for name in Self::entries(&self.path(""))? {
            if name.ends_with(GONE) {
                self.delete_objects(self.path(&name))?;
            } else if name.strip_suffix(STUB).is_some_and(|name| self.is_local(name)) {
                self.delete_objects(Self::condemn(&self.path(&name))?)?;
            }
        }
        Ok(())
    }

    fn stub_path(&self, name: &str) -> PathBuf {
        self.path(&format!("{name}{STUB}"))
    }

    fn bucket(&self, stub: &Stub) -> io::Result<Bucket> {
        let mut buckets = self.0.buckets.borrow_mut();
        if let Some(known) = self
            .0
            .tier
            .iter()
            .map(|tier| &tier.bucket)
            .find(|own| *own.url == stub.store)
            .or(buckets.get(&stub.store))
        {
            return Ok(known.clone());
        }
        Ok(buckets
            .entry(stub.store.clone())
            .insert_entry(Bucket::open(&stub.store).map_err(away)?)
            .get()
            .clone())
    }

    fn condemn(stub: &Path) -> io::Result<PathBuf> {
        let gone = stub.with_file_name(format!("{}{GONE}", random_name()));
        fs::rename(stub, &gone)?;
        sync_directory(stub.parent().expect("it is in the directory")).map(|()| gone)
    }

    fn delete_objects(&self, gone: PathBuf) -> io::Result<()> {
        let stub = match Stub::read(&gone) {
            Err(error) if error.kind() == io::ErrorKind::InvalidData => {
                return fs::remove_file(gone);
            }
            stub => stub?,
        };
        let (bucket, keys) =
            (self.bucket(&stub)?, Vec::from_iter(stub.places().map(|place| stub.key(place))));
        threads().spawn(async move {
            while let Err(error) = bucket.delete(&keys).await {
                tracing::debug!("the objects of {} stay for now: {error}", gone.display());
                tokio::time::sleep(DELETE_AGAIN).await;
            }
            // If it stays, the next start deletes them again.
            _ = fs::remove_file(gone);
        });
        Ok(())
    }

    async fn stub(self, name: String) -> io::Result<Stub> {
        let path = self.stub_path(&name);
        blocking(move || Stub::read(&path)).await
    }

    async fn upload(self, tier: Arc<Tier>, name: String, stored_bytes: u64) -> io::Result<bool> {
        let (path, directory, after) = (self.path(&name), self.path(""), tier.after);
        let (file, about) = blocking(move || {
            fs::File::open(path).and_then(|file| Ok((file.metadata()?, Arc::new(file))))
        })
        .await
        .map(|(about, file)| (file, about))?;
        if about.modified()?.elapsed().unwrap_or_default() < after {
            return Ok(false);
        }
        let stub = Stub {
            store: tier.bucket.url.to_string(),
            id: random_name(),
            size_bytes: about.len(),
            stored_bytes,
        };
        let (gone, stub_path) = (format!("{}{GONE}", stub.id), self.stub_path(&name));
        let gone_path = self.path(&gone);

        let (written, contents) = (gone_path.clone(), json(&stub));
        let within = directory.clone();
        blocking(move || replace_file(&within, &gone, &contents)).await?;
        let stored = run(async move {
            for place in stub.places() {
                let (file, start) = (file.clone(), place * OBJECT_BYTES);
                let size_bytes = OBJECT_BYTES.min(stored_bytes - start) as usize;
                let bytes =
                    spawn_blocking(move || read_uncached(&file, start, size_bytes)).await??;
                if bytes.len() < size_bytes {
                    return Err(io::ErrorKind::UnexpectedEof.into());
                }
                tier.bucket.put(&stub.key(place), vec![bytes.into()]).await?;
            }
            Ok(())
        });
        if let Err(error) = stored.await {
            return self.delete_objects(gone_path).and(Err(error));
        }
        blocking(move || fs::rename(written, stub_path).and_then(|()| sync_directory(&directory)))
            .await?;
        self.0.away.borrow_mut().insert(name.clone());
        self.0.local.remove(&name).await.map(|()| true)
    }
}

impl Disk for TieredDisk {
    fn path(&self, name: &str) -> PathBuf {
        self.0.local.path(name)
    }

    fn random(&self) -> u64 {
        self.0.local.random()
    }

    fn medium(&self) -> Medium {
        if self.0.tier.is_some() { Medium::Tiered } else { Medium::Device }
    }

    fn is_local(&self, name: &str) -> bool {
        !self.0.away.borrow().contains(name)
    }

    fn put_away(&self, name: &str, size_bytes: u64) -> IoFuture<bool> {
        match &self.0.tier {
            Some(tier) if self.is_local(name) => {
                Box::pin(self.clone().upload(tier.clone(), name.into(), size_bytes))
            }
            _ => Box::pin(std::future::ready(Ok(!self.is_local(name)))),
        }
    }

    fn allocate(&self, name: &str, size_bytes: u64) -> IoFuture<()> {
        self.0.local.allocate(name, size_bytes)
    }

    fn open_for_writing(&self, name: &str) -> IoFuture<Rc<dyn File>> {
        self.0.local.open_for_writing(name)
    }

    fn open_for_reading(&self, name: &str) -> IoFuture<Rc<dyn File>> {
        let (this, name) = (self.clone(), name.to_owned());
        Box::pin(async move {
            match this.0.local.open_for_reading(&name).await {
                Err(_) if !this.is_local(&name) => {}
                opened => return opened,
            }
            let stub = this.clone().stub(name).await?;
            Ok(Rc::new(RemoteFile { bucket: this.bucket(&stub)?, tier: this.0.tier.clone(), stub })
                as Rc<dyn File>)
        })
    }

    fn size_bytes(&self, name: &str) -> IoFuture<u64> {
        if self.is_local(name) {
            return self.0.local.size_bytes(name);
        }
        let stub = self.clone().stub(name.into());
        Box::pin(async { Ok(stub.await?.size_bytes) })
    }

    fn free_bytes(&self) -> IoFuture<u64> {
        self.0.local.free_bytes()
    }

    fn read(&self, name: &str, max_bytes: u64) -> IoFuture<Vec<u8>> {
        self.0.local.read(name, max_bytes)
    }

    fn write(&self, name: &str, contents: Vec<u8>) -> IoFuture<()> {
        self.0.local.write(name, contents)
    }

    fn sync(&self, name: &str) -> IoFuture<()> {
        if self.is_local(name) {
            self.0.local.sync(name)
        } else {
            Box::pin(std::future::ready(Ok(())))
        }
    }

    fn rename(&self, from: &str, to: &str) -> IoFuture<()> {
        if self.is_local(from) {
            return self.0.local.rename(from, to);
        }
        let (this, from, to) = (self.clone(), from.to_owned(), to.to_owned());
        Box::pin(async move {
            this.0.local.rename(&format!("{from}{STUB}"), &format!("{to}{STUB}")).await?;
            this.0.away.borrow_mut().remove(&from);
            this.0.away.borrow_mut().insert(to);
            Ok(())
        })
    }

    fn remove(&self, name: &str) -> IoFuture<()> {
        let (this, name) = (self.clone(), name.to_owned());
        Box::pin(async move {
            this.0.local.remove(&name).await?;
            if !this.is_local(&name) {
                let stub = this.stub_path(&name);
                let gone = blocking(move || Self::condemn(&stub)).await?;
                this.0.away.borrow_mut().remove(&name);
                this.delete_objects(gone)?;
            }
            Ok(())
        })
    }

    fn sync_directory(&self) -> IoFuture<()> {
        self.0.local.sync_directory()
    }
}

struct RemoteFile {
    bucket: Bucket,
    tier: Option<Arc<Tier>>,
    stub: Stub,
}

impl File for RemoteFile {
    fn write(&self, _: u64, _: usize, _: &mut dyn FnMut(&mut [u8])) -> IoFuture<()> {
        unreachable!("it was opened for reading")
    }

    fn read(&self, position: u64, size_bytes: usize) -> IoFuture<ReadBytes> {
        let end = self.stub.size_bytes.min(position + size_bytes as u64);
        let stored = position..end.min(self.stub.stored_bytes);
        let places = (position / OBJECT_BYTES..stored.end.div_ceil(OBJECT_BYTES))
            .filter(|_| !stored.is_empty());
        let parts = places.map(|place| {
            let (start, key, bucket, tier) = (
                place * OBJECT_BYTES,
                self.stub.key(place),
                self.bucket.clone(),
                self.tier.clone(),
            );
            let range = position.saturating_sub(start)..OBJECT_BYTES.min(stored.end - start);
            run(async move {
                match tier {
                    Some(tier) => tier.cache.get(&bucket, &key, range).await,
                    None => bucket.get(&key, range).await,
                }
            })
        });
        let parts = try_join_all(parts.collect::<Vec<_>>());
        Box::pin(async move {
            let mut bytes = parts.await?.concat();
            bytes.resize(end.saturating_sub(position) as usize, 0);
            Ok(Box::new(bytes) as ReadBytes)
        })
    }
}
