//! Pulsar's binary protocol. A frame is its length, a command's length, the command
//! (`schema/pulsar.proto`), and for a message a checksum and an entry. The session keeps what one
//! connection has open, and there is a file for each group of commands.

mod acks;
mod consumers;
mod deliver;
pub mod ids;
mod lookup;
mod producers;
mod schemas;
mod session;
mod subscribe;
mod transactions;
mod watchers;
#[allow(
    dead_code,
    clippy::all,
    reason = "it is generated, and an entry's metadata is only for tests"
)]
pub mod wire {
    include!(concat!(env!("OUT_DIR"), "/pulsar.rs"));
}

use bytes::{BufMut, Bytes};
use prost::Message;

#[cfg(test)]
pub use producers::check as check_send;
pub use session::PROTOCOL;

use crate::auth::{Credentials, sasl};
use crate::catalog::{Right, Snapshot, Use};
use crate::engine::entries::{Properties, size_of_properties};
use crate::protocol::session::{Action, Context, Settings, Step};
use crate::types::name::check_label;
use crate::types::units::{KIB, MIB, format_size};
use crate::types::{ErrorCode, Refusal, ShardId, TopicName};
use wire::Code;
use wire::command::Body;

/// Pulsar's name for a login with Kerberos.
const SASL: &str = "sasl";
/// What Pulsar's clients allow a frame beyond the largest message.
const FRAME_SLACK_BYTES: usize = 10 * KIB;
const GREETING_BYTES: usize = 64 * KIB;
/// A decoded command can take many times its bytes. This has room for a schema, or 50,000 ids.
const MAX_COMMAND_BYTES: usize = MIB + MIB / 2;
/// The size limit for a producer's or consumer's metadata, or a subscription's properties. Each
/// pair counts 64 extra bytes.
const MAX_PROPERTY_BYTES: usize = 8 * KIB;
const CHECKSUM_MAGIC: [u8; 2] = [0x0e, 0x01];
/// The request id of a command that answers no request.
const NO_REQUEST: u64 = u64::MAX;

/// The size of the frame that `bytes` starts with, or `None` if its length has not arrived.
fn frame_len(bytes: &[u8], max_bytes: usize) -> Result<Option<usize>, Refusal> {
    let Some(length) = bytes.first_chunk() else { return Ok(None) };
    let size = u32::from_be_bytes(*length) as usize;
    if !(4..=max_bytes).contains(&size) {
        let message = format!(
            "a frame claims {size} bytes, which must be 4 bytes to {}; this port speaks only Pulsar's protocol, and TLS has another",
            format_size(max_bytes as u64)
        );
        return Err(Refusal::new(ErrorCode::TooLarge, message));
    }
    Ok(Some(4 + size))
}

fn authorize(right: Right<'_>, cx: &mut Context<'_>) -> Result<(), Refusal> {
    cx.audited(cx.catalog.authorize(cx.principal, right))
}

/// Parses and authorizes a command's topic, so that nothing is looked up for an unauthorized role.
/// Use no other path.
fn authorized_topic(
    text: Option<&str>,
    command: &str,
    wanted: Use,
    cx: &mut Context<'_>,
) -> Result<TopicName, Refusal> {
    let name = need(text, command, "topic")?.parse()?;
    cx.audited(cx.catalog.admit(cx.principal, &name, wanted)).map(|()| name)
}

/// Writes commands for the client.
trait Respond {
    fn send(&mut self, body: Body);

    fn succeed(&mut self, request: u64) {
        self.send(Body::Success(wire::Success { request }));
    }

    fn fail(&mut self, request: u64, code: Code, message: String) {
        self.send(Body::Error(wire::Error { request, code: code.into(), message }));
    }

    fn refuse(&mut self, request: u64, refusal: Refusal) {
        self.fail(request, code_of(&refusal), refusal.message);
    }
}

impl Respond for Context<'_> {
    fn send(&mut self, body: Body) {
        put_command(self.out.headers(), body, 0);
    }
}

/// A whole frame, with its command decoded.
struct Frame {
    kind: i32,
    body: Option<Body>,
    /// What follows the command.
    rest: Bytes,
}

