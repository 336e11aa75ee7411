//! Who may use a group.
//!
//! Roles that may consume the whole namespace can share a group, and a role may join any group that its
//! ACLs name. Any other role's group is private to that role, since one member can keep the others from
//! their partitions.

use super::GroupError;
use crate::types::{NamespaceName, TopicName};

/// How many of a joining member's topics are checked for a grant.
const MAX_CHECKED_TOPICS: usize = 1000;

/// What the sender of a request may do in the group's namespace. A `topic` of `None` stands for
/// the whole namespace.
pub trait Permissions {
    fn role(&self) -> &str;

    fn may_consume(&self, topic: Option<&TopicName>) -> bool;

    /// Like `may_consume`, but audits a refusal, and also requires that this cluster serves the
    /// namespace.
    fn authorize(&self, topic: Option<&TopicName>) -> Result<(), GroupError>;

    /// Refuses a group that the role's ACLs leave out, and audits that.
    fn authorize_group(&self, name: &str) -> Result<(), GroupError>;

    fn has_group_acl(&self, name: &str) -> bool;

    fn namespace_exists(&self) -> bool;
}

/// The permission under which a member has joined.
#[derive(Clone, Debug, Default)]
pub struct MemberGrant {
    pub(super) role: String,
    /// The topic whose grant authorizes the member, unless a grant on the namespace does.
    pub(super) topic: Option<TopicName>,
}

impl MemberGrant {
    /// Authorizes a join, by a grant on the namespace or on a topic that the member subscribes to.
    pub(super) fn for_join<'a>(
        namespace: &NamespaceName,
        topics: impl Iterator<Item = &'a str>,
        sender: &dyn Permissions,
    ) -> Result<Self, GroupError> {
        let mut topic = None;
        if !sender.may_consume(None) {
            topic = topics
                .take(MAX_CHECKED_TOPICS)
                .filter_map(|local| TopicName::new(true, namespace.clone(), local).ok())
                .find(|name| name.as_partition().is_none() && sender.may_consume(Some(name)));
        }
        sender.authorize(topic.as_ref())?;
        if !sender.namespace_exists() {
            return Err(GroupError::InvalidGroupId);
        }
        Ok(Self { role: sender.role().into(), topic })
    }

    /// The role, unless it may consume the whole namespace.
    pub(super) fn limited_role(&self) -> Option<String> {
        self.topic.as_ref().map(|_| self.role.clone())
    }

    pub(super) fn may_share_group_with(&self, other: &Self) -> bool {
        self.role == other.role || (self.topic.is_none() && other.topic.is_none())
    }

    /// Whether the member is private to the sender's role, and that role may still consume the
    /// topic that admitted the member.
    pub fn is_held_by(&self, sender: &dyn Permissions) -> bool {
        self.role == sender.role()
            && self.topic.is_some()
            && sender.may_consume(self.topic.as_ref())
    }
}
