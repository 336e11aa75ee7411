//! What identifies a transaction and its producer.

use std::fmt;
use std::num::NonZeroU64;
use std::str::FromStr;

use super::Refusal;
use super::error::quoted;

/// The number of transaction coordinators. Stored ids depend on it, so it can never change.
pub const COORDINATORS: u32 = 16;

/// Serial numbers keep up with the clock at this rate, so that a restored coordinator repeats none.
pub const SERIALS_PER_MS: u64 = 1 << 14;

/// Identifies a transaction for good. Its lowest bits are the index of its coordinator.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TransactionId(NonZeroU64);

impl TransactionId {
    /// Returns `None` if no coordinator gives out such a serial number.
    pub fn new(coordinator: u64, serial: u64) -> Option<Self> {
        let coordinator = Some(coordinator).filter(|index| *index < COORDINATORS.into())?;
        Self::from_number(serial.checked_mul(COORDINATORS.into())? + coordinator)
    }

    pub fn from_number(number: u64) -> Option<Self> {
        NonZeroU64::new(number).map(Self)
    }

    pub fn number(self) -> u64 {
        self.0.get()
    }

    pub fn coordinator(self) -> u32 {
        (self.number() % u64::from(COORDINATORS)) as u32
    }

    pub fn serial(self) -> u64 {
        self.number() / u64::from(COORDINATORS)
    }

    /// When the transaction began, or later if its coordinator's clock had been set back.
    pub fn started_ms(self) -> u64 {
        self.serial() / SERIALS_PER_MS
    }
}

impl FromStr for TransactionId {
    type Err = Refusal;

    /// Reads `3:17`, and also `(3,17)`, which is how Pulsar's clients print an id.
    fn from_str(text: &str) -> Result<Self, Refusal> {
        let parse = || {
            let (coordinator, serial) =
                text.trim().trim_matches(['(', ')']).split_once([':', ','])?;
            Self::new(coordinator.trim().parse().ok()?, serial.trim().parse().ok()?)
        };
        parse().ok_or_else(|| {
            Refusal::malformed(format!(
                "{} is not a transaction's id, which is COORDINATOR:SERIAL",
                quoted(text)
            ))
        })
    }
}

impl fmt::Display for TransactionId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.coordinator(), self.serial())
    }
}

/// A transactional producer's id and epoch. The id's lowest bits are the index of its coordinator.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ProducerEpoch {
    pub id: u64,
    pub epoch: u16,
}

impl ProducerEpoch {
    /// A new producer of the coordinator. Its id is not negative as a signed number.
    pub fn first(coordinator: u32, random: u64) -> Self {
        let id = random >> 1;
        Self { id: id - id % u64::from(COORDINATORS) + u64::from(coordinator), epoch: 0 }
    }

    pub fn coordinator(self) -> u32 {
        (self.id % u64::from(COORDINATORS)) as u32
    }

    /// The next epoch. Clients need one more epoch than they are given, and count them in 15 bits, so the
    /// producer gets a new id before that.
    pub fn next(self, random: u64) -> Self {
        match self.epoch + 1 {
            epoch if epoch < i16::MAX as u16 => Self { epoch, ..self },
            _ => Self::first(self.coordinator(), random),
        }
    }
}

/// How a transaction ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Abort,
    Commit,
}
