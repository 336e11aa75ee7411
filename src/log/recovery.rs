//! Opens a log after a shutdown or a crash.
//!
//! | Found | Done |
//! |---|---|
//! | A bad group that nothing later calls durable | A torn tail: the log ends there |
//! | A bad group that a later header, the manifest or a checkpoint calls durable | Refuse |
//! | A segment that is missing or cut short | Refuse |
//! | A bad index file, or one bad checkpoint | Write it again |
//! | Both checkpoints bad, or the manifest | Refuse |
//!
//! Nothing is changed on disk until every case that refuses has been ruled out, apart from
//! rebuilding an index.

use std::rc::Rc;

use futures_util::{StreamExt, stream};

use super::checkpoint::{self, Checkpoint, Loaded, Mark};
use super::error::{LogError, OnFile};
use super::format::{GroupHeader, RecordView};
use super::index::{Index, Row, Span};
use super::index_file::{self, IndexFile};
use super::manifest::{self, Manifest, Segment, SegmentId, all_names, data_name};
use super::raft_recovery::RaftRecovery;
use super::scan::Scanner;
use super::store::Store;
use super::upkeep::Upkeep;
use super::writer::{End, Flights, OpenSegment, Writer};
use super::{Log, LogOptions, chores, durable};
use crate::runtime::{Disk, Medium};
use crate::types::{Offset, TrackId};

/// How many index files are loaded concurrently from object storage, where each takes a network
/// request.
const INDEXES_AT_ONCE: usize = 32;

/// Rebuilds the state that a log's records add up to. An error says what made no sense.
pub trait Replay {
    /// Called first. A new log's checkpoint is empty.
    fn restore(&mut self, checkpoint: &[u8]) -> Result<(), String>;

