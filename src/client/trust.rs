//! Whether to trust a server's certificate.
//!
//! `openssl req -x509` marks its self-signed certificates as authorities, and often names the host
//! only as the common name. rustls refuses both, and curl accepts both. This module accepts them
//! only in a certificate that is byte for byte one of the trusted certificates. The handshake still
//! proves that the server has that certificate's key.

use std::sync::Arc;
use std::time::Duration;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{
    CertificateError, DigitallySignedStruct, Error, OtherError, RootCertStore, SignatureScheme,
};

use crate::auth::pem;

/// The start of the year 10000, which is later than every date that a certificate can hold.
const END_OF_TIME: Duration = Duration::from_secs(253_402_300_800);
/// The attribute type 2.5.4.3, as DER.
const COMMON_NAME: [u8; 5] = [0x06, 0x03, 0x55, 0x04, 0x03];

/// Verifies that a server's certificate is trusted itself, or is signed by a trusted authority.
#[derive(Debug)]
pub struct Trust {
    certificates: Vec<CertificateDer<'static>>,
    roots: RootCertStore,
    algorithms: WebPkiSupportedAlgorithms,
}

impl Trust {
    pub fn new(certificates: Vec<CertificateDer<'static>>) -> Result<Self, String> {
        Ok(Self {
            roots: pem::roots(certificates.clone())?,
            certificates,
            algorithms: pem::provider().signature_verification_algorithms,
        })
    }

    /// Checks the dates of a certificate that is trusted itself, and so needs no issuer.
    fn check_dates(&self, trusted: &ParsedCertificate<'_>, now: UnixTime) -> Result<(), Error> {
        let (nobody, algorithms) = (RootCertStore::empty(), self.algorithms.all);
        let fault_at = |time| {
            verify_server_cert_signed_by_trust_anchor(trusted, &nobody, &[], time, algorithms).err()
        };
        // webpki has no call for the dates alone, but checks them before anything else. A release
        // that changed this order would fail the following test, and the certificate would be refused.
        let are_dates_first = matches!(
            fault_at(UnixTime::since_unix_epoch(END_OF_TIME)),
            Some(Error::InvalidCertificate(CertificateError::ExpiredContext { .. }))
        );
        let is_excused = |fault: &Error| {
            is_authority_as_server(fault) || *fault == CertificateError::UnknownIssuer.into()
        };
        fault_at(now).filter(|fault| !(are_dates_first && is_excused(fault))).map_or(Ok(()), Err)
    }
}

fn is_authority_as_server(fault: &Error) -> bool {
    matches!(fault, Error::InvalidCertificate(CertificateError::Other(OtherError(cause)))
        if matches!(cause.downcast_ref(), Some(webpki::Error::CaUsedAsEndEntity)))
}

fn explained(why: String) -> Error {
    Error::Other(OtherError(Arc::new(std::io::Error::other(why))))
}

/// Takes one DER value off the front of `bytes`, and returns its contents.
fn take_value<'a>(bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
    let (length, rest) = match *bytes {
        [_, length @ ..=0x7f, rest @ ..] | [_, 0x81, length, rest @ ..] => (*length as usize, rest),
        [_, 0x82, high, low, rest @ ..] => (u16::from_be_bytes([*high, *low]).into(), rest),
        _ => return None,
    };
    let contents;
    (contents, *bytes) = rest.split_at_checked(length)?;
    Some(contents)
}

/// The last common name in the certificate's subject, which is the most specific.
fn common_name(certificate: &CertificateDer<'_>) -> Option<String> {
    let parsed = webpki::EndEntityCert::try_from(certificate).ok()?;
    let mut subject = parsed.subject();
    let names = std::iter::from_fn(|| take_value(&mut subject))
        .filter_map(|mut set| take_value(&mut take_value(&mut set)?.strip_prefix(&COMMON_NAME)?));
    String::from_utf8(names.last()?.into()).ok()
}

/// Checks the name in a certificate that is trusted itself. As in curl, the common name counts only
/// if there are no alternative names.
fn check_name(trusted: &CertificateDer<'_>, server: &ServerName<'_>) -> Result<(), Error> {
    match verify_server_name(&ParsedCertificate::try_from(trusted)?, server) {
        Err(Error::InvalidCertificate(CertificateError::NotValidForNameContext {
            expected,
            presented,
        })) if presented.is_empty() => match common_name(trusted) {
            Some(name) if name.eq_ignore_ascii_case(&server.to_str()) => Ok(()),
            name => {
                let presented = Vec::from_iter(name);
                Err(CertificateError::NotValidForNameContext { expected, presented }.into())
            }
        },
        outcome => outcome,
    }
}

impl ServerCertVerifier for Trust {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        server: &ServerName<'_>,
        _ocsp_response: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let parsed = ParsedCertificate::try_from(certificate)?;
        if self.certificates.iter().any(|trusted| trusted[..] == certificate[..]) {
            self.check_dates(&parsed, now)?;
            check_name(certificate, server)?;
            return Ok(ServerCertVerified::assertion());
        }
        let (roots, algorithms) = (&self.roots, self.algorithms.all);
        match verify_server_cert_signed_by_trust_anchor(
            &parsed,
            roots,
            intermediates,
            now,
            algorithms,
        ) {
            Err(fault) if is_authority_as_server(&fault) => Err(explained(format!(
                "the certificate of {} is self-signed or an authority's, and is not itself among the trusted certificates",
                server.to_str()
            ))),
            outcome => outcome,
        }?;
        verify_server_name(&parsed, server).map(|()| ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
