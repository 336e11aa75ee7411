//! Transactions that move amounts between two accounts, for both simulations. No reader may see a transfer that is
//! torn, aborted or repeated, none that was committed may be lost, and each order is carried out exactly once.

mod applications;
mod ledger;
pub mod network;
pub mod on_two_shards;

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::task::{Context, Waker};

use fastrand::Rng;
use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;

use crate::types::{PartitionId, SubscriptionType};
use applications::{Bank, ORDER_COUNT};
use network::{Calls, Network, Shards};

const COORDINATOR: PartitionId = PartitionId(900_000);
const ORDERS: PartitionId = PartitionId(900_001);
const ACCOUNTS: [PartitionId; 2] = [PartitionId(900_002), PartitionId(900_003)];
pub const PARTITIONS: [PartitionId; 4] = [COORDINATOR, ORDERS, ACCOUNTS[0], ACCOUNTS[1]];

type Task = LocalBoxFuture<'static, ()>;

/// The applications, which a simulation runs tick by tick between its faults.
pub struct Transfers {
    bank: Bank,
    calls: Calls,
    tasks: Vec<Task>,
    spawned: Rc<RefCell<Vec<Task>>>,
}

impl Transfers {
    pub fn new(mut random: Rng, router: Option<PartitionId>) -> Self {
        let kinds =
            [SubscriptionType::Shared, SubscriptionType::KeyShared, SubscriptionType::Failover];
        let (kind, network, spawned) =
            (kinds[random.usize(..3)], Network::default(), Rc::<RefCell<Vec<Task>>>::default());
        let random = Rc::new(RefCell::new(random));
        let bank =
            Bank { network, ledger: Rc::default(), random, router, kind, is_calm: Rc::default() };
        let spawn = || {
            let spawned = spawned.clone();
            move |task| spawned.borrow_mut().push(task)
        };
        let mut tasks = vec![bank.clone().place_orders().boxed_local()];
        for (account, raises_epoch) in ACCOUNTS.into_iter().zip([false, true]) {
            tasks.push(bank.clone().watch(account).boxed_local());
            tasks.push(bank.clone().carry_out_orders(spawn()).boxed_local());
            tasks.push(bank.clone().transfer_as_producer(raises_epoch, spawn()).boxed_local());
        }
        Self { bank, calls: Calls::default(), tasks, spawned }
    }

    pub fn tick(&mut self, shards: &mut dyn Shards) {
        let cx = &mut Context::from_waker(Waker::noop());
        self.tasks.retain_mut(|task| task.poll_unpin(cx).is_pending());
        self.tasks.append(&mut self.spawned.borrow_mut());
        self.calls.carry(&self.bank.network, shards, &mut self.bank.random.borrow_mut());
        self.bank.network.carry(shards);
    }

    /// Call once the faults have ended. Lets the applications finish, checks the accounts, and returns the kinds of
    /// event that have happened. `run` gives the shards a few milliseconds.
    pub fn finish<S: Shards>(
        mut self,
        shards: &mut S,
        mut run: impl FnMut(&mut S),
    ) -> BTreeSet<&'static str> {
        self.bank.is_calm.set(true);
        let bank = self.bank.clone();
        let audit = async move {
            let mut accounts = BTreeMap::new();
            for account in ACCOUNTS {
                accounts.insert(account, bank.audit(account).await);
            }
            assert!(
                bank.ledger.borrow().check_accounts(&accounts, ORDER_COUNT) > ORDER_COUNT as usize
            );
        };
        for next in [Some(audit.boxed_local()), None] {
            let by_tick = self.bank.network.tick() + 20_000;
            while !self.tasks.is_empty() {
                assert!(self.bank.network.tick() < by_tick, "a transaction or a request hangs");
                self.tick(shards);
                run(shards);
            }
            self.tasks.extend(next);
        }
        self.bank.ledger.take().events
    }
}
