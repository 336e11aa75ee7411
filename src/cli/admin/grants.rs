//! `grant`, `revoke` and `permissions`, for namespaces and topics alike.

use std::fmt::Display;

use clap::Args;
use reqwest::Method;
use serde_json::{Value, json};

use super::consent::Consent;
use super::http::{Api, segment};
use super::{Report, effects};
use crate::cli::output::table;
use crate::cli::{Failure, choice};
use crate::types::Refusal;
use crate::types::name::check_label;

fn role_name(text: &str) -> Result<String, Refusal> {
    check_label("role", text).map(|()| text.into())
}

#[derive(Args)]
#[group(skip)]
pub struct Role {
    /// A token's subject, a user, or a certificate's common name
    #[arg(long, value_parser = role_name)]
    pub(super) role: String,
    #[command(flatten)]
    pub(super) consent: Consent,
}

#[derive(Args)]
#[group(skip)]
pub struct Grant {
    #[command(flatten)]
    pub(super) role: Role,
    /// The actions to allow, which replace the role's earlier grant on this namespace or topic
    #[arg(long, help_heading = None, value_delimiter = ',', value_parser = choice(&["produce", "consume"]))]
    pub(super) actions: Vec<String>,
}

impl Role {
    fn path(&self, on: &str) -> String {
        format!("{on}/permissions/{}", segment(&self.role))
    }

    pub(super) fn revoke(
        &self,
        api: &Api,
        path: &str,
        name: impl Display,
    ) -> Result<Report, Failure> {
        self.consent.guard(
            api,
            format!("revoke the grant of {} on {name}", self.role),
            || effects::of_grant(api, path, &self.role, &Value::Null),
            || self.delete(api, path, &name),
        )
    }

    fn delete(&self, api: &Api, path: &str, name: impl Display) -> Result<Report, Failure> {
        let had = !api.get(&format!("{path}/permissions"))?[&self.role].is_null()
            || !acls(api, path)?[&self.role].is_null();
        api.call(Method::DELETE, &self.path(path), &Value::Null)?;
        let text = if had {
            format!("revoked the grant of {} on {name}", self.role)
        } else {
            format!("{} had no grant on {name}", self.role)
        };
        Ok(Report { text, json: json!({ "revoked": had }) })
    }
}

impl Grant {
    pub(super) fn give(
        &self,
        api: &Api,
        path: &str,
        name: impl Display,
    ) -> Result<Report, Failure> {
        if self.actions.is_empty() {
            return Err(Failure::usage(
                "say what the role may do, such as --actions produce,consume",
            ));
        }
        let (Role { role, consent }, actions) = (&self.role, json!(self.actions));
        let what = format!("{} on {name} to {role}", self.actions.join(" and "));
        let effects = || effects::of_grant(api, path, role, &actions);
        consent.guard(api, format!("grant only {what}"), effects, || {
            api.call(Method::POST, &self.role.path(path), &actions)?;
            api.note_if_open(true);
            let json = json!({ "granted": actions, "role": role });
            Ok(Report { text: format!("granted {what}"), json })
        })
    }
}

/// The Kafka ACLs of a namespace, by role. A topic's grants include what those allow.
fn acls(api: &Api, path: &str) -> Result<Value, Failure> {
    if path.starts_with("namespaces/") { api.get(&format!("{path}/acls")) } else { Ok(Value::Null) }
}

pub(super) fn list(api: &Api, path: &str) -> Result<Report, Failure> {
    let json = api.get(&format!("{path}/permissions"))?;
    let mut rows = vec![vec!["ROLE".to_owned(), "MAY".to_owned()]];
    let acls = acls(api, path)?;
    for (role, actions) in [&json, &acls].into_iter().filter_map(Value::as_object).flatten() {
        let actions: Vec<_> =
            actions.as_array().into_iter().flatten().filter_map(Value::as_str).collect();
        rows.push(vec![role.clone(), actions.join(", ")]);
    }
    Ok(Report { text: if rows.len() > 1 { table(&rows) } else { String::new() }, json })
}
