//! AMQP's primitive types and field tables, read in place. The type codes are RabbitMQ's, which all clients use in
//! place of the specification's.

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::{Buf, BufMut};
use serde_json::{Map, Value as Json, json};

/// How deeply tables and arrays may nest.
pub const MAX_DEPTH: usize = 32;
pub const MAX_SHORT_BYTES: usize = 255;

/// Takes values off the front of some bytes. Each method returns `None` if the value is cut short.
#[derive(Clone, Copy)]
pub struct Reader<'a>(pub &'a [u8]);

impl<'a> Reader<'a> {
    pub fn u8(&mut self) -> Option<u8> {
        self.0.try_get_u8().ok()
    }

    pub fn u16(&mut self) -> Option<u16> {
        self.0.try_get_u16().ok()
    }

    pub fn u32(&mut self) -> Option<u32> {
        self.0.try_get_u32().ok()
    }

    pub fn u64(&mut self) -> Option<u64> {
        self.0.try_get_u64().ok()
    }

    pub fn bytes(&mut self, size_bytes: usize) -> Option<&'a [u8]> {
        self.0.split_off(..size_bytes)
    }

    pub fn short_string(&mut self) -> Option<&'a [u8]> {
        self.u8().and_then(|size_bytes| self.bytes(size_bytes.into()))
    }

    pub fn long_string(&mut self) -> Option<&'a [u8]> {
        self.u32().and_then(|size_bytes| self.bytes(size_bytes as usize))
    }

    /// Also returns `None` if the table is malformed.
    pub fn table(&mut self) -> Option<Table<'a>> {
        self.long_string().map(Table).filter(|table| table.is_valid())
    }

    fn value(&mut self) -> Option<Value<'a>> {
        Some(match self.u8()? {
            b't' => Value::Bool(self.u8()? != 0),
            b'b' => Value::Integer(self.u8()?.cast_signed().into()),
            b'B' => Value::Integer(self.u8()?.into()),
            b's' => Value::Integer(self.u16()?.cast_signed().into()),
            b'u' => Value::Integer(self.u16()?.into()),
            b'I' => Value::Integer(self.u32()?.cast_signed().into()),
            b'i' => Value::Integer(self.u32()?.into()),
            b'l' | b'L' => Value::Integer(self.u64()?.cast_signed()),
            b'f' => Value::Float(f32::from_bits(self.u32()?).into()),
            b'd' => Value::Float(f64::from_bits(self.u64()?)),
            b'D' => {
                let divisor = 10f64.powi(self.u8()?.into());
                Value::Float(f64::from(self.u32()?.cast_signed()) / divisor)
            }
            b'S' => Value::Text(self.long_string()?),
            b'x' => Value::Bytes(self.long_string()?),
            b'A' => Value::Array(Array(self.long_string()?)),
            b'T' => Value::Timestamp(self.u64()?),
            b'F' => Value::Table(Table(self.long_string()?)),
            b'V' => Value::Void,
            _ => return None,
        })
    }
}

