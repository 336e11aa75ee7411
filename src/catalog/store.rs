//! What the catalog needs of the place that keeps it: keys with JSON values, under one revision.

use std::collections::BTreeMap;

use serde_json::value::RawValue;

/// Keys to set, or with `None` to remove, in order.
pub type Writes = Vec<(String, Option<Json>)>;
pub type Items = BTreeMap<String, Json>;
/// A value as its text, which takes a tenth of the memory of its tree.
pub type Json = Box<RawValue>;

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
    #[error("the catalog was changed by another writer")]
    Conflict,
}

pub trait Store: Send {
    /// The revision, which is 0 for a new store, and every key.
    fn get(&mut self) -> Result<(u64, Items), StoreError>;

    /// Makes all of `writes` durable or none, if the store is still at `revision`. Returns the new one.
    fn compare_and_swap(&mut self, revision: u64, writes: Writes) -> Result<u64, StoreError>;
}
