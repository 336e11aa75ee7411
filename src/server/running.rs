//! Starting the cores with their shards, and stopping them.

use std::io;
use std::net::TcpListener;
use std::path::PathBuf;
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;

use super::core::message::Message;
use super::core::router::RequestRouter;
use super::{Config, Cores, Gatekeeper, Shared, Storage, WorkerSenders, core, data_dir};
use crate::catalog::{Catalog, Change, Pool};
use crate::protocol::session::Protocol;

use crate::runtime::{CoreOptions, Io, Ticker, allocator};
use crate::types::ShardId;
use crate::types::identity::BrokerIdentity;

pub struct Running {
    cores: Cores,
    threads: Vec<JoinHandle<io::Result<()>>>,
}

impl Running {
    /// Starts every core, recovers every shard, and then serves `listeners`, which has a socket of
    /// each protocol for each core. In a cluster it starts with no shard.
    pub fn start(
        config: Config,
        identity: BrokerIdentity,
        catalog: Catalog,
        gatekeeper: Arc<Gatekeeper>,
        listeners: Vec<(Protocol, Vec<TcpListener>)>,
        workers: Vec<WorkerSenders>,
        storage: Storage,
    ) -> Result<Self, String> {
        let (known, root) = (catalog.snapshot(), config.data_dir.clone());
        let at_least =
            |pool: Pool| Pool { shards: pool.shards.max(config.cores.len() as u32), ..pool };
        let pools: Vec<_> = data_dir::find_pools(&root, &known)
            .filter(|_| !known.is_clustered())
            .map(|(name, pool)| (name, at_least(pool)))
            .collect();
        let shards: Vec<_> = pools
            .iter()
            .flat_map(|(name, pool)| {
                pool.all().map(|id| (id, data_dir::shard_directory(&root, *name, id)))
            })
            .collect();
        for (_, directory) in shards.iter().filter(|(id, _)| !known.has_shard(*id)) {
            data_dir::create(directory)
                .map_err(|error| format!("cannot create {}: {error}", directory.display()))?;
        }

        let shared = Shared::new(config, identity, catalog.clone(), gatekeeper, workers, storage);

        let mut running = Self { cores: Cores(shared.clone()), threads: Vec::new() };
        // The catalog records new shards only once they exist, so a listed shard that is missing
        // has been lost.
        let record = |(name, pool): (Option<&str>, Pool)| match name {
            None => catalog.submit_and_wait(Change::AddShards(pool.shards)).map(drop),
            Some(name) if known.pool(name) == Some(pool) => Ok(()),
            Some(name) => catalog.submit_and_wait(Change::PutPool(name.into(), pool)).map(drop),
        };
        let started = running
            .spawn_cores(&shards)
            .and_then(|()| pools.into_iter().try_for_each(record).map_err(|e| e.message));
        if let Err(error) = started {
            return Err(running.stop().err().unwrap_or(error));
        }
        // Recovery reads through buffers that nothing needs again.
        allocator::release_free_memory();
        // The coordinators start last, so that a long recovery does not use up the time in which
        // group members may return.
        shared.tell_all(|| Message::OnCore(Box::new(RequestRouter::start_coordinators)));
        for (protocol, sockets) in listeners {
            for (inbox, listener) in shared.inboxes.iter().zip(sockets) {
                inbox.push(Message::Listen(protocol, listener));
            }
        }
        Ok(running)
    }

    fn spawn_cores(&mut self, shards: &[(ShardId, PathBuf)]) -> Result<(), String> {
        let shared = &self.cores.0;
        let no_thread = |error| format!("cannot start a thread: {error}");
        let ticker = Ticker::start().map_err(no_thread)?;
        allocator::keep_resident_near(
            shared.config.cores.iter().map(|core| core.memory_bytes).sum(),
        )
        .map_err(no_thread)?;
        let (report, reports) = mpsc::channel();
        for (index, config) in shared.config.cores.iter().enumerate() {
            let options = CoreOptions {
                name: format!("core-{index}"),
                io: shared.config.io,
                cpu: Some(config.cpu),
                spin: config.spin,
            };
            let own =
                shards.iter().filter(|(id, _)| shared.core_of(*id) == index).cloned().collect();
            let (shared, report) = (shared.for_another_thread(), report.clone());
            let task = move |context| core::run(index, own, shared, context, report);
            self.threads.push(ticker.spawn_core(options, task).map_err(no_thread)?);
        }
        drop(report);
        self.threads
            .iter()
            .try_for_each(|_| reports.recv().unwrap_or_else(|_| Err("a core did not start".into())))
    }

    pub fn cores(&self) -> Cores {
        self.cores.clone()
    }

    /// Commits and answers what has been read, seals the logs and ends the cores.
    pub fn stop(self) -> Result<(), String> {
        self.cores.0.tell_all(|| Message::Stop);
        let outcomes: Vec<_> = self.threads.into_iter().map(JoinHandle::join).collect();
        outcomes.into_iter().try_for_each(|outcome| match outcome {
            Ok(Ok(())) => Ok(()),
            Ok(Err(error)) => {
                let fix = start_fix(&error, self.cores.0.config.io);
                Err(format!("a core could not start ({error}); {fix}"))
            }
            Err(_) => Err("a core panicked".into()),
        })
    }
}

/// What to do about a core that could not start.
fn start_fix(error: &io::Error, io: Io) -> &'static str {
    match (error.raw_os_error(), io) {
        (Some(libc::EMFILE), _) => {
            "raise the open-file limit with `ulimit -n`, or use fewer --cores"
        }
        (_, Io::Uring) => {
            "raise the locked-memory limit with `ulimit -l`, or use fewer --cores or --io portable"
        }
        (_, Io::Portable) => "use fewer --cores, or others",
    }
}
