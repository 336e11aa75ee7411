//! The replicated mode, in which brokers keep the shards and the catalog on their own disks, each as a
//! Raft group. Raft alone keeps the data safe. This module decides which replicas there are, and tells
//! the rest of the broker who leads. It runs on the remote threads.
//!
//! | File | Its job |
//! |---|---|
//! | `joining`, `seed`, `member_file` | Finding or founding the cluster, and remembering it |
//! | `node`, `connections`, `gossip`, `messages` | Reaching other brokers, and following their status |
//! | `controller` | The loop that joins the parts below |
//! | `observation`, `planner`, `handover`, `goal` | Pure functions: what is, what should be, who should lead, and what to keep |
//! | `hosting`, `files` | Making, running and removing this broker's replicas |
//! | `recovery` | Going on after a majority is lost for good |

mod connections;
mod controller;
pub mod files;
pub mod goal;
mod gossip;
pub mod handover;
mod hosting;
mod joining;
mod member_file;
pub mod messages;
mod node;
pub mod observation;
pub mod planner;
pub mod recovery;
mod seed;
#[cfg(test)]
mod tests;

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};
use tokio::sync::{Notify, watch};
use tokio::time::sleep;

use super::keys::Connection;
use super::{ClusterAccess, PeerKeys, Peers, greeting};
use crate::catalog::members::{Member, PEER};
use crate::catalog::sealed::SealedStore;
use crate::catalog::{Catalog, SchemaBudget};
use crate::raft::CopyPacer;
use crate::remote::{self, Tier};
use crate::server::replicas::catalog::CatalogReplica;
use crate::server::replicas::{CATALOG_CORE, Command, Replication};
use crate::server::{Config, Cores, data_dir};
use crate::types::lock;
use crate::types::policy::broker::GivenPolicies;
use member_file::MemberFile;
use messages::Probe;
use node::{Identity, Node, blocking};

pub const DEFAULT_REPLICAS: u32 = 3;
const POLL: Duration = Duration::from_millis(10);
/// How long the start of a broker is held up for its replicas to catch up.
const START_PATIENCE: Duration = Duration::from_secs(10);
/// How long a shutdown waits for the handover. What remains is left to elections.
const STOP_PATIENCE: Duration = Duration::from_secs(3);

pub struct Options {
    pub config: Config,
    pub policies: GivenPolicies,
    pub tier: Option<Arc<Tier>>,
    pub keys: Arc<PeerKeys>,
    pub member: Member,
    pub peers: Vec<String>,
    pub rack: Option<String>,
    pub replicas: Option<u32>,
    /// The least number of shards.
    pub shards: Option<u32>,
    pub rebuild_bytes_per_second: u64,
}

impl Options {
    fn address(&self) -> &str {
        &self.member.addresses[PEER]
    }
}

/// Whether the directory holds replicas, so that only a broker with `--peers` may use it.
pub fn is_member_directory(data_dir: &Path) -> bool {
    data_dir.join(data_dir::MEMBER).exists() || files::catalog_directory(data_dir).exists()
}

/// Lets a copied or moved directory take the place of its original. Returns whether it was such a copy.
pub fn adopt(data_dir: &Path) -> Result<bool, String> {
    let copied = MemberFile::read(data_dir)?.filter(|file| file.check_home(data_dir).is_err());
    copied.map_or(Ok(false), |mut file| file.write(data_dir).map(|()| true))
}

/// A handle to the tasks that keep this broker in its cluster.
pub struct ReplicatedMember {
    node: Arc<Node>,
    accepted: Option<UnboundedReceiver<Connection>>,
}

