//! Keys and certificates, and the TLS handshakes of every listener.

pub mod handshake;
pub mod key_source;
pub mod keys;
pub mod oidc;
