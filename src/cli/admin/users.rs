//! `geminga users`. A password is read from a file or from standard input, and never from a flag,
//! which other users of the machine could see.

use std::path::PathBuf;

use clap::{ArgGroup, Args, Subcommand};
use reqwest::Method;
use serde_json::{Value, json};

use super::Report;
use super::consent::Consent;
use super::existing::Existing;
use super::http::{Api, segment};
use crate::auth::users::check_name;
use crate::cli::Failure;
use crate::cli::input::read_secret;
use crate::cli::output::table;
use crate::types::NamespaceName;

#[derive(Args)]
pub struct Settings {
    /// The user's name, which is also its role
    #[arg(value_name = "USER")]
    name: String,
    /// The file that holds the user's new password, or - for standard input
    #[arg(long, value_name = "FILE")]
    password_file: Option<PathBuf>,
    /// Give the user no password. It then only sets the namespace of a role that logs in by a token, a certificate or Kerberos
    #[arg(long, conflicts_with = "password_file")]
    no_password: bool,
    /// The namespace of the user's Kafka connections; "" for none [default: none, which means public/default]
    #[arg(long, value_name = "TENANT/NAMESPACE")]
    namespace: Option<String>,
}

#[derive(Subcommand)]
pub enum Action {
    /// Create a user. Give it rights with `namespaces grant --role USER`
    #[command(group(ArgGroup::new("login").required(true).args(["password_file", "no_password"])))]
    Create {
        #[command(flatten)]
        settings: Settings,
        #[command(flatten)]
        existing: Existing,
    },
    /// Change a user's password or namespace, which closes the connections that depend on the old one
    #[command(group(ArgGroup::new("change").required(true).multiple(true).args(["password_file", "no_password", "namespace"])))]
    Update(Settings),
    /// List the users
    List,
    /// Delete a user, and close the connections that logged in with its password
    Delete {
        #[arg(value_name = "USER")]
        name: String,
        #[command(flatten)]
        consent: Consent,
    },
}

fn path_of(name: &str) -> String {
    format!("users/{}", segment(name))
}

impl Settings {
    fn body(&self) -> Result<Value, Failure> {
        if self.password_file.is_some() {
            check_name(&self.name).map_err(Failure::usage)?;
        }
        let mut body = json!({});
        if let Some(text) = &self.namespace {
            let namespace = (!text.is_empty()).then(|| text.parse::<NamespaceName>());
            body["namespace"] = json!(namespace.transpose().map_err(Failure::usage)?);
        }
        if self.no_password || self.password_file.is_some() {
            let password = self.password_file.as_deref().map(read_secret).transpose();
            body["password"] = password.map_err(Failure::usage)?.into();
        }
        Ok(body)
    }

    fn report(&self, api: &Api, verb: &str) -> Report {
        api.note_if_open(self.password_file.is_some());
        Report::done(verb, "user", &self.name)
    }
}

fn list(api: &Api) -> Result<Report, Failure> {
    let json = api.get("users")?;
    let row = |user: &Value| {
        let mechanisms =
            user["mechanisms"].as_array().into_iter().flatten().filter_map(Value::as_str);
        let mechanisms = Vec::from_iter(mechanisms).join(", ");
        let password = if mechanisms.is_empty() { "none".into() } else { mechanisms };
        let text = |field: &str| user[field].as_str().unwrap_or("-").to_owned();
        vec![text("name"), text("namespace"), password]
    };
    let mut rows = vec![["USER", "NAMESPACE", "PASSWORD"].map(String::from).to_vec()];
    rows.extend(json.as_array().ok_or_else(|| api.not_a_broker())?.iter().map(row));
    Ok(Report { text: table(&rows), json })
}

pub(super) fn run(action: Action, api: &Api) -> Result<Report, Failure> {
    match action {
        Action::Create { settings: given, existing } => {
            let is_new = existing.create(api, &path_of(&given.name), &given.body()?)?;
            Ok(if is_new {
                given.report(api, "created")
            } else {
                Report::exists("user", given.name)
            })
        }
        Action::Update(given) => {
            api.call(Method::POST, &path_of(&given.name), &given.body()?)?;
            Ok(given.report(api, "updated"))
        }
        Action::List => list(api),
        Action::Delete { name, consent } => {
            let path = path_of(&name);
            let effect = "its password stops working and its connections are closed; its role keeps its grants";
            let effects = || api.get(&path).map(|_| vec![effect.into()]);
            consent.guard(api, format!("delete user {name}"), effects, || {
                api.call(Method::DELETE, &path, &Value::Null)?;
                Ok(Report::done("deleted", "user", &name))
            })
        }
    }
}
