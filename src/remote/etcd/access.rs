//! How to reach etcd: its URLs, and the files that hold the credentials. No error repeats a secret.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use reqwest::{Certificate, Client, Identity};

use super::TIMEOUT;
use crate::remote::explained;

const MAX_FILE_BYTES: u64 = 1 << 20;

#[derive(Clone, Debug)]
pub struct EtcdAccess {
    pub endpoints: Vec<String>,
    pub login: Option<EtcdLogin>,
    /// The only authorities to trust. `None` trusts the system's.
    pub ca: Option<PathBuf>,
    pub cert_and_key: Option<(PathBuf, PathBuf)>,
}

#[derive(Clone, Debug)]
pub struct EtcdLogin {
    pub user: String,
    pub password_file: PathBuf,
}

/// Reads the file that a setting names. The error leaves the path out, because a password or a key
/// may have been given in its place.
fn read(setting: &str, path: &Path) -> Result<Vec<u8>, String> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes))
        .map_err(|error| format!("cannot read the file that {setting} names: {error}"))?;
    if bytes.len() as u64 > MAX_FILE_BYTES {
        return Err(format!("the file that {setting} names is over the limit of 1 MiB"));
    }
    Ok(bytes)
}

impl EtcdLogin {
    /// The file's text, without the line ending that an editor or `echo` adds.
    pub(super) fn password(&self) -> Result<String, String> {
        let text = String::from_utf8(read("etcd_password_file", &self.password_file)?);
        let password = text.as_deref().unwrap_or_default().trim_end_matches(['\r', '\n']);
        if password.is_empty() || password.contains('\n') {
            return Err(format!(
                "etcd_password_file {} must hold the password as one line of UTF-8 text",
                self.password_file.display()
            ));
        }
        Ok(password.into())
    }
}

impl EtcdAccess {
    /// Checks the files that the settings name, without contacting etcd.
    pub fn check(&self) -> Result<(), String> {
        self.login.as_ref().map(EtcdLogin::password).transpose()?;
        if self.ca.is_some() || self.cert_and_key.is_some() {
            self.client()?;
        }
        Ok(())
    }

    pub(super) fn client(&self) -> Result<Client, String> {
        let mut builder = Client::builder()
            .no_proxy()
            .redirect(reqwest::redirect::Policy::none())
            .connect_timeout(TIMEOUT);
        if let Some(path) = &self.ca {
            let found = Certificate::from_pem_bundle(&read("etcd_ca", path)?).unwrap_or_default();
            if found.is_empty() {
                return Err(format!("etcd_ca {} holds no certificate as PEM", path.display()));
            }
            builder = builder.tls_certs_only(found);
        }
        if let Some((cert, key)) = &self.cert_and_key {
            let pem = [read("etcd_cert", cert)?, read("etcd_key", key)?].join(&b'\n');
            builder = builder.identity(Identity::from_pem(&pem).map_err(|_| {
                format!(
                    "etcd_cert {} and etcd_key {} must hold a certificate and its unencrypted private key, as PEM",
                    cert.display(),
                    key.display()
                )
            })?);
        }
        builder.build().map_err(|error| {
            format!(
                "cannot set up TLS for etcd: {}; check etcd_ca, and that etcd_key is the key of etcd_cert",
                explained(&error)
            )
        })
    }
}
