//! The messages of a stored entry of any layout, and their form in JSON.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Map, Value, json};

use crate::admin::Admin;
use crate::catalog::Placement;
use crate::filter::Filter;
use crate::format::Entry;
use crate::format::batch::MessageView;
use crate::format::converted::Converted;
use crate::types::Offset;

pub struct Unpacked<'a> {
    entry: &'a Entry,
    converted: Option<Converted>,
}

impl<'a> Unpacked<'a> {
    pub fn new(admin: &Admin, entry: &'a Entry) -> Self {
        Self { entry, converted: Converted::of(entry, admin.site.config.max_converted_bytes()) }
    }

    /// The messages in the native layout.
    pub fn body(&self) -> &[u8] {
        &self.converted.as_ref().map_or(self.entry, |made| &made.entry).body
    }

    pub fn messages(&self) -> impl Iterator<Item = (Offset, MessageView<'_>)> {
        let mut rest = self.body();
        self.entry.header.offsets().zip(std::iter::from_fn(move || MessageView::take(&mut rest)))
    }

    /// A message whose key and properties cannot be read passes every filter.
    pub fn passes(&self, filter: Option<&Filter>, message: &MessageView<'_>) -> bool {
        let is_judged = self.converted.as_ref().is_none_or(|made| made.is_faithful)
            || !self.entry.header.layout.may_hide_labels();
        filter.is_none_or(|filter| !is_judged || filter.matches(message))
    }

    pub fn to_json(
        &self,
        partition: Placement,
        offset: Offset,
        message: &MessageView<'_>,
    ) -> Value {
        let append_time_ms = self.entry.header.append_time_ms;
        let properties: Map<_, _> =
            message.properties().map(|(name, value)| (name.to_owned(), value.into())).collect();
        let mut object = json!({
            "partition": partition.index,
            "offset": offset,
            "properties": properties,
            "event_time_ms": message.event_time_ms,
            "append_time_ms": append_time_ms,
            "publish_time_ms": self.converted.as_ref().map_or(append_time_ms, |made| made.publish_time_ms),
        });
        for (name, bytes) in [("key", message.key), ("payload", message.payload)] {
            match bytes.map(|bytes| str::from_utf8(bytes).map_err(|_| bytes)).transpose() {
                Ok(text) => object[name] = text.into(),
                Err(bytes) => {
                    object[format!("{name}_base64")] = BASE64_STANDARD.encode(bytes).into()
                }
            }
        }
        object
    }
}
