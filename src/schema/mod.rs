//! Schemas as in Pulsar's registry: validation, equality, compatibility between versions, and
//! decoding of messages. Nothing here does I/O or reads a clock, and the work is bounded for any
//! input.

mod avro;
mod budget;
mod check;
mod decode;
mod json;
mod key_value;
mod kind;
mod protobuf;
#[cfg(test)]
mod tests;

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fmt;
use std::hash::{DefaultHasher, Hasher};
use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

pub use crate::types::policy::schema_strategy::Strategy;
pub use check::{check_reader, check_writer};
pub use decode::{Decoder, native_protobuf_definition};
pub use kind::SchemaKind;

use crate::types::error::{ErrorCode, Refusal, quoted};
use json::Json;

/// The most that a schema's data and properties may take together.
pub const MAX_SCHEMA_BYTES: usize = 512 * 1024;

type Properties = BTreeMap<String, String>;

/// One version of a topic's schema. Clones share their contents.
#[derive(Clone)]
pub struct Schema(Arc<Contents>);

struct Contents {
    data: Vec<u8>,
    properties: Properties,
    definition: Definition,
    /// A hash of the schema's identity, which tells most schemas apart at once. Never stored.
    fingerprint: u64,
}

impl Schema {
    /// Validates a schema that a client sent. As in Pulsar, BYTES is kept as NONE.
    pub fn new(
        kind: SchemaKind,
        data: Vec<u8>,
        properties: BTreeMap<String, String>,
    ) -> Result<Self, Refusal> {
        check_size(size_bytes(&data, &properties))?;
        let kind = if kind == SchemaKind::Bytes { SchemaKind::None } else { kind };
        let definition = Definition::parse(kind, &data, &properties, 0)
            .map_err(|cause| invalid(kind, &cause))?;
        Ok(Self::assemble(data, properties, definition))
    }

    /// Validates the `type`, `schema` and `properties` of a REST request.
    pub fn from_rest(
        kind: &str,
        text: &str,
        properties: BTreeMap<String, String>,
    ) -> Result<Self, Refusal> {
        let kind = SchemaKind::from_name(kind).ok_or_else(|| {
            Refusal::malformed(format!(
                "{} is not a schema type that can be stored; use one such as AVRO, JSON or STRING",
                quoted(kind)
            ))
        })?;
        check_size(size_bytes(text.as_bytes(), &properties))?;
        let data = match kind {
            SchemaKind::KeyValue => {
                key_value::from_rest(text).map_err(|why| invalid(kind, &why))?
            }
            _ => text.into(),
        };
        Self::new(kind, data, properties)
    }

    /// The `data` of a REST response.
    pub fn rest_data(&self) -> String {
        match &self.0.definition.form {
            Form::KeyValue(halves) => key_value::to_rest(halves, self.data()),
            _ => String::from_utf8_lossy(self.data()).into_owned(),
        }
    }

    pub fn kind(&self) -> SchemaKind {
        self.0.definition.kind
    }

    /// The definition, byte for byte as the client sent it.
    pub fn data(&self) -> &[u8] {
        &self.0.data
    }

    pub fn properties(&self) -> &BTreeMap<String, String> {
        &self.0.properties
    }

    /// What counts against [`MAX_SCHEMA_BYTES`].
    pub fn size_bytes(&self) -> usize {
        size_bytes(self.data(), self.properties())
    }

    /// Whether the two schemas count as the same version. Properties are ignored. In a schema
    /// written in Avro, so are layout, docs, aliases and an enum's default.
    pub fn same_as(&self, other: &Self) -> bool {
        let (ours, theirs) = (&*self.0, &*other.0);
        self.kind() == other.kind()
            && ours.fingerprint == theirs.fingerprint
            && ours.definition.identity(&ours.data) == theirs.definition.identity(&theirs.data)
    }

    fn assemble(data: Vec<u8>, properties: Properties, definition: Definition) -> Self {
        let mut hasher = DefaultHasher::new();
        hasher.write(definition.identity(&data));
        Self(Arc::new(Contents { data, properties, definition, fingerprint: hasher.finish() }))
    }
}

impl fmt::Debug for Schema {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "Schema({} {})",
            self.kind().name(),
            quoted(&String::from_utf8_lossy(self.data()))
        )
    }
}

