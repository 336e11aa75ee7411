//! Offloads to tiered storage the files that recovery does not need to read, one at a time and
//! oldest first.

use std::collections::{BTreeSet, VecDeque};
use std::task::{Context, Poll};

use futures_util::FutureExt;

use super::manifest::{SegmentId, data_name, is_pack};
use super::store::Store;
use crate::runtime::{IoFuture, Medium};

const LOOK_EVERY_MS: u64 = 2000;

#[derive(Default)]
pub struct Tiering {
    moving: Option<(SegmentId, IoFuture<bool>)>,
    to_offer: VecDeque<SegmentId>,
    away: BTreeSet<SegmentId>,
    look_at_ms: Option<u64>,
    has_failed: bool,
}

impl Tiering {
    /// Whether the file is being offloaded, in which case it must not be reclaimed.
    pub fn is_moving(&self, id: SegmentId) -> bool {
        self.moving.as_ref().is_some_and(|(moving, _)| *moving == id)
    }

    pub fn is_idle(&self) -> bool {
        self.moving.is_none()
    }

    /// Offers no more files. The file that is being offloaded is finished.
    pub fn stop(&mut self) {
        self.to_offer.clear();
        self.look_at_ms = Some(u64::MAX);
    }

    pub fn deadline_ms(&self) -> Option<u64> {
        self.look_at_ms.filter(|_| self.moving.is_none())
    }

    /// Advances offloading. Segments from `replay_start` on stay local, because recovery reads
    /// them.
    pub fn poll(
        &mut self,
        cx: &mut Context<'_>,
        store: &Store,
        replay_start: SegmentId,
        now_ms: u64,
    ) {
        if store.disk.medium() != Medium::Tiered {
            return;
        }
        if self.moving.is_none() && self.look_at_ms.is_none_or(|at_ms| at_ms <= now_ms) {
            let index = store.index.borrow();
            self.away.retain(|id| index.usage().contains_key(id));
            let wanted = index.usage().iter().filter(|(id, usage)| {
                usage.live_bytes > 0 && (is_pack(**id) || **id < replay_start)
            });
            self.to_offer =
                wanted.map(|(id, _)| *id).filter(|id| !self.away.contains(id)).collect();
            self.look_at_ms = Some(now_ms + LOOK_EVERY_MS);
        }
        loop {
            self.moving = self.moving.take().or_else(|| {
                std::iter::from_fn(|| self.to_offer.pop_front()).find_map(|id| {
                    let segment = store.segment(id).ok()?;
                    Some((id, store.disk.offload(&data_name(segment.file), segment.sealed_bytes?)))
                })
            });
            let Some((id, Poll::Ready(outcome))) =
                self.moving.as_mut().map(|(id, work)| (*id, work.poll_unpin(cx)))
            else {
                return;
            };
            let had_failed = std::mem::replace(&mut self.has_failed, outcome.is_err());
            self.moving = None;
            self.look_at_ms = Some(now_ms + LOOK_EVERY_MS);
            match outcome {
                Ok(true) => {
                    self.away.insert(id);
                    store.close(id);
                }
                Ok(false) => self.to_offer.retain(|other| is_pack(*other) != is_pack(id)),
                Err(error) => {
                    if !had_failed {
                        tracing::warn!(
                            "old data stays in {} for now: {error}",
                            store.disk.path("").display()
                        );
                    }
                    self.to_offer.clear();
                }
            }
        }
    }
}
