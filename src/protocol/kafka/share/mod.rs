//! A connection's share session (KIP-932). A share group is a shared subscription of each of its topics, and the session is
//! a consumer of each partition that it fetches. It ends with its connection, which releases the messages that it holds.

mod request;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;

use foldhash::HashMap;
use kafka_protocol::messages::ApiKey;
use request::{Failure, Key, Outcome, ShareRequest};

use super::{
    Action, Code, Context, Frame, Head, PART_BYTES, Step, TopicRef, code_of, partition_of, quotas,
};
use crate::catalog::kafka::{KafkaChange, Quota};
use crate::catalog::{Change, Use};
use crate::coordinator::GroupId;
use crate::engine::{Acquire, Event, EventKind, Op, QueueConsumer, QueueOp, Request, Subscribe};
use crate::protocol::session::Call;
use crate::types::name::check_label;
use crate::types::{ErrorCode, NamespaceName, Offset, Refusal, ShardId, SubscriptionType};

/// The connection's handles from this one on are a share session's.
pub const FIRST_HANDLE: u32 = 1 << 31;
const MAX_PARTITIONS: usize = 10_000;
/// How long a fetch that has no partition to wait on keeps its connection from being read.
const MAX_REST_MS: u32 = 500;
/// The ids of the requests on a handle.
const OPEN: u64 = 1;
const SETTLE: u64 = 2;
const ACQUIRE: u64 = 3;
const CLOSE: u64 = 4;

#[derive(Default)]
struct Partition {
    /// Present while the partition has a consumer.
    handle: Option<u32>,
    is_fetched: bool,
    /// Whether it had more messages than the last fetch took.
    has_backlog: bool,
    /// The locks of its messages end by this time.
    locked_until_ms: u64,
}

struct ShareSession {
    group: GroupId,
    member: String,
    next_epoch: i32,
    partitions: BTreeMap<Key, Partition>,
    /// The next fetch prefers the partitions after this one.
    last_served: Key,
}

/// A request whose partitions have yet to answer.
struct Waiting {
    head: Head,
    max_messages: u32,
    max_bytes: usize,
    /// Each handle's requests that have no answer yet.
    unanswered: BTreeSet<(u32, u64)>,
    outcomes: BTreeMap<Key, Outcome>,
    costs: BTreeMap<Key, (ShardId, usize)>,
    has_stopped: bool,
}

#[derive(Default)]
pub struct Shares {
    session: Option<ShareSession>,
    keys: HashMap<u32, Key>,
    handles_opened: u32,
    waiting: Option<Waiting>,
    /// Whether the catalog is recording the group's topics, and afterwards why that has failed.
    pub is_registering: bool,
    register_error: Option<Refusal>,
}

fn failure(refusal: Refusal) -> Failure {
    let code = match refusal.code {
        ErrorCode::Superseded => Code::InvalidRecordState,
        // A consumer group has the name, or the subscription has consumers of another type.
        ErrorCode::InUse => Code::GroupIdNotFound,
        _ => code_of(&refusal),
    };
    (code, refusal.message)
}

impl Waiting {
    fn ask(&mut self, handle: u32, id: u64, op: Op, cx: &mut Context<'_>) {
        self.unanswered.insert((handle, id));
        cx.act(Action::Request(Request { id, handle, op }));
    }

    fn stop(&mut self, cx: &mut Context<'_>) {
        if !std::mem::replace(&mut self.has_stopped, true) {
            let acquiring = self.unanswered.iter().filter(|(_, id)| *id == ACQUIRE);
            cx.actions.extend(acquiring.map(|(handle, _)| {
                Action::Request(Request {
                    id: 0,
                    handle: *handle,
                    op: Op::Queue(QueueOp::StopWaiting),
                })
            }));
        }
    }
}

impl Shares {
    pub fn is_busy(&self) -> bool {
        self.waiting.is_some() || self.is_registering
    }

    pub fn unanswered_bytes(&self) -> usize {
        self.waiting
            .as_ref()
            .map_or(0, |waiting| (waiting.unanswered.len() + waiting.outcomes.len()) * PART_BYTES)
    }

    pub fn hurry(&mut self, cx: &mut Context<'_>) {
        self.waiting.iter_mut().for_each(|waiting| waiting.stop(cx));
    }

    pub fn handle_registered(&mut self, outcome: Result<(), Refusal>) {
        (self.is_registering, self.register_error) = (false, outcome.err());
    }

