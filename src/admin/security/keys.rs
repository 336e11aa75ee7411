//! The files of keys, passwords and certificates: reading them, and reading them again when they
//! change.

use std::collections::HashMap;
use std::convert::Infallible;
use std::fs::{self, File};
use std::io::{self, Read};
use std::net::{IpAddr, ToSocketAddrs};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use rustls::ServerConfig;
use rustls::server::WebPkiClientVerifier;
use tokio::sync::watch;

use crate::admin::{Admin, KeySource, OidcSettings, shown_path};
use crate::auth::kerberos::{Acceptor, Rules};
use crate::auth::token::Key;
use crate::auth::users::{self, User};
use crate::auth::{Authenticator, Authorities, Passwords, pem};
use crate::runtime::clock;

const MAX_FILE_BYTES: u64 = 16 << 20;
/// How often the files are polled. A change counts only once two polls agree, so that a
/// half-written file is not loaded.
const LOOK_EVERY: Duration = Duration::from_millis(500);

type Validity = Result<Range<i64>, String>;

/// The settings for authentication and TLS.
#[derive(Clone, Debug, Default)]
pub struct Security {
    pub secret_keys: Vec<KeySource>,
    pub public_keys: Vec<KeySource>,
    pub audience: Option<String>,
    pub password_file: Option<PathBuf>,
    /// Turns authentication on. The catalog's users can log in whenever it is on.
    pub requires_users: bool,
    pub initial_admin_password_file: Option<PathBuf>,
    pub oidc: Option<OidcSettings>,
    /// A keytab, and the rules that map principals to roles.
    pub kerberos: Option<(PathBuf, Rules)>,
    pub anonymous_role: Option<String>,
    pub super_users: Vec<String>,
    /// A certificate chain, and its key.
    pub tls: Option<(PathBuf, PathBuf)>,
    pub client_ca: Option<PathBuf>,
}

pub fn read_file<T>(
    path: &Path,
    parse: impl FnOnce(&[u8]) -> Result<T, String>,
) -> Result<T, String> {
    let mut bytes = Vec::new();
    match File::open(path).and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)) {
        Err(error) => Err(format!("cannot read {}: {error}", shown_path(path))),
        Ok(size) if size as u64 > MAX_FILE_BYTES => {
            Err(format!("{} is too large to be keys or passwords", path.display()))
        }
        Ok(_) => parse(&bytes).map_err(|problem| format!("{}: {problem}", path.display())),
    }
}

/// Reads a PEM file, which `check` validates.
pub fn read_pem<T>(path: &Path, check: fn(&[u8]) -> Result<T, String>) -> Result<Vec<u8>, String> {
    read_file(path, |bytes| check(bytes).and_then(|_| Ok(pem::text(bytes)?.into())))
}

/// A chain and its key as PEM, if they belong together.
pub fn read_identity(chain_path: &Path, key_path: &Path) -> Result<(Vec<u8>, Vec<u8>), String> {
    let chain = read_pem(chain_path, pem::certificates)?;
    let key = read_pem(key_path, pem::private_key)?;
    pem::identity(&chain, &key).map_err(|problem| {
        format!(
            "{} cannot be used with the key in {}: {problem}",
            chain_path.display(),
            key_path.display()
        )
    })?;
    Ok((chain, key))
}

/// Replaces each directory by its files. Hidden files are skipped, since editors and Kubernetes
/// mounts create them.
fn each_key(sources: &[KeySource]) -> Result<Vec<KeySource>, String> {
    let (mut keys, mut files) = (Vec::new(), Vec::new());
    for source in sources {
        let path = match source {
            KeySource::Path(path) if path.is_dir() => path,
            _ => {
                keys.push(source.clone());
                continue;
            }
        };
        let entries = fs::read_dir(path).and_then(Iterator::collect::<io::Result<Vec<_>>>);
        let entries =
            entries.map_err(|error| format!("cannot read {}: {error}", path.display()))?;
        let shown =
            entries.iter().filter(|entry| !entry.file_name().as_encoded_bytes().starts_with(b"."));
        files.extend(shown.map(fs::DirEntry::path).filter(|path| path.is_file()));
    }
    files.sort();
    Ok(keys.into_iter().chain(files.into_iter().map(KeySource::Path)).collect())
}

