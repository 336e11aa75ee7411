//! Searches names for a text, in any letter case of any script.

use std::fmt::Write;

use crate::admin::http::extract::Target;
use crate::types::{Refusal, TopicName};

/// Longer than the longest full name of a topic.
const MAX_SEARCH_BYTES: usize = 1024;

/// Keeps its buffers from one name to the next, since there may be very many names.
#[derive(Default)]
pub struct Search {
    wanted: String,
    folded: String,
    full_name: String,
}

/// Going through upper case first makes `ß` equal to `ss`, and `ς` equal to `σ`.
fn fold_case(text: &str, out: &mut String) {
    out.clear();
    if text.is_ascii() {
        out.push_str(text);
        return out.make_ascii_lowercase();
    }
    let upper = text.chars().flat_map(char::to_lowercase).flat_map(char::to_uppercase);
    // The lower case of the Turkish `İ` is an `i` with a second dot, which nobody types.
    out.extend(upper.flat_map(char::to_lowercase).filter(|letter| *letter != '\u{307}'));
}

impl Search {
    /// Reads the query's `search`. An empty search is in every name.
    pub fn of(target: &Target) -> Result<Self, Refusal> {
        let (text, mut search) = (target.query("search").unwrap_or_default(), Self::default());
        if text.len() > MAX_SEARCH_BYTES {
            let message = format!("a search may be at most {MAX_SEARCH_BYTES} bytes long");
            return Err(Refusal::malformed(message));
        }
        fold_case(text.trim(), &mut search.wanted);
        Ok(search)
    }

    pub fn is_in(&mut self, name: &str) -> bool {
        self.wanted.is_empty() || {
            fold_case(name, &mut self.folded);
            self.folded.contains(&self.wanted)
        }
    }

    /// Only a search with a slash looks at the full name. Otherwise a few letters of a namespace
    /// would match all its topics.
    pub fn is_in_topic(&mut self, topic: &TopicName) -> bool {
        if !self.wanted.contains('/') {
            return self.is_in(topic.local());
        }
        self.full_name.clear();
        write!(self.full_name, "{topic}").expect("a string takes any text");
        fold_case(&self.full_name, &mut self.folded);
        self.folded.contains(&self.wanted)
    }
}
