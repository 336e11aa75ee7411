//! Splits an entry into messages, and repacks some of them for another topic. A copy keeps the
//! entry's layout, so that no protocol-specific field is lost.

use std::borrow::Cow;
use std::ops::Range;

use bytes::Bytes;

use super::batch::{MessageView, put_property};
use super::pulsar::repack::{self, Relabel};
use super::pulsar::{Body, OpenBatch, take_message};
use super::sequences::SequenceSet;
use super::{Footprint, Layout, PulsarLayout, amqp, kafka};
use crate::types::{crc32c, extend_runs};

/// Room for added properties: half of what Pulsar clients allow a frame beyond the largest message.
const LABEL_SLACK_BYTES: usize = 5 << 10;
/// What a batch of several messages may grow to.
const BATCH_BYTES: usize = 256 << 10;

/// An entry that the broker itself sends to a partition.
#[derive(Clone, Debug)]
pub struct ForwardedEntry {
    pub layout: Layout,
    pub count: u32,
    pub body: Bytes,
    pub footprint: Footprint,
    pub checksum: u32,
    pub deliver_at_ms: Option<u64>,
    /// Increasing sequence numbers, one for each message, for deduplication. A copy without
    /// numbers is always stored.
    pub sequences: Vec<Range<u64>>,
    pub stream: Stream,
    /// The append time in the source partition, if the sequence numbers are that partition's
    /// offsets. Otherwise zero.
    pub source_time_ms: u64,
}

/// Which of its sender's series of sequence numbers a copy belongs to. Most senders have one,
/// which counts from zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stream {
    pub id: u64,
    /// Every earlier message of the stream for this partition, from this sequence number on, comes
    /// before the copy. The partition therefore need not remember the numbers in between one by
    /// one.
    pub since: u64,
}

impl ForwardedEntry {
    /// `body` must span its allocation.
    pub fn new(layout: Layout, count: u32, body: Bytes) -> Self {
        Self {
            layout,
            count,
            footprint: Footprint::of(&body),
            checksum: crc32c(&body),
            body,
            deliver_at_ms: None,
            sequences: Vec::new(),
            stream: Stream::default(),
            source_time_ms: 0,
        }
    }

    /// Removes the messages whose sequence numbers are in `stored`. `None` if no message is left.
    pub fn without(self, stored: &SequenceSet, max_message_bytes: usize) -> Option<Self> {
        let count = |runs: &[Range<u64>]| runs.iter().map(|run| run.end - run.start).sum::<u64>();
        let missing = stored.missing(self.sequences.iter().cloned());
        let Some(missing) = missing.filter(|rest| count(&rest.numbers) < count(&self.sequences))
        else {
            return Some(self);
        };
        if missing.numbers.is_empty() {
            return None;
        }
        let opened = SplitEntry::new(
            self.layout,
            self.count,
            (&self.body, self.footprint),
            max_message_bytes + 2 * LABEL_SLACK_BYTES,
        );
        // A copy that cannot be split was stored whole, since some of its numbers are known.
        if opened.len() < self.count as usize {
            return None;
        }
        let Self { layout, count, body, footprint, checksum, .. } = opened.pack(&missing.places);
        Some(Self { layout, count, body, footprint, checksum, sequences: missing.numbers, ..self })
    }

    /// The copy's schema version in its source topic.
    pub fn schema(&self) -> Option<&[u8]> {
        self.layout.schema_version(&self.body)
    }

    /// The same messages, under the version that another topic has for their schema.
    pub fn with_schema(self, version: Option<&[u8]>) -> Self {
        let body = Bytes::from(repack::whole(&self.body, None, version));
        Self { footprint: Footprint::of(&body), checksum: crc32c(&body), body, ..self }
    }
}

/// An entry split into units. Each message is a unit, but an entry that is not a batch or cannot be
/// decoded is a single unit.
pub struct SplitEntry {
    layout: Layout,
    count: u32,
    body: Bytes,
    footprint: Footprint,
    /// The messages end to end, with each message's end in `ends`. Empty if the entry is not split.
    messages: Bytes,
    ends: Vec<u32>,
    max_message_bytes: usize,
}

impl SplitEntry {
    pub fn new(
        layout: Layout,
        count: u32,
        body: (&Bytes, Footprint),
        max_message_bytes: usize,
    ) -> Self {
        Self::within(max_message_bytes, layout, count, body, max_message_bytes)
    }

