//! The checks that every HTTP request passes before its handler: origin, authentication and
//! authorization. This module also writes changes and refusals to the audit log.

use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, OnceLock};

use axum::extract::{FromRequestParts, MatchedPath, Request};
use axum::http::header::{AUTHORIZATION, CONNECTION, HOST, ORIGIN, WWW_AUTHENTICATE};
use axum::http::request::Parts;
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::Value;
use tokio::sync::oneshot;

use super::extract::Target;
use super::http_places::HttpConnection;
use super::kerberos::ROLE_TOKEN;
use super::routes::Need;
use crate::admin::turns::WorkPermit;
use crate::admin::{Admin, Api, ApiError, answer};
use crate::auth::sasl::{Attempt, Outcome};
use crate::auth::{Certificate, Credentials, Principal, unauthenticated};
use crate::catalog::{Right, Use, is_coordinator_topic};
use crate::engine::replication::cluster_of;
use crate::runtime::clock;
use crate::server::{Origin, Verdict};
use crate::types::error::quoted;
use crate::types::{ErrorCode, Refusal};

const MAX_AUDITED_CHARS: usize = 2000;

/// The other end of an HTTP connection.
pub struct Client {
    pub address: SocketAddr,
    pub is_secure: bool,
    pub certificate: Option<Certificate>,
    pub connection: Arc<HttpConnection>,
}

/// Who makes a request.
#[derive(Clone, Default)]
pub struct Caller {
    pub principal: Arc<Principal>,
    pub is_secure: bool,
    /// The existing user that a failed login has named.
    claimed_user: Option<String>,
    /// What the request has set, for the audit log. A raw body is never recorded, since it may hold
    /// a secret.
    detail: Arc<OnceLock<Value>>,
}

impl Caller {
    /// Records what the request changes, for the audit log. Only the first call counts.
    pub fn note(&self, detail: Value) {
        _ = self.detail.set(detail);
    }
}

pub(super) fn text(
    headers: &HeaderMap,
    name: impl axum::http::header::AsHeaderName,
) -> Option<&str> {
    headers.get(name).map(|value| value.to_str().unwrap_or("?"))
}

fn credentials(headers: &HeaderMap) -> Result<Credentials, Refusal> {
    let Some(header) = text(headers, AUTHORIZATION) else { return Ok(Credentials::None) };
    let (scheme, rest) = header.trim().split_once(' ').unwrap_or_default();
    match BASE64_STANDARD.decode(rest.trim()) {
        _ if scheme.eq_ignore_ascii_case("bearer") => Ok(Credentials::Token(rest.into())),
        Ok(pair) if scheme.eq_ignore_ascii_case("basic") => {
            // RabbitMQ's tools can send a token only as the password of a user without a name.
            let pair = String::from_utf8_lossy(&pair);
            Ok(pair.strip_prefix(':').map_or_else(
                || Credentials::basic(&pair),
                |token| Credentials::Token(token.into()),
            ))
        }
        _ => Err(unauthenticated("the Authorization header must be Bearer and a token, or Basic")),
    }
}

/// Refuses cross-site requests. A browser sends a request for any page that asks it to, but reports
/// that page's origin.
fn check_site(headers: &HeaderMap) -> Result<(), Refusal> {
    let is_ours = |origin: &str| {
        let host = origin.split_once("://").map(|(_, host)| host);
        host.zip(text(headers, HOST))
            .is_some_and(|(theirs, ours)| theirs.eq_ignore_ascii_case(ours))
    };
    let is_same_origin = match text(headers, "sec-fetch-site") {
        // No page can set this header, and it stays true behind a proxy that rewrites the host.
        Some("same-origin") => true,
        None | Some("none") => text(headers, ORIGIN).is_none_or(is_ours),
        Some(_) => false,
    };
    if is_same_origin {
        return Ok(());
    }
    Err(Refusal::new(ErrorCode::Forbidden, "a page on another site may not call the admin API"))
}

/// Refuses a dry-run parameter where it is not supported. Other unknown parameters are ignored, as
/// in Pulsar, but ignoring this one would make the change for real.
fn check_dry_run(parts: &Parts) -> Result<(), Refusal> {
    let has_dry_run = ["/admin/v2/setup", "/admin/v2/rebalance", "/admin/v2/cluster/recovery"]
        .contains(&parts.uri.path());
    let is_misplaced = |pair: &&str| {
        let name = pair.split_once('=').map_or(*pair, |(name, _)| name);
        name.replace(['-', '_'], "").eq_ignore_ascii_case("dryrun")
            && *pair != "dryRun=false"
            && !(has_dry_run && *pair == "dryRun=true")
    };
    match parts.uri.query().unwrap_or_default().split('&').find(is_misplaced) {
        Some(pair) if !parts.method.is_safe() => Err(Refusal::malformed(format!(
            "{} is not supported; only /setup, /rebalance and /cluster/recovery have a dry run, with dryRun=true",
            quoted(pair)
        ))),
        _ => Ok(()),
    }
}

