//! A level's limits joined to what is counted against them, and the four levels that a partition is under.

use std::sync::Arc;

use foldhash::HashMap;

use super::{Account, Bound, Gauge, Level, Limit, Limits, Meter};
use crate::model::fair::Share;
use crate::model::{ErrorCode, Refusal};

/// It never changes. New limits make a new one, with the same account.
#[derive(Debug, Default)]
pub struct Budget {
    pub level: Level,
    pub limits: Limits,
    pub account: Arc<Account>,
    /// For the rates among its totals.
    pub meters: Vec<Meter>,
}

impl Budget {
    pub fn after(old: Option<&Arc<Self>>, level: Level, limits: &Limits) -> Arc<Self> {
        if let Some(old) = old.filter(|old| old.limits == *limits) {
            return old.clone();
        }
        let rates = limits.iter().filter(|(limit, _)| limit.is_total() && limit.is_rate());
        let meters = rates.filter_map(|(limit, bound)| {
            let mut known = old.into_iter().flat_map(|old| &old.meters);
            let same = known.find(|meter| (meter.limit, meter.bound) == (*limit, *bound));
            same.cloned().or_else(|| Meter::new(*limit, *bound))
        });
        let account = old.map_or_else(Arc::default, |old| old.account.clone());
        Arc::new(Self { level, limits: limits.clone(), account, meters: meters.collect() })
    }

    pub fn most(&self, limit: Limit) -> Option<u64> {
        self.limits.get(&limit)?.amount
    }

    /// `subject` has reached the limit: the level itself for a total, and otherwise a part of it.
    pub fn refusal(&self, limit: Limit, subject: impl std::fmt::Display) -> Refusal {
        let (code, way_out) = match limit {
            Limit::Storage => {
                (ErrorCode::QuotaExceeded, "consume backlogs, lower retention or delete topics")
            }
            Limit::Topics | Limit::Subscriptions | Limit::PartitionSubscriptions => {
                (ErrorCode::LimitExceeded, "delete some")
            }
            _ => (ErrorCode::TooManyClients, "close some"),
        };
        let message = format!(
            "{subject} is at its limit of {}{} (set on the {}); {way_out}, or {}",
            limit.format_amount(self.most(limit).unwrap_or(0)),
            if limit == Limit::Storage { " stored" } else { "" },
            self.level.kind(),
            self.level.how_to_raise(limit),
        );
        Refusal::new(code, message)
    }
}

/// Those of a topic, its namespace, its tenant and the broker. A topic without limits has none.
pub type Chain<'a> = [Option<&'a Arc<Budget>>; 4];

#[derive(Clone, Debug, Default)]
pub struct Budgets {
    levels: [Option<Arc<Budget>>; 4],
    /// A bit for each limit that some level sets.
    mask: u32,
    pub share: Share,
}

impl Budgets {
    pub fn of(chain: Chain<'_>) -> Self {
        let set = chain.iter().flatten().flat_map(|budget| budget.limits.keys());
        Self {
            mask: set.fold(0, |mask, limit| mask | limit.bit()),
            levels: chain.map(|budget| budget.cloned()),
            share: Self::share_of(chain),
        }
    }

    pub fn share_of(chain: Chain<'_>) -> Share {
        chain[2].map_or_else(Share::default, |tenant| Share {
            tenant: tenant.account.id,
            weight: tenant.most(Limit::Weight).unwrap_or(1).max(1) as u32,
        })
    }

    pub fn is(&self, chain: Chain<'_>) -> bool {
        let ours = self.levels.iter().map(|budget| budget.as_ref().map(Arc::as_ptr));
        ours.eq(chain.map(|budget| budget.map(Arc::as_ptr)))
    }

    pub fn namespace(&self) -> Option<&Arc<Account>> {
        self.levels[1].as_ref().map(|budget| &budget.account)
    }

    /// The narrowest first.
    pub fn levels(&self) -> impl Iterator<Item = &Budget> {
        self.levels.iter().flatten().map(Arc::as_ref)
    }

    #[inline]
    pub fn has(&self, limit: Limit) -> bool {
        self.mask & limit.bit() != 0
    }

    /// The policy in force, and who has set it.
    pub fn policy(&self, limit: Limit) -> Option<(Bound, &Budget)> {
        let mut levels = self.levels().filter(|_| self.has(limit));
        levels.find_map(|budget| Some((*budget.limits.get(&limit)?, budget)))
    }

    /// Refuses one more, if a policy allows no more than the `count` that `subject` has.
    pub fn check_count(
        &self,
        limit: Limit,
        count: usize,
        subject: impl FnOnce() -> String,
    ) -> Result<(), Refusal> {
        match self.policy(limit) {
            Some((Bound { amount: Some(most), .. }, budget)) if count as u64 >= most => {
                Err(budget.refusal(limit, subject()))
            }
            _ => Ok(()),
        }
    }

