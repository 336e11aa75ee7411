//! Tables over many topics or connections, which the admin API returns a page at a time.

use serde_json::Value;

use super::http::{Api, segment};
use crate::cli::Failure;
use crate::cli::output::{printable, table};

/// The most rows that the broker returns for one call.
const PAGE_ROWS: u64 = 1000;

/// A listing in the admin API.
pub struct Listing {
    path: &'static str,
    /// The fields of an answer that hold its rows, and the number of rows on all pages.
    fields: (&'static str, &'static str),
}

pub const OVERVIEW: Listing = Listing { path: "overview", fields: ("rows", "matched") };
pub const CONNECTIONS: Listing = Listing { path: "connections", fields: ("connections", "total") };

impl Listing {
    /// Reads up to `most` rows, and returns them with the number of all rows that match. A
    /// parameter without a value is left out of the query.
    pub(super) fn read(
        &self,
        api: &Api,
        parameters: &[(&str, Option<String>)],
        most: u64,
    ) -> Result<(Vec<Value>, u64), Failure> {
        let given = parameters
            .iter()
            .filter_map(|(name, value)| Some(format!("&{name}={}", segment(value.as_ref()?))));
        let (query, mut rows) = (String::from_iter(given), Vec::new());
        loop {
            let (skip, count) = (rows.len(), (most - rows.len() as u64).min(PAGE_ROWS));
            let answer = api.get(&format!("{}?skip={skip}&count={count}{query}", self.path))?;
            let page = answer[self.fields.0].as_array().ok_or_else(|| api.not_a_broker())?;
            let total = answer[self.fields.1].as_u64().unwrap_or(0);
            rows.extend(page.iter().cloned());
            if page.is_empty() || rows.len() as u64 >= total.min(most) {
                return Ok((rows, total));
            }
        }
    }
}

/// A field as the text of a cell, which is `-` if the field is missing or empty.
pub fn cell(value: &Value) -> String {
    match value {
        Value::Null => "-".into(),
        Value::String(text) if text.is_empty() => "-".into(),
        Value::String(text) => printable(text),
        other => other.to_string(),
    }
}

/// A table with these headings, or no text if there are no rows.
pub fn table_of<const N: usize>(
    headings: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
) -> String {
    let rows = Vec::from_iter([headings.map(String::from)].into_iter().chain(rows).map(Vec::from));
    if rows.len() > 1 { table(&rows) } else { String::new() }
}

/// A topic's name in the shortest form that means the same topic in any command.
pub fn short_name(topic: &Value) -> String {
    let name = cell(topic);
    let short =
        name.strip_prefix("persistent://public/default/").or(name.strip_prefix("persistent://"));
    short.unwrap_or(&name).into()
}