    fn check(
        &mut self,
        head: Head,
        request: &ShareRequest,
        group: &GroupId,
        cx: &mut Context<'_>,
    ) -> Result<(), Failure> {
        check_label("group", &request.group)
            .and_then(|()| check_label("member", &request.member))
            .map_err(|refusal| (Code::InvalidRequest, refusal.message))?;
        let allowed = cx.catalog.authorize_group(cx.principal, &group.namespace, &group.name);
        cx.audited(allowed).map_err(|refusal| (Code::GroupAuthorizationFailed, refusal.message))?;
        if let Some(refusal) = self.register_error.take() {
            // Clients open their session again after this code.
            return Err(if refusal.code.is_retryable() {
                (Code::ShareSessionNotFound, refusal.message)
            } else {
                failure(refusal)
            });
        }
        let own = self
            .session
            .as_ref()
            .filter(|session| (&session.group, &session.member) == (group, &request.member));
        let is_settling = request
            .partitions
            .iter()
            .any(|(_, settled)| !settled.as_ref().is_ok_and(Vec::is_empty));
        let (code, message) = match (request.epoch, own) {
            _ if own.map_or(0, |own| own.partitions.len()).max(request.partitions.len())
                > MAX_PARTITIONS =>
            {
                (Code::PolicyViolation, "the share session has too many partitions")
            }
            (0, _) if head.api == ApiKey::ShareAcknowledge => {
                (Code::InvalidShareSessionEpoch, "only a fetch can open a share session")
            }
            (0, _) if is_settling => {
                (Code::InvalidRequest, "the request that opens a share session cannot acknowledge")
            }
            (0, _) | (-1, Some(_)) => return Ok(()),
            (_, None) => (Code::ShareSessionNotFound, "this connection has no such share session"),
            (epoch, Some(own)) if epoch == own.next_epoch => return Ok(()),
            _ => (Code::InvalidShareSessionEpoch, "the share session has another epoch"),
        };
        Err((code, message.into()))
    }

    /// The topics that the request may consume, and that the catalog does not yet list for the group.
    fn new_topics(request: &ShareRequest, group: &GroupId, cx: &Context<'_>) -> Vec<String> {
        let ids = BTreeSet::from_iter(request.partitions.iter().map(|((id, _), _)| *id));
        let names = ids
            .into_iter()
            .filter_map(|id| TopicRef::Id(id).name(&group.namespace, cx.catalog).ok());
        let known = &cx.catalog.kafka.group(group).topics;
        let new = names.filter(|name| {
            !known.contains(name.local())
                && cx.catalog.admit(cx.principal, name, Use::Consume).is_ok()
        });
        new.map(|name| name.local().into()).collect()
    }

    pub fn handle_request(
        &mut self,
        frame: &Frame,
        namespace: &NamespaceName,
        cx: &mut Context<'_>,
    ) -> Result<Step, Refusal> {
        let (head, request) = (frame.head, ShareRequest::decode(frame)?);
        let group = GroupId::new(namespace, &request.group);
        if let Err(failure) = self.check(head, &request, &group, cx) {
            request::encode(head, (0, 0), Err(failure)).send(Vec::new(), cx);
            return Ok(Step::Done);
        }
        let is_fetching = head.api == ApiKey::ShareFetch && request.epoch >= 0;
        if is_fetching
            && let topics = Self::new_topics(&request, &group, cx)
            && !topics.is_empty()
        {
            self.is_registering = true;
            let change = Change::Kafka(KafkaChange::AddShareTopics(group, topics).into());
            cx.act(Action::Call { ticket: 0, call: Call::Change(change.into()) });
            return Ok(Step::Again);
        }
        let ShareRequest {
            member,
            epoch,
            partitions,
            forgotten,
            max_messages,
            max_bytes,
            wait_ms,
            ..
        } = request;
        let (unanswered, outcomes, costs) = Default::default();
        let mut waiting = Waiting {
            head,
            max_messages,
            max_bytes: max_bytes as usize,
            unanswered,
            outcomes,
            costs,
            has_stopped: false,
        };
        if let Some(old) =
            self.session.take_if(|old| (&old.group, &old.member) != (&group, &member))
        {
            old.partitions
                .into_values()
                .filter_map(|one| one.handle)
                .for_each(|handle| waiting.ask(handle, CLOSE, Op::Close, cx));
        }
        let lock_ms = cx.catalog.kafka.group(&group).lock_ms();
        let session = self.session.get_or_insert(ShareSession {
            group,
            member,
            next_epoch: 0,
            partitions: BTreeMap::new(),
            last_served: Key::default(),
        });
        session.next_epoch = epoch.checked_add(1).unwrap_or(1);
        if epoch <= 0 {
            session.partitions.values_mut().for_each(|one| one.is_fetched = false);
        }
        let locked_until_ms = cx.now.steady_ms + 2 * u64::from(lock_ms);
        for (key, settled) in BTreeMap::from_iter(partitions) {
            let partition = session.partitions.entry(key).or_default();
            partition.is_fetched |= is_fetching;
            waiting.outcomes.entry(key).or_default().settle_error =
                match (settled, partition.handle) {
                    (Ok(settled), _) if settled.is_empty() => None,
                    (Ok(_), _) if TopicRef::Id(key.0).name(namespace, cx.catalog).is_err() => {
                        Some((Code::UnknownTopicId, "the topic has been deleted".into()))
                    }
                    (Ok(settled), Some(handle)) => {
                        partition.locked_until_ms = locked_until_ms;
                        waiting.ask(handle, SETTLE, Op::Queue(QueueOp::Settle(settled)), cx);
                        None
                    }
                    (Ok(_), None) => Some((
                        Code::InvalidRecordState,
                        "the share session has locked nothing of this partition".into(),
                    )),
                    (Err(failure), _) => Some(failure),
                };
        }
        forgotten
            .iter()
            .for_each(|key| _ = session.partitions.get_mut(key).map(|one| one.is_fetched = false));
        // A client may still acknowledge the messages of a partition that it no longer fetches.
        let ended = session.partitions.extract_if(.., |_, one| {
            !one.is_fetched
                && (epoch < 0 || one.handle.is_none() || one.locked_until_ms <= cx.now.steady_ms)
        });
        for handle in Vec::from_iter(ended.filter_map(|(_, one)| one.handle)) {
            waiting.ask(handle, CLOSE, Op::Close, cx);
        }
        if is_fetching && max_messages > 0 {
            self.acquire(&mut waiting, Acquire { max_messages, max_bytes, wait_ms, lock_ms }, cx)?;
        }
        self.session.take_if(|_| epoch < 0);
        self.waiting = Some(waiting);
        self.answer(cx);
        Ok(Step::Done)
    }

