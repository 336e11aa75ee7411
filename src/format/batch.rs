//! The layout of messages inside a native batch, on the wire and on disk alike.
//!
//! A batch is a series of length-prefixed messages, so any run of its messages is both a slice of
//! the batch and a valid batch. `docs/native-protocol.md` gives the bytes.

use bytes::BufMut;

use crate::types::error::{ErrorCode, Refusal};
use crate::types::units::format_size;

pub const MAX_BATCH_MESSAGES: u32 = 16_384;

/// What a batch may hold beyond the largest message: room for that message's own framing.
pub const BATCH_SLACK_BYTES: usize = 64;

/// The property on each chunk of a message, as `NUMBER/COUNT NAME`. Chunks are numbered from 1.
pub const CHUNK: &str = "geminga.chunk";
/// The property that follows `CHUNK` on a chunk of a compressed message, as `CODEC SIZE`. The size
/// is that of the whole message, uncompressed.
pub const CHUNK_COMPRESSION: &str = "geminga.chunk.compression";
/// The property that marks a placeholder for a message that the broker could not extract from its
/// entry.
pub const UNREADABLE: &str = "geminga.unreadable";

const HAS_KEY: u8 = 1;
const HAS_PROPERTIES: u8 = 2;
const HAS_EVENT_TIME: u8 = 4;
const NULL_PAYLOAD: u8 = 8;
const KNOWN_FLAGS: u8 = HAS_KEY | HAS_PROPERTIES | HAS_EVENT_TIME | NULL_PAYLOAD;

/// One message, borrowed from a batch or from the code that is about to send it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct MessageView<'a> {
    pub key: Option<&'a [u8]>,
    /// Pairs written by [`put_property`].
    pub properties: &'a [u8],
    pub event_time_ms: Option<u64>,
    pub payload: Option<&'a [u8]>,
}

impl<'a> MessageView<'a> {
    /// What counts towards the message size limit.
    pub fn size_bytes(&self) -> usize {
        self.key.map_or(0, <[u8]>::len)
            + self.properties.len()
            + self.payload.map_or(0, <[u8]>::len)
    }

    pub fn check_size(&self, max_message_bytes: usize) -> Result<(), Refusal> {
        if self.size_bytes() <= max_message_bytes {
            Ok(())
        } else {
            Err(too_large(self.size_bytes(), max_message_bytes))
        }
    }

    pub fn encoded_len(&self) -> usize {
        let lengths = usize::from(self.key.is_some()) + usize::from(!self.properties.is_empty());
        5 + 8 * usize::from(self.event_time_ms.is_some()) + 4 * lengths + self.size_bytes()
    }

    /// Appends the message to a batch. Its size must have been checked.
    pub fn encode(&self, batch: &mut Vec<u8>) {
        let flag = |set: bool, flag: u8| if set { flag } else { 0 };
        batch.extend_from_slice(&((self.encoded_len() - 4) as u32).to_le_bytes());
        batch.push(
            flag(self.key.is_some(), HAS_KEY)
                | flag(!self.properties.is_empty(), HAS_PROPERTIES)
                | flag(self.event_time_ms.is_some(), HAS_EVENT_TIME)
                | flag(self.payload.is_none(), NULL_PAYLOAD),
        );
        if let Some(time) = self.event_time_ms {
            batch.put_u64_le(time);
        }
        if let Some(key) = self.key {
            put_field(batch, key);
        }
        if !self.properties.is_empty() {
            put_field(batch, self.properties);
        }
        batch.extend_from_slice(self.payload.unwrap_or_default());
    }

    /// Takes the next message off the front of `batch`, or returns `None` if there is no whole one.
    #[inline]
    pub fn take(batch: &mut &'a [u8]) -> Option<Self> {
        let (&flags, mut rest) = take_field(batch)?.split_first()?;
        let mut message = Self::default();
        if flags & HAS_EVENT_TIME != 0 {
            let (time, after) = rest.split_first_chunk()?;
            message.event_time_ms = Some(u64::from_le_bytes(*time));
            rest = after;
        }
        if flags & HAS_KEY != 0 {
            message.key = Some(take_field(&mut rest)?);
        }
        if flags & HAS_PROPERTIES != 0 {
            message.properties = take_field(&mut rest)?;
        }
        if flags & NULL_PAYLOAD == 0 {
            message.payload = Some(rest);
        } else if !rest.is_empty() {
            return None;
        }
        (flags & !KNOWN_FLAGS == 0).then_some(message)
    }

    /// Like [`MessageView::properties`], but cheaper because it skips UTF-8 validation.
    #[inline]
    pub fn raw_properties(&self) -> impl Iterator<Item = (&'a [u8], &'a [u8])> + use<'a> {
        let mut rest = self.properties;
        std::iter::from_fn(move || take_field(&mut rest).zip(take_field(&mut rest)))
    }

    /// Returns the value of the last property with this name.
    pub fn property(&self, name: &str) -> Option<&'a str> {
        let (_, value) =
            self.raw_properties().filter(|(known, _)| *known == name.as_bytes()).last()?;
        str::from_utf8(value).ok()
    }

    pub fn properties(&self) -> impl Iterator<Item = (&'a str, &'a str)> + use<'a> {
        let mut rest = self.properties;
        std::iter::from_fn(move || take_property(&mut rest))
    }
}

