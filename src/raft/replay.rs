//! Feeds a state machine the newest checkpoint, and then every committed record after it.

use std::collections::VecDeque;
use std::task::{Context, Poll};

use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;

use super::Entry;
use super::entry::{self, batch_of};
use super::storage::{READ_BYTES, Storage};
use crate::log::{
    EncodedRecords, GroupPosition, Log, LogError, ReadEntries, RecordView, ReplayStart,
};
use crate::types::RecordNumber;

/// The next input for a state machine.
pub enum Replayed {
    /// Replaces all earlier input. A new log's checkpoint is empty.
    Checkpoint(Vec<u8>),
    Records(Records),
}

pub struct Records {
    records: EncodedRecords,
    /// How many of the records the checkpoint reflects already.
    skipped: usize,
}

impl Records {
    pub fn iter(&self) -> impl Iterator<Item = RecordView<'_>> {
        self.records.iter().skip(self.skipped)
    }

    pub fn count(&self) -> usize {
        self.records.count() as usize
    }

    pub fn size_bytes(&self) -> usize {
        self.records.bytes().len()
    }
}

type Work<T> = LocalBoxFuture<'static, Result<T, LogError>>;

#[derive(Default)]
pub struct Replay {
    loading: Option<Work<ReplayStart>>,
    /// The next entry to replay, and the first record that the checkpoint does not reflect. `None`
    /// until the checkpoint has been loaded.
    next: Option<(u64, RecordNumber)>,
    reading: Option<Work<ReadEntries>>,
    read: VecDeque<Entry>,
    previous: Option<GroupPosition>,
}

impl Replay {
    /// The entries below this index have been replayed.
    pub fn index(&self) -> Option<u64> {
        self.next.map(|(index, _)| index)
    }

    /// Returns `None` if there is nothing more for now. After an error, it can be called again.
    pub fn poll(
        &mut self,
        cx: &mut Context<'_>,
        storage: &Storage,
        log: &Log,
    ) -> Result<Option<Replayed>, LogError> {
        let Some((index, next_record)) = &mut self.next else {
            let loading = self.loading.get_or_insert_with(|| log.replay_start());
            let Poll::Ready(start) = loading.poll_unpin(cx) else { return Ok(None) };
            self.loading = None;
            let ReplayStart { state, index, next_record } = start?;
            self.next = Some((index, next_record));
            return Ok(Some(Replayed::Checkpoint(state)));
        };
        let committed_below = log.raft_positions().committed;
        while *index < committed_below {
            let Some(entry) = self.read.pop_front().or_else(|| storage.cached(*index).cloned())
            else {
                let indexes = *index..storage.first_cached().min(committed_below);
                let reading = self
                    .reading
                    .get_or_insert_with(|| log.read_entries(indexes, READ_BYTES, self.previous));
                let Poll::Ready(read) = reading.poll_unpin(cx) else { return Ok(None) };
                self.reading = None;
                let (groups, position) = read?;
                let entries = groups.into_iter().map(entry::from_group).collect::<Option<_>>();
                self.read =
                    entries.ok_or_else(|| LogError::NewerRecord { path: log.disk().path("") })?;
                self.previous = Some(position);
                continue;
            };
            *index += 1;
            if let Some(batch) = batch_of(&entry) {
                let skipped = next_record.saturating_sub(batch.first_record) as usize;
                return Ok(Some(Replayed::Records(Records {
                    records: batch.records.clone(),
                    skipped,
                })));
            }
        }
        Ok(None)
    }
}
