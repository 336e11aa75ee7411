//! What the tasks of a broker in a replicated cluster share, and how they reach other brokers.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Instant;

use tokio::sync::{Notify, mpsc, watch};

use super::Options;
use super::member_file::MemberFile;
use super::messages::{BrokerStatus, Enrollment, Probe};
use super::observation::Observation;
use crate::catalog::topology::{MemberRecord, Topology};
use crate::catalog::{Catalog, Change, Snapshot};
use crate::cluster::greeting::{self, Hello, Purpose, Welcome};
use crate::cluster::keys::Connection;
use crate::server::replicas::catalog::CatalogReplica;
use crate::server::replicas::{CATALOG_CORE, Command, Replication};
use crate::server::{Cores, answer};
use crate::types::{Refusal, ReplicaId, ShardId, lock};

pub struct Identity {
    pub cluster: String,
    pub number: u32,
}

/// The latest status of a broker that is up.
#[derive(Clone)]
pub struct Heard {
    pub status: Arc<BrokerStatus>,
    pub since: Instant,
}

/// The cells are set in the order in which they are listed, as the broker starts.
pub struct Node {
    pub options: Options,
    /// See [`Enrollment::catalog_id`].
    pub catalog_id: Option<u64>,
    pub replication: Replication,
    pub catalog_replica: CatalogReplica,
    pub identity: OnceLock<Identity>,
    pub catalog: OnceLock<Catalog>,
    pub cores: OnceLock<Cores>,
    /// Held while the file is written.
    pub file: Mutex<MemberFile>,
    /// The answer to probes, apart from the identity.
    pub probe: Mutex<Probe>,
    /// Where brokers have said that they are, which is fresher than the catalog.
    pub addresses: Mutex<BTreeMap<u32, String>>,
    /// The addresses of cluster members that have called before this broker had joined.
    pub callers: Mutex<BTreeSet<String>>,
    pub heard: Mutex<BTreeMap<u32, Heard>>,
    pub status: watch::Sender<Arc<BrokerStatus>>,
    /// See [`BrokerStatus::declared_lost`].
    pub declared_lost: Mutex<BTreeSet<u32>>,
    /// Has the controller look again.
    pub wake: Notify,
    pub requests: mpsc::UnboundedSender<Connection>,
    pub is_stopping: AtomicBool,
    pub is_removed: watch::Sender<bool>,
    /// The last problem that was logged about each subject.
    pub problems: Mutex<BTreeMap<String, String>>,
}

impl Node {
    /// Zero until the broker has joined.
    pub fn number(&self) -> u32 {
        self.identity.get().map_or(0, |identity| identity.number)
    }

    pub fn topology(&self) -> Option<Arc<Topology>> {
        self.catalog.get()?.snapshot().topology.clone()
    }

    /// The latest statuses of this broker and of those that it hears.
    pub fn observe(&self) -> Observation {
        let mut all = BTreeMap::from_iter(
            lock(&self.heard).iter().map(|(number, one)| (*number, one.status.clone())),
        );
        all.insert(self.number(), self.status.borrow().clone());
        Observation(all)
    }

    pub fn record(&self) -> MemberRecord {
        let (address, rack) = (self.options.address().into(), self.options.rack.clone());
        MemberRecord {
            directory: lock(&self.probe).directory.clone(),
            address,
            rack,
            ..MemberRecord::default()
        }
    }

    pub fn enrollment(&self, lost: Option<ReplicaId>) -> Enrollment {
        let cluster_name = self.options.config.cluster_name.clone();
        Enrollment {
            record: self.record(),
            cluster_name,
            replicas: self.options.replicas,
            catalog_id: self.catalog_id,
            lost,
        }
    }

    /// The other brokers that this one knows of, by number.
    pub fn address_book(&self) -> BTreeMap<u32, String> {
        let topology = self.topology().unwrap_or_default();
        let mut all = BTreeMap::from_iter(
            topology.members.iter().map(|(number, one)| (*number, one.address.clone())),
        );
        all.extend(lock(&self.addresses).clone());
        all.retain(|number, _| *number != self.number() && !topology.has_removed(*number));
        all
    }

    pub fn note_address(&self, number: u32, address: &str) {
        if number != 0
            && lock(&self.addresses).insert(number, address.into()).as_deref() != Some(address)
        {
            self.wake.notify_one();
        }
    }

    pub async fn dial(
        &self,
        address: &str,
        to: u32,
        purpose: Purpose,
    ) -> io::Result<(Connection, Welcome)> {
        let cluster = self.identity.get().map_or("", |identity| &identity.cluster);
        let hello = Hello {
            from: self.number(),
            address: self.options.address().into(),
            ..Hello::new(cluster, to, purpose)
        };
        let (connection, welcome) = greeting::dial(&self.options.keys, address, &hello).await?;
        if let Welcome::Removed = welcome {
            self.is_removed.send_replace(true);
            self.wake.notify_one();
        }
        Ok((connection, welcome))
    }

    /// Returns the connection, and the number of the broker's cores.
    pub async fn connect(&self, number: u32, purpose: Purpose) -> io::Result<(Connection, u32)> {
        let address = self
            .address_book()
            .remove(&number)
            .ok_or_else(|| io::Error::other("its address is not known"))?;
        match self.dial(&address, number, purpose).await? {
            (connection, Welcome::Accepted(cores)) => Ok((connection, cores)),
            (_, other) => Err(other.into_error()),
        }
    }

    pub async fn probe_at(&self, address: &str) -> io::Result<Probe> {
        match self.dial(address, 0, Purpose::Probe).await?.1 {
            Welcome::Probed(probe) => Ok(probe),
            other => Err(other.into_error()),
        }
    }

    /// The command is dropped if it is for a core, and the cores have not started.
    pub fn tell_core(&self, core: u32, command: Command) {
        match self.cores.get() {
            _ if core == CATALOG_CORE => self.catalog_replica.send(command),
            Some(cores) => cores.tell_replicas(core as usize % cores.count(), command),
            None => {}
        }
    }

    /// Sends a command to the thread that hosts the group's replica.
    pub fn tell(&self, group: ShardId, command: Command) {
        self.tell_core(
            if group == ShardId::CATALOG { CATALOG_CORE } else { group.place() },
            command,
        );
    }

    pub async fn change(&self, change: Change) -> Result<Arc<Snapshot>, Refusal> {
        let starting =
            || Refusal::new(crate::types::ErrorCode::Unavailable, "it is still starting");
        let catalog = self.catalog.get().ok_or_else(starting)?;
        answer(|reply| catalog.submit(change, reply)).await?
    }

    /// Changes the member file. This blocks.
    pub fn edit_file(&self, edit: impl FnOnce(&mut MemberFile)) -> Result<(), String> {
        let mut file = lock(&self.file);
        let mut next = file.clone();
        edit(&mut next);
        next.write(&self.options.config.data_dir).map(|()| *file = next)
    }

    /// Logs a problem, unless it is the last one that was logged about `subject`.
    pub fn warn_once(&self, subject: &str, problem: impl ToString) {
        let problem = problem.to_string();
        if lock(&self.problems).insert(subject.into(), problem.clone()).as_ref() != Some(&problem) {
            tracing::warn!("{subject}: {problem}");
        }
    }

    pub fn forget_problem(&self, subject: &str) {
        lock(&self.problems).remove(subject);
    }
}

pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    tokio::task::spawn_blocking(work).await.expect("a panic aborts the process")
}
