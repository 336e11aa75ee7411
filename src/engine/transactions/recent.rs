//! A map that keeps only its newest entries.

use std::collections::VecDeque;
use std::hash::Hash;

use foldhash::HashMap;

pub struct Recent<K, V, const MOST: usize> {
    values: HashMap<K, V>,
    order: VecDeque<K>,
}

impl<K, V, const MOST: usize> Default for Recent<K, V, MOST> {
    fn default() -> Self {
        Self { values: HashMap::default(), order: VecDeque::new() }
    }
}

impl<K: Copy + Eq + Hash, V: Copy, const MOST: usize> Recent<K, V, MOST> {
    pub fn get(&self, key: K) -> Option<V> {
        self.values.get(&key).copied()
    }

    pub fn count(&self) -> usize {
        self.order.len()
    }

    pub fn insert(&mut self, key: K, value: V) {
        if self.values.insert(key, value).is_none() {
            self.order.push_back(key);
        }
        if self.order.len() > MOST {
            self.order.pop_front().and_then(|oldest| self.values.remove(&oldest));
        }
    }

    /// Oldest first.
    pub fn iter(&self) -> impl Iterator<Item = (K, V)> {
        self.order.iter().map(|key| (*key, self.values[key]))
    }
}
