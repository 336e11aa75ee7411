//! The order of the steps that move a partition to another shard. The swap in the catalog commits
//! the move. Until then the move can be aborted, and a crash aborts it.

use futures_util::future::{join, try_join};

use crate::engine::{EventKind, MoveStep};
use crate::types::{Offset, Refusal};

/// A pass that copies no more than this is the last before clients are closed.
const CAUGHT_UP_BYTES: u64 = 4 << 20;
/// If producers outrun the copy, they are blocked after this many passes until the copy is
/// complete.
const MAX_PASSES: usize = 5;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    Source,
    Target,
}

/// What a move needs of the broker.
pub trait Shards {
    fn step(&self, side: Side, step: MoveStep) -> impl Future<Output = Result<EventKind, Refusal>>;

    /// Points the catalog at the target, and returns the catalog's count of moves. After an error
    /// the catalog still names the source.
    fn swap(&self) -> impl Future<Output = Result<u64, Refusal>>;

    /// Reports that `size_bytes` more bytes have been copied.
    fn report(&self, size_bytes: u64);
}

pub async fn move_partition(shards: &impl Shards) -> Result<(), Refusal> {
    let moves = match hand_over(shards).await {
        Ok(moves) => moves,
        Err(refusal) => {
            // These fail only if the partition has been deleted or the broker is stopping.
            _ = shards.step(Side::Source, MoveStep::Thaw).await;
            _ = shards.step(Side::Target, MoveStep::Drop).await;
            return Err(refusal);
        }
    };
    // Both shards must refuse an older catalog before the source's copy is deleted.
    let commit = |side| shards.step(side, MoveStep::Commit(moves));
    try_join(commit(Side::Target), commit(Side::Source)).await?;
    shards.step(Side::Source, MoveStep::Drop).await.map(drop)
}

async fn hand_over(shards: &impl Shards) -> Result<u64, Refusal> {
    shards.step(Side::Source, MoveStep::Pin).await?;
    copy(shards, true, &mut 0).await?;
    let mut offset = 0;
    for _ in 0..MAX_PASSES {
        if copy(shards, false, &mut offset).await? <= CAUGHT_UP_BYTES {
            break;
        }
    }
    let EventKind::Frozen(state) = shards.step(Side::Source, MoveStep::Freeze).await? else {
        unreachable!("Freeze is answered with the state")
    };
    copy(shards, false, &mut offset).await?;
    shards.step(Side::Target, MoveStep::Adopt { state, is_same_process: true }).await?;
    shards.swap().await
}

/// Copies a track from `offset` to its current end, overlapping reads and writes. Returns the bytes
/// copied.
async fn copy(shards: &impl Shards, compacted: bool, offset: &mut Offset) -> Result<u64, Refusal> {
    let (mut read, mut goal, mut copied_bytes) = (Vec::new(), Offset::MAX, 0);
    while *offset < goal || !read.is_empty() {
        let to_write = std::mem::take(&mut read);
        let write = async {
            if to_write.is_empty() {
                Ok(EventKind::Done)
            } else {
                shards.step(Side::Target, MoveStep::Import(to_write)).await
            }
        };
        let next = async {
            if *offset < goal {
                shards.step(Side::Source, MoveStep::Export { compacted, offset: *offset }).await
            } else {
                Ok(EventKind::Done)
            }
        };
        let (written, next) = join(write, next).await;
        if let EventKind::Exported { entries, end } = written.and(next)? {
            let size_bytes = entries.iter().map(|entry| entry.body.len() as u64).sum();
            shards.report(size_bytes);
            *offset = entries.last().map_or(end, |last| last.header.offsets().end);
            goal = goal.min(end);
            read = entries;
            copied_bytes += size_bytes;
        }
    }
    Ok(copied_bytes)
}
