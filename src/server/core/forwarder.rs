//! Forwards publishes (dead letters and router copies) from a core's shards to other partitions,
//! within the targets' rate limits, and returns the results.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::message::{ControlRequest, Message};
use super::publishes;
use crate::catalog::{Change, SchemaUse, Snapshot, Use};
use crate::engine::internal::{
    Directory, Endpoint, InternalPublish, PublishOrigin, PublishOutcome, Renumbering,
};
use crate::engine::{Broker, EventKind, Op, SessionId, unknown_partition};
use crate::format::dead_letter;
use crate::protocol::kafka::batch_rules::BatchRules;
use crate::quota::RateLimiter;
use crate::routing::{Destination, Table};
use crate::server::{Cores, Shared};
use crate::types::{ErrorCode, Now, PartitionId, Refusal, ShardId, TopicName};

/// How long an internal publish that its sender has abandoned may keep its memory.
const SWEEP_MS: u64 = 20;

/// Answers a broker's questions about publish destinations from the catalog.
pub struct Addresses<'a> {
    pub catalog: &'a Snapshot,
    pub shared: &'a Shared,
}

impl Directory for Addresses<'_> {
    fn table(&self, router: PartitionId) -> Option<Arc<Table>> {
        self.catalog.router(&self.catalog.partition(router)?.topic).ok()?.table().cloned()
    }

    fn partitions(
        &self,
        source: PartitionId,
        to: &Destination,
    ) -> Result<Vec<PartitionId>, Refusal> {
        match self.endpoint(source, to)? {
            Endpoint::Topic(partitions) => Ok(partitions),
            Endpoint::Router(_) => {
                Err(Refusal::not_found("a router has taken the name of the topic where copies go"))
            }
        }
    }

    fn endpoint(&self, source: PartitionId, to: &Destination) -> Result<Endpoint, Refusal> {
        let who = self.shared.gatekeeper.principal_of(&to.author);
        self.catalog.endpoint(&who, source, &to.topic).map_err(|refusal| match refusal.code {
            ErrorCode::Forbidden => {
                let may_read = self.catalog.admit_to(&who, source, Use::Consume).is_ok();
                let lost = if may_read { "produce where its copies go" } else { "consume it" };
                Refusal::new(refusal.code, format!("the role that set it up may no longer {lost}; grant that, or set it up again as another"))
            }
            _ => {
                let is_same_tenant = self.catalog.partition(source).is_some_and(|found| {
                    found.topic.namespace().tenant() == to.topic.namespace().tenant()
                });
                discreet(refusal, is_same_tenant)
            }
        })
    }

    fn default_dead_letter_topic(
        &self,
        source: PartitionId,
        subscription: &str,
    ) -> Result<(PartitionId, TopicName), Refusal> {
        let source = self.catalog.partition(source).ok_or_else(|| unknown_partition(source))?;
        let name = dead_letter::default_topic(&source.topic, subscription);
        if self.catalog.is_router(&name) {
            let message =
                format!("{name} is a router; name another topic with --dead-letter-topic");
            return Err(Refusal::not_allowed(message));
        }
        // Always use the first partition, so that a retried dead letter is deduplicated even if the
        // topic has gained partitions.
        if let Some(first) = self.catalog.topic(&name).ok().and_then(|topic| topic.partition(0)) {
            return Ok((first.id, name));
        }
        // The caller asks again, and so learns the outcome from the catalog.
        let creation = Change::CreateTopic(name.clone(), None, Default::default());
        creation.clone().check(self.catalog)?;
        _ = self.shared.workers[self.shared.core_of(source.shard)]
            .control_requests
            .send(ControlRequest::Change(Box::new(creation), Box::new(drop)));
        Err(Refusal::new(ErrorCode::Unavailable, format!("{name} is being created")))
    }
}

/// Removes details of another tenant from a refusal, because users of the sender's tenant will see
/// it.
fn discreet(refusal: Refusal, is_same_tenant: bool) -> Refusal {
    let why = match refusal.code {
        _ if is_same_tenant => return refusal,
        ErrorCode::QuotaExceeded | ErrorCode::Held => "is at a quota",
        ErrorCode::NotFound => "does not exist",
        _ => "refuses them",
    };
    Refusal::new(refusal.code, format!("a topic of another tenant, where copies go, {why}"))
}

