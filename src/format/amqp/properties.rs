//! The properties in a message's content header.

use bytes::BufMut;

use super::table::{Reader, Table, put_long_string, put_short_string};

/// In the order of their encoding.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Property {
    ContentType,
    ContentEncoding,
    Headers,
    DeliveryMode,
    Priority,
    CorrelationId,
    ReplyTo,
    Expiration,
    MessageId,
    Timestamp,
    Type,
    UserId,
    AppId,
    ClusterId,
}

impl Property {
    pub const ALL: [Self; 14] = [
        Self::ContentType,
        Self::ContentEncoding,
        Self::Headers,
        Self::DeliveryMode,
        Self::Priority,
        Self::CorrelationId,
        Self::ReplyTo,
        Self::Expiration,
        Self::MessageId,
        Self::Timestamp,
        Self::Type,
        Self::UserId,
        Self::AppId,
        Self::ClusterId,
    ];

    fn flag(self) -> u16 {
        0x8000 >> self as u16
    }
}

/// Each property's bytes, without a length.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Properties<'a>([Option<&'a [u8]>; Property::ALL.len()]);

impl<'a> Properties<'a> {
    /// Reads the flags and the properties. The headers are not checked.
    #[inline]
    pub fn parse(bytes: &'a [u8]) -> Option<Self> {
        let (mut reader, mut properties) = (Reader(bytes), Self::default());
        let flags = reader.u16().filter(|flags| flags & 3 == 0)?;
        for property in Property::ALL.into_iter().filter(|property| flags & property.flag() != 0) {
            properties.0[property as usize] = Some(match property {
                Property::Headers => reader.long_string()?,
                Property::DeliveryMode | Property::Priority => reader.bytes(1)?,
                Property::Timestamp => reader.bytes(8)?,
                _ => reader.short_string()?,
            });
        }
        reader.0.is_empty().then_some(properties)
    }

    pub fn get(&self, property: Property) -> Option<&'a [u8]> {
        self.0[property as usize]
    }

    pub fn with(mut self, property: Property, value: Option<&'a [u8]>) -> Self {
        self.0[property as usize] = value;
        self
    }

    pub fn headers(&self) -> Table<'a> {
        Table(self.get(Property::Headers).unwrap_or_default())
    }

    pub fn priority(&self) -> u8 {
        self.get(Property::Priority).map_or(0, |byte| byte[0])
    }

    /// Returns `None` if the message has no expiration, or one that is not a whole number.
    pub fn ttl_ms(&self) -> Option<u64> {
        str::from_utf8(self.get(Property::Expiration)?).ok()?.parse().ok()
    }

    pub fn encode(&self) -> Vec<u8> {
        let present = || Property::ALL.into_iter().filter_map(|one| Some((one, self.get(one)?)));
        let mut out = Vec::new();
        out.put_u16(present().map(|(property, _)| property.flag()).sum());
        for (property, bytes) in present() {
            match property {
                Property::Headers => put_long_string(&mut out, bytes),
                Property::DeliveryMode | Property::Priority | Property::Timestamp => {
                    out.extend_from_slice(bytes)
                }
                _ => put_short_string(&mut out, bytes),
            }
        }
        out
    }
}
