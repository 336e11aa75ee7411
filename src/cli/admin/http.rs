//! Calls to the admin API.

use std::error::Error;
use std::io;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use hyper::Uri;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use reqwest::header::{AUTHORIZATION, CONTENT_TYPE, HeaderMap};
use reqwest::{Client, Method, RequestBuilder, StatusCode, redirect};
use serde_json::Value;

use crate::cli::{Endpoints, Exit, Failure, PATIENCE};
use crate::client::tls_fault;
use crate::remote;
use crate::types::TopicName;
use crate::types::identity::BrokerIdentity;

use crate::types::secrets::quoted_url;

const MAX_ANSWER_BYTES: usize = 1 << 30;
const MAX_IDENTITY_BYTES: usize = 10 << 20;
/// How long an idle connection is kept for the next call.
const IDLE_TIMEOUT: Duration = Duration::from_secs(15);
const IDENTITY: &str = "brokers/identity";

/// Makes a name one segment of a path. The name must have been checked, since the HTTP client
/// resolves `.` and `..`, and would then call another route.
pub fn segment(name: &str) -> String {
    const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');
    utf8_percent_encode(name, ESCAPED).to_string()
}

pub fn topic_path(topic: &TopicName) -> String {
    format!("{}/{}/{}", topic.domain(), topic.namespace(), segment(topic.local()))
}

/// Checks an admin URL, and returns it in full, with its host.
pub fn parse_admin_url(url: &str) -> Result<(String, String), String> {
    let url = url.trim_end_matches('/');
    let base = if url.contains("://") { url.to_owned() } else { format!("http://{url}") };
    let uri = base.parse::<Uri>().ok();
    let uri = uri.filter(|uri| matches!(uri.scheme_str(), Some("http" | "https")));
    let host = uri.as_ref().and_then(Uri::host).ok_or_else(|| {
        format!(
            "the admin URL {} is not of the form http://HOST:PORT or https://HOST:PORT",
            quoted_url(url)
        )
    })?;
    Ok((base, host.into()))
}

/// The broker's answer to a call, which is a success or a refusal.
pub(in crate::cli) struct Answer {
    pub status: StatusCode,
    pub headers: HeaderMap,
    body: Vec<u8>,
}

impl Answer {
    fn reason(&self) -> Option<String> {
        Some(serde_json::from_slice::<Value>(&self.body).ok()?["reason"].as_str()?.to_owned())
    }

    /// The body of a success, or else the broker's reason as an error.
    pub fn into_body(self) -> Result<Vec<u8>, Failure> {
        if self.status.is_success() {
            return Ok(self.body);
        }
        Err(Failure::failed(self.reason().unwrap_or_else(|| self.status.to_string())))
    }
}

/// The admin API at one address.
pub struct AdminPort {
    client: Client,
    base: String,
    host: String,
}

/// The admin API of the broker that the command names. Its address is found at the first call.
#[derive(Clone)]
pub struct Api {
    port: Arc<OnceLock<AdminPort>>,
    endpoints: Endpoints,
}

impl Api {
    pub(in crate::cli) fn new(endpoints: &Endpoints) -> Result<Self, Failure> {
        let endpoints = endpoints.with_context()?;
        endpoints.credentials.authorization()?;
        Ok(Self { port: Arc::default(), endpoints })
    }

    fn port(&self) -> Result<&AdminPort, Failure> {
        match self.port.get() {
            Some(port) => Ok(port),
            None => self.endpoints.admin_port().map(|port| self.port.get_or_init(|| port)),
        }
    }

    /// The base URL, which is empty before the first call.
    pub(in crate::cli) fn url(&self) -> &str {
        self.port.get().map_or("", |port| &port.base)
    }

    pub(in crate::cli) fn check_one_broker(&self) -> Result<(), Failure> {
        self.endpoints.check_one_broker()
    }

    pub(in crate::cli) fn get(&self, path: &str) -> Result<Value, Failure> {
        self.call(Method::GET, path, &Value::Null)
    }

    /// Fails if the object at `path` does not exist. A caller who may not read `path` learns nothing,
    /// and gets no error.
    pub(in crate::cli) fn check_exists(&self, path: &str) -> Result<(), Failure> {
        let answer = self.call_for_answer(Method::GET, path, &Value::Null)?;
        if answer.status == StatusCode::NOT_FOUND { answer.into_body().map(drop) } else { Ok(()) }
    }

    pub(in crate::cli) fn names(&self, path: &str) -> Result<Vec<String>, Failure> {
        serde_json::from_value(self.get(path)?).map_err(|_| self.not_a_broker())
    }

