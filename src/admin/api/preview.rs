//! What a change of policies or limits would delete, worked out on a copy of the catalog. Nothing
//! is changed.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use serde::Deserialize;
use serde_json::{Value, json};

use super::topics::{NAMESPACE, TOPIC};
use super::{limits, policies};
use crate::admin::http::extract::Target;
use crate::admin::http::routes::{Need, Routes};
use crate::admin::{Admin, Api, CALLS_AT_ONCE};
use crate::catalog::{Change, Placement, Snapshot};
use crate::engine::PartitionStats;
use crate::quota::{Budgets, Level, Limit, QuotaAction};
use crate::runtime::clock;
use crate::types::policy::Retention;
use crate::types::units::{counted, format_millis, format_size};
use crate::types::{Clock, Offset, Refusal, TopicName};

pub(in crate::admin) fn routes(routes: &mut Routes) {
    for (base, need) in [
        ("/brokers", Need::SuperUser),
        ("/tenants/{tenant}", Need::TenantAdmin),
        (NAMESPACE, Need::TenantAdmin),
        (TOPIC, Need::TenantAdmin),
    ] {
        routes.at(format!("{base}/preview")).get(need, preview);
    }
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Changes {
    /// Each policy's path suffix, and the body that would be posted to that path.
    policies: Vec<(String, Value)>,
    limits: Value,
}

async fn preview(State(admin): State<Admin>, target: Target) -> Api<Json<Value>> {
    let level = limits::level_of(&admin, &target)?;
    let changes: Changes = serde_json::from_str(target.query("changes").unwrap_or("{}"))
        .map_err(|error| Refusal::malformed(format!("the changes cannot be read: {error}")))?;
    let before = admin.catalog.snapshot();
    let mut after =
        before.after(Change::SetLimits(level.clone(), limits::changes_in(&changes.limits)?))?;
    if !changes.policies.is_empty() {
        if !target.has("namespace") {
            return Err(Refusal::malformed("only namespaces and topics have policies").into());
        }
        let (scope, mut set) = policies::stored(&admin, &target)?;
        for (name, value) in &changes.policies {
            policies::set_named(&mut set, name, value)?;
        }
        after =
            after.after(Change::SetPolicies(scope, Arc::new(move |policies| *policies = set)))?;
    }
    Ok(Json(json!({ "effects": effects(&admin, before, after, level).await? })))
}

/// All the rules that can delete a topic's messages.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Lifetime {
    retention: Retention,
    is_compacted: bool,
    /// Whether retention also deletes what compaction has kept, as under Kafka's
    /// `cleanup.policy=delete`.
    deletes_compacted: bool,
    ttl_ms: Option<u64>,
    /// The backlog limits, if their action is to evict messages.
    backlog_ms: Option<u64>,
    backlog_bytes: Option<u64>,
}

impl Lifetime {
    fn of(catalog: &Snapshot, topic: &TopicName) -> Self {
        let (rules, budgets) = (catalog.rules(topic), Budgets::of(catalog.chain(topic)));
        let evicting = |limit| {
            let (bound, _) = budgets.policy(limit)?;
            bound.amount.filter(|_| bound.action() == QuotaAction::Evict)
        };
        Self {
            retention: rules.retention,
            is_compacted: rules.compaction_threshold_bytes.is_some()
                && !rules.cleanup.deletes_compacted,
            deletes_compacted: rules.cleanup.deletes_compacted,
            ttl_ms: rules.message_ttl_ms,
            backlog_ms: evicting(Limit::BacklogAge),
            backlog_bytes: evicting(Limit::BacklogQuota),
        }
    }

    /// Returns a phrase for each way in which these rules keep less than `old`.
    fn losses_from(self, old: Self) -> Vec<String> {
        let lowered = |what: &str, old: Option<u64>, new: Option<u64>, show: fn(u64) -> String| {
            let new = new.filter(|new| old.is_none_or(|old| *new < old))?;
            Some(format!(
                "{what} falls from {} to {}",
                old.map_or("unlimited".into(), show),
                show(new)
            ))
        };
        let (was, now) = (old.retention, self.retention);
        let size_bytes = now.size_bytes.filter(|_| !now.keeps_nothing());
        let all = [
            lowered("the retention time", was.time_ms, now.time_ms, format_millis),
            lowered("the retention size", was.size_bytes, size_bytes, format_size),
            lowered("the message TTL", old.ttl_ms, self.ttl_ms, format_millis),
            lowered(
                "the age at which a backlog is evicted",
                old.backlog_ms,
                self.backlog_ms,
                format_millis,
            ),
            lowered(
                "the size at which a backlog is evicted",
                old.backlog_bytes,
                self.backlog_bytes,
                format_size,
            ),
            (old.is_compacted && !self.is_compacted)
                .then(|| "compaction stops keeping the latest message of each key".into()),
        ];
        all.into_iter().flatten().collect()
    }
}

/// The topics that lose protection, with their new lifetimes. Each phrase maps to the first topic
/// that it applies to, and to the number of such topics.
#[derive(Default)]
struct Weakened {
    topics: Vec<(Lifetime, Vec<Placement>)>,
    phrases: BTreeMap<String, (TopicName, u64)>,
}

