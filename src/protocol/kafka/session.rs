//! One Kafka connection's state. Responses must be in request order, so only Produce requests are
//! processed concurrently.

use bytes::Bytes;
use kafka_protocol::messages::api_versions_response::{
    ApiVersion, FinalizedFeatureKey, SupportedFeatureKey,
};
use kafka_protocol::messages::{
    ApiKey, ApiVersionsRequest, ApiVersionsResponse, FetchRequest, FindCoordinatorRequest,
    InitProducerIdRequest, InitProducerIdResponse, ProduceRequest,
};
use std::sync::atomic::{AtomicU64, Ordering};

use super::fetch::Fetches;
use super::framing::{Cut, Framing, Piece, Position};
use super::login::Login;
use super::membership::Decoded;
use super::partition_of;
use super::produce::Sends;
use super::share::{self, Shares};
use super::software::Software;
use super::{
    Action, Code, Context, Frame, Head, PART_BYTES, TopicRef, coordinator, membership, shape,
};
use super::{heartbeat, quotas};
use crate::auth::Principal;
use crate::catalog::Snapshot;
use crate::catalog::kafka::Quota;
use crate::engine::Event;
use crate::format::Footprint;
use crate::protocol::outbox::Outbox;
use crate::protocol::session::{
    ALLOWANCE_BYTES, Call, CallReply, ClientLabels, Notice, Protocol, SaslReply, Session, Settings,
    Spread, Status, Step, TURN_BYTES, Throttling, WholeFrames,
};
use crate::quota::{Bound, Limit, RateLimiter};
use crate::types::{ErrorCode, Now};
use crate::types::{NamespaceName, Refusal, ShardId};
use std::net::SocketAddr;
use std::sync::LazyLock;

pub const PROTOCOL: Protocol = Protocol {
    name: "kafka",
    new_session: |peer| Box::new(KafkaSession::new(peer)),
    has_greeting: false,
    // The timeout is long because Kafka's clients have no ping.
    idle_timeout_ms: 600_000,
    throttling: Throttling::AfterSend,
    is_forwarded: false,
};

/// A larger fetch does not move its connection, since the other core may have no memory for it to
/// wait in.
const MAX_MOVED_FETCH_BYTES: usize = 32 << 10;

/// Limits the warnings about closed connections per minute, since clients reconnect at once.
static CLOSE_WARNINGS: LazyLock<RateLimiter> = LazyLock::new(|| {
    let bound = Bound { amount: Some(30), period_s: Some(60), ..Bound::default() };
    RateLimiter::new(Limit::PublishRate, bound).expect("it has an amount")
});

/// A request that a worker thread answers.
pub struct ControlCall {
    pub frame: Frame,
    pub namespace: NamespaceName,
    /// The client may be shown a node for each core.
    pub sees_cores: bool,
    /// The connection's place in the order in which connections were accepted.
    pub connection: u64,
}

struct KafkaSession {
    /// See [`ControlCall::connection`].
    number: u64,
    peer: Option<SocketAddr>,
    login: Login,
    software: Software,
    /// The client id in the first request.
    client_id: Option<String>,
    /// The name and the version that the client has given in ApiVersions.
    software_label: String,
    /// Picks the partition of a request whose core the connection moves to.
    steering_seed: usize,
    /// Present while a large Produce request is arriving.
    position: Option<Position>,
    awaits_reply: bool,
    /// Whether a request is waiting for earlier sends to finish.
    is_draining: bool,
    sends: Sends,
    fetches: Fetches,
    shares: Shares,
}

