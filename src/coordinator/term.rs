//! A term is the life of one group coordinator. A restart, or a move of the coordinator's shard,
//! begins a new term.
//!
//! A member id records the term that issued it. A new coordinator that has no record of a group can
//! then tell a member of the previous coordinator from a member that it has removed itself.

use super::classic_group::IdSource;

/// How long into a term the member ids of an earlier term are accepted. This is the clients'
/// default session timeout.
const GRACE_MS: u64 = 45_000;
/// A member id ends with a dash and this many hex digits. The first eight are its term's id.
const ID_DIGITS: usize = 32;

pub struct Term {
    id: u32,
    since_ms: u64,
    random: fastrand::Rng,
}

impl Term {
    pub fn new(seed: u64, now_ms: u64) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        Self { id: random.u32(..), since_ms: now_ms, random }
    }

    /// Extends the grace period for returning members by `span_ms`.
    pub fn extend(&mut self, span_ms: u64) {
        self.since_ms += span_ms;
    }

    pub fn new_member_id(&mut self, prefix: &str) -> String {
        format!("{prefix}-{:08x}{:024x}", self.id, self.random.u128(..1 << 96))
    }

    /// `Returning` if an earlier term issued the id, and its member may still be running.
    pub(super) fn source_of(&self, member_id: &str, now_ms: u64) -> IdSource {
        let digits = member_id.rsplit_once('-').map(|(_, digits)| digits);
        let number = digits
            .filter(|digits| digits.len() == ID_DIGITS)
            .and_then(|digits| u128::from_str_radix(digits, 16).ok());
        let is_returning = number.is_some_and(|number| (number >> 96) as u32 != self.id)
            && now_ms < self.since_ms + GRACE_MS;
        if is_returning { IdSource::Returning } else { IdSource::Known }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_id_of_an_earlier_term_is_returning_and_only_for_a_while() {
        let mut term = Term::new(0, 0);
        let old_id = Term::new(1, 0).new_member_id("a-b");
        let own_id = term.new_member_id("a-b");
        let is_returning = |id, now_ms| term.source_of(id, now_ms) == IdSource::Returning;
        let ids = [&*old_id, &own_id, "", "made-up"];
        assert_eq!(ids.map(|id| is_returning(id, 0)), [true, false, false, false]);
        assert!(!is_returning(&old_id, GRACE_MS));
    }
}
