//! The flags by which a client command proves who it is, and checks the broker's certificate.

use std::path::PathBuf;
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use clap::parser::ValueSource;
use clap::{ArgMatches, Args, Command, FromArgMatches};
use rustls::{ClientConfig, RootCertStore};

use super::Failure;
use super::contexts::Context;
use crate::admin::{read_file, read_identity, read_pem};
use crate::auth::pem;
use crate::client::{ClientOptions, authorities, tls_config, tls_config_trusting};

#[derive(Args, Clone)]
pub struct Credentials {
    // This field is first, because reading the other fields takes their values out of the matches.
    #[command(flatten)]
    typed: Typed,
    /// A token, or file:PATH for a file that is read at each connection
    #[arg(long, global = true, env = "GEMINGA_TOKEN", hide_env_values = true)]
    token: Option<String>,
    /// A user to log in as, in place of a token
    #[arg(long, global = true, env = "GEMINGA_USER")]
    user: Option<String>,
    /// The password for --user
    #[arg(
        long,
        global = true,
        env = "GEMINGA_PASSWORD",
        hide_env_values = true,
        allow_hyphen_values = true
    )]
    password: Option<String>,
    /// The certificate authority (CA) that has signed the broker's certificate, or the broker's self-signed certificate, as PEM [default: the system's]
    #[arg(long, global = true, value_name = "FILE", env = "GEMINGA_TLS_CA")]
    tls_ca: Option<PathBuf>,
    /// A certificate to log in with over TLS, as PEM
    #[arg(
        long,
        global = true,
        value_name = "FILE",
        env = "GEMINGA_CLIENT_CERT",
        hide_env_values = true,
        requires = "client_key"
    )]
    client_cert: Option<PathBuf>,
    /// The private key for --client-cert
    #[arg(
        long,
        global = true,
        value_name = "FILE",
        env = "GEMINGA_CLIENT_KEY",
        hide_env_values = true,
        requires = "client_cert"
    )]
    client_key: Option<PathBuf>,
}

/// Which credentials come from flags, rather than from the environment.
#[derive(Clone, Copy)]
struct Typed {
    token: bool,
    user: bool,
    password: bool,
    tls_ca: bool,
    client_cert: bool,
}

impl Args for Typed {
    fn augment_args(command: Command) -> Command {
        command
    }

    fn augment_args_for_update(command: Command) -> Command {
        command
    }
}

impl FromArgMatches for Typed {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let [token, user, password, tls_ca, client_cert] =
            ["token", "user", "password", "tls_ca", "client_cert"]
                .map(|id| matches.value_source(id) == Some(ValueSource::CommandLine));
        Ok(Self { token, user, password, tls_ca, client_cert })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|typed| *self = typed)
    }
}

/// The path in `file:PATH`.
pub(super) fn token_path(given: &str) -> Option<&str> {
    given.strip_prefix("file://").or_else(|| given.strip_prefix("file:"))
}

/// Reads a token, or the file that holds one. The token may have the prefix `token:`, as in
/// Pulsar's settings, or `Bearer`, as in an HTTP header.
pub(super) fn read_token(given: &str) -> Result<String, String> {
    let text = match token_path(given) {
        Some(path) => read_file(path.as_ref(), |bytes| Ok(pem::text(bytes)?.trim().to_owned()))?,
        None => given.trim().to_owned(),
    };
    let bare = ["token:", "bearer "].iter().find_map(|prefix| {
        let (start, rest) = text.split_at_checked(prefix.len())?;
        start.eq_ignore_ascii_case(prefix).then_some(rest)
    });
    let token = bare.unwrap_or(&text).trim_start().to_owned();
    if token.bytes().all(|byte| byte.is_ascii_graphic()) {
        Ok(token)
    } else {
        Err("the token has spaces or other characters that no token has; check that it is only the token".into())
    }
}

enum Login<'a> {
    None,
    Token(&'a str),
    Password(&'a str, &'a str),
}

#[derive(Default)]
struct Files {
    ca: Option<Vec<u8>>,
    identity: Option<(Vec<u8>, Vec<u8>)>,
}

impl Credentials {
    /// Takes the token from another flag than `--token`, or else from the environment.
    pub(super) fn replace_token(&mut self, typed: Option<String>) {
        self.typed.token = typed.is_some();
        self.token = typed.or_else(|| std::env::var("GEMINGA_TOKEN").ok());
    }