    /// Like `new`, for a batch that may decompress to more than the largest message. Only a
    /// [`Packer`] splits such a batch into small enough copies.
    pub fn within(
        max_bytes: usize,
        layout: Layout,
        count: u32,
        (body, footprint): (&Bytes, Footprint),
        max_message_bytes: usize,
    ) -> Self {
        let (mut messages, mut ends) = (Bytes::new(), Vec::new());
        match layout {
            Layout::Native | Layout::Amqp => {
                let mut rest = &body[..];
                while MessageView::take(&mut rest).is_some() {
                    ends.push((body.len() - rest.len()) as u32);
                }
                messages = body.clone();
            }
            Layout::Pulsar(PulsarLayout { is_batch: true, .. }) => {
                let fits = |batch: &OpenBatch<'_>| {
                    batch.size_bytes() <= max_message_bytes
                        || batch
                            .places()
                            .all(|(.., bytes)| bytes.len() <= max_message_bytes + LABEL_SLACK_BYTES)
                };
                if let Some(batch) = OpenBatch::new(body, max_bytes).filter(fits) {
                    let sizes = batch.places().map(|(.., bytes)| bytes.len() as u32);
                    ends.extend(sizes.scan(0, |end, size| {
                        *end += size;
                        Some(*end)
                    }));
                    let plain = body.len().saturating_sub(batch.size_bytes());
                    messages =
                        batch.into_decompressed().map_or_else(|| body.slice(plain..), Bytes::from);
                }
            }
            Layout::Kafka => {
                if let Some(batch) = kafka::OpenBatch::new(body, max_bytes) {
                    ends.extend(batch.places().scan(0, |end, (_, bytes)| {
                        *end += bytes.len() as u32;
                        Some(*end)
                    }));
                    messages = match batch.bytes {
                        Cow::Borrowed(plain) => body.slice_ref(plain),
                        Cow::Owned(opened) => opened.into(),
                    };
                }
            }
            Layout::Pulsar(_) => {}
        }
        Self { layout, count, body: body.clone(), footprint, messages, ends, max_message_bytes }
    }

    pub fn len(&self) -> usize {
        self.ends.len().max(1)
    }

    /// Whether the entry is a batch whose messages' keys and properties cannot be read.
    pub fn is_closed(&self) -> bool {
        self.ends.is_empty() && self.layout.may_hide_labels()
    }

    /// How many messages each unit is.
    pub fn unit_messages(&self) -> u64 {
        if self.ends.is_empty() { self.count.into() } else { 1 }
    }

    /// The approximate cost of splitting the entry, in bytes.
    pub fn work_bytes(&self) -> usize {
        if self.is_closed() {
            self.max_message_bytes / 4
        } else {
            self.messages.len().saturating_sub(self.body.len()) + 16 * self.len()
        }
    }

    /// The key hash of the entry as a whole, if its layout has one.
    pub fn key_hash(&self) -> Option<u32> {
        self.layout.key_hash(&self.body)
    }

    pub fn schema(&self) -> Option<&[u8]> {
        self.layout.schema_version(&self.body)
    }

    fn bytes_of(&self, units: &Range<usize>) -> Range<usize> {
        let end_before =
            |unit: usize| unit.checked_sub(1).map_or(0, |last| self.ends[last] as usize);
        end_before(units.start)..end_before(units.end)
    }

    pub fn size_bytes(&self, unit: usize) -> usize {
        if self.ends.is_empty() { self.body.len() } else { self.bytes_of(&(unit..unit + 1)).len() }
    }

    /// Calls `look` with the key and the properties of a unit.
    #[inline]
    pub fn with_labels<T>(&self, unit: usize, look: impl FnOnce(&MessageView<'_>) -> T) -> T {
        let bytes = || &self.messages[self.bytes_of(&(unit..unit + 1))];
        let labels = match self.layout {
            Layout::Native | Layout::Kafka | Layout::Amqp if self.ends.is_empty() => None,
            Layout::Pulsar(_) if self.ends.is_empty() => {
                Body::parse(&self.body).map(|body| body.labels)
            }
            Layout::Native => return look(&MessageView::take(&mut bytes()).unwrap_or_default()),
            Layout::Amqp => {
                let mut properties = Vec::new();
                let message = amqp::labels(bytes(), &mut properties);
                return look(&MessageView { properties: &properties, ..message });
            }
            Layout::Kafka => {
                let record = kafka::Record::take(&mut bytes()).unwrap_or_default();
                let mut properties = Vec::new();
                kafka::put_properties(&mut properties, &record);
                return look(&MessageView {
                    key: record.key,
                    properties: &properties,
                    ..Default::default()
                });
            }
            Layout::Pulsar(_) => take_message(&mut bytes()).map(|(labels, _)| labels),
        };
        let (labels, mut properties) = (labels.unwrap_or_default(), Vec::new());
        labels.each_property(|name, text| put_property(&mut properties, name, text));
        look(&MessageView {
            key: labels.key().as_deref(),
            properties: &properties,
            ..Default::default()
        })
    }

    /// Packs the units in `runs` into one copy.
    pub fn pack(&self, runs: &[Range<usize>]) -> ForwardedEntry {
        let count: usize = runs.iter().map(Range::len).sum();
        let shared = |count, body| ForwardedEntry {
            footprint: self.footprint,
            ..ForwardedEntry::new(self.layout, count, body)
        };
        if let [run] = runs
            && self.layout.is_sliceable()
        {
            return shared(count as u32, self.messages.slice(self.bytes_of(run)));
        }
        if count == self.len() {
            return shared(self.count, self.body.clone());
        }
        let parts = Vec::from_iter(runs.iter().map(|run| &self.messages[self.bytes_of(run)]));
        self.wrap(parts.concat().into(), count as u32, self.schema())
    }

    fn wrap(&self, messages: Bytes, count: u32, schema: Option<&[u8]>) -> ForwardedEntry {
        match self.layout {
            Layout::Native | Layout::Amqp => ForwardedEntry::new(self.layout, count, messages),
            Layout::Kafka => {
                ForwardedEntry::new(self.layout, count, kafka::repack(&self.body, &messages).into())
            }
            Layout::Pulsar(_) => {
                let layout = Layout::Pulsar(PulsarLayout { is_batch: true, ..Default::default() });
                ForwardedEntry::new(
                    layout,
                    count,
                    repack::batch(&self.body, &messages, count, schema).into(),
                )
            }
        }
    }

    fn put_relabelled(&self, out: &mut Vec<u8>, unit: usize, relabel: Relabel<'_>) {
        let mut bytes = &self.messages[self.bytes_of(&(unit..unit + 1))];
        match self.layout {
            Layout::Native => {}
            Layout::Amqp => return amqp::put_relabelled(out, bytes, relabel),
            Layout::Pulsar(_) => return repack::put_batched(out, bytes, relabel),
            Layout::Kafka => {
                return kafka::Record::take(&mut bytes)
                    .unwrap_or_default()
                    .put_relabelled(out, relabel);
            }
        }
        let message = MessageView::take(&mut bytes).unwrap_or_default();
        let mut properties = Vec::new();
        let kept = message.properties().filter(|(name, _)| !name.starts_with(relabel.0));
        let added = relabel.1.iter().map(|(name, text)| (*name, text.as_str()));
        kept.chain(added).for_each(|(name, text)| put_property(&mut properties, name, text));
        MessageView { properties: &properties, ..message }.encode(out);
    }
}

