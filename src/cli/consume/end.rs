//! Where `--until` stops in each partition, and whether reading has got there.

use std::collections::BTreeMap;

use futures_util::future::try_join_all;

use crate::client::{Client, Error, FetchOptions, Fetcher, Message, Position};
use crate::types::Placement;

/// How many partitions are asked at once.
const CALLS_AT_ONCE: usize = 64;

/// The end of a source. A partition that is added later is wholly past the end.
pub struct End {
    partitions: BTreeMap<u32, PartitionEnd>,
}

struct PartitionEnd {
    /// The offset of the first message that is not printed.
    offset: u64,
    is_reached: bool,
    fetcher: Fetcher,
}

/// The offset after the last message that can be read now.
pub async fn end_offset(fetcher: &Fetcher) -> Result<u64, Error> {
    Ok(fetcher.fetch(u64::MAX, FetchOptions::default()).await?.end_offset)
}

impl PartitionEnd {
    async fn find(fetcher: Fetcher, until: Position) -> Result<Self, Error> {
        let wanted = match until {
            Position::Earliest => 0,
            Position::Latest => u64::MAX,
            Position::Offset(offset) => offset,
            Position::Time(time) => fetcher.offset_at(time).await?,
        };
        Ok(Self { offset: wanted.min(end_offset(&fetcher).await?), is_reached: false, fetcher })
    }

    /// Whether the partition holds no message from `offset` up to the end.
    async fn is_empty_from(&self, mut offset: u64) -> Result<bool, Error> {
        while offset < self.offset {
            let fetched =
                self.fetcher.fetch(offset, FetchOptions::default().max_messages(1)).await?;
            if let Some(next) = fetched.messages.first() {
                return Ok(next.offset() >= self.offset);
            }
            if fetched.next_offset <= offset {
                return Ok(false);
            }
            offset = fetched.next_offset;
        }
        Ok(true)
    }
}

impl End {
    pub async fn find(
        client: &Client,
        partitions: &[Placement],
        until: Position,
    ) -> Result<Self, Error> {
        let mut ends = Vec::new();
        for some in partitions.chunks(CALLS_AT_ONCE) {
            let find = |one: &Placement| PartitionEnd::find(client.fetcher_on(*one), until);
            ends.extend(try_join_all(some.iter().map(find)).await?);
        }
        Ok(Self { partitions: partitions.iter().map(|one| one.index).zip(ends).collect() })
    }

    pub fn is_after(&self, message: &Message) -> bool {
        self.partitions.get(&message.partition()).is_some_and(|end| message.offset() < end.offset)
    }

    pub fn is_reached(&self) -> bool {
        self.partitions.values().all(|end| end.is_reached)
    }

    /// Takes note of how far each partition has been read.
    pub fn advance(&mut self, positions: &[(u32, u64)]) {
        for (index, position) in positions {
            if let Some(end) = self.partitions.get_mut(index) {
                end.is_reached |= *position >= end.offset;
            }
        }
    }

    /// Finds the partitions whose last offsets hold no message, as after an aborted transaction. No
    /// delivery would ever show that such a partition has been read to its end.
    pub async fn skip_gaps(&mut self, positions: &[(u32, u64)]) -> Result<(), Error> {
        for (index, position) in positions {
            if let Some(end) = self.partitions.get_mut(index).filter(|end| !end.is_reached) {
                end.is_reached = end.is_empty_from(*position).await?;
            }
        }
        Ok(())
    }
}