impl Session for KafkaSession {
    fn protocol(&self) -> &'static Protocol {
        &PROTOCOL
    }

    fn frame_len(&self, bytes: &[u8], settings: &Settings) -> Result<Option<usize>, Refusal> {
        self.framing(settings).frame_len(bytes)
    }

    /// Inside a large Produce request, the size of each frame depends on the frames before it.
    fn whole_frames(&self, bytes: &[u8], settings: &Settings) -> WholeFrames {
        let mut framing = self.framing(settings);
        WholeFrames::scan(bytes, |rest| {
            let frame = rest.get(..framing.frame_len(rest).ok()??)?;
            framing = framing.after(frame);
            Some(frame.len())
        })
    }

    fn handle_frame(
        &mut self,
        frame: &Bytes,
        footprint: Footprint,
        cx: &mut Context<'_>,
    ) -> Result<Step, Refusal> {
        let step = self.take_frame(frame, footprint, cx);
        if cx.work_bytes >= TURN_BYTES / 2 {
            cx.act(Action::CountLargeRequest);
        }
        step
    }

    fn handle_login(
        &mut self,
        outcome: Result<(), Refusal>,
        cx: &mut Context<'_>,
    ) -> Result<(), Refusal> {
        self.login.finish(outcome, cx)
    }

    fn handle_sasl(
        &mut self,
        outcome: Result<SaslReply, Refusal>,
        cx: &mut Context<'_>,
    ) -> Result<(), Refusal> {
        self.login.advance(outcome, cx)
    }

    fn recheck_login(&self, principal: &Principal, catalog: &Snapshot) -> Result<(), Refusal> {
        self.login.recheck(principal, catalog)
    }

    fn handle_event(&mut self, shard: Option<ShardId>, event: Event, cx: &mut Context<'_>) {
        match event.handle {
            0 => self.fetches.handle_event(event, self.login.namespace(), cx),
            share::FIRST_HANDLE.. => self.shares.handle_event(shard, event, cx),
            _ => self.sends.handle_event(event, cx),
        }
    }

    fn handle_reply(&mut self, _: u64, reply: CallReply, cx: &mut Context<'_>) {
        if self.shares.is_registering {
            return self.shares.handle_registered(reply.map(drop));
        }
        self.awaits_reply = false;
        match reply {
            Ok(frame) => cx.out.push_answer(frame),
            Err(refusal) => cx.act(Action::Reject(refusal)),
        }
    }

    /// Requests behind a fetch are still acted on, and a producer with `acks=0` may close as soon
    /// as it has written.
    fn handle_hang_up(&mut self, next_frames: &[u8], cx: &mut Context<'_>) -> bool {
        self.fetches.hurry(cx);
        self.shares.hurry(cx);
        self.fetches.is_waiting()
            || self.shares.is_busy()
            || !self.sends.is_empty()
            || next_frames.get(4..6) == Some(&(ApiKey::Produce as i16).to_be_bytes())
    }

    fn handle_broker_pause(&mut self, pause_ms: u64) {
        self.sends.handle_broker_pause(pause_ms);
    }

    /// The protocol has no frame for any notice. A client that is not told why its connection is
    /// closed would retry for ever, so the operator is warned instead.
    fn put_notice(&self, notice: Notice<'_>, _: &mut Outbox, now: Now) {
        if let Notice::Closing(refusal) = notice
            && matches!(refusal.code, ErrorCode::TooLarge | ErrorCode::UnsupportedVersion)
            && CLOSE_WARNINGS.available(now.steady_ms).is_ok()
        {
            CLOSE_WARNINGS.pay(0, 1, 0, now.steady_ms);
            let from = self.peer.map_or("a client".into(), |peer| peer.to_string());
            tracing::warn!("closing the Kafka connection from {from}: {refusal}");
        }
    }

    fn status(&self) -> Status {
        Status {
            is_logged_in: self.login.is_logged_in(),
            is_busy: self.awaits_reply
                || self.fetches.is_waiting()
                || self.shares.is_busy()
                || self.sends.is_full()
                || (self.is_draining && !self.sends.is_empty()),
            is_inside_frame: self.sends.is_inside_frame(),
            is_inside_request: self.position.is_some(),
            ..Status::default()
        }
    }

    fn client_labels(&self) -> ClientLabels {
        ClientLabels {
            name: self.client_id.clone().unwrap_or_default(),
            software: self.software_label.clone(),
            spread: if self.software.sees_cores() { Spread::PerShard } else { Spread::PerBroker },
            has_shared_producer_names: false,
        }
    }

    fn unanswered_bytes(&self) -> usize {
        self.sends.unanswered_bytes()
            + self.fetches.unanswered_bytes()
            + self.shares.unanswered_bytes()
    }
}

impl KafkaSession {
    fn new(peer: Option<SocketAddr>) -> Self {
        static ACCEPTED: AtomicU64 = AtomicU64::new(0);
        Self {
            number: ACCEPTED.fetch_add(1, Ordering::Relaxed),
            peer,
            login: Login::default(),
            software: Software::Unknown,
            client_id: None,
            software_label: String::new(),
            steering_seed: fastrand::usize(..),
            position: None,
            awaits_reply: false,
            is_draining: false,
            sends: Sends::default(),
            fetches: Fetches::default(),
            shares: Shares::default(),
        }
    }

