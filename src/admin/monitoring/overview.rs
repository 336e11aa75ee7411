//! One page of all topics' statistics, searched and sorted, for the console and `geminga top`. It
//! has only what the caller may see.

use std::collections::BTreeMap;

use axum::Json;
use axum::extract::State;
use serde_json::{Value, json};

use super::search::Search;
use super::topic_stats::{Backlog, Figures, Reach, TopicRow, Visible};
use crate::admin::http::extract::Target;
use crate::admin::http::routes::Need::Login;
use crate::admin::http::routes::Routes;
use crate::admin::monitoring::topic_stats;
use crate::admin::{Admin, Api};
use crate::catalog::Right;
use crate::engine::Usage;
use crate::runtime::clock;
use crate::types::histogram::BOUNDS_US;
use crate::types::{Refusal, TopicName};

const DEFAULT_COUNT: u64 = 50;
const MAX_COUNT: u64 = 1000;

pub(in crate::admin) fn routes(routes: &mut Routes) {
    routes.at("/overview").get(Login, overview);
    super::connections::routes(routes);
}

/// Returns the sort key that `sort` names. Rows are sorted by it in descending order.
fn measure(sort: Option<&str>) -> Result<fn(&Figures) -> f64, Refusal> {
    Ok(match sort.unwrap_or("name") {
        "name" => |_| 0.0,
        "busiest" => |one| one.messages_in_per_s + one.messages_out_per_s,
        "in" => |one| one.messages_in_per_s,
        "out" => |one| one.messages_out_per_s,
        "backlog" => |one| one.backlog as f64,
        "age" => |one| one.backlog_age_ms as f64,
        "stored" => |one| one.stored_bytes as f64,
        "quota" => |one| one.backlog_quota_used,
        "dead-letters" => |one| one.pending_dead_letters as f64,
        _ => {
            return Err(Refusal::malformed(
                "sort must be name, busiest, in, out, backlog, age, stored, quota or dead-letters",
            ));
        }
    })
}

/// How many rows the query skips, and how many it asks for.
pub(super) fn page_bounds(target: &Target) -> Result<(usize, usize), Refusal> {
    let count = target.count("count")?.unwrap_or(DEFAULT_COUNT).min(MAX_COUNT);
    Ok((target.count("skip")?.unwrap_or(0) as usize, count as usize))
}

/// Returns the total number of rows, and the requested page. `rows` must be in name order.
fn page<T: Copy>(
    rows: impl Iterator<Item = T>,
    figures: impl Fn(T) -> Figures,
    target: &Target,
) -> Result<(usize, Vec<T>), Refusal> {
    let measure = measure(target.query("sort"))?;
    let (skip, count) = page_bounds(target)?;
    let mut rows: Vec<_> =
        rows.enumerate().map(|(place, row)| (measure(&figures(row)), place, row)).collect();
    let (matched, end) = (rows.len(), skip.saturating_add(count));
    let order = |a: &(f64, usize, T), b: &(f64, usize, T)| b.0.total_cmp(&a.0).then(a.1.cmp(&b.1));
    if end < matched {
        rows.select_nth_unstable_by(end, order);
        rows.truncate(end);
    }
    rows.sort_unstable_by(order);
    Ok((matched, rows.into_iter().skip(skip).map(|(.., row)| row).collect()))
}

fn row(name: impl ToString, figures: &Figures) -> Value {
    let mut value = json!(figures);
    value["name"] = name.to_string().into();
    value
}

/// A subscription's own figures. The rates and the stored size are those of its topic.
fn figures_of((topic, own): (&TopicRow, &Backlog)) -> Figures {
    Figures {
        subscriptions: 1,
        consumers: own.distinct_consumers,
        distinct_consumers: own.distinct_consumers,
        unacked: own.unacked,
        backlog: own.messages,
        backlog_bytes: own.size_bytes,
        backlog_age_ms: own.age_ms,
        backlog_quota_used: own.quota_used,
        pending_dead_letters: own.pending_dead_letters,
        ..topic.figures
    }
}

