//! The operations that the caller may perform on a resource, which descriptions list on request. Each is a bit at the
//! protocol's number for the operation.

use super::Call;
use crate::catalog::kafka::acls::{Operation, Resource};
use crate::catalog::{Right, Use};
use crate::protocol::kafka::TopicRef;
use crate::server::Caller;

/// What a description has if the request did not ask, or has failed.
const UNLISTED: i32 = i32::MIN;
const READ: i32 = 1 << 3;
const WRITE: i32 = 1 << 4;
const CREATE: i32 = 1 << 5;
const DELETE: i32 = 1 << 6;
const ALTER: i32 = 1 << 7;
const DESCRIBE: i32 = 1 << 8;
const DESCRIBE_CONFIGS: i32 = 1 << 10;
const ALTER_CONFIGS: i32 = 1 << 11;
const IDEMPOTENT_WRITE: i32 = 1 << 12;

fn bits_if(is_allowed: bool, bits: i32) -> i32 {
    if is_allowed { bits } else { 0 }
}

fn is_admin(call: &Call<'_>) -> bool {
    call.may(Right::Administer(call.caller.namespace.tenant()))
}

pub(super) fn of_cluster(call: &Call<'_>, is_wanted: bool) -> i32 {
    if !is_wanted {
        return UNLISTED;
    }
    let has_acl = |operation| call.has_acl((Resource::Cluster, operation), None);
    (DESCRIBE_CONFIGS | IDEMPOTENT_WRITE)
        | bits_if(has_acl(Operation::Create), CREATE)
        | bits_if(has_acl(Operation::Describe), DESCRIBE)
        | bits_if(is_admin(call), CREATE | ALTER | DESCRIBE)
}

/// For a topic that the caller may see.
pub(super) fn of_topic(call: &Call<'_>, local: &str, is_wanted: bool) -> i32 {
    let catalog = call.admin.catalog.snapshot();
    let name = is_wanted.then(|| TopicRef::Name(local).name(&call.caller.namespace, &catalog));
    let Some(Ok(name)) = name else { return UNLISTED };
    let has_acl = |operation| call.has_acl((Resource::Topic, operation), Some(local));
    let may_see = call.may(Right::Topic(&name, Use::See)) || has_acl(Operation::DescribeConfigs);
    DESCRIBE
        | bits_if(may_see, DESCRIBE_CONFIGS)
        | bits_if(call.may(Right::Topic(&name, Use::Consume)), READ)
        | bits_if(call.may(Right::Topic(&name, Use::Produce)), WRITE)
        | bits_if(has_acl(Operation::Create), CREATE)
        | bits_if(has_acl(Operation::Delete), DELETE)
        | bits_if(has_acl(Operation::Alter), ALTER)
        | bits_if(has_acl(Operation::AlterConfigs), ALTER_CONFIGS)
        | bits_if(is_admin(call), CREATE | DELETE | ALTER | ALTER_CONFIGS)
}

/// For a group that the caller may see.
pub(super) fn of_group(call: &Call<'_>, name: &str, is_wanted: bool) -> i32 {
    if !is_wanted {
        return UNLISTED;
    }
    let may_share = call.may(Right::Namespace(&call.caller.namespace, Use::Consume));
    let (catalog, Caller { principal, namespace, .. }) =
        (call.admin.catalog.snapshot(), &*call.caller);
    DESCRIBE
        | bits_if(catalog.authorize_group(principal, namespace, name).is_ok(), READ)
        | bits_if(catalog.authorize_group_deletion(principal, namespace, name).is_ok(), DELETE)
        | bits_if(may_share, DESCRIBE_CONFIGS)
        | bits_if(is_admin(call), ALTER_CONFIGS)
}