    fn framing(&self, settings: &Settings) -> Framing {
        match self.login.is_logged_in() {
            true => Framing::requests(settings.max_message_bytes, self.position),
            false => Framing::GREETING,
        }
    }

    fn take_frame(
        &mut self,
        bytes: &Bytes,
        footprint: Footprint,
        cx: &mut Context<'_>,
    ) -> Result<Step, Refusal> {
        if self.sends.is_inside_frame() {
            return self.sends.continue_frame(footprint, cx);
        }
        if let Some(cut) = self.framing(cx.settings).cut(bytes)? {
            if self.position.is_none() && !cx.driver.has_room_for_large_request() {
                return Ok(Step::NeedsRoom);
            }
            return self.take_piece(cut, bytes, footprint, cx);
        }
        if let Some(step) = self.login.take_bare_frame(bytes, cx)? {
            return Ok(step);
        }
        let frame = Frame::decode(bytes)?;
        let head = frame.head;
        self.client_id.get_or_insert_with(|| ClientLabels::text(&[&frame.client]));
        cx.work_bytes += frame.items * shape::ITEM_BYTES;
        self.is_draining = head.api != ApiKey::Produce && !self.sends.is_empty();
        match head.api {
            _ if self.is_draining => return Ok(Step::Again),
            _ if let Some(step) = self.login.take_request(&frame, cx)? => return Ok(step),
            ApiKey::ApiVersions => self.versions(&frame, cx)?,
            _ => {
                // An answer repeats the names in its request, but not the batches.
                let names_bytes = if head.api == ApiKey::Produce { 0 } else { frame.body.len() };
                let size_bytes = names_bytes.max(frame.items * PART_BYTES);
                if size_bytes > ALLOWANCE_BYTES && !cx.driver.has_room_for_large_request() {
                    return Ok(Step::NeedsRoom);
                }
                self.login.settle();
                let may_wait = size_bytes <= ALLOWANCE_BYTES
                    || size_bytes <= ALLOWANCE_BYTES + cx.driver.room_for_waiting_bytes();
                return self.dispatch(frame, footprint, may_wait, cx);
            }
        }
        Ok(Step::Done)
    }

    fn dispatch(
        &mut self,
        frame: Frame,
        footprint: Footprint,
        may_wait: bool,
        cx: &mut Context<'_>,
    ) -> Result<Step, Refusal> {
        let head = frame.head;
        match head.api {
            ApiKey::Produce => {
                let request: ProduceRequest = frame.request()?;
                let partitions = request.topic_data.iter().flat_map(|data| {
                    let topic = TopicRef::new(&data.name, data.topic_id);
                    data.partition_data.iter().map(move |part| (topic, part.index))
                });
                if let Some(shard) = self.steer(partitions, cx) {
                    return Ok(Step::Move(shard));
                }
                quotas::charge(Quota::Produce, frame.body.len(), self.login.namespace(), cx);
                self.sends.add_request(head, request, self.login.namespace(), cx);
                return self.sends.continue_frame(footprint, cx);
            }
            ApiKey::Fetch => {
                let request: FetchRequest = frame.request()?;
                let partitions = request.topics.iter().flat_map(|asked| {
                    let topic = TopicRef::new(&asked.topic, asked.topic_id);
                    asked.partitions.iter().map(move |part| (topic, part.partition))
                });
                if frame.body.len() <= MAX_MOVED_FETCH_BYTES
                    && let Some(shard) = self.steer(partitions, cx)
                {
                    return Ok(Step::Move(shard));
                }
                self.fetches.begin(head, &request, self.login.namespace(), may_wait, cx);
            }
            ApiKey::ShareFetch | ApiKey::ShareAcknowledge => {
                return self.shares.handle_request(&frame, self.login.namespace(), cx);
            }
            ApiKey::InitProducerId
                if frame.request::<InitProducerIdRequest>()?.transactional_id.is_none() =>
            {
                // Nothing needs to be stored, since a random id will not be issued twice.
                let response =
                    InitProducerIdResponse::default().with_producer_id(fastrand::i64(0..).into());
                head.put(cx.out.headers(), &response)?;
            }
            ApiKey::FindCoordinator
                if let request = frame.request::<FindCoordinatorRequest>()?
                    && ![coordinator::GROUP, coordinator::TRANSACTION]
                        .contains(&request.key_type) =>
            {
                let refused = |_: &str| {
                    Err((
                        Code::UnsupportedVersion,
                        "only groups and transactions have coordinators here",
                    ))
                };
                head.put(cx.out.headers(), &coordinator::answer(head, request, refused))?;
            }
            _ => {
                let call =
                    match membership::decode(&frame, self.login.namespace(), self.peer, cx.now)? {
                        Decoded::Call(call) => Call::Group(call),
                        Decoded::InvalidHeartbeat(code) => {
                            heartbeat::put_error(head, cx.out.headers(), code)?;
                            return Ok(Step::Done);
                        }
                        Decoded::Other => Call::Kafka(Box::new(ControlCall {
                            frame,
                            namespace: self.login.namespace().clone(),
                            sees_cores: self.software.sees_cores(),
                            connection: self.number,
                        })),
                    };
                self.awaits_reply = true;
                cx.act(Action::Call { ticket: 0, call });
            }
        }
        Ok(Step::Done)
    }

