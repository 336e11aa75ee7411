//! A shard's part in moving a partition. The source shard exports the entries and then the
//! partition's state, and the target shard imports the entries onto tracks of its own.
//!
//! The catalog decides which shard owns a partition. At startup a shard drops any partition that
//! the catalog places elsewhere, so no step here needs undoing after a crash.

use bytes::Bytes;
use foldhash::HashMap;

use crate::engine::context::log_queue::LogQueue;
use crate::engine::context::reads::ReadPurpose;
use crate::engine::persistence::checkpoint::{self, StateFormat};
use crate::engine::persistence::encoding::{Decoder, Encoder};
use crate::engine::persistence::journal::Change;
use crate::engine::scope::{PartitionScope, ShardState};
use crate::engine::{Call, EventKind, missing_offset, read_failure};
use crate::format::{Entry, EntryHeader};
use crate::log::{LogError, Query, Record};
use crate::types::{ErrorCode, Now, Offset, PartitionId, Refusal, ShardId, TrackId};

/// How long the shard waits for the readers that a move has closed to reconnect.
const RETURN_MS: u64 = 60_000;

#[derive(Clone, Debug)]
pub enum MoveStep {
    /// Source: stop deleting and compacting.
    Pin,
    /// Source: answer with some entries from an offset on, of the compacted track or the full one.
    Export { compacted: bool, offset: Offset },
    /// Source: close the partition's clients, refuse new clients, and answer with the partition's
    /// state.
    Freeze,
    /// Source: cancel the move.
    Thaw,
    /// Target: store entries.
    Import(Vec<Entry>),
    /// Target: store the partition's state, which belongs with the imported entries.
    Adopt { state: Bytes, is_same_process: bool },
    /// Either shard: record the catalog's count of moves, which includes this move.
    Commit(u64),
    /// Either shard: drop the local copy, because the catalog places the partition elsewhere.
    Drop,
}

impl MoveStep {
    /// An upper bound on the bytes of entries that the step appends.
    pub fn stored_bytes(&self) -> Option<usize> {
        let Self::Import(entries) = self else { return None };
        Some(entries.iter().map(|entry| entry.body.len() + Record::MAX_OVERHEAD_BYTES).sum())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Movement {
    Pinned,
    Frozen,
    /// The target has stored the state, but the catalog does not yet place the partition here.
    Adopted,
}

/// The tracks of a partition that is being copied here: the full track, then the compacted track.
pub type IncomingTracks = [TrackId; 2];

/// The shard that owns this log, and a count of moves that the catalog is known to have reached. If
/// the log were opened as another shard, or with an older catalog, its partitions would look as if
/// they had moved away.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stamp {
    pub shard: ShardId,
    pub moves: u64,
}

impl Stamp {
    pub fn decode(shard: u64, input: &mut Decoder<'_>) -> Option<Self> {
        Some(Self { shard: ShardId(shard.try_into().ok()?), moves: input.number()? })
    }
}

/// The positions of the non-durable subscriptions that a move has closed. A client that has
/// received no message yet asks for the latest position again when it reconnects, and would
/// otherwise miss the messages sent in between.
#[derive(Default)]
pub struct ReconnectingReaders {
    floors: HashMap<(PartitionId, String), Offset>,
    until_ms: u64,
}

impl ReconnectingReaders {
    pub fn expect(&mut self, id: PartitionId, floors: Vec<(String, Offset)>, now: Now) {
        self.floors.extend(floors.into_iter().map(|(name, floor)| ((id, name), floor)));
        self.until_ms = now.steady_ms + RETURN_MS;
    }

    pub fn take(&mut self, id: PartitionId, name: &str) -> Option<Offset> {
        self.floors.remove(&(id, name.to_owned()))
    }

    pub fn expire(&mut self, steady_ms: u64) {
        if !self.floors.is_empty() && steady_ms >= self.until_ms {
            self.floors = HashMap::default();
        }
    }
}

pub fn being_moved(topic: &str) -> Refusal {
    Refusal::new(
        ErrorCode::Unavailable,
        format!("{topic} is being moved to another shard; try again"),
    )
}

/// Makes the partition refuse new requests, and returns the positions of its non-durable
/// subscriptions. The caller then closes the partition's clients.
pub fn freeze(scope: &mut PartitionScope) -> Vec<(String, Offset)> {
    scope.partition.movement = Some(Movement::Frozen);
    let named =
        scope.partition.subscriptions.iter().map(|(name, id)| (name, &scope.subscriptions[id]));
    named
        .filter(|(_, one)| !one.durable)
        .map(|(name, one)| (name.clone(), one.cursor.floor()))
        .collect()
}

/// Encodes the state of a frozen partition for [`Moves::adopt`], with the positions that `freeze`
/// returned.
pub fn encode_frozen(scope: &PartitionScope, floors: &[(String, Offset)]) -> Bytes {
    let mut out = Encoder::default();
    out.numbers([scope.cx.now().stepped_ms.cast_unsigned(), floors.len() as u64]);
    floors.iter().for_each(|(name, floor)| _ = out.text(name).numbers([*floor]));
    [out.bytes, checkpoint::encode_partition(scope)].concat().into()
}

/// Which of a partition's entries are exported.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Export {
    /// What a reader of the full track may see.
    Visible,
    /// Every committed entry of the full track, for a move.
    Stored,
    Compacted,
}

