//! The replicas that this broker holds in a replicated cluster, and their connections to other
//! brokers. A shard's replica runs on the shard's core, and the catalog's on a thread of its own.
//! `cluster` decides which replicas to run, and makes the connections.

pub mod catalog;
pub(super) mod host;
mod link;
mod links;
pub mod shard;

use std::path::PathBuf;

use tokio::sync::mpsc::UnboundedSender;

pub use links::{CATALOG_CORE, Route};

use crate::log::LogError;
use crate::raft::{CopyPacer, Plan, Report};
use crate::runtime::Detached;
use crate::types::{ReplicaId, ShardId};

/// A connection, with the number of cores that the other broker has.
pub type Dialed = Result<(Detached, u32), String>;
/// Told when a replica has closed, or why it could not open or go on.
pub type Ended = Box<dyn FnOnce(Result<(), LogError>) + Send>;

/// What a thread that hosts replicas is asked to do.
pub enum Command {
    Open {
        group: ShardId,
        id: ReplicaId,
        directory: PathBuf,
        ended: Ended,
    },
    Close(ShardId),
    SetPlan(ShardId, Plan),
    HandOver(ShardId, ReplicaId),
    /// The broker is about to stop, so its replicas should not seek the lead.
    Retire,
    /// A connection that another broker has made, with the route that leads back to its maker.
    Accepted(Route, Detached),
    Dialed(Route, Dialed),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ReplicaStatus {
    pub report: Report,
    /// Whether the replica leads, and answers clients.
    pub is_serving: bool,
    /// Whether the replica could serve at once if it were given the lead.
    pub is_warm: bool,
    /// With [`Report::log_end`], the time that the replayed records reach, in Unix milliseconds. Otherwise zero.
    pub last_record_ms: u64,
}

/// What the hosting threads tell `cluster`.
pub enum News {
    /// Asks for a connection from a core, or from [`CATALOG_CORE`].
    Dial(u32, Route),
    Status(ShardId, ReplicaStatus),
    /// This broker's replica of the catalog has a new revision.
    CatalogChanged,
    /// A leader cannot serve until the shard's moves have been aborted.
    HasOpenMove(ShardId),
}

/// What every hosting thread is started with.
#[derive(Clone)]
pub struct Replication {
    pub news: UnboundedSender<News>,
    pub pacer: CopyPacer,
}

impl Replication {
    fn tell(&self, news: News) {
        // Nobody listens once the broker is stopping.
        _ = self.news.send(news);
    }
}

/// Tells `cluster` of a replica's status whenever that changes.
#[derive(Default)]
struct StatusReporter {
    last: Option<ReplicaStatus>,
    check_at_ms: u64,
}

impl StatusReporter {
    fn check(
        &mut self,
        replication: &Replication,
        group: ShardId,
        now_ms: u64,
        status: impl FnOnce() -> ReplicaStatus,
    ) {
        if self.check_at_ms <= now_ms {
            self.check_at_ms = now_ms + crate::raft::HEARTBEAT_MS / 2;
            let status = status();
            if self.last.as_ref() != Some(&status) {
                replication.tell(News::Status(group, self.last.insert(status).clone()));
            }
        }
    }

    /// Has the next check look at once.
    fn hurry(&mut self) {
        self.check_at_ms = 0;
    }
}
