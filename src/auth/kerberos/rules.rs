//! Maps Kerberos principals to roles, by rules in the form of Kafka's
//! `sasl.kerberos.principal.to.local.rules`, which extends MIT's `auth_to_local`.

use std::fmt;
use std::str::FromStr;
use std::sync::LazyLock;

use regex::bytes::{Captures, Regex, RegexBuilder};

use super::name::Name;
use crate::types::error::quoted;

const MAX_RULES: usize = 100;
const MAX_PATTERN_BYTES: usize = 1 << 20;

fn compile(pattern: &str) -> Result<Regex, String> {
    // Java takes what is between \Q and \E literally.
    let mut parts = pattern.split(r"\Q");
    let mut plain = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        let (literal, rest) = part.split_once(r"\E").unwrap_or((part, ""));
        plain.extend([&regex::escape(literal), rest]);
    }
    let built = RegexBuilder::new(&plain).unicode(false).size_limit(MAX_PATTERN_BYTES).build();
    built.map_err(|_| format!("{} is not a regular expression that can be used", quoted(pattern)))
}

/// One rule, and the separator that follows it.
static RULE: LazyLock<Regex> = LazyLock::new(|| {
    let rule = r"RULE:\[(?<count>\d+):(?<format>[^\]]*)\](?:\((?<filter>.*?)\))?(?:s/(?<from>[^/]*)/(?<to>[^/]*)/(?<all>g)?)?/?(?<case>[LU])?";
    compile(&format!(r"^(?:DEFAULT|{rule})(?:[,\s]+(?<next>RULE:|DEFAULT)|[,\s]*$)"))
        .expect("it is valid")
});
static PARAMETER: LazyLock<Regex> = LazyLock::new(|| compile(r"\$(\d*)").expect("it is valid"));

fn index_in(parameter: &Captures<'_>) -> Option<usize> {
    str::from_utf8(&parameter[1]).ok()?.parse().ok()
}

#[derive(Clone, Debug)]
enum Rule {
    /// Maps a principal of the broker's own realm to its first component.
    Default,
    Rewrite(Rewrite),
}

#[derive(Clone, Debug)]
struct Rewrite {
    components: usize,
    /// `$0` stands for the realm, and `$1` for the first component.
    format: String,
    filter: Option<Regex>,
    substitution: Option<(Regex, Vec<u8>)>,
    replaces_all: bool,
    change_case: Option<fn(&str) -> String>,
}

impl Rewrite {
    fn parse(rule: &Captures<'_>) -> Result<Self, String> {
        let part = |name| rule.name(name).and_then(|found| str::from_utf8(found.as_bytes()).ok());
        let components = part("count").and_then(|count| count.parse().ok()).unwrap_or(0);
        let format = part("format").unwrap_or_default();
        let is_known = |one: Captures<'_>| index_in(&one).is_some_and(|index| index <= components);
        if components == 0 || !PARAMETER.captures_iter(format.as_bytes()).all(is_known) {
            return Err(format!("{} names a component that its rule lacks", quoted(format)));
        }
        let substitution = part("from").map(compile).transpose()?;
        let to = part("to").unwrap_or_default().as_bytes();
        let groups = substitution.as_ref().map_or(0, Regex::captures_len);
        if !PARAMETER
            .captures_iter(to)
            .all(|one| index_in(&one).is_some_and(|index| index < groups))
        {
            return Err("a rule's replacement names a group that its pattern lacks".into());
        }
        // Without braces, the regex crate would read `$1_app` as one name.
        let to = PARAMETER.replace_all(to, &b"$${$1}"[..]).into_owned();
        let whole = |filter| compile(filter).and_then(|_| compile(&format!("^(?:{filter})$")));
        Ok(Self {
            components,
            format: format.into(),
            filter: part("filter").map(whole).transpose()?,
            substitution: substitution.map(|from| (from, to)),
            replaces_all: part("all").is_some(),
            change_case: part("case")
                .map(|case| if case == "L" { str::to_lowercase } else { str::to_uppercase }),
        })
    }

