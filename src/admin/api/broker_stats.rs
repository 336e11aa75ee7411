//! Pulsar's reports on a broker as a whole. A namespace is never divided, which in Pulsar's terms is one bundle.

use axum::Json;
use axum::extract::State;
use serde_json::{Value, json};

use super::topics::{NAMESPACE, TOPIC};
use super::{brokers, stats};
use crate::admin::http::extract::Target;
use crate::admin::http::routes::Need::{See, SuperUser, TenantAdmin};
use crate::admin::http::routes::Routes;
use crate::admin::monitoring::topic_stats::{Figures, Reach, topic_stats};
use crate::admin::{Admin, Api};

pub(super) const BUNDLE: &str = "0x00000000_0xffffffff";

pub(in crate::admin) fn routes(routes: &mut Routes) {
    routes.at("/broker-stats/topics").get(SuperUser, stats::of_broker);
    routes.at("/broker-stats/load-report").get(SuperUser, load_report);
    routes.at("/broker-stats/metrics").get(SuperUser, metrics);
    // Pulsar lists its metadata stores here.
    routes.at("/brokers/internal-configuration").get(SuperUser, async || Json(json!({})));
    routes.at("/brokers/{cluster}/{broker}/ownedNamespaces").get(SuperUser, owned_namespaces);
    routes.at(format!("{NAMESPACE}/bundles")).get(TenantAdmin, bundles);
    routes.prefix = "";
    routes.at(format!("/lookup/v2/topic{TOPIC}/bundle")).get(See, bundle);
}

async fn bundle(State(admin): State<Admin>, target: Target) -> Api<&'static str> {
    admin.catalog.snapshot().namespace(target.topic()?.namespace())?;
    Ok(BUNDLE)
}

async fn bundles(State(admin): State<Admin>, target: Target) -> Api<Json<Value>> {
    admin.catalog.snapshot().namespace(&target.namespace()?)?;
    Ok(Json(json!({ "boundaries": Vec::from_iter(BUNDLE.split('_')), "numBundles": 1 })))
}

/// Any broker may have partitions of any namespace, so each lists them all.
async fn owned_namespaces(State(admin): State<Admin>) -> Json<Value> {
    let status =
        json!({ "broker_assignment": "shared", "is_controlled": false, "is_active": true });
    let catalog = admin.catalog.snapshot();
    let served = catalog.all_namespaces().filter(|(name, _)| catalog.check_served(name).is_ok());
    Json(served.map(|(name, _)| (format!("{name}/{BUNDLE}"), status.clone())).collect())
}

async fn load_report(State(admin): State<Admin>, target: Target) -> Api<Json<Value>> {
    let (all, mut sum) = (topic_stats(&admin, Reach::Broker).await?, Figures::default());
    all.namespaces.iter().for_each(|namespace| sum.add(&namespace.figures));
    let urls = brokers::urls(&admin, &target);
    Ok(Json(json!({
        "loadReportType": "LocalBrokerData",
        "webServiceUrl": urls.service_url,
        "webServiceUrlTls": urls.service_url_tls,
        "pulsarServiceUrl": urls.broker_service_url,
        "pulsarServiceUrlTls": urls.broker_service_url_tls,
        "brokerVersionString": env!("CARGO_PKG_VERSION"),
        "lastUpdate": all.taken_ms,
        "numTopics": sum.partitions,
        "numBundles": all.namespaces.len(),
        "numProducers": sum.producers,
        "numConsumers": sum.consumers,
        "msgRateIn": sum.messages_in_per_s,
        "msgRateOut": sum.messages_out_per_s,
        "msgThroughputIn": sum.bytes_in_per_s,
        "msgThroughputOut": sum.bytes_out_per_s,
    })))
}

async fn metrics(State(admin): State<Admin>) -> Api<Json<Value>> {
    let all = topic_stats(&admin, Reach::Broker).await?;
    let each = all.namespaces.iter().map(|namespace| {
        let own = namespace.figures;
        json!({
            "dimensions": { "cluster": admin.cluster_name(), "namespace": namespace.name.to_string() },
            "metrics": {
                "brk_in_rate": own.messages_in_per_s,
                "brk_in_tp_rate": own.bytes_in_per_s,
                "brk_out_rate": own.messages_out_per_s,
                "brk_out_tp_rate": own.bytes_out_per_s,
                "brk_storage_size": own.stored_bytes,
                "brk_msg_backlog": own.backlog,
                "brk_no_of_producers": own.producers,
                "brk_no_of_subscriptions": own.subscriptions,
                "brk_no_of_consumers": own.consumers,
            },
        })
    });
    Ok(Json(each.collect()))
}