fn subscription_rows(
    target: &Target,
    visible: &[Visible<'_>],
    mut search: Search,
) -> Result<(usize, Vec<Value>), Refusal> {
    let all = visible
        .iter()
        .flat_map(Visible::topics)
        .flat_map(|topic| topic.subscriptions.iter().map(move |own| (topic, own)))
        .filter(|(topic, own)| search.is_in(&own.name) || search.is_in_topic(&topic.name));
    let (matched, chosen) = page(all, figures_of, target)?;
    let shown = |(topic, own): (&TopicRow, &Backlog)| {
        let mut value = row(&own.name, &figures_of((topic, own)));
        value["topic"] = topic.name.to_string().into();
        value["subscription"] = own.name.as_str().into();
        value
    };
    Ok((matched, chosen.into_iter().map(shown).collect()))
}

fn rows(
    admin: &Admin,
    target: &Target,
    visible: &[Visible<'_>],
) -> Result<(usize, Vec<Value>), Refusal> {
    let mut search = Search::of(target)?;
    let mut sums = BTreeMap::<String, Figures>::new();
    match target.query("by").unwrap_or("topic") {
        "subscription" => return subscription_rows(target, visible, search),
        "topic" => {
            let topics = visible
                .iter()
                .flat_map(Visible::topics)
                .filter(|topic| search.is_in_topic(&topic.name));
            let (matched, topics) = page(topics, |topic| topic.figures, target)?;
            let shown = |topic: &TopicRow| {
                let mut value = row(&topic.name, &topic.figures);
                value["isRouter"] = topic.is_router.into();
                value
            };
            return Ok((matched, topics.into_iter().map(shown).collect()));
        }
        "namespace" => {
            sums.extend(visible.iter().map(|one| (one.namespace.name.to_string(), one.figures())))
        }
        "tenant" => {
            let catalog = admin.catalog.snapshot();
            let own = catalog.tenants().filter(|name| {
                target.query("tenant").is_none_or(|wanted| wanted == *name)
                    && catalog.authorize(&target.caller.principal, Right::Administer(name)).is_ok()
            });
            sums.extend(own.map(|name| (name.clone(), Figures::default())));
            visible.iter().for_each(|one| {
                sums.entry(one.namespace.name.tenant().into()).or_default().add(&one.figures())
            });
        }
        _ => return Err(Refusal::malformed("by must be tenant, namespace, topic or subscription")),
    }
    let (matched, sums) =
        page(sums.iter().filter(|(name, _)| search.is_in(name)), |(_, figures)| *figures, target)?;
    Ok((matched, sums.into_iter().map(|(name, figures)| row(name, figures)).collect()))
}

async fn overview(State(admin): State<Admin>, target: Target) -> Api<Json<Value>> {
    let topic_stats = topic_stats::topic_stats(&admin, Reach::Cluster).await?;
    let usages = topic_stats::usages(&admin, Reach::Cluster).await?;
    let who = &target.caller.principal;
    let mut visible = topic_stats.visible_to(who, &admin.catalog.snapshot());
    visible.retain(|Visible { namespace, .. }| {
        target.query("tenant").is_none_or(|wanted| wanted == namespace.name.tenant())
            && target.query("namespace").is_none_or(|wanted| wanted == namespace.name.to_string())
    });
    if let Some(wanted) = target.query("topic").map(str::parse::<TopicName>).transpose()? {
        visible.retain(|one| one.namespace.name == *wanted.namespace());
        visible.iter_mut().for_each(|one| {
            one.only = Some(one.topics().filter(|topic| *topic.name == wanted).collect())
        });
    }
    let (mut total, mut usage) = (Figures::default(), Usage::default());
    for one in &visible {
        total.add(&one.figures());
        usages.get(&one.namespace.account).inspect(|own| usage += own);
    }
    // A namespace's counters would tell of topics that the role may not see.
    let counters = visible
        .iter()
        .all(|one| one.only.is_none())
        .then(|| json!({ "traffic": usage.traffic, "publishLatency": usage.publish_latency }));
    let (matched, rows) = rows(&admin, &target, &visible)?;
    Ok(Json(json!({
        "cluster": admin.cluster_name(),
        "version": env!("CARGO_PKG_VERSION"),
        "io": admin.site.config.io.name(),
        "role": admin.site.security.authenticates().then_some(&who.role),
        "isSuperUser": who.is_super,
        "timeMs": clock::now().unix_ms,
        "measuredMs": topic_stats.taken_ms,
        "hasRates": topic_stats.has_rates,
        "boundsUs": BOUNDS_US,
        "counters": counters,
        "total": total,
        "matched": matched,
        "rows": rows,
    })))
}
