//! A namespace's Kafka ACLs, quotas and group settings, in the form that `export` and `apply` use.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::str::FromStr;

use super::acls::{Operation, Resource, Rule};
use super::{GroupRecord, Quota};
use crate::catalog::Snapshot;
use crate::catalog::store::Writes;
use crate::coordinator::GroupId;
use crate::types::error::quoted;
use crate::types::{NamespaceName, Refusal};

const NONE_LEFT: [(&str, Resource); 2] =
    [("read no group", Resource::Group), ("write no transactional-id", Resource::TransactionalId)];
const PREFIX: &str = "-prefix";

/// An ACL that is not a grant, written like `read group-prefix billing-`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum AclLine {
    Rule(Rule),
    /// The role is confined to its groups or its transactional ids, and has none left.
    NoneLeft(Resource),
}

impl fmt::Display for AclLine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Rule { resource, name, is_prefix, operation } = match self {
            Self::Rule(rule) => rule,
            Self::NoneLeft(kind) => {
                return f.write_str(NONE_LEFT[usize::from(*kind != Resource::Group)].0);
            }
        };
        let words = [serde_json::json!(operation), serde_json::json!(resource)];
        let [operation, resource] = words.each_ref().map(|word| word.as_str().unwrap_or_default());
        write!(f, "{operation} {resource}{} {name}", if *is_prefix { PREFIX } else { "" })
    }
}

impl FromStr for AclLine {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let rule = || {
            let (operation, rest) = text.split_once(' ')?;
            let (resource, name) = rest.trim_start().split_once(' ')?;
            let (operation, resource) = (operation.to_lowercase(), resource.to_lowercase());
            Some(Rule {
                operation: serde_json::from_value::<Operation>(operation.into()).ok()?,
                resource: serde_json::from_value::<Resource>(
                    resource.trim_end_matches(PREFIX).into(),
                )
                .ok()?,
                is_prefix: resource.ends_with(PREFIX),
                name: name.trim_start().into(),
            })
        };
        if let Some((_, kind)) = NONE_LEFT.into_iter().find(|(line, _)| *line == text) {
            return Ok(Self::NoneLeft(kind));
        }
        match rule() {
            Some(rule) if rule.is_namespace_grant() => {
                Err(format!("{} belongs under grants", quoted(text)))
            }
            Some(rule) => Ok(Self::Rule(rule)),
            None => Err(format!("{} is not an ACL like \"read group NAME\"", quoted(text))),
        }
    }
}

/// Each map is by role or by group, and has no empty value.
#[derive(Clone, Debug, Default)]
pub struct KafkaSetup {
    pub acls: BTreeMap<String, BTreeSet<AclLine>>,
    pub quotas: BTreeMap<String, BTreeMap<Quota, u64>>,
    pub groups: BTreeMap<String, BTreeMap<String, String>>,
}

impl KafkaSetup {
    pub fn of(namespace: &NamespaceName, now: &Snapshot) -> Self {
        let mut setup = Self::default();
        for (role, record) in now.kafka.roles(namespace) {
            let has_none = |kind: &Resource| {
                !record.acls.iter().any(|rule| rule.confines() && rule.resource == *kind)
            };
            let none_left = record.confined.iter().copied().filter(has_none).map(AclLine::NoneLeft);
            let lines = record.acls.iter().cloned().map(AclLine::Rule).chain(none_left);
            setup.acls.insert(role.clone(), lines.collect());
            setup.quotas.insert(role.clone(), record.quotas.clone());
        }
        let groups = now.kafka.groups(namespace).filter(|(_, record)| !record.settings.is_empty());
        setup.groups.extend(groups.map(|(name, record)| (name.clone(), record.settings.clone())));
        setup.acls.retain(|_, lines| !lines.is_empty());
        setup.quotas.retain(|_, quotas| !quotas.is_empty());
        setup
    }

    /// Checks a group's settings, and returns them as they are stored.
    pub fn group_settings(
        given: BTreeMap<String, String>,
    ) -> Result<BTreeMap<String, String>, Refusal> {
        let mut record = GroupRecord::NONE;
        record.configure(given.into_iter().map(|(name, value)| (name, Some(value))).collect())?;
        Ok(record.settings)
    }

    /// Replaces what the namespace has, and changes `next` to match.
    pub fn plan(&self, namespace: &NamespaceName, next: &mut Snapshot) -> Result<Writes, Refusal> {
        let (mut all, had) = (Writes::new(), next.kafka.clone());
        let mut write = |next: &mut Snapshot, writes: Writes| {
            next.apply_plan(&writes, &mut Vec::new());
            all.extend(writes);
        };
        let roles = had.roles(namespace).map(|(role, _)| role);
        for role in BTreeSet::from_iter(roles.chain(self.acls.keys()).chain(self.quotas.keys())) {
            let writes = next.edit_role(namespace, role, |record| {
                for quota in Quota::ALL {
                    let rate = self.quotas.get(role).and_then(|rates| rates.get(&quota));
                    record.set_quota(quota, rate.copied());
                }
                (record.acls, record.confined) = Default::default();
                for line in self.acls.get(role).into_iter().flatten() {
                    match line {
                        AclLine::Rule(rule) => record.add_acl(rule.clone())?,
                        AclLine::NoneLeft(kind) => _ = record.confined.insert(*kind),
                    }
                }
                Ok(())
            })?;
            write(next, writes);
        }
        let groups = had.groups(namespace).map(|(name, _)| name);
        for name in BTreeSet::from_iter(groups.chain(self.groups.keys())) {
            let writes = next.edit_group(&GroupId::new(namespace, name), |record| {
                record.settings = self.groups.get(name).cloned().unwrap_or_default();
                Ok(())
            })?;
            write(next, writes);
        }
        Ok(all)
    }
}