/// Packs units of one entry into copies, changing their properties.
pub struct Packer<'a> {
    from: &'a SplitEntry,
    schema: Option<Vec<u8>>,
    messages: Vec<u8>,
    sequences: Vec<Range<u64>>,
    count: u32,
    copies: Vec<ForwardedEntry>,
}

impl<'a> Packer<'a> {
    pub fn new(from: &'a SplitEntry, schema: Option<Vec<u8>>) -> Self {
        Self {
            from,
            schema,
            messages: Vec::new(),
            sequences: Vec::new(),
            count: 0,
            copies: Vec::new(),
        }
    }

    /// Adds a unit, and returns the number of bytes added.
    pub fn push(
        &mut self,
        unit: usize,
        sequences: Range<u64>,
        (prefix, added): Relabel<'_>,
    ) -> usize {
        let from = self.from;
        let added_bytes: usize = added.iter().map(|(name, text)| 8 + name.len() + text.len()).sum();
        let size_bytes = from.size_bytes(unit) + added_bytes;
        let head_bytes = if from.ends.is_empty() {
            0
        } else {
            from.layout.metadata(&from.body).map_or(0, |body| from.body.len() - body.payload.len())
        };
        // Omit the added properties if they would make the entry too large for any Pulsar consumer.
        let fits = head_bytes + size_bytes <= from.max_message_bytes + LABEL_SLACK_BYTES;
        let relabel = (prefix, if fits { added } else { &[] });
        if from.ends.is_empty() {
            let body = match from.layout {
                Layout::Pulsar(_) => {
                    repack::whole(&from.body, Some(relabel), self.schema.as_deref())
                }
                Layout::Native | Layout::Kafka | Layout::Amqp => from.body.to_vec(),
            };
            self.copies.push(ForwardedEntry {
                sequences: vec![sequences],
                ..ForwardedEntry::new(from.layout, from.count, body.into())
            });
            return size_bytes;
        }
        if head_bytes + self.messages.len() + size_bytes > BATCH_BYTES.min(from.max_message_bytes) {
            self.close_batch();
        }
        from.put_relabelled(&mut self.messages, unit, relabel);
        extend_runs(&mut self.sequences, sequences);
        self.count += 1;
        size_bytes
    }

    fn close_batch(&mut self) {
        if self.count > 0 {
            let messages = std::mem::take(&mut self.messages);
            let count = std::mem::take(&mut self.count);
            let forwarded =
                self.from.wrap(messages.into_boxed_slice().into(), count, self.schema.as_deref());
            self.copies.push(ForwardedEntry {
                sequences: std::mem::take(&mut self.sequences),
                ..forwarded
            });
        }
    }

    pub fn finish(mut self) -> Vec<ForwardedEntry> {
        self.close_batch();
        self.copies
    }
}
