//! `geminga namespaces`.

use clap::{Args, Subcommand};
use reqwest::Method;
use serde_json::{Value, json};

use super::clusters::cluster_name;
use super::consent::{Consent, Effects};
use super::existing::Existing;
use super::http::Api;
use super::lifetime::{self, Lifetime};
use super::limits::{self, LimitFlags};
use super::policies::{self, NamespacePolicies};
use super::subscription_grants::{self, subscription_name};
use super::tenants::tenant_name;
use super::{Report, effects, facts, grants};
use crate::cli::Failure;
use crate::cli::output::counted;
use crate::quota::Level;
use crate::types::NamespaceName;

#[derive(Args)]
pub struct Settings {
    /// The namespace, as tenant/namespace
    namespace: NamespaceName,
    /// The clusters that serve the namespace and replicate its messages to each other. Other clusters refuse its traffic [default: this cluster]
    #[arg(long, value_name = "CLUSTERS", value_delimiter = ',', value_parser = cluster_name)]
    replication_clusters: Option<Vec<String>>,
    #[command(flatten)]
    lifetime: Lifetime,
    #[command(flatten)]
    policies: NamespacePolicies,
    #[command(flatten)]
    limits: LimitFlags,
}

#[derive(Subcommand)]
pub enum Action {
    /// Create a namespace
    Create {
        /// Store the namespace's messages in this pool's logs, permanently. The pool is created if it is new, and a single broker keeps it under pools/NAME in the data directory
        #[arg(long, value_name = "NAME")]
        pool: Option<String>,
        #[command(flatten)]
        settings: Settings,
        #[command(flatten)]
        existing: Existing,
    },
    /// Change a namespace's clusters, its limits, its policies, or how long its messages live
    Update {
        #[command(flatten)]
        settings: Settings,
        #[command(flatten)]
        consent: Consent,
    },
    /// List the namespaces of one tenant, or of every tenant that you are an admin of
    List {
        #[arg(value_parser = tenant_name)]
        tenant: Option<String>,
    },
    /// Show a namespace, its topics and its limits
    Describe {
        /// The namespace, as tenant/namespace
        namespace: NamespaceName,
    },
    /// Show the policies that are in force in a namespace
    Policies { namespace: NamespaceName },
    /// Let a role produce to or consume from all topics of a namespace, or use one subscription name there
    #[command(alias = "grant-permission")]
    Grant {
        namespace: NamespaceName,
        /// Add the role to those that may use this subscription or Kafka group, on any topic of the namespace
        #[arg(long, alias = "group", value_name = "NAME", value_parser = subscription_name)]
        subscription: Option<String>,
        #[command(flatten)]
        grant: grants::Grant,
    },
    /// Revoke a role's grant, and disconnect the role's producers and consumers
    #[command(alias = "revoke-permission")]
    Revoke {
        namespace: NamespaceName,
        /// Revoke only the role's grant on this subscription or Kafka group
        #[arg(long, alias = "group", value_name = "NAME", value_parser = subscription_name)]
        subscription: Option<String>,
        #[command(flatten)]
        role: grants::Role,
    },
    /// List a namespace's grants
    Permissions {
        namespace: NamespaceName,
        /// List only the grants on subscriptions, which --json otherwise leaves out
        #[arg(long)]
        subscriptions: bool,
    },
    /// Delete a namespace that has no topics
    Delete {
        /// The namespace, as tenant/namespace
        namespace: NamespaceName,
        #[command(flatten)]
        consent: Consent,
    },
}

pub(super) fn path(namespace: &NamespaceName) -> String {
    format!("namespaces/{namespace}")
}

impl Settings {
    /// Validates the settings, and returns the limits in the API's form.
    fn checked(&self) -> Result<Value, Failure> {
        self.lifetime.check()?;
        self.limits.checked(&Level::Namespace(self.namespace.clone()))
    }

    fn effects(&self, api: &Api, limits: &Value) -> Result<Effects, Failure> {
        let path = path(&self.namespace);
        let mut effects =
            effects::of_rules(api, &path, &self.lifetime.changes(api, &path)?, limits)?;
        effects.extend(self.policies.effects(api, &path)?);
        if let Some(clusters) = &self.replication_clusters {
            let old = api.get(&format!("{path}/replication"))?;
            effects.extend(effects::left_out(&old, &json!(clusters)).map(|gone| {
                format!("it is no longer served by or copied to {gone}, and what has yet to be copied there is not sent")
            }));
        }
        Ok(effects)
    }

