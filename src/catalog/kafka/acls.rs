//! Kafka's ACLs, as far as they can be enforced exactly. All of them allow something, from any host.
//!
//! An ACL is a rule in its role's record, except that READ and WRITE on the topic `*` are the grants on the namespace.
//! Grants on topics are listed, and can be deleted, as ACLs too. READ on a group confines the role to the groups that it
//! names, and reserves those for the roles that name them. WRITE does the same for transactional ids.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::RoleRecord;
use crate::auth::Principal;
use crate::catalog::store::Writes;
use crate::catalog::topics::try_edit_topic;
use crate::catalog::{Grant, Grants, Right, Snapshot, set_grant};
use crate::types::error::quoted;
use crate::types::name::check_label;
use crate::types::{ErrorCode, NamespaceName, Refusal, TopicName};

const WILDCARD: &str = "*";
/// The limit for one role in one namespace, apart from its grants.
const MAX_RULES: usize = 2000;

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
    /// Pulsar's grant on one subscription. It allows and reserves a name as a group's ACL does, and confines nobody.
    Subscription,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Operation {
    All,
    Read,
    Write,
    Create,
    Delete,
    Alter,
    AlterConfigs,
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
        matches!(
            (self.resource, self.operation),
            (Group, Read | All) | (TransactionalId, Write | All)
        )
    }

    /// As in Kafka, whoever may use or change something may describe it.
    fn allows(&self, resource: Resource, operation: Operation) -> bool {
        use Operation::*;
        if self.resource == Resource::Subscription {
            return resource == Resource::Group;
        }
        self.resource == resource
            && (self.operation == operation
                || matches!(
                    (self.operation, operation),
                    (All, _)
                        | (Read | Write | Delete | Alter, Describe)
                        | (AlterConfigs, DescribeConfigs)
                ))
    }

    fn check(&self) -> Result<(), Refusal> {
        use {Operation::*, Resource::*};
        check_label("resource", &self.name)?;
        let is_partition = || {
            TopicName::new(true, NamespaceName::public_default(), &self.name)
                .is_ok_and(|name| name.as_partition().is_some())
        };
        let problem = match (self.resource, self.operation) {
            (Topic, _) if !self.is_prefix && is_partition() => {
                "an ACL must name a whole topic, and not a partition"
            }
            (Topic, IdempotentWrite) => "IDEMPOTENT_WRITE is an operation on the cluster",
            (Topic, _)
            | (Group, All | Read | Delete | Describe)
            | (Subscription, Read)
            | (TransactionalId, All | Write | Describe)
            | (Cluster, Create | Describe | DescribeConfigs | IdempotentWrite) => return Ok(()),
            (Subscription, _) => "a grant on a subscription is written as READ",
            (Group, _) => "an ACL on a group can allow ALL, READ, DELETE or DESCRIBE",
            (TransactionalId, _) => "an ACL on a transactional id can allow ALL, WRITE or DESCRIBE",
            (Cluster, _) => {
                "an ACL on the cluster can allow CREATE, DESCRIBE, DESCRIBE_CONFIGS or IDEMPOTENT_WRITE; for more, make the role an admin of the tenant"
            }
        };
        Err(Refusal::bad_setting(problem))
    }

    /// Sets the part of a grant that stands for this rule.
    fn set_in(&self, grants: &mut Grants, role: &str, is_on: bool) -> Result<(), Refusal> {
        let old = grants.get(role).copied().unwrap_or_default();
        let grant = match self.operation {
            Operation::Read => Grant { consume: is_on, ..old },
            _ => Grant { produce: is_on, ..old },
        };
        set_grant(grants, role.into(), grant)
    }
}

impl Acl {
    pub fn on_subscription(name: &str, role: &str) -> Self {
        let rule = Rule {
            resource: Resource::Subscription,
            name: name.into(),
            is_prefix: false,
            operation: Operation::Read,
        };
        Self { rule, role: role.into() }
    }

    pub(super) fn plan_create(
        self,
        namespace: &NamespaceName,
        now: &Snapshot,
    ) -> Result<Writes, Refusal> {
        let Self { rule, role } = self;
        let mut writes = Writes::new();
        if rule.is_namespace_grant() {
            writes =
                now.edit_namespace(namespace, |own| rule.set_in(&mut own.grants, &role, true))?;
        }
        writes.extend(now.edit_role(namespace, &role, |record| {
            // A role that has nothing but ACLs gets no group and no transactional id unasked, as in Kafka.
            if rule.resource != Resource::Subscription
                && record.acls.is_empty()
                && !now.has_grants(namespace, &role)
            {
                record.confined.extend([Resource::Group, Resource::TransactionalId]);
            }
            if rule.is_namespace_grant() { Ok(()) } else { record.add_acl(rule) }
        })?);
        Ok(writes)
    }

    pub(super) fn plan_delete(
        self,
        namespace: &NamespaceName,
        now: &Snapshot,
    ) -> Result<Writes, Refusal> {
        let Self { rule, role } = self;
        let topic = TopicName::new(true, namespace.clone(), &rule.name).ok().filter(|name| {
            let has_grant = now.topic(name).is_ok_and(|topic| topic.grants.contains_key(&role));
            rule.uses_topic() && !rule.is_prefix && has_grant
        });
        let writes = match topic {
            _ if rule.is_namespace_grant() => {
                now.edit_namespace(namespace, |own| rule.set_in(&mut own.grants, &role, false))?
            }
            Some(name) => {
                try_edit_topic(now, &name, |own| rule.set_in(&mut own.grants, &role, false))?
            }
            None => Writes::new(),
        };
        now.plan_deleting_acls(namespace, &role, |own| *own == rule, writes)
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

    /// The ACLs that keep other roles from groups or transactional ids. One for all names does not.
    pub(super) fn reservations(&self) -> impl Iterator<Item = &Rule> {
        self.acls.iter().filter(|rule| {
            (rule.confines() || rule.resource == Resource::Subscription) && rule.name != WILDCARD
        })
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
            all.extend(own.filter(|acl| acl.rule.resource != Resource::Subscription));
        }
        Ok(all)
    }

