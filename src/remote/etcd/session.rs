//! The connection to one etcd member: its login token, and what its errors mean.
//!
//! Each member has its own token, because a member expires a token that it has not seen used, and
//! so that a login never waits for another member that hangs. An error of kind `PermissionDenied`
//! means that etcd refuses the credentials.

use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use reqwest::header::{AUTHORIZATION, HeaderValue};
use reqwest::{Client, RequestBuilder, StatusCode};
use serde_json::{Value, json};
use tokio::sync::Mutex;

use super::{EtcdLogin, TIMEOUT};
use crate::remote::{explained, threads};

/// How long a failed login's error is reused. etcd spends about 100 ms of CPU time on each login.
const LOGIN_PAUSE: Duration = Duration::from_secs(1);
/// How etcd's versions say that a token has expired, was lost in a restart, or predates a change to
/// users or roles.
const STALE_TOKEN: [&str; 3] =
    ["invalid auth token", "revision of auth store is old", "revision in header is old"];

pub struct Session {
    client: Client,
    endpoint: String,
    prefix: String,
    login: Option<EtcdLogin>,
    state: Arc<Mutex<State>>,
}

enum State {
    LoggedOut,
    LoggedIn(HeaderValue),
    Failed(Instant, Failure),
}

#[derive(Clone)]
enum Failure {
    /// No connection was made, or no answer came in time.
    Transport(String),
    /// etcd closed the connection, which is all that a client may see of a refused certificate.
    Closed(String),
    /// etcd's error message.
    Answer(String),
    NotJson(StatusCode),
    PasswordFile(String),
}

async fn exchange(request: RequestBuilder) -> Result<Value, Failure> {
    let transport = |error: reqwest::Error| {
        let was_connected = !error.is_connect() && !error.is_timeout();
        let why = explained(&error.without_url());
        if was_connected || why.contains("fatal alert") {
            Failure::Closed(why)
        } else {
            Failure::Transport(why)
        }
    };
    let response = request.send().await.map_err(transport)?;
    let (status, body) = (response.status(), response.bytes().await.map_err(transport)?);
    match serde_json::from_slice::<Value>(&body) {
        Ok(answer) if status.is_success() && answer["error"].is_null() => Ok(answer),
        Ok(answer) => {
            // A streaming call, such as a lease's renewal, nests its message.
            let places = [&answer["message"], &answer["error"]["message"], &answer["error"]];
            let message = places.into_iter().find_map(Value::as_str);
            Err(Failure::Answer(message.unwrap_or(status.as_str()).into()))
        }
        Err(_) if body.starts_with(b"CommonName") => Err(Failure::Answer("CommonName".into())),
        Err(_) => Err(Failure::NotJson(status)),
    }
}

async fn log_in(request: RequestBuilder, login: EtcdLogin) -> Result<HeaderValue, Failure> {
    let password = login.password().map_err(Failure::PasswordFile)?;
    let body = json!({ "name": login.user, "password": password }).to_string();
    let answer = exchange(request.timeout(TIMEOUT).body(body)).await?;
    let token = answer["token"].as_str().and_then(|text| HeaderValue::from_str(text).ok());
    let mut token = token.ok_or_else(|| Failure::Answer("a login without a token".into()))?;
    token.set_sensitive(true);
    Ok(token)
}

impl Session {
    pub fn new(client: Client, endpoint: String, prefix: String, login: Option<EtcdLogin>) -> Self {
        Self { client, endpoint, prefix, login, state: Mutex::new(State::LoggedOut).into() }
    }

    fn post(&self, path: &str, token: Option<&HeaderValue>) -> RequestBuilder {
        let request = self.client.post(format!("{}/v3/{path}", self.endpoint));
        token.into_iter().fold(request, |request, token| request.header(AUTHORIZATION, token))
    }

    /// The token to send, if there is a user. Logs in if there is no token other than `stale`.
    async fn token(&self, stale: Option<&HeaderValue>) -> Result<Option<HeaderValue>, Failure> {
        let Some(login) = &self.login else { return Ok(None) };
        let mut state = self.state.clone().lock_owned().await;
        match &*state {
            State::LoggedIn(token) if Some(token) != stale => return Ok(Some(token.clone())),
            State::Failed(at, failure) if at.elapsed() < LOGIN_PAUSE => return Err(failure.clone()),
            _ => {}
        }
        // The caller is dropped as soon as another member answers. The login must still finish, or
        // every call would start it again.
        let attempt = log_in(self.post("auth/authenticate", None), login.clone());
        let task = threads().spawn(async move {
            let outcome = attempt.await;
            *state = match outcome.clone() {
                Ok(token) => State::LoggedIn(token),
                Err(failure) => State::Failed(Instant::now(), failure),
            };
            outcome.map(Some)
        });
        task.await.unwrap_or_else(|error| Err(Failure::Transport(error.to_string())))
    }

