//! Explains why a subscription is not making progress. This module runs the same checks as
//! dispatch, in the same order, and changes nothing.

use serde::{Deserialize, Serialize};

use crate::engine::partition::Partition;
use crate::engine::scope::SubscriptionScope;
use crate::engine::subscriptions::dispatch::{Consumer, Dispatcher, Obstacle, StuckKeys};
use crate::engine::subscriptions::{Subscription, allowance, holes};
use crate::quota::{Budget, Gauge, Limit};
use crate::types::error::quoted;
use crate::types::transaction::TransactionId;
use crate::types::units::{counted, format_time};
use crate::types::{Now, Offset, SubscriptionType};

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
    Transaction,
}

/// The diagnosis of why a subscription is or is not making progress.
#[derive(Debug)]
pub struct Why {
    pub cause: Cause,
    pub backlog: u64,
    /// The explanation, worded to complete a sentence that has stated the backlog.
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

pub fn explain(scope: &SubscriptionScope) -> Why {
    let SubscriptionScope { subscription, partition, cx, .. } = scope;
    let (_, backlog) = subscription.standing(partition);
    let (cause, clause) = match subscription.dispatcher.as_deref() {
        _ if backlog == 0 => caught_up(subscription),
        None => (Cause::NoConsumer, "it has no consumer; start one".into()),
        Some(live) => held_by_transaction(partition, subscription, live, backlog)
            .or_else(|| waiting(partition, subscription, live, backlog))
            .or_else(|| holes::reached_limit(subscription, partition, cx).map(too_many_holes))
            .or_else(|| limited(partition, live, cx.now()))
            .or_else(|| keys(scope, live))
            .or_else(|| consumers(scope, live))
            .unwrap_or_else(|| moving(partition, subscription, live)),
    };
    Why { cause, backlog, clause }
}

/// What keeps the consumer from being sent anything.
fn hindrance(scope: &SubscriptionScope, consumer: &Consumer) -> Option<Found> {
    let (who, held) = (named(consumer), counted(consumer.unacked(), "unacked message"));
    Some(match consumer.obstacle() {
        Some(Obstacle::Unacked(most)) => {
            let limit = match scope.partition.gauges.budgets().policy(Limit::ConsumerUnacked) {
                Some((_, budget)) => at_limit(Limit::ConsumerUnacked, budget),
                None => format!("the default consumer-unacked limit of {most}"),
            };
            (
                Cause::UnackedLimit,
                format!("{who} has reached {limit}; it gets more once it has acked half of them"),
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
        None if scope.cx.events.is_blocked(consumer.session, scope.task()) => (
            Cause::SlowReader,
            format!("{who} is not reading its connection as fast as it is sent to"),
        ),
        None => return None,
    })
}

fn keys(scope: &SubscriptionScope, live: &Dispatcher) -> Option<Found> {
    let stuck = |owner| hindrance(scope, live.consumer(owner)?);
    Some(match live.stuck_keys(|owner| stuck(owner).is_some())? {
        StuckKeys::Held { holder, offset, waiting } => {
            let (who, waiting) = (named(live.consumer(holder)?), counted(waiting, "later message"));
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

fn consumers(scope: &SubscriptionScope, live: &Dispatcher) -> Option<Found> {
    let is_served = |one: &&Consumer| !live.kind().allows_cumulative_acks() || one.is_served();
    let all: Option<Vec<_>> =
        live.consumers().filter(is_served).map(|one| hindrance(scope, one)).collect();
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

const TRANSACTION_ENDS: &str =
    "its client, its timeout or `geminga transactions abort` will end it";

impl Why {
    /// For a reader that has reached the first offset of an open transaction.
    pub fn clause_for_transaction((offset, id): (Offset, TransactionId)) -> String {
        let since = format_time(id.started_ms());
        format!(
            "it waits at offset {offset} for transaction {id}, which is open since {since}; {TRANSACTION_ENDS}"
        )
    }

    pub fn clause_for_pending_commit(id: TransactionId) -> String {
        format!(
            "a consumer that starts waits for transaction {id}, which has committed an offset for it and is open; {TRANSACTION_ENDS}"
        )
    }
}

fn held_by_transaction(
    partition: &Partition,
    subscription: &Subscription,
    live: &Dispatcher,
    backlog: u64,
) -> Option<Found> {
    let next = subscription.cursor.deliverable_from(live.lowest_needed()).start;
    let by_acks = || {
        let pending = subscription.cursor.pending()?;
        let ordered = pending.cumulative().filter(|(_, end)| live.lowest_needed() < *end);
        let id = ordered
            .map(|(id, _)| id)
            .or(pending.oldest().filter(|_| backlog <= pending.count()))?;
        Some(format!(
            "it waits for transaction {id}, which has acked some of it and is open; {TRANSACTION_ENDS}"
        ))
    };
    let clause =
        partition.transaction_reached_at(next).map(Why::clause_for_transaction).or_else(by_acks)?;
    Some((Cause::Transaction, clause))
}

fn too_many_holes(limit: usize) -> Found {
    let clause = format!(
        "it has its limit of {limit} holes between acked messages; it gets newer messages once some that were left out are acked"
    );
    (Cause::UnackedLimit, clause)
}

fn caught_up(subscription: &Subscription) -> Found {
    let policy_state = subscription.policy_state.as_deref();
    match policy_state.and_then(|one| Some((one.settings.filter.as_ref()?, one.counts.filtered))) {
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

/// The cause, if no message is deliverable regardless of which consumer could take it.
fn waiting(
    partition: &Partition,
    subscription: &Subscription,
    live: &Dispatcher,
    backlog: u64,
) -> Option<Found> {
    let policy_state = subscription.policy_state.as_deref();
    if let Some(letters) = policy_state.map(|one| &one.letters).filter(|letters| letters.is_full())
    {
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
    let backoffs = policy_state.map_or(0, |one| one.backoffs.messages());
    let is_paused = backoffs > 0 && live.kind().allows_cumulative_acks();
    let pending = subscription.cursor.pending().map_or(0, |pending| pending.count());
    if !is_paused && backlog > delayed + backoffs + pending + live.unacked() {
        return None;
    }
    let holder = live.consumers().max_by_key(|one| one.unacked())?;
    Some(match partition.delays.next_due_ms() {
        _ if backoffs > 0 => (
            Cause::BackOff,
            format!(
                "it waits out the back-off of {} whose delivery has failed",
                counted(backoffs, "message")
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
    let budgets = partition.gauges.budgets();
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
            let rate_limiter = allowance::rate_limiters(partition, Some(live))
                .max_by_key(|rate_limiter| rate_limiter.spent_until_ms(now.steady_ms))?;
            let budget = budgets.levels().find(|budget| {
                budget.limits.get(&rate_limiter.limit) == Some(&rate_limiter.bound)
            })?;
            (Cause::RateLimit, "is held to", (rate_limiter.limit, budget))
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
        .policy_state
        .as_deref()
        .filter(|one| one.sifted() < partition.visible_end() && live.unacked() == 0);
    match sifting.and_then(|one| Some((one.settings.filter.as_ref()?, one.sifted()))) {
        Some((filter, offset)) => (
            Cause::Filter,
            format!(
                "its filter {} is looking for a match, at offset {offset} of {}",
                quoted(filter.text()),
                partition.visible_end()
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
