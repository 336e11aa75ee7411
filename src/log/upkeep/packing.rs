//! Copying one pack beside the chores. It leaves the manifest alone: swapping the pack in is a
//! chore.

use std::rc::Rc;
use std::task::{Context, Poll};

use futures_util::FutureExt;

use super::{RETRY_MS, Upkeep, Work};
use crate::log::durable;
use crate::log::error::{LogError, count_damage};
use crate::log::manifest::{SegmentId, all_names};
use crate::log::pack::{self, Copied, CopyError};
use crate::log::store::Store;
use crate::log::writer::Writer;

pub(super) enum Packing {
    Copying(Work<Result<Copied, CopyError>>),
    Copied(Rc<Copied>),
}

impl Upkeep {
    pub(super) fn poll_packing(
        &mut self,
        cx: &mut Context<'_>,
        writer: &Writer,
        now_ms: u64,
    ) -> Result<(), LogError> {
        if writer.is_closing() {
            // The next startup deletes the partial pack.
            self.packing.take_if(|(_, packing)| matches!(packing, Packing::Copying(_)));
            return Ok(());
        }
        // A running chore may be retiring a file that the plan still names.
        if self.packing.is_none()
            && self.running.is_none()
            && self.pack_at_ms.is_none()
            && !self.is_held()
            && let Some(plan) = self.plan.as_ref().filter(|plan| !plan.sparse.is_empty())
        {
            let from: Rc<[_]> = plan.sparse.iter().map(|(id, _)| *id).collect();
            let live_bytes: u64 = plan.sparse.iter().map(|(_, live_bytes)| live_bytes).sum();
            let needed_bytes = live_bytes + live_bytes / 8 + self.options.small_segment_bytes();
            let copying = copy_or_clean_up(self.store.clone(), from.clone(), needed_bytes);
            self.packing = Some((from, Packing::Copying(copying.boxed_local())));
        }
        let Some((_, packing)) = &mut self.packing else { return Ok(()) };
        let Packing::Copying(copying) = packing else { return Ok(()) };
        match copying.poll_unpin(cx) {
            Poll::Pending => return Ok(()),
            Poll::Ready(Ok(copied)) => {
                *packing = Packing::Copied(copied.into());
                return Ok(());
            }
            Poll::Ready(Err(CopyError::Source(_, error) | CopyError::Pack(error)))
                if error.is_shortage() =>
            {
                tracing::debug!("{error}");
            }
            Poll::Ready(Err(CopyError::Source(id, error))) => {
                tracing::error!(
                    "{error}; its space cannot be reclaimed until `geminga repair` has been run"
                );
                count_damage();
                self.reclaim.damaged.insert(id);
            }
            Poll::Ready(Err(CopyError::Pack(error))) => return Err(error),
        }
        self.packing = None;
        self.plan = None;
        self.pack_at_ms = Some(now_ms + RETRY_MS);
        Ok(())
    }
}

async fn copy_or_clean_up(
    store: Rc<Store>,
    from: Rc<[SegmentId]>,
    needed_bytes: u64,
) -> Result<Copied, CopyError> {
    let names = all_names(store.manifest.borrow().next_pack());
    durable::check_free(&*store.disk, &names[2], needed_bytes).await.map_err(CopyError::Pack)?;
    let copied = pack::copy(&store, &from).await;
    if copied.is_err() {
        durable::remove(&*store.disk, names).await.map_err(CopyError::Pack)?;
    }
    copied
}
