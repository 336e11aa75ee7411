//! What the catalog needs of the place that keeps it: keys with JSON values, under one revision.

use std::collections::BTreeMap;

use serde::Serialize;
use serde_json::value::RawValue;

/// Keys to set, or with `None` to remove, in order.
pub type Writes = Vec<(String, Option<Json>)>;
pub type Items = BTreeMap<String, Json>;
/// A value as its text, which takes a tenth of the memory of its tree.
pub type Json = Box<RawValue>;

pub(super) fn put(key: String, value: impl Serialize) -> (String, Option<Json>) {
    (key, Some(serde_json::value::to_raw_value(&value).expect("catalog records serialise")))
}

#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    /// Nothing was changed, and a later try may work.
    #[error("{0}")]
    Unavailable(String),
    /// The store is damaged, or is of a newer format.
    #[error("{0}")]
    Unreadable(String),
    /// The write may or may not be durable.
    #[error("{0}")]
    OutcomeUnknown(String),
    /// The same, of a store that [`Store::changes_since`] will later settle it for.
    #[error("{0}")]
    Unconfirmed(String),
    #[error("the catalog was changed by another writer")]
    Conflict,
}

pub trait Store: Send {
    /// The revision, which is 0 for a new store, and every key.
    fn get(&mut self) -> Result<(u64, Items), StoreError>;

    /// Makes all of `writes` durable or none, if the store is still at `revision`. Returns the new one.
    fn compare_and_swap(&mut self, revision: u64, writes: Writes) -> Result<u64, StoreError>;

    /// Whether it has other writers.
    fn is_shared(&self) -> bool {
        false
    }

    /// What those have written since the last call of any kind, and the revision that this leads to.
    fn changes_since(&mut self, revision: u64) -> Result<(u64, Writes), StoreError> {
        Ok((revision, Writes::new()))
    }
}

/// A topic is counted in its tenant's and its namespace's budgets, so it is added after them and removed before.
/// So is a binding, with its router.
pub fn is_dependent(key: &str) -> bool {
    key.starts_with("topics/") || key.starts_with("bindings/")
}
