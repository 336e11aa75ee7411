//! Who may produce to a partition: names, exclusive access with its epoch, policies, and
//! termination.

use std::collections::VecDeque;
use std::sync::Arc;

use super::Producers;
use super::deduplication::histories;
use crate::engine::context::handles::Handle;
use crate::engine::partition::Partition;
use crate::engine::persistence::journal::Change;
use crate::engine::request::entries::{AccessMode, NamedProducer};
use crate::engine::retention::backlog_quota;
use crate::engine::scope::PartitionScope;
use crate::engine::subscriptions::queue::policy::Settings;
use crate::engine::subscriptions::{acks, lifecycle};
use crate::engine::{Call, Event, EventKind, SessionId};
use crate::types::Offset;
use crate::types::error::quoted;
use crate::types::{ErrorCode, ProducerId, Refusal};

const MAX_WAITING: usize = 10_000;
const RETIREMENT_MS: u64 = 60_000;

/// Controls which producers may attach to a partition.
#[derive(Default)]
pub struct ProducerAccess {
    pub attached: usize,
    /// The session of the producer that has exclusive access.
    pub exclusive: Option<SessionId>,
    /// Increases each time a new producer gets exclusive access.
    pub epoch: Option<u64>,
    pub is_terminated: bool,
    /// Until this steady time, producers are refused because the topic is being deleted.
    retired_until_ms: u64,
    /// The producers that wait for exclusive access, in arrival order.
    pub waiting: VecDeque<(Call, Arc<NamedProducer>)>,
}

fn fenced(message: String) -> Refusal {
    Refusal::new(ErrorCode::Fenced, message)
}

impl ProducerAccess {
    pub(super) fn stop_waiting(&mut self, call: Call) {
        self.waiting
            .retain(|(other, _)| (other.session, other.handle) != (call.session, call.handle));
    }
}

/// The session that blocks a new producer, by using its name or by holding exclusive access.
pub fn rival(partition: &Partition, producer: &NamedProducer) -> Option<SessionId> {
    let namesake = partition.producers.get(&ProducerId::of_name(&producer.name));
    namesake.and_then(|known| Some(known.attached?.session)).or(partition.producer_access.exclusive)
}

/// Runs the checks that every producer must pass. `named` is `None` for a native producer.
pub fn check(scope: &mut PartitionScope, named: Option<&NamedProducer>) -> Result<(), Refusal> {
    let partition = &*scope.partition;
    let (topic, producer_access) = (&partition.name, &partition.producer_access);
    if producer_access.is_terminated {
        return Err(terminated(topic));
    }
    if scope.cx.now().steady_ms < producer_access.retired_until_ms {
        let message = format!("{topic} has been unused, and is being deleted; try again");
        return Err(Refusal::new(ErrorCode::Unavailable, message));
    }
    if partition.rules.requires_encryption && !named.is_some_and(|named| named.encrypts) {
        return Err(needs_encryption(topic));
    }
    if partition.rules.requires_schema && !named.is_some_and(|named| named.has_schema) {
        return Err(Refusal::needs_schema(topic));
    }
    let is_shared = named.is_none_or(|named| named.access == AccessMode::Shared);
    if is_shared && (producer_access.exclusive.is_some() || !producer_access.waiting.is_empty()) {
        let message = format!("{topic} has an exclusive producer; wait for it to go");
        return Err(Refusal::new(ErrorCode::InUse, message));
    }
    backlog_quota::check(scope)
}

/// See [`AdminOp::Retire`](crate::engine::AdminOp::Retire).
pub fn retire(scope: &mut PartitionScope, end: Option<Offset>) -> Result<(), Refusal> {
    let (now, partition) = (scope.cx.now(), &mut *scope.partition);
    if end.is_some_and(|end| partition.has_clients(now) || partition.appended != end) {
        return Err(Refusal::new(ErrorCode::InUse, format!("{} is in use again", partition.name)));
    }
    partition.producer_access.retired_until_ms = end.map_or(0, |_| now.steady_ms + RETIREMENT_MS);
    Ok(())
}

pub fn check_epoch(partition: &Partition, producer: &NamedProducer) -> Result<(), Refusal> {
    if producer.epoch.is_some() && producer.epoch < partition.producer_access.epoch {
        return Err(fenced(format!(
            "another producer has had {} since this one did",
            partition.name
        )));
    }
    Ok(())
}

impl Producers {
    /// Opens a producer that is identified by its name, or queues it for exclusive access.
    pub fn open_named(
        &mut self,
        scope: &mut PartitionScope,
        call: Call,
        producer: Arc<NamedProducer>,
    ) -> Result<(), Refusal> {
        check(scope, Some(&producer))?;
        // Refuse while the shard is paused, or the client would reconnect and resend in a tight
        // loop.
        if !scope.partition.non_persistent {
            scope.cx.log.check_writable()?;
        }
        let Partition { id, name: topic, producer_access: access, .. } = scope.partition;
        let is_taken = access.attached > 0 || !access.waiting.is_empty();
        match producer.access {
            AccessMode::Exclusive if is_taken => {
                Err(fenced(format!("{topic} has other producers; wait for them, or fence them")))
            }
            AccessMode::WaitForExclusive if access.waiting.len() >= MAX_WAITING => {
                let message = format!("{topic} has its limit of {MAX_WAITING} waiting producers");
                Err(Refusal::new(ErrorCode::LimitExceeded, message))
            }
            AccessMode::WaitForExclusive if is_taken => {
                access.waiting.push_back((call, producer));
                scope.cx.handles.insert(call, Handle::Waiting(*id));
                let queued =
                    EventKind::Admitted { is_ready: false, last_sequence: None, epoch: None };
                scope.cx.answer(call, queued);
                Ok(())
            }
            AccessMode::ExclusiveWithFencing => {
                let reason = fenced(format!("another producer has taken {topic}"));
                check_epoch(scope.partition, &producer)?;
                self.evict_all(scope, &reason, |_| true);
                self.admit(scope, call, producer)
            }
            _ => self.admit(scope, call, producer),
        }
    }

