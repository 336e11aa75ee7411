//! An entry in transit to another cluster. Its offsets in the source are its sequence numbers in
//! the destination, so each entry is stored only once.

use bytes::Bytes;

use super::forwarded::ForwardedEntry;
use super::pulsar::{self, repack};
use super::{Entry, Layout, WholeBatch, amqp, batch, kafka};
use crate::types::{ErrorCode, Offset, Refusal, crc32c, verify_client_checksum};

/// How much larger than a message an entry can be, with a dead letter's labels or Pulsar's metadata
/// and its origin.
pub const SLACK_BYTES: usize = 12 << 10;
const NATIVE: u32 = 1;
const PULSAR: u32 = 2;
const KAFKA: u32 = 3;
const AMQP: u32 = 4;

/// One entry in transit to another cluster.
#[derive(Clone, Debug)]
pub struct Replica {
    pub first_offset: Offset,
    /// The append time on the source partition's timeline, or zero if the source cluster does not
    /// send it.
    pub append_time_ms: u64,
    pub deliver_at_ms: Option<u64>,
    pub count: u32,
    pub checksum: u32,
    pub layout: u32,
    pub body: Bytes,
}

impl Replica {
    /// Returns `None` if the entry must not be replicated to `there`, because it came from another
    /// cluster or its producer named other clusters.
    pub fn of(entry: &Entry, here: &str, there: &str) -> Option<Self> {
        if entry.header.producer.is_some_and(|mark| mark.id.is_replica()) {
            return None;
        }
        let replica = Self::unchanged(entry);
        if replica.layout != PULSAR {
            return Some(replica);
        }
        let body = repack::replicated(&replica.body, here, there)?;
        Some(Self { checksum: crc32c(&body), body: body.into(), ..replica })
    }

    /// The entry as it is stored, whichever cluster it is from.
    pub fn unchanged(Entry { header, body, .. }: &Entry) -> Self {
        Self {
            first_offset: header.first_offset,
            append_time_ms: header.timeline_ms(),
            deliver_at_ms: header.deliver_at_ms,
            count: header.count,
            checksum: header.checksum,
            layout: match header.layout {
                Layout::Native => NATIVE,
                Layout::Kafka => KAFKA,
                Layout::Amqp => AMQP,
                Layout::Pulsar(_) => PULSAR,
            },
            body: body.clone(),
        }
    }

    /// The entry's schema version, in the encoding that the entry carries.
    pub fn schema(&self) -> Option<&[u8]> {
        (self.layout == PULSAR).then(|| pulsar::Body::parse(&self.body)?.schema_version)?
    }

    /// Converts the entry to a copy, with the same checks as a producer's batch.
    pub fn check(self, bounds: kafka::Bounds) -> Result<ForwardedEntry, Refusal> {
        let Self { first_offset, append_time_ms, deliver_at_ms, count, checksum, layout, body } =
            self;
        if !verify_client_checksum(crc32c(&body), checksum) {
            return Err(Refusal::new(
                ErrorCode::Damaged,
                "a copied entry does not match its checksum",
            ));
        }
        let bounds =
            kafka::Bounds { max_message_bytes: bounds.max_message_bytes + SLACK_BYTES, ..bounds };
        let bad = || Refusal::malformed("a copied entry is not what it claims to be");
        let (layout, found) = match layout {
            NATIVE => batch::check(&body, count, bounds.max_message_bytes)
                .map(|()| (Layout::Native, count))?,
            AMQP => amqp::check(&body, count, bounds.max_message_bytes + amqp::MAX_DEATHS_BYTES)
                .map(|()| (Layout::Amqp, count))?,
            PULSAR => {
                let parsed = pulsar::Body::parse(&body)
                    .filter(|parsed| !parsed.is_marker)
                    .ok_or_else(bad)?;
                if body.len() > bounds.max_message_bytes {
                    return Err(batch::too_large(body.len(), bounds.max_message_bytes));
                }
                (parsed.check(bounds.max_message_bytes)?, parsed.count())
            }
            KAFKA => {
                let mut whole = Vec::with_capacity(kafka::PREFIX_BYTES + body.len());
                WholeBatch { first_offset, checksum, body: body.clone() }.put_prefix(&mut whole);
                whole.extend_from_slice(&body);
                (Layout::Kafka, kafka::check(whole.into(), bounds, &mut 0)?.head.count)
            }
            _ => return Err(bad()),
        };
        let end =
            first_offset.checked_add(count.into()).filter(|_| found == count).ok_or_else(bad)?;
        Ok(ForwardedEntry {
            deliver_at_ms,
            source_time_ms: append_time_ms,
            sequences: std::iter::once(first_offset..end).collect(),
            ..ForwardedEntry::new(layout, count, Bytes::copy_from_slice(&body))
        })
    }
}
