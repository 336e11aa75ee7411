//! Avro's binary encoding, as JSON. A union is shown as its value, and a decimal as a string.

use std::io::{self, BufRead, Write};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_avro_fast::Schema;
use serde_avro_fast::de::DeserializerState;
use serde_json::ser::{Formatter, Serializer};

use crate::schema::json::Json;

/// A few bytes can claim an array of a billion nulls, so the JSON is limited to this many bytes for
/// each byte of the message, and `SPARE_BYTES` more.
const MAX_GROWTH: usize = 256;
const SPARE_BYTES: usize = 64 << 10;

pub(super) fn parse(data: &[u8]) -> Result<Schema, String> {
    // Pulsar accepts more than strict JSON in a definition, so the text is written anew.
    let mut strict = String::new();
    Json::parse(&String::from_utf8_lossy(data))?.write(&mut strict);
    strict.parse().map_err(|error| format!("its Avro definition cannot be used: {error}"))
}

pub(super) fn decode(schema: &Schema, bytes: &[u8]) -> Result<String, String> {
    let out = Bounded::for_message(bytes);
    let mut serializer = Serializer::with_formatter(out, BytesAsBase64);
    let mut state = DeserializerState::from_slice(bytes, schema);
    serde_transcode::transcode(state.deserializer(), &mut serializer)
        .map_err(|error| format!("it is not Avro of this schema: {error}"))?;
    match state.into_reader().fill_buf().map_or(0, <[u8]>::len) {
        0 => String::from_utf8(serializer.into_inner().json).map_err(|error| error.to_string()),
        left => Err(format!("it is not Avro of this schema: {left} bytes are left over")),
    }
}

pub(super) struct Bounded {
    pub json: Vec<u8>,
    max_bytes: usize,
}

impl Bounded {
    pub fn for_message(bytes: &[u8]) -> Self {
        Self { json: Vec::new(), max_bytes: SPARE_BYTES + MAX_GROWTH * bytes.len() }
    }
}

impl Write for Bounded {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.json.len() + bytes.len() > self.max_bytes {
            return Err(io::Error::other(format!("it decodes to over {} bytes", self.max_bytes)));
        }
        self.json.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

struct BytesAsBase64;

impl Formatter for BytesAsBase64 {
    fn write_byte_array<W: ?Sized + Write>(&mut self, out: &mut W, bytes: &[u8]) -> io::Result<()> {
        write!(out, "\"{}\"", BASE64_STANDARD.encode(bytes))
    }
}
