//! Kafka's ACLs, as far as they can be enforced exactly. All of them allow something, from any host.
//!
//! READ and WRITE on a topic are the grants `consume` and `produce`, and the topic `*` is the namespace. READ on a group
//! confines the role to the groups that it names, and reserves those for the roles that name them. Kafka's tools add a few more with those. They are accepted, and
//! listed, only while the role's grants allow the same anyway.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::RoleRecord;
use crate::auth::Principal;
use crate::catalog::store::Writes;
use crate::catalog::{Change, Grant, Right, Scope, Snapshot, Use};
use crate::types::error::quoted;
use crate::types::name::check_label;
use crate::types::{ErrorCode, NamespaceName, Refusal, TopicName};

const WILDCARD: &str = "*";
/// The limit for one role in one namespace, apart from its grants.
const MAX_RULES: usize = 1000;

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

    pub(super) fn is_grant(&self) -> bool {
        self.resource == Resource::Topic
            && matches!(self.operation, Operation::Read | Operation::Write)
    }

    /// Whether the rule allows something by itself. Other rules need such a rule first.
    pub fn stands_alone(&self) -> bool {
        self.is_grant() || (self.resource, self.operation) == (Resource::Group, Operation::Read)
    }
}

impl Acl {
    fn scope(&self, namespace: &NamespaceName) -> Result<Scope, Refusal> {
        Ok(match &*self.rule.name {
            WILDCARD => Scope::Namespace(namespace.clone()),
            local => Scope::Topic(TopicName::new(true, namespace.clone(), local)?),
        })
    }

    fn plan_grant(
        &self,
        namespace: &NamespaceName,
        now: &Snapshot,
        is_on: bool,
    ) -> Result<Writes, Refusal> {
        let scope = self.scope(namespace)?;
        let grants = match &scope {
            Scope::Namespace(name) => &now.namespace(name)?.grants,
            Scope::Topic(name) => &now.topic(name)?.grants,
        };
        let old = grants.get(&self.role).copied().unwrap_or_default();
        let grant = if self.rule.operation == Operation::Read {
            Grant { consume: is_on, ..old }
        } else {
            Grant { produce: is_on, ..old }
        };
        Change::SetGrant(scope, self.role.clone(), grant).plan(now)
    }

    /// Checks that a rule which is not a grant is enforced as it reads.
    fn check(&self, namespace: &NamespaceName, now: &Snapshot) -> Result<(), Refusal> {
        use {Operation::*, Resource::*};
        let Self { rule, role } = self;
        let of_namespace = now.namespace(namespace)?.grants.get(role);
        let of_topic = || {
            now.topic(&TopicName::new(true, namespace.clone(), &rule.name).ok()?)
                .ok()?
                .grants
                .get(role)
        };
        let reads_group = |own: &Rule| {
            own.stands_alone() && (&own.name, own.is_prefix) == (&rule.name, rule.is_prefix)
        };
        let is_met = match (rule.resource, rule.operation) {
            (Group, Read) => true,
            (Group, Describe) => now
                .kafka
                .role(namespace, role)
                .is_some_and(|record| record.acls.iter().any(reads_group)),
            (Topic, Describe | DescribeConfigs | Create) => {
                of_namespace.or_else(of_topic).is_some()
            }
            (Cluster, IdempotentWrite) => true,
            (TransactionalId, Write | Describe) if rule.name == WILDCARD => true,
            _ => {
                return Err(Refusal::bad_setting(
                    "this operation cannot be allowed on this resource alone; the manual's page on Kafka lists the ACLs that are supported",
                ));
            }
        };
        if is_met {
            Ok(())
        } else {
            Err(Refusal::bad_setting(
                "this ACL cannot be given alone; give the role READ or WRITE on the same resource first",
            ))
        }
    }

    pub(super) fn plan_create(
        &self,
        namespace: &NamespaceName,
        now: &Snapshot,
    ) -> Result<Writes, Refusal> {
        let rule = &self.rule;
        if rule.is_prefix && rule.resource != Resource::Group {
            return Err(Refusal::bad_setting(
                "only a group's ACL can be PREFIXED; name each topic, or * for the whole namespace",
            ));
        }
        if rule.is_grant() {
            return self.plan_grant(namespace, now, true);
        }
        check_label("resource", &rule.name)?;
        self.check(namespace, now)?;
        now.edit_role(namespace, &self.role, |record| {
            record.prune(namespace, &self.role, now);
            record.has_named_groups |= rule.stands_alone();
            record.acls.insert(rule.clone());
            if record.acls.len() > MAX_RULES {
                return Err(Refusal::new(
                    ErrorCode::LimitExceeded,
                    format!("a role may have {MAX_RULES} such ACLs"),
                ));
            }
            Ok(())
        })
    }

