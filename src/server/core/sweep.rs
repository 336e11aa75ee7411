//! A core's periodic checks of its connections: timeouts, and the state of sockets that it is not
//! reading.

use super::Core;
use crate::runtime::Socket;
use crate::server::connection::sweep::{self, SWEEP_EVERY_MS, Verdict};
use crate::server::limits::budget::{MemoryPool, Need};
use crate::types::Now;

/// A sweep that comes this late shows that the core has stood still, as under SIGSTOP or in a
/// paused VM.
const PAUSE_MS: u64 = 500;
/// How often to check frames that gather in the kernel. With many frames, the interval grows to 1
/// ms per hundred.
const GATHERING_EVERY_MS: u64 = 5;

impl Core {
    pub(super) fn sweep(&mut self, now: Now) {
        let Some(late_ms) = now.steady_ms.checked_sub(self.sweep_at_ms) else { return };
        self.sweep_at_ms = now.steady_ms + SWEEP_EVERY_MS;
        if self.is_sweeping && late_ms > PAUSE_MS {
            self.excuse_pause(late_ms, now);
        }
        self.services.router.shards.iter_mut().for_each(|shard| shard.broker.warn_hoarders());
        self.services.budget.forget_idle_tenants();
        self.check_for_hang_ups(now);
        let all = self.connections.iter_mut();
        let due = all
            .filter_map(|(slot, one)| one.handle_timeout(&mut self.services, now).then_some(slot));
        for slot in Vec::from_iter(due) {
            self.follow_up(slot, now);
        }
        let budget = &self.services.budget;
        let verdicts = self.connections.iter_mut().map(|(slot, connection)| {
            connection.outbox.shrink();
            (slot, sweep::judge(connection, budget, now))
        });
        for (slot, verdict) in
            verdicts.filter(|(_, verdict)| !matches!(verdict, Verdict::Keep)).collect::<Vec<_>>()
        {
            let next = sweep::apply(verdict, &mut self.connections[slot], &mut self.services, now);
            self.queue_flush(slot);
            self.schedule(slot, next, now);
        }
    }

    /// Excludes a pause from every timeout, since what clients sent meanwhile is still in their
    /// sockets.
    fn excuse_pause(&mut self, pause_ms: u64, now: Now) {
        for (_, connection) in &mut self.connections {
            sweep::excuse(connection, pause_ms, now);
        }
        for shard in &mut self.services.router.shards {
            shard.broker.handle_resumed(pause_ms, now);
        }
    }

    /// A connection that waits for an answer is not read, so it would not see its client leave.
    fn check_for_hang_ups(&mut self, now: Now) {
        let waiting = self.connections.iter().filter(|(_, connection)| {
            sweep::is_worth_watching(connection, &self.services.budget, now)
        });
        let slots = Vec::from_iter(waiting.map(|(slot, _)| slot));
        let states = Socket::states(slots.iter().map(|slot| &self.connections[*slot].socket));
        for (slot, state) in slots.into_iter().zip(states) {
            if state.has_hung_up {
                let next = self.connections[slot].handle_hang_up(&mut self.services, now);
                self.queue_flush(slot);
                self.schedule(slot, next, now);
            }
        }
    }

    /// Moves frames that have gathered in the kernel to the queue of the pool that they now qualify
    /// for.
    pub(super) fn check_gathering_frames(&mut self, now: Now) {
        if self.gathering_at_ms.take_if(|at_ms| *at_ms <= now.steady_ms).is_none() {
            return;
        }
        let waiting = self.services.budget.waiting_for(Need::Buffer(MemoryPool::SlowFrames));
        let slots = Vec::from_iter(
            waiting.filter(|slot| self.connections[*slot].frame_reader.is_gathering()),
        );
        if !slots.is_empty() {
            let every_ms = GATHERING_EVERY_MS.max(slots.len() as u64 / 100);
            self.gathering_at_ms = Some(now.steady_ms + every_ms);
        }
        let states = Socket::states(slots.iter().map(|slot| &self.connections[*slot].socket));
        for (slot, state) in slots.into_iter().zip(states) {
            if state.is_readable || state.has_hung_up {
                let connection = &mut self.connections[slot];
                let pool = connection.frame_reader.handle_gathered(
                    &connection.socket,
                    state.has_hung_up,
                    now.steady_ms,
                );
                self.services.budget.wait(slot, Need::Buffer(pool));
            }
        }
    }
}
