//! Serves an entry of any layout as one record batch, for readers that take whole batches.

use bytes::Bytes;

use super::kafka::{self, OpenBatch};
use super::{Entry, Layout};
use crate::types::Offset;

/// A record batch as it is sent to a Kafka client.
#[derive(Clone, Debug)]
pub struct WholeBatch {
    pub first_offset: Offset,
    pub checksum: u32,
    pub body: Bytes,
}

impl WholeBatch {
    fn of_body(entry: &Entry) -> Self {
        Self {
            first_offset: entry.header.first_offset,
            checksum: entry.header.checksum,
            body: entry.body.clone(),
        }
    }

    /// The entry's own bytes, if they can be served unchanged.
    pub fn as_stored(entry: &Entry) -> Option<Self> {
        let is_ready = entry.header.layout.is_record_batch()
            && !entry.header.has_log_append_time
            && !kafka::stops_java(&entry.body);
        is_ready.then(|| Self::of_body(entry))
    }

    /// Builds the batch for an entry that cannot be served as stored. `native` gives the entry in
    /// the native layout with its publish time, and `keeps` selects the messages to convert.
    pub fn convert<'a>(
        entry: &Entry,
        max_bytes: usize,
        native: impl FnOnce() -> (&'a Entry, u64),
        keeps: impl Fn(Offset) -> bool,
    ) -> Self {
        let header = &entry.header;
        let batch = match header.layout {
            // Format 1 stored some batches that the Java consumer cannot decompress.
            Layout::Kafka
                if kafka::stops_java(&entry.body)
                    && let Some(batch) = OpenBatch::new(&entry.body, max_bytes) =>
            {
                Self::new(header.first_offset, batch.thinned(|_| true))
            }
            Layout::Kafka => Self::of_body(entry),
            Layout::Native | Layout::Pulsar(_) | Layout::Amqp => {
                let (entry, publish_time_ms) = native();
                kafka::encode(entry, publish_time_ms, keeps)
            }
        };
        if header.has_log_append_time {
            batch.with_log_append_time(header.append_time_ms)
        } else {
            batch
        }
    }

    /// The batch without its records below `start`, and the number of bytes that were decompressed.
    pub fn starting_at(&self, start: Offset, max_bytes: usize) -> Option<(Self, usize)> {
        let batch = OpenBatch::new(&self.body, max_bytes)?;
        let body = batch.thinned(|index| self.first_offset + index as u64 >= start);
        Some((Self::new(self.first_offset, body), batch.bytes.len()))
    }
}
