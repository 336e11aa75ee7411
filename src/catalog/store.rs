//! The interface to the catalog's storage: keys with JSON values, under one revision.

use std::collections::BTreeMap;

use serde::Serialize;
use serde_json::value::RawValue;

/// Keys to set, or with `None` to remove, in order.
pub type Writes = Vec<(String, Option<Json>)>;
pub type Items = BTreeMap<String, Json>;
/// A value kept as JSON text, which takes a tenth of the memory of a parsed tree.
pub type Json = Box<RawValue>;

pub fn put(key: String, value: impl Serialize) -> (String, Option<Json>) {
    (key, Some(serde_json::value::to_raw_value(&value).expect("catalog records serialise")))
}

pub fn apply_writes(items: &mut Items, writes: Writes) {
    for (key, value) in writes {
        match value {
            Some(value) => items.insert(key, value),
            None => items.remove(&key),
        };
    }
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
    /// The write may or may not be durable, and [`Store::changes_since`] will later reveal which.
    #[error("{0}")]
    Unconfirmed(String),
    #[error("the catalog was changed by another writer")]
    Conflict,
}

/// What a change does to the size of the catalog.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    Adds,
    Changes,
    Deletes,
}

pub trait Store: Send {
    /// Refuses a change that does not fit in the store, or that would leave no room for deletions.
    /// The change takes `size_bytes`, and shares a transaction with `earlier_bytes` of other
    /// changes.
    fn make_room(
        &mut self,
        _: Effect,
        _earlier_bytes: u64,
        _size_bytes: u64,
    ) -> Result<(), StoreError> {
        Ok(())
    }

    /// The revision, which is 0 for a new store, and every key.
    fn get(&mut self) -> Result<(u64, Items), StoreError>;

    /// Makes all of `writes` durable or none, if the store is still at `revision`. Returns the new
    /// one.
    fn compare_and_swap(&mut self, revision: u64, writes: Writes) -> Result<u64, StoreError>;

    /// Whether other brokers also write to the store.
    fn is_shared(&self) -> bool {
        false
    }

    /// Other brokers' writes since the last call of any method, and the resulting revision.
    fn changes_since(&mut self, revision: u64) -> Result<(u64, Writes), StoreError> {
        Ok((revision, Writes::new()))
    }
}

/// Whether the key depends on other keys, so that it must be added after them and removed before
/// them. A topic counts toward its tenant's and namespace's budgets, and a binding belongs to its
/// router.
pub fn is_dependent(key: &str) -> bool {
    key.starts_with("topics/") || key.starts_with("bindings/")
}
