//! A partition's stored state: its offsets, followed by a tagged section for each concern that has
//! something to store.

use super::checkpoint::StateFormat;
use super::encoding::{Decoder, Encoder};
use crate::engine::Commit;
use crate::engine::partition::chunks::ChunkedMessages;
use crate::engine::partition::delays::Delay;
use crate::engine::partition::groups::Groups;
use crate::engine::partition::retained::RetainedRanges;
use crate::engine::partition::timeline::Timeline;
use crate::engine::partition::{Partition, groups};
use crate::engine::producers::deduplication::History;
use crate::engine::producers::deduplication::histories::Producer;
use crate::engine::retention::expiry::Exemptions;
use crate::engine::scope::{PartitionScope, ShardState, Subscriptions};
use crate::engine::subscriptions::cursor::Cursor;
use crate::engine::subscriptions::queue::letters::DeadLetterQueue;
use crate::engine::subscriptions::{Subscription, SubscriptionId};
use crate::engine::transactions::coordinator::state::Step;
use crate::engine::transactions::{coordinator, participant};
use crate::types::PartitionId;

/// The steps of the wall clock that the partition has seen.
const TIMELINE: u64 = 1;
/// Whether the partition is terminated, and the epoch of its exclusive producer.
const ACCESS: u64 = 2;
const PRODUCER: u64 = 3;
const DELAYS: u64 = 4;
const SUBSCRIPTION: u64 = 5;
const GROUP: u64 = 6;
/// See [`Partition::unindexed_below`].
const UNINDEXED_BELOW: u64 = 10;
/// The compacted track's bounds, and when its tombstones expire.
const CLEANING: u64 = 11;
/// The messages whose TTL does not count from when they were appended.
const EXEMPTIONS: u64 = 12;
const CHUNKED_MESSAGES: u64 = 13;
/// See [`Partition::chunks_unknown_below`].
const CHUNKS_UNKNOWN_BELOW: u64 = 14;
const OPEN_TRANSACTIONS: u64 = 15;
const ABORTED: u64 = 16;
const COORDINATOR: u64 = 17;

/// Where a stored state comes from.
#[derive(Clone, Copy)]
pub struct StateOrigin {
    pub format: StateFormat,
    /// The wall clock of the shard that encoded the state. Due times are stored relative to it.
    pub time_ms: u64,
    /// Whether the subscriptions get new ids, because the state is from another shard.
    pub renumbers: bool,
}