    pub(super) fn plan_delete(
        &self,
        namespace: &NamespaceName,
        now: &Snapshot,
    ) -> Result<Writes, Refusal> {
        if self.rule.is_grant() {
            return self.plan_grant(namespace, now, false);
        }
        now.edit_role(namespace, &self.role, |record| {
            record.acls.remove(&self.rule);
            record.prune(namespace, &self.role, now);
            Ok(())
        })
    }
}

impl RoleRecord {
    /// Drops what has lost its meaning, so that a later grant cannot bring it back.
    pub(super) fn prune(&mut self, namespace: &NamespaceName, role: &str, now: &Snapshot) {
        self.acls.retain(|rule| {
            Acl { rule: rule.clone(), role: role.into() }.check(namespace, now).is_ok()
        });
        if self.has_named_groups && !self.acls.iter().any(Rule::stands_alone) {
            let of_topics = now.topics(namespace).map(|(_, topic)| &topic.grants);
            let mut all = of_topics.chain(now.namespace(namespace).map(|own| &own.grants));
            self.has_named_groups = all.any(|grants| grants.contains_key(role));
        }
    }

    /// The ACLs that keep other roles from groups. One for all groups does not.
    pub(super) fn reservations(&self) -> impl Iterator<Item = &Rule> {
        self.acls.iter().filter(|rule| rule.stands_alone() && rule.name != WILDCARD)
    }

    fn allows(&self, resource: Resource, operation: Operation, name: &str) -> bool {
        self.acls.iter().any(|rule| {
            (rule.resource, rule.operation) == (resource, operation) && rule.covers(name)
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
            all.extend(own.filter(|acl| acl.check(namespace, self).is_ok()));
        }
        Ok(all)
    }

    /// Adds to the writes that change a role's grant those that drop the ACLs which depended on a grant.
    pub(in crate::catalog) fn plan_pruning(
        &self,
        namespace: &NamespaceName,
        role: &str,
        mut writes: Writes,
    ) -> Result<Writes, Refusal> {
        if self.kafka.role(namespace, role).is_some() {
            let mut next = self.clone();
            next.apply_plan(&writes, &mut Vec::new());
            writes.extend(self.edit_role(namespace, role, |record| {
                [self, &next].into_iter().for_each(|state| record.prune(namespace, role, state));
                Ok(())
            })?);
        }
        Ok(writes)
    }

    pub fn has_group_acl(&self, who: &Principal, namespace: &NamespaceName, group: &str) -> bool {
        let record = self.kafka.role(namespace, &who.role);
        record.is_some_and(|record| record.allows(Resource::Group, Operation::Read, group))
    }

    /// Refuses a group that the role's ACLs leave out, or that is reserved for other roles. The caller must still check
    /// the role's grants.
    pub fn authorize_group(
        &self,
        who: &Principal,
        namespace: &NamespaceName,
        group: &str,
    ) -> Result<(), Refusal> {
        if self.kafka.role(namespace, &who.role).is_some_and(|record| record.has_named_groups) {
            return self.require_group_acl(who, namespace, Some(group));
        }
        self.authorize_subscription(who, namespace, Some(group))
    }

    /// Refuses, in every protocol, the name of a group that is reserved for other roles. `None` stands for all the
    /// subscriptions of a topic or namespace.
    pub fn authorize_subscription(
        &self,
        who: &Principal,
        namespace: &NamespaceName,
        name: Option<&str>,
    ) -> Result<(), Refusal> {
        match self.kafka.is_reserved(namespace, name) {
            true => self.require_group_acl(who, namespace, name),
            false => Ok(()),
        }
    }

    fn require_group_acl(
        &self,
        who: &Principal,
        namespace: &NamespaceName,
        group: Option<&str>,
    ) -> Result<(), Refusal> {
        let group = group.unwrap_or(WILDCARD);
        if self.has_group_acl(who, namespace, group)
            || self.authorize(who, Right::Administer(namespace.tenant())).is_ok()
        {
            return Ok(());
        }
        let message =
            format!("role {} has no ACL for the Kafka group {}", quoted(&who.role), quoted(group));
        Err(Refusal::new(ErrorCode::Forbidden, message))
    }

    /// Whether an ACL lets the role create the topic.
    pub fn has_create_acl(&self, who: &Principal, topic: &TopicName) -> bool {
        let record = self.kafka.role(topic.namespace(), &who.role);
        record
            .is_some_and(|record| record.allows(Resource::Topic, Operation::Create, topic.local()))
            && self.authorize(who, Right::Topic(topic, Use::See)).is_ok()
    }
}
