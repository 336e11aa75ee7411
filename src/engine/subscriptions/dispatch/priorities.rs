//! Finds the waiting message with the highest priority. The waiting messages are those that the backlog would
//! redeliver, so everything else treats them as it does redeliveries.

use std::collections::BTreeMap;
use std::ops::Range;

use rangemap::{RangeMap, RangeSet};

use crate::types::Offset;

/// The priority of each unacked message that has one above zero.
pub type Priorities = RangeMap<Offset, u8>;

#[derive(Default)]
pub struct PriorityIndex {
    /// The messages that have begun to wait since the last search.
    added: RangeSet<Offset>,
    /// Every waiting message that has a priority, and some that no longer wait.
    levels: BTreeMap<u8, RangeSet<Offset>>,
}

impl PriorityIndex {
    pub fn add(&mut self, run: Range<Offset>) {
        self.added.insert(run);
    }

    /// The first run of the highest priority, unless no waiting message has a priority.
    pub fn first(
        &mut self,
        waiting: &RangeSet<Offset>,
        priorities: &Priorities,
    ) -> Option<Range<Offset>> {
        for added in std::mem::take(&mut self.added) {
            for (run, priority) in priorities.overlapping(&added) {
                self.levels.entry(*priority).or_default().insert(common(run, &added));
            }
        }
        while let Some(mut level) = self.levels.last_entry() {
            let Some(run) = level.get().first().cloned() else {
                level.remove();
                continue;
            };
            match waiting.overlapping(&run).next() {
                Some(found) => return Some(common(found, &run)),
                None => level.get_mut().remove(run),
            }
        }
        None
    }
}

fn common(one: &Range<Offset>, other: &Range<Offset>) -> Range<Offset> {
    one.start.max(other.start)..one.end.min(other.end)
}
