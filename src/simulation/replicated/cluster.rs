//! The simulated cluster: it passes time, carries messages, and does what each broker's controller does.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use fastrand::Rng;

use super::clients::Clients;
use super::machine::Machine;
use super::network::{Network, Packet};
use crate::catalog::topology::{MemberRecord, Topology};
use crate::cluster::replicated::goal::Goal;
use crate::cluster::replicated::observation::Observation;
use crate::cluster::replicated::{handover, planner};
use crate::engine::BrokerOptions;
use crate::log::LogOptions;
use crate::raft::{FollowerState, Sabotage};
use crate::simulation::world::pick_options;
use crate::types::ShardId;
use crate::types::policy::Retention;

pub const SHARD: ShardId = ShardId(0);
/// How often the controllers look.
const CONTROL_MS: u64 = 150;

pub struct Cluster {
    pub random: Rng,
    /// The true time, which no broker knows.
    pub now_ms: u64,
    options: (LogOptions, BrokerOptions),
    sabotage: Option<Sabotage>,
    pub machines: BTreeMap<u32, Machine>,
    pub network: Network,
    pub clients: Clients,
    /// The latest plan.
    pub topology: Rc<Topology>,
    /// The statuses that the controllers last got.
    pub seen: Observation,
    /// Whether the leader stays where it is, and is not moved back to the preferred replica.
    pub keeps_leader: bool,
    control_at_ms: u64,
    /// The kinds of event that have happened.
    pub events: BTreeSet<&'static str>,
}

impl Cluster {
    pub fn new(seed: u64, brokers: u32, sabotage: Option<Sabotage>) -> Self {
        let mut random = Rng::with_seed(seed);
        let (options, mut clients) = (pick_options(&mut random), Clients::default());
        let most = random.bool().then_some(0);
        clients.topic.rules.retention = Retention { time_ms: most, size_bytes: most };
        let replicas = if random.bool() { brokers } else { 3 };
        let topology = Topology { replicas, founders: brokers, ..Topology::default() }.into();
        let (machines, network, seen, events) = Default::default();
        let mut cluster = Self {
            random,
            now_ms: 0,
            options,
            sabotage,
            machines,
            network,
            clients,
            topology,
            seen,
            keeps_leader: false,
            control_at_ms: 0,
            events,
        };
        (0..brokers).for_each(|_| cluster.add_machine());
        cluster
    }

    pub fn add_machine(&mut self) {
        let topology = Rc::make_mut(&mut self.topology);
        topology.last_member += 1;
        let number = topology.last_member;
        topology.members.insert(number, MemberRecord::default());
        self.machines
            .insert(number, Machine::new(number, self.options, self.sabotage, &mut self.random));
    }

    /// Passes time, from one event to the next.
    pub fn run_for(&mut self, time_ms: u64) {
        let until_ms = self.now_ms + time_ms;
        while self.now_ms < until_ms {
            let of_machines = self.machines.values().filter_map(|one| one.deadline_ms(self.now_ms));
            let next_ms = of_machines
                .chain(self.network.deadline_ms())
                .fold(until_ms.min(self.control_at_ms), u64::min);
            self.now_ms = next_ms.max(self.now_ms + 1);
            if self.control_at_ms <= self.now_ms {
                self.control_at_ms = self.now_ms + CONTROL_MS;
                self.control();
            }
            self.deliver();
            self.run_machines();
        }
    }

    fn deliver(&mut self) {
        while let Some((from, to, packet)) = self.network.receive(self.now_ms) {
            let machine = self.machines.get_mut(&to).filter(|one| one.is_up);
            machine.iter().for_each(|one| one.wake());
            match (
                packet,
                machine.and_then(|one| one.running.as_mut()).map(|one| &mut one.shard.replica),
            ) {
                (Packet::Reset, Some(replica)) => replica.handle_disconnect(from),
                (Packet::Message(message), Some(replica)) if replica.id() == message.to() => {
                    replica.handle_message(message)
                }
                (Packet::Message(request), _) if request.is_request() => {
                    self.network.push(
                        self.now_ms + 1,
                        to,
                        from,
                        Packet::Message(request.refusal("it is not running")),
                    );
                }
                _ => {}
            }
        }
    }

    fn run_machines(&mut self) {
        let Self { machines, network, clients, random, now_ms, .. } = self;
        for machine in machines
            .values_mut()
            .filter(|one| one.deadline_ms(*now_ms).is_some_and(|at_ms| at_ms <= *now_ms))
        {
            machine.poll(*now_ms, clients, random);
            machine.run_disk(*now_ms, clients, random);
            while let Some(message) =
                machine.running.as_mut().and_then(|one| one.shard.replica.poll_message())
            {
                if message.is_acceptance() {
                    machine.promised_term = machine.promised_term.max(message.connection);
                }
                network.send(machine.number, message, *now_ms, random);
            }
        }
        let has_lease = |one: &&Machine| {
            let lead = one.running.as_ref().and_then(|running| running.serving.as_ref()?.lead);
            lead.is_some_and(|lead| one.clock(*now_ms).steady_ms < lead.lease_until_ms)
        };
        assert!(machines.values().filter(has_lease).count() <= 1, "two brokers hold the lease");
    }

