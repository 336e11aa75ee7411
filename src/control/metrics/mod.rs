//! `/metrics`, for Prometheus. A role gets the series of what it may see, and a super-user the broker's own too.

mod cores;
mod page;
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

use super::census::{Census, Reach};
use super::extract::Target;
use super::messages::Held;
use super::routes::{Need::Login, Routes};
use super::{Admin, Api, Site};
use crate::broker::Usage;
use crate::catalog::Snapshot;
use crate::model::Refusal;
use crate::model::auth::Principal;
use crate::runtime::host;
use crate::shard::CoreStats;
use page::Page;

/// Pages that are being made or sent at once. One with every topic can be very large.
pub const MAX_SCRAPES: usize = 4;

pub(super) fn routes(routes: &mut Routes) {
    routes.prefix = "";
    routes.at("/metrics").get(Login, metrics);
    routes.at("/metrics/").get(Login, metrics);
}

/// All that a page is made from.
struct Scrape {
    who: Arc<Principal>,
    site: Arc<Site>,
    catalog: Arc<Snapshot>,
    cores: Vec<CoreStats>,
    census: Arc<Census>,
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
    let turn = admin.scrapes.clone().acquire_owned().await.expect("it is never closed");
    let scrape = Scrape {
        census: admin.census(Reach::Broker).await?,
        usages: admin.usages(Reach::Broker).await?,
        cores: admin.core_stats().await?,
        who: target.caller.principal,
        site: admin.site.clone(),
        catalog: admin.catalog.snapshot(),
        has_topics,
    };
    // On a thread that ends with it, since its priority cannot be raised again.
    let (reply, page) = tokio::sync::oneshot::channel();
    let write = move || {
        host::lower_own_priority();
        let (mut registry, mut page) = (Registry::with_prefix("geminga"), String::new());
        registry.register_collector(Box::new(scrape));
        text::encode(&mut page, &registry).expect("a string takes any text");
        _ = reply.send(Held(page.into_bytes(), turn));
    };
    _ = std::thread::Builder::new().name("metrics".into()).spawn(write);
    let page = page.await.map_err(|_| {
        Refusal::new(
            crate::model::ErrorCode::Unavailable,
            "the broker cannot start a thread; try again",
        )
    })?;
    let headers = [
        (CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8"),
        (X_CONTENT_TYPE_OPTIONS, "nosniff"),
    ];
    Ok((headers, Bytes::from_owner(page)))
}
