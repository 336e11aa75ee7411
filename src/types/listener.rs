//! Named listeners, which give clients on different networks different addresses of the same brokers.

use std::fmt;
use std::str::FromStr;

use super::error::quoted;

const SCHEMES: [&str; 4] = ["pulsar", "pulsar+ssl", "kafka", "kafka+ssl"];

/// Written as `NAME=SCHEME://HOST:PORT`, with `?port=N` if the broker binds another port than it advertises.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NamedListener {
    pub name: String,
    pub scheme: &'static str,
    /// The `HOST:PORT` that clients are sent to.
    pub advertised: String,
    /// The port that the broker binds.
    pub port: u16,
}

impl NamedListener {
    pub fn is_secure(&self) -> bool {
        self.scheme.ends_with("+ssl")
    }

    pub fn is_for_kafka(&self) -> bool {
        self.scheme.starts_with("kafka")
    }
}

/// The key of a listener among a cluster member's addresses. `None` stands for the listener without a name.
pub fn address_key(scheme: &str, name: Option<&str>) -> String {
    name.map_or_else(|| scheme.into(), |name| format!("{scheme}/{name}"))
}

impl FromStr for NamedListener {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parse = || {
            let (name, url) = text.split_once('=')?;
            let (name, (scheme, rest)) = (name.trim(), url.trim().split_once("://")?);
            let scheme = SCHEMES.into_iter().find(|known| known.eq_ignore_ascii_case(scheme))?;
            let (advertised, local) =
                rest.split_once("?port=").map_or((rest, None), |(a, b)| (a, Some(b)));
            let advertised = advertised.trim_end_matches('/');
            let (host, port) = advertised.rsplit_once(':')?;
            let number = |text: &str| text.parse::<u16>().ok().filter(|port| *port > 0);
            let is_made_of = |text: &str, marks: &str| {
                (1..=255).contains(&text.len())
                    && text.chars().all(|c| c.is_ascii_alphanumeric() || marks.contains(c))
            };
            let port = local.map_or(number(port), |local| number(port).and(number(local)))?;
            (is_made_of(name, "-_") && is_made_of(host, "-_.[]:")).then(|| Self {
                name: name.into(),
                scheme,
                advertised: advertised.into(),
                port,
            })
        };
        parse().ok_or_else(|| {
            format!(
                "{} is not a listener like external=kafka+ssl://broker.example.com:31094?port=9094; the schemes are {}",
                quoted(text),
                SCHEMES.join(", ")
            )
        })
    }
}

impl fmt::Display for NamedListener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}={}://{}?port={}", self.name, self.scheme, self.advertised, self.port)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_listener_reads_back_as_it_is_written_and_a_partial_one_is_refused() {
        for (text, port) in [("a=kafka://h:1", 1), (" out = PULSAR+SSL://[::1]:2/?port=3", 3)] {
            let listener = text.parse::<NamedListener>().unwrap();
            assert_eq!((listener.port, listener.to_string().parse()), (port, Ok(listener.clone())));
        }
        for text in [
            "kafka://h:1",
            "a=kafka://h",
            "a=http://h:1",
            "a=kafka://h:1?port=0",
            "a/b=kafka://h:1",
        ] {
            assert!(text.parse::<NamedListener>().is_err(), "{text}");
        }
    }
}
