//! When a checkpoint is due, which of the two files it goes to, and how much room the next ones may
//! need.

use bytes::Bytes;

use crate::log::checkpoint::{Draft, Mark};
use crate::log::manifest::SegmentId;
use crate::log::{LogOptions, StateChange};

/// A state that has grown or shrunk by this much, and by half, is stored without waiting for the log to fill.
const LARGE_CHANGE_BYTES: u64 = 1 << 20;

pub struct Checkpoints {
    options: LogOptions,
    slots: [Option<Mark>; 2],
    last_slot: usize,
    /// The checkpoint whose state is still arriving, and the count of bytes written when it began.
    draft: Option<(Draft, u64)>,
    /// A finished checkpoint file that waits for its records to commit.
    pending: Option<(Mark, Bytes)>,
    /// Whether the state has shrunk since the pending checkpoint was taken.
    is_outdated: bool,
    state_bytes: usize,
    grown_bytes: u64,
    /// What has been removed from the state since the last checkpoint began, and between that one and the one before.
    shrunk_bytes: [u64; 2],
    /// The count of bytes written at which the next checkpoint is due.
    due_at_bytes: u64,
    /// How many checkpoint files may hold a larger state than the current state.
    oversized_files: u8,
}

impl Checkpoints {
    pub fn new(
        options: LogOptions,
        slots: [Option<Mark>; 2],
        state_bytes: usize,
        replayed_bytes: u64,
    ) -> Self {
        Self {
            options,
            slots,
            last_slot: 1,
            draft: None,
            pending: None,
            is_outdated: false,
            state_bytes,
            grown_bytes: 0,
            shrunk_bytes: [0; 2],
            due_at_bytes: interval_bytes(options, state_bytes).saturating_sub(replayed_bytes),
            oversized_files: 2,
        }
    }

    pub fn note_change(&mut self, change: StateChange) {
        self.grown_bytes = change.grown_bytes;
        if change.shrunk_bytes > 0 {
            self.shrunk_bytes[0] += change.shrunk_bytes;
            self.oversized_files = 2;
            self.is_outdated = true;
        }
    }

    /// The size that the reserve should have.
    pub fn reserve_bytes(&self) -> u64 {
        self.options.reserve_bytes(self.state_bytes) + self.growth_reserve_bytes()
    }

    /// The reserve for the state's growth, which is stored four times: in both checkpoint files, in
    /// the file being written, and in the log.
    pub fn growth_reserve_bytes(&self) -> u64 {
        (4 * self.grown_bytes).next_power_of_two() >> 20 << 20
    }

    /// Segments from this one on are needed to replay from either checkpoint.
    pub fn replay_start(&self) -> SegmentId {
        self.slots.iter().flatten().map(|mark| mark.segment).min().unwrap_or(0)
    }

    /// Whether a checkpoint is due. On a full disk, a checkpoint is also due if it would reduce the
    /// space that the state uses or reserves.
    pub fn is_due(&self, written_bytes: u64, frees_segments: bool, is_full: bool) -> bool {
        // Both files are replaced after a shrink, since another shard on this disk may be waiting for their room.
        let changed_bytes = self.grown_bytes.max(self.shrunk_bytes.iter().sum());
        let has_changed = changed_bytes >= LARGE_CHANGE_BYTES.max(self.state_bytes as u64 / 2);
        let frees_space = is_full && (self.oversized_files > 0 || self.growth_reserve_bytes() > 0);
        self.draft.is_none()
            && self.pending.is_none()
            && (written_bytes >= self.due_at_bytes
                || frees_segments
                || has_changed
                || frees_space
                || self.slots.contains(&None))
    }

    pub fn begin(&mut self, draft: Draft, written_bytes: u64) {
        // The state's size is not known until its last piece.
        self.state_bytes += std::mem::take(&mut self.grown_bytes) as usize;
        self.shrunk_bytes = [0, self.shrunk_bytes[0]];
        self.is_outdated = false;
        self.oversized_files = self.oversized_files.saturating_sub(1);
        self.draft = Some((draft, written_bytes));
    }

    pub fn add(&mut self, piece: &[u8], is_last: bool) {
        self.draft.iter_mut().for_each(|(draft, _)| draft.add(piece));
        if let Some((draft, written_bytes)) = self.draft.take_if(|_| is_last) {
            self.state_bytes = draft.state_bytes();
            self.due_at_bytes = written_bytes + interval_bytes(self.options, self.state_bytes);
            self.pending = Some((draft.mark, draft.finish().into()));
        }
    }

    /// Drops the checkpoint that is being made, whose records may never be committed.
    pub fn abandon(&mut self) {
        if self.draft.take().is_some() | self.pending.take().is_some() {
            self.due_at_bytes = 0;
        }
    }

    /// The checkpoint file that is waiting, with its slot.
    pub fn pending(&self) -> Option<(usize, Mark, Bytes)> {
        let (mark, file) = self.pending.clone()?;
        // `None` sorts first, so a bad slot is written before an old one.
        let older = usize::from(self.slots[1] < self.slots[0]);
        Some((if self.slots[0] == self.slots[1] { 1 - self.last_slot } else { older }, mark, file))
    }

    pub fn note_saved(&mut self, slot: usize, mark: Mark) {
        self.slots[slot] = Some(mark);
        self.last_slot = slot;
        self.pending = None;
    }

    /// The pending checkpoint did not fit. If the state has shrunk since, a new one takes its
    /// place.
    pub fn note_no_room(&mut self) {
        if self.is_outdated {
            self.pending = None;
            self.due_at_bytes = 0;
        }
    }
}

/// The bytes written between checkpoints: one segment, or more if checkpoints would add over a
/// sixteenth to the bytes written.
fn interval_bytes(options: LogOptions, state_bytes: usize) -> u64 {
    options.segment_bytes.max(16 * state_bytes as u64)
}
