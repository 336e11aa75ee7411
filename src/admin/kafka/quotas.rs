//! Kafka's client quotas. A user is a role in the caller's namespace. A user that has the namespace's name, as the user name
//! of a login can, stands for the limits of the whole namespace.

use std::collections::BTreeMap;

use kafka_protocol::messages::describe_client_quotas_request::ComponentData;
use kafka_protocol::messages::describe_client_quotas_response::{EntityData, EntryData, ValueData};
use kafka_protocol::messages::{
    AlterClientQuotasRequest, AlterClientQuotasResponse, DescribeClientQuotasRequest,
    DescribeClientQuotasResponse, alter_client_quotas_request as asked,
    alter_client_quotas_response as answered,
};
use serde_json::json;

use super::{Call, Failure, code_and_message, each};
use crate::catalog::Change;
use crate::catalog::kafka::acls::Operation;
use crate::catalog::kafka::{KafkaChange, Quota};
use crate::protocol::kafka::{Code, text};
use crate::quota::{Bound, Level};

const USER: &str = "user";
/// How a filter matches an entity's name.
const EXACT: i8 = 0;
const ANY_NAME: i8 = 2;

fn all(call: &Call<'_>) -> Result<BTreeMap<String, BTreeMap<Quota, u64>>, Failure> {
    call.check_cluster(Operation::DescribeConfigs)?;
    let (catalog, namespace) = (call.admin.catalog.snapshot(), &call.caller.namespace);
    let limits = &catalog.namespace(namespace)?.limits;
    let whole = Quota::ALL.into_iter().filter_map(|quota| {
        let bound = limits.get(&quota.limit())?;
        Some((quota, bound.amount? / u64::from(bound.period_s.unwrap_or(1).max(1))))
    });
    let roles =
        catalog.kafka.roles(namespace).map(|(role, record)| (role.clone(), record.quotas.clone()));
    Ok(roles
        .chain([(namespace.to_string(), whole.collect())])
        .filter(|(_, quotas)| !quotas.is_empty())
        .collect())
}

pub(super) async fn describe(
    call: &Call<'_>,
    request: DescribeClientQuotasRequest,
) -> DescribeClientQuotasResponse {
    let passes = |user: &str| {
        let matches = |one: &ComponentData| {
            &*one.entity_type == USER
                && (one.match_type == ANY_NAME
                    || (one.match_type == EXACT && one._match.as_deref() == Some(user)))
        };
        request.components.iter().all(matches) && !(request.strict && request.components.is_empty())
    };
    let found = all(call);
    let entries = found.iter().flatten().filter(|(user, _)| passes(user)).map(|(user, quotas)| {
        let values = quotas.iter().map(|(quota, rate)| {
            ValueData::default().with_key(quota.name().into()).with_value(*rate as f64)
        });
        let entity =
            EntityData::default().with_entity_type(USER.into()).with_entity_name(Some(text(user)));
        EntryData::default().with_entity(vec![entity]).with_values(values.collect())
    });
    let (code, message) = code_and_message(&found);
    DescribeClientQuotasResponse::default()
        .with_error_code(code)
        .with_error_message(message)
        .with_entries(Some(entries.collect()))
}

async fn alter_one(
    call: &Call<'_>,
    entry: &asked::EntryData,
    only_checks: bool,
) -> Result<(), Failure> {
    call.check_cluster(Operation::AlterConfigs)?;
    let refused = |why: &str| Failure(Code::InvalidRequest, why.into());
    let user = match &entry.entity[..] {
        [asked::EntityData { entity_type, entity_name: Some(name), .. }]
            if &**entity_type == USER =>
        {
            &**name
        }
        _ => {
            return Err(refused(
                "a quota must be for one named user; defaults, client ids and addresses are not supported",
            ));
        }
    };
    let quotas = entry.ops.iter().map(|op| {
        match Quota::ALL.into_iter().find(|quota| quota.name() == &*op.key) {
            None => Err(refused("the only quotas are producer_byte_rate and consumer_byte_rate")),
            Some(quota) if op.remove => Ok((quota, None)),
            Some(quota) if op.value >= 1.0 && op.value.fract() == 0.0 => {
                Ok((quota, Some(op.value as u64)))
            }
            Some(_) => Err(refused("a quota must be a whole number of bytes, from 1")),
        }
    });
    let (quotas, namespace) = (quotas.collect::<Result<Vec<_>, _>>()?, &call.caller.namespace);
    let (detail, level) =
        (json!(BTreeMap::from_iter(quotas.clone())), Level::Namespace(namespace.clone()));
    let is_whole = user == namespace.to_string();
    let change = match is_whole {
        true => Change::SetLimits(
            level.clone(),
            quotas.into_iter().map(|(quota, rate)| (quota.limit(), rate.map(Bound::of))).collect(),
        ),
        false => {
            Change::Kafka(KafkaChange::SetQuotas(namespace.clone(), user.into(), quotas).into())
        }
    };
    if only_checks {
        return Ok(change.check(&call.admin.catalog.snapshot())?);
    }
    let catalog = call.admin.change(change).await?;
    if is_whole {
        call.admin.refresh(&catalog.partitions_under(&level)).await?;
        call.admin.recheck(level.tenant()).await?;
    }
    call.record(user, detail).await;
    Ok(())
}

pub(super) async fn alter(
    call: &Call<'_>,
    request: AlterClientQuotasRequest,
) -> AlterClientQuotasResponse {
    let entries = each(&request.entries, async |entry| {
        let (code, message) =
            code_and_message(&alter_one(call, entry, request.validate_only).await);
        let entity = entry.entity.iter().map(|one| {
            answered::EntityData::default()
                .with_entity_type(one.entity_type.clone())
                .with_entity_name(one.entity_name.clone())
        });
        answered::EntryData::default()
            .with_error_code(code)
            .with_error_message(message)
            .with_entity(entity.collect())
    });
    AlterClientQuotasResponse::default().with_entries(entries.await)
}