    /// Asks every partition that may be empty for a whole fetch's worth, but only one of those that have a backlog.
    fn acquire(
        &mut self,
        waiting: &mut Waiting,
        mut acquire: Acquire,
        cx: &mut Context<'_>,
    ) -> Result<(), Refusal> {
        let ShareSession { group, member, partitions, last_served, .. } =
            self.session.as_mut().expect("the request has opened one");
        let has_backlog = |key: &Key| partitions[key].is_fetched && partitions[key].has_backlog;
        let chosen = in_turn(partitions, *last_served).into_iter().find(has_backlog);
        let wait_ms = acquire.wait_ms;
        acquire.wait_ms = if chosen.is_some() { 0 } else { wait_ms };
        let start =
            if cx.catalog.kafka.group(group).starts_at_earliest() { 0 } else { Offset::MAX };
        let asked = partitions
            .iter_mut()
            .filter(|(key, one)| one.is_fetched && (!one.has_backlog || chosen == Some(**key)));
        for (key, partition) in asked {
            partition.has_backlog = false;
            if partition.handle.is_none() {
                let named = TopicRef::Id(key.0);
                let topic = named
                    .authorize(&group.namespace, Use::Consume, cx)
                    .map_err(|refusal| (named.code_of(&refusal), refusal.message));
                let placement =
                    match topic.and_then(|topic| partition_of(topic, key.1).map_err(failure)) {
                        Ok(placement) => placement,
                        Err(failure) => {
                            waiting.outcomes.entry(*key).or_default().fetch_error = Some(failure);
                            continue;
                        }
                    };
                let handle = FIRST_HANDLE
                    .checked_add(self.handles_opened)
                    .ok_or_else(Refusal::too_many_handles)?;
                self.handles_opened += 1;
                self.keys.insert(*partition.handle.insert(handle), *key);
                let subscribe = Subscribe {
                    partition: placement.id,
                    subscription: Some(group.name.clone()),
                    kind: SubscriptionType::Shared,
                    start,
                    consumer: member.clone(),
                    reads_compacted: false,
                    filter: None,
                    entry_settings: None,
                    queue_options: Some(QueueConsumer {
                        takes_locks: true,
                        ..QueueConsumer::default()
                    }),
                };
                waiting.ask(handle, OPEN, Op::Subscribe(subscribe), cx);
            }
            partition.handle.into_iter().for_each(|handle| {
                waiting.ask(handle, ACQUIRE, Op::Queue(QueueOp::Acquire(acquire)), cx)
            });
        }
        if !waiting.unanswered.iter().any(|(_, id)| *id == ACQUIRE) {
            cx.act(Action::Mute { span_ms: wait_ms.min(MAX_REST_MS) });
        }
        Ok(())
    }

