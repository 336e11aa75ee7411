//! Holds a cluster's latest [`OwnerTable`], which every Kafka fetch consults. Each thread keeps a
//! copy, and takes a lock only after the table has changed.

use std::cell::RefCell;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use super::members::OwnerTable;
use crate::types::lock;

/// Versions are unique in the process, because a thread has one copy for all catalogs.
static LAST_VERSION: AtomicU64 = AtomicU64::new(0);

thread_local! {
    /// Version 0 is the empty table.
    static OWN_COPY: RefCell<(u64, Arc<OwnerTable>)> = RefCell::default();
}

#[derive(Default)]
pub struct Owners {
    version: AtomicU64,
    table: Mutex<OwnerTable>,
}

impl Owners {
    pub fn get(&self) -> Arc<OwnerTable> {
        OWN_COPY.with_borrow_mut(|own| {
            if own.0 != self.version.load(Ordering::Acquire) {
                let table = lock(&self.table);
                *own = (self.version.load(Ordering::Acquire), table.clone().into());
            }
            own.1.clone()
        })
    }

    pub fn edit(&self, edit: impl FnOnce(&mut OwnerTable)) {
        let mut table = lock(&self.table);
        edit(&mut table);
        self.version.store(LAST_VERSION.fetch_add(1, Ordering::Relaxed) + 1, Ordering::Release);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_thread_sees_each_change_and_keeps_two_catalogs_apart() {
        let (first, second) = (Owners::default(), Owners::default());
        for me in 1..4 {
            let table = OwnerTable { me, ..OwnerTable::default() };
            std::thread::scope(|scope| drop(scope.spawn(|| first.edit(|shared| *shared = table))));
            assert_eq!((first.get().me, second.get().me), (me, 0));
        }
        assert!(Arc::ptr_eq(&first.get(), &first.get()));
    }
}
