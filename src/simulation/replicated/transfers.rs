//! The transfers on a replicated shard, which holds the coordinator and all its participants.

use std::collections::BTreeSet;

use super::cluster::Cluster;
use crate::server::shard::LocalShard;
use crate::simulation::check_transfers;
use crate::simulation::transfers::Transfers;
use crate::simulation::transfers::network::{Mailbox, Shards};
use crate::types::{Now, PartitionId};

impl Shards for Cluster {
    /// A deposed leader is as likely to be chosen as its successor.
    fn find(&mut self, _: PartitionId) -> Option<u64> {
        let leaders = self.serving().into_iter().filter(|(shard, _)| !shard.is_handing_over());
        let leaders = Vec::from_iter(leaders.map(|(shard, _)| shard.incarnation));
        self.random.choice(leaders)
    }

    fn serving(&mut self) -> Vec<(&mut LocalShard, Now)> {
        let all = self.machines.values_mut().filter_map(|machine| {
            let now = machine.clock(self.now_ms);
            machine.running.as_ref()?.serving.as_ref().inspect(|_| machine.wake())?;
            Some((machine.running.as_mut()?.serving.as_mut()?, now))
        });
        all.collect()
    }

    fn mailbox(&mut self) -> &mut Mailbox {
        self.clients.mailbox.get_or_insert_default()
    }
}

fn history(seed: u64) -> BTreeSet<&'static str> {
    let mut cluster = Cluster::new(seed, if seed.is_multiple_of(3) { 5 } else { 3 }, None);
    cluster.clients.mailbox = Some(Mailbox::default());
    cluster.run_for(1500);
    let mut transfers = Transfers::new(cluster.random.fork(), None);
    for _ in 0..1000 {
        transfers.tick(&mut cluster);
        match cluster.random.u8(..100) {
            0 => cluster.inject_fault(),
            1 | 2 => cluster.heal(),
            _ => {}
        }
        cluster.run_for(8);
    }
    cluster.heal();
    cluster.network.faults_per_mille = 0;
    transfers.finish(&mut cluster, |cluster| cluster.run_for(8))
}

#[test]
fn no_reader_sees_a_torn_lost_or_aborted_transfer_through_failovers() {
    check_transfers(history);
}
