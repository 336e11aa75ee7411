//! The part of RabbitMQ's management API that autoscalers, monitors and health checks call.

use std::collections::HashMap;
use std::sync::Mutex;

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use futures_util::stream::{self, StreamExt, TryStreamExt};
use serde_json::{Value, json};

use super::requests::status_of;
use super::{definitions, policies};
use crate::admin::api::brokers;
use crate::admin::http::extract::Target;
use crate::admin::http::routes::Need::{List, Login, See, SuperUser, TenantAdmin};
use crate::admin::http::routes::Routes;
use crate::admin::{Admin, Api, ApiError};
use crate::catalog::queues::{BUILT_IN_EXCHANGES, Pattern, Queue, virtual_host};
use crate::catalog::{Right, Snapshot, Use};
use crate::engine::QueueStatus;
use crate::runtime::clock;
use crate::types::{ErrorCode, NamespaceName, PartitionId, Refusal, lock};

const MAX_CONCURRENT: usize = 64;
/// A rate is measured over at least this long, and over at most `MAX_SAMPLE_MS`.
const SAMPLE_MS: u64 = 5000;
const MAX_SAMPLE_MS: u64 = 600_000;

pub(in crate::admin) fn routes(routes: &mut Routes) {
    routes.prefix = "/api";
    routes.at("/overview").get(Login, overview);
    routes.at("/whoami").get(Login, async |target: Target| {
        Json(json!({ "name": target.caller.principal.role, "tags": [] }))
    });
    routes.at("/vhosts").get(Login, virtual_hosts);
    routes.at("/queues").get(Login, queues);
    routes.at("/queues/{vhost}").get(List, queues);
    routes.at("/queues/{vhost}/{topic}").get(See, queue);
    routes.at("/exchanges/{vhost}").get(List, exchanges);
    routes.at("/policies").get(Login, policies::list);
    routes.at("/policies/{vhost}").get(List, policies::list);
    routes
        .at("/policies/{vhost}/{policy}")
        .get(List, policies::get)
        .put(TenantAdmin, policies::put)
        .delete(TenantAdmin, policies::delete);
    routes.at("/aliveness-test/{vhost}").get(List, is_alive);
    routes.at("/health/checks/alarms").get(Login, has_no_alarm);
    routes.at("/health/checks/local-alarms").get(Login, has_no_alarm);
    routes.at("/health/checks/ready-to-serve-clients").get(Login, is_alive);
    routes.max_body_bytes = definitions::MAX_BYTES;
    routes.at("/definitions").post(SuperUser, definitions::import);
}

#[derive(Clone, Copy)]
struct Sample {
    at_ms: u64,
    /// The messages published and delivered so far, and their rates since the sample before.
    counts: [u64; 2],
    rates: [f64; 2],
}

/// The last sample of each queue that has been asked for lately. A rate is zero until a queue is asked for again.
#[derive(Default)]
pub struct Rates(Mutex<HashMap<PartitionId, Sample>>);

impl Rates {
    fn of(&self, queue: PartitionId, counts: [u64; 2]) -> [f64; 2] {
        let (mut samples, at_ms) = (lock(&self.0), clock::steady_ms());
        if samples.len() == samples.capacity() {
            samples.retain(|_, sample| sample.at_ms + MAX_SAMPLE_MS > at_ms);
        }
        let last = samples.entry(queue).or_insert(Sample { at_ms, counts, rates: [0.0; 2] });
        if last.at_ms + SAMPLE_MS <= at_ms {
            let rate = |index: usize| {
                counts[index].saturating_sub(last.counts[index]) as f64 * 1000.0
                    / (at_ms - last.at_ms) as f64
            };
            *last = Sample { at_ms, counts, rates: [0, 1].map(rate) };
        }
        last.rates
    }
}

async fn overview(State(admin): State<Admin>) -> Json<Value> {
    let version = env!("CARGO_PKG_VERSION");
    Json(
        json!({ "product_name": "Geminga", "product_version": version, "cluster_name": admin.cluster_name() }),
    )
}

/// The path's namespace, or else all that the caller may list.
pub(super) fn namespaces(
    catalog: &Snapshot,
    target: &Target,
) -> Result<Vec<NamespaceName>, Refusal> {
    if target.has("vhost") {
        return target
            .namespace()
            .and_then(|name| catalog.namespace(&name).map(|_| vec![name.clone()]));
    }
    let may_list = |name: &&NamespaceName| {
        catalog.authorize(&target.caller.principal, Right::Namespace(name, Use::See)).is_ok()
    };
    Ok(catalog.all_namespaces().map(|(name, _)| name).filter(may_list).cloned().collect())
}

async fn virtual_hosts(State(admin): State<Admin>, target: Target) -> Api<Json<Value>> {
    let all = namespaces(&admin.catalog.snapshot(), &target)?;
    Ok(Json(all.iter().map(|name| json!({ "name": virtual_host(name) })).collect()))
}