    pub(in crate::cli) fn call(
        &self,
        method: Method,
        path: &str,
        body: &Value,
    ) -> Result<Value, Failure> {
        match self.call_for_bytes(method, path, body)? {
            bytes if bytes.is_empty() => Ok(Value::Null),
            bytes => serde_json::from_slice(&bytes).map_err(|_| self.not_a_broker()),
        }
    }

    pub(in crate::cli) fn call_for_bytes(
        &self,
        method: Method,
        path: &str,
        body: &Value,
    ) -> Result<Vec<u8>, Failure> {
        self.call_for_answer(method, path, body)?.into_body()
    }

    /// Makes a call whose refusal the caller may expect.
    pub(in crate::cli) fn call_for_answer(
        &self,
        method: Method,
        path: &str,
        body: &Value,
    ) -> Result<Answer, Failure> {
        let has_none = body.is_null() && matches!(method, Method::GET | Method::DELETE);
        self.port()?.send(
            &self.endpoints,
            method,
            path,
            (!has_none).then_some(("application/json", body.to_string().as_bytes())),
        )
    }

    /// Sends a request. `body` is a content type and the bytes.
    pub(in crate::cli) fn send(
        &self,
        method: Method,
        path: &str,
        body: Option<(&str, &[u8])>,
    ) -> Result<Vec<u8>, Failure> {
        self.port()?.send(&self.endpoints, method, path, body)?.into_body()
    }

    /// Warns, after roles or domains have been set, if the broker has no authentication. They have
    /// no effect without it.
    pub(in crate::cli) fn note_if_open(&self, has_set_any: bool) {
        let is_open = || {
            self.get("brokers/configuration/runtime")
                .is_ok_and(|all| all["authenticationEnabled"] == "false")
        };
        if has_set_any && is_open() {
            crate::cli::output::note(
                "note: this broker has no authentication, so roles and domains hold once it is started with --auth-secret-key",
            );
        }
    }

    pub(in crate::cli) fn not_a_broker(&self) -> Failure {
        not_a_broker(self.url())
    }
}

fn not_a_broker(url: &str) -> Failure {
    Failure::failed(format!("what answers at {url} is not Geminga's admin API; check --admin-url"))
}

impl AdminPort {
    pub(in crate::cli) fn new(endpoints: &Endpoints, url: &str) -> Result<Self, Failure> {
        let (base, host) = parse_admin_url(url).map_err(Failure::usage)?;
        let client = Client::builder()
            .tls_backend_preconfigured(endpoints.credentials.http_tls(&base)?)
            .no_proxy()
            .redirect(redirect::Policy::none())
            .timeout(endpoints.timeout.max(PATIENCE))
            // Only the timeout above may end a call.
            .tcp_keepalive(None)
            .tcp_user_timeout(None)
            .pool_idle_timeout(IDLE_TIMEOUT)
            .build();
        Ok(Self { client: client.map_err(Failure::failed)?, host, base })
    }

    pub(in crate::cli) fn host(&self) -> &str {
        &self.host
    }

    pub(in crate::cli) fn is_secure(&self) -> bool {
        self.base.starts_with("https://")
    }

    /// Asks for the broker's identity once, without credentials, since anything may be listening.
    pub(in crate::cli) fn identity(&self, limit: Duration) -> Option<BrokerIdentity> {
        let request = self.request(Method::GET, IDENTITY).timeout(limit);
        serde_json::from_slice(&execute(request, MAX_IDENTITY_BYTES).ok()?.body).ok()
    }

    /// Asks for the broker's identity at an address that the user gave, retrying until the timeout.
    pub(in crate::cli) fn await_identity(
        &self,
        endpoints: &Endpoints,
    ) -> Result<BrokerIdentity, Failure> {
        let body = self.send(endpoints, Method::GET, IDENTITY, None)?.into_body()?;
        serde_json::from_slice(&body).map_err(|_| {
            Failure::usage(format!("{} does not name a native port; give --url", self.base))
        })
    }