    fn admit(
        &mut self,
        scope: &mut PartitionScope,
        call: Call,
        named: Arc<NamedProducer>,
    ) -> Result<(), Refusal> {
        let producer = ProducerId::of_name(&named.name);
        let is_exclusive = named.access != AccessMode::Shared;
        let is_stored = !scope.partition.non_persistent;
        if scope.partition.producers.get(&producer).is_some_and(|known| known.attached.is_some()) {
            let message = format!(
                "{} has a producer named {} already; close it, or choose another name",
                scope.partition.name,
                quoted(&named.name)
            );
            return Err(Refusal::new(ErrorCode::InUse, message));
        }
        if is_exclusive {
            check_epoch(scope.partition, &named)?;
        }
        if let Some(name) = named.initial_subscription.as_ref().filter(|_| is_stored)
            && !scope.partition.subscriptions.contains_key(name)
        {
            lifecycle::check_creation_on_first_use(scope.partition, name)?;
            let settings = Settings { awaits_filter: true, ..Settings::default() };
            lifecycle::create(scope, name, 0, true, settings)?;
        }
        histories::forget_if_idle(scope, producer);
        self.attach(scope, call, producer, Some(named.clone()))?;
        self.drop_unused_history(scope, producer);

        let last_sequence = scope.partition.producers[&producer].history.sequences().last();
        let access = &mut scope.partition.producer_access;
        let next = access.epoch.map_or(0, |epoch| epoch.saturating_add(1));
        let epoch = is_exclusive.then(|| named.epoch.unwrap_or(next));
        if let Some(epoch) = epoch {
            access.exclusive = Some(call.session);
            if access.epoch.replace(epoch) != Some(epoch) && is_stored {
                scope.cx.log.append(Change::Epoch { partition: scope.partition.id, epoch });
            }
        }
        // The client continues from this sequence number, so the number must be committed first.
        super::answer_in_order(
            scope,
            call,
            EventKind::Admitted { is_ready: true, last_sequence, epoch },
        );
        Ok(())
    }

    /// If the partition has no producer, admits the first producer that waits for exclusive access.
    pub(super) fn promote(&mut self, scope: &mut PartitionScope) {
        while scope.partition.producer_access.attached == 0
            && let Some((call, producer)) = scope.partition.producer_access.waiting.pop_front()
        {
            let checked = check(scope, Some(&producer));
            if let Err(refusal) = checked.and_then(|()| self.admit(scope, call, producer)) {
                scope.cx.handles.remove(call);
                if call.request != 0 {
                    let refused =
                        Event { released: true, ..call.event(EventKind::Refused(refusal)) };
                    scope.cx.events.send(call.session, refused);
                }
            }
        }
    }

    /// Closes the `chosen` producers. Waiting producers are closed first, because closing the
    /// attached producers would otherwise promote one of them.
    pub fn evict_all(
        &mut self,
        scope: &mut PartitionScope,
        reason: &Refusal,
        chosen: impl Fn(Option<&NamedProducer>) -> bool,
    ) {
        let Partition { producer_access, producers, .. } = &*scope.partition;
        let waiting = producer_access.waiting.iter().filter(|(_, named)| chosen(Some(named)));
        let attached = producers.values().filter(|known| chosen(known.named.as_deref()));
        let calls =
            waiting.map(|(call, _)| *call).chain(attached.filter_map(|known| known.attached));
        for call in Vec::from_iter(calls) {
            self.evict(scope, call, reason.clone());
        }
    }

    /// Ends the partition for good: it takes no more messages.
    pub fn terminate(&mut self, scope: &mut PartitionScope) -> Result<(), Refusal> {
        scope.partition.check_stored()?;
        if !std::mem::replace(&mut scope.partition.producer_access.is_terminated, true) {
            scope.cx.log.append(Change::Terminate { partition: scope.partition.id });
            self.evict_all(scope, &terminated(&scope.partition.name), |_| true);
            for id in scope.active() {
                acks::announce_end(&mut scope.subscription(id));
            }
        }
        Ok(())
    }
}

fn terminated(topic: &str) -> Refusal {
    Refusal::new(
        ErrorCode::Terminated,
        format!("{topic} is terminated, and takes no more messages"),
    )
}

pub fn needs_encryption(topic: &str) -> Refusal {
    Refusal::new(
        ErrorCode::NeedsEncryption,
        format!("the namespace of {topic} takes only encrypted messages"),
    )
}
