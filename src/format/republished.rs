//! A message of any layout that is published again to a dead-letter exchange. It becomes an AMQP message.

pub use super::amqp::{Death, EntryBuilder};

use super::Layout;
use super::amqp::{self, Message, Outgoing};
use super::batch::MessageView;
use crate::types::PartitionId;

pub struct Letter(Vec<u8>);

impl Letter {
    /// `layout` is that of the message, which must be sliceable.
    pub fn new(death: &Death<'_>, layout: Layout, message: &MessageView<'_>) -> Self {
        let (mut letter, mut properties) = (Vec::new(), Vec::new());
        death.put_letter(&mut letter, &amqp::from_sliceable(layout, message, &mut properties));
        Self(letter)
    }

    fn message(&self) -> Message<'_> {
        Message::take(&mut &self.0[..]).unwrap_or_default()
    }

    /// Calls `look` with the key and the properties that the letter is routed by, and with its further keys.
    pub fn with_labels<T>(&self, look: impl FnOnce(&MessageView<'_>, &[&[u8]]) -> T) -> T {
        let (message, mut texts) = (self.message(), Vec::new());
        let properties = message.parsed_properties();
        amqp::put_match_properties(&mut texts, &properties);
        let more_keys = Vec::from_iter(amqp::routing_keys(&properties, amqp::CC));
        let key = Some(message.routing_key).filter(|key| !key.is_empty());
        look(&MessageView { key, properties: &texts, ..MessageView::default() }, &more_keys)
    }

    pub fn has_passed(&self, partition: PartitionId) -> bool {
        amqp::has_passed(&self.message(), partition)
    }

    pub fn outgoing(&self, copies: usize) -> Outgoing<'_> {
        Outgoing::new(self.message(), copies)
    }
}