    fn apply(&self, name: &Name) -> Option<String> {
        if name.components.len() != self.components {
            return None;
        }
        let base = PARAMETER.replace_all(self.format.as_bytes(), |one: &Captures<'_>| {
            let index = index_in(one).and_then(|index| index.checked_sub(1));
            index.map_or(&name.realm, |index| &name.components[index]).clone()
        });
        if self.filter.as_ref().is_some_and(|filter| !filter.is_match(&base)) {
            return None;
        }
        let role = match &self.substitution {
            Some((from, to)) => from.replacen(&base, usize::from(!self.replaces_all), to).to_vec(),
            None => base.to_vec(),
        };
        let role = String::from_utf8(role).ok()?;
        Some(self.change_case.map_or_else(|| role.clone(), |change| change(&role)))
    }
}

#[derive(Clone, Debug)]
pub struct Rules {
    text: String,
    rules: Vec<Rule>,
}

impl Default for Rules {
    fn default() -> Self {
        Self { text: "DEFAULT".into(), rules: vec![Rule::Default] }
    }
}

impl FromStr for Rules {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (mut rest, mut rules) = (text.trim(), Vec::new());
        while rules.len() < MAX_RULES {
            let rule = RULE.captures(rest.as_bytes()).ok_or_else(|| {
                format!("{} does not start with DEFAULT, or with a rule such as RULE:[1:$1@$0](.*@CORP)s/@.*//", quoted(rest))
            })?;
            rules.push(match rule.name("count") {
                Some(_) => Rule::Rewrite(Rewrite::parse(&rule)?),
                None => Rule::Default,
            });
            match rule.name("next") {
                Some(next) => rest = &rest[next.start()..],
                None => return Ok(Self { text: text.trim().into(), rules }),
            }
        }
        Err(format!("there are over {MAX_RULES} rules"))
    }
}

impl fmt::Display for Rules {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

impl Rules {
    /// The role that the first matching rule gives.
    pub fn role_of(&self, name: &Name, own_realm: &str) -> Option<String> {
        // A separator inside a component could make a rule take the principal for another.
        if name.components.iter().chain([&name.realm]).any(|part| part.contains(['@', '/'])) {
            return None;
        }
        self.rules.iter().find_map(|rule| match rule {
            Rule::Default => name.components.first().filter(|_| name.realm == own_realm).cloned(),
            Rule::Rewrite(rewrite) => rewrite.apply(name),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn role(rules: &str, principal: &str) -> Option<String> {
        let (name, realm) = principal.rsplit_once('@').unwrap();
        let name =
            Name { components: name.split('/').map(String::from).collect(), realm: realm.into() };
        rules.parse::<Rules>().unwrap().role_of(&name, "OWN")
    }

    #[test]
    fn the_first_rule_that_matches_gives_the_role() {
        let two = r"RULE:[2:$1/$2@$0](etl/h\d{1,2}@FAR)s/(.*)@.*/$1_far/, RULE:[1:$1@$0](.*@(FAR|NEAR))s/@.*///L,DEFAULT";
        for (rules, principal, expected) in [
            ("DEFAULT", "alice@OWN", Some("alice")),
            ("DEFAULT", "kafka/host@OWN", Some("kafka")),
            ("DEFAULT", "alice@FAR", None),
            (two, "etl/h12@FAR", Some("etl/h12_far")),
            (two, "etl/h123@FAR", None),
            (two, "Alice@NEAR", Some("alice")),
            (two, "alice@FARTHER", None),
            (two, "alice@OWN", Some("alice")),
            (two, "admin@x@FAR", None),
            ("RULE:[1:$1]s/a/o/g/U", "banana@X", Some("BONONO")),
            (r"RULE:[1:$1@$0](.*@\QA.B\E$)s/@\QA.B\E$//", "bo@A.B", Some("bo")),
            (r"RULE:[1:$1@$0](.*@\QA.B\E$)", "bo@AxB", None),
            ("RULE:[1:$1]s/a/o/", "banana@X", Some("bonana")),
            ("RULE:[1:$1@$0]\nRULE:[2:$2]", "a/b@X", Some("b")),
        ] {
            assert_eq!(role(rules, principal).as_deref(), expected, "{rules} {principal}");
        }
    }

    #[test]
    fn a_rule_that_could_not_be_applied_is_refused() {
        for bad in [
            "",
            "default",
            "DEFAULT,x",
            "RULE:[1:$2]",
            "RULE:[1:$1]([)",
            "RULE:[1:$1]s/a/$1/",
            "RULE:[1:$1](a)|(b)",
        ] {
            assert!(bad.parse::<Rules>().is_err(), "{bad}");
        }
    }
}
