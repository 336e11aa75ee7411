//! Key-value schemas: two length-prefixed definitions, with their types in the properties. The REST
//! API shows the two definitions as one JSON object.

use super::json::Json;
use super::{Definition, Form, Properties, SchemaKind};
use crate::types::error::quoted;

/// The halves, in the order of the data.
pub(super) const HALVES: [&str; 2] = ["key", "value"];

/// Limits nesting, since each level parses the properties of the inner levels again.
const MAX_DEPTH: usize = 8;

pub(super) fn parse(
    data: &[u8],
    properties: &Properties,
    depth: usize,
) -> Result<Box<[Definition; 2]>, String> {
    if depth == MAX_DEPTH {
        return Err(format!("key-value schemas nest more than {MAX_DEPTH} deep"));
    }
    let parts = split(data).ok_or("its data is not a key and a value, each behind its length")?;
    let half = |index: usize| {
        parse_half(HALVES[index], parts[index], properties, depth)
            .map_err(|cause| format!("in its {}, {cause}", HALVES[index]))
    };
    Ok(Box::new([half(0)?, half(1)?]))
}

fn parse_half(
    half: &str,
    data: &[u8],
    outer: &Properties,
    depth: usize,
) -> Result<Definition, String> {
    let kind = match outer.get(&format!("{half}.schema.type")) {
        None => SchemaKind::Bytes,
        Some(name) => SchemaKind::from_name(name)
            .ok_or_else(|| format!("{} is not a type that can be stored", quoted(name)))?,
    };
    let mut properties = Properties::new();
    if kind == SchemaKind::KeyValue
        && let Some(text) = outer.get(&format!("{half}.schema.properties"))
        && !text.is_empty()
    {
        for (key, value) in Json::parse(text)?.members() {
            properties.extend(value.text().map(|value| (key.to_string(), value.to_owned())));
        }
    }
    Definition::parse(kind, data, &properties, depth + 1)
}

pub(super) fn split(mut data: &[u8]) -> Option<[&[u8]; 2]> {
    let mut next = || {
        let (length, rest) = data.split_first_chunk()?;
        // The C++ client gives an empty definition the length -1.
        let length = match i32::from_be_bytes(*length) {
            -1 => 0,
            length => usize::try_from(length).ok()?,
        };
        let part;
        (part, data) = rest.split_at_checked(length)?;
        Some(part)
    };
    Some([next()?, next()?])
}

/// Turns `{"key": ..., "value": ...}` into data. An empty string stands for an empty definition.
pub(super) fn from_rest(text: &str) -> Result<Vec<u8>, String> {
    let json = Json::parse(text)?;
    let mut data = Vec::new();
    for half in HALVES {
        let definition = json.get(half).ok_or_else(|| format!("it has no member \"{half}\""))?;
        let mut part = String::new();
        if definition.text() != Some("") {
            definition.write(&mut part);
        }
        data.extend((part.len() as u32).to_be_bytes());
        data.extend(part.bytes());
    }
    Ok(data)
}

pub(super) fn to_rest(halves: &[Definition; 2], data: &[u8]) -> String {
    let parts = split(data).unwrap_or_default();
    let [key, value] = [0, 1].map(|index| match &halves[index].form {
        Form::Plain => "\"\"".to_owned(),
        Form::KeyValue(inner) => to_rest(inner, parts[index]),
        _ => {
            let mut out = String::new();
            let text = String::from_utf8_lossy(parts[index]);
            Json::parse(&text).unwrap_or(Json::Null).write(&mut out);
            out
        }
    });
    format!("{{\"key\":{key},\"value\":{value}}}")
}
