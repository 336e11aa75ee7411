//! The cluster's status, as this broker sees it.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use serde_json::{Value, json};

use crate::admin::{Admin, Api};
use crate::catalog::Snapshot;
use crate::catalog::members::{GroupState, Member, OwnerTable, PEER, ReplicaState};
use crate::catalog::topology::{MemberRecord, MemberState, Topology};
use crate::types::{ErrorCode, Refusal, ShardId};

pub fn owner_table(catalog: &Snapshot) -> Result<Arc<OwnerTable>, Refusal> {
    catalog.owner_table().ok_or_else(|| {
        Refusal::not_found(
            "this broker runs alone; a cluster's brokers are started with --peers or --etcd",
        )
    })
}

fn broker(table: &OwnerTable, member: &Member) -> Value {
    let shards =
        table.owners.iter().filter(|(_, owner)| **owner == member.number).map(|(shard, _)| shard);
    json!({
        "number": member.number,
        "version": member.version,
        "cores": member.cores,
        "ready": member.is_ready,
        "state": if member.is_ready { "ready" } else { "not ready" },
        "addresses": member.addresses,
        "shards": Vec::from_iter(shards),
    })
}

fn replicated_broker(
    table: &OwnerTable,
    topology: &Topology,
    number: u32,
    record: &MemberRecord,
) -> Value {
    let live =
        table.members.get(&number).or(table.outside.as_ref().filter(|own| own.number == number));
    let mut json = live.map_or_else(
        || json!({ "number": number, "ready": false, "state": "down", "addresses": { PEER: record.address }, "shards": [] }),
        |member| broker(table, member),
    );
    if live.is_some() && !table.members.contains_key(&number) {
        (json["ready"], json["state"]) = (false.into(), "cut off".into());
    }
    match record.state {
        MemberState::Leaving => json["state"] = "leaving".into(),
        MemberState::Draining if live.is_some() => {
            let is_needed = |group: &GroupState| {
                group.leader == Some(number)
                    || group
                        .replicas
                        .iter()
                        .any(|one| one.broker == number && one.state == ReplicaState::Leaving)
            };
            json["state"] =
                if table.groups.values().any(is_needed) { "draining" } else { "drained" }.into();
        }
        _ => {}
    }
    let held = topology
        .shards()
        .filter(|(_, assignment)| assignment.all().any(|id| id.broker() == number));
    json["replicas"] = json!(Vec::from_iter(held.map(|(shard, _)| shard)));
    json["rack"] = json!(record.rack);
    json
}

fn group((shard, state): (&ShardId, &GroupState)) -> Value {
    let mut json = json!(state);
    json["shard"] = if *shard == ShardId::CATALOG { "catalog".into() } else { shard.0.into() };
    json
}

pub async fn get(State(admin): State<Admin>) -> Api<Json<Value>> {
    let catalog = admin.catalog.snapshot();
    let (table, shards) = (owner_table(&catalog)?, || catalog.shards().map(|(_, shard)| shard));
    let unserved = Vec::from_iter(shards().filter(|shard| table.owner(*shard).is_err()));
    let mut json =
        json!({ "name": admin.cluster_name(), "shards": shards().count(), "unserved": unserved });
    let Some(topology) = &catalog.topology else {
        if !table.is_member() {
            return Err(Refusal::new(
                ErrorCode::Unavailable,
                "this broker cannot reach etcd; ask another",
            )
            .into());
        }
        json["mode"] = "stateless".into();
        json["etcdAlarm"] = json!(table.etcd_alarm);
        json["brokers"] = table.members.values().map(|member| broker(&table, member)).collect();
        return Ok(Json(json));
    };
    let is_short =
        |shard: &ShardId| table.groups.get(shard).is_none_or(|group| group.is_under_replicated);
    let under_replicated = Vec::from_iter(shards().filter(is_short));
    let is_leaving = topology.members.values().any(|one| one.state == MemberState::Leaving);
    json["mode"] = "replicated".into();
    json["replicas"] = topology.replicas.into();
    json["askedBroker"] = table.outside.as_ref().map_or(table.me, |own| own.number).into();
    json["isSettled"] = (unserved.is_empty()
        && under_replicated.is_empty()
        && !is_leaving
        && table.groups.values().all(|group| group.is_settled))
    .into();
    json["underReplicated"] = json!(under_replicated);
    json["brokers"] = topology
        .members
        .iter()
        .map(|(number, record)| replicated_broker(&table, topology, *number, record))
        .collect();
    json["groups"] = table.groups.iter().map(group).collect();
    Ok(Json(json))
}
