//! Why a subscription is not moving. It asks what dispatch asks, in the same order, and changes nothing.

use serde::{Deserialize, Serialize};

use super::dispatch::{Consumer, Dispatcher, Obstacle, StuckKeys};
use super::{Broker, Partition, Subscription, SubscriptionId, Task, allowance};
use crate::model::error::quoted;
use crate::model::limits::{Budget, Gauge, Limit};
use crate::model::units::{counted, format_time};
use crate::model::{Now, SubscriptionType};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Cause {
    CaughtUp,
    Moving,
    Filter,
    NoConsumer,
    DeadLetters,
    Delay,
    BackOff,
    Unacked,
    UnackedLimit,
    RateLimit,
    KeyHeld,
    KeyUnowned,
    NoPermits,
    Probation,
    SlowReader,
    Replication,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Why {
    pub cause: Cause,
    pub backlog: u64,
    /// The rest of a sentence that has given the backlog.
    pub clause: String,
}

type Found = (Cause, String);

fn named(consumer: &Consumer) -> String {
    match consumer.name.as_str() {
        "" => "a consumer without a name".into(),
        name => format!("consumer {}", quoted(name)),
    }
}

fn at_limit(limit: Limit, budget: &Budget) -> String {
    let bound = limit.format(budget.limits[&limit]);
    format!("the {} limit of {bound} (set on the {})", limit.name(), budget.level.kind())
}

impl Broker {
    pub(super) fn why(&self, id: SubscriptionId, now: Now) -> Why {
        let subscription = &self.subscriptions[&id];
        let partition = &self.partitions[&subscription.partition];
        let (_, backlog) = subscription.standing(partition);
        let (cause, clause) = match subscription.dispatcher.as_deref() {
            _ if backlog == 0 => caught_up(subscription),
            None => (Cause::NoConsumer, "it has no consumer; start one".into()),
            Some(live) => waiting(partition, subscription, live, backlog)
                .or_else(|| limited(partition, live, now))
                .or_else(|| self.keys(id, partition, live))
                .or_else(|| self.consumers(id, partition, live))
                .unwrap_or_else(|| moving(partition, subscription, live)),
        };
        Why { cause, backlog, clause }
    }

    /// What keeps the consumer from being sent anything.
    fn hindrance(
        &self,
        id: SubscriptionId,
        partition: &Partition,
        consumer: &Consumer,
    ) -> Option<Found> {
        let (who, held) = (named(consumer), counted(consumer.unacked(), "unacked message"));
        Some(match consumer.obstacle() {
            Some(Obstacle::Unacked(most)) => {
                let limit = match partition.tally.budgets().policy(Limit::ConsumerUnacked) {
                    Some((_, budget)) => at_limit(Limit::ConsumerUnacked, budget),
                    None => format!("the default consumer-unacked limit of {most}"),
                };
                (
                    Cause::UnackedLimit,
                    format!(
                        "{who} has reached {limit}; it gets more once it has acked half of them"
                    ),
                )
            }
            Some(Obstacle::Probation) => (
                Cause::Probation,
                format!(
                    "{who} gets few messages at a time since a delivery has failed, and holds {held}"
                ),
            ),
            Some(Obstacle::Permits) => (
                Cause::NoPermits,
                format!(
                    "{who} has no permits left and holds {held}; its application is not taking messages from its client"
                ),
            ),
            None if self.outlet.is_blocked(consumer.session, Task::Subscription(id)) => (
                Cause::SlowReader,
                format!("{who} is not reading its connection as fast as it is sent to"),
            ),
            None => return None,
        })
    }

    fn keys(&self, id: SubscriptionId, partition: &Partition, live: &Dispatcher) -> Option<Found> {
        let stuck = |owner| self.hindrance(id, partition, live.consumer(owner)?);
        Some(match live.stuck_keys(|owner| stuck(owner).is_some())? {
            StuckKeys::Held { holder, offset, waiting } => {
                let (who, waiting) =
                    (named(live.consumer(holder)?), counted(waiting, "later message"));
                (
                    Cause::KeyHeld,
                    format!(
                        "a key is held by {who}, which has not acked offset {offset}; {waiting} of that key can go to its new owner once it has"
                    ),
                )
            }
            StuckKeys::Queued { owner, waiting } => {
                let (cause, clause) = stuck(owner)?;
                (
                    cause,
                    format!(
                        "{clause}; the keys of {} belong to it",
                        counted(waiting, "waiting message")
                    ),
                )
            }
            StuckKeys::Unowned(offset) => (
                Cause::KeyUnowned,
                format!("no consumer's key ranges cover the message at offset {offset}"),
            ),
        })
    }

    fn consumers(
        &self,
        id: SubscriptionId,
        partition: &Partition,
        live: &Dispatcher,
    ) -> Option<Found> {
        let is_served = |one: &&Consumer| !live.kind().allows_cumulative_acks() || one.is_served();
        let all: Option<Vec<_>> = live
            .consumers()
            .filter(is_served)
            .map(|one| self.hindrance(id, partition, one))
            .collect();
        let mut all = all?.into_iter();
        let (cause, clause) = all.next()?;
        Some(match all.len() as u64 {
            0 => (cause, clause),
            others => (
                cause,
                format!("{clause}, and {} can take none either", counted(others, "other consumer")),
            ),
        })
    }
}

fn caught_up(subscription: &Subscription) -> Found {
    let steward = subscription.steward.as_deref();
    match steward.and_then(|one| Some((one.settings.filter.as_ref()?, one.counts.filtered))) {
        Some((filter, count @ 1..)) => (
            Cause::Filter,
            format!(
                "its filter {} has passed over {}",
                quoted(filter.text()),
                counted(count, "message")
            ),
        ),
        _ if subscription.dispatcher.is_none() => {
            (Cause::CaughtUp, "it has no consumer, and nothing waits for one".into())
        }
        _ => (Cause::CaughtUp, "its consumers have taken all that there is".into()),
    }
}

/// If no message is free to go, whoever could take it.
fn waiting(
    partition: &Partition,
    subscription: &Subscription,
    live: &Dispatcher,
    backlog: u64,
) -> Option<Found> {
    let steward = subscription.steward.as_deref();
    if let Some(letters) = steward.map(|one| &one.letters).filter(|letters| letters.is_full()) {
        let error = letters.error.as_deref().unwrap_or("their topic is slow to take them");
        return Some((
            Cause::DeadLetters,
            format!(
                "it delivers nothing while {} wait: {error}",
                counted(letters.count(), "dead letter")
            ),
        ));
    }
    let delayed = if live.kind().honours_delays() {
        partition.delays.unacked(&subscription.cursor)
    } else {
        0
    };
    let resting = steward.map_or(0, |one| one.resting.messages());
    let is_paused = resting > 0 && live.kind().allows_cumulative_acks();
    if !is_paused && backlog > delayed + resting + live.unacked() {
        return None;
    }
    let holder = live.consumers().max_by_key(|one| one.unacked())?;
    Some(match partition.delays.next_due_ms() {
        _ if resting > 0 => (
            Cause::BackOff,
            format!(
                "it waits out the back-off of {} whose delivery has failed",
                counted(resting, "message")
            ),
        ),
        Some(due_ms) if delayed >= live.unacked().max(1) => (
            Cause::Delay,
            format!(
                "it waits for {}; the next is due at {}",
                counted(delayed, "delayed message"),
                format_time(due_ms)
            ),
        ),
        _ => (
            Cause::Unacked,
            format!(
                "all that is due has been delivered; {} holds {}",
                named(holder),
                counted(holder.unacked(), "unacked message")
            ),
        ),
    })
}

fn limited(partition: &Partition, live: &Dispatcher, now: Now) -> Option<Found> {
    let budgets = partition.tally.budgets();
    let own = budgets.policy(Limit::SubscriptionUnacked).filter(|(bound, _)| {
        live.kind().honours_delays() && bound.amount.is_some_and(|most| live.unacked() >= most)
    });
    let total = budgets.room(Gauge::Unacked).filter(|(room, _)| *room == 0);
    let full = own
        .map(|(_, budget)| (Limit::SubscriptionUnacked, budget))
        .or(total.map(|(_, budget)| (Limit::Unacked, budget)));
    let (cause, verb, (limit, budget)) = match full.filter(|_| live.takes_acks()) {
        Some(full) => (Cause::UnackedLimit, "has reached", full),
        None if live.retry.is_waiting() => {
            let meter = allowance::meters(partition, Some(live))
                .max_by_key(|meter| meter.spent_until_ms(now.steady_ms))?;
            let budget = budgets
                .levels()
                .find(|budget| budget.limits.get(&meter.limit) == Some(&meter.bound))?;
            (Cause::RateLimit, "is held to", (meter.limit, budget))
        }
        None => return None,
    };
    Some((
        cause,
        format!("it {verb} {}; {}", at_limit(limit, budget), budget.level.how_to_raise(limit)),
    ))
}

fn moving(partition: &Partition, subscription: &Subscription, live: &Dispatcher) -> Found {
    let sifting = subscription
        .steward
        .as_deref()
        .filter(|one| one.sifted() < partition.committed && live.unacked() == 0);
    match sifting.and_then(|one| Some((one.settings.filter.as_ref()?, one.sifted()))) {
        Some((filter, offset)) => (
            Cause::Filter,
            format!(
                "its filter {} is looking for a match, at offset {offset} of {}",
                quoted(filter.text()),
                partition.committed
            ),
        ),
        None => (
            Cause::Moving,
            format!(
                "nothing holds it back; it is being delivered to {}",
                counted(
                    if live.kind() == SubscriptionType::Failover {
                        1
                    } else {
                        live.consumer_count() as u64
                    },
                    "consumer"
                )
            ),
        ),
    }
}
