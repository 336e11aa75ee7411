//! The catalog's writer thread. It plans a batch of changes on the latest snapshot, stores them,
//! and publishes the next snapshot.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use super::store::{Effect, Json};
use super::{Change, Published, Reply, Snapshot, Store, StoreError, TopicChanges};
use crate::quota::Level;
use crate::runtime::host;
use crate::types::{ErrorCode, PartitionId, Refusal, lock};

/// How long a batch is retried while it keeps conflicting with other brokers' writes.
const CONTEST: Duration = Duration::from_secs(10);

type Outcomes = Vec<Result<(), Refusal>>;

/// The level whose clients and partitions a write to this key can affect. `None` if the write
/// creates a new object, or the key belongs to no level.
fn level_of(key: &str, before: &Snapshot) -> Option<Level> {
    match key.split_once('/').unwrap_or((key, "")) {
        (super::budgets::LIMITS_KEY | super::snapshot::POLICIES_KEY, _) => Some(Level::Broker),
        ("tenants", name) => before.tenant(name).ok().map(|_| Level::Tenant(name.into())),
        ("namespaces", name) => {
            name.parse().ok().filter(|name| before.namespace(name).is_ok()).map(Level::Namespace)
        }
        ("topics", name) => {
            name.parse().ok().filter(|name| before.topic(name).is_ok()).map(Level::Topic)
        }
        _ => None,
    }
}

fn effect_of(writes: &[(String, Option<Json>)], before: &Snapshot) -> Effect {
    let is_new = |key: &String| match key.split_once('/') {
        Some(("tenants" | "namespaces" | "topics", _)) => level_of(key, before).is_none(),
        Some(("users", name)) => before.user(name).is_err(),
        Some(("schemas" | "bindings" | "pools", _)) => true,
        _ => false,
    };
    let deleted = writes.iter().filter(|(_, value)| value.is_none()).count();
    let added = writes.iter().filter(|(key, value)| value.is_some() && is_new(key)).count();
    match (added, deleted) {
        (0, 0) => Effect::Changes,
        _ if added > deleted => Effect::Adds,
        _ => Effect::Deletes,
    }
}

impl Published {
    pub(super) fn commit(&self, store: &mut dyn Store, batch: Vec<(Change, Reply)>) {
        let ((mut changes, replies), began): ((Vec<_>, Vec<_>), _) =
            (batch.into_iter().unzip(), Instant::now());
        let outcomes = loop {
            let attempt =
                if store.is_shared() { changes.clone() } else { std::mem::take(&mut changes) };
            let (code, why) =
                match self.catch_up(store).and_then(|()| self.try_commit(store, attempt)) {
                    Ok(outcomes) => break outcomes,
                    Err(StoreError::Conflict) if store.is_shared() && began.elapsed() < CONTEST => {
                        continue;
                    }
                    Err(error @ StoreError::Conflict) if store.is_shared() => {
                        (ErrorCode::Unavailable, error.to_string())
                    }
                    Err(StoreError::Unavailable(why)) => (ErrorCode::Unavailable, why),
                    Err(StoreError::Unconfirmed(why)) => (ErrorCode::OutcomeUnknown, why),
                    Err(error) => host::exit_fatally(error),
                };
            break vec![Err(Refusal::new(code, why)); replies.len()];
        };
        let now = self.snapshot();
        replies
            .into_iter()
            .zip(outcomes)
            .for_each(|(reply, outcome)| reply(outcome.map(|()| now.clone())));
    }

    fn catch_up(&self, store: &mut dyn Store) -> Result<(), StoreError> {
        let known = self.revision.load(Ordering::Acquire);
        let (revision, writes) = store.changes_since(known)?;
        if revision != known {
            let (before, mut deleted) = (self.snapshot(), Vec::new());
            let mut next = Snapshot::clone(&before);
            writes
                .iter()
                .try_for_each(|(key, value)| next.apply(key, value.as_deref(), &mut deleted))
                .map_err(StoreError::Unreadable)?;
            deleted.retain(|id| next.partition(*id).is_none());
            self.publish(next, revision, &deleted);
            lock(&self.foreign).extend(writes.iter().filter_map(|(key, _)| level_of(key, &before)));
            if writes.iter().any(|(key, _)| key.starts_with("users/")) {
                self.has_foreign_users.store(true, Ordering::Release);
            }
        }
        Ok(())
    }

    fn try_commit(
        &self,
        store: &mut dyn Store,
        changes: Vec<Change>,
    ) -> Result<Outcomes, StoreError> {
        let (mut next, mut writes, mut deleted) =
            (Snapshot::clone(&self.snapshot()), Vec::new(), Vec::new());
        let (mut outcomes, mut earlier_bytes) = (Outcomes::new(), 0);
        for change in changes {
            let mut outcome = change.plan(&next);
            if let Ok(planned) = outcome.as_ref().map(Vec::as_slice)
                && !planned.is_empty()
            {
                let sizes = planned.iter().map(|(key, value)| {
                    key.len() + value.as_ref().map_or(0, |json| json.get().len()) + 10
                });
                let size_bytes = sizes.sum::<usize>() as u64;
                match store.make_room(effect_of(planned, &next), earlier_bytes, size_bytes) {
                    Ok(()) => earlier_bytes += size_bytes,
                    Err(StoreError::Unavailable(why)) => {
                        outcome = Err(Refusal::new(ErrorCode::Unavailable, why))
                    }
                    Err(error) => return Err(error),
                }
            }
            outcomes.push(outcome.map(|planned| {
                next.apply_plan(&planned, &mut deleted);
                writes.extend(planned);
            }));
        }
        if !writes.is_empty() {
            let revision = store.compare_and_swap(self.revision.load(Ordering::Acquire), writes)?;
            self.publish(next, revision, &deleted);
        }
        Ok(outcomes)
    }

    fn publish(&self, mut next: Snapshot, revision: u64, deleted: &[PartitionId]) {
        next.arrange_routers();
        let changes = TopicChanges::between(&self.snapshot(), &next, deleted).map(Arc::new);
        *lock(&self.snapshot) = Arc::new(next);
        self.revision.store(revision, Ordering::Release);
        if let Some(changes) = changes {
            lock(&self.watchers).iter().for_each(|watcher| watcher(&changes));
        }
    }
}