    fn apply(&mut self, record: RecordView<'_>) -> Result<(), String>;

    /// Called last. Returns each track that is still needed, with its start offset.
    fn tracks(&mut self) -> Result<Vec<(TrackId, Offset)>, String>;
}

/// Makes an empty log, unless the directory has one. `replica` goes into its checkpoints.
pub async fn create(
    disk: &dyn Disk,
    options: LogOptions,
    replica: Option<Vec<u8>>,
) -> Result<(), LogError> {
    match Manifest::load(disk).await {
        Err(error) if error.is_missing() => {}
        other => return other.map(drop),
    }
    let mut manifest = Manifest { is_closed: true, ..Manifest::default() };
    let name = data_name(manifest.add_segment(options.segment_bytes, disk.random()).1.file);
    durable::create(disk, &name, options.segment_bytes).await?;
    let first = Checkpoint { mark: Mark::default(), replica, state: Vec::new() };
    for slot in 0..2 {
        checkpoint::save(disk, slot, first.to_file()).await?;
    }
    // The manifest is written last, because it marks the log as existing.
    manifest.save(disk).await
}

/// How far the good groups reach.
#[derive(Default)]
struct Tail {
    last: Option<(SegmentId, GroupHeader)>,
    /// The unsealed segments that have groups, with where those end.
    unsealed: Vec<(SegmentId, u64)>,
    replayed_bytes: u64,
}

/// What is done with the groups after the checkpoint.
pub(super) enum Reader<'a> {
    /// They are all committed, and their records are replayed.
    Plain(&'a mut dyn Replay),
    /// The last of them may not be committed.
    Replica(&'a mut RaftRecovery),
}

struct Recovery<'a, 'b, 'c> {
    disk: &'a dyn Disk,
    manifest: &'a Manifest,
    mark: Mark,
    reader: &'b mut Reader<'c>,
    index: Index,
    tail: Tail,
    /// Whether the log will be written to, so that what is read must be made durable.
    is_opening: bool,
}

/// Replays the log and builds its index, for [`super::Peek`]. It leaves the tail unchecked.
pub(super) async fn read_only(
    disk: Rc<dyn Disk>,
    replay: &mut dyn Replay,
) -> Result<Rc<Store>, LogError> {
    const INDEX_CACHE_BYTES: usize = 4 << 20;
    let manifest = Manifest::load(&*disk).await?;
    let checkpoint = checkpoint::load_newest(&*disk).await?;
    replay
        .restore(&checkpoint.newest.state)
        .map_err(|what| LogError::damaged(&*disk, checkpoint.name, what))?;
    let mut recovery = Recovery {
        disk: &*disk,
        manifest: &manifest,
        mark: checkpoint.newest.mark,
        reader: &mut Reader::Plain(replay),
        index: Index::new(INDEX_CACHE_BYTES),
        tail: Tail::default(),
        is_opening: false,
    };
    recovery.read_segments().await?;
    let index = recovery.index;
    Ok(Store::new(disk, manifest, index))
}

pub(super) async fn recover(
    disk: Rc<dyn Disk>,
    options: LogOptions,
    mut reader: Reader<'_>,
) -> Result<Log, LogError> {
    let mut manifest = Manifest::load(&*disk).await?;
    let Loaded { slots, name: checkpoint_name, newest } = checkpoint::load_newest(&*disk).await?;
    let senseless = |what| LogError::damaged(&*disk, checkpoint_name, what);
    match &mut reader {
        Reader::Plain(replay) => replay.restore(&newest.state).map_err(senseless)?,
        Reader::Replica(raft) => raft.restore(&newest).map_err(senseless)?,
    }
    if !manifest.segments.contains_key(&newest.mark.segment) {
        return Err(LogError::damaged(
            &*disk,
            manifest::NAME,
            "it lacks the segment that the checkpoint names",
        ));
    }

    let mut recovery = Recovery {
        disk: &*disk,
        manifest: &manifest,
        mark: newest.mark,
        reader: &mut reader,
        index: Index::new(options.index_cache_bytes),
        tail: Tail::default(),
        is_opening: true,
    };
    recovery.read_segments().await?;
    let (id, position) = recovery.check_tail().await?;
    let Recovery { mut index, mut tail, .. } = recovery;
    let (flights, raft) = match reader {
        Reader::Plain(replay) => {
            index.keep_only(replay.tracks().map_err(senseless)?, |_| false);
            let end = End { segment: id, last: tail.last.map(|(_, header)| header), index: 0 };
            (Flights::new(end, Default::default()), None)
        }
        Reader::Replica(raft) => {
            let (flights, queue) = raft.finish(&mut index, &manifest);
            (flights, Some(queue))
        }
    };

    // Data in later segments was never acknowledged. Their files get new salts when they are
    // reused.
    manifest.retire_after(id);
    let segment = manifest.segments[&id];
    let name = data_name(segment.file);
    let file = disk.open_for_writing(&name).await.on("open", &*disk, &name)?;
    manifest.epoch += 1;
    manifest.is_closed = false;
    manifest.durable_groups = tail.last.map_or(0, |(_, header)| header.sequence + 1);
    begin_epoch(&*disk, &manifest).await?;

    tail.unsealed.retain(|(unsealed, _)| *unsealed != id);
    let rows = index.open_rows(id).map(|(_, rows)| rows.len()).sum();
    let open = OpenSegment { id, segment, file, position, zeroed: position, rows };
    let writer =
        Writer::new(options, manifest.epoch, open, flights, raft, tail.unsealed, disk.medium());
    let store = Store::new(disk, manifest, index);
    let upkeep =
        Upkeep::new(options, store.clone(), slots, newest.state.len(), tail.replayed_bytes);
    Ok(Log::new(store, writer, upkeep))
}

/// Saves the manifest, even on a full disk, and deletes unfinished files that the manifest does not
/// list.
async fn begin_epoch(disk: &dyn Disk, manifest: &Manifest) -> Result<(), LogError> {
    // A killed broker may have left a manifest that is only in the page cache. The older manifest
    // on disk may still list the files deleted below.
    durable::sync_directory(disk).await?;
    let unfinished = [manifest.next_pack(), manifest.next_file].into_iter().flat_map(all_names);
    for name in unfinished.chain(checkpoint::NAMES.map(durable::temporary_name)) {
        disk.remove(&name).await.on("remove", disk, &name)?;
    }
    match manifest.save(disk).await {
        Err(error) if error.is_out_of_space() => chores::give_up_reserve(disk).await?,
        other => return other,
    }
    manifest.save(disk).await
}

impl Recovery<'_, '_, '_> {
    fn damaged(&self, segment: &Segment, what: String) -> LogError {
        LogError::damaged(self.disk, &data_name(segment.file), what)
    }

