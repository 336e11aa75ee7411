//! Pulsar's primitive types, as JSON. Numbers are big-endian, and times are shown as in RFC 3339.

use std::time::{Duration, SystemTime};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::json;

use crate::schema::SchemaKind;

const SECOND_NS: i128 = 1_000_000_000;
const DAY_NS: i128 = 86_400 * SECOND_NS;

/// Returns `None` if the bytes are not a value of the type.
pub(super) fn decode(kind: SchemaKind, bytes: &[u8]) -> Option<String> {
    let long = |bytes: &[u8]| bytes.try_into().ok().map(i64::from_be_bytes).map(i128::from);
    let int = |bytes: &[u8]| bytes.try_into().ok().map(i32::from_be_bytes);
    let value = match kind {
        SchemaKind::String => json!(str::from_utf8(bytes).ok()?),
        SchemaKind::Boolean => json!(u8::from_be_bytes(bytes.try_into().ok()?) != 0),
        SchemaKind::Int8 => json!(i8::from_be_bytes(bytes.try_into().ok()?)),
        SchemaKind::Int16 => json!(i16::from_be_bytes(bytes.try_into().ok()?)),
        SchemaKind::Int32 => json!(int(bytes)?),
        SchemaKind::Int64 => json!(long(bytes)? as i64),
        // A JSON value would widen the number, and so add digits to it.
        SchemaKind::Float => {
            return serde_json::to_string(&f32::from_be_bytes(bytes.try_into().ok()?)).ok();
        }
        SchemaKind::Double => json!(f64::from_be_bytes(bytes.try_into().ok()?)),
        SchemaKind::Date | SchemaKind::Time | SchemaKind::Timestamp => {
            json!(date_time(long(bytes)? * 1_000_000)? + "Z")
        }
        SchemaKind::Instant => {
            let (seconds, nanos) = bytes.split_at_checked(8)?;
            json!(date_time(long(seconds)? * SECOND_NS + i128::from(int(nanos)?))? + "Z")
        }
        SchemaKind::LocalDate => json!(date_time(long(bytes)? * DAY_NS)?.split_once('T')?.0),
        SchemaKind::LocalTime => {
            let nanos = long(bytes).filter(|nanos| (0..DAY_NS).contains(nanos))?;
            json!(date_time(nanos)?.split_once('T')?.1)
        }
        SchemaKind::LocalDateTime => {
            let (days, nanos) = bytes.split_at_checked(8)?;
            json!(date_time(long(days)? * DAY_NS + long(nanos)?)?)
        }
        _ => json!(BASE64_STANDARD.encode(bytes)),
    };
    Some(value.to_string())
}

/// Writes `1969-07-20T20:17:40.5`, for a time in the years 0 to 9999.
fn date_time(unix_ns: i128) -> Option<String> {
    // humantime knows no time before 1970, but the calendar repeats every 400 years.
    const CYCLE_NS: i128 = 146_097 * DAY_NS;
    let (cycles, within_ns) = (unix_ns.div_euclid(CYCLE_NS), unix_ns.rem_euclid(CYCLE_NS));
    let within = Duration::new((within_ns / SECOND_NS) as u64, (within_ns % SECOND_NS) as u32);
    let text = humantime::format_rfc3339_nanos(SystemTime::UNIX_EPOCH + within).to_string();
    let (year, rest) = text.trim_end_matches('Z').split_at(4);
    let year = year.parse::<i128>().ok()? + 400 * cycles;
    let rest = rest.trim_end_matches('0').trim_end_matches('.');
    (0..=9999).contains(&year).then(|| format!("{year:04}{rest}"))
}
