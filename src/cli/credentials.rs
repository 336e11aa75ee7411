//! The flags by which a client command proves who it is, and checks the broker's certificate.

use std::path::PathBuf;
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use clap::Args;
use ureq::tls::{Certificate, ClientCert, PrivateKey, RootCerts, TlsConfig};

use super::Failure;
use crate::client::{ClientOptions, authorities};
use crate::control::{read_file, read_identity, read_pem};
use crate::model::auth::pem;

#[derive(Args, Clone)]
pub struct Credentials {
    /// A token, or file:PATH for a file that is read at each connection
    #[arg(long, global = true, env = "GEMINGA_TOKEN", hide_env_values = true)]
    pub(super) token: Option<String>,
    /// A user of the broker's password file, in place of a token
    #[arg(long, global = true, env = "GEMINGA_USER")]
    user: Option<String>,
    /// That user's password
    #[arg(long, global = true, env = "GEMINGA_PASSWORD", hide_env_values = true)]
    password: Option<String>,
    /// The authority that has signed the broker's certificate, as PEM [default: the system's]
    #[arg(long, global = true, value_name = "FILE", env = "GEMINGA_TLS_CA")]
    tls_ca: Option<PathBuf>,
    /// A certificate to log in with over TLS, as PEM
    #[arg(
        long,
        global = true,
        value_name = "FILE",
        env = "GEMINGA_CLIENT_CERT",
        requires = "client_key"
    )]
    client_cert: Option<PathBuf>,
    /// Its private key
    #[arg(
        long,
        global = true,
        value_name = "FILE",
        env = "GEMINGA_CLIENT_KEY",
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
    /// An empty variable counts as unset.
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
        // The HTTP client would panic on a pair that cannot be used.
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

    /// `None` for a URL without TLS.
    pub(super) fn http_tls(&self, url: &str) -> Result<Option<TlsConfig>, Failure> {
        let is_secure = url.starts_with("https://");
        let Files { ca, identity } = self.files(url, is_secure)?;
        let theirs = |ours: Vec<rustls::pki_types::CertificateDer<'_>>| -> Vec<_> {
            ours.iter().map(|der| Certificate::from_der(der).to_owned()).collect()
        };
        let config = || {
            let identity = identity.map(|(chain, key)| {
                let key = PrivateKey::from_pem(&key).map_err(|error| error.to_string())?;
                Ok::<_, String>(ClientCert::new_with_certs(
                    &theirs(pem::certificates(&chain)?),
                    key,
                ))
            });
            let builder = TlsConfig::builder().unversioned_rustls_crypto_provider(pem::provider());
            let builder =
                builder.root_certs(RootCerts::new_with_certs(&theirs(authorities(ca.as_deref())?)));
            Ok::<_, String>(builder.client_cert(identity.transpose()?).build())
        };
        is_secure.then(config).transpose().map_err(Failure::usage)
    }
}
