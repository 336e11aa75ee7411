//! The batches of Kafka's producers. An idempotent one numbers them without gaps, and has up to five in flight.

use super::journal::{Decoder, Encoder};
use super::produce::Producer;
use super::{Batch, Broker, Call, EventKind};
use crate::model::kafka::Sequence;
use crate::model::{ErrorCode, Now, Offset, PartitionId, ProducerId, ProducerMark, Refusal};

const IN_FLIGHT: usize = 5;

/// The last sequence number and the first offset of a producer's latest batches.
#[derive(Debug, Default)]
pub struct Recent(Vec<(u64, Offset)>);

impl Recent {
    pub fn push(&mut self, last_sequence: u64, first_offset: Offset) {
        self.0.drain(..(self.0.len() + 1).saturating_sub(IN_FLIGHT));
        self.0.push((last_sequence, first_offset));
    }

    pub fn encode(&self, out: &mut Encoder) {
        out.numbers([self.0.len() as u64]);
        self.0.iter().for_each(|(sequence, offset)| _ = out.numbers([*sequence, *offset]));
    }

    pub fn decode(input: &mut Decoder<'_>) -> Option<Self> {
        input.list(|input| Some((input.number()?, input.number()?))).map(Self)
    }
}

impl Producer {
    /// Where the batch is, if it is stored already. As in Kafka, a producer that is not known may start anywhere.
    fn place_of(&self, first: Sequence, last: Sequence) -> Result<Option<Offset>, Refusal> {
        let Some(stored) = self.last_sequence.map(Sequence) else { return Ok(None) };
        if first.epoch() < stored.epoch() {
            let message = format!(
                "the producer has gone on to epoch {}, and this batch has {}",
                stored.epoch(),
                first.epoch()
            );
            return Err(Refusal::new(ErrorCode::Fenced, message));
        }
        let expected = if first.epoch() > stored.epoch() { 0 } else { stored.after(1).number() };
        let earlier = self.recent.0.iter().find(|(sequence, _)| *sequence == last.0);
        match earlier {
            _ if first.number() == expected => Ok(None),
            Some((_, offset)) => Ok(Some(*offset)),
            None => {
                let message = format!(
                    "a batch starts at sequence {}, and the next is {expected}",
                    first.number()
                );
                Err(Refusal::new(ErrorCode::Superseded, message))
            }
        }
    }
}

impl Broker {
    /// `ticket` is repeated in the receipt.
    pub(super) fn send_records(
        &mut self,
        call: Call,
        (id, producer): (PartitionId, ProducerId),
        batch: Batch,
        ticket: u64,
        now: Now,
    ) -> Result<(), Refusal> {
        let (partition, first) = (&self.partitions[&id], Sequence(batch.sequence));
        let (last, next_offset) = (first.after(batch.count - 1), partition.appended);
        let mark =
            producer.is_kafka().then_some(ProducerMark { id: producer, last_sequence: last.0 });
        let earlier = if mark.is_some() {
            partition.producers[&producer].place_of(first, last)?
        } else {
            None
        };
        if earlier.is_some() {
            self.counters.duplicate_batches += 1;
        } else if let Err(refusal) =
            self.check_quotas(id).and_then(|()| self.store(id, batch, mark, now))
        {
            // Those behind it would otherwise be stored ahead of its next try.
            self.evict(call.session, call.handle, refusal);
            return Ok(());
        } else if let Some(known) =
            self.partition(id)?.producers.get_mut(&producer).filter(|_| mark.is_some())
        {
            known.recent.push(last.0, next_offset);
        }
        let first_offset = earlier.or(Some(next_offset));
        self.answer_producer(
            call,
            id,
            EventKind::Receipt { sequence: first.0, highest_sequence: ticket, first_offset },
        );
        Ok(())
    }
}
