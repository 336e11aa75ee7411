//! The regular expressions that clients send, in Java's dialect, to choose among names.

use regex::{Regex, RegexBuilder};

use crate::types::units::KIB;

const MAX_PATTERN_BYTES: usize = KIB;
pub const MAX_COMPILED_BYTES: usize = 64 * KIB;

/// Compiles a pattern that must match a whole name. Matching must take time linear in the name, so look-around and
/// back-references are refused.
pub fn compile(pattern: &str) -> Option<Regex> {
    if pattern.len() > MAX_PATTERN_BYTES {
        return None;
    }
    let whole = format!("^(?:{})$", from_java(pattern));
    RegexBuilder::new(&whole).size_limit(MAX_COMPILED_BYTES).build().ok()
}

/// Translates what is specific to Java's regex dialect: ASCII-only classes, and quoted text.
fn from_java(mut pattern: &str) -> String {
    let mut out = String::new();
    while let Some((plain, escaped)) = pattern.split_once('\\') {
        out += plain;
        let (code, rest) = escaped.split_at(escaped.ceil_char_boundary(1));
        pattern = rest;
        match code {
            "d" => out += "[[:digit:]]",
            "D" => out += "[[:^digit:]]",
            "w" => out += "[[:word:]]",
            "W" => out += "[[:^word:]]",
            "s" => out += "[[:space:]]",
            "S" => out += "[[:^space:]]",
            "<" | ">" => out += code,
            "Q" => {
                let literal;
                (literal, pattern) = rest.split_once("\\E").unwrap_or((rest, ""));
                out += &regex::escape(literal);
            }
            _ => out.extend(["\\", code]),
        }
    }
    out + pattern
}
