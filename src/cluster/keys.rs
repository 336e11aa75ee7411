//! TLS between brokers, with no certificates to issue. Every broker derives the same Ed25519 key
//! from the cluster's secret, presents it as a raw public key (RFC 7250), and accepts no other.

use std::io;
use std::sync::Arc;

use aws_lc_rs::hkdf::{HKDF_SHA256, Salt};
use aws_lc_rs::signature::Ed25519KeyPair;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{AlwaysResolvesClientRawPublicKeys, Resumption};
use rustls::crypto::aws_lc_rs::{cipher_suite, default_provider, sign};
use rustls::crypto::{CryptoProvider, verify_tls13_signature_with_raw_key};
use rustls::pki_types::{CertificateDer, ServerName, SubjectPublicKeyInfoDer, UnixTime};
use rustls::server::AlwaysResolvesServerRawPublicKeys;
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::sign::CertifiedKey;
use rustls::version::TLS13;
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, DistinguishedName, Error, ServerConfig,
    SignatureScheme,
};
use tokio::net::TcpStream;
use tokio_rustls::{TlsAcceptor, TlsConnector, TlsStream};

use crate::catalog::sealed::Seal;

/// Whoever connects learns the public key, and could try guesses against it offline.
const MIN_SECRET_BYTES: usize = 32;

pub type Connection = TlsStream<TcpStream>;

pub struct PeerKeys {
    connector: TlsConnector,
    acceptor: TlsAcceptor,
    seal_key: [u8; 32],
}

fn derive(secret: &[u8], purpose: &str) -> [u8; 32] {
    let (mut key, info) = ([0; 32], [purpose.as_bytes()]);
    let extracted = Salt::new(HKDF_SHA256, b"geminga peers").extract(secret);
    let filled = extracted.expand(&info, HKDF_SHA256).and_then(|output| output.fill(&mut key));
    filled.map(|()| key).expect("the key is as long as the hash")
}

impl PeerKeys {
    /// Takes the contents of a secret's file. If it is text, what an editor adds around it is left out.
    pub fn from_file(contents: &[u8]) -> Result<Self, String> {
        let secret = str::from_utf8(contents)
            .map_or(contents, |text| text.trim_start_matches('\u{feff}').trim().as_bytes());
        if secret.len() < MIN_SECRET_BYTES {
            return Err(format!(
                "the secret has {} bytes, and needs at least {MIN_SECRET_BYTES}; make one with `openssl rand -hex 32`",
                secret.len()
            ));
        }
        Ok(Self::new(secret))
    }

    pub fn new(secret: &[u8]) -> Self {
        let pair = Ed25519KeyPair::from_seed_unchecked(&derive(secret, "tls"));
        let document =
            pair.expect("any 32 bytes are a seed").to_pkcs8v1().expect("a key can be encoded");
        let key = sign::any_eddsa_type(&document.as_ref().into()).expect("it is an Ed25519 key");
        let public = key.public_key().expect("an Ed25519 key has a public half").to_vec();
        let certified = Arc::new(CertifiedKey::new(vec![public.clone().into()], key));
        // Every replicated byte is encrypted, and AES-128 is the cheapest choice.
        let cipher_suites = vec![cipher_suite::TLS13_AES_128_GCM_SHA256];
        let provider = Arc::new(CryptoProvider { cipher_suites, ..default_provider() });
        let verifier = Arc::new(SameKey { public: public.into(), provider: provider.clone() });

        let mut client = ClientConfig::builder_with_provider(provider.clone())
            .with_protocol_versions(&[&TLS13])
            .expect("the provider has TLS 1.3")
            .dangerous()
            .with_custom_certificate_verifier(verifier.clone())
            .with_client_cert_resolver(Arc::new(AlwaysResolvesClientRawPublicKeys::new(
                certified.clone(),
            )));
        client.resumption = Resumption::disabled();
        let mut server = ServerConfig::builder_with_provider(provider)
            .with_protocol_versions(&[&TLS13])
            .expect("the provider has TLS 1.3")
            .with_client_cert_verifier(verifier)
            .with_cert_resolver(Arc::new(AlwaysResolvesServerRawPublicKeys::new(certified)));
        server.send_tls13_tickets = 0;
        Self {
            connector: Arc::new(client).into(),
            acceptor: Arc::new(server).into(),
            seal_key: derive(secret, "catalog"),
        }
    }

