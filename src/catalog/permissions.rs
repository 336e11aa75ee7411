//! Who may do what. Every protocol and the admin API ask here, and nothing is allowed unless it is
//! granted.
//!
//! A refusal repeats only what the client has said, so it reads the same whether or not the name
//! exists.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use super::Tenant;
use super::kafka::acls::{Operation, Resource};
use super::snapshot::{PartitionRecord, Snapshot};
use crate::auth::Principal;
use crate::types::error::quoted;
use crate::types::name::check_label;
use crate::types::{ErrorCode, NamespaceName, PartitionId, Refusal, TopicName};

/// The maximum number of roles with grants on one namespace or topic.
const MAX_GRANTS: usize = 1000;
/// How far ahead of this broker other brokers may be in assigning partition ids.
const NEW_IDS: u64 = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Use {
    /// Learn a topic's partitions and offsets from Kafka's calls. Either grant allows it, and so does a DESCRIBE ACL.
    Describe,
    /// Look up, list, and read statistics and schemas. Either grant allows it.
    See,
    Produce,
    Consume,
}

#[derive(Clone, Copy, Debug)]
pub enum Right<'a> {
    /// Anything about the broker as a whole, or about what a tenant is allowed.
    Operate,
    /// Anything inside the tenant.
    Administer(&'a str),
    Namespace(&'a NamespaceName, Use),
    Topic(&'a TopicName, Use),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Grant {
    pub produce: bool,
    pub consume: bool,
}

/// The grants on a namespace or topic, by role.
pub type Grants = BTreeMap<String, Grant>;

impl Grant {
    pub fn of<'a>(actions: impl IntoIterator<Item = &'a str>) -> Result<Self, String> {
        actions.into_iter().try_fold(Self::default(), |grant, action| match action {
            "produce" => Ok(Self { produce: true, ..grant }),
            "consume" => Ok(Self { consume: true, ..grant }),
            other => {
                Err(format!("{} cannot be granted; there are produce and consume", quoted(other)))
            }
        })
    }

    pub fn actions(self) -> Vec<&'static str> {
        [self.produce.then_some("produce"), self.consume.then_some("consume")]
            .into_iter()
            .flatten()
            .collect()
    }

    /// Allows what either grant allows.
    pub fn with(self, other: Self) -> Self {
        Self { produce: self.produce || other.produce, consume: self.consume || other.consume }
    }

    fn allows(self, wanted: Use) -> bool {
        match wanted {
            Use::Describe | Use::See => self.produce || self.consume,
            Use::Produce => self.produce,
            Use::Consume => self.consume,
        }
    }
}

/// Refuses a role that contains `*`. Pulsar can treat that as a wildcard, but here it would match
/// nobody.
pub fn check_no_wildcard(role: &str) -> Result<(), Refusal> {
    if role.contains('*') {
        return Err(Refusal::bad_setting(format!(
            "role {} has a wildcard, which is not supported; name each role in full",
            quoted(role)
        )));
    }
    Ok(())
}

/// Refuses new grants to a role with a wildcard. A grant that is already stored stays, and its role
/// is matched literally.
pub(super) fn check_new_grants(grants: &Grants, stored: Option<&Grants>) -> Result<(), Refusal> {
    for (role, grant) in grants {
        let had = stored.and_then(|stored| stored.get(role)).copied().unwrap_or_default();
        if (grant.produce && !had.produce) || (grant.consume && !had.consume) {
            check_no_wildcard(role)?;
        }
    }
    Ok(())
}

/// Sets a role's grant. A grant that allows nothing is removed.
pub fn set_grant(grants: &mut Grants, role: String, grant: Grant) -> Result<(), Refusal> {
    check_label("role", &role)?;
    if grant == Grant::default() {
        grants.remove(&role);
    } else if grants.len() < MAX_GRANTS || grants.contains_key(&role) {
        grants.insert(role, grant);
    } else {
        let message =
            format!("a namespace or a topic may have grants for {MAX_GRANTS} roles; revoke some");
        return Err(Refusal::new(ErrorCode::LimitExceeded, message));
    }
    Ok(())
}

impl fmt::Display for Use {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Describe | Self::See => "see",
            Self::Produce => "produce to",
            Self::Consume => "consume from",
        })
    }
}

const ASK_FOR_GRANT: &str = "an admin of its tenant can grant that";

fn forbidden(who: &Principal, rest: fmt::Arguments<'_>) -> Refusal {
    Refusal::new(ErrorCode::Forbidden, format!("role {} {rest}", quoted(&who.role)))
}

