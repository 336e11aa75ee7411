//! Kafka's protocol. A frame is a length, a header and a request. The session handles logins,
//! Produce and both kinds of fetch. It hands a group's membership requests to the group's coordinator, and every
//! other request to a worker thread.

pub mod batch_rules;
pub mod coordinator;
mod fetch;
mod framing;
mod heartbeat;
mod login;
pub mod membership;
mod produce;
mod quotas;
mod session;
pub mod shape;
mod share;
mod software;
#[cfg(test)]
mod tests;
mod topics;
pub mod writer;

use bytes::{Buf, BufMut, Bytes, BytesMut};
#[cfg(any(test, feature = "fuzzing"))]
pub use framing::Framing;
pub use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::ApiKey;
use kafka_protocol::protocol::{Decodable, Encodable, StrBytes};
pub use session::{ControlCall, PROTOCOL};
pub use topics::{TopicRef, partition_of, topic_id, topic_id_of, topic_name};
use uuid::Uuid;

use crate::engine::transactions::Isolation;
use crate::protocol::session::{Action, Context, Step};
use crate::types::{ErrorCode, Refusal};

/// The key, the version, the correlation id and the length of the client's id.
const MIN_FRAME_BYTES: usize = 10;
/// The memory that one partition of a fetch or a send uses until its request is answered, in the
/// session and its shard.
const PART_BYTES: usize = 192;

/// The request header fields that are needed to write the response.
#[derive(Clone, Copy, Debug)]
pub struct Head {
    pub api: ApiKey,
    pub version: i16,
    correlation: i32,
}

impl Head {
    /// Appends a whole frame.
    pub fn put(self, out: &mut BytesMut, response: &impl Encodable) -> Result<(), Refusal> {
        let start = out.len();
        out.put_u32(0);
        out.put_i32(self.correlation);
        out.put_bytes(0, self.api.response_header_version(self.version) as usize);
        // Version 11 only allows another special time, and `kafka-protocol` does not know it.
        let version =
            if self.api == ApiKey::ListOffsets { self.version.min(10) } else { self.version };
        if let Err(error) = response.encode(out, version) {
            out.truncate(start);
            return Err(Refusal::not_allowed(format!(
                "the answer to {:?} does not fit version {}: {error}",
                self.api, self.version
            )));
        }
        let size_bytes = (out.len() - start - 4) as u32;
        out[start..start + 4].copy_from_slice(&size_bytes.to_be_bytes());
        Ok(())
    }
}

/// The version in which `kafka-protocol` decodes a request. That crate lacks the newest version of
/// some requests, which only adds a special timestamp or fields that are not needed, or replaces topic names with ids.
fn codec_version(head: Head) -> i16 {
    match head.api {
        ApiKey::ListOffsets => head.version.min(10),
        ApiKey::OffsetCommit | ApiKey::OffsetFetch => head.version.min(9),
        ApiKey::ShareFetch | ApiKey::ShareAcknowledge => 1,
        ApiKey::DescribeShareGroupOffsets => 0,
        _ => head.version,
    }
}

fn unsupported_version(key: i16, version: i16) -> Refusal {
    let name = ApiKey::try_from(key).map_or(format!("request {key}"), |api| format!("{api:?}"));
    let message = match shape::Api::of(key) {
        Some(shape::Api { versions, .. }) => format!(
            "this broker has versions {} to {} of {name}, and not version {version}; have the client ask with ApiVersions",
            versions.start(),
            versions.end()
        ),
        None => format!("this broker has no version of {name}"),
    };
    Refusal::new(ErrorCode::UnsupportedVersion, message)
}

/// A request whose lengths are all within its bytes.
#[derive(Clone)]
pub struct Frame {
    pub head: Head,
    pub client: Bytes,
    pub body: Bytes,
    /// The total number of items in all the request's lists.
    pub items: usize,
    /// The topic ids that the decoder cannot read, in their order. `body` has an empty name in
    /// place of each.
    pub topic_ids: Vec<Uuid>,
}

impl Frame {
    pub fn decode(frame: &Bytes) -> Result<Self, Refusal> {
        let cut_short = || Refusal::malformed("a request ends inside its header");
        let mut rest =
            frame.get(4..).filter(|rest| rest.len() >= MIN_FRAME_BYTES).ok_or_else(cut_short)?;
        let (key, version, correlation, client_bytes) =
            (rest.get_i16(), rest.get_i16(), rest.get_i32(), rest.get_i16());
        let client =
            frame.slice_ref(rest.split_off(..client_bytes.max(0) as usize).ok_or_else(cut_short)?);
        let known = shape::Api::of(key).ok_or_else(|| unsupported_version(key, version))?;
        let head = Head { api: known.api, version, correlation };
        let mut decoded =
            Self { head, client, body: Bytes::new(), items: 0, topic_ids: Vec::new() };
        if !known.versions.contains(&version) {
            // ApiVersions is answered all the same, so that the client can try an older version.
            return match known.api {
                ApiKey::ApiVersions => Ok(decoded),
                _ => Err(unsupported_version(key, version)),
            };
        }
        let shape::Walked { body, items } = known.check(version, rest)?;
        decoded.items = items;
        if codec_version(head) == version {
            decoded.body = frame.slice_ref(body);
        } else {
            let (named, ids) = known.downgrade(version, body);
            decoded.body = named.into();
            decoded.topic_ids = ids.into_iter().map(Uuid::from_u128).collect();
        }
        Ok(decoded)
    }

    pub fn request<T: Decodable>(&self) -> Result<T, Refusal> {
        T::decode(&mut self.body.clone(), codec_version(self.head)).map_err(|error| {
            Refusal::malformed(format!("a {:?} request is not valid: {error}", self.head.api))
        })
    }
}

/// The isolation level of a Fetch or a ListOffsets.
pub fn isolation(level: i8) -> Isolation {
    if level == 0 { Isolation::ReadUncommitted } else { Isolation::ReadCommitted }
}

/// Copies `text`, so that the result keeps no frame alive.
pub fn text(text: &str) -> StrBytes {
    StrBytes::from_string(text.into())
}

/// The Kafka error code for a refusal. Clients retry some codes until they time out, so a refusal
/// with no matching code becomes `PolicyViolation`.
pub fn code_of(refusal: &Refusal) -> Code {
    match refusal.code {
        ErrorCode::Malformed => Code::InvalidRequest,
        ErrorCode::UnsupportedVersion => Code::UnsupportedVersion,
        ErrorCode::TooLarge => Code::MessageTooLarge,
        ErrorCode::InvalidName => Code::InvalidTopicException,
        ErrorCode::NotFound => Code::UnknownTopicOrPartition,
        ErrorCode::AlreadyExists => Code::TopicAlreadyExists,
        ErrorCode::Damaged => Code::CorruptMessage,
        ErrorCode::Unavailable | ErrorCode::Redirect => Code::NotLeaderOrFollower,
        ErrorCode::OutcomeUnknown => Code::RequestTimedOut,
        // The one code that clients take for "not stored, try again".
        ErrorCode::Held => Code::NotEnoughReplicas,
        ErrorCode::BadSetting => Code::InvalidConfig,
        ErrorCode::TransactionClosed => Code::InvalidTxnState,
        ErrorCode::Unauthenticated => Code::SaslAuthenticationFailed,
        ErrorCode::Forbidden => Code::TopicAuthorizationFailed,
        _ => Code::PolicyViolation,
    }
}
