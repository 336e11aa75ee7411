//! The replay cache: the authenticators that have been accepted, for as long as their times would
//! still be accepted.

use std::collections::{BTreeSet, HashMap};

use aws_lc_rs::digest::{SHA256, digest};

use super::MAX_SKEW_MS;
use super::name::Name;
use crate::auth::unauthenticated;
use crate::types::{ErrorCode, Refusal};

const MAX_PER_CLIENT: usize = 16_384;
const MAX_ENTRIES: usize = 1 << 20;
const SWEEP_EVERY_MS: u64 = 10_000;

/// An authenticator's time, and a hash of it.
pub type Fingerprint = (u64, [u8; 16]);

/// Keeps the authenticators that are dated ahead of the broker's clock until their time has come. A restarted broker
/// refuses those that are dated before its start, and could not tell the later ones from new ones.
pub trait ReplayJournal: Send {
    fn record(&mut self, authenticator: Fingerprint, now_ms: u64) -> Result<(), String>;
}

#[derive(Default)]
struct History {
    seen: BTreeSet<Fingerprint>,
    /// Authenticators up to this time may have been dropped to make room.
    forgotten_until_ms: u64,
}

pub struct ReplayCache {
    /// Each client has its own bound, so that a busy one displaces no other.
    clients: HashMap<Name, History>,
    entries: usize,
    /// Authenticators before this time may have been accepted before a restart, or swept since.
    known_from_ms: u64,
    swept_ms: u64,
    journal: Option<Box<dyn ReplayJournal>>,
    /// What the journal held at the broker's start.
    before_restart: BTreeSet<Fingerprint>,
}

impl ReplayCache {
    pub fn new(now_ms: u64) -> Self {
        Self {
            clients: HashMap::new(),
            entries: 0,
            known_from_ms: now_ms,
            swept_ms: now_ms,
            journal: None,
            before_restart: BTreeSet::new(),
        }
    }

    pub fn set_journal(&mut self, journal: Box<dyn ReplayJournal>, earlier: BTreeSet<Fingerprint>) {
        (self.journal, self.before_restart) = (Some(journal), earlier);
    }

    /// Records an authenticator that is dated `time_ms`, unless it has been or may have been seen.
    pub fn admit(
        &mut self,
        client: &Name,
        authenticator: &[u8],
        time_ms: u64,
        now_ms: u64,
    ) -> Result<(), Refusal> {
        self.sweep(now_ms);
        let unavailable = |why: &str| Err(Refusal::new(ErrorCode::Unavailable, why));
        if self.entries >= MAX_ENTRIES {
            return unavailable(
                "there have been too many Kerberos logins in the last minutes; try again",
            );
        }
        let history = self.clients.entry(client.clone()).or_default();
        if time_ms < self.known_from_ms || time_ms <= history.forgotten_until_ms {
            return unavailable(
                "the Kerberos authenticator is older than the broker's replay cache; check the client's clock, and try again",
            );
        }
        let hash = *digest(&SHA256, authenticator).as_ref().first_chunk().expect("it has 32 bytes");
        if self.before_restart.contains(&(time_ms, hash)) || !history.seen.insert((time_ms, hash)) {
            return Err(unauthenticated(
                "the Kerberos authenticator has been used before, so this is a replay",
            ));
        }
        if history.seen.len() <= MAX_PER_CLIENT {
            self.entries += 1;
        } else if let Some((oldest_ms, _)) = history.seen.pop_first() {
            history.forgotten_until_ms = oldest_ms;
        }
        match &mut self.journal {
            Some(journal) if time_ms > now_ms => {
                journal.record((time_ms, hash), now_ms).or_else(|why| unavailable(&why))
            }
            _ => Ok(()),
        }
    }

    fn sweep(&mut self, now_ms: u64) {
        if now_ms.abs_diff(self.swept_ms) < SWEEP_EVERY_MS {
            return;
        }
        let from_ms = now_ms.saturating_sub(MAX_SKEW_MS);
        self.clients.retain(|_, history| {
            history.seen = history.seen.split_off(&(from_ms, [0; 16]));
            !history.seen.is_empty()
        });
        self.before_restart = self.before_restart.split_off(&(from_ms, [0; 16]));
        self.entries = self.clients.values().map(|history| history.seen.len()).sum();
        // If the clock has been set back, logins must work again once the skew has passed.
        self.known_from_ms = self.known_from_ms.max(from_ms).min(now_ms);
        self.swept_ms = now_ms;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_busy_client_can_replay_nothing_and_displaces_no_other() {
        let [busy, quiet] =
            ["busy", "quiet"].map(|one| Name { components: vec![one.into()], realm: "R".into() });
        let mut cache = ReplayCache::new(1000);
        cache.admit(&quiet, b"first", 1000, 1000).unwrap();
        let times = 1000..1010 + MAX_PER_CLIENT as u64;
        times.clone().for_each(|time_ms| cache.admit(&busy, b"x", time_ms, time_ms).unwrap());
        assert!(times.clone().all(|time_ms| cache.admit(&busy, b"x", time_ms, times.end).is_err()));
        assert!(cache.admit(&quiet, b"first", 1000, times.end).is_err());
        cache.admit(&quiet, b"second", 1000, times.end).unwrap();
        assert_eq!(cache.entries, MAX_PER_CLIENT + 2);
        let later_ms = times.end + MAX_SKEW_MS;
        cache.admit(&quiet, b"third", later_ms, later_ms).unwrap();
        assert_eq!(cache.entries, 1);
    }
}
