//! The few calls of etcd that a cluster needs, through its JSON gateway. Every key is under one
//! prefix.
//!
//! An error means that the outcome is unknown: a write may still be applied. A slow call is also
//! sent to the next etcd member, so every write must be safe to apply twice.

mod access;
mod session;

use std::io;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};

use super::unavailable;
pub use access::{EtcdAccess, EtcdLogin};
use session::Session;

/// Longer than the election of a new leader, which takes up to 2 s by default.
const TIMEOUT: Duration = Duration::from_secs(3);
/// A call starts up to this many attempts within its timeout, at even intervals.
const MAX_TRIES: u32 = 6;
/// The timeout for calls that carry or fetch a part of the catalog.
const LONG_TIMEOUT: Duration = Duration::from_secs(8);
const LARGE_BYTES: usize = 16 << 10;
/// A watch can stop delivering events without any error, so each watch is replaced after this long.
const WATCH_LIFE: Duration = Duration::from_secs(30);

pub struct Etcd {
    endpoints: Vec<Session>,
    /// The index of the endpoint that last answered in time.
    preferred: watch::Sender<usize>,
    prefix: String,
}

pub struct Item {
    /// The key, without the cluster's prefix.
    pub key: String,
    pub value: Vec<u8>,
    pub created: u64,
    pub changed: u64,
    pub lease: u64,
}

impl Item {
    pub fn parse<T: DeserializeOwned>(&self) -> io::Result<T> {
        serde_json::from_slice(&self.value).map_err(|error| {
            io::Error::new(
                io::ErrorKind::InvalidData,
                format!("the key {} in etcd cannot be read: {error}", self.key),
            )
        })
    }
}

