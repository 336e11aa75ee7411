//! Internal publishes: entries that the broker itself sends to a partition on this shard or
//! another, such as dead letters and a router's copies. The driver carries each publish and brings
//! back the answer.

use std::collections::{BTreeSet, VecDeque};
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Weak};

use foldhash::HashMap;

use super::deduplication::HistoryChange;
use super::deduplication::histories::{Histories, Producer};
use super::{access, store};
use crate::engine::partition::Partition;
use crate::engine::persistence::journal::Change;
use crate::engine::request::entries::{BatchMetadata, NamedProducer};
use crate::engine::retention::expiry;
use crate::engine::scope::PartitionScope;
use crate::engine::subscriptions::queue::byte_length;
use crate::engine::subscriptions::{SubscriptionId, acks, lifecycle};
use crate::engine::transactions::Membership;
use crate::engine::{Batch, Call, EventKind};
use crate::format::forwarded::ForwardedEntry;
use crate::format::sequences::SequenceSet;
use crate::log::Record;
use crate::quota::fair::Share;
use crate::routing::{Destination, Table};
use crate::types::{Offset, PartitionId, ProducerId, Refusal, TopicName};

/// A mapping of schema versions. A version that maps to `None` is removed from the message, and a
/// version that is not listed stays unchanged.
pub type Renumbering = Vec<(Vec<u8>, Option<Vec<u8>>)>;

/// The memory that one tenant's publishes may hold on one shard, to within one publish.
const TENANT_MEMORY_BYTES: usize = 8 << 20;

/// Where a binding leads.
pub enum Endpoint {
    /// The list is never empty.
    Topic(Vec<PartitionId>),
    Router(PartitionId),
}

/// What the catalog says of other topics.
pub trait Directory {
    fn table(&self, router: PartitionId) -> Option<Arc<Table>>;

    /// The partitions of a topic that `source` may copy messages to. The list is never empty.
    fn partitions(
        &self,
        source: PartitionId,
        to: &Destination,
    ) -> Result<Vec<PartitionId>, Refusal>;

    /// Like `partitions`, for a destination that may be a router.
    fn endpoint(&self, source: PartitionId, to: &Destination) -> Result<Endpoint, Refusal> {
        self.partitions(source, to).map(Endpoint::Topic)
    }

    /// The default dead-letter topic of a subscription of `source`, and the partition that receives
    /// the dead letters. The broker needs no grant for this topic. If the topic is missing, this
    /// call starts creating it and returns a temporary refusal.
    fn default_dead_letter_topic(
        &self,
        source: PartitionId,
        subscription: &str,
    ) -> Result<(PartitionId, TopicName), Refusal>;
}

/// Entries that the broker sends to one partition.
#[derive(Clone, Debug)]
pub struct InternalPublish {
    pub partition: PartitionId,
    /// The producer whose sequence numbers the copies carry.
    pub producer: ProducerId,
    pub copies: Vec<ForwardedEntry>,
    /// Maps the copies' schema versions to the destination's versions of the same schemas, because
    /// each topic numbers its own schemas.
    pub schemas: Renumbering,
    /// The only subscription that should receive the messages. They are acked at once for the other
    /// durable subscriptions.
    pub only_for: Option<String>,
    /// The subscription to create first, if the partition has no durable subscription.
    pub kept_by: Option<String>,
    pub transaction: Option<Membership>,
    /// Once the memory charge has been dropped, the sender no longer exists, and the publish need
    /// not be carried or answered.
    pub awaited: Option<Weak<MemoryCharge>>,
}

/// Memory that an internal publish holds beyond any frame's credit. The memory is charged to the
/// tenant until this value is dropped.
#[derive(Debug, Default)]
pub struct MemoryCharge {
    /// The total of all the tenant's charges.
    total_bytes: Arc<AtomicUsize>,
    size_bytes: AtomicUsize,
}

impl MemoryCharge {
    pub fn raise(&self, size_bytes: usize) {
        [&*self.total_bytes, &self.size_bytes]
            .iter()
            .for_each(|count| _ = count.fetch_add(size_bytes, Ordering::Relaxed));
    }

    /// Whether the tenant may hold more.
    pub fn has_room(&self) -> bool {
        self.total_bytes.load(Ordering::Relaxed) < TENANT_MEMORY_BYTES
    }
}

impl Drop for MemoryCharge {
    fn drop(&mut self) {
        self.total_bytes.fetch_sub(*self.size_bytes.get_mut(), Ordering::Relaxed);
    }
}

impl InternalPublish {
    pub fn new(partition: PartitionId, producer: ProducerId, copies: Vec<ForwardedEntry>) -> Self {
        Self {
            partition,
            producer,
            copies,
            schemas: Vec::new(),
            only_for: None,
            kept_by: None,
            transaction: None,
            awaited: None,
        }
    }