    /// The meters of some totals, the narrowest level's first.
    pub fn total_meters(&self, limits: [Limit; 2]) -> impl Iterator<Item = Meter> {
        let all = self.levels().flat_map(|budget| &budget.meters);
        all.filter(move |meter| limits.contains(&meter.limit)).cloned()
    }

    /// Meters for one partition's or subscription's policies. Those among `old` that still hold go on.
    pub fn own_meters(&self, limits: [Limit; 2], old: &[Meter]) -> Vec<Meter> {
        let meter = |limit| {
            let (bound, _) = self.policy(limit)?;
            let same = old.iter().find(|meter| (meter.limit, meter.bound) == (limit, bound));
            same.cloned().or_else(|| Meter::new(limit, bound))
        };
        limits.into_iter().filter_map(meter).collect()
    }

    /// How much more the tightest total allows, and whose that is.
    #[inline]
    pub fn room(&self, gauge: Gauge) -> Option<(u64, &Budget)> {
        if !self.has(gauge.limit()) {
            return None;
        }
        let rooms = self.levels().filter_map(|budget| {
            Some((budget.account.room(gauge, budget.most(gauge.limit())?), budget))
        });
        rooms.min_by_key(|(room, _)| *room)
    }
}

/// Counts one more in each of the budgets, or in none.
fn try_add_all(budgets: &[&Budget], gauge: Gauge) -> Result<(), Refusal> {
    let is_full = |budget: &&Budget| !budget.account.try_add(gauge, budget.most(gauge.limit()));
    let Some(full) = budgets.iter().position(is_full) else { return Ok(()) };
    budgets[..full].iter().for_each(|budget| budget.account.add(gauge, 0, -1));
    Err(budgets[full].refusal(gauge.limit(), &budgets[full].level))
}

/// What one partition has in use. It counts in the partition's budgets for as long as this lives.
#[derive(Debug, Default)]
pub struct Tally {
    budgets: Budgets,
    core: usize,
    counts: [i64; 6],
}

impl Tally {
    pub fn budgets(&self) -> &Budgets {
        &self.budgets
    }

    pub fn rebind(&mut self, budgets: Budgets, core: usize) {
        // The new ones first, so that no other core sees room that is not there.
        let mut next = Self { budgets, core, counts: [0; 6] };
        Gauge::ALL.into_iter().for_each(|gauge| next.add(gauge, self.counts[gauge as usize]));
        *self = next;
    }

    pub fn get(&self, gauge: Gauge) -> u64 {
        self.counts[gauge as usize].max(0) as u64
    }

    #[inline]
    pub fn add(&mut self, gauge: Gauge, change: i64) {
        if change != 0 {
            self.counts[gauge as usize] += change;
            self.budgets.levels().for_each(|budget| budget.account.add(gauge, self.core, change));
        }
    }

    pub fn set(&mut self, gauge: Gauge, count: u64) {
        self.add(gauge, count as i64 - self.counts[gauge as usize]);
    }

    pub fn try_add(&mut self, gauge: Gauge) -> Result<(), Refusal> {
        try_add_all(&self.budgets.levels().collect::<Vec<_>>(), gauge)?;
        self.counts[gauge as usize] += 1;
        Ok(())
    }
}

impl Drop for Tally {
    fn drop(&mut self) {
        Gauge::ALL.into_iter().for_each(|gauge| self.set(gauge, 0));
    }
}

/// The accounts that one connection counts in, for as long as this lives.
#[derive(Default)]
pub struct Seats(HashMap<u32, Arc<Account>>);

impl Seats {
    pub fn has(&self, account: &Account) -> bool {
        self.0.contains_key(&account.id)
    }

    pub fn take(&mut self, chain: Chain<'_>) -> Result<(), Refusal> {
        let new = chain.into_iter().flatten().filter(|budget| !self.has(&budget.account));
        let new: Vec<_> = new.map(Arc::as_ref).collect();
        try_add_all(&new, Gauge::Connections)?;
        self.0.extend(new.iter().map(|budget| (budget.account.id, budget.account.clone())));
        Ok(())
    }

    /// For a connection that was there before the limit.
    pub fn keep(&mut self, chain: Chain<'_>) {
        for Budget { account, .. } in chain.into_iter().flatten().map(Arc::as_ref) {
            if self.0.insert(account.id, account.clone()).is_none() {
                account.add(Gauge::Connections, 0, 1);
            }
        }
    }
}

impl Drop for Seats {
    fn drop(&mut self) {
        self.0.values().for_each(|account| account.add(Gauge::Connections, 0, -1));
    }
}