    /// Uses a context's login and files, except where a flag gives others. The environment may hold
    /// the login for another broker, so it supplies only a password that a named user lacks.
    pub(super) fn adopt(&mut self, context: Context) {
        let typed = self.typed;
        let given = self.password.take();
        let flag = given.clone().filter(|_| typed.password);
        (self.token, self.user, self.password) = match (typed.token, typed.user) {
            (true, _) => (self.token.take(), self.user.take().filter(|_| typed.user), flag),
            (false, true) if self.user != context.user => (None, self.user.take(), given),
            _ if context.user.is_some() => {
                (context.token, context.user, flag.or(context.password).or(given))
            }
            _ => (context.token, None, flag),
        };
        if !typed.tls_ca {
            self.tls_ca = context.tls_ca;
        }
        if !typed.client_cert {
            (self.client_cert, self.client_key) = (context.client_cert, context.client_key);
        }
    }

    /// Chooses the login method. An empty environment variable counts as unset.
    fn login(&self) -> Result<Login<'_>, Failure> {
        match [&self.token, &self.user, &self.password]
            .map(|text| text.as_deref().filter(|text| !text.is_empty()))
        {
            [None, None, None] => Ok(Login::None),
            [Some(token), None, None] => Ok(Login::Token(token)),
            [None, Some(user), Some(password)] => Ok(Login::Password(user, password)),
            [None, Some(_), None] => Err(Failure::usage(
                "the user has no password; give both --user and --password, or set GEMINGA_PASSWORD",
            )),
            _ => Err(Failure::usage("give either --token, or both --user and --password")),
        }
    }

    fn files(&self, url: &str, is_secure: bool) -> Result<Files, Failure> {
        if !is_secure {
            if self.tls_ca.is_none() && self.client_cert.is_none() {
                return Ok(Files::default());
            }
            return Err(Failure::usage(format!(
                "--tls-ca and --client-cert need TLS, and {url} has none; use geminga+tls:// and https://"
            )));
        }
        let identity = self.client_cert.as_deref().zip(self.client_key.as_deref());
        // Check the pair here, so that the error names the files.
        let identity =
            identity.map(|(chain, key)| read_identity(chain, key).map_err(Failure::usage));
        let ca = self
            .tls_ca
            .as_deref()
            .map(|path| read_pem(path, pem::certificates).map_err(Failure::usage));
        Ok(Files { ca: ca.transpose()?, identity: identity.transpose()? })
    }

    pub(super) fn client_options(&self, url: &str) -> Result<ClientOptions, Failure> {
        let mut options = match self.login()? {
            Login::None => ClientOptions::default(),
            Login::Password(user, password) => ClientOptions::default().password(user, password),
            Login::Token(given) => {
                read_token(given).map_err(Failure::usage)?;
                let given: Arc<str> = given.into();
                ClientOptions::default()
                    .token_from(move || read_token(&given).map_err(std::io::Error::other))
            }
        };
        let Files { ca, identity } = self.files(url, url.trim().starts_with("geminga+tls://"))?;
        if let Some(ca) = ca {
            options = options.tls_ca(ca);
        }
        Ok(identity
            .into_iter()
            .fold(options, |options, (chain, key)| options.tls_identity(chain, key)))
    }

    /// The value of the `Authorization` header.
    pub(super) fn authorization(&self) -> Result<Option<String>, Failure> {
        Ok(match self.login()? {
            Login::None => None,
            Login::Token(given) => {
                Some(format!("Bearer {}", read_token(given).map_err(Failure::usage)?))
            }
            Login::Password(user, password) => {
                Some(format!("Basic {}", BASE64_STANDARD.encode(format!("{user}:{password}"))))
            }
        })
    }

    pub(super) fn http_tls(&self, url: &str) -> Result<ClientConfig, Failure> {
        let is_secure = url.starts_with("https://");
        let Files { ca, identity } = self.files(url, is_secure)?;
        http_tls(is_secure, ca.as_deref(), identity.as_ref())
    }
}

/// An HTTP client's TLS configuration. Without TLS, it trusts no certificate.
pub(super) fn http_tls(
    is_secure: bool,
    ca: Option<&[u8]>,
    identity: Option<&(Vec<u8>, Vec<u8>)>,
) -> Result<ClientConfig, Failure> {
    if !is_secure {
        return tls_config(RootCertStore::empty(), None).map_err(Failure::usage);
    }
    tls_config_trusting(authorities(ca).map_err(Failure::usage)?, identity).map_err(Failure::usage)
}