/// The shard to answer, and its incarnation. A later incarnation knows nothing of the request.
pub(super) type Return = (ShardId, u64);

#[derive(Clone, Copy)]
pub enum Sender {
    Shard(Return, PublishOrigin),
    Session(SessionId),
}

/// An internal publish that is paying its partition's rate limits. As for a producer's send, each
/// is paid once the previous one is due.
struct Paying {
    sender: Sender,
    publish: InternalPublish,
    rate_limiters: std::vec::IntoIter<RateLimiter>,
    since_ms: u64,
}

/// Holds internal publishes back until their topic's publish rate allows them.
#[derive(Default)]
pub struct Forwarder {
    /// Keyed by the time at which each publish may continue, and then by serial number.
    waiting: BTreeMap<(u64, u64), Paying>,
    serial: u64,
    swept_ms: u64,
}

/// Pauses dead letters and the commits of transactions until dropped. A backup copies each shard at a different
/// moment, and would otherwise miss a dead letter, contain it twice, or contain a part of a transaction.
pub struct BackupPause(Cores);

impl BackupPause {
    pub fn new(cores: &Cores) -> Self {
        cores.0.backup_pauses.fetch_add(1, Ordering::SeqCst);
        Self(cores.clone())
    }
}

impl Drop for BackupPause {
    fn drop(&mut self) {
        self.0.0.backup_pauses.fetch_sub(1, Ordering::SeqCst);
    }
}

impl Shared {
    pub(super) fn is_paused_for_backup(&self) -> bool {
        self.backup_pauses.load(Ordering::SeqCst) > 0
    }
}

fn dead_letter_pause(shared: &Shared, sender: PublishOrigin) -> Option<PublishOutcome> {
    let is_held = sender.has_dead_letters() && shared.is_paused_for_backup();
    is_held.then(|| Refusal::new(ErrorCode::Unavailable, "a backup is being started").into())
}

/// Hands an answer to the broker that asked, unless its shard has been opened anew since.
pub(super) fn return_to(
    shared: &Shared,
    (from, incarnation): Return,
    handle: impl FnOnce(&mut Broker, Now) + Send + 'static,
) {
    shared.inboxes[shared.core_of(from)].push(Message::OnShard(
        from,
        Box::new(move |local, _, now| {
            if local.incarnation == incarnation {
                handle(&mut local.broker, now)
            }
        }),
    ));
}

fn answer(shared: &Shared, from: Return, sender: PublishOrigin, published: PublishOutcome) {
    return_to(shared, from, move |broker, now| broker.handle_published(sender, published, now));
}

impl Forwarder {
    pub fn deadline_ms(&self) -> Option<u64> {
        self.waiting.first_key_value().map(|((at_ms, _), _)| *at_ms)
    }

    /// Queues an internal publish. Call [`Forwarder::send_due`] afterwards.
    pub fn take(&mut self, sender: Sender, publish: InternalPublish, catalog: &Snapshot, now: Now) {
        let rate_limiters = catalog
            .partition(publish.partition)
            .map(|found| catalog.publish_meters(found))
            .unwrap_or_default();
        self.wait(
            0,
            Paying {
                sender,
                publish,
                rate_limiters: rate_limiters.into_iter(),
                since_ms: now.steady_ms,
            },
        );
    }

    fn wait(&mut self, until_ms: u64, paying: Paying) {
        self.serial += 1;
        self.waiting.insert((until_ms, self.serial), paying);
    }

