//! The recent batches of an idempotent Kafka producer. Such a producer numbers its messages without
//! gaps, and has up to five batches in flight.

use crate::engine::persistence::encoding::{Decoder, Encoder};
use crate::format::EpochSequence;
use crate::types::{ErrorCode, Offset, Refusal};

const IN_FLIGHT: usize = 5;

#[derive(Clone, Copy, Debug)]
struct Stored {
    last: EpochSequence,
    /// Zero for the oldest batch in a checkpoint of format 1, which did not record the count.
    count: u32,
    first_offset: Offset,
}

/// A producer's latest batches, oldest first.
#[derive(Clone, Debug, Default)]
pub struct RecentBatches(Vec<Stored>);

impl RecentBatches {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The epoch and the number of the last message.
    pub fn last(&self) -> Option<EpochSequence> {
        self.0.last().map(|stored| stored.last)
    }

    pub fn push(&mut self, last: EpochSequence, count: u32, first_offset: Offset) {
        self.0.drain(..(self.0.len() + 1).saturating_sub(IN_FLIGHT));
        self.0.push(Stored { last, count, first_offset });
    }

    /// The batch's first offset, if the batch is already stored. As in Kafka, a resend must match
    /// both the first and the last number of a stored batch, and an unknown producer may start at
    /// any number.
    pub fn find(&self, first: EpochSequence, count: u32) -> Result<Option<Offset>, Refusal> {
        let Some(latest) = self.last() else { return Ok(None) };
        if first.epoch() < latest.epoch() {
            let message = format!(
                "the producer has gone on to epoch {}, and this batch has {}",
                latest.epoch(),
                first.epoch()
            );
            return Err(Refusal::new(ErrorCode::Fenced, message));
        }
        let expected = if first.epoch() > latest.epoch() { 0 } else { latest.after(1).number() };
        if first.number() == expected {
            return Ok(None);
        }
        let last = first.after(count - 1);
        let is_same = |stored: &&Stored| stored.last == last && [0, count].contains(&stored.count);
        self.0.iter().find(is_same).map(|stored| Some(stored.first_offset)).ok_or_else(|| {
            let number = first.number();
            let message =
                format!("a batch starts at sequence {number}, and the next is {expected}");
            Refusal::new(ErrorCode::Superseded, message)
        })
    }

    pub fn encode(&self, out: &mut Encoder) {
        out.numbers([self.0.len() as u64]);
        for stored in &self.0 {
            out.numbers([stored.last.0, stored.first_offset, stored.count.into()]);
        }
    }

    pub fn decode(input: &mut Decoder<'_>) -> Option<Self> {
        let stored = |input: &mut Decoder<'_>| {
            let (last, first_offset) = (EpochSequence(input.number()?), input.number()?);
            Some(Stored { last, first_offset, count: input.number()?.try_into().ok()? })
        };
        input.list(stored).map(Self)
    }

    /// Infers the counts, since each batch starts where the previous batch ended, or at zero in a
    /// new epoch.
    pub fn decode_format_1(input: &mut Decoder<'_>) -> Option<Self> {
        let mut before: Option<EpochSequence> = None;
        let stored = |input: &mut Decoder<'_>| {
            let (last, first_offset) = (EpochSequence(input.number()?), input.number()?);
            let count = match before.replace(last) {
                Some(before) if before.epoch() == last.epoch() => {
                    last.number().checked_sub(before.number())
                }
                Some(_) => Some(last.number() + 1),
                None => None,
            };
            Some(Stored { last, first_offset, count: count.unwrap_or(0) as u32 })
        };
        input.list(stored).map(Self)
    }
}
