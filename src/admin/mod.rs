//! What runs on tokio threads, away from the cores, and reaches the cores only through their
//! inboxes. The control thread serves the admin HTTP API on Pulsar's `/admin/v2` paths, and requests
//! from other brokers. The `workers` do the rest.

mod amqp;
mod api;
mod cluster;
mod console;
mod expiry;
mod http;
mod kafka;
mod monitoring;
mod replication;
mod security;
mod shards;
mod storage;
mod turns;
mod workers;

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use futures_util::future::try_join_all;
use serde_json::json;
use tokio::net::TcpListener;
use tokio::sync::{Semaphore, watch};

pub use api::from_pulsar::PulsarSettings;
pub use api::lifetime::{retention, retention_json, retention_limits_json};

pub use amqp::definitions::MAX_BYTES as MAX_DEFINITIONS_BYTES;
pub use http::starting::answer_while_starting;
pub use security::key_source::{KeySource, shown_path};
pub use security::keys::{Security, read_file, read_identity, read_pem};
pub use security::oidc::{OidcSettings, check_issuer};
pub use workers::Worker;

use crate::catalog::{Catalog, Change, Scope, Snapshot};
use crate::cluster::ClusterAccess;
use crate::quota::Level;
use crate::server::answer;
use crate::server::{Config, Cores, MAX_HTTP_CONNECTIONS};
use crate::types::policy::Policies;
use crate::types::{ErrorCode, Refusal};
use http::http_places::HttpConnectionLimiter;
use http::routes::{Routes, Rules};
use security::handshake::Handshakes;

/// How many calls are sent to the cores together. The limit keeps a request about very many
/// partitions from holding up clients.
const CALLS_AT_ONCE: usize = 1024;

/// A port or socket for each listener that is enabled.
#[derive(Clone, Copy, Debug, Default)]
pub struct Ports<T = u16> {
    pub native: Option<T>,
    pub native_tls: Option<T>,
    pub pulsar: Option<T>,
    pub pulsar_tls: Option<T>,
    pub kafka: Option<T>,
    pub kafka_tls: Option<T>,
    pub amqp: Option<T>,
    pub amqp_tls: Option<T>,
    pub http: Option<T>,
    pub https: Option<T>,
}

/// How the broker was started, and where it listens.
#[derive(Debug)]
pub struct BrokerSettings {
    pub config: Config,
    pub security: Security,
    pub bind: IpAddr,
    pub ports: Ports,
    /// Whether the plain and the TLS port for AMQP are the defaults. Another program may then have them.
    pub has_default_amqp_ports: [bool; 2],
    pub pulsar_advertise: Option<String>,
    pub pulsar_tls_advertise: Option<String>,
    pub kafka_advertise: Option<String>,
    pub kafka_tls_advertise: Option<String>,
    /// Extra host names that a broker on loopback answers to, in lower case.
    pub http_hosts: Vec<String>,
    /// In a cluster, the host by which the other brokers and clients reach this one.
    pub advertise: Option<String>,
}

/// What was read from the files of [`Security`] at the start.
pub struct Loaded {
    pub fingerprints: [u32; 2],
    pub tls: Option<Arc<rustls::ServerConfig>>,
}

