//! `geminga clusters` and `geminga broker`.

use clap::{Args, Subcommand};
use serde_json::{Value, json};
use ureq::http::Method;

use super::http::Api;
use super::limits::{self, LimitFlags};
use super::{Report, facts};
use crate::cli::Failure;
use crate::model::Refusal;
use crate::model::limits::Level;
use crate::model::name::check_identifier;

pub(super) fn cluster_name(text: &str) -> Result<String, Refusal> {
    check_identifier("cluster", text.trim()).map(|()| text.trim().into())
}

#[derive(Args)]
pub struct Addresses {
    #[arg(value_parser = cluster_name)]
    cluster: String,
    /// Where its admin API is, for those who ask
    #[arg(long, value_name = "URL")]
    service_url: Option<String>,
    /// Where its Pulsar port is, likewise
    #[arg(long, value_name = "URL")]
    broker_url: Option<String>,
}

#[derive(Subcommand)]
pub enum ClusterAction {
    /// Register another cluster, so that tenants and namespaces can name it
    Create(Addresses),
    /// Change a cluster's addresses
    Update(Addresses),
    /// List the clusters
    List,
    /// Show a cluster's addresses
    Describe {
        #[arg(value_parser = cluster_name)]
        cluster: String,
    },
    /// Forget a cluster that no tenant or namespace names
    Delete {
        #[arg(value_parser = cluster_name)]
        cluster: String,
    },
}

#[derive(Subcommand)]
pub enum BrokerAction {
    /// Show the limits on the whole broker, and what is in use
    Describe,
    /// Change them. They are stored, and outlast a restart
    Update(LimitFlags),
}

impl Addresses {
    fn over(&self, mut known: Value) -> Value {
        for (field, given) in
            [("serviceUrl", &self.service_url), ("brokerServiceUrl", &self.broker_url)]
        {
            if let Some(url) = given {
                let is_secure = url.starts_with("https://") || url.starts_with("pulsar+ssl://");
                known[format!("{field}{}", if is_secure { "Tls" } else { "" })] = json!(url);
            }
        }
        known
    }
}

pub(super) fn clusters(action: ClusterAction, api: &Api) -> Result<Report, Failure> {
    let path = |cluster: &str| format!("clusters/{cluster}");
    Ok(match action {
        ClusterAction::Create(given) => {
            api.call(Method::PUT, &path(&given.cluster), &given.over(json!({})))?;
            Report::done("created", "cluster", given.cluster)
        }
        ClusterAction::Update(Addresses { service_url: None, broker_url: None, .. }) => {
            return Err(Failure::usage(
                "say what to change, such as --service-url http://HOST:8080",
            ));
        }
        ClusterAction::Update(given) => {
            api.call(
                Method::POST,
                &path(&given.cluster),
                &given.over(api.get(&path(&given.cluster))?),
            )?;
            Report::done("updated", "cluster", given.cluster)
        }
        ClusterAction::List => Report::list(api.names("clusters")?),
        ClusterAction::Describe { cluster } => {
            let mut json = api.get(&path(&cluster))?;
            json["name"] = cluster.into();
            let both = |field: &str| json!([json[field], json[format!("{field}Tls")]]);
            let rows = [
                ("cluster", &json["name"]),
                ("admin", &both("serviceUrl")),
                ("pulsar", &both("brokerServiceUrl")),
            ];
            Report { text: facts(&rows), json }
        }
        ClusterAction::Delete { cluster } => {
            api.call(Method::DELETE, &path(&cluster), &Value::Null)?;
            Report::done("deleted", "cluster", cluster)
        }
    })
}

pub(super) fn broker(action: BrokerAction, api: &Api) -> Result<Report, Failure> {
    match action {
        BrokerAction::Update(flags) if flags.is_empty() => {
            return Err(Failure::usage("say what to change, such as --max-storage 500G"));
        }
        BrokerAction::Update(flags) => {
            limits::set(api, "brokers", &flags.checked(&Level::Broker)?)?
        }
        BrokerAction::Describe => {}
    }
    let json = api.get("brokers/configuration/runtime")?;
    let text = facts(&[
        ("cluster", &json["clusterName"]),
        ("authentication", &json["authenticationEnabled"]),
    ]);
    limits::describe(api, "brokers", Report { text, json })
}
