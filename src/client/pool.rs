//! Finding partitions, keeping one connection for each shard, and trying again until a deadline.

use std::fmt;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use foldhash::HashMap;
use tokio::time::{Instant, sleep, timeout_at};

use super::connection::Connection;
use super::message::to_unix_ms;
use super::{ClientOptions, Error, Position, lock};
use crate::broker::Op;
use crate::catalog::Placement;
use crate::model::native_url;
use crate::model::{Clock, ErrorCode, Offset, ShardId, TopicName};
use crate::protocol::native::client::{Outbound, Reply};
use tokio_rustls::TlsConnector;

const MAX_REDIRECTS: usize = 4;
/// For so long a failure to connect stands for everybody, so that many partitions try only once.
const FAILURE_STANDS: Duration = Duration::from_millis(10);

/// What shares a connection to a broker.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct Line {
    pub shard: Option<ShardId>,
    /// A rate limit stops a whole connection, so each tenant's producers have their own.
    pub produces_for: Option<String>,
}

impl From<ShardId> for Line {
    fn from(shard: ShardId) -> Self {
        Self { shard: Some(shard), produces_for: None }
    }
}

type Destination = (String, Line);
type Slot = tokio::sync::Mutex<Option<Result<Arc<Connection>, (Error, Instant)>>>;

pub struct Pool {
    address: String,
    pub options: ClientOptions,
    tls: Option<TlsConnector>,
    directions: Mutex<Directions>,
    slots: Mutex<HashMap<Destination, Arc<Slot>>>,
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "geminga{}://{}", if self.tls.is_some() { "+tls" } else { "" }, self.address)
    }
}

#[derive(Clone)]
pub struct Topic {
    pub name: String,
    pub partitioned: bool,
    pub partitions: Vec<Placement>,
}

impl Topic {
    pub fn is_persistent(&self) -> bool {
        self.name.parse::<TopicName>().is_ok_and(|name| name.is_persistent())
    }
}

/// Waits between tries: briefly at first, and never in step with other clients.
pub struct Backoff(Duration);

impl Default for Backoff {
    fn default() -> Self {
        Self(Duration::from_millis(10))
    }
}

impl Backoff {
    pub async fn wait(&mut self) {
        sleep(self.0.mul_f32(0.5 + fastrand::f32())).await;
        self.0 = (self.0 * 2).min(Duration::from_millis(500));
    }
}

/// Where to connect.
#[derive(Default)]
struct Directions {
    /// Those of the URL, and the others that the last of them has named.
    brokers: Vec<String>,
    given: usize,
    /// Counts up whenever the broker that it stands for has failed.
    turn: usize,
    /// Where redirects have led.
    owners: HashMap<ShardId, String>,
}

impl Directions {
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
        let ((brokers, is_secure), security) =
            (native_url::parse(url).ok_or_else(bad)?, &options.security);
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
            directions: Directions { given: brokers.len(), brokers, ..Directions::default() }
                .into(),
        })
    }

    /// A working connection to whichever broker has the line's shard.
    pub async fn connection(&self, line: Line) -> Result<Arc<Connection>, Error> {
        self.on_shard(line, async |connection| Ok(connection)).await
    }

    async fn connect(&self, address: &str, line: Line) -> Result<Arc<Connection>, Error> {
        let (shard, is_one_of_many) = (line.shard, lock(&self.directions).brokers.len() > 1);
        let slot = lock(&self.slots).entry((address.to_owned(), line)).or_default().clone();
        let mut slot = slot.lock().await;
        match &*slot {
            Some(Ok(connection)) if connection.takes_more() => return Ok(connection.clone()),
            // It may be there and not answer, so another is asked first.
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
        line: Line,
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
            (address, redirects) = (owner.into(), redirects + 1);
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
        // A first step that runs out of time knows better why, so it gets the chance to say.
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

    pub async fn lookup(&self, topic: &str, create: bool) -> Result<Topic, Error> {
        topic.parse::<TopicName>()?;
        self.retry(|| self.lookup_once(topic, create)).await
    }

    async fn lookup_once(&self, topic: &str, create: bool) -> Result<Topic, Error> {
        let call = |connection: Arc<Connection>| async move {
            connection.call(Outbound::Lookup { topic: topic.to_owned(), create }).await
        };
        match self.on_shard(Line::default(), call).await? {
            Reply::Topic { name, partitioned, partitions } if !partitions.is_empty() => {
                Ok(Topic { name, partitioned, partitions })
            }
            _ => Err(Error::unexpected_reply()),
        }
    }

    /// The shard that has the topic's partition now. Any other would forward to it, so after a failure
    /// the last one that was known will do.
    pub async fn shard_of(&self, topic: &str, partition: Placement) -> ShardId {
        let whole = topic
            .parse::<TopicName>()
            .ok()
            .filter(|name| partition.index > 0 && name.as_partition().is_none());
        let name = whole
            .map_or_else(|| topic.to_owned(), |whole| whole.partition(partition.index).to_string());
        let found = self.lookup_once(&name, false).await.ok().map(|topic| topic.partitions[0]);
        found.filter(|found| found.id == partition.id).unwrap_or(partition).shard
    }

    /// For a handle that has been opened again. A move that ended between the lookup and that would leave all of
    /// its traffic to be forwarded.
    pub async fn check_shard(&self, topic: &str, partition: Placement) -> Result<(), Error> {
        if self.shard_of(topic, partition).await == partition.shard {
            Ok(())
        } else {
            Err(Error::unavailable("the partition has just moved"))
        }
    }

    /// Calls `added` for each partition that the topic gets from now on. It never returns.
    pub async fn watch_partitions(&self, mut topic: Topic, mut added: impl FnMut(Placement)) {
        if !topic.partitioned {
            return std::future::pending().await;
        }
        loop {
            sleep(self.options.partition_refresh).await;
            // A failure, or another topic under the same name, shows on the partitions themselves.
            if let Ok(latest) = self.lookup(&topic.name, false).await
                && latest.partitions.get(topic.partitions.len() - 1).map(|last| last.id)
                    == topic.partitions.last().map(|last| last.id)
            {
                latest.partitions[topic.partitions.len()..].iter().copied().for_each(&mut added);
                topic = latest;
            }
        }
    }

    /// Sends a request about a partition that is safe to repeat, and that the broker may hold for `wait`.
    pub async fn ask(
        &self,
        partition: Placement,
        wait: Duration,
        op: impl Fn() -> Op,
    ) -> Result<Reply, Error> {
        let call = |connection: Arc<Connection>| {
            let op = op();
            async move { connection.call(Outbound::Op(op)).await }
        };
        self.retry_for(self.options.timeout + wait, || self.on_shard(partition.shard.into(), &call))
            .await
    }

    /// The offset that stands for a position. Beyond the end means the end.
    pub async fn resolve(&self, partition: Placement, position: Position) -> Result<Offset, Error> {
        let time_ms = match position {
            Position::Earliest => return Ok(0),
            Position::Latest => return Ok(Offset::MAX),
            Position::Offset(offset) => return Ok(offset),
            Position::Time(time) => to_unix_ms(time),
        };
        match self
            .ask(partition, Duration::ZERO, || Op::Locate {
                clock: Clock::Append,
                partition: partition.id,
                time_ms,
            })
            .await?
        {
            Reply::Located { offset } => Ok(offset),
            _ => Err(Error::unexpected_reply()),
        }
    }
}
