//! What the applications know of their transfers, against which every read is checked.

use std::collections::{BTreeMap, BTreeSet};

use crate::types::PartitionId;

/// The numbers in one message. A transfer has a debit and a credit of the same amount.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Posting {
    /// The transaction, as the ledger numbers them.
    pub attempt: u64,
    /// The order that the transfer carries out, or else a number of its own.
    pub transfer: u64,
    pub amount: i64,
}

impl Posting {
    /// It is padded, so that a short history fills segments.
    pub fn encode(self) -> Vec<u8> {
        format!("{} {} {:300}", self.attempt, self.transfer, self.amount).into_bytes()
    }

    pub fn decode(bytes: &[u8]) -> Self {
        let mut words = str::from_utf8(bytes).unwrap().split_whitespace();
        let mut next = || words.next().unwrap().parse::<i64>().unwrap();
        Self { attempt: next() as u64, transfer: next() as u64, amount: next() }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    /// No commit has been sent, or it has been refused.
    Uncommitted,
    CommitSent,
    Committed,
}

struct Attempt {
    fate: Fate,
    postings: BTreeSet<Posting>,
    is_seen: bool,
}

#[derive(Default)]
pub struct Ledger {
    attempts: Vec<Attempt>,
    /// The kinds of event that have happened.
    pub events: BTreeSet<&'static str>,
}

impl Ledger {
    pub fn begin(&mut self) -> u64 {
        self.attempts.push(Attempt {
            fate: Fate::Uncommitted,
            postings: BTreeSet::new(),
            is_seen: false,
        });
        self.attempts.len() as u64 - 1
    }

    /// Returns the transfer's debit and credit.
    pub fn add(&mut self, attempt: u64, transfer: u64) -> [Posting; 2] {
        let amount = 1 + (transfer % 97) as i64;
        let postings = [-amount, amount].map(|amount| Posting { attempt, transfer, amount });
        self.attempts[attempt as usize].postings.extend(postings);
        postings
    }

    pub fn set_fate(&mut self, attempt: u64, fate: Fate) {
        let known = &mut self.attempts[attempt as usize];
        assert!(
            fate != Fate::Uncommitted || !known.is_seen,
            "attempt {attempt} was read, and is aborted"
        );
        known.fate = fate;
    }

    pub fn check_read(&mut self, posting: Posting) {
        let known = &mut self.attempts[posting.attempt as usize];
        assert!(
            known.fate != Fate::Uncommitted,
            "a reader got {posting:?}, which is not committed"
        );
        assert!(
            known.postings.contains(&posting),
            "a reader got {posting:?}, which came after its transaction"
        );
        known.is_seen = true;
    }

    /// Checks all that the accounts hold once every transaction has ended, and returns the number of transfers.
    pub fn check_accounts(
        &self,
        accounts: &BTreeMap<PartitionId, Vec<Posting>>,
        orders: u64,
    ) -> usize {
        let mut found = Vec::from_iter(accounts.values().flatten().copied());
        found.sort_unstable();
        let is_in_effect = |one: &&Attempt| one.is_seen || one.fate == Fate::Committed;
        let expected = self.attempts.iter().filter(is_in_effect).flat_map(|one| &one.postings);
        assert_eq!(
            found,
            Vec::from_iter(expected.copied()),
            "a transfer is torn, lost or repeated"
        );
        assert_eq!(found.iter().map(|one| one.amount).sum::<i64>(), 0);
        let credits = found.iter().filter(|one| one.amount > 0).map(|one| one.transfer);
        let mut done = Vec::from_iter(credits.filter(|transfer| *transfer < orders));
        done.sort_unstable();
        assert_eq!(done, Vec::from_iter(0..orders), "an order was not carried out exactly once");
        found.len() / 2
    }
}
