//! This broker's replica of the catalog. It is a log like a shard's, whose records are the catalog's
//! transactions. It runs on its own thread, because the cores need the catalog in order to start,
//! and because parsing a large change would hold a core up.

pub mod state;
mod store;

use std::future::poll_fn;
use std::io;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::{Arc, Condvar, Mutex, mpsc};
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;

use super::links::{LinkEvent, Links};
use super::{CATALOG_CORE, Command, Ended, News, ReplicaStatus, Replication, StatusReporter};
use crate::log::{Log, LogError, LogOptions, Replay};
use crate::raft::{self, Plan, Replayed, Replica};
use crate::runtime::{CoreContext, CoreOptions, Inbox, Io, LocalDisk, Ticker, clock, host};
use crate::types::{Now, ReplicaId, ShardId, lock};
use state::CatalogState;

pub const LOG_OPTIONS: LogOptions = LogOptions {
    segment_bytes: 4 << 20,
    commit_bytes: 1 << 20,
    commit_depth: 2,
    index_cache_bytes: 0,
    settle_ms: 0,
};

enum Request {
    Host(Command),
    Forward(Bytes, mpsc::Sender<bool>),
    ReadIndex(mpsc::Sender<Option<u64>>),
}

#[derive(Default)]
struct Published {
    state: CatalogState,
    /// The state reflects the Raft entries below this index.
    replayed_below: u64,
    /// Whether the replay has once reached the end of the log.
    is_loaded: bool,
}

#[derive(Default)]
struct Shared {
    inbox: Inbox<Request>,
    published: Mutex<Published>,
    changed: Condvar,
}

/// A handle to the thread, which runs until the process exits.
#[derive(Clone)]
pub struct CatalogReplica(Arc<Shared>);

impl CatalogReplica {
    pub fn start(replication: Replication) -> io::Result<Self> {
        let shared = Arc::new(Shared::default());
        let handle = Self(shared.clone());
        let options = CoreOptions {
            io: Io::Portable,
            name: "catalog-raft".into(),
            cpu: None,
            spin: Duration::ZERO,
        };
        let task = |context| async {
            let links = Links::new(CATALOG_CORE, replication.clone());
            let mut host = Host {
                context,
                shared,
                replication,
                links,
                plan: Plan::default(),
                opening: None,
                running: None,
            };
            poll_fn(|cx| host.poll(cx)).await
        };
        Ticker::start()?.spawn_core(options, task).map(|_| handle)
    }

    pub fn send(&self, command: Command) {
        self.0.inbox.push(Request::Host(command));
    }

    /// The revision that this replica has applied, or zero until it has read its log.
    pub fn revision(&self) -> u64 {
        let published = lock(&self.0.published);
        if published.is_loaded { published.state.revision } else { 0 }
    }
}

struct Running {
    replica: Replica,
    log: Log,
    reporter: StatusReporter,
    is_unwanted: bool,
    outcome: Option<Result<(), LogError>>,
    ended: Ended,
}

type Opening = LocalBoxFuture<'static, Result<(Replica, Log), LogError>>;

struct Host {
    context: CoreContext,
    shared: Arc<Shared>,
    replication: Replication,
    links: Links,
    plan: Plan,
    /// The replica that is being opened, and whether it is to close again.
    opening: Option<(Opening, Ended, bool)>,
    running: Option<Running>,
}