/// Guards against DNS rebinding: another site can make its own name resolve to loopback, and
/// then counts as the same origin.
fn check_host(admin: &Admin, headers: &HeaderMap) -> Result<(), Refusal> {
    let Some(header) = text(headers, HOST).filter(|_| admin.site.bind.is_loopback()) else {
        return Ok(());
    };
    let host =
        header.parse::<Authority>().map(|one| one.host().to_ascii_lowercase()).unwrap_or_default();
    let is_address = host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok();
    if is_address
        || host == "localhost"
        || host.ends_with(".localhost")
        || admin.site.http_hosts.contains(&host)
    {
        return Ok(());
    }
    let message = format!(
        "a broker on loopback answers to localhost and to addresses, and not to {}; add that with --http-hosts",
        quoted(header)
    );
    Err(Refusal::new(ErrorCode::Forbidden, message))
}

pub(super) async fn check(admin: &Admin, attempt: Attempt, client: &Client) -> Verdict {
    let (later, verdict) = oneshot::channel();
    let (certificate, from) = (client.certificate.as_ref(), Some(client.address));
    let later = |verdict| _ = later.send(verdict);
    let gatekeeper = admin.cores.gatekeeper();
    let quick =
        gatekeeper.log_in(attempt, certificate, &admin.catalog.snapshot().users, from, later);
    let verdict = match quick {
        Some(verdict) => verdict,
        None => verdict.await.unwrap_or_else(|_| Err(Refusal::shutting_down())),
    };
    let origin = Origin { protocol: "http", address: from, principal: None };
    verdict.inspect_err(|refusal| gatekeeper.note_deferred_login(refusal, || origin.to_json()))
}

async fn log_in(
    admin: &Admin,
    headers: &HeaderMap,
    client: &Client,
    caller: &mut Caller,
) -> Result<(), Refusal> {
    let gatekeeper = admin.cores.gatekeeper();
    let Some(authenticator) = gatekeeper.authenticator() else {
        caller.principal = Principal::unchecked();
        return Ok(());
    };
    if let Some(token) = text(headers, ROLE_TOKEN) {
        caller.principal = authenticator.check_role_token(token, clock::now().unix_ms)?;
        return Ok(());
    }
    let attempt = Attempt::Credentials(credentials(headers)?);
    caller.claimed_user = gatekeeper.known_user(&attempt, &admin.catalog.snapshot().users);
    let Outcome::Accepted(principal, _) = check(admin, attempt, client).await? else {
        unreachable!("only a SASL login has challenges")
    };
    // The key or password may have been revoked during the check.
    gatekeeper.check_vouched(&principal, &admin.catalog.snapshot().users)?;
    (caller.principal, caller.claimed_user) = (principal, None);
    Ok(())
}

async fn authorize(admin: &Admin, need: Need, who: &Principal, parts: &mut Parts) -> Api<()> {
    let wanted = match need {
        Need::Nothing | Need::Login => return Ok(()),
        _ if who.is_super => return Ok(()),
        Need::SuperUser => {
            return Ok(admin.catalog.snapshot().authorize(who, Right::Operate)?);
        }
        Need::TenantAdmin => None,
        Need::List | Need::See => Some(Use::See),
        Need::Produce => Some(Use::Produce),
        Need::Consume => Some(Use::Consume),
    };
    let target = Target::from_request_parts(parts, admin).await?;
    let catalog = admin.catalog.snapshot();
    // Pulsar's clients may look for the transaction coordinators over HTTP.
    if need == Need::See && target.has("topic") && is_coordinator_topic(&target.topic()?) {
        return Ok(());
    }
    // A consumer may not skip messages that geo-replication has yet to send.
    let is_copying =
        target.has("subscription") && cluster_of(target.part("subscription")).is_some();
    match wanted.filter(|_| !is_copying || parts.method.is_safe()) {
        None if target.has("vhost") => {
            catalog.authorize(who, Right::Administer(target.namespace()?.tenant()))
        }
        None => catalog.authorize(who, Right::Administer(target.part("tenant"))),
        Some(wanted) if need == Need::List || !target.has("topic") => {
            catalog.authorize(who, Right::Namespace(&target.namespace()?, wanted))
        }
        Some(wanted) => catalog.authorize(who, Right::Topic(&target.topic()?, wanted)),
    }?;
    if need == Need::Consume && !parts.method.is_safe() {
        let name = target.has("subscription").then(|| target.part("subscription"));
        catalog.authorize_subscription(who, &target.namespace()?, name)?;
    }
    Ok(())
}

