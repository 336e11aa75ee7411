//! `geminga clusters`: those that tenants and namespaces can name, and how messages are copied to them.

use clap::parser::ValueSource;
use clap::{Arg, ArgMatches, Args, Command, FromArgMatches, Subcommand};
use serde_json::{Value, json};
use ureq::http::Method;

use super::http::Api;
use super::{Group, Report, facts};
use crate::cli::{DEFAULT_URL, Failure};
use crate::model::Refusal;
use crate::model::name::check_identifier;

pub(super) fn cluster_name(text: &str) -> Result<String, Refusal> {
    check_identifier("cluster", text.trim()).map(|()| text.trim().into())
}

/// How messages are copied to the other cluster. Here `--url`, and `--token` beside it, are not this broker's.
pub struct Link {
    url: Option<String>,
    token: Option<String>,
    own_token: Option<String>,
}

impl Args for Link {
    fn augment_args(command: Command) -> Command {
        let flag = |id, long, value, help| Arg::new(id).long(long).value_name(value).help(help);
        command.args([
            flag("url", "url", "URL", "Its native port, for copying to it: geminga://HOST:PORT, with several brokers apart by commas"),
            flag("token", "token", "TOKEN", "With --url, a token that administers the copied tenants there, or file:PATH. Without, the login here"),
            flag("own_token", "admin-token", "TOKEN", "With --url, the login here [default: GEMINGA_TOKEN]").requires("url"),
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
    /// Where its admin API is, for those who ask
    #[arg(long, value_name = "URL")]
    service_url: Option<String>,
    /// Where its Pulsar port is, likewise
    #[arg(long, value_name = "URL")]
    broker_url: Option<String>,
}

#[derive(Subcommand)]
pub enum Action {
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
    if let Action::Create(Addresses { link, .. }) | Action::Update(Addresses { link, .. }) =
        &group.action
        && link.url.is_some()
    {
        group.endpoints.url = std::env::var("GEMINGA_URL").unwrap_or_else(|_| DEFAULT_URL.into());
        group.endpoints.credentials.token =
            link.own_token.clone().or_else(|| std::env::var("GEMINGA_TOKEN").ok());
    }
    group.run(act)
}

fn act(action: Action, api: &Api) -> Result<Report, Failure> {
    let path = |cluster: &str| format!("clusters/{cluster}");
    Ok(match action {
        Action::Create(given) => {
            api.call(Method::PUT, &path(&given.cluster), &given.over(json!({}))?)?;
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
            Report { text: facts(&rows), json }
        }
        Action::Delete { cluster } => {
            api.call(Method::DELETE, &path(&cluster), &Value::Null)?;
            Report::done("deleted", "cluster", cluster)
        }
    })
}
