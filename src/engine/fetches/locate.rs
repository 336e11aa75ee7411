//! Finds the first offset at or after a time, by asking the log's index.

use crate::engine::context::reads::ReadPurpose;
use crate::engine::scope::{PartitionScope, ShardState};
use crate::engine::{Call, EventKind, read_failure};
use crate::log::{LogError, Query};
use crate::types::{Clock, Offset, PartitionId, Refusal, TrackId};

/// A search by time.
#[derive(Clone, Copy)]
pub struct Locate {
    call: Call,
    partition: PartitionId,
    clock: Clock,
    time_ms: u64,
    /// A result counts only if it is below this offset.
    below: Offset,
    /// The offset to answer with if every message is older than `time_ms`.
    end: Offset,
}

pub fn start(
    state: &mut ShardState,
    call: Call,
    partition: PartitionId,
    clock: Clock,
    time_ms: u64,
) -> Result<(), Refusal> {
    super::check_waiting(&mut state.cx, call)?;
    let PartitionScope { partition: found, cx, .. } = state.stored_partition(partition)?;
    let time_ms = found.timeline.indexed_ms(clock, time_ms, cx.clock.wall_ms());
    let (end, retained) = (found.committed, &found.retained);
    // Search the compacted track first, for messages that have been deleted from the full log.
    let older = retained.compacted_track().filter(|_| retained.start > 0);
    let (track, below) =
        older.map_or((retained.track, Offset::MAX), |track| (track, retained.start));
    search(state, Locate { call, partition, clock, time_ms, below, end }, track);
    Ok(())
}

fn search(state: &mut ShardState, locate: Locate, track: TrackId) {
    let Locate { call, partition, clock, time_ms, .. } = locate;
    let (share, ticket) = (state.share_of(partition), state.cx.ids.allocate());
    let query = Query::Time { track, clock, time_ms, ticket };
    state.cx.reads.ask(share, ticket, ReadPurpose::Locate(locate), query);
    state.cx.events.fetches(call.session).insert(ticket);
}

pub fn finish(
    state: &mut ShardState,
    ticket: u64,
    locate: Locate,
    found: Result<Option<Offset>, LogError>,
) {
    let Locate { call, partition, below, end, .. } = locate;
    state.cx.events.fetches(call.session).remove(&ticket);
    // A partition that has moved away has no entries here, which would look as if every message
    // were older than the requested time.
    let track = state
        .check_present(partition)
        .and_then(|()| Ok(state.partition(partition)?.partition.retained.track));
    let kind = match (track, found) {
        (Err(refusal), _) => EventKind::Refused(refusal),
        (_, Err(error)) => EventKind::Refused(read_failure("the topic", &error)),
        (_, Ok(Some(offset))) if offset < below => EventKind::Located { offset },
        (Ok(track), _) if below < Offset::MAX => {
            return search(state, Locate { below: Offset::MAX, ..locate }, track);
        }
        _ => EventKind::Located { offset: end },
    };
    state.cx.answer(call, kind);
}
