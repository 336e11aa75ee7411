//! Checks all of a stopped log. It changes nothing, and continues past any damage.
//!
//! It draws the line between a torn write and damage where recovery does: a group is damaged only
//! if something says that it was durable.

use std::collections::{BTreeMap, BTreeSet};

use super::checkpoint::{self, Mark};
use super::envelope;
use super::error::{LogError, OnFile};
use super::format::{GROUP_HEADER_BYTES, GroupHeader, RecordView, Taken};
use super::index_file::Rows;
use super::manifest::{
    self, FIRST_PACK, Manifest, Segment, SegmentId, data_name, file_named, index_name, is_pack,
};
use super::scan::Scanner;
use crate::format::EntryHeader;
use crate::runtime::Disk;
use crate::types::{RecordNumber, crc32c_append};

/// Receives the checkpoint and the records that a survey finds.
pub trait SurveyVisitor {
    /// Called first. An error must leave the witness unchanged, because it may then be given the
    /// other checkpoint.
    fn restore(&mut self, checkpoint: &[u8]) -> Result<(), String>;

    /// Called for every entry in any file, with its body unless that is bad.
    fn see(&mut self, header: &EntryHeader, body: Option<&[u8]>);

    /// Called in order for the records after the checkpoint. `is_whole` is false if the record's
    /// body is damaged.
    fn replay(&mut self, record: RecordView<'_>, is_whole: bool);
}

#[derive(Default)]
pub struct Survey {
    pub problems: Vec<LogError>,
    /// Whether records after the checkpoint are lost, with no trace of what they were.
    pub has_unknown_loss: bool,
    pub has_no_checkpoint: bool,
    /// Whether the manifest is missing or damaged, so that the expected files and the order of
    /// segments are unknown.
    pub has_no_manifest: bool,
    pub files: u64,
    pub entries: u64,

    /// The manifest as read or, if it is unreadable, as guessed from the directory.
    pub(super) manifest: Manifest,
    pub(super) damaged: BTreeSet<SegmentId>,
    pub(super) bad_indexes: BTreeSet<SegmentId>,
    pub(super) tail: Tail,
    pub(super) mark: Mark,
    /// A number above that of every record the log has held.
    pub(super) next_record: RecordNumber,
}

/// What the headers of the unsealed segments say.
#[derive(Default)]
pub(super) struct Tail {
    pub durable_groups: u64,
    /// The first group of each epoch. Groups of earlier epochs from that number on were dropped
    /// when the epoch began.
    pub epochs: BTreeMap<u64, u64>,
    /// Groups from this sequence number on were never acknowledged.
    pub torn_from: Option<u64>,
    pub last: Option<GroupHeader>,
}

impl Tail {
    /// Whether the group of an unsealed segment is no part of the log.
    pub fn excludes(&self, header: &GroupHeader) -> bool {
        self.torn_from.is_some_and(|from| header.sequence >= from)
            || self.epochs.range(header.epoch + 1..).any(|(_, first)| *first <= header.sequence)
    }
}

/// Decodes as many of a group's records as possible, each with its position and size. The flag says
/// whether the whole group is intact.
pub(super) fn records_of<'a>(
    header: &GroupHeader,
    bytes: &'a [u8],
) -> (Vec<(Taken<'a>, u32, u32)>, bool) {
    let all = bytes
        .get(GROUP_HEADER_BYTES..bytes.len().min(header.size_bytes as usize))
        .unwrap_or_default();
    let (mut rest, mut records, mut checksum) = (all, Vec::new(), 0);
    while records.len() < header.records as usize {
        let position = header.position as usize + GROUP_HEADER_BYTES + all.len() - rest.len();
        let before = rest.len();
        let Some(taken) = RecordView::take_any(&mut rest) else { return (records, false) };
        checksum = crc32c_append(checksum, &taken.checksum.to_le_bytes());
        records.push((taken, position as u32, (before - rest.len()) as u32));
    }
    // A record's checksum covers only that record, so some records may be stale contents of the
    // file.
    if crc32c_append(checksum, rest) != header.records_checksum
        || rest.len() != usize::from(header.trailer_bytes)
        || GROUP_HEADER_BYTES + all.len() != header.size_bytes as usize
    {
        return (Vec::new(), false);
    }
    let is_whole = records.iter().all(|(taken, ..)| taken.is_whole);
    (records, is_whole)
}

struct Surveyor<'a> {
    disk: &'a dyn Disk,
    witness: &'a mut dyn SurveyVisitor,
    /// Told the size of each stretch that has been read.
    progress: &'a dyn Fn(u64),
    found: Survey,
}

