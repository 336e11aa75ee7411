//! The trailer that ends each of a shard's objects. `docs/storage-format.md` gives its bytes.

use std::io;

use bytes::{Buf, BufMut, Bytes};
use futures_util::{StreamExt, TryStreamExt, stream};

use super::tree::{Edit, Tree, put_edits, take_edits};
use super::{Head, ObjectId};
use crate::log::format::FORMAT_VERSION;
use crate::runtime::IoFuture;
use crate::types::crc32c;

const READS_AT_ONCE: usize = 64;
const MAGIC: &[u8; 4] = b"GMOB";
/// The size of the edits, their checksum, the version and the magic.
const FOOTER_BYTES: usize = 14;
const USUAL_TRAILER_BYTES: u64 = 4096;

/// Reads an object's last bytes, as [`super::Backend::get_tail`] does.
pub type GetTail<'a> = &'a dyn Fn(ObjectId, u64) -> IoFuture<Bytes>;

/// What an object records about its commit, so that the head can be found without etcd.
#[derive(Clone, Copy)]
pub struct CommitInfo {
    /// The head that commits this object and no later object.
    pub head: Head,
    /// How many of the epoch's objects were already committed when this object was uploaded.
    pub committed: u64,
}

pub struct Trailer {
    base: Vec<Edit>,
    edits: Vec<Edit>,
    /// `None` in an object of format 1.
    pub commit: Option<CommitInfo>,
}

fn damaged(id: ObjectId) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("object {id} is damaged"))
}

pub fn encode(base: &[Edit], edits: &[Edit], CommitInfo { head, committed }: CommitInfo) -> Bytes {
    let mut trailer = Vec::new();
    put_edits(&mut trailer, base);
    put_edits(&mut trailer, edits);
    trailer.put_slice(head.last_object().to_string().as_bytes());
    [head.base, head.from, committed].into_iter().for_each(|field| trailer.put_u64_le(field));
    let (size_bytes, checksum) = (trailer.len() as u32, crc32c(&trailer));
    trailer.put_u32_le(size_bytes);
    trailer.put_u32_le(checksum);
    trailer.put_u16_le(FORMAT_VERSION);
    trailer.put_slice(MAGIC);
    trailer.into()
}

fn decode(id: ObjectId, mut bytes: &[u8]) -> Option<Trailer> {
    let (base, edits) = (take_edits(&mut bytes)?, take_edits(&mut bytes)?);
    let mut fields = bytes.strip_prefix(id.to_string().as_bytes())?;
    let commit = match fields.len() {
        0 => None,
        24 => {
            let [base, from, committed] = [(); 3].map(|()| fields.get_u64_le());
            let head = Head { epoch: id.epoch, base, from, last: id.number };
            Some(CommitInfo { head, committed })
        }
        _ => return None,
    };
    Some(Trailer { base, edits, commit })
}

pub async fn read(get_tail: GetTail<'_>, id: ObjectId) -> io::Result<Trailer> {
    let mut tail = get_tail(id, USUAL_TRAILER_BYTES).await?;
    let mut footer = tail
        .last_chunk::<FOOTER_BYTES>()
        .filter(|footer| footer.ends_with(MAGIC))
        .ok_or_else(|| damaged(id))?
        .as_slice();
    let (size_bytes, checksum, version) =
        (footer.get_u32_le() as usize + FOOTER_BYTES, footer.get_u32_le(), footer.get_u16_le());
    if version > FORMAT_VERSION {
        return Err(io::Error::other(format!(
            "object {id} has format version {version}, which only a newer Geminga can open"
        )));
    }
    if tail.len() < size_bytes {
        tail = get_tail(id, size_bytes as u64).await?;
    }
    tail.len()
        .checked_sub(size_bytes)
        .map(|start| &tail[start..tail.len() - FOOTER_BYTES])
        .filter(|bytes| crc32c(bytes) == checksum)
        .and_then(|bytes| decode(id, bytes))
        .ok_or_else(|| damaged(id))
}

/// Rebuilds the files that a head names.
pub async fn read_tree(get_tail: GetTail<'_>, head: Head) -> io::Result<Tree> {
    let Head { epoch, base, from, last } = head;
    let reads = stream::iter(from..=last).map(|number| read(get_tail, ObjectId { epoch, number }));
    let mut all: Vec<Trailer> = reads.buffered(READS_AT_ONCE).try_collect().await?;
    let first = all
        .get_mut(base.wrapping_sub(from) as usize)
        .map(|trailer| std::mem::take(&mut trailer.base))
        .ok_or_else(|| io::Error::other("the shard's head makes no sense"))?;
    let mut tree = Tree::default();
    first
        .into_iter()
        .chain(all.into_iter().flat_map(|trailer| trailer.edits))
        .for_each(|edit| tree.apply(edit, &mut Vec::new()));
    Ok(tree)
}
