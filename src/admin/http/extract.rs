//! Reading paths, queries and bodies, with errors in the API's own form.

use std::collections::HashMap;

use axum::body::Bytes;
use axum::extract::{FromRequest, FromRequestParts, Path, Query, Request};

use axum::http::header::HOST;
use axum::http::request::Parts;
use axum::http::uri::Authority;
use percent_encoding::percent_decode_str;
use serde_json::Value;

use super::guard::Caller;
use crate::admin::{Api, ApiError};
use crate::catalog::queues::namespace_of;
use crate::routing::names;
use crate::types::error::quoted;
use crate::types::{NamespaceName, Refusal, TopicName};

/// The names in a request's path, and its query.
pub struct Target {
    path: HashMap<String, String>,
    query: HashMap<String, String>,
    /// The address that the client used.
    pub host: Option<Authority>,
    pub caller: Caller,
}

impl<S: Send + Sync> FromRequestParts<S> for Target {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Api<Self> {
        let Path(mut path) = Path::<HashMap<String, String>>::from_request_parts(parts, state)
            .await
            .map_err(|error| Refusal::malformed(error.body_text()))?;
        let Query(query) = Query::try_from_uri(&parts.uri)
            .map_err(|error| Refusal::malformed(error.body_text()))?;
        // Pulsar's Java client encodes this name twice.
        if let Some(name) = path.get_mut("subscription") {
            *name = percent_decode_str(&name.replace('+', " ")).decode_utf8_lossy().into_owned();
        }
        let host =
            parts.headers.get(HOST).and_then(|host| Authority::try_from(host.as_bytes()).ok());
        Ok(Self { path, query, host, caller: parts.extensions.get().cloned().unwrap_or_default() })
    }
}

impl Target {
    /// Returns a path parameter. Panics if the route has no such parameter.
    pub fn part(&self, name: &str) -> &str {
        &self.path[name]
    }

    pub fn has(&self, name: &str) -> bool {
        self.path.contains_key(name)
    }

    pub fn number<T: std::str::FromStr>(&self, name: &str) -> Result<T, Refusal> {
        let text = self.part(name);
        text.parse().map_err(|_| {
            Refusal::malformed(format!(
                "the {name} must be a whole number in range, and {} is not",
                quoted(text)
            ))
        })
    }

    pub fn namespace(&self) -> Result<NamespaceName, Refusal> {
        if self.has("vhost") {
            return namespace_of(self.part("vhost"));
        }
        NamespaceName::new(self.part("tenant"), self.part("namespace"))
    }

    pub fn is_persistent(&self) -> Api<bool> {
        TopicName::parse_domain(self.part("domain")).map_err(|_| ApiError::no_such_path())
    }

    pub fn topic(&self) -> Api<TopicName> {
        if self.has("vhost") {
            return Ok(names::queue_topic(&self.namespace()?, self.part("topic")));
        }
        // The path of a schema or a router names no domain.
        Ok(TopicName::new(
            !self.has("domain") || self.is_persistent()?,
            self.namespace()?,
            self.part("topic"),
        )?)
    }

    pub fn query(&self, name: &str) -> Option<&str> {
        self.query.get(name).map(String::as_str)
    }

    /// A number in the query.
    pub fn count(&self, name: &str) -> Result<Option<u64>, Refusal> {
        let parsed = self.query(name).map(str::parse).transpose();
        parsed.map_err(|_| Refusal::malformed(format!("{name} must be a whole number")))
    }

    pub fn queries(&self) -> impl Iterator<Item = (&String, &String)> {
        self.query.iter()
    }

    pub fn flag(&self, name: &str) -> bool {
        self.query(name).is_some_and(|value| value.eq_ignore_ascii_case("true"))
    }
}

/// A JSON body, whatever its content type. An empty one reads as null.
pub struct Body(pub Value);

impl<S: Send + Sync> FromRequest<S> for Body {
    type Rejection = ApiError;

    async fn from_request(request: Request, state: &S) -> Api<Self> {
        let bytes = Bytes::from_request(request, state)
            .await
            .map_err(|error| ApiError::new(error.status(), error.body_text()))?;
        if bytes.trim_ascii().is_empty() {
            return Ok(Self(Value::Null));
        }
        serde_json::from_slice(&bytes)
            .map(Self)
            .map_err(|error| Refusal::malformed(format!("the body is not JSON: {error}")).into())
    }
}

/// Reads a boolean, which clients send bare or quoted.
pub fn boolean(value: &Value) -> Option<bool> {
    value.as_bool().or_else(|| value.as_str()?.parse().ok())
}

pub fn integer(value: &Value) -> Option<i64> {
    value.as_i64().or_else(|| value.as_str()?.parse().ok())
}

/// Deserializes a value, reading null as the default. `what` names the value in an error.
pub fn parse<T: serde::de::DeserializeOwned + Default>(value: &Value, what: &str) -> Api<T> {
    let parsed: Result<Option<T>, _> = serde::Deserialize::deserialize(value);
    Ok(parsed
        .map_err(|error| Refusal::malformed(format!("{what} cannot be read: {error}")))?
        .unwrap_or_default())
}

/// Whether a value means "not set". Clients send whole objects of such values.
pub fn is_unset(value: &Value) -> bool {
    match value {
        Value::Null => true,
        Value::Bool(set) => !set,
        Value::Number(number) => matches!(number.as_f64(), Some(0.0 | -1.0)),
        Value::String(text) => ["", "None", "UNDEFINED"].contains(&text.as_str()),
        Value::Array(items) => items.is_empty(),
        Value::Object(map) => map.values().all(is_unset),
    }
}
