//! Environment variables that come from a unit file, an image or Kubernetes, not from the user.

use std::ffi::OsString;

use super::{Sources, Typed};

/// The default data directory. A unit file or an image can name its own default in the environment,
/// and any explicit setting overrides that default.
pub fn default_data_dir() -> OsString {
    let named = std::env::var_os("GEMINGA_DEFAULT_DATA_DIR").filter(|path| !path.is_empty());
    named.unwrap_or_else(|| "geminga-data".into())
}

/// Whether a value is a service link rather than a setting. For a Service named `geminga` or
/// `geminga-http`, Kubernetes sets `GEMINGA_PORT` or `GEMINGA_HTTP_PORT` in every pod, to a value
/// such as `tcp://10.0.0.1:6640`. Docker's links do the same.
pub fn is_service_link(text: &str) -> bool {
    ["tcp://", "udp://", "sctp://"].iter().any(|scheme| text.starts_with(scheme))
}

/// Whether a variable, given without its prefix, describes a Kubernetes Service whose name starts with `geminga`.
pub fn is_set_by_kubernetes(name: &str, value: &str) -> bool {
    let words = Vec::from_iter(name.split('_'));
    let describes = |pair: &[&str]| {
        matches!(pair, ["SERVICE", "HOST" | "PORT"])
            || (pair[0] == "PORT" && pair[1].parse::<u16>().is_ok())
    };
    is_service_link(value) || words.windows(2).any(describes)
}

/// A warning for each value in the file that an environment variable overrides, since whoever edits
/// the file may not know about the variable.
pub fn overrides(sources: &Sources<'_>) -> Vec<String> {
    let overridden = |((key, _), written): (&(&'static str, _), &Typed)| {
        let given = sources.flags.get(&(*key, None))?;
        (given.origin.starts_with("GEMINGA_") && given.text != written.text)
            .then(|| format!("{} in the environment overrides {}", given.origin, written.origin))
    };
    sources.file.iter().filter_map(overridden).collect()
}
