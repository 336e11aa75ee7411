//! How a client command finds the broker. One address is enough: the broker names its other port, and an
//! address that the user has not given is used only if the same broker or cluster answers there.

use std::time::Duration;

use clap::Args;

use super::admin::http::AdminPort;
use super::contexts::Store;
use super::credentials::Credentials;
use super::{Exit, Failure, PATIENCE, output, patiently};
use crate::client::{self, Client};
use crate::types::identity::BrokerIdentity;
use crate::types::units::parse_duration;

pub const DEFAULT_URL: &str = "geminga://127.0.0.1:6640";
const DEFAULT_ADMIN_URL: &str = "http://127.0.0.1:8080";
/// The variables for the native address and the admin address.
pub const URL_VARIABLES: [&str; 2] = ["GEMINGA_URL", "GEMINGA_ADMIN_URL"];
pub const CONTEXT_VARIABLE: &str = "GEMINGA_CONTEXT";
/// The timeouts for confirming an address that should be the broker's, and for checking an address
/// that is only being compared.
const PROOF_TIMEOUT: Duration = Duration::from_secs(10);
const GLANCE_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Args, Clone)]
#[command(next_help_heading = "Broker (either address is enough)")]
pub struct Endpoints {
    /// The broker's native port, with geminga+tls:// for TLS [env: GEMINGA_URL] [default: geminga://127.0.0.1:6640]
    #[arg(long, global = true)]
    pub(super) url: Option<String>,
    /// The broker's admin port [env: GEMINGA_ADMIN_URL] [default: http://127.0.0.1:8080]
    #[arg(long, global = true, value_name = "URL")]
    admin_url: Option<String>,
    /// Take the address and the login from this context [env: GEMINGA_CONTEXT] [default: the current context, if no address is given]
    #[arg(long, global = true, value_name = "NAME", alias = "profile")]
    context: Option<String>,
    /// The native and admin addresses of the context in force, which replace those in the environment.
    #[arg(skip)]
    context_urls: Option<[Option<String>; 2]>,
    /// How long to keep trying while the broker is unreachable
    #[arg(long, global = true, value_name = "DURATION", env = "GEMINGA_TIMEOUT", default_value = "30s", value_parser = parse_duration)]
    pub(super) timeout: Duration,
    #[command(flatten)]
    pub(super) credentials: Credentials,
}

/// Where an address came from. Of two addresses, the one from the stronger source names the broker.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Source {
    Default,
    /// A variable, or else the context in force.
    Environment,
    Flag,
}

struct Address {
    url: String,
    source: Source,
}

impl Address {
    fn find(flag: Option<&String>, inherited: Option<String>, default: &str) -> Self {
        let (url, source) = match (flag, inherited) {
            (Some(url), _) => (url.clone(), Source::Flag),
            (None, Some(url)) => (url, Source::Environment),
            (None, None) => (default.into(), Source::Default),
        };
        Self { url: url.trim().into(), source }
    }

    /// The addresses to try when the other port's address has named the broker: first the address
    /// that the broker reported, then this address if the user set it.
    fn after(self, told: Option<String>) -> impl Iterator<Item = String> {
        told.into_iter().chain((self.source > Source::Default).then_some(self.url))
    }
}

/// The URL of another port on the same host. Credentials that were given for TLS are never sent without it.
fn other_port(host: &str, is_secure: bool, ports: [(&str, Option<u16>); 2]) -> Option<String> {
    let mut allowed = ports.into_iter().skip(is_secure.into());
    allowed.find_map(|(scheme, port)| Some(format!("{scheme}://{host}:{}", port?)))
}

fn not_found(port: &str, flag: &str, known: &str, told: Option<String>) -> Failure {
    let why = match told {
        Some(url) => format!("it names {url}, where that broker does not answer"),
        None => "it names none that can be used".into(),
    };
    Failure::usage(format!(
        "cannot find the {port} port of the broker at {known}: {why}; give {flag}"
    ))
}