impl Host {
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        self.shared.inbox.register(cx.waker());
        while let Some(request) = self.shared.inbox.pop() {
            self.handle(cx, request);
        }
        if let Some((opening, ..)) = &mut self.opening
            && let Poll::Ready(opened) = opening.poll_unpin(cx)
            && let Some((_, ended, is_unwanted)) = self.opening.take()
        {
            match opened {
                Err(error) => ended(Err(error)),
                Ok((mut replica, log)) => {
                    replica.set_plan(self.plan.clone());
                    let reporter = StatusReporter::default();
                    self.running =
                        Some(Running { replica, log, reporter, is_unwanted, outcome: None, ended });
                }
            }
        }
        self.links.read(cx);
        let now = clock::now();
        self.deliver(now.steady_ms);
        if let Some(running) = &mut self.running {
            running.poll(cx, &self.shared, &self.replication, now);
            while let Some(message) = running.replica.poll_message() {
                self.links.send(message, now.steady_ms);
            }
        }
        if let Some(Running { outcome, ended, replica, log, .. }) =
            self.running.take_if(|one| one.replica.has_stopped(&one.log))
        {
            drop((replica, log));
            ended(outcome.unwrap_or(Ok(())));
        }
        self.links.flush();
        let running = self.running.as_ref();
        if self.links.has_work()
            || running.is_some_and(|one| one.replica.has_work(&one.log, now.steady_ms))
        {
            self.context.yield_to_reactor();
        }
        self.context
            .wake_at(running.and_then(|one| one.replica.deadline_ms(&one.log)).unwrap_or(u64::MAX));
        Poll::Pending
    }

    /// A request for a replica that is not running is dropped, which its sender takes for a refusal.
    fn handle(&mut self, cx: &Context<'_>, request: Request) {
        let running = self.running.as_mut().filter(|one| one.outcome.is_none());
        match (request, running) {
            (Request::Host(Command::Open { id, directory, ended, .. }), _) => {
                // A recovery numbers the entries anew.
                lock(&self.shared.published).replayed_below = 0;
                self.opening = Some((self.open(id, directory), ended, false));
            }
            (Request::Host(Command::Close(_)), running) => {
                running.into_iter().for_each(|one| one.is_unwanted = true);
                self.opening.iter_mut().for_each(|(.., is_unwanted)| *is_unwanted = true);
            }
            (Request::Host(Command::SetPlan(_, plan)), running) => {
                running.into_iter().for_each(|one| one.replica.set_plan(plan.clone()));
                self.plan = plan;
            }
            (Request::Host(Command::Accepted(route, socket)), _) => {
                self.links.handle_accepted(route, socket)
            }
            (Request::Host(Command::Dialed(route, dialed)), _) => {
                self.links.handle_dialed(route, dialed, clock::steady_ms())
            }
            (Request::Host(Command::HandOver(_, to)), Some(one)) => one.replica.hand_over(cx, to),
            (Request::Host(Command::Retire), Some(one)) => one.replica.stop_campaigning(),
            (Request::Forward(record, reply), Some(one)) => {
                one.replica
                    .forward(cx, &mut one.log, record, move |is_taken| _ = reply.send(is_taken));
            }
            (Request::ReadIndex(reply), Some(one)) => {
                one.replica.read_index(cx, move |index| _ = reply.send(index))
            }
            (_, None) => {}
        }
    }

    fn open(&self, id: ReplicaId, path: PathBuf) -> Opening {
        let pacer = self.replication.pacer.clone();
        let options = raft::Options {
            group: ShardId::CATALOG,
            id,
            log: LOG_OPTIONS,
            pacer,
            announces_commits: true,
        };
        let disk = LocalDisk::on_core(path.clone()).map_err(|source| LogError::Io {
            action: "open",
            path,
            source,
        });
        Box::pin(async { Replica::open(Rc::new(disk?), options).await })
    }

    fn deliver(&mut self, now_ms: u64) {
        while let Some(event) = self.links.poll_event() {
            match (event, self.running.as_mut().map(|one| &mut one.replica)) {
                (LinkEvent::Message(message), Some(replica)) if replica.id() == message.to() => {
                    replica.handle_message(message)
                }
                (LinkEvent::Message(request), _) if request.is_request() => {
                    self.links.send(request.refusal("its broker does not run it"), now_ms);
                }
                (LinkEvent::Disconnected(broker), Some(replica)) => {
                    replica.handle_disconnect(broker)
                }
                _ => {}
            }
        }
    }
}

impl Running {
    fn poll(&mut self, cx: &mut Context<'_>, shared: &Shared, replication: &Replication, now: Now) {
        let outcome = self
            .replica
            .poll(cx, &mut self.log, now)
            .and_then(|_| self.replay(cx, shared, replication));
        let end = match outcome {
            Ok(()) => (self.is_unwanted && !self.replica.is_installing()).then_some(Ok(())),
            Err(error) if error.is_damage() || error.is_newer() => Some(Err(error)),
            // The replay is tried again at the next poll.
            Err(error) if error.is_shortage() => None,
            Err(error) => host::exit_fatally(error),
        };
        if let Some(outcome) = end.filter(|_| self.outcome.is_none()) {
            self.replica.stop(&mut self.log);
            self.outcome = Some(outcome);
            cx.waker().wake_by_ref();
        }
        self.reporter.check(replication, ShardId::CATALOG, now.steady_ms, || ReplicaStatus {
            report: self.replica.report(now.steady_ms),
            is_serving: self
                .replica
                .leadership(&self.log)
                .is_some_and(|lead| now.steady_ms < lead.lease_until_ms + 1000),
            is_warm: true,
            last_record_ms: 0,
        });
    }

    fn replay(
        &mut self,
        cx: &mut Context<'_>,
        shared: &Shared,
        replication: &Replication,
    ) -> Result<(), LogError> {
        let published = &mut *lock(&shared.published);
        let before = (published.state.revision, published.is_loaded);
        while let Some(input) = self.replica.poll_replay(cx, &self.log)? {
            let applied = match input {
                Replayed::Checkpoint(state) => published.state.restore(&state),
                Replayed::Records(records) => {
                    records.iter().try_for_each(|record| published.state.apply(record))
                }
            };
            applied.map_err(|what| LogError::damaged(&**self.log.disk(), "", what))?;
        }
        if let Some(index) =
            self.replica.replayed_below().filter(|index| *index > published.replayed_below)
        {
            published.replayed_below = index;
            shared.changed.notify_all();
        }
        if self.replica.is_replayed(&self.log) && !self.replica.is_installing() {
            published.is_loaded |= published.state.revision > 0;
            if let Some(state) =
                self.log.wants_checkpoint().then(|| published.state.checkpoint()).flatten()
            {
                self.log.begin_committed_checkpoint();
                self.log.add_to_checkpoint(&state, true);
                cx.waker().wake_by_ref();
            }
        }
        if before != (published.state.revision, published.is_loaded) {
            replication.tell(News::CatalogChanged);
        }
        Ok(())
    }
}
