//! Kafka's ACLs, as far as they can be enforced exactly. All of them allow something, from any host.
//!
//! READ and WRITE on a topic that exists are the grants `consume` and `produce`, and the topic `*` is the namespace. Every
//! other ACL is a rule in its role's record. READ on a group confines the role to the groups that it names, and reserves
//! those for the roles that name them. WRITE does the same for transactional ids.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::RoleRecord;
use crate::auth::Principal;
use crate::catalog::store::Writes;
use crate::catalog::{Change, Grant, Grants, Right, Scope, Snapshot};
use crate::types::error::quoted;
use crate::types::name::check_label;
use crate::types::{ErrorCode, NamespaceName, Refusal, TopicName};

const WILDCARD: &str = "*";
/// The limit for one role in one namespace, apart from its grants.
const MAX_RULES: usize = 1000;

pub const USE_GROUP: (Resource, Operation) = (Resource::Group, Operation::Read);
pub const USE_TRANSACTIONAL_ID: (Resource, Operation) =
    (Resource::TransactionalId, Operation::Write);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Resource {
    Topic,
    Group,
    Cluster,
    TransactionalId,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Operation {
    Read,
    Write,
    Create,
    Describe,
    DescribeConfigs,
    IdempotentWrite,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Rule {
    pub resource: Resource,
    pub name: String,
    pub is_prefix: bool,
    pub operation: Operation,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Acl {
    pub rule: Rule,
    pub role: String,
}

impl Rule {
    pub fn covers(&self, name: &str) -> bool {
        if self.is_prefix {
            name.starts_with(&self.name)
        } else {
            self.name == WILDCARD || self.name == name
        }
    }

    fn uses_topic(&self) -> bool {
        self.resource == Resource::Topic
            && matches!(self.operation, Operation::Read | Operation::Write)
    }

    /// Whether the rule is for all topics, and so can only be stored as a grant on the namespace.
    pub(super) fn is_namespace_grant(&self) -> bool {
        self.uses_topic() && !self.is_prefix && self.name == WILDCARD
    }

    /// Whether the rule confines its role to the resources of this kind that its rules name.
    pub(super) fn confines(&self) -> bool {
        use {Operation::*, Resource::*};
        matches!((self.resource, self.operation), (Group, Read) | (TransactionalId, Write))
    }

    /// As in Kafka, whoever may read or write a resource may describe it.
    fn allows(&self, resource: Resource, operation: Operation) -> bool {
        use Operation::*;
        self.resource == resource
            && (self.operation == operation
                || (operation == Describe && matches!(self.operation, Read | Write)))
    }

    fn check(&self) -> Result<(), Refusal> {
        use {Operation::*, Resource::*};
        match (self.resource, self.operation) {
            (Topic, Read | Write | Create | Describe | DescribeConfigs)
            | (Group, Read | Describe)
            | (TransactionalId, Write | Describe)
            | (Cluster, IdempotentWrite) => check_label("resource", &self.name),
            _ => Err(Refusal::bad_setting(
                "this operation cannot be allowed on this resource; the manual's page on Kafka lists the ACLs that are supported",
            )),
        }
    }
}

impl Acl {
    /// Where the ACL is stored as a grant, and what the role has there now. Returns `None` if the ACL is not a grant.
    fn as_grant(&self, namespace: &NamespaceName, now: &Snapshot) -> Option<(Scope, Grant)> {
        let Self { rule, role } = self;
        let own = |grants: &Grants| grants.get(role).copied().unwrap_or_default();
        if rule.is_namespace_grant() {
            let grant = own(&now.namespace(namespace).ok()?.grants);
            return Some((Scope::Namespace(namespace.clone()), grant));
        }
        if !rule.uses_topic() || rule.is_prefix {
            return None;
        }
        let name = TopicName::new(true, namespace.clone(), &rule.name).ok()?;
        let rules = now.kafka.role(namespace, role).into_iter().flat_map(|record| &record.acls);
        let earlier = grant_of(rules.filter(|own| !own.is_prefix && own.name == rule.name));
        let grant = own(&now.topic(&name).ok()?.grants).with(earlier);
        Some((Scope::Topic(name), grant))
    }

    /// Plans to create the ACL, or to delete it.
    pub(super) fn plan(
        self,
        namespace: &NamespaceName,
        is_on: bool,
        now: &Snapshot,
    ) -> Result<Writes, Refusal> {
        if let Some((scope, old)) = self.as_grant(namespace, now) {
            let grant = match self.rule.operation {
                Operation::Read => Grant { consume: is_on, ..old },
                _ => Grant { produce: is_on, ..old },
            };
            return Change::SetGrant(scope, self.role, grant).plan(now);
        }
        now.edit_role(namespace, &self.role, |record| {
            if is_on {
                return record.add_acl(self.rule);
            }
            record.acls.remove(&self.rule);
            record.release_if_unused(namespace, &self.role, now);
            Ok(())
        })
    }
}

fn grant_of<'a>(rules: impl Iterator<Item = &'a Rule>) -> Grant {
    rules.fold(Grant::default(), |grant, rule| {
        grant.with(Grant {
            produce: rule.allows(Resource::Topic, Operation::Write),
            consume: rule.allows(Resource::Topic, Operation::Read),
        })
    })
}

impl RoleRecord {
    pub(super) fn add_acl(&mut self, rule: Rule) -> Result<(), Refusal> {
        rule.check()?;
        self.confined.extend(rule.confines().then_some(rule.resource));
        self.acls.insert(rule);
        if self.acls.len() > MAX_RULES {
            let message = format!("a role may have {MAX_RULES} ACLs that are not grants");
            return Err(Refusal::new(ErrorCode::LimitExceeded, message));
        }
        Ok(())
    }

    /// A role stays confined until it has neither an ACL nor a grant, so that deleting an ACL never widens its rights.
    fn release_if_unused(&mut self, namespace: &NamespaceName, role: &str, now: &Snapshot) {
        if !self.confined.is_empty() && self.acls.is_empty() {
            let of_topics = now.topics(namespace).map(|(_, topic)| &topic.grants);
            let mut all = of_topics.chain(now.namespace(namespace).map(|own| &own.grants));
            if !all.any(|grants| grants.contains_key(role)) {
                self.confined.clear();
            }
        }
    }

    /// The ACLs that keep other roles from groups or transactional ids. One for all names does not.
    pub(super) fn reservations(&self) -> impl Iterator<Item = &Rule> {
        self.acls.iter().filter(|rule| rule.confines() && rule.name != WILDCARD)
    }

    /// What the role's ACLs allow on a topic in every protocol, beside its grants.
    pub fn grant_on(&self, topic: &TopicName) -> Grant {
        let covering = self.acls.iter().filter(|rule| rule.covers(topic.local()));
        if topic.is_persistent() { grant_of(covering) } else { Grant::default() }
    }

    /// A `name` of `None` asks about any resource of the kind.
    pub(in crate::catalog) fn allows(
        &self,
        resource: Resource,
        operation: Operation,
        name: Option<&str>,
    ) -> bool {
        self.acls.iter().any(|rule| {
            rule.allows(resource, operation) && name.is_none_or(|name| rule.covers(name))
        })
    }
}

impl Snapshot {
    pub fn acls(&self, namespace: &NamespaceName) -> Result<BTreeSet<Acl>, Refusal> {
        let topics = self
            .topics(namespace)
            .filter(|(name, _)| name.is_persistent())
            .map(|(name, topic)| (name.local(), &topic.grants));
        let mut all = BTreeSet::new();
        for (name, grants) in topics.chain([(WILDCARD, &self.namespace(namespace)?.grants)]) {
            for (role, grant) in grants {
                for operation in [
                    grant.consume.then_some(Operation::Read),
                    grant.produce.then_some(Operation::Write),
                ]
                .into_iter()
                .flatten()
                {
                    let rule = Rule {
                        resource: Resource::Topic,
                        name: name.into(),
                        is_prefix: false,
                        operation,
                    };
                    all.insert(Acl { rule, role: role.clone() });
                }
            }
        }
        for (role, record) in self.kafka.roles(namespace) {
            let own = record.acls.iter().map(|rule| Acl { rule: rule.clone(), role: role.clone() });
            all.extend(own);
        }
        Ok(all)
    }

    /// Adds to the writes that set a role's grant those that its ACLs need. The grant on a topic replaces the ACLs that
    /// were given for that name before the topic existed.
    pub(in crate::catalog) fn plan_acls_after_grant(
        &self,
        namespace: &NamespaceName,
        topic: Option<&TopicName>,
        role: &str,
        mut writes: Writes,
    ) -> Result<Writes, Refusal> {
        if self.kafka.role(namespace, role).is_some() {
            let mut next = self.clone();
            next.apply_plan(&writes, &mut Vec::new());
            let local = topic.filter(|name| name.is_persistent()).map(TopicName::local);
            writes.extend(self.edit_role(namespace, role, |record| {
                record.acls.retain(|rule| {
                    !rule.uses_topic() || rule.is_prefix || Some(&*rule.name) != local
                });
                record.release_if_unused(namespace, role, &next);
                Ok(())
            })?);
        }
        Ok(writes)
    }

    /// Whether an ACL that is not a grant allows this. A `name` of `None` asks about any resource of the kind.
    pub fn has_acl(
        &self,
        who: &Principal,
        namespace: &NamespaceName,
        (resource, operation): (Resource, Operation),
        name: Option<&str>,
    ) -> bool {
        let record = self.kafka.role(namespace, &who.role);
        record.is_some_and(|record| record.allows(resource, operation, name))
            && self.tenants.get(namespace.tenant()).is_some_and(|tenant| tenant.admits(who))
    }

    /// Refuses a group that the role's ACLs leave out, or that is reserved for other roles. The caller must still check
    /// the role's grants.
    pub fn authorize_group(
        &self,
        who: &Principal,
        namespace: &NamespaceName,
        group: &str,
    ) -> Result<(), Refusal> {
        self.authorize_name(who, namespace, USE_GROUP, group)
    }

    /// Like `authorize_group`, for a transactional id.
    pub fn authorize_transactional_id(
        &self,
        who: &Principal,
        namespace: &NamespaceName,
        id: &str,
    ) -> Result<(), Refusal> {
        self.authorize_name(who, namespace, USE_TRANSACTIONAL_ID, id)
    }

    fn authorize_name(
        &self,
        who: &Principal,
        namespace: &NamespaceName,
        action @ (resource, _): (Resource, Operation),
        name: &str,
    ) -> Result<(), Refusal> {
        let record = self.kafka.role(namespace, &who.role);
        let is_confined = record.is_some_and(|record| record.confined.contains(&resource));
        match is_confined || self.kafka.is_reserved(namespace, resource, Some(name)) {
            true => self.require_acl(who, namespace, action, name),
            false => Ok(()),
        }
    }

    /// Refuses, in every protocol, the name of a group that is reserved for other roles. `None` stands for all the
    /// subscriptions of a topic or namespace.
    pub fn authorize_subscription(
        &self,
        who: &Principal,
        namespace: &NamespaceName,
        name: Option<&str>,
    ) -> Result<(), Refusal> {
        match self.kafka.is_reserved(namespace, Resource::Group, name) {
            true => self.require_acl(who, namespace, USE_GROUP, name.unwrap_or(WILDCARD)),
            false => Ok(()),
        }
    }

    fn require_acl(
        &self,
        who: &Principal,
        namespace: &NamespaceName,
        action: (Resource, Operation),
        name: &str,
    ) -> Result<(), Refusal> {
        if self.has_acl(who, namespace, action, Some(name))
            || self.authorize(who, Right::Administer(namespace.tenant())).is_ok()
        {
            return Ok(());
        }
        let kind = if action == USE_GROUP { "group or subscription" } else { "transactional id" };
        let message =
            format!("role {} has no ACL for the {kind} {}", quoted(&who.role), quoted(name));
        Err(Refusal::new(ErrorCode::Forbidden, message))
    }
}
