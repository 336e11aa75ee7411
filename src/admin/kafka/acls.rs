//! Kafka's calls that list, create and delete ACLs in the caller's namespace. `catalog::kafka::acls` has the rules.

use std::collections::BTreeSet;

use kafka_protocol::messages::create_acls_request::AclCreation;
use kafka_protocol::messages::create_acls_response::AclCreationResult;
use kafka_protocol::messages::delete_acls_request::DeleteAclsFilter;
use kafka_protocol::messages::delete_acls_response::{
    DeleteAclsFilterResult, DeleteAclsMatchingAcl,
};
use kafka_protocol::messages::describe_acls_response::{AclDescription, DescribeAclsResource};
use kafka_protocol::messages::{
    CreateAclsRequest, CreateAclsResponse, DeleteAclsRequest, DeleteAclsResponse,
    DescribeAclsRequest, DescribeAclsResponse,
};
use serde_json::json;

use super::{Call, Failure, code_and_message, each};
use crate::catalog::kafka::KafkaChange;
use crate::catalog::kafka::acls::{Acl, Operation, Resource, Rule};
use crate::protocol::kafka::{Code, text};

/// The protocol's numbers. In a filter, `ANY` stands for every value of its field.
const ANY: i8 = 1;
const ALLOW: i8 = 3;
const MATCH: i8 = 2;
const LITERAL: i8 = 3;
const PREFIXED: i8 = 4;
const RESOURCES: [(i8, Resource); 4] = [
    (2, Resource::Topic),
    (3, Resource::Group),
    (4, Resource::Cluster),
    (5, Resource::TransactionalId),
];
const OPERATIONS: [(i8, Operation); 10] = [
    (2, Operation::All),
    (6, Operation::Delete),
    (7, Operation::Alter),
    (11, Operation::AlterConfigs),
    (3, Operation::Read),
    (4, Operation::Write),
    (5, Operation::Create),
    (8, Operation::Describe),
    (10, Operation::DescribeConfigs),
    (12, Operation::IdempotentWrite),
];
const USER: &str = "User:";
const EVERY_HOST: &str = "*";
/// Each filter is tried on every ACL.
const MAX_FILTERS: usize = 1000;

fn number_of<T: PartialEq>(table: &[(i8, T)], wanted: T) -> i8 {
    table.iter().find(|(_, known)| *known == wanted).map_or(0, |(number, _)| *number)
}

/// An ACL in the protocol's terms.
fn binding(Acl { rule, role }: &Acl) -> DeleteAclsMatchingAcl {
    DeleteAclsMatchingAcl::default()
        .with_error_message(None)
        .with_resource_type(number_of(&RESOURCES, rule.resource))
        .with_resource_name(text(&rule.name))
        .with_pattern_type(if rule.is_prefix { PREFIXED } else { LITERAL })
        .with_principal(format!("{USER}{role}").into())
        .with_host(EVERY_HOST.into())
        .with_operation(number_of(&OPERATIONS, rule.operation))
        .with_permission_type(ALLOW)
}

fn passes(filter: &DeleteAclsFilter, Acl { rule, role }: &Acl) -> bool {
    let is = |asked: i8, own: i8| asked == ANY || asked == own;
    let name = filter.resource_name_filter.as_deref();
    let is_named = match filter.pattern_type_filter {
        MATCH => name.is_none_or(|name| rule.covers(name)),
        kind => {
            is(kind, if rule.is_prefix { PREFIXED } else { LITERAL })
                && name.is_none_or(|name| name == rule.name)
        }
    };
    is_named
        && is(filter.resource_type_filter, number_of(&RESOURCES, rule.resource))
        && is(filter.operation, number_of(&OPERATIONS, rule.operation))
        && is(filter.permission_type, ALLOW)
        && filter
            .principal_filter
            .as_deref()
            .is_none_or(|principal| principal.strip_prefix(USER) == Some(role))
        && filter.host_filter.as_deref().is_none_or(|host| host == EVERY_HOST)
}

/// `operation` is the one on the cluster that Kafka requires.
fn check(call: &Call<'_>, operation: Operation) -> Result<(), Failure> {
    if !call.admin.site.security.authenticates() {
        return Err(Failure(
            Code::SecurityDisabled,
            "this broker has no authentication, so no ACL could be enforced".into(),
        ));
    }
    call.check_cluster(operation)
}

fn all(call: &Call<'_>, operation: Operation) -> Result<BTreeSet<Acl>, Failure> {
    check(call, operation)?;
    Ok(call.admin.catalog.snapshot().acls(&call.caller.namespace)?)
}

