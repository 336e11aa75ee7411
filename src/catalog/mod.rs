//! The broker's metadata: tenants, namespaces, topics, who may use them, and which shard holds each
//! partition. One thread writes the catalog, through a [`Store`]. All other threads only read
//! immutable snapshots.

pub mod blueprint;
mod budgets;
mod change;
mod file_store;
mod headroom;
pub mod kafka;
pub mod members;
mod moves;
mod owners;
mod permissions;
mod placement;
mod pools;
pub mod queues;
mod routers;
pub mod schemas;
pub mod sealed;
mod snapshot;
mod store;
mod tenancy;
mod topic_changes;
pub mod topic_config;
mod topics;
pub mod topology;
mod transactions;
mod users;
mod writer;

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, mpsc};

pub use budgets::{LimitChanges, change_limits};
pub use change::{Change, Scope};
pub use file_store::FileStore;
pub use moves::{MoveChange, MoveRecord};
pub use permissions::{Grant, Grants, Right, Use, check_no_wildcard, set_grant};
pub use pools::{MAX_POOLS, Pool, check_pool_name};
pub use routers::RouterRecord;
pub use schemas::{SchemaBudget, SchemaUse, Schemas};
pub use snapshot::{BROKER_KEY, Labels, Resolved, Snapshot, Topic};

pub use crate::types::Placement;
pub use store::{Items, Store, StoreError, Writes, apply_writes, is_dependent, put};
pub use tenancy::{Cluster, Namespace, Tenant};
pub use topic_changes::{TopicChange, TopicChanges};
pub use topics::MAX_PARTITIONS;
pub use transactions::{coordinator_of, is_coordinator_topic};
pub use users::UserChange;

use crate::quota::Level;
use crate::types::{Refusal, lock};

/// The maximum number of changes that share one fsync.
const MAX_BATCH: usize = 1024;

/// A callback that receives the catalog's snapshot once the change is durable.
type Reply = Box<dyn FnOnce(Result<Arc<Snapshot>, Refusal>) + Send>;
type Watcher = Box<dyn Fn(&Arc<TopicChanges>) + Send>;

struct Published {
    snapshot: Mutex<Arc<Snapshot>>,
    revision: AtomicU64,
    watchers: Mutex<Vec<Watcher>>,
    /// The levels that other brokers have changed, kept until [`Catalog::take_foreign`].
    foreign: Mutex<Vec<Level>>,
    has_foreign_users: AtomicBool,
}

#[derive(Clone)]
pub struct Catalog {
    published: Arc<Published>,
    changes: mpsc::Sender<(Change, Reply)>,
    /// See [`Catalog::for_another_thread`].
    own_copy: Option<Arc<Mutex<OwnCopy>>>,
}

struct OwnCopy {
    revision: u64,
    snapshot: Arc<Snapshot>,
}

impl OwnCopy {
    fn of(published: &Published) -> Self {
        let revision = published.revision.load(Ordering::Acquire);
        Self { revision, snapshot: Snapshot::clone(&published.snapshot()).into() }
    }
}

impl Catalog {
    /// Loads the catalog and starts its writer thread, which exits when the last clone is dropped.
    pub fn open(mut store: Box<dyn Store>, cluster: &str) -> Result<Self, StoreError> {
        let (revision, items) = store.get()?;
        let mut snapshot = Snapshot::of(items)?;
        snapshot.here = cluster.into();
        snapshot.owner_table = store.is_shared().then(Arc::default);
        let published = Arc::new(Published {
            snapshot: Mutex::new(snapshot.into()),
            revision: revision.into(),
            watchers: Mutex::default(),
            foreign: Mutex::default(),
            has_foreign_users: false.into(),
        });
        let (changes, inbox) = mpsc::channel();
        let shared = published.clone();
        std::thread::Builder::new()
            .name("catalog".into())
            .spawn(move || {
                while let Ok(first) = inbox.recv() {
                    shared.commit(
                        &mut *store,
                        std::iter::once(first).chain(inbox.try_iter()).take(MAX_BATCH).collect(),
                    );
                }
            })
            .map_err(|error| StoreError::Unavailable(format!("cannot start a thread: {error}")))?;
        Ok(Self { published, changes, own_copy: None })
    }

