//! Tenants, namespaces, topics, who may use them, and which shard holds each partition.
//! One thread writes it, through a [`Store`]. Everybody else reads immutable snapshots.

pub mod blueprint;
mod budgets;
mod change;
mod file_store;
mod permissions;
mod pools;
mod routers;
mod schemas;
mod snapshot;
mod store;
mod tenancy;

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, PoisonError, mpsc};

pub use budgets::{LimitChanges, change_limits};
pub use change::{Change, MAX_PARTITIONS, Scope};
pub use file_store::FileStore;
pub use permissions::{Grant, Grants, Right, Use, set_grant};
pub use pools::{MAX_POOLS, Pool, check_pool_name};
pub use routers::RouterRecord;
pub use schemas::SchemaUse;
pub use snapshot::{Labels, Placement, Resolved, Snapshot, Topic};
pub use store::{Store, StoreError};
pub use tenancy::{Cluster, Namespace, Tenant};

use crate::model::policy::Policies;
use crate::model::{ErrorCode, PartitionId, Refusal};
use crate::runtime::host;

/// Changes that share one sync.
const MAX_BATCH: usize = 1024;

/// Gets the catalog as it stands once the change is durable.
type Reply = Box<dyn FnOnce(Result<Arc<Snapshot>, Refusal>) + Send>;
type Watcher = Box<dyn Fn(&[PartitionId]) + Send>;

struct Published {
    snapshot: Mutex<Arc<Snapshot>>,
    revision: AtomicU64,
    watchers: Mutex<Vec<Watcher>>,
}

#[derive(Clone)]
pub struct Catalog {
    published: Arc<Published>,
    changes: mpsc::Sender<(Change, Reply)>,
}

impl Catalog {
    /// Loads the catalog and starts its writer, which ends with the last clone.
    pub fn open(
        mut store: Box<dyn Store>,
        cluster: &str,
        defaults: Policies,
    ) -> Result<Self, StoreError> {
        let (revision, items) = store.get()?;
        let mut snapshot = Snapshot::of(items)?;
        (snapshot.here, snapshot.defaults) = (cluster.into(), defaults);
        let published = Arc::new(Published {
            snapshot: Mutex::new(snapshot.into()),
            revision: revision.into(),
            watchers: Mutex::default(),
        });
        let (changes, inbox) = mpsc::channel();
        let shared = published.clone();
        std::thread::Builder::new()
            .name("catalog".into())
            .spawn(move || {
                while let Ok(first) = inbox.recv() {
                    shared.commit(
                        &mut *store,
                        std::iter::once(first).chain(inbox.try_iter()).take(MAX_BATCH),
                    );
                }
            })
            .map_err(|error| StoreError::Unavailable(format!("cannot start a thread: {error}")))?;
        Ok(Self { published, changes })
    }

    pub fn snapshot(&self) -> Arc<Snapshot> {
        self.published.snapshot()
    }

    pub fn view(&self) -> View {
        let revision = self.published.revision.load(Ordering::Acquire);
        View { published: self.published.clone(), revision, snapshot: self.snapshot() }
    }

    /// Calls `watcher` with the partitions that each change deletes, once no snapshot has them.
    pub fn watch(&self, watcher: impl Fn(&[PartitionId]) + Send + 'static) {
        self.published
            .watchers
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .push(Box::new(watcher));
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

impl Snapshot {
    pub fn of(items: store::Items) -> Result<Self, StoreError> {
        let mut snapshot = Self::default();
        // A topic is counted in its tenant's and its namespace's budgets, so it comes after them. So does a binding after its router.
        let (topics, others): (Vec<_>, Vec<_>) = items
            .into_iter()
            .partition(|(key, _)| key.starts_with("topics/") || key.starts_with("bindings/"));
        for (key, value) in others.into_iter().chain(topics) {
            snapshot.apply(&key, Some(&value), &mut Vec::new()).map_err(StoreError::Unreadable)?;
        }
        snapshot.arrange_routers();
        Ok(snapshot)
    }
}

impl Published {
    fn snapshot(&self) -> Arc<Snapshot> {
        self.snapshot.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    fn commit(&self, store: &mut dyn Store, batch: impl Iterator<Item = (Change, Reply)>) {
        let mut next = Snapshot::clone(&self.snapshot());
        let (mut writes, mut deleted, mut replies) = (Vec::new(), Vec::new(), Vec::new());
        for (change, reply) in batch {
            let outcome = change.plan(&next).map(|planned| {
                for (key, value) in &planned {
                    next.apply(key, value.as_deref(), &mut deleted)
                        .expect("a plan writes what can be read");
                }
                writes.extend(planned);
            });
            replies.push((reply, outcome));
        }
        next.arrange_routers();
        let next = Arc::new(next);
        if !writes.is_empty() {
            match store.compare_and_swap(self.revision.load(Ordering::Acquire), writes) {
                Ok(revision) => {
                    *self.snapshot.lock().unwrap_or_else(PoisonError::into_inner) = next.clone();
                    self.revision.store(revision, Ordering::Release);
                }
                Err(StoreError::Unavailable(why)) => {
                    let refusal = Refusal::new(ErrorCode::Unavailable, why);
                    return replies.into_iter().for_each(|(reply, _)| reply(Err(refusal.clone())));
                }
                Err(error) => host::exit_fatally(error),
            }
        }
        if !deleted.is_empty() {
            self.watchers
                .lock()
                .unwrap_or_else(PoisonError::into_inner)
                .iter()
                .for_each(|watcher| watcher(&deleted));
        }
        replies.into_iter().for_each(|(reply, outcome)| reply(outcome.map(|()| next.clone())));
    }
}

/// One thread's way to the latest snapshot, which takes a lock only after a change.
pub struct View {
    published: Arc<Published>,
    revision: u64,
    snapshot: Arc<Snapshot>,
}

impl View {
    pub fn latest(&mut self) -> &Snapshot {
        let revision = self.published.revision.load(Ordering::Acquire);
        if revision != self.revision {
            (self.revision, self.snapshot) = (revision, self.published.snapshot());
        }
        &self.snapshot
    }
}