impl Weakened {
    fn find(before: &Snapshot, after: &Snapshot, level: &Level) -> Self {
        let is_under = |name: &TopicName| match level {
            Level::Broker => true,
            Level::Tenant(tenant) => name.namespace().tenant() == tenant,
            Level::Namespace(namespace) => name.namespace() == namespace,
            Level::Topic(topic) => name == topic,
        };
        let mut found = Self::default();
        for (name, topic) in before.all_topics() {
            if !is_under(name) || !name.is_persistent() || before.is_router(name) {
                continue;
            }
            let (old, new) = (Lifetime::of(before, name), Lifetime::of(after, name));
            let phrases = new.losses_from(old);
            // A topic with no threshold may have been compacted by a command, which only its shards
            // know.
            if !phrases.is_empty() || (new.deletes_compacted && !old.deletes_compacted) {
                found.topics.push((new, topic.partitions().collect()));
            }
            for phrase in phrases {
                found.phrases.entry(phrase).or_insert_with(|| (name.clone(), 0)).1 += 1;
            }
        }
        found
    }
}

/// What a change would delete immediately. Sizes are converted to message counts with the
/// partition's average message size.
#[derive(Default)]
struct Losses {
    deleted: u64,
    deleted_bytes: u64,
    unacked: u64,
    /// The messages that compaction has kept and that retention may now delete. Their ages are not
    /// looked up.
    compacted: u64,
}

impl Losses {
    /// `aged` are the offsets below which messages are too old for the backlog, and for retention.
    fn add(&mut self, lifetime: Lifetime, stats: &PartitionStats, aged: [Offset; 2]) {
        let (start, end) = (stats.start_offset, stats.end_offset);
        let each_bytes = ((stats.stored_bytes - stats.compacted_bytes)
            / stats.retained_messages().max(1))
        .max(1);
        let over =
            |bytes: Option<u64>| bytes.map_or(0, |bytes| end.saturating_sub(bytes / each_bytes));
        let acked_below = aged[0].max(over(lifetime.backlog_bytes));
        let durable = || stats.subscriptions.iter().filter(|one| one.is_durable);
        let dropped = durable().map(|one| acked_below.saturating_sub(one.floor).min(one.backlog));
        self.unacked += dropped.max().unwrap_or(0);
        let needed = durable().map(|one| one.floor.max(acked_below)).fold(end, Offset::min);
        let cut = aged[1].max(over(lifetime.retention.size_bytes)).min(needed);
        self.deleted += cut.saturating_sub(start);
        self.deleted_bytes += cut.saturating_sub(start) * each_bytes;
        if lifetime.deletes_compacted {
            self.compacted += stats.compacted_messages;
        }
    }
}

/// Returns a sentence for each protection that the topics under `level` would lose, and for the
/// amount that would be deleted.
pub(super) async fn effects(
    admin: &Admin,
    before: Arc<Snapshot>,
    after: Snapshot,
    level: Level,
) -> Result<Vec<String>, Refusal> {
    let finding = tokio::task::spawn_blocking(move || Weakened::find(&before, &after, &level));
    let Weakened { topics, phrases } = finding.await.map_err(|_| Refusal::shutting_down())?;
    let mut losses = Losses::default();
    for (lifetime, partitions) in &topics {
        let acked_ms = lifetime.ttl_ms.into_iter().chain(lifetime.backlog_ms).min();
        for some in partitions.chunks(CALLS_AT_ONCE) {
            let acked = older_than(admin, some, acked_ms).await?;
            let deleted = older_than(admin, some, lifetime.retention.time_ms).await?;
            let mut all = admin.descriptions(some);
            for (acked, deleted) in acked.into_iter().zip(deleted) {
                let (_, stats) = all.next().await?.expect("there is one for each partition");
                losses.add(*lifetime, &stats, [acked, deleted]);
            }
        }
    }
    let mut effects =
        Vec::from_iter(phrases.into_iter().map(|(phrase, (first, count))| match count {
            1 => format!("{phrase} on {first}"),
            _ => format!("{phrase} on {count} topics, such as {first}"),
        }));
    if losses.unacked > 0 {
        effects.push(format!("it drops about {} now", counted(losses.unacked, "unacked message")));
    }
    if losses.compacted > 0 {
        let count = counted(losses.compacted, "message");
        effects.push(format!("retention deletes up to {count} that compaction has kept"));
    }
    if losses.deleted > 0 || (!effects.is_empty() && losses.compacted == 0) {
        let (count, size) = (counted(losses.deleted, "message"), format_size(losses.deleted_bytes));
        effects.push(format!("it deletes about {count} in {size} now"));
    }
    Ok(effects)
}

/// For each partition, the offset below which messages are at least `age_ms` old.
async fn older_than(
    admin: &Admin,
    partitions: &[Placement],
    age_ms: Option<u64>,
) -> Result<Vec<Offset>, Refusal> {
    let Some(age_ms) = age_ms else { return Ok(vec![0; partitions.len()]) };
    admin.locate(partitions, Clock::Append, (clock::now().unix_ms + 1).saturating_sub(age_ms)).await
}
