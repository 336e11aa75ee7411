//! The files of a log as a backup takes them: one that was stopped cleanly at some committed record.
//!
//! Sealed files and committed groups never change, so they can be read at leisure, for as long as no
//! file is given up.

use super::checkpoint::{self, Mark};
use super::format::BLOCK_BYTES;
use super::manifest::{self, Manifest, SegmentId, data_name, index_name};

#[derive(Debug)]
pub enum Contents {
    Bytes(Vec<u8>),
    /// So many bytes from the start of the file of this name, or with `None` all of them.
    Stored(Option<u64>),
}

/// By name. The manifest is last, since it is what says that the log exists.
pub type Files = Vec<(String, Contents)>;

/// `ends` are those of the durable groups in the unsealed segments that have any, which reach `mark`.
pub(super) fn files(
    mut manifest: Manifest,
    groups: u64,
    ends: &[(SegmentId, u64)],
    mark: Mark,
    state: &[u8],
) -> Files {
    (manifest.is_closed, manifest.durable_groups) = (true, groups);
    manifest.segments.retain(|id, segment| {
        let end = ends.iter().find(|(unsealed, _)| unsealed == id).map(|(_, end)| *end);
        // A new log has no group, and gets a block that is none.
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
        checkpoint::NAMES
            .map(|name| (name.into(), Contents::Bytes(checkpoint::to_file(mark, state)))),
    );
    files.push((manifest::NAME.into(), Contents::Bytes(manifest.to_file())));
    files
}
