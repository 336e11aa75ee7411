//! What a coordinator stores: its transactional ids, and its unfinished transactions. Only a [`Step`] changes
//! them, whether it is new, replayed from the log, or read from a checkpoint.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use foldhash::HashMap;

use crate::engine::persistence::encoding::{Decoder, Encoder};
use crate::engine::transactions::RoleId;
use crate::engine::transactions::recent::Recent;
use crate::types::transaction::{Outcome, ProducerEpoch, TransactionId};
use crate::types::{NamespaceName, PartitionId};

const PRODUCER: u64 = 1;
const FORGET: u64 = 2;
const BEGIN: u64 = 3;
const JOIN: u64 = 4;
const DECIDE: u64 = 5;
const DONE: u64 = 6;
const ISSUED: u64 = 7;
const BEGIN_FOR_ROLE: u64 = 8;
const ENDED: u64 = 9;

/// The number of finished transactions without a transactional id whose outcome is kept, for a client that has
/// missed the answer.
const KEPT_OUTCOMES: usize = 8192;

/// A transactional id, which is `tenant/namespace/name`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key(Arc<str>);

impl Key {
    pub fn new(namespace: &NamespaceName, name: &str) -> Self {
        Self(format!("{namespace}/{name}").into())
    }

    pub fn tenant(&self) -> &str {
        self.0.split('/').next().unwrap_or_default()
    }

    /// The name that the client has given, if the id is in the namespace.
    pub fn name_in(&self, namespace: &NamespaceName) -> Option<&str> {
        self.0.strip_prefix(&namespace.to_string())?.strip_prefix('/')
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

/// Who may use a transaction and decide it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Owner {
    Producer(Key),
    Role(String),
}

/// What is stored about a transactional id.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ProducerRecord {
    pub current: ProducerEpoch,
    /// The epoch before, if the same producer went on from it. That producer may have missed the answer.
    pub previous: Option<ProducerEpoch>,
    pub timeout_ms: u64,
    /// The role that initialized the id last.
    pub role: String,
    pub used_ms: u64,
    pub last_outcome: Option<Outcome>,
}

pub struct Producer {
    pub record: ProducerRecord,
    pub transaction: Option<TransactionId>,
    pub connection: Connection,
}

/// The newest connection on which a producer has spoken. It is not stored, since each broker numbers its own.
#[derive(Clone, Copy, Default)]
pub struct Connection {
    pub number: u64,
    /// False if the producer's transaction began before the coordinator was opened here. The producer may then have
    /// a newer connection that the coordinator has not heard from.
    pub is_certain: bool,
}

pub struct Transaction {
    pub owner: Owner,
    pub started_ms: u64,
    pub timeout_ms: u64,
    pub partitions: BTreeSet<PartitionId>,
    pub outcome: Option<Outcome>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Step {
    Producer(Key, ProducerRecord),
    Forget(Key),
    Begin {
        id: TransactionId,
        owner: Owner,
        started_ms: u64,
        timeout_ms: u64,
    },
    Join(TransactionId, Vec<PartitionId>),
    /// The commit point, once it is durable.
    Decide(TransactionId, Outcome),
    /// Every participant has the outcome durably.
    Done(TransactionId),
    /// No later transaction gets this serial number or a lower one.
    Issued(u64),
    /// A role's transaction is done. Only a checkpoint has this step, in place of those that led to it.
    Ended(TransactionId, RoleId, Outcome),
}

#[derive(Default)]
pub struct State {
    producers: BTreeMap<Key, Producer>,
    keys: HashMap<u64, Key>,
    /// Each tenant's ids, by the time of their last use.
    by_age: BTreeMap<String, BTreeSet<(u64, Key)>>,
    transactions: BTreeMap<TransactionId, Transaction>,
    /// The number of each role's unfinished transactions that have no transactional id.
    role_counts: HashMap<String, usize>,
    outcomes: Recent<TransactionId, (RoleId, Outcome), KEPT_OUTCOMES>,
    last_serial: u64,
}

impl State {
    pub fn producer(&self, key: &Key) -> Option<&Producer> {
        self.producers.get(key)
    }

    pub fn key_of(&self, producer: ProducerEpoch) -> Option<&Key> {
        self.keys.get(&producer.id)
    }

    /// A new producer has taken the id over, perhaps on an older connection.
    pub fn reset_connection(&mut self, key: &Key, number: u64) {
        let connection = Connection { number, is_certain: true };
        self.producers.get_mut(key).into_iter().for_each(|one| one.connection = connection);
    }

