//! The broker itself: its health, counters and settings, and the lookups that lead to it.

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use futures_util::future::try_join_all;
use serde_json::{Value, json};

use super::topics::TOPIC;
use crate::admin::http::extract::Target;
use crate::admin::http::routes::Need::{Login, Nothing, See, SuperUser};
use crate::admin::http::routes::Routes;
use crate::admin::{Admin, Api, ApiError, answer};
use crate::catalog::Cluster;
use crate::catalog::members::{HTTP, PULSAR};
use crate::server::CoreStats;
use crate::types::Refusal;
use crate::types::ShardId;
use crate::types::error::quoted;

pub(in crate::admin) fn routes(routes: &mut Routes) {
    let fixed =
        async || ApiError::refused("no setting can be changed while the broker runs; restart it");
    routes.at("/brokers").get(Login, list);
    routes.at("/brokers/{cluster}").get(Login, list);
    routes.at("/brokers/health").get(Nothing, health);
    routes.at("/brokers/ready").get(Nothing, ready);
    routes.at("/brokers/version").get(Login, async || env!("CARGO_PKG_VERSION"));
    routes.at("/brokers/leaderBroker").get(Login, leader);
    routes.at("/brokers/configuration").get(SuperUser, async || Json(json!([])));
    routes.at("/brokers/configuration/values").get(SuperUser, async || Json(json!({})));
    routes.at("/brokers/configuration/runtime").get(SuperUser, settings);
    routes.at("/brokers/configuration/{key}").delete(SuperUser, fixed);
    routes.at("/brokers/configuration/{key}/{value}").post(SuperUser, fixed);
    routes.at("/broker-stats/cores").get(SuperUser, cores);

    // Pulsar has these outside `/admin/v2`.
    routes.prefix = "";
    routes.at(format!("/lookup/v2/topic{TOPIC}")).get(See, look_up);
}

/// The HTTP address that the client used, which is also correct behind a port mapping.
fn http_address(admin: &Admin, target: &Target) -> String {
    let port = if target.caller.is_secure { admin.site.ports.https } else { admin.site.ports.http };
    target
        .host
        .as_ref()
        .map_or_else(|| address(admin, target, port.unwrap_or(0)), ToString::to_string)
}

fn address(admin: &Admin, target: &Target, port: u16) -> String {
    match &target.host {
        Some(reached) => format!("{}:{port}", reached.host()),
        None => std::net::SocketAddr::new(admin.site.bind, port).to_string(),
    }
}

/// This broker's URLs, for the listeners that are enabled.
pub(super) fn urls(admin: &Admin, target: &Target) -> Cluster {
    let (site, ports) = (&admin.site, admin.site.ports);
    let url = |scheme: &str, port: Option<u16>, known: Option<String>| {
        port.map(|port| {
            format!("{scheme}://{}", known.unwrap_or_else(|| address(admin, target, port)))
        })
    };
    let reached =
        |is_secure| (target.caller.is_secure == is_secure).then(|| http_address(admin, target));
    Cluster {
        url: url("geminga", ports.native, None).or(url("geminga+tls", ports.native_tls, None)),
        token: None,
        service_url: url("http", ports.http, reached(false)),
        service_url_tls: url("https", ports.https, reached(true)),
        broker_service_url: url("pulsar", ports.pulsar, site.pulsar_advertise.clone()),
        broker_service_url_tls: url(
            "pulsar+ssl",
            ports.pulsar_tls,
            site.pulsar_tls_advertise.clone(),
        ),
    }
}

pub(in crate::admin) async fn core_stats(admin: &Admin) -> Result<Vec<CoreStats>, Refusal> {
    let cores = &admin.cores;
    try_join_all((0..cores.count()).map(|core| answer(move |reply| cores.stats(core, reply)))).await
}

pub(in crate::admin) async fn cores(State(admin): State<Admin>) -> Api<Json<Vec<CoreStats>>> {
    Ok(Json(core_stats(&admin).await?))
}

/// Healthy means that every core answers.
async fn health(admin: State<Admin>) -> Api<&'static str> {
    cores(admin).await.map(|_| "ok")
}

