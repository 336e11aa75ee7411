//! `/metrics`, for Prometheus. A role gets the series of what it may see, and a super-user the
//! broker's own too.

mod cores;
mod page;
mod pulsar;
mod remote;
mod replicas;
mod tenants;

use std::fmt;
use std::sync::Arc;

use axum::body::Bytes;
use axum::extract::State;
use axum::http::header::{CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS};
use axum::response::IntoResponse;
use foldhash::HashMap;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, text};
use prometheus_client::registry::Registry;
use tokio::sync::Semaphore;

use super::topic_stats::{Reach, TopicStats};
use crate::admin::api::brokers;
use crate::admin::api::messages::Held;
use crate::admin::http::extract::Target;
use crate::admin::http::routes::Need::Login;
use crate::admin::http::routes::Routes;
use crate::admin::monitoring::topic_stats;
use crate::admin::{Admin, Api, BrokerSettings};
use crate::auth::Principal;
use crate::catalog::Snapshot;
use crate::engine::Usage;
use crate::runtime::host;
use crate::server::CoreStats;
use crate::types::Refusal;
use page::Page;

/// Limits the metrics pages being built or sent at once, since a page with every topic can be very
/// large. Super-users have separate permits, which a tenant cannot hold by reading slowly.
pub struct Scrapes {
    of_super_users: Arc<Semaphore>,
    of_others: Arc<Semaphore>,
}

impl Default for Scrapes {
    fn default() -> Self {
        Self { of_super_users: Semaphore::new(3).into(), of_others: Semaphore::new(2).into() }
    }
}

pub(in crate::admin) fn routes(routes: &mut Routes) {
    routes.prefix = "";
    routes.at("/metrics").get(Login, metrics);
    routes.at("/metrics/").get(Login, metrics);
}

/// All that a page is made from.
struct Scrape {
    who: Arc<Principal>,
    site: Arc<BrokerSettings>,
    catalog: Arc<Snapshot>,
    cores: Vec<CoreStats>,
    topic_stats: Arc<TopicStats>,
    usages: HashMap<u32, Usage>,
    has_topics: bool,
}

impl fmt::Debug for Scrape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Scrape").finish_non_exhaustive()
    }
}

impl Collector for Scrape {
    fn encode(&self, encoder: DescriptorEncoder<'_>) -> fmt::Result {
        let mut page = Page(encoder);
        if self.who.is_super {
            cores::add(&mut page, self)?;
            remote::add(&mut page, self)?;
            replicas::add(&mut page, self)?;
        }
        tenants::add(&mut page, self)
    }
}

async fn metrics(State(admin): State<Admin>, target: Target) -> Api<impl IntoResponse> {
    let has_topics = match target.query("detail") {
        None | Some("namespaces") => false,
        Some("topics") => true,
        Some(_) => return Err(Refusal::malformed("detail must be namespaces or topics").into()),
    };
    let Scrapes { of_super_users, of_others } = &*admin.scrapes;
    let turns = if target.caller.principal.is_super { of_super_users } else { of_others };
    let turn = turns.clone().acquire_owned().await.expect("it is never closed");
    let who = target.caller.principal.clone();
    let (prefix, scrape): (_, Box<dyn Collector>) = match target.query("format") {
        Some("pulsar") => ("pulsar", Box::new(pulsar::Scrape::take(&admin, &who).await?)),
        None | Some("geminga") => {
            let scrape = Scrape {
                topic_stats: topic_stats::topic_stats(&admin, Reach::Broker).await?,
                usages: topic_stats::usages(&admin, Reach::Broker).await?,
                cores: brokers::core_stats(&admin).await?,
                who,
                site: admin.site.clone(),
                catalog: admin.catalog.snapshot(),
                has_topics,
            };
            ("geminga", Box::new(scrape))
        }
        Some(_) => return Err(Refusal::malformed("format must be geminga or pulsar").into()),
    };
    // Encode on a throwaway thread, since a lowered thread priority cannot be raised again.
    let (reply, page) = tokio::sync::oneshot::channel();
    let write = move || {
        host::lower_own_priority();
        let (mut registry, mut page) = (Registry::with_prefix(prefix), String::new());
        registry.register_collector(scrape);
        text::encode(&mut page, &registry).expect("a string takes any text");
        _ = reply.send(Held(page.into_bytes(), turn));
    };
    _ = std::thread::Builder::new().name("metrics".into()).spawn(write);
    let page = page.await.map_err(|_| {
        Refusal::new(
            crate::types::ErrorCode::Unavailable,
            "the broker cannot start a thread; try again",
        )
    })?;
    let headers = [
        (CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8"),
        (X_CONTENT_TYPE_OPTIONS, "nosniff"),
    ];
    Ok((headers, Bytes::from_owner(page)))
}