/// Encodes the partition with the commits in `groups`, which need not be all that it has.
pub fn encode(
    out: &mut Encoder,
    partition: &Partition,
    subscriptions: &Subscriptions,
    groups: &Groups,
    wall_ms: u64,
) {
    let Partition { producer_access: access, delays, retained, .. } = partition;
    retained.encode(out.numbers([partition.id.0, partition.appended, partition.publish_mark_ms]));
    if access.is_terminated || access.epoch.is_some() {
        let numbers =
            [access.is_terminated.into(), access.epoch.is_some().into(), access.epoch.unwrap_or(0)];
        out.section(ACCESS, |out| _ = out.numbers(numbers));
    }
    for (id, Producer { history, last_active_ms, .. }) in &partition.producers {
        if !history.is_empty() {
            out.section(PRODUCER, |out| {
                history.encode(*id, out.producer(*id).numbers([*last_active_ms]))
            });
        }
    }
    if delays.count() > 0 {
        out.section(DELAYS, |out| {
            out.ranges(delays.count(), delays.entries().map(Delay::offsets));
            delays.entries().for_each(|one| _ = out.numbers([one.due_ms().wrapping_sub(wall_ms)]));
        });
    }
    for (name, id) in partition.subscriptions.iter().filter(|(_, id)| subscriptions[id].durable) {
        out.section(SUBSCRIPTION, |out| {
            encode_subscription(out.numbers([id.0]).text(name), &subscriptions[id])
        });
    }
    for (name, commit) in groups {
        out.section(GROUP, |out| commit.encode(out.text(name)));
    }
    if partition.timeline.has_steps() {
        out.section(TIMELINE, |out| partition.timeline.encode(out));
    }
    if partition.unindexed_below > 0 {
        out.section(UNINDEXED_BELOW, |out| _ = out.numbers([partition.unindexed_below]));
    }
    if partition.chunks_unknown_below > retained.start {
        out.section(CHUNKS_UNKNOWN_BELOW, |out| _ = out.numbers([partition.chunks_unknown_below]));
    }
    if let Some(compacted) = &retained.compacted {
        out.section(CLEANING, |out| compacted.encode_cleaning(out));
    }
    if let Some(exemptions) = &partition.exemptions {
        out.section(EXEMPTIONS, |out| exemptions.encode(out));
    }
    if let Some(chunked) = &partition.chunked {
        out.section(CHUNKED_MESSAGES, |out| chunked.encode(out));
    }
    if let Some(participant) = &partition.participant {
        out.section(OPEN_TRANSACTIONS, |out| {
            participant::encode(out, partition, participant, subscriptions)
        });
    }
    if !retained.aborted.is_empty() {
        out.section(ABORTED, |out| out.sized_ranges(&Vec::from_iter(retained.sized_aborts())));
    }
    if let Some(coordinator) = &partition.coordinator {
        out.section(COORDINATOR, |out| coordinator.state.encode(out));
    }
    out.end_sections();
}

fn encode_subscription(out: &mut Encoder, subscription: &Subscription) {
    let Subscription { generation, cursor, splits, properties, policy_state, .. } = subscription;
    out.numbers([*generation, cursor.floor()]);
    out.ranges(cursor.acked_range_count(), cursor.acked_ranges().cloned());
    let redelivered = || cursor.redelivery_ranges();
    out.ranges(redelivered().count(), redelivered().map(|(range, _)| range.clone()));
    redelivered().for_each(|(_, count)| _ = out.numbers([u64::from(*count)]));
    out.numbers([u64::from(*splits)]).properties(properties);
    out.settings(&subscription.settings());
    out.numbers([policy_state.is_some().into()]);
    policy_state.iter().for_each(|policy_state| policy_state.letters.encode(out));
}

/// Loads a partition, replacing any existing state.
pub fn load(state: &mut ShardState, input: &mut Decoder<'_>, origin: StateOrigin) -> Option<()> {
    let id = PartitionId(input.number()?);
    state.remove_partition(id);
    let scope = &mut state.partition_or_new(id);
    scope.partition.appended = input.number()?;
    scope.partition.publish_mark_ms = input.number()?;
    scope.partition.retained = RetainedRanges::decode(input)?;
    scope.partition.retained.tracks().try_for_each(|track| scope.cx.ids.reserve_track(track))?;
    if origin.format == StateFormat::Two {
        return input.sections(|tag, input| load_section(scope, tag, input, origin));
    }
    // Format 1 has the contents of these sections in this order, with no tags.
    for tag in [ACCESS, PRODUCER, DELAYS, SUBSCRIPTION, GROUP] {
        let count = if matches!(tag, ACCESS | DELAYS) { 1 } else { input.number()? };
        (0..count).try_for_each(|_| load_section(scope, tag, input, origin))?;
    }
    fill_format_1_defaults(scope.partition);
    Some(())
}

