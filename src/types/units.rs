//! Sizes, durations and times as people type and read them.

use std::time::{Duration, SystemTime};

use super::error::quoted;

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;
pub const GIB: usize = 1 << 30;

/// Reads `4096`, `64k`, `1.5 GiB` or `10GB`. Every unit is a power of 1024, in any letter case.
pub fn parse_size(text: &str) -> Result<u64, String> {
    let bad =
        || format!("{} is not a size; write one like 4096, 64K, 512 MiB or 10G", quoted(text));
    let trimmed = text.trim();
    let digits = trimmed.find(|c: char| !c.is_ascii_digit() && c != '.' && c != '_');
    let (number, unit) = trimmed.split_at(digits.unwrap_or(trimmed.len()));
    let shift = match unit.trim_start().to_ascii_lowercase().as_str() {
        "" | "b" | "byte" | "bytes" => 0,
        "k" | "kb" | "ki" | "kib" => 10,
        "m" | "mb" | "mi" | "mib" => 20,
        "g" | "gb" | "gi" | "gib" => 30,
        "t" | "tb" | "ti" | "tib" => 40,
        _ => return Err(bad()),
    };
    let number = number.replace('_', "");
    if let Ok(whole) = number.parse::<u64>() {
        return whole.checked_mul(1 << shift).ok_or_else(bad);
    }
    let bytes = number.parse::<f64>().map_err(|_| bad())? * (1u64 << shift) as f64;
    // A fraction of a byte is a thousands separator or a missing unit, and we cannot tell which.
    if shift == 0 || bytes >= u64::MAX as f64 { Err(bad()) } else { Ok(bytes.round() as u64) }
}

/// Refuses the unit `M`, which is minutes to some programs and months to others.
pub fn check_unambiguous(duration: &str) -> Result<(), String> {
    for (at, _) in duration.match_indices('M') {
        let before = duration[..at].trim_end();
        let number = before.rsplit(|c: char| !c.is_ascii_digit() && c != '.').next().unwrap_or("");
        if !number.is_empty() && !duration[at + 1..].starts_with(char::is_alphabetic) {
            return Err(format!(
                "{} is ambiguous: M may be minutes or months; write {number}min or {number}months",
                quoted(duration)
            ));
        }
    }
    Ok(())
}

/// Reads `250us`, `1.5s`, `1h 30m`, `24H` or `7 days`. Letter case does not matter, but `M` is
/// refused.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    check_unambiguous(text)?;
    const LONGEST: Duration = Duration::from_secs(100 * 366 * 24 * 3600);
    let normal = text.trim().to_lowercase().replace(['µ', 'μ'], "u");
    humantime::parse_duration(&normal).ok().filter(|duration| *duration <= LONGEST).ok_or_else(
        || {
            format!(
                "{} is not a duration; write one with a unit, like 250us, 2s, 24h or 7d",
                quoted(text)
            )
        },
    )
}

/// Reads a limit, which is `None` for `unlimited` or the -1 that means that in Pulsar and Kafka.
pub fn parse_limit<T>(
    text: &str,
    parse: impl Fn(&str) -> Result<T, String>,
) -> Result<Option<T>, String> {
    if ["unlimited", "infinite", "forever", "-1"].contains(&text.trim().to_lowercase().as_str()) {
        return Ok(None);
    }
    parse(text).map(Some).map_err(|problem| format!("{problem}, or unlimited"))
}

/// Reads a setting that is zero for `off`.
pub fn parse_or_off(
    text: &str,
    parse: impl Fn(&str) -> Result<u64, String>,
) -> Result<u64, String> {
    if text.trim().eq_ignore_ascii_case("off") {
        Ok(0)
    } else {
        parse(text).map_err(|problem| format!("{problem}, or off"))
    }
}

/// Reads a duration in milliseconds, rounding up so that only a zero duration becomes zero.
pub fn parse_millis(text: &str) -> Result<u64, String> {
    parse_duration(text).map(|duration| duration.as_nanos().div_ceil(1_000_000) as u64)
}

/// Writes `7 days` or `90 minutes`, in the largest unit that divides the duration exactly.
pub fn format_millis(millis: u64) -> String {
    let units = [("day", 86_400_000), ("hour", 3_600_000), ("minute", 60_000), ("second", 1000)];
    let (unit, size) = units
        .into_iter()
        .find(|(_, size)| millis >= *size && millis.is_multiple_of(*size))
        .unwrap_or(("millisecond", 1));
    counted(millis / size, unit)
}

/// Reads `500`, `20k`, `1.5M` or `2G`. Every unit is a power of 1000, in any letter case.
pub fn parse_count(text: &str) -> Result<u64, String> {
    let plain = text.trim().to_lowercase().replace('_', "");
    let units = [('k', 3), ('m', 6), ('g', 9)];
    let scaled = units.iter().find_map(|(unit, zeros)| Some((plain.strip_suffix(*unit)?, *zeros)));
    // Without a unit, a dot may be a thousands separator, so it is refused.
    let digits = scaled.map_or(Some(plain.clone()), |(number, zeros)| {
        let number = number.trim_end();
        let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
        (!whole.is_empty() && fraction.len() <= zeros)
            .then(|| format!("{whole}{fraction:0<zeros$}"))
    });
    let count = digits.and_then(|digits| digits.parse().ok());
    count.ok_or_else(|| format!("{} is not a whole number, such as 500, 20k or 1M", quoted(text)))
}

