//! Keeping one connection for each shard, and trying again until a deadline.

use std::fmt;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use foldhash::HashMap;
use tokio::time::{Instant, sleep, timeout_at};
use tokio_rustls::TlsConnector;

use super::connection::Connection;
use super::{ClientOptions, Error, lock};
use crate::protocol::native::client::Outbound;
use crate::types::{ErrorCode, ShardId, native_url};

const MAX_REDIRECTS: usize = 4;
/// A failure to connect is cached for this long, so that many partitions make only one attempt.
const FAILURE_STANDS: Duration = Duration::from_millis(10);

/// The pool's key for a broker's connections. Calls and handles with the same key share a
/// connection.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct ConnectionKey {
    pub shard: Option<ShardId>,
    /// A rate limit stops a whole connection, so each tenant's producers have their own.
    pub produces_for: Option<String>,
}

impl From<ShardId> for ConnectionKey {
    fn from(shard: ShardId) -> Self {
        Self { shard: Some(shard), produces_for: None }
    }
}

type Destination = (String, ConnectionKey);
type Slot = tokio::sync::Mutex<Option<Result<Arc<Connection>, (Error, Instant)>>>;

/// A client's connections, and the addresses of the brokers that it knows.
pub struct Pool {
    address: String,
    pub options: ClientOptions,
    tls: Option<TlsConnector>,
    directions: Mutex<BrokerAddresses>,
    slots: Mutex<HashMap<Destination, Arc<Slot>>>,
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "geminga{}://{}", if self.tls.is_some() { "+tls" } else { "" }, self.address)
    }
}

/// Exponential backoff between retries, with jitter so that clients do not retry in step.
pub struct Backoff(Duration);

impl Default for Backoff {
    fn default() -> Self {
        Self(Duration::from_millis(10))
    }
}

impl Backoff {
    pub async fn wait(&mut self) {
        sleep(self.0.mul_f32(0.5 + fastrand::f32())).await;
        // It grows slowly, since an election takes half a second and a long pause would add to that.
        self.0 = (self.0 * 5 / 4).min(Duration::from_millis(500));
    }
}

/// Where to connect.
#[derive(Default)]
struct BrokerAddresses {
    /// The `given` brokers of the URL, then the others that the last connected broker listed.
    brokers: Vec<String>,
    given: usize,
    /// Selects the default broker from `brokers`. Incremented whenever that broker fails.
    turn: usize,
    /// The owner of each shard, learned from redirects.
    owners: HashMap<ShardId, String>,
}

impl BrokerAddresses {
    fn address(&self, shard: Option<ShardId>) -> String {
        shard
            .and_then(|shard| self.owners.get(&shard))
            .unwrap_or(&self.brokers[self.turn % self.brokers.len()])
            .clone()
    }

    fn avoid(&mut self, address: &str) {
        self.owners.retain(|_, owner| owner != address);
        self.turn += usize::from(self.address(None) == address);
    }

    fn learn(&mut self, brokers: &[String]) {
        let current = self.address(None);
        self.brokers.truncate(self.given);
        for one in brokers {
            if !self.brokers.contains(one) {
                self.brokers.push(one.clone());
            }
        }
        self.turn = self.brokers.iter().position(|one| *one == current).unwrap_or(self.turn);
    }
}

impl Pool {
    pub fn new(url: &str, options: ClientOptions) -> Result<Self, Error> {
        let bad = || Error::new(ErrorCode::Malformed, native_url::problem(url));
        let (brokers, is_secure) = native_url::parse(url).ok_or_else(bad)?;
        let security = &options.security;
        if !is_secure && (security.ca.is_some() || security.identity.is_some()) {
            return Err(Error::new(
                ErrorCode::Malformed,
                "TLS options need a URL of the form geminga+tls://HOST:PORT",
            ));
        }
        let tls = is_secure
            .then(|| security.connector())
            .transpose()
            .map_err(|problem| Error::new(ErrorCode::Malformed, problem))?;
        Ok(Self {
            address: brokers.join(","),
            options,
            tls,
            slots: Mutex::default(),
            directions: BrokerAddresses {
                given: brokers.len(),
                brokers,
                ..BrokerAddresses::default()
            }
            .into(),
        })
    }

