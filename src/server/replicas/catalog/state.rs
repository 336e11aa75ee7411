//! The catalog as a replicated state machine: keys with JSON values, under one revision.
//!
//! A record takes effect only at the revision that it names. So a writer may send its record
//! through any leader, any number of times, and learns the outcome from its own replica.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

use crate::catalog::{Items, Writes, apply_writes, is_dependent};
use crate::log::{RecordView, Replay};
use crate::types::{Offset, TrackId};

#[derive(Serialize, Deserialize)]
pub struct Transaction {
    /// The revision on which the writes were planned.
    pub revision: u64,
    /// Random, so that the writer can recognize its own record.
    pub writer: u64,
    pub writes: Writes,
}

#[derive(Serialize, Deserialize)]
struct Checkpoint<T> {
    revision: u64,
    items: T,
}

/// What has taken the catalog to `revision`.
pub struct Applied {
    pub revision: u64,
    /// `None` for the difference that a snapshot has made.
    pub writer: Option<u64>,
    pub writes: Writes,
}

#[derive(Default)]
pub struct CatalogState {
    pub revision: u64,
    pub items: Items,
    /// The revision that the replay has reached. It is behind `revision` only while a new replica
    /// goes over what a lost one had applied.
    replayed: u64,
    /// The changes that the catalog's thread has yet to take, once it has read `items`.
    pub unread: Option<VecDeque<Applied>>,
}

/// The writes that turn `old` into `new`, in an order in which no key lacks what it depends on. A
/// dependent key that has changed is removed first, since it may now be another topic of that name.
fn difference(old: &Items, new: &Items) -> Writes {
    let is_in = |items: &Items, key: &str, text: &str| {
        items.get(key).is_some_and(|value| value.get() == text)
    };
    let stale = old.iter().filter(|(key, value)| !is_in(new, key, value.get())).map(|(key, _)| key);
    let (first, last): (Vec<_>, Vec<_>) = stale.partition(|key| is_dependent(key));
    let fresh = new.iter().filter(|(key, value)| !is_in(old, key, value.get()));
    let (later, earlier): (Vec<_>, Vec<_>) = fresh.partition(|(key, _)| is_dependent(key));
    let puts =
        earlier.into_iter().chain(later).map(|(key, value)| (key.clone(), Some(value.clone())));
    let last = last.into_iter().filter(|key| !new.contains_key(*key));
    let removal = |key: &String| (key.clone(), None);
    first.into_iter().map(removal).chain(puts).chain(last.map(removal)).collect()
}

impl CatalogState {
    pub fn encode(revision: u64, items: &Items) -> Vec<u8> {
        serde_json::to_vec(&Checkpoint { revision, items })
            .expect("strings and JSON values serialise")
    }

    /// The checkpoint of the records that have been replayed, unless the state is ahead of them.
    pub fn checkpoint(&self) -> Option<Vec<u8>> {
        (self.replayed == self.revision).then(|| Self::encode(self.revision, &self.items))
    }
}

impl Replay for CatalogState {
    fn restore(&mut self, checkpoint: &[u8]) -> Result<(), String> {
        if checkpoint.is_empty() {
            self.replayed = 0;
            return Ok(());
        }
        let Checkpoint::<Items> { revision, items } =
            serde_json::from_slice(checkpoint).map_err(|error| error.to_string())?;
        self.replayed = revision;
        if revision > self.revision {
            if let Some(unread) = &mut self.unread {
                unread.push_back(Applied {
                    revision,
                    writer: None,
                    writes: difference(&self.items, &items),
                });
            }
            (self.revision, self.items) = (revision, items);
        }
        Ok(())
    }

    fn apply(&mut self, record: RecordView<'_>) -> Result<(), String> {
        let RecordView::State(bytes) = record else { return Ok(()) };
        let Transaction { revision, writer, writes } =
            serde_json::from_slice(bytes).map_err(|error| error.to_string())?;
        self.replayed += u64::from(revision == self.replayed);
        if self.replayed > self.revision {
            self.revision = self.replayed;
            if let Some(unread) = &mut self.unread {
                unread.push_back(Applied {
                    revision: self.revision,
                    writer: Some(writer),
                    writes: writes.clone(),
                });
            }
            apply_writes(&mut self.items, writes);
        }
        Ok(())
    }

    fn tracks(&mut self) -> Result<Vec<(TrackId, Offset)>, String> {
        Ok(Vec::new())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::catalog::put;

    fn apply(state: &mut CatalogState, revision: u64, key: &str, value: u64) {
        let record = Transaction { revision, writer: value, writes: vec![put(key.into(), value)] };
        state.apply(RecordView::State(&serde_json::to_vec(&record).unwrap())).unwrap();
    }

    #[test]
    fn a_record_takes_effect_once_and_only_at_its_revision() {
        let mut state = CatalogState::default();
        for (revision, value) in [(0, 1), (0, 1), (0, 2), (1, 3), (5, 4)] {
            apply(&mut state, revision, "key", value);
        }
        assert_eq!((state.revision, state.items["key"].get()), (2, "3"));
    }

    #[test]
    fn a_snapshot_is_passed_on_as_its_difference_and_an_older_one_changes_nothing() {
        let mut state = CatalogState::default();
        apply(&mut state, 0, "topics/a", 1);
        let older = state.checkpoint().unwrap();
        apply(&mut state, 1, "tenants/gone", 1);
        state.unread = Some(VecDeque::new());

        state.restore(&older).unwrap();
        assert!(state.checkpoint().is_none());
        apply(&mut state, 1, "tenants/gone", 1);
        assert!(state.checkpoint().is_some() && state.unread.as_ref().unwrap().is_empty());

        let mut newer = Items::new();
        apply_writes(&mut newer, vec![put("topics/a".into(), 2), put("tenants/new".into(), 2)]);
        state.restore(&CatalogState::encode(9, &newer)).unwrap();
        let writes = &state.unread.as_ref().unwrap()[0].writes;
        let order =
            Vec::from_iter(writes.iter().map(|(key, value)| (key.as_str(), value.is_some())));
        let expected = [
            ("topics/a", false),
            ("tenants/new", true),
            ("topics/a", true),
            ("tenants/gone", false),
        ];
        assert_eq!((state.revision, &order[..]), (9, &expected[..]));
    }
}
