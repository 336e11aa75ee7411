//! Schedules background maintenance (chores) off the commit path. Chores that change the manifest
//! run one at a time, and one pack may be copied concurrently. While a checkpoint is saved, only
//! space is allocated.
//!
//! | The disk has | So |
//! |---|---|
//! | Room | The next segment is made early, and a reserve is held |
//! | No room for that segment | Entries go on into the open one, and it is tried again every second |
//! | No room for an entry, for a reserve that covers a state which has grown, or for any other chore | It is full: entries are refused, most of the reserve and the spare files are removed, and state goes on into small segments |
//! | No room for those either, since others have taken it | The rest of the reserve is removed |
//! | Room for the reserve and a segment again | It is no longer full |

mod checkpoints;
mod packing;

use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll};

use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;

use super::checkpoint::{self, Draft, Mark};
use super::error::LogError;
use super::manifest::{SegmentId, data_name, is_pack};
use super::reclaim::{Plan, Reclaim};
use super::store::Store;
use super::tiering::Tiering;
use super::writer::{End, OpenSegment, Writer};
use super::{LogOptions, StateChange, chores, durable, sealing};

use checkpoints::Checkpoints;
use packing::Packing;

/// How many files are kept for recycling. Overwriting a file is faster than writing a new file.
const MAX_SPARE_FILES: usize = 2;
/// How many files one chore deletes, limited so that preparing the next segment does not wait long.
const REMOVALS_AT_ONCE: usize = 4;
const RETRY_MS: u64 = 1000;

enum Outcome {
    Provided { reserve_bytes: u64, next: Option<OpenSegment> },
    Prepared(OpenSegment),
    Released(Reserve),
    Sealed,
    Checkpointed { slot: usize, mark: Mark },
    Swapped,
    Cut { end: End, epoch: u64, reopened: Option<OpenSegment> },
    Tidied,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    /// Allocates space for entries. Fails for as long as the disk is full.
    Provide,
    /// Allocates space on a full disk, for entries that will free more space.
    Spare,
    /// Removes files that hold data from the manifest.
    GiveUp,
    /// Saves a checkpoint. This can need far more space than other chores, which must not wait for
    /// it to fit.
    Checkpoint,
    Other,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Reserve {
    Gone,
    Ballast,
    /// The reserve is held at this size, which is zero until it is first allocated.
    Held(u64),
}

type Work<T> = LocalBoxFuture<'static, T>;
type Chore = (Kind, Work<Result<Outcome, LogError>>);

fn chore(work: impl Future<Output = Result<Outcome, LogError>> + 'static) -> Option<Chore> {
    Some((Kind::Other, work.boxed_local()))
}

/// Polls a chore, and takes it if it has ended.
fn poll_chore(
    chore: &mut Option<Chore>,
    cx: &mut Context<'_>,
) -> Option<(Kind, Result<Outcome, LogError>)> {
    let Poll::Ready(outcome) = chore.as_mut()?.1.poll_unpin(cx) else { return None };
    Some((chore.take()?.0, outcome))
}

pub struct Upkeep {
    options: LogOptions,
    store: Rc<Store>,
    running: Option<Chore>,
    /// The checkpoint that is being saved. A large one takes longer than a segment takes to fill.
    saving: Option<Chore>,
    /// When to retry after running out of space or file descriptors. The four fields are for
    /// allocating space, packing, saving a checkpoint, and all other chores.
    provide_at_ms: Option<u64>,
    pack_at_ms: Option<u64>,
    checkpoint_at_ms: Option<u64>,
    retry_at_ms: Option<u64>,
    is_full: bool,
    /// Whether the last allocation failed for lack of file descriptors, which says nothing about
    /// disk space.
    lacks_descriptors: bool,
    reserve: Reserve,
    /// Whether a chore ran out of space when only the ballast, the last part of the reserve, was
    /// still held.
    needs_ballast: bool,
    pub has_denied: bool,

    checkpoints: Checkpoints,
    /// Whether a caller is waiting for the reserve to cover the state's growth.
    awaits_reserve: bool,