    /// A working connection to whichever broker has the line's shard.
    pub async fn connection(&self, line: ConnectionKey) -> Result<Arc<Connection>, Error> {
        self.on_shard(line, async |connection| Ok(connection)).await
    }

    async fn connect(&self, address: &str, line: ConnectionKey) -> Result<Arc<Connection>, Error> {
        let (shard, is_one_of_many) = (line.shard, lock(&self.directions).brokers.len() > 1);
        let slot = lock(&self.slots).entry((address.to_owned(), line)).or_default().clone();
        let mut slot = slot.lock().await;
        match &*slot {
            Some(Ok(connection)) if connection.takes_more() => return Ok(connection.clone()),
            // The broker may be up but unresponsive, so try another broker first.
            Some(Ok(connection)) if is_one_of_many && let Some(error) = connection.failure() => {
                *slot = None;
                return Err(error);
            }
            Some(Err((error, at))) if at.elapsed() < FAILURE_STANDS => return Err(error.clone()),
            _ => {}
        }
        let opened = Connection::open(
            address,
            self.tls.as_ref(),
            Outbound::Hello { shard, credentials: self.options.security.credentials()? },
            is_one_of_many,
        )
        .await
        .map(Arc::new);
        opened.iter().for_each(|connection| lock(&self.directions).learn(&connection.brokers));
        *slot = Some(opened.clone().map_err(|error| (error, Instant::now())));
        opened
    }

    /// Makes one try on a connection of the line, following redirects.
    pub async fn on_shard<T, F: Future<Output = Result<T, Error>>>(
        &self,
        line: ConnectionKey,
        attempt: impl Fn(Arc<Connection>) -> F,
    ) -> Result<T, Error> {
        let (mut address, mut redirects) = (lock(&self.directions).address(line.shard), 0);
        loop {
            let connected = self.connect(&address, line.clone()).await;
            let connected = connected.inspect_err(|error| {
                if error.redirect().is_none() {
                    lock(&self.directions).avoid(&address)
                }
            });
            let outcome = async { attempt(connected?).await }.await;
            let Some(owner) = outcome
                .as_ref()
                .err()
                .and_then(Error::redirect)
                .filter(|_| redirects < MAX_REDIRECTS)
            else {
                return outcome;
            };
            address = owner.into();
            redirects += 1;
            lock(&self.directions).owners.extend(line.shard.map(|shard| (shard, address.clone())));
        }
    }

    pub async fn retry<T, F: Future<Output = Result<T, Error>>>(
        &self,
        attempt: impl Fn() -> F,
    ) -> Result<T, Error> {
        self.retry_for(self.options.timeout, attempt).await
    }

    /// Repeats an attempt that is safe to repeat, until it succeeds, is refused or time runs out.
    pub async fn retry_for<T, F: Future<Output = Result<T, Error>>>(
        &self,
        limit: Duration,
        attempt: impl Fn() -> F,
    ) -> Result<T, Error> {
        let (mut backoff, mut last) = (Backoff::default(), None);
        let attempts = async {
            loop {
                match attempt().await {
                    Err(error) if error.is_retryable() => last = Some(error),
                    outcome => return outcome,
                }
                backoff.wait().await;
            }
        };
        let outcome = timeout_at(Instant::now() + limit, attempts).await;
        outcome.unwrap_or_else(|_| Err(self.gave_up(ErrorCode::Unavailable, last.as_ref())))
    }

    /// Gives a call of several steps one deadline. `late` is the code if it is reached.
    pub async fn within_deadline<T>(
        &self,
        late: ErrorCode,
        call: impl Future<Output = Result<T, Error>>,
    ) -> Result<T, Error> {
        // The extra 20 ms let the first step time out first, because its error gives the cause.
        let outcome =
            tokio::time::timeout(self.options.timeout + Duration::from_millis(20), call).await;
        outcome.unwrap_or_else(|_| Err(self.gave_up(late, None)))
    }

    /// The error of a call that reached its deadline.
    pub fn gave_up(&self, code: ErrorCode, last: Option<&Error>) -> Error {
        let why = last.map_or_else(
            || format!("the broker at {} did not answer", self.address),
            Error::to_string,
        );
        Error::new(
            code,
            format!("gave up after {}: {why}", humantime::format_duration(self.options.timeout)),
        )
    }
}