/// The readiness check. Every core must answer. In a cluster, the broker must also be a member that
/// takes shards, and etcd must accept writes.
pub(in crate::admin) async fn ready(admin: State<Admin>) -> Api<&'static str> {
    if let Some(owner_table) = admin.catalog.snapshot().owner_table() {
        let unready = |why: &str| Err(ApiError::new(StatusCode::SERVICE_UNAVAILABLE, why));
        if let Some(alarm) = &owner_table.etcd_alarm {
            return unready(&format!("etcd has the alarm {alarm}, and refuses writes"));
        }
        if owner_table.members.get(&owner_table.me).is_none_or(|me| !me.is_ready) {
            return unready(match admin.catalog.snapshot().is_stateless() {
                true => {
                    "the broker is stopping or draining, or cannot reach etcd or the object store"
                }
                false => {
                    "the broker is stopping, is cut off from its cluster, or has yet to catch up"
                }
            });
        }
    }
    health(admin).await
}

async fn list(State(admin): State<Admin>, target: Target) -> Json<Vec<String>> {
    let is_here = !target.has("cluster") || target.part("cluster") == admin.cluster_name();
    Json(match admin.catalog.snapshot().owner_table() {
        _ if !is_here => Vec::new(),
        None => vec![http_address(&admin, &target)],
        Some(owner_table) => owner_table
            .members
            .values()
            .filter_map(|one| Some(one.address(HTTP, target.caller.is_secure).ok()?.into()))
            .collect(),
    })
}

async fn leader(State(admin): State<Admin>, target: Target) -> Json<Value> {
    let address = http_address(&admin, &target);
    let scheme = if target.caller.is_secure { "https" } else { "http" };
    Json(json!({ "serviceUrl": format!("{scheme}://{address}"), "brokerId": address }))
}

/// Returns the settings that Pulsar also has, under Pulsar's names.
async fn settings(State(admin): State<Admin>) -> Json<Value> {
    let site = &admin.site;
    let port = |port: Option<u16>| port.map(|port| port.to_string()).unwrap_or_default();
    Json(json!({
        "clusterName": site.config.cluster_name,
        "bindAddress": site.bind.to_string(),
        "brokerServicePort": port(site.ports.pulsar),
        "brokerServicePortTls": port(site.ports.pulsar_tls),
        "webServicePort": port(site.ports.http),
        "webServicePortTls": port(site.ports.https),
        "authenticationEnabled": site.security.authenticates().to_string(),
        "authorizationEnabled": site.security.authenticates().to_string(),
        "maxMessageSize": site.config.max_message_bytes.to_string(),
    }))
}

/// The URLs of the broker that serves the shard: for Pulsar's protocol and for HTTP, each without and with TLS.
pub(super) async fn urls_of_owner(
    admin: &Admin,
    target: &Target,
    shard: ShardId,
) -> Result<[Option<String>; 4], Refusal> {
    let listener = target.query("listenerName").filter(|name| !name.is_empty());
    let own = urls(admin, target);
    let owner = admin.await_owner(shard).await?.owner(shard)?;
    let url_of = |scheme: &str, name: Option<&str>, unnamed: Option<String>| {
        let address = match (&owner, name) {
            (Some(owner), _) => owner.listener(scheme, name)?,
            (None, Some(name)) => {
                &admin
                    .site
                    .config
                    .listeners
                    .iter()
                    .find(|one| one.name == name && one.scheme == scheme)?
                    .advertised
            }
            (None, None) => return unnamed,
        };
        Some(format!("{scheme}://{address}"))
    };
    let urls = [
        url_of(PULSAR[0], listener, own.broker_service_url),
        url_of(PULSAR[1], listener, own.broker_service_url_tls),
        url_of(HTTP[0], None, own.service_url),
        url_of(HTTP[1], None, own.service_url_tls),
    ];
    match listener {
        Some(name) if urls[..2] == [None, None] => Err(Refusal::bad_setting(format!(
            "the broker has no listener {} for Pulsar",
            quoted(name)
        ))),
        _ => Ok(urls),
    }
}

async fn look_up(State(admin): State<Admin>, target: Target) -> Api<Json<Value>> {
    let (catalog, topic) = (admin.catalog.snapshot(), target.topic()?);
    catalog.namespace(topic.namespace()).and_then(|_| catalog.check_served(topic.namespace()))?;
    let shard = catalog
        .resolve(&topic)
        .map_or_else(|_| catalog.promised_shard(&topic), |found| found.partitions[0].shard);
    let urls = urls_of_owner(&admin, &target, shard).await?;
    // The C++ client needs the keys for TLS, even when they are empty.
    let [url, tls, http, https] = urls.map(Option::unwrap_or_default);
    Ok(Json(
        json!({ "brokerUrl": url, "nativeUrl": url, "brokerUrlTls": tls, "brokerUrlSsl": tls, "httpUrl": http, "httpUrlTls": https }),
    ))
}