/// Waits for the tenant's work limit, since a call about a topic may query all its partitions.
/// Client lookups query none, and must not wait.
async fn await_turn(admin: &Admin, parts: &mut Parts) -> WorkPermit {
    let route = parts.extensions.get::<MatchedPath>().map_or("", MatchedPath::as_str);
    let is_lookup = parts.method == Method::GET && route.ends_with("/partitions");
    if is_lookup || !route.starts_with("/admin/v2/{domain}/") || !route.contains("{topic}") {
        return WorkPermit::default();
    }
    let target = Target::from_request_parts(parts, admin).await;
    let Ok(name) = target.and_then(|target| target.topic()) else { return WorkPermit::default() };
    let partitions =
        admin.catalog.snapshot().topic(&name).map_or(0, |topic| topic.partition_count() as usize);
    admin.work.topic_calls.take(name.namespace().tenant(), partitions).await
}

async fn admit(
    admin: &Admin,
    need: Need,
    parts: &mut Parts,
    client: &Client,
    caller: &mut Caller,
) -> Api<()> {
    if need == Need::Nothing {
        return Ok(());
    }
    check_site(&parts.headers)?;
    log_in(admin, &parts.headers, client, caller).await?;
    if caller.principal.is_anonymous {
        check_host(admin, &parts.headers)?;
    }
    client.connection.note_login(&caller.principal);
    authorize(admin, need, &caller.principal, parts).await?;
    Ok(check_dry_run(parts)?)
}

fn audited(parts: &Parts, client: &Client, caller: &Caller) -> Value {
    let (address, principal) = (Some(client.address), Some(&*caller.principal));
    let mut fields = Origin { protocol: "http", address, principal }
        .to_json_with(caller.claimed_user.as_deref());
    // The query is left out, like the body.
    fields["path"] = parts.uri.path().chars().take(MAX_AUDITED_CHARS).collect::<String>().into();
    fields["method"] = parts.method.as_str().into();
    fields
}

pub async fn guard(admin: Admin, request: Request, next: Next) -> Response {
    let (mut parts, body) = request.into_parts();
    let client = parts.extensions.get::<Arc<Client>>().expect("the listener adds it").clone();
    let method = if parts.method == Method::HEAD { Method::GET } else { parts.method.clone() };
    let rules =
        parts.extensions.get::<MatchedPath>().and_then(|path| admin.rules.get(path.as_str()));
    let Some(&(_, need)) = rules.into_iter().flatten().find(|(ruled, _)| *ruled == method) else {
        return ApiError::new(
            StatusCode::METHOD_NOT_ALLOWED,
            "this path does not take that method",
        )
        .into_response();
    };
    let mut caller = Caller { is_secure: client.is_secure, ..Caller::default() };
    if let Err(error) = admit(&admin, need, &mut parts, &client, &mut caller).await {
        if let Some(refusal) = error.as_denial() {
            admin.cores.gatekeeper().note_refusal(&refusal, || audited(&parts, &client, &caller));
        }
        let mut response = error.into_response();
        if response.status() == StatusCode::UNAUTHORIZED {
            let headers = [(WWW_AUTHENTICATE, "Bearer"), (CONNECTION, "close")];
            response
                .headers_mut()
                .extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
        }
        return response;
    }
    let own_turn = await_turn(&admin, &mut parts).await;
    let fields = (method != Method::GET).then(|| audited(&parts, &client, &caller));
    parts.extensions.insert(caller.clone());
    let handling = next.run(Request::from_parts(parts, body));
    let Some(fields) = fields else { return handling.await };
    // A change is finished and audited even if its client disconnects. Otherwise shards could keep
    // running with the old policies.
    let turn = admin.changes.clone().acquire_owned().await.expect("it is never closed");
    let finishing = tokio::spawn(async move {
        let response = handling.await;
        record(&admin, fields, &caller, response.status()).await;
        drop((turn, own_turn));
        response
    });
    finishing.await.unwrap_or_else(|_| ApiError::from(Refusal::shutting_down()).into_response())
}

async fn record(admin: &Admin, mut fields: Value, caller: &Caller, status: StatusCode) {
    let Some(audit) = &admin.cores.gatekeeper().audit else { return };
    fields["status"] = status.as_u16().into();
    if status.is_client_error() {
        return audit.refusal(|| fields);
    }
    if let Some(detail) = caller.detail.get() {
        fields["detail"] = detail.clone();
    }
    _ = answer(|written| audit.change(fields, written)).await;
}
