//! Draining and removing a cluster's brokers, and adding shards. The cluster then does the work by itself.

use std::sync::Arc;

use axum::extract::State;
use axum::http::StatusCode;

use super::status::owner_table;
use crate::admin::http::extract::{Body, Target, integer};
use crate::admin::{Admin, Api, ApiError, DONE};
use crate::catalog::Change;
use crate::catalog::topology::{MemberState, no_such_broker};
use crate::cluster::PeerRequest;
use crate::types::{Refusal, ShardId};

async fn set_state(admin: &Admin, target: &Target, state: MemberState) -> Api<StatusCode> {
    let (catalog, number): (_, u32) = (admin.catalog.snapshot(), target.number("number")?);
    let table = owner_table(&catalog)?;
    if catalog.topology.is_some() {
        let mut held = table
            .groups
            .range(..ShardId::CATALOG)
            .filter(|(_, group)| group.replicas.iter().any(|one| one.broker == number));
        if state == MemberState::Leaving
            && !table.members.contains_key(&number)
            && let Some((shard, _)) = held.find(|(_, group)| group.leader.is_none())
        {
            return Err(ApiError::refused(format!(
                "shard {shard} has no leader, so its replica on broker {number} cannot be replaced; start that broker, or see `geminga cluster recover --lost`"
            )));
        }
        admin
            .change(Change::EditTopology(Arc::new(move |topology| {
                topology.set_state(number, state)
            })))
            .await?;
        return DONE;
    }
    let member = table.members.get(&number).ok_or_else(|| no_such_broker(number))?;
    match state {
        MemberState::Leaving => Err(Refusal::not_allowed(
            "a stateless broker holds nothing, and leaves its cluster when it is stopped",
        )
        .into()),
        MemberState::Draining
            if !table.members.values().any(|other| other.number != number && other.is_ready) =>
        {
            Err(ApiError::refused(format!(
                "no other broker can take over from broker {number}; add one, or cancel a drain"
            )))
        }
        _ => {
            admin
                .ask::<()>(member, &PeerRequest::SetDraining(state == MemberState::Draining))
                .await?;
            DONE
        }
    }
}

pub async fn drain(State(admin): State<Admin>, target: Target) -> Api<StatusCode> {
    set_state(&admin, &target, MemberState::Draining).await
}

pub async fn end_drain(State(admin): State<Admin>, target: Target) -> Api<StatusCode> {
    set_state(&admin, &target, MemberState::Active).await
}

pub async fn remove(State(admin): State<Admin>, target: Target) -> Api<StatusCode> {
    set_state(&admin, &target, MemberState::Leaving).await
}

pub async fn grow(State(admin): State<Admin>, Body(asked): Body) -> Api<StatusCode> {
    owner_table(&admin.catalog.snapshot())?;
    let shards = integer(&asked)
        .and_then(|shards| u32::try_from(shards).ok())
        .filter(|shards| (1..=ShardId::MAX_PER_POOL).contains(shards));
    let shards = shards.ok_or_else(|| {
        Refusal::malformed(format!(
            "the body must be a number of shards, from 1 to {}",
            ShardId::MAX_PER_POOL
        ))
    })?;
    match admin.change(Change::AddShards(shards)).await?.broker.shards {
        has if has > shards => {
            Err(ApiError::refused(format!("the cluster has {has} shards, and cannot lose any")))
        }
        _ => DONE,
    }
}
