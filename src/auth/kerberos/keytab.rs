//! Reads a keytab, in the format that MIT's `ktadd` and Active Directory's `ktpass` write.

use bytes::Buf;

use super::key::{Key, SUPPORTED_TYPES};
use super::name::Name;

const VERSION: [u8; 2] = [5, 2];
const MAX_KEYS: usize = 1000;

/// Returns the keys of the supported types, of which there is at least one.
pub fn parse(bytes: &[u8]) -> Result<Vec<(Name, Key)>, String> {
    let bad = || "it is not a whole keytab; write one with kadmin's ktadd".to_owned();
    let mut rest = bytes.strip_prefix(&VERSION).ok_or_else(bad)?;
    let mut keys = Vec::new();
    while !rest.is_empty() {
        // A negative size marks the space of a removed entry, and zero marks the end.
        let size = rest.try_get_i32().map_err(|_| bad())?;
        let entry = rest.split_off(..size.unsigned_abs() as usize).ok_or_else(bad)?;
        match size {
            0 => break,
            ..0 => {}
            1.. => keys.extend(parse_entry(entry).ok_or_else(bad)?),
        }
    }
    match keys.len() {
        0 => Err(format!("it holds no key of type {SUPPORTED_TYPES}")),
        1..=MAX_KEYS => Ok(keys),
        _ => Err(format!("it holds over {MAX_KEYS} keys; keep only the broker's own")),
    }
}

fn counted<'a>(rest: &mut &'a [u8]) -> Option<&'a [u8]> {
    let size_bytes = rest.try_get_u16().ok()?;
    rest.split_off(..size_bytes.into())
}

/// The inner value is `None` for a key of an unsupported type.
fn parse_entry(mut rest: &[u8]) -> Option<Option<(Name, Key)>> {
    let count = rest.try_get_u16().ok()?;
    let mut text = || String::from_utf8(counted(&mut rest)?.into()).ok();
    let realm = text()?;
    let components = (0..count).map(|_| text()).collect::<Option<_>>()?;
    // The name's type, the entry's time and the key's version are not needed.
    rest.split_off(..4 + 4 + 1)?;
    let encryption_type = rest.try_get_u16().ok()?;
    let key = Key::new(encryption_type.into(), counted(&mut rest)?);
    Some(key.map(|key| (Name { components, realm }, key)))
}