impl Right<'_> {
    fn refusal(self, who: &Principal) -> Refusal {
        match self {
            Self::Operate => forbidden(who, format_args!("may not do that; it needs a super-user")),
            Self::Administer(tenant) => forbidden(
                who,
                format_args!(
                    "is no admin of a tenant {}; a super-user can make it one",
                    quoted(tenant)
                ),
            ),
            Self::Namespace(name, wanted) => {
                forbidden(who, format_args!("may not {wanted} {name}; {ASK_FOR_GRANT}"))
            }
            Self::Topic(name, wanted) => {
                forbidden(who, format_args!("may not {wanted} {name}; {ASK_FOR_GRANT}"))
            }
        }
    }
}

impl Tenant {
    /// Whether the client is of a domain that the tenant allows.
    pub(super) fn admits(&self, who: &Principal) -> bool {
        let domains = &self.allowed_domains;
        domains.is_empty() || domains.iter().any(|domain| who.is_of(domain))
    }
}

impl Snapshot {
    pub fn authorize(&self, who: &Principal, right: Right<'_>) -> Result<(), Refusal> {
        let name = match right {
            _ if who.is_super => return Ok(()),
            Right::Operate => return Err(right.refusal(who)),
            Right::Administer(tenant) => tenant,
            Right::Namespace(name, _) => name.tenant(),
            Right::Topic(name, _) => name.namespace().tenant(),
        };
        let tenant = self.tenants.get(name);
        let tenant = tenant
            .filter(|tenant| {
                tenant.admin_roles.contains(&who.role) || self.is_granted(&who.role, right)
            })
            .ok_or_else(|| right.refusal(who))?;
        if tenant.admits(who) {
            return Ok(());
        }
        Err(forbidden(
            who,
            format_args!(
                "is not of a domain that tenant {name} allows; it needs a token with such a domain claim, a subject of the form name@domain, or a certificate with such a DNS name"
            ),
        ))
    }

    /// Whether the role may use the namespace, or at least one of its topics.
    pub fn has_any_right_in(&self, who: &Principal, namespace: &NamespaceName) -> bool {
        let mut granted = self
            .topics(namespace)
            .filter(|(name, _)| self.is_granted(&who.role, Right::Topic(name, Use::See)));
        self.authorize(who, Right::Namespace(namespace, Use::See)).is_ok()
            || granted
                .next()
                .is_some_and(|(name, _)| self.authorize(who, Right::Topic(name, Use::See)).is_ok())
    }

    /// Whether a grant or an ACL gives the role the right. That leaves out admins, and the tenant's domains.
    pub fn is_granted(&self, role: &str, right: Right<'_>) -> bool {
        let allows =
            |grants: &Grants, wanted| grants.get(role).is_some_and(|grant| grant.allows(wanted));
        match right {
            Right::Operate | Right::Administer(_) => false,
            Right::Namespace(name, wanted) => {
                self.namespaces.get(name).is_some_and(|found| allows(&found.grants, wanted))
            }
            Right::Topic(name, wanted) => {
                self.is_granted(role, Right::Namespace(name.namespace(), wanted)) || {
                    let name = name.whole();
                    self.topics.get(&name).is_some_and(|found| allows(&found.grants, wanted))
                        || self.kafka.role(name.namespace(), role).is_some_and(|record| {
                            record.grant_on(&name).allows(wanted)
                                || (wanted == Use::Describe
                                    && record.allows(
                                        Resource::Topic,
                                        Operation::Describe,
                                        Some(name.local()),
                                    ))
                        })
                }
            }
        }
    }

    /// The check for every client request about a topic: the role is authorized, and this cluster
    /// serves the namespace.
    pub fn admit(&self, who: &Principal, topic: &TopicName, wanted: Use) -> Result<(), Refusal> {
        self.authorize(who, Right::Topic(topic, wanted))?;
        self.check_served(topic.namespace())
    }

    /// Like `admit`, but by partition id. Anybody can guess an id, so a refusal must not reveal the
    /// topic.
    pub fn admit_to(
        &self,
        who: &Principal,
        id: PartitionId,
        wanted: Use,
    ) -> Result<&PartitionRecord, Refusal> {
        let may_see = |found: &&PartitionRecord| {
            self.authorize(who, Right::Topic(&found.topic, Use::See)).is_ok()
        };
        match self.partition(id).filter(may_see) {
            Some(found) => self.admit(who, &found.topic, wanted).map(|()| found),
            // Another broker may have just created the partition.
            None if self.is_clustered()
                && (self.broker.next_partition..self.broker.next_partition + NEW_IDS)
                    .contains(&id.0) =>
            {
                Err(Refusal::new(
                    ErrorCode::Unavailable,
                    format!("partition {id} is not known here yet; try again"),
                ))
            }
            None if who.is_super => Err(crate::engine::unknown_partition(id)),
            None => Err(forbidden(
                who,
                format_args!(
                    "may not {wanted} partition {id}, or its topic has been deleted; {ASK_FOR_GRANT}"
                ),
            )),
        }
    }
}
