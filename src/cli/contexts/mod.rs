//! `geminga contexts`: names for brokers, each with its addresses and its login. These commands
//! change only a file on this machine, and never print a token or a password.

mod settings;
mod store;

use clap::{Args, Subcommand};
use serde_json::{Value, json};

pub use store::{Context, Store};

use super::Failure;
use super::admin::existing::Existing;
use super::credentials::token_path;
use super::endpoints::{CONTEXT_VARIABLE, URL_VARIABLES, is_set};
use super::output::{Report, note, table};
use crate::types::Refusal;
use crate::types::name::check_identifier;
use crate::types::secrets::{HIDDEN, redact};
use settings::Settings;

/// Save a broker's address and login under a name, and choose the broker that commands use
#[derive(Args)]
pub struct Arguments {
    #[command(subcommand)]
    action: Action,
    /// Print the result as JSON
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Subcommand)]
enum Action {
    /// Create a context
    #[command(alias = "add")]
    Create {
        #[command(flatten)]
        settings: Settings,
        /// Also make it the current context
        #[arg(long = "use", alias = "select")]
        is_used: bool,
        #[command(flatten)]
        existing: Existing,
    },
    /// Change a context's address or login. An empty value, as in --token "", unsets a setting
    Update(Settings),
    /// Make a context the current one, which commands use when they name no broker
    #[command(alias = "select")]
    Use {
        #[arg(value_name = "CONTEXT", required_unless_present = "none")]
        name: Option<String>,
        /// Have no current context, so that commands use the default addresses
        #[arg(long, conflicts_with = "name")]
        none: bool,
    },
    /// List the contexts, with a star on the current one
    List,
    /// Show a context, without its secrets
    #[command(alias = "current")]
    Describe {
        /// [default: the current context]
        #[arg(value_name = "CONTEXT")]
        name: Option<String>,
    },
    /// Delete a context
    Delete {
        #[arg(value_name = "CONTEXT")]
        name: String,
    },
}

fn context_name(text: &str) -> Result<String, Refusal> {
    check_identifier("context", text).map(|()| text.into())
}

pub fn run(arguments: Arguments) -> Result<(), Failure> {
    let report = match arguments.action {
        Action::Create { settings, is_used, existing } => {
            let settings = settings.with_secrets()?;
            Store::edit(|store| create(store, &settings, is_used, existing))?
        }
        Action::Update(settings) => {
            let settings = settings.with_secrets()?;
            Store::edit(|store| {
                let context = settings.over(store.get(&settings.name)?.clone());
                store.contexts.insert(settings.name.clone(), context.map_err(Failure::usage)?);
                Ok(Report::done("updated", "context", &settings.name))
            })?
        }
        Action::Use { name, .. } => Store::edit(|store| select(store, name))?,
        Action::List => list(&Store::load()?),
        Action::Describe { name } => describe(&Store::load()?, name)?,
        Action::Delete { name } => Store::edit(|store| {
            store.get(&name)?;
            store.contexts.remove(&name);
            let mut report = Report::done("deleted", "context", &name);
            if store.current.take_if(|current| *current == name).is_some() {
                report.text += "; commands now use the default addresses";
            }
            Ok(report)
        })?,
    };
    report.print(arguments.json)
}

fn create(
    store: &mut Store,
    settings: &Settings,
    is_used: bool,
    existing: Existing,
) -> Result<Report, Failure> {
    let name = &settings.name;
    let mut report = if !store.contexts.contains_key(name) {
        let context = settings.over(Context::default()).map_err(Failure::usage)?;
        store.contexts.insert(name.clone(), context);
        Report::done("created", "context", name)
    } else if existing.if_not_exists {
        Report::exists("context", name)
    } else {
        return Err(Failure::failed(format!(
            "context {name} exists already; change it with `geminga contexts update`"
        )));
    };
    if is_used {
        report.text += &format!("; {}", select(store, Some(name.clone()))?.text);
    }
    Ok(report)
}

fn select(store: &mut Store, name: Option<String>) -> Result<Report, Failure> {
    let text = match &name {
        Some(name) => store.get(name).map(|_| format!("commands now use context {name}"))?,
        None => "commands now use the default addresses".into(),
    };
    let mut variables = URL_VARIABLES.into_iter().chain([CONTEXT_VARIABLE]);
    if let Some(variable) = variables.find(|variable| is_set(variable)) {
        note(format_args!(
            "warning: {variable} is set, and takes precedence over the current context"
        ));
    }
    store.current = name;
    Ok(Report { text, json: json!({ "current": store.current }) })
}

/// A context as it is shown. Of its token and password, only the path of a token's file appears.
fn to_json(store: &Store, name: &str, context: &Context) -> Value {
    let token = context.token.as_deref();
    json!({
        "name": name,
        "isCurrent": store.current.as_deref() == Some(name),
        "url": context.url.as_deref().map(redact),
        "adminUrl": context.admin_url.as_deref().map(redact),
        "token": token.map(|token| if token_path(token).is_some() { token } else { HIDDEN }),
        "user": context.user,
        "password": context.password.as_ref().map(|_| HIDDEN),
        "tlsCa": context.tls_ca.as_ref().map(|path| path.to_string_lossy()),
        "clientCert": context.client_cert.as_ref().map(|path| path.to_string_lossy()),
        "clientKey": context.client_key.as_ref().map(|path| path.to_string_lossy()),
    })
}

fn list(store: &Store) -> Report {
    let mut rows = vec![["", "CONTEXT", "URL", "ADMIN URL", "LOGIN"].map(String::from).to_vec()];
    let mut all = Vec::new();
    for (name, context) in &store.contexts {
        let json = to_json(store, name, context);
        let login = match context {
            Context { token: Some(_), .. } => "token".into(),
            Context { user: Some(user), .. } => format!("user {user}"),
            Context { client_cert: Some(_), .. } => "certificate".into(),
            _ => "none".into(),
        };
        let text = |field: &str| json[field].as_str().unwrap_or("-").to_owned();
        let star = if json["isCurrent"] == true { "*" } else { "" };
        rows.push(vec![star.into(), text("name"), text("url"), text("adminUrl"), login]);
        all.push(json);
    }
    Report { text: if all.is_empty() { String::new() } else { table(&rows) }, json: all.into() }
}

fn describe(store: &Store, name: Option<String>) -> Result<Report, Failure> {
    let name = name.or(store.current.clone()).ok_or_else(|| {
        Failure::failed("there is no current context; choose one with `geminga contexts use`")
    })?;
    let json = to_json(store, &name, store.get(&name)?);
    let labels = [
        ("context", "name"),
        ("url", "url"),
        ("admin-url", "adminUrl"),
        ("token", "token"),
        ("user", "user"),
        ("password", "password"),
        ("tls-ca", "tlsCa"),
        ("client-cert", "clientCert"),
        ("client-key", "clientKey"),
    ];
    let row = |(label, field): (&str, &str)| Some(vec![label.into(), json[field].as_str()?.into()]);
    Ok(Report { text: table(&Vec::from_iter(labels.into_iter().filter_map(row))), json })
}