impl Frame {
    fn decode(frame: &Bytes) -> Result<Self, Refusal> {
        let size = frame[4..].first_chunk().map_or(0, |size| u32::from_be_bytes(*size) as usize);
        let command =
            frame.get(8..8 + size).filter(|_| size <= MAX_COMMAND_BYTES).ok_or_else(|| {
                let limit = format_size(MAX_COMMAND_BYTES as u64);
                Refusal::malformed(format!(
                    "a command claims {size} bytes, which is past its frame or over {limit}"
                ))
            })?;
        let command = wire::Command::decode(command)
            .map_err(|error| Refusal::malformed(format!("a command is not valid: {error}")))?;
        let kind = need(command.kind, "a command", "type")?;
        // PING and PONG have no content, so their body may be omitted.
        let implied = || {
            [Body::Ping(wire::Empty {}), Body::Pong(wire::Empty {})]
                .into_iter()
                .find(|body| kind_of(body) == kind)
        };
        Ok(Self {
            kind,
            body: command.body.filter(|body| kind_of(body) == kind).or_else(implied),
            rest: frame.slice(8 + size..),
        })
    }

    /// Whether the command can cost far more than its size, so that other connections should run
    /// next.
    fn is_costly(&self) -> bool {
        matches!(
            self.body,
            Some(
                Body::ListTopics(_)
                    | Body::WatchTopics(_)
                    | Body::GetStats(_)
                    | Body::Subscribe(wire::Subscribe { schema: Some(_), .. })
            )
        )
    }

    fn may_have_large_answer(&self) -> bool {
        matches!(self.body, Some(Body::ListTopics(_) | Body::WatchTopics(_) | Body::GetSchema(_)))
    }

    /// The check of the frame's credentials, if it has any. They must be accepted before the session
    /// is given the frame. `is_connecting` says that a CONNECT has been answered with a challenge.
    fn login(&self, is_connected: bool, is_connecting: bool, settings: &Settings) -> Option<Step> {
        let (method, data) = match self.body.as_ref()? {
            Body::Connect(connect) if !is_connected => (connect.auth_method(), connect.auth_data()),
            Body::Response(answer) if is_connected || is_connecting => answer
                .response
                .as_ref()
                .map_or(("", &[][..]), |given| (given.method(), given.data())),
            _ => return None,
        };
        // Refreshed credentials have the same size limit as the first ones, since they may be
        // queued for checking.
        let data = &data[..data.len().min(GREETING_BYTES)];
        let (text, mechanism) = (String::from_utf8_lossy(data), sasl::Mechanism::Gssapi);
        let credentials = match method {
            "token" => Credentials::Token(text.into()),
            "basic" => Credentials::basic(&text),
            "tls" => Credentials::Certificate,
            SASL if settings.sasl_mechanisms.contains(&mechanism) => {
                return Some(Step::Sasl {
                    mechanism,
                    message: data.into(),
                    may_change_role: false,
                });
            }
            // As in Pulsar, a method that the broker does not have counts as none.
            _ => Credentials::None,
        };
        Some(Step::LogIn { credentials, may_change_role: false })
    }

    /// The shard whose core the connection should move to.
    fn steers_to(&self, catalog: &Snapshot) -> Option<ShardId> {
        match self.body.as_ref()? {
            Body::Connect(connect) => lookup::shard_in(connect.target.as_deref()?)
                .filter(|shard| catalog.has_shard(*shard)),
            Body::OpenProducer(wire::OpenProducer { topic, .. })
            | Body::Subscribe(wire::Subscribe { topic, .. }) => {
                lookup::shard_of(catalog, &topic.as_deref()?.parse().ok()?).ok()
            }
            _ => None,
        }
    }
}

