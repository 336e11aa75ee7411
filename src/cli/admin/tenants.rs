//! `geminga tenants`.

use clap::{Args, Subcommand};
use reqwest::Method;
use serde_json::{Value, json};

use super::consent::{Consent, Effects};
use super::existing::Existing;
use super::http::Api;
use super::limits::{self, LimitFlags};
use super::{Report, effects, facts};
use crate::cli::Failure;
use crate::quota::Level;
use crate::types::Refusal;
use crate::types::name::check_identifier;

#[derive(Args)]
pub struct Settings {
    #[arg(value_parser = tenant_name)]
    tenant: String,
    /// The roles that may do anything inside the tenant, separated by commas
    #[arg(long, value_name = "ROLES", value_delimiter = ',')]
    admin_roles: Option<Vec<String>>,
    /// Only principals of these domains may use the tenant, whatever their grants; "" for any
    #[arg(long, value_name = "DOMAINS", value_delimiter = ',')]
    allowed_domains: Option<Vec<String>>,
    /// The clusters that the tenant's namespaces may be on; "" for any [default: any]
    #[arg(long, value_name = "CLUSTERS", value_delimiter = ',')]
    allowed_clusters: Option<Vec<String>>,
    #[command(flatten)]
    limits: LimitFlags,
}

#[derive(Subcommand)]
pub enum Action {
    /// Create a tenant
    Create {
        #[command(flatten)]
        settings: Settings,
        #[command(flatten)]
        existing: Existing,
    },
    /// Change who may use a tenant, or its limits
    Update {
        #[command(flatten)]
        settings: Settings,
        #[command(flatten)]
        consent: Consent,
    },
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
        #[command(flatten)]
        consent: Consent,
    },
}

pub(super) fn tenant_name(text: &str) -> Result<String, Refusal> {
    check_identifier("tenant", text).map(|()| text.into())
}

impl Settings {
    /// The role, domain and cluster lists that were given, in the API's form.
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

    fn effects(&self, api: &Api, path: &str) -> Result<Effects, Failure> {
        let (old, new) = (api.get(path)?, self.lists());
        let lost = |list: &str| effects::left_out(&old[list], new.get(list)?);
        let mut effects = effects::of_rules(api, path, &[], &self.limits()?)?;
        effects.extend(lost("adminRoles").map(|roles| format!("it loses the admins {roles}")));
        effects.extend(lost("allowedDomains").map(|domains| {
            if new["allowedDomains"] == json!([]) {
                format!("principals of any domain may use it, and not only those of {domains}")
            } else {
                format!("the principals of {domains} are cut off")
            }
        }));
        Ok(effects)
    }

    fn limits(&self) -> Result<Value, Failure> {
        self.limits.checked(&Level::Tenant(self.tenant.clone()))
    }
}

pub(super) fn run(action: Action, api: &Api) -> Result<Report, Failure> {
    let path = |tenant: &str| format!("tenants/{tenant}");
    Ok(match action {
        Action::Create { settings: given, existing } => {
            let mut body = given.lists();
            body["limits"] = given.limits()?;
            if !existing.create(api, &path(&given.tenant), &body)? {
                return Ok(Report::exists("tenant", given.tenant));
            }
            api.note_if_open(given.admin_roles.is_some() || given.allowed_domains.is_some());
            Report::done("created", "tenant", given.tenant)
        }
        Action::Update { settings: given, consent } => {
            let (lists, limits, path) = (given.lists(), given.limits()?, path(&given.tenant));
            if lists == json!({}) && given.limits.is_empty() {
                return Err(Failure::usage(
                    "say what to change, such as --admin-roles ops or --publish-rate 1000",
                ));
            }
            let update = || {
                if lists != json!({}) {
                    api.call(Method::POST, &path, &lists)?;
                    api.note_if_open(
                        given.admin_roles.is_some() || given.allowed_domains.is_some(),
                    );
                }
                limits::set(api, &path, &limits)?;
                Ok(Report::done("updated", "tenant", &given.tenant))
            };
            let what = format!("update tenant {}", given.tenant);
            consent.guard(api, what, || given.effects(api, &path), update)?
        }
        Action::List => Report::list(api.names("tenants")?),
        Action::Describe { tenant } => {
            let mut json = api.get(&path(&tenant))?;
            json["namespaces"] = api.names(&format!("namespaces/{tenant}"))?.into();
            json["name"] = json!(tenant);
            let text = facts(&[
                ("tenant", &json["name"]),
                ("admin roles", &json["adminRoles"]),
                ("domains", json.get("allowedDomains").unwrap_or(&json!("any"))),
                ("clusters", &json["allowedClusters"]),
                ("namespaces", &json["namespaces"]),
            ]);
            limits::describe(api, &path(&tenant), Report { text, json })?
        }
        Action::Delete { tenant, consent } => {
            let effects = || match api.names(&format!("namespaces/{tenant}"))?.first() {
                Some(namespace) => Err(Failure::failed(format!(
                    "tenant {tenant} still has namespaces, such as {namespace}; delete them first"
                ))),
                None => {
                    Ok(vec!["it has no namespaces, and loses its admins and its limits".into()])
                }
            };
            consent.guard(api, format!("delete tenant {tenant}"), effects, || {
                api.call(Method::DELETE, &path(&tenant), &Value::Null)?;
                Ok(Report::done("deleted", "tenant", &tenant))
            })?
        }
    })
}