    pub fn seal(&self) -> Seal {
        Seal::new(&self.seal_key)
    }

    pub(super) async fn connect(&self, address: &str) -> io::Result<Connection> {
        let socket = TcpStream::connect(address).await?;
        socket.set_nodelay(true)?;
        let name = ServerName::from(socket.peer_addr()?.ip());
        let explain =
            |error: io::Error| match error.get_ref().and_then(|inner| inner.downcast_ref()) {
                Some(Error::InvalidCertificate(_)) => io::Error::other(
                    "it has another secret; give every broker the same --peer-secret",
                ),
                Some(Error::InvalidMessage(_)) => {
                    io::Error::other("that is not a broker's --peer-port")
                }
                _ => error,
            };
        self.connector.connect(name, socket).await.map(Connection::from).map_err(explain)
    }

    pub(super) async fn accept(&self, socket: TcpStream) -> io::Result<Connection> {
        socket.set_nodelay(true)?;
        self.acceptor.accept(socket).await.map(Connection::from)
    }
}

/// Accepts only the holder of this broker's own key.
#[derive(Debug)]
struct SameKey {
    public: SubjectPublicKeyInfoDer<'static>,
    provider: Arc<CryptoProvider>,
}

impl SameKey {
    fn check(&self, presented: &CertificateDer<'_>) -> Result<(), Error> {
        if presented[..] == self.public[..] {
            Ok(())
        } else {
            Err(CertificateError::UnknownIssuer.into())
        }
    }
}

/// The methods that the verifiers of both sides have in common.
macro_rules! verify_signatures {
    () => {
        fn verify_tls12_signature(
            &self,
            _: &[u8],
            _: &CertificateDer<'_>,
            _: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            Err(rustls::PeerIncompatible::Tls12NotOffered.into())
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            _: &CertificateDer<'_>,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            let algorithms = &self.provider.signature_verification_algorithms;
            verify_tls13_signature_with_raw_key(message, &self.public, signature, algorithms)
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            vec![SignatureScheme::ED25519]
        }

        fn requires_raw_public_keys(&self) -> bool {
            true
        }
    };
}

impl ServerCertVerifier for SameKey {
    fn verify_server_cert(
        &self,
        key: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        self.check(key).map(|()| ServerCertVerified::assertion())
    }

    verify_signatures!();
}

impl ClientCertVerifier for SameKey {
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        key: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        self.check(key).map(|()| ClientCertVerified::assertion())
    }

    verify_signatures!();
}

#[cfg(test)]
mod tests {
    use tokio::net::TcpListener;

    use super::*;

    const SECRET: &str = "0123456789abcdef0123456789abcdef";

    async fn shake_hands(client: &PeerKeys, server: &PeerKeys) -> (io::Result<()>, io::Result<()>) {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap().to_string();
        let accept = async { server.accept(listener.accept().await?.0).await };
        let (connected, accepted) = tokio::join!(client.connect(&address), accept);
        (connected.map(drop), accepted.map(drop))
    }

    #[tokio::test]
    async fn only_the_same_secret_is_accepted_however_its_file_was_saved() {
        let server = PeerKeys::from_file(SECRET.as_bytes()).unwrap();
        let same = PeerKeys::from_file(format!("\u{feff}{SECRET}\r\n").as_bytes()).unwrap();
        let (connected, accepted) = shake_hands(&same, &server).await;
        connected.and(accepted).unwrap();

        let other = PeerKeys::new(SECRET.to_uppercase().as_bytes());
        let (connected, accepted) = shake_hands(&other, &server).await;
        assert!(connected.unwrap_err().to_string().contains("--peer-secret") && accepted.is_err());
        assert!(PeerKeys::from_file(&SECRET.as_bytes()[1..]).is_err());
    }
}