    /// A request with the current token, for a call whose answer is a stream.
    pub async fn request(&self, path: &str) -> Option<RequestBuilder> {
        Some(self.post(path, self.token(None).await.ok()?.as_ref()))
    }

    /// Makes one call, and repeats it after a new login if etcd no longer accepts the token.
    pub async fn call(&self, path: &str, body: &str, timeout: Duration) -> io::Result<Value> {
        let mut token = None;
        let attempts = async {
            let send = |token: Option<&_>| exchange(self.post(path, token).body(body.to_owned()));
            token = self.token(None).await?;
            match send(token.as_ref()).await {
                Err(Failure::Answer(message))
                    if token.is_some() && STALE_TOKEN.iter().any(|one| message.contains(one)) =>
                {
                    token = self.token(token.as_ref()).await?;
                    send(token.as_ref()).await
                }
                outcome => outcome,
            }
        };
        let outcome = tokio::time::timeout(timeout, attempts).await;
        let outcome =
            outcome.unwrap_or_else(|_| Err(Failure::Transport("it does not answer".into())));
        // A token names an index in etcd's log. An etcd that was rebuilt with a shorter log waits
        // for that index, and never answers that the token is invalid.
        if matches!(outcome, Err(Failure::Transport(_) | Failure::Closed(_)))
            && let Ok(mut state) = self.state.try_lock()
            && matches!(&*state, State::LoggedIn(known) if Some(known) == token.as_ref())
        {
            *state = State::LoggedOut;
        }
        outcome.map_err(|failure| self.explain(failure))
    }

    fn explain(&self, failure: Failure) -> io::Error {
        let (kind, why) = match failure {
            Failure::Answer(message) if message == "etcdserver: requested lease not found" => {
                return ErrorKind::NotFound.into();
            }
            Failure::Answer(message) => match self.explain_refusal(&message) {
                Some(why) => (ErrorKind::PermissionDenied, why),
                None => (ErrorKind::NetworkDown, format!("it answers {message:?}")),
            },
            Failure::PasswordFile(why) => (ErrorKind::PermissionDenied, why),
            Failure::NotJson(status) => (
                ErrorKind::NetworkDown,
                format!(
                    "it answers {status}, and not in JSON; it must be etcd 3.4 or later, with `enable-grpc-gateway: true`, which a configuration file of 3.4 leaves off by default"
                ),
            ),
            Failure::Transport(why) if why.contains("invalid peer certificate") => (
                ErrorKind::NetworkDown,
                format!(
                    "{why}; etcd's certificate must name this host, and be signed by an authority in --etcd-ca"
                ),
            ),
            Failure::Closed(why) if self.endpoint.starts_with("https://") => (
                ErrorKind::NetworkDown,
                format!(
                    "{why}; if etcd requires a client certificate, give --etcd-cert and --etcd-key a certificate that it trusts"
                ),
            ),
            Failure::Transport(why) | Failure::Closed(why) => (ErrorKind::NetworkDown, why),
        };
        io::Error::new(kind, format!("cannot use etcd at {}: {why}", self.endpoint))
    }

    /// The cause and the way out, if etcd's message is about the credentials.
    fn explain_refusal(&self, message: &str) -> Option<String> {
        let says = |words| message.contains(words);
        Some(match &self.login {
            _ if says("CommonName") => {
                "it has authentication enabled, so its JSON gateway refuses a client certificate with a common name (CN); use a certificate without a CN, and log in with --etcd-user and --etcd-password-file".into()
            }
            None if says("user name is empty") || says("permission denied") => {
                "it requires a login; give --etcd-user and --etcd-password-file".into()
            }
            Some(EtcdLogin { user, password_file }) if says("authentication failed") => format!(
                "it refuses the password of user {user}, or has no such user; check --etcd-user and {}",
                password_file.display()
            ),
            Some(EtcdLogin { user, .. }) if says("permission denied") => format!(
                "user {user} lacks a permission; give it a role with `etcdctl role grant-permission ROLE --prefix=true readwrite {}`",
                self.prefix
            ),
            Some(_) if says("authentication is not enabled") => {
                "it has authentication disabled, so --etcd-user would have no effect; run `etcdctl auth enable`, or leave the setting out".into()
            }
            _ => return None,
        })
    }
}