/// A command's type is the number of the field that holds it, and so is the tag that it starts
/// with.
fn kind_of(body: &Body) -> i32 {
    macro_rules! kinds {
        ($($name:ident $kind:literal)*) => { match body { $(Body::$name(_) => $kind),* } };
    }
    kinds! {
        Connect 2 Connected 3 Subscribe 4 OpenProducer 5 Send 6 Receipt 7 SendError 8 Deliver 9 Ack 10
        Flow 11 Unsubscribe 12 Success 13 Error 14 CloseProducer 15 CloseConsumer 16 ProducerOpened 17
        Ping 18 Pong 19 Redeliver 20 CountPartitions 21 PartitionCount 22 Lookup 23 Location 24
        GetStats 25 Stats 26 EndOfTopic 27 Seek 28 GetLastId 29 LastId 30 ActiveChange 31 ListTopics 32
        TopicList 33 GetSchema 34 SchemaFound 35 Challenge 36 Response 37
        AckResult 38 AddSchema 39 SchemaAdded 40
        NewTransaction 50 TransactionBegun 51 AddPartition 52 PartitionAdded 53
        AddSubscription 54 SubscriptionAdded 55 EndTransaction 56 TransactionEnded 57
        ConnectCoordinator 62 CoordinatorConnected 63
        WatchTopics 64 TopicsWatched 65 TopicsChanged 66 UnwatchTopics 67
    }
}

/// Starts a frame in which `rest_bytes` more will follow the command.
pub fn put_command(out: &mut impl BufMut, body: Body, rest_bytes: usize) {
    let command = wire::Command { kind: Some(kind_of(&body)), body: Some(body) };
    let size = command.encoded_len();
    out.put_u32((4 + size + rest_bytes) as u32);
    out.put_u32(size as u32);
    command.encode_raw(out);
}

/// Clients retry the vaguer codes until they time out, so a refusal that has no code of its own in
/// Pulsar is `NotAllowed`.
fn code_of(refusal: &Refusal) -> Code {
    match refusal.code {
        ErrorCode::UnsupportedVersion => Code::UnsupportedVersion,
        // Not `InvalidTopicName`, after which the C++ client tries again until its timeout.
        ErrorCode::InvalidName => Code::NotAllowed,
        ErrorCode::NotFound => Code::TopicNotFound,
        ErrorCode::NoSubscription => Code::SubscriptionNotFound,
        ErrorCode::InUse | ErrorCode::TooManyClients => Code::ConsumerBusy,
        ErrorCode::Unauthenticated => Code::Authentication,
        ErrorCode::Forbidden => Code::Authorization,
        ErrorCode::Held => Code::QuotaHold,
        // This is the only code on which all clients fail their queued sends and keep the producer.
        ErrorCode::QuotaExceeded | ErrorCode::Unroutable => Code::QuotaExceeded,
        ErrorCode::NeedsEncryption => Code::Metadata,
        ErrorCode::Damaged => Code::Persistence,
        ErrorCode::Terminated => Code::TopicTerminated,
        ErrorCode::Fenced => Code::ProducerFenced,
        ErrorCode::KeysTaken => Code::ConsumerAssign,
        ErrorCode::IncompatibleSchema => Code::IncompatibleSchema,
        ErrorCode::TransactionClosed => Code::TransactionNotFound,
        ErrorCode::TransactionConflict => Code::TransactionConflict,
        code if code.is_retryable() => Code::NotReady,
        _ => Code::NotAllowed,
    }
}

fn need<T>(field: Option<T>, command: &str, name: &str) -> Result<T, Refusal> {
    field.ok_or_else(|| Refusal::malformed(format!("{command} lacks its required field {name}")))
}

fn properties(pairs: Vec<wire::Pair>, what: &str) -> Result<Properties, Refusal> {
    let properties: Properties = pairs.into_iter().map(|pair| (pair.name, pair.value)).collect();
    if size_of_properties(&properties) > MAX_PROPERTY_BYTES {
        let limit = format_size(MAX_PROPERTY_BYTES as u64);
        return Err(Refusal::new(
            ErrorCode::TooLarge,
            format!("{what} may take {limit}; remove some"),
        ));
    }
    Ok(properties.to_vec())
}

/// Validates a name here, since a request may be queued before a shard checks it. An empty name
/// becomes `None`.
fn label(what: &str, name: Option<String>) -> Result<Option<String>, Refusal> {
    let name = name.filter(|name| !name.is_empty());
    name.as_deref()
        .map_or(Ok(()), |name| check_label(what, name))
        .map(|()| name)
        .map_err(|refusal| Refusal::not_allowed(refusal.message))
}
