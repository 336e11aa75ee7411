//! `geminga clusters`: the clusters that tenants and namespaces can name, and their geo-replication
//! settings.

use clap::parser::ValueSource;
use clap::{Arg, ArgMatches, Args, Command, FromArgMatches, Subcommand};
use reqwest::Method;
use serde_json::{Value, json};

use super::consent::Consent;
use super::existing::Existing;
use super::http::Api;
use super::{Group, Report, facts};
use crate::cli::Failure;
use crate::types::Refusal;
use crate::types::name::check_identifier;
use crate::types::secrets::redact;

pub(super) fn cluster_name(text: &str) -> Result<String, Refusal> {
    check_identifier("cluster", text.trim()).map(|()| text.trim().into())
}

/// The geo-replication link to another cluster. Here `--url`, and a `--token` given with it, refer
/// to the other cluster rather than to this broker.
pub struct Link {
    url: Option<String>,
    token: Option<String>,
    own_token: Option<String>,
}

impl Args for Link {
    fn augment_args(command: Command) -> Command {
        let flag = |id, long, value, help| Arg::new(id).long(long).value_name(value).help(help);
        command.args([
            flag("url", "url", "URL", "The cluster's native port, for geo-replication: geminga://HOST:PORT, with several brokers separated by commas"),
            flag("token", "token", "TOKEN", "With --url, a token that administers the replicated tenants on that cluster, or file:PATH [default: the login on this cluster]"),
            flag("own_token", "admin-token", "TOKEN", "With --url, the token for this cluster [default: GEMINGA_TOKEN]").requires("url"),
        ])
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for Link {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let typed = |id| {
            matches
                .get_one::<String>(id)
                .filter(|_| matches.value_source(id) == Some(ValueSource::CommandLine))
                .cloned()
        };
        Ok(Self {
            url: typed("url"),
            token: typed("url").and(typed("token")),
            own_token: typed("own_token"),
        })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|link| *self = link)
    }
}

#[derive(Args)]
pub struct Addresses {
    #[arg(value_parser = cluster_name)]
    cluster: String,
    #[command(flatten)]
    link: Link,
    /// The URL of the cluster's admin API, which is reported to clients that ask for it
    #[arg(long, value_name = "URL")]
    service_url: Option<String>,
    /// The URL of the cluster's Pulsar port, which is reported to clients that ask for it
    #[arg(long, value_name = "URL")]
    broker_url: Option<String>,
}

#[derive(Subcommand)]
pub enum Action {
    /// Register another cluster, so that tenants and namespaces can name it
    Create {
        #[command(flatten)]
        given: Addresses,
        #[command(flatten)]
        existing: Existing,
    },
    /// Change a cluster's addresses
    Update(Addresses),
    /// List the clusters
    List,
    /// Show a cluster's addresses
    Describe {
        #[arg(value_parser = cluster_name)]
        cluster: String,
    },
    /// Delete the registration of a cluster that no tenant or namespace uses
    Delete {
        #[arg(value_parser = cluster_name)]
        cluster: String,
        #[command(flatten)]
        consent: Consent,
    },
}

impl Addresses {
    fn over(&self, mut known: Value) -> Result<Value, Failure> {
        if let Some(url) = &self.link.url {
            known["url"] = url.trim().into();
            known["token"] = self
                .link
                .token
                .as_deref()
                .map(crate::cli::credentials::read_token)
                .transpose()
                .map_err(Failure::usage)?
                .into();
        }
        for (field, given) in
            [("serviceUrl", &self.service_url), ("brokerServiceUrl", &self.broker_url)]
        {
            if let Some(url) = given {
                let is_secure = url.starts_with("https://") || url.starts_with("pulsar+ssl://");
                known[format!("{field}{}", if is_secure { "Tls" } else { "" })] = json!(url);
            }
        }
        Ok(known)
    }
}

pub(super) fn run(mut group: Group<Action>) -> Result<(), Failure> {
    if let Action::Create { given: Addresses { link, .. }, .. }
    | Action::Update(Addresses { link, .. }) = &group.action
        && link.url.is_some()
    {
        group.endpoints.url = None;
        group.endpoints.credentials.replace_token(link.own_token.clone());
    }
    group.run(act)
}

fn act(action: Action, api: &Api) -> Result<Report, Failure> {
    let path = |cluster: &str| format!("clusters/{cluster}");
    Ok(match action {
        Action::Create { given, existing } => {
            if !existing.create(api, &path(&given.cluster), &given.over(json!({}))?)? {
                return Ok(Report::exists("cluster", given.cluster));
            }
            Report::done("created", "cluster", given.cluster)
        }
        Action::Update(Addresses {
            link: Link { url: None, .. },
            service_url: None,
            broker_url: None,
            ..
        }) => {
            return Err(Failure::usage("say what to change, such as --url geminga://HOST:6640"));
        }
        Action::Update(given) => {
            api.call(
                Method::POST,
                &path(&given.cluster),
                &given.over(api.get(&path(&given.cluster))?)?,
            )?;
            Report::done("updated", "cluster", given.cluster)
        }
        Action::List => Report::list(api.names("clusters")?),
        Action::Describe { cluster } => {
            let mut json = api.get(&path(&cluster))?;
            json["name"] = cluster.into();
            let both = |field: &str| json!([json[field], json[format!("{field}Tls")]]);
            let rows = [
                ("cluster", &json["name"]),
                ("native", &json["url"]),
                ("admin", &both("serviceUrl")),
                ("pulsar", &both("brokerServiceUrl")),
            ];
            Report { text: redact(&facts(&rows)).into(), json }
        }
        Action::Delete { cluster, consent } => {
            let effects = || {
                api.get(&path(&cluster))
                    .map(|_| vec!["its addresses and its token are lost".into()])
            };
            consent.guard(api, format!("delete cluster {cluster}"), effects, || {
                api.call(Method::DELETE, &path(&cluster), &Value::Null)?;
                Ok(Report::done("deleted", "cluster", &cluster))
            })?
        }
    })
}
