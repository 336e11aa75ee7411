//! A channel's deliveries that the client has not settled, by delivery tag.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::types::Offset;

/// Messages at consecutive offsets that were delivered under consecutive tags.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Delivered {
    pub first_tag: u64,
    pub handle: u32,
    pub generation: u64,
    pub offsets: Range<Offset>,
    pub sent_ms: u64,
}

impl Delivered {
    pub fn count(&self) -> u64 {
        self.offsets.end - self.offsets.start
    }

    fn last_tag(&self) -> u64 {
        self.first_tag + self.count() - 1
    }

    /// Removes and returns the messages whose tags are below `tag`.
    fn take_below(&mut self, tag: u64) -> Self {
        let at = self.offsets.start + (tag - self.first_tag);
        let front = Self { offsets: self.offsets.start..at, ..*self };
        (self.first_tag, self.offsets.start) = (tag, at);
        front
    }
}

/// Each run is stored under its last tag, which an ack of its first message does not change.
#[derive(Default)]
pub struct Unacked(BTreeMap<u64, Delivered>);

impl Unacked {
    pub fn insert(&mut self, run: Delivered) {
        if run.count() > 0 {
            self.0.insert(run.last_tag(), run);
        }
    }

    /// In the order in which they were sent.
    pub fn runs(&self) -> impl Iterator<Item = &Delivered> {
        self.0.values()
    }

    /// Removes the delivery with this tag, or with `is_multiple` all up to it, and passes them to `take`. A multiple of
    /// zero means all. Returns false, and removes nothing, if the tag is not among them.
    #[inline]
    pub fn remove(&mut self, tag: u64, is_multiple: bool, mut take: impl FnMut(Delivered)) -> bool {
        if is_multiple && tag == 0 {
            std::mem::take(&mut self.0).into_values().for_each(take);
            return true;
        }
        let Some((&key, run)) =
            self.0.range_mut(tag..).next().filter(|(_, run)| run.first_tag <= tag)
        else {
            return false;
        };
        let (before, named) = (run.take_below(tag), run.take_below(tag + 1));
        if key == tag {
            self.0.remove(&key);
        }
        self.insert(before);
        if is_multiple {
            self.0.extract_if(..tag, |_, _| true).for_each(|(_, run)| take(run));
        }
        take(named);
        true
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn runs_behave_as_a_set_of_tags(settled in prop::collection::vec((0u64..32, any::<bool>()), 0..20)) {
            let (mut unacked, mut model) = (Unacked::default(), BTreeSet::from_iter(1..31u64));
            for first_tag in [1, 11, 21] {
                unacked.insert(Delivered { first_tag, handle: 1, generation: 0, sent_ms: 0, offsets: 100 + first_tag..110 + first_tag });
            }
            for (tag, is_multiple) in settled {
                let mut taken = Vec::new();
                let is_known = unacked.remove(tag, is_multiple, |run| taken.extend(run.offsets.map(|offset| offset - 100)));
                let is_all = is_multiple && tag == 0;
                prop_assert_eq!(is_known, is_all || model.contains(&tag));
                let is_named = |own: &u64| is_known && (is_all || *own == tag || (is_multiple && *own < tag));
                prop_assert_eq!(taken, Vec::from_iter(model.extract_if(.., is_named)));
            }
        }
    }
}