    pub fn handle_event(&mut self, shard: Option<ShardId>, event: Event, cx: &mut Context<'_>) {
        let Event { request, handle, released, cost_bytes, kind } = event;
        let key =
            if released { self.keys.remove(&handle) } else { self.keys.get(&handle).copied() };
        if let Some(partition) =
            key.filter(|_| released).and_then(|key| self.session.as_mut()?.partitions.get_mut(&key))
        {
            partition.handle.take_if(|own| *own == handle);
        }
        let Some((waiting, key)) = self.waiting.as_mut().zip(key) else {
            return cx.actions.extend(
                shard.filter(|_| cost_bytes > 0).map(|shard| Action::Refund { shard, cost_bytes }),
            );
        };
        let ended = Vec::from_iter(
            waiting
                .unanswered
                .extract_if((handle, 0)..=(handle, CLOSE), |(_, id)| released || *id == request),
        );
        match kind {
            EventKind::Acquired(acquired) => {
                waiting.outcomes.entry(key).or_default().acquired.push(*acquired);
                waiting.costs.entry(key).or_insert((shard.expect("only a shard delivers"), 0)).1 +=
                    cost_bytes;
                waiting.stop(cx);
            }
            EventKind::Refused(refusal) | EventKind::Closed(refusal) => {
                for (_, id) in ended.into_iter().filter(|(_, id)| *id != CLOSE) {
                    let outcome = waiting.outcomes.entry(key).or_default();
                    let error = if id == SETTLE {
                        &mut outcome.settle_error
                    } else {
                        &mut outcome.fetch_error
                    };
                    error.get_or_insert_with(|| failure(refusal.clone()));
                }
                waiting.stop(cx);
            }
            _ => {}
        }
        self.answer(cx);
    }

    fn answer(&mut self, cx: &mut Context<'_>) {
        let Some(mut waiting) = self.waiting.take_if(|waiting| waiting.unanswered.is_empty())
        else {
            return;
        };
        let (mut throttle_ms, mut lock_ms) = (0, 0);
        if let Some(session) = &mut self.session {
            lock_ms = cx.catalog.kafka.group(&session.group).lock_ms();
            let size_bytes = session.keep_fitting(&mut waiting, lock_ms, cx);
            throttle_ms = quotas::charge(Quota::Fetch, size_bytes, &session.group.namespace, cx);
        }
        let (sent, unsent): (Vec<_>, Vec<_>) = waiting
            .costs
            .into_iter()
            .partition(|(key, _)| !waiting.outcomes[key].acquired.is_empty());
        cx.actions.extend(
            unsent.into_iter().map(|(_, (shard, cost_bytes))| Action::Refund { shard, cost_bytes }),
        );
        request::encode(waiting.head, (throttle_ms, lock_ms), Ok(waiting.outcomes))
            .send(sent.into_iter().map(|(_, cost)| cost).collect(), cx);
    }
}

/// The keys after `last`, and then the others.
fn in_turn<T>(all: &BTreeMap<Key, T>, last: Key) -> Vec<Key> {
    all.range((Bound::Excluded(last), Bound::Unbounded))
        .chain(all.range(..=last))
        .map(|(key, _)| *key)
        .collect()
}

impl ShareSession {
    /// Gives back the messages beyond the fetch's limits, and returns the size of the others.
    fn keep_fitting(&mut self, waiting: &mut Waiting, lock_ms: u32, cx: &mut Context<'_>) -> usize {
        let (mut room, mut size_bytes) = (u64::from(waiting.max_messages), 0);
        for key in in_turn(&waiting.costs, self.last_served) {
            let acquired = &mut waiting
                .outcomes
                .get_mut(&key)
                .expect("a cost comes with its messages")
                .acquired;
            let Some(partition) = self.partitions.get_mut(&key) else { continue };
            // A partition that has lost its consumer has taken its messages back.
            let Some(handle) = partition.handle else {
                acquired.clear();
                continue;
            };
            acquired.retain_mut(|one| {
                let has_room = size_bytes + one.batch.size_bytes() <= waiting.max_bytes;
                let fits = size_bytes == 0 || (has_room && !one.is_last_attempt);
                let count = if fits { room.min(one.offsets.end - one.offsets.start) } else { 0 };
                let rest = one.offsets.start + count
                    ..std::mem::replace(&mut one.offsets.end, one.offsets.start + count);
                room = if fits && !one.is_last_attempt { room - count } else { 0 };
                size_bytes += if count > 0 { one.batch.size_bytes() } else { 0 };
                cx.actions.extend((!rest.is_empty()).then_some(Action::Request(Request {
                    id: 0,
                    handle,
                    op: Op::Queue(QueueOp::GiveBack(rest)),
                })));
                count > 0
            });
            partition.has_backlog = room == 0;
            if !acquired.is_empty() {
                (self.last_served, partition.locked_until_ms) =
                    (key, cx.now.steady_ms + 2 * u64::from(lock_ms));
            }
        }
        size_bytes
    }
}
