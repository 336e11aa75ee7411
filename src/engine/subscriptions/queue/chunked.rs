//! Chunked messages under an expiry or a maximum length. A chunked message counts as one message,
//! and all its chunks are removed together.

use std::ops::Range;

use foldhash::HashMap;
use rangemap::RangeSet;

use super::letters;
use crate::engine::scope::SubscriptionScope;
use crate::engine::subscriptions::Subscription;
use crate::engine::subscriptions::dispatch::ChunkIndex;
use crate::format::ChunkMark;
use crate::format::dead_letter::Reason;
use crate::types::Offset;

/// The limit on unfinished messages. If it is reached, the likely cause is messages whose last
/// chunk will never arrive.
const MAX_UNFINISHED: usize = 10_000;

/// The chunks that a subscription has sifted and not yet acked.
#[derive(Default)]
pub struct SiftedChunks {
    index: ChunkIndex,
    /// Messages that were removed before their last chunk was sifted.
    unfinished: HashMap<u64, Reason>,
}

impl SiftedChunks {
    pub fn index(&self) -> &ChunkIndex {
        &self.index
    }

    /// Whether a removed message has chunks that have not been found yet.
    pub fn has_unfinished(&self) -> bool {
        !self.unfinished.is_empty()
    }

    /// Records a chunk. If its message has already been removed, returns the reason.
    pub fn add(&mut self, offset: Offset, mark: ChunkMark) -> Option<Reason> {
        let reason = self.unfinished.remove(&mark.message).filter(|_| !mark.is_first);
        match reason {
            Some(reason) if !mark.is_last => _ = self.unfinished.insert(mark.message, reason),
            Some(_) => {}
            None => self.index.insert(offset, mark),
        }
        reason
    }

    pub fn remove(&mut self, range: &Range<Offset>) {
        self.index.remove(range);
    }

    /// Extends `offsets` with the other chunks of the same messages, and arranges for chunks that
    /// are still to come to be removed too.
    fn give_up(&mut self, offsets: &mut RangeSet<Offset>, reason: Reason) {
        self.index.complete(offsets);
        if self.unfinished.len() >= MAX_UNFINISHED {
            self.unfinished.clear();
        }
        for mark in offsets.iter().flat_map(|run| self.index.marks_in(run)) {
            match mark.is_last {
                true => self.unfinished.remove(&mark.message),
                false => self.unfinished.insert(mark.message, reason),
            };
        }
    }
}

impl Subscription {
    /// The offsets that must not be removed, because a consumer holds them or another chunk of the
    /// same message, or because an open transaction has acked them. The result covers at least `range`.
    pub fn in_hand(&self, range: &Range<Offset>) -> RangeSet<Offset> {
        let mut held = self.held_with_chunks(range);
        let pending = self.cursor.pending().into_iter();
        held.extend(pending.flat_map(|pending| pending.all().overlapping(range).cloned()));
        held
    }

    fn held_with_chunks(&self, range: &Range<Offset>) -> RangeSet<Offset> {
        let Some(live) = &self.dispatcher else { return RangeSet::new() };
        let index =
            self.policy_state.as_ref().map(|policy_state| policy_state.sifting.chunks.index());
        let Some(index) = index.filter(|index| !index.is_empty()) else {
            return live.held_in(range);
        };
        let mut held = live.held_in(&(0..Offset::MAX));
        index.complete(&mut held);
        held
    }
}

/// Like [`letters::dead_letter`], but includes every chunk of each message.
pub fn dead_letter_whole(
    scope: &mut SubscriptionScope,
    mut runs: Vec<Range<Offset>>,
    reason: Reason,
) {
    if let Some(state) = scope.policy_state().filter(|one| !one.sifting.chunks.index.is_empty()) {
        let mut whole = RangeSet::from_iter(runs);
        state.sifting.chunks.give_up(&mut whole, reason);
        runs = Vec::from_iter(whole);
    }
    letters::dead_letter(scope, &runs, reason);
}
