//! The few calls of etcd that a cluster needs, through its JSON gateway. Every key is under one prefix.
//!
//! An error means that the outcome is unknown: a write may still land.

use std::io;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::{away, explained};

const TIMEOUT: Duration = Duration::from_secs(2);
/// For calls that carry or fetch a part of the catalog.
const LONG_TIMEOUT: Duration = Duration::from_secs(8);
const LARGE_BYTES: usize = 16 << 10;
/// A watch that has gone deaf is not noticed, so each is replaced after this long.
const WATCH_LIFE: Duration = Duration::from_secs(30);

pub struct Etcd {
    client: reqwest::Client,
    endpoints: Vec<String>,
    /// Counts up whenever the endpoint that it stands for has failed.
    turn: AtomicUsize,
    prefix: String,
}

pub struct Item {
    /// Without the prefix.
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
    /// With `None`, it does not exist.
    Holds(&'a str, Option<&'a [u8]>),
}

pub enum Do<'a> {
    Put(&'a str, &'a [u8]),
    /// It goes when the lease does.
    PutLeased(&'a str, &'a [u8], u64),
    Get(&'a str),
    GetUnder(&'a str),
    Delete(&'a str),
    /// From the first up to the second.
    DeleteBetween(&'a str, &'a str),
}

pub struct Outcome {
    pub succeeded: bool,
    /// etcd's own, which every write raises.
    pub revision: u64,
    /// What the gets have found, in their order.
    pub items: Vec<Item>,
}

/// The gateway writes 64-bit numbers as strings, and leaves out zeros.
fn number(value: &Value) -> u64 {
    value.as_str().and_then(|text| text.parse().ok()).unwrap_or(0)
}

/// The first key behind all that start with this one, which ends in a slash.
fn end_of(directory: &str) -> String {
    format!("{}0", directory.strip_suffix('/').expect("it is a directory"))
}

impl Etcd {
    pub fn new(endpoints: Vec<String>, prefix: String) -> io::Result<Self> {
        let client = reqwest::Client::builder()
            .no_proxy()
            .redirect(reqwest::redirect::Policy::none())
            .connect_timeout(TIMEOUT);
        let client = client.build().map_err(|error| io::Error::other(explained(&error)))?;
        Ok(Self { client, turn: fastrand::usize(..endpoints.len()).into(), endpoints, prefix })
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

    async fn call(&self, path: &str, request: Value) -> io::Result<Value> {
        let (turn, request) = (self.turn.load(Relaxed), request.to_string());
        let endpoint = &self.endpoints[turn % self.endpoints.len()];
        let timeout =
            if request.len() > LARGE_BYTES || path == "kv/range" { LONG_TIMEOUT } else { TIMEOUT };
        let exchange = async {
            let response = self
                .client
                .post(format!("{endpoint}/v3/{path}"))
                .timeout(timeout)
                .body(request)
                .send()
                .await?;
            Ok::<_, reqwest::Error>((response.status(), response.bytes().await?))
        };
        let why = match exchange.await {
            Ok((status, body)) => match serde_json::from_slice::<Value>(&body) {
                Ok(answer) if status.is_success() && answer["error"].is_null() => {
                    return Ok(answer);
                }
                Ok(answer) if answer["message"] == "etcdserver: requested lease not found" => {
                    return Err(io::ErrorKind::NotFound.into());
                }
                Ok(answer) => {
                    format!("it answers {}", answer.get("message").unwrap_or(&answer["error"]))
                }
                Err(_) => format!("it answers {status}, and not as etcd 3.4 or later does"),
            },
            Err(error) => explained(&error.without_url()),
        };
        _ = self.turn.compare_exchange(turn, turn.wrapping_add(1), Relaxed, Relaxed);
        Err(away(format_args!("cannot use etcd at {endpoint}: {why}")))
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

    /// All in one step.
    pub async fn apply(&self, steps: &[Do<'_>]) -> io::Result<Outcome> {
        self.transact(&[], steps, &[]).await
    }

    /// The keys of a directory from `first` on, as they were at a revision, fetched so many at a time.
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

    /// Returns whether the lease still lives.
    pub async fn renew(&self, lease: u64) -> io::Result<bool> {
        Ok(number(
            &self.call("lease/keepalive", json!({ "ID": lease.to_string() })).await?["result"]["TTL"],
        ) > 0)
    }

    pub async fn revoke(&self, lease: u64) -> io::Result<()> {
        match self.call("kv/lease/revoke", json!({ "ID": lease.to_string() })).await {
            Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
            _ => Ok(()),
        }
    }

    /// Has etcd forget what every key held before a revision.
    pub async fn compact(&self, revision: u64) -> io::Result<()> {
        self.call("kv/compaction", json!({ "revision": revision.to_string() })).await.map(drop)
    }

    /// Calls `changed` soon after most changes under a directory. It asks for no history, so a compaction cannot
    /// break it, and the caller must also look from time to time.
    pub async fn watch(&self, directory: &str, changed: impl Fn()) -> std::convert::Infallible {
        let request = json!({ "create_request": { "key": self.key(directory), "range_end": self.key(&end_of(directory)) } }).to_string();
        loop {
            let endpoint = &self.endpoints[self.turn.load(Relaxed) % self.endpoints.len()];
            if let Ok(mut events) = self
                .client
                .post(format!("{endpoint}/v3/watch"))
                .timeout(WATCH_LIFE)
                .body(request.clone())
                .send()
                .await
            {
                while let Ok(Some(_)) = events.chunk().await {
                    changed();
                }
            }
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
    }
}