    async fn read_segments(&mut self) -> Result<(), LogError> {
        let (disk, manifest) = (self.disk, self.manifest);
        let all = stream::iter(manifest.packs.iter().chain(&manifest.segments));
        let with_index = async |(&id, segment): (_, _)| {
            let segment: &Segment = segment;
            (
                id,
                segment,
                if segment.sealed_bytes.is_some() {
                    Some(index_file::load_spans(disk, id, segment).await)
                } else {
                    None
                },
            )
        };
        let mut all =
            std::pin::pin!(all.map(with_index).buffered(if disk.medium() == Medium::Objects {
                INDEXES_AT_ONCE
            } else {
                1
            }));
        while let Some((id, segment, spans)) = all.next().await {
            let name = data_name(segment.file);
            let size_bytes = self.disk.size_bytes(&name).await.on("open", self.disk, &name)?;
            let needed = segment.sealed_bytes.unwrap_or(segment.allocated_bytes);
            if size_bytes < needed {
                return Err(self.damaged(
                    segment,
                    format!("it has {size_bytes} bytes and should have {needed}"),
                ));
            }
            if let Some(spans) = spans {
                self.load_index(id, segment, spans).await?;
            } else if self.is_opening {
                // Wait for the writes that a killed broker left in flight, and fsync them. Data
                // recovered here will be delivered, so it must also survive a power cut.
                self.disk.open_for_writing(&name).await.on("open", self.disk, &name)?;
                self.disk.sync(&name).await.on("open", self.disk, &name)?;
            }
            // A segment with groups cannot follow a segment with none.
            let is_stranded = self.tail.last.is_none()
                && id > self.mark.segment
                && segment.sealed_bytes.is_none();
            let is_needed = segment.sealed_bytes.is_none()
                || (id >= self.mark.segment && !manifest::is_pack(id));
            if is_needed && !is_stranded {
                self.replay_segment(id, segment).await?;
            }
        }
        Ok(())
    }

    async fn load_index(
        &mut self,
        id: SegmentId,
        segment: &Segment,
        spans: Result<Vec<(TrackId, Span)>, LogError>,
    ) -> Result<(), LogError> {
        let spans = match spans {
            Ok(spans) => spans,
            Err(error @ LogError::Newer { .. }) => return Err(error),
            Err(error) => {
                tracing::warn!("{error}; rebuilding it from its segment");
                let rebuilt = IndexFile::rebuild(self.disk, id, segment).await?;
                if let Err(error) = index_file::save(self.disk, segment, rebuilt.bytes).await {
                    if !error.is_shortage() {
                        return Err(error);
                    }
                    tracing::warn!("{error}");
                }
                rebuilt.spans
            }
        };
        self.index.load(id, spans);
        Ok(())
    }

