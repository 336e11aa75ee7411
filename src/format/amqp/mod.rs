//! The layout of messages that AMQP clients have published.
//!
//! The messages are framed as in [`super::batch`], so any run of them is a slice of its entry. The key is the routing
//! key and the payload is the body. The field for properties holds the exchange, the dead-letter path, and the content
//! header's properties as they were sent.

mod convert;
mod death;
mod entries;
mod properties;
pub mod table;
#[cfg(test)]
mod tests;

pub use convert::{convert, from_sliceable, put_match_properties, text_to_match};
pub use death::{Death, has_passed};
pub use entries::{EntryBuilder, Outgoing};
pub use properties::{Properties, Property};

use super::Layout;
use super::batch::{self, MAX_BATCH_MESSAGES, MessageView};
use super::pulsar::repack::Relabel;
use crate::types::Refusal;
use table::{Reader, Value, put_field, put_short_string};

pub const LAYOUT: Layout = Layout::Amqp;
/// The headers that add routing keys. Consumers do not get the second.
pub const CC: &str = "CC";
pub const BCC: &str = "BCC";
/// The room that a dead letter may need beyond the largest message, for `x-death`.
pub const MAX_DEATHS_BYTES: usize = 128 << 10;
/// Flags that say that there are no properties.
const NO_PROPERTIES: &[u8] = &[0, 0];

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Message<'a> {
    pub exchange: &'a [u8],
    pub routing_key: &'a [u8],
    /// See [`Death`]. Empty on a message that a client has published.
    pub path: &'a [u8],
    /// As [`Properties::parse`] reads them.
    pub properties: &'a [u8],
    pub body: &'a [u8],
}

impl Default for Message<'_> {
    fn default() -> Self {
        Self { exchange: &[], routing_key: &[], path: &[], properties: NO_PROPERTIES, body: &[] }
    }
}

impl<'a> Message<'a> {
    /// Returns `None` if the message is not in this layout.
    #[inline]
    pub fn of(framed: &MessageView<'a>) -> Option<Self> {
        let mut reader = Reader(framed.properties);
        let (exchange, path) = (reader.short_string()?, reader.short_string()?);
        let (routing_key, body) = (framed.key.unwrap_or_default(), framed.payload?);
        Some(Self { exchange, routing_key, path, properties: reader.0, body })
    }

    /// Takes the next message off the front of a checked entry.
    #[inline]
    pub fn take(entry: &mut &'a [u8]) -> Option<Self> {
        Self::of(&MessageView::take(entry)?)
    }

    pub fn parsed_properties(&self) -> Properties<'a> {
        Properties::parse(self.properties).unwrap_or_default()
    }

    /// An upper bound on what [`Message::encode`] appends.
    pub fn size_bytes(&self) -> usize {
        let texts = self.exchange.len() + self.routing_key.len() + self.path.len();
        16 + texts + self.properties.len() + self.body.len()
    }

    #[inline]
    pub fn encode(&self, entry: &mut Vec<u8>) {
        let envelope_bytes = 2 + self.exchange.len() + self.path.len() + self.properties.len();
        let key = Some(self.routing_key).filter(|key| !key.is_empty());
        batch::encode_with(entry, key, envelope_bytes, self.body, |out| {
            put_short_string(out, self.exchange);
            put_short_string(out, self.path);
            out.extend_from_slice(self.properties);
        });
    }

    /// Checks the size that the message has for other protocols, in which its headers take more room.
    pub fn check_size(&self, max_message_bytes: usize) -> Result<(), Refusal> {
        if self.size_bytes() + convert::most_added_bytes(self) <= max_message_bytes {
            return Ok(());
        }
        let mut properties = Vec::new();
        let native = convert::to_native(self, &mut properties);
        MessageView { properties: &properties, ..native }.check_size(max_message_bytes)
    }
}

/// The further routing keys in a header such as [`CC`].
pub fn routing_keys<'a>(
    properties: &Properties<'a>,
    header: &str,
) -> impl Iterator<Item = &'a [u8]> + use<'a> {
    properties.headers().get(header).into_iter().flat_map(Value::items).filter_map(Value::as_text)
}

/// Checks that an entry from another cluster is exactly `count` well-formed messages.
pub fn check(mut entry: &[u8], count: u32, max_message_bytes: usize) -> Result<(), Refusal> {
    let bad = || Refusal::malformed("an entry of AMQP messages is malformed");
    for _ in 0..count.min(MAX_BATCH_MESSAGES) {
        let message = Message::take(&mut entry).ok_or_else(bad)?;
        let properties = Properties::parse(message.properties).ok_or_else(bad)?;
        if !properties.headers().is_valid() || message.routing_key.len() > table::MAX_SHORT_BYTES {
            return Err(bad());
        }
        message.check_size(max_message_bytes)?;
    }
    if entry.is_empty() && (1..=MAX_BATCH_MESSAGES).contains(&count) { Ok(()) } else { Err(bad()) }
}

/// The message in the native layout. Its properties are appended to `properties`.
pub(super) fn labels<'a>(mut framed: &'a [u8], properties: &mut Vec<u8>) -> MessageView<'a> {
    convert::to_native(&Message::take(&mut framed).unwrap_or_default(), properties)
}

/// Appends a message whose headers with the prefix are replaced.
pub(super) fn put_relabelled(out: &mut Vec<u8>, mut framed: &[u8], (prefix, added): Relabel<'_>) {
    let message = Message::take(&mut framed).unwrap_or_default();
    let properties = message.parsed_properties();
    let mut headers = properties.headers().filtered(|name| !name.starts_with(prefix.as_bytes()));
    added
        .iter()
        .for_each(|(name, text)| put_field(&mut headers, name, Value::Text(text.as_bytes())));
    let properties = properties.with(Property::Headers, Some(&headers)).encode();
    Message { properties: &properties, ..message }.encode(out);
}
