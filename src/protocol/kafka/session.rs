//! One connection's state. Answers go in the order of their requests, so only sends overlap.

use bytes::{BufMut, Bytes};
use kafka_protocol::messages::api_versions_response::ApiVersion;
use kafka_protocol::messages::{
    ApiKey, ApiVersionsRequest, ApiVersionsResponse, FetchRequest, FindCoordinatorRequest,
    FindCoordinatorResponse, InitProducerIdRequest, InitProducerIdResponse, ProduceRequest,
    SaslAuthenticateRequest, SaslAuthenticateResponse, SaslHandshakeRequest, SaslHandshakeResponse,
};

use super::fetch::Fetches;
use super::produce::Sends;
use super::{Action, Code, Context, Frame, Head, shape, text, topic_name};
use crate::broker::Event;
use crate::catalog::{Placement, Snapshot, Topic, Use};
use crate::model::auth::{Credentials, unauthenticated};
use crate::model::error::quoted;
use crate::model::{Footprint, NamespaceName, Refusal, ShardId};

const MECHANISM: &str = "PLAIN";
const MAX_LOGIN_BYTES: usize = 64 << 10;
/// The password that leaves the login to the connection's certificate, or to the anonymous role.
const NO_PASSWORD: &str = "-";

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Sasl {
    #[default]
    Idle,
    Framed,
    /// After version 0 of the handshake, the credentials come with no header.
    Bare,
}

/// Says whether a shard is on another core. It is absent once the connection cannot move.
pub type Steering<'a> = Option<&'a dyn Fn(ShardId) -> bool>;

/// What the driver must do with a frame.
pub enum Next {
    Done,
    /// Give it again, at once.
    Again,
    /// Give it again once the session is no longer busy.
    Later,
    /// Move the connection to this shard's core, and give it again there.
    Move(ShardId),
    /// Check them, and call [`Session::handle_login`]. With `true`, they replace a login without credentials.
    LogIn(Credentials, bool),
    /// Have the control thread answer it, and then call [`Session::handle_answered`].
    Errand(Frame),
}

/// Give it each frame while it is not busy, and each event, and after each carry out the [`Action`]s.
pub struct Session {
    pub namespace: NamespaceName,
    /// `None` until the broker has seen whether it may do without credentials.
    pub is_logged_in: Option<bool>,
    sasl: Sasl,
    /// The request and the namespace of a login that is being checked.
    login: Option<(Option<Head>, NamespaceName)>,
    /// Its role and its namespace can no longer change.
    is_settled: bool,

    /// Its version, if it is that library. It is zero for one that does not say.
    librdkafka: Option<(u32, u32)>,
    has_errand: bool,
    /// A request waits for the sends before it.
    is_draining: bool,
    sends: Sends,
    fetches: Fetches,
}

impl Default for Session {
    fn default() -> Self {
        Self {
            namespace: NamespaceName::public_default(),
            is_logged_in: None,
            sasl: Sasl::Idle,
            login: None,
            is_settled: false,
            librdkafka: None,
            has_errand: false,
            is_draining: false,
            sends: Sends::default(),
            fetches: Fetches::default(),
        }
    }
}

impl<'a> Context<'a> {
    /// The one way from a request's text to a topic, so that nothing is looked up for a role that may not.
    pub(super) fn topic(
        &mut self,
        namespace: &NamespaceName,
        local: &str,
        wanted: Use,
    ) -> Result<&'a Topic, Refusal> {
        let name = topic_name(namespace, local)?;
        self.catalog
            .admit(self.principal, &name, wanted)
            .inspect_err(|refusal| self.actions.push(Action::Audit(refusal.clone())))?;
        self.catalog.topic(&name)
    }
}

pub fn partition_of(topic: &Topic, index: i32) -> Result<Placement, Refusal> {
    let found = index.try_into().ok().and_then(|index| topic.partition(index));
    found.ok_or_else(|| Refusal::not_found(format!("the topic has no partition {index}")))
}