pub(super) async fn describe(
    call: &Call<'_>,
    request: DescribeAclsRequest,
) -> DescribeAclsResponse {
    let filter = DeleteAclsFilter::default()
        .with_resource_type_filter(request.resource_type_filter)
        .with_resource_name_filter(request.resource_name_filter)
        .with_pattern_type_filter(request.pattern_type_filter)
        .with_principal_filter(request.principal_filter)
        .with_host_filter(request.host_filter)
        .with_operation(request.operation)
        .with_permission_type(request.permission_type);
    let found = all(call, Operation::Describe);
    let bindings =
        Vec::from_iter(found.iter().flatten().filter(|acl| passes(&filter, acl)).map(binding));
    let resource = |one: &DeleteAclsMatchingAcl| {
        (one.resource_type, one.resource_name.clone(), one.pattern_type)
    };
    let resources = bindings.chunk_by(|one, next| resource(one) == resource(next)).map(|same| {
        let acls = same.iter().map(|one| {
            AclDescription::default()
                .with_principal(one.principal.clone())
                .with_host(one.host.clone())
                .with_operation(one.operation)
                .with_permission_type(ALLOW)
        });
        let (kind, name, pattern) = resource(&same[0]);
        DescribeAclsResource::default()
            .with_resource_type(kind)
            .with_resource_name(name)
            .with_pattern_type(pattern)
            .with_acls(acls.collect())
    });
    let (code, message) = code_and_message(&found);
    DescribeAclsResponse::default()
        .with_error_code(code)
        .with_error_message(message)
        .with_resources(resources.collect())
}

fn parse(asked: &AclCreation) -> Result<Acl, Failure> {
    let refused = |why: &str| {
        Failure(Code::InvalidRequest, format!("this ACL cannot be enforced exactly: {why}"))
    };
    if asked.permission_type != ALLOW
        || &*asked.host != EVERY_HOST
        || ![LITERAL, PREFIXED].contains(&asked.resource_pattern_type)
    {
        return Err(refused("an ACL must be ALLOW, from the host *, and LITERAL or PREFIXED"));
    }
    let role = asked
        .principal
        .strip_prefix(USER)
        .ok_or_else(|| refused("its principal must be User:ROLE"))?;
    let (_, resource) = RESOURCES
        .into_iter()
        .find(|(number, _)| *number == asked.resource_type)
        .ok_or_else(|| refused("there is no such resource here"))?;
    let operation = OPERATIONS.into_iter().find(|(number, _)| *number == asked.operation);
    let (_, operation) = operation.ok_or_else(|| refused("there is no such operation here"))?;
    let rule = Rule {
        resource,
        name: asked.resource_name.to_string(),
        is_prefix: asked.resource_pattern_type == PREFIXED,
        operation,
    };
    Ok(Acl { rule, role: role.into() })
}

async fn change(call: &Call<'_>, acl: &Acl, is_on: bool) -> Result<(), Failure> {
    let make = if is_on { KafkaChange::CreateAcl } else { KafkaChange::DeleteAcl };
    call.change(make(call.caller.namespace.clone(), acl.clone())).await.map_err(|refusal| {
        match refusal.code {
            code if code.is_retryable() => refusal.into(),
            _ => Failure(Code::InvalidRequest, refusal.message),
        }
    })?;
    call.record(&acl.rule.name, json!({ "role": acl.role, "acl": acl.rule })).await;
    Ok(())
}

/// Closes the connections that have lost a permission.
async fn recheck(call: &Call<'_>) -> Result<(), Failure> {
    Ok(call.admin.recheck(Some(call.caller.namespace.tenant())).await?)
}

pub(super) async fn create(call: &Call<'_>, request: CreateAclsRequest) -> CreateAclsResponse {
    let allowed = check(call, Operation::Alter);
    let outcomes = each(&request.creations, async |asked| {
        allowed.clone()?;
        change(call, &parse(asked)?, true).await
    });
    let outcomes = outcomes.await;
    let results = outcomes.iter().map(code_and_message).map(|(code, message)| {
        AclCreationResult::default().with_error_code(code).with_error_message(message)
    });
    CreateAclsResponse::default().with_results(results.collect())
}

pub(super) async fn delete(call: &Call<'_>, request: DeleteAclsRequest) -> DeleteAclsResponse {
    let too_many =
        Failure(Code::InvalidRequest, format!("a request may have {MAX_FILTERS} filters"));
    let mut left = if request.filters.len() > MAX_FILTERS {
        Err(too_many)
    } else {
        all(call, Operation::Alter)
    };
    let mut results = Vec::new();
    for filter in &request.filters {
        let matching = Vec::from_iter(
            left.iter_mut().flat_map(|all| all.extract_if(.., |acl| passes(filter, acl))),
        );
        let deleted = each(&matching, async |acl| {
            let (code, message) = code_and_message(&change(call, acl, false).await);
            binding(acl).with_error_code(code).with_error_message(message)
        });
        let deleted = deleted.await;
        let (code, message) = if deleted.is_empty() {
            code_and_message(&left)
        } else {
            code_and_message(&recheck(call).await)
        };
        results.push(
            DeleteAclsFilterResult::default()
                .with_error_code(code)
                .with_error_message(message)
                .with_matching_acls(deleted),
        );
    }
    DeleteAclsResponse::default().with_filter_results(results)
}