fn two_brokers(native: &str, admin: &str) -> Failure {
    Failure::usage(format!(
        "{native} and {admin} are different brokers; name the one that you mean with only --url or --admin-url"
    ))
}

pub fn is_set(variable: &str) -> bool {
    std::env::var_os(variable).is_some_and(|value| !value.is_empty())
}

impl Endpoints {
    /// Applies the context that is in force, if there is one. Unless `--context` names it, a context
    /// gives way to any address, so that its login is never sent to another broker.
    pub(super) fn with_context(&self) -> Result<Self, Failure> {
        let has_flag = self.url.is_some() || self.admin_url.is_some();
        let variable = URL_VARIABLES.into_iter().find(|name| std::env::var_os(name).is_some());
        let named = std::env::var(CONTEXT_VARIABLE).ok().filter(|name| !name.is_empty());
        let mut this = self.clone();
        let name = match (&self.context, named, variable) {
            _ if self.context_urls.is_some() => return Ok(this),
            (Some(name), ..) => Some(name.clone()),
            _ if has_flag => return Ok(this),
            (None, Some(_), Some(variable)) => {
                return Err(Failure::usage(format!(
                    "both {CONTEXT_VARIABLE} and {variable} name a broker; unset one of them, or give --context"
                )));
            }
            (None, None, Some(_)) => return Ok(this),
            (None, named, None) => named,
        };
        let store = Store::load()?;
        let Some(name) = name.or(store.current.clone()) else { return Ok(this) };
        let context = store.get(&name)?.clone();
        if context.url.is_none() && context.admin_url.is_none() {
            return Err(Failure::usage(format!(
                "context {name} has no address; give it one with `geminga contexts update {name} --url URL`"
            )));
        }
        this.context_urls = Some([context.url.clone(), context.admin_url.clone()]);
        this.credentials.adopt(context);
        Ok(this)
    }

    fn addresses(&self) -> (Address, Address) {
        let variable = |name| std::env::var_os(name).map(|url| url.to_string_lossy().into());
        let [native, admin] =
            self.context_urls.clone().unwrap_or_else(|| URL_VARIABLES.map(variable));
        (
            Address::find(self.url.as_ref(), native, DEFAULT_URL),
            Address::find(self.admin_url.as_ref(), admin, DEFAULT_ADMIN_URL),
        )
    }

    pub(super) async fn connect(&self) -> Result<Client, Failure> {
        self.with_context()?.connect_as_given().await
    }

    async fn connect_as_given(&self) -> Result<Client, Failure> {
        let this = self.clone();
        let url = tokio::task::spawn_blocking(move || this.native_url());
        let url = url.await.map_err(Failure::failed)??;
        let options = self.credentials.client_options(&url)?.timeout(self.timeout);
        Ok(patiently(Client::connect_with(&url, options), || self.say_waiting(&url)).await?)
    }

    fn native_url(&self) -> Result<String, Failure> {
        let (native, admin) = self.addresses();
        if native.source >= admin.source {
            return Ok(native.url);
        }
        let port = AdminPort::new(self, &admin.url)?;
        let identity = port.await_identity(self)?;
        let ports = [("geminga", identity.port), ("geminga+tls", identity.tls_port)];
        let told = other_port(port.host(), port.is_secure(), ports);
        let mut refusal = None;
        for url in native.after(told.clone()) {
            match self.identify(&url, Some(PROOF_TIMEOUT)) {
                Ok((_, Some(found))) if found.id == identity.id => return Ok(url),
                Err(failure) if failure.exit == Exit::Failed => _ = refusal.get_or_insert(failure),
                _ => {}
            }
        }
        Err(match refusal {
            Some(refusal) => Failure::failed(format!(
                "{}; that is at the native port which {} names, and --url gives another",
                refusal.message, admin.url
            )),
            None => not_found("native", "--url", &admin.url, told),
        })
    }

