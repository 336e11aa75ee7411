//! The flags that fill in a context. Nothing is taken from the environment, so that a context never
//! gets the login of another broker by accident.

use std::path::{Path, PathBuf};

use clap::{ArgGroup, Args};

use super::{Context, context_name};
use crate::admin::{read_identity, read_pem};
use crate::auth::pem;
use crate::cli::Failure;
use crate::cli::admin::http::parse_admin_url;
use crate::cli::credentials::{read_token, token_path};
use crate::cli::input::read_secret;
use crate::types::native_url;

#[derive(Args)]
#[command(group(ArgGroup::new("setting").required(true).multiple(true).args([
    "url", "admin_url", "token", "user", "password", "password_file", "tls_ca", "client_cert", "client_key",
])))]
pub struct Settings {
    #[arg(value_name = "CONTEXT", value_parser = context_name)]
    pub(super) name: String,
    /// The broker's native port, as geminga://HOST:PORT or geminga+tls://HOST:PORT
    #[arg(long)]
    url: Option<String>,
    /// The broker's admin port, as http://HOST:PORT or https://HOST:PORT. Either address is enough
    #[arg(long, value_name = "URL")]
    admin_url: Option<String>,
    /// A token, - to read the token from standard input, or file:PATH for a file that each command reads
    #[arg(long, conflicts_with_all = ["user", "password", "password_file"])]
    token: Option<String>,
    /// A user to log in as. If the context has no password, commands take it from GEMINGA_PASSWORD
    #[arg(long)]
    user: Option<String>,
    /// The user's password. Other users of this machine can see a flag, so prefer --password-file
    #[arg(long, allow_hyphen_values = true, conflicts_with = "password_file")]
    password: Option<String>,
    /// A file to copy the user's password from, or - for standard input
    #[arg(long, value_name = "FILE")]
    password_file: Option<PathBuf>,
    /// The authority that has signed the broker's certificate, or the broker's self-signed certificate, as PEM
    #[arg(long, value_name = "FILE")]
    tls_ca: Option<String>,
    /// A certificate to log in with over TLS, as PEM
    #[arg(long, value_name = "FILE")]
    client_cert: Option<String>,
    /// The private key for --client-cert
    #[arg(long, value_name = "FILE")]
    client_key: Option<String>,
}

/// A context is used from any directory, so its paths are absolute.
fn absolute(path: &str) -> Result<PathBuf, String> {
    std::path::absolute(path).map_err(|error| format!("cannot find the current directory: {error}"))
}

fn stored_token(given: &str) -> Result<String, String> {
    let token = read_token(given)?;
    match token_path(given) {
        Some(path) => Ok(format!("file:{}", absolute(path)?.display())),
        None => Ok(token),
    }
}

/// Sets a field from its flag, if that is given. An empty value unsets the field.
fn set<T>(
    field: &mut Option<T>,
    given: &Option<String>,
    read: impl Fn(&str) -> Result<T, String>,
) -> Result<(), String> {
    if let Some(text) = given {
        *field = (!text.is_empty()).then(|| read(text)).transpose()?;
    }
    Ok(())
}

impl Settings {
    /// Reads the secrets that come from standard input or are copied from a file.
    pub(super) fn with_secrets(mut self) -> Result<Self, Failure> {
        let read = |path: &Path| match read_secret(path).map_err(Failure::usage)? {
            secret if secret.is_empty() => Err(Failure::usage("the token or password is empty")),
            secret => Ok(Some(secret)),
        };
        if self.token.as_deref() == Some("-") {
            self.token = read("-".as_ref())?;
        }
        if let Some(path) = &self.password_file {
            self.password = read(path)?;
        }
        Ok(self)
    }

    /// Applies the flags to a context, and refuses a result that no command could use.
    pub(super) fn over(&self, mut context: Context) -> Result<Context, String> {
        // A new login replaces the old login, whichever kind that was.
        if self.token.as_ref().is_some_and(|token| !token.is_empty()) {
            context.user = None;
        }
        if self.user.as_ref().is_some_and(|user| !user.is_empty()) {
            context.token = None;
        }
        if context.user.is_none() || self.user.is_some() && self.user != context.user {
            context.password = None;
        }
        set(&mut context.url, &self.url, |url| Ok(url.trim().into()))?;
        set(&mut context.admin_url, &self.admin_url, |url| Ok(parse_admin_url(url.trim())?.0))?;
        set(&mut context.token, &self.token, stored_token)?;
        set(&mut context.user, &self.user, |user| Ok(user.into()))?;
        set(&mut context.password, &self.password, |password| Ok(password.into()))?;
        set(&mut context.tls_ca, &self.tls_ca, absolute)?;
        set(&mut context.client_cert, &self.client_cert, absolute)?;
        set(&mut context.client_key, &self.client_key, absolute)?;
        check(&context).map(|()| context)
    }
}

fn check(context: &Context) -> Result<(), String> {
    let native = context.url.as_deref().map(|url| {
        native_url::parse(url)
            .map(|(_, is_secure)| is_secure)
            .ok_or_else(|| native_url::problem(url))
    });
    let admin = context.admin_url.as_ref().map(|url| url.starts_with("https://"));
    let uses_tls = [native.transpose()?, admin];
    if uses_tls == [None, None] {
        return Err("a context needs an address; give --url or --admin-url".into());
    }
    if context.password.is_some() && context.user.is_none() {
        return Err("a password needs --user".into());
    }
    if uses_tls.contains(&Some(false))
        && (context.tls_ca.is_some() || context.client_cert.is_some())
    {
        return Err("--tls-ca and --client-cert need TLS; use geminga+tls:// and https://".into());
    }
    if let Some(path) = &context.tls_ca {
        read_pem(path, pem::certificates)?;
    }
    match (&context.client_cert, &context.client_key) {
        (Some(chain), Some(key)) => read_identity(chain, key).map(drop),
        (None, None) => Ok(()),
        _ => Err("give both --client-cert and --client-key".into()),
    }
}