    fn finish(&self, api: &Api, verb: &str) -> Result<Report, Failure> {
        self.policies.apply(api, &path(&self.namespace))?;
        self.lifetime.apply(
            api,
            &path(&self.namespace),
            Report::done(verb, "namespace", &self.namespace),
        )
    }
}

pub(super) fn run(action: Action, api: &Api) -> Result<Report, Failure> {
    Ok(match action {
        Action::Create { pool, settings, existing } => {
            let body = json!({ "replication_clusters": settings.replication_clusters, "pool": pool, "limits": settings.checked()? });
            if !existing.create(api, &path(&settings.namespace), &body)? {
                return Ok(Report::exists("namespace", &settings.namespace));
            }
            settings.finish(api, "created")?
        }
        Action::Update {
            settings: Settings { replication_clusters: None, lifetime, policies, limits, .. },
            ..
        } if lifetime.is_empty() && policies.is_empty() && limits.is_empty() => {
            return Err(Failure::usage(
                "say what to change, such as --retention-time 24h or --backlog-quota 10G",
            ));
        }
        Action::Update { settings, consent } => {
            let (path, limits) = (path(&settings.namespace), settings.checked()?);
            let what = format!("update namespace {}", settings.namespace);
            let update = || {
                if let Some(clusters) = &settings.replication_clusters {
                    api.call(Method::POST, &format!("{path}/replication"), &json!(clusters))?;
                }
                limits::set(api, &path, &limits)?;
                settings.finish(api, "updated")
            };
            consent.guard(api, what, || settings.effects(api, &limits), update)?
        }
        Action::List { tenant } => {
            let tenants = tenant.map_or_else(|| api.names("tenants"), |tenant| Ok(vec![tenant]))?;
            let lists = tenants.iter().map(|tenant| api.names(&format!("namespaces/{tenant}")));
            Report::list(lists.collect::<Result<Vec<_>, _>>()?.concat())
        }
        Action::Describe { namespace } => describe(api, &namespace)?,
        Action::Policies { namespace } => policies::list(api, &path(&namespace))?,
        Action::Grant { namespace, subscription: Some(name), grant } => {
            subscription_grants::give(api, &namespace, &name, &grant)?
        }
        Action::Grant { namespace, grant, .. } => grant.give(api, &path(&namespace), &namespace)?,
        Action::Revoke { namespace, subscription: Some(name), role } => {
            subscription_grants::revoke(api, &namespace, &name, &role)?
        }
        Action::Revoke { namespace, role, .. } => {
            role.revoke(api, &path(&namespace), &namespace)?
        }
        Action::Permissions { namespace, subscriptions } => {
            permissions(api, &namespace, subscriptions)?
        }
        Action::Delete { namespace, consent } => {
            let effects = || effects_of_deleting(api, &namespace);
            consent.guard(api, format!("delete namespace {namespace}"), effects, || {
                api.call(Method::DELETE, &path(&namespace), &Value::Null)?;
                Ok(Report::done("deleted", "namespace", &namespace))
            })?
        }
    })
}

fn permissions(api: &Api, namespace: &NamespaceName, is_narrow: bool) -> Result<Report, Failure> {
    let on_subscriptions = subscription_grants::list(api, namespace)?;
    if is_narrow {
        return Ok(on_subscriptions);
    }
    let mut report = grants::list(api, &path(namespace))?;
    report.text = format!("{}\n\n{}", report.text, on_subscriptions.text).trim().into();
    Ok(report)
}

fn effects_of_deleting(api: &Api, namespace: &NamespaceName) -> Result<Effects, Failure> {
    if let Some(topic) = super::topics::list(api, namespace)?.first() {
        return Err(Failure::failed(format!(
            "namespace {namespace} still has topics, such as {topic}; delete them first"
        )));
    }
    let grants = api.get(&format!("{}/permissions", path(namespace)))?;
    let count = counted(grants.as_object().map_or(0, |all| all.len() as u64), "grant");
    Ok(vec![format!("it has no topics, and loses its policies, its limits and {count}")])
}

fn describe(api: &Api, namespace: &NamespaceName) -> Result<Report, Failure> {
    let mut json = api.get(&path(namespace))?;
    json["topics"] = super::topics::list(api, namespace)?.into();
    json["name"] = namespace.to_string().into();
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