    pub fn note_connection(&mut self, key: &Key, number: u64, is_certain: bool) {
        if let Some(Producer { connection, .. }) = self.producers.get_mut(key) {
            connection.number = connection.number.max(number);
            connection.is_certain |= is_certain;
        }
    }

    /// The namespace's ids by their names.
    pub fn producers_in<'a>(
        &'a self,
        namespace: &'a NamespaceName,
    ) -> impl Iterator<Item = (&'a str, &'a Producer)> {
        let later = self.producers.range(Key::new(namespace, "")..);
        later.map_while(|(key, producer)| Some((key.name_in(namespace)?, producer)))
    }

    pub fn count_of(&self, tenant: &str) -> usize {
        self.by_age.get(tenant).map_or(0, BTreeSet::len)
    }

    pub fn tenants(&self) -> impl Iterator<Item = &String> {
        self.by_age.keys()
    }

    /// The tenant's ids that have no transaction and have not been used since a time, oldest first.
    pub fn idle(&self, tenant: &str, since_ms: u64) -> impl Iterator<Item = &Key> {
        let all = self.by_age.get(tenant).into_iter().flatten();
        let old = all.take_while(move |(used_ms, _)| *used_ms < since_ms).map(|(_, key)| key);
        old.filter(|key| self.producers[*key].transaction.is_none())
    }

    pub fn transaction(&self, id: TransactionId) -> Option<&Transaction> {
        self.transactions.get(&id)
    }

    pub fn count_of_role(&self, role: &str) -> usize {
        self.role_counts.get(role).copied().unwrap_or(0)
    }

    /// The role that began a transaction without a transactional id, and the outcome if there is one.
    pub fn role_and_outcome(&self, id: TransactionId) -> Option<(RoleId, Option<Outcome>)> {
        match self.transactions.get(&id) {
            Some(Transaction { owner: Owner::Role(role), outcome, .. }) => {
                Some((RoleId::of(role), *outcome))
            }
            _ => self.outcomes.get(id).map(|(role, outcome)| (role, Some(outcome))),
        }
    }

    /// Oldest first.
    pub fn transactions(&self) -> impl ExactSizeIterator<Item = (TransactionId, &Transaction)> {
        self.transactions.iter().map(|(id, one)| (*id, one))
    }

    pub fn last_serial(&self) -> u64 {
        self.last_serial
    }

    /// Returns `None` if the step names something that does not exist.
    pub fn apply(&mut self, step: Step) -> Option<()> {
        match step {
            Step::Producer(key, record) => {
                let (transaction, connection) = self
                    .remove(&key)
                    .map(|old| (old.transaction, old.connection))
                    .unwrap_or_default();
                self.keys.insert(record.current.id, key.clone());
                self.by_age
                    .entry(key.tenant().into())
                    .or_default()
                    .insert((record.used_ms, key.clone()));
                self.producers.insert(key, Producer { record, transaction, connection });
            }
            Step::Forget(key) => {
                self.producers.get(&key).filter(|one| one.transaction.is_none())?;
                self.remove(&key);
            }
            Step::Begin { id, owner, started_ms, timeout_ms } => {
                if self.transactions.contains_key(&id) {
                    return None;
                }
                match &owner {
                    Owner::Producer(key) => self.producers.get_mut(key)?.transaction = Some(id),
                    Owner::Role(role) => *self.role_counts.entry(role.clone()).or_default() += 1,
                }
                self.last_serial = self.last_serial.max(id.serial());
                let partitions = BTreeSet::new();
                self.transactions.insert(
                    id,
                    Transaction { owner, started_ms, timeout_ms, partitions, outcome: None },
                );
            }
            Step::Join(id, partitions) => {
                self.transactions.get_mut(&id)?.partitions.extend(partitions)
            }
            Step::Decide(id, outcome) => self.transactions.get_mut(&id)?.outcome = Some(outcome),
            Step::Done(id) => {
                let Transaction { owner, outcome, .. } = self.transactions.remove(&id)?;
                match owner {
                    Owner::Producer(key) => {
                        _ = self.producers.get_mut(&key)?.transaction.take_if(|own| *own == id)
                    }
                    Owner::Role(role) => {
                        let count = self.role_counts.get_mut(&role)?;
                        *count -= 1;
                        if *count == 0 {
                            self.role_counts.remove(&role);
                        }
                        self.outcomes.insert(id, (RoleId::of(&role), outcome?));
                    }
                }
            }
            Step::Ended(id, role, outcome) => self.outcomes.insert(id, (role, outcome)),
            Step::Issued(serial) => self.last_serial = self.last_serial.max(serial),
        }
        Some(())
    }

