//! How a client proves who it is, and checks whom it has reached.

use std::fmt;
use std::sync::Arc;

use rustls::pki_types::{CertificateDer, ServerName};
use rustls::{ClientConfig, RootCertStore};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use super::Error;
use super::trust::Trust;
use crate::auth::{Credentials, pem};
use crate::types::ErrorCode;

#[derive(Clone, Default)]
pub struct Security {
    /// Called for each new connection.
    pub credentials: Option<Arc<dyn Fn() -> std::io::Result<Credentials> + Send + Sync>>,
    /// The certificate authorities. These and the `identity` chain and key are all PEM.
    pub ca: Option<Vec<u8>>,
    pub identity: Option<(Vec<u8>, Vec<u8>)>,
}

impl fmt::Debug for Security {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Security").finish_non_exhaustive()
    }
}

/// Returns the certificate authorities in `ca`, or else the system's.
pub fn authorities(ca: Option<&[u8]>) -> Result<Vec<CertificateDer<'static>>, String> {
    match ca {
        Some(ca) => pem::certificates(ca)
            .map_err(|problem| format!("the authority cannot be used: {problem}")),
        None => Ok(rustls_native_certs::load_native_certs().certs),
    }
}

/// Builds a configuration that trusts `roots`, and logs in with `identity` if there is one.
/// `identity` is a certificate chain and its key, as PEM.
pub fn tls_config(
    roots: RootCertStore,
    identity: Option<&(Vec<u8>, Vec<u8>)>,
) -> Result<ClientConfig, String> {
    let builder = ClientConfig::builder_with_provider(pem::provider())
        .with_safe_default_protocol_versions()
        .map_err(|error| error.to_string())?
        .with_root_certificates(roots);
    let Some((chain, key)) = identity else { return Ok(builder.with_no_client_auth()) };
    pem::identity(chain, key)
        .map(|pair| builder.with_client_cert_resolver(pair))
        .map_err(|problem| format!("the client's certificate or key cannot be used: {problem}"))
}

/// Like [`tls_config`], but also accepts a server whose own certificate is one of `trusted`, as a
/// self-signed certificate is.
pub fn tls_config_trusting(
    trusted: Vec<CertificateDer<'static>>,
    identity: Option<&(Vec<u8>, Vec<u8>)>,
) -> Result<ClientConfig, String> {
    let trust = Arc::new(Trust::new(trusted)?);
    let mut config = tls_config(RootCertStore::empty(), identity)?;
    config.dangerous().set_certificate_verifier(trust);
    Ok(config)
}

impl Security {
    pub fn credentials(&self) -> Result<Credentials, Error> {
        let given = self.credentials.as_ref().map(|supply| supply()).transpose();
        given.map(Option::unwrap_or_default).map_err(|error| {
            Error::new(ErrorCode::Unauthenticated, format!("cannot get a token: {error}"))
        })
    }

    pub fn connector(&self) -> Result<TlsConnector, String> {
        let trusted = authorities(self.ca.as_deref())?;
        Ok(Arc::new(tls_config_trusting(trusted, self.identity.as_ref())?).into())
    }
}

/// `address` is `HOST:PORT`, and the broker's certificate must be for that host.
pub async fn secure(
    connector: &TlsConnector,
    address: &str,
    socket: TcpStream,
) -> std::io::Result<TlsStream<TcpStream>> {
    let host = address.rsplit_once(':').map_or(address, |(host, _)| host).trim_matches(['[', ']']);
    connector
        .connect(ServerName::try_from(host.to_owned()).map_err(std::io::Error::other)?, socket)
        .await
}

/// Returns the TLS error inside an I/O error, if any. Retrying does not fix a TLS error.
pub fn tls_fault(error: &std::io::Error) -> Option<&rustls::Error> {
    error.get_ref()?.downcast_ref()
}
