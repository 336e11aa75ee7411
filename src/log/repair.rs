//! Makes a log that opens out of what a survey has found.
//!
//! Sealed files that are whole stay as they are. What is good in the others is copied to packs, and
//! a new segment starts behind new checkpoints. A damaged file is renamed, and never removed. The
//! manifest is written last, and a repair that is cut short can be run again.

use foldhash::HashMap;
use rangemap::RangeSet;

use super::checkpoint::{self, Mark};
use super::durable;
use super::error::{LogError, OnFile};
use super::format::{BLOCK_BYTES, GroupHeader, MAX_COUNT, RecordView};
use super::index_file::{self, IndexFile};
use super::manifest::{Manifest, Segment, SegmentId, data_name, is_pack};
use super::pack::PackWriter;
use super::scan::Scanner;
use super::survey::{Survey, records_of};
use crate::model::{Entry, Footprint, Offset, TrackId};
use crate::runtime::Disk;

pub const DAMAGED_ENDING: &str = ".damaged";

/// For each track that is wanted, the offsets that are not: those below its start, and those copied already.
type Unwanted = HashMap<TrackId, RangeSet<Offset>>;

/// `state` is the checkpoint to go on from, and `tracks` are those that it needs, each with its start.
pub async fn repair(
    disk: &dyn Disk,
    survey: &Survey,
    state: &[u8],
    tracks: &[(TrackId, Offset)],
) -> Result<(), LogError> {
    let below = |start: Offset| (start > 0).then_some(0..start).into_iter().collect();
    let mut unwanted: Unwanted =
        tracks.iter().map(|(track, start)| (*track, below(*start))).collect();
    let mut manifest = survey.manifest.clone();
    let mark = begin_segment(disk, &mut manifest, survey).await?;
    for (&id, segment) in survey.manifest.packs.iter().chain(&survey.manifest.segments) {
        if survey.bad_indexes.contains(&id) {
            index_file::save(disk, segment, IndexFile::rebuild(disk, id, segment).await?.bytes)
                .await?;
        } else if segment.sealed_bytes.is_none() || survey.damaged.contains(&id) {
            if let Some(pack) =
                copy(disk, survey, id, segment, manifest.next_pack(), &mut unwanted).await?
            {
                manifest.add_pack(pack);
            }
            manifest.retire(id);
        }
    }
    let damaged: Vec<_> =
        survey.damaged.iter().filter_map(|id| Some(survey.manifest.get(*id)?.file)).collect();
    manifest.spare_files.retain(|file| !damaged.contains(file));
    for slot in 0..2 {
        checkpoint::save(disk, slot, mark, state).await?;
    }
    manifest.save(disk).await?;
    for name in damaged.into_iter().map(data_name) {
        match disk.rename(&name, &format!("{name}{DAMAGED_ENDING}")).await.on("rename", disk, &name)
        {
            Err(error) if !error.is_missing() => return Err(error),
            _ => {}
        }
    }
    durable::sync_directory(disk).await
}

/// Makes a segment with one empty group, which comes after everything that there has been.
async fn begin_segment(
    disk: &dyn Disk,
    manifest: &mut Manifest,
    survey: &Survey,
) -> Result<Mark, LogError> {
    let tail = &survey.tail;
    // With a manifest that was guessed, ids are new too, and a checkpoint is the newer by its segment.
    manifest.next_segment = manifest.next_segment.max(survey.mark.segment + 1);
    let (id, segment) = manifest.add_segment(BLOCK_BYTES as u64, disk.random());
    let mut header = GroupHeader {
        salt: segment.salt,
        epoch: tail.epochs.keys().copied().fold(manifest.epoch, u64::max) + 1,
        sequence: tail.last.map_or(0, |last| last.sequence + 1).max(tail.durable_groups),
        first_record: survey.next_record,
        ..GroupHeader::after(None)
    };
    (manifest.epoch, manifest.durable_groups, manifest.is_closed) =
        (header.epoch, header.sequence + 1, true);
    let name = data_name(segment.file);
    // Counting on from these must not pass what a start accepts.
    let counts = [
        header.epoch,
        header.sequence,
        header.first_record,
        id,
        manifest.next_file,
        manifest.packs_made,
    ];
    if counts.iter().any(|count| *count >= MAX_COUNT / 4) {
        return Err(LogError::damaged(
            disk,
            "",
            "its files have counters that no broker has reached",
        ));
    }
    let file = durable::create(disk, &name, segment.allocated_bytes).await?;
    let write = file.write(0, BLOCK_BYTES, &mut |buffer| header.encode_group([].iter(), buffer));
    write
        .await
        .on("write", disk, &name)
        .map(|()| Mark { segment: id, next_record: header.first_record })
}

/// Copies a file's good entries that are wanted to a pack, if it has any.
async fn copy(
    disk: &dyn Disk,
    survey: &Survey,
    id: SegmentId,
    segment: &Segment,
    pack: SegmentId,
    unwanted: &mut Unwanted,
) -> Result<Option<Segment>, LogError> {
    let mut scanner = match Scanner::open(disk, segment).await {
        Err(error) if error.is_missing() => return Ok(None),
        scanner => scanner?,
    };
    let (mut writer, mut ends) = (None, HashMap::default());
    while let Some((group, bytes)) =
        scanner.next_header(segment.sealed_bytes.unwrap_or(u64::MAX)).await?
    {
        if !is_pack(id) && segment.sealed_bytes.is_none() && survey.tail.excludes(&group) {
            continue;
        }
        for (taken, ..) in
            records_of(&group, bytes).0.into_iter().filter(|(taken, ..)| taken.is_whole)
        {
            let RecordView::Entry { header, body } = taken.record else { continue };
            let offsets = header.offsets();
            let Some(had) = unwanted.get_mut(&header.track).filter(|had| !had.overlaps(&offsets))
            else {
                continue;
            };
            had.insert(offsets.clone());
            let follows =
                ends.insert(header.track, offsets.end).is_none_or(|end| end == offsets.start);
            let writer = match &mut writer {
                Some(writer) => writer,
                None => writer.insert(PackWriter::create(disk, pack).await?),
            };
            writer
                .push(
                    Entry { header, body: body.to_vec().into(), footprint: Footprint::default() },
                    follows,
                )
                .await?;
        }
    }
    match writer {
        Some(writer) => Ok(Some(writer.finish().await?.segment)),
        None => Ok(None),
    }
}