impl Session {
    pub fn is_busy(&self) -> bool {
        self.has_errand
            || self.fetches.is_waiting()
            || self.sends.is_full()
            || (self.is_draining && !self.sends.is_empty())
    }

    /// Before 2.10, librdkafka takes brokers at one address for one, and loses the partitions of the others.
    pub fn tells_brokers_apart(&self) -> bool {
        self.librdkafka.is_none_or(|version| version >= (2, 10))
    }

    /// Whether it has taken only a part of the last frame.
    pub fn is_midway(&self) -> bool {
        self.sends.is_midway()
    }

    /// `footprint` is that of the buffer which the frame is a slice of. An error ends the connection.
    pub fn handle_frame(
        &mut self,
        bytes: &Bytes,
        footprint: Footprint,
        steering: Steering<'_>,
        cx: &mut Context<'_>,
    ) -> Result<Next, Refusal> {
        if self.is_midway() {
            return self.sends.go_on(footprint, cx);
        }
        if self.sasl == Sasl::Bare {
            return self.begin_login(None, &bytes[4..], cx);
        }
        let frame = Frame::decode(bytes)?;
        let head = frame.head;
        cx.work_bytes += frame.items * shape::ITEM_BYTES;
        self.is_draining = head.api != ApiKey::Produce && !self.sends.is_empty();
        match head.api {
            _ if self.is_draining => return Ok(Next::Later),
            ApiKey::SaslAuthenticate if self.sasl == Sasl::Framed => {
                return self.begin_login(
                    Some(head),
                    &frame.request::<SaslAuthenticateRequest>()?.auth_bytes,
                    cx,
                );
            }
            ApiKey::SaslAuthenticate => {
                return Err(Refusal::malformed("SaslAuthenticate must follow SaslHandshake"));
            }
            _ if self.sasl == Sasl::Framed => {
                return Err(Refusal::malformed(
                    "SaslHandshake must be followed by SaslAuthenticate",
                ));
            }
            ApiKey::ApiVersions => self.versions(&frame, cx)?,
            ApiKey::SaslHandshake => self.handshake(&frame, cx)?,
            _ if self.is_logged_in != Some(true) => {
                return Err(unauthenticated(
                    "this broker needs credentials; use SASL PLAIN, with the namespace as user name and a token as password",
                ));
            }
            _ => {
                self.is_settled = true;
                return self.work(frame, footprint, steering, cx);
            }
        }
        Ok(Next::Done)
    }

    fn work(
        &mut self,
        frame: Frame,
        footprint: Footprint,
        steering: Steering<'_>,
        cx: &mut Context<'_>,
    ) -> Result<Next, Refusal> {
        let head = frame.head;
        match head.api {
            ApiKey::Produce => {
                let request: ProduceRequest = frame.request()?;
                let first = request
                    .topic_data
                    .first()
                    .and_then(|topic| Some((&**topic.name, topic.partition_data.first()?.index)));
                if let Some(shard) = self.steer(first, cx.catalog, steering) {
                    return Ok(Next::Move(shard));
                }
                self.sends.begin(head, request, &self.namespace, cx);
                return self.sends.go_on(footprint, cx);
            }
            ApiKey::Fetch => {
                let request: FetchRequest = frame.request()?;
                let first = request
                    .topics
                    .first()
                    .and_then(|topic| Some((&**topic.topic, topic.partitions.first()?.partition)));
                if let Some(shard) = self.steer(first, cx.catalog, steering) {
                    return Ok(Next::Move(shard));
                }
                self.fetches.begin(head, &request, &self.namespace, cx);
            }
            ApiKey::InitProducerId => {
                let response = match frame.request::<InitProducerIdRequest>()?.transactional_id {
                    // Nothing need be stored for an id that will not come again.
                    None => InitProducerIdResponse::default()
                        .with_producer_id(fastrand::i64(0..).into()),
                    Some(_) => InitProducerIdResponse::default()
                        .with_error_code(self.no_transactions())
                        .with_producer_epoch(-1),
                };
                head.put(cx.out, &response)?;
            }
            ApiKey::FindCoordinator
                if let kind = frame.request::<FindCoordinatorRequest>()?.key_type
                    && kind != 0 =>
            {
                let why = if kind == 1 {
                    "this broker does not support transactions; remove transactional.id"
                } else {
                    "this broker does not support share groups"
                };
                let response =
                    FindCoordinatorResponse::default().with_node_id((-1).into()).with_port(-1);
                head.put(
                    cx.out,
                    &response
                        .with_error_code(self.no_transactions())
                        .with_error_message(Some(why.into())),
                )?;
            }
            _ => {
                self.has_errand = true;
                return Ok(Next::Errand(frame));
            }
        }
        Ok(Next::Done)
    }

