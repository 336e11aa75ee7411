//! Read-only access to a log that is not open. It reads what recovery reads, but begins no new
//! epoch.

use std::rc::Rc;

use super::store::Store;
use super::{Answer, CutLimits, LogError, Query, Replay, reader, recovery};
use crate::format::Entry;
use crate::runtime::Disk;
use crate::types::{Offset, TrackId};

pub struct Peek(Rc<Store>);

impl Peek {
    /// Gives `replay` the last checkpoint and every record after it.
    pub async fn open(disk: Rc<dyn Disk>, replay: &mut dyn Replay) -> Result<Self, LogError> {
        recovery::read_only(disk, replay).await.map(Self)
    }

    /// Some of the track's entries in `offsets`, starting with the one that has the first offset.
    pub async fn entries(
        &self,
        track: TrackId,
        offsets: std::ops::Range<Offset>,
    ) -> Result<Vec<Entry>, LogError> {
        let query = Query::Entries { track, offset: offsets.start, until: offsets.end, ticket: 0 };
        match reader::answer(self.0.clone(), query).await {
            Answer::Entries { entries, .. } => entries,
            _ => unreachable!("Entries is answered with entries"),
        }
    }

    /// The append time of the track's first entry in `offsets`, or `None` if that entry extends
    /// past the range.
    pub async fn first_append_ms(
        &self,
        track: TrackId,
        offsets: std::ops::Range<Offset>,
    ) -> Result<Option<u64>, LogError> {
        let cut = |before_ms| {
            let limits = CutLimits {
                before_ms,
                old_below: offsets.end,
                keep_bytes: u64::MAX,
                excess_below: 0,
            };
            reader::cut(&self.0, track, offsets.start, limits)
        };
        let Some(first_ms) = cut(0).await?.next_ms else { return Ok(None) };
        Ok((cut(first_ms + 1).await?.end > offsets.start).then_some(first_ms))
    }
}