    reclaim: Reclaim,
    /// The reclaim plan, or `None` if it must be recomputed.
    plan: Option<Plan>,
    /// The pack in progress, with its source files.
    packing: Option<(Rc<[SegmentId]>, Packing)>,
    measuring: Option<Work<()>>,
    tiering: Tiering,
    /// Each backup that is reading the files has a clone. No file is reclaimed meanwhile.
    pub hold: Arc<()>,
}

impl Upkeep {
    pub fn new(
        options: LogOptions,
        store: Rc<Store>,
        slots: [Option<Mark>; 2],
        state_bytes: usize,
        replayed_bytes: u64,
    ) -> Self {
        Self {
            options,
            store,
            running: None,
            saving: None,
            provide_at_ms: None,
            pack_at_ms: None,
            checkpoint_at_ms: None,
            retry_at_ms: None,
            is_full: false,
            lacks_descriptors: false,
            reserve: Reserve::Held(0),
            needs_ballast: false,
            has_denied: false,
            checkpoints: Checkpoints::new(options, slots, state_bytes, replayed_bytes),
            awaits_reserve: false,
            reclaim: Reclaim::default(),
            plan: None,
            packing: None,
            measuring: None,
            tiering: Tiering::default(),
            hold: Arc::default(),
        }
    }

    pub fn is_idle(&self) -> bool {
        self.running.is_none()
            && self.saving.is_none()
            && !matches!(self.packing, Some((_, Packing::Copying(_))))
    }

    /// Whether a file is being offloaded to tiered storage.
    pub fn is_offloading(&self) -> bool {
        !self.tiering.is_idle()
    }

    pub fn has_damage(&self) -> bool {
        !self.reclaim.damaged.is_empty()
    }

    fn is_held(&self) -> bool {
        Arc::strong_count(&self.hold) > 1
    }

    /// The last segment that only the Raft log keeps from being reclaimed.
    pub fn waits_for_purge(&self) -> Option<SegmentId> {
        self.plan.as_ref()?.waits_for_purge
    }

    pub fn is_giving_up_files(&self) -> bool {
        matches!(self.running, Some((Kind::GiveUp, _)))
    }

    pub fn is_full(&self) -> bool {
        self.is_full
    }

    pub fn deadline_ms(&self) -> Option<u64> {
        let review_at_ms = self.plan.as_ref().and_then(|plan| plan.review_at_ms);
        [
            self.provide_at_ms,
            self.pack_at_ms,
            self.checkpoint_at_ms,
            self.retry_at_ms,
            review_at_ms,
            self.tiering.deadline_ms(),
        ]
        .into_iter()
        .flatten()
        .min()
    }

    /// Notes that some file may have lost live entries.
    pub fn look_again(&mut self) {
        self.plan = None;
    }

    pub fn wants_checkpoint(&self, writer: &Writer) -> bool {
        let frees_segments = self.plan.as_ref().is_some_and(|plan| plan.waits_for_checkpoint);
        self.saving.is_none()
            && self.checkpoints.is_due(
                writer.counters().written_bytes,
                frees_segments,
                self.is_full,
            )
    }

    pub fn begin_checkpoint(&mut self, draft: Draft, writer: &Writer) {
        self.checkpoints.begin(draft, writer.counters().written_bytes);
    }

    pub fn abandon_checkpoint(&mut self) {
        self.checkpoints.abandon();
    }

    pub fn add_to_checkpoint(&mut self, piece: &[u8], is_last: bool) {
        self.checkpoints.add(piece, is_last);
    }

    fn covers_growth(&self) -> bool {
        self.checkpoints.growth_reserve_bytes() == 0
            || self.reserve >= Reserve::Held(self.checkpoints.reserve_bytes())
    }

    pub fn note_state_change(&mut self, change: StateChange) {
        self.checkpoints.note_change(change);
    }

    pub fn has_room_for_state(&mut self) -> bool {
        self.awaits_reserve = !self.covers_growth();
        !self.awaits_reserve
    }

    pub fn stop_asking(&mut self) {
        self.awaits_reserve = false;
    }

    /// Whether requested space has since become available or been denied.
    pub fn has_answer(&self) -> bool {
        self.has_denied || (self.awaits_reserve && self.covers_growth())
    }

