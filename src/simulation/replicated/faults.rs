//! The random script: traffic, faults and changes of membership.
//!
//! A disk is lost or damaged only while every replica is whole, since no majority rule survives more.
//! Anything else can happen to any number of brokers at once.

use std::rc::Rc;

use super::cluster::{Cluster, SHARD};
use super::network::Packet;
use crate::catalog::topology::MemberState;

const MAX_MACHINES: usize = 7;

impl Cluster {
    pub fn play(&mut self, rounds: u32) {
        self.run_for(1500);
        let fault_percent = self.random.u8(10..50);
        for _ in 0..rounds {
            // A fault that comes right after the clients have acted meets their requests in flight.
            (0..self.random.u8(..4)).for_each(|_| self.clients.add_batch(&mut self.random));
            let (percent, reads, time_ms) =
                (self.random.u8(50..=100), self.random.u8(..20) == 0, self.random.u64(..8));
            self.run_clients(percent, reads);
            self.run_for(time_ms);
            if self.random.u8(..100) < fault_percent {
                self.inject_fault();
            } else if self.random.u8(..4) == 0 {
                self.heal();
            }
            let most_ms = [10, 100, 500][self.random.usize(..3)];
            let time_ms = self.random.u64(..most_ms);
            self.run_for(time_ms);
        }
    }

    pub fn heal(&mut self) {
        self.network.cuts.clear();
        for machine in self.machines.values_mut() {
            (machine.is_up, machine.disk_latency_ms) = (true, 0);
            machine.disk.capacity_bytes.set(None);
        }
    }

    pub fn stop(&mut self, number: u32, cuts_power: bool) {
        let machine = self.machines.get_mut(&number).expect("it exists");
        machine.is_up = false;
        machine.end_replica(cuts_power, &mut self.random);
        self.clients.handle_departure(number);
        // Only a machine that still runs closes the connections of its process.
        for other in self.machines.keys().filter(|_| !cuts_power) {
            self.network.push(self.now_ms + 1, number, *other, Packet::Reset);
        }
    }

    pub fn inject_fault(&mut self) {
        let kind = self.random.u8(..22);
        if (15..=16).contains(&kind) {
            self.heal();
            let mut waits = 0..10;
            while !self.is_healthy() && waits.next().is_some() {
                self.run_for(200);
            }
        }

        let numbers = Vec::from_iter(self.machines.keys().copied());
        let leader = self
            .seen
            .leader(SHARD)
            .map(|(id, _)| id.broker())
            .filter(|number| numbers.contains(number) && self.random.bool());
        let [number, other] = [leader, None]
            .map(|chosen| chosen.unwrap_or(numbers[self.random.usize(..numbers.len())]));
        let may_destroy = self.is_healthy() && self.machines.values().all(|one| !one.is_tainted);
        let (machine, until_ms) = (
            self.machines.get_mut(&number).expect("it is listed"),
            self.now_ms + self.random.u64(..1500),
        );
        match kind {
            0 => self.stop(number, false),
            1..=3 => {
                self.events.insert("a power cut");
                self.stop(number, true);
                self.machines.entry(number).and_modify(|one| one.is_up = self.random.bool());
            }
            4 => {
                numbers.iter().for_each(|number| self.stop(*number, true));
                self.heal();
            }
            5 | 6 => self
                .network
                .cuts
                .extend(numbers.iter().flat_map(|other| [(number, *other), (*other, number)])),
            7 => self.network.cuts.extend([(number, other), (other, number)]),
            8 => {
                let is_outbound = self.random.bool();
                self.network.cuts.extend(
                    numbers
                        .iter()
                        .map(|other| if is_outbound { (number, *other) } else { (*other, number) }),
                );
            }
            9 => self.network.faults_per_mille = [0, 10, 50, 200][self.random.usize(..4)],
            10 => machine.paused_until_ms = until_ms,
            11 if self.random.bool() => machine.disk_stalled_until_ms = until_ms,
            11 => machine.disk_latency_ms = self.random.u64(..200),
            12 => {
                self.events.insert("a clock jump");
                // A new leader takes a clock that is ahead for time that has passed, so a day would expire producers.
                machine.stepped_ms = self.random.i64(-4 * 3_600_000..4 * 3_600_000);
            }
            13 => machine
                .disk
                .capacity_bytes
                .set(Some(machine.disk.used_bytes() + 4096 * self.random.u64(4..40))),
            14 | 15 if may_destroy => {
                self.events.insert("a flipped bit");
                machine.disk.flip_bit(&mut self.random);
                machine.is_tainted = machine.started.is_some();
            }
            16 | 17 if may_destroy => {
                self.events.insert("a lost disk");
                self.stop(number, true);
                self.machines.remove(&number);
                Rc::make_mut(&mut self.topology)
                    .members
                    .entry(number)
                    .and_modify(|old| old.state = MemberState::Leaving);
                self.add_machine();
            }
            14..=17 => {}
            18 if numbers.len() < MAX_MACHINES => self.add_machine(),
            _ => {
                let state = [MemberState::Active, MemberState::Draining, MemberState::Leaving]
                    [self.random.usize(..3)];
                // The cluster refuses a change that would leave too few brokers.
                _ = Rc::make_mut(&mut self.topology).set_state(number, state);
            }
        }
    }
}
