//! Dividing a core's work and memory between tenants, by weight.

use std::collections::VecDeque;

pub const MAX_WEIGHT: u64 = 1000;
/// For so long after two tenants have both had work, a core keeps its queues short.
const RIVALRY_MS: u64 = 10_000;
/// Lanes that keep their memory while nothing waits.
const IDLE_LANES: usize = 4;

/// Whose work or memory something is. The default is the broker's own, or nobody's yet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Share {
    pub tenant: u32,
    pub weight: u32,
}

impl Default for Share {
    fn default() -> Self {
        Self { tenant: 0, weight: 1 }
    }
}

/// How some memory stands.
#[derive(Clone, Copy)]
pub struct Pool {
    pub max_bytes: usize,
    pub used_bytes: usize,
    /// Of the tenants that hold any of it, without the one that asks.
    pub others_weight: u64,
}

impl Pool {
    /// How much more a tenant may take. It leaves an eighth of what the others have left, since what it
    /// holds cannot be taken back when one more tenant comes.
    pub fn room(self, share: Share, own_bytes: usize) -> usize {
        let left_bytes = self.max_bytes.saturating_sub(self.used_bytes.saturating_sub(own_bytes));
        let weight = u64::from(share.weight);
        let fair_bytes = (self.max_bytes as u64 * weight / (weight + self.others_weight)) as usize;
        (left_bytes - left_bytes / 8).min(fair_bytes.max(1)).saturating_sub(own_bytes)
    }
}

struct Lane<T> {
    share: Share,
    /// The cost of its work so far, over its weight.
    served: u64,
    items: VecDeque<T>,
}

/// A queue for each tenant. The one that has been served least for its weight goes first, and a tenant
/// saves nothing up while it has no work.
pub struct FairQueue<T> {
    lanes: Vec<Lane<T>>,
    /// How far the lane that went last had been served.
    clock: u64,
    len: usize,
}

impl<T> Default for FairQueue<T> {
    fn default() -> Self {
        Self { lanes: Vec::new(), clock: 0, len: 0 }
    }
}

impl<T> FairQueue<T> {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    fn lane_for_one_more(&mut self, share: Share) -> &mut VecDeque<T> {
        if self.len == 0 {
            self.lanes.truncate(IDLE_LANES);
            self.lanes.iter_mut().for_each(|lane| lane.served = 0);
            self.clock = 0;
        }
        self.len += 1;
        let clock = self.clock;
        let own = self.lanes.iter().position(|lane| lane.share.tenant == share.tenant);
        let unused =
            || self.lanes.iter().position(|lane| lane.items.is_empty() && lane.served <= clock);
        let at = own.or_else(unused).unwrap_or_else(|| {
            self.lanes.push(Lane { share, served: clock, items: VecDeque::new() });
            self.lanes.len() - 1
        });
        let lane = &mut self.lanes[at];
        (lane.share, lane.served) = (share, lane.served.max(clock));
        &mut lane.items
    }

    pub fn push_back(&mut self, share: Share, item: T) {
        self.lane_for_one_more(share).push_back(item);
    }

    /// Ahead of the tenant's other items only.
    pub fn push_front(&mut self, share: Share, item: T) {
        self.lane_for_one_more(share).push_front(item);
    }

    /// Follow it with [`FairQueue::charge`].
    pub fn pop(&mut self) -> Option<(Share, T)> {
        self.pop_if(|_, _| true)
    }

    /// The same, among the tenants whose first item can go.
    pub fn pop_if(&mut self, can_go: impl Fn(Share, &T) -> bool) -> Option<(Share, T)> {
        let ready =
            |lane: &&mut Lane<T>| lane.items.front().is_some_and(|it| can_go(lane.share, it));
        let lane = self.lanes.iter_mut().filter(ready).min_by_key(|lane| lane.served)?;
        let popped = (lane.share, lane.items.pop_front()?);
        let waiting = self
            .lanes
            .iter()
            .filter(|lane| !lane.items.is_empty() || lane.share.tenant == popped.0.tenant);
        self.clock = waiting.map(|lane| lane.served).min().unwrap_or(0).max(self.clock);
        self.len -= 1;
        Some(popped)
    }

