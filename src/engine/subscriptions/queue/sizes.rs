//! The sizes of a subscription's unacked messages, for a maximum length in bytes. They are not stored, so a backlog is
//! read once more after a restart.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::types::Offset;

/// Past this many blocks, a block takes messages of any size, up to one part in `COARSE_PARTS` of the total.
const MAX_EXACT_BLOCKS: usize = 4096;
const COARSE_PARTS: u64 = 1024;

/// Consecutive messages that count as equally large.
#[derive(Clone, Copy)]
struct Block {
    start: Offset,
    /// The size of all the messages that were added before the block, even if they have been removed.
    earlier_bytes: u64,
    size_bytes: u64,
}

impl Block {
    /// The part of a block that ends at `end` that lies in `range`.
    fn part(self, end: Offset, range: &Range<Offset>) -> Self {
        let below = |offset: Offset| {
            let count = offset.clamp(self.start, end) - self.start;
            (u128::from(self.size_bytes) * u128::from(count) / u128::from(end - self.start)) as u64
        };
        Self {
            start: range.start.max(self.start),
            earlier_bytes: self.earlier_bytes + below(range.start),
            size_bytes: below(range.end) - below(range.start),
        }
    }
}

#[derive(Default)]
pub struct MessageSizes {
    /// By the offset at which each block ends.
    blocks: BTreeMap<Offset, Block>,
    /// Every unacked message below this offset has been added.
    end: Offset,
    added_bytes: u64,
    total_bytes: u64,
}

impl MessageSizes {
    pub fn end(&self) -> Offset {
        self.end
    }

    pub fn total_bytes(&self) -> u64 {
        self.total_bytes
    }

    /// Leaves out the offsets below `end` that have not been added.
    pub fn skip_to(&mut self, end: Offset) {
        self.end = self.end.max(end);
    }

    /// Adds the message at [`MessageSizes::end`].
    pub fn push(&mut self, size_bytes: u64) {
        let is_coarse = self.blocks.len() > MAX_EXACT_BLOCKS;
        let joins = |block: &Block| {
            let count = self.end - block.start;
            block.earlier_bytes + block.size_bytes == self.added_bytes
                && (block.size_bytes == count * size_bytes
                    || (is_coarse
                        && block.size_bytes + size_bytes <= self.total_bytes / COARSE_PARTS))
        };
        let last =
            self.blocks.last_entry().filter(|last| *last.key() == self.end && joins(last.get()));
        let new = Block { start: self.end, earlier_bytes: self.added_bytes, size_bytes: 0 };
        let block = last.map_or(new, |last| last.remove());
        self.end += 1;
        self.blocks.insert(self.end, Block { size_bytes: block.size_bytes + size_bytes, ..block });
        self.added_bytes += size_bytes;
        self.total_bytes += size_bytes;
    }

    fn overlapping(&self, range: Range<Offset>) -> impl Iterator<Item = (Offset, Block)> {
        let later =
            self.blocks.range(range.start.saturating_add(1)..).map(|(end, block)| (*end, *block));
        later.take_while(move |(_, block)| block.start < range.end && !range.is_empty())
    }

    pub fn remove(&mut self, range: &Range<Offset>) {
        for (end, block) in Vec::from_iter(self.overlapping(range.clone())) {
            self.blocks.remove(&end);
            self.total_bytes -= block.part(end, range).size_bytes;
            for rest in [block.start..range.start, range.end..end] {
                if !rest.is_empty() {
                    self.blocks.insert(rest.end, block.part(end, &rest));
                }
            }
        }
    }

    /// The size of a run of messages of which none has been removed.
    pub fn bytes_in(&self, run: &Range<Offset>) -> u64 {
        let first = self.overlapping(run.clone()).next();
        let last = self.overlapping(run.end.saturating_sub(1)..run.end).next();
        let last = last.or_else(|| {
            self.blocks.range(..=run.end).next_back().map(|(end, block)| (*end, *block))
        });
        let Some(((first_end, first), (last_end, last))) = first.zip(last) else { return 0 };
        let (first, last) = (first.part(first_end, run), last.part(last_end, run));
        last.earlier_bytes + last.size_bytes - first.earlier_bytes
    }

    /// The end of the shortest prefix of `run` that has at least `size_bytes`, or else of the run.
    pub fn prefix_end(&self, run: &Range<Offset>, size_bytes: u64) -> Offset {
        let (mut low, mut high) = (run.start, run.end);
        while low < high {
            let middle = low + (high - low) / 2;
            if self.bytes_in(&(run.start..middle)) >= size_bytes {
                high = middle
            } else {
                low = middle + 1
            }
        }
        low
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_match_a_list_of_messages() {
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (mut sizes, mut model) = (MessageSizes::default(), Vec::<Option<u64>>::new());
            for _ in 0..100 {
                let start = random.usize(..=model.len());
                let length =
                    model[start..].iter().take(random.usize(..9)).map_while(|size| *size).count();
                let (run, part) =
                    (start as u64..(start + length) as u64, &mut model[start..start + length]);
                assert_eq!(sizes.bytes_in(&run), part.iter().flatten().sum::<u64>(), "seed {seed}");
                let end = sizes.prefix_end(&run, 3);
                assert!(sizes.bytes_in(&(run.start..end)) >= 3 || end == run.end, "seed {seed}");
                assert!(
                    end == run.start || sizes.bytes_in(&(run.start..end - 1)) < 3,
                    "seed {seed}"
                );
                if random.u8(..4) == 0 {
                    part.fill(None);
                    sizes.remove(&run);
                } else {
                    model.push(Some(random.u64(..3)));
                    sizes.push(model[model.len() - 1].unwrap());
                }
                assert_eq!(sizes.total_bytes(), model.iter().flatten().sum::<u64>(), "seed {seed}");
            }
        }
    }

    #[test]
    fn a_long_backlog_takes_few_blocks_and_its_total_stays_exact() {
        let mut sizes = MessageSizes::default();
        (0..200_000).for_each(|offset| sizes.push(offset % 2 * 100));
        assert!(sizes.blocks.len() < 3 * MAX_EXACT_BLOCKS);
        assert_eq!(sizes.total_bytes(), 10_000_000);
        sizes.push(1_000_000);
        sizes.push(1);
        assert_eq!(sizes.bytes_in(&(200_000..200_001)), 1_000_000);
        (0..200_002).step_by(7).for_each(|start| sizes.remove(&(start..start + 7)));
        assert_eq!((sizes.total_bytes(), sizes.blocks.len()), (0, 0));
    }
}
