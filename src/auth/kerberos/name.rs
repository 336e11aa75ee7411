//! The name of a Kerberos principal.

use std::fmt;

use super::der::Value;

const MAX_COMPONENTS: usize = 16;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Name {
    pub components: Vec<String>,
    pub realm: String,
}

impl Name {
    /// Reads a realm from the field with this number, and a `PrincipalName` from the next field.
    pub fn parse(sequence: Value<'_>, number: u32) -> Option<Self> {
        let parts = sequence.field(number + 1)?.field(1)?.items()?.take(MAX_COMPONENTS + 1);
        let components: Vec<_> =
            parts.map(|part| part.text().map(String::from)).collect::<Option<_>>()?;
        let realm = sequence.field(number)?.text()?.into();
        (1..=MAX_COMPONENTS).contains(&components.len()).then_some(Self { components, realm })
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}@{}", self.components.join("/"), self.realm)
    }
}