/// Answers with some entries from `offset` on.
pub fn export(
    scope: &mut PartitionScope,
    call: Call,
    export: Export,
    offset: Offset,
) -> Result<(), Refusal> {
    let PartitionScope { partition, cx, .. } = scope;
    partition.check_stored()?;
    let retained = &partition.retained;
    let (track, offset, end) = match (export, &retained.compacted) {
        (Export::Visible, _) => {
            (retained.track, retained.next_kept(offset), partition.visible_end())
        }
        (Export::Stored, _) => (retained.track, retained.next_stored(offset), partition.committed),
        (Export::Compacted, Some(kept)) => (kept.track, offset, kept.end),
        (Export::Compacted, None) => (retained.track, 0, 0),
    };
    if offset >= end {
        cx.answer(call, EventKind::Exported { entries: Vec::new(), end });
    } else {
        let purpose = ReadPurpose::Export { call, partition: partition.id, export, end };
        let ticket = cx.ids.allocate();
        let query = Query::Entries { track, offset, until: end, ticket };
        cx.reads.ask(partition.share(), ticket, purpose, query);
    }
    Ok(())
}

pub fn finish_export(
    state: &mut ShardState,
    call: Call,
    id: PartitionId,
    export: Export,
    wanted: std::ops::Range<Offset>,
    entries: Result<Vec<Entry>, LogError>,
) {
    let checked = state.partition(id).and_then(|PartitionScope { partition, .. }| {
        let mut entries = entries.map_err(|error| read_failure(&partition.name, &error))?;
        if export == Export::Visible {
            // Retention may have deleted entries during the read, and it is then unknown which were aborted.
            let retained = &partition.retained;
            let is_visible = |offsets: std::ops::Range<Offset>| {
                offsets.start < wanted.end && retained.next_kept(offsets.start) < offsets.end
            };
            entries.retain(|entry| {
                entry.header.first_offset <= wanted.start || is_visible(entry.header.offsets())
            });
        }
        match entries.first().map(|first| first.header) {
            Some(first) if first.track.is_compacted() || first.first_offset <= wanted.start => {
                Ok(entries)
            }
            _ => Err(missing_offset(&partition.name, wanted.start)),
        }
    });
    let answer = checked.map_or_else(EventKind::Refused, |entries| EventKind::Exported {
        entries,
        end: wanted.end,
    });
    state.cx.answer(call, answer);
}

/// The partitions that are being copied to this shard.
#[derive(Default)]
pub struct Moves {
    incoming: HashMap<PartitionId, IncomingTracks>,
}

impl Moves {
    fn tracks(
        &mut self,
        state: &mut ShardState,
        id: PartitionId,
    ) -> Result<IncomingTracks, Refusal> {
        state.cx.log.check_writable()?;
        if state.partitions.contains_key(&id) {
            let message = format!("partition {id} is on this shard already");
            return Err(Refusal::new(ErrorCode::AlreadyExists, message));
        }
        let number = state.cx.ids.allocate();
        Ok(*self.incoming.entry(id).or_insert([TrackId::moved(number), TrackId::compacted(number)]))
    }

    pub fn import(
        &mut self,
        state: &mut ShardState,
        id: PartitionId,
        entries: Vec<Entry>,
    ) -> Result<(), Refusal> {
        let tracks = self.tracks(state, id)?;
        for entry in entries {
            let header = EntryHeader {
                track: tracks[usize::from(entry.header.track.is_compacted())],
                ..entry.header
            };
            state.cx.log.append(Record::Entry(Entry { header, ..entry }));
        }
        Ok(())
    }

    /// Stores a partition's state, and returns the positions of its non-durable subscriptions.
    pub fn adopt(
        &mut self,
        state: &mut ShardState,
        id: PartitionId,
        frozen: &[u8],
        is_same_process: bool,
    ) -> Result<Vec<(String, Offset)>, Refusal> {
        let [track, compacted_track] = self.tracks(state, id)?;
        let input = &mut Decoder(frozen);
        // The state would not reflect a clock step that happened after the state was encoded.
        // Another process counts its own steps.
        if input.number() != Some(state.cx.now().stepped_ms.cast_unsigned()) && is_same_process {
            let message = "the clock was set during the move; try again";
            return Err(Refusal::new(ErrorCode::Unavailable, message));
        }
        let floors = input.list(|input| Some((input.text()?, input.number()?)));
        let loaded = checkpoint::load_partition(state, input, StateFormat::Two, true);
        let floors = loaded.and(floors).ok_or_else(|| {
            let message = "the partition's state is from a newer Geminga; finish the upgrade";
            Refusal::new(ErrorCode::UnsupportedVersion, message)
        })?;
        self.incoming.remove(&id);
        state.departed.remove(&id);
        let scope = state.partition_or_new(id);
        scope.partition.movement = Some(Movement::Adopted);
        scope.partition.committed = scope.partition.appended;
        scope.partition.retained.track = track;
        scope.partition.retained.compacted.iter_mut().for_each(|kept| kept.track = compacted_track);
        let state = checkpoint::encode_partition(&scope);
        scope.cx.log.append(Change::Adopt { partition: id, format: StateFormat::Two, state });
        Ok(floors)
    }

    /// Frees whatever has been copied of a partition that will not arrive.
    pub fn drop_incoming(&mut self, log: &mut LogQueue, id: PartitionId) {
        self.incoming
            .remove(&id)
            .into_iter()
            .flatten()
            .for_each(|track| log.forget_after_commit(track));
    }
}
