//! Chooses the sealed files to reclaim: files with no live entries, and files worth copying to a
//! pack.
//!
//! A file is copied once it is mostly dead, so the disk holds under twice the live bytes, and a
//! byte that is copied frees about another.

use std::collections::{BTreeMap, BTreeSet};

use super::LogOptions;
use super::index::Usage;
use super::manifest::{SegmentId, is_pack};
use super::store::{MAX_OPEN_FILES, Store};

/// Small packs are merged once there are this many, so that the number of packs grows with the data
/// and not with time.
const MAX_SMALL_PACKS: usize = 8;
/// The maximum number of source files for one pack. A pack is copied track by track, so all sources
/// and their indexes must stay open.
const MAX_SOURCES: usize = MAX_OPEN_FILES / 3;

#[derive(Default)]
pub struct Reclaim {
    /// When each file became mostly dead. Copying waits, because a file that a consumer is working
    /// through soon becomes fully dead.
    sparse_since_ms: BTreeMap<SegmentId, u64>,
    /// Files that could not be read. They stay until nothing in them is live.
    pub damaged: BTreeSet<SegmentId>,
}

#[derive(Default)]
pub struct Plan {
    pub dead: Vec<SegmentId>,
    /// The files to copy to the next pack, each with its live bytes.
    pub sparse: Vec<(SegmentId, u64)>,
    /// Whether a segment could be reclaimed but is still needed for replay from a checkpoint.
    pub waits_for_checkpoint: bool,
    /// The last segment that could be reclaimed but is still part of the Raft log.
    pub waits_for_purge: Option<SegmentId>,
    /// When the plan must be recomputed, even if nothing else changes.
    pub review_at_ms: Option<u64>,
}

impl Reclaim {
    /// Decides what to reclaim. Segments from `replay_start` on are needed by a checkpoint, and
    /// those from `raft_start` on by Raft. With `is_full`, mostly dead files are copied without
    /// waiting for `settle_ms`.
    pub fn plan(
        &mut self,
        store: &Store,
        options: LogOptions,
        (replay_start, raft_start): (SegmentId, SegmentId),
        is_full: bool,
        now_ms: u64,
    ) -> Plan {
        let (index, manifest) = (store.index.borrow(), store.manifest.borrow());
        let (mut plan, mut small, mut sparse_since_ms) =
            (Plan::default(), Vec::new(), BTreeMap::new());
        for (&id, &Usage { live_bytes, written_bytes }) in
            index.usage().iter().filter(|(id, _)| !index.is_open(**id))
        {
            // A pack's padding would be there again in its copy.
            let size_bytes =
                if is_pack(id) { written_bytes } else { manifest.segments[&id].allocated_bytes };
            if live_bytes > 0 {
                if self.damaged.contains(&id) {
                    continue;
                }
                // A little over half, which leaves room for the indexes within twice the live
                // bytes.
                if live_bytes * 16 >= size_bytes * 9 {
                    small.extend(
                        (is_pack(id) && size_bytes < options.segment_bytes / 16)
                            .then_some((id, live_bytes)),
                    );
                    continue;
                }
                let since_ms = *sparse_since_ms
                    .entry(id)
                    .or_insert(*self.sparse_since_ms.get(&id).unwrap_or(&now_ms));
                let due_ms = since_ms + options.settle_ms;
                if now_ms < due_ms && !is_full {
                    plan.review_at_ms =
                        Some(plan.review_at_ms.map_or(due_ms, |at_ms| at_ms.min(due_ms)));
                    continue;
                }
            }
            match live_bytes {
                _ if !is_pack(id) && id >= replay_start => plan.waits_for_checkpoint = true,
                _ if !is_pack(id) && id >= raft_start => plan.waits_for_purge = Some(id),
                0 => plan.dead.push(id),
                _ => plan.sparse.push((id, live_bytes)),
            }
        }
        self.sparse_since_ms = sparse_since_ms;
        if small.len() >= MAX_SMALL_PACKS && !is_full {
            plan.sparse.append(&mut small);
        }

        // Copy the emptiest files first. On a full disk, a pack must fit in what is left of the
        // reserve.
        plan.sparse.sort_by_key(|(_, live_bytes)| *live_bytes);
        let most_bytes = if is_full { options.segment_bytes / 8 } else { options.segment_bytes };
        let mut total_bytes = 0;
        let fitting = plan.sparse.iter().take(MAX_SOURCES).take_while(|(_, live_bytes)| {
            total_bytes += live_bytes;
            total_bytes <= most_bytes
        });
        let count = fitting.count().max(1);
        plan.sparse.truncate(count);
        plan
    }
}
