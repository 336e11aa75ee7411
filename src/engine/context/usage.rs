//! A shard's usage counters for each partition and each namespace. No decision depends on the
//! counters, and they are not stored.

use std::cell::{Cell, RefCell};
use std::ops::AddAssign;
use std::rc::Rc;
use std::sync::{Arc, Weak};

use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use super::activity::{ActivityStats, LastUse, RateMeter};
use crate::quota::Account;
use crate::types::Now;
use crate::types::histogram::Histogram;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Traffic {
    pub messages_in: u64,
    pub bytes_in: u64,
    pub messages_out: u64,
    pub bytes_out: u64,
}

impl AddAssign<&Self> for Traffic {
    #[inline]
    fn add_assign(&mut self, other: &Self) {
        self.messages_in += other.messages_in;
        self.bytes_in += other.bytes_in;
        self.messages_out += other.messages_out;
        self.bytes_out += other.bytes_out;
    }
}

/// Why a subscription will never receive a message that it had not yet consumed.
#[derive(Clone, Copy)]
pub enum Unread {
    Ttl,
    BacklogQuota,
    QueuePolicy,
    /// The message was deleted by retention, or dropped from a non-persistent topic's memory.
    Gone,
    Unroutable,
}

impl Unread {
    pub const NAMES: [&str; 5] = ["ttl", "backlog_quota", "queue_policy", "gone", "unroutable"];
}

/// A namespace's counters. They outlive the namespace's topics, so that no counter ever decreases.
#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    pub traffic: Traffic,
    /// The time from when the shard accepts each batch until the batch is durable.
    pub publish_latency: Histogram,
    /// The number of messages lost unread, indexed by [`Unread`].
    pub unread: [u64; Unread::NAMES.len()],
    pub dead_lettered: u64,
    pub filtered: u64,
    pub quota_refusals: u64,
    pub dispatch_waits: u64,
}

impl AddAssign<&Self> for Usage {
    fn add_assign(&mut self, other: &Self) {
        self.traffic += &other.traffic;
        self.publish_latency += &other.publish_latency;
        self.unread.iter_mut().zip(other.unread).for_each(|(own, more)| *own += more);
        self.dead_lettered += other.dead_lettered;
        self.filtered += other.filtered;
        self.quota_refusals += other.quota_refusals;
        self.dispatch_waits += other.dispatch_waits;
    }
}

/// A partition's own counters, and a reference to its namespace's counters.
#[derive(Default)]
pub struct Counts {
    pub traffic: Cell<Traffic>,
    pub last_use: LastUse,
    meter_in: Cell<RateMeter>,
    meter_out: Cell<RateMeter>,
    pub namespace: Option<Rc<RefCell<Usage>>>,
}

impl Counts {
    #[inline]
    pub fn note(&self, change: impl FnOnce(&mut Usage)) {
        self.namespace
            .iter()
            .zip([change])
            .for_each(|(usage, change)| change(&mut usage.borrow_mut()));
    }

    #[inline]
    pub fn add_traffic(&self, more: Traffic, now: Now) {
        let (meter, amount) = match more.messages_in {
            0 => (&self.meter_out, (more.messages_out, more.bytes_out)),
            _ => (&self.meter_in, (more.messages_in, more.bytes_in)),
        };
        meter.update(|meter| meter.plus(amount, now.steady_ms));
        self.last_use.note(now);
        self.traffic.update(|mut own| {
            own += &more;
            own
        });
        self.note(|usage| usage.traffic += &more);
    }

    pub fn activity(&self, is_in_use: bool, now: Now) -> ActivityStats {
        let Traffic { messages_out, bytes_out, .. } = self.traffic.get();
        ActivityStats {
            rate_in: self.meter_in.get().rate(now.steady_ms),
            rate_out: self.meter_out.get().rate(now.steady_ms),
            messages_out,
            bytes_out,
            unused_ms: self.last_use.unused_ms(is_in_use, now),
            ..ActivityStats::default()
        }
    }

    pub fn add_unread(&self, why: Unread, messages: u64) {
        self.note(|usage| usage.unread[why as usize] += messages);
    }
}

/// The usage of each namespace, keyed by the id of the namespace's account.
#[derive(Default)]
pub struct Usages(HashMap<u32, (Weak<Account>, Rc<RefCell<Usage>>)>);

impl Usages {
    pub fn of(&mut self, account: &Arc<Account>) -> Rc<RefCell<Usage>> {
        if self.0.len() == self.0.capacity() && !self.0.contains_key(&account.id) {
            self.0.retain(|_, (known, _)| known.strong_count() > 0);
        }
        self.0
            .entry(account.id)
            .or_insert_with(|| (Arc::downgrade(account), Rc::default()))
            .1
            .clone()
    }

    pub fn all(&self) -> Vec<(u32, Usage)> {
        self.0.iter().map(|(id, (_, usage))| (*id, *usage.borrow())).collect()
    }
}
