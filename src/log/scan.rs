//! Reads a segment from its start, a group at a time.

use bytes::Bytes;
use std::rc::Rc;

use super::error::{LogError, OnFile};
use super::format::{BLOCK_BYTES, GROUP_HEADER_BYTES, GroupHeader, Placed};
use super::manifest::{Segment, data_name};
use crate::runtime::{Disk, File};

const WINDOW_BYTES: usize = 1 << 20;

pub struct Scanner<'a> {
    disk: &'a dyn Disk,
    name: String,
    file: Rc<dyn File>,
    salt: u64,
    window: Bytes,
    window_start: u64,
    position: u64,
}

impl<'a> Scanner<'a> {
    pub async fn open(disk: &'a dyn Disk, segment: &Segment) -> Result<Self, LogError> {
        let name = data_name(segment.file);
        let file = disk.open_for_reading(&name).await.on("open", disk, &name)?;
        let window = Bytes::new();
        Ok(Self { disk, name, file, salt: segment.salt, window, window_start: 0, position: 0 })
    }

    /// Goes on from a position at which a group starts.
    pub fn seek(&mut self, position: u64) {
        self.position = position;
    }

    /// The bytes of the group that [`Scanner::next_group`] has just returned, without padding.
    pub fn bytes_of(&self, header: &GroupHeader) -> Bytes {
        self.window.slice_ref(&self.loaded(header.position)[..header.size_bytes as usize])
    }

    /// Where the last good group ends.
    pub fn position(&self) -> u64 {
        self.position
    }

    /// Brings `size_bytes` at `position` into the window, as far as the file has them.
    async fn load(&mut self, position: u64, size_bytes: usize) -> Result<(), LogError> {
        let window_end = self.window_start + self.window.len() as u64;
        if position < self.window_start || position + size_bytes as u64 > window_end {
            // Freed first, so that the next window can take its memory.
            self.window = Bytes::new();
            let read = self.file.read(position, size_bytes.max(WINDOW_BYTES)).await;
            self.window = read.on("read", self.disk, &self.name)?;
            self.window_start = position;
        }
        Ok(())
    }

    fn loaded(&self, position: u64) -> &[u8] {
        &self.window[(position - self.window_start) as usize..]
    }

    /// The next group, or `None` if there is no whole one that follows `previous`.
    pub async fn next_group(
        &mut self,
        previous: Option<&GroupHeader>,
    ) -> Result<Option<(GroupHeader, Vec<Placed<'_>>)>, LogError> {
        let position = self.position;
        self.load(position, GROUP_HEADER_BYTES).await?;
        let header = GroupHeader::decode(self.loaded(position), self.salt, position)
            .filter(|header| previous.is_none_or(|previous| header.follows(previous)));
        let Some(header) = header else { return Ok(None) };
        self.load(position, header.size_bytes as usize).await?;
        let records =
            header.decode_records(&self.window[(position - self.window_start) as usize..]);
        if records.iter().flatten().any(|placed| placed.record.needs_newer_release()) {
            return Err(LogError::NewerRecord { path: self.disk.path(&self.name) });
        }
        if records.is_some() {
            self.position = header.end();
        }
        Ok(records.map(|records| (header, records)))
    }

    /// Skips any damage to find the next valid group header below `end`. Returns the header and the
    /// bytes from its position on. The rest of the group may be damaged.
    pub async fn next_header(
        &mut self,
        end: u64,
    ) -> Result<Option<(GroupHeader, &[u8])>, LogError> {
        while self.position < end {
            let position = self.position;
            self.position += BLOCK_BYTES as u64;
            self.load(position, GROUP_HEADER_BYTES).await?;
            if self.loaded(position).is_empty() {
                break;
            }
            if let Some(header) = GroupHeader::decode(self.loaded(position), self.salt, position) {
                self.load(position, header.size_bytes as usize).await?;
                return Ok(Some((header, self.loaded(position))));
            }
        }
        Ok(None)
    }

    /// Every header of this segment's that stands on a block boundary from `position` on.
    pub async fn headers_from(&mut self, mut position: u64) -> Result<Vec<GroupHeader>, LogError> {
        let mut headers = Vec::new();
        loop {
            self.load(position, GROUP_HEADER_BYTES).await?;
            if self.loaded(position).is_empty() {
                return Ok(headers);
            }
            headers.extend(GroupHeader::decode(self.loaded(position), self.salt, position));
            position += BLOCK_BYTES as u64;
        }
    }
}