    fn remove(&mut self, key: &Key) -> Option<Producer> {
        let producer = self.producers.remove(key)?;
        self.keys.remove(&producer.record.current.id);
        let of_tenant = self.by_age.get_mut(key.tenant()).expect("every id is listed");
        of_tenant.remove(&(producer.record.used_ms, key.clone()));
        if of_tenant.is_empty() {
            self.by_age.remove(key.tenant());
        }
        Some(producer)
    }

    /// Encodes the steps that lead to this state.
    pub fn encode(&self, out: &mut Encoder) {
        Step::Issued(self.last_serial).encode(out);
        for (key, producer) in &self.producers {
            producer.record.encode(key, out);
        }
        self.outcomes
            .iter()
            .for_each(|(id, (role, outcome))| Step::Ended(id, role, outcome).encode(out));
        for (&id, Transaction { owner, started_ms, timeout_ms, partitions, outcome }) in
            &self.transactions
        {
            let (started_ms, timeout_ms) = (*started_ms, *timeout_ms);
            Step::Begin { id, owner: owner.clone(), started_ms, timeout_ms }.encode(out);
            Step::Join(id, partitions.iter().copied().collect()).encode(out);
            outcome.inspect(|outcome| Step::Decide(id, *outcome).encode(out));
        }
    }
}

impl ProducerRecord {
    fn encode(&self, key: &Key, out: &mut Encoder) {
        out.numbers([PRODUCER])
            .text(&key.0)
            .producer_epoch(Some(self.current))
            .producer_epoch(self.previous);
        out.numbers([self.timeout_ms, self.used_ms]).text(&self.role).outcome(self.last_outcome);
    }
}

impl Step {
    pub fn encode(&self, out: &mut Encoder) {
        match self {
            Self::Producer(key, record) => record.encode(key, out),
            Self::Forget(key) => _ = out.numbers([FORGET]).text(&key.0),
            Self::Begin { id, owner, started_ms, timeout_ms } => {
                let (kind, name) = match owner {
                    Owner::Producer(key) => (BEGIN, key.as_str()),
                    Owner::Role(role) => (BEGIN_FOR_ROLE, role.as_str()),
                };
                out.numbers([kind, id.number(), *started_ms, *timeout_ms]).text(name);
            }
            Self::Ended(id, role, outcome) => {
                out.numbers([ENDED, id.number(), role.0]).outcome(Some(*outcome))
            }
            Self::Join(id, partitions) => {
                out.numbers([JOIN, id.number(), partitions.len() as u64]);
                partitions.iter().for_each(|partition| _ = out.numbers([partition.0]));
            }
            Self::Decide(id, outcome) => out.numbers([DECIDE, id.number()]).outcome(Some(*outcome)),
            Self::Done(id) => _ = out.numbers([DONE, id.number()]),
            Self::Issued(serial) => _ = out.numbers([ISSUED, *serial]),
        }
    }

    fn decode(input: &mut Decoder<'_>) -> Option<Self> {
        Some(match input.number()? {
            PRODUCER => Self::Producer(
                Key(input.text()?.into()),
                ProducerRecord {
                    current: input.producer_epoch()??,
                    previous: input.producer_epoch()?,
                    timeout_ms: input.number()?,
                    used_ms: input.number()?,
                    role: input.text()?,
                    last_outcome: input.outcome()?,
                },
            ),
            FORGET => Self::Forget(Key(input.text()?.into())),
            kind @ (BEGIN | BEGIN_FOR_ROLE) => Self::Begin {
                id: input.transaction()?,
                started_ms: input.number()?,
                timeout_ms: input.number()?,
                owner: match input.text()? {
                    name if kind == BEGIN => Owner::Producer(Key(name.into())),
                    role => Owner::Role(role),
                },
            },
            ENDED => Self::Ended(input.transaction()?, RoleId(input.number()?), input.outcome()??),
            JOIN => Self::Join(
                input.transaction()?,
                input.list(|input| input.number().map(PartitionId))?,
            ),
            DECIDE => Self::Decide(input.transaction()?, input.outcome()??),
            DONE => Self::Done(input.transaction()?),
            ISSUED => Self::Issued(input.number()?),
            _ => return None,
        })
    }

    /// Decodes steps up to the end of the input.
    pub fn decode_all(input: &mut Decoder<'_>) -> Option<Vec<Self>> {
        std::iter::from_fn(|| (!input.0.is_empty()).then(|| Self::decode(input))).collect()
    }
}
