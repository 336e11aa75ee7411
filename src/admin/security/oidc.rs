//! Fetches the signing keys of the configured OpenID Connect providers, and keeps them current.

use std::convert::Infallible;
use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use futures_util::future::join_all;
use reqwest::{Client, Url, redirect};
use rustls::ClientConfig;
use serde::Deserialize;

use crate::admin::{Admin, read_pem};
use crate::auth::oidc::{KeySet, Provider, Providers};
use crate::auth::pem;
use crate::client::{authorities, tls_config_trusting};
use crate::runtime::clock;
use crate::types::error::quoted;
use crate::types::secrets::quoted_url;

/// The least time between two fetches, however many tokens name unknown keys.
const PAUSE: Duration = Duration::from_secs(2);
const RETRY_AFTER: Duration = Duration::from_secs(10);
const TIMEOUT: Duration = Duration::from_secs(10);
const MAX_DOCUMENT_BYTES: usize = 1 << 20;

#[derive(Clone, Debug)]
pub struct OidcSettings {
    pub issuers: Vec<String>,
    pub audiences: Vec<String>,
    pub role_claim: String,
    pub ca: Option<PathBuf>,
    pub refresh: Duration,
}

impl OidcSettings {
    pub(super) fn providers(&self) -> Result<Providers, String> {
        // Report a bad file at the start, and not at the first fetch.
        self.read_ca()?;
        Ok(Providers {
            all: self.issuers.iter().cloned().map(Provider::new).collect(),
            audiences: self.audiences.clone(),
            role_claim: self.role_claim.clone(),
        })
    }

    fn read_ca(&self) -> Result<Option<Vec<u8>>, String> {
        self.ca.as_ref().map(|path| read_pem(path, pem::certificates)).transpose()
    }

    fn tls(&self) -> Result<ClientConfig, String> {
        tls_config_trusting(authorities(self.read_ca()?.as_deref())?, None)
    }
}

fn is_loopback(url: &Url) -> bool {
    let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
    host == "localhost" || host.parse().is_ok_and(|address: IpAddr| address.is_loopback())
}

/// Parses a URL from which keys may be fetched.
fn secure_url(text: &str, allows_loopback: bool) -> Option<Url> {
    Url::parse(text).ok().filter(|url| {
        url.scheme() == "https" || (url.scheme() == "http" && allows_loopback && is_loopback(url))
    })
}

pub fn check_issuer(text: &str) -> Result<String, String> {
    let is_bare = |url: &Url| {
        url.query().or(url.fragment()).or(url.password()).is_none() && url.username().is_empty()
    };
    secure_url(text, true).filter(is_bare).map(|_| text.into()).ok_or_else(|| {
        format!(
            "{} is not an issuer's https:// URL, without a login or a query; http:// is only for loopback",
            quoted_url(text)
        )
    })
}

async fn download(client: &Client, url: Url) -> Result<Vec<u8>, String> {
    let name = quoted_url(url.as_str());
    let failed = |error: reqwest::Error| {
        let causes =
            std::iter::successors(Some(&error as &dyn std::error::Error), |one| one.source());
        format!("cannot fetch {name}: {}", causes.last().unwrap_or(&error))
    };
    let mut response = client.get(url).send().await.map_err(failed)?;
    if !response.status().is_success() {
        return Err(format!("{name} answers {}", response.status()));
    }
    let mut document = Vec::new();
    while let Some(chunk) = response.chunk().await.map_err(failed)? {
        document.extend_from_slice(&chunk);
        if document.len() > MAX_DOCUMENT_BYTES {
            return Err(format!("{name} answers with over {MAX_DOCUMENT_BYTES} bytes"));
        }
    }
    Ok(document)
}

async fn fetch(settings: &OidcSettings, issuer: &str) -> Result<KeySet, String> {
    #[derive(Deserialize)]
    struct Discovery {
        issuer: String,
        jwks_uri: String,
    }
    let url = format!("{}/.well-known/openid-configuration", issuer.trim_end_matches('/'));
    let url = Url::parse(&url).map_err(|error| error.to_string())?;
    let (is_local, settings) = (is_loopback(&url), settings.clone());
    let tls = tokio::task::spawn_blocking(move || settings.tls()).await;
    let builder = Client::builder()
        .tls_backend_preconfigured(tls.map_err(|error| error.to_string())??)
        .redirect(redirect::Policy::none())
        .timeout(TIMEOUT);
    let client = if is_local { builder.no_proxy() } else { builder }.build();
    let client = client.map_err(|error| error.to_string())?;
    let found: Discovery = serde_json::from_slice(&download(&client, url).await?)
        .map_err(|_| "its discovery document lacks `issuer` or `jwks_uri`".to_owned())?;
    if found.issuer != issuer {
        return Err(format!(
            "it calls itself {}, which --oidc-issuer must match exactly",
            quoted(&found.issuer)
        ));
    }
    let url = secure_url(&found.jwks_uri, is_local).ok_or_else(|| {
        format!("its jwks_uri {} is not an https:// URL", quoted_url(&found.jwks_uri))
    })?;
    KeySet::parse(&download(&client, url).await?)
        .map_err(|problem| format!("its jwks_uri is of no use: {problem}"))
}

async fn follow(admin: &Admin, settings: &OidcSettings, provider: &Provider) -> Infallible {
    let (issuer, mut reported) = (&provider.issuer, None);
    loop {
        let began_ms = clock::steady_ms();
        let fetched = fetch(settings, issuer).await;
        let interval =
            if fetched.is_ok() { settings.refresh } else { settings.refresh.min(RETRY_AFTER) };
        let problem = match &fetched {
            Ok(keys) => {
                keys.is_empty().then(|| "it publishes no signing key that can be used".into())
            }
            Err(problem) => Some(format!("{problem}; any keys from before stay in use")),
        };
        match &problem {
            _ if reported.as_ref() == Some(&problem) => {}
            Some(problem) => tracing::warn!("cannot get the keys of {issuer}: {problem}"),
            None => tracing::info!("the keys of {issuer} have been fetched"),
        }
        reported = Some(problem);
        if provider.finish_fetch(began_ms, fetched.ok()) {
            tracing::info!("{issuer} has withdrawn a key");
            // This fails only when the broker is stopping.
            _ = admin.recheck(None).await;
        }
        tokio::time::sleep(PAUSE).await;
        _ = tokio::time::timeout(interval.saturating_sub(PAUSE), provider.wants_fetch.notified())
            .await;
    }
}

pub(in crate::admin) async fn keep_current(admin: &Admin) -> Infallible {
    let providers = admin.cores.gatekeeper().authenticator().map(|one| one.providers.clone());
    if let Some((settings, providers)) = admin.site.security.oidc.as_ref().zip(providers) {
        join_all(providers.all.iter().map(|provider| follow(admin, settings, provider))).await;
    }
    std::future::pending().await
}
