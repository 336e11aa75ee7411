//! Calls to the admin API.

use std::io;
use std::time::{Duration, Instant};

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value;
use ureq::Agent;
use ureq::http::{Method, Request, StatusCode, Uri};

use crate::cli::{DEFAULT_ADMIN_URL, Endpoints, Exit, Failure, PATIENCE, check_same_host};
use crate::client::tls_fault;
use crate::model::TopicName;
use crate::model::error::quoted;

const MAX_ANSWER_BYTES: u64 = 1 << 30;

/// Makes a name one segment of a path.
pub fn segment(name: &str) -> String {
    const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');
    utf8_percent_encode(name, ESCAPED).to_string()
}

pub fn topic_path(topic: &TopicName) -> String {
    format!("{}/{}/{}", topic.domain(), topic.namespace(), segment(topic.local()))
}

#[derive(Clone)]
pub struct Api {
    agent: Agent,
    base: String,
    endpoints: Endpoints,
}

impl Api {
    pub(in crate::cli) fn new(endpoints: &Endpoints) -> Result<Self, Failure> {
        check_same_host((&endpoints.admin_url, DEFAULT_ADMIN_URL, "--admin-url"), &endpoints.url)?;
        let url = endpoints.admin_url.trim().trim_end_matches('/');
        let base = if url.contains("://") { url.to_owned() } else { format!("http://{url}") };
        if !base.parse::<Uri>().is_ok_and(|uri| matches!(uri.scheme_str(), Some("http" | "https")))
        {
            return Err(Failure::usage(format!(
                "the admin URL {} is not of the form http://HOST:PORT or https://HOST:PORT",
                quoted(url)
            )));
        }
        let config =
            Agent::config_builder().http_status_as_error(false).proxy(None).max_redirects(0);
        let config = config.tls_config(endpoints.credentials.http_tls(&base)?.unwrap_or_default());
        let agent = config.timeout_global(Some(endpoints.timeout.max(PATIENCE))).build().into();
        Ok(Self { agent, base, endpoints: endpoints.clone() })
    }

    pub(in crate::cli) fn get(&self, path: &str) -> Result<Value, Failure> {
        self.call(Method::GET, path, &Value::Null)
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
        let has_none = body.is_null() && matches!(method, Method::GET | Method::DELETE);
        self.send(
            method,
            path,
            (!has_none).then_some(("application/json", body.to_string().as_bytes())),
        )
    }

    /// A body comes with its type.
    pub(in crate::cli) fn send(
        &self,
        method: Method,
        path: &str,
        body: Option<(&str, &[u8])>,
    ) -> Result<Vec<u8>, Failure> {
        let (started, mut has_said) = (Instant::now(), false);
        loop {
            let authorization = self.endpoints.credentials.authorization()?;
            let (why, may_repeat) = match self.try_once(&method, path, authorization, body) {
                Ok((status, answer)) if status.is_success() => return Ok(answer),
                Ok((status, answer)) => {
                    let answer = serde_json::from_slice::<Value>(&answer).ok();
                    match answer.as_ref().and_then(|answer| answer["reason"].as_str()) {
                        Some(reason) if status == StatusCode::SERVICE_UNAVAILABLE => {
                            (reason.to_owned(), true)
                        }
                        Some(reason) => return Err(Failure::failed(reason)),
                        None => return Err(self.not_a_broker()),
                    }
                }
                Err(ureq::Error::Protocol(_)) => return Err(self.not_a_broker()),
                Err(ureq::Error::Rustls(fault)) => return Err(self.tls_failure(&fault)),
                Err(ureq::Error::Io(ref error)) if let Some(fault) = tls_fault(error) => {
                    return Err(self.tls_failure(fault));
                }
                // A change that may have arrived is not sent twice.
                Err(error) => {
                    let never_sent = matches!(&error, ureq::Error::Io(error) if error.kind() == io::ErrorKind::ConnectionRefused);
                    (
                        format!("cannot reach the admin API at {}: {}", self.base, error.into_io()),
                        never_sent || method == Method::GET,
                    )
                }
            };
            if !may_repeat || started.elapsed() >= self.endpoints.timeout {
                let doubt =
                    if may_repeat { "" } else { "; the change may or may not have been made" };
                return Err(Failure { exit: Exit::Unreachable, message: format!("{why}{doubt}") });
            }
            if started.elapsed() >= PATIENCE && !std::mem::replace(&mut has_said, true) {
                self.endpoints.say_waiting(&self.base);
            }
            std::thread::sleep(Duration::from_millis(50));
        }
    }

    fn try_once(
        &self,
        method: &Method,
        path: &str,
        authorization: Option<String>,
        body: Option<(&str, &[u8])>,
    ) -> Result<(StatusCode, Vec<u8>), ureq::Error> {
        let request =
            Request::builder().method(method).uri(format!("{}/admin/v2/{path}", self.base));
        let request = authorization
            .into_iter()
            .fold(request, |request, value| request.header("authorization", value));
        let mut response = match body {
            None => self.agent.run(request.body(())?)?,
            Some((kind, bytes)) => {
                self.agent.run(request.header("content-type", kind).body(bytes)?)?
            }
        };
        let bytes = response.body_mut().with_config().limit(MAX_ANSWER_BYTES).read_to_vec()?;
        Ok((response.status(), bytes))
    }

    fn tls_failure(&self, fault: &rustls::Error) -> Failure {
        Failure::failed(format!(
            "TLS with {} failed: {fault}; check the port, --tls-ca and the certificates",
            self.base
        ))
    }

    /// For when roles or domains have been set, which mean nothing until a broker knows who its clients are.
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
        Failure::failed(format!(
            "what answers at {} is not Geminga's admin API; check --admin-url",
            self.base
        ))
    }
}
