//! `geminga namespaces`.

use clap::{Args, Subcommand};
use serde_json::{Value, json};
use ureq::http::Method;

use super::clusters::cluster_name;
use super::http::Api;
use super::lifetime::{self, Lifetime};
use super::limits::{self, LimitFlags};
use super::tenants::tenant_name;
use super::{Report, facts, grants};
use crate::cli::Failure;
use crate::model::NamespaceName;
use crate::model::limits::Level;

#[derive(Args)]
pub struct Settings {
    /// As tenant/namespace
    namespace: NamespaceName,
    /// The clusters that serve it, and copy its messages to each other. Any other refuses its traffic [default: this one]
    #[arg(long, value_name = "CLUSTERS", value_delimiter = ',', value_parser = cluster_name)]
    replication_clusters: Option<Vec<String>>,
    #[command(flatten)]
    lifetime: Lifetime,
    #[command(flatten)]
    limits: LimitFlags,
}

#[derive(Subcommand)]
pub enum Action {
    /// Create a namespace
    Create {
        /// Keep its messages on this pool's logs, for good. A new pool is made, which a single broker keeps under pools/NAME in the data directory
        #[arg(long, value_name = "NAME")]
        pool: Option<String>,
        #[command(flatten)]
        settings: Settings,
    },
    /// Change a namespace's clusters, its limits, or how long its messages live
    Update(Settings),
    /// List the namespaces of one tenant, or of all that you are an admin of
    List {
        #[arg(value_parser = tenant_name)]
        tenant: Option<String>,
    },
    /// Show a namespace, its topics and its limits
    Describe {
        /// As tenant/namespace
        namespace: NamespaceName,
    },
    /// Let a role produce to or consume from all its topics
    #[command(alias = "grant-permission")]
    Grant {
        namespace: NamespaceName,
        #[command(flatten)]
        grant: grants::Grant,
    },
    /// Take a role's grant away, and cut off its producers and consumers
    #[command(alias = "revoke-permission")]
    Revoke {
        namespace: NamespaceName,
        #[command(flatten)]
        role: grants::Role,
    },
    /// List its grants
    Permissions { namespace: NamespaceName },
    /// Delete a namespace that has no topics
    Delete {
        /// As tenant/namespace
        namespace: NamespaceName,
    },
}

fn path(namespace: &NamespaceName) -> String {
    format!("namespaces/{namespace}")
}

impl Settings {
    /// Returns its limits as the API takes them.
    fn checked(&self) -> Result<Value, Failure> {
        self.lifetime.check()?;
        self.limits.checked(&Level::Namespace(self.namespace.clone()))
    }

    fn finish(&self, api: &Api, verb: &str) -> Result<Report, Failure> {
        self.lifetime.apply(
            api,
            &path(&self.namespace),
            Report::done(verb, "namespace", &self.namespace),
        )
    }
}

pub(super) fn run(action: Action, api: &Api) -> Result<Report, Failure> {
    Ok(match action {
        Action::Create { pool, settings } => {
            let body = json!({ "replication_clusters": settings.replication_clusters, "pool": pool, "limits": settings.checked()? });
            api.call(Method::PUT, &path(&settings.namespace), &body)?;
            settings.finish(api, "created")?
        }
        Action::Update(Settings { replication_clusters: None, lifetime, limits, .. })
            if lifetime.is_empty() && limits.is_empty() =>
        {
            return Err(Failure::usage(
                "say what to change, such as --retention-time 24h or --backlog-quota 10G",
            ));
        }
        Action::Update(settings) => {
            let (path, limits) = (path(&settings.namespace), settings.checked()?);
            if let Some(clusters) = &settings.replication_clusters {
                api.call(Method::POST, &format!("{path}/replication"), &json!(clusters))?;
            }
            limits::set(api, &path, &limits)?;
            settings.finish(api, "updated")?
        }
        Action::List { tenant } => {
            let tenants = tenant.map_or_else(|| api.names("tenants"), |tenant| Ok(vec![tenant]))?;
            let lists = tenants.iter().map(|tenant| api.names(&format!("namespaces/{tenant}")));
            Report::list(lists.collect::<Result<Vec<_>, _>>()?.concat())
        }
        Action::Describe { namespace } => describe(api, &namespace)?,
        Action::Grant { namespace, grant } => grant.give(api, &path(&namespace), &namespace)?,
        Action::Revoke { namespace, role } => role.revoke(api, &path(&namespace), &namespace)?,
        Action::Permissions { namespace } => grants::list(api, &path(&namespace))?,
        Action::Delete { namespace } => {
            api.call(Method::DELETE, &path(&namespace), &Value::Null)?;
            Report::done("deleted", "namespace", namespace)
        }
    })
}

fn describe(api: &Api, namespace: &NamespaceName) -> Result<Report, Failure> {
    let mut json = api.get(&path(namespace))?;
    (json["topics"], json["name"]) =
        (super::topics::list(api, namespace)?.into(), namespace.to_string().into());
    let [retention, ttl, threshold] = lifetime::describe(api, &path(namespace))?;
    let sourced = |text: String, field: &str| {
        json!(format!(
            "{text} ({})",
            if json[field].is_null() { "the broker's setting" } else { "set on the namespace" }
        ))
    };
    let granted = json["auth_policies"]["namespace_auth"]
        .as_object()
        .into_iter()
        .flat_map(|grants| grants.keys().cloned());
    let text = facts(&[
        ("namespace", &json["name"]),
        ("clusters", &json["replication_clusters"]),
        ("pool", &json["pool"]),
        ("retention", &sourced(retention, "retention_policies")),
        ("message TTL", &sourced(ttl, "message_ttl_in_seconds")),
        ("compaction threshold", &sourced(threshold, "compaction_threshold")),
        ("roles with grants", &granted.collect()),
        ("topics", &json["topics"]),
    ]);
    limits::describe(api, &path(namespace), Report { text, json })
}