fn size_bytes(data: &[u8], properties: &Properties) -> usize {
    data.len() + properties.iter().map(|(key, value)| key.len() + value.len()).sum::<usize>()
}

fn check_size(size_bytes: usize) -> Result<(), Refusal> {
    if size_bytes <= MAX_SCHEMA_BYTES {
        return Ok(());
    }
    let message = format!(
        "the schema and its properties take {size_bytes} bytes, over the limit of \
         {MAX_SCHEMA_BYTES}; remove docs, properties or unused types"
    );
    Err(Refusal::new(ErrorCode::TooLarge, message))
}

fn invalid(kind: SchemaKind, cause: &str) -> Refusal {
    Refusal::malformed(format!(
        "the {} schema is not valid: {cause}; correct its definition",
        kind.name()
    ))
}

/// What the checks need to know of a schema, or of one half of a key-value schema.
struct Definition {
    kind: SchemaKind,
    form: Form,
}

enum Form {
    /// The schema's type needs no further definition.
    Plain,
    Avro(avro::Graph),

    ProtobufNative {
        root_message: String,
    },
    KeyValue(Box<[Definition; 2]>),
    /// A stored schema that passed earlier validation rules but fails the current rules. The schema
    /// can be served but not compared.
    Unreadable {
        cause: String,
    },
}

impl Definition {
    /// `depth` counts the key-value schemas around this one.
    fn parse(
        kind: SchemaKind,
        data: &[u8],
        properties: &Properties,
        depth: usize,
    ) -> Result<Self, String> {
        let form = match kind {
            SchemaKind::Avro | SchemaKind::Json | SchemaKind::Protobuf => parse_struct(kind, data)?,
            SchemaKind::ProtobufNative => {
                Form::ProtobufNative { root_message: protobuf::root_message(data)? }
            }
            SchemaKind::KeyValue => Form::KeyValue(key_value::parse(data, properties, depth)?),
            SchemaKind::None | SchemaKind::Bytes => Form::Plain,
            // The Python client spells its empty definition this way.
            SchemaKind::String if data == b"null" => Form::Plain,
            _ if data.is_empty() => Form::Plain,
            _ => return Err(format!("this type takes no data, but has {} bytes", data.len())),
        };
        Ok(Self { kind, form })
    }

    /// Bytes that are equal exactly when two schemas of one kind are the same version.
    fn identity<'a>(&'a self, data: &'a [u8]) -> &'a [u8] {
        match &self.form {
            Form::Avro(graph) => graph.identity(),
            _ => data,
        }
    }
}

fn parse_struct(kind: SchemaKind, data: &[u8]) -> Result<Form, String> {
    let text = String::from_utf8_lossy(data);
    let json = Json::parse(&text)?;
    if kind == SchemaKind::Json && json.text_at("type") == Some("object") {
        return Err("it is JSON Schema, and Pulsar's JSON type is described in Avro".into());
    }
    let graph = avro::Graph::parse(&json)?;
    if kind == SchemaKind::Avro && graph.is_union() {
        return Err("its outermost type is a union, which has to be a field of a record".into());
    }
    Ok(Form::Avro(graph))
}

/// A schema as the catalog stores it. Every later release must be able to read this form.
#[derive(Serialize, Deserialize)]
struct Stored<'a> {
    #[serde(rename = "type")]
    kind: Cow<'a, str>,
    data: String,
    #[serde(default)]
    properties: Cow<'a, Properties>,
}

impl Serialize for Schema {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let (kind, data) = (self.kind().name().into(), BASE64.encode(self.data()));
        Stored { kind, data, properties: Cow::Borrowed(self.properties()) }.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Schema {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let stored = Stored::deserialize(deserializer)?;
        let kind = SchemaKind::from_name(&stored.kind).ok_or_else(|| {
            Error::custom(format!("unknown schema type {}", quoted(&stored.kind)))
        })?;
        let data = BASE64.decode(&stored.data).map_err(Error::custom)?;
        let properties = stored.properties.into_owned();
        let definition = Definition::parse(kind, &data, &properties, 0)
            .unwrap_or_else(|cause| Definition { kind, form: Form::Unreadable { cause } });
        Ok(Self::assemble(data, properties, definition))
    }
}
