//! Reads from the admin API of the Pulsar cluster that is being left. It changes nothing there.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use reqwest::header::{AUTHORIZATION, HeaderMap, LOCATION};
use reqwest::{Client, StatusCode, redirect};
use serde_json::Value;
use tokio::runtime::Runtime;

use crate::admin::read_pem;
use crate::auth::pem;
use crate::cli::credentials::{http_tls, read_token};
use crate::cli::{Exit, Failure};
use crate::types::{NamespaceName, TopicName};

const TIMEOUT: Duration = Duration::from_secs(60);
const MAX_REDIRECTS: usize = 10;

#[derive(Args)]
#[command(next_help_heading = "Pulsar")]
pub struct Source {
    /// Pulsar's admin URL, such as http://pulsar.example.com:8080
    #[arg(long, value_name = "URL")]
    pulsar_url: String,
    /// A token for Pulsar, or file:PATH
    #[arg(long, value_name = "TOKEN", env = "PULSAR_TOKEN", hide_env_values = true)]
    pulsar_token: Option<String>,
    /// The certificate authority that has signed Pulsar's certificates, as PEM [default: the system's]
    #[arg(long, value_name = "FILE")]
    pulsar_tls_ca: Option<PathBuf>,
}

pub struct PulsarAdmin {
    runtime: Runtime,
    client: Client,
    base: String,
    token: Option<String>,
}

/// A message's headers, or a resource's JSON.
pub struct Answer {
    pub headers: HeaderMap,
    pub json: Value,
}

impl Source {
    pub fn connect(&self) -> Result<PulsarAdmin, Failure> {
        let base =
            self.pulsar_url.trim().trim_end_matches('/').trim_end_matches("/admin/v2").to_owned();
        if !base.starts_with("http://") && !base.starts_with("https://") {
            return Err(Failure::usage(
                "--pulsar-url must be Pulsar's admin URL, which starts with http:// or https://",
            ));
        }
        let ca = self
            .pulsar_tls_ca
            .as_deref()
            .map(|path| read_pem(path, pem::certificates))
            .transpose()
            .map_err(Failure::usage)?;
        let client = Client::builder()
            .tls_backend_preconfigured(http_tls(base.starts_with("https://"), ca.as_deref(), None)?)
            .no_proxy()
            .redirect(redirect::Policy::none())
            .timeout(TIMEOUT);
        Ok(PulsarAdmin {
            runtime: tokio::runtime::Builder::new_current_thread()
                .enable_all()
                .build()
                .map_err(Failure::failed)?,
            client: client.build().map_err(Failure::failed)?,
            base,
            token: self
                .pulsar_token
                .as_deref()
                .map(read_token)
                .transpose()
                .map_err(Failure::usage)?,
        })
    }
}

impl PulsarAdmin {
    /// Returns `None` for what does not exist, or is turned off in this cluster. A broker redirects to the topic's owner, and
    /// the token goes along, though never from HTTPS to HTTP.
    pub fn find(&self, path: &str) -> Result<Option<Answer>, Failure> {
        let mut url = format!("{}/admin/v2/{path}", self.base);
        let unreachable = |error: reqwest::Error| Failure {
            exit: Exit::Unreachable,
            message: format!("cannot reach Pulsar at {}: {}", self.base, error.without_url()),
        };
        for _ in 0..MAX_REDIRECTS {
            let request = self.token.iter().fold(self.client.get(&url), |request, token| {
                request.header(AUTHORIZATION, format!("Bearer {token}"))
            });
            let response =
                self.runtime.block_on(async { request.send().await }).map_err(unreachable)?;
            let (status, headers) = (response.status(), response.headers().clone());
            let next = headers
                .get(LOCATION)
                .and_then(|next| next.to_str().ok())
                .filter(|_| status.is_redirection());
            if let Some(next) =
                next.filter(|next| next.starts_with("https://") || self.base.starts_with("http://"))
            {
                url = next.into();
                continue;
            }
            let json = serde_json::from_slice(
                &self.runtime.block_on(response.bytes()).map_err(unreachable)?,
            )
            .unwrap_or(Value::Null);
            return match status {
                _ if status.is_success() => Ok(Some(Answer { headers, json })),
                StatusCode::NOT_FOUND
                | StatusCode::METHOD_NOT_ALLOWED
                | StatusCode::PRECONDITION_FAILED => Ok(None),
                _ => Err(Failure::failed(format!(
                    "Pulsar answers {path} with {status}: {}",
                    json["reason"].as_str().unwrap_or("it gives no reason")
                ))),
            };
        }
        Err(Failure::failed(format!("Pulsar redirects {path} again and again")))
    }

    pub fn get(&self, path: &str) -> Result<Value, Failure> {
        let found = self.find(path)?.map(|answer| answer.json);
        found.ok_or_else(|| Failure::failed(format!("Pulsar at {} has no {path}", self.base)))
    }

    /// One of the broker's settings.
    pub fn setting(&self, name: &str) -> Result<String, Failure> {
        let value = self.get("brokers/configuration/runtime")?[name].as_str().map(String::from);
        value.ok_or_else(|| {
            Failure::failed(format!("Pulsar at {} does not show its {name}", self.base))
        })
    }

    /// The smallest message size limit under which everything is copied. Pulsar's replicator adds to each entry's metadata,
    /// and drops an entry without a word if that takes it over the receiver's limit.
    pub fn needed_message_bytes(&self) -> Result<u64, Failure> {
        Ok(self.setting("maxMessageSize")?.parse::<u64>().map_err(Failure::failed)? + (64 << 10))
    }

    pub fn names(&self, path: &str) -> Result<Vec<String>, Failure> {
        serde_json::from_value(self.get(path)?).map_err(|_| {
            Failure::failed(format!("{} does not answer as Pulsar's admin API does", self.base))
        })
    }

    /// The namespace's persistent topics, each partition by itself. Pulsar's own topics are left out.
    pub fn partitions(&self, namespace: &NamespaceName) -> Result<BTreeSet<TopicName>, Failure> {
        self.topics_at(&format!("persistent/{namespace}"))
    }

    pub fn topics_at(&self, path: &str) -> Result<BTreeSet<TopicName>, Failure> {
        let names = self
            .names(path)?
            .into_iter()
            .map(|name| name.parse::<TopicName>().map_err(Failure::failed));
        names
            .filter(|name| {
                !name.as_ref().is_ok_and(|name| {
                    name.local().starts_with("__")
                        || name.local().ends_with("__transaction_pending_ack")
                })
            })
            .collect()
    }
}

/// Whether a subscription is an application's, and not one of Pulsar's own.
pub fn is_applications(name: &str, stats: &Value) -> bool {
    !name.starts_with("__")
        && !name.starts_with("pulsar.")
        && stats["durable"] != false
        && stats["isDurable"] != false
}

pub fn larger_limit(needed_bytes: u64) -> String {
    format!(
        "--max-message-size {}M, or Pulsar drops its largest messages and chunks",
        needed_bytes.div_ceil(1 << 20)
    )
}
