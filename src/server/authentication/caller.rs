//! The sender of a Kafka request that is handled away from its connection, on a group's core or on
//! a worker thread.

use std::net::SocketAddr;
use std::sync::Arc;

use kafka_protocol::messages::ApiKey;
use serde_json::Value;

use super::gatekeeper::{Gatekeeper, Origin};
use crate::auth::Principal;
use crate::catalog::kafka::acls::USE_GROUP;
use crate::catalog::{Right, Snapshot, Use};
use crate::coordinator::{GroupError, Permissions};
use crate::types::{ErrorCode, NamespaceName, Refusal, TopicName};

pub struct Caller {
    pub namespace: NamespaceName,
    pub principal: Arc<Principal>,
    pub address: Option<SocketAddr>,
    pub api: ApiKey,
}

/// What a caller may do, according to one snapshot of the catalog.
pub struct CallerPermissions<'a> {
    caller: &'a Caller,
    catalog: &'a Snapshot,
    gatekeeper: &'a Gatekeeper,
}

impl Caller {
    /// The fields that describe the request in the audit log.
    pub fn origin(&self) -> Value {
        let principal = Some(&*self.principal);
        let mut fields = Origin { protocol: "kafka", address: self.address, principal }.to_json();
        fields["method"] = format!("{:?}", self.api).into();
        fields
    }

    pub fn permissions<'a>(
        &'a self,
        catalog: &'a Snapshot,
        gatekeeper: &'a Gatekeeper,
    ) -> CallerPermissions<'a> {
        CallerPermissions { caller: self, catalog, gatekeeper }
    }

    fn right_to_consume<'a>(&'a self, topic: Option<&'a TopicName>) -> Right<'a> {
        match topic {
            Some(topic) => Right::Topic(topic, Use::Consume),
            None => Right::Namespace(&self.namespace, Use::Consume),
        }
    }
}

impl CallerPermissions<'_> {
    /// Checks the right, and that this cluster serves the namespace. A denial is audited.
    pub fn check(&self, right: Right<'_>) -> Result<(), Refusal> {
        let allowed = self.catalog.authorize(&self.caller.principal, right);
        allowed.inspect_err(|refusal| {
            self.gatekeeper.note_refusal(refusal, || self.caller.origin())
        })?;
        self.catalog.check_served(&self.caller.namespace)
    }
}

impl Permissions for CallerPermissions<'_> {
    fn role(&self) -> &str {
        &self.caller.principal.role
    }

    fn may_consume(&self, topic: Option<&TopicName>) -> bool {
        self.catalog.authorize(&self.caller.principal, self.caller.right_to_consume(topic)).is_ok()
    }

    fn authorize(&self, topic: Option<&TopicName>) -> Result<(), GroupError> {
        self.check(self.caller.right_to_consume(topic)).map_err(|refusal| match refusal.code {
            ErrorCode::Forbidden => GroupError::GroupAuthorizationFailed,
            _ => GroupError::PolicyViolation,
        })
    }

    fn authorize_group(&self, name: &str) -> Result<(), GroupError> {
        let allowed =
            self.catalog.authorize_group(&self.caller.principal, &self.caller.namespace, name);
        allowed.map_err(|refusal| {
            self.gatekeeper.note_refusal(&refusal, || self.caller.origin());
            GroupError::GroupAuthorizationFailed
        })
    }

    fn has_group_acl(&self, name: &str) -> bool {
        self.catalog.has_acl(&self.caller.principal, &self.caller.namespace, USE_GROUP, Some(name))
    }

    fn namespace_exists(&self) -> bool {
        self.catalog.namespace(&self.caller.namespace).is_ok()
    }
}
