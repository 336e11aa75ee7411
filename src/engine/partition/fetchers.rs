//! Where the clients that fetch a partition will continue. Such a client has no task between two
//! requests, so this is how the cache knows which entries to keep for it.

use crate::engine::SessionId;
use crate::types::Offset;

/// How long after a request the cache keeps entries for the client's next request.
const KEEP_FOR_MS: u64 = 10_000;
/// The most positions that a partition remembers. With more readers, entries stay cached until they
/// are evicted.
const MAX_POSITIONS: usize = 8;

struct Position {
    session: SessionId,
    offset: Offset,
    until_ms: u64,
}

#[derive(Default)]
pub struct Fetchers {
    positions: Vec<Position>,
    /// Until this time, there are readers that `positions` had no room for.
    crowded_until_ms: u64,
    /// The sessions that will fetch once they are told of a change.
    pub watchers: Vec<SessionId>,
}

impl Fetchers {
    /// Moves the session's position from `from` to `to`, or adds a position at `to`. `at_ms` is the
    /// latest time at which the request is answered.
    pub fn note(&mut self, session: SessionId, from: Offset, to: Offset, at_ms: u64, now_ms: u64) {
        let new = Position { session, offset: to, until_ms: at_ms + KEEP_FOR_MS };
        self.positions.retain(|one| now_ms < one.until_ms);
        let count = self.positions.len();
        match self.positions.iter_mut().find(|one| (one.session, one.offset) == (session, from)) {
            Some(known) => *known = new,
            None if count < MAX_POSITIONS => {
                self.positions.reserve_exact(1);
                self.positions.push(new);
            }
            None => self.crowded_until_ms = self.crowded_until_ms.max(new.until_ms),
        }
    }

    /// Keeps a new entry cached for the watchers that it is about to wake.
    #[inline]
    pub fn expect_watchers(&mut self, offset: Offset, now_ms: u64) {
        for place in 0..self.watchers.len() {
            self.note(self.watchers[place], offset, offset, now_ms, now_ms);
        }
    }

    /// The lowest offset that some client may fetch next, or `None` if no client is fetching.
    pub fn lowest_needed(&self, now_ms: u64) -> Option<Offset> {
        let live = self.positions.iter().filter(|one| now_ms < one.until_ms);
        live.map(|one| one.offset).chain((now_ms < self.crowded_until_ms).then_some(0)).min()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn entries_are_kept_for_the_slowest_recent_client_and_all_are_kept_for_a_crowd() {
        let (mut fetchers, session) = (Fetchers::default(), |serial| SessionId { core: 0, serial });
        fetchers.note(session(1), 0, 10, 0, 0);
        fetchers.note(session(2), 0, 20, 5, 5);
        assert_eq!(fetchers.lowest_needed(5), Some(10));
        assert_eq!(fetchers.lowest_needed(KEEP_FOR_MS), Some(20));
        fetchers.note(session(1), 10, 30, 5, 5);
        assert_eq!(fetchers.lowest_needed(5), Some(20));

        (3..20).for_each(|serial| fetchers.note(session(serial), 0, 40, 5, 5));
        assert_eq!(fetchers.lowest_needed(5), Some(0));
        assert_eq!(fetchers.lowest_needed(KEEP_FOR_MS + 5), None);
    }
}
