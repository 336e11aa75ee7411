//! Why a subscription is not moving, in one sentence over all its partitions.

use axum::Json;
use axum::extract::State;
use futures_util::future::try_join_all;
use serde_json::{Value, json};

use super::topics::TOPIC;
use crate::admin::http::extract::Target;
use crate::admin::http::routes::Need::See;
use crate::admin::http::routes::Routes;
use crate::admin::kafka::lag;
use crate::admin::{Admin, Api};
use crate::catalog::Placement;
use crate::engine::replication::cluster_of;
use crate::engine::{AdminOp, Cause, EventKind, SubscriptionStats, Why, no_subscription};
use crate::types::Refusal;
use crate::types::error::quoted;
use crate::types::units::counted;

pub(in crate::admin) fn routes(routes: &mut Routes) {
    routes.at(format!("{TOPIC}/subscription/{{subscription}}/why")).get(See, why);
}

/// Explains a Kafka group. Members fetch at their own pace, so the broker knows only who they are.
fn of_group(group: &SubscriptionStats) -> Why {
    let (cause, clause) = match group.consumers.first() {
        _ if group.backlog == 0 => {
            (Cause::CaughtUp, "it is a Kafka group that has committed all that there is".into())
        }
        None => {
            (Cause::NoConsumer, "it is a Kafka group with no consumer assigned; start one".into())
        }
        Some(member) if group.floor == 0 => (
            Cause::Moving,
            format!(
                "it is a Kafka group whose member {} has yet to commit a message; it moves as that polls and commits",
                quoted(&member.name)
            ),
        ),
        Some(member) => (
            Cause::Moving,
            format!(
                "it is a Kafka group whose member {} has committed up to offset {}; it moves as that polls and commits",
                quoted(&member.name),
                group.floor
            ),
        ),
    };
    Why { cause, clause, backlog: group.backlog }
}

async fn explain(
    admin: &Admin,
    partition: Placement,
    one: &SubscriptionStats,
) -> Result<(u32, Why), Refusal> {
    let is_replication = cluster_of(&one.name).is_some();
    if let Some(blocking) =
        one.blocking_transaction.filter(|_| one.backlog > 0 && (one.is_group || is_replication))
    {
        let clause = Why::clause_for_transaction(blocking);
        return Ok((
            partition.index,
            Why { cause: Cause::Transaction, clause, backlog: one.backlog },
        ));
    }
    if one.is_group {
        let why = match one.pending_commit.filter(|_| one.backlog > 0) {
            Some(id) => Why {
                cause: Cause::Transaction,
                clause: Why::clause_for_pending_commit(id),
                backlog: one.backlog,
            },
            None => of_group(one),
        };
        return Ok((partition.index, why));
    }
    if let Some(cluster) = cluster_of(&one.name) {
        let (cause, clause) = match &one.copy_problem {
            _ if one.backlog == 0 => {
                (Cause::CaughtUp, format!("cluster {cluster} has every message"))
            }
            Some(problem) => (
                Cause::Replication,
                format!("the last try to copy to cluster {cluster} has failed: {problem}"),
            ),
            None => (Cause::Moving, format!("it is being copied to cluster {cluster}")),
        };
        return Ok((partition.index, Why { cause, clause, backlog: one.backlog }));
    }
    match admin.run_on(partition, AdminOp::Explain { name: one.name.clone() }).await? {
        EventKind::Explained(why) => Ok((partition.index, *why)),
        other => unreachable!("a shard answered Explain with {other:?}"),
    }
}

async fn why(State(admin): State<Admin>, target: Target) -> Api<Json<Value>> {
    let topic = admin.catalog.snapshot().resolve(&target.topic()?)?;
    let name = target.part("subscription");
    let parts = lag::describe_subscription(&admin, &topic, name).await?;
    let asked = parts.iter().map(|(partition, one)| explain(&admin, *partition, one));
    let all = try_join_all(asked.collect::<Vec<_>>()).await?;
    let worst = all.iter().rev().max_by_key(|(_, why)| {
        (why.backlog > 0, !matches!(why.cause, Cause::CaughtUp | Cause::Moving), why.backlog)
    });
    let (index, worst) = worst.ok_or_else(|| no_subscription(&topic.name.to_string(), name))?;
    let backlog = all.iter().map(|(_, why)| why.backlog).sum();
    let alike = all.iter().filter(|(_, why)| why.cause == worst.cause).count();
    let size = if backlog == 0 {
        "no backlog".into()
    } else {
        format!("a backlog of {}", counted(backlog, "message"))
    };
    let place = match alike - 1 {
        _ if !topic.partitioned || worst.cause == Cause::CaughtUp => String::new(),
        0 => format!(" (on partition {index})"),
        others => {
            format!(" (on partition {index}, and likewise on {})", counted(others as u64, "other"))
        }
    };
    let each = all.iter().map(|(index, why)| json!({ "partition": index, "cause": why.cause, "backlog": why.backlog, "detail": why.clause }));
    Ok(Json(json!({
        "cause": worst.cause,
        "backlog": backlog,
        "sentence": format!("Subscription {} has {size}, and {}{place}.", quoted(name), worst.clause),
        "partitions": each.collect::<Vec<_>>(),
    })))
}