/// The state that the handlers on the control thread and the workers share. Clones share the same state.
#[derive(Clone)]
struct Admin {
    catalog: Catalog,
    cores: Cores,
    site: Arc<BrokerSettings>,
    rules: Arc<Rules>,
    reads: Arc<Semaphore>,
    scrapes: Arc<monitoring::metrics::Scrapes>,
    awaiting: Arc<Semaphore>,
    work: Arc<turns::WorkLimits>,
    /// Indexed by [`monitoring::topic_stats::Reach`].
    stats_caches: Arc<[tokio::sync::Mutex<monitoring::topic_stats::StatsCache>; 2]>,
    cluster: Option<Arc<ClusterAccess>>,
    links: Arc<replication::Links>,
    /// Limits the changes in progress. Changes outlive their connections, so the connection limit
    /// does not bound them.
    changes: Arc<Semaphore>,
    pools: Arc<tokio::sync::Mutex<storage::pools::StartedPools>>,
    /// Held to write while a topic grows or a subscription's policy changes, and to read while a
    /// subscription is made or deleted.
    growth: Arc<tokio::sync::RwLock<()>>,
    /// Held to read while the catalog commits a move or a pool, and to write while a backup takes
    /// its files.
    placement: Arc<tokio::sync::RwLock<()>>,
    rebalance: Arc<storage::rebalance::Job>,
    backups: Arc<storage::backups::Backups>,
    time_summaries: Arc<kafka::TimeSummaries>,
    queue_rates: Arc<amqp::management::Rates>,
    left_overs_cleared: Arc<tokio::sync::OnceCell<()>>,
    commit_order: Arc<kafka::CommitOrder>,
    /// See [`Security::short_names`].
    short_names: Arc<watch::Sender<HashMap<IpAddr, String>>>,
}

/// Starts the workers, and runs the control thread's services. `listeners` are for HTTP and HTTPS.
pub async fn serve(
    listeners: [Option<TcpListener>; 2],
    workers: Vec<Worker>,
    catalog: Catalog,
    cores: Cores,
    site: BrokerSettings,
    loaded: Loaded,
    cluster: Option<ClusterAccess>,
) -> std::convert::Infallible {
    let (Routes { router, rules, .. }, (tls, config)) = (Routes::all(), watch::channel(loaded.tls));
    let handshakes = Handshakes { config, cores: cores.clone() };
    let places = HttpConnectionLimiter::new(
        site.config.descriptors.http_connections,
        site.config.control_bytes(),
    );
    let admin = Admin {
        catalog,
        cores,
        site: site.into(),
        rules: rules.into(),
        reads: Semaphore::new(api::messages::MAX_READS).into(),
        scrapes: Arc::default(),
        awaiting: Semaphore::new(shards::MAX_AWAITING).into(),
        work: Arc::default(),
        stats_caches: Arc::default(),
        cluster: cluster.map(Arc::new),
        links: Arc::default(),
        changes: Semaphore::new(MAX_HTTP_CONNECTIONS).into(),
        pools: Arc::default(),
        growth: Arc::default(),
        placement: Arc::default(),
        rebalance: Arc::default(),
        backups: Arc::default(),
        short_names: Arc::default(),
        time_summaries: Arc::default(),
        queue_rates: Arc::default(),
        left_overs_cleared: Arc::default(),
        commit_order: kafka::CommitOrder::new(64 * workers.len()).into(),
    };
    let (guarding, negotiating) = (admin.clone(), admin.clone());
    let router = router
        .route_layer(axum::middleware::from_fn(move |request, next| {
            http::guard::guard(guarding.clone(), request, next)
        }))
        .fallback(async || ApiError::no_such_path())
        .layer(axum::middleware::from_fn(move |request, next| {
            http::kerberos::negotiate(negotiating.clone(), request, next)
        }))
        .with_state(admin.clone());
    for (core, worker) in workers.into_iter().enumerate() {
        workers::start(core, worker, &admin, &handshakes);
    }
    tokio::select! {
        never = http::listener::serve(listeners, router, handshakes, places) => never,
        never = self::cluster::peers::serve(&admin) => never,
        never = amqp::lifetimes::enforce(&admin) => never,
        never = replication::positions::carry(&admin) => never,
        never = expiry::enforce(&admin) => never,
        never = security::oidc::keep_current(&admin) => never,
        never = security::keys::keep_current(&admin, loaded.fingerprints, tls) => never,
    }
}

impl Admin {
    fn cluster_name(&self) -> &str {
        &self.site.config.cluster_name
    }

    /// Changes policies. The new policies are in force on every shard before this returns.
    async fn set_policies(
        &self,
        scope: Scope,
        edit: impl Fn(&mut Policies) + Send + Sync + 'static,
    ) -> Result<(), Refusal> {
        let catalog = self.change(Change::SetPolicies(scope.clone(), Arc::new(edit))).await?;
        self.refresh(&catalog.partitions_under(&scope.into())).await
    }