    /// The distinct schema versions of the publish's copies.
    pub fn schema_versions(&self) -> BTreeSet<Vec<u8>> {
        let versions: BTreeSet<_> = self.copies.iter().filter_map(ForwardedEntry::schema).collect();
        versions.into_iter().map(Vec::from).collect()
    }

    pub fn is_abandoned(&self) -> bool {
        self.awaited.as_ref().is_some_and(|memory_charge| memory_charge.strong_count() == 0)
    }

    /// The publish's message count and size in bytes.
    pub fn size(&self) -> (u64, usize) {
        self.copies.iter().fold((0, 0), |(count, size), one| {
            (count + u64::from(one.count), size + one.body.len())
        })
    }

    pub fn stored_bytes(&self) -> usize {
        self.size().1 + self.copies.len() * Record::MAX_OVERHEAD_BYTES
    }
}

/// The answer to an internal publish. Everything that the answer reports is durable.
#[derive(Clone, Debug, Default)]
pub struct PublishOutcome {
    /// The number of leading copies that are stored, by this publish or an earlier one. The
    /// remaining copies are not stored.
    pub taken: usize,
    /// The messages that are stored for the first time.
    pub fresh: u64,
    /// The partition has no message of this producer with this sequence number or a higher one.
    pub next_sequence: u64,
    /// The partition has no message of this producer that was stored at its source after this time,
    /// whatever the sequence number.
    pub source_time_ms: u64,
    pub refusal: Option<Refusal>,
}

impl From<Refusal> for PublishOutcome {
    fn from(refusal: Refusal) -> Self {
        Self { refusal: Some(refusal), ..Self::default() }
    }
}

impl From<EventKind> for PublishOutcome {
    fn from(answer: EventKind) -> Self {
        match answer {
            EventKind::PublishOutcome(published) => published,
            EventKind::Refused(refusal) => refusal.into(),
            other => unreachable!("a shard answered a post with {other:?}"),
        }
    }
}

/// Where the answer to an internal publish goes.
#[derive(Clone, Copy, Debug)]
pub struct PublishOrigin {
    pub partition: PartitionId,
    pub kind: Publisher,
}

#[derive(Clone, Copy, Debug)]
pub enum Publisher {
    DeadLetters(SubscriptionId),
    /// A relay's id, and the partition that it has sent copies to.
    Relay(u64, PartitionId),
}

impl PublishOrigin {
    pub fn has_dead_letters(&self) -> bool {
        matches!(self.kind, Publisher::DeadLetters(_))
    }
}

/// The internal publishes that wait for the driver, and the memory that each tenant's hold.
#[derive(Default)]
pub struct PublishQueue {
    queue: VecDeque<(PublishOrigin, InternalPublish)>,
    tenant_totals: HashMap<u32, Arc<AtomicUsize>>,
}

impl PublishQueue {
    pub fn open_charge(&mut self, share: Share) -> Arc<MemoryCharge> {
        if self.tenant_totals.len() == self.tenant_totals.capacity() {
            self.tenant_totals.retain(|_, total| Arc::strong_count(total) > 1);
        }
        let total_bytes = self.tenant_totals.entry(share.tenant).or_default().clone();
        Arc::new(MemoryCharge { total_bytes, size_bytes: 0.into() })
    }

    pub fn push(&mut self, source: &Partition, kind: Publisher, publish: InternalPublish) {
        self.queue.push_back((PublishOrigin { partition: source.id, kind }, publish));
    }

    pub fn pop(&mut self) -> Option<(PublishOrigin, InternalPublish)> {
        self.queue.pop_front()
    }

    pub fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }
}

/// Stores the entries of an internal publish that the partition does not have yet.
pub fn receive(
    scope: &mut PartitionScope,
    histories: &mut Histories,
    call: Call,
    publish: InternalPublish,
) -> Result<(), Refusal> {
    let InternalPublish { producer, copies, schemas, only_for, kept_by, transaction, .. } = publish;
    let (mut published, start) = (PublishOutcome::default(), scope.partition.appended);
    kept_by.map_or(Ok(()), |name| lifecycle::keep_dead_letters(scope, &name))?;
    follow_source(scope, histories, producer, &copies)?;
    let nothing = SequenceSet::default();
    for forwarded in copies {
        let producer = ProducerId(producer.0 ^ u128::from(forwarded.stream.id));
        let known = scope.partition.producers.get(&producer);
        let stored = known.map_or(&nothing, |known| known.history.sequences());
        if let Some(forwarded) = forwarded.without(stored, scope.cx.options.max_message_bytes) {
            let (count, forwarded) = (u64::from(forwarded.count), renumbered(forwarded, &schemas));
            if let Err(refusal) = store_entry(scope, histories, producer, forwarded, transaction) {
                published.refusal = Some(refusal);
                break;
            }
            published.fresh += count;
        }
        published.taken += 1;
    }
    let offsets = start..scope.partition.appended;
    // Messages that came from another cluster are not replicated any further.
    if producer.is_replica() {
        let replications = scope.partition.replications().map(|(_, id)| id).collect();
        ack_for(scope, replications, &offsets);
    }
    if let Some(name) = only_for.filter(|_| !offsets.is_empty()) {
        let others = scope.durable().filter(|(_, one)| one.name.as_ref() != Some(&name));
        let others = others.map(|(id, _)| id).collect();
        ack_for(scope, others, &offsets);
        expiry::unmark_letters(scope.partition, offsets.clone());
        scope.cx.log.append(Change::Redriven { partition: scope.partition.id, offsets });
    }
    let known = scope.partition.producers.get(&producer);
    published.next_sequence = known.map_or(0, next_sequence);
    published.source_time_ms = known.map_or(0, Producer::source_time_ms);
    super::answer_in_order(scope, call, EventKind::PublishOutcome(published));
    Ok(())
}