fn load_section(
    scope: &mut PartitionScope,
    tag: u64,
    input: &mut Decoder<'_>,
    origin: StateOrigin,
) -> Option<()> {
    let partition = &mut *scope.partition;
    match tag {
        ACCESS => {
            partition.producer_access.is_terminated = input.number()? != 0;
            partition.producer_access.epoch = (input.number()? != 0).then_some(input.number()?);
        }
        PRODUCER => {
            let id = input.producer()?;
            let (last_active_ms, history) = match origin.format {
                StateFormat::One => {
                    let last_sequence = input.number()?;
                    (input.number()?, History::decode_format_1(id, last_sequence, input)?)
                }
                StateFormat::Two => (input.number()?, History::decode(id, input)?),
            };
            partition
                .producers
                .insert(id, Producer { history, last_active_ms, ..Producer::default() });
        }
        DELAYS => {
            for offsets in input.ranges()? {
                let delay = Delay::new(origin.time_ms.wrapping_add(input.number()?), offsets);
                scope.cx.delays.add(partition, delay.filter(|delay| delay.due_ms() > 0)?);
            }
        }
        SUBSCRIPTION => decode_subscription(scope, input, origin.renumbers)?,
        GROUP => groups::put(scope, input.text()?, Some(Commit::decode(input)?)),
        TIMELINE => partition.timeline = Timeline::decode(input)?,
        UNINDEXED_BELOW => partition.unindexed_below = input.number()?,
        CHUNKS_UNKNOWN_BELOW => partition.chunks_unknown_below = input.number()?,
        CLEANING => partition.retained.compacted.as_mut()?.decode_cleaning(input)?,
        EXEMPTIONS => partition.exemptions = Some(Exemptions::decode(input)?.into()),
        CHUNKED_MESSAGES => partition.chunked = Some(ChunkedMessages::decode(input)?.into()),
        OPEN_TRANSACTIONS => participant::load(scope, input)?,
        ABORTED => partition.retained.abort(input.sized_ranges()?),
        COORDINATOR => coordinator::replay(partition, Step::decode_all(input)?)?,
        _ => return None,
    }
    Some(())
}

fn decode_subscription(
    scope: &mut PartitionScope,
    input: &mut Decoder<'_>,
    renumbers: bool,
) -> Option<()> {
    let (id, name, generation) = (input.number()?, input.text()?, input.number()?);
    let id = SubscriptionId(if renumbers { scope.cx.ids.allocate() } else { id });
    let mut cursor = Cursor::new(input.number()?);
    input.ranges()?.into_iter().for_each(|range| cursor.ack(range));
    for range in input.ranges()? {
        cursor.set_redeliveries(range, input.number()?.try_into().ok()?);
    }
    let added = load_subscription(scope, id, name, generation, cursor)?;
    added.splits = input.number()? != 0;
    added.properties = input.properties()?;
    added.set(input.settings()?);
    if input.number()? != 0 {
        added.policy_state.get_or_insert_default().letters = DeadLetterQueue::decode(input)?;
    }
    Some(())
}

/// Adds a stored subscription, replacing any with the same name. Returns `None` if the id is
/// already in use.
pub fn load_subscription<'a>(
    scope: &'a mut PartitionScope,
    id: SubscriptionId,
    name: String,
    generation: u64,
    cursor: Cursor,
) -> Option<&'a mut Subscription> {
    scope
        .cx
        .ids
        .reserve(id.0.max(generation))
        .filter(|()| !scope.subscriptions.contains_key(&id))?;
    if let Some(namesake) = scope.partition.subscriptions.insert(name.clone(), id) {
        scope.subscriptions.remove(&namesake);
    }
    let subscription = Subscription::stored(scope.partition.id, Some(name), generation, cursor);
    Some(scope.subscriptions.entry(id).insert_entry(subscription).into_mut())
}

/// Fills in the safest assumptions about a partition's messages, because format 1 lacks the
/// later sections.
pub fn fill_format_1_defaults(partition: &mut Partition) {
    let offsets = partition.retained.start..partition.appended;
    partition.unindexed_below = offsets.end;
    partition.chunks_unknown_below = offsets.end;
    if !offsets.is_empty() && partition.producers.keys().any(|id| id.is_of_dead_letters()) {
        partition.exemptions.get_or_insert_default().add_letters(offsets);
    }
}
