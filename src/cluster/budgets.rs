//! Cluster-wide quotas and rate limits. Each broker reports its usage to the others, which count it
//! as their own. A rate that is overdrawn between reports is paid back later, and a total can be
//! exceeded by what is added in one report interval.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::{Arc, Mutex};

use super::{PeerRequest, Peers};
use crate::catalog::Snapshot;
use crate::catalog::members::OwnerTable;
use crate::quota::{Account, Budget, Gauge, Level, Limit};
use crate::runtime::clock;
use crate::types::lock;

const EVERY_MS: u64 = 100;
/// One report in this many is a full report, which also has unlimited and unchanged usage.
const WHOLE_EVERY: u64 = 20;

type Gauges = [u64; Gauge::ALL.len()];

/// What one broker has used of the limits that span brokers.
pub struct UsageReport {
    pub member: u32,
    /// Whether `used` has every level. Otherwise it has the levels that have changed.
    pub is_whole: bool,
    pub used: Vec<(Level, Gauges)>,
    pub spent: Vec<(Level, Limit, u64)>,
}

/// Another broker's share of an account's usage, which is counted until this value is dropped.
struct Part(Arc<Account>, Gauges);

impl Part {
    fn count(&self, sign: i64) {
        Gauge::ALL
            .into_iter()
            .zip(self.1)
            .for_each(|(gauge, used)| self.0.add_elsewhere(gauge, sign * used as i64));
    }
}

impl Drop for Part {
    fn drop(&mut self) {
        self.count(-1);
    }
}

/// What each other member has reported.
#[derive(Default)]
pub struct PeerUsage(Mutex<HashMap<u32, HashMap<Level, Part>>>);

impl PeerUsage {
    pub fn take(&self, report: UsageReport, catalog: &Snapshot) {
        let mut all = lock(&self.0);
        let parts = all.entry(report.member).or_default();
        // Old usage is removed before new usage is counted, so that no client is refused because of
        // their sum.
        let mut stale = if report.is_whole { std::mem::take(parts) } else { HashMap::new() };
        for (level, gauges) in report.used {
            drop((stale.remove(&level), parts.remove(&level)));
            if let Some(budget) = catalog.budget_at(&level) {
                parts.entry(level).or_insert(Part(budget.account.clone(), gauges)).count(1);
            }
        }
        for (level, limit, amount) in report.spent {
            let rate_limiters =
                catalog.budget_at(&level).into_iter().flat_map(|budget| &budget.rate_limiters);
            rate_limiters.filter(|rate_limiter| rate_limiter.limit == limit).for_each(
                |rate_limiter| {
                    rate_limiter.charge(amount, clock::steady_ms().saturating_sub(EVERY_MS))
                },
            );
        }
    }

    pub fn forget_strangers(&self, owner_table: &OwnerTable) {
        lock(&self.0).retain(|member, _| owner_table.members.contains_key(member));
    }
}

fn gauges(budget: &Budget) -> Gauges {
    Gauge::ALL.map(|gauge| budget.account.used_here(gauge))
}

pub async fn report(peers: &Arc<Peers>) -> Infallible {
    let (mut all, mut revision, mut told) =
        (Vec::<Arc<Budget>>::new(), 0, HashMap::<Level, Gauges>::new());
    let mut limited = Vec::new();
    for round in 0u64.. {
        super::next_beat(EVERY_MS).await;
        let (latest, catalog) = (peers.catalog.revision(), peers.catalog.snapshot());
        if std::mem::replace(&mut revision, latest) != latest {
            all = catalog.budgets().cloned().collect();
            limited = all
                .iter()
                .filter(|budget| budget.limits.keys().any(|limit| limit.is_total()))
                .cloned()
                .collect();
        }

        let owner_table = catalog.owner_table().unwrap_or_default();
        let is_whole = round % WHOLE_EVERY == 0;
        let mut report =
            UsageReport { member: owner_table.me, is_whole, used: Vec::new(), spent: Vec::new() };
        if is_whole {
            told.clear();
        }
        for budget in if is_whole { &all } else { &limited } {
            let used = gauges(budget);
            if told.get(&budget.level).copied().unwrap_or_default() != used {
                told.insert(budget.level.clone(), used);
                report.used.push((budget.level.clone(), used));
            }
            let spent = budget
                .rate_limiters
                .iter()
                .map(|rate_limiter| (rate_limiter.limit, rate_limiter.take_unreported()))
                .filter(|(_, amount)| *amount > 0);
            report.spent.extend(spent.map(|(limit, amount)| (budget.level.clone(), limit, amount)));
        }

        if is_whole || !report.used.is_empty() || !report.spent.is_empty() {
            let peer_request = Arc::new(PeerRequest::Spent(report));
            for other in owner_table.others() {
                let (peers, other, peer_request) =
                    (peers.clone(), other.clone(), peer_request.clone());
                // The next full report makes up for a lost report.
                tokio::spawn(async move { _ = peers.ask::<()>(&other, &peer_request).await });
            }
        }
    }
    unreachable!("the rounds do not run out")
}