    /// Acts on one piece of a large Produce request.
    fn take_piece(
        &mut self,
        cut: Cut<'_>,
        bytes: &Bytes,
        footprint: Footprint,
        cx: &mut Context<'_>,
    ) -> Result<Step, Refusal> {
        match cut.piece {
            Piece::Head { .. } if self.login.is_under_way() => {
                return Err(Refusal::malformed("SaslHandshake must be followed by a login"));
            }
            Piece::Head { head, acks } => {
                self.login.settle();
                self.is_draining = false;
                self.sends.open_request(head, acks);
            }
            Piece::Topic(topic) => self.sends.add_topic(topic),
            Piece::Partition { index, batch_bytes } => {
                let partition = std::iter::once((self.sends.topic(), index));
                if let Some(shard) = self.steer(partition, cx) {
                    return Ok(Step::Move(shard));
                }
                self.sends.add_partition(index, batch_bytes, self.login.namespace(), cx);
            }
            Piece::Batch => {
                quotas::charge(Quota::Produce, bytes.len(), self.login.namespace(), cx);
                self.sends.add_batch(bytes.clone())
            }
            Piece::Ignored => {}
        }
        self.position = cut.after;
        if self.position.is_none() {
            self.sends.close_request();
        }
        self.sends.continue_frame(footprint, cx)
    }

    /// The shard of one of a request's partitions, if that is on another core. Each connection
    /// picks at random, which spreads the clients that use every partition over the cores.
    fn steer<'a>(
        &self,
        mut partitions: impl Iterator<Item = (TopicRef<'a>, i32)> + Clone,
        cx: &Context<'_>,
    ) -> Option<ShardId> {
        let catalog = cx.can_move().then_some(cx.catalog)?;
        let picked = self.steering_seed.checked_rem(partitions.clone().count())?;
        let (topic, index) = partitions.nth(picked)?;
        let topic = catalog.topic(&topic.name(self.login.namespace(), catalog).ok()?).ok()?;
        Some(partition_of(topic, index).ok()?.shard).filter(|shard| cx.can_move_to(*shard))
    }

    fn versions(&mut self, frame: &Frame, cx: &mut Context<'_>) -> Result<(), Refusal> {
        let listed = shape::APIS.iter().map(|known| {
            // Advertise Produce from version 0, as Kafka does. Older librdkafka would otherwise
            // stop compressing.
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
            return Head { version: 0, ..frame.head }.put(cx.out.headers(), &response);
        }
        let ApiVersionsRequest {
            client_software_name: name, client_software_version: version, ..
        } = frame.request()?;
        self.software_label = ClientLabels::text(&[name.as_bytes(), version.as_bytes()]);
        let client_id = str::from_utf8(&frame.client).unwrap_or_default();
        self.software = Software::identify(frame.head.version, client_id, &name);
        frame.head.put(cx.out.headers(), &with_features(response))
    }
}

/// Offers version 2 of transactions (KIP-890), and both modern kinds of group. Older clients ignore these.
fn with_features(response: ApiVersionsResponse) -> ApiVersionsResponse {
    let features = [("group.version", 1), ("share.version", 1), ("transaction.version", 2)];
    let supported = features.map(|(name, level)| {
        SupportedFeatureKey::default()
            .with_name(name.into())
            .with_min_version(1)
            .with_max_version(level)
    });
    let finalized = features.map(|(name, level)| {
        FinalizedFeatureKey::default()
            .with_name(name.into())
            .with_min_version_level(level)
            .with_max_version_level(level)
    });
    response
        .with_supported_features(supported.into())
        .with_finalized_features_epoch(0)
        .with_finalized_features(finalized.into())
}