    /// Makes every core recheck its connections against the catalog and the keys: all connections,
    /// or only those that use `tenant`.
    async fn recheck(&self, tenant: Option<&str>) -> Result<(), Refusal> {
        let catalog = self.catalog.snapshot();
        let account = tenant.and_then(|name| {
            Some(catalog.chain_at(&Level::Tenant(name.into()))[2]?.account.clone())
        });
        let on_core = |core| {
            let account = account.clone();
            answer(move |reply| self.cores.recheck(core, account, reply))
        };
        try_join_all((0..self.cores.count()).map(on_core)).await.map(drop)
    }

    /// Commits a catalog change. In a cluster, every broker that answers has applied the change
    /// before this returns.
    async fn change(&self, change: Change) -> Result<Arc<Snapshot>, Refusal> {
        let catalog = answer(|reply| self.catalog.submit(change, reply)).await??;
        self.tell_others().await;
        Ok(catalog)
    }
}

type Api<T> = Result<T, ApiError>;

/// What a write answers when it succeeds.
const DONE: Api<StatusCode> = Ok(StatusCode::NO_CONTENT);

/// An HTTP error status, with the `reason` that the JSON response carries.
pub struct ApiError {
    status: StatusCode,
    reason: String,
}

impl ApiError {
    fn new(status: StatusCode, reason: impl Into<String>) -> Self {
        Self { status, reason: reason.into() }
    }

    /// Returns the error as a refusal, if it is an authentication or authorization failure.
    fn as_denial(&self) -> Option<Refusal> {
        let code = match self.status {
            StatusCode::UNAUTHORIZED => ErrorCode::Unauthenticated,
            StatusCode::FORBIDDEN => ErrorCode::Forbidden,
            _ => return None,
        };
        Some(Refusal::new(code, &self.reason))
    }

    fn no_such_path() -> Self {
        Self::new(StatusCode::NOT_FOUND, "there is no such path in the admin API")
    }

    /// For a setting that the broker would not act on, or cannot take as given.
    fn refused(reason: impl Into<String>) -> Self {
        Self::new(StatusCode::PRECONDITION_FAILED, reason)
    }

    /// Maps `code` to `status`, for calls where Pulsar uses an unusual status for that error.
    fn with_status(code: ErrorCode, status: StatusCode) -> impl Fn(Refusal) -> Self {
        move |refusal| {
            if refusal.code == code { Self::new(status, refusal.message) } else { refusal.into() }
        }
    }
}

impl From<Refusal> for ApiError {
    fn from(refusal: Refusal) -> Self {
        let status = match refusal.code {
            ErrorCode::Malformed => StatusCode::BAD_REQUEST,
            ErrorCode::NotFound => StatusCode::NOT_FOUND,
            ErrorCode::NotAllowed => StatusCode::METHOD_NOT_ALLOWED,
            ErrorCode::LimitExceeded => StatusCode::NOT_ACCEPTABLE,
            ErrorCode::TooLarge => StatusCode::PAYLOAD_TOO_LARGE,
            ErrorCode::AlreadyExists
            | ErrorCode::IncompatibleSchema
            | ErrorCode::TransactionClosed => StatusCode::CONFLICT,
            ErrorCode::Unauthenticated => StatusCode::UNAUTHORIZED,
            ErrorCode::Forbidden => StatusCode::FORBIDDEN,
            ErrorCode::InvalidName | ErrorCode::InUse | ErrorCode::BadSetting => {
                StatusCode::PRECONDITION_FAILED
            }
            ErrorCode::Unavailable | ErrorCode::OutcomeUnknown => StatusCode::SERVICE_UNAVAILABLE,
            _ => StatusCode::INTERNAL_SERVER_ERROR,
        };
        Self::new(status, refusal.message)
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        (self.status, Json(json!({ "reason": self.reason }))).into_response()
    }
}
