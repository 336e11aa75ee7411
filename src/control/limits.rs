//! The limits of the broker, a tenant, a namespace or a topic: setting them, and showing those in force.

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use serde_json::{Map, Value, json};

use super::extract::{Body, Target, parse};
use super::routes::{Need, Routes};
use super::topics::{NAMESPACE, TOPIC};
use super::{Admin, Api, ApiError, DONE, policies};
use crate::catalog::{Change, LimitChanges};
use crate::model::Refusal;
use crate::model::error::quoted;
use crate::model::limits::{Bound, Budget, Budgets, Level, Limit};

pub(super) fn routes(routes: &mut Routes) {
    for (base, to_read, to_set) in [
        ("/brokers", Need::SuperUser, Need::SuperUser),
        ("/tenants/{tenant}", Need::TenantAdmin, Need::SuperUser),
        (NAMESPACE, Need::See, Need::TenantAdmin),
        (TOPIC, Need::See, Need::TenantAdmin),
    ] {
        routes.at(format!("{base}/limits")).get(to_read, read).post(to_set, write);
    }
}

/// It exists.
pub(super) fn level_of(admin: &Admin, target: &Target) -> Api<Level> {
    if target.has("namespace") {
        return Ok(policies::stored(admin, target)?.0.into());
    }
    if !target.has("tenant") {
        return Ok(Level::Broker);
    }
    admin.catalog.snapshot().tenant(target.part("tenant"))?;
    Ok(Level::Tenant(target.part("tenant").into()))
}

/// An object with each limit's amount, or its whole bound, or null to unset it.
pub(super) fn changes_in(body: &Value) -> Api<LimitChanges> {
    let change = |(name, value): (String, Value)| {
        let limit = Limit::named(&name)
            .ok_or_else(|| ApiError::refused(format!("there is no limit {}", quoted(&name))))?;
        let bound = match value.as_u64() {
            Some(amount) => Some(Bound::of(amount)),
            None => parse(&value, limit.name())?,
        };
        Ok((limit, bound))
    };
    parse::<Map<_, _>>(body, "the limits")?.into_iter().map(change).collect()
}

fn changes_json(changes: &LimitChanges) -> Value {
    changes.iter().map(|(limit, bound)| (limit.name(), json!(bound))).collect()
}

impl Admin {
    /// They hold on every core before it returns.
    pub(super) async fn set_limits(
        &self,
        target: &Target,
        level: Level,
        changes: LimitChanges,
    ) -> Result<(), Refusal> {
        target.caller.note(changes_json(&changes));
        let catalog = self.change(Change::SetLimits(level.clone(), changes)).await?;
        self.refresh(&catalog.partitions_under(&level)).await?;
        self.recheck(level.tenant()).await
    }
}

async fn write(State(admin): State<Admin>, target: Target, Body(body): Body) -> Api<StatusCode> {
    admin.set_limits(&target, level_of(&admin, &target)?, changes_in(&body)?).await?;
    DONE
}

/// Every level's totals, and each policy from the narrowest level that sets it.
async fn read(State(admin): State<Admin>, target: Target) -> Api<Json<Value>> {
    let (level, catalog) = (level_of(&admin, &target)?, admin.catalog.snapshot());
    let budgets = Budgets::of(catalog.chain_at(&level));
    // What the whole broker has in use is other tenants' business too.
    let used = |budget: &Budget, limit| {
        catalog
            .used(budget, limit)
            .filter(|_| budget.level != Level::Broker || target.caller.principal.is_super)
    };
    let mut rows = Vec::new();
    for limit in Limit::ALL.iter().copied() {
        let set = budgets.levels().filter_map(|budget| Some((budget, *budget.limits.get(&limit)?)));
        for (budget, bound) in set.take(if limit.is_total() { usize::MAX } else { 1 }) {
            let mut row = json!(bound);
            (row["name"], row["level"]) = (limit.name().into(), budget.level.kind().into());
            (row["text"], row["used"]) = (limit.format(bound).into(), used(budget, limit).into());
            rows.push(row);
        }
    }
    let own =
        budgets.levels().find(|budget| budget.level == level && !matches!(level, Level::Topic(_)));
    let counted =
        |limit: &Limit| Some((limit.name().strip_prefix("max-")?, json!(used(own?, *limit)?)));
    Ok(Json(
        json!({ "limits": rows, "used": Limit::ALL.iter().filter_map(counted).collect::<Value>() }),
    ))
}
