//! Checkpoints: the broker's state as of one record, so that a restart replays a bounded tail.
//! Two are kept, with the log back to the older, so that losing one loses nothing.

use bytes::{Buf, Bytes};

use super::error::LogError;
use super::format::MAX_COUNT;
use super::manifest::SegmentId;
use super::{durable, envelope};
use crate::runtime::Disk;
use crate::types::RecordNumber;

pub const NAMES: [&str; 2] = ["checkpoint-a", "checkpoint-b"];
const MAGIC: &[u8; 4] = b"GMCP";

/// Set in the segment's field if a replica's section follows the mark.
const HAS_REPLICA_SECTION: u64 = 1 << 63;

/// Where replay starts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Mark {
    /// No record from `next_record` on is in an earlier segment.
    pub segment: SegmentId,
    pub next_record: RecordNumber,
}

/// A checkpoint file whose state arrives in pieces.
pub struct Draft {
    pub mark: Mark,
    file: envelope::Builder,
    /// The size of what precedes the state.
    head_bytes: usize,
}

impl Draft {
    pub fn new(mark: Mark, replica: Option<&[u8]>) -> Self {
        let mut file = envelope::Builder::default();
        file.add(&(mark.segment | replica.map_or(0, |_| HAS_REPLICA_SECTION)).to_le_bytes());
        file.add(&mark.next_record.to_le_bytes());
        if let Some(section) = replica {
            file.add(&(section.len() as u64).to_le_bytes());
            file.add(section);
        }
        Self { mark, head_bytes: file.contents_bytes(), file }
    }

    pub fn add(&mut self, piece: &[u8]) {
        self.file.add(piece);
    }

    pub fn state_bytes(&self) -> usize {
        self.file.contents_bytes() - self.head_bytes
    }

    pub fn finish(self) -> Vec<u8> {
        self.file.finish(MAGIC)
    }
}

pub fn to_file(mark: Mark, state: &[u8]) -> Vec<u8> {
    Checkpoint { mark, replica: None, state: state.to_vec() }.to_file()
}

pub struct Checkpoint {
    pub mark: Mark,
    /// What a replica needs in order to go on with its Raft log. Any other reader ignores this.
    pub replica: Option<Vec<u8>>,
    pub state: Vec<u8>,
}

impl Checkpoint {
    pub fn to_file(&self) -> Vec<u8> {
        let mut draft = Draft::new(self.mark, self.replica.as_deref());
        draft.add(&self.state);
        draft.finish()
    }

    fn decode(mut contents: Vec<u8>) -> Option<Self> {
        let mut fields = &contents[..];
        let (segment, next_record) = (fields.try_get_u64_le().ok()?, fields.try_get_u64_le().ok()?);
        let mark = Mark { segment: segment & !HAS_REPLICA_SECTION, next_record };
        let mut replica = None;
        if segment != mark.segment {
            let size_bytes = fields.try_get_u64_le().ok()?.try_into().ok()?;
            replica = Some(fields.split_off(..size_bytes)?.to_vec());
        }
        contents.drain(..contents.len() - fields.len());
        (mark.segment.max(mark.next_record) < MAX_COUNT / 2).then_some(Self {
            mark,
            replica,
            state: contents,
        })
    }
}

pub async fn save(disk: &dyn Disk, slot: usize, file: impl Into<Bytes>) -> Result<(), LogError> {
    durable::replace(disk, NAMES[slot], file).await
}

pub async fn load(disk: &dyn Disk, name: &str) -> Result<Checkpoint, LogError> {
    Checkpoint::decode(envelope::read(disk, name, MAGIC).await?)
        .ok_or_else(|| LogError::damaged(disk, name, "its contents make no sense"))
}

pub struct Loaded {
    /// The mark in each checkpoint file, or `None` if the file cannot be read.
    pub slots: [Option<Mark>; 2],
    pub name: &'static str,
    pub newest: Checkpoint,
}

/// Loads the newer of the checkpoints that can be read.
pub async fn load_newest(disk: &dyn Disk) -> Result<Loaded, LogError> {
    let (a, b) = (load(disk, NAMES[0]).await, load(disk, NAMES[1]).await);
    let slots = [&a, &b].map(|slot| slot.as_ref().ok().map(|found| found.mark));
    let (name, newest) = match (a, b) {
        (Ok(a), Ok(b)) if a.mark >= b.mark => (NAMES[0], a),
        (Ok(_), Ok(b)) => (NAMES[1], b),
        (Err(error @ LogError::Newer { .. }), _) | (_, Err(error @ LogError::Newer { .. })) => {
            return Err(error);
        }
        (Ok(good), Err(error)) | (Err(error), Ok(good)) => {
            tracing::warn!(
                "{error}; starting from the other checkpoint, and writing this one again"
            );
            (NAMES[usize::from(slots[0].is_none())], good)
        }
        (Err(a), Err(b)) => {
            return Err(LogError::damaged(
                disk,
                NAMES[0],
                format!("neither checkpoint can be read ({a}; {b})"),
            ));
        }
    };
    Ok(Loaded { slots, name, newest })
}