/// Appends a message whose field for properties has `properties_bytes`, which `put_properties` writes.
#[inline]
pub(super) fn encode_with(
    batch: &mut Vec<u8>,
    key: Option<&[u8]>,
    properties_bytes: usize,
    payload: &[u8],
    put_properties: impl FnOnce(&mut Vec<u8>),
) {
    let size_bytes = 5 + key.map_or(0, |key| 4 + key.len()) + properties_bytes + payload.len();
    batch.reserve(4 + size_bytes);
    batch.put_u32_le(size_bytes as u32);
    batch.push(HAS_PROPERTIES | if key.is_some() { HAS_KEY } else { 0 });
    key.inspect(|key| put_field(batch, key));
    batch.put_u32_le(properties_bytes as u32);
    put_properties(batch);
    batch.extend_from_slice(payload);
}

pub fn too_large(size_bytes: usize, max_message_bytes: usize) -> Refusal {
    Refusal::new(
        ErrorCode::TooLarge,
        format!(
            "a message of {size_bytes} bytes is over the broker's limit of {}; \
             split it, or raise max_message_size",
            format_size(max_message_bytes as u64)
        ),
    )
}

pub fn put_property(properties: &mut Vec<u8>, name: &str, value: &str) {
    put_field(properties, name.as_bytes());
    put_field(properties, value.as_bytes());
}

fn put_field(out: &mut Vec<u8>, field: &[u8]) {
    out.put_u32_le(field.len() as u32);
    out.extend_from_slice(field);
}

#[inline]
fn take_field<'a>(bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
    let (length, rest) = bytes.split_first_chunk()?;
    let (field, rest) = rest.split_at_checked(u32::from_le_bytes(*length) as usize)?;
    *bytes = rest;
    Some(field)
}

fn take_property<'a>(bytes: &mut &'a [u8]) -> Option<(&'a str, &'a str)> {
    let name = str::from_utf8(take_field(bytes)?).ok()?;
    Some((name, str::from_utf8(take_field(bytes)?).ok()?))
}

/// The size of the first `count` messages of a batch that has been checked.
pub fn prefix_len(batch: &[u8], count: u64) -> usize {
    let mut rest = batch;
    for _ in 0..count {
        if take_field(&mut rest).is_none() {
            break;
        }
    }
    batch.len() - rest.len()
}

/// Checks that `batch` is exactly `count` well-formed messages, none over the limit.
pub fn check(mut batch: &[u8], count: u32, max_message_bytes: usize) -> Result<(), Refusal> {
    if !(1..=MAX_BATCH_MESSAGES).contains(&count) {
        return Err(Refusal::malformed(format!(
            "a batch claims {count} messages; it must hold 1 to {MAX_BATCH_MESSAGES}"
        )));
    }
    for index in 0..count {
        let bad =
            |what| Refusal::malformed(format!("message {index} of a batch of {count} {what}"));
        let message =
            MessageView::take(&mut batch).ok_or_else(|| bad("is missing or malformed"))?;
        message.check_size(max_message_bytes)?;
        let mut properties = message.properties;
        while !properties.is_empty() {
            take_property(&mut properties)
                .ok_or_else(|| bad("has a property that is cut short or is not UTF-8"))?;
        }
    }
    if batch.is_empty() {
        Ok(())
    } else {
        Err(Refusal::malformed(format!("a batch holds more than the {count} messages it claims")))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn every_field_survives_and_null_differs_from_empty() {
        let mut properties = Vec::new();
        put_property(&mut properties, "größe", "");
        let full = MessageView {
            key: Some(b""),
            properties: &properties,
            event_time_ms: Some(0),
            payload: Some(b"x"),
        };
        let messages = [full, MessageView::default(), MessageView { payload: Some(b""), ..full }];
        let mut batch = Vec::new();
        messages.iter().for_each(|message| message.encode(&mut batch));

        assert_eq!(check(&batch, 3, 100), Ok(()));
        assert_eq!(prefix_len(&batch, 1), full.encoded_len());
        assert!(full.encoded_len() - full.size_bytes() <= BATCH_SLACK_BYTES);
        let mut rest = batch.as_slice();
        assert_eq!([(); 3].map(|()| MessageView::take(&mut rest).unwrap()), messages);
        assert_eq!(full.properties().collect::<Vec<_>>(), [("größe", "")]);
    }

    #[test]
    fn a_false_count_or_size_is_refused() {
        let mut batch = Vec::new();
        (0..2).for_each(|_| {
            MessageView { payload: Some(b"abc"), ..Default::default() }.encode(&mut batch)
        });
        for count in [0, 1, 3, u32::MAX] {
            assert_eq!(check(&batch, count, 3).unwrap_err().code, ErrorCode::Malformed);
        }
        assert_eq!(check(&batch, 2, 2).unwrap_err().code, ErrorCode::TooLarge);
    }

    proptest! {
        #[test]
        fn whatever_passes_the_check_can_be_read(tail in prop::collection::vec(0u8..16, 0..24)) {
            let mut batch = (tail.len() as u32).to_le_bytes().to_vec();
            batch.extend(tail);
            if check(&batch, 1, 100).is_ok() {
                prop_assert!(MessageView::take(&mut batch.as_slice()).is_some());
                prop_assert_eq!(prefix_len(&batch, 1), batch.len());
            }
        }
    }
}