impl Security {
    pub fn takes_tokens(&self) -> bool {
        !(self.secret_keys.is_empty() && self.public_keys.is_empty())
    }

    pub fn authenticates(&self) -> bool {
        self.takes_tokens()
            || self.password_file.is_some()
            || self.client_ca.is_some()
            || self.requires_users
            || self.oidc.is_some()
            || self.kerberos.is_some()
    }

    /// The name and the record of the user to create if there are no users.
    pub fn load_initial_admin(&self) -> Result<Option<(String, User)>, String> {
        let given = self.initial_admin_password_file.as_ref().zip(self.super_users.first());
        let Some((path, name)) = given else { return Ok(None) };
        users::check_name(name)
            .map_err(|refusal| format!("the first super-user cannot be a user: {refusal}"))?;
        let verifiers = read_file(path, |bytes| {
            users::verifiers_of(users::password_in(pem::text(bytes)?))
                .map_err(|refusal| refusal.message)
        })?;
        Ok(Some((name.clone(), User::new(None, verifiers))))
    }

    pub fn load_authenticator(&self) -> Result<Authenticator, String> {
        let mut keys = Vec::new();
        for source in each_key(&self.secret_keys)? {
            keys.push(source.read(Key::secret)?);
        }
        for source in each_key(&self.public_keys)? {
            keys.extend(source.read(Key::public)?);
        }
        let passwords = self
            .password_file
            .as_ref()
            .map(|path| read_file(path, |bytes| Passwords::parse(pem::text(bytes)?)));
        let kerberos = self.kerberos.as_ref().map(|(path, rules)| {
            read_file(path, |bytes| Acceptor::new(bytes, rules.clone(), clock::now().unix_ms))
        });
        let providers = self.oidc.as_ref().map(OidcSettings::providers).transpose()?;
        Ok(Authenticator {
            providers: providers.unwrap_or_default().into(),
            kerberos: kerberos.transpose()?,
            user_failures: Default::default(),
            keys,
            audience: self.audience.clone(),
            passwords: passwords.transpose()?.unwrap_or_default(),
            anonymous_role: self.anonymous_role.clone(),
            super_users: self.super_users.clone(),
        })
    }

    pub fn load_tls(&self) -> Result<Option<Arc<ServerConfig>>, String> {
        let Some((chain_path, key_path)) = &self.tls else { return Ok(None) };
        let (chain, key) = read_identity(chain_path, key_path)?;
        let verifier = self.client_ca.as_ref().map(|path| read_file(path, Authorities::parse));
        let config = ServerConfig::builder_with_provider(pem::provider())
            .with_safe_default_protocol_versions()
            .map_err(|error| error.to_string())?
            .with_client_cert_verifier(
                verifier.transpose()?.unwrap_or_else(WebPkiClientVerifier::no_client_auth),
            )
            .with_cert_resolver(pem::identity(&chain, &key)?);
        Ok(Some(config.into()))
    }

    /// Maps addresses to the dotless host names that the certificate lists instead of those
    /// addresses. Java omits such a name from its handshake (SNI), and would reject the certificate
    /// if redirected to the address.
    pub fn short_names(&self) -> HashMap<IpAddr, String> {
        let chain = self
            .tls
            .as_ref()
            .and_then(|(path, _)| read_file(path, pem::certificates).ok())
            .unwrap_or_default();
        let Some(own) = chain.first().and_then(|first| webpki::EndEntityCert::try_from(first).ok())
        else {
            return HashMap::new();
        };
        let resolved = own.valid_dns_names().filter(|name| !name.contains('.')).flat_map(|name| {
            (name, 0)
                .to_socket_addrs()
                .into_iter()
                .flatten()
                .map(|address| (address.ip(), name.to_owned()))
        });
        resolved
            .filter(|(address, _)| {
                own.verify_is_valid_for_subject_name(&(*address).into()).is_err()
            })
            .collect()
    }

