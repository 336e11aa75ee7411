//! The flags by which a client command proves who it is, and checks the broker's certificate.

use std::path::PathBuf;
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use clap::Args;
use rustls::{ClientConfig, RootCertStore};

use super::Failure;
use crate::admin::{read_file, read_identity, read_pem};
use crate::auth::pem;
use crate::client::{ClientOptions, authorities, tls_config};

#[derive(Args, Clone)]
pub struct Credentials {
    /// A token, or file:PATH for a file that is read at each connection
    #[arg(long, global = true, env = "GEMINGA_TOKEN", hide_env_values = true)]
    pub(super) token: Option<String>,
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
    /// The certificate authority (CA) that has signed the broker's certificate, as PEM [default: the system's]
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

pub(super) fn read_token(given: &str) -> Result<String, String> {
    let token = match given.strip_prefix("file://").or_else(|| given.strip_prefix("file:")) {
        Some(path) => read_file(path.as_ref(), |bytes| Ok(pem::text(bytes)?.trim().to_owned()))?,
        None => given.trim().to_owned(),
    };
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
    /// Chooses the login method. An empty environment variable counts as unset.
    fn login(&self) -> Result<Login<'_>, Failure> {
        match [&self.token, &self.user, &self.password]
            .map(|text| text.as_deref().filter(|text| !text.is_empty()))
        {
            [None, None, None] => Ok(Login::None),
            [Some(token), None, None] => Ok(Login::Token(token)),
            [None, Some(user), Some(password)] => Ok(Login::Password(user, password)),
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
    let mut roots = RootCertStore::empty();
    if is_secure {
        roots.add_parsable_certificates(authorities(ca).map_err(Failure::usage)?);
    }
    tls_config(roots, identity).map_err(Failure::usage)
}