fn ack_for(scope: &mut PartitionScope, ids: Vec<SubscriptionId>, offsets: &Range<Offset>) {
    for id in ids.into_iter().filter(|_| !offsets.is_empty()) {
        acks::apply(&mut scope.subscription(id), 0, vec![offsets.clone()]);
    }
}

fn next_sequence(producer: &Producer) -> u64 {
    producer.history.sequences().last().map_or(0, |last| last + 1)
}

/// Detects reused offsets, for copies whose sequence numbers are their offsets in another
/// partition, as in geo-replication and a redrive. A source that has been restored or repaired
/// assigns some offsets again. The new entries at those offsets were stored later than any
/// entry that the source has sent, which distinguishes them from the entries already here.
pub fn follow_source(
    scope: &mut PartitionScope,
    histories: &mut Histories,
    producer: ProducerId,
    copies: &[ForwardedEntry],
) -> Result<(), Refusal> {
    let Some(latest_ms) =
        copies.iter().map(|one| one.source_time_ms).max().filter(|time_ms| *time_ms > 0)
    else {
        return Ok(());
    };
    scope.cx.log.check_writable()?;
    histories.remember(scope.partition, producer);
    let known = &scope.partition.producers[&producer];
    let known_ms = known.source_time_ms();
    let first_new = copies.iter().find(|one| one.source_time_ms > known_ms);
    if first_new.is_some() || known.history.source_time_ms().is_none() {
        let offset =
            first_new.and_then(|one| one.sequences.first()).map_or(u64::MAX, |run| run.start);
        let (next, time_ms) = (next_sequence(known).min(offset), latest_ms.max(known_ms));
        histories.change(scope, producer, HistoryChange::Replicated { next, time_ms });
    }
    Ok(())
}

/// Stores a copy, subject to the same checks as a producer's batch.
fn store_entry(
    scope: &mut PartitionScope,
    histories: &mut Histories,
    producer: ProducerId,
    forwarded: ForwardedEntry,
    transaction: Option<Membership>,
) -> Result<(), Refusal> {
    let ForwardedEntry {
        layout,
        count,
        body,
        checksum,
        footprint,
        deliver_at_ms,
        sequences,
        stream,
        ..
    } = forwarded;
    let encrypts = layout.is_encrypted(&body);
    let has_schema = layout.schema_version(&body).is_some();
    let envelope = (!layout.is_native()).then(|| BatchMetadata {
        layout,
        publish_time_ms: layout.publish_time_ms(&body).unwrap_or(scope.cx.clock.wall_ms()),
        highest_sequence: 0,
    });
    access::check(
        scope,
        // The source cluster has already decided whether a replicated message needs a schema.
        Some(&NamedProducer {
            encrypts,
            has_schema: has_schema || producer.is_replica(),
            ..Default::default()
        }),
    )?;
    let last = sequences.last().filter(|_| !scope.partition.non_persistent);
    let numbers = last.map(|run| (producer, (stream.since.min(run.start)..run.end).into()));
    let batch = Batch {
        sequence: 0,
        count,
        checksum,
        deliver_at_ms,
        envelope,
        transaction,
        footprint,
        body,
    };
    byte_length::check(scope, &batch, producer.is_of_dead_letters())?;
    store::append(scope, histories, batch, numbers)
}

fn renumbered(forwarded: ForwardedEntry, schemas: &Renumbering) -> ForwardedEntry {
    let own = if schemas.is_empty() { None } else { forwarded.schema() };
    match schemas.iter().find(|(version, _)| Some(&version[..]) == own) {
        Some((version, new)) if Some(version) != new.as_ref() => {
            forwarded.with_schema(new.as_deref())
        }
        _ => forwarded,
    }
}
