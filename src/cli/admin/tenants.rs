//! `geminga tenants` and `geminga namespaces`.

use clap::Subcommand;
use serde_json::{Value, json};
use ureq::http::Method;

use super::Report;
use super::http::Api;
use super::lifetime::{self, Lifetime};
use crate::cli::Failure;
use crate::model::name::check_identifier;
use crate::model::{NamespaceName, Refusal};

#[derive(Subcommand)]
pub enum TenantAction {
    /// Create a tenant
    Create {
        #[arg(value_parser = tenant_name)]
        tenant: String,
    },
    /// List the tenants
    List,
    /// Show a tenant and its namespaces
    Describe {
        #[arg(value_parser = tenant_name)]
        tenant: String,
    },
    /// Delete a tenant that has no namespaces
    Delete {
        #[arg(value_parser = tenant_name)]
        tenant: String,
    },
}

#[derive(Subcommand)]
pub enum NamespaceAction {
    /// Create a namespace
    Create {
        /// As tenant/namespace
        namespace: NamespaceName,
        #[command(flatten)]
        lifetime: Lifetime,
    },
    /// Change how long a namespace's messages live
    Update {
        /// As tenant/namespace
        namespace: NamespaceName,
        #[command(flatten)]
        lifetime: Lifetime,
    },
    /// List the namespaces of one tenant, or of all
    List {
        #[arg(value_parser = tenant_name)]
        tenant: Option<String>,
    },
    /// Show a namespace and its topics
    Describe {
        /// As tenant/namespace
        namespace: NamespaceName,
    },
    /// Delete a namespace that has no topics
    Delete {
        /// As tenant/namespace
        namespace: NamespaceName,
    },
}

fn tenant_name(text: &str) -> Result<String, Refusal> {
    check_identifier("tenant", text).map(|()| text.into())
}

/// Lines of `label  a, b, c`.
fn facts(rows: &[(&str, &Value)]) -> String {
    let row = |(label, value): &(&str, &Value)| {
        let items = value.as_array().map_or(std::slice::from_ref(*value), Vec::as_slice);
        let items: Vec<_> = items.iter().filter_map(Value::as_str).collect();
        vec![label.to_string(), if items.is_empty() { "none".into() } else { items.join(", ") }]
    };
    crate::cli::output::table(&rows.iter().map(row).collect::<Vec<_>>())
}

pub(super) fn tenants(action: TenantAction, api: &Api) -> Result<Report, Failure> {
    Ok(match action {
        TenantAction::Create { tenant } => {
            api.call(Method::PUT, &format!("tenants/{tenant}"), &json!({}))?;
            Report::done("created", "tenant", tenant)
        }
        TenantAction::List => Report::list(api.names("tenants")?),
        TenantAction::Describe { tenant } => {
            let mut json = api.get(&format!("tenants/{tenant}"))?;
            json["namespaces"] = api.names(&format!("namespaces/{tenant}"))?.into();
            json["name"] = tenant.into();
            let rows = [
                ("tenant", &json["name"]),
                ("clusters", &json["allowedClusters"]),
                ("namespaces", &json["namespaces"]),
            ];
            Report { text: facts(&rows), json }
        }
        TenantAction::Delete { tenant } => {
            api.call(Method::DELETE, &format!("tenants/{tenant}"), &Value::Null)?;
            Report::done("deleted", "tenant", tenant)
        }
    })
}

pub(super) fn namespaces(action: NamespaceAction, api: &Api) -> Result<Report, Failure> {
    Ok(match action {
        NamespaceAction::Create { namespace, lifetime } => {
            let path = format!("namespaces/{namespace}");
            lifetime.check()?;
            api.call(Method::PUT, &path, &json!({}))?;
            lifetime.apply(api, &path, Report::done("created", "namespace", namespace))?
        }
        NamespaceAction::Update { lifetime, .. } if lifetime.is_empty() => {
            return Err(Failure::usage("say what to change, such as --retention-time 24h"));
        }
        NamespaceAction::Update { namespace, lifetime } => {
            lifetime.check()?;
            let path = format!("namespaces/{namespace}");
            lifetime.apply(api, &path, Report::done("updated", "namespace", namespace))?
        }
        NamespaceAction::List { tenant } => {
            let tenants = tenant.map_or_else(|| api.names("tenants"), |tenant| Ok(vec![tenant]))?;
            let lists = tenants.iter().map(|tenant| api.names(&format!("namespaces/{tenant}")));
            Report::list(lists.collect::<Result<Vec<_>, _>>()?.concat())
        }
        NamespaceAction::Describe { namespace } => {
            let mut json = api.get(&format!("namespaces/{namespace}"))?;
            json["topics"] = super::topics::list(api, &namespace)?.into();
            json["name"] = namespace.to_string().into();
            let [retention, ttl, threshold] =
                lifetime::describe(api, &format!("namespaces/{namespace}"))?.map(Value::from);
            let rows = [
                ("namespace", &json["name"]),
                ("clusters", &json["replication_clusters"]),
                ("retention", &retention),
                ("message TTL", &ttl),
                ("compaction threshold", &threshold),
                ("topics", &json["topics"]),
            ];
            Report { text: facts(&rows), json }
        }
        NamespaceAction::Delete { namespace } => {
            api.call(Method::DELETE, &format!("namespaces/{namespace}"), &Value::Null)?;
            Report::done("deleted", "namespace", namespace)
        }
    })
}
