//! Budgets over a whole cluster. Each broker tells the others what it uses and spends, and they count that as their
//! own. A rate that is overdrawn meanwhile is paid back, and a total can be passed by what one report's time adds.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Question;
use crate::catalog::Snapshot;
use crate::control::Admin;
use crate::model::limits::{Account, Budget, Gauge, Level, Limit};
use crate::model::lock;
use crate::model::roster::Roster;
use crate::runtime::clock;

const EVERY_MS: u64 = 100;
/// Every so many reports one has all that is in use, whether it is limited or not and has changed or not.
const WHOLE_EVERY: u64 = 20;

type Gauges = [u64; Gauge::ALL.len()];

#[derive(Serialize, Deserialize)]
pub struct Report {
    member: u32,
    is_whole: bool,
    used: Vec<(Level, Gauges)>,
    spent: Vec<(Level, Limit, u64)>,
}

/// Another broker's part of an account, for as long as this lives.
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
pub struct Ledger(Mutex<HashMap<u32, HashMap<Level, Part>>>);

impl Ledger {
    pub fn take(&self, report: Report, catalog: &Snapshot) {
        let mut all = lock(&self.0);
        let parts = all.entry(report.member).or_default();
        // Each goes before its successor is counted, so that nobody is refused for the two together.
        let mut stale = if report.is_whole { std::mem::take(parts) } else { HashMap::new() };
        for (level, gauges) in report.used {
            drop((stale.remove(&level), parts.remove(&level)));
            if let Some(budget) = catalog.budget_at(&level) {
                parts.entry(level).or_insert(Part(budget.account.clone(), gauges)).count(1);
            }
        }
        for (level, limit, amount) in report.spent {
            let meters = catalog.budget_at(&level).into_iter().flat_map(|budget| &budget.meters);
            meters.filter(|meter| meter.limit == limit).for_each(|meter| {
                meter.charge(amount, clock::steady_ms().saturating_sub(EVERY_MS))
            });
        }
    }

    pub fn forget_strangers(&self, roster: &Roster) {
        lock(&self.0).retain(|member, _| roster.members.contains_key(member));
    }
}

fn gauges(budget: &Budget) -> Gauges {
    Gauge::ALL.map(|gauge| budget.account.used_here(gauge))
}

pub(super) async fn report(admin: &Admin) -> Infallible {
    let (mut all, mut revision, mut told) =
        (Vec::<Arc<Budget>>::new(), 0, HashMap::<Level, Gauges>::new());
    let mut limited = Vec::new();
    for round in 0u64.. {
        tokio::time::sleep(Duration::from_millis(EVERY_MS)).await;
        let (latest, catalog) = (admin.catalog.revision(), admin.catalog.snapshot());
        if std::mem::replace(&mut revision, latest) != latest {
            all = catalog.budgets().cloned().collect();
            limited = all
                .iter()
                .filter(|budget| budget.limits.keys().any(|limit| limit.is_total()))
                .cloned()
                .collect();
        }

        let (roster, is_whole) = (catalog.roster().unwrap_or_default(), round % WHOLE_EVERY == 0);
        let mut report =
            Report { member: roster.me, is_whole, used: Vec::new(), spent: Vec::new() };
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
                .meters
                .iter()
                .map(|meter| (meter.limit, meter.take_untold()))
                .filter(|(_, amount)| *amount > 0);
            report.spent.extend(spent.map(|(limit, amount)| (budget.level.clone(), limit, amount)));
        }

        if is_whole || !report.used.is_empty() || !report.spent.is_empty() {
            let question = Arc::new(Question::Spent(report));
            for other in roster.others() {
                let (admin, other, question) = (admin.clone(), other.clone(), question.clone());
                // The next whole one makes up for one that is lost.
                tokio::spawn(async move { _ = admin.ask::<()>(&other, &question).await });
            }
        }
    }
    unreachable!("the rounds do not run out")
}
