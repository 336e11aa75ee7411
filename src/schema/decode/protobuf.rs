//! Protobuf messages, in Protobuf's own mapping to JSON, with the field names of the `.proto` file.

use base64::prelude::{BASE64_STANDARD, BASE64_STANDARD_NO_PAD, Engine};
use prost_reflect::prost_types::field_descriptor_proto::{Label, Type};
use prost_reflect::prost_types::{DescriptorProto, FieldDescriptorProto, FileDescriptorProto};
use prost_reflect::{DescriptorPool, DynamicMessage, MessageDescriptor, SerializeOptions};
use serde::Deserialize;
use serde_json::json;

use super::avro::Bounded;
use crate::schema::Properties;
use crate::schema::json::Json;
use crate::types::error::quoted;

/// The property in which Pulsar's Java client lists the fields of a `PROTOBUF` schema.
const PARSING_INFO: &str = "__PARSING_INFO__";

fn find(pool: &DescriptorPool, name: &str) -> Result<MessageDescriptor, String> {
    pool.get_message_by_name(name).ok_or_else(|| {
        let known =
            Vec::from_iter(pool.all_messages().take(10).map(|one| one.full_name().to_owned()));
        format!("there is no message {} among {}", quoted(name), known.join(", "))
    })
}

fn pool_of(set: &[u8]) -> Result<DescriptorPool, String> {
    DescriptorPool::decode(set).map_err(|error| format!("the descriptors cannot be used: {error}"))
}

/// Makes the definition of a `PROTOBUF_NATIVE` schema, from a set of file descriptors as `protoc`
/// writes it, and the full name of one message.
pub fn native_definition(set: &[u8], message: &str) -> Result<String, String> {
    let root = find(&pool_of(set)?, message)?;
    let definition = json!({
        "fileDescriptorSet": BASE64_STANDARD.encode(set),
        "rootFileDescriptorName": root.parent_file().name(),
        "rootMessageTypeName": root.full_name(),
    });
    Ok(definition.to_string())
}

/// The message that a `PROTOBUF_NATIVE` schema describes.
pub(super) fn from_descriptors(data: &[u8], root: &str) -> Result<MessageDescriptor, String> {
    let text = String::from_utf8_lossy(data);
    let json = Json::parse(&text)?;
    let set = json.text_at("fileDescriptorSet").unwrap_or_default().trim_end_matches('=');
    find(&pool_of(&BASE64_STANDARD_NO_PAD.decode(set).map_err(|error| error.to_string())?)?, root)
}

#[derive(Deserialize)]
struct ListedField {
    number: i32,
    name: String,
    #[serde(rename = "type")]
    kind: String,
    label: String,
}

/// The message that a `PROTOBUF` schema describes. Such a schema numbers only the outermost fields,
/// so a nested message is shown as bytes, and an enum as its number.
pub(super) fn from_parsing_info(properties: &Properties) -> Result<MessageDescriptor, String> {
    let listed = properties.get(PARSING_INFO).and_then(|text| serde_json::from_str(text).ok());
    let listed: Vec<ListedField> = listed.ok_or(
        "this PROTOBUF schema does not hold its field numbers, as a PROTOBUF_NATIVE schema would",
    )?;
    let field = |one: ListedField| {
        let kind = match Type::from_str_name(&format!("TYPE_{}", one.kind)) {
            Some(Type::Enum) => Type::Int32,
            Some(Type::Message | Type::Group) | None => Type::Bytes,
            Some(kind) => kind,
        };
        let is_repeated = one.label == Label::Repeated.as_str_name();
        FieldDescriptorProto {
            name: Some(one.name),
            number: Some(one.number),
            label: Some(if is_repeated { Label::Repeated } else { Label::Optional }.into()),
            r#type: Some(kind.into()),
            ..Default::default()
        }
    };
    let field = listed.into_iter().map(field).collect();
    let message = DescriptorProto { name: Some("Root".into()), field, ..Default::default() };
    let mut pool = DescriptorPool::new();
    pool.add_file_descriptor_proto(FileDescriptorProto {
        name: Some("root.proto".into()),
        message_type: vec![message],
        ..Default::default()
    })
    .map_err(|error| format!("its list of fields cannot be used: {error}"))?;
    find(&pool, "Root")
}

pub(super) fn decode(descriptor: &MessageDescriptor, bytes: &[u8]) -> Result<String, String> {
    let message = DynamicMessage::decode(descriptor.clone(), bytes)
        .map_err(|error| format!("it is not Protobuf of this schema: {error}"))?;
    let options = SerializeOptions::new().use_proto_field_name(true).skip_default_fields(false);
    // An empty nested message takes two bytes, and is shown with all of its fields.
    let mut out = Bounded::for_message(bytes);
    message
        .serialize_with_options(&mut serde_json::Serializer::new(&mut out), &options)
        .map_err(|error| format!("it cannot be shown as JSON: {error}"))?;
    String::from_utf8(out.json).map_err(|error| error.to_string())
}