    pub fn send_due(&mut self, shared: &Arc<Shared>, catalog: &Snapshot, now: Now) {
        if self.swept_ms + SWEEP_MS <= now.steady_ms {
            self.swept_ms = now.steady_ms;
            self.waiting.retain(|_, paying| !paying.publish.is_abandoned());
        }
        while let Some(first) =
            self.waiting.first_entry().filter(|first| first.key().0 <= now.steady_ms)
        {
            let mut paying = first.remove();
            let core = match paying.sender {
                Sender::Shard((shard, _), _) => shared.core_of(shard),
                Sender::Session(session) => session.core as usize,
            };
            let (count, size_bytes) = paying.publish.size();
            let mut dues = paying.rate_limiters.by_ref().map(|rate_limiter| {
                rate_limiter.pay(core, count, size_bytes as u64, paying.since_ms)
            });
            match (dues.find(|due_ms| *due_ms > now.steady_ms), paying.sender) {
                (Some(due_ms), _) => self.wait(due_ms, paying),
                (None, Sender::Shard(from, origin)) => {
                    send((from, origin), paying.publish, shared, catalog, now)
                }
                (None, Sender::Session(session)) => {
                    publishes::send(session, paying.publish, shared, catalog)
                }
            }
        }
    }
}

/// Checks a router's copies of Kafka records against the rules that topic `to` applies to Kafka
/// producers.
fn check_kafka_copies(
    publish: &InternalPublish,
    to: &TopicName,
    shared: &Shared,
    catalog: &Snapshot,
    now: Now,
) -> Result<(), Refusal> {
    for forwarded in publish.copies.iter().filter(|forwarded| forwarded.layout.is_record_batch()) {
        let rules = BatchRules::of(catalog.topic(to)?);
        rules.check_copy(&forwarded.body, now, shared.config.max_converted_bytes()).map_err(
            |(_, refusal)| Refusal::new(refusal.code, format!("{to} refuses a copy: {refusal}")),
        )?;
    }
    Ok(())
}

/// Maps the publish's schema versions to those of topic `to`. Returns `None` if `to` still lacks
/// one of the schemas.
fn renumbering(
    publish: &InternalPublish,
    source: PartitionId,
    to: &TopicName,
    catalog: &Snapshot,
) -> Option<Renumbering> {
    let renumber = |version: Vec<u8>| {
        let schema = catalog.schemas.of_message(&catalog.partition(source)?.topic, &version);
        Some((version, catalog.schemas.version_for_copy(to, schema).ok()?))
    };
    publish.schema_versions().into_iter().map(renumber).collect()
}

fn send(
    (from, sender): (Return, PublishOrigin),
    publish: InternalPublish,
    shared: &Arc<Shared>,
    catalog: &Snapshot,
    now: Now,
) {
    let Some(target) = catalog.partition(publish.partition) else {
        return answer(shared, from, sender, unknown_partition(publish.partition).into());
    };
    if let Some(held) = dead_letter_pause(shared, sender) {
        return answer(shared, from, sender, held);
    }
    let tenant_of = |id| catalog.partition(id).map(|found| found.topic.namespace().tenant());
    let is_same_tenant = tenant_of(sender.partition) == tenant_of(publish.partition);
    let reply_shared = shared.clone();
    let reply = Box::new(move |event| {
        let mut published =
            dead_letter_pause(&reply_shared, sender).unwrap_or_else(|| PublishOutcome::from(event));
        // Senders retry after `Unavailable`. The target partition drops duplicates if the copies
        // are numbered.
        let plain = |refusal: Refusal| {
            if refusal.code == ErrorCode::OutcomeUnknown {
                Refusal { code: ErrorCode::Unavailable, ..refusal }
            } else {
                refusal
            }
        };
        published.refusal =
            published.refusal.map(|refusal| discreet(plain(refusal), is_same_tenant));
        answer(&reply_shared, from, sender, published);
    });
    if !sender.has_dead_letters()
        && let Err(refusal) = check_kafka_copies(&publish, &target.topic, shared, catalog, now)
    {
        return reply(EventKind::Refused(refusal));
    }
    let schemas = renumbering(&publish, sender.partition, &target.topic, catalog);
    let Some(schemas) = schemas.filter(|_| catalog.serves(target.shard)) else {
        let by = if sender.has_dead_letters() { SchemaUse::Copy } else { SchemaUse::Producer };
        _ = shared.workers[shared.core_of(from.0)]
            .control_requests
            .send(ControlRequest::InternalPublish((sender.partition, by), publish, reply));
        return;
    };
    shared.inboxes[shared.core_of(target.shard)].push(Message::Call {
        shard: target.shard,
        op: Op::InternalPublish(InternalPublish { schemas, ..publish }),
        reply,
    });
}