    /// Returns whether the writer can go on in a new place.
    pub(super) fn poll(
        &mut self,
        cx: &mut Context<'_>,
        writer: &mut Writer,
        now_ms: u64,
    ) -> Result<bool, LogError> {
        let mut prepared = false;
        for at_ms in [
            &mut self.provide_at_ms,
            &mut self.pack_at_ms,
            &mut self.checkpoint_at_ms,
            &mut self.retry_at_ms,
        ] {
            at_ms.take_if(|at_ms| *at_ms <= now_ms);
        }
        self.plan.take_if(|plan| plan.review_at_ms.is_some_and(|at_ms| at_ms <= now_ms));
        self.poll_measuring(cx);
        loop {
            let replay_start = self.checkpoints.replay_start();
            self.plan.get_or_insert_with(|| {
                let oldest = writer.raft.as_ref().and_then(|raft| raft.starts.first());
                let starts = (replay_start, oldest.map_or(SegmentId::MAX, |start| start.segment));
                self.reclaim.plan(&self.store, self.options, starts, self.is_full, now_ms)
            });
            let lacks_space = self.provide_at_ms.is_some() && !self.lacks_descriptors;
            if lacks_space && (writer.is_starved() || !self.covers_growth()) {
                self.become_full();
            }
            self.poll_packing(cx, writer, now_ms)?;
            if writer.is_closing() {
                self.tiering.stop();
            }
            if !self.is_giving_up_files() {
                self.tiering.poll(cx, &self.store, replay_start, now_ms);
            }
            if self.running.is_none() {
                self.running = self.next_chore(writer);
            }
            if let Some(save) = self.running.take_if(|(kind, _)| *kind == Kind::Checkpoint) {
                self.saving = Some(save);
                continue;
            }
            let ended =
                poll_chore(&mut self.running, cx).or_else(|| poll_chore(&mut self.saving, cx));
            let Some((kind, outcome)) = ended else { return Ok(prepared) };
            if kind == Kind::Provide {
                self.lacks_descriptors =
                    outcome.as_ref().is_err_and(LogError::is_out_of_descriptors);
            }
            match outcome {
                Ok(outcome) => prepared |= self.finish(outcome, writer),
                Err(error) if !error.is_shortage() => return Err(error),
                Err(error) if kind == Kind::Provide && self.lacks_descriptors => {
                    tracing::warn!(
                        "{error}; sends may wait until files can be opened, so raise `ulimit -n`"
                    );
                    self.provide_at_ms = Some(now_ms + RETRY_MS);
                }
                Err(error) if kind == Kind::Provide => {
                    tracing::debug!("{error}");
                    self.provide_at_ms = Some(now_ms + RETRY_MS);
                    // Without a reserve, entries could take the last of the room for acks.
                    if self.reserve == Reserve::Held(0) {
                        self.become_full();
                    }
                }
                Err(_) if kind == Kind::Spare => {
                    writer.stop_asking();
                    self.has_denied = true;
                }
                // Release more of the reserve, so that the chore can be retried at once.
                Err(error) if error.is_out_of_space() && self.reserve > Reserve::Gone => {
                    self.needs_ballast = self.reserve == Reserve::Ballast;
                    self.become_full();
                    self.provide_at_ms = Some(now_ms + RETRY_MS);
                }
                Err(error) => {
                    tracing::warn!("{error}; trying again in a second");
                    if kind == Kind::Checkpoint {
                        self.checkpoints.note_no_room();
                        self.checkpoint_at_ms = Some(now_ms + RETRY_MS);
                    } else {
                        self.retry_at_ms = Some(now_ms + RETRY_MS);
                    }
                }
            }
        }
    }

    fn become_full(&mut self) {
        if !std::mem::replace(&mut self.is_full, true) {
            tracing::warn!(
                "the disk of {} is full; refusing producers until there is room",
                self.store.disk.path("").display()
            );
            self.look_again();
        }
    }

    /// Returns whether the writer was given a new segment.
    fn finish(&mut self, outcome: Outcome, writer: &mut Writer) -> bool {
        self.look_again();
        match outcome {
            Outcome::Provided { reserve_bytes, next } => {
                if std::mem::take(&mut self.is_full) {
                    tracing::info!(
                        "the disk of {} has room again",
                        self.store.disk.path("").display()
                    );
                }
                self.reserve = Reserve::Held(reserve_bytes);
                return next.map(|next| writer.set_next(next)).is_some();
            }
            Outcome::Prepared(next) => {
                writer.set_next(next);
                return true;
            }
            Outcome::Released(left) => (self.reserve, self.needs_ballast) = (left, false),
            Outcome::Sealed => writer.mark_sealed(),
            Outcome::Checkpointed { slot, mark } => self.checkpoints.note_saved(slot, mark),
            Outcome::Swapped => self.packing = None,
            Outcome::Cut { end, epoch, reopened } => {
                writer.finish_cut(end, epoch, reopened);
                return true;
            }
            Outcome::Tidied => {}
        }
        false
    }

