//! Encodes and decodes a shard's durable state: all of it for a checkpoint, or one partition's
//! state for a move.

use super::encoding::{Decoder, Encoder};
use super::sections::{self, StateOrigin};
use crate::engine::context::Context;
use crate::engine::partition::groups;
use crate::engine::scope::{PartitionScope, ShardState};
use crate::engine::{Commit, Stamp};
use crate::types::PartitionId;

/// The first number of a checkpoint that states its format. A checkpoint of format 1 starts with
/// the next id, which is never zero.
const NAMES_FORMAT: u64 = 0;

/// The sections of a checkpoint. Format 1 has a list of each of the first two, in this order.
const STAMP: u64 = 1;
pub const PARTITION: u64 = 2;
/// A Kafka group's commit on a partition whose section came earlier.
pub const COMMIT: u64 = 3;
const MEMBER: u64 = 4;

/// The layout of a stored state. Only the latest format is written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StateFormat {
    One = 1,
    Two = 2,
}

/// Encodes what precedes the partitions in a checkpoint.
pub fn begin(cx: &Context, stamp: Option<Stamp>) -> Encoder {
    let mut out = Encoder::default();
    out.numbers([NAMES_FORMAT, StateFormat::Two as u64, cx.ids.peek(), cx.clock.wall_ms()]);
    if let Some(Stamp { shard, moves }) = stamp {
        out.section(STAMP, |out| _ = out.numbers([shard.0.into(), moves]));
    }
    out
}

pub fn encode_member(out: &mut Encoder, key: &str, value: &[u8]) {
    out.section(MEMBER, |out| out.text(key).bytes.extend_from_slice(value));
}

/// Encodes a whole checkpoint in one call.
pub fn encode(state: &ShardState, stamp: Option<Stamp>) -> Vec<u8> {
    let (mut out, wall_ms) = (begin(&state.cx, stamp), state.cx.clock.wall_ms());
    let all = state.partition_ids().into_iter().map(|id| &state.partitions[&id]);
    for partition in all.filter(|found| !found.non_persistent) {
        out.section(PARTITION, |out| {
            sections::encode(out, partition, &state.subscriptions, &partition.groups, wall_ms)
        });
    }
    state.members.iter().for_each(|(key, value)| encode_member(&mut out, key, value));
    out.end_sections();
    out.bytes
}

/// Loads a checkpoint, and returns its stamp if it has one.
pub fn load(state: &mut ShardState, input: &mut Decoder<'_>) -> Option<Option<Stamp>> {
    let mut loader = Loader::begin(state, input)?;
    loader.load(state, input, usize::MAX).map(|_| loader.stamp)
}

/// Loads a checkpoint in steps.
pub struct Loader {
    format: StateFormat,
    wall_ms: u64,
    pub stamp: Option<Stamp>,
}

impl Loader {
    pub fn begin(state: &mut ShardState, input: &mut Decoder<'_>) -> Option<Self> {
        let (format, next_id) = match input.number()? {
            NAMES_FORMAT if input.number()? == StateFormat::Two as u64 => {
                (StateFormat::Two, input.number()?)
            }
            NAMES_FORMAT => return None,
            next_id => (StateFormat::One, next_id),
        };
        state.cx.ids.reserve(next_id.saturating_sub(1))?;
        let wall_ms = input.number()?;
        state.cx.clock.advance_to(wall_ms);
        Some(Self { format, wall_ms, stamp: None })
    }

    /// Loads up to `count` sections, or in format 1 all of them. Returns whether the checkpoint has ended.
    pub fn load(
        &mut self,
        state: &mut ShardState,
        input: &mut Decoder<'_>,
        count: usize,
    ) -> Option<bool> {
        let (format, wall_ms, stamp) = (self.format, self.wall_ms, &mut self.stamp);
        let mut load = |tag, input: &mut Decoder<'_>| match tag {
            STAMP => Stamp::decode(input.number()?, input).map(|found| *stamp = Some(found)),
            PARTITION => sections::load(
                state,
                input,
                StateOrigin { format, time_ms: wall_ms, renumbers: false },
            ),
            COMMIT => {
                let scope = &mut state.partition(PartitionId(input.number()?)).ok()?;
                groups::put(scope, input.text()?, Some(Commit::decode(input)?));
                Some(())
            }
            MEMBER => {
                state
                    .members
                    .insert_mut(input.text()?, std::mem::take(&mut input.0).to_vec().into());
                Some(())
            }
            _ => None,
        };
        let has_ended = match format {
            StateFormat::One => [STAMP, PARTITION]
                .into_iter()
                .try_for_each(|tag| input.list(|input| load(tag, input)).map(drop))
                .map(|()| true)?,
            StateFormat::Two => input.some_sections(count, load)?,
        };
        (!has_ended || input.0.is_empty()).then_some(has_ended)
    }
}

/// Encodes one partition's state for a move, starting with the shard's time.
pub fn encode_partition(scope: &PartitionScope) -> Vec<u8> {
    let (mut out, wall_ms) = (Encoder::default(), scope.cx.clock.wall_ms());
    let PartitionScope { partition, subscriptions, .. } = scope;
    sections::encode(out.numbers([wall_ms]), partition, subscriptions, &partition.groups, wall_ms);
    out.bytes
}

/// Loads the result of `encode_partition`. With `renumbers`, the subscriptions get new ids from
/// this shard.
pub fn load_partition(
    state: &mut ShardState,
    input: &mut Decoder<'_>,
    format: StateFormat,
    renumbers: bool,
) -> Option<()> {
    let time_ms = input.number()?;
    state.cx.clock.advance_to(time_ms);
    sections::load(state, input, StateOrigin { format, time_ms, renumbers })
        .filter(|()| input.0.is_empty())
}