/// A field's value, without its exact width. To pass a field on unchanged, copy [`Field::encoded`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Value<'a> {
    Bool(bool),
    Integer(i64),
    Float(f64),
    Text(&'a [u8]),
    Bytes(&'a [u8]),
    Array(Array<'a>),
    /// In seconds.
    Timestamp(u64),
    Table(Table<'a>),
    Void,
}

impl<'a> Value<'a> {
    pub fn as_text(self) -> Option<&'a [u8]> {
        if let Self::Text(text) = self { Some(text) } else { None }
    }

    pub fn as_integer(self) -> Option<i64> {
        if let Self::Integer(number) = self { Some(number) } else { None }
    }

    /// The items of an array. Any other value has none.
    pub fn items(self) -> impl Iterator<Item = Value<'a>> {
        let mut reader = Reader(if let Self::Array(Array(bytes)) = self { bytes } else { &[] });
        std::iter::from_fn(move || reader.value())
    }

    fn is_valid(self, depth: usize) -> bool {
        let (mut reader, has_names) = match self {
            Self::Array(Array(bytes)) => (Reader(bytes), false),
            Self::Table(Table(bytes)) => (Reader(bytes), true),
            _ => return true,
        };
        while depth < MAX_DEPTH && !reader.0.is_empty() {
            let has_name = !has_names || reader.short_string().is_some();
            if !has_name || !reader.value().is_some_and(|value| value.is_valid(depth + 1)) {
                return false;
            }
        }
        reader.0.is_empty()
    }

    /// A byte array becomes its base64.
    pub fn to_json(self) -> Json {
        match self {
            Self::Bool(flag) => json!(flag),
            Self::Integer(number) => json!(number),
            Self::Float(number) => json!(number),
            Self::Text(text) => json!(String::from_utf8_lossy(text)),
            Self::Bytes(bytes) => json!(BASE64_STANDARD.encode(bytes)),
            Self::Array(_) => self.items().map(Self::to_json).collect(),
            Self::Timestamp(seconds) => json!(seconds),
            Self::Table(table) => table.to_json().into(),
            Self::Void => Json::Null,
        }
    }

    pub fn put(self, out: &mut Vec<u8>) {
        let mut put = |code: u8, bytes: &[u8], is_sized: bool| {
            out.push(code);
            if is_sized { put_long_string(out, bytes) } else { out.extend_from_slice(bytes) }
        };
        match self {
            Self::Bool(flag) => put(b't', &[flag.into()], false),
            Self::Integer(number) => put(b'l', &number.to_be_bytes(), false),
            Self::Float(number) => put(b'd', &number.to_be_bytes(), false),
            Self::Text(text) => put(b'S', text, true),
            Self::Bytes(bytes) => put(b'x', bytes, true),
            Self::Array(Array(bytes)) => put(b'A', bytes, true),
            Self::Timestamp(seconds) => put(b'T', &seconds.to_be_bytes(), false),
            Self::Table(Table(bytes)) => put(b'F', bytes, true),
            Self::Void => put(b'V', &[], false),
        }
    }
}

/// Values end to end, without the array's length.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Array<'a>(pub &'a [u8]);

/// Fields end to end, without the table's length.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Table<'a>(pub &'a [u8]);

pub struct Field<'a> {
    pub name: &'a [u8],
    pub value: Value<'a>,
    /// The name and the value, as they were sent.
    pub encoded: &'a [u8],
}

impl<'a> Table<'a> {
    pub fn is_valid(self) -> bool {
        Value::Table(self).is_valid(0)
    }

    pub fn fields(self) -> impl Iterator<Item = Field<'a>> {
        let mut reader = Reader(self.0);
        std::iter::from_fn(move || {
            let before = reader.0;
            let (name, value) = (reader.short_string()?, reader.value()?);
            Some(Field { name, value, encoded: &before[..before.len() - reader.0.len()] })
        })
    }

    /// The first value with this name.
    pub fn get(self, name: &str) -> Option<Value<'a>> {
        self.fields().find(|field| field.name == name.as_bytes()).map(|field| field.value)
    }

    /// The encoding of the fields whose names `keeps` selects.
    pub fn filtered(self, keeps: impl Fn(&[u8]) -> bool) -> Vec<u8> {
        let mut out = Vec::with_capacity(self.0.len());
        self.fields().filter(|field| keeps(field.name)).for_each(|field| out.extend(field.encoded));
        out
    }

    pub fn to_json(self) -> Map<String, Json> {
        let pair = |field: Field<'_>| {
            (String::from_utf8_lossy(field.name).into_owned(), field.value.to_json())
        };
        self.fields().map(pair).collect()
    }
}

/// Writes at most the first [`MAX_SHORT_BYTES`] bytes.
pub fn put_short_string(out: &mut impl BufMut, text: &[u8]) {
    let text = &text[..text.len().min(MAX_SHORT_BYTES)];
    out.put_u8(text.len() as u8);
    out.put_slice(text);
}

pub fn put_long_string(out: &mut impl BufMut, text: &[u8]) {
    out.put_u32(text.len() as u32);
    out.put_slice(text);
}

pub fn put_field(table: &mut Vec<u8>, name: &str, value: Value<'_>) {
    put_short_string(table, name.as_bytes());
    value.put(table);
}

pub fn table_of<'a>(fields: impl IntoIterator<Item = (&'a str, Value<'a>)>) -> Vec<u8> {
    let mut table = Vec::new();
    fields.into_iter().for_each(|(name, value)| put_field(&mut table, name, value));
    table
}