    /// The roles that have a grant on each subscription.
    pub fn subscription_grants(&self, namespace: &NamespaceName) -> BTreeMap<&str, Vec<&str>> {
        let mut all = BTreeMap::<_, Vec<_>>::new();
        for (role, record) in self.kafka.roles(namespace) {
            for rule in record.acls.iter().filter(|rule| rule.resource == Resource::Subscription) {
                all.entry(&*rule.name).or_default().push(&**role);
            }
        }
        all
    }

    fn has_grants(&self, namespace: &NamespaceName, role: &str) -> bool {
        let of_topics = self.topics(namespace).map(|(_, topic)| &topic.grants);
        let mut all = self.namespace(namespace).map(|own| &own.grants).into_iter().chain(of_topics);
        all.any(|grants| grants.contains_key(role))
    }

    /// Adds to `writes` the deletion of some of a role's ACLs. The role stays confined until it has neither an ACL nor a
    /// grant, so that deleting an ACL never widens its rights.
    pub(super) fn plan_deleting_acls(
        &self,
        namespace: &NamespaceName,
        role: &str,
        is_chosen: impl Fn(&Rule) -> bool,
        mut writes: Writes,
    ) -> Result<Writes, Refusal> {
        if self.kafka.role(namespace, role).is_some() {
            let mut next = self.clone();
            next.apply_plan(&writes, &mut Vec::new());
            writes.extend(self.edit_role(namespace, role, |record| {
                record.acls.retain(|rule| !is_chosen(rule));
                if record.acls.is_empty() && !next.has_grants(namespace, role) {
                    record.confined.clear();
                }
                Ok(())
            })?);
        }
        Ok(writes)
    }

    /// Adds to the writes that set a role's grant those that its ACLs need. A grant on a topic replaces the role's READ
    /// and WRITE on that name.
    pub(in crate::catalog) fn plan_acls_after_grant(
        &self,
        namespace: &NamespaceName,
        topic: Option<&TopicName>,
        role: &str,
        writes: Writes,
    ) -> Result<Writes, Refusal> {
        let local = topic.filter(|name| name.is_persistent()).map(TopicName::local);
        let is_replaced =
            |rule: &Rule| rule.uses_topic() && !rule.is_prefix && Some(&*rule.name) == local;
        self.plan_deleting_acls(namespace, role, is_replaced, writes)
    }

    /// Whether the role has any ACL in the namespace that is not a grant.
    pub fn has_acls(&self, who: &Principal, namespace: &NamespaceName) -> bool {
        self.kafka.role(namespace, &who.role).is_some_and(|record| !record.acls.is_empty())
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
        self.authorize_name(who, namespace, USE_GROUP, Some(group))
    }

    /// Like `authorize_group`, for deleting the group or its commits.
    pub fn authorize_group_deletion(
        &self,
        who: &Principal,
        namespace: &NamespaceName,
        group: &str,
    ) -> Result<(), Refusal> {
        self.authorize_name(who, namespace, (Resource::Group, Operation::Delete), Some(group))
    }

    /// Like `authorize_group`, for a transactional id.
    pub fn authorize_transactional_id(
        &self,
        who: &Principal,
        namespace: &NamespaceName,
        id: &str,
    ) -> Result<(), Refusal> {
        self.authorize_name(who, namespace, USE_TRANSACTIONAL_ID, Some(id))
    }

    fn authorize_name(
        &self,
        who: &Principal,
        namespace: &NamespaceName,
        action @ (resource, _): (Resource, Operation),
        name: Option<&str>,
    ) -> Result<(), Refusal> {
        let record = self.kafka.role(namespace, &who.role);
        let is_confined = record.is_some_and(|record| record.confined.contains(&resource));
        match is_confined || self.kafka.is_reserved(namespace, resource, name) {
            true => self.require_acl(who, namespace, action, name.unwrap_or(WILDCARD)),
            false => Ok(()),
        }
    }

    /// Like `authorize_group`, for a subscription in any protocol. `None` stands for all the subscriptions of a topic or
    /// namespace.
    pub fn authorize_subscription(
        &self,
        who: &Principal,
        namespace: &NamespaceName,
        name: Option<&str>,
    ) -> Result<(), Refusal> {
        self.authorize_name(who, namespace, USE_GROUP, name)
    }

    /// A reader's name is random and nothing is stored under it, so it only has to keep off the reserved names.
    pub fn authorize_reader(
        &self,
        who: &Principal,
        namespace: &NamespaceName,
        name: &str,
    ) -> Result<(), Refusal> {
        match self.kafka.is_reserved(namespace, Resource::Group, Some(name)) {
            true => self.require_acl(who, namespace, USE_GROUP, name),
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
        let kind =
            if action.0 == Resource::Group { "group or subscription" } else { "transactional id" };
        let message = format!(
            "role {} has no ACL or grant for the {kind} {}",
            quoted(&who.role),
            quoted(name)
        );
        Err(Refusal::new(ErrorCode::Forbidden, message))
    }
}
