//! A namespace's Kafka ACLs, quotas and group settings, in the form that `export` and `apply` use.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::str::FromStr;

use super::acls::{Acl, Operation, Resource, Rule};
use super::{GroupRecord, Quota};
use crate::catalog::Snapshot;
use crate::catalog::store::Writes;
use crate::coordinator::GroupId;
use crate::types::error::quoted;
use crate::types::{NamespaceName, Refusal};

const NO_GROUP: &str = "read no group";
const PREFIX: &str = "-prefix";

/// An ACL that is not a grant, written like `read group-prefix billing-`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum AclLine {
    Rule(Rule),
    /// The role is confined to its groups, and has none left.
    NoGroup,
}

impl fmt::Display for AclLine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self::Rule(Rule { resource, name, is_prefix, operation }) = self else {
            return f.write_str(NO_GROUP);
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
        match rule() {
            _ if text == NO_GROUP => Ok(Self::NoGroup),
            Some(rule) if rule.is_grant() => Err(format!("{} belongs under grants", quoted(text))),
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
            let mut record = record.clone();
            record.prune(namespace, role, now);
            let has_none = record.has_named_groups && !record.acls.iter().any(Rule::stands_alone);
            let lines = record.acls.into_iter().map(AclLine::Rule);
            setup
                .acls
                .insert(role.clone(), lines.chain(has_none.then_some(AclLine::NoGroup)).collect());
            setup.quotas.insert(role.clone(), record.quotas);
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
            let (mut rules, mut has_no_group) = (Vec::new(), false);
            for line in self.acls.get(role).into_iter().flatten() {
                match line {
                    AclLine::Rule(rule) => rules.push(rule.clone()),
                    AclLine::NoGroup => has_no_group = true,
                }
            }
            let emptied = next.edit_role(namespace, role, |record| {
                for quota in Quota::ALL {
                    let rate = self.quotas.get(role).and_then(|rates| rates.get(&quota));
                    record.set_quota(quota, rate.copied());
                }
                (record.acls, record.has_named_groups) = (BTreeSet::new(), has_no_group);
                Ok(())
            })?;
            write(next, emptied);
            rules.sort_by_key(|rule| !rule.stands_alone());
            for rule in rules {
                let writes = Acl { rule, role: role.clone() }.plan_create(namespace, next)?;
                write(next, writes);
            }
        }
        let groups = had.groups(namespace).map(|(name, _)| name);
        for name in BTreeSet::from_iter(groups.chain(self.groups.keys())) {
            let writes = next.edit_group(&GroupId::new(namespace, name), |record| {
                record.settings = self.groups.get(name).cloned().unwrap_or_default();
                Ok(())
            })?;
            write(next, writes);
        }
        // A role's record has been written once for each of its ACLs, and only the last version counts.
        Ok(BTreeMap::from_iter(all).into_iter().collect())
    }
}
