//! What every HTTP request passes before its handler: where it comes from, who sends it, and whether they may.
//! Changes and refusals go to the audit log from here.

use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::{AtomicBool, Ordering};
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
use super::routes::Need;
use super::{Admin, Api, ApiError, answer};
use crate::catalog::{Right, Use};
use crate::model::auth::{Certificate, Credentials, Principal, unauthenticated};
use crate::model::error::quoted;
use crate::model::replica::cluster_of;
use crate::model::{ErrorCode, Refusal};
use crate::shard::Origin;

const MAX_AUDITED_CHARS: usize = 2000;

/// The other end of an HTTP connection.
pub struct Client {
    pub address: SocketAddr,
    pub is_secure: bool,
    pub certificate: Option<Certificate>,
    /// It has made a request as some role.
    pub is_known: Arc<AtomicBool>,
}

/// Who makes a request.
#[derive(Clone, Default)]
pub struct Caller {
    pub principal: Arc<Principal>,
    pub is_secure: bool,
    /// What it has set, for the audit log. A body is never recorded as it came, since it may hold a secret.
    detail: Arc<OnceLock<Value>>,
}

impl Caller {
    pub fn note(&self, detail: Value) {
        _ = self.detail.set(detail);
    }
}

fn text(headers: &HeaderMap, name: impl axum::http::header::AsHeaderName) -> Option<&str> {
    headers.get(name).map(|value| value.to_str().unwrap_or("?"))
}

fn credentials(headers: &HeaderMap) -> Result<Credentials, Refusal> {
    let Some(header) = text(headers, AUTHORIZATION) else { return Ok(Credentials::None) };
    let (scheme, rest) = header.trim().split_once(' ').unwrap_or_default();
    match BASE64_STANDARD.decode(rest.trim()) {
        _ if scheme.eq_ignore_ascii_case("bearer") => Ok(Credentials::Token(rest.into())),
        Ok(pair) if scheme.eq_ignore_ascii_case("basic") => {
            Ok(Credentials::basic(&String::from_utf8_lossy(&pair)))
        }
        _ => Err(unauthenticated("the Authorization header must be Bearer and a token, or Basic")),
    }
}

/// A browser sends a request for any page that asks it to, and says whose page that is.
fn check_site(headers: &HeaderMap) -> Result<(), Refusal> {
    let is_ours = |origin: &str| {
        let host = origin.split_once("://").map(|(_, host)| host);
        host.zip(text(headers, HOST))
            .is_some_and(|(theirs, ours)| theirs.eq_ignore_ascii_case(ours))
    };
    if text(headers, ORIGIN).is_none_or(is_ours)
        && matches!(text(headers, "sec-fetch-site"), None | Some("same-origin" | "none"))
    {
        return Ok(());
    }
    Err(Refusal::new(ErrorCode::Forbidden, "a page on another site may not call the admin API"))
}

impl Admin {
    /// Another site can have its own name resolve to loopback, and is then the same origin.
    fn check_host(&self, headers: &HeaderMap) -> Result<(), Refusal> {
        let Some(header) = text(headers, HOST).filter(|_| self.site.bind.is_loopback()) else {
            return Ok(());
        };
        let host = header
            .parse::<Authority>()
            .map(|one| one.host().to_ascii_lowercase())
            .unwrap_or_default();
        let is_address = host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok();
        if is_address
            || host == "localhost"
            || host.ends_with(".localhost")
            || self.site.http_hosts.contains(&host)
        {
            return Ok(());
        }
        let message = format!(
            "a broker on loopback answers to localhost and to addresses, and not to {}; add that with --http-hosts",
            quoted(header)
        );
        Err(Refusal::new(ErrorCode::Forbidden, message))
    }

    async fn log_in(
        &self,
        headers: &HeaderMap,
        client: &Client,
    ) -> Result<Arc<Principal>, Refusal> {
        let gatekeeper = self.cores.gatekeeper();
        let credentials =
            gatekeeper.authenticator().map_or(Ok(Credentials::None), |_| credentials(headers))?;
        let (later, verdict) = oneshot::channel();
        match gatekeeper
            .log_in(credentials, client.certificate.as_ref(), |verdict| _ = later.send(verdict))
        {
            Some(verdict) => verdict,
            None => verdict.await.unwrap_or_else(|_| Err(Refusal::shutting_down())),
        }
    }

    async fn authorize(&self, need: Need, who: &Principal, parts: &mut Parts) -> Api<()> {
        let wanted = match need {
            Need::Nothing | Need::Login => return Ok(()),
            _ if who.is_super => return Ok(()),
            Need::SuperUser => {
                return Ok(self.catalog.snapshot().authorize(who, Right::Operate)?);
            }
            Need::TenantAdmin => None,
            Need::List | Need::See => Some(Use::See),

            Need::Consume => Some(Use::Consume),
        };
        let (target, catalog) =
            (Target::from_request_parts(parts, self).await?, self.catalog.snapshot());
        // What another cluster has yet to get is not a consumer's to skip.
        let is_copying =
            target.has("subscription") && cluster_of(target.part("subscription")).is_some();
        Ok(match wanted.filter(|_| !is_copying || parts.method.is_safe()) {
            None => catalog.authorize(who, Right::Administer(target.part("tenant"))),
            Some(wanted) if need == Need::List || !target.has("topic") => {
                catalog.authorize(who, Right::Namespace(&target.namespace()?, wanted))
            }
            Some(wanted) => catalog.authorize(who, Right::Topic(&target.topic()?, wanted)),
        }?)
    }

    async fn admit(
        &self,
        need: Need,
        parts: &mut Parts,
        client: &Client,
        caller: &mut Caller,
    ) -> Api<()> {
        if need == Need::Nothing {
            return Ok(());
        }
        check_site(&parts.headers)?;
        caller.principal = self.log_in(&parts.headers, client).await?;
        if caller.principal.is_anonymous {
            self.check_host(&parts.headers)?;
        }
        client.is_known.store(true, Ordering::Relaxed);
        self.authorize(need, &caller.principal, parts).await
    }
}

fn audited(parts: &Parts, client: &Client, caller: &Caller) -> Value {
    let (address, principal) = (Some(client.address), Some(&*caller.principal));
    let mut fields = Origin { protocol: "http", address, principal }.to_json();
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
    if let Err(error) = admin.admit(need, &mut parts, &client, &mut caller).await {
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
    let fields = (method != Method::GET).then(|| audited(&parts, &client, &caller));
    parts.extensions.insert(caller.clone());
    let handling = next.run(Request::from_parts(parts, body));
    let Some(fields) = fields else { return handling.await };
    // A change is finished and recorded even if its client goes. Shards could otherwise go on by old policies.
    let turn = admin.changes.clone().acquire_owned().await.expect("it is never closed");
    let finishing = tokio::spawn(async move {
        let response = handling.await;
        record(&admin, fields, &caller, response.status()).await;
        drop(turn);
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