/// What a transaction compares. Each number is 0 for a key that does not exist.
pub enum If<'a> {
    Created(&'a str, u64),
    Changed(&'a str, u64),
    /// The key has this value or, with `None`, does not exist.
    Holds(&'a str, Option<&'a [u8]>),
}

pub enum Do<'a> {
    Put(&'a str, &'a [u8]),
    /// Puts a key that is deleted when the lease expires.
    PutLeased(&'a str, &'a [u8], u64),
    Get(&'a str),
    GetUnder(&'a str),
    Delete(&'a str),
    /// Deletes the keys from the first up to, but not including, the second.
    DeleteBetween(&'a str, &'a str),
}

pub struct Outcome {
    pub succeeded: bool,
    /// etcd's revision, which every write raises.
    pub revision: u64,
    /// What the gets have found, in their order.
    pub items: Vec<Item>,
}

/// The gateway writes 64-bit numbers as strings, and leaves out zeros.
fn number(value: &Value) -> u64 {
    value.as_str().and_then(|text| text.parse().ok()).unwrap_or(0)
}

/// The first key after all keys that start with `directory`, which must end in a slash.
fn end_of(directory: &str) -> String {
    format!("{}0", directory.strip_suffix('/').expect("it is a directory"))
}

impl Etcd {
    pub fn new(access: EtcdAccess, prefix: String) -> io::Result<Self> {
        let client = access.client().map_err(io::Error::other)?;
        let session = |url| Session::new(client.clone(), url, prefix.clone(), access.login.clone());
        let endpoints = Vec::from_iter(access.endpoints.iter().cloned().map(session));
        let preferred = watch::Sender::new(fastrand::usize(..endpoints.len()));
        Ok(Self { preferred, endpoints, prefix })
    }

    fn key(&self, key: &str) -> String {
        BASE64_STANDARD.encode(format!("{}{key}", self.prefix))
    }

    fn items(&self, range: &Value) -> impl Iterator<Item = Item> {
        let bytes = |value: &Value| {
            BASE64_STANDARD.decode(value.as_str().unwrap_or_default()).unwrap_or_default()
        };
        range["kvs"].as_array().into_iter().flatten().map(move |one| Item {
            key: String::from_utf8_lossy(
                bytes(&one["key"]).get(self.prefix.len()..).unwrap_or_default(),
            )
            .into(),
            value: bytes(&one["value"]),
            created: number(&one["create_revision"]),
            changed: number(&one["mod_revision"]),
            lease: number(&one["lease"]),
        })
    }

    fn prefer(&self, index: usize) {
        self.preferred.send_if_modified(|preferred| std::mem::replace(preferred, index) != index);
    }

    /// Makes a call and returns the first answer. A member that hangs, or that forwarded the call
    /// to a leader that hangs, never returns an error. So the next member is tried after a fraction
    /// of the timeout, or as soon as an attempt fails.
    async fn call(&self, path: &str, request: Value) -> io::Result<Value> {
        let (first, request, count) =
            (*self.preferred.borrow(), request.to_string(), self.endpoints.len());
        let timeout =
            if request.len() > LARGE_BYTES || path == "kv/range" { LONG_TIMEOUT } else { TIMEOUT };
        let (mut tries, mut started, mut next_at) = (FuturesUnordered::new(), 0, Instant::now());
        let (ends_at, request) = (next_at + timeout, &request);
        // Refused credentials are reported in preference to a member that is down.
        let mut refusal = None;
        loop {
            if next_at <= Instant::now() {
                let (index, left) = ((first + started) % count, ends_at - Instant::now());
                let attempt = self.endpoints[index].call(path, request, left);
                tries.push(async move { (index, attempt.await) });
                started += 1;
                next_at = Instant::now() + timeout / MAX_TRIES;
            }
            let (index, outcome) = tokio::select! {
                biased;
                Some(ended) = tries.next() => ended,
                () = sleep_until(next_at), if next_at < ends_at => continue,
            };
            match outcome {
                Err(error) if error.kind() != io::ErrorKind::NotFound => {
                    if started < count && Instant::now() < ends_at {
                        next_at = Instant::now();
                    } else if tries.is_empty() || Instant::now() >= ends_at {
                        self.prefer((first + 1) % count);
                        return Err(refusal.unwrap_or(error));
                    }
                    if error.kind() == io::ErrorKind::PermissionDenied {
                        refusal = Some(error);
                    }
                }
                answer => {
                    self.prefer(index);
                    return answer;
                }
            }
        }
    }

    pub async fn transact(
        &self,
        conditions: &[If<'_>],
        then: &[Do<'_>],
        otherwise: &[Do<'_>],
    ) -> io::Result<Outcome> {
        let encode = |value: &[u8]| BASE64_STANDARD.encode(value);
        let created = |key, at: u64| json!({ "key": self.key(key), "target": "CREATE", "create_revision": at.to_string() });
        let compare = conditions.iter().map(|condition| match *condition {
            If::Created(key, at) => created(key, at),
            If::Holds(key, None) => created(key, 0),
            If::Changed(key, at) => {
                json!({ "key": self.key(key), "target": "MOD", "mod_revision": at.to_string() })
            }
            If::Holds(key, Some(value)) => {
                json!({ "key": self.key(key), "target": "VALUE", "value": encode(value) })
            }
        });
        let step = |step: &Do<'_>| match *step {
            Do::Put(key, value) => {
                json!({ "request_put": { "key": self.key(key), "value": encode(value) } })
            }
            Do::PutLeased(key, value, lease) => {
                json!({ "request_put": { "key": self.key(key), "value": encode(value), "lease": lease.to_string() } })
            }
            Do::Get(key) => json!({ "request_range": { "key": self.key(key) } }),
            Do::GetUnder(key) => {
                json!({ "request_range": { "key": self.key(key), "range_end": self.key(&end_of(key)) } })
            }
            Do::Delete(key) => json!({ "request_delete_range": { "key": self.key(key) } }),
            Do::DeleteBetween(key, end) => {
                json!({ "request_delete_range": { "key": self.key(key), "range_end": self.key(end) } })
            }
        };
        let request = json!({
            "compare": Value::from_iter(compare),
            "success": Value::from_iter(then.iter().map(step)),
            "failure": Value::from_iter(otherwise.iter().map(step)),
        });

        let answer = self.call("kv/txn", request).await?;
        let responses = answer["responses"].as_array().into_iter().flatten();
        Ok(Outcome {
            succeeded: answer["succeeded"] == true,
            revision: number(&answer["header"]["revision"]),
            items: responses.flat_map(|one| self.items(&one["response_range"])).collect(),
        })
    }

    /// Applies the steps in one unconditional transaction.
    pub async fn apply(&self, steps: &[Do<'_>]) -> io::Result<Outcome> {
        self.transact(&[], steps, &[]).await
    }

    /// Lists a directory's keys from `first` on, as of `revision`, fetching `page` keys at a time.
    pub async fn list(
        &self,
        directory: &str,
        first: &str,
        revision: u64,
        page: usize,
    ) -> io::Result<Vec<Item>> {
        let mut all = Vec::<Item>::new();
        loop {
            let from = all
                .last()
                .map_or_else(|| format!("{directory}{first}"), |last| format!("{}\0", last.key));
            let request = json!({ "key": self.key(&from), "range_end": self.key(&end_of(directory)), "revision": revision.to_string(), "limit": page });
            let answer = self.call("kv/range", request).await?;
            all.extend(self.items(&answer));
            if answer["more"] != true {
                return Ok(all);
            }
        }
    }

    pub async fn grant(&self, life: Duration) -> io::Result<u64> {
        Ok(number(&self.call("lease/grant", json!({ "TTL": life.as_secs() })).await?["ID"]))
    }

    /// Asks every endpoint at once, and returns whether the lease still lives. Any one of them can
    /// renew it.
    pub async fn renew(&self, lease: u64) -> io::Result<bool> {
        let request = json!({ "ID": lease.to_string() }).to_string();
        let asks = self.endpoints.iter().map(|one| one.call("lease/keepalive", &request, TIMEOUT));
        let mut answers = FuturesUnordered::from_iter(asks);
        let mut outcome = Err(unavailable("etcd has no endpoint"));
        while let Some(answer) = answers.next().await {
            match answer {
                Ok(answer) if number(&answer["result"]["TTL"]) > 0 => return Ok(true),
                Ok(_) => outcome = Ok(false),
                Err(error) => outcome = outcome.or(Err(error)),
            }
        }
        outcome
    }

    /// The name of an alarm that any member has raised, such as NOSPACE. etcd refuses writes while
    /// it has one.
    pub async fn alarm(&self) -> io::Result<Option<String>> {
        let answer = self.call("maintenance/alarm", json!({ "action": "GET" })).await?;
        let alarms = answer["alarms"].as_array().into_iter().flatten();
        Ok(alarms.filter_map(|one| one["alarm"].as_str()).next().map(String::from))
    }

    pub async fn revoke(&self, lease: u64) -> io::Result<()> {
        match self.call("kv/lease/revoke", json!({ "ID": lease.to_string() })).await {
            Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
            _ => Ok(()),
        }
    }

    /// Compacts etcd's history before `revision`.
    pub async fn compact(&self, revision: u64) -> io::Result<()> {
        self.call("kv/compaction", json!({ "revision": revision.to_string() })).await.map(drop)
    }

    /// Calls `changed` soon after most changes under a directory. The watch requests no history, so
    /// a compaction cannot break it. It can miss changes, so the caller must also poll.
    pub async fn watch(&self, directory: &str, changed: impl Fn()) -> std::convert::Infallible {
        let request = json!({ "create_request": { "key": self.key(directory), "range_end": self.key(&end_of(directory)) } }).to_string();
        let mut preferred = self.preferred.subscribe();
        loop {
            let endpoint = &self.endpoints[*preferred.borrow_and_update()];
            let follow = async {
                let Some(watch) = endpoint.request("watch").await else { return };
                let watch = watch.timeout(WATCH_LIFE).body(request.clone());
                let Ok(mut events) = watch.send().await else { return };
                // etcd cancels a watch whose token is stale, and leaves the stream open. The
                // caller's next poll renews the token.
                while let Ok(Some(chunk)) = events.chunk().await {
                    changed();
                    if memchr::memmem::find(&chunk, b"\"canceled\":").is_some() {
                        return;
                    }
                }
            };
            tokio::select! {
                () = follow => {}
                _ = preferred.changed() => {}
            }
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
    }
}
