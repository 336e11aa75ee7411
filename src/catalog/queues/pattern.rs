//! The regular expressions by which RabbitMQ's policies and management calls choose among names.

use regex::bytes::{Regex, RegexBuilder};

use crate::types::Refusal;

const MAX_PATTERN_BYTES: usize = 4 << 10;
const MAX_COMPILED_BYTES: usize = 256 << 10;

/// It may match any part of a name. As in RabbitMQ, it works on bytes, and its classes are ASCII.
#[derive(Clone, Debug)]
pub struct Pattern {
    wanted: Regex,
    excluded: Option<Regex>,
}

fn compile(pattern: &str) -> Option<Regex> {
    RegexBuilder::new(pattern).unicode(false).size_limit(MAX_COMPILED_BYTES).build().ok()
}

impl Pattern {
    /// Matching must take time linear in the name, so the only look-around is a leading `^(?!...)`.
    pub fn new(pattern: &str) -> Result<Self, Refusal> {
        let build = || match pattern.strip_prefix("^(?!") {
            None => Some(Self { wanted: compile(pattern)?, excluded: None }),
            Some(rest) => {
                let (excluded, rest) =
                    rest.split_once(')').filter(|(_, rest)| !rest.contains('|'))?;
                let excluded = Some(compile(&format!("^(?:{excluded})"))?);
                Some(Self { wanted: compile(&format!("^(?:{rest})"))?, excluded })
            }
        };
        (pattern.len() <= MAX_PATTERN_BYTES).then(build).flatten().ok_or_else(|| {
            Refusal::bad_setting(
                "the pattern is malformed or too large, or needs look-around or back-references",
            )
        })
    }

    pub fn matches(&self, name: &str) -> bool {
        let is_match = |regex: &Regex| regex.is_match(name.as_bytes());
        is_match(&self.wanted) && !self.excluded.as_ref().is_some_and(is_match)
    }
}

#[test]
fn the_usual_patterns_of_policies_match_as_in_rabbitmq() {
    for (pattern, matching, other) in [
        (r"^q\d+$", "q12", "q1x"),
        (r"(?i)\w-B", "xa-by", "-b"),
        (r"^(?!amq\.).*", "my.amq.q", "amq.gen-1"),
        (r"^(?!a|b)\w", "c", "b"),
        ("é$", "café", "cafe"),
    ] {
        let compiled = Pattern::new(pattern).unwrap();
        assert!(compiled.matches(matching) && !compiled.matches(other), "{pattern}");
    }
    for refused in [r"^(?!a)b|c", r"a(?!b)", r"(a)\1", "("] {
        assert!(Pattern::new(refused).is_err(), "{refused}");
    }
}