pub fn parse_switch(text: &str) -> Result<bool, String> {
    match text.trim().to_lowercase().as_str() {
        "true" | "yes" | "on" | "1" => Ok(true),
        "false" | "no" | "off" | "0" => Ok(false),
        _ => Err(format!("{} is not true or false", quoted(text))),
    }
}

fn exact(amount: u128, units: &[(&str, u128)]) -> String {
    let unit = units.iter().find(|(_, size)| amount > 0 && amount.is_multiple_of(*size));
    unit.map_or_else(|| amount.to_string(), |(name, size)| format!("{}{name}", amount / size))
}

/// Writes `10G`, which reads back as the same number.
pub fn exact_size(bytes: u64) -> String {
    exact(bytes.into(), &[("T", 1 << 40), ("G", 1 << 30), ("M", 1 << 20), ("K", 1 << 10)])
}

/// Writes `90m`, which reads back as the same duration.
pub fn exact_duration(span: Duration) -> String {
    const S: u128 = 1_000_000_000;
    exact(
        span.as_nanos(),
        &[
            ("d", 86_400 * S),
            ("h", 3600 * S),
            ("m", 60 * S),
            ("s", S),
            ("ms", 1_000_000),
            ("us", 1000),
            ("ns", 1),
        ],
    )
}

pub fn exact_millis(millis: u64) -> String {
    exact_duration(Duration::from_millis(millis))
}

/// Writes a rounded duration for display, such as `840 us`, `2.5 ms` or `3.0 h`.
pub fn format_span(seconds: f64) -> String {
    let units = [("d", 86_400.0), ("h", 3600.0), ("min", 60.0), ("s", 1.0), ("ms", 1e-3)];
    let (name, size) = units.into_iter().find(|(_, size)| seconds >= *size).unwrap_or(("us", 1e-6));
    format!("{:.*} {name}", usize::from(seconds / size < 10.0 && seconds > 0.0), seconds / size)
}

/// Writes a count with its noun, such as `1 day` or `7 days`.
pub fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// Writes a size with the largest unit that keeps it at 1 or more.
pub fn format_size(bytes: u64) -> String {
    for (unit, shift) in [("TiB", 40), ("GiB", 30), ("MiB", 20), ("KiB", 10)] {
        if bytes >> shift > 0 {
            let number = format!("{:.1}", bytes as f64 / (1u64 << shift) as f64);
            return format!("{} {unit}", number.trim_end_matches(".0"));
        }
    }
    format!("{bytes} B")
}

/// RFC 3339 in UTC, with milliseconds. Later times are cut to the end of the year 9999, which is as
/// far as the format goes.
pub fn format_time(unix_ms: u64) -> String {
    const LATEST_MS: u64 = 253_402_300_799_999;
    let time = SystemTime::UNIX_EPOCH + Duration::from_millis(unix_ms.min(LATEST_MS));
    humantime::format_rfc3339_millis(time).to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_read_as_typed() {
        for text in ["10G", "10 GiB", "10gb", " 10Gi ", "10_240M", "10737418240"] {
            assert_eq!(parse_size(text), Ok(10 << 30), "{text}");
        }
        assert_eq!(parse_size("1.5k"), Ok(1536));
        for text in ["", "G", "-1K", "1,5G", "1.000", "10 furlongs", "99999999999T", "1e3"] {
            assert!(parse_size(text).is_err(), "{text}");
        }
    }

    #[test]
    fn durations_read_as_typed() {
        for text in ["24h", "24H", "1d", "1 day", "1440m", "1440MIN", "23h 60m", "0.5d 12h"] {
            assert_eq!(parse_duration(text), Ok(Duration::from_secs(86_400)), "{text}");
        }
        assert_eq!(parse_duration("250µs"), Ok(Duration::from_micros(250)));
        assert_eq!(parse_duration("0"), Ok(Duration::ZERO));
        for text in ["", "5", "-1s", "soon", "500000000000y"] {
            assert!(parse_duration(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_capital_m_is_refused_with_both_readings() {
        for text in ["6M", " 6 M ", "1y 6M", "6M2d", "5MS 6M"] {
            let problem = parse_duration(text).unwrap_err();
            assert!(problem.ends_with("minutes or months; write 6min or 6months"), "{problem}");
        }
        assert_eq!(parse_duration("6min"), Ok(Duration::from_secs(360)));
        assert_eq!(parse_duration("6 Months").unwrap().as_secs() / 86_400, 182);
    }

    #[test]
    fn sizes_print_short() {
        assert_eq!([100, 1536, 5 << 20].map(format_size), ["100 B", "1.5 KiB", "5 MiB"]);
    }
}
