//! Lists the files of a backup, which looks like a log that stopped cleanly at a committed record.
//!
//! Sealed files and committed groups never change, so a backup can read them at any pace, as long
//! as no file is reclaimed.

use super::checkpoint;
use super::format::BLOCK_BYTES;
use super::manifest::{self, Manifest, SegmentId, data_name, index_name};

#[derive(Debug)]
pub enum Contents {
    Bytes(Vec<u8>),
    /// This many bytes from the start of the stored file with the same name. `None` is the whole
    /// file.
    Stored(Option<u64>),
}

/// A backup's files, by name. The manifest comes last, because it marks the log as existing.
pub type Files = Vec<(String, Contents)>;

/// Lists the files to copy. `ends` gives the end of the committed groups in each unsealed segment
/// that has any. Those groups must reach the mark in `checkpoint_file`.
pub(super) fn files(
    mut manifest: Manifest,
    groups: u64,
    ends: &[(SegmentId, u64)],
    checkpoint_file: &[u8],
) -> Files {
    manifest.is_closed = true;
    manifest.durable_groups = groups;
    manifest.segments.retain(|id, segment| {
        let end = ends.iter().find(|(unsealed, _)| unsealed == id).map(|(_, end)| *end);
        // A new log has no group, so it gets one block of zeros.
        let size_bytes = segment.sealed_bytes.or(end.map(|end| end.max(BLOCK_BYTES as u64)));
        size_bytes.inspect(|size_bytes| segment.allocated_bytes = *size_bytes).is_some()
    });
    manifest.spare_files.clear();

    let mut files = Files::new();
    for segment in manifest.packs.values().chain(manifest.segments.values()) {
        let is_empty = groups == 0 && segment.sealed_bytes.is_none();
        let data = if is_empty {
            Contents::Bytes(vec![0; BLOCK_BYTES])
        } else {
            Contents::Stored(Some(segment.allocated_bytes))
        };
        files.push((data_name(segment.file), data));
        files.extend(
            segment.sealed_bytes.map(|_| (index_name(segment.file), Contents::Stored(None))),
        );
    }
    files.extend(
        checkpoint::NAMES.map(|name| (name.into(), Contents::Bytes(checkpoint_file.to_vec()))),
    );
    files.push((manifest::NAME.into(), Contents::Bytes(manifest.to_file())));
    files
}