    async fn replay_segment(&mut self, id: SegmentId, segment: &Segment) -> Result<(), LogError> {
        let mut scanner = Scanner::open(self.disk, segment).await?;
        while let Some((header, records)) =
            scanner.next_group(self.tail.last.as_ref().map(|last| &last.1)).await?
        {
            self.tail.last = Some((id, header));
            let replay = match self.reader {
                Reader::Plain(replay) => replay,
                Reader::Replica(raft) => {
                    let is_new = header.first_record >= self.mark.next_record;
                    self.tail.replayed_bytes += if is_new { header.size_bytes.into() } else { 0 };
                    let rows = records.iter().filter_map(Row::of).collect();
                    let is_sealed = segment.sealed_bytes.is_some();
                    raft.add(
                        id,
                        is_sealed,
                        (header, scanner.bytes_of(&header), rows),
                        &mut self.index,
                    );
                    continue;
                }
            };
            for (number, placed) in (header.first_record..).zip(records) {
                if let Some(row) = Row::of(&placed).filter(|_| segment.sealed_bytes.is_none()) {
                    self.index.add_rows(id, [row]);
                }
                if number >= self.mark.next_record {
                    self.tail.replayed_bytes += u64::from(placed.size_bytes);
                    replay.apply(placed.record).map_err(|what| {
                        let what = format!("at byte {}, {what}", placed.position);
                        LogError::damaged(self.disk, &data_name(segment.file), what)
                    })?;
                }
            }
        }
        let end = scanner.position();
        // A checkpoint names a segment only once that has a group, except in a new log.
        let must_have_groups = id <= self.mark.segment && self.mark != Mark::default();
        if segment.sealed_bytes.is_some_and(|sealed| sealed != end)
            || (end == 0 && must_have_groups)
        {
            return Err(self.damaged(
                segment,
                format!("the group at byte {end} is bad, and it was acknowledged"),
            ));
        }
        if segment.sealed_bytes.is_none() && end > 0 {
            self.tail.unsealed.push((id, end));
        }
        Ok(())
    }

    /// Distinguishes a torn tail from damage, and returns where writing resumes.
    async fn check_tail(&mut self) -> Result<(SegmentId, u64), LogError> {
        let last = self.tail.last.map(|(_, header)| header);
        let id = self.tail.last.map_or(self.mark.segment, |(id, _)| id);
        let position = last.map_or(0, |header| header.end());
        let good_groups = last.map_or(0, |header| header.sequence + 1);

        if self.manifest.is_closed && good_groups == self.manifest.durable_groups {
            return Ok((id, position));
        }

        // A segment is sealed only after a group in a later one is durable.
        let sealed =
            self.manifest.segments.range(id..).any(|(_, segment)| segment.sealed_bytes.is_some());
        let mut acknowledged = sealed
            || good_groups < self.manifest.durable_groups
            || last.map_or(0, |header| header.next_record()) < self.mark.next_record;
        let (mut dropped_bytes, mut next_has_started) = (0, false);
        for (&later, segment) in self.manifest.segments.range(id..) {
            let from = if later == id { position } else { 0 };
            for header in Scanner::open(self.disk, segment).await?.headers_from(from).await? {
                // The manifest speaks for earlier epochs, whose last groups may have been cut off.
                acknowledged |= header.epoch >= self.manifest.epoch && header.durable > good_groups;
                // Groups from an older epoch were dropped, and reported, by an earlier recovery.
                if header.epoch >= last.map_or(0, |last| last.epoch) {
                    dropped_bytes += u64::from(header.size_bytes);
                }
                next_has_started |=
                    later > id && header.sequence <= good_groups + u64::from(header.position > 0);
            }
        }

        let next =
            self.manifest.segments.range(id + 1..).next().filter(|_| sealed || next_has_started);
        let (segment, at) =
            next.map_or((&self.manifest.segments[&id], position), |(_, next)| (next, 0));
        if acknowledged {
            return Err(self.damaged(
                segment,
                format!("the group at byte {at} is bad, and it was acknowledged"),
            ));
        }
        if dropped_bytes > 0 {
            tracing::warn!(
                "{} ends in a torn write at byte {at}: dropping {dropped_bytes} bytes that were never acknowledged",
                self.disk.path(&data_name(segment.file)).display(),
            );
        }
        Ok((id, position))
    }
}