    fn next_chore(&mut self, writer: &mut Writer) -> Option<Chore> {
        if self.saving.is_some() {
            let may_provide = !self.is_full && !writer.is_closing();
            return may_provide.then(|| self.provision(writer)).flatten();
        }
        let store = || self.store.clone();
        if self.is_full && self.reserve > Reserve::Ballast {
            let (store, kept_bytes) = (store(), self.options.ballast_bytes());
            return chore(async move {
                chores::shrink_reserve(&*store.disk, kept_bytes)
                    .await
                    .map(|()| Outcome::Released(Reserve::Ballast))
            });
        }
        if self.needs_ballast {
            let store = store();
            return chore(async move {
                chores::give_up_reserve(&*store.disk)
                    .await
                    .map(|()| Outcome::Released(Reserve::Gone))
            });
        }
        if self.retry_at_ms.is_some() {
            return None;
        }
        if let Some(end) = writer.due_cut() {
            let (store, open) = (store(), writer.open_id());
            writer.drop_next();
            return chore(async move {
                let (epoch, reopened) = chores::cut(&store, open, end).await?;
                Ok(Outcome::Cut { end, epoch, reopened })
            });
        }
        if let Some(groups) = writer.final_groups() {
            let (store, mut manifest) = (store(), self.store.manifest.borrow().clone());
            let is_new = !manifest.is_closed || manifest.durable_groups < groups;
            manifest.is_closed = true;
            manifest.durable_groups = groups;
            return chore(async move { store.publish(manifest).await.map(|()| Outcome::Tidied) })
                .filter(|_| is_new);
        }
        // On a full disk the other chores come first, since they are what frees space.
        if self.is_full {
            self.removal()
                .or_else(|| self.tidying(writer))
                .or_else(|| self.small_segment(writer))
                .or_else(|| self.provision(writer))
        } else {
            self.provision(writer)
                .or_else(|| self.tidying(writer))
                .or_else(|| self.removal())
                .or_else(|| self.trimming())
        }
    }

    /// The chore that gives back a reserve that is more than twice what the state now needs.
    fn trimming(&self) -> Option<Chore> {
        let (store, kept_bytes) = (self.store.clone(), self.checkpoints.reserve_bytes());
        if self.reserve <= Reserve::Held(2 * kept_bytes) {
            return None;
        }
        // The next provision makes sure of the reserve's size, which a shortage may have taken.
        chore(async move {
            chores::shrink_reserve(&*store.disk, kept_bytes)
                .await
                .map(|()| Outcome::Released(Reserve::Held(0)))
        })
    }

    /// The chore that allocates the reserve and, if it is due, the next segment.
    fn provision(&self, writer: &mut Writer) -> Option<Chore> {
        let reserve_bytes = self.checkpoints.reserve_bytes();
        if self.provide_at_ms.is_some() {
            return None;
        }
        let size_bytes = writer.wanted_next(self.options.segment_bytes);
        if size_bytes.is_none() && !self.is_full && self.reserve >= Reserve::Held(reserve_bytes) {
            return None;
        }
        let (store, open, beside_bytes) =
            (self.store.clone(), writer.open_id(), self.options.small_segment_bytes());
        // On a full disk, check free space first, so that a failure costs neither the reserve nor a
        // small segment.
        let needed_bytes = if self.is_full {
            reserve_bytes + size_bytes.unwrap_or(0) + 2 * beside_bytes
        } else {
            0
        };
        let size_bytes = size_bytes
            .filter(|_| !self.is_full && self.reserve != Reserve::Held(0) && self.covers_growth());
        size_bytes.inspect(|_| writer.drop_next());
        let provide = async move {
            durable::check_free(&*store.disk, chores::RESERVE, needed_bytes).await?;
            chores::take_reserve(&*store.disk, reserve_bytes, beside_bytes).await?;
            let next = match size_bytes {
                Some(size_bytes) => {
                    Some(chores::prepare(&store, open, size_bytes, beside_bytes).await?)
                }
                None => None,
            };
            Ok(Outcome::Provided { reserve_bytes, next })
        };
        Some((Kind::Provide, provide.boxed_local()))
    }

