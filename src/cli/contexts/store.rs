//! The file that holds the contexts. It has secrets, so only its owner may read it, and no error
//! repeats a value from it.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::cli::Failure;
use crate::cli::input::read_whole;
use crate::cli::output::note;
use crate::runtime::files::replace_file;
use crate::types::document::UTF8_MARK;
use crate::types::error::quoted;

const MAX_FILE_BYTES: usize = 1 << 20;

/// A broker's addresses, and how to log in there.
#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub struct Context {
    pub url: Option<String>,
    #[serde(alias = "admin_url")]
    pub admin_url: Option<String>,
    pub token: Option<String>,
    pub user: Option<String>,
    pub password: Option<String>,
    #[serde(alias = "tls_ca")]
    pub tls_ca: Option<PathBuf>,
    #[serde(alias = "client_cert")]
    pub client_cert: Option<PathBuf>,
    #[serde(alias = "client_key")]
    pub client_key: Option<PathBuf>,
}

impl Context {
    fn has_secret(&self) -> bool {
        self.password.is_some()
            || self.token.as_ref().is_some_and(|token| !token.starts_with("file:"))
    }
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Store {
    /// The context of a command that names no broker.
    pub current: Option<String>,
    pub contexts: BTreeMap<String, Context>,
}

/// The file's path, which is unknown for a user without a home directory.
fn path() -> Option<PathBuf> {
    let variable = |name| std::env::var_os(name).filter(|path| !path.is_empty()).map(PathBuf::from);
    variable("GEMINGA_CONTEXTS_FILE").or_else(|| {
        let home = || std::env::home_dir().map(|home| home.join(".config"));
        Some(variable("XDG_CONFIG_HOME").or_else(home)?.join("geminga/contexts.toml"))
    })
}

impl Store {
    /// Reads the file. Without a file, there are no contexts.
    pub(in crate::cli) fn load() -> Result<Self, Failure> {
        let Some((file, path)) = path().and_then(|path| Some((path.metadata().ok()?, path))) else {
            return Ok(Self::default());
        };
        let store = Self::read(&path)?;
        if file.permissions().mode() & 0o077 != 0
            && store.contexts.values().any(Context::has_secret)
        {
            let path = path.display();
            note(format_args!(
                "warning: other users can read the logins in {path}; run `chmod 600 {path}`"
            ));
        }
        Ok(store)
    }

    fn read(path: &Path) -> Result<Self, Failure> {
        let bytes = read_whole(path, MAX_FILE_BYTES).map_err(Failure::usage)?;
        let bytes = bytes.strip_prefix(UTF8_MARK).unwrap_or(&bytes);
        toml::from_slice(bytes).map_err(|error| {
            let before = error.span().and_then(|span| bytes.get(..span.start)).unwrap_or_default();
            let line = 1 + memchr::memchr_iter(b'\n', before).count();
            // This message would repeat the value.
            let has_wrong_type = error.message().starts_with("invalid type");
            let why =
                if has_wrong_type { "the value must be text in quotes" } else { error.message() };
            Failure::usage(format!("{}, line {line}: {why}", path.display()))
        })
    }

    /// Reads the file, applies `change` and writes the file again, while other commands wait.
    pub(super) fn edit<T>(
        change: impl FnOnce(&mut Self) -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        let path = path().ok_or_else(|| {
            Failure::usage("there is no home directory for contexts; set GEMINGA_CONTEXTS_FILE")
        })?;
        let cannot =
            |error: io::Error| Failure::failed(format!("cannot write {}: {error}", path.display()));
        // A symbolic link is followed, so that replacing the file keeps the link.
        let real =
            fs::canonicalize(&path).or_else(|_| std::path::absolute(&path)).map_err(cannot)?;
        let (directory, name) = (real.parent(), real.file_name().and_then(|name| name.to_str()));
        let (directory, name) =
            directory.zip(name).ok_or_else(|| cannot(io::ErrorKind::InvalidFilename.into()))?;
        let lock =
            fs::create_dir_all(directory).and_then(|()| File::open(directory)).map_err(cannot)?;
        lock.lock().map_err(cannot)?;

        let mut store = if real.exists() { Self::read(&real)? } else { Self::default() };
        let outcome = change(&mut store)?;
        let text = toml::to_string(&store).map_err(Failure::failed)?;
        // The new file is private because of the umask that `main` has set.
        replace_file(directory, name, text.as_bytes()).map_err(cannot)?;
        Ok(outcome)
    }

    pub(in crate::cli) fn get(&self, name: &str) -> Result<&Context, Failure> {
        self.contexts.get(name).ok_or_else(|| {
            let names = Vec::from_iter(self.contexts.keys().map(String::as_str)).join(", ");
            let hint = if names.is_empty() {
                "create it with `geminga contexts create`".into()
            } else {
                format!("choose one of {names}")
            };
            Failure::usage(format!("there is no context {}; {hint}", quoted(name)))
        })
    }
}