    /// librdkafka tries again after any other code, and Java shows no message with this one.
    fn no_transactions(&self) -> i16 {
        if self.librdkafka.is_some() {
            Code::TransactionalIdAuthorizationFailed
        } else {
            Code::UnsupportedVersion
        }
        .code()
    }

    /// A client takes each shard for a broker, so its first partition says which one it has meant.
    fn steer(
        &self,
        first: Option<(&str, i32)>,
        catalog: &Snapshot,
        is_elsewhere: Steering<'_>,
    ) -> Option<ShardId> {
        let (is_elsewhere, (local, index)) = is_elsewhere.zip(first)?;
        let topic = catalog.topic(&topic_name(&self.namespace, local).ok()?).ok()?;
        Some(partition_of(topic, index).ok()?.shard).filter(|shard| is_elsewhere(*shard))
    }

    fn versions(&mut self, frame: &Frame, cx: &mut Context<'_>) -> Result<(), Refusal> {
        let listed = shape::APIS.iter().map(|known| {
            // As Kafka does. Older librdkafka would otherwise stop compressing.
            let first = if known.api == ApiKey::Produce { 0 } else { *known.versions.start() };
            ApiVersion::default()
                .with_api_key(known.api as i16)
                .with_min_version(first)
                .with_max_version(*known.versions.end())
        });
        let mut response = ApiVersionsResponse::default().with_api_keys(listed.collect());
        response.api_keys.sort_unstable_by_key(|one| one.api_key);
        let own = response
            .api_keys
            .iter()
            .find(|one| one.api_key == ApiKey::ApiVersions as i16)
            .cloned()
            .unwrap_or_default();
        if !(own.min_version..=own.max_version).contains(&frame.head.version) {
            let response =
                response.with_error_code(Code::UnsupportedVersion.code()).with_api_keys(vec![own]);
            return Head { version: 0, ..frame.head }.put(cx.out, &response);
        }
        let ApiVersionsRequest {
            client_software_name: name, client_software_version: version, ..
        } = frame.request()?;
        self.librdkafka = librdkafka_version(
            if name.is_empty() { str::from_utf8(&frame.client).unwrap_or_default() } else { &name },
            &version,
        );
        frame.head.put(cx.out, &response)
    }

    fn handshake(&mut self, frame: &Frame, cx: &mut Context<'_>) -> Result<(), Refusal> {
        let (asked, mut response) =
            (frame.request::<SaslHandshakeRequest>()?.mechanism, SaslHandshakeResponse::default());
        response.mechanisms.push(text(MECHANISM));
        if &*asked == MECHANISM {
            self.sasl = if frame.head.version == 0 { Sasl::Bare } else { Sasl::Framed };
        } else {
            response.error_code = Code::UnsupportedSaslMechanism.code();
            cx.actions.push(Action::HangUp(unauthenticated(format!(
                "there is no SASL mechanism {}; use {MECHANISM}",
                quoted(&asked)
            ))));
        }
        frame.head.put(cx.out, &response)
    }

