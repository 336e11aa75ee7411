//! `geminga tenants`.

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

#[derive(Args)]
pub struct Settings {
    #[arg(value_parser = tenant_name)]
    tenant: String,
    /// The roles that may do anything inside it, apart by commas
    #[arg(long, value_name = "ROLES", value_delimiter = ',')]
    admin_roles: Option<Vec<String>>,
    /// Only principals of these domains may use it, whatever their grants; "" for any
    #[arg(long, value_name = "DOMAINS", value_delimiter = ',')]
    allowed_domains: Option<Vec<String>>,
    /// The clusters that its namespaces may be on; "" for any [default: any]
    #[arg(long, value_name = "CLUSTERS", value_delimiter = ',')]
    allowed_clusters: Option<Vec<String>>,
    #[command(flatten)]
    limits: LimitFlags,
}

#[derive(Subcommand)]
pub enum Action {
    /// Create a tenant
    Create(Settings),
    /// Change who may use a tenant, or its limits
    Update(Settings),
    /// List the tenants that you are an admin of
    List,
    /// Show a tenant, its namespaces and its limits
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

pub(super) fn tenant_name(text: &str) -> Result<String, Refusal> {
    check_identifier("tenant", text).map(|()| text.into())
}

impl Settings {
    /// The lists that are given.
    fn lists(&self) -> Value {
        let lists = [
            ("adminRoles", &self.admin_roles),
            ("allowedDomains", &self.allowed_domains),
            ("allowedClusters", &self.allowed_clusters),
        ];
        let tidy = |items: &Vec<String>| {
            items.iter().map(|item| item.trim()).filter(|item| !item.is_empty()).collect::<Value>()
        };
        lists
            .into_iter()
            .filter_map(|(field, items)| Some((field, tidy(items.as_ref()?))))
            .collect()
    }

    fn limits(&self) -> Result<Value, Failure> {
        self.limits.checked(&Level::Tenant(self.tenant.clone()))
    }
}

pub(super) fn run(action: Action, api: &Api) -> Result<Report, Failure> {
    let path = |tenant: &str| format!("tenants/{tenant}");
    Ok(match action {
        Action::Create(given) => {
            let mut body = given.lists();
            body["limits"] = given.limits()?;
            api.call(Method::PUT, &path(&given.tenant), &body)?;
            api.note_if_open(given.admin_roles.is_some() || given.allowed_domains.is_some());
            Report::done("created", "tenant", given.tenant)
        }
        Action::Update(given) => {
            let (lists, limits) = (given.lists(), given.limits()?);
            if lists != json!({}) {
                api.call(Method::POST, &path(&given.tenant), &lists)?;
                api.note_if_open(given.admin_roles.is_some() || given.allowed_domains.is_some());
            } else if given.limits.is_empty() {
                return Err(Failure::usage(
                    "say what to change, such as --admin-roles ops or --publish-rate 1000",
                ));
            }
            limits::set(api, &path(&given.tenant), &limits)?;
            Report::done("updated", "tenant", given.tenant)
        }
        Action::List => Report::list(api.names("tenants")?),
        Action::Describe { tenant } => {
            let mut json = api.get(&path(&tenant))?;
            (json["namespaces"], json["name"]) =
                (api.names(&format!("namespaces/{tenant}"))?.into(), json!(tenant));
            let text = facts(&[
                ("tenant", &json["name"]),
                ("admin roles", &json["adminRoles"]),
                ("domains", json.get("allowedDomains").unwrap_or(&json!("any"))),
                ("clusters", &json["allowedClusters"]),
                ("namespaces", &json["namespaces"]),
            ]);
            limits::describe(api, &path(&tenant), Report { text, json })?
        }
        Action::Delete { tenant } => {
            api.call(Method::DELETE, &path(&tenant), &Value::Null)?;
            Report::done("deleted", "tenant", tenant)
        }
    })
}