    fn send(
        &self,
        endpoints: &Endpoints,
        method: Method,
        path: &str,
        body: Option<(&str, &[u8])>,
    ) -> Result<Answer, Failure> {
        let started = Instant::now();
        let mut has_said = false;
        loop {
            let mut request = self.request(method.clone(), path);
            if let Some(value) = endpoints.credentials.authorization()? {
                // `headers` replaces a login from the URL, where `header` would add a second one.
                let value = value.try_into().map_err(Failure::usage)?;
                request = request.headers([(AUTHORIZATION, value)].into_iter().collect());
            }
            if let Some((kind, bytes)) = body {
                request = request.header(CONTENT_TYPE, kind).body(bytes.to_vec());
            }
            let (why, may_repeat) = match execute(request, MAX_ANSWER_BYTES) {
                Ok(answer) if answer.status.is_success() => return Ok(answer),
                Ok(answer) => match answer.reason() {
                    Some(reason) if answer.status == StatusCode::SERVICE_UNAVAILABLE => {
                        (reason, true)
                    }
                    Some(_) => return Ok(answer),
                    None => return Err(not_a_broker(&self.base)),
                },
                Err(error) if error.kind() == io::ErrorKind::Unsupported => {
                    return Err(not_a_broker(&self.base));
                }
                Err(ref error) if let Some(fault) = tls_fault(error) => {
                    return Err(self.tls_failure(fault));
                }
                Err(error) if error.kind() == io::ErrorKind::TimedOut => (
                    format!(
                        "the admin API at {} has not answered in time; raise --timeout",
                        self.base
                    ),
                    method == Method::GET,
                ),
                // A change that may have arrived is not sent twice.
                Err(error) => {
                    let never_sent = error.kind() == io::ErrorKind::ConnectionRefused;
                    (
                        format!("cannot reach the admin API at {}: {error}", self.base),
                        never_sent || method == Method::GET,
                    )
                }
            };
            if !may_repeat || started.elapsed() >= endpoints.timeout {
                let doubt =
                    if may_repeat { "" } else { "; the change may or may not have been made" };
                return Err(Failure { exit: Exit::Unreachable, message: format!("{why}{doubt}") });
            }
            if started.elapsed() >= PATIENCE && !std::mem::replace(&mut has_said, true) {
                endpoints.say_waiting(&self.base);
            }
            std::thread::sleep(Duration::from_millis(50));
        }
    }

    /// A path is under `/admin/v2` unless it starts with a slash.
    fn request(&self, method: Method, path: &str) -> RequestBuilder {
        let prefix = if path.starts_with('/') { "" } else { "/admin/v2/" };
        self.client.request(method, format!("{}{prefix}{path}", self.base))
    }

    fn tls_failure(&self, fault: &rustls::Error) -> Failure {
        Failure::failed(format!(
            "TLS with {} failed: {fault}; check the port, --tls-ca and the certificates",
            self.base
        ))
    }
}

/// Sends a request and blocks until the whole answer has come. The work runs on other threads,
/// because the caller may be inside an async runtime.
fn execute(request: RequestBuilder, max_bytes: usize) -> io::Result<Answer> {
    let answer = remote::run(async move {
        let mut response = request.send().await.map_err(|error| root_cause(&error))?;
        let mut body = Vec::new();
        while let Some(chunk) = response.chunk().await.map_err(|error| root_cause(&error))? {
            if body.len() + chunk.len() > max_bytes {
                return Err(io::Error::other(format!(
                    "the response body is larger than request limit: {max_bytes}"
                )));
            }
            body.extend_from_slice(&chunk);
        }
        let headers = std::mem::take(response.headers_mut());
        Ok(Answer { status: response.status(), headers, body })
    });
    futures_lite::future::block_on(tokio::task::coop::unconstrained(answer))
}

/// Finds the cause of a failed call, which the HTTP client wraps in several layers. An answer that
/// is not HTTP has the kind `Unsupported`.
fn root_cause(error: &(dyn Error + 'static)) -> io::Error {
    let of_hyper = |is_so: fn(&hyper::Error) -> bool| error.downcast_ref().is_some_and(is_so);
    let io = error.downcast_ref::<io::Error>();
    let kind = io.map_or(io::ErrorKind::Other, io::Error::kind);
    if error.downcast_ref().is_some_and(reqwest::Error::is_timeout) {
        io::ErrorKind::TimedOut.into()
    } else if of_hyper(hyper::Error::is_parse) {
        io::ErrorKind::Unsupported.into()
    } else if of_hyper(hyper::Error::is_incomplete_message) || kind == io::ErrorKind::UnexpectedEof
    {
        io::Error::other("Peer disconnected")
    } else if let Some(fault) = error.downcast_ref::<rustls::Error>() {
        io::Error::other(fault.clone())
    } else if let Some(inner) = io.and_then(io::Error::get_ref) {
        root_cause(inner)
    } else {
        error.source().map_or_else(|| io::Error::new(kind, error.to_string()), root_cause)
    }
}