    fn begin_login(
        &mut self,
        head: Option<Head>,
        message: &[u8],
        cx: &mut Context<'_>,
    ) -> Result<Next, Refusal> {
        let parsed = parse_plain(message).and_then(|(namespace, credentials)| {
            if self.is_settled && namespace != self.namespace {
                return Err(unauthenticated(
                    "new credentials must be for the same namespace; open another connection",
                ));
            }
            Ok((namespace, credentials))
        });
        self.login = Some((
            head,
            parsed.as_ref().map_or(&self.namespace, |(namespace, _)| namespace).clone(),
        ));
        match parsed {
            Ok((_, credentials)) => Ok(Next::LogIn(credentials, !self.is_settled)),
            Err(refusal) => self.handle_login(Err(refusal), cx).map(|()| Next::Done),
        }
    }

    /// The context must have the principal that it has become.
    pub fn handle_login(
        &mut self,
        outcome: Result<(), Refusal>,
        cx: &mut Context<'_>,
    ) -> Result<(), Refusal> {
        let (head, namespace) = self.login.take().expect("it has asked for one");
        let mut response = SaslAuthenticateResponse::default();
        match &outcome {
            Ok(()) => {
                (self.namespace, self.is_logged_in, self.is_settled, self.sasl) =
                    (namespace, Some(true), true, Sasl::Idle);
                // The client then logs in again in time, on this connection.
                let left_ms = cx
                    .principal
                    .expires_ms
                    .map(|at_ms| at_ms.saturating_sub(cx.now.unix_ms).clamp(1, i32::MAX as u64));
                response.session_lifetime_ms = left_ms.unwrap_or(0) as i64;
            }
            // Clients give up at a failed login, and try again when the connection is only closed.
            Err(refusal) if refusal.code.is_retryable() => return outcome,
            Err(refusal) => {
                (response.error_code, response.error_message) =
                    (Code::SaslAuthenticationFailed.code(), Some(text(&refusal.message)))
            }
        }
        match head {
            Some(head) => head.put(cx.out, &response)?,
            None if outcome.is_ok() => cx.out.put_u32(0),
            None => {}
        }
        outcome
    }

    pub fn handle_answered(&mut self) {
        self.has_errand = false;
    }

    pub fn handle_event(&mut self, event: Event, cx: &mut Context<'_>) {
        if event.handle == 0 {
            self.fetches.handle_event(event, cx)
        } else {
            self.sends.handle_event(event, cx)
        }
    }
}

/// Its wrappers give their own names, and mostly a version like `2.3.0-rdkafka-2.3.0`.
pub(super) fn librdkafka_version(name: &str, version: &str) -> Option<(u32, u32)> {
    let own = match version.rsplit_once("rdkafka-") {
        Some((_, own)) => own,
        None if name == "librdkafka" || name.starts_with("confluent-") => version,
        None => name.contains("rdkafka").then_some("")?,
    };
    let mut numbers =
        own.trim_start_matches('v').split('.').map(|number| number.parse().unwrap_or(0));
    numbers.next().zip(numbers.next()).or(Some((0, 0)))
}

/// The role to act as, the user name and the password, with a zero byte between them.
fn parse_plain(message: &[u8]) -> Result<(NamespaceName, Credentials), Refusal> {
    let whole = str::from_utf8(message)
        .ok()
        .filter(|whole| whole.len() <= MAX_LOGIN_BYTES)
        .unwrap_or_default();
    let [acts_as, user, password] = whole.splitn(3, '\0').collect::<Vec<_>>()[..] else {
        return Err(unauthenticated("the credentials are not in the form of SASL PLAIN"));
    };
    // The name is not repeated, in case it is the secret.
    let namespace = user.parse().ok().filter(|_| acts_as.is_empty() || acts_as == user);
    let namespace = namespace.ok_or_else(|| {
        unauthenticated(
            "the user name must be a namespace, such as public/default, and the password a token",
        )
    })?;
    let credentials = match password.strip_prefix("token:") {
        _ if password == NO_PASSWORD => Credentials::None,
        None if password.contains(':') => Credentials::basic(password),
        token => Credentials::Token(token.unwrap_or(password).into()),
    };
    Ok((namespace, credentials))
}
