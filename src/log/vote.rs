//! The file that holds a replica's vote.
//!
//! It has two copies, each in its own block, and they are overwritten one after the other. A crash
//! can tear only one, and a saved vote is in both, so neither a crash nor one bad block can make the
//! replica forget a vote that it has given. Saving needs no new space, and no sync of the directory.

use std::rc::Rc;

use bytes::{Buf, BufMut};

use super::durable;
use super::error::{LogError, OnFile};
use super::format::BLOCK_BYTES;
use crate::runtime::{Disk, File};
use crate::types::crc32c;

const NAME: &str = "vote";
const MAGIC: &[u8; 4] = b"GMVT";

pub struct VoteFile {
    disk: Rc<dyn Disk>,
    file: Rc<dyn File>,
    /// Counts the saves, so that the newer copy is known.
    saves: u64,
}

fn decode(block: &[u8]) -> Option<(u64, &[u8])> {
    let mut fields = block.strip_prefix(MAGIC)?;
    let (saves, size_bytes) = (fields.try_get_u64_le().ok()?, fields.try_get_u32_le().ok()?);
    let contents = fields.split_off(..size_bytes as usize)?;
    let checked = &block[..block.len() - fields.len()];
    (fields.try_get_u32_le().ok()? == crc32c(checked)).then_some((saves, contents))
}

impl VoteFile {
    pub async fn create(disk: Rc<dyn Disk>, contents: &[u8]) -> Result<(), LogError> {
        let file = durable::create(&*disk, NAME, 2 * BLOCK_BYTES as u64).await?;
        Self { disk, file, saves: 0 }.save(contents).await
    }

    /// Opens the file, and returns it with the newest contents.
    pub async fn open(disk: Rc<dyn Disk>) -> Result<(Self, Vec<u8>), LogError> {
        let file = disk.open_for_writing(NAME).await.on("open", &*disk, NAME)?;
        disk.sync(NAME).await.on("open", &*disk, NAME)?;
        let blocks = disk.read(NAME, 2 * BLOCK_BYTES as u64).await.on("read", &*disk, NAME)?;
        let copies = Vec::from_iter(blocks.chunks(BLOCK_BYTES).filter_map(decode));
        let Some(&(saves, contents)) = copies.iter().max() else {
            return Err(LogError::damaged(&*disk, NAME, "neither of its copies can be read"));
        };
        let vote_file = Self { disk, file, saves };
        // Mend the other copy now. The next save could otherwise tear the only good one.
        for (copy, block) in
            (0..2).map(|copy| (copy, blocks.get(copy * BLOCK_BYTES..).unwrap_or_default()))
        {
            if decode(block) != Some((saves, contents)) {
                vote_file.write(copy, contents).await?;
            }
        }
        Ok((vote_file, contents.to_vec()))
    }

    /// Removes the file, so that the replica can never open again.
    pub async fn remove(disk: &dyn Disk) -> Result<(), LogError> {
        durable::remove(disk, [NAME.into()]).await
    }

    pub async fn save(&mut self, contents: &[u8]) -> Result<(), LogError> {
        self.saves += 1;
        self.write(0, contents).await?;
        self.write(1, contents).await
    }

    async fn write(&self, copy: usize, contents: &[u8]) -> Result<(), LogError> {
        let mut block = MAGIC.to_vec();
        block.put_u64_le(self.saves);
        block.put_u32_le(contents.len() as u32);
        block.put_slice(contents);
        block.put_u32_le(crc32c(&block));
        block.resize(BLOCK_BYTES, 0);
        let position = (copy * BLOCK_BYTES) as u64;
        let write =
            self.file.write(position, BLOCK_BYTES, &mut |buffer| buffer.copy_from_slice(&block));
        write.await.on("write", &*self.disk, NAME)
    }
}