    /// Sets the memory budget for schemas. Call this before submitting any change.
    pub fn with_schema_budget(self, budget: SchemaBudget) -> Self {
        Arc::make_mut(&mut lock(&self.published.snapshot)).schemas.budget = budget;
        self
    }

    /// Like `clone`, but the result keeps a shallow copy of the latest snapshot. Until the catalog
    /// changes, taking a snapshot then touches no lock or count that other threads use.
    pub fn for_another_thread(&self) -> Self {
        Self { own_copy: Some(Mutex::new(OwnCopy::of(&self.published)).into()), ..self.clone() }
    }

    pub fn snapshot(&self) -> Arc<Snapshot> {
        let Some(own) = &self.own_copy else { return self.published.snapshot() };
        let mut own = lock(own);
        if own.revision != self.revision() {
            *own = OwnCopy::of(&self.published);
        }
        own.snapshot.clone()
    }

    pub fn revision(&self) -> u64 {
        self.published.revision.load(Ordering::Acquire)
    }

    /// The levels whose policies, limits or grants other brokers may have changed since the last
    /// call.
    pub fn take_foreign(&self) -> Vec<Level> {
        std::mem::take(&mut lock(&self.published.foreign))
    }

    /// Whether other brokers have changed any user since the last call.
    pub fn take_foreign_users(&self) -> bool {
        self.published.has_foreign_users.swap(false, Ordering::AcqRel)
    }

    pub fn view(&self) -> View {
        let revision = self.published.revision.load(Ordering::Acquire);
        View { published: self.published.clone(), revision, snapshot: self.snapshot() }
    }

    /// Calls `watcher` with the partitions that each write adds and deletes, once the latest
    /// snapshot shows that.
    pub fn watch(&self, watcher: impl Fn(&Arc<TopicChanges>) + Send + 'static) {
        lock(&self.published.watchers).push(Box::new(watcher));
    }

    /// `reply` runs on the catalog's thread, and must not wait.
    pub fn submit(
        &self,
        change: Change,
        reply: impl FnOnce(Result<Arc<Snapshot>, Refusal>) + Send + 'static,
    ) {
        if let Err(mpsc::SendError((_, reply))) = self.changes.send((change, Box::new(reply))) {
            reply(Err(Refusal::shutting_down()));
        }
    }

    pub fn submit_and_wait(&self, change: Change) -> Result<Arc<Snapshot>, Refusal> {
        let (reply, outcome) = mpsc::channel();
        self.submit(change, move |result| _ = reply.send(result));
        outcome.recv().unwrap_or_else(|_| Err(Refusal::shutting_down()))
    }
}

impl Published {
    fn snapshot(&self) -> Arc<Snapshot> {
        lock(&self.snapshot).clone()
    }
}

/// One thread's cached handle to the latest snapshot. It takes a lock only after the catalog has
/// changed.
pub struct View {
    published: Arc<Published>,
    revision: u64,
    snapshot: Arc<Snapshot>,
}

impl View {
    /// The revision of the snapshot that [`View::latest`] has last returned, or an earlier one.
    pub fn revision(&self) -> u64 {
        self.revision
    }

    #[inline]
    pub fn latest_with_revision(&mut self) -> (&Snapshot, u64) {
        self.latest();
        (&self.snapshot, self.revision)
    }

    #[inline]
    pub fn latest(&mut self) -> &Snapshot {
        let revision = self.published.revision.load(Ordering::Acquire);
        if revision != self.revision {
            self.revision = revision;
            self.snapshot = self.published.snapshot();
        }
        &self.snapshot
    }
}