    /// Acts on the statuses of the last round, some of which stay for longer, as after a lost connection.
    fn control(&mut self) {
        let Self { machines, topology, seen, random, events, now_ms, .. } = self;
        if random.bool() {
            planner::plan(Rc::make_mut(topology), &[SHARD], seen, &BTreeSet::new());
        }
        machines.retain(|number, _| topology.members.contains_key(number));
        for machine in
            machines.values_mut().filter(|one| one.is_up && one.paused_until_ms <= *now_ms)
        {
            if random.bool() {
                machine.topology = topology.clone();
            }
            let (own, number) = (machine.topology.clone(), machine.number);
            match Goal::of(
                SHARD,
                own.groups.get(&SHARD).and_then(|one| one.planned_on(number)),
                machine.started,
                &own,
                seen,
            ) {
                Goal::Keep => machine.open(),
                Goal::Create(id) => {
                    events.extend(
                        (!own.groups[&SHARD].founders.contains(&id)).then_some("a new replica"),
                    );
                    machine.prepare(Some(id), random);
                    machine.open();
                }
                Goal::Remove if machine.running.is_some() || machine.is_lost => {
                    events.insert("a removed replica");
                    machine.prepare(None, random);
                }
                Goal::Remove => {}
                Goal::Inherit(_) => unreachable!("the catalog is not simulated"),
            }
            let is_steady = |_| !self.keeps_leader;
            if let Some(to) = handover::successor(number, SHARD, &own, seen, is_steady) {
                events.insert("a handover");
                machine.hand_over(to, *now_ms);
            }
            if machine.running.as_ref().is_none_or(|one| one.serving.is_none()) {
                self.clients.handle_departure(number);
            }
            if random.u8(..4) > 0 {
                seen.0.insert(number, machine.status(*now_ms).into());
            }
        }
        seen.0
            .retain(|number, _| machines.get(number).is_some_and(|one| one.is_up) || random.bool());
        if seen.leader(SHARD).is_some_and(|(_, report)| {
            report.followers.iter().any(|one| one.state == FollowerState::Rebuilding)
        }) {
            events.insert("a snapshot");
        }
    }

    /// Lets the clients of every leader act. With `reads`, a reader also goes through the whole partition.
    pub fn run_clients(&mut self, ack_percent: u8, reads: bool) {
        for machine in self.machines.values_mut() {
            let now = machine.clock(self.now_ms);
            if let Some(shard) = machine
                .running
                .as_mut()
                .and_then(|one| one.serving.as_mut())
                .filter(|shard| !shard.is_handing_over())
            {
                self.clients.act(machine.number, shard, ack_percent, now, &mut self.random);
                if reads {
                    self.clients.read_all(machine.number, shard, now);
                }
                machine.wake();
            }
        }
    }

    /// Whether the group has just its planned replicas, and each has every entry.
    pub fn is_healthy(&mut self) -> bool {
        let statuses = self
            .machines
            .values_mut()
            .filter(|one| one.is_up)
            .map(|one| (one.number, one.status(self.now_ms).into()));
        let now = Observation(statuses.collect());
        let (Some((leader, report)), Some(planned)) =
            (now.leader(SHARD), self.topology.groups.get(&SHARD))
        else {
            return false;
        };
        let replica =
            &self.machines[&leader.broker()].running.as_ref().expect("it leads").shard.replica;
        let is_whole = |id: &_| {
            now.is_voter_in_sync(SHARD, *id)
                && !now.is_damaged(SHARD, *id)
                && now.replica(SHARD, *id).is_some()
                && (*id == leader || replica.is_up_to_date(*id))
        };
        report.settled_version == planned.version
            && planned.leaving.is_empty()
            && planned.voters.iter().all(is_whole)
    }

    pub fn run_until(&mut self, what: &str, mut is_done: impl FnMut(&mut Self) -> bool) {
        let by_ms = self.now_ms + 60_000;
        while !is_done(self) {
            assert!(
                self.now_ms < by_ms,
                "no progress towards {what}: {:?} with {:#?}",
                self.topology.groups[&SHARD],
                self.seen.0.values()
            );
            self.run_for(40);
        }
    }

    /// Ends all faults, and checks that everything is then stored, and can be read from every replica.
    pub fn calm_down(&mut self) {
        self.heal();
        self.network.faults_per_mille = 0;
        self.clients.add_batch(&mut self.random);
        self.run_until("every receipt and delivery", |cluster| {
            cluster.run_clients(100, false);
            cluster.clients.is_done()
        });
        self.keeps_leader = true;
        self.clients.fully_read.clear();
        self.run_until("a read from every replica", |cluster| {
            let voters = cluster.topology.groups[&SHARD].voters.clone();
            let Some(unread) =
                voters.iter().find(|id| !cluster.clients.fully_read.contains(&id.broker()))
            else {
                return cluster.is_healthy();
            };
            if cluster.is_healthy() {
                let done = cluster
                    .machines
                    .values_mut()
                    .filter(|one| cluster.clients.fully_read.contains(&one.number));
                done.for_each(|machine| machine.hand_over(*unread, cluster.now_ms));
            }
            let has_reader = cluster
                .seen
                .leader(SHARD)
                .is_some_and(|(id, _)| !cluster.clients.fully_read.contains(&id.broker()));
            if has_reader {
                cluster.run_clients(100, true);
            }
            false
        });
    }
}