    pub(super) fn admin_port(&self) -> Result<AdminPort, Failure> {
        let (native, admin) = self.addresses();
        if admin.source == Source::Default && native.source == Source::Default {
            return self.default_admin_port();
        }
        if admin.source >= native.source {
            return AdminPort::new(self, &admin.url);
        }
        let (address, identity) = self.identify(&native.url, None)?;
        let identity = identity.unwrap_or_default();
        self.find_admin_port(&native.url, &address, &identity, admin)
    }

    /// Finds the admin port of the broker at the native `url`. `address` is the part of `url` at
    /// which the broker gave its identity.
    fn find_admin_port(
        &self,
        url: &str,
        address: &str,
        identity: &BrokerIdentity,
        admin: Address,
    ) -> Result<AdminPort, Failure> {
        let host = address.rsplit_once(':').map_or(address, |(host, _)| host);
        let ports = [("http", identity.http_port), ("https", identity.https_port)];
        let told = other_port(host, url.starts_with("geminga+tls://"), ports);
        let is_same = |port: &AdminPort| {
            port.identity(PROOF_TIMEOUT).is_some_and(|found| found.id == identity.id)
        };
        let mut ports = admin.after(told.clone()).filter_map(|url| AdminPort::new(self, &url).ok());
        ports.find(is_same).ok_or_else(|| not_found("admin", "--admin-url", url, told))
    }

    /// With no address given, `produce` and `topics` must still mean the same broker.
    fn default_admin_port(&self) -> Result<AdminPort, Failure> {
        let port = AdminPort::new(self, DEFAULT_ADMIN_URL)?;
        let Ok((address, Some(identity))) = self.identify(DEFAULT_URL, Some(GLANCE_TIMEOUT)) else {
            return Ok(port);
        };
        match port.identity(GLANCE_TIMEOUT) {
            Some(found) if found.id == identity.id => Ok(port),
            Some(_) => Err(two_brokers(DEFAULT_URL, DEFAULT_ADMIN_URL)),
            None => self.find_admin_port(DEFAULT_URL, &address, &identity, self.addresses().1),
        }
    }

    /// Refuses two addresses from the same kind of source at which different brokers answer. One
    /// address is then probably left over in the environment or in a script.
    pub(super) fn check_one_broker(&self) -> Result<(), Failure> {
        let (native, admin) = self.addresses();
        if native.source == admin.source
            && native.source > Source::Default
            && let Ok((_, Some(identity))) = self.identify(&native.url, Some(GLANCE_TIMEOUT))
            && let Some(found) = AdminPort::new(self, &admin.url)?.identity(PROOF_TIMEOUT)
            && found.id != identity.id
        {
            return Err(two_brokers(&native.url, &admin.url));
        }
        Ok(())
    }

    /// Asks a native port for the broker's identity. With a `limit`, tries once within that time.
    /// Otherwise retries for as long as `--timeout` allows. The call blocks, and uses a separate
    /// thread because the caller may be inside an async runtime.
    fn identify(
        &self,
        url: &str,
        limit: Option<Duration>,
    ) -> Result<(String, Option<BrokerIdentity>), Failure> {
        let options = self.credentials.client_options(url)?;
        let options = options.timeout(limit.unwrap_or(self.timeout.max(PATIENCE)));
        let greet = || {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
            let runtime = runtime.map_err(Failure::failed)?;
            let explain = || {
                if limit.is_none() {
                    self.say_waiting(url)
                }
            };
            let greeting = patiently(client::identify(url, options, limit.is_none()), explain);
            let outcome = runtime.block_on(greeting);
            // A lookup of the host's name may still be running.
            runtime.shutdown_background();
            Ok(outcome?)
        };
        std::thread::scope(|scope| scope.spawn(greet).join().expect("a greeting does not panic"))
    }

    pub(super) fn say_waiting(&self, url: &str) {
        let timeout = humantime::format_duration(self.timeout);
        output::note(format_args!(
            "waiting up to {timeout} for a broker at {url} (if none is running, start one with \
             `geminga serve`)"
        ));
    }
}
