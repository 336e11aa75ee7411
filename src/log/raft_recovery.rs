//! What a replica stores in its checkpoints about its Raft log, and how recovery tells the log's
//! committed groups from the tail that only Raft can decide on.

use std::collections::{BTreeSet, VecDeque};

use bytes::{Buf, BufMut, Bytes, TryGetError};

use super::checkpoint::{Checkpoint, Mark};
use super::format::GroupHeader;
use super::index::{Index, Row};
use super::manifest::{Manifest, SegmentId};
use super::raft_group::{RaftGroup, Trailer};
use super::writer::{End, Flight, Flights, GroupPosition, RaftQueue, note_start};
use crate::types::TrackId;

/// The Raft log as it was committed when a checkpoint began.
#[derive(Default)]
pub struct ReplicaSection {
    /// The number of committed groups. Their trailers are not read again, and in a log that has
    /// seeded a cluster they may belong to an earlier cluster.
    pub groups: u64,
    /// The Raft index that follows those groups.
    pub index: u64,
    pub starts: Vec<GroupPosition>,
    /// The tracks of moves and compactions that had not been forgotten. The state names such a
    /// track only once it is complete.
    pub tracks: Vec<TrackId>,
    /// What Raft needs to know of the committed entries.
    pub summary: Vec<u8>,
}

impl ReplicaSection {
    pub fn encode(&self) -> Vec<u8> {
        let mut out = Vec::new();
        let starts = self.starts.iter().flat_map(|one| [one.index, one.segment, one.position]);
        [self.groups, self.index, self.starts.len() as u64]
            .into_iter()
            .chain(starts)
            .chain([self.tracks.len() as u64])
            .chain(self.tracks.iter().map(|track| track.0))
            .for_each(|field| out.put_u64_le(field));
        out.extend_from_slice(&self.summary);
        out
    }

    pub fn of(checkpoint: &Checkpoint) -> Result<Self, String> {
        let bytes = checkpoint.replica.as_deref().ok_or("it is not a replica's checkpoint")?;
        Self::decode(bytes).map_err(|_| "its contents make no sense".into())
    }

    fn decode(mut bytes: &[u8]) -> Result<Self, TryGetError> {
        let mut next = || bytes.try_get_u64_le();
        let mut section = Self { groups: next()?, index: next()?, ..Self::default() };
        for _ in 0..next()? {
            section.starts.push(GroupPosition {
                index: next()?,
                segment: next()?,
                position: next()?,
            });
        }
        for _ in 0..next()? {
            section.tracks.push(TrackId(next()?));
        }
        Ok(Self { summary: bytes.to_vec(), ..section })
    }
}

/// What Raft is told when a replica's log opens.
#[derive(Default)]
pub struct Recovered {
    /// The summary that the newest checkpoint holds.
    pub summary: Vec<u8>,
    /// The index and the note of each committed entry after that summary.
    pub committed: Vec<(u64, Bytes)>,
    /// The entries that are not known to be committed.
    pub tail: VecDeque<RaftGroup>,
}

#[derive(Default)]
pub(super) struct RaftRecovery {
    section: ReplicaSection,
    mark: Mark,
    committed: Option<End>,
    flights: VecDeque<Flight>,
    pub found: Recovered,
}

impl RaftRecovery {
    pub fn restore(&mut self, checkpoint: &Checkpoint) -> Result<(), String> {
        (self.section, self.mark) = (ReplicaSection::of(checkpoint)?, checkpoint.mark);
        self.found.summary = std::mem::take(&mut self.section.summary);
        Ok(())
    }

    fn committed(&self) -> End {
        let start = End { segment: self.mark.segment, last: None, index: self.section.index };
        self.committed.unwrap_or(start)
    }

    /// Takes the next group, with its bytes and its entries' rows.
    pub fn add(
        &mut self,
        segment: SegmentId,
        is_sealed: bool,
        (header, bytes, rows): (GroupHeader, Bytes, Vec<(TrackId, Row)>),
        index: &mut Index,
    ) {
        let mut trailer = Trailer::default();
        if header.sequence >= self.section.groups {
            trailer = Trailer::of(&header, &bytes);
            let tracks = rows.iter().map(|(track, _)| *track);
            self.section
                .tracks
                .extend(BTreeSet::from_iter(tracks.filter(|id| id.number().is_some())));
        }
        let own_index = trailer.group.as_ref().map(|group| group.index);
        let mut committed_below = trailer.committed_below;
        if let Some(group) = trailer.group {
            let position = GroupPosition { index: group.index, segment, position: header.position };
            note_start(&mut self.section.starts, position);
            // A segment is sealed, and a checkpoint stored, only once its records are committed.
            if is_sealed || header.first_record < self.mark.next_record {
                committed_below = group.index + 1;
            }
            self.found.tail.push_back(group);
        }
        // A sealed segment's rows are in its index file.
        let rows = if is_sealed { Vec::new() } else { rows };
        self.flights.push_back(Flight { segment, header, index: own_index, rows });

        let is_committed = |flight: &mut Flight| flight.index.is_none_or(|i| i < committed_below);
        while let Some(flight) = self.flights.pop_front_if(is_committed) {
            self.committed = Some(self.committed().after(&flight));
            if let Some(group) = self.found.tail.pop_front_if(|_| flight.index.is_some()) {
                self.found.committed.push((group.index, group.note));
            }
            if !flight.rows.is_empty() {
                index.add_rows(flight.segment, flight.rows);
            }
        }
    }

    /// Forgets the tracks of moves and compactions that were dead at the checkpoint, and returns
    /// the writer's state.
    pub fn finish(&mut self, index: &mut Index, manifest: &Manifest) -> (Flights, RaftQueue) {
        let live = BTreeSet::from_iter(std::mem::take(&mut self.section.tracks));
        index.keep_only(Vec::new(), |track| track.number().is_none() || live.contains(&track));
        // The Raft log is the unbroken run of the newest segments.
        let mut starts = std::mem::take(&mut self.section.starts);
        let gone = starts.iter().rposition(|start| !manifest.segments.contains_key(&start.segment));
        starts.drain(..gone.map_or(0, |last| last + 1));
        let flights = Flights::new(self.committed(), std::mem::take(&mut self.flights));
        let queue = RaftQueue::new(flights.durable.index, starts);
        (flights, queue)
    }
}
