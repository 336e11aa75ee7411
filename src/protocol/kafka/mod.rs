//! Kafka's protocol. A frame is its length, a header and a request. A [`Session`] logs in, produces and fetches.
//! Every other request is an errand for the control thread.

mod fetch;
pub mod group;
mod produce;
mod session;
pub mod shape;
#[cfg(test)]
mod tests;

use bytes::{Buf, BufMut, Bytes, BytesMut};
pub use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::ApiKey;
use kafka_protocol::protocol::{Decodable, Encodable, StrBytes};
pub use session::{Next, Session, partition_of};

use crate::broker::Request;
use crate::catalog::Snapshot;
use crate::model::auth::Principal;
use crate::model::error::quoted;
use crate::model::units::{KIB, MIB, format_size};
use crate::model::{ErrorCode, NamespaceName, Now, Refusal, ShardId, TopicName};

/// The key, the version, the correlation id and the length of the client's id.
const MIN_FRAME_BYTES: usize = 10;

/// The largest frame that the broker accepts.
#[derive(Clone, Copy, Debug)]
pub struct FrameLimit(usize);

impl FrameLimit {
    pub const GREETING: Self = Self(64 * KIB);

    /// A batch that is somewhat too large is then refused with a code, and not by closing the connection.
    pub fn requests(max_message_bytes: usize) -> Self {
        Self(max_message_bytes.max(4 * MIB) + 4 * MIB)
    }

    /// The size of the frame that `bytes` starts with, or `None` if its length has not come.
    pub fn frame_len(self, bytes: &[u8]) -> Result<Option<usize>, Refusal> {
        let Some(length) = bytes.first_chunk() else { return Ok(None) };
        let size = u32::from_be_bytes(*length) as usize;
        if size > self.0 {
            let message = format!(
                "a frame claims {size} bytes, which is over {}; this port speaks only Kafka's protocol, and TLS has another",
                format_size(self.0 as u64)
            );
            return Err(Refusal::new(ErrorCode::TooLarge, message));
        }
        Ok(Some(4 + size))
    }
}

/// What a session is given with each input, and where its outputs go.
pub struct Context<'a> {
    pub catalog: &'a Snapshot,
    pub principal: &'a Principal,
    pub max_message_bytes: usize,
    pub max_decompressed_bytes: usize,
    pub now: Now,
    /// For how much longer the connection is not read, because of a rate.
    pub throttle_ms: u32,
    /// Frames for the client.
    pub out: &'a mut BytesMut,
    pub actions: Vec<Action>,
    /// What it has done beyond reading the frame, as if in bytes copied.
    pub work_bytes: usize,
}

/// Something for the driver to do.
pub enum Action {
    /// Its events go to [`Session::handle_event`], and so does a refusal to route it.
    Request(Request),
    /// Write these behind what is in `out`. None is empty. Then return those costs, of which there are no more.
    Write(Vec<Bytes>, Vec<(ShardId, usize)>),
    /// Read nothing for so many milliseconds.
    Mute(u32),
    /// It has been refused something that its role may not do.
    Audit(Refusal),
    /// Close the connection, once what is queued has been written.
    HangUp(Refusal),
}

/// What an answer repeats of its request.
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
        if let Err(error) = response.encode(out, self.version) {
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

/// A request whose lengths are all within its bytes.
#[derive(Clone)]
pub struct Frame {
    pub head: Head,
    pub client: Bytes,
    pub body: Bytes,
    /// Of all its lists together.
    pub items: usize,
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
        let known = shape::APIS.iter().find(|known| known.api as i16 == key);
        let (known, body, items) = match known {
            Some(known) if known.versions.contains(&version) => {
                let (body, items) = known.check(version, rest)?;
                (known, frame.slice_ref(body), items)
            }
            // That is answered, so that the client can try an older one.
            Some(known) if known.api == ApiKey::ApiVersions => (known, Bytes::new(), 0),
            _ => {
                let name = ApiKey::try_from(key)
                    .map_or(format!("request {key}"), |api| format!("{api:?}"));
                let message = format!(
                    "this broker does not have version {version} of {name}; ask with ApiVersions first"
                );
                return Err(Refusal::new(ErrorCode::UnsupportedVersion, message));
            }
        };
        Ok(Self { head: Head { api: known.api, version, correlation }, client, body, items })
    }

    pub fn request<T: Decodable>(&self) -> Result<T, Refusal> {
        T::decode(&mut self.body.clone(), self.head.version).map_err(|error| {
            Refusal::malformed(format!("a {:?} request is not valid: {error}", self.head.api))
        })
    }
}

/// A client names a topic of its namespace, and never one partition.
pub fn topic_name(namespace: &NamespaceName, local: &str) -> Result<TopicName, Refusal> {
    let name = TopicName::new(true, namespace.clone(), local)?;
    if name.as_partition().is_some() {
        let message =
            format!("{} has the form of a partition's name; choose another", quoted(local));
        return Err(Refusal::new(ErrorCode::InvalidName, message));
    }
    Ok(name)
}

/// Its own copy, which keeps no frame alive.
pub fn text(text: &str) -> StrBytes {
    StrBytes::from_string(text.into())
}

/// Clients retry some codes until they time out, so a refusal that has no code of its own is a policy's.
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
        ErrorCode::Unauthenticated => Code::SaslAuthenticationFailed,
        ErrorCode::Forbidden => Code::TopicAuthorizationFailed,
        _ => Code::PolicyViolation,
    }
}
