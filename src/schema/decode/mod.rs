//! Decodes a message by the schema that it was written with. The result is one line of JSON, in
//! which raw bytes are base64.

mod avro;
mod primitive;
mod protobuf;

use serde_json::value::RawValue;

pub use protobuf::native_definition as native_protobuf_definition;

use super::key_value::{self, HALVES};
use super::{Definition, Form, Properties, Schema, SchemaKind};

/// Decodes the messages of one version of a schema.
pub struct Decoder(Codec);

enum Codec {
    Primitive(SchemaKind),
    Json,
    Avro(Box<serde_avro_fast::Schema>),
    Protobuf(prost_reflect::MessageDescriptor),
    KeyValue {
        halves: Box<[Codec; 2]>,
        /// Whether the key half is the message's key, rather than a part of the payload.
        is_separated: bool,
    },
}

impl Decoder {
    pub fn new(schema: &Schema) -> Result<Self, String> {
        Codec::new(&schema.0.definition, schema.data(), schema.properties()).map(Self)
    }

    /// Returns the message as JSON, or why the message does not fit the schema.
    pub fn decode(&self, key: Option<&[u8]>, payload: Option<&[u8]>) -> Result<String, String> {
        match &self.0 {
            Codec::KeyValue { halves, is_separated: true } => decode_pair(halves, [key, payload]),
            codec => codec.decode(payload),
        }
    }
}

impl Codec {
    fn new(definition: &Definition, data: &[u8], properties: &Properties) -> Result<Self, String> {
        Ok(match (&definition.form, definition.kind) {
            (Form::Unreadable { cause }, _) => return Err(cause.clone()),
            (Form::Plain, kind) => Self::Primitive(kind),
            (Form::Avro(_), SchemaKind::Json) => Self::Json,
            (Form::Avro(_), SchemaKind::Protobuf) => {
                Self::Protobuf(protobuf::from_parsing_info(properties)?)
            }
            (Form::Avro(_), _) => Self::Avro(avro::parse(data)?.into()),
            (Form::ProtobufNative { root_message }, _) => {
                Self::Protobuf(protobuf::from_descriptors(data, root_message)?)
            }
            (Form::KeyValue(halves), _) => {
                let parts = key_value::split(data).unwrap_or_default();
                let half = |index: usize| {
                    let own = properties.get(&format!("{}.schema.properties", HALVES[index]));
                    let own = own.and_then(|text| serde_json::from_str(text).ok());
                    Self::new(&halves[index], parts[index], &own.unwrap_or_default())
                };
                let encoding = properties.get("kv.encoding.type");
                Self::KeyValue {
                    halves: Box::new([half(0)?, half(1)?]),
                    is_separated: encoding.is_some_and(|name| name == "SEPARATED"),
                }
            }
        })
    }

    fn decode(&self, bytes: Option<&[u8]>) -> Result<String, String> {
        let Some(bytes) = bytes else { return Ok("null".into()) };
        match self {
            Self::Primitive(kind) => primitive::decode(*kind, bytes)
                .ok_or_else(|| format!("its {} bytes are not a {}", bytes.len(), kind.name())),
            // The text is kept, so that no number loses digits. JSON has line breaks only between
            // its tokens.
            Self::Json => serde_json::from_slice::<&RawValue>(bytes)
                .map(|json| json.get().split(['\r', '\n']).map(str::trim_ascii).collect())
                .map_err(|error| format!("it is not JSON: {error}")),
            Self::Avro(schema) => avro::decode(schema, bytes),
            Self::Protobuf(message) => protobuf::decode(message, bytes),
            Self::KeyValue { halves, .. } => decode_pair(
                halves,
                split_pair(bytes).ok_or("it is not a key and a value, each behind its length")?,
            ),
        }
    }
}

fn decode_pair(halves: &[Codec; 2], parts: [Option<&[u8]>; 2]) -> Result<String, String> {
    let half = |index: usize| {
        halves[index].decode(parts[index]).map_err(|why| format!("in its {}, {why}", HALVES[index]))
    };
    Ok(format!("{{\"key\":{},\"value\":{}}}", half(0)?, half(1)?))
}

/// Splits a payload into its key and its value. The length -1 stands for null.
fn split_pair(mut bytes: &[u8]) -> Option<[Option<&[u8]>; 2]> {
    let mut next = || match i32::from_be_bytes(*bytes.split_off(..4)?.first_chunk()?) {
        -1 => Some(None),
        length => bytes.split_off(..usize::try_from(length).ok()?).map(Some),
    };
    let parts = [next()?, next()?];
    bytes.is_empty().then_some(parts)
}