    fn small_segment(&self, writer: &mut Writer) -> Option<Chore> {
        let small_bytes = self.options.small_segment_bytes();
        // Entries must leave room for state.
        let (kind, size_bytes, beside_bytes) = match writer.needed_next(small_bytes) {
            Some(size_bytes) => (Kind::Other, size_bytes, 0),
            None => (Kind::Spare, writer.asked_next(small_bytes)?, 2 * small_bytes),
        };
        writer.drop_next();
        let (store, open) = (self.store.clone(), writer.open_id());
        let prepare = async move {
            chores::prepare(&store, open, size_bytes, beside_bytes).await.map(Outcome::Prepared)
        };
        Some((kind, prepare.boxed_local()))
    }

    /// The next chore that retires files, saves a checkpoint or seals a segment.
    fn tidying(&self, writer: &Writer) -> Option<Chore> {
        let store = self.store.clone();
        let is_copied =
            |id: &SegmentId| self.packing.as_ref().is_some_and(|(from, _)| from.contains(id));
        if !self.is_held() {
            let dead: Vec<_> = self
                .plan
                .iter()
                .flat_map(|plan| &plan.dead)
                .filter(|id| !is_copied(id) && !self.tiering.is_moving(**id))
                .copied()
                .collect();
            if !dead.is_empty() {
                let retire =
                    async move { chores::retire(&store, &dead).await.map(|()| Outcome::Tidied) };
                return Some((Kind::GiveUp, retire.boxed_local()));
            }
            if let Some((from, Packing::Copied(copied))) = &self.packing
                && !from.iter().any(|id| self.tiering.is_moving(*id))
            {
                let (from, copied) = (from.clone(), copied.clone());
                let swap = async move {
                    chores::swap_in(&store, &from, &copied).await.map(|()| Outcome::Swapped)
                };
                return Some((Kind::GiveUp, swap.boxed_local()));
            }
        }
        // Save a ready checkpoint before sealing, or a log that keeps rolling segments would never
        // save one.
        if let Some((slot, mark, file)) = self.checkpoints.pending()
            && self.checkpoint_at_ms.is_none()
            && writer.flights.committed.next_record() >= mark.next_record
            && writer.sealable().is_none_or(|(id, _)| id >= mark.segment)
        {
            let save = async move {
                checkpoint::save(&*store.disk, slot, file).await?;
                Ok(Outcome::Checkpointed { slot, mark })
            };
            return Some((Kind::Checkpoint, save.boxed_local()));
        }
        let (id, size_bytes) = writer.sealable()?;
        chore(async move { sealing::seal(&store, id, size_bytes).await.map(|()| Outcome::Sealed) })
    }

    fn removal(&self) -> Option<Chore> {
        let manifest = self.store.manifest.borrow();
        let mut kept = 0;
        let unwanted = manifest.spare_files.iter().rev().filter(|file| {
            kept += usize::from(!is_pack(**file));
            is_pack(**file)
                || kept > MAX_SPARE_FILES
                || !self.store.disk.is_local(&data_name(**file))
                || self.is_full
        });
        let files: Vec<_> = unwanted.take(REMOVALS_AT_ONCE).copied().collect();
        if files.is_empty() {
            return None;
        }
        let store = self.store.clone();
        chore(async move { chores::remove_spares(&store, &files).await.map(|()| Outcome::Tidied) })
    }

    /// Reads the index block of each track's partly trimmed first span, to learn how much of the
    /// span is live.
    fn poll_measuring(&mut self, cx: &mut Context<'_>) {
        if self.measuring.is_none() && self.store.index.borrow().has_unmeasured() {
            let store = self.store.clone();
            let measure = async move {
                let next = || store.index.borrow_mut().take_unmeasured();
                while let Some((track, span)) = next() {
                    // A span whose block is unreadable counts as fully live. A read of its entries
                    // will report the error.
                    if let Ok(rows) = store.load_block(&span).await {
                        store.index.borrow_mut().cache_block(track, &span, rows);
                    }
                }
            };
            self.measuring = Some(measure.boxed_local());
        }
        if self.measuring.take_if(|measuring| measuring.poll_unpin(cx).is_ready()).is_some() {
            self.look_again();
        }
    }
}