impl ReplicatedMember {
    /// Joins or founds the cluster, and returns once this broker has the catalog.
    pub async fn join(
        options: Options,
        listener: std::net::TcpListener,
    ) -> Result<(Self, Catalog), String> {
        let root = options.config.data_dir.clone();
        let (file, has_data) = (MemberFile::read(&root)?, seed::has_single_data(&root));
        file.as_ref().map_or(Ok(()), |file| file.check_home(&root))?;
        // The replicas of a directory that has lost its member file may be replaced only by their own cluster.
        let catalog_id =
            if file.is_none() && !has_data { files::read_catalog_id(&root) } else { None };
        let probe = Probe {
            directory: file
                .as_ref()
                .map_or_else(member_file::random_id, |file| file.directory.clone()),
            has_data,
            has_replicas: !has_data
                && (is_member_directory(&root) || root.join(data_dir::SHARDS).exists()),
            replicas: options.replicas.unwrap_or(DEFAULT_REPLICAS),
            cluster_name: options.config.cluster_name.clone(),
            ..Probe::default()
        };
        let ((news, all_news), (requests, accepted)) = (unbounded_channel(), unbounded_channel());
        let replication =
            Replication { news, pacer: CopyPacer::new(options.rebuild_bytes_per_second) };
        let catalog_replica = CatalogReplica::start(replication.clone())
            .map_err(|error| format!("cannot start a thread: {error}"))?;
        let (identity, catalog, cores, addresses, callers, heard, is_stopping, problems) =
            Default::default();
        let node = Arc::new(Node {
            options,
            catalog_id,
            replication,
            catalog_replica,
            identity,
            catalog,
            cores,
            file: file.clone().unwrap_or_default().into(),
            probe: probe.into(),
            addresses,
            callers,
            heard,
            status: watch::Sender::default(),
            declared_lost: Default::default(),
            wake: Notify::new(),
            requests,
            is_stopping,
            is_removed: watch::Sender::new(false),
            problems,
        });
        let own = node.clone();
        let serve = move |hello, connection| connections::serve(own.clone(), hello, connection);
        remote::threads().spawn(greeting::listen(listener, node.options.keys.clone(), serve));

        joining::check_own_address(&node).await;
        let enrolled = if file.is_none() { joining::join(&node).await? } else { None };
        let MemberFile { cluster, number, founding, .. } = lock(&node.file).clone();
        _ = node.identity.set(Identity { cluster, number });
        let own = node.clone();
        blocking(move || {
            data_dir::mark_format(&root)?;
            founding.map_or(Ok(()), |founding| seed::seed(&own, founding))?;
            seed::remove_single_catalog(&root)
        })
        .await?;
        remote::threads().spawn(controller::run(node.clone(), all_news, enrolled));
        remote::threads().spawn(gossip::look_for_missing(node.clone()));

        let member = Self { node, accepted: Some(accepted) };
        let catalog = tokio::select! {
            opened = member.open_catalog() => opened?,
            () = member.removed() => return Err(member.removal_notice()),
        };
        Ok((member, catalog))
    }

    async fn open_catalog(&self) -> Result<Catalog, String> {
        let (node, config) = (&self.node, &self.node.options.config);
        while node.catalog_replica.revision() == 0 {
            sleep(POLL).await;
        }
        let store = SealedStore(node.catalog_replica.clone(), node.options.keys.seal());
        let catalog = Catalog::open(Box::new(store), &config.cluster_name)
            .map_err(|error| error.to_string())?;
        let catalog = catalog.with_schema_budget(SchemaBudget::within(config.memory_bytes()));
        connections::check_replicas(
            node.options.replicas,
            &catalog.snapshot().topology.clone().unwrap_or_default(),
        )?;
        _ = node.catalog.set(catalog.clone());
        node.wake.notify_one();
        Ok(catalog)
    }

    pub fn replication(&self) -> Replication {
        self.node.replication.clone()
    }

    /// Starts to run the shards' replicas. Call it once.
    pub fn attach(&mut self, cores: Cores, catalog: Catalog) -> ClusterAccess {
        let (node, replica) = (&self.node, self.node.catalog_replica.clone());
        _ = node.cores.set(cores);
        node.wake.notify_one();
        let cluster = lock(&node.file).cluster.clone();
        let peers = Peers::new(
            node.options.keys.clone(),
            cluster,
            catalog,
            self.accepted.take().expect("it is called once"),
        );
        ClusterAccess {
            peers: peers.into(),
            export_catalog: Box::new(move || replica.export()),
            set_draining: None,
            recovery: Some(recovery::Recovery(node.clone())),
        }
    }

    /// Waits until the broker has caught up. In a cluster that has its shards, it waits only so long.
    pub async fn settled(&self) {
        let (node, began) = (&self.node, Instant::now());
        let is_formed =
            || node.topology().is_some_and(|topology| topology.shards().next().is_some());
        while !(node.status.borrow().member.is_ready
            || is_formed() && began.elapsed() > START_PATIENCE)
        {
            sleep(POLL).await;
        }
    }

    /// Returns once another broker says that this one has been removed.
    pub async fn removed(&self) {
        _ = self.node.is_removed.subscribe().wait_for(|is_removed| *is_removed).await;
    }

    pub fn removal_notice(&self) -> String {
        let directory = self.node.options.config.data_dir.display();
        format!("this broker has been removed from its cluster; to add it again, empty {directory}")
    }

    /// Hands the lead of every group over, and waits until this broker can tell clients where it went.
    pub async fn stop(self) {
        let (node, began) = (&self.node, Instant::now());
        let Some((cores, catalog)) = node.cores.get().zip(node.catalog.get()) else { return };
        let led = catalog.snapshot().owner_table().unwrap_or_default().served.clone();
        node.is_stopping.store(true, Ordering::Relaxed);
        node.wake.notify_one();
        (0..cores.count() as u32)
            .chain([CATALOG_CORE])
            .for_each(|core| node.tell_core(core, Command::Retire));
        let is_waiting = || {
            let table = catalog.snapshot().owner_table().unwrap_or_default();
            let has_successors = table.others().any(|other| {
                lock(&node.heard).get(&other.number).is_some_and(|one| !one.status.is_stopping)
            });
            let is_own = table
                .groups
                .values()
                .any(|group| group.leader == Some(node.number()) && group.replicas.len() > 1);
            has_successors && (is_own || led.iter().any(|shard| !table.owners.contains_key(shard)))
        };
        while is_waiting() && began.elapsed() < STOP_PATIENCE {
            sleep(POLL).await;
        }
    }
}
