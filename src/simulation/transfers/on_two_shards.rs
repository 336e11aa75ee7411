//! The transfers on one broker's two shards, through crashes, I/O errors, full disks and moves.

use std::collections::BTreeSet;

use super::network::{Mailbox, Shards};
use super::{ACCOUNTS, COORDINATOR, ORDERS, PARTITIONS, Transfers};
use crate::routing::{Binding, Destination, Kind, Rule, Table, Unroutable};
use crate::server::shard::LocalShard;
use crate::simulation::script::{FaultRates, NOTHING};
use crate::simulation::world::World;
use crate::types::policy::Rules;
use crate::types::{Now, PartitionId};

const ROUTER: PartitionId = PartitionId(900_004);

impl Shards for World {
    fn find(&mut self, partition: PartitionId) -> Option<u64> {
        self.introduce(partition);
        Some(self.shards[self.shard_of(partition)?].incarnation)
    }

    fn serving(&mut self) -> Vec<(&mut LocalShard, Now)> {
        self.shards.iter_mut().map(|shard| (shard, self.now)).collect()
    }

    fn mailbox(&mut self) -> &mut Mailbox {
        &mut self.mailbox
    }
}

/// Returns the kinds of event that have happened.
pub fn history(mut world: World) -> BTreeSet<&'static str> {
    let mut random = world.random.fork();
    for (id, shard) in [(COORDINATOR, random.usize(..2)), (ACCOUNTS[0], 0), (ACCOUNTS[1], 1)] {
        world.plain.insert(id, (shard, Rules::default()));
    }
    world
        .plain
        .insert(ORDERS, (random.usize(..2), Rules { retention: NOTHING, ..Rules::default() }));
    world.plain.insert(ROUTER, (random.usize(..2), Rules { routes: true, ..Rules::default() }));
    let to =
        Destination { topic: ACCOUNTS[1].to_string().parse().unwrap(), author: Default::default() };
    let bindings = vec![Binding { rule: Rule::default(), to }];
    world.directory.table =
        Some(Table::new(Kind::Fanout, &Unroutable::Drop, Default::default(), bindings).into());

    let (mut transfers, fault_rates) =
        (Transfers::new(random.fork(), Some(ROUTER)), FaultRates::pick(&mut random));
    for _ in 0..600 {
        transfers.tick(&mut world);
        world.pass_time(if random.u8(..100) == 0 { 500 } else { 5 });
        (0..[2, 6, 30][random.usize(..3)]).for_each(|_| _ = world.step(None));
        if random.u8(..3) == 0 {
            world.suffer(fault_rates);
        }
        if random.u8(..100) == 0 {
            world.begin_move(PARTITIONS[random.usize(..PARTITIONS.len())]);
        }
    }
    world.calm_down();
    transfers.finish(&mut world, |world| {
        world.pass_time(10);
        world.flush();
    })
}