/// Surveys a log. `names` lists the directory's files, and is used only if the manifest is
/// unreadable. An error means that the survey itself failed.
pub async fn survey(
    disk: &dyn Disk,
    names: &[String],
    witness: &mut dyn SurveyVisitor,
    progress: &dyn Fn(u64),
) -> Result<Survey, LogError> {
    let mut surveyor = Surveyor { disk, witness, progress, found: Survey::default() };
    let manifest = match surveyor.tolerate(Manifest::load(disk).await)? {
        Some(manifest) => manifest,
        None => {
            surveyor.found.has_no_manifest = true;
            surveyor.guess_manifest(names).await?
        }
    };
    surveyor.read_checkpoints(&manifest).await?;
    surveyor.read_tail(&manifest).await?;
    for (id, segment) in manifest.packs.iter().chain(&manifest.segments) {
        surveyor.read_file(*id, segment, manifest.is_closed).await?;
    }
    surveyor.check_end(&manifest);
    Ok(Survey { manifest, ..surveyor.found })
}

impl Surveyor<'_> {
    /// Records a damaged or missing file as a problem. Other errors are returned, because the file
    /// may be intact.
    fn tolerate<T>(&mut self, outcome: Result<T, LogError>) -> Result<Option<T>, LogError> {
        match outcome {
            Err(error) if error.is_damage() => {
                self.found.problems.push(error);
                Ok(None)
            }
            other => other.map(Some),
        }
    }

    /// Marks a file as damaged. Only its first fault is reported.
    fn note_damage(&mut self, id: SegmentId, segment: &Segment, what: String) {
        if self.found.damaged.insert(id) {
            self.found.problems.push(LogError::damaged(self.disk, &data_name(segment.file), what));
        }
    }

    /// Lists every file as an unsealed one, in the order of their first groups.
    async fn guess_manifest(&mut self, names: &[String]) -> Result<Manifest, LogError> {
        let (mut manifest, mut segments) = (Manifest::default(), Vec::new());
        for file in names.iter().filter_map(|name| file_named(name)) {
            let name = data_name(file);
            let count =
                if is_pack(file) { &mut manifest.packs_made } else { &mut manifest.next_file };
            *count = (file % FIRST_PACK + 1).max(*count);
            let start = self
                .disk
                .read(&name, GROUP_HEADER_BYTES as u64)
                .await
                .on("read", self.disk, &name)?;
            let salt = GroupHeader::salt_of(&start).unwrap_or(0);
            let segment = Segment { file, salt, allocated_bytes: 0, sealed_bytes: None };
            if is_pack(file) {
                manifest.packs.insert(file, segment);
            } else {
                segments.push((
                    GroupHeader::decode(&start, salt, 0).map(|first| (first.epoch, first.sequence)),
                    segment,
                ));
            }
        }
        segments.sort_by_key(|(first, _)| *first);
        manifest.segments = (0..).zip(segments.into_iter().map(|(_, segment)| segment)).collect();
        manifest.next_segment = manifest.segments.len() as u64;
        Ok(manifest)
    }

    async fn read_checkpoints(&mut self, manifest: &Manifest) -> Result<(), LogError> {
        let mut loaded = Vec::new();
        for name in checkpoint::NAMES {
            loaded.extend(
                self.tolerate(checkpoint::load(self.disk, name).await)?
                    .map(|found| (found.mark, name, found.state)),
            );
        }
        loaded.sort_by_key(|(mark, ..)| std::cmp::Reverse(*mark));
        for (mark, name, state) in loaded {
            let restored = self
                .witness
                .restore(&state)
                .map_err(|what| LogError::damaged(self.disk, name, what));
            if self.tolerate(restored)?.is_some() {
                self.found.mark = mark;
                self.found.next_record = mark.next_record;
                if !self.found.has_no_manifest && !manifest.segments.contains_key(&mark.segment) {
                    let what = "it lacks the segment that the checkpoint names";
                    self.found.problems.push(LogError::damaged(self.disk, manifest::NAME, what));
                }
                return Ok(());
            }
        }
        self.found.has_no_checkpoint = true;
        Ok(())
    }

    async fn read_tail(&mut self, manifest: &Manifest) -> Result<(), LogError> {
        let tail = &mut self.found.tail;
        tail.durable_groups = manifest.durable_groups;
        for segment in manifest.segments.values().filter(|segment| segment.sealed_bytes.is_none()) {
            let headers = match Scanner::open(self.disk, segment).await {
                Err(error) if error.is_missing() => continue,
                scanner => scanner?.headers_from(0).await?,
            };
            for header in headers {
                if header.epoch >= manifest.epoch {
                    tail.durable_groups = tail.durable_groups.max(header.durable);
                }
                let first = tail.epochs.entry(header.epoch).or_insert(header.sequence);
                *first = header.sequence.min(*first);
            }
        }
        Ok(())
    }

    async fn read_file(
        &mut self,
        id: SegmentId,
        segment: &Segment,
        is_closed: bool,
    ) -> Result<(), LogError> {
        let (name, is_sealed) = (data_name(segment.file), segment.sealed_bytes.is_some());
        let size_bytes =
            self.tolerate(self.disk.size_bytes(&name).await.on("open", self.disk, &name))?;
        let needed = segment.sealed_bytes.unwrap_or(segment.allocated_bytes);
        // After a kill, nothing records how many groups were written last.
        self.found.has_unknown_loss |= size_bytes < Some(needed) && !is_sealed && !is_closed;
        match size_bytes {
            None => return Ok(_ = self.found.damaged.insert(id)),
            Some(size_bytes) if size_bytes < needed => self.note_damage(
                id,
                segment,
                format!("it has {size_bytes} bytes and should have {needed}"),
            ),
            Some(_) => self.found.files += 1,
        }

        let (mut scanner, mut rows, mut end) =
            (Scanner::open(self.disk, segment).await?, Rows::default(), 0);
        let bad_group = |at| format!("the group at byte {at} is bad, and it was acknowledged");
        while let Some((header, bytes)) =
            scanner.next_header(segment.sealed_bytes.unwrap_or(u64::MAX)).await?
        {
            let (records, is_whole) = records_of(&header, bytes);
            if header.position < end || !(is_pack(id) || self.admit(&header, is_whole, is_sealed)) {
                continue;
            }
            if is_whole && records.iter().any(|(taken, ..)| taken.record.needs_newer_release()) {
                return Err(LogError::NewerRecord {
                    path: self.disk.path(&data_name(segment.file)),
                });
            }
            if header.position > end || !is_whole {
                self.note_damage(id, segment, bad_group(end));
            }
            (self.progress)(header.end() - std::mem::replace(&mut end, header.end()));
            for (number, (taken, position, size_bytes)) in (header.first_record..).zip(records) {
                rows.add(id, taken.record, position, size_bytes);
                self.take(taken, (!is_pack(id)).then_some(number));
            }
        }
        if segment.sealed_bytes.is_some_and(|sealed| sealed != end) {
            self.note_damage(id, segment, bad_group(end));
        }
        if is_sealed && !self.found.damaged.contains(&id) {
            self.check_index(id, segment, &rows).await?;
        }
        Ok(())
    }

    /// Whether a segment's group is part of the log.
    fn admit(&mut self, header: &GroupHeader, is_whole: bool, is_sealed: bool) -> bool {
        let tail = &mut self.found.tail;
        if !is_sealed && tail.excludes(header) {
            return false;
        }
        let follows = tail.last.is_none_or(|last| header.follows(&last));
        // The first missing group before this group, or this group if none is missing.
        let first_bad = tail
            .last
            .filter(|_| !follows)
            .map_or(header.sequence, |last| header.sequence.min(last.sequence + 1));
        let is_vouched_for = is_sealed
            || first_bad < tail.durable_groups
            || header.first_record < self.found.mark.next_record;
        if !(is_vouched_for
            || (follows && is_whole && (tail.last.is_some() || header.position == 0)))
        {
            tail.torn_from = Some(first_bad);
            return false;
        }
        tail.last = Some(*header);
        true
    }

    /// Passes a record to the witness. `number` is `None` for a record in a pack.
    fn take(&mut self, taken: Taken<'_>, number: Option<RecordNumber>) {
        if let RecordView::Entry { header, body } = taken.record {
            self.found.entries += 1;
            self.witness.see(&header, taken.is_whole.then_some(body));
        }
        if let Some(number) = number.filter(|number| *number >= self.found.next_record) {
            self.found.has_unknown_loss |= number > self.found.next_record;
            self.found.next_record = number + 1;
            self.witness.replay(taken.record, taken.is_whole);
        }
    }

    async fn check_index(
        &mut self,
        id: SegmentId,
        segment: &Segment,
        rows: &Rows,
    ) -> Result<(), LogError> {
        let (name, expected) = (index_name(segment.file), rows.encode(id, segment).bytes);
        let read = self.disk.read(&name, expected.len() as u64).await.on("read", self.disk, &name);
        let checked = read.and_then(|bytes| {
            envelope::is_same(&bytes, &expected)
                .then_some(())
                .ok_or_else(|| LogError::damaged(self.disk, &name, "it does not match its segment"))
        });
        if self.tolerate(checked)?.is_none() {
            self.found.bad_indexes.insert(id);
        }
        Ok(())
    }

    /// Looks for acknowledged groups that are missing where no later one of their file shows it.
    fn check_end(&mut self, manifest: &Manifest) {
        let (last, found) = (self.found.tail.last, &mut self.found);
        let (groups, records) = last.map_or((0, 0), |last| (last.sequence + 1, last.next_record()));
        let is_short = groups < found.tail.durable_groups || records < found.mark.next_record;
        found.has_unknown_loss |= found.next_record < records || groups < found.tail.durable_groups;
        found.next_record = found.next_record.max(records);
        if (is_short || found.has_unknown_loss)
            && found.damaged.is_empty()
            && !found.has_no_checkpoint
        {
            let unsealed =
                manifest.segments.iter().filter(|(_, segment)| segment.sealed_bytes.is_none());
            let suspect = unsealed
                .clone()
                .find(|(_, segment)| last.is_some_and(|last| last.salt == segment.salt));
            if let Some((id, segment)) = suspect.or_else(|| unsealed.clone().next()) {
                self.note_damage(
                    *id,
                    segment,
                    "groups that were acknowledged are missing from it, or beside it".into(),
                );
            }
        }
    }
}