    pub fn charge(&mut self, share: Share, cost: usize) {
        if let Some(lane) = self.lanes.iter_mut().find(|lane| lane.share.tenant == share.tenant) {
            lane.served += cost as u64 * MAX_WEIGHT / u64::from(share.weight);
        }
    }
}

/// Tells whether more than one tenant has had work lately.
#[derive(Clone, Copy, Debug, Default)]
pub struct Rivalry {
    /// The last tenant with work, and when.
    last: Option<(u32, u64)>,
    until_ms: u64,
}

impl Rivalry {
    #[inline]
    pub fn note(&mut self, share: Share, now_ms: u64) {
        self.merge(Self { last: Some((share.tenant, now_ms)), until_ms: 0 });
    }

    #[inline]
    pub fn merge(&mut self, other: Self) {
        self.until_ms = self.until_ms.max(other.until_ms);
        if let (Some(ours), Some(theirs)) = (self.last, other.last)
            && ours.0 != theirs.0
        {
            self.until_ms = self.until_ms.max(ours.1.min(theirs.1) + RIVALRY_MS);
        }
        self.last = self.last.into_iter().chain(other.last).max_by_key(|(_, at_ms)| *at_ms);
    }

    pub fn is_on(self, now_ms: u64) -> bool {
        now_ms < self.until_ms
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIGHT: Share = Share { tenant: 1, weight: 1 };
    const HEAVY: Share = Share { tenant: 2, weight: 3 };

    fn serve(queue: &mut FairQueue<()>, turns: usize) -> usize {
        let turn = |_: &usize| {
            let (share, ()) = queue.pop().unwrap();
            queue.charge(share, 100);
            queue.push_back(share, ());
            share == HEAVY
        };
        (0..turns).filter(turn).count()
    }

    #[test]
    fn turns_follow_weights_and_not_the_number_of_items() {
        let mut queue = FairQueue::default();
        (0..500).for_each(|_| queue.push_back(LIGHT, ()));
        queue.push_back(HEAVY, ());
        assert!((299..=301).contains(&serve(&mut queue, 400)));
    }

    #[test]
    fn a_latecomer_goes_next_and_has_saved_nothing_up() {
        let mut queue = FairQueue::default();
        (0..500).for_each(|_| queue.push_back(LIGHT, ()));
        serve(&mut queue, 10_000);
        queue.push_back(HEAVY, ());
        assert_eq!(serve(&mut queue, 1), 1);
        assert!(serve(&mut queue, 400) <= 305);
    }

    #[test]
    fn a_tenant_that_has_taken_all_it_may_leaves_memory_for_the_next() {
        let empty = Pool { max_bytes: 8000, used_bytes: 0, others_weight: 0 };
        assert_eq!(empty.room(HEAVY, 0), 7000);
        assert_eq!(Pool { used_bytes: 7000, ..empty }.room(HEAVY, 7000), 0);
        assert_eq!(Pool { used_bytes: 7000, others_weight: 3, ..empty }.room(LIGHT, 0), 875);
        assert_eq!(Pool { used_bytes: 1, others_weight: 3, ..empty }.room(LIGHT, 0), 2000);
    }

    #[test]
    fn rivalry_needs_two_tenants_and_fades() {
        let mut rivalry = Rivalry::default();
        rivalry.note(LIGHT, 5);
        rivalry.note(LIGHT, 6);
        assert!(!rivalry.is_on(6));
        rivalry.note(HEAVY, 7);
        rivalry.note(HEAVY, 9000);
        assert!(rivalry.is_on(9000) && !rivalry.is_on(6 + RIVALRY_MS));
    }
}