async fn describe(admin: &Admin, queue: &Queue) -> Result<Value, Refusal> {
    let QueueStatus { ready, unacked, consumers, published, .. } =
        status_of(admin, queue, false).await?;
    let (record, counts) = (&queue.record, [published, published.saturating_sub(ready)]);
    let [publish_rate, deliver_rate] = admin.queue_rates.of(queue.partition.id, counts);
    Ok(json!({
        "name": record.name,
        "vhost": virtual_host(queue.topic.namespace()),
        "type": record.kind,
        "state": "running",
        "durable": record.is_durable,
        "auto_delete": record.is_auto_delete,
        "exclusive": record.owner.is_some(),
        "arguments": record.arguments,
        "policy": record.policy,
        "consumers": consumers,
        "messages": ready + unacked,
        "messages_ready": ready,
        "messages_unacknowledged": unacked,
        "message_stats": {
            "publish": counts[0],
            "publish_details": { "rate": publish_rate },
            "deliver_get": counts[1],
            "deliver_get_details": { "rate": deliver_rate },
        },
    }))
}

async fn queue(State(admin): State<Admin>, target: Target) -> Api<Json<Value>> {
    let catalog = admin.catalog.snapshot();
    let queue = catalog.queue(
        &target.namespace()?,
        target.part("topic"),
        catalog.host(admin.cores.started_ms()),
    )?;
    Ok(Json(describe(&admin, &queue).await?))
}

/// Lists the queues that clients have declared. With `page`, the answer is an object that has one page of them.
async fn queues(State(admin): State<Admin>, target: Target) -> Api<Json<Value>> {
    let (catalog, wanted) = (admin.catalog.snapshot(), target.query("name").unwrap_or_default());
    let regex = target.flag("use_regex").then(|| Pattern::new(&format!("(?i){wanted}")));
    let regex = regex.transpose().map_err(|refusal| Refusal::malformed(refusal.message))?;
    let is_wanted = |name: &str| {
        regex.as_ref().map_or_else(
            || name.to_lowercase().contains(&wanted.to_lowercase()),
            |regex| regex.matches(name),
        )
    };
    let (host, namespaces) =
        (catalog.host(admin.cores.started_ms()), namespaces(&catalog, &target)?);
    let records = namespaces.iter().flat_map(|namespace| catalog.topics(namespace));
    let found = Vec::from_iter(records.filter_map(|(name, topic)| {
        catalog
            .queue(
                name.namespace(),
                &topic.queue.as_ref().filter(|record| is_wanted(&record.name))?.name,
                host,
            )
            .ok()
    }));
    let (page, count) = (target.count("page")?.map(|page| page as usize), found.len());
    if page == Some(0) {
        return Err(Refusal::malformed("pages are counted from 1").into());
    }
    let page_size = page.map_or(Ok(usize::MAX), |_| {
        target.count("page_size").map(|size| size.unwrap_or(100).max(1) as usize)
    })?;
    let shown = Vec::from_iter(
        found
            .into_iter()
            .skip(page.map_or(0, |page| (page - 1).saturating_mul(page_size)))
            .take(page_size),
    );
    let _turn = admin
        .work
        .streamed_answers
        .take(namespaces.first().map_or("", NamespaceName::tenant), shown.len())
        .await;
    let each = stream::iter(shown).map(async |queue| match describe(&admin, &queue).await {
        Err(deleted) if deleted.code == ErrorCode::NotFound => Ok(None),
        outcome => outcome.map(Some),
    });
    let items = Vec::from_iter(
        each.buffered(MAX_CONCURRENT).try_collect::<Vec<_>>().await?.into_iter().flatten(),
    );
    Ok(Json(match page {
        None => items.into(),
        Some(page) => json!({
            "page": page,
            "page_size": page_size,
            "page_count": count.div_ceil(page_size),
            "filtered_count": count,
            "item_count": items.len(),
            "items": items,
        }),
    }))
}

async fn exchanges(State(admin): State<Admin>, target: Target) -> Api<Json<Value>> {
    let (catalog, namespace) = (admin.catalog.snapshot(), target.namespace()?);
    catalog.namespace(&namespace)?;
    let declared = catalog.routers(&namespace).filter_map(|name| {
        Some(catalog.router(name).ok()?.record.exchange.as_ref()?.name.as_str())
    });
    let names = std::collections::BTreeSet::from_iter(
        declared.chain(BUILT_IN_EXCHANGES.map(|(name, _)| name)),
    );
    let all =
        names.into_iter().filter_map(|name| catalog.exchange(&namespace, name).ok()).map(|found| {
            let record = found.record;
            json!({
                "name": record.name,
                "vhost": virtual_host(&namespace),
                "type": record.type_name,
                "durable": record.is_durable,
                "auto_delete": record.is_auto_delete,
                "internal": record.is_internal,
                "arguments": record.arguments,
            })
        });
    let default = json!({ "name": "", "vhost": virtual_host(&namespace), "type": "direct", "durable": true, "auto_delete": false, "internal": false, "arguments": {} });
    Ok(Json([default].into_iter().chain(all).collect()))
}

async fn is_alive(admin: State<Admin>, target: Target) -> Api<Json<Value>> {
    namespaces(&admin.catalog.snapshot(), &target)?;
    brokers::ready(admin).await.map(|_| Json(json!({ "status": "ok" })))
}

/// The only alarm is a full disk on this broker.
async fn has_no_alarm(admin: State<Admin>) -> Api<Json<Value>> {
    let Json(cores) = brokers::cores(admin).await?;
    match cores.iter().flat_map(|core| &core.shards).any(|shard| shard.is_disk_full) {
        true => Err(ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "the broker's disk is full")),
        false => Ok(Json(json!({ "status": "ok" }))),
    }
}