    /// For each certificate file: its setting, its path, and the Unix times between which all its
    /// certificates are valid.
    pub fn validities(&self) -> Vec<(&'static str, &Path, Validity)> {
        let validity = |bytes: &[u8]| {
            pem::certificates(bytes)?.iter().try_fold(i64::MIN..i64::MAX, |all, der| {
                let (_, certificate) =
                    x509_parser::parse_x509_certificate(der).map_err(|error| error.to_string())?;
                let own = certificate.validity();
                Ok(all.start.max(own.not_before.timestamp())
                    ..all.end.min(own.not_after.timestamp()))
            })
        };
        let files = [
            ("tls_cert", self.tls.as_ref().map(|(chain, _)| chain)),
            ("tls_client_ca", self.client_ca.as_ref()),
        ];
        files
            .into_iter()
            .filter_map(|(key, path)| Some((key, path?.as_path(), read_file(path?, validity))))
            .collect()
    }

    /// Checksums of the authentication files and of the TLS files, for detecting changes.
    pub fn fingerprints(&self) -> [u32; 2] {
        let keys =
            each_key(&[&self.secret_keys[..], &self.public_keys].concat()).unwrap_or_default();
        let tls = self.tls.iter().flat_map(|(chain, key)| [chain, key]).chain(&self.client_ca);
        let sum = |sum, path: &PathBuf| {
            read_file(path, |bytes| Ok(crate::types::crc32c_append(sum, bytes))).unwrap_or(!sum)
        };
        let files = keys.iter().filter_map(|source| match source {
            KeySource::Path(path) => Some(path),
            KeySource::Inline(_) => None,
        });
        let keytab = self.kerberos.iter().map(|(path, _)| path);
        [files.chain(&self.password_file).chain(keytab).fold(1, sum), tls.fold(1, sum)]
    }
}

/// Reloads keys, passwords and certificates when their files change. `loaded` holds the
/// fingerprints from before the files were first read.
pub(in crate::admin) async fn keep_current(
    admin: &Admin,
    mut loaded: [u32; 2],
    tls: watch::Sender<Option<Arc<ServerConfig>>>,
) -> Infallible {
    let mut seen = loaded;
    find_short_names(admin);
    while admin.site.security.authenticates() || admin.site.security.tls.is_some() {
        tokio::time::sleep(LOOK_EVERY).await;
        let site = admin.site.clone();
        let look = move || {
            let (security, now) = (&site.security, site.security.fingerprints());
            let [keys, tls] =
                [0, 1].map(|part| now[part] == seen[part] && now[part] != loaded[part]);
            (now, keys.then(|| security.load_authenticator()), tls.then(|| security.load_tls()))
        };
        let Ok((now, authenticator, config)) = tokio::task::spawn_blocking(look).await else {
            break;
        };
        seen = now;
        if let Some(authenticator) = authenticator {
            loaded[0] = now[0];
            report(
                "keys and passwords",
                authenticator.map(|new| admin.cores.gatekeeper().replace(new)),
            );
            _ = admin.recheck(None).await;
        }
        if let Some(config) = config {
            loaded[1] = now[1];
            report("certificates", config.map(|new| _ = tls.send_replace(new)));
            find_short_names(admin);
        }
    }
    std::future::pending().await
}

/// Resolves the short names on a separate thread, since DNS can take arbitrarily long.
fn find_short_names(admin: &Admin) {
    let (site, names) = (admin.site.clone(), admin.short_names.clone());
    if site.ports.kafka_tls.is_some() && site.kafka_tls_advertise.is_none() {
        _ = std::thread::Builder::new()
            .spawn(move || names.send_replace(site.security.short_names()));
    }
}

fn report(what: &str, outcome: Result<(), String>) {
    match outcome {
        Ok(()) => tracing::info!("the {what} have changed, and the new ones are in use"),
        Err(problem) => tracing::error!("{problem}; the {what} from before stay in use"),
    }
}
