//! What a client's certificate says of it. Whether to trust it has been settled by the handshake.

use x509_parser::prelude::{FromDer, GeneralName, X509Certificate};

use super::Principal;

#[derive(Clone, Debug, Default)]
pub struct Certificate {
    common_name: String,
    hosts: Vec<String>,
    expires_ms: u64,
}

impl Certificate {
    pub fn parse(der: &[u8]) -> Option<Self> {
        let (_, parsed) = X509Certificate::from_der(der).ok()?;
        let common_name = parsed.subject().iter_common_name().find_map(|name| name.as_str().ok());
        let others = parsed.subject_alternative_name().ok()?;
        let hosts = others.iter().flat_map(|names| &names.value.general_names).filter_map(|name| {
            if let GeneralName::DNSName(host) = name { Some((*host).to_owned()) } else { None }
        });
        Some(Self {
            common_name: common_name.unwrap_or_default().into(),
            hosts: hosts.collect(),
            expires_ms: (parsed.validity().not_after.timestamp().max(0) as u64 + 1) * 1000,
        })
    }

    /// Its role is its common name, as in Pulsar, or else its first DNS name.
    pub(super) fn principal(&self) -> Principal {
        let mut names = [&self.common_name].into_iter().chain(&self.hosts);
        Principal {
            role: names.find(|name| !name.is_empty()).cloned().unwrap_or_default(),
            expires_ms: Some(self.expires_ms),
            hosts: self.hosts.clone(),
            ..Principal::default()
        }
    }
}
