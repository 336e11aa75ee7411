//! Builds a new Pulsar entry from the messages of another entry, keeping all metadata that still
//! applies.

use super::{fields, take_sized};

const ENTRY_PROPERTY: u32 = 4;
const MESSAGE_PROPERTY: u32 = 1;
const REPLICATED_FROM: u32 = 5;
const REPLICATE_TO: u32 = 7;
const COMPRESSION: u32 = 8;
const UNCOMPRESSED_SIZE: u32 = 9;
const BATCH_SIZE: u32 = 11;
const SCHEMA_VERSION: u32 = 16;
const TRANSACTION_LOW: u32 = 22;
const TRANSACTION_HIGH: u32 = 23;

/// A change of properties: a name prefix to remove, and the properties to add.
pub type Relabel<'a> = (&'a str, &'a [(&'a str, String)]);

/// Copies the metadata at the front of `bytes` to `out`, without the fields that `drops` selects
/// and with the fields that `add` writes. Returns the bytes after the metadata.
fn rewrite<'a>(
    out: &mut Vec<u8>,
    mut bytes: &'a [u8],
    drops: impl Fn(u32, fields::Value<'_>) -> bool,
    add: impl FnOnce(&mut Vec<u8>),
) -> &'a [u8] {
    let start = out.len();
    out.extend_from_slice(&[0; 4]);
    fields::each(take_sized(&mut bytes).unwrap_or_default(), |field, value| {
        match value {
            _ if drops(field, value) => {}
            fields::Value::Number(number) => fields::put_number(out, field, number),
            fields::Value::Bytes(bytes) => fields::put_bytes(out, field, bytes),
            // Pulsar's metadata has no such field.
            fields::Value::Fixed => {}
        }
        Some(())
    });
    add(out);
    let size_bytes = (out.len() - start - 4) as u32;
    out[start..start + 4].copy_from_slice(&size_bytes.to_be_bytes());
    bytes
}

fn is_named(value: fields::Value<'_>, prefix: &str) -> bool {
    value
        .bytes()
        .and_then(fields::pair)
        .is_some_and(|(name, _)| name.starts_with(prefix.as_bytes()))
}

/// Appends one message of a batch.
pub fn put_batched(out: &mut Vec<u8>, message: &[u8], (prefix, added): Relabel<'_>) {
    let drops =
        |field, value: fields::Value<'_>| field == MESSAGE_PROPERTY && is_named(value, prefix);
    let add = |out: &mut Vec<u8>| {
        added.iter().for_each(|(name, text)| fields::put_pair(out, MESSAGE_PROPERTY, name, text))
    };
    let payload = rewrite(out, message, drops, add);
    out.extend_from_slice(payload);
}

/// Builds an uncompressed batch of `messages`, with the metadata of `entry`.
pub fn batch(entry: &[u8], messages: &[u8], count: u32, schema: Option<&[u8]>) -> Vec<u8> {
    let mut out = Vec::with_capacity(messages.len() + 128);
    let drops = |field, _: fields::Value<'_>| {
        [COMPRESSION, UNCOMPRESSED_SIZE, BATCH_SIZE, SCHEMA_VERSION].contains(&field)
    };
    rewrite(&mut out, entry, drops, |out| {
        fields::put_number(out, UNCOMPRESSED_SIZE, messages.len() as u64);
        fields::put_number(out, BATCH_SIZE, count.into());
        schema.into_iter().for_each(|version| fields::put_bytes(out, SCHEMA_VERSION, version));
    });
    out.extend_from_slice(messages);
    out
}

/// Copies an entry with changed properties and schema version, and an unchanged payload.
pub fn whole(entry: &[u8], relabel: Option<Relabel<'_>>, schema: Option<&[u8]>) -> Vec<u8> {
    let mut out = Vec::with_capacity(entry.len());
    let drops = |field, value: fields::Value<'_>| {
        field == SCHEMA_VERSION
            || field == ENTRY_PROPERTY && relabel.is_some_and(|(prefix, _)| is_named(value, prefix))
    };
    let payload = rewrite(&mut out, entry, drops, |out| {
        relabel
            .iter()
            .flat_map(|(_, added)| *added)
            .for_each(|(name, text)| fields::put_pair(out, ENTRY_PROPERTY, name, text));
        schema.into_iter().for_each(|version| fields::put_bytes(out, SCHEMA_VERSION, version));
    });
    out.extend_from_slice(payload);
    out
}

/// Rewrites an entry for geo-replication to the cluster `there`. `None` if the entry lists target
/// clusters and `there` is not among them.
pub fn replicated(entry: &[u8], here: &str, there: &str) -> Option<Vec<u8>> {
    let (mut names_any, mut names_it, mut rest) = (false, false, entry);
    fields::each(take_sized(&mut rest)?, |field, value| {
        names_any |= field == REPLICATE_TO;
        names_it |= field == REPLICATE_TO && value.bytes() == Some(there.as_bytes());
        Some(())
    })?;
    (names_it || !names_any).then(|| {
        let mut out = Vec::with_capacity(entry.len() + here.len() + 4);
        let drops = |field, _: fields::Value<'_>| {
            [REPLICATED_FROM, REPLICATE_TO, TRANSACTION_LOW, TRANSACTION_HIGH].contains(&field)
        };
        let payload = rewrite(&mut out, entry, drops, |out| {
            fields::put_bytes(out, REPLICATED_FROM, here.as_bytes())
        });
        out.extend_from_slice(payload);
        out
    })
}
